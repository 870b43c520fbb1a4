"""A stock llama.cpp with the plug-in, against the same llama.cpp on its own CPU back end."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path

import models
import pytest
from compiler import compile_library, wrap_driver
from ggml_api import Type, folder, plugin
from huggingface_hub import hf_hub_download

TEXT = Path("/usr/share/common-licenses/GPL-3")
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe"]
# Logits of unit size, with errors e, diverge by about e^2 / 2. This allows 6% over all layers.
MOST_DIVERGENCE = 2e-3
GPU = {"PACKMUL_DEVICE": "vulkan", "PACKMUL_DISABLE": "matrix"}
CPU = {"PACKMUL_DEVICE": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def direct_log(tmp_path_factory):
    library = tmp_path_factory.mktemp("log") / "direct_log.so"
    compile_library(library, Path(__file__).with_name("direct_log.c"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        yield


def llama(program, *arguments, **environment):
    """All that it prints. Without GGML_VK_VISIBLE_DEVICES, ggml leaves lavapipe alone."""
    inherited = {k: v for k, v in os.environ.items() if k != "GGML_VK_VISIBLE_DEVICES"}
    command = [folder().parent / "bin" / f"llama-{program}", *map(str, arguments)]
    result = subprocess.run(
        command,
        env=inherited | environment,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "Vulkan validation" not in output
    return output


def perplexity(model, *arguments, **environment):
    """One batch of 63 tokens and then a single one, as in a prompt and in generation."""
    sizes = ["-c", 64, "-b", 64, "-ub", 63, "--chunks", 2, "-t", 1]
    return llama(
        "perplexity",
        "-m",
        model,
        "-f",
        TEXT,
        *sizes,
        "-fit",
        "off",
        "--no-warmup",
        "-v",
        *arguments,
        **environment,
    )


def loaded(device):
    return {
        "LD_PRELOAD": f"{os.environ['LD_PRELOAD']}:{plugin()}",
        "PACKMUL_PROFILE": "1",
        **device,
    }


def profile_of(output):
    """The names in its first column."""
    assert "packmul profile of" in output
    return set(re.findall(r"^(\S.*?)  +\d.*%  \S.*$", output, re.MULTILINE))


def splits_of(output):
    return int(re.findall(r"graph splits = (\d+)", output)[-1])


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """Runs a random model, checks its logits against stock's, and gives the output."""
    home = tmp_path_factory.mktemp("models")

    @cache
    def stock(architecture, options):
        model, logits = home / f"{architecture}.gguf", home / f"{architecture}{len(options)}.kl"
        models.write_random(model, architecture)
        perplexity(model, "-dev", "none", "--kl-divergence-base", logits, *options)
        return model, logits

    def run(architecture, device, *options, shared_options=()):
        model, logits = stock(architecture, shared_options)
        against = ["--kl-divergence", "--kl-divergence-base", logits]
        output = perplexity(model, *against, *options, *shared_options, **loaded(device))
        divergence = re.findall(r"^ +2 +(?:\S+ ± +\S+ +){2}(\S+) ±", output, re.MULTILINE)
        assert float(divergence[0]) < MOST_DIVERGENCE
        return output

    return run


@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_all_but_the_embedding_runs_on_the_gpu(compare, architecture, flash):
    output = compare(architecture, GPU, "-fa", flash)
    assert splits_of(output) == 2
    steps = profile_of(output)
    assert {"q8_0", "attention" if flash == "on" else "SOFT_MAX", "ROPE", "SET_ROWS"} <= steps
    assert not {"MUL", "SWIGLU", "ARGSORT", "DIV"} & steps, "these should have been fused"


def test_a_graph_is_written_once_with_barriers_only_where_needed(tmp_path):
    model = tmp_path / "model.gguf"
    models.write_random(model, "llama")
    driver = wrap_driver(tmp_path / "driver.json", Path(__file__).with_name("counting_driver.c"))
    environment = GPU | {"GGML_BACKEND_PATH": str(plugin()), "VK_DRIVER_FILES": str(driver)}

    def count(tokens):
        options = ["-fa", 1, "-p", 0, "-n", tokens, "-r", 1, "-t", 1]
        output = llama("bench", "-m", model, *options, **environment)
        return [int(n) for n in re.findall(r"(\d+) dispatches and (\d+) barriers", output)[0]]

    count(1)  # The self-check runs once, and has dispatches of its own.
    dispatches, barriers = count(2)
    assert count(10) == [dispatches, barriers]
    # In each of two layers, Q, K and V share a barrier, and so do their RoPEs and V's write.
    assert 0 < barriers <= dispatches - 1 - 2 * 4


def test_without_fusion(compare):
    steps = profile_of(compare("qwen3moe", {**GPU, "PACKMUL_NO_FUSION": "1"}))
    assert {"MUL", "SWIGLU", "ARGSORT", "DIV"} <= steps


def test_a_quantized_cache(compare):
    assert (
        splits_of(
            compare("llama", GPU, shared_options=("-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"))
        )
        == 2
    )


@pytest.mark.parametrize("mode", ["layer", "row"])
def test_layers_are_split_over_two_contexts(compare, mode):
    both = {**GPU, "PACKMUL_DEVICE": "vulkan:0,vulkan:0"}
    output = compare("llama", both, "-ts", "1,2", "-sm", mode)
    assert splits_of(output) == 3
    assert output.count("packmul profile of") == 2


@pytest.mark.parametrize(
    "options", [("-ncmoe", 2), ("-ncmoe", 2, "--no-mmap"), ("-ngl", 0)], ids=str
)
def test_weights_on_the_host_are_sent_for_a_prompt_but_not_for_a_token(compare, options):
    output = compare("qwen3moe", GPU, *options)
    assert ("Packmul_Host model buffer" in output) == ("--no-mmap" in options)
    for_prompt, for_token = re.findall(r"splits = (\d+) \(with bs=63\), (\d+)", output)[-1]
    assert int(for_prompt) > int(for_token)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_cpu_device_takes_the_products(compare, architecture):
    output = compare(architecture, CPU)
    assert "q8_0" in profile_of(output)
    # Its results are in ggml's own buffer, so it has none.
    assert "PackmulCPU model buffer" in output
    assert "PackmulCPU compute buffer" not in output


# Rounding x to 8 bits moves each token's loss by about 4%, so it takes a thousand tokens to tell
# 0.5% from chance. lavapipe is too slow for that, and gets the first layers and the f32 routes.
REAL_RUNS = {
    "cpu": (CPU, 30, ["-c", 256, "-b", 256, "-ub", 256, "--chunks", 8]),
    "vulkan": ({**GPU, "PACKMUL_DISABLE": "matrix,integer_dot"}, 2, ["-ub", 64]),
}


@pytest.mark.parametrize("name", REAL_RUNS)
def test_a_real_model_has_stocks_perplexity(tmp_path, name):
    try:
        hf_hub_download(models.SMOLLM, "config.json")
    except OSError as error:
        pytest.skip(f"{models.SMOLLM} cannot be downloaded: {error}")
    device, layers, sizes = REAL_RUNS[name]
    model = tmp_path / "smollm.gguf"
    models.write_smollm(model, Type.Q8_0, layers)
    stock = perplexity(model, *sizes, "-dev", "none")
    ours = perplexity(model, *sizes, **loaded(device))
    assert "q8_0" in profile_of(ours)
    expected, actual = (float(re.findall(r"PPL = (\S+)", output)[0]) for output in (stock, ours))
    assert actual == pytest.approx(expected, rel=0.005)


def devices(**environment):
    listing = llama(
        "perplexity",
        "--list-devices",
        GGML_BACKEND_PATH=str(plugin()),
        GGML_VK_VISIBLE_DEVICES="0",
        **environment,
    )
    return set(re.findall(r"^  (\w+): ", listing, re.MULTILINE)) - {"BLAS"}


def test_a_card_belongs_to_one_back_end():
    assert devices(**GPU) == {"Packmul0"}
    assert devices(**GPU, PACKMUL_KEEP_BACKENDS="1") == {"Packmul0", "Vulkan0"}


def test_a_software_driver_is_no_default():
    assert devices() == {"PackmulCPU", "Vulkan0"}


def test_llama_bench_follows_a_saved_plan(tmp_path):
    model, plans = tmp_path / "model.gguf", tmp_path / "plans"
    models.write_random(model, "llama")
    environment = {**CPU, "XDG_CACHE_HOME": str(tmp_path)}

    def packmul(*arguments):
        subprocess.run(
            [plugin().with_name("packmul"), *map(str, arguments)],
            env=os.environ | environment,
            check=True,
        )

    def routes():
        output = llama(
            "bench",
            "-m",
            model,
            "-p",
            0,
            "-n",
            2,
            "-r",
            1,
            "-t",
            1,
            GGML_BACKEND_PATH=str(plugin()),
            PACKMUL_PROFILE="1",
            **environment,
        )
        return set(re.findall(r"^q8_0 +64 +1 +256 .*%  (\S+)$", output, re.MULTILINE))

    assert len(routes() - {"reference"}) == 1
    packmul(
        "tune", "--type", "q8_0", "-m", 64, "-k", 256, "-n", 1, "--seconds", 0.1, "--export", plans
    )
    plans.write_text(re.sub(r"route=\S+", "route=reference", plans.read_text()))
    packmul("tune", "--import", plans)
    assert routes() == {"reference"}
