"""Command lines as people type them, and outputs that must not cost them a file."""

import shutil

import pytest


@pytest.fixture
def spec(root):
    return root / "configs/examples/small_offload.json"


@pytest.mark.parametrize(
    "words",
    [
        ["plan", "from_sheet.json", "-o", "tables.csv"],
        ["plan", "from_sheet.json", "--set=topology.hardware=own.json", "--html", "own.json"],
        ["whatif", "from_sheet.json", "--vary=topology.world_size=2,4", "--csv", "./tables.csv"],
        ["whatif", "from_sheet.json", "--vary=topology.hardware=own.json", "--html", "own.json"],
    ],
)
def test_a_file_that_the_spec_names_is_not_replaced(rowstow, root, tmp_path, words):
    shutil.copytree(root / "configs/examples", tmp_path, dirs_exist_ok=True)
    shutil.copy(root / "configs/hardware/h100-80gb.json", tmp_path / "own.json")
    before = (tmp_path / words[-1]).read_bytes()
    assert "would replace an input" in rowstow(*words, status=2).stderr
    assert (tmp_path / words[-1]).read_bytes() == before


def test_a_saved_study_replaces_an_earlier_one(rowstow, spec, tmp_path):
    rowstow("whatif", spec, "--vary=topology.world_size=2,4,8", "--save=.")
    (tmp_path / "scenario-3.notes.json").touch()
    rowstow("whatif", spec, "--vary=topology.world_size=2", "--save=.")
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "scenario-1.plan.json",
        "scenario-1.spec.json",
        "scenario-3.notes.json",
    ]


@pytest.mark.parametrize("steps", ["010", "1e1"])
def test_counts_are_decimal(rowstow_json, spec, steps):
    rowstow_json("plan", spec, "-o", "plan.json")
    assert rowstow_json("run", spec, "plan.json", "--steps", steps)["steps"] == 10


def test_thousands_are_not_taken_for_two_values(rowstow, spec):
    assert (
        "thousands" in rowstow("whatif", spec, "--vary=training.batch_size=1,024", status=2).stderr
    )


@pytest.mark.parametrize(
    ("text", "hint"), [("topology:\n  world_size: 8", "not YAML"), ("{'a': 1}", "double quotes")]
)
def test_other_notations_are_named(rowstow, text, hint):
    assert hint in rowstow("plan", "-", input=text, status=2).stderr
