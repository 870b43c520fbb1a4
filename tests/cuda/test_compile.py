"""The real NVRTC compiles every route, behind the emulator's driver.

The driver loads real code but does not run it. So every check fails, after compiling its kernels.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

# A kernel takes seconds, so each architecture gets another way of decoding.
TARGETS = {
    "sm_80": ("8.0", "q6_K"),
    "sm_89": ("8.9", "iq4_xs"),
    "sm_90a": ("9.0", "q4_K"),
    "sm_120": ("12.0", "q8_0"),
}
# These need the kernels that are no products.
PASSES = "gather/f16,rounding/static,experts/crowded,act-order/gather,act-order/gate"
LOG = re.compile(r"NVRTC begins: (.*?)NVRTC ends", re.S)
NO_SPILLS = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
# Some warnings come as information with a number, such as that wgmma is serialized.
WARNING = re.compile(r"^ptxas (?:warning|.*\(C\d+\)|.*Performance Loss).*", re.M)


@pytest.fixture(scope="module")
def nvrtc():
    found = list(Path(os.environ["PACKMUL_TOOLS"]).glob("cuda/lib/*/*/nvidia/*/lib/libnvrtc.so.*"))
    if not found:
        pytest.skip("NVRTC is missing; run scripts/setup test")
    return found[0]


def logs_of(result):
    """For each kernel, its options and then what NVRTC and ptxas said."""
    assert result.returncode == 1, result.stderr
    assert "cannot compile" not in result.stderr, result.stderr
    return LOG.findall(result.stderr)


def faults_of(log):
    (frame,) = re.findall(r"\d+ bytes stack frame.*", log)
    return WARNING.findall(log) + [frame] * (frame != NO_SPILLS)


def unreached(result):
    return {route["name"] for route in json.loads(result.stdout)["routes"] if not route["checks"]}


@pytest.mark.parametrize("target", TARGETS)
def test_no_route_spills_or_warns(check, emulator, nvrtc, target):
    card, weights = TARGETS[target]
    real = {"nvrtc": emulator / "verbose_nvrtc.so", "libraries": [nvrtc.parent], "cards": card}
    # Many tiles on one multiprocessor leave each block the fewest registers. The routes that
    # split k to fill the GPU need few tiles, those for bf16 another x, some take only
    # attention's f16 or a short k, and some fit a small shared memory only with a small format.
    results = [check(f"--case tiles/long --type {weights} -n 500", multiprocessors=1, **real)]
    rest = unreached(results[0]) - {"gather"}
    for line, multiprocessors in [
        (f"--case tiles/long --type {weights} -n 3", 12),
        ("--case tiles/long,types/x-bf16 --type q4_K -n 3,500", 2),
        ("--case unpacked/values -n 500", 1),
        ("--case tiles/long --type q2_K -n 8", 2),
        ("--case short-k/epilogue --type f16", 1),
        ("--case formats/short --type q2_0", 1),
    ]:
        if not rest:
            break
        result = check(f"{line} --route {','.join(rest)}", multiprocessors=multiprocessors, **real)
        results.append(result)
        rest &= unreached(result)
    assert not rest
    results.append(check(f"--quick --case {PASSES} -n 300", **real))
    logs = [log for result in results for log in logs_of(result)]
    assert len(logs) >= len(json.loads(results[0].stdout)["routes"])
    assert all(f"for '{target}'" in log for log in logs)
    if faults := [f"{fault}: {log.splitlines()[0]}" for log in logs for fault in faults_of(log)]:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize("card", ["8.0", "9.0", "12.0"])
def test_no_packer_spills_or_warns(emulator, nvrtc, tmp_path, card):
    variables = {
        "PACKMUL_TEST_GPU": "cuda",
        "PACKMUL_EMULATOR_CARDS": card,
        "PACKMUL_EMULATOR_ALLOW_LEAKS": "1",
        "PACKMUL_NVRTC": str(emulator / "verbose_nvrtc.so"),
        "LD_LIBRARY_PATH": f"{emulator / 'driver'}:{nvrtc.parent}",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    result = subprocess.run(
        emulator / "test_pack",
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    logs = LOG.findall(result.stderr)
    assert len({log.splitlines()[0] for log in logs}) == 17
    assert not [fault for log in logs for fault in faults_of(log)]


def test_the_library_loads_nvrtc_from_outside_the_loaders_path(check, nvrtc):
    result = check("--case gather/f16 --verbose", nvrtc=nvrtc)
    assert "compiled gather.cu" in result.stderr


def test_a_spill_is_noticed(check, emulator, nvrtc, monkeypatch):
    """Eight resident blocks leave a thread 64 registers for its 128 sums."""
    route = "mma.128x128.w4.r8"
    monkeypatch.setenv("PACKMUL_CUDA_ROUTES", route)
    real = {"nvrtc": emulator / "verbose_nvrtc.so", "libraries": [nvrtc.parent]}
    logs = logs_of(
        check(f"--case tiles/long --type q4_K -n 1100 --route {route}", multiprocessors=1, **real)
    )
    assert any("spill stores" in fault for log in logs for fault in faults_of(log))
