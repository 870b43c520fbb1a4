"""The plug-in around a stand-in for llama.cpp's CUDA back end, on the CUDA emulator.

Expected values are those of ggml's CPU back end, or gguf-py's. The emulator ends a process that
breaks a rule of streams or captures, and runs all work as late as it may, so a missing wait shows.
"""

import ctypes
import os
import re
import sys
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import models
import numpy as np
import pytest
import test_buffers
from ggml_api import (
    Pointer,
    Type,
    call,
    cpu_device,
    floats,
    graph_on,
    plugin,
    read,
    relative_error,
    write,
)
from op_checks import assert_follows_side_scales, assert_matches_ggml, indices
from programs import (
    Logits,
    ask,
    attempt,
    launcher,
    newest,
    own_lines,
    run,
    serving,
    splits_in,
)
from test_buffers import Layer, random_blocks

BUILT = Path(os.environ["PACKMUL_TEST_RELEASE"]) / "tests"
STAND_IN = BUILT / "plugin/libggml-cuda.so"
# The emulator compiles each kernel with g++. A card of one multiprocessor needs only a few.
EMULATOR = {
    "PACKMUL_NVRTC": str(BUILT / "cuda/nvrtc/libnvrtc.so.13"),
    "PACKMUL_EMULATOR_MULTIPROCESSORS": "1",
}
CUDA = {"PACKMUL_DEVICE": "auto"}
DATA_OFFSET = 248  # in a ggml_tensor
# ggml's CPU back end rounds x to 8 bits in each quantized product, which may change a token's
# experts. So a model is compared with its own values in f32, within test_architectures.py's bounds.
PRODUCT, FLOAT, INT8 = 1e-2, 1e-2, 6e-2


@pytest.fixture(scope="module", autouse=True)
def environment():
    if not STAND_IN.exists():
        pytest.skip("the stand-in needs the emulator, cuda.h and the newest llama.cpp")
    # An idle device stays open until the process ends, which is after this fixture.
    os.environ["PACKMUL_EMULATOR_ALLOW_LEAKS"] = "1"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (EMULATOR | {"PACKMUL_GGML_DIR": str(newest() / "bin")}).items():
            patch.setenv(name, value)
        yield


def counts_in(output):
    """The stand-in's, summed over its back ends."""
    lines = re.findall(r"stand-in: (launched.*)", output)
    pairs = [word.split("=") for line in lines for word in line.split()]
    names = ("launched", "computed", "quantized_products", "replays")
    return {name: sum(int(count) for key, count in pairs if key == name) for name in names}


# ---- Graphs and buffers, through ggml's interface ----


@pytest.fixture(scope="module")
def device(environment):
    assert call("backend_load", bytes(STAND_IN))
    assert call("backend_load", bytes(plugin()))
    return call("backend_dev_by_name", b"Packmul0")


def raw_bytes(tensor, size):
    """What lies on the card, which the emulator keeps in host memory."""
    return ctypes.string_at(call("get_data", tensor).value, size)


@pytest.fixture
def g(device):
    with graph_on(device) as graph:
        yield graph


@pytest.fixture(params=["weight", "cache"])
def layer(request, g):
    """Packed in place, or else partly into memory of its own."""
    made = Layer(g, g.cache if request.param == "cache" else g.weight, rows=128)
    g.schedule(made.y)
    assert raw_bytes(made.weight, 1000) == made.blocks[:1000]
    for _ in range(2):
        made.assert_holds(made.blocks)
    assert raw_bytes(made.weight, 1000) != made.blocks[:1000]
    return made


test_any_bytes_can_be_read = test_buffers.test_any_bytes_can_be_read
test_rows_can_be_filled = test_buffers.test_rows_can_be_filled
test_a_write_through_a_view = test_buffers.test_a_write_through_a_view_keeps_the_other_rows
test_clearing_a_buffer = test_buffers.test_clearing_a_buffer_clears_its_weights
test_a_quantized_input = test_buffers.test_a_quantized_input_may_change_between_runs


def test_a_weight_that_changes_is_left_to_stock(layer):
    blocks = random_blocks(2) + layer.blocks[len(random_blocks(2)) :]
    write(layer.weight, blocks)
    layer.assert_holds(blocks)
    assert raw_bytes(layer.weight, len(blocks)) == blocks


def test_a_weight_that_stock_must_read_is_turned_back(g):
    layer = Layer(g, g.weight, rows=128)
    part = g.view_2d(layer.weight, 256, 5, test_buffers.ROW_BYTES, 3 * test_buffers.ROW_BYTES)
    y = g.mul_mat(part, layer.x)
    g.schedule(y, layer.y)
    layer.assert_holds(layer.blocks)
    expected = layer.x_values @ test_buffers.values_of(layer.blocks)[3:8].T
    assert relative_error(floats(y), expected.ravel()) < PRODUCT


def test_a_copy_on_the_card_gets_plain_bytes(layer, device):
    with graph_on(device) as other:
        copy = other.weight((128, 256), Type.Q4_K)
        other.place()
        call("backend_tensor_copy", layer.weight, copy)
        values = test_buffers.values_of
        assert np.array_equal(values(read(copy)), values(layer.blocks))


def test_packing_waits_for_a_weight_that_arrives_in_asynchronous_pieces(g, device):
    # The first weight of a format waits for the whole card anyway.
    with graph_on(device) as earlier:
        earlier.schedule(Layer(earlier, earlier.weight).y)
        assert earlier.compute() == 0
    layer = Layer(g, g.weight, rows=128)
    g.contents = [entry for entry in g.contents if entry[0] is not layer.weight]
    g.schedule(layer.y)
    write(layer.x, layer.x_values.tobytes())
    pieces = {at: layer.blocks[at : at + 5000] for at in range(0, len(layer.blocks), 5000)}
    for start, piece in pieces.items():
        call("backend_tensor_set_async", g.backend, layer.weight, piece, start, len(piece))
    assert call("backend_graph_compute", g.backend, g.graph, result=ctypes.c_int) == 0
    assert raw_bytes(layer.weight, 1000) != layer.blocks[:1000]
    layer.assert_holds(layer.blocks)


@pytest.mark.parametrize(
    ("place", "count", "rows"), [("weight", 16, 3903), ("cache", 2, 65_003), ("cache", 3, 19)]
)
def test_the_card_packs_a_stack(g, place, count, rows):
    """Matrices end within a band, and all but the last stack are larger than the scratch. In a
    cache, the last rows of each matrix or all of them go into memory of their own."""
    blocks = np.random.default_rng(3).integers(100, size=(count * rows, 8, 34), dtype=np.uint8)
    blocks[..., 1] = 0x20
    stack = getattr(g, place)(np.zeros((count, rows, 256)), Type.Q8_0)
    g.contents[-1] = (stack, blocks.tobytes())
    x = g.random.normal(size=(1, 1, 256))
    y = g.mul_mat_id(stack, g.input(x), g.cache(np.array([[0]]), Type.I32))
    g.schedule(y)
    assert g.compute() == 0
    assert (raw_bytes(stack, 1000) == blocks.tobytes()[:1000]) == (rows == 19)
    assert zlib.crc32(read(stack)) == zlib.crc32(blocks)
    expected = test_buffers.values_of(blocks[:rows], Type.Q8_0) @ x.ravel()
    assert relative_error(floats(y), expected) < PRODUCT


def test_two_shapes_over_the_same_bytes_are_both_multiplied(g):
    layer, x = Layer(g, g.weight, rows=128), g.random.normal(size=(2, 512))
    twin = g.weight((64, 512), Type.Q4_K)
    y = g.mul_mat(twin, g.input(x))
    g.schedule(layer.y, y)
    Pointer.from_address(twin.value + DATA_OFFSET).value = call("get_data", layer.weight).value
    assert call("get_data", twin).value == call("get_data", layer.weight).value
    layer.assert_holds(layer.blocks)
    expected = x @ test_buffers.values_of(layer.blocks).reshape(64, 512).T
    assert relative_error(floats(y), expected.ravel()) < PRODUCT


def test_a_tied_embedding_stays_packed(g):
    layer = Layer(g, g.weight, rows=128)
    rows = g.get_rows(layer.weight, indices(g, [20, 0, 127]))
    g.schedule(rows, layer.y)
    layer.assert_holds(layer.blocks)
    assert np.array_equal(floats(rows), test_buffers.values_of(layer.blocks)[[20, 0, 127]].ravel())
    assert raw_bytes(layer.weight, 1000) != layer.blocks[:1000]


def linear(g, x, m=256, kind=Type.Q8_0):
    return g.mul_mat(g.weight(g.random.normal(0, 1 / 16, (m, 256)), kind), x)


def with_bias_and_residual(g):
    x = g.sqr(g.input((2, 256)))
    return g.add(g.add(linear(g, x), g.weight((256,))), x)


def gate_and_up(g):
    x = g.sqr(g.input((2, 256)))
    return g.geglu_split(linear(g, x), linear(g, x))


def experts(g, kind=Type.Q8_0, down_kind=Type.Q8_0):
    x, ids = g.sqr(g.input((2, 1, 256))), g.cache(np.array([[3, 0], [1, 3]]), Type.I32)

    def with_biases(x, kind):
        stack = g.weight(g.random.normal(0, 1 / 16, (4, 256, 256)), kind)
        return g.add_id(g.mul_mat_id(stack, x, ids), g.weight((4, 256)), ids)

    hidden = g.swiglu_oai(with_biases(x, kind), with_biases(x, kind), 1.702, 7.0)
    return with_biases(hidden, down_kind)


@pytest.mark.parametrize("build", [with_bias_and_residual, gate_and_up, experts])
def test_epilogues_join_their_products(device, capfd, build):
    assert_matches_ggml(device, build, 2 * PRODUCT)
    assert counts_in(capfd.readouterr().err)["computed"] == 1, "stock only squares x"


@pytest.mark.parametrize("has_experts", [False, True])
def test_side_scales_join_their_products(device, capfd, has_experts):
    assert_follows_side_scales(device, has_experts)
    assert counts_in(capfd.readouterr().err)["computed"] == 2, "stock only squares x"


def delta_net_inputs(g):
    """Its products lie far apart, and one has a bias after a reshape."""
    x, state = g.sqr(g.input((2, 256))), g.cache((2, 256), Type.F32)
    stored = g.expand(g.cpy(linear(g, x), state))
    return stored, g.add(g.reshape_3d(linear(g, x, 32), 32, 1, 2), g.weight((32,)))


def test_products_come_together_across_a_write_to_a_cache(device, capfd):
    assert_matches_ggml(device, delta_net_inputs, PRODUCT)
    assert counts_in(capfd.readouterr().err)["computed"] == 2, "stock only squares and copies"
    with graph_on(device) as g:
        g.schedule(*delta_net_inputs(g))
        names = [call("op_desc", node, result=ctypes.c_char_p) for node in g.nodes()]
    assert names == [b"SQR", b"MUL_MAT", b"MUL_MAT", b"ADD", b"CPY"]


def test_a_product_stays_behind_a_write_to_its_x(device):
    def build(g):
        x = g.cache((2, 256), Type.F32)
        before = g.expand(linear(g, x))
        g.expand(g.scale_inplace(x, -2.0))
        return before, linear(g, x)

    assert_matches_ggml(device, build, PRODUCT)


def counts_of_runs(device, capfd, build, runs):
    """Each run has another input, and must match ggml's CPU back end."""
    results = []
    for each in (cpu_device(), device):
        with graph_on(each) as g:
            y = build(g)
            g.schedule(y)
            x, first = g.contents[0]
            for i in range(runs):
                write(x, np.roll(np.frombuffer(first, np.float32), i).tobytes())
                assert g.compute() == 0
                results.append(floats(y))
    for ours, theirs in zip(results[runs:], results[:runs], strict=True):
        assert relative_error(ours, theirs) < 2 * PRODUCT
    return counts_in(capfd.readouterr().err)


def chain(g, kind=Type.Q8_0):
    return g.tanh(linear(g, g.tanh(linear(g, g.tanh(g.input((2, 256))), kind=kind)), kind=kind))


def test_a_graph_is_captured_once_and_replayed(device, capfd):
    counts = counts_of_runs(device, capfd, chain, 5)
    assert counts == {"launched": 2 * 3, "computed": 5 * 3, "quantized_products": 0, "replays": 0}


def test_a_captured_graph_is_one_chain(device, capfd):
    """The streams take five turns, and each but the first two follows one of its own."""
    driver = ctypes.CDLL("libcuda.so.1")
    removed = ctypes.c_uint.in_dll(driver, "removed_edges")
    before = removed.value
    counts_of_runs(device, capfd, chain, 3)
    assert removed.value - before == 3
    assert ctypes.c_uint.in_dll(driver, "instantiated_branches").value == 0


def test_graphs_can_be_turned_off_as_in_stock(device, capfd, monkeypatch):
    monkeypatch.setenv("GGML_CUDA_DISABLE_GRAPHS", "1")
    assert counts_of_runs(device, capfd, chain, 4)["launched"] == 4 * 3


@pytest.mark.parametrize("kind", [Type.F16, Type.IQ3_S])
def test_stock_keeps_floats_and_formats_that_would_grow(device, capfd, kind):
    counts = counts_of_runs(device, capfd, lambda g: chain(g, kind), 3)
    assert (counts["computed"], counts["replays"]) == (3 * 5, 2)


@pytest.mark.parametrize(("tokens", "is_ours"), [(3, False), (4, True), (16, True), (17, False)])
def test_a_router_is_ours_for_a_few_tokens(device, capfd, tokens, is_ours):
    def route(g):
        return g.add(linear(g, g.sqr(g.input((tokens, 256))), 32, Type.F32), g.weight((32,)))

    assert counts_of_runs(device, capfd, route, 1)["computed"] == (1 if is_ours else 3)


def test_a_piece_in_which_stock_waits_is_not_captured(device, capfd):
    counts = counts_of_runs(device, capfd, lambda g: experts(g, down_kind=Type.F16), 4)
    assert (counts["launched"], counts["quantized_products"]) == (2 + 4 * 2, 0)


def pinned_bytes_in(output):
    return sum(int(count) for count in re.findall(r"stand-in: pinned_bytes=(\d+)", output))


@pytest.mark.parametrize("can_pin", [True, False])
def test_uploads_pass_through_pinned_memory_in_order(device, capfd, monkeypatch, can_pin):
    """They overlap, go around the stages twice, and have their sources spoiled at once."""
    if not can_pin:
        monkeypatch.setenv("GGML_CUDA_NO_PINNED", "1")
    size, small = 20 << 20, 1001
    lengths = [size, 70_001, small, 8 << 20, (8 << 20) + 1, 5_000_003, 3 << 20, small, size - 7]
    lengths += [1_500_001] * 7
    random, expected = np.random.default_rng(7), np.zeros(size, np.uint8)
    with graph_on(device) as g:
        tensor = g.cache(np.zeros(size // 4), Type.F32)
        g.place()
        backend = g.own(call("backend_dev_init", device, None), "backend_free")
        snapshots = []
        for length in lengths:
            piece = random.integers(256, size=length, dtype=np.uint8)
            first = int(random.integers(size - length + 1))
            expected[first : first + length] = piece
            source = Pointer(piece.ctypes.data)
            call("backend_tensor_set_async", backend, tensor, source, first, length)
            piece[:] = 0
            arrived = np.zeros(size, np.uint8)
            call("backend_tensor_get_async", backend, tensor, Pointer(arrived.ctypes.data), 0, size)
            snapshots.append((arrived, zlib.crc32(expected)))
        call("backend_synchronize", backend)
        assert all(zlib.crc32(arrived) == wanted for arrived, wanted in snapshots)
    assert pinned_bytes_in(capfd.readouterr().err) == (sum(lengths) - 2 * small if can_pin else 0)


def test_uploads_are_right_with_both_kinds_of_stores(device):
    """The second kind is tried after 512 MiB."""
    size = (21 << 20) + 100
    source = np.random.default_rng(9).integers(256, size=size + 99, dtype=np.uint8)
    with graph_on(device) as g:
        tensor = g.cache(np.zeros(size // 4), Type.F32)
        g.place()
        backend = g.own(call("backend_dev_init", device, None), "backend_free")
        for skip in range(30):
            piece = Pointer(source.ctypes.data + skip)
            call("backend_tensor_set_async", backend, tensor, piece, 0, size)
            call("backend_synchronize", backend)
            assert zlib.crc32(read(tensor)) == zlib.crc32(source[skip : skip + size])


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_weight_on_the_host_is_staged_unless_it_is_pinned(device, capfd, is_pinned):
    random = np.random.default_rng(8)
    x, values = random.normal(size=(16, 256)), random.normal(size=(1100, 256))
    with graph_on(device) as g:
        y = g.mul_mat(g.host_weight(values, Type.F32, is_pinned), g.input(x))
        g.schedule(y)
        assert g.compute() == 0
        assert relative_error(floats(y), (x @ values.T).ravel()) < 1e-5
    assert pinned_bytes_in(capfd.readouterr().err) == (0 if is_pinned else 4 * values.size)


# ---- Whole models ----


@pytest.fixture(scope="module")
def back_ends(tmp_path_factory):
    """A folder in which llama.cpp finds the stand-in among its own back ends."""
    folder = tmp_path_factory.mktemp("back_ends")
    for library in (STAND_IN, newest() / "bin/libggml-cpu.so", newest() / "bin/libggml-rpc.so"):
        (folder / library.name).symlink_to(library)
    return folder


@pytest.fixture(scope="module")
def logits(tmp_path_factory, back_ends):
    program = Logits(newest(), tmp_path_factory.mktemp("logits"))
    program.libraries = back_ends
    return program


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    @cache
    def write_model(name):
        path = folder / f"{name}.gguf"
        script = Path(__file__).parents[2] / "benchmarks/synth_gguf.py"
        run(sys.executable, script, "--preset", name, "--type", "q8_0", path)
        return path

    return write_model


@cache
def in_f32(model):
    reader, path = gguf.GGUFReader(model), model.with_suffix(".f32")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    values = ((each.name, gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors)
    models.finish(writer, values, Type.F32)
    return path


def assert_like_stock(logits, model, *options, bound=FLOAT, **environment):
    """Gives the output. Stock is the stand-in alone."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        expected, _ = logits.of(in_f32(model), *options)
        _, stock_output = logits.of(model, *options)
        actual, output = logits.of(model, *options, device=CUDA)
    assert counts_in(stock_output)["quantized_products"] > 0
    assert splits_in(output) == splits_in(stock_output) != set()
    assert relative_error(actual, expected) < bound
    return output


def assert_has_taken_all(output, name="Packmul0"):
    assert re.search(rf"packmul: {name} .+ products of [1-9]\d* weights from .+ CUDA", output)
    assert counts_in(output)["quantized_products"] == 0


@pytest.mark.parametrize("name", ["tiny-gemma3", "tiny-qwen35moe", "tiny-gpt-oss"])
def test_a_model_gives_stocks_logits(logits, model_of, name):
    assert_has_taken_all(assert_like_stock(logits, model_of(name)))


@pytest.mark.parametrize("options", ["flash=1 cache=q8_0 sequences=2", "device=CUDA0"])
def test_stocks_options_keep_working(logits, model_of, options):
    assert_has_taken_all(assert_like_stock(logits, model_of("tiny"), *options.split()))


def test_stock_multiplies_the_weights_that_it_copies_in_for_a_prompt(logits, model_of):
    output = assert_like_stock(logits, model_of("tiny"), "layers=2", "repack=0", bound=INT8)
    assert counts_in(output)["quantized_products"] == 7
    assert "takes over the products of 8 weights" in output


@pytest.mark.parametrize("options", [[], ["split=tensor", "flash=1"]], ids=["layers", "tensors"])
def test_two_devices_on_one_card(logits, model_of, options):
    output = assert_like_stock(logits, model_of("tiny"), *options, GGML_CUDA_DEVICES="2")
    assert_has_taken_all(output, "Packmul1")


def test_behind_the_rpc_server(logits, model_of, back_ends, monkeypatch):
    expected, _ = logits.of(in_f32(model_of("tiny")))
    monkeypatch.chdir(back_ends)
    with serving(*launcher(), newest() / "bin/ggml-rpc-server", "--device", "CUDA0") as server:
        actual, _ = logits.of(model_of("tiny"), f"rpc=127.0.0.1:{server.port}")
    assert "Packmul0 (A stand-in) takes over the products" in server.output
    assert relative_error(actual, expected) < FLOAT


@pytest.fixture
def kernels_of_a_server(back_ends, monkeypatch, tmp_path):
    """Gives those that were compiled while it loaded, and those compiled during requests."""
    monkeypatch.chdir(back_ends)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def serve(architecture, *options, **environment):
        model = tmp_path / "model.gguf"
        models.write_random(model, architecture)
        command = [newest() / "bin/llama-server", "-m", model, "-c", 256, "-ub", 64, "-t", 1]
        with serving(*launcher(), *command, "-np", 2, *options, **environment) as server:
            ask(server.port, "health")
            early = set(tmp_path.glob("packmul/cuda/*/*.kernel"))
            for length in (1, 3, 14, 27, 45, 100):
                request = {"prompt": [5 + length] * length, "n_predict": 3, "ignore_eos": True}
                assert ask(server.port, "completion", request)["tokens_predicted"] == 3
        assert "leaves everything" not in server.output
        assert "--rpc" in options or "takes over the products" in server.output
        return early, set(tmp_path.glob("packmul/cuda/*/*.kernel")) - early

    return serve


@pytest.mark.parametrize("options", [[], ["-sm", "tensor", "-fa", "on"]], ids=["layers", "tensors"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3moe"])
def test_a_server_compiles_only_while_it_loads(kernels_of_a_server, architecture, options):
    early, late = kernels_of_a_server(
        architecture, *options, GGML_CUDA_DEVICES="2" if options else "1"
    )
    assert early and not late


def test_a_server_without_a_warm_up_compiles_only_while_it_loads(kernels_of_a_server):
    early, late = kernels_of_a_server("qwen2", "--no-warmup")
    assert any(b"pack.cu" in kernel.read_bytes()[:16] for kernel in early) and not late


def test_a_server_with_experts_on_the_host_compiles_only_while_it_loads(kernels_of_a_server):
    early, late = kernels_of_a_server("qwen3moe", "--cpu-moe")
    assert early and not late


def test_helpers_are_not_pinned_with_a_caller_that_openmp_binds(back_ends, monkeypatch, tmp_path):
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        pytest.skip("there is only one core")
    monkeypatch.chdir(back_ends)
    model = tmp_path / "model.gguf"
    monkeypatch.setattr(models, "TINY", replace(models.TINY, hidden=4096))
    models.write_random(model, "qwen2", Type.F32)
    command = [newest() / "bin/llama-server", "-m", model, "-c", 256, "-ub", 64, "-ngl", 1]
    with serving(*launcher(), *command, "-np", 2, OMP_PROC_BIND="true") as server:
        ask(server.port, "health")
        ask(server.port, "completion", {"prompt": [5] * 40, "n_predict": 1})
        threads = Path(f"/proc/{server.pid}/task").iterdir()
        helpers = [int(each.name) for each in threads if (each / "comm").read_text() == "packmul\n"]
        assert len(os.sched_getaffinity(server.pid)) == 1
        assert helpers and all(os.sched_getaffinity(helper) == cores for helper in helpers)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3moe"])
def test_an_rpc_worker_compiles_for_prompts_while_it_loads(kernels_of_a_server, architecture):
    """The client places the tensors, so which nodes are fused may still change with the batch."""
    with serving(*launcher(), newest() / "bin/ggml-rpc-server", "--device", "CUDA0") as worker:
        address = f"127.0.0.1:{worker.port}"
        early, _ = kernels_of_a_server(architecture, "--rpc", address, "--device", "RPC0")
    assert any(b"mma.cu" in kernel.read_bytes()[:16] for kernel in early)
    assert "takes over the products" in worker.output and "leaves everything" not in worker.output


@pytest.mark.parametrize(
    ("reason", "environment"),
    [
        ("NVRTC", {"PACKMUL_NVRTC": "/nowhere/libnvrtc.so"}),
        ("7.5", {"PACKMUL_EMULATOR_CARDS": "7.5"}),
        ("compile", {"PACKMUL_EMULATOR_REPLACE": "KERNEL(", "PACKMUL_EMULATOR_BY": "@("}),
    ],
)
def test_without_kernels_stock_does_everything(logits, model_of, tmp_path, reason, environment):
    expected, _ = logits.of(model_of("tiny"))
    failing = CUDA | environment | {"XDG_CACHE_HOME": str(tmp_path)}
    actual, output = logits.of(model_of("tiny"), device=failing)
    (line,) = [line for line in own_lines(output) if "Packmul0" in line]
    assert re.match(rf"packmul: Packmul0 leaves everything to .+ CUDA back end: .*{reason}", line)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("= @", "cannot compile pack.cu"), ("= 1 ^ values[tile]", "wrong bytes")],
    ids=["no kernel", "a wrong kernel"],
)
def test_the_host_packs_alike_if_the_card_cannot(logits, model_of, tmp_path, fault, reason):
    """The card is tried once, and not again for each weight."""
    expected, _ = logits.of(model_of("tiny"), device=CUDA)
    edit = {"PACKMUL_EMULATOR_REPLACE": "= values[tile]", "PACKMUL_EMULATOR_BY": fault}
    edit["XDG_CACHE_HOME"] = str(tmp_path)
    actual, output = logits.of(model_of("tiny"), device=CUDA | edit)
    assert_has_taken_all(output)
    (warning,) = re.findall(r"the host packs q8_0, since .+", output)
    assert reason in warning
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("options", [[], ["split=tensor", "flash=1"]], ids=["layers", "tensors"])
def test_the_card_packs_a_models_weights(logits, model_of, tmp_path, options):
    variables = CUDA | {"XDG_CACHE_HOME": str(tmp_path), "GGML_CUDA_DEVICES": "2"}
    _, output = logits.of(model_of("tiny"), *options, device=variables)
    kernels = tmp_path.glob("packmul/cuda/*/*.kernel")
    assert any(b"pack.cu" in each.read_bytes()[:16] for each in kernels)
    assert "the host packs" not in output


def test_nothing_is_leaked_on_the_card(logits, model_of):
    """A profile makes the plug-in close a device that is no longer used."""
    strict = CUDA | {"PACKMUL_PROFILE": "1", "PACKMUL_EMULATOR_ALLOW_LEAKS": "0"}
    assert_has_taken_all(logits.of(model_of("tiny"), device=strict)[1])


@pytest.mark.parametrize(
    ("wanted", "option", "names"),
    [
        ("cuda", [], ["Packmul0", "Packmul1"]),
        ("cuda:0", [], ["Packmul0", "Packmul1"]),
        ("auto", ["-dev", "CUDA1"], ["CUDA0", "CUDA1"]),
        ("cuda:1", [], ["CUDA0", "CUDA1"]),
    ],
)
def test_the_names_without_preloading(back_ends, wanted, option, names):
    """Both devices are on the only card."""
    variables = {"GGML_BACKEND_PATH": str(plugin()), "GGML_CUDA_DEVICES": "2"}
    command = [newest() / "bin/llama-bench", *option, "--list-devices"]
    _, output = attempt(*command, cwd=back_ends, PACKMUL_DEVICE=wanted, **variables)
    assert re.findall(r"^  (\w+): A stand-in", output, re.MULTILINE) == names
    assert ("cards from cuda:0 to cuda:0" in output) == (wanted == "cuda:1")
