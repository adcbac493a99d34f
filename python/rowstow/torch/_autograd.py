"""A lookup as a node of autograd's graph, and as an operator for `torch.compile`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rowstow.torch._inputs import Feature, Ids, Reader, Request
from rowstow.torch._updates import Updates


class Engine:
    """What a lookup needs. A compiled graph can hold only its number."""

    _numbers = itertools.count()
    _live: ClassVar[weakref.WeakValueDictionary[int, Engine]] = weakref.WeakValueDictionary()

    def __init__(self, reader: Reader, updates: Updates) -> None:
        self.reader = reader
        self.updates = updates
        self.number = next(self._numbers)
        self._live[self.number] = self

    @classmethod
    def numbered(cls, number: int) -> Engine:
        return cls._live[number]

    def look_up(self, request: Request, training: bool) -> tuple[list[Tensor], int]:
        repeats = self.updates.before_lookup()
        outputs, serial = self.updates.lanes.look_up(request, training, repeats)
        return list(outputs.values()), serial


class Lookup(torch.autograd.Function):
    """Its tensors are the anchor, which stands for the tables, and the weights that are learned."""

    @staticmethod
    def forward(
        ctx: Any, engine: Engine, request: Request, trains: bool, _anchor: Tensor, *_weights: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, ctx.serial = engine.look_up(request, trains)
        ctx.engine, ctx.ids, ctx.trains = engine, request.ids, trains
        ctx.learned = learned_weights(request)
        ctx.set_materialize_grads(False)
        # So that autograd refuses the backward pass if they have been overwritten.
        ctx.save_for_backward(
            *(t for ids in request.ids.values() for t in ids[:3] if t is not None)
        )
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        given = {i: g for i, g in zip(ctx.ids, gradients, strict=True) if g is not None}
        weighed = ctx.engine.updates.add(ctx.serial, ctx.ids, given, ctx.trains, bool(ctx.learned))
        anchor = torch.zeros(1, device=ctx.engine.reader.device) if ctx.trains else None
        return None, None, None, anchor, *(weighed[index] for index in ctx.learned)


def learned_weights(request: Request) -> dict[int, Tensor]:
    return {
        index: ids.weights
        for index, ids in request.ids.items()
        if ids.weights is not None and ids.weights.requires_grad
    }


_TAGS = (torch.Tag.cudagraph_unsafe,)

# The operators take all the tensors of a batch in one list, and how many of them each name has.


def _read(engine: Engine, names: str, counts: Sequence[int], tensors: Sequence[Tensor]) -> Request:
    rest = iter(tensors)
    given = (tuple(itertools.islice(rest, count)) for count in counts)
    parts = zip(names.split("\n"), given, strict=True)
    return engine.reader.read({name: part if len(part) > 1 else part[0] for name, part in parts})


@torch.library.custom_op("rowstow::look_up", mutates_args=(), tags=_TAGS)
def _look_up(
    engine: int,
    names: str,
    counts: list[int],
    tensors: list[Tensor],
    anchor: Tensor,
    trains: bool,
    shapes: list[int],
) -> list[Tensor]:
    found = Engine.numbered(engine)
    outputs, serial = found.look_up(_read(found, names, counts, tensors), trains)
    return [*outputs, torch.tensor(serial, device="cpu")]


_TYPES = [torch.float32, torch.float16, torch.bfloat16]


@_look_up.register_fake
def _outputs_like(
    engine: int,
    names: str,
    counts: list[int],
    tensors: list[Tensor],
    anchor: Tensor,
    trains: bool,
    shapes: list[int],
) -> list[Tensor]:
    outputs = []
    for first in range(0, len(shapes), 4):
        counted, extra, columns, kind = shapes[first : first + 4]
        rows = tensors[counted].numel() - extra
        outputs.append(anchor.new_empty(rows, columns, dtype=_TYPES[kind]))
    return [*outputs, torch.empty((), dtype=torch.int64, device="cpu")]


@torch.library.custom_op("rowstow::add_gradients", mutates_args=(), tags=_TAGS)
def _add_gradients(
    engine: int,
    names: str,
    counts: list[int],
    tensors: list[Tensor],
    anchor: Tensor,
    trains: bool,
    serial: Tensor,
    gradients: list[Tensor | None],
    learned: list[int],
) -> list[Tensor]:
    found = Engine.numbered(engine)
    request = _read(found, names, counts, tensors)
    # Copies, since a compiled graph may reuse its buffers before the pass ends.
    ids = {index: _copied(own) for index, own in request.ids.items()}
    given = {i: g.clone() for i, g in zip(ids, gradients, strict=True) if g is not None}
    weighed = found.updates.add(int(serial), ids, given, trains, bool(learned))
    results = [torch.zeros_like(anchor)]
    ends = list(itertools.accumulate(counts))
    for position in learned:
        result = tensors[position].new_zeros(tensors[position].shape)
        for index in found.reader.by_name[names.split("\n")[ends.index(position + 1)]]:
            result += weighed[index]
        results.append(result)
    return results


def _copied(ids: Ids) -> Ids:
    values, offsets, weights = (None if t is None else t.clone() for t in ids[:3])
    return Ids(values, offsets, weights)


@_add_gradients.register_fake
def _gradients_like(
    engine: int,
    names: str,
    counts: list[int],
    tensors: list[Tensor],
    anchor: Tensor,
    trains: bool,
    serial: Tensor,
    gradients: list[Tensor | None],
    learned: list[int],
) -> list[Tensor]:
    return [torch.empty_like(anchor), *(tensors[i].new_empty(tensors[i].shape) for i in learned)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *ctx.described, tensors, anchor, ctx.trains, _ = inputs
    ctx.learned = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(anchor, output[-1], *tensors)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    anchor, serial, *tensors = ctx.saved_tensors
    of_anchor, *of_weights = _add_gradients(
        *ctx.described, tensors, anchor, ctx.trains, serial, gradients[:-1], ctx.learned
    )
    by_position = dict(zip(ctx.learned, of_weights, strict=True))
    of_tensors = [by_position.get(i) for i in range(len(tensors))]
    return None, None, None, of_tensors, of_anchor, None, None


_look_up.register_autograd(_differentiate, setup_context=_keep)
# The other ranks wait for a lookup, so it must not be dropped or moved even if it is empty here.
_look_up.register_effect(torch.library.EffectType.ORDERED)


def traceable(batch: Any, features: dict[str, list[Feature]]) -> bool:
    """Whether the operator can take the batch. Anything else breaks the graph, and runs eagerly."""
    if not isinstance(batch, dict) or not batch:
        return False
    for name, given in batch.items():
        parts = given if isinstance(given, (tuple, list)) else (given,)
        if name not in features or "\n" in name or not 1 <= len(parts) <= 3:
            return False
        if not all(isinstance(part, Tensor) and part.dim() == 1 for part in parts):
            return False
    return True


def traced_look_up(
    engine: int, batch: Any, features: dict[str, list[Feature]], anchor: Tensor, trains: bool
) -> dict[str, Tensor]:
    tensors: list[Tensor] = []
    counts, keys, shapes = [], [], []
    for name, given in batch.items():
        parts = list(given) if isinstance(given, (tuple, list)) else [given]
        for feature in features[name]:
            # Its rows are counted by its ids, or by its offsets, which are one more.
            extra = 0 if feature.sequence or len(parts) == 1 else 1
            shapes += [len(tensors) + extra, extra, feature.columns, _TYPES.index(feature.dtype)]
            keys.append(feature.key)
        counts.append(len(parts))
        tensors += parts
    outputs = _look_up(engine, "\n".join(batch), counts, tensors, anchor, trains, shapes)
    return dict(zip(keys, outputs[:-1], strict=True))
