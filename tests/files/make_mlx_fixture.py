#!/usr/bin/env python3
"""Remakes mlx_model/, a sharded folder written by MLX, and mlx_model.npz, MLX's values for it.

It needs `pip install 'mlx[cpu]'`; the committed files are from MLX 0.32.5.
"""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

FOLDER = Path(__file__).with_name("mlx_model")
DEFAULT: dict[str, Any] = {"group_size": 64, "bits": 4, "mode": "affine"}
# Layers with settings other than the default get an entry of their own in config.json.
LAYERS: dict[str, tuple[tuple[int, ...], Any, dict[str, Any]]] = {
    "model.default": ((3, 128), mx.float16, DEFAULT),
    "model.experts": ((2, 3, 64), mx.bfloat16, DEFAULT),
    "model.same_shapes": ((3, 64), mx.bfloat16, {"group_size": 32, "bits": 8}),
    "model.three_bits": ((3, 256), mx.float32, {"group_size": 128, "bits": 3}),
    "model.six_bits": ((3, 128), mx.float16, {"bits": 6}),
    "model.mxfp4": ((3, 96), mx.float32, {"group_size": 32, "bits": 4, "mode": "mxfp4"}),
    "model.mxfp8": ((3, 96), mx.float32, {"group_size": 32, "bits": 8, "mode": "mxfp8"}),
    "model.nvfp4": ((4, 48), mx.float32, {"group_size": 16, "bits": 4, "mode": "nvfp4"}),
    "model.scaled": ((4, 48), mx.float32, {"group_size": 16, "bits": 4, "mode": "nvfp4"}),
}


def quantize(layer: str, tensors: dict[str, Any]) -> Any:
    """Adds the layer's tensors, and returns its values."""
    shape, dtype, settings = LAYERS[layer]
    weights = mx.random.normal(shape).astype(dtype)
    scaling: dict[str, Any] = {}
    if layer == "model.scaled":
        scaling["global_scale"] = mx.abs(weights).max()
    codes, *scales = mx.quantize(weights, **settings, **scaling)
    parts = {"weight": codes, **dict(zip(["scales", "biases"], scales, strict=False)), **scaling}
    tensors.update({f"{layer}.{name}": array for name, array in parts.items()})
    # MLX computes in the type of the scales, which would round the values.
    wide = [array if array.dtype == mx.uint8 else array.astype(mx.float32) for array in scales]
    biases = wide[1] if len(wide) > 1 else None
    return mx.dequantize(codes, wide[0], biases, **settings, **scaling, dtype=mx.float32)


def write_json(name: str, content: dict[str, Any]) -> None:
    (FOLDER / name).write_text(json.dumps(content, indent=4) + "\n")


def main() -> None:
    mx.random.seed(1)
    tensors: dict[str, Any] = {}
    values = {f"{layer}.weight": quantize(layer, tensors) for layer in LAYERS}
    tensors["lm_head.weight"] = mx.random.normal((3, 20)).astype(mx.bfloat16)
    values["lm_head.weight"] = tensors["lm_head.weight"].astype(mx.float32)

    FOLDER.mkdir(exist_ok=True)
    # Dealt in turn, so that a weight and its scales lie in different shards.
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: array for name, array in tensors.items() if files[name] == file}
        mx.save_safetensors(str(FOLDER / file), shard, {"format": "mlx"})
    write_json("model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    own = {layer: settings for layer, (_, _, settings) in LAYERS.items() if settings != DEFAULT}
    write_json("config.json", {"quantization": {**DEFAULT, **own, "lm_head": False}})
    arrays: dict[str, Any] = {name: np.array(array) for name, array in values.items()}
    np.savez(FOLDER.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    main()
