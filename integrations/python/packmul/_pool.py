"""Reuses a GPU's small buffers, since allocating one can take longer than a product."""

from collections import defaultdict

from packmul._errors import DeviceMemoryError
from packmul._library import native

_SMALLEST, _LARGEST_KEPT = 4 << 10, 8 << 20
_KEPT_OF_A_SIZE = 4


class Lease:
    """A buffer, until the last array that uses it is gone."""

    __slots__ = ("_shelf", "handle")

    def __init__(self, handle: "native.Handle", shelf: "list[native.Handle] | None") -> None:
        self.handle = handle
        self._shelf = shelf

    # The default keeps the constant reachable while the interpreter takes modules apart.
    def __del__(self, most: int = _KEPT_OF_A_SIZE) -> None:
        if self._shelf is not None and len(self._shelf) < most:
            self._shelf.append(self.handle)


class Pool:
    """It has no lock, as a finalizer may run anywhere. A list's append and pop are atomic."""

    def __init__(self, context: "native.Handle") -> None:
        self._context = context
        self._shelves: dict[int, list[native.Handle]] = defaultdict(list)

    def lease(self, size: int) -> Lease:
        if size > _LARGEST_KEPT:
            return Lease(self._allocate(size), None)
        size = 1 << (max(size, _SMALLEST) - 1).bit_length()
        shelf = self._shelves[size]
        try:
            handle = shelf.pop()
        except IndexError:
            handle = None
        return Lease(self._allocate(size) if handle is None else handle, shelf)

    def _allocate(self, size: int) -> "native.Handle":
        try:
            return native.create_buffer(self._context, size)
        except DeviceMemoryError:
            for shelf in list(self._shelves.values()):
                shelf.clear()
        return native.create_buffer(self._context, size)
