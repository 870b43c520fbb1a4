"""The parts of a model that PEFT trains, which must be floats whenever it wraps the model."""

import sys

from torch import nn

import packmul
from packmul.torch._layers import Embedding, Linear, PackedLayer


def _trains_whole(module: nn.Module) -> bool:
    """Whether this is PEFT's wrapper that trains a copy of `original_module` for each adapter."""
    return "modules_to_save" in getattr(type(module), "adapter_layer_names", ())


def trained_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT trains or copies, and those whose parameters it adapts in place."""
    found: set[nn.Module] = set()
    for module in model.modules():
        names = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            is_prompt = name == "prompt_encoder" and hasattr(module, "peft_config")
            if name in names or is_prompt or _trains_whole(module):
                found.update(child.modules())
            elif names and "parameter_name" in vars(module):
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


def _unpack_for_training(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    if name == "original_module" and child is not None and _trains_whole(parent):
        return _unpacked(child)
    return None


# PEFT would copy a packed layer, find no parameter in the copy, and train nothing without a word.
# It calls no method of the layer on the way, so PyTorch's hook is the only place to step in.
nn.modules.module.register_module_module_registration_hook(_unpack_for_training)
