"""Tensors that kernels use in place, and the layers that torch.compile joins.

These run on a CUDA card if there is one. Otherwise the CPU stands in for it, and takes the same
path up to the launch. card/ has the tests that only a card can run.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from reference import BOUNDS, assert_close, q8_0
from torch import nn
from torch.nn.functional import silu

import packmul
import packmul.torch
from packmul import _tensors
from packmul.torch import Linear, _operators

torch.set_num_threads(1)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXACT = {"precision": "f32"}
# A result is rounded once more, to 8 bits.
BFLOAT16_BOUND = BOUNDS["int8"] + 2**-8


@pytest.fixture
def make(monkeypatch):
    """Makes a weight, and its values in float64."""
    context = packmul.torch.context_on(DEVICE)
    monkeypatch.setattr(context, "_card", str(context.torch_device))

    def make(*shape, seed=0):
        weight, values = q8_0(context, *shape, seed=seed)
        return weight, torch.from_numpy(values).to(DEVICE)

    return make


@pytest.fixture
def launches(monkeypatch):
    """The addresses that each enqueued product was given."""
    seen, enqueue = [], packmul._native.enqueue

    def record(*arguments):
        seen.append(arguments[-1])
        enqueue(*arguments)

    monkeypatch.setattr(packmul._native, "enqueue", record)
    return seen


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def check(actual, expected, bound=BOUNDS["f32"]):
    assert actual.device.type == DEVICE
    assert_close(actual.detach().double().cpu(), expected.detach().double().cpu(), bound)


def test_views_are_used_in_place(make, launches):
    weight, values = make(40, 64)
    layer, wide = Linear(weight, normal(41)[1:], **EXACT), normal(2, 3, 72)
    for x in wide[..., :64], wide[..., 3:67], wide[:, -1, 8:], wide[0, 0, 1:65]:
        for product in [layer, lambda x: packmul.matmul(x, weight, bias=layer.bias, **EXACT)] * 2:
            y = product(x)
            check(y, x.double() @ values.T + layer.bias)
            assert launches.pop() == [x.data_ptr(), layer.bias.data_ptr(), y.data_ptr()]


def test_other_inputs_are_converted(make):
    weight, values = make(40, 64)
    layer, x = Linear(weight, **EXACT), normal(3, 64)
    for other in normal(64, 3).T, x[0].expand(3, 64), normal(3, 128)[:, ::2], torch._neg_view(x):
        for _ in range(2):
            check(layer(other), other.double() @ values.T)
            check(packmul.matmul(other, weight, **EXACT), other.double() @ values.T)
    check(packmul.matmul((x * 9).int(), weight, **EXACT), (x * 9).int().double() @ values.T)
    assert layer(x.double()).dtype == torch.float64
    assert layer(x[:0]).shape == packmul.matmul(x[:0], weight).shape == (0, 40)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(make, dtype):
    weight, values = make(48, 256)
    layer = Linear(weight, normal(48, dtype=dtype))
    for n in 1, 5, 200:
        x = normal(n, 256, dtype=dtype)
        assert layer(x).dtype == dtype
        check(layer(x), x.double() @ values.T + layer.bias, BFLOAT16_BOUND)
    check(packmul.matmul(x, weight, dtype=torch.float32, **EXACT), x.double() @ values.T)
    with torch.autocast(DEVICE, dtype):
        assert layer(x.float()).dtype == dtype


def test_gates_stacks_and_experts(make):
    (weight, values), (gate, gates) = make(3, 24, 64), make(3, 24, 64, seed=1)
    x, bias = normal(3, 5, 64), normal(3, 24)
    y = packmul.matmul(x, weight, bias=bias, gate=gate, **EXACT)
    check(y, (x.double() @ values.mT + bias[:, None]) * silu(x.double() @ gates.mT))
    ids = torch.tensor([[2, 0], [1, -1], [2**32, 1], [3, 2], [0, 0]], device=DEVICE)
    expected = torch.einsum("nsmk,nk->nsm", values[ids.clamp(0, 2)], x[0].double())
    expected *= ((ids >= 0) & (ids < 3))[..., None]
    check(packmul.matmul(x[0], weight, experts=ids, **EXACT), expected)
    apart = nn.functional.pad(ids.clamp(max=3).int(), (1, 0))[:, 1:]
    check(packmul.matmul(x[0], weight, experts=apart, **EXACT), expected)


def test_gather(make):
    weight, values = make(40, 64)
    ids = torch.tensor([[39, 0, 7], [40, -1, 2**32]], device=DEVICE)
    rows = packmul.gather(weight, ids)
    assert torch.equal(rows[0], values[ids[0]].float()) and not rows[1].any()
    for some in ids.int()[0, 1:], ids.int()[0, ::2], ids[0, 0], ids[0].to(torch.uint8):
        assert torch.equal(packmul.gather(weight, some), values[some.long()].float())


def test_out(make, launches):
    weight, values = make(64, 64)
    x = normal(3, 64)
    expected = x.double() @ values.T
    for out in normal(3, 80)[:, 1:65], normal(64, 3).T, normal(3, 64).double():
        assert packmul.matmul(x, weight, out=out, **EXACT) is out
        check(out, expected)
    total = normal(3, 64) * 2
    before, version = total.clone(), total._version
    packmul.matmul(x, weight, residual=total, out=total, **EXACT)
    assert launches[-1][-1] == total.data_ptr() and total._version > version
    check(total, expected + before)
    check(packmul.matmul(x, weight, residual=x, out=x.detach(), **EXACT), expected + before / 2)


def test_wrong_arguments(make):
    weight, _ = make(40, 64)
    x, recording = normal(3, 64), packmul.Recording(weight.context)
    for error, message, options in [
        (TypeError, "bias is of type list; it must be a tensor", {"bias": [0] * 40}),
        (ValueError, "bias is on meta", {"bias": torch.empty(40, device="meta")}),
        (ValueError, r"bias has the shape \(3,\)", {"bias": normal(3)}),
        (TypeError, "bias requires a gradient", {"bias": normal(40).requires_grad_()}),
        (ValueError, r"out has the shape \(3, 64\)", {"out": x}),
        (TypeError, "it must hold floats", {"out": normal(3, 40).int()}),
        (TypeError, "must be an array of integers", {"experts": x}),
        (TypeError, "use a CUDA graph", {"recording": recording}),
    ]:
        with pytest.raises(error, match=message):
            packmul.matmul(x, weight, **options)


def test_a_layer_notices_every_change_between_calls(make):
    (weight, values), x = make(40, 64), normal(3, 64)
    layer = Linear(weight, normal(40), **EXACT)
    for bias in layer.bias, normal(40, dtype=torch.float16), normal(80)[::2], None:
        layer.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        check(layer(x), x.double() @ values.T + (0 if bias is None else bias))
    layer.weight.packed = packmul.quantize(-values, "f32", context=weight.context)
    check(layer(x), -x.double() @ values.T)


def test_products_are_prepared_once_and_few_are_kept(make, monkeypatch):
    (weight, values), prepared, prepare = make(16, 32), [], packmul._native.prepare_products
    monkeypatch.setattr(
        packmul._native, "prepare_products", lambda *a: prepared.append(a) or prepare(*a)
    )
    layer, counts = Linear(weight, **EXACT), range(1, 2 * _tensors.MOST_PREPARED)
    for n in counts:
        for x in normal(n, 32), -normal(n, 32):
            check(layer(x), x.double() @ values.T)
        assert len(weight._prepared) <= _tensors.MOST_PREPARED
    assert len(prepared) == len(counts)
    packmul.tune(weight, tokens=[1], seconds=0.01, precision="f32")
    layer(x)
    assert len(prepared) == len(counts) + 1


def test_the_backward_pass_unpacks_a_part_at_a_time(make, monkeypatch):
    monkeypatch.setattr(_operators, "_MOST_UNPACKED", 16 * 64)
    (weight, values), x = make(40, 64), normal(2, 3, 64).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = Linear(weight, **EXACT)(x)
    y.backward(gradient := normal(2, 3, 40))
    check(x.grad, gradient.double() @ values)


def test_the_experts_gradient(make):
    (weight, values), x = make(3, 24, 64), normal(4, 64).requires_grad_()
    ids = torch.tensor([[2, 0], [0, -1], [2, 2], [0, 2]], dtype=torch.int32, device=DEVICE)
    stack, gradient = packmul.torch.PackedWeight(weight), normal(4, 2, 24)
    torch.ops.packmul.experts(x, stack.key(x.device), ids, 24, "f32", False).backward(gradient)
    used = gradient.double() * (ids >= 0)[..., None]
    check(x.grad, torch.einsum("nsm,nsmk->nk", used, values[ids.long()]))


def compiled_and_expected(function, make, sizes, x, **options):
    """`function` takes x and layers of these sizes. Each result is a list of tensors."""
    torch.compiler.reset()
    packed, weights = zip(*(make(m, 64, seed=i) for i, m in enumerate(sizes)), strict=True)
    biases = [normal(m, dtype=x.dtype) if i % 2 else None for i, m in enumerate(sizes)]
    layers = [Linear(w, b, **options) for w, b in zip(packed, biases, strict=True)]
    floats = [
        functools.partial(nn.functional.linear, weight=w, bias=None if b is None else b.double())
        for w, b in zip(weights, biases, strict=True)
    ]
    # A cached graph would not pass through our code, and probing for vector units takes long.
    settings = {"fx_graph_cache": False, "cpp.vec_isa_ok": False}
    with torch.no_grad(), torch._inductor.config.patch(settings):
        compiled = torch.compile(function, fullgraph=True)
        return compiled(x.clone(), *layers), function(x.double(), *floats)


@pytest.mark.parametrize(
    ("dtype", "precision", "bound"),
    [(torch.float32, "f32", BOUNDS["f32"]), (torch.bfloat16, "int8", 2 * BFLOAT16_BOUND)],
)
def test_compiling_joins_layers_that_share_x(make, launches, dtype, precision, bound):
    def block(x, q, k, v, gate, up):
        return [q(x), silu(gate(x)) * up(x), k(x), v(x)]

    x, sizes = normal(1, 2, 64, dtype=dtype), (64, 16, 16, 48, 48)
    results = compiled_and_expected(block, make, sizes, x, precision=precision)
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == dtype
        check(actual, expected, bound)
    assert len(launches) == 2


def test_compiling_joins_no_more_than_it_may(make, launches):
    def block(x, gate, up, a, b, c, later):
        kept = gate(x)
        results = [silu(kept) * up(x), kept, a(x), b(x), c(x)]
        x[..., :5] += 1
        return [*results, later(x)]

    results = compiled_and_expected(block, make, (16,) * 6, normal(2, 64), **EXACT)
    for actual, expected in zip(*results, strict=True):
        check(actual, expected)
    assert len(launches) == 3


def test_the_cuda_back_end_on_the_emulator():
    """The CPU's tensors stand in for the card's, and hold the weights too."""
    script = """if True:
        import gc, weakref, numpy as np, torch, packmul
        from reference import assert_close, q8_0
        from packmul.torch import Embedding, Linear
        card = packmul.Context("cuda")
        card._card, card._allocate = "cpu", lambda size: torch.empty(size, dtype=torch.uint8)
        (up, ups), (gate, gates) = q8_0(card, 48, 256), q8_0(card, 48, 256, seed=1)
        assert up._storage.nbytes == up.nbytes
        layers, x = [Linear(up, precision="f32"), Linear(gate)], torch.randn(3, 256)
        keys = [layer.weight.key(x.device) for layer in layers]
        assert keys[0].data_ptr() == up._storage.data_ptr()
        expected = [x.numpy() @ ups.T, x.numpy() @ gates.T]
        assert_close(layers[0](x), expected[0])
        both = torch.ops.packmul.linears(x, keys, [None] * 2, [48] * 2, "f32", False, False)
        assert_close(torch.stack(both), expected)
        assert_close(Embedding(up)(torch.tensor([47, 3])), ups[[47, 3]])
        step, storage = packmul.Recording(card), weakref.ref(up._storage)
        y = packmul.matmul(x.numpy(), up, recording=step, precision="f32")
        del up, layers, keys
        gc.collect()
        assert storage() is not None
        step.run()
        assert_close(y.numpy(), expected[0])
        del step
        assert storage() is None
    """
    emulator = Path(os.environ["PACKMUL_TEST_RELEASE"], "tests/cuda")
    if not emulator.exists():
        pytest.skip("the emulator needs x86-64 Linux")
    variables = {
        "LD_LIBRARY_PATH": str(emulator / "driver"),
        "PACKMUL_NVRTC": str(emulator / "nvrtc/libnvrtc.so.13"),
        "PACKMUL_EMULATOR_HOST_MEMORY": "1",
        "PACKMUL_EMULATOR_ALLOW_LEAKS": "1",
    }
    folder = Path(__file__).parent
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, cwd=folder, check=True
    )
