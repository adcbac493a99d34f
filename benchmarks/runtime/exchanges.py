"""Times a sequence model's whole training step on two gloo ranks, under `pooled` and `rows`.

The model attends over a customer's last purchases to score the next one. It also asks the planner,
given the statistics that a short run observed, which exchange it picks. Exits 1 unless `rows` is
1.5 times as fast, both give the same losses, and the planner picks the faster.
"""

from __future__ import annotations

import argparse
import collections
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

import rowstow
import rowstow.torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples/two_tower"))
import baskets

RANKS, TURNS, STEPS_PER_TURN, TARGET, MAX_DIFFERENCE = 2, 8, 10, 1.5, 1e-4
EXCHANGES = "pooled", "rows"

Batch = dict[str, Any]


def read_histories(log: Path | None, length: int) -> tuple[Tensor, int]:
    """A row for each purchase that follows `length` of the same customer's, shuffled."""
    items: dict[str, int] = {}
    bought: dict[str, list[int]] = collections.defaultdict(list)
    for customer, basket in baskets.read_log(log) if log else baskets.make_up(40_000):
        if customer:
            bought[customer] += [items.setdefault(item, len(items)) for item in basket]
    windows = torch.cat(
        [torch.tensor(ids).unfold(0, length + 1, 1) for ids in bought.values() if len(ids) > length]
    )
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order], len(items)


def batch_of(windows: Tensor) -> Batch:
    history, bought = windows[:, :-1], windows[:, -1]
    offsets = torch.arange(len(windows) + 1) * history.shape[1]
    return {"history": (history.flatten(), offsets), "bought": bought, "other": bought.roll(1)}


def spec_of(items: int, arguments: argparse.Namespace) -> dict[str, Any]:
    history = {"name": "history", "pooling": "none", "pooling_factor": arguments.length}
    table = {
        "name": "item",
        "num_embeddings": items,
        "embedding_dim": arguments.width,
        "features": [history, {"name": "bought"}, {"name": "other"}],
        # A catalogue that is small enough to replicate would exchange no rows at all.
        "constraints": {"sharding_types": ["row_wise"]},
    }
    return {
        "topology": {"hardware": "h100-80gb", "compute_device": "cpu", "world_size": RANKS},
        "training": {
            "batch_size": arguments.batch,
            "optimizer": {"type": "rowwise_adagrad", "learning_rate": 0.05},
        },
        "tables": [table],
    }


class Trainer:
    def __init__(self, spec: dict[str, Any], exchange: str) -> None:
        (table,) = spec["tables"]
        constraints = {**table["constraints"], "exchanges": [exchange]}
        only = {**spec, "tables": [{**table, "constraints": constraints}]}
        self.tables = rowstow.torch.Embeddings(only, device=torch.device("cpu"))
        torch.manual_seed(0)
        width = table["embedding_dim"]
        self.query = nn.parallel.DistributedDataParallel(nn.Linear(width, width))
        self.optimizer = torch.optim.SGD(self.query.parameters(), lr=0.05)
        self.losses: list[float] = []

    def seconds_per_step(self, batches: list[Batch]) -> float:
        distributed.barrier()
        start = time.perf_counter()
        for batch in self.tables.prefetch(batches):
            rows = self.tables(batch)
            candidates = torch.stack([rows["bought"], rows["other"]], 1)
            history = rows["history"].view(len(candidates), -1, candidates.shape[2])
            interest = torch.softmax(self.query(candidates) @ history.mT, 2) @ history
            scores = 10 * (interest * candidates).sum(2)
            loss = functional.softplus(scores[:, 1] - scores[:, 0]).mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())
        return (time.perf_counter() - start) / len(batches)


def report(trainers: dict[str, Trainer], seconds: dict[str, list[float]], picked: str) -> bool:
    print("| Exchange | ms a step (measured) | MB sent a step (counted) |\n|---|---|---|")
    for name, trainer in trainers.items():
        counted = trainer.tables.counters()
        megabytes = counted.bytes_sent / counted.batches / 1e6
        print(f"| {name} | {1e3 * statistics.median(seconds[name]):.1f} | {megabytes:.2f} |")
    ratio = statistics.median(a / b for a, b in zip(*seconds.values(), strict=True))
    losses = zip(*(trainer.losses for trainer in trainers.values()), strict=True)
    difference = max(abs(a - b) for a, b in losses)
    print(f"\nrows is {ratio:.2f} times as fast (target {TARGET}); the planner picks {picked}.")
    print(f"Losses differ by at most {difference:.1e}.")
    return ratio >= TARGET and picked == "rows" and difference < MAX_DIFFERENCE


def run_rank(rank: int, store: str, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    windows, items = read_histories(arguments.log, arguments.length)
    whole = windows.split(arguments.batch)[:-1]
    spec = spec_of(items, arguments)
    trainers = {name: Trainer(spec, name) for name in EXCHANGES}
    seconds: dict[str, list[float]] = {name: [] for name in EXCHANGES}
    for turn in range(1 + TURNS):
        steps = range(turn * STEPS_PER_TURN, (turn + 1) * STEPS_PER_TURN)
        batches = [batch_of(whole[(step * RANKS + rank) % len(whole)]) for step in steps]
        for name in EXCHANGES[:: 1 if turn % 2 else -1]:
            taken = trainers[name].seconds_per_step(batches)
            if turn > 0:
                seconds[name].append(taken)

    observed = json.loads(trainers["pooled"].tables.observed_spec().to_json())
    del observed["tables"][0]["constraints"]["exchanges"]
    met = rank > 0 or report(trainers, seconds, rowstow.plan(observed).tables[0].exchange)
    distributed.barrier()  # lets gloo's threads free their tensors while Python still runs
    distributed.destroy_process_group()
    sys.exit(0 if met else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, help="a CSV of invoice, item, customer; else made up")
    parser.add_argument("--length", type=int, default=50, help="purchases in a history")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=512, help="samples for each rank")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(run_rank, (f"{folder}/store", arguments), RANKS)
        except torch.multiprocessing.ProcessExitedException:
            sys.exit(1)


if __name__ == "__main__":
    main()
