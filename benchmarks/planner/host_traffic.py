"""Counts the bytes that `rowstow run` moves to and from host memory under the planned caches, and
under the largest uniform load factor that takes no more HBM."""

from __future__ import annotations

import argparse
import json
import random
import sys
from pathlib import Path

import command
from report import Target, header, line, print_targets
from specs import Json


def offload_spec(seed: int) -> Json:
    rng = random.Random(seed)
    tables: list[Json] = [
        {
            "name": f"t{index}",
            "num_embeddings": rng.randrange(50_000, 400_000),
            "embedding_dim": rng.choice([16, 32, 64]),
            "pooling_factor": rng.choice([1, 2, 5, 20]),
            "access": {"zipf": round(rng.uniform(0.7, 1.3), 2)},
        }
        for index in range(8)
    ]
    weights = sum(4 * table["num_embeddings"] * table["embedding_dim"] for table in tables)
    topology = {"hardware": "a10-24gb", "world_size": 1, "hbm": weights // 4, "reserved_hbm": 0}
    return {
        "topology": topology,
        "training": {"batch_size": 256, "optimizer": "rowwise_adagrad"},
        "defaults": {"constraints": {"compute_kernels": ["fused_uvm_caching"]}},
        "tables": tables,
    }


def write_uniform(args: argparse.Namespace, spec: Path, plan: Json, path: Path) -> float:
    """The spec's HBM is the limit, so the uniform caches get at least what the planned ones did."""

    def write(factor: float) -> None:
        for table in plan["tables"]:
            table["cache_load_factor"] = factor
        path.write_text(json.dumps(plan))

    low, high = 0.0, 1.0
    for _ in range(16):
        write(middle := (low + high) / 2)
        fits = command.answer(args, "check", spec, path, negative_too=True)["valid"]
        low, high = (middle, high) if fits else (low, middle)
    write(low)
    return low


def moved_per_step(args: argparse.Namespace, spec: Path, plan: Path) -> float:
    report = command.answer(
        args, "run", spec, plan, "--backend=cpu", "--warmup=1500", "--steps=200"
    )
    return float(report["bytes_from_host"] + report["bytes_to_host"])


def main() -> int:
    parser = command.argument_parser(__doc__)
    parser.add_argument("--specs", type=int, default=4, help="seeded random ones (default: 4)")
    args = parser.parse_args()

    print(header(["Seed", "Uniform load factor", "Uniform, KiB a step", "Planned", "Ratio"]))
    ratios = []
    for seed in range(args.specs):
        spec, plan_path, plan = command.planned(args, "host_traffic", offload_spec(seed))
        uniform_path = args.folder / "uniform.plan.json"
        factor = write_uniform(args, spec, plan, uniform_path)
        uniform, ours = (moved_per_step(args, spec, path) for path in (uniform_path, plan_path))
        ratios.append(ours / uniform)
        cells = [
            f"{factor:.3f}",
            f"{uniform / 1024:.0f}",
            f"{ours / 1024:.0f}",
            f"{ratios[-1]:.2f}",
        ]
        print(line([seed, *cells]), flush=True)
    print()
    worst = max(ratios)
    return print_targets([Target("Planned caches move less", f"{worst:.2f} at worst", worst < 1)])


if __name__ == "__main__":
    sys.exit(main())
