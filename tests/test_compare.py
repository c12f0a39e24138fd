"""compare, its explanations and its gate."""

import re

import pytest
from builder import Run
from results_files import MS, line, save, with_spills, with_traces
from sample_runs import SLOW, STEADY, suite


def test_every_key(cpr):
    same, slower = cpr.json("compare", suite(STEADY, STEADY), suite(STEADY, SLOW))
    assert (same["verdict"], same["change_pct"], same["top_operator"]) == ("~", 0, None)
    assert list(slower.items()) == [
        ("query", 1),
        ("base_ns", 1000),
        ("new_ns", 1500),
        ("change_pct", pytest.approx(50)),
        ("low_pct", pytest.approx(44.6, abs=0.1)),
        ("high_pct", pytest.approx(55.6, abs=0.1)),
        ("base_n", 3),
        ("new_n", 3),
        ("verdict", "slower"),
        ("top_operator", "Join"),
        ("base_spikes", 0),
        ("new_spikes", 0),
        ("base_spilled_bytes", None),
        ("new_spilled_bytes", None),
        ("strategy_change", None),
        ("description", None),
    ]


@pytest.mark.parametrize(
    ("base", "new", "flags", "status"),
    [
        ([STEADY], [STEADY], [], 0),
        ([STEADY], [SLOW], [], 3),
        ([SLOW], [STEADY], [], 0),
        ([STEADY], [SLOW], ["--threshold", "60%"], 0),
        ([STEADY], [SLOW], ["--drift", "30"], 4),
        ([STEADY], [[5000, 1100, 1100, 1100]], [], 3),
        ([STEADY], [[5000, 1100, 1100, 1100]], ["--drift", "30"], 0),
        ([STEADY], [SLOW], ["--by", "kernel", "--limit", 0], 3),
        ([STEADY], [SLOW[:2]], [], 4),
        ([STEADY], [SLOW[1:3]], ["--warmup", 0], 3),
        ([STEADY, STEADY], [STEADY], [], 4),
        ([STEADY, STEADY], [SLOW], [], 3),
        ([STEADY, STEADY], [SLOW, STEADY], ["--query", 1], 0),
        ([STEADY], [[5000, 1000, None]], [], 4),
    ],
)
def test_the_gate(cpr, base, new, flags, status):
    assert cpr("compare", suite(*base), suite(*new), "--gate", "--format", "json", *flags).status == status


def test_without_the_gate_a_slow_down_is_no_failure(cpr):
    assert cpr("compare", suite(STEADY), suite(SLOW)).status == 0


def test_warm_shows_no_cold_time_in_place_of_a_warm_one(cpr):
    runs = save("r.jsonl", line({1: 100}), line({1: [300]}))
    assert cpr.rows("base_ns new_ns", "compare", runs) == [(100 * MS, 300 * MS)]
    assert cpr.rows("base_ns new_ns", "compare", runs, "--warm") == [(100 * MS, None)]


def test_top_operator_moves_with_the_change(cpr):
    base = suite(STEADY)
    new = suite(SLOW)
    for start in (10_000, 20_000, 30_000):
        base.range("Sort", start, start + 900, thread=2)
    assert cpr.rows("top_operator", "compare", base, new) == [("Join",)]
    assert cpr.rows("operator change_ns status", "compare", base, new, "--by", "operator") == [
        ("Sort", -900, "vanished"),
        ("Join", 500, None),
        ("Scan", 0, None),
    ]


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_flagged_query_is_explained(cpr, form):
    text = cpr.text("compare", suite(STEADY), suite(SLOW, joins=2), "--format", form)
    assert "Join: 900 ns -> 1.40 us of host time (+55.6%), calls 1 -> 2" in text
    assert "bytes read: 1.00 KiB -> 2.00 KiB" in text


def test_the_total_of_a_pass_and_the_geometric_mean(cpr):
    runs = save("r.jsonl", line({1: 100, 2: 900}), line({1: 400, 2: 900}))
    text = cpr.text("compare", runs)
    assert "1.00 s -> 1.30 s (+30.0%)" in text
    assert re.search(r"Geometric mean.*\+100\.0%", text)  # the square root of 4 x 1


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
    assert cpr.codes >= {"other-gpus", "other-processes", "missing", "cut-short", "too-few"}


def test_an_unclear_query_gets_a_note(cpr):
    assert cpr.rows("verdict", "compare", suite([1, 950, 1050]), suite([1, 1050, 1150])) == [("unclear",)]
    assert "unclear" in cpr.codes


def test_refusals(cpr):
    assert "choose --query from 0" in cpr.refuses("compare", suite(STEADY), suite(STEADY), "--query", 7)
    assert "write 5% or 0.05%" in cpr.refuses("compare", "a", "b", "--threshold", "0.05", status=2)


# ---- Explanations from a results file


@pytest.fixture
def join_shuffles():
    """A Join of 50 ms becomes two calls that overlap: 130 ms of host time, in 100 ms of wall time."""
    base = with_traces(line({1: 100}), 1, scans=[(0, 40)], joins=[(40, 90)], decision="broadcast_left")
    new = with_traces(line({1: 150}), 1, scans=[(0, 40)], joins=[(40, 90), (60, 140)], decision="shuffle")
    return save("r.jsonl", base, new)


def test_operators_are_compared_from_traces(cpr, join_shuffles, no_nsys):
    keys = "operator base_ns new_ns base_count new_count base_wall_ns new_wall_ns verdict"
    assert cpr.rows(keys, "compare", join_shuffles, "--by", "operator") == [
        ("Join", 50 * MS, 130 * MS, 1, 2, 50 * MS, 100 * MS, "slower"),
        ("Scan", 40 * MS, 40 * MS, 1, 1, 40 * MS, 40 * MS, "~"),
    ]
    assert cpr.rows("verdict top_operator", "compare", join_shuffles) == [("slower", "Join")]


def test_the_traces_of_the_warm_up_are_left_out(cpr):
    run = with_traces(line({1: 100}), 1, scans=[(0, 40)], joins=[])
    slow = with_traces(line({1: 100}), 1, scans=[(0, 190)], joins=[])
    run["records"][1][0] = slow["records"][1][0]
    rows = cpr.rows("base_ns new_ns", "compare", save("r.jsonl", run, slow), "--by", "operator")
    assert rows == [(40 * MS, 190 * MS)]


def test_the_wall_time_of_ranks_with_their_own_clocks_is_the_longest(cpr):
    run = with_traces(line({1: 100}), 1, scans=[(0, 40, 1), (5000, 5060, 2)], joins=[])
    rows = cpr.rows("new_ns new_wall_ns", "compare", save("r.jsonl", run, run), "--by", "operator")
    assert rows == [(100 * MS, 60 * MS)]


def test_real_traces_agree_with_the_report_of_the_same_run(cpr, runner):
    def operators(run):
        rows = cpr.json("compare", run, run, "--by", "operator", "--query", 3)
        return {row["operator"]: row for row in rows}

    logged = operators(runner("traces.jsonl"))["Join"]
    recorded = operators(runner("traces.sqlite"))["Join"]
    assert logged["new_count"] == recorded["new_count"] == 2
    assert logged["new_ns"] == pytest.approx(recorded["new_ns"], rel=0.05)


def test_operators_need_traces_on_both_sides(cpr):
    runs = save("r.jsonl", line({1: 100}), with_traces(line({1: 150}), 1, scans=[(0, 40)], joins=[(40, 140)]))
    assert "--collect-traces" in cpr.refuses("compare", runs, "--by", "operator")
    assert cpr.rows("verdict top_operator", "compare", runs) == [("slower", None)]


def test_traces_have_no_kernels(cpr, join_shuffles):
    assert "two reports" in cpr.refuses("compare", join_shuffles, "--by", "kernel")


def test_a_join_that_went_from_broadcast_to_shuffle_is_named(cpr, join_shuffles):
    change = "o_orderkey = l_orderkey: broadcast_left -> shuffle"
    (row,) = cpr.json("compare", join_shuffles)
    assert row["strategy_change"] == f"join on {change}"
    assert change in cpr.text("compare", join_shuffles)
    assert change in cpr.text("compare", join_shuffles, "--by", "operator")


def test_a_join_that_kept_its_strategy_is_not_named(cpr):
    base = with_traces(line({1: 100}), 1, scans=[], joins=[(0, 90)], decision="shuffle")
    new = with_traces(line({1: 150}), 1, scans=[], joins=[(0, 140)], decision="shuffle")
    assert cpr.rows("strategy_change", "compare", save("r.jsonl", base, new)) == [(None,)]


def test_new_spills_are_named(cpr):
    base = with_spills(line({1: 100}), 1)
    new = with_spills(line({1: 150}), 1, to_pinned=2 << 30, to_host=1 << 30)
    runs = save("r.jsonl", base, new)
    assert cpr.rows("base_spilled_bytes new_spilled_bytes", "compare", runs) == [(0, 3 << 30)]
    assert "new spills: 0 B -> 3.00 GiB" in cpr.text("compare", runs)


def test_spills_are_not_new_if_the_base_has_no_statistics(cpr):
    runs = save("r.jsonl", line({1: 100}), with_spills(line({1: 150}), 1, to_pinned=1 << 30))
    assert cpr.rows("base_spilled_bytes new_spilled_bytes", "compare", runs) == [(None, 1 << 30)]
    assert "new spills" not in cpr.text("compare", runs)


def test_the_spills_in_real_statistics_count_one_direction(cpr, runner):
    run = runner("statistics.jsonl")
    assert cpr.rows("new_spilled_bytes", "compare", run, run) == [(4 << 20,)]


# ---- Markdown, as a comment on a pull request


@pytest.fixture
def comment(cpr):
    """Query 2 is 15% faster with a new Polars, and the other two are unchanged."""
    base = line({1: 1000, 2: 2000, 3: 500})
    new = line({1: 1000, 2: 1700, 3: 500}, versions={"polars": "1.43.0"})
    return cpr.text("compare", save("r.jsonl", base, new), "--format", "markdown")


def table_rows(markdown):
    """The cells of each row of every table, without their emphasis."""
    rows = [text.strip("|").split("|") for text in markdown.splitlines() if text.startswith("|")]
    return [[cell.strip(" *") for cell in row] for row in rows]


def queries_listed(markdown):
    return [int(query) for query, *_ in table_rows(markdown) if query.isdigit()]


def test_a_comment_leads_with_the_query_that_moved(comment):
    headline, *_ = comment.splitlines()
    assert "Query 2" in headline
    assert "15% faster" in headline


@pytest.mark.parametrize(
    "fact",
    ["3.50 s -> 3.20 s", "NVIDIA H100", "scale factor 100", "26.10.02", "polars 1.42.1 -> 1.43.0"],
)
def test_a_comment_has_the_total_and_the_set_up(comment, fact):
    assert fact in comment


def test_a_comment_has_few_columns(comment):
    assert max(map(len, table_rows(comment))) <= 6


def test_a_comment_folds_the_unchanged_queries_away(comment):
    shown, folded = comment.split("<details>")
    assert queries_listed(shown) == [2]
    assert queries_listed(folded) == [1, 3]
    assert "</details>" in folded


def test_a_query_that_began_to_spill_is_not_folded_away(cpr):
    base = with_spills(line({1: 100, 2: 100}), 1)
    new = with_spills(line({1: 100, 2: 100}), 1, to_pinned=1 << 30)
    shown, _ = cpr.text("compare", save("r.jsonl", base, new), "--format", "markdown").split("<details>")
    assert queries_listed(shown) == [1]
    assert "new spills" in shown


def test_a_comment_carries_the_notes(cpr):
    base = line({1: 100, 2: 100, 3: 100})
    new = line({1: [200, 100, 900, 100], 2: [200, 100]})
    comment = cpr.text("compare", save("r.jsonl", base, new), "--format", "markdown")
    assert "more spikes" in comment
    assert "Too few iterations" in comment
    assert "Missing from NEW: query 3" in comment
