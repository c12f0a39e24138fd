"""Write results files that are shaped like those of the benchmark runner of cudf-polars 26.10 and 26.12.

A line is a dict, so a test can change any part of it before it is saved. Times are given in ms.
"""

import copy
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

MS = 1_000_000
FIRST_NIGHT = datetime(2026, 1, 1, 2, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
JOIN_ID = 11
SCAN_ID = 12
USUAL_LINE = {
    "engine_name": "cudf-polars",
    "query_set": "pdsh",
    "query_mode": "dataframe",
    "dataset_path": "/data/tpch",
    "scale_factor": 100,
    "frontend": "spmd",
    "io_mode": "lukewarm",
    "collect_traces": False,
    "n_workers": 1,
    "extra_info": {"environment": {"OMP_NUM_THREADS": None}},
    "command_line": "pdsh.py all --frontend spmd --path /data/tpch",
    "versions": {
        "cudf_polars": {"version": "26.10.02", "commit": "a" * 40},
        "polars": "1.42.1",
        "python": "3.11.7",
        "rapidsmpf": {"version": "26.10.00", "commit": "b" * 40},
        "duckdb": None,
    },
    "hardware": {
        "gpus": [{"name": "NVIDIA H100", "index": 0, "free_memory": 79 << 30, "total_memory": 80 << 30}],
        "cpu": {"model": "AMD EPYC", "physical_cores": 16, "logical_cores": 32},
    },
    "config_options": {
        "config_options": {
            "raise_on_fail": True,
            "parquet_options": {"max_footer_samples": None, "prefetch_file_metadata": False},
            "executor": {
                "name": "streaming",
                "broadcast_limit": 12_884_901_888,
                "max_concurrent_io_tasks": {"local": 2, "remote": 8},
                "num_py_executors": 8,
                "kvikio_nthreads": None,
            },
            "memory_resource_config": None,
        },
        "rapidsmpf_options": {"num_streaming_threads": "8", "pinned_memory": "true"},
    },
}


def steady(ms):
    """A slow warm-up, and then three iterations that each take the same time."""
    return [2 * ms, ms, ms, ms]


def record(query, iteration, ms):
    """One iteration. It failed if its time is None."""
    if ms is None:
        return {"query": query, "iteration": iteration, "status": "error", "traceback": "MemoryError"}
    return {"query": query, "iteration": iteration, "duration": ms / 1000, "status": "success"}


def line(queries, *, executor=None, parquet=None, rapidsmpf=None, versions=None, **top_level):
    """One run. `queries` maps each query to the time of each iteration, or to one time if they are `steady`.

    `executor`, `parquet`, `rapidsmpf` and `versions` change some names of those groups, and keep the others.
    """
    run = copy.deepcopy(USUAL_LINE) | top_level
    run["versions"] |= versions or {}
    options = run["config_options"]
    options["config_options"]["executor"] |= executor or {}
    options["config_options"]["parquet_options"] |= parquet or {}
    options["rapidsmpf_options"] |= rapidsmpf or {}
    run["records"] = {}
    for query, times in queries.items():
        iterations = times if isinstance(times, list) else steady(times)
        run["records"][query] = [record(query, iteration, ms) for iteration, ms in enumerate(iterations)]
    return run


def with_spills(run, query, *, to_pinned=0, to_host=0):
    """Give each iteration of a query rapidsmpf's statistics, with the bytes that it spilled. Return the run."""
    statistics = {"event-loop-total": {"count": 100, "value": 0.05, "max": 0.001}}
    sizes = {"copy-device-to-pinned_host-bytes": to_pinned, "copy-device-to-host-bytes": to_host}
    for name, size in sizes.items():
        if size:
            statistics[name] = {"count": 1, "value": float(size), "max": float(size)}
    for iteration in run["records"][query]:
        iteration["statistics"] = statistics
    return run


def evaluation(operator, node, start_ms, stop_ms, process=1):
    """The trace of one call of an operator."""
    return {
        "scope": "evaluate_ir_node",
        "type": operator,
        "start": start_ms * MS,
        "stop": stop_ms * MS,
        "frames_input": [],
        "frames_output": [{"shape": [1000, 4], "size": 32_000}],
        "actor_ir_type": operator,
        "actor_ir_id": node,
        "process": process,
    }


def with_traces(run, query, *, scans, joins, decision="broadcast_left", path="/data/tpch/orders"):
    """Give each iteration of a query the traces of a Join over a Scan. Return the run.

    `scans` and `joins` have the start and stop of each call, and then its process if there are several.
    """
    keys = {"how": "Inner", "left_on": ["o_orderkey"], "right_on": ["l_orderkey"]}
    nodes = {
        str(JOIN_ID): {"type": "Join", "children": [str(SCAN_ID)], "properties": keys},
        str(SCAN_ID): {"type": "Scan", "children": [], "properties": {"prefix": path}},
    }
    traces = [{"scope": "plan", "plan": {"roots": [str(JOIN_ID)], "nodes": nodes}}]
    traces += [evaluation("Scan", SCAN_ID, *call) for call in scans]
    traces += [evaluation("Join", JOIN_ID, *call) for call in joins]
    actor = {"scope": "actor", "actor_ir_type": "Join", "actor_ir_id": JOIN_ID, "process": 1}
    traces.append(actor | {"row_count": 1000, "decision": decision})
    run["collect_traces"] = True
    for iteration in run["records"][query]:
        iteration["traces"] = traces
    return run


def save(name, *runs, first_night=0, apart=timedelta(days=1)):
    """Write a line for each run, and return the file's name. Runs without a timestamp are a night `apart`."""
    with Path(name).open("w") as file:
        for number, run in enumerate(runs):
            started = FIRST_NIGHT + timedelta(days=first_night) + number * apart
            print(json.dumps({"timestamp": started.isoformat()} | run), file=file)
    return name
