"""The real GPT-2 as Q4_K_M, whose activations have outliers, through the plug-in on the CPU."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from programs import CPU, build_9222, launcher, own_lines, run
from safetensors import safe_open

REPOSITORY = "openai-community/gpt2"
TEXT = Path("/usr/share/common-licenses/GPL-3")
LAYERS, WIDTH, HEADS, POSITIONS = 12, 768, 12, 1024


def fetch(name):
    return Path(hf_hub_download(REPOSITORY, name))


def write_floats(path):
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(LAYERS)
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(4 * WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)
    vocabulary = json.loads(fetch("vocab.json").read_bytes())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(fetch("merges.txt").read_text("utf-8").splitlines()[1:])
    writer.add_bos_token_id(vocabulary["<|endoftext|>"])
    writer.add_eos_token_id(vocabulary["<|endoftext|>"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, LAYERS)
    with safe_open(fetch("model.safetensors"), "numpy") as model:
        for theirs in sorted(model.keys()):
            if theirs.endswith(".attn.bias"):  # It is the causal mask.
                continue
            values = model.get_tensor(theirs)
            if ".c_" in theirs:  # GPT-2 stores its linears as [k][m].
                values = np.ascontiguousarray(values.T)
            writer.add_tensor(names.get_name(theirs, try_suffixes=(".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def perplexity(*start, model, **environment):
    program = build_9222() / "bin/llama-perplexity"
    sizes = ["-c", 256, "--chunks", 4, "-t", 1]
    output = run(*start, program, "-m", model, "-f", TEXT, *sizes, "--no-warmup", **environment)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1]), output


def test_it_is_that_of_the_same_weights_in_floats(tmp_path):
    """Stock llama.cpp gives the expected value from floats, as it rounds x for quantized ones."""
    floats, quantized = tmp_path / "f32.gguf", tmp_path / "q4_k_m.gguf"
    quantize = build_9222() / "bin/llama-quantize"
    write_floats(floats)
    run(quantize, floats, quantized, "Q4_K_M", 1)
    run(quantize, "--allow-requantize", quantized, floats, "F32", 1)
    expected, _ = perplexity(model=floats)
    floats.unlink()
    found, output = perplexity(*launcher(), model=quantized, **CPU)
    assert any("takes over" in line for line in own_lines(output))
    assert found == pytest.approx(expected, rel=0.005)
