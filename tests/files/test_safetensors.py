"""Plain safetensors: one file, an index, or a folder."""

import json

import numpy as np
import pytest
from invoke import assert_holds, fails, report, tensors_of
from safetensors.numpy import save, save_file

GENERATOR = np.random.default_rng(4)
VALUES = {
    "a.weight": GENERATOR.standard_normal((5, 33)).astype(np.float32),
    'é "b"\n.weight': GENERATOR.standard_normal((7, 9)).astype(np.float16),
    "c.weight": GENERATOR.standard_normal((2, 8)).astype(np.float16),
}
INDEX = "model.safetensors.index.json"


def assert_clean(model, folder):
    assert set(tensors_of(model)) == set(VALUES)
    for name, values in VALUES.items():
        assert_holds(model, name, values, folder)


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {"total_size": 2**40}, "weight_map": weight_map}))


def write_shards(folder, pattern="model-{:05}-of-00003.safetensors", first=1):
    files = {name: pattern.format(number) for number, name in enumerate(VALUES, first)}
    for name, file in files.items():
        save_file({name: VALUES[name]}, folder / file)
    return files


def raw(header, data=bytes(8)):
    """For what the safetensors package refuses to write."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8], **changes}


def test_one_file(tmp_path):
    save_file(VALUES, tmp_path / "any name.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text("not needed, as nothing is quantized")
    assert_clean(tmp_path / "any name.safetensors", tmp_path)
    assert_clean(tmp_path, tmp_path)
    assert report("inspect", tmp_path)["kind"] == "safetensors"


def test_layers_are_listed_in_order(tmp_path):
    names = ["embed", "h.1.a", "h.1.b", "h.2.a", "h.10.a", "h.19.a", "h.100.a", "norm"]
    save_file({name: np.ones(1, np.float32) for name in names}, tmp_path / "m")
    assert list(tensors_of(tmp_path / "m")) == names


def test_an_index(tmp_path):
    write_index(tmp_path / INDEX, write_shards(tmp_path, "part{}.safetensors"))
    assert_clean(tmp_path / INDEX, tmp_path)
    assert_clean(tmp_path, tmp_path)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_among_other_files(tmp_path, first):
    write_shards(tmp_path, first=first)
    save_file(VALUES, tmp_path / "consolidated.safetensors")
    (tmp_path / "._model-00001-of-00003.safetensors").write_bytes(b"\0\5\x16\7")
    assert_clean(tmp_path, tmp_path)


def test_an_index_copied_from_the_original(tmp_path):
    save_file(VALUES, tmp_path / "model.safetensors")
    write_index(tmp_path / INDEX, {"a.weight": "model-00001-of-00009.safetensors"})
    assert_clean(tmp_path, tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("number", [1, 3])
def test_a_missing_shard(tmp_path, indexed, number):
    files = write_shards(tmp_path)
    if indexed:
        write_index(tmp_path / INDEX, files)
    missing = tmp_path / f"model-0000{number}-of-00003.safetensors"
    missing.unlink()
    message = fails("inspect", tmp_path)
    assert f"shard {number} of 3 is missing" in message
    assert missing.name in message
    missing.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in fails("inspect", tmp_path)


@pytest.mark.parametrize("file", ["../a.safetensors", "/a.safetensors", "", 3, None])
def test_an_index_stays_in_its_folder(tmp_path, file):
    write_index(tmp_path / INDEX, {"a.weight": file})
    assert "inside its own folder" in fails("inspect", tmp_path)


def test_two_copies_in_one_folder(tmp_path):
    save_file(VALUES, tmp_path / "model.safetensors")
    save_file(VALUES, tmp_path / "model.fp16.safetensors")
    message = fails("inspect", tmp_path)
    assert "two tensors named 'a.weight'" in message
    assert "/model.safetensors'" in message
    assert "/model.fp16.safetensors'" in message
    assert_clean(tmp_path / "model.fp16.safetensors", tmp_path)


@pytest.mark.parametrize("padding", ["", " ", "\0\0\0", "\n"])
def test_other_writers_padding(tmp_path, padding):
    values = np.float32([[3, 4]])
    header = json.dumps({"w": entry(data_offsets=[1, 9])}) + padding
    (tmp_path / "m").write_bytes(raw(header, b"\xff" + values.tobytes() + b"\xff"))
    assert_holds(tmp_path / "m", "w", values, tmp_path)


def test_other_dtypes_spoil_no_others(tmp_path):
    header = {"w": entry(), "ids": entry(dtype="I64", shape=[1]), "new": entry(dtype="F4\x1b")}
    (tmp_path / "m").write_bytes(raw(header))
    assert {name: tensor["problem"] for name, tensor in tensors_of(tmp_path / "m").items()} == {
        "w": None,
        "ids": "i64 is not a format for weights",
        "new": "packmul does not know safetensors type F4\\x1b",
    }


def test_offsets_beyond_32_bits(tmp_path):
    values, start = np.float32([[3, 4]]), 2**32 + 8
    with (tmp_path / "m").open("wb") as file:
        file.write(raw({"w": entry(data_offsets=[start, start + 8])}, b""))
        file.seek(start, 1)
        file.write(values.tobytes())
    assert_holds(tmp_path / "m", "w", values, tmp_path)
    (tmp_path / "m").unlink()


DAMAGED = {
    "its header needs": save(VALUES)[:50],
    "its tensor data needs": save(VALUES)[:-1],
    "the limit is 100000000": (10**8 + 1).to_bytes(8, "little") + b"{}",
    "invalid JSON": raw('{"w": nope}'),
    "unexpected character": raw("{} {}"),
    "limit of 64 levels": raw('{"w":' + "[" * 100 + "]" * 100 + "}"),
    "opening brackets": raw('{"w":[' + "{}," * 2**19 + "0]}"),
    "has no dtype": raw({"w": entry(dtype=4)}),
    "'w' has no valid shape": raw({"w": entry(shape=[-1, -2])}),
    "'x' has no valid shape": raw({"x": entry(shape=[2**64, 0], data_offsets=[0, 0])}),
    "'y' has no valid shape": raw({"y": "not an object"}),
    "rank of tensor 'w' is 9": raw({"w": entry(shape=[1] * 9)}),
    "no valid data_offsets": raw({"w": entry(data_offsets=[8, 0])}),
    "do not match its shape": raw({"w": entry(shape=[2**62 + 2])}),
    "'a' takes 8 bytes from offset 0, so it overlaps 'b' at offset 4": raw(
        {"b": entry(data_offsets=[4, 12]), "a": entry()}, bytes(12)
    ),
    "name of 1025 bytes": raw({"n" * 1025: entry()}),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(tmp_path, cause):
    (tmp_path / "model.safetensors").write_bytes(DAMAGED[cause])
    message = fails("inspect", tmp_path / "model.safetensors")
    assert "model.safetensors" in message
    assert cause in message


NAMES = ['"\\/\b\f\n\r\t', "é€😀", "\x7f\x80\u07ff\u0800\uffff\U00010000\U0010ffff", "{[,:]}"]


@pytest.mark.parametrize("escaped", [False, True])
def test_names_are_read_as_python_wrote_them(tmp_path, escaped):
    header = json.dumps({name: entry() for name in NAMES}, ensure_ascii=escaped, indent="\t")
    (tmp_path / "m").write_bytes(raw(header.replace("/", "\\/")))
    assert set(tensors_of(tmp_path / "m")) == set(NAMES)


def test_lone_surrogates_and_equal_keys(tmp_path):
    good, bad = json.dumps(entry()), json.dumps(entry(dtype="I64", shape=[1]))
    header = rf'{{"w": {bad}, "\uD83D\u0041\ude00": {good}, "w": {good}}}'
    (tmp_path / "m").write_bytes(raw(header))
    problems = {name: tensor["problem"] for name, tensor in tensors_of(tmp_path / "m").items()}
    assert problems == {"w": None, "\ufffdA\ufffd": None}


VALID = ["-0.5e-3", "1E+9", "-Infinity", "NaN", "null", "[true,false,[],{}]", '"\\u0000"', "9" * 30]
# json-c also takes "1." and a raw newline in a string.
INVALID = ["01", ".5", "+1", "1e", "-", "tru", "[1,]", "[,1]", "[1 2]", '{"a":1,}', "{1:2}"]
INVALID += ['"\\x"', '"\\u12g4"', "'a'", "1 // note"]


@pytest.mark.parametrize("value", VALID + INVALID)
def test_json_is_valid_where_python_says_so(tmp_path, value):
    header = f'{{"__metadata__": {value}, "w": {json.dumps(entry())}}}'
    (tmp_path / "m").write_bytes(raw(header))
    try:
        json.loads(header)
    except ValueError:
        assert "invalid JSON" in fails("inspect", tmp_path / "m")
    else:
        assert list(tensors_of(tmp_path / "m")) == ["w"]
