"""Finding the GPU, choosing its routes, and what happens when it fails."""

import json
import os
import re

import pytest
from emulation import barriers, emulate, needs_emulator, packmul

pytestmark = needs_emulator
PRODUCT = "explain --type q4_0 -m 64 -n 1 -k 64 --estimates --json"


def metal_devices(cache, **settings):
    devices = json.loads(packmul("devices --json", cache, **settings).stdout)["devices"]
    return [device for device in devices if device["backend"] == "metal"]


def open_auto(cache, **settings):
    result = packmul(PRODUCT, cache, **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["device"]["id"], result.stderr


def test_devices_says_that_it_has_not_run_on_a_mac(tmp_path):
    listed = packmul("devices", tmp_path).stdout
    assert "tested under emulation and has not yet run on Apple hardware" in listed


def test_auto_takes_metal_and_tries_every_route_once(tmp_path):
    assert open_auto(tmp_path) == ("metal", "")
    # A second trial would now fail.
    assert open_auto(tmp_path, refused_kernel="multiply_rowwise") == ("metal", "")


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"macos": 13}, "macOS 14"), ({"family": 0}, "Apple silicon"), ({"gpus": 0}, "no GPU")],
)
def test_a_mac_that_cannot_run_the_kernels(settings, words, tmp_path):
    assert not any(device["usable"] for device in metal_devices(tmp_path, **settings))
    assert open_auto(tmp_path, **settings) == ("cpu", "")
    result = packmul(f"{PRODUCT} --device metal", tmp_path, **settings)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_a_gpu_without_matrices_uses_the_other_kernels(tmp_path):
    """As a virtual machine's does."""
    assert metal_devices(tmp_path, family=5)[0]["features"] == ["subgroup"]
    result = packmul(
        "explain --type q4_0 -m 64 -n 512 -k 64 --estimates --json", tmp_path, family=5
    )
    candidates = json.loads(result.stdout)["products"][0]["candidates"]
    assert {each["family"] for each in candidates} == {"vector", "rowwise"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"replace": "uint each =", "by": "uint every ="},
            "compile the kernels: In file included from entries.clcpp:1: matrix.metal:",
        ),
        (
            {"refused_kernel": "multiply_matrix_f16"},
            "could not compile multiply_matrix_f16: Compiler encountered an internal error",
        ),
        ({"refused_kernel": "add_splits"}, "could not compile add_splits"),
        ({"threads": 96}, "multiply_matrix_f16 needs 128 threads"),
        ({"static_bytes": 24576}, "bytes of threadgroup memory; Metal allows it"),
        ({"claimed_lanes": 64}, "Metal allows it 1024, 64 and 32768"),
        ({"command_error": 3}, "could not run a command buffer: Execution was aborted"),
    ],
)
def test_auto_takes_the_cpu_if_the_driver_fails(settings, words, tmp_path):
    device, message = open_auto(tmp_path, **settings)
    assert device == "cpu"
    assert message.count("\n") == 1
    facts = ["the CPU is used instead", "For a bug report: packmul 0.", "Emulated Apple GPU"]
    for expected in [*facts, "macOS Version 14.0", "applegpu_g13s", words]:
        assert expected in message


def test_a_failure_of_the_driver_is_not_remembered(tmp_path):
    assert open_auto(tmp_path, command_error=1)[0] == "cpu"
    assert open_auto(tmp_path) == ("metal", "")


def test_a_wrong_answer_is_remembered(tmp_path):
    barrier = next(place for place in barriers() if place.startswith("matrix"))
    device, message = open_auto(tmp_path, ignored_barrier=barrier, backwards=1)
    assert device == "cpu"
    assert "a wrong answer: route=matrix_f16_r64_t64_s1 format=" in message
    device, message = open_auto(tmp_path)
    assert (device, "a wrong answer" in message) == ("cpu", True)

    result = packmul(f"{PRODUCT} --device metal -n 512", tmp_path)
    assert "some routes run only if forced" in result.stderr
    assert json.loads(result.stdout)["products"][0]["route"].startswith("vector")


def test_a_profile_has_the_gpus_times(vetted):
    env = {"PACKMUL_PROFILE": "1", "XDG_CACHE_HOME": str(vetted)}
    line = "check --device metal --quick --case epilogue/gate -n 1 --route vector_r16_t1_w128"
    result = emulate(os.environ["PACKMUL"], *line.split(), env=env)
    assert result.returncode == 0, result.stderr
    total, row = re.search(r"([\d.]+) ms on the device\n.*\n(.*)", result.stderr).groups()
    assert row.split()[5] == "2"  # The gate's product, and the weight's.
    assert float(total) > 0


@pytest.mark.parametrize(
    ("architecture", "weights", "m", "k", "boundary"),
    [
        ("applegpu_g13g", "q4_1", 2048, 2048, 14),
        ("applegpu_g14s", "q4_1", 4096, 2048, 10),
        ("applegpu_g14s", "q4_1", 4128, 4128, 6),
        ("applegpu_g13s", "q4_1", 4128, 4128, 7),
        ("applegpu_g13s", "q4_1", 4096, 4128, 6),
        ("applegpu_g13s", "q4_0", 4128, 4128, 6),
        ("applegpu_g13d", "q4_1", 64, 8192, 12),
        ("applegpu_g16s", "q4_0", 64, 4096, 15),
        ("applegpu_g17g", "q4_0", 2048, 64, 33),
        ("unknown", "q4_0", 64, 64, 18),
    ],
)
def test_the_untuned_boundary(architecture, weights, m, k, boundary, vetted):
    """The figures are MLX's. Both sides stay candidates, so that tuning can move it."""
    tokens = f"1,{boundary - 1},{boundary},512"
    line = f"explain --device metal --type {weights} -m {m} -k {k} -n {tokens} --estimates --json"
    products = json.loads(packmul(line, vetted, architecture=architecture).stdout)["products"]
    assert [each["route"][:6] for each in products] == ["vector", "vector", "matrix", "matrix"]
    for product in products:
        applying = {each["family"] for each in product["candidates"] if not each["declined"]}
        assert applying == {"vector", "matrix_f16", "matrix_f32"}
