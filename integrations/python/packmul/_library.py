"""Loads the extension, and connects it to Python's exceptions, logging and forks."""

import ctypes
import importlib.util
import logging
import os
import sys
from pathlib import Path

from packmul._errors import exception_class

__all__ = ["logger", "native"]

logger = logging.getLogger("packmul")
_LOG_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


def _pytorch_runtimes() -> list[Path]:
    """The OpenMP runtime inside PyTorch's wheel, found without importing PyTorch."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return []
    return sorted(Path(spec.origin).parent.glob("lib/libgomp*.so*")) if spec and spec.origin else []


def _load(library: str, mode: int) -> bool:
    try:
        ctypes.CDLL(library, mode)
    except OSError:
        return False
    return True


def _load_openmp() -> None:
    """Loads the OpenMP runtime that the rest of the process uses, or will use.

    The idle threads of two runtimes spin on each other's cores. And the first libgomp.so.1 serves
    all later libraries, which may need a newer one than ours. So the wheel's own copy, which the
    extension finds by itself, is the last resort.
    """
    for runtime in _pytorch_runtimes():
        # Global, as in PyTorch, whose older wheels give the file another name.
        if not _load(runtime.name, os.RTLD_NOLOAD):
            _load(str(runtime), os.RTLD_GLOBAL)
    _load("libgomp.so.1", os.RTLD_LOCAL)


def _log(level: int, message: str) -> None:
    logger.log(_LOG_LEVELS[level], "%s", message)


if sys.platform == "linux":
    _load_openmp()

from packmul import _native as native  # noqa: E402

native.set_hooks(exception_class, _log)
os.register_at_fork(
    before=native.before_fork,
    after_in_parent=native.after_fork_in_parent,
    after_in_child=native.after_fork_in_child,
)
