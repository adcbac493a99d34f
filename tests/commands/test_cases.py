"""The cases of tests/data/cases whose right answer is that they train."""

import math

import pytest

SMALL_DEVICES = [
    "topology.hbm=80MiB",
    'topology.devices=[{"ranks": [1], "hbm": "40MiB"}]',
    "tables.num_embeddings=204800",
]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("width_130_native", []), ("fewer_rows_than_ranks", []), ("unequal_devices", SMALL_DEVICES)],
)
def test_a_case_trains_to_the_reference(rowstow_json, root, name, settings):
    spec = [root / f"tests/data/cases/{name}.json", *(f"--set={s}" for s in settings)]
    plan = rowstow_json("plan", *spec, "-o", "plan.json")
    run = rowstow_json("run", *spec, "plan.json", "--backend=cpu", "--steps=4", "--verify")
    assert run["verified"] is True
    if name == "unequal_devices":
        shards = sorted(plan["tables"][0]["shards"], key=lambda shard: shard["rank"])
        large, small = (math.prod(shard["size"]) for shard in shards)
        assert large > small
        assert run["ranks"][1]["hbm_bytes"] == run["ranks"][1]["planned_hbm_bytes"] <= 40 * 2**20
