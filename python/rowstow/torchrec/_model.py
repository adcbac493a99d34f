"""Finds a model's tables, and gathers each one's settings from the places that TorchRec reads."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchrec import EmbeddingBagConfig
from torchrec.distributed.embedding_types import BaseQuantEmbeddingSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import CacheParams, ModuleSharder, ShardedModule
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)

from rowstow import InputError
from rowstow._documents import Json
from rowstow.torchrec._modules import Part, parts_of
from rowstow.torchrec._settings import unsupported, warn

# The names in `fused_params` of the fields of CacheParams.
_CACHE_KEYS = {
    "algorithm": "cache_algorithm",
    "load_factor": "cache_load_factor",
    "precision": "cache_precision",
    "prefetch_pipeline": "prefetch_pipeline",
    "multipass_prefetch_config": "multipass_prefetch_config",
}


@dataclass
class ModelTable:
    """One table of a model. A module that is reachable in several ways has several paths."""

    paths: list[str]
    #: The one that the sharder takes.
    module: nn.Module
    #: None if rowstow has no model of that module.
    part: Part | None
    config: Any
    parameter: nn.Parameter
    sharder: ModuleSharder
    constraints: ParameterConstraints
    fused_params: dict[str, Any] = field(init=False)
    #: From a profiled spec.
    access: Json | None = None
    #: From an earlier plan.
    kept_width: int | None = None
    was_replicated: bool | None = None

    def __post_init__(self) -> None:
        """Later sources win, as they do when TorchRec builds its kernels."""
        own = self.part and self.part.fused_params
        self.fused_params = dict(own or getattr(self.sharder, "fused_params", None) or {})
        classes = getattr(self.parameter, "_optimizer_classes", [])
        if len(classes) > 1:
            raise InputError(f"{self}: has {len(classes)} optimizers", "TorchRec applies only one")
        (arguments,) = getattr(self.parameter, "_optimizer_kwargs", None) or [{}]
        if classes and "optimizer" not in arguments:
            try:
                self.fused_params["optimizer"] = optimizer_type_to_emb_opt_type(classes[0])
            except ValueError:
                hint = "FBGEMM has no fused form of it"
                raise unsupported(str(self), "optimizer", classes[0].__name__, hint) from None
        self.fused_params.update(arguments)
        given = {key: getattr(self.cache_params, name) for name, key in _CACHE_KEYS.items()}
        given["enforce_hbm"] = self.constraints.enforce_hbm
        given["output_dtype"] = self.constraints.output_dtype
        self.fused_params.update({key: value for key, value in given.items() if value is not None})

    @property
    def key(self) -> tuple[str, str]:
        """The module and the name, by which a spec and a plan know the table."""
        return self.paths[0], self.config.name

    @property
    def collection(self) -> nn.Module:
        return self.part.collection if self.part else self.module

    @property
    def pooled(self) -> bool:
        return self.part is not None and self.part.pooled

    @property
    def weighted(self) -> bool:
        return self.part is not None and self.part.weighted

    @property
    def cache_params(self) -> CacheParams:
        return self.constraints.cache_params or CacheParams()

    def __str__(self) -> str:
        return f'table "{".".join(filter(None, self.key))}"'


def _collections(
    path: str, module: nn.Module, sharders: Mapping[type, ModuleSharder]
) -> Iterator[tuple[str, nn.Module, ModuleSharder]]:
    what = f'module "{path}" ({type(module).__name__})'
    sharder = sharders.get(type(module))
    if isinstance(module, ShardedModule):
        raise InputError(f"{what} is sharded already", "plan the model before it is sharded")
    if sharder is None:
        if isinstance(module, EmbeddingBagCollectionInterface | EmbeddingCollectionInterface):
            warn(f"{what} has no sharder, so every rank keeps a whole copy of it")
        for name, child in module.named_children():
            yield from _collections(f"{path}.{name}" if path else name, child, sharders)
    else:
        yield path, module, sharder


def _tables_of(
    path: str, module: nn.Module, sharder: ModuleSharder
) -> Iterator[tuple[Part | None, Any, nn.Parameter]]:
    parameters = dict(sharder.shardable_parameters(module))
    # A quantised module may be a subclass of a plain one, but runs on other kernels.
    parts = [] if isinstance(sharder, BaseQuantEmbeddingSharder) else parts_of(module)
    for part in parts:
        for config in part.configs:
            if config.name not in parameters:
                raise InputError(
                    f'module "{path}": {type(sharder).__name__} leaves out table "{config.name}"',
                    "TorchRec shards all of a collection's tables or none",
                )
            yield part, config, parameters.pop(config.name)
    for name, parameter in parameters.items():
        yield None, EmbeddingBagConfig(parameter.shape[0], parameter.shape[-1], name), parameter


def model_tables(
    model: nn.Module,
    sharders: Sequence[ModuleSharder],
    constraints: Mapping[str, ParameterConstraints],
) -> list[ModelTable]:
    by_type = {sharder.module_type: sharder for sharder in sharders}
    paths_of: dict[nn.Module, list[str]] = {}
    tables = []
    for path, module, sharder in _collections("", model, by_type):
        paths = paths_of.setdefault(module, [])
        paths.append(path)
        if len(paths) > 1:
            continue
        for part, config, parameter in _tables_of(path, module, sharder):
            own = constraints.get(config.name) or ParameterConstraints()
            tables.append(ModelTable(paths, module, part, config, parameter, sharder, own))

    names = {table.config.name for table in tables}
    for name in sorted(constraints.keys() - names):
        nearest = "".join(
            f'; did you mean "{n}"?' for n in difflib.get_close_matches(name, names, 1)
        )
        warn(f'constraints["{name}"] is unused: the model has no such table{nearest}')
    return tables
