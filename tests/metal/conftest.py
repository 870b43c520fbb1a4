"""Caches for the self-check, and the helpers of the scripts' tests."""

import shutil
import sys
from pathlib import Path

import pytest
from emulation import packmul

sys.path.insert(0, str(Path(__file__).parents[1] / "setup"))


@pytest.fixture(scope="session")
def sound_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    result = packmul("explain --device metal --type q4_0 -m 16 -n 1 -k 32 --estimates", folder)
    assert (result.returncode, result.stderr) == (0, "")
    return folder


@pytest.fixture
def vetted(sound_cache, tmp_path):
    """A cache in which every route has passed, so that only the test's own products run."""
    return shutil.copytree(sound_cache, tmp_path / "cache")
