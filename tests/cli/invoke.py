"""Runs the command under test, which $PACKMUL names."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import ArrayLike, NDArray

Argument = str | bytes | int | Path
Result = subprocess.CompletedProcess[bytes]
NO_DRIVER = {"VK_DRIVER_FILES": "/nonexistent.json", "VK_ICD_FILENAMES": "/nonexistent.json"}


def command_line(*arguments: Argument, release: bool = False) -> list[str | bytes]:
    """`release` takes the build without sanitizers, in which a driver compiles much faster."""
    folder = os.environ.get("PACKMUL_TEST_RELEASE") if release else None
    program = f"{folder}/packmul" if folder else os.environ["PACKMUL"]
    return [program, *(a if isinstance(a, bytes) else str(a) for a in arguments)]


def packmul(*arguments: Argument, env: dict[str, str] | None = None, **options: Any) -> Result:
    """Uses the CPU unless told otherwise, which keeps tests quick and alike on every machine."""
    result = subprocess.run(
        command_line(*arguments, release=options.pop("release", False)),
        env={**os.environ, "PACKMUL_DEVICE": "cpu", **(env or {})},
        stdout=options.pop("stdout", subprocess.PIPE),
        stderr=options.pop("stderr", subprocess.PIPE),
        timeout=1500,
        check=False,
        **options,
    )
    assert b"Vulkan validation" not in (result.stderr or b""), result.stderr.decode()
    return result


def succeeds(*arguments: Argument, **options: Any) -> bytes:
    result = packmul(*arguments, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def fails(*arguments: Argument, status: int = 1, **options: Any) -> str:
    """The message, which must be valid UTF-8 with no controls."""
    result = packmul(*arguments, **options)
    message = result.stderr.decode()
    assert result.returncode == status, message
    assert not result.stdout
    assert message.startswith("packmul: error: ")
    assert message.replace("\n", "").isprintable()
    return message


def report(*arguments: Argument, **options: Any) -> Any:
    return json.loads(succeeds(*arguments, "--json", **options).decode())


def tensors_of(model: Path) -> dict[str, Any]:
    return {tensor["name"]: tensor for tensor in report("inspect", model)["tensors"]}


def multiply(
    model: Path, tensor: Argument, x: ArrayLike, folder: Path, *more: Argument
) -> NDArray[np.float32]:
    """At f32 precision, unless `more` says otherwise."""
    np.save(folder / "x.npy", x)
    files: list[Argument] = ["--input", folder / "x.npy", "--output", folder / "y.npy"]
    succeeds("run", model, "--tensor", tensor, *files, "--precision", "f32", *more)
    y: NDArray[np.float32] = np.load(folder / "y.npy")
    assert y.dtype == np.float32
    return y


def assert_product(y: ArrayLike, expected: ArrayLike, bound: float = 1e-5) -> None:
    """Bounds the relative L2 error of each token, so that one wrong row cannot hide."""
    got, wanted = np.asarray(y, np.float64), np.asarray(expected, np.float64)
    assert got.shape == wanted.shape
    errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert errors.max() < bound, errors.max()


def assert_holds(
    model: Path, tensor: Argument, weights: ArrayLike, folder: Path, *more: Argument
) -> None:
    """That the model's tensor multiplies as `weights` do."""
    matrix = np.asarray(weights, np.float64)
    x = np.random.default_rng(7).standard_normal((3, matrix.shape[1]), np.float32)
    assert_product(multiply(model, tensor, x, folder, *more), x @ matrix.T)


def require_vulkan() -> None:
    if any(d["backend"] == "vulkan" and d["usable"] for d in report("devices")["devices"]):
        return
    assert not os.environ.get("PACKMUL_TEST_REQUIRE_VULKAN"), "no usable Vulkan device"
    pytest.skip("no Vulkan device")
