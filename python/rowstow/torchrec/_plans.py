"""Plans to and from TorchRec's `ShardingPlan`.

`ParameterSharding` is built directly: TorchRec's helpers take no cache parameters, and lay out
uneven and grid shards differently from its planner.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torchrec.distributed.planner import Topology, constants
from torchrec.distributed.sharding_plan import placement
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)

from rowstow import InputError, Plan, Spec, TablePlan
from rowstow._documents import Json
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._optimizers import may_be_replicated
from rowstow.torchrec._tables import CACHED


def _parameter_sharding(
    table: ModelTable, entry: TablePlan, topology: Topology, pipeline: str
) -> ParameterSharding:
    cache_params = table.constraints.cache_params
    if entry.compute_kernel == CACHED:
        cache_params = dataclasses.replace(
            table.cache_params,
            load_factor=entry.cache_load_factor,
            prefetch_pipeline=pipeline == "prefetch",
        )
    elif table.fused_params.get("multipass_prefetch_config") and entry.compute_kernel != "dense":
        # FBGEMM asserts that the two go together, even in a kernel that has no cache.
        cache_params = dataclasses.replace(table.cache_params, prefetch_pipeline=True)
    shards = [
        ShardMetadata(
            shard_offsets=list(shard.offset),
            shard_sizes=list(shard.size),
            placement=placement(topology.compute_device, shard.rank, topology.local_world_size),
        )
        for shard in entry.shards
        if entry.sharding_type != "data_parallel"
    ]
    return ParameterSharding(
        sharding_type=entry.sharding_type,
        compute_kernel=entry.compute_kernel,
        ranks=[shard.rank for shard in entry.shards],
        sharding_spec=EnumerableShardingSpec(shards) if shards else None,
        cache_params=cache_params and dataclasses.replace(cache_params),
        enforce_hbm=table.constraints.enforce_hbm,
        stochastic_rounding=table.constraints.stochastic_rounding,
        bounds_check_mode=table.constraints.bounds_check_mode,
        output_dtype=table.constraints.output_dtype,
    )


def to_torchrec(
    plan: Plan, tables: Sequence[ModelTable], topology: Topology, pipeline: str
) -> ShardingPlan:
    """`plan` has passed the checker under these tables' spec."""
    entries = {(entry.module, entry.name): entry for entry in plan.tables}
    modules: dict[str, EmbeddingModuleShardingPlan] = {}
    for table in tables:
        sharding = _parameter_sharding(table, entries[table.key], topology, pipeline)
        for path in table.paths:
            modules.setdefault(path, EmbeddingModuleShardingPlan())[table.config.name] = sharding
    return ShardingPlan(modules)


def broken_rules(plan: Plan, tables: Sequence[ModelTable], topology: Topology) -> list[str]:
    """What the checker cannot see, under a spec that allows whatever runs."""
    entries = {(entry.module, entry.name): entry for entry in plan.tables}
    faults = []
    hosts: dict[object, set[int]] = {}
    for table in tables:
        entry = entries[table.key]
        if entry.compute_kernel == "dense" and not (
            may_be_replicated(table) or table.was_replicated
        ):
            faults.append(
                f"{table} is data_parallel, which its fused optimizer would not train, and its"
                " sharding_types do not ask for that"
            )
        if table.part and table.part.tower is not None:
            own = hosts.setdefault(table.part.tower, set())
            own |= {shard.rank // topology.intra_group_size for shard in entry.shards}
            if len(own) > 1:
                faults.append(f"{table} is not on its tower's host")
    return faults


def listed(faults: Sequence[str]) -> str:
    return "; ".join(faults[:3]) + (f" (and {len(faults) - 3} more)" if len(faults) > 3 else "")


def under(plan: Plan, tables: Sequence[ModelTable], spec: Spec) -> Plan:
    """The plan under these tables' spec. A unique name needs no module."""
    modules_of: dict[str, list[str]] = {}
    for module, name in (table.key for table in tables):
        modules_of.setdefault(name, []).append(module)
    document = plan.to_dict()
    for entry in document["tables"]:
        if len(modules := modules_of.get(entry["name"], [])) == 1:
            entry.setdefault("module", modules[0])
    return Plan.from_dict(document, spec)


def _entry(table: ModelTable, sharding: ParameterSharding, world_size: int) -> Json:
    if sharding.sharding_type == "data_parallel":
        size = [table.config.num_embeddings, table.config.embedding_dim]
        shards = [(rank, [0, 0], size) for rank in sharding.ranks or range(world_size)]
    elif isinstance(sharding.sharding_spec, EnumerableShardingSpec):
        shards = [
            (shard.placement.rank(), shard.shard_offsets, shard.shard_sizes)
            for shard in sharding.sharding_spec.shards
        ]
    else:
        raise InputError(f"{table}: its ParameterSharding has no EnumerableShardingSpec")
    if sharding.compute_kernel not in ("dense", "fused", "fused_uvm", CACHED):
        raise InputError(f'{table}: the kernel "{sharding.compute_kernel}" is not supported')
    module, name = table.key
    entry = {
        "name": name,
        "module": module,
        "sharding_type": sharding.sharding_type,
        "compute_kernel": sharding.compute_kernel,
        "shards": [{"rank": rank, "offset": at, "size": size} for rank, at, size in shards],
    }
    if sharding.compute_kernel == CACHED:
        entry["cache_load_factor"] = (
            (sharding.cache_params and sharding.cache_params.load_factor)
            or table.fused_params.get("cache_load_factor")
            or constants.UVM_CACHING_RATIO
        )
    return entry


def from_torchrec(
    sharding_plan: ShardingPlan, tables: Sequence[ModelTable], spec: Spec, world_size: int
) -> Plan:
    entries = []
    for table in tables:
        found = [sharding_plan.plan.get(path, {}).get(table.config.name) for path in table.paths]
        if not any(found):
            raise InputError(f"{table}: is missing from the ShardingPlan")
        entries.append(_entry(table, next(filter(None, found)), world_size))
    return Plan.from_dict({"version": 1, "cost_model": "torchrec", "tables": entries}, spec)


def refuse_strays(sharding_plan: ShardingPlan, tables: Sequence[ModelTable]) -> None:
    known = {(path, table.config.name) for table in tables for path in table.paths}
    for path, module in sharding_plan.plan.items():
        for name in module:
            if (path, name) not in known:
                raise InputError(
                    f'the ShardingPlan has table "{name}" of "{path}", which the model lacks'
                )


def settings_of(sharding_plan: ShardingPlan, path: str, name: str) -> str:
    """A form that compares by value."""
    return repr(sharding_plan.plan.get(path, {}).get(name))
