"""Arrays in host memory: those of any library as NumPy's, without a copy, and back."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from packmul._library import native

Host: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32, FLOAT16, INT32 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.int32)
# NumPy has no bfloat16. A record of one uint16 cannot be mistaken for a caller's integers.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)
FLOAT_CODES: dict[DType, int] = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2}
NAMES: dict[DType, str] = {
    FLOAT32: "float32",
    FLOAT16: "float16",
    BFLOAT16: "bfloat16",
    INT32: "int32",
}
_BY_NAME = {name: dtype for dtype, name in NAMES.items()}
DLPACK_CPU = (1, 0)


def parse_dtype(dtype: Any, *, integers: bool = False) -> DType:
    """Takes a name, or a dtype of NumPy, PyTorch or MLX."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
    if name in _BY_NAME and (integers or name != "int32"):
        return _BY_NAME[name]
    valid = "float32, float16, bfloat16 or int32" if integers else "float32, float16 or bfloat16"
    raise TypeError(f"dtype is {name}; it must be {valid}")


class _Importer:
    """Stands between a DLPack producer and NumPy."""

    __slots__ = ("is_bfloat16", "producer")

    def __init__(self, producer: Any) -> None:
        self.producer = producer

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        self.is_bfloat16 = native.hide_bfloat16(capsule)
        return capsule


class Exporter:
    """Hands a NumPy array out through DLPack, as bfloat16 if it is that."""

    def __init__(self, array: Host) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        if self._array.dtype != BFLOAT16:
            return self._array.__dlpack__(**options)
        capsule = self._array.view(np.uint16).__dlpack__(**options)
        native.reveal_bfloat16(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _through_dlpack(value: Any, name: str) -> Host:
    importer = _Importer(value)
    try:
        array = np.from_dlpack(importer)
    except (BufferError, RuntimeError) as error:
        if is_instance(value, "mlx.core", "array"):
            return _through_mlx_buffer(value)
        raise TypeError(f"{name} cannot be read as an array on the CPU: {error}") from error
    return array.view(BFLOAT16) if importer.is_bfloat16 else array


def _through_mlx_buffer(value: Any) -> Host:
    """On a Mac, MLX tells DLPack that its memory is the GPU's, though the host can read it."""
    mlx = sys.modules["mlx.core"]
    if value.dtype == mlx.bfloat16:
        return np.asarray(value.view(mlx.uint16)).view(BFLOAT16)
    return np.asarray(value)


def view(value: Any, name: str) -> Host:
    """The caller's memory, whatever its element type. Lists and the like are converted."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return _through_dlpack(value, name)
    array = np.asarray(value)
    is_ml_dtype = array.dtype.kind == "V" and array.dtype.name == "bfloat16"
    return array.view(BFLOAT16) if is_ml_dtype else array


def floats(value: Any, name: str) -> Host:
    """The same for real numbers, which become float32 unless the kernels know their type."""
    array = view(value, name)
    if array.dtype in FLOAT_CODES:
        return array
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be an array of real numbers, not {_kind(value, array)}")
    return array.astype(FLOAT32, order="C")


def indices(value: Any, name: str, least: int, end: int) -> Host:
    array = view(value, name)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be an array of integers, not {_kind(value, array)}")
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not least <= extreme < end:
            raise IndexError(f"{name} holds {extreme}; it must be from {least} to {end - 1}")
    return dense(array, INT32)


def _kind(value: object, array: Host) -> str:
    if array.dtype.kind in "OUS":
        return type(value).__name__
    return NAMES.get(array.dtype, str(array.dtype))


def dense(array: Host, dtype: DType) -> Host:
    """Contiguous, aligned and of this type. It is `array` itself if that will do."""
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    if BFLOAT16 not in (array.dtype, dtype):
        return array.astype(dtype, order="C")
    source = dense(array, array.dtype if array.dtype in FLOAT_CODES else FLOAT32)
    target = np.empty(array.shape, dtype)
    native.convert(FLOAT_CODES[source.dtype], source, FLOAT_CODES[dtype], target)
    return target


def raw_bytes(value: Any, name: str) -> Host:
    """The memory of an array or a bytes-like object as uint8. The last axis counts bytes."""
    if isinstance(value, bytes | bytearray | memoryview):
        value = np.asarray(memoryview(value))
    array = np.ascontiguousarray(view(value, name))
    if array.dtype.kind in "OUS":
        raise TypeError(f"{name} must be an array or bytes, not {_kind(value, array)}")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return array.view(np.uint8)


def like(model: object, array: Host) -> Any:
    """`array` as an array of the library that `model` comes from, or else as NumPy's."""
    if is_instance(model, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    if is_instance(model, "mlx.core", "array"):
        mlx = sys.modules["mlx.core"]
        # MLX cannot adopt the CPU's memory, so this copies.
        if array.dtype == BFLOAT16:
            return mlx.array(array.view(np.uint16)).view(mlx.bfloat16)
        return mlx.array(array)
    if array.dtype != BFLOAT16:
        return array
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(
            "NumPy has no bfloat16 for the result: install ml_dtypes, or pass dtype='float32'"
        ) from None
    return array.view(ml_dtypes.bfloat16)
