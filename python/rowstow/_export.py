"""Weights for serving, from a checkpoint or from deltas. Neither needs PyTorch or a GPU."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from rowstow import _core
from rowstow._documents import FilePath


@dataclass(frozen=True)
class ExportInfo:
    """`id` names the weights that a server holds once it has taken the file. A delta's `base` is
    the id of those that it changes, and a full export has none. The rest count the whole file."""

    step: int
    id: str
    base: str | None
    tables: int
    rows: int
    bytes: int


def info_of(info: _core.ExportInfo) -> ExportInfo:
    return ExportInfo(info.step, info.id, info.base or None, info.tables, info.rows, info.bytes)


def export(
    checkpoint: FilePath,
    file: FilePath,
    data_type: str | None = None,
    *,
    tables: Iterable[str] = (),
) -> ExportInfo:
    """Writes its tables as safetensors: in fp32, fp16, bf16, int8, or their own type."""
    names = [tables] if isinstance(tables, str) else list(tables)
    return info_of(_core.export_checkpoint(checkpoint, file, data_type, names))


def apply_deltas(base: FilePath, deltas: Iterable[FilePath], file: FilePath) -> ExportInfo:
    """Writes the full export that the deltas, in this order, make of the full export `base`."""
    paths = [deltas] if isinstance(deltas, str | os.PathLike) else list(deltas)
    return info_of(_core.apply_deltas(base, paths, file))
