"""TorchRec's `Topology` as a spec's."""

from __future__ import annotations

import os

import torch
from torch import distributed
from torchrec.distributed.comm import get_local_size, get_topology_domain_multiple
from torchrec.distributed.planner import Topology, constants
from torchrec.distributed.planner.types import BasicCommsBandwidths

from rowstow._documents import Json
from rowstow.torchrec._settings import unsupported, warn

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


def check_topology(topology: Topology) -> None:
    if topology.compute_device not in ("cuda", "cpu"):
        raise unsupported("topology", "compute_device", topology.compute_device, "use cuda or cpu")
    if topology.intra_group_size != topology.local_world_size:
        pod_size = topology.intra_group_size // topology.local_world_size
        raise unsupported("topology", "pod_size", pod_size)
    if type(topology.comms_bandwidths) is not BasicCommsBandwidths:
        kind = type(topology.comms_bandwidths).__name__
        hint = "give intra_host_bw and inter_host_bw"
        raise unsupported("topology", "generalized_comms_bandwidths", kind, hint)
    for name, default in _FIXED.items():
        if getattr(topology, name) != default:
            raise unsupported("topology", name, getattr(topology, name))
    for name, (_, limit) in _RATES.items():
        if (rate := getattr(topology, name)) > limit:
            warn(
                f"topology: {name} = {rate:g} looks like bytes per second, but TorchRec's unit is"
                f" bytes per millisecond, so it means {rate / 1e9:,.0f} TB/s; divide it by 1000"
            )


def topology_block(topology: Topology, reserved: Topology) -> Json:
    """`reserved` is what the storage reservation leaves of `topology`."""
    ranks_with: dict[tuple[int, int, int], list[int]] = {}
    for whole, left in zip(topology.devices, reserved.devices, strict=True):
        hbm = int(max(whole.storage.hbm, left.storage.hbm))
        figures = (hbm, hbm - int(left.storage.hbm), int(left.storage.ddr))
        ranks_with.setdefault(figures, []).append(whole.rank)
    keys = ("hbm", "reserved_hbm", "ddr_per_rank")
    common, *others = sorted(ranks_with, key=lambda figures: -len(ranks_with[figures]))
    block = {
        "world_size": topology.world_size,
        "local_world_size": topology.local_world_size,
        "compute_device": topology.compute_device,
        **dict(zip(keys, common, strict=True)),
        **{key: f"{getattr(topology, name) * 1000} B/s" for name, (key, _) in _RATES.items()},
    }
    if others:
        block["devices"] = [
            {"ranks": ranks_with[figures], **dict(zip(keys, figures, strict=True))}
            for figures in others
        ]
    return block
