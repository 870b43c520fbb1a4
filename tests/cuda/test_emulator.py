"""The emulator's verdict means something only if it fails wrong kernels and wrong host code.

Each test has a small kernel of its own, which is right until one piece of its text is replaced.
"""

import ctypes
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest

THREADS = 128
PRELUDE = f"""
struct Arguments {{ uint64_t w, y, zeros[126]; }};
KERNEL({THREADS}, 4)(CONSTANT_ARGUMENT Arguments args, CONSTANT_ARGUMENT TensorMap map) {{
    const uint32_t i = threadIdx.x, *w = global<uint32_t>(args.w);
    uint32_t *y = global<uint32_t>(args.y) + blockIdx.x * blockDim.x;
    uint32_t *shared = (uint32_t *)shared_memory();
    uint64_t *barrier = (uint64_t *)(shared + 256);
"""
# As a matrix, this has 8 rows of 64 f16s.
WORDS = np.random.default_rng(1).integers(-8, 9, 512).astype(np.float16).view(np.uint32)


class Config(ctypes.Structure):
    _fields_ = [("sizes", c_uint32 * 7), ("stream", c_void_p), ("attributes", c_void_p)]
    _fields_ += [("attribute_count", c_uint32)]


def array(kind, *values):
    return (kind * len(values))(*values)


def compile_image(folder, body, target):
    nvrtc = ctypes.CDLL(str(folder / "nvrtc/libnvrtc.so.13"))
    program, text = c_void_p(), ctypes.create_string_buffer(1 << 15)
    nvrtc.nvrtcCreateProgram(byref(program), f"{PRELUDE}{body}}}".encode(), b"k.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, 1, array(c_char_p, f"-arch={target}".encode()))
    (nvrtc.nvrtcGetProgramLog if failed else nvrtc.nvrtcGetCUBIN)(program, text)
    assert not failed, text.value.decode()
    return text


def launch(folder, body, w=WORDS, blocks=1, cluster=1, shared=1040, stride=128, **settings):
    """In a process of its own. Returns y, with a word for each thread."""
    leaves_out = settings.pop("leaves_out", None)
    os.environ.update({f"PACKMUL_EMULATOR_{k.upper()}": str(v) for k, v in settings.items()})
    driver = ctypes.CDLL(str(folder / "driver/libcuda.so.1"))

    def call(name, *arguments):
        assert name == leaves_out or getattr(driver, f"cu{name}")(*arguments) == 0, name

    is_hopper = "cards" not in settings
    context, module, function = c_void_p(), c_void_p(), c_void_p()
    source, target, y = c_uint64(), c_uint64(), np.zeros(blocks * THREADS, np.uint32)
    call("Init", 0)
    call("CtxCreate_v2", byref(context), 0, 0)
    call("MemAlloc_v2", byref(source), c_size_t(w.nbytes))
    call("MemAlloc_v2", byref(target), c_size_t(y.nbytes))
    call("MemcpyHtoD_v2", source, c_void_p(w.ctypes.data), c_size_t(w.nbytes))
    image = compile_image(folder, body, "sm_90a" if is_hopper else "sm_80")
    call("ModuleLoadData", byref(module), image)
    call("ModuleGetFunction", byref(function), module, b"run")
    call("FuncSetAttribute", function, 8, shared)

    room = ctypes.create_string_buffer(256)
    tensor_map = c_void_p((ctypes.addressof(room) + 127) // 128 * 128)
    if is_hopper:
        tensor = array(c_uint64, 64, 8), array(c_uint64, stride)
        box = array(c_uint32, 64, 8), array(c_uint32, 1, 1)
        call("TensorMapEncodeTiled", tensor_map, 1, 2, source, *tensor, *box, 0, 3, 0, 0)
    attribute = array(c_uint32, 4, 0, cluster, 1, 1)
    sizes = array(c_uint32, blocks, 1, 1, THREADS, 1, 1, shared)
    config = Config(sizes, None, ctypes.addressof(attribute), cluster > 1)
    arguments = array(c_uint64, source.value, target.value, *[0] * 126)
    parameters = array(c_void_p, ctypes.addressof(arguments), tensor_map)
    call("LaunchKernelEx", byref(config), function, parameters, None)
    call("MemcpyDtoHAsync_v2", c_void_p(y.ctypes.data), target, c_size_t(y.nbytes), None)
    call("StreamSynchronize", None)
    result = y.copy()
    call("ModuleUnload", module)
    call("MemFree_v2", source)
    call("MemFree_v2", target)
    call("CtxDestroy_v2", context)
    return result


@pytest.fixture
def run(emulator, capfd):
    def outcome(body, **options):
        """Returns y, or the emulator's report."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                return pool.submit(launch, emulator, body, **options).result()
            except BrokenProcessPool:
                return capfd.readouterr().err

    return outcome


PLAIN = """
    shared[i] = w[i];
    block_sync();
    wait_for_earlier_kernels();
    y[i] = shared[(i + 32) % 128];
"""
VECTORS = """
    uint4 four = *(const uint4 *)(w + i / 4 * 4);
    wait_for_earlier_kernels();
    y[i] = warp_read(four.y, 4);
"""
COPY = """
    wait_for_earlier_kernels();
    if (i % 4 == 0) copy_async(shared + i, w + i, true);
    commit_copies();
    wait_for_copies<0>();
    warp_sync();
    y[i] = shared[i];
"""
CLUSTER = """
    shared[i] = w[blockIdx.x * 128 + i];
    cluster_sync();
    wait_for_earlier_kernels();
    y[i] = as_bits(cluster_load((float4 *)shared + i / 4, 1 - blockIdx.x).x);
    cluster_sync(); // the last
"""
# A has ones on its diagonal, so the sums are B's transpose.
HOPPER = """
    wait_for_earlier_kernels();
    if (i == 0) barrier_init(barrier, 1), publish_barriers();
    block_sync();
    if (i == 0) barrier_expect(barrier, 1024), copy_box(shared, &map, 0, 0, barrier);
    barrier_wait(barrier, 0);
    uint32_t g = i % 32 / 4, one = i % 4 == g / 2 ? 0x3c00 << g % 2 * 16 : 0;
    uint32_t a[] = {one, 0, 0, one};
    float sums[4] = {};
    wgmma_begin();
    wgmma<8, false>(sums, a, shared, 2);
    wgmma_commit();
    wgmma_wait<0>();
    y[i] = as_bits(sums[3]);
"""
EACH = np.arange(THREADS)
B = WORDS.view(np.float16).reshape(8, 64).astype(np.float32).view(np.uint32)
PAIR = {"blocks": 2, "cluster": 2}
RIGHT = {
    PLAIN: WORDS[(EACH + 32) % 128],
    VECTORS: WORDS[EACH // 32 * 32 + 5],
    COPY: WORDS[:128],
    CLUSTER: WORDS[(np.arange(256) ^ 128) // 4 * 4],
    HOPPER: B[EACH % 4 * 2 + 1, 32 + EACH % 32 // 4 + 8],
}


def planted(run, body, old, new, **options):
    assert old in body
    return run(body.replace(old, new), **(PAIR if body is CLUSTER else {}), **options)


@pytest.mark.parametrize("backwards", [0, 1])
@pytest.mark.parametrize("body", RIGHT, ids=["plain", "vectors", "copy", "cluster", "hopper"])
def test_a_right_kernel(run, body, backwards):
    np.testing.assert_array_equal(planted(run, body, "", "", backwards=backwards), RIGHT[body])


WAIT, STORE = "    wgmma_wait<0>();\n", "    y[i] = as_bits(sums[3]);\n"
WRONG_RESULTS = {
    "no block barrier": (PLAIN, "block_sync();", "", 0),
    "no wait for a copy": (COPY, "wait_for_copies<0>", "wait_for_copies<1>", 0),
    "an uncommitted copy": (COPY, "commit_copies();", "", 0),
    "no warp barrier": (COPY, "warp_sync();", "", 1),
    "an early use of sums": (HOPPER, WAIT + STORE, STORE + WAIT, 0),
    "an early refill of B": (HOPPER, "wgmma_commit();", "wgmma_commit(); shared[i] = 0;", 0),
}


@pytest.mark.parametrize("name", WRONG_RESULTS)
def test_a_race_gives_a_wrong_result(run, name):
    body, old, new, backwards = WRONG_RESULTS[name]
    y = planted(run, body, old, new, backwards=backwards)
    assert y.shape == RIGHT[body].shape
    assert (y != RIGHT[body]).any()


FAULTS = {
    "outside the 1040 bytes of shared memory": (PLAIN, "shared[i] =", "shared[i + 133] ="),
    "outside every allocation": (PLAIN, "y[i]", "y[i + 1]"),
    "writes global memory before wait_for": (PLAIN, "wait_for_earlier_kernels();", ""),
    "reads more than weights": (PLAIN, "w[i]", "y[i]"),
    "is no multiple of 16": (VECTORS, "i / 4 * 4", "i / 2 * 2"),
    "in shared memory is no multiple of 16": (COPY, "shared + i,", "shared + i + 2,"),
    "lanes of a warp diverge": (COPY, "warp_sync();", "if (i % 2) warp_sync(); else warp_max(0);"),
    "has exited": (CLUSTER, "cluster_sync(); // the last", ""),
    "deadlock": (HOPPER, "barrier, 1024", "barrier, 2048"),
    "not published": (HOPPER, ", publish_barriers()", ""),
    "before a bulk copy from block 0 has landed": (HOPPER, "barrier_wait(barrier, 0);", ""),
    "no wgmma.fence": (HOPPER, "wgmma_begin();", ""),
    "registers of A changed": (HOPPER, "wgmma_commit();", "wgmma_commit(); a[1] = 1;"),
    "with a wgmma in flight": (HOPPER, "wgmma_commit();", ""),
    "as a whole warpgroup": (HOPPER, "wgmma_begin();", "if (i >= 96) return; wgmma_begin();"),
    "take more registers": (HOPPER, "wgmma_begin();", "take_registers<232>(); wgmma_begin();"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_wrong_kernel_is_reported(run, words):
    assert words in planted(run, *FAULTS[words])


def test_a_report_names_the_line(run):
    line = (PRELUDE + PLAIN).split("y[i]")[0].count("\n") + 1
    assert f"k.cu:{line}" in planted(run, PLAIN, "y[i]", "y[i + 1]")


WRONG_HOSTS = {
    "needs sm_90": (HOPPER, {"cards": 8.6}),
    "has no clusters": (PLAIN, {"cards": 8.6, **PAIR}),
    "has no 102400 bytes": (PLAIN, {"cards": 8.6, "shared": 102400}),
    "has not opted in": (PLAIN, {"shared": 49168, "leaves_out": "FuncSetAttribute"}),
    "cannot form clusters": (PLAIN, {"blocks": 3, "cluster": 2}),
    "stride is no multiple of 16": (HOPPER, {"stride": 136}),
    "no current context": (PLAIN, {"leaves_out": "CtxCreate_v2"}),
    "leaked 2 of the kind allocation": (PLAIN, {"leaves_out": "MemFree_v2"}),
}


@pytest.mark.parametrize("words", WRONG_HOSTS)
def test_a_wrong_host_is_reported(run, words):
    body, options = WRONG_HOSTS[words]
    assert words in run(body, **options)


def test_nothing_runs_until_the_host_waits(run):
    assert not run(PLAIN, leaves_out="StreamSynchronize").any()


@pytest.mark.parametrize("read", ["y[i]", "shared[i]"])
def test_unwritten_memory_is_poison(run, read):
    assert np.isnan(run(f"wait_for_earlier_kernels(); y[i] = {read};").view(np.float16)).all()


def test_an_f16_product_and_sum_round_once(run):
    """A product of 1.5 is often halfway between two f16s, and the least addend decides it."""
    random = np.random.default_rng(2)
    a, b, c = random.standard_normal((3, 64 * 2 * THREADS)).astype(np.float16)
    a[::2] *= 256
    b[::2], c[::2] = 1.5, np.copysign(2.0**-24, c[::2])
    w = np.stack([each.view(np.uint32) for each in (a, b, c)], axis=1)
    body = """wait_for_earlier_kernels();
        w += 3 * (blockIdx.x * blockDim.x + i);
        y[i] = half2_fma(w[0], w[1], w[2]);"""
    exact = a.astype(np.float64) * b + c
    assert (exact.astype(np.float16) != exact.astype(np.float32).astype(np.float16)).any()
    y = run(body, w=w, blocks=64).view(np.float16)
    np.testing.assert_array_equal(y, exact.astype(np.float16))
