"""Generates text from a GGUF file, a quantized checkpoint or a float model, with packed weights.

It needs the extra [transformers]. `python examples/generate.py "Why is the sky blue?"`
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoTokenizer, TextStreamer

import packmul.torch


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--format", default="q8_0", help="for weights that are floats; default: %(default)s"
    )
    parser.add_argument("--device", default="cpu", help="or cuda")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    # Few processors have instructions for bfloat16, which most configs ask for.
    dtype = torch.float32 if options.device == "cpu" else None
    model = packmul.torch.from_pretrained(
        options.model, options.format, device=options.device, dtype=dtype
    )
    weights = (module for _, module in model.named_modules(remove_duplicate=False))
    formats = (
        each.packed.format for each in weights if isinstance(each, packmul.torch.PackedWeight)
    )
    print("Packed layers:", dict(Counter(formats)))

    if (path := Path(options.model)).is_file():
        tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    else:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with torch.inference_mode():
        model.generate(
            **inputs.to(model.device),
            max_new_tokens=options.tokens,
            do_sample=False,
            streamer=streamer,
        )


if __name__ == "__main__":
    main()
