"""A `ShardingPlan` as TorchRec's `ShardingOption`s, which its statistics and callbacks take."""

from __future__ import annotations

from collections.abc import Sequence

from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.types import Shard, ShardEstimator, ShardingOption
from torchrec.distributed.planner.utils import build_sharder_data_map, sharder_name
from torchrec.distributed.types import ParameterSharding, PipelineType, ShardingPlan

from rowstow import InputError
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._native import ModulePlan

_PIPELINES = {
    "none": PipelineType.NONE,
    "sparse_dist": PipelineType.TRAIN_SPARSE_DIST,
    "prefetch": PipelineType.TRAIN_PREFETCH_SPARSE_DIST,
}


def constraints_of(tables: Sequence[ModelTable]) -> dict[str, ParameterConstraints]:
    return {table.config.name: table.constraints for table in tables}


def default_estimators(
    tables: Sequence[ModelTable], topology: Topology, pipeline: str
) -> list[ShardEstimator]:
    constraints = constraints_of(tables)
    return [
        EmbeddingPerfEstimator(topology, constraints),
        EmbeddingStorageEstimator(topology, constraints, _PIPELINES[pipeline]),
    ]


def _shards(table: ModelTable, plan: ShardingPlan) -> tuple[ParameterSharding, list[Shard]]:
    name = table.config.name
    module = next((plan.plan[p] for p in table.paths if name in plan.plan.get(p, ())), None)
    if module is None:
        raise InputError(f"{table}: is missing from the ShardingPlan")
    sharding = module[name]
    if isinstance(module, ModulePlan):
        (entry,) = (each for each in module.plan.tables if each.name == name)
        placed = [(shard.size, shard.offset, shard.rank) for shard in entry.shards]
    elif sharding.sharding_spec is None:
        placed = [(table.parameter.shape, (0, 0), rank) for rank in sharding.ranks]
    else:
        placed = [
            (shard.shard_sizes, shard.shard_offsets, shard.placement.rank())
            for shard in sharding.sharding_spec.shards
        ]
    return sharding, [Shard(list(size), list(at), rank=rank) for size, at, rank in placed]


def options_of(
    plan: ShardingPlan,
    tables: Sequence[ModelTable],
    batch_size: int,
    estimators: Sequence[ShardEstimator],
) -> list[ShardingOption]:
    """One for each table, with the estimators' times and storage."""
    options = []
    for table in tables:
        sharding, shards = _shards(table, plan)
        options.append(
            ShardingOption(
                name=table.config.name,
                tensor=table.parameter,
                module=(table.paths[0], table.module),
                input_lengths=table.constraints.pooling_factors,
                batch_size=batch_size,
                sharding_type=sharding.sharding_type,
                partition_by=get_partition_by_type(sharding.sharding_type),
                compute_kernel=sharding.compute_kernel,
                shards=shards,
                cache_params=sharding.cache_params,
                enforce_hbm=sharding.enforce_hbm,
                stochastic_rounding=sharding.stochastic_rounding,
                bounds_check_mode=sharding.bounds_check_mode,
                feature_names=table.constraints.feature_names,
                output_dtype=sharding.output_dtype,
                key_value_params=sharding.key_value_params,
            )
        )
    sharders = {sharder_name(table.sharder.module_type): table.sharder for table in tables}
    for estimator in estimators:
        estimator.estimate(options, sharder_data_map=build_sharder_data_map(sharders))
    return options
