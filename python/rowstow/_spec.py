"""A planning problem."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from rowstow import _core
from rowstow._documents import FilePath, Json, Settings, dumps, setting_words


class Spec:
    """Tables, how they are trained, and the cluster. It is validated when made, and immutable.

    The arguments are the keys of a spec file. `tables` may name a spreadsheet, as it may there.
    """

    _handle: _core.Spec

    def __init__(
        self,
        *,
        topology: Mapping[str, Any],
        training: Mapping[str, Any],
        tables: Iterable[Mapping[str, Any]] | Mapping[str, Any] | FilePath,
        **others: Any,
    ) -> None:
        if isinstance(tables, Iterable) and not isinstance(tables, str | Mapping):
            tables = list(tables)
        document = {"topology": topology, "training": training, "tables": tables, **others}
        self._handle = _core.Spec.parse(dumps(document))

    @classmethod
    def _of(cls, handle: _core.Spec) -> Spec:
        spec = cls.__new__(cls)
        spec._handle = handle
        return spec

    @classmethod
    def load(cls, path: FilePath, settings: Settings = ()) -> Spec:
        """Reads a file, with changes as for `with_settings`."""
        return cls._of(_core.Spec.load(path, setting_words(settings)))

    @classmethod
    def from_json(cls, text: str) -> Spec:
        return cls._of(_core.Spec.parse(text))

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Spec:
        return cls.from_json(dumps(document))

    def with_settings(self, settings: Settings) -> Spec:
        """A changed copy, as by `--set`: `{"tables[user*].num_embeddings": "x2"}`."""
        return self._of(self._handle.with_settings(setting_words(settings)))

    @property
    def defaults_used(self) -> list[str]:
        return self._handle.defaults_used

    @property
    def notes(self) -> list[str]:
        """How the headings of its spreadsheet were taken, where that was inferred."""
        return self._handle.notes

    def to_json(self) -> str:
        """The fully spelled-out form."""
        return self._handle.to_json()

    def to_dict(self) -> Json:
        return dict(json.loads(self.to_json()))

    def save(self, path: FilePath) -> None:
        """Writes what was stated, and leaves the rest to the preset and the defaults."""
        _core.write_file(path, self._handle.to_stated_json())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec.from_json, (self._handle.to_stated_json(),)

    def __repr__(self) -> str:
        spec = self.to_dict()
        return (
            f"<rowstow.Spec: tables={len(spec['tables'])},"
            f" world_size={spec['topology']['world_size']}, cost_model={spec['cost_model']}>"
        )


SpecLike = Spec | Mapping[str, Any] | FilePath


def as_spec(spec: SpecLike) -> Spec:
    if isinstance(spec, Spec):
        return spec
    if isinstance(spec, Mapping):
        return Spec.from_dict(spec)
    if isinstance(spec, str | os.PathLike):
        return Spec.load(spec)
    raise TypeError(f"a spec must be a Spec, a dict or a path, not {type(spec).__name__}")
