"""Builds the small libraries that the plug-in's tests load."""

import json
import os
import subprocess
from pathlib import Path


def compile_library(output: Path, *arguments: str | Path, source: str | None = None) -> None:
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", output, *arguments]
    subprocess.run([str(word) for word in command], input=source, text=True, check=True)


def wrap_driver(manifest: Path, source: Path, *arguments: str) -> Path:
    """Compiles a Vulkan driver in front of the tests' own, and writes and returns its manifest."""
    inner = Path(os.environ["VK_DRIVER_FILES"])
    inner = next(inner.glob("*.json")) if inner.is_dir() else inner
    description = json.loads(inner.read_text())
    real = inner.parent / description["ICD"]["library_path"]
    library = manifest.with_suffix(".so")
    links = ["-Wl,--no-as-needed", str(real), f"-Wl,-rpath,{real.parent}"]
    compile_library(library, source, *arguments, *links)
    description["ICD"]["library_path"] = str(library)
    manifest.write_text(json.dumps(description))
    return manifest
