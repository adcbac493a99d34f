"""Takes each call through the runtime: as a prefetched batch, as the next one, or prepended.

Every choice here follows from the order of calls, or from a refusal that all ranks hear of. So
the ranks choose alike, and make the same exchanges.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from rowstow import _core
from rowstow._errors import BatchError, BatchTooLarge
from rowstow.torch._inputs import Feature, Ids, Request

#: After this many calls for other ids, the loop that prefetched is taken to have stopped.
_PATIENCE = 8
_NO_IDS = (0, 0, 8, 0, 0, 8, 0, 0)

ByFeature = dict[int, Tensor]


def _versions(source: Sequence[Tensor | None]) -> list[int]:
    return [t._version for t in source if isinstance(t, Tensor) and not t.is_inference()]


class Expected:
    """A batch that a loader has made, and that the module is likely to be called with."""

    def __init__(self, request: Request, training: bool) -> None:
        self.request = request
        self.training = training
        self._versions = {index: _versions(source) for index, source in request.sources.items()}

    def holds(self, call: Request) -> bool:
        """Whether the call gives some of the very same tensors, unchanged."""
        for index, source in call.sources.items():
            own = self.request.sources.get(index, ())
            if list(map(id, own)) != list(map(id, source)):
                return False
            if _versions(own) != self._versions[index]:
                return False
        return bool(call.sources) or self.request.error is not None


@dataclass
class _Rest:
    """The outputs of a prefetched batch that no call has taken yet."""

    batch: Expected
    outputs: ByFeature
    serial: int


class Lanes:
    def __init__(self, rank: _core.Rank, features: Sequence[Feature], device: torch.device) -> None:
        self.rank = rank
        self.oversize_batches = 0
        self._features = features
        self._device = device
        self._queue: deque[Expected] = deque()
        self._strays = 0
        self._rest: _Rest | None = None
        self._serial = 0
        #: The lookup that the runtime holds for its gradient: its number, and its ids.
        self._held: tuple[int, Mapping[int, Ids]] | None = None

    def stream(self) -> int:
        if self._device.type == "cpu":
            return 0
        return int(torch.cuda.current_stream(self._device).cuda_stream)

    @property
    def busy(self) -> bool:
        """Whether a lookup waits for its gradient."""
        return self._held is not None

    def holds(self, serial: int) -> bool:
        return self._held is not None and self._held[0] == serial

    def release(self) -> None:
        """Lets go of the held lookup. Its gradient can still come, with its ids."""
        if self._held is not None:
            self._held = None
            self.rank.skip(self.stream())

    def forget_outputs(self) -> None:
        """The weights are about to change."""
        self._rest = None

    def clear(self) -> None:
        """Leaves nothing in flight. A loader hands its batches over again."""
        self.release()
        self._rest = None
        if self._queue:
            self._restart()

    def expect(self, batches: Sequence[Expected]) -> None:
        """Makes these the batches in flight."""
        self.release()
        self._rest, self._strays = None, 0
        if self._queue and self._queue[0] is not batches[0]:
            self._queue.popleft()
            try:
                self.rank.skip(self.stream())
            except BatchError:
                self._restart()  # no call asked for that batch
        if list(self._queue) != batches[: len(self._queue)]:
            self._restart()
        for batch in batches[len(self._queue) :]:
            self._enqueue(batch)

    def look_up(self, call: Request, training: bool) -> tuple[ByFeature, int]:
        """The call's outputs, and the number of the lookup that made them."""
        rest = self._rest
        if rest is None or not (
            call.sources.keys() <= rest.outputs.keys() and rest.batch.holds(call)
        ):
            self.release()
            self._serial += 1
            if not self._queue or not self._queue[0].holds(call):
                return self._look_up_alone(call, training), self._serial
            batch = self._queue.popleft()
            outputs = self._look_up_next(batch.request, batch.training, call)
            rest = self._rest = _Rest(batch, outputs, self._serial)
        if call.error is not None:
            raise call.error
        return {index: rest.outputs.pop(index) for index in call.ids}, rest.serial

    def repeat(self, ids: Mapping[int, Ids]) -> None:
        """Makes the runtime hold ids that were looked up before, for their gradient."""
        self.release()
        self._hand_over(Request(dict(ids)), training=True, prepend=True)
        self.rank.forward([], self.stream())
        self._serial += 1
        self._held = self._serial, ids

    def weight_gradients(self, gradients: ByFeature) -> ByFeature:
        """Of the held lookup's weights, by feature."""
        assert self._held is not None
        ids = self._held[1]
        order = sorted(ids)
        starts = [0, *accumulate(len(ids[index].values) for index in order)]
        result = torch.empty(starts[-1] + 1, dtype=torch.float32, device=self._device)
        self.rank.weight_gradients(self.rows(gradients), result.data_ptr(), self.stream())
        return {index: result[starts[i] : starts[i + 1]] for i, index in enumerate(order)}

    def finished(self) -> None:
        """The runtime has updated the rows of the held lookup."""
        self._held = self._rest = None

    def rows(self, tensors: ByFeature) -> list[tuple[int, int]]:
        rows = [(0, 0)] * len(self._features)
        for index, tensor in tensors.items():
            rows[index] = tensor.data_ptr(), tensor.stride(0) * tensor.element_size()
        return rows

    def _hand_over(self, request: Request, training: bool, prepend: bool) -> None:
        features = None
        if request.error is None:
            features = [_NO_IDS] * len(self._features)
            for index, ids in request.ids.items():
                features[index] = ids.addresses()
        self.rank.hand_over(features, training, prepend, self.stream())

    def _enqueue(self, batch: Expected) -> None:
        self._hand_over(batch.request, batch.training, prepend=False)
        self._queue.append(batch)

    def _restart(self) -> None:
        self.rank.recover()
        self._queue.clear()

    def _look_up_alone(self, call: Request, training: bool) -> ByFeature:
        self._strays += 1
        if self._queue and self._strays > _PATIENCE:
            self._restart()
        if self._queue:
            return self._look_up_prepended(call, training, call)
        self._hand_over(call, training, prepend=False)
        return self._look_up_next(call, training, call)

    def _look_up_next(self, request: Request, training: bool, call: Request) -> ByFeature:
        try:
            return self._forward(request, training)
        except BatchError as refusal:
            later = list(self._queue)
            self._restart()
            try:
                if not isinstance(refusal, BatchTooLarge):
                    raise call.error or request.error or refusal from None
                self.oversize_batches += 1
                return self._look_up_prepended(request, training, call)
            finally:
                # Only now, since a prepended batch fills the caches only if it is alone.
                for batch in later:
                    self._enqueue(batch)

    def _look_up_prepended(self, request: Request, training: bool, call: Request) -> ByFeature:
        try:
            self._hand_over(request, training, prepend=True)
        except BatchError as refusal:
            raise call.error or request.error or refusal from None
        return self._forward(request, training)

    def _forward(self, request: Request, training: bool) -> ByFeature:
        outputs = {}
        for index, ids in request.ids.items():
            feature = self._features[index]
            rows = ids.values.numel() if feature.sequence else ids.samples()
            outputs[index] = torch.empty(
                rows, feature.columns, dtype=feature.dtype, device=self._device
            )
        self.rank.forward(self.rows(outputs), self.stream())
        if training:
            self._held = self._serial, request.ids
        return outputs
