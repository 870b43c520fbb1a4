"""Test data, and what it should give, without packmul's help."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import packmul

BOUNDS = {"f32": 1e-5, "f16": 1e-3, "int8": 1e-2}


def normal(*shape: int) -> NDArray[np.float32]:
    seed = zlib.crc32(repr(shape).encode())
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def q8_0(
    context: packmul.Context, *shape: int, seed: int = 0
) -> tuple[packmul.Weight, NDArray[np.float64]]:
    """A weight from blocks of an f16 scale and 32 codes, and its values."""
    random = np.random.default_rng((*shape, seed) if seed else shape)
    blocks = np.empty((*shape[:-1], shape[-1] // 32), [("scale", "<f2"), ("codes", "i1", 32)])
    blocks["scale"] = random.uniform(0.001, 0.002, blocks.shape)
    blocks["codes"] = random.integers(-127, 128, blocks["codes"].shape)
    values = blocks["scale"].astype(np.float64)[..., None] * blocks["codes"]
    weight = packmul.Weight.from_blocks("q8_0", blocks, shape=shape, context=context)
    return weight, values.reshape(shape)


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def assert_close(actual: Any, expected: Any, bound: float = BOUNDS["f32"]) -> None:
    error = relative_error(actual, expected)
    assert error < bound, f"the relative error is {error:.3g}"
