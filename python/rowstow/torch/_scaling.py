"""Finds the GradScaler behind a backward pass, and tells it of an overflow.

The fused update runs before a scaler would unscale anything, and PyTorch has no way to ask for the
scale of a pass. So `GradScaler.scale` is wrapped, to mark the losses that it returns.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

#: Marking stops once no tables are left.
_watchers: weakref.WeakSet[object] = weakref.WeakSet()
#: A scaler knows an optimizer by its id, which must stay unique until the scaler is updated.
_reporters: deque[SimpleNamespace] = deque(maxlen=1024)


def current_pass() -> int:
    """The number of the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def own_values(tensor: Any) -> Tensor:
    """This rank's values of a gradient that may be sharded or sparse."""
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor._values() if tensor.is_sparse else tensor


class ScaledPass:
    """A backward pass from a scaled loss, and the parameters that it reaches."""

    def __init__(self, scaler: GradScaler, parameters: list[Tensor]) -> None:
        self.scaler = scaler
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        # A gradient that no optimizer clears stays infinite, and must not stop every later step.
        self._sizes_before = self._sizes()

    def overflowed(self, device: torch.device) -> Tensor:
        """1 if the pass has made a parameter's gradient infinite or NaN, and else 0."""
        before = self._sizes_before
        sizes = [torch.zeros((), device=device)]
        for key, size in self._sizes().items():
            sizes.append(size.where(before[key].isfinite(), 0) if key in before else size)
        return (
            torch.stack([size.to(device, torch.float32) for size in sizes])
            .mul(0)
            .isnan()
            .any()
            .float()
        )

    def _sizes(self) -> dict[int, Tensor]:
        """The largest size in each gradient, which is not finite if the gradient is not."""
        gradients = enumerate(getattr(parameter(), "grad", None) for parameter in self._parameters)
        found = {index: own_values(each.detach()) for index, each in gradients if each is not None}
        found = {index: values for index, values in found.items() if values.numel() > 0}
        sizes = torch._foreach_norm(list(found.values()), math.inf) if found else ()
        return dict(zip(found, sizes, strict=True))


#: The latest ones, by their numbers.
_passes: dict[int, ScaledPass] = {}


def scaled_pass(number: int) -> ScaledPass | None:
    return _passes.get(number)


def _parameters_behind(loss: Tensor) -> list[Tensor]:
    seen, waiting, parameters = {loss.grad_fn}, [loss.grad_fn], []
    while waiting:
        node = waiting.pop()
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            parameters.append(node.variable)
        earlier = [each for each, _ in node.next_functions if each is not None and each not in seen]
        seen.update(earlier)
        waiting += dict.fromkeys(earlier)
    return parameters


@torch.compiler.disable
def _begin(scaler: GradScaler, parameters: list[Tensor], _: Tensor) -> None:
    if current_pass() not in _passes:
        _passes[current_pass()] = ScaledPass(scaler, parameters)
    if len(_passes) > 4:
        del _passes[min(_passes)]


@torch.compiler.disable
def _mark(scaled: Any, scaler: GradScaler) -> Any:
    if isinstance(scaled, Tensor):
        if scaled.grad_fn is not None:
            scaled.register_hook(functools.partial(_begin, scaler, _parameters_behind(scaled)))
        return scaled
    marked = (_mark(each, scaler) for each in scaled)
    return type(scaled)(marked) if isinstance(scaled, list | tuple) else marked


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_mark(self: GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        return _mark(scaled, self) if self.is_enabled() and _watchers else scaled

    scale_and_mark.marks = True  # type: ignore[attr-defined]
    return scale_and_mark


def watch_scalers(watcher: object, kind: Any = GradScaler) -> None:
    """While the watcher lives. Subclasses may have a `scale` of their own, as FSDP's does."""
    _watchers.add(watcher)
    scale = vars(kind).get("scale")
    if scale is not None and not hasattr(scale, "marks"):
        kind.scale = _marking(scale)
    for subclass in kind.__subclasses__():
        watch_scalers(watcher, subclass)


def report(scaler: GradScaler, gradient: Tensor) -> None:
    """Makes the scaler's next `update` lower the scale if the gradient is not finite."""
    parameter = torch.zeros_like(gradient)
    parameter.grad = gradient
    _reporters.append(SimpleNamespace(param_groups=[{"params": [parameter]}]))
    scaler.unscale_(_reporters[-1])
    _reporters[-1].param_groups = []
