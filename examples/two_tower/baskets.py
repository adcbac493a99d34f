"""Samples for the two-tower model: a customer, some items of a basket, and its next item."""

from __future__ import annotations

import csv
import gzip
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

#: The most items of a basket that the user's tower sees.
CONTEXT = 8

Basket = tuple[str, list[str]]


class Sample(NamedTuple):
    customer: int
    basket: list[int]
    item: int
    other_item: int


def read_log(path: Path) -> Iterator[Basket]:
    """From a CSV file in order of time, with the columns invoice, item and customer."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        if missing := {"invoice", "item", "customer"} - set(rows.fieldnames or ()):
            raise SystemExit(f"error: {path} has no column {', '.join(sorted(missing))}")
        for (_, customer), own in itertools.groupby(rows, lambda r: (r["invoice"], r["customer"])):
            yield customer, [row["item"] for row in own]


def make_up(baskets: int) -> Iterator[Basket]:
    """Each customer mostly buys the popular items of one of 20 departments."""
    draw = random.Random(0)
    for _ in range(baskets):
        customer = draw.randrange(500)
        shelves = [customer % 20 if draw.random() < 0.8 else draw.randrange(20) for _ in range(12)]
        yield str(customer), [f"{shelf}-{int(100 * draw.random() ** 3)}" for shelf in shelves]


def samples_of(baskets: Iterator[Basket]) -> tuple[list[Sample], int, int]:
    """Also returns how many customers and items there are. Customer 0 is an unknown one."""
    customers: dict[str, int] = {"": 0}
    items: dict[str, int] = {}
    samples = []
    for name, bought in baskets:
        customer = customers.setdefault(name, len(customers))
        ids = [items.setdefault(item, len(items)) for item in bought]
        samples += [
            Sample(customer, ids[max(i - CONTEXT, 0) : i], id, 0) for i, id in enumerate(ids)
        ]
    # The item that was not bought is as popular as one that was, so popularity tells nothing.
    others = [sample.item for sample in samples]
    random.Random(1).shuffle(others)
    paired = zip(samples, others, strict=True)
    return (
        [sample._replace(other_item=other) for sample, other in paired],
        len(customers),
        len(items),
    )


def collate(samples: list[Sample]) -> dict[str, torch.Tensor | tuple[torch.Tensor, torch.Tensor]]:
    customers, baskets, items, other_items = zip(*samples, strict=True)
    values = torch.tensor(list(itertools.chain(*baskets)), dtype=torch.int64)
    offsets = torch.tensor([0, *itertools.accumulate(map(len, baskets))])
    return {
        "customer": torch.tensor(customers),
        "basket": (values, offsets),
        "item": torch.tensor(items),
        "other_item": torch.tensor(other_items),
    }
