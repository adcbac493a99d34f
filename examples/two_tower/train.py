"""Trains one two-tower model twice, on nn.EmbeddingBag and on rowstow, and compares them.

    python train.py [LOG]
    torchrun --standalone --nproc-per-node 2 train.py [LOG]

The last tenth of the log is held out. Exits 1 if the two AUCs differ by more than 0.005.
With --export it also tests the tables as PyTorch serves them from an int8 export.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from baskets import CONTEXT, Sample, collate, make_up, read_log, samples_of
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rowstow.torch

WIDTH, BATCH, RATE, DEVIATION = 32, 512, 0.1, 0.05
#: Of the item table's rows, in HBM.
CACHED_SHARE = 0.25


class PlainTables(nn.Module):
    def __init__(self, customers: int, items: int) -> None:
        super().__init__()
        self.customer = nn.EmbeddingBag(customers, WIDTH, padding_idx=0)
        self.item = nn.EmbeddingBag(items, WIDTH, mode="mean", include_last_offset=True)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {
            "customer": self.customer(batch["customer"][:, None]),
            "basket": self.item(*batch["basket"]),
            "item": self.item(batch["item"][:, None]),
            "other_item": self.item(batch["other_item"][:, None]),
        }


class ServedTables(nn.Module):
    """Looks up rows of int8, as a server would."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.exported = rowstow.torch.Export(file)

    def summed(self, table: str, ids: Tensor, offsets: Tensor | None = None) -> Tensor:
        offsets = torch.arange(len(ids) + 1) if offsets is None else offsets.cpu()
        rows: Tensor = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self.exported[table], ids.cpu(), offsets, include_last_offset=True
        )
        return rows.to(ids.device)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        lengths = batch["basket"][1].diff().clamp(min=1)
        return {
            "customer": self.summed("customer", batch["customer"]),
            "basket": self.summed("item", *batch["basket"]) / lengths[:, None],
            "item": self.summed("item", batch["item"]),
            "other_item": self.summed("item", batch["other_item"]),
        }


def spec_for(customers: int, items: int, batch: int) -> dict[str, Any]:
    basket = {"name": "basket", "pooling": "mean", "pooling_factor": CONTEXT}
    cached = {"compute_kernels": ["fused_uvm_caching"], "cache_load_factor": CACHED_SHARE}
    return {
        "topology": {"hardware": "h100-80gb", "world_size": 1},
        "training": {
            "batch_size": batch,
            "optimizer": {"type": "adagrad", "learning_rate": RATE, "epsilon": 1e-10},
        },
        "tables": [
            {
                "name": "customer",
                "num_embeddings": customers,
                "embedding_dim": WIDTH,
                "padding_idx": 0,
            },
            {
                "name": "item",
                "num_embeddings": items,
                "embedding_dim": WIDTH,
                "features": [basket, {"name": "item"}, {"name": "other_item"}],
                "constraints": cached,
            },
        ],
    }


class Towers(nn.Module):
    """Scores the item that was bought, and another one."""

    def __init__(self) -> None:
        super().__init__()
        self.user = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.item = nn.Linear(WIDTH, WIDTH)

    def forward(self, rows: dict[str, Tensor]) -> Tensor:
        user = rows["basket"] + self.user(torch.cat([rows["customer"], rows["basket"]], dim=1))
        items = torch.stack([rows["item"], rows["other_item"]])
        return (user * (items + self.item(items))).sum(dim=2)


def on_device(loader: Iterable[Any], device: torch.device) -> Iterable[Any]:
    for batch in loader:
        values, offsets = batch.pop("basket")
        moved = {name: ids.to(device) for name, ids in batch.items()}
        yield {**moved, "basket": (values.to(device), offsets.to(device))}


def distributed(module: nn.Module) -> nn.Module:
    return DistributedDataParallel(module) if dist.is_initialized() else module


def auc(scores: Tensor) -> float:
    """The chance that an item that was bought scores higher than one that was not."""
    bought, others = scores[0], scores[1].sort().values
    below = torch.searchsorted(others, bought) + torch.searchsorted(others, bought, right=True)
    return float(below.double().mean() / 2 / len(others))


def feed(tables: nn.Module, loader: Any, device: torch.device) -> Iterable[Any]:
    if isinstance(tables, rowstow.torch.Embeddings):
        return tables.prefetch(loader)
    return on_device(loader, device)


def train(tables: nn.Module, loader: Any, epochs: int, device: torch.device) -> Towers:
    torch.manual_seed(1)
    towers: Towers = Towers().to(device)
    model = distributed(towers)
    optimizers = [torch.optim.Adam(towers.parameters(), lr=0.002)]
    if not isinstance(tables, rowstow.torch.Embeddings):
        optimizers.append(torch.optim.Adagrad(tables.parameters(), lr=RATE))
        tables = distributed(tables.to(device))

    for _ in range(epochs):
        for batch in feed(tables, loader, device):
            bought, other = model(tables(batch))
            (nn.functional.softplus(-bought) + nn.functional.softplus(other)).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return towers


@torch.no_grad()
def test(tables: nn.Module, towers: Towers, loader: Any, device: torch.device) -> float:
    tables.eval()
    return auc(torch.cat([towers(tables(batch)) for batch in feed(tables, loader, device)], dim=1))


def join_ranks(kind: str) -> tuple[int, int, torch.device]:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device, backend = torch.device(kind), "gloo"
    if kind == "cuda":
        gpus = torch.cuda.device_count()
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        # NCCL needs a GPU for each rank.
        backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
    if ranks > 1:
        dist.init_process_group(backend)
    return rank, ranks, device


def loader_of(samples: list[Sample], batch: int, shuffle: bool) -> Any:
    order = torch.Generator().manual_seed(2)
    return DataLoader(samples, batch, shuffle, collate_fn=collate, generator=order)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("log", nargs="?", type=Path, help="a CSV file; made-up data without it")
    found = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=found)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="makes up less data")
    parser.add_argument("--export", type=Path, help="a safetensors file that all ranks share")
    args = parser.parse_args()
    rank, ranks, device = join_ranks(args.device)

    baskets = read_log(args.log) if args.log else make_up(3_000 if args.quick else 20_000)
    samples, customers, items = samples_of(baskets)
    # Every rank must make the same number of steps.
    split = len(samples) * 9 // 10 // ranks * ranks
    batch = max(BATCH // ranks, 1)

    spec = spec_for(customers, items, batch)
    first = dict.fromkeys(["customer", "item"], ("normal", 0, DEVIATION))
    ours = rowstow.torch.Embeddings(spec, device=device, initializers=first)
    plain = PlainTables(customers, items)
    plain.load_state_dict({f"{name}.weight": ours.weights(name) for name in first})

    held_out = loader_of(samples[split:], batch, shuffle=False)
    scores = {}
    for name, tables in (("nn.EmbeddingBag", plain), ("rowstow", ours)):
        training = loader_of(samples[rank:split:ranks], batch, shuffle=True)
        towers = train(tables, training, args.epochs, device)
        scores[name] = test(tables, towers, held_out, device)
    if args.export:
        ours.export(args.export, "int8")
        scores["int8 export"] = test(ServedTables(args.export), towers, held_out, device)
    if rank == 0:
        for name, score in scores.items():
            print(f"{name:>15}: held-out AUC {score:.4f}", flush=True)
    counted = ours.counters().tables["item"]
    if counted.unique_lookups:
        missed = counted.misses / counted.unique_lookups
        print(f"rank {rank}: the item cache missed {missed:.0%} of {counted.unique_lookups:,} rows")
    if ranks > 1:
        dist.barrier()  # lets gloo's threads free their tensors while Python still runs
        dist.destroy_process_group()
    return 0 if abs(scores["nn.EmbeddingBag"] - scores["rowstow"]) <= 0.005 else 1


if __name__ == "__main__":
    sys.exit(main())
