"""Devices, contexts and the default context."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from packmul._arguments import size
from packmul._library import logger, native
from packmul._pool import Pool

_KINDS = ("cpu", "discrete_gpu", "integrated_gpu", "software_gpu")


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A device, with the fields of `packmul devices --json`. `id` is what `Context` takes."""

    id: str
    backend: str
    name: str
    driver: str
    kind: Literal["cpu", "discrete_gpu", "integrated_gpu", "software_gpu"]
    memory_bytes: int
    subgroup_size: int
    features: tuple[str, ...]
    usable: bool
    note: str
    architecture: str = ""


def _device_info(fields: dict[str, Any]) -> DeviceInfo:
    fields["kind"] = _KINDS[fields["kind"]]
    fields["features"] = tuple(filter(None, fields["features"].split(",")))
    return DeviceInfo(**fields)


def devices() -> list[DeviceInfo]:
    """The CPU and the GPUs. None of them is opened."""
    return [_device_info(fields) for fields in native.list_devices()]


def _default_threads() -> int | None:
    """OpenMP restarts threads whenever a team's size changes, so ours should match the others'."""
    if (torch := sys.modules.get("torch")) and hasattr(torch, "get_num_threads"):
        return int(torch.get_num_threads())
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) or None if outermost.isdecimal() else None


class Context:
    """An open device. It closes when it and all of its weights and arrays are gone.

    Args:
        device: "auto", "cpu", "cuda[:N]", "vulkan[:N]" or "metal". The default is $PACKMUL_DEVICE,
            or else "auto": the best real GPU, on "cuda" if it can be, or else the CPU.
        threads: For packing and CPU products. The default is PyTorch's number if it has been
            imported, else $OMP_NUM_THREADS, else the usable cores.
        disable: Features to leave unused, such as ["matrix"].
        limits: Limits to lower, such as {"allocation": 2**27}.
        cache: The folder for tuned plans. True is the user's cache folder, and False none.
        tuned: Whether to load the plans that are saved there.
    """

    # packmul.torch sets this to take weights' memory from PyTorch.
    _allocate: Callable[[int], Any] | None = None

    def __init__(
        self,
        device: str | None = None,
        *,
        threads: int | None = None,
        disable: Iterable[str] = (),
        limits: Mapping[str, int] | None = None,
        cache: str | os.PathLike[str] | bool = True,
        tuned: bool = True,
    ) -> None:
        self._threads = _default_threads() if threads is None else size(threads, "threads")
        self._handle, fields = native.open_context(
            device,
            disable if isinstance(disable, str) else ",".join(disable),
            ",".join(f"{name}={value}" for name, value in (limits or {}).items()),
            self._threads or 0,
            None if cache is True else os.fsencode(cache or ""),
            tuned,
            logger.isEnabledFor(logging.DEBUG),
        )
        self._device = _device_info(fields)
        # The CPU has none, as it works in NumPy's memory.
        self._pool = None if self._device.kind == "cpu" else Pool(self._handle)
        # PyTorch's name for the card, if kernels can use its tensors in place.
        self._card = self._device.id if self._device.backend == "cuda" else None
        self._placeholders: dict[int, native.Handle] = {}
        # A prepared product keeps its route, so it is used only while this stays the same.
        self._plans_version = 0

    @property
    def device(self) -> DeviceInfo:
        return self._device

    def export_plans(self) -> str:
        """The tuned plans, as text that every later release can import."""
        return native.export_plans(self._handle)

    def import_plans(self, text: str, *, any_device: bool = False) -> int:
        """Uses and saves the plans that `text` has for this device, and returns their number."""
        count = native.import_plans(self._handle, text, any_device)
        self._plans_version += 1
        return count

    def _in_pickles(self) -> "Context | None":
        """Where its weights come back."""
        return None

    def __repr__(self) -> str:
        return f"<packmul.Context {self._device.id}: {self._device.name}>"

    def __deepcopy__(self, memo: object) -> "Context":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Context cannot be pickled: open one in each process")


# Threads that race to open the default agree through setdefault. A lock would not survive a fork.
_default: dict[None, Context] = {}


def default_context() -> Context:
    """The context for calls that name none. It is opened on first use."""
    return _default.get(None) or _default.setdefault(None, Context())


def set_default_context(context: Context | None) -> None:
    """Replaces the default context; None forgets it. Existing weights keep their own."""
    if context is None:
        _default.clear()
    else:
        _default[None] = resolve(context)


def resolve(context: Context | None) -> Context:
    if context is None:
        return default_context()
    if not isinstance(context, Context):
        raise TypeError(f"context is {context!r}; it must be a packmul.Context, as Context('cpu')")
    return context
