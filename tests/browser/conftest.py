"""Makes pages with the built command, and opens them in the system's Chromium."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[2]
ROWSTOW = os.environ.get("ROWSTOW_COMMAND", ROOT / "build/dev/bin/rowstow")
EXAMPLE = ROOT / "configs/examples/dlrm_dcnv2_offload.json"
ODD_NAMES = ["<script>window.ran=1</script>", '"><img src=x onerror="window.ran=1">', "</svg>&amp;"]


def large_spec():
    """2,000 tables on 128 ranks, with twice as many weights as HBM."""
    rng = random.Random(0)
    sizes = [min(rng.lognormvariate(0, 2.5), 200) for _ in range(2000)]
    scale = 2 * 128 * 68 * 2**30 / (512 * sum(sizes))
    tables = [
        {
            "name": f"ranking.sparse_feature_{index}_embedding",
            "num_embeddings": max(4, int(size * scale)),
            "pooling_factor": round(min(rng.lognormvariate(1.5, 1.2), 150), 1) + 0.1,
        }
        for index, size in enumerate(sizes)
    ]
    return {
        "topology": {"hardware": "h100-80gb", "world_size": 128},
        "training": {"batch_size": 512, "optimizer": "rowwise_adagrad", "pipeline": "prefetch"},
        "defaults": {"embedding_dim": 128, "access": {"zipf": 1.05}},
        "tables": tables,
    }


def odd_spec():
    spec = json.loads(EXAMPLE.read_text())
    largest = sorted(spec["tables"], key=lambda table: -table["num_embeddings"])
    for table, name in zip(largest, [*ODD_NAMES, "表" * 60, "w" * 300], strict=False):
        table["name"] = name
    return spec


@pytest.fixture(scope="session")
def odd_names():
    return ODD_NAMES


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    """Each page's file, by name."""
    folder = tmp_path_factory.mktemp("pages")
    for name, spec in {"large": large_spec(), "odd": odd_spec()}.items():
        (folder / f"{name}.json").write_text(json.dumps(spec))
    shutil.copy(EXAMPLE, folder / "spec.json")
    shutil.copy(EXAMPLE.with_name("ten_terabytes.json"), folder / "ten.json")
    subprocess.run([ROWSTOW, "plan", "spec.json", "-o", "plan.json"], cwd=folder, check=True)
    growth = "--vary tables[*].num_embeddings="
    commands = {
        "small": (0, "report spec.json plan.json"),
        "large": (0, "plan large.json --effort 0.02"),
        "odd": (0, "plan odd.json"),
        "infeasible": (1, "plan spec.json --set tables[*].num_embeddings=x4"),
        "invalid": (1, "report spec.json plan.json --set topology.ddr_per_host=20GiB"),
        "sweep": (
            0,
            "whatif spec.json --vary topology.hardware=a10-24gb,h100-80gb"
            f" --vary topology.world_size=1,4,8,16 {growth}x1,x4"
            " --price a10-24gb=1 --price h100-80gb=3",
        ),
        "hopeless": (1, f"whatif spec.json {growth}x4,x8"),
        "find": (0, f"whatif spec.json --find fewest-devices --max-cost-ms 40 {growth}x1,x2"),
        "order": (
            0,
            "whatif ten.json --find cheapest --effort 0.02"
            " --min-samples-per-s 3M --yearly-growth 60 --years 2"
            " --price h100-80gb=3 --price b200-180gb=5.5",
        ),
        "growth": (0, "whatif spec.json --find max-growth --effort 0.02"),
    }
    for name, (status, words) in commands.items():
        command = [ROWSTOW, *words.split(), "--html", f"{name}.html"]
        assert subprocess.run(command, cwd=folder, check=False).returncode == status, words
    return {name: folder / f"{name}.html" for name in commands}


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, pages):
    """Opens a page offline. The test fails if it loads anything else or logs an error."""
    contexts, problems = [], []

    def open_page(name, width=1200, **options):
        viewport = {"width": width, "height": 800}
        contexts.append(browser.new_context(offline=True, viewport=viewport, **options))
        page, address = contexts[-1].new_page(), pages[name].as_uri()
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
