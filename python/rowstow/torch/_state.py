"""Whole tables and their state as tensors in id order, whatever the plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowstow import _core
from rowstow._errors import InputError
from rowstow.torch._group import Group
from rowstow.torch._inputs import DTYPES, unknown

#: The words that move at a time.
_CHUNK = 1 << 22
#: Marks what a rank does not hold. It is the least word, so a maximum over the ranks drops it.
_NOT_HELD = -(1 << 31)
PROGRESS = "progress"


class Part(NamedTuple):
    table: str
    name: str
    rows: int
    columns: int
    dtype: torch.dtype

    def chunks(self, first: int, end: int) -> Iterator[tuple[int, int]]:
        step = max(_CHUNK // self.columns, 1)
        return ((start, min(start + step, end)) for start in range(first, end, step))

    def words(self, rows: Tensor) -> Tensor:
        # Rounded to the table's type first, so that the check saw the very same values.
        rows = rows.detach().to("cpu", self.dtype)
        return (rows.float() if rows.is_floating_point() else rows).contiguous().view(torch.int32)


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


class State:
    """All ranks call its methods together."""

    def __init__(self, rank: _core.Rank, group: Group) -> None:
        self._rank = rank
        self._group = group
        #: By their keys in a state dict. A key has no dot, which would stand for a submodule.
        self.parts: dict[str, Part] = {}
        self._tables: dict[str, dict[str, Part]] = {}
        for table, (data_type, _, extents) in rank.tables().items():
            types = {"weight": DTYPES[data_type], "ledger": torch.int32}
            for name, (rows, columns) in extents.items():
                part = Part(table, name, rows, columns, types.get(name, torch.float32))
                escaped = table.replace("%", "%25").replace("/", "%2F").replace(".", "/")
                self.parts[f"{escaped}/{name}"] = part
                self._tables.setdefault(table, {})[name] = part

    def weights(self, table: str) -> Tensor:
        parts = self._parts_of(table)
        if "ledger" not in parts:
            return self._read(
                parts["weight"]._replace(dtype=torch.float32), 0, parts["weight"].rows
            )
        by_id = parts["weight"]._replace(rows=parts["ledger"].rows)
        weights = torch.empty(by_id.rows, by_id.columns, dtype=torch.float32, device="cpu")
        for first, end in by_id.chunks(0, by_id.rows):
            ids = torch.arange(first, end, device="cpu")
            words = weights[first:end].view(torch.int32).fill_(_NOT_HELD)
            self._rank.read_rows(table, ids.data_ptr(), len(ids), words.data_ptr(), words.numel())
            words.copy_(self._group.largest(words))
        return weights

    def set_weights(self, table: str, weights: Tensor) -> None:
        parts = self._parts_of(table)
        if "ledger" in parts:
            raise InputError(
                f"table {table} is pruned, so ids share rows and some of the weights would be lost",
                "load a state dict or a checkpoint of the pruned table",
            )
        self._write_checked([(parts["weight"], weights)])

    def save(self) -> dict[str, Tensor]:
        """On several ranks each tensor is split by rows, for `torch.distributed.checkpoint`."""
        saved = {PROGRESS: torch.tensor(self._rank.progress(), device="cpu")}
        for key, part in self.parts.items():
            own = self._read(part, *self._share(part, self._group.rank))
            saved[key] = own if self._group.size == 1 else self._distributed(own, part)
        return saved

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Takes the keys that there are. No weight changes unless all are sound."""
        if PROGRESS in saved and saved[PROGRESS].shape != (3,):
            raise InputError(f"{PROGRESS} must be the step, the skipped steps and the seed")
        self._write_checked(
            [(part, saved[key]) for key, part in self.parts.items() if key in saved]
        )
        if PROGRESS in saved:
            self._rank.set_progress(*saved[PROGRESS].tolist())

    def _parts_of(self, table: str) -> dict[str, Part]:
        if table not in self._tables:
            raise unknown("table", table, self._tables)
        return self._tables[table]

    def _share(self, part: Part, rank: int) -> tuple[int, int]:
        """The rows that `torch.chunk` gives the rank."""
        most = -(-part.rows // self._group.size)
        return min(rank * most, part.rows), min((rank + 1) * most, part.rows)

    def _read(self, part: Part, first: int, end: int) -> Tensor:
        """Keeps the rows from `first` to `end`. Every rank takes part in reading all of them."""
        kept = torch.empty(end - first, part.columns, dtype=part.dtype, device="cpu")
        for start, stop in part.chunks(0, part.rows):
            shape = stop - start, part.columns
            words = torch.full(shape, _NOT_HELD, dtype=torch.int32, device="cpu")
            self._move(part, start, words, write=False)
            words = self._group.largest(words)
            rows = words.view(torch.float32) if part.dtype.is_floating_point else words
            low, high = max(start, first), min(stop, end)
            if low < high:
                kept[low - first : high - first] = rows[low - start : high - start]
        return kept

    def _move(self, part: Part, first: int, words: Tensor, write: bool) -> None:
        self._rank.move_part(part.table, part.name, first, words.data_ptr(), words.numel(), write)

    @cached_property
    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self._group.handle, "cpu")

    def _distributed(self, own: Tensor, part: Part) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        shape = torch.Size([part.rows, part.columns])
        return DTensor.from_local(
            own, self._mesh, [Shard(0)], shape=shape, stride=(part.columns, 1)
        )

    def _write_checked(self, given: list[tuple[Part, Tensor]]) -> None:
        fault = next(filter(None, (self._fault(part, tensor) for part, tensor in given)), None)
        self._agree(fault)
        # Ledgers first, since only the runtime can tell whether one is sound.
        for part, tensor in sorted(given, key=lambda each: each[0].name != "ledger"):
            chunks = self._chunks_of(part, tensor)
            if part.name != "ledger":
                for first, words in chunks:
                    self._move(part, first, words, write=True)
                continue
            try:
                self._move(part, 0, torch.cat([words for _, words in chunks]), write=True)
            except InputError as error:
                fault = error
            self._agree(fault)

    def _agree(self, fault: InputError | None) -> None:
        if self._group.any(fault is not None):
            raise fault or InputError("another rank refused its tensors", "see its own error")

    def _fault(self, part: Part, tensor: Any) -> InputError | None:
        subject = f"the {part.name} of table {part.table}"
        if not isinstance(tensor, Tensor):
            return InputError(f"{subject} is given as a {type(tensor).__name__}, not a tensor")
        if tensor.shape != (part.rows, part.columns):
            shape = tuple(tensor.shape)
            return InputError(f"{subject} has shape {(part.rows, part.columns)}, not {shape}")
        if tensor.is_floating_point() != part.dtype.is_floating_point:
            return InputError(f"{subject} is {part.dtype}, and cannot take {tensor.dtype}")
        own = tensor.to_local() if _is_distributed(tensor) else tensor
        if _is_distributed(tensor) and own.shape != tensor.shape:
            first, end = self._share(part, self._group.rank)
            place = list(tensor.device_mesh.get_coordinate() or ())
            if own.shape != (end - first, part.columns) or place != [self._group.rank]:
                return InputError(
                    f"{subject} is split over other ranks than the tables are",
                    "load it with torch.distributed.checkpoint",
                )
        for first, end in part.chunks(0, len(own)):
            if not own[first:end].detach().to(part.dtype).isfinite().all():
                return InputError(f"{subject} is given values that are not finite in {part.dtype}")
        return None

    def _chunks_of(self, part: Part, tensor: Any) -> Iterator[tuple[int, Tensor]]:
        """All rows as words, on every rank."""
        split = _is_distributed(tensor) and not all(p.is_replicate() for p in tensor.placements)
        own = tensor.to_local() if _is_distributed(tensor) else tensor
        if not split or self._group.size == 1:
            for first, end in part.chunks(0, part.rows):
                yield first, part.words(own[first:end])
            return
        for source in range(self._group.size):
            start, stop = self._share(part, source)
            for first, end in part.chunks(start, stop):
                if source == self._group.rank:
                    words = part.words(own[first - start : end - start])
                else:
                    words = torch.empty(end - first, part.columns, dtype=torch.int32, device="cpu")
                yield first, self._group.broadcast(words, source)
