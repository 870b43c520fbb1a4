"""MLX folders. make_mlx_fixture.py wrote the model and its values with MLX."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from invoke import assert_holds, fails, report, tensors_of
from safetensors.numpy import save_file

FIXTURE = Path(__file__).with_name("mlx_model")
VALUES = np.load(FIXTURE.with_suffix(".npz"))
CONFIG = (FIXTURE / "config.json").read_text()
SETTINGS = json.loads(CONFIG)["quantization"]
FORMATS = {
    "model.default.weight": "mlx_affine4_g64_f16",
    "model.experts.weight": "mlx_affine4_g64_bf16",
    "model.same_shapes.weight": "mlx_affine8_g32_bf16",
    "model.three_bits.weight": "mlx_affine3_g128_f32",
    "model.six_bits.weight": "mlx_affine6_g64_f16",
    "model.mxfp4.weight": "mlx_mxfp4",
    "model.mxfp8.weight": "mlx_mxfp8",
    "model.nvfp4.weight": "mlx_nvfp4",
    "model.scaled.weight": "mlx_nvfp4",
    "lm_head.weight": "bf16",
}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "model")


def assert_listed(model):
    assert {n: (t["format"], t["shape"], t["problem"]) for n, t in tensors_of(model).items()} == {
        name: (FORMATS[name], list(values.shape), None) for name, values in VALUES.items()
    }


def test_a_weight_is_listed_once_with_all_its_bytes():
    assert_listed(FIXTURE)
    assert_listed(FIXTURE / "model.safetensors.index.json")
    assert report("inspect", FIXTURE)["kind"] == "MLX safetensors, 2 shards"
    assert tensors_of(FIXTURE)["model.default.weight"]["file_bytes"] == 3 * (64 + 2 * 2 + 2 * 2)


@pytest.mark.parametrize("name", FORMATS)
def test_values_are_mlxs(tmp_path, name):
    matrices = VALUES[name].reshape(-1, *VALUES[name].shape[-2:])
    for index, matrix in enumerate(matrices):
        assert_holds(FIXTURE, name, matrix, tmp_path, "--matrix", index)


def test_links_as_in_a_hugging_face_cache(model, tmp_path):
    for index, path in enumerate(list(model.iterdir())):
        path.rename(tmp_path / f"blob{index}")
        path.symlink_to(f"../blob{index}")
    assert_listed(model)
    assert_listed(model / "model.safetensors.index.json")


CONFIGS = {
    "from Windows": "\ufeff" + CONFIG.replace("\n", "\r\n"),
    "with Infinity": json.dumps({"time_step_limit": [0, float("inf")], "quantization": SETTINGS}),
    "under its other key": json.dumps({"quantization_config": SETTINGS}),
    "of a text tower": json.dumps({"text_config": {"quantization": SETTINGS}}),
    "with true": json.dumps({"quantization": {**SETTINGS, "model.default": True}}),
    "before modes": CONFIG.replace('"mode": "affine",', ""),
    "with floats": CONFIG.replace('"bits": 4', '"bits": 4.0'),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_other_configs(model, kind):
    (model / "config.json").write_bytes(CONFIGS[kind].encode())
    assert_listed(model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "needs a config.json"),
        ({"bits": 8}, "8 bits in groups of 64, but its rows have 16 words and 2 scales"),
        ({"bits": "4"}, "no whole numbers"),
        ({"mode": "mxfp4"}, "the mode 'mxfp4'"),
        ({"bits": 1, "group_size": 256}, "mlx_affine1_g256_f16"),
    ],
)
def test_affine_settings_are_never_guessed(model, change, cause):
    (model / "config.json").unlink()
    if change:
        (model / "config.json").write_text(json.dumps({"quantization": {**SETTINGS, **change}}))
    tensors = tensors_of(model)
    assert cause in tensors["model.default.weight"]["problem"]
    assert tensors["model.mxfp4.weight"]["problem"] is None


EIGHT_BITS = {"bits": 8, "group_size": 32}  # The same shapes as the model's 4 bits in groups of 64.
LAYERS = [
    *(f"text.layers.{block}.{name}" for block in (1, 11) for name in ("mlp.gate", "mlp.up")),
    *("text.embed", "text.lm_head"),
]
GATE, UP, _, _, EMBED, HEAD = LAYERS
# Entries of config.json, and the layers that they leave in doubt.
ENTRIES = {
    "its own name": ({GATE: EIGHT_BITS}, []),
    "another prefix": ({"model.text.layers.1.mlp.gate": EIGHT_BITS}, [GATE]),
    "another prefix and no number": ({"lm_head": EIGHT_BITS}, [HEAD]),
    "another last word": ({"text.layers.1.mlp.router": EIGHT_BITS}, [GATE, UP]),
    "another last word and no number": ({"head": EIGHT_BITS}, [EMBED, HEAD]),
    "both names": ({GATE: EIGHT_BITS, "layers.1.mlp.gate": EIGHT_BITS}, []),
    "a block that was dropped": ({"text.layers.12.mlp.gate": EIGHT_BITS}, []),
    "shapes that would differ": ({"layers.1.mlp.gate": {"bits": 8, "group_size": 64}}, []),
    "the model's settings": ({"layers.1.mlp.gate": {"bits": 4, "group_size": 64}}, []),
    "nested": ({"overrides": {GATE: EIGHT_BITS}}, [GATE]),
    "settings as text": ({"layers.1.mlp.gate": {"bits": "8", "group_size": "32"}}, [GATE]),
    "a converter's method": ({"layers.1.mlp.gate": EIGHT_BITS, "quant_method": "awq"}, [GATE]),
    "false": ({GATE: False}, [GATE]),
    "an unknown setting": ({GATE: {**EIGHT_BITS, "hadamard": True}}, [GATE]),
}


@pytest.mark.parametrize("case", ENTRIES)
def test_a_format_in_doubt_is_not_guessed(tmp_path, case):
    entries, in_doubt = ENTRIES[case]
    half = np.ones((2, 1), np.float16)
    parts = {"weight": np.ones((2, 8), np.uint32), "scales": half, "biases": half}
    tensors = {f"{layer}.{leaf}": array for layer in LAYERS for leaf, array in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"bits": 4, "group_size": 64, **entries}
    (tmp_path / "config.json").write_text(json.dumps({"quantization": settings}))
    listed = tensors_of(tmp_path)
    for layer in LAYERS:
        tensor = listed[f"{layer}.weight"]
        if layer in in_doubt:
            assert "config.json" in tensor["problem"]
            assert (tensor["format"], tensor["shape"]) == ("u32", [2, 8])
        else:
            layout = "8_g32" if layer in entries else "4_g64"
            assert (tensor["format"], tensor["problem"]) == (f"mlx_affine{layout}_f16", None)


BAD_CONFIGS = {
    "ends too early": CONFIG[:100].encode(),
    "invalid JSON in line 4": CONFIG.replace('"bits":', "bits:").encode(),
    "UTF-16": CONFIG.encode("utf-16"),
    "limit of 64 levels": b'{"a":' + b"[" * 5000,
}


@pytest.mark.parametrize("cause", BAD_CONFIGS)
def test_a_damaged_config(model, cause):
    (model / "config.json").write_bytes(BAD_CONFIGS[cause])
    message = fails("inspect", model)
    assert "config.json" in message
    assert cause in message


def test_one_shard_alone_points_to_the_folder():
    tensors = tensors_of(FIXTURE / "model-00001-of-00002.safetensors")
    assert "open the model's folder" in tensors["model.default.weight"]["problem"]


HALVES, BYTES = np.ones((2, 3, 1), np.float16), np.ones((2, 3, 4), np.uint8)
BAD_PARTS = {
    ".biases are missing": {"scales": HALVES},
    "does not match that of its .scales": {"scales": HALVES[0], "biases": HALVES[0]},
    "one shape and one float type": {"scales": HALVES, "biases": HALVES.astype(np.float32)},
    "not laid out as": {"scales": np.ones((2, 3, 3), np.uint8)},
    "has 3 numbers": {"scales": BYTES, "global_scale": np.float32([1, 2, 3])},
    ".global_scale is 0": {"scales": BYTES, "global_scale": np.float32([0, 0])},
}


@pytest.mark.parametrize("cause", BAD_PARTS)
def test_parts_that_do_not_fit(model, cause):
    save_file(
        {"weight": np.ones((2, 3, 8), np.uint32), **BAD_PARTS[cause]}, model / "a.safetensors"
    )
    assert cause in tensors_of(model / "a.safetensors")["weight"]["problem"]
