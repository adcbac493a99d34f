"""The column shards of an EmbeddingCollection need one width, or TorchRec cannot build it."""

import random

import pytest
import torchrec
from torchrec.distributed.planner import ParameterConstraints, Topology

import rowstow
from models import META, gpus, planner, sequences
from rowstow.torchrec import Planner

MODEL = sequences(a=5000, b=50, c=50)


def widths(plan):
    return {t.shards[0].size[1] for t in plan.tables if t.sharding_type == "column_wise"}


def by_column(**narrowest):
    """Table a must be split. The others are cheaper whole."""
    limits = {n: ParameterConstraints(["column_wise"], None, narrowest.get(n)) for n in "abc"}
    return planner(Topology(2, "cpu", ddr_cap=3 * 10**6), batch_size=8, constraints=limits)


def test_the_command_and_the_planner_keep_the_rule():
    ours = by_column()
    ours.plan(MODEL)
    plan = ours.last_plan
    assert widths(plan) == {128} and plan == rowstow.plan(ours.spec(MODEL), effort=0.1)
    assert plan.lower_bound_ms <= plan.to_dict()["estimate"]["cost_ms"]
    assert plan.to_dict()["estimate"]["cost_ms"] == pytest.approx(plan.cost_ms)


def test_widths_that_cannot_agree_are_no_plan():
    with pytest.raises(rowstow.NoPlanError, match="need one width") as raised:
        by_column(b=256).plan(MODEL)
    assert raised.value.status == "not_found"


def test_a_saved_plan_with_two_widths_is_refused():
    ours = by_column()
    plan = rowstow.plan(ours.spec(MODEL)).to_dict()
    plan["tables"][1]["shards"] = [{"rank": 0, "offset": [0, 0], "size": [50, 256]}]
    with pytest.raises(rowstow.InputError, match=r"one width, but .*a has 128, .*b has 256"):
        ours.to_sharding_plan(plan, MODEL)


def test_random_collections_get_one_width():
    mixed = 0
    for seed in range(12):
        pick = random.Random(seed).choice
        rows = {f"t{index}": pick([10**3, 10**5, 10**6]) for index in range(6)}
        limits = {
            name: ParameterConstraints(
                pick([["column_wise"], ["column_wise", "table_wise"]]),
                min_partition=pick([32, 96]),
                pooling_factors=[pick([1, 10, 100])],
            )
            for name in rows
        }
        model, ours = sequences(384, **rows), planner(gpus(4), constraints=limits)
        apart = ours.spec(model).to_dict()
        for table in apart["tables"]:
            table["module"] = table["name"]
        mixed += len(widths(rowstow.plan(apart, effort=0.1))) > 1
        ours.plan(model)
        assert len(widths(ours.last_plan)) <= 1 and ours.last_plan.evaluation.valid, seed
    assert mixed >= 6


def test_a_width_that_is_no_multiple_of_4_is_replicated_on_the_cpu_and_refused_on_a_gpu():
    tables = [torchrec.EmbeddingBagConfig(100, width, f"t{width}") for width in (1, 10, 16)]
    model = torchrec.EmbeddingBagCollection(tables, device=META)
    plan = Planner(Topology(2, "cpu")).plan(model).plan[""]
    assert plan["t1"].sharding_type == plan["t10"].sharding_type == "data_parallel"
    with pytest.raises(rowstow.InputError, match="multiple of 4"):
        Planner(Topology(2, "cuda")).plan(model)
