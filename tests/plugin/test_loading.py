"""`packmul exec`, the variables that load the plug-in, the line that it prints, and llama.cpp's
options for the CPU."""

import re
import shutil
import sys

import models
import numpy as np
import pytest
from ggml_api import plugin, relative_error
from programs import (
    CPU,
    GPU,
    Logits,
    ask,
    attempt,
    build_9222,
    launcher,
    newest,
    own_lines,
    run,
    serving,
)

# The model has two layers of seven matrices, and its output shares the embedding's values.
ON_THE_CPU = (
    r"packmul: PackmulCPU \(.+\) takes over the products of 15 weights \(1 MiB\) "
    r"from llama.cpp's CPU back end"
)
BENCH = ["-p", 4, "-n", 1, "-r", 1, "-t", 1]
CHAT = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)
model.eval([1, 70, 71])
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    models.write_random(path, "llama")
    return path


def build(name):
    """Its programs' folder and what they need. The newest has a second libggml, which is linked to
    its back ends. Stock llama.cpp finds no Vulkan driver, as on a machine without a GPU."""
    environment = {"VK_DRIVER_FILES": "/none.json"}
    if name == "linked":
        environment["LD_LIBRARY_PATH"] = str(newest() / "bin/linked")
    return (build_9222() if name == "9222" else newest()) / "bin", environment


def assert_one_line(output, pattern=ON_THE_CPU):
    (line,) = own_lines(output)
    assert re.fullmatch(pattern, line)


def chat(name, model, *launch, **changes):
    programs, environment = build(name)
    environment |= {"PYTHONPATH": str(newest() / "python"), "LLAMA_CPP_LIB_PATH": str(programs)}
    # Only a dynamic build needs its back ends in the current folder.
    folder = programs if name == "dynamic" else None
    return run(*launch, sys.executable, "-c", CHAT, model, cwd=folder, **environment, **changes)


def complete(port):
    return ask(port, "completion", {"prompt": "A", "n_predict": 2, "grammar": "root ::= [a-z]{9}"})


@pytest.mark.parametrize("name", ["dynamic", "linked", "9222"])
def test_llama_bench(model, name):
    programs, environment = build(name)
    output = run(*launcher(), programs / "llama-bench", "-m", model, *BENCH, **environment)
    assert_one_line(output)
    libraries = run("ldd", programs / "llama-bench", **environment)
    assert ("libggml-cpu" in libraries) == (name != "dynamic")


@pytest.mark.parametrize("name", ["dynamic", "linked", "9222"])
def test_llama_server(model, name):
    programs, environment = build(name)
    command = [*launcher(), programs / "llama-server", "-m", model, "-c", 256, "-t", 1]
    with serving(*command, **environment) as server:
        assert complete(server.port)["tokens_predicted"] == 2
    assert_one_line(server.output)


@pytest.mark.parametrize("name", ["dynamic", "linked"])
def test_llama_cpp_python(model, name):
    assert_one_line(chat(name, model, *launcher()))


@pytest.mark.parametrize("name", ["dynamic", "linked"])
def test_preloading_alone(model, name):
    assert_one_line(chat(name, model, LD_PRELOAD=str(plugin())))
    programs, environment = build(name)
    options = [
        "-b",
        "PackmulCPU",
        "-o",
        "MUL_MAT_ID",
        "-p",
        "type_a=q8_0.*n_mats=4,n_used=1,b=0,m=512,n=1,",
    ]
    output = run(programs / "test-backend-ops", *options, LD_PRELOAD=str(plugin()), **environment)
    assert re.search(r"([1-9]\d*)/\1 tests passed", output)


def test_the_backend_path_alone(model):
    programs, environment = build("linked")
    environment["GGML_BACKEND_PATH"] = str(plugin())
    assert_one_line(run(programs / "llama-bench", "-m", model, *BENCH, **environment))


def test_the_line_names_the_back_end_that_had_the_card(model):
    command = [*launcher(), build_9222() / "bin/llama-bench", "-m", model, "-p", 0, *BENCH[2:]]
    assert_one_line(
        run(*command, GGML_VK_VISIBLE_DEVICES="0", **GPU),
        r"packmul: Packmul0 \(llvmpipe.+\) takes over whole layers \(\d+ MiB\) "
        r"from llama.cpp's Vulkan back end",
    )


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_without_its_cuda_back_end_llama_cpp_runs_alone(model, device):
    command = [*launcher(), newest() / "bin/llama-bench", "-m", model, *BENCH]
    output = run(*command, PACKMUL_DEVICE=device)
    assert_one_line(
        output, r"packmul: the plug-in is not used: .+ own CUDA back end, .+ is missing.+"
    )
    assert "tg1" in output


# ---- The launcher ----


def test_the_program_gets_its_own_arguments_and_gives_its_status():
    script = 'printf "%s|" "$@"; exit 7'
    for start in (launcher(), launcher()[:-1]):
        assert attempt(*start, "sh", "-c", script, "sh", "--help", "--", "a b") == (
            7,
            "--help|--|a b|",
        )


def test_the_users_own_libraries_stay():
    output = run(
        *launcher(),
        "printenv",
        "LD_PRELOAD",
        "GGML_BACKEND_PATH",
        LD_PRELOAD="libm.so.6",
        GGML_BACKEND_PATH="theirs.so",
    )
    preloaded = plugin().resolve().with_name("libpackmul-preload.so")
    assert output.splitlines() == [f"libm.so.6:{preloaded}", "theirs.so"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "PROGRAM is required"),
        (["no-such-program"], 127, "cannot run no-such-program: No such file"),
        (["/"], 126, "cannot run /: Permission denied"),
    ],
)
def test_a_program_that_cannot_run(words, status, message):
    result = attempt(*launcher(), *words)
    assert result[0] == status
    assert message in result[1]


def test_a_program_on_the_way_gets_no_openmp():
    """With $OMP_PROC_BIND, that would pin a shell, and all that it starts, to one core."""
    script = "cat /proc/self/maps; grep Cpus_allowed_list /proc/self/status"
    output = run(*launcher(), "sh", "-c", script, OMP_PROC_BIND="true")
    assert "libpackmul-preload" in output
    assert "libgomp" not in output
    assert output.splitlines()[-1] == run("sh", "-c", script).splitlines()[-1]


def test_another_back_end_in_the_backend_path(model):
    programs, environment = build("dynamic")
    environment["GGML_BACKEND_PATH"] = str(programs / "libggml-rpc.so")
    assert_one_line(run(*launcher(), programs / "llama-bench", "-m", model, *BENCH, **environment))


def test_an_installation_whose_path_has_a_space(model, tmp_path):
    home = tmp_path / "my tools"
    home.mkdir()
    for name in ("packmul", "libggml-packmul.so", "libpackmul-preload.so"):
        shutil.copy(plugin().with_name(name), home)
    assert_one_line(chat("linked", model, home / "packmul", "exec"))


# ---- Options for the CPU ----


@pytest.fixture(scope="module", params=[newest, build_9222])
def logits(request, tmp_path_factory):
    return Logits(request.param(), tmp_path_factory.mktemp("logits"))


def test_no_repack_leaves_the_weights_mapped(logits, model):
    expected, _ = logits.of(model, "repack=0")
    actual, output = logits.of(model, "repack=0", device=CPU)
    assert set(re.findall(r"(\S+) model buffer size", output)) == {"CPU_Mapped"}
    assert "takes over" not in output
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_the_cpu_device_can_be_named(logits, model, cache):
    """A quantized cache needs flash attention, which llama.cpp would turn off if it did not run on
    the named device. The bound is test_llama.py's."""
    expected, _ = logits.of(model, f"cache={cache}")
    actual, output = logits.of(model, f"cache={cache}", "device=PackmulCPU", device=CPU)
    assert re.search(ON_THE_CPU, output)
    assert "set to disabled" not in output
    assert relative_error(actual, expected) < 6e-2


@pytest.mark.parametrize("name", ["dynamic", "9222"])
def test_llama_server_on_the_named_cpu_device(model, name):
    programs, environment = build(name)
    command = [*launcher(), programs / "llama-server", "-m", model, "-c", 256, "-t", 1]
    with serving(*command, "--device", "PackmulCPU", **environment) as server:
        assert complete(server.port)["tokens_predicted"] == 2
    assert_one_line(server.output)
