"""The step rule: against a naive search, and simulated. Run this file to print the simulation's rates."""

import itertools
import math
import random
import statistics

import pytest
from builder import Run
from test_results import STEADY, results

import cpr as product


def history(*levels, **about):
    return results("r.jsonl", *({1: STEADY, 2: [level * time / 100 for time in STEADY]} for level in levels), **about)


def test_a_step_is_found_and_a_bad_night_is_not(cpr):
    runs = history(100, 101, 99, 100, 150, 100, 101, 110, 111, 109, 110, 111)
    (step,) = cpr.json("trend", runs)
    assert list(step.values()) == [2, "r.jsonl:8", 100_000_000, 110_000_000, pytest.approx(10), "slower", None]
    assert cpr.json("trend", runs, "--threshold", "11%") == []
    assert "▁▁▁▁█▁▁▃▃▃▃▃" in cpr.text("trend", runs)


def test_too_few_runs_point_to_compare(cpr):
    assert cpr.json("trend", history(100, 100, 200, 200, 200)) == [] and "`compare`" in cpr.notes


def test_another_scale_factor_is_another_history(cpr):
    small = results("small", *[{1: [1, 1]}] * 3, scale_factor=1)
    assert cpr.json("trend", small, history(*[100] * 6)) == [] and "Left out: small:1" in cpr.notes


def test_a_failed_run_is_no_sample(cpr):
    runs = results("r", *[{1: STEADY}] * 6, *[{1: [None] * 4}] * 3)
    assert len(cpr.json("trend", runs, "--by", "run")) == 6 and "r:9" in cpr.notes


def test_a_run_that_is_given_twice_counts_once(cpr, runner):
    older, newer = results("older", *[{1: STEADY}] * 2), results("newer", *[{1: STEADY}] * 3)
    assert cpr.rows("run", "trend", older, newer, "--by", "run") == [("older:1",), ("older:2",), ("newer:3",)]
    assert "Left out: newer:1, newer:2" in cpr.notes
    runs = map(runner, ("base.jsonl", "base.sqlite", "query-3-fails.jsonl"))
    assert set(cpr.rows("run", "trend", *runs, "--by", "run")) == {("base.sqlite",), ("query-3-fails.jsonl:1",)}


def test_reports_without_windows_are_named(cpr):
    assert (
        cpr.json("trend", Run().range("Join", 0, 9)) == [] and "see --window" in cpr.notes and "None" not in cpr.notes
    )


def night(number):
    run, join = Run(number * 10**12), 600 if number >= 4 else 300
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


def test_the_drift_is_measured(cpr):
    rng = random.Random(0)
    levels = [[100 * rng.lognormvariate(0, 0.03) for _ in range(10)] for _ in range(60)]
    runs = [
        {q: [level * rng.lognormvariate(0, 0.04) for _ in range(4)] for q, level in enumerate(run)} for run in levels
    ]
    assert 2.7 < float(cpr.text("trend", results("r", *runs)).rpartition("--drift ")[2].partition("%")[0]) < 3.6


@pytest.mark.parametrize("seed", range(20))
def test_against_a_naive_search(seed):
    rng = random.Random(seed)
    levels = [rng.gauss(0.1 * (at >= 5) * (seed % 3) + (rng.random() < 0.1), 0.02) for at in range(12)]
    sigma = max(statistics.median(abs(b - a) for a, b in itertools.pairwise(levels)) / 0.954, 0.01)

    def cost(steps):
        parts = [levels[a:b] for a, b in itertools.pairwise([0, *steps, 12])]
        middles = (statistics.median_low, statistics.median_high)
        fit = sum(min(abs(y - middle(part)) / sigma, 4) for part in parts for y in part for middle in middles) / 2
        return fit + 2 * math.log(12) * len(steps) if min(map(len, parts)) >= 3 else math.inf

    best = min(cost(steps) for count in range(4) for steps in itertools.combinations(range(3, 10), count))
    assert cost(product.find_steps(levels)) == pytest.approx(best)


def steps_in(rng, step, drift):
    """30 runs of a query with 3 warm iterations, 2% noise, and one bad night in 20. The step is at run 17."""

    def level(run):
        usual = (
            rng.gauss(0, drift) + math.log(step) * (run >= 17) + math.log(rng.uniform(1.3, 3)) * (rng.random() < 0.05)
        )
        return usual + statistics.median(rng.gauss(0, 0.02) for _ in range(3))

    nights = [
        product.Night(product.Run(str(run), {}, set(), []), {1: [math.exp(level(run) + 20)]}, {}) for run in range(30)
    ]
    return [int(found[1]) for found in product.steps_of(1, nights, 0.05)]


def rates(step, drift, trials):
    """The share of unchanged 22-query histories with a false step, and of steps that are found to within a run."""
    rng = random.Random(f"{step} {drift}")
    alarms = sum(any(steps_in(rng, 1, drift) for _ in range(22)) for _ in range(trials))
    return alarms / trials, statistics.fmean(
        any(abs(at - 17) <= 1 for at in steps_in(rng, step, drift)) for _ in range(5 * trials)
    )


def test_false_steps_are_rare_and_real_ones_are_found():
    alarms, found = rates(1.15, 0.01, 40)
    assert alarms <= 0.1 and found >= 0.95


if __name__ == "__main__":
    for drift, step in itertools.product((0.01, 0.03), (1.1, 1.2)):
        alarms, found = rates(step, drift, 1000)
        print(f"drift {drift:.0%}, step {step - 1:.0%}: false steps {alarms:.1%}, found {found:.1%}")
