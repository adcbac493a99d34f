"""Takes each call through the runtime: as a prefetched batch, as the next one, or prepended.

A batch may be the prefetched one on some ranks and not on others. So the ranks meet before they
choose, take a lane only if it is open to all, and always have queues of one length.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from rowstow import _core
from rowstow._errors import BatchError, BatchTooLarge
from rowstow.torch._expected import Expected
from rowstow.torch._inputs import Feature, Ids, Request
from rowstow.torch._meeting import Errand, meet

#: After this many calls for other ids, the loop that prefetched is taken to have stopped.
_PATIENCE = 8
_NO_IDS = (0, 0, 8, 0, 0, 8, 0, 0)

ByFeature = dict[int, Tensor]


@dataclass
class _Rest:
    """The outputs of a prefetched batch that no call has taken yet."""

    batch: Expected
    outputs: ByFeature
    serial: int


class Lanes:
    def __init__(
        self, rank: _core.Rank, ranks: int, features: Sequence[Feature], device: torch.device
    ) -> None:
        self.rank = rank
        self._ranks = ranks
        self.oversize_batches = 0
        self._features = features
        self.device = device
        self._queue: deque[Expected] = deque()
        self._strays = 0
        self._rest: _Rest | None = None
        self._serial = 0
        #: The lookup that the runtime holds for its gradient: its number, and its ids.
        self._held: tuple[int, Mapping[int, Ids]] | None = None
        self._admits_keys = bool(rank.hashed_tables())

    def stream(self) -> int:
        if self.device.type == "cpu":
            return 0
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def meet(self, errand: Errand, *open_here: bool) -> list[bool]:
        """Whether each choice is open on all ranks."""
        while (facts := meet(self.rank, self._ranks, errand, *map(int, open_here))) is None:
            # Other ranks came to prefetch. All give their queues up, and with them every choice.
            self._drop_queue()
            open_here = (False,) * len(open_here)
        return [all(ranks) for ranks in facts]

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
        self.meet(Errand.STATE)
        self.release()
        self._rest = None
        self._drop_queue()

    def expect(self, batches: Sequence[Expected]) -> None:
        """Makes these the batches in flight, as far as all ranks have some."""
        queue = list(self._queue)
        unused = int(bool(queue) and queue[0] is not batches[0])
        follows = queue[unused:] == batches[: len(queue) - unused]
        facts = meet(self.rank, self._ranks, Errand.PREFETCH, unused, int(follows), len(batches))
        if facts is None:
            self._drop_queue()
            return
        self.release()
        self._rest, self._strays = None, 0
        if len(set(facts[0])) > 1 or not all(facts[1]):
            self._restart()
        elif unused:
            self._queue.popleft()
            try:
                self.rank.skip(self.stream())
            except BatchError:
                self._restart()  # no call asked for that batch
        for batch in batches[len(self._queue) : min(facts[2])]:
            self._enqueue(batch)

    def look_up(self, call: Request, training: bool, repeats: bool) -> tuple[ByFeature, int]:
        """The call's outputs, and the number of the lookup that made them. It `repeats` if its ids
        have been looked up for training before."""

        def serves(batch: Expected) -> bool:
            admits_alike = batch.training == (training and not repeats)
            return (admits_alike or not self._admits_keys) and batch.holds(call)

        rest = self._rest
        call = replace(call, repeats=repeats)
        in_rest, in_queue = self.meet(
            Errand.LOOKUP,
            rest is not None and call.ids.keys() <= rest.outputs.keys() and serves(rest.batch),
            bool(self._queue) and serves(self._queue[0]),
        )
        if rest is None or not in_rest:
            self.release()
            self._serial += 1
            if not in_queue:
                return self._look_up_alone(call, training), self._serial
            batch = self._queue.popleft()
            try:
                outputs = self._look_up_next(batch.request, batch.training)
            except BatchError:
                # The fault may lie in a feature that this call does not ask for.
                return self._look_up_alone(call, training), self._serial
            rest = self._rest = _Rest(batch, outputs, self._serial)
        return {index: rest.outputs.pop(index) for index in call.ids}, rest.serial

    def repeat(self, ids: Mapping[int, Ids]) -> None:
        """Makes the runtime hold ids that were looked up before, for their gradient."""
        self.release()
        self._hand_over(Request(dict(ids), repeats=True), training=True, prepend=True)
        self.rank.forward([], self.stream())
        self._serial += 1
        self._held = self._serial, ids

    def weight_gradients(self, gradients: ByFeature) -> ByFeature:
        """Of the held lookup's weights, by feature."""
        assert self._held is not None
        ids = self._held[1]
        order = sorted(ids)
        starts = [0, *accumulate(len(ids[index].values) for index in order)]
        result = torch.empty(starts[-1] + 1, dtype=torch.float32, device=self.device)
        self.rank.weight_gradients(self.rows(gradients), result.data_ptr(), self.stream())
        return {index: result[starts[i] : starts[i + 1]] for i, index in enumerate(order)}

    def finished(self) -> None:
        """The runtime has updated the rows of the held lookup."""
        self._held = self._rest = None

    def keep_for_stream(self, *tensors: Tensor | None) -> None:
        """They may come from another stream, whose next tensors must not take their memory yet."""
        if self.device.type != "cpu":
            for tensor in tensors:
                if tensor is not None:
                    tensor.record_stream(torch.cuda.current_stream(self.device))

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
                self.keep_for_stream(*ids[:3])
        self.rank.hand_over(features, training, request.repeats, prepend, self.stream())

    def _enqueue(self, batch: Expected) -> None:
        self._hand_over(batch.request, batch.training, prepend=False)
        self._queue.append(batch)

    def _restart(self) -> None:
        self.rank.recover()
        self._queue.clear()
        self._held = None

    def _drop_queue(self) -> None:
        if self._queue:
            self.release()
            self._restart()

    def _look_up_alone(self, call: Request, training: bool) -> ByFeature:
        self._strays += 1
        if self._strays > _PATIENCE:
            self._drop_queue()
        try:
            if self._queue:
                return self._look_up_prepended(call, training)
            self._hand_over(call, training, prepend=False)
            return self._look_up_next(call, training)
        except BatchError as refusal:
            raise call.error or refusal from None

    def _look_up_next(self, request: Request, training: bool) -> ByFeature:
        try:
            return self._forward(request, training)
        except BatchError as refusal:
            later = list(self._queue)
            self._restart()
            try:
                if not isinstance(refusal, BatchTooLarge):
                    raise
                self.oversize_batches += 1
                return self._look_up_prepended(request, training)
            finally:
                # Only now, since a prepended batch fills the caches only if it is alone.
                for batch in later:
                    self._enqueue(batch)

    def _look_up_prepended(self, request: Request, training: bool) -> ByFeature:
        self._hand_over(request, training, prepend=True)
        return self._forward(request, training)

    def _forward(self, request: Request, training: bool) -> ByFeature:
        outputs = {}
        for index, ids in request.ids.items():
            feature = self._features[index]
            rows = ids.values.numel() if feature.sequence else ids.samples()
            outputs[index] = torch.empty(
                rows, feature.columns, dtype=feature.dtype, device=self.device
            )
        self.rank.forward(self.rows(outputs), self.stream())
        if training:
            self._held = self._serial, request.ids
        return outputs
