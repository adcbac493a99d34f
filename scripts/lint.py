"""Runs clang-format, clang-tidy, ruff and mypy. Start it through .ci/lint, which installs them."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tidy

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rowstow"
CXX_SUFFIXES = {".cpp", ".hpp", ".h", ".cu", ".cuh"}


def project_files(paths: Sequence[Path]) -> list[Path]:
    """The files under `paths` that git does not ignore, committed or not."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True).split("\0")
    return sorted({ROOT / name for name in names if (ROOT / name).is_file()})


def passes(command: Sequence[str], files: Sequence[Path]) -> bool:
    names = [str(file.relative_to(ROOT)) for file in files]
    return not names or subprocess.run([*command, *names], cwd=ROOT, check=False).returncode == 0


def mypy_passes(files: Sequence[Path]) -> bool:
    sources = [file for file in files if "tests" not in file.relative_to(ROOT).parts]
    # A folder at a time, because scripts in different folders may share a name.
    folders = sorted({source.parent for source in sources})
    command = [sys.executable, "-m", "mypy", "--no-error-summary"]
    results = [passes(command, [s for s in sources if s.parent == folder]) for folder in folders]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog=".ci/lint", description="Checks format, lint and types.")
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: all)")
    parser.add_argument("--fix", action="store_true", help="only rewrite: format and ruff's fixes")
    args = parser.parse_args()
    for path in args.paths:
        if not path.exists():
            parser.error(f"{path} does not exist")

    files = project_files([path.resolve() for path in args.paths])
    cxx = [file for file in files if file.suffix in CXX_SUFFIXES]
    python = [file for file in files if file.suffix in {".py", ".pyi"}]
    clang_format = tidy.llvm_tool("clang-format")
    ruff = [sys.executable, "-m", "ruff", "--quiet"]
    if args.fix:
        results = {
            "clang-format": passes([clang_format, "-i"], cxx),
            "ruff check": passes([*ruff, "check", "--fix-only"], python),
            "ruff format": passes([*ruff, "format"], python),
        }
    else:
        results = {
            "clang-format": passes([clang_format, "--dry-run", "--Werror"], cxx),
            "ruff check": passes([*ruff, "check"], python),
            "ruff format": passes([*ruff, "format", "--diff"], python),
            "mypy": mypy_passes(python),
            "clang-tidy": not cxx or tidy.passes(ROOT, cxx, CACHE / "clang-tidy"),
        }
    failed = [tool for tool, passed in results.items() if not passed]
    verdict = f"{', '.join(failed)} failed" if failed else "clean"
    print(f"lint: {len(cxx)} C++ and {len(python)} Python files: {verdict}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
