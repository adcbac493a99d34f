"""Each key of a spec or a plan changes what it says. The schemas say which keys there are."""

import json
import subprocess
from pathlib import Path

import pytest

DENSE = 'training.dense={"flops_per_sample": 1e9, "parameters": 1e7}'
SCHEMAS = Path(__file__).resolve().parents[2] / "schemas"
CURVE = {"unique_lookups": 100, "miss_curve": [[0, 1], [0.5, 0.2], [1, 0]]}
PRUNING = {"physical_rows": 256, "interval": 3, "sample_interval": 1}
SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 4, "local_world_size": 2},
    "training": {"batch_size": 32, "optimizer": "rowwise_adagrad"},
    "defaults": {"num_embeddings": 2048, "embedding_dim": 8, "pooling_factor": 3},
    "tables": [
        {"name": "cached", "access": CURVE, "data_type": "bf16"},
        {"name": "pruned", "access": {"zipf": 1}, "pruning": PRUNING},
        {"name": "shared", "features": [{"name": "a", "pooling_factor": 2}, {"name": "b"}]},
        {"name": "unified", "access": {"zipf": 1}},
    ],
}


def placed(name, kernel, rank, rows=2048, **more):
    shards = [{"rank": rank, "offset": [0, 0], "size": [rows, 8]}]
    table = {"name": name, "sharding_type": "table_wise", "compute_kernel": kernel}
    return table | {"shards": shards} | more


HALVES = [{"rank": 2 + i, "offset": [1024 * i, 0], "size": [1024, 8]} for i in (0, 1)]
PLAN = {
    "version": 1,
    "tables": [
        placed("cached", "fused_uvm_caching", 0, cache_load_factor=0.2),
        placed("pruned", "fused", 1, rows=256),
        placed("shared", "fused", 1),
        placed("unified", "fused_uvm", 2, sharding_type="row_wise", shards=HALVES),
    ],
}


class Lab:
    """Each method is one way to look at the spec, after some settings."""

    def __init__(self, command, folder):
        self.command, self.folder = command, folder
        (folder / "spec.json").write_text(json.dumps(SPEC))

    def answer(self, words, settings, plan=PLAN):
        (self.folder / "plan.json").write_text(json.dumps(plan))
        line = [self.command, *words.split(), "--json", *(f"--set={s}" for s in settings)]
        done = subprocess.run(line, cwd=self.folder, capture_output=True, check=False)
        return json.loads(done.stdout)

    def rating(self, *settings, plan=PLAN):
        return self.answer("check spec.json plan.json", settings, plan)

    def ranks(self, settings):
        rating = self.rating(*settings)
        assert rating.get("valid"), rating
        return rating["ranks"]

    def total(self, field, settings):
        return sum(rank[field] for rank in self.ranks(settings))

    def time(self, *settings):
        """Of all work, also that which is hidden behind other work."""
        return sum(sum(rank["time_ms"].values()) for rank in self.ranks(settings))

    def step_time(self, *settings):
        return self.total("cost_ms", settings)

    def whole_step(self, *settings):
        return self.rating(DENSE, *settings)["step_ms"]

    def memory(self, *settings):
        return self.total("hbm_bytes", settings)

    def room(self, *settings):
        return self.total("usable_hbm_bytes", settings)

    def host_room(self, *settings):
        return sum(pool["capacity_bytes"] for pool in self.rating(*settings)["host_memory"])

    def planned_time(self, *settings):
        return self.answer("plan spec.json --effort=0", settings)["estimate"]["cost_ms"]

    def planned_memory(self, *settings):
        return self.scenario(*settings)["hbm_bytes"]

    def placement(self, *settings):
        tables = self.answer("plan spec.json --effort=0", settings)["tables"]
        return {table.get("module", "") + table["name"]: table for table in tables}

    def scenario(self, *settings):
        return self.answer("whatif spec.json --vary=description=x", settings)["scenarios"][0]

    def run(self, *settings):
        report = self.answer("run spec.json plan.json --backend=cpu --steps=7 --verify", settings)
        assert report.get("verified"), report
        return report

    def weights(self, *settings):
        """They agree with the reference, which follows the spec's formulas."""
        return self.run(*settings)["weights_checksum"]


@pytest.fixture
def lab(command, tmp_path):
    return Lab(command, tmp_path)


def rises(look, setting, *given):
    return lambda lab: look(lab, *given, setting) > look(lab, *given)


def falls(look, setting, *given):
    return lambda lab: look(lab, *given, setting) < look(lab, *given)


def trains_otherwise(setting, *given):
    return lambda lab: lab.weights(*given, setting) != lab.weights(*given)


def shows(look, setting, holds, *given):
    return lambda lab: holds(look(lab, *given, setting)) and not holds(look(lab, *given))


def constrains(setting, holds, *given):
    setting = "tables[shared].constraints." + setting
    return shows(Lab.placement, setting, lambda tables: holds(tables["shared"]), *given)


def device(key, value):
    return f"topology.devices={json.dumps([{'ranks': [0], key: value}])}"


def features(**fields):
    listed = [{"name": "a", "pooling_factor": 2, **fields}, {"name": "b"}]
    return f"tables[shared].features={json.dumps(listed)}"


def ranks_of(table):
    return {shard["rank"] for shard in table["shards"]}


def properties(schema, path=""):
    """The paths of all keys, without following references."""
    for key, inner in schema.get("properties", {}).items():
        yield path + key
        yield from properties(inner, f"{path}{key}.")
    for inner in [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]:
        yield from properties(inner, path)
    for name, inner in schema.get("$defs", {}).items():
        yield from properties(inner, name + ".")


def keys_of(name):
    return set(properties(json.loads((SCHEMAS / f"{name}.schema.json").read_text())))


ADAM, CPU = "training.optimizer=adam", "topology.compute_device=cpu"
SHARES = "topology.ddr_per_rank=1GiB"
ON_CHIP = ["topology.timing.on_chip_bytes=1e6", "topology.timing.on_chip_saving=0.5"]
CACHED = "tables[shared].constraints.compute_kernels=fused_uvm_caching"
COLUMNS = "tables[shared].constraints.sharding_types=column_wise"
LARGE = ["tables.num_embeddings=1e7", "tables.embedding_dim=256", "training.batch_size=4096"]
BY_SCORES = "tables[pruned].pruning.evict_by=scores"
HASHED = 'tables[shared].hashing={"expected_keys": 50000}'
CROWDED = [HASHED, "tables[shared].access.zipf=0.6", "training.batch_size=512"]
BY_FREQUENCY = "tables[shared].hashing.evict_by=frequency"
CALIBRATED = "topology.timing.calibrated_on=abacus"
TORCHREC = ["cost_model=torchrec", "tables.pruning=null", "training.pipeline=none"]
ONE_CACHE = [*TORCHREC, "tables[cached].constraints.compute_kernels=fused_uvm_caching"]
BY_ROW = [*TORCHREC, "tables.constraints.sharding_types=row_wise"]
WHOLE = [*TORCHREC, "tables.constraints.sharding_types=table_wise"]
FIXED_CACHE = [*ONE_CACHE, "tables[cached].constraints.cache_load_factor=0.1", *WHOLE[-1:], *LARGE]
LINKS = ["hbm", "host_link", "intra_host", "inter_host"]

SPEC_KEYS = {
    # Every coefficient but those that are listed again below is a cost.
    **{
        key: rises(Lab.time, f"topology.{key}=1e5")
        for key in keys_of("spec")
        if key.startswith("timing.")
    },
    "timing.dense_efficiency": rises(Lab.whole_step, "topology.timing.dense_efficiency=0.1"),
    "timing.dense_us": falls(Lab.whole_step, "topology.timing.dense_us=0"),
    "timing.dense_overlap": rises(Lab.whole_step, "topology.timing.dense_overlap=0"),
    "topology.peak_flops": rises(Lab.whole_step, "topology.peak_flops=1e13"),
    "topology.nvlink_domain_size": falls(Lab.time, "topology.nvlink_domain_size=4"),
    "topology.reserved_ddr": falls(Lab.host_room, "topology.reserved_ddr=50%"),
    "training.dense.flops_per_sample": rises(Lab.whole_step, "training.dense.flops_per_sample=x9"),
    "training.dense.parameters": rises(Lab.whole_step, "training.dense.parameters=x9"),
    "training.dense.gradient_data_type": rises(
        Lab.whole_step, "training.dense.gradient_data_type=fp32"
    ),
    "timing.crowding": rises(Lab.time, "topology.timing.crowding=1"),
    "timing.on_chip_bytes": falls(Lab.time, ON_CHIP[0], ON_CHIP[1]),
    "timing.on_chip_saving": falls(Lab.time, ON_CHIP[1], ON_CHIP[0]),
    "timing.overlaps": rises(Lab.step_time, "topology.timing.overlaps=false"),
    "timing.calibrated_on": shows(Lab.rating, CALIBRATED, lambda r: "abacus" in r["basis"]),
    "timing.fit_error": shows(
        Lab.rating, "topology.timing.fit_error=0.37", lambda r: "37" in r["basis"], CALIBRATED
    ),
    **{
        f"topology.{link}_bandwidth": rises(Lab.time, f"topology.{link}_bandwidth=1GB/s")
        for link in LINKS
    },
    **{
        f"device.{link}_bandwidth": rises(Lab.time, device(f"{link}_bandwidth", "1GB/s"))
        for link in LINKS
    },
    "topology.ddr_bandwidth": rises(Lab.planned_time, "topology.ddr_bandwidth=1GB/s", CPU),
    "device.ddr_bandwidth": rises(Lab.planned_time, device("ddr_bandwidth", "1GB/s"), CPU),
    "topology.world_size": shows(Lab.rating, "topology.world_size=6", lambda r: r["ranks"][4:]),
    "topology.local_world_size": falls(Lab.time, "topology.local_world_size=4"),
    "topology.hardware": rises(Lab.room, "topology.hardware=h200-141gb"),
    "topology.compute_device": falls(Lab.planned_memory, CPU),
    "topology.hbm": falls(Lab.room, "topology.hbm=1GiB"),
    "topology.reserved_hbm": falls(Lab.room, "topology.reserved_hbm=50%"),
    "topology.ddr_per_host": falls(Lab.host_room, "topology.ddr_per_host=1GiB"),
    "topology.ddr_per_rank": falls(Lab.host_room, SHARES),
    "topology.price_per_device_hour": shows(
        Lab.scenario, "topology.price_per_device_hour=2", lambda s: s["usd_per_hour"] == 8
    ),
    "device.ranks": shows(
        Lab.rating,
        device("hbm", "1GiB"),
        lambda r: [rank["rank"] for rank in r["ranks"] if rank["usable_hbm_bytes"] < 2**30] == [0],
    ),
    "device.hbm": falls(Lab.room, device("hbm", "1GiB")),
    "device.reserved_hbm": falls(Lab.room, device("reserved_hbm", "50%")),
    "device.ddr_per_rank": rises(Lab.host_room, device("ddr_per_rank", "2GiB"), SHARES),
    "cost_model": falls(Lab.planned_time, "cost_model=torchrec", "tables.pruning=null"),
    "version": shows(Lab.rating, "version=2", lambda r: "newer" in r.get("error", "")),
    "training.batch_size": shows(Lab.run, "training.batch_size=16", lambda r: r["lookups"] == 768),
    "training.global_batch_size": shows(
        Lab.run, "training.global_batch_size=64", lambda r: r["lookups"] == 768
    ),
    "training.pipeline": falls(Lab.memory, "training.pipeline=none"),
    "training.prefetch_depth": rises(Lab.memory, "training.prefetch_depth=3"),
    "training.lookahead": rises(Lab.memory, "training.lookahead=5"),
    "training.comms.forward": falls(
        Lab.time,
        "training.comms.forward=fp16",
        'training.comms={"forward":"fp32","backward":"fp32"}',
    ),
    "training.comms.backward": falls(
        Lab.time,
        "training.comms.backward=bf16",
        'training.comms={"forward":"fp32","backward":"fp32"}',
    ),
    "training.id_headroom": rises(Lab.memory, "training.id_headroom=4"),
    "training.dense_ms": falls(
        Lab.step_time, "training.dense_ms=9", "topology.timing.probe_bytes=1e7"
    ),
    "training.reserved_hbm_per_sample": falls(Lab.room, "training.reserved_hbm_per_sample=1MiB"),
    "optimizer.type": trains_otherwise(ADAM),
    "optimizer.learning_rate": trains_otherwise("training.optimizer.learning_rate=0.5"),
    "optimizer.epsilon": trains_otherwise("training.optimizer.epsilon=0.5"),
    "optimizer.beta1": trains_otherwise("training.optimizer.beta1=0.5", ADAM),
    "optimizer.beta2": trains_otherwise("training.optimizer.beta2=0.5", ADAM),
    "optimizer.weight_decay": trains_otherwise("training.optimizer.weight_decay=0.5"),
    "optimizer.weight_decay_mode": trains_otherwise(
        "training.optimizer.weight_decay_mode=decoupled", "training.optimizer.weight_decay=0.5"
    ),
    "optimizer.initial_accumulator_value": trains_otherwise(
        "training.optimizer.initial_accumulator_value=0.5"
    ),
    "defaults": rises(Lab.time, "defaults.pooling_factor=9"),
    "table.name": shows(Lab.placement, "tables[shared].name=other", lambda t: "other" in t),
    "table.module": shows(Lab.placement, "tables[shared].module=m", lambda t: "mshared" in t),
    "table.num_embeddings": rises(Lab.planned_memory, "tables[shared].num_embeddings=1e7"),
    "table.embedding_dim": rises(Lab.planned_memory, "tables[shared].embedding_dim=4096"),
    "table.data_type": falls(Lab.memory, "tables[shared].data_type=fp16"),
    "table.output_data_type": falls(Lab.memory, "tables[shared].output_data_type=fp16"),
    "table.pooling": trains_otherwise("tables[unified].pooling=mean"),
    "table.weighted": trains_otherwise("tables[unified].weighted=true"),
    "table.padding_idx": trains_otherwise("tables[unified].padding_idx=-1"),
    "table.pooling_factor": shows(
        Lab.run, "tables[cached].pooling_factor=5", lambda r: r["tables"][0]["lookups"] == 640
    ),
    "table.max_pooling_factor": rises(Lab.memory, "tables[shared].max_pooling_factor=50"),
    "table.optimizer": trains_otherwise("tables[unified].optimizer=sgd"),
    "feature.name": shows(Lab.rating, features(name="b"), lambda r: "twice" in r.get("error", "")),
    "feature.pooling": trains_otherwise(features(pooling="mean"), "training.optimizer=sgd"),
    "feature.pooling_factor": rises(Lab.time, features(pooling_factor=9)),
    "feature.batch_size": rises(Lab.time, features(batch_size=99)),
    "access.zipf": falls(Lab.time, "tables[pruned].access.zipf=2"),
    "access.unique_lookups": rises(Lab.time, "tables[cached].access.unique_lookups=150"),
    "access.miss_curve": falls(Lab.time, "tables[cached].access.miss_curve=[[0,1],[0.1,0]]"),
    "access.global_batch_size": rises(Lab.time, "tables[cached].access.global_batch_size=64"),
    "access.num_embeddings": rises(Lab.time, "tables[cached].access.num_embeddings=500"),
    "access.pooling_factor": rises(Lab.time, "tables[cached].access.pooling_factor=1.5"),
    "access.measured_up_to": lambda lab: (
        lab.rating("tables[cached].access.measured_up_to=0.1")["notes"]
        != lab.rating("tables[cached].access.measured_up_to=0.3")["notes"]
    ),
    "access.distinct_ids": falls(
        Lab.planned_time, "tables[unified].access.distinct_ids=[[1000,2]]", *LARGE
    ),
    "constraints.exchanges": constrains(
        "exchanges=host_rows", lambda t: t.get("exchange") == "host_rows"
    ),
    "torchrec.index_dedup": falls(
        Lab.planned_time, "tables.torchrec.index_dedup=true", "tables.pooling=none", *BY_ROW
    ),
    "constraints.sharding_types": constrains(
        "sharding_types=grid_shard", lambda t: t["sharding_type"] == "grid_shard"
    ),
    "constraints.compute_kernels": constrains(
        "compute_kernels=fused_uvm", lambda t: t["compute_kernel"] == "fused_uvm"
    ),
    "constraints.min_partition": constrains(
        "min_partition=256",
        lambda t: len(t["shards"]) == 1,
        COLUMNS,
        "tables[shared].pooling_factor=99",
        *LARGE,
    ),
    "constraints.max_partition": constrains(
        "max_partition=4", lambda t: t["shards"][0]["size"][1] <= 4
    ),
    "torchrec.cache_algorithm": rises(
        Lab.planned_memory, "tables.torchrec.cache_algorithm=lfu", *FIXED_CACHE
    ),
    "torchrec.cache_data_type": rises(
        Lab.planned_memory, "tables.torchrec.cache_data_type=fp32", *FIXED_CACHE
    ),
    "torchrec.extra_row_bytes": rises(
        Lab.planned_memory, "tables.torchrec.extra_row_bytes=64", *BY_ROW
    ),
    "torchrec.estimated_optimizer": rises(
        Lab.planned_time,
        "tables.torchrec.estimated_optimizer=adam",
        *ONE_CACHE,
        *LARGE,
        "topology.hbm=5GiB",
    ),
    "torchrec.timed_features": falls(Lab.planned_time, "tables.torchrec.timed_features=1", *BY_ROW),
    "torchrec.all_to_all_bytes": falls(
        Lab.planned_time, "tables.torchrec.all_to_all_bytes=[1,1]", *WHOLE
    ),
    "torchrec.reduce_scatter_bytes": falls(
        Lab.planned_time, "tables.torchrec.reduce_scatter_bytes=[1,1]", *BY_ROW
    ),
    "constraints.cache_load_factor": constrains(
        "cache_load_factor=0.25", lambda t: t["cache_load_factor"] == 0.25, CACHED
    ),
    "constraints.min_cache_load_factor": shows(
        Lab.rating, "tables[cached].constraints.min_cache_load_factor=0.3", lambda r: r["faults"]
    ),
    "constraints.ranks": constrains("ranks=[3]", lambda t: ranks_of(t) == {3}, *LARGE),
    "constraints.colocate": shows(
        Lab.placement,
        "tables.constraints.colocate=all",
        lambda tables: len(set().union(*map(ranks_of, tables.values()))) == 1,
        *LARGE,
    ),
    "pruning.physical_rows": shows(
        Lab.placement,
        "tables[pruned].pruning.physical_rows=100",
        lambda tables: tables["pruned"]["shards"][0]["size"][0] == 100,
    ),
    "pruning.interval": shows(
        Lab.run, "tables[pruned].pruning.interval=8", lambda r: r["reassigned_rows"] == 0
    ),
    "pruning.sample_interval": trains_otherwise("tables[pruned].pruning.sample_interval=3"),
    "pruning.decay": trains_otherwise("tables[pruned].pruning.decay=0"),
    "pruning.evict_by": trains_otherwise(BY_SCORES, "tables[pruned].pruning.sample_interval=3"),
    "pruning.keep_scores": rises(Lab.memory, "tables[pruned].pruning.keep_scores=true"),
    "pruning.bucket_rows": trains_otherwise("tables[pruned].pruning.bucket_rows=4"),
    "hashing.admit_after": trains_otherwise("tables[shared].hashing.admit_after=2", HASHED),
    "hashing.evict_by": trains_otherwise(BY_FREQUENCY, *CROWDED),
    "hashing.half_life": trains_otherwise(
        "tables[shared].hashing.half_life=1", *CROWDED, BY_FREQUENCY
    ),
    "hashing.bucket_rows": trains_otherwise("tables[shared].hashing.bucket_rows=32", *CROWDED),
    "hashing.expected_keys": falls(Lab.time, "tables[shared].hashing.expected_keys=99", HASHED),
}
BLOCKS = {"topology", "training", "tables", "topology.devices", "topology.timing"}
BLOCKS |= {"training.optimizer", "training.comms", "table.features", "table.access"}
BLOCKS |= {"training.dense", "table.constraints", "table.pruning", "table.torchrec"}
BLOCKS |= {"table.hashing"}
NOTES = {"$schema", "description"}
SHEET_KEYS = {f"tables.{key}" for key in ("file", "decimal_mark", "worksheet", "columns")}


def test_no_key_of_a_spec_is_left_out():
    assert {*SPEC_KEYS, *BLOCKS, *NOTES, *SHEET_KEYS} == keys_of("spec")


@pytest.mark.parametrize("key", sorted(SPEC_KEYS))
def test_a_key_of_a_spec(lab, key):
    assert SPEC_KEYS[key](lab)


@pytest.mark.parametrize(("mark", "rows"), [(".", 1250), (",", 1250000)])
def test_the_keys_of_a_sheet(lab, tmp_path, mark, rows):
    (tmp_path / "t.csv").write_text("name;rows\nt;1.250K\n")
    sheet = json.dumps({"file": "t.csv", "decimal_mark": mark})
    (shard,) = lab.placement(f"tables={sheet}", "tables.constraints.ranks=[0]")["t"]["shards"]
    assert shard["size"][0] == rows


def with_table(index, **fields):
    tables = list(PLAN["tables"])
    tables[index] = tables[index] | fields
    return PLAN | {"tables": tables}


def with_shard(**fields):
    return with_table(2, shards=[PLAN["tables"][2]["shards"][0] | fields])


# A plan that differs in one key, and what its refusal or its faults then say, if it has any.
PLAN_KEYS = {
    "version": (PLAN | {"version": 2}, "newer"),
    "requires": (PLAN | {"requires": ["wings"]}, "does not know"),
    "table.name": (with_table(2, name="other"), "other"),
    "table.module": (with_table(2, module="tower"), "tower.shared"),
    "table.sharding_type": (with_table(3, sharding_type="table_wise"), "table_wise"),
    "table.compute_kernel": (with_table(2, compute_kernel="fused_uvm"), None),
    "table.cache_load_factor": (with_table(0, cache_load_factor=0.4), None),
    "table.row_order": (with_table(3, row_order="scrambled"), None),
    "table.exchange": (with_table(3, exchange="rows"), None),
    "shard.rank": (with_shard(rank=3), None),
    "shard.offset": (with_shard(offset=[1, 0]), "shared"),
    "shard.size": (with_shard(size=[2047, 8]), "shared"),
}


def test_no_key_of_a_plan_is_left_out():
    # These record how the plan was made, and ask for nothing.
    records = {
        key for key in keys_of("plan") if key.startswith(("cost_model", "estimate", "search"))
    }
    assert {*PLAN_KEYS, *records, "tables", "table.shards"} == keys_of("plan")


@pytest.mark.parametrize("key", PLAN_KEYS)
def test_a_key_of_a_plan(lab, key):
    plan, complaint = PLAN_KEYS[key]
    rating = lab.rating(plan=plan)
    if complaint:
        assert complaint in rating.get("error", "") + "".join(rating.get("faults", []))
    else:
        assert rating["valid"]
        assert rating["ranks"] != lab.rating()["ranks"]


@pytest.mark.parametrize("words", ["plan spec.json", "plan spec.json --from=plan.json"])
def test_no_key_that_a_command_prints_is_taken_for_a_slip(lab, words):
    assert lab.rating(plan=lab.answer(f"{words} --effort=0", []))["valid"]
