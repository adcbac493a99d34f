"""What the planner reads from a model and its settings, passes on, and refuses."""

import logging
import pickle
from pathlib import Path

import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import CustomTopologyData, PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import (
    BoundsCheckMode,
    CacheAlgorithm,
    CacheParams,
    CommOp,
    DataType,
    MultiPassPrefetchConfig,
    PipelineType,
    QuantizedCommCodecs,
)

import rowstow
from models import GIB, META, bag, bags, gpus, model_of, planner
from rowstow.torchrec import NoPlanError, Planner

CACHED = "fused_uvm_caching"
STATS = EmbeddingOffloadStats(0.1, 20000, 1 / torch.arange(1.0, 1001) ** 2, 12 * GIB // 512)


def sharders(**fused_params):
    return [EmbeddingBagCollectionSharder(fused_params)]


def only(**options):
    return {"t": ParameterConstraints(**options)}


def test_every_argument_is_optional():
    plan = Planner().plan(model_of(bag()))
    assert plan.plan["sparse"]["t"].ranks == [0]
    assert Planner().plan(torch.nn.Linear(2, 2)).plan == {}
    assert list(Planner(gpus(), enumerator=None).plan(bags(bag())).plan) == [""]


def test_the_default_reservation_is_torchrecs():
    model = model_of(bag())
    model["dense"] = torch.nn.Linear(4096, 4096, device=META)
    theirs = EmbeddingShardingPlanner(gpus())
    theirs.plan(model, get_default_sharders())
    left = theirs._storage_reservation.last_reserved_topology.devices[0].storage.hbm
    ours = Planner(gpus())
    ours.plan(model, get_default_sharders())
    assert ours.last_plan.evaluation.ranks[0]["usable_hbm_bytes"] == left < 0.85 * 8 * GIB


def test_tables_of_one_name_are_told_apart_and_a_shared_module_counts_once():
    sequence = torchrec.EmbeddingConfig(1000, 32, "t", DataType.FP16)
    shared = bags(bag(gib=7), is_weighted=True)
    model = torch.nn.ModuleDict(
        {
            "a": torch.nn.ModuleDict({"bags": shared}),
            "b": torch.nn.ModuleDict({"bags": shared}),
            "c": bags(bag(gib=6, pooling=torchrec.PoolingType.MEAN)),
            "d": torchrec.EmbeddingCollection([sequence], META),
        }
    )
    ours = planner(constraints=only(compute_kernels=["fused"], pooling_factors=[7.5]))
    plan = ours.plan(model).plan
    assert list(plan) == ["a.bags", "b.bags", "c", "d"]
    assert plan["a.bags"]["t"] is plan["b.bags"]["t"]
    keys = ("module", "pooling", "weighted", "data_type")
    tables = ours.spec(model).to_dict()["tables"]
    assert [[table.get(key) for key in keys] for table in tables] == [
        ["a.bags", "sum", True, "fp32"],
        ["c", "mean", None, "fp32"],
        ["d", "none", None, "fp16"],
    ]
    assert {table["features"][0]["pooling_factor"] for table in tables} == {7.5}


@pytest.mark.parametrize(
    ("in_sharder", "on_parameter", "arguments", "expected"),
    [
        (None, None, {}, "sgd"),
        (EmbOptimType.ADAM, None, {}, "adam"),
        (EmbOptimType.EXACT_ROWWISE_ADAGRAD, None, {}, "rowwise_adagrad"),
        (None, torch.optim.Adagrad, {}, "adagrad"),
        (None, torchrec.optim.LAMB, {}, "adam"),
        (EmbOptimType.ADAM, torchrec.optim.RowWiseAdagrad, {}, "rowwise_adagrad"),
        (None, torchrec.optim.SGD, {"optimizer": EmbOptimType.ADAM}, "adam"),
    ],
)
def test_the_optimizer_is_found_wherever_it_is_set(in_sharder, on_parameter, arguments, expected):
    model = model_of(bag())
    if on_parameter:
        _apply_optimizer_in_backward(on_parameter, model.parameters(), {"lr": 0.1, **arguments})
    spec = planner().spec(model, sharders(**({"optimizer": in_sharder} if in_sharder else {})))
    assert spec.to_dict()["training"]["optimizer"] == expected


def test_a_table_keeps_its_own_optimizer():
    model = model_of(bag("a"), bag("b"), bag("c"))
    _apply_optimizer_in_backward(torch.optim.Adam, [next(model.parameters())], {})
    tables = planner().spec(model).to_dict()["tables"]
    assert [table.get("optimizer") for table in tables] == ["adam", None, None]


def test_torchrecs_plan_overflows_with_adam_in_fused_params_and_ours_does_not():
    model, adam = model_of(bag(gib=10)), sharders(optimizer=EmbOptimType.ADAM)
    ours = Planner(gpus())
    today = ours.from_sharding_plan(EmbeddingShardingPlanner(gpus()).plan(model, adam), model, adam)
    assert "HBM" in today.evaluation.faults[0]
    assert ours.plan(model, adam).plan["sparse"]["t"].compute_kernel.startswith("fused_uvm")


def test_a_cache_with_statistics_grows_and_one_without_keeps_its_size():
    def cache_params(given, **options):
        ours = planner(gpus(1), constraints=only(cache_params=given), **options)
        return ours.plan(model_of(bag(gib=12))).plan["sparse"]["t"].cache_params

    given = CacheParams(load_factor=0.05, stats=STATS)
    grown = cache_params(given, pipeline=PipelineType.TRAIN_PREFETCH_SPARSE_DIST)
    assert 0.5 < grown.load_factor < 8 / 12
    assert grown.prefetch_pipeline and grown.stats is STATS
    assert given == CacheParams(load_factor=0.05, stats=STATS)
    assert cache_params(CacheParams(load_factor=0.05, stats=STATS, prefetch_pipeline=True)) == grown
    kept = cache_params(CacheParams(CacheAlgorithm.LFU, 0.05))
    assert kept == CacheParams(CacheAlgorithm.LFU, 0.05, prefetch_pipeline=False)


def test_enforce_hbm_keeps_a_table_out_of_host_memory():
    model = model_of(bag("t", 6), bag("u", 5))
    busy = {"u": ParameterConstraints(pooling_factors=[50])}
    kernels = [
        planner(gpus(1), constraints=busy | limits).plan(model).plan["sparse"]["t"].compute_kernel
        for limits in ({}, only(enforce_hbm=True))
    ]
    assert kernels[0].startswith("fused_uvm") and kernels[1] == "fused"


def test_settings_that_place_nothing_are_passed_on():
    passed = {
        "bounds_check_mode": BoundsCheckMode.FATAL,
        "stochastic_rounding": False,
        "output_dtype": DataType.BF16,
        "enforce_hbm": True,
    }
    ours = planner(constraints=only(feature_names=["f"], device_group="cuda", **passed))
    sharding = ours.plan(model_of(bag())).plan["sparse"]["t"]
    assert {name: getattr(sharding, name) for name in passed} == passed


def test_a_sharders_own_limits_hold():
    class ByRow(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return ["row_wise"]

        def compute_kernels(self, sharding_type, compute_device_type):
            return ["fused_uvm"]

    sharding = planner().plan(model_of(bag()), [ByRow()]).plan["sparse"]["t"]
    assert (sharding.sharding_type, sharding.compute_kernel) == ("row_wise", "fused_uvm")


@pytest.mark.parametrize("dedup", [False, True])
def test_index_dedup_is_read_from_the_sharder(dedup):
    table = torchrec.EmbeddingConfig(
        name="t", num_embeddings=100, embedding_dim=8, feature_names=["f"]
    )
    model = torch.nn.ModuleDict({"sparse": torchrec.EmbeddingCollection([table], META)})
    spec = planner().spec(model, [EmbeddingCollectionSharder(use_index_dedup=dedup)]).to_dict()
    assert spec["tables"][0].get("torchrec", {}).get("index_dedup", False) == dedup


def test_unequal_devices_are_read():
    sizes = CustomTopologyData({"hbm_cap": [GIB, GIB, 8 * GIB]}, 3)
    plan = planner(gpus(3, custom_topology_data=sizes)).plan(model_of(bag(gib=6)))
    assert plan.plan["sparse"]["t"].ranks == [2]


def test_no_plan_is_also_torchrecs_error():
    with pytest.raises(PlannerError, match="host memory") as raised:
        planner().plan(model_of(bag(gib=1000)))
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, rowstow.NoPlanError) and error.fixes
    assert error.error_type.name == "INSUFFICIENT_STORAGE"


@pytest.mark.parametrize("debug", [False, True])
def test_debug_logs_each_table(caplog, debug):
    logging.disable(logging.NOTSET)  # the referee silences TorchRec
    with caplog.at_level(logging.INFO, "rowstow"):
        planner(debug=debug).plan(model_of(bag()))
    assert "Fits" in caplog.text and ("TablePlan(name='t'" in caplog.text) == debug


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_codec_that_does_nothing_is_costed_as_fp32():
    registry = {exchange.name: QuantizedCommCodecs() for exchange in CommOp}
    spec = planner().spec(model_of(bag()), [EmbeddingBagCollectionSharder(None, registry)])
    assert spec.to_dict()["training"]["comms"] == {"forward": "fp32", "backward": "fp32"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_replicas_that_were_asked_for_do_not_warn():
    ours = planner(constraints=only(sharding_types=["data_parallel"]))
    plan = ours.plan(model_of(bag()), sharders(optimizer=EmbOptimType.ADAM))
    assert plan.plan["sparse"]["t"].compute_kernel == "dense"


def test_cache_settings_do_not_stop_a_table_that_cannot_be_cached():
    unused = sharders(cache_precision=DataType.FP32, cache_sets=64)
    plan = planner(Topology(2, "cpu")).plan(model_of(bag(data_type=DataType.FP16)), unused)
    assert plan.plan["sparse"]["t"].compute_kernel == "fused"


def test_an_input_without_bags_costs_nothing():
    ours = planner(constraints=only(pooling_factors=[1e6, 1e6], batch_sizes=[0, 0]))
    ours.plan(model_of(bag()))
    assert ours.last_plan.cost_ms < 1e-6


@pytest.mark.parametrize(
    ("topology", "reservation", "reason"),
    [
        (gpus(), None, "negative available hbm"),
        (gpus(), FixedPercentageStorageReservation(1), "leaves rank 0 no HBM"),
        (Topology(2, "cpu", ddr_cap=GIB), None, "leaves rank 0 no host memory"),
    ],
)
def test_a_reservation_that_leaves_nothing_is_no_plan(topology, reservation, reason):
    model = model_of(bag())
    model["dense"] = torch.nn.Linear(40000, 40000, device=META)
    with pytest.raises(NoPlanError, match=reason):
        Planner(topology, storage_reservation=reservation).plan(model)


def test_the_default_topology_does_not_ignore_the_jobs_pods(monkeypatch):
    for name, value in {
        "WORLD_SIZE": 8,
        "LOCAL_WORLD_SIZE": 2,
        "TOPOLOGY_DOMAIN_MULTIPLE": 2,
    }.items():
        monkeypatch.setenv(name, str(value))
    topology = Planner().spec(model_of(bag())).to_dict()["topology"]
    assert (topology["local_world_size"], topology["nvlink_domain_size"]) == (2, 4)


def bags_and_sequences():
    sequences = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(10, 4, "s")], META)
    return torch.nn.ModuleList([bags(bag()), sequences])


WARNINGS = {
    **{
        f"{name} = .* looks like bytes per second": {"topology": gpus(**{name: rate})}
        for name, rate in {
            "hbm_mem_bw": 3.0e11,
            "hbm_to_ddr_mem_bw": 1.2e10,
            "intra_host_bw": 1.2e10,
            "inter_host_bw": 1.25e9,
            "ddr_mem_bw": 2e10,
        }.items()
    },
    'constraints\\["tt"\\] is unused.*did you mean "t"': {
        "constraints": {"tt": ParameterConstraints()}
    },
    'module "1" .* has no sharder': {"model": bags_and_sequences(), "sharders": sharders()},
    "cache_load_factor = 1.0 .* no cache": {"sharders": sharders(cache_load_factor=1.0)},
    "cut to the table's 2048": {
        "model": model_of(bag(gib=1 / 1024)),
        "constraints": only(cache_params=CacheParams(stats=STATS)),
    },
}


def plan_with(model=None, sharders=None, **options):
    return planner(**options).plan(model or model_of(bag()), sharders)


@pytest.mark.parametrize("message", WARNINGS)
def test_a_doubtful_setting_warns_at_the_callers_line(message):
    with pytest.warns(UserWarning, match=message) as warned:
        assert plan_with(**WARNINGS[message]).plan
    assert Path(__file__).parent in [Path(warning.filename).parent for warning in warned]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_fastest_real_links_do_not_warn():
    rates = {"hbm_mem_bw": 8e9, "hbm_to_ddr_mem_bw": 4.5e8, "intra_host_bw": 1.8e9}
    assert plan_with(topology=gpus(inter_host_bw=2e8, ddr_mem_bw=1e9, **rates)).plan


def trained_by(optimizer):
    model = model_of(bag())
    _apply_optimizer_in_backward(optimizer, model.parameters(), {})
    return model


REFUSALS = {
    "data_type = 'int8'": {"model": model_of(bag(data_type=DataType.INT8))},
    "optimizer = 'RMSprop'": {"model": trained_by(torch.optim.RMSprop)},
    "optimizer = 'shampoo'": {"sharders": sharders(optimizer=EmbOptimType.SHAMPOO)},
    "weights_precision": {"sharders": sharders(weights_precision=DataType.FP16)},
    "enforce_hbm = True": {"constraints": only(compute_kernels=[CACHED], enforce_hbm=True)},
    'sharding_types has "rowwise"': {"constraints": only(sharding_types=["rowwise", "table_wise"])},
    "data_parallel.* under EmbeddingCollectionSharder on cpu": {
        "model": bags_and_sequences(),
        "topology": Topology(2, "cpu"),
        "constraints": {"s": ParameterConstraints(["data_parallel"])},
    },
    "device_group = 'cpu'": {"constraints": only(device_group="cpu")},
    "have 1, 2 and 1 entries": {"constraints": only(batch_sizes=[1, 2])},
    "algorithm is LFU": {
        "constraints": only(cache_params=CacheParams(CacheAlgorithm.LFU)),
        "pipeline": "prefetch",
    },
    "prefetch_pipeline = True": {"sharders": sharders(prefetch_pipeline=True), "pipeline": "none"},
    "multipass_prefetch_config": {
        "sharders": sharders(multipass_prefetch_config=MultiPassPrefetchConfig(2))
    },
    "pipeline = 'fast'": {"pipeline": "fast"},
    "timeout_seconds": {"timeout_seconds": 0},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_honoured_is_named(message):
    with pytest.raises(rowstow.InputError, match=message):
        plan_with(**REFUSALS[message])
