"""Which cards are usable, where NVRTC is found, and the cache of kernels, on the emulator."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1] / "plugin"))
from compiler import wrap_driver

BUILD = Path(os.environ["PACKMUL_BUILD_DIR"])
DRIVER, NVRTC = BUILD / "tests/cuda/driver", BUILD / "tests/cuda/nvrtc/libnvrtc.so.13"
MODEL = Path(__file__).parents[1] / "files/mlx_model"
TENSOR = "model.default.weight"
PLACES = ("PACKMUL_NVRTC", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")

pytestmark = pytest.mark.skipif(not DRIVER.exists(), reason="the emulator needs x86-64 Linux")


class Machine:
    """The emulator's driver, no Vulkan driver, and a cache of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.program = Path(os.environ["PACKMUL"])
        self.environment = {k: v for k, v in os.environ.items() if k not in PLACES} | {
            "LD_LIBRARY_PATH": str(DRIVER),
            "PACKMUL_NVRTC": str(NVRTC),
            "VK_DRIVER_FILES": "/nonexistent.json",
            "PACKMUL_VULKAN_VALIDATE": "0",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def emulate(self, **settings):
        self.environment |= {f"PACKMUL_EMULATOR_{k.upper()}": str(v) for k, v in settings.items()}

    def run(self, *arguments, status=0):
        command = [str(word) for word in (self.program, *arguments, "--verbose")]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    def cards(self, *arguments):
        devices = json.loads(self.run("devices", "--json", *arguments).stdout)["devices"]
        return [device for device in devices if device["backend"] == "cuda"]

    def multiply(self, device="cuda", status=0):
        """Returns the log, and compares the result with MLX's weights."""
        weights = np.load(MODEL.with_suffix(".npz"))[TENSOR].astype(np.float64)
        x = np.random.default_rng(1).standard_normal((1, weights.shape[1]), np.float32)
        np.save(self.folder / "x.npy", x)
        files = ["--input", self.folder / "x.npy", "--output", self.folder / "y.npy"]
        options = ["--tensor", TENSOR, "--precision", "f32", "--device", device]
        log = self.run("run", MODEL, *files, *options, status=status).stderr
        if status == 0:
            exact = x @ weights.T
            error = np.linalg.norm(np.load(self.folder / "y.npy") - exact)
            assert error < 1e-2 * np.linalg.norm(exact)
        return log

    def kernels(self):
        return sorted(self.folder.glob("cache/packmul/cuda/*/*"))

    def install_nvrtc(self, folder, major=13):
        path = self.folder / folder / f"libnvrtc.so.{major}"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.environment.pop("PACKMUL_NVRTC", None)
        return shutil.copy(NVRTC, path)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_each_card_has_the_features_of_its_architecture(machine):
    machine.emulate(cards="8.6,9.0,12.0")
    assert [(card["id"], card["features"]) for card in machine.cards()] == [
        ("cuda:0", ["matrix"]),
        ("cuda:1", ["matrix", "wgmma", "clusters", "dependent_launch"]),
        ("cuda:2", ["matrix", "clusters", "dependent_launch"]),
    ]
    assert machine.cards("--disable", "matrix,clusters")[1]["features"] == ["dependent_launch"]
    machine.emulate(driver=12020)
    hopper = machine.cards()[1]
    assert hopper["features"] == ["matrix", "wgmma", "clusters"]
    assert "driver 545" in hopper["note"]


def test_listing_creates_no_context(machine):
    machine.emulate(fail_function="cuDevicePrimaryCtxRetain", fail_call=1)
    assert "injected" not in machine.run("devices").stderr
    assert "cannot create a context" in machine.multiply(status=1)


def test_auto_takes_the_card_that_is_new_enough(machine):
    machine.emulate(cards="7.5,9.0")
    old, new = machine.cards()
    assert (old["usable"], new["usable"]) == (False, True)
    assert "compute capability is 7.5" in old["note"]
    assert "opened cuda:1" in machine.multiply("auto")


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PACKMUL_EMULATOR_CARDS", "", "does not start: there is no device"),
        ("PACKMUL_EMULATOR_CARDS", "7.5", "compute capability is 7.5"),
        ("PACKMUL_EMULATOR_DRIVER", "11080", "install version 525"),
        ("PACKMUL_NVRTC", "/nonexistent", "NVRTC is not at"),
        ("PACKMUL_NVRTC", __file__, "cannot load NVRTC"),
        ("PACKMUL_NVRTC", str(DRIVER / "libcuda.so.1"), "is not NVRTC"),
    ],
    ids=["no card", "old card", "old driver", "no NVRTC", "broken NVRTC", "another library"],
)
def test_auto_goes_on_without_cuda_and_says_why(machine, variable, value, reason):
    machine.environment[variable] = value
    log = machine.multiply("auto")
    assert reason in log
    assert "opened cpu" in log
    assert reason in machine.multiply("cuda", status=1).splitlines()[-1]


def test_a_card_that_both_back_ends_list(machine):
    if "PACKMUL_TEST_REQUIRE_VULKAN" not in os.environ:
        pytest.skip("the tests' Vulkan driver is not installed")
    source = Path(__file__).parents[1] / "plugin/twin_card.c"
    headers = f"-I{os.environ['PACKMUL_TEST_VULKAN_INCLUDE']}"
    manifest = wrap_driver(machine.folder / "card.json", source, headers)
    machine.environment["VK_DRIVER_FILES"] = str(manifest)
    machine.environment["LD_LIBRARY_PATH"] += ":" + os.environ["LD_LIBRARY_PATH"]
    assert machine.run("devices").stdout.count("same as   cuda:0") == 1
    assert "opened cuda:0" in machine.multiply("auto")
    machine.environment["PACKMUL_NVRTC"] = "/nonexistent"
    assert "opened vulkan:0" in machine.multiply("auto")


def test_a_driver_of_cuda_12_takes_only_nvrtc_12(machine):
    machine.emulate(driver=12040, nvrtc="12.4")
    machine.environment["LD_LIBRARY_PATH"] += f":{machine.folder}/lib"
    machine.install_nvrtc("lib", 13)
    wanted = machine.install_nvrtc("lib", 12)
    assert f"({wanted})" in machine.multiply()


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("CUDA_HOME", "lib64"),
        ("CUDA_PATH", "lib64"),
        ("CONDA_PREFIX", "lib"),
        ("VIRTUAL_ENV", "lib/python3.13/site-packages/nvidia/cu13/lib"),
    ],
)
def test_nvrtc_is_found_through_a_variable(machine, variable, folder):
    machine.environment[variable] = str(machine.folder / "root")
    wanted = machine.install_nvrtc(f"root/{folder}")
    assert f"({wanted})" in machine.multiply()


@pytest.mark.parametrize(
    ("home", "packages"), [("build", "build"), ("site-packages/packmul/bin", "site-packages")]
)
def test_nvrtc_is_found_near_the_program(machine, home, packages):
    wanted = machine.install_nvrtc(f"{packages}/nvidia/cuda_nvrtc/lib", 12)
    (machine.folder / home).mkdir(parents=True, exist_ok=True)
    machine.program = shutil.copy(machine.program, machine.folder / home)
    assert f"({wanted})" in machine.multiply()


@pytest.mark.parametrize(
    ("card", "nvrtc", "target"),
    [("8.9", "12.4", "sm_89"), ("9.0", "13.0", "sm_90a"), ("12.0", "12.4", "compute_90")],
)
def test_a_card_gets_its_own_code_or_else_ptx(machine, card, nvrtc, target):
    machine.emulate(cards=card, nvrtc=nvrtc)
    assert f"compiling for {target} with NVRTC {nvrtc}" in machine.multiply()


def test_a_warm_cache_needs_no_nvrtc(machine):
    assert "registers, 0 local bytes" in machine.multiply()
    machine.environment["LD_DEBUG"] = "files"
    log = machine.multiply()
    assert "libcuda.so.1" in log
    assert f"init: {NVRTC}" not in log
    assert "compiled" not in log
    for kernel in machine.kernels():
        kernel.unlink()
    assert f"init: {NVRTC}" in machine.multiply()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:-9] + b"?" + b[-8:], lambda b: b"?" + b[1:]],
    ids=["empty", "truncated", "in the code", "in the name"],
)
def test_a_damaged_kernel_is_compiled_again(machine, damage):
    machine.multiply()
    whole = {kernel: kernel.read_bytes() for kernel in machine.kernels()}
    for kernel, content in whole.items():
        kernel.write_bytes(damage(content))
    assert "is damaged" in machine.multiply()
    assert any(kernel.read_bytes() == content for kernel, content in whole.items())
    assert "is damaged" not in machine.multiply()
    assert machine.kernels() == list(whole)


def test_cards_of_two_architectures_share_no_kernel(machine):
    machine.emulate(cards="9.0,8.6")
    machine.multiply("cuda:0")
    assert "debug: loaded" not in machine.multiply("cuda:1")
    assert "debug: loaded" in machine.multiply("cuda:1")


def test_a_cache_that_cannot_be_written_is_done_without(machine):
    (machine.folder / "cache").write_text("a file")
    assert "cannot save a kernel" in machine.multiply()


def test_a_kernel_that_does_not_compile_shows_the_compilers_message(machine):
    machine.emulate(replace="KERNEL(", by="stray_word KERNEL(")
    assert "stray_word" in machine.multiply(status=1).splitlines()[-1]
    assert not machine.kernels()
