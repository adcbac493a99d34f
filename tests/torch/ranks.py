"""What test_ranks.py runs under torchrun. Each rank also follows all ranks' batches in PyTorch."""

import contextlib
import itertools
import math
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from twins import DEVICE, TABLES, Plain, assert_same, batch_of, loss_of, spec_of, tables_of

import rowstow

STATES = "model_state_dict", "optim_state_dict"


def split_spec(optimizer, user, item, exchanges=(), **item_settings):
    cached = TABLES[1]["constraints"]
    tables = [
        {**TABLES[0], "constraints": {"sharding_types": [user]}},
        {**TABLES[1], "constraints": {**cached, "sharding_types": [item]}, **item_settings},
    ]
    for table, exchange in zip(tables, exchanges, strict=False):
        table["constraints"]["exchanges"] = [exchange]
    for table in tables:
        if "column_wise" in table["constraints"]["sharding_types"]:
            table["constraints"]["min_partition"] = 4
    return spec_of(tables, optimizer)


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.dense = tables, torch.nn.Linear(8, 5, device=DEVICE)

    def forward(self, batch, twice):
        outputs = self.tables(batch)
        outputs["user"] = self.dense(outputs["user"])
        if twice:
            outputs["other"] = self.tables({"target": (batch["target"] * 7 + 1) % 300})["target"]
        return loss_of(outputs)


def batch_for(step, rank):
    """Now and then one rank's batch is empty, or far too large."""
    sizes = {(2, 0): (0, 5), (3, 1): (200, 5), (6, 0): (16, 90)}.get((step, rank), (16, 5))
    batch = batch_of(10 * step + rank, *sizes)
    if step == 7:  # all for one shard
        for name in ("history", "recent"):
            batch[name][0].zero_()
    return batch


def follow_pytorch(optimizer, user, item, exchanges, prefetch):
    ours = Model(tables_of(split_spec(optimizer, user, item, exchanges, padding_idx=5)))
    plain = Model(Plain(ours.tables, optimizer))
    wrapped = DistributedDataParallel(ours)
    dense = torch.optim.SGD([*ours.dense.parameters(), *plain.dense.parameters()], lr=0.001)
    own = [batch_for(step, RANK) for step in range(9)]
    for step, batch in enumerate(ours.tables.prefetch(own) if prefetch else own):
        with ours.tables.accumulate() if step == 4 else contextlib.nullcontext():
            wrapped(batch, twice=step % 2 == 1).backward()
        for rank in range(RANKS):
            (plain(batch_for(step, rank), twice=step % 2 == 1) / RANKS).backward()
        if step != 4:
            plain.tables.step()
            dense.step()
            dense.zero_grad()
    assert_same(ours.tables, plain.tables)
    assert ours.tables.counters().oversize_batches >= 2


def refuse_together(prefetch):
    tables = tables_of(split_spec("adam", "table_wise", "row_wise"))
    scaler = torch.amp.GradScaler(DEVICE.type)
    own = [batch_of(step + RANK) for step in range(4)]
    if RANK == 1:
        own[0]["user"] = own[0]["user"].float()
        own[1]["target"][2] = 300
    before = tables.weights("item")
    for step, batch in enumerate(tables.prefetch(own) if prefetch else own):
        if step < 2:
            message = "feature target" if step == 1 else "feature user" if RANK == 1 else "rank 1"
            with pytest.raises(rowstow.InputError, match=message):
                tables(batch)
            continue
        outputs = tables(batch)
        spoiled = outputs["user"].sum() * (math.inf if (step, RANK) == (2, 0) else 1)
        scaler.scale(loss_of(outputs) + spoiled).backward()
        scaler.update()
        assert torch.equal(tables.weights("item"), before) == (step == 2)
    assert scaler.get_scale() == 2**15


def differ_between_ranks():
    """The ranks make the same calls, but not all are for a prefetched batch, or have a loss."""
    tables = tables_of(split_spec("adagrad", "table_wise", "row_wise"))
    plain = Plain(tables)

    def loss(model, step, rank, batch):
        other = model({"target": batch["target"][: 3 * rank]})["target"]
        if (step, rank) == (1, 1):
            batch = {**batch, "user": batch["user"][:-1]}
        return loss_of(model(batch)) + (other.sin().sum() if len(other) else 0)

    def batch_at(step, rank):
        return batch_of(10 * step + rank, 0 if rank == 0 and step >= 4 else 16)

    loader = tables.prefetch([batch_at(step, RANK) for step in range(4 if RANK == 0 else 7)])
    for step, batch in zip(
        range(7), itertools.chain(loader, itertools.repeat(batch_at(4, 0))), strict=False
    ):
        loss(tables, step, RANK, batch).backward()
        for rank in range(RANKS):
            (loss(plain, step, rank, batch_at(step, rank)) / RANKS).backward()
        plain.step()
    assert_same(tables, plain)
    with pytest.raises(rowstow.InputError, match="rank 0 has come to reading or writing weights"):
        tables.state_dict() if RANK == 0 else tables(batch_of(0))

    evaluate = torch.compile(lambda ids: tables({"user": ids})["user"].sum(0), fullgraph=True)
    with torch.no_grad():
        ids = batch_of(0, 16 * RANK)["user"]
        torch.testing.assert_close(
            evaluate(ids), plain({"user": ids})["user"].sum(0), rtol=0, atol=1e-2
        )


def inside_wrappers(folder):
    on_gloo_gpu = DEVICE.type == "cuda" and dist.get_backend() == "gloo"  # FSDP cannot run there
    for wrap in [DistributedDataParallel, fully_shard][: 1 if on_gloo_gpu else 2]:
        model = Model(tables_of(split_spec("sgd", "table_wise", "row_wise")))
        wrapped, scaler = wrap(model), torch.amp.GradScaler(DEVICE.type)
        optimizer = torch.optim.Adam(wrapped.parameters(), lr=0.01)
        for step in range(3):
            before = whole(model)
            spoil = step == 1 and RANK == 1
            handle = model.tables.register_forward_hook(spoil_gradient) if spoil else None
            scaler.scale(wrapped(batch_of(step + RANK), twice=False)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            after = whole(model)
            for key in ("tables.item/weight", "dense.weight"):
                assert torch.equal(after[key], before[key]) == (step == 1), (wrap, step, key)
            if handle:
                handle.remove()

        optimizers = [optimizer, model.tables.optimizer][: 1 if wrap is fully_shard else 2]
        states = dict(zip(STATES, get_state_dict(wrapped, optimizers), strict=True))
        dcp.save(states, checkpoint_id=folder / wrap.__name__)
        for each in optimizers:
            each.param_groups[0]["lr"] = 5.0
        states = dict(zip(STATES, get_state_dict(wrapped, optimizers), strict=True))
        dcp.load(states, checkpoint_id=folder / wrap.__name__)
        set_state_dict(wrapped, optimizers, **states)
        assert [each.param_groups[0]["lr"] for each in optimizers] == [0.01, 0.1][: len(optimizers)]
        full = get_model_state_dict(wrapped, options=StateDictOptions(True, cpu_offload=True))
        model.tables.set_weights("item", torch.zeros(300, 12))
        set_model_state_dict(
            wrapped, full, options=StateDictOptions(True, broadcast_from_rank0=True)
        )
        torch.testing.assert_close(whole(model), after, rtol=0, atol=0)
        wrapped(batch_of(RANK), twice=False).backward()
        optimizer.step()


def spoil_gradient(_module, _inputs, outputs):
    outputs["target"].register_hook(lambda gradient: gradient * math.inf)


def keep_replicas_equal():
    tables = tables_of(split_spec("sgd", "data_parallel", "row_wise"))
    tables.set_weights("user", torch.full((60, 8), RANK + 1.0))
    assert tables(batch_of(RANK))["user"].eq(1).all()


def hash_alike():
    """Hashed shards end with the keys and weights of one rank that trains on all batches."""
    alone = [dist.new_group([rank]) for rank in range(RANKS)][RANK]
    table = {"name": "user", "num_embeddings": 100, "embedding_dim": 8}
    table["hashing"] = {"bucket_rows": 32}
    keys = (torch.arange(6 * RANKS * 16, device=DEVICE) ** 2 % 701 - 350 << 40).view(6, RANKS, 16)
    single = tables_of(spec_of([table], "sgd", batch_size=16 * RANKS), process_group=alone)
    for batch in keys:
        (single({"user": batch.flatten()})["user"].sin().sum() / RANKS).backward()
    for sharding, exchange in [("data_parallel", "pooled"), ("row_wise", "rows")]:
        constraints = {"sharding_types": [sharding], "exchanges": [exchange]}
        tables = tables_of(spec_of([{**table, "constraints": constraints}], "sgd"))
        for batch in tables.prefetch([{"user": batch[RANK]} for batch in keys]):
            tables(batch)["user"].sin().sum().backward()
        assert torch.equal(tables.keys("user"), single.keys("user"))
        torch.testing.assert_close(tables.weights("user"), single.weights("user"))
        tables.set_weights("user", torch.ones(2, 8), torch.tensor([7, -7]))
        assert tables({"user": torch.tensor([-7], device=DEVICE)})["user"].eq(1).all()


def saved_spec():
    pruning = {"physical_rows": 120, "interval": 2, "sample_interval": 1, "bucket_rows": 8}
    return split_spec("adam", "row_wise", "row_wise", pruning=pruning)


def whole(model):
    state = model.state_dict()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).to("cpu", copy=True)
        for k, v in state.items()
    }


def save(folder):
    model = Model(tables_of(saved_spec(), seed=3))
    model.tables.export(folder / "base")
    for step in range(5):
        model(batch_of(step + RANK), twice=False).backward()
    model.tables.export_delta(folder / "delta")
    if RANK == 0:
        rowstow.apply_deltas(folder / "base", [folder / "delta"], folder / "export")
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "dcp")
    model.tables.save(folder / "own")
    expected = whole(model)
    if RANK == 0:
        torch.save(expected, folder / "whole.pt")


def load(folder):
    expected = torch.load(folder / "whole.pt")
    models = [Model(tables_of(saved_spec())) for _ in range(4)]
    state = get_model_state_dict(models[0])
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_model_state_dict(models[0], state)
    models[1].tables.load(folder / "own")
    models[2].load_state_dict(expected)
    dcp.load(models[3].state_dict(), checkpoint_id=folder / "dcp")
    for model in models:
        torch.testing.assert_close(whole(model), expected, rtol=0, atol=0)
    served = tables_of(saved_spec())
    served.load(folder / "export")
    for name in ("user", "item"):
        assert torch.equal(served.weights(name), models[1].tables.weights(name))


if __name__ == "__main__":
    # NCCL needs a GPU for each rank, and gloo lets them share one.
    apart = DEVICE.type == "cuda" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    if apart:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if apart else "gloo")
    RANK, RANKS = dist.get_rank(), dist.get_world_size()
    if sys.argv[1] == "relay":
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        follow_pytorch("adagrad", "table_wise", "row_wise", ("rows", "host_rows"), prefetch=True)
        follow_pytorch("sgd", "row_wise", "row_wise", ("host_rows", "pooled"), prefetch=False)
    elif sys.argv[1] == "load":
        load(Path(sys.argv[2]))
    else:
        pooled = "pooled", "pooled"
        follow_pytorch("rowwise_adagrad", "column_wise", "row_wise", pooled, prefetch=True)
        follow_pytorch("adam", "data_parallel", "column_wise", pooled, prefetch=True)
        follow_pytorch("sgd", "table_wise", "row_wise", pooled, prefetch=False)
        follow_pytorch("adam", "table_wise", "row_wise", ("pooled", "rows"), prefetch=True)
        follow_pytorch(
            "rowwise_adagrad", "column_wise", "row_wise", ("rows", "rows"), prefetch=False
        )
        refuse_together(prefetch=True)
        refuse_together(prefetch=False)
        differ_between_ranks()
        inside_wrappers(Path(sys.argv[2]))
        keep_replicas_equal()
        hash_alike()
        save(Path(sys.argv[2]))
    dist.barrier()  # lets gloo's threads free their tensors while Python still runs
    dist.destroy_process_group()
