"""What is looked up and trained, against plain PyTorch."""

import pytest
import torch
from twins import (
    BATCH,
    DEVICE,
    Plain,
    assert_same,
    batch_of,
    everything,
    loss_of,
    ragged,
    spec_of,
    tables_of,
    train,
    twins,
)

import rowstow

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def one_table(**settings):
    table = {"name": "t", "num_embeddings": 20, "embedding_dim": 6, "pooling_factor": 3}
    return [{**table, **settings}]


def bags(count, rows=20):
    generator = torch.Generator().manual_seed(0)
    return [{"t": ragged(rows, BATCH, generator)} for _ in range(count)]


@pytest.mark.parametrize("padding", [{}, {"padding_idx": 0}, {"padding_idx": -2}])
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_and_pooling(optimizer, pooling, padding):
    ours, plain = twins(optimizer, one_table(pooling=pooling, **padding))
    train(ours, plain, bags(4))
    if padding:
        assert not ours.weights("t")[padding["padding_idx"]].any()


@pytest.mark.parametrize(
    "optimizer",
    [{"type": kind, "weight_decay": 0.5} for kind in OPTIMIZERS]
    + [{"type": kind, "initial_accumulator_value": 7.0} for kind in OPTIMIZERS[1:3]],
)
def test_decay_and_accumulators_on_a_shared_cached_table(optimizer):
    train(*twins(optimizer), map(batch_of, range(4)))


def test_a_table_without_lookups_keeps_its_weights():
    idle = {"name": "idle", "num_embeddings": 9, "embedding_dim": 4, "pooling_factor": 0}
    ours, plain = twins("sgd", [*one_table(), idle])
    before = ours.weights("idle")
    train(ours, plain, bags(2))
    assert torch.equal(ours.weights("idle"), before)
    train(ours, plain, [{"idle": torch.arange(9, device=DEVICE)}])


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_weights_get_their_gradients(pooling, calls):
    ours, plain = twins("sgd", one_table(weighted=True, pooling=pooling, padding_idx=3))
    given = [batch["t"] for batch in bags(calls)]
    gradients = []
    for tables in (ours, plain):
        weights = [(values / 9 - 1).requires_grad_() for values, _ in given]
        pairs = zip(given, weights, strict=True)
        sum(loss_of(tables({"t": (*ids, own)})) for ids, own in pairs).backward()
        gradients.append([own.grad for own in weights])
    plain.step()
    torch.testing.assert_close(*gradients)
    assert_same(ours, plain)


def test_a_feature_of_two_tables_has_two_outputs():
    shape = {"num_embeddings": 20, "embedding_dim": 6, "features": [{"name": "f"}]}
    tables = [{"name": name, **shape} for name in "ab"]
    ours = tables_of(spec_of(tables))
    outputs = ours({"f": torch.tensor([3], device=DEVICE)})
    assert outputs.keys() == {"f@a", "f@b"}
    assert torch.equal(outputs["f@b"].cpu(), ours.weights("b")[3:4])


def test_strided_ids_and_strided_or_sparse_gradients():
    def loss(tables, batch):
        outputs = tables({"user": batch[:, 0], "target": batch[:, 1], "history": batch[0]})
        picked = torch.nn.functional.embedding(
            batch[0] % 2, outputs["history"], sparse=tables is ours
        )
        joint = torch.cat([outputs["user"][:, 1:], outputs["target"]], dim=1)
        return (joint.t() * 5).sin().sum() + outputs["user"].sum() + picked.sum()

    ours, plain = twins("sgd")
    train(ours, plain, torch.arange(4 * BATCH, device=DEVICE).view(2, BATCH, 2) % 60, loss)


def test_outputs_may_be_changed_in_place():
    def loss(tables, batch):
        return loss_of({name: rows.mul_(2) for name, rows in tables(batch).items()})

    train(*twins("sgd"), [batch_of(0)], loss)


@pytest.mark.parametrize("data_type", ["fp16", "bf16"])
def test_half_tables(data_type):
    ours = tables_of(spec_of(one_table(data_type=data_type, output_data_type=data_type), "sgd"))
    plain = Plain(ours, "sgd")
    (batch,) = bags(1)
    for tables in (ours, plain):
        tables(batch)["t"].sum().backward()
    plain.step()
    assert ours(batch)["t"].element_size() == 2
    torch.testing.assert_close(ours.weights("t"), plain.tables["t"].cpu(), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("deduplicated", [False, True])
def test_keyed_jagged_tensors(deduplicated):
    jagged = pytest.importorskip("torchrec").KeyedJaggedTensor
    ours, plain = twins()
    one_each = torch.arange(BATCH + 1, device=DEVICE)
    batch = {k: v if isinstance(v, tuple) else (v.long(), one_each) for k, v in batch_of(0).items()}
    batch["for_another_module"] = batch["user"]
    places = torch.arange(20, device=DEVICE) % BATCH
    repeated = {
        "stride_per_key_per_rank": [[BATCH]] * len(batch),
        "inverse_indices": (list(batch), places.expand(len(batch), -1)),
    }
    given = jagged(
        keys=list(batch),
        values=torch.cat([values for values, _ in batch.values()]),
        lengths=torch.cat([offsets.diff() for _, offsets in batch.values()]),
        **(repeated if deduplicated else {}),
    )
    expected = plain(batch)
    for name in ["user", "target", "history"] if deduplicated else []:
        expected[name] = expected[name][places]
    for (prefetched,) in ours.prefetch([(given,)]):
        outputs = ours(prefetched)
        torch.testing.assert_close(outputs, expected)
        (loss_of(outputs) + loss_of(expected)).backward()
    plain.step()
    assert_same(ours, plain)
    assert ours.counters().prepended_batches == 0


def ints(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("prefetched", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": ints(1.0)}, "feature user are torch.float32"),
        ({"user": ints(1).to("meta")}, "feature user are on meta"),
        ({"user": ints([1], [2])}, r"feature user are of shape \(2, 1\)"),
        ({"user": [1, 2]}, "ids of feature user are a int"),
        ({"user": None}, "feature user is a NoneType"),
        ({"usr": ints(1)}, 'no feature "usr"'),
        ({"user": ints(3, 60)}, r"ids\[1\] is 60.*feature user"),
        ({"target": ints(*[0] * 99, -1)}, r"ids\[99\] is -1.*feature target"),
        ({"history": (ints(1, 2, 3), ints(0, 2))}, "offsets of feature history"),
        ({"history": (ints(1, 2, 3), ints(0, 4, 3))}, "less than.*feature history"),
        ({"history": (ints(1), ints(0))}, "feature history has 1 offsets"),
        ({"history": (ints(1), ints(0, 1), ints(1.0))}, "feature history has weights"),
    ],
)
def test_bad_input_names_its_feature_and_changes_nothing(change, message, prefetched):
    ours, plain = twins("adam")
    batches = [batch_of(0), {**batch_of(1), **change}, batch_of(2), batch_of(3)]
    for step, batch in enumerate(ours.prefetch(batches) if prefetched else batches):
        if step != 1:
            train(ours, plain, [batch])
            continue
        before = everything(ours)
        with pytest.raises(rowstow.InputError, match=message):
            ours(batch)
        assert everything(ours) == before
    assert ours.step == 3


def test_a_weighted_table_needs_weights():
    with pytest.raises(rowstow.InputError, match="feature t has no weights"):
        tables_of(spec_of(one_table(weighted=True)))(bags(1)[0])


def test_the_tables_refuse_a_cast_or_a_move():
    model = torch.nn.Sequential(tables_of())
    model.to(DEVICE).float()
    with pytest.raises(rowstow.InputError, match="cannot be cast"):
        model.half()
    with pytest.raises(rowstow.InputError, match="cannot move"):
        model.to("meta")
