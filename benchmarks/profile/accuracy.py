"""Compares `rowstow profile` with libCacheSim's LRU on traces of one id a line, with ids from 0.

Cold misses count on both sides. Exits 1 if an exact curve is over 0.5 points off on average. The
last column forces sampling on a small trace, to show what a far smaller sample than usual costs.
"""

from __future__ import annotations

import sys
from pathlib import Path

import libcachesim
import numpy as np

from profiling import Ids, argument_parser, cache_sizes, points_apart, profile


def simulated_miss_share(ids: Ids, batch: int, size: int) -> float:
    """A batch's distinct rows are all looked up first, and then cached in a random order."""
    rng = np.random.default_rng(0)
    cache = libcachesim.LRU(size, hashpower=16)
    request = libcachesim.Request()
    misses = lookups = 0
    for start in range(0, len(ids) - batch + 1, batch):
        rows = list(set(ids[start : start + batch].tolist()))
        rng.shuffle(rows)
        lookups += len(rows)
        for request.obj_id in rows:
            misses += cache.find(request, update_cache=False) is None
        for request.obj_id in rows:
            cache.get(request)
    return misses / lookups


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 256, 4096], help="ids each")
    parser.add_argument("--tracked-rows", type=int, default=4096, help="for the sampled run")
    args = parser.parse_args()

    print("Differences from libCacheSim in percentage points: mean (largest).\n")
    print(f"| Trace | Rows | Ids per batch | Exact | Tracking {args.tracked_rows:,} rows |")
    print("|---|---|---|---|---|")
    worst = 0.0
    for trace in args.traces:
        ids = np.loadtxt(trace, dtype=np.int64)
        rows = int(ids.max()) + 1
        sizes = cache_sizes(len(np.unique(ids)), 12)
        for batch in args.batches:
            simulated = np.array([simulated_miss_share(ids, batch, int(size)) for size in sizes])
            cells = []
            for flag in ("--exact", f"--tracked-rows={args.tracked_rows}"):
                found = profile(args.rowstow, trace, rows, batch, flag, "--cold-misses=count")
                ours = found.misses_at(sizes / rows)
                mean, largest = points_apart(ours, simulated)
                worst = max(worst, mean if flag == "--exact" else 0)
                cells.append(f"{mean:.2f} ({largest:.2f})")
            print(f"| {trace.name} | {rows:,} | {batch:,} | {' | '.join(cells)} |", flush=True)
    return 1 if worst > 0.5 else 0


if __name__ == "__main__":
    sys.exit(main())
