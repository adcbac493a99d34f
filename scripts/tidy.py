"""clang-tidy in parallel, skipping translation units that have passed before in any checkout."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
BUILD = "build/dev"


def llvm_tool(name: str) -> str:
    """Version 14 where it is installed: other versions format and warn differently."""
    return shutil.which(f"{name}-14") or name


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: tuple[str, ...]

    def values_of(self, option: str) -> list[Path]:
        """The paths given to a compiler option, joined to it or after it."""
        pairs = zip(self.flags, (*self.flags[1:], ""), strict=True)
        return [
            Path(flag[len(option) :] or then) for flag, then in pairs if flag.startswith(option)
        ]

    def inputs(self, root: Path) -> set[Path]:
        """The source and the project's headers that it may include, whatever `#if` says."""
        folders = self.values_of("-I") + self.values_of("-isystem")
        found: set[Path] = set()
        pending = [self.source, *self.values_of("-include")]
        while pending:
            file = pending.pop().resolve()
            if file in found or not file.is_relative_to(root) or not file.is_file():
                continue
            found.add(file)
            for name in INCLUDE.findall(file.read_bytes()):
                pending += [folder / name.decode() for folder in (file.parent, *folders)]
        return found

    def key(self, root: Path, version: str) -> str:
        configs = [folder / ".clang-tidy" for folder in self.source.parents]
        files = self.inputs(root) | {c for c in configs if c.is_relative_to(root) and c.is_file()}
        digests = [f"{f} {hashlib.sha256(f.read_bytes()).hexdigest()}" for f in sorted(files)]
        text = "\n".join([version, str(self.source), *self.flags, *digests])
        return hashlib.sha256(text.replace(str(root), "").encode()).hexdigest()


def compiled_units(root: Path) -> list[Unit]:
    """What the dev preset compiles, but for nvcc's part, which clang-tidy 14 cannot parse."""
    configure = ["cmake", "--preset", "dev"]
    subprocess.run(configure, cwd=root, stdout=subprocess.DEVNULL, check=True)
    units = []
    for entry in json.loads((root / BUILD / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        if Path(compiler).name != "nvcc":
            flags = [w for w in words[: words.index("-o")] if w not in {"-Werror", "-Wno-restrict"}]
            units.append(Unit(Path(entry["file"]), tuple(flags)))
    return units


def example_units(root: Path, compiled: set[Path]) -> list[Unit]:
    """Examples that are projects of their own see the public headers, as once installed."""
    flags = ("-std=c++20", *(f"-I{folder}" for folder in sorted(root.glob("*/include"))))
    return [Unit(file, flags) for file in root.glob("examples/*/*.cpp") if file not in compiled]


def passes(root: Path, files: Sequence[Path], cache: Path) -> bool:
    """Checks each translation unit that is, or includes, one of `files`."""
    units = compiled_units(root)
    units += example_units(root, {unit.source for unit in units})
    units = [unit for unit in units if not unit.inputs(root).isdisjoint(files)]
    for file in sorted(set(files).difference(*(unit.inputs(root) for unit in units))):
        if file.suffix == ".cpp":
            print(
                f"clang-tidy: skipping {file.relative_to(root)}: the dev preset does not build it"
            )

    tool = llvm_tool("clang-tidy")
    version = subprocess.check_output([tool, "--version"], text=True).split("Host CPU")[0]
    cache.mkdir(parents=True, exist_ok=True)
    stamps = {unit: cache / unit.key(root, version) for unit in units}
    due = [unit for unit, stamp in stamps.items() if not stamp.exists()]
    print(f"clang-tidy: {len(due)} of {len(stamps)} translation units to check", flush=True)

    def check(unit: Unit) -> bool:
        command = [tool, "--quiet", str(unit.source), "--", *unit.flags]
        command.append("-Wno-unknown-warning-option")  # the flags were chosen for GCC
        run = subprocess.run(command, cwd=root / BUILD, capture_output=True, text=True, check=False)
        if run.returncode != 0:
            print(run.stdout or run.stderr, end="", flush=True)
        elif stamps[unit].name == unit.key(root, version):  # not edited meanwhile
            stamps[unit].touch()
        return run.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(check, due)))
