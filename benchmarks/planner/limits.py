"""Measures how quickly input past a limit is refused, and how time and memory grow below it."""

from __future__ import annotations

import argparse
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import command
from report import Target, header, line, print_targets
from specs import Json, dumps, random_spec

MIB = 2**20
CLUSTER = {
    "topology": {"hardware": "h100-80gb", "world_size": 64},
    "training": {"batch_size": 64, "optimizer": "sgd"},
}
TABLE = {"name": "t", "num_embeddings": 1000, "embedding_dim": 8}
PROFILE = ["--rows", "1M", "--lookups-per-batch", "4096"]


def saved(args: argparse.Namespace, name: str, content: str | Json) -> str:
    path: Path = args.folder / f"limits.{name}"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return str(path)


def sheet_spec(args: argparse.Namespace, tables: int) -> str:
    rows = "".join(f't{index},"1,000",8\n' for index in range(tables))
    sheet = saved(args, "csv", "name,rows,dim\n" + rows)
    return saved(args, "json", {**CLUSTER, "tables": sheet})


def refusals(args: argparse.Namespace) -> dict[str, Callable[[], list[str]]]:
    def plan(content: str | Json, *words: str) -> list[str]:
        return ["plan", saved(args, "json", content), *words]

    small = {**CLUSTER, "tables": [TABLE]}
    values = ",".join(map(str, range(1, 1001)))
    vary = [f"--vary=training.{key}={values}" for key in ("batch_size", "dense_ms")]
    return {
        "File size": lambda: plan(" " * 65 * MIB),
        "Endless input": lambda: ["check", saved(args, "json", small), "/dev/zero"],
        "Nesting": lambda: plan("[" * 60 * MIB),
        "Tables": lambda: plan({**CLUSTER, "tables": [TABLE] * 1_000_000}),
        "Tables in a sheet": lambda: ["plan", sheet_spec(args, 1_000_000)],
        "Ranks": lambda: plan(small, "--set=topology.world_size=1e9"),
        "Rows": lambda: plan(small, "--set=tables.num_embeddings=1e18"),
        "Width": lambda: plan(small, "--set=tables.embedding_dim=1e9"),
        "Scenarios": lambda: ["whatif", saved(args, "json", small), *vary],
        "Line of a trace": lambda: ["profile", saved(args, "txt", "1" * 300 * MIB), *PROFILE],
    }


def growths(args: argparse.Namespace) -> dict[str, tuple[int, Callable[[int], list[str]]]]:
    """For each case, the usual size and the command for a size."""

    def plan(tables: int, ranks: int) -> list[str]:
        spec = saved(args, "json", dumps(random_spec(tables, ranks, 2, seed=0)))
        return ["plan", spec, "-o", saved(args, "plan.json", "")]

    def check(tables: int) -> list[str]:
        _, spec, _, path = words = plan(tables, 64)
        command.answer(args, *words, "--proposer=greedy")
        return ["check", spec, path]

    def whatif(scenarios: int) -> list[str]:
        values = ",".join(map(str, range(1, scenarios + 1)))
        return ["whatif", plan(50, 8)[1], f"--vary=training.dense_ms={values}"]

    def profile(ids: int) -> list[str]:
        block = "".join(f"{row}\n" for row in random.Random(0).choices(range(10**6), k=10**5))
        return ["profile", saved(args, "txt", block * (ids // 10**5)), *PROFILE]

    return {
        "`plan`, tables on 64 ranks": (1000, lambda tables: plan(tables, 64)),
        "`plan`, ranks for 1,000 tables": (64, lambda ranks: plan(1000, ranks)),
        "`plan`, rows of a sheet": (1000, lambda tables: ["plan", sheet_spec(args, tables)]),
        "`check`, tables": (2000, check),
        "`whatif`, scenarios": (20, whatif),
        "`profile`, ids as text": (2_000_000, profile),
    }


def main() -> int:
    args = command.argument_parser(__doc__).parse_args()

    print(header(["Past the limit on", "Refused in, s", "Peak MiB"]))
    refused = []
    for name, words in refusals(args).items():
        refused.append(command.usage_of([str(args.rowstow), *words()], status=2))
        print(line([name, f"{refused[-1].seconds:.2f}", f"{refused[-1].peak_mib:.0f}"]), flush=True)

    print("\n" + header(["Command and input", "Size", "Time, s", "Peak MiB", "Growth"]))
    growth = []
    for name, (size, words_for) in growths(args).items():
        usual, large = (
            command.usage_of([str(args.rowstow), *words_for(n)]) for n in (size, 10 * size)
        )
        # GNU time counts hundredths.
        ratios = [large.seconds / max(usual.seconds, 0.01), large.peak_mib / usual.peak_mib]
        growth += ratios
        cells = [
            f"{size:,} to {10 * size:,}",
            f"{usual.seconds:.2f} to {large.seconds:.2f}",
            f"{usual.peak_mib:.0f} to {large.peak_mib:.0f}",
            f"{ratios[0]:.1f}x, {ratios[1]:.1f}x",
        ]
        print(line([name, *cells]), flush=True)
    for path in args.folder.glob("limits.*"):
        path.unlink()

    print()
    seconds, peak_mib = map(max, zip(*refused, strict=True))
    return print_targets(
        [
            Target("Refused within 1 s", f"{seconds:.2f} s", seconds <= 1),
            Target("Refused within 256 MiB", f"{peak_mib:.0f} MiB", peak_mib <= 256),
            Target(
                "Ten times the input: under 15 times the cost",
                f"{max(growth):.1f}x",
                max(growth) < 15,
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
