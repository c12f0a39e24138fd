"""Write a small SQLite export from a timeline of ranges and GPU work."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

NVTX, API = "NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME"
KERNEL, MEMCPY = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_MEMCPY"
MEMSET, GRAPH = "CUPTI_ACTIVITY_KIND_MEMSET", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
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
KERNEL_SHAPE = {"registersPerThread": 40, "gridX": 4096, "blockX": 256, "localMemoryTotal": 1 << 26}
KERNEL_SHAPE |= dict.fromkeys(("launchType", "cacheConfig", "gridY", "gridZ", "blockY", "blockZ"), 1)
KINDS = {"mark": 34, "push": 59, "start": 60, "domain": 75}


def global_id(process, thread=0):
    return 1 << 48 | process << 24 | thread


def kvikio(method):
    return f"std::size_t kvikio::{method}(void*, std::size_t)"


class Run:
    """Each method adds events and returns the run. Times are in ns; domain and correlation ids are per process."""

    def __init__(self, utc=None, inline=False):
        self.rows, self.strings, self.inline = defaultdict(list), {}, inline
        self.domains, self.correlations = defaultdict(dict), Counter()
        self.add("META_DATA_EXPORT", name="EXPORT_PRODUCT_VERSION", value="synthetic")
        self.add("META_DATA_EXPORT", name="EXPORT_SCHEMA_VERSION", value="3.24.8")
        if utc is not None:
            self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=utc)

    def add(self, table, **row):
        self.rows[table].append(row)
        return self

    def string(self, text):
        return self.strings.setdefault(text, len(self.strings))

    def domain(self, name, process=1):
        known = self.domains[process]
        if name != "default" and name not in known:
            known[name] = len(known) + 1
            self.add(NVTX, start=0, eventType=75, text=name, globalTid=global_id(process, 1), domainId=known[name])
        return known.get(name, 0)

    def range(self, label, start, end, *, domain="cudf_polars", process=1, thread=1, kind="push", **columns):
        text = {"text": label} if self.inline else {"textId": self.string(label)}
        where = {"globalTid": global_id(process, thread), "domainId": self.domain(domain, process)}
        return self.add(NVTX, start=start, end=end, eventType=KINDS[kind], **text, **where, **columns)

    def window(self, query, iteration, start, end, **where):
        return self.range(f"Query {query} - Iteration {iteration}", start, end, **where)

    def transfer(self, method, start, size, *, took=1, column="uint64Value", **where):
        return self.range(kvikio(method), start, start + took, domain="libkvikio", **{column: size}, **where)

    def read(self, start, size, **more):
        return self.transfer("FileHandle::pread", start, size, **more)

    def call(self, name, start, end, *, process=1, thread=1, again=False):
        self.correlations[process] += not again
        ids = {"globalTid": global_id(process, thread), "correlationId": self.correlations[process]}
        return self.add(API, start=start, end=end, eventClass=0, nameId=self.string(name), returnValue=0, **ids)

    def sync(self, start, end, **where):
        return self.call("cudaStreamSynchronize_v3020", start, end, **where)

    def work(self, table, api, launch, took, *, start=None, process=1, thread=1, device=0, stream=7, **columns):
        """GPU work launched at a time. With `launch=None` its call is not recorded, and with "again" it is the last."""
        if launch is None:
            self.correlations[process] += 1
        elif launch != "again":
            self.call(api, launch, launch + 1, process=process, thread=thread)
        start = launch + 2 if start is None else start
        ids = {"correlationId": self.correlations[process], "globalPid": global_id(process), "contextId": 1}
        return self.add(table, start=start, end=start + took, deviceId=device, streamId=stream, **ids | columns)

    def kernel(self, name, launch, took, *, api="cudaLaunchKernel_v7000", **more):
        short = name.split("(")[0].split("::")[-1]
        ids = map(self.string, (name, short, f"_Z{len(short)}{short}"))
        names = dict(zip(("demangledName", "shortName", "mangledName"), ids, strict=True))
        return self.work(KERNEL, api, launch, took, **names | KERNEL_SHAPE | more)

    def graph(self, launch, took, **more):
        return self.work(GRAPH, "cudaGraphLaunch_v10000", launch, took, **{"graphId": 1} | more)

    def copy(self, launch, took, size, *, kinds=(1, 1, 2), **more):
        columns = dict(zip(("copyKind", "srcKind", "dstKind"), kinds, strict=True))
        return self.work(MEMCPY, "cudaMemcpyAsync_v3020", launch, took, bytes=size, **columns, **more)

    def memset(self, launch, took, **more):
        return self.work(MEMSET, "cudaMemsetAsync_v3020", launch, took, bytes=64, memKind=2, **more)

    def migration(self, start, took, size, cause, *, kind=11, **where):
        columns = {"copyKind": kind, "srcKind": 7, "dstKind": 7, "migrationCause": cause, "correlationId": 0}
        return self.work(MEMCPY, None, None, took, start=start, bytes=size, **columns, **where)

    def loading(self, start, end, *, name="Runtime Triggered Module Loading", kind=0, process=1, thread=1):
        ids = {"globalTid": global_id(process, thread), "nameId": self.string(name)}
        return self.add("CUPTI_ACTIVITY_KIND_OVERHEAD", start=start, end=end, overheadType=kind, **ids)

    def allocate(self, at, address, size, *, took=1, kind=2, freed=False, process=1, thread=1):
        """The memory changes hands as the call begins."""
        name = "cudaFreeAsync_v11020" if freed else "cudaMallocFromPoolAsync_v11020"
        self.call(name, at, at + took, process=process, thread=thread)
        ids = {"globalPid": global_id(process), "deviceId": 0, "correlationId": self.correlations[process]}
        event = {"address": address, "bytes": size, "memKind": kind, "memoryOperationType": int(freed)}
        return self.add("CUDA_GPU_MEMORY_USAGE_EVENTS", start=at, **ids, **event)

    def free(self, at, address, **more):
        return self.allocate(at, address, 0, freed=True, **more)

    def spill(self, start, end, size=None, **where):
        """With a size it is the shuffler's, which leaves a mark."""
        self.range("rapidsmpf::SpillManager::spill", start, end, domain="rapidsmpf", **where)
        mark = {"domain": "rapidsmpf", "kind": "mark", "uint64Value": size}
        return self.range("rapidsmpf::Shuffler::spill::total_spilled", end - 1, None, **mark, **where) if size else self

    def printed(self, text):
        return self.add("ProcessStreams", contentId=self.string(text))

    def gpu(self, number, name, process=1, uuid=""):
        """The process sees this physical GPU as its device 0."""
        self.add("TARGET_INFO_CUDA_DEVICE", gpuId=number, cudaId=0, pid=process)
        return self.add("TARGET_INFO_GPU", id=number, name=name, uuid=uuid)

    def columns(self, table):
        return list(dict.fromkeys([*TABLES.get(table, "").split(), *(key for row in self.rows[table] for key in row)]))

    def save(self, path):
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT)")
            strings = [(number, text) for text, number in self.strings.items()]
            database.executemany("INSERT INTO StringIds VALUES (?, CAST(? AS TEXT))", strings)
            for table, rows in self.rows.items():
                columns = self.columns(table)
                kinds = [f"[{key}] {'TEXT' if key == 'text' else 'INTEGER' * (table in TABLES)}" for key in columns]
                database.execute(f"CREATE TABLE {table} ({', '.join(kinds)})")
                marks = ", ".join("CAST(? AS TEXT)" if key == "text" else "?" for key in columns)
                database.executemany(
                    f"INSERT INTO {table} VALUES ({marks})", (tuple(map(r.get, columns)) for r in rows)
                )
        return path

    def save_parquet(self, folder):
        import pyarrow as pa  # here, so that the benchmark's own process stays small
        import pyarrow.parquet as pq

        folder.mkdir()
        strings = [{"id": number, "value": text} for text, number in self.strings.items()]
        for table, rows in {**self.rows, "StringIds": strings}.items():
            columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
            pq.write_table(pa.table(columns), folder / f"{table}.parquet", row_group_size=16)
        return folder
