"""The planner."""

from __future__ import annotations

import copy
import logging
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import distributed, nn
from torchrec.distributed.planner import ParameterConstraints, Topology, constants
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType, StorageReservation
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, PipelineType, ShardingPlan, ShardingPlanner

import rowstow
from rowstow._documents import FilePath
from rowstow._plan import PlanLike, as_plan
from rowstow.torchrec import _cluster, _native, _plans, _tables, _training, _widths
from rowstow.torchrec._model import ModelTable, model_tables

Sharders = Sequence[ModuleSharder] | None

_log = logging.getLogger("rowstow")
# The arguments of TorchRec's planner that steer its own search.
_SEARCH_ARGUMENTS = (
    *("enumerator", "proposer", "partitioner", "performance_model", "stats", "callbacks"),
    *("timeout_seconds", "plan_loader"),
)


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


@dataclass(frozen=True)
class _Problem:
    tables: list[ModelTable]
    topology: Topology
    pipeline: str
    spec: rowstow.Spec

    @property
    def native(self) -> bool:
        return _native.is_native(self.tables[0])

    def sharding_plan(self, plan: rowstow.Plan) -> ShardingPlan:
        if self.native:
            return _native.sharding_plan(plan, self.tables)
        return _plans.to_torchrec(plan, self.tables, self.topology, self.pipeline)


class Planner(ShardingPlanner):
    """Takes the place of `EmbeddingShardingPlanner`, with the same arguments and defaults.

    `pipeline` is the training pipeline in use, which decides the buffers' size and how a cache is
    costed. By default it is `prefetch` if a table sets `prefetch_pipeline`, and else `none`.
    `effort` multiplies the search's work. In each method `sharders` defaults to TorchRec's.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        *,
        storage_reservation: StorageReservation | None = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
        pipeline: PipelineType | str | None = None,
        effort: float = 1,
        **others: None,
    ) -> None:
        for name, value in others.items():
            if name not in _SEARCH_ARGUMENTS:
                raise TypeError(f"Planner() got an unexpected keyword argument '{name}'")
            if value is not None:
                hint = "leave it out: rowstow has its own search"
                if name == "enumerator":
                    hint += ". Give Planner its constraints, and its pipeline_type as pipeline"
                raise rowstow.InputError(f"Planner: {name} is not supported", hint)
        if topology is not None:
            _cluster.check_topology(topology)
        self._topology = topology
        self._batch_size = batch_size or constants.BATCH_SIZE
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # TorchRec warns of its own default
            self._reservation = storage_reservation or HeuristicalStorageReservation(0.15)
        self._constraints = dict(constraints or {})
        self._debug = debug
        self._pipeline = None if pipeline is None else _training.pipeline_name(pipeline)
        self._effort = effort
        self.last_plan: rowstow.Plan | None = None
        """The plan behind the latest result of `plan` or `collective_plan`, with its spec."""

    def plan(self, module: nn.Module, sharders: Sharders = None) -> ShardingPlan:
        """A plan for `DistributedModelParallel`. Raises NoPlanError if the tables do not fit."""
        self.last_plan = None
        tables = self._tables(module, sharders)
        if not tables:
            return ShardingPlan({})
        problem = self._problem(module, sharders, tables)
        try:
            if problem.native:
                self.last_plan = rowstow.plan(problem.spec, effort=self._effort)
            else:
                self.last_plan = _widths.plan_with_one_width(problem.spec, tables, self._effort)
        except rowstow.NoPlanError as error:
            raise NoPlanError(str(error), error.status, error.fixes) from None
        _log.info("%s", self.last_plan)
        for table in self.last_plan.tables if self._debug else ():
            _log.info("%s", table)
        return problem.sharding_plan(self.last_plan)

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
        outcome: list[object] = [None, None, None]
        failure = None
        if distributed.get_rank(pg) == 0:
            try:
                outcome = [self.plan(module, sharders), self.last_plan, None]
            except Exception as error:  # the other ranks would wait for ever
                ours = isinstance(error, rowstow.Error)  # others may not survive pickling
                failure = error
                outcome[2] = error if ours else rowstow.Error(f"planning failed: {error!r}")
        if distributed.get_world_size(pg) > 1:
            distributed.broadcast_object_list(outcome, group=pg, group_src=0)
        sharding_plan, plan, told = outcome
        self.last_plan = plan if isinstance(plan, rowstow.Plan) else None
        if isinstance(told, Exception):
            raise failure or told
        return sharding_plan

    def spec(self, module: nn.Module, sharders: Sharders = None) -> rowstow.Spec:
        """The problem that `plan` solves."""
        return self._problem(module, sharders, self._tables(module, sharders)).spec

    def write_spec(self, path: FilePath, module: nn.Module, sharders: Sharders = None) -> None:
        """Writes that problem as JSON, for the `rowstow` command."""
        self.spec(module, sharders).save(path)

    def to_sharding_plan(
        self, plan: PlanLike, module: nn.Module, sharders: Sharders = None
    ) -> ShardingPlan:
        """A saved plan as TorchRec's. One that TorchRec cannot run, or fit, raises InputError."""
        problem = self._problem(module, sharders, self._tables(module, sharders), any_runnable=True)
        return problem.sharding_plan(_plans.runnable(as_plan(plan), problem.tables, problem.spec))

    def from_sharding_plan(
        self, sharding_plan: ShardingPlan, module: nn.Module, sharders: Sharders = None
    ) -> rowstow.Plan:
        """Any of TorchRec's plans as rowstow's, which has a `cost_ms` and an `evaluation`."""
        problem = self._problem(module, sharders, self._tables(module, sharders), any_runnable=True)
        world_size = problem.topology.world_size
        return _plans.from_torchrec(sharding_plan, problem.tables, problem.spec, world_size)

    def _tables(self, module: nn.Module, sharders: Sharders) -> list[ModelTable]:
        return model_tables(module, _or_default(sharders), self._constraints)

    def _problem(
        self,
        module: nn.Module,
        sharders: Sharders,
        tables: list[ModelTable],
        any_runnable: bool = False,
    ) -> _Problem:
        if not tables:
            raise rowstow.InputError("the model has no table that these sharders shard")
        topology = self._topology or _cluster.default_topology()
        if all(map(_native.is_native, tables)):
            block = _cluster.topology_block(topology, self._reserve(topology, module, sharders))
            spec = _native.spec_of(tables, block, self._batch_size, self._pipeline)
            return _Problem(tables, topology, "prefetch", spec)
        pipeline = _training.pipeline_of(tables, self._pipeline)
        optimizers = [_tables.optimizer_of(table) for table in tables]
        # Only the exceptions name their own, so that a what-if can vary the optimizer.
        training = {
            "batch_size": self._batch_size,
            "optimizer": statistics.mode(optimizers),
            "pipeline": pipeline,
            "comms": _training.comms_of(tables),
        }
        blocks = []
        for table, optimizer in zip(tables, optimizers, strict=True):
            block = _tables.table_block(
                table, topology.compute_device, self._batch_size, any_runnable
            )
            if optimizer != training["optimizer"]:
                block["optimizer"] = optimizer
            if _tables.CACHED in block["constraints"]["compute_kernels"]:
                _training.check_cache(table, pipeline)
            blocks.append(block)
        reserved = self._reserve(topology, module, sharders)
        spec = rowstow.Spec(
            cost_model="torchrec",
            topology=_cluster.topology_block(topology, reserved),
            training=training,
            tables=blocks,
        )
        return _Problem(tables, topology, pipeline, spec)

    def _reserve(self, topology: Topology, module: nn.Module, sharders: Sharders) -> Topology:
        """What the storage reservation leaves for the tables."""
        try:
            left = self._reservation.reserve(
                topology=copy.deepcopy(topology),
                batch_size=self._batch_size,
                module=module,
                sharders=_or_default(sharders),
                constraints=self._constraints,
            )
        except PlannerError as error:  # as ours, it reaches every rank of collective_plan
            if error.error_type != PlannerErrorType.INSUFFICIENT_STORAGE:
                raise
            raise NoPlanError(str(error), "infeasible") from error
        for device in left.devices:
            no_hbm = topology.compute_device == "cuda" and device.storage.hbm < 1
            if no_hbm or device.storage.ddr < 0:
                raise NoPlanError(
                    f"{type(self._reservation).__name__} leaves rank {device.rank} no"
                    f" {'HBM' if no_hbm else 'host memory'} for the tables",
                    "infeasible",
                )
        return left


def _or_default(sharders: Sharders) -> list[ModuleSharder]:
    return list(get_default_sharders() if sharders is None else sharders)
