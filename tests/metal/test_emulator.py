"""The emulator's verdict means something only if it fails wrong kernels and wrong host code."""

import pytest
from emulation import FAULT, FINDING, barriers, needs_emulator, packmul

pytestmark = needs_emulator

VECTOR = "--case hard/one-tile --route vector_r16_t16_w128"
MATRIX = "--case hard/k-96 -n 50 --route matrix_f16_r64_t32_s1"
SPLIT = "--case hard/one-tile --route matrix_f16_r64_t32_s4"
# For each file that has barriers, a check that needs them.
CHECKS = {
    "weights.metal": f"{VECTOR} --type iq4_nl",
    "tile.metal": VECTOR,
    "matrix.metal": MATRIX,
    "auxiliary.metal": "--case experts/shared-input -n 5 --route vector_r32_t8_w128",
    "rows.metal": "--case rounding/per-token -n 1 --route vector_r16_t1_w128",
}


def check(line, cache, **settings):
    return packmul(f"check --device metal --quick {line}", cache, **settings)


def is_caught(line, cache, **settings):
    """As a wrong output, or a wild access that follows from one, in one order or the other."""
    results = (check(line, cache, backwards=order, **settings) for order in (0, 1))
    return any(
        (result.returncode == 1 and "FAILED" in result.stdout) or result.returncode == FINDING
        for result in results
    )


@pytest.mark.parametrize("line", [*CHECKS.values(), SPLIT])
def test_these_checks_pass_with_nothing_changed(line, vetted):
    assert [check(line, vetted, backwards=order).returncode for order in (0, 1)] == [0, 0]


@pytest.mark.parametrize("barrier", barriers())
def test_each_barrier_is_missed(barrier, vetted):
    assert is_caught(CHECKS[barrier.partition(":")[0]], vetted, ignored_barrier=barrier)


def test_a_barrier_that_is_removed_from_the_source(vetted):
    barrier = "(call, sums);\n            threadgroup_barrier(mem_flags::mem_threadgroup);"
    assert is_caught(MATRIX, vetted, replace=barrier, by="(call, sums);")


def test_a_missing_barrier_between_dispatches(vetted):
    assert is_caught(SPLIT, vetted, no_memory_barriers=1)


SWAPPED = {
    "replace": "*w_buffer [[buffer(BIND_W)]], \\\n    device const uchar *x_buffer",
    "by": "*x_buffer [[buffer(BIND_W)]], \\\n    device const uchar *w_buffer",
}


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        (SWAPPED, FINDING, "AddressSanitizer: heap-buffer-overflow"),
        (
            {"replace": "[[buffer(BIND_X)]]", "by": "[[buffer(9)]]"},
            FAULT,
            "multiply_vector: nothing is bound for x_buffer at index 9",
        ),
        (
            {"replace": "X(0, CODE)", "by": "X(40, CODE)"},
            FAULT,
            "function constant CODE has no value",
        ),
        (
            {"replace": "* partials_per_warp());", "by": "* partials_per_warp() + 1U);"},
            FINDING,
            "AddressSanitizer: heap-buffer-overflow",
        ),
        (
            {"replace": "    store_partials(", "by": "    if (call.number < 64U) store_partials("},
            FAULT,
            "threads diverge",
        ),
    ],
    ids=["swapped buffers", "wrong index", "wrong constant", "overrun", "divergent barrier"],
)
def test_a_wrong_kernel(edit, status, words, vetted):
    result = check(VECTOR, vetted, **edit)
    assert (result.returncode, words in result.stderr) == (status, True), result.stderr
