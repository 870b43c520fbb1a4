"""Tensors and metadata that belong to a weight, and methods of quantization that are not read.

The names and shapes are those that each library writes.
"""

import json

import gguf
import numpy as np
import pytest
from invoke import assert_holds, fails, packmul, tensors_of
from safetensors.numpy import save_file
from small_models import Type, write_gguf

MATRIX = np.random.default_rng(5).standard_normal((8, 32), np.float32)


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


def write_model(folder, tensors, config=None, metadata=None):
    save_file(tensors, folder / "model.safetensors", metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def problems_of(model):
    return {name: t["problem"] for name, t in tensors_of(model).items() if t["problem"]}


ORDINARY = {
    "weight": MATRIX,
    "inputs": ones(3, 32),
    "wte.weight": MATRIX,
    "h.0.attn.bias": ones(1, 1, 4, 4),
    "h.0.attn.c_attn.weight": MATRIX,
    "h.0.attn.c_attn.bias": ones(8),
    "h.0.attn.c_attn._extra_state": ones(4),
    "h.0.attn.k_proj.weight": MATRIX,
    "h.0.attn.k_proj.k_scale": ones(),
    "h.0.attn.k_proj.input_scale": ones(),
    "h.0.attn.in_proj_weight": MATRIX,
    "h.0.attn.in_proj_bias": ones(8),
    "h.0.attn.W_q": MATRIX,
    "h.0.gate.weight": MATRIX,
    "h.0.gate.e_score_correction_bias": ones(8),
    "h.0.router.scale": ones(32),
    "h.0.router.per_expert_scale": ones(8),
    "h.0.router.proj.weight": MATRIX,
    "h.0.experts.gate_up_proj": ones(2, 8, 32),
    "h.0.experts.gate_up_proj_bias": ones(2, 8),
    "h.0.conv.weight": ones(4, 4, 3, 3),
    "h.0.conv.norm.weight": ones(4),
    "h.0.conv.norm.running_mean": ones(4),
    "h.0.conv.norm.running_var": ones(4),
    "h.0.lstm.weight_ih_l0": MATRIX,
    "h.0.lstm.weight_ih_l0_reverse": MATRIX,
    "pos_conv.weight_g": ones(1, 1, 8),
    "pos_conv.weight_v": ones(2, 2, 8),
    "quantizer.codevectors": ones(1, 8, 32),
    "quantizer.weight_proj.weight": MATRIX,
}


@pytest.mark.parametrize("config", [None, {"quant_method": "bitsandbytes", "load_in_4bit": True}])
def test_ordinary_layers_pass(tmp_path, config):
    """A model that was merged back into floats often keeps the config of the quantized one."""
    # This is how safetensors' save_model() notes tied weights.
    metadata = {"format": "pt", "decoder.wte.weight": "wte.weight"}
    model = write_model(tmp_path, ORDINARY, config, metadata)
    assert set(problems_of(model).values()) == {"it is a scalar"}
    assert_holds(model, "h.0.attn.k_proj.weight", MATRIX, tmp_path)


UNKNOWN = {
    "h.0.up.weight": "h.0.up.rotation",
    "h.1.up.weight": "h.1.up.weight_scale",
    "h.2.up.weight": "h.2.up.weight.shift",
    "h.3.up.weight": "h.3.up.pre_quant_scale",
    "h.4.up.weight": "h.4.up.scale",
    "h.5.up.weight": "h.5.up.lora_a",
    "h.6.up.weight": "h.6.up.lora_A.weight",
    "h.7.up.weight": "h.7.up.input_quantizer._pre_quant_scale",
    "h.8.experts.down_proj": "h.8.experts.down_proj_scale",
    "h.9.experts.down_proj": "h.9.experts.down_proj.scales",
    "h.10.experts.down_proj": "h.10.experts.down_proj_weight_global_scale",
    "weight": "scales",
}


def test_a_sibling_of_unknown_effect_is_named(tmp_path):
    tensors = {name: MATRIX for pair in UNKNOWN.items() for name in pair}
    model = write_model(tmp_path, {**tensors, "h.0.down.weight": MATRIX})
    problems = problems_of(model)
    for weight, sibling in UNKNOWN.items():
        assert f"'{sibling}' belongs to it" in problems[weight]
    assert problems["h.1.up.weight_scale"] == "it is a part of 'h.1.up.weight'"
    assert_holds(model, "h.0.down.weight", MATRIX, tmp_path)
    files = ["--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    assert "'h.0.up.rotation'" in fails("run", model, "--tensor", "h.0.up.weight", *files)


def test_a_siblings_name_is_escaped(tmp_path):
    model = write_model(tmp_path, {"up.weight": MATRIX, "up.\x1b[2J" + "x" * 900: MATRIX})
    problem = problems_of(model)["up.weight"]
    assert problem.isprintable()
    assert problem.endswith("what it does to the values")


def test_a_sibling_in_another_shard(tmp_path):
    first, second = (tmp_path / f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    save_file({"a.weight": MATRIX, "b.weight": MATRIX}, first)
    save_file({"a.bias": ones(8), "b.weight_scale": ones(8, 1), "c.weight": MATRIX}, second)
    assert list(tensors_of(first)) == ["a.weight", "b.weight"]
    assert list(problems_of(first)) == ["b.weight"]
    assert "'b.weight_scale' belongs to it, and is in another" in problems_of(first)["b.weight"]
    assert list(problems_of(second)) == ["b.weight_scale"]
    second.write_bytes(b"cut short")
    assert_holds(first, "a.weight", MATRIX, tmp_path)


WORDS, BYTES = ones(4, 8, dtype=np.int32), ones(8, 16, dtype=np.uint8)
NF4 = {
    "weight": ones(64, 1),  # The codes, where bnb_4bit_quant_storage is a type of floats.
    "weight.absmax": ones(4, dtype=np.float32),
    "weight.quant_map": ones(16, dtype=np.float32),
    "weight.quant_state.bitsandbytes__nf4": ones(80, dtype=np.uint8),
}
# A layer's tensors, its config, and the name with and without that.
METHODS = {
    "nf4": (
        NF4,
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        ("bitsandbytes (nf4)", "bitsandbytes (nf4)"),
    ),
    "int8": (
        {"weight": ones(8, 32, dtype=np.int8), "SCB": ones(8), "weight_format": BYTES[0, 0, ...]},
        {"quant_method": "bitsandbytes", "load_in_4bit": False, "bnb_4bit_quant_type": "fp4"},
        ("bitsandbytes,", "bitsandbytes (LLM.int8)"),
    ),
    "hqq": (
        {"W_q": BYTES, "scale": ones(4, 1), "zero": ones(4, 1)},
        {"quant_method": "hqq"},
        ("hqq", "HQQ"),
    ),
}


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_that_is_not_read_is_named(tmp_path, method, has_config):
    parts, config, names = METHODS[method]
    quantized = {f"h.0.up.{leaf}": array for leaf, array in parts.items()}
    plain = {"h.0.up.bias": ones(8), "h.0.norm.weight": ones(8), "lm_head.weight": MATRIX}
    problems = problems_of(write_model(tmp_path, quantized | plain, config if has_config else None))
    assert set(problems) == set(quantized)
    for problem in problems.values():
        assert f"quantized with {names[not has_config]}" in problem


@pytest.mark.parametrize(
    "parts", [{"packed": WORDS, "scales": MATRIX}, {"weight": MATRIX, "weight_scale": ones(8, 1)}]
)
def test_a_method_of_the_future(tmp_path, parts):
    tensors = {f"h.0.up.{leaf}": array for leaf, array in parts.items()}
    assert set(problems_of(write_model(tmp_path, tensors))) == set(tensors)
    problems = problems_of(write_model(tmp_path, tensors, {"quant_method": "new\x1b"}))
    assert all("quantized with new\\x1b," in problems[name] for name in tensors)


def test_the_commands_that_take_a_whole_model_name_the_method(tmp_path):
    parts, config, _ = METHODS["hqq"]
    model = write_model(tmp_path, {f"up.{leaf}": array for leaf, array in parts.items()}, config)
    for command in ("bench", "check", "tune"):
        result = packmul(command, model)
        assert result.returncode == 1
        assert b"quantized with hqq" in result.stderr


def test_a_bitnet_that_rounds_its_floats_as_it_runs(tmp_path):
    tensors = {
        "layers.0.up.weight": MATRIX,
        "layers.0.norm.weight": ones(8),
        "embed.weight": MATRIX,
    }
    config = {"quant_method": "bitnet", "quantization_mode": "online"}
    problems = problems_of(write_model(tmp_path, tensors, config))
    assert list(problems) == ["layers.0.up.weight"]
    assert "bitnet" in problems["layers.0.up.weight"]


def test_safetensors_metadata_about_a_weight(tmp_path):
    tensors = {"h.0.up.weight": MATRIX, "h.1.up.weight": MATRIX}
    model = write_model(tmp_path, tensors, metadata={"h.0.up.weight.layout": "transposed"})
    problems = problems_of(model)
    assert list(problems) == ["h.0.up.weight"]
    assert "key 'h.0.up.weight.layout'" in problems["h.0.up.weight"]


Q, UP, HEAD = "blk.0.attn_q.weight", "blk.0.ffn_up.weight", "output.weight"
GGUF_TENSORS = dict.fromkeys([Q, UP, HEAD, "token_embd.weight"], (Type.Q8_0, (4, 32)))


def test_ordinary_gguf_siblings_and_keys_pass(tmp_path):
    def add_metadata(writer):
        writer.add_token_list([Q, "a"])
        writer.add_name(HEAD)
        writer.add_float32("test.attention.output.scale", 2)
        writer.add_string("quantize.imatrix.file", HEAD)
        writer.add_array("general.tensor_extra.name", [Q, UP])
        writer.add_array("general.tensor_extra.prec_a4", [True, False])

    leaves = ["bias", "input_scale", "k_scale", "input_min", "output_max", "weight.1"]
    tensors = {f"blk.0.attn_q.{leaf}": (Type.F32, (1,)) for leaf in leaves}
    tensors |= {f"blk.0.attn_q.lora_{side}": (Type.F16, (3, 4, 4)) for side in "ab"}
    write_gguf(tmp_path / "m.gguf", GGUF_TENSORS | tensors, add_metadata)
    assert not problems_of(tmp_path / "m.gguf")


def test_an_unknown_gguf_sibling(tmp_path):
    write_gguf(tmp_path / "m.gguf", {**GGUF_TENSORS, "blk.0.ffn_up.signs": (Type.F32, (32,))})
    problems = problems_of(tmp_path / "m.gguf")
    assert list(problems) == [UP]
    assert "'blk.0.ffn_up.signs' belongs to it" in problems[UP]


# The metadata, with the key that each refused tensor's message must name.
KEYS = {
    "rotated weights": (
        {
            "prism.hadamard.version": 1,
            "prism.hadamard.weight_names": [Q, HEAD],
            "prism.hadamard.inverse_weight_names": ["token_embd.weight"],
        },
        {
            Q: "prism.hadamard.weight_names",
            HEAD: "prism.hadamard.weight_names",
            "token_embd.weight": "prism.hadamard.inverse_weight_names",
        },
    ),
    "a new column of extras": (
        {"general.tensor_extra.name": [UP], "general.tensor_extra.gain": [2.0]},
        {UP: "general.tensor_extra.gain"},
    ),
    "a value": ({"fork.transposed": UP}, {UP: "fork.transposed"}),
    "a name at the end": ({f"comfy.gguf.orig_shape.{UP}": [2, 64]}, {UP: "comfy.gguf.orig_shape"}),
    "a name at the start": ({f"{HEAD}.shift": 1.0}, {HEAD: f"{HEAD}.shift"}),
    "a numbered layer": ({"test.blk.0.attn_q.rotation": 1}, {Q: "test.blk.0.attn_q.rotation"}),
    "a layer's scale": ({"output.scale": 2.0}, {HEAD: "output.scale"}),
}


@pytest.mark.parametrize("case", KEYS)
def test_gguf_metadata_about_a_weight(tmp_path, case):
    """It is all in the first shard, and the tensors are in the others."""
    pairs, refused = KEYS[case]

    def add_metadata(writer):
        for key, value in pairs.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    options = {"split_max_tensors": 2, "small_first_shard": True}
    write_gguf(tmp_path / "m.gguf", GGUF_TENSORS, add_metadata, **options)
    problems = problems_of(tmp_path / "m-00003-of-00003.gguf")
    assert set(problems) == set(refused)
    for name, key in refused.items():
        assert f"the metadata key '{key}" in problems[name]
