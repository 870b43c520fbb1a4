"""The methods of transformers' models that would take every weight for a parameter."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

import packmul
from packmul.torch._packed import PackedWeight

_NOT_FOR_FROM_PRETRAINED = (
    "these weights are packed by packmul, so load them with packmul.torch.from_pretrained"
)


def _models(model: nn.Module) -> list[Any]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def _packed_weights(model: nn.Module) -> list[PackedWeight]:
    return [module for module in model.modules() if isinstance(module, PackedWeight)]


def require_floats(model: nn.Module) -> None:
    """Another quantizer's hooks and scales expect the layers that it made."""
    for part in _models(model):
        if quantizer := getattr(part, "hf_quantizer", None):
            method = quantizer.quantization_config.quant_method
            raise packmul.UnsupportedError(
                f"the model is already quantized, by {getattr(method, 'value', method)}; "
                "swap_linears takes a float model, and packmul.torch.from_pretrained a checkpoint"
            )


def _without_repeats(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """transformers knows tied weights by their memory, and each packed one is exported anew."""
    weights = dict(model.named_modules(remove_duplicate=False))
    repeats = {
        target
        for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        if isinstance(weights.get(target), PackedWeight) and weights[target] is weights.get(source)
    }
    return {
        name: tensor
        for name, tensor in state.items()
        if name not in repeats and name.rpartition(".")[0] not in repeats
    }


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *arguments: Any, **options: Any
) -> None:
    """Saves the packed state under the model's own names, in a folder that says what it holds."""
    options["save_original_format"] = False
    only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if any(Path(save_directory).glob("model*.safetensors")):
        # The floats may be views of these files, which safetensors overwrites in place.
        for tensor in *model.parameters(), *model.buffers():
            tensor.data = tensor.data.clone() if tensor.is_cpu else tensor.data
    if not only_adapters and len(arguments) < 2:
        state = options.get("state_dict") or model.state_dict()
        options["state_dict"] = _without_repeats(model, state)
    type(model).save_pretrained(model, save_directory, *arguments, **options)
    is_main = arguments[0] if arguments else options.get("is_main_process", True)
    if is_main and not only_adapters and _packed_weights(model):
        # transformers passes over a quant_method that it does not know. It does stop at a name for
        # the weights' file that it cannot use, and quotes that name.
        path = Path(save_directory, "config.json")
        config = json.loads(path.read_bytes()) | {"transformers_weights": _NOT_FOR_FROM_PRETRAINED}
        path.write_text(json.dumps(config, indent=2) + "\n")


def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    floats: int = type(model).get_memory_footprint(model, return_buffers)
    return floats + sum(weight.packed.nbytes for weight in _packed_weights(model))


def get_parameter_or_buffer(model: Any, target: str) -> Any:
    """tie_weights finds its weights through this."""
    parent, _, name = target.rpartition(".")
    weight = getattr(model.get_submodule(parent), name, None)
    if isinstance(weight, PackedWeight):
        return weight
    return type(model).get_parameter_or_buffer(model, target)


def adapt(model: nn.Module) -> None:
    for part in filter(_packed_weights, _models(model)):
        for method in save_pretrained, get_memory_footprint, get_parameter_or_buffer:
            setattr(part, method.__name__, functools.partial(method, part))
