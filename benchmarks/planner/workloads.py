"""Writes the benchmark specs into a folder. Needs numpy.

Row counts, widths and pooling factors are the published ones in shapes.json, except in `mixed*`,
which are random, and where a source gives none (Criteo's width, DLRMv3's sequence lengths).
Clusters and batch sizes are this project's choice. Every miss curve is modelled from a Zipf law.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from specs import A10, A100, H100, Hardware, Json, dumps, random_spec, spec, table, topology

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())
ROWWISE = "rowwise_adagrad"

# For what a source leaves open.
DEFAULT_ZIPF = 1.05
DEFAULT_WIDTH = 128
SEQUENCE_LENGTHS = {1: [1], 2: [1024, 32]}  # by number of features: history and candidates


def published(
    shape: str, hardware: Hardware, world_size: int, optimizer: str, batch: int = 65536
) -> Callable[[], Json]:
    def build() -> Json:
        facts = SHAPES[shape]
        zipf = facts.get("zipf", DEFAULT_ZIPF)
        tables: list[Json] = []
        for group in facts["groups"]:
            pooled = "pooling" in group
            lengths = group["pooling"] if pooled else SEQUENCE_LENGTHS[group["features"]]
            extra = {} if pooled else {"pooling": "none", "data_type": facts["data_type"]}
            for _ in range(group["count"]):
                name, width = group.get("name", f"t{len(tables)}"), group.get("dim", DEFAULT_WIDTH)
                tables.append(table(name, group["rows"], width, lengths, batch, zipf, extra))
        return spec(topology(hardware, world_size), batch, optimizer, tables)

    return build


WORKLOADS: dict[str, Callable[[], Json]] = {
    "dcnv2_8xa100": published("mlperf_dlrm_dcnv2", A100, 8, "adagrad"),
    "dcnv2_64xh100": published("mlperf_dlrm_dcnv2", H100, 64, "adagrad"),
    "dcnv2_1xh100_offload": published("mlperf_dlrm_dcnv2", H100, 1, ROWWISE, 16384),
    "dcnv2_4xa10_offload": published("mlperf_dlrm_dcnv2", A10, 4, "adagrad", 32768),
    "criteo1tb_1xa10_offload": published("criteo_terabyte", A10, 1, ROWWISE, 16384),
    "dlrmv3_8xh100_offload": published("mlperf_dlrm_v3", H100, 8, ROWWISE, 1024),
    "nvidia_small_8xa100": published("nvidia_de_small", A100, 8, "adagrad"),
    "nvidia_medium_32xa100": published("nvidia_de_medium", A100, 32, "adagrad"),
    "nvidia_large_16xa100_offload": published("nvidia_de_large", A100, 16, "adagrad"),
    "nvidia_colossal_128xh100_offload": published("nvidia_de_colossal", H100, 128, ROWWISE),
    "embark180_16xh100": published("embark_180table_70B_hotness80", H100, 16, "sgd"),
    "embark200_4xh100_offload": published("embark_200table_100B_hotness20", H100, 4, "sgd", 32768),
    "embark7_16xh100_offload": published("embark_7table_470B_hotness20", H100, 16, "sgd"),
    "mixed200_8xh100_offload": partial(random_spec, 200, 8, 2.5, 1),
    "mixed856_32xh100_offload": partial(random_spec, 856, 32, 3, 2),
    "mixed856_128xh100": partial(random_spec, 856, 128, 0.8, 3),
}


def example(name: str, world_size: int) -> Json:
    path = Path(__file__).resolve().parents[2] / "configs" / "examples" / f"{name}.json"
    document: Json = json.loads(path.read_text())
    document["topology"]["world_size"] = world_size
    return document


# With those that have no stored results of TorchRec's planner.
NATIVE_WORKLOADS = WORKLOADS | {
    f"dlrmv4_{size}xb200": partial(example, "dlrm_v4", size) for size in (16, 32)
}


def written(name: str, folder: Path) -> Path:
    path = folder / f"{name}.json"
    path.write_text(dumps(NATIVE_WORKLOADS[name]()))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=NATIVE_WORKLOADS, help="write this workload alone")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in [args.only] if args.only else NATIVE_WORKLOADS:
        written(name, args.folder)


if __name__ == "__main__":
    main()
