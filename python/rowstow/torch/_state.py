"""Whole tables and their state as tensors in id order, whatever the plan."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowstow import _core
from rowstow._errors import InputError
from rowstow.torch._group import Group
from rowstow.torch._inputs import DTYPES, as_signed, unknown
from rowstow.torch._lanes import Lanes
from rowstow.torch._meeting import Errand
from rowstow.torch._parts import Mover, Part

PROGRESS = "progress"


class _Loan(NamedTuple):
    """A tensor of a state dict, this rank's own memory of it, and that one's checksum then."""

    tensor: Any
    own: Tensor
    checksum: int


def _checksum(own: Tensor) -> int:
    """Not its version, which a write through `data` or NumPy leaves as it is."""
    return zlib.crc32(own.view(-1).view(torch.uint8).numpy())


class State:
    """All ranks call its methods together.

    A state dict's tensors are copies, but PyTorch's users write into them to change the model, as
    `torch.distributed.checkpoint.load` does. So they are on loan until the tables are next used,
    and those that have changed by then are taken back.
    """

    def __init__(self, rank: _core.Rank, lanes: Lanes, group: Group, replicated: set[str]) -> None:
        self.group = group
        self.mover = Mover(rank, group, replicated)
        self._rank = rank
        self._lanes = lanes
        self._hashed = set(rank.hashed_tables())
        #: By part; None stands for the progress.
        self._loans: dict[Part | None, _Loan] = {}
        #: By their keys in a state dict. A key has no dot, which would stand for a submodule.
        self.parts: dict[str, Part] = {}
        self._tables: dict[str, dict[str, Part]] = {}
        for table, (data_type, _, extents) in rank.tables().items():
            types = {"weight": DTYPES[data_type], "ledger": torch.int32}
            escaped = table.replace("%", "%25").replace("/", "%2F").replace(".", "/")
            for name, (rows, width) in extents.items():
                part = Part(table, name, rows, width, types.get(name, torch.float32), range(width))
                self.parts[f"{escaped}/{name}"] = part
                self._tables.setdefault(table, {})[name] = part

    def parts_of(self, table: str) -> dict[str, Part]:
        if table not in self._tables:
            raise unknown("table", table, self._tables)
        return self._tables[table]

    def weights(self, table: str) -> Tensor:
        parts = self.parts_of(table)
        self.take_back()
        self._lanes.meet(Errand.STATE)
        weight = parts["weight"]._replace(dtype=torch.float32)
        if table in self._hashed:
            return self.mover.read_by_id(weight, self.mover.keys(table))
        if "ledger" in parts:
            return self.mover.read_by_id(weight, torch.arange(parts["ledger"].rows, device="cpu"))
        return self.mover.read(weight, 0, weight.rows)

    def keys(self, table: str) -> Tensor:
        self.parts_of(table)
        self.take_back()
        self._lanes.meet(Errand.STATE)
        return self.mover.keys(table)

    def set_weights(self, table: str, weights: Tensor, keys: Tensor | None = None) -> None:
        parts = self.parts_of(table)
        if table in self._hashed:
            self.write({})
            self._lanes.release()
            self._lanes.forget_outputs()
            self.mover.write_by_key(parts["weight"], weights, as_signed(keys))
            return
        if keys is not None:
            raise InputError(f"table {table} takes no keys, since it is not hashed")
        if "ledger" in parts:
            raise InputError(
                f"table {table} is pruned, so ids share rows and some of the weights would be lost",
                "load a state dict or a checkpoint of the pruned table",
            )
        self.write({parts["weight"]: weights})

    def lend(self, part: Part, split: Callable[[Tensor, Part], Any] | None) -> Any:
        """`split` makes the tensor from this rank's share; without it each rank has all rows."""
        if part not in self._loans:
            self._lanes.meet(Errand.STATE)
            split = split if self.group.size > 1 else None
            rows = self.share(part, self.group.rank) if split else (0, part.rows)
            with torch.inference_mode(False):  # whose tensors cannot be written later
                own = self.mover.read(part, *rows)
                self._loans[part] = _Loan(split(own, part) if split else own, own, _checksum(own))
        return self._loans[part].tensor

    def share(self, part: Part, rank: int) -> tuple[int, int]:
        """The rows that `torch.chunk` gives the rank."""
        most = -(-part.rows // self.group.size)
        return min(rank * most, part.rows), min((rank + 1) * most, part.rows)

    def take_back(self) -> None:
        if self._loans:
            self.write({})

    def write(self, given: Mapping[Part | None, Any]) -> None:
        """Also takes back the loans. No weight changes unless all tensors are sound."""
        self._lanes.meet(Errand.STATE)
        loans, self._loans = self._loans, {}
        changed = [_checksum(loan.own) != loan.checksum for loan in loans.values()]
        changed = self.group.largest(torch.tensor([*changed, 0], dtype=torch.int32, device="cpu"))
        taken = zip(loans.items(), changed.tolist(), strict=False)
        given = {**{part: loan.tensor for (part, loan), has in taken if has}, **given}
        if not given:
            return
        progress = given.get(None)
        if progress is not None and progress.shape != (3,):
            raise InputError(f"{PROGRESS} must be the step, the skipped steps and the seed")
        self._lanes.release()
        self._lanes.forget_outputs()
        self.mover.write([(part, tensor) for part, tensor in given.items() if part is not None])
        if progress is not None:
            self._rank.set_progress(*progress.tolist())

    def save(self) -> dict[str, Tensor]:
        """On several ranks each tensor is split by rows, for `torch.distributed.checkpoint`."""
        tensors = {key: self.lend(part, self.distributed) for key, part in self.parts.items()}
        if None not in self._loans:
            with torch.inference_mode(False):
                progress = torch.tensor(self._rank.progress(), device="cpu")
            self._loans[None] = _Loan(progress, progress, _checksum(progress))
        return {PROGRESS: self._loans[None].tensor, **tensors}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Takes the keys that there are."""
        for key, part in self.parts.items():
            if part.name == "weight":
                ledger = key.removesuffix("weight") + "ledger"
                self._check_ledger(part.table, key in saved, ledger in saved)
        known = {PROGRESS: None, **self.parts}
        self.write({part: saved[key] for key, part in known.items() if key in saved})

    def _check_ledger(self, table: str, has_weights: bool, has_ledger: bool) -> None:
        """Only the ledger says whose each row is, so either alone would mix the rows up."""
        if table in self._hashed and has_weights != has_ledger:
            raise InputError(
                f"table {table} is hashed, so its weight and its ledger load only together",
                "load both, or give set_weights the weights and their keys",
            )
        if has_weights and has_ledger and "ledger" not in self._tables[table]:
            raise InputError(
                f"table {table} was saved hashed or pruned, so its rows are not in id order",
                "keep its `hashing` or `pruning`",
            )

    @cached_property
    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self.group.handle, "cpu")

    def distributed(self, own: Tensor, part: Part) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        shape, stride = torch.Size(part.shape), (*part.shape[1:], 1)
        return DTensor.from_local(own, self._mesh, [Shard(0)], shape=shape, stride=stride)
