"""The benchmark's results as Markdown, and whether they meet the project's targets."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

KNOWN = json.loads(Path(__file__).with_name("targets.json").read_text())["workloads"]
LARGE_MODEL_TABLES = 100
SPEED_UP = 100
COLUMNS = (
    "Workload",
    "Tables",
    "Ranks",
    "Valid",
    "Cost, ms",
    "Equals ours",
    "Stated gap",
    "vs best known",
    "vs TorchRec's best",
    "Time, s",
    "TorchRec's default, ms",
    "It fits",
    "Its time, s",
    "Speed-up",
)


@dataclass(frozen=True)
class PeerRun:
    """TorchRec's planner on one workload. It has no cost if it found no plan."""

    cost_ms: float | None
    seconds: float
    finished: bool
    #: By what FBGEMM allocates.
    fits: bool | None = None


@dataclass(frozen=True)
class Result:
    """One workload. `cost_ms` is the referee's, and the stated figures are the plan's own."""

    name: str
    tables: int
    ranks: int
    seconds: float
    faults: list[str]
    peer: PeerRun | None
    cost_ms: float = math.inf
    stated_cost_ms: float = math.inf
    stated_bound_ms: float = 0.0

    @property
    def costs_agree(self) -> bool:
        return abs(self.cost_ms - self.stated_cost_ms) / self.cost_ms <= 1e-6

    @property
    def stated_gap(self) -> float:
        return self.stated_cost_ms / self.stated_bound_ms - 1 if self.stated_bound_ms else math.inf

    def ratio_to(self, figure: str) -> float:
        return self.cost_ms / float(KNOWN[self.name][figure])


@dataclass(frozen=True)
class Target:
    """`met` is None if this run cannot tell."""

    wording: str
    measured: str
    met: bool | None


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(columns: Sequence[str]) -> str:
    return f"{line(columns)}\n|{'---|' * len(columns)}"


def peer_cells(result: Result) -> list[str]:
    peer = result.peer
    if peer is None:
        return ["not run", "", "", ""]
    cut = "" if peer.finished else " (cut off)"
    return [
        ("no plan" if peer.cost_ms is None else f"{peer.cost_ms:.4f}") + cut,
        {True: "yes", False: "no", None: ""}[peer.fits],
        f"{peer.seconds:.1f}{cut}",
        f"{'' if peer.finished else 'at least '}{peer.seconds / result.seconds:,.0f}x",
    ]


def row(result: Result) -> str:
    return line(
        [
            result.name,
            result.tables,
            result.ranks,
            "no" if result.faults else "yes",
            f"{result.cost_ms:.4f}",
            "yes" if result.costs_agree else "no",
            f"{result.stated_gap:.2%}",
            f"{result.ratio_to('best_known_ms'):.4f}",
            f"{result.ratio_to('torchrec_best_ms'):.4f}",
            f"{result.seconds:.3f}",
            *peer_cells(result),
        ]
    )


def speed_target(results: Sequence[Result]) -> Target:
    wording = f"At least {SPEED_UP}x faster than TorchRec, from {LARGE_MODEL_TABLES} tables"
    large = [result for result in results if result.tables >= LARGE_MODEL_TABLES]
    runs = [(r.peer.seconds / r.seconds, r.peer.finished) for r in large if r.peer]
    if not runs:
        return Target(wording, "not run", None)
    least, finished = min(runs)
    measured = f"{'' if finished else 'at least '}{least:,.0f}x at worst"
    if any(done and speed_up < SPEED_UP for speed_up, done in runs):
        return Target(wording, measured, False)
    return Target(wording, measured, True if least >= SPEED_UP else None)


def targets(results: Sequence[Result]) -> list[Target]:
    def every(wording: str, flags: list[bool]) -> Target:
        return Target(wording, f"{sum(flags)} of {len(flags)}", all(flags))

    def at_most(wording: str, share: float, limit: float) -> Target:
        return Target(f"{wording}: at most {limit:.1%}", f"{share:.2%}", share <= limit)

    over_best = [r.ratio_to("best_known_ms") - 1 for r in results]
    fitting = [r for r in results if KNOWN[r.name].get("torchrec_best_fits", True)]
    over_peer = [r.ratio_to("torchrec_best_ms") - 1 for r in fitting]
    best = [min(r.cost_ms, KNOWN[r.name]["best_known_ms"]) for r in results]
    sound = [r.stated_bound_ms <= b * (1 + 1e-6) for r, b in zip(results, best, strict=True)]
    slowest = max(r.seconds for r in results)
    return [
        every("Valid by the referee", [not r.faults for r in results]),
        every("Stated cost equals the referee's within 1e-6", [r.costs_agree for r in results]),
        every("Stated bound is above no known plan", sound),
        at_most("Mean cost over the best known", fmean(over_best), 0.005),
        at_most("Worst cost over the best known", max(over_best), 0.02),
        at_most(
            "Worst cost over TorchRec's best, if that may fit", max(over_peer, default=0), 0.001
        ),
        at_most("Mean stated gap", fmean(r.stated_gap for r in results), 0.025),
        Target("Slowest workload: at most 2 s", f"{slowest:.2f} s", slowest <= 2),
        speed_target(results),
    ]


def print_targets(checked: Sequence[Target]) -> int:
    """Returns the exit status: 1 if a target is missed."""
    print(header(["Target", "Result", "Met"]))
    for target in checked:
        met = {True: "yes", False: "**no**", None: "not shown"}[target.met]
        print(line([target.wording, target.measured, met]))
    return 1 if any(target.met is False for target in checked) else 0
