"""pm_add_shader and the choice of shader tools, on a tiny project that prints its shader."""

import os
import time

import pytest
from shell import SOURCE, attempt, run, write_script

GLSLC = os.environ["PACKMUL_TEST_GLSLC"]
HEADERS = os.environ["PACKMUL_TEST_VULKAN_INCLUDE"]
TOOLS = [f"-DPACKMUL_GLSLC={GLSLC}", f"-DPACKMUL_VULKAN_INCLUDE={HEADERS}"]

# What Debian 12's glslc says.
OLD_GLSLC = """
echo "a.comp:3: error: '#extension' : extension not supported: GL_KHR_cooperative_matrix" >&2
exit 1
"""

FILES = {
    "CMakeLists.txt": f"""
        cmake_minimum_required(VERSION 3.22)
        project(embed C)
        include("{SOURCE}/cmake/Shaders.cmake")
        add_executable(embed main.c)
        pm_add_shader(embed store SOURCE store.comp DEFINES FROM_CMAKE=0xdef1u OPTIMIZE)
    """,
    "main.c": """
        #include <stdio.h>
        #include <vulkan/vulkan_core.h>
        static const uint32_t code[] =
        #include "store.spv.inc"
        ;
        int main(void) {
            for (size_t i = 0; i < sizeof code / sizeof *code; i++) printf("%x ", code[i]);
        }
    """,
    "store.comp": """#version 450
        #extension GL_GOOGLE_include_directive : require
        #include "outer.glsl"
        layout(binding = 0) buffer Words { uint words[]; };
        void main() { words[0] = FROM_INCLUDE; words[1] = FROM_CMAKE; }
    """,
    "outer.glsl": '#include "inner.glsl"\n',
    "inner.glsl": "#define FROM_INCLUDE 0xaaaa1111u\n",
}

pytestmark = pytest.mark.skipif(not GLSLC, reason="built without Vulkan")


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def configure(project, *options, **environment):
    return attempt("cmake", "-S", project, "-B", project / "out", *options, **environment)


def embedded_words(project):
    run("cmake", "--build", project / "out")
    return run(project / "out/embed").split()


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_editing_a_nested_include_rebuilds_the_embedded_code(project, generator):
    configure(project, "-G", generator, *TOOLS).check_returncode()
    words = embedded_words(project)
    assert words[0] == "7230203"  # SPIR-V's magic number
    assert {"aaaa1111", "def1"} <= set(words)
    assert "Compiling shader" not in run("cmake", "--build", project / "out")

    time.sleep(1)  # File times may count whole seconds.
    (project / "inner.glsl").write_text("#define FROM_INCLUDE 0xbbbb2222u\n")
    words = embedded_words(project)
    assert "bbbb2222" in words
    assert "aaaa1111" not in words


def test_an_old_compiler_is_refused(project):
    old = write_script(project / "old/glslc", OLD_GLSLC)
    result = configure(project, *TOOLS, f"-DPACKMUL_GLSLC={old}")
    assert result.returncode != 0
    assert f"{old} is too old: it lacks GL_KHR_cooperative_matrix" in result.stdout
    assert "Run `make`" in result.stdout


def test_old_headers_are_refused(project):
    (project / "old/vulkan").mkdir(parents=True)
    (project / "old/vulkan/vulkan_core.h").write_text("#define VK_NV_cooperative_matrix 1\n")
    result = configure(project, *TOOLS, f"-DPACKMUL_VULKAN_INCLUDE={project}/old")
    assert result.returncode != 0
    assert "is too old: it lacks VK_KHR_cooperative_matrix" in result.stdout


@pytest.mark.parametrize("system_is_old", [False, True])
def test_the_pinned_compiler_is_used_only_if_the_systems_is_old(project, system_is_old):
    new_glslc = f'exec "{GLSLC}" "$@"'
    system = write_script(project / "system/glslc", OLD_GLSLC if system_is_old else new_glslc)
    pinned = write_script(project / "tools/shaders/bin/glslc", new_glslc)
    result = configure(
        project,
        f"-DPACKMUL_TOOLS={project}/tools",
        f"-DPACKMUL_VULKAN_INCLUDE={HEADERS}",
        PATH=f"{system.parent}:{os.environ['PATH']}",
        VULKAN_SDK="",
    )
    assert result.returncode == 0, result.stdout
    assert f"Using shader compiler {pinned if system_is_old else system}" in result.stdout
