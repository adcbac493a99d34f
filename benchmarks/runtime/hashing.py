"""Times a step on hashed tables beside one on plain tables, and TorchRec's managed collisions.

The keys are the plain ids, scattered over 63 bits. In the first rows of the result the tables have
met all keys. In the others, a share of each batch's ids are keys that never come again, so full
tables evict in every step. Exits 1 if a hashed step of the first kind takes over 1.3 plain ones.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import step_cases as cases  # isort: skip
import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules import mc_modules

MOST_RATIO = 1.3
CAPACITY = cases.ROWS * 10 // 9


@dataclass(frozen=True)
class HashedCase(cases.Case):
    def spec(self, device: str = "cpu") -> dict[str, Any]:
        spec = super().spec(device)
        for table in spec["tables"]:
            table.update(num_embeddings=CAPACITY, hashing={})
        return spec


def keys_of(ids: torch.Tensor) -> torch.Tensor:
    """An odd factor maps different ids to different keys. TorchRec takes no negative ones."""
    return ids * 0x2545F4914F6CDD1D & (2**63 - 1)


def with_new_keys(keys: list[torch.Tensor], share: float) -> Iterator[torch.Tensor]:
    """The batches round and round, with a share of the keys replaced by ones not met before."""
    random, count = torch.Generator().manual_seed(0), int(share * len(keys[0]))
    for step, batch in enumerate(itertools.cycle(keys)):
        places = torch.randint(len(batch), (count,), generator=random)
        yield batch.index_put((places,), keys_of(cases.ROWS + step * count + torch.arange(count)))


def in_order(batches: list[torch.Tensor], step: cases.NativeStep) -> cases.Step:
    step.batches, numbers = batches, itertools.count()
    return lambda _: step(next(numbers))


def managed_collisions(case: cases.Case, keys: list[torch.Tensor]) -> cases.Step:
    """Only its mapping of keys to rows. It evicts by age, and in every step, as we do."""
    configs = [
        EmbeddingBagConfig(CAPACITY, case.width, name, feature_names=[name]) for name in cases.NAMES
    ]
    modules = {
        name: mc_modules.MCHManagedCollisionModule(
            CAPACITY, torch.device("cpu"), mc_modules.LRU_EvictionPolicy(), eviction_interval=1
        )
        for name in cases.NAMES
    }
    collection, batches = mc_modules.ManagedCollisionCollection(modules, configs), iter(keys)

    def step(_: int) -> None:
        collection(KeyedJaggedTensor(cases.NAMES, next(batches), offsets=cases.OFFSETS))
        collection.evict()

    return step


def measure(case: cases.Case, share: float, args: argparse.Namespace) -> tuple[list[float], bool]:
    """The times of the plain step, the hashed one and TorchRec's mapping."""
    torch.set_num_threads(case.threads)
    ids, gradient = case.batches(), case.gradient()
    # Enough for the tables to meet every key, or to fill up.
    warm = 2 * CAPACITY * cases.TABLES // int(share * len(ids[0])) if share else cases.BATCHES
    stream = with_new_keys([keys_of(batch) for batch in ids], share)
    plain = cases.NativeStep(case, args.library, ids, gradient)
    hashed = cases.NativeStep(HashedCase(**asdict(case)), args.library, [], gradient)
    for batch in range(warm):
        hashed.batches = [next(stream)]
        hashed(0)
        if not share:
            plain(batch)
    # Without new keys both see the same batches, so their outputs must agree.
    count = 1 + args.turns * cases.STEPS_PER_TURN
    keys = list(itertools.islice(stream, count))
    same_ids = list(itertools.islice(itertools.cycle(ids), count))
    steps = {"plain": in_order(same_ids, plain), "hashed": in_order(keys, hashed)}
    ms, agree = cases.take_turns(steps, args.turns)
    # It is so much slower that one turn is enough, and its work does not depend on how full it is.
    peer = managed_collisions(case, keys)
    ms |= cases.take_turns({"peer": lambda batch: peer(batch) or gradient}, 1)[0]
    return list(ms.values()), agree or share > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="libbenchmark_step.so")
    parser.add_argument(
        "--new", type=float, nargs="+", default=[0, 0.01], help="shares of new keys"
    )
    cases.add_case_options(parser, ["sgd", "rowwise_adagrad"], turns=12)
    args = parser.parse_args()

    print(cases.WORKLOAD, f"Hashed, they have {CAPACITY:,} rows.")
    print("Measured ms a step (median). TorchRec's is for mapping the keys alone.\n")
    cases.print_heading(["New keys", "Plain", "Hashed", "Ratio", "TorchRec's mapping", "Ratio"])
    sound = True
    for share, case in itertools.product(args.new, cases.cases_of(args)):
        (plain, hashed, peer), agree = measure(case, share, args)
        times = [f"{plain:.2f}", f"{hashed:.2f}", f"{hashed / plain:.2f}", f"{peer:.0f}"]
        cases.print_row([*case.cells(), f"{share:.0%}", *times, f"{peer / plain:.0f}"], agree)
        sound &= agree and (share > 0 or hashed <= MOST_RATIO * plain)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
