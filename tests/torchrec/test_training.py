"""Trains a small DLRM under our plans on two gloo processes, beside the unsharded model."""

import copy
import datetime
import os

import pytest
import torch
import torchrec
from torch import distributed, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams, MultiPassPrefetchConfig, ShardedTensor
from torchrec.models.dlrm import DLRM

import rowstow
from models import META
from rowstow.torchrec import Planner

RANKS, BATCH, WIDTH, STEPS, RATE = 2, 16, 16, 5, 0.1
CPU = torch.device("cpu")
ROWS = {"tiny": 5, "user": 300, "item": 201, "tag": 77, "history": 123, "query": 40}
SEQUENCES = ("history", "query")
# A table that is made too large for one rank, and the sharding types that are asked for.
LAYOUTS = [
    ("user", {}),
    ("user", {"user": "column_wise", "tiny": "data_parallel", "tag": "table_wise"}),
    ("item", {"item": "table_column_wise", "history": "table_wise"}),
    ("history", {"history": "column_wise", "query": "column_wise"}),
    ("history", {"history": "row_wise"}),
]


class Model(nn.Module):
    """A DLRM, and two sequence tables."""

    def __init__(self, rows, device):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(count, WIDTH, name, feature_names=[name])
            for name, count in rows.items()
            if name not in SEQUENCES
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=device)
        self.dlrm = DLRM(bags, 3, [8, WIDTH], [8, 1], dense_device=CPU)
        configs = [torchrec.EmbeddingConfig(rows[name], WIDTH, name) for name in SEQUENCES]
        self.sequences = torchrec.EmbeddingCollection(configs, device)

    def forward(self, dense, ids, labels):
        found = self.sequences(ids)
        history = sum(found[name].to_padded_dense(3) for name in SEQUENCES)
        history = history @ torch.linspace(0, 1, WIDTH)
        logits = self.dlrm(dense, ids).squeeze(1) + history.sum(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def batch_of(rows, step, rank):
    random = torch.Generator().manual_seed(step * RANKS + rank)
    lengths = torch.randint(0, 4, (len(rows), BATCH), generator=random)
    values = [
        torch.randint(0, count, (int(bags.sum()),), generator=random)
        for count, bags in zip(rows.values(), lengths, strict=True)
    ]
    ids = torchrec.KeyedJaggedTensor(list(rows), torch.cat(values), lengths=lengths.flatten())
    return torch.rand(BATCH, 3, generator=random), ids, torch.rand(BATCH, generator=random).round()


def local_parts(sharded, whole):
    """Pairs each tensor that this rank holds with the same part of the unsharded model."""
    weights = whole.state_dict()
    for name, value in sharded.state_dict().items():
        if not isinstance(value, ShardedTensor):
            yield value, weights[name]
            continue
        for shard in value.local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
            yield shard.tensor, weights[name][row : row + rows, column : column + columns]


def train(rank, large, kinds):
    rows = ROWS | {large: 20001}
    torch.manual_seed(0)
    whole, model = Model(rows, CPU), Model(rows, META)
    first = copy.deepcopy(whole)
    tables = [parameter for parameter in model.parameters() if parameter.is_meta]
    _apply_optimizer_in_backward(torch.optim.SGD, tables, {"lr": RATE})
    constraints = {name: ParameterConstraints(min_partition=4) for name in rows}
    for name, kind in kinds.items():
        constraints[name].sharding_types = [kind]
    constraints["query"].pooling_factors = [0.01]  # too light to be worth splitting
    # FBGEMM refuses this in any kernel that is not told of the prefetch pipeline.
    constraints["user"].cache_params = CacheParams(
        multipass_prefetch_config=MultiPassPrefetchConfig(2)
    )
    topology = Topology(RANKS, "cpu", ddr_cap=2**20)
    planner = Planner(topology, BATCH, constraints=constraints, pipeline="prefetch")
    plan = planner.collective_plan(model, get_default_sharders(), distributed.group.WORLD)
    chosen = {table.name: table for table in planner.last_plan.tables}
    assert {name: chosen[name].sharding_type for name in kinds} == kinds
    assert {shard.rank for shard in chosen[large].shards} == {0, 1}

    sharded = DistributedModelParallel(model, device=CPU, plan=plan)
    for part, expected in local_parts(sharded, whole):
        part.detach().copy_(expected)
    dense = [p for p in sharded.parameters() if not hasattr(p, "_in_backward_optimizers")]
    optimizers = [torch.optim.SGD(dense, RATE), torch.optim.SGD(whole.parameters(), RATE)]
    for step in range(STEPS):
        expected = [whole(*batch_of(rows, step, each)) for each in range(RANKS)]
        loss = sharded(*batch_of(rows, step, rank))
        torch.testing.assert_close(loss, expected[rank])
        loss.backward()
        (sum(expected) / RANKS).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for part, expected in local_parts(sharded, whole):
        torch.testing.assert_close(part, expected, rtol=1e-5, atol=1e-6)
    for before, after in zip(first.parameters(), whole.parameters(), strict=True):
        assert (before - after).abs().max() > 1e-5  # so the comparison above could fail


def run_rank(rank, store):
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    distributed.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    for large, kinds in LAYOUTS:
        train(rank, large, kinds)

    # The default topology is this job's, and the first rank's failure reaches the other.
    assert Planner().spec(Model(ROWS, META)).to_dict()["topology"]["world_size"] == RANKS
    huge = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(10**11, 16, "t")], False, META
    )
    with pytest.raises(rowstow.NoPlanError, match="host memory"):
        Planner().collective_plan(huge)
    crowded = Model(ROWS, META)
    crowded.dense = nn.Linear(10**5, 10**5, device=META)
    with pytest.raises(PlannerError, match="negative available hbm"):
        Planner(Topology(RANKS, "cuda")).collective_plan(crowded)
    distributed.barrier()  # lets gloo's threads free their tensors while Python still runs
    distributed.destroy_process_group()


def test_training_under_our_plans_matches_the_unsharded_model(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), RANKS)
