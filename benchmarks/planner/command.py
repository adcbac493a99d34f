"""Finds `rowstow` and builds its command line."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"


def program(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} does not exist; `make command` builds it")
    return Path(text).resolve()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rowstow", type=program, default=str(BUILD / "release/bin/rowstow"))
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for `rowstow plan`: --flags='--threads 1'"
    )
    parser.add_argument(
        "--folder", type=Path, default=BUILD / "workloads", help="receives the specs and plans"
    )


def plan_command(args: argparse.Namespace, spec: Path, plan: Path) -> list[str]:
    return [str(args.rowstow), "plan", str(spec), "-o", str(plan), *args.flags]
