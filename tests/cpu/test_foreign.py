"""The kernels of instruction sets that this processor may lack: Arm under qemu, VNNI by SIMDe."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
CPU = SOURCE / "src/backends/cpu"
AVX2, AVX_VNNI, AVX512_VNNI, DOTPROD, I8MM = (1 << bit for bit in range(3, 8))  # pm_feature
OPTIONS = [
    "-std=c11",
    "-O1",
    "-D_GNU_SOURCE",
    "-DPM_ROLLED",
    "-ffp-contract=off",
    "-Wall",
    "-Wextra",
    "-Werror",
]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the host must be x86-64")


def build(folder, compiler, options_of, extra_sources=()):
    sources = [
        *sorted(CPU.glob("kernels/*.c")),
        CPU / "kernels.c",
        CPU / "layout.c",
        SOURCE / "src/core/tile.c",
        SOURCE / "tests/cpu/kernel_check.c",
        SOURCE / "tests/cpu/foreign/main.c",
        *extra_sources,
    ]
    includes = [f"-I{SOURCE / 'include'}", f"-I{SOURCE / 'src'}"]
    for source in sources:
        command = [compiler, *OPTIONS, *includes, *options_of.get(source.stem, []), "-c", source]
        subprocess.run(command, cwd=folder, check=True)
    subprocess.run([compiler, "-static", *folder.glob("*.o"), "-lm"], cwd=folder, check=True)
    return folder / "a.out"


def features_used(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(result.stdout)


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    compiler = "aarch64-linux-gnu-gcc"
    if not (shutil.which(compiler) and shutil.which("qemu-aarch64")):
        pytest.skip(f"{compiler} or qemu-aarch64 is not installed")
    options_of = {
        "dotprod": ["-march=armv8.2-a+dotprod"],
        "i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    }
    return build(tmp_path_factory.mktemp("arm"), compiler, options_of, [CPU / "features.c"])


@pytest.mark.parametrize(
    ("processor", "expected"),
    [("max", DOTPROD | I8MM), ("neoverse-n1", DOTPROD), ("cortex-a53", 0)],
)
def test_each_arm_processor_gets_its_kernels(arm_program, processor, expected):
    assert features_used("qemu-aarch64", "-cpu", processor, arm_program) == expected


@pytest.fixture(scope="module")
def vnni_program(tmp_path_factory):
    if not Path("/usr/include/simde").is_dir() or " avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("SIMDe is not installed, or the processor has no AVX2")
    avx2 = ["-mavx2", "-mfma", "-mf16c"]
    emulated = [*avx2, "-DPM_EMULATED", "-Wno-psabi", f"-include{SOURCE}/tests/cpu/foreign/vnni.h"]
    options_of = {
        "avx2": avx2,
        "avx_vnni": emulated,
        "avx512_vnni": emulated,
        "main": ["-DPM_EMULATED"],
    }
    return build(tmp_path_factory.mktemp("vnni"), "cc", options_of)


@pytest.mark.parametrize(("kept", "disabled"), [(AVX_VNNI, AVX512_VNNI), (AVX512_VNNI, AVX_VNNI)])
def test_vnni(vnni_program, kept, disabled):
    assert features_used(vnni_program, disabled) == AVX2 | kept
