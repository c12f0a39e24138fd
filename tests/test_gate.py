"""A gate that cannot tell does not pass."""

import json
import shutil

import pytest
from builder import Run
from results_files import line, save
from sample_runs import SLOW, STEADY, suite
from stored import cached_text


def gate(cpr, base, new, *flags):
    return cpr("compare", base, new, "--gate", *flags).status


@pytest.mark.parametrize(
    "words",
    [
        ["compare", "report.sqlite"],
        ["trend", "report.sqlite"],
        ["summary", "report.sqlite"],
        ["html", "--base", "report.sqlite"],
        ["io", "--sqlite", "report.sqlite"],
    ],
    ids=lambda words: words[0],
)
def test_an_export_that_is_named_is_never_replaced(cpr, record, tmp_path, words):
    cpr.text("io", record(2))
    yesterday = (tmp_path / "report.sqlite").read_bytes()
    cpr.text(*words, record(3))
    assert (tmp_path / "report.sqlite").read_bytes() == yesterday and "report.sqlite" in cpr.notes


def test_yesterdays_export_is_compared_with_todays_report(cpr, record):
    cpr.text("io", record(2))
    for _ in range(2):
        rows = cpr.rows("operator base_count new_count", "compare", "report.sqlite", record(3), "--by", "operator")
        assert ("Scan", 2, 3) in rows


def test_a_replaced_export_is_named_even_if_the_command_fails(cpr, record):
    cpr.text("io", record(2))
    status, out, err = cpr("summary", record(3), "--query", 9, "--format", "envelope")
    assert status == 1 and "report.sqlite is the export of another recording" in err and json.loads(out)["notes"]


def test_a_run_against_itself_is_noted(cpr, fixture):
    shutil.copyfile(fixture("real/report.sqlite"), "copy.sqlite")
    assert "same recording" in cpr("compare", "copy.sqlite", "report.sqlite").err


def test_windows_of_another_name_fail_with_the_runners(cpr, runner):
    words = "queries", runner("query-3-fails.sqlite"), "--window"
    assert cpr.rows("query iterations failed median_ns", *words, "Query 3 ") == [(0, 5, 5, None)]
    assert cpr.rows("query iterations failed", *words, "Query 5 ") == [(0, 5, 0), (3, 0, 5)]


def test_another_domain_is_compared_in_the_runners_windows(cpr, fixture):
    base = fixture("demo.sqlite")
    new = fixture("demo-slower.sqlite")
    assert gate(cpr, base, new, "--domain", "libcudf") == gate(cpr, base, new, "--warm") == 3
    assert len(cpr.json("trend", base, new, "--domain", "libcudf", "--by", "run")) == 12


def test_a_query_that_raises_is_failed_and_not_faster(cpr, runner):
    base = runner("base.sqlite")
    new = runner("query-3-fails.sqlite")
    assert (3, "failed", None) in cpr.rows("query verdict change_pct", "compare", base, new)
    assert gate(cpr, base, new) == 4
    assert gate(cpr, new, base) == 4
    assert gate(cpr, base, new, "--query", 1, "--threshold", 50) == 0
    assert cpr.rows("query failed median_ns", "queries", new, "--query", 3) == [(3, 5, None)]
    assert "MemoryError" not in cached_text(new.with_suffix(".parquet"))


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ("❌ query=0 iteration=2 failed!", [0, 0, 1, 0]),
        (
            "Query 0 - Iteration 0 finished in 1s\n❌ Query 0 failed validation!\n❌ Query 0 failed validation!",
            [0, 1, 1, 0],
        ),
        ("❌ query=0 failed (setup or execution)!", [1, 1, 1, 1]),
        ("Query 0 - Iteration 0 finished in 1s; nothing failed!", [0, 0, 0, 0]),
    ],
)
def test_each_failure_that_the_runner_prints(cpr, output, failed):
    new = suite(STEADY).printed(output)
    assert [count for (count,) in cpr.rows("failed", "queries", new, "--by", "iteration")] == failed
    assert gate(cpr, suite(STEADY), new) == (4 if any(failed) else 0)


def test_a_query_that_failed_before_its_first_window(cpr):
    new = suite(STEADY).printed("query=7 failed (setup or execution)!")
    assert cpr.rows("query iterations failed", "queries", new) == [(0, 4, 0), (7, 0, 1)]
    assert gate(cpr, suite(STEADY), new) == 4


def test_a_spike_is_set_aside_counted_and_noted(cpr):
    rows = cpr.rows(
        "verdict new_ns new_n new_spikes", "compare", suite(STEADY, STEADY), suite([1, 1000, 9000, 1000], SLOW)
    )
    assert rows == [("~", 1000, 3, 1), ("slower", 1500, 3, 0)]
    assert "more spikes than BASE in query 0" in cpr.notes


def test_cold_iterations_never_stand_in(cpr):
    assert cpr.rows("verdict base_n", "compare", suite(STEADY), suite(STEADY), "--warmup", 4) == [("unknown", 0)]
    assert gate(cpr, suite(STEADY), suite(STEADY), "--warmup", 4) == 4


def test_a_query_that_neither_run_has_is_no_pass(cpr):
    assert gate(cpr, suite(STEADY), suite(STEADY), "--query", "0,9") == 4 and "'9' matches nothing" in cpr.notes


def test_a_fallback_to_the_cpu_is_no_pass(cpr):
    def run(executed):
        found = suite(STEADY, STEADY)
        for window in range(8):
            found.range("ConvertIR", 10_000 * window, 10_000 * window + 5)
            if window < executed:
                found.range("ExecuteIR", 10_000 * window + 5, 10_000 * window + 900)
        return found

    assert cpr.rows("verdict", "compare", run(8), run(4)) == [("~",), ("unknown",)]
    assert "NEW: Query 1 fell back to the CPU" in cpr.notes
    assert [gate(cpr, run(8), run(0), *flags) for flags in ([], ["--exclude", "Scan,Join"])] == [0, 4]


def test_a_gate_that_judged_nothing_does_not_pass(cpr, tmp_path):
    (tmp_path / "empty.jsonl").write_text('{"records": {}}')
    assert gate(cpr, "empty.jsonl", suite(STEADY)) == 4


def test_markdown_leads_with_the_verdict_and_names_the_runs(cpr, tmp_path):
    back_to_back = [9000] * 4
    base = suite(back_to_back).save(tmp_path / "a.sqlite")
    verdict, rest = cpr.text("compare", base, suite(back_to_back), "--gate", "--format", "md").split("\n", 1)
    assert "The gate passed." in verdict
    assert "a.sqlite" in rest


def test_threads_that_make_a_read_faster_are_not_a_slow_down(cpr):
    def run(threads, took):
        found = Run()
        for at in range(0, 4000, 1000):
            found.window(0, at // 1000, at, at + took)
            for thread in range(threads):
                found.range("Scan", at, at + took, thread=thread + 1)
        return found

    keys = "base_ns new_ns base_wall_ns new_wall_ns verdict"
    assert cpr.rows(keys, "compare", run(1, 147), run(4, 114), "--by", "operator") == [(147, 456, 147, 114, "faster")]


def test_a_slower_query_outranks_one_that_failed(cpr):
    runs = save("r.jsonl", line({1: 100, 2: 100}), line({1: 200, 2: [None] * 4}))
    assert cpr("compare", runs, "--gate").status == 3


@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown", "envelope"])
def test_the_gate_says_why_it_cannot_tell_in_every_format(cpr, form):
    runs = save("r.jsonl", line({1: 100, 2: 100}), line({1: 100, 2: [None] * 4}))
    done = cpr("compare", runs, "--gate", "--format", form)
    assert done.status == 4
    assert "query 2 failed" in done.out + done.err
