"""The ranks of a process group, as the runtime and its state need them."""

from __future__ import annotations

from collections import Counter
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rowstow import _core
from rowstow._errors import InputError

#: Far from the tags that a trainer's own messages are likely to have.
_FIRST_TAG = 0x726F0000

Messages = list[tuple[int, memoryview]]


def default_group() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class Group:
    """One rank alone if there is no process group."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.handle = group
        self.rank: int = 0 if group is None else dist.get_rank(group)
        if self.rank < 0:
            raise InputError("this process is not a member of the process group")
        self.size: int = 1 if group is None else dist.get_world_size(group)
        backends = "" if self.size == 1 else str(dist.get_backend_config(group))
        self._nccl = device.type == "cuda" and "cuda:nccl" in backends
        if self.size > 1 and not self._nccl and "cpu:" not in backends:
            raise InputError(
                f"the process group's backend, {backends}, cannot serve tables on {device}",
                "use gloo, or nccl with the tables on a GPU",
            )
        #: Where the tensors that the group moves must be.
        self._place = device if self._nccl else torch.device("cpu")

    def link(self) -> object:
        """What the runtime exchanges through: nothing, a communicator of its own, or this group."""
        if self.size == 1:
            return None
        if not self._nccl:
            return self._exchange
        shared = [_core.nccl_id() if self.rank == 0 else None]
        dist.broadcast_object_list(shared, self._global(0), self.handle, self._place)
        return shared[0]

    def _global(self, rank: int) -> int:
        return int(dist.get_global_rank(self.handle, rank))

    def _exchange(self, sends: Messages, receives: Messages, timeout: float) -> None:
        works = []
        for start, messages in ((self.handle.recv, receives), (self.handle.send, sends)):
            earlier: Counter[int] = Counter()
            for peer, memory in messages:
                data = torch.frombuffer(memory, dtype=torch.uint8)
                works.append(start([data], peer, _FIRST_TAG + earlier[peer]))
                earlier[peer] += 1
        for work in works:
            work.wait(timedelta(seconds=timeout))

    def largest(self, words: Tensor) -> Tensor:
        """Element by element, over the ranks."""
        if self.size == 1:
            return words
        words = words.to(self._place)
        dist.all_reduce(words, dist.ReduceOp.MAX, self.handle)
        return words.cpu()

    def any(self, flag: bool) -> bool:
        return bool(self.largest(torch.tensor([flag], dtype=torch.int32, device="cpu")))

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def broadcast(self, words: Tensor, source: int) -> Tensor:
        words = words.to(self._place)
        dist.broadcast(words, self._global(source), self.handle)
        return words.cpu()
