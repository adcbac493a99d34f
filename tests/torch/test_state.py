"""Weights in and out: by table, as a state dict, and as a checkpoint."""

import copy
import io
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from twins import DEVICE, TABLES, batch_of, everything, loss_of, spec_of, tables_of

import rowstow

PRUNING = {"physical_rows": 100, "interval": 2, "sample_interval": 1, "keep_scores": True}
HARD_TABLES = [
    {**TABLES[0], "data_type": "bf16", "module": "left.tower", "optimizer": "adam"},
    {**TABLES[1], "pruning": PRUNING},
]


def run(tables, seeds):
    for batch in tables.prefetch([batch_of(seed) for seed in seeds]):
        loss_of(tables(batch)).backward()
    return tables


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=not isinstance(value, torch.nn.Module))


def by_state_dict(tables, _):
    fresh = tables_of(tables.spec)
    saved = through_a_file(torch.nn.ModuleDict({"sparse": tables}).state_dict())
    torch.nn.ModuleDict({"sparse": fresh}).load_state_dict(saved)
    return fresh


def in_place(tables, _):
    """As torch.distributed.checkpoint.load does, with no load_state_dict after it."""
    fresh, saved = tables_of(tables.spec), tables.state_dict()
    for key, tensor in fresh.state_dict().items():
        tensor.data.copy_(saved[key])
    return fresh


def by_checkpoint(tables, folder):
    tables.save(folder, {"epoch": "3"})
    fresh = tables_of(tables.spec)
    assert fresh.load(folder)["epoch"] == "3"
    return fresh


@pytest.mark.parametrize(
    "copied",
    [
        by_state_dict,
        in_place,
        by_checkpoint,
        lambda t, _: copy.deepcopy(t),
        lambda t, _: through_a_file(t),
    ],
)
def test_a_copy_goes_on_bit_for_bit(copied, tmp_path):
    tables = run(tables_of(spec_of(HARD_TABLES, "rowwise_adagrad"), seed=7), range(5))
    scaler = torch.amp.GradScaler(DEVICE.type)
    scaler.scale(loss_of(tables(batch_of(0))) * math.inf).backward()
    other = copied(tables, tmp_path / "saved")
    assert everything(run(other, range(5, 10))) == everything(run(tables, range(5, 10)))
    assert other.step == 11


def test_weights_are_set_and_read_in_id_order_while_batches_are_in_flight():
    tables = tables_of()
    for step, batch in enumerate(tables.prefetch([batch_of(seed) for seed in range(4)])):
        weights = torch.arange(300 * 12.0).view(300, 12) + step
        tables.set_weights("item", weights)
        assert torch.equal(tables.weights("item"), weights)
        outputs = tables(batch)
        assert torch.equal(outputs["target"].cpu(), weights[batch["target"].cpu()])
        loss_of(outputs).backward()


def test_a_state_dict_is_a_snapshot_once_training_has_gone_on():
    tables = tables_of()
    saved = tables.state_dict()
    before = saved["item/weight"].clone()
    trained = everything(run(tables, range(2)))
    assert torch.equal(saved["item/weight"], before)
    saved["item/weight"].zero_()
    assert everything(tables) == trained


def test_a_pruned_table_is_read_by_id_but_cannot_be_set():
    tables = run(tables_of(spec_of(HARD_TABLES)), range(3))
    ids = torch.arange(300, device=DEVICE)
    assert torch.equal(tables.eval()({"target": ids})["target"].cpu(), tables.weights("item"))
    with pytest.raises(rowstow.InputError, match="is pruned"):
        tables.set_weights("item", torch.zeros(300, 12))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.zeros(59, 8), "has shape"),
        (torch.zeros(60, 8, dtype=torch.int32), "cannot take torch.int32"),
        (torch.zeros(60, 8).index_fill(0, torch.tensor(59), 7e4), "not finite in torch.float16"),
        (torch.full((60, 8), math.nan), "not finite"),
    ],
)
def test_unsound_weights_are_refused_whole(weights, message):
    tables = tables_of(spec_of([{**TABLES[0], "data_type": "fp16"}, TABLES[1]]))
    before = everything(tables)
    with pytest.raises(rowstow.InputError, match=message):
        tables.set_weights("user", weights)
    saved = {**tables.state_dict(), "item/weight": torch.ones(300, 12), "user/weight": weights}
    with pytest.raises(RuntimeError, match=message):
        tables.load_state_dict(saved)
    assert everything(tables) == before


def test_unknown_and_missing_keys():
    tables = tables_of()
    with pytest.raises(rowstow.InputError, match='no table "usr"'):
        tables.weights("usr")
    result = tables.load_state_dict({"user/weight": torch.ones(60, 8), "x": 0}, strict=False)
    assert "item/weight" in result.missing_keys
    assert result.unexpected_keys == ["x"]
    assert tables.weights("user").eq(1).all()


def test_a_damaged_ledger_is_refused():
    tables = tables_of(spec_of(HARD_TABLES))
    saved = tables.state_dict()
    saved["item/ledger"][:, 0] = 0
    with pytest.raises(RuntimeError, match="exactly one id"):
        tables.load_state_dict(saved)


def test_a_save_replaces_only_its_own_history(tmp_path):
    trained = run(tables_of(), range(3))
    trained.save(tmp_path)
    trained.save(tmp_path)
    fresh = tables_of()
    for attempt in (fresh.check_save, fresh.save):
        with pytest.raises(rowstow.InputError):
            attempt(tmp_path)
    fresh.load(tmp_path, tables=["user"])
    with pytest.raises(rowstow.InputError):
        fresh.save(tmp_path)
    fresh.load(tmp_path)
    assert everything(fresh) == everything(trained)
    fresh.save(tmp_path)
    tables_of().save(tmp_path, overwrite=True)
    fresh.load(tmp_path)
    assert fresh.step == 0


def test_of_two_saves_at_once_one_wins_and_the_folder_loads(tmp_path):
    pair = [run(tables_of(), range(steps)) for steps in (1, 2)]
    loaded = tables_of()
    with ThreadPoolExecutor(2) as threads:
        for attempt in range(20):
            folder = tmp_path / str(attempt)
            saves = [threads.submit(tables.save, folder) for tables in pair]
            (winner,) = (t for t, save in zip(pair, saves, strict=True) if not save.exception())
            loaded.load(folder)
            assert everything(loaded) == everything(winner)


def test_pruning_sees_both_phases_of_alternating_batches():
    table = {"name": "t", "num_embeddings": 20_000, "embedding_dim": 4, "pooling_factor": 20}
    tables = tables_of(spec_of([{**table, "pruning": {"physical_rows": 4000, "interval": 100}}]))
    groups = torch.arange(400, device=DEVICE).view(2, 200)
    for step in range(300):
        if step == 200:
            before = tables.counters().tables["t"].shared_lookups
        tables({"t": groups[step % 2]})["t"].sum().backward()
    assert before > 0
    assert tables.counters().tables["t"].shared_lookups == before


def test_another_type_of_optimizer_keeps_the_rate():
    spec = rowstow.Spec.from_dict(spec_of(optimizer="sgd"))
    tables = tables_of(spec.with_settings({"training.optimizer": "adagrad"}))
    before = tables.weights("user")
    (7 * tables({"user": torch.tensor([3], device=DEVICE)})["user"]).sum().backward()
    torch.testing.assert_close(tables.weights("user")[3], before[3] - 0.1)


def test_first_weights_follow_the_seed_and_the_initializer():
    laws = {"item": ("normal", 0, 2), "user": ("uniform", 3, 4)}
    assert tables_of(initializers=laws).weights("user").floor().eq(3).all()
    first = [tables_of(seed=seed, initializers=laws).weights("item") for seed in (1, 1, 2)]
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first[0], first[2])
    assert first[0].std() == pytest.approx(2, rel=0.05)


def test_the_observed_spec_holds_what_was_seen():
    tables = tables_of()
    for seed in range(3):
        loss_of(tables(batch_of(seed, longest=40))).backward()
    again = tables_of(tables.observed_spec())
    again(batch_of(0, longest=40))
    assert (tables.counters().oversize_batches, again.counters().oversize_batches) == (3, 0)
