"""Runs `rowstow plan` and TorchRec's planner side by side, and prints Markdown.

Costs are predicted by TorchRec's estimators, on modelled miss curves. Times are measured: the
median of whole `rowstow` processes, against one `plan()` call of TorchRec's.
Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import math
import statistics
import subprocess
import sys
import time

import command
import referee
import report
import torchrec_planner
from specs import dumps
from workloads import WORKLOADS


def measure(name: str, args: argparse.Namespace) -> report.Result:
    spec = WORKLOADS[name]()
    spec_path, plan_path = args.folder / f"{name}.json", args.folder / f"{name}.plan.json"
    spec_path.write_text(dumps(spec))

    times = []
    for _ in range(max(1, args.repeats)):
        words = command.plan_command(args, spec_path, plan_path)
        start = time.perf_counter()
        run = subprocess.run(words, capture_output=True, text=True, check=False)
        times.append(time.perf_counter() - start)
    peer = None if args.skip_torchrec else torchrec_planner.run(spec, args.time_limit)
    common = (name, len(spec["tables"]), spec["topology"]["world_size"], statistics.median(times))
    if run.returncode != 0:
        fault = f"exit status {run.returncode}: {(run.stderr or run.stdout).strip()}"
        return report.Result(*common, [fault], peer)

    plan = json.loads(plan_path.read_text())
    verdict = referee.score(spec, plan)
    return report.Result(
        *common,
        verdict.faults,
        peer,
        cost_ms=verdict.cost_ms or math.inf,
        stated_cost_ms=plan["estimate"]["cost_ms"],
        stated_bound_ms=plan["estimate"].get("lower_bound_ms", 0.0),
    )


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=["*"], help="names or patterns: 'dcnv2*'")
    parser.add_argument("--repeats", type=int, default=3, help="runs of rowstow (default: 3)")
    parser.add_argument("--skip-torchrec", action="store_true", help="use TorchRec only to score")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=240,
        metavar="SECONDS",
        help="for each run of TorchRec's planner; 0 for none (default: 240)",
    )
    args = parser.parse_args()
    for pattern in args.workloads:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no workload matches {pattern}; they are {', '.join(WORKLOADS)}")

    print(report.header(report.COLUMNS), flush=True)
    results = []
    for name in WORKLOADS:
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.workloads):
            results.append(measure(name, args))
            print(report.row(results[-1]), flush=True)
    print()
    for result in results:
        for fault in result.faults[:5]:
            print(f"{result.name}: {fault}", file=sys.stderr)
    return report.print_targets(report.targets(results))


if __name__ == "__main__":
    sys.exit(main())
