"""Ctrl-C, a closed pipe and a full disk each end a command cleanly, and leave no partial file."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

SPEC = Path(__file__).resolve().parents[2] / "configs/examples/small_offload.json"
SWEEP = ["whatif", SPEC, "--vary", "training.batch_size=256,512"]
WRITERS = {
    "plan": ["plan", SPEC, "--effort", "0", "-o"],
    "report": ["plan", SPEC, "--effort", "0", "--html"],
    "sweep page": [*SWEEP, "--effort", "0", "--html"],
    "sweep sheet": [*SWEEP, "--effort", "0", "--csv"],
    "profile": ["profile", "-", "--rows", "9", "--lookups-per-batch", "2", "-o"],
}


def as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def output(tmp_path):
    """A file that must still be whole, and alone in its folder, when the test ends."""
    path = tmp_path / "output"
    path.write_text("precious")
    yield path
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "precious"


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk(rowstow, output, writer):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    done = rowstow(*WRITERS[writer], output, input="1\n2\n3\n1\n", status=3, preexec_fn=limit_files)
    assert f"error: {output}: cannot write" in done.stderr


def test_a_full_standard_output(rowstow):
    with Path("/dev/full").open("w") as full:
        assert "stdout: cannot write" in rowstow("plan", SPEC, stdout=full, status=3).stderr


@pytest.mark.parametrize("words", [["plan", SPEC], ["plan", SPEC, "--json"], SWEEP, ["--help"]])
def test_a_closed_pipe(rowstow, words):
    reader, writer = os.pipe()
    os.close(reader)
    try:
        assert rowstow(*words, stdout=writer, status=-signal.SIGPIPE).stderr == ""
    finally:
        os.close(writer)


@pytest.mark.parametrize(
    "words",
    [
        ["plan", SPEC.with_name("dlrm_dcnv2_offload.json"), "--effort", "1000", "-o"],
        ["calibrate", "--backend", "cpu", "--trials", "10000", "--scale", "0.1", "-o"],
        WRITERS["profile"],
    ],
    ids=lambda words: words[0],
)
def test_ctrl_c(command, output, words):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([command, *words, output], preexec_fn=as_in_a_terminal, **pipes) as child:
        time.sleep(0.5)  # any moment must do; this one is in the midst of the work
        child.send_signal(signal.SIGINT)
        assert child.wait() == -signal.SIGINT
        assert child.communicate() == (b"", b"")


def test_ctrl_c_lets_a_save_finish(command, rowstow, tmp_path):
    rowstow("plan", SPEC, "-o", "plan.json")
    run = ["run", SPEC, "plan.json", "--backend=cpu", "--steps=1"]
    words = [command, *run, "--save=saved"]
    with subprocess.Popen(words, cwd=tmp_path, preexec_fn=as_in_a_terminal) as child:
        while child.poll() is None and not (tmp_path / "saved").exists():
            time.sleep(0.001)
        child.send_signal(signal.SIGINT)
        assert child.wait() in (0, -signal.SIGINT)  # 0 if the save outran the signal
    assert len(list((tmp_path / "saved").iterdir())) == 2
    rowstow(*run, "--load=saved")
