"""Running the build tools from tests."""

import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["PACKMUL_BUILD_DIR"])
LINK_FLAGS = os.environ["PACKMUL_TEST_LINK_FLAGS"].split()


def attempt(*command: object, **environment: object) -> subprocess.CompletedProcess[str]:
    """Run a command with these variables added; its stdout holds both streams."""
    return subprocess.run(
        [str(word) for word in command],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*command: object, **environment: object) -> str:
    result = attempt(*command, **environment)
    assert result.returncode == 0, result.stdout
    return result.stdout


def write_script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
