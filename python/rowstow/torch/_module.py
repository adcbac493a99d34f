"""The module."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import rowstow
from rowstow import _core
from rowstow._documents import FilePath
from rowstow._errors import InputError
from rowstow._export import ExportInfo, info_of
from rowstow._plan import Plan, PlanLike, as_plan
from rowstow._spec import Spec, SpecLike, as_spec
from rowstow.torch import _autograd
from rowstow.torch._anchor import Anchor
from rowstow.torch._counters import Counters, TableCounters
from rowstow.torch._expected import Expected
from rowstow.torch._group import Group, default_group
from rowstow.torch._inputs import Reader, is_jagged
from rowstow.torch._lanes import Lanes
from rowstow.torch._loader import Item, Prefetching
from rowstow.torch._meeting import Errand
from rowstow.torch._optimizer import FusedOptimizer
from rowstow.torch._state import PROGRESS, State
from rowstow.torch._updates import Updates


def _device_for(spec: Spec, device: torch.device | str | int | None) -> torch.device:
    if device is None:
        on_gpus = spec.to_dict()["topology"]["compute_device"] == "cuda"
        device = "cuda" if on_gpus and torch.cuda.is_available() else "cpu"
    asked = torch.device(device)
    if asked.type == "cpu":
        return torch.device("cpu")
    if asked.type != "cuda" or not torch.cuda.is_available():
        raise InputError(f"the tables cannot be on {asked}", "use cpu, or a GPU that PyTorch sees")
    return asked if asked.index is not None else torch.device("cuda", torch.cuda.current_device())


def _for_this_job(spec: Spec, ranks: int) -> Spec:
    """The spec with the job's ranks, and with the cost model of our runtime."""
    stated = spec.to_dict()
    settings: dict[str, Any] = {} if stated["cost_model"] == "native" else {"cost_model": "native"}
    if stated["topology"]["world_size"] != ranks:
        on_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        settings["topology.world_size"] = ranks
        settings["topology.local_world_size"] = on_host if ranks % on_host == 0 else ranks
    return spec.with_settings(settings) if settings else spec


def _first_values(table: str, law: str, first: float, second: float) -> tuple[bool, float, float]:
    if law not in ("uniform", "normal"):
        raise InputError(f'the initializer of table {table} is "{law}"', "use uniform or normal")
    return (True, first, second) if law == "normal" else (False, first, second - first)


class Embeddings(torch.nn.Module):
    """The spec's tables, placed by the plan, with their optimizers fused into `backward`.

    It is called with a mapping from features' names to their ids, or with a KeyedJaggedTensor, and
    returns a dict of their embeddings. All ranks make the same calls in the same order.

    Without a plan it plans, for as many ranks as the group has. An initializer is ("uniform", low,
    high) or ("normal", mean, deviation). `timeout` is the seconds that a rank waits for the others.
    """

    def __init__(
        self,
        spec: SpecLike,
        plan: PlanLike | None = None,
        device: torch.device | str | int | None = None,
        process_group: Any = None,
        seed: int = 0,
        *,
        initializers: Mapping[str, tuple[str, float, float]] | None = None,
        timeout: float = 1800,
    ) -> None:
        super().__init__()
        if not timeout > 0:
            raise InputError(f"timeout is {timeout}, and must be above 0")
        spec = as_spec(spec)
        self.device = _device_for(spec, device)
        group = Group(default_group() if process_group is None else process_group, self.device)
        self.spec = _for_this_job(spec, group.size) if plan is None else spec
        self.plan: Plan = rowstow.plan(self.spec) if plan is None else as_plan(plan)
        first = {name: _first_values(name, *own) for name, own in (initializers or {}).items()}
        self._settings = float(timeout), seed % 2**64, first
        self._frozen: set[str] = set()
        #: Stands for the tables in autograd, and among a model's parameters. It is always 0.
        self.anchor = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=self.device))
        rank = self._start(group)
        rates = [rate for _, rate, _ in rank.tables().values() if rate is not None]
        #: For schedulers. Its rate starts as the tables' highest, and scales them all.
        self.optimizer = FusedOptimizer(self.anchor, max(rates, default=0.0), len(self.plan.tables))
        self._attach(rank, group)

    def _start(self, group: Group) -> _core.Rank:
        gpu = -1 if self.device.type == "cpu" else self.device.index
        threads = torch.get_num_threads()
        options = _core.RankOptions(gpu, threads, group.rank, group.size, *self._settings)
        return _core.Rank(self.spec._handle, self.plan._handle, options, group.link())

    def _attach(self, rank: _core.Rank, group: Group) -> None:
        reader = Reader(rank.features(), self.device)
        self._ranks = group.size
        self._lanes = Lanes(rank, group.size, reader.features, self.device)
        replicated = {
            ".".join(filter(None, (table.module, table.name)))
            for table in self.plan.tables
            if table.sharding_type == "data_parallel"
        }
        self._state = State(rank, self._lanes, group, replicated)
        updates = Updates(self._lanes, self._state, Anchor(self), self.optimizer)
        self._engine = _autograd.Engine(reader, updates)
        # Plain values, which torch.compile can trace.
        self._number = self._engine.number
        self._features = {
            name: [reader.features[index] for index in indices]
            for name, indices in reader.by_name.items()
        }
        # torch.distributed.checkpoint knows a state dict's keys by the parameters and buffers.
        for key in (PROGRESS, *self._state.parts):
            self.register_buffer(key, torch.empty(0, device=self.device))

    def forward(self, batch: Any) -> dict[str, Tensor]:
        if torch.compiler.is_compiling() and _autograd.traceable(batch, self._features):
            return _autograd.traced_look_up(
                self._number, batch, self._features, self.anchor, self._trains()
            )
        outputs: dict[str, Tensor] = self._look_up(batch)
        return outputs

    def _trains(self) -> bool:
        return bool(self.training and torch.is_grad_enabled() and self.anchor.requires_grad)

    @torch.compiler.disable
    def _look_up(self, batch: Any) -> dict[str, Tensor]:
        engine = self._engine
        request = engine.reader.read(batch)
        if torch.is_grad_enabled():
            learned = _autograd.learned_weights(request).values()
            rows = _autograd.Lookup.apply(engine, request, self._trains(), self.anchor, *learned)
        else:
            rows, _ = engine.look_up(request, training=False)
        features = [engine.reader.features[index] for index in request.ids]
        outputs = {feature.key: own for feature, own in zip(features, rows, strict=True)}
        if is_jagged(batch) and batch.inverse_indices_or_none() is not None:
            # TorchRec keeps equal samples of a pooled feature once, and lists where they belong.
            places = dict(zip(*batch.inverse_indices(), strict=True))
            for feature in (feature for feature in features if not feature.sequence):
                outputs[feature.key] = outputs[feature.key].index_select(0, places[feature.name])
        return outputs

    def prefetch(
        self, loader: Iterable[Item], select: Callable[[Item], Any] | None = None
    ) -> Prefetching[Item]:
        """The loader's items on the tables' device, with the rows of later ones fetched early.

        `select` makes this module's input from an item. By default it is the first mapping or
        KeyedJaggedTensor in the item that has a feature's name.
        """
        return Prefetching(loader, select, self._engine.reader, self._lanes, self._expected)

    def _expected(self, batch: Any) -> Expected:
        return Expected(self._engine.reader.read(batch), self._trains())

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes inside it only add up; the next one outside it applies the sum once."""
        self._engine.updates.accumulating += 1
        try:
            yield
        finally:
            self._engine.updates.accumulating -= 1

    @property
    def step(self) -> int:
        """The updates so far, including any that loss scaling skipped."""
        return self._lanes.rank.step

    @property
    def found_overflow(self) -> Tensor:
        """1 if the last update under loss scaling was skipped, and else 0, on the device."""
        return self._engine.updates.found_overflow

    def counters(self) -> Counters:
        """This rank's. It waits for the device, but not for the other ranks' calls."""
        totals, tables = self._lanes.rank.counters()
        return Counters(
            **totals,
            oversize_batches=self._lanes.oversize_batches,
            tables={name: TableCounters(**counts) for name, counts in tables.items()},
        )

    def observed_spec(self) -> Spec:
        """The spec with the number and skew of the ids since the last call, to plan again."""
        self._lanes.meet(Errand.STATE)
        return Spec.from_json(self._lanes.rank.observed_spec())

    def set_frozen(self, name: str, frozen: bool = True) -> None:
        """A frozen table is not trained or pruned, and admits no keys."""
        self._lanes.clear()
        self._lanes.rank.set_frozen(name, frozen)
        (self._frozen.add if frozen else self._frozen.discard)(name)

    def weights(self, name: str) -> Tensor:
        """A copy of the whole table in id order, as float32 on the CPU. A hashed table has a row
        for each of its `keys`."""
        return self._state.weights(name)

    def keys(self, name: str) -> Tensor:
        """The keys that have a row in a hashed table, in rising order."""
        return self._state.keys(name)

    def set_weights(self, name: str, tensor: Tensor, keys: Tensor | None = None) -> None:
        """Every rank gives the whole table, as `weights` returns it. The optimizer's state stays,
        unless `keys` replace those of a hashed table."""
        self._state.set_weights(name, tensor, keys)

    def check_save(self, folder: FilePath, *, overwrite: bool = False) -> None:
        """Raises what `save` would be refused for, so that a trainer can ask before it trains."""
        self._lanes.meet(Errand.STATE)
        self._lanes.rank.check_save(folder, overwrite)

    def save(
        self,
        folder: FilePath,
        metadata: Mapping[str, str] | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        """Each rank writes its own shards. Without `overwrite`, it replaces only a checkpoint that
        this module wrote or loaded whole."""
        self._state.take_back()
        self._lanes.meet(Errand.STATE)
        self._lanes.rank.save(folder, dict(metadata or {}), overwrite)

    def load(
        self,
        folder: FilePath,
        *,
        tables: Sequence[str] = (),
        weights_only: bool = False,
        tensors: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """From a checkpoint of any plan and world size, whose metadata it returns. Or takes the
        weights in a safetensors file; `tensors` names a table's tensor if its name does not."""
        self._state.take_back()
        self._lanes.clear()
        return self._lanes.rank.load(folder, list(tables), weights_only, dict(tensors or {}))

    def export(
        self, file: FilePath, data_type: str | None = None, *, deltas: bool = True
    ) -> ExportInfo:
        """Writes all tables as safetensors: in fp32, fp16, bf16, int8, or their own type. Later
        deltas follow this export, unless `deltas` is false."""
        self._state.take_back()
        self._lanes.meet(Errand.STATE)
        return info_of(self._lanes.rank.export_weights(file, data_type, deltas))

    def export_delta(self, file: FilePath) -> ExportInfo:
        """Writes only what has changed since the last export, full or not, in that one's type."""
        self._state.take_back()
        self._lanes.meet(Errand.STATE)
        return info_of(self._lanes.rank.export_delta(file))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: tensor for key, tensor in self._state.save().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        known = [PROGRESS, *self._state.parts]
        missing_keys += [prefix + key for key in known if key not in given]
        unexpected_keys += [prefix + key for key in given if key not in known and key != "anchor"]
        try:
            self._state.load(given)
        except InputError as error:
            error_msgs.append(f"{error}; {error.hint}" if error.hint else str(error))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Embeddings:
        """What `to`, `cuda`, `half` and their like call. The tables can follow none of them."""
        for dtype in {feature.dtype for feature in self._engine.reader.features}:
            changed = fn(torch.empty(0, dtype=dtype, device=self.device))
            if changed.device != self.device:
                raise InputError(
                    f"the tables are on {self.device}, and cannot move to {changed.device}",
                    "give Embeddings its device when you make it",
                )
            if changed.dtype != dtype:
                raise InputError(
                    f"the tables give {dtype}, and cannot be cast to {changed.dtype}",
                    "set data_type or output_data_type in the spec, or use autocast",
                )
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks > 1:
            raise InputError("tables on several ranks cannot be copied", "use state_dict or save")
        live = "_lanes", "_engine", "_state"
        kept = {key: value for key, value in super().__getstate__().items() if key not in live}
        return {**kept, "_saved": self._state.save()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("_saved")
        super().__setstate__(state)
        self.device = self.anchor.device
        alone = Group(None, self.device)
        self._attach(self._start(alone), alone)
        self._state.load(saved)
        for name in self._frozen:
            self._lanes.rank.set_frozen(name, True)

    def extra_repr(self) -> str:
        return f"tables={len(self.plan.tables)}, ranks={self._ranks}, device={self.device}"
