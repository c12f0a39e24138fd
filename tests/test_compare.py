"""compare, its explanations and its gate."""

import pytest
from builder import Run


def suite(*queries, gpu="A100", joins=1, extra=None):
    """Each query is its durations. A Scan takes the first 100 ns, Joins take the rest, and None is a crash."""
    run, now = Run().gpu(0, gpu), 0
    for query, durations in enumerate(queries):
        for iteration, duration in enumerate(durations):
            run.window(query, iteration, now, duration and now + duration).range("Scan", now, now + 100)
            run.read(now, 1024 * joins)
            for part in range(joins if duration else 0):
                start = now + 100 + part * (duration - 100) // joins
                run.range("Join", start, start + (duration - 100) // joins).kernel(extra or "probe", start, 50)
            now += 10_000
    return run


STEADY, SLOW = [5000, 1000, 1000, 1000], [5000, 1500, 1500, 1500]


def test_every_key(cpr):
    same, slower = cpr.json("compare", suite(STEADY, STEADY), suite(STEADY, SLOW))
    assert (same["verdict"], same["change_pct"], same["top_operator"]) == ("~", 0, None)
    assert list(slower.items()) == [
        *[("query", 1), ("base_ns", 1000), ("new_ns", 1500), ("change_pct", pytest.approx(50))],
        *[("low_pct", pytest.approx(44.6, abs=0.1)), ("high_pct", pytest.approx(55.6, abs=0.1))],
        *[("base_n", 3), ("new_n", 3), ("verdict", "slower"), ("top_operator", "Join")],
        *[("base_spikes", 0), ("new_spikes", 0)],
    ]


@pytest.mark.parametrize(
    ("base", "new", "flags", "status"),
    [
        ([STEADY], [STEADY], [], 0),
        ([STEADY], [SLOW], [], 3),
        ([SLOW], [STEADY], [], 0),
        ([STEADY], [SLOW], ["--threshold", "60%"], 0),
        ([STEADY], [SLOW], ["--drift", "30"], 0),
        ([STEADY], [SLOW], ["--by", "kernel", "--limit", 0], 3),
        ([STEADY], [SLOW[:2]], [], 4),
        ([STEADY], [SLOW[1:3]], ["--warmup", 0], 3),
        ([STEADY, STEADY], [STEADY], [], 4),
        ([STEADY], [STEADY, STEADY], [], 0),
        ([STEADY, STEADY], [SLOW], [], 3),
        ([STEADY, STEADY], [SLOW, STEADY], ["--query", 1], 0),
        ([STEADY], [[5000, 1000, None]], [], 4),
    ],
)
def test_the_gate(cpr, base, new, flags, status):
    assert cpr("compare", suite(*base), suite(*new), "--gate", "--format", "json", *flags).status == status


def test_without_the_gate_a_slow_down_is_no_failure(cpr):
    assert cpr("compare", suite(STEADY), suite(SLOW)).status == 0


def test_top_operator_moves_with_the_change(cpr):
    base, new = suite(STEADY), suite(SLOW)
    for start in (10_000, 20_000, 30_000):
        base.range("Sort", start, start + 900, thread=2)
    assert cpr.rows("top_operator", "compare", base, new) == [("Join",)]
    assert cpr.rows("operator change_ns status", "compare", base, new, "--by", "operator") == [
        ("Sort", -900, "vanished"),
        ("Join", 500, None),
        ("Scan", 0, None),
    ]


def test_a_flagged_query_is_explained_in_tables_and_markdown(cpr):
    lines = ["Join: 900 ns -> 1.40 us of host time (+55.6%), calls 1 -> 2", "bytes read: 1.00 KiB -> 2.00 KiB"]
    lines += ["GPU idle: 950 ns -> 1.40 us", "Geometric mean: +50.0%"]
    for form in ("table", "markdown"):
        text = cpr.text("compare", suite(STEADY), suite(SLOW, joins=2), "--format", form)
        assert [line for line in lines if line not in text] == []


def test_kernels_that_appeared_and_vanished(cpr):
    rows = cpr.rows(
        "kernel base_ns new_ns status", "compare", suite(STEADY), suite(STEADY, extra="sort"), "--by", "kernel"
    )
    assert rows == [("probe", 50, 0, "vanished"), ("sort", 0, 50, "appeared")]


def test_unrecorded_kernels_have_not_vanished(cpr):
    assert cpr.json("compare", suite(STEADY), Run().window(0, 0, 0, 9), "--by", "kernel") == []
    assert "NEW has no CUDA" in cpr.notes


def test_notes_on_what_else_differs(cpr):
    new = suite([5000, 1000, None], gpu="H100").range("Scan", 0, 1, process=2)
    assert cpr.rows("new_n verdict", "compare", suite(STEADY, STEADY), new) == [(1, "unknown"), (0, "missing")]
    said = ["1 x A100 in BASE, 1 x H100 in NEW", "processes differs", "Missing from NEW: query 1", "NEW was cut short"]
    assert [note for note in [*said, "at least 3 iterations"] if note not in cpr.notes] == []


def test_an_unclear_query_says_how_many_iterations_would_do(cpr):
    assert cpr.rows("verdict", "compare", suite([1, 950, 1050]), suite([1, 1050, 1150])) == [("unclear",)]
    assert "about 5 warm iterations" in cpr.notes


def test_refusals(cpr):
    assert "choose --query from 0" in cpr.refuses("compare", suite(STEADY), suite(STEADY), "--query", 7)
    assert "write 5% or 0.05%" in cpr.refuses("compare", "a", "b", "--threshold", "0.05", status=2)
