import json
import math
import pickle
from pathlib import Path

import pytest

import rowstow


@pytest.mark.parametrize("setting", ["topology.world_sise=2", "training.optimizer=adamm", "x"])
def test_a_bad_spec_raises_the_commands_message(command, example, setting):
    with pytest.raises(rowstow.InputError) as raised:
        rowstow.Spec.load(example, [setting])
    said = command("plan", example, "--set", setting).stderr
    assert said == f"error: {raised.value}\nhint: {raised.value.hint}\n"
    assert isinstance(raised.value, ValueError)


def test_a_failed_write_raises_the_commands_message(command, example, plan):
    Path("folder").mkdir()
    with pytest.raises(rowstow.EnvironmentFailure) as raised:
        plan.save("folder")
    assert command("plan", example, "-o", "folder").stderr.startswith(f"error: {raised.value}\n")
    assert isinstance(raised.value, OSError)


def test_no_plan_raises_the_reason_and_fixes_that_work(command, example):
    setting = "topology.ddr_per_host=100MiB"
    spec = rowstow.Spec.load(example, setting)
    with pytest.raises(rowstow.NoPlanError) as raised:
        rowstow.plan(spec)
    error = pickle.loads(pickle.dumps(raised.value))
    said = json.loads(command("plan", example, "--set", setting, "--json").stdout)
    assert (str(error), error.status) == (said["reason"], "infeasible")
    assert error.fixes[0].description in error.hint
    for fix in error.fixes:
        assert rowstow.plan(spec.with_settings(fix.settings), effort=0).evaluation.valid


BAD_CALLS = {
    "proposer": lambda spec: rowstow.plan(spec, proposer="gredy"),
    "effort": lambda spec: rowstow.plan(spec, effort=-1),
    "threads": lambda spec: rowstow.plan(spec, threads=-1),
    "tolerance": lambda spec: rowstow.plan(spec, tolerance=0.1),
    "find": lambda spec: rowstow.whatif(spec, find="fewest"),
    "grow": lambda spec: rowstow.whatif(spec, grow="tables[*].embedding_dim"),
    "max_devices": lambda spec: rowstow.whatif(spec, max_devices=8),
    "list of values": lambda spec: rowstow.whatif(spec, vary={"topology.world_size": 2}),
    "empty value|and its values": lambda spec: rowstow.whatif(spec, vary={"topology.hbm": []}),
    "finite|JSON": lambda spec: spec.with_settings({"training.dense_ms": math.nan}),
    "no form in JSON": lambda spec: spec.with_settings({"training.dense_ms": object()}),
    "has no spec": lambda spec: rowstow.Plan.from_dict({"version": 1, "tables": []}).to_html(),
    "missing": lambda spec: rowstow.Spec.load("missing\udcff.json"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(spec, message):
    with pytest.raises(rowstow.InputError, match=message):
        BAD_CALLS[message](spec)
