import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rowstow


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_importing_does_not_import_torch(tmp_path):
    for name in ("torch", "torchrec"):  # found, whether or not the real ones are installed
        (tmp_path / f"{name}.py").touch()
    code = "import sys, rowstow; print(sorted({'torch', 'torchrec'} & set(sys.modules)))"
    assert python(code, cwd=tmp_path).stdout == "[]\n"
    assert python(f"import torch; {code}", cwd=tmp_path).stdout == "['torch']\n"


def test_the_adapter_says_what_it_needs():
    run = python("import sys; sys.modules['torchrec'] = None; import rowstow.torchrec")
    assert "ModuleNotFoundError: rowstow.torchrec needs torch, fbgemm-gpu and" in run.stderr


def test_the_version_is_the_commands(command):
    assert command("--version").stdout == f"rowstow {rowstow.__version__}\n"
    assert "h100-80gb" in rowstow.presets()


def test_the_stub_matches_the_extension(root):
    """With UPDATE_STUB set, this rewrites the stub; `make format` then tidies it."""
    generator = pytest.importorskip("nanobind.stubgen").StubGen(rowstow._core)
    generator.put(rowstow._core)
    if os.environ.get("UPDATE_STUB"):
        (root / "python/rowstow/_core.pyi").write_text(generator.get())

    def declarations(text):
        imports = ast.Import | ast.ImportFrom
        return [ast.unparse(node) for node in ast.parse(text).body if not isinstance(node, imports)]

    package = Path(rowstow.__file__).parent
    assert declarations((package / "_core.pyi").read_text()) == declarations(generator.get())
    assert (package / "py.typed").exists()


def test_the_manuals_examples_run(root, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs/python.md").read_text(), re.DOTALL)
    assert len(blocks) >= 3
    run = python("\n".join(blocks), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
