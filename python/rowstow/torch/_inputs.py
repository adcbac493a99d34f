"""What the module is called with, checked and put into the runtime's order."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowstow._errors import InputError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_WIDTHS = {torch.int64: 8, torch.int32: 4}
_FORMS = (
    "give a tensor with one id for each sample, (values, offsets) or (values, offsets, weights)"
)

Addresses = tuple[int, int, int, int, int, int, int, int]


class Feature(NamedTuple):
    #: Of its input, and of its output: "name@table" if several tables look that input up.
    name: str
    key: str
    columns: int
    dtype: torch.dtype
    sequence: bool
    weighted: bool


class Ids(NamedTuple):
    """One feature's contiguous arrays. Without offsets, each id is a sample."""

    values: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    first_offset: int = 0

    def samples(self) -> int:
        return int(self.values.numel() if self.offsets is None else self.offsets.numel() - 1)

    def addresses(self) -> Addresses:
        values, offsets, weights, first = self
        ids = values.data_ptr(), values.numel(), _WIDTHS[values.dtype]
        last = first, 0 if weights is None else weights.data_ptr()
        if offsets is None:
            return *ids, 0, 0, 8, *last
        return *ids, offsets.data_ptr(), offsets.numel(), _WIDTHS[offsets.dtype], *last


def joined(parts: Sequence[Ids]) -> Ids:
    """A copy of several calls' ids of one feature, one after another."""
    values = torch.cat([part.values for part in parts])
    weights = [part.weights.detach() for part in parts if part.weights is not None]
    offsets = None
    if any(part.offsets is not None for part in parts):
        ends, count = [values.new_zeros(1, dtype=torch.int64)], 0
        for part in parts:
            if part.offsets is None:
                ends.append(torch.arange(1, len(part.values) + 1, device=values.device) + count)
            else:
                ends.append(part.offsets[1:].long() + (count - part.first_offset))
            count += len(part.values)
        offsets = torch.cat(ends)
    return Ids(values, offsets, torch.cat(weights) if weights else None)


@dataclass(eq=False)
class Request:
    """The ids of one call, or of one batch that is expected, by the feature's index."""

    ids: dict[int, Ids] = field(default_factory=dict)
    #: The caller's own tensors, by which a call is known to be for a prefetched batch.
    sources: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    #: The first fault. The other ranks must hear of it, so it is raised later.
    error: InputError | None = None
    #: Its ids have been looked up for training before, so their keys do not count again.
    repeats: bool = False


def as_signed(keys: Any) -> Any:
    """An unsigned key is the signed one with its bits."""
    unsigned = isinstance(keys, Tensor) and keys.dtype == torch.uint64
    return keys.view(torch.int64) if unsigned else keys


def is_jagged(batch: object) -> bool:
    """Whether it is TorchRec's KeyedJaggedTensor, which need not be installed."""
    return hasattr(batch, "offset_per_key")


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    names = list(known)
    near = difflib.get_close_matches(str(name), names, n=1)
    hint = f'did you mean "{near[0]}"?' if near else f"it has {', '.join(names[:8])}"
    return InputError(f'the spec has no {kind} "{name}"', hint)


class Reader:
    """Turns a mapping or a KeyedJaggedTensor into a Request."""

    def __init__(
        self, listed: Sequence[tuple[str, str, int, str, bool, bool]], device: torch.device
    ) -> None:
        self.device = device
        self.features: list[Feature] = []
        self.by_name: dict[str, list[int]] = {}
        tables = Counter(name for name, *_ in listed)
        for name, table, columns, dtype, sequence, weighted in listed:
            key = name if tables[name] == 1 else f"{name}@{table}"
            self.by_name.setdefault(name, []).append(len(self.features))
            self.features.append(Feature(name, key, columns, DTYPES[dtype], sequence, weighted))

    def read(self, batch: Any) -> Request:
        request = Request()
        if is_jagged(batch):
            try:
                self._read_jagged(batch, request)
            except InputError as error:
                request.error = error
        elif not isinstance(batch, Mapping):
            request.error = InputError(
                f"the batch is a {type(batch).__name__}",
                "give a mapping from each feature's name to its ids, or a KeyedJaggedTensor",
            )
        else:
            for name, given in batch.items():
                try:
                    self._add(name, given, request)
                except InputError as error:
                    request.error = request.error or error
        return request

    def _add(self, name: str, given: Any, request: Request) -> None:
        indices = self.by_name.get(name)
        if indices is None:
            raise unknown("feature", name, self.by_name)
        if isinstance(given, Tensor):
            given = (given,)
        elif not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise InputError(f"feature {name} is a {type(given).__name__}", _FORMS)
        for index in indices:
            request.sources[index] = given
        ids = self._checked(name, *given)
        if ids.weights is not None and not any(self.features[i].weighted for i in indices):
            raise InputError(f"feature {name} has weights", "set `weighted` on its table")
        for index in indices:
            request.ids[index] = self._for_feature(index, ids)

    def _read_jagged(self, batch: Any, request: Request) -> None:
        keys = batch.keys()
        # Other modules may take the other keys, but a misspelt one must not pass for theirs.
        strangers = [key for key in keys if key not in self.by_name]
        if strangers and not self.by_name.keys() <= set(keys):
            raise unknown("feature", strangers[0], self.by_name)
        source = batch.values(), batch.offsets(), batch.weights_or_none()
        for index in (i for key in keys for i in self.by_name.get(key, ())):
            request.sources[index] = source
        values, offsets, weights, _ = self._checked(", ".join(keys[:3]), *source)
        assert offsets is not None
        firsts = batch.offset_per_key()
        bags = [0, *accumulate(batch.stride_per_key())]
        if len(offsets) != bags[-1] + 1 or firsts[-1] != len(values):
            raise InputError(f"the lengths of feature {', '.join(keys[:3])} do not span the values")
        for k, key in enumerate(keys):
            first, end = firsts[k], firsts[k + 1]
            own_weights = None if weights is None else weights[first:end]
            ids = Ids(values[first:end], offsets[bags[k] : bags[k + 1] + 1], own_weights, first)
            for index in self.by_name.get(key, ()):
                request.ids[index] = self._for_feature(index, ids)

    def _for_feature(self, index: int, ids: Ids) -> Ids:
        feature = self.features[index]
        if feature.weighted == (ids.weights is not None):
            return ids
        if feature.weighted:
            raise InputError(
                f"feature {feature.name} has no weights, but its table is weighted",
                "give (values, offsets, weights)",
            )
        return ids._replace(weights=None)

    def _checked(self, name: str, values: Any, offsets: Any = None, weights: Any = None) -> Ids:
        values = self._array(name, "ids", as_signed(values))
        if offsets is not None:
            offsets = self._array(name, "offsets", offsets)
            if offsets.numel() < (2 if values.numel() else 1):
                raise InputError(
                    f"feature {name} has {len(offsets)} offsets for {len(values)} ids",
                    "give one for each sample, and then the number of ids",
                )
        if weights is not None:
            weights = self._array(name, "weights", weights).float()
            if weights.numel() != values.numel():
                raise InputError(f"feature {name} has {len(weights)} weights for {len(values)} ids")
        return Ids(values, offsets, weights)

    def _array(self, name: str, what: str, array: Any) -> Tensor:
        if not isinstance(array, Tensor) or array.layout is not torch.strided or array.is_nested:
            problem, hint = f"a {type(array).__name__}, and not a dense tensor", _FORMS
        elif not (array.is_floating_point() if what == "weights" else array.dtype in _WIDTHS):
            wanted = "floating point" if what == "weights" else "torch.int64 or torch.int32"
            problem, hint = str(array.dtype), f"they must be {wanted}"
        elif array.device != self.device:
            problem, hint = f"on {array.device}", f"the tables are on {self.device}"
        elif array.dim() != 1:
            problem, hint = f"of shape {tuple(array.shape)}", f"they must be flat: {_FORMS}"
        else:
            return array.contiguous()
        raise InputError(f"the {what} of feature {name} are {problem}", hint)
