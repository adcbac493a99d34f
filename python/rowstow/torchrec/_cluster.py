"""TorchRec's `Topology` as a spec's."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import torch
from torch import distributed
from torchrec.distributed.comm import get_local_size, get_topology_domain_multiple
from torchrec.distributed.planner import Topology, constants
from torchrec.distributed.planner.types import BasicCommsBandwidths

from rowstow import NoPlanError
from rowstow._documents import Json
from rowstow.torchrec._model import ModelTable
from rowstow.torchrec._settings import warn

# A spec's key, and a rate in bytes per ms that no such link reaches, but any does per second.
_RATES = {
    "hbm_mem_bw": ("hbm_bandwidth", 5e10),
    "ddr_mem_bw": ("ddr_bandwidth", 4e9),
    "hbm_to_ddr_mem_bw": ("host_link_bandwidth", 2e9),
    "intra_host_bw": ("intra_host_bandwidth", 4e9),
    "inter_host_bw": ("inter_host_bandwidth", 1e9),
}
_FIXED = {
    "bwd_compute_multiplier": constants.BWD_COMPUTE_MULTIPLIER,
    "weighted_feature_bwd_compute_multiplier": constants.WEIGHTED_FEATURE_BWD_COMPUTE_MULTIPLIER,
    "uneven_sharding_perf_multiplier": 1,
}


def default_topology() -> Topology:
    """This job's ranks, with TorchRec's default figures."""
    started = distributed.is_initialized()
    world_size = distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    topology = Topology(
        world_size,
        device,
        local_world_size=get_local_size(world_size),
        pod_size=get_topology_domain_multiple(),
    )
    check_topology(topology)
    return topology


def has_own_times(topology: Topology) -> bool:
    """Whether TorchRec's estimators would give other times for it than a spec can."""
    return type(topology.comms_bandwidths) is not BasicCommsBandwidths or any(
        getattr(topology, name) != default for name, default in _FIXED.items()
    )


def has_whole_hosts(topology: Topology) -> bool:
    world, group = topology.world_size, topology.intra_group_size
    return bool(world <= group or world % group == 0)


def require_room(room: Topology, taker: str) -> None:
    for device in room.devices:
        no_hbm = room.compute_device == "cuda" and device.storage.hbm < 1
        if no_hbm or device.storage.ddr < 0:
            memory = "HBM" if no_hbm else "host memory"
            raise NoPlanError(f"{taker} leaves rank {device.rank} no {memory} for the tables")


def check_topology(topology: Topology) -> None:
    for name, (_, limit) in _RATES.items():
        if (rate := getattr(topology, name)) > limit:
            warn(
                f"topology: {name} = {rate:g} looks like bytes per second, but TorchRec's unit is"
                f" bytes per millisecond, so it means {rate / 1e9:,.0f} TB/s; divide it by 1000"
            )


def topology_block(topology: Topology, reserved: Topology, for_torchrec: bool) -> Json:
    """`reserved` is what is left of `topology`. A pod becomes an NVLink domain.

    A spec's hosts and domains are equal, so 12 ranks on hosts of 8 become three hosts of 4.
    """
    world = topology.world_size
    host = math.gcd(world, topology.local_world_size)
    pod = math.gcd(world, min(world, topology.intra_group_size))
    ranks_with: dict[tuple[int, int, int], list[int]] = {}
    for whole, left in zip(topology.devices, reserved.devices, strict=True):
        hbm = int(max(whole.storage.hbm, left.storage.hbm))
        figures = (hbm, hbm - int(left.storage.hbm), int(left.storage.ddr))
        ranks_with.setdefault(figures, []).append(whole.rank)
    keys = ("hbm", "reserved_hbm", "ddr_per_rank")
    common, *others = sorted(ranks_with, key=lambda figures: -len(ranks_with[figures]))
    block = {
        "world_size": topology.world_size,
        "local_world_size": host,
        "compute_device": topology.compute_device,
        **dict(zip(keys, common, strict=True)),
        **{key: f"{getattr(topology, name) * 1000} B/s" for name, (key, _) in _RATES.items()},
    }
    if min(world, topology.intra_group_size) > topology.local_world_size:
        block["nvlink_domain_size"] = pod
        if for_torchrec:
            # Even inside a pod, TorchRec's estimators take the rate across hosts.
            block["intra_host_bandwidth"] = block["inter_host_bandwidth"]
    if others:
        block["devices"] = [
            {"ranks": ranks_with[figures], **dict(zip(keys, figures, strict=True))}
            for figures in others
        ]
    return block


def give_towers_hosts(tables: Sequence[ModelTable], blocks: Sequence[Json], cluster: Json) -> None:
    """A tower's tables share a host or pod. The largest goes first, each to the emptiest one."""
    towers: dict[object, list[Json]] = {}
    sizes: dict[object, int] = {}
    for table, block in zip(tables, blocks, strict=True):
        if table.part and (tower := table.part.tower) is not None:
            towers.setdefault(tower, []).append(block)
            sizes[tower] = sizes.get(tower, 0) + table.parameter.nbytes
    local = cluster.get("nvlink_domain_size") or cluster["local_world_size"]
    loads = dict.fromkeys(range(0, cluster["world_size"], local), 0)
    for key in sorted(towers, key=lambda each: -sizes[each]):
        first = min(loads, key=loads.__getitem__)
        loads[first] += sizes[key]
        for block in towers[key]:
            block["constraints"]["ranks"] = list(range(first, first + local))
