"""Weight formats, and the arrays that hold a weight in its own library's form."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul import _host
from packmul._arguments import Shape, shape_of, size
from packmul._library import native

Bytes: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class FormatInfo:
    """A format. k must be a multiple of `k_multiple`, and `group` weights share a scale."""

    name: str
    k_multiple: int
    bits: int
    group: int | None
    ggml_type: int | None


def formats() -> list[str]:
    """The formats' names. A family with parameters, such as MLX's, is listed by examples."""
    return native.format_names()


def format_info(format: str | int) -> FormatInfo:
    """Describes a format, given its name in any case or its type number in GGUF files."""
    if isinstance(format, int):
        for info in map(format_info, formats()):
            if info.ggml_type == format:
                return info
        raise ValueError(f"no supported format has the GGUF type number {format}")
    name, k_multiple, bits, group, ggml_type = native.describe_format(format)
    return FormatInfo(
        name=name,
        k_multiple=k_multiple,
        bits=bits,
        group=group or None,
        ggml_type=ggml_type if ggml_type >= 0 else None,
    )


class Description(NamedTuple):
    """The C API's pm_weight_desc."""

    format: str
    matrices: int
    m: int
    k: int
    global_scale: float
    matrix_scales: bytes  # float32, one for each matrix; or empty
    column_order: bytes = b""  # uint32, k for each matrix; or empty

    @property
    def rows(self) -> int:
        return self.matrices * self.m

    def new_arrays(self) -> tuple[Bytes, Bytes, Bytes]:
        data, scales, offsets = (np.empty(n, np.uint8) for n in native.source_sizes(self))
        return data, scales, offsets


def _scale_bytes(scales: Any, stack: Shape) -> bytes:
    values = _host.dense(_host.floats(scales, "matrix_scales"), _host.FLOAT32)
    if values.size != 1 and values.shape not in (stack, (math.prod(stack),)):
        raise ValueError(
            f"matrix_scales has the shape {values.shape}; it must be one number, or have the "
            f"shape of the stack, {stack}"
        )
    return np.broadcast_to(values.ravel(), math.prod(stack)).tobytes()


def _order_bytes(order: Any, stack: Shape, k: int) -> bytes:
    columns = np.asarray(order)
    if columns.dtype.kind not in "iu" or columns.shape not in ((k,), (*stack, k)):
        raise ValueError(
            f"column_order is {columns.dtype} {columns.shape}; it must be integers in the shape "
            f"{(*stack, k)}"
        )
    if columns.size and not 0 <= columns.min() <= columns.max() < k:
        raise ValueError(f"column_order must list the columns from 0 to {k - 1}")
    return np.broadcast_to(columns.astype(np.uint32), (*stack, k)).tobytes()


def describe(
    format: str | int,
    shape: Iterable[int],
    global_scale: float | None = None,
    matrix_scales: Any = None,
    column_order: Any = None,
) -> tuple[Description, Shape]:
    """Checks a weight's format and shape."""
    shape = shape_of(shape, 1)
    *stack, m, k = (1, 1, *shape)
    matrices = size(math.prod(stack), "the number of matrices")
    name = format_info(format).name
    scales = b"" if matrix_scales is None else _scale_bytes(matrix_scales, shape[:-2])
    order = b"" if column_order is None else _order_bytes(column_order, shape[:-2], k)
    description = Description(name, matrices, m, k, float(global_scale or 0), scales, order)
    native.source_sizes(description)
    return description, shape
