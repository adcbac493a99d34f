import html
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import rowstow

GROWN = "tables[user].num_embeddings=x2"


def test_a_plan_is_the_commands_plan(command, example, plan):
    assert command("plan", example, "-o", "theirs.json").stdout == f"{plan}\n"
    plan.save("ours.json")
    assert Path("ours.json").read_bytes() == Path("theirs.json").read_bytes()
    saved = json.loads(Path("theirs.json").read_text())
    assert plan.cost_ms == saved["estimate"]["cost_ms"] >= plan.lower_bound_ms > 0
    assert [table.name for table in plan.tables] == ["country", "item", "query", "user"]
    assert plan.tables[3].shards[0].size == tuple(saved["tables"][3]["shards"][0]["size"])


def test_search_options_reach_the_search(command, example, spec):
    theirs = command("plan", example, "-o", "-", "--proposer", "greedy", "--seed", "3").stdout
    assert rowstow.plan(spec, proposer="greedy", seed=3, threads=1).to_json() == theirs


def test_check_explain_and_diff_are_the_commands(command, example, spec, plan):
    plan.save("plan.json")
    grown = spec.with_settings(GROWN)
    replanned = rowstow.plan(grown, old_plan=plan, tolerance=0.5)
    command(
        "plan", example, "--set", GROWN, "--from", "plan.json", "--tolerance=50", "-o", "new.json"
    )
    assert replanned == rowstow.Plan.load("new.json")
    answers = {
        ("check", example, "plan.json"): rowstow.check(spec, plan),
        ("explain", example, "plan.json"): rowstow.explain(example, "plan.json"),
        ("explain", example, "plan.json", "item"): rowstow.explain(spec, plan.to_dict(), "item"),
        ("diff", example, "plan.json", "new.json", "--set", GROWN): rowstow.diff(
            grown, plan, replanned
        ),
    }
    for words, answer in answers.items():
        assert answer.to_dict() == json.loads(command(*words, "--json").stdout)
        assert f"{answer}\n" == command(*words).stdout
    checked, explained, table, changes = answers.values()
    assert checked.valid and len(checked.ranks) == 2
    assert explained.bottleneck in str(explained)
    assert all(option["reason"] for option in table.runners_up) and table.runners_up
    assert changes.moved_bytes == sum(change["moved_bytes"] for change in changes.tables)


def test_an_invalid_plan_is_an_answer(spec, plan):
    document = plan.to_dict()
    del document["tables"][0]
    evaluation = rowstow.check(spec, document)
    assert (evaluation.valid, evaluation.cost_ms) == (False, None)
    assert evaluation.faults == ["country: is missing from the plan"]
    with pytest.raises(rowstow.InputError, match="country: is missing"):
        _ = rowstow.Plan.from_dict(document, spec).cost_ms


def test_a_spec_is_built_from_python_and_numpy_values(tmp_path):
    spec = rowstow.Spec(
        topology={"hardware": "h100-80gb", "world_size": np.int32(2)},
        training={"batch_size": 64, "optimizer": "sgd"},
        defaults={"embedding_dim": 16, "constraints": {"ranks": range(1)}},
        tables=({"name": f"表{rows}", "num_embeddings": rows} for rows in np.array([10, 2**26])),
    )
    assert [table["num_embeddings"] for table in spec.to_dict()["tables"]] == [10, 2**26]
    assert "cost_model native" in spec.defaults_used
    assert {shard.rank for table in rowstow.plan(spec).tables for shard in table.shards} == {0}
    spec.save(tmp_path / "spec.json")
    assert rowstow.Spec.load(tmp_path / "spec.json") == spec
    wider = spec.with_settings({"tables[*].embedding_dim": "x2", "topology.world_size": 4})
    assert wider != spec
    assert wider.to_dict()["tables"][0]["embedding_dim"] == 32
    assert wider.to_dict()["topology"]["world_size"] == 4


def test_values_survive_pickling(spec, plan):
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert pickle.loads(pickle.dumps(plan)).cost_ms == plan.cost_ms


def test_a_plan_shows_as_its_report_in_a_notebook(plan):
    (page,) = re.findall(r'^<iframe [^>]* srcdoc="([^"<>]*)"></iframe>$', plan._repr_html_())
    assert html.unescape(page) == plan.to_html()
    assert "Fits: 4 tables" in page and "&lt;svg" in page
    assert rowstow.Plan.from_json(plan.to_json())._repr_html_() is None


def test_a_search_over_years_is_the_commands(command, example, spec):
    study = rowstow.whatif(
        spec, find="fewest-devices", min_samples_per_s=1e5, yearly_growth=50, years=1, effort=0
    )
    words = ["--find=fewest-devices", "--min-samples-per-s=100K", "--yearly-growth=50", "--years=1"]
    assert study.to_dict() == json.loads(
        command("whatif", example, *words, "--effort=0", "--json").stdout
    )
    answer = study.answers[1]
    assert answer.best.name == "in 1 year" and answer.best.step_ms >= answer.best.cost_ms
    assert answer.best.plan.evaluation.step_ms == answer.best.step_ms
    assert answer.confidence["range"]["pessimistic"]["value"] >= answer.value


def test_a_sweep_is_the_commands(command, example, spec):
    vary = {"topology.world_size": np.array([1, 2]), "tables[*].num_embeddings": ["x1", "x9999"]}
    study = rowstow.whatif(spec, vary=vary, prices={"a10-24gb": 1.5})
    words = ["whatif", example, "--vary=topology.world_size=1,2", "--price=a10-24gb=1.5"]
    words += ["--vary=tables[*].num_embeddings=x1,x9999"]
    assert study.to_dict() == json.loads(command(*words, "--json", "--csv", "rows.csv").stdout)
    assert study.to_csv().encode() == Path("rows.csv").read_bytes()
    assert [scenario.passes for scenario in study.scenarios] == [True, False, True, False]
    fits, fails = study.scenarios[2:]
    assert (fits.plan.cost_ms, fits.usd_per_hour) == (fits.cost_ms, 3)
    assert fails.plan is None and "host memory" in fails.reason
    assert "2 of 4 scenarios fit" in study._repr_html_()
    study.save("saved")
    assert rowstow.check("saved/scenario-3.spec.json", "saved/scenario-3.plan.json").valid


def test_find_answers_for_each_scenario(spec):
    resident = spec.with_settings({"tables[*].constraints.compute_kernels": ["fused"]})
    scenarios = [{"name": hbm, "settings": {"topology.hbm": hbm}} for hbm in ("1 GiB", "400 MiB")]
    study = rowstow.whatif(resident, scenarios=scenarios, find="fewest-devices", max_devices=4)
    assert [answer.best.settings["topology.world_size"] for answer in study.answers] == [1, 2]
    assert study.answers[0].nearest_failure is None
    assert not study.answers[1].nearest_failure.feasible


def test_a_variation_that_changes_nothing_warns(spec):
    with pytest.warns(UserWarning, match="inter_host_bandwidth changed nothing"):
        rowstow.whatif(spec, vary={"topology.inter_host_bandwidth": ["1 GB/s", "2 GB/s"]})


def test_a_plans_spec_may_be_a_dict_or_a_path(example, spec, plan):
    for given in (example, spec.to_dict()):
        assert rowstow.Plan.from_json(plan.to_json(), given).cost_ms == plan.cost_ms


def test_a_pickled_plan_keeps_its_summary(plan):
    assert repr(pickle.loads(pickle.dumps(plan))) == repr(plan)


def test_swapped_arguments_are_named(spec, plan):
    with pytest.raises(TypeError, match=r"a spec must be .*, not Plan"):
        rowstow.check(plan, spec)
    with pytest.raises(TypeError, match=r"a plan must be .*, not Spec"):
        rowstow.check(spec, spec)


def test_a_spec_keeps_the_sheet_that_it_was_made_from(tmp_path):
    sheet = tmp_path / "tables.csv"
    sheet.write_text("name,rows,dim\na,1000,8\n")
    spec = rowstow.Spec(
        topology={"hardware": "h100-80gb", "world_size": 2},
        training={"batch_size": 64, "optimizer": "sgd"},
        tables=sheet,
    )
    sheet.unlink()
    grown = spec.with_settings({"tables[a].num_embeddings": "x2"})
    assert grown.to_dict()["tables"][0]["num_embeddings"] == 2000
    study = rowstow.whatif(spec, vary={"topology.world_size": [1, 2]})
    assert [scenario.spec.to_dict()["tables"] for scenario in study.scenarios] == [
        spec.to_dict()["tables"]
    ] * 2
