"""A GGUF file's config and tensors, as transformers would find them if it dequantized the file."""

import math
import mmap
import re
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers import modeling_gguf_pytorch_utils as by_processors

import packmul
from packmul.torch._checkpoints import State, join_experts
from packmul.torch._experts import stacks_of
from packmul.torch._hub import first_shard
from packmul.torch._stored import Source

# From version 5.17 on, transformers describes some architectures as conversions for its loader.
_CONVERSIONS: dict[str, Any] = {}
if hasattr(transformers, "GgufConfig"):
    from transformers.integrations.gguf import gguf_conversion_mapping

    _CONVERSIONS = gguf_conversion_mapping.GGUF_ARCHS

_NUMBERS = dict(enumerate("BbHhIif?--Qqd"))  # struct's letter for each type of value
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")
# The writer sets the first two itself, and transformers fails on the third.
_NOT_COPIED = ("general.architecture", "general.alignment", "gpt-oss.rope.scaling.")
_ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def _read_metadata(path: Path) -> dict[str, Any]:
    """The keys of a file that packmul.open has checked, without the lists of its tokenizer.

    gguf-py makes two NumPy arrays for each token and merge, which takes longer than the weights.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def numbers(letters: str) -> tuple[Any, ...]:
            return struct.unpack(f"<{letters}", data.read(struct.calcsize(f"<{letters}")))

        def value(kind: int) -> Any:
            if kind == _STRING:
                return data.read(*numbers("Q")).decode(errors="replace")
            if kind == _ARRAY:
                inner, count = numbers("IQ")
                if inner in (_STRING, _ARRAY):
                    return [value(inner) for _ in range(count)]
                return list(numbers(f"{count}{_NUMBERS[inner]}"))
            return numbers(_NUMBERS[kind])[0]

        pairs = ((value(_STRING), value(*numbers("I"))) for _ in range(numbers("4xIQQ")[2]))
        return {
            key: each
            for key, each in pairs
            if not (key.startswith("tokenizer.") and isinstance(each, list))
        }


def _settings_by_transformers(metadata: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """It gets a copy of the header, which has the names in all shards, and only two tokens."""
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "header.gguf"), metadata["general.architecture"])
        for key, value in metadata.items():
            if not key.startswith(_NOT_COPIED) and value not in ([], ""):
                kind = gguf.GGUFValueType.get_type(value)
                is_integer = kind == gguf.GGUFValueType.INT32
                writer.add_key_value(key, value, gguf.GGUFValueType.INT64 if is_integer else kind)
        writer.add_token_list(["a", "b"])
        for name in names:
            writer.add_tensor(name, np.zeros(1, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        try:
            found = transformers.PreTrainedConfig.get_config_dict(folder, gguf_file="header.gguf")
        except ValueError as error:
            raise packmul.UnsupportedError(f"transformers says: {error}") from None
    settings: dict[str, Any] = found[0]
    return settings


def _llama3_rope(factors: torch.Tensor, theta: float) -> dict[str, Any] | None:
    """Llama 3's settings, if they divide the frequencies by these factors."""
    factor, length, low, high = factors.max().item(), 8192, 1.0, 4.0
    turns = length / (2 * math.pi) * theta ** -(torch.arange(len(factors)) / len(factors))
    blend = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(factors, 1 / ((1 - blend) / factor + blend), rtol=1e-4):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }


class Gguf:
    """A GGUF model, from any of its shards."""

    def __init__(self, path: Path) -> None:
        self.source = Source(packmul.open(path))
        self._metadata = _read_metadata(path.with_name(first_shard(path.name)))
        if "general.architecture" not in self._metadata:
            raise packmul.BadFileError(f"{path} has no general.architecture")
        self._architecture = self._metadata["general.architecture"]
        self._shapes = {info.name: info.shape for info in self.source.infos}
        self._settings = _settings_by_transformers(self._metadata, list(self._shapes))

    def _key(self, name: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{name}")

    def _rows(self, leaf: str) -> int | None:
        """Of the first tensor with this ending."""
        return next(
            (shape[-2] for name, shape in self._shapes.items() if name.endswith(leaf)), None
        )

    def _rope_scaling(self) -> dict[str, Any] | None:
        freqs, short, long = (
            self.source.tensor(name).values() if name in self._shapes else None
            for name in _ROPE_FACTORS
        )
        length = self._key("rope.scaling.original_context_length") or self._key("context_length")
        scaling = {"original_max_position_embeddings": length}
        if freqs is not None:
            if llama3 := _llama3_rope(freqs, self._key("rope.freq_base") or 10000):
                return llama3
            short = long = freqs
        if short is not None and long is not None:
            return scaling | {
                "rope_type": "longrope",
                "short_factor": short.tolist(),
                "long_factor": long.tolist(),
                "factor": self._key("context_length") / length,
                "attention_factor": self._key("rope.scaling.attn_factor") or 1.0,
            }
        kind, factor = self._key("rope.scaling.type"), self._key("rope.scaling.factor")
        if kind == "linear" and factor:
            return {"rope_type": kind, "factor": factor}
        if kind == "yarn" and factor:
            truncates = self._architecture != "gpt-oss"
            return scaling | {"rope_type": kind, "factor": factor, "truncate": truncates}
        return None

    def _overlooked(self) -> dict[str, Any]:
        """What the file says about common architectures, and transformers leaves at its default."""
        architecture, width = self._architecture, self._key("embedding_length")
        families = ("llama", "qwen2", "qwen3", "qwen2moe", "qwen3moe", "gemma2", "gemma3", "phi3")
        if architecture not in (*families, "gpt-oss"):
            return {}
        heads = self._key("attention.head_count")
        head_dim = self._key("attention.key_length") or width // heads
        found = {"head_dim": head_dim, "rope_scaling": self._rope_scaling()}
        if architecture in ("llama", "qwen3", "qwen3moe"):
            found["attention_bias"] = "blk.0.attn_q.bias" in self._shapes
        if architecture == "llama" and self._key("expert_count"):
            found["model_type"] = "mixtral"
            found["num_local_experts"] = self._key("expert_count")
            found["num_experts_per_tok"] = self._key("expert_used_count")
        if architecture.endswith("moe"):
            found["moe_intermediate_size"] = self._shapes["blk.0.ffn_down_exps.weight"][-1]
            found["shared_expert_intermediate_size"] = self._rows("ffn_up_shexp.weight")
        if architecture.startswith("gemma"):
            # The file does not say so, and llama.cpp too tells the 27B models by their depth.
            is_27b = self._key("block_count") == {"gemma2": 46, "gemma3": 62}[architecture]
            found["query_pre_attn_scalar"] = width // heads if is_27b else head_dim
        if architecture in ("phi3", "gpt-oss"):
            found["sliding_window"] = self._key("attention.sliding_window") or None
        if architecture == "phi3":
            found["partial_rotary_factor"] = self._key("rope.dimension_count") / head_dim
            length = self._key("rope.scaling.original_context_length")
            found["original_max_position_embeddings"] = length
        return {key: value for key, value in found.items() if value is not None}

    def config(self) -> Any:
        settings = dict(self._settings)
        if vocabulary := self._rows("token_embd.weight"):
            settings["vocab_size"] = vocabulary
        return transformers.AutoConfig.for_model(**settings | self._overlooked())

    def conversions(self, usual: list[Any], config: Any) -> list[Any]:
        convert = _CONVERSIONS.get(self._architecture)
        return convert(config) if convert else []

    def _names(self, model: Any, processor: Any) -> dict[str, str]:
        """The model's name for each of the file's, from gguf-py's table."""
        (kind,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        table = gguf.get_tensor_name_map(kind, self._key("block_count"))
        names: dict[str, str] = {}
        for name in model.state_dict():
            # The table has the names of models with a head, or of those without.
            inner = name.removeprefix(f"{model.base_model_prefix}.")
            for option in name, inner, f"{model.base_model_prefix}.{inner}":
                if theirs := table.get_name(option, try_suffixes=(".weight", ".bias")):
                    names.setdefault(theirs if theirs in self._shapes else f"{theirs}.weight", name)
                    break
            else:
                processor.perform_fallback_tensor_mapping(names, "", "", name)
        return names

    def _parted(self, tensors: Mapping[str, torch.Tensor]) -> State:
        """llama.cpp joins some of Qwen3.5's layers that share an input; transformers does not."""
        pairs = {
            "attn_qkv_gate": ("attn_qkv", "attn_gate", self._key("ssm.inner_size")),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", self._key("ssm.time_step_rank")),
        }
        state = dict(tensors)
        for joined, (first, second, rows) in pairs.items():
            for name in [name for name in state if name.endswith(f".{joined}.weight")]:
                both = state.pop(name)
                state[name.replace(joined, first)] = both[:-rows]
                state[name.replace(joined, second)] = both[-rows:]
        return state

    def state(self, model: Any) -> State:
        tensors = {n: self.source.tensor(n) for n in self._shapes if n not in _ROPE_FACTORS}
        if self._architecture in _CONVERSIONS:
            return self._parted(tensors)
        kind = by_processors.TENSOR_PROCESSORS.get(
            self._architecture, by_processors.TensorProcessor
        )
        processor = kind(config=self._settings)
        names, state = self._names(model, processor), {}
        mixtures = {
            re.findall(r"\d+", path)[0]: path
            for path, module in model.named_modules()
            if stacks_of(module)
        }
        for name, tensor in tensors.items():
            # The processors would copy the next three kinds into floats, and add nothing right.
            if (match := _EXPERTS.fullmatch(name)) and match[1] in mixtures:
                state[f"{mixtures[match[1]]}.{match[2]}_proj.{match[3]}"] = tensor
            elif name.endswith("ffn_gate_inp_shexp.weight"):
                state[names.get(name, name)] = tensor.view(1, -1)
            elif name == "output.weight":
                state[names.get(name, name)] = tensor
            else:
                is_matrix = tensor.ndim > 1 and name.endswith(".weight")
                result = processor.process(tensor if is_matrix else np.asarray(tensor), name)
                state[names.get(name, name)] = torch.as_tensor(result.weights)
        join_experts(state, model)
        return state

    def check_unused(self, names: set[str]) -> None:
        """The config is a guess from the metadata, and a tensor that is left over disproves it."""
        if blocks := sorted(name for name in names if name.startswith("blk.")):
            raise packmul.UnsupportedError(
                f"transformers' {self._architecture} model has no place for {blocks[0]}"
            )
