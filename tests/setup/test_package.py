"""What the library exports and needs, and that other projects can use it once installed."""

import re
import shlex

import pytest
from shell import BUILD, LINK_FLAGS, SOURCE, run

# Listing devices links every back end, and with them every system library.
CONSUMER = """
#include <packmul.h>
#include <stdio.h>
int main(void) {
    pm_device_list *list;
    if (pm_device_list_create(NULL, &list, NULL) != PM_OK) return 1;
    pm_device_list_release(list);
    printf("%s", pm_version());
}
"""
CONSUMER_PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(consumer C)
find_package(packmul ${WANTED} EXACT REQUIRED)
foreach(library packmul packmul_static)
  add_executable(with_${library} main.c)
  target_link_libraries(with_${library} packmul::${library})
endforeach()
"""
HEADER = (SOURCE / "include/packmul.h").read_text()
VERSION = ".".join(re.findall(r"#define PM_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", HEADER))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture
def consumer(tmp_path):
    (tmp_path / "main.c").write_text(CONSUMER)
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER_PROJECT)
    return tmp_path


def defined_symbols(*arguments):
    lines = run("nm", "--defined-only", "--extern-only", *arguments).splitlines()
    return set(re.findall(r"^\w+ [^A] (\w+)(?:@|$)", "\n".join(lines), re.MULTILINE))


def dynamic_entries(path, tag):
    return re.findall(rf"\({tag}\).*\[(.*)\]", run("readelf", "-d", path))


def test_the_shared_library_exports_exactly_the_headers_functions():
    declared = set()
    for header in (SOURCE / "include").rglob("*.h"):
        declared |= set(re.findall(r"^PM_API [^(;]*\b(\w+)\(", header.read_text(), re.MULTILINE))
    assert "pm_version" in declared
    assert all(name.startswith("pm_") for name in declared)
    assert defined_symbols("--dynamic", BUILD / "libpackmul.so") == declared


def test_the_static_library_defines_only_prefixed_names():
    names = defined_symbols(BUILD / "libpackmul.a")
    assert "pm_version" in names
    assert {name for name in names if not name.startswith(("pm_", "__odr_asan"))} == set()


def test_the_soname_has_the_major_version():
    major = VERSION.split(".")[0]
    assert dynamic_entries(BUILD / "libpackmul.so", "SONAME") == [f"libpackmul.so.{major}"]


@pytest.mark.parametrize(("name", "extra"), [("packmul", set()), ("libpackmul.so", {"libgomp"})])
def test_binaries_need_only_basic_libraries(name, extra):
    needed = {library.split(".")[0] for library in dynamic_entries(BUILD / name, "NEEDED")}
    needed = {library for library in needed if not library.startswith("ld-linux")}
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libpthread", "libasan", "libubsan"} | extra
    assert dynamic_entries(BUILD / name, "(?:RPATH|RUNPATH)") == []


def test_the_installed_command_runs(prefix):
    assert VERSION in run(prefix / "bin/packmul", "--version")


@pytest.mark.parametrize("static", [False, True])
def test_pkg_config(prefix, consumer, static):
    folder = next(prefix.rglob("packmul.pc")).parent
    assert run("pkg-config", "--modversion", "packmul", PKG_CONFIG_PATH=folder).strip() == VERSION
    query = ["--cflags", "--libs", *(["--static"] if static else [])]
    flags = run("pkg-config", *query, "packmul", PKG_CONFIG_PATH=folder)
    library = "-l:libpackmul.a" if static else f"-lpackmul -Wl,-rpath,{folder.parent}"
    flags = shlex.split(flags.replace("-lpackmul", library))
    run("cc", consumer / "main.c", "-o", consumer / "main", *flags, *LINK_FLAGS)
    assert run(consumer / "main") == VERSION


def test_cmake_package(prefix, consumer):
    out = consumer / "out"
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DWANTED={VERSION}"]
    run("cmake", "-S", consumer, "-B", out, *options, LDFLAGS=" ".join(LINK_FLAGS))
    run("cmake", "--build", out)
    assert run(out / "with_packmul") == VERSION
    assert run(out / "with_packmul_static") == VERSION
