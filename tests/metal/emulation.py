"""Runs programs with the Metal emulator loaded."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
KERNELS = SOURCE / "src/backends/metal/kernels"
BUILD = Path(os.environ["PACKMUL_BUILD_DIR"])
EMULATOR = BUILD / "tests/metal/emulator.so"
FAULT, FINDING = 98, 99  # the exit statuses of the emulator and of a sanitizer
Result = subprocess.CompletedProcess[str]


def missing() -> str:
    if not EMULATOR.exists() or not re.search(r"\bavx2\b", Path("/proc/cpuinfo").read_text()):
        return "the emulator needs x86-64 Linux with AVX2"
    if "address" not in os.environ["PACKMUL_TEST_LINK_FLAGS"]:
        return "the emulator needs a build with PACKMUL_SANITIZE"
    return ""


needs_emulator = pytest.mark.skipif(bool(missing()), reason=missing())


def emulate(*command: object, env: dict[str, str] | None = None, **settings: object) -> Result:
    """`settings` are the emulator's, as in backwards=1."""
    variables = {
        "LD_PRELOAD": str(EMULATOR),
        "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0",
        "VK_DRIVER_FILES": "/nonexistent.json",  # A Mac has no Vulkan.
        **{f"PACKMUL_EMULATOR_{name.upper()}": str(value) for name, value in settings.items()},
    }
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **variables, **(env or {})},
        capture_output=True,
        text=True,
        check=False,
    )


def packmul(line: str, cache: Path, **settings: object) -> Result:
    """`cache` holds what the self-check finds, so each test has one of its own."""
    env = {"XDG_CACHE_HOME": str(cache)}
    return emulate(os.environ["PACKMUL"], *line.split(), env=env, **settings)


def barriers() -> list[str]:
    """Where the kernels have one, as FILE:LINE."""
    return [
        f"{file.name}:{number}"
        for file in sorted(KERNELS.glob("*.metal"))
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if re.search(r"(thread|simd)group_barrier\(", line)
    ]
