import json

import numpy as np
import pytest

import rowstow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = np.random.default_rng(0).zipf(1.2, (300, 1000)) % 5000


def test_a_profile_is_the_commands(command, spec):
    np.save("ids.npy", IDS.ravel())
    words = ["ids.npy", "--rows=5000", "--lookups-per-batch=1000", "--cold-misses=count"]
    said = json.loads(command("profile", *words, "--json").stdout)
    profile = rowstow.profile(IDS, rows=5000, cold_misses="count")
    assert {**vars(profile), **profile.access} == {key: said[key] for key in vars(profile)}
    assert (
        rowstow.profile("ids.npy", rows=5000, lookups_per_batch=1000, cold_misses="count")
        == profile
    )
    assert profile.unique_lookups == pytest.approx(np.mean([len(set(batch)) for batch in IDS]))
    assert rowstow.plan(spec.with_settings({"tables[query].access": profile.access})).cost_ms > 0


@pytest.mark.parametrize(
    ("ids", "lookups"),
    [
        (IDS.ravel(), 1000),
        (IDS.ravel().tolist(), 1000),
        (np.asfortranarray(IDS), 1000),
        (np.array_split(IDS.ravel(), 7), 1000),
        (IDS.astype(">u2"), None),
        (IDS[:, ::-1].astype(np.uint64)[:, ::-1], None),
        ((batch.reshape(50, 20) for batch in IDS), None),
    ],
)
def test_the_form_of_the_arrays_changes_nothing(ids, lookups):
    expected = rowstow.profile(IDS, rows=5000)
    assert rowstow.profile(ids, rows=5000, lookups_per_batch=lookups) == expected


def test_sampling_is_chosen_by_tracked_rows():
    assert not rowstow.profile(IDS, rows=5000, tracked_rows=1024).exact
    assert rowstow.profile(IDS, rows=5000, exact=True).exact


def test_a_short_trace_warns():
    with pytest.warns(UserWarning):
        assert not rowstow.profile(np.arange(1000).reshape(10, 100), rows=10**6).shows_tail


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (IDS + 0.5, {}, "float64: must be integers"),
        (IDS + 1, {"rows": 100}, "outside the table's rows, 0 to 99"),
        (-IDS, {}, "id -[0-9]+.* is outside"),
        (np.array([[2**63]], np.uint64), {}, str(2**63)),
        (IDS.ravel(), {}, "a batch is a single id"),
        (IDS, {"lookups_per_batch": 0}, "batch.* 0"),
        (IDS, {"rows": 0}, "(rows|num_embeddings).* 0"),
        (IDS, {"cold_misses": "skip"}, "cold_misses"),
        (IDS, {"exact": True, "tracked_rows": 2000}, "excludes"),
        ([], {}, "no whole batch holds an id"),
        ("ids.npy", {}, "must be arrays"),
    ],
)
def test_bad_input_is_refused(ids, options, message):
    with pytest.raises(rowstow.InputError, match=message):
        rowstow.profile(ids, **{"rows": 5000, **options})


def test_masked_ids_are_left_out():
    padded = np.ma.masked_equal(np.tile([1, 2, 0, 0], (200, 1)), 0)
    assert rowstow.profile(padded, rows=10).unique_lookups == 2
    assert rowstow.profile(padded, rows=10, lookups_per_batch=2).batches == 200


SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 16, "optimizer": "sgd"},
    "defaults": {"num_embeddings": 5000, "embedding_dim": 8},
    "tables": [
        {"name": "user"},
        {"name": "item", "features": [{"name": "seen"}, {"name": "last"}]},
    ],
}
SAMPLES = [(row[0], row[1 : 1 + row[1] % 6].tolist(), row[9]) for row in IDS]


def batch_of(samples, form):
    users, bags, lasts = map(list, zip(*samples, strict=True))
    seen = {
        "lists": bags,
        "offsets": (np.concatenate(bags).astype(int), np.cumsum([0, *map(len, bags)])),
        "masked": np.ma.masked_equal([bag + [-1] * (6 - len(bag)) for bag in bags], -1),
    }[form]
    return {"uid": np.array(users), "seen": seen, "last": lasts, "price": [0.5]}, np.ones(3)


@pytest.mark.parametrize(("size", "form"), [(7, "lists"), (32, "offsets"), (300, "masked")])
def test_batches_of_any_size_give_the_profile_of_their_file(tmp_path, size, form):
    rows = (f"{user},{' '.join(map(str, bag))},{last}\n" for user, bag, last in SAMPLES)
    (tmp_path / "log.csv").write_text("uid,seen,last\n" + "".join(rows))
    options = {"spec": SPEC, "columns": {"user": "uid"}}
    expected = rowstow.profile(tmp_path / "log.csv", **options, id_separator="space")
    loader = (batch_of(SAMPLES[at : at + size], form) for at in range(0, 300, size))
    assert rowstow.profile(loader, **options) == expected
    assert expected.samples == 288


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([{"user": [1]}, {"user": [5000]}], {}, "batch 2: feature user: id 5000 is outside"),
        ([{"user": [1], "seen": [1], "last": [1, 2]}], {}, "feature last: has 2 samples"),
        ([{"user": [1]}, {}], {}, "batch 2: feature user is in only one"),
        ([{"user": ([1, 2], [0, 1])}], {}, "the offsets do not span"),
        ([{"uid": [1]}], {}, "has no feature user"),
        ([{"user": [1]}], {"shuffle": True}, "shuffle is for files"),
        ([{"user": [1]}], {"rows": 5}, "give either spec"),
    ],
)
def test_bad_batches_are_refused(batches, options, message):
    with pytest.raises(rowstow.InputError, match=message):
        rowstow.profile(batches, spec=SPEC, **options)
