"""The commands plan, check, explain and diff. A spec or a plan may be given as a dict or a path."""

from __future__ import annotations

import json
from collections.abc import Callable

from rowstow import _core
from rowstow._answers import Diff, Evaluation, Explanation
from rowstow._errors import Fix, InputError, NoPlanError
from rowstow._plan import Plan, PlanLike, as_plan
from rowstow._spec import SpecLike, as_spec

Progress = Callable[[str, float], object]


def plan(
    spec: SpecLike,
    *,
    old_plan: PlanLike | None = None,
    tolerance: float | None = None,
    proposer: str = "auto",
    effort: float = 1,
    seed: int = 0,
    threads: int = 0,
    progress: Progress | None = None,
) -> Plan:
    """The best plan found, which has passed the checker. Raises NoPlanError if there is none.

    With `old_plan` it moves as few bytes as it can, and costs at most `1 + tolerance` (1.05) times
    a fresh plan. `progress` gets the stage and the share done; an exception in it cancels.
    """
    spec = as_spec(spec)
    search = _core.Search(proposer, effort, seed, threads, progress)
    if old_plan is not None:
        found, rendered = _core.replan(spec._handle, as_plan(old_plan)._handle, tolerance, search)
    elif tolerance is not None:
        raise InputError("tolerance is for re-planning", "also give old_plan")
    else:
        found, rendered = _core.plan(spec._handle, search)
    if found is None:
        result = json.loads(rendered.json)
        fixes = [Fix(**fix) for fix in result["fixes"]]
        raise NoPlanError(result["reason"], result["status"], fixes)
    return Plan(found, spec, rendered.text)


def check(spec: SpecLike, plan: PlanLike) -> Evaluation:
    """Validates and rates any plan. An invalid one is an answer, not an exception."""
    return Evaluation(_core.check(as_spec(spec)._handle, as_plan(plan)._handle))


def explain(spec: SpecLike, plan: PlanLike, table: str | None = None) -> Explanation:
    """What bounds the plan's cost, or why the other options of "name" or "module.name" lost."""
    return Explanation(_core.explain(as_spec(spec)._handle, as_plan(plan)._handle, table or ""))


def diff(
    spec: SpecLike, old_plan: PlanLike, new_plan: PlanLike, *, old_spec: SpecLike | None = None
) -> Diff:
    """What changes, and what must move. `old_spec` is by default the old plan's own, or `spec`."""
    spec, old_plan = as_spec(spec), as_plan(old_plan)
    before = (old_plan._spec or spec) if old_spec is None else as_spec(old_spec)
    new = as_plan(new_plan)
    return Diff(_core.diff(before._handle, old_plan._handle, spec._handle, new._handle))
