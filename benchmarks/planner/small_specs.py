"""Seeded specs of a few tables, on which placement decides the most."""

from __future__ import annotations

import random

from specs import Json

PRESETS = ["a10-24gb", "a100-40gb", "a100-80gb", "h100-80gb", "b200-180gb"]
OPTIMIZER_BYTES = {"sgd": 1, "rowwise_adagrad": 1, "adagrad": 2, "adam": 3, "none": 1}
# HBM and host memory, as multiples of the tables' bytes.
REGIMES = {"roomy": (3, 3), "tight": (1.25, 0.2), "offload": (0.4, 3), "both tight": (0.7, 0.7)}


def small_spec(seed: int) -> Json:
    draw = random.Random(seed)

    def spread(low: float, high: float) -> float:
        return float(low * (high / low) ** draw.random())

    local = draw.choice([1, 2, 4, 8])
    world = local * draw.choice([1, 1, 2, 3, 4])
    optimizer = draw.choice(list(OPTIMIZER_BYTES))
    tables: list[Json] = []
    for index in range(draw.choice([1, 2, 3, 5, 8, 12, 20])):
        table: Json = {
            "name": f"t{index}",
            "num_embeddings": round(spread(1e7 if index == 0 else 100, 3e8)),
            "embedding_dim": draw.choice([4, 16, 17, 32, 64, 128, 256, 512]),
            "pooling_factor": round(spread(0.2, 100), 2),
            "pooling": draw.choice(["sum", "sum", "sum", "mean", "none"]),
        }
        if draw.random() < 0.8:
            table["access"] = {"zipf": round(draw.uniform(0.5, 1.5), 2)}
        tables.append(table)
    weights = sum(4 * table["num_embeddings"] * table["embedding_dim"] for table in tables)
    share = weights * OPTIMIZER_BYTES[optimizer] / world
    regime = draw.choice(list(REGIMES))
    hbm, ddr = (round(2**30 + multiple * share) for multiple in REGIMES[regime])
    topology: Json = {
        "hardware": draw.choice(PRESETS),
        "world_size": world,
        "local_world_size": local,
        "hbm": hbm,
        "reserved_hbm": 0,
        "ddr_per_host": local * ddr,
    }
    if world > 1 and draw.random() < 0.15:
        topology["devices"] = [{"ranks": [draw.randrange(world)], "hbm": 2 * hbm}]
    training = {
        "batch_size": draw.choice([512, 2048, 4096]),
        "optimizer": optimizer,
        "pipeline": draw.choice(["prefetch", "prefetch", "sparse_dist", "none"]),
        "dense_ms": draw.choice([0, 10]),
    }
    return {"description": regime, "topology": topology, "training": training, "tables": tables}
