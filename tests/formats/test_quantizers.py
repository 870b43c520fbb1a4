"""The quantizers that search, against ggml's on GPT-2's weights. gguf-py decodes both results."""

import ctypes
import os
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

sys.path.insert(0, str(Path(__file__).parents[1] / "cli"))
import make_gpt2_gguf

FORMATS = ["q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"]
WEIGHTS_SAMPLED = 1 << 15


class Desc(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("format", ctypes.c_char_p),
        ("m", ctypes.c_uint64),
        ("k", ctypes.c_uint64),
    )


class Target(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("arrays", ctypes.c_void_p * 3),
        ("sizes", ctypes.c_size_t * 3),
    )


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(f"{os.environ['PACKMUL_TEST_RELEASE']}/libpackmul.so")


@pytest.fixture(scope="module")
def ggml():
    folder = os.environ.get("PACKMUL_TEST_LLAMA_CPP") or pytest.skip("llama.cpp is not installed")
    return make_gpt2_gguf.load_ggml(Path(folder) / "bin")


@pytest.fixture(scope="module")
def matrices():
    """Evenly spaced rows of the embedding, and of each linear of the first, a middle and the last
    block. GPT-2 stores its linears as [k][m]."""
    names = [f"h.{i}.{linear}.weight" for i in (0, 5, 11) for linear in make_gpt2_gguf.LINEARS]
    try:
        path = hf_hub_download(make_gpt2_gguf.REPOSITORY, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{make_gpt2_gguf.REPOSITORY} cannot be downloaded: {error}")
    with safe_open(path, "numpy") as model:
        whole = {name: model.get_tensor(name).T for name in names}
        whole["wte.weight"] = model.get_slice("wte.weight")[:2000]
    return {name: w[:: w.size // WEIGHTS_SAMPLED].copy() for name, w in whole.items()}


def quantize(library, values, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    desc = Desc(ctypes.sizeof(Desc), name.encode(), *values.shape)
    target = Target(ctypes.sizeof(Target), (blocks.ctypes.data,), (blocks.nbytes,))
    assert library.pm_quantize(ctypes.byref(desc), values.ctypes, ctypes.byref(target), None) == 0
    return blocks


@pytest.mark.parametrize("name", FORMATS)
def test_the_squared_error_is_at_most_ggmls(library, ggml, matrices, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    for tensor, values in matrices.items():
        results = quantize(library, values, name), make_gpt2_gguf.quantize(ggml, values, kind)
        ours, theirs = (
            np.square(gguf.dequantize(blocks, kind) - values, dtype=np.float64).sum()
            for blocks in results
        )
        assert ours <= 1.02 * theirs, tensor
