"""Packed weights."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packmul import _host, _sources
from packmul._arguments import Shape
from packmul._context import Context, resolve
from packmul._formats import Bytes, Description, describe
from packmul._library import native


class Blocks(NamedTuple):
    """A weight's bytes as its own library stores them. An array that the format lacks is None."""

    data: Bytes
    scales: Bytes | None
    offsets: Bytes | None


class Weight:
    """A matrix (m, k), or a stack (..., m, k), packed once for a device. It never changes.

    Get one from a `Model`, from `quantize`, or from the class methods. A pickled one comes back
    on the default context.
    """

    __slots__ = (
        "__weakref__",
        "_context",
        "_description",
        "_handle",
        "_nbytes",
        "_prepared",
        "_shape",
        "_storage",
    )
    _context: Context
    _description: Description
    _handle: "native.Handle"
    _nbytes: int
    _prepared: dict[object, Any]  # its recent products of tensors
    _shape: Shape
    _storage: Any  # the tensor that holds it, or None if it has memory of its own

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("make a Weight with packmul.quantize, packmul.open or Weight.from_blocks")

    @staticmethod
    def from_blocks(
        format: str | int,
        data: Any,
        scales: Any = None,
        offsets: Any = None,
        *,
        shape: Iterable[int] | None = None,
        global_scale: float | None = None,
        matrix_scales: Any = None,
        column_order: Any = None,
        context: Context | None = None,
    ) -> "Weight":
        """Packs a weight from its format's own bytes, which are not needed afterwards.

        Args:
            format: A name such as "q4_K", or a type number of GGUF.
            data, scales, offsets: Arrays of any type, or bytes. A GGUF format has `data` alone.
            shape: (..., m, k). It may be left out if the last axis of `data` is one row's.
            global_scale: Of the whole tensor, for "mlx_nvfp4".
            matrix_scales: What multiplies each matrix, in any format: one number, or an array in
                the shape of the stack. A GGUF file has them in the tensor NAME.scale.
            column_order: For GPTQ's act-order, integers (k,) or (..., k): column j of `data` is
                the weight's column `column_order[j]`.
        """
        given = {"data": data, "scales": scales, "offsets": offsets}
        blocks, scales, offsets = (
            _host.raw_bytes(b"" if array is None else array, name) for name, array in given.items()
        )
        if shape is None:
            shape = _sources.shape_of_blocks(format, blocks)
        description, shape = describe(format, shape, global_scale, matrix_scales, column_order)
        return create(resolve(context), description, shape, (blocks, scales, offsets))

    @staticmethod
    def from_mlx(
        w: Any,
        scales: Any,
        biases: Any = None,
        *,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        global_scale: Any = None,
        context: Context | None = None,
    ) -> "Weight":
        """Packs the results of `mx.quantize`, given the same options as that was.

        For a stack of experts, `global_scale` may be an array with a number for each.
        """
        w, scales = _host.view(w, "w"), _host.view(scales, "scales")
        biases = None if biases is None else _host.view(biases, "biases")
        format, shape = _sources.mlx(w, scales, biases, mode, group_size, bits)
        shared, own = _sources.mlx_global_scales(global_scale, mode)
        return Weight.from_blocks(
            format,
            w,
            scales,
            biases,
            shape=shape,
            global_scale=shared,
            matrix_scales=own,
            context=context,
        )

    @staticmethod
    def from_executorch(
        operator: str,
        weight: Any,
        scales: Any,
        *,
        k: int | None = None,
        context: Context | None = None,
    ) -> "Weight":
        """Packs the arguments of one of ExecuTorch's linears, such as "linear_q4gsw".

        `k` is needed only if it is odd and the codes have 4 bits.
        """
        weight, scales = _host.view(weight, "weight"), _host.view(scales, "scales")
        format, shape = _sources.executorch(operator, weight, scales, k)
        return Weight.from_blocks(format, weight, scales, shape=shape, context=context)

    @staticmethod
    def random(
        format: str,
        shape: Iterable[int],
        *,
        seed: int = 0,
        rms: float = 0.02,
        context: Context | None = None,
    ) -> "Weight":
        """Valid random weights of any format, with a root mean square near `rms`."""
        description, shape = describe(format, shape)
        arrays = description.new_arrays()
        native.randomize(description, seed, rms, arrays)
        return Weight.from_blocks(format, *arrays, shape=shape, context=context)

    @property
    def format(self) -> str:
        return self._description.format

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        """What it takes on the device."""
        return self._nbytes

    @property
    def global_scale(self) -> float | None:
        return self._description.global_scale or None

    @property
    def matrix_scales(self) -> NDArray[np.float32] | None:
        """What multiplies each matrix besides its blocks, in the shape of the stack."""
        scales = self._description.matrix_scales
        return np.frombuffer(scales, np.float32).reshape(self._shape[:-2]) if scales else None

    @property
    def column_order(self) -> NDArray[np.int32] | None:
        """Which of the weight's columns each column of its blocks is, in the shape (..., k)."""
        order, k = self._description.column_order, self._description.k
        return np.frombuffer(order, np.int32).reshape(*self._shape[:-2], k) if order else None

    @property
    def context(self) -> Context:
        return self._context

    def to_blocks(self) -> Blocks:
        """The inverse of `from_blocks`, as flat arrays of bytes.

        They give the same values only with the weight's `global_scale`, `matrix_scales` and
        `column_order`.
        """
        data, scales, offsets = arrays = self._description.new_arrays()
        native.export_weight(self._handle, self._description.rows, arrays)
        return Blocks(data, scales if scales.size else None, offsets if offsets.size else None)

    def to(self, context: Context) -> "Weight":
        """The same weight on another context."""
        if context is self._context:
            return self
        return _rebuild(
            self.format,
            self._shape,
            self.global_scale,
            self.to_blocks(),
            context,
            self.matrix_scales,
            self.column_order,
        )

    def __repr__(self) -> str:
        return f"<packmul.Weight {self.format} {self._shape} on {self._context.device.id}>"

    def __copy__(self) -> "Weight":
        return self

    def __deepcopy__(self, memo: object) -> "Weight":
        return self

    def __reduce__(self) -> tuple[Callable[..., "Weight"], tuple[object, ...]]:
        blocks, rest = tuple(self.to_blocks()), (self.matrix_scales, self.column_order)
        context = self._context._in_pickles()
        return _rebuild, (self.format, self._shape, self.global_scale, blocks, context, *rest)


def _rebuild(
    format: str,
    shape: Shape,
    global_scale: float | None,
    blocks: tuple[Bytes, Bytes | None, Bytes | None],
    context: Context | None = None,
    matrix_scales: NDArray[np.float32] | None = None,
    column_order: NDArray[np.int32] | None = None,
) -> Weight:
    """Pickles refer to this function by name."""
    return Weight.from_blocks(
        format,
        *blocks,
        shape=shape,
        global_scale=global_scale,
        matrix_scales=matrix_scales,
        column_order=column_order,
        context=context,
    )


def create(
    context: Context, description: Description, shape: Shape, *source: tuple[Bytes, Bytes, Bytes]
) -> Weight:
    """Without a source, it is all zeros until its rows are written."""
    made = native.create_weight(context._handle, context._allocate, description, *source)
    return adopt(context, *made, shape)


def adopt(context: Context, handle: "native.Handle", storage: Any, shape: Shape) -> Weight:
    weight = object.__new__(Weight)
    weight._storage, weight._prepared = storage, {}
    description, weight._nbytes = native.describe_weight(context._handle, handle)
    weight._description = Description(*description)
    weight._context, weight._handle, weight._shape = context, handle, shape
    return weight


def require_weight(value: object, name: str) -> None:
    if not isinstance(value, Weight):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; it must be a packmul.Weight, such as "
            "packmul.quantize(values, 'q8_0')"
        )
