"""The weights that packmul.torch saves, written here from the layout in docs/python.md."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from invoke import assert_holds, tensors_of
from library import dequantize
from safetensors.numpy import save_file

Q4_0 = gguf.GGMLQuantizationType.Q4_0
BLOCKS = gguf.quantize(np.random.default_rng(0).standard_normal((2, 3, 64), np.float32), Q4_0)
VALUES = gguf.dequantize(BLOCKS, Q4_0)


def text(name):
    return np.frombuffer(name, np.uint8)


def parts(name, **changes):
    usual = {"format": text(b"q4_0"), "shape": np.array(VALUES.shape), "data": BLOCKS.ravel()}
    usual["packed_by_packmul"] = np.ones(1, np.uint8)
    leaves = {f"{name}.{leaf}": part for leaf, part in (usual | changes).items()}
    return leaves | {name: np.zeros(1, np.uint8)}


def test_a_layer_and_a_scaled_stack(tmp_path):
    factors, path = np.array([2, -0.5], np.float32), tmp_path / "model.safetensors"
    layer = parts("a.weight", shape=np.array([6, 64])) | {"a.bias": np.ones(6, np.float32)}
    save_file(layer | parts("experts.up", matrix_scales=factors), path)
    found = tensors_of(tmp_path)
    assert found.keys() == {"a.weight", "a.bias", "experts.up.weight"}
    assert_holds(tmp_path, "a.weight", VALUES.reshape(6, 64), tmp_path)
    assert np.array_equal(dequantize(path, "experts.up.weight"), VALUES * factors[:, None, None])


def test_a_column_order(tmp_path):
    order = np.array([np.roll(np.arange(64), shift) for shift in (1, 5)], np.int32)
    save_file(parts("a.weight", column_order=order), tmp_path / "model.safetensors")
    values = dequantize(tmp_path, "a.weight")
    assert np.array_equal(np.take_along_axis(values, order[:, None], -1), VALUES)


def test_a_global_scale(tmp_path):
    # The code 7 is 6, the byte 0x40 is 2, and the global scale counts in 2688ths.
    nvfp4 = {"format": text(b"mlx_nvfp4"), "shape": np.array([1, 16]), "scales": text(b"\x40")}
    nvfp4 |= {"data": text(b"\x77" * 8), "global_scale": np.array(2688 / 4)}
    save_file(parts("weight", **nvfp4), tmp_path / "model.safetensors")
    assert np.array_equal(dequantize(tmp_path, "weight"), np.full((1, 1, 16), 3))


def test_the_released_state_dict_opens():
    found = tensors_of(Path(__file__).parents[1] / "python/released_state.safetensors")
    formats = [found[f"body.{i}.weight"]["format"] for i in (0, 1, 3)]
    assert formats == ["mlx_affine4_g32_f16", "et_q4gsw_g32", "et_int8"]
    assert not any(tensor["problem"] for name, tensor in found.items() if "weight" in name)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format": text(b"q9_9")}, "has no format 'q9_9'"),
        ({"format": text(b"q4_0\0")}, "has no format"),
        ({"format": text(b"q" * 99)}, "has no format"),
        ({"shape": np.ones(9, np.int64)}, "1 to 8 axes"),
        ({"shape": np.array([7, 64])}, "do not fit together"),
        ({"shape": np.array([-6, 64])}, "do not fit together"),
        ({"shape": np.array([1 << 62, 4, 6, 64])}, "do not fit together"),
        ({"scales": text(b"1")}, "do not fit together"),
        ({"global_scale": np.ones(1, np.float32)}, "not one f64"),
        ({"matrix_scales": np.ones(3, np.float32)}, "has 3 numbers"),
        ({"column_order": np.arange(64, dtype=np.int32)}, "an i32 for each column"),
        ({"column_order": np.zeros(128, np.int32)}, "each of its 64 columns once"),
        ({"rotation": np.ones(3, np.float32)}, "'a.weight.rotation' belongs to it"),
    ],
)
def test_a_damaged_weight_is_refused_alone(changes, reason, tmp_path):
    save_file(parts("a.weight", **changes) | parts("b.weight"), tmp_path / "model.safetensors")
    assert reason in tensors_of(tmp_path)["a.weight"]["problem"]
    assert np.array_equal(dequantize(tmp_path, "b.weight"), VALUES)


def test_parts_in_another_shard_need_the_folder(tmp_path):
    tensors = parts("a.weight", matrix_scales=np.full(2, 3, np.float32))
    scales = {"a.weight.matrix_scales": tensors.pop("a.weight.matrix_scales")}
    first, second = (tmp_path / f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    save_file(tensors, first)
    save_file(scales, second)
    assert np.array_equal(dequantize(tmp_path, "a.weight"), VALUES * 3)
    assert "another shard" in tensors_of(first)["a.weight"]["problem"]
    assert not tensors_of(second)
    second.unlink()
    assert "missing or damaged" in tensors_of(first)["a.weight"]["problem"]
