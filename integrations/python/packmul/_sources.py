"""Finds a weight's format and shape from the arrays of GGUF, MLX and ExecuTorch."""

from typing import Any

from packmul._arguments import Shape
from packmul._formats import describe, format_info
from packmul._host import BFLOAT16, FLOAT16, FLOAT32, Host, dense, view
from packmul._library import native

_SCALE_TYPES = {FLOAT32: "f32", FLOAT16: "f16", BFLOAT16: "bf16"}
# Each mode's default group size and bits, as in mx.quantize.
_MLX_MODES = {"affine": (64, 4), "mxfp4": (32, 4), "nvfp4": (16, 4), "mxfp8": (32, 8)}
_NVFP4_LARGEST = 448 * 6  # The global scale that changes nothing.
_EXECUTORCH_FORMATS = {
    "_weight_int8pack_mm": "et_int8",
    "linear_q8csw": "et_int8",
    "linear_q8ta_q8csw": "et_int8",
    "linear_qcs4w": "et_qcs4w",
    "linear_q4gsw": "et_q4gsw",
    "linear_dq8ca_q4gsw": "et_q4gsw",
}


def shape_of_blocks(format: str | int, data: Host) -> Shape:
    """`data` is uint8, and its last axis a row's bytes."""
    info = format_info(format)
    block_bytes = native.source_sizes(describe(format, (info.k_multiple,))[0])[0]
    if data.ndim < 2 or data.shape[-1] % block_bytes:
        raise ValueError(
            f"data has the shape {data.shape} in bytes, which is not rows of {info.name}'s "
            f"{block_bytes}-byte blocks; pass the weight's shape"
        )
    return (*data.shape[:-1], data.shape[-1] // block_bytes * info.k_multiple)


def _scale_type(scales: Host) -> str:
    if scales.dtype not in _SCALE_TYPES:
        raise TypeError(f"scales are {scales.dtype}; they must be float32, float16 or bfloat16")
    return _SCALE_TYPES[scales.dtype]


def mlx(
    data: Host,
    scales: Host,
    biases: Host | None,
    mode: str,
    group_size: int | None,
    bits: int | None,
) -> tuple[str, Shape]:
    if mode not in _MLX_MODES:
        raise ValueError(f"mode is {mode!r}; it must be one of {', '.join(_MLX_MODES)}")
    usual = _MLX_MODES[mode]
    group_size, bits = group_size or usual[0], bits or usual[1]
    if mode != "affine":
        if (group_size, bits) != usual or biases is not None:
            raise ValueError(f"{mode} has group_size={usual[0]}, bits={usual[1]} and no biases")
        name = f"mlx_{mode}"
    elif biases is None or (biases.shape, biases.dtype) != (scales.shape, scales.dtype):
        raise ValueError("the affine mode needs biases of the same shape and type as the scales")
    else:
        name = f"mlx_affine{bits}_g{group_size}_{_scale_type(scales)}"
    if data.ndim < 2 or data.dtype != "uint32":
        raise TypeError(f"w is {data.dtype} {data.shape}; it must be mx.quantize's uint32 matrix")
    k, spare_bits = divmod(data.shape[-1] * 32, bits)
    if spare_bits or k % group_size or scales.shape != (*data.shape[:-1], k // group_size):
        raise ValueError(
            f"w {data.shape} and scales {scales.shape} do not fit bits={bits} and "
            f"group_size={group_size}; pass those that they were quantized with"
        )
    return name, (*data.shape[:-1], k)


def mlx_global_scales(given: Any, mode: str) -> tuple[float | None, Host | None]:
    """MLX's global_scale, as a weight's global_scale or else as its matrix_scales."""
    if given is None:
        return None, None
    values = view(given, "global_scale")
    values = dense(values, FLOAT32) if values.dtype == BFLOAT16 else values
    if values.size == 1:
        return float(values.item()), None
    if mode != "nvfp4":
        raise ValueError(f"mode is {mode!r}, but only nvfp4 has a global_scale")
    return None, dense(values, FLOAT32) / _NVFP4_LARGEST


def executorch(operator: str, data: Host, scales: Host, k: int | None) -> tuple[str, Shape]:
    if operator not in _EXECUTORCH_FORMATS:
        valid = ", ".join(_EXECUTORCH_FORMATS)
        raise ValueError(f"operator is {operator!r}; it must be one of {valid}")
    name = _EXECUTORCH_FORMATS[operator]
    codes = "int8" if name == "et_int8" else "uint8"
    if data.ndim != 2 or data.dtype != codes:
        raise TypeError(f"weight is {data.dtype} {data.shape}; {operator} has a {codes} matrix")
    if k is None:
        k = data.shape[1] * (1 if name == "et_int8" else 2)
    if name == "et_q4gsw":
        groups, columns = scales.shape if scales.ndim == 2 else (0, 0)
        if not groups or k % groups or not 0 <= columns - len(data) < 4:
            raise ValueError(
                f"scales have the shape {scales.shape}; {operator} has (k / group, m), with "
                f"m = {len(data)} and k = {k}"
            )
        name += f"_g{k // groups}"
    suffix = "" if scales.dtype == FLOAT32 else f"_{_scale_type(scales)}"
    return name + suffix, (len(data), k)
