"""Logs as people store them give the right profile, or a refusal whose hint leads to it."""

import json
import random
import shlex

import numpy as np
import pytest

RANDOM = random.Random(1)


def ids(count, rows=1000):
    return " ".join(str(RANDOM.randrange(rows)) for _ in range(count))


def lines(make, count=40, header=None):
    return "".join(
        f"{line}\n" for line in [*([header] if header else []), *map(make, range(count))]
    )


@pytest.fixture
def profile(rowstow_json, tmp_path):
    """Gives the answer, with its tables by name. Features are those of tables of 1,000 rows."""

    def run(text, features, *words, status=0, batch=4, world=1, rows=1000):
        spec = {
            "topology": {"hardware": "h100-80gb", "world_size": world},
            "training": {"batch_size": batch, "optimizer": "sgd"},
            "defaults": {"num_embeddings": rows, "embedding_dim": 8},
            "tables": [{"name": name} for name in features.split()],
        }
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        if text is not None:
            (tmp_path / "log").write_text(text)
        words = ["profile", "log", "--spec=spec.json", "-o", "out.json", *words]
        answer = rowstow_json(*words, status=status)
        return answer | {table["name"]: table for table in answer.get("tables", [])}

    return run


HISTORY = lines(lambda i: f"{i}\tU{i}\tN1 N2 N3 N4 N{5 + i}")
LABELS = lines(lambda i: f"{i}," + ["0", '"(0,10]"', '"(10,50]"', "500+"][i % 4], header="n,f")
SPACED = lines(lambda i: f"u{i % 20} song{i} 1")
PADDED = lines(lambda i: f"1,{ids(1 + i % 4)}" + " -1" * (7 - i % 4), header="day,f")
SPARSE = lines(lambda i: "7" if i % 10 == 9 else "", header="f")
OWNED = lines(lambda i: f"{i % 5} {ids(1 + i % 4)}")
SLOTS = lines(lambda i: f"4{i % 3}_1007,{i % 14}", header="g,f")
TITLED = lines(lambda _: ids(12), header="recent")
HASH = "--ids=hash"

# A log, options, and what feature f then has: ids in a sample, and rows if they are known.
READ = [
    (HISTORY, ["--column=f=3", HASH, "--id-separator=3=space"], 5, None),
    (lines(lambda i: f"B{i}X,[{ids(4)}]", header="g,f"), [HASH], 4, None),
    (lines(lambda i: f"{i},['a b' 'c, d']", header="g;f").replace(",[", ";["), [HASH], 2, 2),
    (lines(lambda i: f'{i},"[""a"", ""b""]"', header="g,f"), [HASH], 2, 2),
    (
        lines(lambda i: f'{i},"{{a,b}}"\n{i},"{{b,a}}"', header="g,f"),
        [HASH, "--id-separator=,"],
        2,
        2,
    ),
    (LABELS, [HASH, "--id-separator=f=none"], 1, 4),
    (SPACED, ["--column=f=1", HASH, "--separator=space"], 1, 20),
    (lines(lambda _: ids(12), header="f"), [], 12, None),
    (lines(lambda _: "1|2|3", header="f"), [], 3, 3),
    (PADDED, ["--no-id", "-1"], 2.5, None),
    (PADDED, ["--no-id=f=-1.0"], 2.5, None),
    (SPARSE, ["--blank-lines=sample"], 0.1, 1),
    (SPARSE, ["--blank-lines=skip"], 1, 1),
    (lines(lambda _: "7", header="f") + "\n", [], 1, 1),
    (OWNED, ["--column=g=1", "--column=f=2-"], 2.5, None),
    (OWNED, ["--column=f=1", "--column=g=2-"], 1, 5),
    (OWNED.replace(" ", ","), ["--column=g=1", "--column=f=2-"], 2.5, None),
    (OWNED, ["--column=f=1", "--separator=space"], 1, 5),
    (SLOTS, ["--ids=g=hash"], 1, 14),
    (SLOTS, [HASH, "--ids=f=index"], 1, 14),
    (lines(lambda i: f"{i % 3}::{i}::5::978000{i}"), ["--column=f=1", "--column=g=2"], 1, 3),
    (lines(lambda i: f"{i}~|~{i % 3}"), ["--column=f=2", "--separator=~|~"], 1, 3),
]

# A log, options, and what the refusal says.
REFUSED = [
    (HISTORY, ["--column=f=3", HASH], "--id-separator 3=space"),
    (LABELS, [HASH], "--id-separator f=none"),
    (lines(lambda i: f"{i},[new york]", header="g,f"), [HASH], "may be one id or several"),
    (lines(lambda i: f"{i},[1 2 ... 9]", header="g,f"), [HASH], "shortened"),
    (SPACED, ["--column=f=1", HASH], "--separator space"),
    (OWNED, ["--column=f=1"], "may be one column or several"),
    (TITLED, ["--column=f=1"], "may be one column or several"),
    (PADDED, [], "--no-id f=-1"),
    (lines(lambda i: f"{i},NULL", header="g,f"), [], "--no-id f=NULL"),
    (SPARSE, [], "--blank-lines sample"),
    (lines(lambda i: f"label:0 f:{i} " + "g:5 " * (i % 3)), [], "name:value format"),
    (lines(lambda i: f"label:0 f:{i} g:5"), ["--column=f=2", HASH], "name:value format"),
    (SLOTS, [], "--ids g=hash"),
    (SLOTS, ["--ids=gg=hash"], 'has no column "gg"'),
    (SLOTS, [HASH, "--ids=index"], "a second value"),
    (SLOTS, [HASH, "--keep=f=all"], "needs --group-by"),
]


@pytest.mark.parametrize(("text", "words", "pooling", "rows"), READ, ids=range(len(READ)))
def test_a_log_is_read(profile, text, words, pooling, rows):
    found = profile(text, "f g", *words)["f"]
    assert found["pooling_factor"] == pooling
    assert rows in (None, found["distinct_rows"])


@pytest.mark.parametrize(("text", "words", "said"), REFUSED, ids=range(len(REFUSED)))
def test_an_unclear_log_is_refused(profile, text, words, said):
    answer = profile(text, "f g", *words, status=2)
    assert said in answer["error"] + answer["hint"]
    assert "modulo" not in answer["hint"]


@pytest.mark.parametrize(
    ("kind", "rows"), [("int16", 1500), ("uint16", 60000), ("uint8", 200), ("int8", 100)]
)
def test_narrow_raw_ids(rowstow_json, tmp_path, kind, rows):
    values = np.random.default_rng(0).integers(rows, size=4000)
    values.astype(kind).tofile(tmp_path / "raw.bin")
    words = ["profile", "raw.bin", f"--rows={rows}", "--lookups-per-batch=500"]
    found = rowstow_json(*words, f"--format={kind}")
    assert (found["ids"], found["distinct_rows"]) == (4000, len(set(values)))
    assert kind.lstrip("u") in rowstow_json(*words, status=2)["hint"]
    hint = rowstow_json(*words, "--format=uint32", status=2)["hint"]
    assert hint.endswith(f"--format u{kind.lstrip('u')}")


def test_an_array_may_be_padded(rowstow_json, tmp_path):
    np.save(tmp_path / "t.npy", np.tile([[3, -1, -1], [4, 0, 5]], (50, 1)))
    words = ["t.npy", "--column=1-", "--rows=9", "--lookups-per-batch=3", "--no-id=-1", "--no-id=0"]
    found = rowstow_json("profile", *words)
    assert (found["ids"], found["distinct_rows"]) == (150, 3)


@pytest.mark.parametrize(
    ("text", "world", "constraint"),
    [
        (lines(lambda i: f"1,{ids(70 if 250 < i < 300 else 2)}", 1024, "g,f"), 1, "table_wise"),
        (lines(lambda i: f"1,{ids(9 if i >= 1024 else 1)}", 1054, "g,f"), 1, "table_wise"),
        (lines(lambda i: f"1,{ids(8) if i > 255 else '5 ' * 8}", 4096, "g,f"), 4, "row_wise"),
    ],
    ids=["a burst", "a last batch that is not full", "one id fills a batch"],
)
def test_a_profiled_spec_holds_every_batch(profile, rowstow, rowstow_json, text, world, constraint):
    assert (
        "max_pooling_factor" in profile(text, "f", batch=64, world=world, rows=100_000)["notes"][-1]
    )
    only = f'--set=tables.constraints={{"sharding_types": "{constraint}", "exchanges": "pooled"}}'
    rowstow("plan", "out.json", only, "--effort=0", "-o", "plan.json")
    run = rowstow_json("run", "out.json", "plan.json", "--trace=log", "--backend=cpu")
    assert run["steps"] == -(-(text.count("\n") - 1) // (64 * world))


def test_even_batches_need_no_limit(profile, tmp_path):
    profile(
        lines(lambda _: f"1,{ids(8, 100_000)}", 4096, "g,f"), "f", batch=64, world=4, rows=100_000
    )
    assert "max_pooling_factor" not in (tmp_path / "out.json").read_text()


ORDERS = lines(lambda i: f"{i // 8},{i // 32},{i % 8 + i // 8 % 3}", 4096, "order,user,item")


def test_shuffling_mixes_the_whole_log(profile, rowstow):
    stored = profile(ORDERS, "user", batch=256)
    shuffled = profile(ORDERS, "user", "--shuffle", batch=256)
    assert (stored["order"], shuffled["order"]) == ("stored", "shuffled")
    assert stored["user"]["distinct_ids"] == [[64, 2], [128, 4], [256, 8]]
    for lookups, distinct in shuffled["user"]["distinct_ids"]:
        absent = np.prod([(4096 - 32 - i) / (4096 - i) for i in range(int(lookups))])
        assert distinct == pytest.approx(128 * (1 - absent), rel=0.03)
    words = ["profile", "log", "--spec=spec.json", "-o", "out.json"]
    assert "Order assumed: as stored" in rowstow(*words).stdout
    assert "Order assumed: shuffled" in rowstow(*words, "--shuffle").stdout


@pytest.mark.parametrize("words", [[], ["--shuffle"]])
def test_a_group_is_one_sample_wherever_its_lines_lie(profile, words):
    header, *rows = ORDERS.splitlines()
    apart = "\n".join([header, *(row for k in range(8) for row in rows[k::8])])
    bags = lines(
        lambda i: f"{i // 4}," + " ".join(str(k + i % 3) for k in range(8)), 512, "user,item"
    )
    grouped = profile(apart, "user item", "--group-by=order", *words, batch=32)
    assert grouped["tables"] == profile(bags, "user item", *words, batch=32)["tables"]
    assert "counted once in a sample: user" in grouped["notes"][-1]


def test_a_column_that_is_mostly_the_same_in_a_group_needs_a_choice(profile):
    text = ORDERS.replace("\n0,0,3\n", "\n0,9,3\n")
    assert "user=first" in profile(text, "user", "--group-by=order", status=2)["hint"]
    for keep, pooling in [("first", 1), ("all", 8)]:
        found = profile(text, "user", "--group-by=order", f"--keep=user={keep}")
        assert found["user"]["pooling_factor"] == pooling


def test_lines_without_a_key_stay_apart(profile):
    found = profile("k,f\n,1\na,2\n,3\na,4\nb,5\n", "f", "--group-by=k")
    assert (found["samples"], found["f"]["pooling_factor"]) == (4, 1.25)


def test_a_folder_is_its_files_in_order(profile, rowstow, rowstow_json, tmp_path):
    expected = profile(ORDERS, "user item", batch=256)["tables"]
    rowstow("plan", "out.json", "-o", "plan.json")
    run = ["run", "out.json", "plan.json", "--trace=log", "--backend=cpu"]
    checksum = rowstow_json(*run)["weights_checksum"]
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    (tmp_path / "log/_SUCCESS").touch()
    header, *rows = ORDERS.splitlines()
    for day in range(12):
        part = [header, *rows[350 * day : 350 * (day + 1)]]
        if day == 3:
            part = [",".join(reversed(row.split(","))) for row in part]
        (tmp_path / f"log/day_{day}.csv").write_text("\n".join(part))
    assert profile(None, "user item", batch=256)["tables"] == expected
    assert rowstow_json(*run)["weights_checksum"] == checksum
    files = [f"log/day_{day}.csv" for day in range(12)]
    words = ["--spec=spec.json", "-o"]
    assert rowstow_json("profile", *files, *words, "out.json")["tables"] == expected
    assert "replace an input" in rowstow("profile", "log", *words, files[5], status=2).stderr
    assert "another heading" in profile(None, "user", "--column=user=1", status=2)["error"]
    (tmp_path / "log/day_12.csv").write_text("user\n1\n")
    assert 'day_12.csv: has no column "item"' in profile(None, "user item", status=2)["error"]


@pytest.mark.parametrize("exponent", [0.8, 1.05, 1.2])
def test_a_short_trace_is_planned_as_its_law_is(rowstow_json, tmp_path, exponent):
    rows, power = 4e7, 1 - exponent
    low, high = 0.5**power, (rows + 0.5) ** power
    ranks = (low + np.random.default_rng(0).random(2_000_000) * (high - low)) ** (1 / power)
    (np.clip(np.rint(ranks), 1, rows) - 1).astype(np.int32).tofile(tmp_path / "log.i32")
    table = {"name": "f", "num_embeddings": rows, "embedding_dim": 128, "pooling_factor": 20}
    spec = {
        "topology": {"hardware": "h100-80gb", "world_size": 1, "hbm": "8 GiB"},
        "training": {"batch_size": 4096, "optimizer": "rowwise_adagrad"},
        "tables": [table | {"access": {"zipf": exponent}}],
    }
    (tmp_path / "law.json").write_text(json.dumps(spec))
    words = ["log.i32", "--width=20", "--column=f=1-", "--spec=law.json", "-o", "seen.json"]
    assert rowstow_json("profile", *words)["tables"][0]["measured_up_to"] < 0.04
    law, seen = (rowstow_json("plan", name, "--effort=0") for name in ("law.json", "seen.json"))
    assert seen["estimate"]["cost_ms"] == pytest.approx(law["estimate"]["cost_ms"], rel=0.15)
    assert "beyond the load factor that the profile measured" in "".join(seen["notes"])
    assert "beyond" not in "".join(law["notes"])


def test_a_hint_is_safe_to_paste_and_touches_one_column(profile):
    name = "it's`f`"
    log = lines(lambda i: "1000,1000", header=f"g,{name}")
    words = [f"--column=f={name}", "--ids=g=modulo"]
    option = profile(log, "f g", *words, status=2)["hint"].partition("no id, give ")[2]
    assert shlex.split(option) == ["--no-id", f"{name}=1000"]
    assert profile(log, "f g", *words, *shlex.split(option))["g"]["ids"] == 40


def test_rounded_ids_are_not_hashed(profile):
    log = lines(lambda i: "1.23E+11", header="f")
    assert "write every digit" in profile(log, "f", "--ids=hash", status=2)["hint"]


@pytest.mark.parametrize("log", ["_delta_log", ".hoodie"])
def test_a_table_that_keeps_replaced_files_is_refused(profile, tmp_path, log):
    (tmp_path / "log" / log).mkdir(parents=True)
    (tmp_path / "log/part-0").write_text(lines(str, header="f"))
    assert "may hold old rows" in profile(None, "f", status=2)["error"]
