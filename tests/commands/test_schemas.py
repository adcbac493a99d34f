import copy
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

ROOT = Path(__file__).resolve().parents[2]
SPEC, PLAN = (
    json.loads((ROOT / f"schemas/{name}.schema.json").read_text()) for name in ("spec", "plan")
)
FULL = json.loads((ROOT / "tests/data/v1/spec.json").read_text())
EXAMPLES = [*sorted(ROOT.glob("configs/examples/*.json")), ROOT / "tests/data/v1/spec.json"]


def test_the_schemas_are_schemas():
    Draft202012Validator.check_schema(SPEC)
    Draft202012Validator.check_schema(PLAN)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_its_saved_form_and_its_plan_conform(rowstow, rowstow_json, tmp_path, path):
    Draft202012Validator(SPEC).validate(json.loads(path.read_text()))
    Draft202012Validator(PLAN).validate(rowstow_json("plan", path, "--effort", "0.05"))
    rowstow("whatif", path, "--vary", "training.dense_ms=7", "--effort", "0", "--save", "saved")
    saved = [json.loads(file.read_text()) for file in (tmp_path / "saved").iterdir()]
    assert {"topology" in document for document in saved} == {True, False}
    for document in saved:
        Draft202012Validator(SPEC if "topology" in document else PLAN).validate(document)


def test_the_cases_conform_unless_they_are_misspelt():
    validator = Draft202012Validator(SPEC)
    cases = ROOT.glob("tests/data/cases/*.json")
    refused = {path.stem for path in cases if not validator.is_valid(json.loads(path.read_text()))}
    assert refused == {"misspelt_type"}


@pytest.mark.parametrize(
    ("block", "path"),
    [
        ("topology", "topology"),
        ("training", "training"),
        ("table", "defaults"),
        ("access", "defaults.access"),
        ("constraints", "defaults.constraints"),
        ("pruning", "defaults.pruning"),
        ("hashing", "defaults.hashing"),
    ],
)
def test_the_schema_and_the_reader_know_the_same_keys(rowstow_json, block, path):
    spec = copy.deepcopy(FULL)
    owner = spec
    for key in path.split("."):
        owner = owner.setdefault(key, {})
    owner["qqqqqqqq"] = 1
    assert not Draft202012Validator(SPEC).is_valid(spec)
    hint = rowstow_json("plan", "-", input=json.dumps(spec), status=2)["hint"]
    assert set(hint.removeprefix("use one of ").split(", ")) == set(
        SPEC["$defs"][block]["properties"]
    )
