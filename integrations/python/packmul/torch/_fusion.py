"""Has torch.compile join the layers that share an input, as one launch is much faster than three.

These are passes over Inductor's graph, in which no tensor is ever changed. So a shared node is a
shared value, whatever the model does with hooks, adapters or operations in place.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from packmul.torch._products import MOST_TOGETHER


def _origin(node: Node) -> dict[str, Any]:
    """Its notes on where it came from, without those on its arguments."""
    return {name: node.meta[name] for name in ("stack_trace", "custom") if name in node.meta}


def _join(layers: list[Node], replaced: list[Node], gated: bool) -> None:
    """Computes `layers` just before the first of `replaced`, whose users get the results."""
    graph, (x, *_, precision, invariant) = layers[0].graph, layers[0].args
    keys, biases, ms = ([layer.args[i] for layer in layers] for i in (1, 2, 3))
    arguments = x, keys, biases, ms, precision, invariant, gated
    with graph.inserting_before(replaced[0]):
        joined = graph.call_function(torch.ops.packmul.linears.default, arguments)
        joined.meta = _origin(replaced[0]) | {"val": [node.meta["val"] for node in replaced]}
        for index, node in enumerate(replaced):
            result = graph.call_function(operator.getitem, (joined, index))
            result.meta = _origin(node) | {"val": node.meta["val"]}
            node.replace_all_uses_with(result)


def _join_gate(match: Any, **found: Any) -> None:
    gate, up = (
        next(node for node in match.nodes if node.args[1:4] == _layer_arguments(found, role))
        for role in ("gate", "up")
    )
    _join([up, gate], [match.output_node()], gated=True)
    match.erase_nodes()


def _layer_arguments(found: dict[str, Any], role: str) -> tuple[Any, ...]:
    return tuple(found[f"{role}_{part}"] for part in ("key", "bias", "m"))


def _gate_fits(match: Any) -> bool:
    """Neither a broadcast nor a conversion may hide in the pattern."""
    found = match.kwargs
    dtype = found["x"].meta["val"].dtype
    return bool(found["gate_m"] == found["up_m"] and found.get("dtype", dtype) == dtype)


def _gate_patterns() -> Iterator[Any]:
    """silu(gate) * up, as each version of Inductor spells it for each type."""
    from torch._inductor.pattern_matcher import CallFunction as Call
    from torch._inductor.pattern_matcher import KeywordArg

    aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default

    def layer(role: str, users: int) -> Any:
        names = "x", f"{role}_key", f"{role}_bias", f"{role}_m", "precision", "invariant"
        return Call(torch.ops.packmul.linear.default, *map(KeywordArg, names), _users=users)

    for widens, divides, order in itertools.product((False, True), (False, True), (1, -1)):
        gate = layer("gate", 1 if widens else 2)
        gate = Call(convert, gate, torch.float32, _users=2) if widens else gate
        if divides:
            exponential = Call(aten.exp.default, Call(aten.neg.default, gate))
            silu = Call(aten.div.Tensor, gate, Call(aten.add.Tensor, exponential, 1))
        else:
            silu = Call(aten.mul.Tensor, gate, Call(aten.sigmoid.default, gate))
        silu = Call(convert, silu, KeywordArg("dtype")) if widens else silu
        yield Call(aten.mul.Tensor, *(silu, layer("up", 1))[::order])


def _can_move_up(layer: Node, first: Node) -> bool:
    from torch._inductor.pattern_matcher import get_mutation_region_id as region

    return bool(
        all(node < first for node in layer.all_input_nodes)
        and region(layer.graph, layer) == region(layer.graph, first)
        # A layer may have been put on another stream.
        and layer.meta.get("custom") == first.meta.get("custom")
    )


def _join_siblings(match: Any, x: Node, *_: Any) -> None:
    (last,) = match.nodes
    waiting = sorted(
        user
        for user in x.users
        if user.target is last.target and user.args[0] is x and user.args[4:] == last.args[4:]
    )
    while waiting:
        layers = [layer for layer in waiting if _can_move_up(layer, waiting[0])][:MOST_TOGETHER]
        waiting = [layer for layer in waiting if layer not in layers]
        if len(layers) > 1:
            _join(layers, layers, gated=False)
            for layer in layers:
                layer.graph.erase_node(layer)


@functools.cache
def register() -> None:
    # The caller is being traced, and the import must not be.
    with _disable_current_modes():
        from torch._inductor import pattern_matcher
        from torch._inductor.fx_passes.post_grad import pass_patterns

    add = pattern_matcher.register_graph_pattern
    for pattern in _gate_patterns():
        add(pattern, _gate_fits, pass_dict=pass_patterns[0])(_join_gate)
    any_layer = pattern_matcher.CallFunctionVarArgs(torch.ops.packmul.linear.default)
    add(any_layer, pass_dict=pass_patterns[1])(_join_siblings)
