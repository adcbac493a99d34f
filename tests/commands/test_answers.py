"""Answers that one command gives and another could contradict."""

import json
import random

import pytest

HOST = {"hardware": "h100-80gb", "world_size": 8}


@pytest.fixture
def write(tmp_path):
    def write(name, tables, topology=HOST, **fields):
        spec = {
            "topology": topology,
            "training": {"batch_size": 1024, "optimizer": "sgd", "pipeline": "prefetch"},
            "defaults": {"embedding_dim": 128},
            "tables": tables,
        }
        (tmp_path / name).write_text(json.dumps(spec | fields))
        return name

    return write


def table(name, rows, pooling=1, **fields):
    return {"name": name, "num_embeddings": int(rows), "pooling_factor": pooling, **fields}


@pytest.mark.parametrize("seed", range(6))
def test_nearly_full_memories_still_get_a_plan_near_the_bound(rowstow_json, write, seed):
    rng = random.Random(seed)
    sizes = [min(rng.lognormvariate(0, 2.5), 200) for _ in range(200)]
    scale = 0.96 * 16 * (60 + 256) * 2**30 / 512 / sum(sizes)
    tables = [
        table(f"t{i}", 4 + size * scale, rng.randrange(1, 40), access={"zipf": 1.05})
        for i, size in enumerate(sizes)
    ]
    topology = HOST | {"world_size": 16, "reserved_hbm": "20GiB", "ddr_per_rank": "256GiB"}
    spec = write("spec.json", tables, topology, cost_model="torchrec")
    assert rowstow_json("plan", spec)["estimate"]["gap"] < 0.3


@pytest.mark.parametrize("count", range(2, 8))
def test_keeping_a_table_to_some_ranks_does_not_beat_the_bound(rowstow_json, write, count):
    free = write("free.json", [table("a", 1e8, 800), table("b", 1e8, 240)])
    kept = [
        f"--set=tables[a].constraints.ranks={list(range(count))}",
        f"--set=tables[b].constraints.ranks={list(range(count, 8))}",
    ]
    bound = rowstow_json("plan", free)["estimate"]["lower_bound_ms"]
    assert rowstow_json("plan", free, *kept)["estimate"]["cost_ms"] >= bound * (1 - 1e-9)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_spec_that_fits_by_an_unlisted_cut_gets_a_plan(rowstow_json, write, rank):
    tables = [table("pinned", 125e6, constraints={"ranks": [rank]}), table("big", 8e8)]
    defaults = {"embedding_dim": 127, "constraints": {"compute_kernels": ["fused"]}}
    spec = write("spec.json", tables, defaults=defaults)
    others = [other for other in range(8) if other != rank]
    rowstow_json("plan", spec, f"--set=tables[big].constraints.ranks={others}", "-o", "plan.json")
    assert rowstow_json("check", spec, "plan.json")["valid"]
    assert rowstow_json("plan", spec)["tables"]


def test_the_shortfall_is_that_of_the_whole_pool(rowstow_json, write):
    spec = write("spec.json", [table("big", 2e9, 10, access={"zipf": 1.05})])
    answer = rowstow_json("plan", spec, "--set=topology.ddr_per_host=100GiB", status=1)
    assert "needs 953.77 GiB of HBM on 8 ranks" in answer["reason"]
    assert "short by at least 412.17 GiB" in answer["reason"]  # 8 devices of 67.7 GiB


def test_replanning_keeps_another_planners_row_shards(rowstow_json, write):
    tables = [table("big", 4e8, 5, constraints={"sharding_types": ["row_wise"]})]
    rowstow_json("plan", write("old.json", tables, cost_model="torchrec"), "-o", "old.plan.json")
    spec = write("new.json", [*tables, table("added", 10)])
    rowstow_json("plan", spec, "--from=old.plan.json", "--tolerance=1000", "-o", "new.plan.json")
    assert rowstow_json("diff", spec, "old.plan.json", "new.plan.json")["moved_bytes"] == 0


@pytest.mark.parametrize("host", [{}, {"local_world_size": 4}])
def test_a_saved_scenario_keeps_the_size_of_a_host(rowstow_json, write, host):
    spec = write("spec.json", [table("a", 1e6)], HOST | host)
    rowstow_json("whatif", spec, "--vary=topology.world_size=3,8", "--save=saved")
    grown = rowstow_json("plan", "saved/scenario-1.spec.json", "--set=topology.world_size=8")
    assert grown == rowstow_json("plan", spec)


@pytest.mark.long
@pytest.mark.parametrize(
    ("key", "model", "least"), [("embedding_dim", "torchrec", 2.0), ("pooling_factor", "native", 9)]
)
def test_growth_ends_at_capacity_not_at_a_rule(rowstow_json, write, key, model, least):
    big = table("big", 2e9, 10, max_pooling_factor=20, access={"zipf": 1.05})
    spec = write("spec.json", [big], cost_model=model)
    study = rowstow_json("whatif", spec, "--find=max-growth", f"--grow=tables[*].{key}")
    assert float(study["answers"][0]["summary"].split()[0]) >= least
