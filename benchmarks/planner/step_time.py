"""Calibrates on the CPU, and then predicts and measures plans that the fit never saw.

The plans come from a generator of this script's own. Pairs are plans for the same tables.
A plan's time is the fastest of runs that lie far apart, because a shared machine has slow spells.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
from pathlib import Path
from statistics import median, quantiles

import command
from report import Target, print_targets
from specs import Json

PLANS = 4


def random_model(rng: random.Random, preset: Path) -> Json:
    tables = [
        {
            "name": f"t{index}",
            "num_embeddings": rng.randrange(5_000, 80_000),
            "embedding_dim": rng.choice([16, 24, 32, 48, 64, 96, 128]),
            "pooling": rng.choice(["sum", "mean"]),
            "pooling_factor": round(1 + rng.expovariate(1 / 8), 1),
            "access": {"zipf": round(rng.uniform(0.7, 1.25), 2)},
        }
        for index in range(rng.randrange(2, 10))
    ]
    optimizer = rng.choice(["sgd", "adagrad", "rowwise_adagrad", "adam"])
    return {
        "topology": {"hardware": str(preset)},
        "training": {"global_batch_size": rng.randrange(4, 24) * 128, "optimizer": optimizer},
        "tables": tables,
    }


def force_random_plan(rng: random.Random, spec: Json) -> None:
    ranks = spec["topology"]["world_size"] = rng.choice([1, 2])
    cached_share = rng.choice([0, 0.5, 1])
    for table in spec["tables"]:
        split = rng.choice(["table_wise", "row_wise", "column_wise"][: 1 if ranks == 1 else 3])
        constraints: Json = {"sharding_types": [split], "compute_kernels": ["fused"]}
        if split == "table_wise":
            constraints["ranks"] = [rng.randrange(ranks)]
        if split == "column_wise":
            constraints["min_partition"] = table["embedding_dim"] // 2
        if rng.random() < cached_share:
            constraints["compute_kernels"] = ["fused_uvm_caching"]
            constraints["cache_load_factor"] = round(rng.uniform(0.2, 0.6), 2)
        table["constraints"] = constraints


def step_ms(args: argparse.Namespace, spec: Path, plan: Path) -> float:
    run = ["run", spec, plan, "--backend", "cpu", "--threads", 1]
    return float(command.answer(args, *run, "--warmup", 30, "--steps", 21)["step_ms"])


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("--models", type=int, default=20, help="with 4 plans each (default: 20)")
    parser.add_argument("--passes", type=int, default=5, help="runs of each (default: 5)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    preset = args.folder / "this_machine.json"
    fitted = command.answer(
        args, "calibrate", "--backend=cpu", "--ranks=2", "--threads=1", "-o", preset
    )
    timing = fitted["topology"]["timing"]
    print(f"Calibrated on {timing['calibrated_on']}, median error {timing['fit_error']:.1%}.")

    rng = random.Random(args.seed)
    planned = []
    for model in range(args.models):
        spec = random_model(rng, preset)
        for index in range(PLANS):
            force_random_plan(rng, spec)
            planned.append(command.planned(args, f"step_time.{model}.{index}", spec))
    passes = [[step_ms(args, *plan[:2]) for plan in planned] for _ in range(args.passes)]
    runs = list(zip(*passes, strict=True))
    times = [
        (plan["estimate"]["cost_ms"], min(own))
        for (_, _, plan), own in zip(planned, runs, strict=True)
    ]
    errors = [abs(predicted / measured - 1) for predicted, measured in times]
    right = []
    for first in range(0, len(times), PLANS):
        by_measurement = sorted(times[first : first + PLANS], key=lambda plan: plan[1])
        for faster, slower in itertools.combinations(by_measurement, 2):
            if slower[1] > 1.1 * faster[1]:
                right.append(faster[0] < slower[0])

    noise = median(abs(own[0] / own[-1] - 1) for own in runs)
    print(f"Two runs of one plan differ by {noise:.1%} at the median.")
    typical = median(
        abs(predicted / median(own) - 1) for (predicted, _), own in zip(times, runs, strict=True)
    )
    print(f"Against each plan's middle run instead of its fastest, the error is {typical:.1%}.")
    print(
        f"{len(errors)} unseen plans; nine in ten are within {quantiles(errors, n=10)[-1]:.1%}.\n"
    )
    share = sum(right) / len(right)
    return print_targets(
        [
            Target("Median error: at most 10%", f"{median(errors):.1%}", median(errors) <= 0.1),
            Target(
                "The faster of two plans over 10% apart is picked: at least 90%",
                f"{share:.1%} of {len(right)} pairs",
                share >= 0.9,
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
