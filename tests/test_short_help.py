"""`COMMAND -h` is one screen: the question, examples that parse, and the command's own flags."""

import re
import shlex

import pytest

import cpr as product

NAMES = [command.name for command in product.COMMANDS]
SHARED = (  # what most commands have, and so only --help lists
    "--help --format --sort --limit --query --iteration --warm --warmup --results --window --time --domain "
    "--kvikio-domain --exclude --sqlite --no-export --force-export --export-type --ignore-memory-limit "
    "--parquet-cache --no-parquet-cache --use-cache --no-use-cache"
)


def flags_in(text):
    return set(re.findall(r"(?m)(?:^  |^  -\w(?: \w+)?, )(--[a-z-]+)", text))


def examples_in(text):
    return [line.strip() for line in text.splitlines() if line.startswith("  cpr ")]


@pytest.mark.parametrize("name", NAMES)
def test_it_fits_one_screen_and_has_the_commands_own_flags(cpr, name):
    text = cpr.text(*name.split(), "-h")
    lines = text.splitlines()
    assert lines[0].startswith(f"usage: cpr {name} ")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert f"cpr {name} --help" in " ".join(text.split())
    required = {"--results"} if name == "plan" else set()
    assert flags_in(text) == flags_in(cpr.text(*name.split(), "--help")) - set(SHARED.split()) | required
    assert not re.search(r"--[\w-]*(cache|export)", text)


@pytest.mark.parametrize("name", NAMES)
def test_its_examples_parse(cpr, name):
    examples = examples_in(cpr.text(*name.split(), "-h"))
    assert examples
    for example in examples:
        command_line, *_redirection = re.split(r" [|>] ", example)
        _program, *words = shlex.split(command_line)
        assert product.parse_command_line(words)["command"].name == name


def test_it_has_two_examples(cpr):
    counts = {name: len(set(examples_in(cpr.text(*name.split(), "-h")))) for name in NAMES}
    assert {name: count for name, count in counts.items() if count != 2} == {}


def test_it_needs_no_report_and_wins_over_the_rest_of_the_line(cpr):
    assert cpr.text("whatif", "absent.sqlite", "--faster", 2, "-h") == cpr.text("whatif", "-h")
    assert flags_in(cpr.text("whatif", "-h")) == {"--by", "--operator", "--cause", "--kernel", "--faster", "--set"}


def test_the_programs_own_lists_every_command_and_points_to_the_rest(cpr):
    text = cpr.text("-h")
    assert set(re.findall(r"(?m)^    (\w+) ", text)) >= {name.split()[0] for name in NAMES}
    assert "cpr diagnose -h" in text
    assert len(text) < len(cpr.text("--help"))
