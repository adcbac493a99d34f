"""A fully spelled-out spec as TorchRec's objects. Needs no GPU."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import torch
from torchrec import optim
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.types import CacheParams, CacheStatistics, PipelineType
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, EmbeddingConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from specs import Json

logging.disable(logging.CRITICAL)  # TorchRec logs several lines for each table

UNITS = {"MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "GB/s": 1e6}  # bytes, or bytes per ms
DATA_TYPES = {"fp32": DataType.FP32, "fp16": DataType.FP16}
OPTIMIZERS = {
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowWiseAdagrad,
    "adam": optim.Adam,
}
PIPELINES = {
    "none": PipelineType.NONE,
    "sparse_dist": PipelineType.TRAIN_SPARSE_DIST,
    "prefetch": PipelineType.TRAIN_PREFETCH_SPARSE_DIST,
}
DEFAULT_LOAD_FACTOR = 0.2


def quantity(text: str) -> float:
    number, unit = text.split()
    return float(number) * UNITS[unit]


class MissCurve(CacheStatistics):
    """A spec's `access` block, interpolated linearly."""

    def __init__(self, access: Json) -> None:
        self._lookups = access["unique_lookups"]
        self._sizes, self._misses = np.array(access["miss_curve"], dtype=float).T

    def __deepcopy__(self, memo: dict[int, Any]) -> MissCurve:
        return self

    @property
    def expected_lookups(self) -> float:
        return float(self._lookups)

    def expected_miss_rate(self, clf: float) -> float:
        return float(np.interp(clf, self._sizes, self._misses))

    @property
    def cacheability(self) -> float:
        return float(np.diff(self._sizes) @ (self._misses[1:] + self._misses[:-1]) / 2)


def features(table: Json) -> list[Json]:
    return table.get("features") or [
        {"name": table["name"], "pooling_factor": table.get("pooling_factor", 1)}
    ]


def load_factor_floor(table: Json) -> float:
    return float(table.get("constraints", {}).get("min_cache_load_factor", 0))


def ddr_per_rank(cluster: Json) -> int:
    if "ddr_per_rank" in cluster:
        return int(quantity(cluster["ddr_per_rank"]))
    return int(quantity(cluster["ddr_per_host"])) // int(cluster["local_world_size"])


def codecs(training: Json) -> Any:
    if "comms" not in training:
        return None
    forward, backward = (CommType(training["comms"][way]) for way in ("forward", "backward"))
    return get_qcomm_codecs_registry(QCommsConfig(forward, backward), device=torch.device("cuda"))


class Problem:
    """A spec as TorchRec objects."""

    def __init__(self, spec: Json) -> None:
        cluster, training = spec["topology"], spec["training"]
        self.tables = {table["name"]: table for table in spec["tables"]}
        self.batch_size = training["batch_size"]
        self.topology = Topology(
            world_size=cluster["world_size"],
            local_world_size=cluster["local_world_size"],
            compute_device="cuda",
            hbm_cap=int(quantity(cluster["hbm"]) - quantity(cluster["reserved_hbm"])),
            ddr_cap=ddr_per_rank(cluster),
            hbm_mem_bw=quantity(cluster["hbm_bandwidth"]),
            hbm_to_ddr_mem_bw=quantity(cluster["host_link_bandwidth"]),
            intra_host_bw=quantity(cluster["intra_host_bandwidth"]),
            inter_host_bw=quantity(cluster["inter_host_bandwidth"]),
        )
        prefetch = training["pipeline"] == "prefetch"
        self.constraints = {
            name: self._constraints(table, prefetch) for name, table in self.tables.items()
        }
        self.model = self._model(OPTIMIZERS[training["optimizer"]])
        self.sharders = [
            sharder(qcomm_codecs_registry=codecs(training))
            for sharder in (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)
        ]
        estimators = [
            EmbeddingPerfEstimator(self.topology, self.constraints),
            EmbeddingStorageEstimator(
                self.topology, self.constraints, PIPELINES[training["pipeline"]]
            ),
        ]
        self.enumerator = EmbeddingEnumerator(
            self.topology, self.batch_size, self.constraints, estimators
        )

    def _constraints(self, table: Json, prefetch: bool) -> ParameterConstraints:
        limits = table.get("constraints", {})
        return ParameterConstraints(
            sharding_types=limits.get("sharding_types"),
            compute_kernels=limits.get("compute_kernels"),
            min_partition=limits.get("min_partition"),
            pooling_factors=[feature["pooling_factor"] for feature in features(table)],
            batch_sizes=[feature.get("batch_size", self.batch_size) for feature in features(table)],
            is_weighted=table.get("weighted", False),
            output_dtype=DATA_TYPES.get(table.get("output_data_type", "")),
            cache_params=CacheParams(
                load_factor=load_factor_floor(table) or DEFAULT_LOAD_FACTOR,
                prefetch_pipeline=prefetch,
                stats=MissCurve(table["access"]) if "access" in table else None,
            ),
        )

    def _model(self, optimizer: type) -> torch.nn.Module:
        groups: dict[str, list[Any]] = {}
        for name, table in self.tables.items():
            pooled = table.get("pooling", "sum") != "none"
            config = (EmbeddingBagConfig if pooled else EmbeddingConfig)(
                name=name,
                num_embeddings=table["num_embeddings"],
                embedding_dim=table["embedding_dim"],
                data_type=DATA_TYPES[table.get("data_type", "fp32")],
                feature_names=[feature["name"] for feature in features(table)],
            )
            if pooled:
                group = "weighted" if table.get("weighted") else "pooled"
            else:  # an EmbeddingCollection holds tables of one width
                group = f"sequence{table['embedding_dim']}"
            groups.setdefault(group, []).append(config)
        meta = torch.device("meta")
        model = torch.nn.ModuleDict(
            {
                group: EmbeddingCollection(configs, device=meta)
                if group.startswith("sequence")
                else EmbeddingBagCollection(configs, group == "weighted", device=meta)
                for group, configs in groups.items()
            }
        )
        for parameter in model.parameters():
            parameter._optimizer_classes = [optimizer]
        return model
