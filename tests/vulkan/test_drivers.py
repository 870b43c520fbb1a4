"""Masked features, the deny list, missing parts of Vulkan, and routes from the environment."""

import json
import os
import subprocess

import pytest
from invoke import NO_DRIVER, fails, packmul, report, require_vulkan

OPEN = ["check", "--device", "vulkan", "--case", "gather/bf16"]
PRODUCT = ["check", "--device", "vulkan", "--case", "hard/one-tile"]
FEATURES = {"matrix", "integer_dot", "subgroup"}


def feature_of(family):
    if family in ("vector_f32", "tiled_f32", "gather"):
        return None
    if family in ("vector_i8", "tiled_i8"):
        return "integer_dot"
    return "subgroup" if family == "rowwise" else "matrix"


def families_of(result):
    return {route["family"] for route in result["routes"]}


@pytest.fixture(scope="module")
def usual():
    require_vulkan()
    return report(*OPEN)


@pytest.fixture(scope="module")
def lavapipe(usual):
    if usual["device"]["kind"] != "software_gpu":
        pytest.skip("the device is not lavapipe")
    return usual


def test_lavapipe_has_every_feature(lavapipe):
    assert set(lavapipe["device"]["features"]) == FEATURES
    assert lavapipe["device"]["note"] is None
    assert {feature_of(family) for family in families_of(lavapipe)} == FEATURES | {None}


@pytest.mark.parametrize("masked", [*sorted(FEATURES), ",".join(sorted(FEATURES))])
def test_a_mask_removes_just_the_families_that_need_it(usual, masked):
    first, *others = masked.split(",")
    result = report(*OPEN, "--disable", first, env={"PACKMUL_DISABLE": ",".join(others)})
    left = set(usual["device"]["features"]) - {first, *others}
    assert set(result["device"]["features"]) == left
    assert families_of(result) == {f for f in families_of(usual) if feature_of(f) in {*left, None}}


@pytest.mark.parametrize("width", [128, 512, 1024])
def test_the_deny_list(lavapipe, width):
    run = packmul(*OPEN, "--json", env={"LP_NATIVE_VECTOR_WIDTH": str(width)})
    assert run.returncode == 0, run.stderr.decode()
    result = json.loads(run.stdout)
    assert set(result["device"]["features"]) == FEATURES - {"matrix"}
    assert "matrix" not in {feature_of(family) for family in families_of(result)}
    if width == 128 and not result["device"]["note"]:
        return  # The driver offers no matrix units at this width, so nothing is denied.
    (warning,) = (line for line in run.stderr.decode().splitlines() if "is off" in line)
    assert warning.startswith("packmul: warning: ")
    assert warning.endswith(result["device"]["note"])
    assert "matrix is off: lavapipe's" in warning


def test_a_masked_feature_is_not_warned_of(lavapipe):
    result = report(*OPEN, "--disable", "matrix", env={"LP_NATIVE_VECTOR_WIDTH": "512"})
    assert result["device"]["note"] is None


def assert_only_the_cpu_works(env, words):
    assert [device["id"] for device in report("devices", env=env)["devices"]] == ["cpu"]
    assert report(*OPEN, "--device", "auto", env=env)["device"]["id"] == "cpu"
    assert words in fails(*OPEN, env=env)


def test_no_driver(usual):
    assert_only_the_cpu_works(NO_DRIVER, "no Vulkan driver was found")


def test_no_loader(tmp_path):
    """A file that cannot be loaded hides the system's loader."""
    (tmp_path / "libvulkan.so.1").touch()
    assert_only_the_cpu_works({"LD_LIBRARY_PATH": str(tmp_path)}, "install libvulkan1")


def test_another_library_in_the_loaders_place(tmp_path):
    command = ["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libvulkan.so.1"]
    subprocess.run(command, check=True)
    assert_only_the_cpu_works({"LD_LIBRARY_PATH": str(tmp_path)}, "is not a Vulkan loader")


def test_validation_without_its_layer_is_an_error(usual, tmp_path):
    env = {"PACKMUL_VULKAN_VALIDATE": "1", "VK_LAYER_PATH": str(tmp_path)}
    assert "VK_LAYER_KHRONOS_validation does not load" in fails(*OPEN, env=env)


def test_a_route_from_the_environment_runs(usual):
    name = "vector_f32.1x3.2x1x1.w1x0"
    assert name not in {route["name"] for route in usual["routes"]}
    result = report(*PRODUCT, "--route", name, env={"PACKMUL_VULKAN_ROUTES": f",{name},{name},"})
    assert [(route["name"], route["checks"]) for route in result["routes"]] == [(name, 1)]
    assert result["passed"]


@pytest.mark.parametrize(
    "name",
    [
        "nothing.1x1.1x1x1.w1x0",
        "vector_f32",
        "vector_f32.1x1.1x1x1",
        "vector_f32.0x1.1x1x1.w1x0",
        "vector_f32.-1x1.1x1x1.w1x0",
        "vector_f32.4294967297x1.1x1x1.w1x0",
        "vector_f32.1x1.1x1x1.w1x0.k1",
        "vector_f32.1x1.1x1x1.w1x0.k2x",
        pytest.param("vector_f32" * 1000, id="long"),
    ],
)
def test_a_name_that_spells_no_route_is_an_error(usual, name):
    message = fails(*OPEN, "--disable", "matrix", env={"PACKMUL_VULKAN_ROUTES": name})
    assert name[:40] in message
    assert "spells no Vulkan route" in message


def test_routes_that_cannot_run_are_left_out_with_a_warning(usual):
    obstacles = {
        "vector_f32.1x1.64x1x64.w1x0": "too many threads",
        "tiled_f32.64x64.16x16x1.w1x1": "too much shared memory",
        "tiled_f32.3x4.16x16x1.w1x1": "come in fours",
        "fragment.2x1.1x1x1.w1x1": "no matrix units",
    }
    env = {"PACKMUL_VULKAN_ROUTES": ",".join(obstacles)}
    run = packmul(*OPEN, "--disable", "matrix", "--json", env=env)
    assert run.returncode == 0
    assert not obstacles.keys() & {route["name"] for route in json.loads(run.stdout)["routes"]}
    warnings = run.stderr.decode().splitlines()
    for name, words in obstacles.items():
        assert any(f"warning: no route {name}: " in line and words in line for line in warnings)
