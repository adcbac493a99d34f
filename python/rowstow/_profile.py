"""Miss curves from files, from arrays of ids, and from a data loader's batches."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, overload

from rowstow import _batches, _core
from rowstow._documents import FilePath, Json
from rowstow._errors import InputError
from rowstow._spec import Spec, SpecLike, as_spec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Ids for each call into the library: it bounds the copy, and the wait for Ctrl-C.
_CHUNK = 1 << 18
# How to read files: the command's options, but for `id_kind`, which is `--ids`.
_WORDS = ("format", "header", "blank_lines", "separator", "worksheet", "group_by")
_BY_COLUMN = ("id_kind", "id_separator", "no_id", "keep")
_OTHERS = ("width", "shuffle", "seed")


@dataclass(frozen=True)
class Profile:
    """What the whole batches of a trace show of one table: the fields of `profile --json`."""

    unique_lookups: float
    miss_curve: list[tuple[float, float]] = field(repr=False)
    distinct_ids: list[tuple[float, float]] = field(repr=False)
    measured_up_to: float
    ids: int
    batches: int
    distinct_rows: int
    exact: bool
    cold_miss_share: float
    shows_tail: bool
    warnings: list[str]
    order: Literal["stored", "shuffled"] = "stored"
    notes: list[str] = field(default_factory=list, compare=False)
    # Of a hashed table.
    expected_keys: int | None = None
    suggested_capacity: int | None = None
    horizon: float | None = None
    key_growth: list[tuple[float, float]] | None = field(default=None, repr=False)

    @property
    def access(self) -> Json:
        """A table's `access` block."""
        return {
            "unique_lookups": self.unique_lookups,
            "miss_curve": [list(point) for point in self.miss_curve],
            "distinct_ids": [list(point) for point in self.distinct_ids],
            **({"measured_up_to": self.measured_up_to} if self.measured_up_to < 1 else {}),
            **({"num_embeddings": self.expected_keys} if self.expected_keys else {}),
        }


@dataclass(frozen=True)
class SpecProfile:
    """A spec with its tables' `access` and pooling factors filled in, and each table's profile."""

    spec: Spec
    tables: dict[str, Profile] = field(repr=False)
    samples: int
    order: Literal["stored", "shuffled"]
    notes: list[str] = field(compare=False)
    warnings: list[str]


def _profile_of(found: _core.Profile, **more: Any) -> Profile:
    names = (each.name for each in fields(Profile) if hasattr(found, each.name))
    if keys := found.keys:
        more |= {"expected_keys": keys.expected_keys, "suggested_capacity": keys.suggested_capacity}
        more |= {"horizon": keys.horizon, "key_growth": keys.growth}
    return Profile(**{name: getattr(found, name) for name in names}, **more)


def _spec_profile(found: _core.SpecProfile, order: Literal["stored", "shuffled"]) -> SpecProfile:
    tables = {name: _profile_of(table, order=order) for name, table in found.tables}
    spec = Spec.from_json(found.spec_json)
    return SpecProfile(spec, tables, found.samples, order, found.notes, found.warnings)


def _chunks(ids: Any, raw_keys: bool) -> Iterator[NDArray[np.int64]]:
    import numpy as np  # slower to import than all the rest

    array = _batches.integers(ids)
    if array.ndim == 0:
        raise InputError(
            "a batch is a single id", "give an array for each batch, or give lookups_per_batch"
        )
    if isinstance(ids, np.ma.MaskedArray):
        array = array[~np.broadcast_to(ids.mask, array.shape)]
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _CHUNK):
        yield _batches.as_int64(flat[start : start + _CHUNK], raw_keys)


def _is_one_array(ids: object) -> bool:
    if isinstance(ids, list | tuple | range):
        return len(ids) > 0 and not isinstance(ids[0], Iterable)
    return hasattr(ids, "__array__")


def _ids_of(batch: Any, column: str, raw_keys: bool) -> Any:
    if not column:
        if isinstance(batch, Mapping) or hasattr(batch, "length_per_key"):
            raise InputError("a batch has named features", "choose one with column, or give spec")
        return batch
    found = _batches.features_in(batch, [column])
    if not found:
        raise InputError(f"a batch has no feature {column}")
    return _batches.jagged(column, found[column], raw_keys)[0]


def _from_arrays(
    batches: Any, rows: int | None, lookups: int | None, column: str, options: _core.ProfileOptions
) -> Profile:
    profiler = _core.Profiler(rows, options)
    for batch in (
        [batches] if lookups is not None and not column and _is_one_array(batches) else batches
    ):
        for chunk in _chunks(_ids_of(batch, column, rows is None), rows is None):
            profiler.add(chunk, lookups)
        if lookups is None:
            profiler.end_batch()
    return _profile_of(profiler.result())


def _from_batches(
    batches: Iterable[Any],
    spec: Spec,
    columns: list[tuple[str, str]],
    samples: int | None,
    options: _core.ProfileOptions,
) -> _core.SpecProfile:
    wanted = _core.feature_columns(spec._handle, columns)
    keys = [name for name, _ in wanted]
    hashed = {name for name, raw_keys in wanted if raw_keys}
    names = set(keys)
    stream = (_batches.features_in(batch, names) for batch in batches)
    first = next(stream, {})
    missing = [column for _, column in columns if column not in first]
    if missing or not first:
        raise InputError(
            f"the first batch has no feature {(missing or keys)[0]}",
            "give KeyedJaggedTensors or mappings, and pair other names with columns",
        )
    profiler = _core.SpecProfiler(spec._handle, [key in first for key in keys], samples, options)
    for number, batch in enumerate(itertools.chain([first], stream), 1):
        try:
            if odd := batch.keys() ^ first.keys():
                raise InputError(f"feature {min(odd)} is in only one of this batch and the first")
            arrays = {
                name: _batches.jagged(name, given, name in hashed) for name, given in batch.items()
            }
            profiler.add([arrays.get(key) for key in keys])
        except InputError as error:
            raise InputError(f"batch {number}: {error}", error.hint) from None
    return profiler.result()


def _paths_in(source: object) -> list[FilePath]:
    paths: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def _file_options(given: Mapping[str, Any], options: _core.ProfileOptions) -> _core.FileOptions:
    def word(value: object) -> str:
        return ("no", "yes")[value] if isinstance(value, bool) else str(value)

    def words(value: Any) -> list[str]:
        pairs = value.items() if isinstance(value, Mapping) else [("*", value)]
        return [
            f"{column}={each}"
            for column, values in pairs
            for each in (values if isinstance(values, list | tuple | set) else [values])
        ]

    if "seed" in given and not given.get("shuffle"):
        raise InputError("seed needs shuffle", "leave it out")
    return _core.FileOptions(
        options,
        {name: [word(given[name])] for name in _WORDS if name in given}
        | {name: words(given[name]) for name in _BY_COLUMN if name in given},
        given.get("width", 1),
        bool(given.get("shuffle")),
        given.get("seed", 0),
    )


@overload
def profile(ids: Any, *, spec: SpecLike, **options: Any) -> SpecProfile: ...
@overload
def profile(ids: Any, *, rows: int, **options: Any) -> Profile: ...
@overload
def profile(ids: Any, *, hashing: Literal[True], **options: Any) -> Profile: ...
def profile(
    ids: Any,
    *,
    spec: SpecLike | None = None,
    columns: Mapping[str, str | int] | None = None,
    samples_per_batch: int | None = None,
    rows: int | None = None,
    hashing: bool = False,
    horizon: float | None = None,
    column: str | int = "",
    lookups_per_batch: int | None = None,
    cold_misses: Literal["count", "exclude"] = "exclude",
    tracked_rows: int | None = None,
    exact: bool = False,
    **reading: Any,
) -> Profile | SpecProfile:
    """Measures every table of `spec`, or one table: of `rows` rows, or with `hashing` of keys.

    `ids` is a file or a folder, a list of them, or an iterable of batches. With `spec`, batches may
    have any size. With `rows`, each is one global batch, unless `lookups_per_batch` cuts them anew.
    `reading` takes the options of `rowstow profile` for files, with `id_kind` for `--ids`.
    """
    if unknown := reading.keys() - {*_WORDS, *_BY_COLUMN, *_OTHERS}:
        raise TypeError(f"profile() got an unexpected keyword argument {min(unknown)!r}")
    if exact and tracked_rows is not None:
        raise InputError("exact excludes tracked_rows", "keep one of the two")
    if hashing and rows is not None:
        raise InputError("hashing suggests the rows, so it excludes rows", "keep one of the two")
    if horizon is not None and rows is not None:
        raise InputError("horizon needs hashing", "give hashing=True in place of rows")
    for_table = hashing or rows is not None or column != "" or lookups_per_batch is not None
    if for_table == (spec is not None or columns is not None or samples_per_batch is not None) or (
        rows is None and spec is None and not hashing
    ):
        raise InputError(
            "give either spec, with columns and samples_per_batch, or rows or hashing, with column "
            "and lookups_per_batch"
        )
    reading = {name: value for name, value in reading.items() if value is not None}
    paths = _paths_in(ids)
    if not paths and (not isinstance(ids, Iterable) or isinstance(ids, bytes | Mapping)):
        raise InputError(f"ids of type {type(ids).__name__}: must be arrays, batches or files")
    if not paths and (idle := [name for name, value in reading.items() if value is not False]):
        raise InputError(f"{idle[0]} is for files", "batches are profiled as they come")
    options = _core.ProfileOptions(
        cold_misses, _core.MAX_TRACKED_ROWS if exact else tracked_rows, horizon
    )
    order: Literal["stored", "shuffled"] = "shuffled" if reading.get("shuffle") else "stored"

    result: Profile | SpecProfile
    if spec is not None:
        spec = as_spec(spec)
        pairs = [(feature, str(name)) for feature, name in (columns or {}).items()]
        if paths:
            files = _file_options(reading, options)
            found = _core.profile_spec(paths, spec._handle, pairs, samples_per_batch, files)
        else:
            found = _from_batches(ids, spec, pairs, samples_per_batch, options)
        result = _spec_profile(found, order)
        for name, table in result.tables.items():
            for warning in table.warnings:
                warnings.warn(f'table "{name}": {warning}', stacklevel=2)
    elif paths:
        if lookups_per_batch is None:
            raise InputError("without spec or lookups_per_batch, ids must be arrays, not files")
        files = _file_options(reading, options)
        one, notes = _core.profile_trace(paths, str(column), rows, lookups_per_batch, files)
        result = _profile_of(one, order=order, notes=notes)
    else:
        result = _from_arrays(ids, rows, lookups_per_batch, str(column), options)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    return result
