"""`export`, and `run --load` of its files."""

import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

STORED = Path(__file__).resolve().parents[1] / "data/v1"
EXPORT = STORED / "export"


def tensors_in(path):
    """As the format's description reads, with no code of ours."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    types = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1", "I32": "<i4", "I64": "<i8"}
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            begin, end = (start + offset for offset in entry["data_offsets"])
            tensor = np.frombuffer(data[begin:end], types[entry["dtype"]])
            assert begin % tensor.itemsize == 0
            tensors[name] = tensor.reshape(entry["shape"])
    return tensors


def one_table(folder, table, blocks, row_order="identity"):
    """Writes a spec and a plan with these numbers of rows in its blocks."""
    spec = {
        "topology": {"hardware": "h100-80gb", "world_size": 1},
        "training": {"batch_size": 1, "optimizer": "sgd"},
        "tables": [{"name": "t", **table}],
    }
    placed = {"name": "t", "sharding_type": "row_wise", "compute_kernel": "fused"}
    placed["row_order"] = row_order
    placed["shards"] = [
        {"rank": 0, "offset": [sum(blocks[:i]), 0], "size": [rows, table["embedding_dim"]]}
        for i, rows in enumerate(blocks)
    ]
    (folder / "spec.json").write_text(json.dumps(spec))
    (folder / "plan.json").write_text(json.dumps({"version": 1, "tables": [placed]}))
    return "run", "spec.json", "plan.json", "--backend=cpu"


@pytest.mark.parametrize("kind", ["identity", "scrambled", "pruned"])
def test_a_step_changes_the_exported_row_of_its_id(rowstow, tmp_path, kind):
    table, hot = {"num_embeddings": 1000, "embedding_dim": 4}, [3, 141, 592, 999]
    if kind == "pruned":
        table["pruning"] = {"physical_rows": 90, "bucket_rows": 8, "interval": 8}
        table["pruning"]["sample_interval"] = 1
    blocks = [40, 50 if kind == "pruned" else 960]
    run = one_table(tmp_path, table, blocks, "scrambled" if kind == "scrambled" else "identity")

    def trained(ids, name, *words):
        trace = "".join(f"{i}\n" for i in ids)
        rowstow(*run, "--trace=t=-", f"--save={name}", *words, input=trace)
        rowstow("export", name, "-o", f"{name}.safetensors")
        tensors = tensors_in(tmp_path / f"{name}.safetensors")
        return tensors["t"][tensors["t.map"]] if kind == "pruned" else tensors["t"]

    before = trained(hot * 2, "first")
    assert before.shape == (1000, 4)
    for one in hot:
        after = trained([one], f"after-{one}", "--load=first.safetensors")
        assert np.flatnonzero((after != before).any(axis=1)).tolist() == [one]


@pytest.mark.parametrize("data_type", ["fp32", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("folder", [STORED, STORED / "pruned"], ids=["plain", "pruned"])
def test_a_run_starts_from_an_export(rowstow, rowstow_json, folder, data_type):
    rowstow("export", folder / "checkpoint", "-o", "file", "--data-type", data_type)
    run = "run", folder / "spec.json", folder / "plan.json", "--backend=cpu", "--steps=2"
    found = rowstow_json(*run, "--load=file", "--verify")
    assert found["verified"]
    assert found["last_step"] == 2
    if data_type == "fp32" and folder == STORED:
        same = rowstow_json(*run, "--load", folder / "checkpoint", "--weights-only")
        assert found["weights_checksum"] == same["weights_checksum"]
    refused = rowstow(*run, "--load=file", "--write-spec=file", status=2)
    assert "would replace an input" in refused.stderr
    rowstow(*run, "--load=file", "--save=file", "--overwrite", status=3)


def test_the_stored_export_and_delta_open(rowstow, rowstow_json, tmp_path):
    full, delta = EXPORT / "full.safetensors", EXPORT / "delta.safetensors"
    rowstow("export", full, "--delta", delta, "-o", "out")
    assert (tmp_path / "out").read_bytes() == (EXPORT / "later.safetensors").read_bytes()
    assert all(len(tensor) for tensor in tensors_in(delta).values())
    run = "run", EXPORT / "spec.json", EXPORT / "plan.json", "--backend=cpu", "--steps=4"
    assert rowstow_json(*run, "--load=out", "--verify")["verified"]


def test_a_large_scrambled_table_takes_bounded_memory_and_can_be_stopped(
    rowstow, command, tmp_path
):
    table = {"num_embeddings": 800_000, "embedding_dim": 64, "data_type": "fp16"}
    rowstow(*one_table(tmp_path, table, [300_000, 500_000], "scrambled"), "--steps=1", "--save=c")
    before = set(tmp_path.iterdir())
    words = [command, "export", "c", "-o", "out", "--data-type=fp32"]
    with subprocess.Popen(words, cwd=tmp_path) as stopped:
        while not list(tmp_path.glob(".rowstow-*")) and stopped.poll() is None:
            time.sleep(0.001)
        stopped.terminate()
    assert stopped.returncode == -signal.SIGTERM
    assert set(tmp_path.iterdir()) == before

    peak = 0
    with subprocess.Popen(words, cwd=tmp_path) as export:
        while export.poll() is None:
            status = Path(f"/proc/{export.pid}/status").read_text()
            peak = max([peak, *(int(x.split()[1]) for x in status.split("\n") if "VmHWM" in x)])
            time.sleep(0.01)
    assert (tmp_path / "out").stat().st_size > 195 << 20
    assert 0 < peak < 100 << 10
