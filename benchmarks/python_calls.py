#!/usr/bin/env python3
"""What one call from Python costs, for a product too small to matter. It needs torch.

With a CUDA card, it also gives the host's time for a layer of 4096 x 4096 in bfloat16 there.
"""

import functools
import timeit
from collections.abc import Callable

import numpy as np
import torch

import packmul
import packmul.torch

M, K = 16, 32
RUNS, CALLS = 15, 200


def cuda_calls() -> dict[str, Callable[[], object]]:
    weight = packmul.Weight.random("q4_K", (4096, 4096), context=packmul.torch.context_on("cuda"))
    layers = {
        "`matmul`": functools.partial(packmul.matmul, weight=weight),
        "`packmul.torch.Linear`": packmul.torch.Linear(weight),
        "`torch.nn.Linear`": torch.nn.Linear(4096, 4096, False, "cuda", torch.bfloat16),
    }
    return {
        f"{name} on CUDA, n = {n}": functools.partial(
            layer, torch.randn(1, n, 4096).cuda().bfloat16()
        )
        for n in (1, 16, 512)
        for name, layer in layers.items()
    }


def main() -> None:
    context = packmul.Context("cpu")
    weight = packmul.Weight.random("q8_0", (M, K), context=context)
    x = np.random.default_rng(0).standard_normal((1, K), np.float32)
    tensor = torch.from_numpy(x)
    ours, theirs = packmul.torch.Linear(weight), torch.nn.Linear(K, M, bias=False)
    recording = packmul.Recording(context=context)
    packmul.matmul(packmul.asarray(x, context=context), weight, recording=recording)
    calls: dict[str, Callable[[], object]] = {
        "`matmul` of a NumPy array": lambda: packmul.matmul(x, weight),
        "`matmul` of a PyTorch tensor": lambda: packmul.matmul(tensor, weight),
        "`packmul.torch.Linear`": lambda: ours(tensor),
        "`torch.nn.Linear`": lambda: theirs(tensor),
        "`Recording.run`": recording.run,
    }
    drain: Callable[[], object] | str = "pass"
    if torch.cuda.is_available():
        calls, drain = calls | cuda_calls(), torch.cuda.synchronize
    print("| Call | µs |\n|---|---|")
    with torch.inference_mode():
        for name, call in calls.items():
            best = min(timeit.repeat(call, drain, repeat=RUNS, number=CALLS))
            print(f"| {name} | {best / CALLS * 1e6:.1f} |")


if __name__ == "__main__":
    main()
