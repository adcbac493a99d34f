"""Judges a plan by TorchRec's own rules and estimators, and FBGEMM's. Exits 1 if it is invalid."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.types import Shard, ShardingOption
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets

from fbgemm_referee import usage_of
from specs import Json
from torchrec_problem import Problem, load_factor_floor

CACHED = "fused_uvm_caching"
KERNELS = ("dense", "fused", "fused_uvm", CACHED)
KINDS = (  # grid_shard only where a table's constraints name it
    "data_parallel",
    "table_wise",
    "column_wise",
    "row_wise",
    "table_row_wise",
    "table_column_wise",
)
DEFAULT_MIN_PARTITION = 128
COLUMN_SPLITS = ("column_wise", "table_column_wise", "grid_shard")


@dataclass(frozen=True)
class Verdict:
    faults: list[str]
    cost_ms: float | None = None


def layout_faults(problem: Problem, option: ShardingOption) -> list[str]:
    """What keeps TorchRec from running one table's shards as they are placed."""
    table, kind = problem.tables[option.name], option.sharding_type
    world, local = problem.topology.world_size, problem.topology.local_world_size
    ranks = [shard.rank for shard in option.shards]
    width = option.shards[0].size[1]
    sizes, offsets = calculate_shard_sizes_and_offsets(option.tensor, world, local, kind, width)
    narrowest = table.get("constraints", {}).get("min_partition", DEFAULT_MIN_PARTITION)
    whole_hosts = all(
        ranks[i] % local == 0 and ranks[i : i + local] == list(range(ranks[i], ranks[i] + local))
        for i in range(0, len(ranks), local)
    )
    checks = {
        "shards differ from TorchRec's geometry": (
            [s.size for s in option.shards] != sizes or [s.offset for s in option.shards] != offsets
        ),
        "rank outside the topology": not all(0 <= rank < world for rank in ranks),
        "column shard narrower than min_partition": (
            kind in COLUMN_SPLITS and width < min(narrowest, table["embedding_dim"])
        ),
        "needs one shard per rank, in order": (
            kind in ("row_wise", "data_parallel") and ranks != list(range(world))
        ),
        "needs whole hosts, in rank order": (
            kind in ("table_row_wise", "grid_shard") and not whole_hosts
        ),
        "spans hosts": kind == "table_column_wise" and len({r // local for r in ranks}) > 1,
        "cache load factor outside its bounds": (
            option.compute_kernel == CACHED
            and not max(1e-12, load_factor_floor(table) * (1 - 1e-6))
            <= option.cache_load_factor
            < 1
        ),
    }
    return [f"{option.name}: {fault}" for fault, found in checks.items() if found]


def well_formed(entry: Json) -> bool:
    shards = entry.get("shards") or []
    numbers = [n for s in shards for n in (s.get("rank"), *s.get("offset", []), *s.get("size", []))]
    sized = entry.get("compute_kernel") != CACHED or type(entry.get("cache_load_factor")) is float
    return sized and len(numbers) == 5 * len(shards) > 0 and all(type(n) is int for n in numbers)


def chosen_options(problem: Problem, plan: Json) -> tuple[list[ShardingOption], list[str]]:
    """The plan as TorchRec's options, or what is wrong with it. Narrows the problem to them."""
    entries = {entry["name"]: entry for entry in plan["tables"]}
    if sorted(entry["name"] for entry in plan["tables"]) != sorted(problem.tables):
        return [], ["the plan does not hold each table exactly once"]
    for name, entry in entries.items():
        if not well_formed(entry):
            return [], [f"{name}: malformed shards or cache load factor"]
        limits = problem.constraints[name]
        kind, kernel = entry["sharding_type"], entry["compute_kernel"]
        kinds, kernels = limits.sharding_types or KINDS, limits.compute_kernels or KERNELS
        if kind not in kinds or kernel not in kernels:
            return [], [f"{name}: {kind} with {kernel} is outside its constraints"]
        limits.sharding_types, limits.compute_kernels = [kind], [kernel]
        limits.min_partition = entry["shards"][0]["size"][1]
    try:
        options = problem.enumerator.enumerate(problem.model, problem.sharders)
    except RuntimeError as error:
        return [], [str(error).split(". Module")[0]]
    for option in options:
        entry = entries[option.name]
        option.shards = [Shard(s["size"], s["offset"], rank=s["rank"]) for s in entry["shards"]]
        if option.compute_kernel == CACHED:
            option.cache_params.load_factor = entry["cache_load_factor"]
    return options, [fault for option in options for fault in layout_faults(problem, option)]


def score(spec: Json, plan: Json) -> Verdict:
    problem = Problem(spec)
    chosen, faults = chosen_options(problem, plan)
    return Verdict(faults) if faults else rate(problem, chosen)


def fbgemm_faults(problem: Problem, chosen: list[ShardingOption]) -> list[str]:
    topology = problem.topology
    plan = to_sharding_plan(chosen, topology)
    world, batch = topology.world_size, problem.batch_size
    return usage_of(plan, problem.model, world, batch, problem.constraints).overflows(topology)


def rate(problem: Problem, chosen: list[ShardingOption]) -> Verdict:
    faults = fbgemm_faults(problem, chosen)
    problem.enumerator.populate_estimates(chosen)
    load = np.zeros((problem.topology.world_size, 3))
    for shard in (shard for option in chosen for shard in option.shards):
        load[shard.rank] += (shard.perf.total, shard.storage.hbm, shard.storage.ddr)
    for device, (_, hbm, ddr) in zip(problem.topology.devices, load, strict=True):
        if hbm > device.storage.hbm or ddr > device.storage.ddr:
            faults.append(f"rank {device.rank} is over its memory: {hbm:.0f} HBM, {ddr:.0f} DDR")
    return Verdict(faults, float(load[:, 0].max()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path, help="fully spelled out, as workloads.py writes them")
    parser.add_argument("plan", type=Path)
    args = parser.parse_args()
    verdict = score(json.loads(args.spec.read_text()), json.loads(args.plan.read_text()))
    print(json.dumps({"valid": not verdict.faults, **asdict(verdict)}))
    return 1 if verdict.faults else 0


if __name__ == "__main__":
    sys.exit(main())
