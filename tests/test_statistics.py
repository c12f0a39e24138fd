"""The comparison rule: worked by hand, and simulated. Run this file to print the simulation's rates."""

import math
import random

import pytest

import cpr

RUNS = 400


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


def simulated_run(rng, noises, iterations, spikes, slowdown=1.0):
    """Each query's warm durations. A share of them are spikes, 1.5 times as long. Only query 0 is slowed down."""

    def duration(noise):
        usual = rng.lognormvariate(0, noise)
        return 1.5 * usual if rng.random() < spikes else usual

    run = {query: [duration(noise) for _ in range(iterations)] for query, noise in enumerate(noises)}
    run[0] = [slowdown * time for time in run[0]]
    return run


def stopping_queries(base, new):
    """The queries that stop the gate: slower ones, and unclear ones in which every iteration is far slower."""
    verdicts = {query: judged.verdict for query, judged in cpr.judge(base, new, 0.05, 0.01).items()}
    return [
        query
        for query, verdict in verdicts.items()
        if verdict == "slower" or (verdict == "unclear" and cpr.always_far_slower(base[query], new[query]))
    ]


def rate(base_n, new_n, slowdown=1.0, queries=22, spikes=0.0, runs=RUNS):
    """How often the gate trips on an unchanged suite, or else how often it catches the slowed query."""
    rng = random.Random(f"{base_n} {new_n} {slowdown}")
    hits = 0
    for _ in range(runs):
        noises = [rng.uniform(0.02, 0.05) for _ in range(queries)]
        base = simulated_run(rng, noises, base_n, spikes)
        new = simulated_run(rng, noises, new_n, spikes, slowdown)
        stopping = stopping_queries(base, new)
        hits += bool(stopping) if slowdown == 1 else 0 in stopping
    return hits / runs


@pytest.mark.parametrize(("base_n", "new_n"), [(2, 2), (3, 3), (5, 5), (10, 10), (2, 6)])
def test_false_alarms_are_rare(base_n, new_n):
    assert rate(base_n, new_n) <= 0.01


@pytest.mark.parametrize(("base_n", "new_n", "least"), [(3, 3, 0.9), (5, 5, 0.99), (3, 8, 0.95)])
def test_a_fifth_slower_is_caught(base_n, new_n, least):
    assert rate(base_n, new_n, 1.2) >= least


def test_one_query_alone():
    assert rate(3, 3, queries=1) < 0.05
    assert rate(3, 3, 1.2, queries=1) > 0.95


def test_spikes_cost_little_power_and_raise_no_false_alarms():
    assert rate(3, 3, spikes=0.05) < 0.02
    assert rate(3, 3, 1.2, spikes=0.05) > 0.75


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


def print_rates(runs=10_000):
    """Each cell is the share of false alarms, and then of 20% slow-downs that are caught."""
    print("| Warm iterations | 22 queries | 22 queries, 5% of iterations 1.5 times as long | One query |")
    print("|---:|---:|---:|---:|")
    for iterations in (2, 3, 5, 10):
        cells = []
        for suite in ({}, {"spikes": 0.05}, {"queries": 1}):
            false_alarms = rate(iterations, iterations, runs=runs, **suite)
            caught = rate(iterations, iterations, 1.2, runs=runs, **suite)
            cells.append(f"{false_alarms:.1%}, {caught:.1%}")
        print(f"| {iterations} | {' | '.join(cells)} |")


if __name__ == "__main__":
    print_rates()
