"""Collects the gradients of a backward pass, and applies them once when it ends."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowstow._errors import InputError
from rowstow.torch._inputs import Ids, joined
from rowstow.torch._lanes import ByFeature, Lanes
from rowstow.torch._scaling import current_pass, report, scaler_of
from rowstow.torch._state import State


class FusedOptimizer(torch.optim.Optimizer):
    """The settings of the update that `backward` runs. Its own `step` has nothing left to do."""

    def __init__(self, anchor: Tensor, learning_rate: float, tables: int) -> None:
        super().__init__([anchor], {"lr": learning_rate, "max_gradient": None, "loss_scale": None})
        self.defaults["tables"] = tables

    def rates(self) -> tuple[list[float], float]:
        """Each table's rate, or none for the spec's; and a factor for all."""
        rate, first_rate = float(self.param_groups[0]["lr"]), self.defaults["lr"]
        if first_rate > 0:
            return [], rate / first_rate
        return [rate] * self.defaults["tables"], 1.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()


class _Gradient(NamedTuple):
    """Of one feature in one call."""

    serial: int
    index: int
    ids: Ids
    rows: Tensor


def _in_rows(gradient: Tensor) -> Tensor:
    """A row's elements must be neighbours; its stride may be anything."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient if gradient.stride(1) == 1 else gradient.contiguous()


class Updates:
    def __init__(
        self, lanes: Lanes, state: State, anchor: Tensor, optimizer: FusedOptimizer
    ) -> None:
        self.lanes = lanes
        self.rates = optimizer.rates
        self.accumulating = 0
        self.found_overflow = torch.zeros((), dtype=torch.float32, device=anchor.device)
        self._state = state
        self._anchor = anchor
        self._optimizer = optimizer
        self._hooked = False
        self._warned = False
        #: Of the running pass, and of earlier ones under `accumulate`.
        self._fresh: list[_Gradient] = []
        self._kept: list[_Gradient] = []
        self._pass = -1
        #: Whether the pass asked for the tables' gradient, as `autograd.grad` need not.
        self._reached = False
        #: Whether any of its lookups was made for training.
        self._trains = False
        #: Whether the pass looks ids up again, as a checkpoint does, and so may nest others.
        self._nests = False

    def before_lookup(self) -> None:
        self._state.take_back()
        if not self._hooked and self._anchor.requires_grad:
            # Weak, so that dropping the module frees its tables at once.
            hook = functools.partial(Updates._reach, weakref.ref(self))
            self._anchor.register_post_accumulate_grad_hook(hook)
            self._hooked = True
        if current_pass() < 0:
            self._close()  # a pass that failed left its gradients
        else:
            self._open()
            self._nests = True

    def add(
        self, serial: int, ids: Mapping[int, Ids], gradients: ByFeature, trains: bool, weighs: bool
    ) -> ByFeature:
        """Takes a call's gradients, and with `weighs` returns those of its weights."""
        self._open()
        gradients = {index: _in_rows(gradient) for index, gradient in gradients.items()}
        if trains:
            self._trains = True
            self._fresh += [_Gradient(serial, i, ids[i], g) for i, g in gradients.items()]
        if not weighs:
            return {}
        if not self.lanes.holds(serial):
            self.lanes.repeat(ids)
        return self.lanes.weight_gradients(gradients)

    def discard_kept(self) -> None:
        self._kept = []

    @staticmethod
    def _reach(owner: weakref.ref[Updates], _: Tensor) -> None:
        if (updates := owner()) is not None:
            updates._reached = True

    def _open(self) -> None:
        number = current_pass()
        if number != self._pass and not self._nests:
            self._close()
            self._pass = number
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _close(self) -> None:
        self._fresh, self._pass = [], -1
        self._reached = self._trains = self._nests = False

    def _end_pass(self) -> None:
        fresh, number, due = self._fresh, self._pass, self._reached and self._trains
        self._close()
        if not due:
            return
        # In the order of the calls, whatever order autograd took.
        fresh.sort(key=lambda gradient: gradient.serial)
        self._state.take_back()
        with torch.no_grad():
            if self.accumulating:
                # Copies, since the caller may fill the same tensors with the next batch.
                self._kept += [g._replace(ids=joined([g.ids]), rows=g.rows.clone()) for g in fresh]
                self.lanes.release()
            else:
                self._apply(self._hold(fresh), scaler_of(number))

    def _hold(self, fresh: list[_Gradient]) -> ByFeature:
        """Makes the runtime hold the ids of all gradients, and returns their rows."""
        kept, self._kept = self._kept, []
        if not kept and fresh and fresh[0].serial == fresh[-1].serial:
            rows = {gradient.index: gradient.rows for gradient in fresh}
            if len(rows) == len(fresh) and self.lanes.holds(fresh[0].serial):
                return rows
        by_feature: dict[int, list[_Gradient]] = {}
        for gradient in kept + fresh:
            by_feature.setdefault(gradient.index, []).append(gradient)
        ids, rows = {}, {}
        for index, parts in by_feature.items():
            alone = len(parts) == 1
            ids[index] = parts[0].ids if alone else joined([part.ids for part in parts])
            rows[index] = parts[0].rows if alone else torch.cat([part.rows for part in parts])
        self.lanes.repeat(ids)
        return rows

    def _apply(self, rows: ByFeature, scaler: Any) -> None:
        optimizer, device = self._optimizer, self._anchor.device
        settings = optimizer.param_groups[0]
        scale = settings["loss_scale"]
        if scale is not None:
            if not isinstance(scale, Tensor) and not 0 < scale < math.inf:
                raise InputError(f"loss_scale is {scale}, and must be finite and above 0")
            scale = torch.as_tensor(scale, dtype=torch.float32, device=device)
        elif scaler is not None:
            scale = scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        if scale is not None:
            self.found_overflow = torch.zeros_like(self.found_overflow)

        rejected = self.lanes.rank.backward(
            self.lanes.rows(rows),
            *self.rates(),
            settings["max_gradient"],
            0 if scale is None else scale.data_ptr(),
            0 if scale is None else self.found_overflow.data_ptr(),
            self.lanes.stream(),
        )
        self.lanes.finished()
        optimizer._opt_called = True  # or a scheduler warns that it runs before the optimizer

        if scale is not None and self._anchor.grad is not None:
            # As a plain table's gradient would, this makes its optimizer skip the dense model too.
            self._anchor.grad.copy_(torch.where(self.found_overflow > 0, math.inf, 0.0))
            if scaler is not None:
                report(scaler, self._anchor.grad.clone())
        if rejected and not self._warned:
            self._warned = True
            warnings.warn(
                "rowstow left some weights as they were, because their update was not finite;"
                " see rejected_values in counters()",
                RuntimeWarning,
                stacklevel=2,
            )
