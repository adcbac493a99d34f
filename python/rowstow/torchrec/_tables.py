"""A model's table as a spec's."""

from __future__ import annotations

import itertools
import math

from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import ShardingType

from rowstow import InputError
from rowstow._documents import Json
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import name_of, refuse_others, unsupported, warn

CACHED = "fused_uvm_caching"
_ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
# FBGEMM's optimizers, and the one of a spec that has as much state.
_OPTIMIZERS = {
    "sgd": "sgd",
    "exact_sgd": "sgd",
    "exact_adagrad": "adagrad",
    "lars_sgd": "adagrad",
    "row_wise_adagrad": "rowwise_adagrad",
    "exact_row_wise_adagrad": "rowwise_adagrad",
    "adam": "adam",
    "lamb": "adam",
}
_LESS_STATE_THAN_ADAM = ("partial_row_wise_adam", "partial_row_wise_lamb")
_DECAY_BYTES_PER_ROW = {"COUNTER": 8, "COWCLIP": 8, "DECOUPLE_GLOBAL": 4}
# Where cache statistics are sampled: finely among small caches, where curves are steep.
_LOAD_FACTORS = sorted({*(1.3**-step for step in range(53)), *(step / 20 for step in range(21))})

# The fields that are planned for or passed on. Any other must have its default.
_CONFIG_FIELDS = (
    *("name", "num_embeddings", "embedding_dim", "data_type", "feature_names", "pooling"),
    *("weight_init_min", "weight_init_max", "init_fn", "need_pos"),
)
_CONSTRAINT_FIELDS = (
    *("sharding_types", "compute_kernels", "min_partition", "pooling_factors", "num_poolings"),
    *("batch_sizes", "is_weighted", "cache_params", "enforce_hbm", "output_dtype"),
    *("stochastic_rounding", "bounds_check_mode", "feature_names", "device_group"),
)
_CACHE_FIELDS = (
    *("algorithm", "load_factor", "reserved_memory", "precision", "prefetch_pipeline", "stats"),
    "multipass_prefetch_config",
)


def _refuse_what_cannot_be_planned(table: ModelTable, device: str) -> None:
    refuse_others(str(table), table.config, _CONFIG_FIELDS)
    refuse_others(str(table), table.constraints, _CONSTRAINT_FIELDS)
    refuse_others(str(table), table.cache_params, _CACHE_FIELDS)
    group = table.constraints.device_group
    if group in ("cuda", "cpu", "mtia", "tpu") and group != device:
        raise unsupported(str(table), "device_group", group, f"the topology is all {device}")
    stored = _data_type(table, "data_type", table.config.data_type)
    weights = name_of(table.fused_params.get("weights_precision") or stored)
    if weights != stored:
        raise unsupported(str(table), "weights_precision", weights, "set the table's data_type")


def _refuse_unplannable_cache(table: ModelTable) -> None:
    if sets := table.fused_params.get("cache_sets"):
        raise unsupported(str(table), "cache_sets", sets, "size the cache by its load factor")
    stored = name_of(table.config.data_type)
    cached = _data_type(
        table, "cache precision", table.fused_params.get("cache_precision") or stored
    )
    if _ELEMENT_BYTES[cached] > _ELEMENT_BYTES[stored]:
        raise unsupported(str(table), "cache precision", cached, "use the table's data_type")


def _data_type(table: ModelTable, setting: str, value: object) -> str:
    if name_of(value) not in _ELEMENT_BYTES:
        raise unsupported(str(table), setting, name_of(value), "use fp32, fp16 or bf16")
    return name_of(value)


def optimizer_of(table: ModelTable) -> str:
    name = name_of(table.fused_params.get("optimizer", "exact_sgd"))
    if name in _LESS_STATE_THAN_ADAM:
        warn(f"optimizer {name} is given the room of Adam, which has more state")
        return "adam"
    if name not in _OPTIMIZERS:
        raise unsupported(str(table), "optimizer", name, "the size of its state is not known")
    _warn_of_uncounted_state(table, _OPTIMIZERS[name])
    return _OPTIMIZERS[name]


def _warn_of_uncounted_state(table: ModelTable, optimizer: str) -> None:
    """State that FBGEMM allocates, and TorchRec's estimates leave out."""
    remedy = "leave room for it with storage_reservation"
    stored = name_of(table.config.data_type)
    if optimizer in ("adagrad", "adam") and _ELEMENT_BYTES.get(stored) == 2:
        warn(f"FBGEMM keeps the state of {stored} tables in fp32, twice what is counted; {remedy}")
    decay = getattr(table.fused_params.get("weight_decay_mode"), "name", None)
    if optimizer == "rowwise_adagrad" and decay in _DECAY_BYTES_PER_ROW:
        extra = _DECAY_BYTES_PER_ROW[decay]
        warn(f"weight_decay_mode {decay} keeps {extra} bytes a row that are not counted; {remedy}")
    if optimizer == "adam" and table.fused_params.get("use_rowwise_bias_correction"):
        warn(f"use_rowwise_bias_correction keeps 4 bytes a row that are not counted; {remedy}")


def _features(table: ModelTable, batch_size: int) -> list[Json]:
    """One for each pooling factor, which is how TorchRec counts a table's inputs."""
    factors = table.constraints.pooling_factors
    batches = table.constraints.batch_sizes or [batch_size] * len(factors)
    poolings = table.constraints.num_poolings or [1] * len(factors)
    if not len(factors) == len(batches) == len(poolings):
        raise InputError(
            f"{table}: pooling_factors, batch_sizes and num_poolings have {len(factors)},"
            f" {len(batches)} and {len(poolings)} entries",
            "give each one entry for each feature",
        )
    names = table.config.feature_names
    if not len(factors) == len(names) == len(set(names)):
        names = [f"{table.config.name}_{index}" for index in range(len(factors))]
    features = []
    for name, factor, batch, pooling in zip(names, factors, batches, poolings, strict=True):
        bags = math.ceil(batch * pooling)
        if not factor or not bags:  # an unused input, which a spec says by its least figures
            factor, bags = 1e-9, bags or 1
        features.append({"name": name, "pooling_factor": factor})
        if bags != batch_size:
            features[-1]["batch_size"] = bags
    return features


def _access(table: ModelTable) -> Json:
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


def _choices(table: ModelTable, device: str, unasked_grid: bool) -> tuple[list[str], list[str]]:
    """The sharding types and kernels that both the sharder and the constraints allow."""
    types = _listed(table, "sharding_types", [kind.value for kind in ShardingType])
    kernels = _listed(table, "compute_kernels", [kind.value for kind in EmbeddingComputeKernel])
    if not table.constraints.sharding_types and not unasked_grid:
        types.remove("grid_shard")
    if device == "cpu" and not table.pooled:
        types.discard("data_parallel")  # FBGEMM's dense CPU kernel pools whatever it is told
    in_hbm = bool(table.fused_params.get("enforce_hbm"))  # FBGEMM then puts even UVM rows in HBM
    sharded = {"fused"} if in_hbm else {"fused", "fused_uvm", CACHED}
    usable = {}
    for kind in types & set(table.sharder.sharding_types(device)):
        ours = {"dense"} if kind == "data_parallel" else sharded
        if common := ours & kernels & set(table.sharder.compute_kernels(kind, device)):
            usable[kind] = common
    # A spec allows every listed kernel with every listed type.
    split = [each for kind, each in usable.items() if kind != "data_parallel"]
    allowed = usable.get("data_parallel", set()) | (set.intersection(*split) if split else set())
    if not allowed:
        raise InputError(
            f"{table}: nothing is left of sharding_types = {table.constraints.sharding_types},"
            f" compute_kernels = {table.constraints.compute_kernels} and enforce_hbm = {in_hbm}"
            f" under {type(table.sharder).__name__} on {device}",
            "rowstow plans the kernels dense (for data_parallel), fused and, on cuda without"
            f" enforce_hbm, fused_uvm and {CACHED}. On cpu a sequence table cannot be dense",
        )
    return sorted(usable), sorted(allowed)


def _constraints(table: ModelTable, device: str, any_runnable: bool) -> Json:
    types, kernels = _choices(table, device, unasked_grid=any_runnable)
    block: Json = {"sharding_types": types, "compute_kernels": kernels}
    if table.constraints.min_partition or any_runnable:
        block["min_partition"] = table.constraints.min_partition or 1
    load_factor = table.fused_params.get("cache_load_factor")
    if load_factor is not None and not 0 < load_factor < 1 and {CACHED} < set(kernels) - {"dense"}:
        warn(f"cache_load_factor = {load_factor} is not between 0 and 1, so no cache is planned")
        kernels.remove(CACHED)
    if CACHED not in kernels:
        return block
    _refuse_unplannable_cache(table)
    if load_factor is not None:
        # As in TorchRec's scale-up, only a cache with statistics grows.
        grows = table.cache_params.stats is not None
        block["min_cache_load_factor" if grows else "cache_load_factor"] = load_factor
    return block


def table_block(table: ModelTable, device: str, batch_size: int, any_runnable: bool) -> Json:
    """`any_runnable` also allows what TorchRec runs, but plans only if asked to."""
    _refuse_what_cannot_be_planned(table, device)
    module, name = table.key
    block = {
        "name": name,
        "module": module,
        "num_embeddings": table.config.num_embeddings,
        "embedding_dim": table.config.embedding_dim,
        "data_type": name_of(table.config.data_type),
        "pooling": name_of(table.config.pooling) if table.pooled else "none",
        "weighted": table.collection.is_weighted()
        if table.pooled
        else table.constraints.is_weighted,
        "features": _features(table, batch_size),
        "constraints": _constraints(table, device, any_runnable),
    }
    if (output := table.fused_params.get("output_dtype")) is not None:
        block["output_data_type"] = _data_type(table, "output_dtype", output)
    if table.cache_params.stats is not None:
        block["access"] = _access(table)
    return block
