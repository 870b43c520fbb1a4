"""What PEFT needs of a packed model, whether it wraps the model before the swap or after it."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import packmul
from packmul.torch._experts import Experts, stacks_of
from packmul.torch._foreign_layers import ScaledEmbedding
from packmul.torch._layers import Embedding, Linear, PackedLayer

# ---- Layers that are trained whole, and so must be floats ----------------------------------------


def _trains_whole(module: nn.Module) -> bool:
    """Whether this is PEFT's wrapper that trains a copy of `original_module` for each adapter."""
    return "modules_to_save" in getattr(type(module), "adapter_layer_names", ())


def _adapts_a_parameter(module: nn.Module) -> bool:
    """Whether this is the wrapper of LoRA's `target_parameters`."""
    return hasattr(type(module), "adapter_layer_names") and "parameter_name" in vars(module)


def trained_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT trains or copies, and layers whose parameters it adapts in place."""
    found: set[nn.Module] = set()
    for module in model.modules():
        names = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            is_prompt = name == "prompt_encoder" and hasattr(module, "peft_config")
            if name in names or is_prompt or _trains_whole(module):
                found.update(child.modules())
            elif _adapts_a_parameter(module) and not stacks_of(child):
                found.add(child)
    return found


def _in_floats(layer: PackedLayer) -> nn.Module:
    """A layer of the class that was swapped out, so that the adapter fits the float model too."""
    if not isinstance(layer, Linear | Embedding):
        raise packmul.UnsupportedError(
            "modules_to_save holds packed experts: add the adapter before swap_linears"
        )
    values = layer.weight._values()
    floats: nn.Module
    if isinstance(layer, ScaledEmbedding):
        return layer.in_floats()
    if isinstance(layer, Embedding):
        floats = nn.Embedding.from_pretrained(values)
        return floats.train(layer.training)
    if layer._floats_are_transposed:
        floats = sys.modules["transformers.pytorch_utils"].Conv1D(*values.shape)
        values = values.T.contiguous()
    else:
        floats = nn.Linear(layer.in_features, layer.out_features, device="meta")
    floats.weight, floats.bias = nn.Parameter(values), layer.bias
    return floats.train(layer.training)


def _unpacked(module: nn.Module) -> nn.Module:
    if isinstance(module, PackedLayer):
        return _in_floats(module)
    for name, child in list(module.named_children()):
        setattr(module, name, _unpacked(child))
    return module


# ---- LoRA on packed experts ----------------------------------------------------------------------


def _named_parameters(experts: Any, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
    """PEFT looks for its targets among these names, and puts the adapter on their device."""
    yield from nn.Module.named_parameters(experts, *arguments, **options)
    for stack in experts._up, experts._down:
        yield stack, nn.Parameter(experts.down_proj._sample, requires_grad=False)


def _low_rank(wrapper: Any, adapter: str, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """A is (experts * rank, k), and B is (m, rank * experts). Each slot keeps its expert's part."""
    a, b, count = wrapper.lora_A[adapter], wrapper.lora_B[adapter], wrapper.num_experts
    hidden = a(x.to(a.weight.dtype)).unflatten(-1, (count, -1)).mT
    hidden = hidden.unsqueeze(1) if x.ndim == 2 else hidden
    is_chosen = ids[..., None, None] == torch.arange(count, device=ids.device)
    y: torch.Tensor = b((hidden * is_chosen).flatten(-2)) * wrapper.scaling[adapter]
    return y.to(x.dtype)


def _project(experts: Any, stack: str, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = type(experts)._project(experts, stack, x, ids)
    for wrapper, adapter in experts._active_lora.get(stack, ()):
        y = y + _low_rank(wrapper, adapter, x, ids)
    return y


@contextlib.contextmanager
def _activate_lora(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """PEFT's own method adds B A to the floats. This has the experts add B (A x) instead."""
    active = wrapper.get_base_layer()._active_lora
    active[wrapper.parameter_name] = [
        (wrapper, name) for name in adapters if name in wrapper.lora_A
    ]
    try:
        yield
    finally:
        del active[wrapper.parameter_name]


def _show_to_peft(experts: Any) -> None:
    if "_active_lora" not in vars(experts):
        experts._active_lora = {}
        experts.named_parameters = functools.partial(_named_parameters, experts)
        experts._project = functools.partial(_project, experts)


def _adapt_experts(wrapper: Any, experts: Any) -> None:
    if "_did_swap_in_out_features" not in type(wrapper).__init__.__code__.co_names:
        raise packmul.UnsupportedError("LoRA on packed experts needs a newer version of PEFT")
    _show_to_peft(experts)
    wrapper._activate_lora = functools.partial(_activate_lora, wrapper)
    wrapper.merge = experts.down_proj._refuse_writing


def prepare_wrappers(model: nn.Module) -> None:
    """For experts that were packed inside PEFT's wrappers, of which each stack has one."""
    for module in filter(_adapts_a_parameter, model.modules()):
        if isinstance(experts := module.get_base_layer(), Experts):
            _adapt_experts(module, experts)


# ---- Noticing PEFT -------------------------------------------------------------------------------


def _on_wrapping(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
    if child is None:
        return None
    if name == "original_module" and _trains_whole(parent):
        return _unpacked(child)
    if name == "model" and hasattr(type(parent), "inject_adapter"):
        for module in child.modules():
            if isinstance(module, Experts):
                _show_to_peft(module)
    elif name == "base_layer" and _adapts_a_parameter(parent):
        inner = child.get_base_layer() if _adapts_a_parameter(child) else child
        if isinstance(inner, Experts):
            _adapt_experts(parent, inner)
    return None


# PEFT would find no parameter in a packed layer, and train nothing there without a word. It calls
# no method of the layer on the way, so PyTorch's hook is the only place to step in.
nn.modules.module.register_module_module_registration_hook(_on_wrapping)
