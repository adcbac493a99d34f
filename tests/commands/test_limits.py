"""Each stated limit is refused by name. benchmarks/planner/limits.py times the refusals."""

import json

import pytest

TABLE = {"name": "t", "num_embeddings": 100, "embedding_dim": 8}
SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 1},
    "training": {"batch_size": 8, "optimizer": "sgd"},
    "tables": [TABLE],
}


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("topology.world_size", 16384),
        ("training.batch_size", 2**24),
        ("tables[t].num_embeddings", 2**40),
        ("tables[t].embedding_dim", 65536),
    ],
)
def test_a_figure_is_taken_up_to_its_limit(rowstow_json, tmp_path, setting, limit):
    (tmp_path / "plan.json").write_text('{"version": 1, "tables": []}')
    check = ["check", "-", "plan.json", "--set"]
    assert rowstow_json(*check, f"{setting}={limit}", input=json.dumps(SPEC), status=1)["faults"]
    refusal = rowstow_json(*check, f"{setting}={limit + 1}", input=json.dumps(SPEC), status=2)
    assert f"must be at most {limit}" in refusal["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 33, "nested deeper than the limit of 32"),
        ('{"tables": [' + "{}," * 200_000 + "{}]}", "limit of 200000 tables"),
        (json.dumps({str(key): 0 for key in range(1001)}), "limit of 1000 keys"),
        (json.dumps({**SPEC, "tables": [{**TABLE, "name": "n" * 1025}]}), "limit of 1024 bytes"),
    ],
    ids=["nesting", "tables", "keys", "name"],
)
def test_a_shape_past_its_limit(rowstow, text, message):
    assert message in rowstow("plan", "-", input=text, status=2).stderr


def test_a_file_past_its_limit(rowstow, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30 + 1)
    assert "limit of 64 MiB" in rowstow("plan", "huge", status=2).stderr
    checked = rowstow("check", "-", "huge", input=json.dumps(SPEC), status=2)
    assert "limit of 1 GiB" in checked.stderr
    assert "limit of 64 MiB" in rowstow("plan", "/dev/zero", status=2).stderr


def test_a_trace_line_past_its_limit(rowstow):
    words = ["profile", "-", "--rows", "9", "--lookups-per-batch", "2"]
    assert "1 MiB" in rowstow(*words, input="1\n" + "1" * 2**21, status=2).stderr


def test_too_many_scenarios(rowstow):
    values = ",".join(map(str, range(1, 1001)))
    vary = ["--vary", f"training.batch_size={values}", "--vary", f"training.dense_ms={values}"]
    assert (
        "10000 scenarios" in rowstow("whatif", "-", *vary, input=json.dumps(SPEC), status=2).stderr
    )
