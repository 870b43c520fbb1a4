"""Our own declarations of the driver and of NVRTC against NVIDIA's headers, and the example."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["PACKMUL_BUILD_DIR"])
CUDA = os.environ.get("PACKMUL_TEST_CUDA")
INCLUDES = [f"-I{SOURCE}/src", f"-I{SOURCE}/include", f"-I{CUDA}/include"]

pytestmark = pytest.mark.skipif(not CUDA, reason="CUDA's headers are not installed")

# Two types are alike if the calling convention cannot tell them apart, through any pointers.
COMPARISON = """
#include <cuda.h>
#include <nvrtc.h>
#include <stddef.h>
#include <type_traits>
#define _Alignas alignas
#include "backends/cuda/driver.h"
#include "backends/cuda/nvrtc.h"

template <class A, class B> constexpr bool alike() {
    if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>)
        return alike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
    else if constexpr (std::is_same_v<A, B>)
        return true;
    else
        return std::is_pointer_v<A> == std::is_pointer_v<B> && sizeof(A) == sizeof(B) &&
               alignof(A) == alignof(B) &&
               std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}
template <class R, class... A, class... B> constexpr bool agree(int (*)(A...), R (*)(B...)) {
    return sizeof(R) == sizeof(int) && (alike<A, B>() && ...);
}
constexpr bool same(const char *a, const char *b) {
    return *a == *b && (!*a || same(a + 1, b + 1));
}
#define TEXT(name) #name
#define SYMBOL(name) TEXT(name)

/* The first version of this one, which newer drivers keep, has the same parameters. */
#define IS_KEPT(name) same(#name, "EventElapsedTime")
#define DRIVER(name, suffix, ...)                                                        \\
    static_assert(agree((int (*)(__VA_ARGS__)) nullptr, cu##name), #name);               \\
    static_assert(same(SYMBOL(cu##name), "cu" #name suffix) || IS_KEPT(name), #name);
#define NVRTC(name, ...) static_assert(agree((int (*)(__VA_ARGS__)) nullptr, nvrtc##name), #name);
PM_CU_FUNCTIONS(DRIVER)
PM_NVRTC_FUNCTIONS(NVRTC)

#define FIELD(ours, field, theirs, their_field) \\
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field));
FIELD(pm_cu_launch_config, block, CUlaunchConfig, blockDimX)
FIELD(pm_cu_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes)
FIELD(pm_cu_launch_config, stream, CUlaunchConfig, hStream)
FIELD(pm_cu_launch_config, attributes, CUlaunchConfig, attrs)
FIELD(pm_cu_launch_config, attribute_count, CUlaunchConfig, numAttrs)
FIELD(pm_cu_launch_attribute, value, CUlaunchAttribute, value.clusterDim.x)
static_assert(alike<pm_cu_launch_attribute, CUlaunchAttribute>());
"""


def compare(tmp_path, driver):
    """`driver` is the text of driver.h. Of nvrtc.h, C++ can read only the list of functions."""
    nvrtc = (SOURCE / "src/backends/cuda/nvrtc.h").read_text()
    functions = nvrtc[
        nvrtc.index("typedef struct _nvrtc") : nvrtc.index("#define PM_NVRTC_DECLARE")
    ]
    folder = tmp_path / "backends/cuda"
    folder.mkdir(parents=True)
    (folder / "driver.h").write_text(driver)
    (folder / "nvrtc.h").write_text(functions)
    constants = re.findall(r"\bPM_(CU\w+) = ", driver)
    assert len(constants) > 40
    text = COMPARISON + "".join(f"static_assert((int)PM_{c} == (int){c});\n" for c in constants)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{tmp_path}", *INCLUDES, "-xc++", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def test_the_declarations_are_nvidias(tmp_path):
    result = compare(tmp_path, (SOURCE / "src/backends/cuda/driver.h").read_text())
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('X(MemFree, "_v2"', 'X(MemFree, ""'),
        ("size_t *bytes", "unsigned *bytes"),
        ("SWIZZLE_128B = 3", "SWIZZLE_128B = 2"),
        ("value[16]", "value[15 + 3]"),
    ],
)
def test_a_wrong_declaration_is_caught(tmp_path, right, wrong):
    driver = (SOURCE / "src/backends/cuda/driver.h").read_text()
    assert "static assertion failed" in compare(tmp_path, driver.replace(right, wrong)).stderr


def test_the_example_runs_its_graph_on_the_emulator(tmp_path):
    emulator = BUILD / "tests/cuda"
    if not (emulator / "driver").exists():
        pytest.skip("the emulator needs x86-64 Linux")
    libraries = [f"-L{BUILD}", "-lpackmul", f"-L{emulator}/driver", "-lcuda"]
    flags = shlex.split(os.environ["PACKMUL_TEST_LINK_FLAGS"])
    example = [SOURCE / "examples/cuda_engine.c", "-o", tmp_path / "engine"]
    subprocess.run(["cc", *example, *INCLUDES, *libraries, *flags], check=True)
    path = f"{BUILD}:{emulator}/driver:{emulator}/nvrtc"
    text = subprocess.check_output(tmp_path / "engine", env=os.environ | {"LD_LIBRARY_PATH": path})
    assert text == b"step 1: y = 64 128 192 256\nstep 2: y = 128 256 384 512\n"
