"""A plan: how each table is split, and where its shards live."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rowstow import _core
from rowstow._answers import Evaluation
from rowstow._documents import FilePath, Json, dumps, framed
from rowstow._errors import InputError
from rowstow._spec import Spec, SpecLike, as_spec


@dataclass(frozen=True)
class Shard:
    """A rectangle of a table on a rank. `offset` and `size` are (rows, columns)."""

    rank: int
    offset: tuple[int, int]
    size: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class TablePlan:
    """A plan file's table, key for key: a key without a field here raises."""

    name: str
    sharding_type: str
    compute_kernel: str
    shards: tuple[Shard, ...]
    module: str = ""
    cache_load_factor: float | None = None
    row_order: str = "identity"
    exchange: str = "pooled"


class Plan:
    """Comes from `rowstow.plan` or a file. One that knows its spec can rate and show itself."""

    def __init__(self, handle: _core.Plan, spec: SpecLike | None = None, summary: str = "") -> None:
        self._handle = handle
        self._spec = None if spec is None else as_spec(spec)
        self._summary = summary

    @classmethod
    def load(cls, path: FilePath, spec: SpecLike | None = None) -> Plan:
        return cls(_core.Plan.load(path), spec)

    @classmethod
    def from_json(cls, text: str, spec: SpecLike | None = None) -> Plan:
        return cls(_core.Plan.parse(text), spec)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any], spec: SpecLike | None = None) -> Plan:
        return cls.from_json(dumps(document), spec)

    @property
    def spec(self) -> Spec:
        if self._spec is None:
            raise InputError("this plan has no spec", "load it with Plan.load(path, spec)")
        return self._spec

    @cached_property
    def tables(self) -> tuple[TablePlan, ...]:
        tables = self.to_dict()["tables"]
        for table in tables:
            table["shards"] = tuple(
                Shard(shard["rank"], tuple(shard["offset"]), tuple(shard["size"]))
                for shard in table["shards"]
            )
        return tuple(TablePlan(**table) for table in tables)

    @cached_property
    def evaluation(self) -> Evaluation:
        """What the checker says of the plan under its spec."""
        return Evaluation(_core.check(self.spec._handle, self._handle))

    @property
    def cost_ms(self) -> float:
        """Predicted embedding work per step, under its spec."""
        cost = self.evaluation.cost_ms
        if cost is None:
            raise InputError(f"the plan cannot be rated: {self.evaluation.faults[0]}")
        return cost

    @property
    def lower_bound_ms(self) -> float | None:
        """No plan for the spec that it was made for costs less. None if the plan does not say."""
        bound: float | None = self.to_dict().get("estimate", {}).get("lower_bound_ms")
        return bound

    def to_json(self) -> str:
        return self._handle.to_json()

    def to_dict(self) -> Json:
        return dict(json.loads(self.to_json()))

    def to_html(self) -> str:
        """The page of `rowstow report`."""
        return _core.page(self.spec._handle, self._handle)

    def save(self, path: FilePath) -> None:
        _core.write_file(path, self.to_json())

    def __eq__(self, other: object) -> bool:
        """Whether both place the same shards in the same way."""
        return isinstance(other, Plan) and set(self.tables) == set(other.tables)

    def __hash__(self) -> int:
        return hash(frozenset(self.tables))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_json, (self.to_json(), self._spec), {"_summary": self._summary}

    def __repr__(self) -> str:
        if self._spec is None:
            return f"<rowstow.Plan: tables={len(self.tables)}>"
        return self._summary.rstrip("\n") or repr(self.evaluation)

    def _repr_html_(self) -> str | None:
        return None if self._spec is None else framed(self.to_html())


PlanLike = Plan | Mapping[str, Any] | FilePath


def as_plan(plan: PlanLike) -> Plan:
    if isinstance(plan, Plan):
        return plan
    if isinstance(plan, Mapping):
        return Plan.from_dict(plan)
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    raise TypeError(f"a plan must be a Plan, a dict or a path, not {type(plan).__name__}")
