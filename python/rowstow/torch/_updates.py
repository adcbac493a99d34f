"""Collects the gradients of a backward pass, and applies them once when it ends."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rowstow._errors import InputError
from rowstow.torch._anchor import Anchor
from rowstow.torch._inputs import Ids, joined
from rowstow.torch._lanes import ByFeature, Lanes
from rowstow.torch._meeting import Errand
from rowstow.torch._optimizer import FusedOptimizer
from rowstow.torch._scaling import ScaledPass, current_pass, report, scaled_pass, watch_scalers
from rowstow.torch._state import State


class _Gradient(NamedTuple):
    """Of one feature in one call."""

    serial: int
    feature: int
    ids: Ids
    rows: Tensor


def _in_rows(gradient: Tensor) -> Tensor:
    """A row's elements must be neighbours; its stride may be anything."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient if gradient.stride(1) == 1 else gradient.contiguous()


def _recomputes() -> bool:
    """Whether a checkpoint is running code again that first ran with gradients. A reentrant one
    first runs without them, so its second run is the one that admits keys."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")


class Updates:
    def __init__(
        self, lanes: Lanes, state: State, anchor: Anchor, optimizer: FusedOptimizer
    ) -> None:
        self.lanes = lanes
        self.rates = optimizer.rates
        self.accumulating = 0
        self.found_overflow = torch.zeros((), dtype=torch.float32, device=lanes.device)
        self._state = state
        self._anchor = anchor
        self._optimizer = optimizer
        self._warned = False
        #: Of the running pass, and of earlier ones under `accumulate`.
        self._fresh: list[_Gradient] = []
        self._kept: list[_Gradient] = []
        #: Whether those earlier ones overflowed in the dense model, if their loss was scaled.
        self._kept_overflow: Tensor | float = 0
        self._pass = -1
        #: Whether any lookup of the pass was made for training.
        self._trains = False
        #: Whether the pass looks ids up again, as a checkpoint does, and so may nest others.
        self._nests = False
        watch_scalers(self)

    def before_lookup(self) -> bool:
        """Returns whether the lookup repeats one that was made for training."""
        self._state.take_back()
        self._anchor.watch()
        if current_pass() < 0:
            self._close()  # a pass that failed left its gradients
            return False
        self._open()
        self._nests = True
        return _recomputes()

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
        (held,) = self.lanes.meet(Errand.WEIGHTS_GRADIENT, self.lanes.holds(serial))
        if not held:
            self.lanes.repeat(ids)
        return self.lanes.weight_gradients(gradients)

    def _open(self) -> None:
        number = current_pass()
        if number == self._pass or self._nests:
            return
        self._close()
        self._pass = number
        if self._anchor.sum_was_dropped():
            self._kept, self._kept_overflow = [], 0
        # Twice, so that it follows the callbacks of DDP and FSDP, which write the gradients.
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(functools.partial(later, self._end_pass))

    def _close(self) -> None:
        self._fresh, self._pass = [], -1
        self._anchor.reached = self._trains = self._nests = False

    @torch.compiler.disable
    @torch.no_grad()
    def _end_pass(self) -> None:
        fresh, scaled = self._fresh, scaled_pass(self._pass)
        due = self._anchor.reached and self._trains
        self._close()
        if due:
            # In the order of the calls, whatever order autograd took.
            self._take(sorted(fresh, key=lambda gradient: gradient.serial), scaled)
        if self._kept:
            self._anchor.mark_sum()

    def _take(self, fresh: list[_Gradient], scaled: ScaledPass | None) -> None:
        for gradient in fresh:
            self.lanes.keep_for_stream(gradient.rows, *gradient.ids[:3])
        if scaled is not None:
            self._kept_overflow = scaled.overflowed(self.lanes.device) + self._kept_overflow
        self._state.take_back()
        if self.accumulating:
            # Copies, since the caller may fill the same tensors with the next batch.
            self._kept += [g._replace(ids=joined([g.ids]), rows=g.rows.clone()) for g in fresh]
            self.lanes.release()
            return
        scale = self._scale(scaled)
        self._apply(
            self._hold(fresh, Errand.UPDATE if scale is None else Errand.SCALED_UPDATE), scale
        )
        if scale is not None:
            self._anchor.signal_overflow(self.found_overflow)
        if scaled is not None:
            report(scaled.scaler, torch.where(self.found_overflow > 0, math.inf, 0.0))

    def _scale(self, scaled: ScaledPass | None) -> Tensor | None:
        scale = self._optimizer.param_groups[0]["loss_scale"]
        one = {"dtype": torch.float32, "device": self.lanes.device}
        if scale is None:
            return None if scaled is None else scaled.scaler.scale(torch.ones((), **one))
        if not isinstance(scale, Tensor) and not 0 < scale < math.inf:
            raise InputError(f"loss_scale is {scale}, and must be finite and above 0")
        return torch.as_tensor(scale, **one)

    def _hold(self, fresh: list[_Gradient], errand: Errand) -> ByFeature:
        """Makes the runtime hold the ids of all gradients, and returns their rows."""
        kept, self._kept = self._kept, []
        rows = {gradient.feature: gradient.rows for gradient in fresh}
        of_held = bool(fresh) and all(self.lanes.holds(gradient.serial) for gradient in fresh)
        (held,) = self.lanes.meet(errand, of_held and not kept and len(rows) == len(fresh))
        if held:
            return rows
        by_feature: dict[int, list[_Gradient]] = {}
        for gradient in kept + fresh:
            by_feature.setdefault(gradient.feature, []).append(gradient)
        ids, rows = {}, {}
        for index, parts in by_feature.items():
            alone = len(parts) == 1
            ids[index] = parts[0].ids if alone else joined([part.ids for part in parts])
            rows[index] = parts[0].rows if alone else torch.cat([part.rows for part in parts])
        self.lanes.repeat(ids)
        return rows

    def _apply(self, rows: ByFeature, scale: Tensor | None) -> None:
        if scale is not None:
            self.found_overflow = torch.zeros_like(self.found_overflow) + self._kept_overflow
        self._kept_overflow = 0
        rejected = self.lanes.rank.backward(
            self.lanes.rows(rows),
            *self.rates(),
            self._optimizer.param_groups[0]["max_gradient"],
            0 if scale is None else scale.data_ptr(),
            0 if scale is None else self.found_overflow.data_ptr(),
            self.lanes.stream(),
        )
        self.lanes.finished()
        self._optimizer._opt_called = True  # or a scheduler warns that it runs before the optimizer
        if rejected and not self._warned:
            self._warned = True
            warnings.warn(
                "rowstow left some weights as they were, because their update was not finite;"
                " see rejected_values in counters()",
                RuntimeWarning,
                stacklevel=2,
            )
