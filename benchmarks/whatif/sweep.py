"""Times the sizing study of docs/whatif.md, and 100 scenarios of a seeded 200-table spec.

The sweep runs on a terminal with a short search, and then at the default effort, to measure what
the short search gives away. Needs numpy. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pty
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

VARIATIONS = [
    "topology.hardware=a100-80gb,h100-80gb",
    "topology.world_size=4,8,16,24,32",
    "training.batch_size=1024,2048",
    "tables[*].num_embeddings=x0.5,x1,x1.5,x2,x4",
]
STUDY = [
    *("--find=cheapest", "--min-samples-per-s=3M", "--yearly-growth=60"),
    *(
        "--price=a100-80gb=1.8",
        "--price=h100-80gb=3",
        "--price=b200-180gb=5.5",
        "--price=gb200-nvl72=7",
    ),
]
ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    bar_draws: int
    costs_ms: list[float | None]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def sweep(command: list[str]) -> Run:
    terminal, stderr = pty.openpty()
    shown = b""
    start, cpu_start = time.perf_counter(), children_cpu_seconds()
    with tempfile.TemporaryFile() as output:
        environment = {**os.environ, "TERM": "xterm"}
        process = subprocess.Popen(command, stdout=output, stderr=stderr, env=environment)
        os.close(stderr)
        with contextlib.suppress(OSError):  # how Linux ends a terminal's input
            while chunk := os.read(terminal, 4096):
                shown += chunk
        os.close(terminal)
        if process.wait() != 0:
            sys.exit(f"error: rowstow whatif failed: {shown[-300:]!r}")
        seconds = time.perf_counter() - start
        output.seek(0)
        costs = [scenario["cost_ms"] for scenario in json.load(output)["scenarios"]]
    return Run(seconds, children_cpu_seconds() - cpu_start, shown.count(b"% "), costs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rowstow", default=str(ROOT / "build/release/bin/rowstow"))
    parser.add_argument("--models", nargs="+", default=["native", "torchrec"])
    parser.add_argument("--no-full", action="store_true", help="skip the sweeps at full effort")
    args = parser.parse_args()

    folder = ROOT / "build/workloads"
    name = "mixed200_8xh100_offload"
    maker = ROOT / "benchmarks/planner/workloads.py"
    subprocess.run([sys.executable, maker, folder, "--only", name], check=True)
    base = [args.rowstow, "whatif", str(folder / f"{name}.json"), "--json", "--threads", "2"]
    base += [f"--vary={variation}" for variation in VARIATIONS]

    example = str(ROOT / "configs/examples/ten_terabytes.json")
    study = sweep([args.rowstow, "whatif", example, "--json", "--threads=2", *STUDY])
    print(f"The 10 TB study: {study.seconds:.1f} s ({study.cpu_seconds:.1f} s of CPU)")

    met = study.seconds < 60
    for model in args.models:
        command = [*base, f"--set=cost_model={model}"]
        run = sweep([*command, "--effort=0.1"])
        fit = sum(cost is not None for cost in run.costs_ms)
        print(
            f"{model}: {len(run.costs_ms)} scenarios ({fit} fit) in {run.seconds:.1f} s"
            f" ({run.cpu_seconds:.1f} s of CPU); the bar was drawn {run.bar_draws} times"
        )
        met &= run.seconds < 15 and run.bar_draws > 0
        if args.no_full:
            continue
        full = sweep(command)
        pairs = zip(run.costs_ms, full.costs_ms, strict=True)
        excess = [short / best - 1 for short, best in pairs if short and best]
        print(
            f"  at effort 1: {full.seconds:.1f} s ({full.cpu_seconds:.1f} s of CPU); the short"
            f" search's plans are predicted to cost {statistics.median(excess):.1%} more at the"
            f" median and {max(excess):.1%} at most"
        )
    print(f"The study under 60 s, short sweeps under 15 s with a bar: {'yes' if met else 'NO'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
