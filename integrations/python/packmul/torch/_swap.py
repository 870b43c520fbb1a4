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
from packmul.torch._foreign_layers import ScaledEmbedding, SplitExperts, is_scaled_embedding
from packmul.torch._layers import Embedding, Linear, PackedLayer
from packmul.torch._packed import PackedWeight, context_for_torch
from packmul.torch._stored import Stored

Choice: TypeAlias = str | Callable[[str, nn.Module], str | None]


def is_conv1d(module: nn.Module) -> bool:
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
            type(weight) in (nn.Parameter, Stored)
            and weight.is_floating_point()
            and weight.element_size() > 1
            and weight.numel() > 0
            for weight in tensors
        )
    )


def _is_packed(weight: torch.Tensor) -> bool:
    return isinstance(weight, Stored) and weight.is_packed


def _holds_unknown_experts(module: nn.Module) -> bool:
    return (
        "Expert" in type(module).__name__
        and not stacks_of(module)
        and not isinstance(module, Experts)
        and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    )


class Packer:
    """Quantizes the weights that `choice` picks, and packs one that several layers share once."""

    def __init__(
        self, choice: Choice | None, fallback: str | None, context: packmul.Context | None
    ) -> None:
        self._choice, self._fallback, self._context = choice, fallback, context
        self._packed: dict[tuple[int, bool, packmul.Context, str | None], PackedWeight] = {}

    def context(self, name: str, weight: torch.Tensor) -> packmul.Context:
        return context_for_torch(self._context, weight.device)

    def _format(self, name: str, module: nn.Module, k: int) -> str | None:
        format = self._choice(name, module) if callable(self._choice) else self._choice
        if format is None:
            return None
        options = (packmul.format_info(option) for option in (format, self._fallback) if option)
        return next((option.name for option in options if k % option.k_multiple == 0), None)

    def _pack(
        self, name: str, weight: torch.Tensor, transposed: bool, format: str | None
    ) -> PackedWeight | None:
        """Without a format, it takes the rows that a checkpoint holds as they are, if it can."""
        context = self.context(name, weight)
        key = (id(weight), transposed, context, format)
        if key not in self._packed:
            values = weight.detach().mT if transposed else weight.detach()
            try:
                if format:
                    floats = values.exact_values() if isinstance(values, Stored) else values.cpu()
                    packed = packmul.quantize(floats, format, context=context)
                elif not (_is_packed(values) and (packed := values.pack(context))):
                    return None
            except Exception as error:
                error.add_note(f"while packing {name}; the model is unchanged")
                raise
            self._packed[key] = PackedWeight(packed, weight.dtype)
        return self._packed[key]

    def linear(self, name: str, module: Any) -> PackedWeight | None:
        weight, transposed = module.weight, is_conv1d(module)
        k = weight.shape[0 if transposed else 1]
        format = None if _is_packed(weight) else self._format(name, module, k)
        return self._pack(name, weight, transposed, format)

    def embedding(self, name: str, module: Any) -> PackedWeight | None:
        """The weight of a packed layer that it is tied to."""
        wanted = (id(module.weight), False, self.context(name, module.weight))
        return next((packed for key, packed in self._packed.items() if key[:3] == wanted), None)

    def _format_of_stack(self, name: str, stack: torch.Tensor, transposed: bool) -> str | None:
        """`choice` is shown the first expert, as an nn.Linear."""
        first = stack.detach()[0]
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.weight = nn.Parameter(first.T if transposed else first)
        layer.out_features, layer.in_features = layer.weight.shape
        return self._format(name, layer, layer.in_features)

    def _halves(self, name: str, module: Any) -> dict[str, PackedWeight] | None:
        """For a checkpoint whose gates differ from the other half, in format or in scale."""
        both = module.gate_up_proj.detach()
        both = both.mT if module.is_transposed else both
        halves = both.chunk(2, 1) if module.is_concatenated else (both[:, ::2], both[:, 1::2])
        if not all(map(_is_packed, halves)):
            return None
        gate, up = (half.pack(self.context(name, both)) for half in halves)
        if gate is None or up is None:
            return None
        return {
            "gate_proj": PackedWeight(gate, both.dtype),
            "up_proj": PackedWeight(up, both.dtype),
        }

    def experts(self, name: str, module: Any) -> dict[str, PackedWeight] | None:
        """All of the stacks, or none."""
        stacks = {stack: getattr(module, stack) for stack in stacks_of(module)}
        formats = {
            stack: self._format_of_stack(f"{name}.{stack}", weight, module.is_transposed)
            for stack, weight in stacks.items()
            if not _is_packed(weight)
        }
        if not all(formats.values()):
            return None
        found = {}
        for stack, weight in stacks.items():
            path = f"{name}.{stack}"
            if packed := self._pack(path, weight, module.is_transposed, formats.get(stack)):
                found[stack] = packed
            elif stack == "gate_up_proj" and (halves := self._halves(path, module)):
                found |= halves
            else:
                return None
        return found


def _leave_fused_paths(model: nn.Module) -> None:
    """PyTorch's fused encoder reads its layers' weights as tensors, and never calls the layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder) and any(
            isinstance(part, Linear) for part in module.modules()
        ):
            is_layer = isinstance(module, nn.TransformerEncoderLayer)
            setattr(module, "activation_relu_or_gelu" if is_layer else "use_nested_tensor", False)


def _replacement(name: str, module: Any, packer: Packer, **settings: Any) -> PackedLayer | None:
    # Falcon's subclass only adds its bias in a step of its own.
    is_falcon = type(module).__name__ == "FalconLinear" and _is_packed(module.weight)
    if (type(module) is nn.Linear or is_conv1d(module) or is_falcon) and _is_plain(module):
        if weight := packer.linear(name, module):
            layer = Linear(weight, module.bias, **settings)
            layer._floats_are_transposed = is_conv1d(module)
            return layer
    elif type(module) is nn.Embedding or is_scaled_embedding(module):
        if not module.max_norm and _is_plain(module) and (weight := packer.embedding(name, module)):
            is_scaled = is_scaled_embedding(module)
            return ScaledEmbedding(weight, module) if is_scaled else Embedding(weight)
    elif name and stacks_of(module) and _is_plain(module, stacks_of(module)):
        stacks = packer.experts(name, module)
        if stacks:
            return (SplitExperts if "gate_proj" in stacks else Experts)(module, stacks, **settings)
    return None


def replace_layers(
    model: nn.Module,
    packer: Packer,
    precision: packmul.Precision,
    batch_invariant: bool,
    show_progress: Callable[[list[str]], Iterable[str]] = iter,
) -> dict[str, str]:
    adapters = _peft.trained_modules(model)
    candidates = {name: part for name, part in model.named_modules() if part not in adapters}
    if unknown := {type(m).__name__ for m in candidates.values() if _holds_unknown_experts(m)}:
        warnings.warn(
            f"{', '.join(sorted(unknown))} stays in floats: packmul packs only the experts that "
            "use transformers' experts interface",
            stacklevel=3,
        )
    names = [name for name, part in candidates.items() if list(part.parameters(recurse=False))]
    # An embedding comes last, to share the weight of a head that is tied to it.
    names.sort(key=lambda name: isinstance(candidates[name], nn.Embedding))
    settings = {"precision": precision, "batch_invariant": batch_invariant}
    replacements = {
        candidates[name]: _replacement(name, candidates[name], packer, **settings)
        for name in show_progress(names)
    }

    swapped = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if layer := replacements.get(module):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer.train(module.training))
            for part, packed in layer.named_children():
                if isinstance(packed, PackedWeight):
                    swapped[name if part == "weight" else f"{name}.{part}"] = packed.packed.format
    _leave_fused_paths(model)
    _peft.prepare_wrappers(model)
    _transformers.adapt(model)
    return swapped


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
        context: The default is `context_on` the device of each layer's weight. With a GPU's plain
            Context, such as Context("vulkan"), tensors stay on the CPU and each layer copies them.

    Returns:
        The format of each replaced layer and stack of experts, by name.
    """
    if type(model) is nn.Linear or is_conv1d(model):
        raise TypeError("a layer cannot be replaced in place: put it in an nn.Sequential")
    precision_code(precision)
    _transformers.require_floats(model)
    packer = Packer(format, fallback, context)
    return replace_layers(model, packer, precision, batch_invariant)
