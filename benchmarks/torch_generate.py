#!/usr/bin/env python3
"""Times transformers' `generate` on CUDA, for a random model in the shape of Llama-3-8B.

The model is in bfloat16, with a static cache. `generate` runs the prompt eagerly, and each new
token through torch.compile with CUDA graphs. Every linear layer, the head included, is of one kind:
bf16, a format of packmul, or "humming:" and a kind of time_cuda_peers.py, for humming-kernels.

Each kind is built and compiled in a process of its own, all at once. They are then timed in turn.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import nn

import packmul
import packmul.torch

# int4_g128_f16 is what a symmetric GPTQ checkpoint loads as.
KINDS = ["bf16", "q4_K", "int4_g128_f16", "humming:w4g32z", "humming:w4g128"]
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
}
PROMPT, NEW_TOKENS, SETTLING_TOKENS, ROUNDS = 512, 96, 16, 3
RMS = 0.02


class Result(NamedTuple):
    layer_bytes: int
    prompt_ms: float
    token_ms: float
    profile: str


def random_floats(m: int, k: int) -> torch.Tensor:
    return torch.empty(m, k, dtype=torch.bfloat16, device="cuda").normal_(0, RMS)


def float_layer(m: int, k: int) -> nn.Module:
    layer = nn.Linear(k, m, bias=False, device="meta")
    layer.weight = nn.Parameter(random_floats(m, k))
    return layer


@functools.cache
def random_blocks(format: str, m: int, k: int) -> packmul.Blocks:
    context = packmul.torch.context_on("cuda")
    return packmul.Weight.random(format, (m, k), rms=RMS, context=context).to_blocks()


def packed_layer(format: str, m: int, k: int) -> nn.Module:
    blocks, context = random_blocks(format, m, k), packmul.torch.context_on("cuda")
    weight = packmul.Weight.from_blocks(format, *blocks, shape=(m, k), context=context)
    return packmul.torch.Linear(weight)


def humming_layer(kind: str, m: int, k: int) -> nn.Module:
    """With dependent launches on. To the compiler it is one operator, as ours is."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config
    from time_cuda_peers import KINDS

    layer = HummingLayer(m, k, dict(KINDS[kind][1]), torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(random_floats(m, k))
    layer.transform()
    tunings = {
        n: json.dumps({**get_heuristics_config(layer.humming_config, n), "use_pdl": True})
        for n in (1, PROMPT)
    }
    return Opaque(lambda x: layer(x, tuning_config=tunings[len(x)], use_pdl=True), m)


PRODUCTS: list[Callable[[torch.Tensor], torch.Tensor]] = []
LIBRARY = torch.library.Library("peer", "DEF")
LIBRARY.define("product(Tensor x, int index, int m) -> Tensor")
LIBRARY.impl("product", lambda x, index, m: PRODUCTS[index](x), "CUDA")
LIBRARY.impl("product", lambda x, index, m: x.new_empty((x.shape[0], m)), "Meta")


class Opaque(nn.Module):  # type: ignore[misc]
    def __init__(self, product: Callable[[torch.Tensor], torch.Tensor], m: int) -> None:
        super().__init__()
        self.index, self.m = len(PRODUCTS), m
        PRODUCTS.append(product)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        if torch.compiler.is_compiling():
            y = torch.ops.peer.product(rows, self.index, self.m)
        else:
            y = PRODUCTS[self.index](rows)
        return y.view(*x.shape[:-1], self.m)


def make_layer(kind: str, m: int, k: int) -> nn.Module:
    if kind.startswith("humming:"):
        return humming_layer(kind.removeprefix("humming:"), m, k)
    return float_layer(m, k) if kind == "bf16" else packed_layer(kind, m, k)


def build(kind: str, layers: int) -> tuple[nn.Module, int]:
    """The model, and the bytes that PyTorch has allocated for its linear layers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16().eval()
    before, examples = torch.cuda.memory_allocated(), {}
    for name, old in list(model.named_modules()):
        if isinstance(old, nn.Linear):
            examples[old.weight.shape] = make_layer(kind, *old.weight.shape)
            model.set_submodule(name, examples[old.weight.shape])
    layer_bytes = torch.cuda.memory_allocated() - before
    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.is_meta:
            is_norm = weight.ndim == 1
            values = (
                torch.ones_like(weight, device="cuda") if is_norm else random_floats(*weight.shape)
            )
            module.weight = nn.Parameter(values)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).cuda()

    def compile_kernels(shape: torch.Size, n: int) -> None:
        with torch.no_grad():
            examples[shape](random_floats(n, shape[1]))

    with ThreadPoolExecutor(2 * len(examples)) as threads:
        list(
            threads.map(
                compile_kernels, *zip(*itertools.product(examples, (1, PROMPT)), strict=True)
            )
        )
    return model, layer_bytes


def generate(model: nn.Module) -> list[float]:
    """The milliseconds from the start to each token's logits, on the card's clock."""
    events = []

    def mark(ids: object = None, logits: torch.Tensor | None = None) -> torch.Tensor | None:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
        return logits

    prompt = torch.arange(PROMPT, device="cuda")[None]
    torch.cuda.synchronize()
    mark()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation="static",
        logits_processor=[mark],
    )
    torch.cuda.synchronize()
    return [events[0].elapsed_time(event) for event in events[1:]]


def profile_of(model: nn.Module) -> str:
    """The kernels that take longest in a whole `generate`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(model)
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    return "\n".join(
        f"{k.device_time_total / 1000:8.2f} ms {k.count:6} x {k.device_time:7.1f} us  {k.key[:90]}"
        for k in kernels[:16]
    )


def work(kind: str, options: argparse.Namespace, parent: Connection) -> None:
    start = time.monotonic()
    model, layer_bytes = build(kind, options.layers)
    print(f"{kind}: built in {time.monotonic() - start:.0f} s", flush=True)
    for _ in range(2):
        generate(model)
    print(f"{kind}: compiled after {time.monotonic() - start:.0f} s", flush=True)
    parent.send(None)
    parent.recv()
    rounds = [generate(model) for _ in range(ROUNDS)]
    prompt_ms = statistics.median(times[0] for times in rounds)
    settled = statistics.median(times[-1] - times[SETTLING_TOKENS - 1] for times in rounds)
    profile = profile_of(model) if kind in options.profile else ""
    parent.send(Result(layer_bytes, prompt_ms, settled / (NEW_TOKENS - SETTLING_TOKENS), profile))


def measure(options: argparse.Namespace) -> dict[str, Result]:
    """A kind that fails, or is not ready in time, is left out."""
    processes, deadline = multiprocessing.get_context("fork"), time.monotonic() + options.patience
    workers, ready, results = {}, [], {}
    for kind in options.kinds:
        ours, theirs = processes.Pipe()
        workers[kind] = ours, processes.Process(target=work, args=(kind, options, theirs))
        workers[kind][1].start()
        theirs.close()
    for kind, (pipe, process) in workers.items():
        try:
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                raise TimeoutError
            pipe.recv()
            ready.append(kind)
        except (EOFError, TimeoutError) as error:
            print(f"{kind}: left out after {type(error).__name__}", flush=True)
            process.kill()
    for kind in ready:
        workers[kind][0].send(None)
        result = results[kind] = workers[kind][0].recv()
        print(
            f"{kind}: {result.prompt_ms:.2f} ms, then {result.token_ms:.3f} ms a token", flush=True
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help="the first is the baseline")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for compiling")
    parser.add_argument("--profile", nargs="*", default=[], metavar="KIND")
    options = parser.parse_args()
    results = measure(options)
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {options.layers} layers")
    print("\n| Linear layers | GB | Prompt, tokens/s | New tokens/s |\n|---|---|---|---|")
    for kind, (size, prompt_ms, token_ms, _) in results.items():
        base = next(iter(results.values()))
        print(
            f"| {kind} | {size / 1e9:.2f} ({size / base.layer_bytes:.3f})"
            f" | {PROMPT * 1000 / prompt_ms:.0f} ({base.prompt_ms / prompt_ms:.2f})"
            f" | {1000 / token_ms:.0f} ({base.token_ms / token_ms:.2f}) |"
        )
    for kind, result in results.items():
        if result.profile:
            print(f"\n{kind}\n{result.profile}")
    if len(results) < len(options.kinds):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
