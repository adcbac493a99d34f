"""Trains TorchRec's DLRM and a sequence model on our sharders, beside TorchRec's own sharders."""

import copy
import datetime
import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import distributed, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, comm_ops, train_pipeline
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.train_pipeline.train_pipelines import TrainPipelineSemiSync
from torchrec.distributed.types import CacheParams, ShardedTensor, ShardingEnv2D
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, WarmupOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupPolicy, WarmupStage

import rowstow
import rowstow.torchrec
from models import META

CPU = torch.device("cpu")
BATCH, WIDTH, STEPS = 16, 16, 7
ROWS = {"tiny": 1, "user": 300, "item": 201}
FEATURES = ["tiny", "user", "item", "seen"]
SGD = {"learning_rate": 0.1}
ROWWISE = {
    "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "learning_rate": 0.02,
    "eps": 1e-4,
}
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.02, "eps": 1e-4}
CACHED = {"compute_kernels": ["fused_uvm_caching"], "cache_params": CacheParams(load_factor=0.2)}
OUR_CONSTRAINTS = {
    "tiny": ParameterConstraints(["data_parallel"], pooling_factors=[2]),
    "user": ParameterConstraints(["column_wise"], min_partition=4, pooling_factors=[2]),
    "item": ParameterConstraints(["row_wise"], pooling_factors=[2], **CACHED),
}


def configs(kind, **settings):
    names = {"item": ["item", "seen"]}
    return [kind(n, WIDTH, t, feature_names=names.get(t, [t]), **settings) for t, n in ROWS.items()]


def dlrm(device):
    bags = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), device=device)
    return DLRMTrain(DLRM(bags, 3, [8, WIDTH], [8, 1], dense_device=CPU))


@torch.fx.wrap
def padded(jagged):
    return jagged.to_padded_dense(3)


class SequenceModel(nn.Module):
    """Two collections, in which one feature serves two tables."""

    def __init__(self, device):
        super().__init__()
        tables = configs(torchrec.EmbeddingConfig)
        tables[1].feature_names = ["user", "item"]
        self.sequences = torchrec.EmbeddingCollection(tables, device)
        mean = configs(torchrec.EmbeddingBagConfig, pooling=torchrec.PoolingType.MEAN)
        self.bags = torchrec.EmbeddingBagCollection(mean[1:], device=device)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, batch):
        found = self.sequences(batch.sparse_features)
        query = self.bags(batch.sparse_features)
        keys = self.mix(padded(found["item@item"]) + padded(found["item@user"]))
        attention = (keys * query["user"].unsqueeze(1)).sum(2).softmax(1)
        logits = (attention * padded(found["seen"]).sum(2)).sum(1) + padded(found["user"]).sum(
            (1, 2)
        )
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, (loss.detach(),)


def batches(count=STEPS, first=0):
    for step in range(first, first + count):
        random = torch.Generator().manual_seed(step * 10 + distributed.get_rank())
        lengths = torch.randint(0, 4, (len(FEATURES), BATCH), generator=random)
        rows = torch.tensor([*ROWS.values(), ROWS["item"]]).repeat_interleave(lengths.sum(1))
        values = torch.randint(1 << 30, rows.shape, generator=random) % rows
        ids = torchrec.KeyedJaggedTensor(FEATURES, values, lengths=lengths.flatten())
        dense, labels = torch.rand(BATCH, 3, generator=random), torch.rand(BATCH, generator=random)
        yield Batch(dense, ids, labels.round())


@dataclass
class Trainer:
    model: DistributedModelParallel
    optimizer: CombinedOptimizer

    def plainly(self, items):
        losses = []
        for batch in items:
            self.optimizer.zero_grad()
            loss, _ = self.model(batch)
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def in_pipeline(self, items, kind=train_pipeline.TrainPipelineSparseDist, steps=STEPS):
        pipeline = kind(self.model, self.optimizer, CPU)
        losses = [pipeline.progress(items)[0].item() for _ in range(steps)]
        pipeline.detach()
        return losses

    def state(self):
        return {"model": self.model.state_dict(), "fused": self.model.fused_optimizer.state_dict()}

    def collections(self):
        return [module.tables for module in self.model.modules() if hasattr(module, "tables")]


def trainer(make, fused, ours, prepare=lambda model: None, planner="rowstow"):
    torch.manual_seed(0)
    weights = make(CPU).state_dict()
    model = make(META)
    prepare(model)
    ranks = distributed.get_world_size()
    theirs = [EmbeddingBagCollectionSharder(dict(fused)), EmbeddingCollectionSharder(dict(fused))]
    sharders = rowstow.torchrec.sharders(fused) if ours else theirs
    if ours and planner == "rowstow":
        chosen = rowstow.torchrec.Planner(
            Topology(ranks, "cuda"), BATCH, constraints=OUR_CONSTRAINTS
        )
    else:
        constraints = {name: ParameterConstraints(["table_wise"]) for name in ROWS}
        chosen = EmbeddingShardingPlanner(Topology(ranks, "cpu"), BATCH, constraints=constraints)
    plan = chosen.collective_plan(model, sharders, distributed.group.WORLD)
    sharded = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    assert sharded.load_state_dict(weights) == ([], [])
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    optimizers = [
        sharded.fused_optimizer,
        KeyedOptimizerWrapper(dense, lambda p: torch.optim.SGD(p, 0.1)),
    ]
    return Trainer(sharded, CombinedOptimizer(optimizers))


def own_pieces(value, path=()):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from own_pieces(inner, (*path, key))
    elif isinstance(value, ShardedTensor):
        for shard in value.local_shards():
            yield path, value.size(), shard.metadata.shard_offsets, shard.tensor.clone()
    else:
        yield path, value.size(), [0] * value.dim(), value.clone()


def whole(state):
    """TorchRec lists a table's optimizer state only on the ranks that hold some of it."""
    by_rank = [None] * distributed.get_world_size()
    distributed.all_gather_object(by_rank, list(own_pieces(state)))
    tensors = {}
    for path, size, offsets, piece in itertools.chain(*by_rank):
        places = tuple(slice(at, at + n) for at, n in zip(offsets, piece.shape, strict=True))
        tensors.setdefault(path, torch.full(size, torch.nan))[places] = piece
    return tensors


def assert_alike(ours, theirs, run):
    torch.testing.assert_close(run(ours), run(theirs), rtol=0, atol=1e-5)
    torch.testing.assert_close(whole(ours.state()), whole(theirs.state()), rtol=1e-3, atol=1e-5)


def pair(*arguments, **options):
    return [trainer(*arguments, ours=ours, **options) for ours in (True, False)]


def train_alike(_):
    for make, fused in [(dlrm, SGD), (dlrm, ROWWISE), (SequenceModel, SGD)]:
        ours, theirs = pair(make, fused)
        assert_alike(ours, theirs, lambda each: each.plainly(batches()))
        assert_alike(ours, theirs, lambda each: each.in_pipeline(batches(first=10)))
        for tables in ours.collections():
            counters = tables.counters()
            assert (counters.batches, counters.prepended_batches) == (2 * STEPS, 0)
    assert_alike(*pair(dlrm, SGD, planner="torchrec"), lambda each: each.plainly(batches()))


def follow_settings(_):
    def in_backward(model):
        bags = model.model.sparse_arch.embedding_bag_collection.embedding_bags
        _apply_optimizer_in_backward(
            torchrec.optim.RowWiseAdagrad, bags["user"].parameters(), {"lr": 0.01}
        )

    def scheduled(each):
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=5, value=0.1)]
        each.optimizer = CombinedOptimizer([WarmupOptimizer(each.optimizer, stages, lr=0.03)])
        return each.plainly(batches())

    ours, theirs = pair(dlrm, ADAGRAD, prepare=in_backward)
    assert_alike(ours, theirs, lambda each: each.plainly(batches()))
    assert_alike(ours, theirs, scheduled)
    clipped = {**SGD, "gradient_clipping": True, "max_gradient": 1e-3}
    for fused, divided in itertools.product([SGD, clipped], [True, False]):
        comm_ops.set_gradient_division(divided)
        assert_alike(*pair(dlrm, fused), lambda each: each.plainly(batches(3)))
    comm_ops.set_gradient_division(True)


def stop_and_evaluate(_):
    def run(each):
        items = batches(30)
        pipeline = train_pipeline.TrainPipelineSparseDist(each.model, each.optimizer, CPU)
        losses = []
        for training in [True, True, False, False, True]:
            each.model.train(training)
            with torch.set_grad_enabled(training):
                losses.append(pipeline.progress(items)[0].item())
        pipeline.detach()  # with batches left in it
        return losses + each.plainly(batches(2)) + each.in_pipeline(batches(first=40))

    assert_alike(*pair(dlrm, ROWWISE), run)
    with pytest.raises(rowstow.InputError, match="semi-synchronous"):
        trainer(dlrm, SGD, ours=True).in_pipeline(batches(), TrainPipelineSemiSync)


def move_checkpoints(folder):
    for case, (ours_first, fused) in enumerate(
        itertools.product([True, False], [ROWWISE, ADAGRAD])
    ):
        first, second, third = (
            trainer(dlrm, fused, ours) for ours in (ours_first, not ours_first, True)
        )
        first.plainly(batches())
        dcp.save(first.state(), checkpoint_id=folder / str(case))
        # TorchRec's state dict is the model's own memory, so its users need not load it back.
        dcp.load(second.state(), checkpoint_id=folder / str(case))
        third.model.load_state_dict(first.model.state_dict())
        third.model.fused_optimizer.load_state_dict(
            (first if ours_first else second).state()["fused"]
        )
        torch.testing.assert_close(whole(third.state()), whole(first.state()), rtol=0, atol=0)
        assert_alike(first, second, lambda each: each.plainly(batches(first=10)))


def run_rank(rank, ranks, checks, folder):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{folder}/group", datetime.timedelta(seconds=120), ranks, rank
    )
    for check in checks:
        check(folder)
    distributed.barrier()  # lets gloo's threads free their tensors while Python still runs
    distributed.destroy_process_group()


def test_two_ranks_train_and_save_as_on_torchrecs_sharders(tmp_path):
    checks = [train_alike, follow_settings, stop_and_evaluate, move_checkpoints]
    torch.multiprocessing.spawn(run_rank, (2, checks, tmp_path), nprocs=2)


@pytest.fixture
def alone():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def shard(module, fused=None, plan=None):
    sharders = rowstow.torchrec.sharders(fused)
    plan = plan or rowstow.torchrec.Planner(Topology(1, "cpu")).plan(module, sharders)
    return DistributedModelParallel(module, device=CPU, plan=plan, sharders=sharders)


def bags_of(device=META, weighted=False, **settings):
    tables = configs(torchrec.EmbeddingBagConfig, **settings)
    return torchrec.EmbeddingBagCollection(tables, weighted, device)


def test_one_plan_covers_all_collections_under_the_native_model():
    planner = rowstow.torchrec.Planner(Topology(2, "cuda"))
    plan = planner.plan(SequenceModel(META), rowstow.torchrec.sharders())
    assert plan.plan.keys() == {"sequences", "bags"}
    assert planner.last_plan.spec.to_dict()["cost_model"] == "native"
    assert len(planner.last_plan.tables) == 5


def test_first_weights_are_the_models_or_follow_its_configs(alone):
    def user(module):
        return shard(module).state_dict()["embedding_bags.user.weight"]

    given = bags_of(CPU)
    assert torch.equal(user(copy.deepcopy(given)), given.embedding_bags["user"].weight)
    assert user(bags_of(weight_init_min=2, weight_init_max=3)).floor().eq(2).all()
    normal = bags_of(init_fn=lambda rows: nn.init.normal_(rows, 5, 0.1))
    assert user(normal).mean() == pytest.approx(5, abs=0.01)


def test_weights_and_ids_reach_the_outputs(alone):
    (batch,) = batches(1)
    ids = batch.sparse_features
    weights = torch.rand(len(ids.values()))
    weighted = torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), weights, ids.lengths())
    bags = bags_of(CPU, weighted=True)
    expected = bags(weighted)
    found = shard(bags)(weighted).wait()
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found.values(), expected.values())
    sequences = torchrec.EmbeddingCollection(
        configs(torchrec.EmbeddingConfig), CPU, need_indices=True
    )
    assert torch.equal(shard(sequences)(ids)["seen"].weights(), ids["seen"].values())


def test_an_init_fn_sees_the_whole_table_also_on_a_reset(alone):
    def count(rows):
        rows.copy_(torch.arange(len(rows))[:, None])

    config = torchrec.EmbeddingBagConfig(70_000, 64, "t", init_fn=count)
    model = shard(torchrec.EmbeddingBagCollection([config], device=META)).module
    assert model.tables.weights("t")[-1, 0] == 69_999
    model.tables.set_weights("t", torch.zeros(70_000, 64))
    model.reset_parameters()
    assert model.tables.weights("t")[-1, 0] == 69_999


def test_sequences_of_equal_samples_are_expanded(alone):
    sequences = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(9, 4, "t")], CPU, True)
    rows = sequences.embeddings["t"].weight.detach().clone()
    ids = torchrec.KeyedJaggedTensor(
        ["t"],
        torch.tensor([5, 6, 7]),
        lengths=torch.tensor([1, 2]),
        stride_per_key_per_rank=[[2]],
        inverse_indices=(["t"], torch.tensor([[1, 0, 1]])),
    )
    found = shard(sequences)(ids).wait()["t"]
    assert (found.lengths().tolist(), found.weights().tolist()) == ([2, 1, 2], [6, 7, 5, 6, 7])
    assert torch.equal(found.values(), rows[[6, 7, 5, 6, 7]])


def test_weights_and_writes_that_would_be_lost_are_refused(alone):
    ids, model = next(batches(1)).sparse_features, shard(bags_of())

    def weighted(weight):
        weights = torch.full(ids.values().shape, weight)
        return torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), weights, ids.lengths())

    assert torch.equal(model(weighted(1.0)).values(), model(ids).values())
    with pytest.raises(rowstow.InputError, match="not weighted"):
        model(weighted(2.0))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 7)
    with pytest.raises(rowstow.InputError, match="holds no rows"):
        model(ids)


def test_more_pooling_factors_than_features_add_up():
    constraints = {"user": ParameterConstraints(pooling_factors=[1.0, 2.0])}
    planner = rowstow.torchrec.Planner(Topology(1, "cpu"), constraints=constraints)
    tables = planner.spec(bags_of(), rowstow.torchrec.sharders()).to_dict()["tables"]
    assert tables[1]["features"] == [{"name": "user", "pooling_factor": 3}]


def test_adams_state_has_torchrecs_names(alone):
    model = shard(bags_of(), {"optimizer": EmbOptimType.ADAM, "beta1": 0.5, "beta2": 0.75})
    ids = torchrec.KeyedJaggedTensor(
        FEATURES, torch.zeros(4, dtype=torch.int64), lengths=torch.ones(4, dtype=torch.int32)
    )
    (2 * model(ids).values()).sum().backward()
    saved = model.fused_optimizer.state_dict()
    state = saved["state"]["embedding_bags.user.weight"]
    assert (state["user.momentum1"][0, 0], state["user.exp_avg_sq"][0, 0]) == (1, 1)
    state["user.momentum1"] = torch.full((300, WIDTH), 3.0)
    model.fused_optimizer.load_state_dict(saved)
    state = model.fused_optimizer.state_dict()["state"]["embedding_bags.user.weight"]
    assert (state["user.momentum1"][0, 0], state["user.exp_avg_sq"][0, 0]) == (3, 1)
    model.fused_optimizer.set_optimizer_step(40)
    assert model.module.tables.step == 40


def test_weight_decay_acts_where_fbgemm_has_it(alone):
    def optimizer(fused):
        return shard(bags_of(), fused).module.tables.spec.to_dict()["training"]["optimizer"]

    decoupled = {**ROWWISE, "weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE}
    assert (
        optimizer(decoupled).items()
        >= {"weight_decay": 0.5, "weight_decay_mode": "decoupled"}.items()
    )
    with pytest.warns(UserWarning, match="weight_decay has no effect"):
        assert not optimizer({**SGD, "weight_decay": 0.5}).get("weight_decay")


@pytest.mark.parametrize(
    ("fused", "message"),
    [({"optimizer": EmbOptimType.LAMB}, "optimizer"), ({"max_norm": 2.0}, "max_norm")],
)
def test_settings_that_the_runtime_lacks_are_refused(alone, fused, message):
    with pytest.raises(rowstow.InputError, match=message):
        shard(bags_of(), fused)


def test_what_would_go_wrong_in_silence_is_refused(alone):
    sharders = rowstow.torchrec.sharders()
    plan = rowstow.torchrec.Planner(Topology(1, "cpu")).plan(bags_of(), sharders)
    with pytest.raises(rowstow.InputError, match="DMPCollection"):
        sharders[0].shard(bags_of(), plan.plan[""], ShardingEnv2D.__new__(ShardingEnv2D))
    with pytest.raises(rowstow.InputError, match="not as it was planned"):
        shard(bags_of(pooling=torchrec.PoolingType.MEAN), plan=plan)
    with pytest.raises(rowstow.InputError, match="no feature user"):
        shard(bags_of())(next(batches(1)).sparse_features.split([1, 3])[0])
    plan.plan[""]["user"].ranks = [1]
    with pytest.raises(rowstow.InputError, match="changed after it was made"):
        shard(bags_of(), plan=plan)
