"""Hand-worked cases for queries, kernels, copies, idle, info, sql and load."""

import re

import polars as pl
import pytest
from builder import Run, global_id

import cpr as product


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
    assert "cut short" in cpr.notes
    assert cpr.rows("min_ns", "queries", run.window(0, 2, 2000, 2050, process=2)) == [(100,)]


def test_the_longest_process_gives_the_window(cpr):
    run = Run().window(0, 0, 0, 100).window(0, 0, 50, 300, process=2).kernel("k", 0, 58).memset(100, 5)
    assert cpr.rows("duration_ns kernel_ns copy_ns", "queries", run, "--by", "iteration") == [(250, 10, 5)]


def test_spilled_bytes_are_the_marks_not_the_requests(cpr):
    run = iterations(100, 100).range("SpillManager::spill", 5, 9, domain="rapidsmpf", uint64Value=999)
    run.range("SpillManager::spill::total_spilled", 8, None, domain="rapidsmpf", kind="mark", uint64Value=70)
    assert cpr.rows("spilled_bytes", "queries", run, "--by", "iteration") == [(70,), (0,)]


def test_what_was_not_recorded_is_null(cpr):
    keys = "spilled_bytes bytes_read kernel_ns copy_ns other_ns"
    assert cpr.rows(keys, "queries", iterations(100), "--by", "iteration") == [(None, None, None, None, 100)]
    assert all(topic in cpr.notes for topic in ("rapidsmpf", "libkvikio", "No CUDA"))


def test_without_windows_the_capture_is_one(cpr):
    run = Run().kernel("k", 10, 5).add("ANALYSIS_DETAILS", startTime=10**9, duration=100)
    assert cpr.rows("query iteration duration_ns busy_ns", "idle", run) == [(None, None, 100, 5)]
    assert "no NVTX" in cpr("queries", run).err


def test_call_is_the_outermost_foreign_range_inside_the_operator(cpr):
    run = Run().range("main", 0, 200, domain="default").range("Join", 10, 90).range("ExecuteIR", 5, 95)
    run.range("inner_join", 20, 80, domain="libcudf").range("gather", 30, 40, domain="libcudf")
    run.kernel("a", 35, 8).kernel("b", 85, 4).kernel("c", 100, 2).kernel("d", 300, 1)
    assert cpr.rows("operator call", "kernels", run, "--by", "Operator, call") == [
        ("Join", "inner_join"),
        ("Join", None),
        (None, "main"),
        (None, None),
    ]
    assert "Outside operators: 3 ns (20.0%), under main 2 ns, no range 1 ns." in cpr.text("kernels", run)


def test_a_call_as_long_as_its_operator_is_inside_it(cpr):
    run = Run().range("inner_join", 10, 90, domain="libcudf").range("Join", 10, 90).kernel("a", 35, 8)
    assert cpr.rows("call", "kernels", run, "--by", "call") == [("inner_join",)]


def test_kernel_keys_filters_and_names(cpr):
    run = Run().range("Join", 0, 50).kernel("ns::gather(int)", 1, 10).kernel("ns::gather(long)", 2, 30)
    run.kernel("ns::scatter(int)", 60, 60)
    keys = "operator kernel count device_time_ns device_pct mean_ns max_ns"
    assert cpr.rows(keys, "kernels", run) == [
        (None, "scatter", 1, 60, 60.0, 60, 60),
        ("Join", "gather", 2, 40, 40.0, 20, 30),
    ]
    assert cpr.rows("count", "kernels", run, "--operator", "j*", "--by", "stream") == [(2,)]
    assert cpr.rows("kernel", "kernels", run, "--kernel", "*(long)", "--full-names") == [("ns::gather(long)",)]
    assert cpr.json("kernels", run, "--kernel", "gather(int, *") == cpr.json("kernels", run, "--kernel", "gat") == []
    assert "No kernel passes" in cpr.notes


def test_the_tree_shows_whole_branch_totals_under_a_limit(cpr):
    run = Run().range("Join", 0, 50).kernel("a", 1, 70).kernel("b", 2, 20).kernel("c", 60, 10)
    lines = [line.split("  ")[:2] for line in cpr.text("kernels", run, "--limit", 1).splitlines()]
    assert [lines[1][0], lines[2], lines[3][0]] == ["Join", ["", "a"], "(outside operators)"]
    assert re.search(r"Join +2 +90 ns.*Showing 1 of 3 rows, 70.0% of", cpr.text("kernels", run, "--limit", 1), re.S)


def test_folded_stacks(cpr):
    run = Run().window(3, 0, 0, 50).range("A;B\n!", 0, 50).kernel("a", 1, 7).kernel("b", 60, 2)
    assert cpr.text("kernels", run, "--format", "folded").splitlines() == [
        "Query 3;A,B\\n!;(no call);a 7",
        "(no query);(outside operators);(no call);b 2",
    ]


def test_a_pattern_makes_dimensions(cpr):
    run = Run().kernel("JitRunner_Path_D0::kernel_count(int)", 1, 5).kernel("thrust::scan(int)", 9, 2)
    pattern = r"JitRunner_(?P<rule>\w+)::kernel_(?P<phase>\w+)"
    rows = cpr.rows("rule phase device_time_ns", "kernels", run, "--pattern", pattern)
    assert rows == [("Path_D0", "count", 5), (None, None, 2)]
    assert "named groups" in cpr.refuses("kernels", run, "--pattern", "Jit", status=2)
    assert "rename" in cpr.refuses("kernels", run, "--pattern", "(?P<count>.)", status=2)


def test_copies(cpr):
    run = Run().copy(1, 10, 500, kinds=(1, 0, 2)).copy(2, 10, 300, kinds=(1, 0, 2)).copy(3, 0, 70, kinds=(2, 2, 1))
    run.copy(4, 5, 9, kinds=(8, 2, 2)).copy(5, 5, 1, kinds=(9, 0, 1)).memset(6, 5)
    assert cpr.rows("direction memory count bytes time_ns bytes_per_s", "copies", run) == [
        ("HtoD", "pageable", 2, 800, 20, 4e10),
        ("DtoH", "pinned", 1, 70, 0, None),
        ("DtoD", "device", 1, 9, 5, 1.8e9),
        ("HtoH", "pageable to pinned", 1, 1, 5, 2e8),
    ]


def test_processes_that_each_see_device_0_are_on_their_physical_gpus(cpr):
    run = Run().window(0, 0, 0, 100).gpu(3, "A").gpu(5, "B", process=2).kernel("k", 0, 10).kernel("k", 0, 30, process=2)
    assert cpr.rows("device busy_ns busy_pct", "idle", run) == [(3, 10, 10.0), (5, 30, 30.0)]


def test_gaps_and_who_ended_them(cpr):
    run = Run().window(0, 0, 0, 100).range("Scan", 0, 30).range("Join", 30, 200).copy(5, 10, 1, start=10)
    run.kernel("probe", 40, 10, start=60).kernel("late", 99, 10, start=100)
    run.range("Elsewhere", 0, 100, process=2).kernel("other", 0, 100, start=0, process=2, device=1)
    assert cpr.rows("start_ns duration_ns open_ranges next_kernel operator", "idle", run, "--gaps") == [
        (20, 40, "Join, Scan", "probe", "Join"),
        (70, 30, "Join", "late", None),
        (0, 10, "Scan", "probe", "Scan"),
    ]
    assert cpr.rows("duration_ns", "idle", run, "--gaps", "--limit", 1, "--sort", "duration:asc") == [(10,)]
    assert cpr.rows("open_ranges", "idle", run, "--gaps", "--limit", 2, "--sort", "open") == [
        ("Join",),
        ("Join, Scan",),
    ]
    assert cpr.rows("operator idle_ns", "idle", run, "--by", "operator") == [("Join", 40), (None, 30), ("Scan", 10)]
    text = cpr.text("idle", run.range("Scan", 65, 80, thread=2), "--by", "operator")
    assert "10 ns had a scan open" in text and "30 ns ran to the end" in text


def test_info(cpr, fixture):
    run = Run().window(2, 0, 0, 100).range("Join", 0, 50).kernel("a", 1, 30).kernel("b", 60, 10).gpu(0, "H100")
    run.add("DIAGNOSTIC_EVENT", severity=2, text="Events lost").add("DIAGNOSTIC_EVENT", severity=4, text="Chatter")
    facts = {row[:2]: row[2] for row in cpr.rows("section name value", "info", run)}
    assert facts.items() >= {(("attribution", "attributed_pct"), 75), (("domains", "cudf_polars"), 2)}
    assert facts.items() >= {(("gpus", "0"), "H100"), (("events", "kernels"), 2), (("run", "duration_ns"), 100)}
    assert [value for (section, _), value in facts.items() if section == "nsys warnings"] == ["Events lost"]
    crashed = cpr.rows("section name", "info", fixture("recorded/aborted.sqlite"))
    assert ("open at the end", "Query 0 - Iteration 1") in crashed


def test_nsys_warnings_name_their_processes(cpr):
    run = Run().range("Join", 0, 9)
    for process, text in [(7, "Events lost"), (7, "Events lost"), (8, "Events lost"), (8, "No CUDA")]:
        run.add("DIAGNOSTIC_EVENT", severity=2, text=text, globalPid=global_id(process))
    warnings = [value for section, value in cpr.rows("section value", "info", run) if section == "nsys warnings"]
    assert warnings == ["Events lost (process 7, 8)", "No CUDA (process 8)"]


def test_sql_and_load_see_the_same_documented_tables(cpr, fixture):
    demo = fixture("demo.sqlite")
    tables = product.load(demo)
    assert list(tables) == ["windows", "ranges", "kernels", "copies", "reads"]
    assert len(tables.api) and "api" in tables and tables["allocations"].is_empty() and tables.pop("allocations").width
    for name, frame in tables.items():
        assert frame.columns == product.KINDS[name].public.split()
        assert cpr.json("sql", f"select * from {name}", demo) == getattr(tables, name).to_dicts() != []
    joins = tables.kernels.filter(query=2, iteration=1, operator="Join")["duration_ns"].sum()
    assert joins == cpr.by_operator("device_time_ns", demo, "--query", 2, "--iteration", 1)["Join"]
    assert joins == tables.ranges.filter(query=2, iteration=1, operator="Join").select(pl.sum("device_time_ns")).item()
    assert cpr.rows("n", "sql", "SELECT count(*) AS n FROM windows", "--query", 2, demo) == [(4,)]


def test_sql_results_of_any_type_and_errors(cpr):
    run = Run().kernel("k", 0, 5)
    statement = "select array_agg(kernel) as value, sqrt(-1 * avg(duration_ns)) as nan, 1.5 as key from kernels"
    assert cpr.json("sql", statement, run) == [{"value": '["k"]', "nan": None, "key": 1.5}]
    assert '"key_":1.5' in cpr.text("sql", statement, run, "--format", "envelope")
    assert "nope" in cpr.refuses("sql", "select nope from kernels", run)
    assert "SQL failed" in cpr.refuses("sql", "selec", run)


@pytest.mark.parametrize(
    ("ending", "reads_the_calls"),
    [
        ("from kernels where kernel <> 'api'", False),
        ("from kernels where kernel <> 'it''s from api'", False),
        ("from kernels -- not api", False),
        ("from kernels /* not api */", False),
        ("from api where function <> '--'", True),
        ('from "api"', True),
    ],
)
def test_sql_reads_no_table_that_only_a_string_or_a_comment_names(cpr, tmp_path, ending, reads_the_calls):
    export = Run().kernel("k", 0, 5).save(tmp_path / "r.sqlite")
    assert cpr.json("sql", f"select count(*) as n {ending}", export) == [{"n": 1}]
    assert (tmp_path / "r.parquet" / "cpr-api.parquet").exists() == reads_the_calls
