"""Raw keys give the same profile from arrays, from batches and from Parquet."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowstow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DRAWS = np.random.default_rng(0)
POOL = np.append(DRAWS.integers(2**64, size=299, dtype=np.uint64), np.uint64(3))
KEYS = np.concatenate([DRAWS.permutation(POOL) for _ in range(8)]).reshape(-1, 100)
SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 50, "optimizer": "sgd"},
    "tables": [{"name": "user", "num_embeddings": 1024, "embedding_dim": 8, "hashing": {}}],
}


class Jagged:
    """What the profiler reads of TorchRec's KeyedJaggedTensor and JaggedTensor."""

    length_per_key = None

    def __init__(self, keys):
        self.values, self.lengths = lambda: keys, lambda: np.ones(len(keys), np.int32)

    def to_dict(self):
        return {"user": self}


def test_one_table_is_the_commands(command):
    np.save("keys.npy", KEYS.ravel())
    said = command("profile", "keys.npy", "--hashing", "--lookups-per-batch=100", "--json")
    found = rowstow.profile(KEYS, hashing=True)
    assert (found.expected_keys, found.suggested_capacity, found.horizon) == (300, 340, 10)
    assert json.loads(json.dumps(vars(found))).items() <= json.loads(said.stdout).items()
    for same in (KEYS.view(np.int64), KEYS.tolist()):
        assert rowstow.profile(same, hashing=True) == found
    assert rowstow.profile("keys.npy", hashing=True, lookups_per_batch=100) == found


def test_a_spec_is_filled_in_from_any_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signed = KEYS.view(np.int64)
    expected = rowstow.profile([{"user": batch} for batch in signed], spec=SPEC)
    assert expected.spec.to_dict()["tables"][0]["hashing"]["expected_keys"] == 300
    pq.write_table(pa.table({"user": KEYS.ravel()}), "unsigned.parquet")
    pq.write_table(pa.table({"user": [[key] for key in signed.ravel()]}), "signed.parquet")
    for source in (
        "unsigned.parquet",
        "signed.parquet",
        [Jagged(batch) for batch in signed],
        [{"user": (batch, np.arange(101))} for batch in KEYS],
        [{"user": [[key] for key in batch]} for batch in KEYS.tolist()],
    ):
        assert rowstow.profile(source, spec=SPEC).tables == expected.tables


@pytest.mark.parametrize("keys", [KEYS, KEYS.view(np.int64)])
def test_keys_for_a_plain_table_lead_to_hashing(keys):
    plain = rowstow.Spec.from_json(json.dumps(SPEC)).with_settings({"tables.hashing": None})
    for source, options in ((keys, {"rows": 1000}), ([{"user": keys[0]}], {"spec": plain})):
        with pytest.raises(rowstow.InputError) as refusal:
            rowstow.profile(source, **options)
        assert "hashing" in refusal.value.hint


def test_a_scenario_says_what_it_loses():
    sizes = {"tables[user].num_embeddings": ["x0.45", "x2"]}
    small, large = rowstow.whatif(SPEC, vary=sizes, max_lost_keys=1, effort=0).scenarios
    assert (small.passes, large.passes) == (False, True)
    assert small.lost_key_share == pytest.approx(0.5, abs=0.01)
