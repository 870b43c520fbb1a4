"""The ops of recurrent, vision and sparse models, and the variants of attention, on the GPU device.

They are compared with the CPU back end of the newest ggml, since older ones lack many of them.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np
import pytest
from compiler import wrap_driver
from ggml_api import Type, call, cpu_device, load_plugin
from op_checks import (
    EXACT,
    FLOAT,
    HALF,
    INFINITY,
    assert_matches_ggml,
    causal_mask,
    evaluate,
    indices,
)
from programs import GPU, newest, run

# lavapipe takes a minute to compile the matrix kernel for long heads. With so little shared memory,
# that takes short ones in strips too.
DEVICES = {
    "plain": GPU | {"PACKMUL_LIMITS": "shared=32768"},
    "matrix": {"PACKMUL_DEVICE": "vulkan", "PACKMUL_LIMITS": "shared=18432"},
}


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKMUL_GGML_DIR", str(newest() / "bin"))
        home = tmp_path_factory.mktemp("plugins")
        yield {name: load_plugin(home / f"{name}.so", **DEVICES[name]) for name in DEVICES}


@pytest.fixture(autouse=True)
def all_has_a_kernel(capfd):
    """The device accepts some nodes that it then hands to the CPU, and it says so."""
    yield
    output = capfd.readouterr().err
    assert "Vulkan validation" not in output
    assert "to the CPU" not in output


# ---- Elements ----

FUNCTIONS = ["sqr", "exp", "abs", "sgn", "neg", "step", "floor", "ceil", "softplus"]


@pytest.mark.parametrize("name", [*FUNCTIONS, "sqrt", "log"])
def test_each_element_of_a_function_is_close(devices, name):
    """Softplus of a very negative number is tiny, and a delta net multiplies it by a large one."""
    x = np.linspace(-30, 30, 121) if name in FUNCTIONS else np.array([0, *np.geomspace(2, 1e9, 7)])

    def build(g):
        return getattr(g, name)(g.input(x))

    (actual,), (expected,) = evaluate(devices["plain"], build), evaluate(cpu_device(), build)
    np.testing.assert_allclose(actual, expected, rtol=FLOAT)


def wide(g, shape):
    return g.input(4 * g.random.normal(size=shape))


def as_floats(g, integers):
    return g.cast(integers, Type.F32)


def transposed_concat(g, tokens):
    return g.concat(g.input((2, 45, 3)), g.transpose(g.input((2, tokens, 45))), 0)


def add_id(g):
    ids = indices(g, [[3, -1, 9], [0, 3, 9]])
    return g.add_id(g.input((2, 2, 8)), g.weight((4, 8)), g.view_2d(ids, 2, 2, 12, 0))


def patches(g, is_2d):
    kernel, image = ((4, 3, 2, 3), (2, 3, 7, 9)) if is_2d else ((4, 3, 3), (2, 3, 9))
    columns = g.im2col(g.weight(kernel), g.input(image), 2, 1, 1, 2 * is_2d, 2, 1, is_2d, Type.F16)
    return g.cast(columns, Type.F32)


def resized(mode, width, height):
    return lambda g: g.interpolate(g.input((2, 6, 7)), width, height, 2, 1, mode)


# ---- Rows ----


def softmax_with_sinks_and_alibi(g):
    y = g.soft_max_ext(g.input((6, 3, 300)), causal_mask(g, 3, 300, Type.F16), 2.0, 8.0)
    call("soft_max_add_sinks", y, g.weight(np.array([-INFINITY, -3, 0, 5, 9, 200])))
    return y


@pytest.mark.parametrize(("columns", "k"), [(5, 5), (300, 1), (2500, 700)])
def test_rows_give_their_top_k(devices, columns, k):
    """With ties, and masked scores. The order of the result is free."""
    scores = np.random.default_rng(2).normal(size=(3, columns)).astype(np.float32)
    scores[1], scores[2, 3:] = scores[1].round(), -INFINITY
    (actual,) = evaluate(devices["plain"], lambda g: as_floats(g, g.top_k(g.input(scores), k)))
    for chosen, row in zip(actual.astype(int).reshape(3, k), scores, strict=True):
        assert len(set(chosen)) == k
        assert np.array_equal(np.sort(row[chosen]), np.sort(row)[-k:])


# ---- RoPE ----

SECTIONS, VISION, INTERLEAVED = 8, 24, 40
YARN = (64, 1e4, 0.25, 1.0, 1.0, 32.0, 1.0)


def rope_in_sections(mode, dims, sizes):
    def build(g):
        x = g.mul(g.rms_norm(g.input((3, 2, 48)), 1e-5), g.weight((48,)))
        positions = indices(g, g.random.integers(0, 30, 4 * 3))
        return g.rope_multi(x, positions, None, dims, (ctypes.c_int * 4)(*sizes), mode, *YARN)

    return build


def rope_with_offset(op, mode):
    def build(g):
        y = getattr(g, op)(g.input((3, 2, 40)), indices(g, [3, 9, 20]), None, 16, mode, *YARN)
        return call("rope_set_offset", y, 10)

    return build


# ---- Recurrences ----


def written_part(g, result, outputs, state, tokens, snapshots):
    """Snapshots from before the first token are left as they were."""
    return g.cont(g.view_1d(result, outputs + state * min(tokens, snapshots), 0))


def delta_net(length, tokens, snapshots=1, gate_length=1):
    """Two sequences. Four heads share two keys, and q, k and v lie side by side in each token."""

    def build(g):
        qkv = g.l2_norm(g.input((2, tokens, 8, length)), 1e-6)
        strides = (4 * length, 32 * length, 32 * length * tokens)
        q, k, v = (
            g.view_4d(qkv, length, heads, tokens, 2, *strides, 4 * length * first)
            for first, heads in ((0, 2), (2, 2), (4, 4))
        )
        gate = g.input(-g.random.uniform(size=(2, tokens, 4, gate_length)))
        beta = g.input(g.random.uniform(size=(2, tokens, 4, 1)))
        state = g.input(g.random.normal(size=(2, 4, length, length)) / length)
        result = g.gated_delta_net(q, k, v, gate, beta, state, snapshots)
        outputs = 8 * length * tokens
        return (
            g.cont(g.view_1d(result, outputs, 0)),
            written_part(g, result, outputs, 8 * length**2, tokens, snapshots),
        )

    return build


def ssm_scan(length, head_rows, tokens, snapshots=1, decays=1):
    """Two sequences start from two of three states. Six heads form two groups."""

    def build(g):
        states, x = g.cache((3, 6, head_rows, length), Type.F32), g.input((2, tokens, 6, head_rows))
        dt, a = g.input((2, tokens, 6)), g.weight(-g.random.uniform(size=(6, decays)))
        both = g.input((2, tokens, 4, length))
        strides = (4 * length, 16 * length, 16 * length * tokens)
        b, c = (g.view_4d(both, length, 2, tokens, 2, *strides, at) for at in (0, 8 * length))
        result = g.ssm_scan(states, x, dt, a, b, c, indices(g, [2, 0]), snapshots)
        rows = 12 * head_rows
        return written_part(g, result, rows * tokens, rows * length, tokens, snapshots)

    return build


# ---- Sparse attention ----


def finite(g, scores):
    return g.clamp(g.scale(g.cast(scores, Type.F32), 1.0), -100.0, 100.0)


def indexer(kind):
    def build(g):
        q, k, weights = g.input((2, 3, 4, 64)), g.cache((2, 70, 1, 64), kind), g.input((2, 1, 3, 4))
        return finite(g, g.lightning_indexer(q, k, weights, causal_mask(g, 3, 70, Type.F16)))

    return build


def top_k_mask(g):
    mask = g.input((1, 70000), Type.F16)
    chosen = indices(g, [[69999, 5, 5, -1], [65536, 65535, 70000, 0]])
    return finite(g, g.top_k_mask(mask, chosen, None, None, None))


def top_k_mask_of_blocks(g):
    scores = g.input(np.array([[0, -INFINITY, 1], [1, 2, 3]]))
    blocks, extra = indices(g, [[0, 1], [7, 8], [4, -1]]), indices(g, [[11], [-1]])
    chosen = indices(g, [[1, 2], [1, 3]])
    return finite(g, g.top_k_mask(g.input((2, 12)), chosen, scores, blocks, extra))


OPS = {
    "gelu_erf": (FLOAT, lambda g: g.gelu_erf(wide(g, (64,)))),
    "geglu_erf": (FLOAT, lambda g: g.geglu_erf(wide(g, (3, 16)))),
    # ggml has these two from a table of f16.
    "gelu_quick": (HALF, lambda g: g.gelu_quick(wide(g, (64,)))),
    "geglu_quick": (HALF, lambda g: g.geglu_quick(wide(g, (3, 16)))),
    "leaky_relu": (FLOAT, lambda g: g.leaky_relu(g.input((9,)), 0.1, False)),
    "xielu": (FLOAT, lambda g: g.xielu(g.input((64,)), 0.8, 0.3, 0.5, -0.1)),
    "swiglu_oai": (FLOAT, lambda g: g.swiglu_oai(wide(g, (3, 8)), wide(g, (3, 8)), 1.702, 3.0)),
    "swiglu_clamp": (FLOAT, lambda g: g.swiglu_clamp(wide(g, (3, 8)), wide(g, (3, 8)), 3.0)),
    "fill": (EXACT, lambda g: g.fill(g.input((3, 5)), 2.5)),
    "repeat": (EXACT, lambda g: g.repeat_4d(g.input((2, 1, 3)), 6, 4, 2, 2)),
    "arange": (FLOAT, lambda g: g.arange(1.5, 9.0, 0.5)),
    "integers": (EXACT, lambda g: as_floats(g, g.cast(wide(g, (3, 8)), Type.I32))),
    "concat": (EXACT, lambda g: g.concat(g.input((2, 3, 8)), g.input((2, 5, 8)), 1)),
    "concat of integers": (
        EXACT,
        lambda g: as_floats(g, g.concat(indices(g, [1, -1]), indices(g, [7]), 0)),
    ),
    "concat of a token": (EXACT, lambda g: transposed_concat(g, 1)),
    "concat of a prompt in tiles": (EXACT, lambda g: transposed_concat(g, 37)),
    "pad": (EXACT, lambda g: g.pad_ext(g.input((2, 3, 5)), 1, 2, 0, 3, 2, 0, 0, 1)),
    "biases of experts": (EXACT, add_id),
    "sum of streams": (FLOAT, lambda g: g.dsv4_hc_pre(g.input((3, 4, 9)), g.input((3, 4)))),
    "gated sum of streams": (
        FLOAT,
        lambda g: g.dsv4_hc_pre_gated(g.input((3, 4, 9)), g.input((3, 4, 9)), 0.25),
    ),
    "patches of an image": (EXACT, lambda g: patches(g, True)),
    "patches of a sound": (EXACT, lambda g: patches(g, False)),
    "mean pool": (FLOAT, lambda g: g.pool_2d(g.input((2, 6, 7)), 1, 3, 2, 2, 1, 1.0, 1.0)),
    "mean pool of rows": (FLOAT, lambda g: g.pool_1d(g.input((2, 9)), 1, 3, 2, 1)),
    "max pool of rows": (EXACT, lambda g: g.pool_1d(g.input((2, 9)), 0, 3, 2, 1)),
    "bilinear": (FLOAT, resized(1, 16, 4)),
    "bilinear with aligned corners": (FLOAT, resized(1 | 256, 16, 4)),
    "bilinear with antialiasing": (FLOAT, resized(1 | 512, 3, 11)),
    "means of rows": (FLOAT, lambda g: g.mean(g.input((3, 101)))),
    "running sums of rows": (FLOAT, lambda g: g.cumsum(g.input((2, 2, 700)))),
    "last largest of rows": (
        EXACT,
        lambda g: as_floats(g, g.argmax(g.input(g.random.integers(0, 99, (3, 1500))))),
    ),
    "softmax with sinks and ALiBi": (FLOAT, softmax_with_sinks_and_alibi),
    "rope in sections": (FLOAT, rope_in_sections(SECTIONS, 40, (2, 5, 4, 1))),
    "interleaved rope": (FLOAT, rope_in_sections(INTERLEAVED, 32, (7, 5, 3, 0))),
    "rope for vision": (FLOAT, rope_in_sections(VISION, 24, (12, 12, 12, 12))),
    "rope with an offset": (FLOAT, rope_with_offset("rope_ext", 2)),
    "rope back with an offset": (FLOAT, rope_with_offset("rope_ext_back", 0)),
    "convolution of a token": (
        FLOAT,
        lambda g: g.ssm_conv(g.input((2, 300, 4)), g.weight((300, 4))),
    ),
    "convolution in tiles": (FLOAT, lambda g: g.ssm_conv(g.input((2, 45, 39)), g.weight((45, 3)))),
    "delta net": (FLOAT, delta_net(128, 3)),
    "delta net with snapshots": (FLOAT, delta_net(16, 9, snapshots=3)),
    "delta net with more snapshots than tokens": (FLOAT, delta_net(16, 2, snapshots=3)),
    "delta net with a gate for each column": (FLOAT, delta_net(32, 5, gate_length=32)),
    "delta net of an odd length": (FLOAT, delta_net(6, 5)),
    "mamba 2": (FLOAT, ssm_scan(128, 5, 4)),
    "mamba 2 with snapshots": (FLOAT, ssm_scan(32, 4, 5, snapshots=2)),
    "mamba 1": (FLOAT, ssm_scan(16, 1, 5, decays=16)),
    "indexer": (FLOAT, indexer(Type.F16)),
    "indexer of quantized keys": (FLOAT, indexer(Type.Q8_0)),
    "mask of the top k": (EXACT, top_k_mask),
    "mask of the top blocks": (EXACT, top_k_mask_of_blocks),
}


@pytest.mark.parametrize("name", OPS)
def test_op(devices, name):
    bound, build = OPS[name]
    assert_matches_ggml(devices["plain"], build, bound)


# ---- Attention ----


def attention(positions, key=32, value=32, kind=Type.F16, sinks=False, bias=0.0, listed=False):
    """Two sequences of three tokens, with three query heads for each of two in the cache.

    The last third of the positions are masked, and later keys are larger. A sequence that has its
    rows `listed` takes them from a cache that both share, and pads its list with -1.
    """

    def build(g):
        shape = (1, 2 * positions, 2) if listed else (2, positions, 2)
        keys = g.random.normal(size=(*shape, key)) * np.linspace(0.1, 3, shape[1])[:, None, None]
        cached = [g.cache(values, kind) for values in (keys, (*shape, value))]
        if g.device.value == cpu_device().value:
            # Or it would round the queries to the cache's type.
            cached = [g.cast(tensor, Type.F32) for tensor in cached]
        q = g.input(g.random.normal(size=(2, 3, 6, key)).astype(np.float16))
        operands = [g.permute(tensor, 0, 2, 1, 3) for tensor in (q, *cached)]
        seen = 2 * positions // 3
        mask = g.random.normal(size=(2, 1, 3, positions))
        mask[..., seen:] = -INFINITY
        operands.append(g.input(mask, Type.F16))
        rows = g.random.permutation(2 * positions).reshape(2, positions)
        rows[:, seen:] = -1
        y = g.flash_attn_ext_rows(
            *operands, indices(g, rows) if listed else None, key**-0.5, bias, 0.0
        )
        if sinks:
            call("flash_attn_ext_add_sinks", y, g.weight(np.array([-INFINITY, -3, 0, 3, 6, 200])))
        return y

    return build


def many_sequences(length):
    """So many leave two tiles to each split, and the last are masked."""

    def build(g):
        k, v = (g.cache((65, 1, 130, length)) for _ in range(2))
        q = g.input(g.random.normal(size=(65, 1, 1, length)).astype(np.float16))
        return g.flash_attn_ext(q, k, v, causal_mask(g, 1, 130, Type.F16), 0.1, 0.0, 0.0)

    return build


BOTH = ("plain", "matrix")
ATTENTION = {
    "sinks and ALiBi": (BOTH, HALF, attention(30, sinks=True, bias=8.0)),
    "sinks in splits, over a list": (BOTH, HALF, attention(96, sinks=True, listed=True)),
    "latent heads in strips": (["plain"], HALF, attention(100, 576, 512, listed=True)),
    "heads of 256 in strips": (["plain"], HALF, many_sequences(256)),
    "short heads in strips": (["matrix"], HALF, many_sequences(160)),
    # Rounding a key to f16 moves a score of 10 by about 3e-3.
    "quantized heads in strips": (["plain"], 3 * HALF, attention(30, 320, 160, Type.Q8_0, True)),
}


@pytest.mark.parametrize(
    ("name", "device"), [(name, device) for name in ATTENTION for device in ATTENTION[name][0]]
)
def test_attention(devices, name, device):
    _, bound, build = ATTENTION[name]
    assert_matches_ggml(devices[device], build, bound)


def test_sinks_are_not_overwritten_while_splits_are_combined(tmp_path, monkeypatch):
    """lavapipe runs dispatches in turn, so only the count of barriers shows a race."""
    driver = wrap_driver(tmp_path / "driver.json", Path(__file__).with_name("counting_driver.c"))
    monkeypatch.setenv("VK_DRIVER_FILES", str(driver))
    monkeypatch.setenv("PACKMUL_GGML_DIR", str(newest() / "bin"))
    gpu = load_plugin(tmp_path / "plugin.so", **GPU)
    barriers = ctypes.c_uint.in_dll(ctypes.CDLL(str(driver.with_suffix(".so"))), "barriers")

    def barriers_with(changes_sinks):
        def build(g):
            sinks, other = (g.cache((2,), Type.F32) for _ in range(2))
            k, v = (g.cache((1, 64, 32)) for _ in range(2))
            y = g.flash_attn_ext(g.input((2, 1, 32)), k, v, None, 0.2, 0.0, 0.0)
            call("flash_attn_ext_add_sinks", y, sinks)
            return y, g.scale_inplace(sinks if changes_sinks else other, 2.0)

        before = barriers.value
        evaluate(gpu, build)
        return barriers.value - before

    barriers_with(False)  # The self-check has barriers of its own.
    assert barriers_with(True) == barriers_with(False) + 1


GLUS = {
    "swiglu_split": (),
    "geglu_split": (),
    "geglu_erf_split": (),
    "geglu_quick_split": (),
    "reglu_split": (),
    "swiglu_clamp": (1.0,),
    "swiglu_oai": (1.25, 1.0),
}


@pytest.mark.parametrize("has_experts", [False, True])
def test_biases_and_each_glu_join_their_products(tmp_path, monkeypatch, capfd, has_experts):
    monkeypatch.setenv("PACKMUL_GGML_DIR", str(newest() / "bin"))
    monkeypatch.setenv("PACKMUL_PROFILE", "1")
    gpu = load_plugin(tmp_path / "plugin.so", **GPU)

    def linear(g, x, ids):
        if not has_experts:
            return g.add(g.mul_mat(g.weight((32, 256), Type.F16), x), g.weight((32,)))
        y = g.mul_mat_id(g.weight((4, 32, 256), Type.F16), x, ids)
        return g.add_id(y, g.weight((4, 32)), ids)

    def gated(g, name):
        x = g.scale(g.input((2, 1, 256) if has_experts else (2, 256)), 0.1)
        ids = indices(g, [[3, 0], [1, 3]]) if has_experts else None
        return getattr(g, name)(linear(g, x, ids), linear(g, x, ids), *GLUS[name])

    def build(g):
        return tuple(gated(g, name) for name in GLUS)

    # ggml rounds x to f16, and has two of the GELUs from tables of f16.
    assert_matches_ggml(gpu, build, 2 * HALF)
    profile = capfd.readouterr().err
    assert "SCALE" in profile
    assert "GLU" not in profile
    assert "ADD" not in profile


@pytest.mark.parametrize("lanes", [4, 16])
def test_with_another_subgroup_size(lanes):
    """lavapipe takes its size once in a process. In these kernels, lanes work together."""
    chosen = "(tiles or rows or delta or mamba or latent) and not pool"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    output = run(*command, "-k", chosen, LP_NATIVE_VECTOR_WIDTH=str(32 * lanes))
    assert " passed" in output
    assert " skipped" not in output
