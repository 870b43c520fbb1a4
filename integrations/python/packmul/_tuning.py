"""Measuring the fastest routes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from packmul._arguments import Precision, Progress, Shape, precision_code, size
from packmul._context import Context, resolve
from packmul._formats import Description, describe
from packmul._library import native
from packmul._model import Model, TensorInfo
from packmul._weight import Weight

Target: TypeAlias = Weight | TensorInfo | tuple[str, Shape]
_NO_END = 2**64 - 1


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The route that won at `n` tokens, and now serves `first_n` to `last_n` (None: no end).

    The times are of one product. `default_seconds` is NaN if the default route was wrong.
    """

    format: str
    shape: Shape
    n: int
    first_n: int
    last_n: int | None
    route: str
    seconds: float
    default_route: str
    default_seconds: float


def _describe(target: Target) -> tuple[Description, Shape]:
    match target:
        case Weight() | TensorInfo():
            return describe(target.format, target.shape)
        case (str(format), shape):
            return describe(format, shape)
    raise TypeError(f"cannot tune {target!r}: pass a Weight, a TensorInfo or (format, shape)")


def _list_targets(weights: Model | Target | Iterable[Target]) -> list[Target]:
    match weights:
        case Model():
            return [t for t in weights.tensors.values() if len(t.shape) > 1 and not t.problem]
        case Weight() | TensorInfo():
            return [weights]
        case (str(format), shape):
            return [(format, shape)]  # type: ignore[list-item]
        case str():
            raise TypeError("to tune a file, pass packmul.open(path)")
    return list(weights)


def _context_of(owners: Iterable[object]) -> Context:
    contexts = {owner.context for owner in owners if isinstance(owner, Weight | Model)}
    if len(contexts) > 1:
        raise ValueError("the weights have different contexts; pass the one to tune as context")
    return resolve(next(iter(contexts), None))


def tune(
    weights: Model | Target | Iterable[Target],
    *,
    tokens: Iterable[int] | None = None,
    slots: int | None = None,
    precision: Precision = "int8",
    seconds: float = 30.0,
    context: Context | None = None,
    progress: Progress | None = None,
) -> list[Plan]:
    """Times the routes for these shapes of weight, and uses and saves the winners.

    The device should be idle otherwise. After Ctrl-C, or an exception in `progress`, what has been
    found is kept.

    Args:
        weights: A Model, or one or many of Weight, TensorInfo and (format, shape).
        tokens: The numbers of tokens to measure at. The default is steps from 1 to 2048.
        slots: The experts that each token uses. Without it, stacks are tuned as batches.
        precision: Plans hold for this one alone.
        seconds: About how long to measure, in all. Compiling comes on top.
        context: The default is that of the weights.
        progress: Is told (steps done, all steps) now and then.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds is {seconds}; it must be finite and above 0")
    counts = [] if tokens is None else [size(n, "a number of tokens") for n in tokens]
    if tokens is not None and not counts:
        raise ValueError("tokens is empty; leave it out for the default steps")
    stack_slots = 0 if slots is None else size(slots, "slots")
    targets = _list_targets(weights)
    distinct = list(dict(map(_describe, targets)).items())
    context = _context_of([weights, *targets]) if context is None else resolve(context)
    try:
        results = native.tune(
            context._handle,
            tuple((item, stack_slots if len(shape) > 2 else 0) for item, shape in distinct),
            np.array(counts, np.uint64),
            precision_code(precision),
            seconds,
            progress,
        )
    finally:
        context._plans_version += 1
    return [
        Plan(
            format=distinct[index][0].format,
            shape=distinct[index][1],
            n=n,
            first_n=first_n,
            last_n=None if last_n == _NO_END else last_n,
            route=route,
            seconds=time,
            default_route=default_route,
            default_seconds=default_time,
        )
        for index, n, first_n, last_n, route, time, default_route, default_time in results
    ]
