"""From the shapes of NumPy to the C API's tokens and batches.

Every operand is taken as a list of rows. A geometry is (n, inner batches, outer batches), and then
for x and for y the rows between tokens, between inner batches and between outer batches.
"""

import math
from typing import TypeAlias

import numpy as np

from packmul._arguments import Shape

Geometry: TypeAlias = tuple[int, ...]


def plain(x: Shape, weight: Shape) -> tuple[Shape, Geometry]:
    """One matrix, so all leading axes of x are tokens."""
    tokens = x[:-1]
    return tokens + weight[-2:-1], (math.prod(tokens), 1, 1, 1, 0, 0, 1, 0, 0)


def stacked(x: Shape, weight: Shape) -> tuple[Shape, Geometry]:
    """Batch axes as in np.matmul, where the weight's are the last ones."""
    batch, stack = x[:-2], weight[:-2]
    try:
        result = np.broadcast_shapes(batch, stack)
    except ValueError:
        raise ValueError(
            f"x {x} and the weight {weight} have the batch axes {batch} and {stack}, which do not "
            "broadcast; to pick a matrix for each token, pass experts"
        ) from None
    inner_axes = len(stack) - next((i for i, e in enumerate(stack) if e > 1), len(stack))
    split = len(result) - inner_axes
    aligned = (1,) * (len(result) - len(batch)) + batch
    inner, outer, x_inner = map(math.prod, (stack, result[:split], aligned[split:]))
    if math.prod(result[split:]) != inner or x_inner not in (1, inner):
        raise ValueError(
            f"x {x} and the weight {weight} broadcast only in part: x must have either one batch "
            f"for each of the {inner} matrices, or one for all"
        )
    n = math.prod(x[-2:-1])
    x_steps = (1, n if x_inner > 1 else 0, n * x_inner)
    return (*result, *x[-2:-1], weight[-2]), (n, inner, outer, *x_steps, 1, n, n * inner)


def routed(x: Shape, weight: Shape, ids: Shape) -> tuple[Shape, Geometry]:
    """Each id picks a matrix, for a row of x of its own or for one that its last axis shares."""
    if len(weight) != 3:
        raise ValueError(f"the weight is {weight}; with experts it must be (experts, m, k)")
    shared = bool(ids) and x[:-1] == ids[:-1]
    if not shared and x[:-1] != ids:
        raise ValueError(
            f"x is {x}; with experts {ids} it must be {(*ids[:-1], x[-1])}, or {(*ids, x[-1])} "
            "for an input to each slot"
        )
    slots = max(ids[-1], 1) if shared or len(ids) > 1 else 1
    x_steps = (1, 0, 0) if shared else (slots, 1, 0)
    return (*ids, weight[-2]), (math.prod(ids) // slots, slots, 1, *x_steps, slots, 1, 0)
