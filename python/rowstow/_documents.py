"""Python's values as the JSON and the `PATH=VALUE` words that the library reads."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from rowstow._errors import InputError

Json = dict[str, Any]
FilePath = str | os.PathLike[str]
Settings = Mapping[str, object] | Iterable[str]


def _plain(value: Any) -> object:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(f"{value!r} has no form in JSON", "use numbers, text, lists and dicts")


def dumps(document: object) -> str:
    try:
        return json.dumps(document, default=_plain, allow_nan=False)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"not valid as JSON: {error}", "use finite numbers and text keys"
        ) from None


def value_text(value: object) -> str:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else dumps(value)


def setting_words(settings: Settings) -> list[str]:
    if isinstance(settings, str):
        return [settings]
    if isinstance(settings, Mapping):
        return [f"{path}={value_text(value)}" for path, value in settings.items()]
    return list(settings)


def framed(page: str) -> str:
    """A whole page for a notebook's cell, where its styles cannot reach the notebook."""
    return (
        '<iframe title="rowstow" sandbox="allow-scripts" style="width:100%;height:720px;border:0"'
        f' srcdoc="{html.escape(page)}"></iframe>'
    )
