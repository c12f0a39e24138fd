"""Simulated runs, for the demo fixtures and for tests that plant a cause. No GPU made any of them."""

import itertools
import json
import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from builder import Run

US, MS = 1_000, 1_000_000
OPERATORS = {  # the libcudf function, and the usual time of each of its kernels
    "Scan": ("read_parquet", {"decompress_kernel": 1500 * US, "decode_page_data": 2200 * US}),
    "Filter": ("apply_boolean_mask", {"compute_block_counts": 250 * US, "scatter_kernel": 900 * US}),
    "Select": ("binary_operation", {"for_each_kernel": 600 * US}),
    "Join": ("inner_join", {"insert_if_n": 2600 * US, "retrieve": 5200 * US, "gather_kernel": 1300 * US}),
    "GroupBy": ("aggregate", {"mapping_indices_kernel": 1900 * US, "single_pass_aggs_kernel": 2800 * US}),
    "Sort": ("sorted_order", {"block_sort_kernel": 700 * US, "merge_kernel": 1100 * US}),
}
PLANS = (
    "Scan Scan Filter Join GroupBy Sort",
    "Scan Filter Select GroupBy",
    "Scan Scan Select Join Join GroupBy Sort",
    "Scan Filter Select Select GroupBy",
    "Scan Scan Join Filter Sort",
    "Scan Filter Select",
)
FILES = ("lineitem", "orders")


class Simulation:
    """A benchmark suite. Each process has one GPU, and two threads that each run the plan on a part of the data.

    Causes to plant: `slow` maps (query, operator) to a factor on its kernels, `slow_reads` is a query that reads one
    file from a slow store, `launch_bound` is a (query, operator) that launches tiny kernels, and `lagging` is a
    (query, rank) that gets three times the data.
    """

    def __init__(self, seed=0, noise=0.02, processes=1, slow=None, slow_reads=None, launch_bound=None, lagging=None):
        self.run, self.random, self.noise = Run(), random.Random(seed), noise
        self.slow, self.slow_reads, self.launch_bound, self.lagging = slow or {}, slow_reads, launch_bound, lagging
        self.booked = {7000 + 100 * rank: [] for rank in range(processes)}
        self.stream_free = defaultdict(int)
        for rank, process in enumerate(self.booked):
            self.run.gpu(rank, "Simulated GPU", process).add("PROCESSES", pid=process, name="python")

    def launch(self, name, now, took, where):
        """A kernel runs after those of its stream, in the first stretch in which the GPU is free for long enough."""
        stream, booked, took = tuple(where.values()), self.booked[where["process"]], int(took)
        start = max(now + 6 * US, self.stream_free[stream])
        for began, ended in sorted(booked):
            start = ended if began < start + took and ended > start else start
        self.run.kernel(f"cudf::detail::{name}(int*)", now, took, start=start, stream=where["thread"], **where)
        booked.append((start, start + took))
        self.stream_free[stream] = start + took

    def fetch(self, now, remote, scale, where):
        """A read, done on kvikio's pool, and its copy to the GPU."""
        size, pool = 48 << 20, {**where, "thread": where["thread"] + 10}
        took = int(size / (0.4 if remote else 12) * scale)
        self.run.transfer("RemoteHandle::pread" if remote else "FileHandle::pread", now, size, took=20 * US, **where)

        self.run.copy(now + took - US, size // 45, size, stream=pool["thread"], **pool)
        self.run.range("task", now + 30 * US, now + took + size // 45, domain="libkvikio", **pool)
        return now + took + size // 45

    def operator(self, query, step, name, now, scale, where):
        function, kernels = OPERATORS[name]
        start, now = now, now + 40 * US
        remote = query == self.slow_reads and step == 0 and where["thread"] == 2
        now = self.fetch(now, remote, scale, where) if name == "Scan" else now
        if (query, name) == self.launch_bound:
            for _ in range(120):
                self.launch("for_each_kernel", now, 3 * US, where)
                now += int(190 * US * scale)
        for kernel, took in kernels.items():
            self.launch(kernel, now, took * scale * self.slow.get((query, name), 1), where)
            now += 30 * US
        done = max(now, self.stream_free[tuple(where.values())]) + 10 * US
        self.run.sync(now, done, **where).range(function, start + 20 * US, done + US, domain="libcudf", **where)
        self.run.range(name, start, done + 60 * US, **where)
        if name == "Scan":
            path = f"{'s3://tpch' if remote else '/data'}/{FILES[step % 2]}/part.{where['thread'] - 2}.parquet"
            self.run.range(f"SplitScan: {path} [1/1]", start - US, done + 61 * US, **where)
        return done + 100 * US

    def shuffle(self, now, scale, where):
        self.launch("copy_partitions", now + US, 800 * US * scale, where)
        self.run.range("partition_and_pack", now, now + 50 * US, domain="rapidsmpf", **where)
        return now + 60 * US

    def window(self, query, iteration, start):
        scale = self.random.lognormvariate(0, self.noise) * (1.7 if iteration == 0 else 1)
        clocks = {(process, thread): start + 2 * MS for process in self.booked for thread in (2, 3)}
        self.booked = {process: [] for process in self.booked}
        for step, name in enumerate(PLANS[query % len(PLANS)].split()):
            for (process, thread), now in sorted(clocks.items(), key=lambda item: item[1]):
                own = scale * (3 if (query, (process - 7000) // 100) == self.lagging else 1)
                where = {"process": process, "thread": thread}
                now = self.shuffle(now, own, where) if name == "Join" else now
                clocks[process, thread] = self.operator(query, step, name, now, own, where)
        end = max(clocks.values()) + 400 * US
        self.run.range("ConvertIR", start + 100 * US, start + 1800 * US, process=7000)
        self.run.range("ExecuteIR", start + 1900 * US, end - US, process=7000)
        self.run.window(query, iteration, start, end, process=7000)
        return end

    def suite(self, queries=6, iterations=4):
        now = MS
        for query in range(queries):
            for iteration in range(iterations):
                now = self.window(query, iteration, now) + MS
        return self.run


def rule_runner():
    """A generated Datalog runner: only the demangled kernel names say which rule ran."""
    run, now = Run(), MS
    for turn in range(1, 9):
        start = now
        for rule, weight in (("Reach", 9), ("SameGeneration", 23), ("Edge", 1)):
            for phase, share in (("count", 40), ("materialize", 95)):
                took = weight * share * turn * US
                run.kernel(f"JitRunner_{rule}::kernel_{phase}(View const*)", now + US, took)
                now += took + 20 * US
        run.range("join_pipeline", start, now, domain="default")
    return run


def host_bound():
    """Two queries in which the host is what takes the time, recorded with allocation events.

    In query 1, two threads contend in the allocator. Query 2 spills, blocks in a small copy, and faults on managed
    memory. Kernels are loaded in the cold iterations.
    """
    run, now, mib = Run().gpu(0, "Simulated GPU").add("PROCESSES", pid=1, name="python"), MS, 1 << 20

    def operator(name, start, host, size, took, cold, thread=2):
        """It allocates for `host` ns, runs a kernel and waits for it. The answer is when it ends."""
        function, kernels = OPERATORS[name]
        launch, loading, where = start + host + 100 * US, 9 * MS * cold, {"thread": thread}
        run.allocate(start + 50 * US, thread << 40 | start, size * mib, took=host, **where)
        run.call("cudaLaunchKernel_v7000", launch, launch + loading + 8 * US, **where)
        run.kernel(max(kernels, key=kernels.get), "again", took, start=launch + loading + 10 * US, **where)
        if cold:
            run.loading(launch + US, launch + loading, **where)
        end = launch + loading + took + 20 * US
        run.sync(launch + loading + 9 * US, end, **where).range(name, start, end + 200 * US, **where)
        run.range(function, start + 20 * US, end + US, domain="libcudf", **where)
        live.append(thread << 40 | start)
        return end + 300 * US

    for query, iteration in itertools.product((1, 2), range(3)):
        start, cold, live = now, iteration == 0, []
        now = operator("Scan", now, 300 * US, 1500, 6 * MS, cold)
        run.read(start + 10 * US, 400 * mib, thread=2)
        if query == 1:
            operator("Join", now + 2 * MS, 29 * MS, 2600, 4 * MS, cold, thread=3)
            now = operator("Join", now, 24 * MS, 2600, 7 * MS, cold) + 4 * MS
        else:
            now = operator("GroupBy", now, 500 * US, 900, 12 * MS, cold)
            run.migration(now - 9 * MS, 3 * MS, 64 * mib, cause=2).spill(now, now + 14 * MS, 1200 * mib, thread=4)
            run.free(now + 13 * MS, live.pop(0), thread=4).range("Filter", now + 14 * MS, now + 20 * MS, thread=2)
            run.call("cudaMemcpyAsync_v3020", now + 14_100 * US, now + 19_900 * US, thread=2)
            run.copy("again", 2 * US, 4, start=now + 19_800 * US, kinds=(2, 2, 0), thread=2)
            now += 20 * MS
        now = operator("Sort", now, 200 * US, 300, 2 * MS, cold)
        for at, address in enumerate(live):
            run.free(now + at * US, address)
        run.window(query, iteration, start, now + 100 * US)
        now += MS
    return run


def results_text(*runs, **about):
    """A results file with a line for each night. A run maps queries to each iteration's ms, or None for a failure."""

    def record(query, iteration, took):
        outcome = {"status": "error"} if took is None else {"duration": round(took / 1000, 6), "status": "success"}
        return {"query": query, "iteration": iteration, **outcome}

    lines = []
    for night, run in enumerate(runs):
        records = {query: [record(query, *pair) for pair in enumerate(times)] for query, times in run.items()}
        stamp = (datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=night)).isoformat()
        lines.append(
            json.dumps({"timestamp": stamp, "query_set": "pdsh", "scale_factor": 100, "records": records} | about)
        )
    return "".join(f"{line}\n" for line in lines)


def nights():
    """A month of four queries. Query 2 is 15% slower from night 19, query 4 faster from night 8; 3 has a bad night."""
    rng = random.Random(3)

    def night(number, query, usual):
        factors = {2: 1.15 if number >= 19 else 1, 3: 1.6 if number == 12 else 1, 4: 0.8 if number >= 8 else 1}
        level = usual * factors.get(query, 1) * rng.lognormvariate(0, 0.015)
        return [level * rng.lognormvariate(0, 0.01) * (1.7 if iteration == 0 else 1) for iteration in range(4)]

    usual = {1: 140, 2: 79, 3: 30, 4: 50}
    return results_text(*({query: night(n, query, ms) for query, ms in usual.items()} for n in range(1, 31)))
