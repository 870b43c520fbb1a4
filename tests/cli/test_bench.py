"""packmul bench: its cases, figures and peer. No test depends on how fast anything is."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from invoke import command_line, fails, packmul, report, require_vulkan, succeeds
from small_models import write_gguf

CASES = Path(__file__).parents[2] / "benchmarks" / "cases.tsv"
BRIEFLY = ["--seconds", "0.02"]
SHAPE = ["--type", "q4_K", "-m", "48", "-k", "256"]
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "int8": 1e-2}
# Kernels for matrix units take lavapipe long to compile, and nothing here depends on them.
ON_VULKAN = {"PACKMUL_DEVICE": "vulkan", "PACKMUL_DISABLE": "matrix"}
EVERY_CLASS = """\
# class type m n k batch experts used other target floor
decode\tq4_K\t48\t1\t256\t1\t0\t0\t-\t15.5\t12.5

attention f16 32 2 64 3 0 0 7 - -
moe q4_K 16 2 256 1 9 4 7 40 25
"""


def rows(*options, **more):
    return report("bench", *BRIEFLY, *options, **more)["results"]


def shapes(results):
    return [tuple(row[key] for key in ("class", "format", "m", "n", "k")) for row in results]


def needs_ggml():
    if not os.environ.get("PACKMUL_GGML_DIR"):
        pytest.skip("PACKMUL_GGML_DIR is not set")


def newest_ggml():
    if not os.environ.get("PACKMUL_TEST_LLAMA_CPP"):
        pytest.skip("the newest llama.cpp is not built")
    return f"{os.environ['PACKMUL_TEST_LLAMA_CPP']}/bin"


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "cases.tsv"
    path.write_text(EVERY_CLASS)
    return path


def test_no_arguments_run_the_built_in_cases():
    lines = succeeds("bench").decode().splitlines()
    assert lines[1].startswith("Reading memory on ")
    assert " ".join(lines[3].split()) == "class type m n k batch us GB/s TFLOPS error route"
    assert [line.split()[1] for line in lines[4:10]] == ["q4_K"] * 3 + ["q6_K"] * 3


def test_lists_of_formats_and_tokens():
    results = rows("--type", "Q8_0,mlx_mxfp4", "-m", "8", "-k", "32", "-n", "1..2,200")
    assert shapes(results) == [
        (name, kind, 8, n, 32)
        for kind in ("q8_0", "mlx_mxfp4")
        for name, n in (("decode", 1), ("batch", 2), ("prefill", 200))
    ]


@pytest.mark.parametrize(
    ("options", "name", "weight_bytes", "products"),
    [
        (SHAPE, "decode", 48 * 144, 1),
        ([*SHAPE, "--batch", "3"], "decode", 3 * 48 * 144, 3),
        ([*SHAPE, "--experts", "20", "--used", "5"], "moe", 5 * 48 * 144, 5),
        ([*SHAPE, "--type", "f16", "--batch", "3"], "attention", 3 * 48 * 512, 3),
    ],
)
def test_rates_follow_from_the_time(options, name, weight_bytes, products):
    (row,) = rows(*options, "-n", "1", "--precision", "f32")
    assert row["class"] == name
    assert row["failure"] is None
    assert 0 < row["error"] < 1e-5
    assert row["gigabytes_per_second"] * row["microseconds"] == pytest.approx(
        weight_bytes / 1e3, rel=1e-4
    )
    assert row["teraflops"] * row["microseconds"] == pytest.approx(
        2 * 48 * 256 * products / 1e6, rel=1e-4
    )
    assert 0 < row["device_microseconds"] <= row["microseconds"]


def test_the_method_is_whole_unless_the_budget_cuts_it():
    (whole,) = rows(*SHAPE, "-n", "1", "--seconds", "1e6")
    assert [whole[key] for key in ("products", "samples", "copies", "cut")] == [64, 7, 64, False]
    (cut,) = rows(*SHAPE, "-n", "1", "--seconds", "1e-9")
    assert [cut[key] for key in ("products", "samples", "copies", "cut")] == [1, 1, 1, True]
    assert b"The method was cut" in succeeds("bench", *SHAPE, "-n", "1", "--seconds", "1e-9")


def test_activations_with_outliers(tmp_path):
    options = [*SHAPE, "-n", "3", "--precision", "f32"]
    (usual,) = rows(*options)
    (row,) = rows(*options, "--activations", "outliers")
    assert (usual["activations"], row["activations"]) == ("gaussian", "outliers")
    # The same x would give the same bits, and so the same error.
    assert usual["error"] != row["error"] < 1e-5
    text = succeeds("bench", *options, *BRIEFLY, "--activations", "outliers").decode()
    heading, line = text.splitlines()[3:5]
    assert heading.index("activations") == line.index("outliers")

    table = tmp_path / "cases.tsv"
    table.write_text("class type m n k activations\na f16 8 1 64 gaussian\nb f16 8 1 64 -\n")
    results = rows("--cases", table, "--activations", "outliers")
    assert [row["activations"] for row in results] == ["gaussian", "outliers"]


def test_a_file_of_cases(table):
    results = rows("--cases", table)
    assert [row["class"] for row in results] == ["decode", "attention", "moe"]
    assert [row["target_microseconds"] for row in results] == [15.5, None, 40]
    assert [row["floor_microseconds"] for row in results] == [12.5, None, 25]
    assert [(row["batch"], row["experts"], row["used"]) for row in results[1:]] == [
        (3, 0, 0),
        (1, 9, 4),
    ]
    for option in (["--class", "m*"], ["--type", "q4_k", "-n", "2"]):
        assert shapes(rows("--cases", table, *option)) == [("moe", "q4_K", 16, 2, 256)]
    assert "leave none" in fails("bench", "--cases", table, "--class", "prefill")


def test_json_keeps_a_name_as_text(table):
    table.write_bytes(b'</a>"\\\x1b\x7f\xff\xe2\x80\xae\xc3\xa9 f16 8 1 32\n')
    text = succeeds("bench", "--cases", table, *BRIEFLY, "--json").decode()
    assert json.loads(text)["results"][0]["class"] == '</a>"\\\x1b\x7f\ufffd\u202e\u00e9'
    assert "<" not in text
    assert text.replace("\n", "").isprintable()


def test_a_run_that_is_killed_keeps_its_finished_rows():
    options = [*SHAPE, "-n", "1..1000", "--seconds", "0.1", "--device", "cpu", "--json"]
    with subprocess.Popen(command_line("bench", *options), stdout=subprocess.PIPE) as process:
        text = b""
        while not text.endswith(b"\n    }"):
            more = process.stdout.read1()
            assert more
            text += more
        process.kill()
    assert json.loads(text + b"]}")["results"][0]["n"] == 1


def test_the_projects_cases_are_readable():
    results = rows("--cases", CASES, "--class", "thin", "--type", "q8_0")
    assert shapes(results) == [("thin", "q8_0", 32, 512, 5120)]
    assert results[0]["floor_microseconds"] < results[0]["target_microseconds"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("decode q4_K 48 one 256", "n is 'one'"),
        ("decode q4_K 48 1 0", "at least 1"),
        ("decode", "a case needs"),
        ("decode q9 48 1 256", "q9"),
        ("decode q4_K 48 1 100", "256"),
        ("moe q4_K 48 1 256 1 4 5", "more experts"),
        ("attention q4_K 48 1 256 2", "attention takes"),
        ("decode q4_K 48 1 256 1 0 0 1 soon", "target is 'soon'"),
    ],
)
def test_a_bad_case_is_named_before_anything_runs(table, line, words):
    table.write_text(f"{EVERY_CLASS}{line}\n")
    message = fails("bench", "--cases", table)
    assert "cases.tsv:6: " in message
    assert words in message


def test_a_model(tmp_path):
    write_gguf(tmp_path / "small.gguf")
    results = rows(tmp_path / "small.gguf", "-n", "2", "--tensor", "*.weight")
    assert [(row["tensor"], row["m"], row["k"], row["used"]) for row in results] == [
        ("blk.0.attn_q.weight", 5, 96, 0),
        ("blk.0.ffn_up_exps.weight", 7, 64, 3),
        ("output.weight", 9, 33, 0),
    ]


def test_a_wrong_result_fails_the_run_and_the_rest_goes_on(tmp_path):
    path = tmp_path / "small.gguf"
    first_weight = write_gguf(path)["output.weight"][0].astype("float16").tobytes()
    path.write_bytes(path.read_bytes().replace(first_weight, b"\xff" * len(first_weight)))
    result = packmul("bench", path, *BRIEFLY, "-n", "1,2", "--json")
    assert result.returncode == 1
    output = json.loads(result.stdout)
    assert output["failures"] == 2
    for row in output["results"]:
        assert (
            (row["tensor"] == "output.weight") == bool(row["failure"]) == (not row["microseconds"])
        )


def test_a_sweep_of_routes():
    require_vulkan()
    (usual,) = rows(*SHAPE, "-n", "2", env=ON_VULKAN)
    routes = report("check", "--route", "*", "--case", "gather/bf16", env=ON_VULKAN)["routes"]
    one_of_each = {route["family"]: route["name"] for route in routes if route["name"] != "gather"}
    patterns = ",".join([usual["route"], *one_of_each.values()])
    results = rows(*SHAPE, "-n", "2", "--route", patterns, env=ON_VULKAN)
    assert len(results) > 2
    assert [row["route"] for row in results if row["chosen"]] == [usual["route"]]
    assert results == sorted(results, key=lambda row: row["microseconds"])
    for row in results:
        assert row["error"] < TOLERANCES[row["precision"]]
        assert row["estimated_microseconds"] > 0
    strict = rows(*SHAPE, "-n", "2", "--route", patterns, "--precision", "f32", env=ON_VULKAN)
    assert {row["route"] for row in strict} == {
        row["route"] for row in results if row["precision"] == "f32"
    }


@pytest.mark.parametrize(("device", "newest"), [("cpu", False), ("cpu", True), ("vulkan", False)])
def test_against_ggml(table, device, newest):
    needs_ggml()
    if device == "vulkan":
        require_vulkan()
    env = ON_VULKAN if device == "vulkan" else {}
    options = ["--cases", table, "--vs", "ggml", *BRIEFLY]
    if newest:
        options += ["--ggml-dir", newest_ggml()]
    output = report("bench", *options, env=env, release=device == "vulkan")
    assert output["peer"]["version"].startswith("1." if newest else "0.")
    assert output["peer"]["device"].lower().startswith(device)
    ratios = []
    for row in output["results"]:
        peer = row["peer"]
        assert peer["failure"] is None
        assert 0 < peer["error"] < 2e-2
        assert peer["ratio"] == pytest.approx(peer["microseconds"] / row["microseconds"], rel=1e-4)
        ratios.append(peer["ratio"])
    assert output["mean_ratio"] == pytest.approx(math.prod(ratios) ** (1 / 3), rel=1e-4)


def instruction_sets_of(folder):
    """Asks ggml by other functions than the command does."""
    script = """
import ctypes, sys
ctypes.CDLL(sys.argv[1] + "/libggml-base.so")
cpu = ctypes.CDLL(sys.argv[1] + "/libggml-cpu.so")
cpu.ggml_cpu_init()
print(*(name for name in sys.argv[2:] if getattr(cpu, "ggml_cpu_has_" + name)()))
"""
    names = ["sse3", "avx2", "avx_vnni", "avx512_vnni", "neon", "dotprod", "matmul_int8"]
    return set(
        subprocess.check_output([sys.executable, "-c", script, folder, *names]).decode().split()
    )


@pytest.mark.parametrize("newest", [False, True])
def test_a_peer_with_fewer_instruction_sets_is_called_unfair(tmp_path, newest):
    needs_ggml()
    folder = newest_ggml() if newest else os.environ["PACKMUL_GGML_DIR"]
    theirs = instruction_sets_of(folder)
    options = ["bench", *SHAPE, "-n", "1", *BRIEFLY, "--vs", "ggml", "--ggml-dir", folder]
    result = packmul(*options, "--json")
    output = json.loads(result.stdout)
    assert theirs <= {name.lower() for name in output["peer"]["features"]}
    equals = {"matmul_int8": "i8mm", "avx512_vnni": "avx_vnni"}
    theirs |= {equals[name] for name in theirs & equals.keys()}
    lacks = [name for name in output["device"]["features"] if name not in theirs]
    assert output["peer"]["lacks"] == lacks
    if lacks:
        words = f"does without {','.join(lacks)}"
        assert f"warning: this ggml {words}" in result.stderr.decode()
        text = succeeds(*options).decode()
        assert ",".join(output["peer"]["features"]) in text.splitlines()[0]
        assert words in text.split("Geometric mean")[1]
        succeeds("bench", "--from", "-", "--svg", tmp_path / "plot", input=result.stdout)
        assert f", no {lacks[0]}<" in (tmp_path / "plot").read_text()
    fair = packmul(*options, "--disable", ",".join(lacks))
    assert (fair.returncode, fair.stderr) == (0, b"")
    assert b"unfair" not in fair.stdout


def test_a_peer_that_leaves_a_gpus_features_unused_is_called_unfair():
    needs_ggml()
    require_vulkan()
    env = {**ON_VULKAN, "GGML_VK_DISABLE_INTEGER_DOT_PRODUCT": "1"}
    output = report("bench", *SHAPE, "-n", "1", *BRIEFLY, "--vs", "ggml", env=env, release=True)
    assert set(output["peer"]["lacks"]) == {"integer_dot"} & set(output["device"]["features"])
    assert output["peer"]["features"]


def test_ggml_gets_the_same_outliers():
    """Its output is judged by the same reference as ours."""
    needs_ggml()
    options = [*SHAPE, "--type", "f32", "-n", "3", "--activations", "outliers", "--vs", "ggml"]
    (row,) = rows(*options)
    assert row["peer"]["failure"] is None
    assert row["peer"]["error"] < 1e-5


def test_ggml_has_a_barrier_between_all_its_products():
    needs_ggml()
    require_vulkan()
    options = [*SHAPE, "-n", "1", "--vs", "ggml", "--seconds", "1e6", "--warmup", "1e-6"]
    result = packmul("bench", *options, env={**ON_VULKAN, "GGML_VK_SYNC_LOGGER": "1"})
    assert result.returncode == 0
    log = [
        line for line in result.stderr.decode().splitlines() if "MUL_MAT" in line or line == "sync"
    ]
    last_graph = log[-127:]
    assert [int(line.split()[0]) for line in last_graph[::2]] == list(range(64))
    assert set(last_graph[1::2]) == {"sync"}


def test_a_format_that_ggml_lacks_has_no_ratio():
    needs_ggml()
    result = packmul(
        "bench", *SHAPE, "--type", "et_int8", "-n1", "--vs", "ggml", *BRIEFLY, "--json"
    )
    assert result.returncode == 0
    output = json.loads(result.stdout)
    assert "has no et_int8" in output["results"][0]["peer"]["failure"]
    assert output["mean_ratio"] is None


def test_ggml_must_have_the_same_hardware():
    needs_ggml()
    require_vulkan()
    result = packmul("bench", "--vs", "ggml", env={**ON_VULKAN, "GGML_VK_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert b"has no vulkan device" in result.stderr


def test_a_missing_ggml(tmp_path):
    assert str(tmp_path) in fails("bench", "--vs", "ggml", "--ggml-dir", tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-m", "4"], "needs --type, -m and -k"),
        (["model.gguf", "--cases", "cases.tsv"], "not both"),
        (["--cases", "cases.tsv", "-k", "32"], "do not go with --cases"),
        ([*SHAPE, "--used", "2"], "--used needs"),
        ([*SHAPE, "-n", "5..3"], "-n takes"),
        ([*SHAPE, "-n", "1..99999"], "-n takes"),
        ([*SHAPE, "--route", "nothing"], "no route matches"),
        ([*SHAPE, "--round-x", "token", "--activations", "outliers"], "has no outliers"),
        (["--type", "q9_9"], "q9_9"),
        (["--tensor", "output.weight"], "needs MODEL"),
    ],
)
def test_usage_errors(options, words):
    assert words in fails("bench", *options, status=2)
