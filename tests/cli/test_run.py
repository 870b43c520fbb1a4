"""What `packmul run` reads and computes. test_run_output.py has how it writes."""

import io

import numpy as np
import pytest
from invoke import assert_holds, assert_product, fails, multiply, report, succeeds
from small_models import Type, write_gguf

WEIGHT, EXPERTS = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"
RUN = ["run", "model.gguf", "--tensor", WEIGHT, "--input", "x.npy", "--output", "y.npy"]
X = np.random.default_rng(2).standard_normal((4, 96))


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    return write_gguf(tmp_path / "model.gguf")


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def with_header(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + X.tobytes()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
def test_float_types_and_orders(tmp_path, weights, dtype, order):
    x = X.astype(dtype, order=order)
    y = multiply("model.gguf", WEIGHT, x, tmp_path)
    assert_product(y, x.astype(np.float64) @ weights[WEIGHT].T)


@pytest.mark.parametrize(
    "content",
    [
        npy_bytes(X, (2, 0)),
        npy_bytes(X, (3, 0)),
        with_header("{'descr': '<f8', 'fortran_order': False, 'shape': (4L, 96L), }\n"),
        with_header('{"shape":(4,96,),"fortran_order":False,"descr":"=f8"}'),
    ],
    ids=["version 2", "version 3", "Python 2", "another writer"],
)
def test_other_headers(tmp_path, weights, content):
    (tmp_path / "x.npy").write_bytes(content)
    succeeds(*RUN, "--precision", "f32")
    assert_product(np.load("y.npy"), X @ weights[WEIGHT].T)


def test_a_vector_is_one_token(tmp_path, weights):
    assert_product(multiply("model.gguf", WEIGHT, X[0], tmp_path), X[:1] @ weights[WEIGHT].T)


def test_no_tokens(tmp_path):
    assert multiply("model.gguf", WEIGHT, X[:0], tmp_path).shape == (0, 5)


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_input_from_a_pipe(weights, name):
    succeeds(*RUN, "--input", name, "--precision=f32", input=npy_bytes(np.asfortranarray(X)))
    assert_product(np.load("y.npy"), X @ weights[WEIGHT].T)
    assert "is incomplete" in fails(*RUN, "--input", name, input=npy_bytes(X)[:-1])


@pytest.mark.parametrize("order", "CF")
def test_large_inputs_go_in_pieces(tmp_path, order):
    matrix = write_gguf(tmp_path / "model.gguf", {WEIGHT: (Type.F32, (2, 4096))})[WEIGHT]
    # Positive sums do not cancel, so the bound holds for each token's two outputs.
    x = np.abs(np.random.default_rng(3).standard_normal((4101, 4096), np.float32))
    x = (x * np.sign(matrix[0])).astype(np.float16, order=order)
    np.save("x.npy", x)
    assert report(*RUN, "--precision", "f32")["pieces"] == 2
    assert_product(np.load("y.npy"), x.astype(np.float64) @ matrix.T)


BAD_INPUTS = {
    "dtype '<i4'": npy_bytes(X.astype("<i4")),
    "dtype '<c8'": npy_bytes(X.astype("<c8")),
    "dtype '|O'": npy_bytes(X.astype(object)),
    "dtype 'structured'": npy_bytes(np.zeros(96, "f4,f4")),
    "may be bfloat16": npy_bytes(np.zeros(96, "V2")),
    "has 3 dimensions": npy_bytes(X[None]),
    "has 0 dimensions": npy_bytes(np.array(1.0)),
    "shape [4][95], but must be [n][96]": npy_bytes(X[:, :95]),
    "is x transposed": npy_bytes(X.T),
    "1e+300, which is beyond": npy_bytes(np.full(96, 1e300)),
    "needs 3072 bytes of data, and it has 3071": npy_bytes(X)[:-1],
    "ends inside its header": npy_bytes(X)[:40],
    "version 4.0": npy_bytes(X).replace(b"NUMPY\x01", b"NUMPY\x04"),
    "the limit is 65535": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "not a dictionary": with_header("{'descr': '<f8', 'shape': (4, 96)}"),
    "impossibly large": with_header(
        f"{{'descr':'<f8','fortran_order':False,'shape':({2**61},96)}}"
    ),
    "such as .npz": b"PK\x03\x04" + bytes(30),
    "not a .npy file": b"1.0,2.0\n",
    "is empty": b"",
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_bad_inputs_leave_the_output(tmp_path, cause):
    (tmp_path / "x.npy").write_bytes(BAD_INPUTS[cause])
    (tmp_path / "y.npy").write_bytes(b"earlier")
    message = fails(*RUN)
    assert "'x.npy'" in message
    assert cause in message
    assert (tmp_path / "y.npy").read_bytes() == b"earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "x.npy", "y.npy"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--input", "missing.npy"], "No such file"),
        (["--input", "."], "Is a directory"),
        (["--tensor", "blk.0.atn_q.wieght"], f"the closest: '{WEIGHT}'"),
        (["--tensor", "output"], "the closest: 'output.weight'"),
        (["--tensor", EXPERTS], "pick one with --matrix, from 0 to 2"),
        (["--tensor", EXPERTS, "--matrix", 3], "has no matrix 3"),
        (["--bias", "x.npy"], "must be [5]"),
        (["--route", "no_such_route"], "no_such_route"),
        (["--device", "tpu"], "tpu"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, more, cause):
    assert cause in fails(*RUN, *more)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "x.npy"]


@pytest.mark.parametrize("expert", range(3))
def test_one_matrix_of_a_stack(tmp_path, weights, expert):
    assert_holds("model.gguf", EXPERTS, weights[EXPERTS][expert], tmp_path, "--matrix", expert)


def test_bias(tmp_path, weights):
    np.save("b.npy", np.arange(5.0))
    y = multiply("model.gguf", WEIGHT, X, tmp_path, "--bias", "b.npy")
    assert_product(y, X @ weights[WEIGHT].T + np.arange(5.0))

    name = "blk.0.ffn_up_exps.bias"
    y = multiply("model.gguf", EXPERTS, X[:, :64], tmp_path, "--matrix", 2, "--bias-tensor", name)
    assert_product(y, X[:, :64] @ weights[EXPERTS][2].T + weights[name][2])


def test_json_report():
    result = report(*RUN)
    assert list(result) == [
        *["model", "tensor", "matrix", "format", "m", "n", "k", "device", "precision", "route"],
        *["pieces", "resident_bytes", "pack_seconds", "seconds", "output"],
    ]
    assert [result[key] for key in ("format", "m", "n", "k")] == ["q4_0", 5, 4, 96]
    assert (result["precision"], result["device"]["id"]) == ("int8", "cpu")
    assert result["seconds"] > 0
    assert report(*RUN, "--route", result["route"])["route"] == result["route"]
