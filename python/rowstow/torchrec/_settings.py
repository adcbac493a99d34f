"""What happens to a setting that has no exact place in a spec: an error, or a warning."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Collection
from typing import Any

from rowstow import InputError


def unsupported(owner: str, name: str, value: object, hint: str = "") -> InputError:
    return InputError(
        f"{owner}: {name} = {value!r} is not supported",
        hint or "leave it at its default, or use TorchRec's planner",
    )


def refuse_others(owner: str, settings: Any, handled: Collection[str]) -> None:
    """Refuses a dataclass's other fields unless they have their defaults, later TorchRec's too."""
    for field in dataclasses.fields(settings):
        value, factory = getattr(settings, field.name), field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name not in handled and value != default:
            raise unsupported(owner, field.name, value)


def warn(message: str) -> None:
    """Points at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("rowstow."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def name_of(value: Any) -> str:
    """The name in a spec of one of TorchRec's or FBGEMM's enums, or of its value."""
    return str(getattr(value, "value", value)).lower()
