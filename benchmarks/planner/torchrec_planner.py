"""Times TorchRec's planner with its default proposers and partitioner."""

from __future__ import annotations

import contextlib
import copy
import signal
import time
from typing import Any, NoReturn

from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError

from referee import fbgemm_faults
from report import PeerRun
from specs import Json
from torchrec_problem import Problem


class OutOfTime(BaseException):
    """Not an Exception, so that no handler inside TorchRec swallows it."""


class BestRating(NoopPerfModel):
    """TorchRec's default rating. Keeps the lowest, so a run that is cut off still has a cost."""

    best_ms: float | None = None
    best: list[Any] | None = None

    def rate(self, plan: list[Any]) -> float:
        cost = float(super().rate(plan))
        if self.best_ms is None or cost < self.best_ms:
            self.best_ms, self.best = cost, copy.deepcopy(plan)
        return cost


def out_of_time(*_: object) -> NoReturn:
    raise OutOfTime


def run(spec: Json, limit_s: float) -> PeerRun:
    """Times the `plan()` call alone. A limit of 0 is none."""
    problem = Problem(spec)
    rating = BestRating(problem.topology)
    planner = EmbeddingShardingPlanner(
        topology=problem.topology,
        batch_size=problem.batch_size,
        enumerator=problem.enumerator,
        storage_reservation=FixedPercentageStorageReservation(0.0),  # the topology is net of it
        performance_model=rating,
        stats=NoopEmbeddingStats(),
        constraints=problem.constraints,
    )
    # TorchRec's own timeout is checked only between proposals, and overruns by minutes.
    signal.signal(signal.SIGALRM, out_of_time)
    finished = False
    start = time.perf_counter()
    with contextlib.suppress(OutOfTime):
        signal.setitimer(signal.ITIMER_REAL, limit_s)
        with contextlib.suppress(PlannerError):  # it found no plan
            planner.plan(problem.model, problem.sharders)
        signal.setitimer(signal.ITIMER_REAL, 0)
        finished = True
    seconds = time.perf_counter() - start
    fits = None if rating.best is None else not fbgemm_faults(problem, rating.best)
    return PeerRun(rating.best_ms, seconds, finished, fits)
