import pytest
from torchrec.distributed.planner import ParameterConstraints

import rowstow
from models import bag, gpus, model_of, planner

MODEL = model_of(bag())
ROWS = 2**21


def written(kind, *shards, **others):
    """A plan for MODEL as one might write it, without the module."""
    rectangles = [{"rank": rank, "offset": at, "size": size} for rank, at, size in shards]
    entry = {"name": "t", "sharding_type": kind, "compute_kernel": "fused", "shards": rectangles}
    return {"version": 1, "cost_model": "native", "tables": [entry | others]}


def test_a_written_spec_gives_the_planners_plan(tmp_path):
    model, ours = model_of(bag("a", 3), bag("b", 20)), planner()
    ours.write_spec(tmp_path / "spec.json", model)
    rowstow.plan(tmp_path / "spec.json", effort=0.1).save(tmp_path / "plan.json")
    loaded = ours.to_sharding_plan(tmp_path / "plan.json", model)
    assert loaded == ours.plan(model)
    assert loaded.plan["sparse"]["b"].cache_params.load_factor > 0


def test_a_native_plan_is_taken_if_torchrec_can_run_it():
    plan = written("column_wise", (1, [0, 0], [ROWS, 64]), (0, [0, 64], [ROWS, 64]))
    assert planner().to_sharding_plan(plan, MODEL).plan["sparse"]["t"].ranks == [1, 0]


def by_row(first, ranks=(0, 1), **others):
    shards = (ranks[0], [0, 0], [first, 128]), (ranks[1], [first, 0], [ROWS - first, 128])
    return written("row_wise", *shards, **others)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (by_row(1000), "its own even split"),
        (by_row(ROWS // 2, ranks=(1, 0)), "in rank order"),
        (by_row(ROWS // 2, row_order="scrambled"), "only row_order identity"),
        (written("table_wise", (2, [0, 0], [ROWS, 128])), "rank 2 is outside"),
        (written("table_wise", (0, [0, 0], [ROWS, 128]), name="u"), "t: is missing"),
    ],
)
def test_a_plan_that_torchrec_cannot_run_is_refused_with_the_reason(plan, reason):
    with pytest.raises(rowstow.InputError, match=f"TorchRec cannot run.*{reason}"):
        planner().to_sharding_plan(plan, MODEL)


def test_our_runtimes_row_wise_plan_is_refused():
    ours = planner(constraints={"t": ParameterConstraints(["row_wise"])})
    native = rowstow.plan(ours.spec(MODEL).with_settings({"cost_model": "native"}))
    with pytest.raises(rowstow.InputError, match="row_order"):
        ours.to_sharding_plan(native, MODEL)


def test_a_plan_that_overflows_is_refused():
    with pytest.raises(rowstow.InputError, match="HBM"):
        planner(gpus(gib=1)).to_sharding_plan(
            written("table_wise", (0, [0, 0], [ROWS, 128])), MODEL
        )


def test_a_sharding_plan_of_another_model_is_refused():
    larger = model_of(bag(), bag("u"))
    with pytest.raises(rowstow.InputError, match='"u" of "sparse", which the model lacks'):
        planner().from_sharding_plan(planner().plan(larger), MODEL)
    with pytest.raises(rowstow.InputError, match=r'"sparse\.u": is missing'):
        planner().from_sharding_plan(planner().plan(MODEL), larger)
