"""Read the critical path and the predictions of a run that was written in ms."""

import itertools

from builder import MS, InMs


def one_iteration(took, sms=None):
    """An empty run of one window, which begins at 0."""
    run = InMs().window(1, 0, 0, took)
    return run.gpu(0, "A100", sms=sms) if sms else run


def chain(cpr, *words):
    """The critical path as pairs of a name and its time in ms. Launches, which take 1 ns, are left out.

    The name is that of the kernel, copy or call, or else the operator's, or else the cause's.
    """
    rows = [row for row in cpr.json("timeline", *words, "--path") if row["duration_ns"] > 100]
    steps = itertools.groupby(rows, lambda row: row["name"] or row["operator"] or row["cause"])
    return [(name, round(sum(row["duration_ns"] for row in parts) / MS, 2)) for name, parts in steps]


def after(cpr, report, *work, faster=2):
    """The time in ms that is predicted with some work faster. The unchanged replay must match the recording."""
    ((after_ns, error),) = cpr.rows("after_ns replay_error_pct", "whatif", report, *work, "--faster", faster)
    assert abs(error) < 0.01
    return round(after_ns / MS, 2)
