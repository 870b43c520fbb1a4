"""Building for a Mac, as far as Linux can show it."""

import os
import re
import shutil
import struct
from pathlib import Path

import pytest
from shell import SOURCE, attempt, run, write_script

ZIG = next(Path(os.environ["PACKMUL_TOOLS"]).glob("zig/lib/*/site-packages/ziglang/zig"), None)
MACH_O_64, ARM64, EXECUTABLE, DYLIB = 0xFEEDFACF, 0x0100000C, 2, 6


def stub_library(name, folder):
    """What a linker needs of the Mac's copy of a library: the names that this system's exports."""
    listed = run("nm", "-D", "--defined-only", run("cc", f"-print-file-name=lib{name}.so").strip())
    symbols = ", ".join(f"_{symbol}" for symbol in set(re.findall(r" T (\w+)", listed)))
    stub = folder / f"lib{name}.tbd"
    stub.write_text(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\n"
        f"install-name: '/opt/homebrew/lib/lib{name}.dylib'\n"
        f"exports:\n  - targets: [ arm64-macos ]\n    symbols: [ {symbols} ]\n...\n"
    )
    return stub


@pytest.mark.skipif(not ZIG, reason="zig is not installed; `make test` installs it")
def test_the_library_and_the_command_link_for_arm64(tmp_path):
    (tmp_path / "json-c").symlink_to("/usr/include/json-c")
    build = tmp_path / "build"
    zig = {"ZIG": ZIG, "ZIG_GLOBAL_CACHE_DIR": tmp_path, "ZIG_LOCAL_CACHE_DIR": tmp_path}
    options = {
        "CMAKE_TOOLCHAIN_FILE": SOURCE / "tests/metal/macos.cmake",
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_DISABLE_FIND_PACKAGE_OpenMP": "ON",  # Apple's compiler has none.
        "PACKMUL_WERROR": "ON",
        "PACKMUL_TESTS": "OFF",
        "JSONC_INCLUDE_DIR": tmp_path,
        "JSONC_LIBRARY": stub_library("json-c", tmp_path),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run("cmake", "-S", SOURCE, "-B", build, "-G", "Ninja", *definitions, **zig)
    run("cmake", "--build", build, "-j", 2, **zig)
    for name, kind in [("packmul", EXECUTABLE), ("libpackmul.dylib", DYLIB)]:
        binary = (build / name).read_bytes()
        assert struct.unpack_from("<II4xI", binary) == (MACH_O_64, ARM64, kind)
        assert b"/System/Library/Frameworks/Metal.framework/Metal" in binary
        assert b"kernel void multiply_vector" in binary


@pytest.fixture
def mac(tmp_path):
    """A pretended Mac, whose compiler finds no header but the C library's."""
    for name in ["bash", "dirname", "env", "grep"]:
        (tmp_path / name).symlink_to(shutil.which(name))
    write_script(tmp_path / "cc", "grep -q stdio.h")
    write_script(tmp_path / "cmake", "exit 0")
    return tmp_path


def set_up(mac, task):
    return attempt(SOURCE / "scripts/setup", task, PATH=mac, OSTYPE="darwin24", CC="cc")


@pytest.mark.parametrize(("task", "packages"), [("demo", "ninja"), ("test", "ninja cmocka")])
def test_setup_installs_what_is_missing_with_homebrew(mac, task, packages):
    write_script(mac / "brew", '[ "$1" = list ] && { [ "$3" = json-c ]; exit; }; echo "$*"')
    result = set_up(mac, task)
    assert result.returncode == 0, result.stdout
    assert result.stdout.endswith(f"\ninstall --quiet {packages}\n")


def test_setup_says_what_a_bare_mac_lacks(mac):
    result = set_up(mac, "demo")
    assert (result.returncode, result.stdout.endswith(": ninja json-c\n")) == (1, True)
    write_script(mac / "cc", "exit 1")
    assert "xcode-select --install" in set_up(mac, "demo").stdout


def test_make_test_runs_metal_itself_on_a_mac(tmp_path):
    write_script(tmp_path / "uname", "echo Darwin")
    commands = run("make", "-n", "-C", SOURCE, "test", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert "packmul check --device metal --quick" in commands
    assert "scripts/lint" not in commands
