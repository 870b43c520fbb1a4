"""Transfers in the background, events, and weights that the scheduler sends from the host."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest
from compiler import wrap_driver
from ggml_api import (
    Pointer,
    Type,
    call,
    encode,
    floats,
    graph_on,
    load_plugin,
    read,
    relative_error,
    write,
)
from op_checks import indices
from programs import GPU

# The device rounds x to 8 bits.
INT8 = 1e-2
# A stage is a quarter of an allocation, so small tensors go through all of them many times.
SMALL_STAGES = GPU | {"PACKMUL_LIMITS": "allocation=262144"}


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """The device, and its count of dispatches so far."""
    home = tmp_path_factory.mktemp("counted")
    driver = wrap_driver(home / "driver.json", Path(__file__).with_name("counting_driver.c"))
    gpu = load_plugin(home / "plugin.so", **SMALL_STAGES, VK_DRIVER_FILES=str(driver))
    return gpu, ctypes.c_uint.in_dll(ctypes.CDLL(str(driver.with_suffix(".so"))), "dispatches")


@pytest.fixture
def gpu(counted):
    return counted[0]


@pytest.fixture(autouse=True)
def no_errors_are_logged(capfd):
    yield
    output = capfd.readouterr().err
    assert "Vulkan validation" not in output
    assert "packmul: Packmul0: " not in output


def stored(values, kind):
    return gguf.dequantize(np.frombuffer(encode(values, kind), np.uint8), kind).reshape(
        values.shape
    )


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("kind", "m", "pieces"),
    [(Type.Q4_K, 320, 2), (Type.MXFP4, 32, 1), (Type.Q8_0, 20, 0), (Type.TQ1_0, 32, None)],
)
def test_a_weight_is_sent_anew_for_each_run(counted, kind, m, pieces, pinned):
    """The device packs it in so many pieces, and the host packs the others."""
    gpu, dispatches = counted
    random = np.random.default_rng(2)
    x, first, second = random.normal(size=(3, 512)), *random.normal(size=(2, m, 512))
    with graph_on(gpu) as g:
        weight = g.host_weight(first, kind, pinned)
        y = g.mul_mat(weight, g.input(x))
        g.schedule(y)
        assert g.runs(y)
        assert g.compute() == 0
        assert relative_error(floats(y), (x @ stored(first, kind).T).ravel()) < INT8
        for tensor, data in g.contents:
            write(tensor, data)
        write(weight, encode(second, kind))
        before = dispatches.value
        assert g.compute() == 0
        assert relative_error(floats(y), (x @ stored(second, kind).T).ravel()) < INT8
        assert pieces in (None, dispatches.value - before), "the product should be replayed"


def test_only_the_experts_in_use_are_sent(gpu):
    random = np.random.default_rng(3)
    x, stack = random.normal(size=(2, 1, 256)), random.normal(size=(6, 16, 256))
    ids = np.array([[4, 0], [1, 4]])
    with graph_on(gpu) as g:
        y = g.mul_mat_id(g.host_weight(stack, Type.Q6_K, True), g.input(x), indices(g, ids))
        g.schedule(y)
        assert g.compute() == 0
        expected = np.einsum("tsmk,tk->tsm", stored(stack, Type.Q6_K)[ids], x[:, 0])
        assert relative_error(floats(y), expected.ravel()) < INT8


def test_a_sent_weight_that_another_op_reads_stays_plain(gpu):
    random = np.random.default_rng(4)
    x, values = random.normal(size=(2, 64)), random.normal(size=(16, 64))
    with graph_on(gpu) as g:
        weight = g.host_weight(values, Type.Q8_0, False)
        y, rows = g.mul_mat(weight, g.input(x)), g.get_rows(weight, indices(g, [5]))
        g.schedule(y, rows)
        assert g.compute() == 0
        assert relative_error(floats(y), (x @ stored(values, Type.Q8_0).T).ravel()) < INT8
        assert (floats(rows) == stored(values, Type.Q8_0)[5]).all()


@pytest.mark.parametrize(("tokens", "wanted"), [(31, False), (32, True)])
def test_long_prompts_are_worth_it(gpu, tokens, wanted):
    with graph_on(gpu) as g:
        ids = indices(g, np.zeros((tokens, 40)))
        nodes = (
            g.mul_mat(g.weight((16, 32)), g.input((tokens, 32))),
            g.mul_mat_id(g.weight((40, 16, 32)), g.input((tokens, 1, 32)), ids),
        )
        for node in nodes:
            assert call("backend_dev_offload_op", gpu, node, result=ctypes.c_bool) == wanted
        lookup = g.get_rows(g.weight((16, 32)), indices(g, np.zeros(tokens)))
        assert not call("backend_dev_offload_op", gpu, lookup, result=ctypes.c_bool)


@pytest.mark.parametrize("wait", ["backend", "event"])
def test_transfers_keep_their_order_and_arrive_by_the_wait(gpu, wait):
    """Of all sizes and alignments, and enough to go around the stages and the batches."""
    size = 200_000
    random = np.random.default_rng(5)
    with graph_on(gpu) as g:
        tensor = g.cache(np.zeros(size // 4), Type.F32)
        pinned = g.host_weight(np.zeros(size // 4), Type.F32, True)
        g.place()
        backend = g.own(call("backend_dev_init", gpu, None), "backend_free")
        expected, snapshots = np.zeros(size, np.uint8), []
        write(tensor, expected.tobytes())
        for _ in range(40):
            first, end = sorted(int(i) for i in random.choice(size, 2, replace=False))
            expected[first:end] = random.integers(256, size=end - first)
            write(tensor, expected[first:end].tobytes(), first)
            first = int(random.integers(size - 10))
            length = int(random.integers(1, 10))
            expected[first : first + length] = 7
            call("backend_tensor_memset", tensor, 7, first, length)
            arrived = np.zeros(size, np.uint8)
            call("backend_tensor_get_async", backend, tensor, Pointer(arrived.ctypes.data), 0, size)
            snapshots.append((arrived, expected.copy()))
        call("backend_tensor_get_async", backend, tensor, call("get_data", pinned), 0, size)
        if wait == "event":
            event = g.own(call("backend_event_new", gpu), "backend_event_free")
            call("backend_event_record", event, backend)
            call("backend_event_synchronize", event)
        else:
            call("backend_synchronize", backend)
        assert all((arrived == wanted).all() for arrived, wanted in snapshots)
        assert read(pinned) == expected.tobytes()


def test_experts_are_copied_between_packed_stacks(gpu):
    """As llama.cpp's cache of experts does, whose products see all but its last slot."""
    random = np.random.default_rng(6)
    x, values = random.normal(size=(1, 1, 256)), random.normal(size=(2, 4, 16, 256))
    row = len(encode(x, Type.Q4_K))

    def view(g, stack, first, count):
        return g.view_3d(stack, 256, 16, count, row, 16 * row, first * 16 * row)

    with graph_on(gpu) as g:
        target, source = (g.weight(each, Type.Q4_K) for each in values)
        y = g.mul_mat_id(view(g, target, 0, 3), g.input(x), indices(g, [[0, 1, 2]]))
        g.schedule(y)
        assert g.runs(y)
        views = view(g, source, 2, 2), view(g, target, 1, 2)
        for each in views:
            call("backend_view_init", each)
        call("backend_tensor_copy_async", g.backend, g.backend, *views)
        slot = encode(values[1, 0], Type.Q4_K)
        call("backend_tensor_set_async", g.backend, target, slot, 0, len(slot))
        assert g.compute() == 0
        expected = stored(values[1], Type.Q4_K)[[0, 2, 3]] @ x.ravel()
        assert relative_error(floats(y), expected.ravel()) < INT8
