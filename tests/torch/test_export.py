"""Weights out to a server, and in from PyTorch's own modules."""

import json

import pytest
import torch
from twins import DEVICE, TABLES, batch_of, loss_of, spec_of, tables_of

import rowstow
from rowstow.torch import Export

NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
}
PRUNING = {"physical_rows": 100, "interval": 2, "sample_interval": 1}
HARD_TABLES = [
    {**TABLES[0], "num_embeddings": 32, "hashing": {"bucket_rows": 32}, "data_type": "bf16"},
    {**TABLES[1], "pruning": PRUNING},
]


def save_file(tensors, path):
    """What safetensors.torch.save_file writes."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        begin, data = len(data), data + tensor.flatten().view(torch.uint8).numpy().tobytes()
        header[name] = {"dtype": NAMES[tensor.dtype], "shape": tensor.shape}
        header[name]["data_offsets"] = [begin, len(data)]
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("width", [1, 7, 64])
def test_each_type_has_the_bits_that_pytorch_gives_it(tmp_path, width):
    torch.manual_seed(width)
    weights = torch.randn(500, width) * 10 ** torch.linspace(-12, 4, 500)[:, None]
    weights[0], weights[1], weights[2] = 0, 3.25, torch.arange(width) % 4 * 42.5
    tables = tables_of(spec_of([{"name": "t", "num_embeddings": 500, "embedding_dim": width}]))
    tables.set_weights("t", weights)
    tables.save(tmp_path / "saved")
    packed = torch.ops.quantized.embedding_bag_byte_prepack(weights)
    wanted = {"fp32": weights, "fp16": weights.half(), "bf16": weights.bfloat16(), "int8": packed}
    for data_type, tensor in wanted.items():
        rowstow.export(tmp_path / "saved", tmp_path / "file", data_type)
        torch.testing.assert_close(Export(tmp_path / "file")["t"], tensor, rtol=0, atol=0)

    tables.load(tmp_path / "file")
    step = weights.abs().amax(dim=1, keepdim=True) / 255
    unpacked = torch.ops.quantized.embedding_bag_byte_unpack(packed)
    assert ((tables.weights("t") - unpacked).abs() <= step * 1e-3).all()


@pytest.mark.parametrize("data_type", [None, "int8"])
@pytest.mark.parametrize("listed", [TABLES, HARD_TABLES], ids=["plain", "hashed and pruned"])
def test_a_server_follows_the_deltas_of_a_training_loop(tmp_path, listed, data_type):
    tables = tables_of(spec_of(listed))
    tables.export(tmp_path / "base", data_type)
    served, deltas = Export(tmp_path / "base"), []
    for step, batch in enumerate(tables.prefetch([batch_of(seed) for seed in range(9)])):
        loss = loss_of(tables(batch))
        if step % 3 == 2:
            deltas.append(tmp_path / f"delta-{step}")
            assert tables.export_delta(deltas[-1]).base == served.id
            served.apply(deltas[-1])
            tables.export(tmp_path / "full", data_type)
            later = Export(tmp_path / "full")
            assert (served.id, served.step) == (later.id, step)
            torch.testing.assert_close(dict(served), dict(later), rtol=0, atol=0)
        loss.backward()
    assert rowstow.apply_deltas(tmp_path / "base", deltas, tmp_path / "applied").id == served.id

    with pytest.raises(rowstow.InputError, match="follows the export"):
        served.apply(deltas[-1])
    tables.export_delta(tmp_path / "next")
    data = bytearray((tmp_path / "next").read_bytes())
    data[-1] ^= 1
    (tmp_path / "next").write_bytes(data)
    with pytest.raises(rowstow.InputError, match="checksum"):
        served.apply(tmp_path / "next")
    torch.testing.assert_close(dict(served), dict(later), rtol=0, atol=0)


def test_a_write_into_a_state_dict_reaches_the_delta(tmp_path):
    tables = tables_of()
    tables.export(tmp_path / "base")
    tables.state_dict()["user/weight"][5] = 2
    tables.export_delta(tmp_path / "delta")
    served = Export(tmp_path / "base")
    served.apply(tmp_path / "delta")
    assert served["user"][5].tolist() == [2] * 8


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_tables_start_from_a_models_state_dict(tmp_path, dtype):
    sparse = {"user": torch.nn.Embedding(60, 8), "item": torch.nn.EmbeddingBag(300, 12)}
    model = {"sparse": torch.nn.ModuleDict(sparse), "norm": torch.nn.BatchNorm1d(3)}
    tables = tables_of()
    tables.load(save_file(torch.nn.ModuleDict(model).to(dtype).state_dict(), tmp_path / "model"))
    for name, module in sparse.items():
        assert torch.equal(tables.weights(name), module.weight.float())

    lone = torch.nn.Embedding(60, 8)
    tables.load(save_file(lone.state_dict(), tmp_path / "lone"), tables=["user"])
    ids = torch.arange(16)
    assert torch.equal(tables({"user": ids.to(DEVICE)})["user"].cpu(), lone(ids))
    with pytest.raises(rowstow.InputError, match=r"table item is 300 x 12, but tensor weight"):
        tables.load(tmp_path / "lone", tables=["item"], tensors={"item": "weight"})
