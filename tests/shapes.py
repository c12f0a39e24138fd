"""Exports of awkward shapes, for the benchmark. Each has a great many of one thing, and little else."""

from collections.abc import Callable
from typing import NamedTuple

from builder import API, KERNEL, NVTX, Run
from large import ITERATIONS, WINDOWS, repeat_rows

SCAN_SLOT = 100  # the time that `add_scan` needs, in ns
BATCH = 1000  # the events that Python makes, where SQLite repeats them


def add_scan(run, start, **where):
    """Add a scan with one read and one kernel."""
    run.range("Scan", start + 1, start + 90, **where)
    run.read(start + 2, 1000, **where)
    run.kernel("decode", start + 10, 50, **where)


def write_callbacks(path, count):
    """One scan, and the ranges of curl's callbacks, which cpr must drop before they reach Python."""
    callback_bytes = 16384
    run = Run()
    add_scan(run, 0)
    for at in range(BATCH):
        run.transfer("detail::callback_host_memory", at, callback_bytes, thread=2)
    run.save(path)
    steps = {"start": BATCH, "end": BATCH}
    repeat_rows(path, run, NVTX, count // BATCH, steps, only=f"uint64Value = {callback_bytes}")


def write_scan_labels(path, count):
    """Scans that each have a file, and so a label, to themselves."""
    run = Run()
    for number in range(count):
        start = number * SCAN_SLOT
        add_scan(run, start)
        run.range(f"SplitScan: /data/part.{number}.parquet [1/2]", start, start + 95)
    run.save(path)


def write_fused_files(path, count):
    """One scan of many files, whose long label belongs to each of 20,000 reads."""
    files = ", ".join(f"/data/part.{number}.parquet" for number in range(count))
    end = 1_000_000
    run = Run()
    run.range(f"FusedScan: {files}", 0, end)
    run.range("Scan", 1, end - 1)
    for number in range(20_000):
        run.read(2 + 10 * number, 1000)
    run.save(path)


def write_windows(path, count):
    """Windows of one scan each, four to a query."""
    run = Run()
    for number in range(count):
        start = number * SCAN_SLOT
        query, iteration = divmod(number, 4)
        add_scan(run, start)
        run.window(query, iteration, start, start + SCAN_SLOT - 1)
    run.save(path)


def write_processes(path, count):
    """Ranks that each have a GPU and run the whole suite, with 47 scans in a window."""
    run = Run()
    for process in range(1, count + 1):
        run.gpu(process, "Simulated GPU", process)
        for number in range(WINDOWS):
            start = number * 50 * SCAN_SLOT
            query, iteration = divmod(number, ITERATIONS)
            lag = process  # so that no two ranks' windows start together
            run.window(query, iteration, start + lag, start + 49 * SCAN_SLOT, process=process)
            for slot in range(1, 48):
                add_scan(run, start + slot * SCAN_SLOT, process=process)
    run.save(path)


def write_nesting(path, count):
    """200 stacks of that many ranges. Each range launches a kernel after its child has ended."""
    run = Run()
    for stack in range(200):
        stack_start = stack * 10 * count
        stack_end = stack_start + 9 * count
        for level in range(count):
            end = stack_end - 4 * level
            run.range(f"Level{level % 7}", stack_start + 4 * level, end)
            run.kernel("k", end - 1, 2)
    run.save(path)


def write_under_one_range(path, count):
    """One long range over many short ones. Its kernels are launched between them."""
    period = 10
    run = Run()
    run.range("Long", 0, period * count)
    for number in range(BATCH):
        start = number * period
        run.range("Short", start + 1, start + 5)
        run.kernel("k", start + 6, 2)
    run.save(path)
    steps = {"start": period * BATCH, "end": period * BATCH, "correlationId": BATCH}
    for table in (NVTX, API, KERNEL):
        repeat_rows(path, run, table, count // BATCH, steps, only="[end] - start < 5")  # all but the long range


class Shape(NamedTuple):
    title: str  # with a place for the size
    write: Callable  # takes a path and a size
    size: int


SHAPES = (
    Shape("{:,} kvikio callbacks", write_callbacks, 10_000_000),
    Shape("{:,} scan labels", write_scan_labels, 100_000),
    Shape("{:,} files in one scan", write_fused_files, 500),
    Shape("{:,} windows", write_windows, 10_000),
    Shape("{:,} processes", write_processes, 64),
    Shape("Ranges nested {:,} deep", write_nesting, 1000),
    Shape("One range over {:,}", write_under_one_range, 1_000_000),
)
