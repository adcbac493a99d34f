"""A model's tables as a spec for our runtime, and its plan as TorchRec's kind of plan."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from torchrec.distributed.planner import constants
from torchrec.distributed.types import (
    CacheParams,
    EmbeddingModuleShardingPlan,
    ParameterSharding,
    ShardingPlan,
)

from rowstow import InputError, Plan, Spec
from rowstow._documents import Json
from rowstow.torchrec import _plans, _tables
from rowstow.torchrec._fused import optimizer_block
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import name_of, refuse_others, unsupported

_KERNELS = ("dense", "fused", "fused_uvm", _tables.CACHED)
#: The fields that are honoured. Any other must have its default.
_CONFIG_FIELDS = (
    *("name", "num_embeddings", "embedding_dim", "data_type", "feature_names", "pooling"),
    *("weight_init_min", "weight_init_max", "init_fn", "need_pos"),
)
#: Each collection has a runtime of its own, and a plan counts the fixed buffers of only one.
_FIXED_BYTES, _FIXED_BYTES_PER_RANK = 2 << 20, 8 << 10


class RunsOnRowstow:
    """Marks a sharder whose modules run on our runtime."""


def is_native(table: ModelTable) -> bool:
    return isinstance(table.sharder, RunsOnRowstow)


class ModulePlan(EmbeddingModuleShardingPlan):
    """One collection's part of a plan for our runtime. Its entries only describe that plan."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        for table in plan.tables:
            factor = table.cache_load_factor
            # Without a sharding_spec TorchRec's own sharders refuse it; they would misplace rows.
            self[table.name] = ParameterSharding(
                table.sharding_type,
                table.compute_kernel,
                [shard.rank for shard in table.shards],
                cache_params=None if factor is None else CacheParams(load_factor=factor),
            )
        self.as_planned = copy.deepcopy(dict(self))


def _features(table: ModelTable, batch_size: int) -> list[Json]:
    """The real ones. Inputs that the constraints list beyond them count towards the last."""
    features = _tables.features_of(table, batch_size)
    count = max(len(set(table.config.feature_names)), 1)
    features[count - 1]["pooling_factor"] += sum(f["pooling_factor"] for f in features[count:])
    return features[:count]


def _constraints(table: ModelTable) -> Json:
    given, fused = table.constraints, table.fused_params
    block: Json = {}
    if given.sharding_types:
        block["sharding_types"] = [name_of(kind) for kind in given.sharding_types]
    asked = [name_of(kernel) for kernel in given.compute_kernels or _KERNELS]
    kernels = [k for k in _KERNELS[: 2 if fused.get("enforce_hbm") else None] if k in asked]
    if not kernels:
        raise unsupported(str(table), "compute_kernels", asked, f"use any of {', '.join(_KERNELS)}")
    if len(kernels) < len(_KERNELS):
        block["compute_kernels"] = kernels
    block |= _tables.partition_limits(table)
    return block | _tables.cache_limits(table) if _tables.CACHED in kernels else block


def table_block(table: ModelTable, batch_size: int) -> Json:
    config, fused = table.config, table.fused_params
    refuse_others(str(table), config, _CONFIG_FIELDS)
    stored = name_of(config.data_type)
    _tables.refuse_other_precision(table)
    rounds = (
        fused.get("stochastic_rounding", True)
        and table.constraints.stochastic_rounding is not False
    )
    if stored != "fp32" and not rounds:
        raise unsupported(str(table), "stochastic_rounding", False, "our runtime always rounds so")
    module, name = table.key
    block = {
        "name": name,
        "module": module,
        "num_embeddings": config.num_embeddings,
        "embedding_dim": config.embedding_dim,
        "data_type": stored,
        "output_data_type": name_of(fused.get("output_dtype") or "fp32"),
        "pooling": name_of(config.pooling) if table.pooled else "none",
        "weighted": table.weighted,
        "features": _features(table, batch_size),
        "optimizer": optimizer_block(str(table), fused),
        "constraints": _constraints(table),
    }
    if access := _tables.access_of(table):
        block["access"] = access
    return block


def spec_of(
    tables: Sequence[ModelTable], topology: Json, batch_size: int, pipeline: str | None
) -> Spec:
    """`topology` is a spec's block, and `pipeline` the one that was stated."""
    topology = copy.deepcopy(topology)
    others = len({table.key[0] for table in tables}) - 1
    extra = others * (_FIXED_BYTES + _FIXED_BYTES_PER_RANK * topology["world_size"])
    for figures in (topology, *topology.get("devices", ())) if extra else ():
        figures["ddr_per_rank"] = max(figures["ddr_per_rank"] - extra, 0)
        if topology["compute_device"] == "cuda":
            figures["reserved_hbm"] += extra
    blocks = [table_block(table, batch_size) for table in tables]
    # Our runtime fetches a batch's rows as soon as any pipeline hands it over.
    training: Json = {
        "batch_size": batch_size,
        "pipeline": "none" if pipeline == "none" else "prefetch",
    }
    training["optimizer"] = _tables.take_common_optimizer(blocks)
    return Spec(cost_model="native", topology=topology, training=training, tables=blocks)


def sharding_plan(plan: Plan, tables: Sequence[ModelTable]) -> ShardingPlan:
    spec, document = plan.spec.to_dict(), plan.to_dict()
    document.pop("estimate", None)
    modules: dict[str, ModulePlan] = {}
    for paths in {table.key[0]: table.paths for table in tables}.values():
        own_spec, own_plan = (
            {**whole, "tables": [t for t in whole["tables"] if t.get("module", "") == paths[0]]}
            for whole in (spec, document)
        )
        _use_first_optimizer(own_spec)
        modules |= dict.fromkeys(paths, ModulePlan(Plan.from_dict(own_plan, own_spec)))
    return ShardingPlan(modules)


def plan_of(given: ShardingPlan, tables: Sequence[ModelTable], spec: Spec, world_size: int) -> Plan:
    """The plan of all these tables under their spec, from this planner or from TorchRec's."""
    entries, others = [], []
    planned: dict[str, dict[str, Json]] = {}
    for table in tables:
        path, name = table.key
        if not isinstance(module := given.plan.get(path), ModulePlan):
            others.append(table)
            continue
        if path not in planned:
            _refuse_changes(path, module)
            planned[path] = {entry["name"]: entry for entry in module.plan.to_dict()["tables"]}
        if name not in planned[path]:
            raise InputError(f"{table}: is missing from the ShardingPlan")
        entries.append(planned[path][name] | {"module": path})
    if others:
        entries += _plans.from_torchrec(given, others, spec, world_size).to_dict()["tables"]
    return Plan.from_dict({"version": 1, "cost_model": "native", "tables": entries}, spec)


def _refuse_changes(module: str, params: ModulePlan) -> None:
    if dict(params) != params.as_planned:
        raise InputError(
            f'the plan of module "{module}" was changed after it was made',
            "give Planner constraints instead",
        )


def plan_for(
    tables: Sequence[ModelTable], params: Mapping[str, ParameterSharding], topology: Json
) -> Plan:
    """One collection's plan, with its spec. `params` may also come from TorchRec's planner."""
    module = tables[0].key[0]
    if not isinstance(params, ModulePlan):
        assumed = spec_of(tables, topology, constants.BATCH_SIZE, None)
        given = ShardingPlan({module: params})
        _plans.refuse_strays(given, tables)
        return plan_of(given, tables, assumed, topology["world_size"])

    _refuse_changes(module, params)
    # The optimizers are the sharder's and the model's, whatever they were when the plan was made.
    spec = params.plan.spec.to_dict()
    planned = {block["name"]: block for block in spec["tables"]}
    for table in tables:
        block, now = planned.get(table.config.name), table_block(table, 1)
        same = "num_embeddings", "embedding_dim", "data_type", "pooling", "weighted"
        if block is None or any(block.get(key, False) != now[key] for key in same):
            raise InputError(f"{table} is not as it was planned", "plan the model again")
        if _names(block) != _names(now):
            raise InputError(f"{table} has other features than were planned", "plan it again")
        block["optimizer"] = now["optimizer"]
    _use_first_optimizer(spec)
    return Plan.from_dict(params.plan.to_dict(), spec)


def _use_first_optimizer(spec: Json) -> None:
    """A spec may not have settings of `training.optimizer` that none of its tables uses."""
    for block in spec["tables"]:
        block.setdefault("optimizer", spec["training"]["optimizer"])
    spec["training"]["optimizer"] = spec["tables"][0].pop("optimizer")


def _names(block: Json) -> list[str]:
    return [feature["name"] for feature in block.get("features") or [block]]
