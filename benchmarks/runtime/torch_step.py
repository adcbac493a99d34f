"""Times forward + backward through rowstow.torch.Embeddings, beside its peers in one process.

Exits 1 if the outputs after training differ by more than rounding, or a target is missed: at
least 1.5 times TorchRec's speed with row-wise Adagrad and its speed with SGD, and at most 10% over
our C++ step.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import step_cases as cases

# isort: split
import torch

import rowstow.torch

LEAST_OVER_TORCHREC = {"sgd": 1.0, "rowwise_adagrad": 1.5}
MOST_OVER_NATIVE = 1.1
PEERS = ["C++", "TorchRec", "EmbeddingBag"]


def module_step(
    case: cases.Case, batches: list[torch.Tensor], gradient: torch.Tensor
) -> cases.Step:
    device = gradient.device
    tables = rowstow.torch.Embeddings(case.spec(device.type), device=device)
    for name in cases.NAMES:
        tables.set_weights(name, torch.full((cases.ROWS, case.width), cases.FIRST_VALUE))
    offsets = cases.OFFSETS[: cases.BATCH + 1].to(device)
    inputs = [
        {
            name: (own, offsets)
            for name, own in zip(cases.NAMES, ids.chunk(cases.TABLES), strict=True)
        }
        for ids in batches
    ]
    gradients = gradient.chunk(cases.TABLES, dim=1)

    def step(batch: int) -> list[torch.Tensor]:
        outputs = list(tables(inputs[batch]).values())
        torch.autograd.backward(outputs, gradients)
        return outputs

    return step


def torchrec_step(
    case: cases.Case, batches: list[torch.Tensor], gradient: torch.Tensor
) -> cases.Step:
    """A sharded EmbeddingBagCollection, with FBGEMM's fused kernels."""
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    device = gradient.device
    if not torch.distributed.is_initialized():
        backend = "gloo" if device.type == "cpu" else "nccl"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    first = {"weight_init_min": cases.FIRST_VALUE, "weight_init_max": cases.FIRST_VALUE}
    configs = [
        torchrec.EmbeddingBagConfig(cases.ROWS, case.width, name, feature_names=[name], **first)
        for name in cases.NAMES
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    kinds = {"sgd": EmbOptimType.EXACT_SGD, "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    fused = {"optimizer": kinds[case.optimizer], "learning_rate": cases.RATE, "eps": cases.EPSILON}
    sharder = EmbeddingBagCollectionSharder(fused_params=fused)
    placed = sharding_plan.construct_module_sharding_plan(
        bags,
        {name: sharding_plan.table_wise(0, compute_kernel="fused") for name in cases.NAMES},
        sharder,
        local_size=1,
        world_size=1,
        device_type=device.type,
    )
    model = DistributedModelParallel(
        bags, device=device, plan=ShardingPlan({"": placed}), sharders=[sharder]
    )
    offsets = cases.OFFSETS.to(device)
    inputs = [
        torchrec.KeyedJaggedTensor(cases.NAMES, ids, offsets=offsets).sync() for ids in batches
    ]

    def step(batch: int) -> torch.Tensor:
        output = model(inputs[batch]).wait().values()
        output.backward(gradient)
        return output

    return step


def measure(case: cases.Case, args: argparse.Namespace) -> tuple[dict[str, float], bool]:
    torch.set_num_threads(case.threads)
    given = [ids.to(args.device) for ids in case.batches()], case.gradient().to(args.device)
    steps = {"module": module_step(case, *given)}
    if args.library:
        steps["C++"] = cases.NativeStep(case, args.library, *given)
    if args.torchrec:
        steps["TorchRec"] = torchrec_step(case, *given)
    if case.optimizer == "sgd":
        steps["EmbeddingBag"] = cases.embedding_bag_step(case, *given)
    if args.device == "cpu":
        return cases.take_turns(steps, args.turns)
    return cases.take_turns(steps, args.turns, torch.cuda.synchronize)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--library", type=Path, help="libbenchmark_step.so, for our C++ step")
    parser.add_argument("--torchrec", action="store_true", help="also times TorchRec")
    parser.add_argument("--quick", action="store_true", help="only the first threads and ids")
    parser.add_argument("--json", type=Path, help="also writes the figures here")
    cases.add_case_options(parser, list(LEAST_OVER_TORCHREC), turns=6)
    args = parser.parse_args()
    if args.library and args.device != "cpu":
        parser.error("--library runs only on the CPU")
    if args.quick:
        args.threads, args.zipf, args.turns = args.threads[:1], args.zipf[:1], 3

    device = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    print(f"{cases.WORKLOAD} On {device}.")
    print("Measured ms a step (median), and the peer's time over the module's.\n")
    cases.print_heading(["Module", *PEERS])
    sound, figures = True, []
    for case in cases.cases_of(args):
        ms, agree = measure(case, args)
        figures.append({**dataclasses.asdict(case), "measured_ms": ms, "outputs_agree": agree})
        if args.json:
            args.json.write_text(json.dumps({"device": device, "cases": figures}, indent=1))
        own = ms["module"]
        peers = [f"{ms[p]:.2f} ({ms[p] / own:.2f}x)" if p in ms else "-" for p in PEERS]
        cases.print_row([*case.cells(), f"{own:.2f}", *peers], agree)
        sound &= agree and own <= MOST_OVER_NATIVE * ms.get("C++", own)
        sound &= "TorchRec" not in ms or ms["TorchRec"] >= LEAST_OVER_TORCHREC[case.optimizer] * own
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
