"""Runs `rowstow profile`, and compares the curves that it prints."""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Shares = NDArray[np.float64]
ROWS = 100_000_000


@dataclass(frozen=True)
class Profile:
    curve: Shares
    distinct_rows: int
    exact: bool
    seconds: float
    peak_mib: float
    measured_up_to: float

    def misses_at(self, load_factors: Shares) -> Shares:
        return np.asarray(np.interp(load_factors, self.curve[:, 0], self.curve[:, 1]))


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    built = Path(__file__).resolve().parents[2] / "build/release/bin/rowstow"
    parser.add_argument("--rowstow", type=Path, default=built)
    return parser


def profile(rowstow: Path, trace: Path, rows: int, batch: int, *flags: str) -> Profile:
    words = [str(rowstow), "profile", str(trace), f"--rows={rows}", f"--lookups-per-batch={batch}"]
    with tempfile.NamedTemporaryFile("r") as usage:
        # Through GNU time, because a direct child's peak would start from this process's own.
        command = ["time", "--format=%M", f"--output={usage.name}", *words, "--json", *flags]
        start = time.perf_counter()
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if run.returncode != 0:
            raise SystemExit(run.stderr.strip())
        peak_mib = int(usage.read()) / 1024
    result = json.loads(run.stdout)
    curve = np.array(result["miss_curve"])
    return Profile(
        curve, result["distinct_rows"], result["exact"], seconds, peak_mib, result["measured_up_to"]
    )


def zipf_ids(count: int, exponent: float) -> Ids:
    """By the inverse of the continuous power law, with the ranks scattered over the table."""
    power = 1 - exponent
    uniform = np.random.default_rng(0).random(count)
    ranks = ((1 + uniform * (ROWS**power - 1)) ** (1 / power)).astype(np.int64)
    return np.asarray(ranks * 2_654_435_761 % ROWS)


def cache_sizes(distinct_rows: int, count: int) -> Ids:
    """Half in equal ratios and half in equal steps, over the range where the curve can fall."""
    ratios = np.geomspace(max(1, distinct_rows / 1000), distinct_rows, count // 2, endpoint=False)
    steps = np.linspace(0, distinct_rows, count // 2 + 1)[1:]
    return np.array(np.unique(np.ceil(np.concatenate([ratios, steps]))), dtype=np.int64)


def points_apart(a: Shares, b: Shares) -> tuple[float, float]:
    """The mean and the largest difference, in percentage points."""
    difference = 100 * np.abs(a - b)
    return float(difference.mean()), float(difference.max())
