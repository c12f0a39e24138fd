"""Runs on the streaming engine, written in ms, and what `diagnose` advises on them."""

import json
import shlex

import results_files
from builder import MS, NVTX, InMs

MIB = 1 << 20
GIB = 1 << 30
LOCAL_FILE = "/data/orders.parquet"
REMOTE_FILE = "s3://tpch/orders.parquet"
VARIABLES = {
    "max_concurrent_io_tasks": "CUDF_POLARS__EXECUTOR__MAX_CONCURRENT_IO_TASKS",
    "num_py_executors": "CUDF_POLARS__EXECUTOR__NUM_PY_EXECUTORS",
    "kvikio_nthreads": "CUDF_POLARS__EXECUTOR__KVIKIO_NTHREADS",
    "kvikio_request_ceiling": "CUDF_POLARS__EXECUTOR__KVIKIO_REQUEST_CEILING",
    "kvikio_reactor_count": "CUDF_POLARS__EXECUTOR__KVIKIO_REACTOR_COUNT",
    "target_partition_size": "CUDF_POLARS__EXECUTOR__TARGET_PARTITION_SIZE",
    "broadcast_limit": "CUDF_POLARS__EXECUTOR__BROADCAST_LIMIT",
    "max_footer_samples": "CUDF_POLARS__PARQUET_OPTIONS__MAX_FOOTER_SAMPLES",
    "prefetch_file_metadata": "CUDF_POLARS__PARQUET_OPTIONS__PREFETCH_FILE_METADATA",
    "spill_device_limit": "RAPIDSMPF_SPILL_DEVICE_LIMIT",
    "pinned_memory": "RAPIDSMPF_PINNED_MEMORY",
    "pinned_initial_pool_size": "RAPIDSMPF_PINNED_INITIAL_POOL_SIZE",
}


def streaming(took=100):
    """One empty iteration on the streaming engine, which a range of rapidsmpf's shows."""
    return InMs().window(1, 0, 0, took).range("rapidsmpf::Shuffler::Shuffler", 0, InMs.ns, domain="rapidsmpf")


def scanning(at_once, *, splits=16, took=10, path=LOCAL_FILE, size=MIB, rest=0):
    """An iteration that reads the splits of a file, so many at once, and then lasts for `rest` ms more."""
    run = streaming(-(-splits // at_once) * took + rest)
    handle = "RemoteHandle" if "://" in path else "FileHandle"
    for split in range(splits):
        turn, place = divmod(split, at_once)
        span = (turn * took, (turn + 1) * took)
        run.range(f"ParquetScanTask: {path} [{split + 1}/{splits}]", *span, thread=2 + place)
        run.range("Scan", *span, thread=2 + place)
        run.transfer(f"{handle}::pread", turn * took, size, took=0.001, thread=2 + place)
    return run


def with_gpu_memory(run, size):
    run.add("TARGET_INFO_CUDA_DEVICE", gpuId=0, cudaId=0, pid=1)
    return run.add("TARGET_INFO_GPU", id=0, name="NVIDIA L4", uuid="", totalMemory=size).kernel("k", 0, run.ns)


def logged(run, **setup):
    """The line of a results file that has the durations of a run's query 1, and so is of that run."""
    labels = {number for label, number in run.strings.items() if label.startswith("Query 1 ")}
    durations = [(row["end"] - row["start"]) / MS for row in run.rows[NVTX] if row.get("textId") in labels]
    return results_files.line({1: durations}, **setup)


def limits(local, remote):
    return {"max_concurrent_io_tasks": {"local": local, "remote": remote}}


def finding(cpr, cause, report, *flags, results=None):
    """The row of a cause. `results` is a line for `--results`."""
    if results:
        flags = (*flags, "--results", results_files.save("results.jsonl", results))
    return next(row for row in cpr.json("diagnose", report, "--by", "cause", *flags) if row["cause"] == cause)


def action(cpr, cause, report, *flags, results=None):
    return finding(cpr, cause, report, *flags, results=results)["action"]


def pasted(row):
    """The settings that a row's variables would give, by name."""
    names = {variable: name for name, variable in VARIABLES.items()}
    assignments = (word.split("=", 1) for word in shlex.split(row["env"] or ""))
    return {names[variable]: value if "%" in value else json.loads(value) for variable, value in assignments}
