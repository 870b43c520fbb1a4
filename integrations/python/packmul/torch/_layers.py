"""Linear and Embedding over packed weights."""

from typing import Any

import torch

import packmul
from packmul._arguments import precision_code
from packmul.torch import _operators, _products
from packmul.torch._packed import PackedWeight, to_state


class PackedLayer(torch.nn.Module):
    _floats_are_transposed = False

    def __init__(self, **weights: PackedWeight) -> None:
        # The constructors of nn.Linear and nn.Embedding would allocate floats.
        torch.nn.Module.__init__(self)
        for name, weight in weights.items():
            self.add_module(name, weight)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Also takes the float weights of the layer that this one replaced, and quantizes them."""
        for name, weight in self.named_children():
            if not isinstance(weight, PackedWeight):
                continue
            floats = state_dict.pop(prefix + name, None)
            if floats is not None and floats.ndim > 1:
                floats = floats.detach().mT if self._floats_are_transposed else floats.detach()
                new = packmul.quantize(floats, weight.packed.format, context=weight.packed.context)
                state_dict.update(to_state(new, f"{prefix}{name}."))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _matrix(weight: packmul.Weight | PackedWeight) -> PackedWeight:
    weight = weight if isinstance(weight, PackedWeight) else PackedWeight(weight)
    if len(weight.shape) != 2:
        raise ValueError(f"the weight is {weight.packed.shape}; a layer takes a matrix (m, k)")
    return weight


# Libraries of adapters, such as PEFT, recognize layers by the classes of torch.nn.
class Linear(PackedLayer, torch.nn.Linear):
    """torch.nn.Linear with a packed weight (out_features, in_features).

    `precision` and `batch_invariant` are those of packmul.matmul, and may be changed later.
    """

    weight: PackedWeight

    def __init__(
        self,
        weight: packmul.Weight | PackedWeight,
        bias: torch.Tensor | None = None,
        *,
        precision: packmul.Precision = "int8",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(weight=_matrix(weight))
        self.out_features, self.in_features = self.weight.shape
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            card = self.weight.device if self.weight.device.type == "cuda" else None
            bias = torch.nn.Parameter(torch.as_tensor(bias, device=card), requires_grad=False)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias is {tuple(bias.shape)}; it must be ({self.out_features},)")
        precision_code(precision)
        self.register_parameter("bias", bias)
        self.precision = precision
        self.batch_invariant = batch_invariant

    # The argument has the name that it has in torch.nn.
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # Module's own search for an attribute takes a tenth of a small layer's time.
        weight, parameters = self._modules["weight"], self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if torch._C._is_any_autocast_enabled():
            input = _operators.autocast(input)
        needs_gradient = torch.is_grad_enabled() and (
            input.requires_grad or (bias is not None and bias.requires_grad)
        )
        if not needs_gradient and _operators.is_plain_call(input, bias):
            direct = _products.in_place(
                input, (weight._packed,), (bias,), self.precision, self.batch_invariant
            )
            if direct is not None:
                return direct[0]
        linear = _operators.DifferentiableLinear.apply if needs_gradient else _operators.linear
        key = weight.key(input.device)
        y: torch.Tensor = linear(
            input, key, bias, self.out_features, self.precision, self.batch_invariant
        )
        return y

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, precision={self.precision}"
        )


class Embedding(PackedLayer, torch.nn.Embedding):
    """torch.nn.Embedding with a packed weight (num_embeddings, embedding_dim)."""

    weight: PackedWeight
    padding_idx = max_norm = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(self, weight: packmul.Weight | PackedWeight) -> None:
        super().__init__(weight=_matrix(weight))
        self.num_embeddings, self.embedding_dim = self.weight.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        rows: torch.Tensor = _operators.embedding(
            input, weight.key(input.device), self.embedding_dim, weight.dtype
        )
        return rows

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
