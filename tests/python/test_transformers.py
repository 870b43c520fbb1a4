"""Real models with packed layers, against the same models with the dequantized weights."""

import runpy
from pathlib import Path

import pytest
import torch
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
    models, swap = [], packmul.torch.swap_linears
    monkeypatch.setattr(
        packmul.torch,
        "swap_linears",
        lambda model, *rest: models.append(model) or swap(model, *rest),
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
