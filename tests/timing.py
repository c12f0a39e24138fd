"""Measure the wall time and peak memory of commands, and print them as Markdown tables."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

# Without bytecode, the libraries take two to three times as long to import as they do for a user.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10  # the unit is bytes on macOS, and KiB on Linux
COMMANDS_PER_REFERENCE = 5


class Cost(NamedTuple):
    """What a command took. Both figures are NaN if it failed."""

    seconds: float
    peak_mib: float

    @property
    def failed(self):
        return math.isnan(self.seconds)

    def __str__(self):
        if self.failed:
            return "failed"
        decimals = 2 if self.seconds < 10 else 1
        return f"{self.seconds:.{decimals}f} s, {self.peak_mib:,.0f} MiB"


FAILED = Cost(math.nan, math.nan)


def progress(message):
    """Say something on stderr, so that stdout holds the tables alone."""
    print(message, file=sys.stderr, flush=True)


def measure(command):
    """The `Cost` of one run of a command. Its output is dropped; if it fails, its errors are shown."""
    words = " ".join(os.path.basename(word).strip().partition("\n")[0] for word in command)
    with tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=errors)
        _pid, status, usage = os.wait4(child.pid, 0)  # unlike `child.wait`, this gives the child's peak memory
        seconds = time.perf_counter() - began
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            errors.seek(0)
            progress(f"exit status {child.returncode}: {words}\n{errors.read()}")
            return FAILED
    cost = Cost(seconds, usage.ru_maxrss / MAXRSS_PER_MIB)
    progress(f"{cost!s:>20}  {words}")
    return cost


def typical(costs):
    """One `Cost` for several runs of a command: their median time and their highest peak."""
    if any(cost.failed for cost in costs):
        return FAILED
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_mib for cost in costs))


def measure_in_turns(commands, rounds, reference):
    """The typical `Cost` of each of some named commands, by name.

    Each round runs every command once, so that a slow minute of the machine does not fall on one of them alone. All
    ratios rest on the command named `reference`, so that one is run before every few of the others.
    """
    others = [name for name in commands if name != reference]
    costs = {name: [] for name in commands}
    for _ in range(rounds):
        for position, name in enumerate(others):
            if position % COMMANDS_PER_REFERENCE == 0:
                costs[reference].append(measure(commands[reference]))
            costs[name].append(measure(commands[name]))
    return {name: typical(runs) for name, runs in costs.items()}


def time_ratio(cost, reference):
    """How many times as long as a reference a command took, as text."""
    if cost.failed or reference.failed:
        return "failed"
    return f"{cost.seconds / reference.seconds:.2f}x"


def with_ratio(cost, reference):
    """A cost as text, followed by its `time_ratio`."""
    if cost.failed:
        return "failed"
    return f"{cost} ({time_ratio(cost, reference)})"


def print_table(corner, columns):
    """Print a Markdown table, with `corner` as the heading of the rows' titles.

    `columns` maps each column's heading to its cells, by row title. A cell that a column lacks is "left out".
    """
    titles = dict.fromkeys(title for cells in columns.values() for title in cells)
    print(f"| {corner} | {' | '.join(columns)} |")
    print("|---|" + "---:|" * len(columns))
    for title in titles:
        row = [str(cells.get(title, "left out")) for cells in columns.values()]
        print(f"| {title} | {' | '.join(row)} |")
    print(flush=True)
