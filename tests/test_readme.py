"""The README's examples run, and print what it shows. To renew that output: `uv run python tests/test_readme.py`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

import pytest
from builder import Run
from conftest import ROOT
from make_fixtures import RESULTS, RUNS

import cpr as product

README = (ROOT / "README.md").read_text()
EXAMPLE = re.compile(r"(?ms)^\$ uv run cpr\.py (.*?)\n(.*?)(?=^\$ |^```)")


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures", ignore=shutil.ignore_patterns("*.parquet"))
    return tmp_path


def output_of(command, folder):
    shutil.copy(ROOT / "cpr.py", folder)
    words = [sys.executable, "cpr.py", *shlex.split(command)]
    environment = os.environ | {"COLUMNS": "80", "PYTHONIOENCODING": "utf-8"}
    return subprocess.check_output(words, cwd=folder, env=environment, stderr=subprocess.STDOUT, encoding="utf-8")


@pytest.mark.parametrize(("command", "shown"), EXAMPLE.findall(README), ids=lambda text: text[:24])
def test_examples_print_what_is_shown(checkout, command, shown):
    assert output_of(command, checkout) == shown


def test_the_other_commands_run(cpr, checkout):
    shutil.copytree("fixtures/real", ".", dirs_exist_ok=True)
    lines = re.findall(r"(?m)^(?:  run: )?uv run (?:--with \S+ )?cpr\.py (.*?)(?: \| .*| >> .*)?$", README)
    assert len(lines) >= 7
    for words in map(shlex.split, lines):
        assert product.parse_command_line(words)["command"]
        assert words[0] == "ncu" or cpr(*words).status == (4 if "--gate" in words else 0)


def test_the_table_of_questions(cpr, checkout):
    table = README[README.index("| Question") :].split("\n\n")[0]
    commands = re.findall(r"`((?!compare|trend|plan|ncu|sql)[a-z].*?)`", table)
    assert len(commands) > 15
    with_host_events = Run().range("Join", 0, 10).sample(5, "spin").os_call("pread", 6, 8)
    for command in commands:
        report = with_host_events if command.startswith("cpu") else "fixtures/host.sqlite"
        assert cpr.text(*command.split(), report)


def test_the_setting_that_it_tries_is_the_one_that_diagnose_proposes_and_sweep_confirms(cpr, checkout):
    (variables,) = re.findall(r"(?m)^  (CUDF_POLARS.+) \\$", README)
    assert variables in [row["env"] for row in cpr.json("diagnose", "fixtures/demo.sqlite")]
    best, *_ = cpr.json("sweep", "fixtures/sweep.jsonl")
    assert set(variables.split()) <= set(best["env"].split())


def test_the_steps_for_upgrading(cpr, checkout):
    script = "fixtures/runner/script.sqlite"
    assert len(cpr.json("queries", script)) > 1
    assert len(cpr.json("queries", script, "--time", "all")) == 1
    assert ("script",) in cpr.rows("cause", "diagnose", script)
    assert ("script",) not in cpr.rows("cause", "diagnose", script, "--warm")
    for key in ("critical_ns", "at_least_ns"):
        times = [row[key] for row in cpr.json("diagnose", "fixtures/demo.sqlite", "--sort", key)]
        assert times == sorted(times, reverse=True)


def test_the_notebook_example(checkout):
    *lines, last = re.search(r"(?s)```python\n(.*?)\n```", README)[1].splitlines()
    scope = {}
    exec("\n".join([*lines, f"answer = {last}"]), scope)
    assert sorted(scope["answer"]["kernel"]) == ["gather_kernel", "insert_if_n", "retrieve"]


def test_the_synthetic_fixtures_are_what_their_generator_makes(cpr, checkout):
    for name, make_text in RESULTS.items():
        assert make_text() == (ROOT / "fixtures" / f"{name}.jsonl").read_text()
    for name, make in RUNS.items():
        assert cpr.json("kernels", make()) == cpr.json("kernels", f"fixtures/{name}.sqlite")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "fixtures", f"{scratch}/fixtures")
        renewed = EXAMPLE.sub(lambda found: f"$ uv run cpr.py {found[1]}\n{output_of(found[1], scratch)}", README)
    (ROOT / "README.md").write_text(renewed)
