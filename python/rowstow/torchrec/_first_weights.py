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

#: An `init_fn` sees the whole of a table up to this size, and else each rank's share of its rows.
_WHOLE_BYTES = 2 << 30


def _uniform_bounds(table: ModelTable) -> tuple[float, float] | None:
    """Of TorchRec's default `init_fn`, which the runtime can draw from itself."""
    function = table.config.init_fn
    if getattr(function, "func", None) is torch.nn.init.uniform_ and not function.args:
        return function.keywords.get("a", 0.0), function.keywords.get("b", 1.0)
    return None


def common_seed(group: Group) -> int:
    """The first rank's draw, so that torch.manual_seed decides the weights."""
    return int(group.gather(int(torch.randint(1 << 62, (), device="cpu")))[0])


def make_tables(
    described: Sequence[ModelTable],
    names: Mapping[str, str],
    plan: Plan,
    process_group: Any,
    device: torch.device,
) -> Embeddings:
    """`names` gives each table's name in the plan."""
    seed = common_seed(Group(process_group, device))
    bounds = {names[table.config.name]: _uniform_bounds(table) for table in described}
    laws = {name: ("uniform", *own) for name, own in bounds.items() if own is not None}
    tables = Embeddings(plan.spec, plan, device, process_group, seed, initializers=laws)
    for index, table in enumerate(described):
        name = names[table.config.name]
        if not table.parameter.is_meta:
            tables.set_weights(name, table.parameter)
        elif name not in laws:
            initialise(tables, name, table.config.init_fn, seed + index)
    return tables


def initialise(tables: Embeddings, name: str, function: Any, seed: int) -> None:
    """All ranks draw the same values, and take those that they hold."""
    state = tables._state
    part = state.parts_of(name)["weight"]
    blocks = [state.share(part, rank) for rank in range(state.group.size)]
    if 4 * part.rows * part.width <= _WHOLE_BYTES:
        blocks = [(0, part.rows)]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        for start, stop in blocks:
            rows = torch.zeros(stop - start, part.width, dtype=torch.float32, device="cpu")
            function(rows)
            for first, end in part.chunks(0, len(rows)):
                state.mover.write_own(part, start + first, 0, words_of(rows[first:end], part.dtype))
