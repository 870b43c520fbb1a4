"""The kernels for matrix units, on fragments that lie in the lanes as on Intel's GPUs.

lavapipe has another layout, so a driver swaps those kernels for ones built on dpas/dpas.glsl.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from invoke import report, require_vulkan

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS / "plugin"))
from compiler import wrap_driver  # noqa: E402

VARIANTS = {
    "probe": ["probe.comp"],
    "fragment": ["fragment.comp", "-DSTAGED=0", "-DFENCED=0"],
    "fragment_staged": ["fragment.comp", "-DSTAGED=1"],
    "shallow": ["shallow.comp"],
}
TYPES = {"A": "DpasA", "B": "DpasB", "Accumulator": "DpasC"}


def emulated(source):
    source = re.sub(r"coopmat<[^>]*gl_MatrixUse(\w+)>", lambda found: TYPES[found[1]], source)
    extensions = "".join(
        f"#extension GL_KHR_shader_subgroup_{name} : require\n" for name in ("basic", "shuffle")
    )
    common = '#include "common.glsl"\n'
    return source.replace(common, f'{extensions}{common}#include "dpas.glsl"\n')


@pytest.fixture(scope="module")
def intel(tmp_path_factory):
    """The environment of such a GPU."""
    require_vulkan()
    home = tmp_path_factory.mktemp("dpas")
    shaders = shutil.copytree(TESTS.parent / "src/backends", home / "backends") / "vulkan/shaders"
    for file in shaders.iterdir():
        file.write_text(emulated(file.read_text()))
    shutil.copy(TESTS / "vulkan/dpas/dpas.glsl", shaders)
    for name, (file, *options) in VARIANTS.items():
        built = Path(os.environ["PACKMUL_TEST_RELEASE"]) / f"shaders/{name}.spv.inc"
        output = home / f"{4 * built.read_text().count('0x')}.spv"
        command = [os.environ["PACKMUL_TEST_GLSLC"], "--target-env=vulkan1.2", *options]
        command.append("-DVECTOR_FORMATS=0")
        subprocess.run([*command, "-o", output, shaders / file], check=True)
    include = f"-I{os.environ['PACKMUL_TEST_VULKAN_INCLUDE']}"
    driver = wrap_driver(home / "driver.json", TESTS / "vulkan/dpas/driver.c", include)
    return {
        "VK_DRIVER_FILES": str(driver),
        "PACKMUL_TEST_MODULES": str(home),
        "XDG_CACHE_HOME": str(home),
        # The layer would judge the modules that the driver does not use.
        "PACKMUL_VULKAN_VALIDATE": "",
    }


@pytest.mark.parametrize(
    ("route", "case", "kind"),
    [
        ("direct.2x2.4x1x1.w1x1", "epilogue/gate-bias", "q4_K"),
        ("fragment.2x1.2x1x4.w1x0", "tiles/long", "q6_K"),
        ("staged_direct.2x2.4x1x1.w1x0", "experts/gate", "q4_K"),
        ("shallow.2x2.4x1x1.w1x2", "tiles/short-k", "f16"),
    ],
)
def test_a_route_is_right(intel, route, case, kind):
    arguments = ["--route", route, "--case", case, "--type", kind, "-n", 19]
    result = report("check", "--device", "vulkan", *arguments, env=intel, release=True)
    assert [each["name"] for each in result["routes"] if each["checks"]] == [route]
    assert not result["failed"]
