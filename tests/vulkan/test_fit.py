"""benchmarks/fit_slowdowns.py, on made-up times whose slowdowns are known."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks/fit_slowdowns.py"
SLOWDOWNS = {"vector_i8.1x1.1x1x8.w4x0": 0.8, "direct.2x1.1x1x16.w1x0": 1.3}


def estimator():
    return Path(os.environ["PACKMUL_BUILD_DIR"]) / "vulkan_estimates"


def estimate(line):
    return subprocess.run([estimator()], input=line, capture_output=True, text=True, check=False)


def made_up_row(route, n, experts):
    case = {"format": "q4_K", "m": 768, "n": n, "k": 4096, "batch": 1}
    case |= {"experts": experts, "used": experts // 4}
    line = f"{route} {' '.join(map(str, case.values()))} 0\n"
    fixed, scaled = map(float, estimate(line).stdout.split())
    time = fixed + scaled * SLOWDOWNS[route]
    return {"class": "other", "route": route, "device_microseconds": time, **case}


def fit(tmp_path, *options):
    rows = [made_up_row(r, n, e) for r in SLOWDOWNS for n in (1, 64) for e in (0, 16)]
    sweep = tmp_path / "sweep.json"
    sweep.write_text(json.dumps({"results": rows}))
    command = [sys.executable, SCRIPT, sweep, "--estimator", estimator(), *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def slowdowns_in(result):
    assert result.returncode == 0, result.stderr
    found = re.findall(r'^\{"(\S+)", (\S+)\}', result.stdout, re.MULTILINE)
    return {route: float(value) for route, value in found}


def test_the_fit_finds_the_slowdowns(tmp_path):
    assert slowdowns_in(fit(tmp_path)) == SLOWDOWNS


def test_some_routes_are_fitted_alone(tmp_path):
    result = fit(tmp_path, "--route", "tiled*,direct*")
    assert slowdowns_in(result) == {"direct.2x1.1x1x16.w1x0": 1.3}


def test_a_pattern_that_matches_nothing_is_an_error(tmp_path):
    result = fit(tmp_path, "--route", "tiled*")
    assert result.returncode == 1
    assert "no time for a route that matches tiled*" in result.stderr


def test_a_route_that_declines_is_an_error():
    result = estimate("vector_i8.1x1.1x1x8.w4x0 f16 64 1 256 1 0 0 0\n")
    assert result.returncode == 1
    assert "the weights are not integers" in result.stderr
