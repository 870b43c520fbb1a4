"""Small GGUF models, written and quantized by gguf-py."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Type = gguf.GGMLQuantizationType
Tensors = dict[str, tuple[Type, tuple[int, ...]]]

TENSORS: Tensors = {
    "blk.0.attn_q.weight": (Type.Q4_0, (5, 96)),
    "blk.0.attn_q.bias": (Type.F32, (5,)),
    "blk.0.ffn_up_exps.weight": (Type.Q8_0, (3, 7, 64)),
    "blk.0.ffn_up_exps.bias": (Type.F32, (3, 7)),
    "output.weight": (Type.F16, (9, 33)),
}


def write_gguf(
    path: Path,
    tensors: Tensors = TENSORS,
    prepare: Callable[[gguf.GGUFWriter], object] | None = None,
    **options: Any,
) -> dict[str, NDArray[np.float64]]:
    """Returns each tensor's values as gguf-py dequantizes them."""
    generator = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "test", **options)
    if prepare:
        prepare(writer)
    values = {}
    for name, (kind, shape) in tensors.items():
        blocks = gguf.quantize(generator.standard_normal(shape, np.float32), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        values[name] = gguf.dequantize(blocks, kind).astype(np.float64)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
