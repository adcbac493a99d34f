"""The parameter that stands for the tables, through which PyTorch and the module signal."""

from __future__ import annotations

import functools
import math
import weakref

import torch
from torch import Tensor

from rowstow.torch._scaling import own_values


class Anchor:
    """Follows the module's `anchor`, which a wrapper such as FSDP replaces."""

    def __init__(self, module: torch.nn.Module) -> None:
        #: Whether the running pass has asked for its gradient, as `autograd.grad` need not.
        self.reached = False
        # Weak, so that dropping the module frees its tables at once.
        self._module = weakref.ref(module)
        self._hooked: weakref.ref[Tensor] | None = None
        #: The parameter whose gradient stands for a sum that is kept, and that gradient's version.
        self._marked: tuple[Tensor, int] | None = None

    def watch(self) -> None:
        tensor = getattr(self._module(), "anchor", None)
        if (
            tensor is None
            or not tensor.requires_grad
            or (self._hooked and self._hooked() is tensor)
        ):
            return
        register = (
            tensor.register_post_accumulate_grad_hook if tensor.is_leaf else tensor.register_hook
        )
        register(functools.partial(_reach, weakref.ref(self)))
        self._hooked = weakref.ref(tensor)

    def signal_overflow(self, found: Tensor) -> None:
        """As a plain table's gradient would, this makes its optimizer skip the dense model too."""
        if (gradient := self._gradient()) is not None:
            gradient.copy_(torch.where(found > 0, math.inf, 0.0))

    def mark_sum(self) -> None:
        """With -0, which `zero_grad` does not leave, and scaling or clipping does."""
        self._marked = None
        if (gradient := self._gradient()) is not None:
            self._marked = self._module().anchor, gradient.fill_(-0.0)._version  # type: ignore[union-attr]

    def sum_was_dropped(self) -> bool:
        """Whether any `zero_grad` has reached the parameter since `mark_sum`."""
        marked, self._marked = self._marked, None
        if marked is None:
            return False
        if marked[0].grad is None:
            return True
        gradient = own_values(marked[0].grad)
        return bool(gradient._version != marked[1] and not gradient.signbit().all())

    def _gradient(self) -> Tensor | None:
        tensor = getattr(self._module(), "anchor", None)
        if tensor is None or not tensor.is_leaf or tensor.grad is None:
            return None
        return own_values(tensor.grad)


@torch.compiler.disable
def _reach(owner: weakref.ref[Anchor], _: Tensor) -> None:
    if (anchor := owner()) is not None:
        anchor.reached = True
