"""Writes checkpoints/, a folder for each library's layers, with that library's own code.

pip install gptqmodel==7.7.0 autoawq==0.2.9 compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 \
    gpt-oss==0.0.9 transformers==5.9.0
python make_checkpoints.py
"""

from types import SimpleNamespace
from typing import Any

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from checkpoint_writer import Model, floats
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gpt_oss.torch.weights import Checkpoint
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig, Quantizer
from gptqmodel.utils import model as gptq_model
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import save_file
from torch import Tensor
from transformers import AwqConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def linear(values: Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(*values.shape[::-1], bias=False, dtype=values.dtype)
    layer.weight.data = values
    return layer


def make_gptq(folder: str, format: str, layers: dict[str, dict[str, Any]]) -> None:
    """The scales are those that GPTQ starts from; its search of the codes changes no layout."""
    model, m, k = Model(folder), 32, 256
    for name, how in layers.items():
        config = QuantizeConfig(**how, format=format)
        group = config.group_size if config.group_size > 0 else k
        order = torch.randperm(k) if config.desc_act else torch.arange(k)
        values = floats(m, k).half().float()
        quantizer = Quantizer(config)
        quantizer.configure(perchannel=True)
        grouped = values[:, order].reshape(-1, group)
        quantizer.find_params(grouped, weight=True)
        values[:, order] = quantizer.quantize(grouped).view(m, k)
        layer = TorchLinear(
            **how, in_features=k, out_features=m, pack_dtype=torch.int32, register_buffers=True
        )
        groups = (order.argsort() // group).int()
        scales, zeros = quantizer.scale.view(m, -1), quantizer.zero.view(m, -1)
        layer.pack_original(linear(values), scales, zeros, groups)
        if format == "gptq":
            gptq_model.convert_gptq_v2_to_v1_format_module(layer, config)
        parts = {leaf: part.clone() for leaf, part in layer.state_dict().items()}
        if format == "gptq":
            gptq_model.convert_gptq_v1_to_v2_format_module(layer, config.bits, torch.int32)
        layer.scales = layer.scales.float()
        decoded = layer.dequantize_weight().T
        assert torch.allclose(decoded, values, rtol=1e-3, atol=1e-6)
        model.add(name, parts, decoded)
    (_, usual), *others = layers.items()
    dynamic = {f"+:{name}": how for name, how in others}
    settings = QuantizeConfig(**usual, format=format, dynamic=dynamic).to_dict()
    model.save({key: value for key, value in settings.items() if key != "meta"})


def gptq(bits: int, group_size: int, sym: bool, desc_act: bool = False) -> dict[str, Any]:
    return {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}


def make_gptq_act_order() -> None:
    torch.manual_seed(2)
    layers = {
        "sym4": gptq(4, 128, True, True),
        "zeros4": gptq(4, 32, False, True),
        "zeros8": gptq(8, 64, False, True),
    }
    make_gptq("gptq_act_order", "gptq", layers)


def make_awq() -> None:
    model, group = Model("awq"), 64
    settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    for name, shape in {"up": (160, 128), "down": (32, 320)}.items():
        values, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, floats(*shape).half())
        layer = WQLinear_GEMM.from_linear(linear(values), 4, group, False, scales.T, zeros.T)
        decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        model.add(name, layer.state_dict(), decoded.T)
    model.save(AwqConfig(bits=4, group_size=group).to_dict())


def ranges(values: Tensor, args: ct.QuantizationArgs) -> tuple[Tensor, Tensor]:
    m, k = values.shape
    if args.strategy == "tensor":
        return values.min().view(1), values.max().view(1)
    rows, columns = args.block_structure or (1, args.group_size or k)
    padded = torch.nn.functional.pad(values, (0, 0, 0, -m % rows))
    blocks = padded.view(-1, rows, k // columns, columns)
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def add_compressed(model: Model, name: str, values: Tensor, scheme: ct.QuantizationScheme) -> None:
    args, state = scheme.weights, {"weight": values}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(values.min(), values.max())
    largest = state.get("weight_global_scale")
    scales, zeros = calculate_qparams(*ranges(values, args), args, largest)
    state |= {"weight_scale": scales.to(values.dtype), "weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    parts = compressor.compress(state, scheme)
    wide = parts["weight_scale"].float()
    if largest is None:
        decoded = compressor.decompress(parts | {"weight_scale": wide}, scheme)["weight"]
    else:  # These are the steps of decompress(), less its last rounding to bf16.
        codes = unpack_fp4_from_uint8(parts["weight_packed"], *values.shape)
        decoded = ct.dequantize(codes, wide, None, args, torch.float32, global_scale=largest)
        assert torch.equal(decoded.bfloat16(), compressor.decompress(parts, scheme)["weight"])
    model.add(name, parts, decoded)


def make_compressed_tensors() -> None:
    f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
    packed, asymmetric, fp8 = "pack-quantized", {"symmetric": False}, {"type": "float"}
    by_row, by_block = {"strategy": "channel"}, {"strategy": "block", "block_structure": [128, 128]}
    nvfp4 = ct.preset_name_to_scheme("NVFP4A16", []).weights.model_dump()
    layers: dict[str, tuple[str, torch.dtype, tuple[int, int], dict[str, Any]]] = {
        "w4": (packed, bf16, (9, 384), {"num_bits": 4, "group_size": 128}),
        "w4_zeros": (packed, bf16, (19, 256), {"num_bits": 4, "group_size": 128, **asymmetric}),
        "w2_zeros": (packed, f16, (19, 96), {"num_bits": 2, "group_size": 32, **asymmetric}),
        "w8": (packed, f32, (9, 68), by_row),
        "int8": ("int-quantized", bf16, (9, 67), by_row),
        "int8_zeros": ("int-quantized", f16, (9, 64), by_row | asymmetric),
        "int8_tensor": ("int-quantized", f16, (9, 64), {"strategy": "tensor"}),
        "fp8_tensor": ("float-quantized", bf16, (9, 64), fp8 | {"strategy": "tensor"}),
        "fp8_row": ("float-quantized", bf16, (9, 67), fp8 | by_row),
        "fp8_block": ("float-quantized", f32, (130, 256), fp8 | by_block),
        "nvfp4": ("nvfp4-pack-quantized", bf16, (9, 272), nvfp4),
    }
    model, groups = Model("compressed-tensors"), {}
    for name, (format, dtype, shape, how) in layers.items():
        weights = ct.QuantizationArgs(**how)
        groups[name] = ct.QuantizationScheme(targets=[name], weights=weights, format=format)
        add_compressed(model, name, floats(*shape).to(dtype), groups[name])
    head = floats(5, 64).bfloat16()
    model.add("lm_head", {"weight": head}, head.float())
    config = ct.QuantizationConfig(
        config_groups=groups,
        format="mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    model.save(config.model_dump(mode="json", exclude_none=True))


def make_fp8() -> None:
    """Small blocks keep the fixture small. compressed-tensors' has those of 128 by 128."""
    model, config = Model("fp8"), FineGrainedFP8Config(weight_block_size=(8, 32))
    owner = SimpleNamespace(quantization_config=config)
    for layer, key, shape in (
        ("up", "up.weight", (16, 96)),
        ("experts.up", "experts.up", (3, 16, 64)),
    ):
        parts = Fp8Quantize(owner).convert({key: floats(*shape)})
        decoded = Fp8Dequantize(owner)._dequantize_one(*parts.values())
        model.add(layer, {n.removeprefix(layer): part for n, part in parts.items()}, decoded, "")
    model.save(config.to_dict())


def make_modelopt() -> None:
    """The tensors have the names that ModelOpt's export gives them, which needs a GPU."""
    model = Model("modelopt")
    codes, scales, second = NVFP4QTensor.quantize(floats(9, 272), 16)
    decoded = codes.dequantize(scale=scales, double_scale=second, block_sizes={-1: 16})
    parts = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": second}
    model.add("nvfp4", parts | {"input_scale": torch.tensor(0.01)}, decoded)
    codes, scale = FP8QTensor.quantize(floats(9, 64))
    parts = {"weight": codes._quantized_data, "weight_scale": scale}
    model.add("fp8", parts, codes.dequantize(scale=scale))
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}
    model.save({"producer": {"name": "modelopt"}, "quantization": settings}, "hf_quant_config.json")


def make_gpt_oss() -> None:
    """gpt-oss has no quantizer, so it decodes ModelOpt's MXFP4."""
    model, layer, (experts, m, k) = Model("gpt-oss"), "experts.down_proj", (3, 6, 288)
    codes, scales = MXFP4QTensor.quantize(floats(experts, m, k), 32)
    parts = {
        "blocks": codes._quantized_data.view(experts, m, -1, 16),
        "scales": scales.view(experts, m, -1),
    }
    save_file(parts, model.folder / "model.safetensors")
    reader = Checkpoint(str(model.folder), torch.device("cpu"))
    model.add(layer, parts, reader._get_mxfp4_tensor(*parts, dtype=torch.float32), "_")
    model.save({"quant_method": "mxfp4"})


if __name__ == "__main__":
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    make_gptq(
        "gptq",
        "gptq",
        {
            "sym4": gptq(4, 128, True),
            "zeros4": gptq(4, 32, False),
            "zeros2": gptq(2, 64, False),
            "zeros8": gptq(8, -1, False),
            "act_order": gptq(2, 128, True, True),
        },
    )
    make_gptq("gptq_v2", "gptq_v2", {"zeros4": gptq(4, 128, False), "sym2": gptq(2, 16, True)})
    make_awq()
    make_compressed_tensors()
    make_fp8()
    make_modelopt()
    make_gpt_oss()
    make_gptq_act_order()
