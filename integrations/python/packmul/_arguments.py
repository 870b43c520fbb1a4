"""Checks of plain arguments that several modules share."""

import operator
from collections.abc import Callable, Iterable
from typing import Literal, SupportsIndex, TypeAlias

Precision: TypeAlias = Literal["f32", "f16", "int8"]
Progress: TypeAlias = Callable[[int, int], object]
Shape: TypeAlias = tuple[int, ...]

LARGEST_SIZE = 2**31 - 1
_PRECISIONS = {"f32": 1, "f16": 2, "int8": 3}


def precision_code(precision: str) -> int:
    if precision not in _PRECISIONS:
        raise ValueError(f"precision is {precision!r}; it must be 'f32', 'f16' or 'int8'")
    return _PRECISIONS[precision]


def size(value: SupportsIndex, name: str, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if not least <= number <= LARGEST_SIZE:
        raise ValueError(f"{name} is {number}; it must be from {least} to {LARGEST_SIZE}")
    return number


def shape_of(shape: int | Iterable[int], least: int) -> Shape:
    extents = shape if isinstance(shape, Iterable) else (shape,)
    return tuple(size(extent, "an extent of the shape", least) for extent in extents)
