"""GGUF files as people have them: from other writers, split, damaged, or past the limits."""

import os
import struct
import subprocess

import gguf
import numpy as np
import pytest
from invoke import assert_holds, command_line, fails, report, succeeds, tensors_of
from small_models import TENSORS, Type, write_gguf

FIRST, LAST = "blk.0.attn_q.weight", "output.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_clean(model, values, folder):
    assert list(tensors_of(model)) == list(TENSORS)
    for name in (FIRST, LAST):
        assert_holds(model, name, values[name], folder)


def text(content):
    return struct.pack("<Q", len(content)) + content


def pair(key, kind, value):
    return text(key) + struct.pack("<I", kind) + value


def entry(name=b"w", shape=(4, 2), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw_gguf(entries=(), pairs=(), data=bytes(64), version=3):
    """For what gguf-py refuses to write."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(entries), len(pairs))
    header += b"".join([*pairs, *entries])
    return header + b"\xff" * (-len(header) % 32) + data


def test_version_2(path):
    values = write_gguf(path)
    path.write_bytes(b"GGUF\x02" + path.read_bytes()[5:])
    assert report("inspect", path)["kind"] == "GGUF version 2"
    assert_clean(path, values, path.parent)


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_alignments(path, alignment):
    values = write_gguf(path, prepare=lambda writer: writer.add_custom_alignment(alignment))
    assert_clean(path, values, path.parent)


def test_metadata_of_every_type(path):
    def add_metadata(writer):
        for kind in gguf.GGUFValueType:
            if kind not in (gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY):
                writer.add_key_value(f"one.{kind.name}", 1, kind)
                writer.add_key_value(f"many.{kind.name}", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)
        writer.add_token_list([f"token {i}" for i in range(1000)])
        writer.add_array("nested", [[["a"], ["b", "c"]], [["d"]]])

    assert_clean(path, write_gguf(path, prepare=add_metadata), path.parent)


@pytest.mark.parametrize("tail", [b"", b"a signature" * 10])
def test_what_follows_the_last_tensor_does_not_matter(path, tail):
    values = write_gguf(path)
    last = gguf.GGUFReader(path).tensors[-1]
    path.write_bytes(path.read_bytes()[: last.data_offset + last.n_bytes] + tail)
    assert_clean(path, values, path.parent)


def test_gaps_and_any_order(path):
    a, b = np.arange(16, dtype="<f4").reshape(2, 2, 4) + 1
    entries = [entry(b"a\0", offset=96), entry(b"b", offset=32), entry(b"tied", offset=32)]
    path.write_bytes(
        raw_gguf(entries, data=b"\xff" * 32 + b.tobytes() + b"\xff" * 32 + a.tobytes())
    )
    for name, values in {"a": a, "b": b, "tied": b}.items():
        assert_holds(path, name, values, path.parent)


def test_tensors_that_are_no_weights_spoil_no_others(path):
    others = {
        "does not know GGUF type 77": entry(b"future", kind=77, offset=32),
        "i8 is not a format": entry(b"bytes", shape=(16, 2), kind=24, offset=64),
        "i32 is not a format": entry(b"ids", kind=Type.I32, offset=96),
        "it is empty": entry(b"empty", shape=(4, 2, 0)),
        "it is a scalar": entry(b"scalar", shape=(), offset=128),
    }
    values = np.arange(8, dtype="<f4").reshape(2, 4)
    path.write_bytes(raw_gguf([*others.values(), entry()], data=values.tobytes() * 5))
    assert_holds(path, "w", values, path.parent)
    for cause, tensor in zip(others, tensors_of(path).values(), strict=False):
        assert cause in tensor["problem"]
        assert tensor["resident_bytes"] is None
        files = ["--input", path.parent / "x.npy", "--output", path.parent / "y.npy"]
        assert cause in fails("run", path, "--tensor", tensor["name"], *files)


def test_a_vocabulary_with_no_tensors(path):
    write_gguf(path, {})
    assert report("inspect", path)["total"]["growth"] is None


def test_odd_names_are_escaped(tmp_path):
    path = tmp_path / "modèle (1) \x1b[1m"
    name = b'\x1b]0;x\x07 "q"\\\n\xff\xc2\x9b\xe2\x80\xae</script> \xe9\x87\x8d'
    values = np.arange(8, dtype="<f4").reshape(2, 4)
    path.write_bytes(raw_gguf([entry(name)], data=values.tobytes()))
    shown = '\\x1b]0;x\\x07 "q"\\\\x0a\\xff\\xc2\\x9b\\xe2\\x80\\xae</script> 重'
    table = succeeds("inspect", path).decode()
    assert shown in table
    assert "modèle (1) \\x1b[1m" in table
    assert list(tensors_of(path)) == [name.decode(errors="replace")]
    assert b"<" not in succeeds("inspect", path, "--json")
    assert_holds(path, name, values, tmp_path)
    assert shown in fails("run", path, "--tensor", "x", "--input", "x", "--output", "y")


def test_big_endian(path):
    write_gguf(path, {"w": (Type.F32, (2, 4))}, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in fails("inspect", path)


@pytest.mark.parametrize("size", [2, 6, 20, 60, 200, 600, -40])
def test_incomplete_downloads(path, size):
    write_gguf(path)
    path.write_bytes(path.read_bytes()[:size])
    assert "is incomplete" in fails("inspect", path)


def nested(depth):
    return pair(b"k", 9, struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 0, 0))


DAMAGED = {
    "GGUF version 1,": raw_gguf(version=1),
    "GGUF version 4,": raw_gguf(version=4),
    "count of tensors is 1048577": b"GGUF" + struct.pack("<IQQ", 3, 2**20 + 1, 0),
    "count of metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63),
    "length of a key is 65536": raw_gguf(pairs=[pair(b"k" * 65536, 0, b"1")]),
    "length of a string": raw_gguf(pairs=[pair(b"k", 8, struct.pack("<Q", 2**64 - 1))]),
    "size of its header": raw_gguf(pairs=[pair(b"k", 9, struct.pack("<IQ", 12, 2**61))]),
    "nesting of its arrays is 9": raw_gguf(pairs=[nested(9)]),
    "unknown value type 13": raw_gguf(pairs=[pair(b"k", 13, b"")]),
    "alignment is 0": raw_gguf(pairs=[pair(b"general.alignment", 4, bytes(4))]),
    "alignment is not an integer": raw_gguf(pairs=[pair(b"general.alignment", 8, text(b"32"))]),
    "name is 1025": raw_gguf([entry(b"n" * 1025)]),
    "'a\\x00b' has a zero byte": raw_gguf([entry(b"a\0b")]),
    "rank of a tensor is 9": raw_gguf([entry(shape=(1,) * 9)]),
    "impossible size": raw_gguf([entry(shape=(2**32, 2**32))]),
    "rows of 33, but q4_0 has blocks of 32": raw_gguf([entry(shape=(33, 1), kind=Type.Q4_0)]),
    "the offset 4,": raw_gguf([entry(offset=4)]),
    f"the offset {2**64 - 32},": raw_gguf([entry(offset=2**64 - 32)]),
    "two tensors named 'w'": raw_gguf([entry(), entry(offset=32)]),
    "'w' takes 64 bytes from offset 0, so it overlaps 'v' at offset 32": raw_gguf(
        [entry(shape=(4, 4)), entry(b"v", offset=32)]
    ),
    "overlaps 'w' at offset 0": raw_gguf([entry(shape=(4, 4)), entry(b"first rows")]),
    "overlaps 'future'": raw_gguf([entry(shape=(4, 4)), entry(b"future", kind=77, offset=32)]),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(path, cause):
    path.write_bytes(DAMAGED[cause])
    message = fails("inspect", path)
    assert "model.gguf" in message
    assert cause in message


def q2_0_model(block_bytes, block_length, order, gap=b""):
    """Type 42 has 18 bytes for 64 weights in ggml, and other sizes in its forks."""
    blocks = np.random.default_rng(2).bytes(64 * 512 // block_length * block_bytes)
    tensors = {b"up": ((512, 64), 42, blocks), b"norm": ((512,), 0, bytes(2048))}
    tensors[b"down"] = tensors[b"up"]
    entries, data = [], b""
    for name in order:
        shape, kind, content = tensors[name]
        entries.append(entry(name, shape, kind, len(data)))
        data += content + gap
    return raw_gguf(entries, data=data)


@pytest.mark.parametrize("order", [(b"up", b"down", b"norm"), (b"norm", b"down", b"up")])
def test_a_fork_that_gives_a_type_another_layout(path, order):
    for block, cause in {(34, 128): "so it overlaps", (10, 32): "its data goes on"}.items():
        path.write_bytes(q2_0_model(*block, order))
        message = fails("inspect", path)
        assert "another layout for q2_0" in message
        assert cause in message
    path.write_bytes(q2_0_model(18, 64, order, gap=bytes(1024)))
    assert tensors_of(path)["up"]["problem"] is None


def test_the_limits_themselves_are_allowed(path):
    pairs = [nested(8), pair(b"k" * 65535, 0, b"1")]
    path.write_bytes(raw_gguf([entry(b"n" * 1024, shape=(1,) * 8)], pairs))
    assert tensors_of(path)["n" * 1024]["problem"] is None


def test_the_limit_on_side_scales(path):
    weight = entry(b"w.weight", (1, 1, 2**24 + 1), Type.F16, offset=32)
    path.write_bytes(raw_gguf([entry(b"w.scale", (1,)), weight]))
    os.truncate(path, 2**26)
    assert "limit of 16777216 matrices with side scales" in fails("inspect", path)


def peak_memory(model):
    line = command_line("inspect", model, "--device", "cpu")
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def test_opening_reads_only_the_header(path):
    path.write_bytes(raw_gguf([entry()]))
    small = peak_memory(path)
    path.write_bytes(raw_gguf([entry(shape=(2**15, 2**15))]))
    os.truncate(path, 2**32 + 4096)
    assert peak_memory(path) < small + 2**24
    path.unlink()


class TestSplit:
    @pytest.fixture
    def values(self, path):
        return write_gguf(path, split_max_tensors=3, small_first_shard=True)

    @pytest.fixture
    def shards(self, path, values):
        return [path.with_name(f"model-0000{i}-of-00003.gguf") for i in (1, 2, 3)]

    def test_opens_by_any_shard_or_the_folder(self, tmp_path, values, shards):
        assert not gguf.GGUFReader(shards[0]).tensors
        for model in [*shards, tmp_path]:
            assert_clean(model, values, tmp_path)
        assert report("inspect", shards[1])["kind"] == "GGUF version 3, 3 shards"

    @pytest.mark.parametrize("missing", [1, 3])
    def test_a_missing_shard(self, shards, missing):
        shards[missing - 1].unlink()
        message = fails("inspect", shards[1])
        assert f"shard {missing} of 3 is missing" in message
        assert shards[missing - 1].name in message

    def test_a_bad_shard_is_named(self, shards):
        whole = shards[2].read_bytes()
        contents = {
            "is incomplete": whole[:-40],
            "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
            "its header says 2 of 3": shards[1].read_bytes(),
            "another model": whole.replace(b"tensors.count\5\0\0\0\5", b"tensors.count\5\0\0\0\6"),
        }
        for cause, content in contents.items():
            shards[2].write_bytes(content)
            message = fails("inspect", shards[0])
            assert shards[2].name in message
            assert cause in message

    def test_a_renamed_shard(self, path, shards):
        assert "must end in -00002-of-00003.gguf" in fails("inspect", shards[1].rename(path))

    def test_links_as_in_a_hugging_face_cache(self, tmp_path, values, shards):
        snapshot = tmp_path / "snapshots/main"
        snapshot.mkdir(parents=True)
        for index, shard in enumerate(shards):
            shard.rename(tmp_path / f"blob{index}")
            (snapshot / shard.name).symlink_to(f"../../blob{index}")
        (tmp_path / "current").symlink_to(f"snapshots/main/{shards[0].name}")
        for model in (snapshot / shards[0].name, tmp_path / "current"):
            assert_clean(model, values, tmp_path)

    @pytest.mark.parametrize("count", [0, 1])
    def test_merged_or_only_one(self, tmp_path, count):
        path = tmp_path / "model-00001-of-00001.gguf"
        values = write_gguf(path, prepare=lambda writer: writer.add_uint16("split.count", count))
        assert_clean(path, values, tmp_path)

    @pytest.mark.parametrize("alignment", [8, 64, 4096])
    def test_an_alignment_that_only_the_first_states(self, path, alignment):
        values = write_gguf(
            path, prepare=lambda writer: writer.add_custom_alignment(alignment), split_max_tensors=2
        )
        assert_clean(path.with_name("model-00001-of-00003.gguf"), values, path.parent)
