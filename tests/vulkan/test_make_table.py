"""benchmarks/make_table.py, on the committed sweeps and on made-up ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2]
TABLES = "src/plan/tables"
DEVICE = {"backend": "vulkan", "architecture": "amd-74xx", "name": "A card", "driver": "1.0"}
HELD_OUT = {"m": 5120, "k": 5120}


def make_table(root, *arguments):
    command = [sys.executable, SOURCE / "benchmarks/make_table.py", "--root", root, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def row(route, time, modelled, estimated=1, **sizes):
    case = {"format": "q4_K", "m": 64, "n": 1, "k": 256, "batch": 1, "experts": 0, "used": 0}
    case["dtype"] = "f32"
    times = {"device": time, "modelled": modelled, "estimated": estimated}
    times = {f"{name}_microseconds": value for name, value in times.items()}
    return case | sizes | times | {"route": route, "family": route, "precision": "int8"}


def sweep(file, *rows, device=DEVICE):
    file.write_text(json.dumps({"device": device, "results": rows}))
    return file


def tables_in(root):
    return {file.name: file.read_text() for file in (root / TABLES).iterdir()}


def test_the_committed_tables_come_from_the_committed_sweeps(tmp_path):
    for file in (SOURCE / "benchmarks/sweeps").iterdir():
        assert make_table(tmp_path, file).returncode == 0
    assert tables_in(tmp_path) == tables_in(SOURCE)


def test_a_table_has_each_time_as_a_percentage_of_the_models(tmp_path):
    rows = [row("a", 3, 2), row("b", 2, 4), row("c", 7, 7), row("a", None, 2, n=8)]
    rows += [row("b", 9, 3, n=8), row("a", 1, 1, **HELD_OUT), row("a", 1, 2, dtype="f16")]
    assert make_table(tmp_path, sweep(tmp_path / "s.json", *rows)).returncode == 0
    tables = tables_in(tmp_path)
    assert tables["all.inc"] == '#include "plan/tables/vulkan-amd-74xx.inc"\n'
    assert [line for line in tables["vulkan-amd-74xx.inc"].splitlines() if "q4_K" in line] == [
        '{"q4_K", 64, 1, 256, 1, 0, 0, PM_F16, (const uint16_t[]){50,50,0,0}},',
        '{"q4_K", 64, 1, 256, 1, 0, 0, PM_F32, (const uint16_t[]){100,150,50,100}},',
        '{"q4_K", 64, 8, 256, 1, 0, 0, PM_F32, (const uint16_t[]){300,0,300,0}},',
    ]


def test_what_bench_writes_is_enough(tmp_path):
    command = [Path(os.environ["PACKMUL_BUILD_DIR"]) / "packmul", "bench", "--json"]
    command += ["--device", "vulkan", "--type", "q4_0", "-m", "32", "-n", "1", "-k", "256"]
    command += ["--seconds", "0.01", "--route", "vector_f32.1x1.1x1x1.w1x0"]
    file = tmp_path / "s.json"
    file.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    assert make_table(tmp_path, file).returncode == 0
    architecture = json.loads(file.read_text())["device"]["architecture"]
    assert '{"q4_0", 32, 1, 256, ' in tables_in(tmp_path)[f"vulkan-{architecture}.inc"]
    assert "precision f32" in make_table(tmp_path, "--losses", file).stdout


def test_a_slow_case_is_named_until_another_sweep_mends_it(tmp_path):
    slow = sweep(tmp_path / "a.json", *(row("a", 4 if n == 3 else 1, 1, n=n) for n in (1, 2, 3)))
    (warning,) = make_table(tmp_path, slow).stderr.splitlines()
    assert warning.endswith("asleep during q4_K 64 3 256 1 0 0 f32")
    again = sweep(tmp_path / "b.json", row("a", 1, 1, n=3))
    assert make_table(tmp_path, again, slow).stderr == ""


def test_two_architectures_make_no_table(tmp_path):
    first = sweep(tmp_path / "a.json", row("a", 1, 1))
    other = sweep(tmp_path / "b.json", row("a", 1, 1), device=DEVICE | {"architecture": "amd-73xx"})
    result = make_table(tmp_path, first, other)
    assert result.returncode == 1
    assert "one architecture" in result.stderr


def test_losses_are_geometric_means_against_the_best_route(tmp_path):
    rows = [row("a", 100, 2, 2), row("b", 121, 3, 1)]
    rows += [row("a", 144, 1, 2, n=2), row("b", 100, 2, 1, n=2)]
    result = make_table(tmp_path, "--losses", sweep(tmp_path / "s.json", *rows))
    (line,) = result.stdout.splitlines()[1:]
    assert " ".join(line.split()) == "other 2 all routes 20.0% 10.0% 21.0% q4_K 64 1 256 1 0 0 f32"
    assert not (tmp_path / TABLES).exists()
