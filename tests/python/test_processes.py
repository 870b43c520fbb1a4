"""The GIL, forks and the interpreter's exit, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

EMULATOR = Path(os.environ["PACKMUL_TEST_RELEASE"], "tests/cuda")

PRELUDE = """
import os, signal, sys, threading, warnings
import packmul
from reference import assert_close, normal, q8_0

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
context = packmul.Context(sys.argv[1], threads=2)
(weight, values), x = q8_0(context, 256, 256), normal(16, 256)
expected = x @ values.T

def check(weight):
    assert_close(packmul.matmul(x, weight, precision="f32"), expected)

def multiply_forever():
    started = threading.Semaphore(0)
    def loop():
        while True:
            packmul.matmul(x, weight, precision="f32")
            started.release()
    threading.Thread(target=loop, daemon=True).start()
    started.acquire()

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(300)  # A hang then fails the test.
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, device="cpu"):
    """Without ASan, whose own locks do not survive a fork."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["PYTHONPATH"] = f"{os.environ['PACKMUL_TEST_RELEASE']}/python"
    environment["OPENBLAS_NUM_THREADS"] = "1"
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + dedent(script), device],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_gil_is_released():
    run("""
        sys.setswitchinterval(1000)  # The other thread runs only if this one lets go.
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait()), daemon=True).start()
        go.set()
        for _ in range(100_000):
            if not ran:
                packmul.matmul(x, weight)
        assert ran
    """)


def test_a_child_uses_the_cpu_after_its_parent_has():
    run("""
        def work():
            check(weight)
            check(q8_0(context, 256, 256)[0])
        check(weight)
        in_child(work)
        work()
    """)


def test_forking_while_another_thread_multiplies():
    run("""
        multiply_forever()
        for _ in range(5):
            in_child(lambda: check(weight))
    """)


def test_a_child_is_refused_its_parents_gpu(gpu):
    script = """
        def work():
            check(q8_0(packmul.Context("cpu"), 256, 256)[0])
            try:
                check(weight)
            except RuntimeError as error:
                print(error, flush=True)
            globals().update(weight=None, context=None)
            os._exit(0)  # The driver's own handlers are not meant for a child.
        check(weight)
        in_child(work)
        check(weight)
    """
    assert "'spawn'" in run(script, gpu.device.id)


@pytest.mark.skipif(not EMULATOR.exists(), reason="the emulator needs x86-64 Linux")
def test_auto_takes_cuda(monkeypatch):
    """The emulator ends the process with an error if a rule is broken or an object is leaked."""
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{EMULATOR}/driver:{EMULATOR}/nvrtc", prepend=":")
    script = """
        import pickle
        def refused():
            try:
                check(weight)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        print(context.device.id, flush=True)
        check(pickle.loads(pickle.dumps(weight)))
        assert_close(packmul.gather(weight, [5, 1]), values[[5, 1]])
        step, resident = packmul.Recording(context), packmul.asarray(x, context=context)
        y = packmul.matmul(resident, weight, precision="f32", recording=step)
        for factor in 1, 2, 3:  # From the second run on, it is a graph.
            resident[...] = factor * x
            step.run()
            assert_close(y.numpy(), factor * expected)
        in_child(refused)
        packmul.set_default_context(None)
        del context, weight, step, resident, y
    """
    device, refusal = run(script, "auto").splitlines()
    assert device == "cuda:0" and "'spawn'" in refusal


def test_exit_with_live_objects_and_a_busy_daemon(context):
    script = """
        class Late:
            def __del__(self, matmul=packmul.matmul, write=os.write):
                write(1, b"%d" % matmul(self.x, self.weight, precision="f32").size)
        late = Late()
        late.cycle, late.weight, late.x = late, weight, packmul.asarray(x, context=context)
        step = packmul.Recording(context)
        y = packmul.matmul(x, weight, precision="f32", recording=step)
        step.run()
        sys.last_to_go = step, y, weight
        del late
        multiply_forever()
    """
    assert run(script, context.device.id) == "4096"
