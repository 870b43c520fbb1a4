"""scripts/conda_create.py with a stand-in for rattler that crashes if Python is finalized."""

import sys

import pytest
from shell import SOURCE, attempt

RATTLER = """
import atexit, os
from unittest.mock import Mock

atexit.register(os.abort)
Client = Gateway = VirtualPackage = VirtualPackageOverrides = Mock()

async def solve(channels, specs, **options):
    if "missing" in specs:
        raise LookupError("no such package")
    return specs

async def install(records, prefix, **options):
    print("installed", *records)
"""


@pytest.mark.parametrize(
    ("spec", "status", "output"),
    [("shaderc", 0, "installed shaderc\n"), ("missing", 1, "LookupError: no such package\n")],
)
def test_the_exit_status_is_that_of_the_installation(tmp_path, spec, status, output):
    (tmp_path / "rattler.py").write_text(RATTLER)
    script = SOURCE / "scripts/conda_create.py"
    result = attempt(sys.executable, script, tmp_path, tmp_path, spec, PYTHONPATH=tmp_path)
    assert (result.returncode, result.stdout) == (status, output)
