"""Graphs that the scheduler cannot hand to ggml's CPU back end, or that come without a scheduler,
as they do from ggml-rpc-server. Expected values are NumPy's."""

import ctypes

import gguf
import numpy as np
import pytest
from ggml_api import (
    Pointer,
    Type,
    call,
    floats,
    graph_on,
    load_plugin,
    read,
    relative_error,
    write,
)
from programs import GPU, launcher, newest, serving

INT8 = 1e-2
ROWS, LENGTH = 200, 1024


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return load_plugin(tmp_path_factory.mktemp("gpu") / "plugin.so", **GPU)


@pytest.fixture
def g(gpu, capfd):
    with graph_on(gpu) as graph:
        yield graph
    assert "Vulkan validation" not in capfd.readouterr().err


def compute_unasked(g, *outputs):
    """Twice, without a scheduler, and with the weights where `g` has already put them."""
    for output in outputs:
        g.expand(output)
    backend = g.own(call("backend_dev_init", g.device, None), "backend_free")
    g.own(call("backend_alloc_ctx_tensors", g.context, backend), "backend_buffer_free")
    for tensor, data in g.contents:
        write(tensor, data)
    for _ in range(2):
        assert call("backend_graph_compute", backend, g.graph, result=ctypes.c_int) == 0


def test_ops_without_kernels_between_ops_with_them(g, capfd):
    x = g.random.normal(size=(3, 8))
    doubled = g.scale(g.input(x), 2.0)
    y = g.scale(g.cos(g.concat(g.sin(doubled), doubled, 0)), 3.0)
    compute_unasked(g, y)
    expected = 3 * np.cos(np.hstack([np.sin(2 * x), 2 * x]))
    assert relative_error(floats(y), expected.ravel()) < 1e-6
    assert capfd.readouterr().err.count("leaves SIN, COS to the CPU") == 1


def test_a_part_of_a_state_is_filled_in_place(g):
    state = g.cache(np.arange(12.0).reshape(3, 4), Type.F32)
    g.expand(g.fill_inplace(g.view_1d(state, 4, 16), 0.5))
    y = g.scale(state, 2.0)
    g.schedule(y)
    assert g.compute() == 0
    assert floats(y).tolist() == [0, 2, 4, 6, 1, 1, 1, 1, 16, 18, 20, 22]


def test_an_op_in_place_keeps_the_bytes_that_it_does_not_write(g):
    state = g.cache(np.arange(12.0).reshape(3, 4), Type.F32)
    g.schedule(g.acc_inplace(state, g.input(np.full((2, 2), 100.0)), 16, 48, 48, 20))
    assert g.compute() == 0
    assert floats(state).tolist() == [0, 1, 2, 3, 4, 105, 106, 7, 8, 109, 110, 11]


def test_rows_are_set_in_a_result_of_the_cpu(g):
    """The last op reads a view of the table."""
    table = g.cos(g.input(np.zeros((4, 8))))
    changed = g.set_rows(table, g.input(np.full((1, 8), 5.0)), g.input(np.array([2]), Type.I32))
    y = g.scale(g.view_1d(changed, 16, 32), 2.0)
    g.schedule(y)
    assert g.runs(y)
    assert g.compute() == 0
    assert floats(y).tolist() == [2] * 8 + [10] * 8


class AdjacentWeights:
    """Three matrices and a stack of experts in Q4_K, with no room between them: a packed matrix
    would reach into the next. They are in a gated layer with a bias and a residual."""

    def __init__(self, g):
        self.shapes = [(ROWS, LENGTH)] * 3 + [(3, ROWS, LENGTH)]
        self.tensors = [g.weight(shape, Type.Q4_K) for shape in self.shapes]
        self.blocks = [data for _, data in g.contents]
        buffer_type = call("backend_dev_buffer_type", g.device)
        size = sum(map(len, self.blocks))
        buffer = g.own(
            call("backend_buft_alloc_buffer", buffer_type, size + (1 << 16)), "backend_buffer_free"
        )
        address = call("backend_buffer_get_base", buffer).value
        for tensor, data in zip(self.tensors, self.blocks, strict=True):
            call("backend_tensor_alloc", buffer, tensor, Pointer(address))
            address += len(data)

        self.x = g.random.normal(size=(2, LENGTH)) / 32
        self.bias, self.residual = g.random.normal(size=ROWS), g.random.normal(size=(2, ROWS))
        self.ids = np.array([[2, 0], [1, 2]])
        x = g.input(self.x)
        gate, up, plain = (g.mul_mat(tensor, x) for tensor in self.tensors[:3])
        self.outputs = [
            g.swiglu_split(gate, up),
            g.add(g.add(plain, g.input(self.bias)), g.input(self.residual)),
            g.mul_mat_id(
                self.tensors[3], g.reshape_3d(x, LENGTH, 1, 2), g.input(self.ids, Type.I32)
            ),
        ]

    def values(self, blocks, index):
        return gguf.dequantize(np.frombuffer(blocks, np.uint8), Type.Q4_K).reshape(
            self.shapes[index]
        )

    def assert_right(self):
        gate, up, plain, experts = (self.values(data, i) for i, data in enumerate(self.blocks))
        gated = self.x @ gate.T
        expected = [
            gated / (1 + np.exp(-gated)) * (self.x @ up.T),
            self.x @ plain.T + self.bias + self.residual,
            np.einsum("tsmk,tk->tsm", experts[self.ids], self.x),
        ]
        # The first is the product of two results.
        for output, right, bound in zip(
            self.outputs, expected, [2 * INT8, INT8, INT8], strict=True
        ):
            assert relative_error(floats(output), right.ravel()) < bound
        for i, tensor in enumerate(self.tensors):
            assert np.array_equal(self.values(read(tensor), i), self.values(self.blocks[i], i))


def test_adjacent_weights(g):
    layer = AdjacentWeights(g)
    compute_unasked(g, *layer.outputs)
    layer.assert_right()


def test_an_expert_is_replaced_in_adjacent_weights(g):
    layer = AdjacentWeights(g)
    compute_unasked(g, *layer.outputs)
    size = len(layer.blocks[0])
    write(layer.tensors[3], layer.blocks[0], size)
    layer.blocks[3] = layer.blocks[3][:size] + layer.blocks[0] + layer.blocks[3][2 * size :]
    backend = g.own(call("backend_dev_init", g.device, None), "backend_free")
    assert call("backend_graph_compute", backend, g.graph, result=ctypes.c_int) == 0
    layer.assert_right()


@pytest.mark.parametrize(("name", "device"), [("Packmul0", GPU), ("PackmulCPU", {})])
def test_behind_the_rpc_server(monkeypatch, name, device):
    monkeypatch.setenv("PACKMUL_GGML_DIR", str(newest() / "bin"))
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    command = [*launcher(), newest() / "bin/ggml-rpc-server", "-t", 1, "--device", name]
    with serving(*command, **{"PACKMUL_DEVICE": "cpu"} | device) as server:
        rpc = call("backend_reg_by_name", b"RPC")
        address = call("backend_reg_get_proc_address", rpc, b"ggml_backend_rpc_add_server")
        add_server = ctypes.CFUNCTYPE(Pointer, ctypes.c_char_p)(address.value)
        remote = call("backend_reg_dev_get", add_server(b"127.0.0.1:%d" % server.port), 0)
        with graph_on(remote) as g:
            layer = AdjacentWeights(g)
            compute_unasked(g, *layer.outputs)
            layer.assert_right()
    assert f"packmul: {name} " in server.output
