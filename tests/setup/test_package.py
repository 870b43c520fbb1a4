"""What the library exports and needs, and that other projects can use it once installed."""

import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from shell import BUILD, LINK_FLAGS, SOURCE, run

MODEL = SOURCE / "tests/files/mlx_model"
VULKAN_HEADERS = os.environ["PACKMUL_TEST_VULKAN_INCLUDE"]
VULKAN_LOADER = Path(os.environ["PACKMUL_TOOLS"], "vulkan/runtime/libvulkan.so.1")
HEADER = (SOURCE / "include/packmul.h").read_text()
VERSION = ".".join(re.findall(r"#define PM_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", HEADER))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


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


def test_the_package_names_no_folder_of_this_machine(prefix):
    files = [*prefix.rglob("*.pc"), *prefix.rglob("*.cmake")]
    assert len(files) >= 4
    for file in files:
        for folder in (str(SOURCE), str(BUILD), "/lib/gcc/"):
            assert folder not in file.read_text(), file


def build_with_pkg_config(prefix, folder, static, vulkan):
    found = next(prefix.rglob("packmul.pc")).parent
    assert run("pkg-config", "--modversion", "packmul", PKG_CONFIG_PATH=found).strip() == VERSION
    query = ["--cflags", "--libs", *(["--static"] if static else [])]
    flags = run("pkg-config", *query, "packmul", PKG_CONFIG_PATH=found)
    library = "-l:libpackmul.a" if static else f"-lpackmul -Wl,-rpath,{found.parent}"
    flags = shlex.split(flags.replace("-lpackmul", library)) + LINK_FLAGS
    extras = {"first_product": [], "model_tensor": []}
    if vulkan:
        extras["vulkan_engine"] = [f"-I{VULKAN_HEADERS}", VULKAN_LOADER]
    for name, extra in extras.items():
        run("cc", folder / f"{name}.c", "-o", folder / name, *flags, *extra)


def build_with_cmake(prefix, folder, static, vulkan):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}"]
    if static:
        options += ["-DPACKMUL_LIBRARY=packmul::packmul_static"]
    if vulkan:
        options += [f"-DVulkan_INCLUDE_DIR={VULKAN_HEADERS}", f"-DVulkan_LIBRARY={VULKAN_LOADER}"]
    run("cmake", "-S", folder, "-B", folder, *options, LDFLAGS=" ".join(LINK_FLAGS))
    run("cmake", "--build", folder)


@pytest.fixture(scope="module", params=["pkg_config", "pkg_config static", "cmake", "cmake static"])
def examples(request, prefix, tmp_path_factory):
    """A copy of examples/ outside the checkout, built against the installed library."""
    folder = shutil.copytree(SOURCE / "examples", tmp_path_factory.mktemp("user") / "examples")
    static = request.param.endswith("static")
    build = build_with_cmake if request.param.startswith("cmake") else build_with_pkg_config
    build(prefix, folder, static, vulkan="PACKMUL_TEST_REQUIRE_VULKAN" in os.environ)
    needed = dynamic_entries(folder / "first_product", "NEEDED")
    assert any(name.startswith("libpackmul") for name in needed) != static
    return folder


def test_a_first_product_is_near_the_float_one(examples):
    text = run(examples / "first_product", PACKMUL_DEVICE="cpu")
    printed = [float(value) for value in re.findall(r"\] = +(\S+)", text)]
    w = (np.arange(4 * 64).reshape(4, 64) % 13 - 6) / 4
    x = (np.arange(2 * 64).reshape(2, 64) % 13 - 5) / 2
    assert printed == pytest.approx((x @ w.T).flatten(), rel=0.01)


@pytest.mark.parametrize("tensor", ["model.default.weight", "model.experts.weight"])
def test_a_models_rows_are_summed(examples, tensor):
    text = run(examples / "model_tensor", MODEL, tensor, PACKMUL_DEVICE="cpu")
    printed = [float(value) for value in re.findall(r"sums to (\S+)", text)]
    by_mlx = np.load(MODEL.with_suffix(".npz"))[tensor]
    rows = by_mlx.reshape(-1, *by_mlx.shape[-2:])[0].astype(np.float64)
    assert printed == pytest.approx(rows.sum(axis=1), abs=1e-2 * np.linalg.norm(rows, axis=1).min())


def test_an_engines_commands_multiply(examples):
    if "PACKMUL_TEST_REQUIRE_VULKAN" not in os.environ:
        pytest.skip("the tests' Vulkan driver is not installed")
    # The layer prints what it finds, which would be in the output too.
    text = run(examples / "vulkan_engine", VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation")
    assert text == "step 1: y = 64 128 192 256\nstep 2: y = 128 256 384 512\n"
