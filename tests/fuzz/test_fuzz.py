"""A short run of each fuzzer. fuzz.py runs them for longer."""

import pytest
from fuzz import TARGETS, fuzz


@pytest.mark.parametrize("target", TARGETS)
def test_fuzzer_finds_nothing(target, tmp_path):
    tried = fuzz(target, 5, tmp_path)
    assert tried > len(list((tmp_path / f"{target}-corpus").iterdir()))
