"""Runs against whichever `rowstow` Python imports, beside the command of the same build."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

import rowstow

COMMAND = os.environ.get("ROWSTOW_COMMAND") or Path(sysconfig.get_path("scripts")) / "rowstow"


@pytest.fixture(scope="session")
def root():
    return Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def example(root):
    return root / "configs/examples/small_offload.json"


@pytest.fixture(scope="session")
def spec(example):
    return rowstow.Spec.load(example)


@pytest.fixture(scope="session")
def plan(spec):
    return rowstow.plan(spec)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command. It and the test share an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        return subprocess.run([COMMAND, *words], capture_output=True, text=True, check=False)

    return run
