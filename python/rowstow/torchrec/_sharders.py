"""Sharders that put TorchRec's collections on our runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ParameterSharding, ShardingEnv, ShardingEnv2D

from rowstow import InputError
from rowstow.torchrec import _native
from rowstow.torchrec._model import model_tables
from rowstow.torchrec._sharded import ShardedCollection


class _Sharder(_native.RunsOnRowstow, ModuleSharder):
    def shard(
        self,
        module: nn.Module,
        params: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedCollection:
        if isinstance(env, ShardingEnv2D):
            raise InputError(
                "DMPCollection keeps only FBGEMM's tables equal between its groups of ranks",
                "use DistributedModelParallel, or TorchRec's sharders",
            )
        if env.process_group is None and env.world_size > 1:
            raise InputError(
                "rowstow's sharders need a process group, with a process for each rank"
            )
        device = torch.device(device or "cpu")
        tables = model_tables(module, [self], {})
        for table in tables:
            table.paths = [module_fqn or ""]
        # For a plan from another planner, which has made sure that the tables fit.
        topology = {
            "hardware": "h100-80gb",
            "world_size": env.world_size,
            "local_world_size": get_local_size(env.world_size),
        }
        return ShardedCollection(
            tables, _native.plan_for(tables, params, topology), params, env, device
        )

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        theirs = super().compute_kernels(sharding_type, compute_device_type)
        return [kernel for kernel in theirs if kernel == "dense" or kernel.startswith("fused")]


class BagSharder(_Sharder, EmbeddingBagCollectionSharder):
    pass


class SequenceSharder(_Sharder, EmbeddingCollectionSharder):
    pass


def sharders(fused_params: Mapping[str, Any] | None = None) -> list[ModuleSharder]:
    """For EmbeddingBagCollection and EmbeddingCollection. `fused_params` are FBGEMM's."""
    return [kind(dict(fused_params or {})) for kind in (BagSharder, SequenceSharder)]
