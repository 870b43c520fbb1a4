import logging
import os
import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("benchmarks", "tests/metal")]


def open_context(device):
    import packmul

    try:
        return packmul.Context(device)
    except packmul.NoDeviceError:
        if os.environ.get("PACKMUL_TEST_REQUIRE_VULKAN"):
            raise
        pytest.skip("there is no Vulkan device")


@pytest.fixture(scope="session")
def cpu():
    return open_context("cpu")


@pytest.fixture(scope="session")
def gpu():
    return open_context("vulkan")


@pytest.fixture(params=["cpu", "gpu"])
def context(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def real_model():
    """Loads one of the models of benchmarks/accuracy.py, on one thread: other tests run alongside,
    and OpenMP's idle threads would spin on their core."""
    import accuracy
    import torch
    from transformers import AutoConfig

    import packmul

    if not os.environ.get("PACKMUL_GGML_DIR"):
        pytest.skip("PACKMUL_GGML_DIR is not set")
    torch.set_num_threads(1)
    context = packmul.Context("cpu", threads=1)

    def load(title, name, **options):
        try:
            AutoConfig.from_pretrained(accuracy.MODELS[title])
        except OSError as error:
            pytest.skip(f"{accuracy.MODELS[title]} cannot be downloaded: {error}")
        return accuracy.Model(accuracy.MODELS[title], name, context, **options)

    return load


@pytest.fixture(autouse=True)
def no_logged_errors(caplog):
    """The validation layer's findings arrive as such."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
