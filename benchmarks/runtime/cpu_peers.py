"""Times forward + backward on the CPU, beside FBGEMM's TBE and PyTorch's EmbeddingBag.

All run in this process, in turns, on the same ids and gradients with the same threads. Exits 1 if
a peer is faster, or if the outputs after training differ by more than rounding.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# The runtime asks for huge pages, so the peers get them too. It is read when torch is imported.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

TABLES, ROWS, BATCH, IDS_PER_BAG = 8, 250_000, 2048, 20
RATE, EPSILON, FIRST_VALUE = 0.01, 1e-8, 0.5
TURNS, STEPS_PER_TURN = 6, 2
OFFSETS = torch.arange(TABLES * BATCH + 1) * IDS_PER_BAG

# Trains on the ids with the gradient, and returns the output.
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Case:
    threads: int
    width: int
    optimizer: str
    zipf: float


def draw_batches(zipf: float) -> list[torch.Tensor]:
    random = np.random.default_rng(0)
    shares = np.arange(1.0, ROWS + 1) ** -zipf
    shares = random.permutation(shares / shares.sum())
    shape = (TURNS * STEPS_PER_TURN + 1, TABLES * BATCH * IDS_PER_BAG)
    return list(torch.from_numpy(random.choice(ROWS, shape, p=shares)))


class Rowstow:
    def __init__(self, case: Case, library: Path) -> None:
        table = {"num_embeddings": ROWS, "embedding_dim": case.width, "pooling_factor": IDS_PER_BAG}
        optimizer = {"type": case.optimizer, "learning_rate": RATE, "epsilon": EPSILON}
        spec = {
            "topology": {"hardware": "h100-80gb", "world_size": 1, "compute_device": "cpu"},
            "training": {"batch_size": BATCH, "optimizer": optimizer, "pipeline": "none"},
            "tables": [{"name": f"t{index}", **table} for index in range(TABLES)],
        }
        self.library = ctypes.CDLL(str(library.resolve()))
        self.library.create_tables.restype = ctypes.c_void_p
        text, first = json.dumps(spec).encode(), ctypes.c_float(FIRST_VALUE)
        self.tables = ctypes.c_void_p(self.library.create_tables(text, case.threads, first))
        if not self.tables:
            sys.exit(3)
        self.output = torch.empty(BATCH, TABLES * case.width)

    def step(self, ids: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        arrays = [ctypes.c_void_p(x.data_ptr()) for x in (ids, OFFSETS, self.output, gradient)]
        bags = ctypes.c_size_t(TABLES * BATCH)
        self.library.train_step(self.tables, *arrays[:2], bags, *arrays[2:])
        return self.output

    def close(self) -> None:
        self.library.destroy_tables(self.tables)


def fbgemm_step(case: Case) -> Step:
    kinds = {"sgd": tbe.OptimType.EXACT_SGD, "rowwise_adagrad": tbe.OptimType.EXACT_ROWWISE_ADAGRAD}
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, case.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * TABLES,
        optimizer=kinds[case.optimizer],
        learning_rate=RATE,
        eps=EPSILON,
    )
    for weights in module.split_embedding_weights():
        weights.fill_(FIRST_VALUE)

    def step(ids: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        output = module(ids, OFFSETS)
        output.backward(gradient)
        return output.detach()

    return step


def embedding_bag_step(case: Case) -> Step:
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(
            torch.full((ROWS, case.width), FIRST_VALUE), freeze=False, mode="sum", sparse=True
        )
        for _ in range(TABLES)
    ]
    optimizer = torch.optim.SGD([bag.weight for bag in bags], lr=RATE)

    def step(ids: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        parts = zip(bags, ids.chunk(TABLES), strict=True)
        output = torch.cat([bag(own, OFFSETS[:BATCH]) for bag, own in parts], dim=1)
        output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        return output.detach()

    return step


def measure(case: Case, library: Path) -> tuple[dict[str, float], bool]:
    """Each contender's median milliseconds, and whether their last outputs agree."""
    torch.set_num_threads(case.threads)
    ours = Rowstow(case, library)
    steps = {"rowstow": ours.step, "FBGEMM": fbgemm_step(case)}
    if case.optimizer == "sgd":  # PyTorch has no row-wise Adagrad
        steps["EmbeddingBag"] = embedding_bag_step(case)
    batches = draw_batches(case.zipf)
    gradient = torch.randn(BATCH, TABLES * case.width, generator=torch.Generator().manual_seed(0))
    outputs = {name: step(batches[-1], gradient) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn, (name, step) in itertools.product(range(TURNS), steps.items()):
        time.sleep(0.05)  # until the last contender's threads have stopped spinning
        for ids in batches[turn * STEPS_PER_TURN : (turn + 1) * STEPS_PER_TURN]:
            start = time.perf_counter()
            outputs[name] = step(ids, gradient)
            times[name].append(1e3 * (time.perf_counter() - start))
    ours.close()
    tolerance = 1e-3 * float(outputs["rowstow"].std())
    agree = all(float((x - outputs["rowstow"]).abs().max()) <= tolerance for x in outputs.values())
    return {name: statistics.median(values) for name, values in times.items()}, agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="libbenchmark_step.so")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--optimizers", nargs="+", default=["sgd", "rowwise_adagrad"])
    parser.add_argument("--zipf", type=float, nargs="+", default=[1.05, 0], help="0 is uniform")
    args = parser.parse_args()

    print(f"{TABLES} tables of {ROWS:,} fp32 rows, {BATCH:,} bags of {IDS_PER_BAG} ids each.")
    print("Measured ms a step (median), and the peer's time over rowstow's.\n")
    print("| Threads | Width | Optimizer | Ids | rowstow | FBGEMM | EmbeddingBag |")
    print("|---|---|---|---|---|---|---|")
    sound = True
    for values in itertools.product(args.threads, args.widths, args.optimizers, args.zipf):
        case = Case(*values)
        ms, agree = measure(case, args.library)
        own = ms.pop("rowstow")
        cells = [*map(str, values[:3]), f"Zipf {case.zipf}" if case.zipf else "uniform"]
        cells += [f"{own:.1f}", *(f"{peer:.1f} ({peer / own:.2f}x)" for peer in ms.values())]
        cells += ["-"] * (7 - len(cells))
        print(f"| {' | '.join(cells)} |{'' if agree else ' THE OUTPUTS DIFFER'}", flush=True)
        sound = sound and agree and own < min(ms.values())
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
