"""The GPU device's fusions and its order of nodes, against the CPU back end of the newest ggml."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from compiler import wrap_driver
from ggml_api import Type, call, cpu_device, graph_on, load_plugin, read, relative_error
from op_checks import FLOAT, HALF, assert_matches_ggml, evaluate
from programs import GPU, newest

OFFSET_OF_DATA = 248  # in a ggml_tensor


class Counted:
    def __init__(self, device, driver):
        self.device = device
        self.counts = [ctypes.c_uint.in_dll(driver, name) for name in ("dispatches", "barriers")]

    def check(self, build, bound=FLOAT):
        """Gives the dispatches and barriers of a second run, which has no self-check."""
        assert_matches_ggml(self.device, build, bound)
        before = [count.value for count in self.counts]
        evaluate(self.device, build)
        return tuple(count.value - old for count, old in zip(self.counts, before, strict=True))


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    home = tmp_path_factory.mktemp("plugin")
    driver = wrap_driver(home / "driver.json", Path(__file__).with_name("counting_driver.c"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_DRIVER_FILES", str(driver))
        patch.setenv("PACKMUL_GGML_DIR", str(newest() / "bin"))
        device = load_plugin(home / "plugin.so", **GPU)
        yield Counted(device, ctypes.CDLL(str(driver.with_suffix(".so"))))


def floats(g, *shape):
    return g.cache(shape, Type.F32)


def normed(g, length):
    return g.mul(g.rms_norm(floats(g, 3, 2, length), 1e-5), g.weight((length,)))


def convolved(g, tokens):
    return g.ssm_conv(floats(g, 2, 40, 3 + tokens), g.weight((40, 4)))


def late_softmax(g):
    logits = floats(g, 5, 20)
    weights = g.get_rows(g.reshape_3d(logits, 1, 20, 5), g.argsort_top_k(logits, 3))
    return g.soft_max(g.reshape_2d(weights, 3, 5))


def mixed(g, length):
    weighted = g.mul(floats(g, 5, 2, length), floats(g, 5, 2, 1))
    slots = (g.view_2d(weighted, length, 5, 8 * length, 4 * length * slot) for slot in range(2))
    return g.add(*slots)


def with_gated_shared_expert(g, length):
    shared = g.mul(floats(g, 5, length), floats(g, 5, 1))
    return g.add(g.add(mixed(g, length), shared), floats(g, 5, length))


# Each is built for rows that fit vectors of four, and for rows that do not.
FUSED = {
    "function times a row": lambda g, n: g.mul(g.softplus(floats(g, 3, n)), g.weight((n,))),
    "gate": lambda g, n: g.mul(floats(g, 3, n), g.sigmoid(floats(g, 3, n))),
    "norm times a number": lambda g, n: g.scale(g.rms_norm(floats(g, 3, n), 1e-5), 0.3),
    "gated norm": lambda g, n: g.mul(normed(g, n), floats(g, 3, 2, n)),
    "norm and residual": lambda g, n: g.add(floats(g, 3, 2, n), normed(g, n)),
    "norm and bias": lambda g, n: g.add(normed(g, n), g.weight((n,))),
    "convolution of a token": lambda g, n: g.silu(convolved(g, 1 + n % 4)),
    "convolution with a bias": lambda g, n: g.silu(g.add(convolved(g, n % 50), g.weight((40,)))),
    "late softmax": lambda g, n: late_softmax(g),
    "shared expert": lambda g, n: g.add(g.add(mixed(g, n), floats(g, 5, n)), floats(g, 5, n)),
    "gated shared expert": with_gated_shared_expert,
}


@pytest.mark.parametrize("length", [24, 1037])
@pytest.mark.parametrize("name", FUSED)
def test_a_pattern_takes_one_dispatch(gpu, name, length):
    assert gpu.check(lambda g: FUSED[name](g, length)) == (1, 0)


def test_a_router_is_not_fused_if_its_weights_take_the_place_of_its_ids(gpu):
    """An allocator that has not seen our hints may place them so, as behind ggml-rpc-server."""
    (expected,) = evaluate(cpu_device(), late_softmax)
    evaluate(gpu.device, late_softmax)
    with graph_on(gpu.device) as g:
        weights = late_softmax(g)
        g.schedule(weights)
        data = ctypes.c_void_p.from_address(weights.value + OFFSET_OF_DATA)
        assert data.value == call("get_data", weights).value
        data.value = call("get_data", g.nodes()[0]).value
        before = gpu.counts[0].value
        assert g.compute() == 0
        assert gpu.counts[0].value - before >= len(g.nodes())
        assert relative_error(np.frombuffer(read(weights), np.float32), expected) < FLOAT


NEAR_MISSES = {
    "norm with a number added": lambda g: g.scale_bias(g.rms_norm(floats(g, 3, 8), 1e-5), 0.3, 1.0),
    "gate that repeats": lambda g: g.mul(
        g.mul(g.rms_norm(floats(g, 4, 8), 1e-5), g.weight((8,))), floats(g, 2, 8)
    ),
    "convolution with another function": lambda g: g.relu(convolved(g, 2)),
    "function that is broadcast": lambda g: g.mul(floats(g, 3, 8), g.sigmoid(floats(g, 3, 1))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_takes_two(gpu, name):
    assert gpu.check(NEAR_MISSES[name]) == (2, 1)


@pytest.mark.parametrize(("sequences", "tokens"), [(3, 1), (2, 3)])
def test_a_bias_joins_a_product_whose_tokens_were_divided(gpu, sequences, tokens):
    def product(g):
        return g.mul_mat(g.weight((8, 64), Type.F16), floats(g, sequences * tokens, 64))

    def with_bias(g):
        return g.add(g.reshape_3d(product(g), 8, tokens, sequences), g.weight((8,)))

    assert gpu.check(with_bias, HALF) == gpu.check(product, HALF)


def branches(g, tokens):
    """Depth first, as llama.cpp lists them, each of these nodes would wait for the one before."""
    x = g.sqr(g.view_2d(floats(g, 5, 64), 64, tokens, 256, 0))
    one, other = (g.tanh(g.mul_mat(g.weight((32, 64), Type.F16), x)) for _ in range(2))
    return g.sub(g.l2_norm(one, 1e-6), g.l2_norm(other, 1e-6)), x


def test_independent_branches_share_their_barriers(gpu):
    def one_branch(g):
        x = g.sqr(floats(g, 2, 64))
        return g.sqr(g.l2_norm(g.tanh(g.mul_mat(g.weight((32, 64), Type.F16), x)), 1e-6))

    assert gpu.check(lambda g: branches(g, 2), HALF)[1] == gpu.check(one_branch, HALF)[1]


def test_the_order_is_the_same_for_any_number_of_tokens(gpu):
    """ggml would otherwise give a graph the memory layout of one with other lifetimes."""
    orders = []
    for tokens in (5, 1, 0):
        with graph_on(gpu.device) as g:
            g.schedule(*branches(g, tokens), g.sqr(floats(g, 4)))
            orders.append([call("op_desc", node, result=ctypes.c_char_p) for node in g.nodes()])
    assert orders[0] == orders[1] == orders[2]
    assert b"MUL_MAT MUL_MAT" in b" ".join(orders[0])


def tangle(g, seed):
    """Random ops on a few values, among them writes to caches, which no edge puts in order."""
    random, caches = np.random.default_rng(seed), [floats(g, 4, 16) for _ in range(3)]
    values = [g.expand(g.tanh(cache)) for cache in caches]
    steps = [
        lambda a, b, cache: g.add(a, b),
        lambda a, b, cache: g.mul(g.sigmoid(a), b),
        lambda a, b, cache: g.rms_norm(g.sub(a, g.scale(b, 0.3)), 1e-2),
        lambda a, b, cache: g.add(g.tanh(cache), a),
        lambda a, b, cache: g.tanh(g.cpy(a, cache)),
        lambda a, b, cache: g.tanh(g.scale_inplace(cache, 0.7)),
        lambda a, b, cache: g.tanh(g.mul_mat(g.weight(random.normal(0, 0.2, (16, 16))), a)),
        lambda a, b, cache: g.reshape_2d(g.cont(g.transpose(a)), 16, 4),
    ]
    for _ in range(60):
        a, b = (values[random.integers(len(values))] for _ in range(2))
        values.append(
            g.expand(steps[random.integers(len(steps))](a, b, caches[random.integers(3)]))
        )
    return tuple(g.sqr(each) for each in (*values, *caches))


@pytest.mark.parametrize("seed", range(8))
def test_reordering_keeps_every_dependency(gpu, seed):
    assert_matches_ggml(gpu.device, lambda g: tangle(g, seed), 10 * HALF)
