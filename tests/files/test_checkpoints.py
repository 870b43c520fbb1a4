"""Quantized checkpoints that their own libraries wrote (make_checkpoints.py), and variants."""

import hashlib
import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from invoke import assert_holds, tensors_of
from library import dequantize

FOLDER = Path(__file__).parent / "checkpoints"
CT = "compressed-tensors"
FORMATS = {
    "gptq": {
        "sym4": "int4_g128_f16",
        "zeros4": "uint4_g32_f16",
        "zeros2": "uint2_g64_f16",
        "zeros8": "uint8_row_f16",
        "act_order": "int2_g128_f16",
    },
    "gptq_act_order": {
        "sym4": "int4_g128_f16",
        "zeros4": "uint4_g32_f16",
        "zeros8": "uint8_g64_f16",
    },
    "g_idx": {"w4": "int4_g128_bf16", "w4_zeros": "uint4_g32_f16", "int8": "int8_g32_f16"},
    "gptq_v2": {"zeros4": "uint4_g128_f16", "sym2": "int2_g16_f16"},
    "awq": {"up": "uint4_g64_f16", "down": "uint4_g64_f16"},
    CT: {
        "w4": "int4_g128_bf16",
        "w4_zeros": "uint4_g128_bf16",
        "w2_zeros": "uint2_g32_f16",
        "w8": "int8_row_f32",
        "int8": "int8_row_bf16",
        "int8_zeros": "uint8_row_f16",
        "int8_tensor": "int8_row_f16",
        "fp8_tensor": "fp8_row_bf16",
        "fp8_row": "fp8_row_bf16",
        "fp8_block": "fp8_g128_f32",
        "nvfp4": "fp4_g16_e4m3",
        "lm_head": "bf16",
    },
    "fp8": {"up": "fp8_g32_f32", "experts.up": "fp8_g32_f32"},
    "modelopt": {"nvfp4": "mlx_nvfp4", "fp8": "fp8_row_f32"},
    "gpt-oss": {"experts.down_proj": "mlx_mxfp4"},
}


def assert_exact(model, name, library, layer, folder):
    """The values have the library's bits, and the command multiplies by them."""
    expected = json.loads((FOLDER / library / "values.json").read_text())[f"{layer}.weight"]
    values = dequantize(model, name)
    assert list(values.shape) == [1, *expected["shape"]][-3:]
    assert hashlib.sha256((values + 0).tobytes()).hexdigest() == expected["sha256"], name
    assert_holds(model, name, values[-1], folder, "--matrix", len(values) - 1)


@pytest.mark.parametrize("library", FORMATS)
def test_the_values_are_the_librarys(tmp_path, library):
    model = FOLDER / library
    tensors = tensors_of(model)
    usable = {name: tensor["format"] for name, tensor in tensors.items() if not tensor["problem"]}
    assert usable == {f"{layer}.weight": name for layer, name in FORMATS[library].items()}
    assert set(tensors) - set(usable) <= {"nvfp4.input_scale"}
    stored = sum(len(data) for _, _, data in Copy(library).tensors.values())
    assert sum(tensor["file_bytes"] for tensor in tensors.values()) == stored
    for layer in FORMATS[library]:
        assert_exact(model, f"{layer}.weight", library, layer, tmp_path)


class Copy:
    """A fixture to edit. NumPy lacks FP8 and bf16, so a tensor is its type, shape and bytes."""

    def __init__(self, library):
        whole = (FOLDER / library / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(whole[:8], "little")
        self.tensors = {
            name: (entry["dtype"], entry["shape"], whole[end:][slice(*entry["data_offsets"])])
            for name, entry in json.loads(whole[8:end]).items()
            if name != "__metadata__"
        }
        config = json.loads(next((FOLDER / library).glob("*config.json")).read_text())
        self.settings = config.get("quantization_config") or config["quantization"]

    def write_tensors(self, path, names):
        header, data = {}, b""
        for name in names:
            dtype, shape, part = self.tensors[name]
            offsets = [len(data), len(data) + len(part)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            data += part
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + data)

    def write(self, folder, edits=None, settings=None):
        """An edit is a tensor, a function of the old one, or None. So is a setting."""
        for name, new in (edits or {}).items():
            self.tensors[name] = new(*self.tensors[name]) if callable(new) else new
        self.write_tensors(folder / "model.safetensors", filter(self.tensors.get, self.tensors))
        merged = {k: v for k, v in (self.settings | (settings or {})).items() if v is not None}
        (folder / "config.json").write_text(json.dumps({"quantization_config": merged}))
        return folder


def integers(values, dtype="I32"):
    array = np.array(values, f"<i{int(dtype[1:]) // 8}")
    return dtype, array.shape, array.tobytes()


def reshaped(*shape):
    return lambda dtype, _, data: (dtype, shape, data)


def retyped(dtype):
    return lambda _, shape, data: (dtype, shape, data)


ONE = ("F32", [], struct.pack("<f", 1))
NO_FORMAT = {"checkpoint_format": None, "format": None}
# The library, the layer, and the edits of its tensors and settings.
HARMLESS = {
    "AutoGPTQ's config": ("gptq", "zeros4", {}, NO_FORMAT),
    "no bits or groups": (
        "gptq",
        "zeros2",
        {},
        {"bits": None, "group_size": None, "dynamic": None},
    ),
    "no g_idx": ("gptq", "zeros4", {"zeros4.g_idx": None}, {}),
    "static groups": ("gptq", "sym4", {}, {"desc_act": True, "static_groups": True}),
    "act-order unannounced": ("gptq_act_order", "zeros4", {}, {"desc_act": None}),
    "a bias": ("gptq", "sym4", {"sym4.bias": ("F16", [32], bytes(64))}, {}),
    "upper case": ("awq", "down", {}, {"version": "GEMM"}),
    "an unused g_idx": (CT, "w4", {"w4.weight_g_idx": integers([-1] * 384)}, {}),
    "an ordered g_idx": (CT, "w4", {"w4.weight_g_idx": integers(np.arange(384) // 128)}, {}),
    "zeros of 0": (CT, "w4", {"w4.weight_zero_point": integers(np.zeros((9, 3)), "I8")}, {}),
    "FP8's zeros": (
        CT,
        "fp8_row",
        {"fp8_row.weight_zero_point": ("F8_E4M3", [9, 1], bytes(9))},
        {},
    ),
    "a flat scale": (CT, "fp8_row", {"fp8_row.weight_scale": reshaped(9)}, {}),
    "fbgemm": (CT, "fp8_row", {"fp8_row.input_scale_ub": ONE}, {"quant_method": "fbgemm_fp8"}),
    "FP8 with no method": (CT, "fp8_block", {}, {"quant_method": None, "config_groups": None}),
    "ModelOpt in config.json": ("modelopt", "nvfp4", {}, {"quant_method": "modelopt"}),
    "only a quant_algo": ("modelopt", "nvfp4", {}, {}),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_variant(tmp_path, case):
    library, layer, *edits = HARMLESS[case]
    assert_exact(Copy(library).write(tmp_path, *edits), f"{layer}.weight", library, layer, tmp_path)


ROTATION = {"config_groups": {"v": {"apply": [{"location": "input"}]}}}
ASYMMETRIC = {"config_groups": {"all": {"weights": {"symmetric": False}}}}
# The same, and words of the reason.
REFUSED = {
    "unequal groups": ("gptq", "sym4", {"sym4.g_idx": integers([1, 0, 0, 0] * 64)}, {}, "2 equal"),
    "a negative group": ("gptq", "sym4", {"sym4.g_idx": integers([0, -1] * 128)}, {}, "2 equal"),
    "act-order's list": ("gptq", "sym4", {"sym4.g_idx": None}, {"desc_act": True}, "no .g_idx"),
    "a short list": ("gptq", "sym4", {"sym4.g_idx": integers([0])}, {}, "its 256 columns"),
    "too many groups": ("gptq", "sym4", {"sym4.g_idx": integers(range(256))}, {}, "its 2 groups"),
    "a short group": ("gptq", "sym4", {"sym4.g_idx": integers(np.arange(256) // 160)}, {}, "whole"),
    "v1 as v2": ("gptq", "sym4", {}, {"checkpoint_format": "gptq_v2"}, 'be "gptq"'),
    "v2 as v1": ("gptq_v2", "sym2", {}, NO_FORMAT | {"sym": True}, 'be "gptq_v2"'),
    "marlin": ("gptq", "sym4", {}, {"checkpoint_format": "marlin"}, "'marlin'"),
    "3 bits": ("gptq", "sym4", {"sym4.qzeros": integers([[0] * 3] * 2)}, {"bits": 3}, "3 bits"),
    "other bits": ("gptq", "sym4", {}, {"bits": 8, "dynamic": None}, '"bits"'),
    "a rotation": ("gptq", "sym4", {}, {"rotation": "hadamard"}, '"rotation"'),
    "no zeros": ("gptq", "sym4", {"sym4.qzeros": None}, {}, "no .qzeros"),
    "GPTQ as AWQ": ("gptq_v2", "zeros4", {}, NO_FORMAT | {"quant_method": "awq"}, "not those of"),
    "AWQ as GPTQ": ("awq", "up", {}, NO_FORMAT | {"quant_method": "gptq"}, "not those of gptq"),
    "no method": ("awq", "up", {}, {"quant_method": None}, "needs a readable config.json"),
    "gemv": ("awq", "up", {}, {"version": "gemv"}, "'gemv'"),
    "other groups": ("awq", "up", {}, {"group_size": 32}, "2 scales along 128 columns"),
    "a stranger": ("awq", "up", {"up.rotation": ONE}, {}, "'up.rotation' belongs to it"),
    "scattered": (CT, "w4", {"w4.weight_g_idx": integers(np.arange(384) % 4)}, {}, "3 equal"),
    "no shape": (CT, "w4", {"w4.weight_shape": None}, {}, "no .weight_shape"),
    "6 bits": (CT, "w4", {"w4.weight_shape": integers([9, 256], "I64")}, {}, "2, 4 or 8 bits"),
    "lost zeros": (
        CT,
        "w4_zeros",
        {"w4_zeros.weight_zero_point": None},
        ASYMMETRIC,
        "no .weight_z",
    ),
    "bad zeros": (CT, "w4_zeros", {"w4_zeros.weight_zero_point": reshaped(2, 3)}, {}, "not match"),
    "f32 and zeros": (CT, "w8", {"w8.weight_zero_point": integers([[1]] * 9, "I8")}, {}, "exactly"),
    "a transform": (CT, "w4", {}, {"transform_config": ROTATION}, '"transform_config"'),
    "MXFP4": (CT, "nvfp4", {"nvfp4.weight_scale": retyped("U8")}, {}, "compressed-tensors ("),
    "no divisor": (CT, "nvfp4", {"nvfp4.weight_global_scale": ("F32", [1], bytes(4))}, {}, "1e-30"),
    "no scale": ("fp8", "up", {"up.weight_scale_inv": None}, {}, "no .weight_scale"),
    "two scales": ("fp8", "up", {"up.weight_scale": ONE}, {}, "two tensors of scales"),
    "other blocks": ("fp8", "up", {}, {"weight_block_size": [128, 128]}, "2 scales along 16 rows"),
    "a flat grid": ("fp8", "up", {"up.weight_scale_inv": reshaped(6)}, {}, "gives no scale"),
    "E5M2": ("fp8", "up", {"up.weight": retyped("F8_E5M2")}, {}, "f8_e5m2"),
    "an expert's zeros": ("fp8", "experts.up", {"experts.up_zeros": ONE}, {}, "belongs to it"),
    "swizzled": ("modelopt", "nvfp4", {"nvfp4.weight_scale": reshaped(153)}, {}, "every 16"),
    "smoothed": ("modelopt", "nvfp4", {"nvfp4.pre_quant_scale": ONE}, {}, "pre_quant_scale"),
    "no second scale": ("modelopt", "nvfp4", {"nvfp4.weight_scale_2": None}, {}, "modelopt ("),
    "no scales": ("gpt-oss", "experts.down_proj", {"experts.down_proj_scales": None}, {}, "scales"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_its_cause(tmp_path, case):
    library, layer, *edits, words = REFUSED[case]
    assert words in tensors_of(Copy(library).write(tmp_path, *edits))[f"{layer}.weight"]["problem"]


@pytest.mark.parametrize(
    ("library", "layer", "name", "settings"),
    [
        ("gptq", "zeros4", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "up", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_an_early_checkpoint_has_a_config_of_its_own(tmp_path, library, layer, name, settings):
    model = Copy(library).write(tmp_path)
    (model / "config.json").write_text("{}")
    (model / name).write_text(json.dumps(settings))
    assert_exact(model, f"{layer}.weight", library, layer, tmp_path)


def test_a_layer_in_two_shards(tmp_path):
    copy = Copy("gptq")
    copy.write(tmp_path).joinpath("model.safetensors").unlink()
    first, second = (tmp_path / f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    copy.write_tensors(first, set(copy.tensors) - {"zeros4.g_idx", "zeros4.scales"})
    copy.write_tensors(second, ["zeros4.g_idx", "zeros4.scales"])
    assert_exact(tmp_path, "zeros4.weight", "gptq", "zeros4", tmp_path)
    assert_exact(first, "sym4.weight", "gptq", "sym4", tmp_path)
    assert "in another shard" in tensors_of(first)["zeros4.weight"]["problem"]
    assert not tensors_of(second)
    second.unlink()
    assert "other shards" in tensors_of(first)["sym4.weight"]["problem"]


def test_the_name_of_a_weight_is_taken(tmp_path):
    tensors = tensors_of(Copy("awq").write(tmp_path, {"up.weight": ("F16", [2, 2], bytes(8))}))
    assert "taken" in tensors["up.qweight"]["problem"]
    assert "'up.qweight'" in tensors["up.weight"]["problem"]


def test_gpt_osss_own_names(tmp_path):
    copy = Copy("gpt-oss")
    copy.tensors = {f"mlp2_weight.{name[-6:]}": part for name, part in copy.tensors.items()}
    model = copy.write(tmp_path, {}, {"quant_method": None})
    assert_exact(model, "mlp2_weight.weight", "gpt-oss", "experts.down_proj", tmp_path)


def write_fp8_gguf(path, codes, scales):
    """This release of gguf-py does not know FP8's number, and writes any that it is given."""
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("a.weight", codes, raw_dtype=43)
    if scales is not None:
        writer.add_tensor("a.scale", scales)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("library", "layer"), [("modelopt", "fp8"), (CT, "fp8_row"), (CT, "fp8_block")]
)
def test_fp8_in_gguf(tmp_path, library, layer):
    tensors = Copy(library).tensors
    (_, shape, data), (dtype, grid, scales) = (
        tensors[f"{layer}.weight{s}"] for s in ("", "_scale")
    )
    bits = np.frombuffer(scales, "<u4" if dtype == "F32" else "<u2").astype("<u4")
    scales = (bits if dtype == "F32" else bits << 16).view("<f4").reshape(grid or 1)
    model = write_fp8_gguf(tmp_path / "m.gguf", np.frombuffer(data, np.int8).reshape(shape), scales)
    assert list(tensors_of(model)) == ["a.weight"]
    assert_exact(model, "a.weight", library, layer, tmp_path)


@pytest.mark.parametrize("scales", [None, np.float32([2, 5])])
def test_fp8_experts_in_gguf(tmp_path, scales):
    """In E4M3, 0x38 is 1, 0x7e is 448 and 0x81 is -2^-9."""
    codes = np.uint8([[[0x38, 0x7E]] * 2, [[0x81, 0x38]] * 2]).view(np.int8)
    model = write_fp8_gguf(tmp_path / "m.gguf", codes, scales)
    values = dequantize(model, "a.weight")[1]
    assert np.array_equal(values, np.float32([[-(2**-9), 1]] * 2) * (1 if scales is None else 5))
