"""Predicts each log's whole curve from its first tenth. A log has one id a line, with ids from 0.

The error is taken at 100 evenly spaced cache sizes, up to the largest that the whole log measures.
Each log is tried as stored and shuffled, in a table of its own rows and in one 20 times as large.
Exits 1 if the fitted tail is on average further off than the floor of `--cold-misses count`.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

from profiling import argument_parser, points_apart, profile


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--batch", type=int, default=256, help="ids in each")
    args = parser.parse_args()

    print("Differences from the whole log's curve in percentage points: mean (largest).\n")
    print("| Log | Order | Rows | Default | `--cold-misses count` |\n|---|---|---|---|---|")
    means = []
    with tempfile.TemporaryDirectory() as folder:
        whole, start = Path(folder) / "whole.npy", Path(folder) / "start.npy"
        for trace, order, scale in itertools.product(args.traces, ("stored", "shuffled"), (1, 20)):
            ids = np.loadtxt(trace, dtype=np.int64)
            if order == "shuffled":
                np.random.default_rng(0).shuffle(ids)
            np.save(whole, ids)
            np.save(start, ids[: len(ids) // 10])
            rows = scale * (int(ids.max()) + 1)
            truth = profile(args.rowstow, whole, rows, args.batch)
            at = np.linspace(0, min(truth.measured_up_to, truth.distinct_rows / rows), 101)[1:]
            errors = [
                points_apart(
                    profile(args.rowstow, start, rows, args.batch, *flags).misses_at(at),
                    truth.misses_at(at),
                )
                for flags in ([], ["--cold-misses=count"])
            ]
            means.append([mean for mean, _ in errors])
            cells = " | ".join(f"{mean:.1f} ({largest:.1f})" for mean, largest in errors)
            print(f"| {trace.stem} | {order} | {rows:,} | {cells} |", flush=True)
    fitted, floor = np.mean(means, axis=0)
    print(f"| Mean | | | {fitted:.1f} | {floor:.1f} |")
    return 0 if fitted < floor else 1


if __name__ == "__main__":
    sys.exit(main())
