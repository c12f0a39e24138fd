"""The comparison rule and its gate: worked by hand, and simulated. Run this file to print the simulation's rates."""

import math
import random
from collections import Counter
from functools import partial

import pytest
from simulated_runs import run_of

import cpr

TRIALS = 400
MS = 1_000_000


@pytest.mark.parametrize(
    ("probability", "freedom", "expected"),
    [  # NIST/SEMATECH e-Handbook of Statistical Methods, 1.3.6.7.2
        (0.95, 1, 6.314),
        (0.975, 1, 12.706),
        (0.975, 2, 4.303),
        (0.99, 3, 4.541),
        (0.995, 4, 4.604),
        (0.999, 5, 5.893),
        (0.975, 10, 2.228),
        (0.995, 15, 2.947),
        (0.95, 30, 1.697),
        (0.999, 100, 3.174),
    ],
)
def test_t_quantiles_agree_with_the_published_table(probability, freedom, expected):
    assert cpr.t_quantile(probability, freedom) == pytest.approx(expected, abs=6e-4)


def test_the_rule_worked_by_hand():
    def run(*logs):
        return [math.exp(log) for log in logs]

    found = cpr.judge({0: run(0, 0.02), 1: run(0, 0.04)}, {0: run(0.2, 0.22), 1: run(0.06, 0.1)}, 0.05, 0.01)
    # Own variances 0.0002 and 0.0008, v = 2, k = 1: s2 = (2 * 0.0002 + 0.0005) / 3, and t(0.975, 3) = 3.182.
    slower, unclear = found.values()
    assert slower.verdict == "slower"
    assert slower.change == pytest.approx(0.2)
    assert slower.margin == pytest.approx(3.182 * math.sqrt(0.0003 + 0.0002), rel=1e-3)
    assert unclear.verdict == "unclear"
    assert unclear.change == pytest.approx(0.06)
    assert unclear.margin == pytest.approx(3.182 * math.sqrt(0.0007 + 0.0002), rel=1e-3)


@pytest.mark.parametrize(
    ("new", "drift", "verdict"),
    [
        (100, 0, "~"),
        (104, 0, "~"),
        (95.1, 0, "~"),
        (106, 0, "slower"),
        (94, 0, "faster"),
        (106, 0.02, "unclear"),
        (130, 0.02, "slower"),
    ],
)
def test_zero_variance(new, drift, verdict):
    assert cpr.judge({0: [100] * 3}, {0: [new] * 3}, 0.05, drift)[0].verdict == verdict


def test_too_little_data():
    found = cpr.judge({0: [1], 1: [1, 1], 2: [1, 1], 3: []}, {0: [9, 9], 1: [9], 3: [1, 1], 4: [1, 1]}, 0.05, 0.01)
    assert [found[query].verdict for query in range(5)] == ["unknown", "unknown", "missing", "unknown", "missing"]


def test_the_suites_verdict_worked_by_hand():
    def run(*logs):
        return [math.exp(log) for log in logs]

    base = dict.fromkeys(range(5), run(-0.03, 0, 0.03))
    new = dict.fromkeys(range(5), run(0.03, 0.06, 0.09))
    queries = cpr.judge(base, new, 0.05, 0.01).values()
    assert {judged.verdict for judged in queries} == {"unclear"}
    # Each variance is 0.0009, so se = sqrt(0.0009 * (2 / 3) / 5 + 0.0002), and t(0.95, 20) = 1.725.
    suite = cpr.judge_suite(queries, 0.05)
    assert suite.verdict == "slower"
    assert suite.change == pytest.approx(0.06)
    assert suite.margin == pytest.approx(1.725 * math.sqrt(0.00032), rel=1e-3)


def test_one_query_is_no_suite():
    assert cpr.judge_suite(cpr.judge({0: [1, 1]}, {0: [2, 2]}, 0.05, 0.01).values(), 0.05) is None


def simulated_run(rng, noises, levels, iterations, spikes):
    """A run with a noise and a level for each query. A share of its iterations are spikes, 1.5 times as long."""

    def duration(noise, level):
        usual = 100 * MS * level * rng.lognormvariate(0, noise)
        return 1.5 * usual if rng.random() < spikes else usual

    queries = enumerate(zip(noises, levels, strict=True))
    return run_of({query: [duration(*about) for _ in range(iterations)] for query, about in queries})


def gate_shares(base_n, new_n, *, queries=22, spikes=0.0, noise=(0.02, 0.05), one=1.0, every=1.0, trials=TRIALS):
    """The share of pairs of runs for which the gate gives each exit status.

    Each query's noise is drawn from a range. In NEW, `one` is a factor on the first query, and `every` on all of them.
    """
    rng = random.Random(f"{base_n} {new_n} {one} {every}")
    statuses = Counter()
    for _ in range(trials):
        noises = [rng.uniform(*noise) for _ in range(queries)]
        base = simulated_run(rng, noises, [1] * queries, base_n, spikes)
        new = simulated_run(rng, noises, [one * every, *[every] * (queries - 1)], new_n, spikes)
        status, _why = cpr.gate_on(cpr.Comparison(cpr.TwoRuns(base, new), cpr.Selection(gate=True)))
        statuses[status] += 1
    return {status: statuses[status] / trials for status in (0, 3, 4)}


@pytest.mark.parametrize(("base_n", "new_n"), [(2, 2), (3, 3), (5, 5), (10, 10), (2, 6)])
def test_false_alarms_are_rare(base_n, new_n):
    shares = gate_shares(base_n, new_n)
    assert shares[3] <= 0.01
    assert shares[4] <= 0.03


@pytest.mark.parametrize(("base_n", "new_n", "least"), [(3, 3, 0.9), (5, 5, 0.99), (3, 8, 0.95)])
def test_a_fifth_slower_is_caught(base_n, new_n, least):
    assert gate_shares(base_n, new_n, one=1.2)[3] >= least


@pytest.mark.parametrize("iterations", [2, 3, 5])
def test_a_suite_that_is_9_percent_slower_under_5_percent_noise_does_not_pass(iterations):
    assert gate_shares(iterations, iterations, noise=(0.05, 0.05), every=1.09, trials=200)[0] <= 0.01


def test_one_query_alone():
    assert gate_shares(3, 3, queries=1)[0] > 0.95
    assert gate_shares(3, 3, queries=1, one=1.2)[3] > 0.95


def test_spikes_cost_little_power_and_raise_no_false_alarms():
    assert gate_shares(3, 3, spikes=0.05)[3] < 0.02
    assert gate_shares(3, 3, spikes=0.05, one=1.2)[3] > 0.75


@pytest.mark.parametrize(
    ("durations", "sigma", "kept"),
    [
        ([100, 121, 100], 0, [100, 100]),
        ([100, 119, 100], 0, [100, 100, 119]),
        ([100, 160, 100], 0.1, [100, 100, 160]),
        ([100, 170, 100], 0.1, [100, 100]),
        ([100, 900], 0, [100, 900]),
        ([100, 100, 100, 300, 200], 0, [100, 100, 100, 200]),
        ([100, 1, 100], 0, [1, 100, 100]),
    ],
)
def test_which_samples_are_spikes(durations, sigma, kept):
    assert cpr.without_spikes(durations, sigma) == kept


def test_one_wild_query_spoils_no_other():
    steady = {query: [99, 100, 101] for query in range(22)}
    assert cpr.judge(steady, steady | {0: [119, 120, 121], 1: [1, 100, 101]}, 0.05, 0.01)[0].verdict == "slower"


def print_rates(trials=2500):
    """The last two columns are the shares that do not pass: those that exit 3 or 4."""
    suites = {"22 queries": {}, "22 queries, 5% of iterations spike": {"spikes": 0.05}, "One query": {"queries": 1}}
    print(
        "| Suite | Warm iterations | Unchanged: exit 3 | Unchanged: exit 4 "
        "| One query 20% slower: not passed | All 9% slower, 5% noise: not passed |"
    )
    print("|---|---:|---:|---:|---:|---:|")
    for title, suite in suites.items():
        for iterations in (2, 3, 5, 10):
            shares = partial(gate_shares, iterations, iterations, trials=trials, **suite)
            unchanged = shares()
            rates = [unchanged[3], unchanged[4], 1 - shares(one=1.2)[0], 1 - shares(every=1.09, noise=(0.05, 0.05))[0]]
            print(f"| {title} | {iterations} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")


if __name__ == "__main__":
    print_rates()
