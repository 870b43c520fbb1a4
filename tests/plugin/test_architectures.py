"""The models of llama.cpp's test-llama-archs give stock's logits, wherever the plug-in runs them.

CI takes a spread of them. `make test-archs` sets PACKMUL_TEST_ARCHITECTURES, a regular expression,
to take them all.
"""

import os
import re
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import pytest
from compiler import wrap_driver
from ggml_api import relative_error
from programs import (
    CPU,
    GPU,
    TWO_GPUS,
    Logits,
    build_9222,
    launcher,
    newest,
    run,
    serving,
    splits_in,
)

SPREAD = {
    "qwen35moe": "a delta net, whose state is filled in place; RoPE in sections; a shared expert",
    "kimi-linear": "a delta net with a gate for each channel; latent attention",
    "mamba2": "a scan with seven sources",
    "gpt-oss": "attention sinks, and experts with biases",
    "deepseek2": "long heads in attention; experts in host memory and in a cache",
    "minimax-m3": "a sparse mask, which is changed in place",
    "bloom": "ALiBi, and plain norms",
}
# The docs promise that these stay whole. test_encoders.py has the rest of them.
WHOLE = ("qwen35", "qwen35moe", "qwen3next", "qwen2vl", "qwen3vl", "gpt-oss", "gemma3", "gemma4")
WHOLE += ("deepseek2", "glm4moe", "lfm2", "granitehybrid", "nemotron_h")
# Stock llama.cpp runs only some of them in the first two ways, and two are enough for the third.
ONLY = {
    "test_the_graph_stays_whole": WHOLE,
    "test_split_by_tensors": ("qwen35moe", "gpt-oss", "bloom"),
    "test_build_9222": ("kimi-linear", "mamba2"),
    "test_partly_on_the_gpu": ("qwen35moe", "minimax-m3"),
    "test_on_a_driver_with_faulty_subgroups": ("qwen35moe",),
    "test_two_cards_work_as_a_pipeline": ("gpt-oss",),
}
IS_SPREAD = "PACKMUL_TEST_ARCHITECTURES" not in os.environ
CHOSEN = os.environ.get("PACKMUL_TEST_ARCHITECTURES") or f"^({'|'.join(SPREAD)})$"
VOCABULARY = 128
# The standard deviation of all weights, the norms' too. With llama.cpp's own, whole layers hardly
# reach the logits: a wrong delta net moves them by 2e-4, and by 6e-2 with the larger one. But that
# one magnifies the rounding of x as much, so quantized models keep llama.cpp's.
FLOAT_STDEV, QUANTIZED_STDEV = 0.3, 0.1
# For each token. test-llama-archs itself allows a mean square of 1e-4.
FLOAT = 1e-2
# Both sides round x to 8 bits in each product, each in its own way. See also test_llama.py.
INT8 = 6e-2


def archs_test(*arguments, chosen=CHOSEN, launcher=(), **environment):
    program = newest() / "bin/test-llama-archs"
    return run(*launcher, program, "--seed", 1, "--arch", chosen, *arguments, **environment)


@cache
def saved(stdev):
    """The folder of the models. It lasts as long as the process."""
    folder = TemporaryDirectory()
    has_whole = IS_SPREAD and stdev == FLOAT_STDEV
    chosen = f"{CHOSEN}|^({'|'.join(WHOLE)})$" if has_whole else CHOSEN
    archs_test("--stdev", stdev, "--out", folder.name, chosen=chosen)
    return folder


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        is_installed = "PACKMUL_TEST_LLAMA_CPP" in os.environ
        paths = sorted(Path(saved(FLOAT_STDEV).name).glob("*.gguf")) if is_installed else []
        if IS_SPREAD:
            names = ONLY.get(metafunc.function.__name__, SPREAD)
            paths = [path for path in paths if path.stem.rsplit("-", 1)[0] in names]
            assert len(paths) == len(names) or not is_installed
        metafunc.parametrize("model", paths, ids=[path.stem for path in paths])


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    return Logits(newest(), tmp_path_factory.mktemp("newest"))


@pytest.fixture(scope="module")
def old_logits(tmp_path_factory):
    return Logits(build_9222(), tmp_path_factory.mktemp("9222"))


@pytest.fixture
def quantized(logits, model, tmp_path):
    logits.quantize(Path(saved(QUANTIZED_STDEV).name) / model.name, tmp_path / "q8_0.gguf")
    yield tmp_path / "q8_0.gguf"
    (tmp_path / "q8_0.gguf").unlink()


def stock(logits, model, *options):
    """Only the whole set has models that stock llama.cpp cannot run in every way."""
    status, output = logits.attempt(model, *options, device=None)
    if status != 0 and not IS_SPREAD:
        pytest.skip(f"stock llama.cpp fails: {output.splitlines()[-2:]}")
    assert status == 0, output[-4000:]
    return logits.last()


def assert_close(actual, expected, bound):
    errors, sizes = (
        np.linalg.norm(values.reshape(-1, VOCABULARY), axis=1)
        for values in (actual - expected, expected)
    )
    print(f"largest error: {(errors / sizes).max():.1e}")
    assert (errors <= bound * sizes).all(), errors / sizes


def assert_has_worked(output, device):
    assert re.search(
        rf"packmul: {device} .* takes over (whole layers|the products of [1-9])", output
    )


@pytest.mark.parametrize(("name", "device"), [("PackmulCPU", CPU), ("Packmul0", GPU)])
def test_llama_cpps_own_comparison(name, device):
    """Against a model that is not repacked, and so is stock's. It has the models that cannot be
    saved too, and tries mixed batches, saving a model from our buffers, and cached experts."""
    output = archs_test("--backend", name, launcher=launcher(), **device)
    print(output)
    assert re.search(r"Summary: all [1-9]\d* test", output)
    assert_has_worked(output, name)


@pytest.mark.parametrize(("name", "device"), [("PackmulCPU", CPU), ("Packmul0", GPU)])
def test_a_prompt_and_single_tokens(logits, model, name, device):
    expected = stock(logits, model)
    actual, output = logits.of(model, device=device)
    assert_has_worked(output, name)
    assert_close(actual, expected, FLOAT)


@pytest.mark.parametrize("options", [["flash=0"], ["flash=1", "sequences=2"]], ids=" ".join)
def test_the_graph_stays_whole(logits, model, options):
    """The first split looks up the tokens on the CPU, and Limite's graph has a second lookup.

    Sequences that share a cache attend to lists of its rows, unless the device declines that.
    """
    expected = stock(logits, model, *options)
    actual, output = logits.of(model, *options, device=GPU)
    assert_has_worked(output, "Packmul0")
    splits = "4" if model.stem == "limite-dense" else "2"
    assert splits_in(output) == {splits}
    assert "to the CPU, so" not in output
    assert not re.search("Flash Attention.* not supported", output)
    assert_close(actual, expected, FLOAT)


def test_a_recurrent_graph_is_replayed(tmp_path):
    model = tmp_path / "qwen35-dense.gguf"
    archs_test("--out", tmp_path, chosen="^qwen35$")
    driver = wrap_driver(tmp_path / "driver.json", Path(__file__).with_name("counting_driver.c"))

    def written(tokens):
        bench = [newest() / "bin/llama-bench", "-m", model, "-p", 0, "-n", tokens, "-r", 1, "-t", 1]
        output = run(*launcher(), *bench, **GPU, VK_DRIVER_FILES=str(driver))
        return re.findall(r"\d+ dispatches and \d+ barriers", output)[0]

    written(1)  # The self-check runs once, and has dispatches of its own.
    assert written(2) == written(9)


@pytest.mark.parametrize("option", ["layers=2", "host_cache=1"])
def test_partly_on_the_gpu(logits, model, option):
    expected = stock(logits, model)
    actual, output = logits.of(model, option, device=GPU)
    assert_has_worked(output, "Packmul0")
    assert_close(actual, expected, FLOAT)


def test_two_cards_work_as_a_pipeline(logits, model):
    expected = stock(logits, model)
    actual, output = logits.of(model, device=TWO_GPUS)
    assert "pipeline parallelism enabled" in output
    assert_close(actual, expected, FLOAT)


@pytest.mark.parametrize(
    ("preset", "options"), [("tiny-qwen35", []), ("tiny", ["flash=1", "cache=f8_e4m3"])]
)
def test_a_synthetic_model(logits, tmp_path, preset, options):
    """The first is Qwen 3.5 in Q4_K. The second has a cache that we have no kernel to write."""
    model, script = tmp_path / "model.gguf", Path(__file__).parents[2] / "benchmarks/synth_gguf.py"
    run(sys.executable, script, "--preset", preset, "--type", "q4_K", model)
    expected, _ = logits.of(model, *options)
    actual, output = logits.of(model, *options, device=GPU)
    assert_has_worked(output, "Packmul0")
    print(relative_error(actual, expected))
    assert relative_error(actual, expected) < INT8


def test_on_a_driver_with_faulty_subgroups(logits, model, tmp_path):
    source = Path(__file__).with_name("miscompiling_driver.c")
    faulty = GPU | {
        "VK_DRIVER_FILES": str(wrap_driver(tmp_path / "driver.json", source)),
        "PACKMUL_TEST_MISCOMPILE": "add",
        "XDG_CACHE_HOME": str(tmp_path),  # The library saves its own verdicts there.
    }
    expected = stock(logits, model, "flash=1")
    actual, output = logits.of(model, "flash=1", device=faulty)
    assert "Packmul0 fails the self-check of RMS_NORM" in output
    assert_close(actual, expected, FLOAT)


def test_packed_weights_on_the_cpu(logits, quantized):
    expected = stock(logits, quantized, "sequences=2")
    actual, output = logits.of(quantized, "sequences=2", device=CPU)
    assert_has_worked(output, "PackmulCPU")
    assert_close(actual, expected, INT8)


@pytest.mark.parametrize(("kind", "bound"), [("f32", FLOAT), ("q8_0", INT8)])
def test_behind_the_rpc_server(request, logits, model, kind, bound):
    """Its client gives every op to our device, and lays out weights without asking for room."""
    model = model if kind == "f32" else request.getfixturevalue("quantized")
    expected = stock(logits, model, "sequences=2")
    with serving(*launcher(), newest() / "bin/ggml-rpc-server", "-t", 1, **GPU) as server:
        actual, _ = logits.of(model, "sequences=2", f"rpc=127.0.0.1:{server.port}")
    assert_has_worked(server.output, "Packmul0")
    assert_close(actual, expected, bound)


def test_split_by_tensors(logits, model):
    """Stock llama.cpp is split over a worker's CPU, twice. Its logits are not always those of one
    device: with ALiBi, each device numbers its heads from 0."""
    options = ["split=tensor", "flash=1"]
    with serving(newest() / "bin/ggml-rpc-server", "-t", 1, "--device", "CPU,CPU") as server:
        expected = stock(logits, model, *options, f"rpc=127.0.0.1:{server.port}")
    actual, output = logits.of(model, *options, device=TWO_GPUS)
    assert_has_worked(output, "Packmul1")
    assert_close(actual, expected, FLOAT)


def copy_for_build_9222(source, target):
    """That build knows neither the tokenizer "test" nor the scales of a KV cache."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and field.contents() != []:
            value = "none" if name == "tokenizer.ggml.model" else field.contents()
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        if not tensor.name.endswith((".k_scale", ".v_scale")):
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(("name", "device"), [("PackmulCPU", CPU), ("Packmul0", GPU)])
def test_build_9222(old_logits, model, tmp_path, name, device):
    """It replaces fused ops that do not run on their layer's device, and so the device is named."""
    copy = tmp_path / "model.gguf"
    copy_for_build_9222(model, copy)
    try:
        expected = stock(old_logits, copy)
        actual, output = old_logits.of(copy, f"device={name}", device=device)
    finally:
        copy.unlink()
    assert_has_worked(output, name)
    assert_close(actual, expected, FLOAT)
