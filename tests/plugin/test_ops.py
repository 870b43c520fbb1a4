"""Each op and fusion of the GPU device, through ggml's scheduler, against its own CPU back end."""

from functools import partial

import gguf
import numpy as np
import pytest
from ggml_api import Type, cpu_device, encode, load_plugin, relative_error
from op_checks import (
    EXACT,
    FLOAT,
    HALF,
    INFINITY,
    assert_follows_side_scales,
    assert_matches_ggml,
    causal_mask,
    evaluate,
    indices,
)
from programs import GPU, own_lines

# Both sides round x to 8 bits, each within 1e-2 and in its own way.
INT8 = 2e-2
NEOX = 2


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    copy = tmp_path_factory.mktemp("plain") / "plugin.so"
    return load_plugin(copy, PACKMUL_DEVICE="vulkan", PACKMUL_DISABLE="matrix")


@pytest.fixture(scope="module")
def matrix_gpu(tmp_path_factory):
    return load_plugin(tmp_path_factory.mktemp("matrix") / "plugin.so", PACKMUL_DEVICE="vulkan")


@pytest.fixture(autouse=True)
def no_errors_are_logged(capfd):
    yield
    assert "Vulkan validation" not in capfd.readouterr().err


def rope(g, x, tokens, dims, mode=0, factors=None, yarn=0.0):
    positions = indices(g, np.arange(tokens) * 7 + 3)
    scale = 0.25 if yarn else 1.0
    return g.rope_ext(x, positions, factors, dims, mode, 64, 1e4, scale, yarn, 1.0, 32.0, 1.0)


def written(g, cache, rows, ids):
    return g.cast(g.set_rows(cache, rows, indices(g, ids, Type.I64)), Type.F32)


def normed(g, x, length):
    return g.mul(g.rms_norm(x, 1e-5), g.weight((length,)))


def rope_into_cache(g):
    key = rope(g, normed(g, g.input((3, 2, 32)), 32), 3, 32, NEOX)
    return written(g, g.cache((8, 64)), g.view_2d(key, 64, 3, 256, 0), [5, 0, 6])


def route(g, logits, tokens, normalizes=True):
    probabilities = g.soft_max(logits)
    ids = g.argsort_top_k(probabilities, 3)
    weights = g.get_rows(g.reshape_3d(probabilities, 1, 20, tokens), ids)
    if normalizes:
        weights = g.reshape_2d(weights, 3, tokens)
        weights = g.div(weights, g.clamp(g.sum_rows(weights), 6.1e-5, INFINITY))
    return g.expand(weights), ids


def routed_rows(g, normalizes):
    weights, ids = route(g, g.input((5, 20)), 5, normalizes)
    return weights, g.get_rows(g.weight((5, 20, 4)), ids)


def mix(g):
    weighted = g.mul(g.scale(g.input((5, 3, 16)), 2.0), g.sigmoid(g.input((5, 3, 1))))
    slots = [g.expand(g.view_2d(weighted, 16, 5, 192, 64 * slot)) for slot in range(3)]
    return g.add(g.add(g.add(slots[0], slots[1]), slots[2]), g.input((5, 16)))


def norm_that_another_reads(g):
    norm = g.rms_norm(g.input((3, 64)), 1e-5)
    return g.sub(g.mul(norm, g.weight((64,))), norm)


def norm_that_is_an_output(g):
    norm = g.rms_norm(g.input((3, 64)), 1e-5)
    return norm, g.mul(norm, g.weight((64,)))


OPS = {
    "add": (FLOAT, lambda g: g.add(g.input((2, 3, 8)), g.input((3, 4)))),
    "divide transposed": (FLOAT, lambda g: g.div(g.input((5, 3)), g.transpose(g.input((3, 5))))),
    "scale": (FLOAT, lambda g: g.scale_bias(g.input((7,)), 3.0, 0.5)),
    "clamp": (EXACT, lambda g: g.clamp(g.scale(g.input((8,)), 1.0), -0.5, 0.25)),
    "tanh of large values": (FLOAT, lambda g: g.tanh(g.input(np.linspace(-200, 200, 64)))),
    "swiglu": (FLOAT, lambda g: g.swiglu_split(g.input((3, 8)), g.input((3, 8)))),
    "swapped swiglu": (FLOAT, lambda g: g.swiglu_swapped(g.input((3, 16)))),
    "reglu": (FLOAT, lambda g: g.reglu(g.input((3, 16)))),
    "gelu": (HALF, lambda g: g.gelu(g.input((64,)))),  # ggml has it from a table of f16.
    "permuted copy": (EXACT, lambda g: g.cont_2d(g.permute(g.input((2, 3, 4)), 0, 2, 1, 3), 8, 3)),
    "bf16": (EXACT, lambda g: g.cast(g.cast(g.input((9,)), Type.BF16), Type.F32)),
    "rows": (EXACT, lambda g: g.get_rows(g.input((2, 5, 3)), indices(g, [[4, 0], [1, 1]]))),
    "cache write": (EXACT, lambda g: written(g, g.cache((8, 4)), g.input((2, 4)), [7, 2])),
    "transposed cache": (EXACT, lambda g: written(g, g.cache((9, 1)), g.input((2, 1)), [8, 3])),
    "sum": (FLOAT, lambda g: g.sum_rows(g.input((3, 1001)))),
    "layer norm": (FLOAT, lambda g: g.mul(g.norm(g.input((3, 101)), 1e-5), g.weight((101,)))),
    "norm of long rows": (FLOAT, lambda g: normed(g, g.input((2, 5120)), 5120)),
    "norm of many rows": (FLOAT, lambda g: normed(g, g.input((300, 64)), 64)),
    "norm that another reads": (FLOAT, norm_that_another_reads),
    "norm that is an output": (FLOAT, norm_that_is_an_output),
    "softmax": (
        FLOAT,
        lambda g: g.soft_max_ext(g.input((2, 3, 300)), causal_mask(g, 3, 300, Type.F32), 30.0, 0.0),
    ),
    "sort": (EXACT, lambda g: g.get_rows(g.weight((300, 1)), g.argsort(g.input((300,)), 0))),
    "rope with factors": (
        FLOAT,
        lambda g: rope(g, g.input((3, 2, 32)), 3, 32, 0, g.weight(np.linspace(1, 8, 16))),
    ),
    "partial rope with YaRN": (
        FLOAT,
        lambda g: rope(g, g.input((3, 2, 40)), 3, 24, NEOX, yarn=1.0),
    ),
    "rope into the cache": (HALF, rope_into_cache),
    "routing": (FLOAT, lambda g: routed_rows(g, True)),
    "routing that does not normalize": (FLOAT, lambda g: routed_rows(g, False)),
    "mix of experts": (FLOAT, mix),
}


@pytest.mark.parametrize("name", OPS)
def test_op(gpu, name):
    bound, build = OPS[name]
    assert_matches_ggml(gpu, build, bound)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"])
def test_a_quantized_cache_gets_ggmls_codes(gpu, name):
    def build(g):
        return written(g, g.cache((4, 64), Type[name]), g.input((2, 64)), [3, 1])

    # A scale may round to the next f16. One other code would be off by more than 1e-2.
    assert_matches_ggml(gpu, build, HALF)


def linear(g, x, m=32, k=256):
    return g.mul_mat(g.weight((m, k), Type.Q8_0), x)


def with_bias_and_residual(g):
    return g.add(
        g.add(linear(g, g.input((2, 256))), g.weight(np.arange(32.0))), g.input(9 * np.eye(2, 32))
    )


def gated(g):
    x = g.scale(g.input((2, 256)), 0.1)
    return g.swiglu_split(linear(g, x, 256), linear(g, x, 256))


def siblings_around_a_change_in_place(g):
    x = g.scale(g.input((2, 256)), 1.0)
    before = g.expand(linear(g, x))
    g.expand(g.scale_inplace(x, 2.0))
    return before, linear(g, x)


def added_to_its_own_input(g):
    x = g.scale(g.input((2, 256)), 1.0)
    return g.add_inplace(x, g.mul_mat(g.weight((256, 256), Type.F16), x))


def experts(g):
    stack, ids = g.weight((4, 32, 256), Type.Q8_0), indices(g, [[3, 0, 9], [1, 3, 9]])
    return g.mul_mat_id(stack, g.input((2, 1, 256)), g.view_2d(ids, 2, 2, 12, 0))


@pytest.mark.parametrize(
    "build",
    [
        with_bias_and_residual,
        gated,
        siblings_around_a_change_in_place,
        added_to_its_own_input,
        experts,
    ],
)
def test_product(gpu, build):
    assert_matches_ggml(gpu, build, INT8)


@pytest.mark.parametrize("has_experts", [False, True])
def test_side_scales(gpu, has_experts):
    assert_follows_side_scales(gpu, has_experts)


def attention(tokens, positions, length=32, kind=Type.F16, sequences=1, cap=0.0, masked=True):
    """Four query heads share two of the cache. Later keys are larger, so that peaks keep rising."""

    def build(g):
        shape = (sequences, positions, 2, length)
        keys = g.random.normal(size=shape) * np.linspace(0.1, 6, positions)[:, None, None]
        cached = [g.cache(values, kind) for values in (keys, shape)]
        if g.device.value == cpu_device().value:
            # Or it would round the queries and the sums to the cache's type.
            cached = [g.cast(tensor, Type.F32) for tensor in cached]
        q = g.input(g.random.normal(size=(sequences, tokens, 4, length)).astype(np.float16))
        mask = causal_mask(g, tokens, positions, Type.F16, sequences) if masked else None
        heads_first = [g.permute(tensor, 0, 2, 1, 3) for tensor in (q, *cached)]
        return g.flash_attn_ext(*heads_first, mask, length**-0.5, 0.0, cap)

    return build


ATTENTION = {
    "one token, split": (HALF, attention(1, 512)),
    "a prompt, with spans of several tiles": (HALF, attention(250, 1024)),
    "ragged": (HALF, attention(9, 27, length=48, sequences=2, cap=5.0)),
    "no mask": (HALF, attention(3, 70, masked=False)),
    # Rounding a key to f16 moves a score of 20 by about 5e-3.
    "quantized": (5 * HALF, attention(3, 64, kind=Type.Q8_0)),
}


@pytest.mark.parametrize("device", ["gpu", "matrix_gpu"])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(request, device, name):
    bound, build = ATTENTION[name]
    assert_matches_ggml(request.getfixturevalue(device), build, bound)


@pytest.mark.parametrize("device", ["gpu", "matrix_gpu"])
@pytest.mark.parametrize("kind", [Type.F32, Type.BF16, Type.Q8_0])
def test_attention_beyond_the_range_of_f16(request, device, kind):
    """Each sequence has other sizes. Expected values are NumPy's, from the cache as it is stored.

    The first has one value of 131072 among ones, with equal scores. In the last, values grow from
    tile to tile. Q8_0 cannot hold the smallest or the largest, since its scales are f16.
    """
    positions, length = 96, 32
    extreme = 1e3 if kind == Type.Q8_0 else 1e20
    random = np.random.default_rng(3)
    q = random.normal(size=(4, 1, 2, length))
    k, v = random.normal(size=(2, 4, 1, positions, length))
    k[0], v[0] = 0, 1
    v[0, 0, 5] = 131072
    q[1], k[1], v[1] = q[1] / (1e3 * extreme), k[1] * 1e3 * extreme, v[1] * 1e3 * extreme
    q[2], k[2], v[2] = q[2] * 1e2 * extreme, k[2] / (1e2 * extreme), v[2] / extreme
    v[3] *= np.geomspace(1, 1e6, positions)[:, None]
    k, v = (
        gguf.dequantize(np.frombuffer(encode(values, kind), np.uint8), kind).reshape(values.shape)
        for values in (k, v)
    )
    weights = np.exp(q @ k.astype(float).swapaxes(2, 3) * length**-0.5)
    expected = weights / weights.sum(axis=3, keepdims=True) @ v
    assert expected[0, 0, 0, 0] == pytest.approx((131072 + 95) / 96, rel=1e-3)

    def build(g, copies):
        # So many sequences fill the device, and then the positions are not split.
        q_all, k_all, v_all = (np.concatenate([values] * copies) for values in (q, k, v))
        cached = g.cache(k_all, kind), g.cache(v_all, kind)
        return g.flash_attn_ext(g.input(q_all), *cached, None, length**-0.5, 0.0, 0.0)

    for copies in (1, 33):
        (actual,) = evaluate(request.getfixturevalue(device), partial(build, copies=copies))
        for ours, right in zip(actual.reshape(-1, 2 * length)[:4], expected, strict=True):
            assert relative_error(ours, right.ravel()) < HALF


@pytest.mark.parametrize("kind", [Type.F32, Type.BF16, Type.F16])
def test_products_of_a_cache_beyond_the_range_of_f16(matrix_gpu, kind):
    """As attention is computed without flash attention."""
    cache, x = np.ones((2, 2, 32, 64))
    cache[0, 3, 5] = 1024 if kind == Type.F16 else 131072
    x[1, 7, 9] = 131072
    (actual,) = evaluate(matrix_gpu, lambda g: g.mul_mat(g.cache(cache, kind), g.input(x)))
    assert relative_error(actual, (x @ cache.swapaxes(1, 2)).ravel()) < HALF


DECLINED = {
    "an unknown op": lambda g: g.scale(g.sin(g.scale(g.input((3, 8)), 2.0)), 3.0),
    "an unknown function": lambda g: g.elu(g.input((8,))),
    "an unknown parameter": lambda g: g.pad_circular(g.input((3, 8)), 2, 1, 0, 0),
    "an unknown mode": lambda g: g.interpolate(g.input((3, 8)), 9, 5, 1, 1, 2),
    "rows of a packed weight": lambda g: g.cast(
        g.view_2d(g.weight((32, 64), Type.Q8_0), 64, 3, 68, 68), Type.F32
    ),
}


@pytest.mark.parametrize("name", DECLINED)
def test_the_cpu_computes_what_is_declined(gpu, name):
    assert_matches_ggml(gpu, DECLINED[name], FLOAT, claimed=False)


def test_one_line_names_the_declined_ops(tmp_path, capfd):
    gpu = load_plugin(tmp_path / "plugin.so", **GPU)

    def lines_for(build, claimed):
        evaluate(gpu, build, claimed)
        return [line for line in own_lines(capfd.readouterr().err) if "to the CPU" in line]

    def two_unknown_ops(g):
        return g.sqr(g.sin(g.sqr(g.elu(g.sin(g.input((8,)))))))

    assert lines_for(lambda g: g.sqr(g.input((8,))), True) == []
    (line,) = lines_for(two_unknown_ops, False)
    assert line.replace("ELU, SIN", "SIN, ELU") == (
        "packmul: Packmul0 leaves SIN, ELU to the CPU, so stock llama.cpp may be faster here"
    )
    assert lines_for(two_unknown_ops, False) == []
    # The device accepts an op that works in place, and computes it on the CPU itself.
    (line,) = lines_for(lambda g: g.cos_inplace(g.sqr(g.input((8,)))), True)
    assert "COS to the CPU" in line
