"""The exceptions. Each holds the command's `error:` line as its message, and its `hint:` line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


class Error(Exception):
    """Base of rowstow's exceptions. `hint` is a remedy, or empty."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint
        if hint:
            self.__notes__ = [f"hint: {hint}"]  # tracebacks show it from Python 3.11 on


class InputError(Error, ValueError):
    """The input is wrong: where the command exits with 2."""


class BatchError(InputError):
    """The runtime refused a batch, which changed nothing."""


class BatchTooLarge(BatchError):
    """The batch only outgrew the planned buffers. `rowstow.torch` then takes a slower path."""


class EnvironmentFailure(Error, OSError):
    """The machine failed, as with a full disk: where the command exits with 3."""


@dataclass(frozen=True)
class Fix:
    """A change under which a plan was found. `settings` are for `Spec.with_settings`."""

    description: str
    settings: list[str]
    cost_ms: float


class NoPlanError(Error):
    """No plan was found. `status` is "infeasible" if none exists, and else "not_found"."""

    def __init__(self, reason: str, status: str = "not_found", fixes: Sequence[Fix] = ()) -> None:
        Error.__init__(self, reason, "; or ".join(fix.description for fix in fixes))
        self.status = status
        self.fixes = list(fixes)
