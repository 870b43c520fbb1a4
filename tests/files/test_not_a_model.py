"""What people have in place of a model gets a message that says what it is."""

import gzip
import os

import pytest
from invoke import fails, tensors_of
from small_models import TENSORS, write_gguf

CONTENTS = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "an HTML page": b"\xef\xbb\xbf\n <!DOCTYPE HTML>\n<html><title>404</title></html>",
    "an XML page": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "start with 'Entry not found'": b"Entry not found",
    '{"error":"Invalid credentials"}': b'{"error":"Invalid credentials"}',
    "PyTorch checkpoint": b"PK\x03\x04" + bytes(30),
    "gzip": gzip.compress(b"GGUF"),
    "came before GGUF": b"tjgg\x03\0\0\0" + bytes(30),
    "all zeros": bytes(5000),
    "is empty": b"",
    "start with '\\x01\\x00\\xfe'": b"\x01\x00\xfe",
}


@pytest.mark.parametrize("cause", CONTENTS)
def test_other_contents(tmp_path, cause):
    (tmp_path / "model.gguf").write_bytes(CONTENTS[cause])
    assert cause in fails("inspect", tmp_path / "model.gguf")


def test_other_kinds_of_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo")
    (tmp_path / "dangling").symlink_to("blob")
    (tmp_path / "unfinished.gguf.part").touch()
    (tmp_path / "cache/snapshots").mkdir(parents=True)
    write_gguf(tmp_path / "sparse")
    (tmp_path / "sparse.aria2").touch()
    causes = {
        "fifo": "is a pipe",
        "/dev/null": "is a device",
        "dangling": "link to a file that does not exist",
        "unfinished.gguf": "the download is incomplete",
        "sparse": "incomplete download",
        "cache": "in its 'snapshots'",
        ".": "holds no .safetensors or .gguf model",
        "": "path is empty",
    }
    for path, cause in causes.items():
        assert cause in fails("inspect", path)


def test_a_long_path_does_not_crowd_out_the_cause(tmp_path):
    assert "/m.gguf' does not exist" in fails("inspect", tmp_path / ("folder/" * 400) / "m.gguf")


def test_a_folder_must_hold_one_model(tmp_path):
    write_gguf(tmp_path / "a-Q4_0.gguf")
    write_gguf(tmp_path / "mmproj-f16.gguf", {})
    assert list(tensors_of(tmp_path)) == list(TENSORS)
    write_gguf(tmp_path / "a-Q8_0.gguf")
    assert "several models, such as 'a-Q4_0.gguf' and 'a-Q8_0.gguf'" in fails("inspect", tmp_path)
