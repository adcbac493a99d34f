"""Runs the examples in the README and docs/. docs/contributing.md describes the marks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
COMMAND = Path(os.environ.get("ROWSTOW_COMMAND", ROOT / "build/dev/bin/rowstow")).resolve()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)? *```(\w*)\n(.*?)^ *```$", re.M | re.S)
ONLY_SHOWN = {"cmake", "cpp", "csv", "diff", "json", "mermaid", "text"}


def shell(code, status=0, shown=""):
    words = ["bash", "-euo", "pipefail", "-c", code]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == status, f"status {done.returncode} from:\n{code}\n{done.stdout}"
    for piece in re.split(r"\.\.\.|\n", shown):
        assert piece.strip() in done.stdout, f"{piece!r} is not in:\n{done.stdout}"


def run_page(page):
    """Runs the blocks in order, in the working folder. The Python ones share their variables."""
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        mark, language, code = block.groups("")
        line = text.count("\n", 0, block.start(3))
        print(f"{page.name}:{line}", file=sys.stderr)
        known = re.fullmatch(r"|not run: \S.*|file: (?P<file>\S+)|exits (?P<status>\d+)", mark)
        assert known, f"unknown mark: {mark}"
        status = int(known["status"] or 0)
        if mark.startswith("not run"):
            continue
        if known["file"]:
            Path(known["file"]).write_text(code)
        elif language == "python":
            exec(compile("\n" * line + code, page, "exec"), names)
        elif language == "sh":
            shell(code, status)
        elif language == "console":
            command, shown = re.fullmatch(r"\$ (.*?[^\\])\n(.*)", code, re.S).groups()
            shell(command, status, shown)
        else:
            assert language in ONLY_SHOWN, f"unknown language: {language!r}"


def outcome(page, folder):
    """Runs a page in a process of its own, in a folder that has the checkout's examples."""
    for name in ("configs", "examples"):
        (folder / name).symlink_to(ROOT / name)
    path = [str(COMMAND.parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    mpi = ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"]
    env = os.environ | {"PATH": os.pathsep.join(path)} | {f"OMPI_{name}": "1" for name in mpi}
    words = [sys.executable, "-B", __file__, page]
    return subprocess.run(words, cwd=folder, env=env, stdin=subprocess.DEVNULL, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    assert outcome(page, tmp_path).returncode == 0


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nfalse\ntrue\n```",
        "```python\n1 / 0\n```",
        "```console\n$ echo one\ntwo\n```",
        "```bash\ntrue\n```",
        "<!-- not run: -->\n```sh\ntrue\n```",
    ],
)
def test_a_faulty_page_fails(text, tmp_path):
    (tmp_path / "page.md").write_text(text)
    assert outcome(tmp_path / "page.md", tmp_path).returncode == 1


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.M)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs + [f"{slug}-1" for slug in slugs if slugs.count(slug) > 1]


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
