import re
import shlex


def test_each_help_ends_with_an_example_of_its_own_options(rowstow):
    listing = rowstow("--help").stdout.split("Subcommands:")[1].split("Example:")[0]
    names = re.findall(r"^  (\w+)", listing, flags=re.MULTILINE)
    assert {"plan", "run", "calibrate"} <= set(names)
    for name in names:
        options, example = rowstow(name, "--help").stdout.split("Example:\n")
        words = shlex.split(example)
        assert words[:2] == ["rowstow", name]
        for flag in (word for word in words if re.match(r"--?[a-z]", word)):
            assert re.search(rf"[ ,]{flag}\b", options)
