"""The few functions of the C library that the command does not show, through ctypes."""

import ctypes
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class Desc(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("format", ctypes.c_char_p),
        ("m", ctypes.c_uint64),
        ("k", ctypes.c_uint64),
        ("count", ctypes.c_uint64),
        ("global_scale", ctypes.c_double),
        ("matrix_scales", ctypes.c_void_p),
        ("column_order", ctypes.c_void_p),
    )


class Arrays(ctypes.Structure):
    """A pm_source or a pm_target."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("pointers", ctypes.c_void_p * 3),
        ("sizes", ctypes.c_size_t * 3),
    )


def load() -> ctypes.CDLL:
    """Python cannot load the build with sanitizers."""
    return ctypes.CDLL(f"{os.environ['PACKMUL_TEST_RELEASE']}/libpackmul.so")


def call(function: str, *arguments: object) -> None:
    status = getattr(load(), function)(*arguments, None)
    assert status == 0, f"{function} returned {status}"


def quantize(values: NDArray[np.float32], format: str, blocks: NDArray[np.uint8]) -> None:
    desc = Desc(ctypes.sizeof(Desc), format.encode(), *values.shape)
    target = Arrays(ctypes.sizeof(Arrays), (blocks.ctypes.data,), (blocks.nbytes,))
    call("pm_quantize", ctypes.byref(desc), values.ctypes, ctypes.byref(target))


def dequantize(model: Path, tensor: str) -> NDArray[np.float32]:
    """The tensor's values, as [count][m][k]."""
    file, index = ctypes.c_void_p(), ctypes.c_size_t()
    desc, source = Desc(ctypes.sizeof(Desc)), Arrays(ctypes.sizeof(Arrays))
    call("pm_file_open", bytes(model), ctypes.byref(file))
    try:
        call("pm_file_find", file, tensor.encode(), ctypes.byref(index))
        call("pm_file_source", file, index, ctypes.byref(desc), ctypes.byref(source))
        values = np.empty((desc.count, desc.m, desc.k), np.float32)
        rows = ctypes.c_uint64(0), ctypes.c_uint64(desc.count * desc.m)
        call("pm_dequantize", ctypes.byref(desc), ctypes.byref(source), *rows, values.ctypes)
    finally:
        load().pm_file_release(file)
    return values
