"""Arrays of PyTorch, MLX and ml_dtypes, and MLX's quantized weights."""

import gc
import sys
import tracemalloc
import weakref
from functools import partial

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from reference import assert_close, normal, q8_0

import packmul

ROUNDING = {"float32": 1e-5, "float16": 2**-11, "bfloat16": 2**-8}
LIBRARIES = {
    "torch": lambda values, dtype: torch.tensor(values).to(getattr(torch, dtype)),
    "mlx": lambda values, dtype: mx.array(values).astype(getattr(mx, dtype)),
    "numpy": lambda values, dtype: values.astype(getattr(ml_dtypes, dtype, dtype)),
}
exact = partial(packmul.matmul, precision="f32")


def widened(array):
    return np.array(array.tolist(), np.float64)


def address(array):
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return torch.from_dlpack(array).data_ptr()


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_result_is_of_the_same_kind(context, library, dtype):
    weight, values = q8_0(context, 40, 64)
    x, bias = (LIBRARIES[library](normal(*shape), dtype) for shape in [(2, 3, 64), (40,)])
    y = exact(x, weight, bias=bias)
    assert (type(y), y.dtype) == (type(x), x.dtype)
    assert_close(widened(y), widened(x) @ values.T + widened(bias), ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("library", LIBRARIES)
def test_memory_is_shared_both_ways(cpu, library, dtype):
    theirs = LIBRARIES[library](normal(4, 64), dtype)
    ours = packmul.asarray(theirs, context=cpu)
    back = torch.from_dlpack(ours)
    assert (ours.dtype, back.dtype) == (dtype, getattr(torch, dtype))
    assert back.data_ptr() == address(theirs)
    expected = widened(theirs)
    del ours, theirs
    gc.collect()
    assert np.array_equal(widened(back), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_a_product_allocates_its_result_alone(cpu, library, dtype):
    weight, _ = q8_0(cpu, 256, 256)
    x = LIBRARIES[library](normal(512, 256), dtype)
    tracemalloc.start()
    y = exact(x, weight)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * y.nbytes
    # Only NumPy's memory is traced. PyTorch keeps using it, while MLX copies whatever it imports.
    assert library == "mlx" or kept >= y.nbytes


def test_a_producer_is_let_go(cpu):
    values = normal(4, 64)
    alive = weakref.ref(values)
    exported = torch.from_dlpack(packmul.asarray(torch.from_numpy(values), context=cpu))
    del values
    assert alive() is not None
    del exported
    assert alive() is None


def test_strided_tensors_in_and_out(context):
    weight, values = q8_0(context, 40, 64)
    x, out = torch.tensor(normal(64, 5)).bfloat16().T, torch.zeros(5, 50, dtype=torch.bfloat16)
    exact(x, weight, out=out[:, 10:])
    assert_close(widened(out[:, 10:]), widened(x) @ values.T, ROUNDING["bfloat16"])
    assert not out[:, :10].any()


def test_mlx_takes_arrays_and_offers_buffers(cpu):
    array = packmul.asarray([1.5, -3], "bfloat16", context=cpu)
    theirs = mx.from_dlpack(array)
    assert (theirs.dtype, theirs.tolist()) == (mx.bfloat16, [1.5, -3])
    as_on_a_mac = packmul._host._through_mlx_buffer(theirs)
    assert packmul.asarray(as_on_a_mac, context=cpu).numpy().tolist() == [1.5, -3]


def test_arrays_that_cannot_be_used(cpu, monkeypatch):
    weight, _ = q8_0(cpu, 40, 64)
    with pytest.raises(TypeError, match="detach"):
        exact(torch.ones(64, requires_grad=True), weight)
    with pytest.raises(ValueError, match="read-only"):
        exact(normal(64), weight, out=mx.zeros(40))
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(TypeError, match="install ml_dtypes"):
        exact(normal(64), weight, dtype="bfloat16")


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (mx.float32, {}),
        (mx.bfloat16, {"bits": 3, "group_size": 32}),
        (mx.float16, {"bits": 8, "group_size": 128}),
        (mx.float32, {"mode": "mxfp4"}),
        (mx.float32, {"mode": "mxfp8"}),
        (mx.float32, {"mode": "nvfp4"}),
        (mx.float32, {"mode": "nvfp4", "global_scale": mx.array(5.0)}),
    ],
)
def test_weights_from_mlx(cpu, dtype, options):
    codes, *scales = mx.quantize(mx.array(normal(2, 20, 128)).astype(dtype), **options)
    weight = packmul.Weight.from_mlx(codes, *scales, **options, context=cpu)
    scales = [array if "mode" in options else array.astype(mx.float32) for array in scales]
    expected = mx.dequantize(codes, *scales, **options, dtype=mx.float32)
    assert np.array_equal(packmul.dequantize(weight), expected)
    assert np.array_equal(packmul.dequantize(weight.to(packmul.Context("cpu"))), expected)


def test_mlx_experts_with_a_global_scale_each(cpu, tmp_path):
    """This is how mlx-lm quantizes and saves them."""
    experts = [mx.array(normal(20, 128) * size) for size in (0.01, 1, 30)]
    largest = mx.stack([mx.abs(expert).max() for expert in experts])
    options = [{"mode": "nvfp4", "global_scale": scale} for scale in largest]
    parts = [mx.quantize(expert, **own) for expert, own in zip(experts, options, strict=True)]
    expected = [
        mx.dequantize(*part, **own, dtype=mx.float32)
        for part, own in zip(parts, options, strict=True)
    ]
    codes, scales = (mx.stack(list(arrays)) for arrays in zip(*parts, strict=True))
    tensors = {"up.weight": codes, "up.scales": scales, "up.global_scale": largest}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors, {"format": "mlx"})
    loaded = packmul.open(tmp_path, context=cpu)["up.weight"]
    given = packmul.Weight.from_mlx(codes, scales, mode="nvfp4", global_scale=largest, context=cpu)
    for weight in (loaded, given):
        assert np.array_equal(packmul.dequantize(weight), mx.stack(expected))


def test_wrong_options_for_mlx():
    arrays = mx.quantize(mx.array(normal(20, 128)), bits=8)
    with pytest.raises(ValueError, match="do not fit bits=4 and group_size=64"):
        packmul.Weight.from_mlx(*arrays)
    with pytest.raises(ValueError, match="needs biases"):
        packmul.Weight.from_mlx(*arrays[:2], bits=8)
