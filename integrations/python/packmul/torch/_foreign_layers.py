"""Packed stand-ins for layers that only some of transformers' models or checkpoints have."""

import copy
from typing import Any

import torch
from torch import nn

import packmul
from packmul.torch._experts import Experts
from packmul.torch._layers import Embedding
from packmul.torch._packed import PackedWeight


def is_scaled_embedding(module: nn.Module) -> bool:
    """Gemma, BART and others each have a class of this name, which multiplies by one number."""
    kind = type(module)
    return (
        kind.__name__.endswith("ScaledWordEmbedding")
        and kind.__module__.startswith("transformers.")
        and kind.__bases__ == (nn.Embedding,)
        and hasattr(module, "embed_scale")
    )


class ScaledEmbedding(Embedding):
    def __init__(self, weight: PackedWeight, original: Any) -> None:
        super().__init__(weight)
        if isinstance(original.embed_scale, torch.Tensor):
            is_saved = "embed_scale" not in original._non_persistent_buffers_set
            self.register_buffer("embed_scale", original.embed_scale, persistent=is_saved)
        else:
            self.embed_scale = original.embed_scale
        emptied = copy.copy(original)
        emptied._parameters = {}
        object.__setattr__(self, "_emptied", emptied)  # It is no part of the model.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, scale = super().forward(input), self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, torch.Tensor) else scale)

    def in_floats(self) -> nn.Module:
        layer: Any = copy.deepcopy(self._emptied)
        layer.weight, layer.embed_scale = nn.Parameter(self.weight._values()), self.embed_scale
        return layer.train(self.training)


class SplitExperts(Experts):
    """Experts whose `gate_up_proj` is two stacks, since no one weight can hold both halves."""

    gate_proj_bias = up_proj_bias = None

    def __init__(
        self,
        original: Any,
        stacks: dict[str, PackedWeight],
        precision: packmul.Precision,
        batch_invariant: bool,
    ) -> None:
        usual = {"gate_up_proj": stacks["gate_proj"], "down_proj": stacks["down_proj"]}
        super().__init__(original, usual, precision, batch_invariant)
        del self.gate_up_proj
        self.gate_proj, self.up_proj = stacks["gate_proj"], stacks["up_proj"]
        self._halves_axis = -2 if original.is_concatenated else -1

    def __getattr__(self, name: str) -> Any:
        if name != "gate_up_proj" or "up_proj" not in self._modules:
            return super().__getattr__(name)
        # PEFT asks for its shape, type and device. Its values are NaN, so that no other use passes.
        count, m, k = self.up_proj.shape
        return self.up_proj._sample.new_full((), torch.nan).expand(count, 2 * m, k)

    def _project(self, stack: str, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if stack != "gate_up_proj":
            return super()._project(stack, x, ids)
        halves = [Experts._project(self, half, x, ids) for half in ("gate_proj", "up_proj")]
        y, bias = torch.stack(halves, self._halves_axis).flatten(-2), self.gate_up_proj_bias
        return y if bias is None else y + bias[ids]
