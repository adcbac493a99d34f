"""Holds the planner to its targets under the `native` cost model.

Costs are predicted; times are measured. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import copy
import json
import sys
from statistics import fmean, median

import command
from report import Target, header, line, print_targets
from small_specs import small_spec
from specs import Json
from workloads import NATIVE_WORKLOADS, example, written


def workload_targets(args: argparse.Namespace) -> list[Target]:
    print(header(["Workload", "Cost, ms", "Gap", "Under stress, ms", "Other seeds", "Time, s"]))
    gaps, times, spreads = [], [], []
    for name in NATIVE_WORKLOADS:
        spec, plan = written(name, args.folder), args.folder / f"{name}.native.plan.json"
        native = "--set=cost_model=native"
        words = [*command.plan_command(args, spec, plan), native]
        times.append(median(command.usage_of(words).seconds for _ in range(args.repeats)))
        estimate = json.loads(plan.read_text())["estimate"]
        stressed = command.answer(args, "check", spec, plan, native)["stressed_cost_ms"]
        costs = [estimate["cost_ms"]]
        for seed in range(1, args.seeds):
            other = command.answer(args, "plan", spec, native, *args.flags, f"--seed={seed}")
            costs.append(other["estimate"]["cost_ms"])
        gaps.append(estimate["gap"])
        spreads.append(max(costs) / min(costs) - 1)
        cells = [f"{costs[0]:.3f}", f"{gaps[-1]:.2%}", f"{stressed:.3f}", f"{spreads[-1]:.2%}"]
        print(line([name, *cells, f"{times[-1]:.2f}"]), flush=True)
    print()
    return [
        Target("Mean gap: at most 3%", f"{fmean(gaps):.2%}", fmean(gaps) <= 0.03),
        Target("Worst gap: at most 10%", f"{max(gaps):.2%}", max(gaps) <= 0.1),
        Target("Seeds differ: by at most 2%", f"{max(spreads):.2%}", max(spreads) <= 0.02),
        Target("Slowest workload: at most 3 s", f"{max(times):.2f} s", max(times) <= 3),
    ]


def small_target(args: argparse.Namespace) -> Target:
    gaps = []
    for seed in range(args.small_specs):
        path = args.folder / "small.json"
        path.write_text(json.dumps(small_spec(seed)))
        answer = command.answer(args, "plan", path, *args.flags, negative_too=True)
        if answer["status"] != "infeasible":
            gaps.append(answer["estimate"]["gap"] if "estimate" in answer else float("inf"))
    near = sum(gap <= 0.1 for gap in gaps)
    return Target(
        "Small specs within 10%: nine in ten", f"{near} of {len(gaps)}", near >= 0.9 * len(gaps)
    )


def flatter_target(args: argparse.Namespace) -> Target:
    """DLRM-DCNv2 with 16 times its rows, behind a dense model that hides the smallest caches."""
    ratios = []
    for world_size in (16, 32):
        spec: Json = example("dlrm_dcnv2", world_size)
        spec["training"]["dense_ms"] = 10
        for table in spec["tables"]:
            table["num_embeddings"] *= 16
        flatter = copy.deepcopy(spec)
        flatter["defaults"]["access"]["zipf"] -= 0.15
        _, plan, _ = command.planned(args, "stated", spec)
        path, _, fresh = command.planned(args, "flatter", flatter)
        kept = command.answer(args, "check", path, plan, negative_too=True)
        ratios.append(kept["cost_ms"] / fresh["estimate"]["cost_ms"])
    return Target(
        "Flatter ids: at most 1.5 times a fresh plan", f"{max(ratios):.2f}", max(ratios) <= 1.5
    )


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each (default: 3)")
    parser.add_argument("--seeds", type=int, default=2, help="for each workload (default: 2)")
    parser.add_argument("--small-specs", type=int, default=40, help="how many (default: 40)")
    args = parser.parse_args()
    return print_targets([*workload_targets(args), small_target(args), flatter_target(args)])


if __name__ == "__main__":
    sys.exit(main())
