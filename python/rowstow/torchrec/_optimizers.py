"""FBGEMM's optimizers, by the state that they keep."""

from __future__ import annotations

import torch
from torchrec import optim

from rowstow import InputError
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import name_of

# The optimizer of a spec that has as much state for each weight, and any further bytes a row.
_STATE = {
    "none": ("sgd", 0),
    "sgd": ("sgd", 0),
    "exact_sgd": ("sgd", 0),
    "exact_adagrad": ("adagrad", 0),
    "lars_sgd": ("adagrad", 0),
    "row_wise_adagrad": ("rowwise_adagrad", 0),
    "exact_row_wise_adagrad": ("rowwise_adagrad", 0),
    "ema_in_place_row_wise_adagrad": ("rowwise_adagrad", 0),
    "row_wise_rmsprop_ar": ("rowwise_adagrad", 4),
    "ensemble_row_wise_adagrad": ("adagrad", 4),
    "partial_row_wise_adam": ("adagrad", 4),
    "partial_row_wise_lamb": ("adagrad", 4),
    "adam": ("adam", 0),
    "lamb": ("adam", 0),
}
_ESTIMATED = {
    torch.optim.SGD: "sgd",
    optim.SGD: "sgd",
    torch.optim.Adam: "adam",
    optim.Adam: "adam",
    optim.RowWiseAdagrad: "rowwise_adagrad",
}
_DECAY_BYTES_PER_ROW = {"COUNTER": 8, "COWCLIP": 8, "DECOUPLE_GLOBAL": 4}
# Keys of `fused_params` that say nothing of how a table is trained, beside those of the cache.
_NOT_THE_OPTIMIZERS = (
    *("bounds_check_mode", "enforce_hbm", "output_dtype", "weights_precision", "device"),
    *("prefetch_pipeline", "multipass_prefetch_config", "uvm_host_mapped", "use_one_tbe_per_table"),
    *("record_cache_metrics", "gather_uvm_cache_stats", "stats_reporter_config"),
    *("embedding_table_index_type", "embedding_table_offset_type", "use_experimental_tbe"),
    "stochastic_rounding",
)


def fbgemm_name(table: ModelTable) -> str:
    return name_of(table.fused_params.get("optimizer", "exact_sgd"))


def state_of(table: ModelTable) -> tuple[str, int]:
    """A spec's optimizer, and the bytes a row that the table's keeps beyond that one's."""
    name, fused = fbgemm_name(table), table.fused_params
    if name not in _STATE:
        raise InputError(
            f"{table}: optimizer = {name!r} is not supported", "FBGEMM has no kernel for it"
        )
    optimizer, row_bytes = _STATE[name]
    if optimizer == "rowwise_adagrad":
        decay = getattr(fused.get("weight_decay_mode"), "name", "")
        row_bytes += _DECAY_BYTES_PER_ROW.get(decay, 0)
    corrected = fused.get("use_rowwise_bias_correction") or getattr(
        fused.get("extra_optimizer_config"), "use_rowwise_bias_correction", False
    )
    return optimizer, row_bytes + (4 if name == "adam" and corrected else 0)


def estimated_optimizer(table: ModelTable) -> str:
    """The one of a spec that has as much state as TorchRec's estimate counts for the table."""
    (kind,) = getattr(table.parameter, "_optimizer_classes", None) or [torch.optim.SGD]
    return _ESTIMATED.get(kind, "adagrad")


def may_be_replicated(table: ModelTable) -> bool:
    """The fused optimizer skips replicas, so its settings would be lost on one."""
    limits = table.constraints
    asked = {
        name_of(each) for each in (*(limits.sharding_types or ()), *(limits.compute_kernels or ()))
    }
    return bool(asked & {"data_parallel", "dense"}) or all(
        key in _NOT_THE_OPTIMIZERS or key.startswith("cache_") for key in table.fused_params
    )
