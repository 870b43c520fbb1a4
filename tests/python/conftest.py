import logging
import os

import pytest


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


@pytest.fixture(autouse=True)
def no_logged_errors(caplog):
    """The validation layer's findings arrive as such."""
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
