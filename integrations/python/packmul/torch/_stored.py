"""A tensor that is still in its file.

transformers renames, splits, stacks and permutes a checkpoint's tensors as it loads them. Nearly
all of that only moves whole rows, which a quantized matrix allows without loss. So its loader gets
tensors that record where each of their rows lies, and the rows are packed once they have arrived.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

import packmul
from packmul.torch._packed import context_for_torch

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_ROW_BITS = 40  # A row's address has the number of its tensor above these.
_SLAB_WEIGHTS = 1 << 22

_aten = torch.ops.aten
_VIEWS = {
    *(_aten.alias, _aten.detach, _aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze),
    *(_aten.t, _aten.transpose, _aten.permute),
    *(_aten.select, _aten.slice, _aten.split, _aten.split_with_sizes, _aten.unbind),
}


class _MatrixKind(NamedTuple):
    global_scale: float | None
    scale: float
    order: bytes  # of int32


def _kinds_in(weight: packmul.Weight) -> Iterator[_MatrixKind]:
    count, k = math.prod(weight.shape[:-2]), weight.shape[-1]
    scales, orders = weight.matrix_scales, weight.column_order
    usual = np.arange(k, dtype=np.int32).tobytes()
    for matrix in range(count):
        scale = 1.0 if scales is None else float(scales.flat[matrix])
        order = usual if orders is None else orders.reshape(count, k)[matrix].tobytes()
        yield _MatrixKind(weight.global_scale, scale, order)


class Source:
    """An open model, whose tensors it hands out unread.

    Attributes:
        packed: The names of those that belong in packed layers.
        unpacked: Those of them that something has needed as floats.
    """

    def __init__(self, model: packmul.Model) -> None:
        self.model = model
        self.infos = list(model.tensors.values())
        self.packed = {name for name in model if model.tensors[name].format not in FLOAT_TYPES}
        self.unpacked: set[str] = set()
        self._numbers = {info.name: number for number, info in enumerate(self.infos)}

    def tensor(self, name: str) -> "Stored":
        info = self.model.tensors[name]
        if info.problem:
            raise packmul.UnsupportedError(f"{name} cannot be loaded: {info.problem}")
        rows = torch.arange(math.prod(info.shape[:-1]), device="cpu")
        rows = (rows + (self._numbers[name] << _ROW_BITS)).view(*info.shape[:-1], 1)
        dtype = FLOAT_TYPES.get(info.format, torch.float32)
        return Stored(self, rows, -1, info.shape[-1], dtype)

    def load(self, name: str, context: packmul.Context | None = None) -> packmul.Weight:
        return self.model.load(name, context=context_for_torch(context))


class Stored(torch.Tensor):
    """Rows of a Source's tensors. Whatever does more than move rows gets their values instead.

    Attributes:
        rows: The address of each row, in the tensor's shape but with 1 for k.
        axis: Which axis is k, counted from the end.
        columns: Which of a row's weights each column is, if they have been permuted.
    """

    source: Source
    rows: torch.Tensor
    axis: int
    columns: torch.Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, source: Source, rows: torch.Tensor, axis: int, k: int, dtype: torch.dtype
    ) -> "Stored":
        shape = list(rows.shape)
        shape[axis] = k
        self: Stored = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self.source, self.rows, self.axis = source, rows.contiguous(), axis
        return self

    def __repr__(self) -> str:
        return f"<{tuple(self.shape)} rows of {', '.join(info.name for info in self.infos())}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.values(torch.float32), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """transformers rearranges a GGUF's tensors with NumPy, which else would ask for values."""
        if function is np.stack:
            return torch.stack(*args, **kwargs)
        return function._implementation(*args, **kwargs)

    # ---- Moving rows -----------------------------------------------------------------------------

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        if isinstance(first, cls) and (moved := first._move(function, args, kwargs)) is not None:
            return moved
        # transformers compares tied weights that a file holds twice, and keeps only one of them.
        is_kept = function is not _aten.equal.default
        args, kwargs = tree_map_only(cls, lambda each: each.values(None, is_kept), (args, kwargs))
        return function(*args, **kwargs)

    def _with(self, rows: torch.Tensor, axis: int, dtype: torch.dtype | None = None) -> "Stored":
        result = Stored(self.source, rows, axis, self.shape[self.axis], dtype or self.dtype)
        result.columns = self.columns
        return result

    def _permute_columns(self, index: torch.Tensor) -> "Stored | None":
        if not torch.equal(index.sort().values.long(), torch.arange(self.shape[self.axis])):
            return None
        result = self._with(self.rows, self.axis)
        result.columns = index.long() if self.columns is None else self.columns[index]
        return result

    def _move(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The result, or None unless it consists of whole rows."""
        kind, k, position = function.overloadpacket, self.shape[self.axis], self.ndim + self.axis
        if kind in (_aten._to_copy, _aten.clone):
            dtype = kwargs.get("dtype") or self.dtype
            stays = dtype.is_floating_point and kwargs.get("device", self.device) == self.device
            return self._with(self.rows, self.axis, dtype) if stays else None
        if kind in _VIEWS and function is not _aten.view.dtype:
            return self._view(function, args[1:], kwargs)
        if kind is _aten.index and len(args[1]) <= position:
            return self._with(function(self.rows, args[1]), self.axis)
        if kind is _aten.index and [i is None for i in args[1]] == [True] * position + [False]:
            return self._permute_columns(args[1][-1])
        if kind in (_aten.cat, _aten.stack):
            result_ndim = self.ndim + (kind is _aten.stack)
            dim = (args[1] if len(args) > 1 else 0) % result_ndim
            are_alike = all(
                isinstance(each, Stored)
                and (each.axis, each.shape[each.axis]) == (self.axis, k)
                and each.columns is self.columns
                for each in args[0]
            )
            if are_alike and dim < result_ndim + self.axis:
                return self._with(function([each.rows for each in args[0]], dim), self.axis)
        return None

    def _view(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Applies it to the addresses, repeated along k. A stride of 0 shows where k has gone."""
        try:
            result = function(self.rows.expand(self.shape), *args, **kwargs)
        except RuntimeError:  # No view can mix k with another axis.
            return None
        parts = []
        for part in [result] if isinstance(result, torch.Tensor) else result:
            axes = [i for i in range(-part.ndim, 0) if part.shape[i] > 1 and not part.stride(i)]
            if [part.shape[axis] for axis in axes] != [self.shape[self.axis]]:
                return None
            parts.append(self._with(part.narrow(axes[0], 0, 1), axes[0]))
        return parts[0] if isinstance(result, torch.Tensor) else parts

    # ---- Reading them ----------------------------------------------------------------------------

    def infos(self) -> list[packmul.TensorInfo]:
        """The tensors that it has rows of."""
        numbers = (self.rows >> _ROW_BITS).unique_consecutive().unique()
        return [self.source.infos[number] for number in numbers.tolist()]

    @property
    def is_packed(self) -> bool:
        return any(info.name in self.source.packed for info in self.infos())

    @property
    def bytes_per_weight(self) -> float:
        infos = self.infos()
        return sum(info.file_bytes for info in infos) / sum(math.prod(i.shape) for i in infos)

    def _by_tensor(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """For each tensor: its name, the places here that its rows take, and which rows do."""
        addresses, places = self.rows.flatten().sort()
        numbers, counts = (addresses >> _ROW_BITS).unique_consecutive(return_counts=True)
        rows = (addresses % (1 << _ROW_BITS)).split(counts.tolist())
        names = [self.source.infos[number].name for number in numbers.tolist()]
        return zip(names, places.split(counts.tolist()), rows, strict=True)

    def values(self, dtype: torch.dtype | None = None, is_kept: bool = True) -> torch.Tensor:
        k = self.shape[self.axis]
        result = torch.empty(self.rows.numel(), k, dtype=dtype or self.dtype, device="cpu")
        for name, places, rows in self._by_tensor():
            weight, step = self.source.load(name), max(_SLAB_WEIGHTS // k, 1)
            for slab_places, slab_rows in zip(places.split(step), rows.split(step), strict=True):
                result[slab_places] = packmul.gather(weight, slab_rows).to(result.dtype)
            if is_kept and name in self.source.packed:
                self.source.unpacked.add(name)
        result = result if self.columns is None else result[:, self.columns]
        others = self.rows.squeeze(self.axis).shape
        return result.view(*others, k).movedim(-1, self.axis).contiguous()

    def exact_values(self) -> torch.Tensor:
        """In the file's own type, whichever type the model was asked for."""
        types = {FLOAT_TYPES.get(info.format, torch.float32) for info in self.infos()}
        return self.values(types.pop() if len(types) == 1 else torch.float32)

    def pack(self, context: packmul.Context) -> packmul.Weight | None:
        """The weight with exactly these rows, or None if no one weight can hold them."""
        infos = self.infos()
        if self.axis != -1 or len({info.format for info in infos}) > 1:
            return None
        if len(infos) == 1 and infos[0].shape == self.shape and self.columns is None:
            whole = self.source.tensor(infos[0].name)
            if torch.equal(self.rows, whole.rows):
                return self.source.load(infos[0].name, context)
        # The scales of this one format do not lie row by row.
        return None if infos[0].format.startswith("et_q4gsw") else self._gather(context)

    def _gather(self, context: packmul.Context) -> packmul.Weight | None:
        count, (m, k) = self.rows.numel(), self.shape[-2:]
        arrays: dict[str, NDArray[np.uint8]] = {}
        # Rows can share a matrix only if theirs had the same scales and order of columns.
        kinds: dict[_MatrixKind, int] = {}
        kind_of_row = np.empty(count, np.int64)
        for name, place_tensor, row_tensor in self._by_tensor():
            weight, places, rows = self.source.load(name), place_tensor.numpy(), row_tensor.numpy()
            for part, array in weight.to_blocks()._asdict().items():
                if array is not None:
                    by_row = array.reshape(math.prod(weight.shape[:-1]), -1)
                    if part not in arrays:
                        arrays[part] = np.empty((count, by_row.shape[1]), np.uint8)
                    arrays[part][places] = by_row[rows]
            numbers = np.array([kinds.setdefault(kind, len(kinds)) for kind in _kinds_in(weight)])
            kind_of_row[places] = numbers[rows // (1, *weight.shape)[-2]]
        by_matrix, listed = kind_of_row.reshape(-1, m), list(kinds)
        if len({kind.global_scale for kind in kinds}) > 1 or (by_matrix != by_matrix[:, :1]).any():
            return None
        matrices = [listed[number] for number in by_matrix[:, 0]]
        scales = [kind.scale for kind in matrices]
        orders = np.array([np.frombuffer(kind.order, np.int32) for kind in matrices])
        if self.columns is not None:
            orders = self.columns.argsort().numpy()[orders]
        is_in_order = (orders == np.arange(k)).all()
        return packmul.Weight.from_blocks(
            weight.format,
            **arrays,
            shape=self.shape,
            global_scale=weight.global_scale,
            matrix_scales=None if set(scales) == {1} else np.array(scales, np.float32),
            column_order=None if is_in_order else orders.reshape(*self.shape[:-2], k),
            context=context,
        )
