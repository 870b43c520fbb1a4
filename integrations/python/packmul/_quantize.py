"""From floats to packed weights and back, a slab of rows at a time, so that Ctrl-C is heard."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packmul import _host
from packmul._array import to_host
from packmul._context import Context, resolve
from packmul._formats import Bytes, Description, describe
from packmul._library import native
from packmul._weight import Weight, create, require_weight

_SLAB_WEIGHTS = 1 << 21
_BAND_ROWS = 16  # Rows are packed in bands, and writing part of one is slow.


def _slabs(description: Description) -> list[slice]:
    step = max(_SLAB_WEIGHTS // description.k // _BAND_ROWS, 1) * _BAND_ROWS
    return [slice(at, min(at + step, description.rows)) for at in range(0, description.rows, step)]


def quantize(values: Any, format: str, *, context: Context | None = None) -> Weight:
    """Rounds floats (..., m, k) to a format, and packs them.

    The formats are f32, f16, bf16, q4_0, q4_1, q5_0, q5_1, q8_0, q4_K, q5_K, q6_K, iq4_nl, iq4_xs,
    mxfp4, nvfp4, MLX's except mxfp8, and ExecuTorch's. The others raise UnsupportedError.
    """
    floats = _host.floats(to_host(values), "values")
    description, shape = describe(format, floats.shape)
    rows = floats.reshape(-1, description.k)
    context = resolve(context)

    def round_slab(slab: slice) -> tuple[Bytes, Bytes, Bytes]:
        part = description._replace(matrices=1, m=slab.stop - slab.start)
        arrays = part.new_arrays()
        try:
            native.quantize(part, _host.dense(rows[slab], _host.FLOAT32), arrays)
        except ValueError as error:
            if slab.start:
                raise ValueError(f"{error} (rows are counted from row {slab.start})") from None
            raise
        return arrays

    slabs = _slabs(description)
    if len(slabs) == 1:
        return create(context, description, shape, round_slab(slabs[0]))
    weight = create(context, description, shape)
    workers = ThreadPoolExecutor(context._threads or os.cpu_count())
    try:
        for slab, arrays in zip(slabs, workers.map(round_slab, slabs), strict=True):
            native.write_weight(weight._handle, slab.start, slab.stop - slab.start, arrays)
    finally:
        workers.shutdown(cancel_futures=True)
    return weight


def dequantize(weight: Weight) -> NDArray[np.float32]:
    """The weight's exact values, in its shape."""
    require_weight(weight, "weight")
    description = weight._description
    rows = np.empty((description.rows, description.k), np.float32)
    for slab in _slabs(description):
        native.unpack_weight(weight._handle, slab.start, slab.stop - slab.start, rows[slab])
    return rows.reshape(weight.shape)
