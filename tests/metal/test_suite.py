"""The unchanged kernels and host code against float64, with the threads in both orders."""

import json

import pytest
from emulation import BUILD, emulate, needs_emulator, packmul

pytestmark = needs_emulator
ORDERS = pytest.mark.parametrize("backwards", [0, 1])


def check(line, cache, **settings):
    result = packmul(f"check --device metal --json {line}", cache, **settings)
    assert result.returncode == 0, result.stderr
    assert "self-check" not in result.stderr
    return json.loads(result.stdout)


@ORDERS
def test_every_case_format_and_route(backwards, tmp_path):
    report = check("--quick", tmp_path, backwards=backwards)
    listed = json.loads(packmul("check --list --json", tmp_path).stdout)["cases"]
    assert {case["name"] for case in report["cases"]} == {
        case["name"] for case in listed if case["depth"] == "quick"
    }
    assert all(each["checks"] for kind in ("routes", "formats", "cases") for each in report[kind])
    families = {route["family"] for route in report["routes"]}
    assert families == {"vector", "rowwise", "matrix_f16", "matrix_f32", "gather"}


@ORDERS
def test_hard_cases_on_every_route(backwards, vetted):
    """All but those for repeated runs, in which an emulator cannot differ."""
    cases = "hard/[!r]*,hard/repeated-expert"
    report = check(f"--case {cases}", vetted, backwards=backwards)
    assert all(route["checks"] for route in report["routes"])


def test_every_format_on_every_kernel(vetted):
    report = check("--case formats/batch,formats/gather", vetted)
    assert min(each["checks"] for each in report["formats"]) == 4


def test_a_subnormal_scale_of_normal_weights_is_not_flushed(vetted):
    """MXFP8's smallest scale is 2^-127, and its codes reach 448."""
    report = check("--case formats/zero-weights --type mlx_mxfp8", vetted)
    reached = {route["family"] for route in report["routes"] if route["checks"]}
    assert reached == {"vector", "matrix_f16", "matrix_f32"}


def test_a_pipeline_that_allows_640_threads(vetted):
    """The emulator refuses a dispatch of more, and the widest route would like 1024."""
    report = check("--quick --case tiles/long --route *_w1024", vetted, threads=640)
    assert report["checks"] == 2


def test_the_passes_with_few_threads(vetted):
    cases = "experts/invalid,rounding/per-token,gather/invalid,epilogue/bias-long"
    report = check(f"--case {cases} --route *_r32_t*_s*,vector_r32_t8*,gather", vetted, threads=80)
    assert all(route["checks"] for route in report["routes"])


def run_program(program, **variables):
    variables |= {"PACKMUL_TEST_GPU": "metal", "PACKMUL_TEST_FILTER": "* on the GPU"}
    result = emulate(BUILD / "tests" / program, env=variables)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "[       OK ]" in output
    assert not any(word in output for word in ("SKIPPED", "FAILED", "ERROR", "self-check")), output


@pytest.mark.parametrize(
    "program",
    [
        *(f"core/test_{name}" for name in ["jobs", "limits", "products", "recordings", "threads"]),
        "core/test_matrix_scales",
        "core/test_prepared",
        "core/test_weights",
        "formats/test_weights",
        "plan/test_invariance",
        "products/test_hard",
    ],
)
def test_what_holds_for_any_gpu(program):
    run_program(program)


def test_random_products():
    run_program("products/test_properties", PACKMUL_TEST_SEEDS="0 40")
