"""Plans fit, start and train by FBGEMM's own rules, which a referee applies."""

import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.types import CacheAlgorithm, CacheParams, DataType

import random_models
import rowstow
from fbgemm_referee import usage_of
from models import GIB, bag, gpus, model_of, planner

ROW_WISE = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def judged(shapes, world, gib, fused=None, data_type=DataType.FP32, **limits):
    """The plan for tables of (rows, width, pooling factor), and its fullest rank's GiB."""
    configs = [
        torchrec.EmbeddingBagConfig(int(rows), width, f"t{index}", data_type)
        for index, (rows, width, _) in enumerate(shapes)
    ]
    constraints = {
        config.name: ParameterConstraints(pooling_factors=[factor], **limits)
        for config, (*_, factor) in zip(configs, shapes, strict=True)
    }
    model, topology = model_of(*configs), gpus(world, gib, ddr_cap=2000 * GIB)
    ours = planner(topology, constraints=constraints)
    plan = ours.plan(model, [EmbeddingBagCollectionSharder(fused)])
    usage = usage_of(plan, model, world, 512, constraints, fused)
    assert usage.overflows(topology) == []
    for rank, counted in zip(ours.last_plan.evaluation.ranks, usage.hbm, strict=True):
        assert counted <= rank["hbm_bytes"] <= counted + 0.01 * gib * GIB
    return plan.plan["sparse"], max(usage.hbm) / GIB


def test_caches_of_two_widths_fit_and_use_the_memory():
    plan, gib = judged([(3e8, 96, 8), (9e8, 32, 8)], 4, 24, sharding_types=["row_wise"])
    assert "fused_uvm_caching" in {table.compute_kernel for table in plan.values()}
    assert gib > 23


def test_row_wise_state_of_offloaded_tables_is_in_hbm():
    assert judged([(4e8, 32, factor) for factor in (30, 4, 1, 1)], 1, 32, ROW_WISE)[1] > 31


def test_a_cache_of_fp32_lines_for_an_fp16_table_is_counted():
    cache = CacheParams(precision=DataType.FP32)
    assert judged([(2e8, 64, 5)], 1, 16, data_type=DataType.FP16, cache_params=cache)[1] > 15


def test_the_state_of_an_fp16_table_is_fp32():
    adam = {"optimizer": EmbOptimType.ADAM}
    plan, gib = judged([(3e7, 128, 1)], 1, 32, adam, DataType.FP16)  # 21.5 GiB with fp16 state
    assert plan["t0"].compute_kernel != "fused"
    plan, gib = judged([(3e7, 128, 1)], 1, 40, adam, DataType.FP16)
    assert gib == pytest.approx(3e7 * 128 * 10 / GIB, rel=1e-3)


@pytest.mark.parametrize("limits", [{}, {"sharding_types": ["column_wise"]}])
def test_a_wide_table_is_cut_to_what_the_kernels_take(limits):
    plan, _ = judged([(20000, 8192, 1)], 2, 8, **limits)
    assert {shard.shard_sizes[1] for shard in plan["t0"].sharding_spec.shards} <= {
        2048 >> halvings for halvings in range(5)
    }


def test_an_lfu_cache_has_few_enough_sets():
    plan, _ = judged([(3e9, 8, 3)], 1, 80, cache_params=CacheParams(CacheAlgorithm.LFU))
    assert 0.99 * 2**24 < plan["t0"].cache_params.load_factor * 3e9 / 32 < 2**24 - 1


@pytest.mark.parametrize(
    ("fused", "limits", "replicated"),
    [
        ({}, {}, True),
        ({"cache_load_factor": 0.1}, {}, True),
        ({"learning_rate": 0.5}, {}, False),
        ({"max_gradient": 2.0}, {}, False),
        (ROW_WISE, {}, False),
        (ROW_WISE, {"sharding_types": ["data_parallel", "table_wise"]}, True),
    ],
)
def test_a_fused_setting_rules_out_replicas_unless_they_are_asked_for(fused, limits, replicated):
    plan, _ = judged([(2, 128, 1)], 8, 8, fused, **limits)
    assert (plan["t0"].sharding_type == "data_parallel") == replicated


def test_a_saved_plan_with_such_a_replica_is_refused():
    model, ours = model_of(bag(gib=2**-20)), planner(gpus(8))
    ours.plan(model)
    with pytest.raises(rowstow.InputError, match="fused optimizer would not train"):
        ours.to_sharding_plan(ours.last_plan, model, [EmbeddingBagCollectionSharder({"eps": 0.1})])


@pytest.mark.parametrize(
    ("fused", "row_bytes"),
    [
        (ROW_WISE | {"weight_decay_mode": WeightDecayMode.COUNTER}, 4 + 8),
        (ROW_WISE | {"weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}, 4 + 4),
        ({"optimizer": EmbOptimType.PARTIAL_ROWWISE_LAMB}, 512 + 4),
        ({"optimizer": EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD}, 512 + 4),
        ({"optimizer": EmbOptimType.ADAM, "use_rowwise_bias_correction": True}, 1024 + 4),
    ],
)
def test_each_optimizers_counters_are_counted(fused, row_bytes):
    def hbm(settings):
        ours = planner(gpus(1))
        ours.plan(model_of(bag()), [EmbeddingBagCollectionSharder(settings)])
        return ours.last_plan.evaluation.ranks[0]["hbm_bytes"]

    assert hbm(fused) - hbm({"eps": 1}) == row_bytes * GIB // 512


def test_row_wise_on_the_cpu_is_refused_for_what_it_is():
    ours = planner(Topology(2, "cpu"), constraints={"t": ParameterConstraints(["row_wise"])})
    with pytest.raises(rowstow.InputError, match=r"TorchRec has no row_wise .* on cpu"):
        ours.plan(model_of(bag()))


def test_the_referee_sees_an_overflow():
    model = model_of(bag(gib=3))
    plan = planner(gpus(1)).plan(model)
    torch.distributed.optim._apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {})
    assert usage_of(plan, model, 1, 512, {}).overflows(gpus(1))


def test_random_models_fit_and_beat_torchrecs_sound_plans():
    """`make benchmark-random-models` runs 200."""
    trials = {seed: random_models.trial(seed) for seed in range(40, 60)}
    assert {seed: t for seed, t in trials.items() if t.our_faults or t.is_beaten} == {}
    assert sum(each.offloads for each in trials.values()) >= 10
