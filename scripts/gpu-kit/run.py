#!/usr/bin/env python3
"""Runs every check and measurement that needs a GPU, in under 8 minutes. It installs nothing."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parent
RESULT_FILES = ("summary.txt", "log.txt", "torch_step.json", "calibrated.json", "kernels.txt")
MAX_LOG_BYTES = 32_000  # for each stage
REHEARSAL_PATIENCE = 8  # a few busy cores are that much slower

DESCRIBE_MACHINE = """
import platform, torch, rowstow
print("Python", platform.python_version(), "PyTorch", torch.__version__)
print("rowstow", rowstow.__version__, "on", platform.platform())
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index), "NCCL", torch.cuda.nccl.version())
"""


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int
    """Its share of the time. It also gets what earlier stages left."""
    command: Sequence[str | Path]
    tool: Sequence[str | Path] = ()
    """Wraps the command. It needs a GPU, so a rehearsal leaves it out."""
    seeds: float = 0.5
    """The share of the C++ tests' random cases."""


def stages(device: str, results: Path) -> list[Stage]:
    """Most valuable first. Only tests use managed memory, for tables of a few kilobytes."""
    on_gpu = device == "cuda"
    python, rowstow = sys.executable, KIT / "bin/rowstow"
    tests = KIT / "bin/test_runtime_all"
    # With -#, each test has its file's name as a tag.
    files = "device", "exchange", "ordering", "processes", "random_plans"
    of_ranks = [f"[#{name}_test]" for name in files]
    several = ",".join(f"{tag}~[no-gpu]" for tag in of_ranks)
    others = "".join(f"~{tag}" for tag in (*of_ranks, "[no-gpu]"))
    quick = ["--device", device, "--quick"]
    shrink = [] if on_gpu else ["--shrink", "100"]
    torch_step = KIT / "benchmarks/runtime/torch_step.py"
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    calibrate = ["calibrate", "--backend", device, "--trials", "40"]
    calibrate += [] if on_gpu else ["--scale", "0.1"]
    ncu = ["ncu", "--clock-control", "none", "--cache-control", "none"]
    ncu += ["--metrics", "gpu__time_duration.sum,launch__registers_per_thread"]
    ncu += ["--print-summary", "per-kernel", "--print-kernel-base", "demangled"]
    profiled: list[str | Path] = [
        KIT / "profile.json",
        KIT / "profile.plan.json",
        "--backend",
        device,
    ]
    return [
        Stage("a first step", 10, [rowstow, "run", *profiled, "--steps", "1"]),
        Stage("the machine", 15, [python, "-c", DESCRIBE_MACHINE]),
        Stage("tests: caches, guards, keys and files", 50, [tests, "-#", others]),
        Stage("tests: several ranks, and NCCL alone", 35, [tests, "-#", several]),
        Stage("tests: allocations and large tables", 15, [KIT / "bin/test_runtime_footprint"]),
        Stage(
            "tests: PyTorch",
            100,
            [python, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", KIT / "tests/torch"],
        ),
        Stage("the two-tower example", 25, [python, KIT / "examples/two_tower/train.py", *quick]),
        Stage(
            "benchmark: beside nn.EmbeddingBag",
            35,
            [python, torch_step, *quick, "--json", results / "torch_step.json"],
        ),
        Stage("benchmark: FBGEMM's workload", 70, [KIT / "bin/benchmark_tbe_workload", *shrink]),
        Stage("benchmark: pruning", 20, [KIT / "bin/benchmark_pruning", *shrink]),
        Stage("memcheck", 20, [tests, "[sanitize]"], [*sanitizer, "--tool", "memcheck"], 0.1),
        Stage("synccheck", 15, [tests, "[sanitize]"], [*sanitizer, "--tool", "synccheck"], 0.1),
        Stage("calibrate", 35, [rowstow, *calibrate, "--output", results / "calibrated.json"]),
        Stage(
            "kernel profile",
            25,
            [rowstow, "run", *profiled, "--steps", "5"],
            [*ncu, "--log-file", results / "kernels.txt"],
        ),
    ]


def environment(device: str, stage: Stage) -> dict[str, str]:
    # The C++ programs load PyTorch's NCCL, which is off the loader's path.
    nccl = [str(folder) for site in sys.path for folder in Path(site).glob("nvidia/nccl/lib")]
    libraries = filter(None, [*nccl, os.environ.get("LD_LIBRARY_PATH")])
    return {
        **os.environ,
        **({} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPATH": str(KIT / "python"),
        "PYTHONUNBUFFERED": "1",
        "ROWSTOW_COMMAND": str(KIT / "bin/rowstow"),
        "ROWSTOW_SOURCE_DIR": str(KIT),
        "ROWSTOW_TEST_DEVICE": device,
        "ROWSTOW_TEST_SEEDS": str(stage.seeds if device == "cuda" else 0.1),
    }


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends its group. Gently at first, so that pytest reports and torchrun ends its workers."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(2)


def execute(command: list[str], env: dict[str, str], seconds: float) -> tuple[str, str]:
    """Returns the fault, which is empty if there is none, and the output's two ends."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command,
                cwd=scratch,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return f"cannot start {command[0]}: {error.strerror}", ""
        try:
            status = process.wait(seconds)
            fault = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            fault = "out of time"
        finally:
            stop(process)
        log.seek(0)
        output = log.read()
    if len(output) > MAX_LOG_BYTES:
        output = output[: MAX_LOG_BYTES // 2] + b"\n[...]\n" + output[-MAX_LOG_BYTES // 2 :]
    return fault, output.decode(errors="replace")


def append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def run(device: str, results: Path) -> int:
    def report(line: str) -> None:
        append(results / "summary.txt", line + "\n")
        print(line, flush=True)

    on_gpu = device == "cuda"
    report("On the GPU." if on_gpu else "A rehearsal on the CPU, which says nothing of any GPU.")
    planned = stages(device, results)
    deadline = time.monotonic()
    failures = 0
    for stage in planned:
        start = time.monotonic()
        deadline += stage.seconds * (1 if on_gpu else REHEARSAL_PATIENCE)
        command = [str(word) for word in (*(stage.tool if on_gpu else ()), *stage.command)]
        fault, output = execute(command, environment(device, stage), deadline - start)
        append(results / "log.txt", f"==== {stage.name}\n$ {shlex.join(command)}\n{output}\n")
        if stage is planned[0] and "no GPU can be used" in output:
            report(output.strip())
            return 3
        verdict = f"FAILED ({fault})" if fault else "passed"
        without = f", without {stage.tool[0]}" if stage.tool and not on_gpu else ""
        report(f"{time.monotonic() - start:4.0f} s  {stage.name}: {verdict}{without}")
        if fault:
            failures += 1
            print(output[-2000:], flush=True)
    report(f"{len(planned) - failures} passed, {failures} failed")
    print(f"The results are in {results}")
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same stages on the CPU")
    parser.add_argument(
        "results", nargs="?", type=Path, default="gpu-kit-results", help="(default: %(default)s)"
    )
    args = parser.parse_args()
    results = args.results.resolve()
    try:
        results.mkdir(parents=True, exist_ok=True)
        for name in RESULT_FILES:
            (results / name).unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"cannot keep results in {results}: {error.strerror}")
    # So that the stage in progress is ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return run("cpu" if args.rehearse else "cuda", results)


if __name__ == "__main__":
    sys.exit(main())
