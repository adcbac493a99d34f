"""Sweeps and inverse questions."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from rowstow import _core
from rowstow._answers import Printable
from rowstow._documents import FilePath, Json, dumps, framed, value_text
from rowstow._errors import InputError
from rowstow._plan import Plan
from rowstow._planning import Progress
from rowstow._spec import Spec, SpecLike, as_spec

Goal = Literal["fewest-devices", "cheapest", "least-host-memory", "largest-batch", "max-growth"]


@dataclass(frozen=True)
class Scenario:
    """One variant, planned. It passes if it is feasible and within the limits."""

    name: str
    settings: Json
    feasible: bool
    passes: bool
    reason: str | None
    cost_ms: float | None
    step_ms: float | None
    samples_per_s: float | None
    usd_per_hour: float | None
    pareto: bool
    lost_key_share: float | None
    _study: _core.Study = field(repr=False, compare=False)
    _index: int = field(repr=False, compare=False)

    @cached_property
    def spec(self) -> Spec | None:
        """None if a search tried settings that no valid spec has."""
        handle = self._study.spec(self._index)
        return None if handle is None else Spec._of(handle)

    @cached_property
    def plan(self) -> Plan | None:
        handle = self._study.plan(self._index)
        return None if handle is None else Plan(handle, self.spec)


@dataclass(frozen=True)
class Answer:
    """The answer to `find` under the `given` settings. `confidence` is as in the JSON."""

    summary: str
    given: Json
    best: Scenario | None
    nearest_failure: Scenario | None
    value: float | None
    runners_up: list[Scenario]
    confidence: Json | None
    nearest_impossible: Scenario | None


class Study(Printable):
    """What `whatif` found. With `find`, `scenarios` holds every candidate that was tried."""

    def __init__(self, handle: _core.Study, spec: Spec) -> None:
        super().__init__(handle.render())
        self._handle = handle
        self._spec = spec
        self.warnings: list[str] = self._document["warnings"]
        self.scenarios = [self._scenario(entry) for entry in self._document["scenarios"]]
        self.answers = [self._answer(entry) for entry in self._document["answers"]]

    def _scenario(self, entry: Json) -> Scenario:
        return Scenario(
            name=entry.get("name", ""),
            settings=entry["settings"],
            feasible=entry["feasible"],
            passes=entry["passes"],
            reason=entry.get("reason"),
            cost_ms=entry["cost_ms"],
            step_ms=entry["step_ms"],
            samples_per_s=entry["samples_per_s"],
            usd_per_hour=entry["usd_per_hour"],
            pareto=entry["pareto"],
            lost_key_share=entry.get("lost_key_share"),
            _study=self._handle,
            _index=entry["scenario"] - 1,
        )

    def _answer(self, entry: Json) -> Answer:
        best, nearest, impossible = (
            entry[key] and self.scenarios[entry[key]["scenario"] - 1]
            for key in ("best", "nearest_failure", "nearest_impossible")
        )
        others = [self.scenarios[number - 1] for number in entry["runners_up"]]
        return Answer(
            entry["summary"],
            entry["given"],
            best,
            nearest,
            entry["value"],
            others,
            entry["confidence"],
            impossible,
        )

    def to_csv(self) -> str:
        return self._handle.to_csv()

    def to_html(self) -> str:
        return self._handle.to_html(self._spec._handle)

    def save(self, folder: FilePath) -> None:
        """Writes each scenario's spec and plan, as `--save` does."""
        self._handle.save(folder)

    def _repr_html_(self) -> str:
        return framed(self.to_html())


def _variation(path: str, values: Iterable[object]) -> str:
    if isinstance(values, str):
        return f"{path}={values}"
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise InputError(f"vary[{path!r}] = {values!r}: must be a list of values")
    return f"{path}={','.join(map(value_text, values))}"


def whatif(
    spec: SpecLike,
    *,
    vary: Mapping[str, Iterable[object]] | None = None,
    scenarios: Iterable[Mapping[str, Any]] | FilePath | None = None,
    find: Goal | None = None,
    max_cost_ms: float | None = None,
    min_samples_per_s: float | None = None,
    max_lost_keys: float | None = None,
    yearly_growth: float | None = None,
    years: int | None = None,
    confidence: bool = True,
    prices: Mapping[str, float] | None = None,
    grow: str | None = None,
    max_devices: int | None = None,
    proposer: str = "auto",
    effort: float | None = None,
    seed: int = 0,
    threads: int = 0,
    progress: Progress | None = None,
) -> Study:
    """Plans every combination of `vary` and `scenarios`, or answers `find` for each.

    The arguments are those of `rowstow whatif`; `prices` are US dollars per device and hour, by
    preset. A variation that changed nothing raises a warning.
    """
    spec = as_spec(spec)
    question = _core.Question()
    question.vary = [_variation(path, values) for path, values in (vary or {}).items()]
    question.prices = dict(prices or {})
    question.max_cost_ms = max_cost_ms
    question.min_samples_per_s = min_samples_per_s
    question.max_lost_keys = max_lost_keys
    question.yearly_growth = yearly_growth
    question.confidence = confidence
    question.effort = effort
    if years is not None:
        if yearly_growth is None:
            raise InputError("years is for yearly_growth")
        question.years = years
    if isinstance(scenarios, str | os.PathLike):
        question.load_scenarios(scenarios)
    elif scenarios is not None:
        question.parse_scenarios(dumps(list(scenarios)))
    if find is not None:
        question.find(find)
    if grow is not None:
        if find != "max-growth" and yearly_growth is None:
            raise InputError(
                'grow is for find="max-growth" and yearly_growth', "to sweep growth, use vary"
            )
        question.grow = grow
    if max_devices is not None:
        if find not in ("fewest-devices", "cheapest"):
            raise InputError('max_devices is for find="fewest-devices" and find="cheapest"')
        question.max_devices = max_devices

    search = _core.Search(proposer, 1, seed, threads, progress)
    study = Study(_core.Study(spec._handle, question, search), spec)
    for warning in study.warnings:
        warnings.warn(warning, stacklevel=2)
    return study
