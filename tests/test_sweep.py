"""sweep: worked by hand, and simulated. Run this file to print the simulation's rates."""

import itertools
import json
import random
import re
import shlex
import statistics

import pytest
from results_files import MS, line, save, with_spills
from shell import pasted_variables
from simulated_runs import run_of

import cpr as product

THREADS_VARIABLE = "CUDF_POLARS__EXECUTOR__KVIKIO_NTHREADS"


def threads(count, queries, **more):
    """A run with one value of `kvikio_nthreads`. A plain time is that of its only query."""
    if not isinstance(queries, dict):
        queries = {1: queries}
    return line(queries, executor={"kvikio_nthreads": count}, **more)


def sweep_file(*runs):
    return save("r.jsonl", *runs)


def percent(value):
    return pytest.approx(value, abs=0.02)


def line_with(phrase, text):
    """The one line of a text that has a phrase."""
    (found,) = [candidate for candidate in text.splitlines() if phrase in candidate]
    return found


# ---- Grouping and totals


def test_every_key(cpr):
    best, base = cpr.json("sweep", sweep_file(threads(4, 100), threads(8, 80), threads(4, 104), threads(8, 83.2)))
    # Each pair is 4% apart, so sigma = ln 1.04 / sqrt 2 = 0.02773, with 2 degrees of freedom. With two runs on each
    # side the standard error is sigma too, and the margin is t(0.975, 2) = 4.303 times that: 0.1193.
    assert list(best.items()) == [
        ("kvikio_nthreads", 8),
        ("runs", 2),
        ("total_ns", 81_584_312),  # the square root of 80 x 83.2
        ("change_pct", percent(-20)),
        ("low_pct", percent(-29.00)),  # 0.8 x exp(-0.1193)
        ("high_pct", percent(-9.86)),
        ("verdict", "faster"),
        ("slower_queries", ""),
        ("spilled_bytes", None),
        ("env", f"{THREADS_VARIABLE}=8"),
    ]
    assert base["kvikio_nthreads"] == 4
    assert base["total_ns"] == 101_980_390
    assert base["change_pct"] == 0


def test_without_repeats_noisy_iterations_make_a_change_unclear(cpr):
    steady = sweep_file(threads(4, 100), threads(8, 88))
    assert cpr.rows("kvikio_nthreads verdict", "sweep", steady) == [(8, "faster"), (4, "~")]
    noisy = sweep_file(threads(4, [150, 85, 100, 115]), threads(8, [150, 75, 88, 101]))
    assert cpr.rows("kvikio_nthreads verdict", "sweep", noisy) == [(8, "unclear"), (4, "~")]


def test_the_fastest_set_up_is_first(cpr):
    runs = sweep_file(threads(4, 100), threads(2, 150), threads(8, 80), threads(16, 97))
    assert cpr.rows("kvikio_nthreads change_pct verdict", "sweep", runs) == [
        (8, percent(-20), "faster"),
        (16, percent(-3), "~"),
        (4, 0, "~"),
        (2, percent(50), "slower"),
    ]


def test_a_total_is_the_sum_of_the_warm_medians(cpr):
    runs = sweep_file(threads(4, {1: [900, 10, 20, 90], 2: [900, 100, 300]}))
    assert cpr.rows("total_ns", "sweep", runs) == [(220 * MS,)]
    assert cpr.rows("total_ns", "sweep", runs, "--query", 1) == [(20 * MS,)]


def test_only_the_names_that_vary_are_keys(cpr):
    runs = sweep_file(threads(4, 100), threads(8, 90), threads(8, 80, versions={"polars": "1.43.0"}))
    rows = cpr.json("sweep", runs)
    assert list(rows[0])[:3] == ["polars", "kvikio_nthreads", "runs"]
    assert [(row["polars"], row["kvikio_nthreads"]) for row in rows] == [("1.43.0", 8), ("1.42.1", 8), ("1.42.1", 4)]


def test_repeats_are_pooled_across_files(cpr):
    monday = save("monday", threads(4, 100), threads(8, 50))
    tuesday = save("tuesday", threads(8, 200), threads(4, 121), first_night=2)
    assert cpr.rows("kvikio_nthreads runs total_ns", "sweep", monday, tuesday) == [(8, 2, 100 * MS), (4, 2, 110 * MS)]


def test_a_default_that_is_spelled_out_is_the_same_set_up(cpr):
    runs = sweep_file(threads(None, 100), threads(4, 100), threads(8, 80))
    assert cpr.rows("kvikio_nthreads runs", "sweep", runs) == [(8, 1), (4, 2)]


def test_a_copy_of_a_run_is_no_repeat(cpr):
    runs = [threads(4, 100), threads(8, 80)]
    assert cpr.rows("runs", "sweep", save("first", *runs), save("copy", *runs)) == [(1,), (1,)]
    assert "repeated-run" in cpr.codes


def test_a_line_for_each_query_is_one_run_of_its_set_up(cpr):
    runs = sweep_file(threads(4, {1: 100}), threads(4, {2: 200}), threads(8, {1: 90}), threads(8, {2: 150}))
    assert cpr.rows("runs total_ns", "sweep", runs) == [(1, 240 * MS), (1, 300 * MS)]


def test_a_loop_with_the_query_outermost_gives_one_run_of_each_set_up(cpr):
    runs = sweep_file(threads(4, {1: 100}), threads(8, {1: 90}), threads(4, {2: 200}), threads(8, {2: 150}))
    assert cpr.rows("runs total_ns", "sweep", runs) == [(1, 240 * MS), (1, 300 * MS)]
    assert cpr.notes == ""


def test_totals_leave_out_a_query_that_some_set_up_did_not_run(cpr):
    runs = sweep_file(threads(4, {1: 100, 2: 500}), threads(8, {1: 120}))
    assert cpr.rows("kvikio_nthreads total_ns", "sweep", runs) == [(4, 100 * MS), (8, 120 * MS)]
    assert "query 2" in cpr.notes


def test_a_partial_run_does_not_lower_the_total_of_its_set_up(cpr):
    runs = sweep_file(threads(4, {1: 100, 2: 500}), threads(8, {1: 100, 2: 700}), threads(8, {1: 100}))
    assert cpr.rows("kvikio_nthreads runs total_ns", "sweep", runs) == [(4, 1, 600 * MS), (8, 1, 800 * MS)]
    assert "partial-run" in cpr.codes


def test_spills_are_those_of_one_pass(cpr):
    spilling = threads(4, {1: 100, 2: 100})
    with_spills(spilling, 1, to_pinned=3000)
    with_spills(spilling, 2, to_host=500)
    fitting = threads(8, {1: 80, 2: 80})
    with_spills(fitting, 1)
    with_spills(fitting, 2)
    unmeasured = threads(16, {1: 200, 2: 200})
    assert cpr.rows("spilled_bytes", "sweep", sweep_file(spilling, fitting, unmeasured)) == [(0,), (3500,), (None,)]


def test_one_set_up_is_no_ranking(cpr):
    assert "nothing to rank" in cpr.text("sweep", sweep_file(threads(4, 100), threads(4, 101)))


# ---- The interval


def interval_of_best(cpr, runs, *flags):
    best, *_ = cpr.rows("low_pct high_pct verdict", "sweep", runs, *flags)
    return best


def test_more_set_ups_widen_the_interval_and_lend_their_noise(cpr):
    times = {4: 100, 8: 80, 16: 100, 32: 100, 64: 100, 128: 100}
    runs = sweep_file(*(threads(count, ms * factor) for factor in (1, 1.04) for count, ms in times.items()))
    # Five comparisons share 5%, with 6 degrees of freedom: the margin is t(0.995, 6) = 3.707 times 0.02773.
    assert interval_of_best(cpr, runs) == (percent(-27.82), percent(-11.34), "faster")


def test_the_noise_of_repeats_is_never_under_the_drift(cpr):
    runs = sweep_file(threads(4, 100), threads(8, 80), threads(4, 100), threads(8, 80))
    # The margin is t(0.975, 2) = 4.303 times the drift.
    assert interval_of_best(cpr, runs) == (percent(-23.37), percent(-16.48), "faster")
    assert interval_of_best(cpr, runs, "--drift", "6%") == (percent(-38.20), percent(3.56), "unclear")
    nearly_equal = sweep_file(threads(4, 99.9), threads(8, 79.92), threads(4, 100.1), threads(8, 80.08))
    assert interval_of_best(cpr, nearly_equal) == (percent(-23.37), percent(-16.48), "faster")


def test_runs_are_the_samples_and_not_iterations(cpr):
    runs = sweep_file(*(threads(count, [ms] * 50) for count, ms in [(4, 100), (8, 80), (4, 120), (8, 96)]))
    assert cpr.rows("change_pct verdict", "sweep", runs) == [(percent(-20), "unclear"), (0, "~")]
    assert "within the noise" in cpr.text("sweep", runs)


def test_without_repeats_the_drift_is_assumed_and_a_second_run_is_asked_for(cpr):
    runs = sweep_file(threads(4, 100), threads(8, 80))
    # The margin is 1.960 x sqrt 2 x 3%, or times --drift.
    assert interval_of_best(cpr, runs) == (percent(-26.38), percent(-13.06), "faster")
    assert interval_of_best(cpr, runs, "--drift", "1%") == (percent(-22.19), percent(-17.75), "faster")
    assert "second run" in line_with("Best", cpr.text("sweep", runs))


def test_a_lead_that_drift_could_give_wins_only_once_it_is_repeated(cpr):
    runs = [threads(4, 100), threads(8, 93)]
    # ln 0.93 is -0.073. The margin is 0.083 without repeats, and with them t(0.975, 2) = 4.303 times 1%.
    assert cpr.rows("verdict", "sweep", sweep_file(*runs)) == [("unclear",), ("~",)]
    assert "No set-up clearly beats the base" in cpr.text("sweep", "r.jsonl")
    assert cpr.rows("verdict", "sweep", sweep_file(*runs, *runs)) == [("faster",), ("~",)]


def test_a_second_run_is_asked_for_until_the_winner_has_one(cpr):
    runs = [threads(4, 100), threads(4, 101), threads(8, 60)]
    assert "second run" in cpr.text("sweep", sweep_file(*runs))
    assert "second run" not in cpr.text("sweep", sweep_file(*runs, threads(8, 61)))


def test_the_threshold_decides_what_is_worth_a_verdict(cpr):
    runs = sweep_file(*[threads(4, 100), threads(8, 95.5)] * 2)
    assert cpr.rows("verdict", "sweep", runs) == [("~",), ("~",)]
    assert cpr.rows("verdict", "sweep", runs, "--threshold", "3%") == [("faster",), ("~",)]


# ---- The base


def test_the_base_is_the_earliest_run(cpr):
    runs = sweep_file(threads(8, 80), threads(4, 100, timestamp="2025-01-01T00:00:00+00:00"))
    assert cpr.rows("kvikio_nthreads change_pct", "sweep", runs) == [(8, percent(-20)), (4, 0)]


def test_base_names_another_set_up_by_one_of_its_runs(cpr):
    runs = sweep_file(threads(4, 100), threads(8, 80), threads(8, 80))
    rows = cpr.rows("kvikio_nthreads runs change_pct", "sweep", runs, "--base", "r.jsonl:3")
    assert rows == [(8, 2, 0), (4, 1, percent(25))]


def test_the_base_can_be_in_another_file(cpr):
    released = save("released", threads(2, 200), first_night=9)
    rows = cpr.rows("kvikio_nthreads change_pct", "sweep", sweep_file(threads(4, 100)), "--base", released)
    assert rows == [(4, percent(-50)), (2, 0)]


# ---- Failures and different work


def test_a_set_up_that_failed_a_query_is_last_and_never_wins(cpr):
    out_of_memory = threads(64, {1: 10, 2: [None] * 4})
    runs = sweep_file(threads(4, {1: 100, 2: 100}), out_of_memory, threads(8, {1: 80, 2: 80}))
    assert cpr.rows("kvikio_nthreads total_ns change_pct verdict", "sweep", runs) == [
        (8, 160 * MS, percent(-20), "faster"),
        (4, 200 * MS, 0, "~"),
        (64, None, None, "failed"),
    ]
    assert "failed" in cpr.codes
    assert pasted_variables(cpr.text("sweep", runs)) == {THREADS_VARIABLE: "8"}


def test_one_failed_iteration_in_one_repeat_fails_the_set_up(cpr):
    runs = sweep_file(threads(4, 100), threads(64, 10), threads(64, [20, 10, 10, None]))
    assert cpr.rows("kvikio_nthreads runs verdict", "sweep", runs) == [(4, 1, "~"), (64, 2, "failed")]
    assert "r.jsonl:3" in cpr.notes
    assert "r.jsonl:2" not in cpr.notes


def test_a_base_that_failed_gives_way_to_the_next_set_up(cpr):
    runs = sweep_file(threads(64, [None] * 4), threads(4, 100), threads(8, 80))
    assert cpr.rows("kvikio_nthreads change_pct", "sweep", runs) == [(8, percent(-20)), (4, 0), (64, None)]
    assert "against that of r.jsonl:2" in cpr.notes


def test_nothing_wins_if_every_set_up_failed(cpr):
    runs = sweep_file(threads(4, [None] * 4), threads(8, [None] * 4))
    assert cpr.rows("verdict", "sweep", runs) == [("failed",), ("failed",)]
    assert pasted_variables(cpr.text("sweep", runs)) == {}


def test_a_warm_up_alone_gives_no_total(cpr):
    runs = sweep_file(threads(4, 100), threads(8, [10]))
    assert cpr.rows("kvikio_nthreads total_ns verdict", "sweep", runs) == [(4, 100 * MS, "~"), (8, None, "unknown")]


@pytest.fixture
def two_scale_factors():
    small = [threads(4, 10, scale_factor=10), threads(8, 12, scale_factor=10)]
    return sweep_file(threads(4, 100), threads(8, 80), *small)


def test_different_work_is_ranked_apart(cpr, two_scale_factors):
    assert cpr.rows("scale_factor kvikio_nthreads change_pct", "sweep", two_scale_factors) == [
        (100, 8, percent(-20)),
        (100, 4, 0),
        (10, 4, 0),
        (10, 8, percent(20)),
    ]
    assert "different work (scale_factor)" in cpr.notes


def test_ignore_setup_ranks_different_work_together(cpr, two_scale_factors):
    assert cpr.rows("scale_factor kvikio_nthreads change_pct", "sweep", two_scale_factors, "--ignore-setup") == [
        (10, 4, percent(-90)),
        (10, 8, percent(-88)),
        (100, 8, percent(-20)),
        (100, 4, 0),
    ]


# ---- Queries


@pytest.fixture
def trade_off():
    """With 8 threads query 1 is 30% slower and query 2 twice as fast. Query 3 is unchanged."""
    base = threads(4, {1: 100, 2: 1000, 3: 100})
    best = threads(8, {1: 130, 2: 500, 3: 100})
    return sweep_file(base, best, base, best)


def test_by_query(cpr, trade_off):
    rows = cpr.json("sweep", trade_off, "--by", "query")
    assert list(rows[0]) == ["query", "kvikio_nthreads", "median_ns", "change_pct", "verdict"]
    assert [tuple(row.values()) for row in rows] == [
        (1, 8, 130 * MS, percent(30), "slower"),
        (1, 4, 100 * MS, 0, "~"),
        (2, 8, 500 * MS, percent(-50), "faster"),
        (2, 4, 1000 * MS, 0, "~"),
        (3, 8, 100 * MS, 0, "~"),
        (3, 4, 100 * MS, 0, "~"),
    ]


def test_a_query_that_no_run_has_is_refused(cpr, trade_off):
    assert "choose --query from 1, 2, 3" in cpr.refuses("sweep", trade_off, "--query", 9)


def test_by_query_shows_which_query_failed(cpr):
    runs = sweep_file(threads(4, {1: 100, 2: 100}), threads(64, {1: 50, 2: [None] * 4}))
    rows = cpr.rows("query kvikio_nthreads median_ns verdict", "sweep", runs, "--by", "query")
    assert (2, 64, None, "failed") in rows
    assert (1, 64, 50 * MS, "unknown") in rows


def test_the_queries_that_the_winner_slows_are_named(cpr, trade_off):
    assert cpr.rows("verdict slower_queries", "sweep", trade_off) == [("faster", "1"), ("~", "")]
    assert "slows query 1 (+30%)" in cpr.text("sweep", trade_off)


def test_slowed_queries_are_found_without_repeats(cpr):
    runs = sweep_file(threads(4, {1: 100, 2: 1000, 3: 100}), threads(8, {1: 130, 2: 500, 3: 120}))
    assert cpr.rows("slower_queries", "sweep", runs) == [("1, 3",), ("",)]


def test_the_suggested_command_compares_the_base_with_the_winner(cpr, trade_off):
    command = line_with("cpr compare r.jsonl", cpr.text("sweep", trade_off))
    _program, *words = shlex.split(command)
    assert cpr.rows("change_pct", *words) == [(percent(30),), (percent(-50),), (0,)]


# ---- The winner


def test_set_ups_that_cannot_be_told_from_the_best_are_named(cpr):
    runs = sweep_file(*[threads(4, 100), threads(8, 80), threads(16, 81), threads(32, 90)] * 2)
    ties = line_with("It ties with", cpr.text("sweep", runs))
    assert re.findall(r"kvikio_nthreads=(\d+)", ties) == ["16"]


def test_a_base_that_nothing_beats_is_said_to_be_that(cpr):
    text = cpr.text("sweep", sweep_file(threads(4, 100), threads(8, 120)))
    assert "No set-up beats the base" in text
    assert "cpr compare" not in text


@pytest.mark.parametrize(
    ("change", "variables"),
    [
        ({"executor": {"num_py_executors": 16}}, {"CUDF_POLARS__EXECUTOR__NUM_PY_EXECUTORS": "16"}),
        (
            {"executor": {"max_concurrent_io_tasks": {"local": 4, "remote": 4}}},
            {"CUDF_POLARS__EXECUTOR__MAX_CONCURRENT_IO_TASKS": "4"},
        ),
        (
            {"parquet": {"prefetch_file_metadata": True}, "rapidsmpf": {"spill_device_limit": "70%"}},
            {"CUDF_POLARS__PARQUET_OPTIONS__PREFETCH_FILE_METADATA": "true", "RAPIDSMPF_SPILL_DEVICE_LIMIT": "70%"},
        ),
    ],
)
def test_the_line_to_paste_sets_what_varies(cpr, change, variables):
    runs = sweep_file(line({1: 100}), line({1: 80}, **change))
    assert pasted_variables(cpr.text("sweep", runs)) == variables


@pytest.mark.parametrize(
    ("name", "base", "best", "variable", "text"),
    [
        ("kvikio_remote_io_backend", 1, 0, "KVIKIO_REMOTE_IO_BACKEND", "EASY_THREADPOOL"),
        ("dynamic_planning", {"sample_chunk_count": 2}, None, "DYNAMIC_PLANNING", "false"),
        ("join_filter_pushdown", None, {}, "JOIN_FILTER_PUSHDOWN", "true"),
    ],
)
def test_settings_whose_variables_spell_their_values_otherwise(cpr, name, base, best, variable, text):
    runs = sweep_file(line({1: 100}, executor={name: base}), line({1: 80}, executor={name: best}))
    shown = cpr.text("sweep", runs)
    assert pasted_variables(shown) == {f"CUDF_POLARS__EXECUTOR__{variable}": text}
    assert "no variable sets" not in shown


def test_the_settings_of_26_12_have_their_variables(cpr, runner):
    shown = cpr.text("sweep", runner("settings-26.12.jsonl"))
    assert pasted_variables(shown) == {
        "CUDF_POLARS__EXECUTOR__DYNAMIC_PLANNING__INFER_ORDERING": "false",
        "RAPIDSMPF_SPILL_HOST_LIMIT": "10%",
    }
    assert "no variable sets" not in shown


def test_the_demos_advice_is_the_sweeps_winner(cpr, fixture):
    findings = cpr.rows("cause env", "diagnose", fixture("demo.sqlite"), "--by", "cause")
    best, *_ = cpr.json("sweep", fixture("sweep.jsonl"))
    assert best["verdict"] == "faster"
    assert set(shlex.split(dict(findings)["scan"])) <= set(shlex.split(best["env"]))


def test_the_line_to_paste_keeps_local_and_remote_tasks_apart(cpr):
    tasks = {"local": 4, "remote": 8}
    runs = sweep_file(line({1: 100}), line({1: 80}, executor={"max_concurrent_io_tasks": tasks}))
    (value,) = pasted_variables(cpr.text("sweep", runs)).values()
    assert json.loads(value) == tasks


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_the_line_to_paste_is_quoted_for_a_shell(cpr, form):
    runs = sweep_file(line({1: 100}), line({1: 80}, rapidsmpf={"spill_device_limit": "40 GiB; $HOME"}))
    assert "RAPIDSMPF_SPILL_DEVICE_LIMIT='40 GiB; $HOME'" in cpr.text("sweep", runs, "--format", form)


def test_a_winner_at_its_default_needs_no_variable(cpr):
    text = cpr.text("sweep", sweep_file(line({1: 100}, parquet={"max_footer_samples": 9}), line({1: 80})))
    assert pasted_variables(text) == {}
    assert "max_footer_samples unset" in text


def test_a_version_is_named_since_no_variable_sets_it(cpr):
    text = cpr.text("sweep", sweep_file(line({1: 100}), line({1: 80}, versions={"polars": "1.43.0"})))
    assert pasted_variables(text) == {}
    assert "needs polars=1.43.0" in text


def test_two_settings_are_shown_as_a_grid(cpr):
    times = {(8, 4): 100, (8, 16): 81, (12, 4): 110, (12, 16): 80, (24, 4): [None] * 4}
    runs = [
        line({1: ms}, executor={"num_py_executors": executors, "kvikio_nthreads": count})
        for (executors, count), ms in times.items()
    ]
    _, grid = cpr.text("sweep", sweep_file(*runs)).split("kvikio_nthreads across")
    _legend, *rows = grid.splitlines()
    assert [" ".join(row.split()) for row in itertools.takewhile(bool, rows)] == [
        "num_py_executors 4 16",
        "8 base = -19.0%",
        "12 +10.0% * -20.0%",
        "24 failed -",
    ]


def test_markdown_carries_the_notes(cpr):
    runs = sweep_file(threads(4, 100), threads(8, [None] * 4))
    assert "r.jsonl:2 (2026-01-02): Iterations of query 1" in cpr.text("sweep", runs, "--format", "markdown")


# ---- Error rates

SETUPS = 8
QUERIES = 22
WINNER = 5  # the set-up that may be faster. Set-up 0 is the base.


def simulated_run(rng, level):
    """Queries of 0.1 to 2.2 s, times a level. Each has 3 warm iterations with 2% noise."""
    warm = {
        query: [query * 100 * MS * level * rng.lognormvariate(0, 0.02) for _ in range(3)]
        for query in range(1, QUERIES + 1)
    }
    return run_of(warm)


def simulated_verdicts(rng, repeats, drift, gain):
    """Each set-up's verdict, the fastest first. The drift moves all the queries of a run together."""
    numbers = list(range(SETUPS)) * repeats
    levels = [1 - gain if number == WINNER else 1 for number in numbers]
    runs = [simulated_run(rng, level * rng.lognormvariate(0, drift)) for level in levels]
    setups = [{"number": number} for number in numbers]
    sweep = product.Sweep(runs, setups, base=runs[0], selection=product.Selection())
    return [(candidate.values["number"], sweep.judgement(candidate).verdict) for candidate in sweep.candidates]


def false_verdict_rate(repeats, drift, sweeps):
    """The share of sweeps with no real difference in which any set-up is called faster or slower."""
    rng = random.Random(f"unchanged {repeats} {drift}")
    outcomes = [simulated_verdicts(rng, repeats, drift, gain=0) for _ in range(sweeps)]
    return statistics.fmean(any(verdict in ("faster", "slower") for _, verdict in outcome) for outcome in outcomes)


def found_rate(repeats, drift, sweeps):
    """The share of sweeps in which the set-up that takes 10% less time comes first and is called faster."""
    rng = random.Random(f"winner {repeats} {drift}")
    outcomes = [simulated_verdicts(rng, repeats, drift, gain=0.1) for _ in range(sweeps)]
    return statistics.fmean(best == (WINNER, "faster") for best, *_ in outcomes)


def test_a_winner_by_a_tenth_is_found_nine_times_in_ten():
    assert found_rate(repeats=2, drift=0.01, sweeps=100) >= 0.9


@pytest.mark.parametrize(("drift", "sweeps"), [(0.01, 100), (0.03, 500)])
def test_false_verdicts_are_rare_with_two_runs_of_each_set_up(drift, sweeps):
    assert false_verdict_rate(repeats=2, drift=drift, sweeps=sweeps) < 0.05


def test_false_verdicts_are_rare_without_repeats():
    assert false_verdict_rate(repeats=1, drift=0.03, sweeps=200) < 0.08


def print_rates(sweeps=4000):
    print("| Drift between runs | Runs of each set-up | Sweeps with a false verdict | 10% winners found |")
    print("|---:|---:|---:|---:|")
    for drift in (0.01, 0.03):
        for repeats in (1, 2, 3):
            false_verdicts = false_verdict_rate(repeats, drift, sweeps)
            found = found_rate(repeats, drift, sweeps)
            print(f"| {drift:.0%} | {repeats} | {false_verdicts:.1%} | {found:.1%} |")


if __name__ == "__main__":
    print_rates()
