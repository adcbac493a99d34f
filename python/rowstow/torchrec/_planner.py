"""The planner."""

from __future__ import annotations

import copy
import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import distributed, nn
from torchrec.distributed.planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    Topology,
    planners,
)
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import (
    Enumerator,
    Partitioner,
    PerfModel,
    PlanDebugStats,
    PlanLoader,
    PlannerError,
    PlannerErrorType,
    Proposer,
    ShardingOption,
    Stats,
    StorageReservation,
)
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, PipelineType, ShardingPlan

import rowstow
from rowstow._documents import FilePath
from rowstow._plan import PlanLike, as_plan
from rowstow._spec import SpecLike, as_spec
from rowstow.torchrec import _cluster, _earlier, _options, _plans, _training
from rowstow.torchrec._handover import HandedOverPlan
from rowstow.torchrec._job import NATIVE, TORCHREC, Job, Outcome
from rowstow.torchrec._model import model_tables

Sharders = Sequence[ModuleSharder] | None
Callback = Callable[[list[ShardingOption]], list[ShardingOption]]

_log = logging.getLogger("rowstow")


class NoPlanError(rowstow.NoPlanError, PlannerError):
    """Also TorchRec's PlannerError, so that existing handlers catch it."""

    def __init__(
        self, reason: str, status: str = "not_found", fixes: Sequence[rowstow.Fix] = ()
    ) -> None:
        super().__init__(reason, status, fixes)
        proved = status == "infeasible"
        self.error_type = (
            PlannerErrorType.INSUFFICIENT_STORAGE if proved else PlannerErrorType.PARTITION
        )


class Planner(EmbeddingShardingPlanner):
    """Takes the place of `EmbeddingShardingPlanner`, with the same arguments and defaults.

    `pipeline` is the training pipeline in use, which decides the buffers' size and how a cache is
    costed. By default it is the enumerator's, or `prefetch` if a table sets `prefetch_pipeline`,
    and else `none`. `effort` multiplies the search's work. `profile` is a spec whose miss curves
    and pooling factors are used, and `old_plan` a plan whose column splits are kept. In each
    method `sharders` defaults to TorchRec's.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        enumerator: Enumerator | None = None,
        storage_reservation: StorageReservation | None = None,
        proposer: Proposer | list[Proposer] | None = None,
        partitioner: Partitioner | None = None,
        performance_model: PerfModel | None = None,
        stats: Stats | list[Stats] | None = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: list[Callback] | None = None,
        timeout_seconds: float | None = None,
        plan_loader: PlanLoader | None = None,
        *,
        pipeline: PipelineType | str | None = None,
        effort: float = 1,
        profile: SpecLike | None = None,
        old_plan: ShardingPlan | PlanLike | None = None,
    ) -> None:
        if timeout_seconds is not None and not timeout_seconds > 0:
            raise rowstow.InputError(f"timeout_seconds = {timeout_seconds}: must be above 0")
        if topology is not None:
            _cluster.check_topology(topology)
        search = {
            "proposer": proposer,
            "partitioner": partitioner,
            "performance_model": performance_model,
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # TorchRec warns of its own default
            super().__init__(
                topology or _cluster.default_topology(),
                batch_size,
                enumerator,
                storage_reservation,
                stats=[] if stats is None else stats,
                constraints=constraints or getattr(enumerator, "_constraints", None),
                debug=debug,
                callbacks=callbacks,
                timeout_seconds=timeout_seconds,
                plan_loader=plan_loader,
                **search,
            )
        self._follows_the_job = topology is None
        self._own_search = {name: given for name, given in search.items() if given}
        self._own_enumerator = enumerator
        self._estimators = getattr(enumerator, "_estimators", None)
        self._pipeline = _training.stated_pipeline(pipeline, self._estimators or ())
        self._effort = effort
        self._profile = None if profile is None else as_spec(profile)
        self._splits = None if old_plan is None else _earlier.splits_of(old_plan)
        self._latest: tuple[Job, ShardingPlan] | None = None
        self.last_plans: list[rowstow.Plan | HandedOverPlan] = []
        """Behind the latest result: those of the tables that were handed to TorchRec's planner, of
        TorchRec's sharders and of ours, as far as the model has any."""

    @property
    def last_plan(self) -> rowstow.Plan | HandedOverPlan | None:
        """The plan behind the latest result of `plan` or `collective_plan`, with its spec."""
        return self.last_plans[-1] if self.last_plans else None

    def plan(self, module: nn.Module, sharders: Sharders = None) -> ShardingPlan:
        """A plan for `DistributedModelParallel`. Raises NoPlanError if the tables do not fit."""
        start = time.perf_counter()
        self.last_plans, self._latest = [], None
        try:
            job = self._job(module, sharders)
            if not job.tables:
                return ShardingPlan({})
            outcome = self._best_outcome(job)
        except rowstow.NoPlanError as error:
            raise NoPlanError(str(error), error.status, error.fixes) from None
        if self._callbacks:
            outcome = self._called_back(job, outcome)
        self.last_plans, self._latest = outcome.plans, (job, outcome.sharding_plan)
        for plan in outcome.plans:
            _log.info("%s", plan)
            for table in plan.tables if self._debug else ():
                _log.info("%s", table)
        for stats in self._stats:
            stats.log(
                sharding_plan=outcome.sharding_plan,
                topology=job.topology,
                batch_size=self._batch_size,
                storage_reservation=self._storage_reservation,
                num_proposals=self._num_proposals,
                num_plans=self._num_plans,
                run_time=time.perf_counter() - start,
                best_plan=self.get_selected_options(),
                constraints=self._constraints,
                enumerator=self._own_enumerator,
                sharders=job.sharders,
                debug=self._debug,
                debug_stats=PlanDebugStats(type(self).__name__, self._timeout_seconds),
            )
        return outcome.sharding_plan

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Sharders = None,
        pg: distributed.ProcessGroup | None = None,
    ) -> ShardingPlan:
        """Plans on the group's first rank. Every rank gets the plan, or raises the error."""
        if pg is None and not distributed.is_initialized():
            raise rowstow.InputError(
                "collective_plan needs a process group",
                "call torch.distributed.init_process_group first, or use plan",
            )
        outcome: list[Any] = [None, [], None]
        failure = None
        if distributed.get_rank(pg) == 0:
            try:
                outcome = [self.plan(module, sharders), self.last_plans, None]
            except Exception as error:  # the other ranks would wait for ever
                ours = isinstance(error, rowstow.Error)  # others may not survive pickling
                failure = error
                outcome[2] = error if ours else rowstow.Error(f"planning failed: {error!r}")
        if distributed.get_world_size(pg) > 1:
            distributed.broadcast_object_list(outcome, group=pg, group_src=0)
        sharding_plan, self.last_plans, told = outcome
        if isinstance(told, Exception):
            raise failure or told
        return sharding_plan

    def get_selected_options(self) -> list[ShardingOption]:
        """The latest plan that this rank made, with the figures of TorchRec's estimators."""
        return self._latest[0].options(self._latest[1]) if self._latest else []

    def get_search_space(self) -> list[ShardingOption] | None:
        """What TorchRec's enumerator lists for the latest model. rowstow tries more widths."""
        if self._latest is None:
            return None
        return list(self._enumerator.enumerate(self._latest[0].model, self._latest[0].sharders))

    def hash_planner_context_inputs(self) -> int:
        self.get_search_space()  # it is part of the hash
        return int(super().hash_planner_context_inputs())

    def hash_planner_context_inputs_str(self) -> str:
        self.get_search_space()
        return str(super().hash_planner_context_inputs_str())

    def spec(self, module: nn.Module, sharders: Sharders = None) -> rowstow.Spec:
        """The problem that `plan` solves."""
        return self._job(module, sharders).spec()

    def write_spec(self, path: FilePath, module: nn.Module, sharders: Sharders = None) -> None:
        """Writes that problem as JSON, for the `rowstow` command."""
        self.spec(module, sharders).save(path)

    def to_sharding_plan(
        self, plan: PlanLike, module: nn.Module, sharders: Sharders = None
    ) -> ShardingPlan:
        """A saved plan as TorchRec's. One that cannot run, or does not fit, raises InputError."""
        return self._job(module, sharders).adopt(as_plan(plan))

    def from_sharding_plan(
        self, sharding_plan: ShardingPlan, module: nn.Module, sharders: Sharders = None
    ) -> rowstow.Plan | HandedOverPlan:
        """Any `ShardingPlan` in the form of `last_plan`, with a `cost_ms` and an `evaluation`."""
        job = self._job(module, sharders)
        if not job.tables:
            raise rowstow.InputError("the model has no table that these sharders shard")
        return job.read(sharding_plan).plans[-1]

    def _job(self, module: nn.Module, sharders: Sharders) -> Job:
        timeout = self._timeout_seconds
        deadline = None if timeout is None else time.monotonic() + timeout
        sharders = list(get_default_sharders() if sharders is None else sharders)
        tables = model_tables(module, sharders, self._constraints or {})
        if self._profile is not None:
            _earlier.take_profile(tables, self._profile)
        if self._splits is not None:
            _earlier.keep_splits(tables, self._splits)
        topology = room = _cluster.default_topology() if self._follows_the_job else self._topology
        if tables:
            room = self._reserve(topology, module, sharders, _options.constraints_of(tables))
        return Job(
            model=module,
            sharders=sharders,
            tables=tables,
            topology=topology,
            room=room,
            batch_size=self._batch_size,
            stated_pipeline=self._pipeline,
            effort=self._effort,
            deadline=deadline,
            search=self._own_search | {"timeout_seconds": timeout},
            estimators=self._estimators,
        )

    def _reserve(
        self,
        topology: Topology,
        module: nn.Module,
        sharders: list[ModuleSharder],
        constraints: dict[str, ParameterConstraints],
    ) -> Topology:
        """What the storage reservation leaves for the tables."""
        try:
            left = self._storage_reservation.reserve(
                topology=copy.deepcopy(topology),
                batch_size=self._batch_size,
                module=module,
                sharders=sharders,
                constraints=constraints,
            )
            _cluster.require_room(left, type(self._storage_reservation).__name__)
        except (PlannerError, rowstow.NoPlanError) as error:  # as ours, it reaches every rank
            short = PlannerErrorType.INSUFFICIENT_STORAGE
            if getattr(error, "error_type", short) != short:
                raise
            raise NoPlanError(str(error), "infeasible") from error
        return left

    def _best_outcome(self, job: Job) -> Outcome:
        """Ours; or that of TorchRec's search, if the user steers it and it is sound and better."""
        self._num_proposals = self._num_plans = 1
        own_times = bool(
            self._own_enumerator
            or "performance_model" in self._own_search
            or _cluster.has_own_times(job.topology)
        )
        steered = own_times or self._own_search or self.plan_loader
        if not steered or NATIVE in job.stages:
            return job.plan()
        theirs, loaded = self._torchrecs_outcome(job)
        if theirs is None:
            return job.plan()
        if loaded or TORCHREC not in job.stages:
            return theirs
        try:
            ours = job.plan()
        except rowstow.NoPlanError:
            return theirs

        def rating(outcome: Outcome) -> float:
            if not own_times:
                return outcome.cost_ms
            return float(self._perf_model.rate(job.options(outcome.sharding_plan)))

        return min(ours, theirs, key=rating)

    def _torchrecs_outcome(self, job: Job) -> tuple[Outcome | None, bool]:
        """If it has a plan that fits, starts and trains; and whether that came from the loader."""
        planner = EmbeddingShardingPlanner(
            job.topology,
            self._batch_size,
            self._own_enumerator,
            self._storage_reservation,
            stats=NoopEmbeddingStats(),
            constraints=self._constraints,
            plan_loader=self.plan_loader,
            **job.search,
        )
        try:
            plan = planner.plan(job.model, job.sharders)
        except PlannerError as error:
            if error.error_type == PlannerErrorType.PLANNER_INPUT_CONTEXT_MISMATCH:
                raise
            return None, False
        self._num_proposals += planner._num_proposals
        self._num_plans += planner._num_plans
        outcome, loaded = job.read(plan), planner._num_proposals == 0
        if faults := job.faults(outcome):
            _log.warning("TorchRec's plan is not used: %s", _plans.listed(faults))
            return None, False
        return outcome, loaded

    def _called_back(self, job: Job, outcome: Outcome) -> Outcome:
        options = job.options(outcome.sharding_plan)
        before = copy.deepcopy(options)
        for callback in self._callbacks:
            options = callback(options)
        old, new = (planners.to_sharding_plan(each, job.topology) for each in (before, options))
        for table in job.stages.get(NATIVE, ()):
            path, name = table.key
            if _plans.settings_of(new, path, name) != _plans.settings_of(old, path, name):
                raise rowstow.InputError(
                    f"a callback changed {table}, which runs on rowstow's runtime",
                    "give Planner constraints instead",
                )
        for table in job.stages.get(NATIVE, ()):
            new.plan[table.paths[0]] = outcome.sharding_plan.plan[table.paths[0]]
        for table in job.tables:
            if table.paths[0] in new.plan:
                new.plan.update(dict.fromkeys(table.paths, new.plan[table.paths[0]]))
        outcome = job.read(new)
        if faults := job.faults(outcome):
            raise rowstow.InputError(f"after the callbacks: {_plans.listed(faults)}")
        return outcome
