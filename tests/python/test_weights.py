"""Model files, weights, contexts and tuning. Expected values are gguf-py's."""

import copy
import ctypes
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
from functools import partial

import gguf
import numpy as np
import pytest
from reference import assert_close, normal, q8_0

import packmul

Type = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for name, shape, kind in [("up", (256, 64), Type.Q4_0), ("experts", (3, 8, 32), Type.Q8_0)]:
        writer.add_tensor(f"{name}.weight", gguf.quantize(normal(*shape), kind), raw_dtype=kind)
    writer.add_tensor("up.bias", normal(256))
    writer.add_tensor("counts", np.arange(4, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_model_is_a_mapping(path, context):
    tensors = [t for t in gguf.GGUFReader(path).tensors if t.name != "counts"]
    with packmul.open(path, context=context) as model:
        assert list(model) == [t.name for t in tensors]
        assert "up.bias" in model and "counts" not in model and model.get("counts") is None
        assert model["up.weight"] is model["up.weight"] is not model.load("up.weight")
        assert repr(model) == f"<packmul.Model '{path}': GGUF version 3, 3 weights>"
        weights = dict(model)
    for tensor in tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(packmul.dequantize(weights[tensor.name]), expected)
        assert model.tensors[tensor.name].file_bytes == tensor.n_bytes
        direct = packmul.Weight.from_blocks(
            tensor.tensor_type, np.atleast_2d(tensor.data), context=context
        )
        assert np.array_equal(packmul.dequantize(direct), np.atleast_2d(expected))
    assert repr(weights["up.weight"]) == f"<packmul.Weight q4_0 (256, 64) on {context.device.id}>"
    with pytest.raises(ValueError, match="is closed"):
        model["up.weight"]


EXPERT_SCALES = np.float32([2**-10, -4, 0.5])


def write_scaled_experts(path, **others):
    """Returns what the experts mean. Powers of two keep that exact."""
    blocks = gguf.quantize(normal(3, 8, 32), Type.Q8_0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("experts.weight", blocks, raw_dtype=Type.Q8_0)
    for leaf, array in {"scale": EXPERT_SCALES, **others}.items():
        writer.add_tensor(f"experts.{leaf}", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.dequantize(blocks, Type.Q8_0) * EXPERT_SCALES[:, None, None]


def test_side_scales_stay_with_their_weight(tmp_path, cpu, context):
    values = write_scaled_experts(tmp_path / "model.gguf")
    weight = packmul.open(tmp_path / "model.gguf", context=context)["experts.weight"]
    assert np.array_equal(weight.matrix_scales, EXPERT_SCALES)
    x, ids = normal(2, 32), np.int32([[2, 0], [1, 2]])
    y = packmul.matmul(x, weight, experts=ids, precision="f32")
    assert_close(y, np.einsum("nk,nsmk->nsm", x, values[ids].astype(np.float64)))
    rebuilt = packmul.Weight.from_blocks(
        "q8_0", *weight.to_blocks(), shape=weight.shape, matrix_scales=EXPERT_SCALES, context=cpu
    )
    moved = weight.to(packmul.Context("cpu"))
    for each in (weight, rebuilt, moved, pickle.loads(pickle.dumps(weight))):
        assert np.array_equal(packmul.dequantize(each), values)


def test_the_shapes_of_matrix_scales(cpu):
    values = normal(2, 3, 4, 8)
    make = partial(packmul.Weight.from_blocks, "f32", values, context=cpu)
    assert make().matrix_scales is None
    for scales in (2, np.arange(6.0).reshape(2, 3)):
        expected = values * np.float32(scales)[..., None, None]
        assert np.array_equal(packmul.dequantize(make(matrix_scales=scales)), expected)
    with pytest.raises(ValueError, match=r"the shape of the stack, \(2, 3\)"):
        make(matrix_scales=np.ones((3, 2)))
    with pytest.raises(ValueError, match="the scale of matrix 0 is nan"):
        make(matrix_scales=np.nan)


def test_a_weight_with_an_unknown_sibling_is_not_loaded(tmp_path):
    write_scaled_experts(tmp_path / "model.gguf", rotation=normal(32))
    model = packmul.open(tmp_path / "model.gguf")
    assert "experts.weight" not in model
    with pytest.raises(KeyError, match=r"'experts\.rotation' belongs to it"):
        model["experts.weight"]


@pytest.mark.parametrize("kept", [0.5, 1])
def test_a_file_that_is_written_to_while_it_is_open(tmp_path, cpu, kept):
    path = tmp_path / "model.gguf"
    write_scaled_experts(path)
    model = packmul.open(path, context=cpu)
    path.write_bytes(bytes(int(path.stat().st_size * kept)))
    with pytest.raises(packmul.BadFileError, match="has changed since the model was opened"):
        model["experts.weight"]


def test_wrong_files_and_names(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.gguf"):
        packmul.open(tmp_path / "absent.gguf")
    (tmp_path / "short.gguf").write_bytes(path.read_bytes()[:1000])
    with pytest.raises(packmul.BadFileError, match="1000"):
        packmul.open(tmp_path / "short.gguf")
    model = packmul.open(path)
    with pytest.raises(KeyError, match="the closest: .*up.weight"):
        model["up.wieght"]
    with pytest.raises(KeyError, match="cannot be a weight"):
        model["counts"]
    assert model.get(0) is None and model.get("up.weight\0") is None
    assert model.tensors["counts"].problem


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q5_1, Type.Q8_0, Type.BF16])
def test_quantize_writes_ggufs_bytes(context, kind):
    values = normal(2, 20, 64)
    weight = packmul.quantize(values.astype(np.float64), kind.name, context=context)
    assert (weight.shape, weight.format) == (values.shape, kind.name.lower())
    assert weight.to_blocks().data.tobytes() == gguf.quantize(values, kind).tobytes()


def test_a_large_weight_is_quantized_in_slabs(cpu, monkeypatch):
    monkeypatch.setattr(packmul._quantize, "_SLAB_WEIGHTS", 2048)
    values = normal(64, 3, 37).transpose(1, 2, 0)
    expected = gguf.dequantize(gguf.quantize(values, Type.Q8_0), Type.Q8_0)
    weight = packmul.quantize(values, "q8_0", context=cpu)
    assert np.array_equal(packmul.dequantize(weight), expected)
    values[2, 1, 5] = np.nan
    with pytest.raises(ValueError, match=r"row 11, column 5 is NaN.*from row 64"):
        packmul.quantize(values, "q8_0", context=cpu)


@pytest.mark.parametrize("format", ["q4_K", "q6_K", "iq2_xs", "mxfp4"])
def test_random_weights_of_other_formats(cpu, format):
    weight = packmul.Weight.random(format, (20, 256), seed=3, rms=0.5, context=cpu)
    kind = Type(packmul.format_info(format).ggml_type)
    values = gguf.dequantize(weight.to_blocks().data.reshape(20, -1), kind)
    assert np.array_equal(packmul.dequantize(weight), values)
    assert 0.25 < np.sqrt(np.mean(values**2)) < 1


def test_executorch_arrays(cpu):
    codes = np.random.default_rng(0).integers(0, 16, (6, 64), np.uint8)
    centred, even, odd = codes - 8.0, codes[:, ::2], codes[:, 1::2]
    rows, groups = normal(6), normal(2, 8).astype(np.float16)

    def values(*arguments, **options):
        return packmul.dequantize(
            packmul.Weight.from_executorch(*arguments, context=cpu, **options)
        )

    by_row = (centred * rows[:, None]).astype(np.float32)
    assert np.array_equal(values("linear_q8csw", centred.astype(np.int8), rows), by_row)
    assert np.array_equal(values("linear_qcs4w", even << 4 | odd, rows, k=63), by_row[:, :63])
    by_group = centred * groups.T[:6].repeat(32, axis=1)
    assert np.array_equal(values("linear_q4gsw", odd << 4 | even, groups), by_group)
    with pytest.raises(ValueError, match=r"\(k / group, m\)"):
        values("linear_q4gsw", even, groups.T)
    with pytest.raises(ValueError, match="one of .*linear_qcs4w"):
        values("linear", even, rows)


def test_weights_move_and_pickle(cpu, gpu):
    weight, values = q8_0(gpu, 2, 20, 64)
    assert copy.deepcopy(weight) is weight
    assert weight.to(cpu).context is cpu
    for other in (weight.to(cpu), pickle.loads(pickle.dumps(weight))):
        assert np.array_equal(packmul.dequantize(other), values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: packmul.quantize(normal(4, 40), "q4_0"), ValueError, "a multiple of 32"),
        (lambda: packmul.quantize(normal(4, 32), "q4_9"), ValueError, "q4_9"),
        (lambda: packmul.quantize(normal(0, 32), "q4_0"), ValueError, "is 0; it must be from 1"),
        (lambda: packmul.quantize(normal(4, 256), "q3_K"), packmul.UnsupportedError, "q3_K"),
        (lambda: packmul.Weight.from_blocks("q4_0", bytes(18)), ValueError, "the weight's shape"),
        (lambda: packmul.Weight.from_blocks(2, bytes(19), shape=(1, 32)), ValueError, "need 18"),
        (lambda: packmul.Weight.from_blocks(2, b"", shape=(1, 32)), ValueError, "need 18"),
        (lambda: packmul.Weight.from_blocks(2, "text", shape=(1, 32)), TypeError, "not str"),
        (lambda: packmul.format_info(999), ValueError, "type number 999"),
        (lambda: packmul.Weight(), TypeError, "packmul.quantize"),
        (lambda: packmul.Context("tpu"), ValueError, "vulkan"),
        (lambda: packmul.Context("vulkan:99"), packmul.NoDeviceError, "vulkan"),
        (lambda: packmul.Context(threads=-1), ValueError, "threads is -1"),
        (lambda: packmul.Context(limits={"speed": 1}), ValueError, "allocation"),
        (lambda: packmul.empty(4, context="cpu"), TypeError, "must be a packmul.Context"),
        (lambda: packmul.empty((2, -1)), ValueError, "is -1"),
        (lambda: packmul.tune([("q4_0", (16, 32))], seconds=0), ValueError, "above 0"),
        (lambda: packmul.tune("model.gguf"), TypeError, "packmul.open"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_running_out_of_device_memory(gpu):
    with pytest.raises(packmul.DeviceMemoryError, match="bytes are needed"):
        packmul.empty((2**25, 2**25), context=gpu)


def test_devices_are_the_commands():
    listed = json.loads(subprocess.check_output([os.environ["PACKMUL"], "devices", "--json"]))
    ours = [vars(d) | {"features": list(d.features)} for d in packmul.devices()]
    for device in ours + listed["devices"]:
        device.update({name: device[name] or "" for name in ("note", "architecture")})
    assert ours == listed["devices"]


def test_the_default_context(cpu, monkeypatch):
    monkeypatch.setenv("PACKMUL_DEVICE", "cpu")
    packmul.set_default_context(cpu)
    assert packmul.quantize(normal(2, 32), "q4_0").context is cpu
    packmul.set_default_context(None)
    assert packmul.default_context() is packmul.default_context() is not cpu
    assert packmul.default_context().device == cpu.device


def test_anything_may_be_deleted_first(path, context):
    tensor = gguf.GGUFReader(path).tensors[0]
    x = normal(5, 64)
    expected = x @ gguf.dequantize(tensor.data, tensor.tensor_type).T.astype(np.float64)
    # A GPU's context takes long to open, so there only some orders are tried.
    for order in list(itertools.permutations(range(4)))[:: 1 if context.device.id == "cpu" else 7]:
        own = packmul.Context(context.device.id)
        model, step = packmul.open(path, context=own), packmul.Recording(own)
        y = packmul.matmul(x, model["up.weight"], precision="f32", recording=step)
        objects = [own, model, model["up.weight"], step]
        del own, model, step
        for index in order:
            if index == 3:
                objects[index].run()
            objects[index] = None
        assert_close(y, expected)


def test_tuning_saves_plans(path, tmp_path):
    context = packmul.Context("cpu", cache=tmp_path)
    model, steps = packmul.open(path, context=context), []
    plans = packmul.tune(
        model, tokens=[1], slots=2, seconds=0.05, progress=lambda *step: steps.append(step)
    )
    shapes = [(plan.format, plan.shape, plan.n) for plan in plans]
    assert shapes == [("q4_0", (256, 64), 1), ("q8_0", (3, 8, 32), 1)]
    assert steps[-1][1] == 2
    text = packmul.Context("cpu", cache=tmp_path).export_plans()
    assert all(f"route={plan.route}" in text for plan in plans)
    fresh = packmul.Context("cpu", cache=tmp_path, tuned=False)
    assert "route=" not in fresh.export_plans()
    assert fresh.import_plans(text) == len(plans)


@pytest.fixture
def ctrl_c():
    """A progress callback that sends SIGINT and runs no Python, and a count of its calls."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    yield partial(ctypes.CDLL(None)["raise"], int(signal.SIGINT)), lambda: len(reader.recv(999))
    signal.set_wakeup_fd(before)
    signal.signal(signal.SIGINT, handler)
    reader.close()
    writer.close()


def test_ctrl_c_stops_loading(path, ctrl_c):
    press, presses = ctrl_c
    model = packmul.open(path, context=packmul.Context("cpu", limits={"allocation": 4096}))
    steps = []
    model.load("up.weight", progress=lambda *step: steps.append(step))
    assert len(steps) > 2 and steps[-1] == (256, 256)
    with pytest.raises(KeyboardInterrupt):
        model.load("up.weight", progress=press)
    assert presses() == 1


def test_ctrl_c_stops_tuning(ctrl_c):
    press, presses = ctrl_c
    context = packmul.Context("cpu", cache=False)
    with pytest.raises(KeyboardInterrupt):
        packmul.tune(("q4_0", (64, 64)), context=context, progress=press)
    assert presses() == 1


def test_an_exception_in_progress_comes_through(path, cpu):
    with pytest.raises(ZeroDivisionError):
        packmul.open(path, context=cpu).load("up.weight", progress=lambda done, total: 1 / 0)
