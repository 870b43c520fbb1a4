"""On a driver that gets an instruction wrong, results stay right, and a line names the op."""

from pathlib import Path

import numpy as np
import pytest
from compiler import wrap_driver
from ggml_api import Type, cpu_device, load_plugin
from op_checks import FLOAT, HALF, assert_matches_ggml, causal_mask, indices
from programs import GPU, newest, own_lines


@pytest.fixture
def open_gpu(tmp_path, monkeypatch):
    source = Path(__file__).with_name("miscompiling_driver.c")
    monkeypatch.setenv("VK_DRIVER_FILES", str(wrap_driver(tmp_path / "driver.json", source)))
    monkeypatch.setenv("PACKMUL_GGML_DIR", str(newest() / "bin"))

    def opened(fault, **environment):
        gpu = load_plugin(tmp_path / "plugin.so", **environment)
        # Only now, so that the library's own probes find the features in order.
        monkeypatch.setenv("PACKMUL_TEST_MISCOMPILE", fault)
        return gpu

    return opened


def findings(capfd):
    output = capfd.readouterr().err
    assert "Vulkan validation" not in output
    return [line for line in own_lines(output) if "self-check" in line]


def rows(g):
    return g.input((3, 300))


def rope(op):
    parameters = (32, 0, 64, 1e4, 1.0, 0.0, 1.0, 32.0, 1.0)
    return lambda g: getattr(g, op)(g.input((2, 2, 32)), indices(g, [3, 9]), None, *parameters)


def delta_net(g):
    q, k, v = (g.input((1, 2, 1, 32)) for _ in range(3))
    gate, beta = (g.input((1, 2, 1, 1)) for _ in range(2))
    return g.gated_delta_net(q, k, v, gate, beta, g.input((1, 1, 32, 32)), 1)


def ssm_scan(g):
    b, c = (g.input((1, 2, 1, 32)) for _ in range(2))
    operands = (g.input((1, 1, 4, 32)), g.input((1, 2, 1, 4)), g.input((1, 2, 1)), g.input((1, 1)))
    return g.ssm_scan(*operands, b, c, indices(g, [0]), 1)


def attention(tokens, kind=Type.F16):
    def build(g):
        cached = [g.cache((1, 64, 32), kind) for _ in range(2)]
        if g.device.value == cpu_device().value:
            # Or it would round the sums to the cache's type.
            cached = [g.cast(tensor, Type.F32) for tensor in cached]
        q = g.input(g.random.normal(size=(2, tokens, 32)).astype(np.float16))
        return g.flash_attn_ext(q, *cached, causal_mask(g, tokens, 64, Type.F16), 0.2, 0.0, 0.0)

    return build


OPS = {
    "RMS_NORM": ("add", lambda g: g.rms_norm(rows(g), 1e-5)),
    "NORM": ("add", lambda g: g.norm(rows(g), 1e-5)),
    "L2_NORM": ("add", lambda g: g.l2_norm(rows(g), 1e-5)),
    "SUM_ROWS": ("add", lambda g: g.sum_rows(rows(g))),
    "MEAN": ("add", lambda g: g.mean(rows(g))),
    "CUMSUM": ("add", lambda g: g.cumsum(rows(g))),
    "SOFT_MAX": ("add", lambda g: g.soft_max(rows(g))),
    "ARGSORT": ("add", lambda g: g.cast(g.argsort(rows(g), 0), Type.F32)),
    "TOP_K": ("add", lambda g: g.cast(g.top_k(rows(g), 1), Type.F32)),
    "ARGMAX": ("max", lambda g: g.cast(g.argmax(rows(g)), Type.F32)),
    "ROPE": ("add", rope("rope_ext")),
    "ROPE_BACK": ("add", rope("rope_ext_back")),
    "SSM_SCAN": ("shuffle", ssm_scan),
    "GATED_DELTA_NET": ("shuffle", delta_net),
}


@pytest.mark.parametrize("name", OPS)
def test_the_cpu_takes_an_op_that_is_wrong(open_gpu, capfd, name):
    fault, build = OPS[name]
    gpu = open_gpu(fault, **GPU)
    for _ in range(2):
        # The device accepts a delta net in any case, and hands it to the CPU itself.
        assert_matches_ggml(gpu, build, FLOAT, claimed=name == "GATED_DELTA_NET")
    assert findings(capfd) == [
        f"packmul: Packmul0 fails the self-check of {name}, and leaves it to the CPU"
    ]


def test_a_sound_driver_keeps_every_op(open_gpu, capfd):
    gpu = open_gpu("nothing", **GPU)
    for _, build in OPS.values():
        assert_matches_ggml(gpu, build, FLOAT)
    assert findings(capfd) == []


def test_attention_does_without_matrix_units_that_are_wrong(open_gpu, capfd):
    gpu = open_gpu("matrix", PACKMUL_DEVICE="vulkan")
    for tokens in (1, 20):
        assert_matches_ggml(gpu, attention(tokens), HALF)
    assert findings(capfd) == [
        "packmul: Packmul0 fails the self-check of FLASH_ATTN_EXT on matrix units, "
        "and does without them"
    ]
