"""Miss curves from arrays of ids."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal

from rowstow import _core
from rowstow._documents import Json
from rowstow._errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

# Ids for each call into the library: it bounds the copy, and the wait for Ctrl-C.
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Profile:
    """What the whole batches of a trace show of one table: the fields of `profile --json`."""

    unique_lookups: float
    miss_curve: list[tuple[float, float]] = field(repr=False)
    distinct_ids: list[tuple[float, float]] = field(repr=False)
    ids: int
    batches: int
    distinct_rows: int
    exact: bool
    cold_miss_share: float
    shows_tail: bool
    warnings: list[str]

    @property
    def access(self) -> Json:
        """A table's `access` block."""
        return {
            "unique_lookups": self.unique_lookups,
            "miss_curve": [list(point) for point in self.miss_curve],
            "distinct_ids": [list(point) for point in self.distinct_ids],
        }


def _chunks(ids: ArrayLike) -> Iterator[NDArray[np.int64]]:
    import numpy as np  # slower to import than all the rest

    array = np.asarray(ids)
    if array.size > 0 and array.dtype.kind not in "iu":
        raise InputError(f"ids of type {array.dtype}: must be integers")
    if array.ndim == 0:
        raise InputError(
            "a batch is a single id", "give an array for each batch, or give lookups_per_batch"
        )
    if isinstance(ids, np.ma.MaskedArray):
        array = array[~np.broadcast_to(ids.mask, array.shape)]
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if chunk.dtype.kind == "u" and int(chunk.max()) >= 2**63:
            raise InputError(f"id {chunk.max()}: outside the table", "reduce ids to rows first")
        yield np.ascontiguousarray(chunk, dtype=np.int64)


def profile(
    ids: ArrayLike | Iterable[ArrayLike],
    *,
    rows: int,
    lookups_per_batch: int | None = None,
    cold_misses: Literal["count", "exclude"] = "count",
    tracked_rows: int | None = None,
    exact: bool = False,
) -> Profile:
    """Measures the miss curve of a table of `rows` rows.

    Each item of `ids` is one global batch: a row of a matrix, or an array from a list or a
    generator. With `lookups_per_batch`, all the ids are one stream, cut into batches of that many.
    """
    if exact and tracked_rows is not None:
        raise InputError("exact excludes tracked_rows", "keep one of the two")
    if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
        raise InputError(f"ids = {ids!r}: must be arrays", "`rowstow profile` reads files")
    profiler = _core.Profiler(rows, cold_misses, _core.MAX_TRACKED_ROWS if exact else tracked_rows)
    pieces: Iterable[ArrayLike] = ids
    if lookups_per_batch is not None and _is_one_array(ids):
        pieces = [ids]  # type: ignore[list-item]
    for piece in pieces:
        for chunk in _chunks(piece):
            profiler.add(chunk, lookups_per_batch)
        if lookups_per_batch is None:
            profiler.end_batch()
    found = profiler.result()
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return Profile(**{each.name: getattr(found, each.name) for each in fields(Profile)})


def _is_one_array(ids: object) -> bool:
    if isinstance(ids, list | tuple | range):
        return len(ids) > 0 and not isinstance(ids[0], Iterable)
    return hasattr(ids, "__array__")
