"""Tables that rowstow has no model of, which TorchRec's own planner places."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError, ShardingOption
from torchrec.distributed.types import ModuleSharder, ShardingPlan

from rowstow import InputError, NoPlanError, Shard, TablePlan
from rowstow.torchrec import _options, _tables
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._optimizers import may_be_replicated
from rowstow.torchrec._settings import changed_fields, name_of

_KEY_VALUE_KERNELS = ("key_value", "virtual_table")


@dataclass(frozen=True)
class HandedOverPlan:
    """The place of a `rowstow.Plan` when TorchRec planned every table. It has no spec."""

    tables: tuple[TablePlan, ...]
    #: Of the slowest rank, by TorchRec's estimators.
    cost_ms: float

    @classmethod
    def of(cls, options: Sequence[ShardingOption]) -> HandedOverPlan:
        ms: dict[int, float] = {}
        tables = []
        for option in options:
            for shard in option.shards:
                ms[shard.rank] = ms.get(shard.rank, 0) + shard.perf.total
            shards = tuple(Shard(s.rank, tuple(s.offset), tuple(s.size)) for s in option.shards)
            kind, kernel, factor = (
                option.sharding_type,
                option.compute_kernel,
                option.cache_load_factor,
            )
            tables.append(
                TablePlan(
                    name=option.name,
                    module=option.path,
                    sharding_type=kind,
                    compute_kernel=kernel,
                    shards=shards,
                    cache_load_factor=factor,
                )
            )
        return cls(tuple(tables), max(ms.values()))


def _runs_only_as_replica(table: ModelTable, device: str) -> bool:
    """FBGEMM's dense CPU kernel is the only one that takes a width that is no multiple of 4."""
    odd = table.part is not None and device == "cpu" and table.config.embedding_dim % 4 != 0
    types = map(name_of, table.constraints.sharding_types or ["data_parallel"])
    return odd and table.pooled and "data_parallel" in types and may_be_replicated(table)


def reason_to_hand_over(table: ModelTable, device: str) -> str | None:
    """What rowstow has no model of, if anything."""
    if table.part is None:
        return type(table.module).__name__
    if device not in ("cuda", "cpu"):
        return f"compute_device {device}"
    if _runs_only_as_replica(table, device):
        return f"width {table.config.embedding_dim}"
    kernels = [name_of(kernel) for kernel in table.constraints.compute_kernels or ()]
    if device == "cuda" and any(kernel.endswith(_KEY_VALUE_KERNELS) for kernel in kernels):
        return "a key-value kernel"
    if (stored := name_of(table.config.data_type)) not in _tables.FLOAT_TYPES:
        if device == "cuda" and stored != "nfp8" and "cache_precision" not in table.fused_params:
            raise InputError(
                f"{table}: FBGEMM cannot build a training kernel of data_type = {stored!r}",
                "give the cache a precision of fp16 or fp32, or quantise the trained model",
            )
        return f"data_type {stored}"
    if kernels == [_tables.CACHED] and table.fused_params.get("cache_sets"):
        return "cache_sets"
    unknown = (
        *changed_fields(table.config, _tables.CONFIG_FIELDS),
        *changed_fields(table.constraints, _tables.CONSTRAINT_FIELDS),
        *changed_fields(table.cache_params, _tables.CACHE_FIELDS),
    )
    return unknown[0] if unknown else None


def _confined(sharder: ModuleSharder, tables: Sequence[ModelTable]) -> ModuleSharder:
    """A copy that sees only these tables."""
    wanted = {(table.module, table.config.name) for table in tables}
    confined = copy.copy(sharder)
    confined.shardable_parameters = lambda module: {
        name: parameter
        for name, parameter in sharder.shardable_parameters(module).items()
        if (module, name) in wanted
    }
    return confined


def _constraints(table: ModelTable, device: str) -> Any:
    """The table's own, with the rules that hold for every plan."""
    limits = table.constraints
    types = limits.sharding_types or [
        kind
        for kind in table.sharder.sharding_types(device)
        if kind not in (table.part.guarded_types if table.part else ("grid_shard",))
    ]
    if not may_be_replicated(table):
        types = [kind for kind in types if kind != "data_parallel"]
    if _runs_only_as_replica(table, device):
        return dataclasses.replace(limits, sharding_types=["data_parallel"])
    if table.kept_width is None:
        return dataclasses.replace(limits, sharding_types=types)
    if table.kept_width < table.config.embedding_dim:
        types = [kind for kind in types if kind in _tables.COLUMN_TYPES] or ["column_wise"]
    return dataclasses.replace(limits, sharding_types=types, min_partition=table.kept_width)


def plan(
    model: nn.Module,
    sharders: Sequence[ModuleSharder],
    tables: Sequence[ModelTable],
    room: Topology,
    batch_size: int,
    pipeline: str,
    search: dict[str, Any],
) -> ShardingPlan:
    """`room` is net of the reservation, and `search` holds arguments of TorchRec's planner."""
    constraints = {table.config.name: _constraints(table, room.compute_device) for table in tables}
    estimators = _options.default_estimators(tables, room, pipeline)
    planner = EmbeddingShardingPlanner(
        room,
        batch_size,
        EmbeddingEnumerator(room, batch_size, constraints, estimators),
        FixedPercentageStorageReservation(0),
        stats=NoopEmbeddingStats(),
        constraints=constraints,
        **search,
    )
    try:
        return planner.plan(model, [_confined(sharder, tables) for sharder in sharders])
    except PlannerError as error:
        raise NoPlanError(f"TorchRec's planner found no place for {tables[0]}: {error}") from error
    except RuntimeError as error:  # its word for constraints that allow nothing
        raise InputError(str(error)) from error
