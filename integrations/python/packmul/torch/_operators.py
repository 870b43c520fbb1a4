"""The custom operators. They name a weight by its key, as an operator takes no Python object."""

from typing import Any

import torch

import packmul
from packmul._tensors import TYPE_CODES
from packmul.torch import _fusion
from packmul.torch._packed import weight_of
from packmul.torch._products import in_place

DEVICES = ("cpu", "cuda")

# torch.library.custom_op would add several times this interface's cost to each call.
_library = torch.library.Library("packmul", "DEF")
for _schema in (
    "linear(Tensor x, Tensor key, Tensor? bias, int m, str precision, bool invariant) -> Tensor",
    "linears(Tensor x, Tensor[] keys, Tensor?[] biases, int[] ms, str precision, bool invariant, "
    "bool gated) -> Tensor[]",
    "embedding(Tensor ids, Tensor key, int k, ScalarType dtype) -> Tensor",
):
    _library.define(_schema)
linear = torch.ops.packmul.linear.default
embedding = torch.ops.packmul.embedding.default

# The backward pass unpacks so many weights at a time, since a vocabulary's would take gigabytes.
_MOST_UNPACKED = 1 << 26


def is_plain_call(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether the dispatcher, which costs more than a small product, would only pass it on.

    Tracers, transforms and the profiler must see the operator, and other tensors have no address.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) is torch.Tensor
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg())
        and (bias is None or type(bias) is torch.nn.Parameter)
        and not (
            torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or torch.autograd.forward_ad._current_level >= 0
            or torch.autograd.profiler._is_profiler_enabled
        )
    )


def autocast(x: torch.Tensor) -> torch.Tensor:
    """The input as autocast would give it to nn.Linear."""
    device = x.device.type
    if device in DEVICES and x.dtype in TYPE_CODES and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x


def weight_beside(x: torch.Tensor, key: torch.Tensor) -> packmul.Weight:
    """The weight of a layer that has been given x."""
    weight = weight_of(key)
    if x.device != key.device and str(x.device) != weight._context._card:
        raise RuntimeError(
            f"the input is on {x.device}, but the packed layer is on {key.device}; "
            "move one of them with .to()"
        )
    return weight


@torch.library.impl("packmul::linear", DEVICES, lib=_library)
def _linear(
    x: torch.Tensor,
    key: torch.Tensor,
    bias: torch.Tensor | None,
    m: int,
    precision: packmul.Precision,
    invariant: bool,
) -> torch.Tensor:
    weight = weight_beside(x, key)
    if (direct := in_place(x, (weight,), (bias,), precision, invariant)) is not None:
        return direct[0]
    if not x.is_floating_point():
        raise TypeError(f"the input is {x.dtype}; it must hold floats")
    y: torch.Tensor = packmul.matmul(
        x.detach(),
        weight,
        bias=None if bias is None else bias.detach(),
        precision=precision,
        batch_invariant=invariant,
    )
    return y.to(x.dtype)


@torch.library.impl("packmul::linears", DEVICES, lib=_library)
def _linears(
    x: torch.Tensor,
    keys: list[torch.Tensor],
    biases: list[torch.Tensor | None],
    ms: list[int],
    precision: packmul.Precision,
    invariant: bool,
    gated: bool,
) -> list[torch.Tensor]:
    """Layers with the same input, which _fusion.py has found. `gated` is as for `in_place`."""
    results = in_place(x, list(map(weight_of, keys)), biases, precision, invariant, gated)
    if results is not None:
        return results
    each = [linear(x, *own, precision, invariant) for own in zip(keys, biases, ms, strict=True)]
    return [each[0] * torch.nn.functional.silu(each[1])] if gated else each


@torch.library.impl("packmul::embedding", DEVICES, lib=_library)
def _embedding(ids: torch.Tensor, key: torch.Tensor, k: int, dtype: torch.dtype) -> torch.Tensor:
    weight = weight_beside(ids, key)
    rows: torch.Tensor = packmul.gather(weight, ids, dtype=dtype if dtype in TYPE_CODES else None)
    if ids.is_cuda:
        # The kernel gives zeros, which would hide a vocabulary that is too small.
        in_range = ids.long().clamp(0, weight._description.rows - 1) == ids
        torch._assert_async(in_range.all(), "an id is out of the packed embedding's range")
    return rows.to(dtype)


@torch.library.register_fake("packmul::linear", lib=_library)
def _fake_linear(
    x: torch.Tensor,
    key: torch.Tensor,
    bias: torch.Tensor | None,
    m: int,
    precision: str,
    invariant: bool,
) -> torch.Tensor:
    # Importing Inductor takes seconds, so that waits until something is traced.
    if type(x) is not torch.Tensor:
        _fusion.register()
    return x.new_empty((*x.shape[:-1], m))


@torch.library.register_fake("packmul::linears", lib=_library)
def _fake_linears(
    x: torch.Tensor,
    keys: list[torch.Tensor],
    biases: list[torch.Tensor | None],
    ms: list[int],
    precision: str,
    invariant: bool,
    gated: bool,
) -> list[torch.Tensor]:
    return [x.new_empty((*x.shape[:-1], m)) for m in (ms[:1] if gated else ms)]


@torch.library.register_fake("packmul::embedding", lib=_library)
def _fake_embedding(
    ids: torch.Tensor, key: torch.Tensor, k: int, dtype: torch.dtype
) -> torch.Tensor:
    return ids.new_empty((*ids.shape, k), dtype=dtype)


def _times_weight(gradient: torch.Tensor, key: torch.Tensor, k: int) -> torch.Tensor:
    """The kernels cannot multiply by the transpose, so this unpacks rows for a moment."""

    def share(start: int, end: int) -> torch.Tensor:
        ids = torch.arange(start, end, dtype=torch.int32, device=gradient.device)
        return gradient[..., start:end] @ embedding(ids, key, k, gradient.dtype)

    m, step = gradient.shape[-1], max(_MOST_UNPACKED // k, 1)
    total = share(0, min(step, m))
    for start in range(step, m, step):
        wide = total.to(torch.promote_types(gradient.dtype, torch.float32))
        total = wide + share(start, min(start + step, m))
    return total.to(gradient.dtype)


class DifferentiableLinear(torch.autograd.Function):
    """Apart from the operator, where a gradient would cost even the calls that need none."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, key: torch.Tensor, *rest: Any) -> torch.Tensor:
        # Hooks may copy a saved tensor to offload it, and a copy of a key on a card names nothing.
        ctx.key, ctx.k = key, x.shape[-1]
        y: torch.Tensor = linear(x, key, *rest)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = _times_weight(gradient, ctx.key, ctx.k)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_x, None, of_bias, None, None, None
