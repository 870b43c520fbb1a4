"""Writes a model of transformers in each kind of file, without packmul's help.

A writer's library is imported where it is used, since a machine with a GPU may have few of them.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
MIXTURE = HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": HEADS | {"tie_word_embeddings": True},
    "gpt2": {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0},
    "mamba": {"time_step_rank": 32},
    "mixtral": MIXTURE,
    "qwen3_moe": MIXTURE | {"moe_intermediate_size": 64, "norm_topk_prob": True},
    "gpt_oss": MIXTURE,
    "qwen3_5_text": HEADS
    | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "gemma2": HEADS | {"query_pre_attn_scalar": 32},
}


def tiny(kind: str, seed: int = 0, **settings: Any) -> Any:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind] | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
    return model


def lively(kind: str, **settings: Any) -> Any:
    """With weights so large that attention is far from uniform, and Q's order of rows matters."""
    shapes: dict[str, Any] = {"num_hidden_layers": 2, "initializer_range": 0.1}
    if kind != "gpt2":
        shapes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny(kind, **shapes | settings)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


# ---- GGUF ----------------------------------------------------------------------------------------

_GGUF_NAMES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}


def _describe(writer: Any, config: Any, tokenizer: Any) -> None:
    heads = config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(heads)
    if tokenizer:
        described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(sorted(described["vocab"], key=described["vocab"].get))
        writer.add_token_merges([" ".join(pair) for pair in described["merges"]])
        special = tokenizer.added_tokens_decoder
        writer.add_token_types([3 if token in special else 1 for token in range(len(tokenizer))])
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_eos_token_id(tokenizer.eos_token_id)
        writer.add_chat_template(tokenizer.chat_template)
    else:
        writer.add_token_list([f"<{token}>" for token in range(config.vocab_size)])
    if config.model_type == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    rope = config.rope_parameters
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if rope["rope_type"] == "yarn":
        writer.add_string(f"{writer.arch}.rope.scaling.type", "yarn")
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _parts(name: str, tensor: Tensor, kind: str) -> dict[str, Tensor]:
    """Views of a parameter, as the matrices (m, k) that other engines keep apart."""
    if ".experts." not in name:
        return {name: tensor.T if ".c_" in name and tensor.ndim == 2 else tensor}
    layer, _, stack = name.rpartition(".")
    leaf = "bias" if stack.endswith("_bias") else "weight"
    tensor = tensor.mT if kind == "gpt_oss" and leaf == "weight" else tensor
    if stack.startswith("down"):
        return {f"{layer}.down_proj.{leaf}": tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if kind == "gpt_oss" else tensor.chunk(2, 1)
    return {f"{layer}.gate_proj.{leaf}": gate, f"{layer}.up_proj.{leaf}": up}


def write_gguf(
    model: Any,
    path: Path,
    type_of: Callable[[str], str] = lambda name: "Q8_0",
    tokenizer: Any = None,
    **splitting: Any,
) -> Path:
    """With llama.cpp's names and order of rows. The model gets the values that the file holds."""
    import gguf

    config, kind = model.config, model.config.model_type
    writer = gguf.GGUFWriter(path, _GGUF_NAMES.get(kind, kind), **splitting)
    _describe(writer, config, tokenizer)
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    table = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        steps = torch.arange(0, config.head_dim, 2) / config.head_dim
        factors = config.rope_parameters["rope_theta"] ** -steps / model.model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    for full_name, parameter in model.named_parameters():
        for part, tensor in _parts(full_name, parameter.data, kind).items():
            name = table.get_name(part, try_suffixes=(".weight", ".bias")) or part
            name += ".weight" if name.endswith("sinks") else ""
            order = torch.arange(len(tensor))
            if writer.arch == "llama" and re.search(r"attn_[qk]\.", name):
                # llama.cpp rotates neighbouring rows of a head, and transformers its two halves.
                order = order.view(-1, 2, config.head_dim // 2).mT.flatten()
            values = (tensor[order] + (kind == "gemma2" and "norm" in name)).contiguous().numpy()
            if tensor.ndim == 1 or re.search("bias|gate_inp|position", name):
                writer.add_tensor(name, values)
                continue
            ggml_type = gguf.GGMLQuantizationType[type_of(name)]
            blocks = gguf.quantize(values, ggml_type)
            writer.add_tensor(name, blocks, raw_dtype=ggml_type)
            tensor[order] = torch.from_numpy(gguf.dequantize(blocks, ggml_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# ---- Folders -------------------------------------------------------------------------------------


def _write_config(model: Any, folder: Path, **settings: Any) -> None:
    config = model.config.to_dict() | {"architectures": [type(model).__name__]} | settings
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def write_mlx(model: Any, folder: Path, bits: int = 4, group_size: int = 32) -> Path:
    """With mlx-lm's names. The model gets the values that the file holds."""
    import mlx.core as mx

    kind, arrays = model.config.model_type, {}
    for full_name, parameter in model.named_parameters():
        for name, tensor in _parts(full_name, parameter.data, kind).items():
            name = name if kind == "gpt_oss" else name.replace(".experts.", ".switch_mlp.")
            name = name.replace(".mlp.", ".block_sparse_moe.") if kind == "mixtral" else name
            if kind == "qwen3_5_text":
                name = f"language_model.{name}"
                tensor = tensor.mT if "conv1d" in name else tensor
                tensor = tensor + 1 if re.search(r"(?<!linear_attn\.)norm\.", name) else tensor
            arrays[name] = mx.array(tensor.contiguous().numpy())
            if tensor.ndim > 1 and name.endswith(".weight") and "conv1d" not in name:
                quantized = mx.quantize(arrays[name], group_size, bits)
                for leaf, array in zip(("weight", "scales", "biases"), quantized, strict=True):
                    arrays[name.removesuffix("weight") + leaf] = array
                tensor.copy_(torch.tensor(np.array(mx.dequantize(*quantized, group_size, bits))))
    settings = {"group_size": group_size, "bits": bits}
    _write_config(model, folder, quantization=settings, quantization_config=settings)
    if kind == "qwen3_5_text":  # The config still describes the part that sees.
        whole = AutoConfig.for_model("qwen3_5", text_config=model.config.to_dict()).to_dict()
        whole |= {"architectures": ["Qwen3_5ForConditionalGeneration"], "quantization": settings}
        (folder / "config.json").write_text(json.dumps(whole))
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "mlx"})
    return folder


def write_compressed_tensors(model: Any, folder: Path, **weights: Any) -> Path:
    """Rounds to the nearest values, with that library's own code. It uses the model up."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**weights))
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
            scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            layer.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def _words(codes: Tensor, order: list[int]) -> Tensor:
    """Eight codes along the last axis in each int32, of which nibble i has code order[i]."""
    nibbles = codes.unflatten(-1, (-1, 8))[..., order].long()
    return (nibbles << 4 * torch.arange(8)).sum(-1).int().contiguous()


def _four_bits(method: str, weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    k = weight.shape[1]
    # In act-order, a group is any 32 columns. Each layer has its own, as they have other inputs.
    places = torch.randperm(k) if method == "gptq, act-order" else torch.arange(k)
    groups = weight[:, places.argsort()].unflatten(1, (-1, 32))
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half()
    zeros = (-groups.amin(-1) / scales).round().clamp(1, 15)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    values = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)[:, places]
    codes = codes.flatten(1)[:, places]
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
    else:
        order = list(range(8))
        parts = {"qweight": _words(codes, order).T, "qzeros": _words(zeros.T - 1, order)}
        parts["g_idx"] = places.int() // 32
    return parts | {"scales": scales.T}, values


def _fp8(method: str, weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    parts = {"weight": codes.reshape(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    return parts, (codes.float() * scales).reshape(weight.shape)


def _e2m1(scaled: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes in each byte, and their values."""
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    table = torch.cat([table, -table])
    codes = (scaled[..., None] - table).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), table[codes]


def _nvfp4(method: str, weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    groups, second = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / second).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * second
    codes, values = _e2m1(groups / steps)
    parts = {"weight": codes.flatten(1), "weight_scale": scales, "weight_scale_2": second}
    return parts | {"input_scale": torch.tensor(0.01)}, (values * steps).flatten(1)


_METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "gptq": (_four_bits, {"bits": 4, "group_size": 32, "sym": False, "desc_act": False}),
    "gptq, act-order": (
        _four_bits,
        {"quant_method": "gptq", "group_size": 32, "desc_act": True, "bits": 4},
    ),
    "awq": (_four_bits, {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}),
    "fp8": (_fp8, {"activation_scheme": "dynamic", "weight_block_size": [32, 32]}),
    "modelopt": (_nvfp4, {"quant_algo": "NVFP4", "group_size": 16}),
    "mxfp4": (None, {}),
}


def write_checkpoint(model: Any, folder: Path, method: str) -> tuple[Path, Path]:
    """A quantized checkpoint with the hub's names, and one with the same values as floats.

    tests/files/ has layers that each method's own library wrote, and these have the same layout.
    """
    quantized, floats = folder / method, folder / "floats"
    model.save_pretrained(floats)
    values, parts = safetensors.torch.load_file(floats / "model.safetensors"), {}
    quantize, settings = _METHODS[method]
    for name, tensor in values.items():
        is_layer = re.search(r"(_proj|\.w\d|\.c_\w+)\.weight$", name)
        if method == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            groups = tensor.mT.unflatten(-1, (-1, 32))
            exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
            parts[f"{name}_blocks"], rounded = _e2m1(groups / 2**exponents)
            parts[f"{name}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
            values[name] = (rounded * 2**exponents).flatten(-2).mT.contiguous()
        elif quantize and is_layer:
            leaves, rounded = quantize(method, tensor.T if ".c_" in name else tensor)
            values[name] = (rounded.T if ".c_" in name else rounded).contiguous()
            parts |= {name.removesuffix("weight") + leaf: part for leaf, part in leaves.items()}
        else:
            parts[name] = tensor
    _write_config(model, quantized, quantization_config={"quant_method": method} | settings)
    for target, tensors in (quantized, parts), (floats, values):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(copies, target / "new", {"format": "pt"})
        (target / "new").rename(target / "model.safetensors")
    return quantized, floats
