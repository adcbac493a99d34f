"""The plain collections inside each kind of module that TorchRec shards."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import (
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
    convert_optimizer_type_and_kwargs,
)
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

_DATA_TYPES = {torch.float16: DataType.FP16, torch.bfloat16: DataType.BF16}


@dataclass
class Part:
    """Tables that run on FBGEMM's training kernels, and what their module adds to them."""

    collection: nn.Module
    configs: Sequence[Any]
    pooled: bool
    weighted: bool = False
    #: In the place of the sharder's.
    fused_params: dict[str, Any] | None = None
    #: By table, what a managed-collision module keeps for each row.
    row_bytes: dict[str, int] = field(default_factory=dict)
    #: A tower's tables share a host.
    tower: nn.Module | None = None
    #: Sharding types that are used only where they are named, and that cannot be built.
    guarded_types: tuple[str, ...] = ("grid_shard",)
    broken_types: tuple[str, ...] = ()


def _row_bytes(remapper: nn.Module, rows: int) -> int:
    tensors = itertools.chain(remapper.buffers(), remapper.parameters())
    return math.ceil(sum(t.nbytes for t in tensors if t.numel() >= rows) / rows)


def _single_bag(module: nn.EmbeddingBag) -> Part:
    config = EmbeddingBagConfig(
        module.num_embeddings,
        module.embedding_dim,
        "weight",
        _DATA_TYPES.get(module.weight.dtype, DataType.FP32),
        ["weight"],
        pooling=PoolingType.MEAN if module.mode == "mean" else PoolingType.SUM,
    )
    return Part(module, [config], pooled=True, broken_types=("table_wise",))


def parts_of(module: nn.Module) -> list[Part]:
    """Empty for a module that rowstow has no model of, such as a quantised one."""
    if isinstance(module, EmbeddingTowerCollection):
        return [part for tower in module.towers for part in parts_of(tower)]
    if isinstance(module, nn.EmbeddingBag):
        return [_single_bag(module)]

    parts = []
    if isinstance(module, EmbeddingBagCollection | FusedEmbeddingBagCollection):
        parts = [Part(module, module.embedding_bag_configs(), True, module.is_weighted())]
    elif isinstance(module, EmbeddingCollection | FusedEmbeddingCollection):
        parts = [Part(module, module.embedding_configs(), pooled=False)]
    elif isinstance(module, EmbeddingTower):
        parts = parts_of(module.embedding)
        for part in parts:
            part.tower = module
    elif isinstance(module, FeatureProcessedEmbeddingBagCollection):
        parts = parts_of(module._embedding_bag_collection)
        for part in parts:
            part.guarded_types += ("row_wise", "table_row_wise")
    elif isinstance(module, BaseManagedCollisionEmbeddingCollection):
        parts = parts_of(module._embedding_module)
        remappers = module._managed_collision_collection._managed_collision_modules
        for part in parts:
            part.row_bytes = {
                config.name: _row_bytes(remappers[config.name], config.num_embeddings)
                for config in part.configs
                if config.name in remappers
            }
    if isinstance(module, FusedEmbeddingBagCollection | FusedEmbeddingCollection):
        kind, arguments = convert_optimizer_type_and_kwargs(
            module.optimizer_type(), module.optimizer_kwargs()
        )
        parts[0].fused_params = {"optimizer": kind, **arguments}
    return parts
