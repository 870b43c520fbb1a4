"""A short run of each fuzzer, whose seed and length are fixed. fuzz.py runs them for longer."""

import pytest
from fuzz import TARGETS, fuzz

RUNS = 60_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize("target", TARGETS)
def test_fuzzer_finds_nothing(target, folder):
    assert fuzz(target, folder, "-seed=1", "-reload=0", f"-runs={RUNS}") >= RUNS
