"""The custom operators. They name a weight by its key, as an operator takes no Python object."""

import functools
import warnings
from typing import Any

import torch

import packmul
from packmul import _geometry
from packmul._arguments import Shape, precision_code
from packmul._library import native
from packmul.torch._packed import weight_of

# torch.library.custom_op would add several times this interface's cost to each call.
_library = torch.library.Library("packmul", "DEF")
for _schema in (
    "linear(Tensor x, Tensor key, Tensor? bias, int m, str precision, bool invariant) -> Tensor",
    "embedding(Tensor ids, Tensor key, int k, ScalarType dtype) -> Tensor",
):
    _library.define(_schema)
linear = torch.ops.packmul.linear.default
embedding = torch.ops.packmul.embedding.default

_TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def _warn_of_threads(ours: int | None, theirs: int) -> None:
    if ours and min(ours, theirs) > 1:
        warnings.warn(
            f"PyTorch uses {theirs} threads and this packed layer {ours}, so OpenMP may restart "
            "threads for every layer; call torch.set_num_threads before packing",
            RuntimeWarning,
            stacklevel=1,
        )


@functools.lru_cache(maxsize=1024)
def _layout(x: torch.Size, weight: Shape) -> tuple[Shape, _geometry.Geometry] | None:
    return _geometry.plain(tuple(x), weight) if x[-1:] == weight[1:] else None


def by_address(
    x: torch.Tensor,
    weight: packmul.Weight,
    bias: torch.Tensor | None,
    precision: str,
    invariant: bool,
) -> torch.Tensor | None:
    """The product, or None unless the CPU can take the tensors as they are.

    For a small layer, a trip through DLPack would take longer than the product.
    """
    context, (m, k) = weight._context, weight._shape
    code, layout, bias_row = _TYPE_CODES.get(x.dtype), _layout(x.shape, weight._shape), None
    if code is None or layout is None or context._pool is not None:
        return None
    if bias is not None:
        if bias.dtype not in _TYPE_CODES or bias.shape != (m,):
            return None
        bias = bias.contiguous()
        bias_row = bias.data_ptr(), _TYPE_CODES[bias.dtype], m, 1
    if context._threads != (threads := torch.get_num_threads()):
        _warn_of_threads(context._threads, threads)
    shape, geometry = layout
    x, y = x.contiguous(), x.new_empty(*shape)
    if n := geometry[0]:
        rows = (x.data_ptr(), code, k, n), (y.data_ptr(), code, m, n), bias_row, None, None, None
        settings = 0, 0, precision_code(precision), invariant, (0, 0.0, 0)
        native.multiply(context._handle, None, weight._handle, None, rows, geometry, *settings)
    return y


def is_plain_call(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether the dispatcher, which costs more than a small product, would only pass it on.

    Tracers, transforms and the profiler must see the operator, and other tensors have no address.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) is torch.Tensor
        and x.is_cpu
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg())
        and (bias is None or (type(bias) is torch.nn.Parameter and bias.is_cpu))
        and not (
            torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or torch.autograd.forward_ad._current_level >= 0
            or torch.autograd.profiler._is_profiler_enabled
        )
    )


@torch.library.impl("packmul::linear", "cpu", lib=_library)
def _linear(
    x: torch.Tensor,
    key: torch.Tensor,
    bias: torch.Tensor | None,
    m: int,
    precision: packmul.Precision,
    invariant: bool,
) -> torch.Tensor:
    weight = weight_of(key)
    if (direct := by_address(x, weight, bias, precision, invariant)) is not None:
        return direct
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


@torch.library.impl("packmul::embedding", "cpu", lib=_library)
def _embedding(ids: torch.Tensor, key: torch.Tensor, k: int, dtype: torch.dtype) -> torch.Tensor:
    rows: torch.Tensor = packmul.gather(weight_of(key), ids)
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
    return x.new_empty((*x.shape[:-1], m))


@torch.library.register_fake("packmul::embedding", lib=_library)
def _fake_embedding(
    ids: torch.Tensor, key: torch.Tensor, k: int, dtype: torch.dtype
) -> torch.Tensor:
    return ids.new_empty((*ids.shape, k), dtype=dtype)


class DifferentiableLinear(torch.autograd.Function):
    """Apart from the operator, where a gradient would cost even the calls that need none."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, key: torch.Tensor, *rest: Any) -> torch.Tensor:
        ctx.save_for_backward(key)
        ctx.k = x.shape[-1]
        y: torch.Tensor = linear(x, key, *rest)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The kernels cannot multiply by the transpose, so this unpacks the layer for a moment."""
        (key,), m = ctx.saved_tensors, gradient.shape[-1]
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = gradient @ embedding(torch.arange(m), key, ctx.k, gradient.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, m).sum(0)
        return of_x, None, of_bias, None, None, None
