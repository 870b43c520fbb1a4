"""Runs `packmul check` on the emulator's driver."""

import os
import re
import resource
import subprocess
from pathlib import Path

import pytest

# The sanitizers cannot see into the emulator's kernels or into NVRTC, and would only slow both.
RELEASE = Path(os.environ["PACKMUL_TEST_RELEASE"])
# NVRTC can loop forever.
MOST_CPU_SECONDS = 600


@pytest.fixture(scope="session")
def emulator():
    """The folder of its libraries."""
    folder = RELEASE / "tests/cuda"
    if not folder.exists() or not re.search(r"\bavx2\b", Path("/proc/cpuinfo").read_text()):
        pytest.skip("the emulator needs x86-64 Linux with AVX2")
    return folder


@pytest.fixture
def check(emulator, tmp_path_factory):
    def limit_time():
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))

    def run(line, nvrtc=emulator / "nvrtc/libnvrtc.so.13", libraries=(), **settings):
        """`settings` are the emulator's, as in backwards=1."""
        variables = {
            "LD_LIBRARY_PATH": ":".join(map(str, [emulator / "driver", *libraries])),
            "PACKMUL_NVRTC": str(nvrtc),
            "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
            **{f"PACKMUL_EMULATOR_{name.upper()}": str(value) for name, value in settings.items()},
        }
        return subprocess.run(
            [RELEASE / "packmul", "check", "--device", "cuda", "--json", *line.split()],
            env=os.environ | variables,
            preexec_fn=limit_time,
            capture_output=True,
            text=True,
            check=False,
        )

    return run
