"""Each option changes what it says, or is refused. The help says which options there are."""

import json
import re
import shlex
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "configs/examples"
TINY = {
    "topology": {"hardware": "a10-24gb", "world_size": 2},
    "training": {"batch_size": 4, "optimizer": "adagrad"},
    "defaults": {"num_embeddings": 1000, "embedding_dim": 8, "access": {"zipf": 1}},
    "tables": [{"name": "user"}, {"name": "item"}],
}
FILES = {
    "tiny.json": json.dumps(TINY),
    "scenarios.json": '[{"name": "slow", "settings": {"training.dense_ms": 9}}]',
    "t.csv": "user,item,other\n" + "".join(f"{i % 9},{i % 50},7\n" for i in range(80)),
    "ids.txt": "".join(f"{i * i % 9973}\n" for i in range(20_000)),
    "gaps.txt": "user\n" + "1\n\n" * 16,
    "lists.txt": "1x2\n" * 40,
}
PLAN = "plan spec.json --effort=0.02"
SCALEUP = "plan spec.json --proposer=scaleup"
REPLAN = f"{PLAN} --from=greedy.json"
SWEEP = "whatif spec.json --vary=training.dense_ms=0,1"
LARGE_SWEEP = "whatif large.json --vary=training.dense_ms=0"
FEWEST = "whatif tiny.json --find=fewest-devices --set=tables.constraints.compute_kernels=fused"
WHOLE_TABLES = "--proposer=greedy --set=tables.constraints.sharding_types=table_wise"
GROWTH = "whatif tiny.json --find=max-growth --effort=0"
CAPACITIES = "whatif tiny.json --set=tables.hashing={} --vary=tables.num_embeddings=x0.5"
PROFILE = "profile ids.txt --rows=9973 --lookups-per-batch=10"
RAW = "profile raw.i32 --rows=99 --lookups-per-batch=10 --column=1"
LISTS = "profile lists.txt --rows=99 --lookups-per-batch=10 --ids=hash"
PROFILE_SPEC = "profile t.csv --spec=tiny.json -o out"
RUN = "run tiny.json tiny.plan --backend=cpu"
STEPS = f"{RUN} --steps=3"
EXPORT = "export saved --output=out"
CALIBRATE = "calibrate --backend=cpu --scale=0.01"
QUICK = f"{CALIBRATE} --trials=4"
SLOW = "--set=topology.hbm_bandwidth=1GB/s"

# A command line, an option to add, and the part of the answer that must then differ: a path in its
# JSON, or "out" for the file or folder of that name.
CHANGES = [
    (PLAN, "--output=out", "out"),
    (PLAN, "--html=out", "out"),
    (PLAN, SLOW, "estimate.cost_ms"),
    (PLAN, "--from=mirrored.json", "tables"),
    (REPLAN, "--tolerance=1000", "tables"),
    (REPLAN, "--old-spec=tiny.json", "error"),
    ("plan spec.json", "--proposer=greedy", "search.proposer"),
    ("plan large.json", "--effort=0", "estimate.cost_ms"),
    (SCALEUP, "--seed=1", "search.probes"),
    (f"plan large.json {WHOLE_TABLES}", "--partitioner=memory_balanced", "tables"),
    (SCALEUP, "--budget-search=grid", "search.probes"),
    (SCALEUP, "--probes=3", "search.probes"),
    ("plan large.json --effort=0.1", "--without=annealing", "estimate.cost_ms"),
    ("check spec.json greedy.json", SLOW, "cost_ms"),
    ("explain spec.json greedy.json", SLOW, "cost_ms"),
    ("diff spec.json greedy.json greedy.json", SLOW, "after"),
    ("diff spec.json greedy.json greedy.json", "--old-spec=tiny.json", "error"),
    ("report spec.json greedy.json", "--html=out", "out"),
    ("report spec.json greedy.json", "--csv=out", "out"),
    ("report spec.json greedy.json", SLOW, "cost_ms"),
    (SWEEP, "--vary=training.batch_size=9", "scenarios.0.global_batch_size"),
    (SWEEP, "--scenarios=scenarios.json", "scenarios.0.name"),
    ("whatif tiny.json --vary=training.dense_ms=0", "--find=fewest-devices", "answers"),
    (SWEEP, "--max-cost-ms=0.0001", "scenarios.0.passes"),
    (SWEEP, "--min-samples-per-s=900B", "scenarios.0.passes"),
    (CAPACITIES, "--max-lost-keys=1", "scenarios.0.passes"),
    (SWEEP, "--yearly-growth=60", "scenarios"),
    (f"{SWEEP} --yearly-growth=60", "--years=1", "scenarios"),
    (FEWEST, "--no-confidence", "answers"),
    (SWEEP, "--price=a10-24gb=2", "scenarios.0.usd_per_hour"),
    (GROWTH, "--grow=tables[user].num_embeddings", "answers"),
    (f"{FEWEST} --set=tables.num_embeddings=4e8", "--max-devices=2", "answers"),
    (SWEEP, "--html=out", "out"),
    (SWEEP, "--csv=out", "out"),
    (SWEEP, "--save=out", "out"),
    (SWEEP, SLOW, "scenarios.0.cost_ms"),
    (SWEEP, "--proposer=greedy", "scenarios.0.cost_ms"),
    (LARGE_SWEEP, "--effort=0", "scenarios.0.cost_ms"),
    (LARGE_SWEEP, "--without=annealing", "scenarios.0.cost_ms"),
    *(
        (f"{SWEEP} --proposer=scaleup --save=out", option, "out")
        for option in ["--seed=1", "--budget-search=grid", "--probes=3"]
    ),
    (f"{LARGE_SWEEP} {WHOLE_TABLES} --save=out", "--partitioner=memory_balanced", "out"),
    ("profile ids.txt --lookups-per-batch=10", "--rows=10000", "miss_curve"),
    ("profile ids.txt --rows=9973", "--lookups-per-batch=7", "batches"),
    ("profile ids.txt --lookups-per-batch=10", "--hashing", "suggested_capacity"),
    ("profile raw.i32 --lookups-per-batch=10 --hashing", "--horizon=3", "expected_keys"),
    ("profile t.csv -o out", "--spec=tiny.json", "out"),
    (PROFILE_SPEC, "--set=training.batch_size=8", "out"),
    (PROFILE_SPEC, "--column=item=other", "out"),
    (PROFILE_SPEC, "--samples-per-batch=20", "out"),
    (PROFILE, "--output=out", "out"),
    (PROFILE, "--cold-misses=count", "miss_curve"),
    (PROFILE, "--shuffle", "miss_curve"),
    (f"{PROFILE} --shuffle", "--seed=1", "miss_curve"),
    (PROFILE_SPEC, "--group-by=item", "samples"),
    (f"{PROFILE_SPEC} --group-by=item", "--keep=item=all", "out"),
    (PROFILE, "--no-id=1", "batches"),
    ("profile gaps.txt --spec=tiny.json -o out", "--blank-lines=sample", "samples"),
    (PROFILE, "--tracked-rows=1024", "exact"),
    ("profile many.i32 --rows=2e6 --lookups-per-batch=1000", "--exact", "exact"),
    (RAW, "--format=text", "ids"),
    (RAW, "--width=2", "ids"),
    (PROFILE, "--ids=hash", "distinct_rows"),
    (f"{LISTS} --column=2", "--separator=x", "ids"),
    (LISTS, "--id-separator=x", "ids"),
    (PROFILE, "--header=yes", "ids"),
    (STEPS, "--set=training.batch_size=2", "lookups"),
    (f"{RUN} --trace=t.csv", "--steps=2", "steps"),
    (STEPS, "--warmup=2", "last_step"),
    (STEPS, "--verify", "verified"),
    (STEPS, "--threads=3", "device"),
    (STEPS, "--load=saved", "last_step"),
    (f"{STEPS} --load=saved", "--load-table=user", "weights_checksum"),
    (f"{STEPS} --load=saved", "--weights-only", "last_step"),
    (f"{RUN} --load=saved --trace=t.csv", "--from-start", "steps"),
    (f"{STEPS} --load=tiny.safetensors", "--load-tensor=user=item", "weights_checksum"),
    ("export saved", "--output=out", "out"),
    (EXPORT, "--data-type=int8", "out"),
    (EXPORT, "--table=user", "tables"),
    ("export v1/full.safetensors --output=out", "--delta=v1/delta.safetensors", "step"),
    (STEPS, "--save=out", "out"),
    (f"{STEPS} --save=saved", "--overwrite", "last_step"),
    (STEPS, "--write-spec=out", "out"),
    (STEPS, "--seed=1", "weights_checksum"),
    (STEPS, "--sorted-ids", "weights_checksum"),
    (RUN, "--trace=t.csv", "steps"),
    (f"{RUN} --trace=t.csv", "--column=item=other", "unique_lookups"),
    (f"{RUN} --trace=user=raw.i32 --save=out", "--draw-missing", "out"),
    (f"{RUN} --trace=user=raw.i32", "--format=text", "steps"),
    (f"{RUN} --trace=raw.i32 --column=user=1", "--width=2", "steps"),
    (f"{RUN} --trace=t.csv", "--ids=hash", "weights_checksum"),
    (f"{RUN} --trace=lists.txt --column=user=2", "--separator=x", "steps"),
    (f"{RUN} --trace=user=lists.txt --set=training.id_headroom=3", "--id-separator=x", "lookups"),
    (f"{RUN} --trace=user=ids.txt --ids=modulo --steps=1", "--header=yes", "weights_checksum"),
    (f"{RUN} --trace=t.csv", "--no-id=1", "lookups"),
    (f"{RUN} --trace=gaps.txt", "--blank-lines=skip", "steps"),
    (QUICK, "--output=out", "out"),
    (QUICK, "--hardware=b200-180gb", "topology.inter_host_bandwidth"),
    (QUICK, "--ranks=3", "topology.local_world_size"),
    (f"{QUICK} --ranks=2", "--threads=33", "description"),
]

# A command line, and an option that it leaves without effect or that cannot be met.
REFUSALS = [
    (PLAN, "--tolerance=1"),
    (PLAN, "--old-spec=spec.json"),
    ("plan spec.json --proposer=greedy", "--effort=2"),
    ("plan spec.json --proposer=greedy", "--probes=3"),
    ("plan spec.json --proposer=greedy", "--budget-search=grid"),
    ("plan tiny.json --proposer=exhaustive", "--partitioner=memory_balanced"),
    (SCALEUP, "--without=annealing"),
    (SWEEP, "--grow=training.batch_size"),
    (SWEEP, "--max-devices=4"),
    (SWEEP, "--max-lost-keys=1"),
    (PROFILE, "--samples-per-batch=4"),
    (PROFILE, "--set=training.batch_size=4"),
    (PROFILE, "--width=2"),
    (PROFILE, "--seed=1"),
    (PROFILE, "--hashing"),
    (PROFILE, "--horizon=3"),
    (PROFILE_SPEC, "--hashing"),
    (PROFILE_SPEC, "--horizon=3"),
    (PROFILE, "--worksheet=a"),
    (f"{RUN} --trace=t.csv", "--worksheet=a"),
    (RAW, "--header=yes"),
    (STEPS, "--load-table=user"),
    (STEPS, "--weights-only"),
    (STEPS, "--from-start"),
    (f"{RUN} --load=tiny.safetensors --trace=t.csv", "--from-start"),
    (f"{STEPS} --load=saved", "--load-tensor=user=item"),
    (EXPORT, "--delta=v1/delta.safetensors"),
    ("export v1/full.safetensors --delta=v1/delta.safetensors -o out", "--data-type=int8"),
    (STEPS, "--save-every=2"),
    (STEPS, "--overwrite"),
    (STEPS, "--draw-missing"),
    (STEPS, "--column=user=1"),
    (STEPS, "--ids=hash"),
    (STEPS, "--managed-memory"),
    ("run tiny.json tiny.plan --steps=1 --backend=cuda", "--threads=2"),
    (f"{RUN} --trace=t.csv", "--sorted-ids"),
]

# Of an answer these change only the times, so the C++ tests that are named here look inside.
ONLY_TIMES = {
    "plan --threads": "proposers/contract_test.cpp",
    "whatif --threads": "planner/whatif_test.cpp",
    "run --microbatches": "runtime/footprint_test.cpp",
    "run --time-stages": "runtime/footprint_test.cpp",
    "calibrate --scale": "calibration/fit_test.cpp",
    "calibrate --seed": "calibration/fit_test.cpp",
}


@pytest.fixture(scope="module")
def inputs(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copy(EXAMPLES / "small_offload.json", folder / "spec.json")
    shutil.copy(EXAMPLES / "dlrm_dcnv2_offload.json", folder / "large.json")
    shutil.copytree(EXAMPLES.parents[1] / "tests/data/v1/export", folder / "v1")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    (folder / "raw.i32").write_bytes(struct.pack("<80i", *range(80)))
    (folder / "many.i32").write_bytes(struct.pack("<1500000i", *range(1_500_000)))
    for line in [
        "plan spec.json --proposer=greedy -o greedy.json",
        f"{PLAN} -o mirrored.json",
        "plan tiny.json -o tiny.plan",
        f"{STEPS} --trace=t.csv --save=saved",
        "export saved -o tiny.safetensors",
    ]:
        subprocess.run([command, *shlex.split(line)], cwd=folder, capture_output=True, check=True)
    # As good as a fresh plan, but on other ranks.
    plan = json.loads((folder / "mirrored.json").read_text())
    shards = [shard for table in plan["tables"] for shard in table["shards"]]
    last = max(shard["rank"] for shard in shards)
    for shard in shards:
        shard["rank"] = last - shard["rank"]
    (folder / "mirrored.json").write_text(json.dumps(plan))
    return folder


@pytest.fixture
def answer(command, inputs, tmp_path_factory):
    def run(line, part):
        folder = shutil.copytree(inputs, tmp_path_factory.mktemp("case"), dirs_exist_ok=True)
        words = [command, *shlex.split(line), "--json"]
        value = json.loads(
            subprocess.run(words, cwd=folder, capture_output=True, check=False).stdout
        )
        if part == "out":
            files = sorted([*folder.glob("out"), *folder.glob("out/*")])
            return [file.read_bytes() for file in files if file.is_file()]
        for key in part.split("."):
            value = value[int(key)] if isinstance(value, list) else (value or {}).get(key)
        return value

    return run


def name_of(line, option, *_):
    return f"{line.split()[0]} {option.split('=')[0]}"


@pytest.mark.long
@pytest.mark.parametrize(("line", "option", "part"), CHANGES, ids=[name_of(*c) for c in CHANGES])
def test_an_option_changes_its_part_of_the_answer(answer, line, option, part):
    without, given = answer(line, part), answer(f"{line} {option}", part)
    assert given != without
    if "=text" not in option:  # which raw integers are not
        assert given not in (None, [])


@pytest.mark.parametrize(("line", "option"), REFUSALS, ids=[name_of(*r) for r in REFUSALS])
def test_an_option_without_effect_is_refused(answer, line, option):
    assert option.split("=")[0] in answer(f"{line} {option}", "error")


@pytest.mark.parametrize("line", [STEPS, QUICK])
def test_the_backend_is_the_one_that_is_named(answer, line):
    part = "device" if line == STEPS else "description"
    assert "thread" in answer(line, part)
    assert "thread" not in (answer(line.replace("=cpu", "=cuda"), part) or "no GPU")


def test_the_trials_are_as_many_as_asked_for(answer):
    assert "fitted to 5 random plans" in "".join(answer(f"{CALIBRATE} --trials=5", "source"))


def test_a_rank_waits_no_longer_than_its_timeout(answer):
    assert answer(f"{RUN} --steps=1e6 --timeout=1e-9", "status") == "failed"


def test_no_option_is_left_out(rowstow):
    listed = set()
    commands = rowstow("--help").stdout.split("Subcommands:")[1].split("Example:")[0]
    for name in re.findall(r"^  (\w+)", commands, re.M):
        flags = re.findall(r"^  (?:-\w,)?(--[\w-]+)", rowstow(name, "--help").stdout, re.M)
        listed |= {f"{name} {flag}" for flag in flags if flag not in ("--help", "--json")}
    alone = {"run --backend", "run --timeout", "calibrate --backend", "calibrate --trials"}
    assert {name_of(*case) for case in CHANGES + REFUSALS} | alone | set(ONLY_TIMES) == listed
