"""A real ggml through ctypes: its devices, and graphs that run on any of them."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

WEIGHTS_USAGE = 1
GRAPH_SIZE = 2048
VIEWS = (b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")
NUMPY_TYPES = {Type.F32: np.float32, Type.F16: np.float16, Type.I32: np.int32, Type.I64: np.int64}


class Pointer(ctypes.c_void_p):
    """As a result type, it stays a pointer where ctypes would make it an int."""


class ContextOptions(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", Pointer), ("no_alloc", ctypes.c_bool))


def folder() -> Path:
    return Path(os.environ.get("PACKMUL_GGML_DIR") or pytest.skip("PACKMUL_GGML_DIR is not set"))


def plugin(sanitized: bool = False) -> Path:
    build = os.environ["PACKMUL_BUILD_DIR" if sanitized else "PACKMUL_TEST_RELEASE"]
    return Path(build) / "libggml-packmul.so"


@cache
def library_in(place: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(place / "libggml.so"))
    if loaded.ggml_backend_reg_count() == 0:
        loaded.ggml_backend_load_all_from_path(bytes(place))
    return loaded


def call(name: str, *arguments: Any, result: Any = Pointer) -> Any:
    """ggml_NAME. Python's ints go as 64 bits, which also serves a parameter of 32."""
    function = library_in(folder())[f"ggml_{name}"]
    function.restype = result
    kinds = {int: ctypes.c_int64, bool: ctypes.c_int64, Type: ctypes.c_int64, float: ctypes.c_float}
    return function(*(kinds[type(a)](a) if type(a) in kinds else a for a in arguments))


def load_plugin(copy: Path, **environment: str) -> Pointer:
    """Its first device. Each copy of the plug-in has its own state, and so its own devices."""
    shutil.copy(plugin(sanitized="libasan" in os.environ.get("LD_PRELOAD", "")), copy)
    with mock.patch.dict(os.environ, environment):
        registry = call("backend_load", bytes(copy))
        assert registry, "ggml did not load the plug-in"
        device: Pointer = call("backend_reg_dev_get", registry, 0)
        # Opens it, while the environment holds.
        call("backend_free", call("backend_dev_init", device, None))
    return device


def cpu_device() -> Pointer:
    device: Pointer = call("backend_dev_by_name", b"CPU")
    return device


def weights_buffer_type(device: Pointer) -> Pointer:
    """The first of the device's extra buffer types, or else its default one."""
    registry = call("backend_dev_backend_reg", device)
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    if address and call("backend_dev_name", device, result=ctypes.c_char_p) != b"CPU":
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(Pointer), Pointer)(address.value)(device)
        if extras:
            return Pointer(extras[0].value)
    default: Pointer = call("backend_dev_buffer_type", device)
    return default


def encode(values: NDArray[Any], kind: Type) -> bytes:
    if kind in NUMPY_TYPES:
        return values.astype(NUMPY_TYPES[kind]).tobytes()
    floats, length = np.ascontiguousarray(values, np.float32), values.shape[-1]
    rows = values.size // length
    blocks = ctypes.create_string_buffer(
        call("row_size", kind, values.size, result=ctypes.c_size_t)
    )
    call("quantize_chunk", kind, Pointer(floats.ctypes.data), blocks, 0, rows, length, None)
    return blocks.raw


def write(tensor: Pointer, data: bytes, offset: int = 0) -> None:
    call("backend_tensor_set", tensor, data, offset, len(data))


def read(tensor: Pointer, offset: int = 0, size: int | None = None) -> bytes:
    size = size or call("nbytes", tensor, result=ctypes.c_size_t) - offset
    data = ctypes.create_string_buffer(size)
    call("backend_tensor_get", tensor, data, offset, size)
    return data.raw


class Graph:
    """Any attribute that is not defined here is the op of that name: `g.add(a, b)`.

    Shapes are NumPy's, so the reverse of ggml's. Equal calls give equal random values.
    """

    def __init__(self, device: Pointer, cleanup: ExitStack) -> None:
        self.device, self.cleanup = device, cleanup
        self.context, self.weights, self.caches = (self.new_context() for _ in range(3))
        self.random = np.random.default_rng(1)
        self.contents: list[tuple[Pointer, bytes]] = []
        self.graph = call("new_graph", self.context)
        self.scheduler: Pointer | None = None

    def __getattr__(self, op: str) -> Callable[..., Pointer]:
        return lambda *arguments: call(op, self.context, *arguments)

    def own(self, handle: Pointer, free: str) -> Pointer:
        assert handle
        self.cleanup.callback(call, free, handle)
        return handle

    def new_context(self) -> Pointer:
        return self.own(call("init", ContextOptions(1 << 20, None, True)), "free")

    def new(self, context: Pointer, values: Any, kind: Type) -> Pointer:
        if isinstance(values, tuple):
            values = self.random.normal(size=values)
        shape = (ctypes.c_int64 * values.ndim)(*reversed(values.shape))
        tensor: Pointer = call("new_tensor", context, kind, values.ndim, shape)
        self.contents.append((tensor, encode(values, kind)))
        return tensor

    def input(self, values: Any, kind: Type = Type.F32) -> Pointer:
        """From an array, or random of a shape. The scheduler places it, as llama.cpp's inputs."""
        tensor = self.new(self.context, values, kind)
        call("set_input", tensor)
        return tensor

    def weight(self, values: Any, kind: Type = Type.F32) -> Pointer:
        return self.new(self.weights, values, kind)

    def host_weight(self, values: Any, kind: Type, is_pinned: bool) -> Pointer:
        """In a buffer of its own on the host, as with -ncmoe."""
        context = self.new_context()
        tensor = self.new(context, values, kind)
        where = (
            call("backend_dev_host_buffer_type", self.device)
            if is_pinned
            else call("backend_cpu_buffer_type")
        )
        buffer = call("backend_alloc_ctx_tensors_from_buft", context, where)
        self.own(buffer, "backend_buffer_free")
        name = call("backend_buffer_name", buffer, result=ctypes.c_char_p)
        assert (name in (b"Packmul_Host", b"CUDA_Host")) == is_pinned
        call("backend_buffer_set_usage", buffer, WEIGHTS_USAGE)
        return tensor

    def cache(self, values: Any, kind: Type = Type.F16) -> Pointer:
        """On the device, in a buffer that is not marked as one of weights."""
        return self.new(self.caches, values, kind)

    def place(self) -> None:
        buffer_type = weights_buffer_type(self.device)
        for context in (self.weights, self.caches):
            if call("get_first_tensor", context):
                buffer = call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
                self.own(buffer, "backend_buffer_free")
                if context is self.weights:
                    call("backend_buffer_set_usage", buffer, WEIGHTS_USAGE)

    def expand(self, node: Pointer) -> Pointer:
        call("build_forward_expand", self.graph, node)
        return node

    def schedule(self, *outputs: Pointer) -> None:
        """Gives memory to all tensors, as llama.cpp does, and writes their contents."""
        for output in outputs:
            call("set_output", self.expand(output))
        self.place()
        backends = [
            self.own(call("backend_dev_init", device, None), "backend_free")
            for device in (self.device, cpu_device())
        ]
        array = (Pointer * 2)(*backends)
        scheduler = call("backend_sched_new", array, None, 2, GRAPH_SIZE, False, True)
        self.scheduler = self.own(scheduler, "backend_sched_free")
        self.backend = backends[0]
        # A node with no weight near it would stay with its inputs, on the CPU.
        for node in self.nodes():
            if call("backend_supports_op", self.backend, node, result=ctypes.c_bool):
                call("backend_sched_set_tensor_backend", scheduler, node, self.backend)
        assert call("backend_sched_alloc_graph", scheduler, self.graph, result=ctypes.c_bool)
        for tensor, data in self.contents:
            write(tensor, data)

    def compute(self) -> int:
        """ggml's status."""
        return int(
            call("backend_sched_graph_compute", self.scheduler, self.graph, result=ctypes.c_int)
        )

    def runs(self, node: Pointer) -> bool:
        """Whether the scheduler has given this node to the device."""
        chosen = call("backend_sched_get_tensor_backend", self.scheduler, node)
        return bool(chosen.value == self.backend.value)

    def nodes(self) -> list[Pointer]:
        """Those that compute something."""
        count = call("graph_n_nodes", self.graph, result=ctypes.c_int)
        nodes = [call("graph_node", self.graph, i) for i in range(count)]
        return [
            node for node in nodes if call("op_desc", node, result=ctypes.c_char_p) not in VIEWS
        ]


@contextmanager
def graph_on(device: Pointer) -> Iterator[Graph]:
    with ExitStack() as cleanup:
        yield Graph(device, cleanup)


def floats(tensor: Pointer) -> NDArray[np.float32]:
    return np.frombuffer(read(tensor), np.float32)


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
