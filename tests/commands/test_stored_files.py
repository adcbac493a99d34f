"""Every build opens the files of each released format version whole. Never rewrite those files."""

import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).resolve().parents[1] / "data/v1"
SPEC, PLAN, PRESET = (STORED / f"{name}.json" for name in ("spec", "plan", "preset"))


def load(path):
    return json.loads(path.read_text())


def restricted(new, old):
    """`new` without the keys that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: restricted(new[key], old[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [restricted(*pair) for pair in zip(new, old, strict=True)]
    return new


@pytest.fixture
def rewritten(rowstow, tmp_path):
    """The spec as this build reads it and writes it again."""

    def rewrite(*settings):
        rowstow("whatif", SPEC, *settings, "--vary", "training.id_headroom=9", "--save", "saved")
        (spec,) = (d for d in map(load, (tmp_path / "saved").iterdir()) if "topology" in d)
        spec["training"]["id_headroom"] = load(SPEC)["training"]["id_headroom"]
        return spec

    return rewrite


def test_the_spec(rewritten):
    assert restricted(rewritten(), load(SPEC)) == load(SPEC)


def test_the_preset(rewritten):
    figures = load(PRESET)["topology"]
    own = {key: load(SPEC)["topology"][key] for key in ("reserved_hbm", "ddr_per_host")}
    topology = rewritten("--set", f"topology.hardware={PRESET}")["topology"]
    assert topology["hardware"]["topology"] == figures
    assert restricted(topology, own) == own


def test_the_plan(rowstow_json):
    assert rowstow_json("check", SPEC, PLAN)["valid"]
    kept = rowstow_json("plan", SPEC, "--from", PLAN, "--tolerance", "1000")["tables"]
    assert restricted(kept, load(PLAN)["tables"]) == load(PLAN)["tables"]


@pytest.mark.parametrize("folder", [STORED, STORED / "pruned"], ids=["plain", "pruned"])
def test_the_checkpoint(rowstow_json, folder):
    run = ["run", folder / "spec.json", folder / "plan.json", "--backend", "cpu"]
    if folder == STORED:  # its steps under SGD and Adagrad were trained without the spec's decay
        names = ["replica", "последовательность"]
        run += [f"--set=tables[{name}].optimizer.weight_decay=0" for name in names]
    run.append("--steps")
    resumed = rowstow_json(*run, "2", "--load", folder / "checkpoint")
    assert resumed["last_step"] == 5
    assert resumed["weights_checksum"] == rowstow_json(*run, "5")["weights_checksum"]


@pytest.mark.parametrize(
    "name", ["spec.json", "plan.json", "preset.json", "checkpoint/manifest.json"]
)
def test_a_newer_version_is_refused_as_such(rowstow, tmp_path, name):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(json.dumps({**load(STORED / name), "version": 2, "novel": 1}))
    words = ["run", "spec.json", "plan.json", "--steps", "1", "--load", "checkpoint"]
    refused = rowstow(*words, "--set", "topology.hardware=preset.json", status=2)
    assert "version = 2: newer than this rowstow" in refused.stderr
