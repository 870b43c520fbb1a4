#!/usr/bin/env python3
"""Runs llama-bench without the plug-in and with it, in turn, and prints both in one table.

    llama_speed.py model.gguf -- -fa 1 -p 16,512 -n 128 -r 5

What follows -- goes to llama-bench. Speeds are the medians of its repetitions in all rounds. The
load is the time until its first warm-up starts. Memory is the most that polling saw. The GPU's is
what nvidia-smi gives for the first card, less what was in use before; it needs that program.
It comes from one more run, since polling so often could slow the tests.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

HOST_POLL_SECONDS = 0.05
# Each test has its own context. That of a prompt is the largest, and may last a tenth of a second.
GPU_POLL_MILLISECONDS = 10
FIRST_TEST = re.compile(r"llama-bench: benchmark \d+/\d+: .* run")
HOST_MEMORY = {"RssAnon": "private memory, MiB", "RssFile": "pages of files, MiB"}
Samples = dict[str, list[float]]
Test = dict[str, Any]


def watch_host(process: subprocess.Popen[str], peaks: dict[str, float]) -> None:
    while process.returncode is None:
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            for field, kibibytes in re.findall(r"(RssAnon|RssFile):\s*(\d+)", status):
                name = HOST_MEMORY[field]
                peaks[name] = max(peaks.get(name, 0), int(kibibytes) / 1024)
        time.sleep(HOST_POLL_SECONDS)


def run_bench(command: list[str], plugin: Path | None) -> tuple[list[Test], dict[str, float]]:
    """Gives llama-bench's tests, and what the run cost."""
    environment = {k: v for k, v in os.environ.items() if k != "GGML_BACKEND_PATH"}
    if plugin:
        environment["GGML_BACKEND_PATH"] = str(plugin.resolve())
    costs: dict[str, float] = {}
    log = []
    with tempfile.TemporaryFile("w+") as output:
        start = time.monotonic()
        with subprocess.Popen(
            command, env=environment, stdout=output, stderr=subprocess.PIPE, text=True
        ) as process:
            watcher = threading.Thread(target=watch_host, args=(process, costs))
            watcher.start()
            for line in process.stderr or ():
                log.append(line)
                if FIRST_TEST.match(line):
                    costs.setdefault("load, s", time.monotonic() - start)
        watcher.join()
        output.seek(0)
        tests = [json.loads(line) for line in output if line.startswith("{")]
    if process.returncode != 0 or not tests:
        sys.exit(f"{''.join(log[-20:])}llama-bench ended with status {process.returncode}")
    # llama.cpp runs on without a plug-in that fails to load.
    if any(("Packmul" in test["backends"]) != bool(plugin) for test in tests):
        sys.exit(f"{''.join(log[:20])}the plug-in {'did not load' if plugin else 'is preloaded'}")
    return tests, costs


def measure_gpu_memory(command: list[str], plugin: Path | None, samples: Samples) -> None:
    query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    polling = ["nvidia-smi", *query, f"--loop-ms={GPU_POLL_MILLISECONDS}"]
    with subprocess.Popen(polling, stdout=subprocess.PIPE, text=True) as watcher:
        assert watcher.stdout
        before = watcher.stdout.readline().strip()
        # A full pipe would stop the polling.
        lines: list[str] = []
        reader = threading.Thread(target=lines.extend, args=(watcher.stdout,))
        reader.start()
        try:
            run_bench(command, plugin)
        finally:
            watcher.terminate()
            reader.join()
    seen = [int(line) for line in lines if line.strip().isdigit()]
    if before.isdigit() and seen:
        samples["GPU memory, MiB"].append(max(seen) - int(before))


def name_of(test: Test) -> str:
    tokens = [
        f"{kind}{test[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if test[key]
    ]
    depth = f" at depth {test['n_depth']}" if test["n_depth"] else ""
    return f"{'+'.join(tokens)}{depth}, -fa {int(test['flash_attn'])}, tokens/s"


def measure(command: list[str], plugin: Path | None, samples: Samples) -> None:
    tests, costs = run_bench(command, plugin)
    if len({name_of(test) for test in tests}) < len(tests):
        sys.exit("only -p, -n, -pg, -d and -fa may have several values")
    for test in tests:
        samples[name_of(test)] += test["samples_ts"]
    for name, cost in sorted(costs.items()):
        samples[name].append(cost)


def print_rows(model: Path, stock: Samples, ours: Samples) -> None:
    for name in (name for name in stock if name in ours):
        theirs, own = statistics.median(stock[name]), statistics.median(ours[name])
        ratio = f"{own / theirs:.2f}" if theirs else "-"
        print(f"| {model.stem} | {name} | {theirs:.5g} | {own:.5g} | {ratio} |", flush=True)


def main(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--bench", default="llama-bench", help="default: %(default)s")
    built = Path(__file__).resolve().parents[1] / "build/libggml-packmul.so"
    parser.add_argument("--plugin", type=Path, default=built, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=1, help="default: %(default)s")
    options = parser.parse_args(arguments[:end])
    if not shutil.which(options.bench):
        parser.error(f"there is no program {options.bench}; name llama-bench with --bench")
    print("| Model | Measure | Stock | Plug-in | Ratio |\n|---|---|---|---|---|")
    for model in options.models:
        command = [options.bench, "-m", str(model), *arguments[end + 1 :]]
        command += ["--progress", "-o", "jsonl"]
        stock: Samples = defaultdict(list)
        ours: Samples = defaultdict(list)
        for _ in range(options.rounds):
            measure(command, None, stock)
            measure(command, options.plugin, ours)
        if shutil.which("nvidia-smi"):
            measure_gpu_memory(command, None, stock)
            measure_gpu_memory(command, options.plugin, ours)
        print_rows(model, stock, ours)


if __name__ == "__main__":
    main(sys.argv[1:])
