"""tune, explain, --batch-invariant, the profile, and the self-check on a faulty driver."""

import signal
import subprocess

import numpy as np
import pytest
from invoke import command_line, fails, multiply, packmul, report, require_vulkan, succeeds
from small_models import Type, write_gguf

SHAPE = ["--type", "q4_0", "-m", "40", "-k", "64"]
BRIEFLY = ["--seconds", "0.05"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/packmul"


def explained(*options, **more):
    return report("explain", "--estimates", *options, **more)["products"]


def basis(*options, **more):
    return explained(*SHAPE, "-n", "1", *options, **more)[0]["basis"]


def test_plans_are_used_unless_they_are_ignored(cache):
    assert basis() == "estimate"
    assert b"1 plan in" in succeeds("tune", *SHAPE, "-n", "1", *BRIEFLY)
    (saved,) = cache.glob("*.plans")
    assert "product format=q4_0 m=40 k=64 kind=packed" in saved.read_text()
    assert basis() == "plan"
    assert basis("--untuned") == basis(env={"PACKMUL_UNTUNED": "1"}) == "estimate"
    assert basis("--precision", "f32") == "estimate"
    assert basis("--batch-invariant") == "invariant"
    assert basis("--route", "reference") == "forced"


@pytest.mark.parametrize("limits", [[], ["--limits", "allocation=16384"]])
def test_every_class_of_case_is_tuned_as_bench_runs_it(tmp_path, limits):
    cases = tmp_path / "cases.tsv"
    cases.write_text(
        "batch q4_K 300 9 256\nmoe q8_0 70 3 64 1 5 2\nattention f16 33 5 72 3\n"
        "thin f32 1 16 256\nbatch mlx_mxfp4 17 2 64 3\n"
    )
    result = packmul("tune", "--cases", cases, *BRIEFLY, *limits)
    assert (result.returncode, result.stderr) == (0, b"")
    assert [row["basis"] for row in explained("--cases", cases, *limits)] == ["plan"] * 5


def test_a_model_gets_intervals_without_gaps(tmp_path):
    write_gguf(tmp_path / "m.gguf", {f"blk.{i}.w": (Type.Q4_0, (2, 32)) for i in range(3)})
    plans = report("tune", tmp_path / "m.gguf", "--seconds", "1000")["plans"]
    assert [plan["first_n"] for plan in plans] == [1] + [p["last_n"] + 1 for p in plans[:-1]]
    assert plans[-1]["last_n"] is None


def test_tuners_at_once_lose_nothing(cache):
    lines = [
        command_line("tune", "--device", "cpu", *SHAPE, "-n", n, *BRIEFLY) for n in range(1, 7)
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    tuners = [subprocess.Popen(line, **pipes) for line in lines]
    messages = [tuner.communicate()[1] for tuner in tuners]
    for tuner, message in zip(tuners, messages, strict=True):
        # On a slow disk one may give up waiting for the others, but it must say so.
        if b"keeps it locked" in message:
            subprocess.run(tuner.args, **pipes, check=True)
        else:
            assert tuner.returncode == 0, message
    assert [row["basis"] for row in explained(*SHAPE, "-n", "1..6")] == ["plan"] * 6
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".plans"]


def test_ctrl_c_keeps_what_was_found(tmp_path):
    cases = tmp_path / "cases.tsv"
    cases.write_text("a q4_0 40 1 64\n" + "".join(f"b f16 {m} 64 2048\n" for m in range(900, 999)))
    line = command_line("tune", "--device", "cpu", "--cases", cases, "--seconds", "1000")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tuner:
        next(row for row in tuner.stdout if row.startswith(b"q4_0"))
        tuner.send_signal(signal.SIGINT)
        assert b"interrupted" in tuner.communicate()[1]
    assert tuner.returncode == 130
    assert basis() == "plan"


def test_export_and_import(tmp_path):
    plans = tmp_path / "cpu.plans"
    succeeds("tune", *SHAPE, "-n", "1", *BRIEFLY, "--threads", "1", "--export", plans)
    assert succeeds("tune", "--threads", "1", "--export", "-") == plans.read_bytes()
    assert basis("--threads", "3") == "estimate"
    assert report("tune", "--threads", "3", "--import", plans)["imported"] == 1
    assert basis("--threads", "3") == "plan"
    plans.write_text(plans.read_text().replace("device: ", "device: another "))
    assert "--any-device" in fails("tune", "--import", plans)
    assert b"Imported 1 plan." in succeeds("tune", "--import", plans, "--any-device")
    assert "packmul-plans 1" in fails("tune", "--import", __file__)
    assert "cannot write" in fails("tune", *SHAPE, "--export", tmp_path / "no/folder")


def test_explain_times_the_candidates_and_says_why_others_decline():
    (product,) = report("explain", *SHAPE, "-n", "3", "--precision", "f32", *BRIEFLY)["products"]
    assert product["route"] == product["candidates"][0]["route"]
    for route in product["candidates"]:
        assert (route["declined"] is None) == (route["microseconds"] is not None)
        assert route["precision"] == "f32" or "less precise" in route["declined"]
    assert b"it has the least estimate" in succeeds("explain", *SHAPE, "-n", "3", "--estimates")
    assert "name a product" in fails("explain", status=2)


def test_run_gives_a_token_the_same_bits_in_any_batch(tmp_path):
    write_gguf(tmp_path / "m.gguf", {"w": (Type.Q4_0, (48, 1024))})
    x = np.random.default_rng(2).standard_normal((70, 1024), np.float32)
    options = [tmp_path, "--batch-invariant"]
    together = multiply(tmp_path / "m.gguf", "w", x, *options)
    for rows in (slice(5, 6), slice(60, 63)):
        alone = multiply(tmp_path / "m.gguf", "w", x[rows], *options)
        assert alone.tobytes() == together[rows].tobytes()


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_the_profile_counts_each_replay(device):
    if device == "vulkan":
        require_vulkan()
    options = ["bench", *SHAPE, "-n", "1,2", "--device", device, "--disable", "matrix"]
    options += ["--seconds", "1000", "--warmup", "1e-9"]
    assert b"profile" not in packmul(*options, env={"PACKMUL_PROFILE": "0"}).stderr
    lines = packmul(*options, env={"PACKMUL_PROFILE": "1"}).stderr.decode().splitlines()
    assert lines[-4].startswith("packmul profile of ")
    rows = [line.split() for line in lines[-2:]]
    assert sorted(row[:5] for row in rows) == [["q4_0", "40", n, "64", "1"] for n in "12"]
    # Three single products to verify and pace, then one recording of 64: 7 samples, after two
    # untimed runs, or after one if the machine is slow.
    assert {int(row[5]) for row in rows} <= {3 + 8 * 64, 3 + 9 * 64}
    assert sum(float(row[8].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.2)


def test_the_self_check_catches_lavapipes_faulty_width():
    require_vulkan()
    wide = {"LP_NATIVE_VECTOR_WIDTH": "1024", "PACKMUL_DEVICE": "vulkan"}
    options = ["bench", *SHAPE, "-n", "1", "--precision", "f32", *BRIEFLY]
    if "1024 bits" not in report(*options, env=wide)["device"]["name"]:
        pytest.skip("the Vulkan device is not lavapipe")
    again = packmul(*options, "--verbose", env=wide)
    assert again.returncode == 0
    assert b"the driver miscomputes the vector_f32 routes" in again.stderr
    assert b"self-check of" not in again.stderr
    (product,) = explained(*SHAPE, "-n", "1", "--precision", "f32", env=wide)
    faulty = next(route["route"] for route in product["candidates"] if route["miscomputes"])
    assert packmul(*options, "--route", faulty, env=wide).returncode == 1
    mended = packmul(*options, "--disable", "subgroup", env=wide)
    assert mended.returncode == 0
    assert b"miscomputes" not in mended.stderr
