"""Several ranks under torchrun."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
from twins import DEVICE

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/two_tower/train.py"


def launch(count, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    prefix = [*torchrun, f"--nproc-per-node={count}"] if count > 1 else []
    done = subprocess.run(
        [sys.executable, "-B", *prefix, *arguments], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_ranks_train_as_pytorch_does_and_their_checkpoints_load_on_one_and_three(tmp_path):
    launch(2, ranks.__file__, "train", tmp_path)
    launch(3, ranks.__file__, "load", tmp_path)
    ranks.load(tmp_path)


def test_two_hosts_of_two_ranks_relay_rows_and_train_as_pytorch_does():
    launch(4, ranks.__file__, "relay")


@pytest.mark.parametrize("count", [1, 2])
def test_the_example_learns_as_much_as_embedding_bags_do_and_is_served_in_int8(count, tmp_path):
    export = tmp_path / "tables.safetensors"
    printed = launch(count, EXAMPLE, "--quick", "--device", DEVICE.type, "--export", export)
    plain, ours, served = map(float, re.findall(r"AUC (0\.\d+)", printed))
    assert plain > 0.7
    assert ours == pytest.approx(plain, abs=0.005)
    assert served == pytest.approx(ours, abs=0.002)
