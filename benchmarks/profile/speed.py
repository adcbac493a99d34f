"""Measures `rowstow profile` on generated binary traces: speed, peak memory and sampling error.

Its peer is libCacheSim's LRU, which gives one point of the curve in a pass, on the start of the
same trace. Exits 1 below 20 million ids a second, over 256 MiB, or over 0.5 points of mean error.
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

import libcachesim
import numpy as np

from profiling import ROWS, Ids, argument_parser, cache_sizes, points_apart, profile, zipf_ids

PEER_IDS = 5_000_000
PEER_CACHE_ROWS = 100_000
# Zipf exponent and ids per batch.
CASES = [(1.3, 65_536), (1.05, 65_536), (1.05, 1_000_000), (1.05, 1024), (0.7, 65_536)]


def peer_ids_per_second(ids: Ids, path: Path) -> float:
    layout = [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")]
    records = np.zeros(len(ids), dtype=layout)
    records["id"], records["size"] = ids, 1
    records.tofile(path)
    reader = libcachesim.TraceReader(str(path), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
    cache = libcachesim.LRU(PEER_CACHE_ROWS, hashpower=18)
    start = time.perf_counter()
    cache.process_trace(reader)
    return len(ids) / (time.perf_counter() - start)


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--ids", type=int, default=25_000_000, help="in each trace")
    args = parser.parse_args()

    print(f"{args.ids:,} int64 ids into {ROWS:,} rows; the whole process, best of 3.\n")
    print(
        "| Zipf | Ids per batch | Distinct rows | Method | M ids/s | vs libCacheSim | Peak MiB "
        "| Error in points: mean (largest) |\n|---|---|---|---|---|---|---|---|"
    )
    met = True
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.i64"
        for exponent, batch in CASES:
            ids = zipf_ids(args.ids, exponent)
            ids.astype("<i8", copy=False).tofile(trace)
            peer = peer_ids_per_second(ids[:PEER_IDS], Path(folder) / "peer.bin")
            runs = [profile(args.rowstow, trace, ROWS, batch) for _ in range(3)]
            ours = min(runs, key=lambda run: run.seconds)
            exact = profile(args.rowstow, trace, ROWS, batch, "--exact")
            at = cache_sizes(exact.distinct_rows, 200) / ROWS
            mean, largest = points_apart(ours.misses_at(at), exact.misses_at(at))
            speed = args.ids / ours.seconds
            met = met and speed >= 20e6 and ours.peak_mib < 256 and mean <= 0.5
            print(
                f"| {exponent} | {batch:,} | {exact.distinct_rows:,} "
                f"| {'exact' if ours.exact else 'sampled'} | {speed / 1e6:.0f} "
                f"| {speed / peer:.1f}x | {ours.peak_mib:.0f} | {mean:.2f} ({largest:.2f}) |",
                flush=True,
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
