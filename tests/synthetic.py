"""Simulated reports, for the demo fixtures and for tests that plant a cause. No GPU made any of them.

Times are in ns. A method that simulates a step takes the time at which it starts, and returns the time at which its
thread can go on.
"""

import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from builder import Run
from synthetic_results import COLD_FACTOR

US = 1_000
MS = 1_000_000
MIB = 1 << 20


class Operator(NamedTuple):
    function: str  # the libcudf function that it calls
    kernels: dict[str, int]  # the usual duration of each, in the order of launch


OPERATORS = {
    "Scan": Operator("read_parquet", {"decompress_kernel": 1500 * US, "decode_page_data": 2200 * US}),
    "Filter": Operator("apply_boolean_mask", {"compute_block_counts": 250 * US, "scatter_kernel": 900 * US}),
    "Select": Operator("binary_operation", {"for_each_kernel": 600 * US}),
    "Join": Operator("inner_join", {"insert_if_n": 2600 * US, "retrieve": 5200 * US, "gather_kernel": 1300 * US}),
    "GroupBy": Operator("aggregate", {"mapping_indices_kernel": 1900 * US, "single_pass_aggs_kernel": 2800 * US}),
    "Sort": Operator("sorted_order", {"block_sort_kernel": 700 * US, "merge_kernel": 1100 * US}),
}

# ---- A benchmark suite

PLANS = (  # each query's operators, in the order in which they run
    "Scan Scan Filter Join GroupBy Sort",
    "Scan Filter Select GroupBy",
    "Scan Scan Select Join Join GroupBy Sort",
    "Scan Filter Select Select GroupBy",
    "Scan Scan Join Filter Sort",
    "Scan Filter Select",
)
SCANNED_TABLES = ("lineitem", "orders")  # by a plan's first and second scan
PARTITIONS = 2  # of each rank's data
READ_BYTES = 48 * MIB
LOCAL_BYTES_PER_NS = 12
REMOTE_BYTES_PER_NS = 0.4
COPY_BYTES_PER_NS = 45
READS_AT_ONCE = 2  # a scan's default limit for local files
QUEUED_SPLITS = 8


def process_of(rank):
    return 7000 + 100 * rank


@dataclass
class Worker:
    """A thread that runs a query's plan once, on one partition of one rank's data. It has a CUDA stream to itself."""

    query: int
    rank: int
    partition: int
    scale: float  # a factor on the usual time of its reads and kernels
    free_at: int  # when it can start its next operator

    @property
    def process(self):
        return process_of(self.rank)

    @property
    def thread(self):
        return 2 + self.partition  # thread 1 is the main one

    @property
    def where(self):
        """The keywords that put an event of the builder on this thread."""
        return {"process": self.process, "thread": self.thread}


class Gpu:
    """A GPU that runs one kernel at a time."""

    def __init__(self):
        self.busy_spans = []
        self.stream_free_at = defaultdict(int)

    def book(self, stream, earliest, duration):
        """When a kernel starts: after those of its stream, in the first gap that is long enough for it."""
        start = max(earliest, self.stream_free_at[stream])
        for busy_start, busy_end in sorted(self.busy_spans):
            if busy_start < start + duration and busy_end > start:
                start = busy_end
        self.busy_spans.append((start, start + duration))
        self.stream_free_at[stream] = start + duration
        return start


class Simulation:
    """A benchmark suite on the streaming engine. Each process is a rank, with one GPU and two workers.

    `noise` is the spread of an iteration's time. The other arguments plant causes:

    - `slow` maps (query, operator) to a factor on its kernels' durations.
    - `slow_reads` is a query that reads one file from a slow remote store.
    - `queued_reads` is a query whose first table is on a slow file system, in more splits than are read at once.
    - `launch_bound` is a (query, operator) that launches many tiny kernels.
    - `lagging` is a (query, rank) that gets three times the data.
    """

    def __init__(
        self,
        seed=0,
        noise=0.02,
        processes=1,
        slow=None,
        slow_reads=None,
        launch_bound=None,
        lagging=None,
        queued_reads=None,
    ):
        self.random = random.Random(seed)
        self.queued_reads = queued_reads
        self.noise = noise
        self.slow = slow or {}
        self.slow_reads = slow_reads
        self.launch_bound = launch_bound
        self.lagging = lagging
        self.ranks = range(processes)
        self.gpus = {}  # by rank
        self.durations_ms = defaultdict(list)  # of each query's iterations, as the runner would time them
        self.run = Run()
        for rank in self.ranks:
            self.run.gpu(rank, "Simulated GPU", process_of(rank), sms=132)
            self.run.add("PROCESSES", pid=process_of(rank), name="python")

    def suite(self, queries=6, iterations=4):
        """The `Run` of a whole suite. Queries count from 0."""
        now = MS
        for query in range(queries):
            for iteration in range(iterations):
                now = self.window(query, iteration, now) + MS
        return self.run

    def window(self, query, iteration, start):
        """One iteration of a query. The main thread of rank 0 plans it and waits for all the workers."""
        self.gpus = {rank: Gpu() for rank in self.ranks}  # nothing is left running from the iteration before
        workers = self.workers(query, iteration, start + 2 * MS)
        plan = PLANS[query % len(PLANS)].split()
        for step, name in enumerate(plan):
            if query == self.queued_reads and step == 0:
                self.queued_table(workers)
                continue
            for worker in sorted(workers, key=lambda worker: worker.free_at):
                if name == "Join":
                    worker.free_at = self.shuffle(worker, worker.free_at)
                worker.free_at = self.operator(worker, step, name, worker.free_at)

        end = max(worker.free_at for worker in workers) + 400 * US
        self.run.range("ConvertIR", start + 100 * US, start + 1800 * US, process=process_of(0))
        self.run.range("ExecuteIR", start + 1900 * US, end - US, process=process_of(0))
        self.run.window(query, iteration, start, end, process=process_of(0))
        self.durations_ms[query].append((end - start) / MS)
        return end

    def workers(self, query, iteration, start):
        """The workers of all ranks for one iteration. They share its noise."""
        scale = self.random.lognormvariate(0, self.noise)
        if iteration == 0:
            scale *= COLD_FACTOR
        workers = []
        for rank in self.ranks:
            rank_scale = 3 * scale if (query, rank) == self.lagging else scale
            workers += [Worker(query, rank, partition, rank_scale, start) for partition in range(PARTITIONS)]
        return workers

    def queued_table(self, workers):
        """A scan whose splits wait for the limit on reads. The workers go on when all of them have been read."""
        first = workers[0]
        places = range(PARTITIONS, PARTITIONS + READS_AT_ONCE)
        threads = [Worker(first.query, 0, place, first.scale, first.free_at) for place in places]
        share = PARTITIONS / QUEUED_SPLITS  # of a partition's bytes and kernel time
        start = first.free_at
        for split in range(QUEUED_SPLITS):
            thread = threads[split % READS_AT_ONCE]
            start = max(thread.free_at, start) + 40 * US  # splits begin in their order
            self.run.read(start + US, int(READ_BYTES * share), took=20 * US, **thread.where)
            now = start + int(29 * MS * thread.scale * self.random.uniform(0.95, 1.05))  # nearly all of it is latency
            for kernel, usual_ns in OPERATORS["Scan"].kernels.items():
                self.launch(thread, kernel, now, usual_ns * share * thread.scale)
                now += 30 * US
            thread.free_at = max(now, self.gpus[0].stream_free_at[thread.thread]) + 70 * US
            self.run.sync(now, thread.free_at - 60 * US, **thread.where)
            self.run.range("Scan", start, thread.free_at, **thread.where)
            label = f"ParquetScanTask: /nfs/lineitem.parquet [{split + 1}/{QUEUED_SPLITS}]"
            self.run.range(label, start - US, thread.free_at + US, **thread.where)
        for worker in workers:
            worker.free_at = max(thread.free_at for thread in threads) + 40 * US

    def shuffle(self, worker, start):
        """The partitioning before a join, which is outside every operator."""
        self.launch(worker, "copy_partitions", start + US, 800 * US * worker.scale)
        self.run.range("partition_and_pack", start, start + 50 * US, domain="rapidsmpf", **worker.where)
        return start + 60 * US

    def operator(self, worker, step, name, start):
        """The operator at a step of the plan. It reads if it is a scan, launches its kernels and waits for them."""
        remote = worker.query == self.slow_reads and step == 0 and worker.partition == 0
        now = start + 40 * US
        if name == "Scan":
            now = self.read(worker, remote, now)
        now = self.launch_kernels(worker, name, now)

        kernels_end = self.gpus[worker.rank].stream_free_at[worker.thread]
        synced = max(now, kernels_end) + 10 * US
        end = synced + 60 * US
        self.run.sync(now, synced, **worker.where)
        self.run.range(OPERATORS[name].function, start + 20 * US, synced + US, domain="libcudf", **worker.where)
        self.run.range(name, start, end, **worker.where)
        if name == "Scan":
            store = "s3://tpch" if remote else "/data"
            path = f"{store}/{SCANNED_TABLES[step]}/part.{worker.partition}.parquet"
            self.run.range(f"SplitScan: {path} [1/1]", start - US, end + US, **worker.where)
        return end + 40 * US

    def read(self, worker, remote, start):
        """A read that the worker hands to one of kvikio's threads, and the copy of its bytes to the GPU."""
        method = "RemoteHandle::pread" if remote else "FileHandle::pread"
        bytes_per_ns = REMOTE_BYTES_PER_NS if remote else LOCAL_BYTES_PER_NS
        arrived = start + int(READ_BYTES / bytes_per_ns * worker.scale)
        copy_ns = READ_BYTES // COPY_BYTES_PER_NS
        end = arrived + copy_ns
        kvikio_thread = worker.thread + 10
        in_kvikio = {"process": worker.process, "thread": kvikio_thread}

        self.run.transfer(method, start, READ_BYTES, took=20 * US, **worker.where)
        self.run.copy(arrived - US, copy_ns, READ_BYTES, stream=kvikio_thread, **in_kvikio)
        if not remote:  # kvikio's default back end for remote reads does not use the thread pool
            self.run.range("task", start + 30 * US, end, domain="libkvikio", **in_kvikio)
        return end

    def launch_kernels(self, worker, name, start):
        """All of an operator's launches. The thread does not wait for the kernels."""
        now = start
        if (worker.query, name) == self.launch_bound:
            for _ in range(120):
                self.launch(worker, "for_each_kernel", now, 3 * US)
                now += int(190 * US * worker.scale)
        slowdown = self.slow.get((worker.query, name), 1)
        for kernel, usual_ns in OPERATORS[name].kernels.items():
            self.launch(worker, kernel, now, usual_ns * worker.scale * slowdown)
            now += 30 * US
        return now

    def launch(self, worker, kernel, launched, duration):
        """Record a launch, and its kernel as soon as the GPU has room for it."""
        took = int(duration)
        start = self.gpus[worker.rank].book(worker.thread, launched + 6 * US, took)
        full_name = f"cudf::detail::{kernel}(int*)"
        self.run.kernel(full_name, launched, took, start=start, stream=worker.thread, **worker.where)


# ---- A program that is not cudf-polars


def rule_runner():
    """The `Run` of a generated Datalog runner. Only the demangled kernel names say which rule ran."""
    rule_weights = {"Reach": 9, "SameGeneration": 23, "Edge": 1}
    phase_durations = {"count": 40 * US, "materialize": 95 * US}
    run = Run()
    now = MS
    for turn in range(1, 9):  # each turn has more facts to join
        turn_start = now
        for rule, weight in rule_weights.items():
            for phase, duration in phase_durations.items():
                took = duration * weight * turn
                run.kernel(f"JitRunner_{rule}::kernel_{phase}(View const*)", now + US, took)
                now += took + 20 * US
        run.range("join_pipeline", turn_start, now, domain="default")
    return run


# ---- Queries in which the host takes the time

WORKER_THREAD = 2
SECOND_WORKER_THREAD = 3
SPILL_THREAD = 4
PAGE_FAULT = 2  # as a cause of migration


class HostBoundIteration:
    """Adds one iteration of `host_bound` to a run."""

    def __init__(self, run, query, iteration):
        self.run = run
        self.query = query
        self.iteration = iteration
        self.live_addresses = []

    def window(self, start):
        """A scan, the query's own middle part and a sort. All memory is freed at the end."""
        now = self.operator("Scan", start, allocating_ns=300 * US, size=1500 * MIB, kernel_ns=6 * MS)
        self.run.read(start + 10 * US, 400 * MIB, thread=WORKER_THREAD)
        if self.query == 1:
            now = self.contending_joins(now)
        else:
            now = self.faulting_group_by(now)
            now = self.spill(now)
            now = self.blocking_filter(now)
        now = self.operator("Sort", now, allocating_ns=200 * US, size=300 * MIB, kernel_ns=2 * MS)

        for position, address in enumerate(self.live_addresses):
            self.run.free(now + position * US, address)
        self.run.window(self.query, self.iteration, start, now + 100 * US)
        return now + MS

    def operator(self, name, start, *, allocating_ns, size, kernel_ns, thread=WORKER_THREAD):
        """An operator that allocates, launches its longest kernel and waits for it."""
        operator = OPERATORS[name]
        address = thread << 40 | start  # no other allocation has it
        self.run.allocate(start + 50 * US, address, size, took=allocating_ns, thread=thread)
        self.live_addresses.append(address)

        cold = self.iteration == 0
        launched = start + allocating_ns + 100 * US
        loaded = launched + 9 * MS if cold else launched
        kernel = max(operator.kernels, key=operator.kernels.get)
        self.run.call("cudaLaunchKernel_v7000", launched, loaded + 8 * US, thread=thread)
        self.run.kernel(kernel, "again", kernel_ns, start=loaded + 10 * US, thread=thread)
        if cold:
            self.run.loading(launched + US, loaded, thread=thread)

        synced = loaded + kernel_ns + 20 * US
        self.run.sync(loaded + 9 * US, synced, thread=thread)
        self.run.range(name, start, synced + 200 * US, thread=thread)
        self.run.range(operator.function, start + 20 * US, synced + US, domain="libcudf", thread=thread)
        return synced + 300 * US

    def contending_joins(self, start):
        """Two joins that are in the allocator at the same time. The one that starts later ends 4 ms later."""
        size = 2600 * MIB
        self.operator(
            "Join", start + 2 * MS, allocating_ns=29 * MS, size=size, kernel_ns=4 * MS, thread=SECOND_WORKER_THREAD
        )
        first_end = self.operator("Join", start, allocating_ns=24 * MS, size=size, kernel_ns=7 * MS)
        return first_end + 4 * MS

    def faulting_group_by(self, start):
        """An aggregation whose kernel faults on managed memory."""
        end = self.operator("GroupBy", start, allocating_ns=500 * US, size=900 * MIB, kernel_ns=12 * MS)
        self.run.migration(end - 9 * MS, 3 * MS, 64 * MIB, cause=PAGE_FAULT)
        return end

    def spill(self, start):
        """A spill that frees the oldest allocation."""
        end = start + 14 * MS
        self.run.spill(start, end, 1200 * MIB, thread=SPILL_THREAD)
        self.run.free(end - MS, self.live_addresses.pop(0), thread=SPILL_THREAD)
        return end

    def blocking_filter(self, start):
        """A filter that spends nearly all its time in the call that copies 4 bytes to pageable memory."""
        end = start + 6 * MS
        device_to_pageable = (2, 2, 0)  # the kinds of the copy, its source and its destination
        self.run.range("Filter", start, end, thread=WORKER_THREAD)
        self.run.call("cudaMemcpyAsync_v3020", start + 100 * US, end - 100 * US, thread=WORKER_THREAD)
        self.run.copy("again", 2 * US, 4, start=end - 200 * US, kinds=device_to_pageable, thread=WORKER_THREAD)
        return end


def host_bound():
    """The `Run` of two queries in which the host takes the time, recorded with allocation events.

    In query 1, two threads contend in the allocator. Query 2 faults on managed memory, spills, and blocks in a small
    copy. Kernels are loaded in the cold iterations.
    """
    run = Run()
    run.gpu(0, "Simulated GPU", sms=132)
    run.add("PROCESSES", pid=1, name="python")
    now = MS
    for query in (1, 2):
        for iteration in range(3):
            now = HostBoundIteration(run, query, iteration).window(now)
    return run
