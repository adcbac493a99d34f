"""A rule of TorchRec's runtime that a spec cannot state.

An EmbeddingCollection sends the rows of all its column shards as one matrix, so they need one
width. TorchRec's planner meets the rule by trying only the narrowest width, and rowstow tries all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import rowstow
from rowstow import InputError, NoPlanError, Plan, Spec
from rowstow.torchrec._model import ModelTable

# By module, and then by table.
Widths = dict[str, dict[str, int]]

# A repaired plan within this factor of the searched one is not worth another search.
_CLOSE_ENOUGH = 1.01


def _mixed(plan: Plan, tables: Sequence[ModelTable]) -> Widths:
    """The shards' widths in the collections that break the rule."""
    sequences = {table.key for table in tables if not table.pooled}
    widths: Widths = {}
    for entry in plan.tables:
        if entry.sharding_type == "column_wise" and (entry.module, entry.name) in sequences:
            widths.setdefault(entry.module, {})[entry.name] = entry.shards[0].size[1]
    return {module: each for module, each in widths.items() if len(set(each.values())) > 1}


def refuse_mixed_widths(plan: Plan, tables: Sequence[ModelTable]) -> None:
    for module, widths in _mixed(plan, tables).items():
        listed = ", ".join(f"{name} has {width}" for name, width in widths.items())
        raise InputError(
            "TorchRec cannot run this plan on this model: the column shards of"
            f' EmbeddingCollection "{module}" need one width, but {listed}',
            "use Planner.plan, or leave column_wise out of these tables' sharding_types",
        )


def _cut_to_one_width(plan: Plan, mixed: Widths, spec: Spec) -> Plan:
    """Cuts the wider shards where they lie. The result may overflow, or break a `min_partition`."""
    document = plan.to_dict()
    for entry in document["tables"]:
        widths = mixed.get(entry.get("module", ""), {})
        if entry["name"] in widths:
            width = math.gcd(*widths.values())
            entry["shards"] = [
                {"rank": shard["rank"], "offset": [0, column], "size": [shard["size"][0], width]}
                for shard in entry["shards"]
                for column in range(
                    shard["offset"][1], shard["offset"][1] + shard["size"][1], width
                )
            ]
    return Plan.from_dict(document, spec)


def _tightened(spec: Spec, mixed: Widths) -> Spec:
    """Rules these widths out. Only the narrowest tables stay column-wise, if the others can go."""
    document = spec.to_dict()
    for module, widths in mixed.items():
        limits = {
            table["name"]: table["constraints"]
            for table in document["tables"]
            if table.get("module", "") == module
        }
        free = {
            name
            for name, limit in limits.items()
            if set(limit["sharding_types"]) - {"column_wise", "data_parallel"}
        }
        width = max((widths[name] for name in widths.keys() - free), default=min(widths.values()))
        for name, limit in limits.items():
            if name in free and widths.get(name) != width:
                limit["sharding_types"] = [t for t in limit["sharding_types"] if t != "column_wise"]
            else:
                limit["min_partition"] = max(width, limit.get("min_partition", 128))
    return Spec.from_dict(document)


def plan_with_one_width(spec: Spec, tables: Sequence[ModelTable], effort: float) -> Plan:
    """`rowstow.plan`, repaired or searched again under tighter constraints until the rule holds."""
    first = found = rowstow.plan(spec, effort=effort)
    if not (mixed := _mixed(first, tables)):
        return first
    modules = ", ".join(f'"{module}"' for module in mixed)
    candidates, tight = [], spec
    while True:
        repaired = _cut_to_one_width(found, mixed, spec)
        if repaired.evaluation.valid:
            candidates.append(repaired)
        if not mixed or any(each.cost_ms <= _CLOSE_ENOUGH * found.cost_ms for each in candidates):
            break
        tight = _tightened(tight, mixed)
        try:
            found = rowstow.plan(tight, effort=effort)
        except NoPlanError:
            break
        mixed = _mixed(found, tables)
    if not candidates:
        raise NoPlanError(
            f"no plan was found whose column shards in EmbeddingCollection {modules} have one"
            " width, as TorchRec needs; allow these tables row_wise, or one min_partition"
        )
    best = min(candidates, key=lambda each: each.cost_ms)
    estimate = {"cost_ms": best.cost_ms, "lower_bound_ms": first.lower_bound_ms}
    return Plan.from_dict(best.to_dict() | {"estimate": estimate}, spec)
