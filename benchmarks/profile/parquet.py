"""Measures `rowstow profile --spec` on generated Parquet, at one size and at ten times that.

A sample has a user, who may be null, and a list of items. The peer is pyarrow, which only decodes
the same file. Time and memory are those of the whole command, with its Python reader. Exits 1 below
20 million ids a second, or if the larger file takes over 10% more memory.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from profiling import ROWS, zipf_ids

SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 8},
    "training": {"global_batch_size": 8192, "optimizer": "sgd"},
    "defaults": {"num_embeddings": ROWS, "embedding_dim": 64},
    "tables": [{"name": "user"}, {"name": "items"}],
}


def generated(count: int) -> tuple[pa.Table, int]:
    """About `count` ids, and their exact number."""
    draws = np.random.default_rng(0)
    offsets = np.cumsum([0, *draws.integers(0, 19, count // 10)], dtype=np.int32)
    samples = len(offsets) - 1
    ids = zipf_ids(samples + int(offsets[-1]), 1.05)
    users = pa.array(ids[:samples], mask=draws.random(samples) < 0.05)
    items = pa.ListArray.from_arrays(offsets, ids[samples:])
    return pa.table({"user": users, "items": items}), len(ids) - users.null_count


def note_peaks(process: int, peaks: dict[int, int]) -> None:
    """In KiB, of the process and its children."""
    with contextlib.suppress(OSError):
        for peak in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            peaks[process] = int(peak)
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            note_peaks(int(child), peaks)


def measured(trace: Path, spec: Path) -> tuple[float, float, float]:
    """Seconds, seconds of processor time, and MiB."""
    words = [sys.executable, "-m", "rowstow", "profile", str(trace), f"--spec={spec}", "-o", "-"]
    peaks: dict[int, int] = {}
    before = os.times()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        while run.poll() is None:
            note_peaks(run.pid, peaks)
            time.sleep(0.02)
        if run.returncode != 0:
            raise SystemExit(run.communicate()[1].decode())
    after = os.times()
    busy = sum(after[2:4]) - sum(before[2:4])
    return after.elapsed - before.elapsed, busy, sum(peaks.values()) / 1024


def decoding_seconds(trace: Path) -> float:
    start = time.perf_counter()
    for _ in pq.ParquetFile(trace).iter_batches(use_threads=False):
        pass
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=25_000_000, help="in the smaller file")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    args = parser.parse_args()

    table, ids = generated(args.ids)
    print(
        "| Ids | File, MiB | M ids/s | M ids per processor second | vs pyarrow alone | Peak MiB |"
    )
    print("|---|---|---|---|---|---|")
    speeds, peaks = [], []
    with tempfile.TemporaryDirectory() as folder:
        trace, spec = Path(folder) / "trace.parquet", Path(folder) / "spec.json"
        spec.write_text(json.dumps(SPEC))
        for copies in (1, 10):
            with pq.ParquetWriter(trace, table.schema) as writer:
                for _ in range(copies):
                    writer.write_table(table)
            os.sync()  # or writing the file back would take a core
            peer = decoding_seconds(trace)
            seconds, busy, peak = min(measured(trace, spec) for _ in range(args.repeats))
            speeds.append(copies * ids / seconds / 1e6)
            peaks.append(peak)
            print(
                f"| {copies * ids:,} | {trace.stat().st_size / 2**20:,.0f} | {speeds[-1]:.1f} "
                f"| {copies * ids / busy / 1e6:.1f} | {peer / seconds:.2f}x | {peak:.0f} |",
                flush=True,
            )
    return 0 if min(speeds) >= 20 and peaks[1] <= 1.1 * peaks[0] else 1


if __name__ == "__main__":
    sys.exit(main())
