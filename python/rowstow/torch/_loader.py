"""Reads a loader ahead, so that the rows of later batches are fetched while one trains."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

import torch

from rowstow._errors import InputError
from rowstow.torch._expected import Expected
from rowstow.torch._inputs import Reader, is_jagged
from rowstow.torch._lanes import Lanes

Item = TypeVar("Item")


def _moved(item: Any, device: torch.device) -> Any:
    if hasattr(item, "to"):
        return item.to(device, non_blocking=True)
    if isinstance(item, MutableMapping):
        moved = copy.copy(item)
        moved.update({key: _moved(value, device) for key, value in item.items()})
        return moved
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(_moved(value, device) for value in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = (field.name for field in dataclasses.fields(item) if field.init)
        return dataclasses.replace(item, **{f: _moved(getattr(item, f), device) for f in fields})
    return item


def _ids_in(item: Any, names: Mapping[str, Any]) -> Any:
    """The first mapping or KeyedJaggedTensor in the item that has features, or None."""
    if is_jagged(item):
        return item if names.keys() & set(item.keys()) else None
    parts: Iterable[Any] = ()
    if isinstance(item, Mapping):
        if own := {key: value for key, value in item.items() if key in names}:
            return own
        parts = item.values()
    elif isinstance(item, list | tuple):
        parts = item
    elif dataclasses.is_dataclass(item):
        parts = (getattr(item, field.name) for field in dataclasses.fields(item))
    return next((ids for part in parts if (ids := _ids_in(part, names)) is not None), None)


class Prefetching(Generic[Item]):
    """The loader's items, in its order, on the tables' device. It can be iterated again."""

    def __init__(
        self,
        loader: Iterable[Item],
        select: Callable[[Item], Any] | None,
        reader: Reader,
        lanes: Lanes,
        expected: Callable[[Any], Expected],
    ) -> None:
        self._loader = loader
        self._select = select
        self._reader = reader
        self._lanes = lanes
        self._expected = expected

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Item]:
        source = iter(self._loader)
        ahead: deque[tuple[Item, Expected]] = deque()
        # The loader's end or failure waits until the items before it have been used.
        end: Exception | None = None
        while True:
            while end is None and len(ahead) < self._lanes.rank.window:
                try:
                    ahead.append(self._prepared(next(source)))
                except Exception as error:
                    end = error
            if not ahead:
                break
            self._lanes.expect([expected for _, expected in ahead])
            yield ahead.popleft()[0]
        if end is not None and not isinstance(end, StopIteration):
            raise end

    def _prepared(self, item: Item) -> tuple[Item, Expected]:
        if self._reader.device.type != "cpu":
            with torch.inference_mode(False):  # so that a change to the copies shows
                item = _moved(item, self._reader.device)
        ids = self._select(item) if self._select else _ids_in(item, self._reader.by_name)
        if ids is None:
            raise InputError(
                f"the loader's {type(item).__name__} holds no mapping with a feature's name",
                "give prefetch a function that makes the tables' input from an item",
            )
        return item, self._expected(ids)
