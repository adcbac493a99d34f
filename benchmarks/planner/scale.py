"""Measures the time and peak memory of `rowstow plan` on a very large seeded random spec.

Needs numpy and GNU time. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys

import command
from report import Target, print_targets
from specs import dumps, random_spec


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_arguments(parser)
    parser.add_argument("--tables", type=int, default=10_000)
    parser.add_argument("--world-size", type=int, default=1024)
    parser.add_argument("--oversubscription", type=float, default=2, help="weights / usable HBM")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    name = f"random{args.tables}_{args.world_size}xh100"
    spec, plan, usage = (args.folder / f"{name}.{end}" for end in ("json", "plan.json", "time"))
    document = random_spec(args.tables, args.world_size, args.oversubscription, args.seed)
    spec.write_text(dumps(document))

    # Through GNU time, because a direct child's peak would start from this process's own.
    timed = ["time", "--format=%e %M", f"--output={usage}"]
    run = subprocess.run(
        [*timed, *command.plan_command(args, spec, plan)], stdout=subprocess.DEVNULL, check=False
    )
    if run.returncode != 0:
        print(f"error: rowstow plan ended with status {run.returncode}", file=sys.stderr)
        return 1
    seconds, peak_kib = map(float, usage.read_text().split())
    estimate = json.loads(plan.read_text())["estimate"]
    print(
        f"{args.tables:,} tables on {args.world_size:,} ranks: predicted cost"
        f" {estimate['cost_ms']:.3f} ms, lower bound {estimate.get('lower_bound_ms', 0):.3f} ms\n"
    )
    return print_targets(
        [
            Target("Time: under 20 s", f"{seconds:.2f} s", seconds < 20),
            Target("Peak memory: under 1 GiB", f"{peak_kib / 1024:.0f} MiB", peak_kib < 2**20),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
