"""Our runtime's outputs and updates, against PyTorch's and FBGEMM's on the same numbers."""

import contextlib
import ctypes
import json
import os
from pathlib import Path

import pytest
import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

BUILD = Path(os.environ.get("ROWSTOW_BUILD", Path(__file__).resolve().parents[2] / "build/dev"))
ROWS, WIDTH, BATCH, STEPS = 50, 24, 32, 6
RATE, EPSILON, DECAY = 0.1, 1e-3, 0.5


class Ours:
    def __init__(self, weights, optimizer, pooling, weighted):
        table = {"name": "t", "num_embeddings": ROWS, "embedding_dim": WIDTH, "pooling": pooling}
        spec = {
            "topology": {"hardware": "h100-80gb", "world_size": 1, "compute_device": "cpu"},
            "training": {
                "batch_size": BATCH,
                "optimizer": {"learning_rate": RATE, "epsilon": EPSILON, **optimizer},
                "pipeline": "none",
            },
            "tables": [{**table, "weighted": weighted, "max_pooling_factor": ROWS}],
        }
        self.library = ctypes.CDLL(str(BUILD / "benchmarks/runtime/libbenchmark_step.so"))
        self.library.create_tables.restype = ctypes.c_void_p
        made = self.library.create_tables(json.dumps(spec).encode(), 2, ctypes.c_float(0))
        assert made
        self.tables = ctypes.c_void_p(made)
        self.call("write_rows", b"t", torch.arange(ROWS), ROWS, weights, WIDTH)

    def call(self, name, *arguments):
        def convert(value):
            if isinstance(value, torch.Tensor):
                return ctypes.c_void_p(value.data_ptr())
            return ctypes.c_size_t(value) if isinstance(value, int) else value

        getattr(self.library, name)(self.tables, *map(convert, arguments))

    def step(self, ids, offsets, weights, gradient):
        output = torch.zeros(2, BATCH * ROWS, WIDTH)  # room for the longest batch of sequences
        output[1, : len(gradient)] = gradient
        self.call("train_weighted_step", ids, offsets, BATCH, weights, output[0], output[1])
        return output[0, : len(gradient)]

    def weights(self):
        weights = torch.empty(ROWS, WIDTH)
        self.call("read_rows", b"t", torch.arange(ROWS), ROWS, weights, WIDTH)
        return weights


def compare(first, forward, table, optimizer, pooling, weighted, every_row=False, **tolerances):
    """`forward` is the peer's, and its backward pass updates `table`."""
    ours = Ours(first, optimizer, pooling, weighted)
    for _ in range(STEPS):
        lengths = torch.randint(0, 5, (BATCH,))
        ids = torch.randint(0, ROWS, (int(lengths.sum()),))
        if every_row:
            lengths, ids = (
                torch.cat([lengths[:-1], torch.tensor([ROWS])]),
                ids[: lengths[:-1].sum()],
            )
            ids = torch.cat([ids, torch.randperm(ROWS)])
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
        weights = torch.rand(len(ids)) if weighted else None
        expected = forward(ids, offsets, weights)
        gradient = torch.randn(expected.shape)
        torch.testing.assert_close(
            ours.step(ids, offsets, weights, gradient), expected.detach(), **tolerances
        )
        expected.backward(gradient)
    torch.testing.assert_close(ours.weights(), table.detach().float(), **tolerances)
    assert (ours.weights() - first).abs().max() > 0.1
    ours.call("destroy_tables")


@pytest.fixture
def first():
    torch.manual_seed(0)
    return torch.randn(ROWS, WIDTH)


POOLINGS = [("sum", False), ("sum", True), ("mean", False)]


@pytest.mark.parametrize(("pooling", "weighted"), [*POOLINGS, ("none", False)])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam", "rowwise_adagrad"])
def test_against_pytorch(first, name, pooling, weighted):
    table = torch.nn.Parameter(first.clone())
    optimizer = {
        "sgd": torch.optim.SGD([table], RATE),
        "adagrad": torch.optim.Adagrad([table], RATE, eps=EPSILON),
        "adam": torch.optim.AdamW([table], RATE, eps=EPSILON, weight_decay=DECAY),
        "rowwise_adagrad": torchrec.optim.RowWiseAdagrad(
            [table], RATE, eps=EPSILON, weight_decay=DECAY
        ),
    }[name]
    table.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())

    def forward(ids, offsets, weights):
        if pooling == "none":
            return torch.nn.functional.embedding(ids, table)
        return torch.nn.functional.embedding_bag(
            ids, table, offsets[:-1], mode=pooling, per_sample_weights=weights
        )

    # Dense decay and momentum also move the rows that a batch lacks, so those batches lack none.
    decays = name in ("adam", "rowwise_adagrad")
    settings = {"type": name, "weight_decay": DECAY if decays else 0}
    compare(first, forward, table, settings, pooling, weighted, every_row=decays)


def fbgemm_table(first, kind, pooling="sum", **options):
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType[f"EXACT_{kind.upper()}"],
        learning_rate=RATE,
        eps=EPSILON,
        pooling_mode=tbe.PoolingMode[pooling.upper()],
        **options,
    )
    (table,) = module.split_embedding_weights()
    table.copy_(first)
    return module, table


@pytest.mark.parametrize(("pooling", "weighted"), POOLINGS)
@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad"])
def test_against_fbgemm(first, name, pooling, weighted):
    compare(first, *fbgemm_table(first, name, pooling), {"type": name}, pooling, weighted)


@pytest.mark.parametrize("ours", ["l2", "decoupled"])
@pytest.mark.parametrize("theirs", ["L2", "DECOUPLE"])
def test_each_mode_of_weight_decay_matches_only_its_own_in_fbgemm(first, ours, theirs):
    # On the CPU, FBGEMM applies decay to an fp16 table but silently not to an fp32 one.
    peer = fbgemm_table(
        first,
        "rowwise_adagrad",
        weight_decay=DECAY,
        weight_decay_mode=tbe.WeightDecayMode[theirs],
        weights_precision=tbe.SparseType.FP16,
        stochastic_rounding=False,
    )
    settings = {"type": "rowwise_adagrad", "weight_decay": DECAY, "weight_decay_mode": ours}
    alike = (ours == "l2") == (theirs == "L2")
    with contextlib.nullcontext() if alike else pytest.raises(AssertionError, match="not close"):
        compare(first, *peer, settings, "sum", False, atol=0.01, rtol=0)
