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


def changed_fields(settings: Any, handled: Collection[str]) -> list[str]:
    """A dataclass's other fields that do not have their defaults, later TorchRec's too."""
    changed = []
    for field in dataclasses.fields(settings):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name not in handled and getattr(settings, field.name) != default:
            changed.append(field.name)
    return changed


def refuse_others(owner: str, settings: Any, handled: Collection[str]) -> None:
    for name in changed_fields(settings, handled):
        raise unsupported(owner, name, getattr(settings, name))


def warn(message: str) -> None:
    """Points at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("rowstow."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def name_of(value: Any) -> str:
    """The name in a spec of one of TorchRec's or FBGEMM's enums, or of its value."""
    return str(getattr(value, "value", value)).lower()
