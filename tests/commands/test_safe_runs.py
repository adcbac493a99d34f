"""Ordinary slips around `rowstow run` lose no training, and spoil none."""

import contextlib
import gzip
import json
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest

SPEC = {
    "topology": {"hardware": "a10-24gb", "world_size": 1},
    "training": {"batch_size": 8, "optimizer": {"type": "adagrad", "learning_rate": 0.5}},
    "defaults": {"num_embeddings": 1000, "embedding_dim": 8},
    "tables": [{"name": "user"}, {"name": "item"}],
}
RUN = ["run", "spec.json", "plan.json", "--backend=cpu", "--threads=1"]
TRACE = "user,item\n" + "".join(f"{i * 7 % 1000},{i * i % 1000}\n" for i in range(160))


@pytest.fixture
def planned(rowstow, tmp_path):
    def plan(**changes):
        (tmp_path / "spec.json").write_text(json.dumps(SPEC | changes))
        rowstow("plan", "spec.json", "--effort=0", "-o", "plan.json")

    plan()
    return plan


@pytest.fixture
def run(rowstow_json, planned):
    return lambda *words, **options: rowstow_json(*RUN, *words, **options)


@pytest.fixture
def weights(run):
    return lambda *words, **options: run(*words, **options)["weights_checksum"]


@pytest.fixture
def saved_step(tmp_path):
    return lambda: json.loads((tmp_path / "d/manifest.json").read_text())["step"]


@pytest.fixture
def started(command, tmp_path, planned):
    """Starts a run, and waits for its first checkpoint."""

    def as_in_a_terminal():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    @contextlib.contextmanager
    def start(*words, launcher=(), piped=b""):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        line = [*launcher, command, *RUN, "--save=d", *words]
        with subprocess.Popen(line, cwd=tmp_path, preexec_fn=as_in_a_terminal, **pipes) as child:
            try:
                child.stdin.write(piped)
                child.stdin.flush()
                while not (tmp_path / "d/manifest.json").exists():
                    assert child.poll() is None, child.stderr.read()
                    time.sleep(0.002)
                yield child
            finally:
                child.terminate()

    return start


@pytest.mark.parametrize(
    "words", [[], ["--load=d", "--load-table=user"], ["--load=d", "--weights-only"]]
)
def test_a_trained_checkpoint_is_replaced_only_on_request(run, saved_step, words):
    run("--steps=2000", "--save=d")
    # It would never finish these steps.
    assert "--overwrite" in run("--steps=1e12", "--save=d", *words, status=2)["hint"]
    run("--steps=1", "--load=d", "--save=d")
    assert saved_step() == 2001
    assert run("--steps=1", "--save=d", "--overwrite", *words)["last_step"] == saved_step() != 2001


@pytest.mark.long
def test_200_pairs_of_runs_that_save_at_once(command, weights, tmp_path):
    expected = [weights("--steps=3", f"--seed={seed}") for seed in (0, 1)]
    for pair in range(200):
        line = [command, *RUN, "--steps=2", f"--save=d{pair}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": tmp_path}
        runs = [subprocess.Popen([*line, f"--seed={seed}"], **quiet) for seed in (0, 1)]
        statuses = [child.wait() for child in runs]
        assert sorted(statuses) == [0, 2]
        assert weights("--steps=1", f"--load=d{pair}") == expected[statuses.index(0)]


def test_a_bad_line_leaves_the_last_good_step_saved(run, weights, saved_step, tmp_path):
    (tmp_path / "t.csv").write_text(TRACE + "7,oops\n")
    refused = run("--trace=t.csv", "--save=d", status=2)
    assert "line 162" in refused["error"]
    assert "step 20 is saved in d" in refused["error"]
    assert saved_step() == 20
    (tmp_path / "t.csv").write_text(TRACE + "7,8\n")
    assert weights("--trace=t.csv", "--load=d") == weights("--trace=t.csv")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_step(planned, started, weights, saved_step, number, ranks):
    planned(topology=SPEC["topology"] | {"world_size": ranks})
    with started("--steps=1e12", "--save-every=509", "--seed=7", "--json") as child:
        child.send_signal(number)
        assert child.wait() == -number
        assert json.load(child.stdout)["error"] == f"interrupted; step {saved_step()} is saved in d"
    assert weights("--steps=3", "--load=d") == weights(f"--steps={saved_step() + 3}", "--seed=7")


def test_a_signal_ends_the_wait_for_a_silent_pipe(started, saved_step):
    piped = b"user,item\n" + (b"1," + b" " * 500 + b"2\n") * 8000
    with started("--trace=-", "--save-every=101", piped=piped) as child:
        child.send_signal(signal.SIGTERM)
        assert child.wait() == -signal.SIGTERM
        assert f"step {saved_step()} is saved" in child.stderr.read().decode()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_a_signal_to_one_mpi_rank_saves_them_all(planned, started, weights, saved_step, tmp_path):
    planned(topology=SPEC["topology"] | {"world_size": 2})
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    launcher += ["sh", "-c", 'echo $$ > "pid$OMPI_COMM_WORLD_RANK"; exec "$@"', "sh"]
    with started("--steps=1e12", "--save-every=101", launcher=launcher) as child:
        os.kill(int((tmp_path / "pid1").read_text()), signal.SIGTERM)
        assert child.wait() != 0
    assert weights("--steps=3", "--load=d") == weights(f"--steps={saved_step() + 3}")


def test_a_file_size_limit_is_found_before_training(run, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    refused = run("--steps=1e12", "--save=d", status=3, preexec_fn=limit_files)
    assert "may write only" in refused["error"]
    assert not (tmp_path / "d").exists()


def test_traces_of_different_lengths_are_refused(run, tmp_path):
    (tmp_path / "long.txt").write_text("1\n" * 160)
    (tmp_path / "short.txt").write_text("2\n" * 16)
    error = run("--trace=user=long.txt", "--trace=item=short.txt", status=2)["error"]
    assert "long.txt has 160 samples, short.txt has 16 samples" in error
    piped = run("--trace=user=long.txt", "--trace=item=-", input="2\n" * 19, status=2)
    assert "stdin has 19 samples, and long.txt has more" in piped["error"]


def test_a_misnamed_column_is_not_replaced_by_random_ids(run, weights, tmp_path):
    (tmp_path / "t.csv").write_text(TRACE.replace("item", "item_id"))
    assert "--column item=item_id" in run("--trace=t.csv", "--save=d", status=2)["hint"]
    named = weights("--trace=t.csv", "--column", "item=item_id", "--save=d")
    assert named == weights("--trace=-", input=TRACE)


@pytest.mark.parametrize("source", ["t.csv", "t.csv.gz", "-"])
def test_a_trace_goes_on_and_is_not_trained_twice(run, weights, tmp_path, source):
    (tmp_path / "t.csv").write_text(TRACE)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(TRACE.encode()))
    words = [f"--trace={source}", "--save=d"]
    run(*words, "--steps=12", input=TRACE)
    assert weights(*words, "--load=d", input=TRACE) == weights("--trace=t.csv")
    assert "--from-start" in run(*words, "--load=d", input=TRACE, status=2)["hint"]
    assert run(*words, "--load=d", "--from-start", input=TRACE)["last_step"] == 40


def test_another_pipe_is_trained_whole_or_refused(run, weights):
    run("--trace=-", "--save=d", input=TRACE)
    other = TRACE.replace("\n0,0\n", "\n0,1\n")
    words = ["--trace=-", "--load=d"]
    assert weights(*words, input=other) == weights(*words, "--from-start", input=other)
    late_change = TRACE.removesuffix("1\n") + "2\n"
    assert "--from-start" in run(*words, input=late_change, status=2)["hint"]


def test_a_new_optimizer_type_keeps_the_rate(rowstow, planned, weights, tmp_path):
    assert weights("--steps=3", "--set=training.optimizer=adagrad") == weights("--steps=3")
    rowstow("whatif", "spec.json", "--vary=training.optimizer=sgd,adam", "--save=w")
    saved = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("w/*.spec.json"))]
    optimizers = [spec["training"]["optimizer"] for spec in saved]
    assert [(o["type"], o["learning_rate"]) for o in optimizers] == [("sgd", 0.5), ("adam", 0.5)]


def test_a_loaded_run_goes_on_under_its_seed_and_verifies_anywhere(planned, run, weights):
    run("--steps=5", "--seed=7", "--save=d")
    assert weights("--steps=4", "--load=d") == weights("--steps=9", "--seed=7")
    planned(topology=SPEC["topology"] | {"world_size": 2})
    assert run("--steps=4", "--load=d", "--verify")["verified"]


def test_a_load_that_would_overflow_its_type_is_refused(run):
    run("--steps=1", "--set=training.optimizer.learning_rate=1e6", "--save=d")
    refused = run("--steps=1", "--load=d", "--set=tables.data_type=fp16", status=2)
    assert "too large for fp16" in refused["error"]


def test_pruning_sees_both_of_two_groups_that_take_turns(planned, run):
    table = {"name": "u", "num_embeddings": 100_000, "pruning": {"physical_rows": 10_000}}
    planned(training={"batch_size": 64, "optimizer": "sgd"}, tables=[table])
    ids = (i // 64 % 2 * 500 + i * 7919 % 9973 % 500 for i in range(64 * 1100))
    report = run("--trace=u=-", "--warmup=1000", input="".join(f"{i}\n" for i in ids))
    assert report["shared_lookups"] / report["lookups"] < 0.01


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_weight_decay_acts_under_every_optimizer(run, weights, optimizer):
    words = ["--steps=9", f"--set=training.optimizer={optimizer}"]
    decayed = run(*words, "--set=training.optimizer.weight_decay=0.5", "--verify")
    assert decayed["verified"]
    assert decayed["weights_checksum"] != weights(*words)


BAG_AND_HISTORY = [{"name": "bag"}, {"name": "history", "pooling_factor": 5, "pooling": "none"}]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("fields", "lookups"),
    [
        ({"optimizer": {"initial_accumulator_value": 0.1}}, 8),
        ({"num_embeddings": 4, "pooling": "mean", "pooling_factor": 8, "padding_idx": 0}, None),
        ({"pooling_factor": 0}, 0),
        ({"features": BAG_AND_HISTORY}, 48),
    ],
    ids=["accumulator", "padding", "never used", "pooled and sequence"],
)
def test_a_table_as_pytorch_has_them(planned, run, fields, lookups, ranks):
    tables = [{"name": "a", **fields}, {"name": "b"}]
    planned(topology=SPEC["topology"] | {"world_size": ranks}, tables=tables)
    report = run("--steps=9", "--verify")
    assert report["verified"]
    assert lookups is None or report["tables"][0]["lookups"] == lookups * ranks


def test_updates_that_would_overflow_are_counted_and_never_saved(rowstow, run):
    words = ["--steps=2", "--set=tables[item].data_type=fp16"]
    assert run(*words)["whole_run"]["rejected_values"] == 0
    words.append("--set=training.optimizer.learning_rate=1e6")
    report = run(*words, "--save=d")
    item, user = (table["whole_run"] for table in report["tables"])
    assert (item["rejected_values"], user["rejected_values"]) == (8 * item["unique_lookups"], 0)
    assert report["skipped_steps"] == 0
    printed = rowstow(*RUN, *words)
    assert f"{item['rejected_values']} values rejected" in printed.stdout
    assert f"{item['rejected_values']} in item" in printed.stderr
    assert run(*words, "--load=d")["last_step"] == 4


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_a_run_that_leaves_updates_out_verifies(run, optimizer):
    settings = ["tables.data_type=fp16", f"training.optimizer={optimizer}"]
    settings.append("training.optimizer.learning_rate=1e6")
    report = run("--steps=3", "--verify", *(f"--set={setting}" for setting in settings))
    assert report["whole_run"]["rejected_values"] > 0


@pytest.mark.parametrize(("key", "value"), [("type", "sgd"), ("learning_rate", 0.1)])
def test_a_setting_that_every_table_hides_is_refused(rowstow, planned, weights, key, value):
    planned(defaults=SPEC["defaults"] | {"optimizer": SPEC["training"]["optimizer"]})
    hidden = f"training.optimizer.{key}={value}"
    for words in [*RUN, "--steps=3", "--set"], ["whatif", "spec.json", "--vary"]:
        assert f"set tables.optimizer.{key} instead" in rowstow(*words, hidden, status=2).stderr
    assert weights("--steps=3", f"--set=tables.optimizer.{key}={value}") != weights("--steps=3")


@pytest.mark.parametrize("key", ["row_ordering", "row_order_type", "cache_load_ratio"])
def test_a_plan_key_that_stands_in_for_an_optional_one_is_refused(rowstow, planned, tmp_path, key):
    plan = json.loads((tmp_path / "plan.json").read_text())
    plan["tables"][0][key] = 1
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert f"tables[0].{key}" in rowstow(*RUN, "--steps=1", status=2).stderr
