"""No output option replaces a model or an input, and text inputs are read as Windows saves them."""

import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from invoke import fails, packmul, report, succeeds
from small_models import Type, write_gguf

RUN = ["run", "--tensor", "w", "--input", "x.npy"]
BRIEFLY = ["-n", "1", "--seconds", "0.01"]
SHAPE = ["--type", "q8_0", "-m", "4", "-k", "32", *BRIEFLY]
# MODEL and the output's path follow.
WRITERS = {
    "--output": RUN,
    "--export": ["tune", *BRIEFLY],
    "--html": ["bench", *BRIEFLY],
    "--svg": ["bench", *BRIEFLY],
}


def write_safetensors(path):
    tensor = {"dtype": "F32", "shape": [4, 32], "data_offsets": [0, 512]}
    header = json.dumps({"w": tensor}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + np.ones(128, "<f4").tobytes())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Models as they are downloaded: alone, in a folder, and as links into a cache of blobs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    np.save("x.npy", np.ones((2, 32)))
    np.save("bias.npy", np.ones(4))
    Path("cases.tsv").write_text("decode q8_0 4 1 32\n")
    for folder in ("folder", "snapshot", "blobs"):
        Path(folder).mkdir()
    for name in ("model.gguf", "blobs/sha256-1"):
        write_gguf(Path(name), {"w": (Type.Q8_0, (4, 32))})
    for name in ("folder/model.safetensors", "blobs/2"):
        write_safetensors(Path(name))
    for name in ("folder/config.json", "folder/tokenizer.model", "blobs/3"):
        Path(name).write_text("{}")
    Path("snapshot/model.safetensors").symlink_to("../blobs/2")
    Path("snapshot/config.json").symlink_to("../blobs/3")
    Path("link").symlink_to("model.gguf")
    Path("config-link").symlink_to("folder/config.json")
    os.link("model.gguf", "hard-link")
    os.link("folder/config.json", "config-hard-link")
    Path("Partial.GGUF").write_bytes(bytes(100))
    with zipfile.ZipFile("checkpoint", "w") as archive:
        archive.writestr("archive/data.pkl", "")


def assert_refused(words, *arguments, **options):
    before = contents()
    message = fails(*arguments, **options)
    assert "would replace" in message
    assert words in message
    assert contents() == before


@pytest.mark.parametrize("option", WRITERS)
def test_no_output_replaces_a_model(option):
    for model, output in [
        ("model.gguf", "model.gguf"),
        ("model.gguf", "link"),
        ("link", "folder/../hard-link"),
        ("folder", "model.gguf"),
        ("folder", "folder/model.safetensors"),
        ("folder", "config-hard-link"),
        ("snapshot", "blobs/3"),
        ("snapshot/model.safetensors", "blobs/3"),
        ("model.gguf", "folder/tokenizer.model"),
        ("model.gguf", "config-link"),
        ("model.gguf", "snapshot/config.json"),
        ("model.gguf", "blobs/sha256-1"),
        ("model.gguf", "blobs/2"),
        ("model.gguf", "Partial.GGUF"),
        ("model.gguf", "checkpoint"),
    ]:
        assert_refused(f"'{output}'", *WRITERS[option], model, option, output)


def test_a_model_that_was_meant_as_the_input():
    assert_refused("the model file 'model.gguf'", "tune", "--export", "model.gguf")
    assert_refused("the model file 'model.gguf'", "bench", "--html", "model.gguf")


def test_every_option_that_writes_is_covered_here():
    """An option is taken to write if its help says so."""
    listed = succeeds("--help").decode().split("Commands:\n")[1].split("\n\n")[0]
    helps = "".join(succeeds(line.split()[0], "--help").decode() for line in listed.splitlines())
    assert set(re.findall(r"(--\w+) \S+ +(?:Write|y,) ", helps)) == set(WRITERS)


def test_no_output_replaces_an_input():
    Path("old.json").write_bytes(succeeds("bench", *SHAPE, "--json"))
    succeeds("tune", *SHAPE, "--export", "cpu.plans")
    Path("x-link").symlink_to("x.npy")
    os.link("cases.tsv", "cases-link")
    for read_as, arguments in [
        ("--input", [*RUN, "model.gguf", "--output", "x-link"]),
        ("--bias", [*RUN, "model.gguf", "--bias", "bias.npy", "--output", "./bias.npy"]),
        ("--cases", ["bench", "--cases", "cases.tsv", "--html", "cases-link"]),
        ("--cases", ["tune", "--cases", "cases.tsv", "--export", "cases.tsv"]),
        ("--from", ["bench", "--from", "old.json", "--svg", "old.json"]),
        ("--baseline", ["bench", *SHAPE, "--baseline", "old.json", "--html", "old.json"]),
        ("--import", ["tune", "--import", "cpu.plans", "--export", "cpu.plans"]),
        ("--ggml-dir", ["bench", "--vs", "ggml", "--ggml-dir", "blobs", "--svg", "blobs/3"]),
    ]:
        assert_refused(f"is read as {read_as}", *arguments)


def test_open_files_count_too():
    with Path("x.npy").open("rb") as x:
        assert_refused("--input", *RUN, "model.gguf", "--input=-", "--output", "x.npy", stdin=x)
    with Path("model.gguf").open("r+b") as model:
        number = model.fileno()
        assert_refused("model", "tune", "--export", f"/dev/fd/{number}", pass_fds=[number])
        assert_refused("model", "tune", "--export", "-", stdout=model)


@pytest.mark.parametrize("second", ["page", "folder/../page", "dangling"])
def test_no_output_replaces_another(second):
    Path("dangling").symlink_to("page")
    assert_refused("which --html writes", "bench", *SHAPE, "--html", "page", "--svg", second)


@pytest.mark.parametrize("option", WRITERS)
def test_an_earlier_output_in_a_models_folder_is_replaced(option):
    output = Path("folder/result")
    arguments = [*WRITERS[option], "folder"]
    if arguments[0] == "bench":  # A plot of a new run would first measure the device's floor.
        row = {"format": "f32", "m": 4, "n": 1, "k": 32, "microseconds": 2}
        Path("run.json").write_text(json.dumps({"device": {}, "results": [row]}))
        arguments = ["bench", "--from", "run.json"]
    succeeds(*arguments, option, output)
    output.write_bytes(output.read_bytes() + b"earlier")
    succeeds(*arguments, option, output)
    assert not output.read_bytes().endswith(b"earlier")


def test_text_inputs_as_windows_saves_them():
    def resave(name, text, encoding):
        Path(name).write_bytes(text.decode().replace("\n", "\r\n").encode(encoding))
        return name

    run = succeeds("bench", *SHAPE, "--json")
    compared = report(
        "bench", "--from", "-", "--baseline", resave("a", run, "utf-8-sig"), input=run
    )
    assert compared["baseline"]["mean_speedup"] == 1
    assert "UTF-16" in fails("bench", "--from", resave("b", run, "utf-16"), "--html", "page")
    succeeds("tune", *SHAPE)
    plans = succeeds("tune", "--export", "-")
    assert report("tune", "--import", resave("c", plans, "utf-8-sig"))["imported"] == 1
    assert "UTF-16" in fails("tune", "--import", resave("d", plans, "utf-16"))


def test_an_endless_text_is_refused():
    assert "It is not text" in fails("tune", "--import", "/dev/zero")
    assert b"is over 64 MiB" in packmul("bench", "--cases", "-", input=b"#\n" * (33 << 20)).stderr
