"""The GIL and Ctrl-C."""

import signal
import subprocess
import sys
import threading

import pytest

import rowstow

# The search would take hours, so the program ends only if it is cancelled.
ENDLESS = """
import signal, sys, threading, time
import rowstow

spec = rowstow.Spec(
    topology={"hardware": "h100-80gb", "world_size": 16},
    training={"batch_size": 512, "optimizer": "sgd"},
    defaults={"embedding_dim": 64},
    tables=[
        {"name": f"t{i}", "num_embeddings": 10**5 * i, "pooling_factor": i % 37 + 1}
        for i in range(1, 300)
    ],
)

def press_ctrl_c():
    time.sleep(0.3)  # what follows needs the GIL
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=press_ctrl_c).start()
"""


@pytest.mark.parametrize(
    "call",
    [
        "rowstow.plan(spec, effort=10000)",
        "rowstow.whatif(spec, vary={'training.batch_size': range(500, 520)}, effort=10000)",
    ],
)
def test_other_threads_run_and_ctrl_c_cancels(call):
    run = subprocess.run(
        [sys.executable, "-c", ENDLESS + call], capture_output=True, text=True, timeout=120
    )
    assert run.returncode == -signal.SIGINT
    assert "_core." in run.stderr and run.stderr.endswith("KeyboardInterrupt\n")


def test_progress_runs_on_the_calling_thread_and_its_exception_cancels(spec):
    calls = []

    def stop(stage, done):
        calls.append((threading.get_ident(), type(stage), 0 <= done <= 1))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        rowstow.plan(spec, progress=stop, threads=2)
    assert calls == [(threading.get_ident(), str, True)]
