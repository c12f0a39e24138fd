"""trend, and its rule for steps: by hand, against a naive search, and simulated. Run this file to print the rates."""

import itertools
import json
import math
import random
import re
import statistics

import pytest
from builder import Run
from results_files import MS, line, save
from simulated_runs import run_of
from synthetic_results import save_results

import cpr as product

STEADY = [150, 99, 100, 101]


def history(*levels, **about):
    return save_results(
        "r.jsonl", *({1: STEADY, 2: [level * time / 100 for time in STEADY]} for level in levels), **about
    )


def test_a_step_is_found_and_a_bad_night_is_not(cpr):
    runs = history(100, 101, 99, 100, 150, 100, 101, 110, 111, 109, 110, 111)
    (step,) = cpr.json("trend", runs)
    assert list(step.items()) == [
        ("query", 2),
        ("run", "r.jsonl:8"),
        ("before_ns", 100 * MS),
        ("after_ns", 110 * MS),
        ("change_pct", pytest.approx(10)),
        ("verdict", "slower"),
        ("top_operator", None),
        ("changed", None),
    ]
    assert cpr.json("trend", runs, "--threshold", "11%") == []
    assert "▁▁▁▁█▁▁▃▃▃▃▃" in cpr.text("trend", runs)


def test_too_few_runs_point_to_compare(cpr):
    assert cpr.json("trend", history(100, 100, 200, 200, 200)) == []
    assert "Use `cpr compare`" in cpr.notes


def test_another_scale_factor_is_another_history(cpr):
    small = save_results("small", *[{1: [1, 1]}] * 3, scale_factor=1)
    assert cpr.json("trend", small, history(*[100] * 6)) == []
    assert "2 kinds of work" in cpr.notes


def test_a_failed_run_is_no_sample(cpr):
    runs = save_results("r", *[{1: STEADY}] * 6, *[{1: [None] * 4}] * 3)
    assert len(cpr.json("trend", runs, "--by", "run")) == 6 and "r:9" in cpr.notes


def test_a_run_that_is_given_twice_counts_once(cpr, runner):
    older = save_results("older", *[{1: STEADY}] * 2)
    newer = save_results("newer", *[{1: STEADY}] * 3)
    assert cpr.rows("run", "trend", older, newer, "--by", "run") == [("older:1",), ("older:2",), ("newer:3",)]
    assert "Left out: newer:1, newer:2" in cpr.notes
    runs = map(runner, ("base.jsonl", "base.sqlite", "query-3-fails.jsonl"))
    assert set(cpr.rows("run", "trend", *runs, "--by", "run")) == {("base.sqlite",), ("query-3-fails.jsonl:1",)}


def test_reports_without_windows_are_named(cpr):
    assert cpr.json("trend", Run().range("Join", 0, 9)) == []
    assert "--window" in cpr.notes
    assert "None" not in cpr.notes


def night(number):
    run = Run(number * 10**12)
    join = 600 if number >= 4 else 300
    for at in range(0, 3000, 1000):
        run.window(1, at // 1000, at, at + 200 + join)
        run.range("Scan", at, at + 200).range("Join", at + 200, at + 200 + join)
    return run


def test_reports_are_ordered_by_their_start_and_name_the_operator(cpr, tmp_path):
    paths = [night(number).save(tmp_path / f"night-{number}.sqlite") for number in (5, 1, 6, 2, 4, 3)]
    assert cpr.rows("run change_pct top_operator", "trend", *paths) == [("night-4.sqlite", pytest.approx(60), "Join")]
    assert cpr("queries", tmp_path).err.startswith("note: These 6 reports look like separate runs")


def test_ranks_of_one_run_are_not_many_runs(cpr):
    assert "trend" not in cpr("queries", night(1), night(1)).err


def advised_drifts(cpr, runs):
    """The percentage that each history advises for `compare --drift`."""
    return [float(percent) for percent in re.findall(r"--drift ([\d.]+)%", cpr.text("trend", runs))]


def test_the_drift_is_measured(cpr):
    rng = random.Random(0)
    levels = [[100 * rng.lognormvariate(0, 0.03) for _ in range(10)] for _ in range(60)]
    runs = [
        {q: [level * rng.lognormvariate(0, 0.04) for _ in range(4)] for q, level in enumerate(run)} for run in levels
    ]
    (drift,) = advised_drifts(cpr, save_results("r", *runs))
    assert 2.7 < drift < 3.6


# ---- Set-ups


def test_a_step_says_what_changed_there(cpr):
    before = line({1: 100})
    after = line({1: 127}, versions={"polars": "1.43.0"}, executor={"num_py_executors": 2})
    runs = save("r.jsonl", *[before] * 4, *[after] * 4)
    changed = "polars 1.42.1 -> 1.43.0, num_py_executors 8 -> 2"
    assert cpr.rows("run change_pct changed", "trend", runs) == [("r.jsonl:5", pytest.approx(27), changed)]
    assert changed in cpr.text("trend", runs)


def test_what_changed_before_a_step_is_not_blamed_for_it(cpr):
    newer = {"polars": "1.43.0"}
    runs = save("r.jsonl", *[line({1: 100})] * 3, line({1: 100}, versions=newer), *[line({1: 127}, versions=newer)] * 3)
    assert cpr.rows("run changed", "trend", runs) == [("r.jsonl:5", None)]


def test_the_run_of_a_step_can_be_given_to_compare(cpr):
    runs = save("r.jsonl", *[line({1: 100})] * 4, *[line({1: 127})] * 4)
    (step,) = cpr.json("trend", runs)
    assert cpr.rows("change_pct verdict", "compare", step["run"]) == [(pytest.approx(27), "slower")]


@pytest.fixture
def alternating_engines():
    """Each night Polars takes 900 ms, and then cudf-polars takes 100 ms, or 130 ms from the fifth night on."""
    lines = []
    for night in range(1, 9):
        lines.append(line({1: 900}, engine_name="polars"))
        lines.append(line({1: 130 if night >= 5 else 100}))
    return save("r.jsonl", *lines)


def test_engines_that_alternate_each_have_a_history(cpr, alternating_engines):
    rows = cpr.rows("run before_ns after_ns changed", "trend", alternating_engines)
    assert rows == [("r.jsonl:10", 100 * MS, 130 * MS, None)]
    text = cpr.text("trend", alternating_engines)
    assert "engine_name polars" in text
    assert "engine_name cudf-polars" in text


def test_the_gap_between_engines_is_no_drift(cpr, alternating_engines):
    assert advised_drifts(cpr, alternating_engines) == [0, 0]


def sweep_lines():
    """Eight values of a setting, each of which is 20% off the one before."""
    return [line({1: 120 if threads % 2 else 100}, executor={"kvikio_nthreads": threads}) for threads in range(5, 13)]


def test_a_sweep_is_no_drift(cpr):
    nights = [line({1: ms}) for ms in (100, 101, 100, 101, 100)]
    assert advised_drifts(cpr, save("r.jsonl", *nights, *sweep_lines())) == [1.0]  # ln 1.01 / 0.954
    assert "`cpr sweep`" in cpr.notes


def test_no_drift_is_advised_from_a_sweep_alone(cpr):
    assert advised_drifts(cpr, save("r.jsonl", *sweep_lines())) == []


def test_one_change_of_a_setting_is_no_sweep(cpr):
    cpr.text("trend", save("r.jsonl", *[line({1: 100})] * 3, *[line({1: 90}, executor={"kvikio_nthreads": 8})] * 3))
    assert "sweep" not in cpr.notes


# ---- A change that is too recent to be a step


@pytest.mark.parametrize(
    ("last_runs", "since", "change"),
    [
        ([300, 300], "r.jsonl:9", "+200%"),
        ([100, 300], "r.jsonl:10", "+200%"),
        ([50, 50], "r.jsonl:9", "-50%"),
    ],
)
def test_last_runs_that_are_far_off_are_noted(cpr, last_runs, since, change):
    assert cpr.json("trend", history(*[100] * 8, *last_runs)) == []
    assert since in cpr.notes
    assert f"query 2 ({change})" in cpr.notes
    assert "query 1" not in cpr.notes


@pytest.mark.parametrize(
    "levels",
    [
        [100, 100, 100, 100, 100, 100, 300, 100],  # a bad night that is over
        [100, 100, 100, 100, 100, 100, 104.5, 104.5],  # under the threshold
        [100, 110, 100, 110, 100, 110, 120, 120],  # within this query's noise
        [100, 100, 100, 100, 100, 300, 300, 300],  # a step already
    ],
)
def test_last_runs_that_are_not_far_off(cpr, levels):
    cpr.text("trend", history(*levels))
    assert cpr.notes == ""


def test_a_late_change_is_not_measured_against_a_mix_of_two_levels(cpr):
    cpr.text("trend", history(100, 100, 200, 200, 200))
    assert "r.jsonl:5" not in cpr.notes


def test_a_late_change_is_in_the_formats_that_carry_notes(cpr):
    runs = history(*[100] * 8, 300, 300)
    (note,) = json.loads(cpr.text("trend", runs, "--format", "envelope"))["notes"]
    assert "+200%" in note
    assert "+200%" in cpr.text("trend", runs, "--format", "markdown")


def test_a_late_change_says_what_changed_there(cpr):
    cpr.text("trend", save("r.jsonl", *[line({1: 100})] * 8, line({1: 127}, versions={"polars": "1.43.0"})))
    assert "+27%" in cpr.notes
    assert "polars 1.42.1 -> 1.43.0" in cpr.notes


# ---- The rule


@pytest.mark.parametrize("seed", range(20))
def test_against_a_naive_search(seed):
    rng = random.Random(seed)
    levels = [rng.gauss(0.1 * (at >= 5) * (seed % 3) + (rng.random() < 0.1), 0.02) for at in range(12)]
    sigma = max(statistics.median(abs(b - a) for a, b in itertools.pairwise(levels)) / 0.954, 0.01)

    def cost(steps):
        parts = [levels[a:b] for a, b in itertools.pairwise([0, *steps, 12])]
        fit = sum(min(sum(min(abs(y - level) / sigma, 4) for y in part) for level in levels) for part in parts)
        return fit + 2 * math.log(12) * len(steps) if min(map(len, parts)) >= 3 else math.inf

    best = min(cost(steps) for count in range(4) for steps in itertools.combinations(range(3, 10), count))
    assert cost(product.find_steps(levels)) == pytest.approx(best)


def long_history(seed, runs, steps):
    """Levels with 2% noise and one bad night in 20. At each step they go up or back down by 0.25."""
    rng = random.Random(seed)
    heights = [0.25 * (sum(at >= step for step in steps) % 2) for at in range(runs)]
    return [rng.gauss(height + (rng.random() < 0.05), 0.02) for height in heights]


@pytest.mark.parametrize("step", [3, 150, 297])
def test_a_step_anywhere_in_a_long_history_is_found_once(step):
    levels = [0.25 * (at >= step) for at in range(300)]
    assert product.find_steps(levels) == [step]


@pytest.mark.parametrize("seed", range(10))
def test_a_long_history_has_the_steps_that_were_planted(seed):
    planted = sorted(random.Random(seed).sample(range(10, 390, 20), seed))
    assert product.find_steps(long_history(seed, 400, planted)) == pytest.approx(planted, abs=2)  # bad nights fit both


def steps_in(rng, step, drift):
    """Where steps are found in 30 runs of 3 warm iterations, with 2% noise and one bad night in 20.

    The real step is at run 17.
    """
    runs = []
    for number in range(30):
        level = 100 * MS * rng.lognormvariate(0, drift)
        if number >= 17:
            level *= step
        if rng.random() < 0.05:
            level *= rng.uniform(1.3, 3)
        warm = {1: [level * rng.lognormvariate(0, 0.02) for _ in range(3)]}
        runs.append(run_of(warm, name=str(number)))
    return [int(found["run"]) for found in product.QueryHistory("1", runs).steps(threshold=0.05)]


def false_step_rate(drift, histories):
    """The share of histories of 22 unchanged queries in which any has a step."""
    rng = random.Random(f"unchanged {drift}")
    return statistics.fmean(any(steps_in(rng, 1, drift) for _ in range(22)) for _ in range(histories))


def found_rate(step, drift, histories):
    """The share of steps that are placed to within a run."""
    rng = random.Random(f"{step} {drift}")
    return statistics.fmean(any(abs(at - 17) <= 1 for at in steps_in(rng, step, drift)) for _ in range(histories))


def test_false_steps_are_rare():
    assert false_step_rate(0.01, histories=40) <= 0.1


def test_real_steps_are_found():
    assert found_rate(1.15, 0.01, histories=200) >= 0.95


def print_rates():
    print("| Drift between runs | Histories with a false step | 10% steps found | 20% steps found |")
    print("|---:|---:|---:|---:|")
    for drift in (0.01, 0.03):
        rates = [false_step_rate(drift, 4000), found_rate(1.1, drift, 10_000), found_rate(1.2, drift, 10_000)]
        cells = " | ".join(f"{rate:.1%}" for rate in rates)
        print(f"| {drift:.0%} | {cells} |")


if __name__ == "__main__":
    print_rates()
