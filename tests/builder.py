"""Write a small export from a timeline of ranges and GPU work."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

NVTX = "NVTX_EVENTS"
API = "CUPTI_ACTIVITY_KIND_RUNTIME"
KERNEL = "CUPTI_ACTIVITY_KIND_KERNEL"
MEMCPY = "CUPTI_ACTIVITY_KIND_MEMCPY"
MEMSET = "CUPTI_ACTIVITY_KIND_MEMSET"
GRAPH = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
DECOMPRESS = "CUPTI_ACTIVITY_KIND_MEM_DECOMPRESS"
SAMPLES = "COMPOSITE_EVENTS"
CALL_CHAINS = "SAMPLING_CALLCHAINS"
OS_CALLS = "OSRT_API"
SYNCHRONIZATION = "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"
CUDA_EVENT = "CUPTI_ACTIVITY_KIND_CUDA_EVENT"
METRICS = "GPU_METRICS"
METRIC_NAMES = "TARGET_INFO_GPU_METRICS"

MS = 1_000_000
NO_ID = 2**32 - 1  # CUPTI's id of no stream or event

ON_GPU = "start end deviceId contextId greenContextId streamId correlationId globalPid"
# The columns of the big tables are all there, so that rows are as wide as real ones and `nsys stats` can read them.
TABLES = {
    NVTX: "start end eventType rangeId category color text globalTid endGlobalTid textId domainId uint64Value "
    "int64Value doubleValue uint32Value int32Value floatValue jsonTextId jsonText binaryData",
    API: "start end eventClass globalTid correlationId nameId returnValue callchainId",
    KERNEL: f"{ON_GPU} demangledName shortName mangledName launchType cacheConfig registersPerThread gridX gridY "
    "gridZ blockX blockY blockZ staticSharedMemory dynamicSharedMemory localMemoryPerThread localMemoryTotal gridId",
    MEMCPY: f"{ON_GPU} bytes copyKind srcKind dstKind",
    MEMSET: f"{ON_GPU} bytes memKind",
    GRAPH: f"{ON_GPU} graphId",
}
KERNEL_SHAPE = {
    "launchType": 1,
    "cacheConfig": 1,
    "registersPerThread": 40,
    "gridX": 4096,
    "gridY": 1,
    "gridZ": 1,
    "blockX": 256,
    "blockY": 1,
    "blockZ": 1,
    "localMemoryTotal": 1 << 26,
}
KINDS = {"mark": 34, "push": 59, "start": 60, "domain": 75}  # NVTX's event types


def global_id(process, thread=0):
    """nsys's id of a thread, or without one, of a process."""
    return 1 << 48 | process << 24 | thread


def kvikio(method):
    """The label of a kvikio method's range, which is its whole signature."""
    return f"std::size_t kvikio::{method}(void*, std::size_t)"


def keys_of(rows):
    """Every key that some row has, in the order first seen."""
    return list(dict.fromkeys(key for row in rows for key in row))


def column_type(table, column):
    if column == "text":
        return "TEXT"
    if table in TABLES:
        return "INTEGER"
    return ""


class Run:
    """The events of one recording. Each method adds some and returns the run, so that calls chain.

    Times are in ns. Events are on thread 1 of process 1 unless they say otherwise. Domain and correlation ids are
    counted per process, as nsys does.
    """

    ns = 1  # in the unit of its times
    launch_delay = 2

    def __init__(self, utc=None, inline=False):
        """`utc` is when the recording began. With `inline`, labels are stored in their rows and not in `StringIds`."""
        self.inline = inline
        self.rows = defaultdict(list)  # by table
        self.strings = {}  # the id of each text
        self.domains = defaultdict(dict)  # by process, the id of each domain
        self.correlations = Counter()  # by process, the id of its latest CUDA call
        self.add("META_DATA_EXPORT", name="EXPORT_PRODUCT_VERSION", value="synthetic")
        self.add("META_DATA_EXPORT", name="EXPORT_SCHEMA_VERSION", value="3.24.8")
        if utc is not None:
            self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=utc)

    def add(self, table, **row):
        """Add a row to any table."""
        self.rows[table].append(row)
        return self

    def string(self, text):
        """The id of a text in `StringIds`, which gains it if it is new."""
        return self.strings.setdefault(text, len(self.strings))

    # ---- NVTX

    def domain(self, name, process=1):
        """The id of a domain in a process, which creates it if it is new."""
        if name == "default":
            return 0
        ids = self.domains[process]
        if name not in ids:
            ids[name] = len(ids) + 1
            creator = global_id(process, 1)
            self.add(NVTX, start=0, eventType=KINDS["domain"], text=name, globalTid=creator, domainId=ids[name])
        return ids[name]

    def range(self, label, start, end, *, domain="cudf_polars", process=1, thread=1, kind="push", **columns):
        """Add an NVTX event, by default an operator's range. An `end` of None leaves it open."""
        if self.inline:
            columns["text"] = label
        else:
            columns["textId"] = self.string(label)
        where = {"globalTid": global_id(process, thread), "domainId": self.domain(domain, process)}
        return self.add(NVTX, start=start, end=end, eventType=KINDS[kind], **where, **columns)

    def window(self, query, iteration, start, end, **where):
        """Add the benchmark runner's range around one iteration of a query."""
        return self.range(f"Query {query} - Iteration {iteration}", start, end, **where)

    def transfer(self, method, start, size, *, took=1, column="uint64Value", **where):
        """Add the range of a kvikio method, with its size in a payload column."""
        payload = {column: size}
        return self.range(kvikio(method), start, start + took, domain="libkvikio", **payload, **where)

    def read(self, start, size, **more):
        """Add a read of a local file."""
        return self.transfer("FileHandle::pread", start, size, **more)

    def task(self, start, end, request=None, **where):
        """Add a task of kvikio's pool. Its payload is the number of the request that it is a part of."""
        return self.range("task", start, end, domain="libkvikio", uint64Value=request, **where)

    def spill(self, start, end, size=None, **where):
        """Add a spill. With a size, add the mark that the shuffler leaves too."""
        self.range("rapidsmpf::SpillManager::spill", start, end, domain="rapidsmpf", **where)
        if size:
            label = "rapidsmpf::Shuffler::spill::total_spilled"
            self.range(label, end - 1, None, domain="rapidsmpf", kind="mark", uint64Value=size, **where)
        return self

    # ---- CUDA on the host

    def call(self, name, start, end, *, process=1, thread=1, again=False):
        """Add a CUDA call. With `again` it shares the correlation id of the call before."""
        if not again:
            self.correlations[process] += 1
        ids = {"globalTid": global_id(process, thread), "correlationId": self.correlations[process]}
        return self.add(API, start=start, end=end, eventClass=0, nameId=self.string(name), returnValue=0, **ids)

    def call_about(self, table, name, start, end, *, stream=NO_ID, event=NO_ID, process=1, thread=1):
        """Add a CUDA call, and the row of another table that says which stream and event it is about."""
        self.call(name, start, end, process=process, thread=thread)
        ids = {"correlationId": self.correlations[process], "globalPid": global_id(process)}
        times = {"start": start, "end": end, "syncType": 0} if table == SYNCHRONIZATION else {}
        return self.add(table, streamId=stream, eventId=event, **ids, **times)

    def sync(self, start, end, *, stream=None, **where):
        """Add a wait for a stream. Without `stream`, the report does not say which."""
        if stream is None:
            return self.call("cudaStreamSynchronize_v3020", start, end, **where)
        return self.call_about(SYNCHRONIZATION, "cudaStreamSynchronize_v3020", start, end, stream=stream, **where)

    def record_event(self, at, event, stream, **where):
        """Add a call that puts an event after a stream's work so far."""
        ids = {"stream": stream, "event": event}
        return self.call_about(CUDA_EVENT, "cudaEventRecord_v3020", at, at + self.ns, **ids, **where)

    def stream_waits(self, at, event, stream, **where):
        """Add a call that makes a stream's later work wait for an event."""
        ids = {"stream": stream, "event": event}
        return self.call_about(SYNCHRONIZATION, "cudaStreamWaitEvent_v3020", at, at + self.ns, **ids, **where)

    def event_sync(self, start, end, event, **where):
        """Add a thread's wait for an event."""
        return self.call_about(SYNCHRONIZATION, "cudaEventSynchronize_v3020", start, end, event=event, **where)

    def loading(self, start, end, *, name="Runtime Triggered Module Loading", kind=0, process=1, thread=1):
        """Add one of CUPTI's overheads, by default the loading of a module."""
        ids = {"globalTid": global_id(process, thread), "nameId": self.string(name)}
        return self.add("CUPTI_ACTIVITY_KIND_OVERHEAD", start=start, end=end, overheadType=kind, **ids)

    def allocate(self, at, address, size, *, took=1, kind=2, freed=False, process=1, thread=1):
        """Add an allocation and its call. The memory changes hands as the call begins. `kind` 2 is device memory."""
        name = "cudaFreeAsync_v11020" if freed else "cudaMallocFromPoolAsync_v11020"
        self.call(name, at, at + took, process=process, thread=thread)
        ids = {"globalPid": global_id(process), "deviceId": 0, "correlationId": self.correlations[process]}
        event = {"address": address, "bytes": size, "memKind": kind, "memoryOperationType": int(freed)}
        return self.add("CUDA_GPU_MEMORY_USAGE_EVENTS", start=at, **ids, **event)

    def free(self, at, address, **more):
        """Add a free and its call."""
        return self.allocate(at, address, 0, freed=True, **more)

    # ---- Work on the GPU

    def work(self, table, api, launch, took, *, start=None, process=1, thread=1, device=0, stream=7, **columns):
        """Add GPU work, and the 1 ns call of `api` that launches it. The work starts 2 ns later, or at `start`.

        With `launch=None` the call was not recorded. With `launch="again"` the latest call launched this too.
        """
        if launch is None:
            self.correlations[process] += 1
        elif launch != "again":
            self.call(api, launch, launch + self.ns, process=process, thread=thread)
        if start is None:
            start = launch + self.launch_delay
        ids = {"correlationId": self.correlations[process], "globalPid": global_id(process), "contextId": 1}
        return self.add(table, start=start, end=start + took, deviceId=device, streamId=stream, **ids | columns)

    def kernel(self, name, launch, took, *, api="cudaLaunchKernel_v7000", blocks=None, **more):
        """Add a kernel, by its demangled name. By default it has blocks enough to fill any GPU."""
        qualified_name, _, _parameters = name.partition("(")
        _namespace, _, short_name = qualified_name.rpartition("::")
        names = {
            "demangledName": self.string(name),
            "shortName": self.string(short_name),
            "mangledName": self.string(f"_Z{len(short_name)}{short_name}"),
        }
        if blocks is not None:
            more["gridX"] = blocks
        return self.work(KERNEL, api, launch, took, **names | KERNEL_SHAPE | more)

    def graph(self, launch, took, **more):
        """Add a graph that was traced whole."""
        more.setdefault("graphId", 1)
        return self.work(GRAPH, "cudaGraphLaunch_v10000", launch, took, **more)

    def decompress(self, launch, took, **more):
        """Add work of the decompression engine."""
        more.setdefault("sourceBytes", 1024)
        return self.work(DECOMPRESS, "cuMemBatchDecompressAsync", launch, took, **more)

    def copy(self, launch, took, size, *, kinds=(1, 1, 2), **more):
        """Add a copy. `kinds` are CUPTI's direction, source and target: by default from pinned memory to the GPU."""
        direction, source, target = kinds
        columns = {"bytes": size, "copyKind": direction, "srcKind": source, "dstKind": target}
        return self.work(MEMCPY, "cudaMemcpyAsync_v3020", launch, took, **columns, **more)

    def memset(self, launch, took, **more):
        """Add a memset of 64 bytes of device memory."""
        return self.work(MEMSET, "cudaMemsetAsync_v3020", launch, took, bytes=64, memKind=2, **more)

    def migration(self, start, took, size, cause, *, kind=11, **where):
        """Add a migration of unified memory, by default to the GPU. No call launches it."""
        columns = {"copyKind": kind, "srcKind": 7, "dstKind": 7, "migrationCause": cause, "correlationId": 0}
        return self.work(MEMCPY, api=None, launch=None, took=took, start=start, bytes=size, **columns, **where)

    def metric(self, name, times, value, *, gpu=0):
        """Add samples of one of a GPU's metrics, in percent of its peak. Each GPU has its own ids."""
        source = 1 << 48 | 3 << 8 | gpu
        numbers = {row["metricName"]: row["metricId"] for row in self.rows[METRIC_NAMES] if row["typeId"] == source}
        if name not in numbers:
            numbers[name] = len(numbers)
            self.add(METRIC_NAMES, typeId=source, metricId=numbers[name], metricName=name)
        for time in times:
            self.add(METRICS, timestamp=time, typeId=source, metricId=numbers[name], value=value)
        return self

    # ---- The rest of the host

    def sample(self, at, function, *, module="/usr/lib/libc.so.6", process=1, thread=1):
        """Add a CPU sample, with its innermost frame."""
        sample_id = len(self.rows[SAMPLES]) + 1
        self.add(SAMPLES, id=sample_id, start=at, globalTid=global_id(process, thread), cpuCycles=1)
        frame = {"symbol": self.string(function), "module": self.string(module), "unresolved": 0}
        return self.add(CALL_CHAINS, id=sample_id, stackDepth=0, **frame)

    def os_call(self, name, start, end, *, process=1, thread=1, level=0):
        """Add an OS call. One inside another has a `level` above 0."""
        ids = {"globalTid": global_id(process, thread), "nameId": self.string(name)}
        return self.add(OS_CALLS, start=start, end=end, nestingLevel=level, **ids)

    def profiler_work(self, start, end, *, name="CUDA profiling initialization", process=1, thread=1):
        """Add time that nsys itself took from a thread."""
        ids = {"globalTid": global_id(process, thread), "nameId": self.string(name)}
        return self.add("PROFILER_OVERHEAD", start=start, end=end, **ids)

    def printed(self, text):
        """Add the program's output."""
        return self.add("ProcessStreams", contentId=self.string(text))

    def started_as(self, *command, **variables):
        """Add the profiled command and its environment."""
        program, *arguments = command
        self.add("META_DATA_CAPTURE", name="PROCESS_0:COMMAND", value=program)
        for number, argument in enumerate(arguments):
            self.add("META_DATA_CAPTURE", name=f"PROCESS_0:ARGUMENT_{number}", value=argument)
        for name, value in variables.items():
            self.add("META_DATA_CAPTURE", name="PROCESS_0:ENVIRONMENT_VARIABLE", value=f'{name}="{value}"')
        return self

    def gpu(self, number, name, process=1, uuid="", sms=None):
        """Add a physical GPU, which the process sees as its device 0."""
        self.add("TARGET_INFO_CUDA_DEVICE", gpuId=number, cudaId=0, pid=process)
        description = {"name": name, "uuid": uuid}
        if sms is not None:
            description["smCount"] = sms
        return self.add("TARGET_INFO_GPU", id=number, **description)

    # ---- Saving

    def columns(self, table):
        """A table's columns: the usual ones, then any other that its rows have."""
        usual = TABLES.get(table, "").split()
        return usual + [key for key in keys_of(self.rows[table]) if key not in usual]

    def save(self, path):
        """Write an SQLite export, and return its path."""
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT)")
            strings = [(number, text) for text, number in self.strings.items()]
            database.executemany("INSERT INTO StringIds VALUES (?, CAST(? AS TEXT))", strings)
            for table in self.rows:
                self.write_table(database, table)
        return path

    def write_table(self, database, table):
        columns = self.columns(table)
        declarations = ", ".join(f"[{column}] {column_type(table, column)}" for column in columns)
        database.execute(f"CREATE TABLE {table} ({declarations})")
        # The cast lets a label be given as bytes, and so be invalid UTF-8.
        placeholders = ", ".join("CAST(? AS TEXT)" if column == "text" else "?" for column in columns)
        values = (tuple(map(row.get, columns)) for row in self.rows[table])
        database.executemany(f"INSERT INTO {table} VALUES ({placeholders})", values)

    def save_parquet(self, folder):
        """Write a parquet export, and return its folder."""
        import pyarrow as pa  # here, so that the benchmark's own process stays small
        import pyarrow.parquet as pq

        folder.mkdir()
        strings = [{"id": number, "value": text} for text, number in self.strings.items()]
        for table, rows in {**self.rows, "StringIds": strings}.items():
            columns = {key: [row.get(key) for row in rows] for key in keys_of(rows)}
            pq.write_table(pa.table(columns), folder / f"{table}.parquet", row_group_size=16)
        return folder


class InMs(Run):
    """A run whose times are given in ms. Waits are inferred only at such a scale.

    A launch still takes 1 ns, and its work starts at once.
    """

    ns = 1 / MS
    launch_delay = 0
    origin = 0  # from which times count

    def add(self, table, **row):
        times = {key: self.origin + row[key] for key in ("start", "end", "timestamp") if row.get(key) is not None}
        return super().add(table, **row | {key: round(time * MS) for key, time in times.items()})


class Suite(Run):
    """A run that is written one iteration at a time. Times count from the start of the latest iteration."""

    def __init__(self):
        self.origin = 0
        self.end = 0
        self.durations = defaultdict(list)  # by query, that of each iteration
        super().__init__()

    def iteration(self, query=1, took=100):
        """Begin the next iteration of a query, a little after the last one ends."""
        number = len(self.durations[query])
        self.durations[query].append(took)
        self.origin = self.end + 1000
        self.end = self.origin + took
        return self.window(query, number, 0, took)

    def add(self, table, **row):
        shifted = {key: row[key] + self.origin for key in ("start", "end") if row.get(key) is not None}
        return super().add(table, **row | shifted)

    def busy(self, start, end, name="k", **more):
        """Add a kernel with no launch, so that it gives no thread a cause."""
        return self.kernel(name, None, end - start, start=start, **more)
