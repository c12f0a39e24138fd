"""Flags, help, sorting, limits and the envelope."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from builder import Run
from conftest import ROOT

import cpr as product


@pytest.fixture
def run():
    return Run().window(9, 1, 0, 99).range("A", 0, 10).range("B", 10, 40).range("C", 40, 60)


@pytest.mark.parametrize("name", ["", "ncu", "schema", *(command.name for command in product.COMMANDS)])
def test_help_fits_a_terminal_and_its_examples_parse(cpr, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cpr.text(*name.split(), "--help").splitlines()
    assert lines[0].startswith("usage: cpr") and max(map(len, lines)) <= 80
    for example in (line for line in lines if line.startswith("  cpr ")):
        command_line, *_redirection = re.split(r" [|>] ", example)
        _program, *words = shlex.split(command_line)
        if {"--help", "-h"} & set(words):
            assert cpr.text(*words).startswith("usage: cpr")
        else:
            assert product.parse_command_line(words)["command"]


def test_help_and_version_import_no_library():
    program = (
        "import sys, cpr; cpr.main(['--version']); cpr.main([]); print({'polars', 'numpy', 'rich'} & {*sys.modules})"
    )
    out = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout
    assert out.startswith(f"cpr {product.__version__}\n") and out.endswith("set()\n") and "wall time" in out


@pytest.mark.parametrize("query", ["9", "Q9", "q09", "query 9"])
def test_values_as_people_type_them(cpr, run, query):
    assert len(json.loads(cpr.text("summary", "--format", "JSON", "--query", query, run, "--iteration", " 1"))) == 4


def test_words_out_of_place_are_taken_as_meant(cpr, run):
    assert cpr.json("sql", run, "select count(*) as n from windows") == [{"n": 1}]
    assert cpr.text("kernels", run, "--by", "Operators,", "call", "--format", "csv").startswith("operator,call,count")
    assert cpr.text("help", "io") == cpr.text("io", "--help")


def test_reports_may_follow_flags(cpr, run):
    assert cpr.rows("n", "sql", "select count(*) as n from windows", "--limit", 5, run, "--query", 9, run) == [(2,)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--sort", "host_time_ns"], "B C A Total"),
        (["--sort", "Host:asc"], "A C B Total"),
        (["--sort", "self", "--detail"], "B C A Total"),
        (["--sort", "operator:desc", "--limit", 2], "C B"),
        (["--limit", 0], ""),
    ],
)
def test_sort_and_limit(cpr, run, flags, expected):
    assert [name for (name,) in cpr.rows("operator", "summary", run, *flags)] == expected.split()


def test_a_table_says_what_it_left_out_and_other_formats_leave_nothing(cpr):
    run = Run()
    for number in range(50):
        run.kernel(f"k{number}", number, 1)
    assert "Showing 40 of 50 rows" in cpr.text("kernels", run)
    assert len(cpr.json("kernels", run)) == 50


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["kernels", "--by", "nope"], "choose from query, iteration, process, device, stream, operator, call, kernel"),
        (["summary", "--sort", "nope"], "choose from query, iteration, operator, count"),
        (["summary", "--query", "-1"], "write it like 9, Q9"),
        (["summary", "--format", "svg"], "invalid choice"),
        (["summary", "--window", "("], "not a regular expression"),
        (["summary", "--nope"], "does not take --nope"),
        (["idle", "--gaps", "--by", "operator"], "--gaps lists single gaps"),
        (["schema"], "choose from diagnose, whatif, queries"),
        (["sumary"], "try `cpr summary`"),
        (["ncu", "."], "try `cpr ncu command .`"),
        (["summary", "--qeury", "1"], "try --query"),
        (["summary", "--json"], "try `--format json`"),
    ],
)
def test_usage_errors(cpr, run, words, said):
    assert said in cpr.refuses(*words, run, status=2)


def test_the_envelope(cpr, run, tmp_path):
    export = run.save(tmp_path / "r.sqlite")
    found = json.loads(cpr.text("summary", export, "--limit", 1, "--format", "envelope"))
    (row,) = found["data"].pop("rows")
    assert row["key"] == "query=9/iteration=1/operator=A"
    assert found.pop("notes") == [cpr.notes.removeprefix("note: ").strip()]
    assert found == {
        "schema": "v1",
        "command": "summary",
        "reports": [str(export)],
        "data": {"count": 1, "total_matched": 4},
        "note_codes": ["no-cuda"],
    }


def test_the_envelope_of_a_failure(cpr):
    status, out, err = cpr("io", "absent", "--format=envelope")
    found = json.loads(out)
    assert (status, list(found)) == (1, ["schema", "command", "reports", "error", "notes", "note_codes"])
    assert err == f"error: {found['error']['message']}\n"


def test_the_help_lists_every_command_once(cpr):
    commands, _, _ = cpr.text("--help").partition("options:")
    listed = re.findall(r"(?m)^    (\w+)", commands)
    assert sorted(listed) == sorted({command.name.split()[0] for command in product.COMMANDS} | {"schema"})


def test_queries_typed_with_a_space_between_them_are_a_list(cpr, fixture):
    assert cpr.rows("query", "queries", fixture("demo.sqlite"), "--query", 1, 3) == [(1,), (3,)]


def test_a_report_named_without_its_suffix_is_suggested(cpr, fixture):
    fixture("demo.sqlite")
    assert cpr.refuses("summary", "demo").endswith("try demo.sqlite\n")
