"""A planner for TorchRec, in the place of its `EmbeddingShardingPlanner`."""

try:
    import torchrec  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"rowstow.torchrec needs torch, fbgemm-gpu and torchrec: {error}", name=error.name
    ) from error

from rowstow.torchrec._planner import NoPlanError, Planner

__all__ = ["NoPlanError", "Planner"]
