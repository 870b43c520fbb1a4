"""Packed buffers honour whatever ggml asks of them. Expected values are gguf-py's, in float64."""

import ctypes

import gguf
import numpy as np
import pytest
from ggml_api import (
    Type,
    call,
    encode,
    floats,
    graph_on,
    load_plugin,
    read,
    relative_error,
    weights_buffer_type,
    write,
)

ROWS, LENGTH, TOKENS = 21, 256, 2
ROW_BYTES = 144
INT8 = 1e-2


@pytest.fixture(scope="module", params=["cpu", "vulkan"])
def device(request, tmp_path_factory):
    copy = tmp_path_factory.mktemp(request.param) / "plugin.so"
    return load_plugin(copy, PACKMUL_DEVICE=request.param, PACKMUL_DISABLE="matrix")


@pytest.fixture
def g(device, capfd):
    with graph_on(device) as graph:
        yield graph
    assert "Vulkan validation" not in capfd.readouterr().err


def random_blocks(seed):
    return encode(np.random.default_rng(seed).normal(size=(ROWS, LENGTH)), Type.Q4_K)


def values_of(blocks, kind=Type.Q4_K):
    return gguf.dequantize(np.frombuffer(blocks, np.uint8), kind).reshape(-1, LENGTH)


class Layer:
    """A scheduled product with a weight between two other tensors."""

    def __init__(self, g, make, kind=Type.Q4_K, rows=ROWS):
        self.g, self.kind = g, kind
        beside = g.weight if make == g.input else make
        self.neighbours = [beside(np.arange(5.0), Type.F32)]
        self.weight = make((rows, LENGTH), kind)
        self.blocks = g.contents[-1][1]
        self.neighbours.append(beside(np.arange(5.0), Type.F32))
        self.x_values = g.random.normal(size=(TOKENS, LENGTH)).astype(np.float32)
        self.x = g.input(self.x_values)
        self.y = g.mul_mat(self.weight, self.x)

    def assert_holds(self, blocks):
        write(self.x, self.x_values.tobytes())
        assert self.g.runs(self.y)
        assert self.g.compute() == 0
        values = values_of(blocks, self.kind)
        assert (
            relative_error(floats(self.y), (self.x_values @ values.T.astype(float)).ravel()) < INT8
        )
        assert np.array_equal(values_of(read(self.weight), self.kind), values)
        for neighbour in self.neighbours:
            assert floats(neighbour).tolist() == [0, 1, 2, 3, 4]


@pytest.fixture(params=["weight", "cache"])
def layer(request, g):
    """Packed as it arrives, or else at its first product."""
    made = Layer(g, getattr(g, request.param))
    g.schedule(made.y)
    made.assert_holds(made.blocks)
    return made


def test_a_recorded_graph_sees_a_new_weight(layer):
    write(layer.weight, random_blocks(2))
    layer.assert_holds(random_blocks(2))


def test_writes_in_pieces_that_cut_blocks_in_any_order(layer):
    blocks = random_blocks(3)
    for start in np.random.default_rng(0).permutation(range(0, len(blocks), 101)).tolist():
        write(layer.weight, blocks[start : start + 101], start)
    layer.assert_holds(blocks)


def test_a_write_through_a_view_keeps_the_other_rows(layer, g):
    view = g.view_2d(layer.weight, LENGTH, 2, ROW_BYTES, 15 * ROW_BYTES)
    call("backend_view_init", view)
    rows = random_blocks(4)[: 2 * ROW_BYTES]
    assert np.array_equal(values_of(read(view)), values_of(layer.blocks)[15:17])
    write(view, rows)
    layer.assert_holds(layer.blocks[: 15 * ROW_BYTES] + rows + layer.blocks[17 * ROW_BYTES :])


def test_any_bytes_can_be_read(layer):
    whole = read(layer.weight)
    for offset, size in [(0, 1), (143, 2), (1000, 1777), (len(whole) - 3, 3)]:
        assert read(layer.weight, offset, size) == whole[offset : offset + size]


def test_rows_can_be_filled(layer):
    call("backend_tensor_memset", layer.weight, 0, ROW_BYTES, 2 * ROW_BYTES)
    layer.assert_holds(
        layer.blocks[:ROW_BYTES] + bytes(2 * ROW_BYTES) + layer.blocks[3 * ROW_BYTES :]
    )


def test_clearing_a_buffer_clears_its_weights(layer):
    buffer = ctypes.c_void_p.from_address(layer.weight.value + 8)
    call("backend_buffer_clear", buffer, 0x5A)
    assert read(layer.weight) == b"\x5a" * len(layer.blocks)
    assert read(layer.neighbours[1]) == b"\x5a" * 20


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.IQ3_S, Type.F16])
def test_a_tied_embedding_is_multiplied_and_gathered(g, kind):
    layer = Layer(g, g.weight, kind)
    rows = g.get_rows(layer.weight, g.input(np.array([20, 0, 7]), Type.I32))
    g.schedule(rows, layer.y)
    layer.assert_holds(layer.blocks)
    assert g.runs(rows)
    assert np.array_equal(floats(rows), values_of(layer.blocks, kind)[[20, 0, 7]].ravel())


@pytest.mark.parametrize("kind", [Type.F32, Type.BF16, Type.F16])
def test_a_float_weight_has_room_to_be_packed(g, kind):
    layer = Layer(g, g.weight, kind, rows=32)
    g.schedule(layer.y)
    layer.assert_holds(layer.blocks)
    buffer_type = weights_buffer_type(g.device)
    room = call("backend_buft_get_alloc_size", buffer_type, layer.weight, result=ctypes.c_size_t)
    on_gpu = call("backend_dev_name", g.device, result=ctypes.c_char_p) == b"Packmul0"
    assert (room > len(layer.blocks)) == on_gpu, "only a GPU's layout needs more"


def test_another_op_reads_a_packed_float_weight(g):
    layer = Layer(g, g.weight, Type.F32, rows=32)
    doubled = g.scale(layer.weight, 2.0)
    g.schedule(layer.y, doubled)
    layer.assert_holds(layer.blocks)
    assert np.array_equal(floats(doubled), 2 * values_of(layer.blocks, Type.F32).ravel())


def test_ggml_multiplies_by_a_part_of_a_packed_weight(g):
    layer = Layer(g, g.weight)
    y = g.mul_mat(g.view_2d(layer.weight, LENGTH, 5, ROW_BYTES, 3 * ROW_BYTES), layer.x)
    g.schedule(y, layer.y)
    layer.assert_holds(layer.blocks)
    assert (
        relative_error(floats(y), (layer.x_values @ values_of(layer.blocks)[3:8].T).ravel()) < INT8
    )


def test_a_quantized_input_may_change_between_runs(g):
    layer = Layer(g, g.input)
    call("set_output", layer.weight)
    g.schedule(layer.y)
    for seed in (5, 6):
        write(layer.weight, random_blocks(seed))
        layer.assert_holds(random_blocks(seed))


def test_too_large_a_buffer_is_an_error_and_does_no_harm(layer, device, capfd):
    assert not call("backend_buft_alloc_buffer", weights_buffer_type(device), 1 << 50)
    assert "packmul: Packmul" in capfd.readouterr().err
    layer.assert_holds(layer.blocks)
