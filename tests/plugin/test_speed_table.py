"""benchmarks/llama_speed.py. No test depends on how fast anything is."""

import os
import subprocess
import sys
from pathlib import Path

import models
import pytest
from ggml_api import folder, plugin

SCRIPT = Path(__file__).parents[2] / "benchmarks/llama_speed.py"


@pytest.fixture
def compare(tmp_path):
    models.write_random(tmp_path / "small.gguf", "llama")
    stand_in = tmp_path / "nvidia-smi"
    # The peak comes after more lines than a pipe holds.
    stand_in.write_text("#!/bin/sh\nyes 100 | head -50000\necho 700\necho 300\nexec sleep 1000\n")
    stand_in.chmod(0o755)
    environment = {k: v for k, v in os.environ.items() if k != "GGML_VK_VISIBLE_DEVICES"}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PACKMUL_DEVICE": "cpu"}

    def run(library, options):
        command = [sys.executable, SCRIPT, tmp_path / "small.gguf", "--plugin", library]
        command += ["--bench", folder().parent / "bin/llama-bench", "--", *options.split()]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run


def test_each_test_and_cost_has_a_row(compare):
    result = compare(plugin(), "-p 4 -n 2 -d 0,8 -fa 1 -r 2 -t 1")
    assert result.returncode == 0, result.stderr
    cells = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    rows = {name: [float(figure) for figure in figures[:2]] for _, name, *figures in cells}
    tests = ["pp4", "tg2", "pp4 at depth 8", "tg2 at depth 8"]
    assert list(rows)[:4] == [f"{test}, -fa 1, tokens/s" for test in tests]
    assert rows["GPU memory, MiB"] == [600, 600]
    assert min(rows["load, s"]) > 0
    for _, _, stock, ours, ratio in cells[:4]:
        assert float(ratio) == pytest.approx(float(ours) / float(stock), rel=1e-3, abs=0.01)


def test_a_plugin_that_does_not_load_gives_no_figures(compare, tmp_path):
    result = compare(tmp_path / "absent.so", "-p 4 -n 0 -r 1 -t 1")
    assert result.returncode == 1
    assert result.stderr.endswith("the plug-in did not load\n")
    assert "small" not in result.stdout
