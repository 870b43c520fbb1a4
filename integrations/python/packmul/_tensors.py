"""PyTorch's tensors as the operands of prepared products, which use them where they are.

This module is imported only by a call that has been given a tensor.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from packmul import _host
from packmul._arguments import LARGEST_SIZE, Shape
from packmul._context import Context
from packmul._library import native
from packmul._weight import Weight

Prepared: TypeAlias = tuple["native.Handle", int]  # with the bytes of its workspace

TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
SPAN_ALIGNMENT = 16
# Each number of tokens has a prepared product of its own. Making one again compiles nothing.
MOST_PREPARED = 32


def remember(weight: Weight, key: object, value: object) -> None:
    """A full cache starts anew, since that needs neither a lock nor work at each hit."""
    if len(weight._prepared) >= MOST_PREPARED:
        weight._prepared.clear()
    weight._prepared[key] = value


def enqueue(prepared: Prepared, like: torch.Tensor, addresses: list[int]) -> None:
    """Runs it on the current stream of the device of `like`.

    PyTorch hands freed memory only to later work on the same stream, so nothing has to be kept.
    """
    handle, size = prepared
    # torch.cuda.current_stream would take as long as the launch.
    stream = torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0
    if size:
        workspace = like.new_empty(size, dtype=torch.uint8)
        native.enqueue(handle, stream, workspace.data_ptr(), addresses)
    else:
        native.enqueue(handle, stream, 0, addresses)


def _plain_rows(tensor: torch.Tensor, length: int) -> torch.Tensor | None:
    """A view as a matrix whose rows are contiguous and ascend, if there is one."""
    try:
        rows = tensor.view(-1, length)
    except RuntimeError:
        return None
    if rows.is_contiguous():
        return rows
    between, within = rows.stride()
    # A gather's ids come as one column, and the kernels take them only without gaps.
    return rows if within == 1 and 1 < length <= between <= LARGEST_SIZE else None


def _pitch(rows: torch.Tensor) -> int:
    pitch: int = rows.shape[1] if rows.is_contiguous() else rows.stride(0)
    return pitch


def _extent(rows: torch.Tensor) -> tuple[int, int]:
    elements = (len(rows) - 1) * _pitch(rows) + rows.shape[1]
    return rows.data_ptr(), rows.data_ptr() + elements * rows.element_size()


class TensorOperands:
    """The tensors of one call, with the methods of Operands. Each gets the next placeholder.

    Attributes:
        copied: Whether any input could not be used as it was.
    """

    def __init__(self, context: Context, device: torch.device) -> None:
        self._context, self._device = context, device
        self._rows: list[torch.Tensor] = []
        self.copied = False

    def _check(self, value: Any, name: str) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            kind = type(value).__name__
            raise TypeError(f"{name} is of type {kind}; it must be a tensor on {self._device}")
        if value.device != self._device:
            raise ValueError(f"{name} is on {value.device}; it must be on {self._device}")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{name} is sparse or nested; it must be a dense tensor")
        if value.requires_grad and torch.is_grad_enabled():
            raise TypeError(f"{name} requires a gradient: detach it, or use packmul.torch.Linear")
        return value

    def floats(self, value: Any, name: str) -> torch.Tensor:
        tensor = self._check(value, name)
        if tensor.is_complex():
            raise TypeError(f"{name} must be an array of real numbers, not {tensor.dtype}")
        usable = tensor.resolve_neg() if tensor.dtype in TYPE_CODES else tensor.float()
        self.copied |= usable is not tensor
        return usable

    def ids(self, value: Any, name: str, least: int, end: int) -> torch.Tensor:
        """A check would wait for the device, whose kernels give zeros for an id out of range."""
        tensor = self._check(value, name)
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
            raise TypeError(f"{name} must be an array of integers, not {tensor.dtype}")
        # Cutting off the upper half could bring an id into range.
        return tensor if tensor.dtype is torch.int32 else tensor.long().clamp(-1, end).int()

    def _place(self, rows: torch.Tensor) -> "native.Operand":
        context, index = self._context, len(self._rows)
        self._rows.append(rows)
        if index not in context._placeholders:
            context._placeholders[index] = native.create_placeholder(context._handle, index)
        code, offset = TYPE_CODES.get(rows.dtype, 0), rows.data_ptr() % SPAN_ALIGNMENT
        return context._placeholders[index], code, _pitch(rows), offset

    def rows(self, value: Any, length: int) -> "native.Operand":
        rows = _plain_rows(value, length)
        if rows is None:
            rows, self.copied = value.contiguous().view(-1, length), True
        return self._place(rows)

    def output(
        self,
        out: Any,
        shape: Shape,
        dtype: Any,
        length: int,
        resident: bool = False,
        residual: Any = None,
    ) -> "native.Operand":
        """Where the kernels write, once all inputs are known. `result` finishes the job."""
        self._out = out
        if out is not None:
            if not self._check(out, "out").is_floating_point():
                raise TypeError(f"out is {out.dtype}; it must hold floats")
            if out.shape != shape:
                raise ValueError(f"out has the shape {tuple(out.shape)}; the result's is {shape}")
            if (rows := self._in_place(out, length, residual)) is not None:
                self._y = out
                return self._place(rows)
            dtype = out.dtype if out.dtype in TYPE_CODES else torch.float32
        if dtype not in TYPE_CODES:
            dtype = getattr(torch, _host.NAMES[dtype])
        self._y = torch.empty(shape, dtype=dtype, device=self._device)
        return self._place(self._y.view(-1, length))

    def _in_place(self, out: torch.Tensor, length: int, residual: Any) -> torch.Tensor | None:
        """The rows of `out`, if the kernels can write straight to them."""
        rows = _plain_rows(out, length)
        if rows is None or out.dtype not in TYPE_CODES or out.is_neg():
            return None
        start, end = _extent(rows)
        for index, other in enumerate(self._rows):
            first, last = _extent(other)
            is_own_residual = (
                residual is not None
                and residual[0] is self._context._placeholders[index]
                and (first, other.dtype, _pitch(other)) == (start, rows.dtype, _pitch(rows))
            )
            if first < end and start < last and not is_own_residual:
                return None
        return rows

    def run(self, prepared: Prepared) -> None:
        enqueue(prepared, self._rows[0], [rows.data_ptr() for rows in self._rows])

    def _run_cached(self, weight: Weight, prepare: Callable[..., Prepared], work: object) -> None:
        key = work, self._context._plans_version
        if (prepared := weight._prepared.get(key)) is None:
            prepared = prepare(self._context._handle, work)
            remember(weight, key, prepared)
        self.run(prepared)

    def multiply(self, weight: Weight, product: "native.Product") -> None:
        self._run_cached(weight, native.prepare_products, product)

    def gather(self, weight: Weight, gather: "native.Gather") -> None:
        self._run_cached(weight, native.prepare_gather, gather)

    def result(self, model: Any = None, resident: bool = False) -> torch.Tensor:
        if self._out is self._y:
            # Autograd must learn that a tensor that it has saved has changed.
            torch.autograd.graph.increment_version(self._out)
        elif self._out is not None:
            return self._out.copy_(self._y)
        return self._y
