"""Linear and Embedding over packed weights."""

from typing import Any

import torch

import packmul
from packmul._arguments import precision_code
from packmul.torch import _operators
from packmul.torch._packed import PackedWeight, to_state


class _PackedLayer(torch.nn.Module):
    def __init__(self, weight: packmul.Weight | PackedWeight) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, PackedWeight) else PackedWeight(weight)
        self._floats_are_transposed = False

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Also takes the float weight of the layer that this one replaced, and quantizes it."""
        floats = state_dict.pop(f"{prefix}weight", None)
        if floats is not None:
            floats = floats.detach().T if self._floats_are_transposed else floats.detach()
            old = self.weight.packed
            new = packmul.quantize(floats, old.format, context=old.context)
            state_dict.update(to_state(new, f"{prefix}weight."))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Linear(_PackedLayer):
    """torch.nn.Linear with a packed weight (out_features, in_features).

    `precision` and `batch_invariant` are those of packmul.matmul, and may be changed later.
    """

    def __init__(
        self,
        weight: packmul.Weight | PackedWeight,
        bias: torch.Tensor | None = None,
        *,
        precision: packmul.Precision = "int8",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(weight)
        self.out_features, self.in_features = self.weight.shape
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(torch.as_tensor(bias), requires_grad=False)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias is {tuple(bias.shape)}; it must be ({self.out_features},)")
        precision_code(precision)
        self.register_parameter("bias", bias)
        self.precision = precision
        self.batch_invariant = batch_invariant

    # The argument has the name that it has in torch.nn.
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self.bias
        needs_gradient = torch.is_grad_enabled() and (
            input.requires_grad or (bias is not None and bias.requires_grad)
        )
        linear = _operators.DifferentiableLinear.apply if needs_gradient else _operators.linear
        y: torch.Tensor = linear(
            input, self.weight._key, bias, self.out_features, self.precision, self.batch_invariant
        )
        return y

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, precision={self.precision}"
        )


class Embedding(_PackedLayer):
    """torch.nn.Embedding with a packed weight (num_embeddings, embedding_dim)."""

    def __init__(self, weight: packmul.Weight | PackedWeight) -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = self.weight.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        rows: torch.Tensor = _operators.embedding(
            input, weight._key, self.embedding_dim, weight.dtype
        )
        return rows

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
