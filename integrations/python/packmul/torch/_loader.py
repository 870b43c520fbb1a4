"""from_pretrained, as a quantizer for transformers' loader.

The loader builds the model and matches the checkpoint's tensors to it, without reading the large
ones (see _stored.py). The quantizer then packs them, one at a time and straight onto their device.
"""

import copy
import functools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import nn
from transformers.integrations.accelerate import _get_device_map
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

import packmul
from packmul.torch import _checkpoints, _hub
from packmul.torch._devices import context_on
from packmul.torch._packed import PackedWeight
from packmul.torch._stored import Source, Stored
from packmul.torch._swap import Choice, Packer, replace_layers

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_UNREMARKABLE_SHARE = 0.02  # of the quantized weights, in floats: routers and positions are fewer


class Reader(Protocol):
    source: Source

    def state(self, model: Any) -> _checkpoints.State:
        """The tensors for this model, which has no weights yet."""

    def conversions(self, usual: list[Any], config: Any) -> list[Any]:
        """What the loader must do to them, given what it does to a float checkpoint's."""

    def check_unused(self, names: set[str]) -> None:
        """Raises if the model would be wrong without these tensors."""


@dataclass(kw_only=True)
class Request(QuantizationConfigMixin):
    format: Choice | None
    fallback: str | None
    precision: packmul.Precision
    batch_invariant: bool
    device_map: Any
    max_memory: Any
    reader: Reader | None = None  # None for PyTorch's own files, which transformers maps
    state: _checkpoints.State | None = None
    quant_method: str = "packmul"

    def __deepcopy__(self, memo: object) -> "Request":
        """transformers copies the config that holds this, and an open file cannot be copied."""
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


# ---- Devices -------------------------------------------------------------------------------------


def _as_device(place: Any) -> torch.device:
    if place == "disk":
        raise packmul.UnsupportedError(
            "the device_map puts layers on the disk, where packed weights cannot be; "
            "max_memory may leave too little room"
        )
    device = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    found: torch.device = context_on(device).torch_device  # type: ignore[attr-defined]
    return found


def _checked_devices(device_map: Any) -> dict[str, torch.device] | str:
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        return device_map
    places = device_map if isinstance(device_map, dict) else {"": device_map}
    return {name: _as_device(place) for name, place in places.items()}


def _device_of(name: str, devices: dict[str, torch.device]) -> torch.device:
    path = name
    while path not in devices:
        if not path:
            raise ValueError(f"the device_map gives {name} no device")
        path = path.rpartition(".")[0]
    return devices[path]


def _place_floats(model: nn.Module, devices: dict[str, torch.device]) -> None:
    """Reads the weights that no packed layer took, and keeps those tied that were."""
    placed: dict[tuple[int, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}
    for path, module in model.named_modules():
        if isinstance(module, PackedWeight):
            continue
        for tensors in module._parameters, module._buffers:
            for name, tensor in tensors.items():
                if tensor is None:
                    continue
                device = _device_of(f"{path}.{name}".lstrip("."), devices)
                if not isinstance(tensor, Stored) and tensor.device == device:
                    continue
                if (id(tensor), device) not in placed:
                    new = (tensor.values() if isinstance(tensor, Stored) else tensor).to(device)
                    if isinstance(tensor, nn.Parameter):
                        new = nn.Parameter(new, tensor.requires_grad)
                    # The old one is kept, so that no other tensor gets its id.
                    placed[id(tensor), device] = tensor, new
                tensors[name] = placed[id(tensor), device][1]


def _send_inputs(model: Any, devices: dict[str, torch.device]) -> None:
    """accelerate's dispatch_model would keep the CPU's layers as floats, and run them on a GPU."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    modules = dict(model.named_modules())
    for name, module in modules.items():
        # Rotary embeddings and a map's small leftovers are found by their tensors alone.
        own = [f"{name}.{leaf}" for leaf in (*module._parameters, *module._buffers)]
        is_placed = name in devices and name and not isinstance(module, PackedWeight)
        if is_placed or (own and own[0] in devices):
            device = _device_of(name if is_placed else own[0], devices)
            skipped = model._skip_keys_device_placement
            add_hook_to_module(module, AlignDevicesHook(device, skip_keys=skipped))
    add_hook_to_module(model, AlignDevicesHook(io_same_device=True), append=True)
    model.hf_device_map = {
        name: device.index if device.type == "cuda" else "cpu" for name, device in devices.items()
    }


# ---- Packing -------------------------------------------------------------------------------------


class _Packer(Packer):
    """Also packs the embeddings that are not tied, and knows where each layer is to go."""

    def __init__(self, request: Request, model: Any, devices: dict[str, torch.device]) -> None:
        super().__init__(request.format, request.fallback, None)
        self._devices = devices
        try:
            self._tokens = model.get_input_embeddings()
        except NotImplementedError:  # The model takes no text.
            self._tokens = None

    def context(self, name: str, weight: torch.Tensor) -> packmul.Context:
        is_stack = weight.ndim > 2
        return context_on(_device_of(name if is_stack else f"{name}.weight", self._devices))

    def embedding(self, name: str, module: Any) -> PackedWeight | None:
        if tied := super().embedding(name, module):
            return tied
        is_packed = isinstance(module.weight, Stored) and module.weight.is_packed
        return self.linear(name, module) if is_packed or module is self._tokens else None


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


@functools.cache
def _bytes_per_weight(format: str) -> float:
    return packmul.Weight.random(format, (16, 4096), context=context_on("cpu")).nbytes / (16 * 4096)


@register_quantizer("packmul")
class _Quantizer(HfQuantizer):
    quantization_config: Request
    is_trainable = True

    def is_serializable(self, *_: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """Only now is there a model, whose layers decide the tensors' names and orientation."""
        request = self.quantization_config
        self._config = model.config
        self._shapes = {name: tensor.shape for name, tensor in _tensors(model)}
        if request.reader and request.state is not None:
            with torch.device("cpu"):  # The loader has made "meta" the default.
                request.state.update(request.reader.state(model))

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        reader = self.quantization_config.reader
        return (
            reader.conversions(weight_conversions, self._config) if reader else weight_conversions
        )

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For device_map="auto"."""
        format = self.quantization_config.format
        if isinstance(param, Stored) and param.is_packed:
            return param.bytes_per_weight
        if isinstance(format, str) and param.ndim in (2, 3):
            return _bytes_per_weight(format)
        return float(param.element_size())

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        request = self.quantization_config
        # Under a quantizer, some versions of transformers take a tensor of any shape.
        for name, tensor in _tensors(model):
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise packmul.BadFileError(
                    f"{name} is {tuple(tensor.shape)} in the checkpoint, but its config makes it "
                    f"{tuple(self._shapes[name])}"
                )
        devices = request.device_map
        if isinstance(devices, str):
            devices = _checked_devices(
                dict(_get_device_map(model, devices, request.max_memory, self))
            )
        # From here on, the model is like one that swap_linears has packed.
        self.remove_quantization_config(model)
        for part in model.modules():
            if isinstance(part, transformers.PreTrainedModel):
                vars(part.config).pop("_is_quantized", None)
                vars(part.config).pop("quantization_config", None)
        progress = functools.partial(tqdm, desc="Packing weights")
        packer = _Packer(request, model, devices)
        if replace_layers(model, packer, request.precision, request.batch_invariant, progress):
            model._weight_conversions = None
        _place_floats(model, devices)
        if len(set(devices.values())) > 1:
            _send_inputs(model, devices)


# ---- The call ------------------------------------------------------------------------------------


def _class_for(config: Any, asked: Any, trust_remote_code: bool | None) -> Any:
    if asked is None:
        named = getattr(transformers, (config.architectures or [""])[0], None)
        if named and isinstance(config, named.config_class) and not trust_remote_code:
            return named
        two_parts = getattr(config, "is_encoder_decoder", False)
        asked = (
            transformers.AutoModelForSeq2SeqLM if two_parts else transformers.AutoModelForCausalLM
        )
    if issubclass(asked, transformers.PreTrainedModel):
        return asked
    with torch.device("meta"):
        return type(asked.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))


def _open(path: Path, request: Request, options: dict[str, Any]) -> Any:
    """Sets the request's reader, and returns the config. It takes the options that are its keys."""
    config = options.pop("config", None)
    remote = {"trust_remote_code": options.get("trust_remote_code")}
    if isinstance(config, str | Path):
        config = transformers.AutoConfig.from_pretrained(config, **remote)
    config = copy.deepcopy(config)
    if path.is_file():
        from packmul.torch._gguf import Gguf  # Only this needs gguf-py.

        request.reader = reader = Gguf(path)
        config = config or reader.config()
    config = config or transformers.AutoConfig.from_pretrained(path, **remote)
    is_quantized = _checkpoints.take_settings(config)
    vars(config).pop("transformers_weights", None)
    if path.is_dir() and _checkpoints.safetensors_in(path):
        request.reader = folder = _checkpoints.Checkpoint(path, is_quantized, bool(request.format))
        config = folder.config(config)
    elif path.is_dir() and is_quantized:
        raise packmul.UnsupportedError(f"{path} is quantized, and packmul reads only safetensors")
    for key in [key for key in options if hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    return config


def _warn_of_floats(source: Source) -> None:
    def weights(names: set[str]) -> int:
        return sum(math.prod(source.model.tensors[name].shape) for name in names)

    if (share := weights(source.unpacked) / (weights(source.packed) or 1)) > _UNREMARKABLE_SHARE:
        largest = max(sorted(source.unpacked), key=lambda name: weights({name}))
        warnings.warn(
            f"{share:.0%} of the quantized weights are now floats, such as {largest}: the model "
            "does more with them than a packed layer can",
            stacklevel=4,
        )


def load(
    path_or_name: str,
    gguf_file: str | None,
    model_class: Any,
    dtype: torch.dtype | str | None,
    request: Request,
    options: dict[str, Any],
) -> Any:
    request.device_map = devices = _checked_devices(request.device_map)
    path = _hub.locate(path_or_name, gguf_file, options)
    config = _open(path, request, options)
    if dtype in (None, "auto"):
        on_gpu = (
            torch.cuda.is_available()
            if isinstance(devices, str)
            else any(device.type == "cuda" for device in devices.values())
        )
        dtype = config.dtype or (torch.bfloat16 if on_gpu and path.is_file() else torch.float32)
    if (path / "generation_config.json").is_file():
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(path))
    options.setdefault("generation_config", transformers.GenerationConfig.from_model_config(config))
    # A kernel from the hub would take the place of a layer, and read its weights as floats.
    options.setdefault("use_kernels", False)
    wants_report = options.pop("output_loading_info", False)
    request.state = {} if request.reader else None
    try:
        kind = _class_for(config, model_class, options.get("trust_remote_code"))
        model, report = kind.from_pretrained(
            None if request.reader else path,
            config=config,
            state_dict=request.state,
            dtype=dtype,
            quantization_config=request,
            output_loading_info=True,
            **options,
        )
    finally:
        if request.reader:
            request.reader.source.model.close()
    if request.reader:
        request.reader.check_unused(set(report["unexpected_keys"]))
        _warn_of_floats(request.reader.source)
    missing = sorted(report["missing_keys"])
    if model_class:
        # Such a class may add a head, which transformers has reported and leaves to be trained.
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = [name for name in missing if name.startswith(body) and "pooler" not in name]
    if missing:
        raise packmul.BadFileError(
            f"{path_or_name} lacks {len(missing)} of {kind.__name__}'s weights, "
            f"such as {missing[0]}"
        )
    model.name_or_path = model.config.name_or_path = path_or_name
    return (model, report) if wants_report else model
