import gguf
import pytest
from invoke import NO_DRIVER, fails, report, succeeds
from small_models import Type, write_gguf


@pytest.fixture
def model(tmp_path):
    write_gguf(tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


def test_tensors_match_gguf_py(model):
    ours = report("inspect", model)
    assert ours["kind"] == "GGUF version 3"
    assert [
        (t["name"], t["format"].upper(), t["shape"], t["file_bytes"]) for t in ours["tensors"]
    ] == [
        (t.name, t.tensor_type.name, t.shape.tolist()[::-1], t.n_bytes)
        for t in gguf.GGUFReader(model).tensors
    ]
    experts = ours["tensors"][2]
    assert (experts["count"], experts["m"], experts["k"]) == (3, 7, 64)


def test_totals_add_up_the_matrices(model):
    ours = report("inspect", model)
    matrices = [t for t in ours["tensors"] if len(t["shape"]) > 1]
    in_file = sum(t["file_bytes"] for t in matrices)
    resident = sum(t["resident_bytes"] for t in matrices)
    assert ours["total"] == {
        "tensors": 5,
        "file_bytes": in_file + 5 * 4,
        "matrices": 4,
        "matrix_file_bytes": in_file,
        "resident_bytes": resident,
        "growth": pytest.approx(resident / in_file),
    }
    for tensor in matrices:
        assert tensor["growth"] == pytest.approx(tensor["resident_bytes"] / tensor["file_bytes"])
    assert ours["tensors"][1]["resident_bytes"] is None


def test_the_table_shows_growth(tmp_path):
    # One row is padded to a tile of 16.
    write_gguf(tmp_path / "m.gguf", {"w": (Type.F32, (1, 4096))})
    row = succeeds("inspect", tmp_path / "m.gguf").decode().splitlines()[1]
    assert row.split() == ["w", "f32", "[1][4096]", "16.00", "KiB", "256.00", "KiB", "+1500.0%"]


def test_it_needs_no_gpu(model):
    assert report("inspect", model, "--device", "auto", env=NO_DRIVER)["device"]["id"] == "cpu"
    assert "vulkan" in fails("inspect", model, "--device", "vulkan", env=NO_DRIVER).lower()
