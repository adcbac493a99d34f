"""Each kind of module that TorchRec shards, and each argument of its planner."""

import copy

import pytest
import torch
import torchrec
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, EmbeddingBagSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, planners
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.perf_models import NoopPerfModel, NoopStorageModel
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.stats import EmbeddingStats
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import BoundsCheckMode, CommOp, KeyValueParams
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import rowstow
from fbgemm_referee import usage_of
from models import GIB, META, bag, bags, gpus, model_of, planner, sequences
from rowstow.torchrec import Planner


def planned(ours, model, sharders=None):
    """The plan, once TorchRec's validators have passed it and its estimators agree on its cost."""
    sharders = sharders or get_default_sharders()
    plan = ours.plan(model, sharders)
    options = ours.get_selected_options()
    planners.validate_modules_inclusion_in_sharding_plan(plan, model, sharders)
    planners.validate_rank_assignment(plan, ours._topology)
    planners.validate_compute_kernels(options)
    if len(ours.last_plans) == 1:
        theirs = NoopPerfModel(ours._topology).rate(options)
        assert ours.last_plan.cost_ms == pytest.approx(theirs, rel=1e-6)
    return plan.plan


def test_a_feature_processed_collection_is_split_by_row_only_if_asked():
    inner = bags(bag(gib=10, feature_names=["f"]), is_weighted=True)
    model = FeatureProcessedEmbeddingBagCollection(inner, {"f": PositionWeightedModule(10)})
    assert planner().plan(model).plan[""]["t"].compute_kernel != "fused"
    asked = planner(constraints={"t": ParameterConstraints(["row_wise"])})
    assert planned(asked, model)[""]["t"].compute_kernel == "fused"


def test_a_managed_collision_modules_own_memory_is_counted():
    inner = bags(bag(feature_names=["f"]))
    (config,) = inner.embedding_bag_configs()
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    remapper = mc_modules.MCHManagedCollisionModule(
        config.num_embeddings, META, policy, 2, buckets=2
    )
    remappers = mc_modules.ManagedCollisionCollection({"t": remapper}, [config])
    ours = planner()
    plan = planned(ours, ManagedCollisionEmbeddingBagCollection(inner, remappers))
    assert plan[""]["t"].sharding_type == "row_wise"
    used = sum(rank["hbm_bytes"] for rank in ours.last_plan.evaluation.ranks)
    assert used == pytest.approx(GIB * (1 + 32 / 512), rel=0.01)  # four int64s a row


def test_a_fused_collection_has_its_own_optimizer():
    model = FusedEmbeddingBagCollection(
        [bag(feature_names=["f"])], torch.optim.Adagrad, {"lr": 0.1}, device=META
    )
    ours = planner()
    planned(ours, model)
    assert ours.last_plan.spec.to_dict()["training"]["optimizer"] == "adagrad"


def test_each_tower_keeps_to_one_host():
    towers = [
        EmbeddingTower(bags(bag(f"{name}1", 4), bag(f"{name}2", 4)), torch.nn.Identity(), META)
        for name in "ab"
    ]
    ours = planner(gpus(4, local_world_size=2))
    plan = planned(ours, EmbeddingTowerCollection(towers), [EmbeddingTowerCollectionSharder()])[""]
    hosts = {name: {rank // 2 for rank in table.ranks} for name, table in plan.items()}
    assert hosts == {"a1": {0}, "a2": {0}, "b1": {1}, "b2": {1}}


def test_a_single_bag_is_never_table_wise_which_torchrec_cannot_build():
    model = torch.nn.ModuleDict({"bag": torch.nn.EmbeddingBag(10**6, 64, device=META)})
    plan = planned(planner(gpus(1)), model, [EmbeddingBagSharder()])
    assert plan["bag"]["weight"].sharding_type != "table_wise"


def test_a_quantised_collection_is_handed_over():
    model = torch.nn.ModuleDict({"q": torchrec.EmbeddingBagCollection([bag(gib=2**-10)])})
    model = quantize_inference_model(model)
    assert planned(planner(), model)["q"]["t"].compute_kernel == "quant"


def test_the_rest_is_planned_around_a_table_on_ssd():
    model = model_of(bag("ssd", 100), bag("t", 20))
    cache = KeyValueParams(max_l1_cache_size=3 * 1024)
    limits = {"ssd": ParameterConstraints(["table_wise"], ["key_value"], key_value_params=cache)}
    ours = planner(gpus(1), constraints=limits)
    plan = planned(ours, model)["sparse"]
    assert plan["ssd"].compute_kernel == "key_value" and plan["ssd"].key_value_params == cache
    assert 4.9 * GIB < ours.last_plan.evaluation.ranks[0]["hbm_bytes"] < 5 * GIB
    assert ours.to_sharding_plan(ours.last_plan, model).plan["sparse"] == plan


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "table_row_wise", "data_parallel"])
@pytest.mark.parametrize("exchanges", [None, [CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER]])
def test_any_wire_types_pods_and_shared_tables_are_timed_as_torchrec_times_them(kind, exchanges):
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP8, CommType.BF16), exchanges)
    model = model_of(bag(feature_names=["a", "b", "c"]))
    limits = {"t": ParameterConstraints([kind], pooling_factors=[7])}
    ours = planner(gpus(8, local_world_size=2, pod_size=2), constraints=limits)
    planned(ours, model, [EmbeddingBagCollectionSharder(None, codecs)])
    spec = ours.last_plan.spec.to_dict()
    assert [feature["name"] for feature in spec["tables"][0]["features"]] == ["a", "b", "c"]
    assert (spec["topology"]["local_world_size"], spec["topology"]["nvlink_domain_size"]) == (2, 4)


def test_unequal_hosts_get_no_split_within_a_host():
    plan = planned(planner(gpus(6, local_world_size=4)), model_of(bag(gib=20)))
    assert plan["sparse"]["t"].sharding_type == "row_wise"


MODEL = model_of(*(bag(f"t{index}", index + 1) for index in range(4)))


def test_statistics_and_callbacks_get_the_plan():
    def check_bounds(options):
        for option in options:
            option.bounds_check_mode = BoundsCheckMode.FATAL
        return options

    stats = EmbeddingStats()
    ours = Planner(gpus(), stats=stats, callbacks=[check_bounds])
    assert isinstance(ours, EmbeddingShardingPlanner)
    plan = planned(ours, MODEL)["sparse"]
    assert {table.bounds_check_mode for table in plan.values()} == {BoundsCheckMode.FATAL}
    assert any("t3" in line for line in stats._stats_table)


def test_a_callback_that_overfills_a_rank_is_refused():
    def all_on_one(options):
        for option in options:
            option.shards[0].rank = 0
        return options

    limits = {f"t{index}": ParameterConstraints(["table_wise"]) for index in range(4)}
    with pytest.raises(rowstow.InputError, match="after the callbacks: rank 0: needs"):
        planner(callbacks=[all_on_one], constraints=limits).plan(MODEL)


def test_a_timeout_gives_the_shortest_searchs_plan():
    ours = Planner(gpus(), timeout_seconds=1e-9, effort=10000)
    ours.plan(MODEL)
    assert ours.last_plan == rowstow.plan(ours.spec(MODEL), effort=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"proposer": GreedyProposer()},
        {"performance_model": NoopStorageModel(gpus())},
        {"enumerator": EmbeddingEnumerator(gpus(), 512)},
        {"topology": gpus(bwd_compute_multiplier=5)},
    ],
)
def test_the_plan_is_no_worse_than_that_of_the_users_own_search(arguments):
    arguments = {"topology": gpus()} | arguments
    theirs, ours = EmbeddingShardingPlanner(**copy.deepcopy(arguments)), Planner(**arguments)
    for each in theirs, ours:
        each.plan(MODEL, get_default_sharders())
    rate = theirs._perf_model.rate
    assert rate(ours.get_selected_options()) <= rate(theirs.get_selected_options())


@pytest.mark.parametrize("sharders", [get_default_sharders(), rowstow.torchrec.sharders()])
def test_an_earlier_plans_column_splits_are_kept_on_another_world_size(sharders):
    configs = [torchrec.EmbeddingBagConfig(10**6, 512, name) for name in "ab"]
    model = model_of(*configs)

    def widths(ours):
        plan = ours.plan(model, sharders)
        return plan, {table.name: table.shards[0].size[1] for table in ours.last_plan.tables}

    limits = {"a": ParameterConstraints(["column_wise"], pooling_factors=[100])}
    first = planner(gpus(4), constraints=limits | {"b": ParameterConstraints(["table_wise"])})
    sharding_plan, before = widths(first)
    assert before["a"] < 512 == before["b"]
    assert widths(planner(gpus(1)))[1] != before
    for old in sharding_plan, first.last_plan:
        assert widths(planner(gpus(1), old_plan=old))[1] == before
        assert widths(planner(gpus(16, local_world_size=8), old_plan=old))[1] == before


@pytest.mark.parametrize("sharders", [get_default_sharders(), rowstow.torchrec.sharders()])
def test_a_profiles_curves_and_pooling_factors_are_used(sharders):
    model = model_of(bag(gib=12, feature_names=["seen", "bought"]))
    document = planner(gpus(1)).spec(model, sharders).to_dict()
    (table,) = document["tables"]
    table["features"] = [
        {"name": "bought", "pooling_factor": 2},
        {"name": "seen", "pooling_factor": 30},
    ]
    table["access"] = {"unique_lookups": 5000, "miss_curve": [[0, 1], [0.1, 0.01], [1, 0]]}
    ours = planner(gpus(1), profile=document)
    plan = ours.plan(model, sharders)
    (used,) = ours.last_plan.spec.to_dict()["tables"]
    assert {f["name"]: f["pooling_factor"] for f in used["features"]} == {"seen": 30, "bought": 2}
    assert used["access"]["miss_curve"] == table["access"]["miss_curve"]
    assert ours.from_sharding_plan(plan, model, sharders) == ours.last_plan
    assert ours.to_sharding_plan(ours.last_plan, model, sharders) == plan
    with pytest.raises(rowstow.InputError, match="none of the model's tables"):
        ours.plan(model_of(bag("other")), sharders)


def test_torchrecs_sharders_and_ours_share_the_memory():
    model = model_of(bag(gib=30))
    model["history"] = sequences(item=10**7)["sparse"]
    _, ours_for_sequences = rowstow.torchrec.sharders()
    assert isinstance(ours_for_sequences, EmbeddingCollectionSharder)
    sharders = [EmbeddingBagCollectionSharder(), ours_for_sequences]
    ours = planner(stats=EmbeddingStats(), callbacks=[list])
    plan = ours.plan(model, sharders)
    assert [each.spec.to_dict()["cost_model"] for each in ours.last_plans] == ["torchrec", "native"]
    assert plan.plan.pop("history").plan.tables == ours.last_plan.tables
    theirs = usage_of(plan, model, 2, 512, {})
    for used, rank in zip(theirs.hbm, ours.last_plan.evaluation.ranks, strict=True):
        assert used > 0 and used + rank["hbm_bytes"] <= 8 * GIB
