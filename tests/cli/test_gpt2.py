"""Real weights: layers of GPT-2, quantized by ggml, against gguf-py's dequantizer in float64."""

import hashlib
import os
from pathlib import Path

import gguf
import make_gpt2_gguf
import numpy as np
import pytest
from invoke import assert_product, multiply, report, require_vulkan

BOUNDS = {"f32": 1e-5, "f16": 1e-3, "int8": 1e-2}
# Between them: both formats, both values of k, an odd m, and one, a few and many tokens.
PRODUCTS = [
    ("blk.0.attn_qkv.weight", 1),
    ("blk.0.ffn_down.weight", 5),
    ("blk.0.attn_output.weight", 40),
    ("blk.1.ffn_down.weight", 1),
    ("token_embd.weight", 33),
]


@pytest.fixture(scope="module")
def model():
    """Kept in the build folder until the script that makes it changes."""
    script = hashlib.sha256(Path(make_gpt2_gguf.__file__).read_bytes()).hexdigest()
    path = Path(os.environ["PACKMUL"]).with_name(f"gpt2-{script[:12]}.gguf")
    if not path.exists():
        folder = os.environ.get("PACKMUL_GGML_DIR") or pytest.skip("PACKMUL_GGML_DIR is not set")
        make_gpt2_gguf.write_gguf(path, make_gpt2_gguf.load_ggml(Path(folder)), layers=2)
    return path


@pytest.fixture(scope="module")
def weights(model):
    tensors = gguf.GGUFReader(model).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"Q4_K", "Q6_K", "F32"}
    return {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for t in tensors}


@pytest.fixture(scope="module", params=["cpu", "vulkan"])
def device(request):
    if request.param == "vulkan":
        require_vulkan()
    return request.param


def rounded_as_q8_k(x):
    """To 8 bits in blocks of 256, as ggml does for K-quants on a CPU."""
    blocks = x.reshape(-1, 256).astype(np.float64)
    steps = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.round(blocks / steps) * steps).reshape(x.shape)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(("name", "n"), PRODUCTS)
def test_run(model, weights, device, tmp_path, name, n, precision):
    x = np.random.default_rng(n).standard_normal((n, weights[name].shape[1]), np.float32)
    y = multiply(model, name, x, tmp_path, "--device", device, "--precision", precision)
    exact = x @ weights[name].T
    assert np.linalg.norm(y - exact) < BOUNDS[precision] * np.linalg.norm(exact)
    if precision == "int8":
        # The embeddings share one strong direction, so single tokens scatter around the whole
        # output's error. One that passes the bound must be just what rounding x gives.
        beyond = np.linalg.norm(y - exact, axis=1) >= BOUNDS["int8"] * np.linalg.norm(exact, axis=1)
        if beyond.any():
            assert_product(y[beyond], rounded_as_q8_k(x[beyond]) @ weights[name].T)
    else:
        assert_product(y, exact, BOUNDS[precision])


def test_run_with_the_layers_bias(model, weights, device, tmp_path):
    matrix, bias = "blk.1.attn_output.weight", "blk.1.attn_output.bias"
    x = np.random.default_rng(0).standard_normal((2, 768), np.float32)
    y = multiply(model, matrix, x, tmp_path, "--device", device, "--bias-tensor", bias)
    assert_product(y, x @ weights[matrix].T + weights[bias])


def test_resident_size(model, device):
    assert 1 <= report("inspect", model, "--device", device)["total"]["growth"] <= 1.04


def test_check(model, device):
    # The whole model takes minutes on lavapipe. ffn_down has rows with large outliers.
    choice = ["--tensor", "blk.0.ffn_down.weight,token_embd.weight", "-n", "1,9"]
    if device == "vulkan":
        # Of the families for matrix units, which are slow to compile, one quick and one exact.
        choice += ["--route", "vector*,tiled*,gather,direct.*,fragment_f16.*"]
    result = report("check", model, *choice, "--quick", "--device", device, release=True)
    assert result["passed"]
    assert {entry["name"] for entry in result["formats"] if entry["checks"]} >= {"q4_K", "q6_K"}
