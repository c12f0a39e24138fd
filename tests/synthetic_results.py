"""Made-up results files, in the format of cudf-polars' benchmark runner. Nothing in them was measured."""

import itertools
import json
import random
import statistics
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

FIRST_NIGHT = datetime(2026, 1, 1, 2, tzinfo=UTC)
ITERATIONS = 4
COLD_FACTOR = 1.7  # how much longer a query's first iteration takes
DEFAULT_PARTITION_SIZE = 1_500_000_000


def iteration_record(query, iteration, duration_ms):
    """The runner's record of one iteration. A duration of None is a failure."""
    record = {"query": query, "iteration": iteration}
    if duration_ms is None:
        return record | {"status": "error"}
    return record | {"duration": round(duration_ms / 1000, 6), "status": "success"}


def results_line(durations, started, **about):
    """One run as a line of JSON.

    `durations` maps each query to its iterations' times in ms, with None for a failure. `about` adds top-level fields
    or replaces them.
    """
    records = {}
    for query, times in durations.items():
        records[query] = [iteration_record(query, iteration, ms) for iteration, ms in enumerate(times)]
    fields = {"timestamp": started.isoformat(), "query_set": "pdsh", "scale_factor": 100, "records": records}
    return json.dumps(fields | about) + "\n"


def results_text(*runs, **about):
    """A results file with one run each night. Each run is the `durations` of `results_line`."""
    lines = [results_line(run, FIRST_NIGHT + timedelta(days=night), **about) for night, run in enumerate(runs)]
    return "".join(lines)


def save_results(name, *runs, **about):
    """Write the `results_text` of some runs, and return the file's name."""
    Path(name).write_text(results_text(*runs, **about))
    return name


def setup_fields(polars="1.42.1", io_tasks=None, partition_size=DEFAULT_PARTITION_SIZE):
    """The fields in which the runner records a set-up, cut down to a few settings.

    `io_tasks` is the limit on local reads. None is the default, 2.
    """
    executor = {
        "name": "streaming",
        "cluster": "spmd",
        "target_partition_size": partition_size,
        "max_concurrent_io_tasks": {"local": io_tasks or 2, "remote": 8},
        "num_py_executors": 8,
        "kvikio_nthreads": None,
    }
    return {
        "engine_name": "cudf-polars",
        "frontend": "spmd",
        "n_workers": 1,
        "io_mode": "lukewarm",
        "versions": {"cudf_polars": {"version": "26.10.02"}, "polars": polars, "rapidsmpf": {"version": "26.10.00"}},
        "hardware": {"gpus": [{"name": "Simulated GPU", "index": 0}]},
        "config_options": {
            "config_options": {"executor": executor},
            "rapidsmpf_options": {"num_streaming_threads": "8"},
        },
    }


def noisy_iterations(warm_ms, rng, drift):
    """One query's times in one run, the cold iteration first.

    All of them move together by about `drift`, and each has 1% of noise besides.
    """
    level = warm_ms * rng.lognormvariate(0, drift)
    times = [level * rng.lognormvariate(0, 0.01) for _ in range(ITERATIONS)]
    times[0] *= COLD_FACTOR
    return times


# ---- A month of nightly runs

USUAL_MS = {1: 140, 2: 79, 3: 30, 4: 50}
POLARS_UPGRADE_NIGHT = 19


def nightly_factor(query, night):
    """How many times its usual time a query takes on a night. Nights count from 1, as the file's lines do."""
    if query == 2 and night >= POLARS_UPGRADE_NIGHT:
        return 1.15
    if query == 3 and night == 12:
        return 1.6
    if query == 4 and night >= 8:
        return 0.8
    return 1


def nights():
    """A results file of 30 nights and four queries.

    Query 2 is 15% slower from night 19, when Polars is upgraded. Query 4 is 20% faster from night 8, with no change in
    the set-up. Query 3 has one bad night.
    """
    rng = random.Random(3)
    lines = []
    for night in range(1, 31):
        durations = {}
        for query, usual_ms in USUAL_MS.items():
            durations[query] = noisy_iterations(usual_ms * nightly_factor(query, night), rng, drift=0.015)
        started = FIRST_NIGHT + timedelta(days=night - 1)
        polars = "1.43.0" if night >= POLARS_UPGRADE_NIGHT else "1.42.1"
        lines.append(results_line(durations, started, **setup_fields(polars=polars)))
    return "".join(lines)


# ---- A sweep of two settings over the demo's queries


class Trial(NamedTuple):
    """One set-up of the sweep, and its invented effect."""

    io_tasks: int | None  # None is the default
    partition_size: int
    factors: dict[int, float]  # on each query's time; a query that is left out keeps its time
    failing_query: int | None = None


TRIALS = (
    Trial(None, DEFAULT_PARTITION_SIZE, {}),
    Trial(4, DEFAULT_PARTITION_SIZE, {1: 0.56, 4: 1.12}),
    Trial(None, 750_000_000, {0: 1.15, 2: 1.2, 4: 1.15, 5: 1.4}),
    Trial(4, 750_000_000, {0: 1.15, 1: 0.6, 2: 1.2, 4: 1.27, 5: 1.4}),
    Trial(None, 3_000_000_000, {2: 1.08, 5: 0.85}),
    Trial(4, 3_000_000_000, {1: 0.56, 4: 1.12, 5: 0.85}, failing_query=2),
)


def trial_durations(trial, first_run, rng):
    """The `durations` of one run of a trial: the first run's warm medians, with the trial's effect and fresh noise."""
    durations = {}
    for query, times in first_run.items():
        _cold_ms, *warm_times = times
        warm_ms = statistics.median(warm_times) * trial.factors.get(query, 1)
        durations[query] = noisy_iterations(warm_ms, rng, drift=0.01)
    if trial.failing_query is not None:
        durations[trial.failing_query] = [None] * ITERATIONS
    return durations


def sweep(first_run):
    """A results file in which each of `TRIALS` is run twice in a row.

    `first_run` is the `durations` of a report. They are the first line as they stand, so that `--results` finds that
    report's run in the file.
    """
    rng = random.Random(0)
    lines = []
    for trial, _repeat in itertools.product(TRIALS, range(2)):
        durations = trial_durations(trial, first_run, rng) if lines else first_run
        started = FIRST_NIGHT + timedelta(minutes=len(lines))
        setup = setup_fields(io_tasks=trial.io_tasks, partition_size=trial.partition_size)
        lines.append(results_line(durations, started, **setup))
    return "".join(lines)
