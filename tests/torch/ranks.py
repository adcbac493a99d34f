"""What test_ranks.py runs under torchrun. Each rank also follows all ranks' batches in PyTorch."""

import contextlib
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from twins import DEVICE, TABLES, Plain, assert_same, batch_of, loss_of, spec_of, tables_of

import rowstow


def split_spec(optimizer, user, item, **item_settings):
    cached = TABLES[1]["constraints"]
    tables = [
        {**TABLES[0], "constraints": {"sharding_types": [user]}},
        {**TABLES[1], "constraints": {**cached, "sharding_types": [item]}, **item_settings},
    ]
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


def follow_pytorch(optimizer, user, item, prefetch):
    ours = Model(tables_of(split_spec(optimizer, user, item, padding_idx=5)))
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


def keep_replicas_equal():
    tables = tables_of(split_spec("sgd", "data_parallel", "row_wise"))
    tables.set_weights("user", torch.full((60, 8), RANK + 1.0))
    assert tables(batch_of(RANK))["user"].eq(1).all()


def saved_spec():
    pruning = {"physical_rows": 120, "interval": 2, "sample_interval": 1, "bucket_rows": 8}
    return split_spec("adam", "row_wise", "row_wise", pruning=pruning)


def whole(model):
    state = model.state_dict()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu() for k, v in state.items()
    }


def save(folder):
    model = Model(tables_of(saved_spec(), seed=3))
    for step in range(5):
        model(batch_of(step + RANK), twice=False).backward()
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


if __name__ == "__main__":
    # NCCL needs a GPU for each rank, and gloo lets them share one.
    dist.init_process_group("gloo")
    RANK, RANKS = dist.get_rank(), dist.get_world_size()
    if sys.argv[1] == "load":
        load(Path(sys.argv[2]))
    else:
        follow_pytorch("rowwise_adagrad", "column_wise", "row_wise", prefetch=True)
        follow_pytorch("adam", "data_parallel", "column_wise", prefetch=True)
        follow_pytorch("sgd", "table_wise", "row_wise", prefetch=False)
        refuse_together(prefetch=True)
        refuse_together(prefetch=False)
        keep_replicas_equal()
        save(Path(sys.argv[2]))
    dist.destroy_process_group()
