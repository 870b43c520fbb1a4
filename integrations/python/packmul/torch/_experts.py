"""A mixture's packed experts, and their operators."""

import copy
import functools
import itertools
from typing import Any

import torch

import packmul
from packmul.torch._layers import PackedLayer
from packmul.torch._operators import DEVICES, embedding, weight_beside
from packmul.torch._packed import PackedWeight

_library = torch.library.Library("packmul", "FRAGMENT")
_library.define(
    "experts(Tensor x, Tensor key, Tensor ids, int m, str precision, bool invariant) -> Tensor"
)
_library.define(
    "experts_backward(Tensor gradient, Tensor key, Tensor ids, int k) -> Tensor",
    # It waits for the experts' counts. The tag came with PyTorch 2.8.
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)


@torch.library.impl("packmul::experts", DEVICES, lib=_library)
def _experts(
    x: torch.Tensor, key: torch.Tensor, ids: torch.Tensor, m: int, precision: str, invariant: bool
) -> torch.Tensor:
    """x is (tokens, k) or (tokens, slots, k), and ids are (tokens, slots)."""
    options: dict[str, Any] = {"precision": precision, "batch_invariant": invariant}
    y: torch.Tensor = packmul.matmul(x.detach(), weight_beside(x, key), experts=ids, **options)
    return y.to(x.dtype)


@torch.library.impl("packmul::experts_backward", DEVICES, lib=_library)
def _experts_backward(
    gradient: torch.Tensor, key: torch.Tensor, ids: torch.Tensor, k: int
) -> torch.Tensor:
    """The kernels cannot multiply by the transpose, so this unpacks one expert at a time."""
    m, device = gradient.shape[-1], gradient.device
    experts = torch.arange(weight_beside(gradient, key).shape[0] + 1, device=device)
    ordered, slots = ids.flatten().long().sort()
    bounds = torch.searchsorted(ordered, experts).tolist()
    rows, result = gradient.reshape(-1, m), gradient.new_zeros((ids.numel(), k))
    for expert, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start < end:
            own = torch.arange(expert * m, (expert + 1) * m, dtype=torch.int32, device=device)
            result[slots[start:end]] = rows[slots[start:end]] @ embedding(own, key, k, rows.dtype)
    return result.unflatten(0, ids.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, ctx.key, ids = inputs[:3]
    ctx.save_for_backward(ids)
    ctx.k, ctx.slots_share_x = x.shape[-1], x.ndim == 2


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_x = torch.ops.packmul.experts_backward(gradient, ctx.key, *ctx.saved_tensors, ctx.k)
    return of_x.sum(1) if ctx.slots_share_x else of_x, None, None, None, None, None


torch.library.register_fake(
    "packmul::experts", lambda x, key, ids, m, *_: x.new_empty((*ids.shape, m)), lib=_library
)
torch.library.register_fake(
    "packmul::experts_backward",
    lambda gradient, key, ids, k: gradient.new_empty((*ids.shape, k)),
    lib=_library,
)
torch.library.register_autograd(
    "packmul::experts", _backward, setup_context=_remember, lib=_library
)


def stacks_of(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of its two stacks, if it follows transformers' experts interface and no more."""
    if not {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        return ()
    stacks = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    biases = [f"{stack}_bias" for stack in stacks if module.has_bias]
    return stacks if dict(module.named_parameters()).keys() == {*stacks, *biases} else ()


class Experts(PackedLayer):
    """Stands in for a module of transformers' experts interface, under the same names."""

    def __init__(
        self,
        original: Any,
        stacks: dict[str, PackedWeight],
        precision: packmul.Precision,
        batch_invariant: bool,
    ) -> None:
        super().__init__(**stacks)
        self._up, self._down = stacks
        self._floats_are_transposed = original.is_transposed
        for stack in stacks:
            self.register_parameter(f"{stack}_bias", getattr(original, f"{stack}_bias", None))
        self.num_experts = stacks[self._down].shape[0]
        self.precision = precision
        self.batch_invariant = batch_invariant
        # Each model has a gate of its own, which is a method. The copy lets the floats go.
        emptied = copy.copy(original)
        emptied._parameters = {}
        gate = functools.partial(type(original)._apply_gate, emptied)
        self._activate = gate if original.has_gate else original.act_fn

    def _project(self, stack: str, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        weight, bias = getattr(self, stack), getattr(self, f"{stack}_bias")
        y: torch.Tensor = torch.ops.packmul.experts.default(
            x, weight.key(x.device), ids, weight.shape[1], self.precision, self.batch_invariant
        )
        return y if bias is None else y + bias[ids]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        ids = top_k_index.int()  # the kernels' type, so that both products read them in place
        hidden = self._activate(self._project(self._up, hidden_states, ids).flatten(0, 1))
        y = self._project(self._down, hidden.unflatten(0, ids.shape), ids)
        return (y * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)
