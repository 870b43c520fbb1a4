"""The header's rules for threads under ThreadSanitizer, and a system that allows too few."""

import json
import os
import resource
import shlex
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1]
RELEASE = Path(os.environ["PACKMUL_TEST_RELEASE"])
SANITIZER = ["-fsanitize=thread", "-O0", "-g1"]
FINDING = 66


def library_commands():
    """The build's own, less OpenMP, whose barriers the sanitizer cannot see."""
    for entry in json.loads((RELEASE / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        output = words[words.index("-o") + 1]
        if "packmul_objects.dir" in output:
            dropped = ("-fopenmp", "-fsanitize", "-Werror")
            yield entry, [word for word in words if not word.startswith(dropped)], output


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("races")
    objects = []
    for entry, words, output in library_commands():
        objects.append(folder / f"{len(objects)}.o")
        # An instruction set's file is empty without its flags. The portable kernels stand in.
        words = [objects[-1] if w == output else w for w in words if not w.startswith("-m")]
        subprocess.run([*words, *SANITIZER], cwd=entry["directory"], check=True)
    compiler = words[0]
    main = [f"-I{SOURCE}/include", HERE / "races/main.c"]
    link = ["-no-pie", "-pthread", "-ljson-c", "-lm", "-ldl", "-o", folder / "races"]
    subprocess.run([compiler, *SANITIZER, *main, *objects, *link], check=True)
    return folder / "races"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    values = np.random.default_rng(1).standard_normal((128, 256), np.float32)
    kind = gguf.GGMLQuantizationType.Q4_0
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def sanitized_run(command, environment):
    """Start it until the sanitizer accepts where the kernel has put the libraries.

    With 32 random bits in addresses that is one time in eleven, and a container may forbid turning
    them off. A run that reaches main() is never repeated.
    """
    fixed_addresses = ["setarch", "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0:
        command = fixed_addresses + command
    for _ in range(400):
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if "started" in result.stdout:
            return result
    pytest.fail(f"ThreadSanitizer does not start: {result.stderr}")


@pytest.fixture
def races(program, model, tmp_path):
    def run(use, device):
        options = f"exitcode={FINDING}"
        if device == "vulkan":
            if "PACKMUL_TEST_REQUIRE_VULKAN" not in os.environ:
                pytest.skip("the tests' Vulkan driver is not installed")
            # A driver's atomics are invisible, so its calls of the C library would seem to race.
            options += ":ignore_interceptors_accesses=1:detect_deadlocks=0:report_mutex_bugs=0"
        environment = os.environ | {
            "TSAN_OPTIONS": options,
            "XDG_CACHE_HOME": str(tmp_path),
            "PACKMUL_DISABLE": "matrix",
            "PACKMUL_PROFILE": "1",
            "PACKMUL_VULKAN_VALIDATE": "0",
        }
        return sanitized_run([program, use, device, model, "w"], environment)

    return run


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
@pytest.mark.parametrize("use", ["separate", "shared"])
def test_allowed_uses_have_no_race(races, use, device):
    result = races(use, device)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_two_threads_on_one_recording_are_caught(races, device):
    result = races("forbidden", device)
    assert result.returncode == FINDING, result.stderr
    assert "data race" in result.stderr
    assert "pm_recording_reset" in result.stderr


def test_threads_that_cannot_start_cost_a_warning(model, tmp_path):
    """OpenMP would end the process. A thousand stacks of 8 MiB do not fit in 1 GiB."""
    if Path(os.environ["PACKMUL_BUILD_DIR"]) == RELEASE and os.environ["PACKMUL_TEST_LINK_FLAGS"]:
        pytest.skip("AddressSanitizer cannot run under a limit on addresses")

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, 8 << 20))

    np.save(tmp_path / "x.npy", np.ones((1, 256), np.float32))
    files = ["--tensor", "w", "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    command = [RELEASE / "packmul", "run", model, *files, "--device", "cpu", "--threads", "1000"]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(
        command, env=environment, preexec_fn=limit, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "threads of 1000, so packmul uses" in result.stderr
    assert np.load(tmp_path / "y.npy").shape == (1, 128)
