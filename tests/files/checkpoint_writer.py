"""What the scripts that write checkpoints/ share.

values.json has each weight's shape, and a digest of the f32 values that its library decodes from
the saved tensors. 16-bit scales are widened first, or the library would round the values to them.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

FOLDER = Path(__file__).parent / "checkpoints"


class Model:
    def __init__(self, name: str) -> None:
        self.folder = FOLDER / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}

    def add(self, layer: str, parts: dict[str, Tensor], values: Tensor, joint: str = ".") -> None:
        self.tensors |= {f"{layer}{joint}{leaf}": part.contiguous() for leaf, part in parts.items()}
        assert values.dtype == torch.float32
        # Adding 0 removes the sign of a zero.
        digest = hashlib.sha256((values + 0).contiguous().numpy().tobytes()).hexdigest()
        self.values[f"{layer}.weight"] = {"shape": list(values.shape), "sha256": digest}

    def save(self, config: dict[str, Any], name: str = "config.json") -> None:
        save_file(self.tensors, self.folder / "model.safetensors", {"format": "pt"})
        whole = {"quantization_config": config} if name == "config.json" else config
        (self.folder / name).write_text(json.dumps(whole, default=str) + "\n")
        (self.folder / "values.json").write_text(json.dumps(self.values) + "\n")


def floats(*shape: int) -> Tensor:
    """The first rows have one sign, which gives the lowest and the highest zero point."""
    values = torch.randn(shape) * 0.05 * torch.rand(*shape[:-1], 1).add(0.2)
    values[..., 0, :].abs_()
    values[..., 1, :].abs_().neg_()
    return values
