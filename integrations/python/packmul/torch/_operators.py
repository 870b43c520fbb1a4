"""The custom operators. They name a weight by its key, as an operator takes no Python object."""

import warnings
from typing import Any

import torch

import packmul
from packmul import _geometry
from packmul._arguments import precision_code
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


def _check_threads(context: packmul.Context) -> None:
    ours, theirs = context._threads, torch.get_num_threads()
    if ours != theirs and ours and min(ours, theirs) > 1:
        warnings.warn(
            f"PyTorch uses {theirs} threads and this packed layer {ours}, so OpenMP may restart "
            "threads for every layer; call torch.set_num_threads before packing",
            RuntimeWarning,
            stacklevel=1,
        )


def _by_address(
    x: torch.Tensor,
    weight: packmul.Weight,
    bias: torch.Tensor | None,
    precision: str,
    invariant: bool,
) -> torch.Tensor:
    """On the CPU. For a small layer, a trip through DLPack would take longer than the product."""
    _check_threads(weight._context)
    m, k = weight._shape
    shape, geometry = _geometry.plain(x.shape, (m, k))
    x, y = x.contiguous(), x.new_empty(shape)
    code, n, bias_row = _TYPE_CODES[x.dtype], geometry[0], None
    if bias is not None:
        bias = bias.contiguous()
        bias_row = bias.data_ptr(), _TYPE_CODES[bias.dtype], m, 1
    rows = (x.data_ptr(), code, k, n), (y.data_ptr(), code, m, n), bias_row, None, None, None
    settings = 0, 0, precision_code(precision), invariant, (0, 0.0, 0)
    if n:
        native.multiply(
            weight._context._handle, None, weight._handle, None, rows, geometry, *settings
        )
    return y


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
    if (
        weight._context._pool is None
        and x.dtype in _TYPE_CODES
        and x.shape[-1:] == weight._shape[1:]
        and (bias is None or (bias.dtype in _TYPE_CODES and bias.shape == weight._shape[:1]))
    ):
        return _by_address(x, weight, bias, precision, invariant)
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
