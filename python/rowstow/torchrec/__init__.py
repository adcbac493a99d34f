"""For TorchRec: a planner in the place of its own, and sharders for our runtime."""

try:
    import torchrec  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"rowstow.torchrec needs torch, fbgemm-gpu and torchrec: {error}", name=error.name
    ) from error

from rowstow.torchrec._planner import NoPlanError, Planner
from rowstow.torchrec._sharders import sharders

__all__ = ["NoPlanError", "Planner", "sharders"]
