"""The runner's results file, and compare on it."""

import json
import tracemalloc
from pathlib import Path

import pytest
from synthetic import results_text

import cpr as product

STEADY = [150, 99, 100, 101]


def results(name, *runs, **about):
    Path(name).write_text(results_text(*runs, **about))
    return name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("version-25.10", [(1, 25_127_490), (6, 8_110_833)]),
        ("version-26.02", [(1, 17_009_597), (6, 4_544_564)]),
        ("statistics", [(3, 88_969_843)]),
    ],
)
def test_each_runners_file(cpr, runner, name, expected):
    assert cpr.rows("query median_ns", "trend", runner(f"{name}.jsonl"), "--by", "run") == expected


def test_a_file_agrees_with_its_own_report_and_needs_no_nsys(cpr, runner, no_nsys):
    rows = cpr.rows("verdict change_pct", "compare", runner("base.jsonl"), runner("base.sqlite"))
    assert len(rows) == 3 and all(verdict == "~" and abs(change) < 0.1 for verdict, change in rows)
    assert "two reports" in cpr.refuses("compare", "base.jsonl", "base.sqlite", "--by", "operator")
    assert "`compare` or `trend`" in cpr.refuses("summary", "base.jsonl")


def test_the_last_line_is_the_run(cpr):
    base, new = results("a", {1: STEADY}), results("b", {1: STEADY}, {1: [2 * time for time in STEADY]})
    assert (cpr("compare", base, new, "--gate").status, cpr("compare", new, base, "--gate").status) == (3, 0)


@pytest.mark.parametrize(
    "failure",
    [
        {"status": "error"},
        {"status": "error", "iteration": -1},
        {"duration": 0.1, "validation_result": {"status": "Failed"}},
    ],
)
def test_every_kind_of_failure_fails_the_gate(cpr, failure):
    run = json.loads(results_text({1: STEADY}))
    run["records"]["1"].append({"iteration": 4} | failure)
    Path("b").write_text(json.dumps(run))
    assert cpr.rows("verdict new_n", "compare", results("a", {1: STEADY}), "b") == [("failed", 3)]


def test_another_scale_factor_or_query_set_is_noted(cpr):
    cpr.text("compare", results("a", {1: STEADY}), results("b", {1: STEADY}, scale_factor=10, query_set="pdsds"))
    assert "100 in BASE, 10 in NEW" in cpr.notes and "pdsh in BASE, pdsds in NEW" in cpr.notes


def test_a_bom_crlf_and_blank_lines_read_the_same(cpr, runner):
    clean = runner("base.jsonl")
    Path("typed").write_bytes(b"\xef\xbb\xbf\r\n" + clean.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert cpr.json("compare", clean, "typed") == cpr.json("compare", clean, clean)


@pytest.mark.parametrize(
    "line",
    [
        '{"records": {"1": [{"dur',
        "SECRET=1",
        "[]",
        "{}",
        '{"records": {"1": [{"duration": "SECRET"}]}}',
        '{"records": {"1": [{"duration": -1}]}}',
    ],
)
@pytest.mark.parametrize("at", [0, 1])
def test_a_cut_or_foreign_line_is_named(cpr, line, at):
    lines = results_text({1: STEADY}, {1: STEADY}).splitlines()
    Path("r.jsonl").write_text("\n".join([*lines[:at], line, *lines[at:]]))
    said = cpr.refuses("trend", "r.jsonl")
    assert f"r.jsonl, line {at + 1} " in said and "SECRET" not in said


def test_only_one_line_is_held_at_a_time():
    results("r", *[{1: STEADY}] * 20, extra_info="x" * 1_000_000)
    tracemalloc.start()
    lines = product.read_results(Path("r"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lines) == 20 and peak < 4_000_000
