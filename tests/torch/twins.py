"""Our tables beside the same tables in plain PyTorch."""

import copy
import os

import torch
from torch.nn import functional

import rowstow
import rowstow.torch

DEVICE = torch.device(os.environ.get("ROWSTOW_TEST_DEVICE", "cpu"))
BATCH = 16
TABLES = [
    {"name": "user", "num_embeddings": 60, "embedding_dim": 8},
    {
        "name": "item",
        "num_embeddings": 300,
        "embedding_dim": 12,
        "features": [
            {"name": "history", "pooling_factor": 3, "pooling": "mean"},
            {"name": "recent", "pooling_factor": 3, "pooling": "none"},
            {"name": "target"},
        ],
        "constraints": {"compute_kernels": ["fused_uvm_caching"], "cache_load_factor": 0.2},
    },
]


def spec_of(tables=TABLES, optimizer="adagrad", **training):
    if isinstance(optimizer, str):
        optimizer = {"type": optimizer}
    return {
        "topology": {"hardware": "h100-80gb", "world_size": 1},
        "training": {
            "batch_size": BATCH,
            "optimizer": {"learning_rate": 0.1, **optimizer},
            **training,
        },
        "tables": copy.deepcopy(tables),
    }


def tables_of(spec=None, plan=None, **options):
    return rowstow.torch.Embeddings(spec or spec_of(), plan, DEVICE, **options)


def ragged(rows, samples, generator, longest=5):
    lengths = torch.randint(longest + 1, (samples,), generator=generator)
    values = torch.randint(rows, (int(lengths.sum()),), generator=generator)
    return values.to(DEVICE), functional.pad(lengths.cumsum(0), (1, 0)).to(DEVICE)


def batch_of(seed, samples=BATCH, longest=5):
    generator = torch.Generator().manual_seed(seed)
    return {
        "target": torch.randint(300, (samples,), generator=generator).to(DEVICE),
        "history": ragged(300, samples, generator, longest),
        "user": torch.randint(60, (samples,), generator=generator).int().to(DEVICE),
        "recent": ragged(300, samples, generator, longest),
    }


def loss_of(outputs):
    """Depends on every value, and differently on each column."""
    total = 0
    for name in sorted(outputs):
        rows = outputs[name].float()
        total = total + (rows * 3 + torch.arange(rows.shape[1], device=rows.device)).sin().sum()
    return total


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, eps, weight_decay, initial_accumulator_value):
        super().__init__(params, {"lr": lr})
        self.eps, self.decay, self.first = eps, weight_decay, initial_accumulator_value

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is None:
                continue
            gradient = weight.grad + self.decay * weight
            sums = self.state[weight].setdefault("sum", torch.full_like(weight[:, :1], self.first))
            sums += gradient.square().mean(1, keepdim=True)
            weight -= self.param_groups[0]["lr"] * gradient / (sums.sqrt() + self.eps)


class Plain(torch.nn.Module):
    """Starts from our weights. `step` runs PyTorch's own optimizer on the rows that were used."""

    def __init__(self, ours, optimizer="adagrad"):
        super().__init__()
        self.described = {table["name"]: table for table in ours.spec.to_dict()["tables"]}
        weights = {name: ours.weights(name).to(DEVICE) for name in self.described}
        self.tables = torch.nn.ParameterDict(weights)
        self.used = {}
        given = {"type": optimizer} if isinstance(optimizer, str) else optimizer
        common = {"lr": 0.1, "weight_decay": given.get("weight_decay", 0)}
        self.first = given.get("initial_accumulator_value", 0)
        adagrad = {**common, "eps": 1e-8, "initial_accumulator_value": self.first}
        self.optimizer = {
            "sgd": lambda params: torch.optim.SGD(params, **common),
            "adagrad": lambda params: torch.optim.Adagrad(params, **adagrad),
            "rowwise_adagrad": lambda params: RowwiseAdagrad(params, **adagrad),
            "adam": lambda params: torch.optim.AdamW(params, **common),
        }[given["type"]](self.parameters())

    def forward(self, batch):
        outputs = {}
        for name, table in self.described.items():
            for feature in table.get("features") or [{"name": name}]:
                if feature["name"] in batch:
                    pooling = feature.get("pooling", table["pooling"])
                    outputs[feature["name"]] = self.look_up(name, pooling, batch[feature["name"]])
        return outputs

    def look_up(self, name, pooling, given):
        if isinstance(given, torch.Tensor):
            given = given, torch.arange(len(given) + 1, device=DEVICE)
        values, offsets, weights = (*given, None)[:3]
        table, padding = self.tables[name], self.described[name].get("padding_idx")
        if pooling == "none":
            rows = functional.embedding(values, table, padding)
            rows = rows if weights is None else rows * weights[:, None]
        else:
            rows = functional.embedding_bag(
                values.long(),
                table,
                offsets.long(),
                mode=pooling,
                per_sample_weights=weights,
                include_last_offset=True,
                padding_idx=padding,
            )
        trained = values if padding is None else values[values != padding % len(table)]
        trained = trained.clone()
        if rows.requires_grad:
            rows.register_hook(lambda _: self.used.setdefault(name, []).append(trained))
        return rows

    @torch.no_grad()
    def step(self, scaler=None):
        before = {
            name: (table.clone(), copy.deepcopy(self.optimizer.state[table]))
            for name, table in self.tables.items()
        }
        self.optimizer.step() if scaler is None else scaler.step(self.optimizer)
        for name, (weights, state) in before.items():
            table = self.tables[name]
            idle = torch.ones(len(table), dtype=torch.bool, device=DEVICE)
            for ids in self.used.pop(name, []):
                idle[ids] = False
            table[idle] = weights[idle]
            for key, values in self.optimizer.state[table].items():
                if values.dim() == 2:
                    values[idle] = state[key][idle] if key in state else self.first
        self.optimizer.zero_grad()


def twins(optimizer="adagrad", tables=TABLES, **training):
    ours = tables_of(spec_of(tables, optimizer, **training))
    return ours, Plain(ours, optimizer)


def train(ours, plain, batches, loss=lambda tables, batch: loss_of(tables(batch))):
    for batch in batches:
        losses = [loss(tables, batch) for tables in (ours, plain)]
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-3)
        for each in losses:
            each.backward()
        plain.step()
    assert_same(ours, plain)


def assert_same(ours, plain):
    for name, weights in plain.tables.items():
        torch.testing.assert_close(ours.weights(name), weights.detach().cpu(), rtol=1e-3, atol=2e-4)


def everything(tables):
    return {key: value.cpu().tolist() for key, value in tables.state_dict().items()}
