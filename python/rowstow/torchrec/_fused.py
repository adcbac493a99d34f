"""FBGEMM's `fused_params`, as the settings of our runtime."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rowstow._documents import Json
from rowstow.torchrec._settings import name_of, unsupported, warn

_OPTIMIZERS = {
    "none": "none",
    "sgd": "sgd",
    "exact_sgd": "sgd",
    "exact_adagrad": "adagrad",
    "row_wise_adagrad": "rowwise_adagrad",
    "exact_row_wise_adagrad": "rowwise_adagrad",
    "adam": "adam",
}
_DECAY_MODES = {"L2": "l2", "DECOUPLE": "decoupled"}
_READ = {
    *("optimizer", "lr", "learning_rate", "eps", "beta1", "beta2", "betas", "weight_decay"),
    *("weight_decay_mode", "initial_accumulator_value", "gradient_clipping", "max_gradient"),
    *("output_dtype", "weights_precision", "enforce_hbm", "cache_load_factor"),
    "stochastic_rounding",
}
#: They tune FBGEMM's kernels and caches, or serve optimizers that are refused.
_WITHOUT_EFFECT = {
    *("cache_algorithm", "cache_precision", "cache_reserved_memory", "cache_sets"),
    *("prefetch_pipeline", "multipass_prefetch_config", "bounds_check_mode", "uvm_host_mapped"),
    *("use_experimental_tbe", "uvm_non_rowwise_momentum", "gather_uvm_cache_stats"),
    *("record_cache_metrics", "stats_reporter_config", "embedding_table_index_type"),
    *("embedding_table_offset_type", "momentum", "eta"),
}
_HINT = "rowstow's runtime has no such setting: leave it out, or use TorchRec's sharders"


def optimizer_block(owner: str, fused: Mapping[str, Any]) -> Json:
    """What FBGEMM would do with these parameters, as a spec's optimizer."""
    for name in sorted(fused.keys() - _READ - _WITHOUT_EFFECT):
        if fused[name]:
            raise unsupported(owner, name, fused[name], _HINT)
    given = name_of(fused.get("optimizer", "exact_sgd"))
    if given not in _OPTIMIZERS:
        raise unsupported(owner, "optimizer", given, "use SGD, Adagrad, row-wise Adagrad or Adam")
    kind = _OPTIMIZERS[given]
    block: Json = {"type": kind}
    if kind == "none":
        return block

    block["learning_rate"] = float(fused.get("lr", fused.get("learning_rate", 0.01)))
    if kind != "sgd":
        block["epsilon"] = fused.get("eps", 1e-8)
    elif fused.get("momentum"):
        warn(f"{owner}: SGD has no momentum in FBGEMM, and none here")
    if kind == "adam":
        betas = fused.get("beta1", 0.9), fused.get("beta2", 0.999)
        block["beta1"], block["beta2"] = fused.get("betas", betas)
    if first := fused.get("initial_accumulator_value"):
        block["initial_accumulator_value"] = first
    if decay := fused.get("weight_decay"):
        block |= _decay(owner, kind, decay, fused.get("weight_decay_mode"))
    return block


def _decay(owner: str, optimizer: str, decay: float, mode: Any) -> Json:
    name = getattr(mode, "name", "NONE")
    if optimizer == "adam":
        return {"weight_decay": decay}
    if optimizer != "rowwise_adagrad" or name == "NONE":
        warn(
            f"{owner}: weight_decay has no effect in FBGEMM, and none here, except under Adam, or"
            " under row-wise Adagrad with a weight_decay_mode"
        )
        return {}
    if name not in _DECAY_MODES:
        raise unsupported(owner, "weight_decay_mode", name, "use L2 or DECOUPLE")
    return {"weight_decay": decay, "weight_decay_mode": _DECAY_MODES[name]}


def gradient_limit(fused: Mapping[str, Any]) -> float:
    """FBGEMM clamps the gradient of each output, before it adds up a row's."""
    return float(fused.get("max_gradient", 1.0)) if fused.get("gradient_clipping") else math.inf
