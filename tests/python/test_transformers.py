"""Real models with packed layers, against the same models with the dequantized weights."""

import copy
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from model_files import ARCHITECTURES, lively, tiny, write_gguf
from reference import relative_error
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
)

import packmul.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"


@pytest.fixture(autouse=True)
def one_thread_without_gradients():
    """Other tests run alongside, and OpenMP's idle threads would spin on their core."""
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


def round_as_q8_0(rows):
    """In place: each block of 32 becomes multiples of its largest magnitude over 127, in f16."""
    blocks = rows.reshape(len(rows), -1, 32)
    step = blocks.abs().amax(-1, keepdim=True) / 127
    scaled = (blocks * (1 / step)).nan_to_num()
    codes = scaled.trunc() + (scaled.frac() * 2).trunc()  # Halves go away from zero.
    rows.copy_((codes * step.half().float()).reshape(rows.shape))


def set_precision(model, precision):
    for module in model.modules():
        if isinstance(module, packmul.torch.Linear):
            module.precision = precision


def test_the_example_answers_and_its_logits_are_right(capsys, monkeypatch):
    try:
        AutoConfig.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    models, load = [], packmul.torch.from_pretrained
    monkeypatch.setattr(
        packmul.torch,
        "from_pretrained",
        lambda *arguments, **options: models.append(load(*arguments, **options)) or models[0],
    )
    runpy.run_path(EXAMPLE)["main"](["What is the capital of France?", "--tokens", "10"])
    layers, answer = capsys.readouterr().out.splitlines()[:2]
    assert layers == "Packed layers: {'q8_0': 212}"  # 30 blocks of 7, the head and the embedding
    assert "Paris" in answer

    (packed,) = models
    floats = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for module in floats.modules():
        if isinstance(module, torch.nn.Linear):
            for rows in module.weight.split(256):
                round_as_q8_0(rows)
    prompt = "The first three planets from the Sun are Mercury, Venus and"
    ids = AutoTokenizer.from_pretrained(MODEL)(prompt, return_tensors="pt").input_ids
    expected = floats(ids).logits
    # Each bound is ten times that of one product, for a chain of 120.
    for precision, bound in ("int8", 1e-1), ("f32", 1e-4):
        set_precision(packed, precision)
        logits = packed(ids).logits
        assert relative_error(logits, expected) < bound
        assert logits[0, -1].argmax() == expected[0, -1].argmax()


def test_gpt2s_transposed_layers_and_tied_head():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=99, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    floats, packed = GPT2LMHeadModel(config).eval(), GPT2LMHeadModel(config).eval()
    swapped = packmul.torch.swap_linears(packed, "q8_0", precision="f32")
    assert len(swapped) == 2 * 4 + 2 and packed.transformer.wte.weight is packed.lm_head.weight
    packed.load_state_dict(floats.state_dict())
    for name in swapped.keys() - {"transformer.wte"}:
        weight = floats.get_submodule(name).weight
        round_as_q8_0(weight if name == "lm_head" else weight.T)
    ids = torch.arange(12).reshape(2, 6)
    assert relative_error(packed(ids).logits, floats(ids).logits) < 1e-5


IDS = torch.arange(12).reshape(2, 6)


def tiny_pair(kind, **settings):
    """A packed model, and a float one with the same values."""
    packed, floats = tiny(kind, **settings), tiny(kind, **settings)
    for name in packmul.torch.swap_linears(packed, "q8_0", precision="f32"):
        if ".experts." in name:
            for matrix in floats.get_parameter(name):
                round_as_q8_0(matrix.T if kind == "gpt_oss" else matrix)
        elif "embed" not in name and "wte" not in name:
            weight = floats.get_submodule(name).weight
            round_as_q8_0(weight.T if ".c_" in name else weight)
    return packed, floats


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - {"qwen3_5_text"}))
def test_architectures_give_their_logits_and_gradients(kind):
    packed, floats = tiny_pair(kind)
    assert not [name for name, _ in packed.named_parameters() if name.endswith("_proj")]
    assert relative_error(packed(IDS).logits, floats(IDS).logits) < 1e-5
    with torch.enable_grad():
        inputs = [torch.linspace(-1, 1, 384).reshape(1, 6, 64).requires_grad_() for _ in range(2)]
        for model, x in zip((packed, floats), inputs, strict=True):
            model(inputs_embeds=x, labels=IDS[:1], use_cache=False).loss.backward()
    assert relative_error(inputs[0].grad, inputs[1].grad) < 1e-5

    other = tiny(kind, seed=1)
    packmul.torch.swap_linears(other, precision="f32")
    other.load_state_dict(tiny(kind).state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(other))(IDS).logits, packed(IDS).logits)


def test_experts_are_chosen_as_linear_layers_and_compile():
    model = tiny("gpt_oss")
    formats = {(192, 64): "q4_0", (64, 96): "q8_0"}
    swapped = packmul.torch.swap_linears(model, lambda _, layer: formats.get(layer.weight.shape))
    name = "model.layers.0.mlp.experts"
    assert swapped == {f"{name}.gate_up_proj": "q4_0", f"{name}.down_proj": "q8_0"}
    experts = model.get_submodule(name)
    inputs = torch.randn(6, 64), IDS.T % 4, torch.rand(6, 2)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), experts(*inputs))


def test_experts_that_stay_in_floats_are_named():
    model = tiny("mixtral")
    model.model.layers[0].mlp.experts.scales = torch.nn.Parameter(torch.ones(4))
    with pytest.warns(UserWarning, match="MixtralExperts stays in floats"):
        packmul.torch.swap_linears(model)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_saved_model_loads_exactly_or_is_refused(kind, tmp_path):
    model = tiny(kind)
    packmul.torch.swap_linears(model, "q4_0")
    copy.deepcopy(model).save_pretrained(tmp_path)
    for loader in AutoModelForCausalLM, type(model):
        with pytest.raises(ValueError, match="packed by packmul.*from_pretrained"):
            loader.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    assert torch.equal(packmul.torch.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_model_with_one_swapped_part_is_refused_too(tmp_path, caplog):
    model = tiny("llama")
    packmul.torch.swap_linears(model.model.layers[0].mlp)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="the above report"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "up_proj.weight.packed_by_packmul" in caplog.text
    assert torch.equal(packmul.torch.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_quantized_model_is_refused():
    model = tiny("llama")
    settings = SimpleNamespace(quant_method="compressed-tensors")
    model.hf_quantizer = SimpleNamespace(quantization_config=settings)
    with pytest.raises(packmul.UnsupportedError, match="by compressed-tensors"):
        packmul.torch.swap_linears(torch.nn.Sequential(model))
    assert type(model.lm_head) is torch.nn.Linear


def test_the_footprint_counts_a_tied_weight_once():
    packed, floats = tiny_pair("llama")
    weights = sum(parameter.numel() for parameter in floats.parameters() if parameter.ndim == 2)
    expected = floats.get_memory_footprint() - 4 * weights + weights // 32 * 34
    assert expected <= packed.get_memory_footprint() < 1.05 * expected


def test_resizing_the_embeddings_works_or_changes_nothing():
    packed, floats = tiny_pair("llama", tie_word_embeddings=False)
    packed.resize_token_embeddings(100)
    assert packed(IDS).logits.shape[-1] == 100
    assert relative_error(packed(IDS).logits[..., :96], floats(IDS).logits) < 1e-5

    packed, floats = tiny_pair("llama")
    packed.resize_token_embeddings(96)
    with pytest.raises(packmul.UnsupportedError, match="resize embeddings in the float model"):
        packed.resize_token_embeddings(100)
    assert packed.lm_head.weight is packed.model.embed_tokens.weight
    assert relative_error(packed(IDS).logits, floats(IDS).logits) < 1e-5


@pytest.mark.parametrize("swap_first", [True, False])
def test_lora_trains_saves_and_loads(swap_first, tmp_path):
    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))

    packed, floats = tiny_pair("llama")
    model, floats = with_lora(packed if swap_first else tiny("llama")), with_lora(floats)
    if not swap_first:
        packmul.torch.swap_linears(model, precision="f32")
    assert model.get_nb_trainable_parameters()[0] == floats.get_nb_trainable_parameters()[0]
    assert isinstance(model.model.model.layers[0].mlp.up_proj.base_layer, packmul.torch.Linear)
    before = model(IDS).logits
    for network in model, floats:
        optimizer = torch.optim.SGD(network.parameters(), lr=1)
        with torch.enable_grad():
            network(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert relative_error(model(IDS).logits, before) > 1e-2
    assert relative_error(model(IDS).logits, floats(IDS).logits) < 1e-5

    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(tiny_pair("llama")[0], tmp_path)
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    for safe_merge in False, True:
        with pytest.raises(packmul.UnsupportedError, match="merge adapters .* in the float model"):
            again.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(again(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "target", "whole"),
    [
        ("llama", "q_proj", "lm_head"),
        ("llama", "q_proj", "mlp"),
        ("gpt2", "c_attn", "c_fc"),
        ("gpt2", "c_attn", "wte"),
        ("gemma2", "q_proj", "embed_tokens"),
    ],
)
def test_peft_trains_a_whole_layer_that_was_packed(kind, target, whole, tmp_path):
    def trained(model):
        torch.manual_seed(1)
        settings = peft.LoraConfig(
            target_modules=[target], modules_to_save=[whole], fan_in_fan_out=kind == "gpt2"
        )
        model = peft.get_peft_model(model, settings)
        with torch.enable_grad():
            model(IDS, labels=IDS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model

    model, floats = map(trained, tiny_pair(kind))
    assert model.get_nb_trainable_parameters()[0] == floats.get_nb_trainable_parameters()[0]
    assert relative_error(model(IDS).logits, floats(IDS).logits) < 1e-5
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for base in tiny_pair(kind):
        again = peft.PeftModel.from_pretrained(base, tmp_path)
        assert relative_error(again(IDS).logits, floats(IDS).logits) < 1e-5


STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize("order", ["swap, wrap", "wrap, swap", "load, wrap"])
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt_oss", STACKS),
        ("mixtral", STACKS),
        # PEFT turns the names that the experts have in a checkpoint into those of the stacks.
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_lora_trains_in_packed_experts(kind, targets, order, tmp_path):
    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, **copy.deepcopy(targets)))

    def bases():
        if order != "load, wrap":
            return tiny_pair(kind)
        floats = lively(kind)
        path = write_gguf(floats, tmp_path / "m.gguf", lambda n: "Q4_0" if "gate" in n else "Q8_0")
        return packmul.torch.from_pretrained(path, precision="f32"), floats

    packed, floats = bases()
    model, floats = with_lora(tiny(kind) if order == "wrap, swap" else packed), with_lora(floats)
    if order == "wrap, swap":
        packmul.torch.swap_linears(model, precision="f32")
    assert not [name for name, _ in model.named_parameters() if name.endswith("_proj")]
    before = model(IDS).logits
    trained = []
    for network in model, floats:
        # B starts at zero, so A gets a gradient only in the second step.
        for _ in range(2):
            with torch.enable_grad():
                network.zero_grad()
                network(IDS, labels=IDS).loss.backward()
            torch.optim.SGD(network.parameters(), lr=0.1).step()
        trained.append({n: p.grad for n, p in network.named_parameters() if p.requires_grad})
    assert trained[0].keys() == trained[1].keys()
    assert sum(".experts." in name for name in trained[0]) >= 4
    assert max(relative_error(trained[0][name], trained[1][name]) for name in trained[0]) < 1e-4
    assert relative_error(model(IDS).logits, floats(IDS).logits) < 1e-5
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, before)

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for base in bases():
        again = copy.deepcopy(peft.PeftModel.from_pretrained(base, tmp_path))
        assert relative_error(again(IDS).logits, floats(IDS).logits) < 1e-5
    with pytest.raises(packmul.UnsupportedError, match="merge adapters .* in the float model"):
        model.merge_and_unload()


def test_peft_is_told_that_it_cannot_train_packed_experts_whole():
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["experts"])
    with pytest.raises(packmul.UnsupportedError, match="add the adapter before swap_linears"):
        peft.get_peft_model(tiny_pair("qwen3_moe")[0], settings)


def test_a_layer_that_peft_trains_whole_stays_in_floats():
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny("llama", tie_word_embeddings=False), settings)
    packmul.torch.swap_linears(model)
    assert model.model.lm_head.modules_to_save["default"].weight.requires_grad
    # A second adapter starts from a copy of the original.
    model.add_adapter("second", settings)
    model.set_adapter("second")
    assert model.model.lm_head.modules_to_save["second"].weight.requires_grad
