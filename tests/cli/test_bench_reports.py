"""bench --compare, --baseline, --html and --svg, and a model's totals."""

import json
import re
from xml.etree import ElementTree

import pytest
from invoke import fails, packmul, report, require_vulkan, succeeds
from small_models import Type, write_gguf

SHAPE = ["--type", "q4_0", "-m", "40", "-k", "64"]
BRIEFLY = ["--seconds", "0.02"]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.mark.parametrize(
    "more", [[], ["--experts", "5", "--used", "2"], ["--type", "f16", "--batch", "3"]]
)
def test_chunks_are_verified_and_timed_in_pairs(more):
    sides = ["--compare", "f32,reference", "chunk=3"]
    output = report("bench", *SHAPE, *more, "-n", "7", *BRIEFLY, *sides)
    assert (output["a"]["precision"], output["b"]["precision"]) == ("f32", "int8")
    (row,) = output["comparisons"]
    assert row["a"]["route"] == "reference"
    assert row["pairs"] >= 6
    for ratio in (row["speedup"], row["control"]):
        assert 0 < ratio["low"] <= ratio["median"] <= ratio["high"]


@pytest.mark.parametrize("way", ["token", "static"])
def test_rounding_x_is_part_of_the_product(way):
    result = packmul(
        "bench", *SHAPE, "-n", "3", *BRIEFLY, "--round-x", way, env={"PACKMUL_PROFILE": "1"}
    )
    assert result.returncode == 0
    assert b"round" in result.stderr


def test_two_devices_compare():
    require_vulkan()
    sides = ["--disable", "matrix", "--compare", "cpu", "vulkan"]
    text = succeeds("bench", *SHAPE, "-n", "1", *BRIEFLY, *sides).decode()
    assert "B: vulkan, on vulkan:" in text
    assert re.search(r"(is \d+\.\d\d× faster|no difference)$", text)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--compare", "f32"], "two values"),
        (["--compare", "f32", "f8"], "'f8' is neither"),
        (["--compare", "f32", "chunk=0"], "above 0"),
        (["--compare", "f32", "f16", "--route", "*"], "does not go with"),
        (["--round-x", "token", "--vs", "ggml"], "ggml has no --round-x"),
        (["--dtype", "f16", "--vs", "ggml"], "only in f32"),
        (["--tolerance", "3"], "needs --baseline"),
        (["--html", "-"], "standard output"),
    ],
)
def test_wrong_options(options, words):
    assert words in fails("bench", *SHAPE, *options, status=2)


@pytest.fixture(scope="module")
def run():
    return report("bench", *SHAPE, "-n", "1,2,8", *BRIEFLY, "--floor")


def save(path, run, time=None, spread=0.0):
    copy = json.loads(json.dumps(run))
    for row in copy["results"] if time else []:
        row["microseconds"] = time
        row["low_microseconds"], row["high_microseconds"] = time - spread, time + spread
    path.write_text(json.dumps(copy))
    return path


@pytest.mark.parametrize(
    ("time", "spread", "more", "verdict"),
    [
        (110, 1, [], "slower"),
        (110, 12, [], "same"),
        (104, 0, [], "same"),
        (104, 0, ["--tolerance", "2"], "slower"),
        (80, 1, [], "faster"),
    ],
)
def test_a_regression_beyond_the_noise_fails(run, tmp_path, time, spread, more, verdict):
    old, new = save(tmp_path / "old", run, 100), save(tmp_path / "new", run, time, spread)
    result = packmul("bench", "--from", new, "--baseline", old, "--json", *more)
    assert result.returncode == (verdict == "slower")
    changes = json.loads(result.stdout)["baseline"]
    assert [row["verdict"] for row in changes["results"]] == [verdict] * 3
    assert changes["mean_speedup"] == pytest.approx(100 / time, rel=1e-4)


def test_a_live_run_meets_its_baseline(run, tmp_path):
    options = ["bench", *SHAPE, *BRIEFLY, "--baseline"]
    assert b"faster" in succeeds(*options, save(tmp_path / "slow", run, 1e9), "-n", "2")
    assert packmul(*options, save(tmp_path / "fast", run, 1e-6), "-n", "2").returncode == 1
    assert b"none of these cases" in packmul(*options, tmp_path / "slow", "-n", "3").stderr
    other_x = packmul(*options, tmp_path / "slow", "-n", "2", "--activations", "outliers")
    assert b"none of these cases" in other_x.stderr
    assert "not the whole output" in fails(*options, __file__)


def test_no_time_lies_below_the_floor(run):
    floor = run["floor"]
    for row in run["results"]:
        work = max(row[rate] / floor[rate] for rate in ("gigabytes_per_second", "teraflops"))
        least = floor["launch_microseconds"] + work * row["microseconds"]
        assert 0 < least <= row["microseconds"] * 1.001


def test_pages_are_self_contained_and_escape_names(run, tmp_path):
    name = '<script src="x">&\x1b'
    named = {**run, "device": {"name": name}, "peer": {"name": name, "version": "1"}}
    named["results"] = [
        {**row, "route": name, "class": name, "microseconds": time, "peer": {"microseconds": 90}}
        for row, time in zip(run["results"], (10, 20, 40), strict=True)
    ]
    page, picture = tmp_path / "page.html", tmp_path / "plot.svg"
    succeeds("bench", "--from", save(tmp_path / "run", named), "--html", page, "--svg", picture)
    text = page.read_text()
    assert not re.search(r'<script|<link|src="|href|url\(|\x1b', text)
    assert text.count("<svg") == 2
    assert text.count("<tr>") == 4
    marks = ElementTree.parse(picture).findall(f".//{SVG}circle")[1:]
    (x1, y1), (x2, y2), (x8, y8) = ((float(m.get("cx")), float(m.get("cy"))) for m in marks)
    assert x8 - x2 == pytest.approx(2 * (x2 - x1), abs=0.3)
    assert y1 - y2 == pytest.approx(y2 - y8, abs=0.3)
    assert y1 > y2


@pytest.mark.parametrize("head", ["output.weight", None])
def test_a_models_products_add_up(tmp_path, head):
    tensors = {f"blk.{i}.attn_q.weight": (Type.Q4_0, (8, 32)) for i in range(3)}
    tensors["token_embd.weight"] = (Type.Q8_0, (11, 32))
    if head:
        tensors[head] = (Type.F16, (11, 32))
    write_gguf(tmp_path / "m.gguf", tensors)
    passes = report("bench", tmp_path / "m.gguf", *BRIEFLY)["passes"]
    assert [each["tokens"] for each in passes] == [1, 512]
    for each in passes:
        shapes = each["shapes"]
        found = {(shape["format"], shape["n"], shape["count"]) for shape in shapes}
        assert found == {("q4_0", each["tokens"], 3), ("f16" if head else "q8_0", 1, 1)}
        total = sum(shape["count"] * shape["microseconds"] for shape in shapes)
        assert each["microseconds"] == pytest.approx(total, rel=1e-4)
        assert sum(shape["share"] for shape in shapes) == pytest.approx(1, rel=1e-4)
