"""What the planner says of a plan. Each prints as its command does, and holds its `--json`."""

from __future__ import annotations

import json

from rowstow import _core
from rowstow._documents import Json


class Printable:
    def __init__(self, rendered: _core.Rendered) -> None:
        self._json = rendered.json
        self._text = rendered.text
        self._document = self.to_dict()

    def to_dict(self) -> Json:
        """The document of the command's `--json`."""
        return dict(json.loads(self._json))

    def __repr__(self) -> str:
        return self._text.rstrip("\n")


class Evaluation(Printable):
    """Whether a plan is valid, and what it is predicted to cost."""

    @property
    def valid(self) -> bool:
        return bool(self._document["valid"])

    @property
    def faults(self) -> list[str]:
        return list(self._document["faults"])

    @property
    def cost_ms(self) -> float | None:
        """Embedding work per step. None if the shards are at fault, not just too large."""
        cost: float | None = self._document["cost_ms"]
        return cost

    @property
    def step_ms(self) -> float | None:
        """The whole step, with the dense model. None where `cost_ms` is."""
        step: float | None = self._document["step_ms"]
        return step

    @property
    def ranks(self) -> list[Json]:
        """Each rank's time and memory."""
        return list(self._document.get("ranks", []))


class Explanation(Evaluation):
    @property
    def bottleneck(self) -> str | None:
        """What bounds the slowest rank, in words."""
        reason: str | None = self._document.get("bottleneck", {}).get("reason")
        return reason

    @property
    def runners_up(self) -> list[Json]:
        """The other options of the table that was asked about, each with the `reason` it lost."""
        return list(self._document.get("runners_up", []))


class Diff(Printable):
    @property
    def moved_bytes(self) -> int | None:
        """Weights and optimizer state that change rank. None if the new shards are at fault."""
        moved: int | None = self._document["moved_bytes"]
        return moved

    @property
    def tables(self) -> list[Json]:
        """The tables that differ, those that move most first."""
        return list(self._document.get("tables", []))
