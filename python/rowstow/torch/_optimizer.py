"""What schedulers and checkpoints see of the tables' optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class FusedOptimizer(torch.optim.Optimizer):
    """The settings of the update that `backward` runs. Its own `step` has nothing left to do."""

    def __init__(self, anchor: Tensor, learning_rate: float, tables: int) -> None:
        super().__init__([anchor], {"lr": learning_rate, "max_gradient": None, "loss_scale": None})
        self.defaults["tables"] = tables
        # torch.distributed.checkpoint loads only an optimizer that has state for each parameter.
        self.state[anchor] = {}

    def rates(self) -> tuple[list[float], float]:
        """Each table's rate, or none for the spec's; and a factor for all."""
        rate, first_rate = float(self.param_groups[0]["lr"]), self.defaults["lr"]
        if first_rate > 0:
            return [], rate / first_rate
        return [rate] * self.defaults["tables"], 1.0

    def state_dict(self) -> dict[str, Any]:
        """The settings lie under a key of their own. torch.distributed.checkpoint merges the groups
        that share a parameter, so the dense optimizer would otherwise get the tables' rate."""
        settings = {key: value for key, value in self.param_groups[0].items() if key != "params"}
        return {"state": {0: {}}, "param_groups": [{"params": [0], "tables": settings}]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.param_groups[0].update(state_dict["param_groups"][0]["tables"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()
