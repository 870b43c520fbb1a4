"""The products of linear layers, on the tensors' own memory and at the least cost to the host.

A call like an earlier one only allocates its results and enqueues what that one prepared.
"""

import warnings
from collections.abc import Sequence

import torch

import packmul
from packmul import _geometry
from packmul._arguments import precision_code
from packmul._library import native
from packmul._products import bias_rows, wrong_features
from packmul._tensors import SPAN_ALIGNMENT, TYPE_CODES, TensorOperands, enqueue, remember

MOST_TOGETHER = 4  # products in one launch


def _warn_of_threads(ours: int | None, theirs: int) -> None:
    if ours and min(ours, theirs) > 1:
        warnings.warn(
            f"PyTorch uses {theirs} threads and this packed layer {ours}, so OpenMP may restart "
            "threads for every layer; call torch.set_num_threads before packing",
            RuntimeWarning,
            stacklevel=1,
        )


def in_place(
    x: torch.Tensor,
    weights: Sequence[packmul.Weight],
    biases: Sequence[torch.Tensor | None],
    precision: str,
    invariant: bool,
    gated: bool = False,
) -> list[torch.Tensor] | None:
    """x times each weight, or None unless their device can take x as it is.

    If `gated`, there are two weights and one result, which is the first's times silu(the second's).
    """
    first = weights[0]
    context = first._context
    if context._pool is None and context._threads != (threads := torch.get_num_threads()):
        _warn_of_threads(context._threads, threads)
    address = x.data_ptr()
    addresses, offset, plans = [address], address % SPAN_ALIGNMENT, context._plans_version
    key: tuple[object, ...]
    key = x.shape, x.stride(), x.dtype, x.device, offset, precision, invariant, gated, plans
    if len(weights) > 1:
        key += tuple([weight._handle for weight in weights])
    for bias in biases:
        if bias is None:
            key += (None,)
        else:
            addresses.append(address := bias.data_ptr())
            key += bias.shape, bias.stride(), bias.dtype, bias.device, address % SPAN_ALIGNMENT
    known = first._prepared.get(key)
    if known is None:
        with torch.no_grad():
            return _first_call(x, weights, biases, precision, invariant, gated, key)
    results = []
    for shape in known[1]:
        results.append(y := x.new_empty(*shape))
        addresses.append(y.data_ptr())
    enqueue(known[0], x, addresses)
    return results


def _first_call(
    x: torch.Tensor,
    weights: Sequence[packmul.Weight],
    biases: Sequence[torch.Tensor | None],
    precision: str,
    invariant: bool,
    gated: bool,
    key: object,
) -> list[torch.Tensor] | None:
    context, x_shape = weights[0]._context, tuple(x.shape)
    if (
        x.dtype not in TYPE_CODES
        or str(x.device) != ("cpu" if context._pool is None else context._card)
        or any(weight._context is not context for weight in weights)
    ):
        return None
    for weight in weights:
        if x_shape[-1:] != weight.shape[1:]:
            raise wrong_features(x_shape, weight.shape, weight.shape[-1])
    operands = TensorOperands(context, x.device)
    x_rows = operands.rows(operands.floats(x, "x"), x_shape[-1])
    rows = [bias_rows(operands, b, "bias", w)[0] for w, b in zip(weights, biases, strict=True)]
    gate, gate_bias = (weights[1]._handle, rows.pop()) if gated else (None, None)
    settings = 0, 0, precision_code(precision), invariant, (0, 0.0, 0)
    products, results = [], []
    for weight, bias in zip(weights, rows, strict=False):
        shape, geometry = _geometry.plain(x_shape, weight.shape)
        y_rows = operands.output(None, shape, x.dtype, shape[-1])
        views = x_rows, y_rows, bias, gate_bias, None, None
        products.append((weight._handle, gate, views, geometry, *settings))
        results.append(operands.result())
    if x.numel():
        prepared = native.prepare_products(context._handle, *products)
        if not operands.copied:
            remember(weights[0], key, (prepared, [tuple(y.shape) for y in results]))
        operands.run(prepared)
    return results
