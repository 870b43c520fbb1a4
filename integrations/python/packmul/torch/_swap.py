"""Replacing a model's linear layers."""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import nn

import packmul
from packmul._arguments import precision_code
from packmul.torch import _peft, _transformers
from packmul.torch._experts import Experts, stacks_of
from packmul.torch._layers import Embedding, Linear
from packmul.torch._packed import PackedWeight, context_for_torch

Choice: TypeAlias = str | Callable[[str, nn.Module], str | None]


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (k, m)."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_plain(module: nn.Module, weights: Iterable[str] = ("weight",)) -> bool:
    """Whether a replacement would lose nothing, such as a hook that computes the weight."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    tensors: list[Any] = [getattr(module, name, None) for name in weights]
    return (
        not any(hooks)
        and not module._backward_pre_hooks
        and "forward" not in vars(module)
        and all(
            # Floats of 8 bits mean nothing without the scales that lie beside them.
            type(weight) is nn.Parameter
            and weight.is_floating_point()
            and weight.element_size() > 1
            and weight.numel() > 0
            for weight in tensors
        )
    )


def _matrix(module: Any) -> torch.Tensor:
    weight: torch.Tensor = module.weight.detach()
    return weight.T if _is_conv1d(module) else weight


def _fitting_format(
    name: str, module: nn.Module, choice: Choice, fallback: str | None
) -> str | None:
    format = choice(name, module) if callable(choice) else choice
    if format is None:
        return None
    k = _matrix(module).shape[1]
    options = (packmul.format_info(option) for option in (format, fallback) if option)
    return next((option.name for option in options if k % option.k_multiple == 0), None)


def _formats_of_experts(
    name: str, module: Any, choice: Choice, fallback: str | None
) -> dict[str, str]:
    """By stack, or none at all. `choice` is shown each stack's first expert, as an nn.Linear."""
    formats = {}
    for stack in stacks_of(module):
        first = getattr(module, stack).detach()[0]
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.weight = nn.Parameter(first.T if module.is_transposed else first)
        layer.out_features, layer.in_features = layer.weight.shape
        if not (format := _fitting_format(f"{name}.{stack}", layer, choice, fallback)):
            return {}
        formats[stack] = format
    return formats


def _holds_unknown_experts(module: nn.Module) -> bool:
    return (
        "Expert" in type(module).__name__
        and not stacks_of(module)
        and not isinstance(module, Experts)
        and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    )


class _Packer:
    """Makes the replacements, and packs a weight that several layers share once."""

    def __init__(self, context: packmul.Context) -> None:
        self._context = context
        self._packed: dict[tuple[int, bool, str], PackedWeight] = {}

    def pack(self, name: str, weight: torch.Tensor, transposed: bool, format: str) -> PackedWeight:
        key = (id(weight), transposed, format)
        if key not in self._packed:
            values = weight.detach().mT if transposed else weight.detach()
            try:
                packed = packmul.quantize(values, format, context=self._context)
            except Exception as error:
                error.add_note(f"while packing {name}; the model is unchanged")
                raise
            self._packed[key] = PackedWeight(packed, weight.dtype)
        return self._packed[key]

    def tied_to(self, module: nn.Module) -> PackedWeight | None:
        if type(module) is not nn.Embedding or module.max_norm or not _is_plain(module):
            return None
        wanted = (id(module.weight), False)
        return next((packed for key, packed in self._packed.items() if key[:2] == wanted), None)


def _leave_fused_paths(model: nn.Module) -> None:
    """PyTorch's fused encoder reads its layers' weights as tensors, and never calls the layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder) and any(
            isinstance(part, Linear) for part in module.modules()
        ):
            is_layer = isinstance(module, nn.TransformerEncoderLayer)
            setattr(module, "activation_relu_or_gelu" if is_layer else "use_nested_tensor", False)


def swap_linears(
    model: nn.Module,
    format: Choice = "q8_0",
    *,
    fallback: str | None = "et_int8",
    precision: packmul.Precision = "int8",
    batch_invariant: bool = False,
    context: packmul.Context | None = None,
) -> dict[str, str]:
    """Replaces each nn.Linear and transformers Conv1D by a packed Linear, in place.

    The experts of transformers' models are packed too. Shared weights stay shared, and an
    nn.Embedding that is tied to a packed layer becomes an Embedding over the same weight.
    Subclasses, layers with hooks and PEFT's adapters are left alone. A model that another library
    has quantized raises UnsupportedError. After an exception the model is unchanged.

    Args:
        format: One that packmul.quantize makes, or a function of a layer's name and module that
            returns one, or None to leave that layer alone. Each stack of experts is shown to it
            as an nn.Linear, and None for one leaves the other alone too.
        fallback: For layers whose in_features the format does not divide. The default takes any.
            With None they are left alone.
        precision, batch_invariant: As in packmul.matmul.
        context: The default is the CPU, with PyTorch's present number of threads. With a GPU's,
            such as Context("cuda"), tensors stay on the CPU and each layer copies them.

    Returns:
        The format of each replaced layer and stack of experts, by name.
    """
    if type(model) is nn.Linear or _is_conv1d(model):
        raise TypeError("a layer cannot be replaced in place: put it in an nn.Sequential")
    precision_code(precision)
    _transformers.require_floats(model)
    packer, adapters = _Packer(context_for_torch(context)), _peft.trained_modules(model)
    candidates = {name: part for name, part in model.named_modules() if part not in adapters}
    if unknown := {type(m).__name__ for m in candidates.values() if _holds_unknown_experts(m)}:
        warnings.warn(
            f"{', '.join(sorted(unknown))} stays in floats: packmul packs only the experts that "
            "use transformers' experts interface",
            stacklevel=2,
        )
    replacements: dict[nn.Module, Linear | Embedding | Experts] = {}
    module: Any
    for name, module in candidates.items():
        is_linear = (type(module) is nn.Linear or _is_conv1d(module)) and _is_plain(module)
        if is_linear and (chosen := _fitting_format(name, module, format, fallback)):
            weight = packer.pack(name, module.weight, _is_conv1d(module), chosen)
            layer = Linear(
                weight, module.bias, precision=precision, batch_invariant=batch_invariant
            )
            layer._floats_are_transposed = _is_conv1d(module)
            replacements[module] = layer
        elif name and stacks_of(module) and _is_plain(module, stacks_of(module)):
            stacks = {
                stack: packer.pack(name, getattr(module, stack), module.is_transposed, chosen)
                for stack, chosen in _formats_of_experts(name, module, format, fallback).items()
            }
            if stacks:
                replacements[module] = Experts(module, stacks, precision, batch_invariant)
    for module in candidates.values():
        if tied := packer.tied_to(module):
            replacements[module] = Embedding(tied)

    swapped = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, replacements[module].train(module.training))
            for part, packed in replacements[module].named_children():
                if isinstance(packed, PackedWeight):
                    swapped[name if part == "weight" else f"{name}.{part}"] = packed.packed.format
    _leave_fused_paths(model)
    _transformers.adapt(model)
    return swapped
