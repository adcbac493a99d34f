"""Raw 64-bit keys are profiled and trained on as they are."""

import json
import re

import numpy as np
import pytest

DRAWS = np.random.default_rng(0)
EDGES = np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 1, 2**32, 1000, 2000], np.uint64)
POOL = np.concatenate([EDGES, DRAWS.integers(2**64, size=492, dtype=np.uint64)])
KEYS = np.concatenate([DRAWS.permutation(POOL) for _ in range(8)])
SIGNED = KEYS.view(np.int64)
SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 50, "optimizer": "adagrad"},
    "defaults": {"hashing": {"evict_by": "frequency"}},
    "tables": [{"name": "user", "num_embeddings": 4096, "embedding_dim": 8}],
}
ONE_TABLE = ["--hashing", "--lookups-per-batch=100"]
PLAIN = "--set=tables.hashing=null"


@pytest.fixture(autouse=True)
def files(tmp_path):
    def column(name, cells, head="user\n"):
        (tmp_path / name).write_text(head + "".join(f"{cell}\n" for cell in cells))

    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    column("signed.csv", SIGNED)
    column("unsigned.csv", KEYS)
    column("hex.csv", (f"{key:016x}" for key in KEYS))
    column("signed.jsonl", (json.dumps({"user": [key]}) for key in SIGNED.tolist()), "")
    column("unsigned.jsonl", (json.dumps({"user": key}) for key in KEYS.tolist()), "")
    np.save(tmp_path / "signed.npy", SIGNED)
    KEYS.tofile(tmp_path / "unsigned.u64")


FORMS = ["unsigned.csv", "hex.csv", "signed.jsonl", "unsigned.jsonl", "signed.npy", "unsigned.u64"]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_has_the_same_keys(rowstow_json, name):
    def profile(file, *words):
        return rowstow_json("profile", file, *ONE_TABLE, *words) | {"notes": None}

    found = profile(name)
    assert found == profile("signed.csv")
    assert (found["distinct_rows"], found["expected_keys"]) == (500, 500)
    assert found["suggested_capacity"] == 560
    no_id = "ffffffffffffffff" if name == "hex.csv" else -1
    assert profile(name, f"--no-id={no_id}")["distinct_rows"] == 499


@pytest.mark.parametrize("kind", ["hash", "modulo"])
def test_no_kind_of_id_is_folded(rowstow_json, kind):
    words = ["signed.csv", "--spec=spec.json", "-o", "out.json", f"--ids={kind}", "--header=yes"]
    found = rowstow_json("profile", *words, "--set=tables.num_embeddings=64")
    assert found["tables"][0]["distinct_rows"] == 500


@pytest.mark.parametrize(
    "key", [2**64, -(2**63) - 1, "9.007199254740993000e+15", "1234567890123456768.0", "1.23E+18"]
)
def test_a_key_that_lacks_digits_or_has_too_many_is_refused(rowstow_json, tmp_path, key):
    (tmp_path / "bad.csv").write_text(f"user\n7\n{key}\n")
    assert "line 3" in rowstow_json("profile", "bad.csv", *ONE_TABLE, status=2)["error"]


def test_negative_keys_with_thousands_separators_are_not_read_as_lists(rowstow_json, tmp_path):
    (tmp_path / "bad.csv").write_text("user,day\n" + "".join(f'"{key:,}",1\n' for key in SIGNED))
    error = rowstow_json("profile", "bad.csv", "--column=user", *ONE_TABLE, status=2)["error"]
    assert "may be one number or several ids" in error


@pytest.mark.parametrize("name", ["signed.csv", "unsigned.jsonl", "signed.npy", "unsigned.u64"])
def test_keys_for_a_plain_table_lead_to_hashing(rowstow_json, name):
    for words in (
        ["--lookups-per-batch=100"],
        ["--lookups-per-batch=100", "--rows=1M"],
        [
            "--spec=spec.json",
            "-o",
            "out.json",
            "--column=user=" + ("user" if "json" in name else "1"),
            PLAIN,
        ],
    ):
        assert "hashing" in rowstow_json("profile", name, *words, status=2)["hint"]


def test_the_new_spec_keeps_what_was_stated(rowstow_json, tmp_path):
    def profiled(*settings):
        words = ["signed.csv", "--spec=spec.json", "-o", "out.json"]
        warnings = rowstow_json("profile", *words, *settings)["warnings"]
        spec = json.loads((tmp_path / "out.json").read_text())
        assert spec["defaults"] == SPEC["defaults"]
        return spec["tables"][0], "".join(warnings)

    table, warnings = profiled()
    assert (table["num_embeddings"], table["hashing"]) == (4096, {"expected_keys": 500})
    assert not warnings
    stated = "--set=tables.hashing.expected_keys="
    assert profiled(stated + "3000")[0]["hashing"] == {"expected_keys": 3000}
    assert profiled(stated + "3000", "--horizon=2")[0]["hashing"] == {"expected_keys": 500}
    assert "raised from 100 to 500" in profiled(stated + "100")[1]

    table, warnings = profiled("--set=tables.num_embeddings=50")
    assert table["num_embeddings"] == 50
    assert "90% of the 500 keys" in warnings
    assert "90% of 500 keys" in "".join(rowstow_json("plan", "out.json", "--effort=0")["notes"])
    table, warnings = profiled("--set=" + re.search("'(.*)'", warnings)[1])
    assert (table["num_embeddings"], warnings) == (560, "")
    assert table["hashing"] == {"expected_keys": 500}


LONG = 400_000
# Keys, and how far above the truth the estimate from their first tenth may be.
LAWS = {
    "endless": (DRAWS.zipf(1.2, LONG), 1.1),
    "drifting": (np.arange(LONG) // 20 + DRAWS.integers(300, size=LONG), 1.1),
    "exhausted": (DRAWS.integers(5000, size=LONG), 1.1),
    "running out": (DRAWS.integers(20_000, size=LONG), 2),
}


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("batch", [100, 40_000])
def test_a_tenth_of_a_log_foretells_its_keys(rowstow_json, tmp_path, law, batch):
    keys, most = LAWS[law]
    np.save(tmp_path / "start.npy", keys[: LONG // 10])
    found = rowstow_json("profile", "start.npy", "--hashing", f"--lookups-per-batch={batch}")
    assert found["key_growth"][0] == [LONG // 10, len(set(keys[: LONG // 10]))]
    assert 0.9 < found["expected_keys"] / len(set(keys)) < most


def test_a_sampled_count_of_keys_is_near(rowstow_json, tmp_path):
    keys = LAWS["endless"][0]
    np.save(tmp_path / "log.npy", keys)
    found = rowstow_json("profile", "log.npy", *ONE_TABLE, "--tracked-rows=20000", "--horizon=1")
    assert not found["exact"]
    assert found["expected_keys"] == pytest.approx(len(set(keys)), rel=0.06)


@pytest.fixture
def run(rowstow, rowstow_json):
    """Plans under the settings, and then trains."""

    def train(*words, settings=(), **options):
        sets = [f"--set={setting}" for setting in settings]
        rowstow("plan", "spec.json", "--effort=0", "-o", "plan.json", *sets)
        words = ["run", "spec.json", "plan.json", "--backend=cpu", *sets, *words]
        return rowstow_json(*words, **options)

    return train


def saved_keys(folder):
    """The keys that have a row in a checkpoint."""
    manifest = json.loads((folder / "manifest.json").read_text())
    found = set()
    for part in manifest["tables"][0]["hashing"]["keys"]:
        data = next(folder.rglob(part["file"])).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        keys, counts = (
            np.frombuffer(data[end:][slice(*header[name]["data_offsets"])], kind)
            for name, kind in (("keys", np.int64), ("counts", np.uint32))
        )
        found |= set(keys[counts > 0].tolist())
    return found


@pytest.mark.parametrize("name", ["signed.csv", "hex.csv", "unsigned.u64"])
def test_a_traces_keys_reach_the_runtime_unchanged(run, tmp_path, name):
    report = run(f"--trace={name}", "--verify", "--save=saved")
    assert report["verified"]
    assert report["whole_run"]["admitted_keys"] == 500
    assert saved_keys(tmp_path / "saved") == set(SIGNED.tolist())


def test_drawn_keys_are_scattered_and_do_not_depend_on_the_capacity(run, tmp_path):
    keys = "tables.hashing.expected_keys=300"
    run("--steps=40", "--save=small", settings=[keys])
    run("--steps=40", "--save=large", settings=[keys, "tables.num_embeddings=x4"])
    drawn = saved_keys(tmp_path / "small")
    assert len(drawn) == 300
    assert len({key >> 60 for key in drawn}) == 16
    assert drawn == saved_keys(tmp_path / "large")


CURVE = 'tables.access={"unique_lookups": 80, "miss_curve": [[0, 1], [0.2, 0.5], [1, 0]]}'
CROWDED = ["tables.hashing.expected_keys=2000", "tables.num_embeddings=256"]


@pytest.mark.parametrize(
    ("words", "access"), [(["--trace=signed.csv"], []), ([], []), ([], [CURVE])]
)
def test_a_resumed_run_goes_on_as_one_that_never_stopped(run, words, access):
    whole = run(*words, "--steps=20", settings=CROWDED + access)
    assert whole["whole_run"]["evicted_keys"] > 0
    run(*words, "--steps=9", "--save=saved", settings=CROWDED + access)
    resumed = run(*words, "--steps=11", "--load=saved", settings=CROWDED + access)
    assert resumed["weights_checksum"] == whole["weights_checksum"]


def test_a_trace_goes_on_in_a_larger_table(run):
    run("--trace=signed.csv", "--steps=3", "--save=saved")
    report = run("--trace=signed.csv", "--load=saved", settings=["tables.num_embeddings=x2"])
    assert (report["steps"], report["whole_run"]["admitted_keys"]) == (37, 200)


def test_a_table_that_is_smaller_than_a_batch_says_so(run, rowstow):
    run("--steps=1", settings=["tables.num_embeddings=32"])
    words = ["spec.json", "plan.json", "--set=tables.num_embeddings=32", "--backend=cpu"]
    done = rowstow("run", *words, "--trace=signed.csv", "--steps=1")
    assert re.search(r"user +32 +32 +0 +68\.0%", done.stdout)
    assert "68 in user; raise num_embeddings" in done.stderr


@pytest.mark.parametrize("load", [0.9, 1, 2])
@pytest.mark.parametrize("bucket_rows", [32, 1024])
def test_as_many_keys_are_lost_as_predicted(run, rowstow_json, tmp_path, load, bucket_rows):
    keys = int(load * 2**16) // 512 * 512
    np.save(tmp_path / "once.npy", np.arange(keys))
    settings = [f"tables.hashing.expected_keys={keys}", f"tables.hashing.bucket_rows={bucket_rows}"]
    settings += ["tables.num_embeddings=65536", "training.batch_size=256"]
    counts = run("--trace=once.npy", settings=settings)["whole_run"]
    rated = rowstow_json("check", "spec.json", "plan.json", *(f"--set={s}" for s in settings))
    assert rated["hashed_tables"][0]["lost_key_share"] == pytest.approx(
        1 - (counts["admitted_keys"] - counts["evicted_keys"]) / keys, rel=0.2, abs=5e-4
    )


def test_a_profile_predicts_the_keys_that_start_afresh(run, rowstow, rowstow_json, tmp_path):
    np.save(tmp_path / "log.npy", np.random.default_rng(1).zipf(1.1, 60_000) % 8000)
    small = ["--set=tables.num_embeddings=2048", "--set=tables.hashing.evict_by=age"]
    rowstow("profile", "log.npy", "--spec=spec.json", "--column=user=1", "-o", "spec.json", *small)
    report = run("--trace=log.npy", "--warmup=200")
    (predicted,) = rowstow_json("check", "spec.json", "plan.json")["hashed_tables"]
    afresh = report["admitted_keys"] / report["unique_lookups"]
    assert predicted["lost_share_of_batch"] == pytest.approx(afresh, rel=0.05)


@pytest.mark.parametrize(
    "limit", ["sharding_types=data_parallel", "sharding_types=row_wise", "exchanges=rows"]
)
def test_the_wire_is_predicted_and_the_observed_spec_plans(run, rowstow, limit):
    settings = ["tables.constraints." + limit, "training.batch_size=512", "tables.access.zipf=0.7"]
    settings += ["tables.num_embeddings=2048"]
    ranks = run("--steps=8", "--warmup=4", "--write-spec=seen.json", settings=settings)["ranks"]
    assert sum(rank["bytes_sent"] for rank in ranks) == pytest.approx(
        sum(rank["predicted_bytes_sent"] for rank in ranks), rel=0.05
    )
    rowstow("check", "seen.json", "plan.json")
