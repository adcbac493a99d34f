"""Plans the workloads under the `native` cost model. Costs are predicted; times are measured."""

from __future__ import annotations

import json
import sys
from statistics import fmean, median

import command
from report import Target, header, line, print_targets
from workloads import NATIVE_WORKLOADS, written


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each (default: 3)")
    args = parser.parse_args()

    print(header(["Workload", "Cost, ms", "Gap", "Time, s"]))
    gaps, times = [], []
    for name in NATIVE_WORKLOADS:
        plan = args.folder / f"{name}.native.plan.json"
        words = command.plan_command(args, written(name, args.folder), plan)
        words += ["--set", "cost_model=native"]
        times.append(median(command.usage_of(words).seconds for _ in range(args.repeats)))
        estimate = json.loads(plan.read_text())["estimate"]
        gaps.append(estimate["gap"])
        cells = [f"{estimate['cost_ms']:.3f}", f"{gaps[-1]:.2%}", f"{times[-1]:.2f}"]
        print(line([name, *cells]), flush=True)
    print()
    return print_targets(
        [
            Target("Mean gap: at most 5%", f"{fmean(gaps):.2%}", fmean(gaps) <= 0.05),
            Target("Slowest workload: at most 3 s", f"{max(times):.2f} s", max(times) <= 3),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
