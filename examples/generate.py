"""Generates text from a Hugging Face model whose linear layers packmul has taken over.

It needs torch and transformers. `python examples/generate.py "Why is the sky blue?"`
"""

import argparse
from collections import Counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import packmul.torch


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="q8_0", help="such as q4_0; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # In the file's own type, so that the weights are read from the file and never copied.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")
    swapped = packmul.torch.swap_linears(model, options.format)
    model.to(torch.float32)
    print("Packed layers:", dict(Counter(swapped.values())))

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with torch.inference_mode():
        model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    main()
