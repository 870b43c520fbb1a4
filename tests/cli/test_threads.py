"""The number of threads and their cores, under the variables that make OpenMP pin threads."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from invoke import NO_DRIVER, command_line, report

CORES = sorted(os.sched_getaffinity(0))
PINNING = [
    {"OMP_PROC_BIND": "true"},
    {"OMP_PROC_BIND": "spread", "OMP_PLACES": "cores"},
    {"OMP_PLACES": "threads"},
    {"GOMP_CPU_AFFINITY": " ".join(map(str, CORES))},
]


def threads(env, **options):
    (cpu,) = report("devices", env={**NO_DRIVER, **env}, **options)["devices"]
    return int(re.search(r"(\d+) thread", cpu["driver"])[1])


@pytest.fixture(scope="module", autouse=True)
def usual():
    count = threads({})
    if count < 2:
        pytest.skip("only one core is usable")
    return count


@pytest.mark.parametrize("env", PINNING, ids=json.dumps)
def test_pinning_keeps_all_usable_cores_and_no_others(usual, env):
    assert threads(env) == usual
    if "GOMP_CPU_AFFINITY" not in env:  # That one overrides the mask.
        assert threads(env, preexec_fn=lambda: os.sched_setaffinity(0, CORES[-1:])) == 1


@pytest.mark.parametrize("options", [[], ["--threads", len(CORES) + 1]])
@pytest.mark.parametrize("policy", ["close", "spread"])
def test_a_list_with_cores_that_do_not_exist(usual, policy, options):
    """OpenMP would end the process if it tried to start a thread on one."""
    listed = " ".join(map(str, [*CORES, *range(os.cpu_count(), os.cpu_count() + 20)]))
    env = {"GOMP_CPU_AFFINITY": listed, "OMP_PROC_BIND": policy}
    if policy == "close":
        assert threads(env) == usual
    assert report("check", "--case", "tiles/wide", "--quick", *options, env=env)["passed"]


@pytest.mark.parametrize(
    "env",
    [
        {"OMP_PLACES": f"{{{CORES[0]}}},{{{CORES[0]}}}"},
        {"GOMP_CPU_AFFINITY": str(CORES[-1])},
        {"OMP_PROC_BIND": "master", "OMP_PLACES": "threads"},
        {"OMP_THREAD_LIMIT": "1"},
    ],
    ids=json.dumps,
)
def test_threads_that_would_share_one_core_are_not_started(env):
    assert threads(env) == 1


def test_products_run_on_every_core(usual):
    """The command's first thread stays free, since all that it starts would inherit its core."""
    shape = ["--type", "q8_0", "-m", "2048", "-k", "1024", "-n", "16", "--warmup", "30"]
    line = command_line("bench", *shape, "--device", "cpu")
    env = {**os.environ, "OMP_PROC_BIND": "true"}
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=env) as process:
        try:
            process.stdout.readline()
            assert f"on {usual} threads".encode() in process.stdout.readline()
            assert os.sched_getaffinity(process.pid) == set(CORES)
            pinned = set()
            while len(pinned) < usual - 1:
                assert process.poll() is None
                time.sleep(0.01)
                for task in Path(f"/proc/{process.pid}/task").iterdir():
                    with contextlib.suppress(ProcessLookupError):
                        cores = os.sched_getaffinity(int(task.name))
                        pinned |= cores - {CORES[0]} if len(cores) == 1 else set()
        finally:
            process.kill()
