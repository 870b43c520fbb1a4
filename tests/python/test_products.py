"""matmul and gather on NumPy's arrays and on Arrays, against float64."""

import copy
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from reference import BOUNDS, assert_close, normal, q8_0, relative_error

import packmul

M, K = 40, 64
exact = partial(packmul.matmul, precision="f32")


@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 1, 3)])
def test_leading_axes_are_tokens(context, leading):
    weight, values = q8_0(context, M, K)
    x = normal(*leading, K)
    y = exact(x, weight)
    assert (type(y), y.dtype) == (np.ndarray, np.float32)
    assert_close(y, x @ values.T)


def test_no_tokens(context):
    weight, _ = q8_0(context, M, K)
    assert exact(np.empty((3, 0, K)), weight).shape == (3, 0, M)
    assert exact(packmul.empty((0, K), context=context), weight).numpy().shape == (0, M)
    assert packmul.gather(weight, []).shape == (0, K)


@pytest.mark.parametrize("precision", BOUNDS)
def test_precision(context, precision):
    weight, values = q8_0(context, M, K)
    x = normal(5, K)
    assert_close(packmul.matmul(x, weight, precision=precision), x @ values.T, BOUNDS[precision])


def test_the_default_precision_rounds_x(cpu):
    weight, values = q8_0(cpu, 256, 512)
    x = normal(1, 512)
    assert BOUNDS["f16"] < relative_error(packmul.matmul(x, weight), x @ values.T) < BOUNDS["int8"]


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "rows apart": lambda: normal(5, 2 * K)[:, 3 : K + 3],
    "columns apart": lambda: normal(5, 2 * K)[:, ::2],
    "transposed": lambda: normal(K, 5).T,
    "reversed": lambda: normal(5, K)[::-1],
    "broadcast": lambda: np.broadcast_to(normal(K), (5, K)),
    "axes swapped": lambda: normal(2, 3, K).swapaxes(0, 1),
    "unaligned and read-only": lambda: unaligned(normal(5, K)),
    "big-endian": lambda: normal(5, K).astype(">f4"),
    "float64": lambda: normal(5, K).astype(np.float64),
    "uint16": lambda: np.arange(5 * K, dtype=np.uint16).reshape(5, K),
    "list": lambda: normal(5, K).tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_x(context, layout):
    weight, values = q8_0(context, M, K)
    x = LAYOUTS[layout]()
    y = exact(x, weight)
    assert y.dtype == np.float32
    assert_close(y, x @ values.T)


def test_the_result_has_the_type_of_x_unless_told(context):
    weight, values = q8_0(context, M, K)
    x = normal(5, K).astype(np.float16)
    half, single = exact(x, weight), exact(x, weight, dtype=np.float32)
    assert (half.dtype, single.dtype) == (np.float16, np.float32)
    assert_close(single, x @ values.T)
    assert_close(half, x @ values.T, 2**-11)


OUTS = {
    "plain": lambda: np.empty((2, 3, M), np.float32),
    "rows apart": lambda: np.empty((2, 3, 2 * M), np.float32)[..., :M],
    "batches apart": lambda: np.empty((2, 4, M), np.float32)[:, :3],
    "transposed": lambda: np.empty((M, 3, 2), np.float32).T,
    "float64": lambda: np.empty((2, 3, M)),
}


@pytest.mark.parametrize("layout", OUTS)
def test_any_layout_of_out(context, layout):
    weight, values = q8_0(context, M, K)
    x, out = normal(2, 3, K), OUTS[layout]()
    whole = out if out.base is None else out.base
    whole[...] = np.inf
    assert exact(x, weight, out=out) is out
    assert_close(out, x @ values.T)
    assert np.isfinite(whole).sum() == out.size


def test_out_may_overlap_the_inputs(context):
    weight, values = q8_0(context, K, K)
    x, stream = normal(5, K), normal(6, K)
    expected = stream[:5] + x @ values.T
    assert_close(exact(x, weight, residual=stream[:5], out=stream[1:]), expected)
    assert_close(exact(x, weight, residual=stream[1:], out=stream[1:]), expected + x @ values.T)
    assert_close(exact(x, weight, out=x), normal(5, K) @ values.T)


def test_the_cpu_copies_nothing(cpu):
    weight, _ = q8_0(cpu, 256, 256)
    x, out = normal(512, 300)[:, :256], np.zeros((512, 300), np.float32)[:, :256]
    tracemalloc.start()
    exact(x, weight, residual=out, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_bias_and_gate(context):
    (weight, values), gate_values = q8_0(context, M, K), normal(M, K) / 8
    gate = packmul.quantize(gate_values, "f32", context=context)
    x, (bias, gate_bias) = normal(5, K), normal(2, M)
    opening = x @ gate_values.T.astype(np.float64) + gate_bias
    y = exact(x, weight, bias=bias, gate=gate, gate_bias=gate_bias)
    assert_close(y, (x @ values.T + bias) * opening / (1 + np.exp(-opening)))


@pytest.mark.parametrize(
    ("stack", "batch"),
    [((3,), (3, 5)), ((3,), (5,)), ((3,), ()), ((3,), (2, 3, 5)), ((1, 3), (2, 1, 5))]
    + [((2, 3), (2, 3, 5)), ((1,), (2, 5))],
)
def test_a_stack_broadcasts_as_in_numpy(context, stack, batch):
    weight, values = q8_0(context, *stack, M, K)
    x, bias = normal(*batch, K), normal(*stack, M)
    expected = x @ values.swapaxes(-1, -2) + (bias[..., None, :] if batch else bias)
    assert_close(exact(x, weight, bias=bias), expected)


@pytest.mark.parametrize(
    ("tokens", "ids"),
    [((5,), (5, 2)), ((5, 2), (5, 2)), ((2, 3), (2, 3, 2)), ((), (3,)), ((5,),) * 2],
)
def test_experts(context, tokens, ids):
    weight, values = q8_0(context, 4, M, K)
    x, bias = normal(*tokens, K), normal(4, M)
    ids = (np.arange(np.prod(ids)) * 3 % 5 - 1).reshape(ids)
    inputs = x if tokens == ids.shape else x[..., None, :]
    expected = ((values[ids] @ inputs[..., None])[..., 0] + bias[ids]) * (ids >= 0)[..., None]
    assert_close(exact(x, weight, experts=ids, bias=bias), expected)
    on_device = packmul.asarray(ids, context=context)
    assert_close(exact(x, weight, experts=on_device, bias=bias), expected)


def test_input_rounding(cpu):
    weight, values = q8_0(cpu, M, K)
    x = normal(5, K)
    rounded = (np.clip(np.round(x * 16) + 100, -128, 127) - 100) / 16
    assert_close(exact(x, weight, input_rounding=(1 / 16, 100)), rounded @ values.T)
    x = np.clip(x, -1, 1)
    x[:, :2] = -2, 127 / 64
    assert_close(exact(x, weight, input_rounding="per_token"), np.round(x * 64) / 64 @ values.T)


def test_batch_invariance(cpu):
    # So few rows that one token and many would otherwise take routes that sum differently.
    weight = packmul.quantize(normal(2, 512), "f32", context=cpu)
    x = normal(70, 512)
    alone = [packmul.matmul(token, weight, batch_invariant=True) for token in x]
    assert np.array_equal(packmul.matmul(x, weight, batch_invariant=True), alone)


def test_gather(context):
    weight, values = q8_0(context, M, K)
    ids = np.array([[3, 39, 0], [3, 17, 1]])
    assert np.array_equal(packmul.gather(weight, ids), values[ids])
    assert np.array_equal(packmul.gather(weight, 7), values[7])
    rows = packmul.gather(weight, packmul.asarray([2, M], context=context))
    assert np.array_equal(rows.numpy(), [values[2], np.zeros(K)])


def test_a_chain_stays_on_the_device(context, monkeypatch):
    (up, ups), (down, downs) = q8_0(context, 2 * K, K), q8_0(context, K, 2 * K)
    x = normal(5, K)
    stream = packmul.asarray(x.copy(), context=context)
    with monkeypatch.context() as patch:
        patch.delattr(packmul._native, "read_buffer")
        patch.delattr(packmul._native, "write_buffer")
        hidden = exact(stream, up)
        assert exact(hidden, down, residual=stream, out=stream) is stream
    assert repr(hidden) == f"<packmul.Array float32 (5, 128) on {context.device.id}>"
    assert_close(stream, x + x @ ups.T @ downs.T)


def test_a_recording_runs_on_new_inputs(context):
    (table, rows), (weight, values) = q8_0(context, 50, K), q8_0(context, M, K)
    ids, bias = packmul.empty(5, "int32", context=context), normal(M)
    step = packmul.Recording(context)
    y = exact(packmul.gather(table, ids, recording=step), weight, bias=bias, recording=step)
    bias[:] = np.nan
    del table, weight
    for tokens in ([1, 2, 3, 4, 5], [49, 0, 7, 7, 9]):
        ids[...] = tokens
        assert step.run() >= 0
        assert_close(y, rows[tokens] @ values.T + normal(M))


def test_arrays(context):
    values = normal(2, 6)
    array = packmul.asarray(values.astype(np.float64), context=context)
    assert (array.shape, array.dtype, array.nbytes, array.ndim) == ((2, 6), "float32", 48, 2)
    assert packmul.asarray(array) is array
    other_shape, twin = array.reshape(-1, 4), copy.deepcopy(array)
    array[...] = 2 * values[0]
    del array
    others = [packmul.asarray(values, context=context) for _ in range(8)]
    assert np.array_equal(other_shape, np.tile(2 * values[0], 2).reshape(3, 4))
    assert np.array_equal(np.from_dlpack(twin, device="cpu"), others[0].numpy())
    rounded = packmul.asarray([1 + 2**-8, 1 + 3 * 2**-8], "bfloat16", context=context)
    assert rounded.numpy().tolist() == [1, 1 + 2**-6]


def test_only_the_cpu_shares_memory(cpu, gpu):
    values = normal(2, 6)
    assert np.shares_memory(np.from_dlpack(packmul.asarray(values, context=cpu)), values)
    remote = packmul.asarray(values, context=gpu)
    with pytest.raises(BufferError, match="cannot be shared"):
        np.from_dlpack(remote)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(remote, copy=False)
    with pytest.raises(ValueError, match="not the weight's context"):
        packmul.matmul(packmul.empty(K, context=gpu), q8_0(cpu, M, K)[0])


def test_threads_share_a_weight(context):
    weight, values = q8_0(context, M, K)
    inputs = normal(60, 5, K)
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda x: exact(x, weight), inputs))
    assert_close(outputs, inputs @ values.T)


def test_routes_are_logged_on_request(caplog):
    caplog.set_level(logging.DEBUG, "packmul")
    weight, _ = q8_0(packmul.Context("cpu"), M, K)
    packmul.matmul(normal(5, K), weight)
    assert caplog.records[-1].levelno == logging.DEBUG
    assert caplog.messages[-1].startswith("q8_0 m=40 n=5 k=64")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": normal(5, M)}, ValueError, r"must be k = 64.*x @ weight\.T"),
        ({"x": 1.0}, ValueError, r"shape \(\)"),
        ({"x": normal(K) + 0j}, TypeError, "real numbers, not complex64"),
        ({"x": None}, TypeError, "real numbers, not NoneType"),
        ({"weight": normal(M, K)}, TypeError, "must be a packmul.Weight"),
        ({"bias": normal(M + 1)}, ValueError, r"it must be \(40,\)"),
        ({"gate_bias": normal(M)}, ValueError, "gate_bias is set"),
        ({"residual": normal(M)}, ValueError, r"the result's is \(5, 40\)"),
        ({"out": normal(M, 5)}, ValueError, r"the result's is \(5, 40\)"),
        ({"out": np.broadcast_to(np.float32(0), (5, M))}, ValueError, "read-only"),
        ({"out": np.zeros((5, M), int)}, TypeError, "must hold floats"),
        ({"out": [[0.0] * M] * 5}, TypeError, "must be an array"),
        ({"out": normal(5, M), "dtype": "float16"}, TypeError, "not both"),
        ({"dtype": np.float64}, TypeError, "float64; it must be float32, float16 or bfloat16"),
        ({"precision": "fp16"}, ValueError, "'f32', 'f16' or 'int8'"),
        ({"input_rounding": "int8"}, ValueError, "'per_token' or"),
        ({"input_rounding": (-1.0, 0)}, ValueError, "input_scale is -1"),
        ({"experts": [0] * 5}, ValueError, r"must be \(experts, m, k\)"),
        ({"recording": True}, TypeError, "must be a packmul.Recording"),
    ],
)
def test_wrong_arguments(cpu, options, error, message):
    with pytest.raises(error, match=message):
        packmul.matmul(**{"x": normal(5, K), "weight": q8_0(cpu, M, K)[0]} | options)


def test_wrong_ids_and_batches(cpu):
    weight, x = q8_0(cpu, 4, M, K)[0], normal(2, K)
    with pytest.raises(IndexError, match="holds 4294967296; it must be from -1 to 3"):
        packmul.matmul(x, weight, experts=[0, 2**32])
    with pytest.raises(TypeError, match="integers, not float64"):
        packmul.matmul(x, weight, experts=[0.0, 1.0])
    with pytest.raises(ValueError, match=r"it must be \(3, 64\), or \(3, 1, 64\)"):
        packmul.matmul(x, weight, experts=[[0], [1], [2]])
    with pytest.raises(ValueError, match="do not broadcast"):
        packmul.matmul(normal(3, 2, K), weight)
    with pytest.raises(ValueError, match="only in part"):
        packmul.matmul(normal(2, 1, 5, K), q8_0(cpu, 2, 3, M, K)[0])
    with pytest.raises(IndexError, match="from 0 to 159"):
        packmul.gather(weight, [160])
    with pytest.raises(TypeError, match="packmul.Array in a recording"):
        packmul.gather(weight, [1], out=normal(1, K), recording=packmul.Recording(cpu))
