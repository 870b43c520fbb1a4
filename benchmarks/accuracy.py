#!/usr/bin/env python3
"""Measures what the default precision does to real models, beside llama.cpp's CPU kernels.

Every linear layer of a model is quantized by its format's own library. The model then reads four
passages of 256 tokens from the GPL-3, once at `f32` precision and once with each contender's
products. $PACKMUL_GGML_DIR names the folder of ggml's libraries.
"""

import argparse
import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import packmul

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
FORMATS = ("q4_0", "q4_K", "q6_K", "q8_0", "mlx_affine8", "f32", "f16", "bf16")
TEXT = Path("/usr/share/common-licenses/GPL-3")
# Chance alone moves the perplexity of N tokens by about sqrt(2 KL / N), which is 0.1% for these.
PASSAGES, TOKENS = 4, 256

Floats = NDArray[np.float32]


class GgmlMemory(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("at", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@cache
def ggml_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(os.environ["PACKMUL_GGML_DIR"]) / "libggml-cpu.so"))


def ggml(name: str, *arguments: int | GgmlMemory) -> int:
    """Calls a function of ggml's. Integers and pointers both travel as 64 bits."""
    function = ggml_library()[name]
    function.restype = ctypes.c_int64
    return int(function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments)))


@dataclass
class Stored:
    """A matrix in some format, with the values that the format's own library reads from it."""

    format: str
    values: Floats
    packed: packmul.Weight
    arrays: tuple[Any, ...]  # ggml's blocks, or MLX's codes, scales and biases

    @property
    def kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.format.upper()]


def store(matrix: Floats, name: str, context: packmul.Context) -> Stored:
    """Where k is too short for a K format, it takes q8_0, as llama.cpp's files take another."""
    if name == "mlx_affine8":
        arrays = mx.quantize(mx.array(matrix), bits=8)
        packed = packmul.Weight.from_mlx(*arrays, bits=8, context=context)
        return Stored(name, np.array(mx.dequantize(*arrays, bits=8)), packed, tuple(arrays))
    if name.endswith("_K") and matrix.shape[1] % 256:
        name = "q8_0"
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(matrix.shape, kind), np.uint8)
    ggml("ggml_quantize_chunk", kind, matrix.ctypes.data, blocks.ctypes.data, 0, *matrix.shape, 0)
    values = matrix
    if name != "f32":
        values = np.empty_like(matrix)
        reader = f"dequantize_row_{name}"
        reader = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}.get(name, reader)
        ggml(reader, blocks.ctypes.data, values.ctypes.data, matrix.size)
    packed = packmul.Weight.from_blocks(name, blocks, shape=matrix.shape, context=context)
    return Stored(name, values, packed, (blocks,))


def by_packmul(weight: Stored, x: Floats) -> Floats:
    return np.asarray(packmul.matmul(x, weight.packed))


def by_packmul_in_f32(weight: Stored, x: Floats) -> Floats:
    return np.asarray(packmul.matmul(x, weight.packed, precision="f32"))


def by_ggml(weight: Stored, x: Floats) -> Floats:
    (blocks,), (m, k), n = weight.arrays, weight.values.shape, len(x)
    y = np.empty((n, m), np.float32)
    size = blocks.nbytes + 2 * x.nbytes + y.nbytes + (1 << 20)
    context = ggml("ggml_init", GgmlMemory(size, None, False))
    left = ggml("ggml_new_tensor_2d", context, weight.kind, k, m)
    right = ggml("ggml_new_tensor_2d", context, gguf.GGMLQuantizationType.F32, k, n)
    ctypes.memmove(ggml("ggml_get_data", left), blocks.ctypes.data, blocks.nbytes)
    ctypes.memmove(ggml("ggml_get_data", right), x.ctypes.data, x.nbytes)
    graph, product = ggml("ggml_new_graph", context), ggml("ggml_mul_mat", context, left, right)
    ggml("ggml_build_forward_expand", graph, product)
    ggml("ggml_graph_compute_with_ctx", context, graph, torch.get_num_threads())
    ctypes.memmove(y.ctypes.data, ggml("ggml_get_data", product), y.nbytes)
    ggml("ggml_free", context)
    return y


Multiply = Callable[[Stored, Floats], Floats]


@dataclass
class Figures:
    """`errors` has each linear's relative L2 error on what the first passage gives it at `f32`."""

    errors: dict[str, float]
    perplexity: float
    divergence: float  # the mean KL divergence from `f32`, in nats
    other_top_tokens: int


class Model:
    """A model whose linear layers are stored in one format."""

    def __init__(
        self, repository: str, name: str, context: packmul.Context, passages: int = PASSAGES
    ) -> None:
        self.network = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(repository)
        ids = tokenizer(TEXT.read_text(), truncation=True, max_length=passages * TOKENS).input_ids
        self.ids = torch.tensor(ids).reshape(passages, TOKENS)
        self.weights: dict[str, Stored] = {}
        self.inputs: dict[str, Floats] = {}
        self.multiply: Multiply = by_packmul_in_f32
        for layer, module in self.network.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
                self.weights[layer] = store(matrix.detach().contiguous().numpy(), name, context)
                module.forward = self.linear(layer, module.bias)
        self.reference = self.log_probabilities(by_packmul_in_f32)

    def linear(self, layer: str, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            rows = x[0].contiguous().numpy()
            self.inputs.setdefault(layer, rows)
            y = torch.from_numpy(self.multiply(self.weights[layer], rows))[None]
            return y if bias is None else y + bias

        return forward

    def log_probabilities(self, multiply: Multiply) -> Tensor:
        self.multiply = multiply
        with torch.no_grad():
            return torch.cat([self.network(ids[None]).logits.log_softmax(-1) for ids in self.ids])

    def perplexity(self, predicted: Tensor) -> float:
        return float((-predicted[:, :-1].gather(-1, self.ids[:, 1:, None]).mean()).exp())

    def error(self, layer: str, multiply: Multiply) -> float:
        """Against PyTorch's f32 product, whose own error is under 1e-5."""
        weight, x = self.weights[layer], self.inputs[layer]
        exact = torch.from_numpy(x) @ torch.from_numpy(weight.values).T
        difference = torch.from_numpy(multiply(weight, x)) - exact
        return float((difference.square().sum() / exact.square().sum()).sqrt())

    def measure(self, multiply: Multiply) -> Figures:
        predicted = self.log_probabilities(multiply)
        divergences = (self.reference.exp() * (self.reference - predicted)).sum(-1)
        return Figures(
            {layer: self.error(layer, multiply) for layer in self.weights},
            self.perplexity(predicted),
            float(divergences.mean()),
            int((predicted.argmax(-1) != self.reference.argmax(-1)).sum()),
        )


def cells(model: Model, name: str, multiply: Multiply) -> str:
    figures = model.measure(multiply)
    worst = max(e for layer, e in figures.errors.items() if model.weights[layer].format == name)
    change = figures.perplexity / model.perplexity(model.reference) - 1
    return f"{worst:.1e} | {change:+.2%} | {max(figures.divergence, 0):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    context = packmul.Context(arguments.device)
    print(
        "| Model | Format | Worst linear | Perplexity | KL | llama.cpp: linear | Perplexity | KL |"
    )
    print("|---" * 8 + "|")
    for title in arguments.models:
        for name in arguments.formats:
            model = Model(MODELS[title], name, context)
            ours = cells(model, name, by_packmul)
            theirs = "| |" if name.startswith("mlx") else cells(model, name, by_ggml)
            print(f"| {title} | `{name}` | {ours} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
