"""Predictions against programs that are really run again with some work faster. Errors are in points of the run's time.

As a script, this prints the errors: `python tests/test_whatif_accuracy.py [SEEDS]`.
"""

import itertools
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from builder import MS, InMs
from conftest import ROOT
from toy_engine import CAUSES, SMS, Engine, random_plan, record

import cpr as product


class Trial(NamedTuple):
    """One simulated query with one cause twice as fast. Each figure is a share of its time, in percent."""

    cause: str
    saved: float
    predicted: float
    on_path: float
    active: float
    replay_error: float

    @property
    def error(self):
        return abs(self.predicted - self.saved)

    @property
    def error_of_the_path(self):
        """That of the simpler guess, which is half of the cause's share of the critical path."""
        return abs(self.on_path / 2 - self.saved)

    @property
    def error_of_subtraction(self):
        """That of plain subtraction, which takes off half of the time in which the cause is active."""
        return abs(self.active / 2 - self.saved)


def trials(seeds, folder):
    run = InMs().gpu(0, "Toy", sms=SMS)
    plans = {seed: random_plan(seed) for seed in range(seeds)}
    times = {seed: record(run, seed, plan) for seed, plan in plans.items()}
    report = run.save(folder / "toy.sqlite")
    findings = product.frame("diagnose", report, by="query,cause", iteration=0)
    found = findings.select("query", "cause", "critical_ns", "at_most_ns").rows()
    times_of_cause = {(query, cause): (on_path, active) for query, cause, on_path, active in found}
    rows = product.frame("whatif", report, by="query,cause", cause=CAUSES, faster=2, iteration=0)
    assert len(rows) == seeds * len(CAUSES)
    for seed, cause, predicted, error in rows.select("query", "cause", "saved_pct", "replay_error_pct").rows():
        saved = 100 * (1 - Engine(plans[seed], faster=cause).run() / times[seed])
        on_path, active = (100 * time / MS / times[seed] for time in times_of_cause[seed, cause])
        yield Trial(cause, saved, predicted, on_path, active, error)


def ninetieth(errors):
    return statistics.quantiles(errors, n=10)[-1]


def test_simulated_queries_that_are_run_again(tmp_path):
    found = list(trials(60, tmp_path))
    errors = [trial.error for trial in found]
    assert statistics.mean(errors) <= 1
    assert ninetieth(errors) <= 3
    assert statistics.mean(errors) < statistics.mean(trial.error_of_the_path for trial in found) / 1.5
    assert ninetieth([abs(trial.replay_error) for trial in found]) < 0.1
    for cause in CAUSES:  # so that predicting no gain would not do
        assert max(trial.saved for trial in found if trial.cause == cause) > 10


def runner_errors(folder):
    """For each query with Scan or Join 4 times as fast on the real runner: the replay's error, and subtraction's."""
    base = shutil.copy(ROOT / "fixtures" / "runner" / "whatif-base.sqlite", folder)
    for operator in ("Scan", "Join"):
        faster = shutil.copy(ROOT / "fixtures" / "runner" / f"whatif-{operator.lower()}.sqlite", folder)
        real = dict(product.frame("queries", faster).select("query", "median_ns").rows())
        walls = product.frame("summary", base, by="query", mean=True).filter(operator=operator)
        active = dict(walls.select("query", "wall_time_ns").rows())
        rows = product.frame("whatif", base, operator=operator, faster=4, by="query")
        for query, before, after in rows.select("query", "before_ns", "after_ns").rows():
            assert real[query] < 0.85 * before
            yield [100 * abs(guess - real[query]) / before for guess in (after, before - 0.75 * active[query])]


def test_the_real_runners_thread_pool_recorded_again(tmp_path):
    errors, errors_of_subtraction = zip(*runner_errors(tmp_path), strict=True)
    assert len(errors) == 6
    assert max(errors) <= 5
    assert sum(errors) < sum(errors_of_subtraction)


def test_a_real_thread_pool_recorded_twice(cpr, profile, tmp_path):
    """A busy machine only makes sleeps longer, so each side is its quickest iteration.

    The truth is 28% less. The scans' share of the path would say 45% less.
    """
    base, faster = (profile(tmp_path / f"{speedup}.nsys-rep", "workload_pool.py", speedup) for speedup in (1, 4))
    before, iteration = min(cpr.rows("duration_ns iteration", "queries", base, "--by", "iteration", "--warm"))
    ((real,),) = cpr.rows("min_ns", "queries", faster)
    ((predicted,),) = cpr.rows(
        "after_ns", "whatif", base, "--operator", "Scan", "--faster", 4, "--iteration", iteration
    )
    assert abs(predicted - real) <= 0.08 * before
    assert real < 0.85 * before


TOLERANCES = ["CLOCK_SKEW_NS", "PROMPT_NS", "LONG_PAUSE_NS", "WAKE_UP_NS", "WAKE_UP_SHARE"]
REPLAYED_FIXTURES = ["demo", "host", "runner/whatif-base", "runner/script", "runner/reads-piped", "runner/reads-shared"]


@pytest.mark.parametrize("name", REPLAYED_FIXTURES)
def test_halving_or_doubling_a_tolerance_of_the_graph_moves_no_prediction(fixture, monkeypatch, name):
    report = fixture(f"{name}.sqlite")

    def predictions():
        rows = product.frame("whatif", report, faster=2, use_cache=False, parquet_cache=False)
        return dict(rows.select("cause", "saved_pct").rows())

    usual = predictions()
    assert max(usual.values()) > 10
    for tolerance, factor in itertools.product(TOLERANCES, (0.5, 2)):
        value = getattr(product, tolerance)
        with monkeypatch.context() as patch:
            patch.setattr(product, tolerance, type(value)(factor * value))
            assert predictions() == pytest.approx(usual, abs=2), (tolerance, factor)


def main(seeds=300):
    with tempfile.TemporaryDirectory() as folder:
        found = list(trials(int(seeds), Path(folder)))
        on_the_runner = zip(*runner_errors(folder), strict=True)
    for method, errors in zip(("replay", "subtraction"), on_the_runner, strict=True):
        print(f"On the real runner, {method}: mean error {statistics.mean(errors):.1f}, worst {max(errors):.1f}")
    print(f"On simulated queries, subtraction's worst: {max(trial.error_of_subtraction for trial in found):.1f}")
    print("| Twice as fast | Real gain | Error | 90th percentile | Worst | Half the path's share | Subtraction |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for cause in (*CAUSES, "all"):
        chosen = [trial for trial in found if cause in (trial.cause, "all")]
        errors = [trial.error for trial in chosen]
        figures = [statistics.mean(trial.saved for trial in chosen), statistics.mean(errors), ninetieth(errors)]
        figures += [max(errors), statistics.mean(trial.error_of_the_path for trial in chosen)]
        figures.append(statistics.mean(trial.error_of_subtraction for trial in chosen))
        print(f"| {cause} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
