"""Replacing a model's linear layers."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

import packmul
from packmul._arguments import precision_code
from packmul.torch._layers import Embedding, Linear
from packmul.torch._packed import PackedWeight, context_for_torch

Choice: TypeAlias = str | Callable[[str, nn.Module], str | None]


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (k, m)."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_plain(module: nn.Module) -> bool:
    """Whether a replacement would lose nothing, such as a hook that computes the weight."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    return (
        not any(hooks)
        and not module._backward_pre_hooks
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and module.weight.is_floating_point()
        and module.weight.numel() > 0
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


class _Packer:
    """Makes the replacements, and packs a weight that several layers share once."""

    def __init__(self, context: packmul.Context) -> None:
        self._context = context
        self._packed: dict[tuple[int, bool, str], PackedWeight] = {}

    def pack(self, name: str, module: nn.Module, format: str) -> PackedWeight:
        key = (id(module.weight), _is_conv1d(module), format)
        if key not in self._packed:
            matrix = _matrix(module)
            try:
                weight = packmul.quantize(matrix, format, context=self._context)
            except Exception as error:
                error.add_note(f"while packing {name}; the model is unchanged")
                raise
            self._packed[key] = PackedWeight(weight, matrix.dtype)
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

    Shared weights stay shared, and an nn.Embedding that is tied to a packed layer becomes an
    Embedding over the same weight. Subclasses and layers with hooks are left alone. After an
    exception the model is unchanged.

    Args:
        format: One that packmul.quantize makes, or a function of a layer's name and module that
            returns one, or None to leave that layer alone.
        fallback: For layers whose in_features the format does not divide. The default takes any.
            With None they are left alone.
        precision, batch_invariant: As in packmul.matmul.
        context: The default is the CPU, with PyTorch's present number of threads.

    Returns:
        The format of each replaced module, by name.
    """
    if type(model) is nn.Linear or _is_conv1d(model):
        raise TypeError("a layer cannot be replaced in place: put it in an nn.Sequential")
    precision_code(precision)
    packer = _Packer(context_for_torch(context))
    replacements: dict[nn.Module, Linear | Embedding] = {}
    module: Any
    for name, module in model.named_modules():
        is_linear = (type(module) is nn.Linear or _is_conv1d(module)) and _is_plain(module)
        if is_linear and (chosen := _fitting_format(name, module, format, fallback)):
            weight = packer.pack(name, module, chosen)
            layer = Linear(
                weight, module.bias, precision=precision, batch_invariant=batch_invariant
            )
            layer._floats_are_transposed = _is_conv1d(module)
            replacements[module] = layer
    for module in model.modules():
        if tied := packer.tied_to(module):
            replacements[module] = Embedding(tied)

    swapped = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, replacements[module].train(module.training))
            swapped[name] = replacements[module].weight.packed.format
    _leave_fused_paths(model)
    return swapped
