"""Each thing that the gate must be shown: a case in which it is not, and a near miss that passes."""

import shutil

import pytest
from results_files import line, save
from sample_runs import STEADY, suite

PASSED = (0, "The gate passed")


def gate(cpr, *words):
    """The gate's exit status, and the sentence that says why."""
    done = cpr("compare", *words, "--gate")
    verdict, *_ = done.out.splitlines()
    return done.status, verdict


def gate_of(cpr, base, new, *flags):
    """The `gate` on two runs, each of which maps its queries to their warm times in ms."""
    runs = [line({query: [999, *times] for query, times in run.items()}) for run in (base, new)]
    return gate(cpr, save("r.jsonl", *runs), *flags)


def check(outcome, status, phrase):
    """Assert that the outcome of a `gate` has a status, and a phrase in its sentence."""
    found, sentence = outcome
    assert found == status, sentence
    assert phrase in sentence


def queries(count, times):
    return dict.fromkeys(range(1, count + 1), times)


# ---- Another recording


def test_a_copy_of_a_results_file_is_no_new_run(cpr):
    base = save("base.jsonl", line({1: 100}))
    check(gate(cpr, base, shutil.copy(base, "new.jsonl")), 4, "same recording")
    check(gate(cpr, base, save("new.jsonl", line({1: 100}), first_night=1)), *PASSED)


def test_a_copy_of_a_report_is_no_new_run(cpr, tmp_path):
    base = suite(STEADY).save(tmp_path / "base.sqlite")
    check(gate(cpr, base, shutil.copy(base, "new.sqlite")), 4, "same recording")
    check(gate(cpr, base, suite(STEADY)), *PASSED)


def test_a_report_and_its_own_results_file_are_one_recording(cpr, runner):
    check(gate(cpr, runner("base.jsonl"), runner("base.sqlite")), 4, "same recording")


# ---- The latest run


def test_a_file_whose_newest_line_comes_first(cpr):
    newest = line({1: 200}, timestamp="2027-01-01T00:00:00+00:00")
    runs = save("r.jsonl", newest, line({1: 100}))
    check(gate(cpr, runs), 4, "r.jsonl:1 (2027-01-01) is more recent")
    check(gate(cpr, "r.jsonl:2", "r.jsonl:1"), 3, "query 1 got slower")


def test_a_newer_line_further_up_either_file(cpr):
    newest = line({1: 200}, timestamp="2027-01-01T00:00:00+00:00")
    new = save("new.jsonl", newest, line({1: 100}), line({1: 100}), first_night=1)
    check(gate(cpr, new), 4, "more recent")
    check(gate(cpr, save("base.jsonl", line({1: 100})), new), 4, "more recent")
    check(gate(cpr, "base.jsonl", "new.jsonl:3"), *PASSED)


# ---- Each kind of work


def scale_factors(name, times, first_night=0):
    lines = [line({1: ms}, scale_factor=scale_factor) for scale_factor, ms in times.items()]
    return save(name, *lines, first_night=first_night)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({10: 200, 100: 1000}, (3, "in new.jsonl:1, query 1 got slower")),
        ({100: 1000, 10: 200}, (3, "query 1 got slower")),
        ({10: [None] * 4, 100: 1000}, (4, "in new.jsonl:1, query 1 failed")),
        ({1: 10, 100: 1000}, (4, "NEW has no run with scale_factor 10")),
        ({10: 100, 100: 1000}, PASSED),
        ({100: 1000, 10: 100}, PASSED),
    ],
    ids=["first slower", "last slower", "first failed", "first lacking", "unchanged", "unchanged, in another order"],
)
def test_each_scale_factor_is_judged(cpr, new, expected):
    base = scale_factors("base.jsonl", {10: 100, 100: 1000})
    check(gate(cpr, base, scale_factors("new.jsonl", new, first_night=2)), *expected)


# ---- Every verdict


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({1: [100, 100]}, (4, "NEW lacks query 2")),
        ({1: [100, 100], 2: [100]}, (4, "query 2 had too few warm iterations")),
        ({3: [100, 100]}, (4, "no query in common")),
        ({1: [100, 100], 2: [100, 100], 3: [100, 100]}, PASSED),
    ],
    ids=["lacking", "too few", "others", "one more"],
)
def test_every_query_of_the_base_needs_a_verdict(cpr, new, expected):
    check(gate_of(cpr, queries(2, [100, 100]), new), *expected)


# ---- NEW ran to its end


def test_a_run_that_is_killed_in_a_window(cpr):
    base = suite([*STEADY, 1000])
    check(gate(cpr, base, suite([*STEADY, None])), 4, "cut short in query 0")
    check(gate(cpr, suite([*STEADY, None]), base), *PASSED)


def test_a_run_that_is_killed_and_leaves_no_open_window(cpr):
    base = suite([*STEADY, 1000], [*STEADY, 1000])
    check(gate(cpr, base, suite([*STEADY, 1000], STEADY)), 4, "cut short in query 1")
    check(gate(cpr, base, suite(STEADY, STEADY)), *PASSED)  # it was asked for fewer iterations


# ---- Estimates


@pytest.mark.parametrize(("factor", "expected"), [(1.16, (4, "query 1 may be over 15% slower")), (1.14, PASSED)])
def test_an_unsure_estimate_of_over_three_thresholds(cpr, factor, expected):
    check(gate_of(cpr, {1: [90, 110]}, {1: [90 * factor, 110 * factor]}), *expected)


def test_an_unsure_speed_up_passes(cpr):
    check(gate_of(cpr, {1: [90, 110]}, {1: [72, 88]}), 0, "1 query unclear")


def test_two_iterations_that_became_two_and_six_times_as_long(cpr):
    check(gate_of(cpr, {1: [100, 101]}, {1: [200, 600]}), 4, "query 1 may be over 15% slower")


# ---- The suite


def noisy_suite(factor):
    """22 queries whose iterations are 5% apart. That hides a change of 13% in any one of them."""
    return queries(22, [95 * factor, 100 * factor, 105 * factor])


def test_a_suite_that_is_slower_fails_though_no_query_shows_it(cpr):
    check(gate_of(cpr, noisy_suite(1), noisy_suite(1.09)), 3, "the suite as a whole got slower")
    assert cpr.rows("verdict", "compare", "r.jsonl") == [("unclear",)] * 22
    assert cpr.text("compare", "r.jsonl").startswith("The suite as a whole is 9% slower.")


@pytest.mark.parametrize("factor", [1.04, 0.91])
def test_a_suite_that_is_under_the_threshold_or_faster_passes(cpr, factor):
    check(gate_of(cpr, noisy_suite(1), noisy_suite(factor)), *PASSED)


def test_a_suite_that_may_be_slower_does_not_pass(cpr):
    # At this drift the suite's margin is t(0.95, 88) = 1.66 times 0.071, which is over ln 1.09.
    outcome = gate_of(cpr, noisy_suite(1), noisy_suite(1.09), "--drift", "5%")
    check(outcome, 4, "the suite as a whole may be 9% slower")


# ---- Steady iterations


@pytest.mark.parametrize(
    ("base", "new", "expected"),
    [
        ([100, 100], [70, 140], (4, "query 1 differ twofold")),
        ([70, 140], [100, 100], (4, "query 1 differ twofold")),
        ([100, 100], [70, 139], PASSED),
        ([100, 100, 100], [100, 100, 300], PASSED),  # a spike is set aside
    ],
)
def test_iterations_that_differ_twofold(cpr, base, new, expected):
    check(gate_of(cpr, {1: base}, {1: new}), *expected)


# ---- Spikes


def spiking(count, *, of):
    """Some steady queries. The last iteration of the first few is ten times as long."""
    return queries(of, [100, 100, 100]) | queries(count, [100, 100, 1000])


@pytest.mark.parametrize(
    ("before", "after", "of", "status"),
    [
        (0, 22, 22, 4),
        (0, 7, 22, 4),  # by chance, one time in 128
        (0, 6, 22, 0),  # one time in 64
        (1, 10, 22, 4),  # 12 times in 2,048
        (1, 9, 22, 0),  # 11 times in 1,024
        (22, 0, 22, 0),
        (0, 3, 3, 4),  # too few for the sign test, but it is every query
        (0, 2, 3, 0),
    ],
)
def test_clearly_more_spikes(cpr, before, after, of, status):
    phrase = f"NEW has {after} very slow iterations and BASE has {before}" if status else "passed"
    check(gate_of(cpr, spiking(before, of=of), spiking(after, of=of)), status, phrase)


# ---- Drift that the file shows


def nights(*times):
    return save("r.jsonl", *(line({1: ms}) for ms in times))


def test_the_drift_of_six_earlier_runs_widens_the_margin(cpr):
    # Neighbours differ by ln 1.03, so the drift is 3.1%. The margin is t(0.95, 4) = 2.132 times sqrt 2 times that.
    runs = nights(103, 100, 103, 100, 103, 100, 107)
    check(gate(cpr, runs), 0, "1 query unclear")
    assert cpr.rows("low_pct", "compare", runs) == [(pytest.approx(-2.54, abs=0.01),)]
    assert "In the 6 earlier runs, identical ones differ by about 3.1%" in cpr.text("compare", runs)
    check(gate(cpr, runs, "--drift", "1%"), 3, "query 1 got slower")


@pytest.mark.parametrize(
    "times",
    [(100, 103, 100, 103, 100, 107), (103, 100, 103, 100, 103, 100, 111), (100, 100, 100, 100, 100, 100, 107)],
    ids=["five earlier runs", "beyond the drift", "a steady history"],
)
def test_what_earlier_runs_do_not_excuse(cpr, times):
    check(gate(cpr, nights(*times)), 3, "query 1 got slower")


def test_a_measured_drift_is_never_under_one_percent(cpr):
    assert cpr.rows("low_pct", "compare", nights(*[100] * 7)) == [(pytest.approx(-2.97, abs=0.01),)]


def test_runs_after_new_and_runs_of_other_work_show_no_drift(cpr):
    nights(100, 107, 103, 100, 103, 100, 103, 100)
    check(gate(cpr, "r.jsonl:1", "r.jsonl:2"), 3, "query 1 got slower")
    smaller = [line({1: ms}, scale_factor=10) for ms in (103, 100) * 3]
    check(gate(cpr, save("r.jsonl", *smaller, line({1: 100}), line({1: 107}))), 3, "query 1 got slower")


# ---- Failures


def raising(traceback):
    """A run in which query 1 is twice as fast as 100 ms, and query 2 raises."""
    run = line({1: 50, 2: [None] * 4})
    for record in run["records"][2]:
        record["traceback"] = traceback
    return run


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_failure_leads_the_headline_with_its_class(cpr, form):
    traceback = 'Traceback (most recent call last):\n  File "SECRET.py", line 1\nrmm.errors.OutOfMemoryError: SECRET'
    text = cpr.text("compare", save("r.jsonl", line({1: 100, 2: 100}), raising(traceback)), "--format", form)
    assert text.lstrip("*").startswith("Query 2 failed in NEW (OutOfMemoryError). Query 1 is 50% faster")
    assert "SECRET" not in text + cpr.notes


def test_a_failure_leads_the_gates_sentence_too(cpr):
    outcome = gate(cpr, save("r.jsonl", line({1: 25, 2: 100}), raising("MemoryError")))
    assert outcome == (3, "The gate failed: query 2 failed in NEW (MemoryError); query 1 got slower.")


def test_a_failure_leads_even_if_the_work_differs(cpr):
    runs = save("r.jsonl", line({1: 100, 2: 100}, scale_factor=10), raising("MemoryError"))
    assert cpr.text("compare", runs).startswith("Query 2 failed in NEW (MemoryError).")


def test_the_real_runners_failure_has_its_class_only_from_the_results_file(cpr, runner):
    logged = cpr.text("compare", runner("base.jsonl"), runner("query-3-fails.jsonl"))
    assert logged.startswith("Query 3 failed in NEW (MemoryError).")
    recorded = cpr.text("compare", runner("base.sqlite"), runner("query-3-fails.sqlite"))
    assert recorded.startswith("Query 3 failed in NEW.")


def test_a_query_that_failed_in_the_base_and_now_runs_is_called_that(cpr):
    runs = save("r.jsonl", raising("MemoryError"), line({1: 50, 2: 100}))
    assert "Query 2 failed in BASE, and now runs." in cpr.text("compare", runs)
    assert "Too few iterations" not in cpr.notes
    check(gate(cpr, runs), 4, "query 2 failed in BASE")
