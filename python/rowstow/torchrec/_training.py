"""The settings that TorchRec has for each table, and a spec for all: pipeline and wire types."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torchrec.distributed.types import CommOp, PipelineType, QuantizedCommCodec

from rowstow import InputError
from rowstow._documents import Json
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import name_of, warn

_PIPELINES = {
    "none": "none",
    "sparse_dist": "sparse_dist",
    "prefetch": "prefetch",
    PipelineType.TRAIN_BASE.value: "none",
    PipelineType.TRAIN_SPARSE_DIST.value: "sparse_dist",
    PipelineType.TRAIN_PREFETCH_SPARSE_DIST.value: "prefetch",
}
_WIRE_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_POOLED_EXCHANGES = (CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL, CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
_SEQUENCE_EXCHANGES = (CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL,)


def pipeline_name(pipeline: PipelineType | str) -> str:
    if name_of(pipeline) not in _PIPELINES:
        raise InputError(
            f"pipeline = {pipeline!r}: unknown name",
            'give a PipelineType, "none", "sparse_dist" or "prefetch"',
        )
    return _PIPELINES[name_of(pipeline)]


def pipeline_of(tables: Sequence[ModelTable], stated: str | None) -> str:
    """The stated pipeline; or `prefetch` if a table is set up for it, and else `none`."""
    asked = any(table.fused_params.get("prefetch_pipeline") for table in tables)
    pipeline = stated or ("prefetch" if asked else "none")
    for table in tables:
        if table.fused_params.get("multipass_prefetch_config") and pipeline != "prefetch":
            raise InputError(
                f'{table}: has a multipass_prefetch_config, but the pipeline is "{pipeline}"',
                'leave it out, or give Planner pipeline="prefetch"',
            )
    return pipeline


def check_cache(table: ModelTable, pipeline: str) -> None:
    """For a table that may be cached."""
    prefetched = table.fused_params.get("prefetch_pipeline")
    if prefetched is not None and bool(prefetched) != (pipeline == "prefetch"):
        raise InputError(
            f'{table}: prefetch_pipeline = {prefetched}, but the pipeline is "{pipeline}"',
            "leave prefetch_pipeline out, and give Planner the pipeline in use",
        )
    algorithm = getattr(table.fused_params.get("cache_algorithm"), "name", "LRU")
    if pipeline == "prefetch" and algorithm != "LRU":
        raise InputError(
            f"{table}: FBGEMM cannot prefetch into a cache whose algorithm is {algorithm}",
            "use LRU, or another pipeline",
        )


def _wire_type(codec: QuantizedCommCodec) -> str:
    dtype = codec.quantized_dtype
    dtype = dtype() if callable(dtype) else dtype  # a method in TorchRec's no-op codec
    if dtype not in _WIRE_TYPES:
        warn("communication in fewer than 16 bits is costed as fp16, which overstates its time")
    return _WIRE_TYPES.get(dtype, "fp16")


def comms_of(tables: Sequence[ModelTable]) -> Json | None:
    """They change a plan's time but not its memory, so a near match is only warned of."""
    pairs, quantised = set(), False
    for table in tables:
        registry = table.sharder.qcomm_codecs_registry or {}
        for exchange in _POOLED_EXCHANGES if table.pooled else _SEQUENCE_EXCHANGES:
            if codecs := registry.get(exchange.name):
                quantised = True
                pairs.add((_wire_type(codecs.forward), _wire_type(codecs.backward)))
            else:
                pairs.add((name_of(table.config.data_type),) * 2)
    if not quantised:
        return None
    ways = [set(way) for way in zip(*pairs, strict=True)]
    if any("fp32" in way and len(way) > 1 for way in ways):
        warn("the tables communicate in different types, and all are costed as the widest")
    forward, backward = (max(way, key=("bf16", "fp16", "fp32").index) for way in ways)
    return {"forward": forward, "backward": backward}
