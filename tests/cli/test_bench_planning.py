"""bench --cliffs, --startup and --time-limit, and the planner's regret."""

import math

import pytest
from invoke import fails, packmul, report, succeeds

SHAPE = ["--type", "q4_0", "-m", "40", "-k", "64"]
BRIEFLY = ["--seconds", "0.002"]


@pytest.mark.parametrize("more", [[], ["--experts", "5", "--used", "2"]])
def test_each_n_meets_its_likeliest_rivals(more):
    output = report("bench", *SHAPE, *more, "-n", "9,1..4,2", *BRIEFLY, "--cliffs")
    steps = {step["n"]: step for step in output["steps"]}
    times = {n: step["microseconds"] for n, step in steps.items()}
    assert list(steps) == [1, 2, 3, 4, 9]
    assert steps[9]["larger"] is steps[9]["two_calls"] is steps[1]["two_calls"] is None
    for n in (1, 2, 3, 4):
        assert times[steps[n]["larger"]["n"]] == min(times[i] for i in times if i > n)
    assert [steps[n]["two_calls"]["n"] for n in (2, 3)] == [1, 2]
    first = steps[4]["two_calls"]["n"]
    least = min(times[3] + times[1], 2 * times[2])
    assert times[first] + times[4 - first] == pytest.approx(least, rel=1e-4)
    ratios = [
        s[key]["speedup"] for s in steps.values() for key in ("larger", "two_calls") if s[key]
    ]
    assert all(0 < ratio["low"] <= ratio["median"] <= ratio["high"] for ratio in ratios)
    assert output["greatest_speedup"] == max(ratio["median"] for ratio in ratios)
    assert output["cliffs"] == sum(step["cliff"] for step in steps.values())


def test_cliffs_of_two_weights_as_text():
    options = ["--type", "q4_0,q8_0", "-n", "1,2", "--cliffs", "--tolerance", "1e15"]
    assert b"0 of 4 n are cliffs" in succeeds("bench", *SHAPE, *BRIEFLY, *options)


def test_startup_adds_up():
    output = report("bench", *SHAPE, "-n", "1,3", *BRIEFLY, "--startup")
    first, second = output["startups"]
    parts = [output["opening_seconds"], first["packing_seconds"], first["first_product_seconds"]]
    assert min(*parts, second["packing_megabytes_per_second"]) > 0
    assert output["first_result_seconds"] == pytest.approx(sum(parts), rel=1e-4)


@pytest.mark.parametrize(
    "mode", [[], ["--startup"], ["--cliffs"], ["--compare", "default", "batch-invariant"]]
)
def test_a_time_limit_that_is_over_leaves_the_first_case_alone(mode):
    options = [*SHAPE, "--type", "q4_0,q8_0,q5_0", "-n", "1", "--time-limit", "1e-12", *mode]
    result = packmul("bench", *options, "--json")
    assert result.returncode == 0
    assert b"leaves out the last 2 cases" in result.stderr
    assert b'"skipped_cases": 2' in result.stdout


def test_a_time_limit_leaves_out_routes_that_are_far_too_slow():
    options = ["bench", *SHAPE, "-m", "512", "-k", "512", "-n", "32", "--route", "*"]
    output = report(*options, "--time-limit", "1e-12")
    assert output["skipped_routes"] > 0
    assert "reference" not in {row["route"] for row in output["results"]}
    assert any(row["chosen"] for row in output["results"])


def test_regret_is_given_with_plans_and_without(tmp_path):
    home = {"XDG_CACHE_HOME": str(tmp_path)}
    options = [*SHAPE, "-n", "1", *BRIEFLY]
    untuned = report("bench", *options, env=home)["results"][0]["route"]
    plans = tmp_path / "cpu.plans"
    succeeds("tune", *options, "--export", plans, env=home)
    lines = plans.read_text().splitlines()
    plans.write_text(
        "".join(
            line.partition(" route=")[0] + (" route=reference\n" if " route=" in line else "\n")
            for line in lines
        )
    )
    succeeds("tune", "--import", plans, env=home)
    output = report("bench", *options, "--route", "*", env=home)
    times = {row["route"]: row["microseconds"] for row in output["results"]}
    for key, route in (("mean_regret", "reference"), ("mean_untuned_regret", untuned)):
        assert math.isclose(output[key], times[route] / min(times.values()), rel_tol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--cliffs", "--startup"], "only one"), (["--cliffs", "--vs", "ggml"], "does not go with")],
)
def test_wrong_options(options, words):
    assert words in fails("bench", *SHAPE, *options, status=2)
