"""Finds `rowstow` and runs it."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from specs import Json

BUILD = Path(__file__).resolve().parents[2] / "build"


def program(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} does not exist; `make command` builds it")
    return Path(text).resolve()


def folder(text: str) -> Path:
    Path(text).mkdir(parents=True, exist_ok=True)
    return Path(text).resolve()


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rowstow", type=program, default=str(BUILD / "release/bin/rowstow"))
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for `rowstow plan`: --flags='--threads 1'"
    )
    parser.add_argument(
        "--folder", type=folder, default=str(BUILD / "workloads"), help="receives specs and plans"
    )
    return parser


def plan_command(args: argparse.Namespace, spec: Path, plan: Path) -> list[str]:
    return [str(args.rowstow), "plan", str(spec), "-o", str(plan), *args.flags]


def answer(args: argparse.Namespace, *words: object, negative_too: bool = False) -> Json:
    """The document of a command that must succeed, or else answer no."""
    line = [str(args.rowstow), *map(str, words), "--json"]
    run = subprocess.run(line, capture_output=True, text=True, check=False)
    if run.returncode not in ((0, 1) if negative_too else (0,)):
        raise SystemExit(f"{shlex.join(line)}: exit status {run.returncode}\n{run.stdout}")
    document: Json = json.loads(run.stdout)
    return document


def planned(args: argparse.Namespace, name: str, spec: Json) -> tuple[Path, Path, Json]:
    """The files of a spec and of its plan, and the plan."""
    spec_path, plan_path = args.folder / f"{name}.json", args.folder / f"{name}.plan.json"
    spec_path.write_text(json.dumps(spec))
    return spec_path, plan_path, answer(args, "plan", spec_path, "-o", plan_path, *args.flags)


class Usage(NamedTuple):
    seconds: float
    peak_mib: float


def usage_of(words: list[str], status: int = 0) -> Usage:
    """Through GNU time, because a direct child's peak would start from this process's own."""
    with tempfile.NamedTemporaryFile("r") as record:
        timed = ["time", "--quiet", "--format=%e %M", f"--output={record.name}"]
        run = subprocess.run([*timed, *words], capture_output=True, text=True, check=False)
        if run.returncode != status:
            raise SystemExit(f"{shlex.join(words)}: exit status {run.returncode}\n{run.stderr}")
        seconds, peak_kib = map(float, record.read().split())
    return Usage(seconds, peak_kib / 1024)
