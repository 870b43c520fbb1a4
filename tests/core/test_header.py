"""The public header from C and C++, and the example."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["PACKMUL_BUILD_DIR"])
HEADER = (ROOT / "include/packmul.h").read_text()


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


def test_library_exports_exactly_the_header():
    declared = set(re.findall(r"^PM_API [^(]*\b(pm_\w+)\(", HEADER, re.MULTILINE))
    symbols = output_of("nm", "-D", "--defined-only", BUILD / "libpackmul.so")
    assert set(re.findall(r" T (\w+)", symbols)) == declared


def test_example_prints_a_product_near_the_float_one():
    text = output_of(BUILD / "examples/first_product", env=os.environ | {"PACKMUL_DEVICE": "cpu"})
    pairs = re.findall(r"= +(\S+) +from float weights: +(\S+)", text)
    assert len(pairs) == 8
    for quantized, plain in pairs:
        assert float(quantized) == pytest.approx(float(plain), rel=0.01)
