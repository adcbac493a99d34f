"""One model on one cluster, whose tables are planned in up to three stages.

TorchRec's planner places those that rowstow has no model of. Then come the tables of TorchRec's
sharders, and last those of ours, each in the memory that is left.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import ShardEstimator, ShardingOption, Storage
from torchrec.distributed.types import ModuleSharder, ShardingPlan

import rowstow
from rowstow import InputError, NoPlanError, Plan, Spec
from rowstow.torchrec import _cluster, _handover, _native, _options, _plans, _tables, _training
from rowstow.torchrec._handover import HandedOverPlan
from rowstow.torchrec._model import ModelTable

HANDED_OVER, TORCHREC, NATIVE = "handed over", "torchrec", "native"
# The shares of what is left that a stage may take, if another follows it.
_SHARES = (1, 0.9, 0.7, 0.5, 0.3, 0.1)


@dataclass
class Outcome:
    sharding_plan: ShardingPlan = field(default_factory=lambda: ShardingPlan({}))
    #: One for each stage.
    plans: list[Plan | HandedOverPlan] = field(default_factory=list)

    @property
    def cost_ms(self) -> float:
        return sum(plan.cost_ms for plan in self.plans)

    def add(self, plan: Plan | HandedOverPlan, part: ShardingPlan) -> None:
        self.plans.append(plan)
        for path, module in part.plan.items():
            if self.sharding_plan.plan.setdefault(path, module) is not module:
                self.sharding_plan.plan[path].update(module)


class _OutOfTime(Exception):
    pass


@dataclass
class Job:
    model: nn.Module
    sharders: list[ModuleSharder]
    tables: list[ModelTable]
    topology: Topology
    #: What the storage reservation leaves of it.
    room: Topology
    batch_size: int
    stated_pipeline: str | None
    effort: float
    #: On the monotonic clock.
    deadline: float | None
    #: Arguments of TorchRec's planner.
    search: dict[str, Any]
    estimators: list[ShardEstimator] | None

    def __post_init__(self) -> None:
        self.stages: dict[str, list[ModelTable]] = {HANDED_OVER: [], TORCHREC: [], NATIVE: []}
        for table in self.tables:
            if _native.is_native(table):
                self.stages[NATIVE].append(table)
            else:
                unknown = _handover.reason_to_hand_over(table, self.topology.compute_device)
                self.stages[HANDED_OVER if unknown else TORCHREC].append(table)
        self.pipeline = _training.pipeline_of(
            self.stages[HANDED_OVER] + self.stages[TORCHREC], self.stated_pipeline
        )
        self.stages = {stage: tables for stage, tables in self.stages.items() if tables}

    def plan(self) -> Outcome:
        """If memory is short, the cheapest of several ways to share it between the stages."""
        outcomes, errors = [], []
        for share in _SHARES if len(self.stages) > 1 else (1,):
            try:
                outcomes.append(self._plan_with(share))
            except NoPlanError as error:
                errors.append(error)
                continue
            kernels = (t.compute_kernel for plan in outcomes[-1].plans[1:] for t in plan.tables)
            if not any("uvm" in kernel for kernel in kernels) or self._is_late():
                break
        if not outcomes:
            raise errors[0]
        return min(outcomes, key=lambda outcome: outcome.cost_ms)

    def read(self, sharding_plan: ShardingPlan) -> Outcome:
        """Any plan for the model, stage by stage."""
        _plans.refuse_strays(sharding_plan, self.tables)
        plans, room = [], self.room
        for stage, tables in self.stages.items():
            plan: Plan | HandedOverPlan
            if stage == HANDED_OVER or self._splits_unequal_hosts(sharding_plan, tables):
                plan, room = self._rate_by_torchrec(sharding_plan, tables, room)
            else:
                spec = self._spec(stage, room, any_runnable=True)
                read = _native.plan_of if stage == NATIVE else _plans.from_torchrec
                plan = read(sharding_plan, tables, spec, self.topology.world_size)
                room = _without(room, _used_by(plan))
            plans.append(plan)
        return Outcome(sharding_plan, plans)

    def faults(self, outcome: Outcome) -> list[str]:
        """Why a plan that was read would not fit, start or train."""
        faults: list[str] = []
        for (stage, tables), plan in zip(self.stages.items(), outcome.plans, strict=True):
            if self._splits_unequal_hosts(outcome.sharding_plan, tables):
                faults.append("a table is split within a host, but the hosts are not equal")
            elif isinstance(plan, Plan):
                faults += plan.evaluation.faults
                if stage == TORCHREC:
                    faults += _plans.broken_rules(plan, tables, self.topology)
        return faults

    def spec(self) -> Spec:
        stage, _, room = self._only_stage()
        return self._spec(stage, room)

    def adopt(self, plan: Plan) -> ShardingPlan:
        """A plan for `spec` as TorchRec's kind, with the tables that were handed over."""
        stage, outcome, room = self._only_stage()
        tables = self.stages[stage]
        plan = _plans.under(plan, tables, self._spec(stage, room, any_runnable=True))
        faults = list(plan.evaluation.faults)
        if stage == TORCHREC and not faults:
            faults = _plans.broken_rules(plan, tables, self.topology)
        if faults:
            raise InputError(
                f"{'TorchRec' if stage == TORCHREC else 'The runtime'} cannot run this plan on this"
                f" model: {_plans.listed(faults)}",
                f'plan the spec that Planner.spec gives, whose cost_model is "{stage}"',
            )
        outcome.add(plan, self._sharding_plan(stage, plan))
        return outcome.sharding_plan

    def options(
        self, plan: ShardingPlan, tables: Sequence[ModelTable] | None = None
    ) -> list[ShardingOption]:
        tables = tables or self.tables
        estimators = self.estimators or _options.default_estimators(
            tables, self.topology, self.pipeline
        )
        return _options.options_of(plan, tables, self.batch_size, estimators)

    def _only_stage(self) -> tuple[str, Outcome, Topology]:
        """The one stage that has a spec, what was planned before it, and the room for it."""
        stages = [stage for stage in self.stages if stage != HANDED_OVER]
        if len(stages) > 1:
            raise InputError(
                "a spec has one cost model, but the model has both TorchRec's sharders and ours",
                "give only one kind of sharder, or save the specs of Planner.last_plans",
            )
        if not stages:
            raise InputError("the model has no table that these sharders shard and a spec can hold")
        outcome, room = Outcome(), self.room
        if HANDED_OVER in self.stages:
            room = self._hand_over(outcome, room, 1)
        return stages[0], outcome, room

    def _plan_with(self, share: float) -> Outcome:
        outcome, room = Outcome(), self.room
        *_, last = self.stages
        for stage in self.stages:
            own = 1 if stage == last else share
            if stage == HANDED_OVER:
                room = self._hand_over(outcome, room, own)
                continue
            _cluster.require_room(room, "the plan of the other modules")
            plan = self._search(self._spec(stage, _share_of(room, own)))
            outcome.add(plan, self._sharding_plan(stage, plan))
            room = room if stage == last else _without(room, _used_by(plan))
        return outcome

    def _hand_over(self, outcome: Outcome, room: Topology, share: float) -> Topology:
        part = _handover.plan(
            self.model,
            self.sharders,
            self.stages[HANDED_OVER],
            _share_of(room, share),
            self.batch_size,
            self.pipeline,
            self.search,
        )
        plan, room = self._rate_by_torchrec(part, self.stages[HANDED_OVER], room)
        outcome.add(plan, part)
        return room

    def _splits_unequal_hosts(self, plan: ShardingPlan, tables: Sequence[ModelTable]) -> bool:
        """TorchRec's planner does that, though its runtime cannot, and no spec can say it."""
        shardings = (plan.plan.get(table.paths[0], {}).get(table.config.name) for table in tables)
        return not _cluster.has_whole_hosts(self.topology) and any(
            each and each.sharding_type in _tables.HOST_TYPES for each in shardings
        )

    def _rate_by_torchrec(
        self, plan: ShardingPlan, tables: Sequence[ModelTable], room: Topology
    ) -> tuple[HandedOverPlan, Topology]:
        options = self.options(plan, tables)
        used = ((shard.rank, shard.storage) for option in options for shard in option.shards)
        return HandedOverPlan.of(options), _without(room, used)

    def _is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def _search(self, spec: Spec) -> Plan:
        """Past the deadline, the plan of the shortest search."""

        def stop_if_late(*_: object) -> None:
            if self._is_late():
                raise _OutOfTime

        try:
            progress = None if self.deadline is None else stop_if_late
            return rowstow.plan(spec, effort=self.effort, progress=progress)
        except _OutOfTime:
            return rowstow.plan(spec, effort=0)

    def _sharding_plan(self, stage: str, plan: Plan) -> ShardingPlan:
        if stage == NATIVE:
            return _native.sharding_plan(plan, self.stages[stage])
        return _plans.to_torchrec(plan, self.stages[stage], self.topology, self.pipeline)

    def _spec(self, stage: str, room: Topology, any_runnable: bool = False) -> Spec:
        """`any_runnable` also allows what runs, but is planned only if asked for."""
        tables = self.stages[stage]
        cluster = _cluster.topology_block(self.topology, room, for_torchrec=stage == TORCHREC)
        if stage == NATIVE:
            return _native.spec_of(tables, cluster, self.batch_size, self.stated_pipeline)
        blocks = [
            _tables.table_block(table, self.topology, self.batch_size, any_runnable)
            for table in tables
        ]
        optimizer = _tables.take_common_optimizer(blocks)
        for table, block in zip(tables, blocks, strict=True):
            if _tables.CACHED in block["constraints"]["compute_kernels"]:
                _training.check_cache(table, self.pipeline)
        if not any_runnable:
            _cluster.give_towers_hosts(tables, blocks, cluster)
        training = {
            "batch_size": self.batch_size,
            "optimizer": optimizer,
            "pipeline": self.pipeline,
            "comms": _training.state_comms(tables, blocks),
        }
        return Spec(cost_model="torchrec", topology=cluster, training=training, tables=blocks)


def _used_by(plan: Plan) -> list[tuple[int, Storage]]:
    ranks = enumerate(plan.evaluation.ranks)
    return [(rank, Storage(each["hbm_bytes"], each["ddr_bytes"])) for rank, each in ranks]


def _without(room: Topology, used: Iterable[tuple[int, Storage]]) -> Topology:
    left = copy.deepcopy(room)
    for rank, storage in used:
        left.devices[rank].storage -= storage
    return left


def _share_of(room: Topology, share: float) -> Topology:
    kept = (
        (
            each.rank,
            Storage(int(each.storage.hbm * (1 - share)), int(each.storage.ddr * (1 - share))),
        )
        for each in room.devices
    )
    return _without(room, kept)
