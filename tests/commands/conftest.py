"""Tests of the built command as a process. ROWSTOW_COMMAND names another than the dev build's."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def command():
    return str(Path(os.environ.get("ROWSTOW_COMMAND", ROOT / "build/dev/bin/rowstow")).resolve())


@pytest.fixture
def rowstow(command, tmp_path):
    def run(*words, status=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path, **options}
        done = subprocess.run([command, *map(str, words)], text=True, check=False, **options)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def rowstow_json(rowstow):
    return lambda *words, **options: json.loads(rowstow(*words, "--json", **options).stdout)
