"""Products and gathers."""

import math
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from packmul import _geometry, _host
from packmul._arguments import Precision, Shape, precision_code
from packmul._array import Array
from packmul._context import Context
from packmul._library import native
from packmul._operands import Operands
from packmul._recording import Recording, require_recording
from packmul._weight import Weight, require_weight

if TYPE_CHECKING:
    from packmul._tensors import TensorOperands

AnyOperands: TypeAlias = "Operands | TensorOperands"
InputRounding: TypeAlias = Literal["per_token"] | tuple[float, int] | None
_Out = TypeVar("_Out")


class _Options(TypedDict, total=False):
    bias: Any
    experts: Any
    gate: Weight | None
    gate_bias: Any
    residual: Any
    dtype: Any
    precision: Precision
    batch_invariant: bool
    input_rounding: InputRounding


def _rounding(choice: InputRounding) -> tuple[int, float, int]:
    match choice:
        case None:
            return 0, 0.0, 0
        case "per_token":
            return 1, 0.0, 0
        case (scale, zero_point):
            return 2, scale, zero_point
    raise ValueError(f"input_rounding is {choice!r}; it must be 'per_token' or (scale, zero_point)")


def _operands_like(value: Any, name: str, context: Context, recorded: bool) -> AnyOperands:
    """A tensor on the weight's card is used in place, and so are the call's other arrays then."""
    if type(value) is np.ndarray or not _host.is_instance(value, "torch", "Tensor"):
        return Operands(context, recorded)
    if context._card and str(value.device) == context._card:
        if recorded:
            raise TypeError(
                f"{name} is a CUDA tensor, which a Recording cannot take: use a CUDA graph"
            )
        from packmul._tensors import TensorOperands

        return TensorOperands(context, value.device)
    if value.is_cuda:
        raise ValueError(
            f"{name} is on {value.device}, but the weight is on {context.device.id}; move it with "
            f"weight.to(packmul.torch.context_on('{value.device}'))"
        )
    return Operands(context, recorded)


def bias_rows(
    operands: AnyOperands, bias: Any, name: str, weight: Weight
) -> tuple["native.Operand", int]:
    """Its rows, and how many lie between one matrix's and the next."""
    if bias is None:
        return None, 0
    bias, m = operands.floats(bias, name), weight._description.m
    if bias.shape != (m,) and bias.shape != weight._shape[:-1]:
        each = f", or {weight._shape[:-1]} for each matrix's own" if weight.ndim > 2 else ""
        raise ValueError(f"{name} has the shape {tuple(bias.shape)}; it must be ({m},){each}")
    return operands.rows(bias, m), len(bias.shape) > 1


def _residual(operands: AnyOperands, residual: Any, shape: Shape, m: int) -> "native.Operand":
    residual = operands.floats(residual, "residual")
    if residual.shape != shape:
        given = tuple(residual.shape)
        raise ValueError(f"residual has the shape {given}; the result's is {shape}")
    return operands.rows(residual, m)


def wrong_features(x: Shape, weight: Shape, k: int) -> ValueError:
    hint = ", and the product is x @ weight.T" if x[-1:] == weight[-2:-1] else ""
    return ValueError(
        f"x has the shape {x}, but its last axis must be k = {k}: the weight is {weight}{hint}"
    )


def _result_type(dtype: Any, out: Any, default: Any) -> Any:
    if dtype is None:
        return default
    if out is not None:
        raise TypeError("pass dtype or out, not both")
    return _host.parse_dtype(dtype)


@overload
def matmul(
    x: Any, weight: Weight, *, recording: Recording, out: Array | None = ..., **_: Unpack[_Options]
) -> Array: ...
@overload
def matmul(x: Array, weight: Weight, *, out: None = ..., **_: Unpack[_Options]) -> Array: ...
@overload
def matmul(
    x: NDArray[Any], weight: Weight, *, out: None = ..., **_: Unpack[_Options]
) -> NDArray[Any]: ...
@overload
def matmul(x: Any, weight: Weight, *, out: None = ..., **_: Unpack[_Options]) -> Any: ...
@overload
def matmul(x: Any, weight: Weight, *, out: _Out, **_: Unpack[_Options]) -> _Out: ...
def matmul(
    x: Any,
    weight: Weight,
    *,
    bias: Any = None,
    experts: Any = None,
    gate: Weight | None = None,
    gate_bias: Any = None,
    residual: Any = None,
    out: Any = None,
    dtype: Any = None,
    precision: Precision = "int8",
    batch_invariant: bool = False,
    input_rounding: InputRounding = None,
    recording: Recording | None = None,
) -> Any:
    """x @ weight.T + bias, on the weight's device.

    Args:
        x: (..., k). The result (..., m) is an array of the same library: NumPy, PyTorch, MLX, or
            an Array that stays on the device. Types other than float32, float16 and bfloat16 are
            converted to float32. With a CUDA tensor, the other arrays are on its card too, and
            the product joins the current stream without a wait.
        weight: (m, k). The leading axes of a stack are batch axes, as in np.matmul.
        bias: (m,), or (..., m) with one for each matrix of a stack.
        experts: Integers (..., slots) that pick matrices of a stack (experts, m, k); -1 gives
            zeros. x is (..., k) or (..., slots, k), and the result (..., slots, m). Ids that are
            on a GPU are not checked, and any that is out of range gives zeros.
        gate, gate_bias: The result is multiplied by silu(x @ gate.T + gate_bias).
        residual: Is added to the result, and has its shape. It may be `out`. Excludes `gate`.
        out: Receives the result, and is returned.
        dtype: The result's, if not x's: float32, float16 or bfloat16.
        precision: What may be rounded. The relative error is under 1e-5 for "f32", under 1e-3 for
            "f16", and under 1e-2 for "int8", which may round x to 8 bits, except its outliers.
        batch_invariant: A token's bits depend neither on the other tokens nor on tuning.
        input_rounding: ExecuTorch's rounding of x to int8: "per_token" or (scale, zero_point).
        recording: Adds the product to this Recording, and computes nothing yet.
    """
    require_weight(weight, "weight")
    context = weight._context
    matrices, m, k = weight._description[1:4]
    if recording is not None:
        require_recording(recording, context)
    if gate is not None:
        require_weight(gate, "gate")
    operands = _operands_like(x, "x", context, recording is not None)
    values: Any = operands.floats(x, "x")
    x_shape, ids = tuple(values.shape), None
    if not x_shape or x_shape[-1] != k:
        raise wrong_features(x_shape, weight._shape, k)
    if experts is not None:
        experts = operands.ids(experts, "experts", -1, matrices)
        shape, geometry = _geometry.routed(x_shape, weight._shape, tuple(experts.shape))
        ids = operands.rows(experts, geometry[1])
    elif len(weight._shape) > 2:
        shape, geometry = _geometry.stacked(x_shape, weight._shape)
    else:
        shape, geometry = _geometry.plain(x_shape, weight._shape)

    x_rows = operands.rows(values, k)
    bias, bias_step = bias_rows(operands, bias, "bias", weight)
    gate_bias, gate_bias_step = bias_rows(operands, gate_bias, "gate_bias", weight)
    if residual is not None:
        residual = _residual(operands, residual, shape, m)
    resident = recording is not None or isinstance(values, Array)
    dtype = _result_type(dtype, out, values._dtype if isinstance(values, Array) else values.dtype)
    y_rows = operands.output(out, shape, dtype, m, resident, residual)
    product = (
        weight._handle,
        None if gate is None else gate._handle,
        (x_rows, y_rows, bias, gate_bias, residual, ids),
        geometry,
        bias_step,
        gate_bias_step,
        precision_code(precision),
        batch_invariant,
        _rounding(input_rounding),
    )
    if 0 not in shape:
        if recording is None:
            operands.multiply(weight, product)
        else:
            recording._add(native.multiply, product, operands, weight, gate)
    return operands.result(x, resident)


def gather(
    weight: Weight,
    ids: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    recording: Recording | None = None,
) -> Any:
    """The weight's rows `ids`, as an embedding looks them up. In float32 they are exact.

    The result (*ids.shape, k) is an array of the library of `ids`. The rows of a stack are
    numbered through all its matrices. The options are those of `matmul`.
    """
    require_weight(weight, "weight")
    context, description = weight._context, weight._description
    if recording is not None:
        require_recording(recording, context)
    operands = _operands_like(ids, "ids", context, recording is not None)
    rows: Any = operands.ids(ids, "ids", 0, description.rows)
    resident = recording is not None or isinstance(rows, Array)
    id_rows = operands.rows(rows, 1)
    dtype = _result_type(dtype, out, _host.FLOAT32)
    y_rows = operands.output(out, (*rows.shape, description.k), dtype, description.k, resident)
    if n := math.prod(rows.shape):
        request = weight._handle, id_rows, y_rows, n
        if recording is None:
            operands.gather(weight, request)
        else:
            recording._add(native.gather, request, operands, weight)
    return operands.result(ids, resident)
