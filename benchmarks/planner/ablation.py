"""What each technique of the search is worth on the 16 workloads, as Markdown.

Figures are predicted costs above each workload's reference lower bound, under `torchrec`.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from statistics import fmean

import command
from report import KNOWN, Target, header, line, print_targets
from workloads import WORKLOADS, written

TECHNIQUES = ["prices", "annealing", "option_changes", "all_widths", "cache_sizing", "plateau"]
TECHNIQUES += ["exact_search", "tidying"]
VARIANTS = [
    "--proposer greedy",
    "--proposer scaleup",
    "--proposer auto",
    *(f"--without {technique}" for technique in TECHNIQUES),
    "--effort 0.1",
    "--effort 10",
]
BUDGET_SEARCHES = ["luus_jaakola", "binary", "grid"]


def gaps(args: argparse.Namespace, specs: list[Path], flags: str, seeds: int = 1) -> list[float]:
    def gap(spec: Path, seed: int) -> float:
        plan = command.answer(args, "plan", spec, *flags.split(), "--seed", seed, *args.flags)
        return float(plan["estimate"]["cost_ms"] / KNOWN[spec.stem]["lower_bound_ms"] - 1)

    return [gap(spec, seed) for spec in specs for seed in range(seeds)]


def cells(values: list[float]) -> list[str]:
    return [f"{fmean(values):.2%}", f"{max(values):.2%}"]


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="for the budget search (default: 20)")
    args = parser.parse_args()
    specs = [written(name, args.folder) for name in WORKLOADS]

    print(header(["Flags", "Mean gap", "Worst gap"]))
    for flags in VARIANTS:
        print(line([f"`{flags}`", *cells(gaps(args, specs, flags))]), flush=True)

    offload = [spec for spec in specs if spec.stem.endswith("_offload")]
    print(f"\n{len(offload)} offload workloads, 16 probes, {args.seeds} seeds:\n")
    print(header(["Budget search", "Before local search: mean", "Worst", "After: mean", "Worst"]))
    before = {}
    for method in BUDGET_SEARCHES:
        flags = f"--budget-search {method}"
        before[method] = gaps(args, offload, f"{flags} --proposer scaleup", args.seeds)
        after = gaps(args, offload, flags, args.seeds)
        print(line([f"`{method}`", *cells(before[method]), *cells(after)]), flush=True)
    print()
    ours, binary = fmean(before["luus_jaakola"]), fmean(before["binary"])
    wording = "Luus-Jaakola beats binary search before local search"
    return print_targets([Target(wording, f"{ours:.2%} against {binary:.2%}", ours < binary)])


if __name__ == "__main__":
    sys.exit(main())
