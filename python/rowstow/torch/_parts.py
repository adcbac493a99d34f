"""Moves rectangles of a table's weights or state between tensors and the ranks' shards."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowstow import _core
from rowstow._errors import InputError
from rowstow.torch._group import Group

#: The words that move at a time.
_CHUNK = 1 << 22
#: Marks what a rank does not hold. It is the least word, so a maximum over the ranks drops it.
_NOT_HELD = -(1 << 31)

#: The first row and column, and how many of each.
Rectangle = tuple[int, int, int, int]


class Part(NamedTuple):
    """Some columns of one of the runtime's matrices. `flat` if one column is given as a vector."""

    table: str
    name: str
    rows: int
    width: int
    dtype: torch.dtype
    columns: range
    flat: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows,) if self.flat else (self.rows, len(self.columns))

    def chunks(self, first: int, end: int) -> Iterator[tuple[int, int]]:
        step = max(_CHUNK // self.width, 1)
        return ((start, min(start + step, end)) for start in range(first, end, step))

    def __str__(self) -> str:
        return f"the {self.name} of table {self.table}"


def own_rectangles(tensor: Any) -> dict[Rectangle, Tensor]:
    """What this rank holds of a plain tensor, a DTensor or a ShardedTensor."""
    if hasattr(tensor, "local_shards"):
        found = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    elif hasattr(tensor, "to_local"):
        local = tensor.to_local()
        # TorchRec keeps several shards in one DTensor.
        shards = local.local_shards() if hasattr(local, "local_shards") else [local]
        found = list(zip((c.offsets for c in tensor.__create_chunk_list__()), shards, strict=False))
    else:
        found = [((0, 0), tensor)]
    matrices = (((*at, 0)[:2], own if own.dim() == 2 else own[:, None]) for at, own in found)
    return {
        (at[0], at[1], len(own), own.shape[1]): own.detach()
        for at, own in matrices
        if own.numel() > 0
    }


class Mover:
    """All ranks call its methods together."""

    def __init__(self, rank: _core.Rank, group: Group, replicated: set[str]) -> None:
        self._rank = rank
        self._replicated = replicated
        self._group = group

    def read(self, part: Part, first: int, end: int) -> Tensor:
        """Keeps the rows from `first` to `end`. Every rank takes part in reading all of them."""
        kept = torch.empty(end - first, len(part.columns), dtype=part.dtype, device="cpu")
        for start, stop in part.chunks(0, part.rows):
            words = self._held(part, start, stop)[:, part.columns.start : part.columns.stop]
            words = self._group.largest(words.contiguous())
            rows = words.view(torch.float32) if part.dtype.is_floating_point else words
            low, high = max(start, first), min(stop, end)
            if low < high:
                kept[low - first : high - first] = rows[low - start : high - start]
        return kept[:, 0] if part.flat else kept

    def read_by_id(self, part: Part, ids: Tensor) -> Tensor:
        """The weights of a pruned table's ids, or of a hashed table's keys."""
        weights = torch.empty(len(ids), part.width, dtype=torch.float32, device="cpu")
        for first, end in part.chunks(0, len(ids)):
            some = ids[first:end]
            words = weights[first:end].view(torch.int32).fill_(_NOT_HELD)
            self._rank.read_rows(
                part.table, some.data_ptr(), len(some), words.data_ptr(), words.numel()
            )
            words.copy_(self._group.largest(words))
        return weights

    def keys(self, table: str) -> Tensor:
        """Of all ranks, rising."""
        by_rank = self._group.gather(self._rank.keys(table))
        held = [torch.frombuffer(own, dtype=torch.int64) for own in by_rank if own]
        keys: Tensor = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *held]).unique()
        return keys

    def write_by_key(self, part: Part, weights: Tensor, keys: Tensor | None) -> None:
        """Without `keys`, the table keeps its own. Nothing changes unless both are sound."""
        given = self.keys(part.table) if keys is None else keys
        fault: InputError | None = InputError(
            f"the keys of table {part.table} must be a vector of torch.int64"
        )
        if isinstance(given, Tensor) and given.dim() == 1 and given.dtype == torch.int64:
            part = part._replace(rows=len(given))
            fault = self._fault(part, weights)
        self._agree(fault)
        own = own_rectangles(weights)
        sources = self._sources(part, self._group.gather(list(own)))
        given = given.cpu().contiguous()
        if keys is not None:
            self._rank.set_keys(part.table, given.data_ptr(), len(given))
        for row, _, words in self._chunks(part, own, sources):
            some = given[row : row + len(words)]
            self._rank.write_rows(
                part.table, some.data_ptr(), len(some), words.data_ptr(), words.numel()
            )

    def write(self, given: list[tuple[Part, Any]]) -> None:
        """No weight changes unless every tensor is sound on every rank."""
        self._agree(next(filter(None, (self._fault(*each) for each in given)), None))
        own = [own_rectangles(tensor) for _, tensor in given]
        listed = zip(*self._group.gather([list(each) for each in own]), strict=True)
        sources = [
            self._sources(part, ranks) for (part, _), ranks in zip(given, listed, strict=True)
        ]
        moves = zip((part for part, _ in given), own, sources, strict=True)
        # Ledgers first, since only the runtime can tell whether one is sound.
        for part, tensors, ranks in sorted(moves, key=lambda move: move[0].name != "ledger"):
            chunks = self._chunks(part, tensors, ranks)
            if part.name == "ledger":
                self._write_ledger(part, chunks)
                continue
            for row, column, words in chunks:
                self.write_own(part, row, column, words)

    def write_own(self, part: Part, row: int, column: int, words: Tensor) -> None:
        """Takes what this rank holds of a rectangle. It needs no other rank."""
        if words.shape[1] < part.width:
            whole = self._held(part, row, row + len(words))
            first = part.columns.start + column
            whole[:, first : first + words.shape[1]] = words
            words = whole
        self._rank.move_part(part.table, part.name, row, words.data_ptr(), words.numel(), True)

    def _held(self, part: Part, first: int, end: int) -> Tensor:
        words = torch.full((end - first, part.width), _NOT_HELD, dtype=torch.int32, device="cpu")
        self._rank.move_part(part.table, part.name, first, words.data_ptr(), words.numel(), False)
        return words

    def _write_ledger(self, part: Part, chunks: Iterator[tuple[int, int, Tensor]]) -> None:
        whole = torch.empty(part.shape, dtype=torch.int32, device="cpu")
        for row, column, words in chunks:
            whole[row : row + len(words), column : column + words.shape[1]] = words
        fault = None
        try:
            self.write_own(part, 0, 0, whole)
        except InputError as error:
            fault = error
        self._agree(fault)

    def _agree(self, fault: InputError | None) -> None:
        if self._group.any(fault is not None):
            raise fault or InputError("another rank refused its tensors", "see its own error")

    def _fault(self, part: Part, tensor: Any) -> InputError | None:
        if not isinstance(tensor, Tensor):
            return InputError(f"{part} is given as a {type(tensor).__name__}, not a tensor")
        if tuple(tensor.size()) != part.shape:
            return InputError(f"{part} has shape {part.shape}, not {tuple(tensor.size())}")
        if tensor.dtype.is_floating_point != part.dtype.is_floating_point:
            return InputError(f"{part} is {part.dtype}, and cannot take {tensor.dtype}")
        for own in own_rectangles(tensor).values():
            for first, end in part.chunks(0, len(own)):
                if not own[first:end].to(part.dtype).isfinite().all():
                    return InputError(f"{part} is given values that are not finite in {part.dtype}")
        return None

    def _sources(self, part: Part, by_rank: Any) -> dict[Rectangle, int | None]:
        """The rank that sends each rectangle, or None if all have it."""
        holders: dict[Rectangle, list[int]] = {}
        for rank, rectangles in enumerate(by_rank):
            for rectangle in rectangles:
                holders.setdefault(rectangle, []).append(rank)
        if sum(rows * columns for _, _, rows, columns in holders) != part.rows * len(part.columns):
            raise InputError(
                f"{part} is split over other ranks than the tables are",
                "load it with torch.distributed.checkpoint",
            )
        # Replicas must be equal even if the ranks' tensors are not, so they get the first rank's.
        sent = self._group.size > 1 and part.table in self._replicated
        return {
            rectangle: ranks[0] if sent or len(ranks) < self._group.size else None
            for rectangle, ranks in holders.items()
        }

    def _chunks(
        self, part: Part, own: dict[Rectangle, Tensor], sources: dict[Rectangle, int | None]
    ) -> Iterator[tuple[int, int, Tensor]]:
        """All of the part, on every rank: a first row, a first column and words."""
        for rectangle, source in sources.items():
            row, column, rows, columns = rectangle
            for first, end in part.chunks(0, rows):
                if rectangle in own:
                    words = words_of(own[rectangle][first:end], part.dtype)
                else:
                    words = torch.empty(end - first, columns, dtype=torch.int32, device="cpu")
                if source is not None:
                    words = self._group.broadcast(words, source)
                yield row + first, column, words


def words_of(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to the table's type first, so that a check has seen the very same values."""
    rows = rows.to("cpu", dtype)
    rows = rows.float() if rows.is_floating_point() else rows
    return rows.clone(memory_format=torch.contiguous_format).view(torch.int32)
