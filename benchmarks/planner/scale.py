"""Measures the time and peak memory of `rowstow plan` on a very large seeded random spec.

Needs numpy and GNU time. Exits 1 if a target is missed.
"""

from __future__ import annotations

import json
import sys

import command
from report import Target, print_targets
from specs import dumps, random_spec


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("--tables", type=int, default=10_000)
    parser.add_argument("--world-size", type=int, default=1024)
    parser.add_argument("--oversubscription", type=float, default=2, help="weights / usable HBM")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cost-model", choices=["torchrec", "native"], default="torchrec")
    args = parser.parse_args()

    name = f"random{args.tables}_{args.world_size}xh100"
    spec, plan = (args.folder / f"{name}.{end}" for end in ("json", "plan.json"))
    document = random_spec(args.tables, args.world_size, args.oversubscription, args.seed)
    spec.write_text(dumps({**document, "cost_model": args.cost_model}))

    seconds, peak_mib = command.usage_of(command.plan_command(args, spec, plan))
    estimate = json.loads(plan.read_text())["estimate"]
    print(
        f"{args.tables:,} tables on {args.world_size:,} ranks: predicted cost"
        f" {estimate['cost_ms']:.3f} ms, lower bound {estimate.get('lower_bound_ms', 0):.3f} ms\n"
    )
    return print_targets(
        [
            Target("Time: under 20 s", f"{seconds:.2f} s", seconds < 20),
            Target("Peak memory: under 1 GiB", f"{peak_mib:.0f} MiB", peak_mib < 1024),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
