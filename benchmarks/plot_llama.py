#!/usr/bin/env python3
"""Draws the README's picture, docs/llama_speed.svg, from llama_h200.tsv. It needs matplotlib."""

import csv
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).resolve().parent
TESTS = {
    "pp512": "Prompt, 512 tokens",
    "pp16": "16 tokens",
    "pp4": "4 tokens",
    "tg64": "Generation",
}


def main() -> None:
    lines = (HERE / "llama_h200.tsv").read_text().splitlines()
    rows = list(csv.DictReader((line for line in lines if line[0] != "#"), delimiter="\t"))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "packmul", "font.size": 9})
    figure, panels = plt.subplots(1, len(TESTS), sharex=True, sharey=True, figsize=(9, 2.6))
    for panel, (test, title) in zip(panels, TESTS.items(), strict=True):
        own = [row for row in reversed(rows) if row["test"] == test]
        ratios = [float(row["plugin"]) / float(row["stock"]) for row in own]
        bars = panel.barh([row["model"] for row in own], ratios, color="#2a6fbb", height=0.7)
        panel.barh([row["model"] for row in own], 1, color="#b9c2cc", height=0.7)
        panel.bar_label(bars, fmt="%.2f\N{MULTIPLICATION SIGN}", padding=2)
        panel.set(title=title, xticks=[], xmargin=0.25)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.supxlabel("Tokens a second on an H200, over those of llama.cpp's CUDA back end (grey)")
    figure.tight_layout()
    figure.savefig(HERE.parent / "docs/llama_speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
