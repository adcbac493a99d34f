"""Plans seeded random models with both planners, and judges them by FBGEMM's rules.

Memory is counted by `fbgemm_referee.py`, and costs are predicted under the `torchrec` model.
Exits 1 if a plan of rowstow's overflows, or if TorchRec has a cheaper one that truly fits.
"""

from __future__ import annotations

import argparse
import copy
import logging
import math
import random
import statistics
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheAlgorithm, CacheParams
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import report
from fbgemm_referee import usage_of
from rowstow import Plan
from rowstow.torchrec import Planner

GIB = 2**30
OPTIMIZERS = (None, torch.optim.Adagrad, torch.optim.Adam, *[torchrec.optim.RowWiseAdagrad] * 2)


@dataclass
class Case:
    model: torch.nn.Module
    topology: Topology
    batch: int
    constraints: dict[str, ParameterConstraints]
    fused_params: dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A cost is infinite if the planner has no plan."""

    ours_ms: float
    our_faults: list[str]
    offloads: bool
    theirs_ms: float
    their_faults: list[str]

    @property
    def is_beaten(self) -> bool:
        return not self.their_faults and self.ours_ms > self.theirs_ms * (1 + 1e-9)


def random_case(seed: int) -> Case:
    """2 to 9 tables, whose weights take 0.3 to 3 times the HBM."""
    rng = random.Random(seed)
    world, hbm = rng.choice([1, 2, 4, 8, 16]), rng.choice([16, 40, 80]) * GIB
    topology = Topology(world, "cuda", hbm, 16 * hbm, local_world_size=min(world, 8))
    fused = rng.choice(
        [{}, {}, {}, {"learning_rate": 0.1}, {"optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM}]
    )
    cache = rng.choice(
        [
            *[CacheParams()] * 3,
            CacheParams(load_factor=0.1),
            CacheParams(algorithm=CacheAlgorithm.LFU),
            CacheParams(prefetch_pipeline=True),
            CacheParams(precision=torchrec.DataType.FP32),
        ]
    )
    shares = [rng.lognormvariate(0, 2) for _ in range(rng.randint(2, 9))]
    total = rng.uniform(0.3, 3) * world * hbm
    half = rng.choice([0, 0, 0.5, 1])
    sequence_width = rng.choice([64, 256, 512])
    bags: list[Any] = []
    sequences: list[Any] = []
    constraints = {}
    for index, share in enumerate(shares):
        name, pooled = f"t{index}", rng.random() < 0.8
        width = rng.choice([16, 32, 64, 64, 128, 128, 256, 384, 4096]) if pooled else sequence_width
        size, kind = (2, "FP16") if rng.random() < half else (4, "FP32")
        rows = max(int(total * share / sum(shares) / width / size), 1)
        rows = rng.randint(2, 5000) if rng.random() < 0.15 else rows
        config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
        (bags if pooled else sequences).append(config(rows, width, name, torchrec.DataType[kind]))
        constraints[name] = ParameterConstraints(
            pooling_factors=[rng.choice([1, 1, 5, 20, 60])], cache_params=copy.copy(cache)
        )
    meta, model = torch.device("meta"), torch.nn.ModuleDict()
    if bags:
        model["bags"] = torchrec.EmbeddingBagCollection(bags, device=meta)
    if sequences:
        model["sequences"] = torchrec.EmbeddingCollection(sequences, meta)
    if (optimizer := rng.choice(OPTIMIZERS)) and not fused:
        apply_optimizer_in_backward(optimizer, model.parameters(), {"lr": 0.1})
        fused = {"eps": 1e-8}
    return Case(model, topology, rng.choice([512, 2048, 8192]), constraints, fused)


def trial(seed: int) -> Trial:
    case = random_case(seed)
    sharders = [
        kind(dict(case.fused_params))
        for kind in (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)
    ]
    reservation = FixedPercentageStorageReservation(0.15)
    room = reservation.reserve(case.topology, case.batch, case.model, sharders)
    arguments = {"storage_reservation": reservation, "constraints": case.constraints}
    ours = Planner(case.topology, case.batch, **arguments)
    # Its default proposers. Beyond three tables the grid search among them gives up at once.
    quick = [GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()]
    theirs = EmbeddingShardingPlanner(
        case.topology,
        case.batch,
        proposer=quick if len(case.constraints) > 3 else None,
        stats=NoopEmbeddingStats(),
        **arguments,
    )

    def judged(planner: EmbeddingShardingPlanner) -> tuple[float, list[str], bool]:
        try:
            plan = planner.plan(case.model, sharders)
        except PlannerError:
            return math.inf, [], False
        world = case.topology.world_size
        usage = usage_of(plan, case.model, world, case.batch, case.constraints, case.fused_params)
        faults = usage.overflows(room)
        kernels = [each.compute_kernel for module in plan.plan.values() for each in module.values()]
        if case.fused_params and "dense" in kernels:
            faults.append("the fused optimizer does not train a replica")
        rated = ours.from_sharding_plan(plan, case.model, sharders)
        if planner is ours:
            assert isinstance(rated, Plan)
            for rank, counted in zip(rated.evaluation.ranks, usage.hbm, strict=True):
                if rank["hbm_bytes"] < counted:
                    faults.append(f"states {rank['hbm_bytes']} of HBM, and takes {counted}")
        return rated.cost_ms, faults, any("uvm" in kernel for kernel in kernels)

    return Trial(*judged(ours), *judged(theirs)[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    trials = []
    for seed in range(args.first_seed, args.first_seed + args.models):
        trials.append(trial(seed))
        if trials[-1].our_faults or trials[-1].is_beaten:
            print(f"seed {seed}: {trials[-1]}", file=sys.stderr, flush=True)

    planned = [each for each in trials if each.ours_ms < math.inf]
    theirs = [each for each in trials if each.theirs_ms < math.inf]
    sound = [each for each in theirs if not each.their_faults]
    print(f"rowstow plans {len(planned)}, and offloads in {sum(t.offloads for t in planned)}.")
    print(f"TorchRec plans {len(theirs)}, and {len(sound)} of its plans fit, start and train.")
    if ratios := [each.ours_ms / each.theirs_ms for each in sound]:
        print(f"There rowstow's cost is {statistics.median(ratios):.2f} of its, at the median.\n")
    faulty = sum(bool(each.our_faults) for each in planned)
    beaten = sum(each.is_beaten for each in sound)
    return report.print_targets(
        [
            report.Target("Plans that break a rule of FBGEMM's: none", str(faulty), not faulty),
            report.Target("Cheaper sound plans of TorchRec's: none", str(beaten), not beaten),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
