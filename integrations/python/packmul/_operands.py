"""A call's arrays, as the extension wants them: in place on the CPU, and in buffers on a GPU."""

from typing import Any, TypeAlias

import numpy as np

from packmul import _host
from packmul._arguments import Shape
from packmul._array import Array, allocate, place, to_host
from packmul._context import Context
from packmul._host import BFLOAT16, FLOAT32, FLOAT_CODES, INT32, DType, Host
from packmul._library import native
from packmul._pool import Lease
from packmul._weight import Weight

Value: TypeAlias = Host | Array


def _has_plain_rows(rows: Host) -> bool:
    """Rows may lie apart, but each must be contiguous and follow the one before it."""
    flags = rows.flags
    if flags.c_contiguous:
        return flags.aligned
    between, within = rows.strides
    return flags.aligned and within == rows.itemsize and between >= within * rows.shape[1]


class Operands:
    """The arrays of one call. It keeps their memory alive.

    A call that is `recorded` runs later, so it takes a copy of what is not an Array.
    """

    __slots__ = ("_context", "_inputs", "_out", "_recorded", "_target", "_y")

    def __init__(self, context: Context, recorded: bool) -> None:
        self._context = context
        self._recorded = recorded
        self._inputs: list[Value] = []

    def _check_array(self, array: Array, name: str, holds_ids: bool = False) -> Array:
        if array._context is not self._context:
            raise ValueError(
                f"{name} is on {array._context!r}, which is not the weight's context; move it with "
                "packmul.asarray(array, context=weight.context)"
            )
        if (array._dtype == INT32) != holds_ids:
            raise TypeError(f"{name} is {array.dtype}, not {'int32' if holds_ids else 'floats'}")
        return array

    def floats(self, value: Any, name: str) -> Value:
        if type(value) is np.ndarray and value.dtype is FLOAT32:
            return value
        if isinstance(value, Array):
            return self._check_array(value, name)
        return _host.floats(value, name)

    def ids(self, value: Any, name: str, least: int, end: int) -> Value:
        if isinstance(value, Array):
            return self._check_array(value, name, holds_ids=True)
        return _host.indices(value, name, least, end)

    def rows(self, value: Value, length: int) -> "native.Operand":
        if isinstance(value, Array):
            array = value
        elif self._context._pool is not None:
            array = place(self._context, value)
        else:
            rows = value.reshape(-1, length)
            if self._recorded or not _has_plain_rows(rows):
                rows = rows.copy()
            self._inputs.append(rows)
            return rows
        self._inputs.append(array)
        return _rows_of_array(array, length)

    def output(
        self,
        out: Any,
        shape: Shape,
        dtype: DType,
        length: int,
        resident: bool,
        residual: Any = None,
    ) -> "native.Operand":
        """Where the kernels write, once all inputs are known. `result` finishes the job."""
        context = self._context
        self._out = out
        self._target: Host | None = None
        self._y: Value
        if out is None:
            if not resident and context._pool is None:
                self._y = np.empty(shape, dtype)
                return self._y.reshape(-1, length)
        elif isinstance(out, Array):
            self._y = _checked_out(self._check_array(out, "out"), shape)
            return _rows_of_array(out, length)
        else:
            target = self._host_out(out, shape)
            if (rows := self._in_place(target, length, residual)) is not None:
                return rows
            self._target = target
            dtype = target.dtype if target.dtype in FLOAT_CODES else FLOAT32
        self._y = allocate(context, shape, dtype)
        return _rows_of_array(self._y, length)

    def _host_out(self, out: Any, shape: Shape) -> Host:
        if self._recorded or not hasattr(out, "__dlpack__"):
            valid = "a packmul.Array in a recording" if self._recorded else "an array"
            raise TypeError(f"out is of type {type(out).__name__}; it must be {valid}")
        target = _host.view(out, "out")
        if target.dtype.kind != "f" and target.dtype != BFLOAT16:
            raise TypeError(f"out is {target.dtype}; it must hold floats")
        _checked_out(target, shape)
        return target

    def _in_place(self, target: Host, length: int, residual: Any) -> Host | None:
        """The rows of `target`, if the kernels can write straight to them."""
        if self._context._pool is not None or target.dtype not in FLOAT_CODES:
            return None
        try:
            rows = target.reshape(-1, length, copy=False)
        except ValueError:
            return None
        for value in self._inputs:
            other = to_host(value)
            if np.may_share_memory(rows, other) and not (
                other is residual and other.__array_interface__ == rows.__array_interface__
            ):
                return None
        return rows if _has_plain_rows(rows) else None

    def multiply(self, weight: Weight, product: "native.Product") -> None:
        native.multiply(self._context._handle, None, product)

    def gather(self, weight: Weight, gather: "native.Gather") -> None:
        native.gather(self._context._handle, None, gather)

    def result(self, model: Any, resident: bool) -> Any:
        """The caller's `out`, or else an array of the same library as `model`."""
        if self._out is None:
            if resident or type(model) is np.ndarray is type(self._y) and self._y.dtype is FLOAT32:
                return self._y
            return _host.like(model, to_host(self._y))
        if self._target is not None:
            self._target[...] = to_host(self._y)
        return self._out


def _checked_out(out: Value, shape: Shape) -> Value:
    if out.shape != shape:
        raise ValueError(f"out has the shape {out.shape}; the result's is {shape}")
    memory = out._memory if isinstance(out, Array) else out
    if not isinstance(memory, Lease) and not memory.flags.writeable:
        raise ValueError("out is read-only")
    return out


def _rows_of_array(array: Array, length: int) -> "native.Operand":
    memory = array._memory
    if isinstance(memory, Lease):
        return memory.handle, FLOAT_CODES.get(array._dtype, 0), length
    return memory.reshape(-1, length)
