"""The ids in a training batch, whatever holds them. PyTorch is never imported here."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from rowstow._errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    # A feature's ids, and how many of them each sample has.
    Jagged = tuple[NDArray[np.int64], NDArray[np.int64]]


def integers(ids: Any) -> NDArray[Any]:
    import numpy as np  # slower to import than all the rest

    array = np.asarray(ids.detach().cpu() if hasattr(ids, "detach") else ids)
    if array.dtype.kind == "f" and isinstance(ids, list | tuple) and array.size > 0:
        # NumPy makes floats of Python's integers if only some are beyond 2^63.
        whole = np.asarray(ids, dtype=object)
        if all(isinstance(each, int | np.integer) for each in whole.flat):
            bits = [int(each) % 2**64 for each in whole.flat]
            return np.array(bits, dtype=np.uint64).reshape(whole.shape)
    if array.size > 0 and array.dtype.kind not in "iu":
        raise InputError(f"ids of type {array.dtype}: must be integers")
    return array


def as_int64(ids: NDArray[Any], raw_keys: bool = False) -> NDArray[np.int64]:
    """An unsigned key keeps its bits."""
    import numpy as np

    if not raw_keys and ids.dtype.kind == "u" and ids.size > 0 and int(ids.max()) >= 2**63:
        raise InputError(
            f"id {ids.max()}: outside the table",
            'if the ids are raw keys, give the table "hashing": {} (without a spec, hashing=True)',
        )
    return np.ascontiguousarray(ids, dtype=np.int64).reshape(-1)


def features_in(batch: Any, names: Collection[str]) -> dict[str, Any]:
    """The batch's features of these names, also inside a tuple, a mapping or a TorchRec `Batch`."""
    if hasattr(batch, "length_per_key"):  # a KeyedJaggedTensor
        return {name: ids for name, ids in batch.to_dict().items() if name in names}
    if hasattr(batch, "sparse_features"):
        return features_in(batch.sparse_features, names)
    found: dict[str, Any] = {}
    parts = batch if isinstance(batch, tuple | list) else ()
    if isinstance(batch, Mapping):
        found = {name: ids for name, ids in batch.items() if name in names}
        parts = [part for name, part in batch.items() if name not in names]
    for part in parts:
        if isinstance(part, int | float | str):
            continue
        inner = features_in(part, names)
        if twice := found.keys() & inner.keys():
            raise InputError(
                f"a batch has feature {min(twice)} twice", "give each batch as one mapping"
            )
        found |= inner
    return found


def jagged(name: str, given: Any, raw_keys: bool) -> Jagged:
    """From one id a sample, a matrix, a list of lists, `(values, offsets)` or a JaggedTensor."""
    import numpy as np

    if hasattr(given, "lengths"):
        return as_int64(integers(given.values()), raw_keys), as_int64(integers(given.lengths()))
    if isinstance(given, tuple):
        if len(given) not in (2, 3) or np.ndim(given[1]) != 1:
            raise InputError(f"feature {name}: a tuple must be (values, offsets)")
        values, offsets = as_int64(integers(given[0]), raw_keys), as_int64(integers(given[1]))
        if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != len(values):
            raise InputError(
                f"feature {name}: the offsets do not span the values",
                "give one more offset than samples, from 0 to the number of values",
            )
        return values, np.diff(offsets)
    if isinstance(given, list) and any(np.ndim(bag) > 0 for bag in given):
        if any(hasattr(bag, "detach") for bag in given):
            raise InputError(
                f"feature {name}: a list of tensors may be samples, or collated positions",
                "give a tuple (values, offsets), or a matrix with a row for each sample",
            )
        bags = [as_int64(integers(bag), raw_keys) for bag in given]
        return np.concatenate(bags), np.array([len(bag) for bag in bags], dtype=np.int64)
    array = integers(given)
    if array.ndim == 0:
        raise InputError(f"feature {name}: a single id is no batch", "give an id for each sample")
    kept = ~np.broadcast_to(
        given.mask if isinstance(given, np.ma.MaskedArray) else False, array.shape
    )
    return as_int64(array[kept], raw_keys), as_int64(kept.sum(axis=tuple(range(1, array.ndim))))
