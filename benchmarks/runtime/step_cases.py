"""The workload of the step benchmarks, our C++ step on it, and how contenders take turns.

Import it before torch.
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
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The runtime asks for huge pages, so the peers get them too. It is read when torch is imported.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import torch

TABLES, ROWS, BATCH, IDS_PER_BAG = 8, 250_000, 2048, 20
RATE, EPSILON, FIRST_VALUE = 0.01, 1e-8, 0.5
BATCHES, STEPS_PER_TURN = 12, 3
NAMES = [f"t{index}" for index in range(TABLES)]
OFFSETS = torch.arange(TABLES * BATCH + 1) * IDS_PER_BAG
WORKLOAD = f"{TABLES} tables of {ROWS:,} fp32 rows, {BATCH:,} bags of {IDS_PER_BAG} ids each."

# Trains on the batch of this number, and returns the output: whole, or table by table.
Step = Callable[[int], Any]


@dataclass(frozen=True)
class Case:
    threads: int
    width: int
    optimizer: str
    zipf: float

    def cells(self) -> list[str]:
        ids = f"Zipf {self.zipf}" if self.zipf else "uniform"
        return [str(self.threads), str(self.width), self.optimizer, ids]

    def spec(self, device: str = "cpu") -> dict[str, Any]:
        table = {"num_embeddings": ROWS, "embedding_dim": self.width, "pooling_factor": IDS_PER_BAG}
        optimizer = {"type": self.optimizer, "learning_rate": RATE, "epsilon": EPSILON}
        return {
            "topology": {"hardware": "h100-80gb", "world_size": 1, "compute_device": device},
            "training": {"batch_size": BATCH, "optimizer": optimizer, "pipeline": "none"},
            "tables": [{"name": name, **table} for name in NAMES],
        }

    def batches(self) -> list[torch.Tensor]:
        """Each holds all tables' ids, table after table."""
        random = np.random.default_rng(0)
        shares = np.arange(1.0, ROWS + 1) ** -self.zipf
        shares = random.permutation(shares / shares.sum())
        shape = (BATCHES, TABLES * BATCH * IDS_PER_BAG)
        return list(torch.from_numpy(random.choice(ROWS, shape, p=shares)))

    def gradient(self) -> torch.Tensor:
        return torch.randn(BATCH, TABLES * self.width, generator=torch.Generator().manual_seed(0))


def add_case_options(parser: argparse.ArgumentParser, optimizers: list[str], turns: int) -> None:
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--optimizers", nargs="+", default=optimizers)
    parser.add_argument("--zipf", type=float, nargs="+", default=[1.05, 0], help="0 is uniform")
    parser.add_argument("--turns", type=int, default=turns)


def cases_of(args: argparse.Namespace) -> list[Case]:
    listed = itertools.product(args.threads, args.widths, args.optimizers, args.zipf)
    return [Case(*values) for values in listed]


class NativeStep:
    """Our runtime through its C++ interface, as step_library.cpp wraps it."""

    def __init__(
        self, case: Case, library: Path, batches: list[torch.Tensor], gradient: torch.Tensor
    ) -> None:
        self.library = ctypes.CDLL(str(library.resolve()))
        self.library.create_tables.restype = ctypes.c_void_p
        text, first = json.dumps(case.spec()).encode(), ctypes.c_float(FIRST_VALUE)
        self.tables = ctypes.c_void_p(self.library.create_tables(text, case.threads, first))
        if not self.tables:
            sys.exit(3)
        self.batches, self.gradient, self.output = batches, gradient, torch.empty_like(gradient)

    def __call__(self, batch: int) -> torch.Tensor:
        tensors = self.batches[batch], OFFSETS, self.output, self.gradient
        arrays = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
        bags = ctypes.c_size_t(TABLES * BATCH)
        self.library.train_step(self.tables, *arrays[:2], bags, *arrays[2:])
        return self.output

    def __del__(self) -> None:
        self.library.destroy_tables(self.tables)


def embedding_bag_step(case: Case, batches: list[torch.Tensor], gradient: torch.Tensor) -> Step:
    """With sparse gradients and SGD, since PyTorch has no row-wise Adagrad."""
    device = gradient.device
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(
            torch.full((ROWS, case.width), FIRST_VALUE, device=device),
            freeze=False,
            mode="sum",
            sparse=True,
        )
        for _ in NAMES
    ]
    optimizer = torch.optim.SGD([bag.weight for bag in bags], lr=RATE)
    offsets = OFFSETS[:BATCH].to(device)

    def step(batch: int) -> list[torch.Tensor]:
        parts = zip(bags, batches[batch].chunk(TABLES), strict=True)
        outputs = [bag(ids, offsets) for bag, ids in parts]
        torch.autograd.backward(outputs, gradient.chunk(TABLES, dim=1))
        optimizer.step()
        optimizer.zero_grad()
        return outputs

    return step


def take_turns(
    steps: Mapping[str, Step], turns: int, wait: Callable[[], None] = lambda: None
) -> tuple[dict[str, float], bool]:
    """Each contender's median milliseconds, and whether their last outputs agree to rounding."""
    outputs = {name: step(BATCHES - 1) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    # In changing orders, as one contender leaves the next the ids in the caches, or a trimmed heap.
    shuffled = [np.random.default_rng(turn).permutation(list(steps)) for turn in range(turns)]
    for turn, name in ((turn, name) for turn, order in enumerate(shuffled) for name in order):
        step = steps[name]
        time.sleep(0.05)  # until the last contender's threads have stopped spinning
        for batch in range(turn * STEPS_PER_TURN, (turn + 1) * STEPS_PER_TURN):
            outputs[name] = None  # as a trainer frees one step's outputs before the next
            wait()
            start = time.perf_counter()
            outputs[name] = step(batch % BATCHES)
            wait()
            # A turn's first step takes back the caches and pages that the others have taken.
            if batch % STEPS_PER_TURN > 0:
                times[name].append(1e3 * (time.perf_counter() - start))
    first, *others = (
        (torch.cat(output, dim=1) if isinstance(output, list) else output).detach()
        for output in outputs.values()
        if output is not None
    )
    agree = all(float((other - first).abs().max()) <= 1e-3 * float(first.std()) for other in others)
    return {name: statistics.median(values) for name, values in times.items()}, agree


def print_row(cells: list[str], agree: bool = True) -> None:
    print(f"| {' | '.join(cells)} |{'' if agree else ' THE OUTPUTS DIFFER'}", flush=True)


def print_heading(columns: list[str]) -> None:
    print_row(["Threads", "Width", "Optimizer", "Ids", *columns])
    print("|---" * (4 + len(columns)) + "|")
