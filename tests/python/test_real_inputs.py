"""Every route on what real models give some of their layers, against float64."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import emulation
import gguf
import mlx.core as mx
import numpy as np
import pytest

# Those on which rounding x in plain blocks does worst, and those that meet the largest activations.
LAYERS = {
    "GPT-2": ["transformer.h.2.attn.c_attn", "transformer.h.2.mlp.c_proj"],
    "SmolLM2": ["model.layers.12.self_attn.v_proj", "model.layers.11.mlp.down_proj"],
}
ROWS, TOKENS = 64, 24
RELEASE = Path(os.environ["PACKMUL_TEST_RELEASE"]) / "packmul"
PLAIN_FLOATS = ("f32", "f16", "bf16")
ROUNDING_KERNELS = ("vector_i8", "tiled_i8", "direct", "matrix_f16")
CUDA_ROUNDING_KERNELS = ("gemv", "skinny", "skinny_exact", "wgmma")
CUDA_LIBRARIES = ":".join(str(RELEASE.parent / "tests/cuda" / each) for each in ("driver", "nvrtc"))
CUDA_EMULATOR = (
    {} if os.environ.get("PACKMUL_TEST_GPU") == "cuda" else {"LD_LIBRARY_PATH": CUDA_LIBRARIES}
)
BOUNDS = {"f32": 1e-5, "f16": 1e-3, "int8": 2e-2}
needs_cuda = pytest.mark.skipif(
    not (RELEASE.parent / "tests/cuda").exists(), reason="the emulator needs x86-64 Linux"
)


@pytest.fixture(scope="module")
def layers(real_model):
    """Each one's first rows of weights, and its input for the first tokens."""
    found = {}
    for title, names in LAYERS.items():
        model = real_model(title, "f32", passages=1)
        found |= {n: (model.weights[n].values[:ROWS], model.inputs[n][:TOKENS]) for n in names}
    return found


def save(weight, folder):
    if weight.format == "mlx_affine8":
        parts = dict(zip(["w.weight", "w.scales", "w.biases"], weight.arrays, strict=True))
        mx.save_safetensors(str(folder / "model.safetensors"), parts)
        (folder / "config.json").write_text('{"quantization": {"bits": 8, "group_size": 64}}')
        return folder
    writer = gguf.GGUFWriter(folder / "model.gguf", "test")
    writer.add_tensor("w.weight", weight.arrays[0], raw_dtype=weight.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def command(device, *arguments):
    words = [*arguments, "--device", device, "--json"]
    if device == "metal":
        result = emulation.emulate(os.environ["PACKMUL"], *words)
    else:
        env = os.environ | (CUDA_EMULATOR if device == "cuda" else {})
        words = [RELEASE, *words]
        result = subprocess.run(words, capture_output=True, text=True, check=False, env=env)
    assert result.returncode == 0, result.stderr
    assert "Vulkan validation" not in result.stderr
    return json.loads(result.stdout)


class Layer:
    """One weight and its input as files, with their product in float64."""

    def __init__(self, matrix, x, name, cpu, folder):
        folder.mkdir()
        self.weight, self.folder = accuracy.store(matrix, name, cpu), folder
        self.model, self.exact = save(self.weight, folder), x @ self.weight.values.T.astype("f8")
        np.save(folder / "x.npy", x)

    def routes(self, device):
        words = [self.model, "--tensor", "w.weight", "-n", str(TOKENS), "--estimates"]
        (product,) = command(device, "explain", *words)["products"]
        return [route for route in product["candidates"] if not route["declined"]]

    def difference(self, device, route):
        output = self.folder / f"{route}.npy"
        files = ["--input", self.folder / "x.npy", "--output", output]
        command(device, "run", self.model, "--tensor", "w.weight", *files, "--route", route)
        return np.load(output) - self.exact


def test_rounding_in_plain_blocks_would_fail_on_them(layers):
    def error(matrix, x, block):
        blocks = x.reshape(-1, block)
        steps = np.abs(blocks).max(axis=1, keepdims=True) / 127
        lost = (np.round(blocks / steps) * steps - blocks).reshape(x.shape)
        return np.linalg.norm(lost @ matrix.T) / np.linalg.norm(x @ matrix.T)

    assert error(*layers["transformer.h.2.attn.c_attn"], 256) > BOUNDS["int8"]
    assert error(*layers["model.layers.12.self_attn.v_proj"], 16) > BOUNDS["int8"]


@pytest.mark.parametrize(
    ("device", "name"),
    [(device, name) for device in ("cpu", "vulkan") for name in accuracy.FORMATS]
    + [pytest.param("metal", name, marks=emulation.needs_emulator) for name in accuracy.FORMATS]
    + [pytest.param("cuda", name, marks=needs_cuda) for name in ("q4_K", "mlx_affine8", "f32")],
)
def test_routes(layers, cpu, device, name, tmp_path, request):
    """Emulated GPUs are slow to compile, so they take one format on all routes and the others on
    one route of each kernel that rounds."""
    gpu = request.getfixturevalue("gpu") if device == "vulkan" else None
    emulated = device == "metal" or (gpu is not None and gpu.device.kind == "software_gpu")
    emulated = emulated or (device == "cuda" and bool(CUDA_EMULATOR))
    kernels = CUDA_ROUNDING_KERNELS if device == "cuda" else ROUNDING_KERNELS
    trials = []
    for title, (matrix, x) in layers.items():
        layer = Layer(matrix, x, name, cpu, tmp_path / title)
        routes = layer.routes(device) if layer.weight.format == name else []
        if emulated and name != "q8_0":
            routes = {r["family"]: r for r in routes if r["family"] in kernels}.values()
        trials += [(title, layer, route) for route in routes]
    assert trials

    def run(trial):
        title, layer, route = trial
        bound = min(BOUNDS[route["precision"]], 1e-3 if name in PLAIN_FLOATS else 1)
        error = np.linalg.norm(layer.difference(device, route["route"]))
        error /= np.linalg.norm(layer.exact)
        return None if error < bound else f"{title} on {route['route']}: {error:.1e}"

    with ThreadPoolExecutor(1 if emulated else None) as pool:
        assert not list(filter(None, pool.map(run, trials)))


@pytest.mark.parametrize("name", ["q8_0", "mlx_affine8"])
def test_matrix_units_keep_the_small_weights_that_meet_massive_activations(
    layers, cpu, gpu, name, tmp_path
):
    """GPT-2's first token has activations in the thousands, whose products nearly cancel. Only
    a real GPU can fail with MLX's f32 scales, since lavapipe skips rounding them to f16."""
    layer = Layer(*layers["transformer.h.2.mlp.c_proj"], name, cpu, tmp_path / "layer")
    routes = {route["family"]: route["route"] for route in layer.routes("vulkan")}
    if "direct" not in routes:
        pytest.skip("the device has no matrix units")
    quick, exact = (layer.difference("vulkan", routes[f])[0] for f in ("direct", "direct_f16"))
    # Both round each weight and each activation to f16 once, so their errors are alike.
    assert np.linalg.norm(quick) < 2 * np.linalg.norm(exact)
