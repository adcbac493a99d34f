"""The settings that TorchRec has for each table, and a spec for all: pipeline and wire types."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torchrec.distributed.types import CommOp, PipelineType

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
    return stated or ("prefetch" if asked else "none")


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


def _wire_types(table: ModelTable) -> tuple[str, ...] | None:
    pooled, sequence = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL, CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL
    registry = table.sharder.qcomm_codecs_registry or {}
    codecs = registry.get((pooled if table.pooled else sequence).name)
    if codecs is None:
        return None
    types = (codecs.forward.quantized_dtype, codecs.backward.quantized_dtype)
    if any(each not in _WIRE_TYPES for each in types):
        warn("communication in fewer than 16 bits is costed as fp16, which overstates its time")
    return tuple(_WIRE_TYPES.get(each, "fp16") for each in types)


def comms_of(tables: Sequence[ModelTable]) -> Json | None:
    """They change a plan's time but not its memory, so a near match is only warned of."""
    found = [_wire_types(table) for table in tables]
    if not any(found):
        return None
    pairs = {
        types or (name_of(table.config.data_type),) * 2
        for table, types in zip(tables, found, strict=True)
    }
    if len(pairs) > 1:
        warn("the sharders communicate in different types, and all are costed as the widest")
    forward, backward = ("fp32" if "fp32" in way else min(way) for way in zip(*pairs, strict=True))
    return {"forward": forward, "backward": backward}
