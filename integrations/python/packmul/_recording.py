"""Work that is recorded once and run many times."""

import threading
from collections.abc import Callable

from packmul._context import Context, resolve
from packmul._library import native


class Recording:
    """Products and gathers that run as one submission, any number of times.

    Pass it as `recording` to `matmul` and `gather`, which then compute nothing and return the
    Array that `run` will fill. Arrays are read when it runs; other inputs are copied at once.
    """

    def __init__(self, context: Context | None = None) -> None:
        self._context = resolve(context)
        self._handle = native.create_recording(self._context._handle)
        self._operands: list[object] = []
        self._lock = threading.Lock()

    @property
    def context(self) -> Context:
        return self._context

    def run(self) -> float:
        """Runs the operations in their order, waits, and returns the device's time in seconds."""
        with self._lock:
            return native.run_recording(self._handle)

    def _add(self, record: Callable[..., None], operation: object, *owners: object) -> None:
        """`owners` hold the memory of the operation's arrays and weights."""
        with self._lock:
            # First, since a Ctrl-C may be raised just after the library has taken the pointers.
            self._operands.append(owners)
            record(self._context._handle, self._handle, operation)

    def __repr__(self) -> str:
        return f"<packmul.Recording on {self._context.device.id}>"


def require_recording(recording: object, context: Context) -> None:
    if not isinstance(recording, Recording):
        raise TypeError(f"recording is {recording!r}; it must be a packmul.Recording")
    if recording._context is not context:
        raise ValueError(
            "the recording and the weight have different contexts; "
            "use packmul.Recording(weight.context)"
        )
