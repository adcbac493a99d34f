"""The ranks meet before each exchange, since what one of them sees must not decide its messages."""

from __future__ import annotations

from enum import Enum

from rowstow import _core
from rowstow._errors import InputError


class Errand(Enum):
    """What a rank has come for. Only the first may be left undone."""

    PREFETCH = "prefetching"
    LOOKUP = "a lookup"
    WEIGHTS_GRADIENT = "the gradient of its ids' weights"
    UPDATE = "an update"
    SCALED_UPDATE = "an update under loss scaling"
    STATE = "reading or writing weights"


def meet(rank: _core.Rank, ranks: int, errand: Errand, *facts: int) -> list[tuple[int, ...]] | None:
    """Each fact as every rank has it; None if only some ranks have come to prefetch."""
    if ranks == 1:
        return [(fact,) for fact in facts]
    words = [text.split() for text in rank.all_gather(" ".join([errand.name, *map(str, facts)]))]
    errands = [Errand[own[0]] for own in words]
    if Errand.PREFETCH in errands and len(set(errands)) > 1:
        return None
    for other, theirs in enumerate(errands):
        if theirs is not errands[0]:
            raise InputError(
                f"rank 0 has come to {errands[0].value}, but rank {other} to {theirs.value}",
                "all ranks must use the tables in the same order; one without samples gives an"
                " empty batch, and calls backward on its outputs",
            )
    return list(zip(*(map(int, own[1:]) for own in words), strict=True))
