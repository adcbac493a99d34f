import pytest
import torch
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch

import rowstow

SPEC = {
    "topology": {"hardware": "h100-80gb", "world_size": 2},
    "training": {"batch_size": 16, "optimizer": "sgd"},
    "defaults": {"num_embeddings": 90, "embedding_dim": 8},
    "tables": [{"name": "user"}, {"name": "seen"}],
}
SAMPLES = [(i // 3, [i * k % 90 for k in range(i % 4)]) for i in range(200)]


def collate(samples):
    bags = [bag for _, bag in samples] + [[user] for user, _ in samples]
    return KeyedJaggedTensor(
        keys=["seen", "user"],
        values=torch.tensor([i for bag in bags for i in bag]),
        lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_loader_gives_the_profile_of_its_file(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("user;seen\n" + "".join(f"{user};{bag}\n" for user, bag in SAMPLES))
    expected = rowstow.profile(log, spec=SPEC)
    loader = torch.utils.data.DataLoader(SAMPLES, batch_size=16, collate_fn=collate)
    assert rowstow.profile(loader, spec=SPEC) == expected
    assert rowstow.profile((Batch(None, ids, None) for ids in loader), spec=SPEC) == expected
    one = rowstow.profile(loader, rows=90, column="user", lookups_per_batch=32)
    assert one == expected.tables["user"]
