"""Recordings of a user's script, which has collects and no `Query N - Iteration M` ranges. Times are in ms."""

import itertools
from contextlib import contextmanager

from builder import InMs

HOUR = 3600 * 10**9
START_TIMES = itertools.count(1_800_000_000 * 10**9, HOUR)  # from 2027-01-15


class Script(InMs):
    """A script that is written one collect at a time. Each recording starts an hour after the last."""

    PAUSE = 5  # the script's own code, after each collect

    def __init__(self, *command, **variables):
        super().__init__(utc=next(START_TIMES))
        self.started_as(*(command or ("python", "etl.py")), **variables)

    def collect(self, paths, operator="Sort", took=20, **where):
        """Add a collect: 1 ms of planning, 4 ms of scans of some paths side by side, and an operator for the rest."""
        self.range("ConvertIR", 0, 1, **where).range("ExecuteIR", 1, took, **where)
        for thread, path in enumerate(paths.split(), 2):
            on_pool = where | {"thread": thread}
            self.range(f"ParquetScanTask: {path} [1/1]", 1, 5, **on_pool).range("Scan", 1, 5, **on_pool)
        self.range(operator, 5, took, **where | {"thread": 2})
        self.origin += took + self.PAUSE
        return self

    @contextmanager
    def annotate(self, label, domain="default", **where):
        """Put a range of the user's around some collects."""
        began = self.origin
        yield
        self.range(label, began - self.origin, -self.PAUSE, domain=domain, **where)


ORDERS = "/data/orders.parquet"
PARTS = "/data/parts.parquet"


def etl(*command, orders=20, parts=40, rounds=4, extra=False, **variables):
    """A loop of two queries, which take `orders` and `parts` ms. With `extra`, a third one comes before the loop."""
    script = Script(*command, **variables)
    for _ in range(rounds if extra else 0):
        script.collect("/data/lookup.parquet", "Distinct", 10)
    for _ in range(rounds):
        script.collect(ORDERS, "GroupBy", orders).collect(PARTS, "Sort", parts)
    return script
