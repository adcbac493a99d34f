"""Plans for GPUs, judged by TorchRec's own validators and estimators."""

import copy

import pytest
from torchrec.distributed.planner import EmbeddingShardingPlanner, planners
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import DataType

import referee
import rowstow
from models import planner
from specs import random_spec
from torchrec_problem import Problem
from workloads import WORKLOADS


def changed(spec, training=(), constraints=()):
    spec["training"].update(training)
    for table in spec["tables"]:
        if table.get("pooling") != "none":
            table["constraints"].update(constraints)
    return spec


SPECS = {
    "dcnv2": WORKLOADS["dcnv2_8xa100"],
    "offload": WORKLOADS["dcnv2_4xa10_offload"],
    "sequences": WORKLOADS["dlrmv3_8xh100_offload"],
    "mixed": lambda: random_spec(40, 16, 1.5, 1),
    "no pipeline": lambda: changed(random_spec(12, 4, 1.5, 2), {"pipeline": "none"}),
    "quantised": lambda: changed(
        random_spec(12, 16, 0.4, 3),
        {"pipeline": "sparse_dist", "comms": {"forward": "fp16", "backward": "bf16"}},
    ),
    **{
        kind: lambda kind=kind: changed(random_spec(9, 16, 0.1, 4), (), {"sharding_types": [kind]})
        for kind in ("grid_shard", "table_row_wise", "table_column_wise", "row_wise")
    },
}


def planner_of(problem, spec):
    return planner(
        problem.topology,
        batch_size=problem.batch_size,
        constraints=copy.deepcopy(problem.constraints),
        pipeline=spec["training"]["pipeline"],
    )


def judge(problem, ours):
    """Returns the ShardingPlan, once TorchRec has found it valid and as costly as we say."""
    sharding_plan = ours.plan(problem.model, problem.sharders)
    planners.validate_rank_assignment(sharding_plan, problem.topology)
    planners.validate_modules_inclusion_in_sharding_plan(
        sharding_plan, problem.model, problem.sharders
    )
    assert ours.from_sharding_plan(sharding_plan, problem.model, problem.sharders) == ours.last_plan
    options, faults = referee.chosen_options(problem, ours.last_plan.to_dict())
    assert faults == []
    verdict = referee.rate(problem, options)
    assert verdict.faults == []
    assert verdict.cost_ms == pytest.approx(ours.last_plan.cost_ms, rel=0.01)
    planners.validate_compute_kernels(options)

    # What TorchRec's planner would return had it chosen the same.
    for path, module in planners.to_sharding_plan(options, problem.topology).plan.items():
        for name, theirs in module.items():
            got = sharding_plan.plan[path][name]
            assert vars(got) | {"cache_params": None} == vars(theirs) | {"cache_params": None}
            assert hash(got.cache_params) == hash(theirs.cache_params)
    return sharding_plan


@pytest.mark.parametrize("name", SPECS)
def test_torchrec_accepts_the_plan_and_agrees_on_its_cost(name):
    spec = SPECS[name]()
    problem = Problem(spec)
    judge(problem, planner_of(problem, spec))


def test_batch_sizes_poolings_and_output_types_are_counted_as_torchrec_counts_them():
    spec = changed(random_spec(10, 4, 0.3, 5), {"pipeline": "none"})
    problem = Problem(spec)
    for index, limits in enumerate(problem.constraints.values()):
        limits.batch_sizes = [300 * (index + 1)] * len(limits.pooling_factors)
        limits.num_poolings = [1 + index % 3] * len(limits.pooling_factors)
        limits.output_dtype = DataType.FP16 if index % 2 else None
    ours = planner_of(problem, spec)
    judge(problem, ours)
    options, _ = referee.chosen_options(problem, ours.last_plan.to_dict())
    problem.enumerator.populate_estimates(options)
    estimated = sum(option.total_storage.hbm for option in options)
    stated = sum(rank["hbm_bytes"] for rank in ours.last_plan.evaluation.ranks)
    assert estimated <= stated <= 1.02 * estimated


def test_torchrecs_own_plan_is_rated_as_it_rates_it_and_is_beaten():
    spec = WORKLOADS["dcnv2_8xa100"]()
    problem = Problem(spec)
    ours = planner_of(problem, spec)
    theirs = EmbeddingShardingPlanner(
        problem.topology,
        problem.batch_size,
        problem.enumerator,
        FixedPercentageStorageReservation(0),
        constraints=problem.constraints,
    ).plan(problem.model, problem.sharders)
    today = ours.from_sharding_plan(theirs, problem.model, problem.sharders)
    assert today.evaluation.valid
    assert today.cost_ms == pytest.approx(referee.score(spec, today.to_dict()).cost_ms, rel=0.01)
    ours.plan(problem.model, problem.sharders)
    assert ours.last_plan.cost_ms < today.cost_ms
    assert rowstow.diff(today.spec, today, ours.last_plan).moved_bytes > 0
