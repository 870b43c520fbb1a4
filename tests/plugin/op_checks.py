"""Compares a graph on one of the plug-in's devices with the same on ggml's own CPU back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ggml_api import Graph, Pointer, Type, cpu_device, floats, graph_on, relative_error, write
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


def with_side_scales(g: Graph, has_experts: bool) -> tuple[Pointer, Pointer]:
    """A feed-forward block in NVFP4 as llama.cpp builds it, and the scales of its last product."""
    x = g.sqr(g.input((2, 1, 256) if has_experts else (2, 256)))
    ids = g.cache(np.array([[3, 0], [1, 3]]), Type.I32)

    def linear(x: Pointer) -> tuple[Pointer, Pointer]:
        scales = g.weight(g.random.uniform(0.01, 0.1, 4 if has_experts else 1))
        if not has_experts:
            return g.mul(g.mul_mat(g.weight((256, 256), Type.NVFP4), x), scales), scales
        y = g.mul_mat_id(g.weight((4, 256, 256), Type.NVFP4), x, ids)
        repeated = g.repeat_4d(g.reshape_3d(scales, 1, 4, 1), 1, 4, 2, 1)
        return g.mul(y, g.get_rows(repeated, ids)), scales

    return linear(g.swiglu_split(linear(x)[0], linear(x)[0]))


def assert_follows_side_scales(device: Pointer, has_experts: bool) -> None:
    """Also once they have changed. ggml rounds x to 8 bits in both layers."""
    (expected,) = evaluate(cpu_device(), lambda g: with_side_scales(g, has_experts)[0])
    with graph_on(device) as g:
        y, scales = with_side_scales(g, has_experts)
        x, values = g.contents[0]
        g.schedule(y)
        for factor in (1, 2):
            write(x, values)
            assert g.compute() == 0
            assert relative_error(floats(y), factor * expected) < 2e-2
            write(scales, (2 * floats(scales)).tobytes())


def causal_mask(g: Graph, tokens: int, positions: int, kind: Type, sequences: int = 1) -> Pointer:
    seen = np.arange(positions) <= np.arange(tokens)[:, None] + (positions - tokens) // 2
    mask = np.where(seen, g.random.normal(size=(sequences, 1, tokens, positions)), -INFINITY)
    return g.input(mask, kind)
