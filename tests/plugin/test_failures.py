"""What goes wrong comes back as one of ggml's errors, or as a line that says why."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from compiler import wrap_driver
from ggml_api import Type, call, floats, folder, graph_on, load_plugin
from programs import buffer_and_op_tests, launcher, own_lines, run

HERE = Path(__file__).parent
FAILED, ALLOCATION_FAILED = -1, -2


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    manifest = wrap_driver(tmp_path / "driver.json", HERE / "failing_driver.c")
    monkeypatch.setenv("VK_DRIVER_FILES", str(manifest))
    monkeypatch.setenv("PACKMUL_DISABLE", "matrix")
    # The layer does not expect a device to go on working after it was lost.
    monkeypatch.delenv("PACKMUL_VULKAN_VALIDATE", raising=False)
    return load_plugin(tmp_path / "plugin.so", PACKMUL_DEVICE="vulkan")


def doubled(g):
    y = g.scale(g.input(np.arange(4.0)), 2.0)
    g.schedule(y)
    return y


def test_a_lost_device_fails_graphs_until_it_is_opened_anew(gpu, monkeypatch, capfd):
    with graph_on(gpu) as g:
        y = doubled(g)
        assert g.compute() == 0
        monkeypatch.setenv("PACKMUL_TEST_FAIL", "lost")
        assert g.compute() == FAILED
        assert np.isnan(floats(y)).all()
        monkeypatch.delenv("PACKMUL_TEST_FAIL")
        assert g.compute() == FAILED
    assert "packmul: Packmul0: cannot submit" in capfd.readouterr().err
    with graph_on(gpu) as g:
        y = doubled(g)
        assert g.compute() == 0
        assert floats(y).tolist() == [0, 2, 4, 6]


def test_a_graph_without_memory_can_be_tried_again(gpu, monkeypatch, capfd):
    with graph_on(gpu) as g:
        ones = np.ones((1, 64, 32))
        y = g.flash_attn_ext(
            g.input((1, 1, 32)), g.cache(ones), g.cache(3 * ones), None, 1.0, 0.0, 0.0
        )
        g.schedule(y)
        monkeypatch.setenv("PACKMUL_TEST_FAIL", "memory")
        assert not call("backend_buft_alloc_buffer", call("backend_dev_buffer_type", gpu), 4096)
        assert g.compute() == ALLOCATION_FAILED
        assert "out of device memory" in capfd.readouterr().err
        monkeypatch.delenv("PACKMUL_TEST_FAIL")
        assert g.compute() == 0
        assert np.allclose(floats(y), 3)


def test_a_node_that_ggmls_cpu_cannot_compute_either_is_an_error(gpu, capfd):
    with graph_on(gpu) as g:
        g.expand(g.cast(g.new(g.context, (256,), Type.F32), Type.IQ3_S))
        backend = g.own(call("backend_dev_init", gpu, None), "backend_free")
        g.own(call("backend_alloc_ctx_tensors", g.context, backend), "backend_buffer_free")
        assert call("backend_graph_compute", backend, g.graph, result=ctypes.c_int) == FAILED
    assert "a CPY, is not supported" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"PACKMUL_DEVICE": "gpu"}, 'names "gpu". It takes auto, cpu, cuda, vulkan'),
        ({"PACKMUL_DEVICE": "vulkan:0,vulkan:9"}, 'names "vulkan:9"'),
        ({"PACKMUL_DEVICE": "vulkan", "VK_DRIVER_FILES": "/none.json"}, "no Vulkan device"),
        ({"PACKMUL_DEVICE": "vulkan:0", "PACKMUL_DISABLE": "subgroup"}, "needs the feature"),
    ],
)
def test_a_device_that_cannot_be_had_is_named(environment, reason):
    output = run(*launcher(), folder().parent / "bin/llama-bench", "--list-devices", **environment)
    assert reason in own_lines(output)[-1]
    assert output.count("packmul: the plug-in is not used: ") == 1
    assert not re.search(r"^ +Packmul", output, re.MULTILINE)


def test_buffers_and_fusions_under_the_sanitizers():
    """Python is not built with them, so their library has to come first."""
    if "address" not in os.environ["PACKMUL_TEST_LINK_FLAGS"]:
        pytest.skip("this build has no sanitizers")
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    command = buffer_and_op_tests("cpu or pieces or rope or routing or mix or fallback or adjacent")
    subprocess.run(command, env={**os.environ, **environment}, check=True)
