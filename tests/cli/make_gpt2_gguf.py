#!/usr/bin/env python3
"""Writes a GGUF of the first layers of OpenAI's GPT-2, with matrices quantized by ggml itself.

Even layers become Q4_K and odd ones Q6_K. $PACKMUL_GGML_DIR names the folder of ggml's libraries.
"""

import argparse
import ctypes
import os
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open

REPOSITORY = "openai-community/gpt2"
LINEARS = {
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
LAYER_TYPES = (gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K)
# Odd, like the whole vocabulary of 50257, so that the last tile of rows is partly filled.
EMBEDDING_ROWS = 1001


def load_ggml(folder: Path) -> ctypes.CDLL:
    libraries = sorted(folder.glob("libggml-base.*"))
    if not libraries:
        raise SystemExit(f"no libggml-base in {folder}: set PACKMUL_GGML_DIR to ggml's libraries")
    ggml = ctypes.CDLL(str(libraries[0]))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, *[count] * 3, pointer]
    ggml.ggml_quantize_chunk.restype = ctypes.c_size_t
    return ggml


def quantize(
    ggml: ctypes.CDLL, matrix: NDArray[np.float32], kind: gguf.GGMLQuantizationType
) -> NDArray[np.uint8]:
    values = np.ascontiguousarray(matrix, dtype=np.float32)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), dtype=np.uint8)
    written = ggml.ggml_quantize_chunk(
        kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None
    )
    if written != blocks.nbytes:
        raise SystemExit(f"ggml wrote {written} bytes of {kind.name}, not {blocks.nbytes}")
    return blocks


def write_gguf(output: Path, ggml: ctypes.CDLL, layers: int) -> None:
    partial = output.with_name(f"{output.name}.{os.getpid()}.part")
    writer = gguf.GGUFWriter(partial, "gpt2")
    writer.add_name(f"The first {layers} layers of {REPOSITORY}")
    writer.add_license("mit")
    writer.add_block_count(layers)

    def add_matrix(name: str, matrix: NDArray[np.float32], kind: gguf.GGMLQuantizationType) -> None:
        writer.add_tensor(name, quantize(ggml, matrix, kind), raw_dtype=kind)

    with safe_open(hf_hub_download(REPOSITORY, "model.safetensors"), "numpy") as model:
        embedding = model.get_slice("wte.weight")[:EMBEDDING_ROWS]
        add_matrix("token_embd.weight", embedding, gguf.GGMLQuantizationType.Q6_K)
        for layer in range(layers):
            for theirs, ours in LINEARS.items():
                source, target = f"h.{layer}.{theirs}", f"blk.{layer}.{ours}"
                # GPT-2 stores its linears as [k][m].
                matrix = model.get_tensor(f"{source}.weight").T
                add_matrix(f"{target}.weight", matrix, LAYER_TYPES[layer % 2])
                writer.add_tensor(f"{target}.bias", model.get_tensor(f"{source}.bias"))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, choices=range(1, 13), default=2)
    arguments = parser.parse_args()
    folder = os.environ.get("PACKMUL_GGML_DIR")
    if not folder:
        parser.error("set PACKMUL_GGML_DIR to the folder that holds libggml-base")
    write_gguf(arguments.output, load_ggml(Path(folder)), arguments.layers)


if __name__ == "__main__":
    main()
