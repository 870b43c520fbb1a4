"""How `packmul run` writes: whole or not at all, and through links, pipes and descriptors."""

import contextlib
import io
import os
import pty
import resource
import signal
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from invoke import NO_DRIVER, assert_product, command_line, fails, packmul, succeeds
from small_models import Type, write_gguf

RUN = ["run", "model.gguf", "--tensor", "w", "--input", "x.npy", "--precision", "f32", "--output"]
OUTPUT = Path("out/y.npy")


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(2).standard_normal((8, 32))
    np.save("x.npy", x)
    OUTPUT.parent.mkdir()
    OUTPUT.write_bytes(b"earlier")
    return x @ write_gguf(Path("model.gguf"), {"w": (Type.Q8_0, (512, 32))})["w"].T


def assert_untouched():
    assert list(OUTPUT.parent.iterdir()) == [OUTPUT]
    assert OUTPUT.read_bytes() == b"earlier"


def test_an_existing_file_keeps_its_mode(expected):
    OUTPUT.chmod(0o664)
    succeeds(*RUN, OUTPUT, umask=0o077)
    assert_product(np.load(OUTPUT), expected)
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o664
    assert list(OUTPUT.parent.iterdir()) == [OUTPUT]


def test_a_new_file_follows_the_umask():
    name = "n" * 251 + ".npy"
    succeeds(*RUN, name, umask=0o027)
    assert stat.S_IMODE(Path(name).stat().st_mode) == 0o640


@pytest.mark.parametrize("target", ["y.npy", "new.npy"])
def test_links_are_written_through(expected, target):
    Path("out/inner").symlink_to(target)
    Path("outer").symlink_to("out/inner")
    succeeds(*RUN, "outer")
    assert Path("outer").is_symlink()
    assert Path("out/inner").is_symlink()
    assert_product(np.load(f"out/{target}"), expected)


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_gets_only_the_array(expected, name):
    piped = succeeds(*RUN, name)
    assert_product(np.load(io.BytesIO(piped)), expected)
    with OUTPUT.open("ab") as appended:
        succeeds(*RUN, name, stdout=appended)
    assert OUTPUT.read_bytes() == b"earlier" + piped


def test_a_descriptor_is_written_and_not_replaced(expected):
    with OUTPUT.open("r+b") as file:
        succeeds(*RUN, f"/dev/fd/{file.fileno()}", pass_fds=[file.fileno()])
        assert_product(np.load(file), expected)


def test_a_fifo_stays_one(expected):
    os.mkfifo("fifo")
    with os.fdopen(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as fifo:
        succeeds(*RUN, "fifo")
        assert_product(np.load(io.BytesIO(fifo.read())), expected)
    assert Path("fifo").is_fifo()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("out", "Is a directory"),
        ("missing/y.npy", "No such file"),
        ("/dev/full", "No space left"),
        ("loop", "Too many levels"),
    ],
)
def test_outputs_that_are_refused(name, cause):
    Path("loop").symlink_to("loop")
    assert cause in fails(*RUN, name)


def test_a_missing_driver_leaves_the_file():
    assert "vulkan" in fails(*RUN, OUTPUT, "--device", "vulkan", env=NO_DRIVER).lower()
    assert_untouched()


def test_a_failed_write_leaves_the_file():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert "File too large" in fails(*RUN, OUTPUT, preexec_fn=limit)
    assert_untouched()


def test_no_binary_data_goes_to_a_terminal():
    ours, theirs = pty.openpty()
    result = packmul(*RUN, "-", stdout=theirs)
    os.close(ours)
    os.close(theirs)
    assert result.returncode == 1
    assert b"is a terminal" in result.stderr


@contextlib.contextmanager
def endless_run(stderr):
    """A run whose input, a sparse file, has far more tokens than the test waits for."""
    write_gguf(Path("model.gguf"), {"w": (Type.Q8_0, (16, 4096))})
    with Path("x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 22, 4096)}
        np.lib.format.write_array_header_1_0(file, header)
        file.truncate(file.tell() + (1 << 36))
    line = command_line(*RUN, OUTPUT, "--device", "cpu")
    with subprocess.Popen(line, stderr=stderr, env={**os.environ, "TERM": "xterm"}) as process:
        try:
            yield process
        finally:
            process.kill()
            Path("x.npy").unlink()


def has_written(process):
    assert process.poll() is None
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if descriptor.readlink().parent == OUTPUT.parent.resolve():
                return descriptor.stat().st_size > 0
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_leaves_the_file(number):
    with endless_run(subprocess.PIPE) as process:
        while not has_written(process):
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait() == -number
        assert process.stderr.read() == b""
    assert_untouched()


def test_a_kill_leaves_the_file():
    with endless_run(subprocess.PIPE) as process:
        while not has_written(process):
            time.sleep(0.01)
    assert process.returncode == -signal.SIGKILL
    assert OUTPUT.read_bytes() == b"earlier"


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    with endless_run(theirs), os.fdopen(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        shown = b""
        while b"% multiplying" not in shown:
            shown += terminal.read(100)
    assert shown.startswith(b"\r[")
