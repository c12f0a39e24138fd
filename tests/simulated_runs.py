"""Make cpr's own `Run` from durations, for simulations that have no time to write and read files."""

import itertools

import cpr

RECORDINGS = itertools.count()


def run_of(warm_durations, name="run"):
    """A recording of its own, with no date and no set-up. `warm_durations` maps each query to its samples."""
    records = {
        str(query): [cpr.Record(str(query), iteration, duration) for iteration, duration in enumerate(durations, 1)]
        for query, durations in warm_durations.items()
    }
    return cpr.Run(
        name,
        argument=None,
        identity=frozenset([str(next(RECORDINGS))]),
        started=None,
        ended=None,
        setup=cpr.Setup(),
        iterations=records,
        samples=records,
        failed={},
    )
