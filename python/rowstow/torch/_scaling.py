"""Finds the GradScaler behind a backward pass, and tells it of an overflow.

The fused update runs before a scaler would unscale anything, and PyTorch has no way to ask for the
scale of a pass. So `GradScaler.scale` is wrapped, to mark the losses that it returns.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

#: The latest backward passes that started from a scaled loss.
_scaled: deque[tuple[int, GradScaler]] = deque(maxlen=16)
#: A scaler knows an optimizer by its id, which must stay unique until the scaler is updated.
_reporters: deque[SimpleNamespace] = deque(maxlen=1024)


def current_pass() -> int:
    """The number of the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


@torch.compiler.disable
def _mark(scaled: Any, scaler: GradScaler) -> Any:
    if isinstance(scaled, Tensor):
        if scaled.requires_grad:
            scaled.register_hook(lambda _: _scaled.append((current_pass(), scaler)))
        return scaled
    marked = (_mark(each, scaler) for each in scaled)
    return type(scaled)(marked) if isinstance(scaled, list | tuple) else marked


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_mark(self: GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        return _mark(scaled, self) if self.is_enabled() else scaled

    scale_and_mark.marks = True  # type: ignore[attr-defined]
    return scale_and_mark


def watch_scalers(kind: type = GradScaler) -> None:
    """Also the subclasses with a `scale` of their own, such as FSDP's."""
    scale = vars(kind).get("scale")
    if scale is not None and not hasattr(scale, "marks"):
        kind.scale = _marking(scale)  # type: ignore[attr-defined]
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


def scaler_of(backward_pass: int) -> GradScaler | None:
    return next((scaler for number, scaler in _scaled if number == backward_pass), None)


def report(scaler: GradScaler, gradient: Tensor) -> None:
    """Makes the scaler's next `update` lower the scale if the gradient is not finite."""
    parameter = torch.zeros_like(gradient)
    parameter.grad = gradient
    _reporters.append(SimpleNamespace(param_groups=[{"params": [parameter]}]))
    scaler.unscale_(_reporters[-1])
    _reporters[-1].param_groups = []
