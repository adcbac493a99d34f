"""Times forward + backward on the CPU, beside FBGEMM's TBE and PyTorch's EmbeddingBag.

All run in this process, in turns, on the same ids and gradients with the same threads. Exits 1 if
rowstow is under 1.5 times as fast as a peer, or if the outputs after training differ by more than
rounding.
"""

from __future__ import annotations

import argparse
import ctypes
import sys
from pathlib import Path

import step_cases as cases

# isort: split
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe


def fbgemm_step(
    case: cases.Case, batches: list[torch.Tensor], gradient: torch.Tensor
) -> cases.Step:
    kinds = {"sgd": tbe.OptimType.EXACT_SGD, "rowwise_adagrad": tbe.OptimType.EXACT_ROWWISE_ADAGRAD}
    table = cases.ROWS, case.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * cases.TABLES,
        optimizer=kinds[case.optimizer],
        learning_rate=cases.RATE,
        eps=cases.EPSILON,
    )
    for weights in module.split_embedding_weights():
        weights.fill_(cases.FIRST_VALUE)

    def step(batch: int) -> torch.Tensor:
        output = module(batches[batch], cases.OFFSETS)
        output.backward(gradient)
        return output

    return step


def floor_step(
    case: cases.Case, library: Path, batches: list[torch.Tensor], gradient: torch.Tensor
) -> cases.Step:
    """A bare gather and scatter of the same rows. It trains nothing, so it has no output."""
    move = ctypes.CDLL(str(library.resolve())).gather_and_scatter
    weights = torch.full((cases.TABLES, cases.ROWS, case.width), cases.FIRST_VALUE)
    output = torch.empty_like(gradient)

    def step(batch: int) -> None:
        tensors = weights, batches[batch], output, gradient
        rows, ids, *ends = (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
        move(rows, *weights.shape, ids, cases.BATCH, cases.IDS_PER_BAG, case.threads, *ends)

    return step


def measure(case: cases.Case, library: Path, turns: int) -> tuple[dict[str, float], bool]:
    torch.set_num_threads(case.threads)
    given = case.batches(), case.gradient()
    steps: dict[str, cases.Step] = {
        "rowstow": cases.NativeStep(case, library, *given),
        "Floor": floor_step(case, library, *given),
        "FBGEMM": fbgemm_step(case, *given),
    }
    if case.optimizer == "sgd":
        steps["EmbeddingBag"] = cases.embedding_bag_step(case, *given)
    return cases.take_turns(steps, turns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="libbenchmark_step.so")
    cases.add_case_options(parser, ["sgd", "rowwise_adagrad"], turns=6)
    args = parser.parse_args()

    print(cases.WORKLOAD)
    print("Measured ms a step (median), and that time over rowstow's.\n")
    cases.print_heading(["rowstow", "Floor", "FBGEMM", "EmbeddingBag"])
    sound = True
    for case in cases.cases_of(args):
        ms, agree = measure(case, args.library, args.turns)
        own = ms.pop("rowstow")
        cells = [f"{own:.1f}", *(f"{peer:.1f} ({peer / own:.2f}x)" for peer in ms.values()), "-"]
        cases.print_row([*case.cells(), *cells[:4]], agree)
        del ms["Floor"]
        sound = sound and agree and 1.5 * own <= min(ms.values())
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
