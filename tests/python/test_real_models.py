"""The default precision on the CPU, through all layers of real models that read real text."""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

import accuracy

import packmul

MODELS = pytest.mark.parametrize("title", accuracy.MODELS)


@pytest.fixture(scope="module")
def cpu():
    """Other tests run alongside, and OpenMP's idle threads would spin on their core."""
    if not os.environ.get("PACKMUL_GGML_DIR"):
        pytest.skip("PACKMUL_GGML_DIR is not set")
    torch.set_num_threads(1)
    return packmul.Context("cpu", threads=1)


@MODELS
@pytest.mark.parametrize("name", ["q4_0", "q4_K", "q6_K", "q8_0", "mlx_affine8"])
def test_quantized_weights(cpu, title, name):
    model = accuracy.Model(accuracy.MODELS[title], name, cpu)
    figures = model.measure(accuracy.by_packmul)
    assert max(figures.errors.values()) < 2e-2
    assert figures.perplexity == pytest.approx(model.perplexity(model.reference), rel=0.005)
    assert 0 < figures.divergence < 0.002
    # Of SmolLM2's layers, only those with the largest outliers have a k that K formats can take.
    if title == "SmolLM2" and name.endswith("_K"):
        errors = [e for layer, e in figures.errors.items() if model.weights[layer].format == name]
        assert len(errors) == 30
        assert max(errors) < 1e-2


@MODELS
@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
def test_plain_floats(cpu, title, name):
    model = accuracy.Model(accuracy.MODELS[title], name, cpu, passages=1)
    assert max(model.error(layer, accuracy.by_packmul) for layer in model.weights) < 1e-3
