"""What a buyer does with the command: profile, save, ask again, and run what was planned."""

import json

import pytest

SPEC = {
    "description": "a shop",
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"global_batch_size": 64, "optimizer": "sgd", "dense_ms": 4},
    "defaults": {"embedding_dim": 8},
    "tables": [{"name": "day", "num_embeddings": 7}, {"name": "item", "num_embeddings": "20K"}],
}
CHEAPEST = ["--find=cheapest", "--price=a10-24gb=1", "--price=a100-80gb=1.8", "--effort=0"]


@pytest.fixture(autouse=True)
def spec(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    (tmp_path / "days.csv").write_text("day\n" + "".join(f"{i % 7}\n" for i in range(640)))


def test_a_profile_changes_only_what_it_measured(rowstow, rowstow_json, tmp_path):
    rowstow("profile", "days.csv", "--spec=spec.json", "-o", "new.json")
    new = json.loads((tmp_path / "new.json").read_text())
    assert new["tables"][0].pop("access")["unique_lookups"] == 7
    assert new == SPEC | {"version": 1}
    large = "--set=tables[item].num_embeddings=5e10"
    old, profiled = (
        rowstow_json("whatif", name, large, *CHEAPEST)["answers"][0]["summary"]
        for name in ("spec.json", "new.json")
    )
    assert old == profiled


def test_an_observed_spec_and_a_saved_scenario_leave_the_preset_alone(rowstow, tmp_path):
    rowstow("whatif", "spec.json", "--vary=topology.world_size=1", "--save=s")
    saved = ["s/scenario-1.spec.json", "s/scenario-1.plan.json"]
    rowstow("run", *saved, "--backend=cpu", "--steps=3", "--write-spec=seen.json")
    for name in (saved[0], "seen.json"):
        written = json.loads((tmp_path / name).read_text())
        assert written["topology"] == {"hardware": "h100-80gb", "world_size": 1}
        assert written["training"] == SPEC["training"] | {"dense_ms": 8}


def test_a_plan_that_reaches_into_the_reserve_still_runs(rowstow_json):
    offload = "--set=tables[item].constraints.compute_kernels=fused_uvm"
    rowstow_json("plan", "spec.json", offload, "-o", "plan.json")
    (pool,) = rowstow_json("check", "spec.json", "plan.json")["host_memory"]
    full = ["spec.json", "plan.json", f"--set=topology.ddr_per_host={pool['ddr_bytes']}B"]
    assert rowstow_json("check", *full, "--set=topology.reserved_ddr=0")["valid"]
    assert "after its reserve" in rowstow_json("check", *full, status=1)["faults"][0]
    assert rowstow_json("run", *full, "--backend=cpu", "--steps=2", "--verify")["verified"]


def test_the_verdict_names_the_runtime_the_calibration_and_the_guess(rowstow):
    text = rowstow("whatif", "spec.json", *CHEAPEST).stdout
    assert "This assumes rowstow's runtime. The times are predicted, and not calibrated." in text
    assert "Host memory is a preset's guess: 512 GiB a host for a10-24gb." in text
    stated = ["--set=topology.ddr_per_host=1TiB", "--set=cost_model=torchrec"]
    text = rowstow("whatif", "spec.json", *CHEAPEST, *stated).stdout
    assert "This assumes TorchRec." in text
    assert "guess" not in text


@pytest.mark.parametrize(
    "option",
    [
        "--min-samples-per-s=0",
        "--min-samples-per-s=fast",
        "--min-samples-per-s=nan",
        "--years=2",
        "--yearly-growth=-100",
        "--no-confidence",
    ],
)
def test_a_bad_question_is_refused(rowstow_json, option):
    assert rowstow_json("whatif", "spec.json", option, status=2)["status"] == "bad_input"
