"""Writes checkpoints/g_idx with a release of compressed-tensors that still has actorder="group".

pip install compressed-tensors==0.13.0
python make_g_idx_checkpoint.py
"""

from typing import Any

import torch
from checkpoint_writer import Model, floats
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.utils import calculate_qparams

PACKED = "pack-quantized"
LAYERS: dict[str, tuple[str, torch.dtype, tuple[int, int], dict[str, Any]]] = {
    "w4": (PACKED, torch.bfloat16, (19, 384), {"num_bits": 4, "group_size": 128}),
    "w4_zeros": (
        PACKED,
        torch.float16,
        (35, 96),
        {"num_bits": 4, "group_size": 32, "symmetric": False},
    ),
    "int8": ("int-quantized", torch.float16, (9, 128), {"num_bits": 8, "group_size": 32}),
}


def add(model: Model, name: str, values: torch.Tensor, scheme: ct.QuantizationScheme) -> None:
    args, (m, k) = scheme.weights, values.shape
    order = torch.randperm(k)
    groups = (order.argsort() // args.group_size).int()
    ranges = values[:, order].view(m, -1, args.group_size).aminmax(dim=-1)
    scales, zeros = calculate_qparams(*ranges, args)
    scales = scales.to(values.dtype)
    compressor = BaseCompressor.load_from_registry(scheme.format)
    parts = {"weight_scale": scales, "weight_g_idx": groups} | compressor.compress_weight(
        weight=values, scale=scales, zero_point=zeros, g_idx=groups, quantization_args=args
    )
    decoded = compressor.decompress_weight(parts | {"weight_scale": scales.float()}, args)
    assert (decoded - values).norm() < 0.2 * values.norm()
    model.add(name, parts, decoded)


if __name__ == "__main__":
    torch.manual_seed(1)
    model, schemes = Model("g_idx"), {}
    for name, (format, dtype, shape, how) in LAYERS.items():
        weights = ct.QuantizationArgs(**how, actorder="group")
        schemes[name] = ct.QuantizationScheme(targets=[name], weights=weights, format=format)
        add(model, name, floats(*shape).to(dtype), schemes[name])
    config = ct.QuantizationConfig(
        config_groups=schemes, format="mixed-precision", quantization_status="compressed"
    )
    model.save(config.model_dump(mode="json", exclude_none=True))
