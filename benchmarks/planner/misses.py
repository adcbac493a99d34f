"""Compares predicted miss shares with those that `rowstow run` counts on the CPU.

Zipf ids are counted in steady state. Traces, of one id a line with ids from 0, are profiled and
then replayed whole, with cold misses on both sides.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import command
from report import Target, header, line, print_targets
from specs import Json

EXPONENTS = [0.7, 0.9, 1.05, 1.3]
LOAD_FACTORS = [None, 0.1, 0.2, 0.35, 0.5]  # None is the floor


def one_cached_table(rows: int, batch: int) -> Json:
    # Behind so long a dense step nothing is worth caching, so the planner keeps to the floor.
    training = {"batch_size": batch, "optimizer": "sgd", "dense_ms": 1000}
    return {
        "topology": {"hardware": "h100-80gb", "world_size": 1},
        "training": training,
        "tables": [{"name": "t", "num_embeddings": rows, "embedding_dim": 4}],
    }


def compare(args: argparse.Namespace, label: str, spec: Json, *run: object) -> list[bool]:
    cells, close = [], []
    for factor in LOAD_FACTORS:
        constraints = {"compute_kernels": ["fused_uvm_caching"], "cache_load_factor": factor}
        spec["tables"][0]["constraints"] = constraints
        spec_path, plan_path, plan = command.planned(args, "misses", spec)
        report = command.answer(args, "run", spec_path, plan_path, "--backend", "cpu", *run)
        table = report["tables"][0]
        counted, predicted = (
            table[k] / table["unique_lookups"] for k in ("misses", "predicted_misses")
        )
        close.append(abs(predicted - counted) <= max(0.05 * counted, 0.01))
        floor = "" if factor else f" at {plan['tables'][0]['cache_load_factor']:.3f}"
        cells.append(f"{100 * predicted:.1f} / {100 * counted:.1f}{floor}")
    print(line([label, *cells]), flush=True)
    return close


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    args = parser.parse_args()

    print("Miss share in percent: predicted / counted.\n")
    print(header(["Ids", *(str(factor or "Floor") for factor in LOAD_FACTORS)]))
    close = []
    for exponent in EXPONENTS:
        spec = one_cached_table(100_000, 2048)
        spec["tables"][0]["access"] = {"zipf": exponent}
        # Half a table of Zipf 1.3 rows takes about 2,000 steps to be seen.
        close += compare(args, f"Zipf {exponent}", spec, "--warmup", 5000, "--steps", 500)
    for trace in args.traces:
        bare, profiled = args.folder / "bare.json", args.folder / "profiled.json"
        rows = max(map(int, trace.read_text().split())) + 1
        bare.write_text(json.dumps(one_cached_table(rows, 256)))
        command.answer(
            args,
            "profile",
            trace,
            "--spec",
            bare,
            "--column",
            "t=1",
            "--cold-misses=count",
            "-o",
            profiled,
        )
        spec = json.loads(profiled.read_text())
        close += compare(args, trace.name, spec, "--trace", f"t={trace}")
    print()
    wording = "Within 5% relative, or 1 point"
    return print_targets([Target(wording, f"{sum(close)} of {len(close)}", all(close))])


if __name__ == "__main__":
    sys.exit(main())
