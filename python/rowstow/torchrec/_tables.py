"""A model's table as a spec's."""

from __future__ import annotations

import itertools
import json
import math
import statistics
from typing import Any

from torchrec.distributed.embedding import get_ec_index_dedup
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.planner import Topology
from torchrec.distributed.types import ShardingType
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface

from rowstow import InputError
from rowstow._documents import Json
from rowstow.torchrec import _cluster, _optimizers
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import name_of, unsupported, warn

CACHED = "fused_uvm_caching"
FLOAT_TYPES = ("fp32", "fp16", "bf16")
COLUMN_TYPES = ("column_wise", "table_column_wise", "grid_shard")
HOST_TYPES = ("table_row_wise", "table_column_wise", "grid_shard")
# Where cache statistics are sampled: finely among small caches, where curves are steep.
_LOAD_FACTORS = sorted({*(1.3**-step for step in range(53)), *(step / 20 for step in range(21))})

# The fields that are planned for or passed on. A table with any other is handed over.
CONFIG_FIELDS = (
    *("name", "num_embeddings", "embedding_dim", "data_type", "feature_names", "pooling"),
    *("weight_init_min", "weight_init_max", "init_fn", "need_pos", "stash_weights"),
    *("num_embeddings_post_pruning", "input_dim", "enable_embedding_update"),
)
CONSTRAINT_FIELDS = (
    *("sharding_types", "compute_kernels", "min_partition", "pooling_factors", "num_poolings"),
    *("batch_sizes", "is_weighted", "cache_params", "enforce_hbm", "output_dtype"),
    *("stochastic_rounding", "bounds_check_mode", "feature_names", "device_group"),
    "key_value_params",
)
CACHE_FIELDS = (
    *("algorithm", "load_factor", "reserved_memory", "precision", "prefetch_pipeline", "stats"),
    "multipass_prefetch_config",
)


def refuse_other_precision(table: ModelTable) -> None:
    stored = name_of(table.config.data_type)
    weights = name_of(table.fused_params.get("weights_precision") or stored)
    if weights != stored:
        raise unsupported(str(table), "weights_precision", weights, "set the table's data_type")


def _refuse_what_cannot_run(table: ModelTable, device: str) -> None:
    group = table.constraints.device_group
    if group in ("cuda", "cpu", "mtia", "tpu") and group != device:
        raise unsupported(str(table), "device_group", group, f"the topology is all {device}")
    refuse_other_precision(table)
    configs = table.part.configs if table.part and _optimizers.fbgemm_name(table) == "none" else ()
    if len({config.embedding_dim for config in configs}) > 1:
        raise InputError(
            f"{table}: FBGEMM's optimizer NONE takes tables of only one width",
            "give each width a collection of its own",
        )


def _settings(table: ModelTable, row_bytes: int) -> Json:
    """The table's `torchrec` block."""
    fused = table.fused_params
    block: Json = {
        "extra_row_bytes": row_bytes
        + (table.part.row_bytes.get(table.config.name, 0) if table.part else 0)
    }
    if getattr(fused.get("cache_algorithm"), "name", None) == "LFU":
        block["cache_algorithm"] = "lfu"
    if (precision := name_of(fused.get("cache_precision"))) in FLOAT_TYPES:
        block["cache_data_type"] = precision
    # The sharder of a managed-collision collection holds the one that looks rows up.
    sharder = getattr(table.sharder, "_e_sharder", table.sharder)
    if not table.pooled and (getattr(sharder, "_use_index_dedup", False) or get_ec_index_dedup()):
        block["index_dedup"] = True
    return block


def features_of(table: ModelTable, batch_size: int) -> list[Json]:
    """One for each pooling factor, and for each further feature one like the last of those."""
    factors = table.constraints.pooling_factors or [0]
    batches = table.constraints.batch_sizes or [batch_size] * len(factors)
    poolings = table.constraints.num_poolings or [1] * len(factors)
    if not len(factors) == len(batches) == len(poolings):
        raise InputError(
            f"{table}: pooling_factors, batch_sizes and num_poolings have {len(factors)},"
            f" {len(batches)} and {len(poolings)} entries",
            "give each one entry for each feature",
        )
    names = list(dict.fromkeys(table.config.feature_names))
    names += [f"{table.config.name}_{index}" for index in range(len(names), len(factors))]
    features = []
    for index, name in enumerate(names):
        factor, batch, pooling = (
            each[min(index, len(each) - 1)] for each in (factors, batches, poolings)
        )
        bags = math.ceil(batch * pooling)
        if not factor or not bags:  # an unused input, which a spec says by its least figures
            factor, bags = 1e-9, bags or 1
        features.append({"name": name, "pooling_factor": factor})
        if bags != batch_size:
            features[-1]["batch_size"] = bags
    return features


def access_of(table: ModelTable) -> Json | None:
    """A profile's, or else the table's cache statistics."""
    if table.access or table.cache_params.stats is None:
        return table.access
    stats, rows = table.cache_params.stats, table.config.num_embeddings
    if stats.expected_lookups > rows:
        warn(
            f"{table}: expected_lookups = {stats.expected_lookups} counts distinct rows, so it is"
            f" cut to the table's {rows}"
        )
    misses = [float(stats.expected_miss_rate(factor)) for factor in _LOAD_FACTORS]
    for factor, miss in zip(_LOAD_FACTORS, misses, strict=True):
        if not -1e-6 <= miss <= 1 + 1e-6:
            raise InputError(f"{table}: expected_miss_rate({factor:g}) = {miss}: must be 0 to 1")
    falling = itertools.accumulate((min(max(miss, 0), 1) for miss in misses), min)
    return {
        "unique_lookups": min(stats.expected_lookups, rows),
        "miss_curve": list(zip(_LOAD_FACTORS, falling, strict=True)),
    }


def _listed(table: ModelTable, setting: str, known: list[str]) -> set[str]:
    """What a constraint allows, which is everything if it is not given."""
    names = [name_of(value) for value in getattr(table.constraints, setting) or known]
    for name in names:
        if name not in known:
            raise InputError(f'{table}: {setting} has "{name}"', f"use one of {', '.join(known)}")
    return set(names)


def _types(table: ModelTable, topology: Topology, any_runnable: bool) -> set[str]:
    assert table.part is not None
    types = _listed(table, "sharding_types", [kind.value for kind in ShardingType])
    types -= set(table.part.broken_types)
    if topology.compute_device == "cpu" and not table.pooled:
        types.discard("data_parallel")  # FBGEMM's dense CPU kernel pools whatever it is told
    if any_runnable:
        return types
    if not table.constraints.sharding_types:
        types -= set(table.part.guarded_types)
    if not _cluster.has_whole_hosts(topology):
        types -= set(HOST_TYPES)
    if _optimizers.fbgemm_name(table) == "none":  # its kernel takes one width
        types -= set(COLUMN_TYPES)
    # A replica's state is the dense optimizer's, so a checkpoint ties a table to being one or not.
    if table.was_replicated and "data_parallel" in types:
        return {"data_parallel"}
    if not _optimizers.may_be_replicated(table) or (
        table.was_replicated is not None and len(types) > 1
    ):
        types.discard("data_parallel")
    return types


def _choices(table: ModelTable, device: str, types: set[str]) -> tuple[list[str], list[str]]:
    """The sharding types and kernels that both the sharder and the constraints allow."""
    kernels = _listed(table, "compute_kernels", [kind.value for kind in EmbeddingComputeKernel])
    if table.fused_params.get("cache_sets"):  # each kernel would get a cache of that size
        kernels.discard(CACHED)
    in_hbm = bool(table.fused_params.get("enforce_hbm"))  # FBGEMM then puts even UVM rows in HBM
    in_hbm |= _optimizers.fbgemm_name(table) == "none"
    sharded = {"fused"} if in_hbm else {"fused", "fused_uvm", CACHED}
    usable = {}
    for kind in types & set(table.sharder.sharding_types(device)):
        ours = {"dense"} if kind == "data_parallel" else sharded
        if common := ours & kernels & set(table.sharder.compute_kernels(kind, device)):
            usable[kind] = common
    # A spec allows every listed kernel with every listed type.
    split = [each for kind, each in usable.items() if kind != "data_parallel"]
    allowed = usable.get("data_parallel", set()) | (set.intersection(*split) if split else set())
    if not types & set(table.sharder.sharding_types(device)):
        offered = ", ".join(sorted(table.sharder.sharding_types(device)))
        asked = ", ".join(map(name_of, table.constraints.sharding_types or ())) or "sharding type"
        raise InputError(
            f"{table}: TorchRec has no {asked} for it under {type(table.sharder).__name__} on"
            f" {device}",
            f"the sharder has {offered} there. A sequence table on cpu cannot be data_parallel,"
            " and the types that split within a host need whole hosts",
        )
    if not allowed:
        raise InputError(
            f"{table}: nothing is left of sharding_types = {table.constraints.sharding_types},"
            f" compute_kernels = {table.constraints.compute_kernels} and enforce_hbm = {in_hbm}"
            f" under {type(table.sharder).__name__} on {device}",
            "rowstow plans the kernels dense (for data_parallel), fused and, on cuda without"
            f" enforce_hbm, fused_uvm and {CACHED}",
        )
    return sorted(usable), sorted(allowed)


def partition_limits(table: ModelTable) -> Json:
    if table.kept_width is not None:
        return {"min_partition": table.kept_width, "max_partition": table.kept_width}
    narrowest = table.constraints.min_partition
    return {"min_partition": narrowest} if narrowest else {}


def _constraints(table: ModelTable, topology: Topology, any_runnable: bool) -> Json:
    types, kernels = _choices(table, topology.compute_device, _types(table, topology, any_runnable))
    block: Json = {"sharding_types": types, "compute_kernels": kernels, **partition_limits(table)}
    if any_runnable:
        block.setdefault("min_partition", 1)
    load_factor = table.fused_params.get("cache_load_factor")
    if load_factor is not None and not 0 < load_factor < 1 and {CACHED} < set(kernels) - {"dense"}:
        warn(f"cache_load_factor = {load_factor} is not between 0 and 1, so no cache is planned")
        kernels.remove(CACHED)
    return block | cache_limits(table) if CACHED in kernels else block


def cache_limits(table: ModelTable) -> Json:
    """As in TorchRec's scale-up, only a cache with statistics grows."""
    load_factor = table.fused_params.get("cache_load_factor")
    if load_factor is None:
        return {}
    grows = table.access or table.cache_params.stats is not None
    return {"min_cache_load_factor" if grows else "cache_load_factor": load_factor}


def take_common_optimizer(blocks: list[Json]) -> Any:
    """Only the exceptions keep their own, so that a what-if can vary the optimizer."""
    common = statistics.mode(json.dumps(block["optimizer"]) for block in blocks)
    for block in blocks:
        if json.dumps(block["optimizer"]) == common:
            del block["optimizer"]
    return json.loads(common)


def table_block(table: ModelTable, topology: Topology, batch_size: int, any_runnable: bool) -> Json:
    """`any_runnable` also allows what TorchRec runs, but plans only if asked to."""
    _refuse_what_cannot_run(table, topology.compute_device)
    optimizer, row_bytes = _optimizers.state_of(table)
    # TorchRec's estimators do not look for weights inside a module that wraps a collection.
    plain = isinstance(table.module, EmbeddingBagCollectionInterface)
    module, name = table.key
    block: Json = {
        "name": name,
        "module": module,
        "num_embeddings": table.config.num_embeddings,
        "embedding_dim": table.config.embedding_dim,
        "data_type": name_of(table.config.data_type),
        "pooling": name_of(table.config.pooling) if table.pooled else "none",
        "weighted": table.weighted if plain else table.constraints.is_weighted,
        "features": features_of(table, batch_size),
        "optimizer": optimizer,
        "access": access_of(table),
        "torchrec": _settings(table, row_bytes),
        "constraints": _constraints(table, topology, any_runnable),
    }
    if (estimated := _optimizers.estimated_optimizer(table)) != optimizer:
        block["torchrec"]["estimated_optimizer"] = estimated
    if (timed := len(table.constraints.pooling_factors) or 1) < len(block["features"]):
        block["torchrec"]["timed_features"] = timed
    if (output := table.fused_params.get("output_dtype")) is not None:
        # An 8-bit output, with its scale and bias, is given the room of a 16-bit one.
        block["output_data_type"] = name_of(output) if name_of(output) in FLOAT_TYPES else "fp16"
    return block
