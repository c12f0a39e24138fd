"""Wherever people read the name of a run, its date is given. Programs get the name alone."""

from builder import Run
from results_files import line, save

THREADS = {"num_py_executors": 16}


def nights(*lines):
    """A results file with a line for each night from 1 March."""
    return save(
        "r.jsonl", *(run | {"timestamp": f"2026-03-{day:02}T02:00:00+00:00"} for day, run in enumerate(lines, 1))
    )


def test_trend_dates_a_step_and_each_run(cpr):
    runs = nights(*[line({1: 100})] * 3, *[line({1: 150})] * 3)
    assert "slower since r.jsonl:4 (2026-03-04): +50.0%" in cpr.text("trend", runs)
    assert "r.jsonl:6 (2026-03-06)" in cpr.text("trend", runs, "--by", "run")
    assert cpr.rows("run", "trend", runs) == [("r.jsonl:4",)]
    assert cpr.rows("run", "trend", runs, "--by", "run")[-1] == ("r.jsonl:6",)


def test_trend_dates_a_late_change_and_a_failure(cpr):
    cpr.text("trend", nights(*[line({1: 100})] * 5, line({1: [100, None]}), line({1: 100}), line({1: 200})))
    assert "Since r.jsonl:8 (2026-03-08), the time is far from its earlier level" in cpr.notes
    assert "r.jsonl:6 (2026-03-06): Iterations of query 1" in cpr.notes


def test_sweep_dates_its_base_and_a_failure(cpr):
    text = cpr.text("sweep", nights(line({1: 100}), line({1: [100, None]}, executor=THREADS)))
    assert text.startswith("The base, r.jsonl:1 (2026-03-01), has num_py_executors=8.")
    assert "r.jsonl:2 (2026-03-02): Iterations of query 1" in cpr.notes


def test_a_report_has_the_utc_date_of_its_start_or_none(cpr, saved):
    def report(name, utc):
        return saved(Run(utc=utc).window(1, 0, 0, 9).window(1, 1, 10, 19), name)

    last_second_of_2025 = 1_767_225_599 * 10**9
    text = cpr.text("trend", report("dated", last_second_of_2025), report("undated", None), "--by", "run")
    assert "dated.sqlite (2025-12-31)" in text
    assert "undated.sqlite (" not in text
