"""Times whole training steps in DistributedModelParallel, on TorchRec's sharders and on ours.

Two gloo ranks with a thread each train TorchRec's DLRM and a sequence model, plainly and in
TrainPipelineSparseDist. Each side has its own planner's plan. Exits 1 if a loss differs by 1e-4.
"""

from __future__ import annotations

import itertools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, distributed, nn
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.optimizers import in_backward_optimizer_filter

import rowstow.torchrec

RANKS, TABLES, ROWS, WIDTH, BATCH, IDS, ZIPF = 2, 8, 100_000, 64, 1024, 10, 1.05
TURNS, STEPS_PER_TURN, MOST_DIFFERENCE = 6, 3, 1e-4
NAMES = [f"t{index}" for index in range(TABLES)]
CPU = torch.device("cpu")
OPTIMIZERS = {"sgd": EmbOptimType.EXACT_SGD, "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
#: High enough for the tables' training to show in the losses within these few steps.
RATES = {"sgd": 20.0, "rowwise_adagrad": 0.05}


def dlrm(device: torch.device) -> nn.Module:
    tables = [
        torchrec.EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in NAMES
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=device)
    return DLRMTrain(DLRM(bags, 13, [64, WIDTH], [64, 1], dense_device=CPU))


class Sequences(nn.Module):
    """Scores each id's row, and weighs the scores by their places in the sequences."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingConfig(ROWS, WIDTH, name, feature_names=[name]) for name in NAMES
        ]
        self.tables = torchrec.EmbeddingCollection(tables, device)
        self.score, self.places = nn.Linear(WIDTH, 1), nn.Linear(TABLES * IDS, 1)

    def forward(self, batch: Batch) -> tuple[Tensor, tuple[Tensor]]:
        found = self.tables(batch.sparse_features)
        scores = [self.score(found[name].values()).tanh().view(BATCH, IDS) for name in NAMES]
        logits = self.places(torch.cat(scores, dim=1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, (loss.detach(),)


def draw_batches(rank: int) -> list[Batch]:
    random = np.random.default_rng(rank)
    shares = np.arange(1.0, ROWS + 1) ** -ZIPF
    shares = np.random.default_rng(0).permutation(shares / shares.sum())
    lengths = torch.full((TABLES * BATCH,), IDS)
    batches = []
    for ids in random.choice(ROWS, (TURNS * STEPS_PER_TURN, TABLES * BATCH * IDS), p=shares):
        features = torchrec.KeyedJaggedTensor(NAMES, torch.from_numpy(ids), lengths=lengths)
        dense = torch.from_numpy(random.random((BATCH, 13), dtype=np.float32))
        batches.append(Batch(dense, features, dense[:, 0].round()))
    return batches


def stepper(
    make: Callable[[torch.device], nn.Module], optimizer: str, pipelined: bool, ours: bool
) -> Callable[[Iterator[Batch]], float]:
    """Returns a function that trains on the next batch, and gives its loss."""
    torch.manual_seed(0)
    weights, model = make(CPU).state_dict(), make(torch.device("meta"))
    # A large epsilon, so that rounding in tiny gradients does not grow into the losses.
    fused = {"optimizer": OPTIMIZERS[optimizer], "learning_rate": RATES[optimizer], "eps": 1e-4}
    theirs = [EmbeddingBagCollectionSharder(fused), EmbeddingCollectionSharder(fused)]
    sharders = rowstow.torchrec.sharders(fused) if ours else theirs
    # TorchRec trains replicas by the dense optimizer, and column shards with state of their own.
    types = None if ours else ["table_wise"]
    constraints = {name: ParameterConstraints(types, pooling_factors=[IDS]) for name in NAMES}
    kind: Any = rowstow.torchrec.Planner if ours else EmbeddingShardingPlanner
    planner = kind(Topology(RANKS, "cpu"), BATCH, constraints=constraints)
    plan = planner.collective_plan(model, sharders, distributed.group.WORLD)
    sharded = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    sharded.load_state_dict(weights)
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    descent = torch.optim.SGD(dense.values(), lr=0.05)
    if pipelined:
        pipeline = TrainPipelineSparseDist(sharded, descent, CPU)
        return lambda batches: float(pipeline.progress(batches)[0])

    def step(batches: Iterator[Batch]) -> float:
        descent.zero_grad()
        loss, _ = sharded(next(batches))
        loss.backward()
        descent.step()
        return float(loss.detach())

    return step


def measure(case: tuple[Any, str, bool], batches: list[Batch]) -> tuple[list[float], float]:
    """TorchRec's median milliseconds and ours, and the largest difference of a loss."""
    sides = [(stepper(*case, ours), itertools.cycle(batches)) for ours in (False, True)]
    times: list[list[float]] = [[], []]
    losses = [[step(source)] for step, source in sides]
    for _, side, _ in itertools.product(range(TURNS), range(2), range(STEPS_PER_TURN)):
        step, source = sides[side]
        distributed.barrier()
        start = time.perf_counter()
        losses[side].append(step(source))
        times[side].append(1e3 * (time.perf_counter() - start))
    difference = torch.tensor(losses).diff(dim=0).abs().max()
    distributed.all_reduce(difference, distributed.ReduceOp.MAX)
    return [statistics.median(own) for own in times], float(difference)


def run_rank(rank: int, folder: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/group", world_size=RANKS, rank=rank)
    batches, sound = draw_batches(rank), True
    models = {"DLRM": dlrm, "Sequences": Sequences}
    for name, optimizer, pipelined in itertools.product(models, OPTIMIZERS, (False, True)):
        (theirs, ours), difference = measure((models[name], optimizer, pipelined), batches)
        sound &= difference < MOST_DIFFERENCE
        cells = name, optimizer, "pipeline" if pipelined else "plain", f"{ours:.1f}"
        if rank == 0:
            peer = f"{theirs:.1f} ({theirs / ours:.2f}x)"
            print(f"| {' | '.join(cells)} | {peer} | {difference:.0e} |", flush=True)
    distributed.barrier()  # lets gloo's threads free their tensors while Python still runs
    distributed.destroy_process_group()
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    print(
        f"{TABLES} tables of {ROWS:,} by {WIDTH}; {BATCH:,} samples of {IDS} ids a rank and table."
    )
    print("Measured ms a step (median), and TorchRec's time over ours.\n")
    print("| Model | Optimizer | Loop | Ours | TorchRec's | Largest difference of a loss |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (scratch,), nprocs=RANKS)
