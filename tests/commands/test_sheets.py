"""No figure of a sheet of tables is dropped or misread, and no summary becomes a table."""

import json

import pytest

CLEAN = "Name,Rows,Dim,Pooling factor\nuser,500M,128,50\nitem,120M,64,30\n"
BARE = CLEAN.replace("M", "")


def headed(header, sheet=CLEAN):
    return header + sheet[sheet.index("\n") :]


def with_column(heading, first, second, sheet=CLEAN):
    cells = (heading, first, second)
    return "".join(f"{row},{cell}\n" for row, cell in zip(sheet.splitlines(), cells, strict=True))


@pytest.fixture
def plan(rowstow_json, tmp_path):
    def run(sheet, status=0, **reference):
        spec = {
            "topology": {"hardware": "h100-80gb", "world_size": 2},
            "training": {"batch_size": 1024, "optimizer": "sgd"},
            "tables": {"file": "t.csv", **reference},
        }
        (tmp_path / "t.csv").write_text(sheet)
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        return rowstow_json("plan", "spec.json", "--proposer=greedy", status=status)

    return run


@pytest.mark.parametrize(
    ("sheet", "note"),
    [
        (headed("Name,Rows,Dim,# ids per sample"), '"# ids per sample" as pooling_factor'),
        (headed("Name,Cardinality,Dimension,Hotness"), '"Cardinality" as num_embeddings'),
        (headed("Feature,Vocab size,Emb dim,Avg. IDs/sample"), '"Feature" as name'),
        (headed("Table,Number of rows (M),Dim,Pooling factor", BARE), "in units of 1M"),
        (
            "# rows,name,dim,hotness\n500M,user,128,50\n120M,item,64,30\n",
            '"# rows" as num_embeddings',
        ),
        ("Rows in millions\n" + BARE, "in units of 1M"),
        ("Sizes in millions\n" + CLEAN, ""),
        ("Top 1000 tables, 2 x 8 GPUs\n" + CLEAN.replace("M", "000000"), ""),
        ("For 5 million users, plan B\n" + CLEAN.replace("M", "000000"), ""),
        (
            with_column("Cost centre", 4410, 4412, with_column("Team", "ads", "feed")),
            '"Team", "Cost centre"',
        ),
        (with_column("Size (GB)", 2, 1), 'skipped in t.csv: "Size (GB)"'),
        (with_column("Feature", "uid", "iid"), 'skipped in t.csv: "Feature"'),
    ],
)
def test_a_sheet_gives_the_plan_of_the_clean_one(plan, sheet, note):
    found, clean = plan(sheet), plan(CLEAN)
    assert (found["tables"], found["estimate"]) == (clean["tables"], clean["estimate"])
    assert note in " ".join(found["notes"])


@pytest.mark.parametrize(
    ("sheet", "said"),
    [
        (CLEAN + "Average,310M,96,40\n", 'line 4: "Average" looks like a sum or an average'),
        (CLEAN + "Átlag,310M,96,40\n", "line 4"),
        (CLEAN + "Total (2 tables),620M,128,\nMax,500M,128,50\n", "line 4"),
        (CLEAN + "Ads subtotal,620M,128,\nquery,1M,8,1\n", "line 4"),
        (CLEAN.replace("\n", "\nAll tables,620M,128,80\n", 1), "line 2"),
        (headed("Name,Rows,Dim,# events"), "the sheet has no pooling_factor"),
        (with_column("Skew", 1.05, "n/a"), "the sheet has no zipf"),
        (with_column("Storage", "fp16", "FP32"), "the sheet has no data_type"),
        (with_column("Weigted", "yes", "no"), "the sheet has no weighted"),
        ("Q3 tables (figures in thousands)\n" + BARE, "may give the unit"),
        *(
            (f"{title}\n{BARE}", "may give the unit")
            for title in ["Rows (x 1,000)", "Sizes \u00d71000", "10^3", ",M,,", "In Millionen"]
        ),
        (BARE + "# all counts are in M\n", "may give the unit"),
        (headed("Name,Rows (k),Dim,Pooling factor"), "has a unit of its own"),
        (with_column("Cardinality", 5, 6), "a second column of num_embeddings"),
    ],
)
def test_an_unclear_sheet_is_refused(plan, sheet, said):
    assert said in plan(sheet, status=2)["error"]


def test_the_spec_settles_a_column(plan):
    sheet = "All in millions\n" + with_column("Priority", 1, 2, headed("Name,Rows,Dim,L", BARE))
    columns = {"Rows": "num_embeddings in millions", "L": "pooling_factor", "Priority": "skip"}
    assert plan(sheet, columns=columns)["estimate"] == plan(CLEAN)["estimate"]
    assert 'no heading "M"' in plan(CLEAN, status=2, columns={"M": "zipf"})["error"]
    assert "not a key" in plan(CLEAN, status=2, columns={"Dim": "depth"})["error"]


def test_tables_that_only_resemble_summaries_stay(plan):
    sheet = CLEAN + "total_clicks,620M,8,1\nmax price,7,8,1\nitem count,9,8,1\n"
    assert len(plan(sheet)["tables"]) == 5
