"""packmul.torch on a CUDA card. CTest does not collect this folder: see docs/python.md."""

import copy
import gc
import io
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from reference import BOUNDS, assert_close, q8_0
from torch import nn
from torch._dynamo.utils import counters

import packmul
import packmul.torch
from packmul.torch import Embedding, Linear, context_on, swap_linears

CHECKPOINTS = Path(__file__).parents[2] / "files/checkpoints"
EXACT = {"precision": "f32"}
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}


def check(actual, expected, bound=BOUNDS["f32"]):
    assert_close(actual.detach().double().cpu(), expected.detach().double().cpu(), bound)


def layer_on_card(m=96, k=256, **options):
    weight, values = q8_0(context_on("cuda"), m, k)
    return Linear(weight, **options), torch.from_numpy(values).cuda()


def network():
    """A packed model on the CPU, and one in floats with the same values."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 96))
    model[3].weight = model[0].weight
    floats = copy.deepcopy(model)
    for name in swap_linears(model, "q8_0", **EXACT):
        floats.get_submodule(name).weight.data.copy_(model.get_submodule(name).weight[:])
    return model, floats


def float_model(name):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SMALL)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def language_model(name, device="cpu"):
    model = float_model(name).to(device)
    swap_linears(model, "q8_0", **EXACT)
    return model


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def keep_busy():
    """For about half a second, so that the work that follows on this stream cannot have run."""
    torch.cuda._sleep(10**9)


@contextmanager
def no_waits():
    keep_busy()
    busy = torch.cuda.current_stream().record_event()
    yield
    assert not busy.query()


IDS = torch.tensor([[1, 95, 7], [0, 7, 20]])


def test_moving_there_and_back():
    model, floats = network()
    before = allocated()
    model.to("cuda")
    assert model[0].weight is model[3].weight and model[1].weight.device == model[1].bias.device
    packed = sum(model[i].weight.packed.nbytes for i in (0, 1))
    assert packed <= allocated() - before <= packed + 4 * 512
    check(model(IDS.cuda()), floats(IDS))
    check(model[1].weight.T, floats[1].weight.T)
    with pytest.raises(RuntimeError, match="input is on cpu, but the packed layer is on cuda:0"):
        model[1](torch.ones(64))
    model.cpu()
    assert allocated() == before
    check(model(IDS), floats(IDS))
    with pytest.raises(RuntimeError, match="input is on cuda:0, but the packed layer is on cpu"):
        model[1](torch.ones(64).cuda())
    y = model.to("cuda", torch.bfloat16)(IDS.cuda())
    assert y.dtype == torch.bfloat16
    check(y, floats(IDS), 2**-6)


def test_copies_and_state():
    (model, floats), file = network(), io.BytesIO()
    torch.save(model.cuda(), file)
    before = allocated()
    twin = copy.deepcopy(model)
    assert allocated() - before <= 2 * 512
    for device in "cuda", "cpu":
        loaded = torch.load(io.BytesIO(file.getvalue()), device, weights_only=False)
        assert loaded[1].weight.packed.context is context_on(device)
        check(loaded(IDS.to(device)), floats(IDS))
    state = {name: tensor.to("cuda", copy=True) for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: -tensor.cuda() for name, tensor in floats.state_dict().items()})
    check(model[1].weight[:], -floats[1].weight)
    check(twin(IDS.cuda()), floats(IDS))
    model.load_state_dict(state)
    check(model(IDS.cuda()), floats(IDS))


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.iterdir()), ids=lambda folder: folder.name)
def test_loading_straight_onto_the_card(folder):
    before, model = allocated(), packmul.open(folder, context=context_on("cuda"))
    size = sum(weight.nbytes for weight in model.values())
    assert allocated() - before >= size > 0
    for name, weight in model.items():
        on_cpu = model.load(name, context=context_on("cpu"))
        assert (packmul.dequantize(weight) == packmul.dequantize(on_cpu)).all()


def test_a_weight_of_a_plain_context():
    weight, values = q8_0(packmul.Context("cuda"), 96, 256)
    x = torch.randn(3, 256)
    for device in "cuda", "cpu":
        for y in (
            packmul.matmul(x.to(device), weight, **EXACT),
            Linear(weight, **EXACT)(x.to(device)),
        ):
            assert y.device.type == device
            check(y, x.double() @ torch.from_numpy(values).T)
    with pytest.raises(ValueError, match="x is on cuda:0, but the weight is on cpu"):
        packmul.matmul(x.cuda(), weight.to(context_on("cpu")))
    compiled = torch.compile(Linear(weight, **EXACT), mode="reduce-overhead")
    for scale in 1, 2, 3:
        check(compiled(x.cuda() * scale), scale * x.double() @ torch.from_numpy(values).T)


def test_accelerate_dispatches_a_model():
    import accelerate

    model, floats = network()
    devices = {"0": 0, "1": "cpu", "2": 0, "3": 0}
    accelerate.dispatch_model(model, devices, main_device="cpu", force_hooks=True)
    check(model(IDS), floats(IDS))
    assert [model[i].weight.packed.context.device.id for i in (1, 3)] == ["cpu", "cuda:0"]


def test_a_dispatched_layer_is_compiled_before_its_first_call():
    import accelerate

    model, floats = network()
    accelerate.dispatch_model(model, {"": 0}, force_hooks=True)
    check(torch.compile(model, backend="aot_eager")(IDS.cuda()), floats(IDS))


def test_the_current_stream_is_used_without_a_wait():
    layer, values = layer_on_card(**EXACT)
    embedding, ids = Embedding(layer.weight), torch.arange(5, device="cuda")

    def step():
        x = embedding(ids).requires_grad_()
        y = layer(x)
        y.backward(y.detach())
        return y, x.grad, packmul.matmul(x.detach(), layer.weight.packed, **EXACT)

    with torch.cuda.stream(torch.cuda.Stream()):
        step(), ids.add_(1)
        with no_waits():
            ids.add_(10)
            y, gradient, direct = step()
        expected = values[11:16] @ values.T
        check(y, expected), check(direct, expected), check(gradient, expected @ values)


def test_an_id_out_of_range_fails_as_in_pytorch():
    script = """if True:
        import torch, packmul, packmul.torch
        layer = packmul.torch.Embedding(packmul.Weight.random("q8_0", (96, 256))).cuda()
        for id in 95, 96:
            print(layer(torch.tensor([id]).cuda()).cpu().shape, flush=True)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.count("[1, 256]") == 1 and "device-side assert" in run.stderr


def test_a_new_weight_waits_for_the_work_that_used_its_memory():
    weight, values = q8_0(context_on("cpu"), 96, 256)
    old = torch.zeros(weight.to(context_on("cuda")).nbytes, dtype=torch.uint8, device="cuda")
    address = old.data_ptr()
    keep_busy()
    old.zero_()
    del old
    moved = weight.to(context_on("cuda"))
    assert moved._storage.data_ptr() == address
    torch.cuda.synchronize()
    assert_close(packmul.dequantize(moved), values)


def test_threads_on_streams_of_their_own():
    layer, values = layer_on_card(256, 4096)
    inputs, results = torch.randn(4, 40, 4096, device="cuda"), {}
    torch.cuda.synchronize()

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[i] = sum(layer(inputs[i]) for _ in range(50)).cpu() / 50

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for i, x in enumerate(inputs):
        check(results[i], x.double() @ values.T, BOUNDS["int8"])


@pytest.mark.parametrize("n", [1, 300])
def test_a_cuda_graph_may_capture_the_first_call(n):
    # Without a cache, the call compiles its kernels and runs their self-check.
    weight, values = q8_0(packmul.Context("cuda", cache=False), 256, 2048)
    layer, graph = Linear(weight), torch.cuda.CUDAGraph()
    source, x = torch.zeros(2, n, 2048, device="cuda")
    with torch.cuda.graph(graph):
        y = layer(x.copy_(source))
    weight._prepared.clear()
    for _ in range(2):
        source.normal_()
        graph.replay()
        check(y, source.double().cpu() @ torch.from_numpy(values).T, BOUNDS["int8"])


def test_compiled_graphs_follow_the_weights():
    model, floats = network()
    compiled, ids = torch.compile(model.cuda(), mode="reduce-overhead", fullgraph=True), IDS.cuda()
    counters.clear()
    for _ in range(2):
        for shift in range(3):
            with torch.no_grad():
                check(compiled((ids + shift) % 96), floats((IDS + shift) % 96))
        floats.load_state_dict({name: -tensor for name, tensor in floats.state_dict().items()})
        model.load_state_dict(floats.state_dict())
        gc.collect()
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_compiled_backward_pass():
    layer, values = layer_on_card(**EXACT)
    compiled = torch.compile(lambda x: layer(x).square().sum() / 2, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(5, 256, device="cuda", requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        compiled(x).backward()
        check(x.grad, x.double() @ values.T @ values)


@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_generating_with_a_static_cache(name):
    model, prompt = language_model(name), IDS[:1]
    options = {"max_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    model.cuda()
    counters.clear()
    for _ in range(2):
        actual = model.generate(prompt.cuda(), cache_implementation="static", **options)
        check(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_loading_and_swapping_on_the_card(name, tmp_path):
    def load(*arguments, **options):
        return packmul.torch.from_pretrained(*arguments, **options, **EXACT)

    def places(model):
        weights = (part for part in model.modules() if isinstance(part, packmul.torch.PackedWeight))
        return {weight.packed.context.device.id for weight in weights}

    swapped = language_model(name, "cuda")
    assert places(swapped) == {"cuda:0"}
    check(swapped(IDS.cuda()).logits, language_model(name)(IDS).logits, 1e-4)

    float_model(name).save_pretrained(tmp_path / "floats")
    expected = load(tmp_path / "floats", "q8_0")(IDS).logits
    on_card = load(tmp_path / "floats", "q8_0", device="cuda")
    on_card.save_pretrained(tmp_path / "packed")
    parts = "embed_tokens", "rotary_emb", "layers.0", "norm"
    split = {f"model.{part}": 0 for part in parts} | {"model.layers.1": "cpu", "lm_head": 0}
    for model, devices in [
        (on_card, {"cuda:0"}),
        (load(tmp_path / "packed", device_map="auto"), {"cuda:0"}),
        (load(tmp_path / "packed", device_map=split), {"cuda:0", "cpu"}),
    ]:
        check(model(IDS.cuda()).logits, expected, 1e-4)
        assert places(model) == devices


def test_lora_trains_on_the_card():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, gradients = peft.get_peft_model(language_model("Mixtral"), config), []
    for device in "cpu", "cuda":
        model.to(device).zero_grad()
        model(IDS.to(device), labels=IDS.to(device)).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    check(*gradients, 1e-4)
