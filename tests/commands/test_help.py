import re
import shlex
from pathlib import Path


def command_names(rowstow):
    listing = rowstow("--help").stdout.split("Subcommands:")[1].split("Example:")[0]
    return re.findall(r"^  (\w+)", listing, flags=re.MULTILINE)


def test_each_help_ends_with_an_example_of_its_own_options(rowstow):
    names = command_names(rowstow)
    assert {"plan", "run", "calibrate"} <= set(names)
    for name in names:
        options, example = rowstow(name, "--help").stdout.split("Example:\n")
        words = shlex.split(example)
        assert words[:2] == ["rowstow", name]
        for flag in (word for word in words if re.match(r"--?[a-z]", word)):
            assert re.search(rf"[ ,]{flag}\b", options)


def test_the_manual_lists_every_command_and_option(rowstow):
    manual = (Path(__file__).resolve().parents[2] / "docs/commands.md").read_text()
    for name in command_names(rowstow):
        assert f"\n## {name}\n" in manual
        for flag in re.findall(r"^  (?:-\w,)?(--[\w-]+)", rowstow(name, "--help").stdout, re.M):
            assert re.search(rf"{flag}(?![\w-])", manual), f"{name} {flag}"
