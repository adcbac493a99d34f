"""A collection's weights and optimizer under TorchRec's names, for checkpoints of either."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)
from torchrec.optim.fused import FusedOptimizer

from rowstow.torch import Embeddings
from rowstow.torch._parts import Part


class CollectionState:
    def __init__(
        self, tables: Embeddings, names: Mapping[str, str], kind: str, as_dtensors: bool
    ) -> None:
        """`names` gives each table's name in the plan, and `kind` starts the keys."""
        self.tables = tables
        self.names = names
        self._kind = kind
        self._state = tables._state
        self._split = self._state.distributed if as_dtensors else self._sharded
        self._replicated = {
            t.name for t in tables.plan.tables if t.sharding_type == "data_parallel"
        }

    def key_of(self, table: str) -> str:
        return f"{self._kind}.{table}.weight"

    def lend(self, table: str, part: Part) -> Any:
        return self._state.lend(part, None if table in self._replicated else self._split)

    def weights(self) -> dict[str, Any]:
        return {self.key_of(table): self.lend(table, self._weight(table)) for table in self.names}

    def load_weights(self, given: Mapping[str, Any]) -> None:
        keys = {self._weight(table): self.key_of(table) for table in self.names}
        self._state.write({part: given[key] for part, key in keys.items() if key in given})

    def optimizer_parts(self, table: str, optimizer: str) -> dict[str, Part]:
        part = self._state.parts_of(self.names[table]).get("optimizer_state")
        if part is None:
            return {}
        if optimizer != "adam":
            return {f"{table}.momentum1": part._replace(flat=optimizer == "rowwise_adagrad")}
        half = part.width // 2
        return {
            f"{table}.momentum1": part._replace(columns=range(half)),
            f"{table}.exp_avg_sq": part._replace(columns=range(half, part.width)),
        }

    def _weight(self, table: str) -> Part:
        return self._state.parts_of(self.names[table])["weight"]

    def _sharded(self, own: Tensor, part: Part) -> ShardedTensor:
        group = self._state.group
        blocks = {}
        for rank in range(group.size):
            first, end = self._state.share(part, rank)
            if first < end:
                place = f"rank:{distributed.get_global_rank(group.handle, rank)}/cpu"
                offsets = [first, 0][: len(part.shape)]
                blocks[rank] = ShardMetadata(offsets, [end - first, *part.shape[1:]], place)
        whole = ShardedTensorMetadata(
            list(blocks.values()), torch.Size(part.shape), TensorProperties(dtype=part.dtype)
        )
        shards = [Shard(own, blocks[group.rank])] if group.rank in blocks else []
        return ShardedTensor._init_from_local_shards_and_global_metadata(
            shards, whole, process_group=group.handle
        )


class _LazyState:
    """A KeyedOptimizer asks such a value for its tensor only when it is saved or loaded."""

    def __init__(self, state: CollectionState, table: str, part: Part) -> None:
        self._state, self._table, self._part = state, table, part

    def state_dict(self) -> Any:
        return self._state.lend(self._table, self._part)

    def load_state_dict(self, tensor: Any) -> None:
        self._state.tables._state.write({self._part: tensor})


class CollectionOptimizer(FusedOptimizer):
    """A group for each table, whose `lr` the next update reads."""

    def __init__(self, state: CollectionState) -> None:
        self._tables = state.tables
        spec = state.tables.spec.to_dict()
        described = state.tables._lanes.rank.tables()
        params, states = {}, {}
        groups: list[dict[str, Any]] = []
        for block in spec["tables"]:
            optimizer = block.get("optimizer", spec["training"]["optimizer"])
            kind = optimizer if isinstance(optimizer, str) else optimizer["type"]
            _, rate, _ = described[state.names[block["name"]]]
            weight = nn.Parameter(
                torch.empty(0, block["embedding_dim"], device=state.tables.device)
            )
            weight._in_backward_optimizers = [self]
            params[state.key_of(block["name"])] = weight
            parts = state.optimizer_parts(block["name"], kind)
            states[weight] = {
                k: _LazyState(state, block["name"], part) for k, part in parts.items()
            }
            groups.append({"params": [weight], "lr": rate or 0.0})
        super().__init__(params, states, groups)
        state.tables._engine.updates.rates = lambda: ([float(g["lr"]) for g in groups], 1.0)

    def step(self, closure: Any = None) -> None:
        pass

    def zero_grad(self, set_to_none: bool = False) -> None:
        pass

    def set_optimizer_step(self, step: int) -> None:
        """Adam's count of updates, which TorchRec's checkpoints do not hold."""
        rank = self._tables._lanes.rank
        self._tables._lanes.release()
        rank.set_progress(step, 0, rank.progress()[2])
