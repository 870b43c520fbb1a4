"""The default precision on the CPU, through all layers of real models that read real text."""

import accuracy
import pytest

MODELS = pytest.mark.parametrize("title", accuracy.MODELS)


@MODELS
@pytest.mark.parametrize("name", ["q4_0", "q4_K", "q6_K", "q8_0", "mlx_affine8"])
def test_quantized_weights(real_model, title, name):
    model = real_model(title, name)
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
def test_plain_floats(real_model, title, name):
    model = real_model(title, name, passages=1)
    assert max(model.error(layer, accuracy.by_packmul) for layer in model.weights) < 1e-3
