"""The emulator's compiler refuses what Metal's would, though clang alone would take much of it."""

import subprocess
import sys

import pytest
from emulation import SOURCE, needs_emulator

pytestmark = needs_emulator

KERNEL = """#include <metal_stdlib>
using namespace metal;
constant uint COUNT [[function_constant(0)]];
{globals}
kernel void twice(device float *y [[buffer(0)]], {parameter}) {{
    y[i] *= float(COUNT);
    {statement}
}}
"""
RIGHT = {"globals": "", "parameter": "uint i [[thread_index_in_threadgroup]]", "statement": ""}


def compile_kernel(folder, **parts):
    (folder / "in.metal").write_text(KERNEL.format(**RIGHT | parts))
    compiler = SOURCE / "tests/metal/emulator/compile.py"
    command = [sys.executable, "-B", compiler, folder / "in.metal", folder / "out.so", "-O0"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_right_kernel_compiles(tmp_path):
    result = compile_kernel(tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("part", "text", "words"),
    [
        ("statement", "double d = 1; y[0] = float(d);", "reserves or lacks"),
        ("statement", "float fragment = 1.0f; y[0] = fragment;", "reserves or lacks"),
        ("statement", "float a = 1.0f; float *p = &a; y[0] = *p;", "its address space"),
        ("statement", "threadgroup float *p = y; *p = 1.0f;", "cannot initialize"),
        ("statement", "auto f = [](float a) { return a; }; y[0] = f(1.0f);", "lambdas"),
        ("statement", "if constexpr (true) y[0] = 1.0f;", "before C++17"),
        ("statement", "float a[COUNT]; y[0] = a[0];", "not a constant expression"),
        ("statement", "float4 v = half4(1.0f); y[0] = v.x;", "cannot initialize"),
        ("statement", "y[0] = float4(1.0f, 2.0f).x;", "no matching function"),
        ("statement", "y[0] = float(min(i, 1));", "deleted function"),
        ("statement", "y[0] = as_type<float>(half(1.0f));", "cannot change the size"),
        ("globals", "const uint SIZE = 4;", "constant address space"),
        ("parameter", "uint i [[thread_index_in_treadgroup]]", "cannot have the attribute"),
        ("parameter", "uint3 i [[thread_index_in_threadgroup]]", "cannot have the attribute"),
        ("parameter", "device uint *i [[buffer(0)]]", "the same attribute"),
        ("parameter", "device uint *i [[threadgroup(0)]]", "cannot have the attribute"),
    ],
)
def test_a_wrong_one_is_refused(part, text, words, tmp_path):
    result = compile_kernel(tmp_path, **{part: text})
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
