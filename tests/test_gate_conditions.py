"""Each thing that the gate must be shown: a case in which it is not, and a near miss that passes."""

import shutil

import pytest
from builder import InMs
from results_files import line, save
from sample_runs import STEADY, suite

PASSED = (0,)


def gate_of(cpr, base, new, *flags):
    """The gate on two runs, each of which maps its queries to their warm times in ms."""
    runs = [line({query: [200, *times] for query, times in run.items()}) for run in (base, new)]
    return cpr.gate(save("r.jsonl", *runs), *flags)


def queries(count, times):
    return dict.fromkeys(range(1, count + 1), times)


# ---- Another recording


def test_a_copy_of_a_results_file_is_no_new_run(cpr):
    base = save("base.jsonl", line({1: 100}))
    assert cpr.gate(base, shutil.copy(base, "new.jsonl")) == (4, "same-recording")
    assert cpr.gate(base, save("new.jsonl", line({1: 100}), first_night=1)) == PASSED


def test_a_copy_of_a_report_is_no_new_run(cpr, tmp_path):
    base = suite(STEADY).save(tmp_path / "base.sqlite")
    assert cpr.gate(base, shutil.copy(base, "new.sqlite")) == (4, "same-recording")
    assert cpr.gate(base, suite(STEADY)) == PASSED


def test_a_report_and_its_own_results_file_are_one_recording(cpr, runner):
    assert cpr.gate(runner("base.jsonl"), runner("base.sqlite")) == (4, "same-recording")


# ---- The latest run


def test_a_file_whose_newest_line_comes_first(cpr):
    newest = line({1: 200}, timestamp="2027-01-01T00:00:00+00:00")
    runs = save("r.jsonl", newest, line({1: 100}))
    assert cpr.gate(runs) == (4, "not-latest")
    assert cpr.gate("r.jsonl:2", "r.jsonl:1") == (3, "slower")


def test_a_newer_line_further_up_either_file(cpr):
    newest = line({1: 200}, timestamp="2027-01-01T00:00:00+00:00")
    new = save("new.jsonl", newest, line({1: 100}), line({1: 100}), first_night=1)
    assert cpr.gate(new) == (4, "not-latest")
    assert cpr.gate(save("base.jsonl", line({1: 100})), new) == (4, "not-latest")
    assert cpr.gate("base.jsonl", "new.jsonl:3") == PASSED


# ---- Each kind of work


def scale_factors(name, times, first_night=0):
    lines = [line({1: ms}, scale_factor=scale_factor) for scale_factor, ms in times.items()]
    return save(name, *lines, first_night=first_night)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({10: 200, 100: 1000}, (3, "slower")),
        ({100: 1000, 10: 200}, (3, "slower")),
        ({10: [None] * 4, 100: 1000}, (4, "failed")),
        ({1: 10, 100: 1000}, (4, "missing-work")),
        ({10: 100, 100: 1000}, PASSED),
        ({100: 1000, 10: 100}, PASSED),
    ],
    ids=["first slower", "last slower", "first failed", "first lacking", "unchanged", "unchanged, in another order"],
)
def test_each_scale_factor_is_judged(cpr, new, expected):
    base = scale_factors("base.jsonl", {10: 100, 100: 1000})
    assert cpr.gate(base, scale_factors("new.jsonl", new, first_night=2)) == expected


# ---- Every verdict


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({1: [100, 100]}, (4, "missing")),
        ({1: [100, 100], 2: [100]}, (4, "too-few")),
        ({3: [100, 100]}, (4, "missing")),
        ({1: [100, 100], 2: [100, 100], 3: [100, 100]}, PASSED),
    ],
    ids=["lacking", "too few", "others", "one more"],
)
def test_every_query_of_the_base_needs_a_verdict(cpr, new, expected):
    assert gate_of(cpr, queries(2, [100, 100]), new) == expected


# ---- NEW ran to its end


def test_a_run_that_is_killed_in_a_window(cpr):
    base = suite([*STEADY, 1000])
    assert cpr.gate(base, suite([*STEADY, None])) == (4, "cut-short")
    assert cpr.gate(suite([*STEADY, None]), base) == PASSED


def test_a_run_that_is_killed_and_leaves_no_open_window(cpr):
    base = suite([*STEADY, 1000], [*STEADY, 1000])
    assert cpr.gate(base, suite([*STEADY, 1000], STEADY)) == (4, "cut-short")
    assert cpr.gate(base, suite(STEADY, STEADY)) == PASSED  # it was asked for fewer iterations


# ---- Estimates


@pytest.mark.parametrize(("factor", "expected"), [(1.16, (4, "large-estimate")), (1.14, PASSED)])
def test_an_unsure_estimate_of_over_three_thresholds(cpr, factor, expected):
    noisy = queries(5, [90, 110])
    assert gate_of(cpr, noisy, noisy | {1: [90 * factor, 110 * factor]}) == expected


def test_an_unsure_speed_up_passes(cpr):
    assert gate_of(cpr, {1: [90, 110]}, {1: [72, 88]}) == PASSED


def test_two_iterations_that_became_two_and_six_times_as_long(cpr):
    assert gate_of(cpr, {1: [100, 101]}, {1: [200, 600]}) == (4, "large-estimate", "doubled")


# ---- The suite


def noisy_suite(factor):
    """22 queries whose iterations are 5% apart. That hides a change of 13% in any one of them."""
    return queries(22, [95 * factor, 100 * factor, 105 * factor])


def test_a_suite_that_is_slower_fails_though_no_query_shows_it(cpr):
    assert gate_of(cpr, noisy_suite(1), noisy_suite(1.09)) == (3, "slower")
    assert cpr.rows("verdict", "compare", "r.jsonl") == [("unclear",)] * 22
    assert cpr.text("compare", "r.jsonl").startswith("The suite as a whole is slower: 2.20 s -> 2.40 s (+9.0%).")


@pytest.mark.parametrize("factor", [1.04, 0.91])
def test_a_suite_that_is_under_the_threshold_or_faster_passes(cpr, factor):
    assert gate_of(cpr, noisy_suite(1), noisy_suite(factor)) == PASSED


def test_a_suite_that_may_be_slower_does_not_pass(cpr):
    # At this drift the suite's margin is t(0.95, 88) = 1.66 times 0.071, which is over ln 1.09.
    outcome = gate_of(cpr, noisy_suite(1), noisy_suite(1.09), "--drift", "5%")
    assert outcome == (4, "whole-unclear")


# ---- No time is hidden


@pytest.mark.parametrize(("last", "expected"), [(400, (4, "doubled")), (399, PASSED)])
def test_a_spike_that_doubles_one_querys_mean(cpr, last, expected):
    steady = queries(22, [100, 100, 100])
    assert gate_of(cpr, steady, steady | {1: [100, 100, last]}) == expected


@pytest.mark.parametrize(("spiking", "expected"), [(7, (4, "sum-grew")), (6, PASSED)])
def test_spikes_that_add_up_to_three_thresholds(cpr, spiking, expected):
    """Each adds 50 ms to a mean, and 15% of the suite is 330 ms."""
    steady = queries(22, [100, 100, 100])
    assert gate_of(cpr, steady, steady | queries(spiking, [100, 100, 250])) == expected


@pytest.mark.parametrize(("cold", "expected"), [(451, (4, "outside-grew")), (449, PASSED)])
def test_a_warm_up_that_grows_by_half_of_the_recording(cpr, cold, expected):
    assert cpr.gate(save("r.jsonl", line({1: [200, 100, 100, 100]}), line({1: [cold, 100, 100, 100]}))) == expected


@pytest.mark.parametrize(("pause", "expected"), [(201, (4, "outside-grew")), (199, PASSED)])
def test_a_pause_between_iterations(cpr, pause, expected):
    def paused_for(ms):
        run = InMs()
        for iteration, start in enumerate([0, 100, 200, 300 + ms]):
            run.window(1, iteration, start, start + 100)
        return run

    assert cpr.gate(paused_for(0), paused_for(pause)) == expected


@pytest.mark.parametrize(("path", "status"), [("/data/tpch", 3), ("s3://bucket/tpch", 0)])
def test_runs_on_remote_data_are_taken_to_drift_more(cpr, path, status):
    runs = save("r.jsonl", *(line({1: time, 2: 100}, dataset_path=path) for time in (100, 108)))
    assert cpr.gate(runs)[0] == status


# ---- Drift that the file shows


def nights(*times):
    return save("r.jsonl", *(line({1: ms}) for ms in times))


def test_the_drift_of_six_earlier_runs_widens_the_margin(cpr):
    # Neighbours differ by ln 1.03, so the drift is 3.1%. The margin is t(0.95, 4) = 2.132 times sqrt 2 times that.
    runs = nights(103, 100, 103, 100, 103, 100, 107)
    assert cpr.gate(runs) == PASSED
    assert cpr.rows("low_pct", "compare", runs) == [(pytest.approx(-2.54, abs=0.01),)]
    assert "In the 6 earlier runs, identical ones differ by about 3.1%" in cpr.text("compare", runs)
    assert cpr.gate(runs, "--drift", "1%") == (3, "slower")


@pytest.mark.parametrize(
    "times",
    [(100, 103, 100, 103, 100, 107), (103, 100, 103, 100, 103, 100, 111), (100, 100, 100, 100, 100, 100, 107)],
    ids=["five earlier runs", "beyond the drift", "a steady history"],
)
def test_what_earlier_runs_do_not_excuse(cpr, times):
    assert cpr.gate(nights(*times)) == (3, "slower")


def test_a_measured_drift_is_never_under_one_percent(cpr):
    assert cpr.rows("low_pct", "compare", nights(*[100] * 7)) == [(pytest.approx(-2.97, abs=0.01),)]


def test_runs_after_new_and_runs_of_other_work_show_no_drift(cpr):
    nights(100, 107, 103, 100, 103, 100, 103, 100)
    assert cpr.gate("r.jsonl:1", "r.jsonl:2") == (3, "slower")
    smaller = [line({1: ms}, scale_factor=10) for ms in (103, 100) * 3]
    assert cpr.gate(save("r.jsonl", *smaller, line({1: 100}), line({1: 107}))) == (3, "slower")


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


def test_a_failure_leads_the_gates_reasons_too(cpr):
    assert cpr.gate(save("r.jsonl", line({1: 25, 2: 100}), raising("MemoryError"))) == (3, "failed", "slower")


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
    assert "too-few" not in cpr.codes
    assert cpr.gate(runs) == (4, "failed-in-base")
