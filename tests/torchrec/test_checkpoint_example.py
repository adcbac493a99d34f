"""The example of docs/checkpoints.md gives each id the row that the runtime trains for it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
COMMAND = Path(os.environ.get("ROWSTOW_BUILD", ROOT / "build/dev")) / "bin/rowstow"
TYPES = {"F32": torch.float32, "I64": torch.int64, "U8": torch.uint8}
IDS, HOT = 1000, [3, 141, 592, 999]


def load_file(path):
    """What safetensors.torch.load_file returns, for the types that the example uses."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: torch.frombuffer(
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
            dtype=TYPES[entry["dtype"]],
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if entry.get("dtype") in TYPES
    }


@pytest.fixture
def read_table(monkeypatch):
    reader = SimpleNamespace(load_file=load_file)
    monkeypatch.setitem(sys.modules, "safetensors", SimpleNamespace(torch=reader))
    monkeypatch.setitem(sys.modules, "safetensors.torch", reader)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S)
    names = {}
    exec(code, names)
    return names["read_table"]


@pytest.mark.parametrize("kind", ["identity", "scrambled", "pruned"])
def test_a_step_changes_the_row_of_its_id(read_table, tmp_path, kind):
    table = {"name": "t", "num_embeddings": IDS, "embedding_dim": 4}
    rows = 90 if kind == "pruned" else IDS
    if kind == "pruned":
        table["pruning"] = {"physical_rows": rows, "bucket_rows": 8}
        table["pruning"] |= {"interval": 8, "sample_interval": 1}
    spec = {
        "topology": {"hardware": "h100-80gb", "world_size": 1},
        "training": {"batch_size": 1, "optimizer": "sgd"},
        "tables": [table],
    }
    placed = {"name": "t", "sharding_type": "row_wise", "compute_kernel": "fused"}
    placed["row_order"] = "scrambled" if kind == "scrambled" else "identity"
    placed["shards"] = [
        {"rank": 0, "offset": [first, 0], "size": [size, 4]}
        for first, size in [(0, 40), (40, rows - 40)]
    ]
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    (tmp_path / "plan.json").write_text(json.dumps({"version": 1, "tables": [placed]}))

    def trained(ids, folder, *words):
        line = [COMMAND, "run", "spec.json", "plan.json", "--backend=cpu", "--trace=t=-"]
        trace = "".join(f"{i}\n" for i in ids).encode()
        subprocess.run([*line, f"--save={folder}", *words], input=trace, cwd=tmp_path, check=True)
        return read_table(tmp_path / folder, "t")

    before = trained(HOT * 2, "first")
    assert before.shape == (IDS, 4)
    for hot in HOT:
        after = trained([hot], f"after-{hot}", "--load=first", "--from-start")
        assert (after != before).any(dim=1).nonzero().flatten().tolist() == [hot]
