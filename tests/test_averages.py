"""`--mean`, and which average each table shows."""

import pytest
from builder import Run

MS = 1_000_000


def add_iteration(run, query, iteration, size):
    """Add a window of 1,000 ns whose work grows with `size`. Every command has something to sum in it."""
    start = 10_000 * query + 1000 * iteration
    run.window(query, iteration, start, start + 1000).range("Scan", start, start + 10 * size)
    run.kernel("k", start, size).copy(start + 1, size, 8 * size, start=start + 500)
    run.read(start + 2, 100 * size).call("cudaFree", start + 3, start + 3 + size)
    run.os_call("pread", start + 4, start + 4 + size)
    for at in range(size):
        run.sample(start + at, "f")


def suite():
    """After their warm-ups, query 1 has a mean size of 3 and query 2 one of 20. So one pass has 23."""
    run = Run()
    for query, sizes in {1: [50, 2, 4], 2: [60, 10, 10, 40]}.items():
        for iteration, size in enumerate(sizes):
            add_iteration(run, query, iteration, size)
    return run


ONE_PASS = {  # the keys of each command, and their values in its first row
    "summary": ("operator count host_time_ns wall_time_ns device_time_ns", ("Scan", 2, 230, 230, 23)),
    "kernels": ("count device_time_ns device_pct", (2, 23, 100)),
    "copies": ("count bytes time_ns bytes_per_s", (2, 184, 23, 8e9)),
    "api": ("function count host_time_ns wall_time_ns", ("cudaFree", 2, 23, 23)),
    "cpu": ("samples samples_pct", (23, 100)),
    "cpu --os": ("count host_time_ns", (2, 23)),
    "io --by transport": ("read_count bytes_read scan_wall_ns", (2, 2300, 230)),
    "idle --by device": ("duration_ns busy_ns idle_ns", (2000, 46, 1954)),
}


@pytest.mark.parametrize("command", ONE_PASS)
def test_mean_is_each_querys_warm_mean_summed_over_the_queries(cpr, command):
    keys, expected = ONE_PASS[command]
    first, *_ = cpr.rows(keys, *command.split(), suite(), "--mean")
    assert first == expected


def test_plain_io_has_no_mean_and_says_what_does(cpr):
    assert "--by" in cpr.refuses("io", suite(), "--mean", status=2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--by", "query"], [20, 3]),
        (["--query", 2], [20]),
        (["--iteration", 0], [110]),
        (["--warmup", 2], [4 + 25]),
    ],
)
def test_mean_follows_the_selection(cpr, flags, expected):
    assert [row["device_time_ns"] for row in cpr.json("kernels", suite(), "--mean", *flags)] == expected


def test_what_only_some_iterations_run_has_a_fraction_for_its_count(cpr):
    run = suite().kernel("rare", 11_600, 8)
    assert cpr.rows("count device_time_ns", "kernels", run, "--mean", "--kernel", "rare") == [(0.5, 4)]


def test_a_failed_iteration_is_in_no_mean(cpr):
    run = suite().printed("query=2 iteration=3 failed!")
    assert cpr.rows("device_time_ns", "kernels", run, "--mean") == [(3 + 10,)]


def test_mean_gives_the_figure_of_diagnose(cpr):
    assert dict(cpr.rows("cause at_most_ns", "diagnose", suite(), "--by", "cause"))["kernel"] == 23


@pytest.mark.parametrize("command", [command for command in ONE_PASS if command != "summary"])
def test_a_table_says_whether_it_shows_sums_or_means(cpr, command):
    assert "Sums over 7" in cpr.text(*command.split(), suite())
    assert "Sums over 5 warm" in cpr.text(*command.split(), suite(), "--warm")
    assert "each query's mean" in cpr.text(*command.split(), suite(), "--mean")


@pytest.mark.parametrize(
    ("command", "time", "average"),
    [("queries", "100 ms", "median"), ("diagnose", "400 ms", "on average"), ("compare", "215 ms", "geometric mean")],
)
def test_each_table_names_its_average_of_the_warm_iterations(cpr, command, time, average):
    run = Run()
    for iteration, took in enumerate([900 * MS, 100 * MS, 100 * MS, 1000 * MS]):
        start = 2000 * MS * iteration
        run.window(1, iteration, start, start + took).range("Join", start, start + took)
    runs = [run, run] if command == "compare" else [run]
    text = " ".join(cpr.text(command, *runs).split())
    assert time in text
    assert average in text.lower()
