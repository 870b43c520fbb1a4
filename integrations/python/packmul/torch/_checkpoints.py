"""The tensors of a safetensors checkpoint, as transformers would find them if they were floats."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

import packmul
from packmul.torch import _mlx
from packmul.torch._experts import stacks_of
from packmul.torch._stored import FLOAT_TYPES, Source
from packmul.torch._swap import is_conv1d

State = dict[str, torch.Tensor]

_SETTINGS = ("quantization", "quantization_config", "compression_config")
_PLAIN_TYPES = {*FLOAT_TYPES, "f64", "i64", "bool"}
# An engine that rounds its activations or its attention cache uses these steps.
_FOR_ACTIVATIONS = re.compile(
    r"(input_(global_)?scale(_ub)?|input_zero_point|activation_scale|\._amax"
    r"|\.(q|k|v|kv|prob)_scale)$"
)
# mlx-lm calls the experts switch_mlp.
_STACK = re.compile(r"(.*)\.(?:experts|switch_mlp)\.((?:gate|up|down|gate_up)_proj)\.(weight|bias)")


def take_settings(config: Any) -> bool:
    """Whether the config has settings of quantization, which this removes.

    The C library reads them from the file, and transformers would start another library for them.
    """
    owners = [config, config.get_text_config()]
    return any([vars(owner).pop(key, None) for owner in owners for key in _SETTINGS])  # noqa: C419


def safetensors_in(folder: Path) -> list[Path]:
    """The files that packmul.open reads."""
    if (index := folder / "model.safetensors.index.json").is_file():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in sorted(names)]
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("[!.]*.safetensors"))


def join_experts(state: State, model: nn.Module) -> None:
    """Turns NAME.weight of each stack (experts, m, k) into the parameter of the experts' module."""
    experts: Any = next((module for module in model.modules() if stacks_of(module)), None)
    if experts is None:
        return
    found: dict[tuple[str, str], State] = {}
    for name in list(state):
        if (match := _STACK.fullmatch(name)) and state[name].ndim == 2 + (match[3] == "weight"):
            found.setdefault((match[1], match[3]), {})[match[2]] = state.pop(name)
    for (layer, leaf), stacks in found.items():
        if experts.has_gate and {"gate_proj", "up_proj"} <= stacks.keys():
            halves = [stacks.pop("gate_proj"), stacks.pop("up_proj")]
            is_interleaved = not experts.is_concatenated
            stacks["gate_up_proj"] = torch.stack(halves, 1 + is_interleaved).flatten(1, 2)
        for stack, tensor in stacks.items():
            if leaf == "bias":
                state[f"{layer}.experts.{stack}_bias"] = tensor
            else:
                state[f"{layer}.experts.{stack}"] = tensor.mT if experts.is_transposed else tensor


class Checkpoint:
    """A folder of safetensors files."""

    def __init__(self, folder: Path, is_quantized: bool, will_quantize: bool) -> None:
        self.source = Source(packmul.open(folder))
        self._will_quantize = will_quantize
        files: list[Any] = [safe_open(path, "pt") for path in safetensors_in(folder)]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        writers = {(file.metadata() or {}).get("format") for file in files}
        self._is_mlx = "mlx" in writers or self.source.model.kind.startswith("MLX")
        saved = {
            name
            for name in self.source.model
            if {f"{name}.format", f"{name.removesuffix('.weight')}.format"} & self._files.keys()
        }
        self.source.packed |= saved
        self._is_ours = bool(saved)
        self._is_quantized = is_quantized or bool(self.source.packed)

    def config(self, found: Any) -> Any:
        return _mlx.language_config(found, self._files) if self._is_mlx else found

    def conversions(self, usual: list[Any], config: Any) -> list[Any]:
        """A packed model is saved under its own names."""
        return [] if self._is_ours else usual

    def _is_unreadable(self, info: packmul.TensorInfo) -> bool:
        """packmul also refuses tensors that are no weights at all, such as scalars and indices."""
        if not info.problem:
            return False
        if info.name.endswith("weight") and len(info.shape) > 1:
            return self._is_quantized or info.format not in _PLAIN_TYPES
        return info.name not in self._files or (
            self._is_quantized and info.format not in _PLAIN_TYPES and len(info.shape) > 1
        )

    def _tensor(self, info: packmul.TensorInfo) -> torch.Tensor:
        is_matrix = len(info.shape) in (2, 3) and min(info.shape) > 1 and not info.problem
        is_wanted = info.name in self.source.packed or (self._will_quantize and is_matrix)
        if is_wanted or self._is_unreadable(info):
            return self.source.tensor(info.name)
        # This is a view of the file, in which MLX aligns nothing.
        tensor = self._files[info.name].get_tensor(info.name)
        return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor

    def state(self, model: Any) -> State:
        expected, prefix = model.state_dict(), f"{model.base_model_prefix}."
        leaves = {name.rpartition(".")[2] for name in expected}
        conv1ds = {f"{path}.weight" for path, layer in model.named_modules() if is_conv1d(layer)}
        state: State = {}
        for name, info in self.source.model.tensors.items():
            if _FOR_ACTIVATIONS.search(name) and name.rpartition(".")[2] not in leaves:
                continue
            tensor, weight = self._tensor(info), name.removesuffix("bias") + "weight"
            if name in self.source.packed and {name, prefix + name} & conv1ds:
                # A Conv1D holds (k, m), and a quantized one has been stored as (m, k).
                state[name] = tensor.T
            elif info.format.startswith("fp8") and tensor.ndim == 3 and not self._is_ours:
                # Such a stack is the model's own parameter, with that order of axes.
                state[name.removesuffix(".weight")] = tensor
            else:
                state[name] = tensor
            # AutoGPTQ gives every layer a bias, of zeros if the model has none.
            is_spare = weight in self.source.packed and weight in expected and name not in expected
            if is_spare and not tensor.any():
                del state[name]
        if self._is_mlx:
            state = _mlx.restore(state, model.config)
        join_experts(state, model)
        return state

    def check_unused(self, names: set[str]) -> None:
        """Such a tensor may scale a layer's input, as in some of AWQ's models."""
        if self._is_quantized and (scales := sorted(name for name in names if "scale" in name)):
            raise packmul.UnsupportedError(
                f"the model has no place for {scales[0]}, which may change what its layer computes"
            )
