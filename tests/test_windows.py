"""Named queries, choosing windows, and keeping work with its own query."""

import shlex

import pytest
from builder import Run

import cpr as product


def named(*queries):
    run = Run()
    for at, query in enumerate(queries):
        for iteration in range(3):
            start = 1000 * at + 100 * iteration
            run.window(query, iteration, start, start + 50).range("Join", start, start + 10).kernel("k", start, 5)
    return run


@pytest.mark.parametrize(
    "command", ["queries", "summary", "idle", "kernels --by query", "api --by query", "diagnose --by query"]
)
def test_names_sort_naturally_and_numbers_stay_numbers(cpr, command):
    found = cpr.rows("query", *command.split(), named("load", 15, "14b", 2, "14a"), "--sort", "query")
    assert list(dict.fromkeys(found)) == [(2,), ("14a",), ("14b",), (15,), ("load",)]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["1,3"], [1, 3]),
        (["Q1, 3-4"], [1, 3, 4]),
        (["1,", "3"], [1, 3]),
        (["q3-q14"], [3, 4, "14a", "14b"]),
        (["14B"], ["14b"]),
        (["q14B"], ["14b"]),
        (["Q14a, query 3"], [3, "14a"]),
        (["Load, 01"], [1, "load"]),
    ],
)
def test_lists_and_ranges(cpr, words, expected):
    assert [
        query for (query,) in cpr.rows("query", "queries", named(1, 3, 4, "14a", "14b", "load"), "--query", *words)
    ] == expected
    assert "matches nothing" not in cpr.notes


def test_named_queries_in_compare_sql_and_load(cpr, tmp_path):
    export = named(13, "14a").save(tmp_path / "r.sqlite")
    assert cpr.rows("query verdict", "compare", named(13), export) == [(13, "~"), ("14a", "missing")]
    assert cpr.rows("query", "sql", "select distinct query from kernels order by query", export) == [(13,), ("14a",)]
    assert product.load(export).windows["query"].unique().sort().to_list() == ["13", "14a"]


@pytest.mark.parametrize("command", ["queries", "summary", "idle"])
def test_a_frames_queries_are_numbers_unless_one_has_a_name(tmp_path, command):
    export = named(13, "14a").save(tmp_path / "r.sqlite")
    assert set(product.frame(command, export, query=13)["query"]) == {13}
    assert set(product.frame(command, export)["query"]) == {"13", "14a"}


def test_a_chart_says_what_a_limit_took(cpr):
    assert "keeps 1 of 2 spans" in cpr("timeline", named(1), "--limit", 1).err


def test_a_window_pattern_names_steps(cpr):
    run = Run().range("load", 0, 10).range("export", 10, 40).range("load2", 50, 55).range("export2", 60, 65)
    assert cpr.rows("query cold_ns", "queries", run, "--window", "^(?P<query>load|export)$") == [
        ("export", 30),
        ("load", 10),
    ]
    assert cpr.rows("query", "queries", run, "--window", "(?P<query>.*2)") == [("export2",), ("load2",)]
    assert cpr.rows("query", "queries", run, "--window", "(?P<query>load2)") == [("load2",)]
    assert cpr.rows("query", "queries", Run().range("q7", 0, 1), "--window", "(?P<query>q.)") == [(7,)]
    assert "(?P<query>...)" in cpr("queries", run, "--window", "load|export").err


def test_nothing_is_dropped_in_silence(cpr):
    run = named(1, 3)
    assert (
        cpr.rows("query", "queries", run, "--query", 1, "--query", 3) == [(3,)] and "--query was repeated" in cpr.notes
    )
    assert "nearest is '3'" in cpr("queries", run, "--query", "1,33").err
    assert "nearest is 'Join'" in cpr("summary", run, "--exclude", "join").err


def test_load_takes_one_label_to_exclude(tmp_path):
    export = named(1).save(tmp_path / "r.sqlite")
    assert product.load(export, exclude="Join, Scan").kernels["operator"].null_count() == 3


def test_warm_and_total(cpr):
    run = named(1, 2).range("Join", 5, 30, thread=2)
    keys = "query operator count host_time_ns wall_time_ns device_time_ns"
    assert cpr.rows(keys, "summary", run, "--total")[0] == (None, "Join", 7, 85, 80, 30)
    assert cpr.rows(keys, "summary", run, "--total", "--warm")[0] == (None, "Join", 4, 40, 40, 20)
    assert cpr.rows("count", "kernels", run, "--warm", "--warmup", 2) == [(2,)]


def test_a_lagging_rank_in_four_rows(cpr):
    run = Run().window(0, 0, 0, 100)
    for process in range(1, 5):
        run.range("Scan", 0, 10, process=process).range("Join", 10, 90 if process == 3 else 15, process=process)
    _, *rows, _, _, remark = cpr.text("summary", run, "--by", "process", "--total").splitlines()
    assert [row.split()[0] + "Join" * ("Join" in row) for row in rows] == ["3Join", "1", "2", "4"]
    assert "process 3 works 6.0 times" in remark


def test_the_rank_whose_own_iterations_are_longest_comes_first(cpr, fixture):
    text = cpr.text("summary", fixture("recorded/ranks-out-of-step.sqlite"), "--by", "process", "--total")
    assert [line.split()[:2] for line in text.splitlines()[1:3]] == [["22356", "182"], ["22355", "42.6"]]


def test_a_window_left_open_ends_at_the_next(cpr):
    run = Run().window(1, 0, 0, None, kind="start").range("Scan", 2, 9).window(2, 0, 20, 40).range("Join", 21, 39)
    assert cpr.rows("query operator", "summary", run)[::2] == [(1, "Scan"), (2, "Join")]
    assert cpr.rows("duration_ns", "queries", run.window(3, 0, 5, 7, process=2), "--by", "iteration")[0] == (20,)


def test_so_does_an_operator_left_open_in_it(cpr):
    run = Run().window(1, 0, 0, None).range("Join", 2, None).window(2, 0, 20, 90).kernel("k", 30, 5)
    assert cpr.rows("query host_time_ns device_time_ns", "summary", run)[::2] == [(1, 18, 0)]


def test_but_not_one_that_began_before_every_window(cpr):
    run = Run().range("main", 0, None).window(1, 0, 20, 90).kernel("k", 30, 5)
    assert cpr.rows("query operator host_time_ns device_time_ns", "summary", run)[0] == (1, "main", 90, 5)


def test_a_very_name_picks_only_itself(cpr):
    assert cpr.rows("query", "queries", named(1, "q1"), "--query", "q1") == [("q1",)]


def test_concurrent_queries_keep_the_work_of_their_threads(cpr):
    run = Run().window(1, 0, 0, 100).range("Scan", 10, 20).window(2, 0, 5, 90, thread=2).range("Join", 30, 80, thread=2)
    run.range("Late", 85, 99, thread=2).kernel("loose", 82, 1, thread=2)
    assert cpr.rows("query", "kernels", run, "--by", "query") == [(2,)] and "overlapping" in cpr.codes
    found = [row for row in cpr.rows("query operator", "summary", run) if row[1] != "Total"]
    assert found == [(1, "Late"), (1, "Scan"), (2, "Join")]


def test_the_gil_is_no_call(cpr):
    run = Run().range("Join", 0, 99).range("Holding GIL", 1, 98, domain="GIL Trace").range("f", 2, 97, domain="libcudf")
    assert cpr.rows("call", "kernels", run.kernel("k", 5, 9), "--by", "call") == [("f",)]


def test_another_domain_borrows_the_windows_when_asked_about_one(cpr):
    run = named(1, 2).range("f", 1000, 1005, domain="libcudf").range("g", 0, 5, domain="libcudf")
    assert cpr.rows("query operator", "summary", run, "--domain", "libcudf", "--query", 2)[0] == (2, "f")
    assert cpr.rows("query", "summary", run, "--domain", "libcudf") == [(None,)] * 3


def of_another_program(took):
    """Its operators are in the only domain that is no library's."""
    run = Run().range("Holding GIL", 0, 90, domain="GIL Trace").range("cub::Scan", 1, 4, domain="CCCL")
    return run.range("solve", 0, took, domain="mine").kernel("k", 2, 5)


def test_sql_picks_the_only_operator_domain_and_says_so(cpr):
    words = ["sql", "select operator from kernels", of_another_program(50)]
    assert cpr.rows("operator", *words) == [("solve",)]
    assert "'mine'" in cpr.notes
    assert cpr.rows("operator", *words, "--domain", "CCCL") == [("cub::Scan",)]
    assert "'mine'" not in cpr.notes


def test_so_does_compare(cpr):
    words = ["compare", of_another_program(50), of_another_program(80), "--by", "operator"]
    assert cpr.rows("operator base_ns new_ns", *words) == [("solve", 50, 80)]
    assert cpr.notes.count("'mine'") == 1


def test_only_domains_with_ranges_are_suggested(cpr):
    run = Run().range("f", 0, 1, domain="libcudf")
    run.domain("MPI")
    assert cpr.refuses("summary", run).endswith("add `--domain libcudf`, its only one\n")


def test_a_suggested_command_keeps_the_flags(cpr):
    flags = ["--kvikio-domain", "io", "--window", r"Query (?P<query>\d)", "--exclude", "Join,Scan", "--warmup", "2"]
    assert shlex.split(cpr.text("queries", named(1), *flags).splitlines()[-1])[3:] == flags
