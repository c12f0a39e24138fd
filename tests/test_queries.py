"""queries: cold and warm times, and the split of an iteration."""

import pytest
from builder import Run


def iterations(*durations, query=0, run=None, start=0):
    run = run or Run()
    for iteration, duration in enumerate(durations):
        run.window(query, iteration, start + 1000 * iteration, duration and start + 1000 * iteration + duration)
    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (4, 900, 200, 100, 600)),
        (["--warmup", 0], (4, 900, 400, 100, 900)),
        (["--warmup", 3], (4, 900, 600, 600, 600)),
        (["--warmup", 4], (4, 900, 400, 100, 900)),
        (["--iteration", 2], (1, None, 200, 200, 200)),
    ],
)
def test_cold_and_warm(cpr, flags, expected):
    assert cpr.rows(
        "iterations cold_ns median_ns min_ns max_ns", "queries", iterations(900, 100, 200, 600), *flags
    ) == [expected]


def test_bytes_and_top_operator_are_of_warm_iterations(cpr):
    run = iterations(900, 100, 100).range("Scan", 0, 800).read(5, 999).read(1005, 10).read(2005, 20)
    run.range("Join", 1010, 1050).range("Scan", 1000, 1009)
    assert cpr.rows("bytes_read top_operator operator_ns", "queries", run) == [(15, "Join", 20)]


def test_a_window_cut_short_is_no_sample(cpr):
    run = iterations(900, 100, None).range("Scan", 2001, 2005)
    assert cpr.rows("iterations min_ns", "queries", run) == [(3, 100)]
    assert "cut-short" in cpr.codes
    assert cpr.rows("min_ns", "queries", run.window(0, 2, 2000, 2050, process=2)) == [(100,)]


def test_the_longest_process_gives_the_window(cpr):
    run = Run().window(0, 0, 0, 100).window(0, 0, 50, 300, process=2).kernel("k", 0, 58).memset(100, 5)
    assert cpr.rows("duration_ns kernel_ns copy_ns", "queries", run, "--by", "iteration") == [(250, 10, 5)]


def test_spilled_bytes_are_the_marks_not_the_requests(cpr):
    run = iterations(100, 100).range("SpillManager::spill", 5, 9, domain="rapidsmpf", uint64Value=999)
    run.range("SpillManager::spill::total_spilled", 8, None, domain="rapidsmpf", kind="mark", uint64Value=70)
    assert cpr.rows("spilled_bytes", "queries", run, "--by", "iteration") == [(70,), (0,)]


@pytest.mark.parametrize("label", ["collect_statistics", "parquet_metadata_ordering", "Scan._parquet_rows_per_path"])
def test_labels_of_metadata(cpr, label):
    run = iterations(100).range(label, 10, 40)
    assert cpr.rows("metadata_ns scan_ns operator_ns", "queries", run) == [(30, 0, 0)]


def test_what_was_not_recorded_is_null(cpr):
    keys = "spilled_bytes bytes_read kernel_ns copy_ns other_ns"
    assert cpr.rows(keys, "queries", iterations(100), "--by", "iteration") == [(None, None, None, None, 100)]
    assert all(topic in cpr.notes for topic in ("rapidsmpf", "libkvikio", "No CUDA"))
