#!/usr/bin/env python3
"""GGUF models that llama.cpp can run on text: small random ones, and SmolLM2.

As a program, it writes HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0) in f16, for llama-quantize.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from ggml_api import Type, encode
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Tensors = Iterator[tuple[str, NDArray[Any]]]


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    rope_base: float = 1e4

    @property
    def head(self) -> int:
        return self.width // self.heads


TINY = Sizes(layers=2, width=256, hidden=256, heads=8, kv_heads=2)
EXPERTS, EXPERTS_USED = 8, 3
F32_TABLES = ("position_embd.weight", "token_types.weight")


def start(path: Path, architecture: str, sizes: Sizes) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(8192)
    writer.add_block_count(sizes.layers)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.hidden)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(sizes.rope_base)
    return writer


def finish(writer: gguf.GGUFWriter, tensors: Tensors, kind: Type) -> None:
    """Matrices become `kind`, but for routers and some tables, which stay f32 as in real models."""
    for name, values in tensors:
        if values.ndim == 1 or "gate_inp" in name or name.endswith(F32_TABLES):
            writer.add_tensor(name, values.astype(np.float32))
        elif kind == Type.F16:
            writer.add_tensor(name, values.astype(np.float16))
        else:
            blocks = np.frombuffer(encode(values, kind), np.uint8).reshape(*values.shape[:-1], -1)
            writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_tensors(architecture: str, vocabulary: int) -> Tensors:
    """llama has RoPE frequency factors and a tied embedding, and qwen2 has biases."""
    random, sizes = np.random.default_rng(7), TINY

    def matrix(*shape: int) -> NDArray[Any]:
        return random.normal(0, shape[-1] ** -0.5, shape)

    def scale(length: int) -> NDArray[Any]:
        return random.uniform(0.5, 1.5, length)

    yield "token_embd.weight", matrix(vocabulary, sizes.width)
    yield "output_norm.weight", scale(sizes.width)
    if architecture == "llama":
        yield "rope_freqs.weight", np.linspace(1, 8, sizes.head // 2)
    else:
        yield "output.weight", matrix(vocabulary, sizes.width)
    for block in (f"blk.{layer}" for layer in range(sizes.layers)):
        for name, heads in {"q": sizes.heads, "k": sizes.kv_heads, "v": sizes.kv_heads}.items():
            yield f"{block}.attn_{name}.weight", matrix(heads * sizes.head, sizes.width)
            if architecture.startswith("qwen2"):
                yield f"{block}.attn_{name}.bias", random.normal(0, 0.5, heads * sizes.head)
            if architecture.startswith("qwen3") and name != "v":
                yield f"{block}.attn_{name}_norm.weight", scale(sizes.head)
        yield f"{block}.attn_output.weight", matrix(sizes.width, sizes.width)
        yield f"{block}.attn_norm.weight", scale(sizes.width)
        yield f"{block}.ffn_norm.weight", scale(sizes.width)
        suffix, stack = ("_exps", [EXPERTS]) if architecture == "qwen3moe" else ("", [])
        if stack:
            yield f"{block}.ffn_gate_inp.weight", 4 * matrix(EXPERTS, sizes.width)
        yield f"{block}.ffn_gate{suffix}.weight", matrix(*stack, sizes.hidden, sizes.width)
        yield f"{block}.ffn_up{suffix}.weight", matrix(*stack, sizes.hidden, sizes.width)
        yield f"{block}.ffn_down{suffix}.weight", matrix(*stack, sizes.width, sizes.hidden)


def add_byte_tokens(writer: gguf.GGUFWriter) -> int:
    """Gives the size of the vocabulary."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    return len(tokens)


def write_random(path: Path, architecture: str, kind: Type = Type.Q8_0) -> None:
    writer = start(path, architecture, TINY)
    if architecture == "qwen3moe":
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(EXPERTS_USED)
        writer.add_expert_feed_forward_length(TINY.hidden)
    if architecture.endswith("vl"):
        writer.add_rope_dimension_sections([6, 5, 5, 0])
    if architecture == "qwen3vl":
        writer.add_uint32("qwen3vl.n_deepstack_layers", 1)
    finish(writer, random_tensors(architecture, add_byte_tokens(writer)), kind)


def with_biases(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """A random weight and bias for each name. One with a single axis belongs to a norm."""
    random = np.random.default_rng(8)
    for name, shape in shapes.items():
        mean, deviation = (1, 0.2) if len(shape) == 1 else (0, np.prod(shape[1:]) ** -0.5)
        yield f"{name}.weight", random.normal(mean, deviation, shape)
        yield f"{name}.bias", random.normal(0, 0.2, shape[0])


def write_bert(path: Path) -> None:
    writer, width = start(path, "bert", Sizes(1, 64, 64, heads=2, kv_heads=2)), 64
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    rows = {"token_embd": add_byte_tokens(writer), "token_types": 2, "position_embd": 8192}
    random = np.random.default_rng(9)
    tables = [(f"{name}.weight", random.normal(size=(rows[name], width))) for name in rows]
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    norms = ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm")
    shapes: dict[str, tuple[int, ...]] = {f"blk.0.{name}": (width, width) for name in matrices}
    shapes |= dict.fromkeys(norms, (width,))
    finish(writer, chain(tables, with_biases(shapes)), Type.F16)


def write_image_encoder(path: Path, architecture: str) -> None:
    """One layer of Qwen2-VL's or Qwen3-VL's, for write_random's model of that architecture."""
    width, patch, side = 80, 4, 5
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", f"{architecture}_merger")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", architecture == "qwen3vl")
    numbers = {"embedding_length": width, "feed_forward_length": 2 * width, "block_count": 1}
    numbers |= {"attention.head_count": 2, "projection_dim": TINY.width}
    for name, number in (numbers | {"image_size": side * patch, "patch_size": patch}).items():
        writer.add_uint32(f"clip.vision.{name}", number)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)

    random, merged = np.random.default_rng(9), 4 * width
    tensors = [
        (f"v.patch_embd.weight{frame}", random.normal(0, 0.2, (width, 3, patch, patch)))
        for frame in ("", ".1")
    ]
    shapes: dict[str, tuple[int, ...]] = {
        "v.blk.0.attn_out": (width, width),
        "v.blk.0.ffn_up": (2 * width, width),
        "v.blk.0.ffn_down": (width, 2 * width),
        "mm.0": (merged, merged),
        "mm.2": (TINY.width, merged),
    }
    shapes |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (width,))
    if architecture == "qwen2vl":
        shapes |= {f"v.blk.0.attn_{name}": (width, width) for name in "qkv"}
    else:
        tensors.append(("v.patch_embd.bias", random.normal(size=width)))
        tensors.append(("v.position_embd.weight", random.normal(size=(side * side, width))))
        shapes["v.blk.0.attn_qkv"] = (3 * width, width)
        shapes["v.deepstack.0.norm"] = (merged,)
        shapes["v.deepstack.0.fc1"] = (merged, merged)
        shapes["v.deepstack.0.fc2"] = (TINY.width, merged)
    finish(writer, chain(tensors, with_biases(shapes)), Type.F16)


def read_bf16_safetensors(path: Path) -> Tensors:
    """NumPy has no bf16, so the safetensors package cannot give them to it."""
    data = np.memmap(path, mode="r")
    body = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:body].tobytes()).items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            bits = data[body + first : body + end].view("<u2").astype(np.uint32) << 16
            yield name, np.asarray(bits).view(np.float32).reshape(entry["shape"])


def smollm_tensors(sizes: Sizes) -> Tensors:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, sizes.layers)
    for theirs, values in read_bf16_safetensors(Path(hf_hub_download(SMOLLM, "model.safetensors"))):
        name = names.get_name(theirs, [".weight"])
        if name and name.endswith(("attn_q.weight", "attn_k.weight")):
            # Transformers pairs the halves of a head for RoPE, and llama.cpp pairs neighbours.
            halves = values.reshape(-1, 2, sizes.head // 2, sizes.width)
            yield name, halves.swapaxes(1, 2).reshape(values.shape)
        elif name:
            yield name, values


def write_smollm(path: Path, kind: Type, layers: int | None = None) -> None:
    config = json.loads(Path(hf_hub_download(SMOLLM, "config.json")).read_bytes())
    tokenizer = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer.json")).read_bytes())
    sizes = Sizes(
        layers=layers or config["num_hidden_layers"],
        width=config["hidden_size"],
        hidden=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        rope_base=config["rope_theta"],
    )
    writer = start(path, "llama", sizes)
    ids, special = (
        tokenizer["model"]["vocab"],
        {token["content"] for token in tokenizer["added_tokens"]},
    )
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(
        [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in tokenizer["model"]["merges"]
        ]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    finish(writer, smollm_tensors(sizes), kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="keep only the first ones")
    arguments = parser.parse_args()
    write_smollm(arguments.output, Type.F16, arguments.layers)


if __name__ == "__main__":
    main()
