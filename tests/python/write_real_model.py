"""Writes a real model as GGUF, as MLX and as compressed-tensors, into the given folder."""

import copy
import sys
from pathlib import Path

import model_files
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model_files.write_gguf(copy.deepcopy(model), folder / "model.gguf", tokenizer=tokenizer)
    model_files.write_mlx(copy.deepcopy(model), folder / "mlx", bits=6, group_size=64)
    model_files.write_compressed_tensors(model, folder / "ct", num_bits=8, group_size=64)
    for name in "mlx", "ct":
        tokenizer.save_pretrained(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
