"""llama.cpp's programs, in the builds that `make test` installs, with the plug-in and without."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from ggml_api import folder, plugin
from numpy.typing import NDArray

CPU = {"PACKMUL_DEVICE": "cpu"}
# lavapipe emulates matrix units slowly. test_ops.py covers the kernel that uses them.
GPU = {"PACKMUL_DEVICE": "vulkan", "PACKMUL_DISABLE": "matrix"}
TWO_GPUS = GPU | {"PACKMUL_DEVICE": "vulkan:0,vulkan:0"}
Environment = dict[str, str]


def newest() -> Path:
    """The prefix of the newest llama.cpp, whose back ends are loaded at run time."""
    return Path(os.environ.get("PACKMUL_TEST_LLAMA_CPP") or pytest.skip("no newest llama.cpp"))


def build_9222() -> Path:
    """The prefix of conda-forge's build, whose back ends are linked to it."""
    return Path(folder().parent)


def launcher() -> list[str]:
    return [str(plugin().with_name("packmul")), "exec", "--"]


def environment_with(changes: Environment) -> Environment:
    """Without GGML_VK_VISIBLE_DEVICES, stock llama.cpp leaves lavapipe alone."""
    inherited = {k: v for k, v in os.environ.items() if k != "GGML_VK_VISIBLE_DEVICES"}
    return inherited | {"GGML_NO_BACKTRACE": "1"} | changes


def attempt(*command: object, cwd: Path | None = None, **changes: str) -> tuple[int, str]:
    """Its exit status and all that it prints. The newest build finds its back ends in `cwd`."""
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment_with(changes),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    assert "Vulkan validation" not in result.stdout, result.stdout
    return result.returncode, result.stdout


def run(*command: object, cwd: Path | None = None, **changes: str) -> str:
    status, output = attempt(*command, cwd=cwd, **changes)
    assert status == 0, output[-4000:]
    return output


def buffer_and_op_tests(chosen: str) -> list[str]:
    """The command that runs some of them again, for a process with another environment."""
    names = ("test_buffers.py", "test_fallback.py", "test_ops.py::test_op")
    tests = [f"{Path(__file__).parent}/{name}" for name in names]
    return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", chosen]


def own_lines(output: str) -> list[str]:
    """What the plug-in has printed, also if it began within a line of llama.cpp's."""
    return [line[line.index("packmul: ") :] for line in output.splitlines() if "packmul: " in line]


def splits_in(output: str) -> set[str]:
    """The counts of splits that the newest llama.cpp has logged, for prompts and for tokens."""
    pairs = re.findall(r"graph.* splits = ([^,]+),", output)
    return {count for pair in pairs for count in pair.split(" / ")}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    """Without connecting, since ggml-rpc-server takes every connection for a client."""
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)


@dataclass
class Server:
    port: int
    pid: int = 0
    output: str = ""  # once it has ended


@contextmanager
def serving(*command: object, **changes: str) -> Iterator[Server]:
    """Runs a server on the loopback address, with the options that both of llama.cpp's take."""
    server = Server(free_port())
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(server.port)]
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(words, env=environment_with(changes), stdout=log, stderr=log)
        server.pid = process.pid
        try:
            while not is_listening(server.port):
                assert process.poll() is None, "the server has ended"
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            server.output = log.read()
            print(server.output[-4000:])
    assert "Vulkan validation" not in server.output


def ask(port: int, path: str, request: object = None) -> Any:
    """llama-server's answer, once it has loaded its model."""
    body = None if request is None else json.dumps(request).encode()
    url = f"http://127.0.0.1:{port}/{path}"
    while True:
        try:
            with build_opener(ProxyHandler({})).open(url, body) as answer:
                return json.load(answer)
        except HTTPError as error:
            assert error.code == 503, "any other status than that of a model still loading"
            time.sleep(0.05)


class Logits:
    """logits.c, compiled for one build of llama.cpp."""

    def __init__(self, prefix: Path, scratch: Path) -> None:
        self.libraries = prefix / ("lib" if (prefix / "lib").is_dir() else "bin")
        self.program, self.result = scratch / "logits", scratch / "logits.f32"
        source = Path(__file__).with_name("logits.c")
        links = [f"-L{self.libraries}", f"-Wl,-rpath,{self.libraries}", "-lllama", "-lggml"]
        run("cc", source, f"-I{prefix}/include", "-o", self.program, *links, "-lggml-base")

    def attempt(self, model: Path, *options: str, device: Environment | None) -> tuple[int, str]:
        """With the plug-in, unless `device` is None."""
        self.result.unlink(missing_ok=True)
        command = [*(launcher() if device else []), self.program, model, self.result, *options]
        return attempt(*command, cwd=self.libraries, **(device or {}))

    def last(self) -> NDArray[np.float64]:
        return np.fromfile(self.result, np.float32).astype(np.float64)

    def of(
        self, model: Path, *options: str, device: Environment | None = None
    ) -> tuple[NDArray[np.float64], str]:
        status, output = self.attempt(model, *options, device=device)
        assert status == 0, output[-4000:]
        return self.last(), output

    def quantize(self, model: Path, output: Path) -> None:
        run(self.program, model, output, "quantize=q8_0", cwd=self.libraries)
