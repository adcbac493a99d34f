"""Parquet, JSON lines and workbooks give what the clean CSV of the same data gives."""

import gzip
import json
import os
import re
import subprocess
import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowstow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 1},
    "training": {"batch_size": 50, "optimizer": "sgd"},
    "defaults": {"num_embeddings": 500, "embedding_dim": 8},
    "tables": [{"name": name} for name in ("user", "seen", "word", "hashed")],
}
DRAWS = np.random.default_rng(0)
ROWS = [
    {
        "note": "a, b",
        "user": None if i % 7 == 0 else int(DRAWS.zipf(1.3) % 500),
        "seen": None if i % 11 == 0 else DRAWS.integers(500, size=i % 5).tolist(),
        "word": None if i % 13 == 0 else f"w{i % 40}",
        "hashed": f"{int(DRAWS.integers(30)) * 0x5BD1E99:08x}",
    }
    for i in range(420)
]
TABLE = pa.Table.from_pylist(ROWS)
WORDS = {"id_kind": {"word": "hash"}}
SHEET = [["Name", "Rows", "Dim", "Pooling factor"], ["a", 5_000_000, 16, 1.125], ["b", "2K", 16, 3]]


def cells(row):
    return [" ".join(map(str, v)) if isinstance(v, list) else v for v in row.values()]


def workbook(path, rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    book.create_sheet("Empty")
    book.save(path)
    return path


def wrapped(*words, **options):
    line = [sys.executable, "-m", "rowstow", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "spec.json").write_text(json.dumps(SPEC))
    grid = [list(ROWS[0]), *map(cells, ROWS)]
    text = "".join(";".join("" if v is None else str(v) for v in row) + "\n" for row in grid)
    (folder / "log.csv").write_text(text)
    workbook(folder / "log.xlsx", grid)
    sparse = ({key: value for key, value in row.items() if value is not None} for row in ROWS)
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sparse))
    with gzip.open(folder / "log.json.gz", "wt") as file:
        file.writelines(json.dumps(row) + "\r\n" for row in ROWS)
    pq.write_table(TABLE, folder / "log.parquet", row_group_size=64, write_page_checksum=True)
    retyped = {
        "user": pa.array([np.nan if r["user"] is None else r["user"] for r in ROWS], pa.float64()),
        "seen": pa.array(
            [r["seen"] and [[None], r["seen"]] for r in ROWS], pa.large_list(pa.list_(pa.uint16()))
        ),
        "word": TABLE["word"].dictionary_encode(),
        "hashed": pa.array([[r["hashed"], None] for r in ROWS], pa.list_(pa.string(), 2)),
    }
    pq.write_table(pa.table(retyped), folder / "retyped.parquet")
    for day, (first, count) in enumerate([(0, 130), (130, 0), (130, 290)], 9):
        (folder / f"parts/day={day}").mkdir(parents=True)
        pq.write_table(TABLE.slice(first, count), folder / f"parts/day={day}/0.snappy.parquet")
    (folder / "parts/_SUCCESS").touch()
    return folder


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *(
            (name, {})
            for name in ["log.parquet", "retyped.parquet", "log.jsonl", "log.json.gz", "log.xlsx"]
        ),
        ("parts", {}),
        ("parts", {"shuffle": True, "group_by": "user"}),
    ],
)
def test_a_format_gives_the_profile_of_the_csv(logs, name, order):
    expected = rowstow.profile(logs / "log.csv", spec=SPEC, **WORDS, **order)
    assert len(expected.tables) == 4
    assert rowstow.profile(logs / name, spec=SPEC, **WORDS, **order) == expected


def test_the_command_profiles_and_runs_parquet(logs, tmp_path):
    spec, plan = tmp_path / "spec.json", tmp_path / "plan.json"
    wrapped("profile", logs / "parts", "--spec", logs / "spec.json", "--ids=word=hash", "-o", spec)
    assert rowstow.Spec.load(spec) == rowstow.profile(logs / "log.csv", spec=SPEC, **WORDS).spec
    rowstow.plan(spec).save(plan)
    words = ["run", spec, plan, "--backend=cpu", "--ids=word=hash", "--json", "--trace"]
    csv, parquet = (
        json.loads(wrapped(*words, logs / name).stdout) for name in ("log.csv", "parts")
    )
    assert (parquet["steps"], parquet["weights_checksum"]) == (9, csv["weights_checksum"])


@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl", "log.json.gz", "log.xlsx"])
def test_a_damaged_file_is_refused_by_name(logs, tmp_path, name):
    whole = (logs / name).read_bytes()
    broken, output = tmp_path / name, tmp_path / "out.json"
    at = len(whole) // 3
    broken.write_bytes(whole[:at] + bytes(400) + whole[at + 400 :])
    with pytest.raises(rowstow.InputError, match=name):
        rowstow.profile(broken, spec=SPEC, **WORDS)
    broken.write_bytes(whole[:-9])
    output.write_text("as it was")
    run = wrapped("profile", broken, "--spec", logs / "spec.json", "--ids=word=hash", "-o", output)
    assert (run.returncode, output.read_text()) == (2, "as it was")
    assert run.stderr.startswith(f"error: {broken}: ")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, None, 500], 'row 3, column "user": id 500 is outside'),
        ([1.0, 2.5], 'row 2, column "user": "2.5" is not an id'),
        (pa.array([2.0**24], pa.float32()), "may have lost digits"),
        ([{"id": 1}], "holds struct"),
        (pa.array([[(1, 0.5)]], pa.map_(pa.int64(), pa.float32())), "holds map"),
        ([Decimal("2.50")], '"2.50" is not an id'),
    ],
)
def test_what_is_no_id_is_refused(tmp_path, column, message):
    pq.write_table(pa.table({"user": column}), tmp_path / "t.parquet")
    with pytest.raises(rowstow.InputError, match=message):
        rowstow.profile(tmp_path / "t.parquet", rows=500, lookups_per_batch=1)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([b"0 2", None, b"2", b"3"]),
        pa.array(["0 2", None, "2", "3"], pa.string_view()),
        pa.array([[0, 2], None, [2], [3]], pa.list_(pa.decimal128(38, 9))),
    ],
)
def test_a_warehouses_types_are_ids_and_pandas_index_is_not(tmp_path, column):
    table = pa.table({"user": column, "__index_level_0__": [5, 6, 7, 8]})
    pq.write_table(table, tmp_path / "t.parquet")
    found = rowstow.profile(tmp_path / "t.parquet", rows=9, column="1-", lookups_per_batch=4)
    assert (found.ids, found.unique_lookups) == (4, 3)


def test_bytes_that_are_no_text_are_hashed_whole(tmp_path):
    pq.write_table(pa.table({"user": [b"\xff 1", None, b"\xff 2"]}), tmp_path / "t.parquet")
    found = rowstow.profile(tmp_path / "t.parquet", rows=10**6, lookups_per_batch=1, id_kind="hash")
    assert (found.ids, found.distinct_rows) == (2, 2)


def test_a_key_that_first_appears_late_is_never_dropped(tmp_path):
    log = tmp_path / "t.jsonl"
    log.write_text('{"user": 1}\n' * 1500 + '{"user": 1, "seen": [2, 3]}\n' * 500)
    with pytest.raises(rowstow.InputError, match='line 1501: the key "seen" is new'):
        rowstow.profile(log, spec=SPEC)
    assert rowstow.profile(log, spec=SPEC, columns={"seen": "seen"}).tables["seen"].ids == 1000
    with pytest.raises(rowstow.InputError, match='has no column "sen"'):
        rowstow.profile(log, spec=SPEC, columns={"seen": "sen"})


@pytest.mark.parametrize(
    ("name", "package"), [("log.parquet", "pyarrow"), ("log.xlsx", "openpyxl")]
)
def test_a_missing_package_is_named(logs, tmp_path, name, package):
    (tmp_path / f"{package}.py").write_text("raise ImportError('absent')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    words = ["profile", logs / name, "--rows=500", "--lookups-per-batch=9", "--column=user"]
    run = wrapped(*words, env=os.environ | {"PYTHONPATH": path})
    assert run.returncode == 2
    assert f"hint: pip install {package}" in run.stderr
    compiled = [Path(rowstow.__file__).with_name("rowstow"), *words]
    assert (
        "pip install"
        in subprocess.run(compiled, capture_output=True, text=True, check=False).stderr
    )


def test_a_workbook_lists_tables(tmp_path):
    def spec(tables):
        return rowstow.Spec(topology=SPEC["topology"], training=SPEC["training"], tables=tables)

    (tmp_path / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in SHEET))
    expected = spec(tmp_path / "t.csv")
    path = workbook(tmp_path / "t.xlsx", [["Tables"], [], *SHEET], "A1:D1", "C4:C5")
    assert spec(path) == expected

    book = openpyxl.load_workbook(path)
    book["Empty"].append(["name", "rows", "dim"])
    book["Empty"].append(["c", "=2*4", 8])
    book.save(path)
    with pytest.raises(rowstow.InputError, match="has several worksheets"):
        spec(path)
    assert spec({"file": path, "worksheet": "Sheet"}) == expected
    with pytest.raises(rowstow.InputError, match="B2 has a formula that was never calculated"):
        spec({"file": path, "worksheet": "Empty"})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(rowstow.InputError, match=r"t\.xlsx: is damaged"):
        spec(path)


def test_a_worksheet_of_ids_is_chosen_and_rounded_ids_are_refused(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [["user"], [1], [1234567890123456789]])
    options = {"rows": 500, "lookups_per_batch": 1, "id_kind": "modulo"}
    with pytest.raises(rowstow.InputError, match=r'line 3: "1.23456789012346e\+18" is not an id'):
        rowstow.profile(path, worksheet="Sheet", **options)
    with pytest.raises(rowstow.InputError, match="is empty"):
        rowstow.profile(path, worksheet="Empty", **options)


def test_an_id_that_is_merged_down_counts_in_each_row(tmp_path):
    rows = [["user", "item"], [1, 1], [None, 2], [None, 3], [2, 4]]
    path = workbook(tmp_path / "t.xlsx", rows, "A2:A4")
    found = rowstow.profile(path, rows=9, column="user", lookups_per_batch=1)
    assert (found.ids, found.distinct_rows) == (4, 2)


def test_a_formulas_placeholder_is_not_its_result(tmp_path):
    def pooling_factor(result, flag):
        path = tmp_path / "t.xlsx"
        source = workbook(tmp_path / "in.xlsx", [SHEET[0], ["a", 500, 16, "=2*4"]])
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                xml = old.read(name).replace(b'fullCalcOnLoad="1"', flag)
                new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % result, xml))
        spec = rowstow.Spec(topology=SPEC["topology"], training=SPEC["training"], tables=path)
        return json.loads(spec.to_json())["tables"][0]["pooling_factor"]

    assert pooling_factor(8, b'fullCalcOnLoad="1"') == 8
    assert pooling_factor(0, b"") == 0
    with pytest.raises(rowstow.InputError, match="D2 has a formula that was never calculated"):
        pooling_factor(0, b'fullCalcOnLoad="1"')


@pytest.mark.parametrize(
    ("value", "shown_as"),
    [(5, '0"M"'), (5000, "#,##0.0\\ \\k"), (5e6, '0.0,,"M"'), (5e6, '#,##0" rows"')],
)
def test_a_unit_in_a_cells_format_counts(tmp_path, value, shown_as):
    path = workbook(tmp_path / "t.xlsx", SHEET)
    settings = {"topology": SPEC["topology"], "training": SPEC["training"], "tables": path}
    expected = rowstow.Spec(**settings)
    book = openpyxl.load_workbook(path)
    book.active["B2"] = value
    book.active["B2"].number_format = shown_as
    book.save(path)
    assert rowstow.Spec(**settings) == expected
