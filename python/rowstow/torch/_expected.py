"""Knows a prefetched batch again when the module is called with it."""

from __future__ import annotations

import torch
from torch import Tensor

from rowstow.torch._inputs import Request


class _Mark:
    """Tells whether a tensor still holds what it did."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        # NumPy writes CPU memory without raising the version, and inference tensors have none.
        self._copy = tensor.detach().clone() if tensor.is_cpu else None
        self._version = None if tensor.is_inference() else tensor._version

    def holds(self) -> bool:
        if self._copy is not None:
            return bool(torch.equal(self._tensor, self._copy))
        return self._version is not None and self._version == self._tensor._version


class Expected:
    """A batch that a loader has made, and that the module is likely to be called with."""

    def __init__(self, request: Request, training: bool) -> None:
        self.request = request
        self.training = training
        sound = () if request.error else request.sources.values()
        tensors = {id(t): t for source in sound for t in source if t is not None}
        self._marks = {key: _Mark(tensor) for key, tensor in tensors.items()}

    def holds(self, call: Request) -> bool:
        """Whether the call is sound, and gives some of the very same tensors, unchanged."""
        if call.error or self.request.error or not call.sources:
            return False
        keys = set()
        for index, source in call.sources.items():
            given = list(map(id, source))
            if given != list(map(id, self.request.sources.get(index, ()))):
                return False
            keys.update(given)
        return all(self._marks[key].holds() for key in keys & self._marks.keys())
