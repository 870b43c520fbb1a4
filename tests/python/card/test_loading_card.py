"""from_pretrained onto a CUDA card, against floats with the same values on the CPU."""

import copy
import gc

import pytest
import torch
from model_files import lively, write_checkpoint, write_gguf
from reference import relative_error
from transformers import AutoModelForCausalLM

from packmul.torch import PackedWeight, from_pretrained

IDS = torch.arange(48).reshape(2, 24)
EXACT = {"precision": "f32", "dtype": torch.float32}


def devices_of(model):
    packed = {
        each.packed.context.device.id for each in model.modules() if type(each) is PackedWeight
    }
    return packed | {str(tensor.device) for tensor in (*model.parameters(), *model.buffers())}


def error_of(model, floats):
    with torch.no_grad():
        return relative_error(model(IDS.cuda()).logits.float().cpu(), floats(IDS).logits)


def mixed(name):
    return "Q4_0" if "gate" in name else "Q8_0"


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral", "gpt_oss"])
def test_a_gguf(kind, tmp_path):
    floats = lively(kind)
    path = write_gguf(floats, tmp_path / "m.gguf", mixed)
    model = from_pretrained(path, device="cuda", **EXACT)
    assert devices_of(model) == {"cuda:0"} and error_of(model, floats) < 1e-5
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 95}
    assert torch.equal(model.generate(IDS.cuda(), **options).cpu(), floats.generate(IDS, **options))
    model.save_pretrained(tmp_path / "saved")
    with torch.device("cuda"):
        again = from_pretrained(tmp_path / "saved", **EXACT)
    assert torch.equal(again(IDS.cuda()).logits, model(IDS.cuda()).logits)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("gptq, act-order", "qwen3_moe"),
        ("awq", "llama"),
        ("fp8", "qwen3_moe"),
        ("modelopt", "qwen3_moe"),
        ("mxfp4", "gpt_oss"),
    ],
)
def test_a_checkpoint(method, kind, tmp_path):
    quantized, floats = write_checkpoint(lively(kind), tmp_path, method)
    model = from_pretrained(quantized, device_map="auto", **EXACT)
    assert devices_of(model) == {"cuda:0"}
    assert error_of(model, AutoModelForCausalLM.from_pretrained(floats)) < 1e-5


def test_the_defaults_and_the_cards_memory(tmp_path):
    floats = lively("llama", hidden_size=512, intermediate_size=1024, initializer_range=0.02)
    path = write_gguf(floats, tmp_path / "m.gguf")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = from_pretrained(path, device="cuda")
    # Floats would take at least 16 bits where the file has 8.5, and rows are padded to tiles.
    assert torch.cuda.max_memory_allocated() - before < 1.25 * path.stat().st_size
    assert model.dtype is torch.bfloat16
    # The bound is ten times that of one product, as on the CPU.
    assert error_of(model, floats) < 1e-1


def test_layers_that_do_not_fit_run_on_the_cpu(tmp_path):
    floats = lively("llama", num_hidden_layers=8, hidden_size=256, intermediate_size=256)
    path = write_gguf(floats, tmp_path / "m.gguf")
    room = {0: path.stat().st_size // 2, "cpu": "1GB"}
    model = from_pretrained(path, device_map="auto", max_memory=room, **EXACT)
    assert devices_of(model) == {"cuda:0", "cpu"} and error_of(model, floats) < 1e-4
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 95}
    assert torch.equal(model.generate(IDS.cuda(), **options).cpu(), floats.generate(IDS, **options))


def test_lora_in_packed_experts(tmp_path):
    import peft

    floats = lively("mixtral")
    model = from_pretrained(write_gguf(floats, tmp_path / "m.gguf"), device="cuda", **EXACT)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=stacks)
    trained = []
    for network in model, floats:
        torch.manual_seed(1)
        network, ids = peft.get_peft_model(network, copy.deepcopy(settings)), IDS.to(network.device)
        network(ids, labels=ids).loss.backward()
        torch.optim.SGD(network.parameters(), lr=0.1).step()
        trained.append(network)
    assert (
        trained[0].get_nb_trainable_parameters()[0] == trained[1].get_nb_trainable_parameters()[0]
    )
    assert error_of(*trained) < 1e-5
