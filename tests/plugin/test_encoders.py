"""BERT, and the Qwen models with their image encoders, stay whole on the GPU under llama-server,
and give stock's embeddings."""

import base64

import models
import numpy as np
import pytest
from ggml_api import Type, relative_error
from programs import GPU, ask, launcher, newest, serving, splits_in

# Both sides round the patches, the keys and the values to f16, and stock the other inputs too.
BOUND = 2e-3


def image():
    """A PPM file, which is not square."""
    return b"P6 48 32 255\n" + np.random.default_rng(5).bytes(48 * 32 * 3)


def embed(options, has_image, device):
    command = [newest() / "bin/llama-server", *options, "--embeddings", "--pooling", "last"]
    command += ["-c", 256, "-t", 1, "-fit", "off", "--no-warmup", "-v"]
    with serving(*(launcher() if device else []), *command, **device) as server:
        content = [4, 5, 6, 7, 8]
        if has_image:
            content = {
                "prompt_string": ask(server.port, "props")["media_marker"] + "A",
                "multimodal_data": [base64.b64encode(image()).decode()],
            }
        (answer,) = ask(server.port, "embedding", {"content": content})
    return np.array(answer["embedding"]), server.output


@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize("architecture", ["bert", "qwen2vl", "qwen3vl"])
def test_an_encoder_stays_whole(tmp_path, architecture, flash):
    has_image = architecture != "bert"
    options = ["-m", tmp_path / "model.gguf", "-fa", flash]
    if has_image:
        models.write_random(tmp_path / "model.gguf", architecture, Type.F16)
        models.write_image_encoder(tmp_path / "encoder.gguf", architecture)
        options += ["--mmproj", tmp_path / "encoder.gguf", "--image-max-tokens", 24]
    else:
        models.write_bert(tmp_path / "model.gguf")
    expected, _ = embed(options, has_image, {})
    actual, output = embed(options, has_image, GPU)
    # The model's first split looks up the tokens on the CPU. An image encoder needs none.
    assert splits_in(output) == ({"1", "2"} if has_image else {"2"})
    assert "to the CPU, so" not in output
    print(relative_error(actual, expected))
    assert relative_error(actual, expected) < BOUND
