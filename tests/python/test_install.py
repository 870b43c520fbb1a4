"""Installing as a user does, outside the checkout and with none of the tests' environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
RELEASE = Path(os.environ["PACKMUL_TEST_RELEASE"])
OURS = ("PACKMUL", "PYTHON", "LD_", "VK_", "GIT_", "CMAKE_ARGS")
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(OURS)}
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux.*")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF files and /proc")


def attempt(*command, cwd="/", **environment):
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=CLEAN | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout.strip()


def install(folder, *arguments):
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-compile", *arguments)
    return folder


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


@pytest.fixture(scope="module")
def from_git(scratch):
    """From a repository of the present files, committed or not. This is the only build."""
    repository = scratch / "repository"
    left_out = shutil.ignore_patterns(".*", "build*", "dist", "tests")
    shutil.copytree(
        SOURCE,
        repository,
        ignore=lambda folder, names: left_out(folder, names) if Path(folder) == SOURCE else [],
    )
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "snapshot")
    url = f"git+{repository.as_uri()}@{run(*git, 'rev-parse', 'HEAD')}"
    folder = install(scratch / "from_git", "--cache-dir", scratch / "cache", url)
    shutil.rmtree(repository)
    return folder


@pytest.fixture(scope="module")
def wheel(scratch, from_git):
    (path,) = scratch.glob("cache/wheels/**/packmul-*.whl")
    return path


@pytest.fixture(scope="module")
def from_wheel(scratch, wheel):
    return install(scratch / "from_wheel", "--cache-dir", scratch / "cache", wheel)


@pytest.fixture(scope="module")
def package(from_wheel):
    (path,) = from_wheel.glob("lib/*/site-packages/packmul")
    return path.resolve()


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
@pytest.mark.parametrize("origin", ["from_git", "from_wheel"])
def test_a_product_runs(request, origin, device):
    environment = {"PACKMUL_DEVICE": device}
    if device == "vulkan":
        if not os.environ.get("PACKMUL_TEST_REQUIRE_VULKAN"):
            pytest.skip("there is no Vulkan device")
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "VK_DRIVER_FILES")}
    python = request.getfixturevalue(origin) / "bin/python"
    output = run(python, SOURCE / "examples/first_product.py", **environment)
    assert f"q4_0 (512, 256) on {device}" in output
    assert float(output.split()[-1]) < 1e-2


def test_the_wheel_generates_text_from_a_real_model_in_three_forms(wheel, tmp_path):
    frameworks = Path(os.environ["PACKMUL_TOOLS"], "frameworks/bin/python")
    run(frameworks, "-m", "venv", "--system-site-packages", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-compile", wheel)
    run(frameworks, "-B", SOURCE / "tests/python/write_real_model.py", tmp_path)
    script = """if True:
        import runpy, sys, packmul
        assert packmul.__file__.startswith(sys.prefix)
        for model in sys.argv[2:]:
            runpy.run_path(sys.argv[1])["main"](["--model", model, "--tokens", "8"])
    """
    models = (tmp_path / name for name in ("model.gguf", "mlx", "ct"))
    output = run(
        python, "-c", script, SOURCE / "examples/generate.py", *models, OMP_NUM_THREADS="1"
    )
    # The model has 30 blocks of 7 layers, and a head that is tied to its embedding.
    assert re.findall(r"Packed layers: (.*)", output) == [
        "{'q8_0': 212}",
        "{'mlx_affine6_g64_f32': 212}",
        "{'q8_0': 2, 'int8_g64_f32': 210}",
    ]
    assert output.count("The capital of France is Paris.") == 3, output


def test_the_wheel_is_for_any_later_python_and_credits_what_it_holds(wheel):
    version = run(RELEASE / "packmul", "--version").split()[1]
    assert wheel.name.startswith(f"packmul-{version}-cp311-abi3-")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"packmul/py.typed", "packmul/_native.pyi", "packmul/include/packmul.h"} <= names
    assert f"packmul-{version}.dist-info/licenses/LICENSE" in names


def test_the_wheel_needs_only_glibc(package):
    binaries = [p for p in package.rglob("*") if p.is_file() and p.read_bytes()[:4] == b"\x7fELF"]
    assert {path.name for path in binaries} >= {"packmul", "libpackmul.so.0", "libggml-packmul.so"}
    for binary in binaries:
        for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", binary)):
            assert GLIBC.fullmatch(name) or Path(path).is_relative_to(package), (binary, name)


def test_a_machine_without_openmp_gets_the_wheels(from_wheel, package):
    script = """if True:
        import ctypes, numpy
        def refuse(name, *_):
            raise OSError(name)
        ctypes.CDLL = refuse
        import packmul
        packmul.Weight.random("q4_0", (1024, 1024), context=packmul.Context("cpu", threads=2))
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
    """
    assert run(from_wheel / "bin/python", "-c", script) == f"{package}/lib/fallback/libgomp.so.1"


def test_users_get_the_types(from_wheel, tmp_path):
    (tmp_path / "user.py").write_text("""if True:
        import numpy, packmul
        weight = packmul.open("model.gguf")["name"]
        reveal_type(packmul.matmul(packmul.empty(4), weight))
        packmul.matmul(numpy.ones(4), weight).sum()
        packmul.matmul(numpy.ones(4), weight, precision="fp16")
    """)
    mypy = [sys.executable, "-m", "mypy", "--python-executable", from_wheel / "bin/python"]
    report = attempt(*mypy, "user.py", cwd=tmp_path).stdout
    assert re.search(r'user.py:4: note: Revealed type is "packmul\S*Array"', report), report
    assert set(re.findall(r"user.py:(\d+): error", report)) == {"6"}


def test_llama_cpp_loads_the_wheels_plugin_and_keeps_its_own_openmp(from_wheel, package):
    plugin = run(from_wheel / "bin/packmul", "plugin-path")
    assert plugin == f"{package}/lib/libggml-packmul.so"
    ggml = Path(os.environ.get("PACKMUL_GGML_DIR") or pytest.skip("PACKMUL_GGML_DIR is not set"))
    bench = ggml.parent / "bin/llama-bench"
    output = run(bench, "--list-devices", GGML_BACKEND_PATH=plugin, LD_DEBUG="libs")
    assert re.search(f"loaded .* backend from {re.escape(plugin)}", output)
    (openmp,) = re.findall(r"calling init: (.*/lib[gi]?omp\b.*)", output)
    assert Path(openmp).resolve().is_relative_to(ggml.resolve())


def test_plugin_path_in_a_build_an_installation_and_alone(tmp_path):
    assert run(RELEASE / "packmul", "plugin-path") == f"{RELEASE.resolve()}/libggml-packmul.so"
    run("cmake", "--install", RELEASE, "--prefix", tmp_path / "prefix")
    (installed,) = tmp_path.resolve().glob("prefix/**/libggml-packmul.so")
    (tmp_path / "link").symlink_to("prefix/bin/packmul")
    assert json.loads(run(tmp_path / "link", "plugin-path", "--json")) == {"path": str(installed)}
    installed.unlink()
    result = attempt(tmp_path / "link", "plugin-path")
    assert result.returncode == 1 and "libggml-packmul.so is neither in" in result.stdout


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("CMAKE_DISABLE_FIND_PACKAGE_JsonC=ON", "apt-get install libjson-c-dev"),
        # The fetch fails, as this Python lacks the build's requirements.
        ("PACKMUL_GLSLC=/bin/false", "CMAKE_ARGS=-DPACKMUL_VULKAN=OFF"),
    ],
)
def test_a_build_that_lacks_something_says_what_to_do(tmp_path, option, advice):
    options = [f"-D{option}", "-DSKBUILD=2", f"-DPython_EXECUTABLE={sys.executable}"]
    result = attempt("cmake", "-S", SOURCE, "-B", tmp_path, *options)
    assert result.returncode != 0 and advice in result.stdout, result.stdout
