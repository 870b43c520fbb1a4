"""packmul.torch, against PyTorch's own layers with the dequantized weights."""

import copy
import hashlib
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import safetensors.torch
import torch
from reference import BOUNDS, assert_close, q8_0
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import packmul
import packmul.torch
from packmul.torch import Embedding, Linear, swap_linears

torch.set_num_threads(1)  # Other tests run alongside, and a team would wait for their core.


class Tiny(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(50, 64)
        twice = nn.Linear(64, 64)
        self.body = nn.Sequential(twice, nn.Linear(64, 40), nn.GELU(), nn.Linear(40, 64), twice)
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


CHECKPOINTS = Path(__file__).parents[1] / "files/checkpoints"
IDS = torch.tensor([[1, 49, 7], [0, 7, 20]])


def swapped_pair(model, *arguments, **options):
    """Swaps the model's layers, and returns a float model with the same values."""
    floats = copy.deepcopy(model)
    for name in swap_linears(model, *arguments, precision="f32", **options):
        values = packmul.dequantize(model.get_submodule(name).weight.packed)
        floats.get_submodule(name).weight.data.copy_(torch.from_numpy(values))
    return floats


def assert_same(actual, expected, bound=BOUNDS["f32"]):
    assert actual.dtype == expected.dtype
    assert_close(actual.detach().double(), expected.detach().double(), bound)


def test_swapping_keeps_ties_and_covers_any_k(context):
    model, original = Tiny(), Tiny()
    floats = swapped_pair(model, "q8_0", context=context)
    assert_same(model(IDS), floats(IDS))
    assert_same(model(IDS), original(IDS), 0.02)
    assert isinstance(model.embed, Embedding) and model.embed.weight is model.head.weight
    assert isinstance(model.body[0], Linear) and model.body[0] is model.body[4]
    assert [model.body[i].weight.packed.format for i in (1, 3)] == ["q8_0", "et_int8"]
    assert all(parameter.ndim == 1 for parameter in model.parameters())


def test_choosing_layers_and_formats():
    model = Tiny()
    model.body[1].register_forward_hook(lambda *_: None)
    swapped = swap_linears(model, lambda name, _: None if name == "head" else "q4_1", fallback=None)
    assert swapped == {"body.0": "q4_1", "body.4": "q4_1"}
    assert model.head.weight is model.embed.weight


def test_a_failure_changes_nothing():
    model = Tiny()
    model.head.weight.data[3, 5] = torch.nan
    with pytest.raises(ValueError, match="row 3, column 5") as failure:
        swap_linears(model)
    assert "head" in failure.value.__notes__[0]
    assert type(model.body[0]) is nn.Linear
    with pytest.raises(TypeError, match="nn.Sequential"):
        swap_linears(nn.Linear(32, 32))


def test_pytorchs_own_encoder():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    floats = swapped_pair(model)
    x, padding = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    assert isinstance(model.layers[1].linear2, Linear)
    with torch.no_grad():
        assert_same(model(x, src_key_padding_mask=padding), floats(x))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 2**-6), (torch.float64, 1e-5)])
def test_other_types(dtype, bound):
    model = Tiny()
    floats = swapped_pair(model)
    assert_same(model.to(dtype)(IDS), floats(IDS).to(dtype), bound)


def test_unusual_inputs(cpu):
    weight = packmul.Weight.random("q4_0", (40, 64), context=cpu)
    layer = Linear(weight, torch.linspace(0, 1, 80)[::2], precision="f32")
    x = torch.linspace(-1, 1, 192).reshape(64, 3).T
    values = torch.from_numpy(packmul.dequantize(weight))
    assert_same(layer(x), x @ values.T + layer.bias)
    assert_same(layer(x[0]), x[0] @ values.T + layer.bias)
    assert layer(x[:0]).shape == (0, 40)
    with pytest.raises(ValueError, match="must be k = 64"):
        layer(x[:, :32])
    with pytest.raises(TypeError, match="must hold floats"):
        layer(x.int())


def test_a_weight_reads_as_a_tensor_and_refuses_writes(cpu):
    packed, values = q8_0(cpu, 8, 32)
    weight, x = Linear(packed).weight, torch.linspace(-1, 1, 32)
    for y in weight @ x, x @ weight.T, nn.functional.linear(x, weight), weight.data.mv(x):
        assert_close(y, values @ x.numpy())
    assert_close(weight[2:4], values[2:4])
    for write in (
        lambda: nn.init.zeros_(weight),
        lambda: nn.init.normal_(weight),
        lambda: weight.data.mul_(2),
        lambda: weight.data.__setitem__(0, x),
        lambda: torch.add(x, x, out=weight),
    ):
        with pytest.raises(packmul.UnsupportedError, match="packed as q8_0"):
            write()


def test_a_layer_of_8_bit_floats_is_left_alone():
    assert not swap_linears(nn.Sequential(nn.Linear(32, 32).to(torch.float8_e4m3fn)))


def test_gradients_reach_inputs_and_biases():
    model = Tiny()
    floats = swapped_pair(model)
    inputs = [torch.linspace(-1, 1, 384).reshape(2, 3, 64).requires_grad_() for _ in range(2)]
    for network, x in zip((model, floats), inputs, strict=True):
        network.body(x).square().sum().backward()
    assert_same(inputs[0].grad, inputs[1].grad)
    assert_same(model.body[1].bias.grad, floats.body[1].bias.grad)


def test_state_dict():
    source, target = Tiny(1), Tiny(2)
    swap_linears(source, "mlx_affine4_g32_f16")
    swap_linears(target, "q8_0")
    state = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert torch.equal(target(IDS), source(IDS))
    assert target.embed.weight is target.head.weight
    del state["head.weight.data"]
    state["body.1.weight.shape"] = torch.tensor([64, 40])
    with pytest.raises(RuntimeError, match=r"(?s)head.weight.data.*\(64, 40\) there"):
        target.load_state_dict(state)


def test_a_state_dict_of_the_first_release():
    """That release saved Tiny(1) with these layers' formats, and its result at precision f32."""
    state = safetensors.torch.load_file(Path(__file__).with_name("released_state.safetensors"))
    expected, model = state.pop("result"), Tiny(2)
    swap_linears(model, precision="f32")
    model.load_state_dict(state)
    formats = [model.body[i].weight.packed.format for i in (0, 1, 3)]
    assert formats == ["mlx_affine4_g32_f16", "et_q4gsw_g32", "et_int8"]
    assert model.head.weight.packed.format == "q4_0"
    assert_same(model(IDS), expected)


@pytest.mark.parametrize("format", ["q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"])
def test_swapping_to_ggmls_other_formats(format):
    # A tenth more than the error of evenly spaced levels that span six standard deviations.
    bound = 1.1 * 6 / (2 ** {"q5_K": 5, "q6_K": 6}.get(format, 4) - 1) / 12**0.5
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 16, bias=False)), torch.randn(3, 256)
    original = model[0].weight.detach().normal_()
    assert swap_linears(model, format, precision="f32") == {"0": format}
    blocks = model.state_dict()["0.weight.data"].numpy().reshape(16, -1)
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
    assert_close(values, original, bound)
    assert_close(model(x), x.numpy() @ values.T)


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.iterdir()), ids=lambda folder: folder.name)
def test_layers_from_quantized_checkpoints(folder, cpu):
    """The digests are of the values that each checkpoint's own library gives."""
    expected = json.loads((folder / "values.json").read_text())
    model = packmul.open(folder, context=cpu)
    assert len(model) > 0
    for name, weight in model.items():
        values = packmul.dequantize(pickle.loads(pickle.dumps(weight)).to(cpu)) + 0
        assert hashlib.sha256(values.tobytes()).hexdigest() == expected[name]["sha256"], name
        if weight.ndim == 2:
            layer = Linear(packmul.Weight.random("f32", weight.shape, context=cpu), precision="f32")
            layer.load_state_dict(Linear(weight).state_dict())
            x = torch.linspace(-1, 2, weight.shape[1])
            assert_close(layer(x), values @ x.numpy())


def test_a_side_scale_is_a_part_of_the_state(cpu):
    values, x = torch.randn(8, 32), torch.randn(3, 32)
    make = packmul.Weight.from_blocks
    scaled = Linear(make("f32", values, matrix_scales=0.25, context=cpu), precision="f32")
    plain = Linear(make("f32", values, context=cpu), precision="f32")
    other = copy.deepcopy(plain)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(scaled.state_dict())))
    assert_close(other(x), x @ values.T * 0.25)
    other.load_state_dict(plain.state_dict())
    assert_close(other(x), x @ values.T)


def test_a_float_checkpoint_is_quantized_as_it_loads():
    source, target = Tiny(1), Tiny(2)
    swap_linears(target)
    target.load_state_dict(source.state_dict())
    swap_linears(source)
    assert torch.equal(target(IDS), source(IDS))


def test_copies_are_independent():
    model, file = Tiny(), io.BytesIO()
    swap_linears(model)
    expected = model(IDS)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.load_state_dict(Tiny(1).state_dict())
    del model
    for other in copies:
        assert torch.equal(other(IDS), expected)
        assert other.embed.weight is other.head.weight


def test_the_operators_pass_opcheck(cpu):
    layer = Linear(packmul.Weight.random("q4_K", (40, 256), context=cpu))
    x, bias = torch.randn(256, 3).T, torch.randn(40)
    key = layer.weight._key
    torch.library.opcheck(torch.ops.packmul.linear, (x, key, bias, 40, "f32", False))
    torch.library.opcheck(torch.ops.packmul.embedding, (IDS % 40, key, 256, torch.float16))


def test_tracers_and_transforms_see_the_operator(cpu):
    weight, values = q8_0(cpu, 8, 32)
    layer, (example, x) = Linear(weight, precision="f32"), torch.randn(2, 3, 32)
    for function in make_fx(layer)(example), torch.jit.trace(layer, example), torch.vmap(layer):
        assert_close(function(x), x.numpy() @ values.T)
    assert_close(layer(torch._neg_view(x)), -x.numpy() @ values.T)
    assert layer(x.to("meta")).is_meta
    with torch.autograd.profiler.profile() as profile:
        layer(x)
    assert "packmul::linear" in [event.name for event in profile.function_events]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_compile_makes_one_graph_for_equal_models(mode):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for model in Tiny(1), Tiny(2):
        floats = swapped_pair(model)
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        for ids in IDS, IDS.repeat(2, 3):
            with mode():
                assert_same(compiled(ids), floats(ids))
    (graph,) = graphs
    assert graph.print_readable(print_output=False).count("= torch.ops.packmul.linear") == 5


def test_a_changed_number_of_threads_is_reported():
    before, model = torch.get_num_threads(), Tiny()
    try:
        torch.set_num_threads(2)
        swap_linears(model)
        torch.set_num_threads(3)
        with pytest.warns(RuntimeWarning, match="3 threads and this packed layer 2"):
            model(IDS)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_openmp_is_shared_though_packmul_is_imported_first():
    script = """if True:
        import os, re, packmul, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        threads = set(os.listdir("/proc/self/task"))
        packmul.matmul(torch.ones(64, 1024), packmul.Weight.random("q4_0", (1024, 1024)))
        assert set(os.listdir("/proc/self/task")) <= threads
        print(*set(re.findall(r"/.*/lib[gi]?omp[-.5].*", open("/proc/self/maps").read())))
    """
    runtimes = subprocess.check_output(["env", "PACKMUL_DEVICE=cpu", sys.executable, "-c", script])
    assert len(runtimes.split()) == 1
