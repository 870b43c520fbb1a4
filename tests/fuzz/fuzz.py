#!/usr/bin/env python3
"""Builds the libFuzzer targets with clang ($FUZZ_CC), under ASan and UBSan, and runs them in turn.

The corpus, and any input that fails, stay in the work folder for the next run.
"""

import argparse
import functools
import json
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save

ROOT = Path(__file__).resolve().parents[2]
COMMON_SOURCES = ["src/core/error.c", "src/core/convert.c", "src/core/version.c"]
MODEL_SOURCES = ["src/files/*.c", "src/formats/*.c", "src/core/tile.c", "tests/fuzz/harness.c"]
NPY_SOURCES = ["cli/npy.c", "cli/base/report.c", "cli/base/text.c"]
FLAGS = [
    *["-std=c11", "-D_GNU_SOURCE", "-O1", "-g", "-Iinclude", "-Isrc", "-Icli"],
    *["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"],
]


def seed_gguf(corpus: Path) -> None:
    fp8: Any = 43  # gguf-py does not know this type, and writes it from signed bytes.
    for kind in [*gguf.GGMLQuantizationType, fp8]:
        writer = gguf.GGUFWriter(corpus / str(int(kind)), "seed")
        if kind % 2:
            writer.add_custom_alignment(64)
            writer.add_array("nested", [["a", "b"], ["c"]])
            writer.add_uint16("split.count", 1)
        if kind % 5 == 0:
            writer.add_array("general.tensor_extra.name", ["a.weight"])
            writer.add_array("general.tensor_extra.a.weight.gain", ["a.weight"])
        block_bytes, dtype = (1, "i1") if kind == fp8 else (gguf.GGML_QUANT_SIZES[kind][1], "u1")
        writer.add_tensor("a.weight", np.ones((2, 1, block_bytes), dtype), raw_dtype=kind)
        writer.add_tensor("a.scale" if kind % 3 else "a.bias", np.ones(2, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def seed_safetensors(corpus: Path) -> None:
    codes, half = np.ones((2, 4), np.uint32), np.ones((2, 1), np.float16)
    layers: dict[str, dict[str, np.ndarray]] = {
        "plain": {"weight": np.ones((2, 3), np.float32), "ids": np.ones(2, np.int64)},
        "affine": {"weight": codes, "scales": half, "biases": half},
        "own": {"weight": codes[:, :2].copy(), "scales": half, "biases": half},
        "mxfp4": {"weight": codes, "scales": np.ones((2, 1), np.uint8)},
        "nvfp4": {
            "weight": codes,
            "scales": np.ones((2, 2), np.uint8),
            "global_scale": np.ones(1, np.float32),
        },
        "experts": {
            "weight": np.ones((2, 1, 2), np.uint32),
            "scales": np.ones((2, 1, 1), np.uint8),
            "weight_global_scale": np.arange(1, 3, dtype=np.float32),
        },
        "saved.weight": {
            "format": np.frombuffer(b"mlx_nvfp4", np.uint8),
            "shape": np.array([2, 1, 16]),
            "data": np.ones(16, np.uint8),
            "scales": np.ones(2, np.uint8),
            "global_scale": np.array(2.0),
            "column_order": np.arange(32, dtype=np.int32) % 16,
            "matrix_scales": np.ones(2, np.float32),
        },
        "awq": {"qweight": codes.view(np.int32), "scales": half, "bias": half},
        "a.0.own": {"weight": codes, "scales": half, "biases": half, "weight.x_scale": half},
    }
    settings = {"bits": 4, "group_size": 32, "mode": "affine", "own": {"bits": 2, "group_size": 32}}
    settings |= {"b.0.own": {"bits": 2, "group_size": 64}, "quant_method": "awq"}
    config = json.dumps({"quantization": settings}).encode()
    for layer, parts in layers.items():
        model = save(
            {f"{layer}.{part}": array for part, array in parts.items()}, {"a.0.own.layout": "mlx"}
        )
        (corpus / layer).write_bytes(model + b"CONFIG" + config)
    seed_checkpoints(corpus)


def seed_checkpoints(corpus: Path) -> None:
    """The smallest layer of each kind, so that most changes fall on headers and configs."""

    def ones(dtype: str, *shape: int) -> Any:
        return np.ones(shape, dtype)

    transposed = {"qzeros": ones("i4", 2, 1), "scales": ones("f2", 2, 8)}
    scaled = {"weight_scale": ones("f2", 2, 2)}
    fp4_scales = {"weight_scale": ones("i1", 2, 2)}
    layers = [
        ("gptq", {"qweight": ones("i4", 4, 8), "g_idx": np.arange(32) // 16, **transposed}),
        ("awq", {"qweight": ones("i4", 32, 1), **transposed}),
        (
            "compressed-tensors",
            {
                "weight_packed": ones("i4", 2, 4),
                "weight_shape": np.array([2, 32]),
                "weight_zero_point": ones("i4", 1, 2),
                **scaled,
            },
        ),
        (
            "compressed-tensors",
            {"weight": ones("i1", 2, 32), "weight_zero_point": ones("i1", 2, 2), **scaled},
        ),
        (
            "compressed-tensors",
            {
                "weight_packed": ones("u1", 2, 16),
                "weight_global_scale": ones("f4", 1),
                **fp4_scales,
            },
        ),
        ("modelopt", {"weight": ones("u1", 2, 16), "weight_scale_2": ones("f4"), **fp4_scales}),
        ("fp8", {"up": ones("i1", 2, 3, 32), "up_scale_inv": ones("f4", 2, 2, 2)}),
        ("mxfp4", {"up_blocks": ones("u1", 2, 1, 16), "up_scales": ones("u1", 2, 1)}),
    ]
    for index, (method, parts) in enumerate(layers):
        model = save({f"a.{part}": array for part, array in parts.items()})
        if "weight_zero_point" not in parts:  # NumPy has no FP8, so i8 stands in for it.
            end = 8 + int.from_bytes(model[:8], "little")
            header = model[8:end].replace(b'"I8"', b'"F8_E4M3"')
            model = len(header).to_bytes(8, "little") + header + model[end:]
        sizes = {"bits": 4, "group_size": 16, "weight_block_size": [2, 16], "sym": True}
        settings = {"quant_method": method, **sizes, "config_groups": {"a": {"weights": sizes}}}
        config = json.dumps({"quantization_config": settings}).encode()
        (corpus / f"{method}-{index}").write_bytes(model + b"CONFIG" + config)


def seed_npy(corpus: Path) -> None:
    for index, dtype in enumerate(["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "<i4", "f4,f4"]):
        array = np.ones((3, 2) if index % 4 else 5, dtype, order="F" if index % 2 else "C")
        with (corpus / str(index)).open("wb") as file:
            np.lib.format.write_array(file, array, version=(1 + index % 3, 0))


TARGETS: dict[str, tuple[list[str], Callable[[Path], None]]] = {
    "gguf": (MODEL_SOURCES, seed_gguf),
    "safetensors": (MODEL_SOURCES, seed_safetensors),
    "npy": (NPY_SOURCES, seed_npy),
}


def run_compiler(*arguments: str | Path) -> None:
    subprocess.run([os.environ.get("FUZZ_CC", "clang"), *FLAGS, *arguments], cwd=ROOT, check=True)


@functools.cache
def compiled(source: Path, folder: Path) -> Path:
    """Once in a run, as the targets share most of their sources."""
    output = folder / "objects" / source.relative_to(ROOT).with_suffix(".o")
    output.parent.mkdir(parents=True, exist_ok=True)
    run_compiler("-c", source, "-o", output)
    return output


def build(target: str, program: Path) -> None:
    patterns = [f"tests/fuzz/fuzz_{target}.c", *COMMON_SOURCES, *TARGETS[target][0]]
    sources = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    objects = [compiled(source, program.parent) for source in sources]
    # Recent kernels may load a position-independent program where an older ASan keeps its heap.
    run_compiler(*objects, "-no-pie", "-ljson-c", "-lm", "-o", program)


def fuzz(target: str, folder: Path, *options: str) -> int:
    """`options` tell libFuzzer when to stop. Returns how many inputs it tried; raises on a find."""
    corpus, program = folder / f"{target}-corpus", folder / target
    corpus.mkdir(parents=True, exist_ok=True)
    build(target, program)
    TARGETS[target][1](corpus)
    limits = [*options, "-max_len=4096", "-timeout=30", "-malloc_limit_mb=64"]
    output = [f"-artifact_prefix={program}-", "-print_final_stats=1", "-close_fd_mask=2"]
    result = subprocess.run(
        [program, *limits, *output, corpus], stderr=subprocess.PIPE, errors="replace", check=False
    )
    tried = re.search(r"number_of_executed_units: (\d+)", result.stderr)
    if result.returncode != 0 or not tried:
        raise RuntimeError(f"fuzzing {target} failed:\n{result.stderr[-6000:]}")
    return int(tried[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/fuzz")
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be 1 or more")
    for target in arguments.target or TARGETS:
        tried = fuzz(target, arguments.folder.resolve(), f"-max_total_time={arguments.seconds}")
        print(f"{target}: {tried} inputs in {arguments.seconds} s, no failure", flush=True)


if __name__ == "__main__":
    main()
