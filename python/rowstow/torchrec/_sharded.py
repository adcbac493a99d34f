"""A collection on our runtime, as DistributedModelParallel and the train pipelines expect it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.train_pipeline import runtime_forwards
from torchrec.distributed.types import (
    LazyAwaitable,
    LazyGetItemMixin,
    LazyNoWait,
    ParameterSharding,
    ShardedModule,
    ShardingEnv,
)
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.sparse.tensor_dict import maybe_td_to_kjt
from torchrec.streamable import Multistreamable

from rowstow import InputError, Plan
from rowstow.torch import Embeddings
from rowstow.torch._expected import Expected
from rowstow.torchrec import _first_weights
from rowstow.torchrec._fused import gradient_limit
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._sharded_state import CollectionOptimizer, CollectionState


@dataclass(eq=False)
class Context(Multistreamable):
    """One batch on its way through a pipeline."""

    features: Any = None
    expected: Expected | None = None

    def record_stream(self, stream: torch.Stream) -> None:
        if self.features is not None:
            self.features.record_stream(stream)


class _Ready(LazyGetItemMixin, LazyNoWait):
    """The runtime's work is already ordered on the stream."""


@dataclass(frozen=True)
class _Output:
    """Its name in TorchRec's result, its feature, its key in ours, and its gradient's limit."""

    name: str
    feature: str
    key: str
    limit: float


def _adjusted(gradient: Tensor | None, factor: int, limit: float) -> Tensor | None:
    return None if gradient is None else (gradient * factor).clamp_(-limit, limit)


def _expanded(jagged: JaggedTensor, places: Tensor) -> JaggedTensor:
    """The samples at these places, of a batch that keeps equal samples once."""
    lengths = jagged.lengths()[places]
    shifts = jagged.offsets()[places] - (lengths.cumsum(0) - lengths)
    rows = shifts.repeat_interleave(lengths)
    rows = rows + torch.arange(len(rows), device=rows.device)
    ids = jagged.weights_or_none()
    return JaggedTensor(jagged.values()[rows], None if ids is None else ids[rows], lengths)


class ShardedCollection(ShardedModule, FusedOptimizerModule):
    """An EmbeddingBagCollection or an EmbeddingCollection. `tables` is the module behind it."""

    def __init__(
        self,
        described: Sequence[ModelTable],
        plan: Plan,
        params: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        super().__init__()
        collection, self._pooled = described[0].collection, described[0].pooled
        self._type = type(collection)
        self._configs = [table.config for table in described]
        self._weighted = self._pooled and collection.is_weighted()
        self._need_indices = not self._pooled and collection.need_indices()
        self._ranks = env.world_size
        self.module_sharding_plan = params
        #: Batches that a pipeline has handed over, and that have not been looked up.
        self._ahead: list[Expected] = []

        names = {t.name: ".".join(filter(None, (t.module, t.name))) for t in plan.tables}
        tables = _first_weights.make_tables(described, names, plan, env.process_group, device)
        # Not a submodule, so that parameters and state dicts have TorchRec's names.
        object.__setattr__(self, "tables", tables)
        self.tables: Embeddings

        self._outputs = []
        shown = get_embedding_names_by_table(self._configs)
        for table, own in zip(described, shown, strict=True):
            for feature, name in zip(table.config.feature_names, own, strict=True):
                key = feature if name == feature else f"{feature}@{names[table.config.name]}"
                self._outputs.append(
                    _Output(name, feature, key, gradient_limit(table.fused_params))
                )
        self._widths = [c.embedding_dim for c in self._configs for _ in c.feature_names]

        kind = "embedding_bags" if self._pooled else "embeddings"
        self._state = CollectionState(tables, names, kind, env.output_dtensor)
        self._optimizer = CollectionOptimizer(self._state)
        holders = nn.ModuleDict()
        for name in names:
            holders[name] = _Holder(self._optimizer.params[self._state.key_of(name)])
        self.add_module(kind, holders)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._type

    @property
    def fused_optimizer(self) -> CollectionOptimizer:
        return self._optimizer

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    embedding_configs = embedding_bag_configs

    def is_weighted(self) -> bool:
        return bool(self._weighted)

    def reset_parameters(self) -> None:
        state = self.tables._state
        state.write({})
        self.tables._lanes.clear()
        seed = _first_weights.common_seed(state.group)
        for index, config in enumerate(self._configs):
            name = self._state.names[config.name]
            _first_weights.initialise(self.tables, name, config.init_fn, seed + index)

    def train(self, mode: bool = True) -> ShardedCollection:
        self.tables.train(mode)
        super().train(mode)
        return self

    def create_context(self) -> Context:
        return Context()

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        """Prefetches. The pipelines need this kind of result, though it stays empty."""
        if isinstance(self.forward, runtime_forwards.EmbeddingPipelinedForward) and not isinstance(
            self.forward, runtime_forwards.InSyncEmbeddingPipelinedForward
        ):
            raise InputError(
                "a semi-synchronous pipeline looks rows up before the last update has reached them",
                "use TrainPipelineSparseDist, which prefetches on rowstow's runtime",
            )
        ctx.features = maybe_td_to_kjt(features, None)
        ctx.expected = self.tables._expected(ctx.features)
        lanes = self.tables._lanes
        # A pipeline that was dropped leaves its batches, and the newest are the likeliest to come.
        self._ahead = [*self._ahead, ctx.expected][-lanes.rank.window - 1 :]
        lanes.expect(self._ahead[: lanes.rank.window])
        return KJTListSplitsAwaitable([], ctx)

    def compute(self, ctx: Context, dist_input: Any) -> Any:
        assert ctx.expected is not None
        first = self._ahead.index(ctx.expected) + 1 if ctx.expected in self._ahead else 0
        self._ahead = self._ahead[first:]
        lanes = self.tables._lanes
        lanes.expect([ctx.expected, *self._ahead][: lanes.rank.window])
        return self._look_up(ctx.features)

    def output_dist(self, ctx: Context, output: Any) -> LazyAwaitable:
        return _Ready(output)

    def forward(self, features: KeyedJaggedTensor) -> LazyAwaitable:
        return _Ready(self._look_up(maybe_td_to_kjt(features, None)))

    def _look_up(self, features: KeyedJaggedTensor) -> Any:
        self._refuse_what_would_be_lost(features)
        found = self.tables(features)
        # The runtime divides by the ranks, as TorchRec does unless it is told not to.
        factor = 1 if get_gradient_division() else self._ranks
        for output in self._outputs:
            if output.key not in found:
                raise InputError(f"the batch has no feature {output.feature}")
            if found[output.key].requires_grad and (factor > 1 or output.limit < math.inf):
                limit = output.limit * self._ranks
                found[output.key].register_hook(
                    functools.partial(_adjusted, factor=factor, limit=limit)
                )
        if self._pooled:
            values = torch.cat([found[output.key] for output in self._outputs], dim=1)
            return KeyedTensor([output.name for output in self._outputs], self._widths, values)
        jagged = {}
        for output in self._outputs:
            given = features[output.feature]
            ids = given.values() if self._need_indices else None
            jagged[output.name] = JaggedTensor(found[output.key], ids, given.lengths())
        if features.inverse_indices_or_none() is None:
            return jagged
        places = dict(zip(*features.inverse_indices(), strict=True))
        return {o.name: _expanded(jagged[o.name], places[o.feature]) for o in self._outputs}

    def _refuse_what_would_be_lost(self, features: KeyedJaggedTensor) -> None:
        for key, parameter in self._optimizer.params.items():
            if parameter._version > 0:
                raise InputError(
                    f"{key} was written to, but on rowstow's runtime that parameter holds no rows",
                    "use the config's init_fn, reset_parameters or load_state_dict",
                )
        weights, keys = features.weights_or_none(), features.keys()
        if (
            self._pooled
            and not self._weighted
            and weights is not None
            and weights.is_floating_point()
        ):
            own = (
                features[output.feature].weights()
                for output in self._outputs
                if output.feature in keys
            )
            if not all(each.eq(1).all() for each in own):
                raise InputError(
                    "the batch has weights, but the collection is not weighted; TorchRec applies"
                    " them only once it is sharded",
                    "make the collection with is_weighted=True, or leave the weights out",
                )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._state.weights().items()})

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
        missing_keys += [prefix + key for key in self._optimizer.params if key not in given]
        unexpected_keys += [prefix + key for key in given if key not in self._optimizer.params]
        self._state.load_weights(given)


class _Holder(nn.Module):
    """Gives a table TorchRec's parameter, which is empty. The collection saves its rows."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass
