"""What FBGEMM would allocate under a `ShardingPlan`, and the limits that it asserts. Needs no GPU.

It shares nothing with rowstow. TorchRec's own code groups the shards into kernels, and FBGEMM's
places their weights and state. Of the buffers it counts one batch's ids and outputs, and no
scratch memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    construct_split_state,
)
from torch import nn
from torchrec import EmbeddingCollection
from torchrec.distributed import embedding_types, utils
from torchrec.distributed.embedding_sharding import group_tables
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS

Kernel = embedding_types.EmbeddingComputeKernel
WAYS = 32
# For each fp32 tensor of an optimizer's state, whether it has one value a row.
STATE = {
    "EXACT_SGD": [],
    "EXACT_ADAGRAD": [False],
    "EXACT_ROWWISE_ADAGRAD": [True],
    "PARTIAL_ROWWISE_ADAM": [False, True],
    "ADAM": [False, False],
}


@dataclass
class Usage:
    """Bytes on each rank, and the limits that are broken."""

    hbm: list[float]
    ddr: list[float]
    faults: list[str] = field(default_factory=list)

    def overflows(self, room: Topology) -> list[str]:
        return self.faults + [
            f"FBGEMM takes {hbm:.0f} of HBM and {ddr:.0f} of DDR on rank {device.rank}"
            for device, hbm, ddr in zip(room.devices, self.hbm, self.ddr, strict=True)
            if hbm > device.storage.hbm or ddr > device.storage.ddr
        ]

    def add_kernel(self, rank: int, kernel: Any) -> None:
        shards, settings = kernel.embedding_tables, kernel.fused_params
        locate = embedding_types.compute_kernel_to_embedding_location
        specs = [
            (s.local_rows, s.local_cols, locate(s.compute_kernel), ComputeDevice.CUDA)
            for s in shards
        ]
        element = DATA_TYPE_NUM_BITS[kernel.data_type] // 8
        states = STATE[getattr(settings.get("optimizer"), "name", "EXACT_SGD")]
        for size, by_row in [(element, False), *((4, by_row) for by_row in states)]:
            split = construct_split_state(specs, rowwise=by_row, cacheable=False)
            self.hbm[rank] += size * split.dev_size
            self.ddr[rank] += size * split.uvm_size
        if max(shard.local_cols for shard in shards) > 2048:
            self.faults.append(f"rank {rank} has a shard wider than 2048")

        cached = [shard for shard in shards if shard.compute_kernel == Kernel.FUSED_UVM_CACHING]
        if not (rows := sum(shard.local_rows for shard in cached)):
            return
        sets = max(math.ceil(int(rows * settings.get("cache_load_factor", 0.2)) / WAYS), 1)
        lfu = getattr(settings.get("cache_algorithm"), "name", "LRU") == "LFU"
        if "cache_precision" in settings:
            element = 4 if settings["cache_precision"].name == "FP32" else 2
        line = element * max(shard.local_cols for shard in cached)
        tags, locks = 8, 4 * bool(settings.get("prefetch_pipeline"))
        history = 8 * (rows + 1 if lfu else sets * WAYS)
        self.hbm[rank] += sets * WAYS * (line + tags + locks) + history + 4 * rows
        if lfu and sets >= 2**24 - 1:
            self.faults.append(f"rank {rank} has an LFU cache of {sets} sets")


def _tables(module: nn.Module) -> Iterator[tuple[Any, nn.Parameter]]:
    if isinstance(module, EmbeddingCollection):
        return ((c, module.embeddings[c.name].weight) for c in module.embedding_configs())
    return ((c, module.embedding_bags[c.name].weight) for c in module.embedding_bag_configs())


def usage_of(
    plan: ShardingPlan,
    model: nn.Module,
    world: int,
    batch: int,
    constraints: Mapping[str, ParameterConstraints],
    fused_params: Mapping[str, Any] | None = None,
) -> Usage:
    """For a model of EmbeddingBagCollections and EmbeddingCollections."""
    usage = Usage([0] * world, [0] * world)
    for path, planned in plan.plan.items():
        module = model.get_submodule(path)
        sequences = isinstance(module, EmbeddingCollection)
        by_type: dict[str, list[list[Any]]] = defaultdict(lambda: [[] for _ in range(world)])
        for config, weight in _tables(module):
            sharding = planned[config.name]
            if sharding.sharding_spec is None:  # a replica and its gradient
                usage.hbm = [used + 2 * weight.nbytes for used in usage.hbm]
                continue
            settings = dict(fused_params or {})
            for kind in getattr(weight, "_optimizer_classes", ()):
                settings["optimizer"] = utils.optimizer_type_to_emb_opt_type(kind)
            settings = utils.add_params_from_parameter_sharding(settings, sharding)
            shards = sharding.sharding_spec.shards
            row_parts = len(shards) * shards[0].shard_sizes[1] / config.embedding_dim
            factors = constraints.get(config.name, ParameterConstraints()).pooling_factors
            ids = world * batch * sum(factors) / row_parts
            outputs = ids if sequences else world * batch * sum(min(f, 1) for f in factors)
            for shard in shards:
                rank, (rows, columns) = shard.placement.rank(), shard.shard_sizes
                usage.hbm[rank] += (8 * ids + 4 * outputs * columns) * (rows > 0)
                by_type[sharding.sharding_type][rank].append(
                    embedding_types.ShardedEmbeddingTable(
                        config.num_embeddings,
                        config.embedding_dim,
                        config.name,
                        config.data_type,
                        local_rows=rows,
                        local_cols=columns,
                        compute_kernel=Kernel(sharding.compute_kernel),
                        fused_params=dict(settings),
                    )
                )
        widths = {shard.local_cols for shards in by_type["column_wise"] for shard in shards}
        if sequences and len(widths) > 1:
            usage.faults.append(f'the column shards of "{path}" are {sorted(widths)} wide')
        for by_rank in by_type.values():
            for rank, kernels in enumerate(group_tables(by_rank)):
                for kernel in kernels:
                    usage.add_kernel(rank, kernel)
    return usage
