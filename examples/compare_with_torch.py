"""The speed, memory and accuracy of a Hugging Face model with PyTorch's layers and with packmul's.

It needs torch and transformers. The variants take turns, and the best of their rounds counts.
"""

import argparse
import copy
import math
import time
import warnings
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packmul.torch

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a ledger that nobody else had ever read. Ships passed far out, and he knew them "
    "by their lights. In winter the supply boat came only once a month, so he learned to bake "
    "bread, mend nets and repair the clockwork that turned the lens. When the light was finally "
    "made automatic, he moved to the village, where he still woke at dusk to look at the sea."
)
GENERATED = 8


def variant(floats: Any, name: str) -> Any:  # noqa: ANN401
    if name == "torch float32":
        return floats
    if name == "torch dynamic int8":
        with warnings.catch_warnings(action="ignore"):
            return torch.ao.quantization.quantize_dynamic(floats, {torch.nn.Linear})
    model = copy.deepcopy(floats)
    if name == "torch bfloat16":
        return model.to(torch.bfloat16)
    packmul.torch.swap_linears(model, name.removeprefix("packmul "))
    return model


def weight_bytes(model: torch.nn.Module) -> int:
    total = sum(parameter.nbytes for parameter in model.parameters())
    for module in model.modules():
        if isinstance(module, packmul.torch.PackedWeight):
            total += module.packed.nbytes
        elif isinstance(module, torch.ao.nn.quantized.Linear):
            total += module.weight().nbytes
    return int(total)


def run(model: torch.nn.Module, ids: torch.Tensor) -> tuple[float, float, torch.Tensor]:
    """Seconds for each token of the prompt and for each new one, and the prompt's logits."""
    start = time.perf_counter()
    output = prompt = model(ids, use_cache=True)
    middle = time.perf_counter()
    for _ in range(GENERATED):
        output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    end = time.perf_counter()
    return (middle - start) / ids.numel(), (end - middle) / GENERATED, prompt.logits[0].float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    floats = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    names = [
        "torch float32",
        "torch bfloat16",
        "torch dynamic int8",
        "packmul q8_0",
        "packmul q4_0",
    ]
    models = {name: variant(floats, name) for name in names}
    with torch.inference_mode():
        rounds = [{name: run(models[name], ids) for name in names} for _ in range(options.rounds)]

    print(
        f"{ids.numel()} tokens of prompt, {GENERATED} new ones, {torch.get_num_threads()} threads"
    )
    print(f"{'':20}{'weights MB':>12}{'prompt tok/s':>14}{'new tok/s':>11}{'perplexity':>12}")
    for name in names:
        prompts, news, logits = zip(*(results[name] for results in rounds), strict=True)
        perplexity = math.exp(torch.nn.functional.cross_entropy(logits[0][:-1], ids[0, 1:]))
        print(
            f"{name:20}{weight_bytes(models[name]) / 1e6:12.0f}{1 / min(prompts):14.0f}"
            f"{1 / min(news):11.1f}{perplexity:12.1f}"
        )


if __name__ == "__main__":
    main()
