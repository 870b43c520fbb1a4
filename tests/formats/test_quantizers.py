"""The quantizers that search, against ggml's on GPT-2's weights. gguf-py decodes both results."""

import os
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

sys.path.insert(0, str(Path(__file__).parents[1] / "cli"))
import library
import make_gpt2_gguf

FORMATS = ["q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"]
WEIGHTS_SAMPLED = 1 << 15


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


@pytest.mark.parametrize("name", FORMATS)
def test_the_squared_error_is_at_most_ggmls(ggml, matrices, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    for tensor, values in matrices.items():
        theirs = make_gpt2_gguf.quantize(ggml, values, kind)
        ours = np.zeros_like(theirs)
        library.quantize(values, name, ours)
        our_error, their_error = (
            np.square(gguf.dequantize(blocks, kind) - values, dtype=np.float64).sum()
            for blocks in (ours, theirs)
        )
        assert our_error <= 1.02 * their_error, tensor
