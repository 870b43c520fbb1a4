"""The harness itself: a failure, a skip, an empty run and a sanitizer's finding are not passes."""

import sys

import pytest
from shell import BUILD, LINK_FLAGS, SOURCE, attempt, run

PASSED, FAILED, SKIPPED = 0, 1, 77

CMOCKA_PROGRAM = """
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <cmocka.h>
static void *volatile memory;
static void first(void **state) { %s; }
static void second(void **state) { %s; }
int main(void) {
    const struct CMUnitTest one[] = {cmocka_unit_test(first)}, two[] = {cmocka_unit_test(second)};
    cmocka_run_group_tests(one, NULL, NULL);
    return cmocka_run_group_tests(two, NULL, NULL);
}
"""


def run_test(*command, no_skips=""):
    script = SOURCE / "scripts/run-test"
    return attempt(script, BUILD / "test-env.sh", *command, PACKMUL_TEST_NO_SKIPS=no_skips)


def run_cmocka(folder, first, second, flags=()):
    (folder / "main.c").write_text(CMOCKA_PROGRAM % (first, second))
    run("cc", folder / "main.c", "-o", folder / "main", "-lcmocka", *flags)
    return run_test(folder / "main")


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("", "", PASSED),
        ("skip()", "", SKIPPED),
        ("skip()", "fail()", FAILED),
        ("fail()", "", FAILED),
        ("exit(0)", "", FAILED),
    ],
)
def test_cmocka_outcomes(tmp_path, first, second, status):
    assert run_cmocka(tmp_path, first, second).returncode == status


@pytest.mark.parametrize(
    ("bodies", "status"),
    [
        (["pass"], PASSED),
        (["pass", "pytest.skip()"], SKIPPED),
        (["pytest.skip()", "assert False"], FAILED),
        ([], FAILED),
    ],
    ids=["pass", "skip", "fail", "empty"],
)
def test_pytest_outcomes(tmp_path, bodies, status):
    tests = "".join(f"def test_{index}(): {body}\n" for index, body in enumerate(bodies))
    (tmp_path / "test_sample.py").write_text(f"import pytest\n{tests}")
    assert run_test(sys.executable, "-m", "pytest", "--color=no", tmp_path).returncode == status


@pytest.mark.parametrize(
    ("reasons", "status"),
    [
        (["no device"], FAILED),
        (["gpt2 cannot be downloaded"], SKIPPED),
        (["gpt2 cannot be downloaded", "no device"], FAILED),
    ],
    ids=["other", "model", "both"],
)
def test_ci_allows_only_the_skip_for_a_missing_model(tmp_path, reasons, status):
    tests = "".join(f"def test_{i}(): pytest.skip({r!r})\n" for i, r in enumerate(reasons))
    (tmp_path / "test_sample.py").write_text(f"import pytest\n{tests}")
    command = [sys.executable, "-m", "pytest", "-rs", "--color=no", tmp_path]
    assert run_test(*command, no_skips="1").returncode == status


def test_ci_allows_no_skip_in_c(tmp_path):
    assert run_cmocka(tmp_path, "skip()", "").returncode == SKIPPED
    assert run_test(tmp_path / "main", no_skips="1").returncode == FAILED


@pytest.mark.skipif(not LINK_FLAGS, reason="built without sanitizers")
def test_the_suppressions_leave_leak_detection_on(tmp_path):
    leak = "for (int i = 0; i < 8; i++) memory = malloc(100)"
    result = run_cmocka(tmp_path, leak, "", LINK_FLAGS)
    assert result.returncode == FAILED
    assert "LeakSanitizer: detected memory leaks" in result.stdout
