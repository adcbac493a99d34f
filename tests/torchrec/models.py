"""Small models and clusters."""

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation

from rowstow.torchrec import Planner

GIB = 2**30
META = torch.device("meta")


def bag(name="t", gib=1, **options):
    return EmbeddingBagConfig(int(gib * GIB) // 512, 128, name, **options)


def bags(*configs, **options):
    return EmbeddingBagCollection(list(configs), device=META, **options)


def model_of(*configs):
    return torch.nn.ModuleDict({"sparse": bags(*configs)})


def gpus(world_size=2, gib=8, **options):
    return Topology(world_size, "cuda", hbm_cap=gib * GIB, **options)


def planner(topology=None, **options):
    """One that reserves nothing."""
    reservation = FixedPercentageStorageReservation(0)
    return Planner(topology or gpus(), storage_reservation=reservation, effort=0.1, **options)


def sequences(width=256, **rows):
    configs = [EmbeddingConfig(count, width, name) for name, count in rows.items()]
    return torch.nn.ModuleDict({"sparse": EmbeddingCollection(configs, META)})
