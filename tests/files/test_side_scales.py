"""Tensors that multiply a weight: llama.cpp's NAME.scale, and the second level of MLX's nvfp4."""

import json
import os

import gguf
import numpy as np
import pytest
from invoke import assert_holds, report, succeeds, tensors_of
from safetensors.numpy import save_file
from small_models import Type

M, K = 20, 128
EXPERT_SCALES = np.float32([5e-5, 1e-4, -2e-4, 3e-4])
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
NVFP4 = {"group_size": 16, "bits": 4, "mode": "nvfp4"}


def random_nvfp4(*stack):
    """Codes in groups of 16, an E4M3 scale for each, and the values by NVIDIA's definition."""
    generator = np.random.default_rng(3)
    codes = generator.integers(0, 16, (*stack, M, K // 16, 16), np.uint8)
    scales = generator.integers(0x68, 0x7F, codes.shape[:-1], np.uint8)
    steps = (1 + (scales & 7) / 8) * 2.0 ** ((scales >> 3).astype(int) - 7)
    return codes, scales, (E2M1[codes] * steps[..., None]).reshape(*stack, M, K)


def gguf_nvfp4(*stack):
    codes, scales, values = random_nvfp4(*stack)
    pairs = (codes[..., :8] | codes[..., 8:] << 4).reshape(-1, 32)
    blocks = np.hstack([scales.reshape(-1, 4), pairs]).reshape(*stack, M, -1)
    assert np.array_equal(gguf.dequantize(blocks, Type.NVFP4), values)
    return (blocks, Type.NVFP4), values


def write_gguf(path, tensors, **options):
    """A tensor is an array, or blocks with their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def scaled(tmp_path):
    tensors = {
        "blk.0.ffn_up.weight": gguf_nvfp4()[0],
        "blk.0.ffn_up.scale": np.float32([1e-4]),
        "blk.0.ffn_up.input_scale": np.float32([0.25]),
        "blk.0.ffn_up_exps.weight": gguf_nvfp4(4)[0],
        "blk.0.ffn_up_exps.scale": EXPERT_SCALES,
        "blk.0.ffn_up_exps.input_scale": np.float32([1, 2, 3, 4]),
    }
    return write_gguf(tmp_path / "model.gguf", tensors)


def test_gguf_nvfp4(scaled, tmp_path):
    assert_holds(scaled, "blk.0.ffn_up.weight", gguf_nvfp4()[1] * 1e-4, tmp_path)
    for index in (0, 2):
        expected = gguf_nvfp4(4)[1][index] * EXPERT_SCALES[index]
        assert_holds(scaled, "blk.0.ffn_up_exps.weight", expected, tmp_path, "--matrix", index)


def test_a_scale_is_listed_as_a_part_of_its_weight(scaled):
    tensors = tensors_of(scaled)
    assert not any(name.endswith(".scale") or t["problem"] for name, t in tensors.items())
    assert tensors["blk.0.ffn_up_exps.weight"]["file_bytes"] == 4 * (M * K // 64 * 36 + 4)


def test_check_and_bench_take_scaled_weights(scaled):
    names = ["--tensor", "blk.0.ffn_up.weight,blk.0.ffn_up_exps.weight"]
    assert report("check", scaled, "--device", "cpu", "--quick", *names)["checks"] > 0
    succeeds("bench", scaled, *names, "-n", "1", "--seconds", "0.001", "--warmup", "0.001")


@pytest.mark.skipif("PACKMUL_GGML_DIR" not in os.environ, reason="there is no ggml")
def test_ggml_can_be_compared_on_a_scaled_weight(scaled):
    options = ["-n", "1", "--vs", "ggml", "--seconds", "0.001", "--warmup", "0.001"]
    (row,) = report("bench", scaled, "--tensor", "blk.0.ffn_up.weight", *options)["results"]
    assert (row["failure"], row["peer"]["failure"]) == (None, None)


@pytest.mark.parametrize("kind", [Type.TQ2_0, Type.Q4_1, Type.F16])
def test_any_gguf_type_may_have_a_scale(tmp_path, kind):
    """BitNet's ternary weights do, and Gemma 4 weighs its experts so in every type."""
    blocks = gguf.quantize(np.random.default_rng(2).standard_normal((2, 5, 256), np.float32), kind)
    tensors = {"down.weight": (blocks, kind), "down.scale": np.float16([0.5, 3])}
    model = write_gguf(tmp_path / "model.gguf", tensors)
    expected = gguf.dequantize(blocks, kind)[1] * 3.0
    assert_holds(model, "down.weight", expected, tmp_path, "--matrix", 1)


def test_a_scale_in_the_next_gguf_shard(tmp_path):
    tensor, values = gguf_nvfp4()
    tensors = {"up.weight": tensor, "up.scale": np.float32([1e-4])}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    assert_holds(tmp_path / "m-00001-of-00002.gguf", "up.weight", values * 1e-4, tmp_path)


def test_gemma_4s_router_is_not_scaled(tmp_path):
    """Its .scale is the gain of the norm before it."""
    values = np.random.default_rng(2).standard_normal((4, 8), np.float32)
    tensors = {"blk.0.ffn_gate_inp.weight": values, "blk.0.ffn_gate_inp.scale": values[0]}
    model = write_gguf(tmp_path / "model.gguf", tensors)
    assert [t["problem"] for t in tensors_of(model).values()] == [None, None]
    assert_holds(model, "blk.0.ffn_gate_inp.weight", values, tmp_path)


def test_gguf_scales_that_cannot_be_applied(tmp_path):
    scales = {
        "'0.scale' has 20 numbers": np.ones(M, np.float32),
        "'1.scale' has 128 numbers": np.ones(K, np.float32),
        "'2.scale' is i32": np.ones(4, np.int32),
        "'3.scale' holds nan": np.float32([1, 1, np.nan, 1]),
        "the scale of matrix 0 is 1e+35": np.float32([1e35]),
    }
    tensors = {}
    for index, scale in enumerate(scales.values()):
        tensors |= {f"{index}.weight": gguf_nvfp4(4)[0], f"{index}.scale": scale}
    listed = tensors_of(write_gguf(tmp_path / "model.gguf", tensors))
    for index, cause in enumerate(scales):
        assert cause in listed[f"{index}.weight"]["problem"]


def mlx_nvfp4(name, *stack):
    codes, scales, values = random_nvfp4(*stack)
    words = (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(*stack, M, -1).view(np.uint32)
    return {f"{name}.weight": words, f"{name}.scales": scales}, values


def write_mlx(folder, tensors, **entries):
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps({"quantization": {**NVFP4, **entries}}))
    return folder


MEANINGS = {
    "global_scale": lambda scale: scale / (448 * 6),
    "weight_scale_2": lambda scale: scale,
    "weight_global_scale": lambda scale: 1 / scale,
}


@pytest.mark.parametrize("leaf", MEANINGS)
def test_mlx_nvfp4(tmp_path, leaf):
    scales = {"one": np.array(0.3, np.float32), "shared": np.float32([7])}
    scales["own"] = np.float32([0.08, 11, 900])
    tensors, values = {}, {}
    for name, scale in scales.items():
        parts, values[name] = mlx_nvfp4(name, *([] if name == "one" else [3]))
        tensors |= {**parts, f"{name}.{leaf}": scale, f"{name}.input_global_scale": scale}
    model = write_mlx(tmp_path, tensors)
    meaning = MEANINGS[leaf]
    assert_holds(model, "one.weight", values["one"] * meaning(0.3), tmp_path)
    assert_holds(model, "shared.weight", values["shared"][2] * meaning(7), tmp_path, "--matrix", 2)
    assert_holds(model, "own.weight", values["own"][1] * meaning(11), tmp_path, "--matrix", 1)


def test_mlx_scales_that_cannot_be_applied(tmp_path):
    one = np.float32([2])
    others = {
        "both a .weight_scale_2 and a .weight_global": {
            "weight_scale_2": one,
            "weight_global_scale": one,
        },
        "has 60 numbers": {"weight_scale_2": np.ones((3, M), np.float32)},
        "weight_global_scale' holds 0": {"weight_global_scale": np.float32([1, 0, 1])},
        "pre_quant_scale' belongs to it": {
            "weight_scale_2": one,
            "pre_quant_scale": np.ones(K, np.float32),
        },
        "needs nvfp4": {"weight_scale_2": one, "scales": np.ones((3, M, K // 32), np.uint8)},
        "a .global_scale, which is missing": {},
    }
    tensors = {}
    for index, parts in enumerate(others.values()):
        tensors |= mlx_nvfp4(f"layer{index}", 3)[0]
        tensors |= {f"layer{index}.{leaf}": array for leaf, array in parts.items()}
    listed = tensors_of(write_mlx(tmp_path, tensors, layer5={**NVFP4, "global_scale": True}))
    for index, cause in enumerate(others):
        assert cause in listed[f"layer{index}.weight"]["problem"]


def test_an_mlx_scale_in_another_shard(tmp_path):
    (up, values), (down, _) = mlx_nvfp4("up"), mlx_nvfp4("down")
    first, second = (tmp_path / f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    save_file(up | down, first)
    save_file({"up.weight_scale_2": np.float32([1e-4])}, second)
    assert_holds(tmp_path, "up.weight", values * 1e-4, tmp_path)

    alone = tensors_of(first)
    assert list(alone) == ["down.weight", "up.weight"]
    assert alone["down.weight"]["problem"] is None
    assert "is in another shard: open the model's folder" in alone["up.weight"]["problem"]
    second.unlink()
    assert "may have a side scale" in tensors_of(first)["up.weight"]["problem"]
