"""Hashed tables, against a dictionary of PyTorch's own parameters."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import DEVICE, spec_of, tables_of

import rowstow

KEYS = torch.tensor([-(2**63), -1, 0, 2**32, 2**63 - 1, *range(10**12, 10**12 + 95)], device=DEVICE)


def hashed(capacity=1000, **hashing):
    table = {"name": "user", "num_embeddings": capacity, "embedding_dim": 8, "hashing": hashing}
    return tables_of(spec_of([table], "sgd"))


def keys_at(step):
    return KEYS[torch.randint(100, (16,), generator=torch.Generator().manual_seed(step))]


def train(tables, steps, prefetch=True):
    batches = [{"user": keys_at(step)} for step in steps]
    for batch in tables.prefetch(batches) if prefetch else batches:
        tables(batch)["user"].sin().sum().backward()
    return tables


def assert_equal(tables, others):
    assert torch.equal(tables.keys("user"), others.keys("user"))
    assert torch.equal(tables.weights("user"), others.weights("user"))


def test_each_key_trains_a_row_of_its_own():
    tables, rows = hashed(), {}
    for batch in tables.prefetch([{"user": keys_at(step)} for step in range(12)]):
        output = tables(batch)["user"]
        output.sin().sum().backward()
        keys = batch["user"].tolist()
        for key, first in zip(keys, output.detach().cpu(), strict=True):
            rows.setdefault(key, torch.nn.Parameter(first.clone()))
        optimizer = torch.optim.SGD(rows.values(), lr=0.1)
        torch.stack([rows[key] for key in keys]).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert tables.keys("user").tolist() == sorted(rows)
    torch.testing.assert_close(tables.weights("user"), torch.stack([rows[k] for k in sorted(rows)]))
    assert tables.counters().tables["user"].admitted_keys == len(rows)


@pytest.mark.parametrize("how", ["eval", "no_grad"])
def test_evaluation_admits_nothing_even_if_it_was_prefetched_for_training(how):
    tables = hashed()
    for batch in tables.prefetch([{"user": keys_at(step)} for step in range(3)]):
        tables.train(how != "eval")
        with torch.set_grad_enabled(how != "no_grad"):
            assert not tables(batch)["user"].any()
        tables.train()
    assert len(tables.keys("user")) == 0


def test_batches_that_are_prefetched_and_never_used_change_nothing():
    tables = hashed(32)
    for step, batch in enumerate(tables.prefetch([{"user": keys_at(s)} for s in range(9)])):
        tables(batch)["user"].sin().sum().backward()
        if step == 4:
            break
    assert_equal(train(tables, [20]), train(hashed(32), [*range(5), 20], prefetch=False))


@pytest.mark.parametrize("habit", ["accumulate", "checkpoint", "reentrant checkpoint"])
def test_a_batch_is_one_sighting_however_its_gradient_comes(habit):
    tables, anchor = hashed(admit_after=2), torch.ones((), device=DEVICE, requires_grad=True)

    def loss(scale, keys):
        return (scale * tables({"user": keys})["user"]).sin().sum()

    for admitted in (0, 16):
        if habit == "accumulate":
            with tables.accumulate():
                loss(anchor, KEYS[:8]).backward()
            loss(anchor, KEYS[8:16]).backward()
        else:
            checkpoint(loss, anchor, KEYS[:16], use_reentrant=habit != "checkpoint").backward()
        assert len(tables.keys("user")) == admitted


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("then_trains", [False, True])
def test_a_checkpoint_is_one_sighting_whatever_is_looked_up_after_it(reentrant, then_trains):
    tables, scale = hashed(admit_after=2), torch.ones((), device=DEVICE, requires_grad=True)

    def loss_of(scale, keys):
        return (scale * tables({"user": keys})["user"]).sin().sum()

    for step in range(2):
        loss = checkpoint(loss_of, scale, KEYS[:16], use_reentrant=reentrant)
        with torch.set_grad_enabled(then_trains):
            later = loss_of(scale, KEYS[[50 + step]])
        (loss + later).backward()
        assert tables.keys("user").tolist() == sorted(KEYS[: 16 * step].tolist())


def test_a_key_is_the_same_in_every_integer_type():
    tables, signed = hashed(), torch.tensor([-5, 7], device=DEVICE)
    unsigned = torch.tensor([2**64 - 5, 7], dtype=torch.uint64, device=DEVICE)
    for batch in tables.prefetch([{"user": keys} for keys in (unsigned, signed, signed.int())]):
        tables(batch)["user"].sum().backward()
    assert tables.keys("user").tolist() == [-5, 7]
    assert tables.counters().prepended_batches == 0
    tables.set_weights("user", torch.ones(1, 8), unsigned[:1])
    assert tables.keys("user").tolist() == [-5]


def test_a_state_dict_never_parts_rows_from_their_keys():
    tables, saved = train(hashed(64), range(3)), train(hashed(64), range(3, 6)).state_dict()
    for key in ("user/weight", "user/ledger"):
        with pytest.raises(RuntimeError, match="load only together"):
            tables.load_state_dict({key: saved[key]}, strict=False)
    assert_equal(tables, train(hashed(64), range(3)))
    plain = tables_of(spec_of([{"name": "user", "num_embeddings": 64, "embedding_dim": 8}], "sgd"))
    with pytest.raises(RuntimeError, match="not in id order"):
        plain.load_state_dict(saved, strict=False)


@pytest.mark.parametrize("hashing", [{}, {"admit_after": 2, "evict_by": "frequency"}])
def test_a_copy_goes_on_as_the_original_does(hashing):
    tables = train(hashed(40, **hashing), range(8))
    twin = copy.deepcopy(tables)
    assert_equal(train(twin, range(8, 16)), train(tables, range(8, 16)))
    assert tables.counters().tables["user"].evicted_keys > 0


def test_weights_move_with_their_keys():
    tables, larger = train(hashed(64), range(8)), hashed(500)
    keys, weights = tables.keys("user"), tables.weights("user")
    larger.set_weights("user", weights.flip(0), keys.flip(0))
    assert_equal(larger, tables)
    for tensor, given, message in [
        (weights[1:], keys, "has shape"),
        (weights / 0, keys + 1, "not finite"),
        (weights, keys.float(), "torch.int64"),
        (weights, keys * 0, "twice"),
    ]:
        with pytest.raises(rowstow.InputError, match=message):
            larger.set_weights("user", tensor, given)
    assert_equal(larger, tables)
    larger.set_weights("user", 2 * weights)
    assert torch.equal(larger({"user": keys[:3].to(DEVICE)})["user"].cpu(), 2 * weights[:3])
