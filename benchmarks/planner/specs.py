"""Builds fully spelled-out specs for the `torchrec` cost model, with modelled miss curves."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Json = dict[str, Any]


class Hardware(NamedTuple):
    """Memory in GiB; achievable rates, not datasheet peaks, in GB/s per device."""

    hbm: int
    reserved_hbm: int
    ddr_per_host: int
    hbm_bandwidth: int
    host_link_bandwidth: int
    intra_host_bandwidth: int
    inter_host_bandwidth: int


A10 = Hardware(24, 4, 512, 480, 20, 20, 10)
A100 = Hardware(80, 20, 2048, 1630, 22, 200, 22)
H100 = Hardware(80, 20, 2048, 2680, 35, 315, 47)


def topology(hardware: Hardware, world_size: int) -> Json:
    local = min(world_size, 8)
    rates = {k: f"{v} GB/s" for k, v in hardware._asdict().items() if k.endswith("_bandwidth")}
    return {
        "world_size": world_size,
        "local_world_size": local,
        "hbm": f"{hardware.hbm} GiB",
        "reserved_hbm": f"{hardware.reserved_hbm} GiB",
        "ddr_per_rank": f"{hardware.ddr_per_host // local} GiB",
        **rates,
    }


def zipf_access(rows: int, lookups: float, exponent: float) -> tuple[Json, float]:
    """The `access` block of independent Zipf ids under LRU (Che's approximation), and the
    load factor that holds two batches."""
    edges = np.unique(np.geomspace(1, rows + 1, 400).round())
    counts = np.diff(edges)
    weights = np.sqrt(edges[:-1] * (edges[1:] - 1)) ** -exponent
    rate = -lookups * np.log1p(-np.minimum(weights / (weights @ counts), 1 - 1e-12))
    in_batch = -np.expm1(-rate)
    unique = in_batch @ counts

    batches = np.geomspace(1, max(2, 20 / rate.min()), 200)
    absent = np.exp(-np.outer(batches, rate))
    sizes = (1 - absent) @ counts / rows
    misses = absent @ (in_batch * counts) / unique

    floor = min(1.0, float(f"{1.01 * (-np.expm1(-2 * rate) @ counts) / rows:.3g}"))
    inner = sorted({float(f"{x:.3g}") for x in np.geomspace(floor, 1, 9)} | {0.6, 0.8})
    curve = [[x, round(float(np.interp(x, sizes, misses)), 4)] for x in inner if floor <= x < 1]
    return {"unique_lookups": round(unique), "miss_curve": [[0, 1], *curve, [1, 0]]}, floor


def table(
    name: str, rows: int, dim: int, lengths: Sequence[float], batch: int, zipf: float, extra: Json
) -> Json:
    """`lengths` has one pooling factor for each feature; `batch` is the global batch."""
    access, floor = zipf_access(rows, batch * sum(lengths), zipf)
    entry: Json = {"name": name, "num_embeddings": rows, "embedding_dim": dim, **extra}
    if len(lengths) == 1:
        entry["pooling_factor"] = lengths[0]
    else:
        entry["features"] = [
            {"name": f"{name}_{i}", "pooling_factor": length} for i, length in enumerate(lengths)
        ]
    if floor >= 0.9:  # two batches touch nearly every row, so a cache saves nothing
        entry["constraints"] = {"min_partition": 32, "compute_kernels": ["dense", "fused"]}
    else:
        entry["access"] = access
        entry["constraints"] = {"min_partition": 32, "min_cache_load_factor": floor}
    return entry


def spec(cluster: Json, global_batch: int, optimizer: str, tables: list[Json]) -> Json:
    training = {
        "batch_size": global_batch // cluster["world_size"],
        "optimizer": optimizer,
        "pipeline": "prefetch",
    }
    header = {"version": 1, "cost_model": "torchrec"}
    return {**header, "topology": cluster, "training": training, "tables": tables}


def random_spec(count: int, world_size: int, oversubscription: float, seed: int) -> Json:
    """The mix of a large ranking model, on H100s: sizes over seven orders of magnitude, mixed
    widths and skews, and some weighted, shared and sequence tables. The weights take
    `oversubscription` times the usable HBM."""
    rng = np.random.default_rng(seed)
    usable_gib = float(H100.hbm - H100.reserved_hbm)
    batch = min(world_size * 2048, 131072)
    dims = rng.choice([16, 32, 64, 128, 192, 256], count, p=[0.1, 0.15, 0.25, 0.3, 0.1, 0.1])
    rows = np.exp(np.minimum(rng.normal(0, 2.6, count), 4.5))
    rows *= oversubscription * usable_gib * 2**30 * world_size / (4 * rows @ dims)
    extras: dict[str, Json] = {"weighted": {"weighted": True}, "sequence": {"pooling": "none"}}
    tables = []
    for i in range(count):
        kind = rng.choice(["plain", "weighted", "shared", "sequence"], p=[0.8, 0.1, 0.08, 0.02])
        lengths = rng.lognormal(1.6, 1.5, 3 if kind == "shared" else 1)
        longest = 50 if kind == "sequence" else 200
        pooling = [round(float(length), 1) for length in np.clip(lengths, 0.1, longest)]
        size, zipf = max(4, int(rows[i])), rng.uniform(0.7, 1.3)
        tables.append(
            table(f"t{i}", size, int(dims[i]), pooling, batch, zipf, extras.get(kind, {}))
        )
    return spec(topology(H100, world_size), batch, "rowwise_adagrad", tables)


def dumps(document: Json) -> str:
    """JSON with one table a line."""
    head = [f' "{k}": {json.dumps(v)},' for k, v in document.items() if k != "tables"]
    tables = ",\n".join(f"  {json.dumps(entry)}" for entry in document["tables"])
    return "\n".join(["{", *head, ' "tables": [', tables, " ]", "}", ""])
