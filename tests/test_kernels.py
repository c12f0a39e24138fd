"""kernels: calls, filters, patterns, the tree and folded stacks."""

import re

from builder import Run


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
    assert "unmatched" in cpr.codes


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
