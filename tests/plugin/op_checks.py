"""Compares a graph on one of the plug-in's devices with the same on ggml's own CPU back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ggml_api import Graph, Pointer, Type, cpu_device, floats, graph_on, relative_error
from numpy.typing import NDArray

EXACT, FLOAT, HALF = 0, 1e-5, 1e-3
INFINITY = float("inf")
Build = Callable[[Graph], Pointer | tuple[Pointer, ...]]


def evaluate(device: Pointer, build: Build, claimed: bool = True) -> list[NDArray[np.float32]]:
    with graph_on(device) as g:
        built = build(g)
        outputs = built if isinstance(built, tuple) else (built,)
        g.schedule(*outputs)
        assert all(g.runs(node) for node in g.nodes()) == claimed
        assert g.compute() == 0
        return [floats(output) for output in outputs]


def assert_matches_ggml(device: Pointer, build: Build, bound: float, claimed: bool = True) -> None:
    expected = evaluate(cpu_device(), build)
    for ours, theirs in zip(evaluate(device, build, claimed), expected, strict=True):
        assert relative_error(ours, theirs) <= bound


def indices(g: Graph, values: Any, kind: Type = Type.I32) -> Pointer:
    return g.input(np.array(values), kind)


def causal_mask(g: Graph, tokens: int, positions: int, kind: Type, sequences: int = 1) -> Pointer:
    seen = np.arange(positions) <= np.arange(tokens)[:, None] + (positions - tokens) // 2
    mask = np.where(seen, g.random.normal(size=(sequences, 1, tokens, positions)), -INFINITY)
    return g.input(mask, kind)
