"""What `run` counts on the wire is what the planner predicts."""

import json
import random
import subprocess

import pytest

SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 4, "local_world_size": 2},
    "training": {"batch_size": 256, "optimizer": "rowwise_adagrad"},
    "defaults": {"num_embeddings": 20000, "embedding_dim": 16, "access": {"zipf": 1.05}},
    "tables": [
        {"name": "bags", "pooling_factor": 12, "weighted": True},
        {"name": "history", "pooling_factor": 8, "pooling": "none", "data_type": "fp16"},
    ],
}
SPLITS = ["table_wise", "column_wise", "row_wise", "table_row_wise", "grid_shard"]
EXCHANGES = ["pooled", "rows", "host_rows"]


@pytest.fixture
def rowstow(command, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))

    def answer(words):
        line = [command, *words.split(), "--json"]
        return json.loads(
            subprocess.run(line, cwd=tmp_path, capture_output=True, check=True).stdout
        )

    return answer


def assert_predicted(report, rank_by_rank=True):
    for ranks in [[rank] for rank in report["ranks"]] if rank_by_rank else [report["ranks"]]:
        for key in ("bytes_sent", "bytes_sent_across_hosts"):
            predicted = sum(rank["predicted_" + key] for rank in ranks)
            assert sum(rank[key] for rank in ranks) == pytest.approx(predicted, rel=0.05)


@pytest.mark.parametrize(
    ("split", "exchange"),
    [("data_parallel", "pooled"), *((s, e) for s in SPLITS for e in EXCHANGES)],
)
def test_on_drawn_ids(rowstow, split, exchange):
    limits = {"sharding_types": split, "exchanges": exchange}
    if split in ("column_wise", "grid_shard"):
        limits["max_partition"] = 8
    setting = "--set=tables.constraints=" + json.dumps(limits, separators=(",", ":"))
    rowstow(f"plan spec.json --effort=0 -o plan.json {setting}")
    report = rowstow("run spec.json plan.json --backend=cpu --steps=10 --warmup=4")
    # A spec does not say which ids are hot, and so which row shard of `pooled` gets more.
    assert_predicted(report, exchange != "pooled" or split not in SPLITS[2:])


@pytest.mark.parametrize("exchange", EXCHANGES[1:])
def test_on_a_profiled_trace_whose_neighbours_share_ids(rowstow, tmp_path, exchange):
    draw = random.Random(1)
    lines = ["bags,history"]
    for _ in range(1024):  # sessions of 20 samples, each with its own few items
        items = draw.sample(range(20000), 30)
        lines += [
            ",".join(" ".join(map(str, draw.choices(items, k=6))) for _ in "ab") for _ in range(20)
        ]
    (tmp_path / "trace.csv").write_text("\n".join(lines) + "\n")
    rowstow("profile trace.csv --spec spec.json -o seen.json")
    rowstow(f"plan seen.json --effort=0 -o plan.json --set=tables.constraints.exchanges={exchange}")
    assert_predicted(rowstow("run seen.json plan.json --backend=cpu --trace trace.csv --warmup=4"))
