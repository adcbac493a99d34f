"""Makes a collection's tables, with the weights that the model has or asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rowstow import Plan
from rowstow.torch import Embeddings
from rowstow.torch._group import Group
from rowstow.torch._parts import words_of
from rowstow.torchrec._model import ModelTable


def _uniform_bounds(table: ModelTable) -> tuple[float, float] | None:
    """Of TorchRec's default `init_fn`, which the runtime can draw from itself."""
    function = table.config.init_fn
    if getattr(function, "func", None) is torch.nn.init.uniform_ and not function.args:
        return function.keywords.get("a", 0.0), function.keywords.get("b", 1.0)
    return None


def make_tables(
    described: Sequence[ModelTable],
    names: Mapping[str, str],
    plan: Plan,
    process_group: Any,
    device: torch.device,
) -> Embeddings:
    """`names` gives each table's name in the plan."""
    # The first rank's draw, so that torch.manual_seed decides the weights.
    seed = Group(process_group, device).gather(int(torch.randint(1 << 62, (), device="cpu")))[0]
    bounds = {names[table.config.name]: _uniform_bounds(table) for table in described}
    laws = {name: ("uniform", *own) for name, own in bounds.items() if own is not None}
    tables = Embeddings(plan.spec, plan, device, process_group, seed, initializers=laws)
    for index, table in enumerate(described):
        name = names[table.config.name]
        if not table.parameter.is_meta:
            tables.set_weights(name, table.parameter)
        elif name not in laws:
            _initialise(tables, name, table.config.init_fn, seed + index)
    return tables


def _initialise(tables: Embeddings, name: str, function: Any, seed: int) -> None:
    """Block by block, as TorchRec does shard by shard. All ranks draw the same values."""
    part = tables._state.parts_of(name)["weight"]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        for first, end in part.chunks(0, part.rows):
            rows = torch.zeros(end - first, part.width, dtype=torch.float32, device="cpu")
            function(rows)
            tables._state.mover.write_own(part, first, 0, words_of(rows, part.dtype))
