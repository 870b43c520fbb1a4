"""Writes codebooks.c from the gguf package: pip install gguf && python make_codebooks.py."""

import textwrap
from pathlib import Path

import numpy as np
from gguf import quants
from numpy.typing import NDArray

HEAD = """\
/* Written by make_codebooks.py. The codebooks are ggml's, by the ggml authors (MIT licence).
 * Each number's digits are an entry's ranks, the first element lowest: in base 3 if it has eight
 * elements, and in base 8 if it has four. */
#include "formats/codebooks.h"

/* clang-format off */
#define DIGIT(n, base, power, i) ((uint64_t)((n) / (power) % (base)) << 8 * (i))
#define FOUR(n, base) (DIGIT(n, base, 1, 0) | DIGIT(n, base, base, 1) | \\
    DIGIT(n, base, (base) * (base), 2) | DIGIT(n, base, (base) * (base) * (base), 3))
#define E(n) (FOUR(n, 3) | FOUR((n) / 81, 3) << 32)
#define F(n) FOUR(n, 8)
"""


def table(name: str, grid: NDArray[np.float32]) -> str:
    ranks = np.searchsorted(np.unique(grid), grid)
    macro, base = ("E", 3) if grid.shape[1] == 8 else ("F", 8)
    numbers = ranks @ base ** np.arange(grid.shape[1])
    if ranks.max() >= base or (np.diff(numbers) <= 0).any():
        raise SystemExit(f"{name} has too many values, or its entries do not ascend")
    lines = textwrap.fill(
        " ".join(f"{macro}({number})," for number in numbers),
        width=100,
        initial_indent="    ",
        subsequent_indent="    ",
    )
    return f"\nconst uint64_t pm_{name}_codebook[{len(grid)}] = {{\n{lines}\n}};\n"


def main() -> None:
    text = HEAD
    for name in ("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"):
        kind = getattr(quants, name.upper())
        kind.init_grid()
        # IQ1_M shares IQ1_S's.
        text += table(name.replace("iq1_s", "iq1"), kind.grid.reshape(kind.grid_shape))
    Path(__file__).with_name("codebooks.c").write_text(text + "/* clang-format on */\n")


if __name__ == "__main__":
    main()
