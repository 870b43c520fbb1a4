"""The public header from C and C++."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize(
    ("compiler", "language", "standard"),
    [("cc", "c", "c99"), ("c++", "c++", "c++11"), ("c++", "c++", "c++20")],
)
def test_header_compiles_strictly(compiler, language, standard, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    source = """
        #include <packmul.h>
        pm_status use(pm_context *context) {
            pm_product product = PM_INIT(pm_product);
            return pm_multiply(context, &product, NULL);
        }
    """
    flags = ["-x", language, f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    compiled = tmp_path / "use.o"
    output_of(compiler, *flags, f"-I{ROOT}/include", "-c", "-", "-o", compiled, input=source)
    assert "pm_multiply" in output_of("nm", "-u", compiled).split(), "the name is mangled"
