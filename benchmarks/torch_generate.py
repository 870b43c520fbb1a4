#!/usr/bin/env python3
"""Times transformers' `generate` on CUDA, for a random model in the shape of Llama-3-8B.

The model is in bfloat16, with a static cache. `generate` runs the prompt eagerly, and each new
token through torch.compile with CUDA graphs. Every linear layer, the head included, is of one kind:
bf16, a format of packmul, or "humming:" and a kind of time_cuda_peers.py, for humming-kernels.

Each kind is built and compiled in a process of its own, all at once. They are then timed in turn.
"""

import argparse
import atexit
import functools
import gc
import itertools
import json
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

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
PROMPT, NEW_TOKENS, SETTLING_TOKENS, PROFILED, ROUNDS = 512, 64, 8, 4, 5
RMS = 0.02
T = TypeVar("T")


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


def generate(model: nn.Module, after_logits: Callable[[], object]) -> None:
    def notice(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        after_logits()
        return logits

    prompt = torch.arange(PROMPT, device="cuda")[None]
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation="static",
        logits_processor=[notice],
    )
    torch.cuda.synchronize()


def milliseconds(model: nn.Module) -> tuple[float, float]:
    """For the prompt and for each new token, on the card's clock."""
    start, *tokens = events = [torch.cuda.Event(enable_timing=True) for _ in range(NEW_TOKENS + 1)]
    waiting = iter(events)
    next(waiting).record()
    generate(model, lambda: next(waiting).record())
    settled = tokens[SETTLING_TOKENS:]
    return start.elapsed_time(tokens[0]), settled[0].elapsed_time(settled[-1]) / (len(settled) - 1)


def profile_of(model: nn.Module) -> str:
    """How long the card is busy with a new token, and its longest kernels."""
    schedule = torch.profiler.schedule(wait=SETTLING_TOKENS, warmup=1, active=PROFILED, repeat=1)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, schedule=schedule) as profile:
        generate(model, lambda: (torch.cuda.synchronize(), profile.step()))
    events = (event for event in profile.events() if not event.name.startswith("ProfilerStep"))
    kernels = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    # A dependent launch starts early and waits, so a kernel's time counts from the last one's end.
    times: Counter[str] = Counter()
    end = 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        times[kernel.name[:80]] += kernel.time_range.end - max(kernel.time_range.start, end)
        end = kernel.time_range.end
    rows = [("the card's work for a token", times.total()), *times.most_common(8)]
    return "\n".join(f"{time / PROFILED:7.0f} us  {name}" for name, time in rows)


def work(kind: str, layers: int, parent: Connection) -> None:
    """Sends the layers' bytes once it is ready, and then the result of each function it gets."""
    gc.disable()  # It would slow the compiler, and disturb the times.
    start = time.monotonic()
    model, layer_bytes = build(kind, layers)
    for _ in range(2):
        milliseconds(model)
    print(f"{kind} is ready after {time.monotonic() - start:.0f} s", flush=True)
    parent.send(layer_bytes)
    while True:
        parent.send(parent.recv()(model))


class Worker(NamedTuple):
    pipe: Connection
    layer_bytes: int


def start_workers(kinds: list[str], layers: int, patience: float) -> dict[str, Worker]:
    """A kind that fails, or is not ready in time, is left out."""
    processes, deadline = multiprocessing.get_context("fork"), time.monotonic() + patience
    started, ready = [], {}
    for kind in kinds:
        ours, theirs = processes.Pipe()
        process = processes.Process(target=work, args=(kind, layers, theirs))
        process.start()
        atexit.register(process.kill)
        theirs.close()
        started.append((kind, ours, process))
    for kind, pipe, process in started:
        try:
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                raise TimeoutError
            ready[kind] = Worker(pipe, pipe.recv())
        except (EOFError, TimeoutError) as error:
            print(f"{kind} is left out, after {type(error).__name__}", flush=True)
            process.kill()
    return ready


def ask(worker: Worker, function: Callable[[nn.Module], T]) -> T:
    worker.pipe.send(function)
    answer: T = worker.pipe.recv()
    return answer


def print_table(workers: dict[str, Worker]) -> None:
    """The kinds take turns, so that a change in the host's speed affects them alike."""
    rounds = [[ask(worker, milliseconds) for worker in workers.values()] for _ in range(ROUNDS)]
    print("| Linear layers | GB | Prompt, tokens/s | New tokens/s | Their range |")
    print("|---|---|---|---|---|")
    first = None
    for (kind, worker), own in zip(workers.items(), zip(*rounds, strict=True), strict=True):
        prompts, tokens = [PROMPT * 1000 / ms for ms, _ in own], [1000 / ms for _, ms in own]
        size, prompt, token = worker.layer_bytes, *map(statistics.median, (prompts, tokens))
        first = first or (size, prompt, token)
        print(
            f"| {kind} | {size / 1e9:.2f} ({size / first[0]:.3f})"
            f" | {prompt:.0f} ({prompt / first[1]:.2f}) | {token:.0f} ({token / first[2]:.2f})"
            f" | {min(tokens):.0f} to {max(tokens):.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help="the first is the baseline")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for compiling")
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels")
    options = parser.parse_args()
    workers = start_workers(options.kinds, options.layers, options.patience)
    print_table(workers)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {options.layers} layers")
    for kind, worker in workers.items() if options.profile else ():
        print(f"\n{kind}\n{ask(worker, profile_of)}", flush=True)
    if len(workers) < len(options.kinds):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
