"""Quantized weights times activations, on GPUs and CPUs.

    w = packmul.open("model.gguf")["blk.0.ffn_up.weight"]
    y = packmul.matmul(x, w)  # x @ w.T

`packmul.torch` has layers for PyTorch. The manual is docs/python.md.
"""

from packmul import _library
from packmul._arguments import Precision
from packmul._array import Array, asarray, empty
from packmul._context import Context, DeviceInfo, default_context, devices, set_default_context
from packmul._errors import (
    BadFileError,
    DeviceError,
    DeviceLostError,
    DeviceMemoryError,
    Error,
    NoDeviceError,
    UnsupportedError,
)
from packmul._formats import FormatInfo, format_info, formats
from packmul._model import Model, TensorInfo
from packmul._model import open as open
from packmul._products import gather, matmul
from packmul._quantize import dequantize, quantize
from packmul._recording import Recording
from packmul._tuning import Plan, tune
from packmul._weight import Blocks, Weight

__version__: str = _library.native.version

# Without `open`, so that `import *` leaves Python's own alone.
__all__ = [
    "Array",
    "BadFileError",
    "Blocks",
    "Context",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceMemoryError",
    "Error",
    "FormatInfo",
    "Model",
    "NoDeviceError",
    "Plan",
    "Precision",
    "Recording",
    "TensorInfo",
    "UnsupportedError",
    "Weight",
    "asarray",
    "default_context",
    "dequantize",
    "devices",
    "empty",
    "format_info",
    "formats",
    "gather",
    "matmul",
    "quantize",
    "set_default_context",
    "tune",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
