"""from_pretrained, against transformers' own load of the same values as floats."""

import contextlib
import ctypes
import gc
import json
import pickle
import re
from pathlib import Path

import model_files
import pytest
import safetensors.torch
import torch
import transformers
from model_files import lively, write_checkpoint, write_gguf
from reference import relative_error
from transformers import AutoModelForCausalLM

import packmul.torch
from packmul.torch import PackedWeight, from_pretrained
from packmul.torch._stored import Source, Stored

IDS = torch.arange(48).reshape(2, 24)
pytestmark = pytest.mark.filterwarnings("error:.*(are now|stays in) floats")


@pytest.fixture(autouse=True)
def one_thread_without_gradients():
    """Other tests run alongside, and OpenMP's idle threads would spin on their core."""
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


def formats_in(model):
    weights = model.named_modules(remove_duplicate=False)
    return {name: each.packed.format for name, each in weights if isinstance(each, PackedWeight)}


def float_matrices(model):
    """The last words of their names."""
    names = [name for name, each in model.named_parameters() if each.ndim > 1]
    return {name.removesuffix(".weight").rpartition(".")[2] for name in names if "bias" not in name}


def assert_loads_as(path, floats, left=(), **options):
    """`left` are the layers that the file itself has in floats, or that no packed layer fits."""
    model = from_pretrained(path, precision="f32", **options)
    assert type(model) is type(floats) and not model.training
    assert float_matrices(model) <= {"gate", "router", "wpe", "conv1d", *left}
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    assert relative_error(model(IDS).logits, floats(IDS).logits) < 1e-5
    return model


def assert_saves(model, folder, **options):
    model.save_pretrained(folder, **options)
    again = from_pretrained(folder, precision="f32")
    assert formats_in(again) == formats_in(model)
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    assert again.get_memory_footprint() == model.get_memory_footprint()


# ---- GGUF ----------------------------------------------------------------------------------------


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_a_gguf_gives_the_logits_of_transformers_own_load(kind, tmp_path):
    # transformers reads no query_pre_attn_scalar, so this is its default.
    settings = {"head_dim": 256, "query_pre_attn_scalar": 256} if kind == "gemma2" else {}
    original = lively(kind, **settings | ({"intermediate_size": 256} if kind == "gpt2" else {}))
    path = write_gguf(original, tmp_path / "m.gguf", lambda n: "Q5_1" if "attn" in n else "Q4_0")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    assert relative_error(theirs(IDS).logits, original(IDS).logits) < 1e-5
    model = assert_loads_as(path, theirs)
    assert set(formats_in(model).values()) == {"q5_1", "q4_0"}
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_saves(model, tmp_path / "saved")


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 5e5, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 131072}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gemma2", {}),
        ("mixtral", {}),
        ("qwen3_moe", {}),
        ("gpt_oss", {"intermediate_size": 64, "sliding_window": 8}),
    ],
)
def test_a_gguf_that_transformers_would_misread_gives_the_original_logits(kind, settings, tmp_path):
    original = lively(kind, **settings)
    model = assert_loads_as(write_gguf(original, tmp_path / "m.gguf"), original)
    frequencies = (each.model.rotary_emb.inv_freq for each in (model, original))
    assert torch.allclose(*frequencies, rtol=1e-5, atol=0)
    assert_saves(model, tmp_path / "saved")


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_whose_gates_have_another_format_stay_packed(kind, tmp_path):
    original = lively(kind)
    path = write_gguf(original, tmp_path / "m.gguf", lambda n: "Q4_0" if "gate" in n else "Q8_0")
    model = assert_loads_as(path, original)
    assert formats_in(model)["model.layers.1.mlp.experts.gate_proj"] == "q4_0"
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    assert_saves(model, tmp_path / "saved")


def test_a_split_gguf_loads_from_any_shard_or_its_folder(tmp_path):
    original = lively("llama", tie_word_embeddings=False)
    write_gguf(original, tmp_path / "m.gguf", split_max_tensors=8)
    assert_loads_as(tmp_path / "m-00002-of-00003.gguf", original)
    assert_loads_as(tmp_path, original)
    other = lively("llama")
    write_gguf(other, tmp_path / "m-Q4_0.gguf", lambda name: "Q4_0")
    assert_loads_as(tmp_path, other, gguf_file="*Q4_0*")
    with pytest.raises(ValueError, match="several models.*m-00001-of-00003.gguf.*m-Q4_0.gguf"):
        from_pretrained(tmp_path)


def test_a_gguf_of_floats_is_quantized_only_on_request(tmp_path):
    original = lively("llama")
    path = write_gguf(original, tmp_path / "m.gguf", lambda name: "F16")
    assert not formats_in(assert_loads_as(path, original, float_matrices(original)))
    write_gguf(original, tmp_path / "rounded.gguf")
    assert set(formats_in(assert_loads_as(path, original, format="q8_0")).values()) == {"q8_0"}


def test_whatever_a_conversion_does_to_a_stored_tensor_gives_the_same_values(tmp_path):
    """The loader runs each model's own conversions, of which these models have only a few."""
    original, name = lively("qwen3_moe"), "blk.0.ffn_down_exps.weight"
    source = Source(packmul.open(write_gguf(original, tmp_path / "m.gguf")))
    values, order = original.model.layers[0].mlp.experts.down_proj, torch.randperm(64)
    keep_rows = [
        lambda t: t[1:3, ::2],
        lambda t: t.flatten(0, 1)[order],
        lambda t: t.mT.contiguous()[2].T,
        lambda t: torch.cat(t.chunk(2, 1)[::-1], 1),
        lambda t: torch.stack(t.unbind(), 1),
        lambda t: t[0][:, order][order][:, order],
    ]
    others = [
        lambda t: t.mT,
        lambda t: t[..., :32],
        lambda t: t.reshape(4, 32, 128),
        lambda t: t.view(4, 64, 2, 32),
        lambda t: t.mT[:, order // 2],
        lambda t: torch.cat([t, t], -1),
        lambda t: torch.stack([t, t], -1),
        lambda t: torch.cat([t, t[..., order]]),
        lambda t: t * 2,
    ]
    for convert in keep_rows + others:
        result = convert(source.tensor(name))
        packed = isinstance(result, Stored) and result.pack(packmul.torch.context_on("cpu"))
        assert bool(packed) == (convert in keep_rows)
        expected = convert(values)
        assert torch.equal(result, expected)
        assert not packed or torch.equal(torch.from_numpy(packmul.dequantize(packed)), expected)


# ---- Folders -------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_text"]
)
def test_mlx(kind, tmp_path):
    original = lively(kind, intermediate_size=64)
    model = assert_loads_as(model_files.write_mlx(original, tmp_path / "mlx"), original)
    assert set(formats_in(model).values()) == {"mlx_affine4_g32_f32"}
    assert_saves(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("method", "kind", "format"),
    [
        ("gptq", "llama", "uint4_g32_f16"),
        ("gptq", "gpt2", "uint4_g32_f16"),
        ("gptq", "mixtral", "uint4_g32_f16"),
        ("gptq, act-order", "llama", "uint4_g32_f16"),
        ("gptq, act-order", "qwen3_moe", "uint4_g32_f16"),
        ("awq", "llama", "uint4_g32_f16"),
        ("awq", "qwen3_moe", "uint4_g32_f16"),
        ("fp8", "llama", "fp8_g32_f32"),
        ("fp8", "qwen3_moe", "fp8_g32_f32"),
        ("modelopt", "llama", "mlx_nvfp4"),
        ("modelopt", "qwen3_moe", "mlx_nvfp4"),
    ],
)
def test_checkpoints(method, kind, format, tmp_path):
    quantized, floats = write_checkpoint(lively(kind), tmp_path, method)
    theirs = AutoModelForCausalLM.from_pretrained(floats)
    model = assert_loads_as(quantized, theirs, {"embed_tokens", "wte", "lm_head"})
    assert set(formats_in(model).values()) == {format}
    assert_saves(model, tmp_path / "saved", max_shard_size=10_000)


@pytest.mark.parametrize("width", [64, 96])
def test_gpt_oss_as_it_is_published(width, tmp_path):
    quantized, _ = write_checkpoint(lively("gpt_oss", intermediate_size=width), tmp_path, "mxfp4")
    settings = transformers.Mxfp4Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(quantized, quantization_config=settings).float()
    left = {"embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "o_proj"}
    assert set(formats_in(assert_loads_as(quantized, theirs, left)).values()) == {"mlx_mxfp4"}
    rest_too = from_pretrained(quantized, "q8_0")
    assert set(formats_in(rest_too).values()) == {"mlx_mxfp4", "q8_0"}
    assert float_matrices(rest_too) == {"router"}


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ({"num_bits": 4, "group_size": 32}, "int4_g32_f32"),
        ({"num_bits": 8, "type": "float", "strategy": "channel"}, "fp8_row_f32"),
    ],
)
def test_compressed_tensors_gives_the_logits_of_transformers_own_load(weights, format, tmp_path):
    model_files.write_compressed_tensors(lively("llama"), tmp_path, **weights)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    model = assert_loads_as(tmp_path, theirs, {"embed_tokens"})
    assert set(formats_in(model).values()) == {format}
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_float_model_is_quantized_on_request(kind, tmp_path):
    original = lively(kind)
    original.save_pretrained(tmp_path / "floats")
    assert_loads_as(tmp_path / "floats", original, float_matrices(original))
    (tmp_path / "older").mkdir()
    original.config.save_pretrained(tmp_path / "older")
    torch.save(original.state_dict(), tmp_path / "older/pytorch_model.bin")
    write_gguf(original, tmp_path / "rounded.gguf")
    for folder in "floats", "older":
        model = assert_loads_as(tmp_path / folder, original, format="q8_0")
    assert_saves(model, tmp_path / "saved")


def test_a_function_chooses_the_formats_and_sees_the_weights(tmp_path):
    original = lively("llama", tie_word_embeddings=False)
    original.save_pretrained(tmp_path)

    def choose(name, layer):
        assert torch.equal(layer.weight, original.get_submodule(name).weight)
        return {"lm_head": "q8_0", "down_proj": "q4_K"}.get(name.rpartition(".")[2])

    found = formats_in(from_pretrained(tmp_path, choose))
    downs = {f"model.layers.{i}.mlp.down_proj.weight": "et_int8" for i in (0, 1)}
    assert found == downs | {"lm_head.weight": "q8_0"}


def test_the_options_of_transformers_apply(tmp_path):
    path = write_gguf(lively("llama", pad_token_id=0), tmp_path / "m.gguf")
    with torch.inference_mode(), torch.device("meta"):
        model = from_pretrained(
            path,
            device="cpu",
            dtype=torch.bfloat16,
            model_class=transformers.AutoModelForSequenceClassification,
            num_labels=3,
            pad_token_id=0,
            attn_implementation="eager",
        )
    assert model.config._attn_implementation == "eager" and model.name_or_path == str(path)
    with torch.enable_grad():
        logits = model(IDS).logits
        logits.sum().backward()
    assert (logits.shape, logits.dtype) == ((2, 3), torch.bfloat16)
    assert model.score.weight.grad.any()


def test_a_device_map_and_progress(tmp_path, capsys):
    original = lively("llama")
    path = write_gguf(original, tmp_path / "m.gguf")
    room = packmul.torch.from_pretrained(path).get_memory_footprint()
    assert "Packing weights: 100%" in capsys.readouterr().err
    assert room < original.get_memory_footprint() / 3
    # accelerate keeps room for the largest layer twice, and the floats would not fit.
    assert_loads_as(path, original, device_map="auto", max_memory={"cpu": 2 * room})
    assert_loads_as(path, original, device_map={"model": "cpu", "lm_head": "cpu"})
    with pytest.raises(packmul.UnsupportedError, match="on the disk"):
        from_pretrained(path, device_map="auto", max_memory={"cpu": room // 2})
    with pytest.raises(ValueError, match="gives lm_head.weight no device"):
        from_pretrained(path, device_map={"model": "cpu"})


def test_the_model_is_never_in_floats(tmp_path):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def growth(*arguments):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = resident("VmRSS")
        return from_pretrained(*arguments) and resident("VmHWM") - before

    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_local_experts": 8}
    original = lively("qwen3_moe", num_hidden_layers=12, **sizes)
    original.save_pretrained(tmp_path)
    path = write_gguf(original, tmp_path / "m.gguf", lambda name: "Q4_0")
    from_pretrained(path)  # for its imports
    assert growth(path) < 2 * path.stat().st_size
    # The tensor in hand is there three times: as loaded, as a slab of rows, and put together.
    limit = 2 * path.stat().st_size + 3 * max(each.nbytes for each in original.parameters())
    assert growth(tmp_path, "q4_0") < limit < original.get_memory_footprint() / 2


def test_a_saved_folder_holds_a_tied_weight_once_and_packmul_opens_it(tmp_path):
    original = lively("qwen3_moe", tie_word_embeddings=True)
    model = from_pretrained(write_gguf(original, tmp_path / "m.gguf"))
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path / "saved")
    with packmul.open(tmp_path / "saved", context=packmul.Context("cpu", threads=1)) as saved:
        assert list(saved) == list(saved.tensors)
        values = {name.removesuffix(".weight"): packmul.dequantize(saved[name]) for name in saved}
    expected = {name.removesuffix(".weight"): each for name, each in original.named_parameters()}
    assert values.keys() == expected.keys()
    assert all(torch.equal(torch.from_numpy(values[name]), expected[name]) for name in values)
    assert from_pretrained(tmp_path / "saved").generate(IDS).shape == (2, 24 + 3)
    with pytest.raises(ValueError, match="packed by packmul.*packmul.torch.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_saving_over_the_checkpoint_changes_nothing(tmp_path):
    quantized, _ = write_checkpoint(lively("llama"), tmp_path, "gptq")
    # AutoGPTQ writes such a bias.
    change(quantized, lambda state: state.update({f"{LAYER}.up_proj.bias": torch.zeros(96)}))
    model, report = from_pretrained(quantized, output_loading_info=True)
    assert not report["unexpected_keys"]
    before = model(IDS).logits
    model.save_pretrained(quantized)
    assert torch.equal(model(IDS).logits, before)
    assert torch.equal(from_pretrained(quantized)(IDS).logits, before)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_fused_experts_in_fp8(kind, tmp_path):
    """gpt-oss holds (k, m), so its scales lie along the wrong axis for a packed layer."""
    original = lively(kind, intermediate_size=64)
    original.save_pretrained(tmp_path, save_original_format=False)

    def to_fp8(state):
        for name in [name for name in state if name.endswith("_proj")]:
            state[name] = (state[name] * 64).to(torch.float8_e4m3fn)
            state[f"{name}_scale_inv"] = torch.full((4, len(state[name][0]), 1), 1 / 64)
            original.get_parameter(name).copy_(state[name].float() / 64)

    change(tmp_path, to_fp8, quantization_config={"quant_method": "fp8"})
    left = float_matrices(original) - ({"down_proj"} if kind == "qwen3_moe" else set())
    with pytest.warns(match="now floats") if kind == "gpt_oss" else contextlib.nullcontext():
        assert_loads_as(tmp_path, original, left)


# ---- What cannot be loaded -----------------------------------------------------------------------


def change(folder, tensors=lambda tensors: None, **settings):
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors(state)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


LAYER = "model.layers.1.mlp"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_hidden_layers": 3}, packmul.BadFileError, "lacks 9 of LlamaForCausalLM's weights"),
        # Newer versions of transformers notice it first.
        ({"intermediate_size": 128}, (packmul.BadFileError, RuntimeError), "96|mismatched"),
        (
            {"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}},
            packmul.UnsupportedError,
            "gemv",
        ),
        (
            {"tensors": lambda state: state.pop(f"{LAYER}.up_proj.scales")},
            packmul.UnsupportedError,
            f"{LAYER}.up_proj.weight cannot be loaded.*scales",
        ),
        (
            {"tensors": lambda state: state.update({f"{LAYER}.act.scales": torch.ones(96)})},
            packmul.UnsupportedError,
            f"no place for {LAYER}.act.scales",
        ),
    ],
)
def test_a_checkpoint_that_would_be_wrong_is_refused(changes, error, message, tmp_path):
    quantized, _ = write_checkpoint(lively("llama"), tmp_path, "awq")
    change(quantized, **changes)
    for model_class in None, AutoModelForCausalLM:
        with pytest.raises(error, match=message):
            from_pretrained(quantized, model_class=model_class)


def test_what_stays_in_floats_is_right_and_named(tmp_path):
    """Stacks hold one format, and here a single expert has another."""
    quantized, floats = write_checkpoint(lively("qwen3_moe"), tmp_path, "fp8")
    name = f"{LAYER}.experts.2.down_proj.weight"
    values = safetensors.torch.load_file(floats / "model.safetensors")[name]
    change(quantized, lambda state: (state.pop(f"{name}_scale_inv"), state.update({name: values})))
    left = {"embed_tokens", "lm_head", "gate_up_proj", "down_proj"}
    with pytest.warns(UserWarning, match=f"are now floats, such as {LAYER}.experts"):
        assert_loads_as(quantized, AutoModelForCausalLM.from_pretrained(floats), left)


def test_paths_and_files_that_are_no_models_are_named(tmp_path):
    for path in tmp_path / "absent", "absent.gguf", tmp_path:
        with pytest.raises(FileNotFoundError, match=str(path)):
            from_pretrained(path)
    path = write_gguf(lively("llama"), tmp_path / "m.gguf")
    whole = path.read_bytes()
    path.write_bytes(whole[:-999])
    with pytest.raises(packmul.BadFileError, match="m.gguf"):
        from_pretrained(path)
    path.write_bytes(whole.replace(b"llama", b"other"))
    with pytest.raises(packmul.UnsupportedError, match="architecture other"):
        from_pretrained(path)
    path.write_bytes(whole.replace(b"blk.1.attn_v.", b"blk.1.attn_w."))
    with pytest.raises(packmul.UnsupportedError, match="no place for blk.1.attn_w.weight"):
        from_pretrained(path)
