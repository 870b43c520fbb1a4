"""The versions of ggml that the plug-in serves, and what it says to the others."""

import sys

import pytest
from compiler import compile_library
from ggml_api import plugin
from programs import CPU, attempt, buffer_and_op_tests, build_9222, newest, own_lines, run


@pytest.mark.parametrize("name", ["ggml-0.25", "llama.cpp"])
def test_buffers_and_ops_with_a_later_ggml(name):
    """The other files run them with build 9222, which has ggml 0.12."""
    chosen = "cpu or pieces or rope or routing or mix or in_place or between"
    command = buffer_and_op_tests(f"({chosen}) and not rpc")
    output = run(*command, PACKMUL_GGML_DIR=str(newest().with_name(name) / "bin"))
    assert " passed" in output
    assert " skipped" not in output


def start_with(tmp_path, source):
    """Starts the plug-in beside build 9222's ggml, with these functions in front of its own."""
    compile_library(tmp_path / "changed.so", "-xc", "-", source=source)
    start = f"""import ctypes
ctypes.CDLL({str(tmp_path / "changed.so")!r}, ctypes.RTLD_GLOBAL)
ctypes.CDLL({str(build_9222() / "lib/libggml.so")!r}, ctypes.RTLD_GLOBAL)
raise SystemExit(ctypes.CDLL({str(plugin())!r}).ggml_backend_init() == 0)"""
    return attempt(sys.executable, "-c", start, **CPU)


def version(text):
    return f'const char *ggml_version(void) {{ return "{text}"; }}'


@pytest.mark.parametrize("number", ["0.21.0", "0.22.0", "0.24.1", "0.25.3-dev"])
def test_a_version_with_known_tables_is_accepted(tmp_path, number):
    status, output = start_with(tmp_path, version(number))
    assert (status, own_lines(output)) == (0, [])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (version("0.11.1"), "has ggml 0.11.1, and the plug-in supports 0.12 to 1.0"),
        (version("1.1.0"), "has ggml 1.1.0"),
        (version("unknown"), "has ggml unknown"),
        ("unsigned long ggml_tensor_overhead(void) { return 432; }", "a tensor takes 432 bytes"),
        # Each of these reads the field after a table that has grown by one entry.
        ("void *ggml_backend_buft_get_device(void **o) { return o[7]; }", "buffer_type_i has"),
        ("void *ggml_backend_buffer_get_type(void **o) { return o[12]; }", "buffer_i has"),
        ("void *ggml_backend_get_device(void **o) { return o[18]; }", "ggml_backend_i has"),
        ("void *ggml_backend_dev_backend_reg(void **o) { return o[16]; }", "device_i has"),
    ],
)
def test_another_ggml_is_declined(tmp_path, source, reason):
    status, message = start_with(tmp_path, source)
    assert status == 1
    assert message.startswith("packmul: the plug-in is not used: ")
    assert reason in message


def test_a_program_without_a_shared_ggml_is_told():
    start = f"import ctypes; ctypes.CDLL({str(plugin())!r}).ggml_backend_init()"
    assert "does not export ggml_version" in run(sys.executable, "-c", start)


def test_preloading_passes_ggmls_check_of_the_interface(tmp_path):
    """With two functions in front of it, ggml's base library looks like version 3 of the interface,
    while its loader expects 2. ggml then has the last word."""
    real = build_9222() / "lib/libggml-base.so.0"
    source = """void ggml_backend_buft_alloc_buffer_n(void) {}
                void *ggml_backend_buft_get_device(void **o) { return o[8]; }"""
    (tmp_path / "libggml-real.so.0").write_bytes(
        real.read_bytes().replace(b"libggml-base.so.0\0", b"libggml-real.so.0\0")
    )
    links = ["-Wl,--no-as-needed", tmp_path / "libggml-real.so.0", f"-Wl,-rpath,{tmp_path}"]
    library = tmp_path / "libggml-base.so.0"
    compile_library(
        library, "-xc", "-", "-xnone", *links, f"-Wl,-soname,{library.name}", source=source
    )
    bench = build_9222() / "bin/llama-bench"
    output = run(bench, "--list-devices", LD_PRELOAD=f"{library}:{plugin()}", **CPU)
    assert "incompatible API version (backend: 3, current: 2)" in output
    assert "Packmul" not in output.split("Available devices")[1]
