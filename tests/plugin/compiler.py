"""Builds the small libraries that the plug-in's tests load."""

import subprocess
from pathlib import Path


def compile_library(output: Path, *arguments: str | Path, source: str | None = None) -> None:
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", output, *arguments]
    subprocess.run([str(word) for word in command], input=source, text=True, check=True)
