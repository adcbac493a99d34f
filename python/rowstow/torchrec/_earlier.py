"""What the planner takes over from a profiled spec, and from an earlier plan."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from torchrec.distributed.types import ShardingPlan

from rowstow import InputError, Spec
from rowstow._documents import Json
from rowstow._plan import PlanLike, as_plan
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._native import ModulePlan

Entry = TypeVar("Entry")
#: By module and name: the widths of a table's column blocks, and whether it is replicated.
Splits = dict[tuple[str, str], tuple[list[int], bool]]


def _matches(
    what: str, tables: Sequence[ModelTable], entries: Mapping[tuple[str, str], Entry]
) -> Iterator[tuple[ModelTable, Entry]]:
    """A name that is unique on both sides needs no module."""
    ours, theirs = Counter(t.config.name for t in tables), Counter(name for _, name in entries)
    by_name = {name: entry for (_, name), entry in entries.items() if theirs[name] == 1}
    if tables and not ours.keys() & theirs.keys():
        raise InputError(
            f"{what} has none of the model's tables, such as {tables[0]}",
            "tables are matched by their module and name",
        )
    for table in tables:
        name = table.config.name
        keys = [(path, name) for path in table.paths if (path, name) in entries]
        if keys or (ours[name] == 1 and name in by_name):
            yield table, entries[keys[0]] if keys else by_name[name]


def _pooling_factors(table: ModelTable, block: Json) -> list[float]:
    names = table.config.feature_names or [table.config.name]
    features = block.get("features") or [block]
    factors = {feature["name"]: feature["pooling_factor"] for feature in features}
    if len(names) == len(factors) == 1:
        return list(factors.values())
    if missing := [name for name in names if name not in factors]:
        raise InputError(
            f'{table}: the profile has no feature "{missing[0]}"',
            "profile the spec that Planner.write_spec writes",
        )
    return [factors[name] for name in names]


def take_profile(tables: Sequence[ModelTable], profile: Spec) -> None:
    """The pooling factors and curves of its tables that have an `access` replace the model's."""
    document = profile.to_dict()
    training = document["training"]
    batch = training.get("global_batch_size") or (
        training["batch_size"] * document["topology"]["world_size"]
    )
    blocks = {(block.get("module", ""), block["name"]): block for block in document["tables"]}
    for table, block in _matches("the profile", tables, blocks):
        if "timed_features" in block.get("torchrec", {}) and "access" not in block:
            continue  # as write_spec wrote it
        factors, limits = _pooling_factors(table, block), table.constraints
        lists = {
            name: given * len(factors) if given and len(given) == 1 else given
            for name, given in (
                ("batch_sizes", limits.batch_sizes),
                ("num_poolings", limits.num_poolings),
            )
        }
        table.constraints = dataclasses.replace(limits, pooling_factors=factors, **lists)
        table.access = block.get("access")
        if table.access and "zipf" not in table.access:
            # Where the curve was taken, so that it moves with this job's batch and rows.
            table.access.setdefault("global_batch_size", batch)
            table.access.setdefault("num_embeddings", block["num_embeddings"])


def splits_of(plan: ShardingPlan | PlanLike) -> Splits:
    if not isinstance(plan, ShardingPlan):
        return {
            (table.module, table.name): (
                list({shard.offset[1]: shard.size[1] for shard in table.shards}.values()),
                table.sharding_type == "data_parallel",
            )
            for table in as_plan(plan).tables
        }
    splits: Splits = {}
    for path, module in plan.plan.items():
        if isinstance(module, ModulePlan):
            splits |= {(path, name): each for (_, name), each in splits_of(module.plan).items()}
            continue
        for name, sharding in module.items():
            shards = sharding.sharding_spec.shards if sharding.sharding_spec else []
            widths = {shard.shard_offsets[1]: shard.shard_sizes[1] for shard in shards}
            splits[path, name] = list(widths.values()), sharding.sharding_type == "data_parallel"
    return splits


def keep_splits(tables: Sequence[ModelTable], splits: Splits) -> None:
    """Row-wise state is kept for each column block, so a checkpoint loads only into the same."""
    for table, (widths, replicated) in _matches("old_plan", tables, splits):
        whole = table.config.embedding_dim
        if sum(widths or [whole]) != whole:
            continue  # another table by now, which no checkpoint fits
        if len(set(widths)) > 1:
            raise InputError(
                f"{table}: old_plan has columns of unequal widths, {widths}",
                "the planner cuts only equal ones: leave the table out of old_plan",
            )
        table.kept_width = widths[0] if widths else whole
        table.was_replicated = replicated
        if min(table.constraints.min_partition or 1, whole) > table.kept_width:
            raise InputError(
                f"{table}: old_plan has shards {table.kept_width} wide, but min_partition is"
                f" {table.constraints.min_partition}",
                "drop one of the two",
            )
