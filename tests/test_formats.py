"""Every command in every format, and labels that must stay text."""

import csv
import io
import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from xml.etree import ElementTree

import jsonschema
import pytest
from builder import Run
from formats import check_formats
from sample_runs import RUNS

import cpr as product

VARIANTS = [
    "summary",
    "summary --detail --by process",
    "summary --total --warm",
    "summary --mean --detail",
    "io",
    "io --by query,file",
    "io --by transport,size",
    "info",
    "queries",
    "queries --by iteration",
    "kernels",
    "kernels --by process,operator,call,kernel",
    "kernels --by functor,kernel --full-names",
    "kernels --detail --mean",
    "copies",
    "copies --detail",
    "copies --by call,source,target,reason",
    "idle",
    "idle --gaps",
    "idle --by operator",
    "api",
    "api --by process,operator,call",
    "cpu",
    "cpu --os",
    "memory",
    "memory --by operator",
    "timeline",
    "timeline --path",
    "diagnose",
    "diagnose --by query,cause",
    "whatif",
    "whatif --by query,operator",
    "whatif --cause kernel,scan",
    "compare",
    "compare --by operator",
    "compare --by kernel",
    "compare --by cause",
    "compare --by setup",
    "trend",
    "trend --by run",
    "sweep",
    "sweep --by query",
    "sql",
    "clean",
]
COMMAND_LINE = r" *(cpr |/)"  # a command or a path is never wrapped, so that it can be pasted


def refusal(variant, kind):
    """Part of the error of a variant that cannot answer for a kind of run, or else None."""
    name, *_ = variant.split()
    if kind in ("empty", "no NVTX") and (name == "summary" or variant == "io"):
        return "no NVTX"
    if kind == "ordinary":
        return None
    if (name, kind) == ("whatif", "empty"):
        return "no selected iteration finished"
    if name == "memory":
        return "--cuda-memory-usage=true"
    return {"cpu": "--sample", "cpu --os": "osrt"}.get(variant)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The export of each kind of run. The variants share them, and so their caches."""
    folder = tmp_path_factory.mktemp("formats")
    return {kind: make().save(folder / f"run{number}.sqlite") for number, (kind, make) in enumerate(RUNS.items())}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", RUNS)
def test_every_command_in_every_format(cpr, exports, tmp_path, monkeypatch, variant, kind):
    export = exports[kind]
    if variant == "clean":  # which would take the shared cache away
        export = RUNS[kind]().save(tmp_path / "r.sqlite")
    name, *flags = variant.split()
    first_arguments = {"sql": ["select * from kernels"], "compare": [export]}
    words = [name, *first_arguments.get(name, []), export, *flags]
    if cause := refusal(variant, kind):
        assert cause in cpr.refuses(*words)
        return
    if kind == "ordinary":
        check_formats(cpr, name, words)
    else:  # the other formats are drawn from the same rows
        jsonschema.validate(cpr.json(*words), json.loads(cpr.text("schema", name)))
    if name == "timeline":
        assert len(ElementTree.fromstring(cpr.text(*words, "--format", "svg")))
        assert "traceEvents" in json.loads(cpr.text(*words, "--format", "perfetto"))
    if name == "kernels":
        assert len(cpr.text(*words, "--format", "folded").splitlines()) >= len(cpr.json(*words))
    monkeypatch.setenv("COLUMNS", "80")
    text = cpr.text(*words)
    assert "None" not in text
    assert [line for line in text.splitlines() if len(line) > 80 and not re.match(COMMAND_LINE, line)] == []


@pytest.mark.parametrize(
    "command", ["compare nights.jsonl:1 nights.jsonl --by setup", "sweep nights.jsonl", "sweep nights.jsonl --by query"]
)
def test_set_ups_that_differ_in_every_format(cpr, fixture, command):
    fixture("nights.jsonl")
    name, *_ = words = command.split()
    assert cpr.json(*words)
    check_formats(cpr, name, words)


def test_the_variants_cover_the_commands():
    covered = {variant.split()[0] for variant in VARIANTS} | {"plan", "html"}  # which have tests of their own
    assert covered == {c.name for c in product.COMMANDS if " " not in c.name}


LABELS = ["read [/x]", "a:smile:b", "=1+1", "-x", "\x1b[31mred\x9b", "a|b <i>*_c_*", 'q"u,o\nte', "日本語\u202e\u2028x"]


@pytest.fixture
def labelled():
    run = Run()
    for at, label in enumerate(LABELS):
        run.range(label, 10 * at, 10 * at + 5).kernel(label, 10 * at, 1)
    return run


def test_json_is_exact_and_ascii(cpr, labelled):
    assert sorted(cpr.by_operator("count", labelled)) == sorted(LABELS)
    assert cpr.text("summary", labelled, "--format", "json").isascii()


@pytest.mark.parametrize("command", ["summary", "kernels", "timeline", "queries", "idle --gaps", "diagnose"])
@pytest.mark.parametrize("form", ["table", "csv", "markdown"])
def test_no_label_drives_the_terminal(cpr, labelled, command, form):
    assert not re.search("[\x1b\x9b\u202e]", cpr.text(*command.split(), labelled, "--format", form))


def test_labels_are_escaped_for_each_format(cpr, labelled):
    table, markdown = cpr.text("summary", labelled), cpr.text("summary", labelled, "--format", "markdown")
    assert "read [/x]" in table and "a:smile:b" in table and "\\x1b[31mred" in table
    assert r"a\|b \<i\>\*\_c\_\*" in markdown and r"a\:smile:b" in markdown
    cells = [row[2] for row in csv.reader(io.StringIO(cpr.text("summary", labelled, "--format", "csv")))]
    assert {"'=1+1", "'-x", 'q"u,o\nte'} <= set(cells)


@pytest.mark.parametrize("width", [30, 60, 80])
def test_a_narrow_table_loses_nothing(cpr, monkeypatch, width):
    run = Run().range("Z" * 150, 0, 123_456_789).kernel("k", 0, 7_654_321)
    assert "Z" * 150 in cpr.text("summary", run)
    monkeypatch.setenv("COLUMNS", str(width))
    text = cpr.text("summary", run)
    assert text.count("Z") % 150 == 0 and (text.count("123 ms"), text.count("7.65 ms")) == (4, 2)
    assert max(map(len, text.splitlines())) <= width


def test_a_line_never_breaks_between_a_number_and_its_unit():
    assert product.wrapped("the longest 44.1 us.", 18) == ["the longest", "44.1 us."]
    assert product.wrapped("it reads 48.0 MiB/s", 15) == ["it reads", "48.0 MiB/s"]
    assert product.wrapped("it has 48 scans", 12) == ["it has 48", "scans"]


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        *[(999, "ns", "999 ns"), (999_600, "ns", "1.00 ms"), (-1500, "ns", "-1.50 us"), (5 * 10**12, "ns", "5,000 s")],
        *[(1536, "bytes", "1.50 KiB"), (2**30 / 1e9, "B/ns", "1.00 GiB/s"), (None, "ns", "-"), (12345, "id", "12345")],
    ],
)
def test_human_units(value, unit, text):
    assert product.human(value, unit) == text


def test_a_terminal_gets_progress_and_colour(script, fixture):
    master, slave = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run(
        [*script, "queries", fixture("demo.sqlite")], stdout=slave, stderr=slave, env=environment, check=True
    )
    os.close(slave)
    shown = b""
    with suppress(OSError), open(master, "rb", buffering=0) as terminal:  # Linux ends a terminal with an error
        while chunk := terminal.read(4096):
            shown += chunk
    assert b"Reading kernel of demo.sqlite" in shown and b"\x1b[32m" in shown
