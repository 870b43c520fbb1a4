"""Arrays that stay on a device."""

import math
from collections.abc import Iterable
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np

from packmul import _host
from packmul._arguments import Shape, shape_of
from packmul._context import Context, resolve
from packmul._host import BFLOAT16, DLPACK_CPU, FLOAT32, INT32, DType, Host
from packmul._library import native
from packmul._pool import Lease

_DLPACK_DEVICES = {"cuda": 2, "vulkan": 7, "metal": 8}


class Array:
    """A contiguous array on a context's device, from `asarray`, `empty` or a product of one.

    Read it with `numpy()` or through DLPack, and write it with `array[...] = values`.
    """

    __slots__ = ("__weakref__", "_context", "_dtype", "_memory", "_shape")
    _context: Context
    _dtype: DType
    _memory: Host | Lease
    _shape: Shape

    def __init__(self, *_: NoReturn) -> None:
        raise TypeError("make an Array with packmul.asarray or packmul.empty")

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def dtype(self) -> str:
        """One of "float32", "float16", "bfloat16" and, for ids, "int32"."""
        return _host.NAMES[self._dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def context(self) -> Context:
        return self._context

    def reshape(self, *shape: int | Iterable[int]) -> "Array":
        """The same memory in another shape, of which one extent may be -1."""
        extents: Any = shape
        new_shape = np.broadcast_to(False, self._shape).reshape(*extents).shape
        memory = self._memory
        if not isinstance(memory, Lease):
            memory = memory.reshape(new_shape)
        return _adopt(self._context, memory, new_shape, self._dtype)

    def numpy(self) -> Host:
        """The values: a copy from a GPU, and a view on the CPU. bfloat16 is copied to float32."""
        values = to_host(self)
        return _host.dense(values, FLOAT32) if self._dtype == BFLOAT16 else values.view()

    def __setitem__(self, key: EllipsisType | slice, values: Any) -> None:
        if key is not Ellipsis and not (isinstance(key, slice) and key == slice(None)):
            raise IndexError("an Array is written as a whole: array[...] = values")
        source = np.broadcast_to(_converted(values, self._dtype), self._shape)
        if isinstance(self._memory, Lease):
            native.write_buffer(self._memory.handle, _host.dense(source, self._dtype))
        else:
            self._memory[...] = source

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        if copy is False and (isinstance(self._memory, Lease) or self._dtype == BFLOAT16):
            raise ValueError(f"NumPy cannot have {self!r} without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        if not isinstance(self._memory, Lease):
            return DLPACK_CPU
        device = self._context.device
        return _DLPACK_DEVICES[device.backend], int(device.id.partition(":")[2] or 0)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if isinstance(self._memory, Lease) and (dl_device != DLPACK_CPU or copy is False):
            raise BufferError(
                f"{self!r} cannot be shared: copy it with .numpy() or from_dlpack(a, device='cpu')"
            )
        return _host.Exporter(to_host(self)).__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __repr__(self) -> str:
        return f"<packmul.Array {self.dtype} {self._shape} on {self._context.device.id}>"

    def __deepcopy__(self, memo: object) -> "Array":
        return place(self._context, to_host(self).copy())

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Array cannot be pickled: pickle its .numpy()")


def _adopt(context: Context, memory: Host | Lease, shape: Shape, dtype: DType) -> Array:
    array = object.__new__(Array)
    array._context, array._memory, array._shape, array._dtype = context, memory, shape, dtype
    return array


def allocate(context: Context, shape: Shape, dtype: DType) -> Array:
    if context._pool is None:
        return _adopt(context, np.empty(shape, dtype), shape, dtype)
    return _adopt(context, context._pool.lease(math.prod(shape) * dtype.itemsize), shape, dtype)


def place(context: Context, values: Host) -> Array:
    """Shares the memory of `values` if the device can."""
    values = _host.dense(values, values.dtype)
    if context._pool is None:
        return _adopt(context, values, values.shape, values.dtype)
    lease = context._pool.lease(values.nbytes)
    native.write_buffer(lease.handle, values)
    return _adopt(context, lease, values.shape, values.dtype)


def to_host(value: Any) -> Any:
    """The values of an Array or a CUDA tensor in host memory. Anything else stays as it is."""
    if not isinstance(value, Array):
        return value.cpu() if getattr(value, "is_cuda", False) else value
    if not isinstance(value._memory, Lease):
        return value._memory
    values = np.empty(value._shape, value._dtype)
    native.read_buffer(value._memory.handle, values)
    return values


def _converted(values: Any, dtype: DType | None) -> Host:
    array = _host.view(to_host(values), "values")
    if array.dtype.kind in "iu" if dtype is None else dtype == INT32:
        return _host.indices(array, "values", -(2**31), 2**31)
    array = _host.floats(array, "values")
    return array if dtype is None else _host.dense(array, dtype)


def asarray(values: Any, dtype: Any = None, *, context: Context | None = None) -> Array:
    """Puts an array of NumPy, PyTorch, MLX or another DLPack producer on a device.

    On the CPU, contiguous values of the right type are shared and not copied. Without `dtype`,
    float64 becomes float32 and integers become int32. Without `context`, an Array stays where it
    is, and anything else goes to the default context.
    """
    wanted = None if dtype is None else _host.parse_dtype(dtype, integers=True)
    if isinstance(values, Array):
        context = context or values._context
        if context is values._context and (wanted is None or wanted == values._dtype):
            return values
    return place(resolve(context), _converted(values, wanted))


def empty(
    shape: int | Iterable[int], dtype: Any = "float32", *, context: Context | None = None
) -> Array:
    """An Array whose contents are undefined."""
    return allocate(resolve(context), shape_of(shape, 0), _host.parse_dtype(dtype, integers=True))
