"""Large synthetic exports for the benchmark. Each function writes one, of a given size, to a path."""

import random
import sqlite3
from contextlib import closing

from builder import API, KERNEL, MEMCPY, NVTX, Run
from synthetic import OPERATORS, US, results_text


def repeat(path, run, table, times, steps, where="1"):
    """Have SQLite copy a saved table's rows, each time adding a step to some columns."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("PRAGMA synchronous = OFF")
        for number in range(1, times):
            values = ", ".join(
                f"[{key}] + {steps[key] * number}" if key in steps else key for key in run.columns(table)
            )
            database.execute(
                f"INSERT INTO {table} SELECT {values} FROM {table} WHERE rowid <= {len(run.rows[table])} AND {where}"
            )


def big_window(calls):
    """One window of operator calls on four threads, each call with 30 kernels and twice as many CUDA calls.

    As on a real GPU, most kernels have a gap before them, which is what makes `idle` and `queries` costly.
    """
    run, choose, clocks = Run(), random.Random(0), dict.fromkeys(range(2, 6), 100 * US)
    for call in range(calls):
        name, thread = choose.choice(list(OPERATORS)), 2 + call % 4
        function, kernels = OPERATORS[name]
        start = now = busy = clocks[thread]
        if name == "Scan":
            run.read(now + 10, 4 << 20, thread=thread).range("task", now + 20, now + 900, domain="libkvikio", thread=9)
            run.copy(now + 30, 80 * US, 4 << 20, thread=9)
        for _ in range(30):
            now, took = now + choose.randrange(20 * US, 60 * US), choose.randrange(US, 6 * US)
            busy = max(busy, now + 4 * US) + took
            run.call("cudaMallocFromPoolAsync_v11020", now - US, now - 100, thread=thread)
            run.kernel(choose.choice(list(kernels)), now, took, start=busy - took, thread=thread, stream=thread)
        run.sync(now + US, busy, thread=thread).range(function, start + 5, busy + US, domain="libcudf", thread=thread)
        run.range(name, start, busy + 2 * US, thread=thread)
        clocks[thread] = busy + 20 * US
    return run, max(clocks.values())


def big_run(path, kernels):
    """22 queries of 3 iterations with about that many kernels: one window, which SQLite repeats."""
    run, length = big_window(max(kernels // (66 * 30), 1))
    for number, name in ((59, "NvtxPushPopRange"), (75, "NvtxDomainCreate")):  # the original script needs these
        run.add("ENUM_NSYS_EVENT_TYPE", id=number, name=name, label=name)
    for number in range(66):
        run.window(number // 3, number % 3, number * length, (number + 1) * length - 1)
    run.save(path)
    steps = {"start": length, "end": length, "correlationId": run.correlations[1]}
    repeat(path, run, NVTX, 66, steps, f"eventType != 75 AND rowid <= {len(run.rows[NVTX]) - 66}")
    for table in (API, KERNEL, MEMCPY):
        repeat(path, run, table, 66, steps)


def year_of_nights(path):
    noise = random.Random(0).lognormvariate
    runs = ({query: [100 * noise(0, 0.02) for _ in range(4)] for query in range(22)} for _ in range(365))
    path.write_text(results_text(*runs))


def scan(run, start, **where):
    run.range("Scan", start + 1, start + 90, **where).read(start + 2, 1000, **where)
    return run.kernel("decode", start + 10, 50, **where)


def callbacks(path, count):
    run = scan(Run(), 0)
    for at in range(1000):
        run.transfer("detail::callback_host_memory", at, 16384, thread=2)
    repeat(run.save(path), run, NVTX, count // 1000, {"start": 1000, "end": 1000}, "uint64Value = 16384")


def scan_labels(path, count):
    run = Run()
    for at in range(count):
        scan(run, 100 * at).range(f"SplitScan: /data/part.{at}.parquet [1/2]", 100 * at, 100 * at + 95)
    run.save(path)


def fused_files(path, count):
    run = Run().range("FusedScan: " + ", ".join(f"/data/part.{at}.parquet" for at in range(count)), 0, 10**6)
    run.range("Scan", 1, 10**6 - 1)
    for at in range(20_000):
        run.read(2 + 10 * at, 1000)
    run.save(path)


def windows(path, count):
    run = Run()
    for at in range(count):
        scan(run, 100 * at).window(at // 4, at % 4, 100 * at, 100 * at + 99)
    run.save(path)


def processes(path, count):
    run = Run()
    for process in range(1, count + 1):
        run.gpu(process, "Simulated GPU", process)
        for at in range(66):
            run.window(at // 3, at % 3, 5000 * at + process, 5000 * at + 4900, process=process)
            for step in range(1, 48):
                scan(run, 5000 * at + 100 * step, process=process)
    run.save(path)


def depth(path, count):
    run = Run()
    for start in range(0, 200 * 10 * count, 10 * count):
        for level in range(count):
            run.range(f"Level{level % 7}", start + 4 * level, start + 9 * count - 4 * level)
            run.kernel("k", start + 9 * count - 4 * level - 1, 2)
    run.save(path)


def under_one_range(path, count):
    run = Run().range("Long", 0, 10 * count)
    for at in range(1000):
        run.range("Short", 10 * at + 1, 10 * at + 5).kernel("k", 10 * at + 6, 2)
    run.save(path)
    for table in (NVTX, API, KERNEL):
        steps = {"start": 10_000, "end": 10_000, "correlationId": 1000}
        repeat(path, run, table, count // 1000, steps, "[end] - start < 5")


SHAPES = {
    "kvikio callbacks": (callbacks, 10_000_000),
    "scan labels": (scan_labels, 100_000),
    "files in one scan": (fused_files, 500),
    "windows": (windows, 10_000),
    "processes": (processes, 64),
    "levels of nesting": (depth, 1000),
    "ranges under one": (under_one_range, 1_000_000),
}
