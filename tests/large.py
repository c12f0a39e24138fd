"""Large synthetic inputs for the benchmark. Each `write_` function takes a path and a size."""

import random
import sqlite3
import string
from contextlib import closing
from datetime import timedelta

from builder import API, CALL_CHAINS, KERNEL, KINDS, MEMCPY, METRICS, NVTX, OS_CALLS, SAMPLES, Run
from synthetic import MIB, MS, OPERATORS, US
from synthetic_results import FIRST_NIGHT, noisy_iterations, results_line, results_text, setup_fields

QUERIES = 22
ITERATIONS = 3
WINDOWS = QUERIES * ITERATIONS


def repeat_rows(path, run, table, times, steps, only="TRUE"):
    """Have SQLite copy the rows that `run` saved in a table, which is far faster than making them in Python.

    The rows end up there `times` times. `steps` maps a column to what each further copy adds to it. `only` is an SQL
    condition on the rows to copy.
    """
    saved = f"rowid <= {len(run.rows[table])}"
    columns = run.columns(table)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("PRAGMA synchronous = OFF")
        for copy in range(1, times):
            values = [f"[{name}] + {steps[name] * copy}" if name in steps else f"[{name}]" for name in columns]
            database.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {table} WHERE {saved} AND {only}")


# ---- A suite with many kernels

KERNELS_PER_OPERATOR = 30
WORKER_THREADS = (2, 3, 4, 5)
KVIKIO_THREAD = 9
FRAMES_PER_SAMPLE = 20
SAMPLED_FUNCTIONS = 500


def add_operator(run, rng, thread, start):
    """Add a random operator that allocates before each launch and waits at the end. Returns when it stops waiting.

    As on a real GPU, most kernels have a gap before them, which is what makes `idle` and `queries` costly.
    """
    name = rng.choice(list(OPERATORS))
    operator = OPERATORS[name]
    if name == "Scan":
        run.read(start + 10, 4 * MIB, thread=thread)
        run.range("task", start + 20, start + 900, domain="libkvikio", thread=KVIKIO_THREAD)
        run.copy(start + 30, 80 * US, 4 * MIB, thread=KVIKIO_THREAD)

    launched = start
    stream_free_at = start
    for _ in range(KERNELS_PER_OPERATOR):
        launched += rng.randrange(20 * US, 60 * US)
        took = rng.randrange(US, 6 * US)
        kernel = rng.choice(list(operator.kernels))
        kernel_start = max(stream_free_at, launched + 4 * US)
        run.call("cudaMallocFromPoolAsync_v11020", launched - US, launched - 100, thread=thread)
        run.kernel(kernel, launched, took, start=kernel_start, thread=thread, stream=thread)
        stream_free_at = kernel_start + took

    run.sync(launched + US, stream_free_at, thread=thread)
    run.range(operator.function, start + 5, stream_free_at + US, domain="libcudf", thread=thread)
    run.range(name, start, stream_free_at + 2 * US, thread=thread)
    return stream_free_at


def add_first_window(run, kernels):
    """Add one window's share of that many kernels, in operators that the threads take in turn. Returns its length."""
    rng = random.Random(0)
    free_at = dict.fromkeys(WORKER_THREADS, 100 * US)
    operators = max(kernels // (WINDOWS * KERNELS_PER_OPERATOR), 1)
    for number in range(operators):
        thread = WORKER_THREADS[number % len(WORKER_THREADS)]
        free_at[thread] = add_operator(run, rng, thread, free_at[thread]) + 20 * US
    return max(free_at.values())


def save_suite(path, run, window_ns):
    """Save a run that holds the events of one window, with its ranges and CUDA events repeated in every window."""
    last_work_row = len(run.rows[NVTX])
    for number in range(WINDOWS):
        query, iteration = divmod(number, ITERATIONS)
        run.window(query, iteration, number * window_ns, (number + 1) * window_ns - 1)
    # NVIDIA's script finds the event types by these names.
    run.add("ENUM_NSYS_EVENT_TYPE", id=KINDS["push"], name="NvtxPushPopRange", label="NvtxPushPopRange")
    run.add("ENUM_NSYS_EVENT_TYPE", id=KINDS["domain"], name="NvtxDomainCreate", label="NvtxDomainCreate")
    run.save(path)

    steps = {"start": window_ns, "end": window_ns, "correlationId": run.correlations[1]}
    work_ranges = f"eventType != {KINDS['domain']} AND rowid <= {last_work_row}"
    repeat_rows(path, run, NVTX, WINDOWS, steps, only=work_ranges)
    for table in (API, KERNEL, MEMCPY):
        if table in run.rows:  # a tiny window can have no scan, and so no copies
            repeat_rows(path, run, table, WINDOWS, steps)


def write_suite(path, kernels):
    """An export of 22 queries of 3 iterations, with about that many kernels."""
    run = Run()
    window_ns = add_first_window(run, kernels)
    save_suite(path, run, window_ns)


def add_deep_sample(run, rng, at, thread):
    """Add a CPU sample with a call chain of random functions."""
    innermost, *callers = (f"cudf::function_{rng.randrange(SAMPLED_FUNCTIONS)}()" for _ in range(FRAMES_PER_SAMPLE))
    run.sample(at, innermost, module="/usr/lib/libcudf.so", thread=thread)
    innermost_frame = run.rows[CALL_CHAINS][-1]
    for depth, caller in enumerate(callers, start=1):
        run.add(CALL_CHAINS, **innermost_frame | {"stackDepth": depth, "symbol": run.string(caller)})


def write_sampled_suite(path, samples):
    """The export of `write_suite` with about that many kernels, and as many CPU samples and OS calls."""
    run = Run()
    window_ns = add_first_window(run, kernels=samples)
    rng = random.Random(0)
    samples_per_window = max(samples // WINDOWS, 1)
    for number in range(samples_per_window):
        at = number * window_ns // samples_per_window
        thread = rng.choice(WORKER_THREADS)
        add_deep_sample(run, rng, at, thread)
        run.os_call(rng.choice(("pthread_mutex_lock", "pread", "ioctl")), at, at + 2 * US, thread=thread)
    save_suite(path, run, window_ns)

    steps = {"start": window_ns, "end": window_ns, "id": samples_per_window}
    for table in (SAMPLES, CALL_CHAINS, OS_CALLS):
        repeat_rows(path, run, table, WINDOWS, steps)


# ---- GPU metrics

METERED_KERNELS = 200_000
GAUGES = ("DRAM Read Bandwidth", "DRAM Write Bandwidth", "SM Issue", "PCIe RX Throughput", "PCIe TX Throughput")
METRIC_NAMES = (*GAUGES, *(f"Unused {number}" for number in range(9)))  # nsys samples about 14


def write_metered_suite(path, rows):
    """The export of `write_suite`, with about that many rows of GPU metrics."""
    run = Run()
    window_ns = add_first_window(run, METERED_KERNELS)
    period_ns = max(window_ns * WINDOWS * len(METRIC_NAMES) // rows, 1)
    for name in METRIC_NAMES:
        run.metric(f"{name} [Throughput %]", range(0, window_ns, period_ns), 30)
    save_suite(path, run, window_ns)
    repeat_rows(path, run, METRICS, WINDOWS, {"timestamp": window_ns})


# ---- A script with many collects

COLLECTS_OF_A_KIND = 10


def write_script(path, collects):
    """An export with no iterations marked, in which each kind of collect scans a table of its own."""
    run = Run()
    rng = random.Random(0)
    tables = ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(max(collects // COLLECTS_OF_A_KIND, 1))]
    for number, table in enumerate(tables * COLLECTS_OF_A_KIND):
        start = number * 3 * MS
        run.range("ConvertIR", start, start + 50 * US).range("ExecuteIR", start + 60 * US, start + 2 * MS)
        run.range(f"ParquetScanTask: data/{table}.parquet", start + 70 * US, start + 300 * US, thread=2)
        run.range("Scan", start + 80 * US, start + 290 * US, thread=2)
        run.range("GroupBy", start + 310 * US, start + 1900 * US, thread=2)
        for launch in range(5):
            run.kernel("reduce", start + (320 + 300 * launch) * US, rng.randrange(200 * US, 280 * US), thread=2)
        run.sync(start + 1600 * US, start + 1890 * US, thread=2)
    run.save(path)


# ---- Many live allocations

ALLOCATIONS_PER_WINDOW = 24


def write_leak(path, windows):
    """An export in which each window allocates and nothing is freed, so that live allocations grow with the windows."""
    run = Run()
    for number in range(windows):
        start = number * MS
        iteration, query = divmod(number, QUERIES)
        run.window(query, iteration, start, start + 900 * US)
        run.range("Join", start + 10 * US, start + 800 * US)
        for position in range(ALLOCATIONS_PER_WINDOW):
            at = start + (position + 1) * 20 * US
            run.allocate(at, address=at, size=4096)
    run.save(path)


# ---- A plan that runs on many threads

PLAN = ("Scan", "Filter", "Select", "GroupBy")  # each node is the child of the next; its id is its position
CHUNKS_PER_THREAD = 10
LOG_CLOCK_OFFSET = 600_000 * MS  # the log's clock is ahead of the report's


def plan_entry():
    """The log entry that holds `PLAN`."""
    nodes = {}
    for node, name in enumerate(PLAN):
        children = [str(node - 1)] if node else []
        nodes[str(node)] = {"id": str(node), "type": name, "children": children, "properties": {}}
    return {"scope": "plan", "plan": {"roots": [str(len(PLAN) - 1)], "nodes": nodes}}


def evaluation_entry(node, start, end):
    """The log entry of a node's evaluation, given its times on the report's clock."""
    return {
        "scope": "evaluate_ir_node",
        "type": PLAN[node],
        "actor_ir_type": PLAN[node],
        "actor_ir_id": node,
        "process": 1,
        "start": LOG_CLOCK_OFFSET + start,
        "stop": LOG_CLOCK_OFFSET + end,
    }


def add_plan_thread(run, rng, thread, start, entries):
    """Add a thread that takes its chunks through `PLAN`, and log them in `entries`. Returns when it ends.

    All threads keep in step, and an entry is wider than its range, as when threads wait for the GIL. So each entry
    encloses the ranges of many threads, which is the hard case for pairing them.
    """
    slot_ns = 5 * MS
    slot_start = start
    for _chunk in range(CHUNKS_PER_THREAD):
        for node, name in enumerate(PLAN):
            range_start = slot_start + MS + rng.randrange(200 * US)
            range_end = range_start + 2 * MS
            run.range(name, range_start, range_end, thread=thread)
            run.kernel("for_each_kernel", range_start + 10 * US, 2 * US, thread=thread, stream=thread)
            entries.append(evaluation_entry(node, range_start - rng.randrange(MS), range_end + rng.randrange(MS)))
            slot_start += slot_ns
    return slot_start


def write_threaded_plan(path, threads):
    """An export of one query whose operators run on that many threads at once.

    Its results file, with the plan and the traces, has the same name with the suffix `.jsonl`.
    """
    run = Run()
    rng = random.Random(0)
    records = []
    start = 0
    for iteration in range(ITERATIONS):
        entries = [plan_entry()]
        end = max(add_plan_thread(run, rng, thread, start, entries) for thread in range(2, 2 + threads))
        run.window(1, iteration, start, end)
        seconds = (end - start) / 1e9
        records.append({"query": 1, "iteration": iteration, "duration": seconds, "traces": entries})
        start = end + MS
    run.save(path)
    path.with_suffix(".jsonl").write_text(results_text({}, records={1: records}))


# ---- Long results files


def suite_durations(rng, factor):
    """The iterations' times of each of 22 queries, in ms. The higher a query's number, the longer it takes."""
    return {query: noisy_iterations(100 * query * factor, rng, drift=0.015) for query in range(1, QUERIES + 1)}


def write_history(path, runs):
    """A results file of nightly runs. Halfway through, a new Polars makes every query 15% slower."""
    rng = random.Random(0)
    lines = []
    for night in range(runs):
        upgraded = night >= runs // 2
        durations = suite_durations(rng, factor=1.15 if upgraded else 1)
        setup = setup_fields(polars="1.43.0" if upgraded else "1.42.1")
        lines.append(results_line(durations, FIRST_NIGHT + timedelta(days=night), **setup))
    path.write_text("".join(lines))


def write_sweep(path, runs):
    """A results file of runs that cycle through 50 set-ups of two settings. Each has a random effect."""
    rng = random.Random(0)
    setups = []
    for io_tasks in (1, 2, 4, 8, 16):
        for step in range(1, 11):
            setups.append(setup_fields(io_tasks=io_tasks, partition_size=step * 250_000_000))
    factors = [rng.uniform(0.8, 1.2) for _ in setups]
    lines = []
    for number in range(runs):
        choice = number % len(setups)
        durations = suite_durations(rng, factors[choice])
        lines.append(results_line(durations, FIRST_NIGHT + timedelta(minutes=number), **setups[choice]))
    path.write_text("".join(lines))
