"""The unchanged kernels and host code against float64, on the emulator."""

import json
from fnmatch import fnmatch

import pytest

# These have millions of tokens or weights, or repeat a run in which an emulator cannot differ.
TOO_LONG = ["limits/grid-*", "limits/binding*", "hard/repeatable*"]


def passed(result):
    assert result.returncode == 0, result.stderr
    assert "self-check" not in result.stderr
    return json.loads(result.stdout)


def unreached(report, kind):
    reached = {each["name"] for each in report[kind] if each["checks"]}
    return {each["name"] for each in report[kind]} - reached


def test_every_case_and_format(check):
    cases = [
        case["name"]
        for case in passed(check("--list"))["cases"]
        if case["depth"] == "quick" and not any(fnmatch(case["name"], each) for each in TOO_LONG)
    ]
    report = passed(check(f"--quick --case {','.join(cases)}"))
    assert {case["name"] for case in report["cases"]} == set(cases)
    assert not unreached(report, "cases") | unreached(report, "formats")


@pytest.mark.parametrize("backwards", [0, 1])
@pytest.mark.parametrize("card", ["9.0", "8.6"])
def test_every_route(check, card, backwards):
    """A long k goes round each ring of stages, and a short grid takes several launches."""
    settings = {"cards": card, "backwards": backwards, "grid": 8}
    report = passed(
        check("--case tiles/long,tiles/tall,gather/f16 --type q4_K -n 7,19", **settings)
    )
    if rest := unreached(report, "routes"):
        line = f"--case types/x-bf16,unpacked/values --type q2_K,f16 -n 35 --route {','.join(rest)}"
        rest &= unreached(passed(check(line, **settings)), "routes")
    assert all(route.startswith("shallow.") for route in rest)
    line = "--case short-k/*,formats/short --type q2_0,f16 --route shallow.* --full"
    assert not rest & unreached(passed(check(line, **settings)), "routes")


def test_experts_and_passes_backwards_on_a_small_card(check):
    cases = "experts/*,rounding/*,gather/*,unpacked/*,formats/batch"
    report = passed(check(f"--quick --case {cases}", cards="8.6", backwards=1))
    assert not unreached(report, "cases") | unreached(report, "formats")


@pytest.mark.parametrize("barrier", ["block_sync", "warp_sync"])
def test_the_kernels_fail_without_their_barriers(check, barrier):
    start = '#include "instructions.cuh"\n'
    edit = {"replace": start, "by": f"{start}#define {barrier}() (void)0\n"}
    result = check("--quick --case hard/one-tile", backwards=1, **edit)
    is_wrong = result.returncode == 1 and json.loads(result.stdout)["failures"]
    assert is_wrong or "CUDA emulator: " in result.stderr, result.stderr
