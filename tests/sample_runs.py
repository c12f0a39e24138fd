"""Small runs that the tests of several topics share."""

import itertools

from builder import Run
from synthetic import Simulation


def ordinary():
    """A run with something for every command."""
    run = Simulation(processes=2).suite(2, 3).window("2b", 0, -9, -1)
    return run.allocate(-5, 1, 1).sample(-4, "memcpy").os_call("pread", -3, -2)


RUNS = {
    "ordinary": ordinary,
    "empty": Run,
    "no CUDA": lambda: Run().window(0, 0, 0, 9).range("Scan", 1, 5),
    "no NVTX": lambda: Run().kernel("k", 0, 5).copy(1, 2, 3),
}


START_TIMES = itertools.count()


def suite(*queries, gpu="A100", joins=1, extra=None):
    """Each query is its durations. A Scan takes the first 100 ns, Joins take the rest, and None is a crash.

    Each call gives a recording with a start of its own, since the gate never passes a copy of its base.
    """
    run = Run(utc=next(START_TIMES)).gpu(0, gpu)
    now = 0
    for query, durations in enumerate(queries):
        for iteration, duration in enumerate(durations):
            run.window(query, iteration, now, duration and now + duration).range("Scan", now, now + 100)
            run.read(now, 1024 * joins)
            for part in range(joins if duration else 0):
                start = now + 100 + part * (duration - 100) // joins
                run.range("Join", start, start + (duration - 100) // joins).kernel(extra or "probe", start, 50)
            now += 10_000
    return run


STEADY = [5000, 1000, 1000, 1000]
SLOW = [5000, 1500, 1500, 1500]
