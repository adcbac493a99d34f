"""Times our C++ step on the CPU with the guards against NaN and infinity, and without them.

Both builds run in this process, in turns. Exits 1 if the guards cost 3% or more with any optimizer,
as the geometric mean over its cases.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import step_cases as cases

MOST_COST = 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="libbenchmark_step.so")
    parser.add_argument("--unguarded", type=Path, required=True, help="its build without guards")
    cases.add_case_options(parser, ["sgd", "adagrad", "rowwise_adagrad", "adam"], turns=12)
    args = parser.parse_args()

    print(cases.WORKLOAD)
    print("Measured ms a step (median).\n")
    cases.print_heading(["Guarded", "Unguarded", "Cost"])
    sound, ratios = True, {optimizer: list[float]() for optimizer in args.optimizers}
    for case in cases.cases_of(args):
        given = case.batches(), case.gradient()
        builds = {"guarded": args.library, "unguarded": args.unguarded}
        steps = {name: cases.NativeStep(case, path, *given) for name, path in builds.items()}
        ms, agree = cases.take_turns(steps, args.turns)
        del steps
        ratio = ms["guarded"] / ms["unguarded"]
        ratios[case.optimizer].append(ratio)
        times = [f"{time:.2f}" for time in ms.values()]
        cases.print_row([*case.cells(), *times, f"{ratio - 1:+.1%}"], agree)
        sound &= agree
    print()
    for optimizer, own in ratios.items():
        cost = statistics.geometric_mean(own) - 1
        print(f"{optimizer}: {cost:+.1%}")
        sound &= cost < MOST_COST
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
