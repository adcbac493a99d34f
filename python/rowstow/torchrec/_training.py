"""The settings that TorchRec has for each table, and a spec for all: pipeline and wire types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torchrec.distributed.types import CommOp, PipelineType

from rowstow import InputError
from rowstow._documents import Json
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import name_of

_PIPELINES = {
    "none": "none",
    "sparse_dist": "sparse_dist",
    "prefetch": "prefetch",
    PipelineType.TRAIN_BASE.value: "none",
    PipelineType.TRAIN_SPARSE_DIST.value: "sparse_dist",
    PipelineType.TRAIN_PREFETCH_SPARSE_DIST.value: "prefetch",
}
_WIRE_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def stated_pipeline(
    pipeline: PipelineType | str | None, estimators: Iterable[object]
) -> str | None:
    """The one that is given, or else that of an enumerator's storage estimator."""
    if pipeline is None:
        theirs = (getattr(each, "_pipeline_type", PipelineType.NONE) for each in estimators)
        pipeline = next((each for each in theirs if each != PipelineType.NONE), None)
    if pipeline is None:
        return None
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


def _wire_types(table: ModelTable, exchange: CommOp) -> tuple[torch.dtype, ...] | None:
    """Forward and backward, if the exchange has codecs."""
    codecs = (table.sharder.qcomm_codecs_registry or {}).get(exchange.name)
    if codecs is None:
        return None
    types = (codec.quantized_dtype for codec in (codecs.forward, codecs.backward))
    return tuple(each() if callable(each) else each for each in types)  # a method, if a no-op


def state_comms(tables: Sequence[ModelTable], blocks: Sequence[Json]) -> Json | None:
    """`training.comms` if that can say it for all tables; else each block gets its own figures."""
    exchanges = [
        {
            "all_to_all_bytes": _wire_types(table, CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL),
            "reduce_scatter_bytes": _wire_types(table, CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER),
        }
        if table.pooled
        else {"all_to_all_bytes": _wire_types(table, CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL)}
        for table in tables
    ]
    first, *others = {types for each in exchanges for types in each.values()}
    if first and not others and all(each in _WIRE_TYPES for each in first):
        return {"forward": _WIRE_TYPES[first[0]], "backward": _WIRE_TYPES[first[1]]}
    for block, each in zip(blocks, exchanges, strict=True):
        for key, types in each.items():
            if types:
                block["torchrec"][key] = [dtype.itemsize for dtype in types]
    return None
