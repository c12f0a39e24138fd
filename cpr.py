#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "polars>=1.36",
#     "numpy>=1.26",
#     "rich>=13.7",
#     "pyarrow>=15",
# ]
# ///
# SPDX-License-Identifier: Apache-2.0
"""Say which operator of a cudf-polars run took the time, why, and what changed.

    uv run cpr.py diagnose report.nsys-rep         what to fix first
    uv run cpr.py whatif report.nsys-rep           what speeding it up would gain
    uv run cpr.py summary report.nsys-rep          time per operator
    uv run cpr.py io --query 0 --iteration 1       scan throughput
    uv run cpr.py compare base.nsys-rep new.nsys-rep --gate

In a notebook, `cpr.frame(command, path)` gives a command's rows, and `cpr.load(path)` the tables behind them. These,
`Tables`, `CprError` and `main` are the public names.

The file is in sections. Each uses only those above it.

    Vocabulary      errors, what labels mean, output columns, questions and documents
    Model           each kind of event, cause and measure, declared once
    Intervals       union, overlap and nesting, by sorting and searching
    Statistics      the rules that `compare` and `trend` judge by
    Readers         nsys, SQLite, parquet, results files and the cache
    Attribution     launch to operator to window; `Trace` and `load`
    Replay          the graph of what waited for what, its critical path, and playing it again
    Analyses        pure functions from a `Trace` and a `Selection` to a frame
    Views           each analysis arranged as a `Document`, with its notes
    Nsight Compute  the reader and the views of `cpr ncu`
    Rendering       one renderer per format, the page among them, for any `Document`
    Command line    the table of commands, the parser and `main`

The code uses these words throughout.

    window      one iteration of one query: a `Query N - Iteration M` range, a script's collect, or the whole capture
    operator    any other NVTX range of cudf-polars, such as Join
    pass        every query once; its figures are each query's mean, summed over the queries
    cause       what a thread or a GPU is doing at an instant, such as `scan` or `kernel`
    evidence    the events behind a cause, summed by their name
    logged      from the benchmark runner's results file, as against recorded, which is from a report
    set-up      what a run was made with: its work, hardware, versions and settings
"""

from __future__ import annotations

import signal

if __name__ == "__main__":  # until `interrupt` takes over, Ctrl-C ends the program at once and prints nothing
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import argparse
import bisect
import contextvars
import copy
import enum
import fnmatch
import gc
import glob
import heapq
import importlib
import io
import itertools
import json
import math
import os
import re
import shlex
import shutil
import sys
import textwrap
import threading
import time
import warnings
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import cache, cached_property, partial, wraps
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Concatenate, NamedTuple, NoReturn, ParamSpec, TypeVar

__version__ = "0.3.0"
__all__ = ["CprError", "Tables", "frame", "load", "main"]


class Deferred:
    """A module that is imported on first use, so that `--help` and cached runs pay only for what they need."""

    __importing = threading.RLock()  # threads that import related modules at once can see them half made

    def __init__(self, module: str) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        with self.__importing:
            value = getattr(importlib.import_module(self.__module), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import difflib
    import gzip
    import hashlib
    import html
    import sqlite3
    import statistics
    import subprocess
    import tempfile
    from concurrent import futures

    import numpy as np
    import polars as pl
    import pyarrow as pa
    import pyarrow.parquet as pq
    from numpy.typing import NDArray
    from rich import cells as rich_cells
    from rich import style as rich_style

    Array = NDArray[Any]
    Arrays = dict[str, Array]
    Frames = dict[str, pl.DataFrame]
    Row = dict[str, Any]
else:
    difflib = Deferred("difflib")
    futures = Deferred("concurrent.futures")
    gzip = Deferred("gzip")
    hashlib = Deferred("hashlib")
    html = Deferred("html")
    sqlite3 = Deferred("sqlite3")
    statistics = Deferred("statistics")
    subprocess = Deferred("subprocess")
    tempfile = Deferred("tempfile")
    np = Deferred("numpy")
    pl = Deferred("polars")
    pa = Deferred("pyarrow")
    pq = Deferred("pyarrow.parquet")
    rich_cells = Deferred("rich.cells")
    rich_style = Deferred("rich.style")


T = TypeVar("T")
U = TypeVar("U")
P = ParamSpec("P")
Frame = TypeVar("Frame", "pl.DataFrame", "pl.LazyFrame")


# ==== Vocabulary ======================================================================================================


class CprError(Exception):
    """Bad input. The message is one line that gives the cause and the remedy."""

    status = 1


class UsageError(CprError):
    status = 2


class NsysMissingError(CprError):
    status = 127


# ---- What labels mean

OPERATOR_DOMAIN = "cudf_polars"
KVIKIO_DOMAIN = "libkvikio"
SHUFFLE_DOMAIN = "rapidsmpf"
GIL_DOMAIN = "GIL Trace"
UNNAMED_DOMAIN = "default"

WINDOW_LABEL = r"(?i)^query\s*(?P<query>(?:\d|\b\w).*?)\s*-\s*iteration\s*(?P<iteration>\d{1,18})$"
# A scan's wrapper, whose group has the paths. Only those of a known name count without a scan directly inside.
WRAPPER_LABEL = r"(?s)^[A-Za-z_][\w.]*: (.*?)(?: \[\d+/\d+\])?$"
KNOWN_WRAPPER_LABEL = r"^(?:SplitScan|FusedScan|ScanTask|ParquetScanTask): "
HYBRID_SCAN_LABEL = "HybridScan"
SCAN_LABELS = ("Scan", HYBRID_SCAN_LABEL)
PLANNING_LABEL = "ConvertIR"
EXECUTION_LABEL = "ExecuteIR"
DEFAULT_EXCLUDE = (PLANNING_LABEL, EXECUTION_LABEL)
STATISTICS_LABEL = "collect_statistics"
FOOTER_SAMPLING_LABEL = "ParquetMetadata"
ROW_GROUP_SAMPLING_LABEL = "_sample_rg_sizes"
METADATA_LABELS = (
    STATISTICS_LABEL,
    FOOTER_SAMPLING_LABEL,
    ROW_GROUP_SAMPLING_LABEL,
    "_parquet_physical_types",
    "Scan._get_parquet_row_count_from_metadata",
    "prefetch_parquet_file_metadata_for_ir",
    "fetch_parquet_footers_for_paths",
    "parquet_metadata_ordering",
    "Scan._parquet_rows_per_path",
)

# kvikio's and rapidsmpf's labels can be whole C++ signatures, whose arguments change between releases.
TRANSFER_LABEL = r"\b(?P<handle>File|Remote|Mmap)Handle::(?P<pooled>p?)(?P<verb>read|write)(?:\(|$)"
TRANSPORTS = {"File": "local", "Mmap": "mmap", "Remote": "remote"}
REMOTE_PATH = r"^(?:s3|gs|gcs|az|abfss?|wasbs?|https?|hf|webhdfs)://"
TASK_LABEL = "task"
CALLBACK_WORDS = ("kvikio::", "callback")
SPILL_LABEL = r"::spill(?:\(|$)"
HEADROOM_LABEL = r"::spill_to_make_headroom(?:\(|$)"  # a spill, or else a poll that found nothing to do
SPILL_MARK_SUFFIX = "::total_spilled"
GIL_WAIT_LABEL = "Waiting for GIL"
GIL_HOLD_LABEL = "Holding GIL"

CALL_KINDS = {  # a CUDA function is of the first kind whose pattern it matches, or else of the kind `other`
    "sync": "Synchronize",
    "pinned": "HostAlloc|allocHost|AllocHost|FreeHost|Host(Unr|R)egister",
    "copy": "Memcpy|Memset|Prefetch",
    "alloc": "^cuda(Malloc|Free|MemPool)|^cuMem(Alloc|Free|Pool|Create|Release|Map|Unmap|Address|SetAccess)",
    "launch": "Launch",
    "load": "^cu(da)?(Module|Library|Link)",
}
GENERIC_KERNEL = r"_kernel_agent|(transform|static|dynamic|for_each\w*)_kernel\w*"  # Thrust's and CUB's
UNTELLING_KERNEL = r"(?i)(device_|gpu_)?kernel_?\d*|main|run|operator ?\(\)"
NCCL_KERNEL = r"(?i)^nccl"
# The line that the benchmark runner prints for each iteration, and for a query that it could not run at all.
RUNNER_LINE = (
    r"(?i)\bquery[= ](?P<query>\d{1,9}[a-z]{0,3}) (?:(?:- Iteration |iteration=)(?P<iteration>\d{1,9}) )?"
    r"(?P<outcome>finished in|failed!|failed validation!|failed \(setup or execution\)!)"
)

# GPU work that counts as a kernel, though it has no kernel's name.
GRAPH_NAME = "CUDA graph "  # followed by the graph's id
DECOMPRESSION_NAME = "(decompression engine)"

TOTAL = "Total"
WINDOW = ("query", "iteration")  # the keys that name a window
MS = 1_000_000  # in ns, the unit of every time
FOREVER = 2**62  # later than any time
ALL_TIME = (-FOREVER, FOREVER)  # what `--time all` means


# ---- The names of queries

# The name of a query, such as 3 or 14a, or None for the whole capture. It is text from when it is read until it is
# handed to a program, where a whole number becomes a number.
Query = str | None
QUERY_NUMBER = r"^(?:0|[1-9][0-9]{0,17})$"


def as_query(recorded: str) -> str:
    """The name of a query, from what a label or a results file has. 03 is 3."""
    return str(int(recorded)) if re.fullmatch(r"[0-9]{1,18}", recorded) else recorded


def query_order(query: Query) -> tuple[float, str]:
    """A sort key that puts 2 before 14a before 15 before load."""
    return leading_number(str(query)), str(query)


def leading_number(name: str) -> float:
    """The number that a name starts with, or infinity if there is none."""
    digits = re.match(r"[0-9]+", name)
    return int(digits.group()) if digits else math.inf


def query_column(queries: Iterable[Query], name: str = "query") -> pl.Series:
    """A column of queries, as an enum that sorts in `query_order`."""
    values = list(queries)
    in_order = sorted({query for query in values if query is not None}, key=query_order)
    return pl.Series(name, values, pl.Enum(in_order))


def public_query_type(queries: pl.Series) -> type[pl.DataType]:
    """The type in which a program gets some queries: integers if all are numbers, and else text."""
    return pl.Int64 if queries.unique().cast(pl.String).str.contains(QUERY_NUMBER).all() else pl.String


def with_public_queries(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows, with each `query_column` in its `public_query_type`."""
    columns = [column for column in rows if column.dtype == pl.Enum]
    return rows.with_columns(column.cast(pl.String).cast(public_query_type(column)) for column in columns)


def query_name(query: Query) -> str:
    return "Whole capture" if query is None else f"Query {query}"


def window_name(query: Query, iteration: int | None) -> str:
    if iteration is None:
        return query_name(query)
    return f"{query_name(query)} - Iteration {iteration}"


# ---- Columns


class Column(NamedTuple):
    """One key of the output. It drives the table cell, the glossary in `--help` and `schema`.

    The unit is one of `ns bytes B/ns B/s pct change count number id text bool mixed`. A mixed column holds numbers
    and text side by side, each written as JSON.
    """

    key: str
    title: str
    unit: str
    doc: str


WHOLE_UNITS = ("ns", "bytes", "count", "id")
REAL_UNITS = ("pct", "change", "number", "B/s", "B/ns")
COLUMN_ROWS = [
    # Where and when an event happened
    ("query", "Query", "id", "number or name of the query: N of `Query N - Iteration M`, or one kind of collect"),
    ("iteration", "Iter", "id", "M of `Query N - Iteration M`, or the count of that collect from 0"),
    ("process", "Process", "id", "process id"),
    ("thread", "Thread", "id", "id of the thread that opened the range or launched the work"),
    ("device", "GPU", "id", "number of the physical GPU"),
    ("stream", "Stream", "id", "CUDA stream id, within its process"),
    ("operator", "Operator", "text", "label of the operator's NVTX range, such as Join"),
    ("call", "Call", "text", "library function inside the operator, such as libcudf's inner_join"),
    ("start_ns", "Start", "ns", "when it began, counted from the start of the run"),
    ("end_ns", "End", "ns", "when it ended, counted from the start of the run"),
    ("launch_ns", "Launched", "ns", "when the launch call began; null if that call was not recorded"),
    ("duration_ns", "Duration", "ns", "how long it lasted"),
    # Ranges and operators
    ("domain", "Domain", "text", "NVTX domain"),
    ("label", "Label", "text", "NVTX label"),
    ("role", "Role", "text", "window, operator, file, excluded, call or io; null for other ranges"),
    ("payload", "Payload", "count", "integer payload of the range"),
    ("unclosed", "Unclosed", "bool", "whether the recording ended before the range did"),
    ("count", "Count", "count", "how many"),
    ("host_time_ns", "Host", "ns", "time of the ranges or calls, summed over all threads"),
    ("host_pct", "%", "pct", "share of the iteration's host time"),
    ("wall_time_ns", "Wall", "ns", "time in which at least one was open; in a Total row, first start to last end"),
    ("wall_pct", "%", "pct", "wall time as a share of the Total row's"),
    ("device_time_ns", "Device", "ns", "time of the kernels; each counts for the innermost operator that launched it"),
    ("device_pct", "%", "pct", "share of the total device time"),
    ("self_time_ns", "Self", "ns", "host time outside nested operators"),
    ("sync_time_ns", "Sync", "ns", "host time spent waiting in CUDA's Synchronize calls"),
    ("kernel_count", "Kernels", "count", "kernels launched"),
    ("copy_time_ns", "Copy", "ns", "GPU time of the copies launched"),
    ("api_time_ns", "CUDA", "ns", "host time in all CUDA calls"),
    # Queries, and the split of their time
    ("description", "What it does", "text", "for a script's collects, the tables that they scan and their operators"),
    ("iterations", "Iters", "count", "iterations recorded"),
    ("failed", "Failed", "count", "iterations that the benchmark runner reported as failed"),
    ("cold_ns", "Cold", "ns", "duration of the first iteration"),
    ("median_ns", "Warm", "ns", "median duration of the warm iterations"),
    ("min_ns", "Min", "ns", "duration of the shortest warm iteration"),
    ("max_ns", "Max", "ns", "duration of the longest one"),
    ("mean_ns", "Mean", "ns", "mean duration"),
    (
        "top_operator",
        "Top operator",
        "text",
        "operator with the most host time; or that holds most memory, or moved most",
    ),
    ("kernel_ns", "Kernel", "ns", "wall time in which a kernel ran on any GPU"),
    ("copy_ns", "Copy", "ns", "of the rest, time in which a copy or memset ran"),
    ("planning_ns", "Plan", "ns", "of the rest, time spent planning the query (ConvertIR)"),
    ("metadata_ns", "Meta", "ns", "of the rest, time spent reading file metadata"),
    ("scan_ns", "Scan", "ns", "of the rest, time spent in a scan"),
    ("operator_ns", "Operator", "ns", "of the rest, time spent in any other operator"),
    ("other_ns", "Other", "ns", "the rest"),
    ("spill_ns", "Spill", "ns", "wall time spent spilling GPU memory"),
    ("spilled_bytes", "Spilled", "bytes", "bytes that rapidsmpf spilled; a report has only the shuffler's"),
    # Kernels and copies
    ("kernel", "Kernel", "text", "kernel name"),
    ("full_name", "Full name", "text", "demangled kernel name"),
    ("functor", "Functor", "text", "the kernel's name; for a generic Thrust or CUB kernel, the function that it ran"),
    ("blocks", "Blocks", "count", "thread blocks in the longest launch"),
    ("sm_fill_pct", "SM fill", "pct", "share of the GPU's SMs that had a block to run, as a mean weighted by time"),
    ("alone_pct", "Alone", "pct", "share of their time in which no other kernel ran on that GPU"),
    ("dram_pct", "DRAM", "pct", "memory bandwidth in use while they ran alone, of its peak; needs GPU metrics"),
    ("sm_issue_pct", "Issue", "pct", "the SMs' issue rate while they ran alone, of its peak; needs GPU metrics"),
    ("pcie_pct", "PCIe", "pct", "the link's throughput in their direction, of its peak; needs GPU metrics"),
    ("direction", "Direction", "text", "HtoD (host to device), DtoH, DtoD, PtoP and so on"),
    ("memory", "Memory", "text", "kind of memory; for a copy, that of the side which is not plain device memory"),
    ("target", "To GPU", "id", "physical GPU that was copied to; null for the host"),
    ("bytes", "Bytes", "bytes", "size in bytes"),
    ("time_ns", "Time", "ns", "sum of the durations"),
    ("bytes_per_s", "Rate", "B/s", "bytes divided by time"),
    # CUDA calls, CPU samples and memory
    ("function", "Function", "text", "CUDA function; for a gap, the one that fills most of it, if any does"),
    ("kind", "Kind", "text", "sync, pinned, copy, alloc, launch, load (modules and the JIT compiler) or other"),
    ("load_ns", "Loading", "ns", "part of the call spent loading modules or compiling"),
    ("module", "Module", "text", "file name of the program or library that holds the function"),
    ("samples_pct", "%", "pct", "share of all CPU samples"),
    ("peak_bytes", "Peak", "bytes", "the most that was allocated at once"),
    ("peak_ns", "At", "ns", "when the peak was first reached, counted from the start of the run"),
    ("held_bytes", "Held", "bytes", "bytes that the operator allocated and that were still in use at the peak"),
    ("allocated_bytes", "Allocated", "bytes", "bytes allocated in the iteration, freed or not"),
    ("allocation_count", "Allocs", "count", "allocations made in the iteration"),
    ("address", "Address", "id", "address of the allocation"),
    # Reads and writes
    ("scan_count", "Scans", "count", "Scan and HybridScan ranges"),
    ("total_bytes", "Bytes read", "bytes", "bytes read through kvikio, each counted once"),
    ("sum_scan_host_ns", "Host time", "ns", "time of the scans, summed over all threads"),
    ("scan_union_wall_ns", "Wall time", "ns", "time in which at least one scan was open"),
    ("sum_scan_device_ns", "Device time", "ns", "time of the kernels launched inside scans"),
    ("throughput_bytes_per_ns_sum_host", "Bytes / host time", "B/ns", "bytes divided by host time"),
    ("throughput_bytes_per_ns_union_wall", "Bytes / wall time", "B/ns", "bytes divided by wall time"),
    ("throughput_bytes_per_ns_sum_device", "Bytes / device time", "B/ns", "bytes divided by device time"),
    ("file", "File", "text", "path of the file, or all the paths of a fused scan; in ncu, the source file"),
    ("transport", "Transport", "text", "local, mmap or remote"),
    ("size", "Size up to", "bytes", "request size, rounded up to a power of two"),
    ("write", "Write", "bool", "true for a write, false for a read"),
    ("read_count", "Reads", "count", "read requests"),
    ("bytes_read", "Read", "bytes", "bytes read through kvikio"),
    ("write_count", "Writes", "count", "write requests"),
    ("bytes_written", "Written", "bytes", "bytes written through kvikio"),
    ("scan_wall_ns", "Scan wall", "ns", "time in which at least one of the row's scans was open"),
    # Idle time
    ("busy_ns", "Busy", "ns", "time in which the GPU ran a kernel, copy or memset"),
    ("idle_ns", "Idle", "ns", "time in which the GPU ran no kernel, copy or memset"),
    ("busy_pct", "Busy %", "pct", "busy time as a share of the duration"),
    ("idle_pct", "%", "pct", "share of all idle time"),
    ("gap_count", "Gaps", "count", "idle gaps"),
    ("open_ranges", "Open meanwhile", "text", "up to four ranges that were open for a tenth of the gap or more"),
    ("next_kernel", "Next kernel", "text", "first kernel on the GPU after the gap"),
    ("lane", "Lane", "text", "row of the chart"),
    # Findings
    ("cause", "Cause", "text", "what a thread or a GPU was doing, such as kernel, scan or spill"),
    ("at_least_ns", "At least", "ns", "least that removing the cause would save: the time in which nothing else ran"),
    ("at_most_ns", "At most", "ns", "most that it would save: all its time, capped by the kernels that still must run"),
    ("at_least_pct", "Least %", "pct", "at_least_ns as a share of one pass of the selected queries"),
    ("at_most_pct", "Most %", "pct", "at_most_ns as such a share; these can add up to more than 100"),
    ("top_query", "Top query", "id", "the query that would gain most"),
    ("evidence", "Evidence", "text", "what the report shows, with its figures for one pass"),
    ("advice", "Advice", "text", "what to try; null where the evidence points to nothing"),
    ("command", "Command", "text", "shell command that looks deeper"),
    ("setting", "Setting", "text", "the cudf-polars or rapidsmpf setting to change, if any"),
    ("current", "Now", "text", "its value in this run; null if neither --results nor the report shows it"),
    ("proposed", "Try", "text", "the value to try"),
    ("env", "Variable", "text", "the NAME=value words to put before your command"),
    ("critical_ns", "On the path", "ns", "its time on the critical path: the chain of work that the run waited for"),
    ("critical_pct", "Path %", "pct", "critical_ns as a share of one pass; these add up to 100"),
    ("inferred", "Inferred", "bool", "whether only the timing shows that what follows waited for this"),
    ("speedup", "Faster", "number", "how many times as fast the chosen work is taken to run"),
    ("saved_ns", "Saved", "ns", "how much shorter one pass would be; negative if it would be longer"),
    ("saved_pct", "Saved %", "pct", "saved_ns as a share of before_ns"),
    ("replay_error_pct", "Replay error", "change", "how far a replay with nothing changed is from the recording"),
    # Plans
    ("node", "Node", "text", "id of the plan node; null for time that belongs to no single node"),
    ("parent", "Parent", "text", "id of the first node that reads this one"),
    ("type", "Type", "text", "type of the node"),
    ("detail", "Detail", "text", "its join keys, group keys or scanned path"),
    ("decision", "Decision", "text", "the strategy that it chose while running, such as broadcast_left"),
    ("rows", "Rows", "count", "rows that it produced"),
    ("wait_ns", "Wait", "ns", "time that a scan's tasks waited for GPU memory, summed over the tasks"),
    # Two runs
    ("base_ns", "Base", "ns", "warm time in BASE: a query's geometric mean, or with --by a mean"),
    ("new_ns", "New", "ns", "the same in NEW"),
    ("change_ns", "Moved", "ns", "new minus base"),
    ("change_pct", "Change", "change", "change against the base"),
    ("low_pct", "Low", "change", "low end of the range in which the true change is likely to be"),
    ("high_pct", "High", "change", "high end of that range"),
    ("base_n", "Base n", "count", "warm iterations in BASE"),
    ("new_n", "New n", "count", "warm iterations in NEW"),
    ("base_spikes", "Base spikes", "count", "warm iterations of BASE that were ignored as spikes"),
    ("new_spikes", "New spikes", "count", "warm iterations of NEW that were ignored as spikes"),
    ("verdict", "Verdict", "text", "slower, faster, unclear, ~ (under the threshold), failed, unknown or missing"),
    ("base_count", "Base #", "number", "calls per warm iteration in BASE"),
    ("new_count", "New #", "number", "calls per warm iteration in NEW"),
    ("base_wall_ns", "Base wall", "ns", "wall time per warm iteration in BASE"),
    ("new_wall_ns", "New wall", "ns", "the same in NEW"),
    ("wall_change_pct", "Wall change", "change", "change in wall time"),
    ("status", "Status", "text", "appeared or vanished; null if both runs have it"),
    ("base_spilled_bytes", "Base spilled", "bytes", "bytes spilled per warm iteration in BASE"),
    ("new_spilled_bytes", "New spilled", "bytes", "the same in NEW"),
    ("strategy_change", "Strategy", "text", "joins whose strategy changed, if both runs have traces"),
    ("base", "Base", "mixed", "value in BASE"),
    ("new", "New", "mixed", "value in NEW"),
    # Many runs
    ("run", "Run", "text", "a report's name, or FILE:LINE; for a step, the first run after it"),
    ("before_ns", "Before", "ns", "median of the runs before the step"),
    ("after_ns", "After", "ns", "median of the runs after it"),
    ("changed", "Changed", "text", "what differs in the set-up at the step; null if nothing recorded does"),
    ("runs", "Runs", "count", "runs of this set-up"),
    ("total_ns", "Total", "ns", "sum of the queries' warm medians, as a geometric mean over the runs"),
    ("slower_queries", "Slows", "text", "queries that are clearly slower than with the base set-up"),
    # Lists of facts and files
    ("section", "Section", "text", "topic"),
    ("name", "Name", "text", "what the row describes"),
    ("value", "Value", "mixed", "a number or text"),
    ("unit", "Unit", "text", "unit of the value"),
    ("path", "Path", "text", "file that was removed, or written"),
    # Nsight Compute
    ("launch", "Launch", "id", "number of the launch in the report, from 0"),
    ("grid", "Grid", "text", "grid size as x,y,z"),
    ("block", "Block", "text", "block size as x,y,z"),
    ("registers", "Regs", "count", "registers per thread"),
    ("occupancy_pct", "Occup", "pct", "achieved occupancy"),
    ("sm_pct", "SM", "pct", "compute throughput, as a share of the peak"),
    ("memory_pct", "Memory", "pct", "memory throughput, as a share of the peak"),
    ("nvtx", "NVTX", "text", "ranges open at the launch, outermost first"),
    ("top_rule", "Top rule", "text", "rule with the highest estimated speed-up, global before local"),
    ("scope", "Scope", "text", "what the speed-up applies to: the whole kernel (global) or one hardware unit (local)"),
    ("speedup_pct", "Speed-up", "pct", "Nsight Compute's estimate of the gain"),
    ("message", "Message", "text", "what the rule says"),
    ("counter", "Counter", "text", "metric name"),
    ("line", "Line", "id", "source line"),
    ("source", "Source", "text", "text of the line, if the report embeds it"),
    ("offset", "Offset", "text", "hexadecimal offset of the instruction in the kernel"),
    ("sass", "SASS", "text", "machine instruction"),
    ("ptx", "PTX", "text", "PTX that the instruction came from"),
    ("reason", "Reason", "text", "why warps stalled; for a line or an instruction, the commonest reason"),
    ("samples", "Samples", "count", "warp samples"),
    ("not_issued_samples", "Not issued", "count", "samples taken while the scheduler issued nothing"),
    ("embedded", "Embedded", "bool", "whether the report holds the file's text"),
    ("new_kernel", "New kernel", "text", "kernel name in NEW"),
    ("base_launch", "Base launch", "id", "number of the launch in BASE"),
    ("new_launch", "New launch", "id", "number of the launch in NEW"),
]
COLUMNS = {key: Column(key, title, unit, doc) for key, title, unit, doc in COLUMN_ROWS}
QUERY_COLUMNS = ("query", "top_query")


def keys_of(text: str) -> tuple[str, ...]:
    """The keys in a space-separated list. A key that is not in COLUMNS fails at once."""
    return tuple(COLUMNS[key].key for key in text.split())


def column_type(key: str) -> type[pl.DataType]:
    """The Polars type of an output key. A key that is not in COLUMNS is text."""
    unit = COLUMNS[key].unit if key in COLUMNS else "text"
    if unit in WHOLE_UNITS:
        return pl.Int64
    if unit in REAL_UNITS:
        return pl.Float64
    return pl.Boolean if unit == "bool" else pl.String


def frame_of(rows: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> pl.DataFrame:
    """A frame of some keys of some records, typed as COLUMNS says even when it is empty. A missing key is null."""
    records = list(rows)
    columns = []
    for key in keys:
        values = [record.get(key) for record in records]
        columns.append(query_column(values, key) if key in QUERY_COLUMNS else pl.Series(key, values, column_type(key)))
    return pl.DataFrame(columns)


def mixed(value: object) -> str | None:
    """A number or a text as a cell of a mixed column. NaN and infinity are unknown."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        if value.is_integer():
            value = int(value)
    return None if value is None else json.dumps(value)


def unmixed(cell: str | None) -> Any:
    """The number or text in a cell of a mixed column."""
    return None if cell is None else json.loads(cell)


# ---- Words


def scaled(value: float, step: int, units: Sequence[str]) -> str:
    """A value to three significant digits, in the first unit that fits. Each unit is `step` times the one before."""
    smallest, *_, largest = units
    for unit in units:
        if abs(value) < 999.5 or unit == largest:
            break
        value /= step
    if unit == smallest or abs(value) >= 99.95:
        return f"{value:,.0f} {unit}"
    return f"{value:.1f} {unit}" if abs(value) >= 9.995 else f"{value:.2f} {unit}"


def time_text(ns: float) -> str:
    return scaled(ns, 1000, ("ns", "us", "ms", "s"))


def size_text(size: float) -> str:
    return scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def number_text(value: float) -> str:
    if value == int(value):
        return f"{int(value):,}"
    return f"{value:,.2f}" if abs(value) >= 0.1 else f"{value:.3g}"


UNIT_TEXTS: dict[str, Callable[[Any], str]] = {
    "id": str,
    "ns": time_text,
    "bytes": size_text,
    "B/s": lambda rate: f"{size_text(rate)}/s",
    "B/ns": lambda rate: f"{size_text(rate * 1e9)}/s",
    "pct": "{:.1f}%".format,
    "change": "{:+z.1f}%".format,
}


def human(value: Any, unit: str) -> str:
    """A value in one of the units of `Column`, as people read it. Unknown is a dash."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return value
    return UNIT_TEXTS.get(unit, number_text)(value)


def counted(number: int, noun: str, plural: str = "") -> str:
    """`1 scan` or `2 scans`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def listed(items: Iterable[object], most: int = 12) -> str:
    """`a, b and 3 more`."""
    names = [str(item) for item in items]
    first = ", ".join(names[:most])
    return f"{first} and {len(names) - most:,} more" if len(names) > most else first


def queries_text(queries: Iterable[Query]) -> str:
    """`query 3` or `queries 3, 5`."""
    names = list(queries)
    if names == [None]:
        return "the whole capture"
    return f"query {listed(names)}" if len(names) == 1 else f"queries {listed(names)}"


def share_text(share: float) -> str:
    """`53%`. A small share is not rounded to nothing."""
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def time_and_share(part: float, whole: float) -> str:
    """`12.0 ms (3.0%)`."""
    share = 100 * part / whole if whole else None
    return f"{time_text(part)} ({human(share, 'pct')})"


def from_to(before: object, after: object, unit: str) -> str:
    return f"{human(before, unit)} -> {human(after, unit)}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def nearest_choice(word: str, choices: Iterable[object]) -> str:
    """A sentence that names the choice most like a word, or nothing if there are no choices."""
    names = {str(choice).lower(): choice for choice in choices}
    for name in difflib.get_close_matches(word.lower(), names, n=1, cutoff=0):
        return f"The nearest is '{names[name]}'"
    return ""


def printable(text: str) -> str:
    """Text with control and direction characters spelled out, so that a label cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shell_word(word: str) -> str:
    """A word quoted so that a shell takes it literally. Control characters are spelled out, so printing it is safe."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


URL_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"
CONTAINER_SCHEME = r"(?i)(?:abfs|wasb)s?://"  # in these, what stands before the @ is a container and no user


def without_login(address: str) -> str:
    """What follows a URL's scheme, less its user and password.

    A password can hold /, ? and @. Where that leaves doubt, more is removed: a wrong path is better than a leak.
    """
    first_part, _, _ = address.partition("/")
    if ":" not in first_part and "@" not in first_part:
        return address
    before_query, *_ = re.split(r"\?[\w%.-]+=", address, maxsplit=1)
    if "@" in before_query:
        up_to_path = re.match(r"[^@]*@[^/]*/[^?]*", before_query)  # a ? after a host and its / begins the query
        last_at = (up_to_path.group() if up_to_path else before_query).rindex("@")
        return address[last_at + 1 :]
    is_host_and_port = re.match(r"(?:[\w.-]+|\[[\w:]+\])(?::\d+)?(?:[/?]|$)", address)
    return address if is_host_and_port else address.partition("@")[2] or address


def clean_url(text: str) -> str:
    """Text that ends in a URL, less that URL's login and query string. A URL in its path loses its login too."""
    scheme = re.search(URL_SCHEME, text)
    if not scheme:
        return text
    address = text[scheme.end() :]
    names_a_container = re.fullmatch(CONTAINER_SCHEME, scheme.group()) and re.match(r"[\w$-]+@", address)
    if not names_a_container:
        address = without_login(address)
    without_query, _, _ = clean_url(address).partition("?")
    return text[: scheme.end()] + without_query


def without_credentials(text: str) -> str:
    """Text less the users, passwords and query strings of its URLs, which can grant access.

    These can hold spaces and commas. So a URL lasts until the next one, or until the `[1/2]` that ends a label.
    """
    if "://" not in text:
        return text
    cleaned_parts = []
    for part in re.split(rf"(?<=[\s,;])(?={URL_SCHEME})", text):
        after_url = re.search(r"(?: \[\d+/\d+\])?[\s,;'\"]{0,4}\Z", part)
        end = after_url.start() if after_url else len(part)
        cleaned_parts.append(clean_url(part[:end]) + part[end:])
    return "".join(cleaned_parts)


def comma_separated(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def progress(text: str = "") -> None:
    """Replace the status line, on a terminal only. No text clears it."""
    if sys.stderr.isatty():
        room = shutil.get_terminal_size().columns - 1
        sys.stderr.write(f"\r\x1b[K{printable(text)[:room]}")
        sys.stderr.flush()


# ---- Questions


TIME_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}


def time_stretch(text: str) -> tuple[int, int]:
    """What `--time` means, in ns: `2.1s-2.4s`, `2.1-2.4s`, `2s-` for up to the end, or `all`."""
    if text.strip().lower() == "all":
        return ALL_TIME
    amount = rf"(\d{{1,18}}\.?\d*|\.\d+)\s*({'|'.join(TIME_UNITS)})?"
    match = re.fullmatch(rf"{amount}\s*(?:-|\u2013|\.\.|to|:)\s*(?:{amount})?", text.strip().lower())
    start, start_unit, end, end_unit = match.groups("") if match else ("", "", "", "")
    if not (start_unit or end_unit):
        raise UsageError(f"--time cannot read '{printable(text)}'; write it like 2.1s-2.4s, or all")
    first = round(float(start) * TIME_UNITS[start_unit or end_unit])
    last = min(round(float(end) * TIME_UNITS[end_unit or start_unit]), FOREVER) if end else FOREVER
    if first >= last:
        raise UsageError(f"--time '{printable(text)}' does not end after it starts; write it like 2.1s-2.4s")
    return first, last


def stretch_text(start: int, end: int) -> str:
    """A stretch as `--time` takes it, exactly."""
    if (start, end) == ALL_TIME:
        return "all"
    first, last = (f"{time / 1e9:.9f}".rstrip("0").rstrip(".") for time in (max(start, 0), end))
    return f"{first}s-" if end == FOREVER else f"{first}s-{last}s"


class Rules(NamedTuple):
    """How labels are read. The cache holds rows attributed under the defaults."""

    domain: str = OPERATOR_DOMAIN
    kvikio_domain: str = KVIKIO_DOMAIN
    window: str | None = None
    exclude: tuple[str, ...] | None = None
    all_types: bool = False
    window_domains: tuple[str, ...] = ()  # where the windows are, if `domain` has none
    time: tuple[int, int] | None = None  # the one window. It changes no attribution.


class Selection(NamedTuple):
    """What is asked of a run. Each field is the flag of the same name."""

    query: tuple[str, ...] = ()  # each as typed: 3, Q3, 3-5 or 14b
    iteration: tuple[str, ...] = ()
    warm: bool = False
    warmup: int = 1
    mean: bool = False
    by: tuple[str, ...] = ()
    total: bool = False
    detail: bool = False
    gaps: bool = False
    os: bool = False
    operator: str | None = None
    kernel: str | None = None
    pattern: str | None = None
    full_names: bool = False
    statement: str = ""
    threshold: float = 0.05
    drift: float | None = None
    cause: str | None = None
    faster: tuple[float, ...] = (2, 10)
    path: bool = False
    gate: bool = False
    ignore_setup: bool = False

    @property
    def only_warm(self) -> bool:
        """Whether to leave out the warm-up: with `--warm`, and with `--mean` unless `--iteration` chooses."""
        return self.warm or (self.mean and not self.iteration)

    @property
    def filtered(self) -> bool:
        return bool(self.query or self.iteration or self.only_warm)

    @property
    def terms(self) -> dict[str, tuple[str, ...]]:
        """What was typed after `--query` and `--iteration`, for those of the two that were given."""
        typed = {"query": self.query, "iteration": self.iteration}
        return {key: terms for key, terms in typed.items() if terms}

    def as_flags(self) -> list[str]:
        """The words that give another command the same `--query` and `--iteration`."""
        return [word for key, terms in self.terms.items() for word in (f"--{key}", ",".join(terms))]


class Display(NamedTuple):
    """How rows are ordered and cut, and how to suggest a command. No analysis sees it, and it has no format."""

    sort: str | None = None
    limit: int | None = None
    program: str = "cpr"  # how cpr was started
    inputs: tuple[str, ...] = ()  # the reports, as the user named them
    carried: Mapping[str, str] = {}  # the flags that make another command read them in the same way

    def suggest(self, command: str, *flags: object, inputs: Sequence[str] | None = None) -> str:
        """A command line on the same inputs, or on others, quoted for a shell."""
        paths = [f"./{path}" if path.startswith("-") else path for path in (self.inputs if inputs is None else inputs)]
        carried = [
            (f"{flag}={value}",) if value.startswith("-") else (flag, value) for flag, value in self.carried.items()
        ]
        words = [*paths, *itertools.chain(*carried), *flags]
        return " ".join([self.program, command, *(shell_word(str(word)) for word in words)])

    def carrying(self, flag: str, value: str) -> Display:
        """The display, suggesting commands with one more flag."""
        return self._replace(carried={**self.carried, flag: value})


def chosen_keys(by: Sequence[str], valid: Sequence[str], default: Sequence[str] = ()) -> list[str]:
    """The dimensions that the words of `--by` mean, in any letter case and also in the plural."""
    spellings = {f"{key}{plural}".lower(): key for plural in ("s", "") for key in valid}
    for word in by:
        if word.lower() not in spellings:
            raise UsageError(f"--by does not know '{word}'; choose from {', '.join(valid)}")
    chosen = unique(spellings[word.lower()] for word in by)
    return chosen or list(default)


def unique(items: Iterable[T]) -> list[T]:
    """Each item once, in the order of first appearance."""
    return list(dict.fromkeys(items))


def term_means(term: str, name: str) -> bool:
    """Whether a term such as `q03`, `3-5` or `iter 1` means a query or an iteration. Both are in lower case."""
    bare = re.sub(r"(?<!\w)(?:query|q|iteration|iter|it|i)?[ _-]??0*(?=\d)", "", term)
    if span := re.fullmatch(r"(\d+)\s*(?:-|\.\.)\s*(\d+)", bare):
        low, high = sorted(map(int, span.groups()))
        return low <= leading_number(name) <= high
    return name in (term, bare, term.removeprefix("query "))


def picked(terms: Sequence[str], names: Iterable[T]) -> list[T]:
    """The queries or iterations that a flag's terms mean, or all of them if there are no terms.

    A term that is exactly a name means only that name.
    """
    texts = {name: str(name) for name in names}
    if not terms:
        return list(texts)
    loose_terms = [term.lower() for term in set(terms) - set(texts.values())]
    return [
        name
        for name, text in texts.items()
        if text in terms or any(term_means(term, text.lower()) for term in loose_terms)
    ]


def matching(names: Iterable[str | None], globs: str) -> list[str]:
    """The names that match any of some comma-separated globs, in any letter case. A name also matches itself."""
    wanted = [globs.lower()]
    if not re.search(r"[<(]", globs):  # the commas of a C++ signature separate nothing
        wanted += [part.strip().lower() for part in globs.split(",")]
    pattern = re.compile("|".join(map(fnmatch.translate, wanted)))
    return [name for name in names if name is not None and (name.lower() in wanted or pattern.match(name.lower()))]


# ---- Documents: what a view answers, and what every format is drawn from


class Note(NamedTuple):
    """A caveat on a result. One fact can have several effects, and a page gives each fact only once."""

    fact: str  # what was seen
    effect: str = ""  # what that means for this result
    remedy: str = ""  # what the user can do about it
    run: str = ""  # which run it is about, where there are several
    urgent: bool = False  # it is shown before the result
    about_files: bool = False  # a file was replaced or left out, which is said even if the command then fails

    def __str__(self) -> str:
        text = f"{self.fact}, so {self.effect}." if self.effect else f"{self.fact}."
        if self.remedy:
            text = f"{text} {self.remedy}."
        return f"{self.run}: {text}" if self.run else text


Tell = Callable[[Note], object]  # takes a note as soon as it arises


class Cell(NamedTuple):
    """A column for people only, worked out from each row. With the key of a real column, it stands in for that."""

    column: Column
    value: Callable[[Row], Any]


def computed_cell(title: str, value: Callable[[Row], Any], unit: str = "text", key: str = "") -> Cell:
    return Cell(Column(key, title, unit, ""), value)


class Margin(NamedTuple):
    """What stands to the left of a row, such as the guides of a tree."""

    first: str = ""  # before its first line
    rest: str = ""  # before its other lines, if that differs


class Fold(NamedTuple):
    """Rows that a format may fold away, and what to call them."""

    title: str
    holds: Callable[[Row], bool]


class Table(NamedTuple):
    """Rows, and how people should see them."""

    # What every format uses
    rows: pl.DataFrame
    keys: Sequence[str]  # the columns that identify a row
    custom: Sequence[Column] = ()  # columns that are not in COLUMNS, or that mean something else here
    matched: int | None = None  # how many rows there were before a limit
    default_limit: int | None = None  # rows that a terminal shows when the user set no limit
    all_rows: Callable[[], pl.DataFrame] | None = None  # given if `rows` stops at that limit, as the rest are costly
    # What only people see
    shown: Sequence[str | Cell] = ()  # the columns; all of them if empty
    heading: Callable[[Row], str] | None = None  # a line above each run of rows for which it is the same
    margin: Callable[[Row], Margin] | None = None
    details: Callable[[Row], Sequence[str]] | None = None  # lines under a row
    bar: Sequence[str] = ()  # one key for a plain bar, several for a stacked one
    has_totals: bool = False  # whether the operator `Total` sums the rows above it
    branches: Sequence[pl.DataFrame] = ()  # totals for each leading part of the keys, which make the rows a tree
    measures: Sequence[Any] = ()  # the `Measure`s by which a page sums the rows that it leaves out
    digest: Table | None = None  # a shorter table, which a terminal shows in place of this one
    brief: bool = False  # whether Markdown too has only the `shown` columns, and not every key
    fold: Fold | None = None

    def column(self, key: str) -> Column:
        custom = (column for column in self.custom if column.key == key)
        return next(custom, None) or COLUMNS[key]

    def cell(self, key: str) -> Cell:
        """How people see a key: through the cell that stands in for it, if there is one."""
        stand_ins = (item for item in self.shown if isinstance(item, Cell) and item.column.key == key)
        return next(stand_ins, None) or Cell(self.column(key), lambda row: row[key])

    def cells(self) -> list[Cell]:
        return [self.cell(item) if isinstance(item, str) else item for item in self.shown or self.rows.columns]

    def whole(self) -> Table:
        """The table with every row that was asked for."""
        return self._replace(rows=self.all_rows(), all_rows=None) if self.all_rows else self

    def shortened(self) -> Table:
        """The table cut to its default limit."""
        return self if self.default_limit is None else self._replace(rows=self.rows.head(self.default_limit))


class Chart(NamedTuple):
    """One window as a Gantt chart. `window_spans` describes the `spans`."""

    title: str
    start: int
    end: int
    spans: pl.DataFrame


class Finding(NamedTuple):
    """Something that takes time, its share of the critical path, and what to try."""

    cause: str
    title: str
    critical: int | None  # None for what is on no path
    least: int
    most: int
    whole: int  # the time of which those three are parts
    query: Query  # the one that would gain most
    where: str  # a sentence that names its leading operators and query, or nothing
    evidence: str
    command: str  # shows the evidence in more detail
    advice: str = ""
    paste: Sequence[str] = ()  # the Python, the variables or the command that go with the advice
    is_untested: bool = False  # whether the advice is a setting
    twice_as_fast: str = ""  # a sentence on what that would gain

    @property
    def share(self) -> str:
        """`138 ms (34%)`: its time on the critical path."""
        if self.critical is None:
            return f"up to {time_text(self.most)}"
        return f"{time_text(self.critical)} ({share_text(self.critical / max(self.whole, 1))})"

    @property
    def bracket(self) -> str:
        """A sentence on the least and the most that removing it would save.

        The bounds know nothing of who waits for whom. Where the critical path contradicts them, they are not shown.
        """
        if self.critical is not None and not 0.999 * self.least <= self.critical <= 1.001 * self.most:
            return ""
        if not self.least:
            return f"Removing it would save up to {time_text(self.most)}."
        return f"Removing it would save {' to '.join(unique(map(time_text, (self.least, self.most))))}."


class Lead(NamedTuple):
    """A sentence that gives the main result, and stands out."""

    text: str


class Shell(NamedTuple):
    """A line for the user's shell. It is never wrapped."""

    line: str
    purpose: str = ""  # a sentence that introduces it


class Section(NamedTuple):
    """A part of a page."""

    title: str
    blocks: Sequence[Block]
    notes: Sequence[Note] = ()


class QuerySection(NamedTuple):
    """The part of a page that is about one query. It is folded away, unless it is the only one."""

    query: Query
    summary: str  # stands beside its title
    blocks: Sequence[Block]
    notes: Sequence[Note] = ()
    trouble: str = ""  # stands before the summary, in red


class Overview(NamedTuple):
    """The top of a page: what matters most."""

    caveats: int  # how many notes follow
    news: str = ""  # a failure, or the comparison with a base
    explanation: Sequence[str] = ()  # of that news
    query: Query = None  # the one that the news is most about
    limit: str = ""  # whether the GPU limits the run
    finding: Finding | None = None  # its gain is that of only the work which its advice is about


Block = Table | Chart | Finding | Lead | Shell | Section | QuerySection | Overview | str


class Document(NamedTuple):
    """What a command answers."""

    data: Table  # for programs
    blocks: Iterable[Block]  # for people; a generator, where that costs work which programs should not pay for
    notes: Sequence[Note] = ()
    status: int = 0
    single: bool = False  # whether JSON is one object, not a list
    about: Selection | None = None  # what it shows, if that is only a part of what was selected


# ==== Model ===========================================================================================================

# ---- Kinds of event

# The tables of an nsys export
NVTX = "NVTX_EVENTS"
API = "CUPTI_ACTIVITY_KIND_RUNTIME"
KERNEL = "CUPTI_ACTIVITY_KIND_KERNEL"
GRAPH = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
DECOMPRESS = "CUPTI_ACTIVITY_KIND_MEM_DECOMPRESS"
MEMCPY = "CUPTI_ACTIVITY_KIND_MEMCPY"
MEMSET = "CUPTI_ACTIVITY_KIND_MEMSET"
OVERHEAD = "CUPTI_ACTIVITY_KIND_OVERHEAD"
PROFILER_OVERHEAD = "PROFILER_OVERHEAD"
MEMORY_USAGE = "CUDA_GPU_MEMORY_USAGE_EVENTS"
SAMPLES = "COMPOSITE_EVENTS"
CALL_CHAINS = "SAMPLING_CALLCHAINS"
OS_RUNTIME = "OSRT_API"
SYNCHRONIZATION = "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"
CUDA_EVENT = "CUPTI_ACTIVITY_KIND_CUDA_EVENT"
GPU_METRICS = "GPU_METRICS"
GPU_WORK_TABLES = (KERNEL, GRAPH, DECOMPRESS, MEMCPY, MEMSET)

FIELD_TYPES = {  # the Polars type of each type of field
    # These are shifted or renumbered when a report takes its place in a run of several.
    "time": "Int64",
    "process": "Int32",
    "device": "Int32",
    "ranges row": "UInt32",
    "names row": "UInt32",
    # These stay as they are.
    "int": "Int64",
    "id": "UInt32",
    "text": "String",
    "word": "Categorical",
    "bool": "Boolean",
}


class Field(NamedTuple):
    name: str
    type: str  # a key of FIELD_TYPES
    doc: str


class Kind(NamedTuple):
    """A kind of event, which is one table of the cache. An event can be a span or an instant.

    Caching, `clean`, shifting across reports, attribution, the memory estimate and `sql` all follow from this.
    """

    name: str
    doc: str
    fields: tuple[Field, ...]
    sources: tuple[str, ...] = ()  # the tables of an export that it is read from; none if it is derived
    row_bytes: int = 0  # peak memory for each row of those, as measured by the benchmark
    anchor: str | None = None  # the field of the time at which the ranges open on its thread own the event
    on_demand: bool = False  # read when first needed, so that other commands never pay for it
    public: str = ""  # its columns in `sql` and `load`

    def conform(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Just this kind's fields of a frame, in their order and their types."""
        return rows.select(pl.col(field.name).cast(getattr(pl, FIELD_TYPES[field.type])) for field in self.fields)

    def empty(self) -> pl.DataFrame:
        return self.conform(pl.DataFrame(schema={field.name: pl.Null for field in self.fields}))

    def fields_of_type(self, field_type: str) -> list[str]:
        return [field.name for field in self.fields if field.type == field_type]


KINDS: dict[str, Kind] = {}


def declare(name: str, doc: str, *fields: Field, **properties: Any) -> Kind:
    KINDS[name] = Kind(name, doc, fields, **properties)
    return KINDS[name]


ON_THREAD = (
    Field("process", "process", "pid, under the low bits of the machine's id"),
    Field("thread", "id", "thread that began it; null for GPU work whose call was not recorded"),
)
INSTANT = (*ON_THREAD, Field("time", "time", "when it happened"))
SPAN = (*ON_THREAD, Field("start", "time", "when it began"), Field("end", "time", "when it ended"))
OPERATOR_ROW = Field("operator_row", "ranges row", "innermost operator open at its anchor")
OWNED = (OPERATOR_ROW, Field("call_row", "ranges row", "outermost range of another domain, inside that operator"))
ON_GPU = (
    Field("launch", "time", "when its CUDA call began, or else its own start"),
    Field("device", "device", "physical GPU"),
)
CORRELATION = Field("correlation", "id", "what ties GPU work to its CUDA call, within a process")
LABELLED = (
    Field("row", "ranges row", "its place in `ranges`"),
    Field("domain", "text", "NVTX domain"),
    Field("label", "text", "trimmed NVTX label"),
    Field("role", "text", "what it is to cpr; see the output key"),
)
DEVICE_TIME = Field("device_time_ns", "int", "time of the kernels that it owns")
OPERATOR_SUMS = (
    DEVICE_TIME,
    Field("self_time_ns", "int", "time outside nested operators"),
    Field("sync_time_ns", "int", "of that, time in Synchronize calls"),
    Field("kernel_count", "int", "kernels that it owns"),
    Field("copy_time_ns", "int", "time of the copies that it owns"),
)
UNCLOSED = Field("unclosed", "bool", "whether the recording ended before it did")
FILE_ROW = Field("file_row", "ranges row", "the scan's wrapper around it, whose label has the paths")
IS_WRAPPER = Field("is_wrapper", "bool", "whether it is a scan's wrapper")

WINDOWS = declare(
    "windows",
    "The few ranges that shape a run: its windows, ConvertIR and ExecuteIR, and whatever was left open.",
    *SPAN,
    *LABELLED,
    UNCLOSED,
    Field("query", "text", "for a window, the query that it names"),
    Field("iteration", "int", "for a window, its iteration"),
    public="query iteration process start_ns end_ns duration_ns unclosed",
)
RANGES = declare(
    "ranges",
    "Every NVTX range but kvikio's callbacks, sorted by process, thread, start and falling end.",
    *SPAN,
    *LABELLED,
    UNCLOSED,
    FILE_ROW,
    IS_WRAPPER,
    DEVICE_TIME,
    Field("payload", "int", "integer payload"),
    Field("stacked", "bool", "whether it is a push/pop range"),
    Field("crossed", "bool", "whether it ended on another thread, and so owns nothing"),
    Field("is_spill", "bool", "whether rapidsmpf spilled in it"),
    Field("is_poll", "bool", "whether it is a check for spilling that found nothing to do"),
    sources=(NVTX,),
    row_bytes=600,
    public="query iteration process thread domain label role operator file start_ns end_ns duration_ns payload "
    "unclosed device_time_ns",
)
KERNELS = declare(
    "kernels",
    "Kernels, graphs that were traced whole, and the decompression engine's work, sorted by start.",
    *SPAN,
    *ON_GPU,
    *OWNED,
    CORRELATION,
    Field("stream", "id", "CUDA stream"),
    Field("name_row", "names row", "its place in `names`"),
    Field("blocks", "id", "thread blocks in its grid; 0 if it has no grid"),
    sources=(KERNEL, GRAPH, DECOMPRESS),
    row_bytes=95,
    anchor="launch",
    public="query iteration process thread device stream operator call kernel full_name launch_ns start_ns end_ns "
    "duration_ns",
)
COPIES = declare(
    "copies",
    "Copies and memsets, sorted by start.",
    *SPAN,
    *ON_GPU,
    *OWNED,
    CORRELATION,
    Field("stream", "id", "CUDA stream"),
    Field("bytes", "int", "size"),
    Field("count", "int", "copies in it: more than one for a batch"),
    Field("direction", "text", "HtoD and so on, or memset"),
    Field("memory", "text", "kind of memory on the side that is not plain device memory"),
    Field("source", "device", "GPU copied from; null for the host"),
    Field("target", "device", "GPU copied to; null for the host"),
    Field("reason", "text", "why unified memory migrated; null for any other copy"),
    sources=(MEMCPY, MEMSET),
    row_bytes=150,
    anchor="launch",
    public="query iteration process thread device stream operator direction memory bytes launch_ns start_ns end_ns "
    "duration_ns call source target reason count",
)
READS = declare(
    "reads",
    "The kvikio reads and writes that between them hold each byte once.",
    *SPAN,
    OPERATOR_ROW,
    FILE_ROW,
    Field("scan_row", "ranges row", "innermost scan open at its start"),
    Field("bytes", "int", "size, if kvikio gave one"),
    Field("write", "bool", "whether it is a write"),
    Field("transport", "text", "local, mmap or remote"),
    public="query iteration process thread operator file transport write bytes start_ns end_ns duration_ns",
)
CUDA_CALLS = declare(
    "api",
    "CUDA calls that are not inside another on their thread, by start. Work that a nested call launched has its "
    "`launch` inside the outer one.",
    *SPAN,
    *OWNED,
    CORRELATION,
    Field("function", "word", "its name, less any version suffix"),
    Field("kind", "word", "a key of CALL_KINDS, or other"),
    Field("load_ns", "int", "how much of it `loads` overlap"),
    sources=(API,),
    row_bytes=130,
    anchor="start",
    on_demand=True,
    public="query iteration process thread operator call kind function start_ns end_ns duration_ns load_ns",
)
LOADS = declare("loads", "Module loading and JIT compilation.", *SPAN, sources=(OVERHEAD,), on_demand=True)


CALL_SUBJECTS = declare(
    "call_subjects",
    "The stream and the event that a call synchronises with, waits for or records.",
    Field("process", "process", "that made the call"),
    CORRELATION,
    Field("stream", "id", "CUDA stream; null for none"),
    Field("event", "id", "CUDA event; null for none"),
    sources=(SYNCHRONIZATION, CUDA_EVENT),
    row_bytes=40,
    on_demand=True,
)
ALLOCATIONS = declare(
    "allocations",
    "Allocations, each lasting until it is freed, or with no end. A free that matches none is a row with no bytes.",
    *SPAN,
    *ON_GPU,
    *OWNED,
    Field("memory", "word", "device, pinned or managed"),
    Field("address", "int", "its address"),
    Field("bytes", "int", "its size"),
    sources=(MEMORY_USAGE,),
    row_bytes=200,
    anchor="launch",
    on_demand=True,
    public="query iteration process thread device operator call memory address bytes start_ns end_ns duration_ns",
)
CPU_SAMPLES = declare(
    "samples",
    "CPU samples, sorted by time, each with its innermost frame.",
    *INSTANT,
    *OWNED,
    Field("function", "word", "the frame's function, without template arguments or parameters"),
    Field("module", "word", "the frame's file name, without its folder"),
    sources=(SAMPLES,),
    row_bytes=150,
    anchor="time",
    on_demand=True,
)
OS_CALLS = declare(
    "os_calls",
    "The outermost OS calls of the threads that have a range or a CUDA call, sorted by start.",
    *SPAN,
    *OWNED,
    Field("function", "word", "its name"),
    sources=(OS_RUNTIME,),
    row_bytes=130,
    anchor="start",
    on_demand=True,
)
PROFILER_WORK = declare(
    "profiler_work",
    "Time that the profiler itself took from the threads that have a range or a CUDA call.",
    *SPAN,
    *OWNED,
    sources=(OVERHEAD, PROFILER_OVERHEAD),
    anchor="start",
    on_demand=True,
)
NAMES = declare(
    "names",
    "The distinct names of the kernels.",
    Field("name_row", "names row", "its place here"),
    Field("kernel", "text", "short name"),
    Field("full_name", "text", "demangled name"),
    Field("mangled", "text", "mangled name"),
    sources=KERNELS.sources,
)
declare("syncs", "CUDA's Synchronize calls.", *SPAN, sources=(API,))
SPILLS = declare(
    "spills",
    "rapidsmpf's spill ranges, and the marks in which some of them give their size.",
    *SPAN,
    Field("is_mark", "bool", "whether it is such a mark"),
    Field("bytes", "int", "for a mark, the bytes spilled"),
    sources=(NVTX,),
)
DOMAIN_RANGES = declare(
    "domain_ranges",
    "The operator domain's ranges, sorted by start, with the work that each owns. So most views need no kernel.",
    *SPAN,
    *LABELLED,
    FILE_ROW,
    IS_WRAPPER,
    *OPERATOR_SUMS,
    Field("scan_device_ns", "int", "for a scan, the time of the kernels launched anywhere inside it"),
)
FIRST_READ = tuple(kind for kind in KINDS.values() if not kind.on_demand)
PUBLIC_KINDS = {name: kind for name, kind in KINDS.items() if kind.public}


# ---- What a range is


def length() -> pl.Expr:
    return pl.col("end") - pl.col("start")


def is_operator() -> pl.Expr:
    return pl.col("role") == "operator"


def is_function(pattern: str) -> pl.Expr:
    """Whether a CUDA call's or an OS call's function matches a regular expression."""
    return pl.col("function").cast(pl.String).str.contains(pattern)


def has_label(domain: str, *labels: str) -> pl.Expr:
    return (pl.col("domain") == domain) & pl.col("label").is_in(labels)


def is_scan(rules: Rules) -> pl.Expr:
    return has_label(rules.domain, *SCAN_LABELS) & (length() > 0)


def is_task(rules: Rules) -> pl.Expr:
    """Whether it is one of the pieces into which kvikio splits a request for its pool of threads."""
    return has_label(rules.kvikio_domain, TASK_LABEL)


def only_copies(copies_and_memsets: Frame) -> Frame:
    return copies_and_memsets.filter(pl.col("direction").ne_missing("memset"))


# ---- The split of a window's time


# Each instant of a window goes to the first of these that holds.
SPLIT = keys_of("kernel_ns copy_ns planning_ns metadata_ns scan_ns operator_ns other_ns")


# ---- Causes


class Evidence(enum.Enum):
    """Which events explain a cause."""

    LEADING = enum.auto()  # its leading call, kernel, transfer or range
    SPILLS = enum.auto()  # its ranges, and the leading work inside them
    COPIES = enum.auto()  # its transfers and its calls
    FILES = enum.auto()  # its scans and their slowest file, or its writes
    FILLERS = enum.auto()  # the CPU samples, OS calls and waits during it, as it has no events of its own
    GIL = enum.auto()  # its waits, and who holds the GIL meanwhile
    RANKS = enum.auto()  # the slowest rank


class Cause(NamedTuple):
    """One thing that a thread or a GPU can be doing, as `diagnose` sees it."""

    title: str
    doc: str
    call_kind: str | None = None  # a thread has this cause while it is in a CUDA call of this kind
    in_range: Callable[[Rules], pl.Expr] | None = None  # or while it is in a range for which this holds
    evidence: Evidence = Evidence.LEADING
    command: str = "timeline"  # shows that in more detail. `{by}` is `--by`, with the operator if a finding has one.
    domain: str | None = None  # that the command needs
    if_unexplained: str = ""  # what to say if no event explains it
    has_operators: bool = True  # whether it is worth saying that a part of it is outside every operator
    slows_kernels: bool = False  # whether removing it could shorten the time in which kernels run


def call_cause_of(title: str, doc: str, kind: str, told_by: Evidence = Evidence.LEADING) -> Cause:
    return Cause(title, doc, kind, evidence=told_by, command="api {by}kind,function")


CAUSES = {  # where several hold for a thread, it has the first
    "startup": Cause(
        "Start-up and shut-down",
        "a process's first CUDA call, if that takes over 100 ms. In a report with no iterations, also the time before "
        "the first operator or GPU work, and after the last",
        evidence=Evidence.FILLERS,
        command="idle --gaps",
        if_unexplained="nothing in the report says what fills it",
        has_operators=False,
    ),
    "spill": Cause(
        "Spilling",
        "a rapidsmpf spill, and the GPU work launched in it",
        in_range=lambda _: pl.col("is_spill"),
        evidence=Evidence.SPILLS,
        command="queries",
    ),
    "alloc": call_cause_of("Allocating GPU memory", "a CUDA call that allocates or frees GPU memory", "alloc"),
    "pinned": call_cause_of("Pinning host memory", "a CUDA call that pins or unpins host memory", "pinned"),
    "copy": call_cause_of("Copying", "a copy or memset, as a CUDA call or on the GPU", "copy", Evidence.COPIES),
    "launch": call_cause_of("Launching kernels", "a CUDA call that launches a kernel", "launch"),
    "load": call_cause_of("Loading GPU code", "module loading or the JIT compiler", "load"),
    "cuda": call_cause_of("Other CUDA calls", "any other CUDA call, except those that wait for the GPU", "other"),
    "gil": Cause(
        "Waiting for the GIL",
        "a wait for Python's GIL",
        in_range=lambda _: has_label(GIL_DOMAIN, GIL_WAIT_LABEL),
        evidence=Evidence.GIL,
        command="summary --total",
        domain=GIL_DOMAIN,
    ),
    "metadata": Cause(
        "Reading metadata",
        "an operator that reads file metadata",
        in_range=lambda rules: has_label(rules.domain, *METADATA_LABELS),
        command="summary --total",
    ),
    "scan": Cause(
        "Reading data",
        "a scan, or any read or write of kvikio's",
        in_range=lambda rules: is_scan(rules) | (pl.col("domain") == rules.kvikio_domain),
        evidence=Evidence.FILES,
        command="summary --total",
    ),
    "planning": Cause(
        "Planning",
        "translating the query's plan (ConvertIR)",
        in_range=lambda rules: has_label(rules.domain, PLANNING_LABEL),
        command="summary --total --all-types",
        has_operators=False,
    ),
    "host": Cause(
        "Host code",
        "any other operator, outside its CUDA calls",
        in_range=lambda _: is_operator() & (pl.col("label") != EXECUTION_LABEL),
        evidence=Evidence.FILLERS,
        command="summary --total --detail",
        if_unexplained="this is time in operators, outside their CUDA calls",
    ),
    "shuffle": Cause(
        "Shuffling",
        "any other rapidsmpf range",
        in_range=lambda _: (pl.col("domain") == SHUFFLE_DOMAIN) & ~pl.col("is_poll"),
        command="summary --total",
        domain=SHUFFLE_DOMAIN,
    ),
    # No thread has the causes from here on.
    "kernel": Cause("Kernels", "a kernel on a GPU", command="kernels {by}functor --detail", slows_kernels=True),
    "migration": Cause(
        "Migrating managed memory",
        "a migration of unified memory",
        command="copies {by}direction,reason",
        slows_kernels=True,
    ),
    "untraced": Cause(
        "Untraced time",
        "time in which no thread or GPU has any other cause",
        evidence=Evidence.FILLERS,
        command="idle --gaps",
        if_unexplained="no operator, CUDA call or GPU work that the run waited for was recorded in this time",
        has_operators=False,
    ),
    "imbalance": Cause(
        "Uneven ranks",
        "how much longer the slowest rank works than the average rank",
        evidence=Evidence.RANKS,
        command="summary --by process --total",
        has_operators=False,
    ),
}
CALL_CAUSES = tuple(name for name, cause in CAUSES.items() if cause.call_kind)


WAITING = "waiting"  # a thread that waits has no cause, whatever range it is in
NO_CAUSE = "none"
CAUSE_CODES = {name: code for code, name in enumerate((WAITING, *CAUSES, NO_CAUSE))}  # the lowest code wins


def cause_code(cause: str) -> pl.Expr:
    return pl.lit(CAUSE_CODES[cause], pl.Int8)


def has_cause(cause: str) -> pl.Expr:
    return pl.col("cause") == CAUSE_CODES[cause]


def cause_name(code: pl.Expr) -> pl.Expr:
    return pl.lit(pl.Series(list(CAUSE_CODES))).gather(code)


# ---- Settings and set-ups

Value = str | int | float | bool
DEFAULT = "default"  # the value of a setting that was left alone, where no more is known


class Setting(NamedTuple):
    """A setting of the streaming engine that an environment variable controls, as of cudf-polars 26.10 and 26.12."""

    name: str  # as in a results file
    prefix: str  # of its variable
    default: Value = DEFAULT
    share_of_gpu: float = 0  # the default is no more than this share of the GPU's memory
    remote_default: Value | None = None  # for remote files, if that differs
    fallback: str = ""  # another variable, which gives the default
    words: tuple[str, ...] = ()  # what its variable calls the values 0, 1 and so on

    @property
    def variable(self) -> str:
        return self.prefix + self.name.lstrip("_").upper().replace(".", "__")


ENGINE_PREFIX = "CUDF_POLARS__"
EXECUTOR_PREFIX = "CUDF_POLARS__EXECUTOR__"
PARQUET_PREFIX = "CUDF_POLARS__PARQUET_OPTIONS__"
RAPIDSMPF_PREFIX = "RAPIDSMPF_"
POOL_THREADS = (
    "num_py_executors"  # operators and reads share these. Only the runner and `from_options` obey its variable.
)
IO_TASKS = "max_concurrent_io_tasks"  # one variable sets both of its parts
IO_LIMITS = {"local": f"{IO_TASKS}.local", "remote": f"{IO_TASKS}.remote"}
SWITCHES = ("dynamic_planning", "join_filter_pushdown")  # in a results file, each is null if off, and else has parts
SETTINGS = {
    setting.name: setting
    for setting in (
        Setting(IO_TASKS, EXECUTOR_PREFIX),
        Setting(IO_LIMITS["local"], EXECUTOR_PREFIX, 2),
        Setting(IO_LIMITS["remote"], EXECUTOR_PREFIX, 8),
        Setting("kvikio_nthreads", EXECUTOR_PREFIX, 4, fallback="KVIKIO_NTHREADS"),
        Setting("kvikio_remote_io_backend", EXECUTOR_PREFIX, 1, words=("EASY_THREADPOOL", "MULTI_POLL")),
        Setting("kvikio_request_ceiling", EXECUTOR_PREFIX, 256),
        Setting("kvikio_reactor_count", EXECUTOR_PREFIX, 24),
        Setting("kvikio_task_size", EXECUTOR_PREFIX),
        Setting("kvikio_bounce_buffer_bytes", EXECUTOR_PREFIX),
        Setting("kvikio_statistics", EXECUTOR_PREFIX, False),
        Setting("target_partition_size", EXECUTOR_PREFIX, 1_500_000_000, share_of_gpu=0.025),
        Setting("broadcast_limit", EXECUTOR_PREFIX, 16_000_000_000, share_of_gpu=0.15),
        Setting("max_rows_per_partition", EXECUTOR_PREFIX, 1_000_000),
        Setting(POOL_THREADS, EXECUTOR_PREFIX, 8),
        Setting("client_device_threshold", EXECUTOR_PREFIX, 0.5),
        Setting("fallback_mode", EXECUTOR_PREFIX, "warn"),
        Setting("sink_to_directory", EXECUTOR_PREFIX),
        Setting("parallel_sink_batches", EXECUTOR_PREFIX, False),
        Setting("dynamic_planning", EXECUTOR_PREFIX, True),
        Setting("dynamic_planning.sample_chunk_count", EXECUTOR_PREFIX, 2),
        Setting("dynamic_planning.infer_ordering", EXECUTOR_PREFIX, True),
        Setting("join_filter_pushdown", EXECUTOR_PREFIX, False),
        Setting("join_filter_pushdown.threshold", EXECUTOR_PREFIX, 0.5),
        Setting("join_filter_pushdown.bloom_filter_max_size", EXECUTOR_PREFIX),
        Setting("max_footer_samples", PARQUET_PREFIX, 3, remote_default=0),
        Setting("max_row_group_samples", PARQUET_PREFIX, 1),
        Setting("prefetch_file_metadata", PARQUET_PREFIX, False),
        Setting("chunked", PARQUET_PREFIX, True),
        Setting("n_output_chunks", PARQUET_PREFIX, 1),
        Setting("chunk_read_limit", PARQUET_PREFIX, 0),
        Setting("pass_read_limit", PARQUET_PREFIX, 0),
        Setting("use_hybrid_scan", PARQUET_PREFIX, False),
        Setting("_hybrid_scan_stats_pruning", PARQUET_PREFIX, True),
        Setting("use_jit_filter", PARQUET_PREFIX, False),
        Setting("memory_resource_config.qualname", ENGINE_PREFIX),
        Setting("memory_resource_config.options", ENGINE_PREFIX),
        Setting("spill_device_limit", RAPIDSMPF_PREFIX, "80%"),
        Setting("spill_host_limit", RAPIDSMPF_PREFIX),
        Setting("disk_spill_dir", RAPIDSMPF_PREFIX),
        Setting("pinned_memory", RAPIDSMPF_PREFIX, True),
        Setting("pinned_initial_pool_size", RAPIDSMPF_PREFIX, 0),
        Setting("pinned_max_pool_size", RAPIDSMPF_PREFIX),
        Setting("num_streaming_threads", RAPIDSMPF_PREFIX, 4),
        Setting("num_streams", RAPIDSMPF_PREFIX, 16),
        Setting("periodic_spill_check", RAPIDSMPF_PREFIX, "1ms"),
        Setting("memory_reserve_timeout", RAPIDSMPF_PREFIX, "100ms"),
        Setting("allow_overbooking_by_default", RAPIDSMPF_PREFIX, True),
        Setting("statistics", RAPIDSMPF_PREFIX, False),
    )
}
# Any other variable that may be read from a recorded environment must match both of these. The rest holds secrets.
TUNING_VARIABLE = r"(?:CUDF_POLARS__|RAPIDSMPF_|KVIKIO_|LIBCUDF_|UCX_)[A-Z0-9_]+|[A-Z0-9_]+_THREADS"
TUNING_VALUE = r"(?i)-?[0-9]{1,15}(?:\.[0-9]{1,6})? ?(?:%|[kmgt]i?b?|b)?|true|false|on|off|yes|no|y|n"

# Two runs that differ in one of these did different work, so neither is a baseline for the other.
WORK_NAMES = ("query_set", "query_mode", "scale_factor", "engine_name", "frontend", "n_workers", "io_mode")


class Setup(NamedTuple):
    """What a run was made with. A name that is absent was not recorded."""

    work: Mapping[str, Value] = {}  # those of WORK_NAMES
    platform: Mapping[str, Value] = {}  # the data set and the hardware
    versions: Mapping[str, str] = {}  # by library
    commits: Mapping[str, str] = {}  # by library
    settings: Mapping[str, Value] = {}  # and variables. A nested setting has a dotted name.
    set_in: Mapping[str, Sequence[str]] = {}  # for each record that lists only what was set, the names in it
    gpu_memory: int | None = None  # of the smallest GPU
    is_remote: bool | None = None  # whether all of its data is, or none

    def current(self, name: str) -> Value | None:
        """A setting's value, or None if it is at a default that nothing recorded."""
        whole = IO_TASKS if name in IO_LIMITS.values() else ""
        fallback = SETTINGS[name].fallback if name in SETTINGS else ""
        values = (self.settings.get(key, DEFAULT) for key in (name, whole, fallback))
        return next((value for value in values if value != DEFAULT), None)

    def default(self, name: str) -> Value:
        """The value that a setting has if it is left alone, or DEFAULT if that is not known."""
        setting = SETTINGS.get(name, Setting(name, ""))
        if setting.share_of_gpu and self.gpu_memory:
            return min(int(self.gpu_memory * setting.share_of_gpu), int(setting.default))
        if setting.remote_default is not None and self.is_remote:
            return setting.remote_default
        return setting.default

    def is_default_known(self, name: str) -> bool:
        """Whether all that a setting's `default` depends on was recorded. Otherwise that is only the likeliest."""
        setting = SETTINGS[name]
        lacks_gpu = setting.share_of_gpu and not self.gpu_memory
        lacks_data = setting.remote_default is not None and self.is_remote is None
        return not (lacks_gpu or lacks_data or self.current(name))

    def number(self, name: str) -> int:
        """A whole-number setting as it was in force."""
        value = self.current(name)
        return value if isinstance(value, int) else int(self.default(name))


def value_text(value: object) -> str:
    """A value of a set-up, as it is written in a variable. A commit is cut to the length that people use."""
    if isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    return text[:10] if re.fullmatch(r"[0-9a-f]{40}", text) else text


def assignments(values: Mapping[str, Value], setup: Setup) -> list[str]:
    """The `NAME=value` words, quoted for a shell, that give some settings and variables their values.

    One variable has both limits on reads, so the limit that is not among the values keeps that of `setup`.
    """
    texts = {}
    for name, value in values.items():
        if name in IO_LIMITS.values():
            limits = {transport: values.get(part, setup.number(part)) for transport, part in IO_LIMITS.items()}
            are_equal = len(set(limits.values())) == 1
            texts[SETTINGS[IO_TASKS].variable] = str(value) if are_equal else json.dumps(limits, separators=(",", ":"))
        elif name in SETTINGS:
            words: dict[Value, str] = dict(enumerate(SETTINGS[name].words))
            texts[SETTINGS[name].variable] = words.get(value) or value_text(value)
        elif re.fullmatch(TUNING_VARIABLE, name):
            texts[name] = value_text(value)
    return [f"{variable}={shell_word(text)}" for variable, text in texts.items()]


# ---- Measures


class Measure(NamedTuple):
    """A figure for a group of events. Its rule says how it is found, how it adds up, and when it is unknown.

    count    the number of events. It adds.
    sum      of a column. It adds, and is unknown if any part is.
    known    likewise, but it leaves out the unknown parts, and is unknown only if all are.
    distinct the number of different values in a column. Of several groups, only the highest is known.
    max      of a column.
    longest  a column's value in the longest event. It needs LONGEST beside it.
    union    the length of the union of the intervals between two columns. It does not add.
    pooled   a sum that is not divided by the number of iterations for a mean.
    share    a measure, in percent of its sum over all groups. Like the next four, it is worked out after adding.
    percent  one measure in percent of another.
    mean     one measure over another, rounded.
    sampled  a sum of samples over their number. It is unknown if there are too few.
    rate     one measure over another, per second. It is unknown if no time passed.
    """

    key: str
    rule: str
    of: tuple[str, ...] = ()


def sum_of(key: str) -> Measure:
    return Measure(key, "sum", (key,))


def total_time(key: str) -> Measure:
    return Measure(key, "sum", ("duration_ns",))


def sampled_measures(name: str) -> tuple[Measure, ...]:
    """The measures that give `NAME_pct` from each event's `NAME_sum` and `NAME_samples`."""
    parts = (f"{name}_sum", f"{name}_samples")
    return (*(Measure(part, "pooled", (part,)) for part in parts), Measure(f"{name}_pct", "sampled", parts))


def measure_keys(*measures: Measure) -> tuple[str, ...]:
    return tuple(measure.key for measure in measures)


COUNT = Measure("count", "count")
LONGEST = Measure("max_ns", "max", ("duration_ns",))
HOST_TIME = total_time("host_time_ns")
WALL_TIME = Measure("wall_time_ns", "union", ("start", "end"))

OPERATOR_MEASURES = tuple(map(sum_of, ("count", "host_time_ns", "wall_time_ns", *(f.name for f in OPERATOR_SUMS))))
API_TIME = total_time("api_time_ns")
KERNEL_MEASURES = (
    COUNT,
    total_time("device_time_ns"),
    Measure("device_pct", "share", ("device_time_ns",)),
    Measure("mean_ns", "mean", ("device_time_ns", "count")),
    LONGEST,
)
GRID_MEASURES = (
    Measure("blocks", "longest", ("blocks",)),
    Measure("filled_ns", "known", ("filled_ns",)),  # each launch's time, scaled by the share of the SMs that it fills
    sum_of("with_grid_ns"),  # the time of the launches for which that share is known
    Measure("sm_fill_pct", "percent", ("filled_ns", "with_grid_ns")),
    sum_of("alone_ns"),
    Measure("alone_pct", "percent", ("alone_ns", "device_time_ns")),
    *sampled_measures("dram"),
    *sampled_measures("sm_issue"),
)
LINK_MEASURES = sampled_measures("pcie")
COPY_MEASURES = (
    sum_of("count"),
    sum_of("bytes"),
    total_time("time_ns"),
    Measure("bytes_per_s", "rate", ("bytes", "time_ns")),
)
CALL_MEASURES = (  # of `call_pieces`
    sum_of("count"),
    HOST_TIME,
    WALL_TIME,
    Measure("idle_ns", "union", ("idle_start", "idle_end")),
    Measure("max_ns", "max", ("call_ns",)),
)
SAMPLE_MEASURES = (Measure("samples", "count"), Measure("samples_pct", "share", ("samples",)))
OS_CALL_MEASURES = (COUNT, HOST_TIME, LONGEST)
ALLOCATED = Measure("allocated_bytes", "sum", ("bytes",))
ALLOCATION_MEASURES = (ALLOCATED, Measure("allocation_count", "count"))
READ_MEASURES = (Measure("read_count", "count"), Measure("bytes_read", "known", ("bytes",)))
WRITE_MEASURES = (Measure("write_count", "count"), Measure("bytes_written", "known", ("bytes",)))
SCAN_WALL = Measure("scan_wall_ns", "union", ("start", "end"))
READ_RATE = Measure("bytes_per_s", "rate", ("bytes_read", "scan_wall_ns"))
IO_MEASURES = (*READ_MEASURES, *WRITE_MEASURES, SCAN_WALL, READ_RATE)
BUSY_MEASURES = (
    sum_of("duration_ns"),
    sum_of("busy_ns"),
    sum_of("idle_ns"),
    Measure("busy_pct", "percent", ("busy_ns", "duration_ns")),
)
GAP_MEASURES = (
    total_time("idle_ns"),
    Measure("idle_pct", "share", ("idle_ns",)),
    Measure("gap_count", "count"),
    Measure("mean_ns", "mean", ("idle_ns", "gap_count")),
)
NODE_MEASURES = (COUNT, HOST_TIME, WALL_TIME, sum_of("device_time_ns"))
GAIN_MEASURES = (sum_of("at_least_ns"), sum_of("at_most_ns"), sum_of("active_ns"), sum_of("busiest_gpu_ns"))
EVIDENCE_MEASURES = (  # `Events` says what each is
    sum_of("count"),
    total_time("time_ns"),
    LONGEST,
    sum_of("bytes"),
    sum_of("waited_ns"),
    sum_of("startup_ns"),
    sum_of("exposed_ns"),
    Measure("blocks", "longest", ("blocks",)),
    Measure("sms", "longest", ("sms",)),
)
THREADS = Measure("threads", "distinct", ("thread_key",))


# ==== Intervals =======================================================================================================
# An interval is a row with a `start` and an `end`. It holds its start and not its end.

SLICE_ROWS = 1 << 17  # about as many events as can be worked on in the CPU's cache


def by_start(spans: pl.DataFrame) -> pl.DataFrame:
    return spans if spans["start"].is_sorted() else spans.sort("start", maintain_order=True)


def unknown_rows(count: int) -> pl.Series:
    """A column of null row numbers, to scatter the known ones into."""
    return pl.repeat(None, count, dtype=pl.UInt32, eager=True)


def union_length(start: str = "start", end: str = "end") -> pl.Expr:
    """The length of the union of a group's intervals. The frame must be sorted by start."""
    latest_end_so_far = pl.col(end).cum_max().shift()
    newly_covered = pl.col(end) - pl.max_horizontal(start, latest_end_so_far)
    return newly_covered.clip(lower_bound=0).sum()


def starting_within(outer: pl.DataFrame, inner: pl.DataFrame, *, strictly: bool) -> pl.DataFrame:
    """The row numbers, `outer` and `inner`, of each pair in which the inner interval starts inside the outer one."""
    order = None if inner["start"].is_sorted() else inner["start"].arg_sort()
    starts = inner["start"] if order is None else inner["start"].gather(order)
    first = starts.search_sorted(outer["start"], side="right" if strictly else "left")
    past = starts.search_sorted(outer["end"], side="left")
    pairs = (
        pl.LazyFrame({"first": first, "past": past})
        .with_row_index("outer")
        .filter(pl.col("first") < pl.col("past"))
        .select("outer", inner=pl.int_ranges("first", "past", dtype=pl.UInt32))
        .explode("inner", empty_as_null=False)
        .collect()
    )
    return pairs if order is None else pairs.with_columns(order.gather(pairs["inner"]).alias("inner"))


def overlaps(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """A row for each pair of intervals that overlap: their row numbers `left` and `right`, and the part they share.

    Of two intervals that overlap, one starts inside the other. So the cost follows the number of pairs.
    """
    right_starts_later = starting_within(left, right, strictly=False).rename({"outer": "left", "inner": "right"})
    left_starts_later = starting_within(right, left, strictly=True).select(left="inner", right="outer")
    pairs = pl.concat([right_starts_later, left_starts_later])

    def of_both(time: str) -> list[pl.Expr]:
        return [pl.lit(left[time]).gather(pl.col("left")), pl.lit(right[time]).gather(pl.col("right"))]

    shared = pairs.lazy().with_columns(start=pl.max_horizontal(of_both("start")), end=pl.min_horizontal(of_both("end")))
    return shared.filter(length() > 0).collect()


def most_overlapped(spans: pl.DataFrame, windows: pl.DataFrame) -> pl.Series:
    """For each span, the row number of the window that it overlaps most: the first on a tie, null if there is none."""
    pairs = overlaps(spans, windows)
    if pairs["left"].n_unique() < len(pairs):
        pairs = pairs.sort(-length(), "right").unique("left", keep="first")
    return unknown_rows(len(spans)).scatter(pairs["left"], pairs["right"])


class Coverage:
    """The union of some intervals. It answers how much of any stretch of time they cover.

    It is held as its `gaps`, in order, of which the first and the last are endless. Each gap has the other columns of
    the interval that ends it. Cached runs use this, so it does without NumPy, which is slow to import.
    """

    def __init__(self, spans: pl.DataFrame) -> None:
        last_stop = spans.clear(1).with_columns(start=pl.lit(FOREVER, pl.Int64))
        stops = pl.concat([by_start(spans), last_stop]).lazy()
        before_each = stops.with_columns(start=pl.col("end").cum_max().shift(fill_value=-FOREVER), end="start")
        is_gap = (pl.col("start") < pl.col("end")) | (pl.col("end") == FOREVER)
        self.gaps = before_each.filter(is_gap).collect().rechunk()

    def pieces(self) -> pl.DataFrame:
        """The union as intervals that are apart, in order."""
        return self.gaps.select(start=pl.col("end").head(pl.len() - 1), end=pl.col("start").slice(1))

    @cached_property
    def covered_before_gaps(self) -> pl.Series:
        return (self.gaps["start"] - self.gaps["end"].shift(fill_value=-FOREVER)).cum_sum()

    def before(self, times: pl.Series) -> pl.Series:
        """How much is covered before each time."""
        next_gap = self.gaps["end"].search_sorted(times.cast(pl.Int64), side="right")
        next_gap = next_gap.clip(upper_bound=len(self.gaps) - 1)
        still_to_come = (self.gaps["start"].gather(next_gap) - times).clip(lower_bound=0)
        return self.covered_before_gaps.gather(next_gap) - still_to_come

    @cached_property
    def inverse(self) -> Coverage:
        """What this leaves uncovered. Its gaps are the pieces of this."""
        return coverage_of(self.gaps)

    def within(self, spans: pl.DataFrame) -> pl.Series:
        """How much of each span is covered."""
        return self.before(spans["end"]) - self.before(spans["start"])

    def gaps_in(self, spans: pl.DataFrame) -> pl.LazyFrame:
        """A row for each gap in each span, clipped to that span, with the columns of both.

        `overrun` is how far the gap goes on after the span's end. It is negative if the gap ends first.
        """
        first = self.gaps["end"].search_sorted(spans["start"], side="right")
        past = self.gaps["start"].search_sorted(spans["end"], side="left")
        pairs = (
            spans.with_columns(first=first, past=past)
            .filter(pl.col("first") < pl.col("past"), length() > 0)
            .with_columns(gap=pl.int_ranges("first", "past", dtype=pl.UInt32))
            .drop("first", "past")
            .lazy()
            .explode("gap", empty_as_null=False)
        )
        of_gap = {column.name: pl.lit(column).gather(pl.col("gap")) for column in self.gaps}
        gap_start = of_gap.pop("start")
        gap_end = of_gap.pop("end")
        return pairs.with_columns(
            **of_gap,
            start=pl.max_horizontal("start", gap_start),
            end=pl.min_horizontal("end", gap_end),
            overrun=gap_end - pl.col("end"),
        ).drop("gap")


def coverage_of(spans: pl.DataFrame) -> Coverage:
    """The union of some intervals, without their other columns."""
    return Coverage(spans.select("start", "end"))


def split_by_priority(windows: pl.DataFrame, layers: Sequence[pl.DataFrame]) -> list[pl.Series]:
    """For each layer, how much of each window it covers that no earlier layer does. The last result is what is left.

    Once a layer is measured, its time is cut out of the clock. So the big first layer is never merged with another.
    """
    top_layer, *lower_layers = map(coverage_of, layers)
    waiting = [*(layer.pieces() for layer in lower_layers), windows.select("start", "end")]
    spans = pl.concat(pieces.with_columns(turn=pl.lit(turn)) for turn, pieces in enumerate(waiting)).rechunk()
    uncovered = windows["end"] - windows["start"]
    parts = []
    for turn in range(len(layers)):
        spans = spans.with_columns(spans[time] - top_layer.before(spans[time]) for time in ("start", "end"))
        still_uncovered = (spans["end"] - spans["start"]).tail(len(windows))
        parts.append(uncovered - still_uncovered)
        uncovered = still_uncovered
        top_layer = Coverage(spans.filter(turn=turn))
        spans = spans.filter(pl.col("turn") > turn)
    return [*parts, uncovered]


def open_at_least(spans: pl.DataFrame, count: int) -> pl.DataFrame:
    """The intervals in which at least `count` of the spans are open at once."""
    starts = spans["start"].sort().slice(count - 1)
    ends = spans["end"].sort().head(len(starts))
    return pl.DataFrame({"start": starts, "end": ends}).filter(length() > 0)


def last_above(values: Array, last: Array, floor: Array) -> Array:
    """For each pair of `last` and `floor`, the greatest index up to `last` whose value is above `floor`, or -1.

    The values are paired up, and the maxima of those pairs again, which makes a tree. A search climbs it only as far
    as it must. That takes at most log2(n) rounds, however the values lie.
    """
    tree = [values]
    while len(tree[-1]) > 2:
        level = tree[-1]
        tree.append(np.maximum(level[:-1:2], level[1::2]))

    def search(depth: int, last: Array, floor: Array) -> Array:
        level = tree[depth]
        first_of_pair = last & ~1
        found = np.where(level[last] > floor, last, np.where(level[first_of_pair] > floor, first_of_pair, -1))
        unsettled = np.flatnonzero(found < 0)
        if len(unsettled):
            earlier_pair = 2 * search(depth + 1, last[unsettled] // 2 - 1, floor[unsettled])
            found[unsettled] = earlier_pair + (level[earlier_pair + 1] > floor[unsettled])
        return found

    highest_so_far = np.append(np.maximum.accumulate(values), np.iinfo(np.int64).min)
    answerable = np.flatnonzero(highest_so_far[last] > floor)
    found = np.full(len(last), -1)
    for piece in np.array_split(answerable, len(answerable) // 2**15 + 1):  # pieces that stay in the CPU's cache
        found[piece] = search(0, last[piece], floor[piece])
    return found


class ThreadAxis:
    """The ranges of many threads, laid thread after thread on one axis, so that one search serves them all.

    Each thread has a lane of the axis, `width` long. `start` and `end` are where the ranges lie.

    For `innermost` and `outermost`, the rows must be sorted by process, thread, start and falling end. Of the ranges
    open at a point, the innermost is then the last and the outermost the first, even where ranges do not nest.
    """

    THREAD_BITS = 24

    def __init__(self, ranges: pl.DataFrame) -> None:
        threads = ranges.select(self.thread_key().unique().sort()).to_series().to_numpy()
        self.lanes = np.append(-1, threads)  # the first lane is for events of any other thread
        self.origin = int(ranges["start"].to_numpy().min(initial=0)) - 1
        self.width = int(ranges["end"].to_numpy().max(initial=0)) - self.origin + 1
        if self.width * len(self.lanes) >= FOREVER:
            raise CprError("the report's times are too far apart to be real; export it again with --force-export")
        self.start = self.place(ranges, "start")
        self.end = self.place(ranges, "end")

    @classmethod
    def thread_key(cls) -> pl.Expr:
        """A row's process and thread as one number."""
        return (pl.col("process").cast(pl.Int64) * (1 << cls.THREAD_BITS) + pl.col("thread")).fill_null(-1)

    def place(self, events: pl.DataFrame, time: str) -> Array:
        """Where one time of each event lies on the axis. Those of threads without ranges lie before every range."""
        threads = events.select(self.thread_key()).to_series().to_numpy()
        lane = np.searchsorted(self.lanes, threads, side="right") - 1
        lane *= self.lanes[lane] == threads
        offset = np.clip(events[time].to_numpy() - self.origin, 0, self.width - 1)
        return np.asarray(lane * self.width + offset)

    def spans(self, events: pl.DataFrame) -> pl.DataFrame:
        """Intervals as they lie on the axis, where only those of one thread can overlap."""
        return pl.DataFrame({time: self.place(events, time) for time in ("start", "end")})

    def events_between(self, starts: Array, ends: Array) -> pl.DataFrame:
        """The reverse of `spans`: the `process`, `thread`, `start` and `end` of some intervals of the axis."""
        lane, offset = np.divmod(starts, self.width)
        process, thread = np.divmod(self.lanes[lane], 2**self.THREAD_BITS)
        start = offset + self.origin
        return pl.DataFrame({"process": process, "thread": thread, "start": start, "end": start + (ends - starts)})

    def innermost(self, candidates: Array, points: Array) -> Array:
        """For each point, the row of the innermost range that is open there, or -1. `candidates` masks the rows."""
        rows = np.flatnonzero(candidates)
        last_started = np.searchsorted(self.start[rows], points, side="right") - 1
        found = last_above(self.end[rows], last_started, points)
        return np.asarray(np.append(rows, -1)[found])

    def outermost(self, candidates: Array, points: Array, inside: Array) -> Array:
        """For each point, the row of the outermost range that is open there, or -1. `candidates` masks the rows.

        `inside` has a row for each point, or -1. Ranges that began before that row's, or enclose it, are left out.
        """
        rows = np.flatnonzero(candidates)
        differs_from_previous = np.append(True, (self.start[1:] != self.start[:-1]) | (self.end[1:] != self.end[:-1]))
        places = np.arange(len(differs_from_previous))
        first_with_same_times = np.append(np.maximum.accumulate(differs_from_previous * places), 0)
        # Going through the rows backwards turns "the first from here on" into "the last up to here".
        backwards = rows[::-1]
        last_allowed = len(rows) - 1 - np.searchsorted(rows, first_with_same_times[inside])
        found = np.append(backwards, -1)[last_above(self.end[backwards], last_allowed, points)]
        has_started = np.append(self.start, 0)[found] <= points
        return np.where(has_started, found, -1)

    def holds(self, events: pl.DataFrame, time: str) -> Array:
        """For each event, whether any range is open on its thread at that time."""
        return self.innermost(np.ones(len(self.start), bool), self.place(events, time)) >= 0


def outermost_rows(spans: pl.DataFrame) -> Array:
    """The row numbers of the spans that are not inside another of their thread, in order of start."""
    axis = ThreadAxis(spans)
    rows = np.argsort(axis.start, kind="stable")
    if (np.diff(axis.start[rows]) == 0).any():
        # Of those that start together the longest holds the rest, except those of no length, as a coarse clock gives.
        rows = np.lexsort((-axis.end, axis.end > axis.start, axis.start))
    latest_end_so_far = np.maximum.accumulate(axis.end[rows[:-1]])
    sticks_out = (axis.end[rows[1:]] > latest_end_so_far) | (axis.start[rows[1:]] >= latest_end_so_far)
    rows = rows[np.append(True, sticks_out)[: len(rows)]]
    del axis, latest_end_so_far  # there are millions of rows, and the sort below needs the memory
    return np.asarray(rows[np.argsort(spans["start"].to_numpy()[rows], kind="stable")])


class TimeSlice(NamedTuple):
    """A stretch of time, and the events that reach into it. They are not clipped."""

    start: int
    end: int
    events: Frames


def time_slices(events: Frames, cuts: Iterable[int] = ()) -> Iterator[TimeSlice]:
    """All of time, cut into stretches of about SLICE_ROWS events, and also at `cuts`. Each frame is sorted by start.

    The length of a union adds up over the stretches, once events are clipped to them.
    """
    marks_per_slice = 16
    step = SLICE_ROWS // marks_per_slice + 1
    marks = sorted(start for spans in events.values() for start in spans["start"].gather_every(step).slice(1))
    edges = pl.Series(sorted({-FOREVER, *marks[marks_per_slice - 1 :: marks_per_slice], *cuts, FOREVER}))
    firsts = {name: spans["end"].cum_max().search_sorted(edges, side="left") for name, spans in events.items()}
    pasts = {name: spans["start"].search_sorted(edges, side="left") for name, spans in events.items()}
    for index, (start, end) in enumerate(itertools.pairwise(edges)):
        nearby = {name: spans[firsts[name][index] : pasts[name][index + 1]] for name, spans in events.items()}
        yield TimeSlice(start, end, {name: spans.filter(pl.col("end") >= start) for name, spans in nearby.items()})


class Pieces(NamedTuple):
    """As `Coverage`, in NumPy: intervals that are apart, in order. On one slice this takes a fraction of the time."""

    starts: Array
    ends: Array

    @classmethod
    def union_of(cls, starts: Array, ends: Array) -> Pieces:
        """The union of some intervals. It sorts their starts and their ends apart, which is enough and far cheaper."""
        starts = np.sort(starts)
        ends = np.sort(ends)
        breaks = np.flatnonzero(starts[1:] > ends[:-1])
        return cls(np.append(starts[:1], starts[breaks + 1]), np.append(ends[breaks], ends[-1:]))

    def before(self, times: Array) -> Array:
        """How much is covered before each time."""
        finished = np.searchsorted(self.ends, times, side="right")
        in_finished = np.append(0, np.cumsum(self.ends - self.starts))[finished]
        in_current = np.maximum(times - np.append(self.starts, FOREVER)[finished], 0)
        return np.asarray(in_finished + in_current)

    def holding(self, times: Array) -> Array:
        """For each time, the number of the piece that holds it, or -1."""
        last_started = np.searchsorted(self.starts, times, side="right") - 1
        return np.where(times < np.append(self.ends, -FOREVER)[last_started], last_started, -1)


def active_times(spans: pl.DataFrame, windows: pl.DataFrame, group: pl.Expr) -> pl.DataFrame:
    """For each `window` and `group` of spans: how long the group is `active`, and how long it is active `alone`.

    `group` gives each span a number. The groups lie one after another on one axis, so that one union serves them all.
    Time alone is time active on a clock that stands still while two groups are active.
    """
    group_of_span = spans.select(group).to_series().cast(pl.Int64)
    groups = group_of_span.unique().sort().to_numpy()
    origin, last = windows.select(pl.min("start"), pl.max("end")).row(0)
    width = last - origin + 1
    if width * len(groups) >= FOREVER:
        raise CprError("the reports are too far apart in time to be one run; name those of one run")
    shift = np.searchsorted(groups, group_of_span.to_numpy()) * width - origin
    active = Pieces.union_of(spans["start"].to_numpy() + shift, spans["end"].to_numpy() + shift)

    lane_start = active.starts // width * width
    starts = np.sort(active.starts - lane_start)
    ends = np.sort(active.ends - lane_start)
    overlapping = np.flatnonzero(starts[1:] < ends[:-1])
    shared = Pieces.union_of(starts[overlapping + 1], ends[overlapping])

    def on_stopping_clock(times: Array) -> Array:
        return np.asarray(times - shared.before(times))

    alone = Pieces(*(on_stopping_clock(times - lane_start) + lane_start for times in active))
    window_edges = windows.select("start", "end").to_numpy().T - origin
    lanes = np.arange(len(groups))[:, None, None] * width  # the axes are group, start or end, and window
    rows = {
        "window": np.tile(windows["window"].to_numpy(), len(groups)),
        "group": np.repeat(groups, len(windows)),
        "active": np.diff(active.before(lanes + window_edges), axis=1).ravel(),
        "alone": np.diff(alone.before(lanes + on_stopping_clock(window_edges)), axis=1).ravel(),
    }
    return pl.DataFrame(rows).filter(pl.col("active") > 0)


# ==== Statistics ======================================================================================================
# Times are compared as logs, so a change is a ratio, and a sigma of 0.01 is about 1%.

# ---- Averages and noise

DIFFERENCE_TO_SIGMA = 0.954  # the median distance between two draws from a normal distribution, in its sigmas


def warm_median(durations: Sequence[float]) -> float:
    """A query's time, as `queries`, `sweep` and the page give it."""
    return statistics.median(durations)


def log_median(durations: Sequence[float]) -> float:
    """The median of the logs, which is a run's level in `trend`."""
    return statistics.median(map(math.log, durations))


def log_mean(durations: Sequence[float]) -> float:
    return math.fsum(map(math.log, durations)) / len(durations)


def geometric_mean(durations: Sequence[float]) -> int:
    """A query's time as `compare` gives it, since its verdicts are about the mean of the logs."""
    return round(math.exp(log_mean(durations)))


def log_squares(durations: Sequence[float]) -> float:
    """The sum of the squared distances of the logs from their mean."""
    mean = log_mean(durations)
    return math.fsum((math.log(duration) - mean) ** 2 for duration in durations)


def as_percent(change: float) -> float:
    """The log of a ratio as a change in percent."""
    return 100 * math.expm1(min(change, 700))  # any more would overflow


def sigma_from(distances: Sequence[float]) -> float:
    """A sigma, from distances between pairs of samples. An outlier or a step barely moves it."""
    return statistics.median(distances) / DIFFERENCE_TO_SIGMA if distances else 0.0


def iteration_noise(samples: Iterable[Sequence[float]]) -> float:
    """The sigma of one iteration's log duration, over a whole suite. Each item has one query's durations in one run."""
    distances = []
    for durations in samples:
        logs = list(map(math.log, durations))
        farthest = len(logs) if len(logs) <= 30 else 2  # a long series has enough pairs among its neighbours
        for apart in range(1, farthest + 1):
            distances += [abs(later - earlier) for earlier, later in zip(logs, logs[apart:], strict=False)]
    return sigma_from(distances)


def t_cdf(t: float, freedom: int) -> float:
    """Student's t distribution, by its finite series (Abramowitz and Stegun 26.7.3 and 26.7.4)."""
    angle = math.atan(t / math.sqrt(freedom))
    cosine = math.cos(angle)
    odd = freedom % 2
    term = cosine if odd else 1.0
    total = 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return 0.5 + ((angle + series) / math.pi if odd else series / 2)


@cache
def t_quantile(probability: float, freedom: int) -> float:
    """The inverse of `t_cdf` above the median, by bisection of the angle whose tangent it is."""
    low = 0.0
    high = math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        if t_cdf(math.tan(middle), freedom) < probability:
            low = middle
        else:
            high = middle
    return math.tan(low)


# ---- Two runs: the rule of `compare`

ALPHA = 0.05  # the chance of a false alarm, which all the queries of a suite share
BORROWED_FREEDOM = 4  # degrees of freedom that the suite's noise lends to one query
SMALLEST_SPIKE = 1.2  # times the median
USUAL_DRIFT = 0.01  # how much identical runs are taken to differ at least, unless --drift says
UNREPEATED_DRIFT = 0.03  # the same in a sweep with no repeats, where too little would invent winners
SPIKE_ALPHA = 0.01  # the chance of calling NEW spikier than BASE when it is not


class Noise(NamedTuple):
    """What is known of one query's noise."""

    variance: float  # of one iteration
    borrowed: int  # degrees of freedom from the suite
    queries: int  # in the suite
    drift: float  # the sigma of a whole run

    def margin(self, base_n: int, new_n: int) -> float:
        """The change that noise alone is unlikely to exceed, with so many iterations on each side."""
        error = math.sqrt(self.variance * (1 / base_n + 1 / new_n) + 2 * self.drift**2)
        return t_quantile(1 - ALPHA / self.queries, base_n + new_n - 2 + self.borrowed) * error

    def iterations_to_show(self, change: float) -> int | None:
        """The warm iterations in each run that would bring the margin under a change. None if 100 would not."""
        return next((count for count in range(2, 101) if self.margin(count, count) < abs(change)), None)


class Judgement(NamedTuple):
    verdict: str
    change: float | None = None  # log of new over base
    margin: float | None = None
    noise: Noise | None = None
    base: Sequence[float] = ()  # the samples, less the spikes
    new: Sequence[float] = ()

    def interval(self) -> Row:
        """Its `change_pct`, `low_pct` and `high_pct`, as far as they are known."""
        if self.change is None:
            return {}
        if self.margin is None:
            return {"change_pct": as_percent(self.change)}
        return {
            "change_pct": as_percent(self.change),
            "low_pct": as_percent(self.change - self.margin),
            "high_pct": as_percent(self.change + self.margin),
        }


def verdict_on(change: float, margin: float, threshold: float) -> str:
    if abs(math.expm1(change)) <= threshold:
        return "~"
    if abs(change) <= margin:
        return "unclear"
    return "slower" if change > 0 else "faster"


def without_spikes(durations: Sequence[float], sigma: float) -> list[float]:
    """The durations in order, less those far above their median: the largest first, and at most a third of them."""
    if not durations:
        return []
    ceiling = log_median(durations) + max(5 * sigma, math.log(SMALLEST_SPIKE))
    spikes = sum(math.log(duration) > ceiling for duration in durations)
    return sorted(durations)[: len(durations) - min(spikes, len(durations) // 3)]


def suite_noise(samples: Mapping[T, Judgement], drift: float) -> dict[T, Noise]:
    """The noise of each query, from its `base` and `new` samples.

    A few iterations say little, so each query's variance is shrunk towards the suite's. In the suite's, no one query
    may count for more than nine typical ones.
    """
    if not samples:
        return {}
    freedom = {query: len(sides.base) + len(sides.new) - 2 for query, sides in samples.items()}
    squares = {query: log_squares(sides.base) + log_squares(sides.new) for query, sides in samples.items()}
    variances = [squares[query] / freedom[query] for query in samples]
    cap = 9 * statistics.median(variances)
    suite_variance = statistics.fmean(min(variance, cap) for variance in variances)
    borrowed = min(BORROWED_FREEDOM, len(samples) - 1)
    noises = {}
    for query in samples:
        shrunk = (squares[query] + borrowed * suite_variance) / (freedom[query] + borrowed)
        noises[query] = Noise(shrunk, borrowed, len(samples), drift)
    return noises


def judge(
    base: Mapping[T, Sequence[float]], new: Mapping[T, Sequence[float]], threshold: float, drift: float
) -> dict[T, Judgement]:
    """A judgement on each query that either run has, from its warm durations in both.

    The margin is widened for the number of queries, since any one of them can trip a gate.
    """
    sigma = iteration_noise([*base.values(), *new.values()])
    judgements = {
        query: Judgement(
            "unknown" if query in base and query in new else "missing",
            base=without_spikes(base.get(query, ()), sigma),
            new=without_spikes(new.get(query, ()), sigma),
        )
        for query in {**base, **new}
    }
    with_enough_samples = {
        query: sides for query, sides in judgements.items() if min(len(sides.base), len(sides.new)) >= 2
    }
    for query, noise in suite_noise(with_enough_samples, drift).items():
        sides = judgements[query]
        change = log_mean(sides.new) - log_mean(sides.base)
        margin = noise.margin(len(sides.base), len(sides.new))
        verdict = verdict_on(change, margin, threshold)
        judgements[query] = sides._replace(verdict=verdict, change=change, margin=margin, noise=noise)
    return judgements


def judge_suite(judgements: Iterable[Judgement], threshold: float) -> Judgement | None:
    """A judgement on the mean of some queries' changes. It can show a change too small to show in any one of them."""
    changes = []
    variances = []
    freedom = 0
    drift = 0.0
    for judged in judgements:
        if judged.noise and judged.change is not None:
            changes.append(judged.change)
            variances.append(judged.noise.variance * (1 / len(judged.base) + 1 / len(judged.new)))
            freedom += len(judged.base) + len(judged.new) - 2
            drift = judged.noise.drift
    if len(changes) < 2:
        return None
    error = math.sqrt(statistics.fmean(variances) / len(changes) + 2 * drift**2)
    margin = t_quantile(1 - ALPHA, min(freedom, 1000)) * error
    change = statistics.fmean(changes)
    return Judgement(verdict_on(change, margin, threshold), change, margin)


def sign_test(hits: int, tries: int, chance: float) -> float:
    """The probability of at least so many hits, if each try is one by some chance between 0 and 1."""

    def log_probability(count: int) -> float:
        ways = math.lgamma(tries + 1) - math.lgamma(count + 1) - math.lgamma(tries - count + 1)
        return ways + count * math.log(chance) + (tries - count) * math.log1p(-chance)

    return math.fsum(math.exp(log_probability(count)) for count in range(hits, tries + 1))


def has_a_pattern(durations: Sequence[float]) -> bool:
    """Whether durations repeat a pattern, far beyond their noise, as those of several queries in one loop do."""
    logs = list(map(math.log, durations))
    for period in range(2, min(2 * len(logs) // 3, 12) + 1):
        noise = sigma_from([abs(later - earlier) for earlier, later in zip(logs, logs[period:], strict=False)])
        phases = [logs[first::period] for first in range(period)]
        levels = [statistics.median(phase) for phase in phases if len(phase) > 1]
        if len(levels) > 1 and max(levels) - min(levels) > max(5 * noise, math.log(1.1)):
            return True
    return False


# ---- Several set-ups: the rule of `sweep`


class RunNoise(NamedTuple):
    """How much the totals of identical runs differ, in a sweep."""

    sigma: float
    freedom: int  # 0 if no set-up was repeated, and `sigma` is only assumed
    comparisons: int

    @classmethod
    def pooled(cls, totals: Sequence[Sequence[float]], drift: float) -> RunNoise:
        """The noise in the totals of each set-up's runs, pooled. The sigma is never under `drift`."""
        freedom = sum(len(runs) - 1 for runs in totals)
        variance = math.fsum(map(log_squares, totals)) / freedom if freedom else 0
        return cls(max(math.sqrt(variance), drift), freedom, max(len(totals) - 1, 1))

    def judge(self, base: Sequence[float], new: Sequence[float], threshold: float) -> Judgement:
        """A judgement on one set-up's totals against another's. ALPHA is shared by all comparisons, both ways."""
        probability = 1 - ALPHA / (2 * self.comparisons)
        if self.freedom:
            quantile = t_quantile(probability, self.freedom)
        else:
            quantile = statistics.NormalDist().inv_cdf(probability)
        margin = quantile * self.sigma * math.sqrt(1 / len(base) + 1 / len(new))
        change = log_mean(new) - log_mean(base)
        return Judgement(verdict_on(change, margin, threshold), change, margin, base=base, new=new)


def total_noise(runs: Sequence[Iterable[Sequence[float]]]) -> float:
    """The sigma that the noise of iterations alone gives a run's total. Each run is its queries' warm durations."""
    sigma = iteration_noise(durations for run in runs for durations in run)
    first_run, *_ = map(list, runs)
    variance = math.fsum((sigma * warm_median(durations)) ** 2 / len(durations) for durations in first_run)
    return math.sqrt(variance) / math.fsum(map(warm_median, first_run))


# ---- A history: the rule of `trend`

SHORTEST_STRETCH = 3  # runs that a change must last to be a step
BAD_NIGHT = 4  # no run counts for more sigmas than this, so one bad night is no step
LEAST_SIGMA = 0.01
BLOCK_RUNS = 150  # that are searched for steps at once
BLOCK_EDGE = 20


def history_noise(levels: Sequence[float]) -> float:
    """The sigma of a run's level, from the distances between neighbouring runs."""
    distances = [abs(later - earlier) for earlier, later in itertools.pairwise(levels)]
    return max(sigma_from(distances), LEAST_SIGMA)


def stretch_costs(levels: Array, sigma: float) -> Array:
    """A matrix whose [i, j] says how badly one level fits runs i to j - 1: their capped distances from their median.

    Every stretch's middle runs are found at once, by bisection over counts of ranks. Where there are two, the costs
    about them are averaged, which is the cost about their mean unless a run lies just at the cap.
    """
    count = len(levels)
    order = np.argsort(levels, kind="stable")
    # In both tables, row i sums over the first i runs, and column r is about the run of rank r.
    costs = np.zeros((count + 1, count))
    costs[1:] = np.cumsum(np.minimum(np.abs(levels[:, None] - levels[order]) / sigma, BAD_NIGHT), axis=0)
    runs_at_or_below = np.zeros((count + 1, count), np.int32)
    runs_at_or_below[1:] = np.cumsum(np.argsort(order)[:, None] <= np.arange(count), axis=0)
    first, past = np.triu_indices(count + 1, SHORTEST_STRETCH)
    first_row = first * count
    past_row = past * count

    def in_stretches(table: Array, rank: Array) -> Array:
        return table.take(past_row + rank) - table.take(first_row + rank)  # faster than indexing by row and column

    def costs_about(place: Array) -> Array:
        """Each stretch's cost about its run that is at `place` in order of level, counted from 1."""
        rank = np.zeros(len(first), np.int64)
        for power in reversed(range(count.bit_length())):
            step = 1 << power
            too_low = in_stretches(runs_at_or_below, np.minimum(rank + step, count) - 1) < place
            rank += step * too_low
        return in_stretches(costs, rank)

    runs = past - first
    matrix = np.full((count + 1, count + 1), np.inf)
    matrix[first, past] = (costs_about((runs + 1) // 2) + costs_about(runs // 2 + 1)) / 2
    return matrix


def cheapest_steps(levels: Sequence[float], sigma: float, penalty: float) -> list[int]:
    """The index of the first run of each stretch but the first, where the stretches and their penalties cost least."""
    costs = stretch_costs(np.array(levels), sigma) + penalty
    cheapest = np.zeros(len(levels) + 1)  # for the runs before each index
    last_step = [0]  # where the last stretch of that cheapest choice begins
    for past in range(1, len(levels) + 1):
        totals = cheapest[:past] + costs[:past, past]
        last_step.append(int(totals.argmin()))
        cheapest[past] = totals[last_step[-1]]
    steps = []
    step = len(levels)
    while step := last_step[step]:
        steps.append(step)
    return sorted(steps)


def find_steps(levels: Sequence[float]) -> list[int]:
    """The index of the first run after each step, among one query's log durations.

    The steps are those that make the cheapest stretches. Each costs 2 ln N, so a longer history needs more evidence.
    Trying every stretch takes quadratic time, so a long history is searched in blocks that overlap. A step near the
    edge of a block is left to its neighbour, which sees more of the runs on both sides.
    """
    if len(levels) < 2 * SHORTEST_STRETCH:
        return []
    sigma = history_noise(levels)
    steps = [0]
    first = 0
    while True:
        block = levels[first : first + BLOCK_RUNS]
        is_last = first + BLOCK_RUNS >= len(levels)
        earliest = 0 if first == steps[-1] else BLOCK_EDGE // 2
        latest = len(block) if is_last else BLOCK_RUNS - BLOCK_EDGE
        found = cheapest_steps(block, sigma, penalty=2 * math.log(len(levels)))
        steps += [first + step for step in found if earliest <= step <= latest]
        if is_last:
            return steps[1:]
        first = max(steps[-1], first + BLOCK_RUNS - 2 * BLOCK_EDGE)


class LateChange(NamedTuple):
    """The last few runs of a history, which are far off the level before them and yet cannot be called a step."""

    runs: int
    change: float


def late_change(levels: Sequence[float], last_step: int, threshold: float) -> LateChange | None:
    """How far the end of a history is off the level since `last_step`, if that is beyond noise and the threshold."""
    too_short_for_steps = len(levels) < 2 * SHORTEST_STRETCH
    most_runs = SHORTEST_STRETCH if too_short_for_steps else SHORTEST_STRETCH - 1
    for runs in range(most_runs, 0, -1):
        earlier = levels[last_step:-runs]
        if len(earlier) < 2:
            continue
        level = statistics.median(earlier)
        changes = [late - level for late in levels[-runs:]]
        margin = BAD_NIGHT * history_noise(levels[:-runs])
        if {verdict_on(change, margin, threshold) for change in changes} in ({"slower"}, {"faster"}):
            return LateChange(runs, statistics.fmean(changes))
    return None


# ==== Readers =========================================================================================================

# ---- Threads

# In each worker of `all_at_once`, the event that tells it to give up. Other threads have none.
STOP: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_stop() -> None:
    """End this thread's job, if it is one of several and they have been stopped."""
    stop = STOP.get()
    if stop and stop.is_set():
        raise KeyboardInterrupt


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map on all cores, in order, with only a few results in memory at a time."""
    workers = min(cores(), 16)
    pool = futures.ThreadPoolExecutor(workers)
    pending: deque[futures.Future[U]] = deque()
    try:
        for item in items:
            check_stop()
            pending.append(pool.submit(function, item))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def all_at_once(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Map long jobs on all cores. The first failure, or Ctrl-C, stops the others."""
    if len(items) == 1:
        return [function(item) for item in items]
    stop = threading.Event()
    pool = futures.ThreadPoolExecutor(cores(), initializer=STOP.set, initargs=(stop,))
    try:
        jobs = [pool.submit(function, item) for item in items]
        for job in futures.as_completed(jobs):
            job.result()
        return [job.result() for job in jobs]
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


# ---- Recognising files

REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
REPORT_END = b"U3w[END]"
SQLITE_MAGIC = b"SQLite format 3\0"
NCU_MAGIC = b"NVR\0"
GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
KINDS_BY_MAGIC = {REPORT_MAGIC: "report", SQLITE_MAGIC: "sqlite", NCU_MAGIC: "ncu"}
COMPRESSIONS = {GZIP_MAGIC: "gzip", ZSTD_MAGIC: "zstd", b"\xfd7zXZ": "xz", b"BZh": "bzip2", b"PK\3\4": "zip"}
HEAD_BYTES = 1024  # enough to tell what a file holds

NSYS_SUFFIXES = (".nsys-rep", ".qdrep")
NCU_SUFFIX = ".ncu-rep"
COMPRESSED_NCU_SUFFIX = ".ncu-repz"
NCU_SUFFIXES = (NCU_SUFFIX, COMPRESSED_NCU_SUFFIX)
EXPORT_SUFFIXES = {"sqlite": ".sqlite", "parquetdir": "_pqtdir"}
METADATA_TABLES = ("META_DATA_EXPORT", "EXPORT_META_DATA")
EXPORT_TABLES = (NVTX, API, *GPU_WORK_TABLES, "StringIds", "ANALYSIS_DETAILS", *METADATA_TABLES)
# The tables that cpr may read. Any other file in a parquet export can be the user's own.
NSYS_TABLE = "|".join(
    [
        r"(?:ENUM|TARGET_INFO|META_DATA|CUPTI_ACTIVITY_KIND)_[A-Z_]+|[A-Z0-9_]+_WORKLOAD",
        "DIAGNOSTIC_EVENT|PROCESSES|ProcessStreams|ThreadNames",
        *EXPORT_TABLES,
        *(table for kind in KINDS.values() for table in kind.sources),
        CALL_CHAINS,
        GPU_METRICS,
    ]
)
PAGE_MARK = '<meta name="generator" content="cpr">'


class DamagedExportError(CprError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or truncated ({cause}); export it again, or give cpr the .nsys-rep")


def typed_path(name: str | os.PathLike[str]) -> Path:
    """A path as the user gave it. A shell leaves the ~ of `--flag=~/file` alone."""
    return Path(os.path.expanduser(name))


def decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


def path_text(path: str | Path) -> str:
    """A path as text that can be written anywhere, even if its name is not UTF-8."""
    return decoded(os.fsencode(path))


def read_at(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def starts_as_json(head: bytes) -> bool:
    """Whether a file's first bytes are those of a JSON object or a list of objects, gzipped or not."""
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
    return bool(re.match(r"[\s\[]*\{", head.decode(json.detect_encoding(head), "ignore")))


def sniff(path: Path) -> str | None:
    """What a path holds, by its content: report, sqlite, parquetdir, ncu, results, or None."""
    if path.is_dir():
        has_tables = any((path / f"{table}.parquet").is_file() for table in EXPORT_TABLES)
        return "parquetdir" if has_tables else None
    head = read_at(path, 0, HEAD_BYTES) if path.is_file() else b""
    for magic, kind in KINDS_BY_MAGIC.items():
        if head.startswith(magic):
            return kind
    if head.startswith(ZSTD_MAGIC) and path.suffix in NCU_SUFFIXES:
        return "ncu"
    return "results" if starts_as_json(head) else None


def refuse_compressed(path: Path, head: bytes) -> None:
    for magic, compression in COMPRESSIONS.items():
        if head.startswith(magic):
            raise CprError(f"{path} is compressed with {compression}; decompress it first")


def identify(path: Path) -> str:
    """As `sniff`, but a path that cpr cannot read is an error that says why."""
    if not path.exists():
        with_suffixes = [f"{path}{suffix}" for suffix in (*NSYS_SUFFIXES, ".sqlite")]
        remedy = next((f"try {name}" for name in with_suffixes if os.path.exists(name)), "check the path")
        raise CprError(f"{path} does not exist; {remedy}")
    kind = sniff(path)
    if kind == "report" and read_at(path, path.stat().st_size - len(REPORT_END), len(REPORT_END)) != REPORT_END:
        raise CprError(f"{path} is truncated; copy it again, or wait until nsys has finished writing it")
    if kind:
        return kind
    if not path.is_file():
        raise CprError(f"{path} is not a regular file; give the path of a report")
    head = read_at(path, 0, HEAD_BYTES)
    if not head:
        raise CprError(f"{path} is empty; copy or record it again")
    if head.startswith(b"version https://git-lfs"):
        raise CprError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")
    if any(magic.startswith(head) for magic in KINDS_BY_MAGIC):
        raise CprError(f"{path} is truncated; copy it again")
    if path.suffix == ".qdstrm":
        raise CprError(f"{path} is a raw recording; convert it with Nsight Systems' QdstrmImporter")
    refuse_compressed(path, head)
    raise CprError(f"{path} is not an Nsight report or export; give a .nsys-rep, its .sqlite, or a .ncu-rep")


def stem_of(path: Path) -> Path:
    """The path, less its suffix, that a report, its export and its cache share."""
    if path.name.endswith("_pqtdir") and path.name != "_pqtdir":
        return path.with_name(path.name.removesuffix("_pqtdir"))
    if path.suffix == ".qdrep" and path.with_suffix(".nsys-rep").exists():
        return path  # the plain stem belongs to the newer report
    if path.suffix in (*NSYS_SUFFIXES, *NCU_SUFFIXES, ".sqlite"):
        return path.with_suffix("")
    return path


def beside(path: Path, suffix: str) -> Path:
    """The path of a report's export, cache or page."""
    return path.with_name(stem_of(path).name + suffix)


def is_export(path: Path) -> bool:
    """Whether a path is an nsys export, whole or not, and not some other database."""
    try:
        return sniff(path) in EXPORT_SUFFIXES and bool(open_export(path))
    except DamagedExportError:
        return path.is_dir() or is_remains_of_export(path)
    except CprError:
        return False


def is_remains_of_export(path: Path) -> bool:
    """Whether a file that does not open holds nothing, or names the tables of an export. Only then is it replaced."""
    head = read_at(path, 0, 1 << 20)
    if not head.strip(b"\0") and len(head) == path.stat().st_size:
        return True
    return any(re.search(rb"CREATE TABLE \W?" + table.encode(), head) for table in (*EXPORT_TABLES, "ENUM_"))


def is_page(path: Path) -> bool:
    return path.is_file() and PAGE_MARK.encode() in read_at(path, 0, HEAD_BYTES)


def is_ours(path: Path) -> bool:
    """Whether a path is cpr's own cache or page, which a shell's `report.*` names too."""
    if path.suffix == ".parquet":
        return any(path.glob("cpr-*"))
    return path.suffix == ".html" and is_page(path)


def reports_in(folder: Path, *, ncu: bool) -> list[Path]:
    """The reports in a folder. Broken ones are listed too: a run that silently lacks a worker would mislead."""

    def is_wanted(path: Path) -> bool:
        if path.name.startswith("."):
            return False
        if path.suffix in (NCU_SUFFIXES if ncu else NSYS_SUFFIXES):
            return True
        kind = sniff(path) if os.access(path, os.R_OK) else None
        if ncu:
            return kind == "ncu"
        if kind is None:
            return path.suffix == ".sqlite"
        return kind == "report" or is_export(path)

    return without_own_exports([path for path in sorted(folder.iterdir()) if is_wanted(path)])


def without_own_exports(paths: Sequence[Path]) -> list[Path]:
    """Each recording once: a report stands for the exports beside it, and an SQLite export for a parquet one."""
    distinct = list({path.resolve(): path for path in paths}.values())
    reports = [path for path in distinct if path.suffix in NSYS_SUFFIXES or sniff(path) == "report"]
    redundant = {beside(path.resolve(), "_pqtdir") for path in distinct if not path.is_dir()}
    redundant |= {beside(path.resolve(), ".sqlite") for path in reports}
    return [path for path in distinct if path in reports or path.resolve() not in redundant]


def raw_recording_note(what: object) -> Note:
    remedy = "Convert a raw recording with Nsight Systems' QdstrmImporter"
    return Note(f"Left out: {what}", remedy=remedy, about_files=True)


def left_out_of(folder: Path, read: Sequence[Path]) -> Iterator[Note]:
    """Notes on the recordings in a folder that are not read with it."""
    stems = {stem_of(path) for path in read}
    if raw := [path.name for path in sorted(folder.glob("*.qdstrm")) if path.with_suffix("") not in stems]:
        yield raw_recording_note(f"{listed(raw, 3)} in {folder}")
    suffixes = (*NSYS_SUFFIXES, *EXPORT_SUFFIXES.values())
    if subfolders := sorted({path.parent for suffix in suffixes for path in folder.glob(f"[!.]*/*{suffix}")}):
        remedy = "Name a subfolder to read it"
        yield Note(f"Left out: the reports in {listed(subfolders, 3)}", remedy=remedy, about_files=True)


def reports_of_folder(folder: Path, tell: Tell, *, ncu: bool, named: bool) -> list[Path]:
    """The reports of a folder that the user `named`, or of the current one. There must be some."""
    reports = reports_in(folder, ncu=ncu)
    if not ncu and (named or not reports):
        for note in left_out_of(folder, reports):
            tell(note)
    if not reports:
        where = f"folder {folder}" if named else "current folder"
        raise CprError(f"the {where} has no {NCU_SUFFIX if ncu else '.nsys-rep or export'}; name a report")
    return reports


def only_report_here(tell: Tell, *, ncu: bool) -> Path:
    here = Path()
    reports = [here] if sniff(here) else reports_of_folder(here, tell, ncu=ncu, named=False)
    if len(reports) > 1:
        raise CprError(f"the current folder has {len(reports)} reports ({listed(reports)}); name the ones to read")
    (report,) = reports
    tell(Note(f"Read {report}, the only report in this folder"))
    return report


def find_reports(names: Sequence[str | os.PathLike[str]], tell: Tell, *, ncu: bool = False) -> list[Path]:
    """The reports that the user means by some files and folders, or by none."""
    if not names:
        return [only_report_here(tell, ncu=ncu)]
    if "" in names:
        raise CprError("a report's path is empty; give the path of a report")
    given = [typed_path(name) for name in names]
    reports = []
    for path in [path for path in given if not is_ours(path)] or given:
        if path.is_dir() and not sniff(path):
            reports += reports_of_folder(path, tell, ncu=ncu, named=True)
        elif path.suffix == ".qdstrm" and path.is_file() and len(given) > 1:
            tell(raw_recording_note(path))
        elif path.is_file() or identify(path):  # a file is checked when it is opened, as its export may stand in
            reports.append(path)
    return without_own_exports(reports or [path for path in given if identify(path)])


def table_files(export: Path) -> list[Path]:
    """The files of a parquet export that cpr may read."""
    return [file for file in sorted(export.glob("*.parquet")) if re.fullmatch(NSYS_TABLE, file.stem)]


def fingerprint(path: Path) -> str:
    """Size and a checksum, which survive a copy as an mtime does not. A big file is sampled, with both its ends."""
    if path.is_dir():
        parts = [f"{file.name} {fingerprint(file)}" for file in table_files(path)]
        return f"{len(parts)}:{zlib.crc32(os.fsencode(' '.join(parts))):08x}"
    size = path.stat().st_size
    block = 1 << 15
    stride = max(block, size // 128)
    checksum = 0
    with path.open("rb") as file:
        for offset in (*range(0, size, stride), max(size - block, 0)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(block), checksum)
    return f"{size}:{checksum:08x}"


# ---- The report's trailer, which tells whether an export came from it

VARINT_FIELD = 0  # protobuf's wire types
SIZED_FIELD = 2
FIXED_FIELD_SIZES = {1: 8, 5: 4}


def varint_at(data: bytes, at: int) -> tuple[int, int]:
    """The value of a protobuf varint, and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("unfinished varint")


def varint_of(value: int) -> bytes:
    value %= 2**64
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + varint_of(value >> 7)


def protobuf_fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The number and the value of each field of a protobuf message. Anything else raises ValueError."""
    at = 0
    while at < len(data):
        tag, at = varint_at(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT_FIELD:
            value, at = varint_at(data, at)
            yield number, value
            continue
        if wire_type == SIZED_FIELD:
            size, at = varint_at(data, at)
        elif wire_type in FIXED_FIELD_SIZES:
            size = FIXED_FIELD_SIZES[wire_type]
        else:
            raise ValueError("not a protobuf message")
        if at + size > len(data):
            raise ValueError("unfinished field")
        yield number, data[at : at + size]
        at += size


def report_sections(report: Path, names: Sequence[bytes]) -> dict[bytes, bytes]:
    """Some sections of a report, by name. The layout is undocumented, so whatever does not fit it gives none.

    A report ends in the offset of a protobuf list of (name, offset, size), and then REPORT_END.
    """
    largest_index = 1 << 18
    largest_section = 1 << 22
    index_end = report.stat().st_size - 8 - len(REPORT_END)
    index_start = int.from_bytes(read_at(report, max(index_end, 0), 8), "little")
    if not 0 < index_end - index_start <= largest_index:
        return {}
    sections = {}
    with suppress(ValueError):
        for _, entry in protobuf_fields(read_at(report, index_start, index_end - index_start)):
            match dict(protobuf_fields(entry)) if isinstance(entry, bytes) else {}:
                case {1: bytes(name), 2: int(offset), 3: int(size)} if name in names:
                    if size <= largest_section and offset + size <= index_start:
                        sections[name] = read_at(report, offset, size)
    return sections


class Identity(NamedTuple):
    """What both a report and its export say of their recording."""

    session: str | None
    began: int | None  # on the recording machine's raw clock


def made_from(identity: Identity, report: Path) -> bool | None:
    """Whether an export with this identity is of this very recording. None if their contents do not say."""
    expected = {}  # by the section of the report that holds it
    if identity.session:
        expected[b"Analysis Options Data"] = identity.session.encode()
    if identity.began is not None:
        expected[b"Time Conversion Data"] = varint_of(identity.began)
    sections = report_sections(report, list(expected))
    if not sections:
        return None
    return all(expected[name] in content for name, content in sections.items())


# ---- Exports: SQLite and parquet behind one interface


class Wanted(NamedTuple):
    """An integer column to read: the first of `columns` that is there and not NULL, or else `default`."""

    columns: tuple[str, ...]
    default: int = -1
    dtype: str = "int64"
    multiply: bool = False  # take the product of the columns instead
    text: bool = False  # the column is text, and each distinct text is read as its code in `Export.text_codes`


class RowFilter(NamedTuple):
    """Keeps, or drops, the rows whose `column` has one of some `values`."""

    column: str
    values: Sequence[int]
    keep: bool = True
    words: tuple[str, ...] = ()  # in SQLite, rows whose `text` holds all of these are also kept, or dropped


class Clock(NamedTuple):
    start: int  # on the recording machine's raw clock
    duration: int


class Export:
    """An nsys export. Any table or column can be absent, and then reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.schema: dict[str, list[str]] = {}  # each table's columns
        self.text_codes: dict[bytes, int] = defaultdict(itertools.count().__next__)  # by the text, in hexadecimal
        self.no_text = self.text_codes[b""]

    def rows(self, table: str, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        raise NotImplementedError

    def strings(self, ids: Sequence[int]) -> dict[int, str]:
        """Some strings by their ids. Never all of them, as StringIds also holds the recorded environment."""
        raise NotImplementedError

    def string_ids(self, *words: str) -> list[int]:
        """The ids of the strings that hold all of some words."""
        raise NotImplementedError

    def row_count(self, table: str) -> int:
        """The number of rows, or a bound on it, without reading them."""
        raise NotImplementedError

    def pieces(self, table: str, *, sample: bool = False) -> Sequence[int]:
        """The numbers of all the pieces in which a table is read, or of a few of them."""
        raise NotImplementedError

    def read_piece(self, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None, piece: int) -> Arrays:
        raise NotImplementedError

    def names(self, ids: Sequence[int]) -> dict[int, str]:
        """Some `strings` that may be shown and cached."""
        return {number: without_credentials(text) for number, text in self.strings(ids).items() if text}

    def has(self, table: str, column: str) -> bool:
        return column in self.schema.get(table, ())

    def small(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        """The rows of a small table, with None for the columns that it lacks."""
        present = [column for column in columns if self.has(table, column)]
        if not present:
            return []
        records = [dict(zip(present, row, strict=True)) for row in self.rows(table, present)]
        return [tuple(map(record.get, columns)) for record in records]

    def scan(
        self, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None = None, *, sample: bool = False
    ) -> Iterator[Arrays]:
        """A big table in pieces, read on all cores. Each piece has an array for each key of `wanted`."""
        keeps_nothing = only and only.keep and not (only.values and self.has(table, only.column))
        if table not in self.schema or keeps_nothing:
            return
        pieces = self.pieces(table, sample=sample)
        what = table.removeprefix("CUPTI_ACTIVITY_KIND_").lower()
        for done, arrays in enumerate(in_parallel(partial(self.read_piece, table, wanted, only), pieces), 1):
            progress(f"Reading {what} of {self.path.name}: {done / len(pieces):.0%}")
            yield arrays

    def read(self, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None = None) -> Arrays:
        return joined(self.scan(table, wanted, only), dtypes_of(wanted))

    @cached_property
    def metadata(self) -> dict[str, str]:
        """What nsys noted about the export. It writes this table last."""
        rows = [row for table in METADATA_TABLES for row in self.small(table, "name", "value")]
        return {name: str(value or "") for name, value in rows}

    @property
    def partial(self) -> str | None:
        """The options of nsys that left part of the report out of this export, if any."""
        options = {"--tables": "EXPORT_PARAM_TABLES_TO_EXPORT", "--times": "EXPORT_PARAM_TIMES_TO_EXPORT"}
        if given := [f"{flag} {self.metadata[key]}" for flag, key in options.items() if self.metadata.get(key)]:
            return " ".join(given)
        return None if "StringIds" in self.schema else "--tables"

    @cached_property
    def incomplete(self) -> bool:
        """Whether an export's folder lacks tables that nsys says it collected, as after an incomplete copy."""
        if not self.path.is_dir() or self.partial:
            return False
        if "ENUM_DIAGNOSTIC_SEVERITY_LEVEL" in self.schema and "DIAGNOSTIC_EVENT" not in self.schema:
            return True
        diagnostics = " ".join(str(text) for (text,) in self.small("DIAGNOSTIC_EVENT", "text"))

        def collected(api: str) -> int:
            return sum(map(int, re.findall(rf"Number of {api} events collected:\s*(\d+)", diagnostics)))

        lost_nvtx = collected("NVTX") > 0 and NVTX not in self.schema
        return lost_nvtx or collected("CUDA") > sum(map(self.row_count, (API, *GPU_WORK_TABLES)))

    @cached_property
    def shift(self) -> int:
        """What `--ts-normalize` or `--ts-shift` added to every time."""
        text = self.metadata.get("EXPORT_CONFIG_TIME_SHIFT", "")
        return int(text) if re.fullmatch(r"-?\d+", text) else 0

    @cached_property
    def clock(self) -> Clock | None:
        for start, duration in self.small("ANALYSIS_DETAILS", "startTime", "duration"):
            if isinstance(start, int) and isinstance(duration, int):
                return Clock(start - self.shift, duration)
        return None

    def capture_settings(self, pattern: str) -> dict[str, str]:
        """The capture's settings whose names match. The others hold the environment, and must not leave this method."""
        rows = self.small("META_DATA_CAPTURE", "name", "value")
        return {name: str(value or "") for name, value in rows if re.fullmatch(pattern, str(name))}

    @property
    def identity(self) -> Identity:
        name = "PROFILING_SESSION_UUID"
        return Identity(self.capture_settings(name).get(name), self.clock.start if self.clock else None)


def dtypes_of(wanted: Mapping[str, Wanted]) -> dict[str, str]:
    return {name: column.dtype for name, column in wanted.items()}


def joined(pieces: Iterable[Arrays], dtypes: Mapping[str, str]) -> Arrays:
    """The pieces of a table as whole columns.

    Each piece is copied in as it arrives, while the next are being read, and its memory then serves a later one.
    A full column moves to a much longer array. The room that stays unused is never touched, so it takes no memory.
    """
    columns = {name: np.empty(0, dtype) for name, dtype in dtypes.items()}
    filled = 0
    for piece in pieces:
        past = filled + max(map(len, piece.values()))
        for name, column in columns.items():
            if past > len(column):
                columns[name] = np.empty(4 * past, column.dtype)
                columns[name][:filled] = column[:filled]
            columns[name][filled:past] = piece[name]
        filled = past
    return {name: column[:filled] for name, column in columns.items()}


class SqliteExport(Export):
    """An SQLite export.

    Python pays microseconds for each row that it fetches. So SQLite joins each column of a range of rows into one
    string, without the GIL, and NumPy parses that string in one call.
    """

    PIECE = 50_000  # rows

    def __init__(self, path: Path) -> None:
        self.check_size(path)
        super().__init__(path)
        plain = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"  # a virtual one may not open
        for table, column in self.query(f"SELECT t.name, c.name FROM ({plain}) t, pragma_table_info(t.name) c"):
            self.schema.setdefault(table, []).append(column)

    @staticmethod
    def check_size(path: Path) -> None:
        header = read_at(path, 0, 100)
        page_size = int.from_bytes(header[16:18])
        pages = int.from_bytes(header[28:32])
        expected = pages * (65536 if page_size == 1 else page_size)
        if len(header) < 100 or path.stat().st_size != expected:
            raise DamagedExportError(path, f"{path.stat().st_size:,} bytes, where its header says {expected:,}")

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        address = f"{self.path.absolute().as_uri()}?mode=ro&immutable=1"
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                database.text_factory = decoded
                database.execute("PRAGMA cache_size = 16")  # pages. Each is read once, so keeping more only costs time.
                return database.execute(sql).fetchall()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise DamagedExportError(self.path, error) from None

    def rows(self, table: str, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        names = ", ".join(f"[{column}]" for column in columns)
        return self.query(f"SELECT {names} FROM {table}")

    def strings(self, ids: Sequence[int]) -> dict[int, str]:
        if "StringIds" not in self.schema:
            return {}
        texts: dict[int, str] = {}
        for at in range(0, len(ids), self.PIECE):
            some = ",".join(map(str, ids[at : at + self.PIECE]))
            texts.update(self.query(f"SELECT id, CAST(value AS TEXT) FROM StringIds WHERE id IN ({some})"))
        return texts

    @staticmethod
    def holding(column: str, words: Sequence[str]) -> str:
        return " AND ".join(f"instr({column}, '{word}')" for word in words)

    def string_ids(self, *words: str) -> list[int]:
        if "StringIds" not in self.schema:
            return []
        return [number for (number,) in self.query(f"SELECT id FROM StringIds WHERE {self.holding('value', words)}")]

    def row_count(self, table: str) -> int:
        if table not in self.schema:
            return 0
        ((last_row,),) = self.query(f"SELECT max(rowid) FROM [{table}]")
        return int(last_row or 0)

    def pieces(self, table: str, *, sample: bool = False) -> Sequence[int]:
        """The first rowid of each piece of a table, or with `sample` of a few of them."""
        if sample:
            rows = self.row_count(table)
            return range(1, rows, max(rows // 8, self.PIECE))
        following = f"SELECT min(rowid) FROM {table} WHERE rowid >= first + {self.PIECE}"  # steps over deleted rows
        firsts = f"SELECT min(rowid) FROM {table} UNION ALL SELECT ({following}) FROM piece WHERE first NOT NULL"
        statement = f"WITH RECURSIVE piece(first) AS ({firsts}) SELECT first FROM piece WHERE first NOT NULL"
        return [first for (first,) in self.query(statement)]

    def condition(self, table: str, only: RowFilter | None) -> str:
        """A filter as SQL."""
        if only is None:
            return "TRUE"
        tests = ["FALSE"]
        if only.values and self.has(table, only.column):
            tests.append(f"{only.column} IN ({','.join(map(str, only.values))})")
        if only.words and self.has(table, "text"):
            tests.append(self.holding("text", only.words))
        return f"({' OR '.join(tests)}) {'IS' if only.keep else 'IS NOT'} TRUE"

    def joined_column(self, table: str, wanted: Wanted) -> str:
        """The SQL that gives a wanted column of many rows as one comma-separated string."""
        present = [f"[{column}]" for column in wanted.columns if self.has(table, column)]
        if not present:
            return "NULL"
        if wanted.text:
            value = f"hex({', '.join(present)})"
        else:
            value = f"coalesce({(' * ' if wanted.multiply else ', ').join(present)}, {wanted.default})"
        return f"CAST(group_concat({value}) AS BLOB)"

    def read_piece(self, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None, piece: int) -> Arrays:
        places = {column: place for place, column in enumerate(self.schema[table])}

        def last_place(name: str) -> int:
            return max((places.get(column, 0) for column in wanted[name].columns), default=0)

        names = sorted(wanted, key=last_place, reverse=True)  # then SQLite decodes each row's header in one go
        columns = ", ".join(self.joined_column(table, wanted[name]) for name in names)
        where = f"rowid BETWEEN {piece} AND {piece + self.PIECE - 1} AND {self.condition(table, only)}"
        ((count, *texts),) = self.query(f"SELECT count(*), {columns} FROM {table} WHERE {where}")
        return {name: self.parse(text, count, wanted[name]) for name, text in zip(names, texts, strict=True)}

    def parse(self, text: bytes | None, count: int, wanted: Wanted) -> Array:
        if not text:
            return np.full(count, self.no_text if wanted.text else wanted.default, wanted.dtype)
        if wanted.text:
            return np.fromiter(map(self.text_codes.__getitem__, text.split(b",")), wanted.dtype, count)
        with suppress(ValueError, DeprecationWarning):
            values = np.fromstring(text, dtype=np.int64, sep=",")
            if len(values) == count and b"." not in text:
                return values.astype(wanted.dtype, copy=False)
        raise DamagedExportError(self.path, f"column {listed(wanted.columns)} holds more than integers")


class ParquetExport(Export):
    """A folder of parquet tables. It is read with pyarrow, as Polars refuses a file in which one label is not UTF-8."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        for file in table_files(path):
            with self.open_table(file.stem) as parquet:
                self.schema[file.stem] = parquet.schema_arrow.names

    @contextmanager
    def open_table(self, name: str) -> Iterator[Any]:
        with (self.path / f"{name}.parquet").open("rb") as file:
            try:
                yield pq.ParquetFile(file)
            except (pa.ArrowException, OSError, ValueError, KeyError) as error:
                raise DamagedExportError(self.path, f"{name}: {first_line(error)}") from None

    @staticmethod
    def values(column: Any) -> pl.Series:
        """An Arrow column, with text as bytes and every integer signed."""
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = column.cast(pa.large_binary())
        series = pl.Series(column)
        return series.cast(pl.Int64, wrap_numerical=True) if series.dtype.is_integer() else series

    def frame(self, table: str, columns: Sequence[str], group: int | None = None) -> pl.DataFrame:
        with self.open_table(table) as parquet:
            arrow = parquet.read(columns) if group is None else parquet.read_row_group(group, columns)
            return pl.DataFrame({name: self.values(arrow[name]) for name in columns})

    def rows(self, table: str, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        rows = self.frame(table, columns).rows()
        return [tuple(decoded(value) if isinstance(value, bytes) else value for value in row) for row in rows]

    def strings(self, ids: Sequence[int]) -> dict[int, str]:
        if "StringIds" not in self.schema:
            return {}
        rows = self.frame("StringIds", ["id", "value"]).filter(pl.col("id").is_in(ids)).drop_nulls().rows()
        return {number: decoded(value) for number, value in rows}

    def string_ids(self, *words: str) -> list[int]:
        if "StringIds" not in self.schema:
            return []
        holding = [pl.col("value").bin.contains(word.encode()) for word in words]
        return self.frame("StringIds", ["id", "value"]).filter(holding)["id"].to_list()

    def row_count(self, table: str) -> int:
        if table not in self.schema:
            return 0
        with self.open_table(table) as parquet:
            return int(parquet.metadata.num_rows)

    def pieces(self, table: str, *, sample: bool = False) -> Sequence[int]:
        """The number of each row group of a table, or with `sample` of a few of them."""
        with self.open_table(table) as parquet:
            groups = parquet.num_row_groups
        return range(0, groups, max(groups // 4, 1) if sample else 1)

    def read_piece(self, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None, piece: int) -> Arrays:
        needed = {name for column in wanted.values() for name in column.columns}
        if only:
            needed.add(only.column)
        rows = self.frame(table, [name for name in self.schema[table] if name in needed], piece)
        if only and only.column in rows:
            rows = rows.filter(pl.col(only.column).is_in(only.values).fill_null(False) == only.keep)
        return {name: self.parse(rows, column) for name, column in wanted.items()}

    def parse(self, rows: pl.DataFrame, wanted: Wanted) -> Array:
        present = [pl.col(column) for column in wanted.columns if column in rows]
        if not present:
            return np.full(len(rows), self.no_text if wanted.text else wanted.default, wanted.dtype)
        if wanted.text:
            texts = rows.select(pl.coalesce(present).cast(pl.Binary).fill_null(b"").bin.encode("hex")).to_series()
            codes = {text: self.text_codes[text.encode()] for text in texts.unique()}
            return texts.replace_strict(codes, return_dtype=pl.Int64).to_numpy().astype(wanted.dtype)
        value = math.prod(present, start=pl.lit(1)) if wanted.multiply else pl.coalesce(present)
        return rows.select(pl.coalesce(value, wanted.default)).to_series().to_numpy().astype(wanted.dtype)


def first_line(error: BaseException) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return line


def open_export(path: Path) -> Export:
    export = ParquetExport(path) if path.is_dir() else SqliteExport(path)
    if not any(table in export.schema for table in EXPORT_TABLES):
        raise CprError(f"{path} is a database, but not an Nsight Systems export; give a .nsys-rep or its export")
    return export


# ---- Events on the host

THREAD_ID = Wanted(("globalTid",), 0)
NAME_ID = Wanted(("nameId",), dtype="int32")
START = Wanted(("start",), 0)
END = Wanted(("end",), 0)


def process_of(global_id: Array) -> Array:
    """The pid, under the low bits of the machine's id. nsys packs machine, pid and thread into one integer."""
    return ((global_id >> 24) & 0x7FFF_FFFF).astype(np.int32)


def thread_of(global_id: Array) -> Array:
    return (global_id & 0xFF_FFFF).astype(np.int32)


def pid_of(process: int) -> int:
    return process & 0xFF_FFFF


def host_pieces(
    export: Export, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None = None
) -> Iterator[Arrays]:
    """A table of host events in pieces: each row's `process`, `thread` and `start`, and the wanted columns."""
    for piece in export.scan(table, {"start": START, "thread": THREAD_ID, **wanted}, only):
        piece["start"] = piece["start"] - export.shift
        piece["process"] = process_of(piece["thread"])
        piece["thread"] = thread_of(piece["thread"])
        yield piece


def read_instants(
    export: Export, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None = None
) -> pl.DataFrame:
    """The whole of what `host_pieces` gives."""
    dtypes = {"process": "int32", "thread": "int32", "start": "int64", **dtypes_of(wanted)}
    return pl.DataFrame(joined(host_pieces(export, table, wanted, only), dtypes))


def read_spans(export: Export, table: str, wanted: Mapping[str, Wanted], only: RowFilter | None = None) -> pl.DataFrame:
    """As `read_instants`, with each row's `end`."""

    def with_end(piece: Arrays) -> Arrays:
        return piece | {"end": np.maximum(piece["start"], piece["end"] - export.shift)}

    dtypes = {"process": "int32", "thread": "int32", "start": "int64", "end": "int64", **dtypes_of(wanted)}
    return pl.DataFrame(joined(map(with_end, host_pieces(export, table, {"end": END, **wanted}, only)), dtypes))


def threads_in(export: Export, table: str, only: RowFilter | None = None) -> pl.DataFrame:
    """Each `process` and `thread` that has a row in a table."""
    pieces = export.scan(table, {"thread": THREAD_ID}, only)
    ids = np.unique(np.concatenate([np.empty(0, np.int64), *(np.unique(piece["thread"]) for piece in pieces)]))
    return pl.DataFrame({"process": process_of(ids), "thread": thread_of(ids)})


def words_of(export: Export, ids: pl.Series, tidy: Callable[[str], str] = str) -> pl.Series:
    """The strings behind a column of ids, tidied, as a categorical column. Python sees each distinct one once."""
    distinct = ids.unique().sort()
    texts = export.names(distinct.to_list())
    words = pl.Series([tidy(texts.get(number) or "unknown") for number in distinct], dtype=pl.Categorical)
    return words.gather(distinct.search_sorted(ids))


# ---- NVTX ranges

MARK = (34,)  # NVTX's types of event
PUSH_POP = (59, 70)
START_END = (60, 71)
DOMAIN_CREATE = (75,)
NO_END = -FOREVER


def without_callbacks(export: Export) -> RowFilter:
    """Drops kvikio's curl callbacks, of which there are over 100 million for each TB read."""
    return RowFilter("textId", export.string_ids(*CALLBACK_WORDS), keep=False, words=CALLBACK_WORDS)


def clean_label(label: str) -> str:
    return without_credentials(label.strip())


def label_column(export: Export, text_codes: Array, string_ids: Array) -> pl.Series:
    """Each event's trimmed label, which is either in its own row or in StringIds. Python sees each label once."""
    in_string_ids = (text_codes == export.no_text) & (string_ids >= 0)
    keys = pl.Series(np.where(in_string_ids, string_ids, -1 - text_codes))  # negative for a text in the row
    distinct = keys.unique().sort()
    texts = export.strings([key for key in distinct if key >= 0])
    texts |= {-1 - code: decoded(bytes.fromhex(text.decode())) for text, code in export.text_codes.items()}
    labels = [clean_label(texts.get(key) or "") for key in distinct]
    return pl.Series(labels, dtype=pl.String).gather(distinct.search_sorted(keys))


def packed_payloads(export: Export) -> Array:
    """Each row's payload from `payload` and `payloadType`, which hold integers or little-endian bytes. -1 for none."""

    def as_integer(value: object, payload_type: object) -> int:
        if isinstance(value, bytes) and len(value) >= 4:
            value = int.from_bytes(value[: 8 if len(value) >= 8 else 4], "little")
        return value if isinstance(value, int) and payload_type in (0, 1, 2) and 0 <= value < 2**63 else -1

    return np.array([as_integer(*row) for row in export.small(NVTX, "payload", "payloadType")], np.int64)


def read_nvtx(export: Export) -> pl.DataFrame:
    """Ranges, marks and domain creations: `type process thread start end domain label payload crossed`."""
    wanted = {
        "start": START,
        "end": Wanted(("end",), NO_END),
        "type": Wanted(("eventType",), dtype="int16"),
        "opener": THREAD_ID,
        "closer": Wanted(("endGlobalTid",), 0),
        "domain_id": Wanted(("domainId",), 0),
        "text_code": Wanted(("text",), text=True),
        "string_id": Wanted(("textId",)),
        "payload": Wanted(("uint64Value", "int64Value", "uint32Value", "int32Value")),
    }
    if export.has(NVTX, "payload"):
        columns = export.read(NVTX, wanted)  # packed payloads are matched by position, so no row may be dropped yet
        columns["payload"] = np.where(columns["payload"] < 0, packed_payloads(export), columns["payload"])
    else:
        columns = export.read(NVTX, wanted, without_callbacks(export))
    label = label_column(export, columns.pop("text_code"), columns.pop("string_id"))
    opener = columns.pop("opener")
    closer = columns.pop("closer")
    columns["process"] = process_of(opener)
    columns["thread"] = thread_of(opener)
    columns["crossed"] = (closer != 0) & (closer != opener)
    events = pl.DataFrame(columns).with_columns(
        label=label,
        start=pl.col("start") - export.shift,
        end=pl.when(pl.col("end") != NO_END).then(pl.col("end") - export.shift),
        payload=pl.when(pl.col("payload") >= 0).then("payload"),
    )
    is_callback = pl.all_horizontal(pl.col("label").str.contains(word) for word in CALLBACK_WORDS)
    return with_domains(events.filter(~is_callback))


def with_domains(events: pl.DataFrame) -> pl.DataFrame:
    """The events, with the `domain`'s name in place of its id.

    Ids are per process. The unnamed domain is never created. A forked child inherits its parent's domains, so an id
    that its process did not create has the name on which all other processes agree.
    """
    key = ["process", "domain_id"]
    created = events.filter(pl.col("type").is_in(DOMAIN_CREATE)).select(*key, created="label").unique(key, keep="first")
    agreed = created.select("domain_id", inherited="created").unique().unique("domain_id", keep="none")
    unnamed = pl.when(pl.col("domain_id") == 0).then(pl.lit(UNNAMED_DOMAIN)).otherwise(pl.format("#{}", "domain_id"))
    names = (
        events.select(key)
        .unique()
        .join(created, on=key, how="left")
        .join(agreed, on="domain_id", how="left")
        .select(*key, domain=pl.coalesce("created", "inherited", unnamed))
    )
    return events.join(names, on=key, how="left", maintain_order="left").drop("domain_id")


def last_event_times(frames: Iterable[pl.DataFrame]) -> dict[int, int]:
    """For each process, the latest time in some tables of spans."""
    latest = [spans.group_by("process").agg(last=pl.max_horizontal("start", "end").max()) for spans in frames]
    return dict(pl.concat(latest).group_by("process").max().rows())


def close_ranges(events: pl.DataFrame, clock: Clock | None, cuda_events: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The ranges among the NVTX events, in the order of `RANGES`. One left open ends at its process's last event.

    Old exports leave such an end NULL. New ones give raw clock values, far beyond the end of the capture.
    """

    def is_raw(time: str) -> pl.Expr:
        if clock is None:
            return pl.lit(False)
        return (pl.col(time) > clock.duration) & (pl.col(time) - clock.start).is_between(0, clock.duration)

    def repaired(time: str) -> pl.Expr:
        return pl.col(time) - is_raw(time).cast(pl.Int64) * (clock.start if clock else 0)

    events = events.filter(pl.col("type").is_in(MARK + PUSH_POP + START_END))
    events = events.with_columns(repaired("start"), repaired("end"), unclosed=pl.col("end").is_null() | is_raw("end"))
    ranges = events.filter(~pl.col("type").is_in(MARK))
    if ranges["unclosed"].any():
        last_event = pl.col("process").replace_strict(last_event_times([events, *cuda_events]), return_dtype=pl.Int64)
        ranges = ranges.with_columns(end=pl.when("unclosed").then(last_event).otherwise("end"))
    ranges = ranges.with_columns(end=pl.max_horizontal("start", "end"), stacked=pl.col("type").is_in(PUSH_POP))
    order = ["process", "thread", "start", "end"]
    return ranges.drop("type").sort(order, descending=[False, False, False, True], maintain_order=True)


class SpillFinder:
    """Tells rapidsmpf's spills from its polls, as the CUDA calls stream past.

    A `spill_to_make_headroom` range opens on every 1 ms poll. It is a spill only if it holds a CUDA call or a range.
    """

    def __init__(self, ranges: pl.DataFrame) -> None:
        self.ranges = ranges
        same_thread = ThreadAxis.thread_key() == ThreadAxis.thread_key().shift(-1)
        holds_next_range = (same_thread & (pl.col("start").shift(-1) < pl.col("end"))).fill_null(False)
        self.candidates = (
            ranges.lazy()
            .with_row_index("row")
            .filter(pl.col("domain") != GIL_DOMAIN)
            .with_columns(holds_range=holds_next_range)
            .filter(self.labelled(HEADROOM_LABEL))
            .select("row", "process", "thread", "start", "end", "holds_range")
            .collect()
        )
        self.axis = ThreadAxis(self.candidates)
        self.holds_work = self.candidates["holds_range"].to_numpy().copy()

    @staticmethod
    def labelled(pattern: str) -> pl.Expr:
        return (pl.col("domain") == SHUFFLE_DOMAIN) & pl.col("label").str.contains(pattern)

    def see(self, calls: Arrays) -> None:
        if len(self.candidates):
            points = self.axis.place(pl.DataFrame(calls), "start")
            last_started = np.searchsorted(self.axis.start, points, side="right") - 1
            inside = (last_started >= 0) & (points < self.axis.end[last_started])
            self.holds_work[last_started[inside]] = True

    def marked_ranges(self) -> pl.DataFrame:
        """The ranges, with `is_spill` and `is_poll`."""
        is_poll = np.zeros(len(self.ranges), bool)
        is_poll[self.candidates["row"].to_numpy()[~self.holds_work]] = True
        is_spill = self.labelled(f"{SPILL_LABEL}|{HEADROOM_LABEL}") & ~pl.col("is_poll")
        return self.ranges.with_columns(is_poll=is_poll).with_columns(is_spill=is_spill)


def spills_among(events: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """The table `SPILLS`."""
    is_size = pl.col("type").is_in(MARK) & pl.col("label").str.ends_with(SPILL_MARK_SUFFIX)
    marks = events.filter(is_size, domain=SHUFFLE_DOMAIN).with_columns(end="start", is_mark=True, bytes="payload")
    spans = ranges.filter("is_spill").with_columns(is_mark=False, bytes=None)
    return pl.concat([SPILLS.conform(marks), SPILLS.conform(spans)]).sort("start")


# ---- Work on the GPU

MEMSET_DIRECTION = -2  # cpr's own code, beside CUPTI's
MIGRATION_DIRECTIONS = {11: "unified HtoD", 12: "unified DtoH", 13: "unified DtoD"}
DIRECTIONS = {
    **dict(enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1)),
    **MIGRATION_DIRECTIONS,
    MEMSET_DIRECTION: "memset",
}
MEMORY_KINDS = dict(enumerate(("pageable", "pinned", "device", "array", "managed", "device static", "managed static")))
MIGRATION_REASONS = dict(enumerate(("prefetch", "fault", "speculative", "eviction", "counters"), 1))
NO_CALL = 2**32 - 1  # as a correlation id
GRAPH_NAME_ID = -2  # these stand in for the id of a kernel's name
DECOMPRESSION_NAME_ID = -3
# Tables that have a GPU and a span of time, and yet are no work of their own.
NOT_GPU_WORK = r"CUPTI_ACTIVITY_KIND_(SYNCHRONIZATION|GRAPH_HOST_NODE.*|(BLOCK|WARP)(_PHASE)?_TRACE)"


def read_work(export: Export, tables: Mapping[str, Mapping[str, Wanted]]) -> Arrays:
    """The GPU work in some tables: `start end device stream correlation process`, and the columns given for each."""
    common = {
        "start": START,
        "end": END,
        "device": Wanted(("deviceId",), 0, "int32"),
        "stream": Wanted(("streamId",), 0, "uint32"),
        "correlation": Wanted(("correlationId",), NO_CALL, "uint32"),
        "process": Wanted(("globalPid",), 0),
    }
    dtypes = dtypes_of(common) | {"process": "int32"}
    for wanted in tables.values():
        dtypes |= dtypes_of(wanted)

    def pieces() -> Iterator[Arrays]:
        for table, wanted in tables.items():
            for piece in export.scan(table, {**common, **wanted}):
                piece["start"] = piece["start"] - export.shift
                piece["end"] = np.maximum(piece["end"] - export.shift, piece["start"])
                piece["process"] = process_of(piece["process"])
                yield piece

    return joined(pieces(), dtypes)


def read_kernels(export: Export) -> Arrays:
    """All that counts as a kernel, with its `blocks` and the ids of its `short`, `full` and `mangled` names."""
    kernel = {
        "full": Wanted(("demangledName", "shortName"), dtype="int32"),
        "short": Wanted(("shortName", "demangledName"), dtype="int32"),
        "mangled": Wanted(("mangledName",), dtype="int32"),
        "blocks": Wanted(("gridX", "gridY", "gridZ"), 0, "uint32", multiply=True),
    }

    def unnamed(name_id: int) -> dict[str, Wanted]:
        name = Wanted((), name_id, "int32")
        graph_id = Wanted(("graphId",), 0, "int32")
        return {"full": name, "short": name, "mangled": graph_id, "blocks": Wanted((), 0, "uint32")}

    by_table = {KERNEL: kernel, GRAPH: unnamed(GRAPH_NAME_ID), DECOMPRESS: unnamed(DECOMPRESSION_NAME_ID)}
    return read_work(export, by_table)


def take_names(export: Export, kernels: Arrays) -> pl.DataFrame:
    """The table `NAMES`. In the kernels, the ids of the names are replaced by a `name_row` of it."""
    ids = pl.DataFrame({key: kernels.pop(key) for key in ("short", "full", "mangled")})
    keys = ids["full"].cast(pl.Int64) * 2**32 + ids["mangled"]
    firsts = keys.arg_unique()
    firsts = firsts.gather(keys.gather(firsts).arg_sort())
    kernels["name_row"] = keys.gather(firsts).search_sorted(keys).to_numpy()
    distinct = ids[firsts].rows()
    texts = export.names(sorted({number for row in distinct if min(row) > GRAPH_NAME_ID for number in row}))

    def names_of(short: int, full: int, mangled: int) -> Row:
        if short == GRAPH_NAME_ID:
            return dict.fromkeys(("kernel", "full_name"), f"{GRAPH_NAME}{mangled}")
        if short == DECOMPRESSION_NAME_ID:
            return dict.fromkeys(("kernel", "full_name"), DECOMPRESSION_NAME)
        return {"kernel": texts.get(short), "full_name": texts.get(full), "mangled": texts.get(mangled)}

    names = frame_of(itertools.starmap(names_of, distinct), ("kernel", "full_name", "mangled"))
    return names.with_row_index("name_row")


def read_copies(export: Export) -> Arrays:
    """Copies and memsets, with CUPTI's codes, which `name_copies` turns into words."""

    def code(*columns: str, default: int = -1) -> Wanted:
        return Wanted(columns, default, "int16")

    copy = {
        "bytes": Wanted(("bytes",), 0),
        "count": Wanted(("copyCount",), 1),
        "direction": code("copyKind"),
        "reason": code("migrationCause"),
        "from_kind": code("srcKind"),
        "to_kind": code("dstKind"),
        "source": code("srcDeviceId", "deviceId"),
        "target": code("dstDeviceId", "deviceId"),
    }
    memset = copy | {
        "direction": code(default=MEMSET_DIRECTION),
        "from_kind": code("memKind"),
        "to_kind": code("memKind"),
    }
    copies = read_work(export, {MEMCPY: copy, MEMSET: memset})
    copies["count"] = np.maximum(copies["count"], 1)
    copies["correlation"][np.isin(copies["direction"], list(MIGRATION_DIRECTIONS))] = NO_CALL  # theirs is 0
    return copies


def name_copies(copies: pl.DataFrame) -> pl.DataFrame:
    """The copies with words for `direction`, `memory` and `reason`. The host is a null `source` or `target`."""

    def word(column: str, words: Mapping[int, str]) -> pl.Expr:
        return pl.col(column).replace_strict(words, default=None, return_dtype=pl.String)

    direction = word("direction", DIRECTIONS)
    from_kind = word("from_kind", MEMORY_KINDS)
    to_kind = word("to_kind", MEMORY_KINDS)
    memory = (
        pl.when((to_kind == "device") | (from_kind == to_kind))
        .then(from_kind)
        .when(from_kind == "device")
        .then(to_kind)
        .otherwise(pl.format("{} to {}", from_kind, to_kind))
    )
    return copies.with_columns(
        direction=direction,
        memory=memory,
        reason=pl.when(direction.str.starts_with("unified")).then(word("reason", MIGRATION_REASONS)),
        source=pl.when(direction.str.contains("[ADP]to")).then("source"),
        target=pl.when(direction.str.contains("to[ADP]")).then("target"),
    )


def adopt_orphans(export: Export, works: Sequence[Arrays]) -> None:
    """Give work that names no process to the process that called CUDA, if there is only one."""
    if not any((work["process"] == 0).any() for work in works):
        return
    callers = threads_in(export, API)["process"].unique()
    if len(callers) == 1:
        for work in works:
            work["process"][work["process"] == 0] = callers.item()


def call_starts(export: Export) -> Iterator[Arrays]:
    """The `process thread start correlation` of all CUDA calls. They outnumber all else, so they come in pieces."""
    return host_pieces(export, API, {"correlation": Wanted(("correlationId",), -2)})


class LaunchFinder:
    """Finds the CUDA call of each piece of GPU work, as the calls stream past.

    That is the earliest call with the work's process and correlation id.
    """

    def __init__(self, works: Sequence[Arrays]) -> None:
        never = np.iinfo(np.int64).max
        self.works = works
        self.sought = np.concatenate([*map(self.keys, works), [never]])
        self.sought.sort(kind="stable")  # they are nearly in order, which only this kind of sort gains from
        self.launches = np.full(len(self.sought), never)
        self.threads = np.full(len(self.sought), -1, np.int32)
        self.last_calls: dict[int, int] = {}  # when each process made its last one

    @staticmethod
    def keys(events: Arrays) -> Array:
        """Process and correlation id as one number. It is negative, and so never sought, for a call with no id."""
        return np.asarray(events["process"].astype(np.int64) << 32 | events["correlation"])

    def see(self, calls: Arrays) -> None:
        keys = self.keys(calls)
        slots = np.searchsorted(self.sought, keys)
        hits = np.flatnonzero(self.sought[slots] == keys)
        slots = slots[hits]
        starts = calls["start"][hits]
        np.minimum.at(self.launches, slots, starts)
        is_earliest = self.launches[slots] == starts
        self.threads[slots[is_earliest]] = calls["thread"][hits[is_earliest]]
        self.update_last_calls(calls["process"], calls["start"])

    def update_last_calls(self, processes: Array, starts: Array) -> None:
        """Take some calls into `last_calls`, one process at a time. Most pieces have only one."""
        while len(processes):
            process = int(processes[0])
            is_from_process = processes == process
            latest = int(starts[is_from_process].max())
            self.last_calls[process] = max(latest, self.last_calls.get(process, -FOREVER))
            processes = processes[~is_from_process]
            starts = starts[~is_from_process]

    def link(self) -> None:
        """Give the work its `thread` and `launch`. Where no call was seen, these are -1 and the work's own start."""
        for work in self.works:
            keys = pl.Series(self.keys(work))  # Polars searches for millions of keys twice as fast as NumPy
            slots = pl.Series(self.sought).search_sorted(keys, side="left").to_numpy()
            work["thread"] = self.threads[slots]
            work["launch"] = self.launches[slots]
            np.copyto(work["launch"], work["start"], where=work["thread"] < 0)


def work_frame(export: Export, work: Arrays) -> pl.DataFrame:
    """Linked work as a frame, sorted by start, on its physical GPU, and with a null `thread` where no call was seen."""
    if (work["start"][1:] < work["start"][:-1]).any():
        order = np.argsort(work["start"], kind="stable")
        for name in work:
            work[name] = work[name][order]
    events = pl.DataFrame(work).with_columns(thread=pl.when(pl.col("thread") >= 0).then("thread"))
    physical = {
        pid << 32 | device: gpu
        for pid, device, gpu in export.small("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId")
        if None not in (pid, device, gpu) and device != gpu
    }
    if not physical:
        return events
    pid = pl.col("process").cast(pl.Int64) % 2**24
    return events.with_columns(
        (pid * 2**32 + pl.col(key)).replace_strict(physical, default=pl.col(key), return_dtype=pl.Int32).alias(key)
        for key in ("device", "source", "target")
        if key in events
    )


def unknown_work_tables(export: Export) -> list[str]:
    """The tables that hold work of a GPU, and that cpr does not read."""

    def holds_work(table: str) -> bool:
        if table in GPU_WORK_TABLES or re.fullmatch(NOT_GPU_WORK, table):
            return False
        on_gpu = table.startswith("CUPTI_ACTIVITY_KIND_") and export.has(table, "deviceId")
        return (on_gpu or table.endswith("_WORKLOAD")) and export.has(table, "start") and export.has(table, "end")

    return [table for table in sorted(export.schema) if holds_work(table) and export.row_count(table)]


# ---- What an export says besides its events


class Process(NamedTuple):
    number: int
    command: str | None


class Gpu(NamedTuple):
    number: int
    name: str | None = None
    uuid: str | None = None
    sms: int | None = None
    memory: int | None = None


class CudaUse(NamedTuple):
    """What was recorded of one process's use of CUDA."""

    process: int
    last: int  # the time of its last record
    devices: list[int]
    lost_kernels: bool  # it has launches, and no kernel at all
    lost_copies: bool  # it has copy calls, and no transfer at all


class NsysWarning(NamedTuple):
    text: str
    pid: int | None


class Failure(NamedTuple):
    """An iteration that the benchmark runner reported as failed."""

    query: Query
    iteration: int | None  # None for all of them


class Facts(NamedTuple):
    """What an export says besides its events. It is cached, so of the environment it holds only the settings."""

    exporter: str | None
    session: str | None  # the same for every copy and export of a recording
    identity: Identity | None  # only if the export is known to be whole
    utc_ns: int | None
    start: int
    end: int
    last_event: int
    has_nvtx: bool
    has_cuda: bool
    has_callbacks: bool
    has_metrics: bool
    partial: str | None
    incomplete: bool
    unknown_work: list[str]
    domains: dict[str, int]  # ranges in each
    counts: dict[str, int]
    source_rows: dict[str, int]  # for each kind of event, a bound on the rows of its sources
    kernel_ns: int
    unlaunched_ns: int  # of kernels whose launch call was not recorded
    processes: list[Process]
    gpus: list[Gpu]  # those that did work
    warnings: list[NsysWarning]
    cuda: list[CudaUse]
    failures: list[Failure]
    settings: dict[str, Value] | None  # those among its variables; None if it has no recorded environment
    is_runner: bool | None  # whether the program was the benchmark runner; None if nothing says what it was

    @classmethod
    def from_json(cls, stored: Row) -> Facts:
        """JSON has turned the named tuples into lists."""
        return cls(**stored)._replace(
            identity=stored["identity"] and Identity(*stored["identity"]),
            processes=[Process(*row) for row in stored["processes"]],
            gpus=[Gpu(*row) for row in stored["gpus"]],
            warnings=[NsysWarning(*row) for row in stored["warnings"]],
            cuda=[CudaUse(*row) for row in stored["cuda"]],
            failures=[Failure(*row) for row in stored["failures"]],
        )


def read_failures(export: Export) -> list[Failure]:
    """What the benchmark runner printed as failed. Only numbers leave here, since output can hold secrets.

    It is sought among the strings, as a partial export can lack the table that says which of them are output. A failed
    validation does not give its iteration, but every iteration prints one line, so they can be counted.
    """
    failures = []
    for output in export.strings(export.string_ids("uery", " failed")).values():
        latest: dict[Query, int] = {}
        for line in re.finditer(RUNNER_LINE, output):
            query = as_query(line["query"])
            latest[query] = int(line["iteration"] or latest.get(query, -1) + 1)
            if "setup" in line["outcome"]:
                failures.append(Failure(query, None))
            elif line["outcome"] != "finished in":
                failures.append(Failure(query, latest[query]))
    return unique(failures)


def read_settings(export: Export) -> dict[str, Value] | None:
    rows = export.small("META_DATA_CAPTURE", "name", "value")
    if not any(name in ("PROCESS_0:COMMAND", "PROCESS_0:ENVIRONMENT_VARIABLE") for name, _ in rows):
        return None
    variables = [str(value).partition("=") for name, value in rows if name == "PROCESS_0:ENVIRONMENT_VARIABLE"]
    return settings_among({name: quoted.removeprefix('"').removesuffix('"') for name, _, quoted in variables})


def is_of_runner(export: Export) -> bool | None:
    """Whether the profiled program is the benchmark runner, by its command or else by what it printed."""
    words = export.capture_settings(r"PROCESS_0:(COMMAND|ARGUMENT_\d+)").values()
    if any(re.search(r"benchmarks[./]pds|--frontend\b", word) for word in words):
        return True
    return bool(export.string_ids(" - Iteration ", " finished in ")) if words else None


def read_warnings(export: Export) -> list[NsysWarning]:
    """nsys's own warnings and errors, each once for each process."""
    return unique(
        NsysWarning(without_credentials(" ".join(str(text).split())), pid_of((global_pid or 0) >> 24) or None)
        for severity, text, global_pid in export.small("DIAGNOSTIC_EVENT", "severity", "text", "globalPid")
        if severity in (2, 3)
    )


def read_gpus(export: Export, used: Iterable[int]) -> list[Gpu]:
    key = "id" if export.has("TARGET_INFO_GPU", "id") else "deviceId"
    described = {}
    rows = export.small("TARGET_INFO_GPU", key, "name", "uuid", "smCount", "totalMemory")
    for number, name, uuid, sms, memory in rows:
        described[number] = Gpu(number, name, uuid or None, sms or None, memory or None)
    return [described.get(number, Gpu(number)) for number in used]


def callers_of(export: Export, word: str, but: str = "") -> set[int]:
    """The processes that called a CUDA function whose name holds a word, other than those that hold another."""
    names = set(export.string_ids(word)) - set(export.string_ids(but) if but else ())
    return set(threads_in(export, API, RowFilter("nameId", sorted(names)))["process"])


def read_cuda_use(export: Export, tables: Frames, last_calls: Mapping[int, int]) -> list[CudaUse]:
    gpu_work = (tables["kernels"], tables["copies"])
    last_work = pl.concat(work.group_by("process", "device").agg(pl.max("end")) for work in gpu_work)
    by_process = last_work.rows_by_key("process", named=True)
    decompression = tables["names"].filter(kernel=DECOMPRESSION_NAME)["name_row"].to_list()
    true_kernels = tables["kernels"].lazy().filter(~pl.col("name_row").is_in(decompression))
    without_kernels = set(last_calls) - set(true_kernels.select(pl.col("process").unique()).collect()["process"])
    lost_kernels = without_kernels and without_kernels & callers_of(export, "Launch", but="LaunchHostFunc")
    # A copy that is captured into a graph makes no transfer of its own, so a process with graphs has lost none.
    without_copies = set(last_calls) - set(only_copies(tables["copies"])["process"].unique())
    lost_copies = without_copies and without_copies & callers_of(export, "Memcpy")
    lost_copies = lost_copies and lost_copies - callers_of(export, "Graph")
    uses = []
    for process in sorted({*by_process, *last_calls}):
        work = by_process.get(process, [])
        last = max([last_calls.get(process, -FOREVER), *(row["end"] for row in work)])
        devices = sorted({row["device"] for row in work})
        uses.append(CudaUse(process, last, devices, process in lost_kernels, process in lost_copies))
    return uses


def distinct_values(tables: Frames, column: str) -> list[int]:
    return sorted({value for table in tables.values() if column in table for value in table[column].unique()})


def extreme_times(tables: Frames) -> list[int]:
    """The earliest and the latest value of every column of times."""
    times: list[int] = []
    for table in tables.values():
        for key in ("launch", "start", "end"):
            if key in table and len(table):
                times += table.select(low=pl.min(key), high=pl.max(key)).row(0)
    return times


def event_counts(export: Export, tables: Frames) -> dict[str, int]:
    memsets = len(tables["copies"].filter(direction="memset"))
    return {
        "ranges": len(tables["ranges"]),
        "CUDA calls": export.row_count(API),
        "kernels": len(tables["kernels"]),
        "copies": int(tables["copies"]["count"].sum()) - memsets,
        "memsets": memsets,
    }


def read_facts(export: Export, tables: Frames, domains: Iterable[str], last_calls: Mapping[int, int]) -> Facts:
    """`domains` are those that were created, with ranges or not."""
    utc_times = export.small("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
    utc_ns = min((time for (time,) in utc_times if isinstance(time, int)), default=None)
    event_times = extreme_times(tables)
    has_own_bounds = export.clock and "--times" not in (export.partial or "")
    bounds = [*event_times, 0, export.clock.duration] if export.clock and has_own_bounds else event_times
    is_whole = export.metadata and not export.partial and not export.path.is_dir()
    commands = {pid: without_credentials(str(name)) for pid, name in export.small("PROCESSES", "pid", "name") if name}
    unlaunched = length().filter(pl.col("thread").is_null())
    return Facts(
        exporter=export.metadata.get("EXPORT_PRODUCT_VERSION"),
        session=f"{export.clock.start} {utc_ns}" if export.clock and utc_ns is not None else None,
        identity=export.identity if is_whole else None,
        utc_ns=utc_ns,
        start=min(bounds, default=0),
        end=max(bounds, default=0),
        last_event=max(event_times, default=0),
        has_nvtx=NVTX in export.schema,
        has_cuda=any(table.startswith("CUPTI_ACTIVITY") for table in export.schema),
        has_callbacks=bool(export.string_ids(*CALLBACK_WORDS)),
        has_metrics=export.row_count(GPU_METRICS) > 0,
        partial=export.partial,
        incomplete=export.incomplete,
        unknown_work=unknown_work_tables(export),
        domains=dict.fromkeys(sorted(domains), 0) | dict(sorted(tables["ranges"]["domain"].value_counts().rows())),
        counts=event_counts(export, tables),
        source_rows={name: sum(map(export.row_count, kind.sources)) for name, kind in KINDS.items()},
        kernel_ns=tables["kernels"].select(length().sum()).item(),
        unlaunched_ns=tables["kernels"].select(unlaunched.sum()).item(),
        processes=[Process(number, commands.get(pid_of(number))) for number in distinct_values(tables, "process")],
        gpus=read_gpus(export, distinct_values(tables, "device")),
        warnings=read_warnings(export),
        cuda=read_cuda_use(export, tables, last_calls),
        failures=read_failures(export),
        settings=read_settings(export),
        is_runner=is_of_runner(export),
    )


def read_export(export: Export) -> tuple[Facts, Frames]:
    """The facts, and the events that every command needs. They are on the capture's clock, and not yet attributed."""
    kernels = read_kernels(export)
    names = take_names(export, kernels)
    copies = read_copies(export)
    adopt_orphans(export, [kernels, copies])
    syncs = read_spans(export, API, {}, RowFilter("nameId", export.string_ids("Synchronize")))
    nvtx = read_nvtx(export)
    ranges = close_ranges(nvtx, export.clock, [pl.DataFrame(kernels), pl.DataFrame(copies), syncs])

    launch_finder = LaunchFinder([kernels, copies])
    spill_finder = SpillFinder(ranges)
    for calls in call_starts(export):
        launch_finder.see(calls)
        spill_finder.see(calls)
    launch_finder.link()
    last_calls = launch_finder.last_calls
    del launch_finder  # it is as large as the kernels, and sorting them needs the memory

    ranges = spill_finder.marked_ranges()
    tables = {
        "kernels": work_frame(export, kernels),
        "copies": name_copies(work_frame(export, copies)),
        "names": names,
        "syncs": syncs,
        "ranges": ranges,
        "spills": spills_among(nvtx, ranges),
    }
    domains = nvtx.filter(pl.col("type").is_in(DOMAIN_CREATE))["label"]
    return read_facts(export, tables, domains, last_calls), tables


# ---- The kinds that are read on demand

ALLOCATED_AS = {1: "pinned", 2: "device", 3: "device", 4: "managed", 5: "device", 6: "managed"}


def read_overheads(export: Export, types: Sequence[int], name_pattern: str) -> pl.DataFrame:
    """CUPTI's overheads of some types. Real exports often give them all the type 0, so their names count too."""
    overheads = read_spans(export, OVERHEAD, {"type": Wanted(("overheadType",)), "name": NAME_ID})
    names = export.strings(overheads["name"].unique().to_list())
    matching_names = [number for number, name in names.items() if re.search(name_pattern, name or "")]
    return overheads.filter(pl.col("type").is_in(types) | pl.col("name").is_in(matching_names)).drop("type", "name")


def read_loads(export: Export) -> pl.DataFrame:
    return read_overheads(export, (2, 6, 7), "(Module|Function) Loading|JIT")


def call_kind(function: str) -> str:
    return next((kind for kind, pattern in CALL_KINDS.items() if re.search(pattern, function)), "other")


def without_version(function: str) -> str:
    return re.sub(r"_(v\d+|ptsz|ptds)(?=_|$)", "", function)


def read_calls(export: Export) -> pl.DataFrame:
    calls = read_spans(export, API, {"name": NAME_ID, "correlation": Wanted(("correlationId",), NO_CALL, "uint32")})
    rows = outermost_rows(calls)
    # A column at a time, and with NumPy, which gives the old column's memory back at once.
    calls = pl.DataFrame({key: calls.drop_in_place(key).to_numpy()[rows] for key in calls.columns})
    calls = calls.with_columns(
        function=words_of(export, calls["name"], without_version),
        kind=words_of(export, calls["name"], call_kind),
    )
    loads = read_loads(export)
    if not len(loads):
        return calls.with_columns(load_ns=0)
    axis = ThreadAxis(loads)
    loading = Coverage(axis.spans(loads))
    load_times = [loading.within(axis.spans(part)) for part in calls.iter_slices(2 * SLICE_ROWS)]
    return calls.with_columns(load_ns=pl.concat(load_times) if load_times else 0)


def read_call_subjects(export: Export) -> pl.DataFrame:
    """The table `CALL_SUBJECTS`. The export's `syncType` is unreliable, so what a call does goes by its name."""
    ids = {"correlation": "correlationId", "stream": "streamId", "event": "eventId"}
    wanted = {name: Wanted((column,), NO_CALL, "uint32") for name, column in ids.items()}
    wanted["process"] = Wanted(("globalPid",), 0)
    pieces = (piece for table in CALL_SUBJECTS.sources for piece in export.scan(table, wanted))
    subjects = joined(pieces, dtypes_of(wanted))
    subjects["process"] = process_of(subjects["process"])
    adopt_orphans(export, [subjects])
    rows = pl.DataFrame(subjects).unique(["process", "correlation"], keep="first", maintain_order=True)
    return rows.with_columns(pl.when(pl.col(name) != NO_CALL).then(name) for name in ("stream", "event"))


def read_allocations(export: Export) -> pl.DataFrame:
    """The table `ALLOCATIONS`. Each lasts until the next free, or allocation, at its address in its process."""
    wanted = {
        "bytes": Wanted(("bytes",), 0),
        "address": Wanted(("address",), 0),
        "memory": Wanted(("memKind",)),
        "operation": Wanted(("memoryOperationType",), 0),
    }
    work = read_work(export, {MEMORY_USAGE: wanted})
    work["correlation"][work["correlation"] == 0] = NO_CALL  # static variables
    adopt_orphans(export, [work])
    launch_finder = LaunchFinder([work])
    for calls in call_starts(export):
        launch_finder.see(calls)
    launch_finder.link()

    place = ["process", "address"]
    is_free = pl.col("operation") == 1
    next_is_at_same_place = pl.all_horizontal(pl.col(key) == pl.col(key).shift(-1) for key in place)
    ends_an_allocation = is_free & (next_is_at_same_place & ~is_free).shift().fill_null(False)
    return (
        work_frame(export, work)
        .sort(place, maintain_order=True)
        .with_columns(
            end=pl.when(next_is_at_same_place).then(pl.col("start").shift(-1)),
            bytes=pl.when(~is_free).then("bytes"),
            memory=pl.col("memory").replace_strict(ALLOCATED_AS, default=None, return_dtype=pl.String),
        )
        .filter(~ends_an_allocation)
        .sort("start", maintain_order=True)
    )


UNRESOLVED = "(no symbol)"


def without_brackets(text: str, pattern: str, replacement: str = "") -> str:
    """Text less all that a pattern for an innermost pair of brackets matches, however deeply they nest."""
    removed = 1
    while removed:
        text, removed = re.subn(pattern, replacement, text)
    return text


def without_folder(path: str) -> str:
    """A module's file name. Its folder can name a person."""
    *_, name = re.split(r"[/\\]", path)
    return name or "unknown"


def without_rust_trait(symbol: str) -> str:
    """A Rust method by its type alone, and less its hash: `<a::B<T> as c::D>::e::h0123456789abcdef` is `a::B::e`."""
    name = re.sub(r"::h[0-9a-f]{16}$", "", symbol)
    if not name.startswith("<"):
        return name
    name = without_brackets(name.removeprefix("<"), r"<[^<>]*>")
    return re.sub(r"( as [^>]*)?>", "", name, count=1)


def spoken_function(symbol: str) -> str:
    """A symbol as a person would say it: `void a::b<int>(char) const` is `a::b`."""
    if re.fullmatch(r"0x[0-9a-fA-F]+", symbol):
        return UNRESOLVED
    name = re.sub(r"(?:[A-Za-z]:)?(?:[/\\][^/\\()<>]+)+[/\\]", "", symbol)  # Python and JIT frames have a file's path
    name = name.replace("(anonymous namespace)::", "")
    is_cpp = re.search(r"[\w>)]\(|::", name)
    if not is_cpp:
        return name
    name = re.sub(r"\boperator(\(\)|\[\]|[-<>=!+*/%&|^~]+)", "operator", without_rust_trait(name))
    name = without_brackets(name, r"<[^<>]*>|\([^()]*\)|\[[^][]*\]")
    name = re.sub(r" (const|volatile|&+)(?=::| |$)", "", name.strip())
    after_return_type = re.search(r"(\S*\boperator )?\S+$", name)  # `operator new` is one name
    return after_return_type.group() if after_return_type else "unknown"


def spoken_module() -> pl.Expr:
    """A sample's `module` in a phrase. Linux's own is `[kernel.kallsyms]`, which could be taken for a GPU kernel."""
    return pl.col("module").replace("[kernel.kallsyms]", "the operating system")


def read_samples(export: Export) -> pl.DataFrame:
    """The table `CPU_SAMPLES`. The export's rows with no CPU cycles are context switches, and are left out."""
    samples = read_instants(export, SAMPLES, {"id": Wanted(("id",))}, RowFilter("cpuCycles", [1]))
    wanted = {"id": Wanted(("id",)), "symbol": Wanted(("symbol",)), "module": Wanted(("module",))}
    frames = pl.DataFrame(export.read(CALL_CHAINS, wanted, RowFilter("stackDepth", [0]))).unique("id")
    samples = by_start(samples.join(frames, on="id", how="left", maintain_order="left").fill_null(-1))
    module = words_of(export, samples["module"], without_folder).cast(pl.String)
    symbol = words_of(export, samples["symbol"], spoken_function)
    samples = samples.with_columns(time="start", module=module, function=symbol)
    function = pl.col("function").cast(pl.String)
    in_module = pl.format("(no symbol, in {})", spoken_module())
    return samples.with_columns(function=pl.when(function == UNRESOLVED).then(in_module).otherwise(function))


def on_working_threads(export: Export, events: pl.DataFrame) -> pl.DataFrame:
    """The events of the threads that have a range or a CUDA call, sorted by start. Other threads only sleep."""
    if not len(events):
        return events
    with_ranges = threads_in(export, NVTX, RowFilter("eventType", PUSH_POP + START_END))
    working = pl.concat([with_ranges, threads_in(export, API)])
    return by_start(events.join(working, on=["process", "thread"], how="semi", maintain_order="left"))


def read_os_calls(export: Export) -> pl.DataFrame:
    calls = read_spans(export, OS_RUNTIME, {"name": NAME_ID, "depth": Wanted(("nestingLevel",), 0, "int16")})
    calls = on_working_threads(export, calls.filter(depth=0))
    return calls.with_columns(function=words_of(export, calls["name"]))


def read_profiler_work(export: Export) -> pl.DataFrame:
    in_cuda_calls = read_overheads(export, (3, 4, 5), "(?i)CUPTI|flush|instrumentation|profil")
    return on_working_threads(export, pl.concat([in_cuda_calls, read_spans(export, PROFILER_OVERHEAD, {})]))


ON_DEMAND_READERS = {
    CUDA_CALLS: read_calls,
    LOADS: read_loads,
    CALL_SUBJECTS: read_call_subjects,
    ALLOCATIONS: read_allocations,
    CPU_SAMPLES: read_samples,
    OS_CALLS: read_os_calls,
    PROFILER_WORK: read_profiler_work,
}


# ---- GPU metrics: samples of the whole GPU, each in percent of the hardware's peak

METRIC_NAMES = {  # newer reports spell them differently, and add a unit
    "dram_read": r"(DRAM|VRAM) Read (Throughput|Bandwidth)",
    "dram_write": r"(DRAM|VRAM) Write (Throughput|Bandwidth)",
    "sm_issue": r"SM Issue",
    "pcie_rx": r"PCIe RX Throughput",
    "pcie_tx": r"PCIe TX Throughput",
}


class MetricSamples(NamedTuple):
    metric: str
    gpu: int
    times: Array
    values: Array


def metric_samples(export: Export, metrics: Sequence[str]) -> Iterator[MetricSamples]:
    """The samples of some of the METRIC_NAMES, in pieces. An hour has 500 million rows, so none is kept."""
    described = export.small("TARGET_INFO_GPU_METRICS", "typeId", "metricId", "metricName")
    meanings = {
        (source, number): metric
        for source, number, name in described
        for metric in metrics
        if re.fullmatch(rf"{METRIC_NAMES[metric]}( \[Throughput %\])?", str(name).strip())
    }
    columns = {"time": "timestamp", "source": "typeId", "number": "metricId", "value": "value"}
    wanted = {name: Wanted((column,)) for name, column in columns.items()}
    for piece in export.scan(GPU_METRICS, wanted, RowFilter("metricId", sorted({number for _, number in meanings}))):
        for (source, number), metric in meanings.items():
            rows = np.flatnonzero((piece["number"] == number) & (piece["source"] == source) & (piece["value"] >= 0))
            yield MetricSamples(metric, source & 0xFF, piece["time"][rows] - export.shift, piece["value"][rows])


# ---- The benchmark runner's results file: the set-up of a run
# Only what is shown is taken from it: its environment, command line and tracebacks can hold secrets.

# Runners before 26.06 keep their settings at the top level.
OLD_SETTING_NAMES = comma_separated(
    "blocksize, max_rows_per_partition, broadcast_join_limit, shuffle, gather_shuffle_stats, threads, max_io_threads, "
    "native_parquet, runtime, cluster, scheduler, stream_policy, stats_planning, dynamic_planning, fallback_mode, "
    "rmm_async, rapidsmpf_oom_protection, rapidsmpf_spill, spill_device, spill_to_pinned_memory"
)
SETTING_GROUPS = ("executor", "parquet_options")  # whose settings go by their own names


def setup_value(recorded: object) -> Value | None:
    """A recorded value in one spelling, so that 8, 8.0 and "8" are equal. None if it is null or not finite."""
    match recorded:
        case None | bool() | int():
            return recorded
        case float():
            if not math.isfinite(recorded):
                return None
            return int(recorded) if recorded.is_integer() else recorded
        case str() if recorded.lower() in ("true", "false"):
            return recorded.lower() == "true"
        case str() if re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", recorded):
            return setup_value(float(recorded) if "." in recorded else int(recorded))
        case str():
            return without_credentials(recorded)
    return cleaned_json(json.dumps(recorded, sort_keys=True))


def cleaned_json(text: str) -> str:
    """JSON with clean URLs. Each string is taken alone, so that a query string takes no later value with it."""
    return re.sub(r'"(?:\\.|[^"\\])*"', lambda match: json.dumps(without_credentials(json.loads(match.group()))), text)


def known_values(recorded: Mapping[str, object]) -> dict[str, Value]:
    values = {name: setup_value(value) for name, value in recorded.items()}
    return {name: value for name, value in values.items() if value is not None}


def flat_settings(options: Row, prefix: str = "") -> dict[str, Value]:
    """Nested options under dotted names. Null means that a setting was left at its default, or that a switch is off."""
    settings: dict[str, Value] = {}
    for key, recorded in options.items():
        name = prefix + key
        if name in SWITCHES:
            settings[name] = recorded not in (None, False)
        if isinstance(recorded, dict) and name in SETTING_GROUPS:
            members = dict(recorded)
            if "name" in members:  # the executor's name is the value of `executor`
                members[name] = members.pop("name")
            settings |= flat_settings(members)
        elif isinstance(recorded, dict) and name != "memory_resource_config.options":
            settings |= flat_settings(recorded, f"{name}.")
        elif name not in SWITCHES:
            value = setup_value(recorded)
            settings[name] = DEFAULT if value is None else value
    return settings


def setting_from_variable(setting: Setting, text: str) -> dict[str, Value]:
    """The value that a variable gives its setting, in the form in which a results file has it."""
    if text.upper() in setting.words:
        return {setting.name: setting.words.index(text.upper())}
    if isinstance(setting.default, bool):
        return {setting.name: text.lower() in ("1", "true", "yes", "y", "on")}
    with suppress(ValueError):
        if isinstance(parts := json.loads(text), dict):
            return flat_settings({setting.name: parts})
    return known_values({setting.name: text})


def settings_among(environment: Mapping[str, object]) -> dict[str, Value]:
    """The settings and tuning variables of a recorded environment. Nothing else of it may leave here."""
    by_variable = {setting.variable: setting for setting in SETTINGS.values()}
    settings: dict[str, Value] = {}
    for variable, recorded in environment.items():
        text = str(recorded).strip()
        if not re.fullmatch(TUNING_VARIABLE, variable):
            continue
        if recorded is None:
            settings[by_variable[variable].name if variable in by_variable else variable] = DEFAULT
        elif variable in by_variable:
            settings |= setting_from_variable(by_variable[variable], text)
        elif re.fullmatch(TUNING_VALUE, text):
            settings |= known_values({variable: text})
    return settings


def hardware_names(hardware: Row) -> Row:
    gpus = hardware.get("gpus") or ()
    models = {str(gpu["name"]) for gpu in gpus if gpu.get("name")}
    cpu = hardware.get("cpu") or {}
    return {
        "gpu": ", ".join(sorted(models)) or None,
        "gpu_count": len(gpus) or None,
        "cpu": cpu.get("model"),
        "cpu_cores": cpu.get("logical_cores"),
    }


def read_setup(line: Row) -> Setup:
    work = {name: line.get(name) for name in WORK_NAMES}
    work["frontend"] = work["frontend"] or line.get("executor")
    work["scale_factor"] = work["scale_factor"] or None  # old runners round a small one down to 0
    platform = {name: line.get(name) for name in ("dataset_path", "collect_traces")}
    platform |= hardware_names(line.get("hardware") or {})

    versions = {}
    commits = {}
    for library, recorded in (line.get("versions") or {}).items():
        details = recorded if isinstance(recorded, dict) else {"version": recorded}
        if details.get("version"):
            versions[library] = without_credentials(str(details["version"]))
        if details.get("commit"):
            commits[library] = without_credentials(str(details["commit"]))

    options = dict(line.get("config_options") or {})
    rapidsmpf = options.pop("rapidsmpf_options", None)
    settings = flat_settings({name: line[name] for name in OLD_SETTING_NAMES if name in line})
    settings |= flat_settings(options.get("config_options", options))  # before 26.06 they are not nested twice
    set_in = {}
    if rapidsmpf is not None:
        left_alone = {name: setting.default for name, setting in SETTINGS.items() if setting.prefix == RAPIDSMPF_PREFIX}
        settings |= left_alone | known_values(rapidsmpf)
        set_in["rapidsmpf"] = list(known_values(rapidsmpf))
    match line:
        case {"extra_info": {"environment": dict(environment)}}:
            settings |= {name: value for name, value in settings_among(environment).items() if name not in settings}
    gpu_memory = settings.get("min_device_size")
    return Setup(
        known_values(work),
        known_values(platform),
        versions,
        commits,
        settings,
        set_in,
        gpu_memory=gpu_memory if isinstance(gpu_memory, int) else None,
        is_remote=bool(re.match(REMOTE_PATH, str(line["dataset_path"]))) if line.get("dataset_path") else None,
    )


# ---- The benchmark runner's results file: durations and traces

SPILL_STATISTICS = ("copy-device-to-pinned_host-bytes", "copy-device-to-host-bytes")


class Record(NamedTuple):
    """One iteration of one query."""

    query: Query
    iteration: int | None  # -1 if the query failed before its first
    duration_ns: int | None  # None if it is no sample: it failed, was cut short or fell back to the CPU
    spilled_bytes: int | None = None  # None without rapidsmpf's statistics
    exception: str | None = None  # the class of what it raised
    rank_durations: Sequence[int] = ()  # in a report, how long it took on each rank


class LoggedLine(NamedTuple):
    """One line of a results file. It is a run, or some of a run's queries."""

    number: int
    identity: str  # the same in every copy of the line
    started: int | None  # UTC, in ns
    setup: Setup
    records: list[Record]
    has_traces: bool

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> LoggedLine:
        line = cls(*stored)
        return line._replace(setup=Setup(*line.setup), records=list(itertools.starmap(Record, line.records)))


def exception_class(traceback: str) -> str | None:
    """The class of a traceback's last exception. Nothing else may be taken from it."""
    *_, last = traceback.split("Traceback (most recent call last):")
    first_unindented = next((line for line in last.splitlines() if line[:1].strip()), "")
    match = re.match(r"(?:\w+\.)*(?P<name>[A-Z][A-Za-z]{2,60})(?::|$)", first_unindented)
    return match["name"] if match else None


def spilled_bytes_in(statistics_by_name: Row | None) -> int | None:
    if not statistics_by_name:
        return None
    return round(sum(statistics_by_name[name]["value"] for name in SPILL_STATISTICS if name in statistics_by_name))


def records_of(line: Row) -> Iterator[tuple[Record, Sequence[Row]]]:
    """Each record of a line, and its traces. Old runners give no iteration and no status."""
    for name, records in line["records"].items():
        if not name.isprintable():
            raise ValueError("not the name of a query")
        query = as_query(name)
        for position, record in enumerate(records):
            validation = record.get("validation_result") or {}
            failed = record.get("status") == "error" or validation.get("status") == "Failed"
            duration = None if failed else round(record["duration"] * 1e9)
            if not 0 <= (duration or 0) < FOREVER:
                raise ValueError("not a duration")
            iteration = int(record.get("iteration", position))
            spilled = spilled_bytes_in(record.get("statistics"))
            exception = exception_class(str(record.get("traceback") or "")) if failed else None
            yield Record(query, iteration, duration, spilled, exception), record.get("traces") or ()


def start_time(line: Row) -> int | None:
    if not line.get("timestamp"):
        return None
    began = datetime.fromisoformat(line["timestamp"])
    return round(began.replace(tzinfo=began.tzinfo or UTC).timestamp() * 1e9)


class PlanNode(NamedTuple):
    type: str
    detail: str
    children: Sequence[str]


def columns_in(expression: object) -> list[str]:
    """The columns that a predicate reads. Its literals are data, and are left out."""
    if not isinstance(expression, dict):
        return []
    if expression.get("type") == "Col":
        return [expression["name"]]
    return unique(name for part in expression.values() for name in columns_in(part))


def node_detail(properties: Row) -> str:
    """What tells a plan node from others of its type: its join keys, its path, its keys or its columns."""
    if "left_on" in properties:
        keys = ", ".join(map("{} = {}".format, properties["left_on"], properties["right_on"]))
        how = str(properties.get("how")).lower()
        return keys if how == "inner" else f"{how} {keys}".strip()
    if "prefix" in properties:
        return str(properties["prefix"])
    for name in ("keys", "by", "target_on"):
        if properties.get(name):
            return ", ".join(properties[name])
    return listed(properties.get("columns") or columns_in(properties), 3)


class Traces(NamedTuple):
    """What cudf-polars logged of one run. Times are on each process's own monotonic clock.

    Each frame begins with `query iteration pid node node_type`, where a query is text and a node is an id.
    """

    plans: dict[tuple[Query, int | None], dict[str, PlanNode]]  # by query and iteration, and then by id
    evaluations: pl.DataFrame  # an operator's `label start end`, and the `shape` of its frames as counts of columns
    io_tasks: pl.DataFrame  # `start end`, and the `wait_ns` for memory before that
    actors: pl.DataFrame  # a node's `rows`, whether they are `duplicated` on every rank, and its `decision`


def frame_widths(frames: Iterable[Row] | None) -> list[int]:
    return [columns for _rows, columns in (logged["shape"] for logged in frames or ())]


def plan_nodes(plan: Row) -> dict[str, PlanNode]:
    nodes = {}
    for key, node in plan.get("nodes", {}).items():
        detail = without_credentials(node_detail(node.get("properties") or {}))
        nodes[key] = PlanNode(str(node["type"]), detail, tuple(map(str, node["children"])))
    return nodes


class TraceReader:
    """Gathers `Traces` from the entries of one record after another."""

    def __init__(self) -> None:
        self.plans: dict[tuple[Query, int | None], dict[str, PlanNode]] = defaultdict(dict)
        self.evaluations: list[tuple[object, ...]] = []
        self.io_tasks: list[tuple[object, ...]] = []
        self.actors: list[tuple[object, ...]] = []

    def see(self, record: Record, entry: Row) -> None:
        window = (record.query, record.iteration)
        pid = entry.get("process") and int(entry["process"])
        place = (*window, pid, str(entry.get("actor_ir_id")), str(entry.get("actor_ir_type")))
        scope = entry.get("scope")
        if entry.get("plan"):
            self.plans[window] |= plan_nodes(entry["plan"])
        if scope == "evaluate_ir_node" or (scope is None and "stop" in entry):
            shape = f"{frame_widths(entry.get('frames_input'))} {frame_widths(entry.get('frames_output'))}"
            self.evaluations.append((*place, str(entry["type"]), int(entry["start"]), int(entry["stop"]), shape))
        elif scope == "io_task":
            admitted = int(entry["admitted"])
            self.io_tasks.append((*place, admitted, int(entry["stop"]), admitted - int(entry.get("start", admitted))))
        elif scope == "actor":
            rows = entry.get("row_count", entry.get("rows"))
            decision = entry.get("decision")
            self.actors.append((*place, rows and int(rows), bool(entry.get("duplicated")), decision and str(decision)))

    def traces(self) -> Traces:
        def typed_frame(entries: Sequence[tuple[object, ...]], **types: type[pl.DataType]) -> pl.DataFrame:
            place = {
                "query": pl.String,
                "iteration": pl.Int64,
                "pid": pl.Int64,
                "node": pl.String,
                "node_type": pl.String,
            }
            return pl.DataFrame(entries, place | types, orient="row")

        return Traces(
            dict(self.plans),
            typed_frame(self.evaluations, label=pl.String, start=pl.Int64, end=pl.Int64, shape=pl.String),
            typed_frame(self.io_tasks, start=pl.Int64, end=pl.Int64, wait_ns=pl.Int64),
            typed_frame(self.actors, rows=pl.Int64, duplicated=pl.Boolean, decision=pl.String),
        )


def is_results(path: Path) -> bool:
    """Whether to read a path as a results file. A pipe can be nothing else, and looking into it would empty it."""
    if path.is_fifo():
        return True
    kind = sniff(path)
    return kind == "results" or (kind is None and path.suffix == ".jsonl" and path.is_file())


class ResultsFile:
    """The benchmark runner's results file. A line can be hundreds of megabytes, so only one is held at a time."""

    def __init__(self, path: Path) -> None:
        if not is_results(path) and identify(path):
            raise CprError(f"{path} is not a results file; give the .jsonl that the benchmark runner wrote")
        self.path = path
        self.piped = path.read_bytes() if path.is_fifo() else None  # a pipe can be read only once

    @cached_property
    def checksum(self) -> str:
        """Of its whole content. This takes a small part of the time that parsing it would."""
        if self.piped is not None:
            return hashlib.sha256(self.piped).hexdigest()
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def lines(self) -> list[LoggedLine]:
        lines = list(itertools.starmap(self.parsed, self.texts()))
        if not lines:
            raise CprError(f"{self.path} holds no run; give the .jsonl that the benchmark runner wrote")
        return lines

    @contextmanager
    def opened(self) -> Iterator[IO[str]]:
        with self.path.open("rb") if self.piped is None else io.BytesIO(self.piped) as file:
            is_gzipped = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
            file.seek(0)
            content: Any = gzip.open(file) if is_gzipped else file
            head = content.read(HEAD_BYTES)
            content.seek(0)
            refuse_compressed(self.path, head)
            if head.startswith(tuple(KINDS_BY_MAGIC)):
                raise CprError(f"{self.path} is a report, which cannot be read from a pipe; give its path")
            yield io.TextIOWrapper(content, json.detect_encoding(head), errors="replace")

    def texts(self) -> Iterator[tuple[int, str]]:
        """The number and the text of each line that is not blank."""
        try:
            with self.opened() as file:
                for number, text in enumerate(file, 1):
                    text = text.removeprefix("\ufeff")  # files that were joined can have a BOM on any line
                    if text and not text.isspace():
                        yield number, text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise CprError(f"{self.path} is a damaged gzip file ({error}); copy it again") from None

    @contextmanager
    def reading_line(self, number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise CprError(
                f"{self.path}, line {number} is cut short or is not a run of the benchmark runner; remove that line, "
                "or put each run on one line again with `jq -c .`"
            ) from None

    def parsed(self, number: int, text: str) -> LoggedLine:
        if re.match(r"\s*\[\s*(\{|$)", text):
            raise CprError(f"{self.path} is one JSON array; give it a line for each run with `jq -c '.[]'`")
        with self.reading_line(number):
            line = json.loads(text)
            with_traces = list(records_of(line))
            records = [record for record, _ in with_traces]
            has_traces = any(traces for _, traces in with_traces)
            started = start_time(line)
            setup = read_setup(line)
            content = json.dumps([line.get("run_id"), started, records, setup], sort_keys=True)
            return LoggedLine(number, hashlib.sha256(content.encode()).hexdigest(), started, setup, records, has_traces)

    def traces(self, numbers: Sequence[int]) -> Traces:
        """The traces on some lines."""
        reader = TraceReader()
        for number, text in self.texts():
            if number in numbers:
                with self.reading_line(number):
                    for record, entries in records_of(json.loads(text)):
                        for entry in entries:
                            reader.see(record, entry)
        return reader.traces()


# ---- The memory limit


def spare_address_space() -> int | None:
    """What `ulimit -v` leaves for a report, once the libraries and their threads have reserved theirs."""
    with suppress(ImportError):
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            return limit - (1400 + 128 * cores()) * 2**20
    return None


def check_address_space() -> None:
    """Refuse to start under too low a `ulimit -v`. Polars would abort or hang, which no handler can catch."""
    spare = spare_address_space()
    if spare is not None and spare < 0:
        raise CprError(f"`ulimit -v` is {size_text(-spare)} too low for Polars to start its threads; raise it")


def memory_size() -> int | None:
    """The memory of this machine, or what this container or `ulimit -v` allows if that is less."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if (spare := spare_address_space()) is not None:
        sizes.append(max(spare, 0) // 2 + 2**26)  # about as much is reserved as is used
    roots = (Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory"))
    groups = list(roots)
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            *_, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            groups += [root / level for root in roots for level in (group, *group.parents)]
    for group, limit in itertools.product(groups, ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):
            sizes.append(int((group / limit).read_text()))
    return min(sizes, default=None)


def memory_needed(export: Export, kinds: Iterable[Kind], available: int) -> int:
    """An estimate from row counts. If it is too much, a sample tells how many NVTX rows are callbacks, never kept."""

    def sampled_rows(only: RowFilter | None) -> int:
        return sum(len(piece["start"]) for piece in export.scan(NVTX, {"start": START}, only, sample=True))

    needs: Counter[str] = Counter()
    for kind in kinds:
        needs.update({table: export.row_count(table) * kind.row_bytes for table in kind.sources})
    if needs.total() > available and needs[NVTX] and (sampled := sampled_rows(None)):
        needs[NVTX] = needs[NVTX] * sampled_rows(without_callbacks(export)) // sampled
    return needs.total()


BIG_READ = threading.Lock()


@contextmanager
def room_to_read(export: Export, kinds: Iterable[Kind], *, insist: bool) -> Iterator[None]:
    """Refuse an export that will not fit in memory, and let big ones take turns."""
    available = memory_size() or sys.maxsize
    needed = memory_needed(export, kinds, available)
    if needed > available and not insist:
        raise CprError(
            f"{export.path} needs about {size_text(needed)} of memory and {size_text(available)} is available; "
            "export a part with `nsys export --times START/END`, or try anyway with --ignore-memory-limit"
        )
    with BIG_READ if needed * cores() > available // 2 else nullcontext():
        yield


# ---- Writing safely


def user_folder(source: Path) -> Path:
    """Where the export and the cache of a report go when they cannot go beside it."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return root.absolute() / "cpr" / hashlib.sha256(os.fsencode(stem_of(source))).hexdigest()[:20]


@contextmanager
def locked(source: Path) -> Iterator[None]:
    """Make runs on one report take turns, where the file system can. Writes are atomic either way."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                progress(f"Waiting for another cpr that is reading {source.name}")
                time.sleep(0.05)
                check_stop()
        yield


def workspace_prefix() -> str:
    """How the name of a temporary folder of this host begins. The pid of its maker follows."""
    host = f"{zlib.crc32(os.uname().nodename.encode()):08x}" if os.name == "posix" else "0"
    return f".cpr-tmp-{host}-"


def leftovers(folder: Path) -> list[Path]:
    """Temporary folders of runs on this host that were killed."""
    if os.name != "posix":
        return []
    abandoned = []
    for path in folder.glob(f"{workspace_prefix()}*"):
        pid, _, _ = path.name.removeprefix(workspace_prefix()).partition("-")
        try:
            os.kill(int(pid), 0)  # signal 0 only asks whether the process exists
        except ProcessLookupError:
            abandoned.append(path)
        except (OSError, ValueError, OverflowError):
            continue
    return abandoned


@contextmanager
def workspace(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, from which finished files can be renamed into place."""
    for path in leftovers(folder):
        shutil.rmtree(path, ignore_errors=True)
    path = Path(tempfile.mkdtemp(prefix=f"{workspace_prefix()}{os.getpid()}-", dir=folder))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def keep_private(path: Path, source: Path) -> None:
    """Take from a new file or folder whatever access others do not have to the report that it was made from."""
    own = path.stat()
    report = source.stat()
    allowed = 0o700
    if report.st_mode & 0o040 and (report.st_gid == own.st_gid or report.st_mode & 0o004):
        allowed |= 0o070
    if report.st_mode & 0o004:
        allowed |= 0o007
    if own.st_mode & 0o777 & ~allowed:
        path.chmod(own.st_mode & allowed)


def check_page_target(target: Path) -> None:
    """Refuse a path that holds anything but an earlier page, or an empty file such as `mktemp` makes."""
    is_empty_file = target.is_file() and not target.stat().st_size
    if os.path.lexists(target) and not (is_page(target) or is_empty_file):
        raise CprError(
            f"{target} exists and is not a page of cpr's, so cpr will not write over it; "
            "give -o another path, or - for stdout"
        )


def save_page(target: Path, text: str) -> None:
    """Write a page. It keeps the permissions of the file that it replaces."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with workspace(target.parent) as folder:
            page = folder / "page"
            page.write_text(text, "utf-8", "backslashreplace")
            check_page_target(target)
            if target.exists():
                shutil.copymode(target, page)
            page.replace(target)
    except OSError as error:
        raise CprError(f"{target} cannot be written ({error.strerror}); give -o another path") from None


# ---- Making an export


class Storage(NamedTuple):
    """How exports and caches are used. Each field but the first two is the flag of the same name."""

    tell: Tell  # takes the notes on what was done to files
    spared: frozenset[Path] = frozenset()  # what the user named as input, and so is never replaced
    sqlite: str | None = None
    no_export: bool = False
    force_export: bool = False
    export_type: str = "sqlite"
    parquet_cache: bool = True
    use_cache: bool = True
    ignore_memory_limit: bool = False

    def may_export(self) -> bool:
        return not self.no_export and bool(shutil.which("nsys"))


def nsys_failure(status: int, errors: bytes) -> str:
    """Why nsys failed, in one short line."""
    lines = [line.strip() for line in decoded(errors).splitlines() if line.strip()]
    exception_fields = re.findall(r"(?m)^.*\] = (.*)$", "\n".join(lines))  # it can dump a C++ exception
    reasons = exception_fields or lines or [f"exit status {status}"]
    return str(reasons[-1][:200].rstrip("."))


def run_nsys(arguments: Sequence[str | Path], doing: str) -> str | None:
    """Run nsys, showing its progress. The answer is None, or why it failed."""
    began = time.monotonic()
    command = ["nsys", *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            _ = np.ndarray, pl.DataFrame  # they are needed next, and can be imported while nsys works
            while True:
                check_stop()
                try:
                    _, errors = child.communicate(timeout=0.1)
                    break
                except subprocess.TimeoutExpired as waiting:
                    *_, done = ["working", *re.findall(r"\d+%", decoded((waiting.output or b"")[-400:]))]
                    progress(f"{doing}: {done}, {time.monotonic() - began:.0f} s")
        finally:
            child.kill()
            child.wait()  # after Ctrl-C, `with` does not wait, and nsys must be gone before its output is removed
    return nsys_failure(child.returncode, errors) if child.returncode else None


class ExportState(enum.Enum):
    """What a path holds, for one report. Each value says why that calls for a new export."""

    ABSENT = "there is no export {}"
    FOREIGN = "{} is not an Nsight Systems export"
    DAMAGED = "{} is damaged"
    STALE = "{} is the export of another recording"
    PARTIAL = "{} holds only part of the report"
    DOUBTFUL = "{} may be unfinished or of an older recording"
    FRESH = "a new export was asked for in place of {}"

    def said_of(self, path: Path) -> str:
        return self.value.format(path)


def is_older(path: Path, other: Path) -> bool:
    return path.stat().st_mtime_ns < other.stat().st_mtime_ns


def export_state(path: Path, report: Path) -> ExportState:
    if not os.path.lexists(path):
        return ExportState.ABSENT
    if not is_export(path):
        interrupted = path.is_file() and not any(read_at(path, 0, 16)) and is_remains_of_export(path)
        return ExportState.DAMAGED if interrupted else ExportState.FOREIGN
    try:
        export = open_export(path)
        same_recording = made_from(export.identity, report)
        if same_recording is False:
            return ExportState.STALE
        if export.partial or export.incomplete:
            return ExportState.PARTIAL
        if export.metadata and (same_recording or not is_older(path, report)):
            return ExportState.FRESH
        return ExportState.DOUBTFUL
    except DamagedExportError:
        return ExportState.DAMAGED


def replace_tables(target: Path, made: Path) -> None:
    """Put a new parquet export's tables in place of an old one's. The user's own files in that folder stay.

    The metadata goes first and comes last, so that a folder which is half replaced never counts as fresh.
    """

    def is_metadata(file: Path) -> bool:
        return file.stem in METADATA_TABLES

    for file in sorted(table_files(target), key=is_metadata, reverse=True):
        file.unlink()
    for file in sorted(made.iterdir(), key=is_metadata):
        file.replace(target / file.name)


def export_to(target: Path, report: Path, export_type: str, tell: Tell) -> None:
    """Export a report. nsys deletes its output first and can leave half of it, so it writes elsewhere at first."""
    state_before = export_state(target, report)
    with workspace(target.parent) as folder:
        made = folder / f"export{EXPORT_SUFFIXES[export_type]}"
        failure = run_nsys(["export", "--type", export_type, "--output", made, report], f"Exporting {report.name}")
        if failure is None and (not is_export(made) or export_state(made, report) == ExportState.DAMAGED):
            failure = "its output is not a whole export"
        if failure:
            raise CprError(
                f"nsys could not export {report} ({failure}); check that the report is whole, that nsys is no older "
                f"than the one that recorded it, and the disk space ({size_text(shutil.disk_usage(folder).free)} free)"
            )
        for path in (made, *made.glob("*")):
            keep_private(path, report)
        if target.is_dir():
            replace_tables(target, made)
        else:
            made.replace(target)
    if state_before != ExportState.ABSENT:
        tell(Note(f"Exported again, because {state_before.said_of(target)}", about_files=True))


def replaceable(path: Path, report: Path, storage: Storage) -> bool:
    """Whether a new export may be written to a path."""
    if path in storage.spared or path.is_symlink():
        return False
    return export_state(path, report) != ExportState.FOREIGN


class Located(NamedTuple):
    export: Path
    known_complete: bool  # whether it is known to hold the whole of this report


def need_nsys(report: Path, storage: Storage, why: str) -> None:
    if storage.no_export:
        raise CprError(f"{why}; drop --no-export to export {report.name}")
    if not shutil.which("nsys"):
        raise NsysMissingError(f"{why}, and nsys is not on PATH; install Nsight Systems, or give cpr an SQLite export")


def named_export(report: Path, target: Path, storage: Storage) -> Located:
    """The export at `--sqlite`. It is read as it is, unless it is known to be of another recording."""
    state = export_state(target, report)
    renew = "--force-export renews it"
    if state == ExportState.FOREIGN or target.is_dir():
        raise CprError(f"{target} is not an SQLite export, and cpr will not write over it; give --sqlite another path")
    if state == ExportState.STALE:
        if open_export(target).metadata.get("EXPORT_PARAM_INPUT_PATH_ABS") != str(report):
            raise CprError(f"{target} is the export of another report; give --sqlite a new path, or read it alone")
        if not storage.force_export:
            storage.tell(Note(state.said_of(target), "it was neither read nor replaced", renew))
            return usual_export(report, storage._replace(spared=storage.spared | {target}))
    if storage.force_export or state in (ExportState.ABSENT, ExportState.DAMAGED):
        need_nsys(report, storage, state.said_of(target))
        target.parent.mkdir(parents=True, exist_ok=True)
        export_to(target, report, "sqlite", storage.tell)
        return Located(target, known_complete=True)
    if state == ExportState.DOUBTFUL and is_older(target, report):
        storage.tell(Note(state.said_of(target), remedy=renew))
    return Located(target, known_complete=False)


def new_export(report: Path, storage: Storage) -> Located:
    """Export a report: beside it if that is possible, and else into the user's cache folder."""
    suffix = EXPORT_SUFFIXES[storage.export_type]
    near = beside(report, suffix)
    if replaceable(near, report, storage):
        with suppress(OSError):
            export_to(near, report, storage.export_type, storage.tell)
            return Located(near, known_complete=True)
    far = user_folder(report) / f"export{suffix}"
    far.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # an export holds the recorded environment
    export_to(far, report, storage.export_type, storage.tell)
    storage.tell(Note(f"{near} cannot be written or is not cpr's to replace", f"the export is {far}"))
    return Located(far, known_complete=True)


def usual_export(report: Path, storage: Storage) -> Located:
    """A fresh export from beside the report or from the user's cache folder. If there is none, it is made now."""
    if storage.force_export:
        need_nsys(report, storage, "--force-export needs a new export")
        return new_export(report, storage)
    asked_suffix = EXPORT_SUFFIXES[storage.export_type]
    suffixes = unique([asked_suffix, *EXPORT_SUFFIXES.values()])
    near = [beside(report, suffix) for suffix in suffixes]
    far = [user_folder(report) / f"export{suffix}" for suffix in suffixes]
    unfit = {}
    for place in near + far:
        state = export_state(place, report)
        if state == ExportState.FRESH:
            return Located(place, known_complete=not place.is_dir())  # a folder can lose a small table unnoticed
        if state != ExportState.ABSENT:
            unfit[place] = state
    for place, state in unfit.items():
        if state == ExportState.DOUBTFUL and not storage.may_export():
            storage.tell(Note(f"{state.said_of(place)}; it was read as it is"))
            return Located(place, known_complete=False)
    target = beside(report, asked_suffix)
    place, state = next(iter(unfit.items()), (target, ExportState.ABSENT))
    need_nsys(report, storage, state.said_of(place))
    if place != target and place in near:
        storage.tell(Note(f"Not read, because {state.said_of(place)}"))
    return new_export(report, storage)


def export_of_unreadable(source: Path, named: Path | None, storage: Storage, error: CprError) -> Located:
    """The export of a report that is only a stand-in. That does no harm when the user vouches for the export."""
    export = named or beside(source, ".sqlite")
    if storage.force_export or not is_export(export):
        raise error
    if not (named or storage.no_export):
        raise CprError(f"{error}; or read its earlier export, {export.name}") from None
    storage.tell(Note(f"{source.name} cannot be read", f"{export.name} was not checked against it"))
    return Located(export, known_complete=False)


def locate_export(source: Path, storage: Storage) -> Located:
    """The export to read for what the user named."""
    named = typed_path(storage.sqlite).resolve() if storage.sqlite else None
    try:
        kind = identify(source)
    except CprError as error:
        return export_of_unreadable(source, named, storage, error)
    if kind == "ncu":
        raise CprError(f"{source} is an Nsight Compute report; read it with `cpr ncu summary` or `cpr ncu compare`")
    if kind == "results":
        raise CprError(f"{source} looks like a results file; give it to `compare`, `trend` or `sweep`, or to --results")
    if kind == "report":
        return named_export(source, named, storage) if named else usual_export(source, storage)
    if named and named != source:
        raise CprError(f"{source} is an export already; drop --sqlite, or give the .nsys-rep")
    if storage.force_export:
        storage.tell(Note(f"{source.name} is an export", "--force-export did nothing", "Give the .nsys-rep instead"))
    return Located(source, known_complete=False)


# ---- The command that was profiled

PLACEHOLDER = "..."  # stands for a value that may be a secret
SHELL_WORD = r"""(?s)(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|\\.|[^\s;])+"""
SECRET_FLAG = r"--?[\w-]*(?i:secret|token|passw|credential|key)[\w-]*"
VARIABLE_NAME = (
    r"""(?:^-[a-z]|^|(?<=[=,\s'"(&;|`{]))[A-Za-z_][\w.]*"""  # also as in -eNAME=value and --export=ALL,NAME=value
)


def without_secrets(words: Sequence[str]) -> list[str]:
    """A command with a PLACEHOLDER for the value of each `NAME=value` and each flag such as --token, and clean URLs."""
    safe_words = []
    for previous, word in itertools.pairwise(["", *words]):
        if re.fullmatch(r"-[a-z]*c|-S", previous):  # as in `bash -c`, the word is a command line of its own
            inner_words = without_secrets(re.findall(SHELL_WORD, word))
            separators = re.split(SHELL_WORD, word)
            safe_words.append("".join(map("".join, itertools.zip_longest(separators, inner_words, fillvalue=""))))
        elif re.fullmatch(SECRET_FLAG, previous) and not word.startswith("--"):
            safe_words.append(PLACEHOLDER)
        else:
            with_value = rf"(?s)(^{SECRET_FLAG}|{VARIABLE_NAME})=.*"
            safe_words.append(re.sub(with_value, rf"\1={PLACEHOLDER}", without_credentials(word)))
    return safe_words


class ProfiledCommand(NamedTuple):
    words: list[str]
    folder: str | None
    lacks_secrets: bool = False  # whether any word differs from the recorded one


SECRETS_LEFT_OUT = Note(
    "Values in the recorded command that may be secrets are left out",
    remedy=f"Put them back in place of each `{PLACEHOLDER}`, and in any URL",
)


def profiled_command(source: Path, storage: Storage) -> ProfiledCommand:
    """The command that nsys ran. Its arguments can be private, so they are read anew and never cached."""
    export = open_export(locate_export(source, storage._replace(force_export=False)).export)
    recorded = export.capture_settings(r"PROCESS_0:(COMMAND|ARGUMENT_\d+|WORKING_DIR)")
    program = recorded.pop("PROCESS_0:COMMAND", None)
    folder = recorded.pop("PROCESS_0:WORKING_DIR", None)
    in_order = sorted(recorded, key=lambda name: int(name.removeprefix("PROCESS_0:ARGUMENT_")))
    words = [program, *(recorded[name] for name in in_order)] if program else []
    safe_words = without_secrets(words)
    return ProfiledCommand(safe_words, folder, lacks_secrets=safe_words != words)


# ---- The cache

PART_ROWS = 1 << 21  # a longer table is kept in several files, so that all cores can read and check it


def cache_version() -> str:
    """The version and this file's checksum, since copies of a script get edited without a new version number."""
    with suppress(NameError, OSError):
        return f"{__version__}/{zlib.crc32(Path(__file__).read_bytes()):08x}"
    return __version__


def cache_folders(source: Path) -> Iterator[Path]:
    yield beside(source, ".parquet")
    yield user_folder(source)


def table_file(name: str, part: int = 0) -> str:
    return f"cpr-{name}.part{part}.parquet" if part else f"cpr-{name}.parquet"


def manifest_file(group: str) -> str:
    return f"cpr-{group}-manifest.json" if group else "cpr-manifest.json"


def checksum_of(manifest: Row) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def tables_listed_in(manifest: Path) -> list[str]:
    """The tables that a manifest of any version is for. One that is damaged still has its group in its name."""
    names = [manifest.name.removeprefix("cpr-").removesuffix("-manifest.json")]
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        names += json.loads(manifest.read_bytes())["manifest"]["tables"]
    return names


def cache_files(source: Path, *, ncu: bool) -> list[Path]:
    """The files of any version of cpr in a report's cache. The user's own, and an ncu report's, can be there too."""
    paths = []
    for folder in cache_folders(source):
        manifests = [*folder.glob(manifest_file("")), *sorted(folder.glob(manifest_file("*")))]
        names = {*KINDS, *(name for manifest in manifests for name in tables_listed_in(manifest))}
        for path in sorted(folder.glob(table_file("*"))):
            name = re.sub(r"\.part\d+$", "", path.stem.removeprefix("cpr-"))
            if name in names:
                paths.append(path)
        paths += manifests
    return [path for path in paths if path.name.startswith("cpr-ncu-") == ncu and not path.is_dir()]


def as_parquet_parts(table: pl.DataFrame) -> list[bytes]:
    """The contents of a table's files. Even an empty table has one.

    Parquet's statistics let a question about one window skip the rows of other times.
    """
    parts = []
    for first in range(0, max(len(table), 1), PART_ROWS):
        buffer = io.BytesIO()
        table.slice(first, PART_ROWS).write_parquet(buffer, compression="lz4", statistics=True)
        parts.append(buffer.getvalue())
    return parts


class CacheEntry(NamedTuple):
    """Tables that were found in a cache."""

    folder: Path
    origin: dict[str, str]  # the fingerprints of what they were made from
    facts: Row
    checksums: dict[str, list[int]]  # of each table's parts

    def table(self, name: str) -> pl.LazyFrame | None:
        """The table, if it is whole. Polars gets the very bytes that were checked, and no file stays open."""
        parts = all_at_once(partial(self.sound_part, name), range(len(self.checksums[name])))
        return pl.scan_parquet(parts) if all(parts) else None

    def sound_part(self, name: str, part: int) -> bytes:
        """The contents of one file of a table, or no bytes if it is missing or damaged."""
        with suppress(OSError):
            data = (self.folder / table_file(name, part)).read_bytes()
            if zlib.crc32(data) == self.checksums[name][part]:
                return data
        return b""


class Cache:
    """A group of tables that are written together, in `<report>.parquet/` or in the user's cache folder.

    A manifest, written last, holds the version, the fingerprints of the files that the tables came from, and each
    file's checksum. Whatever does not agree with it counts as absent.
    """

    def __init__(self, source: Path, storage: Storage, group: str = "") -> None:
        self.source = source
        self.storage = storage
        self.version = cache_version()
        self.manifest_name = manifest_file(group)

    def find(self, **origin: str) -> CacheEntry | None:
        """The tables that were made from files with these fingerprints, if they are cached."""
        if self.storage.force_export or not self.storage.use_cache:
            return None
        for folder in cache_folders(self.source):
            with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                sealed = json.loads((folder / self.manifest_name).read_bytes())
                manifest = sealed["manifest"]
                is_sound = sealed["checksum"] == checksum_of(manifest) and manifest["version"] == self.version
                if is_sound and origin.items() <= manifest["origin"].items():
                    return CacheEntry(folder, manifest["origin"], manifest["facts"], manifest["tables"])
        return None

    def of_another_version(self) -> Path | None:
        """The folder of a cache that would be used, had this very cpr.py made it."""
        for folder in cache_folders(self.source):
            with suppress(OSError):
                if json.dumps(self.version).encode() not in (folder / self.manifest_name).read_bytes():
                    return folder
        return None

    def discard_outdated(self) -> None:
        """Remove what another version of cpr, or this one from another export, derived for this kind of report."""
        for path in cache_files(self.source, ncu=self.manifest_name == manifest_file("ncu")):
            with suppress(OSError):
                path.unlink()

    def store(self, tables: Frames, facts: Row, origin: Mapping[str, str]) -> dict[str, pl.LazyFrame]:
        """Write the cache, and give the tables back. As parquet they take a third of the memory."""
        if not self.storage.parquet_cache:
            return {name: table.lazy() for name, table in tables.items()}
        progress(f"Writing the cache of {self.source.name}")
        encoded = dict(zip(tables, in_parallel(as_parquet_parts, tables.values()), strict=True))
        files = {table_file(name, part): data for name, parts in encoded.items() for part, data in enumerate(parts)}
        checksums = {name: list(map(zlib.crc32, parts)) for name, parts in encoded.items()}
        self.write_somewhere(files, {"version": self.version, "origin": origin, "facts": facts, "tables": checksums})
        return {name: pl.scan_parquet(parts) for name, parts in encoded.items()}

    def write_somewhere(self, files: Mapping[str, bytes], manifest: Row) -> None:
        """Write to the first folder that takes it. If none does, that is a note and no error."""
        cause = "it holds other data"
        for folder in cache_folders(self.source):
            try:
                if not self.is_dataset(folder):
                    self.write(folder, files, manifest)
                    return
            except OSError as error:
                cause = error.strerror or str(error)
        effect = f"the next run reads {self.source.name} again"
        self.storage.tell(Note(f"The cache could not be written ({cause})", effect))

    @staticmethod
    def is_dataset(folder: Path) -> bool:
        """Whether the folder is the user's own parquet dataset, which files of ours would corrupt."""
        names = [path.name for path in folder.glob("[!.]*")]
        if any(re.match(r"cpr-|\w+-\w+-nvtx_events\.parquet", name) for name in names):  # ours, or NVIDIA's script's
            return False
        return any(name.endswith(".parquet") or "=" in name for name in names)

    def write(self, folder: Path, files: Mapping[str, bytes], manifest: Row) -> None:
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True, mode=0o700 if folder == user_folder(self.source) else 0o777)
            keep_private(folder, self.source)
        sealed_manifest = json.dumps({"checksum": checksum_of(manifest), "manifest": manifest}).encode()
        contents = {**files, self.manifest_name: sealed_manifest}
        with workspace(folder) as temporary:
            for name, data in contents.items():
                (temporary / name).write_bytes(data)
                keep_private(temporary / name, self.source)
            for name in contents:
                (temporary / name).replace(folder / name)


def stored_paths(source: Path, *, ncu: bool) -> list[Path]:
    """All that cpr stored for a report. An export beside the report is the user's, and is not among them."""
    paths = cache_files(source, ncu=ncu)
    paths += [path for folder in (source.parent, *cache_folders(source)) for path in leftovers(folder)]
    if not ncu:
        exports = [user_folder(source) / f"export{suffix}" for suffix in EXPORT_SUFFIXES.values()]
        paths += [path for path in exports if path.exists()]
    return paths


def remove_cache(source: Path, *, ncu: bool) -> list[Row]:
    """Remove the `stored_paths` of a report, and give the `path` and `bytes` of each."""
    removed = []
    for path in stored_paths(source, ncu=ncu):
        if path.is_dir() and not path.is_symlink():
            size = sum(file.lstat().st_size for file in path.rglob("*"))
            shutil.rmtree(path)
        else:
            size = path.lstat().st_size
            path.unlink()
        removed.append({"path": path_text(path), "bytes": size})
    if removed:
        for folder in cache_folders(source):
            with suppress(OSError):
                folder.rmdir()  # only if that left it empty
    return removed


class CachedTables:
    """Tables that come from the cache while it is sound, and from their source when it is not."""

    def __init__(self, source: Path, storage: Storage, group: str = "") -> None:
        self.source = source
        self.storage = storage
        self.cache = Cache(source, storage, group)
        self.source_fingerprint = fingerprint(source) if source.exists() else ""
        self.entry: CacheEntry | None = None
        self.tables: dict[str, pl.LazyFrame] = {}

    def rebuild(self) -> None:
        """Read the source, and `hold` its tables."""
        raise NotImplementedError

    def hold(self, tables: Frames, facts: Row, origin: Mapping[str, str]) -> None:
        """Cache some newly read tables, and use them from now on. `origin` has the fingerprints of their sources."""
        self.entry = None
        if self.storage.parquet_cache:
            self.cache.discard_outdated()
        self.tables = self.cache.store(tables, facts, origin)

    def table(self, name: str) -> pl.LazyFrame:
        if name not in self.tables:
            cached = self.entry.table(name) if self.entry else None
            if cached is not None:
                self.tables[name] = cached
            else:
                with self.reading_again():
                    self.rebuild()
        return self.tables[name]

    @contextmanager
    def reading_again(self) -> Iterator[None]:
        """Go back to the source. If it has been replaced meanwhile, its tables would not fit those in hand."""
        with locked(self.source):
            if self.source.exists() and fingerprint(self.source) != self.source_fingerprint:
                raise CprError(f"{self.source} has changed since it was opened; load it again")
            yield


class Capture(CachedTables):
    """One Nsight Systems report, as tables. `prepare` adds the attribution that is cached with them."""

    facts: Facts
    export_fingerprint: str  # of the export that they came from

    def __init__(self, source: Path, storage: Storage, prepare: Callable[[Frames, Facts], Frames]) -> None:
        super().__init__(source, storage)
        self.prepare = prepare
        mode = source.stat().st_mode
        self.readers = (bool(mode & 0o004), bool(mode & 0o040))  # whether everyone may read it, and its group
        if entry := self.cached_for_report():
            self.adopt(entry)
            return
        with locked(source):
            located = self.locate()
            export_fingerprint = self.source_fingerprint if located.export == source else fingerprint(located.export)
            if entry := self.cache.find(export=export_fingerprint):
                self.adopt(entry)
            else:
                self.renewing(self.read, located)

    def locate(self) -> Located:
        try:
            return locate_export(self.source, self.storage)
        except NsysMissingError as error:
            if not (stale := self.cache.of_another_version()):
                raise
            raise NsysMissingError(f"the cache {stale} is of another version of cpr, {error}") from None

    def adopt(self, entry: CacheEntry) -> None:
        self.entry = entry
        self.facts = Facts.from_json(entry.facts)
        self.export_fingerprint = entry.origin["export"]

    def cached_for_report(self) -> CacheEntry | None:
        """A cache that fits the report itself. Then no export or nsys is needed, wherever the two were copied."""
        if self.storage.sqlite or self.storage.no_export or sniff(self.source) != "report":
            return None
        if entry := self.cache.find(report=self.source_fingerprint):
            return entry
        entry = self.cache.find()
        if entry is None or "report" in entry.origin:
            return None
        identity = Facts.from_json(entry.facts).identity  # this cache was made from an export alone
        return entry if identity and identify(self.source) and made_from(identity, self.source) else None

    def rebuild(self) -> None:
        self.renewing(self.read, locate_export(self.source, self.storage))

    def renewing(self, read: Callable[[Located], T], located: Located) -> T:
        """Read an export. Damage inside it shows only then, so the report, if there is one, may be exported again."""
        try:
            return read(located)
        except DamagedExportError:
            if sniff(self.source) != "report" or not self.storage.may_export():
                raise
            return read(locate_export(self.source, self.storage._replace(force_export=True)))

    def read(self, located: Located) -> None:
        """Read an export, attribute its events and cache the tables.

        The cache is filed under the export's fingerprint. If the export is known to be complete, it is filed under the
        report's too, and later runs then need no export.
        """
        self.export_fingerprint = fingerprint(located.export)
        origin = {"export": self.export_fingerprint}
        if located.known_complete:
            origin["report"] = self.source_fingerprint
        export = open_export(located.export)
        with room_to_read(export, FIRST_READ, insist=self.storage.ignore_memory_limit):
            facts, tables = read_export(export)
            self.facts = facts._replace(incomplete=facts.incomplete and not located.known_complete)
            progress(f"Attributing the kernels of {self.source.name}")
            self.hold(self.prepare(tables, self.facts), self.facts._asdict(), origin)

    def derived_table(self, name: str, depends_on: str, make: Callable[[], pl.DataFrame]) -> pl.LazyFrame:
        """A table that is made when first needed, and cached until the export or `depends_on` changes."""
        cache = Cache(self.source, self.storage, name)
        origin = {"export": self.export_fingerprint, "depends": depends_on}
        entry = cache.find(**origin)
        table = entry.table(name) if entry else None
        return cache.store({name: make()}, {}, origin)[name] if table is None else table

    def has_cached(self, kind: Kind) -> bool:
        return bool(Cache(self.source, self.storage, kind.name).find(export=self.export_fingerprint))

    def read_again(self, reader: Callable[[Export], T], kinds: Sequence[Kind] = ()) -> T:
        """Read more from the export than the first read did. `kinds` are those that will be held in memory."""

        def read(located: Located) -> T:
            export = open_export(located.export)
            with room_to_read(export, kinds, insist=self.storage.ignore_memory_limit):
                return reader(export)

        with self.reading_again():
            return self.renewing(read, locate_export(self.source, self.storage._replace(force_export=False)))

    def read_on_demand(self, kind: Kind) -> pl.DataFrame:
        return self.read_again(ON_DEMAND_READERS[kind], [kind])


# ==== Attribution =====================================================================================================

# ---- Within one report: what each range is


def differ_only_by_number(names: Iterable[str]) -> bool:
    """Whether some names of queries are one word around a number, as q1 and q2 are. 14a and 14b are not."""
    distinct = set(names)
    shapes = {re.sub(r"[0-9]+", "#", name, count=1) for name in distinct}
    prefix = r"\D*" if len(distinct) > 1 else r"(?i:q|query)?[\W_]*"
    return len(shapes) == 1 and bool(re.fullmatch(rf"{prefix}#(?![A-Za-z]$)\D*", shapes.pop()))


def iteration_number(text: str | None) -> int | None:
    """The number in what the group `iteration` of a window's label matched."""
    if text is None:
        return None
    match = re.fullmatch(r"\D*(?P<number>\d{1,18})\D*", text)
    if not match:
        raise UsageError(f"the group 'iteration' of --window matched '{text}', which is no number; match digits")
    return int(match["number"])


def window_labels(labels: Iterable[str], rules: Rules) -> pl.DataFrame:
    """Of some labels, those of windows: each `label` with the `query` and the `iteration` that it names.

    Where the queries of `--window` differ only by a number, that number is the name.
    """
    pattern = re.compile(rules.window or WINDOW_LABEL)
    groups = {label: match.groupdict() for label in labels if (match := pattern.search(label))}
    queries = {label: (matched.get("query") or "").strip() or "0" for label, matched in groups.items()}
    if rules.window and differ_only_by_number(queries.values()):
        queries = {label: re.sub(r"\D", "", name) for label, name in queries.items()}
    rows = []
    for label, matched in groups.items():
        rows.append((label, as_query(queries[label]), iteration_number(matched.get("iteration"))))
    return pl.DataFrame(rows, {"label": pl.String, "query": pl.String, "iteration": pl.Int64}, orient="row")


def can_be_window(rules: Rules) -> pl.Expr:
    lasts = (length() > 0) | pl.col("unclosed")
    return lasts & pl.col("domain").is_in(rules.window_domains or [rules.domain])


def window_labels_in(ranges: pl.LazyFrame, rules: Rules) -> pl.DataFrame:
    labels = ranges.filter(can_be_window(rules)).select(pl.col("label").unique()).collect()
    return window_labels(labels["label"], rules)


def with_window_names(ranges: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """The ranges, with the `query` and `iteration` of each window. Without an iteration, occurrences count up."""
    named = ranges.join(window_labels_in(ranges.lazy(), rules), on="label", how="left", maintain_order="left")
    named = named.with_columns(pl.when(can_be_window(rules)).then(key) for key in WINDOW)
    occurrences = (
        named.with_row_index()
        .filter(pl.col("query").is_not_null(), pl.col("iteration").is_null())
        .sort("start")
        .select("index", turn=pl.int_range(pl.len()).over("process", "query"))
    )
    return named.with_columns(named["iteration"].scatter(occurrences["index"], occurrences["turn"]))


def with_wrappers(ranges: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """The ranges, with `is_wrapper`. Wrappers get renamed, so any `Name: paths` directly around a scan is one."""
    in_domain = pl.col("domain") == rules.domain
    ranges = ranges.with_columns(is_wrapper=in_domain & pl.col("label").str.contains(KNOWN_WRAPPER_LABEL))
    has_the_shape = in_domain & pl.col("label").str.contains(r"^[A-Za-z_][\w.]*: ") & pl.col("query").is_null()
    if not ranges.select((has_the_shape & ~pl.col("is_wrapper")).any()).item():
        return ranges
    scans = ranges.filter(is_scan(rules))
    others = ranges.filter(in_domain, ~is_scan(rules))
    axis = ThreadAxis(others)
    around_scans = axis.innermost(np.ones(len(others), bool), axis.place(scans, "start"))
    wrappers = others[np.unique(around_scans[around_scans >= 0])].filter(has_the_shape)
    return ranges.with_columns(ranges["is_wrapper"].scatter(wrappers["row"], True))


def excluded_labels(rules: Rules) -> tuple[str, ...]:
    if rules.exclude is not None:
        return rules.exclude
    return () if rules.all_types else DEFAULT_EXCLUDE


def role_of(rules: Rules) -> pl.Expr:
    """What a range of `with_window_names` is to cpr. A range of another domain gets its role later, or none."""
    label = pl.col("label")
    is_excluded = (label == "") | label.is_in(excluded_labels(rules)) | (length() <= 0)
    if rules.window and not rules.all_types:
        is_excluded |= label.str.contains(WINDOW_LABEL)  # the runner's windows, which `--window` has replaced
    return (
        pl.when(pl.col("query").is_not_null())
        .then(pl.lit("window"))
        .when(pl.col("domain") != rules.domain)
        .then(None)
        .when(is_excluded)
        .then(pl.lit("excluded"))
        .when(pl.col("is_wrapper") & (not rules.all_types))
        .then(pl.lit("file"))
        .otherwise(pl.lit("operator"))
    )


def operator_name() -> pl.Expr:
    """An operator's label, kept apart from the name of the row of totals."""
    return pl.when(pl.col("label") == TOTAL).then(pl.lit(f"{TOTAL} (NVTX)")).otherwise("label")


def cut_at_windows(ranges: pl.DataFrame) -> pl.DataFrame:
    """The ranges, where an operator that was left open in a window ends as its process's next window starts."""
    ends = ranges["end"].clone()
    windows = ranges.filter(role="window").select("process", "start").sort("start")
    for (process,), left_open in ranges.filter("unclosed", is_operator()).group_by("process"):
        window_starts = windows.filter(process=process)["start"]
        next_window = window_starts.search_sorted(left_open["start"], side="right")
        between_two = (next_window > 0) & (next_window < len(window_starts))
        ends.scatter(left_open["row"].filter(between_two), window_starts.gather(next_window.filter(between_two)))
    return ranges.with_columns(ends)


# ---- Within one report: which range owns each event

CUDA_SUMS = keys_of("sync_time_ns kernel_count copy_time_ns")  # unknown without CUDA records


def possible_owners(ranges: pl.DataFrame, condition: pl.Expr) -> Array:
    """A mask of the ranges that meet a condition and can own events, as they end on the thread that began them."""
    return ranges.select((condition & ~pl.col("crossed")).fill_null(False)).to_series().to_numpy()


def row_numbers(rows: Array) -> pl.Series:
    """Row numbers for `gather`, with null for -1."""
    return pl.Series(rows.astype(np.int32, copy=False)).cast(pl.UInt32, strict=False)


def sums_by(rows: Array, values: Array | int, count: int) -> Array:
    """For each of `count` rows, the exact sum of the values that have its number. Those with -1 are dropped."""
    sums = np.zeros(count + 1, np.int64)
    np.add.at(sums, rows, values)
    return sums[:-1]


def lengths_of(spans: pl.DataFrame) -> Array:
    return (spans["end"] - spans["start"]).to_numpy()


class Owners:
    """Says which ranges own an event.

    Each thread's time is cut into stretches in which no range opens or closes. For each stretch, the arrays `operator`,
    `call`, `scan` and `file` hold the row of the range that owns it in that way, or -1.
    """

    def __init__(self, ranges: pl.DataFrame, rules: Rules) -> None:
        self.range_count = len(ranges)
        self.axis = ThreadAxis(ranges)
        self.edges = np.sort(np.concatenate([[-1], self.axis.start, self.axis.end]))  # where each stretch begins

        def innermost(condition: pl.Expr) -> Array:
            return self.axis.innermost(possible_owners(ranges, condition), self.edges).astype(np.int32)

        self.operator = innermost(is_operator())
        self.scan = innermost(is_scan(rules))
        self.file = innermost(pl.col("is_wrapper"))
        of_a_library = ~pl.col("domain").is_in([rules.domain, GIL_DOMAIN]) & pl.col("role").ne_missing("window")
        calls = possible_owners(ranges, of_a_library & (pl.col("label") != "") & ~pl.col("is_poll"))
        self.call = self.axis.outermost(calls, self.edges, self.operator).astype(np.int32)

    def stretches(self, events: pl.DataFrame, time: str) -> Array:
        """For each event, the stretch that holds one of its times."""

        def find(piece: pl.DataFrame) -> Array:
            return (np.searchsorted(self.edges, self.axis.place(piece, time), side="right") - 1).astype(np.int32)

        pieces = events.select("process", "thread", time).iter_slices(2 * SLICE_ROWS)
        return np.concatenate([np.empty(0, np.int32), *in_parallel(find, pieces)])

    def link(self, events: pl.DataFrame, stretches: Array) -> pl.DataFrame:
        """The events, with their `operator_row` and `call_row`."""
        return events.with_columns(
            operator_row=row_numbers(self.operator[stretches]),
            call_row=row_numbers(self.call[stretches]),
        )

    def self_times(self) -> Array:
        """For each range, how long it is the innermost operator."""
        return sums_by(self.operator[:-1], np.diff(self.edges), self.range_count)

    def sync_times(self, syncs: pl.DataFrame) -> Array:
        """For each range, how much of its self time is in Synchronize calls. One call inside another counts once."""
        waited_before = Coverage(self.axis.spans(syncs)).before(pl.Series(self.edges)).to_numpy()
        return sums_by(self.operator[:-1], np.diff(waited_before), self.range_count)


def with_owners(events: pl.DataFrame, kind: Kind, ranges: pl.LazyFrame, rules: Rules) -> pl.DataFrame:
    """Events with their `operator_row` and `call_row`, if their kind has an anchor."""
    if kind.anchor is None:
        return events
    owners = Owners(ranges.collect(), rules)
    return owners.link(events, owners.stretches(events, kind.anchor))


def count_once(transfers: pl.DataFrame) -> pl.DataFrame:
    """The kvikio ranges that between them hold each byte once.

    A `pread` is `pooled`: it is split into tasks, whose `nested` reads repeat its bytes. Where a process's `pread`s
    have no size, those reads are all there is.
    """
    group = ["process", "write"]
    has_size = pl.col("bytes").is_not_null()
    preads_have_sizes = (pl.col("pooled") & has_size).any().over(group)
    nothing_has_a_size = ~has_size.any().over(group)
    keep_pread = preads_have_sizes | nothing_has_a_size
    keep_read = ~pl.col("nested") | (has_size & ~preads_have_sizes)
    return transfers.filter(pl.when("pooled").then(keep_pread).otherwise(keep_read))


def find_transfers(ranges: pl.DataFrame, owners: Owners, rules: Rules) -> pl.DataFrame:
    """The table `READS`, with each request's `row` in the ranges."""
    kvikio = ranges.filter(domain=rules.kvikio_domain)
    meanings = (
        kvikio.select(pl.col("label").unique())
        .with_columns(parts=pl.col("label").str.extract_groups(TRANSFER_LABEL))
        .unnest("parts")
        .drop_nulls()
        .with_columns(pooled=pl.col("pooled") == "p")
    )
    transfers = kvikio.join(meanings, on="label", maintain_order="left")
    repeats_bytes_inside = possible_owners(ranges, is_task(rules)).copy()
    repeats_bytes_inside[transfers.filter("pooled", pl.col("payload").is_not_null())["row"].to_numpy()] = True
    starts = owners.axis.start[transfers["row"].to_numpy()]
    stretches = owners.stretches(transfers, "start")
    transfers = owners.link(transfers, stretches).with_columns(
        bytes="payload",
        write=pl.col("verb") == "write",
        transport=pl.col("handle").replace_strict(TRANSPORTS, return_dtype=pl.String),
        nested=pl.Series(owners.axis.innermost(repeats_bytes_inside, starts) >= 0),
        scan_row=row_numbers(owners.scan[stretches]),
        file_row=row_numbers(owners.file[stretches]),
    )
    return count_once(transfers)


def with_migration_owners(copies: pl.DataFrame, kernels: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """The copies, where a migration has the operator of the kernels that run as it starts, if they have just one."""
    owners = copies["operator_row"].clone()
    migrations = copies.with_row_index("copy").filter(pl.col("reason").is_not_null())
    for (process,), process_migrations in migrations.group_by("process"):
        process_kernels = kernels.select("process", "start", "end", "operator_row").filter(process=process)
        running = overlaps(process_migrations.with_columns(end=pl.col("start") + 1), process_kernels)
        operator_rows = process_kernels["operator_row"].gather(running["right"])
        agreed = (
            running.with_columns(operator_rows, label=ranges["label"].gather(operator_rows))
            .group_by("left")
            .agg(pl.min("operator_row"), labels=pl.n_unique("label"))
            .filter(labels=1)
        )
        owners.scatter(process_migrations["copy"].gather(agreed["left"]), agreed["operator_row"])
    return copies.with_columns(owners)


def with_owned_work(ranges: pl.DataFrame, tables: Frames, owners: Owners, kernel_stretches: Array) -> pl.DataFrame:
    """The ranges, each with its OPERATOR_SUMS and its `scan_device_ns`."""
    count = len(ranges)
    kernel_lengths = lengths_of(tables["kernels"])
    kernel_owners = owners.operator[kernel_stretches]
    copies = only_copies(tables["copies"])
    copy_owners = copies["operator_row"].cast(pl.Int64).fill_null(-1).to_numpy()
    return ranges.with_columns(
        device_time_ns=sums_by(kernel_owners, kernel_lengths, count),
        scan_device_ns=sums_by(owners.scan[kernel_stretches], kernel_lengths, count),
        kernel_count=sums_by(kernel_owners, 1, count),
        copy_time_ns=sums_by(copy_owners, lengths_of(copies), count),
        sync_time_ns=owners.sync_times(tables["syncs"]),
        self_time_ns=pl.when("crossed").then(length()).otherwise(pl.Series(owners.self_times())),
    )


def with_library_roles(ranges: pl.DataFrame, transfers: pl.DataFrame, owners: Owners, rules: Rules) -> pl.DataFrame:
    """The ranges, where kvikio's requests and tasks have the role `io`, other calls `call`, and scans a `file_row`."""

    def is_among(rows: Array) -> pl.Series:
        return pl.Series(sums_by(rows, 1, len(ranges)) > 0)

    is_io = is_task(rules) | is_among(transfers["row"].to_numpy())
    library_role = pl.when(is_io).then(pl.lit("io")).when(is_among(owners.call)).then(pl.lit("call"))
    file_rows = row_numbers(owners.file[owners.stretches(ranges, "start")])
    return ranges.with_columns(
        role=pl.coalesce("role", library_role),
        file_row=pl.when(is_scan(rules), ~pl.col("crossed")).then(file_rows),
    )


def attribute(recorded: Frames, facts: Facts, rules: Rules) -> Frames:
    """One report's tables with each event linked to its ranges, and with the kinds that are derived from them."""
    ranges = recorded["ranges"].drop("row", strict=False).with_row_index("row")
    ranges = with_wrappers(with_window_names(ranges, rules), rules)
    ranges = cut_at_windows(ranges.with_columns(role=role_of(rules)))
    owners = Owners(ranges, rules)

    stretches = {kind.name: owners.stretches(recorded[kind.name], kind.anchor) for kind in FIRST_READ if kind.anchor}
    tables = recorded | {name: owners.link(recorded[name], stretches[name]) for name in stretches}
    tables["copies"] = with_migration_owners(tables["copies"], tables["kernels"], ranges)
    tables["reads"] = find_transfers(ranges, owners, rules)

    ranges = with_owned_work(ranges, tables, owners, stretches["kernels"])
    ranges = with_library_roles(ranges, tables["reads"], owners, rules)
    if not facts.has_cuda:
        ranges = ranges.with_columns(**dict.fromkeys(CUDA_SUMS))
    shapes_the_run = (pl.col("role") == "window") | pl.col("unclosed") | has_label(OPERATOR_DOMAIN, *DEFAULT_EXCLUDE)
    tables["ranges"] = ranges
    tables["windows"] = ranges.filter(shapes_the_run)
    tables["domain_ranges"] = ranges.filter(domain=rules.domain).sort("start", maintain_order=True)
    return {name: KINDS[name].conform(table) for name, table in tables.items()}


# ---- Windows, and what the operators in them add up to


def grouped(table: Frame, keys: Sequence[str], **totals: pl.Expr) -> Frame:
    """Totals by some keys, sorted by them with null last. With no keys there is one row."""
    if not keys:
        return table.select(**totals)
    return table.group_by(keys).agg(**totals).sort(keys, nulls_last=True)


def attach(rows: pl.DataFrame, other: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """A left join that keeps the order, and in which null is a key like any other."""
    return rows.join(other, on=keys, how="left", nulls_equal=True, maintain_order="left")


def in_windows(windows: pl.DataFrame) -> pl.Expr:
    """Whether a row's `window` is one of those in a frame."""
    return pl.col("window").is_in(windows["window"].to_list())


def among(rows: Frame, windows: pl.DataFrame) -> Frame:
    return rows.filter(in_windows(windows))


class Bounds(NamedTuple):
    start: int
    end: int

    @property
    def duration(self) -> int:
        return self.end - self.start


def bounds_of(spans: pl.DataFrame) -> Bounds:
    """From the first start to the last end. Both are 0 if there are no spans."""
    return Bounds(*spans.select(pl.min("start"), pl.max("end")).fill_null(0).row(0))


COLLECT_FIELDS = (
    "recording",  # the same for the collects of one run of the script. Each such run has its own warm-up.
    "description",  # of its query; null if it is no collect
    "is_named",  # whether a label says which query it is. Otherwise that is inferred.
)


class Windows:
    """A run's windows. Without any, the whole capture or a `stretch` of it is the one window, with no name.

    `occurrences` has a row for each window in each process that marks it. `distinct` has each window once, as long as
    its longest occurrence, sorted by query and iteration. The column `window` of any frame is a row number of
    `distinct`. Both have `window query iteration start end duration_ns unclosed`, and the COLLECT_FIELDS.
    """

    def __init__(self, ranges: pl.DataFrame, capture: Bounds, last_event: int, stretch: Bounds | None = None) -> None:
        self.stretch = stretch
        ranges = ranges.sort("start")
        if "description" not in ranges:
            ranges = ranges.with_columns(recording=0, description=pl.lit(None, pl.String), is_named=True)
        # One that was left open lasts until the next, or else the run's last event: workers outlive a killed client.
        next_start = pl.col("start").shift(-1)
        cut = pl.when(next_start > pl.col("start")).then(next_start).backward_fill().over("process")
        end = pl.when("unclosed").then(cut.fill_null(last_event)).otherwise("end")
        self.occurrences = (
            ranges.with_columns(query_column(ranges["query"]), end=end)
            .sort(WINDOW, maintain_order=True)
            .with_columns(window=pl.struct(WINDOW).rle_id(), duration_ns=length())
        )
        windows = self.occurrences.select("window", *WINDOW, "start", "end", "duration_ns", "unclosed", *COLLECT_FIELDS)
        if not len(windows):
            whole = stretch or capture
            only = {"window": 0, **whole._asdict(), "duration_ns": whole.duration, "unclosed": False, "is_named": True}
            windows = pl.DataFrame([only], windows.schema)
        self.distinct = (
            windows.with_columns(pl.col("unclosed").any().over("window"))
            .sort("duration_ns", descending=True, maintain_order=True)
            .unique("window", keep="first")
            .sort("window")
        )

    def __bool__(self) -> bool:
        return len(self.occurrences) > 0

    def renamed(self, names: Mapping[Query, Query]) -> Windows:
        """The same windows, under the same numbers, with other names for some queries."""

        def with_new_names(rows: pl.DataFrame) -> pl.DataFrame:
            return rows.with_columns(query_column(names.get(query, query) for query in rows["query"]))

        windows = copy.copy(self)
        vars(windows).pop("overlapping", None)
        windows.occurrences = with_new_names(self.occurrences)
        windows.distinct = with_new_names(self.distinct)
        return windows

    @cached_property
    def overlapping(self) -> pl.DataFrame:
        """The occurrences that overlap another of their process."""
        starts_in_earlier = pl.col("start") < pl.col("end").cum_max().shift()
        ends_in_later = pl.col("end") > pl.col("start").shift(-1)
        return self.occurrences.sort("start").filter((starts_in_earlier | ends_in_later).over("process"))

    def of(self, spans: pl.DataFrame) -> pl.Series:
        """Each span's `window`: the one that it overlaps most. A process that has windows uses only its own."""
        if not self and not self.stretch:
            return pl.repeat(0, len(spans), dtype=pl.UInt32, eager=True).alias("window")
        chosen = unknown_rows(len(spans)).alias("window")
        spans = spans.with_columns(end=pl.max_horizontal("end", pl.col("start") + 1)).with_row_index("span")
        if self.stretch:
            return most_overlapped(spans, self.distinct).alias("window")
        for group, windows in self.candidates(spans):
            chosen.scatter(group["span"], windows["window"].gather(most_overlapped(group, windows)))
        if len(self.overlapping):
            inside = self.inside_on_same_thread(spans)
            chosen.scatter(inside["span"], inside["window"])
        return chosen

    def candidates(self, spans: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """The spans in groups, each with the occurrences that it may belong to."""
        by_process = self.occurrences.partition_by("process", as_dict=True)
        if len(by_process) == 1:
            yield spans, self.occurrences
            return
        has_windows = pl.col("process").is_in(self.occurrences["process"].unique().to_list())
        for process, group in spans.group_by(pl.when(has_windows).then("process")):
            yield group, by_process.get(process, self.occurrences)

    def inside_on_same_thread(self, spans: pl.DataFrame) -> pl.DataFrame:
        """The `span` and `window` of the spans that are inside a window on their own thread."""
        axis = ThreadAxis(self.occurrences)
        windows = axis.spans(self.occurrences)
        places = most_overlapped(axis.spans(spans), windows)
        best = self.occurrences.select(pl.col("window", "start", "end").gather(places))
        is_inside = (best["start"] <= spans["start"]) & (spans["end"] <= best["end"])
        return best.with_columns(spans["span"]).filter(is_inside)

    def name(self, key: str) -> pl.Expr:
        """The `query` or the `iteration` of a frame's `window`."""
        return pl.lit(self.distinct[key]).gather(pl.col("window")).alias(key)

    def named(self, rows: Frame) -> Frame:
        """A frame with the `query` and `iteration` of its `window`."""
        return rows.with_columns(self.name(key) for key in WINDOW)

    def locate(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Spans with their `window`, `query` and `iteration`."""
        return self.named(spans.with_columns(self.of(spans.select("process", "thread", "start", "end"))))


def operators_among(domain_ranges: pl.DataFrame, windows: Windows) -> pl.DataFrame:
    """The operator ranges, each with its `operator`, `duration_ns` and window."""
    operators = domain_ranges.filter(is_operator())
    return windows.locate(operators.with_columns(operator=operator_name(), duration_ns=length()))


def whole_sum(key: str) -> pl.Expr:
    """A sum that is unknown if any part of it is."""
    return pl.when(pl.col(key).null_count() == 0).then(pl.sum(key))


def operator_totals(operators: pl.DataFrame, group: Sequence[str]) -> pl.DataFrame:
    """A row with the OPERATOR_MEASURES of each operator in each group, and one for the group's `Total`."""
    sums = {field.name: whole_sum(field.name) for field in OPERATOR_SUMS}
    sums |= {"count": pl.len().cast(pl.Int64), "host_time_ns": pl.sum("duration_ns")}
    rows = operators.group_by(*group, "operator").agg(**sums, wall_time_ns=union_length())
    totals = operators.group_by(group).agg(**sums, wall_time_ns=pl.max("end") - pl.min("start"))
    return pl.concat([rows, totals.with_columns(operator=pl.lit(TOTAL)).select(rows.columns)])


# ---- A script's collects, which stand in for windows

PID_STRIDE = 100_000_000  # above every pid. It is added to a pid that another report of the run has too.
LIBRARY_DOMAINS = rf"(?i){KVIKIO_DOMAIN}|{SHUFFLE_DOMAIN}|{GIL_DOMAIN}|CCCL|CUB|Thrust|MPI|NCCL|UCX|cu(BLAS|DNN|File).*"
PART_OF_A_TABLE = r"(?i)(?:part|data|chunk|file|shard|batch|split|[-_. ])*#(?:[-_.#]|[a-z]#)*|.*="


def table_of(paths: pl.Expr) -> pl.Expr:
    """The table that a path is a part of: the path with # for its digits and hashes, and without partition values."""
    hashes = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}"
    return paths.str.replace_all(r"=[^/,]*/", "=/").str.replace_all(rf"{hashes}|[0-9]+", "#")


def table_name(table: str) -> str:
    """What a person calls a table: `orders` for `/data/orders-#.parquet` and for `/data/orders/part.#.parquet`."""
    *folders, file = table.split("/")
    for part in (re.sub(r"(?:\.[A-Za-z]\w*)+$", "", file), *reversed(folders)):
        name = re.sub(r"[-_.]*#[-_.#]*", "_", part).strip("_")
        if name and not re.fullmatch(PART_OF_A_TABLE, part):
            return name
    return table


def collect_spans(landmarks: pl.DataFrame) -> pl.DataFrame:
    """A row of `WINDOWS` for each collect on the GPU: from its ConvertIR to the end of the ExecuteIR that follows."""
    phases = landmarks.filter(has_label(OPERATOR_DOMAIN, *DEFAULT_EXCLUDE)).sort("start")
    previous_start = pl.when(pl.col("label").shift() == PLANNING_LABEL).then(pl.col("start").shift())
    phases = phases.with_columns(start=pl.coalesce(previous_start.over("process", "thread"), "start"))
    collects = phases.filter((length() > 0) | pl.col("unclosed"), label=EXECUTION_LABEL)
    return collects[outermost_rows(collects)]  # a user's function can collect inside a collect


def with_recordings(collects: pl.DataFrame, *, has_one_clock: bool) -> pl.DataFrame:
    """Collects with their `recording`, and the `slot` of each, which counts up from 0 in order of time.

    Processes that run at the same time and collect equally often are ranks, and share both. With no clock to tell,
    processes ran at different times if they have the same pid.
    """
    processes = collects.group_by("process").agg(pl.min("start"), pl.max("end"), count=pl.len())
    if has_one_clock:
        begins_apart = (pl.col("start") > pl.col("end").cum_max().shift()).fill_null(False)
        processes = processes.sort("start", "process").with_columns(together=begins_apart.cum_sum())
    else:
        processes = processes.sort("process").with_columns(together=pl.col("process") // PID_STRIDE)
    are_ranks = pl.col("count").n_unique().over("together") == 1
    recording = pl.struct("together", pl.when(~are_ranks).then("process")).rle_id()
    collects = collects.join(processes.select("process", recording=recording), on="process", maintain_order="left")
    collects = collects.with_columns(turn=pl.int_range(pl.len()).over("process"))
    return collects.with_columns(slot=pl.struct("recording", "turn").rank("dense").cast(pl.Int64) - 1).drop("turn")


class Work(NamedTuple):
    """What a collect does. Collects that do the same are one query."""

    tables: tuple[str, ...]
    operators: tuple[str, ...]
    context: str = ""  # the user's label around it, if the same work is also done under another


class Enclosure(NamedTuple):
    """A range of the user's around a collect."""

    row: int
    label: str


def work_of_collects(windows: Windows, domain_ranges: pl.DataFrame) -> list[Work]:
    """The `Work` of each window. Metadata is left out, as it is read only the first time."""
    ranges = domain_ranges.filter(pl.col("is_wrapper") | (is_operator() & ~pl.col("label").is_in(METADATA_LABELS)))
    ranges = ranges.select(windows.of(ranges), "label", "is_wrapper").unique()

    def names_by_window(rows: pl.DataFrame) -> dict[int, list[str]]:
        return dict(rows.group_by("window").agg(pl.col("name").unique().sort()).rows())

    paths = table_of(pl.col("label").str.extract(WRAPPER_LABEL)).str.split(", ").list.unique()
    tables = names_by_window(ranges.filter("is_wrapper").with_columns(name=paths).explode("name", empty_as_null=False))
    operator = pl.col("label").replace(HYBRID_SCAN_LABEL, "Scan")
    operators = names_by_window(ranges.filter(is_wrapper=False).with_columns(name=operator))
    return [Work(tuple(tables.get(at, ())), tuple(operators.get(at, ()))) for at in windows.distinct["window"]]


def work_descriptions(works: Iterable[Work]) -> dict[Work, str]:
    """A different text for each work, such as `customer, orders: Join, Sort`."""
    distinct = unique(works)
    names = {table: table_name(table) for work in distinct for table in work.tables}
    namesakes = Counter(names.values())
    descriptions = {}
    for work in distinct:
        tables = sorted(table if namesakes[names[table]] > 1 else names[table] for table in work.tables)
        operators = [name for name in work.operators if not (tables and name == "Scan")] or work.operators
        parts = (work.context, ", ".join(tables), ", ".join(operators) or "no operator")
        descriptions[work] = ": ".join(filter(None, parts))
    return descriptions


def enclosures_of(collects: pl.DataFrame, users_ranges: pl.DataFrame) -> list[Enclosure | None]:
    """For each collect, the innermost of the user's ranges around it on its thread."""
    ranges = users_ranges.sort("process", "thread", "row")
    axis = ThreadAxis(ranges)
    places = axis.innermost(np.ones(len(ranges), bool), axis.place(collects, "start"))
    around = ranges.select(pl.col("row", "label", "end").gather(row_numbers(places)))
    return [
        Enclosure(row, label) if row is not None and end >= collect_end else None
        for (row, label, end), collect_end in zip(around.rows(), collects["end"], strict=True)
    ]


def name_collects(works: Sequence[Work], enclosures: Sequence[Enclosure | None]) -> pl.DataFrame:
    """For each collect, in order of time: its `query`, `description`, `is_named`, and whether it `is_numbered` by cpr.

    A label names its collects, unless one range of it holds different work, as a range around a whole loop does.
    """
    held: dict[Enclosure | None, list[Work]] = defaultdict(list)
    for work, around in zip(works, enclosures, strict=True):
        held[around].append(work)
    too_wide = {around.label for around, inside in held.items() if around and len(set(inside)) > 1}
    labels = [around.label if around else "" for around in enclosures]
    # A label like the runner's, in the wrong domain, still says which query it is.
    names = ["" if label in too_wide else as_query(re.sub(WINDOW_LABEL, r"\g<query>", label)) for label in labels]
    contexts = [re.sub(r"[0-9]+", "#", label) if label in too_wide else "" for label in labels]
    context_counts = Counter(work for work, _ in set(zip(works, contexts, strict=True)))
    works = [
        work._replace(context=context) if context_counts[work] > 1 else work
        for work, context in zip(works, contexts, strict=True)
    ]

    descriptions = work_descriptions(works)
    taken = set(names)
    free_numbers = (number for number in map(str, itertools.count(1)) if number not in taken)
    numbers: dict[Work, str] = defaultdict(free_numbers.__next__)
    latest_work = dict(zip(names, works, strict=True))
    rows = []
    for work, name, around in zip(works, names, enclosures, strict=True):
        if name:
            rows.append((name, descriptions[latest_work[name]], len(held[around]) == 1, False))
        else:
            rows.append((numbers[work], descriptions[work], False, True))
    schema = {"query": pl.String, "description": pl.String, "is_named": pl.Boolean, "is_numbered": pl.Boolean}
    return pl.DataFrame(rows, schema, orient="row")


# ---- Across reports: one clock, and one numbering of processes and GPUs


def cached_name(name: str, rules: Rules, *variant: object) -> str:
    """The name in the cache of one variant of a derived table. Rules that set the same flags share a name."""
    flags_given = [value != default for value, default in zip(rules, Rules(), strict=True)]
    return f"{name}-{zlib.crc32(json.dumps([flags_given, variant]).encode()):08x}"


class Report:
    """One report of a run: what to add to its times and row numbers, and what its processes and GPUs become."""

    def __init__(self, capture: Capture, rules: Rules) -> None:
        self.capture = capture
        self.facts = capture.facts
        self.rules = rules._replace(time=None)
        self.name = path_text(capture.source.name)
        self.offsets = {"time": 0, "ranges row": 0, "names row": 0}  # by type of field
        self.process_numbers: dict[int, int] = {}  # from its own numbers to the run's
        self.gpu_numbers: dict[int, int] = {}
        self.loaded: dict[Kind, pl.LazyFrame] = {}

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.facts.start + self.offsets["time"], self.facts.end + self.offsets["time"])

    def has_any_of(self, processes: Iterable[int]) -> bool:
        return not set(processes).isdisjoint(self.process_numbers.values())

    def cuda_uses(self) -> Iterator[CudaUse]:
        """Its processes' use of CUDA, in the run's times and numbers."""
        for use in self.facts.cuda:
            yield use._replace(
                process=self.process_numbers[use.process],
                last=use.last + self.offsets["time"],
                devices=[self.gpu_numbers[device] for device in use.devices],
            )

    def table(self, kind: Kind, during: Bounds | None = None) -> pl.LazyFrame:
        """A table in the run's times and numbers, or only its spans that reach into a stretch of time.

        That filter comes first, so that parquet's statistics let it skip the rest.
        """
        rows = self.recorded_table(kind)
        if during:
            shift = self.offsets["time"]
            rows = rows.filter(pl.col("end") >= during.start - shift, pl.col("start") <= during.end - shift)
        changes = [
            pl.col(key) + offset
            for field_type, offset in self.offsets.items()
            for key in kind.fields_of_type(field_type)
            if offset
        ]
        changes += [renumbered(key, self.process_numbers) for key in kind.fields_of_type("process")]
        changes += [renumbered(key, self.gpu_numbers) for key in kind.fields_of_type("device")]
        return rows.with_columns(changes)

    def recorded_table(self, kind: Kind) -> pl.LazyFrame:
        """A table in the report's own times and numbers, attributed under its rules."""
        if kind not in self.loaded:
            self.loaded[kind] = self.load_on_demand(kind) if kind.on_demand else self.load(kind)
        return self.loaded[kind]

    def load(self, kind: Kind) -> pl.LazyFrame:
        if self.rules == Rules():
            return self.capture.table(kind.name)
        if kind.sources:
            return self.reattributed[kind.name].lazy()
        # The derived kinds are small and every command needs some, so they are cached under other rules too.
        name = cached_name(kind.name, self.rules)
        return self.capture.derived_table(name, json.dumps(self.rules), lambda: self.reattributed[kind.name])

    @cached_property
    def reattributed(self) -> Frames:
        recorded = {kind.name: self.capture.table(kind.name).collect() for kind in FIRST_READ if kind.sources}
        return attribute(recorded, self.facts, self.rules)

    def load_on_demand(self, kind: Kind) -> pl.LazyFrame:
        """The events of a kind that the first read left out. The cache has their owners under the default rules."""
        if not self.facts.source_rows[kind.name]:
            return kind.empty().lazy()

        def read_with_default_owners() -> pl.DataFrame:
            events = self.capture.read_on_demand(kind)
            return kind.conform(with_owners(events, kind, self.capture.table("ranges"), Rules()))

        cached = self.capture.derived_table(kind.name, "", read_with_default_owners)
        if self.rules == Rules():
            return cached
        return with_owners(cached.collect(), kind, self.recorded_table(RANGES), self.rules).lazy()


def renumbered(key: str, numbers: Mapping[int, int]) -> pl.Expr:
    """A column of processes or GPUs under their new numbers."""
    offsets = {new - old for old, new in numbers.items()}
    if len(offsets) <= 1:  # adding is much cheaper than looking up
        return pl.col(key).cast(pl.Int64) + min(offsets, default=0)
    return pl.col(key).replace_strict(numbers, default=pl.col(key), return_dtype=pl.Int64)


def number_processes(reports: Sequence[Report]) -> Iterator[Note]:
    """Give each process of a run its own number: its pid, unless that is taken."""
    taken: set[int] = set()
    for report in reports:
        processes = [process.number for process in report.facts.processes] + [use.process for use in report.facts.cuda]
        for process in unique(processes):
            number = pid_of(process)
            while number in taken:
                number += PID_STRIDE
            report.process_numbers[process] = number
            taken.add(number)
    if max(taken, default=0) >= PID_STRIDE:
        yield Note("Some processes share a pid", f"{PID_STRIDE:,} was added to each repeat")


def number_gpus(reports: Sequence[Report]) -> Iterator[Note]:
    """Give each GPU of a run its own number: the recorded one, unless another GPU has that."""
    numbers: dict[object, int] = {}  # by UUID, where that is known
    highest = max((gpu.number for report in reports for gpu in report.facts.gpus), default=0)
    spare_numbers = itertools.count(highest + 1)
    for report in reports:
        for gpu in report.facts.gpus:
            identity = gpu.uuid or (report.capture.source, gpu.number)
            if identity not in numbers:
                numbers[identity] = next(spare_numbers) if gpu.number in numbers.values() else gpu.number
            report.gpu_numbers[gpu.number] = numbers[identity]
    if max(numbers.values(), default=0) > highest:
        yield Note("GPUs of different reports share a number", "later ones were renumbered", "`cpr info` lists them")


def align(reports: Sequence[Report]) -> None:
    """Put the reports on the clock of the earliest, and their rows one after another."""
    earliest = min((report.facts.utc_ns for report in reports if report.facts.utc_ns is not None), default=0)
    for report in reports:
        if report.facts.utc_ns is not None:
            report.offsets["time"] = report.facts.utc_ns - earliest
    for previous, report in itertools.pairwise(reports):
        name_count = len(previous.capture.table("names").collect())
        report.offsets["ranges row"] = previous.offsets["ranges row"] + previous.facts.counts["ranges"]
        report.offsets["names row"] = previous.offsets["names row"] + name_count


def alignment_notes(reports: Sequence[Report]) -> Iterator[Note]:
    if len(reports) == 1:
        return
    remedy = "They are read as one run; for separate runs, use `cpr compare` or `cpr trend`"
    if undated := [report.name for report in reports if report.facts.utc_ns is None]:
        fact = f"No UTC start is recorded in {listed(undated, 3)}"
        yield Note(fact, "the reports are taken to start together", remedy)
        return
    first, *others = sorted(report.bounds for report in reports)
    latest_end = first.end
    for bounds in others:
        if bounds.start > latest_end:
            yield Note("Some of these reports do not overlap in time", remedy=remedy)
            return
        latest_end = max(latest_end, bounds.end)


def is_held_by(part: Capture, whole: Capture) -> bool:
    """Whether one capture adds nothing to another: it is a copy of it, or a partial export of its recording."""
    if not part.facts.session or part.facts.session != whole.facts.session:
        return part.source == whole.source
    if part.facts.partial and not whole.facts.partial:
        return True
    return (part.facts.partial, part.facts.processes) == (whole.facts.partial, whole.facts.processes)


def without_repeats(captures: Sequence[Capture], tell: Tell) -> list[Capture]:
    """The captures in their order, less each that `is_held_by` another."""
    kept: list[Capture] = []
    whole_ones_first = sorted(captures, key=lambda capture: bool(capture.facts.partial))
    for capture in whole_ones_first:
        if original := next((other for other in kept if is_held_by(capture, other)), None):
            tell(Note(f"{capture.source} is of the same recording as {original.source}, which counts once"))
        else:
            kept.append(capture)
    return [capture for capture in captures if capture in kept]


# ---- The run

NEGLIGIBLE = 0.1  # what lasts less than this share of a window or a gap says nothing about it
Truth = TypeVar("Truth", bool, "pl.Expr")


def is_warm(is_sound: Truth, turn: Any, warmup: int) -> Truth:
    """Whether an iteration is warm: it ran to its end, and its place among its query's is after the warm-up."""
    after_warmup: Truth = turn >= warmup
    return is_sound & after_warmup


def remembered(
    analysis: Callable[Concatenate[Trace, P], pl.DataFrame],
) -> Callable[Concatenate[Trace, P], pl.DataFrame]:
    """Makes an analysis run once for a whole run, and keeps its result in the cache of the run's most private report.

    Most give small sums for every `window`, and callers filter those. Arguments must fit in JSON, or have a `checksum`.
    Each choice of positional arguments has a file of its own, so there must be few such choices. Keyword arguments
    can be anything that a user asks: only the latest answer is kept, so that the cache does not grow.
    """

    @wraps(analysis)
    def from_cache(trace: Trace, /, *variant: P.args, **question: P.kwargs) -> pl.DataFrame:
        name = cached_name(analysis.__name__, trace.rules, len(trace.reports) > 1, variant)
        exports = [report.capture.export_fingerprint for report in trace.reports]
        depends_on = json.dumps([name, trace.rules, exports, question], default=lambda argument: argument.checksum)
        if depends_on not in trace.sums:
            make = partial(analysis, trace, *variant, **question)
            most_private = min((report.capture for report in trace.reports), key=lambda capture: capture.readers)
            trace.sums[depends_on] = most_private.derived_table(name, depends_on, make).collect()
        return trace.sums[depends_on]

    return from_cache


class Trace:
    """A run: one or more reports on one clock, with every event attributed. Tables are read when first used."""

    def __init__(self, captures: Sequence[Capture], rules: Rules) -> None:
        self.rules = rules
        self.notes: list[Note] = []
        self.reports = [Report(capture, rules) for capture in without_repeats(captures, self.notes.append)]
        align(self.reports)
        self.notes += [*number_processes(self.reports), *number_gpus(self.reports)]
        self.facts = [report.facts for report in self.reports]
        self.has_cuda = any(facts.has_cuda for facts in self.facts)
        self.kernel_ns = sum(facts.kernel_ns for facts in self.facts)
        self.unknown_work = unique(table for facts in self.facts for table in facts.unknown_work)
        self.cuda = {use.process: use for report in self.reports for use in report.cuda_uses()}
        self.domains: Counter[str] = Counter()  # ranges in each
        for facts in self.facts:
            self.domains.update(facts.domains)
        # What has been worked out so far
        self.sums: dict[str, pl.DataFrame] = {}
        self.selections: dict[object, pl.DataFrame] = {}

    # What the run is made of

    @property
    def name(self) -> str:
        if len(self.reports) > 1:
            return f"this run of {len(self.reports)} reports"
        return self.first_report.name

    @property
    def first_report(self) -> Report:
        return self.reports[0]

    @property
    def bounds(self) -> Bounds:
        every = [report.bounds for report in self.reports]
        return Bounds(min(bounds.start for bounds in every), max(bounds.end for bounds in every))

    @cached_property
    def gpus(self) -> dict[int, Gpu]:
        """The GPUs that did work, by their numbers in the run."""
        gpus = {report.gpu_numbers[gpu.number]: gpu for report in self.reports for gpu in report.facts.gpus}
        return {number: gpus[number] for number in sorted(gpus)}

    @cached_property
    def processes(self) -> list[int]:
        return [report.process_numbers[process.number] for report in self.reports for process in report.facts.processes]

    def devices_of(self, process: int) -> tuple[int, ...]:
        """The GPUs that a process gave work to, or all of the run's if it gave none."""
        use = self.cuda.get(process)
        return tuple(use.devices if use and use.devices else self.gpus)

    def users_of(self, device: int) -> list[int]:
        return [use.process for use in self.cuda.values() if device in use.devices]

    def recorded(self, kind: Kind) -> bool:
        return any(facts.source_rows[kind.name] for facts in self.facts)

    # Its tables

    def table(self, kind: Kind, during: Bounds | None = None) -> pl.LazyFrame:
        """All the events of a kind, or without reading the rest those that reach into a stretch, such as a window."""
        return pl.concat([report.table(kind, during) for report in self.reports])

    def obstacle(self, kind: Kind) -> str | None:
        """Why a kind that is read on demand cannot be, or None. It is for results that can do without that kind."""
        try:
            for report in self.reports:
                if not report.capture.has_cached(kind):
                    report.recorded_table(kind)
        except CprError as error:
            return str(error)
        return None

    @cached_property
    def landmarks(self) -> pl.DataFrame:
        """The table `WINDOWS`, which also has ConvertIR, ExecuteIR and what was left open."""
        return self.table(WINDOWS).collect()

    def under(self, rules: Rules) -> Trace:
        """The same run, read under other rules."""
        return self if rules == self.rules else Trace([report.capture for report in self.reports], rules)

    @cached_property
    def has_collects(self) -> bool:
        """Whether its windows are collects: it has ExecuteIR, and neither its labels nor a flag give it others."""
        if self.rules.window or self.rules.time or "window" in self.landmarks["role"]:
            return False
        if self.rules.domain != OPERATOR_DOMAIN:
            return self.domains[OPERATOR_DOMAIN] > 0 and self.under(Rules()).has_collects
        return len(self.landmarks.filter(has_label(OPERATOR_DOMAIN, EXECUTION_LABEL), length() > 0)) > 0

    @remembered
    def collects(self) -> pl.DataFrame:
        """The collects, as rows of `WINDOWS` with the COLLECT_FIELDS. It needs the default rules."""
        has_one_clock = all(facts.utc_ns is not None for facts in self.facts)
        collects = with_recordings(collect_spans(self.landmarks), has_one_clock=has_one_clock)
        slots = Windows(collects.with_columns(query=pl.lit("0"), iteration="slot"), self.bounds, self.last_event)
        works = work_of_collects(slots, self.table(DOMAIN_RANGES).collect())
        is_a_librarys = pl.col("domain").str.contains(f"^(?:{OPERATOR_DOMAIN}|libcudf|{LIBRARY_DOMAINS})$")
        users_ranges = self.table(RANGES).filter(~is_a_librarys, pl.col("label") != "").collect()
        firsts = collects.unique("slot", keep="first").sort("slot")
        queries = name_collects(works, enclosures_of(firsts, users_ranges))
        queries = queries.with_columns(firsts["slot"], iteration=pl.int_range(pl.len()).over("query"))
        return collects.drop(WINDOW).join(queries, on="slot", maintain_order="left").with_columns(role=pl.lit("window"))

    @property
    def last_event(self) -> int:
        return max(report.facts.last_event + report.offsets["time"] for report in self.reports)

    @cached_property
    def windows(self) -> Windows:
        if self.has_collects:
            return Windows(self.under(Rules()).collects(), self.bounds, self.last_event)
        if self.rules.time is None:
            return Windows(self.landmarks.filter(role="window"), self.bounds, self.last_event)
        if self.rules.time == ALL_TIME:
            return Windows(self.landmarks.clear(), self.bounds, self.last_event)
        start, end = self.rules.time
        stretch = Bounds(max(start, self.bounds.start), min(end, self.bounds.end))
        if stretch.duration <= 0:
            capture = f"{time_text(self.bounds.start)} to {time_text(self.bounds.end)}"
            raise CprError(f"--time lies outside {self.name}; choose a stretch from {capture}")
        return Windows(self.landmarks.clear(), self.bounds, self.last_event, stretch)

    @property
    def is_whole_capture(self) -> bool:
        """Whether its one window is the whole capture, which has start-up and shut-down in it."""
        return not self.windows and not self.windows.stretch

    def is_narrowed(self, selection: Selection) -> bool:
        """Whether a question leaves out the events that are in no selected window."""
        return selection.filtered or self.windows.stretch is not None

    def cut_to_stretch(self, ranges: pl.DataFrame) -> pl.DataFrame:
        """Rows of `DOMAIN_RANGES`, clipped to the stretch of `--time` if there is one.

        A range that is cut keeps only the kernels that it launched in the stretch. Its other sums become unknown.
        """
        stretch = self.windows.stretch
        if stretch is None:
            return ranges
        launched = self.table(KERNELS).filter(pl.col("launch").is_between(stretch.start, stretch.end, closed="left"))
        owned = launched.group_by(row="operator_row").agg(inside_ns=length().sum()).collect()
        is_cut = (pl.col("start") < stretch.start) | (pl.col("end") > stretch.end)
        unknown_sums = [pl.when(~is_cut).then(field.name) for field in OPERATOR_SUMS if field != DEVICE_TIME]
        inside_ns = pl.col("inside_ns").fill_null(0)
        holds_no_operator = pl.col("scan_device_ns") == pl.col("device_time_ns")
        return (
            ranges.filter(pl.col("end") > stretch.start, pl.col("start") < stretch.end)
            .join(owned, on="row", how="left", maintain_order="left")
            .with_columns(
                pl.col("start", "end").clip(*stretch),
                *unknown_sums,
                device_time_ns=inside_ns,
                scan_device_ns=pl.when(~is_cut).then("scan_device_ns").when(holds_no_operator).then(inside_ns),
            )
            .drop("inside_ns")
        )

    @cached_property
    def domain_ranges(self) -> pl.DataFrame:
        return by_start(self.cut_to_stretch(self.table(DOMAIN_RANGES).collect()))

    def labelled(self, labels: Sequence[str]) -> pl.DataFrame:
        return self.domain_ranges.filter(pl.col("label").is_in(labels))

    @cached_property
    def operators(self) -> pl.DataFrame:
        """The rows of `DOMAIN_RANGES` that are operators, with their `operator`, `duration_ns` and window."""
        return operators_among(self.domain_ranges, self.windows)

    @cached_property
    def rank_operators(self) -> pl.DataFrame:
        """The operators that only a rank runs, and only for the GPU. A client plans and reads metadata too."""
        return self.operators.filter(~pl.col("label").is_in([*METADATA_LABELS, *DEFAULT_EXCLUDE]))

    @cached_property
    def totals(self) -> pl.DataFrame:
        """The `operator_totals` of each window, with its `query` and `iteration`."""
        return self.windows.named(self.totals_by())

    @remembered
    def totals_by(self, *keys: str) -> pl.DataFrame:
        """The `operator_totals` by `window` and some more keys."""
        return operator_totals(self.operators, ["window", *keys])

    @cached_property
    def scans(self) -> pl.DataFrame:
        """The rows of `DOMAIN_RANGES` that are scans, with their window."""
        scans = self.table(DOMAIN_RANGES).filter(is_scan(self.rules)).collect()
        return self.windows.locate(by_start(self.cut_to_stretch(scans)))

    @cached_property
    def transfers(self) -> pl.DataFrame:
        """The table `READS`, with each request's window."""
        return self.windows.locate(self.table(READS).collect())

    @cached_property
    def names(self) -> pl.DataFrame:
        return self.table(NAMES).collect()

    def sizes_known(self, *, write: bool = False) -> bool:
        """Whether no bytes means that none moved. Otherwise kvikio was not recorded, or gave no sizes."""
        if not self.domains[self.rules.kvikio_domain]:
            return False
        sizes = self.transfers.filter(write=write)["bytes"]
        return sizes.is_empty() or sizes.count() > 0

    # Its events, with the output keys that follow from their fields

    def by_range(self, ranges: pl.DataFrame, value: pl.Expr) -> pl.Series:
        """A column as long as `RANGES` that holds a value of some ranges at their rows, and null elsewhere.

        Text is made categorical, since millions of events may take it.
        """
        places = unknown_rows(sum(facts.counts["ranges"] for facts in self.facts))
        places.scatter(ranges["row"], pl.int_range(len(ranges), eager=True))
        return ranges.select(value).cast({pl.String: pl.Categorical}).to_series().gather(places)

    @remembered
    def range_names(self, key: str) -> pl.DataFrame:
        """One column: for each row of `RANGES`, the `operator`, `call` or `file` that it stands for, or else null."""
        if key == "operator":
            return self.by_range(self.operators, pl.col("operator")).to_frame()
        if key == "call":
            calls = self.table(RANGES).filter(pl.col("role").is_in(["call", "io"])).select("row", "label")
            return self.by_range(calls.collect(), pl.col("label")).to_frame()
        files = self.table(DOMAIN_RANGES).filter("is_wrapper").select("row", "label")
        return self.by_range(files.collect(), pl.col("label").str.extract(WRAPPER_LABEL)).to_frame()

    def pointed_to(self, key: str) -> pl.Expr:
        """An event's `operator`, `call` or `file`, from its `operator_row`, `call_row` or `file_row`."""
        return pl.lit(self.range_names(key).to_series()).gather(pl.col(f"{key}_row")).alias(key)

    def column(self, key: str) -> pl.Expr:
        """An event's value under a key: a field of its own, or an output key that follows from those."""
        match key:
            case "operator" | "call" | "file":
                return self.pointed_to(key)
            case "kernel" | "full_name":
                return pl.lit(self.names[key]).gather(pl.col("name_row"))
            case "query" | "iteration":
                return self.windows.name(key)
            case "start_ns" | "end_ns":
                return pl.col(key.removesuffix("_ns"))
            case "duration_ns":
                return length()
            case "launch_ns":
                return pl.when(pl.col("thread").is_not_null()).then("launch")
        return pl.col(key)

    def columns(self, keys: Iterable[str]) -> list[pl.Expr]:
        return [self.column(key).alias(key) for key in unique(keys)]

    def windows_of(self, kind: Kind) -> pl.Series:
        """Each event's `window`: its operator's, or else that of its anchor. A kind with no anchor goes by its span."""
        events = self.table(kind)
        if kind.anchor is None:
            return self.windows.of(events.select("process", "thread", "start", "end").collect())
        if self.windows.stretch:  # an operator can reach far outside it
            return self.windows.of(events.select(start=kind.anchor, end=kind.anchor).collect())
        operator_rows = events.select("operator_row").collect().to_series()
        windows = self.by_range(self.operators, pl.col("window")).gather(operator_rows)
        outside_operators = events.filter(pl.col("operator_row").is_null())
        anchors = outside_operators.select("process", "thread", start=kind.anchor, end=kind.anchor).collect()
        return windows.scatter(operator_rows.is_null().arg_true(), self.windows.of(anchors)).alias("window")

    @remembered
    def window_column(self, kind: str) -> pl.DataFrame:
        return self.windows_of(KINDS[kind]).to_frame()

    def window_columns(self, kind: Kind, keys: Sequence[str]) -> list[pl.Series]:
        """The column of each event's `window` if some keys need it, and otherwise no column.

        It is cached apart from the events, so a reader must put the rows of an export in the same order every time.
        """
        if {"window", *WINDOW}.isdisjoint(keys):
            return []
        return self.window_column(kind.name).get_columns()

    def events(self, kind: Kind, keys: Sequence[str]) -> pl.LazyFrame:
        """Some columns of all the events of a kind. `column` says which keys there are."""
        return self.table(kind).with_columns(self.window_columns(kind, keys)).select(self.columns(keys))

    def batches(self, kind: Kind, keys: Sequence[str]) -> Iterator[pl.DataFrame]:
        """The `events` in one or more parts, for work that keeps only some of their rows or columns."""
        table = self.table(kind)
        window_columns = self.window_columns(kind, keys)
        columns = self.columns(keys)
        count = table.select(pl.len()).collect().item()
        size = 4 * SLICE_ROWS
        for first in range(0, max(count, 1), size):
            # Slice before adding the windows. Polars would otherwise read the whole table for every batch.
            windows = [column.slice(first, size) for column in window_columns]
            yield table.slice(first, size).with_columns(windows).select(columns).collect()

    # Its windows, and what each is fit for

    @cached_property
    def failures(self) -> list[Failure]:
        """The windows that the runner reported as failed. Those of `--window` fail if they overlap one of them."""
        reported = unique(failure for facts in self.facts for failure in facts.failures)
        if self.rules.time or self.has_collects:
            return []
        if not (reported and self.rules.window):
            return reported
        as_the_runner_saw_it = self.under(Rules())
        failed = as_the_runner_saw_it.select(Selection()).filter("failed")
        runner_windows = among(as_the_runner_saw_it.windows.occurrences, failed)
        pairs = overlaps(runner_windows, self.windows.occurrences)
        translated = as_failures(runner_windows[pairs["left"]])
        ours = as_failures(self.windows.occurrences[pairs["right"]])
        return unique([*ours, *(failure for failure in reported if failure not in translated)])

    def add_failures(self, failures: Iterable[Failure]) -> None:
        self.failures = unique([*self.failures, *failures])
        self.selections.clear()
        vars(self).pop("on_cpu", None)  # it rests on which windows failed

    def select(self, selection: Selection) -> pl.DataFrame:
        """The selected rows of `windows.distinct`, with what each is fit for.

        turn      its place among its query's windows in its recording, from 0
        failed    the runner reported it as failed
        sound     it neither failed nor was cut short
        warm      it is sound, and after the warm-up
        measured  it counts in its query's figures: it is warm, or else sound in a query that has no warm window
        """
        key = (selection.query, selection.iteration, selection.only_warm, selection.warmup)
        if key not in self.selections:
            self.selections[key] = self.find_selected(selection)
        return self.selections[key]

    def find_selected(self, selection: Selection) -> pl.DataFrame:
        every = self.windows.distinct
        failures = set(self.failures)
        failed = [False] * len(every)
        if failures:
            failed = [name in failures or name._replace(iteration=None) in failures for name in as_failures(every)]
        is_measured = (pl.col("warm") | (pl.col("sound") & ~pl.col("warm").any())).over("query")
        windows = (
            every.lazy()
            .with_columns(failed=pl.Series(failed), turn=pl.int_range(pl.len()).over("query", "recording"))
            .with_columns(sound=~pl.col("unclosed") & ~pl.col("failed"))
            .with_columns(warm=is_warm(pl.col("sound"), pl.col("turn"), selection.warmup))
        )
        if selection.only_warm:
            windows = windows.filter(is_measured)
        for key, terms in selection.terms.items():
            windows = windows.filter(pl.col(key).is_in(picked(terms, every[key].drop_nulls().unique())))
        return windows.with_columns(measured=is_measured).collect()

    def keep(self, rows: Frame, selection: Selection) -> Frame:
        """The rows whose `window` is selected. With no selection that is all, also those in no window."""
        return among(rows, self.select(selection)) if self.is_narrowed(selection) else rows

    def check(self, selection: Selection) -> None:
        """Refuse a selection that matches nothing, and say what there is."""
        if self.rules.window and not self.windows:
            cause = f"no range in {self.name} matches --window '{self.rules.window}'"
            raise CprError(f'{cause}; `cpr sql "select distinct label from ranges"` lists the labels')
        if selection.terms and self.rules.time:
            raise UsageError("--time makes one window, which has no query or iteration; drop one of the flags")
        if selection.terms and not self.windows:
            raise CprError(f"{self.name} has no `Query N - Iteration M` ranges; drop the filter, or use --window")
        if not selection.filtered or len(self.select(selection)):
            return
        asked = ["warm"] if selection.warm else []
        asked += [f"{key} {','.join(terms)}" for key, terms in selection.terms.items()]
        wider = {"iteration": selection._replace(iteration=()), "query": selection._replace(query=(), iteration=())}
        for key, other in wider.items():
            if len(windows := self.select(other)):
                choices = listed(windows[key].unique().sort(), 30)
                raise CprError(f"{self.name} has no {' '.join(asked)}; choose --{key} from {choices}")
        raise CprError(f"every iteration of {self.name} failed or was cut short; drop --warm and --mean")

    # What it cannot show

    @cached_property
    def outside_recording(self) -> pl.DataFrame:
        """Each `window` and `process` whose GPU no report was recording for a good part of that window.

        That is a worker or a rank whose report began late or ended early.
        """
        none = pl.DataFrame(schema={"window": pl.UInt32, "process": pl.Int64})
        if not self.windows or not all(facts.session and not facts.partial for facts in self.facts):
            return none  # without a clock, a report's bounds are only those of its events
        missed = [
            self.missed_by(use.process, device).select("window", process=pl.lit(use.process, pl.Int64))
            for use in self.cuda.values()
            for device in use.devices
        ]
        return pl.concat([none, *missed]).unique().sort("window", "process")

    @cached_property
    def recordings(self) -> dict[int, Bounds]:
        """When each process's report was recording."""
        return {process: report.bounds for report in self.reports for process in report.process_numbers.values()}

    def missed_by(self, process: int, device: int) -> pl.DataFrame:
        """The occurrences of other processes' windows that ran while nobody was recording this process's GPU.

        A report that never overlaps the one with the window is a recording of its own, as when each query has one.
        """
        windows = self.windows.occurrences
        recording = self.recordings[process]
        suite = bounds_of(windows)
        if recording.start <= suite.start and suite.end <= recording.end:
            return windows.clear()
        recorded = Coverage(pl.DataFrame([self.recordings[user]._asdict() for user in self.users_of(device)]))
        missed_ns = windows["duration_ns"] - recorded.within(windows)
        concurrent = [
            other
            for other, bounds in self.recordings.items()
            if bounds.start < recording.end and recording.start < bounds.end
        ]
        return windows.filter(
            missed_ns > NEGLIGIBLE * pl.col("duration_ns"),
            pl.col("process").is_in(concurrent),
            ~in_windows(windows.filter(process=process)),
        )

    @cached_property
    def gpu_unknown(self) -> pl.DataFrame:
        """Each `window` and `process` whose GPU work may be missing, so that its GPU is unknown there and not idle.

        Either its `kernels_unknown`, or it has copy calls and no transfer at all.
        """
        without_copies = [
            self.windows.distinct.select("window", process=pl.lit(use.process, pl.Int64))
            for use in self.cuda.values()
            if use.lost_copies
        ]
        return pl.concat([self.kernels_unknown, *without_copies]).unique().sort("window", "process")

    @cached_property
    def kernels_unknown(self) -> pl.DataFrame:
        """Each `window` and `process` whose kernels may be missing.

        That is so in three cases:
        - its report missed a good part of the window (`outside_recording`);
        - it has launches, and no kernel at all;
        - it runs operators, but its CUDA records are absent or have stopped, though the run has some.
        """
        windows = self.windows.distinct
        parts = [self.outside_recording]
        for use in self.cuda.values():
            if use.lost_kernels:
                parts.append(windows.select("window", process=pl.lit(use.process, pl.Int64)))
        last_records = dict.fromkeys(self.processes, -FOREVER)
        last_records |= {process: use.last for process, use in self.cuda.items() if process in last_records}
        last_window_start = windows.select(pl.max("start")).item()
        if self.cuda and min(last_records.values(), default=FOREVER) < last_window_start:
            parts.append(self.working_after(last_records=last_records))
        return pl.concat(parts).unique().sort("window", "process")

    @remembered
    def working_after(self, *, last_records: Mapping[int, int]) -> pl.DataFrame:
        """Each `window` and `process` with operators after its last CUDA record, if it has any in a later window."""
        last_record = pl.col("process").replace_strict(last_records, return_dtype=pl.Int64)
        window_start = pl.lit(self.windows.distinct["start"]).gather(pl.col("window"))
        operators = self.rank_operators.drop_nulls("window").with_columns(
            in_later_window=window_start > last_record,
            starts_later=pl.col("start") > last_record,
        )
        goes_on = pl.col("in_later_window").any().over("process")
        unseen = operators.filter(pl.col("in_later_window") | (pl.col("starts_later") & goes_on))
        return unseen.select("window", "process").unique()

    @cached_property
    def on_cpu(self) -> pl.DataFrame:
        """The windows in which Polars ran the query itself: it was translated, and never executed on the GPU."""
        phases = self.landmarks.filter(has_label(OPERATOR_DOMAIN, *DEFAULT_EXCLUDE))
        if phases.is_empty() or self.has_collects:
            return self.windows.distinct.clear()
        phases = self.windows.locate(phases).drop_nulls("window")
        executed = phases.filter(label=EXECUTION_LABEL)
        if executed.is_empty():  # not every engine has ExecuteIR
            executed = self.rank_operators.select("window").drop_nulls().unique()
        return self.select(Selection()).filter("sound", in_windows(phases), ~in_windows(executed))


def as_failures(windows: pl.DataFrame) -> list[Failure]:
    """The names of some windows, in the form in which the runner reports failures."""
    return list(itertools.starmap(Failure, windows.select(WINDOW).rows()))


# ---- Opening a run


def likeliest_domain(captures: Sequence[Capture]) -> str:
    """Where a program's operators are: in cudf-polars' domain, libcudf's, or else the busiest that is no library's."""
    counts = sum((Counter(capture.facts.domains) for capture in captures), Counter[str]())
    others = [name for name, _ in counts.most_common() if not re.fullmatch(LIBRARY_DOMAINS, name)]
    return next((name for name in (OPERATOR_DOMAIN, "libcudf", *others) if counts[name]), OPERATOR_DOMAIN)


def with_window_domains(captures: Sequence[Capture], rules: Rules, *, borrow: bool) -> Rules:
    """The rules, with where to find windows if the operator domain has none.

    `--window` is then sought in every domain. Without it, a question may `borrow` the windows of cudf-polars.
    """

    def finds_windows(choice: Rules) -> bool:
        return any(len(window_labels_in(capture.table("ranges"), choice)) for capture in captures)

    if rules.window and rules.time:
        raise UsageError("--window and --time both say what an iteration is; drop one")
    if rules.window:
        elsewhere = tuple(sorted({domain for capture in captures for domain in capture.facts.domains}))
    elif borrow and rules.domain != OPERATOR_DOMAIN:
        elsewhere = (OPERATOR_DOMAIN,)
    else:
        return rules
    widened = rules._replace(window_domains=elsewhere)
    return widened if not finds_windows(rules) and finds_windows(widened) else rules


def open_trace(
    paths: Sequence[Path], rules: Rules, storage: Storage, *, borrow: bool = False, guess: bool = False
) -> Trace:
    """Read some reports as one run. It may `borrow` the windows of cudf-polars, and `guess` the operator domain."""
    if storage.sqlite and len(paths) > 1:
        raise UsageError("--sqlite names one export, and there are several reports; give their exports instead")
    captures = all_at_once(lambda path: Capture(path.resolve(), storage, partial(attribute, rules=Rules())), paths)
    if guess:
        rules = rules._replace(domain=likeliest_domain(captures))
    return Trace(captures, with_window_domains(captures, rules, borrow=borrow))


def looks_like_many_runs(trace: Trace) -> bool:
    """Whether the reports are plainly runs of their own: they have the same windows, and were not made together."""
    if len(trace.reports) < 2 or not trace.windows:
        return False
    processes = trace.windows.occurrences.filter(pl.len().over("window") > 1)["process"].unique().to_list()
    reports = [report for report in trace.reports if report.has_any_of(processes)]
    if all(report.facts.utc_ns is not None for report in reports):
        in_order = sorted(report.bounds for report in reports)
        return any(later.start > earlier.end for earlier, later in itertools.pairwise(in_order))
    return len(reports) > 1 and max(processes) >= PID_STRIDE  # with no clock to tell, they have even the same pids


def report_notes(trace: Trace) -> Iterator[Note]:
    if trace.has_collects and (recordings := trace.windows.distinct["recording"].n_unique()) > 1:
        yield Note(f"These are {recordings} runs of the script", "their collects are pooled as iterations")
    else:
        yield from alignment_notes(trace.reports)
    if looks_like_many_runs(trace):
        fact = f"These {len(trace.reports)} reports look like separate runs, but are added up as one"
        command = "cpr compare BASE NEW" if len(trace.reports) < 2 * SHORTEST_STRETCH else "cpr trend FOLDER/*"
        yield Note(fact, remedy=f"To see how they changed, use `{command}`", urgent=True)
    for report in trace.reports:
        if report.facts.partial:
            fact = f"The export of {report.name} was made with {report.facts.partial}"
            yield Note(fact, "it holds only part of the recording")
        if report.facts.incomplete:
            fact = f"{report.name} lacks tables that nsys collected"
            yield Note(fact, "its figures are too low", "Copy or export it again")


def label_notes(trace: Trace) -> Iterator[Note]:
    """Notes on how `--window`, `--exclude` and the ranges that were left open have been taken."""
    rules = trace.rules
    windows = trace.windows.occurrences
    if rules.window and rules.window_domains:
        domains = listed(windows["domain"].unique().sort())
        yield Note(f"--window matches nothing in '{rules.domain}'", f"its ranges were taken from {domains}")
    if rules.window and not re.compile(rules.window).groupindex and windows["label"].n_unique() > 1:
        yield Note(
            f"--window takes {listed(unique(windows['label']), 3)} as iterations of one query",
            remedy="A (?P<query>...) group tells them apart",
        )
    if len(left_open := trace.landmarks.filter("unclosed").sort("start")):
        ranges = counted(len(left_open), "range was", "ranges were")
        fact = f"{ranges} never closed ({listed(unique(left_open['label']), 3)})"
        yield Note(f"{fact}. Such a range is taken to end at the next iteration, or else at the last event")
    if trace.has_collects:
        phases = Counter(trace.landmarks.filter(has_label(OPERATOR_DOMAIN, *DEFAULT_EXCLUDE))["label"])
        if (on_cpu := phases[PLANNING_LABEL] - phases[EXECUTION_LABEL]) > 0:
            fact = f"{counted(on_cpu, 'collect')} fell back to the CPU (ConvertIR ran without ExecuteIR)"
            yield Note(fact, "no figure has that time", "`pl.GPUEngine(raise_on_fail=True)` says why")
    if rules.exclude:
        labels = trace.domain_ranges.filter(pl.col("role") != "window")["label"].unique().to_list()
        for name in rules.exclude:
            if name not in (*labels, *DEFAULT_EXCLUDE):
                yield Note(f"--exclude '{name}' matches no label", remedy=nearest_choice(name, labels))


def run_notes(trace: Trace) -> list[Note]:
    """What the reader of any result should know."""
    return [*trace.notes, *report_notes(trace), *label_notes(trace)]


# ---- The tables of `sql` and `load`


def public_ranges(trace: Trace) -> pl.LazyFrame:
    """The ranges, where a window is its own window, and an operator its own operator."""
    as_window = trace.by_range(trace.windows.occurrences, pl.col("window"))
    return trace.table(RANGES).with_columns(
        window=as_window.fill_null(trace.windows_of(RANGES)),
        operator_row=pl.when(is_operator()).then("row"),
        device_time_ns=pl.when(is_operator() & trace.has_cuda).then("device_time_ns"),
    )


def public_table(trace: Trace, kind: Kind, selection: Selection) -> pl.LazyFrame:
    """The selected events of a kind, with its public columns as plain integers, booleans and text."""
    keys = kind.public.split()
    if kind == WINDOWS:
        events = trace.windows.occurrences.lazy()
    elif kind == RANGES:
        events = public_ranges(trace).collect().lazy()
    else:
        events = trace.table(kind).with_columns(trace.window_columns(kind, keys))
    events = trace.keep(events, selection).select(trace.columns(keys))
    if kind == COPIES:
        events = only_copies(events)
    elif kind == ALLOCATIONS:
        events = events.drop_nulls("bytes")
    if "query" in keys:
        events = events.cast({"query": pl.String}).cast({"query": public_query_type(trace.windows.distinct["query"])})
    types = events.collect_schema()
    integers = [key for key in keys if types[key].is_integer()]
    texts = [key for key in keys if key not in integers and types[key] != pl.Boolean]
    return events.with_columns(pl.col(integers).cast(pl.Int64), pl.col(texts).cast(pl.String))


LIBRARY_CALL = threading.RLock()  # Polars' configuration is the whole process's, so calls from threads take turns


@contextmanager
def as_library() -> Iterator[None]:
    try:
        with LIBRARY_CALL, pl.Config(engine_affinity=None):  # the caller may have chosen the GPU for their own queries
            yield
    finally:
        progress()


def flattened(value: object) -> list[str]:
    """An argument of a public function as words. It can be one value, or any collection of values."""
    if isinstance(value, os.PathLike):
        return [os.fsdecode(value)]
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [str(value)]
    words = [word for item in value for word in flattened(item)]
    return sorted(words) if isinstance(value, set | frozenset) else words


class Tables(dict[str, "pl.DataFrame"]):
    """The attributed tables of a run, by name and as attributes. `cpr sql --help` lists them.

    The kinds that are read on demand appear when they are first asked for. `notes` has the caveats, as text.
    """

    notes: Sequence[str] = ()
    _read: Callable[[Kind], pl.LazyFrame] | None = None

    def __missing__(self, name: str) -> pl.DataFrame:
        if name not in PUBLIC_KINDS or self._read is None:
            raise KeyError(name)
        with as_library():
            return self.setdefault(name, self._read(PUBLIC_KINDS[name]).collect())

    def __getattr__(self, name: str) -> pl.DataFrame:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no table '{name}'; there are {', '.join(PUBLIC_KINDS)}") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *PUBLIC_KINDS]

    def __getstate__(self) -> Row:
        return {"notes": self.notes}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(table):,} rows" for name, table in self.items())
        return f"Tables({sizes})"


PathName = str | os.PathLike[str]


def load(
    *reports: PathName | Iterable[PathName],
    domain: str = OPERATOR_DOMAIN,
    kvikio_domain: str = KVIKIO_DOMAIN,
    window: str | None = None,
    exclude: Sequence[str] | str | None = None,
    time: str | None = None,
) -> Tables:
    """Read reports, exports or folders as one run, and give the tables that `cpr sql` sees as Polars frames.

    The keywords are the flags of the same names. `cpr sql --help` lists the columns. Bad input raises `CprError`.
    """
    names = flattened(reports)
    if reports and not names:
        raise CprError("the list of reports is empty; give the path of a report")
    if isinstance(exclude, str):
        exclude = comma_separated(exclude)
    rules = Rules(domain, kvikio_domain, window, None if exclude is None else tuple(exclude))
    if time is not None:
        rules = rules._replace(time=time_stretch(time))
    notes: list[Note] = []
    storage = Storage(notes.append, spared=frozenset(typed_path(name).resolve() for name in names))
    with as_library():
        trace = open_trace(find_reports(names, notes.append), rules, storage)
        trace.check(Selection())
        read = partial(public_table, trace, selection=Selection())
        tables = Tables({name: read(kind).collect() for name, kind in PUBLIC_KINDS.items() if not kind.on_demand})
        tables.notes = [str(note) for note in (*notes, *run_notes(trace))]
        tables._read = read
    return tables


# ==== Replay ==========================================================================================================
# A graph of what waited for what, its critical path, and playing it again with some work faster.
#
# Each process in each window is a `scope`, and nothing waits across scopes. Many scopes share one graph, so that its
# cost follows the events and not the windows. Times count from the start of the scope's window.

CLOCK_SKEW_NS = 5_000  # by which the GPU's times and the host's can disagree
PROMPT_NS = 20_000  # work that can start does so within this time
LONG_CALL_NS = 50_000  # a shorter call waited for nothing that is worth inferring
WAKE_UP_NS = 300_000  # a call or a thread that waited goes on within this time
DEVICE_WAIT = r"^cu(da)?(Device|Ctx|Thread)Synchronize|^cu(daFree|MemFree)(Host)?$"  # for all earlier GPU work
POOLED_ALLOCATION = r"(Malloc|Alloc|Free)(FromPool)?Async"  # almost never waits for the GPU
OS_WAIT = r"^(futex|pthread_(cond_\w*wait|join|mutex_lock|rwlock_\w+lock|barrier_wait)|sem_\w*wait)$"
FILE_READ = r"^(p?readv?(64)?|fread)$"


class ScopeEvents(NamedTuple):
    """What a graph is made from. Each frame of events has `scope`, `start` and `end`.

    On the host, `lane` numbers the threads of all scopes.
    """

    scopes: pl.DataFrame  # `window process duration_ns`; its row number is its `scope`
    threads: pl.DataFrame  # the `thread` of each lane
    stretches: pl.DataFrame  # of one `cause` and one `operator` on a `lane`, as `thread_causes` gives them
    ranges: pl.DataFrame  # those that have a cause: `lane operator is_task is_request payload`
    calls: pl.DataFrame  # `lane kind function cause operator`, and the `stream` and the `event` that the call is about
    os_calls: pl.DataFrame  # `lane function`
    work: pl.DataFrame  # `lane launch device stream engine need cause operator name_row direction is_cut`
    migrations: pl.DataFrame


def last_before(rows: pl.DataFrame, time: str, points: pl.DataFrame, at: str, *, by: str) -> pl.Series:
    """For each point, the number of the row in its group whose time is the latest up to the point's, or null.

    Both frames have the group in the column `by`. Of rows with the same time, the last is taken.
    """
    if not len(rows) or not len(points):
        return unknown_rows(len(points))
    times = rows[time].to_numpy()
    groups, point_groups = (table[by].cast(pl.Int64).fill_null(-1).to_numpy() for table in (rows, points))
    origin = int(times.min()) - 1
    width = int(times.max()) - origin + 1
    if width * int(max(groups.max(), point_groups.max()) + 2) >= FOREVER:
        raise CprError("this stretch has too many threads and streams for its length; choose a part with --time")
    keys = groups * width + (times - origin)
    order = np.argsort(keys, kind="stable")
    offsets = np.clip(points[at].fill_null(origin).to_numpy() - origin, 0, width - 1)
    places = np.searchsorted(keys[order], point_groups * width + offsets, side="right") - 1
    found = order[places]
    return row_numbers(np.where((places >= 0) & (groups[found] == point_groups) & (point_groups >= 0), found, -1))


def with_last(
    points: pl.DataFrame, at: str, rows: pl.DataFrame, time: str, /, *, by: str, **columns: str
) -> pl.DataFrame:
    """The points, each with some columns of its row by `last_before`. The keywords are the names that these get."""
    found = last_before(rows, time, points, at, by=by)
    return points.with_columns(rows[column].gather(found).alias(name) for name, column in columns.items())


def with_last_elsewhere(points: pl.DataFrame, at: str, finishes: pl.DataFrame) -> pl.DataFrame:
    """The points, each with the `source_lane` and the time `at` of the last finish before it on another thread."""
    finishes = finishes.sort("scope", "end").with_row_index("row")
    changes_lane = pl.col("lane") != pl.col("lane").shift()
    last_of_another_lane = pl.when(changes_lane).then(pl.col("row").shift()).forward_fill().over("scope")
    finishes = finishes.with_columns(other_row=last_of_another_lane)
    found = with_last(points, at, finishes, "end", by="scope", row="row", row_lane="lane", other_row="other_row")
    rows = found.select(pl.when(pl.col("row_lane") == pl.col("lane")).then("other_row").otherwise("row")).to_series()
    return points.with_columns(source_lane=finishes["lane"].gather(rows), at=finishes["end"].gather(rows))


def dense_ids(rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Each distinct row of some keys, with a number `id` that counts up from 0."""
    return rows.select(keys).drop_nulls().unique().sort(keys).with_row_index("id")


# ---- The GPU's side of the graph


def stream_jobs(events: ScopeEvents) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The jobs of all streams, and the calls with the `queue` of their stream and the `record` that they wait for.

    A job is a kernel or a copy, or a marker of no length where a stream was told to wait for an event. Jobs are in the
    order of their `queue`, which numbers the streams of all scopes. `job` is their row number, `issued` when each
    joined its stream, and `awaited` the job that a marker waits for.
    """
    keys = ["scope", "stream"]
    queues = dense_ids(pl.concat([events.work.select(keys), events.calls.select(keys)]), *keys).rename({"id": "queue"})
    work = events.work.join(queues, on=keys, maintain_order="left").sort("queue", maintain_order=True)
    work = work.with_columns(issued=pl.col("launch").cum_max().over("queue"))
    calls = events.calls.filter(pl.col("stream").is_not_null() | pl.col("event").is_not_null())
    calls = attach(attach(calls, queues, keys), dense_ids(calls, "scope", "event"), ["scope", "event"])
    is_record = is_function("EventRecord")
    # Ids of events are reused, so a wait is for the latest record before it.
    records = calls.filter(is_record)
    calls = with_last(
        calls.filter(~is_record), "start", records, "start", by="id", record_queue="queue", record="start"
    )
    markers = calls.filter(is_function("StreamWaitEvent")).drop_nulls(["queue", "record"])
    markers = markers.select(
        "scope", "lane", "queue", "record_queue", "record", "start", end="start", launch="start", issued="start"
    )
    jobs = pl.concat([work, markers], how="diagonal_relaxed")
    jobs = (jobs.sort("queue", "issued", maintain_order=True) if len(markers) else jobs).with_row_index("job")
    awaited = (
        last_before(jobs, "issued", jobs.select("record", queue="record_queue"), "record", by="queue")
        if len(markers)
        else unknown_rows(len(jobs))
    )
    return with_marker_times(jobs.with_columns(awaited=awaited)), calls


def with_marker_times(jobs: pl.DataFrame) -> pl.DataFrame:
    """The jobs, where a marker lies at the time at which its stream could go on. That can rest on other markers."""
    markers = jobs.filter(pl.col("record").is_not_null())
    if not len(markers):
        return jobs
    ends = jobs["end"].to_list()
    queues = jobs["queue"].to_list()
    for job, awaited in markers.sort("issued", maintain_order=True).select("job", "awaited").iter_rows():
        if job and queues[job - 1] == queues[job]:
            ends[job] = max(ends[job], ends[job - 1])
        if awaited is not None:
            ends[job] = max(ends[job], ends[awaited])
    is_work = pl.col("record").is_null()
    time = pl.lit(pl.Series(ends, dtype=pl.Int64))
    next_start = pl.when(is_work).then("start").backward_fill().over("queue")
    time = pl.when((time - next_start).is_between(0, CLOCK_SKEW_NS)).then(next_start).otherwise(time)
    return jobs.with_columns(pl.when(is_work).then(key).otherwise(time).alias(key) for key in ("start", "end"))


def with_launch_calls(jobs: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """The jobs, with the `call` that launched each, even from a call inside it, and when it was `handed_over`.

    That is when the call returned, or when the job started if that was earlier. Without a call both are null.
    """
    jobs = with_last(jobs, "launch", calls, "start", by="lane", call="call", call_end="end")
    has_call = pl.col("call_end") >= pl.col("launch")
    handed_over = pl.min_horizontal("call_end", pl.max_horizontal("start", "launch"))
    return jobs.with_columns(call=pl.when(has_call).then("call"), handed_over=pl.when(has_call).then(handed_over))


def with_units(jobs: pl.DataFrame) -> pl.DataFrame:
    """The jobs, with the `unit` of the GPU that each runs on, whether that `is_shared`, and its `alone_ns`.

    Kernels share one unit, and the copies of each direction another. A unit whose jobs never overlap in the recording
    runs one at a time. On any other, all slow down by the sum of their needs where that is over 1, and `alone_ns` is
    a job's duration without that slowing.
    """
    keys = ["scope", "device", "engine"]
    jobs = attach(jobs, dense_ids(jobs, *keys).rename({"id": "unit"}), keys)
    real = jobs.drop_nulls("unit")
    width = int(jobs["end"].to_numpy().max(initial=0)) + 1
    starts, ends = (real["unit"].to_numpy().astype(np.int64) * width + real[key].to_numpy() for key in ("start", "end"))
    needs = real["need"].to_numpy()
    edges = np.concatenate([ends, starts])
    order = np.argsort(edges, kind="stable")
    steps = np.diff(edges[order], append=edges[order][-1:])
    running = np.cumsum(np.repeat([-1, 1], len(real))[order])
    crowding = np.maximum(np.cumsum(np.concatenate([-needs, needs])[order]).round(6), 1)
    slowed_clock = np.empty(len(edges))
    slowed_clock[order] = np.cumsum(steps * (running > 0) / crowding) - steps * (running > 0) / crowding
    alone = slowed_clock[: len(real)] - slowed_clock[len(real) :]
    shared_units = np.unique(edges[order][(running > 1) & (steps > CLOCK_SKEW_NS)] // width)
    is_shared = pl.col("unit").is_in(shared_units.tolist()).fill_null(False)
    alone_ns = pl.Series(np.zeros(len(jobs))).scatter(real["job"], np.maximum(alone, 0))
    return jobs.with_columns(is_shared=is_shared, alone_ns=pl.when(is_shared).then(alone_ns).otherwise(length()))


def job_waits(jobs: pl.DataFrame) -> pl.DataFrame:
    """What each `job` waited for: a `source_job` or a `source_lane`, up to its time `at`, and the `lag` after that.

    A wait `is_turn` if the job only queued for its unit, and `inferred` if only the timing shows it.
    """
    is_follower = (pl.col("queue") == pl.col("queue").shift()) & (
        pl.col("end").shift() <= pl.col("start") + CLOCK_SKEW_NS
    )
    jobs = jobs.with_columns(
        previous=pl.when(is_follower).then(pl.col("job").shift()),
        previous_end=pl.when(is_follower).then(pl.col("end").shift()),
        awaited_end=pl.col("end").gather(pl.col("awaited")),
    )
    jobs = jobs.with_columns(ready=pl.max_horizontal("handed_over", "previous_end", "awaited_end", 0))
    held = held_jobs(jobs)
    jobs = jobs.with_columns(
        last_cause=pl.max_horizontal("ready", unknown_times(len(jobs)).scatter(held["job"], held["at"]))
    )

    def waits(time: str, **source: str) -> pl.DataFrame:
        """The wait that ended last has the gap before the start. Another has its sort's usual gap, if that fits."""
        gap = pl.col("start") - pl.col(time)
        ended_last = pl.col(time) == pl.col("last_cause")
        usual_gap = gap.filter(ended_last & pl.col("unit").is_not_null()).median().fill_null(0).cast(pl.Int64)
        lag = pl.when(ended_last).then(gap).otherwise(pl.min_horizontal(gap, usual_gap, PROMPT_NS))
        return jobs.lazy().drop_nulls(time).select("job", **source, at=time, lag=lag).collect()

    recorded = [
        waits("handed_over", source_lane="lane"),
        waits("previous_end", source_job="previous"),
        waits("awaited_end", source_job="awaited"),
    ]
    return pl.concat([*recorded, held], how="diagonal_relaxed")


def unknown_times(count: int) -> pl.Series:
    return pl.repeat(None, count, dtype=pl.Int64, eager=True)


def held_jobs(jobs: pl.DataFrame) -> pl.DataFrame:
    """The rows of `job_waits` for jobs that started after they were `ready`, as other streams' work held them up.

    Such a job waited for the one that ended just before it started. Failing that, it waited for room beside the
    kernel that was running then.
    """
    real = jobs.drop_nulls("unit").select("job", "scope", "unit", "is_shared", "start", "end", "ready")
    late = real.filter(
        pl.col("start") > pl.col("ready"), ~pl.col("is_shared") | (pl.col("start") > pl.col("ready") + PROMPT_NS)
    )
    delay = pl.col("start") - pl.col("ready")
    gap = pl.col("start") - pl.col("at")
    ended_just_before = (pl.col("at") > pl.col("ready")) & ((gap <= PROMPT_NS) | (gap <= NEGLIGIBLE * delay))
    is_another = pl.col("source_job") != pl.col("job")

    turns = with_last(late.filter(is_shared=False), "start", real, "end", by="unit", source_job="job", at="end")
    turns = turns.filter(ended_just_before, is_another)
    late = late.filter(delay > PROMPT_NS).join(turns, on="job", how="anti")
    followers = with_last(late, "start", real, "end", by="scope", source_job="job", at="end")
    followers = followers.filter(ended_just_before, is_another)
    late = late.join(followers, on="job", how="anti").with_columns(at="start", before=pl.col("start") - 1)
    squeezed = with_last(late, "before", real, "start", by="unit", source_job="job", source_end="end")
    parts = [
        turns.with_columns(is_turn=True),
        followers.with_columns(is_turn=False),
        squeezed.filter(pl.col("source_end") > pl.col("start")).with_columns(is_turn=False),
    ]
    return pl.concat(
        part.select("job", "source_job", "at", "is_turn", lag=gap, inferred=~pl.col("is_turn")) for part in parts
    )


# ---- The host's side of the graph
# In a wait, the thread of a `lane` does nothing from `since` until `until`. It waits for a `source_job`, or for the
# time `at` on a `source_lane`. If that was over already, the wait has no length, but could have in a replay.


def waits_for_jobs(calls: pl.DataFrame, jobs: pl.DataFrame, *, inferred: bool | pl.Expr) -> pl.DataFrame:
    """The waits of some calls for their `source_job`. Where that outlasted the call, it was not waited for."""
    calls = calls.drop_nulls("source_job")
    calls = calls.with_columns(at=jobs["end"].gather(calls["source_job"]))
    waited = calls.filter(pl.col("at") <= pl.col("end") + CLOCK_SKEW_NS)
    until = pl.col("at").clip(pl.col("start"), pl.col("end"))
    return waited.select("call", "lane", "source_job", "at", since="start", until=until, inferred=inferred)


def stream_waits(calls: pl.DataFrame, named: pl.DataFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """The waits for a stream or an event. `named` are the calls for which the report says which.

    Any other wait for a stream is taken to be for the one on which its thread last launched.
    """
    named = named.filter(kind="sync").with_columns(
        queue=pl.coalesce("record_queue", "queue"), issued_by=pl.coalesce("record", "start"), inferred=False
    )
    unnamed = calls.filter(is_function("StreamSynchronize"), pl.col("stream").is_null())
    unnamed = with_last(unnamed, "start", jobs, "launch", by="lane", queue="queue")
    syncs = pl.concat([named, unnamed.with_columns(issued_by="start", inferred=True)], how="diagonal_relaxed")
    syncs = with_last(syncs, "issued_by", jobs, "issued", by="queue", source_job="job")
    return waits_for_jobs(syncs, jobs, inferred=pl.col("inferred"))


def device_waits(calls: pl.DataFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """The waits of the calls that wait for all earlier GPU work, as `cudaFree` does.

    Each waits for the streams that got work since the call before it, and for the job of all that ends last.
    """
    barriers = calls.filter(is_function(DEVICE_WAIT))
    if not len(barriers):
        return waits_for_jobs(barriers.with_columns(source_job=pl.lit(None, pl.UInt32)), jobs, inferred=False)
    work = jobs.drop_nulls("unit").select("job", "scope", "queue", "issued", "end")
    # On a clock that runs backwards, the last call before a job is the next one after it.
    backwards = barriers.with_columns(before=-pl.col("start"))
    next_calls = with_last(
        work.with_columns(before=-pl.col("issued")), "before", backwards, "before", by="scope", call="call"
    )
    stream_tails = next_calls.group_by("call", "queue").agg(source_job=pl.max("job")).drop("queue")
    is_latest_so_far = pl.col("end") == pl.col("end").cum_max().over("scope")
    latest_ends = work.sort("issued").filter(is_latest_so_far)
    parts = [
        barriers.join(stream_tails, on="call"),
        with_last(barriers, "start", latest_ends, "issued", by="scope", source_job="job"),
    ]
    return waits_for_jobs(pl.concat(parts).unique(["call", "source_job"]), jobs, inferred=pl.col("kind") != "sync")


def copy_waits(calls: pl.DataFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """The waits of the copy calls that outlast their transfer's start: for the stream, and then for that transfer."""
    previous = pl.when(pl.col("queue") == pl.col("queue").shift()).then(pl.col("job").shift())
    transfers = jobs.with_columns(previous=previous).filter(pl.col("engine") > 0, pl.col("start") <= pl.col("call_end"))
    transfers = transfers.select("call", "job", "previous", "handed_over").join(calls.filter(kind="copy"), on="call")
    before = transfers.with_columns(source_job="previous", end="handed_over")
    during = transfers.with_columns(source_job="job", start="handed_over")
    return pl.concat([waits_for_jobs(part, jobs, inferred=False) for part in (before, during)])


def inferred_call_waits(calls: pl.DataFrame, jobs: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    """The waits of long calls that `known` does not explain: for the call or the GPU work that ended just before."""
    long_calls = calls.filter(length() >= LONG_CALL_NS)
    function = pl.col("function").cast(pl.String)
    is_pooled = function.str.contains(POOLED_ALLOCATION)
    blockers = long_calls.filter(pl.col("kind").is_in(["alloc", "pinned", "load"]), ~is_pooled)
    # Only the part of a call before it hands over its own work can be such a wait.
    launches = (
        jobs.filter(pl.col("call").is_in(long_calls["call"].to_list())).group_by("call").agg(pl.min("handed_over"))
    )
    long_calls = attach(long_calls, launches, ["call"]).with_columns(end=pl.coalesce("handed_over", "end"))
    explained = known.join(long_calls.select("call", "end"), on="call").filter(pl.col("until") <= pl.col("end"))
    long_calls = attach(long_calls, explained.group_by("call").agg(pl.max("until")), ["call"])
    long_calls = long_calls.with_columns(began="start", start=pl.coalesce("until", "start"))
    long_calls = long_calls.filter(length() >= LONG_CALL_NS)
    tail = pl.col("end") - pl.col("at")
    ended_just_before = (tail <= WAKE_UP_NS) & (tail <= 2 * NEGLIGIBLE * length())

    behind = with_last_elsewhere(long_calls.filter(pl.col("kind") != "sync"), "end", blockers).filter(ended_just_before)
    behind = with_last(
        behind.rename({"lane": "own_lane", "source_lane": "lane"}),
        "began",
        blockers,
        "start",
        by="lane",
        held_until="end",
    )
    behind = behind.filter(pl.col("held_until") == pl.col("at"))  # it had begun before the call that it held up
    others = long_calls.filter(~is_pooled).join(behind, on="call", how="anti")
    others = with_last(
        others, "end", jobs.drop_nulls("unit"), "end", by="scope", source_job="job", at="end", issued="issued"
    )
    others = others.filter(ended_just_before, (pl.col("issued") < pl.col("began")) | (pl.col("kind") == "sync"))
    for_calls = behind.select(
        "call", "at", lane="own_lane", source_lane="lane", since="start", until="at", inferred=True
    )
    return pl.concat([for_calls, waits_for_jobs(others, jobs, inferred=True)], how="diagonal_relaxed")


def requests_of_tasks(tasks: pl.DataFrame, requests: pl.DataFrame) -> pl.Series:
    """For each of kvikio's tasks, the row of the request that it is a part of. Requests have their scan's `deadline`.

    A task's payload numbers its request, but a request does not have that number. They are served in order, so each
    number goes to the earliest free request that can be its own. Failing that, a task goes to the latest request.
    """
    latest = last_before(requests, "start", tasks, "start", by="scope")
    numbered = tasks.drop_nulls("payload").filter(pl.col("payload").n_unique().over("scope") > 1)
    groups = grouped(numbered, ["scope", "payload"], start=pl.min("start"), end=pl.max("end"))
    waiting: dict[int, deque[tuple[int, int, int]]] = defaultdict(deque)
    for row, (scope, start, deadline) in enumerate(requests.select("scope", "start", "deadline").iter_rows()):
        waiting[scope].append((row, start, deadline))
    rows: list[int | None] = []
    for scope, _, start, end in groups.iter_rows():
        queue = waiting[scope]
        while queue and queue[0][1] <= start and queue[0][2] < end:
            queue.popleft()  # its scan was over too soon: the request was so small that it had no task
        rows.append(queue.popleft()[0] if queue and queue[0][1] <= start else None)
    groups = groups.select("scope", "payload", request=pl.Series(rows, dtype=pl.UInt32))
    return attach(tasks, groups, ["scope", "payload"])["request"].fill_null(latest)


def task_waits(events: ScopeEvents, blocks: pl.DataFrame) -> pl.DataFrame:
    """The waits of kvikio's tasks for their request, and of the scan that made it for those tasks."""
    tasks = events.ranges.filter("is_task")
    requests = events.ranges.filter("is_request").sort("start")
    requests = with_last(requests, "start", blocks, "start", by="lane", block_end="end")
    is_in_a_scan = pl.col("block_end") > pl.col("end")
    requests = requests.with_columns(deadline=pl.when(is_in_a_scan).then("block_end").otherwise(FOREVER))
    rows = requests_of_tasks(tasks, requests)
    made_by = requests.select(asker="lane", asked="start", returned="end", deadline="deadline")
    tasks = tasks.hstack(made_by.select(pl.all().gather(rows))).filter(pl.col("asker") != pl.col("lane"))
    tasks = with_last(tasks, "start", blocks, "start", by="lane", free="previous_end", block_start="start")
    free = pl.when(pl.col("block_start") == pl.col("start")).then("free").otherwise("start")
    asked = pl.min_horizontal("returned", "start")
    beginnings = tasks.select("lane", since=free, until=pl.max_horizontal(free, asked), source_lane="asker", at=asked)

    # The scan waits from the last thing that it did itself before the task ended.
    ends = tasks.filter(pl.col("end") <= pl.col("deadline"), pl.col("deadline") < FOREVER)
    ends = ends.select(lane="asker", source_lane="lane", at="end", returned="returned")
    doings = pl.concat(rows.select("lane", "start", "end") for rows in (events.calls, requests))
    doings = doings.join(ends, on="lane", how="semi")
    ends = with_last(ends.with_columns(before=pl.col("at") - 1), "before", doings, "start", by="lane", busy_until="end")
    since = pl.max_horizontal("returned", "busy_until")
    endings = ends.select(
        "lane", "source_lane", "at", since=since, until=pl.max_horizontal(since, "at"), is_helped=True
    )
    return pl.concat([beginnings, endings], how="diagonal_relaxed").with_columns(inferred=True)


def sleeps_of(events: ScopeEvents) -> pl.DataFrame:
    """The OS calls in which a thread waits for another. One inside a CUDA call is that call's affair."""
    sleeps = events.os_calls.filter(is_function(OS_WAIT), length() >= PROMPT_NS)
    sleeps = with_last(sleeps, "start", events.calls, "start", by="lane", call_end="end")
    return sleeps.filter(pl.col("call_end").fill_null(0) <= pl.col("start")).drop("call_end")


def finishes_of(events: ScopeEvents, sleeps: pl.DataFrame) -> pl.DataFrame:
    """The `scope`, `lane` and `end` of all that a thread can have finished when it wakes another."""
    reads = events.os_calls.filter(is_function(FILE_READ))
    spans = (events.ranges, events.calls, reads, sleeps.with_columns(end="start"))
    return pl.concat(rows.select("scope", "lane", "end") for rows in spans).filter(pl.col("end") > 0)


def sleep_waits(sleeps: pl.DataFrame, finishes: pl.DataFrame) -> pl.DataFrame:
    """The waits in the OS for what another thread finished just before the sleeper woke."""
    woken = with_last_elsewhere(sleeps, "end", finishes)
    woken = woken.filter(pl.col("at") > pl.col("start"), pl.col("end") - pl.col("at") <= WAKE_UP_NS)
    return woken.select(
        "lane", "source_lane", "at", os_call="function", since="start", until="at", inferred=True, is_helped=True
    )


def blocks_of(events: ScopeEvents) -> pl.DataFrame:
    """Each thread's outermost ranges, and its calls and reads outside those: `scope lane start end is_range is_task`.

    Each also has the `previous_end` on its thread, which is 0 for the first.
    """
    keys = ["scope", "lane", "start", "end"]
    ranges = events.ranges.select(*keys, "is_task", "operator", is_range=True).sort("lane", "start", -pl.col("end"))
    ranges = ranges.filter((pl.col("start") >= pl.col("end").cum_max().shift().over("lane")).fill_null(True))
    reads = events.os_calls.filter(is_function(FILE_READ))
    others = pl.concat([events.calls.select(keys), reads.select(keys)])
    others = with_last(others, "start", ranges, "start", by="lane", range_end="end")
    others = others.filter(pl.col("range_end").fill_null(-1) < pl.col("end")).select(
        *keys, is_task=False, is_range=False
    )
    blocks = pl.concat([ranges, others], how="diagonal").sort("lane", "start", -pl.col("end"))
    previous_end = pl.col("end").cum_max().shift(fill_value=0).over("lane")
    return blocks.with_columns(previous_end=previous_end).filter(pl.col("start") >= pl.col("previous_end"))


def hand_offs(blocks: pl.DataFrame, unawaited: pl.DataFrame) -> pl.DataFrame:
    """The waits of outermost ranges for whatever finished last before they began, and for their `other_inputs`.

    The former is another thread's range, or one of the `unawaited` jobs if no range ended just before.
    """
    ranges = blocks.filter("is_range", is_task=False)
    begun = with_last_elsewhere(ranges, "start", ranges)
    begun = with_last(begun, "start", unawaited, "end", by="scope", source_job="job", job_end="end")
    last_on_host = pl.max_horizontal("at", "previous_end")
    for_the_gpu = (pl.col("job_end") > last_on_host) & (pl.col("start") - last_on_host > WAKE_UP_NS)
    for_the_gpu = for_the_gpu.fill_null(False)
    waits = begun.select(
        "scope",
        "lane",
        "start",
        "operator",
        source_job=pl.when(for_the_gpu).then("source_job"),
        source_lane=pl.when(~for_the_gpu).then("source_lane"),
        at=pl.when(for_the_gpu).then("job_end").otherwise("at"),
        since="previous_end",
    )
    waits = waits.with_columns(until=pl.max_horizontal("since", "at"))
    waits = pl.concat([waits.drop_nulls("at"), other_inputs(ranges, waits)], how="diagonal_relaxed")
    return waits.drop("scope", "start", "operator").with_columns(inferred=True)


def other_inputs(ranges: pl.DataFrame, waits: pl.DataFrame) -> pl.DataFrame:
    """The waits for an operator whose last result nothing took up at once, as with the quicker input of a join.

    The next operator to begin is taken to have needed it. `waits` has the row of `hand_offs` for each range. The same
    guess for every range of an operator made predictions for a real thread pool worse.
    """
    lasts = ranges.filter(pl.col("end") == pl.max("end").over("scope", "operator"))
    unused = lasts.join(waits, left_on=["lane", "end"], right_on=["source_lane", "at"], how="anti")
    unused = unused.select("scope", source_lane="lane", at="end", backwards=-pl.col("end"))
    firsts = waits.filter(pl.col("start") == pl.min("start").over("scope", "operator"))
    firsts = firsts.with_columns(backwards=-pl.col("start"))
    taken = with_last(unused, "backwards", firsts, "backwards", by="scope", lane="lane", since="since", until="until")
    return taken.filter(pl.col("lane") != pl.col("source_lane"), pl.col("at") <= pl.col("until")).drop("backwards")


def wake_ups(blocks: pl.DataFrame, finishes: pl.DataFrame) -> pl.DataFrame:
    """The waits of calls and reads that are outside every range, and follow a pause.

    Such a pause can be the thread's own work. So it is a wait only if it is the thread's first, or another thread
    finished something near its end. A thread that has no ranges is else started by one that is in a range then.
    """
    pause = pl.col("start") - pl.col("previous_end")
    begun = blocks.with_columns(is_helper=~pl.col("is_range").any().over("lane"))
    begun = begun.filter(pause >= WAKE_UP_NS, is_range=False)
    begun = with_last_elsewhere(begun, "start", finishes)
    in_ranges = blocks.filter("is_range", is_task=False).sort("start")
    in_ranges = in_ranges.filter(pl.col("end") == pl.col("end").cum_max().over("scope"))
    begun = with_last(begun, "start", in_ranges, "start", by="scope", driver="lane", driver_end="end")
    is_near = (pl.col("start") - pl.col("at") <= 2 * NEGLIGIBLE * pause).fill_null(False)
    is_driven = (~is_near & pl.col("is_helper") & (pl.col("driver_end") > pl.col("start"))).fill_null(False)
    waits = begun.filter(is_near | is_driven | (pl.col("previous_end") == 0)).select(
        "lane",
        source_lane=pl.when(is_driven).then("driver").otherwise("source_lane"),
        at=pl.when(is_driven).then("start").otherwise("at"),
        since="previous_end",
    )
    return waits.drop_nulls("at").with_columns(until="at", inferred=True)


def thread_waits(
    events: ScopeEvents, named_calls: pl.DataFrame, jobs: pl.DataFrame, blocks: pl.DataFrame
) -> pl.DataFrame:
    """All the waits of all threads. One `is_helped` if its source does a part of the waiting operator's work."""
    long_or_waiting = events.calls.filter(
        (length() >= LONG_CALL_NS) | pl.col("kind").is_in(["sync", "alloc", "pinned"])
    )
    known = pl.concat(
        [
            stream_waits(long_or_waiting, named_calls, jobs),
            device_waits(long_or_waiting, jobs),
            copy_waits(events.calls, jobs),
        ],
        how="diagonal_relaxed",
    )
    in_calls = pl.concat([known, inferred_call_waits(long_or_waiting, jobs, known)], how="diagonal_relaxed")
    is_last_for_now = (pl.col("queue") != pl.col("queue").shift(-1)) | (pl.col("issued").shift(-1) > pl.col("end"))
    drained = jobs.filter(is_last_for_now.fill_null(True)).drop_nulls("unit")
    unawaited = drained.join(
        in_calls.filter(pl.col("until") > pl.col("since")), left_on="job", right_on="source_job", how="anti"
    )
    parts = [in_calls, hand_offs(blocks, unawaited), task_waits(events, blocks)]
    sleeps = sleeps_of(events)
    if len(sleeps) or not blocks["is_range"].all():
        finishes = finishes_of(events, sleeps)
        parts += [sleep_waits(sleeps, finishes), wake_ups(blocks, finishes)]
    waits = pl.concat([*parts, sleeps.select(os_call="function").clear()], how="diagonal_relaxed")
    # Of one call's waits that begin together, only the last lets the thread go on.
    until = pl.when(pl.col("call").is_null()).then("until").otherwise(pl.max("until").over("call", "since"))
    return waits.with_columns(pl.col("is_helped").fill_null(False), until=until)


def thread_segments(events: ScopeEvents, waits: pl.DataFrame, lanes: pl.DataFrame, width: int) -> pl.DataFrame:
    """Each thread's time outside its waits, in segments of one `cause` and `operator`.

    A gap is `untraced`, but `scan` on one of kvikio's threads, or where a thread that is waited for reads a file.
    The threads lie one after another on one axis, each `width` long, and `start` and `end` are places on that.
    """

    def places(rows: pl.DataFrame, time: str) -> Array:
        return np.asarray(rows["lane"].to_numpy().astype(np.int64) * width + rows[time].to_numpy())

    helpers = waits.filter("is_helped").select(lane="source_lane")
    reads = events.os_calls.filter(is_function(FILE_READ))
    reads = reads.join(helpers, on="lane", how="semi")
    reading = Pieces.union_of(places(reads, "start"), places(reads, "end"))
    idle = Pieces.union_of(places(waits, "since"), places(waits, "until"))
    stretches = events.stretches
    busy = Pieces(places(stretches, "start"), places(stretches, "end"))
    lives = Pieces(places(lanes.with_columns(start=0), "start"), places(lanes, "end"))
    edges = np.sort(np.concatenate([*busy, *idle, *reading, *lives]), kind="stable")
    is_kept = np.diff(edges) > 0
    starts = edges[:-1][is_kept]
    ends = edges[1:][is_kept]
    is_kept = (lives.holding(starts) >= 0) & (idle.holding(starts) < 0)
    starts = starts[is_kept]
    rows = row_numbers(busy.holding(starts))
    lane = (starts // width).astype(np.uint32)
    is_reading = (reading.holding(starts) >= 0) | np.isin(lane, events.ranges.filter("is_task")["lane"].unique())
    gap_cause = np.where(is_reading, CAUSE_CODES["scan"], CAUSE_CODES["untraced"]).astype(np.int8)
    return pl.DataFrame({"start": starts, "end": ends[is_kept], "lane": lane}).with_columns(
        cause=stretches["cause"].gather(rows).fill_null(pl.Series(gap_cause)),
        operator=stretches["operator"].gather(rows).fill_null(0),
    )


def helped_operators(events: ScopeEvents, waits: pl.DataFrame, points: pl.DataFrame) -> pl.Series:
    """For each `lane` and `time` on a thread that has no operator of its own, that of the next wait for that thread."""
    has_operators = events.ranges.filter(pl.col("operator") > 0)
    helped = waits.filter("is_helped").join(has_operators, left_on="source_lane", right_on="lane", how="anti")
    helped = with_last(helped, "since", events.stretches, "start", by="lane", operator="operator")
    claims = helped.select("operator", lane="source_lane", before=-pl.col("at"))
    points = points.select("lane", before=-pl.col("time") - 1)
    return with_last(points, "before", claims, "before", by="lane", operator="operator")["operator"].fill_null(0)


# ---- The graph, and its critical path


class Graph:
    """What waited for what, in some scopes.

    Its nodes are the `steps` of the threads, then the `jobs` of the GPUs, and last the end of each scope. A step lasts
    from one wait of its thread to the next, so all its work is merged, and can be found among the `segments`. A node
    starts once all of its `edges` have arrived. An edge leaves its `source` at the recorded time `at`, which may lie
    inside it, and arrives a `lag` later.
    """

    def __init__(self, events: ScopeEvents) -> None:
        self.scopes = events.scopes
        self.threads = events.threads
        self.width = int(self.scopes["duration_ns"].to_numpy().max(initial=0)) + 2
        events = events._replace(calls=events.calls.with_row_index("call"))
        jobs, named_calls = stream_jobs(events)
        jobs = with_units(with_launch_calls(jobs, events.calls))
        blocks = blocks_of(events)
        waits = thread_waits(events, named_calls, jobs, blocks)
        ends_of_lanes = pl.concat(rows.select("scope", "lane", "end") for rows in (blocks, events.calls, events.ranges))
        self.lanes = ends_of_lanes.group_by("scope", "lane").agg(pl.max("end")).sort("lane")
        self.waits = waits = self.within_lives(waits)
        self.steps = self.steps_between(waits)
        self.segments = thread_segments(events, waits, self.lanes, self.width)
        self.jobs = jobs
        self.sleeps = with_last(
            waits.drop_nulls("os_call"),
            "since",
            events.stretches,
            "start",
            by="lane",
            cause="cause",
            operator="operator",
        )
        self.add_helped_operators(events)
        self.add_migrations(events.migrations)
        self.calls = events.calls.select("call", "scope", "lane", "start", "end", "function", "cause", "operator")
        self.first_job = len(self.steps)
        self.first_end = self.first_job + len(jobs)
        edges = pl.concat([*self.step_edges(), self.job_edges(blocks), *self.end_edges()], how="diagonal_relaxed")
        self.edges = self.without_cycles(edges.with_columns(pl.col("is_turn", "inferred").fill_null(False)))

    def within_lives(self, waits: pl.DataFrame) -> pl.DataFrame:
        """The waits that end before their thread's last event, and are for a time before that of their source's."""
        lanes = self.lanes.select("lane", last="end")
        waits = waits.join(lanes, on="lane").filter(pl.col("until") <= pl.col("last")).drop("last")
        waits = waits.join(lanes, left_on="source_lane", right_on="lane", how="left")
        return waits.filter(pl.col("source_lane").is_null() | (pl.col("at") <= pl.col("last"))).drop("last")

    def steps_between(self, waits: pl.DataFrame) -> pl.DataFrame:
        """Each `step` with its `scope`, `lane` and `start`, and the time `since` which its thread waited before it."""
        starts = pl.concat(
            [self.lanes.select("lane", since=0, until=0), waits.select("lane", "since", "until")],
            how="vertical_relaxed",
        )
        steps = grouped(starts, ["lane", "until"], since=pl.min("since")).rename({"until": "start"})
        # A wait that ends later can have begun earlier.
        since = pl.max_horizontal(pl.col("since").cum_min(reverse=True), pl.col("start").shift(fill_value=0))
        steps = steps.with_columns(since=since.over("lane")).with_row_index("step")
        return attach(steps, self.lanes.select("lane", "scope"), ["lane"])

    def add_helped_operators(self, events: ScopeEvents) -> None:
        if not self.waits["is_helped"].any():
            return
        is_unowned = (pl.col("operator") == 0) & ~has_cause("untraced")
        times = self.segments.select("lane", time=pl.col("start") % self.width)
        helped = helped_operators(events, self.waits, times)
        self.segments = self.segments.with_columns(operator=pl.when(is_unowned).then(helped).otherwise("operator"))
        helped = helped_operators(events, self.waits, self.jobs.select("lane", time="launch"))
        self.jobs = self.jobs.with_columns(operator=pl.when(is_unowned).then(helped).otherwise("operator"))

    def add_migrations(self, migrations: pl.DataFrame) -> None:
        """Give kernels and gaps the share of their time in which unified memory is `migrating`, and holds them up."""
        self.segments = self.segments.with_columns(migrating=0.0)
        self.jobs = self.jobs.with_columns(migrating=0.0)
        if not len(migrations):
            return

        def on_axis(rows: pl.DataFrame) -> pl.DataFrame:
            return rows.select(pl.col("start", "end") % self.width + pl.col("scope").cast(pl.Int64) * self.width)

        def share(rows: pl.DataFrame, cause: str) -> pl.Expr:
            covered = Coverage(on_axis(migrations)).within(on_axis(rows))
            return pl.when(has_cause(cause)).then(pl.lit(covered) / length().clip(lower_bound=1)).otherwise(0.0)

        gaps = attach(self.segments, self.lanes.select("lane", "scope"), ["lane"])
        self.segments = self.segments.with_columns(migrating=share(gaps, "untraced"))
        self.jobs = self.jobs.with_columns(migrating=share(self.jobs, "kernel"))

    def sources_of(self, waits: pl.DataFrame, *, finished: bool) -> pl.Expr:
        """The node of each `source_job` or `source_lane`. What was `finished` at the start of a step is the last's."""
        points = waits.select(lane="source_lane", at=(pl.col("at") - int(finished)).clip(lower_bound=0))
        steps = last_before(self.steps, "start", points, "at", by="lane")
        return pl.coalesce(pl.col("source_job") + self.first_job, pl.lit(steps)).alias("source")

    def step_edges(self) -> Iterator[pl.DataFrame]:
        yield self.steps.filter(pl.col("start") > 0).select(target="step", source=pl.col("step") - 1, at="since", lag=0)
        targets = last_before(self.steps, "start", self.waits, "until", by="lane")
        lag = (pl.col("until") - pl.col("at")).clip(upper_bound=0)  # where the two clocks disagree
        yield self.waits.select(self.sources_of(self.waits, finished=True), "at", "inferred", target=targets, lag=lag)

    def job_edges(self, blocks: pl.DataFrame) -> pl.DataFrame:
        """A job whose launch was lost, and that waited for no other, follows what a thread last finished."""
        waits = job_waits(self.jobs)
        unexplained = self.jobs.filter(pl.col("call").is_null()).join(waits, on="job", how="anti")
        guessed = with_last(unexplained, "start", blocks, "end", by="scope", source_lane="lane", at="end")
        guessed = guessed.select("job", "source_lane", "at", lag=pl.col("start") - pl.col("at"), inferred=True)
        waits = pl.concat([waits, guessed.drop_nulls("at")], how="diagonal_relaxed")
        source = self.sources_of(waits, finished=False)
        return waits.select(source, "at", "lag", "inferred", "is_turn", target=pl.col("job") + self.first_job)

    def end_edges(self) -> Iterator[pl.DataFrame]:
        """A scope ends with the last of its threads and streams. GPU work that outlasts the window was not awaited."""
        target = pl.col("scope") + self.first_end
        last_steps = last_before(self.steps, "start", self.lanes, "end", by="lane")
        yield self.lanes.select(target=target, source=last_steps, at="end", lag=0)
        stream_tails = self.jobs.filter(is_cut=False).unique("queue", keep="last", maintain_order=True)
        yield stream_tails.select(target=target, source=pl.col("job") + self.first_job, at="end", lag=0)

    @cached_property
    def starts(self) -> Array:
        """When each node started in the recording. The ends of the scopes are at their windows' ends."""
        return np.concatenate([self.steps["start"], self.jobs["start"], self.scopes["duration_ns"]]).astype(np.int64)

    def without_cycles(self, edges: pl.DataFrame) -> pl.DataFrame:
        """The edges that go forward in one order of all nodes. Only times that tie or are out of order lose any."""
        edges = edges.drop_nulls(["source", "target"]).cast({"source": pl.Int64, "target": pl.Int64, "lag": pl.Int64})
        issued = np.concatenate([self.steps["start"], self.jobs["issued"], np.full(len(self.scopes), FOREVER)])

        def comes_first(values: Array) -> tuple[pl.Series, pl.Series]:
            source, target = (pl.Series(values[edges[end].to_numpy()]) for end in ("source", "target"))
            return source < target, source == target

        starts_earlier, starts_together = comes_first(self.starts)
        issued_earlier, issued_together = comes_first(issued)
        by_number = edges["source"] < edges["target"]
        return edges.filter(starts_earlier | (starts_together & (issued_earlier | (issued_together & by_number))))

    def last_scopes(self, scope_ends: Array) -> pl.DataFrame:
        """For each window, its `scope` that ends last, and that `end`."""
        scopes = self.scopes.with_row_index("scope").with_columns(end=scope_ends)
        return scopes.sort("end", descending=True, maintain_order=True).unique("window", keep="first").sort("window")

    @cached_property
    def last_arrivals(self) -> tuple[Array, Array]:
        """For each node, the row of the edge whose wait ended last in the recording, or -1, and when that was."""
        targets = self.edges["target"].to_numpy()
        times = self.edges["at"].to_numpy()
        latest = np.zeros(len(self.starts), np.int64)
        np.maximum.at(latest, targets, times)
        rows = np.full(len(self.starts), -1)
        is_latest = np.flatnonzero(latest[targets] == times)
        rows[targets[is_latest]] = is_latest
        return rows, latest

    def segments_in(self, visits: pl.DataFrame) -> pl.DataFrame:
        """The `segments` of some visits to a `step` that last until `end`, clipped, each with its visit's columns."""
        steps = self.steps.select(pl.col("lane", "start").gather(visits["step"]))
        origin = steps["lane"].cast(pl.Int64) * self.width
        pairs = overlaps(pl.DataFrame({"start": origin + steps["start"], "end": origin + visits["end"]}), self.segments)
        found = self.segments.drop("start", "end")[pairs["right"]].with_columns(segment=pairs["right"])
        return visits.drop("end")[pairs["left"]].hstack(found).hstack(pairs.select(pl.col("start", "end") % self.width))

    def critical_path(self) -> pl.DataFrame:
        """For each window, the chain that ends it: `window scope lane job start end cause operator name_row`.

        The rows add up to the window. One is `inferred` if only the timing shows that the next waited for it.
        """
        edge_rows, latest = self.last_arrivals
        sources = np.append(self.edges["source"].to_numpy(), -1)[edge_rows].tolist()
        last_scopes = self.last_scopes(latest[self.first_end :])
        waiters = []
        scopes: list[int] = []
        for scope in last_scopes["scope"]:
            node = self.first_end + scope
            while node >= 0:
                waiters.append(node)
                node = sources[node]
            scopes += [scope] * (len(waiters) - len(scopes))
        rows = row_numbers(edge_rows[waiters])
        visits = self.edges.select(pl.col("source", "at", "inferred").gather(rows)).with_columns(
            scope=pl.Series(scopes, dtype=pl.UInt32), next_start=pl.Series(self.starts[waiters])
        )
        visits = visits.with_columns(end=pl.min_horizontal(pl.col("at").fill_null(0), "next_start"))
        on_threads = self.segments_in(
            visits.filter(pl.col("source") < self.first_job).select("scope", "end", "inferred", step="source")
        )
        on_gpus = visits.filter(pl.col("source") >= self.first_job).select(
            "scope", "end", "inferred", job=pl.col("source") - self.first_job
        )
        on_gpus = on_gpus.hstack(
            self.jobs.select("start", "cause", "operator", "name_row", "migrating")[on_gpus["job"]]
        )
        traced = pl.concat([on_threads.drop("step", "segment"), on_gpus], how="diagonal_relaxed").filter(length() > 0)
        path = with_gaps(traced, last_scopes)
        return path.with_columns(self.scopes["window"].gather(path["scope"]))


def with_gaps(traced: pl.DataFrame, scopes: pl.DataFrame) -> pl.DataFrame:
    """The parts of a path in order, with a row of `untraced` time wherever none of them runs."""
    stops = scopes.select("scope", start="duration_ns", end="duration_ns")
    rows = pl.concat([traced, stops], how="diagonal_relaxed").sort("scope", "start")
    gaps = rows.select("scope", start=pl.col("end").shift(fill_value=0).over("scope"), end="start")
    gaps = gaps.with_columns(cause=cause_code("untraced"), operator=0, migrating=0.0, inferred=False)
    return pl.concat([rows, gaps], how="diagonal_relaxed").filter(length() > 0).sort("scope", "start")


# ---- Playing it again

MERGED_FROM = 20_000  # jobs in one window, from which runs of them are merged


class Pace(NamedTuple):
    """How long each part of a graph takes in a replay, as a multiple of its recorded time."""

    segments: Array
    jobs: Array
    gaps: float

    def equals(self, other: Pace) -> bool:
        are_parts_equal = np.array_equal(self.segments, other.segments) and np.array_equal(self.jobs, other.jobs)
        return are_parts_equal and self.gaps == other.gaps


class Schedule(NamedTuple):
    """A graph as the numbers that `play` needs. A job that is no part of a unit has the unit -1."""

    earliest: Array  # for each node, when it starts if nothing holds it up
    work: Array
    unit: Array
    need: Array
    is_shared: Array
    turn_lag: Array  # how long it takes to start once its turn has come
    ports: Array  # for each edge, twice its source, and 1 more if it leaves at that source's end
    targets: Array
    delays: Array  # from the source's start or end to its arrival
    edge_rows: Array  # in the graph's `edges`
    nodes: Array  # for each node, which of the graph's it is


class SharedUnit:
    """A unit whose running jobs all slow down by the sum of their needs, where that is over 1."""

    def __init__(self) -> None:
        self.running: list[tuple[float, int, float]] = []  # a heap of: the `progress` at which it ends, node, need
        self.progress = 0.0  # the work that a job which had always been running would have done
        self.load = 0.0
        self.now = 0.0
        self.due = -1.0  # when its next job ends

    def advance(self, now: float) -> None:
        self.progress += (now - self.now) / max(self.load, 1)
        self.now = now

    def admit(self, now: float, node: int, work: float, need: float) -> None:
        self.advance(now)
        heapq.heappush(self.running, (self.progress + work, node, need))
        self.load += need

    def release(self, now: float) -> int:
        self.advance(now)
        _, node, need = heapq.heappop(self.running)
        self.load = self.load - need if self.running else 0.0
        return node

    def next_end(self) -> float:
        self.due = self.now + max(self.running[0][0] - self.progress, 0) * max(self.load, 1)
        return self.due


class Outcome(NamedTuple):
    """When each node of a schedule started and ended, and what it last waited for."""

    starts: list[float]
    ends: list[float]
    last_edges: list[int]  # -1 for none
    turns_after: dict[int, int]  # for a job that queued for its unit, the job before it


def play(schedule: Schedule) -> Outcome:
    """Start each node as soon as its edges have arrived and its unit has room."""
    count = len(schedule.work)
    order = np.argsort(schedule.ports, kind="stable")
    first_edges = np.searchsorted(schedule.ports[order], np.arange(2 * count + 1)).tolist()
    edges, targets, delays = order.tolist(), schedule.targets.tolist(), schedule.delays.tolist()
    work, units, needs = schedule.work.tolist(), schedule.unit.tolist(), schedule.need.tolist()
    is_shared, turn_lags = schedule.is_shared.tolist(), schedule.turn_lag.tolist()
    waiting = np.bincount(schedule.targets, minlength=count)
    outcome = Outcome(schedule.earliest.tolist(), [0.0] * count, [-1] * count, {})
    starts, ends, last_edges, turns_after = outcome
    agenda = sorted((starts[node], node) for node in np.flatnonzero(waiting == 0).tolist())  # ~unit: a job there ends
    missing = waiting.tolist()
    shared_units: dict[int, SharedUnit] = defaultdict(SharedUnit)
    last_jobs: dict[int, int] = {}  # of each unit that runs one at a time

    def leave(port: int, time: float) -> None:
        for edge in edges[first_edges[port] : first_edges[port + 1]]:
            target = targets[edge]
            if time + delays[edge] >= starts[target]:
                starts[target] = time + delays[edge]
                last_edges[target] = edge
            missing[target] -= 1
            if not missing[target]:
                heapq.heappush(agenda, (starts[target], target))

    while agenda:
        now, node = heapq.heappop(agenda)
        if node < 0:
            unit = shared_units[~node]
            if unit.running and now == unit.due:  # otherwise a later arrival has changed that time
                ended = unit.release(now)
                ends[ended] = now
                leave(2 * ended + 1, now)
                if unit.running:
                    heapq.heappush(agenda, (unit.next_end(), node))
        elif is_shared[node]:
            unit = shared_units[units[node]]
            unit.admit(now, node, work[node], needs[node])
            heapq.heappush(agenda, (unit.next_end(), ~units[node]))
            leave(2 * node, now)
        else:
            before = last_jobs.get(units[node])
            if before is not None and ends[before] + turn_lags[node] > now:
                starts[node] = now = ends[before] + turn_lags[node]
                turns_after[node] = before
            if units[node] >= 0:
                last_jobs[units[node]] = node
            ends[node] = now + work[node]
            leave(2 * node, now)
            leave(2 * node + 1, ends[node])
    return outcome


class Replay:
    """Plays a graph at any pace."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.edge_rows = np.flatnonzero(~graph.edges["is_turn"].to_numpy())  # a unit gives its jobs their turns
        edges = graph.edges[self.edge_rows]
        self.sources, self.targets, self.times, self.lags = (
            edges[key].to_numpy() for key in ("source", "target", "at", "lag")
        )
        self.from_step = np.flatnonzero(self.sources < graph.first_job)
        self.from_end = self.times >= self.of_nodes(graph.jobs["end"], FOREVER)[self.sources]
        origins = graph.steps["lane"].to_numpy().astype(np.int64) * graph.width
        self.step_starts = self.among_segments(origins + graph.steps["start"].to_numpy())
        self.departures = self.among_segments(origins[self.sources[self.from_step]] + self.times[self.from_step])
        self.units = self.of_nodes(graph.jobs["unit"].cast(pl.Int64).fill_null(-1), -1)
        self.needs = self.of_nodes(graph.jobs["need"].fill_null(0), 0.0)
        self.is_shared = self.of_nodes(graph.jobs["is_shared"], False)
        self.alone_ns = self.of_nodes(graph.jobs["alone_ns"], 0.0)
        turns = graph.edges.filter("is_turn")
        self.turn_lags = np.zeros(len(graph.starts))
        self.turn_lags[turns["target"].to_numpy()] = turns["lag"].to_numpy()
        has_edges = np.bincount(graph.edges["target"].to_numpy(), minlength=len(graph.starts)) > 0
        self.earliest = np.where(has_edges, 0.0, graph.starts)
        self.earliest[graph.first_end :] = 0
        _, latest = graph.last_arrivals
        last_scopes = graph.last_scopes(latest[graph.first_end :])
        self.last_gaps = (last_scopes["duration_ns"] - last_scopes["end"]).to_numpy()
        self.continues = self.mergeable_jobs()

    def of_nodes(self, of_jobs: pl.Series, otherwise: object) -> Array:
        """A value for each node, from one for each job."""
        before, after = (np.full(len(rows), otherwise) for rows in (self.graph.steps, self.graph.scopes))
        return np.concatenate([before, of_jobs.to_numpy(), after])

    def among_segments(self, places: Array) -> tuple[Array, Array]:
        """For places on the threads' axis, how many segments are over there, and how much of the next one is."""
        segments = self.graph.segments
        finished = np.searchsorted(segments["end"].to_numpy(), places, side="right")
        return finished, np.maximum(places - np.append(segments["start"].to_numpy(), FOREVER)[finished], 0)

    def mergeable_jobs(self) -> Array:
        """For each node, whether it is a job that only continues the one before it, in a window that has very many.

        The two were launched by one step on one stream, and nothing else waits for the first or holds up the second.
        """
        graph = self.graph
        count = len(graph.starts)
        windows = graph.scopes["window"].gather(graph.jobs["scope"]).to_frame()
        is_in_large = self.of_nodes(windows.select(pl.len().over("window") >= MERGED_FROM).to_series(), False)
        launcher = np.full(count, -1)
        launcher[self.targets[self.from_step]] = self.sources[self.from_step]
        follows = np.zeros(count, bool)
        follows[self.targets[self.from_end & (self.targets == self.sources + 1)]] = True
        has_two_edges = np.bincount(self.targets, minlength=count) == 2
        holds_up_one = np.bincount(self.sources, minlength=count) == 1
        are_alike = (launcher == np.roll(launcher, 1)) & (self.units == np.roll(self.units, 1)) & (self.units >= 0)
        return np.asarray(
            is_in_large & follows & has_two_edges & np.roll(holds_up_one, 1) & are_alike & (launcher >= 0)
        )

    def schedule(self, pace: Pace) -> Schedule:
        graph = self.graph
        paces = self.of_nodes(pl.Series(pace.jobs), 1.0)
        work_before = np.append(0, np.cumsum(lengths_of(graph.segments) * pace.segments))
        segment_paces = np.append(pace.segments, 0)

        def work_up_to(finished: Array, into_next: Array) -> Array:
            return np.asarray(work_before[finished] + into_next * segment_paces[finished])

        delays = np.where(self.from_end, 0, (self.times - graph.starts[self.sources]) * paces[self.sources])
        delays[self.from_step] = (
            work_up_to(*self.departures) - work_up_to(*self.step_starts)[self.sources[self.from_step]]
        )
        delays += np.where(self.lags > 0, self.lags * pace.gaps, self.lags)
        schedule = Schedule(
            earliest=self.earliest * pace.gaps,
            work=self.alone_ns * paces,
            unit=self.units,
            need=self.needs,
            is_shared=self.is_shared,
            turn_lag=self.turn_lags * pace.gaps,
            ports=2 * self.sources + self.from_end,
            targets=self.targets,
            delays=delays,
            edge_rows=self.edge_rows,
            nodes=np.arange(len(graph.starts)),
        )
        return merged(schedule, self.continues) if self.continues.any() else schedule

    def run(self, pace: Pace) -> pl.DataFrame:
        """For each `window` and `cause`: the window's time at a pace (`after_ns`), and the cause's `path_ns`."""
        graph = self.graph
        schedule = self.schedule(pace)
        outcome = play(schedule)
        first_end = len(schedule.work) - len(graph.scopes)
        last_scopes = graph.last_scopes(np.array(outcome.starts[first_end:]))
        times = last_scopes.select("window", after_ns=pl.col("end") + self.last_gaps * pace.gaps)

        steps = []  # the scope and the edge of each visit to a step
        jobs = []  # the scope, the node and the time of each visit to a job
        for scope in last_scopes["scope"]:
            node = first_end + scope
            while node in outcome.turns_after or outcome.last_edges[node] >= 0:
                edge = outcome.last_edges[node]
                next_start = outcome.starts[node]
                node = outcome.turns_after.get(node, schedule.ports[edge] // 2)
                if node < graph.first_job:
                    steps.append((scope, schedule.edge_rows[edge]))
                else:
                    jobs.append(
                        (scope, schedule.nodes[node], min(outcome.ends[node], next_start) - outcome.starts[node])
                    )
        visits = pl.DataFrame(steps, {"scope": pl.UInt32, "edge": pl.UInt32}, orient="row")
        visits = graph.edges.select(step="source", end="at")[visits["edge"]].with_columns(visits["scope"])
        on_threads = graph.segments_in(visits).select(
            "scope", "cause", path_ns=length() * pl.lit(pl.Series(pace.segments)).gather("segment")
        )
        on_gpus = pl.DataFrame(jobs, {"scope": pl.UInt32, "node": pl.Int64, "path_ns": pl.Float64}, orient="row")
        on_gpus = on_gpus.select(
            "scope", cause=graph.jobs["cause"].gather(on_gpus["node"] - graph.first_job), path_ns="path_ns"
        )
        path = pl.concat([on_threads, on_gpus.drop_nulls("cause")], how="vertical_relaxed")
        path = (
            path.with_columns(graph.scopes["window"].gather(path["scope"]))
            .group_by("window", "cause")
            .agg(pl.sum("path_ns"))
        )
        return attach(times, path, ["window"])


def merged(schedule: Schedule, continues: Array) -> Schedule:
    """A schedule with two nodes for each run of jobs: its first does all their work, and its last only ends the run.

    That is no earlier than any of them was launched, plus the work still to do then. This is exact for a stream that
    has the GPU to itself. Runs that compete share their unit, since their kernels would take turns.
    """
    is_first = ~continues
    is_last = ~np.append(continues[1:], False)
    firsts = np.flatnonzero(is_first)
    runs = np.cumsum(is_first) - 1
    lasts = np.flatnonzero(is_last)
    is_inner = continues[schedule.targets]
    links = np.flatnonzero(is_inner & (schedule.ports == 2 * schedule.targets - 1))
    launches = np.flatnonzero(is_inner & (schedule.ports != 2 * schedule.targets - 1))
    pauses = schedule.turn_lag * continues
    pauses[schedule.targets[links]] += schedule.delays[links]
    done = np.cumsum(schedule.work + pauses)
    still_to_do = done[lasts][runs] - done + schedule.work

    delays = schedule.delays.copy()
    latest = np.full(len(firsts), -np.inf)
    np.maximum.at(latest, runs[schedule.targets[launches]], delays[launches] + still_to_do[schedule.targets[launches]])
    last_launches = launches[is_last[schedule.targets[launches]]]
    delays[last_launches] = latest[runs[schedule.targets[last_launches]]]
    last_links = links[is_last[schedule.targets[links]]]
    delays[last_links] = 0
    ports = schedule.ports.copy()
    ports[last_links] = 2 * firsts[runs[schedule.targets[last_links]]] + 1

    work = np.zeros(len(continues))
    work[firsts] = np.add.reduceat(schedule.work + pauses, firsts)
    need = np.zeros(len(continues))
    need_of_jobs = np.where(schedule.is_shared, schedule.need, 1)
    need[firsts] = np.add.reduceat(schedule.work * need_of_jobs, firsts) / np.maximum(work[firsts], 1)
    unit = np.where(is_first, schedule.unit, -1)
    is_shared = (unit >= 0) & (schedule.is_shared | np.isin(unit, schedule.unit[continues]))
    nodes = np.flatnonzero(is_first | is_last)
    numbers = np.cumsum(is_first | is_last) - 1
    edges = np.flatnonzero(~is_inner | is_last[schedule.targets])
    return Schedule(
        earliest=schedule.earliest[nodes],
        work=work[nodes],
        unit=unit[nodes],
        need=need[nodes],
        is_shared=is_shared[nodes],
        turn_lag=(schedule.turn_lag * is_first)[nodes],
        ports=2 * numbers[ports[edges] // 2] + ports[edges] % 2,
        targets=numbers[schedule.targets[edges]],
        delays=delays[edges],
        edge_rows=schedule.edge_rows[edges],
        nodes=nodes,
    )


# ==== Analyses ========================================================================================================
# What is costly is `remembered`: it is worked out once for every window, and then filtered by the selection.

# ---- Grouping and summing


def ranked(rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """The rows with the largest first, and otherwise in their order."""
    return rows.sort(key, descending=True, nulls_last=True, maintain_order=True)


def percent(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    """A share that is 0 of nothing, and unknown if either side is."""
    return pl.when(whole > 0).then(part / whole * 100.0).when(whole.is_not_null() & part.is_not_null()).then(0.0)


def rounded(value: pl.Expr) -> pl.Expr:
    return value.round().cast(pl.Int64)


def unknown_integer() -> pl.Expr:
    return pl.lit(None, pl.Int64)


def plain_text(rows: Frame) -> Frame:
    return rows.cast({pl.Categorical: pl.String})


def rows_matching(rows: pl.DataFrame, globs: str, *keys: str) -> pl.DataFrame:
    """The rows in which any of some columns matches the globs."""
    return rows.filter(pl.any_horizontal(pl.col(key).is_in(matching(rows[key].unique(), globs)) for key in keys))


def of_operators(rows: pl.DataFrame, globs: str | None) -> pl.DataFrame:
    """The rows whose `operator` passes `--operator`, or all of them if that was not given."""
    return rows if globs is None else rows_matching(rows, globs, "operator")


def reaching(table: pl.LazyFrame, spans: pl.DataFrame) -> pl.LazyFrame:
    """The intervals that reach into the stretch from the first of some spans to the last."""
    bounds = bounds_of(spans)
    return table.filter(pl.col("end") >= bounds.start, pl.col("start") <= bounds.end)


def unknown_where(rows: pl.DataFrame, unknown: pl.DataFrame, keys: Iterable[str]) -> pl.DataFrame:
    """The rows, with null under some keys in those that match a row of `unknown`."""
    if not len(unknown):
        return rows
    matches = attach(rows.select(unknown.columns), unknown.unique().with_columns(matched=True), unknown.columns)
    return rows.with_columns(pl.when(matches["matched"].is_null()).then(key).alias(key) for key in keys)


FEWEST_SAMPLES = 10  # of a GPU metric, from which their mean is given
# How each rule of a `Measure` is worked out, from the columns that the measure is `of`
AGGREGATES: dict[str, Callable[..., pl.Expr]] = {
    "count": lambda: pl.len().cast(pl.Int64),
    "distinct": lambda key: pl.n_unique(key).cast(pl.Int64),
    "sum": whole_sum,
    "known": lambda key: pl.when((pl.len() == 0) | (pl.col(key).count() > 0)).then(pl.sum(key)),
    "pooled": lambda key: pl.sum(key),
    "max": lambda key: pl.max(key),
    "longest": lambda key, duration="duration_ns": pl.col(key).filter(pl.col(duration) == pl.max(duration)).max(),
    "union": union_length,
}
RATIOS: dict[str, Callable[..., pl.Expr]] = {
    "share": lambda part: percent(pl.col(part), pl.sum(part)),
    "percent": lambda part, whole: percent(pl.col(part), pl.col(whole)),
    "mean": lambda total, count: rounded(pl.col(total) / pl.col(count)),
    "sampled": lambda total, count: pl.when(pl.col(count) >= FEWEST_SAMPLES).then(pl.col(total) / pl.col(count)),
    "rate": lambda amount, time: pl.when(pl.col(time) > 0).then(pl.col(amount) / pl.col(time) * 1e9),
}


def with_ratios(rows: Frame, measures: Iterable[Measure]) -> Frame:
    ratios = [measure for measure in measures if measure.rule in RATIOS]
    return rows.with_columns(RATIOS[measure.rule](*measure.of).alias(measure.key) for measure in ratios)


def summed(events: pl.DataFrame | pl.LazyFrame, by: Sequence[str], measures: Sequence[Measure]) -> pl.DataFrame:
    """A row for each group of events, with its keys and its measures, sorted by the keys."""
    totals = {measure.key: AGGREGATES[measure.rule](*measure.of) for measure in measures if measure.rule in AGGREGATES}
    if by:
        rows = plain_text(events.lazy().group_by(by).agg(**totals)).sort(by, nulls_last=True)
    else:
        rows = events.lazy().select(**totals)
    return with_ratios(rows, measures).select(*by, *measure_keys(*measures)).collect()


def of_sums(measure: Measure) -> Measure:
    """The measure that finds another for several groups, from its values for each."""
    if measure.rule in RATIOS:
        return measure
    if measure.rule == "longest":
        return measure._replace(of=(measure.key, LONGEST.key))
    rule = {"count": "sum", "union": "sum", "distinct": "max"}.get(measure.rule, measure.rule)
    return Measure(measure.key, rule, (measure.key,))


def added_up(
    rows: pl.DataFrame, by: Sequence[str], measures: Sequence[Measure], *, disjoint: bool = False
) -> pl.DataFrame:
    """Rows that `summed` gave, summed again by fewer keys.

    Wall times cannot be added, so they become null, unless the rows are of `disjoint` stretches of time.
    """
    unknown = [unknown_integer().alias(measure.key) for measure in measures if measure.rule == "union" and not disjoint]
    return summed(rows.lazy().with_columns(unknown), by, [of_sums(measure) for measure in measures])


# ---- Means over iterations


def measured_windows(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The windows that stand for each selected query: its warm ones, or those that `--iteration` picks."""
    return trace.select(selection).filter("sound" if selection.iteration else "measured", pl.col("duration_ns") > 0)


def recorded_windows(trace: Trace, selection: Selection, *, on_gpu: bool = False) -> pl.DataFrame:
    """The `measured_windows` whose operators were all recorded. With `on_gpu`, all their GPU work was too."""
    missing = trace.gpu_unknown if on_gpu else trace.outside_recording
    return measured_windows(trace, selection).filter(~in_windows(trace.on_cpu), ~in_windows(missing))


def trusted_windows(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The windows that findings and `--mean` rest on. Those with an unknown GPU are used only if all have one."""
    with_gpu = recorded_windows(trace, selection, on_gpu=True)
    return with_gpu if len(with_gpu) else recorded_windows(trace, selection)


def query_means(
    sums: pl.DataFrame, windows: pl.DataFrame, by: Sequence[str], measures: Sequence[Measure]
) -> pl.DataFrame:
    """For each `query` and group, its measures as means over that query's windows. They are not rounded.

    `sums` has the measures by `window`, `query` and the keys of `by`, or by more. A maximum becomes the mean of each
    window's maximum, so that it never exceeds the mean total beside it.
    """
    keys = unique(["query", *by])
    per_window = added_up(among(sums, windows), unique(["window", *keys]), measures, disjoint=True)
    averaged = [measure.key for measure in measures if measure.rule in ("count", "sum", "known", "union", "max")]
    adding_maxima = [sum_of(measure.key) if measure.rule == "max" else measure for measure in measures]
    totals = added_up(per_window, keys, adding_maxima, disjoint=True)
    averaged_over = [key for key in keys if key in WINDOW]
    counts = attach(totals.select(averaged_over), windows.group_by(averaged_over).len("windows"), averaged_over)
    return totals.with_columns(pl.col(averaged) / counts["windows"])


def in_whole_units(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows with times and sizes rounded. A mean count stays a fraction, as rounding could make it 0."""
    return rows.with_columns(rounded(pl.col(key)) for key in rows.columns if re.search("_ns$|^bytes(?!_per)", key))


def per_pass(sums: pl.DataFrame, windows: pl.DataFrame, by: Sequence[str], measures: Sequence[Measure]) -> pl.DataFrame:
    """Each group's measures for one pass of the suite: the `query_means`, summed over the queries."""
    return in_whole_units(added_up(query_means(sums, windows, by, measures), by, measures, disjoint=True))


def pass_time(windows: pl.DataFrame) -> int:
    """How long one pass takes: each query's mean duration, summed. Parts that are means add up to this."""
    return round(grouped(windows, ["query"], mean=pl.mean("duration_ns"))["mean"].sum())


def time_between_windows(trace: Trace) -> int:
    """How long a report was recording between the first window and the last, and in none."""
    gaps = coverage_of(trace.windows.distinct).gaps
    recordings = [report.bounds for report in trace.reports]
    in_a_report = [(pl.col("start") >= bounds.start) & (pl.col("end") <= bounds.end) for bounds in recordings]
    return int(gaps.filter(pl.any_horizontal(in_a_report)).select(length().sum()).item())


def share_between_windows(trace: Trace) -> float:
    between = time_between_windows(trace)
    return between / max(between + int(by_start(trace.windows.distinct).select(union_length()).item()), 1)


def selected_totals(
    trace: Trace, selection: Selection, sums: pl.DataFrame, by: Sequence[str], measures: Sequence[Measure]
) -> pl.DataFrame:
    """Sums by `window`, as a row for each group of `by`: added over the selected windows, or with `--mean` per pass."""
    sums = trace.windows.named(of_operators(trace.keep(sums, selection), selection.operator))
    if selection.mean:
        return per_pass(sums, trusted_windows(trace, selection), by, measures)
    return added_up(sums, by, measures, disjoint=True)


def by_window(by: Sequence[str]) -> list[str]:
    """The keys of the sums from which `selected_totals` can give rows by some dimensions."""
    return ["window", *sorted(set(by) - {"window", *WINDOW})]


@remembered
def event_sums(trace: Trace, kind: str, keys: Sequence[str], measures: Sequence[Measure]) -> pl.DataFrame:
    """The measures of a kind of event, by some keys."""
    columns = [*keys, *(column for measure in measures if measure.rule in AGGREGATES for column in measure.of)]
    if kind == COPIES.name:
        return summed(only_copies(trace.events(COPIES, [*columns, "direction"])), keys, measures)
    return summed(trace.events(KINDS[kind], columns), keys, measures)


def event_totals(
    trace: Trace, selection: Selection, kind: Kind, by: Sequence[str], measures: Sequence[Measure]
) -> pl.DataFrame:
    """The measures of the selected events of a kind, by some dimensions. None of them may be a union."""
    keys = by_window(by if selection.operator is None else [*by, "operator"])
    return selected_totals(trace, selection, event_sums(trace, kind.name, keys, measures), by, measures)


# ---- Operators

SUMMARY_KEYS = keys_of(
    "query iteration operator count host_time_ns host_pct wall_time_ns wall_pct device_time_ns device_pct"
)
DETAIL_KEYS = ("self_time_ns", *CUDA_SUMS, API_TIME.key)
LAGGING = 1.5  # how much longer than the median of the others a process must work to be called lagging


def with_api_times(trace: Trace, rows: pl.DataFrame, group: Sequence[str]) -> pl.DataFrame:
    """Rows of operators and totals, with the `api_time_ns` of each."""
    if not trace.has_cuda or trace.obstacle(CUDA_CALLS):
        return rows.with_columns(api_time_ns=unknown_integer())
    keys = [*group, "operator"]
    times = event_sums(trace, CUDA_CALLS.name, keys, [API_TIME]).drop_nulls("operator")
    totals = added_up(times.with_columns(operator=pl.lit(TOTAL)), keys, [API_TIME])
    return attach(rows, pl.concat([times, totals]), keys).with_columns(pl.col(API_TIME.key).fill_null(0))


def empty_total(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """The one row of a report with no operators and no windows, as NVIDIA's script gives it."""
    values: Row = dict.fromkeys(rows.columns, 0) | {"operator": TOTAL}
    unknown = [*WINDOW, "process"] if trace.has_cuda else [*WINDOW, "process", *CUDA_SUMS, API_TIME.key]
    return pl.DataFrame([{key: None if key in unknown else value for key, value in values.items()}], rows.schema)


def sums_iterations(selection: Selection) -> bool:
    """Whether `summary` adds up the selected windows: all of them, or with `--by query` those of each query."""
    return selection.total or selection.mean or ("query" in selection.by and "iteration" not in selection.by)


def operator_times(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The rows of `summary`: the SUMMARY_KEYS and DETAIL_KEYS of each operator in each `window`, and then its Total."""
    by = ["process"] if "process" in selection.by else []
    group = ["window", *by]
    rows = trace.windows.named(trace.totals_by(*by))
    rows = trace.keep(rows.drop_nulls("window"), selection)
    rows = with_api_times(trace, rows, group) if selection.detail else rows.with_columns(api_time_ns=0)
    rows = unknown_where(rows, trace.kernels_unknown.select(group), [*CUDA_SUMS, API_TIME.key, "device_time_ns"])
    rows = unknown_where(rows, trace.gpu_unknown.select(group), ["copy_time_ns"])
    if sums_iterations(selection):
        kept = [key for key in WINDOW if key in selection.by]
        every_operator = selection._replace(operator=None)
        rows = selected_totals(trace, every_operator, rows, [*kept, *by, "operator"], [*OPERATOR_MEASURES, API_TIME])
        rows = rows.with_columns(unknown_integer().alias(key) for key in WINDOW if key not in kept)
    if not len(rows) and not trace.windows:
        rows = empty_total(trace, rows)

    def share_of_total(key: str) -> pl.Expr:
        return percent(pl.col(key), pl.col(key).last().over(*WINDOW, *by))

    rows = rows.sort(*WINDOW, *by, pl.col("operator") == TOTAL, "operator").with_columns(
        host_pct=share_of_total("host_time_ns"),
        wall_pct=share_of_total("wall_time_ns"),
        device_pct=share_of_total("device_time_ns"),
    )
    wanted = of_operators(rows, selection.operator)["operator"].unique()
    return rows.filter(pl.col("operator").is_in([*wanted, TOTAL]))


def without_totals(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col("operator") != TOTAL)


def stray_totals(trace: Trace) -> pl.DataFrame:
    """The sum of the operator ranges that miss every window, as one row. Without such ranges there is no row."""
    return trace.totals.filter(pl.col("window").is_null(), operator=TOTAL)


def attributed_ns(trace: Trace) -> int:
    """The time of all kernels that were launched inside an operator."""
    return int(trace.totals.filter(operator=TOTAL)["device_time_ns"].sum())


@remembered
def process_wall_times(trace: Trace) -> pl.DataFrame:
    """The `wall_time_ns` that each `process` spends in operators in each `window`."""
    return summed(trace.operators.drop_nulls("window"), ["window", "process"], [WALL_TIME])


def slowest_processes(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """For each `query`, the `process` that is in operators longest. Its `lag` is that time over the others' median."""
    times = trace.windows.named(among(process_wall_times(trace), windows))
    slowest_first = ranked(added_up(times, ["query", "process"], [WALL_TIME], disjoint=True), WALL_TIME.key)
    lag = pl.first(WALL_TIME.key) / pl.col(WALL_TIME.key).slice(1).median()
    return grouped(slowest_first, ["query"], process=pl.first("process"), lag=lag).drop_nulls("lag")


# ---- Reads and writes

IO_TIMES = {"sum_host": "sum_scan_host_ns", "union_wall": "scan_union_wall_ns", "sum_device": "sum_scan_device_ns"}
IO_KEYS = ("scan_count", "total_bytes", *IO_TIMES.values(), *(f"throughput_bytes_per_ns_{key}" for key in IO_TIMES))
IO_DIMENSIONS = (*WINDOW, "process", "file", "transport", "size")
SCAN_MEASURES = (
    Measure("scan_count", "count"),
    total_time("sum_scan_host_ns"),
    Measure("scan_union_wall_ns", "union", ("start", "end")),
    Measure("sum_scan_device_ns", "sum", ("scan_device_ns",)),
)


def reports_without_bytes(trace: Trace) -> list[str]:
    """The names of the reports that have scans, and no kvikio ranges."""
    silent = [report for report in trace.reports if not report.facts.domains.get(trace.rules.kvikio_domain)]
    return [report.name for report in silent if report.has_any_of(trace.scans["process"].unique())]


@remembered
def scanless_windows(trace: Trace) -> pl.DataFrame:
    """Each `window` that has reads and no scan range, as with a native scan. No time goes with its bytes."""
    reading = trace.transfers.filter(write=False).select("window").drop_nulls().unique()
    return reading.join(trace.scans, on="window", how="anti")


@remembered
def window_reads(trace: Trace) -> pl.DataFrame:
    """Each `window`'s `bytes_read`."""
    sums = summed(trace.transfers.filter(write=False), ["window"], READ_MEASURES)
    read_nothing = pl.col("read_count").is_null() & ~in_windows(trace.outside_recording) & trace.sizes_known()
    rows = attach(trace.windows.distinct.select("window"), sums, ["window"])
    return rows.select("window", bytes_read=pl.when(read_nothing).then(0).otherwise("bytes_read"))


def io_totals(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The one row of plain `io`, with the IO_KEYS."""
    reads = trace.keep(trace.transfers.filter(write=False), selection)
    scans = trace.keep(trace.scans, selection)
    (row,) = summed(scans.with_columns(duration_ns=length()), [], SCAN_MEASURES).to_dicts()
    row["total_bytes"] = summed(reads, [], READ_MEASURES)["bytes_read"].item() if trace.sizes_known() else None
    if row["total_bytes"] is not None and not len(trace.keep(scanless_windows(trace), selection)):
        for name, key in IO_TIMES.items():
            row[f"throughput_bytes_per_ns_{name}"] = row["total_bytes"] / row[key] if row[key] else None
    if len(trace.kernels_unknown.join(scans, on=["window", "process"])):
        row["sum_scan_device_ns"] = row["throughput_bytes_per_ns_sum_device"] = None
    return frame_of([row], IO_KEYS)


def request_size() -> pl.Expr:
    """A request's bytes, rounded up to a power of two."""
    bits = 64 - (pl.col("bytes") - 1).bitwise_leading_zeros().cast(pl.Int64)
    return pl.when(pl.col("bytes") > 0).then(pl.lit(2, pl.Int64).pow(bits.clip(0, 62))).otherwise("bytes")


def with_known_zeros(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """Rows of `io --by` with 0 where no request was seen. That means that none was made only if kvikio was recorded."""
    all_recorded = trace.sizes_known() and not reports_without_bytes(trace)
    was_recorded = pl.coalesce("read_count", "write_count").is_not_null() | all_recorded
    zeros = []
    for write, (count, amount) in ((False, READ_MEASURES), (True, WRITE_MEASURES)):
        none_made = pl.col(count.key).is_null() & was_recorded
        zeros.append(pl.when(none_made).then(0).otherwise(count.key).alias(count.key))
        no_bytes = none_made & trace.sizes_known(write=write)
        zeros.append(pl.when(no_bytes).then(0).otherwise(amount.key).alias(amount.key))
    return rows.with_columns(zeros)


def io_sums(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """The IO_MEASURES of the selected requests and scans, by some dimensions or by `window`."""
    file = trace.pointed_to("file")
    transfers = trace.keep(trace.transfers, selection).with_columns(file, size=request_size())
    if {"transport", "size"}.isdisjoint(by):
        scans = trace.keep(trace.scans, selection).with_columns(file)
    else:  # a scan has these only through its requests
        requests = transfers.select(*by, row="scan_row").unique()
        scans = trace.scans.select("row", "start", "end").join(requests, on="row", maintain_order="left")
    parts = [
        summed(transfers.filter(write=False), by, READ_MEASURES),
        summed(transfers.filter(write=True), by, WRITE_MEASURES),
        summed(scans, by, [SCAN_WALL]),
    ]
    rows = pl.concat(part.select(by) for part in parts).unique().sort(by, nulls_last=True)
    for part in parts:
        rows = attach(rows, part, by)
    rows = with_ratios(with_known_zeros(trace, rows), [READ_RATE])
    untimed = among(transfers.filter(write=False), scanless_windows(trace))
    return unknown_where(rows, plain_text(untimed.select(by).unique()), [READ_RATE.key])


def io_by(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """The rows of `io --by`. Files come slowest first."""
    if selection.mean:
        rows = selected_totals(trace, selection, io_sums(trace, selection, by_window(by)), by, IO_MEASURES)
    else:
        rows = io_sums(trace, selection, by)
    return ranked(rows, SCAN_WALL.key) if "file" in by else rows


# ---- Windows and queries

ITERATION_KEYS = (*WINDOW, "duration_ns", "bytes_read", "spilled_bytes", *SPLIT, "failed", "spill_ns")
QUERY_KEYS = (
    *keys_of("query iterations cold_ns median_ns min_ns max_ns bytes_read top_operator"),
    *SPLIT,
    *keys_of("failed spill_ns spilled_bytes description"),
)


def spills_without_size(spans: pl.DataFrame, sizes: pl.DataFrame) -> pl.DataFrame:
    """The spill ranges that have no mark of their size, in them or in a spill around them."""
    axis = ThreadAxis(pl.concat([spans, sizes]))
    marks = np.sort(axis.place(sizes, "start"))
    outermost = Coverage(axis.spans(spans)).pieces()
    mark_count = np.searchsorted(marks, outermost["end"], side="right") - np.searchsorted(marks, outermost["start"])
    return spans.filter(Coverage(outermost.filter(mark_count == 0)).within(axis.spans(spans)) > 0)


@remembered
def window_spills(trace: Trace) -> pl.DataFrame:
    """Each `window`'s `spill_ns` and `spilled_bytes`, and whether it has spills that are `unsized`."""
    windows = trace.windows.distinct
    spills = trace.windows.locate(trace.table(SPILLS).collect())
    if not len(spills):
        nothing = pl.lit(0 if SHUFFLE_DOMAIN in trace.domains else None, pl.Int64)
        return windows.select("window", spill_ns=nothing, spilled_bytes=nothing, unsized=False)
    spans = spills.filter(is_mark=False)
    sizes = spills.filter("is_mark", pl.col("bytes") > 0)  # a mark of 0 says only that the shuffler spilled nothing
    spill_times = coverage_of(spans).within(windows)
    unsized_times = coverage_of(spills_without_size(spans, sizes)).within(windows)
    spilled = attach(windows, summed(sizes, ["window"], [sum_of("bytes")]), ["window"])["bytes"]
    rows = windows.select("window", spill_ns=spill_times, spilled_bytes=spilled)
    rows = rows.with_columns(pl.col("spilled_bytes").fill_null(pl.when(spill_ns=0).then(0)))
    return rows.with_columns(unsized=pl.col("spilled_bytes").is_null() | (unsized_times > 0))


@remembered
def window_splits(trace: Trace) -> pl.DataFrame:
    """Where each `window`'s wall time went: a column for each part of the SPLIT."""
    windows = trace.windows.distinct
    layers = {
        "kernel_ns": trace.events(KERNELS, ["start", "end"]).collect(),
        "copy_ns": trace.events(COPIES, ["start", "end"]).collect(),
        "planning_ns": trace.labelled([PLANNING_LABEL]),
        "metadata_ns": trace.labelled(METADATA_LABELS),
        "scan_ns": trace.labelled(SCAN_LABELS),
        "operator_ns": trace.domain_ranges.filter(is_operator()),
    }
    parts = split_by_priority(windows, [layers[key] for key in SPLIT if key in layers])
    rows = windows.select("window", **dict(zip(SPLIT, parts, strict=True)))
    has_whole_gpu = ~in_windows(trace.gpu_unknown) & trace.has_cuda
    return rows.with_columns(pl.when(has_whole_gpu | (pl.col(key) > 0)).then(key) for key in ("kernel_ns", "copy_ns"))


def iteration_costs(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The rows of `Trace.select`, with the ITERATION_KEYS and `unsized`."""
    rows = trace.select(selection).with_columns(pl.col("failed").cast(pl.Int64))
    for sums in (window_splits(trace), window_reads(trace), window_spills(trace)):
        rows = attach(rows, sums, ["window"])
    return rows


def top_operators(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """Each `query`'s `top_operator`: the one with the most host time in some windows."""
    times = added_up(among(without_totals(trace.totals), windows), ["query", "operator"], [HOST_TIME])
    return ranked(times, HOST_TIME.key).unique("query", keep="first").select("query", top_operator="operator")


def query_times(windows: pl.DataFrame) -> dict[Query, Row]:
    """For each query of some `iteration_costs`, its iteration counts and its cold and warm durations."""
    times = {}
    for query, iterations in windows.rows_by_key("query", named=True).items():
        samples = [row["duration_ns"] for row in iterations if row["measured"]]
        times[query] = {
            "iterations": len(iterations),
            "failed": sum(row["failed"] for row in iterations),
            "cold_ns": next((row["duration_ns"] for row in iterations if row["sound"] and row["turn"] == 0), None),
            "median_ns": round(warm_median(samples)) if samples else None,
            "min_ns": min(samples, default=None),
            "max_ns": max(samples, default=None),
            "description": iterations[-1]["description"],
        }
    return times


def query_costs(trace: Trace, selection: Selection, windows: pl.DataFrame) -> pl.DataFrame:
    """The QUERY_KEYS of each query, from its `iteration_costs`. One that failed before its first window has a row."""
    samples = windows.filter("measured")
    parts = [sum_of(key) for key in (*SPLIT, "bytes_read", "spill_ns", "spilled_bytes")]
    means = query_means(samples, samples, [], parts).with_columns(rounded(pl.col(measure_keys(*parts))))
    rows = query_times(windows)
    for row in attach(means, top_operators(trace, samples), ["query"]).to_dicts():
        rows[row["query"]] |= row
    recorded = set(trace.windows.distinct["query"])
    never_ran = Counter(failure.query for failure in failures_in(trace, selection) if failure.query not in recorded)
    rows |= {query: {"iterations": 0, "failed": count} for query, count in never_ran.items()}
    return frame_of((row | {"query": query} for query, row in rows.items()), QUERY_KEYS).sort("query")


def failures_in(trace: Trace, selection: Selection) -> list[Failure]:
    queries = picked(selection.query, [failure.query for failure in trace.failures])
    iterations = picked(selection.iteration, [failure.iteration for failure in trace.failures])
    return [
        failure for failure in trace.failures if failure.query in queries and failure.iteration in (None, *iterations)
    ]


# ---- Kernels and copies

KERNEL_DIMENSIONS = (*WINDOW, "process", "device", "stream", "operator", "call", "kernel", "functor")
GRID_KEYS = keys_of("blocks sm_fill_pct alone_pct dram_pct sm_issue_pct")
COPY_DIMENSIONS = (*WINDOW, *keys_of("process device operator direction memory call source target reason"))
NOT_FUNCTORS = (  # the libraries' own machinery, and types of data
    r"(thrust|cub|cuda|std|rmm|numeric)::.*|__nv.*|.*(_view|_span|_t|allocator)|"
    r"void|bool|char|short|int|long|float|double|signed|unsigned|const|volatile|true|false|__int128|T\d+"
)


def outermost_functor(template_arguments: str) -> str | None:
    """Of the names in some template arguments that are the caller's own, the first of the least deeply nested."""
    bracket_or_name = r"[<>]|(?:::)?[A-Za-z_][\w:]*(?: const)? ?\*?"
    depth = 0
    by_depth: dict[int, list[str]] = defaultdict(list)
    for token in map(str.strip, re.findall(bracket_or_name, template_arguments)):
        if token == "<":
            depth += 1
        elif token == ">":
            depth -= 1
        elif re.fullmatch(r"\w[\w:]*", token) and not re.fullmatch(NOT_FUNCTORS, token):  # a pointer is no functor
            *_namespaces, functor = token.removesuffix("::operator").split("::")
            by_depth[depth].append(functor)
    return by_depth[min(by_depth)][0] if by_depth else None


def functor_of(short: str | None, full: str | None) -> str | None:
    """A kernel's name as a person would say it: its short name, or for a generic kernel the functor that it ran."""
    qualified_name, _, arguments = (full or "").partition("<")
    if not (re.fullmatch(GENERIC_KERNEL, short or "") and re.search(r"\b(thrust|cub)::", qualified_name)):
        return short
    arguments = re.sub(r"(<unnamed>|\(anonymous namespace\))::", "", arguments)
    arguments = without_brackets(arguments, r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}", " ")  # parameters, casts and lambdas
    if functor := outermost_functor(arguments):
        return functor
    # Where the caller has no name in it, Thrust's own step says more than the kernel does.
    step = re.search(r"\b\w+_f\b", arguments) or re.search(r"\b\w+Agent\b", arguments)
    return step.group() if step else short


@remembered
def functors(trace: Trace) -> pl.DataFrame:
    """The `functor` of each row of `trace.names`."""
    names = map(functor_of, trace.names["kernel"], trace.names["full_name"])
    return pl.Series("functor", names, pl.String).to_frame()


@remembered
def spoken_kernels(trace: Trace) -> pl.DataFrame:
    """The `name` of each row of `trace.names` in a finding: its functor, or more if that says only "kernel"."""

    def spoken(functor: str | None, full: str | None) -> str | None:
        if not full or not re.fullmatch(UNTELLING_KERNEL, functor or ""):
            return functor
        _, _, arguments = without_brackets(full, r"\([^()]*\)").partition("<")
        return outermost_functor(arguments) or spoken_function(full)

    return pl.Series("name", map(spoken, functors(trace)["functor"], trace.names["full_name"]), pl.String).to_frame()


def pattern_groups(pattern: str | None) -> list[str]:
    """The dimensions that `--pattern` adds."""
    if pattern is None:
        return []
    groups = list(re.compile(pattern).groupindex)
    if not groups:
        raise UsageError(r"--pattern needs named groups, such as '(?P<rule>\w+)'")
    taken = (*KERNEL_DIMENSIONS, *measure_keys(*KERNEL_MEASURES), "name_row")
    for key in groups:
        if key in taken or key.startswith("_"):
            raise UsageError(f"--pattern cannot name a group '{key}'; rename it")
    return groups


def kernel_names(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The names that pass `--kernel`: `name_row kernel functor`, and a column for each group of `--pattern`."""
    names = trace.names.hstack(functors(trace))
    if selection.kernel:
        names = names.with_columns(spoken=spoken_kernels(trace)["name"])
        names = rows_matching(names, selection.kernel, "kernel", "full_name", "functor", "spoken")
    groups = []
    if selection.pattern is not None:
        matches = [re.search(selection.pattern, name or "") for name in names["full_name"]]
        for key in pattern_groups(selection.pattern):
            groups.append(pl.Series(key, [match and match[key] for match in matches], pl.String))
    return names.select(*groups, "name_row", "functor", kernel="full_name" if selection.full_names else "kernel")


def sm_count(trace: Trace) -> pl.Expr:
    """How many SMs an event's GPU has, or null."""
    counts = {number: gpu.sms for number, gpu in trace.gpus.items() if gpu.sms}
    return pl.col("device").replace_strict(counts, default=None, return_dtype=pl.Int64) if counts else unknown_integer()


def known_blocks() -> pl.Expr:
    return pl.when(pl.col("blocks") > 0).then(pl.col("blocks").cast(pl.Int64))


def sole_runners(events: pl.DataFrame) -> tuple[Pieces, Array]:
    """The intervals in which exactly one of some events runs, and that event's `event` number for each."""
    numbers = events["event"].to_numpy().astype(np.int64)
    edges = np.concatenate([events["end"].to_numpy(), events["start"].to_numpy()])
    order = np.argsort(edges, kind="stable")
    edges = edges[order]
    running = np.cumsum(np.repeat([-1, 1], len(numbers))[order])
    sums_of_numbers = np.cumsum(np.concatenate([-numbers, numbers])[order])
    alone = np.flatnonzero((running[:-1] == 1) & (edges[1:] > edges[:-1]))
    return Pieces(edges[alone], edges[alone + 1]), sums_of_numbers[alone]


class Gauge(NamedTuple):
    """What a GPU metric says of one kind of event."""

    key: str
    kind: Kind
    directions: Sequence[str] = ()  # of the copies that it is about
    counts_samples: bool = True  # false for a metric that is only added to another's samples


GAUGES = {
    "dram_read": Gauge("dram", KERNELS),
    "dram_write": Gauge("dram", KERNELS, counts_samples=False),
    "sm_issue": Gauge("sm_issue", KERNELS),
    "pcie_rx": Gauge("pcie", COPIES, ("HtoD", "HtoA", "unified HtoD")),
    "pcie_tx": Gauge("pcie", COPIES, ("DtoH", "AtoH", "unified DtoH")),
}


def has_metrics(trace: Trace) -> bool:
    return any(facts.has_metrics for facts in trace.facts)


@remembered
def hardware_use(trace: Trace, kind: str) -> pl.DataFrame:
    """For each kernel or each copy: its `alone_ns`, and for each of its GAUGES the `_sum` and number of `_samples`.

    A sample is of the whole GPU, so it counts only for a kernel that ran alone, or for the only copy in its direction.
    """
    gauges = {metric: gauge for metric, gauge in GAUGES.items() if gauge.kind.name == kind}
    keys = ["device", "start", "end", *(["direction"] if kind == COPIES.name else [])]
    events = trace.events(KINDS[kind], keys).collect().with_row_index("event")
    alone: dict[tuple[object, Sequence[str]], tuple[Pieces, Array]] = {}
    for directions in unique(gauge.directions for gauge in gauges.values()):
        competing = events.filter(pl.col("direction").is_in(directions)) if directions else events
        alone |= {(device, directions): sole_runners(rows) for (device,), rows in competing.group_by("device")}
    alone_ns = np.zeros(len(events), np.int64)
    for pieces, numbers in alone.values():
        np.add.at(alone_ns, numbers, pieces.ends - pieces.starts)
    names = [f"{gauge.key}_{part}" for gauge in gauges.values() for part in ("sum", "samples")]

    def sum_samples(report: Report, export: Export) -> Arrays:
        sums = {name: np.zeros(len(events), np.int64) for name in names}
        for samples in metric_samples(export, list(gauges)):
            gauge = gauges[samples.metric]
            if found := alone.get((report.gpu_numbers.get(samples.gpu), gauge.directions)):
                pieces, numbers = found
                places = pieces.holding(samples.times + report.offsets["time"])
                owners = numbers[places[places >= 0]]
                np.add.at(sums[f"{gauge.key}_sum"], owners, samples.values[places >= 0])
                np.add.at(sums[f"{gauge.key}_samples"], owners, int(gauge.counts_samples))
        return sums

    rows = pl.DataFrame({"alone_ns": alone_ns}).with_columns(**dict.fromkeys(names, pl.lit(0, pl.Int64)))
    for report in trace.reports:
        if report.facts.has_metrics:
            sums = report.capture.read_again(partial(sum_samples, report))
            rows = rows.with_columns(pl.col(name) + pl.Series(values) for name, values in sums.items())
    return rows


@remembered
def link_sums(trace: Trace, keys: Sequence[str]) -> pl.DataFrame:
    """The COPY_MEASURES and LINK_MEASURES by some keys."""
    copies = trace.events(COPIES, [*keys, "count", "bytes", "duration_ns", "direction"])
    copies = copies.with_columns(hardware_use(trace, COPIES.name).get_columns())
    return summed(only_copies(copies), keys, (*COPY_MEASURES, *LINK_MEASURES))


def only_output_keys(rows: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """Rows less the sums that only served to work out a ratio."""
    return rows.select(key for key in rows.columns if key in by or key in COLUMNS)


def kernel_measures(selection: Selection) -> tuple[Measure, ...]:
    return (*KERNEL_MEASURES, *GRID_MEASURES) if selection.detail else KERNEL_MEASURES


@remembered
def grid_sums(trace: Trace, keys: Sequence[str]) -> pl.DataFrame:
    """The KERNEL_MEASURES and GRID_MEASURES by some keys."""
    kernels = trace.events(KERNELS, [*keys, "device", "duration_ns", "blocks"]).with_columns(blocks=known_blocks())
    filled = pl.col("duration_ns") * (pl.col("blocks") / sm_count(trace)).clip(upper_bound=1)
    kernels = kernels.with_columns(filled_ns=filled, with_grid_ns=pl.col("duration_ns") * filled.is_not_null())
    kernels = kernels.with_columns(hardware_use(trace, KERNELS.name).get_columns())
    return summed(kernels, keys, (*KERNEL_MEASURES, *GRID_MEASURES))


def kernel_sums(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """The kernels that pass the filters, summed by window, operator, call, name and any other dimensions of `by`.

    Names are joined last, when millions of rows have become few.
    """
    keys = ["window", "operator", "call", "name_row", *(key for key in ("process", "device", "stream") if key in by)]
    sums = grid_sums(trace, keys) if selection.detail else event_sums(trace, KERNELS.name, keys, KERNEL_MEASURES)
    sums = of_operators(trace.keep(sums, selection), selection.operator)
    return sums.join(kernel_names(trace, selection), on="name_row")


def kernel_times(trace: Trace, selection: Selection, sums: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """The rows of `kernels` from its `kernel_sums`, the costliest first."""
    rows = selected_totals(trace, selection, sums, by, kernel_measures(selection))
    return only_output_keys(ranked(rows, "device_time_ns"), by)


# ---- CUDA calls

CALL_DIMENSIONS = (*WINDOW, "process", "operator", "call", "kind", "function")


def call_pieces(trace: Trace, calls: pl.DataFrame, *, cut_loading: bool = True) -> pl.DataFrame:
    """CUDA calls as pieces, each with its `count` and `call_ns`. Most calls are one piece.

    A call in which modules were loaded is cut up, and the loading becomes pieces of the kind `load`. The call's count
    of 1 stays with an empty piece of its own kind. `call_ns` is how long the whole call was of the piece's kind.
    """
    calls = calls.with_columns(count=pl.lit(1, pl.Int8), call_ns=length())
    has_loading = (pl.col("load_ns") > 0) & (pl.col("kind") != "load")
    if not cut_loading or not len(to_cut := calls.filter(has_loading)):
        return calls
    loads = trace.table(LOADS).collect()
    axis = ThreadAxis(pl.concat([to_cut.select(loads.columns), loads]))
    loading = Coverage(axis.spans(loads))
    placed = axis.spans(to_cut)
    shift = placed["start"] - pl.col("start")
    on_axis = to_cut.with_columns(*placed, shift=shift, call_ns=length() - pl.col("load_ns"))
    uncounted = on_axis.with_columns(count=pl.lit(0, pl.Int8))
    for_the_count = on_axis.with_columns(end="start")
    not_loading = loading.gaps_in(uncounted).collect()
    while_loading = loading.inverse.gaps_in(uncounted).collect()
    while_loading = while_loading.with_columns(kind=pl.lit("load", pl.Categorical), call_ns="load_ns")
    real_times = pl.col("start", "end") - pl.col("shift")
    pieces = [piece.with_columns(real_times) for piece in (for_the_count, not_loading, while_loading)]
    return pl.concat([calls.filter(~has_loading), *(piece.select(calls.columns) for piece in pieces)])


class GpuUsers(NamedTuple):
    """Processes that use the same GPUs, and when any of those GPUs had work."""

    processes: list[int]
    busy: Coverage


def gpu_users(trace: Trace) -> list[GpuUsers]:
    by_devices: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for process in trace.cuda or [0]:
        by_devices[trace.devices_of(process)].append(process)
    users = []
    for devices, processes in by_devices.items():
        on_these = pl.col("device").is_in(devices) if len(devices) < len(trace.gpus) else pl.lit(True)
        work = pl.concat([trace.table(kind).filter(on_these).select("start", "end") for kind in (KERNELS, COPIES)])
        users.append(GpuUsers(processes, Coverage(work.collect())))
    return users


def call_times_in(users: Sequence[GpuUsers], by: Sequence[str], part: TimeSlice) -> pl.DataFrame:
    """The CALL_MEASURES of the call pieces in one slice of time.

    For the idle time, the GPUs' busy time so far is taken off every timestamp. The union of the calls so shifted is
    their idle time. Where processes use different GPUs, each call is cut to the gaps of its own GPUs instead.
    """
    begins_here = pl.col("start") >= part.start
    clipped = pl.col("start", "end").clip(part.start, part.end)
    calls = part.events["calls"].with_columns(clipped, pl.col("count") * begins_here)
    clock = users[0].busy
    calls = calls.with_columns(
        duration_ns=length(),
        idle_start=calls["start"] - clock.before(calls["start"]),
        idle_end=calls["end"] - clock.before(calls["end"]),
    )
    rows = summed(calls, by, CALL_MEASURES)
    if len(users) == 1:
        return rows
    spans = calls.select(unique([*by, "process", "start", "end"]))
    gaps = (busy.gaps_in(spans.filter(pl.col("process").is_in(processes))) for processes, busy in users)
    idle = pl.concat(some.collect() for some in gaps)
    idle_times = summed(idle.sort("start"), by, [WALL_TIME._replace(key="idle_ns")])
    return rows.with_columns(attach(rows.select(by), idle_times, by)["idle_ns"].fill_null(0))


@remembered
def call_sums(
    trace: Trace, by: Sequence[str], *, windows: list[int] | None = None, operators: str | None = None
) -> pl.DataFrame:
    """All CUDA calls, or those of some windows and operators, summed by some keys. The sums are the CALL_MEASURES.

    `idle_ns` is the part of the wall time in which the caller's GPUs had no work. It is null if that work is unknown.
    """
    keys = unique([*by, "process", "start", "end"])
    if windows is not None or len(trace.gpu_unknown):
        keys = unique([*keys, "window"])
    if operators is not None:
        keys = unique([*keys, "operator"])
    users = gpu_users(trace)
    pieces = []
    for batch in trace.batches(CUDA_CALLS, [*keys, "thread", "kind", "load_ns"]):
        wanted = batch if windows is None else batch.filter(pl.col("window").is_in(windows))
        wanted = of_operators(wanted, operators)
        pieces.append(call_pieces(trace, wanted, cut_loading="kind" in by).select(*keys, "count", "call_ns"))
    calls = by_start(pl.concat(pieces, rechunk=False))
    del pieces  # sorting may have copied them
    by_slice = in_parallel(partial(call_times_in, users, by), time_slices({"calls": calls}))
    rows = added_up(pl.concat(by_slice), by, CALL_MEASURES, disjoint=True)
    if not len(trace.gpu_unknown):
        return rows
    with_unknown_gpu = calls.join(trace.gpu_unknown, on=["window", "process"], how="semi").select(by)
    return unknown_where(rows, plain_text(with_unknown_gpu), ["idle_ns"])


@remembered
def call_extents(trace: Trace) -> pl.DataFrame:
    """For each `window`, the `start` of its first CUDA call and the `end` of its last."""
    return (
        trace.events(CUDA_CALLS, ["window", "start", "end"])
        .group_by("window")
        .agg(pl.min("start"), pl.max("end"))
        .collect()
    )


def call_totals(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """The rows of `api`, the costliest first.

    Wall and idle time are unions. They add up over windows only if the calls of those never run at the same time, and
    never over operators.
    """
    operators = selection.operator
    windows = trace.select(selection)
    if not trace.is_narrowed(selection):  # the calls outside every window lie among the others
        rows = call_sums(trace, by, operators=operators)
    elif not selection.mean and len(open_at_least(among(call_extents(trace), windows), 2)):
        rows = call_sums(trace, by, windows=windows["window"].to_list(), operators=operators)
    else:
        sums = call_sums(trace, by_window(by), operators=operators)
        rows = selected_totals(trace, selection._replace(operator=None), sums, by, CALL_MEASURES)
    return ranked(rows, HOST_TIME.key)


# ---- Memory

POOL = ["device", "memory"]  # the keys of one GPU's memory of one kind
PEAK = ["window", *POOL]
MEMORY_KEYS = keys_of("query iteration device memory peak_bytes peak_ns allocated_bytes allocation_count top_operator")
HOLDER_KEYS = keys_of("query iteration device memory operator held_bytes allocated_bytes")


def allocations_of(trace: Trace) -> pl.DataFrame:
    """Every allocation: `window device memory operator start end bytes`. One that is never freed lasts forever."""
    events = trace.events(ALLOCATIONS, [*PEAK, "operator", "start", "end", "bytes"]).drop_nulls(["bytes", "memory"])
    return plain_text(events.with_columns(pl.col("end").fill_null(FOREVER))).collect()


@remembered
def unmatched_frees(trace: Trace) -> pl.DataFrame:
    """One cell: the number of frees for which no allocation was recorded."""
    return trace.table(ALLOCATIONS).select(pl.col("bytes").null_count()).collect()


def allocation_steps(allocations: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """A row for each allocation and each free, by time: the change that it makes in `bytes` and in `blocks`."""
    allocated = allocations.select(*keys, "start", "bytes", blocks=1)
    freed = allocations.select(*keys, start="end", bytes=-pl.col("bytes"), blocks=-1)
    return pl.concat([allocated, freed]).sort("start")


def memory_levels(allocations: pl.DataFrame) -> pl.DataFrame:
    """How many `bytes` each `device` and `memory` has allocated, from each `start` to its `end`."""
    changes = summed(allocation_steps(allocations, *POOL), [*POOL, "start"], [sum_of("bytes")])
    levels = changes.with_columns(pl.col("bytes").cum_sum().over(POOL), end=pl.col("start").shift(-1).over(POOL))
    return levels.drop_nulls("end").filter(pl.col("bytes") > 0)


def live_at_peaks(allocations: pl.DataFrame, peaks: pl.DataFrame, key: str) -> pl.DataFrame:
    """For each peak and each value of a key, the `held_bytes` and the `blocks` that were live then, if any were.

    Each group has a running total that is looked up at the peaks, so the cost does not grow with what stays live.
    """
    groups = allocations.select(*POOL, key).unique().with_row_index("group")
    steps = allocation_steps(attach(allocations, groups, [*POOL, key]), "group")
    running = steps.with_columns(pl.col("bytes", "blocks").cum_sum().over("group"))
    lookups = peaks.join(groups, on=POOL).sort("peak_ns")
    live = lookups.join_asof(running, left_on="peak_ns", right_on="start", by="group", check_sortedness=False)
    return live.filter(pl.col("blocks") > 0).select(*PEAK, key, "blocks", held_bytes="bytes")


@remembered
def memory_peaks(trace: Trace) -> pl.DataFrame:
    """For each `window`, `device` and `memory`: its `peak_bytes` and `peak_ns`, and the `largest` block live then.

    `largest` is known only where no block of a like size was live too, which is all that finding a pool needs.
    """
    allocations = allocations_of(trace)
    windows = trace.windows.distinct
    levels = memory_levels(allocations)
    pairs = overlaps(windows, levels)
    peaks = (
        levels[pairs["right"]]
        .select(windows["window"].gather(pairs["left"]), *POOL, peak_bytes="bytes", peak_ns=pairs["start"])
        .sort(-pl.col("peak_bytes"), "peak_ns")
        .unique(PEAK, keep="first")
    )
    by_size = live_at_peaks(allocations.with_columns(size=request_size()), peaks, "size")
    return attach(peaks, grouped(by_size.filter(blocks=1), PEAK, largest=pl.max("held_bytes")), PEAK)


@remembered
def memory_holders(trace: Trace) -> pl.DataFrame:
    """For each peak and `operator`, its `held_bytes` and ALLOCATION_MEASURES. Whoever holds most comes first."""
    allocations = allocations_of(trace)
    keys = [*PEAK, "operator"]
    held = live_at_peaks(allocations, memory_peaks(trace), "operator").drop("blocks")
    allocated = summed(allocations.drop_nulls("window"), keys, ALLOCATION_MEASURES)
    return (
        held.join(allocated, on=keys, how="full", coalesce=True, nulls_equal=True)
        .with_columns(pl.col("held_bytes", *measure_keys(*ALLOCATION_MEASURES)).fill_null(0))
        .sort(*PEAK, -pl.col("held_bytes"), -pl.col("allocated_bytes"), "operator", nulls_last=True)
    )


def memory_use(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """The rows of `memory` for some windows: the MEMORY_KEYS, and the `largest` of `memory_peaks`."""
    holders = among(memory_holders(trace), windows)
    top_holders = holders.filter(pl.col("held_bytes") > 0).unique(PEAK, keep="first")
    rows = attach(added_up(holders, PEAK, ALLOCATION_MEASURES), memory_peaks(trace), PEAK)
    rows = attach(rows, top_holders.select(*PEAK, top_operator="operator"), PEAK)
    return trace.windows.named(rows.with_columns(pl.col("peak_bytes").fill_null(0)))


# ---- Idle time

GAP_KEYS = (*WINDOW, "device", "start_ns", "duration_ns", "open_ranges", "next_kernel", "operator", "function")
GAPS_SHOWN = 15  # by default


class GpuWork(NamedTuple):
    """One GPU's work, and the windows in which all of it is known."""

    device: int | None
    windows: pl.DataFrame
    kernels: pl.DataFrame
    copies: pl.DataFrame


def work_by_gpu(trace: Trace, kernel_keys: Sequence[str], copy_keys: Sequence[str]) -> Iterator[GpuWork]:
    """Each GPU's kernels and copies, with their times and some more columns. With no GPU there is one, unknown."""
    kernels = trace.events(KERNELS, ["device", "start", "end", *kernel_keys]).collect()
    copies = trace.events(COPIES, ["device", "start", "end", *copy_keys]).collect()

    def part_of(work: pl.DataFrame, device: int | None) -> pl.DataFrame:
        return (work.filter(device=device) if len(trace.gpus) > 1 else work).drop("device")

    windows = trace.windows.distinct
    if not trace.gpus:
        yield GpuWork(None, windows.clear(), part_of(kernels, None), part_of(copies, None))
    for device in trace.gpus:
        unknown = trace.gpu_unknown.filter(pl.col("process").is_in(trace.users_of(device)))
        yield GpuWork(device, windows.filter(~in_windows(unknown)), part_of(kernels, device), part_of(copies, device))


@remembered
def busy_times(trace: Trace) -> pl.DataFrame:
    """For each `window` and `device`, its `duration_ns`, `busy_ns` and `idle_ns`."""
    parts = []
    for gpu in work_by_gpu(trace, (), ()):
        *_, idle = split_by_priority(gpu.windows, [gpu.kernels, gpu.copies])
        rows = trace.windows.distinct.select("window", "duration_ns", device=pl.lit(gpu.device, pl.Int64))
        parts.append(attach(rows, gpu.windows.select("window", idle_ns=idle), ["window"]))
    return pl.concat(parts).with_columns(busy_ns=pl.col("duration_ns") - pl.col("idle_ns"))


def gaps_of(gpu: GpuWork) -> pl.DataFrame:
    """One GPU's rows of `idle_gaps`. They are the gaps between kernels, inside the gaps between copies."""
    runs_to_the_end = pl.col("overrun") >= 0
    without_copies = (
        Coverage(gpu.copies)
        .gaps_in(gpu.windows.select("window", "start", "end"))
        .select("window", "start", "end", copy_operator_row="operator_row", copies_are_over=runs_to_the_end)
        .collect()
    )
    trailing = pl.col("copies_are_over") & runs_to_the_end
    ended_by_copy = pl.col("overrun") > 0
    operator_row = pl.when(trailing).then(None).when(ended_by_copy).then("copy_operator_row").otherwise("operator_row")
    gaps = Coverage(gpu.kernels).gaps_in(without_copies)
    described = {"device": pl.lit(gpu.device, pl.Int64), "trailing": trailing, "operator_row": operator_row}
    return gaps.select("window", "start", "end", "name_row", **described).collect()


def idle_gaps(trace: Trace) -> pl.DataFrame:
    """Every GPU's gaps, clipped to the windows: `window device start end duration_ns`, and more.

    `name_row` is that of the next kernel. A gap is `trailing` if its window ends before it does. The others have the
    `operator_row` of the work that ended them.
    """
    gpus = work_by_gpu(trace, ["operator_row", "name_row"], ["operator_row"])
    return pl.concat(map(gaps_of, gpus)).with_columns(duration_ns=length())


@remembered
def gap_sums(trace: Trace) -> pl.DataFrame:
    """The GAP_MEASURES by `window`, `device` and `operator`, and the `trailing_ns` and `in_scan_ns` of the unowned."""
    gaps = idle_gaps(trace)
    keys = ["window", "device", "operator"]
    sums = summed(gaps.lazy().with_columns(trace.pointed_to("operator")), keys, GAP_MEASURES)
    unowned = gaps.filter(pl.col("operator_row").is_null())
    unowned = unowned.with_columns(
        operator=pl.lit(None, pl.String),
        trailing_ns=pl.col("duration_ns") * pl.col("trailing"),
        in_scan_ns=coverage_of(trace.scans).within(unowned),
    )
    return attach(sums, summed(unowned, keys, [sum_of("trailing_ns"), sum_of("in_scan_ns")]), keys)


def longest_first(gaps: pl.DataFrame) -> pl.DataFrame:
    return gaps.sort(-pl.col("duration_ns"), "start", "device", "window")


def named_gaps(trace: Trace, gaps: pl.DataFrame) -> pl.DataFrame:
    """Some `idle_gaps`, with those of the GAP_KEYS that are cheap to find."""
    operator = trace.pointed_to("operator").cast(pl.String)
    return trace.windows.named(gaps).with_columns(operator, start_ns="start", next_kernel=trace.column("kernel"))


def short_label() -> pl.Expr:
    """A label, with a whole C++ signature of kvikio's or rapidsmpf's cut down to its `Class::method`."""
    return pl.coalesce(pl.col("label").str.extract(r"(?:kvikio|rapidsmpf)::([\w:]+)\("), "label")


def labels_filling(trace: Trace, gaps: pl.DataFrame, spans: pl.DataFrame, least_share: float, most: int) -> pl.Series:
    """For each gap, as text, the labels of the spans that fill a share of it, the longest first.

    Spans of processes that use only other GPUs do not count, and threads in the same thing count once.
    """
    texts = pl.repeat(None, len(gaps), dtype=pl.String, eager=True)
    for (device,), device_gaps in gaps.with_row_index("gap").group_by("device"):
        others = [process for process in trace.cuda if device not in trace.devices_of(process)]
        nearby = reaching(spans.lazy(), device_gaps).filter(~pl.col("process").is_in(others)).collect().sort("start")
        nearby = nearby.with_columns(start=pl.max_horizontal("start", pl.col("end").cum_max().shift().over("label")))
        pairs = overlaps(device_gaps, nearby)
        pairs = pairs.with_columns(label=nearby["label"].gather(pairs["right"]))
        filled = plain_text(pairs.group_by("left", "label").agg(filled_ns=length().sum()))
        filled = filled.filter(pl.col("filled_ns") / device_gaps["duration_ns"].gather(filled["left"]) >= least_share)
        labels = filled.sort("left", -pl.col("filled_ns"), "label").group_by("left").agg(pl.col("label").head(most))
        texts.scatter(device_gaps["gap"].gather(labels["left"]), labels["label"].list.join(", "))
    return texts


def open_ranges_in(trace: Trace, gaps: pl.DataFrame) -> pl.Series:
    """Each gap's `open_ranges`. Gaps between the same two edges of ranges have one answer, which is found once."""
    is_telling = pl.col("role").is_in(["operator", "call"]) | (pl.col("label") == PLANNING_LABEL)
    ranges = reaching(trace.table(RANGES).filter(is_telling), gaps)
    spans = ranges.select("process", "start", "end", label=short_label().cast(pl.Categorical)).collect()
    edges = pl.concat([spans["start"], spans["end"]]).sort()
    first_edge = edges.search_sorted(gaps["start"], side="right")
    holds_an_edge = first_edge != edges.search_sorted(gaps["end"], side="left")
    gaps = gaps.with_columns(first_edge=first_edge, unshared=pl.when(holds_an_edge).then(pl.int_range(pl.len())))
    key = ["device", "first_edge", "unshared"]
    distinct = gaps.unique(key)
    answers = distinct.select(*key, open_ranges=labels_filling(trace, distinct, spans, NEGLIGIBLE, most=4))
    return attach(gaps.select(key), answers, key)["open_ranges"]


def described_gaps(trace: Trace, gaps: pl.DataFrame, *, with_calls: bool) -> pl.DataFrame:
    """Some `named_gaps`, with the `open_ranges` and, if the CUDA calls can be read, the `function` of each."""
    spans = gaps.select("device", "start", "end", "duration_ns")
    gaps = gaps.with_columns(open_ranges_in(trace, spans), function=pl.lit(None, pl.String))
    if not with_calls:
        return gaps
    idle = coverage_of(spans)
    batches = trace.batches(CUDA_CALLS, ["process", "start", "end", "function"])
    calls = pl.concat(batch.filter(idle.within(batch) > 0) for batch in batches).rename({"function": "label"})
    return gaps.with_columns(function=labels_filling(trace, spans, calls, least_share=0.5, most=1))


def in_order_of_key(gaps: pl.DataFrame, key: str, descending: bool) -> pl.DataFrame:
    """Gaps in the order of one of their keys, and otherwise longest first."""
    return longest_first(gaps).sort(key, descending=descending, nulls_last=True, maintain_order=True)


@remembered
def first_gaps(trace: Trace, key: str, descending: bool, *, count: int, with_calls: bool) -> pl.DataFrame:
    """Each `window`'s first gaps in the order of a key, described, each with how many gaps are `in_window`.

    Describing a gap is costly, so it is done last, unless the order rests on it.
    """
    gaps = idle_gaps(trace).with_columns(start_ns="start", in_window=pl.len().over("window"))
    if key in gaps:  # there is about one gap for each kernel, so sort only those that can be among the first
        first = pl.col(key).top_k(count).min() if descending else pl.col(key).bottom_k(count).max()
        limit = first.over("window")
        gaps = gaps.filter(pl.col(key) >= limit if descending else pl.col(key) <= limit)
    gaps = named_gaps(trace, gaps)
    is_described = key not in gaps
    if is_described:
        gaps = described_gaps(trace, gaps, with_calls=with_calls)
    gaps = in_order_of_key(gaps, key, descending).filter(pl.int_range(pl.len()).over("window") < count)
    return (gaps if is_described else described_gaps(trace, gaps, with_calls=with_calls)).drop(WINDOW)


# ---- Causes: which one each thread and GPU has


def range_cause(rules: Rules) -> pl.Expr:
    """The code of a range's cause, or null. ExecuteIR has NO_CAUSE, also where --exclude makes it an operator."""
    tests = [pl.when(cause.in_range(rules)).then(cause_code(name)) for name, cause in CAUSES.items() if cause.in_range]
    return pl.coalesce(*tests, pl.when(is_operator()).then(cause_code(NO_CAUSE)))


def call_cause() -> pl.Expr:
    """The code of a CUDA call's cause. The calls of no cause's kind are those that wait."""
    tests = [pl.when(kind=CAUSES[name].call_kind).then(cause_code(name)) for name in CALL_CAUSES]
    return pl.coalesce(*tests, cause_code(WAITING))


def copy_cause() -> pl.Expr:
    return (
        pl.when(pl.col("direction").str.starts_with("unified"))
        .then(cause_code("migration"))
        .otherwise(cause_code("copy"))
    )


def innermost_operators(ranges: pl.DataFrame, axis: ThreadAxis, points: Array) -> Array:
    """The number of the innermost operator at each point, or 0. The ranges come first on the axis, in their order."""
    numbers = ranges["operator"].to_numpy()
    return np.asarray(np.append(numbers, 0)[axis.innermost(numbers > 0, points)], np.int32)


def thread_causes(ranges: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Each thread's time in stretches of one cause and one operator: `process thread start end cause operator`."""
    ranges = ranges.sort("process", "thread", "row")
    spans = pl.concat(events.select("process", "thread", "start", "end", "cause") for events in (ranges, calls))
    axis = ThreadAxis(spans)
    edges, places = np.unique(np.concatenate([axis.start, axis.end]), return_inverse=True)
    opens_at, closes_at = np.split(places, 2)
    cause_of_span = spans["cause"].to_numpy()
    cause_from_edge = np.full(len(edges), CAUSE_CODES[NO_CAUSE], np.int8)
    for code in spans["cause"].unique().sort(descending=True):  # the one that wins is written last
        opened = np.bincount(opens_at[cause_of_span == code], minlength=len(edges))
        closed = np.bincount(closes_at[cause_of_span == code], minlength=len(edges))
        cause_from_edge[np.cumsum(opened - closed) > 0] = code
    kept = np.flatnonzero((cause_from_edge != CAUSE_CODES[NO_CAUSE]) & (cause_from_edge != CAUSE_CODES[WAITING]))
    stretches = axis.events_between(edges[kept], edges[kept + 1])
    return stretches.with_columns(cause=cause_from_edge[kept], operator=innermost_operators(ranges, axis, edges[kept]))


@remembered
def working_extents(trace: Trace) -> pl.DataFrame:
    tables = [trace.operators.lazy(), trace.table(KERNELS), trace.table(COPIES)]
    return pl.concat([table.select(pl.min("start"), pl.max("end")) for table in tables]).drop_nulls().collect()


def working_stretch(trace: Trace) -> Bounds:
    """From the first operator or GPU work to the last. With neither, it is the whole capture."""
    extents = working_extents(trace)
    return bounds_of(extents) if len(extents) else trace.bounds


@remembered
def gpu_burst(trace: Trace) -> pl.DataFrame:
    """The `start` and `end` of the shortest stretch that holds 95% of the time of the kernels. Without any, no row."""
    kernels = by_start(trace.events(KERNELS, ["start", "end"]).collect())
    times = kernels["end"] - kernels["start"]
    time_before = times.cum_sum() - times
    last_needed = times.cum_sum().search_sorted(time_before + round(0.95 * int(times.sum())))
    ends = pl.concat([kernels["end"].cum_max(), pl.Series([FOREVER])]).gather(last_needed)
    return kernels.with_columns(end=ends).sort(length()).head(1)


# ---- Causes: the events behind each

EVIDENCE_KEYS = ["window", "cause", "operator", "noun", "name"]
# OS calls in which a thread only sleeps until it has something to do
IDLE_WAITS = r"^(p?poll|p?select|epoll_p?wait|pthread_cond_\w*wait|sem_\w*wait|futex|\w*sleep|accept4?|sigtimedwait)$"
HOST_KINDS = (CPU_SAMPLES, OS_CALLS, PROFILER_WORK)  # what says which host code ran


def with_files_and_transports(trace: Trace, scans: pl.DataFrame) -> pl.DataFrame:
    """Scans with their `file`, the `bytes` that they read, and the `transport` of their reads or else of their path."""
    reads = trace.transfers.filter(write=False)
    by_scan = reads.group_by(row="scan_row").agg(pl.sum("bytes"), pl.max("transport"))
    scans = attach(scans, by_scan, ["row"]).with_columns(trace.pointed_to("file").cast(pl.String))
    by_path = pl.when(pl.col("file").str.contains(REMOTE_PATH)).then(pl.lit("remote"))
    return scans.with_columns(pl.col("bytes").fill_null(0), transport=pl.coalesce("transport", by_path))


def evidence_of(events: pl.DataFrame, noun: str, name: pl.Expr) -> pl.DataFrame:
    """Some events summed by `window cause operator noun name thread_key`: `count time_ns max_ns`, and more.

    Those are the EVIDENCE_MEASURES. One that the events have no column for is 0.
    """
    defaults = {column: pl.lit(0, pl.Int64) for measure in EVIDENCE_MEASURES for column in measure.of}
    defaults |= {"count": pl.lit(1, pl.Int64), "duration_ns": length()}
    lacking = {column: value for column, value in defaults.items() if column not in events}
    thread_key = ThreadAxis.thread_key() if "thread" in events else pl.lit(-1, pl.Int64)
    filled = events.lazy().with_columns(**lacking, name=name, thread_key=thread_key)
    sums = summed(filled, ["window", "cause", "operator", "name", "thread_key"], EVIDENCE_MEASURES)
    return sums.with_columns(pl.col("operator").cast(pl.Int32), noun=pl.lit(noun))


STARTUP_CALL_NS = 100 * MS  # a first CUDA call that takes longer is CUDA starting up
ONLY_ASKS = r"^cu(da)?(Module|Device|Driver|Runtime)?Get"  # such a call needs no context, and does not count as first


@remembered
def startup_calls(trace: Trace) -> pl.DataFrame:
    """The `process`, `thread`, `start` and `end` of each call in which CUDA started up."""
    calls = trace.table(CUDA_CALLS).select("process", "thread", "start", "end", "function")
    is_long = length() > STARTUP_CALL_NS
    long_calls = calls.filter(is_long).collect()
    if not len(long_calls):
        return long_calls.drop("function")
    counts = calls.filter(is_long | ~is_function(ONLY_ASKS))
    firsts = counts.group_by("process").agg(pl.min("start")).collect()
    return long_calls.join(firsts, on=["process", "start"], how="semi").drop("function")


def time_without_startup(trace: Trace) -> int:
    """The length of the `working_stretch`, less that of the `startup_calls` in it."""
    stretch = working_stretch(trace)
    if trace.obstacle(CUDA_CALLS):
        return stretch.duration
    return stretch.duration - int(coverage_of(startup_calls(trace)).within(pl.DataFrame([stretch._asdict()])).item())


class CauseCoder:
    """Gives a run's events the code of their `cause` and the number of their `operator`.

    Operators are numbered from 1, and 0 is none.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.operator_names = trace.operators["operator"].unique().sort()
        numbers = self.operator_names.search_sorted(trace.operators["operator"]) + 1
        self.operator_numbers = trace.by_range(trace.operators, pl.lit(numbers).cast(pl.Int32))
        spills = trace.table(RANGES).filter("is_spill", ~pl.col("crossed")).collect()
        self.spills = ThreadAxis(spills.sort("process", "thread", "row"))
        self.startup = startup_calls(trace)

    def operator_at(self, row: str) -> pl.Expr:
        return pl.lit(self.operator_numbers).gather(pl.col(row)).fill_null(0).alias("operator")

    def operator_name(self, number: pl.Expr) -> pl.Expr:
        return pl.lit(self.operator_names.clear(1).append(self.operator_names)).gather(number)

    def with_cause(self, events: pl.DataFrame, anchor: str, cause: pl.Expr) -> pl.DataFrame:
        """The events with their `cause` and `operator`. All that begins in a spill is part of it, except a wait."""
        if len(self.spills.start):
            spilling = pl.lit(pl.Series(self.spills.holds(events, anchor))) & (cause != CAUSE_CODES[WAITING])
            cause = pl.when(spilling).then(cause_code("spill")).otherwise(cause)
        return events.with_columns(self.operator_at("operator_row"), cause=cause)

    def coded_ranges(self, during: Bounds | None = None) -> pl.LazyFrame:
        """The ranges that have a cause. Only an operator has an `operator`."""
        ranges = self.trace.table(RANGES, during).filter(~pl.col("crossed"))
        return ranges.with_columns(self.operator_at("row"), cause=range_cause(self.trace.rules)).drop_nulls("cause")

    def coded_calls(self, calls: pl.DataFrame) -> pl.DataFrame:
        """The `call_pieces` of some CUDA calls."""
        pieces = self.with_cause(call_pieces(self.trace, calls), "start", call_cause())
        if not len(self.startup):
            return pieces
        starting_up = pl.Series(ThreadAxis(self.startup.sort("process")).holds(pieces, "start"))
        return pieces.with_columns(cause=pl.when(starting_up).then(cause_code("startup")).otherwise("cause"))


class CauseEvents(CauseCoder):
    """All of a run's ranges, CUDA calls and GPU work, each with its `cause` and its `operator`.

    Making this also sums the `evidence`, while names are at hand, and keeps only the few columns that `thread_causes`
    and `active_times` need.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.stretch = working_stretch(trace) if trace.is_whole_capture else None
        self.evidence: list[pl.DataFrame] = []
        self.unexplained_calls: list[pl.DataFrame] = []  # waits, and calls during start-up or shut-down
        self.running: dict[int, Coverage] = {}
        self.ranges = self.read_ranges()
        self.kernels = self.read_kernels()
        self.copies = self.read_copies()
        self.calls = self.read_calls()

    def after_startup(self, events: pl.DataFrame) -> pl.DataFrame:
        """Host events, less their `startup_ns` outside the working stretch. One that is all outside has no count."""
        if self.stretch is None:
            return events
        inside = pl.col("end").clip(*self.stretch) - pl.col("start").clip(*self.stretch)
        is_outside = (pl.col("end") < self.stretch.start) | (pl.col("start") > self.stretch.end)
        count = pl.col("count") if "count" in events else pl.lit(1)
        return events.with_columns(duration_ns=inside, startup_ns=length() - inside, count=count * ~is_outside)

    def kernels_running(self, process: int) -> Coverage:
        if process not in self.running:
            kernels = self.kernels.lazy().filter(process=process).select("start", "end")
            self.running[process] = Coverage(kernels.collect())
        return self.running[process]

    def read_ranges(self) -> pl.DataFrame:
        """The ranges that have a cause: `row process thread start end cause operator`. It adds to the evidence."""
        trace = self.trace
        columns = ["row", "process", "thread", "start", "end", "cause"]
        ranges = self.coded_ranges().select(*columns, "operator", "domain", "label", "file_row")
        in_order = ranges.collect().sort("process", "thread", "row")
        axis = ThreadAxis(in_order)
        located = trace.windows.locate(in_order).with_columns(operator=innermost_operators(in_order, axis, axis.start))
        located = self.after_startup(located)
        self.evidence.append(evidence_of(located.filter(~is_scan(trace.rules)), "range", short_label()))
        self.add_scan_evidence(located.filter(is_scan(trace.rules)))
        return in_order.select(*columns, "operator").sort("start")

    def add_scan_evidence(self, scans: pl.DataFrame) -> None:
        """Add the scans to the evidence twice, by their file and by their transport, and then kvikio's writes."""
        scans = with_files_and_transports(self.trace, scans)
        self.evidence.append(evidence_of(scans.drop_nulls("file"), "file", pl.col("file")))
        self.evidence.append(evidence_of(scans, "scan", pl.col("transport")))
        writes = self.trace.transfers.filter(write=True).with_columns(pl.col("bytes").fill_null(0))
        writes = writes.with_columns(self.operator_at("operator_row"), cause=cause_code("scan"))
        self.evidence.append(evidence_of(writes, "write", pl.col("transport")))

    def read_kernels(self) -> pl.DataFrame:
        """The kernels: `process device start end cause operator`, by start. They are added to the evidence too.

        There, a launch with fewer blocks than its GPU has SMs counts both as a `kernel` and as a `small kernel`.
        """
        functor = pl.lit(spoken_kernels(self.trace)["name"].cast(pl.Categorical)).gather(pl.col("name_row"))
        columns = ["process", "device", "start", "end"]
        parts = []
        for_evidence = ["thread", "launch", "operator_row", "window", "name_row", "blocks"]
        for batch in self.trace.batches(KERNELS, columns + for_evidence):
            kernels = self.with_cause(batch, "launch", cause_code("kernel")).drop("thread")
            with_sizes = kernels.with_columns(blocks=known_blocks(), sms=sm_count(self.trace))
            small = with_sizes.filter(pl.col("blocks") < pl.col("sms"))
            self.evidence.append(evidence_of(kernels.drop("blocks"), "kernel", functor))
            self.evidence.append(evidence_of(small, "small kernel", functor))
            parts.append(kernels.select(*columns, "cause", "operator"))
        return by_start(pl.concat(parts))

    def read_copies(self) -> pl.DataFrame:
        """The copies and memsets, in the form of `read_kernels`. It adds to the evidence, and sets `read_backs`."""
        keys = "process thread device start end launch operator_row window direction memory reason bytes count"
        copies = self.with_cause(self.trace.events(COPIES, keys.split()).collect(), "launch", copy_cause())
        name = pl.concat_str("direction", pl.coalesce("reason", "memory"), separator=", ", ignore_nulls=True)
        for (process,), process_copies in copies.drop("thread").group_by("process"):
            exposed = length() - self.kernels_running(process).within(process_copies)
            self.evidence.append(evidence_of(process_copies.with_columns(exposed_ns=exposed), "copy", name))
        to_host = copies.filter(pl.col("direction").is_in(["DtoH", "AtoH"]), pl.col("thread").is_not_null())
        self.read_backs = to_host.select("process", "thread", "launch", transfer_start="start").sort("launch")
        return by_start(copies.select("process", "device", "start", "end", "cause", "operator"))

    def read_back_waits(self, calls: pl.DataFrame) -> pl.DataFrame:
        """The parts of some calls in which a copy to the host has not begun, as a kernel of its process is running."""
        copying = calls.filter(kind="copy").sort("start")
        with_transfers = copying.join_asof(
            self.read_backs,
            left_on="start",
            right_on="launch",
            by=["process", "thread"],
            strategy="forward",
            check_sortedness=False,
        )
        reading_back = with_transfers.filter(pl.col("launch") < pl.col("end"))
        until_transfer = pl.min_horizontal("end", "transfer_start")
        before_transfer = reading_back.with_columns(end=until_transfer).select(calls.columns)
        waits = [
            self.kernels_running(process).inverse.gaps_in(spans).select(calls.columns).collect()
            for (process,), spans in before_transfer.group_by("process")
        ]
        return pl.concat([calls.clear(), *waits]).with_columns(cause=cause_code(WAITING))

    def read_calls(self) -> pl.DataFrame:
        """The CUDA calls: `process thread start end cause`, by start. It adds to the evidence."""
        columns = ["process", "thread", "start", "end"]
        parts = []
        for_evidence = ["operator_row", "window", "function", "kind", "load_ns"]
        for batch in self.trace.batches(CUDA_CALLS, columns + for_evidence):
            calls = self.coded_calls(batch).with_row_index("piece")
            waits = self.read_back_waits(calls)
            self.add_call_evidence(calls, waits)
            parts += [part.select(*columns, "cause") for part in (calls, waits)]
            unexplained = has_cause(WAITING)
            if self.stretch:
                unexplained |= (pl.col("start") < self.stretch.start) | (pl.col("end") > self.stretch.end)
            self.unexplained_calls.append(calls.filter(unexplained).select(*columns, "operator", name="function"))
        return by_start(pl.concat(parts))

    def add_call_evidence(self, calls: pl.DataFrame, waits: pl.DataFrame) -> None:
        waited = sums_by(waits["piece"].to_numpy(), lengths_of(waits), len(calls))
        calls = calls.with_columns(waited_ns=waited, duration_ns=length())
        calls = self.after_startup(calls.filter(~has_cause(WAITING)))
        calls = calls.with_columns((pl.col("duration_ns") - pl.col("waited_ns")).clip(lower_bound=0))
        is_loading = (pl.col("kind") == "load") & (pl.col("count") == 0) & (pl.col("duration_ns") > 0)
        self.evidence.append(evidence_of(calls.filter(~is_loading), "call", pl.col("function")))
        self.evidence.append(evidence_of(calls.filter(is_loading), "loading", pl.col("function")))

    def host_activity(self, kinds: Sequence[str]) -> pl.DataFrame:
        """What can explain host, untraced and start-up time: `process thread start end operator noun name`, by start.

        `kinds` names those of HOST_KINDS that can be read. A CPU sample lasts 1 ns.
        """
        trace = self.trace
        place = ["process", "thread", "start", "end"]
        parts = [pl.concat(self.unexplained_calls).lazy().with_columns(noun=pl.lit("call"))]

        def add(events: pl.LazyFrame, noun: str, name: pl.Expr) -> None:
            parts.append(events.select(*place, self.operator_at("operator_row"), name=name, noun=pl.lit(noun)))

        if CPU_SAMPLES.name in kinds:
            samples = plain_text(trace.table(CPU_SAMPLES)).with_columns(start="time", end=pl.col("time") + 1)
            has_symbol = ~pl.col("function").str.starts_with("(no symbol")
            function_and_module = pl.format("{} ({})", "function", spoken_module())
            add(samples, "sample", pl.when(has_symbol).then(function_and_module).otherwise(spoken_module()))
        if OS_CALLS.name in kinds:
            add(trace.table(OS_CALLS), "os call", pl.col("function"))
        if PROFILER_WORK.name in kinds:
            add(trace.table(PROFILER_WORK), "profiler", pl.lit("profiler"))
        if trace.domains[GIL_DOMAIN]:
            holds = trace.table(RANGES).filter(has_label(GIL_DOMAIN, GIL_HOLD_LABEL)).select(place).collect()
            in_order = self.ranges.sort("process", "thread", "row")
            axis = ThreadAxis(in_order)
            middles = axis.place(holds.with_columns(middle=pl.col("start") + length() // 2), "middle")
            holds = holds.with_columns(operator=innermost_operators(in_order, axis, middles))
            holder = pl.coalesce(self.operator_name(pl.col("operator")), pl.format("thread {}", "thread"))
            parts.append(holds.lazy().with_columns(name=holder, noun=pl.lit("gil holder")))
        activity = pl.concat([part.with_columns(pl.col("name").cast(pl.String)) for part in parts], how="diagonal")
        return activity.with_columns(in_background=in_background(trace)).collect().sort("start")


def in_background(trace: Trace) -> pl.Expr:
    """Whether a row of host activity is a sleep on a thread that does not drive the run, and so explains nothing."""
    window_threads = trace.windows.occurrences.select(ThreadAxis.thread_key().unique()).to_series().to_list()
    is_main_thread = pl.col("thread") == pl.col("process") % PID_STRIDE
    drives_the_run = ThreadAxis.thread_key().is_in(window_threads) | is_main_thread
    return (pl.col("noun") == "os call") & pl.col("name").str.contains(IDLE_WAITS) & ~drives_the_run


def activity_evidence(activity: pl.DataFrame, cause: str, overlap_ns: pl.Series) -> pl.DataFrame:
    """The `host_activity` during a cause, as rows of `evidence_of`. `overlap_ns` is how much of each row is during it.

    CPU samples also get a total, under the noun `all samples`. The operator is 0, for none, unless the cause is `host`.
    """
    rows = activity.with_columns(duration_ns=overlap_ns, cause=cause_code(cause)).filter(pl.col("duration_ns") > 0)
    if CAUSES[cause].evidence != Evidence.FILLERS or not CAUSES[cause].has_operators:  # it is not that thread's own
        rows = rows.with_columns(operator=0)
    parts = [evidence_of(rows.filter(noun="sample"), "all samples", pl.lit(""))]
    parts += [evidence_of(part, str(noun), pl.col("name")) for (noun,), part in rows.group_by("noun")]
    return pl.concat(parts)


def evidence_on_fillers(
    activity: pl.DataFrame, windows: pl.DataFrame, stretches: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    """Evidence on what fills the `host`, `gil` and `untraced` time among some stretches."""
    pairs = overlaps(activity, windows)
    window = windows["window"].gather(pairs["right"])
    activity = activity[pairs["left"]].with_columns(pairs["start"], pairs["end"], window)

    def overlap_on_thread(rows: pl.DataFrame, spans: pl.DataFrame) -> pl.Series:
        axis = ThreadAxis(spans)
        return Coverage(axis.spans(spans)).within(axis.spans(rows))

    if len(foreground := activity.filter(~pl.col("in_background"))):
        untraced = coverage_of(stretches.filter(has_cause("untraced")))
        yield activity_evidence(foreground, "untraced", untraced.within(foreground))
    if len(outside_cuda := activity.filter(pl.col("noun") != "call")):
        yield activity_evidence(
            outside_cuda, "host", overlap_on_thread(outside_cuda, stretches.filter(has_cause("host")))
        )
    if len(holders := activity.filter(noun="gil holder")):
        # A process has one GIL, so holds are matched to waits across all of its threads.
        waits = stretches.filter(has_cause("gil")).with_columns(thread=0)
        yield activity_evidence(holders, "gil", overlap_on_thread(holders.with_columns(thread=0), waits))


def sampling_period(trace: Trace) -> int:
    """The usual time between two CPU samples of a running thread, which is the time that one stands for."""
    between = pl.col("time").diff().over("process", "thread")
    return round(trace.table(CPU_SAMPLES).select(between.quantile(0.25)).collect().item() or 0)


def finished_evidence(events: CauseEvents, parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """The evidence with names in place of codes, for each operator and also for each whole cause."""
    is_anything = pl.col("time_ns") + pl.col("count") + pl.col("startup_ns") > 0
    by_thread = pl.concat(parts, how="diagonal_relaxed").filter(is_anything)
    is_samples = pl.col("noun").is_in(["sample", "all samples"])
    if by_thread.select(is_samples.any()).item():
        sampled_time = pl.col("count") * sampling_period(events.trace)
        by_thread = by_thread.with_columns(time_ns=pl.when(is_samples).then(sampled_time).otherwise("time_ns"))
    measures = [*map(of_sums, EVIDENCE_MEASURES), THREADS]
    levels = [
        summed(by_thread, EVIDENCE_KEYS, measures).with_columns(by_operator=True),
        summed(by_thread.with_columns(operator=0), EVIDENCE_KEYS, measures).with_columns(by_operator=False),
    ]
    rows = pl.concat(levels, how="vertical_relaxed")
    return rows.with_columns(cause=cause_name(pl.col("cause")), operator=events.operator_name(pl.col("operator")))


# ---- Causes: what removing each would save


class SliceSums(NamedTuple):
    activity: pl.DataFrame  # `active_times`, `of` each cause, each cause in an operator, each GPU and each process
    evidence: list[pl.DataFrame]


def sum_slice(windows: pl.DataFrame, has_ranks: bool, part: TimeSlice) -> SliceSums | None:
    """How long each cause is active in one slice of time. None if no window reaches into it."""
    windows = windows.select("window", pl.col("start", "end").clip(part.start, part.end)).filter(length() > 0)
    if not len(windows):
        return None
    bounds = bounds_of(windows)
    on_threads = thread_causes(part.events["ranges"], part.events["calls"])
    traced = pl.concat([on_threads, part.events["kernels"], part.events["copies"]], how="diagonal")
    traced = traced.with_columns(pl.col("start", "end").clip(*bounds)).filter(length() > 0)
    covered = Pieces.union_of(traced["start"].to_numpy(), traced["end"].to_numpy())
    gaps = {"start": np.append(bounds.start, covered.ends), "end": np.append(covered.starts, bounds.end)}
    untraced = pl.DataFrame(gaps)
    stretches = pl.concat([traced, untraced.with_columns(cause=cause_code("untraced"), operator=0)], how="diagonal")
    activity = {
        "cause": active_times(stretches, windows, pl.col("cause")),
        "operator": active_times(stretches, windows, pl.col("operator") * len(CAUSE_CODES) + pl.col("cause")),
        "device": active_times(traced.filter(has_cause("kernel")), windows, pl.col("device")),
    }
    if has_ranks:
        activity["process"] = active_times(traced, windows, pl.col("process"))
    return SliceSums(
        pl.concat(times.with_columns(of=pl.lit(name)) for name, times in activity.items()),
        list(evidence_on_fillers(part.events["host activity"], windows, stretches)),
    )


def cause_bounds(events: CauseEvents, activity: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """The rows of `gain_bounds` for the causes that threads and GPUs have."""
    busiest = activity.filter(of="device").group_by("window").agg(busiest_gpu_ns=pl.max("active"))
    rows = attach(activity.filter(pl.col("of").is_in(["cause", "operator"])), busiest, ["window"])
    cause = cause_name(pl.col("group") % len(CAUSE_CODES))
    window_ns = pl.lit(windows["end"] - windows["start"]).gather(pl.col("window"))
    without_kernels = window_ns - pl.col("busiest_gpu_ns").fill_null(0)
    slows_kernels = cause.is_in([name for name, declared in CAUSES.items() if declared.slows_kernels])
    return rows.select(
        "window",
        "busiest_gpu_ns",
        cause=cause,
        operator=events.operator_name(pl.col("group") // len(CAUSE_CODES)),
        by_operator=pl.col("of") == "operator",
        active_ns="active",
        at_least_ns="alone",
        at_most_ns=pl.when(slows_kernels).then("active").otherwise(pl.min_horizontal("active", without_kernels)),
    )


def imbalances(activity: pl.DataFrame, windows: pl.DataFrame, ranks: pl.DataFrame) -> pl.DataFrame:
    """A row of `gain_bounds` for each window with several ranks: `window cause at_least_ns at_most_ns`.

    The upper bound is how much longer the busiest rank works, on the host or on its GPU, than the mean rank. `ranks`
    has each process's span from its first operator to its last, which says in which windows it takes part.
    """
    pairs = overlaps(windows, ranks)
    present = pairs.select(windows["window"].gather(pairs["left"]), group=ranks["process"].gather(pairs["right"]))
    working = attach(present, activity.filter(of="process"), ["window", "group"])
    working = working.with_columns(pl.col("active").fill_null(0))
    excess = rounded(pl.max("active") - pl.mean("active"))
    rows = working.filter(pl.len().over("window") > 1).group_by("window").agg(at_most_ns=excess)
    return rows.with_columns(cause=pl.lit("imbalance"), at_least_ns=0)


def startup_spans(trace: Trace, stretch: Bounds) -> pl.DataFrame:
    """The capture's time before and after its working stretch."""
    spans = {"start": [trace.bounds.start, stretch.end], "end": [stretch.start, trace.bounds.end]}
    return pl.DataFrame(spans).filter(length() > 0)


@remembered
def cause_sums(trace: Trace, host_kinds: Sequence[str]) -> pl.DataFrame:
    """The rows of both `gain_bounds` and `evidence`, from one pass over the events. Only the evidence has a `noun`."""
    events = CauseEvents(trace)
    windows = trace.windows.distinct
    if events.stretch:
        windows = windows.with_columns(pl.col("start", "end").clip(*events.stretch))
    ranks = trace.rank_operators.group_by("process").agg(pl.min("start"), pl.max("end"))
    host_activity = events.host_activity(host_kinds)
    frames = {
        "ranges": events.ranges,
        "calls": events.calls,
        "kernels": events.kernels,
        "copies": events.copies,
        "host activity": host_activity,
    }
    cuts = windows["start"].sort().gather_every(256).slice(1)  # each slice works on its groups times its windows
    has_ranks = len(ranks) > 1
    slices = list(filter(None, in_parallel(partial(sum_slice, windows, has_ranks), time_slices(frames, cuts))))
    schema = {"window": pl.UInt32, "group": pl.Int64, "active": pl.Int64, "alone": pl.Int64, "of": pl.String}
    activity = pl.concat([pl.DataFrame(schema=schema), *(part.activity for part in slices)])
    activity = activity.group_by("window", "of", "group").sum()
    found = [*events.evidence, *(rows for part in slices for rows in part.evidence)]

    of_no_operator = [imbalances(activity, windows, ranks)]
    if events.stretch and len(startup := startup_spans(trace, events.stretch)):
        times = dict.fromkeys(("active_ns", "at_least_ns", "at_most_ns"), startup.select(length().sum()).item())
        of_no_operator.append(windows.select("window", cause=pl.lit("startup"), **times))
        foreground = host_activity.filter(~pl.col("in_background")).with_columns(window=pl.lit(0, pl.UInt32))
        found.append(activity_evidence(foreground, "startup", Coverage(startup).within(foreground)))
    parts = [cause_bounds(events, activity, windows), finished_evidence(events, found)]
    parts += [rows.with_columns(by_operator=level) for rows in of_no_operator for level in (False, True)]
    return pl.concat(parts, how="diagonal_relaxed")


def readable_host_kinds(trace: Trace) -> list[str]:
    return [kind.name for kind in HOST_KINDS if trace.recorded(kind) and not trace.obstacle(kind)]


def gain_bounds(trace: Trace, by: Sequence[str]) -> pl.DataFrame:
    """The least and the most that removing a `cause` would save: `at_least_ns` and `at_most_ns`.

    There is a row for each cause in each window, and in each `operator` if that is among `by`.
    `active_ns` is the length of the row's union. `busiest_gpu_ns` is the kernel time of the window's busiest GPU.
    """
    sums = cause_sums(trace, readable_host_kinds(trace))
    rows = sums.filter(pl.col("noun").is_null(), by_operator="operator" in by)
    return trace.windows.named(rows.select("window", "cause", "operator", *measure_keys(*GAIN_MEASURES)))


def evidence(trace: Trace, by: Sequence[str]) -> pl.DataFrame:
    """The events behind each row of `gain_bounds`, by `noun` and `name`: their EVIDENCE_MEASURES and `threads`."""
    sums = cause_sums(trace, readable_host_kinds(trace))
    rows = sums.filter(pl.col("noun").is_not_null(), by_operator="operator" in by)
    return trace.windows.named(rows.select(*EVIDENCE_KEYS, *measure_keys(*EVIDENCE_MEASURES, THREADS)))


# ---- The critical path, and what a speed-up would gain

ALL_REPLAYED_UP_TO = 200_000  # events. With more, one iteration of each query stands for the others.
BATCH_EVENTS = 1 << 20  # about as many as are read for one graph, unless one window has more
PATH_STEPS = 1000  # to which a path is thinned for a page's chart


def event_count(trace: Trace) -> int:
    return sum(facts.counts[name] for facts in trace.facts for name in ("ranges", "CUDA calls", "kernels", "copies"))


def median_windows(windows: pl.DataFrame) -> pl.DataFrame:
    """For each query among some windows, the one that is nearest to the median."""
    return windows.sort("duration_ns", maintain_order=True).filter(
        (pl.int_range(pl.len()) == pl.len() // 2).over("query")
    )


def replayed_windows(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """Those of some windows that are replayed, each with the `weight` that scales them to their query's mean time."""
    mean_times = grouped(windows, ["query"], mean_ns=pl.mean("duration_ns"))
    if event_count(trace) > ALL_REPLAYED_UP_TO:
        windows = median_windows(windows)
    weight = pl.col("mean_ns") / pl.sum("duration_ns").over("query")
    return attach(windows, mean_times, ["query"]).with_columns(weight=weight).sort("window")


def optional_table(trace: Trace, kind: Kind, during: Bounds | None = None) -> pl.LazyFrame:
    """The events of a kind that is read on demand, or none if they cannot be read."""
    return kind.empty().cast({"process": pl.Int64}).lazy() if trace.obstacle(kind) else trace.table(kind, during)


def gpu_jobs(coder: CauseCoder, bounds: Bounds) -> pl.DataFrame:
    """The kernels and copies in a stretch, with the `engine` that runs each, and the share of it that they `need`."""
    trace = coder.trace
    keys = ["process", "thread", "launch", "device", "stream", "start", "end"]
    kernels = trace.table(KERNELS, bounds).select(*keys, "operator_row", "name_row", "blocks").collect()
    need = (known_blocks() / sm_count(trace)).clip(upper_bound=1).fill_null(1)
    kernels = coder.with_cause(kernels, "launch", cause_code("kernel")).with_columns(engine=0, need=need)
    copies = trace.table(COPIES, bounds).select(*keys, "operator_row", "direction").collect()
    engine = pl.col("direction").fill_null("").rank("dense").cast(pl.Int32)
    copies = coder.with_cause(copies, "launch", copy_cause()).with_columns(engine=engine, need=1.0)
    jobs = pl.concat([kernels.drop("blocks"), copies], how="diagonal_relaxed")
    return by_start(jobs.drop("operator_row"))


def scope_events(coder: CauseCoder, windows: pl.DataFrame) -> ScopeEvents:
    """What the graph of some windows is made from."""
    trace = coder.trace
    bounds = bounds_of(windows)
    processes = pl.Series(sorted({*trace.processes, *trace.cuda}) or [0], dtype=pl.Int64)
    in_windows_only = coverage_of(windows)

    def in_scopes(events: pl.DataFrame) -> pl.DataFrame:
        """The events of each window, clipped to it and counted from its start. `place` is its window and process."""
        pairs = overlaps(windows, events.select("start", end=pl.max_horizontal("end", pl.col("start") + 1)))
        pairs = pairs if pairs["right"].is_sorted() else pairs.sort("right")
        origin, limit = (windows[time].gather(pairs["left"]) for time in ("start", "end"))
        events = events[pairs["right"]]
        times = [(pl.col(time).clip(origin, limit) - origin) for time in ("start", "end")]
        place = pairs["left"].cast(pl.Int64) * len(processes) + processes.search_sorted(events["process"])
        events = events.with_columns(*times, place=place, is_cut=(pl.col("end") > limit) & bool(trace.windows))
        return events.with_columns(pl.col("launch") - origin) if "launch" in events else events

    is_of_kvikio = pl.col("domain") == trace.rules.kvikio_domain
    is_request = is_of_kvikio & pl.col("label").str.contains(r"Handle::p(read|write)\b")
    on_thread = ["process", "thread", "start", "end"]
    ranges = coder.coded_ranges(bounds).filter(pl.col("cause") != CAUSE_CODES[NO_CAUSE])
    ranges = ranges.select(
        *on_thread, "row", "cause", "operator", "payload", is_task=is_task(trace.rules), is_request=is_request
    )
    calls = trace.table(CUDA_CALLS, bounds).drop("call_row").collect()
    calls = calls.filter(in_windows_only.within(calls.with_columns(end=pl.col("end") + 1)) > 0)
    pieces = in_scopes(coder.coded_calls(calls).select(*on_thread, "cause"))
    subjects = optional_table(trace, CALL_SUBJECTS).filter(
        pl.col("correlation").is_between(calls["correlation"].min(), calls["correlation"].max())
    )
    calls = attach(coder.with_cause(calls, "start", call_cause()), subjects.collect(), ["process", "correlation"])
    tables = {
        "ranges": in_scopes(ranges.collect()),
        "calls": in_scopes(calls.select(*on_thread, "kind", "function", "cause", "operator", "stream", "event")),
        "os_calls": in_scopes(optional_table(trace, OS_CALLS, bounds).select(*on_thread, "function").collect()),
        "work": in_scopes(gpu_jobs(coder, bounds)),
    }
    first_places = pl.int_range(len(windows), eager=True) * len(processes)  # so that every window has a scope
    places = pl.concat([first_places, *(rows["place"].unique() for rows in tables.values())]).unique().sort()
    scopes = windows.select("window", duration_ns=length())[places // len(processes)]
    scopes = scopes.with_columns(process=processes.gather(places % len(processes)))

    def with_scopes(rows: pl.DataFrame) -> pl.DataFrame:
        scope = places.search_sorted(rows["place"])
        return rows.drop("place").with_columns(scope=scope, process=scope)  # `thread_causes` keeps processes apart

    tables = {name: with_scopes(rows) for name, rows in tables.items()}
    stretches = thread_causes(tables["ranges"], with_scopes(pieces))
    tables["stretches"] = stretches.with_columns(scope=pl.col("process").cast(pl.UInt32))
    thread_key = ThreadAxis.thread_key()
    thread_keys = pl.concat(rows.drop_nulls("thread").select(thread_key.unique()) for rows in tables.values())
    lanes = thread_keys.to_series().unique().sort()
    for name, rows in tables.items():
        numbers = lanes.search_sorted(rows.select(thread_key).to_series())
        lane = pl.when(pl.col("thread").is_not_null()).then(numbers)
        tables[name] = rows.with_columns(lane=lane).drop("process", "thread")
    work = tables.pop("work")
    threads = pl.DataFrame({"thread": lanes % 2**ThreadAxis.THREAD_BITS})
    is_migration = has_cause("migration")
    return ScopeEvents(scopes, threads, **tables, work=work.filter(~is_migration), migrations=work.filter(is_migration))


def window_batches(trace: Trace, windows: Sequence[int]) -> list[pl.DataFrame]:
    """Some windows, less start-up and shut-down, in batches that lie close together in time."""
    rows = trace.windows.distinct[list(windows)].sort("start")
    if trace.is_whole_capture:
        rows = rows.with_columns(pl.col("start", "end").clip(*working_stretch(trace)))
    batch_ns = max(trace.bounds.duration * BATCH_EVENTS // max(event_count(trace), 1), 1)
    return rows.with_columns(batch=pl.col("start") // batch_ns).partition_by("batch")


def on_graphs(
    trace: Trace, windows: Sequence[int], analysis: Callable[[CauseCoder, Graph], pl.DataFrame]
) -> pl.DataFrame:
    """The rows that an analysis gives for the graph of each batch of some windows, with names in place of codes."""
    coder = CauseCoder(trace)
    for kind in (CUDA_CALLS, CALL_SUBJECTS, OS_CALLS, LOADS):  # they are read once, before any thread needs them
        optional_table(trace, kind)
    batches = window_batches(trace, windows)
    parts = []
    for rows in in_parallel(lambda batch: analysis(coder, Graph(scope_events(coder, batch))), batches):
        parts.append(rows)
        progress(f"Following the waits: {len(parts) / len(batches):.0%}")
    rows = pl.concat(parts, how="diagonal_relaxed")
    names = {"cause": cause_name(pl.col("cause")), "operator": coder.operator_name(pl.col("operator"))}
    return rows.with_columns(name.alias(key) for key, name in names.items() if key in rows)


def with_migrations_apart(rows: pl.DataFrame, time: str) -> pl.DataFrame:
    """Rows with a time, where the share of it that is `migrating` is a row of its own."""
    migrating = rounded(pl.col(time) * pl.col("migrating"))
    apart = rows.filter(pl.col("migrating") > 0).with_columns(migrating.alias(time), cause=cause_code("migration"))
    return pl.concat([rows.with_columns(pl.col(time) - migrating), apart], how="vertical_relaxed")


def held_calls(graph: Graph) -> pl.DataFrame:
    """How long the CUDA calls and OS calls of each `name` only waited, and the cause that was `awaited`."""
    waits = graph.waits.drop_nulls("call").filter(pl.col("until") > pl.col("since"))
    waits = waits.sort("at").unique(["call", "since"], keep="last")
    calls = graph.calls[waits["call"]].with_columns(
        awaited=cause_name(pl.lit(graph.jobs["cause"].gather(waits["source_job"]))),
        waited_ns=waits["until"] - waits["since"],
    )
    sleeps = attach(graph.sleeps, graph.lanes.select("lane", "scope"), ["lane"]).filter(has_cause("host"))
    sleeps = sleeps.with_columns(function="os_call", awaited=None, waited_ns=pl.col("until") - pl.col("since"))
    keys = ["scope", "cause", "operator", "awaited"]
    rows = pl.concat(
        [part.select(*keys, "waited_ns", name=pl.col("function").cast(pl.String)) for part in (calls, sleeps)],
        how="vertical_relaxed",
    )
    sums = rows.filter(~has_cause(WAITING)).group_by(*keys, "name").sum()
    return sums.with_columns(graph.scopes["window"].gather(sums["scope"])).drop("scope")


def path_rows(coder: CauseCoder, graph: Graph) -> pl.DataFrame:
    """The rows of `path_sums` for one graph."""
    path = graph.critical_path()
    on_path = with_migrations_apart(path.with_columns(critical_ns=length()), "critical_ns")
    on_path = on_path.group_by("window", "cause", "operator", "name_row").agg(pl.sum("critical_ns"))
    on_path = on_path.with_columns(name=spoken_kernels(coder.trace)["name"].gather(on_path["name_row"]))
    return pl.concat([on_path.drop("name_row"), held_calls(graph), thinned(path, graph)], how="diagonal_relaxed")


def thinned(path: pl.DataFrame, graph: Graph) -> pl.DataFrame:
    """A path as `window cause operator start end`. In each of a window's PATH_STEPS, a cause's parts are joined."""
    step = pl.col("start") * PATH_STEPS // pl.lit(graph.scopes["duration_ns"]).gather("scope").clip(lower_bound=1)
    steps = path.group_by("window", "cause", step=step, maintain_order=True).agg(
        pl.min("start"), pl.col("operator").get(length().arg_max()), end=pl.min("start") + length().sum()
    )
    return steps.drop("step")


@remembered
def path_sums(trace: Trace, _asker: str, *, windows: list[int]) -> pl.DataFrame:
    """Three sorts of row on the critical paths of some windows, each by `window`, `cause` and `operator`.

    With `critical_ns`: the time on the path, and for a kernel its functor's `name`.
    With `waited_ns`: how long the calls of a `name` only waited, on the path or not, and the cause that was `awaited`.
    With `start` and `end`: the path itself, `thinned`, from the start of its window.
    """
    return on_graphs(trace, windows, path_rows)


def paths_of(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """The `path_sums` of some windows. Those of the whole suite are found together, and serve any of its queries."""
    usual = replayed_windows(trace, trusted_windows(trace, Selection()))
    if len(among(windows, usual)) == len(windows):
        return among(path_sums(trace, "suite", windows=usual["window"].to_list()), windows)
    return path_sums(trace, "others", windows=windows["window"].to_list())


def critical_times(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """The first two sorts of `path_sums`, with their `query`, as parts of one pass of some windows."""
    replayed = replayed_windows(trace, windows)
    times = {"critical_ns": pl.Float64, "waited_ns": pl.Float64}
    if not len(replayed):
        names = dict.fromkeys(("cause", "operator", "name", "awaited"), pl.String)
        return pl.DataFrame(schema={"query": windows["query"].dtype, **names, **times})
    rows = paths_of(trace, replayed).filter(pl.col("start").is_null())
    if trace.is_whole_capture:
        outside = trace.bounds.duration - working_stretch(trace).duration
        rows = pl.concat(
            [rows, replayed.select("window", cause=pl.lit("startup"), critical_ns=outside)], how="diagonal_relaxed"
        )
    rows = rows.join(replayed.select("window", "query", "weight"), on="window")
    return rows.select("query", "cause", "operator", "name", "awaited", pl.col(list(times)) * pl.col("weight"))


def thinned_paths(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """For charts, the critical paths of the `median_windows` of some: `window cause operator start_ns duration_ns`."""
    rows = paths_of(trace, replayed_windows(trace, windows)).drop_nulls("start")
    origin = pl.lit(working_stretch(trace).start) if trace.is_whole_capture else pl.col("start")
    rows = rows.join(median_windows(windows).select("window", origin=origin), on="window")
    return rows.select("window", "cause", "operator", start_ns=pl.col("origin") + pl.col("start"), duration_ns=length())


PATH_KEYS = keys_of("start_ns duration_ns process thread cause operator name inferred")


def named_path(coder: CauseCoder, graph: Graph) -> pl.DataFrame:
    """A graph's critical path with the PATH_KEYS. Neighbours that are alike are one row."""
    path = graph.critical_path()
    path = with_last(path, "start", graph.calls, "start", by="lane", function="function", call_end="end")
    kernel = spoken_kernels(coder.trace)["name"].gather(path["name_row"])
    function = pl.when(pl.col("call_end") > pl.col("start")).then(pl.col("function").cast(pl.String))
    path = path.with_columns(
        graph.scopes["process"].gather(path["scope"]),
        graph.threads["thread"].gather(path["lane"]),
        cause=pl.when(pl.col("migrating") > 0.5).then(cause_code("migration")).otherwise("cause"),
        name=pl.coalesce(kernel, graph.jobs["direction"].gather(path["job"]), function),
    )
    keys = ["process", "thread", "cause", "operator", "name"]
    rows = path.group_by(run=pl.struct(*keys, "job").rle_id(), maintain_order=True)
    return rows.agg(pl.col(keys).first(), pl.last("inferred"), start_ns=pl.min("start"), duration_ns=length().sum())


@remembered
def window_path(trace: Trace, *, window: int) -> pl.DataFrame:
    """The critical path of one window, with the PATH_KEYS. The rows add up to the window."""
    (inner,) = map(bounds_of, window_batches(trace, [window]))
    whole = bounds_of(trace.windows.distinct[window])
    path = on_graphs(trace, [window], named_path).with_columns(pl.col("start_ns") + inner.start)
    outside = pl.DataFrame(
        {"start_ns": [whole.start, inner.end], "duration_ns": [inner.start - whole.start, whole.end - inner.end]}
    )
    outside = outside.filter(pl.col("duration_ns") > 0).with_columns(cause=pl.lit("startup"), inferred=False)
    return pl.concat([path, outside], how="diagonal_relaxed").sort("start_ns").select(PATH_KEYS)


class Change(NamedTuple):
    """Some work, and how many times as fast it is to run. None stands for any."""

    speedup: float
    causes: Sequence[str] | None = None
    operators: Sequence[str | None] | None = None
    kernels: Sequence[int] | None = None  # rows of `NAMES`


def pace_of(coder: CauseCoder, graph: Graph, change: Change) -> Pace:
    """The pace of a graph under a change. Start-up takes no time, as it is no part of a pass."""
    codes = [CAUSE_CODES[cause] for cause in (CAUSES if change.causes is None else change.causes)]
    is_of_operator = pl.lit(True)
    if change.operators is not None:
        numbers = [number for number, name in enumerate([None, *coder.operator_names]) if name in change.operators]
        is_of_operator = pl.col("operator").is_in(numbers)
    if change.causes is None and change.operators is not None:
        codes.remove(CAUSE_CODES["untraced"])  # a gap has no operator

    def paces(rows: pl.DataFrame, is_of_kernel: pl.Expr) -> Array:
        def pace(cause: pl.Expr) -> pl.Expr:
            return pl.when(cause.is_in(codes), is_of_operator, is_of_kernel).then(1 / change.speedup).otherwise(1.0)

        migrating = pl.col("migrating")
        mixed_pace = (1 - migrating) * pace(pl.col("cause")) + migrating * pace(cause_code("migration"))
        return rows.select(pl.when(has_cause("startup")).then(0.0).otherwise(mixed_pace)).to_series().to_numpy()

    takes_any = change.kernels is None
    takes_gaps = takes_any and CAUSE_CODES["untraced"] in codes and None in (change.operators or [None])
    return Pace(
        segments=paces(graph.segments, pl.lit(takes_any)),
        jobs=paces(graph.jobs, pl.lit(True) if takes_any else pl.col("name_row").is_in(change.kernels or [])),
        gaps=1 / change.speedup if takes_gaps else 1,
    )


@remembered
def replays(trace: Trace, _asker: str, *, windows: list[int], changes: Sequence[Change]) -> pl.DataFrame:
    """The rows of `Replay.run` for each `change`, by its place among them, with more on the same `window`.

    `base_ns` is its time in an unchanged replay, and `recorded_ns` in the recording, both without start-up. It
    `is_merged` if runs of its jobs were. The cache keeps the latest answer to each asker.
    """

    def replay_rows(coder: CauseCoder, graph: Graph) -> pl.DataFrame:
        replay = Replay(graph)
        unchanged_pace = pace_of(coder, graph, Change(1))
        unchanged = replay.run(unchanged_pace)
        parts = []
        for place, change in enumerate(changes):
            check_stop()
            pace = pace_of(coder, graph, change)
            parts.append((unchanged if pace.equals(unchanged_pace) else replay.run(pace)).with_columns(change=place))
        recorded = graph.scopes.unique("window").select("window", recorded_ns="duration_ns")
        if graph.segments.select(has_cause("startup").any()).item():
            working = graph.critical_path().filter(~has_cause("startup"))
            recorded = working.group_by("window").agg(recorded_ns=length().sum())
        base = unchanged.unique("window").select("window", base_ns="after_ns", is_merged=bool(replay.continues.any()))
        return attach(attach(pl.concat(parts), base, ["window"]), recorded, ["window"])

    return on_graphs(trace, windows, replay_rows)


GAIN_KEYS = keys_of("speedup before_ns after_ns saved_ns saved_pct replay_error_pct")


def gains(
    trace: Trace, windows: pl.DataFrame, changes: Sequence[Change], by: Sequence[str], *, asker: str
) -> pl.DataFrame:
    """For each `change` and each row of `by`, the GAIN_KEYS for one pass of some windows.

    It also has the cause that is `then_longest` on the critical path, its `then_share`, and `is_merged`.
    """
    replayed = replayed_windows(trace, windows)
    rows = replays(trace, asker, windows=replayed["window"].to_list(), changes=changes)
    rows = rows.join(replayed.select("window", "query", "weight"), on="window")
    keys = ["change", *by]

    def per_pass_of(time: pl.Expr) -> pl.Expr:
        return (time * pl.col("weight")).sum()

    # Faster work can change who comes first, and so lose time. That is luck, which a real run would not repeat.
    factors = pl.Series([change.speedup for change in changes], dtype=pl.Float64)
    replayed_share = (pl.col("after_ns") / pl.col("base_ns")).fill_nan(1)
    is_faster = pl.lit(factors).gather("change") >= 1
    kept_share = pl.when(is_faster).then(replayed_share.clip(0, 1)).otherwise(replayed_share.clip(lower_bound=1))
    rows = rows.with_columns(kept_share=kept_share)
    totals = grouped(
        rows.unique(["change", "window"]).sort("window"),
        keys,
        before_ns=rounded(per_pass_of(pl.col("recorded_ns"))),
        saved_ns=rounded(per_pass_of(pl.col("recorded_ns") * (1 - pl.col("kept_share")))),
        base_ns=per_pass_of(pl.col("base_ns")),
        is_merged=pl.col("is_merged").any(),
    )
    totals = totals.with_columns(
        speedup=factors.gather(totals["change"]),
        after_ns=pl.col("before_ns") - pl.col("saved_ns"),
        saved_pct=percent(pl.col("saved_ns"), pl.col("before_ns")),
        replay_error_pct=percent(rounded(pl.col("base_ns")) - pl.col("before_ns"), pl.col("before_ns")),
    )
    on_path = ranked(
        grouped(rows.drop_nulls("cause"), [*keys, "cause"], path_ns=per_pass_of(pl.col("path_ns"))), "path_ns"
    )
    longest = on_path.unique(keys, keep="first").select(*keys, "path_ns", then_longest="cause")
    share = (pl.col("path_ns") / pl.col("after_ns").clip(lower_bound=1)).clip(upper_bound=1)
    return attach(totals, longest, keys).with_columns(then_share=share)


# ---- Causes: one pass of the suite


def gpu_is_known(trace: Trace, windows: pl.DataFrame) -> bool:
    """Whether all of the GPUs' work in some windows was recorded and read."""
    return trace.has_cuda and not trace.unknown_work and among(trace.gpu_unknown, windows).is_empty()


def can_predict(trace: Trace, windows: pl.DataFrame) -> bool:
    """Whether a replay can be trusted. One without any CUDA records can: it rests on the threads alone."""
    return not trace.has_cuda or gpu_is_known(trace, windows)


def savings(trace: Trace, windows: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """For each row of `by`, its GAIN_MEASURES and `critical_ns` for one pass of some windows, the most critical first.

    It also has each time as a share, the `top_query`, and that query's `top_query_share` of the critical time.
    """
    rows = gain_bounds(trace, by)
    if not gpu_is_known(trace, windows):  # lost work may have run at any time, so nothing is known to have run alone
        lacks_only_copies = (
            trace.has_cuda and not trace.unknown_work and among(trace.kernels_unknown, windows).is_empty()
        )
        is_certain = (pl.col("cause") == "copy") & lacks_only_copies
        rows = rows.filter(pl.col("cause") != "imbalance").with_columns(pl.col("at_least_ns") * is_certain)
    keys = unique(["query", *by])
    on_path = critical_times(trace, windows).drop_nulls("critical_ns").group_by(keys).agg(pl.sum("critical_ns"))
    means = query_means(rows, windows, by, GAIN_MEASURES)
    means = means.join(on_path.filter(pl.col("critical_ns") > 0), on=keys, how="full", coalesce=True, nulls_equal=True)
    # Work for another thread is on the path under that thread's operator, where it may have no bracket of its own.
    is_on_path_only = pl.col("at_most_ns").is_null()
    is_imbalance = pl.col("cause") == "imbalance"
    means = means.sort(keys).with_columns(
        pl.col("at_least_ns").fill_null(0),
        pl.col("at_most_ns").fill_null(pl.col("critical_ns")),
        active_ns=pl.when(is_on_path_only).then("critical_ns").otherwise("active_ns"),
        critical_ns=pl.when(~is_imbalance).then(pl.col("critical_ns").fill_null(0)),
    )
    rank = pl.coalesce("critical_ns", pl.col("at_most_ns") / 2)
    order = [rank, pl.col("at_least_ns") + pl.col("at_most_ns")]
    best_first = means.sort(order, descending=True, maintain_order=True)
    top_share = (rank.first() / rank.sum()).fill_nan(None)
    top_queries = grouped(best_first, by, top_query=pl.first("query"), top_query_share=top_share)
    totals = in_whole_units(added_up(means, by, (*GAIN_MEASURES, sum_of("critical_ns"))))
    shares = {
        f"{name}_pct": percent(pl.col(f"{name}_ns"), pl.lit(pass_time(windows)))
        for name in ("at_least", "at_most", "critical")
    }
    return attach(totals.with_columns(**shares), top_queries, by).sort(order, descending=True, maintain_order=True)


def leading_evidence(trace: Trace, windows: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """The `evidence` for one pass of some windows: for each row of `by` and each noun, its first few names.

    Kernels go by their `critical_ns`, and the rest by their time. A call has the `held_ns` in which it only waited, and
    the cause that it was `held_by` most, which is null for another thread's call.
    """
    keys = [*by, "noun", "name"]
    rows = per_pass(evidence(trace, by), windows, keys, (*EVIDENCE_MEASURES, THREADS))
    times = critical_times(trace, windows).drop_nulls("name")
    on_path = grouped(times.drop_nulls("critical_ns"), [*by, "name"], critical_ns=pl.sum("critical_ns"))
    waits = grouped(times.drop_nulls("waited_ns"), [*by, "name", "awaited"], held_ns=pl.sum("waited_ns"))
    waits = grouped(ranked(waits, "held_ns"), [*by, "name"], held_ns=pl.sum("held_ns"), held_by=pl.first("awaited"))
    rows = attach(rows, on_path.with_columns(noun=pl.lit("kernel")), keys)
    rows = attach(rows, pl.concat(waits.with_columns(noun=pl.lit(noun)) for noun in ("call", "os call")), keys)
    rows = in_whole_units(rows.with_columns(pl.col("critical_ns", "held_ns").fill_null(0)))
    # A read-back's wait for kernels is already apart, and a copy call's wait for its own transfer is copying.
    is_held = (pl.col("waited_ns") == 0) & pl.col("held_by").ne_missing("copy")
    rows = rows.with_columns(held_ns=pl.min_horizontal("held_ns", "time_ns") * is_held)
    own_time = pl.when(pl.col("noun") == "kernel").then("critical_ns").otherwise(pl.col("time_ns") - pl.col("held_ns"))
    rows = rows.sort(own_time, "time_ns", descending=True, maintain_order=True)
    return rows.filter(pl.int_range(pl.len()).over(*by, "noun") < 10)


class ColdExcess(NamedTuple):
    """How much longer first iterations take than warm ones, in one pass."""

    total: int
    by_cause: dict[str, int]  # how much longer each is active, the largest first


def cold_excess(trace: Trace, selection: Selection) -> ColdExcess:
    all_warm = trusted_windows(trace, selection).filter("warm")
    all_cold = trusted_windows(trace, selection._replace(warm=False, warmup=0)).filter(turn=0)
    cold = all_cold.join(all_warm, on="query", how="semi")
    warm = all_warm.join(all_cold, on="query", how="semi")
    rows = gain_bounds(trace, ["cause"]).drop_nulls("active_ns")
    excess = Counter(dict(per_pass(rows, cold, ["cause"], [sum_of("active_ns")]).rows()))
    excess.subtract(dict(per_pass(rows, warm, ["cause"], [sum_of("active_ns")]).rows()))
    return ColdExcess(pass_time(cold) - pass_time(warm), dict(excess.most_common()))


def crowded(spans: pl.DataFrame, keys: Sequence[str], count: int) -> pl.DataFrame:
    """As `open_at_least`, within each group of some keys. The rows have those keys too."""
    edges = {"start": pl.col("start").sort().slice(count - 1), "end": pl.col("end").sort().head(pl.len() - count + 1)}
    groups = spans.filter(pl.len().over(keys) >= count).group_by(keys).agg(**edges)
    return groups.explode("start", "end", empty_as_null=False).filter(length() > 0)


@remembered
def limit_use(trace: Trace, *, limits: Mapping[str, int]) -> pl.DataFrame:
    """For each `window` and each `limit` on reads: the `scan_ns`, the `reached_ns` of that, and if it is `exceeded`.

    A limit counts as reached only where there was more to do than it allows at once. Times are summed over processes.
    """
    place = ["window", "process"]
    scans = with_files_and_transports(trace, trace.scans.drop_nulls("window"))
    scans = scans.with_columns(table=table_of(pl.col("file").str.extract(r"(?s)^(.*?)(?:, |$)")))
    operators = trace.rank_operators.drop_nulls("window")
    is_remote = pl.col("transport").eq_missing("remote")
    limited = {
        POOL_THREADS: operators[outermost_rows(operators)].with_columns(table=pl.lit("")),
        IO_LIMITS["local"]: scans.drop_nulls("table").filter(~is_remote),
        IO_LIMITS["remote"]: scans.drop_nulls("table").filter(is_remote),
    }

    def covered(*parts: pl.DataFrame) -> pl.Series:
        """For each window, the length of the union of some spans, summed over the processes."""
        spans = pl.concat(part.select(*place, "start", "end") for part in parts).sort("start")
        times = added_up(summed(spans, place, [WALL_TIME]), ["window"], [WALL_TIME], disjoint=True)
        return attach(trace.windows.distinct, times, ["window"])[WALL_TIME.key].fill_null(0)

    scan_ns = covered(scans)
    schema = {
        "window": pl.UInt32,
        "limit": pl.String,
        "scan_ns": pl.Int64,
        "reached_ns": pl.Int64,
        "exceeded": pl.Boolean,
    }
    rows = [pl.DataFrame(schema=schema)]
    for name, limit in limits.items():
        spans = limited[name].filter(pl.len().over(*place, "table") > limit)
        full = crowded(spans, [*place, "table"], max(limit, 1))
        reached_ns = covered(full) + scan_ns - covered(full, scans)
        exceeded = in_windows(crowded(spans, [*place, "table"], limit + 1))
        use: Row = {"limit": pl.lit(name), "scan_ns": scan_ns, "reached_ns": reached_ns, "exceeded": exceeded}
        rows.append(trace.windows.distinct.select("window", **use))
    return pl.concat(rows)


@remembered
def first_launches(trace: Trace) -> pl.DataFrame:
    """For each `window` and `operator`, the `time_ns` of the calls that launch a kernel for the first time."""
    kernels = trace.table(KERNELS).drop_nulls("thread").group_by("process", "name_row")
    firsts = kernels.agg(pl.col("thread", "launch").get(pl.col("launch").arg_min())).collect()
    calls = trace.events(CUDA_CALLS, ["process", "thread", "start", "duration_ns", "load_ns", "window", "operator"])
    candidates = calls.filter(pl.col("start").is_in(firsts["launch"].to_list())).collect()
    launches = candidates.join(firsts.rename({"launch": "start"}), on=["process", "thread", "start"], how="semi")
    launches = launches.with_columns(pl.col("duration_ns") - pl.col("load_ns"))
    return summed(launches, ["window", "operator"], [total_time("time_ns")])


@remembered
def kvikio_pool_use(trace: Trace) -> pl.DataFrame:
    """For each `window`: the `threads` of kvikio's pool in a process, the `reading_ns`, and the `pool_full_ns` of that.

    Reading is being in a scan or a task. The pool is full while all threads that ever ran a task are in one. The times
    are summed over the processes.
    """
    windows = trace.windows.distinct
    tasks = trace.table(RANGES).filter(is_task(trace.rules)).select("process", "thread", "start", "end").collect()
    parts = [windows.select("window", threads=0, reading_ns=0, pool_full_ns=0)]
    for (process,), process_tasks in tasks.group_by("process"):
        threads = process_tasks["thread"].n_unique()
        reading = coverage_of(pl.concat([process_tasks, trace.scans.filter(process=process).select(tasks.columns)]))
        full = Coverage(open_at_least(process_tasks, threads))
        times = {"reading_ns": reading.within(windows), "pool_full_ns": full.within(windows)}
        parts.append(windows.select("window", threads=threads, **times))
    measures = [Measure("threads", "max", ("threads",)), sum_of("reading_ns"), sum_of("pool_full_ns")]
    return summed(pl.concat(parts, how="vertical_relaxed"), ["window"], measures)


@remembered
def operator_sizes(trace: Trace) -> pl.DataFrame:
    """For each `window`, the `count` of its operator ranges, and how many are `short`: under 1 ms."""
    operators = trace.rank_operators.with_columns(short=(pl.col("duration_ns") < MS).cast(pl.Int64))
    return summed(operators, ["window"], [COUNT, sum_of("short")])


@remembered
def streaming_signs(trace: Trace) -> pl.DataFrame:
    """A row for each label that only cudf-polars' streaming engine has, or at least one of them."""
    is_sign = pl.col("is_wrapper") | has_label(OPERATOR_DOMAIN, STATISTICS_LABEL)
    return trace.table(DOMAIN_RANGES).filter(is_sign).select("label").head(1).collect()


def ran_on_streaming_engine(trace: Trace) -> bool:
    if not trace.domains[OPERATOR_DOMAIN]:
        return False
    return trace.domains[SHUFFLE_DOMAIN] > 0 or len(streaming_signs(trace)) > 0


# ---- One window, span by span

TIMELINE_KEYS = keys_of("lane name process thread device stream start_ns duration_ns bytes")


class LaneGroup(enum.IntEnum):
    """The sorts of lane in a chart, in their order."""

    PATH = -1
    OPERATOR = 0
    CALL = 1
    IO = 2
    KERNEL = 3
    COPY = 4
    MEMORY = 5
    RANK = 6


def host_spans(trace: Trace, bounds: Bounds) -> pl.LazyFrame:
    is_planning = (pl.col("role") == "excluded") & (pl.col("label") == PLANNING_LABEL)
    has_own_lane = is_operator() | is_planning
    is_io = pl.col("role") == "io"
    lane = pl.when(has_own_lane).then(operator_name()).when(is_io).then(pl.lit("I/O")).otherwise("domain")
    group = (
        pl.when(has_own_lane)
        .then(LaneGroup.OPERATOR.value)
        .when(is_io)
        .then(LaneGroup.IO.value)
        .otherwise(LaneGroup.CALL.value)
    )
    ranges = trace.table(RANGES, bounds).filter(has_own_lane | pl.col("role").is_in(["call", "io"]))
    place = ["process", "thread", "start", "end"]
    return ranges.select(*place, lane=lane, name=short_label(), group=group, nests="stacked")


@remembered
def memory_lanes(trace: Trace) -> pl.DataFrame:
    return memory_levels(allocations_of(trace))


def window_spans(trace: Trace, bounds: Bounds, *, with_memory: bool) -> pl.DataFrame:
    """The `spans` of a `Chart`, by start: the TIMELINE_KEYS, each lane's `group`, and whether a span `nests`."""
    inside = (pl.col("start") < bounds.end) & (pl.col("end") > bounds.start)

    def gpu_spans(kind: Kind, name: str, group: LaneGroup) -> pl.LazyFrame:
        lane = pl.format(f"GPU {{}} {kind.name}", "device")
        work = trace.table(kind, bounds).filter(inside)
        return work.select(
            "process",
            "device",
            "stream",
            "start",
            "end",
            name=trace.column(name),
            lane=lane,
            group=group.value,
            nests=True,
        )

    parts = [
        host_spans(trace, bounds).filter(inside),
        gpu_spans(KERNELS, "kernel", LaneGroup.KERNEL),
        gpu_spans(COPIES, "direction", LaneGroup.COPY),
        pl.LazyFrame(schema={"bytes": pl.Int64}),
    ]
    if with_memory:
        kind = pl.when(memory="device").then(pl.lit("")).otherwise(pl.col("memory") + " ")
        levels = memory_lanes(trace).lazy().filter(inside).with_columns(pl.col("start", "end").clip(*bounds))
        lane = pl.format("GPU {} {}memory", "device", kind)
        parts.append(levels.with_columns(lane=lane, name="memory", group=LaneGroup.MEMORY.value, nests=False))
    spans = pl.concat(parts, how="diagonal_relaxed").collect().sort("start", -pl.col("end"), maintain_order=True)
    return spans.with_columns(start_ns="start", duration_ns=length()).select(*TIMELINE_KEYS, "group", "nests")


def path_spans(path: pl.DataFrame) -> pl.DataFrame:
    """A critical path as spans of a `Chart`. Each cause has a lane, and `start_ns` and `duration_ns` are needed."""
    lane = pl.format("path: {}", "cause")
    name = pl.concat_str("cause", pl.format("in {}", "operator"), separator=" ", ignore_nulls=True)
    return path.select("start_ns", "duration_ns", lane=lane, name=name, group=LaneGroup.PATH.value, nests=True)


def with_path(spans: pl.DataFrame, path: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([spans, path_spans(path)], how="diagonal_relaxed")


def has_memory_lanes(trace: Trace) -> bool:
    return trace.recorded(ALLOCATIONS) and not trace.obstacle(ALLOCATIONS)


# ---- SQL


def flat_column(column: pl.Series) -> pl.Series:
    """A column of an SQL result in a type that every format can hold."""
    if column.dtype.is_decimal() or column.dtype.is_float():
        column = column.cast(pl.Float64)
        return pl.select(pl.when(column.is_finite()).then(column).alias(column.name)).to_series()
    if column.dtype.is_integer() or column.dtype in (pl.String, pl.Boolean):
        return column
    if column.dtype in (pl.Date, pl.Datetime):  # Python's own dates end with the year 9999
        return column.cast(pl.String)

    def as_text(value: object) -> str | None:
        if isinstance(value, list | dict):
            return json.dumps(value, default=str)
        return None if value is None else str(value)

    return pl.Series(column.name, map(as_text, column.to_list()), pl.String)


def without_literals(statement: str) -> str:
    """An SQL statement with its strings emptied and its comments dropped, so that what is left is names and words."""

    def replacement(match: re.Match[str]) -> str:
        text = match.group()
        if text.startswith('"'):
            return text  # a quoted name
        return "''" if text.startswith("'") else " "

    return re.sub(r"""(?s)"[^"]*"|'[^']*'|--[^\n]*|/\*.*?\*/""", replacement, statement)


def sql_kinds(statement: str) -> list[Kind]:
    """The tables that a statement may use. Only those are read."""
    words = set(re.findall(r"\w+", without_literals(statement).lower()))
    words |= {name.lower() for name in re.findall(r"(?i)\b(?:from|join)\s+'(\w+)'", statement)}
    return [kind for name, kind in PUBLIC_KINDS.items() if name in words or "tables" in words]


def sql_rows(trace: Trace, selection: Selection) -> pl.DataFrame:
    tables = {kind.name: public_table(trace, kind, selection) for kind in sql_kinds(selection.statement)}
    try:
        return pl.DataFrame(
            [flat_column(column) for column in pl.SQLContext(tables).execute(selection.statement).collect()]
        )
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError, OverflowError) as error:
        cause, _, _ = first_line(error).partition("; valid columns")
        raise CprError(f"the SQL failed ({cause}); `cpr sql --help` lists the tables and columns") from None


def computed_names(statement: str) -> set[str]:
    """The names that may stand for a computed column. Polars calls `count(duration_ns)` after its argument."""
    statement = without_literals(statement)
    statement = re.sub(r"(?is)(\((?:(?!select)[^()])*?)\bfrom\b", r"\1", statement)  # as in extract(year from x)
    names = set()
    for select_list in re.findall(r"(?is)\bselect\s+(?:distinct\s+)?(.*?)(?=\bfrom\b|\bselect\b|$)", statement):
        for item in map(str.strip, select_list.split(",")):
            is_plain_column = re.fullmatch(r'[\w."*]+', item)
            if not is_plain_column:
                alias_or_whole = re.sub(r"(?is).*\sas\s+(\S*[\w\"])$", r"\1", item)
                names.update(re.findall(r"\w+", alias_or_whole))
    return names


# ---- Set-ups


def comparable_settings(setups: Sequence[Setup]) -> list[dict[str, Value]]:
    """Each set-up's settings under the same names.

    What a record of only the set values leaves out is at its DEFAULT. Where one run has a setting as a whole, such as
    `max_concurrent_io_tasks`, and another has its parts, the whole stands for each part. Where one run sets a setting
    to its default value, the runs that left it alone get that value too.
    """
    set_somewhere: dict[str, dict[str, Value]] = defaultdict(dict)
    for setup in setups:
        for record, names in setup.set_in.items():
            set_somewhere[record] |= dict.fromkeys(names, DEFAULT)
    recorded = unique(item for setup in setups for item in setup.settings.items())
    wholes = {name: name.partition(".")[0] for name, _ in recorded if "." in name}
    wholes = {part: whole for part, whole in wholes.items() if whole not in SWITCHES}
    with_values = {(name, value) for name, value in recorded if name in SETTINGS and value != DEFAULT}
    comparable = []
    for setup in setups:
        settings = dict(setup.settings)
        for record in setup.set_in:
            settings |= {name: DEFAULT for name in set_somewhere[record] if name not in settings}
        for part, whole in wholes.items():
            if whole in setup.settings:
                settings[part] = setup.settings[whole]
        for whole in wholes.values():
            settings.pop(whole, None)
        left_alone = [name for name, value in settings.items() if value == DEFAULT and name in SETTINGS]
        defaults = {name: setup.default(name) for name in left_alone if setup.is_default_known(name)}
        comparable.append(settings | dict(defaults.items() & with_values))
    return comparable


def comparable_versions(setups: Sequence[Setup]) -> list[dict[str, Value]]:
    """Each set-up's library versions. Where one version was built from several commits, the commit stands for it."""
    comparable: list[dict[str, Value]] = [dict(setup.versions) for setup in setups]
    for library in unique(library for setup in setups for library in setup.commits):
        builds = {(setup.versions.get(library), setup.commits[library]) for setup in setups if library in setup.commits}
        commits_by_version = Counter(version for version, _ in builds)
        for setup, versions in zip(setups, comparable, strict=True):
            if library in setup.commits and commits_by_version[setup.versions.get(library)] > 1:
                versions[library] = setup.commits[library]
    return comparable


def flat_setups(setups: Sequence[Setup]) -> list[dict[str, Value]]:
    """Each set-up as one list of names and values, in a form in which they can be compared."""
    parts = zip(setups, comparable_versions(setups), comparable_settings(setups), strict=True)
    return [{**setup.work, **setup.platform, **versions, **settings} for setup, versions, settings in parts]


def varying_names(flat: Sequence[Mapping[str, Value]]) -> list[str]:
    """The names that have several values among some flat set-ups. What a run did not record is no value."""
    values: dict[str, set[Value]] = defaultdict(set)
    for name, value in unique(item for setup in flat for item in setup.items()):
        values[name].add(value)
    return [name for name, distinct in values.items() if len(distinct) > 1]


class Difference(NamedTuple):
    name: str
    base: Value
    new: Value

    def __str__(self) -> str:
        return f"{self.name} {value_text(self.base)} -> {value_text(self.new)}"


def setup_differences(base: Setup, new: Setup) -> list[Difference]:
    """What differs between two set-ups: the work first, then the platform, the libraries and the settings."""
    if base == new:
        return []
    before, after = flat_setups([base, new])
    return [Difference(name, before[name], after[name]) for name in varying_names([before, after])]


def work_differences(base: Setup, new: Setup) -> list[Difference]:
    return [Difference(name, base.work[name], new.work[name]) for name in varying_names([base.work, new.work])]


# ---- Runs, from reports or results files


class RunInFile(NamedTuple):
    file: ResultsFile
    lines: list[LoggedLine]

    @property
    def numbers(self) -> list[int]:
        return [line.number for line in self.lines]

    @property
    def has_traces(self) -> bool:
        return all(line.has_traces for line in self.lines)


def mean_spill(records: Iterable[Record]) -> int | None:
    """What one of some iterations spills, as a mean, if all of them say."""
    sizes = [record.spilled_bytes for record in records]
    return round(sum(filter(None, sizes)) / len(sizes)) if sizes and None not in sizes else None


class Run(NamedTuple):
    """A run as `compare`, `trend` and `sweep` see it. It has either a `trace`, or is `logged` in a results file."""

    name: str
    argument: str | None  # what names it on a command line; None if nothing does
    identity: frozenset[str]  # of its reports or lines. A copy has the same.
    started: int | None  # UTC, in ns
    ended: int | None
    setup: Setup
    iterations: dict[Query, list[Record]]  # in order. A query that failed before its first has none.
    samples: dict[Query, list[Record]]  # those that it is judged by, for the queries that have any
    failed: dict[Query, str | None]  # with the class of the exception, if that is known
    trace: Trace | None = None
    logged: RunInFile | None = None
    host_times: Mapping[Query, Mapping[str, int]] = {}  # of each operator in a sample, once the trace is dropped
    descriptions: Mapping[Query, str] = {}  # of a script's queries
    run_once: frozenset[Query] = frozenset()  # those whose samples are first iterations, as a script has no others

    @property
    def title(self) -> str:
        """Its name, and its date if it has one."""
        if self.started is None:
            return self.name
        return f"{self.name} ({datetime.fromtimestamp(self.started // 10**9, UTC):%Y-%m-%d})"

    def times(self, query: Query) -> list[int]:
        """The durations of a query's samples."""
        return [record.duration_ns for record in self.samples.get(query, ()) if record.duration_ns]

    def level(self, query: Query) -> float:
        return log_median(self.times(query))

    def joined_with(self, later: Run) -> Run:
        """This run and one of other queries, as one run."""
        logged = None
        if self.logged and later.logged and self.logged.file is later.logged.file:
            logged = self.logged._replace(lines=self.logged.lines + later.logged.lines)
        return self._replace(
            identity=self.identity | later.identity,
            ended=later.ended,
            iterations=self.iterations | later.iterations,
            samples=self.samples | later.samples,
            failed=self.failed | later.failed,
            logged=logged,
            host_times={**self.host_times, **later.host_times},
            descriptions={**self.descriptions, **later.descriptions},
            run_once=self.run_once | later.run_once,
        )


HOURS_APART = 2 * 3600 * 10**9  # lines with this much time between them are of different runs


def follows_on(earlier: Run, later: Run) -> bool:
    """Whether two parts of a results file have one set-up, and no hours between them."""
    is_soon_after = earlier.ended is None or later.started is None or abs(later.started - earlier.ended) < HOURS_APART
    return is_soon_after and earlier.setup == later.setup


def with_parts_joined(parts: Iterable[Run], *, only_neighbours: bool) -> list[Run]:
    """Runs, from parts that may each have only some of the queries. A part joins one with which it shares no query.

    In a results file that is the part before it, if it `follows_on`. In one set-up of a sweep it is any earlier part,
    since a script may try every set-up on one query before it turns to the next.
    """
    runs: list[Run] = []
    for part in parts:
        places = range(len(runs))[-1:] if only_neighbours else range(len(runs))
        for place in places:
            earlier = runs[place]
            are_apart = earlier.iterations and part.iterations and earlier.iterations.keys().isdisjoint(part.iterations)
            if are_apart and (not only_neighbours or follows_on(earlier, part)):
                whole = earlier.joined_with(part)
                runs[place] = whole if only_neighbours else whole._replace(argument=None)
                break
        else:
            runs.append(part)
    return runs


def setup_of(trace: Trace) -> Setup:
    """What a run's reports say of its set-up: its GPUs and its variables."""
    gpus = trace.gpus.values()
    models = sorted({gpu.name for gpu in gpus if gpu.name})
    environments = [facts.settings for facts in trace.facts if facts.settings is not None]
    settings = {name: value for environment in environments for name, value in environment.items()}
    return Setup(
        # A results file counts the machine's GPUs, and a report only those that were used.
        platform=known_values({"gpu": ", ".join(models) or None, "gpus_used": len(gpus) or None}),
        settings=settings,
        set_in={"environment": list(settings)} if environments else {},
        gpu_memory=min((gpu.memory for gpu in gpus if gpu.memory), default=None),
    )


def run_of_trace(trace: Trace, selection: Selection, name: str, argument: str | None = None) -> Run:
    failed: dict[Query, str | None] = dict.fromkeys(failure.query for failure in trace.failures)
    windows = trace.select(Selection(warmup=selection.warmup))
    windows = attach(windows, window_spills(trace), ["window"]).with_columns(
        duration_ns=pl.when("sound", ~in_windows(trace.on_cpu)).then("duration_ns"),
        spilled_bytes=pl.when(~in_windows(trace.outside_recording)).then("spilled_bytes"),
    )
    if trace.is_whole_capture:
        windows = windows.with_columns(pl.col("duration_ns").clip(upper_bound=time_without_startup(trace)))
    takes_cold = not selection.warm and (trace.has_collects or not trace.windows)
    by_rank = dict(
        grouped(trace.windows.occurrences.filter(unclosed=False), ["window"], times=pl.col("duration_ns")).rows()
    )
    iterations: dict[Query, list[Record]] = {query: [] for query in failed}
    samples: dict[Query, list[Record]] = {}
    for row in windows.to_dicts():
        record = Record(*(row[key] for key in (*WINDOW, "duration_ns", "spilled_bytes")))
        record = record._replace(rank_durations=by_rank.get(row["window"], ()))
        iterations.setdefault(record.query, []).append(record)
        if row["measured" if takes_cold else "warm"] and record.duration_ns:
            samples.setdefault(record.query, []).append(record)
    identity = frozenset(report.facts.session or report.capture.export_fingerprint for report in trace.reports)
    started = min((facts.utc_ns for facts in trace.facts if facts.utc_ns is not None), default=None)
    ended = None if started is None else started + trace.bounds.end
    run = Run(name, argument, identity, started, ended, setup_of(trace), iterations, samples, failed, trace=trace)
    descriptions = dict(windows.drop_nulls("description").select("query", "description").rows())
    run_once = frozenset(samples.keys() - set(windows.filter("warm")["query"]))
    return run._replace(descriptions=descriptions, run_once=run_once)


def run_of_line(file: ResultsFile, line: LoggedLine, selection: Selection, file_name: str) -> Run:
    iterations: dict[Query, list[Record]] = {record.query: [] for record in line.records}
    samples: dict[Query, list[Record]] = {}
    failed: dict[Query, str | None] = {}
    for record in sorted(line.records, key=lambda record: record.iteration or 0):
        if record.duration_ns is None:
            failed[record.query] = failed.get(record.query) or record.exception
        if is_warm(bool(record.duration_ns), len(iterations[record.query]), selection.warmup):
            samples.setdefault(record.query, []).append(record)
        if (record.iteration or 0) >= 0:
            iterations[record.query].append(record)
    working_time = sum(record.duration_ns or 0 for record in line.records)
    return Run(
        name=f"{file_name}:{line.number}",
        argument=f"{file.path}:{line.number}" if file.piped is None else None,
        identity=frozenset([line.identity]),
        started=line.started,
        ended=None if line.started is None else line.started + working_time,
        setup=line.setup,
        iterations=iterations,
        samples=samples,
        failed=failed,
        logged=RunInFile(file, [line]),
    )


def logged_runs(file: ResultsFile, selection: Selection, file_name: str) -> list[Run]:
    """Every run of a results file, in its order."""
    parts = (run_of_line(file, line, selection, file_name) for line in file.lines)
    return with_parts_joined(parts, only_neighbours=True)


def runs_on_line(runs: Sequence[Run], file: ResultsFile, number: int | None) -> list[Run]:
    """Of a file's runs, the one that a line belongs to, or all of them for no line."""
    chosen = [run for run in runs if number is None or (run.logged and number in run.logged.numbers)]
    if not chosen:
        raise CprError(f"{file.path} has no run on line {number}; choose a line from 1 to {file.lines[-1].number}")
    return chosen


class QueryNumbers:
    """Gives the queries of several runs of a script the same numbers: those of the first run, and then new ones.

    Queries are matched by their description. An edit or a setting can change that, so a sweep also matches `loosely`:
    a query that is left over goes with the only one that is left over and has its tables, or else its operators.
    """

    def __init__(self, tell: Tell) -> None:
        self.tell = tell
        self.loosely = False
        self.numbers: dict[str, Query] = {}  # by description
        self.taken: set[Query] = set()

    def renumber(self, trace: Trace) -> None:
        if not trace.has_collects:
            return
        collects = trace.windows.occurrences
        own = dict(collects.filter("is_numbered").select("description", "query").unique(maintain_order=True).rows())
        if not self.taken:
            self.numbers = own
        self.taken |= {*self.numbers.values(), *collects.filter(is_numbered=False)["query"]}
        if self.loosely:
            self.match_by(list(own), lambda description: description.rpartition(": ")[0])
            self.match_by(list(own), lambda description: description.rpartition(": ")[-1])
        free_numbers = (number for number in map(str, itertools.count(1)) if number not in self.taken)
        for description in own:
            if description not in self.numbers:
                self.numbers[description] = next(free_numbers)
        trace.windows = trace.windows.renamed({query: self.numbers[description] for description, query in own.items()})

    def match_by(self, descriptions: Sequence[str], part: Callable[[str], str]) -> None:
        """Give each new description the number of the one left-over query that shares a part with it and no other."""
        matched = {self.numbers.get(description) for description in descriptions}
        left_over: dict[str, dict[Query, str]] = defaultdict(dict)
        for description, query in self.numbers.items():
            if query not in matched:
                left_over[part(description)][query] = description
        new = [description for description in descriptions if description not in self.numbers]
        sharers = Counter(map(part, new))
        for description in new:
            if sharers[part(description)] == len(left_over[part(description)]) == 1:
                ((query, before),) = left_over[part(description)].items()
                self.numbers[description] = query
                self.tell(Note(f"Query {query} is taken to be both `{before}` and `{description}`"))


# ---- Which runs are the same

CLOCK_SLACK_NS = 500_000  # by which the runner's clock and nsys's may disagree on a duration
CLOCK_SLACK_SHARE = 0.0001  # and by this share of it besides


def clock_error(report: Run, logged: Run) -> float | None:
    """How far a logged run's durations are from a report's. None unless nearly all of them agree."""
    errors = []
    compared = 0
    for query, records in report.iterations.items():
        logged_times = {record.iteration: record.duration_ns for record in logged.iterations.get(query, ())}
        for record in records:
            logged_time = logged_times.get(record.iteration, 0)
            if logged_time is None or not record.rank_durations:
                continue  # an iteration that failed or was cut short has no duration to compare
            compared += 1
            error = min(abs(time - logged_time) for time in record.rank_durations)
            if logged_time and error <= CLOCK_SLACK_NS + CLOCK_SLACK_SHARE * logged_time:
                errors.append(error)
    return statistics.median(errors) if errors and len(errors) >= 0.75 * compared else None


def logged_run_of(report: Run, candidates: Iterable[Run]) -> Run | None:
    """The logged run that a report is a recording of: the one whose durations are nearest, if any agree."""
    errors = [(error, run) for run in candidates if (error := clock_error(report, run)) is not None]
    _, run = min(errors, key=lambda pair: pair[0], default=(0, None))
    return run


def is_same_recording(one: Run, other: Run) -> bool:
    """Whether two runs are copies, at least in part, or are a report and its own lines of a results file."""
    if bool(one.logged) == bool(other.logged):
        return not one.identity.isdisjoint(other.identity)
    report, logged = (other, one) if one.logged else (one, other)
    if report.started and report.ended and logged.started and not report.started <= logged.started <= report.ended:
        return False  # short queries can agree by chance
    return logged_run_of(report, [logged]) is not None


# ---- Two runs

MOVED_KEYS = keys_of("base_ns new_ns change_ns change_pct base_count new_count status")
WALL_KEYS = keys_of("base_wall_ns new_wall_ns wall_change_pct")
COST_MEASURES = (sum_of("ns"), sum_of("count"), sum_of("wall_ns"))


def judge_runs(base: Run, new: Run, selection: Selection, drift: float) -> dict[Query, Judgement]:
    """The selected queries' judgements, in order. The whole suite is judged, so that `--query` changes no verdict."""
    base_times, new_times = ({query: run.times(query) for query in run.iterations} for run in (base, new))
    judgements = judge(base_times, new_times, selection.threshold, drift)
    judgements |= {query: Judgement("failed") for query in new.failed}
    if not judgements:
        raise CprError(f"{base.name} and {new.name} hold no query; give runs that finished")
    chosen = picked(selection.query, judgements)
    if not chosen:
        choices = listed(sorted(judgements.keys() - {None}, key=query_order), 30)
        remedy = f"choose --query from {choices}" if choices else "drop --query"
        raise CprError(f"neither run has query {','.join(selection.query)}; {remedy}, or see --window")
    return {query: judgements[query] for query in sorted(chosen, key=query_order)}


class Costs(NamedTuple):
    """What a run's operators, kernels or causes cost in each of its samples. In both frames, a query is text."""

    rows: pl.DataFrame  # `window query`, the dimensions, and `ns count wall_ns`
    windows: pl.DataFrame  # `window query warm`

    def means(self, by: Sequence[str]) -> pl.DataFrame:
        """The rows as means over each query's samples."""
        means = query_means(self.rows, self.windows, by, COST_MEASURES)
        return means.with_columns(rounded(pl.col("ns", "wall_ns")))

    def warm_wall_times(self) -> dict[tuple[Query, str], list[int]]:
        """For each query and operator, its wall time in each warm iteration."""
        is_sample = in_windows(self.windows.filter("warm")) & (pl.col("wall_ns") > 0)
        times = self.rows.group_by("query", "operator").agg(pl.col("wall_ns").filter(is_sample))
        return {(query, operator): walls for query, operator, walls in times.rows()}


def recorded_costs(trace: Trace, selection: Selection, by: Sequence[str]) -> Costs:
    """The `Costs` of all of a report's queries. `ns` is a kernel's device time, a cause's time, or else host time."""
    selection = selection._replace(query=())
    windows = recorded_windows(trace, selection, on_gpu="kernel" in by or "cause" in by)
    if "cause" in by:
        rows = gain_bounds(trace, by).drop_nulls("active_ns")
        rows = rows.with_columns(ns="active_ns", count=unknown_integer(), wall_ns=unknown_integer())
    elif "kernel" in by:
        rows = trace.windows.named(kernel_sums(trace, selection, by))
        rows = rows.with_columns(ns="device_time_ns", wall_ns=unknown_integer())
    else:
        rows = without_totals(trace.totals).with_columns(ns="host_time_ns", wall_ns="wall_time_ns")
    return Costs(rows.cast({"query": pl.String}), windows.cast({"query": pl.String}))


def logged_operators(traces: Traces) -> pl.DataFrame:
    """The `evaluations`, and the tasks of hybrid scans, which log nothing else."""
    hybrid = traces.io_tasks.join(traces.evaluations, on=[*WINDOW, "pid", "node"], how="anti")
    hybrid = hybrid.drop("wait_ns").with_columns(label=pl.lit(HYBRID_SCAN_LABEL))
    return pl.concat([traces.evaluations, hybrid], how="diagonal")


def logged_costs(run: Run, traces: Traces) -> Costs:
    """The operators' `Costs`, from a run's traces. The ranks' clocks differ, so wall time is the longest rank's."""
    names = [(record.query, record.iteration, True) for records in run.samples.values() for record in records]
    windows = pl.DataFrame(names, {"query": pl.String, "iteration": pl.Int64, "warm": pl.Boolean}, orient="row")
    operators = logged_operators(traces).with_columns(operator="label", duration_ns=length())
    windows = windows.join(operators, on=WINDOW, how="semi").with_row_index("window")
    keys = ["window", "query", "operator"]
    by_rank = summed(operators.join(windows, on=WINDOW).sort("start"), [*keys, "pid"], [COUNT, HOST_TIME, WALL_TIME])
    measures = [sum_of("count"), Measure("ns", "sum", (HOST_TIME.key,)), Measure("wall_ns", "max", (WALL_TIME.key,))]
    return Costs(summed(by_rank, keys, measures), windows)


def cost_changes(base: Costs, new: Costs, by: Sequence[str]) -> pl.DataFrame:
    """The MOVED_KEYS and WALL_KEYS of each `query` and row of `by`, the largest change first.

    Only the queries that both runs have samples of are there.
    """

    def side(costs: Costs, name: str) -> pl.DataFrame:
        return costs.means(by).rename({key: f"{name}_{key}" for key in measure_keys(*COST_MEASURES)})

    def change(key: str) -> pl.Expr:
        before = pl.col(f"base_{key}")
        return pl.when(before > 0).then(percent(pl.col(f"new_{key}") - before, before))

    rows = side(base, "base").join(side(new, "new"), on=["query", *by], how="full", coalesce=True, nulls_equal=True)
    for costs in (base, new):
        rows = rows.join(costs.windows, on="query", how="semi", nulls_equal=True)
    status = (
        pl.when(pl.col("base_ns").is_null())
        .then(pl.lit("appeared"))
        .when(pl.col("new_ns").is_null())
        .then(pl.lit("vanished"))
    )
    rows = rows.with_columns(query_column(rows["query"]), pl.col("^(base|new)_.*$").fill_null(0), status=status)
    moved = pl.col("new_ns") - pl.col("base_ns")
    rows = rows.with_columns(change_ns=moved, change_pct=change("ns"), wall_change_pct=change("wall_ns"))
    return rows.sort(-pl.col("change_ns").abs(), "query", *by, nulls_last=True)


def join_strategies(traces: Traces) -> dict[tuple[Query, str], list[str]]:
    """For each query and each of its joins, by the join's keys, the strategies that it chose in any iteration."""
    strategies: dict[tuple[Query, str], set[str]] = defaultdict(set)
    for query, iteration, node_id, decision in traces.actors.select(*WINDOW, "node", "decision").drop_nulls().rows():
        node = traces.plans.get((query, iteration), {}).get(node_id)
        if node and "Join" in node.type:
            strategies[query, node.detail].add(decision)
    return {join: sorted(decisions) for join, decisions in strategies.items()}


def strategy_changes(base: Traces, new: Traces) -> dict[Query, list[str]]:
    """For each query, a phrase for each join whose strategy differs between two runs."""
    before = join_strategies(base)
    changes = defaultdict(list)
    for (query, keys), after in join_strategies(new).items():
        if before.get((query, keys), after) != after:
            changes[query].append(f"join on {keys}: {listed(before[query, keys])} -> {listed(after)}")
    return dict(changes)


def reads_and_idle_times(trace: Trace, selection: Selection) -> dict[Query, Row]:
    """For each query, the `bytes_read` of a warm iteration, and the `idle_ns` of an average GPU in one."""
    reads = trace.windows.named(among(window_reads(trace), recorded_windows(trace, selection)))
    idle = trace.windows.named(among(busy_times(trace), recorded_windows(trace, selection, on_gpu=True)))
    rows = attach(
        grouped(reads, ["query"], bytes_read=pl.mean("bytes_read")),
        grouped(idle, ["query"], idle_ns=pl.mean("idle_ns")),
        ["query"],
    )
    return {row["query"]: row for row in rows.to_dicts()}


# ---- Many runs


def without_trace(run: Run, selection: Selection) -> Run:
    """A run with its `host_times` in place of its trace, which bounds the memory that many runs take."""
    if run.trace is None:
        return run
    host_times: dict[Query, dict[str, int]] = defaultdict(dict)
    for row in recorded_costs(run.trace, selection, ["operator"]).means(["operator"]).to_dicts():
        host_times[row["query"]][row["operator"]] = row["ns"]
    return run._replace(trace=None, host_times=dict(host_times))


def distinct_runs(runs: Iterable[Run], selection: Selection, tell: Tell) -> list[Run]:
    """The runs, each `without_trace`, and in order of their start if all have one.

    A dated run that is there already is left out. If a logged run is there as a report, that report gets its set-up.
    """
    kept: list[Run] = []
    repeats = []
    seen = set()
    for run in runs:
        if run.started is not None and run.identity in seen:
            repeats.append(run)
        else:
            kept.append(without_trace(run, selection))
            seen.add(run.identity)
    logged = [run for run in kept if run.logged]
    for place, report in enumerate(kept):
        same_queries = (run for run in logged if run.iterations.keys() == report.iterations.keys())
        if not report.logged and (its_own := logged_run_of(report, same_queries)):
            kept[place] = report._replace(setup=its_own.setup)
            repeats.append(its_own)
    if repeats:
        tell(Note(f"Left out: {listed((run.name for run in repeats), 3)}, as a run that is given twice counts once"))
    kept = [run for run in kept if not any(run is repeat for repeat in repeats)]
    if all(run.started is not None for run in kept):
        kept.sort(key=lambda run: run.started or 0)
    return kept


class SameWork(NamedTuple):
    """Runs that did the same work, in order, and all that they record of that work."""

    work: dict[str, Value]
    runs: list[Run]


def by_work(runs: Iterable[Run]) -> list[SameWork]:
    """The runs in groups that did the same work, the one with the latest run last.

    A run that records too little to choose between groups joins the one that was used last.
    """
    groups: list[SameWork] = []
    for run in runs:
        work = run.setup.work
        fitting = (at for at in reversed(range(len(groups))) if not varying_names([groups[at].work, work]))
        place = next(fitting, None)
        group = SameWork({}, []) if place is None else groups.pop(place)
        group.work.update(work)
        group.runs.append(run)
        groups.append(group)
    return groups


def queries_in(runs: Iterable[Run]) -> list[Query]:
    return sorted({query for run in runs for query in run.iterations}, key=query_order)


# ---- Many runs: steps in a history

STEP_KEYS = keys_of("query run before_ns after_ns change_pct verdict top_operator changed")


def operator_that_moved(query: Query, before: Sequence[Run], after: Sequence[Run], change: float) -> str | None:
    """The operator whose host time moved most in the direction of a change. None without reports on both sides."""
    times_before = [run.host_times[query] for run in before if query in run.host_times]
    times_after = [run.host_times[query] for run in after if query in run.host_times]
    if not (times_before and times_after):
        return None

    def move(operator: str) -> float:
        earlier = statistics.median(times.get(operator, 0) for times in times_before)
        later = statistics.median(times.get(operator, 0) for times in times_after)
        return (later - earlier) * change

    operators = sorted({operator for times in times_before + times_after for operator in times})
    return max((operator for operator in operators if move(operator) > 0), key=move, default=None)


class QueryHistory:
    """One query's level in each of the runs that have a warm iteration of it."""

    def __init__(self, query: Query, runs: Sequence[Run]) -> None:
        self.query = query
        self.runs = [run for run in runs if query in run.samples]
        self.levels = [run.level(query) for run in self.runs]

    @cached_property
    def step_places(self) -> list[int]:
        return find_steps(self.levels)

    def steps(self, threshold: float) -> Iterator[Row]:
        """A row with the STEP_KEYS for each step that is over the threshold."""
        edges = [0, *self.step_places, len(self.runs)]
        for (first, step), (_, past) in itertools.pairwise(itertools.pairwise(edges)):
            before = math.exp(statistics.median(self.levels[first:step]))
            after = math.exp(statistics.median(self.levels[step:past]))
            change = after / before - 1
            if abs(change) > threshold:
                operator = operator_that_moved(self.query, self.runs[first:step], self.runs[step:past], change)
                yield {
                    "query": self.query,
                    "run": self.runs[step].name,
                    "before_ns": round(before),
                    "after_ns": round(after),
                    "change_pct": 100 * change,
                    "verdict": "slower" if change > 0 else "faster",
                    "top_operator": operator,
                    "changed": self.changed_at(step),
                }

    def changed_at(self, place: int) -> str | None:
        """What differs between the set-up of a run and that of the run before it."""
        differences = setup_differences(self.runs[place - 1].setup, self.runs[place].setup)
        return ", ".join(map(str, differences)) or None

    def late_change(self, threshold: float) -> LateChange | None:
        return late_change(self.levels, max(self.step_places, default=0), threshold)


def measured_drift(runs: Sequence[Run], queries: Sequence[Query]) -> float | None:
    """How much identical runs differ beyond what their iterations explain, as `compare --drift` takes it.

    Only neighbours with one set-up count. None if there are too few of those to tell.
    """
    pairs = [
        (earlier, later)
        for earlier, later in itertools.pairwise(runs)
        if not setup_differences(earlier.setup, later.setup)
    ]
    distances = [
        abs(later.level(query) - earlier.level(query))
        for earlier, later in pairs
        for query in queries
        if query in earlier.samples and query in later.samples
    ]
    if len(pairs) < SHORTEST_STRETCH or not distances:
        return None
    samples = [run.times(query) for run in runs for query in queries if query in run.samples]
    explained = iteration_noise(samples) ** 2 / statistics.median(map(len, samples))
    return math.sqrt(max(sigma_from(distances) ** 2 - explained, 0))


def settings_keep_changing(runs: Sequence[Run]) -> bool:
    """Whether the settings differ between over a third of the neighbouring runs, as they do in a sweep."""
    settings = comparable_settings([run.setup for run in runs])
    unequal = [(earlier, later) for earlier, later in itertools.pairwise(settings) if earlier != later]
    changes = sum(bool(varying_names(pair)) for pair in unequal)  # what only one of the two records is no change
    return changes > 1 and changes > (len(runs) - 1) / 3


# ---- Many runs: the set-ups of a sweep

SWEEP_KEYS = keys_of("runs total_ns change_pct low_pct high_pct verdict slower_queries spilled_bytes env")


class Candidate:
    """One set-up of a sweep: the `values` of the names that vary, and its runs."""

    def __init__(self, values: Mapping[str, Value | None], runs: Iterable[Run]) -> None:
        self.values = values
        self.runs = with_parts_joined(runs, only_neighbours=False)
        self.failed: list[Query] = []
        self.complete_runs: list[Run] = []  # those that have every query that counts; none if a query failed
        self.medians: dict[Query, list[float]] = {}  # of each query that counts, in each run that has all of them
        self.totals: list[float] = []  # of those runs; none if a query failed

    def queries_run(self) -> set[Query]:
        """The queries of its fullest run that have a warm iteration."""
        fullest = max(self.runs, key=lambda run: len(run.samples))
        return set(fullest.samples)

    def measure(self, queries: Sequence[Query]) -> None:
        """Find its medians and totals over the queries that count."""
        if queries and not self.failed:
            self.complete_runs = [run for run in self.runs if run.samples.keys() >= set(queries)]
        for query in queries:
            self.medians[query] = [warm_median(run.times(query)) for run in self.complete_runs]
        self.totals = [math.fsum(medians) for medians in zip(*self.medians.values(), strict=True)]

    def warm_durations(self) -> dict[Query, list[int]]:
        """For each query that counts, its warm iterations in all of the runs together."""
        runs = self.complete_runs
        return {query: [time for run in runs for time in run.times(query)] for query in self.medians}

    def spilled_bytes(self) -> int | None:
        """What one pass spills, as a mean over the runs that know it for every query."""
        sizes = [[mean_spill(run.samples[query]) for query in self.medians] for run in self.complete_runs]
        totals = [sum(filter(None, run_sizes)) for run_sizes in sizes if None not in run_sizes]
        return round(statistics.fmean(totals)) if totals else None

    def variables(self, names: Iterable[str]) -> list[str]:
        """The `NAME=value` words that give it its values under some names. One at its DEFAULT needs none."""
        values = {name: value for name in names if (value := self.values[name]) is not None and value != DEFAULT}
        return assignments(values, self.runs[-1].setup)


class Sweep:
    """Runs grouped by set-up, and each set-up judged against a base.

    `candidates` has the fastest first, and `timed` those of them that have a total. `names` are those that vary among
    them, and `queries` those of the `selected` ones that count in the totals.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        setups: Sequence[Mapping[str, Value | None]],
        base: Run,
        selection: Selection,
    ) -> None:
        """`setups` has each run's values under the names that vary."""
        self.selection = selection
        by_values: dict[tuple[tuple[str, Value | None], ...], list[Run]] = defaultdict(list)
        for run, values in zip(runs, setups, strict=True):
            by_values[tuple(values.items())].append(run)
        in_order = []
        for items, its_runs in by_values.items():
            in_order.append(Candidate(dict(items), its_runs))
            if any(run is base for run in its_runs):
                self.asked_base = in_order[-1]
        self.names = [name for name in in_order[0].values if len({each.values[name] for each in in_order}) > 1]
        self.selected = picked(selection.query, queries_in(runs))
        for candidate in in_order:
            failed = {query for run in candidate.runs for query in run.failed}
            candidate.failed = [query for query in self.selected if query in failed]
        finished = [candidate.queries_run() for candidate in in_order if not candidate.failed]
        self.queries = [query for query in self.selected if all(query in queries for queries in finished if queries)]
        for candidate in in_order:
            candidate.measure(self.queries)
        timed = [candidate for candidate in in_order if candidate.totals]
        self.base = self.asked_base if self.asked_base.totals or not timed else timed[0]
        has_repeats = any(len(candidate.totals) > 1 for candidate in timed)
        assumed_drift = USUAL_DRIFT if has_repeats else UNREPEATED_DRIFT
        self.drift = assumed_drift if selection.drift is None else selection.drift
        self.noise = RunNoise.pooled([candidate.totals for candidate in timed], self.drift)
        if timed and not self.noise.freedom:  # noisy iterations can show that --drift is too low
            from_iterations = total_noise([candidate.warm_durations().values() for candidate in timed])
            self.noise = self.noise._replace(sigma=max(self.noise.sigma, from_iterations))
        self.timed = sorted(timed, key=lambda candidate: log_mean(candidate.totals))
        untimed = [candidate for candidate in in_order if not candidate.totals]
        self.candidates = [*self.timed, *sorted(untimed, key=lambda candidate: bool(candidate.failed))]

    def judgement(self, candidate: Candidate, against: Candidate | None = None) -> Judgement:
        """The judgement on a set-up's total, against the base or another set-up."""
        against = against or self.base
        if not candidate.totals:
            return Judgement("failed" if candidate.failed else "unknown")
        if candidate is against:
            return Judgement("~", change=0.0)
        return self.noise.judge(against.totals, candidate.totals, self.selection.threshold)

    def query_judgements(self, candidate: Candidate) -> dict[Query, Judgement]:
        """Each query's judgement, as in `compare`. The samples are the runs, or without repeats the iterations."""
        if not candidate.totals:
            return {query: Judgement("failed" if query in candidate.failed else "unknown") for query in self.selected}
        if candidate is self.base:
            return dict.fromkeys(self.queries, Judgement("~", change=0.0))
        limits = (self.selection.threshold, self.drift)
        if len(candidate.totals) > 1 and len(self.base.totals) > 1:
            return judge(self.base.medians, candidate.medians, *limits)
        return judge(self.base.warm_durations(), candidate.warm_durations(), *limits)

    def slower_queries(self, candidate: Candidate) -> dict[Query, Judgement]:
        judgements = self.query_judgements(candidate)
        return {query: judged for query, judged in judgements.items() if query and judged.verdict == "slower"}

    def ties_with(self, best: Candidate) -> list[Candidate]:
        """The set-ups whose totals are within the noise of one."""
        judgements = [(candidate, self.judgement(candidate, best)) for candidate in self.timed if candidate is not best]
        return [candidate for candidate, judged in judgements if abs(judged.change or 0) <= (judged.margin or 0)]


# ---- A report's own run in a results file


@remembered
def own_lines(trace: Trace, *, file: ResultsFile, number: int | None) -> pl.DataFrame:
    """Each `LoggedLine` of the report's own run, as JSON. That run is sought on one line, or in the whole file."""
    candidates = runs_on_line(logged_runs(file, Selection(), ""), file, number)
    run = logged_run_of(run_of_trace(trace, Selection(), trace.name), candidates)
    if run is None or run.logged is None:
        remedy = "drop --window" if trace.rules.window else "give the results file of that very run"
        raise CprError(f"no run in {file.path} is that of {trace.name}, as their durations differ; {remedy}")
    return pl.DataFrame({"line": [json.dumps(line) for line in run.logged.lines]})


@remembered
def own_traces(trace: Trace, *, results: Results) -> pl.DataFrame:
    """A run's `Traces` as one row. Each frame is a list of its rows there, and the plans are JSON."""
    traces = results.logged.file.traces(results.logged.numbers)
    frames = {name: getattr(traces, name).to_struct().implode() for name in Traces._fields if name != "plans"}
    return pl.DataFrame({"plans": [json.dumps(list(traces.plans.items()))], **frames})


class Results:
    """What a results file says of a report's run. It is cached with the report, as such a file is slow to parse."""

    def __init__(self, trace: Trace, file: ResultsFile, number: int | None) -> None:
        lines = [LoggedLine.from_json(json.loads(text)) for text in own_lines(trace, file=file, number=number)["line"]]
        self.trace = trace
        self.logged = RunInFile(file, lines)
        self.checksum = f"{file.checksum} {self.logged.numbers}"
        self.setup = lines[0].setup
        self.records = [record for line in lines for record in line.records]
        failed = [record for record in self.records if record.duration_ns is None]
        failures = [Failure(record.query, None if record.iteration == -1 else record.iteration) for record in failed]
        self.exceptions = {record.query: record.exception for record in failed if record.exception}
        self.adds_failures = not set(failures) <= set(trace.failures)
        trace.add_failures(failures)

    @cached_property
    def traces(self) -> Traces:
        stored = own_traces(self.trace, results=self)
        plans = {}
        for (query, iteration), nodes in json.loads(stored["plans"].item()):
            plans[query, iteration] = {key: PlanNode(*node) for key, node in nodes.items()}
        frames = [stored[name].item().struct.unnest() for name in Traces._fields if name != "plans"]
        return Traces(plans, *frames)

    @property
    def why_no_plans(self) -> str | None:
        path = self.logged.file.path
        if self.traces.plans:
            return None
        if not can_log_traces(self.setup):
            version = self.setup.versions["cudf_polars"]
            return f"cudf-polars {version} records no plan in {path}; `cpr summary` gives the time of each operator"
        if len(self.traces.evaluations):
            return f"{path} has traces but no plan; only the streaming engine logs one, so run with that"
        return f"{path} has no traces; run the benchmark with CUDF_POLARS_LOG_TRACES=1 and --collect-traces"


def can_log_traces(setup: Setup) -> bool:
    """Whether a run's cudf-polars can put traces in its results file. Since 26.12, --collect-traces does not."""
    release = re.match(r"(\d+)\.(\d+)", setup.versions.get("cudf_polars", ""))
    return not release or tuple(map(int, release.groups())) < (26, 12)


# ---- The query plan: which node each operator range belongs to

NEIGHBOURS = 8  # how many ranges on each side of a logged record are tried as its own
AMBIGUOUS = "?"  # followed by a type, this stands for the id of a node that is one of several of that type


def clock_offsets(records: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """For each `window` and `pid`, the `offset` of its logged times from its recorded ones. Clocks drift.

    Where a label was logged as often as it was recorded, the two pair off in order. The offset is their median.
    """
    key = ["window", "pid", "label"]

    def times_by_label(spans: pl.DataFrame) -> pl.DataFrame:
        return grouped(spans, key, count=pl.len(), start=pl.col("start").sort(), end=pl.col("end").sort())

    pairs = times_by_label(records).join(times_by_label(ranges), on=[*key, "count"], suffix="_recorded")
    pairs = pairs.explode("start", "end", "start_recorded", "end_recorded", empty_as_null=False)
    offset = (pl.col("start") - pl.col("start_recorded") + pl.col("end") - pl.col("end_recorded")) // 2
    return pairs.group_by("window", "pid").agg(offset=offset.sort().get(pl.len() // 2))


def nearby_pairs(records: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """Pairs of a logged `record` and the `row` of a nearby range that it encloses, the closest fit first."""
    pairs = []
    for edge in ("start", "end"):
        in_order = ranges.sort(edge)
        place = pl.lit(in_order[edge].search_sorted(records[edge])).cast(pl.Int64)
        first = (place - NEIGHBOURS).clip(lower_bound=0)
        past = (place + NEIGHBOURS).clip(upper_bound=len(ranges))
        neighbours = pl.int_ranges(first, past)
        tried = records.select("record", "start", "end", "slack", neighbour=neighbours)
        tried = tried.explode("neighbour", empty_as_null=False)
        pairs.append(tried.hstack(in_order.select("row", range_start="start", range_end="end")[tried["neighbour"]]))
    early = pl.col("range_start") - pl.col("start")
    late = pl.col("end") - pl.col("range_end")
    enclosing = pl.concat(pairs).filter(early >= -pl.col("slack"), late >= -pl.col("slack"))
    return enclosing.sort(early.abs() + late.abs(), "row", "record").select("record", "row")


def closest_pairs(records: pl.DataFrame, ranges: pl.DataFrame) -> dict[int, int]:
    """For some records, the row of the nearby range that each fits best. No range is taken twice."""
    row_by_record: dict[int, int] = {}
    taken = set()
    for record, row in nearby_pairs(records, ranges).iter_rows():
        if record not in row_by_record and row not in taken:
            row_by_record[record] = row
            taken.add(row)
    return row_by_record


def enclosing_pairs(records: pl.DataFrame, ranges: pl.DataFrame) -> dict[int, int]:
    """As `closest_pairs`, for records that each enclose the ranges of many threads, so that none fits best.

    In order of their ends, each record takes the earliest free range inside it. That pairs as many as can be paired.
    """
    to_come = deque(ranges.sort("end").select("start", "end", "row").to_dicts())
    ended: list[tuple[int, int]] = []  # the start and the row of each free range that has ended, in order
    widened = records.select("record", pl.col("start") - pl.col("slack"), pl.col("end") + pl.col("slack"))
    row_by_record = {}
    for record, start, end in widened.sort("end").rows():
        while to_come and to_come[0]["end"] <= end:
            finished = to_come.popleft()
            bisect.insort(ended, (finished["start"], finished["row"]))
        place = bisect.bisect_left(ended, (start,))
        if place < len(ended):
            _, row_by_record[record] = ended.pop(place)
    return row_by_record


def ranges_of_records(records: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """The `row` of the range that each `record` encloses, paired one to one. All are of one process and label."""
    row_by_record: dict[int, int] = {}
    for pair_off in (closest_pairs, closest_pairs, enclosing_pairs):  # each takes what those before it have left
        if len(records) and len(ranges):
            row_by_record |= pair_off(records, ranges)
            records = records.filter(~pl.col("record").is_in(list(row_by_record)))
            ranges = ranges.filter(~pl.col("row").is_in(list(row_by_record.values())))
    return pl.DataFrame(list(row_by_record.items()), {"record": pl.UInt32, "row": pl.UInt32}, orient="row")


def ranges_of_tasks(tasks: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """For hybrid scans, the `record` of a task that holds each range's `row`.

    A task can hold many ranges, so a range gets a record only if the tasks of just one node hold it.
    """
    pairs = []
    for _, node_tasks in tasks.group_by("window", "node"):
        slack = pl.col("slack")
        widened = node_tasks.select("record", task_start=pl.col("start") - slack, task_end=pl.col("end") + slack)
        reach = widened.sort("task_start").with_columns(pl.col("task_end").cum_max())
        nearby = ranges.filter(window=node_tasks["window"].first()).sort("start")
        with_last_task = nearby.join_asof(reach, left_on="start", right_on="task_start")
        held = with_last_task.filter(pl.col("end") <= pl.col("task_end"))
        pairs.append(held.select("record", "row"))
    return pl.concat(pairs).unique("row", keep="none")


class LoggedNode(NamedTuple):
    """What one rank logged of a node in one window."""

    id: str
    type: str
    shapes: set[str]
    files: set[str]
    first_start: int | None


def descendants(plan: Mapping[str, PlanNode], node_id: str) -> set[str]:
    below: set[str] = set()
    pending = [node_id]
    while pending:
        children = [child for child in plan[pending.pop()].children if child in plan and child not in below]
        below.update(children)
        pending += children
    return below


def as_chain(plan: Mapping[str, PlanNode], node_ids: Iterable[str]) -> list[str] | None:
    """Some nodes in the order in which data passes through them. None unless each feeds all of the later ones."""
    below = {node_id: descendants(plan, node_id) for node_id in node_ids}
    chain = sorted(below, key=lambda node_id: len(below[node_id]))
    return chain if all(earlier in below[later] for earlier, later in itertools.pairwise(chain)) else None


def plan_ids_of(
    rank: Sequence[LoggedNode], plan: Mapping[str, PlanNode], shapes: Mapping[str, set[str]]
) -> dict[str, str]:
    """For each node that one rank logged under an id of its own, its id in the plan, or AMBIGUOUS and its type.

    Only rank 0 logs the plan, and each rank has its own ids. So nodes are matched by their type, the `shapes` of their
    frames on rank 0, a scan's path, and the order in which they began.
    """
    taken = {node.id for node in rank}

    def could_be(node: LoggedNode, plan_id: str) -> bool:
        same_shape = not (node.shapes and shapes.get(plan_id)) or bool(node.shapes & shapes[plan_id])
        same_path = (
            not node.files
            or "Scan" not in node.type
            or any(file.startswith(plan[plan_id].detail) for file in node.files)
        )
        return plan_id not in taken and plan[plan_id].type == node.type and same_shape and same_path

    by_candidates: dict[frozenset[str], list[LoggedNode]] = defaultdict(list)
    for node in rank:
        if node.id not in plan:
            by_candidates[frozenset(plan_id for plan_id in plan if could_be(node, plan_id))].append(node)
    matches: dict[str, str] = {}
    for candidates, nodes in by_candidates.items():
        chain = as_chain(plan, candidates) if len(nodes) == len(candidates) else None
        if chain and (len(nodes) == 1 or all(node.first_start is not None for node in nodes)):
            in_order = sorted(nodes, key=lambda node: node.first_start or 0)
            matches |= {node.id: plan_id for node, plan_id in zip(in_order, chain, strict=True)}
        elif candidates:
            matches |= {node.id: AMBIGUOUS + node.type for node in nodes}
    return matches


class Plans:
    """A run's plans, and the node of each operator range. Each frame has `window`, and a `node` of the plan."""

    def __init__(self, trace: Trace, results: Results) -> None:
        self.trace = trace
        self.results = results
        self.traces = results.traces

    def with_windows(self, logged: pl.DataFrame) -> pl.DataFrame:
        """Logged rows with their `window`, and the `slack` by which the clocks may disagree in it."""
        windows = self.trace.windows.distinct.with_columns(pl.col("query").cast(pl.String))
        slack = rounded(CLOCK_SLACK_NS + CLOCK_SLACK_SHARE * pl.col("duration_ns"))
        return logged.join(windows.select("window", *WINDOW, slack=slack), on=WINDOW).drop(WINDOW)

    @cached_property
    def by_window(self) -> list[dict[str, PlanNode]]:
        names = self.trace.windows.distinct.select(WINDOW).rows()
        return [self.traces.plans.get((query, iteration), {}) for query, iteration in names]

    @cached_property
    def logged_ranges(self) -> pl.DataFrame:
        """The operator ranges, each with the `node` id that its own rank logged."""
        return attach(self.ranges, nodes_of_ranges(self.trace, results=self.results), ["row"])

    @cached_property
    def ranges(self) -> pl.DataFrame:
        return self.trace.operators.drop_nulls("window").with_columns(pid=pl.col("process") % PID_STRIDE)

    def find_nodes(self) -> pl.DataFrame:
        """The `row` of each operator range that has a record, and its `node`. Most records must find their range."""
        ranges = self.ranges
        logged = self.with_windows(logged_operators(self.traces))
        records = logged.join(ranges, on="label", how="semi").with_row_index("record")
        exact = records.filter(pl.col("label") != HYBRID_SCAN_LABEL)
        shifted = records.join(clock_offsets(exact, ranges), on=["window", "pid"])
        shifted = shifted.with_columns(pl.col("start", "end") - pl.col("offset"))
        ranges_by_label = ranges.partition_by("pid", "label", as_dict=True)
        pairs = [pl.DataFrame(schema={"record": pl.UInt32, "row": pl.UInt32})]
        for (pid, label), some in shifted.group_by("pid", "label"):
            if (pid, label) in ranges_by_label:
                pair_off = ranges_of_tasks if label == HYBRID_SCAN_LABEL else ranges_of_records
                pairs.append(pair_off(some, ranges_by_label[pid, label]))
        nodes = pl.concat(pairs).join(records, on="record").select("row", "node")
        if 2 * len(nodes) < max(len(exact.join(ranges, on="pid", how="semi")), 1):
            path = self.results.logged.file.path
            raise CprError(f"the traces in {path} do not fit the ranges of {self.trace.name}; give that run's own file")
        return nodes

    def logged_nodes(self) -> dict[tuple[int, int], list[LoggedNode]]:
        """For each window and pid, the nodes that that rank logged."""
        place = ["window", "pid", "node"]
        entries = self.with_windows(pl.concat([logged_operators(self.traces), self.traces.actors], how="diagonal"))
        shapes = pl.col("shape").drop_nulls().unique()
        nodes = grouped(entries, place, type=pl.first("node_type"), shapes=shapes, first=pl.min("start"))
        file = self.trace.pointed_to("file").cast(pl.String)
        files = grouped(self.logged_ranges.with_columns(file), place, files=pl.col("file").drop_nulls().unique())
        by_rank = defaultdict(list)
        for row in attach(nodes, files, place).to_dicts():
            node = LoggedNode(row["node"], row["type"], set(row["shapes"]), set(row["files"] or ()), row["first"])
            by_rank[row["window"], row["pid"]].append(node)
        return by_rank

    @cached_property
    def other_ranks_ids(self) -> pl.DataFrame:
        """For each `window`, `pid` and logged `node` that is not in the plan, its `plan_id` where that is known."""
        by_rank = self.logged_nodes()
        shapes: dict[int, dict[str, set[str]]] = defaultdict(dict)
        for (window, _), nodes in by_rank.items():
            shapes[window] |= {node.id: node.shapes for node in nodes if node.shapes}
        rows = [
            (window, pid, node_id, plan_id)
            for (window, pid), nodes in by_rank.items()
            for node_id, plan_id in plan_ids_of(nodes, self.by_window[window], shapes[window]).items()
        ]
        schema = {"window": pl.UInt32, "pid": pl.Int64, "node": pl.String, "plan_id": pl.String}
        return pl.DataFrame(rows, schema, orient="row")

    def on_plan(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Rows with the plan's `node` in place of their own rank's, and their `query`."""
        rows = attach(rows, self.other_ranks_ids, ["window", "pid", "node"])
        return self.trace.windows.named(rows.with_columns(node=pl.coalesce("plan_id", "node")))

    @cached_property
    def operators(self) -> pl.DataFrame:
        return self.on_plan(self.logged_ranges)


@remembered
def nodes_of_ranges(trace: Trace, *, results: Results) -> pl.DataFrame:
    return Plans(trace, results).find_nodes()


# ---- The query plan: what each node costs

PLAN_KEYS = keys_of(
    "query node parent type detail decision count rows host_time_ns wall_time_ns device_time_ns wait_ns"
)
OUTSIDE_OPERATORS = "(outside operators)"


def plan_tree(plan: Mapping[str, PlanNode]) -> dict[str, str | None]:
    """Each node's parent, from the roots down and from left to right. A shared subtree is under its first reader."""
    inputs = {child for node in plan.values() for child in node.children}
    parents: dict[str, str | None] = {}
    roots = [node_id for node_id in plan if node_id not in inputs]
    pending: list[tuple[str, str | None]] = [(root, None) for root in reversed(roots)]
    while pending:
        node_id, parent = pending.pop()
        if node_id in plan and node_id not in parents:
            parents[node_id] = parent
            pending += [(child, node_id) for child in reversed(plan[node_id].children)]
    return parents


class QueryPlans(NamedTuple):
    by_query: dict[Query, dict[str, PlanNode]]  # the plan of each query's last iteration
    windows: pl.DataFrame  # those that ran that very plan


def query_plans(plans: Plans, windows: pl.DataFrame) -> QueryPlans:
    logged = [(query, plans.by_window[window]) for window, query in windows.select("window", "query").rows()]
    latest = dict(logged) | {query: plan for query, plan in logged if plan}
    ran_the_latest = [plan.keys() == latest[query].keys() for query, plan in logged]
    return QueryPlans(latest, windows.filter(pl.Series(ran_the_latest, dtype=pl.Boolean)))


def node_outputs(plans: Plans, windows: pl.DataFrame) -> pl.DataFrame:
    """For each `query` and `node`: its `rows` and `wait_ns` in a mean iteration, and its `decision`.

    The ranks' rows add up, unless each rank has them all.
    """
    place = ["query", "node"]
    actors = plans.on_plan(among(plans.with_windows(plans.traces.actors), windows))
    # A scan can log twice under one id.
    by_rank = grouped(
        actors,
        ["window", *place, "pid"],
        rows=pl.max("rows"),
        duplicated=pl.max("duplicated"),
        decision=pl.max("decision"),
    )
    adds_up = ~pl.col("duplicated").any() & (pl.count("rows") > 0)
    produced = pl.when(adds_up).then(pl.sum("rows")).otherwise(pl.max("rows"))
    by_iteration = grouped(by_rank, ["window", *place], rows=produced, decision=pl.max("decision"))
    decisions = pl.col("decision").drop_nulls().unique().sort().str.join(", ").replace("", None)
    outputs = grouped(by_iteration, place, rows=rounded(pl.mean("rows")), decision=decisions)
    tasks = plans.on_plan(plans.with_windows(plans.traces.io_tasks))
    waits = in_whole_units(query_means(tasks, windows, ["node"], [sum_of("wait_ns")]))
    return outputs.join(waits, on=place, how="full", coalesce=True)


def kernels_outside_operators(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """A row of `plan` for each query with such kernels, such as those of shuffles. Its `detail` names their calls."""
    sums = trace.windows.named(kernel_sums(trace, Selection(), [])).filter(pl.col("operator").is_null())
    sums = sums.with_columns(label="call").with_columns(call=short_label())
    by_call = query_means(sums, windows, ["call"], [sum_of("device_time_ns")])
    calls = pl.col("call").drop_nulls().head(3).str.join(", ")
    rows = grouped(ranked(by_call, "device_time_ns"), ["query"], device_time_ns=pl.sum("device_time_ns"), detail=calls)
    return in_whole_units(rows).with_columns(type=pl.lit(OUTSIDE_OPERATORS))


def node_times(plans: Plans, latest: QueryPlans) -> pl.DataFrame:
    """The rows of `plan`, with the PLAN_KEYS: each query's tree from the top, and then its rows with a null `node`.

    Those are for other ranks' nodes that cannot be told apart, for operators under no node, and for other kernels.
    """
    trace = plans.trace
    windows = latest.windows
    place = ["query", "node"]
    nodes = [
        {"query": query, "node": node_id, "parent": parent, "type": plan[node_id].type, "detail": plan[node_id].detail}
        for query, plan in latest.by_query.items()
        for node_id, parent in plan_tree(plan).items()
    ]
    tree = frame_of(nodes, ("query", "node", "parent", "type", "detail"))
    tree = tree.with_columns(pl.col("query").cast(pl.String).cast(windows["query"].dtype))
    is_ambiguous = pl.col("node").str.starts_with(AMBIGUOUS)
    ranges = among(plans.operators, windows)
    is_in_tree = attach(ranges, tree, place)["type"].is_not_null()
    ranges = ranges.with_columns(pl.when(is_ambiguous | is_in_tree).then("node"))
    per_window = summed(ranges, ["window", *place], NODE_MEASURES)
    times = in_whole_units(query_means(per_window, windows, ["node"], NODE_MEASURES))
    node_type = pl.col("node").str.strip_prefix(AMBIGUOUS)
    ambiguous = times.filter(is_ambiguous).select(*place, type=node_type, detail=pl.lit("on other ranks, node unknown"))
    rows = pl.concat([tree, ambiguous, times.filter(pl.col("node").is_null()).select(place)], how="diagonal")
    rows = attach(attach(rows, times, place), node_outputs(plans, windows), place)
    rows = unknown_where(rows, ambiguous.select("query", "type"), ["rows"])
    rows = pl.concat([rows, kernels_outside_operators(trace, windows)], how="diagonal")
    rows = rows.sort("query", maintain_order=True)
    rows = rows.with_columns(pl.when(~is_ambiguous).then("node"), pl.col(measure_keys(*NODE_MEASURES)).fill_null(0))
    without_gpu = among(windows, trace.gpu_unknown) if trace.has_cuda else windows
    return unknown_where(rows, without_gpu.select("query"), ["device_time_ns"]).select(PLAN_KEYS)


# ==== Views ===========================================================================================================

# ---- Order and limit


class Order(NamedTuple):
    cell: Cell
    descending: bool


def sort_order(table: Table, text: str) -> Order:
    """What `--sort KEY[:asc|:desc]` means. The key can also be a column's title, or the start of a key.

    Measures fall by default, and names rise.
    """
    ((name, direction),) = re.findall(r"(?s)^\s*(.*?)\s*(?:[: ]\s*(asc|desc))?\s*$", text.lower())
    keyed = [table.cell(key) for key in table.rows.columns]
    by_key = [cell for cell in keyed if cell.column.key.lower() == name]
    by_title = [cell for cell in table.cells() if name not in ("", "%") and cell.column.title.lower() == name]
    by_start_of_key = [cell for cell in keyed if name and cell.column.key.lower().startswith(name)]
    matches = by_key or by_title or by_start_of_key
    if not_shares := [cell for cell in matches if not cell.column.key.endswith("_pct")]:
        matches = not_shares  # a share sorts as its measure does
    if len(matches) != 1:
        raise UsageError(f"--sort does not know '{name}'; choose from {', '.join(table.rows.columns)}")
    (match,) = matches
    column = table.column(match.column.key) if match.column.key else match.column
    descending = direction == "desc" if direction else column.unit not in ("id", "text")
    return Order(Cell(column, match.value), descending)


def sorted_table(table: Table, order: Order) -> Table:
    """A table in some order, as a plain list: headings and branches would repeat. It shows the column sorted by."""
    column = order.cell.column
    value = pl.col(column.key) if column.key else pl.lit(pl.Series(map(order.cell.value, table.rows.to_dicts())))
    if column.unit == "mixed":
        value = value.cast(pl.Float64, strict=False)
    elif column is COLUMNS["offset"]:
        value = value.str.pad_start(20)
    rows = table.rows.sort(value, descending=order.descending, nulls_last=True, maintain_order=True)
    if table.has_totals:
        rows = rows.sort(pl.col("operator") == TOTAL, maintain_order=True)
    visible = [cell.column.key for cell in table.cells()]
    from_headings = [key for key in table.keys if table.heading and key not in visible]
    shown: list[str | Cell] = [*from_headings, *table.cells()]
    if column.key not in (*visible, *from_headings):
        shown.append(column.key)
    return table._replace(rows=rows, heading=None, margin=None, branches=(), shown=shown)


def arranged(table: Table, display: Display) -> Table:
    """A table sorted and limited as the user asked."""
    if display.sort is not None:
        table = sorted_table(table, sort_order(table, display.sort))
    if table.matched is None:
        table = table._replace(matched=len(table.rows))
    if display.limit is not None:
        table = table._replace(rows=table.rows.head(min(display.limit, len(table.rows))), default_limit=None)
    if table.digest:
        with suppress(UsageError):  # the key is one that the digest lacks
            return table._replace(digest=arranged(table.digest, display))
    return table._replace(digest=None)


def listing(table: Table, display: Display, notes: Iterable[Note] = (), footer: Iterable[Block] = ()) -> Document:
    """The commonest document: one table, and some remarks under it."""
    table = arranged(table, display)
    return Document(table, itertools.chain([table], footer), list(notes))


def window_heading(row: Row, whole: str = "Whole capture") -> str:
    name = whole if row["query"] is None else window_name(row["query"], row["iteration"])
    return f"{name}, process {row['process']}" if "process" in row else name


def iterations_text(windows: pl.DataFrame) -> str:
    """`3 warm iterations`."""
    return counted(len(windows), "warm iteration" if windows["warm"].all() else "iteration")


def scope_footer(trace: Trace, selection: Selection, by: Sequence[str], *, has_max: bool = False) -> list[str]:
    """A line that says what a table's figures are of, if that is more than one iteration."""
    windows = trusted_windows(trace, selection) if selection.mean else trace.select(selection)
    if len(windows) <= 1 or "iteration" in by:
        return []
    if selection.mean:
        line = f"One pass: each query's mean, summed. That is from {iterations_text(windows)}."
        return [f"{line} Max is averaged over the iterations too." if has_max else line]
    which = "warm iterations" if selection.warm else "iterations, warm or not"
    return [f"Sums over {len(windows):,} {which}; --mean gives one pass."]


# ---- What the recording cannot show


UNSEEN_OPTIONS = Note("A report records only variables", "options that were set in code or by flags cannot be seen")


def domain_trouble(trace: Trace) -> Note | None:
    """Why a run has no operators, if it lacks their domain."""
    if trace.rules.domain in trace.domains:
        return None
    if with_ranges := [name for name, count in trace.domains.items() if count]:
        fact = f"{trace.name} has no NVTX domain '{trace.rules.domain}'"
        remedy = f"Choose --domain from {listed(with_ranges)}"
        if len(with_ranges) == 1:
            remedy = f"Add `--domain {shell_word(listed(with_ranges))}`, its only one"
        return Note(fact, "no operators are known", remedy)
    remedy = "Record with `nsys profile --trace=cuda,nvtx`"
    return Note(f"{trace.name} has no NVTX ranges", "no operators are known", remedy)


def need_domain(trace: Trace) -> None:
    if trouble := domain_trouble(trace):
        raise CprError(f"{trouble.fact}; {trouble.remedy[0].lower()}{trouble.remedy[1:]}")


def domain_notes(trace: Trace, _selection: Selection) -> list[Note]:
    """The `domain_trouble`, if there is any."""
    trouble = domain_trouble(trace)
    return [trouble] if trouble else []


def grouping_notes(trace: Trace, selection: Selection) -> list[Note]:
    """The `domain_notes`, if rows are grouped or filtered by what that domain gives."""
    needs_domain = selection.operator or not {"operator", *WINDOW}.isdisjoint(selection.by)
    return domain_notes(trace, selection) if needs_domain else []


def windows_text(trace: Trace, windows: pl.DataFrame) -> str:
    """Some windows in words. Where they are all of a query's iterations, that query stands for them."""
    marked = trace.windows.distinct.with_columns(chosen=in_windows(windows))
    only_some = ~pl.col("chosen").all().over("query")
    names = marked.with_columns(pl.when(only_some).then("iteration")).filter("chosen").select(WINDOW).rows()
    return listed(itertools.starmap(window_name, unique(names)), 3)


def why_gpu_is_unknown(trace: Trace, process: int) -> str:
    use = trace.cuda.get(process)
    if use is None:
        return "no CUDA records"
    if use.lost_kernels:
        return "CUDA launches and no kernels"
    if use.lost_copies and process not in trace.kernels_unknown["process"]:
        return "copy calls, such as cudaMemcpy, and no transfers"
    return f"CUDA records that stop at {time_text(use.last)} of {time_text(trace.bounds.end)}"


def missing_work_notes(trace: Trace, selection: Selection) -> Iterator[Note]:
    """Notes on GPU work that cpr cannot read, and on the processes whose CUDA records are absent or stop early."""
    if trace.unknown_work:
        fact = f"The report has GPU work that cpr cannot read ({listed(trace.unknown_work, 3)})"
        yield Note(fact, "busy and device times are too low, and idle times too high")
    if trace.gpu_unknown.is_empty():
        return
    # A report that began late or ended early has a note of its own, in `window_doubts`.
    unknown = trace.gpu_unknown.join(trace.outside_recording, on=["window", "process"], how="anti")
    unknown = trace.keep(unknown, selection)
    processes_by_reason = defaultdict(list)
    for process in unknown["process"].unique().sort():
        processes_by_reason[why_gpu_is_unknown(trace, process)].append(process)
    if reasons := [f"process {listed(processes, 4)} has {reason}" for reason, processes in processes_by_reason.items()]:
        where = f" in {windows_text(trace, unknown)}" if trace.windows else ""
        effect = f"the GPU is unknown{where}, not idle. Its figures are null or too low"
        yield Note(capitalised(listed(reasons, 3)), effect)


def records_stop_early(trace: Trace, selection: Selection) -> Note | None:
    """A note if operators go on for a good part of a window after the last CUDA record of the whole run."""
    last = max(use.last for use in trace.cuda.values())
    windows = trace.select(selection).filter(pl.col("end") > last)
    if windows.filter(pl.col("end") - last > NEGLIGIBLE * pl.col("duration_ns")).is_empty():
        return None
    later = among(trace.rank_operators.filter(pl.col("start") > last), windows)
    enough_operators = 3 if trace.windows else 1  # a query may well end on the host
    later_ns = later.select(union_length()).item()
    if len(later) < enough_operators or later_ns <= NEGLIGIBLE * int(windows["duration_ns"].sum()):
        return None
    return Note(f"CUDA records stop at {time_text(last)} while operators go on", "the GPU may not have been idle then")


def gpu_notes(trace: Trace, selection: Selection, effect: str) -> list[Note]:
    """What is not known of the GPU. `effect` is what it means for this result if no CUDA was recorded at all."""
    if not trace.has_cuda:
        return [Note("No CUDA activity was recorded", effect, "Record on a GPU, with `cuda` in nsys's --trace")]
    if notes := list(missing_work_notes(trace, selection)):
        return notes
    if not any(facts.counts["kernels"] for facts in trace.facts):
        return [Note("The recording holds no kernels")]
    stop = records_stop_early(trace, selection)
    return [stop] if stop else []


def window_doubts(trace: Trace, selection: Selection) -> Iterator[Note]:
    """Notes on the selected windows that are not what they seem."""
    windows = trace.select(selection)
    if failures := failures_in(trace, selection):
        fact = f"The runner reported failures in {queries_text(unique(failure.query for failure in failures))}"
        yield Note(fact, "those iterations count in no warm time")
    if len(on_cpu := among(trace.on_cpu, windows)):
        fact = f"{windows_text(trace, on_cpu)} fell back to the CPU (ConvertIR ran without ExecuteIR)"
        yield Note(fact, "no verdict or finding rests on it")
    if len(missed := among(trace.outside_recording, windows)):
        reports = listed((report.name for report in trace.reports if report.has_any_of(missed["process"])), 3)
        fact = f"{windows_text(trace, missed)} ran outside the recording of {reports}"
        yield Note(fact, "that GPU is unknown there, not idle. Its figures are null or too low")
    if len(overlapping := among(trace.windows.overlapping, windows)):
        fact = f"Iterations overlap in time ({windows_text(trace, overlapping)})"
        yield Note(fact, "work on other threads than an iteration's own may be counted for the wrong query")


def unmatched_notes(key: str, terms: Sequence[str], names: Sequence[object]) -> list[Note]:
    unmatched = [term for term in terms if not picked([term], names)]
    return [Note(f"--{key} '{term}' matches nothing", remedy=nearest_choice(term, names)) for term in unmatched]


def operator_notes(selection: Selection, *traces: Trace) -> list[Note]:
    """A note if --operator matches nothing in any of some runs."""
    if not selection.operator or not traces:
        return []
    operators = sorted({name for trace in traces for name in trace.totals["operator"].unique()})
    if matching(operators, selection.operator):
        return []
    names = listed((name for name in operators if name != TOTAL), 30)
    remedy = f"The operators are {names}; use * for any text" if names else ""
    return [Note(f"--operator '{selection.operator}' matches nothing", remedy=remedy)]


def selection_notes(trace: Trace, selection: Selection) -> list[Note]:
    """What any view should say of a selection: the terms that match nothing, and the `window_doubts`."""
    notes = []
    for key, terms in selection.terms.items():
        notes += unmatched_notes(key, terms, trace.windows.distinct[key].unique().to_list())
    return [*notes, *operator_notes(selection, trace), *window_doubts(trace, selection)]


def window_notes(trace: Trace, _selection: Selection) -> list[Note]:
    """What bears on times that are clipped to the windows."""
    if not trace.windows and not trace.rules.time:
        could_be_elsewhere = trace.rules.domain != OPERATOR_DOMAIN and OPERATOR_DOMAIN in trace.domains
        where = f" in '{trace.rules.domain}'" if could_be_elsewhere else ""
        fact = f"There are no `Query N - Iteration M` ranges{where}"
        return [Note(fact, "the whole capture counts as one iteration", "--window or --time chooses others")]
    occurrences = trace.windows.occurrences
    if occurrences.select("window", "process").is_duplicated().any():
        effect = "its duration is that of the longest repeat, while sums cover all"
        return [Note("A process repeats an iteration", effect)]
    with_longest = occurrences.join(trace.windows.distinct, on="window", suffix="_longest")
    sticks_out = pl.max_horizontal(pl.col("start_longest") - pl.col("start"), pl.col("end") - pl.col("end_longest"))
    if len(with_longest.filter(sticks_out / pl.col("duration_ns_longest") > NEGLIGIBLE)):
        effect = "times are clipped to each iteration's longest process, and miss some work"
        return [Note("Processes are out of step", effect)]
    return []


def between_text(trace: Trace) -> str:
    """`1.20 s (64%)`: the time between the windows, and its share of that from the first to the last."""
    return f"{time_text(time_between_windows(trace))} ({share_text(share_between_windows(trace))})"


def script_lines(trace: Trace) -> Iterator[str]:
    """For a script, a sentence on the time that is in no collect."""
    if trace.has_collects and time_between_windows(trace):
        yield f"Each collect is an iteration. The script's own code takes {between_text(trace)} between them."


LABEL_THE_COLLECTS = 'put each in a range of its own: `with nvtx.annotate("load"): query.collect(...)`'


# Of nsys's warnings, these say that events may be missing or wrong. Others are about what cpr does not read or notices.
BEARS_ON_FIGURES = (
    r"(?i)not all .*(CUDA|NVTX|OS runtime)|\b(lost|dropped|overflow\w*)\b|driver version .* not supported"
)


def nsys_notes(trace: Trace, _selection: Selection) -> Iterator[Note]:
    for text in unique(warning.text for facts in trace.facts for warning in facts.warnings):
        if re.search(BEARS_ON_FIGURES, text):
            yield Note(f'nsys warned "{text.removesuffix(".")}"', "some events may be missing")


def coverage_notes(trace: Trace, selection: Selection) -> Iterator[Note]:
    """Notes on windows that leave out most of the run, and on collects that may have been taken as one wrongly."""
    if share_between_windows(trace) > 0.5 and not trace.has_collects:
        yield Note(f"{between_text(trace)} of the run lies between its iterations", "that is in no figure")
    unnamed = trace.select(selection).filter("warm", is_named=False)
    durations = grouped(unnamed, ["query"], times=pl.col("duration_ns"))
    if mixed_up := [query for query, times in durations.rows() if has_a_pattern(times)]:
        fact = f"The collects of {queries_text(mixed_up)} take turns at being slow, as different queries would"
        yield Note(fact, remedy=f"To tell them apart, {LABEL_THE_COLLECTS}")


def cold_notes(trace: Trace, selection: Selection, windows: pl.DataFrame) -> list[Note]:
    """A note on the queries whose figures are of cold iterations, as they have no warm one."""
    cold = windows.filter("measured", ~pl.col("warm"))
    if selection.iteration or not trace.windows or cold.is_empty():
        return []
    return [Note(f"There is no warm iteration of {queries_text(unique(cold['query']))}", "those figures are cold")]


def byte_notes(trace: Trace, selection: Selection) -> Iterator[Note]:
    domain = trace.rules.kvikio_domain
    if not trace.domains[domain]:
        remedy = "Record that domain, or name it with --kvikio-domain"
        yield Note(f"The NVTX domain '{domain}' has no ranges", "the bytes read from files are unknown", remedy)
        return
    if unsized := trace.table(READS).select(pl.col("bytes").null_count()).collect().item():
        yield Note(
            f"{counted(unsized, 'kvikio request has', 'kvikio requests have')} no size", "bytes read may be too low"
        )
    if names := reports_without_bytes(trace):
        yield Note(f"There are scans but no '{domain}' ranges in {listed(names, 3)}", "bytes read are too low")
    is_cudf_polars = trace.rules.domain == OPERATOR_DOMAIN and OPERATOR_DOMAIN in trace.domains
    if is_cudf_polars and len(scanless := trace.keep(scanless_windows(trace), selection)):
        fact = f"{windows_text(trace, scanless)}: bytes were read with no Scan range, as in a native scan"
        yield Note(fact, "there is no scan time or rate")


def stray_notes(trace: Trace, _selection: Selection) -> Iterator[Note]:
    """A note on the operator ranges that are in no window, if there are any."""
    for strays in stray_totals(trace).to_dicts():
        ranges = counted(strays["count"], "operator range")
        yield Note(f"Left out: {ranges} outside every iteration, with {time_text(strays['host_time_ns'])} of host time")


def attribution_notes(trace: Trace, _selection: Selection) -> Iterator[Note]:
    """Notes on the kernels and ranges that have no operator."""
    if outside := trace.kernel_ns - attributed_ns(trace):
        fact = (
            f"In the whole report, {time_and_share(outside, trace.kernel_ns)} of kernel time is outside every operator"
        )
        if unlaunched := sum(facts.unlaunched_ns for facts in trace.facts):
            fact += f", {time_text(unlaunched)} of it with no launch call recorded"
        yield Note(fact, remedy="`cpr kernels` shows it")
    if trace.rules.domain == trace.rules.kvikio_domain and any(facts.has_callbacks for facts in trace.facts):
        yield Note("kvikio's callback ranges are never read", "they are not shown")


def unreadable_notes(trace: Trace, kind: Kind, what: str, effect: str) -> list[Note]:
    """A note if a kind that is read on demand cannot be, as when a report was copied with its cache alone."""
    obstacle = trace.obstacle(kind)
    return [Note(f"{what} are not cached yet and cannot be read", effect, capitalised(obstacle))] if obstacle else []


Caveat = Callable[[Trace, Selection], Iterable[Note]]  # looks for what a run lacks of one thing that figures rest on


def on_gpu_work(effect: str) -> Caveat:
    """The caveat of figures that rest on all of the GPU's work. `effect` is as in `gpu_notes`."""
    return partial(gpu_notes, effect=effect)


def caveats(trace: Trace, selection: Selection, rests_on: Sequence[Caveat]) -> list[Note]:
    """The notes on figures that rest on some things. All figures rest on the selection."""
    return [note for caveat in (selection_notes, *rests_on) for note in caveat(trace, selection)]


# ---- summary and io

OPERATOR_KEYS = keys_of("operator count host_time_ns host_pct wall_time_ns wall_pct device_time_ns device_pct")
SHOWN_DETAILS = keys_of(
    "operator count host_time_ns self_time_ns api_time_ns sync_time_ns device_time_ns kernel_count copy_time_ns"
)


def process_table(rows: pl.DataFrame) -> Table:
    """The totals of each process in one row, with its busiest operator."""
    busiest = ranked(without_totals(rows), "host_time_ns").unique("process", keep="first")
    top_operator = dict(busiest.select("process", "operator").rows())
    shown: list[str | Cell] = ["process", "count", "host_time_ns", "wall_time_ns", "device_time_ns"]
    shown.append(computed_cell("Top operator", lambda row: top_operator.get(row["process"])))
    return Table(rows.filter(operator=TOTAL), ["process"], shown=shown, bar=["host_time_ns"])


def summary_table(trace: Trace, selection: Selection) -> Table:
    by = ["process"] if "process" in selection.by else []
    rows = operator_times(trace, selection)
    rows = rows.select(*by, *SUMMARY_KEYS, *(DETAIL_KEYS if selection.detail else ()))
    all_windows = "One pass" if selection.mean else "All selected iterations"
    table = Table(
        rows,
        (*by, *WINDOW, "operator"),
        heading=partial(window_heading, whole=all_windows) if trace.windows else window_heading,
        has_totals=True,
        measures=[sum_of(key) for key in keys_of("count host_time_ns host_pct device_time_ns device_pct")],
    )
    if selection.detail:
        return table._replace(shown=SHOWN_DETAILS)
    one_row_each = selection.by == ("process",) and (selection.total or selection.mean) and not selection.operator
    return table._replace(shown=OPERATOR_KEYS, bar=["wall_pct"], digest=process_table(rows) if one_row_each else None)


def total_wall_lines(table: Table) -> Iterator[str]:
    """Why a Total's wall time is more than its rows add up to, if any is."""
    groups = [key for key in table.keys if key != "operator"]
    wall = pl.col(WALL_TIME.key)
    excess = wall.filter(pl.col("operator") == TOTAL).sum() - wall.filter(pl.col("operator") != TOTAL).sum()
    is_shown = any(cell.column.key == WALL_TIME.key for cell in table.cells())
    if is_shown and (grouped(table.rows, groups, excess=excess)["excess"] > 0).any():
        yield "A Total's wall time runs from the first operator to the last, so it includes the gaps between them."


def summary_footer(trace: Trace, selection: Selection, table: Table) -> Iterator[Block]:
    yield from total_wall_lines(table)
    if sums_iterations(selection):
        yield from scope_footer(trace, selection, selection.by)
    if "process" in table.keys:
        for query, process, lag in slowest_processes(trace, trace.select(selection)).rows():
            if lag >= LAGGING:
                yield f"{query_name(query)}: process {process} works {lag:.1f} times as long as the others."


def summary_view(trace: Trace, selection: Selection, display: Display) -> Document:
    need_domain(trace)
    table = summary_table(trace, selection)
    notes = []
    if not table.rows["count"].sum():
        notes.append(Note("There are no operator ranges here"))
    if selection.detail:
        notes += unreadable_notes(trace, CUDA_CALLS, "The CUDA calls", "api_time_ns is unknown")
    return listing(table, display, notes, summary_footer(trace, selection, table))


def io_table(trace: Trace, selection: Selection, by: Sequence[str]) -> Table:
    rows = io_by(trace, selection, by)
    hidden = () if rows["write_count"].sum() else measure_keys(*WRITE_MEASURES)
    shown = [key for key in rows.columns if key not in hidden]
    return Table(rows, by, shown=shown, bar=[SCAN_WALL.key], measures=READ_MEASURES + WRITE_MEASURES, default_limit=40)


def as_list(row: Row) -> Table:
    """One wide row as a list of titles and values, which reads better."""
    pairs = [{"name": COLUMNS[key].title, "value": human(value, COLUMNS[key].unit)} for key, value in row.items()]
    untitled = [Column("name", "", "text", ""), Column("value", "", "id", "")]
    return Table(frame_of(pairs, ("name", "value")), ["name"], untitled)


def scan_kernel_notes(trace: Trace, selection: Selection) -> list[Note]:
    """Only plain `io` has a device time."""
    return [] if selection.by else gpu_notes(trace, selection, "device time is unknown and is shown as 0")


def io_view(trace: Trace, selection: Selection, display: Display) -> Document:
    if by := selection.by:
        return listing(io_table(trace, selection, by), display, footer=scope_footer(trace, selection, by))
    if selection.mean:
        raise UsageError("`io --mean` needs --by; try `--by transport`")
    need_domain(trace)
    notes = []
    if selection.filtered and (strays := trace.scans["window"].null_count()):
        notes.append(Note(f"Left out: {counted(strays, 'scan')} outside every iteration"))
    table = arranged(Table(io_totals(trace, selection), ()), display._replace(limit=None))
    (row,) = table.rows.to_dicts()
    return Document(table, [table._replace(digest=as_list(row))], notes, single=True)


# ---- queries


MANY_QUERIES = 30  # a terminal shows no more of a script's queries, and a page has a section for no more


def spill_lines(row: Row) -> list[str]:
    if not (row["spill_ns"] or row["spilled_bytes"]):
        return []
    size = "an unknown amount" if row["spilled_bytes"] is None else size_text(row["spilled_bytes"])
    return [f"spills {size} in {time_text(row['spill_ns'])}"]


def spill_notes(trace: Trace, selection: Selection) -> Iterator[Note]:
    if len(unsized := among(window_spills(trace), trace.select(selection)).filter("unsized")):
        fact = f"{windows_text(trace, unsized)} spilled without saying how much"
        yield Note(fact, "spilled bytes are unknown or too low")


QUERIES_REST_ON = (
    window_notes,
    domain_notes,
    byte_notes,
    stray_notes,
    coverage_notes,
    on_gpu_work("kernel and copy time are unknown, and count under the other parts"),
    spill_notes,
)


def iterations_view(trace: Trace, selection: Selection, display: Display) -> Document:
    windows = iteration_costs(trace, selection)
    notes = []
    if SHUFFLE_DOMAIN not in trace.domains:
        notes.append(Note(f"The NVTX domain '{SHUFFLE_DOMAIN}' was not recorded", "spilled bytes are unknown"))
    table = Table(
        windows.select(ITERATION_KEYS),
        WINDOW,
        shown=["iteration", "duration_ns", *(key for key in (*SPLIT, "bytes_read", "failed") if windows[key].sum())],
        heading=lambda row: query_name(row["query"]),
        details=spill_lines,
        bar=SPLIT,
    )
    return listing(table, display, notes)


def short_description(description: str) -> str:
    """A query's description, which can list hundreds of tables."""
    tables, colon, operators = description.rpartition(": ")
    return listed(tables.split(", "), 4) + colon + operators


def query_cells(trace: Trace, rows: pl.DataFrame, windows: pl.DataFrame) -> list[str | Cell]:
    if not trace.windows:
        return [computed_cell("Time", lambda row: row["median_ns"], "ns", "median_ns"), "bytes_read", "top_operator"]
    sample_counts = Counter(windows.filter("measured")["query"])

    def spread(row: Row) -> float | None:
        if sample_counts[row["query"]] < 2 or not row["median_ns"]:
            return None
        return float(100 * (row["max_ns"] - row["min_ns"]) / row["median_ns"])

    if trace.has_collects:
        what = computed_cell("What it does", lambda row: short_description(row["description"]), key="description")
        return ["query", what, "iterations", "cold_ns", "median_ns"]
    counts = ["iterations", "failed"] if rows["failed"].sum() else ["iterations"]
    return [
        "query",
        *counts,
        "cold_ns",
        "median_ns",
        computed_cell("Spread", spread, "pct"),
        "bytes_read",
        "top_operator",
    ]


def queries_footer(trace: Trace, rows: pl.DataFrame) -> Iterator[str]:
    totals = rows.select(warm=whole_sum("median_ns"), cold=whole_sum("cold_ns")).row(0, named=True)
    times = [f"{time_text(time)} {name}" for name, time in totals.items() if time is not None]
    if len(rows) > 1 and times:
        yield f"Total of {len(rows)} queries: {', '.join(times)}."
    if trace.has_collects:
        yield "Warm is the median of the warm iterations, and Split their mean."
        yield from script_lines(trace)
    elif trace.windows:
        yield "Warm is the median of the warm iterations, and Spread their range. Read and Split are their means."


def queries_view(trace: Trace, selection: Selection, display: Display) -> Document:
    if "iteration" in selection.by:
        return iterations_view(trace, selection, display)
    windows = iteration_costs(trace, selection)
    rows = query_costs(trace, selection, windows)
    notes = cold_notes(trace, selection._replace(iteration=()), windows)
    if windows["unclosed"].any():
        notes.append(Note("An iteration was cut short", "it counts in `iterations` and in none of the times"))
    table = Table(rows, ["query"], shown=query_cells(trace, rows, windows), bar=SPLIT, details=spill_lines)
    if trace.has_collects and len(rows) > MANY_QUERIES:
        table = table._replace(digest=table._replace(rows=ranked(rows, "median_ns"), default_limit=MANY_QUERIES))
    next_step = Shell(display.suggest("diagnose", *selection.as_flags()), "For what to fix first:")
    return listing(table, display, notes, [*queries_footer(trace, rows), next_step])


# ---- kernels and copies

COPY_COLUMNS = (  # Nsight Compute has keys of the same names
    Column("source", "From GPU", "id", "physical GPU that was copied from; null for the host"),
    Column("reason", "Reason", "text", "cause of a migration: fault, prefetch, speculative, eviction or counters"),
)


RECORD_METRICS = "Record with `--gpu-metrics-devices=all`, which needs root, or a driver that lets users read counters"


def metric_notes(trace: Trace, selection: Selection) -> Iterator[Note]:
    if selection.detail and not has_metrics(trace):
        yield Note("No GPU metrics were recorded", "the distance from the hardware's limit is unknown", RECORD_METRICS)


def kernels_footer(trace: Trace, selection: Selection, by: Sequence[str], sums: pl.DataFrame) -> Iterator[Block]:
    yield from scope_footer(trace, selection, by, has_max=True)
    if "operator" not in by:
        return
    calls = kernel_times(trace, selection, sums.filter(pl.col("operator").is_null()), ["call"])
    if len(calls):
        whole = kernel_times(trace, selection, sums, ["operator"])["device_time_ns"].sum()
        line = f"Outside operators: {time_and_share(int(calls['device_time_ns'].sum()), int(whole))}"
        times = calls.select("call", "device_time_ns").rows()
        parts = [f"{call or 'no range'} {time_text(time)}" for call, time in times]
        yield f"{line}, under {listed(parts, 4)}." if calls["call"].count() else f"{line}."


def kernel_name_notes(sums: pl.DataFrame) -> Iterator[Note]:
    """Where short names say too little, how to see more."""
    top_kernel = ranked(added_up(sums, ["kernel"], KERNEL_MEASURES), "device_time_ns")["kernel"].first()
    if top_kernel and len(sums.filter(pl.col("functor") != top_kernel, kernel=top_kernel)):
        fact = f"The top kernel, {top_kernel!s}, is a generic one of Thrust or CUB"
        yield Note(fact, remedy="`--by functor` says what it ran")
    elif sums["name_row"].n_unique() > 2 * sums["kernel"].n_unique():
        yield Note("Many kernels share a short name here", remedy="--full-names tells them apart")


def kernel_notes(trace: Trace, selection: Selection, by: Sequence[str], sums: pl.DataFrame) -> Iterator[Note]:
    if sums.is_empty():
        if (selection.operator or selection.kernel) and trace.kernel_ns:
            yield Note("No kernel passes the filters, which match whole names", remedy="Use * for any text")
        return
    if "kernel" in by and "functor" not in by and not selection.full_names:
        yield from kernel_name_notes(sums)
    if selection.pattern and not any(sums[key].count() for key in pattern_groups(selection.pattern)):
        remedy = "`cpr kernels --full-names` shows the names that it is tried on"
        yield Note("--pattern matches no kernel", remedy=remedy)
    if selection.detail and (sums["with_grid_ns"] < sums["device_time_ns"]).any():
        fact = "The grid of some work, or the size of its GPU, was not recorded"
        yield Note(fact, "its SM fill is unknown, and a row's SM fill leaves it out")


def with_long_names(table: Table, traces: Iterable[Trace]) -> Table:
    """A table of demangled names, which can run to thousands of characters. A terminal has each under its functor."""
    short_names = {
        full: functor
        for trace in traces
        for full, functor in zip(trace.names["full_name"], functors(trace)["functor"], strict=True)
    }
    short_name = computed_cell("Kernel", lambda row: short_names.get(row["kernel"]), key="kernel")
    shown = [short_name if item == "kernel" else item for item in table.shown or table.rows.columns]
    digest = table._replace(shown=shown, details=lambda row: [row["kernel"]] if row.get("kernel") else [])
    return table._replace(digest=digest)


def kernel_table(trace: Trace, selection: Selection, sums: pl.DataFrame, by: Sequence[str]) -> Table:
    custom = [Column(key, key, "text", "") for key in pattern_groups(selection.pattern)]
    rows = kernel_times(trace, selection, sums, by)
    shown = rows.columns
    if selection.detail:  # leave room for the names
        hidden = ["mean_ns", "max_ns", *([] if has_metrics(trace) else ["dram_pct", "sm_issue_pct"])]
        shown = [key for key in shown if key not in hidden]
    return Table(rows, by, custom, shown=shown, bar=["device_pct"], measures=KERNEL_MEASURES, default_limit=40)


def kernels_view(trace: Trace, selection: Selection, display: Display) -> Document:
    groups = pattern_groups(selection.pattern)
    if selection.detail and not set(groups).isdisjoint(measure_keys(*GRID_MEASURES)):
        raise UsageError("a group of --pattern has the name of a column of --detail; rename it")
    by = selection.by
    sums = kernel_sums(trace, selection, by)
    branches = [kernel_times(trace, selection, sums, by[:depth]) for depth in range(1, len(by))]
    table = kernel_table(trace, selection, sums, by)._replace(branches=branches)
    if selection.full_names and "kernel" in by:
        table = with_long_names(table, [trace])
    return listing(table, display, kernel_notes(trace, selection, by, sums), kernels_footer(trace, selection, by, sums))


def transfer_notes(trace: Trace, selection: Selection) -> Iterable[Note]:
    """As `gpu_notes`, for figures that do not rest on kernels."""
    return (
        missing_work_notes(trace, selection) if trace.has_cuda else gpu_notes(trace, selection, "there are no copies")
    )


def copies_view(trace: Trace, selection: Selection, display: Display) -> Document:
    if selection.detail:
        sums = link_sums(trace, by_window([*selection.by, "operator"]))
        rows = selected_totals(trace, selection, sums, selection.by, (*COPY_MEASURES, *LINK_MEASURES))
    else:
        rows = event_totals(trace, selection, COPIES, selection.by, COPY_MEASURES)
    rows = only_output_keys(ranked(rows, "bytes"), selection.by)
    table = Table(rows, selection.by, COPY_COLUMNS, bar=["bytes"], default_limit=40)
    return listing(table, display, footer=scope_footer(trace, selection, selection.by))


# ---- api, cpu and memory

CPU_DIMENSIONS = (*WINDOW, "process", "operator", "call", "module", "function")
CPU_COLUMNS = (
    Column("function", "Function", "text", "innermost function of the sample; with --os, the OS call"),
    Column("samples", "Samples", "count", "CPU samples"),
)
POOL_SHARE = 0.9  # a block that is this share of a peak is taken for a pool


def api_table(trace: Trace, selection: Selection, by: Sequence[str]) -> Table:
    return Table(call_totals(trace, selection, by), by, bar=[HOST_TIME.key], measures=CALL_MEASURES, default_limit=30)


def api_footer(rows: pl.DataFrame) -> Iterator[str]:
    if len(rows):
        yield "Host is summed over threads, and Wall counts overlapping calls once."
        yield "Idle is the part of Wall in which the GPU had no work."
    if (rows["count"] == 0).any():
        yield "A row with a count of 0 is module loading inside calls that are counted under their own kind."


def api_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = selection.by
    table = api_table(trace, selection, by)
    notes = []
    if not trace.recorded(CUDA_CALLS):
        notes.append(Note("No CUDA calls were recorded", remedy="Record on a GPU, with `cuda` in nsys's --trace"))
    return listing(table, display, notes, [*scope_footer(trace, selection, by, has_max=True), *api_footer(table.rows)])


def sampling_refusal(trace: Trace) -> str | None:
    """nsys's warning that it could not take CPU samples, if it gave one."""
    warned = (warning.text for facts in trace.facts for warning in facts.warnings)
    return next((text for text in warned if re.search(r"(?i)\bCPU\b.*sampling", text)), None)


def need_cpu_events(trace: Trace, kind: Kind) -> None:
    if trace.recorded(kind):
        return
    if kind == OS_CALLS:
        raise CprError(f"{trace.name} has no OS calls; record with `nsys profile --trace=cuda,nvtx,osrt`")
    remedy = "record with `nsys profile --sample=process-tree`"
    if sampling_refusal(trace):
        remedy = "nsys could not use --sample on that machine, and `nsys status --environment` says why"
    raise CprError(f"{trace.name} has no CPU samples; {remedy}")


def cpu_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = selection.by
    if selection.os and "module" in by:
        raise UsageError("an OS call has no module; drop it from --by, or drop --os")
    if selection.os:
        kind = OS_CALLS
        measures: Sequence[Measure] = OS_CALL_MEASURES
        size = HOST_TIME.key
        remark = "Host is summed over threads that have a range or a CUDA call. nsys records only the longer OS calls."
    else:
        kind = CPU_SAMPLES
        measures = SAMPLE_MEASURES
        size = "samples"
        remark = "A thread is sampled only while it runs. For its waits, add --os."
    need_cpu_events(trace, kind)
    rows = ranked(event_totals(trace, selection, kind, by, measures), size)
    notes = []
    if lacking := [report.name for report in trace.reports if not report.facts.source_rows[kind.name]]:
        notes.append(Note(f"{listed(lacking, 3)} has no such events", "its processes are missing here"))
    table = Table(rows, by, CPU_COLUMNS, bar=[size], default_limit=30)
    return listing(table, display, notes, [*scope_footer(trace, selection, by, has_max=selection.os), remark])


def memory_notes(trace: Trace, peaks: pl.DataFrame) -> Iterator[Note]:
    using_cuda = [report for report in trace.reports if report.facts.cuda]
    if silent := [report.name for report in using_cuda if not report.facts.source_rows[ALLOCATIONS.name]]:
        yield Note(f"{listed(silent, 3)} has no allocation events", "peaks may be too low")
    if unmatched := unmatched_frees(trace).item():
        yield Note(f"Ignored: {counted(unmatched, 'free')} with no recorded allocation", "peaks may be too low")
    pools = ranked(peaks.filter(pl.col("largest") >= POOL_SHARE * pl.col("peak_bytes")), "largest")
    for memory, size in pools.unique("memory", keep="first", maintain_order=True).select("memory", "largest").rows():
        fact = f"One block of {size_text(size)} is nearly all of a {memory} peak"
        yield Note(f"{fact}. It looks like a pool, which nsys cannot see into")


def holder_table(trace: Trace, selection: Selection, peaks: pl.DataFrame) -> Table:
    """Who holds the memory at some peaks."""
    holders = memory_holders(trace).join(peaks, on=PEAK, how="semi", maintain_order="left")
    return Table(
        trace.windows.named(of_operators(holders, selection.operator)).select(HOLDER_KEYS),
        (*WINDOW, *POOL, "operator"),
        shown=[key for key in HOLDER_KEYS if key not in WINDOW],
        heading=window_heading,
        bar=["held_bytes"],
        measures=[sum_of("held_bytes"), ALLOCATED],
        default_limit=100,
    )


def memory_view(trace: Trace, selection: Selection, display: Display) -> Document:
    if not trace.recorded(ALLOCATIONS):
        raise CprError(f"{trace.name} has no allocation events; record with `nsys profile --cuda-memory-usage=true`")
    peaks = memory_use(trace, trace.select(selection))
    footer = []
    if set(selection.by) - {"operator"} and "iteration" not in selection.by:  # peaks do not add up
        group = [*POOL, "query"] if "query" in selection.by else POOL
        peaks = ranked(peaks, "peak_bytes").unique(group, keep="first").sort(PEAK)
        footer.append("Each row is of the iteration with the highest peak.")
    notes = memory_notes(trace, peaks)
    if "operator" in selection.by or selection.operator:
        footer.append("Held is what the operator had allocated, in any iteration, and not yet freed at the peak.")
        return listing(holder_table(trace, selection, peaks), display, notes, footer)
    hidden = ["peak_ns"] if trace.windows else ["peak_ns", *WINDOW]
    shown = [key for key in MEMORY_KEYS if key not in hidden]
    table = Table(peaks.select(MEMORY_KEYS), (*WINDOW, *POOL), shown=shown, bar=["peak_bytes"])
    return listing(table, display, notes, footer)


# ---- diagnose: a cause, and the evidence on it


class Events(NamedTuple):
    """Events of one noun and name behind a cause, in one pass of the suite. Figures are means over iterations."""

    noun: str  # call, loading, kernel, small kernel, copy, scan, file, write, range, or one of HOST_NOUNS
    name: str | None  # their function, functor, direction, transport, path or label
    number: float
    time_ns: int  # summed over threads and streams
    max_ns: int
    bytes: int
    waited_ns: int  # what copy calls spent waiting for kernels, besides `time_ns`
    startup_ns: int  # what they spent in start-up or shut-down, besides `time_ns`
    exposed_ns: int  # of a copy's time, that in which no kernel ran
    blocks: int  # of the longest small kernel
    sms: int
    threads: int
    critical_ns: int  # of a kernel's time, that on the critical path
    held_ns: int  # of a call's time, that in which it only waited
    held_by: str | None  # the cause that it waited for; None for another thread's call

    @property
    def mean_bytes(self) -> float:
        return self.bytes / self.number if self.number else 0


LARGEST_GPU = 80 * 2**30  # bytes. Where the GPU's memory was not recorded, no advice needs more than this.
HOST_NOUNS = ("sample", "os call", "call", "profiler", "gil holder")  # what can fill host, untraced and start-up time


class Case(NamedTuple):
    """One row of a diagnosis, and all that its advice can rest on."""

    row: Row  # of `savings`
    events: list[Events]  # in the order of `leading_evidence`
    run: Diagnosis

    @property
    def cause(self) -> str:
        return str(self.row["cause"])

    @property
    def declared(self) -> Cause:
        return CAUSES[self.cause]

    @property
    def active_ns(self) -> int:
        return int(self.row["active_ns"] or 0)

    @property
    def critical_ns(self) -> int:
        return int(self.row["critical_ns"] or 0)

    @property
    def weight_ns(self) -> int:
        """What it is ranked by. Uneven ranks are on no path, and go by half their upper bound."""
        return int(self.row["at_most_ns"] // 2 if self.row["critical_ns"] is None else self.critical_ns)

    def all_of(self, *nouns: str) -> list[Events]:
        return [events for events in self.events if events.noun in nouns]

    def leading(self, *nouns: str) -> Events | None:
        return next(iter(self.all_of(*nouns)), None)

    def leading_scans(self) -> Events | None:
        """Its scans of one transport: that which takes longest in the query that would gain most."""
        scans = self.all_of("scan")
        if len(scans) < 2 or "query" in self.row:
            return self.leading("scan")
        in_top_query = self.in_top_query().leading("scan")
        return next((events for events in scans if in_top_query and events.name == in_top_query.name), scans[0])

    def time_of(self, noun: str, name_pattern: str = "") -> int:
        return sum(events.time_ns for events in self.all_of(noun) if re.search(name_pattern, events.name or ""))

    def windows(self) -> pl.DataFrame:
        """The windows that its figures are of."""
        return self.run.windows_of(self.row["query"]) if "query" in self.row else self.run.windows

    def queries(self) -> list[Query]:
        return [self.row["query"]] if "query" in self.row else self.run.queries

    def figure(self, key: str) -> float:
        """One of the `query_figures`, summed over its queries."""
        return sum(self.run.query_figures[query][key] or 0 for query in self.queries())

    def window_flags(self, *warm_flags: str) -> list[str]:
        """The flags that choose its windows on another command. `warm_flags` leave out the warm-up there."""
        selection = self.run.selection
        query = self.row.get("query")
        if query is not None and re.fullmatch(r"\w[\w.-]*( [^\W\d][\w.-]*)*", query):  # else it would be read as a list
            selection = selection._replace(query=(query,))
        if selection.iteration:
            warm_flags = tuple(flag for flag in warm_flags if flag != "--warm")
        return [*selection.as_flags(), *(warm_flags if len(self.run.trace.windows.distinct) > 1 else ())]

    def whole_cause(self) -> Case:
        """The case of its cause in all operators together."""
        return self.run.case_of({key: self.row[key] for key in ("cause", "query") if key in self.row})

    def in_top_query(self) -> Case:
        """The same case, in only the query that would gain most."""
        names = {key: self.row[key] for key in ("cause", "operator") if key in self.row}
        return self.run.case_of(names | {"query": self.row["top_query"]})

    def is_writing(self) -> bool:
        """Whether a case of `scan` is more writes than reads. One with neither is judged by all operators together."""
        if self.declared.evidence != Evidence.FILES:
            return False
        if not self.leading("scan", "write") and "operator" in self.row:
            return self.whole_cause().is_writing()
        return self.time_of("range", r"::p?write\b") > self.time_of("scan") + self.time_of("range", r"::p?read\b")


class ReadLimits:
    """The limits on reads in flight: the engine's pool of threads, and a scan's limit for each transport.

    One variable gets one value in a report, so what to raise them to is settled here, for all queries together.
    """

    def __init__(self, diagnosis: Diagnosis) -> None:
        setup = diagnosis.setup
        names = [name for name in (POOL_THREADS, *IO_LIMITS.values()) if diagnosis.has_setting(name)]
        self.in_force = {name: setup.number(name) for name in names}
        if diagnosis.is_script and setup.current(POOL_THREADS):  # its engine may have ignored the variable
            threads = diagnosis.trace.rank_operators.group_by("process").agg(pl.n_unique("thread"))["thread"]
            if setup.default(POOL_THREADS) in threads:
                self.in_force[POOL_THREADS] = int(setup.default(POOL_THREADS))
        self.use = among(limit_use(diagnosis.trace, limits=self.in_force), diagnosis.windows)
        # Reads that outnumber a limit show that a flag or an option has changed it. Then its value is not known.
        if diagnosis.results is None:
            exceeded = self.use.filter("exceeded")["limit"]
            self.use = self.use.filter(~pl.col("limit").is_in(exceeded.to_list()))
        self.memory_per_read = setup.number("target_partition_size")
        self.gpu_memory = setup.gpu_memory
        by_query = diagnosis.trace.windows.named(self.use).partition_by("query")
        reached_anywhere = {name for use in by_query for name in self.shares_reached(use)}
        self.raised: dict[str, Value] = {
            name: 2 * self.in_force[name]
            for name in IO_LIMITS.values()
            if name in reached_anywhere and self.can_double(name)
        }

    @staticmethod
    def shares_reached(use: pl.DataFrame) -> dict[str, float]:
        """The limits that are reached for most of the scan time in some `limit_use`, each with that share."""
        shares = grouped(use, ["limit"], share=pl.sum("reached_ns") / pl.sum("scan_ns").clip(lower_bound=1))
        return dict(ranked(shares.filter(pl.col("share") > 0.5), "share").rows())

    def can_double(self, name: str) -> bool:
        """Whether the GPU can hold a partition for each read under twice the limit."""
        return 2 * self.in_force[name] * self.memory_per_read <= (self.gpu_memory or LARGEST_GPU)


class Diagnosis:
    """The cases of a run's selected windows, and what is known of the run as a whole."""

    def __init__(self, trace: Trace, results: Results | None, selection: Selection, display: Display) -> None:
        self.trace = trace
        self.results = results
        self.selection = selection
        self.display = display
        self.windows = trusted_windows(trace, selection)
        self.queries = unique(self.windows["query"])
        self.descriptions = dict(self.windows.drop_nulls("description").select("query", "description").rows())
        self.cases_by_keys: dict[tuple[str, ...], list[Case]] = {}
        self.parts_by_keys: dict[tuple[str, ...], dict[tuple[object, ...], list[Case]]] = {}

    def cases(self, by: Sequence[str]) -> list[Case]:
        """A case for each row of `savings`."""
        keys = tuple(sorted(by, key=("cause", "query", "operator").index))
        if keys not in self.cases_by_keys:
            events = defaultdict(list)
            for row in leading_evidence(self.trace, self.windows, keys).rename({"count": "number"}).to_dicts():
                events[tuple(row[key] for key in keys)].append(Events(*(row[field] for field in Events._fields)))
            rows = savings(self.trace, self.windows, by).to_dicts()
            self.cases_by_keys[keys] = [Case(row, events[tuple(row[key] for key in keys)], self) for row in rows]
        return self.cases_by_keys[keys]

    def selected_cases(self, by: Sequence[str]) -> list[Case]:
        """The `cases` that pass `--operator`."""
        globs = self.selection.operator
        return [case for case in self.cases(by) if globs is None or matching([case.row["operator"]], globs)]

    def parts(self, keys: Sequence[str]) -> dict[tuple[object, ...], list[Case]]:
        """The cases by some keys and `operator`, under their values of those keys."""
        if tuple(keys) not in self.parts_by_keys:
            parts = self.parts_by_keys[tuple(keys)] = defaultdict(list)
            for case in self.cases([*keys, "operator"]):
                parts[tuple(case.row[key] for key in keys)].append(case)
        return self.parts_by_keys[tuple(keys)]

    def case_of(self, names: Row) -> Case:
        """The case that has some values of `cause`, `query` and `operator`."""
        return next(case for case in self.cases(list(names)) if names.items() <= case.row.items())

    def windows_of(self, query: Query) -> pl.DataFrame:
        return self.windows_by_query[query,]

    @cached_property
    def windows_by_query(self) -> dict[tuple[object, ...], pl.DataFrame]:
        return self.windows.partition_by("query", as_dict=True)

    @cached_property
    def query_figures(self) -> dict[Query, Row]:
        """For each query, the mean `duration_ns` of its iterations, and the `count` and `time_ns` of their kernels."""
        kernels = evidence(self.trace, ["cause"]).filter(cause="kernel", noun="kernel")
        means = query_means(kernels, self.windows, [], [sum_of("count"), sum_of("time_ns")])
        durations = grouped(self.windows, ["query"], duration_ns=pl.mean("duration_ns"))
        return {row["query"]: row for row in attach(durations, means, ["query"]).to_dicts()}

    @cached_property
    def sync_counts(self) -> dict[Query, float]:
        """For each query that has any, the mean number of synchronises in an iteration."""
        calls = self.trace.windows.named(event_sums(self.trace, CUDA_CALLS.name, ["window", "kind"], [COUNT]))
        return dict(query_means(calls.filter(kind="sync"), self.windows, [], [COUNT]).rows())

    @cached_property
    def pass_ns(self) -> int:
        return pass_time(self.windows)

    @cached_property
    def setup(self) -> Setup:
        """What the run was made with: by its results file if there is one, and else by its reports."""
        recorded = setup_of(self.trace)
        setup = self.results.setup if self.results else recorded
        return setup._replace(
            gpu_memory=setup.gpu_memory or recorded.gpu_memory,
            is_remote=self.transports == {"remote"} if self.transports else setup.is_remote,
        )

    def query_text(self, query: Query) -> str:
        """`query 3`, with what it does if it is a script's."""
        if query not in self.descriptions:
            return f"query {query}"
        return f"query {query} [{short_description(self.descriptions[query])}]"

    @cached_property
    def is_script(self) -> bool:
        """Whether the program was anything but the benchmark runner."""
        verdicts = {facts.is_runner for facts in self.trace.facts}
        if self.results or True in verdicts:
            return False
        return False in verdicts or "window" not in self.trace.under(Rules()).landmarks["role"]

    @cached_property
    def is_streaming(self) -> bool:
        if "executor" in self.setup.settings:
            return self.setup.settings["executor"] == "streaming"
        return ran_on_streaming_engine(self.trace)

    @cached_property
    def read_limits(self) -> ReadLimits:
        return ReadLimits(self)

    def has_setting(self, name: str) -> bool:
        """Whether a setting exists for this run. An older cudf-polars lacks some, as its results file shows."""
        if not self.is_streaming:
            return False
        logged = self.results.setup.settings if self.results else {}
        return not logged or name in logged or name.partition(".")[0] in logged

    def has_cause(self, *causes: str) -> bool:
        return any(case.cause in causes and case.row["at_most_ns"] for case in self.cases(["cause"]))

    @cached_property
    def spills(self) -> bool:
        return any(case.cause == "spill" for case in self.cases(["cause"]))

    @cached_property
    def transports(self) -> set[str]:
        """Which of local and remote files the scans read, as far as that is known."""
        scans = [events for case in self.cases(["cause"]) for events in case.all_of("scan") if events.name]
        return {"remote" if events.name == "remote" else "local" for events in scans}


def count_text(events: Events, noun: str, plural: str = "") -> str:
    """`3 calls`. An event that only some iterations have is a fraction, which rounding would hide."""
    if events.number < 10 and abs(events.number - round(events.number)) > 1e-6:
        return f"on average {events.number:.2g} {plural or noun + 's'}"
    return counted(round(events.number), noun, plural)


def duration_text(case: Case, events: Events, *, with_longest: bool = True) -> str:
    """`53.0 ms summed over 4 threads, the longest 31.0 ms`. It says why, where that is more than the cause's time."""
    text = time_text(events.time_ns)
    if events.threads > 1:
        text += f" summed over {events.threads} threads"
    elif events.time_ns > 1.05 * case.active_ns:
        on_gpu = events.noun in ("kernel", "copy")
        text += " summed over streams or GPUs" if on_gpu else " including the work inside"
    if with_longest and events.number > 1 and events.max_ns <= events.time_ns:
        text += f", the longest {time_text(events.max_ns)}"
    return text


def call_text(case: Case, events: Events) -> str:
    if events.noun == "loading":
        return f"loading inside {events.name}: {duration_text(case, events)}"
    text = f"{count_text(events, 'call')} of {events.name}: {duration_text(case, events)}"
    if events.held_ns > NEGLIGIBLE * events.time_ns:
        awaited = CAUSES[events.held_by].title.lower() if events.held_by else "another thread's CUDA call"
        text += f", and {time_text(events.held_ns)} of that only waiting for {awaited}"
    if events.waited_ns > NEGLIGIBLE * events.time_ns:
        text += f", and {time_text(events.waited_ns)} more waiting for kernels"
    if events.startup_ns > NEGLIGIBLE * events.time_ns:
        text += f", and {time_text(events.startup_ns)} more in start-up or shut-down"
    return text


def file_text(case: Case, events: Events) -> str:
    """A phrase on the slowest file, which follows one on the `leading_scans`. It does not repeat their time."""
    paths = listed(str(events.name).split(", "), 2)
    scans = case.leading_scans()
    if scans and scans.time_ns == events.time_ns:
        return f"the file is {paths}"
    return f"the slowest file is {paths}: {duration_text(case, events, with_longest=False)}"


def events_text(case: Case, events: Events) -> str:
    """A phrase with the figures of some events."""
    name = events.name or "unnamed"
    match events.noun:
        case "call" | "loading":
            return call_text(case, events)
        case "kernel":
            return f"{count_text(events, 'launch', 'launches')} of {name}: {duration_text(case, events)}"
        case "copy":
            amount = f"{size_text(events.bytes)} in {duration_text(case, events, with_longest=False)}"
            return f"{count_text(events, 'transfer')} ({name}): {amount}"
        case "scan":
            what = count_text(events, f"{events.name} scan" if events.name else "scan")
            amount = f"{size_text(events.bytes)} in " if events.bytes else ""
            return f"{what}: {amount}{duration_text(case, events, with_longest=False)}"
        case "file":
            return file_text(case, events)
        case "write":
            return f"{count_text(events, f'{name} write')}, {size_text(events.bytes)} in total"
    if case.declared.evidence == Evidence.FILES and name == TASK_LABEL:
        return f"{count_text(events, 'kvikio task')}: {duration_text(case, events)}"
    return f"{count_text(events, 'range')} of {name}: {duration_text(case, events)}"


def samples_text(case: Case, functions: Sequence[Events]) -> str:
    """`of its 200 CPU samples, 60% are in f and 20% in g`."""
    samples = sum(total.number for total in case.all_of("all samples"))
    first, *others = functions
    shares = [f"{first.number / samples:.0%} are in {first.name}"]
    shares += [f"{events.number / samples:.0%} in {events.name}" for events in others]
    how_many = f"{samples:,.0f}" if samples >= 10 else "few"  # it is a mean, and a small one would not fit the shares
    return f"of its {how_many} CPU samples, {' and '.join(shares)}"


def filler_text(case: Case, events: Events) -> str:
    """A phrase on one thing, other than CPU samples, that fills host, untraced or start-up time."""
    match events.noun:
        case "os call":
            what = f"in the OS call {events.name}"
        case "call" if call_kind(events.name or "") == "sync" and case.cause != "startup":
            what = f"waiting in {events.name} with no recorded GPU work"
        case "call":
            what = f"in {events.name}"
        case "profiler":
            what = "of the profiler's own overhead"
        case _ if case.declared.has_operators:  # then the holder is its own thread
            what = "in Python code, holding the GIL"
        case _:
            what = f"with the GIL held by {events.name}"
    text = f"{time_text(events.time_ns)} {what}"
    if events.held_ns > NEGLIGIBLE * events.time_ns:
        text += f", of which {time_text(events.held_ns)} only waits for another thread's work"
    return f"{text}, summed over {events.threads} threads" if events.threads > 1 else text


def fillers(case: Case) -> list[Events]:
    """The few things that fill a good part of a case's time, the longest first. A wait that is explained fills none."""
    candidates = case.all_of(*HOST_NOUNS)
    own_ns = case.active_ns - sum(events.held_ns for events in candidates)
    return [events for events in candidates if events.time_ns - events.held_ns >= NEGLIGIBLE * max(own_ns, 1)][:3]


def host_evidence(case: Case) -> list[str]:
    phrases = [filler_text(case, events) for events in fillers(case) if events.noun != "sample"]
    if sampled := [events for events in fillers(case) if events.noun == "sample"]:
        phrases.insert(0, samples_text(case, sampled))
    if phrases:
        return phrases
    ranges = case.leading("range")
    if ranges and case.row.get("operator"):
        return [f"this is the part of {count_text(ranges, f'{ranges.name} range')} outside CUDA calls"]
    return [case.declared.if_unexplained]


def gil_evidence(case: Case) -> list[str]:
    phrases = [f"{count_text(waits, 'wait')}: {duration_text(case, waits)}" for waits in case.all_of("range")[:1]]
    whole = case.whole_cause()
    if holder := whole.leading("gil holder"):
        share = min(holder.time_ns / max(whole.active_ns, 1), 1)
        phrases.append(f"for {share_text(share)} of all waiting, the GIL is held by {holder.name}")
    return phrases


def imbalance_evidence(case: Case) -> list[str]:
    phrases = [f"the slowest rank works {time_text(case.row['at_most_ns'])} longer than the average rank"]
    for query, process, lag in slowest_processes(case.run.trace, case.run.windows_of(case.row["top_query"])).rows():
        where = "" if query is None else f"in query {query}, "
        phrases.append(f"{where}process {process} is in operators {lag:.1f} times as long as the others")
    return phrases


def telling_events(case: Case) -> list[Events]:
    """The one or two kinds of events that say most about a case."""
    if case.is_writing() and case.leading("write"):
        chosen = [case.leading("write"), case.leading("range")]
    elif case.leading("scan"):
        chosen = [case.leading_scans(), case.leading("file")]
    elif case.declared.evidence == Evidence.SPILLS:
        chosen = [case.leading("range")]
        inside = case.leading("call", "kernel", "copy")
        if inside and inside.time_ns >= NEGLIGIBLE * case.active_ns:
            chosen.append(inside)
    elif case.declared.evidence == Evidence.COPIES:
        both = sorted(filter(None, [case.leading("copy"), case.leading("call")]), key=lambda events: -events.time_ns)
        chosen = [events for events in both if events.time_ns >= max(other.time_ns for other in both) / 4]
    else:
        chosen = [case.leading("call", "loading", "kernel", "copy", "range")]
    return [events for events in chosen if events]


def events_evidence(case: Case) -> list[str]:
    """A phrase on each of the `telling_events`. A lone kernel, call or transfer says if it is only a part."""
    focus = kernel_focus(case)
    chosen = telling_events(focus)
    phrases = [events_text(focus, events) for events in chosen]
    if not chosen and case.declared.evidence == Evidence.FILES:
        return ["the operator waits while another thread works on a file"] if case.critical_ns else []
    if focus is not case:
        return [f"in {focus.row['operator']} the leader is {phrase}" for phrase in phrases]
    if len(chosen) == 1:
        (events,) = chosen
        is_a_part = events.time_ns < (1 - NEGLIGIBLE) * case.time_of(events.noun)
        if is_a_part and events.noun in ("kernel", "call", "copy"):
            phrases = [f"the largest part is {phrase}" for phrase in phrases]
    held = [
        events
        for events in case.all_of("call")
        if events not in chosen and events.held_ns > NEGLIGIBLE * case.active_ns
    ]
    return phrases + [events_text(case, events) for events in held[:1]]


def parts_of(case: Case) -> list[Case]:
    """The cases of each operator within a case that has none, the most critical first."""
    keys = [key for key in ("cause", "query") if key in case.row]
    return case.run.parts(keys)[tuple(case.row[key] for key in keys)]


def operator_families(case: Case) -> dict[str | None, list[Case]]:
    """The `parts_of` a case by operator, where labels that differ only in a number are one. The largest is first."""
    by_shape: dict[str | None, list[Case]] = defaultdict(list)
    for part in parts_of(case):
        by_shape[part.row["operator"] and re.sub(r"[0-9]+", "#", part.row["operator"])].append(part)
    families = {shape if len(parts) > 1 else parts[0].row["operator"]: parts for shape, parts in by_shape.items()}
    return dict(sorted(families.items(), key=lambda item: -sum(part.critical_ns for part in item[1])))


def kernel_focus(case: Case) -> Case:
    """The case whose leading kernel is named. A finding has one first: that is the kernel of its first operator."""
    kernel = case.leading("kernel")
    if "operator" in case.row or not kernel or not case.declared.slows_kernels:
        return case
    first, *same_family = next(iter(operator_families(case).values()))
    its_kernel = first.leading("kernel")
    stands_out = first.row["operator"] and not same_family and first.critical_ns > NEGLIGIBLE * case.critical_ns
    return first if stands_out and its_kernel and its_kernel.name != kernel.name else case


EVIDENCE_WRITERS = {Evidence.FILLERS: host_evidence, Evidence.GIL: gil_evidence, Evidence.RANKS: imbalance_evidence}


def evidence_text(case: Case) -> str:
    """What the report shows of a case, as a sentence without its full stop."""
    phrases = EVIDENCE_WRITERS.get(case.declared.evidence, events_evidence)(case)
    text = "; ".join(phrases) or f"it is active for {time_text(case.active_ns)}"
    if case.active_ns > 1.25 * case.row["at_most_ns"]:
        active = time_text(case.active_ns)
        text += f". It is active for {active}, but the gain is capped at the time in which no kernel runs"
    return text


# ---- diagnose: advice


class Advice(NamedTuple):
    """What to try. It is a setting, a command to run, or only words."""

    text: str
    setting: str | None = None
    current: Value | None = None
    proposed: Value | None = None
    default: Value = DEFAULT  # what the setting is taken to be where `current` is unknown
    env: str | None = None  # every variable that the change needs
    code: str = ""  # the Python for a part of it that no variable can set
    command: str = ""
    kernel: str | None = None  # the only one that it is about

    @property
    def sentences(self) -> str:
        if not self.setting:
            return self.text
        now = f"{DEFAULT}, taken as {value_text(self.default)}" if self.current is None else value_text(self.current)
        return f"{self.text} Try {self.setting} = {value_text(self.proposed)} (now: {now})."


def change_setting(case: Case, name: str, proposed: Value, text: str, also: Mapping[str, Value] = {}) -> Advice | None:
    """Advice on a setting, if the run has it and it is not at this value already. The change may `also` need others."""
    setup = case.run.setup
    if not case.run.has_setting(name) or setup.current(name) == proposed:
        return None
    env = " ".join(assignments({name: proposed, **also}, setup))
    shown_name = IO_TASKS if name in IO_LIMITS.values() else name
    return Advice(text, shown_name, setup.current(name), proposed, setup.default(name), env)


def is_repeated(case: Case, call: Events) -> bool:
    """Whether a long call has its like in another iteration of its query, or in any other warm one."""
    trace = case.run.trace
    like = evidence(trace, ["cause"]).filter(cause=case.cause, noun=call.noun, name=call.name)
    longest = ranked(among(like, case.windows()), "max_ns").row(0, named=True)
    others = trace.select(Selection(warmup=case.run.selection.warmup)).filter(pl.col("window") != longest["window"])
    could_repeat = others.filter(pl.col("warm") | pl.col("query").eq_missing(longest["query"]))
    return len(among(like, could_repeat).filter(pl.col("max_ns") >= longest["max_ns"] / 2)) > 0


def paid_once(case: Case) -> Advice | None:
    call = case.leading("call", "loading")
    if not call or call.max_ns <= 0.8 * case.active_ns or is_repeated(case, call):
        return None
    if case.time_of("copy") > 0.2 * call.max_ns:
        return None  # the call was long because data moved
    if not case.run.trace.select(Selection())["warm"].any():
        return Advice(
            "One call is nearly all of it. That is probably paid once, as CUDA starts up or first uses something. "
            "To check, time a second run in the same process."
        )
    seen = "One call is nearly all of it, and no other iteration has one like it."
    return Advice(f"{seen} It is paid once: warm up before timing.")


def loaded_on_first_use(case: Case) -> Advice | None:
    if case.windows()["warm"].any():
        return None
    trace = case.run.trace
    warm = trace.select(Selection(warmup=case.run.selection.warmup)).filter("warm")
    warm = warm.join(case.windows(), on="query", how="semi")
    loading = per_pass(gain_bounds(trace, ["cause"]).filter(cause="load"), warm, ["cause"], [sum_of("active_ns")])
    if loading["active_ns"].sum() > case.whole_cause().active_ns / 2:
        return None  # the warm iterations load nearly as much
    return Advice("GPU code is loaded when it is first used, so this is paid once in a process: warm up before timing.")


def more_kvikio_threads(case: Case) -> Advice | None:
    if case.is_writing() or not case.run.is_streaming:
        return None
    use = among(kvikio_pool_use(case.run.trace), case.windows())
    threads, reading, full = use.select(pl.max("threads"), pl.sum("reading_ns"), pl.sum("pool_full_ns")).row(0)
    configured = case.run.setup.current("kvikio_nthreads")
    if not threads or full <= reading / 2 or configured not in (None, threads):
        return None
    if case.run.results and threads < case.run.setup.number("kvikio_nthreads"):
        return None  # some of the pool's threads never worked
    pool = f"kvikio's pool of {counted(threads, 'thread')}"
    text = f"All of {pool} is busy for {full / reading:.0%} of the reading, so reads wait for a free thread."
    advice = change_setting(case, "kvikio_nthreads", 4 * threads, text)
    return advice._replace(current=threads) if advice else None


def more_reads_at_once(case: Case) -> Advice | None:
    """A read needs both a place under its scan's limit and a thread of the pool. Raising one alone may do nothing."""
    if case.is_writing() or not case.run.is_streaming:
        return None
    limits = case.run.read_limits
    query = case.row["top_query"]
    reached = limits.shares_reached(among(limits.use, case.run.windows_of(query)))
    scan_time = f"query {query}'s scan time" if reached and len(case.run.queries) > 1 else "the scan time"
    reached = reached or limits.shares_reached(among(limits.use, case.windows()))
    pool_share = reached.pop(POOL_THREADS, None)
    if not (pool_share or reached) or not limits.raised.keys() >= reached.keys():
        return None
    threads = limits.in_force.get(POOL_THREADS, FOREVER)
    changes = dict(limits.raised) if reached else {}
    if pool_share or any(int(limit) > threads for limit in changes.values()):
        if not limits.can_double(POOL_THREADS):
            return None
        changes[POOL_THREADS] = 2 * threads
    if pool_share:
        name = POOL_THREADS
        text = f"All {threads} of the engine's threads are busy for {pool_share:.0%} of {scan_time}, so reads wait."
        if reached:
            text += f" A scan is also at its limit, {IO_TASKS}, so both must rise."
    else:
        name, share = next(iter(reached.items()))
        _, _, transport = name.partition(".")
        reads = counted(limits.in_force[name], f"{transport} read")
        text = f"A scan is at its limit of {reads} at a time for {share:.0%} of {scan_time}."
        if POOL_THREADS in changes:
            text += f" Each read needs one of the engine's {threads} threads, so {POOL_THREADS} must rise too."
    text += " More reads at once can hide the wait, but take more GPU memory."
    if case.run.is_script and POOL_THREADS in changes:
        return more_threads_in_python(case, name, changes, text)
    return change_setting(case, name, changes[name], text, also=changes)


def more_threads_in_python(case: Case, name: str, changes: Mapping[str, Value], text: str) -> Advice:
    """Advice to a script that needs more threads. Only the runner and `from_options` obey their variable."""
    setup = case.run.setup
    in_force = case.run.read_limits.in_force[name]
    variables = assignments({key: value for key, value in changes.items() if key != POOL_THREADS}, setup)
    engine = f'SPMDEngine(executor_options={{"{POOL_THREADS}": {changes[POOL_THREADS]}}})'
    return Advice(
        f'{text} With `engine="gpu"` no variable sets the threads, so make this engine and give it to each collect.',
        setting=name if name == POOL_THREADS else IO_TASKS,
        current=in_force if setup.current(name) == in_force else None,
        proposed=changes[name],
        default=in_force,
        env=" ".join(variables) or None,
        code=f"from cudf_polars.engine.spmd import SPMDEngine; engine = {engine}",
    )


def fewer_samples(case: Case) -> Advice | None:
    row_groups = case.time_of("range", f"^{ROW_GROUP_SAMPLING_LABEL}$")
    footers = case.time_of("range", f"^{FOOTER_SAMPLING_LABEL}$")
    name = "max_row_group_samples" if row_groups > footers else "max_footer_samples"
    in_force = case.run.setup.number(name)
    if max(row_groups, footers) <= case.active_ns / 2 or in_force < 1:
        return None
    sampled = "row groups" if row_groups > footers else "file footers"
    text = (
        f"Most of it is sampling {sampled} to estimate sizes. "
        "Fewer samples are quicker, but make partition sizes less even."
    )
    return change_setting(case, name, in_force // 2, text)


def most_spilled(diagnosis: Diagnosis) -> int:
    """The most bytes that one process spilled in one of the diagnosed iterations, or 0 if nothing says."""
    trace = diagnosis.trace
    marks = among(trace.windows.locate(trace.table(SPILLS).filter("is_mark").collect()), diagnosis.windows)
    sizes = list(marks.group_by("window", "process").agg(pl.sum("bytes"))["bytes"])
    if diagnosis.results:
        names = set(as_failures(diagnosis.windows))
        workers = diagnosis.results.setup.work.get("n_workers")
        for record in diagnosis.results.records:
            if record.spilled_bytes and (record.query, record.iteration) in names:  # it is the sum over the workers
                sizes.append(record.spilled_bytes // (workers if isinstance(workers, int) and workers > 0 else 1))
    return max(filter(None, sizes), default=0)


def larger_pinned_pool(case: Case) -> Advice | None:
    name = "pinned_initial_pool_size"
    allocating = sum(call.time_ns for call in case.all_of("call") if call_kind(call.name or "") in ("alloc", "pinned"))
    if (
        allocating <= case.active_ns / 4
        or not case.run.has_setting(name)
        or case.run.setup.current("pinned_memory") is False
    ):
        return None
    seen = f"Allocation calls take {time_text(allocating)} of it, as the pinned pool grows to hold what is spilled."
    if not (spilled := most_spilled(case.run)):
        return Advice(f"{seen} Set {name} to that amount, which the runner gives with --rapidsmpf-statistics.")
    if case.run.setup.number(name) >= spilled:
        return None
    return change_setting(case, name, spilled, f"{seen} It can start at that size, {size_text(spilled)}.")


def share_of_gpu(value: Value, gpu_memory: int | None) -> float | None:
    """The share of the GPU that a value of `spill_device_limit` means: a percentage, or a size such as 20GiB."""
    pattern = r"(?i)(?P<number>\d+(?:\.\d+)?)\s*(?:(?P<percent>%)|(?P<prefix>[kmgt]?)(?P<binary>i?)b?)"
    match = re.fullmatch(pattern, str(value).strip())
    if not match:
        return None
    if match["percent"]:
        return float(match["number"]) / 100
    unit = (1024 if match["binary"] else 1000) ** " kmgt".index(match["prefix"].lower() or " ")
    return float(float(match["number"]) * unit / gpu_memory) if gpu_memory else None


def default_spill_limit(case: Case) -> Advice | None:
    name = "spill_device_limit"
    default = SETTINGS[name].default
    share = share_of_gpu(case.run.setup.current(name) or default, case.run.setup.gpu_memory)
    if share is None or share >= (share_of_gpu(default, None) or 0):
        return None
    text = f"Spilling starts when {share:.0%} of the GPU's memory is in use, which is under the default."
    return change_setting(case, name, default, text)


def change_partition_size(case: Case, proposed: int, text: str) -> Advice | None:
    """Advice on the size of partitions. That sizes the scans of remote files only if their footers are sampled."""
    setup = case.run.setup
    samples = "max_footer_samples"
    if not setup.is_remote or setup.number(samples) or not case.run.has_setting(samples):
        return change_setting(case, "target_partition_size", proposed, text)
    text += f" For remote files that needs {samples} over 0."
    return change_setting(case, "target_partition_size", proposed, text, also={samples: SETTINGS[samples].default})


def smaller_partitions(case: Case) -> Advice | None:
    text = "Smaller partitions need less GPU memory at once, at the price of more launches."
    return change_partition_size(case, case.run.setup.number("target_partition_size") // 2, text)


def use_a_pool(case: Case) -> Advice | None:
    without_a_pool = r"cuda(Malloc|Free)|cuMem(Alloc|Free)"
    plain = [call for call in case.all_of("call") if re.fullmatch(without_a_pool, call.name or "")]
    calls = sum(call.number for call in plain)
    own_ns = sum(call.time_ns - call.held_ns for call in plain)  # a pool would not shorten what they waited for
    if calls < 10 or own_ns <= sum(call.time_ns - call.held_ns for call in case.all_of("call")) / 2:
        return None
    return Advice(
        f"In all, {calls:,.0f} calls of {' and '.join(str(call.name) for call in plain)} go straight to the driver. "
        "Use a memory pool, such as RMM's CudaAsyncMemoryResource or cudaMallocAsync."
    )


def presize_the_pool(case: Case) -> Advice | None:
    call = case.leading("call")
    is_of_a_pool = call and re.search(r"(Malloc|Alloc)(FromPool)?Async|^cuMem(Create|Map|SetAccess)", call.name or "")
    if not call or not is_of_a_pool or call.max_ns < MS:  # a pool hands out what it has in microseconds
        return None
    return Advice(
        "These calls already use a pool. They are this slow when the pool has to grow. "
        "Give it an initial size (initial_pool_size in RMM), and let it keep what is freed."
    )


LARGE_TRANSFER = 256 * 1024  # bytes


def large_transfers(case: Case, memory: str) -> Events | None:
    """A case's leading transfers, if they are large, are between the GPU and this kind of host memory, and matter."""
    transfers = case.leading("copy")
    if not transfers or not re.fullmatch(rf"(HtoD|DtoH), {memory}", transfers.name or ""):
        return None
    return transfers if transfers.mean_bytes >= LARGE_TRANSFER and transfers.time_ns >= case.active_ns / 4 else None


def pin_host_memory(case: Case) -> Advice | None:
    if not large_transfers(case, "pageable"):
        return None
    return Advice(
        "The driver copies pageable memory through a buffer of its own, and blocks the caller meanwhile. "
        "Pin the host buffers, but only if you reuse them: pinning a buffer costs more than one copy saves."
    )


def overlap_transfers(case: Case) -> Advice | None:
    transfers = large_transfers(case, "pinned")
    if not transfers or transfers.exposed_ns <= transfers.time_ns / 2:
        return None
    kernel_ns = kernel_time(case.run, case.row.get("query"))
    if kernel_ns < WORTH_TRYING * case_time(case):
        return Advice(
            f"The memory is pinned already, and {time_text(kernel_ns)} of kernels can hide little. Move less."
        )
    exposed = transfers.exposed_ns / transfers.time_ns
    return Advice(
        f"The memory is pinned already, but no kernel runs during {exposed:.0%} of these transfers. "
        f"Overlap them with kernels on another stream, which can hide up to "
        f"{time_text(min(kernel_ns, transfers.exposed_ns))}, or move less."
    )


def batch_transfers(case: Case) -> Advice | None:
    small = [events for events in case.all_of("copy") if events.mean_bytes < LARGE_TRANSFER / 4]
    count = sum(events.number for events in small)
    if count < 100 or case.leading("copy") not in small or case.time_of("call") < case.time_of("copy") / 2:
        return None
    size = size_text(sum(events.bytes for events in small) / count)
    seen = f"{count:,.0f} copies and memsets move only {size} each on average"
    return Advice(f"{seen}, so the calls cost more than the bytes. Batch them.")


TINY_KERNEL_NS = 50_000  # more blocks would hardly shorten such a kernel


def fill_the_gpu(case: Case) -> Advice | None:
    first = kernel_focus(case).leading("kernel")
    smalls = {events.name: events for events in case.all_of("small kernel")}
    kernels = sorted(case.all_of("kernel"), key=lambda kernel: not (first and kernel.name == first.name))
    for kernel in kernels:
        small = smalls.get(kernel.name)
        is_large = (first and kernel.name == first.name) or kernel.time_ns >= NEGLIGIBLE * case.time_of("kernel")
        if small and is_large and small.time_ns > kernel.time_ns / 2 and not re.search(NCCL_KERNEL, kernel.name or ""):
            return small_grid_advice(case, kernel, small)._replace(kernel=kernel.name)
    return None


def small_grid_advice(case: Case, kernel: Events, small: Events) -> Advice:
    part = "All" if small.time_ns >= 0.98 * kernel.time_ns else time_text(small.time_ns)
    grid = f"the longest has {counted(small.blocks, 'block')} for {small.sms} SMs"
    seen = (
        f"{part} of the {time_text(kernel.time_ns)} of {kernel.name} is in launches too small to fill the GPU: {grid}."
    )
    in_a_reader = re.search(r"(?i)scan|parquet|page|string_dict", leading_operator(case, kernel) or "")
    if in_a_reader and re.search(r"(?i)page|unsnap|inflate|decompress", kernel.name or ""):
        remedy = "A parquet kernel takes one block for each page, so write the files with more, smaller pages."
    elif in_a_reader and "Dictionary" in (kernel.name or ""):
        remedy = "It takes one block for each column chunk, so write the files with more, smaller row groups."
    elif small.max_ns >= TINY_KERNEL_NS:
        remedy = "Give each launch more blocks, or run several at once on other streams."
    elif small.number >= 10:
        remedy = "They are also very short, so do the work in fewer, larger launches."
    else:
        return Advice(seen)
    return Advice(f"{seen} {remedy}")


def leading_operator(case: Case, kernel: Events) -> str | None:
    """The operator of a case of kernels, or else the one in which a kernel leads most. `#` stands for any number."""
    if "operator" in case.row:
        return case.row["operator"] or None

    def times_in(parts: Sequence[Case]) -> tuple[int, int]:
        same = [events for part in parts for events in part.all_of("kernel") if events.name == kernel.name]
        return sum(events.critical_ns for events in same), sum(events.time_ns for events in same)

    families = operator_families(case)
    return max(families, key=lambda name: times_in(families[name]))


def operator_flags(operator: str | None, trace: Trace) -> list[str]:
    """The flag that chooses an operator, or a family of them."""
    if operator is None:
        return []
    return [f"--operator={operator if operator in trace.totals['operator'] else operator.replace('#', '*')}"]


def profile_the_kernel(case: Case) -> Advice | None:
    focus = kernel_focus(case)
    kernel = focus.leading("kernel")
    if not kernel or not kernel.name or kernel.name.startswith((GRAPH_NAME, DECOMPRESSION_NAME)):
        return None
    if re.search(NCCL_KERNEL, kernel.name):
        return Advice("An NCCL kernel's time includes its wait for the other ranks, so look at the slowest rank.")
    if kernel.max_ns < TINY_KERNEL_NS / 5:
        return None  # that is little more than any kernel takes
    flags = [*operator_flags(leading_operator(focus, kernel), case.run.trace), f"--kernel={kernel.name}"]
    text = f"Nsight Compute can say why the kernel {kernel.name} is slow. For the ncu line that profiles it, run:"
    command = case.run.display.suggest("ncu command", *flags, *case.window_flags("--warm"))
    return Advice(text, command=command, kernel=kernel.name)


AT_THE_LIMIT = 70  # percent of the hardware's peak. A link that is saturated reads about 75.


def pooled_use(case: Case, sums: pl.DataFrame, measures: Sequence[Measure]) -> Row:
    """Some measures over a case's windows and operator, from their sums by those."""
    sums = among(sums, case.windows())
    if "operator" in case.row:
        sums = sums.filter(pl.col("operator").eq_missing(case.row["operator"]))
    return added_up(sums, [], measures).row(0, named=True)


def touch_fewer_bytes(case: Case) -> Advice | None:
    trace = case.run.trace
    focus = kernel_focus(case)
    kernel = focus.leading("kernel")
    if not kernel or not has_metrics(trace):
        return None
    sums = kernel_sums(trace, Selection(detail=True), ())
    sums = sums.filter(spoken_kernels(trace)["name"].gather(sums["name_row"]).eq_missing(kernel.name))
    bandwidth = pooled_use(focus, sums, sampled_measures("dram"))["dram_pct"]
    if (bandwidth or 0) < AT_THE_LIMIT:
        return None
    return Advice(
        f"{kernel.name} runs at {bandwidth:.0f}% of the memory's bandwidth, so tuning it gains little. "
        "Touch fewer bytes: fewer rows or columns, narrower types, or steps fused into one pass.",
        kernel=kernel.name,
    )


def move_fewer_bytes(case: Case) -> Advice | None:
    trace = case.run.trace
    transfers = case.leading("copy")
    if not transfers or not has_metrics(trace):
        return None
    direction, _, _ = (transfers.name or "").partition(", ")
    sums = link_sums(trace, by_window(["direction", "operator"])).filter(direction=direction)
    throughput = pooled_use(case, sums, LINK_MEASURES)["pcie_pct"]
    if (throughput or 0) < AT_THE_LIMIT:
        return None
    return Advice(
        f"The link runs at {throughput:.0f}% of its peak in these transfers, which is its limit. "
        "Move fewer bytes: compress them, or keep them on the GPU."
    )


def kernels_share_the_gpu(case: Case) -> Advice | None:
    busiest_gpu_ns = kernel_time(case.run, case.row.get("query")) or FOREVER
    at_once = case.figure("time_ns") / max(len(case.run.trace.gpus), 1) / busiest_gpu_ns
    if at_once < 1.5:
        return None
    return Advice(
        f"On average {at_once:.1f} kernels run side by side, so their durations include sharing the GPU. "
        "Nsight Compute would time each alone. To find the slow one, record them one after another."
    )


def synchronise_less(case: Case) -> Advice | None:
    count = case.figure("count")
    time = case.figure("time_ns")
    if count < 1000 or time / count >= TINY_KERNEL_NS:
        return None
    syncs = sum(case.run.sync_counts.get(query, 0) for query in case.queries())
    if syncs < count / 2:
        return None
    return Advice(
        f"{syncs:,.0f} synchronises go with {count:,.0f} kernels of only {time_text(time / count)} on average, so the "
        "host and the GPU keep waiting for each other. Launch many kernels before each wait, or fewer and larger ones."
    )


def first_launches_load(case: Case) -> Advice | None:
    launching = case.time_of("call")
    longest = max((call.max_ns for call in case.all_of("call")), default=0)
    if not launching or longest < 2 * LONG_CALL_NS:
        return None
    trace = case.run.trace
    firsts = trace.windows.named(first_launches(trace))
    if "operator" in case.row:
        firsts = firsts.filter(pl.col("operator").eq_missing(case.row["operator"]))
    in_firsts = per_pass(firsts, case.windows(), [], [sum_of("time_ns")])["time_ns"].item()
    if in_firsts <= 0.8 * launching:
        return None
    return Advice(
        f"Of these calls' time, {time_text(min(in_firsts, launching))} is in each kernel's first launch, which loads "
        "its code. That is paid once in a process: warm up before timing."
    )


def larger_partitions(case: Case) -> Advice | None:
    name = "target_partition_size"
    if not case.run.has_setting(name) or case.run.spills:  # larger partitions would spill more
        return None
    setup = case.run.setup
    proposed = 2 * setup.number(name)
    if proposed * setup.number(POOL_THREADS) > (setup.gpu_memory or LARGEST_GPU):  # each thread holds a partition
        return None
    query = case.row["top_query"]
    sizes = among(operator_sizes(case.run.trace), case.run.windows_of(query))
    count, short = sizes.select(pl.mean("count"), pl.mean("short")).fill_null(0).row(0)
    if count < 200 or short <= count / 2:
        return None
    text = (
        f"{query_name(query)} runs {count:,.0f} operator ranges, {short / count:.0%} of them under 1 ms. "
        "Larger partitions mean fewer of them, and need more GPU memory."
    )
    return change_partition_size(case, proposed, text)


def shuffled_joins(case: Case) -> list[str]:
    """The keys of the joins that shuffled in a case's queries, as far as a results file has traces."""
    results = case.run.results
    if results is None or not results.logged.has_traces:
        return []
    queries = set(case.windows()["query"])
    shuffled = []
    for (query, keys), strategies in join_strategies(results.traces).items():
        if query in queries and any(strategy.startswith("shuffle") for strategy in strategies):
            shuffled.append(keys)
    return shuffled


def broadcast_more(case: Case) -> Advice | None:
    name = "broadcast_limit"
    in_force = case.run.setup.number(name)
    default = int(case.run.setup.default(name))
    has_joined = len(among(case.run.trace.totals.filter(operator="Join"), case.windows())) > 0
    if in_force < default and has_joined:
        text = f"A join shuffles if both its sides are over {size_text(in_force)}, which is under the default."
        return change_setting(case, name, default, text)
    joins = shuffled_joins(case)
    if not joins or case.run.spills or 2 * in_force > (case.run.setup.gpu_memory or LARGEST_GPU) / 2:
        return None
    text = (
        f"The join on {listed(unique(joins), 2)} shuffles. "
        "With a higher limit it may broadcast its smaller side to every GPU instead."
    )
    return change_setting(case, name, 2 * in_force, text)


def record_cpu_samples(case: Case) -> Advice | None:
    trace = case.run.trace
    explained = sum(events.time_ns for events in fillers(case)) > case.active_ns / 2
    if explained or trace.recorded(CPU_SAMPLES) or sampling_refusal(trace):
        return None
    remedy = "record with `--sample=process-tree`"
    if not trace.recorded(OS_CALLS):
        remedy += ", and add `osrt` to nsys's --trace"
    return Advice(f"The report has no CPU samples. To see which code this is, {remedy}.")


class Rule(NamedTuple):
    """A piece of advice. `advise` has its condition, its words and its setting. It gives None if it does not hold."""

    causes: Sequence[str]
    doc: str
    advise: Callable[[Case], Advice | None]


WORTH_TRYING = 0.02  # the share of a run that advice must be able to save
RULES = (  # for each case, the first that holds
    Rule(CALL_CAUSES, "if one call takes over 80% of the time and never recurs: warm up before timing", paid_once),
    Rule(["load"], "if no warm iteration was measured: warm up before timing", loaded_on_first_use),
    Rule(["scan"], "if kvikio's threads are mostly all busy: multiply kvikio_nthreads by 4", more_kvikio_threads),
    Rule(
        ["scan"],
        f"if the engine's threads are mostly all busy: double {POOL_THREADS}. If a scan is mostly at its limit: double "
        f"{IO_TASKS} for that transport. Writes get no setting",
        more_reads_at_once,
    ),
    Rule(["metadata"], "if sampling takes most: halve max_row_group_samples or max_footer_samples", fewer_samples),
    Rule(
        ["spill"],
        "if allocating takes over a quarter: set pinned_initial_pool_size to the bytes spilled",
        larger_pinned_pool,
    ),
    Rule(["spill"], "if spill_device_limit is under its default: restore the default", default_spill_limit),
    Rule(["spill"], "otherwise: halve target_partition_size", smaller_partitions),
    Rule(["alloc"], "if there are many calls of cudaMalloc and cudaFree: use a pool", use_a_pool),
    Rule(["alloc"], "if a pool's calls are slow: give the pool an initial size", presize_the_pool),
    Rule(["launch"], "if over 80% is in each kernel's first launch: warm up before timing", first_launches_load),
    Rule(
        ["launch", "kernel", "untraced", "host"],
        "if thousands of tiny kernels are each followed by a synchronise: wait less often",
        synchronise_less,
    ),
    Rule(["copy"], f"if the link is at {AT_THE_LIMIT}% of its peak or more: move less", move_fewer_bytes),
    Rule(["copy"], "if large transfers use pageable memory: pin it, and reuse it", pin_host_memory),
    Rule(["copy"], "if no kernel runs during large pinned transfers: overlap them, or move less", overlap_transfers),
    Rule(["copy"], "if there are many small transfers: batch them", batch_transfers),
    Rule(
        ["kernel"],
        f"if the top kernel uses {AT_THE_LIMIT}% of the memory's bandwidth: touch fewer bytes",
        touch_fewer_bytes,
    ),
    Rule(
        ["kernel"], "if one with a tenth of the time has fewer blocks than the GPU has SMs: launch more", fill_the_gpu
    ),
    Rule(["kernel"], "if kernels mostly run side by side: their durations include that", kernels_share_the_gpu),
    Rule(["kernel"], "otherwise: profile the top kernel with Nsight Compute", profile_the_kernel),
    Rule(
        ["launch", "host"],
        "if hundreds of operators run, most under 1 ms, and nothing spills: double target_partition_size",
        larger_partitions,
    ),
    Rule(["shuffle"], "if a join shuffled, or ran with broadcast_limit under its default: raise that", broadcast_more),
    Rule(["host", "untraced"], "if nothing shows what fills the time: record CPU samples", record_cpu_samples),
)


def advice_on(case: Case) -> Advice | None:
    # Faster kernels also make room on the GPU, so they can gain more than their time on the path.
    most_gain = case.row["at_most_ns"] if case.declared.slows_kernels else case.weight_ns
    if most_gain < WORTH_TRYING * case_time(case):
        return None
    advised = (rule.advise(case) for rule in RULES if case.cause in rule.causes)
    return next(filter(None, advised), None)


def case_time(case: Case) -> float:
    """The time that a case is a part of: that of its query, or of the whole pass."""
    return case.figure("duration_ns") if case.row.get("query") else working_ns(case.run)


def kernel_time(diagnosis: Diagnosis, query: Query = None) -> int:
    """How long kernels run on the busiest GPU, in one query or in the whole pass."""
    cases = diagnosis.cases(["cause", "query"] if query else ["cause"])
    rows = [case.row for case in cases if case.cause == "kernel" and case.row.get("query") == query]
    return sum(row["busiest_gpu_ns"] or 0 for row in rows)


# ---- diagnose: findings

SAVING_KEYS = keys_of("at_least_ns at_most_ns at_least_pct at_most_pct top_query")
ADVICE_KEYS = keys_of("evidence advice command setting current proposed env")


CRITICAL_KEYS = keys_of("critical_ns critical_pct")
MATTERS = 0.05  # the share of a run that a cause must have on the critical path for a table to show it
GPU_BOUND = 0.7  # the share of a run in which kernels must run for the GPU to be called its limit
ASSUMPTIONS = (
    "The critical path is the chain of work that the run waited for, so its shares add up. Hand-offs between threads "
    "are inferred. What removing a cause would save assumes that all other work keeps its order and length."
)
NOTHING_TO_DIAGNOSE = (
    "There is nothing to diagnose: no selected iteration finished, on the GPU, and was recorded whole."
)


def command_for_evidence(case: Case) -> str | None:
    """A command that fits what a case's evidence turned out to be better than its cause's own command does."""
    match case.declared.evidence:
        case Evidence.FILLERS:
            by_filler = {"sample": "cpu", "os call": "cpu --os", "call": "api"}
            return next((by_filler.get(filler.noun) for filler in fillers(case)), None)
        case Evidence.FILES:
            has_key = {"transport": len(case.run.trace.transfers), "file": case.leading("file")}
            keys = [key for key, is_known in has_key.items() if is_known]
            if not case.events and case.run.trace.recorded(OS_CALLS):
                return "cpu --os"
            return f"io --by {','.join(keys)}" if keys else None
        case Evidence.COPIES if [events.noun for events in telling_events(case)][:1] == ["copy"]:
            return "copies {by}direction,memory"
    return None


def deeper_command(case: Case) -> str:
    """A command that shows a case's evidence in more detail: for the same windows, and so with the same figures."""
    display = case.run.display
    if case.declared.domain:
        display = display.carrying("--domain", case.declared.domain)
    command = command_for_evidence(case) or case.declared.command
    if command.startswith("idle") and not case.run.trace.gpus:
        command = "timeline"
    focus = kernel_focus(case)
    name, *flags = command.format(by="--by operator," if "operator" in focus.row else "--by ").split()
    if focus is not case:
        flags += operator_flags(focus.row["operator"], case.run.trace)
    warm_flags = {"queries": [], "idle": ["--warm"], "timeline": ["--warm"]}.get(name, ["--mean"])
    return display.suggest(name, *flags, *case.window_flags(*warm_flags))


def operators_text(case: Case) -> str:
    """`45% in Join, 20% in Scan`: the operators that have most of a whole cause's time on the critical path."""
    families = operator_families(case)
    on_path = case.critical_ns > 0  # otherwise they go by how long they are active
    times = {
        name: sum(part.critical_ns if on_path else part.active_ns for part in parts) for name, parts in families.items()
    }
    times = dict(Counter({name: time for name, time in times.items() if time}).most_common())
    whole = sum(times.values())
    leading = {name: time for name, time in itertools.islice(times.items(), 3) if time >= NEGLIGIBLE * whole}
    if not any(times):
        return ""
    if not leading:
        return f"spread over {len(times)} operators, none of which stands out"
    if len(times) == 1:
        return f"in {listed(times)}"
    return listed(
        f"{time / whole:.0%} {f'in {name}' if name else 'outside operators'}" for name, time in leading.items()
    )


def where_text(case: Case) -> str:
    """A sentence that names a case's leading operators and query, as far as its title does not."""
    phrases = []
    if "operator" not in case.row and (operators := operators_text(case)):
        phrases.append(operators)
    if "query" not in case.row and len(case.run.queries) > 1 and case.weight_ns:
        query = case.run.query_text(case.row["top_query"])
        share = case.row["top_query_share"]
        if share >= 0.995:
            phrases.append(f"only in {query}")
        elif share >= 1.5 / len(case.run.queries) or share >= NEGLIGIBLE:
            phrases.append(f"most in {query} ({share_text(share)})")
        else:
            phrases.append(f"spread over {len(case.run.queries)} queries")
    return f"{capitalised('; '.join(phrases))}." if phrases else ""


def case_title(case: Case, *, with_query: bool = True) -> str:
    title = "Writing data" if case.is_writing() else CAUSES[case.cause].title
    if case.row.get("operator"):
        title += f" in {case.row['operator']}"
    elif "operator" in case.row and case.declared.has_operators:
        title += " outside operators"
    if with_query and case.row.get("query") is not None:
        title += f", {case.run.query_text(case.row['query'])}"
    return title


def finding_of(case: Case, whole: int) -> Finding:
    advice = advice_on(case) or Advice("")
    return Finding(
        cause=case.cause,
        title=case_title(case),
        critical=case.row["critical_ns"],
        least=case.row["at_least_ns"],
        most=case.row["at_most_ns"],
        whole=whole,
        query=case.row["top_query"],
        where=where_text(case),
        evidence=f"{sentence(evidence_text(case))}.",
        command=deeper_command(case),
        advice=advice.sentences,
        paste=tuple(filter(None, (advice.code, advice.env, advice.command))),
        is_untested=bool(advice.setting),
    )


def findings_of(cases: Iterable[Case], whole: int) -> list[Finding]:
    """The findings of some cases. Advice that would stand twice is given once, and then referred to."""
    findings = []
    first_with_advice: dict[tuple[str, Sequence[str]], Finding] = {}
    for case in cases:
        finding = finding_of(case, whole)
        first = first_with_advice.setdefault((finding.advice, finding.paste), finding)
        if finding.advice and first is not finding:
            reference = f'The advice under "{first.title}" holds here too.'
            finding = finding._replace(advice=reference, paste=(), is_untested=False)
        findings.append(finding)
    return findings


def sentence(phrase: str) -> str:
    """A phrase with a capital, unless it begins with a name."""
    first_word, _, _ = phrase.partition(" ")
    return capitalised(phrase) if first_word.isalpha() else phrase


def finding_row(case: Case) -> Row:
    """A case with its ADVICE_KEYS, for programs."""
    advice = advice_on(case) or Advice("")
    return case.row | {
        "evidence": evidence_text(case),
        "advice": f"{advice.sentences} {advice.code or advice.command}".strip() or None,
        "command": deeper_command(case),
        "setting": advice.setting,
        "current": None if advice.current is None else value_text(advice.current),
        "proposed": None if advice.proposed is None else value_text(advice.proposed),
        "env": advice.env,
    }


def startup_case(diagnosis: Diagnosis) -> Case | None:
    return next((case for case in diagnosis.cases(["cause"]) if case.cause == "startup"), None)


def working_ns(diagnosis: Diagnosis) -> int:
    """The time of one pass, less start-up and shut-down."""
    startup = startup_case(diagnosis)
    return diagnosis.pass_ns - (startup.critical_ns if startup else 0)


def is_mostly_startup(diagnosis: Diagnosis) -> bool:
    return working_ns(diagnosis) < diagnosis.pass_ns / 2


def pass_text(diagnosis: Diagnosis) -> str:
    """A sentence on how long the run takes, and of what that is the mean."""
    windows = diagnosis.windows
    time = time_text(diagnosis.pass_ns)
    if not diagnosis.trace.windows:
        return f"The {'stretch' if diagnosis.trace.windows.stretch else 'capture'} takes {time}."
    if len(diagnosis.queries) > 1:
        text = f"One pass, which runs each of the {len(diagnosis.queries)} queries once, takes {time}"
    else:
        text = f"One iteration of {diagnosis.query_text(*diagnosis.queries)} takes {time}"
    if len(windows) > len(diagnosis.queries):
        return f"{text}. Figures are means, from {iterations_text(windows)}."
    return f"{text} when warm." if windows["warm"].all() else f"{text}."


def limit_text(diagnosis: Diagnosis, of_what: str) -> str:
    """A sentence on whether the GPU is what limits the run. `of_what` is how to refer to its `working_ns`."""
    trace = diagnosis.trace
    if not gpu_is_known(trace, diagnosis.windows):
        return "The GPU's work is not fully known, so cpr cannot say whether it is the limit."
    working = working_ns(diagnosis)
    kernel_ns = kernel_time(diagnosis)
    share = kernel_ns / max(working, 1)
    fact = f"Kernels run for {share_text(share)} of {of_what}"
    if len(trace.gpus) > 1:
        fact += " on the busiest GPU"
    there = " there" if working < diagnosis.pass_ns else ""
    if share >= 0.995 or (share >= GPU_BOUND and diagnosis.has_cause("imbalance", "migration")):  # these slow kernels
        return f"{fact}, so the GPU is the limit{there}."
    if share >= GPU_BOUND:
        rest = time_text(working - kernel_ns)
        return f"{fact}, so the GPU is the limit{there}: fixing all else saves at most {rest}."
    if share >= 1 - GPU_BOUND:
        return f"{fact}: both they and the gaps between them matter."
    return f"{fact}, so the limit is elsewhere."


def diagnosis_leads(diagnosis: Diagnosis) -> Iterator[Block]:
    """How long the run takes, how much of that is start-up, and whether the GPU limits the rest."""
    yield pass_text(diagnosis)
    yield from script_lines(diagnosis.trace)
    if startup := startup_case(diagnosis):
        amount = f"{time_text(startup.critical_ns)} ({share_text(startup.critical_ns / diagnosis.pass_ns)})"
        text = f"Start-up and shut-down take {amount}: {evidence_text(startup)}."
        yield Lead(text) if is_mostly_startup(diagnosis) else text
        yield "The findings and their shares leave that out. The commands under them include it."
    yield Lead(limit_text(diagnosis, f"the other {time_text(working_ns(diagnosis))}" if startup else "that time"))


def cases_that_matter(cases: Sequence[Case], whole: int) -> list[Case]:
    """The first case, and each other that has a good part of some time."""
    ranked_cases = [case for case in cases if case.cause != "startup"]
    return [case for place, case in enumerate(ranked_cases) if place == 0 or case.weight_ns >= MATTERS * whole]


def next_steps(first: Case) -> Iterator[Block]:
    """How to see what speeding up the first finding would gain, and how near the hardware's limit it is."""
    trace = first.run.trace
    if first.critical_ns and can_predict(trace, first.run.windows):
        flags = [f"--cause={first.cause}", *operator_flags(first.row.get("operator"), trace), *first.window_flags()]
        yield Shell(first.run.display.suggest("whatif", *flags), "For what speeding up the first finding would gain:")
    kernel = first.leading("kernel")
    has_long_kernel = first.declared.slows_kernels and kernel and kernel.time_ns >= MS
    advice = advice_on(first)
    is_unsettled = (has_long_kernel and (not advice or advice.command)) or large_transfers(first, "pinned")
    was_refused = any("metric" in warning.text.lower() for facts in trace.facts for warning in facts.warnings)
    if is_unsettled and not has_metrics(trace) and not was_refused:
        yield f"GPU metrics would show whether it is at the hardware's limit. {RECORD_METRICS}."


def cold_text(diagnosis: Diagnosis) -> Iterator[Block]:
    """A sentence on what makes first iterations slower, if they are."""
    if diagnosis.selection.iteration or not diagnosis.trace.windows:
        return
    excess = cold_excess(diagnosis.trace, diagnosis.selection)
    if excess.total <= 0:
        return
    leading = dict(itertools.islice(excess.by_cause.items(), 3))
    leading = {cause: time for cause, time in leading.items() if time > NEGLIGIBLE * excess.total}
    text = f"The cold first pass takes {time_text(excess.total)} longer"
    if sum(leading.values()) > excess.total:  # they overlap other work, so their figures would seem too large
        text += f", with more time in {' and '.join(CAUSES[cause].title for cause in leading)}"
    elif leading:
        parts = [f"{CAUSES[cause].title} (+{time_text(time)})" for cause, time in leading.items()]
        text += f", with more time in {' and '.join(parts)}"
    firsts = diagnosis.trace.select(diagnosis.selection._replace(warm=False)).filter(turn=0)["iteration"]
    flags = diagnosis.selection._replace(iteration=tuple(map(str, firsts.unique().sort()))).as_flags()
    yield Shell(diagnosis.display.suggest("diagnose", *flags), f"{text}. To diagnose it:")


def recorded_command(trace: Trace) -> ProfiledCommand:
    """The command that made a run's first report. No export is made for this."""
    capture = trace.first_report.capture
    with suppress(CprError):
        return profiled_command(capture.source, capture.storage._replace(no_export=True, tell=lambda _: None))
    return ProfiledCommand([], None)


def script_steps(diagnosis: Diagnosis, advice: Advice | None) -> Iterator[Block]:
    """The lines that record a script twice before a change and twice after it, and then judge that change."""
    program = recorded_command(diagnosis.trace)
    command = " ".join(map(shell_word, program.words or ["python", "YOUR_SCRIPT.py"]))
    in_force = assignments(diagnosis.setup.settings, diagnosis.setup)
    changed = [advice.env] if advice and advice.env else []  # of two values for one variable, a shell takes the later
    is_an_edit = not advice or bool(advice.code)

    def recordings(name: str, variables: Sequence[str]) -> str:
        profile = f"nsys profile --trace=cuda,nvtx --force-overwrite true -o cpr-{name}-$n"
        return f"for n in 1 2; do {' '.join([*variables, profile, command])}; done"

    question = "To see whether an edit helps"
    if advice:
        question = f"The effect of a setting is untested. To see whether {advice.setting} helps"
    yield Shell(recordings("before", in_force), f"{question}, record the script twice as it is:")
    then = "Make the edit, and record it twice more:" if is_an_edit else "Then twice with the setting:"
    yield Shell(recordings("after", in_force + changed), then)
    labels = {name: f"{name}=" if is_an_edit else "" for name in ("before", "after")}
    reports = [f"{label}cpr-{name}-{n}.nsys-rep" for name, label in labels.items() for n in (1, 2)]
    for_new_reports = {
        flag: value for flag, value in diagnosis.display.carried.items() if flag not in ("--sqlite", "--time")
    }
    yield Shell(diagnosis.display._replace(carried=for_new_reports).suggest("sweep", inputs=reports), "Then judge it:")
    if program.lacks_secrets:
        yield str(SECRETS_LEFT_OUT)


def how_to_confirm(diagnosis: Diagnosis, cases: Sequence[Case], *, for_others: bool) -> Iterator[Block]:
    """The steps that test the first advised setting. A page is `for_others`, who must not see the script's command."""
    advice = next((advice for case in cases if (advice := advice_on(case)) and advice.setting), None)
    if advice and not diagnosis.is_script:
        yield Shell(
            diagnosis.display._replace(carried={}).suggest("sweep", inputs=["trial.jsonl"]),
            "The effect of a setting is untested. To see whether it helps, run the benchmark twice with it and twice "
            "without, each time with `-o trial.jsonl` and without nsys. Then:",
        )
    elif advice and for_others:
        command = diagnosis.display.suggest("diagnose", *diagnosis.selection.as_flags())
        yield Shell(command, "The effect of a setting is untested. For the steps that test it:")
    elif (advice or diagnosis.trace.has_collects) and not for_others:
        yield from script_steps(diagnosis, advice)


def burst_blocks(diagnosis: Diagnosis) -> Iterator[Block]:
    """Where nearly all of a long capture's kernels run in one burst, the command that diagnoses only that."""
    trace = diagnosis.trace
    for start, end in gpu_burst(trace).rows() if trace.is_whole_capture else ():
        if MS < end - start < working_stretch(trace).duration / 3:
            step = 10 ** (len(str(end - start)) - 3)  # keeps three digits of its length
            stretch = stretch_text(start // step * step, math.ceil(end / step) * step)
            command = diagnosis.display.carrying("--time", stretch).suggest("diagnose")
            yield Shell(
                command, f"95% of the kernel time lies in one burst of {time_text(end - start)}. For only that:"
            )


def diagnosis_footer(diagnosis: Diagnosis, cases: Sequence[Case], *, for_others: bool = False) -> Iterator[Block]:
    yield ASSUMPTIONS
    steps = how_to_confirm(diagnosis, cases, for_others=for_others)
    for paragraph in (next_steps(cases[0]) if cases else (), cold_text(diagnosis), burst_blocks(diagnosis), steps):
        if blocks := list(paragraph):
            yield from ("", *blocks)


def in_order_of(cases: Sequence[Case], by: Sequence[str], sort: str) -> list[Case]:
    """Some cases in the order that `--sort` gives their rows."""
    table = Table(frame_of(map(finding_row, cases), (*by, *SAVING_KEYS, *ADVICE_KEYS, *CRITICAL_KEYS)), by)
    order = sort_order(table, sort)
    places = sorted_table(table._replace(rows=table.rows.with_row_index(), shown=by), order).rows["index"]
    return [cases[place] for place in places]


def cases_to_show(diagnosis: Diagnosis, by: Sequence[str]) -> list[Case]:
    return [case for case in diagnosis.selected_cases(by) if case.cause != "startup" and case.row["at_most_ns"]]


def diagnosis_blocks(diagnosis: Diagnosis, by: Sequence[str]) -> Iterator[Block]:
    """What limits the run, the findings that matter, how to confirm one, and what makes a cold pass slower."""
    display = diagnosis.display
    cases = cases_to_show(diagnosis, by)
    if not cases:
        yield NOTHING_TO_DIAGNOSE
        return
    shown = cases if display.limit is not None else cases_that_matter(cases, working_ns(diagnosis))
    if display.sort is not None:
        shown = in_order_of(shown, by, display.sort)
    findings = findings_of(shown[: display.limit], working_ns(diagnosis))
    yield from diagnosis_leads(diagnosis)
    yield ""
    yield from findings
    if len(findings) < len(cases):
        yield f"Showing {len(findings)} of {len(cases):,} findings; --limit sets how many."
    yield from diagnosis_footer(diagnosis, shown[: display.limit])


FINDINGS_REST_ON = (
    window_notes,
    domain_notes,
    on_gpu_work("waiting for the GPU cannot be told from host work, and no saving is certain"),
    stray_notes,
    coverage_notes,
    nsys_notes,
)


def diagnosis_notes(diagnosis: Diagnosis) -> Iterator[Note]:
    trace = diagnosis.trace
    selection = diagnosis.selection
    windows = diagnosis.windows
    yield from cold_notes(trace, selection, windows)
    yield from replay_notes(trace, windows)
    if len(unused := measured_windows(trace, selection).filter(~in_windows(windows))):
        yield Note(f"Left out of the findings, for the reasons above: {windows_text(trace, unused)}")
    if diagnosis.results is None and diagnosis.is_streaming and setup_of(trace).set_in:
        yield UNSEEN_OPTIONS
    if len(among(windows, trace.windows.overlapping)):
        yield Note("While iterations overlap, the findings of each take in all that runs, whichever query it is for")
    if len(windows) and trace.has_cuda and not gpu_is_known(trace, windows):
        yield Note("Without all of the GPU's work no saving is certain", "lower bounds fall to 0")
    for kind, what in ((CPU_SAMPLES, "The CPU samples"), (OS_CALLS, "The OS calls")):
        if trace.recorded(kind):
            yield from unreadable_notes(trace, kind, what, "no finding uses them")


class Recording(NamedTuple):
    """A run's reports, and what its results file says of it if the user gave one."""

    trace: Trace
    results: Results | None


def diagnose_view(recording: Recording, selection: Selection, display: Display) -> Document:
    asked = unique([*selection.by, "operator"]) if selection.operator else list(selection.by)
    if asked and "cause" not in asked:
        asked.insert(0, "cause")
    by = asked or ["cause", "operator"]
    diagnosis = Diagnosis(recording.trace, recording.results, selection, display)
    keys = (*by, *SAVING_KEYS, *ADVICE_KEYS, *CRITICAL_KEYS)
    cases = diagnosis.selected_cases(by)

    def rows() -> pl.DataFrame:
        return arranged(Table(frame_of(map(finding_row, cases), keys), by), display).rows

    table = Table(frame_of([], keys), by, matched=len(cases), all_rows=rows)
    sorts_by_operator = display.sort is not None and sort_order(table, display.sort).cell.column.key == "operator"
    for_people = by if asked or sorts_by_operator else ["cause"]
    return Document(table, diagnosis_blocks(diagnosis, for_people), list(diagnosis_notes(diagnosis)))


# ---- whatif

GAIN_COLUMNS = (
    Column("before_ns", "Before", "ns", "time of one pass as recorded, without start-up"),
    Column("after_ns", "After", "ns", "its time with the chosen work faster"),
)
REPLAY_ERROR_SHOWN = 3  # percent
WHATIF_ASSUMPTIONS = "This assumes that nothing else changes. Hand-offs between threads are inferred from their timing."


def speed_text(speedup: float) -> str:
    return {2: "twice as fast", 0.5: "half as fast"}.get(speedup, f"{speedup:g} times as fast")


def chosen_work(trace: Trace, selection: Selection) -> Change:
    """The work that `--cause`, `--operator` and `--kernel` choose. A flag that matches nothing is an error."""
    change = Change(1)
    if selection.cause is not None:
        names = [name for name in CAUSES if name not in ("startup", "imbalance")]
        for word in comma_separated(selection.cause) or [""]:
            if not matching(names, word):
                raise UsageError(f"--cause does not know '{word}'; choose from {', '.join(names)}")
        change = change._replace(causes=matching(names, selection.cause))
    if selection.operator is not None:
        operators = without_totals(trace.totals)["operator"].unique().sort()
        if not (chosen := matching(operators, selection.operator)):
            need_domain(trace)
            raise CprError(f"{trace.name} has no operator '{selection.operator}'; choose from {listed(operators, 30)}")
        change = change._replace(operators=chosen)
    if selection.kernel is not None:
        if not (rows := kernel_names(trace, selection)["name_row"].to_list()):
            raise CprError(f"{trace.name} has no kernel '{selection.kernel}'; `cpr kernels` lists them")
        change = change._replace(kernels=rows)
    return change


def work_rows(trace: Trace, windows: pl.DataFrame, work: Change, keys: Sequence[str]) -> list[Row]:
    """Each `cause` or `operator`, or pair of them, that some windows have among the chosen work."""
    if not keys:
        return [{}]
    rows = savings(trace, windows, unique(["cause", *keys, *(["operator"] if work.operators else [])]))
    rows = rows.filter(~pl.col("cause").is_in(["startup", "imbalance"]))
    if work.causes is not None:
        rows = rows.filter(pl.col("cause").is_in(work.causes))
    if work.operators is not None:
        rows = rows.filter(pl.col("operator").is_in(work.operators))
    if work.kernels is not None:
        rows = rows.filter(pl.col("cause").is_in(["kernel", "spill"]))
    if "cause" not in keys:
        rows = rows.filter(pl.col("cause") != "untraced")
    return rows.select(keys).unique(maintain_order=True).to_dicts()


def work_title(selection: Selection) -> str:
    """`kernels in Join`: the chosen work, in words."""
    causes = matching(CAUSES, selection.cause) if selection.cause else []
    what = " and ".join(CAUSES[cause].title[0].lower() + CAUSES[cause].title[1:] for cause in causes)
    if selection.kernel:
        what = f"the kernel {selection.kernel}"
    if selection.operator:
        return f"{what} in {selection.operator}" if what else f"all the work of {selection.operator}"
    return what or "all work"


def pass_name(trace: Trace, windows: pl.DataFrame) -> str:
    """What to call the time that a prediction is about."""
    if windows["query"].n_unique() > 1:
        return "one pass"
    return "an iteration" if trace.windows else "the work"


def gain_sentence(row: Row, what: str, subject: str) -> str:
    """`With kernels twice as fast, one pass would take 300 ms instead of 400 ms: 25% less.`"""
    condition = f"With {what} {speed_text(row['speedup'])}, {subject} would"
    if abs(row["saved_pct"]) < 0.05:
        return f"{condition} still take {time_text(row['before_ns'])}."
    change = f"{share_text(abs(row['saved_pct']) / 100)} {'less' if row['saved_ns'] > 0 else 'more'}"
    return f"{condition} take {time_text(row['after_ns'])} instead of {time_text(row['before_ns'])}: {change}."


def then_longest_text(row: Row) -> str | None:
    if row["then_longest"] is None:
        return None
    return f"{CAUSES[row['then_longest']].title} ({share_text(row['then_share'])})"


def replay_notes(trace: Trace, windows: pl.DataFrame) -> Iterator[Note]:
    """What bears on figures that come from the graph of some windows."""
    if len(replayed_windows(trace, windows)) < len(windows):
        yield Note("The run is large", "the critical path is that of each query's median iteration, scaled to its mean")
    if trace.domains[SHUFFLE_DOMAIN] and len(trace.processes) > 1 and trace.rank_operators["process"].n_unique() > 1:
        yield Note(
            "Waits between ranks are not recorded", "the critical path leaves them out, though these ranks may shuffle"
        )
    yield from unreadable_notes(trace, CALL_SUBJECTS, "The streams of the synchronises", "they are inferred")


def replay_error_notes(rows: Iterable[Row]) -> Iterator[Note]:
    """A note if any row of `gains` rests on a poor replay."""
    error = max((row["replay_error_pct"] or 0 for row in rows), key=abs)
    if abs(error) > REPLAY_ERROR_SHOWN:
        fact = f"With nothing changed, the replay is {error:+.0f}% off the recording"
        yield Note(fact, "the predictions may be as far off", urgent=True)


def whatif_blocks(
    trace: Trace, windows: pl.DataFrame, selection: Selection, table: Table, rows: pl.DataFrame
) -> Iterator[Block]:
    """A sentence for each speed-up of the chosen work, or else a table. `rows` are those of `gains`."""
    subject = pass_name(trace, windows)
    if not table.keys[:-1]:
        for row in (
            table.rows.select("speedup").join(rows.unique("speedup"), on="speedup", maintain_order="left").to_dicts()
        ):
            yield Lead(gain_sentence(row, work_title(selection), subject))
            if longest := then_longest_text(row):
                yield f"Longest on the critical path then: {longest}."
    else:
        best = ranked(rows.filter(speedup=rows["speedup"].first()), "saved_ns").row(0, named=True)
        chosen = selection._replace(**{key: best[key] for key in ("cause", "operator") if best.get(key)})
        if "query" in best:
            subject = queries_text([best["query"]])
        what = work_title(chosen) + (" outside operators" if best.get("operator", "") is None else "")
        yield Lead(gain_sentence(best, what, subject))
        yield ""
        limits = {tuple(row[key] for key in table.keys): then_longest_text(row) for row in rows.to_dicts()}
        speed = computed_cell("Faster", lambda row: f"{row['speedup']:g}x", "id", "speedup")
        longest_then = computed_cell(
            "Longest on the path then", lambda row: limits[tuple(row[key] for key in table.keys)]
        )
        before = ["before_ns"] if "query" in best else []
        yield table._replace(
            shown=[*table.keys[:-1], speed, *before, "after_ns", "saved_ns", "saved_pct", longest_then]
        )
    yield WHATIF_ASSUMPTIONS


def whatif_view(trace: Trace, selection: Selection, display: Display) -> Document:
    work = chosen_work(trace, selection)
    windows = trusted_windows(trace, selection)
    if not len(windows):
        raise CprError("no selected iteration finished on the GPU and was recorded whole; see `cpr info`")
    by = list(selection.by)
    if work == Change(1) and set(by) <= {"query"}:
        by.append("cause")
    names = work_rows(trace, windows, work, [key for key in by if key != "query"])
    parts = [{f"{key}s": [value] for key, value in row.items()} for row in names]
    changes = [work._replace(speedup=speedup, **part) for part in parts for speedup in selection.faster]
    keys = (*by, "speedup")
    notes = [*cold_notes(trace, selection, windows), *replay_notes(trace, windows)]
    if not changes:
        notes.append(Note("The selected iterations have none of that work"))
        return listing(Table(frame_of([], (*by, *GAIN_KEYS)), keys, GAIN_COLUMNS), display, notes)

    rows = gains(trace, windows, changes, ["query"] if "query" in by else [], asker="whatif")
    work_of_change = frame_of((row for row in names for _ in selection.faster), [key for key in by if key != "query"])
    rows = rows.with_columns(column.gather(rows["change"]) for column in work_of_change)
    group = [key for key in by if key != "query"]
    order = [-pl.max("saved_ns").over(by), *group] if group else []
    rows = rows.sort([*(["query"] if "query" in by else []), *order, "change"], maintain_order=True)
    is_lost = not can_predict(trace, windows)
    if is_lost:
        rows = rows.with_columns(pl.when(False).then(key).alias(key) for key in ("after_ns", "saved_ns", "saved_pct"))
    if lost := unique(
        measured_windows(trace, selection).join(windows, on="query", how="anti", nulls_equal=True)["query"]
    ):
        notes.append(Note(f"Left out, for the reasons above: {queries_text(lost)}"))
    if rows["is_merged"].any():
        notes.append(Note("There are very many kernels", "runs of them on one stream are replayed as one"))
    notes += replay_error_notes(rows.select("replay_error_pct").to_dicts())
    table = arranged(Table(rows.select(*by, *GAIN_KEYS), keys, GAIN_COLUMNS, default_limit=40), display)
    if is_lost:
        return Document(table, [Lead("There is no prediction, as not all of the GPU's work was recorded.")], notes)
    return Document(table, whatif_blocks(trace, windows, selection, table, rows), notes)


# ---- idle


def gaps_view(trace: Trace, selection: Selection, display: Display) -> Document:
    """The longest gaps, or the first in another order. Only a format that lists every gap has them all described."""
    notes = unreadable_notes(trace, CUDA_CALLS, "The CUDA calls", "the function that fills each gap is unknown")
    place = [*(WINDOW if trace.windows else ()), *(["device"] if len(trace.gpus) > 1 else [])]
    shown = (*place, "duration_ns", "open_ranges", "function", "next_kernel")
    table = Table(frame_of([], GAP_KEYS), (*WINDOW, "device", "start_ns"), default_limit=GAPS_SHOWN, shown=shown)
    order = sort_order(table, display.sort or "duration_ns")
    key = order.cell.column.key

    def listed_rows(gaps: pl.DataFrame) -> pl.DataFrame:
        selected = trace.windows.named(of_operators(trace.keep(gaps, selection), selection.operator))
        return in_order_of_key(selected, key, order.descending).select(GAP_KEYS)

    def all_rows() -> pl.DataFrame:
        gaps = named_gaps(trace, trace.keep(idle_gaps(trace), selection))
        return listed_rows(described_gaps(trace, of_operators(gaps, selection.operator), with_calls=not notes))

    if selection.operator is not None:
        return listing(table._replace(rows=all_rows()), display, notes)
    count = min(max(display.limit or 0, GAPS_SHOWN), 2**31)
    gaps = first_gaps(trace, key, order.descending, count=count, with_calls=not notes)
    matched = int(trace.keep(gaps, selection).unique("window")["in_window"].sum())
    table = table._replace(rows=listed_rows(gaps).head(count), matched=matched)
    if display.limit is None and len(table.rows) != matched:
        table = table._replace(all_rows=all_rows)
    return listing(table, display, notes)


def unowned_gaps_text(trace: Trace, selection: Selection) -> str:
    """What can be said of the selected gaps that no operator's work ended."""
    unowned = gap_sums(trace).filter(pl.col("operator").is_null())
    times = selected_totals(trace, selection, unowned, [], [sum_of("in_scan_ns"), sum_of("trailing_ns")])
    parts = {"had a scan open": times["in_scan_ns"].sum(), "ran to the end of an iteration": times["trailing_ns"].sum()}
    phrases = [f"{time_text(int(time))} {what}" for what, time in parts.items() if time]
    text = "A gap counts for the operator whose work ended it. Shuffles and kvikio's copies have no operator."
    return f"{text} Of the idle time with none, {' and '.join(phrases)}." if phrases else text


def idle_by_operator_view(trace: Trace, selection: Selection, display: Display, by: Sequence[str]) -> Document:
    rows = ranked(selected_totals(trace, selection, gap_sums(trace), by, GAP_MEASURES), "idle_ns")
    footer = []
    if len(rows):
        footer = [
            *scope_footer(trace, selection, by),
            unowned_gaps_text(trace, selection),
            "Many short gaps mean that launches cannot keep up; --gaps describes the long ones.",
        ]
    return listing(Table(rows, by, bar=["idle_pct"], default_limit=40), display, footer=footer)


def idle_view(trace: Trace, selection: Selection, display: Display) -> Document:
    if selection.gaps and (selection.by or selection.mean):
        raise UsageError("--gaps lists single gaps, and --by and --mean sum them; drop one")
    if selection.gaps:
        return gaps_view(trace, selection, display)
    if "operator" in selection.by or selection.operator:
        return idle_by_operator_view(trace, selection, display, selection.by or ["operator"])
    by = selection.by or (("query", "device") if selection.mean else (*WINDOW, "device"))
    rows = selected_totals(trace, selection, busy_times(trace), by, BUSY_MEASURES)
    return listing(Table(rows, by, bar=["busy_pct"]), display, footer=scope_footer(trace, selection, by))


# ---- timeline and sql


def only_window(trace: Trace, selection: Selection, window: Row) -> Selection:
    """A selection narrowed to one row of `Trace.select`."""
    if not trace.windows:
        return selection
    return selection._replace(query=(str(window["query"]),), iteration=(str(window["iteration"]),))


@remembered
def timeline_spans(trace: Trace, *, bounds: Bounds, with_memory: bool) -> pl.DataFrame:
    return window_spans(trace, bounds, with_memory=with_memory)


def timeline_view(trace: Trace, selection: Selection, display: Display) -> Document:
    windows = trace.select(selection)
    window = windows.sort("measured", "duration_ns", descending=True, maintain_order=True).row(0, named=True)
    title = window_name(window["query"], window["iteration"])
    about = only_window(trace, selection, window)
    notes = []
    if len(windows) > 1:
        which = "slowest warm" if window["warm"] else "slowest"
        fact = f"{title} is the {which} of {len(windows)} iterations"
        notes.append(Note(fact, remedy="Choose with --query and --iteration"))
    bounds = Bounds(window["start"], window["end"])
    spans = timeline_spans(trace, bounds=bounds, with_memory=has_memory_lanes(trace))

    def chart(shown_spans: pl.DataFrame) -> Iterator[Block]:
        if obstacle := trace.obstacle(CUDA_CALLS):
            yield Chart(title, *bounds, shown_spans)
            yield f"The critical path is not drawn: {obstacle}."
        else:
            yield Chart(title, *bounds, with_path(shown_spans, window_path(trace, window=window["window"])))

    if selection.path:
        path = window_path(trace, window=window["window"])
        hidden = ["start_ns"] if len(trace.processes) > 1 else ["start_ns", "process"]
        since_start = computed_cell("Start", lambda row: row["start_ns"] - bounds.start, "ns", "start_ns")
        shown: list[str | Cell] = [since_start, *(key for key in PATH_KEYS if path[key].count() and key not in hidden)]
        table = arranged(Table(path, ("start_ns",), shown=shown, default_limit=40), display)
        notes += replay_notes(trace, windows.filter(window=window["window"]))
        return Document(table, itertools.chain(chart(spans), ["", table]), notes, about=about)
    for_drawing = [Column(key, key, "text", "") for key in ("group", "nests")]
    table = arranged(Table(spans, ("lane", "process", "start_ns"), for_drawing), display)
    if len(table.rows) < len(spans):
        fact = f"--limit keeps {len(table.rows):,} of {len(spans):,} spans"
        notes.append(Note(fact, "a chart's lanes show too little"))
    data = table._replace(rows=table.rows.select(TIMELINE_KEYS), shown=())
    return Document(data, chart(table.rows), notes, about=about)


def sql_column(key: str, dtype: pl.DataType, computed: set[str]) -> Column:
    """How to show a column of an SQL result. Only one that comes straight from a table has a unit."""
    if not dtype.is_numeric():
        return Column(key, key, "bool" if dtype == pl.Boolean else "text", "")
    if key in computed or not any(key in kind.public.split() for kind in PUBLIC_KINDS.values()):
        return Column(key, key, "number", "")
    known = COLUMNS | {column.key: column for column in COPY_COLUMNS}
    return Column(key, key, known[key].unit, "")


def sql_table_notes(trace: Trace, selection: Selection) -> Iterator[Note]:
    """The caveats of the tables that a statement uses."""
    kinds = sql_kinds(selection.statement)
    if READS in kinds:
        yield from byte_notes(trace, selection)
    if any(kind.anchor for kind in kinds):
        yield from gpu_notes(trace, selection, "its tables are empty")
    if ALLOCATIONS in kinds and not trace.recorded(ALLOCATIONS):
        yield Note("No allocations were recorded", remedy="Record with `nsys profile --cuda-memory-usage=true`")


def sql_view(trace: Trace, selection: Selection, display: Display) -> Document:
    rows = sql_rows(trace, selection)
    computed = computed_names(selection.statement)
    custom = [sql_column(key, dtype, computed) for key, dtype in rows.schema.items()]
    return listing(Table(rows, (), custom, default_limit=100), display)


# ---- info and clean

INFO_KEYS = keys_of("section name value")


class Fact(NamedTuple):
    section: str
    name: str
    value: object
    unit: str = "text"  # to show it in


def without_unit(name: str, unit: str) -> str:
    """A key in words, less the unit that its value is shown with: `kernel_time_ns` is `kernel time`."""
    return name.removesuffix(f"_{unit}").replace("_", " ") if name.endswith(f"_{unit}") else name


def sectioned_list(rows: pl.DataFrame, name: Callable[[Row], str], value: Callable[[Row], str]) -> Table:
    """Rows with the INFO_KEYS, as a list of names and values under the heading of each section."""
    shown = [computed_cell("", name), computed_cell("", value, key="value")]
    table = Table(rows, ("section", "name"), shown=shown)
    return table._replace(heading=lambda row: row["section"], margin=lambda _: Margin("  "))


def fact_table(facts: Sequence[Fact]) -> Table:
    units = {(fact.section, fact.name): fact.unit for fact in facts}
    return sectioned_list(
        frame_of((fact._asdict() | {"value": mixed(fact.value)} for fact in facts), INFO_KEYS),
        name=lambda row: without_unit(row["name"], units[row["section"], row["name"]]),
        value=lambda row: human(unmixed(row["value"]), units[row["section"], row["name"]]),
    )


def report_facts(trace: Trace) -> Iterator[Fact]:
    yield Fact("run", "duration_ns", trace.bounds.duration, "ns")
    for report in trace.reports:
        yield Fact("exporter", report.name, report.facts.exporter)
    for report in trace.reports:
        origin = f" in {report.name}" if len(trace.reports) > 1 else ""
        for process in report.facts.processes:
            number_in_run = report.process_numbers[process.number]
            yield Fact("processes", str(number_in_run), f"{process.command or 'unnamed'}{origin}")
    for number, gpu in trace.gpus.items():
        yield Fact("gpus", str(number), gpu.name)
    for name, count in sorted(trace.domains.items()):
        yield Fact("domains", name, count, "count")


def event_facts(trace: Trace, selection: Selection) -> Iterator[Fact]:
    windows = trace.select(selection).drop_nulls("query")
    for query, iterations in grouped(windows, ["query"], iterations=pl.col("iteration")).rows():
        yield Fact("queries", f"query {query}", f"iterations {listed(iterations)}")
    for name in trace.first_report.facts.counts:
        was_recorded = any(facts.has_nvtx for facts in trace.facts) if name == "ranges" else trace.has_cuda
        yield Fact("events", name, sum(facts.counts[name] for facts in trace.facts) if was_recorded else None, "count")
    attributed = 100 * attributed_ns(trace) / trace.kernel_ns if trace.kernel_ns and not domain_trouble(trace) else None
    yield Fact("attribution", "kernel_time_ns", trace.kernel_ns if trace.has_cuda else None, "ns")
    yield Fact("attribution", "attributed_pct", attributed, "pct")
    yield Fact("attribution", "ranges_outside_windows", stray_totals(trace)["count"].sum(), "count")


def trouble_facts(trace: Trace) -> Iterator[Fact]:
    """nsys's own warnings, each with the processes that it is about, and the ranges that were left open."""
    pids: dict[str, list[int | None]] = defaultdict(list)
    for facts in trace.facts:
        for warning in facts.warnings:
            pids[warning.text].append(warning.pid)
    for number, text in enumerate(pids, 1):
        processes = unique(filter(None, pids[text]))
        yield Fact("nsys warnings", str(number), f"{text} (process {listed(processes)})" if processes else text)
    left_open = Counter(trace.landmarks.filter("unclosed").sort("start").select("label", "process").rows())
    for (label, process), count in itertools.islice(left_open.items(), 50):
        yield Fact("open at the end", label, f"{counted(count, 'range')} in process {process}")


def info_view(trace: Trace, selection: Selection, display: Display) -> Document:
    notes = []
    if any(facts.has_callbacks for facts in trace.facts):
        notes.append(Note("kvikio's callback ranges are never read", "they are not counted"))
    rows = [*report_facts(trace), *event_facts(trace, selection), *trouble_facts(trace)]
    return listing(fact_table(rows), display, notes)


def clean_view(removed: Sequence[Row], _selection: Selection, display: Display) -> Document:
    notes = [] if removed else [Note("There was no cache to remove")]
    return listing(Table(frame_of(removed, ("path", "bytes")), ["path"]), display, notes)


# ---- compare: the verdicts, and what explains them

COMPARE_KEYS = keys_of(
    "query base_ns new_ns change_pct low_pct high_pct base_n new_n verdict top_operator base_spikes new_spikes "
    "base_spilled_bytes new_spilled_bytes strategy_change description"
)
MOVED_VERDICTS = ("slower", "faster", "unclear")
GATE_SLOWER = 3  # exit statuses
GATE_UNKNOWN = 4


class Side:
    """One of the two runs of a comparison."""

    def __init__(self, title: str, run: Run, selection: Selection) -> None:
        self.title = title
        self.run = run
        self.selection = selection

    @cached_property
    def traces(self) -> Traces | None:
        logged = self.run.logged
        return logged.file.traces(logged.numbers) if logged and logged.has_traces else None

    @cached_property
    def reads_and_idle_times(self) -> dict[Query, Row]:
        return reads_and_idle_times(self.run.trace, self.selection) if self.run.trace else {}

    def costs(self, by: Sequence[str]) -> Costs | None:
        if self.run.trace:
            return recorded_costs(self.run.trace, self.selection, by)
        return logged_costs(self.run, self.traces) if self.traces else None

    def figures(self, query: Query, kept: Sequence[float], *, with_cold: bool) -> Row:
        """Its half of a row of `compare`. With no sample it may give the cold time, on which no verdict rests."""
        times = self.run.times(query)
        cold = [record for record in self.run.iterations.get(query, ()) if record.duration_ns and with_cold]
        shown = kept or times or [record.duration_ns or 0 for record in cold]
        prefix = self.title.lower()
        return {
            f"{prefix}_ns": geometric_mean(shown) if shown else None,
            f"{prefix}_n": 0 if query in self.run.run_once and len(times) == 1 else len(times),
            f"{prefix}_spikes": len(times) - len(kept) if kept else 0,
            f"{prefix}_spilled_bytes": mean_spill(self.run.samples.get(query) or cold),
        }


class TwoRuns(NamedTuple):
    """The runs that `compare` takes, and the others in their results files."""

    base: Run
    new: Run
    base_choices: Sequence[Run] = ()  # all that BASE was chosen from
    new_choices: Sequence[Run] = ()
    earlier: Sequence[Run] = ()  # the runs before NEW in either file

    def of_other_work(self) -> Iterator[TwoRuns]:
        """If both files have several kinds of work, the last two runs of each kind that both have, other than NEW's."""
        base_kinds = by_work(self.base_choices)
        for kind in by_work(self.new_choices) if len(base_kinds) > 1 else ():
            base = last_of_work(self.base_choices, kind.runs[-1])
            if base and kind.runs[-1] is not self.new:
                yield TwoRuns(base, kind.runs[-1], earlier=self.earlier)


def last_of_work(runs: Sequence[Run], like: Run) -> Run | None:
    """The last of some runs that did the same work as another."""
    return next((run for run in reversed(runs) if not work_differences(run.setup, like.setup)), None)


class Comparison:
    """Two runs, their verdicts, and what moved in them."""

    def __init__(self, runs: TwoRuns, selection: Selection) -> None:
        base = runs.base
        new = runs.new
        self.runs = runs
        self.with_cold = not selection.warm
        self.descriptions = {**new.descriptions, **base.descriptions}
        self.selection = selection._replace(warm=False)  # it takes the warm iterations anyway, and must see the others
        self.base = Side("BASE", base, self.selection)
        self.new = Side("NEW", new, self.selection)
        self.sides = (self.base, self.new)
        self.history = [run for run in runs.earlier if run is not new and not work_differences(run.setup, new.setup)]
        self.measured_drift = None
        if selection.drift is None and len(self.history) >= 2 * SHORTEST_STRETCH:
            self.measured_drift = measured_drift(self.history, queries_in(self.history))
        self.drift = max(self.measured_drift or 0, USUAL_DRIFT) if selection.drift is None else selection.drift
        self.judgements = judge_runs(base, new, self.selection, self.drift)
        self.suite = None  # a query that failed leaves no whole suite
        if not self.queries_judged("failed"):
            self.suite = judge_suite(self.judgements.values(), selection.threshold)
        self.differences = setup_differences(base.setup, new.setup)
        self.different_work = [] if selection.ignore_setup else work_differences(base.setup, new.setup)
        self.unmatched = unmatched_notes("query", selection.query, list(self.judgements))
        self.traces = [run.trace for run in (base, new) if run.trace]

    @cached_property
    def other_work(self) -> list[Comparison]:
        """A comparison for each other kind of work in the two files that has a selected query."""
        pairs = self.runs.of_other_work()
        selected = [runs for runs in pairs if picked(self.selection.query, queries_in([runs.base, runs.new]))]
        return [Comparison(runs, self.selection) for runs in selected]

    def queries_judged(self, *verdicts: str) -> list[Query]:
        return [query for query, judged in self.judgements.items() if judged.verdict in verdicts]

    def can_break_down(self, by: Sequence[str]) -> bool:
        """Whether the runs have what `--by` needs. Two reports do; two logged runs with traces do for operators."""
        if len(self.traces) == len(self.sides):
            return True
        both_have_traces = all(side.run.logged and side.run.logged.has_traces for side in self.sides)
        return both_have_traces and list(by) == ["operator"]

    def obstacles(self, by: Sequence[str]) -> Iterator[Note]:
        """A note for each reason why the runs cannot be compared by some dimensions: one did not record them."""
        for side, other_side in itertools.permutations(self.sides):
            trace = side.run.trace
            other = other_side.run.trace
            if not (trace and other):
                continue
            if not trace.has_cuda and ("kernel" in by or ("cause" in by and other.has_cuda)):
                what = "kernels" if "kernel" in by else "causes"
                yield Note(f"{side.title} has no CUDA activity", f"{what} cannot be compared")
            elif "cause" in by and other.domains[GIL_DOMAIN] and not trace.domains[GIL_DOMAIN]:
                yield Note(f"Only {side.title} was recorded without --trace=python-gil", "causes cannot be compared")
            elif "kernel" not in by and "cause" not in by and (trouble := domain_trouble(trace)):
                yield trouble._replace(effect="operators cannot be compared")

    def costs(self, by: Sequence[str]) -> list[Costs]:
        """The `Costs` of the base and of the new run, or none if the two cannot be compared by these dimensions."""
        if not self.can_break_down(by) or any(self.obstacles(by)):
            return []
        return [costs for side in self.sides if (costs := side.costs(by))]

    def changes(self, by: Sequence[str]) -> pl.DataFrame:
        """The `cost_changes` of the selected queries."""
        if not (costs := self.costs(by)):
            return frame_of([], ("query", *by, *MOVED_KEYS, *WALL_KEYS))
        base, new = costs
        rows = cost_changes(base, new, by)
        if "operator" in by:
            rows = of_operators(rows, self.selection.operator)
        return rows.filter(pl.Series([query in self.judgements for query in rows["query"]], dtype=pl.Boolean))

    def changes_by_query(self, key: str) -> dict[Query, list[Row]]:
        return self.changes([key]).rows_by_key("query", named=True)

    @cached_property
    def operator_changes(self) -> dict[Query, list[Row]]:
        return self.changes_by_query("operator")

    @cached_property
    def cause_changes(self) -> dict[Query, list[Row]]:
        """For each query, the `cost_changes` of its causes. Only people see them, as they need the CUDA calls."""
        return {} if any(trace.obstacle(CUDA_CALLS) for trace in self.traces) else self.changes_by_query("cause")

    @cached_property
    def strategy_changes(self) -> dict[Query, list[str]]:
        if self.traces or not self.can_break_down(["operator"]) or not (self.base.traces and self.new.traces):
            return {}
        return strategy_changes(self.base.traces, self.new.traces)

    @cached_property
    def rows(self) -> list[Row]:
        """A row with the COMPARE_KEYS for each query."""
        rows = []
        for query, judged in self.judgements.items():
            row: Row = {"query": query, "verdict": judged.verdict, "description": self.descriptions.get(query)}
            row |= self.base.figures(query, judged.base, with_cold=self.with_cold)
            row |= self.new.figures(query, judged.new, with_cold=self.with_cold)
            if judged.change is None and row["base_ns"] and row["new_ns"] and judged.verdict != "failed":
                judged = judged._replace(change=math.log(row["new_ns"] / row["base_ns"]))
            operators = moved_with(self.operator_changes.get(query, []), judged.change or 0)
            row["top_operator"] = next((change["operator"] for change in operators), None)
            row["strategy_change"] = "; ".join(self.strategy_changes.get(query, ())) or None
            rows.append(dict.fromkeys(COMPARE_KEYS) | row | judged.interval())
        return rows

    def largest_change(self) -> Row | None:
        """The row of the query that got slower by most, or else of the one that got faster by most."""
        moved = [row for row in self.rows if row["verdict"] in ("slower", "faster")]
        return max(moved, key=lambda row: (row["verdict"] == "slower", abs(row["change_pct"])), default=None)


def moved_with(changes: Iterable[Row], direction: float) -> list[Row]:
    """Of some `cost_changes`, those that go the same way as a query's change."""
    return [change for change in changes if change["change_ns"] * direction > 0]


def times_text(change: Row) -> str:
    return from_to(change["base_ns"], change["new_ns"], "ns")


def calls_text(change: Row) -> str:
    return " -> ".join(unique(human(change[key], "number") for key in ("base_count", "new_count")))


def operator_lines(changes: Sequence[Row]) -> Iterator[str]:
    """A line for each of the few operators that moved most."""
    largest = max((abs(change["change_ns"]) for change in changes), default=0)
    for change in changes[:3]:
        if largest and abs(change["change_ns"]) >= NEGLIGIBLE * largest:
            how = change["status"] or human(change["change_pct"], "change")
            line = f"{change['operator']}: {times_text(change)} of host time ({how})"
            yield line if change["base_count"] == change["new_count"] else f"{line}, calls {calls_text(change)}"


def strategy_and_spill_lines(comparison: Comparison, row: Row) -> list[str]:
    """What a query now does differently, whether or not that moved its time."""
    lines = list(comparison.strategy_changes.get(row["query"], ()))
    before = row["base_spilled_bytes"]
    after = row["new_spilled_bytes"]
    if before is not None and after is not None and abs(after - before) > NEGLIGIBLE * before:
        lines.append(f"{'spills' if before else 'new spills'}: {from_to(before, after, 'bytes')}")
    return lines


def explanation(comparison: Comparison, row: Row) -> list[str]:
    """The lines under a query of `compare`."""
    query = row["query"]
    lines = strategy_and_spill_lines(comparison, row)
    if row["description"]:
        lines.insert(0, short_description(row["description"]))
    if row["verdict"] not in MOVED_VERDICTS:
        return lines
    for change in moved_with(comparison.cause_changes.get(query, []), row["change_pct"])[:1]:
        lines.append(f"leading cause: {CAUSES[change['cause']].title}, {times_text(change)}")
    operators = comparison.operator_changes.get(query, [])
    lines += operator_lines(moved_with(operators, row["change_pct"]) or operators)
    for title, key, unit in (("bytes read", "bytes_read", "bytes"), ("GPU idle", "idle_ns", "ns")):
        before, after = (side.reads_and_idle_times.get(query, {}).get(key) for side in comparison.sides)
        if before is not None and after is not None and abs(after - before) > 0.01 * before:
            lines.append(f"{title}: {from_to(before, after, unit)}")
    return lines


# ---- compare: the gate
# It passes only on evidence. Each function here looks for one thing that must be shown, and yields a phrase for each
# way in which it is not: what was seen, and what to do.


def is_another_recording(comparison: Comparison) -> Iterator[str]:
    if is_same_recording(comparison.base.run, comparison.new.run):
        yield "BASE and NEW are the same recording, so record NEW again"


def did_the_same_work(comparison: Comparison) -> Iterator[str]:
    if comparison.different_work:
        yield f"the runs did different work ({listed(comparison.different_work)}); --ignore-setup compares them anyway"
    runs = comparison.runs
    base_kinds = by_work(runs.base_choices)
    if len(by_work(runs.new_choices)) > 1:
        for kind, title in zip(base_kinds, work_titles(base_kinds), strict=True):
            if len(base_kinds) > 1 and not last_of_work(runs.new_choices, kind.runs[-1]):
                yield f"NEW has no run with {title}, so run that, or name the runs as FILE:LINE"


def is_the_latest_run(comparison: Comparison) -> Iterator[str]:
    new = comparison.new.run
    judged = [other.new.run for other in comparison.other_work]
    for run in comparison.runs.new_choices:
        newest_judged = last_of_work([new, *judged], run) or new
        if run.started and newest_judged.started and run.started > newest_judged.started:
            yield f"{run.title} is more recent than {newest_judged.title}, so name BASE and NEW as FILE:LINE"
            return


def has_every_verdict(comparison: Comparison) -> Iterator[str]:
    unknown = comparison.queries_judged("unknown")
    if mended := mended_queries(comparison):
        yield f"{queries_text(mended)} failed in BASE, so take a BASE in which it ran"
    if unknown == [None]:
        yield "there are no iterations, so mark some, or choose them with --window"
    elif few := [query for query in unknown if query not in mended]:
        remedy = "record the script 3 times into a folder for each side" if comparison.descriptions else "record more"
        yield f"{queries_text(few)} had too few warm iterations, so {remedy}"
    if missing := [query for query in comparison.judgements if query not in comparison.new.run.iterations]:
        yield f"NEW lacks {queries_text(missing)}, so run it, or leave it out with --query"
    if comparison.unmatched:
        yield "--query names a query that neither run has, so correct it"
    if len(comparison.queries_judged("missing")) == len(comparison.judgements):
        yield "the runs have no query in common"


def ran_to_the_end(comparison: Comparison) -> Iterator[str]:
    """A query that hangs may leave no open range. It then has fewer iterations than the others, which it had not."""
    base = comparison.base.run.iterations
    new = comparison.new.run.iterations
    most_in_base = max(map(len, base.values()), default=0)
    most_in_new = max(map(len, new.values()), default=0)

    def is_unfinished(query: Query) -> bool:
        has_fewer = len(new[query]) < most_in_new and len(new[query]) < len(base[query]) == most_in_base
        return has_fewer or any(record.duration_ns is None for record in new[query])

    if unfinished := list(filter(is_unfinished, comparison.queries_judged("~", *MOVED_VERDICTS))):
        yield f"NEW was cut short in {queries_text(unfinished)}, or ran it on the CPU, so find out why"


def has_no_large_estimate(comparison: Comparison) -> Iterator[str]:
    limit = 3 * comparison.selection.threshold
    unclear = {query: comparison.judgements[query].change or 0 for query in comparison.queries_judged("unclear")}
    if large := [query for query, change in unclear.items() if math.expm1(change) > limit]:
        yield f"{queries_text(large)} may be over {100 * limit:g}% slower, so record more iterations"
    suite = comparison.suite
    if suite and suite.verdict == "unclear" and (suite.change or 0) > 0:
        yield f"the suite as a whole may be {as_percent(suite.change or 0):.0f}% slower, so record it again"


def has_steady_iterations(comparison: Comparison) -> Iterator[str]:
    def differ_twofold(durations: Sequence[float]) -> bool:
        return bool(durations) and max(durations) >= 2 * min(durations)

    judgements = comparison.judgements.items()
    if unsteady := [query for query, judged in judgements if differ_twofold(judged.base) or differ_twofold(judged.new)]:
        yield f"the warm iterations of {queries_text(unsteady)} differ twofold, so record more, on a quiet machine"


def has_no_more_spikes(comparison: Comparison) -> Iterator[str]:
    rows = [row for row in comparison.rows if row["low_pct"] is not None]
    if not rows:
        return
    before, after, base_n, new_n = (
        sum(row[key] for row in rows) for key in ("base_spikes", "new_spikes", "base_n", "new_n")
    )
    is_clear = sign_test(after, before + after, chance=new_n / (base_n + new_n)) < SPIKE_ALPHA
    # A few queries are too few for that test, even if each has a spike.
    is_in_every_query = len(rows) > 1 and before < len(rows) / 2 and all(row["new_spikes"] for row in rows)
    if is_clear or is_in_every_query:
        yield f"NEW has {after} very slow iterations and BASE has {before}, so see if they recur"


def can_tell_collects_apart(comparison: Comparison) -> Iterator[str]:
    """Different queries can look alike. Pooled, they hide each other's changes, as noise or as spikes."""
    unnamed = set()
    for trace in comparison.traces:
        unnamed |= set(trace.windows.distinct.filter(is_named=False)["query"])
        if at_once := picked(comparison.selection.query, trace.windows.overlapping.filter(is_named=False)["query"]):
            yield f"the collects of {queries_text(at_once)} run at the same time, so {LABEL_THE_COLLECTS}"

    def has_odd_warm_up(query: Query) -> bool:
        """Whether what was left out as the warm-up may be a query of its own: it is half of all, or got far slower."""
        before, after = (
            [record.duration_ns or 0 for record in side.run.iterations[query] if record not in side.run.samples[query]]
            for side in comparison.sides
        )
        is_half = len(after) >= len(comparison.new.run.samples[query]) and comparison.selection.warmup == 1
        return is_half or bool(before and after and min(after) > 2 * max(before))

    def may_be_several(query: Query) -> bool:
        judged = comparison.judgements[query]
        before, after = (side.run.times(query) for side in comparison.sides)
        in_turn = zip(before, after, strict=False)
        share_a_spike = any(one not in judged.base and other not in judged.new for one, other in in_turn)
        may_be_slower = judged.verdict == "unclear" and (judged.change or 0) > 0
        return share_a_spike or may_be_slower or has_a_pattern(before) or has_a_pattern(after) or has_odd_warm_up(query)

    judged_queries = comparison.queries_judged("~", *MOVED_VERDICTS)
    if doubtful := [query for query in judged_queries if query in unnamed and may_be_several(query)]:
        yield f"the collects of {queries_text(doubtful)} vary as different queries would, so {LABEL_THE_COLLECTS}"


GATE_CONDITIONS = (
    is_another_recording,
    did_the_same_work,
    is_the_latest_run,
    has_every_verdict,
    can_tell_collects_apart,
    ran_to_the_end,
    has_no_large_estimate,
    has_steady_iterations,
    has_no_more_spikes,
)


def slow_downs(comparison: Comparison) -> Iterator[str]:
    if comparison.different_work:
        return  # more work takes longer
    if slower := comparison.queries_judged("slower"):
        yield f"{queries_text(slower)} got slower"
    elif comparison.suite and comparison.suite.verdict == "slower":
        yield "the suite as a whole got slower"


def failure_phrases(comparison: Comparison) -> Iterator[str]:
    """`query 3 failed in NEW (MemoryError)`, for each class of exception."""
    by_exception = defaultdict(list)
    for query in comparison.queries_judged("failed"):
        by_exception[comparison.new.run.failed[query]].append(query)
    for exception, queries in by_exception.items():
        yield f"{queries_text(queries)} failed in NEW" + (f" ({exception})" if exception else "")


def mended_queries(comparison: Comparison) -> list[Query]:
    """The queries that failed in BASE, and that NEW ran."""
    new = comparison.new.run
    return [
        query
        for query in comparison.queries_judged("unknown")
        if query in comparison.base.run.failed and query in new.samples
    ]


def gate_on(comparison: Comparison) -> tuple[int, str]:
    """The gate's exit status, and a sentence that says why. It covers every kind of work that both sides have."""

    def phrases(*finders: Callable[[Comparison], Iterator[str]]) -> list[str]:
        found = [phrase for finder in finders for phrase in finder(comparison)]
        for other in comparison.other_work:
            found += [f"in {other.new.run.name}, {phrase}" for finder in finders for phrase in finder(other)]
        return found

    if phrases(slow_downs):
        return GATE_SLOWER, f"The gate failed: {'; '.join(phrases(failure_phrases, slow_downs))}."
    if doubts := phrases(failure_phrases, *GATE_CONDITIONS):
        return GATE_UNKNOWN, f"The gate cannot tell: {'; '.join(doubts)}."
    return 0, f"The gate passed, with {len(comparison.queries_judged('unclear'))} unclear."


# ---- compare: in words


def side_notes(comparison: Comparison, side: Side) -> Iterator[Note]:
    """What one of the two runs lacks, or cannot show."""
    queries = [query for query in comparison.judgements if query is not None]
    if absent := [query for query in queries if query not in side.run.iterations]:
        yield Note(f"Missing from {side.title}: {queries_text(absent)}")
    trace = side.run.trace
    if trace is None:
        if failed := [query for query in queries if query in side.run.failed]:
            yield Note(f"Iterations of {queries_text(failed)} failed", "they are ignored", run=side.title)
        return
    selection = comparison.selection
    if len(cut_short := trace.select(selection).filter("unclosed")):
        yield Note(f"{side.title} was cut short in {windows_text(trace, cut_short)}", "that iteration is ignored")
    notes = [note for caveat in (window_notes, missing_work_notes, window_doubts) for note in caveat(trace, selection)]
    for note in (*run_notes(trace), *notes):
        yield note._replace(run=side.title)


def iteration_notes(comparison: Comparison) -> Iterator[Note]:
    """Notes on the queries with too few iterations, with new spikes or with an unclear change, and what would help."""
    warmup = comparison.selection.warmup
    if few := [query for query in comparison.queries_judged("unknown") if query not in mended_queries(comparison)]:
        fact = f"Too few iterations to judge {counted(len(few), 'query', 'queries')}: a verdict needs 2 warm ones a run"
        remedy = f"Record at least {warmup + 2} iterations, and better {warmup + 5}"
        if comparison.descriptions:
            remedy = "Record the script 3 times into a folder for each side, and compare the folders"
            remedy += f". If one query stands for different collects, {LABEL_THE_COLLECTS}"
        yield Note(f"{fact}. A run with none shows its cold time", remedy=remedy)
    if spiky := [row["query"] for row in comparison.rows if row["new_spikes"] > row["base_spikes"]]:
        fact = f"NEW has more spikes than BASE in {queries_text(spiky)}"
        yield Note(f"{fact}. Such slow iterations are ignored, but could be the change")
    for query in comparison.queries_judged("unclear")[:MANY_QUERIES]:
        judged = comparison.judgements[query]
        if judged.noise and judged.change:
            remedy = "At this --drift, more iterations will not tell"
            if enough := judged.noise.iterations_to_show(judged.change):
                remedy = f"About {enough} warm iterations in each run would tell"
            yield Note(f"Query {query} is unclear: its change is within the noise", remedy=remedy)


def comparison_notes(comparison: Comparison, by: Sequence[str]) -> Iterator[Note]:
    base = comparison.base.run
    new = comparison.new.run
    if comparison.different_work:
        fact = f"The runs did different work ({listed(comparison.different_work)})"
        yield Note(fact, "the verdicts do not say whether the code got better or worse")
    if gpus := [difference for difference in comparison.differences if difference.name.startswith("gpu")]:
        yield Note(f"The GPUs differ ({listed(gpus)})", "they could explain a change")
    if base.trace and new.trace and len(base.trace.processes) != len(new.trace.processes):
        counts = f"{len(base.trace.processes)} in BASE, {len(new.trace.processes)} in NEW"
        yield Note(f"The number of processes differs: {counts}")
    if is_same_recording(base, new):
        yield Note("BASE and NEW are the same recording")
    for side in comparison.sides:
        yield from side_notes(comparison, side)
    if any(share_between_windows(trace) > 0.5 for trace in comparison.traces):
        times = [f"{between_text(side.run.trace)} of {side.title}" for side in comparison.sides if side.run.trace]
        fact = f"Time between the iterations is not compared: {', and '.join(times)}"
        yield Note(f"{fact}. Work may only have moved there", urgent=not comparison.descriptions)
    yield from (Note(capitalised(phrase)) for phrase in can_tell_collects_apart(comparison))
    if any(trace.is_whole_capture for trace in comparison.traces):
        yield Note("Start-up and shut-down are left out: times run from the first operator or GPU work to the last")
    if "setup" in by and comparison.traces:
        yield UNSEEN_OPTIONS
    if "cause" in by and base.trace and not any(trace.has_cuda for trace in comparison.traces):
        yield from gpu_notes(base.trace, comparison.selection, "waiting for the GPU cannot be told from host work")
    for other in comparison.other_work:
        fact = f"The rows leave out {other.new.run.name} ({work_text(other.new.run.setup.work)})"
        yield Note(fact, remedy=f"Against {other.base.run.name}: {headline(other).removesuffix('.')}")
    runs = comparison.runs
    if runs.base_choices and not comparison.other_work:
        for side, choices in zip(comparison.sides, (runs.base_choices, runs.new_choices), strict=True):
            if len(by_work(choices)) > 1:
                yield Note(f"{side.title}'s file has runs of other work too, which are not judged")
    yield from comparison.unmatched
    yield from operator_notes(comparison.selection, *comparison.traces)
    yield from comparison.obstacles(by)
    yield from iteration_notes(comparison)


def moved_text(rows: Sequence[Row], verdict: str) -> Iterator[str]:
    """A sentence on the queries that are slower, or on those that are faster, the largest change first."""
    moved = sorted((row for row in rows if row["verdict"] == verdict), key=lambda row: -abs(row["change_pct"]))
    if len(moved) == 1:
        (row,) = moved
        what = f" [{short_description(row['description'])}]" if row["description"] else ""
        yield f"Query {row['query']}{what} is {abs(row['change_pct']):.0f}% {verdict} ({times_text(row)})."
    elif moved:
        changes = [f"{row['query']} ({row['change_pct']:+.0f}%)" for row in moved]
        yield f"{len(moved)} queries are {verdict}: {listed(changes, 6)}."


def suite_text(comparison: Comparison) -> Iterator[str]:
    """A sentence on the suite as a whole, if that moved."""
    suite = comparison.suite
    if suite and suite.change and suite.verdict in MOVED_VERDICTS:
        how = f"{abs(as_percent(suite.change)):.0f}% {'slower' if suite.change > 0 else 'faster'}"
        yield f"The suite as a whole {'may be' if suite.verdict == 'unclear' else 'is'} {how}."


def headline(comparison: Comparison) -> str:
    """The news of a comparison, in a few sentences. A failure comes first."""
    failures = [f"{capitalised(phrase)}." for phrase in failure_phrases(comparison)]
    if comparison.different_work:
        differences = listed(comparison.different_work)
        return " ".join(
            [*failures, f"The runs did different work, so neither is a baseline for the other: {differences}."]
        )
    sentences = [
        *moved_text(comparison.rows, "slower"),
        *moved_text(comparison.rows, "faster"),
        *suite_text(comparison),
    ]
    mended = mended_queries(comparison)
    others = {
        f"failed in BASE, and now {'runs' if len(mended) == 1 else 'run'}": mended,
        "moved, which may be only noise": comparison.queries_judged("unclear"),
        "cannot be judged": [query for query in comparison.queries_judged("unknown") if query not in mended],
        "ran on one side only": comparison.queries_judged("missing"),
    }
    if not sentences and comparison.queries_judged("~") and not comparison.queries_judged("unclear"):
        which = "No judged query" if failures or any(others.values()) else "No query"
        sentences.append(f"{which} changed by more than {100 * comparison.selection.threshold:g}%.")
    for what, queries in others.items():
        if queries:
            sentences.append(f"{capitalised(queries_text(queries))} {what}.")
    return " ".join([*failures, *sentences])


def work_text(work: Mapping[str, Value]) -> str:
    """`pdsh, scale factor 100, spmd, 8 workers`."""
    phrases = {"scale_factor": "scale factor {}", "n_workers": "workers: {}", "io_mode": "{} I/O"}
    return ", ".join(phrases.get(name, "{}").format(value) for name, value in work.items())


def shared_setup_text(comparison: Comparison) -> str:
    """The main parts of the set-up that both runs record alike: the work, the GPU and the versions."""
    changed = {difference.name for difference in comparison.differences}
    base = comparison.base.run.setup
    new = comparison.new.run.setup

    def unchanged(before: Mapping[str, Value], after: Mapping[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in before.items() if name in after and name not in changed}

    work = work_text(unchanged(base.work, new.work))
    gpu = str(unchanged(base.platform, new.platform).get("gpu", ""))
    versions = [f"{library} {version}" for library, version in unchanged(base.versions, new.versions).items()]
    return "; ".join(filter(None, [work, gpu, ", ".join(versions)]))


def setup_lines(comparison: Comparison, *, with_differences: bool = True) -> Iterator[str]:
    yield f"BASE is {comparison.base.run.title}, and NEW is {comparison.new.run.title}."
    if with_differences and comparison.differences:
        yield f"Changed: {listed(comparison.differences)}."
    if shared := shared_setup_text(comparison):
        yield f"Set-up: {shared}."
    if comparison.measured_drift == comparison.drift:
        yield f"In the {len(comparison.history)} earlier runs, identical ones differ by about {comparison.drift:.1%}."


def totals_lines(comparison: Comparison) -> Iterator[str]:
    rows = [row for row in comparison.rows if row["change_pct"] is not None]
    if len(rows) > 1:
        before = sum(row["base_ns"] for row in rows)
        after = sum(row["new_ns"] for row in rows)
        mean = as_percent(log_mean([row["new_ns"] / row["base_ns"] for row in rows]))
        yield (
            f"One pass of {len(rows)} queries: {from_to(before, after, 'ns')} ({100 * (after / before - 1):+.1f}%). "
            f"Geometric mean of their changes: {mean:+.1f}%."
        )
    threshold = f"{100 * comparison.selection.threshold:g}%"
    yield f"Times are geometric means of the warm iterations. ~ is a change of under {threshold}."


def likely_range(row: Row) -> str | None:
    return None if row["low_pct"] is None else f"{row['low_pct']:+.1f} to {row['high_pct']:+.1f}%"


def verdict_table(comparison: Comparison) -> Table:
    def is_unchanged(row: Row) -> bool:
        return row["verdict"] == "~" and not strategy_and_spill_lines(comparison, row)

    table = Table(
        frame_of(comparison.rows, COMPARE_KEYS),
        ["query"],
        shown=[
            "query",
            "base_ns",
            "new_ns",
            "change_pct",
            computed_cell("Likely range", likely_range, "id"),
            "verdict",
        ],
        details=partial(explanation, comparison),
        brief=True,
        fold=Fold("unchanged", is_unchanged),
    )
    if not comparison.descriptions or len(table.rows) <= MANY_QUERIES:
        return table
    most_moved = table.rows.sort(pl.col("verdict") == "~", -pl.col("change_pct").abs())
    return table._replace(digest=table._replace(rows=most_moved, default_limit=MANY_QUERIES))


def setup_cell(title: str, key: str) -> Cell:
    """A mixed column of a set-up, as its values are written in a variable."""
    return computed_cell(title, lambda row: row[key] and value_text(unmixed(row[key])), "id", key)


def setup_table(comparison: Comparison) -> Table:
    rows = [{"name": name, "base": mixed(base), "new": mixed(new)} for name, base, new in comparison.differences]
    shown: list[str | Cell] = ["name", setup_cell("Base", "base"), setup_cell("New", "new")]
    return Table(frame_of(rows, ("name", "base", "new")), ["name"], shown=shown)


def change_cell(key: str) -> Cell:
    return computed_cell("Change", lambda row: row["status"] or human(row[key], "change"), "id")


def operator_verdicts(comparison: Comparison, rows: pl.DataFrame) -> pl.Series:
    """For each row of `compare --by operator`, the verdict on its wall time, by the same rule as for queries."""
    if rows.is_empty():
        return pl.Series("verdict", [], pl.String)
    base, new = (costs.warm_wall_times() for costs in comparison.costs(["operator"]))
    judgements = judge(base, new, comparison.selection.threshold, comparison.drift)
    names = rows.select("query", "operator").rows()
    return pl.Series("verdict", [judgements[query, operator].verdict for query, operator in names], pl.String)


def changes_table(comparison: Comparison, by: Sequence[str]) -> tuple[Table, str]:
    """The table of `compare --by`, and a sentence that says what its figures are."""
    rows = comparison.changes(by)
    keys = ["query", *by]
    table = Table(rows.select(*keys, *MOVED_KEYS), keys, default_limit=30)
    times: list[str | Cell] = [*keys, "base_ns", "new_ns", change_cell("change_pct")]
    calls = computed_cell("Calls", calls_text, "id")
    if "cause" in by:
        uncounted = table.rows.with_columns(pl.lit(None, pl.Float64).alias(key) for key in ("base_count", "new_count"))
        remark = "How long each cause is active, as a mean of the warm iterations. Causes can overlap."
        return table._replace(rows=uncounted, shown=times), remark
    if "kernel" in by:
        table = table._replace(shown=[*times, calls])
        if comparison.selection.full_names:
            table = with_long_names(table, comparison.traces)
        return table, "Device time and calls, as means of the warm iterations. The largest change is first."
    rows = rows.select(*keys, *MOVED_KEYS, *WALL_KEYS, operator_verdicts(comparison, rows))
    host = computed_cell("Host", lambda row: row["change_pct"], "change")
    shown: list[str | Cell] = [
        *keys,
        "base_wall_ns",
        "new_wall_ns",
        change_cell("wall_change_pct"),
        "verdict",
        host,
        calls,
    ]
    remark = "Means of the warm iterations. Host is the change in time summed over threads, and orders the rows."
    return table._replace(rows=rows, shown=shown), remark


def compare_view(runs: TwoRuns, selection: Selection, display: Display) -> Document:
    by = [key for key in selection.by if key != "query"]  # every row has its query
    if selection.operator and "operator" not in by:
        by.insert(0, "operator")
    if {"kernel", "cause"} <= set(by) or ("setup" in by and len(by) > 1):
        raise UsageError(f"--by cannot combine {' and '.join(by)}; choose one")
    comparison = Comparison(runs, selection)
    footer: list[Block]
    if by == ["setup"]:
        table = setup_table(comparison)
        footer = [] if comparison.differences else ["Nothing that both runs record differs."]
    elif by:
        if not comparison.can_break_down(by):
            remedy = "give two reports"
            if by == ["operator"] and all(can_log_traces(side.run.setup) for side in comparison.sides):
                remedy += ", or two runs made with --collect-traces"
            raise CprError(f"these runs cannot be compared by {by[-1]}, as a results file has only durations; {remedy}")
        table, remark = changes_table(comparison, by)
        footer = [remark]
        for query in comparison.judgements:
            footer += [f"Query {query}, {line}." for line in comparison.strategy_changes.get(query, ())]
    else:
        table = verdict_table(comparison)
        footer = list(totals_lines(comparison))
    table = arranged(table, display)
    status, gate_text = gate_on(comparison) if selection.gate else (0, "")
    leads = [Lead(text) for text in (gate_text, headline(comparison)) if text]
    for other in comparison.other_work:
        leads.append(Lead(f"Also, with {work_text(other.new.run.setup.work)}: {headline(other)}"))
    blocks = [*leads, *setup_lines(comparison, with_differences=by != ["setup"]), "", table, *footer]
    return Document(table, blocks, list(comparison_notes(comparison, by)), status)


# ---- trend

SPARKS = "▁▂▃▄▅▆▇█"
SPARK_WIDTH = 40


def sparkline(levels: Sequence[float | None]) -> str:
    """Log durations as bars, oldest first. The full height is at least a fifth, so that noise stays flat."""
    runs_per_bar = math.ceil(len(levels) / SPARK_WIDTH)
    groups = [
        [level for level in levels[at : at + runs_per_bar] if level is not None]
        for at in range(0, len(levels), runs_per_bar)
    ]
    bars = [statistics.median(group) if group else None for group in groups]
    known = [bar for bar in bars if bar is not None]
    lowest = min(known)
    spike_limit = max(3 * (statistics.median(known) - lowest), 0.7)  # one bad night must not flatten the rest
    height = min(max(max(known) - lowest, 0.2), spike_limit)
    top = len(SPARKS) - 1
    return "".join(" " if bar is None else SPARKS[min(round(top * (bar - lowest) / height), top)] for bar in bars)


class History:
    """The runs of one kind of work, and each selected query's levels in them."""

    def __init__(self, group: SameWork, title: str, selection: Selection) -> None:
        self.runs = group.runs
        self.title = title
        self.threshold = selection.threshold
        self.selected = picked(selection.query, queries_in(self.runs))
        histories = (QueryHistory(query, self.runs) for query in self.selected)
        self.queries = {history.query: history for history in histories if history.runs}

    @cached_property
    def steps(self) -> list[Row]:
        return [step for history in self.queries.values() for step in history.steps(self.threshold)]

    def levels(self) -> Iterator[Row]:
        """The rows of `trend --by run`."""
        for query, history in self.queries.items():
            for run, level in zip(history.runs, history.levels, strict=True):
                yield {"query": query, "run": run.name, "median_ns": round(math.exp(level))}


def work_titles(groups: Sequence[SameWork]) -> list[str]:
    """For each group, what tells its work from the others'. A lone group needs no title."""
    names = varying_names([group.work for group in groups])
    return [", ".join(f"{name} {group.work[name]}" for name in names if name in group.work) for group in groups]


def late_change_notes(history: History) -> Iterator[Note]:
    changes = defaultdict(list)  # by the first run that has them
    for query, levels in history.queries.items():
        if late := levels.late_change(history.threshold):
            first = len(levels.runs) - late.runs
            since = (levels.runs[first].title, levels.changed_at(first))
            changes[since].append(f"{queries_text([query])} ({as_percent(late.change):+.0f}%)")
    for (run, changed), queries in changes.items():
        fact = f"Since {run}, the time is far from its earlier level in {listed(queries)}"
        if changed:
            fact += f". Changed there: {changed}"
        why = f"A step needs {SHORTEST_STRETCH} runs on each side"
        yield Note(f"{fact}. {why}", remedy="`cpr compare` can judge it now")


def history_notes(history: History) -> Iterator[Note]:
    runs = history.runs
    needed = 2 * SHORTEST_STRETCH
    if without_windows := [run.name for run in runs if None in run.iterations]:
        fact = f"There are no iterations in {listed(without_windows, 3)}"
        yield Note(fact, "each has one time, without start-up and shut-down", "See --window")
    long_enough = {query for query, levels in history.queries.items() if len(levels.runs) >= needed}
    short = [query for query in history.selected if query not in long_enough]
    if len(runs) < needed:
        fact = f"A step needs {needed} runs to show, and this history has {len(runs)}"
        yield Note(fact, remedy="Use `cpr compare` instead")
    elif short:
        yield Note(f"Too few runs have a warm iteration of {queries_text(short)}", "no step can be seen there")
    if failing_runs := [run.title for run in reversed(runs) if not run.failed.keys().isdisjoint(history.selected)]:
        failed = [query for query in history.selected if any(query in run.failed for run in runs)]
        yield Note(f"Iterations of {queries_text(failed)} failed in {listed(failing_runs, 3)}", "they are ignored")
    if len({run.setup.platform["gpu"] for run in runs if "gpu" in run.setup.platform}) > 1:
        yield Note("The GPUs differ between the runs", "they could explain a step")
    if settings_keep_changing(history.runs):
        fact = "The settings keep changing from run to run"
        yield Note(fact, "steps and levels mix set-ups", "`cpr sweep` ranks them")
    yield from late_change_notes(history)


def step_lines(step: Row, run_title: str) -> Iterator[str]:
    times = from_to(step["before_ns"], step["after_ns"], "ns")
    line = f"{step['verdict']} since {run_title}: {step['change_pct']:+.1f}% ({times})"
    yield f"{line}, most in {step['top_operator']}" if step["top_operator"] else line
    if step["changed"]:
        yield f"changed there: {step['changed']}"


def history_table(history: History, steps: Sequence[Row], *, in_order_of_steps: bool) -> Table:
    """A sparkline for each query, over those of its steps that are shown."""
    lines: dict[Query, list[str]] = defaultdict(list)
    descriptions = {query: text for run in history.runs for query, text in run.descriptions.items()}
    run_titles = {run.name: run.title for run in history.runs}
    for step in steps:
        lines[step["query"]] += step_lines(step, run_titles[step["run"]])
    rows = []
    for query in unique([*lines, *history.queries]) if in_order_of_steps else history.queries:
        levels = [run.level(query) if query in run.samples else None for run in history.runs]
        latest = round(math.exp(history.queries[query].levels[-1]))
        rows.append({"query": query, "median_ns": latest, "history": sparkline(levels)})
        if query in descriptions:
            lines[query].insert(0, short_description(descriptions[query]))
    titles = [
        Column("median_ns", "Latest", "ns", ""),
        Column("history", f"{counted(len(history.runs), 'run')}, oldest first", "text", ""),
    ]
    latest_rows = frame_of(rows, ("query", "median_ns", "history"))
    return Table(latest_rows, ["query"], titles, details=lambda row: lines[row["query"]])


def history_footer(history: History, shown: int) -> Iterator[str]:
    if not history.queries:
        return
    yield "Each time is the median of a run's warm iterations."
    if len(history.runs) < 2 * SHORTEST_STRETCH:
        return
    steps = f"{counted(len(history.steps), 'step')} of over {100 * history.threshold:g}%"
    if shown < len(history.steps):
        steps = f"Showing {shown} of {steps}"
    yield f"{steps}. A change is reported once it has lasted {SHORTEST_STRETCH} runs."
    drift = measured_drift(history.runs, list(history.queries))
    if drift is None:
        yield "Too few neighbouring runs have one set-up to measure how much identical runs differ."
    else:
        yield f"Identical runs differ by about {drift:.1%}: pass `--drift {drift:.1%}` to `cpr compare`."


def trend_blocks(histories: Sequence[History], steps: Table, display: Display) -> Iterator[Block]:
    for history in histories:
        runs = {run.name for run in history.runs}
        shown = [step for step in steps.rows.to_dicts() if step["run"] in runs]
        if history.title:
            yield Lead(f"Runs with {history.title}")
        yield history_table(history, shown, in_order_of_steps=display.sort is not None)
        yield from history_footer(history, len(shown))
        yield ""


def trend_view(runs: Iterable[Run], selection: Selection, display: Display) -> Document:
    notes: list[Note] = []
    runs = distinct_runs(runs, selection, notes.append)
    groups = by_work(runs)
    histories = [History(group, title, selection) for group, title in zip(groups, work_titles(groups), strict=True)]
    notes += unmatched_notes("query", selection.query, queries_in(runs))
    if len(histories) > 1:
        notes.append(Note(f"The runs did {len(histories)} kinds of work", "each has a history of its own"))
    notes += [note._replace(run=history.title) for history in histories for note in history_notes(history)]
    if "run" in selection.by:
        rows = frame_of((row for history in histories for row in history.levels()), ("query", "run", "median_ns"))
        titles = {run.name: run.title for run in runs}
        shown: list[str | Cell] = ["query", computed_cell("Run", lambda row: titles[row["run"]]), "median_ns"]
        return listing(Table(rows, ("query", "run"), shown=shown, bar=["median_ns"]), display, notes)
    steps = frame_of((step for history in histories for step in history.steps), STEP_KEYS)
    table = arranged(Table(steps, ("query", "run")), display)
    return Document(table, trend_blocks(histories, table, display), notes)


# ---- sweep

SWEEP_QUERY_KEYS = keys_of("median_ns change_pct verdict")


LABEL = "label"  # the name in a set-up of what the user wrote before `=`


def setup_key(name: str) -> str:
    """The output key of a name of a set-up."""
    return f"setup.{name}" if name in ("query", *SWEEP_KEYS, *SWEEP_QUERY_KEYS) else name


def shown_values(sweep: Sweep, candidate: Candidate) -> dict[str, Value | None]:
    """A set-up's values under the names that vary. One variable sets both parts of IO_TASKS, so they show as one."""
    values = {name: candidate.values[name] for name in sweep.names}
    if all(part in values for part in IO_LIMITS.values()):
        local, remote = (values.pop(part) for part in IO_LIMITS.values())
        values[IO_TASKS] = local if local == remote else f"{local} local/{remote} remote"
    return values


def values_text(values: Mapping[str, Value | None]) -> str:
    """`kvikio_nthreads=16, num_streams=32`."""
    return ", ".join(f"{name}={'unknown' if value is None else value_text(value)}" for name, value in values.items())


def candidate_text(sweep: Sweep, candidate: Candidate, separator: str = ", ") -> str:
    """What tells a set-up from the base."""
    if candidate is sweep.base:
        return "the base"
    base = shown_values(sweep, sweep.base)
    differing = {name: value for name, value in shown_values(sweep, candidate).items() if value != base[name]}
    return separator.join(values_text({name: value}) for name, value in differing.items())


def sweep_row(sweep: Sweep, candidate: Candidate) -> Row:
    """A set-up's SWEEP_KEYS."""
    judged = sweep.judgement(candidate)
    row: Row = {"runs": len(candidate.totals) or len(candidate.runs), "verdict": judged.verdict, **judged.interval()}
    row["env"] = " ".join(candidate.variables(sweep.names)) or None
    if candidate.totals:
        row["total_ns"] = geometric_mean(candidate.totals)
        row["slower_queries"] = ", ".join(map(str, sweep.slower_queries(candidate)))
        row["spilled_bytes"] = candidate.spilled_bytes()
    return row


def sweep_query_rows(sweep: Sweep) -> Iterator[tuple[Candidate, Row]]:
    """Each set-up's SWEEP_QUERY_KEYS for each query. A query's time is the geometric mean of its runs' medians."""
    judgements = [(candidate, sweep.query_judgements(candidate)) for candidate in sweep.candidates]
    for query in sweep.selected:
        for candidate, by_query in judgements:
            medians = [warm_median(run.times(query)) for run in candidate.runs if query in run.samples]
            judged = by_query.get(query, Judgement("unknown" if medians else "missing"))
            row: Row = {"query": query, "verdict": judged.verdict}
            if medians and judged.verdict != "failed":
                row["median_ns"] = geometric_mean(candidate.medians.get(query) or medians)
            if candidate.medians.get(query) and sweep.base.medians.get(query):
                row["change_pct"] = as_percent(log_mean(candidate.medians[query]) - log_mean(sweep.base.medians[query]))
            yield candidate, row


def with_setups(
    rows: Sequence[tuple[Candidate, Row]], names: Sequence[str], before: Sequence[str], after: Sequence[str]
) -> Table:
    """A table with a mixed column for each name of the set-ups, between some other keys."""
    keys = [setup_key(name) for name in names]
    figures = frame_of((row for _, row in rows), (*before, *after))
    values = [
        pl.Series(key, [mixed(candidate.values[name]) for candidate, _ in rows], pl.String)
        for key, name in zip(keys, names, strict=True)
    ]
    custom = [Column(key, key, "mixed", "") for key in keys]
    shown: list[str | Cell] = [*before, *(setup_cell(key, key) for key in keys), *after]
    return Table(figures.hstack(values).select(*before, *keys, *after), (*before, *keys), custom, shown=shown)


def setup_column(sweep: Sweep) -> Cell:
    """One column for how each row of `with_setups` differs from the base. A column for each name would not fit."""
    texts = {}
    for candidate in sweep.candidates:
        values = tuple(mixed(candidate.values[name]) for name in sweep.names)
        texts[values] = candidate_text(sweep, candidate, separator=" ")
    return computed_cell("Set-up", lambda row: texts[tuple(row[setup_key(name)] for name in sweep.names)])


def candidate_lines(row: Row) -> list[str]:
    """The lines under a set-up: the queries that it slows, and what it spills."""
    lines = []
    if row["slower_queries"]:
        lines.append(f"slows {queries_text(comma_separated(row['slower_queries']))}")
    if row["spilled_bytes"]:
        lines.append(f"spills {size_text(row['spilled_bytes'])}")
    return lines


def ranking_table(sweep: Sweep, rows: Mapping[Candidate, Row]) -> Table:
    """The set-ups of one sweep, for people."""
    table = with_setups([(candidate, rows[candidate]) for candidate in sweep.candidates], sweep.names, (), SWEEP_KEYS)

    def unless_base(title: str, text: Callable[[Row], str | None], unit: str, key: str = "") -> Cell:
        """A cell that is blank for the base, which alone has a total and no likely range."""
        return computed_cell(
            title, lambda row: "" if row["total_ns"] and row["low_pct"] is None else text(row), unit, key
        )

    shown: list[str | Cell] = [
        setup_column(sweep),
        "runs",
        "total_ns",
        unless_base("Change", lambda row: human(row["change_pct"], "change"), "id", "change_pct"),
        unless_base("Likely range", likely_range, "id"),
        unless_base("Verdict", lambda row: row["verdict"], "text", "verdict"),
    ]
    return table._replace(shown=shown, details=candidate_lines, brief=True, default_limit=30)


def value_order(value: Value | None) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else query_order(str(value))


def grid_blocks(sweep: Sweep, down: str, across: str) -> Iterator[Block]:
    """The changes of a sweep of two names, with one down the side and the other across the top."""
    marks: dict[Candidate, str] = {}
    for best in sweep.timed[:1]:
        marks = dict.fromkeys(sweep.ties_with(best), "= ") | {best: "* "}
    rows: dict[Value | None, Row] = defaultdict(dict)
    top_values = set()
    for candidate in sweep.candidates:
        values = shown_values(sweep, candidate)
        judged = sweep.judgement(candidate)
        text = judged.verdict if judged.change is None else human(as_percent(judged.change), "change")
        row = rows[values[down]]
        row["side"] = value_text(values[down])
        row[f"at {values[across]}"] = marks.get(candidate, "") + ("base" if candidate is sweep.base else text)
        top_values.add(values[across])
    columns = [Column("side", down, "id", "")]
    columns += [Column(f"at {value}", value_text(value), "id", "") for value in sorted(top_values, key=value_order)]
    in_order = [rows[value] for value in sorted(rows, key=value_order)]
    key = "* is the best, and = is as good." if len(marks) > 1 else "* is the best."
    yield f"The change in the total, with {across} across the top. {key}"
    yield Table(frame_of(in_order, [column.key for column in columns]), ["side"], columns)


def winner_text(sweep: Sweep, best: Candidate) -> str:
    judged = sweep.judgement(best)
    change = abs(as_percent(judged.change or 0))
    name = candidate_text(sweep, best)
    if best is sweep.base:
        text = "No set-up beats the base."
    elif judged.verdict == "faster":
        text = f"Best: {name}. It takes {change:.0f}% less time than the base."
    else:
        why = "under the threshold" if judged.verdict == "~" else "within the noise"
        text = f"No set-up clearly beats the base. {name} leads by {change:.1f}%, which is {why}."
    if not sweep.noise.freedom:
        return f"{text} No set-up was repeated, so this needs a second run of each to be trusted."
    if len(best.totals) == 1:
        return f"{text} It ran only once, so give it a second run."
    return text


def how_to_set(sweep: Sweep, candidate: Candidate) -> Iterator[Block]:
    """A set-up as a line to paste, and whatever that line cannot set."""
    values = {name: candidate.values[name] for name in sweep.names if candidate.values[name] is not None}
    variables = candidate.variables(sweep.names)
    if candidate is sweep.base:
        if variables:
            yield Shell(" ".join(variables), "The base's settings are:")
        return
    if variables:
        yield Shell(" ".join(variables))
    if unset := [name for name, value in values.items() if value == DEFAULT]:
        yield f"Leave {listed(unset)} unset."
    set_values = {name: value for name, value in values.items() if value != DEFAULT and name != LABEL}
    if by_hand := {name: value for name, value in set_values.items() if not candidate.variables([name])}:
        yield f"It also needs {values_text(by_hand)}, which no variable sets."


def winner_blocks(sweep: Sweep, display: Display) -> Iterator[Block]:
    """The best set-up as a line to paste, its ties, the queries that it slows, and how to see why."""
    if not sweep.timed:
        why = "No set-up finished every query with a warm iteration"
        if not sweep.queries and any(candidate.queries_run() for candidate in sweep.candidates):
            why = "The set-ups have no query in common"
        yield Lead(f"{why}, so none is best.")
        return
    best = sweep.timed[0]
    yield Lead(winner_text(sweep, best))
    yield from how_to_set(sweep, best)
    if ties := sweep.ties_with(best):
        more = f"; and {len(ties) - 3} more" if len(ties) > 3 else ""
        yield f"It ties with: {'; '.join(candidate_text(sweep, tie) for tie in ties[:3])}{more}."
    if best is sweep.base:
        return
    slower = []
    for query, judged in sweep.slower_queries(best).items():
        slower.append(f"query {query} ({as_percent(judged.change or 0):+.0f}%)")
    yield f"It slows {listed(slower)}." if slower else "No query is clearly slower with it."
    before = sweep.base.complete_runs[-1].argument
    after = best.complete_runs[-1].argument
    if before and after:
        were_edited = sweep.base.complete_runs[-1].descriptions != best.complete_runs[-1].descriptions
        flags = ["--ignore-setup"] if sweep.selection.ignore_setup or were_edited else []
        command = display.suggest("compare", *sweep.selection.as_flags(), *flags, inputs=[before, after])
        yield Shell(command, "For each query's change:")


def run_noise_text(sweep: Sweep) -> str:
    sigma = f"{sweep.noise.sigma:.1%}"
    if sweep.noise.sigma == sweep.drift:
        return f"Identical runs are taken to differ by {sigma}; --drift sets that."
    if sweep.noise.freedom:
        return f"Repeated runs differ by about {sigma}."
    return f"Going by their iterations, identical runs would differ by about {sigma}."


def sweep_blocks(sweep: Sweep, title: str, rows: Mapping[Candidate, Row], display: Display) -> Iterator[Block]:
    if title:
        yield Lead(f"Runs with {title}")
    base_values = shown_values(sweep, sweep.base)
    if base_values:
        yield f"The base, {sweep.base.runs[0].title}, has {values_text(base_values)}."
        yield ""
    table = ranking_table(sweep, rows)
    with suppress(UsageError):  # --sort names a key that varies only between kinds of work
        table = arranged(table, display)
    yield table
    if len(sweep.candidates) == 1:
        yield "These runs have one set-up, so there is nothing to rank."
        if not any(run.logged for run in sweep.base.runs):
            yield "To tell reports apart by an edit, label them: `before=a.nsys-rep after=b.nsys-rep`."
        yield ""
        return
    if len(base_values) == 2:
        yield from grid_blocks(sweep, *base_values)
    queries = counted(len(sweep.queries), "query", "queries")
    if sweep.queries:
        what = "the time without start-up" if sweep.queries == [None] else f"the sum of the warm medians of {queries}"
        total = f"Total is {what}, as a geometric mean over the runs."
        if any(run.run_once - {None} for run in sweep.base.runs):
            total += " A query that runs once counts with that one time."
        yield f"{total} {run_noise_text(sweep)}"
        yield ""
    yield from winner_blocks(sweep, display)
    yield ""


def candidate_note(sweep: Sweep, candidate: Candidate) -> Note | None:
    """Why a set-up has no total, or why some of its runs do not count."""
    runs = listed((run.name for run in candidate.runs), 3)
    failing_runs = listed((run.title for run in candidate.runs if run.failed), 3)
    if candidate.failed:
        fact = f"{capitalised(queries_text(candidate.failed))} failed in {failing_runs}"
        return Note(fact, "that set-up has no total and cannot win")
    if failed_elsewhere := sorted({query for each in candidate.runs for query in each.failed}, key=query_order):
        return Note(
            f"{capitalised(queries_text(failed_elsewhere))}, which --query leaves out, failed in {failing_runs}"
        )
    if not sweep.queries and candidate.queries_run():
        return None  # the set-ups have no query in common, which another note says
    if not candidate.totals:
        fact = f"Not every query has a warm iteration in {runs}"
        return Note(fact, "that set-up has no total", "Record at least 2 iterations")
    partial_runs = [run.name for run in candidate.runs if not run.samples.keys() >= set(sweep.queries)]
    return Note(f"Left out: {listed(partial_runs, 3)}, which did not run every query") if partial_runs else None


def sweep_notes(sweep: Sweep) -> Iterator[Note]:
    yield from filter(None, (candidate_note(sweep, candidate) for candidate in sweep.candidates))
    if left_out := [query for query in sweep.selected if query not in sweep.queries]:
        fact = f"Not every set-up ran {queries_text(left_out)}"
        yield Note(f"{fact}. The totals cover only the queries that all ran, so check the best set-up on the rest")
    if not all(run.logged for candidate in sweep.candidates for run in candidate.runs) and LABEL not in sweep.names:
        yield UNSEEN_OPTIONS
    if sweep.base is not sweep.asked_base:
        yield Note("The base set-up has no total", f"changes are against that of {sweep.base.runs[0].title}")


class SweepRuns(NamedTuple):
    runs: Iterable[Run]
    base: Run | None


def sweep_view(inputs: SweepRuns, selection: Selection, display: Display) -> Document:
    notes: list[Note] = []
    runs = distinct_runs(inputs.runs, selection, notes.append)
    base = None
    if inputs.base:
        base = next((run for run in runs if run.identity == inputs.base.identity), None)
        if base is None:
            base = without_trace(inputs.base, selection)
            runs.insert(0, base)
    queries = queries_in(runs)
    if selection.query and not picked(selection.query, queries):
        raise CprError(f"no run has query {','.join(selection.query)}; choose --query from {listed(queries, 30)}")
    notes += unmatched_notes("query", selection.query, queries)
    groups = [SameWork({}, runs)] if selection.ignore_setup else by_work(runs)
    if len(groups) > 1:
        fact = f"The runs did different work ({listed(varying_names([group.work for group in groups]))})"
        notes.append(Note(fact, "each kind is ranked on its own", "--ignore-setup ranks them together"))
    names, sweeps = sweeps_of(groups, base, selection)
    titles = work_titles(groups)
    titled = list(zip(sweeps, titles, strict=True))
    notes += [note._replace(run=title) for sweep, title in titled for note in sweep_notes(sweep)]
    if "query" in selection.by:
        query_rows = [pair for sweep in sweeps for pair in sweep_query_rows(sweep)]
        table = with_setups(query_rows, names, ["query"], SWEEP_QUERY_KEYS)
        if len(sweeps) == 1:
            table = table._replace(shown=["query", setup_column(*sweeps), *SWEEP_QUERY_KEYS])
        footer = ["Warm is each run's median, as a geometric mean over the runs. Changes are against the base set-up."]
        return listing(table, display, notes, footer)
    rows = {candidate: sweep_row(sweep, candidate) for sweep in sweeps for candidate in sweep.candidates}
    blocks = (block for sweep, title in titled for block in sweep_blocks(sweep, title, rows, display))
    return Document(arranged(with_setups(list(rows.items()), names, (), SWEEP_KEYS), display), blocks, notes)


def sweeps_of(groups: Sequence[SameWork], base: Run | None, selection: Selection) -> tuple[list[str], list[Sweep]]:
    """The names that vary over all runs, and a sweep for each group. Its base is `base`, or else its first run."""
    setups = flat_setups([run.setup for group in groups for run in group.runs])
    names = varying_names(setups)
    values = iter([{name: setup.get(name) for name in names} for setup in setups])
    sweeps = []
    for group in groups:
        group_base = next((run for run in group.runs if run is base), group.runs[0])
        sweeps.append(Sweep(group.runs, list(itertools.islice(values, len(group.runs))), group_base, selection))
    return names, sweeps


# ---- plan

PLAN_COLUMNS = (Column("count", "Count", "number", "operator ranges, as a mean over the iterations"),)


def tree_margins(nodes: Sequence[Row]) -> dict[str, Margin]:
    """The guides of each node of a plan. A node stands right over its only input, so that only a fork takes room."""
    children = defaultdict(list)
    for node in nodes:
        children[node["parent"]].append(node["node"])
    guides: dict[str | None, Margin] = {None: Margin()}
    for node in nodes:
        siblings = children[node["parent"]]
        if node["parent"] is None or len(siblings) == 1:
            fork = Margin()
        else:
            fork = Margin("└ ", "  ") if node["node"] == siblings[-1] else Margin("├ ", "│ ")
        above = guides[node["parent"]].rest
        guides[node["node"]] = Margin(above + fork.first, above + fork.rest)
    is_deep = max(len(guide.rest) for guide in guides.values()) > 16

    def fitted(guide: str) -> str:
        return guide[::2][-24:] if is_deep else guide

    return {node: Margin(fitted(guide.first), fitted(guide.rest) + "  ") for node, guide in guides.items() if node}


def node_text(row: Row) -> str:
    decision = f"({row['decision']})" if row["decision"] else None
    return " ".join(filter(None, (row["type"] or "(under no node)", row["detail"], decision)))


def plan_table(rows: pl.DataFrame) -> Table:
    """Some rows of `plan` as a plain list."""
    times = [key for key in ("host_time_ns", "wall_time_ns", "device_time_ns") if rows[key].count()]
    if rows["wait_ns"].sum() >= 0.01 * max(int(rows["wall_time_ns"].sum()), 1):
        times.append("wait_ns")
    cost = "device_time_ns" if rows["device_time_ns"].sum() else "wall_time_ns"
    return Table(
        rows, ("query", "node"), PLAN_COLUMNS, shown=[computed_cell("Node", node_text), "rows", *times], bar=[cost]
    )


def plan_tree_table(rows: pl.DataFrame, plan: Mapping[str, PlanNode]) -> Table:
    """One query's rows of `plan` as a tree."""
    nodes = rows.drop_nulls("node").to_dicts()
    parents = {node["node"]: node["parent"] for node in nodes}
    margins = tree_margins(nodes)

    def shared_inputs(row: Row) -> list[str]:
        inputs = plan[row["node"]].children if row["node"] else ()
        shared = [plan[child] for child in inputs if child in plan and parents[child] != row["node"]]
        return [f"also reads {node.type} {node.detail}".strip() + ", shown elsewhere" for node in shared]

    return plan_table(rows)._replace(margin=lambda row: margins.get(row["node"], Margin()), details=shared_inputs)


def plan_notes(plans: Plans, samples: pl.DataFrame, latest: QueryPlans) -> Iterator[Note]:
    trace = plans.trace
    if lacking := [query for query, plan in latest.by_query.items() if not plan]:
        yield Note(f"No plan was logged for {queries_text(lacking)}")
    if len(others := samples.filter(~in_windows(latest.windows))):
        yield Note(f"Left out: {windows_text(trace, others)}, whose plan is not that of the last iteration")
    ranges = among(plans.operators, latest.windows)
    if len(nodeless := ranges.filter(pl.col("node").is_null())):
        labels = listed(ranked(summed(nodeless, ["operator"], [HOST_TIME]), HOST_TIME.key)["operator"], 3)
        yield Note(f"{len(nodeless):,} of {counted(len(ranges), 'operator range')} found no node: {labels}")
    ids = among(plans.other_ranks_ids, latest.windows)["plan_id"]
    if types := sorted({node.removeprefix(AMBIGUOUS) for node in ids if node.startswith(AMBIGUOUS)}):
        fact = f"Only rank 0 logs its plan, and some {listed(types)} nodes of the other ranks cannot be told apart"
        yield Note(fact, "their time has a row of its own. Nodes of those types show too little time, and no rows")


def plan_view(recording: Recording, selection: Selection, display: Display) -> Document:
    trace, results = recording
    assert results is not None  # --results is required
    if results.why_no_plans:
        raise CprError(results.why_no_plans)
    plans = Plans(trace, results)
    samples = measured_windows(trace, selection)
    latest = query_plans(plans, samples)
    rows = node_times(plans, latest)
    notes = [*cold_notes(trace, selection, latest.windows), *plan_notes(plans, samples, latest)]
    footer: list[Block] = []
    if len(latest.windows) > len(latest.by_query):
        footer.append(f"Means over {iterations_text(latest.windows)}.")
    if len(latest.by_query) == 1:
        (plan,) = latest.by_query.values()
        return listing(plan_tree_table(rows, plan), display, notes, footer)
    table = plan_table(rows)
    (cost,) = table.bar
    by_cost = ranked(rows.drop_nulls("node"), cost)
    costliest = table._replace(rows=by_cost, shown=["query", *table.shown], default_limit=15)
    for query in costliest.rows["query"].head(1):
        with_results = display.carrying("--results", display.carried.get("--results", str(results.logged.file.path)))
        command = with_results.suggest("plan", *selection._replace(query=(query,)).as_flags())
        footer.append(Shell(command, "For a query's whole tree:"))
    return listing(table._replace(digest=costliest), display, notes, footer)


# ---- html: the other views, on one page


def window_tables(trace: Trace, selection: Selection) -> Iterator[tuple[str, Table]]:
    """The tables of one selected window, each with its title."""
    if not domain_trouble(trace):
        operators = summary_table(trace, selection)
        if not trace.has_cuda:  # an unknown device time is 0 in these rows
            operators = operators._replace(shown=[key for key in OPERATOR_KEYS if not key.startswith("device")])
        operators = operators._replace(heading=None, bar=[HOST_TIME.key])
        yield "Operators", sorted_table(operators, sort_order(operators, HOST_TIME.key))
    by = ("operator", "functor")
    yield "Kernels", kernel_table(trace, selection, kernel_sums(trace, selection, by), by)
    yield "CUDA calls", api_table(trace, selection, ("operator", "kind", "function"))
    yield "I/O", io_table(trace, selection, ["file"])
    if trace.recorded(ALLOCATIONS):
        yield "Memory", holder_table(trace, selection, memory_use(trace, trace.select(selection)))


PAGE_PROGRAM = "uv run cpr.py"  # its reader may have nothing installed, and another path to the file
FINDINGS_WITH_GAINS = 3  # each costs a replay


def advised_work(case: Case) -> dict[str, Change]:
    """If a case's advice is about one kernel only: its name in words, and that kernel twice as fast."""
    advice = advice_on(case)
    if not advice or not advice.kernel:
        return {}
    rows = spoken_kernels(case.run.trace)["name"].eq_missing(advice.kernel).arg_true().to_list()
    return {f"the kernel {advice.kernel}": Change(2, kernels=rows)}


class Page:
    """The parts of a page. Each analysis runs once, and each query's section takes its own rows."""

    def __init__(self, recording: Recording, base: Run | None, selection: Selection, display: Display) -> None:
        self.trace = recording.trace
        self.results = recording.results
        self.selection = selection
        self.display = display._replace(sort=None, limit=None, program=PAGE_PROGRAM)
        self.diagnosis = Diagnosis(self.trace, self.results, selection, self.display)
        self.cases = cases_that_matter(self.diagnosis.cases(["cause"]), working_ns(self.diagnosis))
        self.findings = findings_of(self.cases, working_ns(self.diagnosis))
        self.first_step = next(iter(self.findings), None)
        self.paths: dict[tuple[object, ...], pl.DataFrame] = {}
        if self.findings:
            self.paths = thinned_paths(self.trace, self.diagnosis.windows).partition_by("window", as_dict=True)
        self.comparison = None
        if base:
            new = run_of_trace(self.trace, selection, self.trace.name)
            if self.results:
                new = new._replace(setup=self.results.setup, failed=new.failed | self.results.exceptions)
            self.comparison = Comparison(TwoRuns(base, new), selection._replace(iteration=()))
        self.queries = queries_view(self.trace, selection, self.display)
        self.plan_tables: dict[Query, Table] = {}
        self.notes = [*run_notes(self.trace), *caveats(self.trace, selection, (*FINDINGS_REST_ON, *QUERIES_REST_ON))]
        self.notes += [*diagnosis_notes(self.diagnosis), *self.queries.notes]
        if self.comparison:
            self.notes += comparison_notes(self.comparison, ())
        if self.results:
            self.add_plans(self.results)
        if self.findings and can_predict(self.trace, self.diagnosis.windows):
            self.add_gains()

    def add_gains(self) -> None:
        """Give the first findings their gain at twice the speed, and the `first_step` that of the work it is about."""
        windows = self.diagnosis.windows
        cases = [case for case in self.cases[:FINDINGS_WITH_GAINS] if case.critical_ns]
        works = {work_title(Selection(cause=case.cause)): Change(2, causes=[case.cause]) for case in cases}
        first_work = advised_work(self.cases[0])
        works |= first_work
        rows = gains(self.trace, windows, list(works.values()), [], asker="html").to_dicts()
        self.notes += replay_error_notes(rows)
        subject = pass_name(self.trace, windows)
        sentences = {title: gain_sentence(row, title, subject) for title, row in zip(works, rows, strict=True)}
        for place, case in enumerate(self.cases):
            gain = sentences.get(work_title(Selection(cause=case.cause)), "")
            self.findings[place] = self.findings[place]._replace(twice_as_fast=gain)
        self.first_step = self.findings[0]
        for title in first_work:
            self.first_step = self.first_step._replace(twice_as_fast=sentences[title])

    def add_plans(self, results: Results) -> None:
        if results.why_no_plans:
            self.notes.append(Note(f"There are no plans: {results.why_no_plans}"))
            return
        plans = Plans(self.trace, results)
        samples = measured_windows(self.trace, self.selection)
        latest = query_plans(plans, samples)
        self.notes += plan_notes(plans, samples, latest)
        for (query,), rows in node_times(plans, latest).group_by("query"):
            self.plan_tables[query] = plan_tree_table(rows, latest.by_query[query])

    def distinct_notes(self) -> list[Note]:
        """Each fact once, though the views give it different effects. The comparison calls this run NEW."""
        by_fact: dict[tuple[str, str], Note] = {}
        for note in self.notes:
            by_fact.setdefault((note.fact, "" if note.run == "NEW" else note.run), note)
        return list(by_fact.values())

    def failed_queries(self) -> dict[Query, str]:
        """For each query that failed, `failed`, with the class of its exception if that is known."""
        exceptions = self.results.exceptions if self.results else {}
        queries = self.queries.data.rows.filter(pl.col("failed") > 0)["query"]
        return {query: f"failed ({exceptions[query]})" if exceptions.get(query) else "failed" for query in queries}

    def overview(self) -> Overview:
        """The news, and what to fix first. A change from the base stands alone, as the reader came for that."""
        overview = Overview(len(self.distinct_notes()))
        failed = self.failed_queries()
        if failed:
            first, *others = failed
            news = f"{capitalised(queries_text(list(failed)))} {'failed' if others else failed[first]}."
            overview = overview._replace(news=news, query=first)
        if comparison := self.comparison:
            overview = overview._replace(news=headline(comparison))
            if not comparison.different_work:
                row = comparison.largest_change()
                overview = overview._replace(explanation=list(self.change_sentences(comparison, row)))
                if failed:
                    return overview
                if row:
                    return overview._replace(query=row["query"])
        if not self.first_step:
            return overview
        limit = limit_text(self.diagnosis, of_what=f"the {time_text(working_ns(self.diagnosis))} of work")
        if is_mostly_startup(self.diagnosis):
            limit = f"Start-up and shut-down take most of the capture. {limit}"
        return overview._replace(limit=limit, finding=self.first_step)

    @staticmethod
    def change_sentences(comparison: Comparison, row: Row | None) -> Iterator[str]:
        """What explains the row of the query that changed most, and how the set-up changed."""
        if row:
            yield f"Query {row['query']}: {times_text(row)}."
            yield from (f"{sentence(line)}." for line in explanation(comparison, row)[:3])
        if comparison.differences:
            yield f"The set-up changed: {listed(comparison.differences, 3)}."

    def run_text(self) -> str:
        trace = self.trace
        models = Counter(gpu.name or "GPU" for gpu in trace.gpus.values())
        parts = [model if count == 1 else f"{count} x {model}" for model, count in models.items()]
        parts.append(counted(len(trace.processes), "process", "processes"))
        parts.append(f"{time_text(trace.bounds.duration)} recorded")
        if trace.domains[trace.rules.domain] and trace.rules.domain != OPERATOR_DOMAIN:
            parts.append(f"operators from the NVTX domain {trace.rules.domain}")
        return " · ".join(parts)

    def diagnosis_blocks(self) -> Iterator[Block]:
        if not self.findings:
            yield NOTHING_TO_DIAGNOSE
            return
        yield from diagnosis_leads(self.diagnosis)
        yield from self.findings
        if (count := len(cases_to_show(self.diagnosis, ["cause"]))) > len(self.findings):
            command = self.display.suggest("diagnose", *self.selection.as_flags(), "--limit", count)
            yield Shell(command, f"Showing {len(self.findings)} of {count} findings. For all:")
        yield from diagnosis_footer(self.diagnosis, self.cases, for_others=True)

    def query_findings(self, query: Query, windows: pl.DataFrame) -> list[Finding]:
        """The first few findings of one query, and those that the page's own findings link to."""
        cases = [case for case in self.diagnosis.cases(["cause", "query"]) if case.row["query"] == query]
        whole = pass_time(among(self.diagnosis.windows, windows))
        causes = {case.cause for case in cases_that_matter(cases, whole)[:3]}
        causes |= {finding.cause for finding in self.findings if finding.query == query}
        chosen = [case for case in cases if case.cause in causes]
        return [finding_of(case, whole)._replace(title=case_title(case, with_query=False)) for case in chosen]

    def change_blocks(self, query: Query) -> tuple[list[str], list[Block]]:
        """How a query changed from the base: a few words for its title, and its blocks. Nothing if it did not."""
        if not self.comparison or self.comparison.different_work:
            return [], []
        moved = {row["query"]: row for row in self.comparison.rows if row["verdict"] in MOVED_VERDICTS}
        if query not in moved:
            return [], []
        row = moved[query]
        words = f"{row['verdict']}, {row['change_pct']:+.0f}%"
        lead = Lead(f"Against the base: {words} ({times_text(row)}, as geometric means).")
        return [words], [lead, *(f"{sentence(line)}." for line in explanation(self.comparison, row))]

    def window_blocks(self, window: Row, among_how_many: int) -> Iterator[Block]:
        """The timeline and the tables of one iteration. A page's size must not follow the events."""
        iteration = f"iteration {window['iteration']}"
        if not window["sound"]:
            yield Lead(
                f"The figures below are no result: they show {iteration} up to where it failed or was cut short."
            )
        elif among_how_many > 1:
            duration = time_text(window["duration_ns"])
            yield f"From here on, figures are of {iteration} ({duration}), the nearest to the median."
        bounds = Bounds(window["start"], window["end"])
        spans = window_spans(self.trace, bounds, with_memory=has_memory_lanes(self.trace))
        if (window["window"],) in self.paths:
            spans = with_path(spans, self.paths[window["window"],])
        if len(spans):
            yield Section("Timeline", [Chart(window_name(window["query"], window["iteration"]), *bounds, spans)])
        for title, table in window_tables(self.trace, only_window(self.trace, self.selection, window)):
            if len(table.rows):
                yield Section(title, [table, *total_wall_lines(table)])

    def query_section(self, windows: pl.DataFrame) -> QuerySection:
        samples = windows.filter("measured") if windows["measured"].any() else windows
        trusted = among(samples, self.diagnosis.windows)
        middle = median_windows(trusted if len(trusted) else samples).row(0, named=True)
        query = middle["query"]
        trouble = self.failed_queries().get(query, "" if middle["sound"] else "cut short")
        if not middle["sound"]:
            summary = []
        elif len(samples) > 1:
            summary = [f"median {time_text(warm_median(samples['duration_ns'].to_list()))}"]
        else:
            summary = [time_text(middle["duration_ns"])]
        if middle["description"]:
            summary.insert(0, short_description(middle["description"]))
        change_words, blocks = self.change_blocks(query)
        summary += change_words
        if len(self.diagnosis.queries) > 1 and (findings := self.query_findings(query, windows)):
            blocks.append(Section("Findings", findings))
            summary += [f"top finding: {finding.title}" for finding in findings[:1]]
        if query in self.plan_tables:
            blocks.append(Section("Plan", [self.plan_tables[query], f"Means over {iterations_text(samples)}."]))
        blocks += self.window_blocks(middle, len(samples))
        selection = only_window(self.trace, self.selection, middle)._replace(iteration=self.selection.iteration)
        notes = [*window_doubts(self.trace, selection), *missing_work_notes(self.trace, selection)]
        if len(self.queries.data.rows) == 1:
            notes = []  # they are the page's own
        return QuerySection(query, " · ".join(summary), blocks, notes, trouble)

    def detailed_queries(self) -> list[Query]:
        """The queries that get a section: those of the findings, those that failed or changed, and the slowest."""
        rows = self.queries.data.rows
        changes = [row for row in self.comparison.rows if row["verdict"] in MOVED_VERDICTS] if self.comparison else []
        in_order = [
            *(finding.query for finding in self.findings),
            *(row["query"] for row in sorted(changes, key=lambda row: -row["change_pct"])),
            *rows.filter(pl.col("failed") > 0)["query"],
            *ranked(rows, "median_ns")["query"],
        ]
        return unique(in_order)[:MANY_QUERIES]

    def blocks(self) -> Iterator[Block]:
        yield self.run_text()
        yield self.overview()
        if notes := self.distinct_notes():
            yield Section("What cannot be trusted", [], notes)
        if comparison := self.comparison:
            lines: list[Block] = [Lead(headline(comparison)), *setup_lines(comparison)]
            yield Section("What changed", [*lines, verdict_table(comparison), *totals_lines(comparison)])
        yield Section("What to fix first", list(self.diagnosis_blocks()))
        without_suggestions = [block for block in self.queries.blocks if not isinstance(block, Shell)]
        yield Section("Queries" if self.trace.windows else "Where the time went", without_suggestions)
        windows = self.trace.select(self.selection)
        by_query = windows.filter(pl.col("query").is_in(self.detailed_queries()).fill_null(True)).partition_by("query")
        details: list[Block] = [self.query_section(query_windows) for query_windows in by_query]
        if others := unique(windows.filter(~pl.col("query").is_in(self.detailed_queries()))["query"]):
            command = self.display.suggest("html", "--query", others[0], "-o", "one-query.html")
            purpose = f"{counted(len(others), 'query has', 'queries have')} only a row above. For one of them:"
            details.append(Shell(command, purpose))
        yield Section("In detail", details)
        yield "The commands on this page run wherever uv is installed, in a folder that has cpr.py and the report."


def page_view(recording: Recording, base: Run | None, selection: Selection, display: Display) -> Document:
    page = Page(recording, base, selection, display)
    if recording.trace.recorded(ALLOCATIONS):
        page.notes += memory_notes(page.trace, memory_use(page.trace, page.trace.select(selection)))
    return Document(page.queries.data, [Section(page.trace.name, list(page.blocks()))], page.distinct_notes())


# ==== Nsight Compute ==================================================================================================

# ---- Reading a report

NCU_INSTALLS = ("opt/nvidia/nsight-compute/*", "usr/local/cuda*/nsight-compute*", "usr/local/NVIDIA-Nsight-Compute*")
HEADLINES = {  # the metrics that say most about a launch, by their output keys
    "duration_ns": "gpu__time_duration.sum",
    "sm_pct": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory_pct": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "dram_pct": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy_pct": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "theoretical_occupancy_pct": "sm__maximum_warps_per_active_cycle_pct",
    "registers": "launch__registers_per_thread",
    "static_shared_bytes": "launch__shared_mem_per_block_static",
    "dynamic_shared_bytes": "launch__shared_mem_per_block_dynamic",
}
LAUNCH_KEYS = keys_of(
    "launch kernel duration_ns grid block registers occupancy_pct sm_pct memory_pct nvtx operator top_rule"
)
METRIC_KEYS = keys_of("launch counter value unit")
# A link in a rule's message. Its groups are the link's text.
RULE_LINK = r"@url:([^:@]*):[^@]*@|@(?:section:[^:@]*|sass:[^:@]*|source:[^@]*?:\d+):([^@]*)@"
NCU_TABLES = ("ncu-launches", "ncu-metrics", "ncu-rules")
INSTRUCTION_BYTES = 16


class LaunchSelection(NamedTuple):
    """What is asked of an Nsight Compute report. Each field is the flag of the same name."""

    launch: int | None = None
    new_launch: int | None = None
    kernel: str | None = None
    nvtx_range: str | None = None
    grid: str | None = None
    block: str | None = None
    counter: str | None = None
    per_launch: bool = False
    by: tuple[str, ...] = ()


class RuleResult(NamedTuple):
    launch: int
    name: str
    label: str
    scope: str | None
    speedup_pct: float | None
    message: str


def ncu_installs() -> list[Path]:
    """Folders that may be an Nsight Compute install: those around the `ncu` on PATH, and then the usual ones."""
    homes: list[Path] = []
    if program := shutil.which("ncu"):
        folder = Path(program).resolve().parent
        homes += [folder, folder.parent, folder.parent.parent, *folder.parent.glob("nsight-compute*")]
    for pattern in NCU_INSTALLS:
        homes += sorted(Path("/").glob(pattern), reverse=True)
    return homes


def ncu_module() -> Any:
    """NVIDIA's `ncu_report`: the installed package, or else the one in an Nsight Compute install."""
    for home in ncu_installs():
        folder = home / "extras" / "python"
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.append(str(folder))
    try:
        return importlib.import_module("ncu_report")
    except ImportError:
        raise CprError(
            "reading this needs NVIDIA's ncu_report module, which comes under NVIDIA's own licence; "
            "install ncu-report (`uv run --with ncu-report cpr.py ...`), or put Nsight Compute's ncu on PATH"
        ) from None


def is_compressed_ncu(report: Path) -> bool:
    return read_at(report, 0, len(NCU_MAGIC)) != NCU_MAGIC


def ends_early(report: Path) -> bool:
    """Whether an uncompressed report stops inside a block, which `ncu_report` would pass over in silence.

    After the magic come the file's header and then blocks. Each header is a protobuf message after its 4-byte size.
    Field 5 of a block's header is the size of the payload that follows it.
    """
    if is_compressed_ncu(report):
        return False
    size = report.stat().st_size
    at = len(NCU_MAGIC)
    with suppress(ValueError):
        while at < size:
            header_size = int.from_bytes(read_at(report, at, 4), "little")
            if at + 4 + header_size > size:
                return True
            header = dict(protobuf_fields(read_at(report, at + 4, header_size)))
            payload_size = header.get(5, 0) if at > len(NCU_MAGIC) else 0
            at += 4 + header_size + (payload_size if isinstance(payload_size, int) else 0)
    return at > size


def with_true_suffix(report: Path) -> Path:
    """The report, or a link to it. The module picks its decoder by the suffix."""
    suffix = COMPRESSED_NCU_SUFFIX if is_compressed_ncu(report) else NCU_SUFFIX
    if report.suffix == suffix:
        return report
    link = user_folder(report) / f"link{suffix}"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(report)
    return link


def open_ncu(report: Path) -> list[Callable[[], Any]]:
    """For each launch, a function that opens it as an action of `ncu_report`. An opened one costs megabytes."""
    module = ncu_module()
    path = with_true_suffix(report)
    try:
        context = module.load_report(str(path))
    except (OSError, RuntimeError, ValueError, TypeError, AttributeError):
        context = ()

    def action(group: int, index: int) -> Any:
        return context[group].action_by_idx(index)

    counts = [group.num_actions() for group in context]
    if not any(counts):
        raise CprError(f"{report} is damaged or holds no launches; copy it again, or check ncu's filters")
    return [partial(action, group, index) for group, count in enumerate(counts) for index in range(count)]


def metric_value(action: Any, name: str) -> Any:
    metric = action.metric_by_name(name)
    return None if metric is None else metric.value()


def nvtx_stack(action: Any) -> list[tuple[str, str]]:
    """The domain and the label of each range open at a launch, outermost first in each domain."""
    state = action.nvtx_state()
    if state is None:
        return []
    stack = []
    for domain in map(state.domain_by_id, state.domains()):
        name = UNNAMED_DOMAIN if domain.name() in ("", "<default domain>") else domain.name()
        stack += [(name, clean_label(label)) for label in (*domain.start_end_ranges(), *domain.push_pop_ranges())]
    return stack


def rule_results(action: Any, launch: int) -> list[RuleResult]:
    """What Nsight Compute's rules found in a launch: global estimates before local ones, and the largest first."""
    module = ncu_module()
    scopes = {module.SpeedupType_GLOBAL: "global", module.SpeedupType_LOCAL: "local"}
    results = []
    for rule in action.rule_results_as_dicts():
        message = rule.get("rule_message") or {}
        estimate = rule.get("speedup_estimation") or {}
        if text := " ".join(re.sub(RULE_LINK, r"\1\2", message.get("message") or "").split()):
            title = message.get("title") or rule.get("name")
            scope = scopes.get(estimate.get("type"))
            results.append(RuleResult(launch, rule["rule_identifier"], title, scope, estimate.get("speedup"), text))
    scope_order = ("global", "local", None)
    return sorted(results, key=lambda result: (scope_order.index(result.scope), -(result.speedup_pct or 0)))


def launch_row(action: Any, launch: int, rules: Sequence[RuleResult]) -> Row:
    """A launch's HEADLINES, its LAUNCH_KEYS except `operator`, and its `full_name workload gpu` and NVTX `stack`."""
    row = {}
    for key, name in HEADLINES.items():
        value = metric_value(action, name)
        row[key] = value if value is None or key.endswith("_pct") else round(value)
    for shape in ("grid", "block"):
        sizes = [metric_value(action, f"launch__{shape}_dim_{axis}") for axis in "xyz"]
        row[shape] = None if None in sizes else ",".join(str(int(size)) for size in sizes)
    stack = nvtx_stack(action)
    workloads = {action.WorkloadType_KERNEL: "kernel", action.WorkloadType_GRAPH: "graph"}
    return row | {
        "launch": launch,
        "kernel": action.name(),
        "full_name": action.name(action.NameBase_DEMANGLED),
        "workload": workloads.get(action.workload_type(), "range"),
        "gpu": metric_value(action, "device__attribute_display_name"),
        "nvtx": "/".join(label for _, label in stack) or None,
        "stack": json.dumps(stack),
        "top_rule": next((rule.name for rule in rules if rule.scope), None),
    }


def launch_tables(action: Any, launch: int) -> Frames:
    """One launch's rows of the NCU_TABLES."""
    rules = rule_results(action, launch)
    metrics = [
        {"launch": launch, "counter": name, "value": mixed(metric.value()), "unit": metric.unit() or None}
        for name in action.metric_names()
        if (metric := action.metric_by_name(name)) is not None
    ]
    launch_keys = (*LAUNCH_KEYS, "full_name", "workload", "gpu", "stack")
    return {
        "ncu-launches": frame_of([launch_row(action, launch, rules)], launch_keys),
        "ncu-metrics": frame_of(metrics, METRIC_KEYS),
        "ncu-rules": frame_of((rule._asdict() for rule in rules), RuleResult._fields),
    }


class Listing:
    """One launch's machine code, with the source and the counters of each instruction."""

    def __init__(self, action: Any) -> None:
        self.action = action

    @cached_property
    def sources(self) -> dict[str, str]:
        """Each source file's text, which is empty unless the report embeds it."""
        return dict(self.action.source_files())

    @cached_property
    def source_lines(self) -> dict[object, str]:
        """By file and line number."""
        return {
            (file, number): line.strip()
            for file, text in self.sources.items()
            if text
            for number, line in enumerate(text.split("\n"), 1)
        }

    def instruction_at(self, pc: int, kernel_start: int) -> Row:
        row = {
            "pc": str(pc),
            "offset": hex(pc - kernel_start),
            "sass": " ".join(self.action.sass_by_pc(pc).split()),
            "ptx": " ".join(self.action.ptx_by_pc(pc).split()) or None,
        }
        if (place := self.action.source_info(pc)) is None:
            return row
        source = self.source_lines.get((place.file_name(), place.line()))
        return row | {"file": place.file_name(), "line": place.line(), "source": source}

    @cached_property
    def instructions(self) -> pl.DataFrame:
        """Each instruction's `pc offset sass ptx file line source`."""
        metric = self.action.metric_by_name("launch__function_pcs")
        function_starts = [] if metric is None else [metric.value(index) for index in range(metric.num_instances())]
        rows: dict[int, Row] = {}
        for pc in function_starts:
            while pc not in rows and self.action.sass_by_pc(pc).strip():
                rows[pc] = self.instruction_at(pc, kernel_start=function_starts[0])
                pc += INSTRUCTION_BYTES
        return frame_of(rows.values(), ("pc", "offset", "sass", "ptx", "file", "line", "source"))

    @property
    def has_lines(self) -> bool:
        return self.instructions["line"].count() > 0

    @cached_property
    def counters(self) -> list[str]:
        return sorted(self.action.metric_names())

    def per_instruction(self, names: Iterable[str]) -> pl.DataFrame:
        """The `instructions` with each `counter` and its `value`, for those of some counters that are kept by PC.

        Other counters have instances too, under ids that are no PC.
        """
        pcs = set(self.instructions["pc"])
        rows = []
        for name in names:
            metric = self.action.metric_by_name(name)
            if metric is None or not metric.has_correlation_ids() or name == "launch__function_pcs":
                continue
            ids = metric.correlation_ids()
            values = [(str(ids.value(index)), metric.value(index)) for index in range(metric.num_instances())]
            if "pcsamp" in name or any(pc in pcs for pc, _ in values):
                rows += [(pc, name, value) for pc, value in values if isinstance(value, int | float)]
        values_by_pc = pl.DataFrame(rows, {"pc": pl.String, "counter": pl.String, "value": pl.Float64}, orient="row")
        return attach(values_by_pc, self.instructions, ["pc"])


class Profile(CachedTables):
    """One Nsight Compute report. Its launch, metric and rule tables are cached; a listing needs the report."""

    def __init__(self, source: Path, storage: Storage, rules: Rules) -> None:
        if identify(source) != "ncu":
            raise CprError(f"{source} is from Nsight Systems; read it with `cpr summary`, or see `cpr ncu command`")
        if ends_early(source):
            raise CprError(f"{source} is truncated; copy it again, or wait until ncu has finished writing it")
        super().__init__(source, storage, "ncu")
        self.rules = rules
        self.entry = self.cache.find(report=self.source_fingerprint)

    @cached_property
    def openers(self) -> list[Callable[[], Any]]:
        return open_ncu(self.source)

    def action(self, launch: int) -> Any:
        self.check_launch(launch, len(self.openers))
        action = self.openers[launch]()
        if not action.metric_names():
            raise CprError(f"{self.source} is truncated: launch {launch} has no metrics; copy or record it again")
        return action

    def check_launch(self, launch: int, count: int) -> None:
        if not 0 <= launch < count:
            raise CprError(f"{self.source.name} has no launch {launch}; choose --launch from 0 to {count - 1}")

    def rebuild(self) -> None:
        parts = []
        for launch in range(len(self.openers)):
            progress(f"Reading launch {launch + 1} of {len(self.openers)}")
            parts.append(launch_tables(self.action(launch), launch))
        tables = {name: pl.concat(part[name] for part in parts) for name in NCU_TABLES}
        self.hold(tables, {}, {"report": self.source_fingerprint})

    def rows(self, name: str, launch: int | None = None) -> pl.DataFrame:
        """The `launches`, `metrics` or `rules`, or one launch's rows of them. Without a cache, only that is opened."""
        if launch is None:
            return self.table(f"ncu-{name}").collect()
        if not (self.entry or self.tables):
            return launch_tables(self.action(launch), launch)[f"ncu-{name}"]
        self.check_launch(launch, len(self.rows("launches")))
        return self.table(f"ncu-{name}").filter(launch=launch).collect()


# ---- Launches and their metrics

INSPECT_KEYS = (*INFO_KEYS, "unit", "scope", "speedup_pct", "message")
NCU_COMPARE_KEYS = keys_of("kernel new_kernel base_launch new_launch counter base new change_pct unit")
NO_ESTIMATES = Note("No rule estimates a speed-up here", remedy="Record with `--set full` and a recent ncu")


def operator_of(stack: Iterable[Sequence[str]], operator_domain: str) -> str | None:
    """The innermost operator in a launch's NVTX stack."""
    labels = [label for domain, label in stack if domain == operator_domain and label not in DEFAULT_EXCLUDE]
    operators = [
        label for label in labels if not (re.match(WINDOW_LABEL, label) or re.match(KNOWN_WRAPPER_LABEL, label))
    ]
    return operators[-1] if operators else None


def launches_of(profile: Profile, selection: LaunchSelection) -> pl.DataFrame:
    """The launches that pass the filters, each with its operator."""
    rows = profile.rows("launches", selection.launch)
    stacks = [json.loads(stack) for stack in rows["stack"]]
    operators = [operator_of(stack, profile.rules.domain) for stack in stacks]
    rows = rows.with_columns(operator=pl.Series(operators, dtype=pl.String))
    if selection.nvtx_range:
        names = [[path, *(label for _, label in stack)] for path, stack in zip(rows["nvtx"], stacks, strict=True)]
        rows = rows.filter(pl.Series([bool(matching(some, selection.nvtx_range)) for some in names], dtype=pl.Boolean))
    if selection.kernel:
        rows = rows_matching(rows, selection.kernel, "kernel", "full_name")
    if selection.grid:
        rows = rows.filter(grid=selection.grid)
    if selection.block:
        rows = rows.filter(block=selection.block)
    return rows


def one_launch(profile: Profile, selection: LaunchSelection, tell: Tell) -> int:
    """The launch that `--launch` names, or else the longest that passes the filters."""
    if selection.launch is not None:
        return selection.launch
    rows = ranked(launches_of(profile, selection), "duration_ns")
    if not len(rows):
        raise CprError("no launch passes the filters; `cpr ncu launches` lists them all")
    launch, kernel = rows.select("launch", "kernel").row(0)
    if len(rows) > 1:
        tell(Note(f"Launch {launch} ({kernel}) is the longest of {len(rows)}", remedy="Choose with --launch"))
    return int(launch)


def how_to_collect(counter: str) -> str:
    is_glob = re.search(r"[*?\[]", counter)
    return "record with `ncu --set full`" if is_glob else f"record with `ncu --metrics {counter}` or `--set full`"


def counters_in(profile: Profile, names: Sequence[str], globs: str, tell: Tell, remedy: str = "") -> list[str]:
    """The counters that match some globs. A glob that matches none gets a note, and if all do, that is an error."""
    counters = matching(names, globs)
    for wanted in map(str.strip, globs.split(",")):
        if not matching(names, wanted):
            fact = f"{profile.source.name} has no metric '{wanted}'"
            if not counters:
                raise CprError(f"{fact}; {remedy or how_to_collect(wanted)}")
            tell(Note(fact, remedy=capitalised(remedy or how_to_collect(wanted))))
    return counters


def missing_headlines(keys: Sequence[str]) -> list[Note]:
    if not keys:
        return []
    metrics = ",".join(HEADLINES[key] for key in keys)
    return [Note(f"Missing: {listed(keys)}", remedy=capitalised(how_to_collect(metrics)))]


def no_workloads_note(workload: str, others: int) -> Note:
    remedies = []
    if flag := {"range": "--replay-mode range", "graph": "--graph-profiling graph"}.get(workload):
        remedies.append(f"ncu records them with {flag}")
    if others:
        remedies.append(f"`cpr ncu summary` counts the {counted(others, 'other workload')}")
    return Note(f"No {workload} workloads match", remedy=". ".join(remedies))


def ncu_launches_view(
    profile: Profile, selection: LaunchSelection, display: Display, workload: str = "kernel"
) -> Document:
    all_workloads = launches_of(profile, selection)
    rows = all_workloads.filter(workload=workload).select(LAUNCH_KEYS)
    notes = missing_headlines([key for key in HEADLINES if key in rows and rows[key].has_nulls()])
    if not len(rows):
        notes.append(no_workloads_note(workload, len(all_workloads)))
    elif not rows["nvtx"].count():
        notes.append(Note("No launch has NVTX ranges", "operators are unknown", "Record with `ncu --nvtx`"))
    if_known = keys_of("occupancy_pct sm_pct memory_pct top_rule grid block registers nvtx operator")
    shown = ["launch", "kernel", "duration_ns", *(key for key in if_known if rows[key].count())]
    return listing(Table(rows, ["launch"], shown=shown, default_limit=40), display, notes)


def best_findings(profile: Profile, selection: LaunchSelection, launches: pl.DataFrame) -> Iterator[Fact]:
    """The five rule findings that would save most time, each kernel's and rule's only once."""
    findings = profile.rows("rules", selection.launch).filter(scope="global").join(launches, on="launch")
    findings = ranked(findings.with_columns(saving=pl.col("duration_ns") * pl.col("speedup_pct") / 100), "saving")
    for row in findings.unique(["kernel", "name"], keep="first", maintain_order=True).head(5).to_dicts():
        gain = f"up to {human(row['saving'], 'ns')} ({human(row['speedup_pct'], 'pct')})"
        yield Fact("findings", f"launch {row['launch']}: {row['name']}", f"{gain} of {row['kernel']}")


def ncu_summary_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    launches = launches_of(profile, selection)
    all_timed = not launches["duration_ns"].has_nulls()
    other_workloads = Counter(launches.filter(pl.col("workload") != "kernel")["workload"])
    kernels = ranked(grouped(launches, ["kernel"], time=pl.sum("duration_ns")), "time").head(10)
    findings = list(best_findings(profile, selection, launches))
    facts = [
        Fact("totals", "launches", len(launches), "count"),
        *(Fact("totals", f"{kind} workloads", count, "count") for kind, count in other_workloads.items()),
        Fact("totals", "duration_ns", launches["duration_ns"].sum() if all_timed else None, "ns"),
        Fact("totals", "gpu", listed(launches["gpu"].drop_nulls().unique().sort()) or None),
        *(Fact("time by kernel", kernel, time if all_timed else None, "ns") for kernel, time in kernels.rows()),
        *findings,
    ]
    notes = missing_headlines([] if all_timed else ["duration_ns"])
    if not findings:
        notes.append(NO_ESTIMATES)
    return listing(fact_table(facts), display, notes)


def inspected_rows(profile: Profile, launch: int, rules: Sequence[RuleResult]) -> Iterator[Row]:
    """The rows of `ncu inspect`: rules with an estimate, what the launch is, its headline metrics, and other rules."""
    for rule in rules:
        if rule.scope:
            yield rule._asdict() | {"section": "findings", "value": mixed(rule.speedup_pct), "unit": "%"}
    (about,) = launches_of(profile, LaunchSelection(launch=launch)).to_dicts()
    for key in ("launch", "kernel", "gpu", "grid", "block", "nvtx", "operator"):
        yield {"section": "launch", "name": key, "value": mixed(about[key])}
    metrics = profile.rows("metrics", launch).select("counter", "value", "unit")
    values = metrics.rows_by_key("counter", named=True, unique=True)
    for key, name in HEADLINES.items():
        yield {"section": "metrics", "name": key, **values.get(name, {})}
    for rule in rules:
        if not rule.scope:
            yield rule._asdict() | {"section": "remarks", "value": mixed(rule.speedup_pct)}


def inspect_table(rows: pl.DataFrame, rules: Sequence[RuleResult]) -> Table:
    titles = {(rule.name, rule.message): rule.label for rule in rules}
    shown_messages = [rule.message for rule in rules[:2] if rule.scope]  # they are long

    def unit(row: Row) -> str:
        *_, suffix = row["name"].split("_")
        return str(suffix) if row["section"] == "metrics" else "id"

    def value(row: Row) -> str:
        title = titles.get((row["name"], row["message"]))
        if not title:
            return human(unmixed(row["value"]), unit(row))
        if not row["scope"]:
            return title
        where = "" if row["scope"] == "global" else " in one unit"
        return f"{title}: saves up to {human(row['speedup_pct'], 'pct')}{where}"

    def message(row: Row) -> list[str]:
        return [row["message"]] if row["scope"] and row["message"] in shown_messages else []

    table = sectioned_list(rows, lambda row: without_unit(row["name"], unit(row)), value)
    return table._replace(details=message)


def ncu_inspect_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    notes: list[Note] = []
    launch = one_launch(profile, selection, notes.append)
    rules = [RuleResult(*row) for row in profile.rows("rules", launch).rows()]
    rows = list(inspected_rows(profile, launch, rules))
    if not any(rule.scope for rule in rules):
        notes.append(NO_ESTIMATES)
    notes += missing_headlines([row["name"] for row in rows if row["section"] == "metrics" and "value" not in row])
    next_step = Shell(
        display.suggest("ncu warp-stalls", "--launch", launch, "--by", "line"),
        "`--format markdown` has every rule's message. For the lines where warps stall:",
    )
    return listing(inspect_table(frame_of(rows, INSPECT_KEYS), rules), display, notes, [next_step])


def chosen_metrics(profile: Profile, selection: LaunchSelection, notes: list[Note]) -> pl.DataFrame:
    """The `kernel` and METRIC_KEYS of the selected launches, for `--counter` or the headlines. It adds to `notes`."""
    metrics = profile.rows("metrics", selection.launch)
    recorded = metrics["counter"].unique().sort().to_list()
    if selection.counter:
        names = counters_in(profile, recorded, selection.counter, notes.append)
    else:
        names = list(HEADLINES.values())
        notes += missing_headlines([key for key, name in HEADLINES.items() if name not in recorded])
    launches = launches_of(profile, selection).select("launch", "kernel")
    return launches.join(metrics.filter(pl.col("counter").is_in(names)), on="launch", maintain_order="left_right")


def ncu_metrics_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    notes: list[Note] = []
    rows = chosen_metrics(profile, selection, notes)
    if not selection.per_launch:
        return listing(Table(rows.select(METRIC_KEYS), ("launch", "counter"), default_limit=100), display, notes)
    wide = rows.pivot("counter", index=["launch", "kernel"], values="value")
    custom = [Column(counter, counter, "mixed", "") for counter in unique(rows["counter"])]
    return listing(Table(wide, ["launch"], custom, default_limit=100), display, notes)


def paired_metrics(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """The NCU_COMPARE_KEYS, from two reports' `chosen_metrics`.

    Launches pair off by kernel name and order. If each side has one launch, those two pair whatever their names are.
    """
    is_one_each = base["launch"].n_unique() == 1 and new["launch"].n_unique() == 1
    pair = pl.lit("") if is_one_each else pl.format("{} {}", "kernel", pl.col("launch").rank("dense").over("kernel"))
    base = base.with_columns(pair=pair)
    new = new.with_columns(pair=pair)
    base_launches = base.select("pair", "kernel", base_launch="launch").unique()
    new_launches = new.select("pair", new_kernel="kernel", new_launch="launch").unique()
    base_values = base.select("pair", "counter", "unit", base="value")
    new_values = new.select("pair", "counter", new_unit="unit", new="value")
    values = base_values.join(new_values, on=["pair", "counter"], how="full", coalesce=True)
    before = pl.col("base").cast(pl.Float64, strict=False)
    after = pl.col("new").cast(pl.Float64, strict=False)
    change = pl.when(before != 0).then((after - before) / before.abs() * 100).when(after == before).then(0.0)
    return (
        values.join(base_launches.join(new_launches, on="pair"), on="pair")
        .with_columns(unit=pl.coalesce("unit", "new_unit"), change_pct=change)
        .sort("base_launch", "counter")
        .select(NCU_COMPARE_KEYS)
    )


def ncu_compare_view(profiles: Sequence[Profile], selection: LaunchSelection, display: Display) -> Document:
    base_profile, new_profile = profiles
    new_selection = selection if selection.new_launch is None else selection._replace(launch=selection.new_launch)
    notes: list[Note] = []
    base = chosen_metrics(base_profile, selection, notes)
    new = chosen_metrics(new_profile, new_selection, notes)
    rows = paired_metrics(base, new)
    if not len(rows):
        raise CprError("the reports have no kernel in common; pair two launches with --launch and --new-launch")
    if unpaired := base["launch"].n_unique() + new["launch"].n_unique() - 2 * rows["base_launch"].n_unique():
        notes.append(Note(f"Left out: {counted(unpaired, 'launch', 'launches')} with no partner of the same kernel"))
    table = Table(
        rows,
        ["base_launch", "counter"],
        shown=keys_of("counter base new change_pct unit"),
        heading="{kernel} (launch {base_launch}) -> {new_kernel} (launch {new_launch})".format_map,
        default_limit=100,
    )
    return listing(table, display, notes)


# ---- Source lines and instructions

PLACES = {"line": ("file", "line", "source"), "sass": ("offset", "sass", "file", "line"), "file": ("file",)}
STALL_COUNTS = keys_of("samples not_issued_samples")
STALL_PREFIX = "smsp__pcsamp_warps_issue_stalled_"
NOT_ISSUED = "_not_issued"
NOT_ADDITIVE = r"_nway$|avg_thread_executed"
RECORD_SOURCE = "record with `ncu --section SourceCounters` or `--set full`"
NO_LINES = Note(
    "The report has no line information", remedy="Compile with -lineinfo, and record with `--import-source yes`"
)


def listing_of(profile: Profile, selection: LaunchSelection, tell: Tell) -> Listing:
    return Listing(profile.action(one_launch(profile, selection, tell)))


def place_keys(code: Listing, by: str, tell: Tell) -> Sequence[str]:
    """The columns by which `--by` groups instructions. Without line information, each instruction stands alone."""
    if by == "sass" or code.has_lines:
        return PLACES[by]
    tell(NO_LINES._replace(effect="instructions are shown instead"))
    return (*PLACES["sass"], "source") if by == "line" else PLACES["sass"]


def one_dimension(selection: LaunchSelection) -> str:
    by, *more = selection.by
    if more:
        raise UsageError(f"--by takes one word here; choose {' or '.join(selection.by)}")
    return by


def source_table(rows: pl.DataFrame, keys: Sequence[str]) -> Table:
    """Rows by line or instruction. People get each file by its name alone, and the line's text under the row."""
    shown = [key for key in rows.columns if key not in ("source", "counter") and (rows[key].count() or not len(rows))]
    file_name = computed_cell("File", lambda row: row["file"] and without_folder(row["file"]))
    return Table(
        rows,
        [key for key in keys if key not in ("source", "sass")],
        shown=[file_name if key == "file" else key for key in shown],
        details=lambda row: [row["source"]] if row.get("source") else [],
        default_limit=20,
    )


def ncu_source_metrics_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    by = one_dimension(selection)
    globs = selection.counter or "inst_executed"
    notes: list[Note] = []
    code = listing_of(profile, selection, notes.append)
    counters = counters_in(profile, code.counters, globs, notes.append, RECORD_SOURCE)
    values = code.per_instruction(counters)
    if not len(values):
        fact = f"No values are kept by instruction for {listed(counters, 3)}"
        notes.append(Note(fact, remedy="`cpr ncu metrics` has the totals"))
    keys = [*place_keys(code, by, notes.append), "counter"]
    total = pl.when(pl.first("counter").str.contains(NOT_ADDITIVE)).then(pl.max("value")).otherwise(pl.sum("value"))
    rows = ranked(grouped(values, keys, value=total), "value").sort("counter", maintain_order=True)
    rows = rows.with_columns(value=pl.Series(map(mixed, rows["value"]), dtype=pl.String))
    return listing(source_table(rows, keys)._replace(heading=lambda row: row["counter"]), display, notes)


def ncu_stalls_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    by = one_dimension(selection)
    notes: list[Note] = []
    code = listing_of(profile, selection, notes.append)
    values = code.per_instruction(counters_in(profile, code.counters, f"{STALL_PREFIX}*", notes.append, RECORD_SOURCE))
    values = values.with_columns(
        pl.col("value").cast(pl.Int64),
        reason=pl.col("counter").str.strip_prefix(STALL_PREFIX).str.strip_suffix(NOT_ISSUED),
        not_issued=pl.col("counter").str.ends_with(NOT_ISSUED),  # these samples are among the others too
    )
    keys = [] if by == "reason" else list(place_keys(code, by, notes.append))
    samples = pl.col("value").filter(~pl.col("not_issued")).sum()
    not_issued = pl.col("value").filter("not_issued").sum()
    rows = grouped(values, [*keys, "reason"], samples=samples, not_issued_samples=not_issued)
    rows = ranked(rows, "samples")
    if keys:
        sums = {key: pl.sum(key) for key in STALL_COUNTS}
        rows = ranked(grouped(rows.filter(pl.col("samples") > 0), keys, reason=pl.first("reason"), **sums), "samples")
    if not values["not_issued"].any():
        rows = rows.with_columns(not_issued_samples=unknown_integer())
        notes.append(Note("Samples without an issue are unknown", remedy=capitalised(RECORD_SOURCE)))
    return listing(source_table(rows, keys or ["reason"])._replace(bar=["samples"]), display, notes)


def source_heading(row: Row) -> str:
    if not row["file"]:
        return "(no source line)"
    return f"{without_folder(row['file'])}:{row['line']}  {row['source'] or ''}"


def ncu_disasm_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    notes: list[Note] = []
    code = listing_of(profile, selection, notes.append)
    if not len(code.instructions):
        raise CprError(f"{profile.source.name} holds no machine code for this launch; {RECORD_SOURCE}")
    if not code.has_lines:
        notes.append(NO_LINES)
    shown = [key for key in ("offset", "sass", "ptx") if code.instructions[key].count()]
    return listing(Table(code.instructions.drop("pc"), ["offset"], shown=shown, heading=source_heading), display, notes)


def ncu_sources_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    if selection.launch is None:
        launches = launches_of(profile, selection).unique("full_name")["launch"].to_list()
    else:
        launches = [selection.launch]
    embedded: dict[str, bool] = defaultdict(bool)
    for launch in launches:
        code = Listing(profile.action(launch))
        for file in {*code.sources, *code.instructions["file"].drop_nulls()}:
            embedded[file] |= bool(code.sources.get(file))
    notes = [] if embedded else [NO_LINES]
    if not all(embedded.values()):
        notes.append(Note("Not every file's text is in the report", remedy="Record with `--import-source yes`"))
    rows = frame_of(({"file": file, "embedded": embedded[file]} for file in sorted(embedded)), ("file", "embedded"))
    return listing(Table(rows, ["file"]), display, notes)


# ---- The command that profiles a kernel

NCU_COMMAND_KEYS = keys_of("operator kernel duration_ns command")


def costliest_launch(trace: Trace, selection: Selection) -> Row:
    """The longest launch of the kernel that takes most of an operator's device time, or most of any."""
    keys = ["window", "operator", "operator_row", "name_row", "process", "launch", "duration_ns"]
    launches = trace.keep(trace.events(KERNELS, keys), selection)
    if selection.operator is not None:
        need_domain(trace)
        choices = trace.operators["operator"].unique().sort()
        if not (operators := matching(choices, selection.operator)):
            remedy = f"choose --operator from {listed(choices, 30)}"
            raise CprError(f"{trace.name} has no operator '{selection.operator}'; {remedy}")
        launches = launches.filter(pl.col("operator").is_in(operators))
    no_true_kernel = pl.col("kernel").str.starts_with(GRAPH_NAME) | (pl.col("kernel") == DECOMPRESSION_NAME)
    names = kernel_names(trace, selection).filter(~no_true_kernel.fill_null(False))
    candidates = launches.collect().join(names, on="name_row", how="semi")
    if not len(candidates):
        which = f"no kernel matching '{selection.kernel}'" if selection.kernel else "no kernel"
        raise CprError(f"{which} was recorded in {selection.operator or trace.name}; `cpr kernels` shows what was")
    kernel_total = pl.sum("duration_ns").over("operator", "name_row")
    return candidates.sort(-kernel_total, -pl.col("duration_ns"), "launch").row(0, named=True)


class NvtxFilter(NamedTuple):
    """The operator range to which ncu is confined."""

    label: str
    stacked: bool

    def flags(self, domain: str) -> list[str]:
        def escaped(text: str) -> str:
            return re.sub(r"([\\@,\[\]/*+])", r"\\\1", text)

        prefix = "" if domain == UNNAMED_DOMAIN else f"{escaped(domain)}@"
        suffix = "/" if self.stacked else ""  # which means push/pop
        return ["--nvtx", "--nvtx-include", prefix + escaped(self.label) + suffix]


def launches_ncu_counts(trace: Trace, process: int, name_rows: pl.Series, inside: NvtxFilter | None) -> pl.DataFrame:
    """The `thread` and `launch` of each launch of a process that passes ncu's filters."""
    kernels = trace.events(KERNELS, ["name_row", "process", "thread", "launch"])
    launches = kernels.filter(pl.col("name_row").is_in(name_rows.to_list()), process=process).collect()
    if inside is None:
        return launches
    ranges = trace.labelled([inside.label]).filter(process=process).sort("thread", "start", -pl.col("end"))
    return launches.filter(ThreadAxis(ranges).holds(launches, "launch"))


def program_to_profile(trace: Trace, process: int, tell: Tell) -> ProfiledCommand:
    capture = next(report.capture for report in trace.reports if report.has_any_of([process]))
    program = profiled_command(capture.source, capture.storage)
    if not program.words:
        tell(Note("The export does not say what was profiled", remedy="Put your command in place of PROGRAM"))
    elif program.lacks_secrets:
        tell(SECRETS_LEFT_OUT)
    return program._replace(words=program.words or ["PROGRAM"])


def ncu_command_view(trace: Trace, selection: Selection, display: Display) -> Document:
    if selection.operator is None and selection.kernel is None:
        raise UsageError("`cpr ncu command` needs --operator or --kernel; `cpr kernels` lists them")
    launch = costliest_launch(trace, selection)
    inside = None
    if launch["operator_row"] is not None:
        operator_range = trace.table(RANGES).filter(row=launch["operator_row"]).select("label", "stacked")
        inside = NvtxFilter(*operator_range.collect().row(0))
    names = trace.names.row(launch["name_row"], named=True)
    name_key = "mangled" if names["mangled"] else "kernel"
    same_name = trace.names.filter(pl.col(name_key) == names[name_key])["name_row"]
    counted_by_ncu = launches_ncu_counts(trace, launch["process"], same_name, inside)
    notes: list[Note] = []
    program = program_to_profile(trace, launch["process"], notes.append)
    if counted_by_ncu["thread"].n_unique() > 1 or len(trace.processes) > 1:
        effect = "--launch-skip may reach another launch of this one"
        notes.append(Note("Several threads or processes launch kernels", effect))
    output = re.sub(r"[^A-Za-z0-9_]+", "-", f"{inside.label if inside else ''}-{names['kernel']}").strip("-")
    words = [
        *("ncu", "--target-processes", "all"),
        *(inside.flags(trace.rules.domain) if inside else ()),
        *("--kernel-name-base", "mangled" if names["mangled"] else "function", "--kernel-name", names[name_key] or ""),
        *("--launch-skip", str((counted_by_ncu["launch"] < launch["launch"]).sum()), "--launch-count", "1"),
        *("--set", "full", "--import-source", "yes", "-o", output[:80] or "profile"),
        *("--", *program.words),
    ]
    line = " ".join(map(shell_word, words))
    if program.folder:
        line = f"cd {shell_word(program.folder)} && {line}"
    rows = frame_of([launch | {"kernel": names["kernel"], "command": line}], NCU_COMMAND_KEYS)
    return Document(arranged(Table(rows, ("operator", "kernel")), display), [Shell(line)], notes)


# ==== Rendering =======================================================================================================

# ---- For programs


def as_ascii_json(text: str) -> str:
    """JSON with every other character escaped, so that it survives any terminal."""
    if text.isascii() and "\x7f" not in text:
        return text

    def escaped(match: re.Match[str]) -> str:
        return json.dumps(match.group()).strip('"').replace("\x7f", "\\u007f")

    return re.sub(r"[^\x00-\x7e]+", escaped, text)


def json_object(rows: pl.DataFrame) -> pl.Expr:
    """Each row as JSON. Where queries are text because some have names, a whole number is still a number."""
    as_text = pl.struct(pl.all()).struct.json_encode()
    keys = [key for key in QUERY_COLUMNS if rows.schema.get(key) == pl.String]
    if not keys:
        return as_text
    are_numbers = pl.all_horizontal(pl.col(key).str.contains(QUERY_NUMBER).fill_null(True) for key in keys)
    numbers = [pl.col(key).cast(pl.Int64, strict=False) for key in keys]
    return (
        pl.when(are_numbers)
        .then(pl.struct(pl.all()).struct.with_fields(numbers).struct.json_encode())
        .otherwise(as_text)
    )


def json_lines(rows: pl.DataFrame, mixed_keys: Sequence[str] = ()) -> Iterator[str]:
    """The rows as JSON objects, one to a line. Each piece of text holds one row or many, with commas between them."""
    rows = with_public_queries(rows)
    for piece in rows.iter_slices(1 << 14):
        objects = piece.select(json_object(rows)).to_series()
        if not mixed_keys:
            yield as_ascii_json(objects.str.join(",\n").item())
            continue
        for row in map(json.loads, objects):
            yield json.dumps(row | {key: unmixed(row[key]) for key in mixed_keys}, separators=(",", ":"))


def json_list(pieces: Iterable[str], before: str = "", after: str = "") -> str:
    """A JSON list between two texts. It can run to hundreds of megabytes, so it is joined only once."""
    parts: list[str] = []
    for piece in pieces:
        parts += [",\n" if parts else "[\n", piece]
    return "".join([before, *parts, "\n]" if parts else "[]", after])


def mixed_columns(table: Table) -> list[str]:
    return [key for key in table.rows.columns if table.column(key).unit == "mixed"]


def render_json(document: Document) -> str:
    table = document.data.whole()
    lines = json_lines(table.rows, mixed_columns(table))
    return json.dumps(json.loads(next(lines)), indent=2) if document.single else json_list(lines)


def row_keys(table: Table, *, single: bool) -> pl.Series:
    """What identifies each row, as `query=3/operator=Join`. Rows that this leaves alike are numbered."""
    if not table.keys:
        return pl.Series("key", ["total"] if single else map(str, range(len(table.rows))), pl.String)
    values = {key: pl.col(key).cast(pl.String) for key in table.keys}
    if "node" in values and "type" in table.rows:  # the rows of `plan` that have no node differ in their type
        values["node"] = pl.coalesce("node", "type")
    parts = [pl.lit(f"{key}=") + value.fill_null("") for key, value in values.items()]
    repeat = pl.int_range(pl.len()).over("key")
    numbered = pl.when(repeat > 0).then(pl.format("{}#{}", "key", repeat + 1)).otherwise("key")
    return table.rows.select(key=pl.concat_str(parts, separator="/")).select(key=numbered).to_series()


def render_envelope(outcome: Document | CprError, command: str, reports: Sequence[str], notes: Sequence[Note]) -> str:
    head = json.dumps({"schema": "v1", "command": command, "reports": reports}).removesuffix("}")
    tail = f'"notes": {json.dumps(unique(map(str, notes)))}}}'
    if isinstance(outcome, CprError):
        return f'{head}, "error": {json.dumps({"message": str(outcome)})}, {tail}'
    table = outcome.data.whole()
    spare_name = "key_"  # for a column of the user's that is called `key`
    while spare_name in table.rows:
        spare_name += "_"
    rows = table.rows.rename({"key": spare_name}, strict=False).insert_column(0, row_keys(table, single=outcome.single))
    counts = f'"count": {len(rows)}, "total_matched": {table.matched}'
    return json_list(json_lines(rows, mixed_columns(table)), f'{head}, "data": {{{counts}, "rows": ', f"}}, {tail}")


def csv_text(text: str) -> str:
    """Text that no spreadsheet runs as a formula, and no terminal as an escape."""
    guard = "'" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else ""
    return guard + "\n".join(map(printable, text.split("\n")))


def csv_column(column: pl.Series, *, is_mixed: bool) -> pl.Series:
    """A column with its name and its texts made safe."""

    def safe(cell: str) -> str:
        value = unmixed(cell) if is_mixed else cell
        return csv_text(value) if isinstance(value, str) else cell

    texts = column.unique().drop_nulls().to_list() if column.dtype == pl.String else []
    if changes := {text: safe(text) for text in texts if safe(text) != text}:
        column = column.replace(changes)
    return column.alias(csv_text(column.name))


def render_csv(document: Document) -> str:
    table = document.data.whole()
    mixed_keys = mixed_columns(table)
    rows = table.rows.cast({pl.Enum: pl.String})
    columns = [csv_column(column, is_mixed=column.name in mixed_keys) for column in rows]
    return pl.DataFrame(columns).write_csv().removesuffix("\n")


def branch_label(key: str, value: object) -> str:
    """A key's value, for where no header says which key it is."""
    if value is None:
        return OUTSIDE_OPERATORS if key == "operator" else f"(no {key})"
    if isinstance(value, str) and key != "query":
        return printable(value)
    return printable(f"{COLUMNS[key].title} {value}")


def render_folded(document: Document) -> str:
    """The stacks that flame graph viewers read."""
    table = document.data
    lines = []
    for row in table.rows.iter_rows(named=True):
        stack = ";".join(branch_label(key, row[key]).replace(";", ",") for key in table.keys)
        lines.append(f"{stack} {row['device_time_ns']}")
    return "\n".join(lines)


def json_types(column: Column) -> list[str]:
    if column.key in QUERY_COLUMNS:
        return ["integer", "string"]
    if column.unit in WHOLE_UNITS:
        return ["integer"]
    return {"text": ["string"], "bool": ["boolean"], "mixed": ["number", "string"]}.get(column.unit, ["number"])


def render_schema(command: str, columns: Sequence[Column], *, open_ended: bool) -> str:
    """A JSON Schema that a command's list of rows fits, and each row too."""
    properties: Row = {"key": {"type": "string", "description": "identifies the row; only in --format envelope"}}
    for column in columns:
        properties[column.key] = {"type": [*json_types(column), "null"], "description": column.doc}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"Rows of cpr {command}",
        "type": ["object", "array"],
        "items": {"$ref": "#"},
        "properties": properties,
        "additionalProperties": open_ended,
    }
    return json.dumps(schema, indent=2)


# ---- For people: cells and lines


class Paint(NamedTuple):
    """How one sort of work looks, wherever it is drawn."""

    name: str
    colour: str  # on a page
    style: str  # in a terminal
    glyph: str = ""  # in a terminal's stacked bar
    ascii_glyph: str = ""


SPLIT_PAINTS = {
    "kernel_ns": Paint("kernel on any GPU", "#4c9a2a", "green", "█", "#"),
    "copy_ns": Paint("copy", "#1a9aa0", "cyan", "▓", "c"),
    "planning_ns": Paint("planning", "#a869c7", "magenta", "p", "p"),
    "metadata_ns": Paint("metadata", "#d0679d", "magenta", "m", "m"),
    "scan_ns": Paint("scan", "#3d84dc", "blue", "▒", "s"),
    "operator_ns": Paint("operator", "#d98e04", "yellow", "░", "o"),
    "other_ns": Paint("other", "#8c959f", "dim", "·", "."),
}
VERDICT_STYLES = {"slower": "bold red", "failed": "bold red", "faster": "bold green", "unclear": "yellow"}


class Line(NamedTuple):
    """A row of a table as text."""

    cells: list[str]
    row: Row
    style: str = ""
    margin: Margin = Margin()


class Grid(NamedTuple):
    """A table as text, before it is fitted to any width."""

    columns: list[Column]
    lines: list[Line]


def is_left_aligned(column: Column) -> bool:
    return column.unit in ("text", "bool")


def cell_text(row: Row, cell: Cell, table: Table) -> str:
    column = cell.column
    value = cell.value(row)
    if value is None and column.key in table.keys:
        if column.key in ("operator", "call"):
            return f"(no {column.key})"
        if column.key in ("source", "target"):
            return "host"
    return printable(human(unmixed(value) if column.unit == "mixed" else value, column.unit))


def is_total(table: Table, row: Row) -> bool:
    return table.has_totals and row["operator"] == TOTAL


def plain_grid(table: Table, cells: Sequence[Cell]) -> Grid:
    lines = []
    for row in table.rows.to_dicts():
        style = "bold" if is_total(table, row) else VERDICT_STYLES.get(row.get("verdict") or "", "")
        margin = table.margin(row) if table.margin else Margin()
        lines.append(Line([cell_text(row, cell, table) for cell in cells], row, style, margin))
    return Grid([cell.column for cell in cells], lines)


def tree_grid(table: Table) -> Grid:
    """The rows as leaves under the totals of their branches. If there are few top branches, all are shown."""
    keys = list(table.keys)
    measures = [cell for cell in table.cells() if cell.column.key not in keys]
    children: dict[tuple[Any, ...], list[Row]] = defaultdict(list)  # by the values of the keys above them
    for depth, level in enumerate([*table.branches, table.rows]):
        if depth > 0 or len(level) > 40:
            level = level.join(table.rows, on=keys[: depth + 1], how="semi", nulls_equal=True, maintain_order="left")
        for row in level.to_dicts():
            children[tuple(row[key] for key in keys[:depth])].append(row)

    def lines_under(path: tuple[Any, ...]) -> Iterator[Line]:
        for row in children.get(path, ()):
            key = keys[len(path)]
            cells = [branch_label(key, table.cell(key).value(row)), *(cell_text(row, cell, table) for cell in measures)]
            yield Line(cells, row, "" if path else "bold", Margin("  " * len(path)))
            yield from lines_under((*path, row[key]))

    tree = Column(keys[0], " > ".join(table.column(key).title for key in keys), "text", "")
    return Grid([tree, *(cell.column for cell in measures)], list(lines_under(())))


def measure_name(key: str) -> str:
    """`Wall` for `wall_pct`."""
    name, _, _ = key.partition("_")
    return name.title()


def full_title(column: Column) -> str:
    """A title that needs no neighbour to be understood: `Wall %` for `%`."""
    return f"{measure_name(column.key)} %" if column.title == "%" else column.title


def is_stacked(table: Table) -> bool:
    return len(table.bar) > 1


def bar_title(table: Table) -> str:
    if is_stacked(table):
        return "Split"
    (key,) = table.bar
    return table.column(key).title.replace("%", "").strip() or measure_name(key)


def rows_shown_text(table: Table) -> str | None:
    """`Showing 3 of 14 rows`, if that is not all of them."""
    if table.matched in (None, len(table.rows)):
        return None
    text = f"Showing {len(table.rows):,} of {table.matched:,} rows"
    for key in {"device_pct", "idle_pct"} & set(table.bar):
        text += f", {human(table.rows[key].sum(), 'pct')} of the time"
    return text


def limit_remarks(table: Table) -> list[str]:
    shown = rows_shown_text(table)
    return [f"{shown}; --limit sets how many."] if shown else []


# ---- For a terminal

GAP = 2  # between columns
WORD = r" *[^ /]*[ /]+|[^ /]+"
UNIT_AFTER_NUMBER = r"(?<=\d) (?:[num]?s|(?:[KMGT]i)?B)\b"
Panel = dict[int, int]  # some columns of a table that stand side by side: the width of each, by its place


class Screen(NamedTuple):
    """Where a table goes. With no width, as in a pipe, nothing is wrapped."""

    width: int | None = None
    colour: bool = False
    unicode: bool = True

    def paint(self, text: str, style: str) -> str:
        return rich_style.Style.parse(style).render(text) if self.colour and style and text else text

    def glyphs(self, fancy: str, plain: str) -> str:
        return fancy if self.unicode else plain

    def spell(self, text: str) -> str:
        """Text as this screen will show it, so that it can be measured."""
        if self.unicode:
            return text
        return text.translate(str.maketrans(f"{SPARKS}│├└", "_.-~=+*#||`")).encode("ascii", "backslashreplace").decode()

    def wrap(self, text: str, indent: int = 0, style: str = "") -> list[str]:
        room = self.width and max(self.width - indent, 20)
        return [" " * indent + self.paint(line, style) for line in wrapped(self.spell(printable(text)), room)]


def cell_width(text: str) -> int:
    return len(text) if text.isascii() else rich_cells.cell_len(text)


def wrapped(text: str, width: int | None) -> list[str]:
    """Lines no wider than a width, broken at spaces or punctuation where there is any. No character is dropped.

    A number stays with its unit.
    """
    if width is None or cell_width(text) <= width:
        return [text]
    at_spaces = re.compile(rf" *(?:[^ ]|{UNIT_AFTER_NUMBER})+ *").findall
    between_words = re.compile(WORD).findall
    after_punctuation = re.compile(r"[^._:,(<]*[._:,(<]+ *|.+").findall
    anywhere = partial(rich_cells.chop_cells, width=width)
    pieces = [text]
    for cut in (at_spaces, between_words, after_punctuation, anywhere):
        pieces = [part for piece in pieces for part in (cut(piece) if cell_width(piece.rstrip()) > width else [piece])]
    lines = [""]
    for piece in pieces:
        if cell_width(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def split_glyph(key: str, screen: Screen, count: int = 1) -> str:
    paint = SPLIT_PAINTS[key]
    return screen.paint(screen.glyphs(paint.glyph, paint.ascii_glyph) * count, paint.style)


def split_bar(row: Row, width: int, screen: Screen) -> str:
    total = max(sum(row[key] or 0 for key in SPLIT), 1)
    exact = {key: width * (row[key] or 0) / total for key in SPLIT}
    sizes = {key: int(size) for key, size in exact.items()}
    spare = round(sum(exact.values())) - sum(sizes.values())
    for key in sorted(SPLIT, key=lambda key: -(exact[key] % 1))[:spare]:  # the largest remainders get the spare cells
        sizes[key] += 1
    return "".join(split_glyph(key, screen, size) for key, size in sizes.items())


def plain_bar(value: float, whole: float, width: int, screen: Screen) -> str:
    eighths = round(8 * width * max(value, 0) / whole) if whole else 0
    last_cell = " ▏▎▍▌▋▊▉"[eighths % 8].strip()
    return screen.paint(screen.glyphs("█" * (eighths // 8) + last_cell, "#" * round(eighths / 8)), "cyan")


def bars_for(table: Table, lines: Sequence[Line], panel: Panel, screen: Screen) -> list[str]:
    """Each line's bar, if there is room. A share of the wall clock is drawn out of 100, and anything else to scale."""
    used = sum(width + GAP for width in panel.values())
    width = min(20, screen.width - used) if screen.width else 20
    if not table.bar or width < 5 or not lines:
        return []
    if is_stacked(table):
        return [split_bar(line.row, width, screen) for line in lines]
    (key,) = table.bar
    whole = 100 if key in ("wall_pct", "busy_pct") else max(line.row[key] or 0 for line in lines)
    return ["" if is_total(table, line.row) else plain_bar(line.row[key] or 0, whole, width, screen) for line in lines]


class ColumnFitter:
    """Fits a table to a terminal. Numbers keep their width, and text wraps, between words if it can.

    This is ours because rich's tables cut numbers in a narrow terminal, and took 15 times as long on 1,000 rows.
    """

    def __init__(self, grid: Grid) -> None:
        self.columns = grid.columns
        self.texts = []  # the distinct texts of each column
        for at, column in enumerate(grid.columns):
            self.texts.append({column.title, *(line.cells[at] for line in grid.lines)})
        self.texts[0].update(line.margin.first + line.cells[0] for line in grid.lines)
        self.widths = [max(map(cell_width, texts)) for texts in self.texts]

    @cached_property
    def longest_words(self) -> list[int]:
        return [
            max((cell_width(word) for text in texts for word in re.findall(WORD, text)), default=0)
            for texts in self.texts
        ]

    def unwrapped(self, places: Iterable[int]) -> Panel:
        return {at: self.widths[at] for at in places}

    def narrowest(self, at: int, longest_unbroken: int) -> int:
        if self.columns[at].unit not in ("text", "mixed"):
            return self.widths[at]
        return min(max(self.longest_words[at], 12), longest_unbroken)

    def fit(self, places: Sequence[int], room: int, *longest_unbroken: int) -> Panel | None:
        """Widths with which some columns fit, taken from the widest first. Each further limit breaks shorter words."""
        for limit in longest_unbroken:
            floors = {at: self.narrowest(at, limit) for at in places}
            for widest in range(room, 0, -1):
                panel = {at: min(self.widths[at], max(widest, floors[at])) for at in places}
                if sum(panel.values()) + GAP * (len(panel) - 1) <= room:
                    return panel
        return None

    def panels(self, table: Table, room: int | None) -> list[Panel]:
        """The whole table as one panel if it fits. If not, it goes on in further ones that repeat the leading keys."""
        places = range(len(self.columns))
        if room is None:
            return [self.unwrapped(places)]
        for_bars = 0  # a split and a plan need theirs
        if is_stacked(table):
            for_bars = 12
        elif table.bar and table.margin:
            for_bars = 8
        if panel := self.fit(places, room - for_bars, room, 18):
            return [panel]
        leading = list(itertools.takewhile(lambda at: self.columns[at].key in table.keys, places[:2])) or [0]
        groups = [list(leading)]
        for at in places[len(leading) :]:
            if groups[-1] != leading and not self.fit([*groups[-1], at], room, 28):
                groups.append(list(leading))
            groups[-1].append(at)
        return [self.fit(group, room, room, 28, 6) or self.unwrapped(group) for group in groups]


def padded_cell(text: str, column: Column, width: int, margin: Margin) -> list[str]:
    """A cell's lines, each as wide as its column."""
    hanging = margin.rest or margin.first
    fits = cell_width(margin.first + text) <= width
    first, *rest = wrapped(text, None if fits else max(width - len(hanging), 4))
    padded = []
    for part in (margin.first + first, *(hanging + part for part in rest)):
        padding = " " * (width - cell_width(part))
        padded.append(part + padding if is_left_aligned(column) else padding + part)
    return padded


def row_text(line: Line, columns: Sequence[Column], panel: Panel) -> list[str]:
    """One row, on as many lines as its wrapped cells need."""
    cells = []
    for at, width in panel.items():
        margin = line.margin if at == 0 else Margin()
        cells.append(padded_cell(line.cells[at], columns[at], width, margin))
    return [
        (" " * GAP).join(part or " " * width for part, width in zip(parts, panel.values(), strict=True))
        for parts in itertools.zip_longest(*cells)
    ]


def header_text(table: Table, columns: Sequence[Column], panel: Panel, screen: Screen, *, has_bars: bool) -> list[str]:
    first, *rest = row_text(Line([column.title for column in columns], {}), columns, panel)
    if has_bars and cell_width(first) + GAP + len(bar_title(table)) <= (screen.width or sys.maxsize):
        first += " " * GAP + bar_title(table)
    return [screen.paint(text.rstrip(), "underline") for text in (first, *rest) if text.strip()]


def detail_text(table: Table, line: Line, screen: Screen) -> Iterator[str]:
    margin = line.margin.rest or " " * 7
    for detail in table.details(line.row) if table.details else ():
        for text in screen.wrap(detail, len(margin), "dim"):
            yield margin + text.lstrip()


def panel_text(table: Table, grid: Grid, panel: Panel, screen: Screen) -> Iterator[str]:
    bars = bars_for(table, grid.lines, panel, screen)
    yield from header_text(table, grid.columns, panel, screen, has_bars=bool(bars))
    heading = None
    for line, bar in itertools.zip_longest(grid.lines, bars):
        if table.heading and table.heading(line.row) != heading:
            if heading is not None:
                yield ""
            heading = table.heading(line.row)
            yield from screen.wrap(heading, style="bold cyan")
        first, *rest = row_text(line, grid.columns, panel)
        yield screen.paint(first, line.style) + " " * GAP + bar if bar else screen.paint(first.rstrip(), line.style)
        yield from (screen.paint(text.rstrip(), line.style) for text in rest)
        yield from detail_text(table, line, screen)
    if bars and is_stacked(table):
        yield ""
        yield "  ".join(f"{split_glyph(key, screen)} {SPLIT_PAINTS[key].name}" for key in SPLIT)
    yield ""


def spelled_grid(grid: Grid, screen: Screen) -> Grid:
    columns = [column._replace(title=screen.spell(printable(column.title))) for column in grid.columns]
    if screen.unicode:
        return Grid(columns, grid.lines)
    lines = [
        line._replace(cells=list(map(screen.spell, line.cells)), margin=Margin(*map(screen.spell, line.margin)))
        for line in grid.lines
    ]
    return Grid(columns, lines)


def table_text(table: Table, screen: Screen) -> Iterator[str]:
    table = (table.digest or table).shortened()
    grid = spelled_grid(tree_grid(table) if table.branches else plain_grid(table, table.cells()), screen)
    *earlier_panels, last_panel = ColumnFitter(grid).panels(table, screen.width)
    for panel in earlier_panels:
        yield from panel_text(table._replace(bar=(), details=None), grid, panel, screen)
    yield from panel_text(table, grid, last_panel, screen)
    for remark in limit_remarks(table):
        yield from screen.wrap(remark)


def findings_header(screen: Screen) -> list[str]:
    left = "Cause"
    right = "On the critical path"
    padding = max((screen.width or 80) - len(left) - len(right), GAP)
    return screen.wrap(left + " " * padding + right, style="underline")


def finding_text(finding: Finding, screen: Screen) -> Iterator[str]:
    title = screen.spell(printable(finding.title))
    padding = (screen.width or 80) - cell_width(title) - len(finding.share)
    if padding >= GAP:
        yield screen.paint(title + " " * padding + finding.share, "bold")
    else:
        yield from screen.wrap(finding.title, style="bold") + screen.wrap(finding.share, 2, "bold")
    for text in filter(None, (finding.where, finding.evidence)):
        yield from screen.wrap(text, 2)
    if finding.bracket:
        yield from screen.wrap(finding.bracket, 2, "dim")
    yield screen.paint(f"  {printable(finding.command)}", "dim")
    if finding.advice:
        yield from screen.wrap(finding.advice, 2)
    for line in finding.paste:
        yield "    " + screen.paint(printable(line), "bold cyan")
    yield ""


def block_text(block: Block, screen: Screen, *, alone: bool) -> Iterable[str]:
    match block:
        case Table():
            return table_text(block, screen)
        case Chart():
            return chart_text(block, screen)
        case Finding():
            return finding_text(block, screen)
        case Lead():
            return screen.wrap(block.text, style="bold")
        case Shell():
            purpose = screen.wrap(block.purpose) if block.purpose else []
            return [*purpose, printable(block.line) if alone else f"  {printable(block.line)}"]
    return screen.wrap(str(block))


def render_text(document: Document, screen: Screen) -> str:
    blocks = list(document.blocks)
    first_finding = next((block for block in blocks if isinstance(block, Finding)), None)
    lines: list[str] = []
    for block in blocks:
        if block is first_finding:
            lines += findings_header(screen)
        lines += block_text(block, screen, alone=len(blocks) == 1)
    return "\n".join(lines).rstrip("\n")


# ---- Markdown

MARKDOWN_SYNTAX = "|".join(
    [
        r"[\\`*\[\]<|&$@#]",
        r"~(?=.*~)",  # one alone strikes nothing out
        r"(?<![^\W_])_|_(?![^\W_])",  # nor does an underscore inside a word mean anything
        r"(?<!:):(?=[\w+-]+:(?!:))",  # an emoji code
        r"(?<!-)>",
    ]
)


def markdown_text(text: str) -> str:
    """Text in which nothing takes effect as Markdown."""
    return re.sub(MARKDOWN_SYNTAX, r"\\\g<0>", printable(text))


def markdown_sentence(text: str) -> str:
    """As `markdown_text`, but what stands between backticks stays code, in which nothing takes effect either."""
    parts = re.split(r"(`[^`]+`)", printable(text))
    return "".join(part if place % 2 else markdown_text(part) for place, part in enumerate(parts))


def markdown_rows(columns: Sequence[Column], lines: Iterable[Line]) -> Iterator[str]:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    yield row(markdown_text(full_title(column)) for column in columns)
    yield row("---" if is_left_aligned(column) else "---:" for column in columns)
    for line in lines:
        strong = "**" if line.style.startswith("bold") else ""
        yield row(strong + markdown_text(text) + strong if text else "" for text in line.cells)


def markdown_details(table: Table, lines: Iterable[Line]) -> Iterator[str]:
    """The lines under each row, as a list under that row's name."""
    key, *_ = table.rows.columns
    if table.details is None:
        return
    for line in lines:
        if details := [text for text in table.details(line.row) if text not in line.row.values()]:
            name = branch_label(key, line.row[key]) if key in WINDOW else line.cells[0]
            yield from ("", f"**{markdown_text(name)}**", "")
            yield from (f"- {markdown_text(detail)}" for detail in details)


def markdown_table(table: Table) -> Iterator[str]:
    """A table's lines. They have every row and, unless the table is `brief`, every key."""
    table = table.whole()
    cells = table.cells() if table.brief else [table.cell(key) for key in table.rows.columns]
    columns, lines = plain_grid(table, cells)
    folded = [line for line in lines if table.fold and table.fold.holds(line.row)]
    in_view = [line for line in lines if not (table.fold and table.fold.holds(line.row))]
    if in_view or not folded:
        yield from markdown_rows(columns, in_view)
        yield from markdown_details(table, in_view)
    if table.fold and folded:
        yield from ("", f"<details><summary>{len(folded)} {table.fold.title}</summary>", "")
        yield from markdown_rows(columns, folded)
        yield from ("", "</details>")
    for remark in limit_remarks(table):
        yield from ("", markdown_text(remark))


def markdown_code(line: str) -> str:
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall(r"`+", line))])
    return f"{fence}sh\n{printable(line)}\n{fence}"


def markdown_paragraphs(block: Block, document: Document) -> list[str]:
    """A block as paragraphs, of which some may be empty."""
    match block:
        case Table():
            return ["\n".join(markdown_table(block)).strip()]
        case Chart():
            is_path = "inferred" in document.data.rows  # then the table follows anyway
            return [] if is_path else markdown_paragraphs(document.data, document)
        case Finding():
            return [
                f"**{markdown_text(block.title)}: {block.share}{' on the critical path' if block.critical else ''}**",
                markdown_text(f"{block.where} {block.evidence} {block.bracket}".strip()),
                markdown_code(block.command),
                markdown_sentence(block.advice),
                *map(markdown_code, block.paste),
            ]
        case Lead():
            return [f"**{markdown_text(block.text)}**"]
        case Shell():
            return [markdown_sentence(block.purpose), markdown_code(block.line)]
    return [markdown_sentence(str(block))]


def render_markdown(document: Document) -> str:
    """A document as Markdown. That is posted where no one sees stderr, so it has the notes too."""
    paragraphs = [paragraph for block in document.blocks for paragraph in markdown_paragraphs(block, document)]
    warnings_first = [f"> **{markdown_sentence(str(note))}**" for note in unique(document.notes) if note.urgent]
    notes = [f"> - {markdown_sentence(str(note))}" for note in unique(document.notes) if not note.urgent]
    if notes:
        paragraphs.append("\n".join(["> **Notes**", ">", *unique(notes)]))
    return "\n\n".join(filter(None, [*warnings_first, *paragraphs]))


# ---- Pictures of a window

MOST_LANES = 60
SVG_STEPS = 9000  # over all lanes, which bounds the size of a picture
LANE_PITCH = 34  # pixels from one lane to the next
NAMED_SPANS = 100  # of each lane on a page, whose durations a reader can ask for
CHART_POINTS = 20_000  # across a page's chart, which is more than its pixels at full zoom
SCAN_PAINT = SPLIT_PAINTS["scan_ns"]._replace(name="scan or I/O")
LANE_PAINTS = {
    LaneGroup.PATH: Paint("critical path", "#e5484d", "bright_red"),
    LaneGroup.OPERATOR: SPLIT_PAINTS["operator_ns"],
    LaneGroup.CALL: Paint("library call", "#a3825a", "white"),
    LaneGroup.IO: SCAN_PAINT,
    LaneGroup.KERNEL: SPLIT_PAINTS["kernel_ns"]._replace(name="kernel"),
    LaneGroup.COPY: SPLIT_PAINTS["copy_ns"],
    LaneGroup.MEMORY: Paint("memory in use", "#7a6ff0", "red"),
    LaneGroup.RANK: Paint("a process's operators", "#c9b800", "yellow"),
}
OPERATOR_PAINTS = {  # the operators that have a part of their own in the split
    PLANNING_LABEL: SPLIT_PAINTS["planning_ns"],
    **dict.fromkeys(METADATA_LABELS, SPLIT_PAINTS["metadata_ns"]),
    **dict.fromkeys(SCAN_LABELS, SCAN_PAINT),
}


class Lane(NamedTuple):
    name: str
    group: LaneGroup
    figure: str  # its wall time, or its peak

    @property
    def paint(self) -> Paint:
        usual = LANE_PAINTS[self.group]
        return OPERATOR_PAINTS.get(self.name, usual) if self.group == LaneGroup.OPERATOR else usual


class Step(NamedTuple):
    """One step of time in a lane."""

    shade: int = 0  # how many quarters of it are covered, rounded up; for memory, the level in quarters of the peak
    name: str = ""  # of what covers most of it; for memory, the level


class Lanes:
    """A chart's lanes: the host's in order of appearance, then each rank's, and each GPU's.

    Their `spans` lie lane after lane on one axis, so that one pass serves them all.
    """

    def __init__(self, chart: Chart) -> None:
        self.duration = max(chart.end - chart.start, 1)
        spans = self.with_rank_lanes(chart.spans)
        keys = ["group", "lane"]
        is_rank = pl.first("group") == LaneGroup.RANK.value
        order = pl.when(is_rank).then(pl.first("process")).otherwise(pl.min("start_ns"))
        size = pl.sum("duration_ns")
        lanes = grouped(spans, keys, size=size, order=order, device=pl.first("device"), peak=pl.max("bytes"))
        is_a_sliver_of_the_path = (pl.col("group") == LaneGroup.PATH.value) & (pl.col("size") < self.duration / 200)
        lanes = lanes.filter(~is_a_sliver_of_the_path)
        operators_last = pl.col("group") == LaneGroup.OPERATOR.value
        kept = lanes.sort(operators_last, -pl.col("size"), maintain_order=True).head(MOST_LANES)
        kept = kept.sort("device", "group", "order", "lane").with_row_index("place")
        self.omitted = len(lanes) - len(kept)

        def on_axis(time: pl.Expr) -> pl.Expr:
            return (time - chart.start).clip(0, self.duration) + pl.col("place").cast(pl.Int64) * (self.duration + 1)

        self.spans = spans.join(kept.select(*keys, "place", "peak"), on=keys).select(
            pl.col("name").fill_null("unknown"),
            "place",
            "group",
            "duration_ns",
            "bytes",
            "peak",
            start=on_axis(pl.col("start_ns")),
            end=on_axis(pl.col("start_ns") + pl.col("duration_ns")),
        )
        self.covered = coverage_of(self.spans)
        wall_times = self.covered.within(self.bins(len(kept), 1))
        self.lanes = [
            Lane(printable(name), LaneGroup(group), time_text(wall) if peak is None else size_text(peak))
            for (group, name, peak), wall in zip(kept.select(*keys, "peak").rows(), wall_times, strict=True)
        ]

    @staticmethod
    def with_rank_lanes(spans: pl.DataFrame) -> pl.DataFrame:
        operators = spans.filter(group=LaneGroup.OPERATOR.value)
        if operators["process"].n_unique() < 2:
            return spans
        ranks = operators.with_columns(group=LaneGroup.RANK.value, lane=pl.format("process {}", "process"))
        return pl.concat([spans, ranks], how="vertical_relaxed")

    def bins(self, lane_count: int, steps: int) -> pl.DataFrame:
        """Each lane's part of the axis in equal steps, none of them empty."""
        index = pl.int_range(lane_count * steps, dtype=pl.Int64)
        origin = index // steps * (self.duration + 1)
        start = origin + self.duration * (index % steps) // steps
        end = origin + self.duration * (index % steps + 1) // steps
        return pl.select(start=start, end=pl.max_horizontal(end, start + 1))

    def in_steps(self, steps: int) -> list[list[Step]]:
        """For each lane, its steps."""
        bins = self.bins(len(self.lanes), steps)
        quarters = (4 * self.covered.within(bins) / (bins["end"] - bins["start"])).ceil().cast(pl.Int64).to_list()
        pairs = overlaps(bins, self.spans)
        leading = (
            pairs.hstack(self.spans.select("name", "bytes", "peak")[pairs["right"]])
            .group_by("left", "name")
            .agg(pl.max("bytes", "peak"), filled=length().sum())
            .sort(-pl.col("filled"), "name")
            .unique("left", keep="first")
        )
        cells = [Step()] * len(bins)
        for at, name, level, peak in leading.select("left", "name", "bytes", "peak").rows():
            cells[at] = (
                Step(quarters[at], name) if peak is None else Step(math.ceil(4 * level / peak), size_text(level))
            )
        return [cells[at : at + steps] for at in range(0, len(cells), steps)]

    def longest_spans(self) -> Row:
        """What a page's script can name: the `names`, and for each of the `lanes` its longest spans, by start.

        A span is its start and its end in the chart, its whole duration, and the place of its name. The lanes of
        memory and of the critical path have none, as their spans are levels or are joined.
        """
        spans = self.spans.filter(~pl.col("group").is_in([LaneGroup.MEMORY.value, LaneGroup.PATH.value]))
        spans = spans.filter(length().rank("ordinal", descending=True).over("place") <= NAMED_SPANS).sort("start")
        names = {name: place for place, name in enumerate(spans["name"].unique(maintain_order=True))}
        lanes: list[list[tuple[int, int, float, int]]] = [[] for _ in self.lanes]
        in_chart = pl.col("start", "end") % (self.duration + 1) * CHART_POINTS // self.duration
        for place, start, end, duration, name in spans.select("place", in_chart, "duration_ns", "name").rows():
            lanes[place].append((start, end, duration, names[name]))
        return {"points": CHART_POINTS, "names": list(map(printable, names)), "lanes": lanes}

    def remarks(self) -> list[str]:
        remarks = ["A stronger shade is busy for more of its time. Each lane's figure is its wall time, or its peak."]
        if self.omitted:
            omitted = counted(self.omitted, "shorter lane is", "shorter lanes are")
            remarks.append(f"{omitted} left out; --format perfetto has all.")
        return remarks


def chart_text(chart: Chart, screen: Screen) -> Iterator[str]:
    lanes = Lanes(chart)
    label_width = max((cell_width(screen.spell(lane.name)) for lane in lanes.lanes), default=0)
    steps = 60
    if screen.width:
        label_width = min(label_width, 24)
        steps = max(screen.width - label_width - 12, 10)
    shades = screen.glyphs(" ░▒▓█", " .:+#")
    edge = screen.glyphs("│", "|")
    total = time_text(chart.end - chart.start)
    yield from screen.wrap(f"{chart.title}: {total}", style="bold")
    for lane, cells in zip(lanes.lanes, lanes.in_steps(steps), strict=True):
        strip = screen.paint("".join(shades[step.shade] for step in cells), lane.paint.style)
        first, *rest = wrapped(screen.spell(lane.name), label_width)
        yield f"{first}{' ' * (label_width - cell_width(first))} {edge}{strip}{edge}{lane.figure:>9}"
        yield from rest
    middle = time_text((chart.end - chart.start) // 2).center(steps).rstrip()
    yield " " * (label_width + 1) + "0" + middle.ljust(steps + 1 - len(total)) + total
    yield ""
    for remark in lanes.remarks():
        yield from screen.wrap(remark)


def markup_text(text: str) -> str:
    """Text for HTML or SVG. It is ASCII, for any terminal."""
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()


def axis_ticks(duration: int) -> Iterator[tuple[str, str]]:
    """Two to five round times: where each lies as a percentage, and its label."""
    sizes = (unit * 10**power for power in itertools.count() for unit in (1, 2, 5))
    step = next(size for size in sizes if 5 * size >= duration)
    for tick in range(0, math.ceil(0.82 * duration), step):  # a later label would not fit
        yield f"{100 * tick / duration:.2f}%", re.sub(r"\.0+ |(\.\d)0 ", r"\1 ", time_text(tick)) if tick else "0"


def svg_strip(lane: Lane, cells: Sequence[Step], top: int) -> str:
    """A lane's strip: one path for each shade and name. Even the faintest shade shows on a dark page."""
    strokes: dict[Step, list[str]] = defaultdict(list)
    x = 0
    for step, alike in itertools.groupby(cells):
        width = len(list(alike))
        strokes[step].append(f"M{x} 0h{width}")
        x += width
    paths = []
    for (shade, name), parts in strokes.items():
        if shade:
            attributes = f'd="{"".join(parts)}" opacity="{0.52 + 0.12 * shade:g}"'
            paths.append(f"<path {attributes}><title>{markup_text(name)}</title></path>")
    track = f'<rect y="{top}" width="100%" height="14" fill="#888" opacity=".1"/>'
    box = f'y="{top}" height="14" viewBox="0 -1 {len(cells)} 2" preserveAspectRatio="none"'
    return f'{track}<svg {box} stroke="{lane.paint.colour}" stroke-width="2">{"".join(paths)}</svg>'


def svg_lanes(lanes: Lanes, top: int, longest_label: int | None = None) -> str:
    """The lanes, each under its label. Every horizontal place is a share of the width, so a page can stretch them."""
    steps = min(SVG_STEPS // max(len(lanes.lanes), 1), 900)  # a step under a pixel wide would fade
    strips = []
    labels = []
    for place, (lane, cells) in enumerate(zip(lanes.lanes, lanes.in_steps(steps), strict=True)):
        y = top + 16 + place * LANE_PITCH
        strips.append(svg_strip(lane, cells, y))
        figure = f'<tspan dx="8" opacity=".7">{lane.figure}</tspan>'
        name = markup_text(lane.name)
        if longest_label and len(lane.name) > longest_label:
            name = f"<title>{name}</title>{markup_text(lane.name[: longest_label - 1])}&#8230;"
        labels.append(f'<text x="4" y="{y - 4}">{name}{figure}</text>')
    return "\n".join([*strips, f'<g class="labels">{"".join(labels)}</g>'])


def chart_of(document: Document) -> Chart:
    return next(block for block in document.blocks if isinstance(block, Chart))


def render_svg(document: Document) -> str:
    chart = chart_of(document)
    lanes = Lanes(chart)
    top = 28
    bottom = top + LANE_PITCH * len(lanes.lanes)
    paints = unique(lane.paint for lane in lanes.lanes)
    key = "".join(f'<tspan fill="{paint.colour}">&#9632;</tspan> {paint.name} &#160; ' for paint in paints)
    captions = [key, *map(markup_text, lanes.remarks())]
    size = f'width="900" height="{bottom + 26 + 16 * len(captions)}"'
    font = 'font-family="sans-serif" font-size="12" fill="#222"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font} role="img">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="4" y="16" font-weight="bold">{markup_text(chart.title)}: {time_text(lanes.duration)}</text>',
    ]
    for x, label in axis_ticks(lanes.duration):
        parts.append(f'<line x1="{x}" x2="{x}" y1="24" y2="{bottom + 16}" stroke="#888" opacity=".3"/>')
        parts.append(f'<text x="{x}" dx="3" y="{bottom + 14}" opacity=".7">{label}</text>')
    parts.append(svg_lanes(lanes, top))
    parts += [f'<text x="4" y="{bottom + 34 + 16 * place}">{caption}</text>' for place, caption in enumerate(captions)]
    return "\n".join([*parts, "</svg>"])


def on_tracks(spans: pl.DataFrame) -> pl.DataFrame:
    """The spans with the `pid`, `tid` and `track` of their thread or stream, and whether each `nests` on that track."""
    on_gpu = pl.col("device").is_not_null()
    end = pl.col("start_ns") + pl.col("duration_ns")
    track = pl.coalesce(
        pl.format("GPU {} stream {}", "device", "stream"), pl.format("thread {}", "thread"), pl.lit("critical path")
    )
    overlaps_earlier = (pl.col("start_ns") < end.cum_max().shift().over("tid")).fill_null(False)
    return (
        spans.sort("start_ns", -end)
        .with_columns(track=track, pid=pl.col("process").fill_null(FOREVER).rank("dense"))
        .with_columns(tid=pl.struct("pid", on_gpu, "track").rank("dense") + pl.col("pid").max())
        .with_columns(nests=pl.col("nests") & ~(on_gpu & overlaps_earlier))
    )


def render_perfetto(document: Document) -> str:
    """Chrome's Trace Event Format, in microseconds from the first span. Spans that may not nest are asynchronous."""
    since_first = pl.col("start_ns") - pl.min("start_ns")
    everything = chart_of(document).spans.with_columns(ts=since_first / 1000, dur=pl.col("duration_ns") / 1000)
    is_memory = pl.col("group") == LaneGroup.MEMORY.value
    spans = on_tracks(everything.filter(~is_memory)).with_columns(pl.col("name").fill_null("unknown"), cat="lane")
    asynchronous = spans.filter(~pl.col("nests")).with_row_index("id")
    common = ("name", "cat", "pid", "tid")

    def naming(ids: list[str], what: str, name: pl.Expr) -> pl.DataFrame:
        return spans.unique(ids).sort(ids).select(*ids, ph=pl.lit("M"), name=pl.lit(what), args=pl.struct(name=name))

    events = [
        naming(["pid"], "process_name", pl.format("process {}", "process").fill_null("critical path")),
        naming(["pid", "tid"], "thread_name", pl.col("track")),
        spans.filter("nests").select(*common, "ts", "dur", ph=pl.lit("X")),
        asynchronous.select(*common, "id", "ts", ph=pl.lit("b")),
        asynchronous.select(*common, "id", ts=pl.col("ts") + pl.col("dur"), ph=pl.lit("e")),
        everything.filter(is_memory).select("ts", name="lane", ph=pl.lit("C"), pid=0, args=pl.struct("bytes")),
    ]
    lines = itertools.chain.from_iterable(map(json_lines, events))
    return json_list(lines, '{"displayTimeUnit": "ns", "traceEvents": ', "}")


# ---- The page: its style and its script

PAGE_STYLE = """
:root {
  color-scheme: light dark;
  --ink: #1c2128; --soft: #59636e; --paper: #fff; --card: #f6f8fa; --line: #d8dee4;
  --accent: #0a62c9; --warn: #9a6700; --bad: #c4222f; --good: #1a7f37;
}
@media (prefers-color-scheme: dark) {
  :root {
    --ink: #e6edf3; --soft: #9aa4af; --paper: #0f1318; --card: #181e26; --line: #303843;
    --accent: #62a8ff; --warn: #e3b341; --bad: #ff7b72; --good: #56d364;
  }
}

/* Text */
body {
  max-width: 62rem; margin: 0 auto; padding: .5rem 1rem 4rem; font: 15px/1.45 system-ui, sans-serif;
  color: var(--ink); background: var(--paper); overflow-wrap: anywhere;
}
h1 { margin: .3rem 0 0; font-size: 1.4rem; }
h2 { margin: 2rem 0 .5rem; font-size: 1.2rem; }
h3 { display: inline; font-size: 1rem; }
h4 { margin: 1.5rem 0 .4rem; font-size: 1rem; }
p { margin: .35rem 0; }
a { color: var(--accent); }
section > p, .where, .key, summary span, output, .axis { color: var(--soft); }
p.lead { color: var(--ink); font-weight: 600; }
code, pre { font: .85rem ui-monospace, monospace; }
code { display: inline-block; }  /* so a line breaks inside a word only if that is longer than the line */
pre code { white-space: pre-wrap; }
pre { margin: .4rem 0; white-space: pre-wrap; color: var(--soft); }
pre.deeper::before { content: "For the figures: "; font-family: system-ui, sans-serif; }
pre.paste {
  padding: .4rem .6rem; border: 1px solid var(--accent); border-radius: 6px; color: var(--ink); user-select: all;
}
.notes {
  margin: .5rem 0; padding: .4rem .8rem .4rem 1.8rem; border-left: 3px solid var(--warn); background: var(--card);
}
:focus-visible { outline: 2px solid var(--accent) !important; }

/* Findings, bars and their keys */
article, .overview { margin: .6rem 0; padding: .6rem .9rem; border-radius: 8px; background: var(--card); }
.overview { border-left: 4px solid var(--accent); }
article header { font-weight: 600; }
.bar { display: flex; height: .65rem; min-width: 5rem; }
.bar i, .key i { background: var(--accent); }
article .bar { margin: .3rem 0 .1rem; height: .45rem; background: var(--line); }
.faint { opacity: .35; }
.key span { display: inline-block; margin-right: .8em; font-size: .85rem; }
.key i { display: inline-block; width: .7em; height: .7em; margin-right: .3em; }

/* Tables */
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
tbody { border-top: 1px solid var(--line); }
th, td { padding: .2rem .5rem; text-align: right; white-space: nowrap; }
th { color: var(--soft); font-size: .85rem; }
th button { all: unset; cursor: pointer; }
th button::after { content: " \\25B4\\25BE"; }
td.name a { display: inline-block; min-width: 1.5rem; }
[aria-sort=ascending] button::after { content: " \\25B2"; }
[aria-sort=descending] button::after { content: " \\25BC"; }
.text { text-align: left; white-space: normal; overflow-wrap: normal; }
.long { min-width: 10rem; overflow-wrap: anywhere; }
td.chart { width: 18%; }
td.details { padding-left: 1.5rem; text-align: left; white-space: normal; font-size: .9rem; }
.total { font-weight: 600; }
.slower, .failed { color: var(--bad); font-weight: 600; }
.faster { color: var(--good); font-weight: 600; }
.unclear { color: var(--warn); }
.sorted .rest td:not(.name) { visibility: hidden; }  /* its sums are of the rows that were left out at first */
.guide { white-space: pre; font: 1.3rem/1 ui-monospace, monospace; color: var(--soft); }
td:has(.guide) { display: flex; }

/* A query's section. A link leads inside it, which opens it without any script. */
details { border-top: 1px solid var(--line); }
details[open] { padding-bottom: 1.5rem; }
summary { padding: .5rem; cursor: pointer; }
summary span, summary b { margin-left: .6rem; }
:target { scroll-margin-top: 8rem; }
article:target, details:has(:target) > summary {
  outline: 2px solid var(--accent); outline-offset: -2px; border-radius: 8px;
}

/* The timeline. Its axis stays in view while its lanes scroll past. */
figure { margin: 0; }
figcaption { position: sticky; top: 0; z-index: 1; background: var(--paper); }
.controls:not([hidden]) { display: flex; gap: .4rem; align-items: center; min-height: 2.4rem; }
.controls button { flex: none; min-width: 2.2rem; height: 2rem; }
figure .zoomed { cursor: grab; user-select: none; }
.chosen { fill: none; stroke: var(--ink); stroke-width: 2; pointer-events: none; }
output { font-size: .85rem; line-height: 1.2; }
.axis { position: relative; height: 1.2rem; overflow: hidden; border-bottom: 1px solid var(--line); font-size: 12px; }
.axis span {
  position: absolute; bottom: 0; padding-left: 3px; border-left: 1px solid var(--soft); white-space: nowrap;
}
figure .scroll > svg { display: block; width: 100%; font-size: 12px; fill: currentColor; }

/* On a phone each row wraps, and each figure has its title beside it. So nothing is cut or off the screen. */
@media (max-width: 44rem) {
  body { padding-inline: .7rem; font-size: 14px; }
  h1 { font-size: 1.15rem; }
  table, thead, tbody { display: block; }
  tbody { padding: .3rem 0; }
  tr { display: flex; flex-wrap: wrap; gap: 0 .8rem; }
  th, td, td.details { padding: 0; }
  thead:not(:has(button)), th:not(:has(button)), td.blank, tbody[hidden] { display: none; }
  thead tr::before { content: "Sort by"; padding: .2rem 0; font-size: .85rem; }
  th button { display: block; padding: .2rem 0; text-decoration: underline; }
  .text, .long { min-width: 0; overflow-wrap: anywhere; }
  td.name { font-weight: 600; }
  td.name a { min-width: 2.75rem; padding: .3rem 0; text-align: left; }
  td[data-title]::before { content: attr(data-title) " "; color: var(--soft); font-size: .8rem; font-weight: 400; }
  td.chart, td:has(.guide) { width: 100%; }
  td.chart { margin-top: .2rem; }
  .guide { font-size: .9rem; letter-spacing: -.2em; padding-right: .3em; }
}
"""
PAGE_SCRIPT = r"""
// Rows of totals stay at the bottom. A cut table hides the rows that lead only by other columns, and has none of the
// smallest. So it sorts one way.
function sortBy(header) {
  const table = header.closest("table");
  const order = header.getAttribute("aria-sort");
  const rising = !table.querySelector(".rest") && (order ? order === "descending" : header.matches(".text"));
  const cellOf = body => body.rows[0].cells[header.cellIndex];
  const compare = (a, b) => (a.dataset.value ?? -1e300) - (b.dataset.value ?? -1e300)
    || a.textContent.localeCompare(b.textContent, "en", {numeric: true});
  const bodies = [...table.tBodies].filter(body => !body.matches(".total, .rest"));
  const shown = bodies.filter(body => !body.hidden).length;
  bodies.sort((a, b) => compare(cellOf(a), cellOf(b)) * (rising ? 1 : -1));
  bodies.forEach((body, place) => body.hidden = place >= shown);
  table.tHead.after(...bodies);
  table.classList.add("sorted");
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
}
for (const header of document.querySelectorAll("th.sorts")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  button.onclick = () => sortBy(header);
  header.append(button);
}

function timeText(ns, digits) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "us"]].find(([size]) => ns >= size) ?? [1, "ns"];
  return ns ? `${+(ns / size).toPrecision(digits)} ${unit}` : "0";
}

// The axis has round times for the part of the timeline that is in view, at least 70 pixels apart.
function drawAxis(figure) {
  const view = figure.querySelector(".scroll");
  if (!view.clientWidth) return;
  const nsPerPixel = figure.dataset.ns / view.scrollWidth;
  const power = 10 ** Math.floor(Math.log10(Math.max(70 * nsPerPixel, 1)));
  const step = [1, 2, 5, 10].map(unit => unit * power).find(size => size >= 70 * nsPerPixel);
  const ticks = [];
  for (let ns = Math.ceil(view.scrollLeft * nsPerPixel / step) * step; ; ns += step) {
    const x = ns / nsPerPixel - view.scrollLeft;
    if (x > view.clientWidth - 70) break;
    const tick = document.createElement("span");
    tick.style.left = `${x}px`;
    tick.textContent = timeText(ns, 6);
    ticks.push(tick);
  }
  figure.querySelector(".axis").replaceChildren(...ticks);
  figure.querySelector(".labels").setAttribute("transform", `translate(${view.scrollLeft})`);
}

// A timeline zooms, can be dragged, and names the span that is under the pointer or was reached by the arrow keys.
function enliven(figure) {
  const view = figure.querySelector(".scroll");
  const chart = view.firstElementChild;
  const frame = chart.querySelector(".chosen");
  const output = figure.querySelector("output");
  const {points, names, lanes} = JSON.parse(figure.dataset.spans);
  const pitch = chart.height.baseVal.value / lanes.length;
  const hint = output.value;
  let scale = 1;
  let lane = 0;
  let span;

  function zoomTo(wanted) {
    const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
    scale = Math.min(Math.max(wanted, 1), 16);
    chart.style.width = `${100 * scale}%`;
    view.classList.toggle("zoomed", scale > 1);
    view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
    drawAxis(figure);
  }

  function choose(newLane, newSpan, otherwise) {
    [lane, span] = [newLane, newSpan];
    const [start, end, ns, name] = span ?? [0, 0];
    frame.setAttribute("x", `${100 * start / points}%`);
    frame.setAttribute("width", span ? `${100 * Math.max(end - start, 1) / points}%` : 0);
    frame.setAttribute("y", 16 + lane * pitch);
    const from = timeText(start / points * figure.dataset.ns, 3);
    output.value = span ? `${names[name]}: ${timeText(ns, 3)}, from ${from}` : otherwise;
  }

  // Of the spans that are running under the pointer, this takes the one that began last.
  function point(event) {
    const box = chart.getBoundingClientRect();
    const pointedLane = Math.min(Math.floor((event.clientY - box.top) / pitch), lanes.length - 1);
    const time = (event.clientX - box.left) / box.width * points;
    const running = lanes[pointedLane]?.findLast(([start, end]) => start <= time && time <= end + 1);
    choose(Math.max(pointedLane, 0), running, event.target.matches("path") ? event.target.textContent : hint);
  }

  function walk(event) {
    const sideways = {ArrowLeft: -1, ArrowRight: 1}[event.key];
    const down = {ArrowUp: -1, ArrowDown: 1}[event.key];
    const withSpans = [...lanes.keys()].filter(place => lanes[place].length);
    if (!(sideways || down) || !withSpans.length) return;
    event.preventDefault();
    if (!span) {
      choose(withSpans[0], lanes[withSpans[0]][0]);
    } else if (sideways) {
      choose(lane, lanes[lane][lanes[lane].indexOf(span) + sideways] ?? span);
    } else {
      const next = withSpans[withSpans.indexOf(lane) + down] ?? lane;
      choose(next, lanes[next].find(([, end]) => end >= span[0]) ?? lanes[next].at(-1));
    }
    frame.scrollIntoView({block: "center", inline: "nearest"});
  }

  for (const button of figure.querySelectorAll("button")) button.onclick = () => zoomTo(scale * button.value);
  view.onscroll = () => drawAxis(figure);
  view.onkeydown = walk;
  view.onpointerdown = point;
  let lastX = 0;
  view.onpointermove = event => {
    if (event.buttons && event.pointerType === "mouse") view.scrollLeft -= event.clientX - lastX;  // a finger scrolls
    lastX = event.clientX;
    point(event);
  };
  new ResizeObserver(() => drawAxis(figure)).observe(view);
  figure.querySelector(".controls").hidden = false;
}
document.querySelectorAll("figure").forEach(enliven);

// Older browsers do not open a section when a link leads into it.
function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  target.closest("details").open = true;
  target.scrollIntoView();
}
addEventListener("hashchange", reveal);
reveal();
"""
PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
ZOOM_CONTROLS = (
    '<div class="controls" hidden><button value="2" aria-label="Zoom in">+</button>'
    '<button value="0.5" aria-label="Zoom out">-</button><button value="0" aria-label="Reset the zoom">Reset</button>'
    "<output>Point at a span, or use the arrow keys.</output></div>"
)
PAGE_ROWS = 12  # of a long list


# ---- The page: tables and charts


def html_prose(text: str) -> str:
    """Text with real arrows, in which no line breaks between a figure and its unit."""
    markup = markup_text(text).replace(" -&gt; ", " &#8594; ")
    return re.sub(r"(?<=\d) (?=([num]?s|([KMGT]i)?B)\b)", "&#160;", markup)


def html_sentence(text: str) -> str:
    """Prose in which flags, and what stands between backticks, are code."""
    markup = html_prose(text.replace("`cpr ", f"`{PAGE_PROGRAM} "))
    return re.sub(r"`([^`]+)`|(?<= )(--\w[\w=,-]*\w)", lambda match: as_code(match[1] or match[2]), markup)


def as_code(markup: str) -> str:
    """Each word of a command as code of its own. A browser would else break a line after any hyphen."""
    return re.sub(r"[^ ]+", r"<code>\g<0></code>", markup)


def html_command(line: str, style: str = "") -> str:
    return f'<pre class="{style}">{as_code(markup_text(line))}</pre>'


def anchor_id(query: object, cause: str = "") -> str:
    """The id of a query's section, or of a finding in it."""
    name = re.sub(r"[^A-Za-z0-9]", lambda match: f"_{ord(match.group()):x}", str(query))
    return f"query-{name}-{cause}" if cause else f"query-{name}"


def html_link(markup: str, target: str, anchors: set[str]) -> str:
    return f'<a href="#{target}">{markup}</a>' if target in anchors else markup


def swatch(style: str = "", classes: str = "") -> str:
    """A piece of a bar, or its sample in a key."""
    attributes = [f'{name}="{value}"' for name, value in (("class", classes), ("style", style)) if value]
    return f"<{' '.join(['i', *attributes])}></i>"


def width_style(part: float, whole: float) -> str:
    return f"width:{100 * part / whole if whole else 0:.1f}%"


def html_key(paints: Iterable[Paint]) -> str:
    entries = [f"<span>{swatch(f'background:{paint.colour}')}{markup_text(paint.name)}</span>" for paint in paints]
    return f'<p class="key">{" ".join(entries)}</p>'


def sort_value(row: Row, cell: Cell) -> float | None:
    """The number by which a cell sorts on a page. For text such as a range, that is the one at its start."""
    value = cell.value(row)
    if cell.column.unit == "text" or value in (None, math.inf):
        return None
    if not isinstance(value, str):
        return float(value)
    number = re.match(r"[+-]?[0-9]+(\.[0-9]+)?", value)
    return float(number.group()) if number else None


class PageRows(NamedTuple):
    """The rows of a table on a page, in their order."""

    shown: list[Row]
    hidden: Sequence[Row] = ()  # those of a cut list that would be shown if it were sorted by another column
    rest: Sequence[Row] = ()  # a row that sums all that a cut list does not show
    totals: Sequence[Row] = ()


def page_rows(table: Table) -> PageRows:
    """A table's rows. A long list is cut to its first ones, and what the table would fold away comes last."""
    *_, last_key = table.keys or [""]
    is_total_row = pl.col("operator") == TOTAL if table.has_totals else pl.lit(False)
    listed_rows = table.rows.filter(~is_total_row)
    totals = table.rows.filter(is_total_row).to_dicts()
    rows = listed_rows.to_dicts()
    if not table.measures or listed_rows.schema[last_key] != pl.String or len(rows) <= PAGE_ROWS + 1:
        return PageRows(sorted(rows, key=table.fold.holds) if table.fold else rows, totals=totals)
    leaders: set[int] = set()
    for cell in table.cells():
        values = [sort_value(row, cell) for row in rows]
        known = [(value, -place) for place, value in enumerate(values) if value is not None]
        leaders |= {-place for _, place in heapq.nlargest(PAGE_ROWS, known)}
    measures = [sum_of(measure.key) if measure.rule == "share" else measure for measure in table.measures]
    names = {key: "" for key in table.keys if listed_rows.schema[key] == pl.String}
    names[last_key] = f"({len(rows) - PAGE_ROWS:,} more)"
    sums = added_up(listed_rows.slice(PAGE_ROWS), [], measures).row(0, named=True)
    hidden = [rows[place] for place in sorted(leaders) if place >= PAGE_ROWS]
    return PageRows(rows[:PAGE_ROWS], hidden, [dict.fromkeys(listed_rows.columns) | sums | names], totals)


def html_cell(table: Table, row: Row, cell: Cell, anchors: set[str], guide: str = "") -> str:
    """A cell. One that names its row has no title beside it on a phone."""
    column = cell.column
    value = cell.value(row)
    content = guide + html_prose(cell_text(row, cell, table))
    if column.key == "query" and value is not None:
        content = html_link(content, anchor_id(value), anchors)
    names_the_row = column.unit == "text" and (column.key in table.keys or bool(guide))
    classes = {
        "text": column.unit == "text",
        "name": names_the_row or column.key == "query",
        "long": column.unit == "text" and len(str(value)) > 30,
        "blank": value == "",
        str(value): column.key == "verdict" and value in VERDICT_STYLES,
    }
    if column.key == "failed":
        classes["failed"] = bool(value)
    attributes = {"class": " ".join(name for name, holds in classes.items() if holds)}
    if not names_the_row:
        attributes["data-title"] = markup_text(full_title(column))
    if (number := sort_value(row, cell)) is not None:
        attributes["data-value"] = str(number).removesuffix(".0")
    written = "".join(f' {name}="{text}"' for name, text in attributes.items() if text)
    return f"<td{written}>{content}</td>"


def html_bar(table: Table, row: Row, longest: float) -> str:
    if is_stacked(table):
        parts = [key for key in table.bar if row[key]]
        styles = [f"{width_style(row[key], longest)};background:{SPLIT_PAINTS[key].colour}" for key in parts]
    else:
        styles = [width_style(row[key] or 0, longest) for key in table.bar]
    return f'<td class="chart"><div class="bar">{"".join(map(swatch, styles))}</div></td>'


def html_rows(table: Table, rows: PageRows, anchors: set[str]) -> Iterator[str]:
    """A `<tbody>` for each row, so that the row's details move with it when the table is sorted."""
    first_cell, *other_cells = table.cells()
    longest = max(
        (sum(row[key] or 0 for key in table.bar) for row in (*rows.shown, *rows.hidden, *rows.rest)), default=0
    )
    parts = {"": rows.shown, " hidden": rows.hidden, ' class="rest"': rows.rest, ' class="total"': rows.totals}
    for marking, part in parts.items():
        for row in part:
            guide = f'<span class="guide">{table.margin(row).first}</span>' if table.margin else ""
            cells = [html_cell(table, row, first_cell, anchors, guide)]
            cells += [html_cell(table, row, cell, anchors) for cell in other_cells]
            if table.bar and not is_total(table, row):
                cells.append(html_bar(table, row, longest))
            lines = [f"<tr>{''.join(cells)}</tr>"]
            if details := table.details(row) if table.details else ():
                content = "<br>".join(map(html_prose, details))
                lines.append(f'<tr><td class="details" colspan="{len(cells)}">{content}</td></tr>')
            yield f"<tbody{marking}>{''.join(lines)}</tbody>"


def html_table(table: Table, anchors: set[str]) -> Iterator[str]:
    rows = page_rows(table)
    titles = []
    for column in (cell.column for cell in table.cells()):
        is_text = column.unit == "text"
        # A tree has its own order, and a cut list lacks the rows that would lead by name.
        can_be_sorted = len(rows.shown) > 1 and not table.margin and not (rows.rest and is_text)
        classes = " ".join(name for name, holds in (("text", is_text), ("sorts", can_be_sorted)) if holds)
        titles.append(f'<th scope="col" class="{classes}">{markup_text(full_title(column))}</th>')
    if table.bar:
        titles.append(f'<th class="text chart">{bar_title(table)}</th>')
    yield f'<div class="scroll" tabindex="0"><table><thead><tr>{"".join(titles)}</tr></thead>'
    yield from html_rows(table, rows, anchors)
    yield "</table></div>"
    if is_stacked(table):
        yield html_key(SPLIT_PAINTS[key] for key in table.bar)
    elif table.bar:
        yield f'<p class="key"><span>{swatch()}{bar_title(table)}, to the scale of the longest</span></p>'


def html_chart(chart: Chart) -> Iterator[str]:
    lanes = Lanes(chart)
    ticks = "".join(f'<span style="left:{x}">{label}</span>' for x, label in axis_ticks(lanes.duration))
    yield html_key(unique(lane.paint for lane in lanes.lanes))
    spans = html.escape(json.dumps(lanes.longest_spans(), separators=(",", ":")))
    yield f'<figure data-ns="{lanes.duration}" data-spans="{spans}">'
    yield f'<figcaption>{ZOOM_CONTROLS}<div class="axis">{ticks}</div></figcaption>'
    label = f"{markup_text(chart.title)}: {time_text(lanes.duration)}"
    height = LANE_PITCH * len(lanes.lanes)
    yield f'<div class="scroll" tabindex="0"><svg height="{height}" role="img" aria-label="{label}">'
    yield svg_lanes(lanes, top=0, longest_label=28)  # a longer one would run off a phone
    yield '<rect class="chosen" height="14"/></svg></div></figure>'
    yield from (f"<p>{html_sentence(remark)}</p>" for remark in lanes.remarks())


# ---- The page: findings and sections


def html_finding_title(finding: Finding, anchors: set[str]) -> str:
    """A finding's title, and the query that would gain most. That links to the same finding in the query's section."""
    title = markup_text(finding.title)
    if finding.query is None:
        return title
    query = markup_text(f"query {finding.query}")
    target = anchor_id(finding.query, finding.cause)
    if target not in anchors:  # the page has only this query
        return f"{title}, {query}"
    return f"{title} (most in {html_link(query, target, anchors)})"


def html_advice(finding: Finding) -> Iterator[str]:
    if finding.advice:
        yield f"<p>{html_sentence(finding.advice)}</p>"
    if finding.is_untested:
        yield '<p class="unclear">The effect of this setting is untested.</p>'
    for line in finding.paste:
        yield html_command(line, "paste")


def html_gain(finding: Finding) -> Iterator[str]:
    """The bar of a finding's share, its key, and what making it faster would gain."""
    phrases = [html_prose(finding.bracket)]
    if finding.critical is not None:
        yield f'<div class="bar">{swatch(width_style(finding.critical, finding.whole))}</div>'
        share = f"{finding.share} of the {time_text(finding.whole)} on the critical path."
        phrases.insert(0, swatch() + html_prose(share))
    yield f'<p class="key">{" ".join(f"<span>{phrase}</span>" for phrase in phrases if phrase)}</p>'
    if finding.twice_as_fast:
        yield f'<p class="lead">{html_prose(finding.twice_as_fast)}</p>'


class Place(NamedTuple):
    """Where on the page a block stands."""

    anchors: set[str]  # all that can be linked to
    level: int = 1  # of its headings
    in_query: bool = False
    only_query: bool = False  # whether the page has a single query, whose section is then open


def html_finding(finding: Finding, place: Place) -> Iterator[str]:
    if place.in_query:
        yield f'<article id="{anchor_id(finding.query, finding.cause)}"><header>{markup_text(finding.title)}</header>'
    else:
        yield f"<article><header>{html_finding_title(finding, place.anchors)}</header>"
    yield from html_gain(finding)
    if finding.where:
        yield f'<p class="where">{html_prose(finding.where)}</p>'
    yield f"<p>{html_prose(finding.evidence)}</p>"
    yield from html_advice(finding)
    yield html_command(finding.command, "deeper")
    yield "</article>"


def html_overview(overview: Overview, place: Place) -> Iterator[str]:
    yield '<div class="overview">'
    if overview.news:
        link = ""
        if anchor_id(overview.query) in place.anchors and overview.query is not None:
            link = html_link(markup_text(f"See query {overview.query}."), anchor_id(overview.query), place.anchors)
        yield f"<p><strong>{html_prose(overview.news)}</strong> {link}</p>"
        yield from (f"<p>{html_prose(line)}</p>" for line in overview.explanation)
    if finding := overview.finding:
        if not (overview.news or finding.paste):  # there is no room for everything on a phone's first screen
            yield f"<p>{html_prose(overview.limit)}</p>"
        gain = finding.twice_as_fast or f"It takes {finding.share} of the critical path."
        yield f'<p class="lead">Fix first: {html_finding_title(finding, place.anchors)}. {html_prose(gain)}</p>'
        if not finding.advice:
            yield f"<p>{html_prose(finding.evidence)}</p>"
        yield from html_advice(finding)
    if overview.caveats:
        yield f'<p class="unclear">{counted(overview.caveats, "caveat follows", "caveats follow")}.</p>'
    yield "</div>"


def html_contents(section: Section | QuerySection, place: Place) -> Iterator[str]:
    if notes := unique(map(str, section.notes)):
        yield f'<ul class="notes">{"".join(f"<li>{html_sentence(note)}</li>" for note in notes)}</ul>'
    for block in section.blocks:
        yield from block_html(block, place._replace(level=place.level + 1))


def html_query_section(section: QuerySection, place: Place) -> Iterator[str]:
    yield "<details open>" if place.only_query else "<details>"
    heading = f"<h{place.level}>{markup_text(query_name(section.query))}</h{place.level}>"
    trouble = f'<b class="failed">{markup_text(section.trouble)}</b>' if section.trouble else ""
    yield f"<summary>{heading}{trouble}<span>{html_prose(section.summary)}</span></summary>"
    yield f'<div id="{anchor_id(section.query)}">'
    yield from html_contents(section, place._replace(in_query=True))
    yield "</div></details>"


def block_html(block: Block, place: Place) -> Iterable[str]:
    match block:
        case Section():
            heading = f"<h{place.level}>{markup_text(block.title)}</h{place.level}>"
            return [f"<section>{heading}", *html_contents(block, place), "</section>"]
        case QuerySection():
            return html_query_section(block, place)
        case Overview():
            return html_overview(block, place)
        case Table():
            return html_table(block, set() if place.in_query else place.anchors)
        case Finding():
            return html_finding(block, place)
        case Chart():
            return html_chart(block)
        case Lead():
            return [f'<p class="lead">{html_prose(block.text)}</p>']
        case Shell():
            return [*block_html(block.purpose, place), html_command(block.line)]
    return [f"<p>{html_sentence(block)}</p>"] if block else []


def all_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Some blocks, and all that are inside them."""
    for block in blocks:
        yield block
        if isinstance(block, Section | QuerySection):
            yield from all_blocks(block.blocks)


def render_html(document: Document, title: str) -> str:
    sections = [block for block in all_blocks(document.blocks) if isinstance(block, QuerySection)]
    anchors = {anchor_id(section.query) for section in sections}
    anchors |= {anchor_id(block.query, block.cause) for block in all_blocks(sections) if isinstance(block, Finding)}
    place = Place(anchors, only_query=len(sections) == 1)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8">{PAGE_MARK}',
        f'<meta http-equiv="Content-Security-Policy" content="{PAGE_POLICY}"><link rel="icon" href="data:,">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>cpr: {markup_text(title)}</title><style>{PAGE_STYLE}</style><main>",
        *(line for block in document.blocks for line in block_html(block, place)),
        f"</main><script>{PAGE_SCRIPT}</script></html>\n",
    ]
    return "\n".join(parts)


RENDERERS: dict[str, Callable[[Document], str]] = {
    "json": render_json,
    "csv": render_csv,
    "markdown": render_markdown,
    "folded": render_folded,
    "svg": render_svg,
    "perfetto": render_perfetto,
}


# ==== Command line ====================================================================================================

# ---- Values, as people type them


def typed_like(pattern: str, example: str, text: str) -> re.Match[str]:
    """The match of a flag's whole value, or an error that gives an example."""
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"cannot read '{printable(text)}'; write it like {example}")
    return match


def whole_number(text: str) -> int:
    return int(typed_like(r"\+?\d{1,18}", "3", text).group())


def list_of(pattern: str, example: str, text: str) -> tuple[str, ...]:
    """The terms of a list such as `1, 3-5` or `1 2`."""
    parts = [part for part in re.split(r"(?i)[,;]|(?<=\d)\s+(?=q?\d)", text) if part.strip()]
    return tuple(typed_like(pattern, example, part).group() for part in parts or [text])


def query_terms(text: str) -> tuple[str, ...]:
    return list_of(r"[^-].*", "9, Q9, 1,3-5 or 14b", text)


def iteration_terms(text: str) -> tuple[str, ...]:
    number = r"(?:(?:i|it|iter|iteration)[ _-]?)?\d{1,18}"
    return list_of(rf"{number}(?:\s*(?:-|\.\.)\s*{number})?", "1 or 1,3-5", text)


def percentage(text: str) -> float:
    """`5%` and `5` are both 0.05. A bare 0.05 could mean either of two things, so it is refused."""
    match = typed_like(r"(?P<number>\d{1,6}(?:\.\d*)?|\.\d+)\s*(?P<sign>%?)", "5%", text)
    value = float(match["number"])
    if 0 < value < 1 and not match["sign"]:
        raise argparse.ArgumentTypeError(f"'{text}' is ambiguous; write {value * 100:g}% or {value:g}%")
    return value / 100


def speedups(text: str) -> tuple[float, ...]:
    terms = re.split(r"[,;\s]+", text.strip(", "))
    pattern = r"[x\u00d7]?(?P<number>\d{1,6}(?:\.\d{0,6})?|\.\d{1,6})[x\u00d7]?"
    values = unique(float(typed_like(pattern, "2, 2x or 0.5", term)["number"]) for term in terms)
    if 0 in values:
        raise argparse.ArgumentTypeError("nothing runs 0 times as fast; write it like 2, 2x or 0.5")
    return tuple(values)


def dimensions(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def launch_shape(text: str) -> str:
    """A grid or a block as `x,y,z`. What is left out is 1."""
    typed_like(r"\(?\d+(\s*[,x ]\s*\d+){0,2}\)?", "256,1,1", text)
    sizes = [int(size) for size in re.findall(r"\d+", text)]
    return ",".join(map(str, sizes + [1] * (3 - len(sizes))))


def regular_expression(text: str) -> str:
    text = re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", text)  # how most other tools name a group
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None
    return text


def choice_word(text: str) -> str:
    word = text.strip().lower()
    return "markdown" if word == "md" else word


# ---- Flags


class KeepLast(argparse.Action):
    """Stores a flag's value, and notes it when that replaces another."""

    def __call__(self, _: object, options: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest, value) != value:
            remedy = "Separate several values with commas" if isinstance(value, tuple) else ""
            vars(options).setdefault("notes", []).append(Note(f"{flag} was repeated", "only the last counts", remedy))
        setattr(options, self.dest, value)


def option(text: str, metavar: str, parse: Callable[[str], Any] = str, **more: Any) -> Row:
    """How argparse should take a flag with a value."""
    return {"help": text, "metavar": metavar, "type": parse, "action": KeepLast, **more}


def switch(text: str, action: object = "store_true") -> Row:
    return {"help": text, "action": action}


FLAGS = {
    # Which iterations
    "--query": option("only these queries: 9, Q9, 1,3-5 or 14b", "LIST", query_terms),
    "--iteration": option("only these iterations: 1 or 1,3-5", "LIST", iteration_terms),
    "--warm": switch("leave out the warm-up, and iterations that failed or were cut short"),
    "--warmup": option("how many of each query's first iterations are warm-up (default: 1)", "N", whole_number),
    "--mean": switch("show one pass, as `diagnose` does: each query's mean over its warm iterations, summed"),
    # How labels are read
    "--window": option(
        "take the ranges that match as iterations, in place of `Query N - Iteration M`. Groups called query and "
        "iteration name them; without those, they are numbered in order",
        "REGEX",
        regular_expression,
    ),
    "--time": option("take one stretch as the only iteration: 2.1s-2.4s, or all", "FROM-TO", time_stretch),
    "--domain": option("NVTX domain of the operators (default: cudf_polars; `default` is the unnamed one)", "NAME"),
    "--kvikio-domain": option("NVTX domain of kvikio (default: libkvikio)", "NAME"),
    "--exclude": option("labels that are not operators (default: ConvertIR,ExecuteIR)", "A,B", comma_separated),
    "--all-types": switch("take every label of the domain as an operator, exactly as recorded"),
    # Of single commands
    "--detail": switch("add self time, time in CUDA calls and waiting for the GPU, kernel count and copy time"),
    "--total": switch("sum the selected iterations into one group; with --by process, show a row for each process"),
    "--operator": option("only operators that match", "GLOB"),
    "--kernel": option("only kernels whose short or demangled name matches", "GLOB"),
    "--cause": option("speed up these causes, such as kernel or scan,host", "LIST"),
    "--faster": option("how many times as fast: 2, 2x or 0.5 (default: 2,10)", "LIST", speedups),
    "--path": switch("list the critical path: the chain of work that the iteration waited for"),
    "--pattern": option("group by the named groups that match in each demangled name", "REGEX", regular_expression),
    "--full-names": switch("show demangled kernel names"),
    "--gaps": switch("list the single gaps, longest first, with what the host was doing"),
    "--os": switch("show OS calls, such as pread and pthread_mutex_lock, in place of CPU samples"),
    "--gate": switch("exit 3 if a query or the suite is slower, and 4 if the gate cannot tell"),
    "--threshold": option("the smallest change that counts (default: 5%%)", "PCT", percentage),
    "--drift": option(
        "how much identical runs differ (default: as measured where that is possible, else 1%%)", "PCT", percentage
    ),
    "--ignore-setup": switch("judge runs against each other even if they did different work"),
    "--results": option(
        "the benchmark runner's results file for this run, which has its failures and settings", "FILE"
    ),
    "--base": option("an earlier report, folder or results file to compare with", "BASE"),
    "--output": option("where to write the page, or - for stdout (default: beside the report)", "FILE"),
    # Of Nsight Compute reports
    "--launch": option("the launch numbered N, from 0", "N", whole_number),
    "--new-launch": option("the launch of NEW to pair with --launch", "N", whole_number),
    "--counter": option("metrics that match; separate several with commas", "GLOB"),
    "--per-launch": switch("one row for each launch, and a column for each metric"),
    "--nvtx-range": option("only launches inside a range that matches", "GLOB"),
    "--grid": option("only launches with this grid", "X,Y,Z", launch_shape),
    "--block": option("only launches with this block", "X,Y,Z", launch_shape),
    # Output, export and cache
    "--sort": option("order by a key, or by the start of one; add :asc or :desc", "KEY"),
    "--limit": option("show at most N rows", "N", whole_number),
    "--sqlite": option("the export to read or make, in place of <report>.sqlite", "PATH"),
    "--no-export": switch("never run nsys; the export must exist"),
    "--force-export": switch("export again, even if the export is up to date"),
    "--export-type": option(
        "sqlite (default), or parquetdir, which nsys writes twice as fast", "TYPE", choice_word, choices=EXPORT_SUFFIXES
    ),
    "--parquet-cache": switch("write the cache (default: yes)", argparse.BooleanOptionalAction),
    "--use-cache": switch("read the cache if it is up to date (default: yes)", argparse.BooleanOptionalAction),
    "--ignore-memory-limit": switch("try a report that seems too large for this machine's memory"),
}
SHORT_FLAGS = {"--output": ["-o"]}
LABEL_FLAGS = "--window --time --domain --kvikio-domain --exclude"
SELECTION_FLAGS = f"--query --iteration --warm --warmup --results {LABEL_FLAGS}"
SUMMING_FLAGS = f"--mean {SELECTION_FLAGS}"
LAUNCH_FLAGS = "--launch --kernel --nvtx-range --grid --block --domain"
CACHE_FLAGS = "--parquet-cache --use-cache"
EXPORT_FLAGS = f"--no-export --force-export --export-type {CACHE_FLAGS} --ignore-memory-limit"
FORMATS = ("table", "json", "csv", "markdown", "envelope")
# The options that a suggested command needs in order to mean the same
CARRIED = ("domain", "kvikio_domain", "window", "time", "exclude", "warmup", "sqlite", "threshold", "drift")
Options = TypeVar("Options", Rules, Selection, LaunchSelection, Display, Storage)


# ---- Inputs


class RunName(NamedTuple):
    """An argument that names a results file, and perhaps one line of it as `FILE:LINE`."""

    file: str
    line: int | None = None

    @classmethod
    def parse(cls, text: str) -> RunName:
        match = re.fullmatch(r"(?s)(?P<file>.+):(?P<line>\d{1,18})", text)
        if match and not os.path.exists(typed_path(text)):
            return cls(match["file"], int(match["line"]))
        return cls(text)

    @property
    def path(self) -> Path:
        return Path("/dev/stdin") if self.file == "-" else typed_path(self.file)

    def is_results(self) -> bool:
        return self.line is not None or (bool(self.file) and is_results(self.path))


class Request:
    """A parsed command line, and what it turns out to mean."""

    def __init__(self) -> None:
        self.options: Row = {}
        self.reports: list[Path] = []  # the files that were read
        self.notes: list[Note] = []
        self.results_files: dict[Path, ResultsFile] = {}
        self.runs_by_file: dict[tuple[Path, str], list[Run]] = {}
        self.results: Results | None = None  # what --results says of the run
        self.query_numbers = QueryNumbers(self.notes.append)
        self.verbatim: str | None = None  # text to write in place of the document

    @property
    def names(self) -> list[str]:
        """The inputs, as typed."""
        return list(self.options["reports"])

    def build(self, kind: type[Options]) -> Options:
        """One of the tuples whose fields are flags, from the flags that were given."""
        return kind(**{name: value for name, value in self.options.items() if name in kind._fields})

    def display(self) -> Display:
        def as_typed(value: object) -> str:
            if isinstance(value, float):
                return f"{100 * value:g}%"
            match value:
                case (int(start), int(end)):
                    return stretch_text(start, end)
            return ",".join(value) if isinstance(value, tuple) else str(value)

        carried = {"--" + key.replace("_", "-"): as_typed(self.options[key]) for key in CARRIED if key in self.options}
        if self.options["command"].name == "html":  # these are for its comparison, and no command that it suggests
            carried = {flag: value for flag, value in carried.items() if flag not in ("--threshold", "--drift")}
        if self.results and self.results.adds_failures and self.results.logged.file.piped is None:
            carried["--results"] = self.options["results"]
        program = f"uv run {shell_word(sys.argv[0])}" if __name__ == "__main__" else "cpr"
        return self.build(Display)._replace(program=program, inputs=tuple(self.names), carried=carried)

    def storage(self) -> Storage:
        inputs = [*self.names, *filter(None, [self.options.get("base")])]
        self.options |= {"tell": self.notes.append, "spared": frozenset(typed_path(name).resolve() for name in inputs)}
        return self.build(Storage)

    def find(self, names: Sequence[str], *, ncu: bool = False) -> list[Path]:
        reports = find_reports(names, self.notes.append, ncu=ncu)
        self.reports += reports
        return reports

    def trace(self, names: Sequence[str], *, borrow: bool, guess: bool = False) -> Trace:
        """A run. It may `borrow` the windows of cudf-polars, and `guess` a domain if the user gave none."""
        guess = guess and "domain" not in self.options
        trace = open_trace(self.find(names), self.build(Rules), self.storage(), borrow=borrow, guess=guess)
        if guess and trace.rules.domain != OPERATOR_DOMAIN:
            fact = f"The operators are taken from the NVTX domain '{trace.rules.domain}'"
            self.notes.append(Note(fact, remedy="--domain chooses another"))
            self.options["domain"] = trace.rules.domain
        return trace

    def profile(self, names: Sequence[str]) -> Profile:
        reports = self.find(names, ncu=True)
        if len(reports) > 1:
            raise CprError(f"this reads one .ncu-rep, and there are {len(reports)} ({listed(reports)}); name one")
        (report,) = reports
        return Profile(report.resolve(), self.storage(), self.build(Rules))

    def results_file(self, name: RunName) -> ResultsFile:
        """A results file. It is read once, however often it is named."""
        if name.path not in self.results_files:
            self.results_files[name.path] = ResultsFile(name.path)
        return self.results_files[name.path]

    def logged_runs(self, name: RunName, title: str = "") -> list[Run]:
        """The run of a line, or else every run of a results file. `title` names the file."""
        file = self.results_file(name)
        key = (name.path, title or name.file)
        if key not in self.runs_by_file:
            self.runs_by_file[key] = logged_runs(file, self.build(Selection), title or name.file)
        return runs_on_line(self.runs_by_file[key], file, name.line)


def one_run(request: Request, *, guess: bool = False) -> Trace:
    """The run that all the inputs make together. With `guess`, it need not be one of cudf-polars."""
    selection = request.build(Selection)
    trace = request.trace(request.names, borrow=guess or selection.filtered, guess=guess)
    if "results" in request.options:
        trace.check(Selection())
        name = RunName.parse(request.options["results"])
        request.results = Results(trace, request.results_file(name), name.line)
    trace.check(selection)
    request.notes += run_notes(trace)
    return trace


def one_run_or_whole_script(request: Request) -> Trace:
    """As `one_run`, for `summary` and `io`. Unless asked about queries, they take a script whole, as NVIDIA's does."""
    trace = one_run(request)
    selection = request.build(Selection)
    if not trace.has_collects or selection.filtered or not set(WINDOW).isdisjoint(selection.by):
        return trace
    remedy = "`--by query` or `--query N` takes them apart, and `cpr queries` lists them"
    request.notes.append(Note("This is the whole script, with all its collects together", remedy=remedy))
    return trace.under(trace.rules._replace(time=ALL_TIME))


def one_recording(request: Request, *, guess: bool = True) -> Recording:
    trace = one_run(request, guess=guess)
    return Recording(trace, request.results)


def runs_named(request: Request, text: str, title: str = "", *, guess: bool = False) -> list[Run]:
    """The one run of a report, a folder or a `FILE:LINE`, or every run of a results file. `title` names the file."""
    name = RunName.parse(text)
    if name.is_results():
        request.reports.append(name.path)
        return request.logged_runs(name, title)
    trace = request.trace([text], borrow=True, guess=guess)
    request.query_numbers.loosely |= "ignore_setup" in request.options
    request.query_numbers.renumber(trace)
    trace.check(Selection())
    return [run_of_trace(trace, request.build(Selection), title or text, text)]


def last_of(request: Request, runs: Sequence[Run]) -> Run:
    """The run that an argument means where only one is wanted: of a results file, its last."""
    *earlier, last = runs
    newest = max([last, *earlier], key=lambda run: run.started or 0)
    if newest is not last and last.started is not None:
        fact = f"The last run in its file, {last.title}, was taken, but {newest.title} is more recent"
        request.notes.append(Note(fact, remedy="Name a run as FILE:LINE"))
    return last


def last_run(request: Request, text: str) -> Run:
    return last_of(request, runs_named(request, text, guess=True))


def runs_before(request: Request, text: str, new: Run) -> list[Run]:
    """The runs of the results file that an argument names, as far as they come before NEW. A report has none."""
    name = RunName.parse(text)
    if name.path not in request.results_files:
        return []
    whole_file = request.logged_runs(RunName(name.file))
    return list(itertools.takewhile(lambda run: run.identity != new.identity, whole_file))


def with_run_before(request: Request, text: str) -> TwoRuns:
    """The run of a results file that an argument means, and the one before it in that file."""
    name = RunName.parse(text)
    if not name.is_results():
        raise UsageError("`compare` needs BASE and NEW, or one results file; see `cpr compare --help`")
    choices = runs_named(request, text)
    new = last_of(request, choices)
    earlier = list(itertools.takewhile(lambda run: run is not new, request.logged_runs(RunName(name.file))))
    if not earlier:
        raise CprError(f"{new.name} is the first run in its file, so there is none before it; give BASE and NEW")
    *_, base = earlier
    same_work = [run for run in earlier if not work_differences(run.setup, new.setup)]
    if same_work and same_work[-1] is not base:
        fact = f"The latest earlier run that did the same work is {same_work[-1].name}"
        request.notes.append(Note(fact, remedy="Name it as BASE"))
    compared = {*base.iterations, *new.iterations}
    if others := unique(query for run in same_work for query in run.iterations if query not in compared):
        fact = f"Only earlier runs in {name.file} have {queries_text(sorted(others, key=query_order))}"
        request.notes.append(Note(fact, "nothing here is said of that"))
    return TwoRuns(base, new, new_choices=[base, *choices], earlier=earlier)


def two_runs(request: Request) -> TwoRuns:
    if len(request.names) == 1:
        return with_run_before(request, *request.names)
    base_choices, new_choices = (runs_named(request, text, guess=True) for text in request.names)
    base = last_of(request, base_choices)
    new = last_of(request, new_choices)
    if len(by_work(new_choices)) > 1:  # each kind of work is judged, in whatever order the two files have them
        base = last_of_work(base_choices, new) or base
    earlier = {run.identity: run for text in request.names for run in runs_before(request, text, new)}
    return TwoRuns(base, new, base_choices, new_choices, list(earlier.values()))


def distinct_inputs(texts: Sequence[str]) -> list[str]:
    """The arguments, less any export whose report is among them too. An export of an older run stays."""
    paths = {typed_path(text): text for text in texts if not is_ours(typed_path(text))}
    reports = {stem_of(path): path for path in paths if sniff(path) == "report"}
    older = [
        path
        for path in paths
        if stem_of(path) in reports and export_state(path, reports[stem_of(path)]) == ExportState.STALE
    ]
    return [paths[path] for path in unique([*older, *without_own_exports(list(paths))])]


def many_runs(request: Request, labels: Mapping[str, str] | None = None) -> Iterator[Run]:
    """The runs that the arguments name, one at a time to bound memory. A run is named by its file, less any folder."""
    texts = distinct_inputs(request.names)
    if not texts:
        command = request.options["command"]
        raise UsageError(f"`{command.name}` needs runs; name a results file, or a report for each run")
    paths = [RunName.parse(text).path for text in texts]
    files_by_name = Counter(path.name for path in unique(paths))
    for text, path in zip(texts, paths, strict=True):
        title = path_text(path.name if path.name and files_by_name[path.name] == 1 else path)
        for run in runs_named(request, text, title, guess=True):
            if run.trace:
                notes = [*run_notes(run.trace), *window_doubts(run.trace, Selection())]
                request.notes += [note._replace(run=title) for note in notes]
            if labels:
                run = run._replace(setup=run.setup._replace(platform={LABEL: labels[text], **run.setup.platform}))
            yield run


NO_LABEL = "(none)"


def labelled_inputs(texts: Sequence[str]) -> dict[str, str] | None:
    """For arguments such as `before=a.nsys-rep`, each run's label. None if no argument has one."""
    labels: dict[str, str] = {}
    for text in texts:
        match = re.fullmatch(r"(?s)(?P<label>[^=/]+)=(?P<run>.+)", text)
        if not match or RunName.parse(text).path.exists():
            labels.setdefault(text, NO_LABEL)
            continue
        # A shell does not expand a pattern that follows a label.
        for name in sorted(glob.glob(str(typed_path(match["run"])))) or [match["run"]]:
            if labels.setdefault(name, match["label"]) != match["label"]:
                raise UsageError(f"{name} has two labels; give it one")
    return None if set(labels.values()) <= {NO_LABEL} else labels


def sweep_runs(request: Request) -> SweepRuns:
    request.query_numbers.loosely = True
    base_name = request.options.get("base")
    if labels := labelled_inputs(request.names):
        request.options["reports"] = list(labels)
        base_name = next((text for text, label in labels.items() if label == base_name), base_name)
        base_name = base_name or next(iter(labels))
    base = last_run(request, base_name) if base_name else None
    return SweepRuns(many_runs(request, labels), base)


def one_profile(request: Request) -> Profile:
    return request.profile(request.names)


def two_profiles(request: Request) -> list[Profile]:
    return [request.profile([name]) for name in request.names]


def means_profiles(names: Sequence[str]) -> bool:
    """Whether the user means Nsight Compute reports, to a command that takes either kind."""

    def is_profile(path: Path) -> bool:
        if path.is_dir():
            return not reports_in(path, ncu=False) and bool(reports_in(path, ncu=True))
        return sniff(path) == "ncu" or (path.suffix in NCU_SUFFIXES and not sniff(path))

    return all(is_profile(typed_path(name)) for name in names or ["."])


def run_or_profile(request: Request) -> Trace | Profile:
    return one_profile(request) if means_profiles(request.names) else one_run(request, guess=True)


def info_or_ncu_summary(source: Trace | Profile, selection: Selection, display: Display) -> Document:
    if isinstance(source, Trace):
        return info_view(source, selection, display)
    return ncu_summary_view(source, LaunchSelection(), display)


def cleaned(request: Request) -> list[Row]:
    """Remove the caches of reports, also of ones that are gone. The answer has a row for each file."""
    if not request.names:
        request.find([], ncu=means_profiles([]))
    for name in [name for name in request.names if not is_ours(Path(name))] or request.names:
        path = typed_path(name)
        if not path.exists() and beside(path, ".parquet").is_dir():
            request.reports.append(path)
        elif name and path.is_dir() and not sniff(path):
            request.reports += reports_in(path, ncu=False) + reports_in(path, ncu=True)
        else:
            request.find([name])
    removed = []
    for path in unique(path.resolve() for path in request.reports):
        is_ncu = path.suffix in NCU_SUFFIXES or sniff(path) == "ncu"
        removed += remove_cache(path, ncu=is_ncu)
    return removed


def page_target(request: Request) -> Path | None:
    """Where the page goes, or None for stdout. It is checked before any work is done."""
    output = request.options.get("output")
    if output == "-":
        return None
    first_report, *_ = find_reports(request.names, lambda _: None)
    target = beside(first_report, ".html")
    if output:
        is_folder = output.endswith(os.sep) or typed_path(output).is_dir()
        target = typed_path(output) / target.name if is_folder else typed_path(output)
    check_page_target(target.resolve())
    return target


def write_page(request: Request, selection: Selection, _display: Display) -> Document:
    """The view of `html`. Its one row says what was written."""
    target = page_target(request)
    recording = one_recording(request)
    request.query_numbers.renumber(recording.trace)  # first, so that it keeps the numbers that its commands take
    base = last_run(request, request.options["base"]) if "base" in request.options else None
    display = request.display()  # only now does it have the domain that was guessed
    page = page_view(recording, base, selection, display)
    text = render_html(page, recording.trace.name)
    if target is None:
        request.verbatim = text.removesuffix("\n")
    else:
        save_page(target.resolve(), text)
    row: Row = {"path": path_text(target or "-"), "bytes": len(text.encode(errors="backslashreplace"))}
    table = Table(frame_of([row], ("path", "bytes")), ["path"])
    return Document(arranged(table, display), [Shell(row["path"])], page.notes)


class Argument(NamedTuple):
    """A positional argument."""

    usage: str  # as in the usage line: `[NAME]` is optional, and `NAME ...` takes several
    doc: str
    dest: str = "reports"


class Inputs(NamedTuple):
    """What a command reads: how that is opened, its positional arguments, and the flags on how it is stored."""

    open: Callable[[Request], Any]
    arguments: Sequence[Argument]
    flags: str
    selection: type[Selection] | type[LaunchSelection] = Selection


ANY_REPORTS = Argument("[REPORT ...]", "reports, exports or a folder, read as one run (default: the only report here)")
ONE_RUN = Inputs(one_run, [ANY_REPORTS], f"--sqlite {EXPORT_FLAGS}")
ONE_RECORDING = ONE_RUN._replace(open=one_recording)
TWO_RUNS = Inputs(
    two_runs,
    [
        Argument("BASE", "the earlier run: a report, a folder, FILE:LINE, or a results file's last run", "earlier"),
        Argument("[NEW]", "the later run. If BASE is given alone, its last two runs are compared", "later"),
    ],
    EXPORT_FLAGS,
)
ANY_RUNS = "results files, FILE:LINE, reports, or folders that are each one run"
MANY_RUNS = Inputs(many_runs, [Argument("RUN ...", ANY_RUNS)], EXPORT_FLAGS)
ONE_PROFILE = Inputs(
    one_profile, [Argument("[REPORT ...]", "an .ncu-rep (default: the only one here)")], CACHE_FLAGS, LaunchSelection
)
TWO_PROFILES = Inputs(
    two_profiles,
    [Argument("BASE", "the earlier .ncu-rep", "earlier"), Argument("NEW", "the later one", "later")],
    CACHE_FLAGS,
    LaunchSelection,
)


# ---- What the help says besides flags and keys

Topics = Mapping[str, Mapping[str, str]]  # lists of names and what they mean, each under a title
NO_TOPICS: Topics = {}

TERMS = {
    "operator": "an NVTX range of cudf-polars, such as Join or Scan. ConvertIR and ExecuteIR are not operators",
    "iteration": "a `Query N - Iteration M` range, or in a script without those a collect. An event belongs to the one "
    "that it overlaps most",
    "query": "in a script, the collects that scan the same tables with the same kinds of operator. Digits in paths are "
    "ignored. An NVTX range of your own around a collect names its query",
    "warm": "after a query's first iteration (--warmup), and neither failed nor cut short",
    "one pass": "each query once: the mean of its warm iterations, summed over the queries",
    "critical path": "the chain of work that an iteration waited for. Its parts add up to the iteration",
    "host time": "the time of an operator's ranges, summed over threads. A nested operator counts in its parent too",
    "wall time": "the time in which at least one of those ranges was open",
    "device time": "the time of the kernels launched while it was the innermost operator on their thread",
}
FILES = {
    "report.sqlite": "the export. cpr runs `nsys export` once to make it, and again if the report changes",
    "report.parquet/": "the cache. `cpr clean` removes it. Both go to ~/.cache/cpr if the report's folder is read-only",
    "overwriting": "cpr never overwrites an input. It overwrites the file of --sqlite only if that is damaged, or with "
    "--force-export",
    "without nsys": "an export can be read on any machine. A report's cache stands in for it only until cpr.py "
    "changes, and only for what was asked before",
}
EXIT_STATUSES = {
    "0": "fine",
    "1": "bad input",
    "2": "wrong usage",
    "3, 4": "from `compare --gate`: a query is slower, or the gate cannot tell",
    "127": "nsys is needed, and was not found",
}
FORMAT_HELP = {
    "json, csv": "times in ns and sizes in bytes. What is unknown is null. Notes go to stderr",
    "markdown": "for a comment or a CI summary; it includes the notes",
    "envelope": "JSON that holds the rows, each with a stable key, and the notes or the error",
}
DIAGNOSE_TOPICS: Topics = {
    "causes (for a thread, the first that applies wins)": {
        name: f"{cause.title}: {cause.doc}" for name, cause in CAUSES.items()
    },
    "figures": {
        "critical path": "findings are ranked by their time on it. `cpr whatif --help` says how it is found",
        "would save": "at least the time in which nothing else runs, and at most all the time in which it does. Tables "
        "leave these bounds out where the critical path contradicts them",
    },
    "grouping": {
        "tables": "have one finding for each cause, unless you give --by",
        "json, csv": "have a row for each cause and operator. A cause's parts can hide each other, so their lower "
        "bounds may sum to less than its own. `--by cause` gives the table's figures",
    },
    "advice (the first rule that applies; if none does, nothing is suggested)": {
        f"{number}. {'a CUDA call' if rule.causes == CALL_CAUSES else ', '.join(rule.causes)}": rule.doc
        for number, rule in enumerate(RULES, 1)
    },
    "settings": {
        "source": "cudf-polars 26.10 and 26.12. They are given only for its streaming engine, and their effects are "
        "untested",
        "now": "the current value comes from --results, or from the report. Otherwise the default is assumed",
        "trying one": "put the variable before your command. The runner's own flag for the same setting wins over it",
        "limits": "one is raised only where the report shows that it was reached, and never past what the GPU can hold",
    },
}
WHATIF_TOPICS: Topics = {
    "causes": {name: cause.doc for name, cause in CAUSES.items() if name not in ("startup", "imbalance")},
    "how it predicts": {
        "the graph": "each thread's work is in order. A kernel or copy waits for its launch, its stream, the events of "
        "that stream and its turn on the GPU. A synchronise waits for its stream, event or GPU",
        "inferred": "an operator waits for whatever ended last before it began. So does a long call such as cudaFree, "
        "and a wait in the OS. An operator's first range also waits for any operator that had ended with no successor. "
        "A scan waits for kvikio's tasks",
        "the GPU": "a kernel needs the share of the SMs that its blocks fill, and all slow down where together they "
        "need more than the GPU. If none overlapped in the recording, they queue",
        "the replay": "plays that graph with the chosen work faster. Gaps keep their length. In a large run, each "
        "query's median iteration stands for the others",
        "not seen": "waits between ranks, and whatever else your change would alter",
    },
}


SUMMARY_TOPICS: Topics = {
    "rules": {
        "iterations": "a process that marks iterations uses its own, and the others use those of the whole run. Where "
        "iterations overlap, a range inside one on the same thread belongs to that one",
        "kernels": "each counts whole for the innermost operator open on its thread when its launch call began",
    },
    "where NVIDIA's cpr.py gives other figures": {
        "bytes": "local and mmap reads count, and those of kvikio 26.10. If kvikio was not recorded, bytes are null",
        "processes": "domain, correlation and device ids are resolved for each process",
        "launches": "driver-API and graph launches count. A graph traced whole is one kernel, and so is each job of "
        "the decompression engine",
        "nesting": "of two ranges that start together, the one that ends first is innermost",
        "filters": "ranges and bytes get their iteration before --query and --iteration apply, so nothing counts twice",
        "scans": "a `Name: paths` label around a scan, such as ParquetScanTask, gives it its file, and is an operator "
        "only with --all-types. HybridScan is a scan. URLs lose their users, passwords and query strings",
        "lost records": "device time is null where a process's CUDA records stop or are missing",
        "crashes": "a range left open ends at the next iteration, or else at the last event",
        "Total": "a range of that name is shown as `Total (NVTX)`",
        "exports": "a stale or partial report.sqlite is replaced, with a note. Rename one that you want to keep",
    },
}
SETUP_HELP = {
    "the work": f"{', '.join(WORK_NAMES)}. Runs that differ in one of these did different work",
    "the rest": "the data set's path, collect_traces, the GPU and CPU, each library's version, and every setting",
    "variables": "those of the settings, and any other that begins CUDF_POLARS__, RAPIDSMPF_, KVIKIO_, LIBCUDF_ or "
    "UCX_, or ends _THREADS, if its value is a number, a size or a truth value. cpr reads no other",
    "unknown": "what only one run records is not a change. A report records only its GPUs and its variables, so "
    "options that are set in code or by flags cannot be seen there",
    "FILE:LINE": "names a run in a results file. Neighbouring lines with one set-up and no query in common are one "
    "run, unless two hours lie between them",
}
COMPARE_TOPICS: Topics = {
    "how a query is judged": {
        "samples": "its warm durations. Warm-up iterations are ignored, and so are those that failed, were cut short "
        "or fell back to the CPU",
        "spikes": "an iteration over 20% and five sigmas above its run's median is ignored, for up to a third of them",
        "likely range": "Student's t on the logs. It uses the noise of the query and of the whole suite, adds --drift, "
        "and is wider for more queries. --query does not change it",
        "slower, faster": "the change is over --threshold, and its likely range does not include 0",
        "unclear": "the change is over --threshold, but could be noise",
        "failed": "an iteration failed in NEW",
        "unknown": "a run has fewer than 2 warm iterations",
        "the suite": "is judged too, by the mean of its queries' changes",
        "drift": "is measured from the earlier runs in the files given, if there are 6 or more. It is at least 1%",
    },
    "the gate exits 3 on a slow-down, and 4 unless all this is shown": {
        "the runs": "NEW is another recording than BASE, did the same work, and is the latest in its file. If both "
        "files have several kinds of work, each is judged",
        "verdicts": "no query of BASE is failed, unknown or missing, and NEW was not cut short",
        "estimates": "no query's is over three times --threshold, however unsure, and the suite's is not over it",
        "noise": "no query's warm iterations differ twofold, spikes aside, and NEW has not clearly more spikes",
    },
    "a run's set-up": SETUP_HELP,
}
TREND_TOPICS: Topics = {
    "how steps are found": {
        "runs": "each gives its median warm duration. They are ordered by their start if all record one, and else as "
        "given. A run that is given twice counts once. Each kind of work has its own history",
        "steps": "a change is reported once it has lasted 3 runs, so one bad night is no step. A longer history needs "
        "stronger evidence (a penalty of 2 ln N). If the last two runs are far off, a note says so",
        "drift": "how much neighbouring runs with one set-up differ, less the noise of their iterations",
    },
    "a run's set-up": SETUP_HELP,
}
SWEEP_TOPICS: Topics = {
    "how set-ups are ranked": {
        "total": "the sum of the warm medians of the queries that every set-up ran. The names that vary lead each row",
        "noise": "runs are the samples. Their noise is measured on the set-ups that were repeated, and is at least "
        "--drift (default: 1%). With no repeats it is --drift (default: 3%), or more if the iterations are noisy. So "
        "run each set-up twice",
        "verdicts": "as in `compare`, against the earliest run's set-up or that of --base. The likely range is wider "
        "for more set-ups",
        "failed": "a set-up in which a query failed has no total, and comes last",
    },
    "a run's set-up": SETUP_HELP,
}
SQL_TOPICS: Topics = {
    "tables": {name: kind.public for name, kind in PUBLIC_KINDS.items()},
    "keys": {key: COLUMNS[key].doc for kind in PUBLIC_KINDS.values() for key in kind.public.split()}
    | {column.key: column.doc for column in COPY_COLUMNS},
}


# ---- Commands


class Command(NamedTuple):
    name: str
    question: str
    view: Callable[[Any, Any, Display], Document]
    keys: Sequence[str]  # every key that a row can have, for `--help` and `schema`
    flags: str
    examples: Sequence[str]
    by: Sequence[str] = ()  # every word that --by takes, besides the groups of --pattern
    default_by: Sequence[str] = ()
    rests_on: Sequence[Caveat] = ()  # what the figures of its one run rest on, from which its caveats follow
    inputs: Inputs = ONE_RUN
    formats: Mapping[str, Row] = {}  # its own formats, each with the options that it implies unless they are given
    open_ended: bool = False  # whether a row can have keys that are not known beforehand
    custom: Sequence[Column] = ()  # keys that do not mean here what COLUMNS says
    required: str = ""  # the flags that it cannot do without
    flag_help: Mapping[str, str] = {}  # for flags that do not mean here what FLAGS says
    topics: Topics = NO_TOPICS
    contrast: str = ""  # how it differs from a command that is easily taken for it

    def description(self) -> str:
        return textwrap.fill(f"{self.question} {self.contrast}".strip(), 78)

    def usage(self) -> str:
        return f"cpr {self.name} {' '.join(argument.usage for argument in self.inputs.arguments)} [options]"

    def flag(self, name: str) -> Row:
        """How argparse should take one of its flags."""
        return FLAGS[name] | {"help": self.flag_help.get(name, FLAGS[name]["help"])}

    def columns(self) -> list[Column]:
        known = COLUMNS | {column.key: column for column in self.custom}
        columns = [known[key] for key in unique(self.keys)]
        if "--mean" in self.flags:  # a mean count can be a fraction
            return [column._replace(unit="number") if column.unit == "count" else column for column in columns]
        return columns

    def all_flags(self) -> list[str]:
        """Its own flags. A command that can group by operator can filter by one."""
        return unique([*(["--operator"] if "operator" in self.by else []), *self.flags.split()])


def ncu_verb(
    name: str, question: str, view: Callable[..., Document], keys: Sequence[str], example: str, **more: Any
) -> Command:
    flags = f"{more.pop('flags', '')} {LAUNCH_FLAGS}"
    reports, _, _ = example.partition(" --")
    examples = [example, f"{reports} --format csv"]
    return Command(f"ncu {name}", question, view, keys, flags, examples, inputs=ONE_PROFILE)._replace(**more)


RULE_PATTERN = r"'JitRunner_(?P<rule>\w+)::kernel_(?P<phase>\w+)'"
PLACE_KEYS = keys_of("offset sass file line source")
COMMANDS = [
    Command(
        "diagnose",
        "What should I fix first, and what should I try?",
        diagnose_view,
        ("cause", "query", "operator", *SAVING_KEYS, *ADVICE_KEYS, *CRITICAL_KEYS),
        SELECTION_FLAGS,
        ["report.nsys-rep --results pdsh_results.jsonl", "report.nsys-rep --query 3 --by operator", "--iteration 0"],
        by=("cause", "query", "operator"),
        rests_on=FINDINGS_REST_ON,
        inputs=ONE_RECORDING,
        topics=DIAGNOSE_TOPICS,
    ),
    Command(
        "whatif",
        "What would I gain if this work were faster?",
        whatif_view,
        ("cause", "operator", "query", *GAIN_KEYS),
        f"--cause --kernel --faster {SELECTION_FLAGS}",
        ["report.nsys-rep", "report.nsys-rep --operator Join --cause kernel --faster 2", "--by query --cause scan"],
        by=("cause", "operator", "query"),
        rests_on=(
            window_notes,
            grouping_notes,
            on_gpu_work("the prediction rests on the threads alone"),
            coverage_notes,
            nsys_notes,
        ),
        inputs=ONE_RUN._replace(open=partial(one_run, guess=True)),
        custom=GAIN_COLUMNS,
        flag_help={
            "--operator": "speed up the work of the operators that match: on the host, the GPU and threads they wait "
            "for",
            "--kernel": "speed up the kernels that match",
        },
        topics=WHATIF_TOPICS,
    ),
    Command(
        "queries",
        "What does each query cost, and where did its wall time go?",
        queries_view,
        (*QUERY_KEYS, *ITERATION_KEYS),
        SELECTION_FLAGS,
        ["report.nsys-rep", "report.nsys-rep --by iteration --query 3"],
        by=WINDOW,
        rests_on=QUERIES_REST_ON,
        contrast="It has a row for each query, whose parts add up to its time. For a row for each operator, use "
        "`summary`.",
    ),
    Command(
        "summary",
        "Which operator took the time?",
        summary_view,
        ("process", *SUMMARY_KEYS, *DETAIL_KEYS),
        f"--detail --total {SUMMING_FLAGS} --all-types",
        ["report.nsys-rep --mean", "--query 3 --iteration 1 --detail", "workers/ --by process --total"],
        by=(*WINDOW, "process", "operator"),
        rests_on=(on_gpu_work("device times are unknown and are shown as 0"), stray_notes, attribution_notes),
        inputs=ONE_RUN._replace(open=one_run_or_whole_script),
        topics=SUMMARY_TOPICS,
        contrast="It has a row for each operator, summed over threads, so the rows can overlap. For how long each "
        "query takes, use `queries`.",
    ),
    Command(
        "io",
        "How fast were the scans, and which data was slow?",
        io_view,
        (*IO_KEYS, *IO_DIMENSIONS, *measure_keys(*IO_MEASURES)),
        SUMMING_FLAGS,
        ["--query 0 --iteration 1", "report.nsys-rep --by file", "report.nsys-rep --format json | jq .total_bytes"],
        by=IO_DIMENSIONS,
        rests_on=(byte_notes, domain_notes, scan_kernel_notes),
        inputs=ONE_RUN._replace(open=one_run_or_whole_script),
    ),
    Command(
        "kernels",
        "Which kernels ran inside each operator, and outside them all?",
        kernels_view,
        (*KERNEL_DIMENSIONS, *measure_keys(*KERNEL_MEASURES), *GRID_KEYS),
        f"--kernel --detail --full-names --pattern {SUMMING_FLAGS}",
        ["report.nsys-rep --by operator,call,kernel", "report.nsys-rep --format folded", f"--pattern {RULE_PATTERN}"],
        by=KERNEL_DIMENSIONS,
        default_by=("operator", "kernel"),
        rests_on=(on_gpu_work("there are no kernels"), grouping_notes, metric_notes),
        formats={"folded": {"by": ("query", "operator", "call", "kernel")}},
        open_ended=True,
        flag_help={"--detail": "add how much of the GPU the grid can fill, and from GPU metrics how near its limits"},
    ),
    Command(
        "copies",
        "What moved between host and GPU?",
        copies_view,
        (*COPY_DIMENSIONS, *measure_keys(*COPY_MEASURES), "pcie_pct"),
        f"--detail {SUMMING_FLAGS}",
        ["report.nsys-rep --by operator,direction", "report.nsys-rep --by operator,reason", "--by source,target"],
        by=COPY_DIMENSIONS,
        default_by=("direction", "memory"),
        rests_on=(transfer_notes, grouping_notes, metric_notes),
        flag_help={"--detail": "add how near the link is to its peak, from GPU metrics"},
        custom=COPY_COLUMNS,
    ),
    Command(
        "api",
        "Which CUDA calls took the host's time, and was the GPU idle?",
        api_view,
        (*CALL_DIMENSIONS, *measure_keys(*CALL_MEASURES)),
        SUMMING_FLAGS,
        ["report.nsys-rep --warm", "report.nsys-rep --by operator,call,function --sort idle"],
        by=CALL_DIMENSIONS,
        default_by=("kind", "function"),
        rests_on=(missing_work_notes, grouping_notes),
    ),
    Command(
        "cpu",
        "Which host code ran, and which OS calls did it wait in?",
        cpu_view,
        (*CPU_DIMENSIONS, *measure_keys(*SAMPLE_MEASURES, *OS_CALL_MEASURES)),
        f"--os {SUMMING_FLAGS}",
        ["report.nsys-rep --warm", "report.nsys-rep --by module", "report.nsys-rep --os --query 3"],
        by=CPU_DIMENSIONS,
        default_by=("operator", "function"),
        rests_on=[grouping_notes],
        custom=CPU_COLUMNS,
    ),
    Command(
        "memory",
        "Who holds the memory at its peak? Needs --cuda-memory-usage=true.",
        memory_view,
        (*MEMORY_KEYS, *HOLDER_KEYS),
        SELECTION_FLAGS,
        ["report.nsys-rep", "report.nsys-rep --by operator --query 3 --iteration 1"],
        by=(*WINDOW, *POOL, "operator"),
        rests_on=(window_notes, missing_work_notes, grouping_notes),
    ),
    Command(
        "idle",
        "When was the GPU idle, and why?",
        idle_view,
        (*GAP_KEYS, *measure_keys(*BUSY_MEASURES, *GAP_MEASURES)),
        f"--gaps {SUMMING_FLAGS}",
        ["report.nsys-rep", "report.nsys-rep --by operator", "report.nsys-rep --gaps --query 3"],
        by=(*WINDOW, "device", "operator"),
        rests_on=(window_notes, on_gpu_work("idle time is unknown"), grouping_notes),
        flag_help={
            "--gaps": "list the single gaps, longest first. There is about one for each kernel, so give JSON a --limit"
        },
    ),
    Command(
        "timeline",
        "What does one iteration look like?",
        timeline_view,
        (*TIMELINE_KEYS, *PATH_KEYS),
        f"--path {SELECTION_FLAGS}",
        ["report.nsys-rep --query 3 --iteration 1 --path", "report.nsys-rep --format svg > timeline.svg"],
        rests_on=(window_notes, domain_notes, on_gpu_work("there are no GPU lanes")),
        formats={"svg": {}, "perfetto": {}},
    ),
    Command(
        "compare",
        "What changed between two runs?",
        compare_view,
        (*COMPARE_KEYS, "operator", "kernel", "cause", *MOVED_KEYS, *WALL_KEYS, "name", "base", "new"),
        f"--gate --threshold --drift --ignore-setup --warm --warmup --full-names --query {LABEL_FLAGS}",
        [
            "pdsh_results.jsonl",
            "base.nsys-rep new.nsys-rep --by kernel --query 3",
            "base/ new/ --gate --format markdown",
        ],
        by=("query", "operator", "kernel", "cause", "setup"),
        flag_help={"--warm": "never show a cold time in place of a warm one"},
        inputs=TWO_RUNS,
        topics=COMPARE_TOPICS,
        contrast="It judges each query, and says why it moved. To rank settings from many runs, use `sweep`.",
    ),
    Command(
        "trend",
        "Since which run has a query been slower, and what changed there?",
        trend_view,
        (*STEP_KEYS, "median_ns"),
        f"--threshold --warm --warmup --query {LABEL_FLAGS}",
        ["pdsh_results.jsonl", "nights/*.nsys-rep --query 9", "pdsh_results.jsonl --by run --format csv"],
        by=("query", "run"),
        inputs=MANY_RUNS,
        topics=TREND_TOPICS,
    ),
    Command(
        "sweep",
        "Which settings are fastest, and is the difference real?",
        sweep_view,
        (*SWEEP_KEYS, "query", *SWEEP_QUERY_KEYS, LABEL),
        f"--base --threshold --drift --ignore-setup --warm --warmup --query {LABEL_FLAGS}",
        ["before='old-*.nsys-rep' after='new-*.nsys-rep'", "pdsh_results.jsonl --base pdsh_results.jsonl:3 --by query"],
        by=["query"],
        inputs=Inputs(
            sweep_runs,
            [Argument("RUN ...", f"{ANY_RUNS}. LABEL=RUN names an edit, which no recording shows")],
            EXPORT_FLAGS,
        ),
        custom=[Column(LABEL, "Label", "text", "what was written before `=` in the run's argument")],
        open_ended=True,
        flag_help={
            "--base": "a run with the set-up to compare against, such as FILE:LINE (default: the first label, or else "
            "the earliest run)"
        },
        topics=SWEEP_TOPICS,
        contrast="It groups any number of runs by their set-up, and ranks the totals. For what moved between two "
        "runs, query by query, use `compare`.",
    ),
    Command(
        "plan",
        "Which node of the query plan took the time?",
        plan_view,
        PLAN_KEYS,
        SELECTION_FLAGS,
        ["report.nsys-rep --results pdsh_results.jsonl", "report.nsys-rep --results pdsh_results.jsonl --query 5"],
        inputs=ONE_RUN._replace(open=partial(one_recording, guess=False)),
        rests_on=[on_gpu_work("device times are unknown")],
        custom=PLAN_COLUMNS,
        required="--results",
        flag_help={
            "--results": "the results file of this run, made with CUDF_POLARS_LOG_TRACES=1 and --collect-traces. "
            "cudf-polars 26.12 records no plan"
        },
    ),
    Command(
        "html",
        "One page to send, with the diagnosis and every query in detail.",
        write_page,
        ("path", "bytes"),
        f"--output --base --threshold --drift --ignore-setup {SELECTION_FLAGS}",
        ["report.nsys-rep", "new.nsys-rep --base old.nsys-rep --results run.jsonl -o run.html"],
        inputs=ONE_RUN._replace(open=lambda request: request),
    ),
    Command(
        "sql",
        "Anything else, in Polars SQL.",
        sql_view,
        (),
        SELECTION_FLAGS,
        [
            '"select kernel, count(*) from kernels group by kernel"',
            '"select * from copies order by bytes desc limit 5" report.nsys-rep',
        ],
        inputs=ONE_RUN._replace(
            open=partial(one_run, guess=True),
            arguments=[Argument("QUERY", "a SELECT over the tables below", "statement"), ANY_REPORTS],
        ),
        rests_on=(domain_notes, sql_table_notes),
        open_ended=True,
        topics=SQL_TOPICS,
    ),
    Command(
        "info",
        "What is in this report, and can I trust it?",
        info_or_ncu_summary,
        INFO_KEYS,
        SELECTION_FLAGS,
        ["report.nsys-rep", "kernel.ncu-rep"],
        rests_on=(domain_notes, on_gpu_work("its counts are unknown")),
        inputs=ONE_RUN._replace(open=run_or_profile),
    ),
    Command(
        "clean",
        "Remove a report's cache.",
        clean_view,
        ("path", "bytes"),
        "",
        ["report.nsys-rep", "workers/"],
        inputs=ONE_RUN._replace(open=cleaned, flags=""),
    ),
    Command(
        "ncu command",
        "Print the ncu command line that profiles the costliest kernel of an operator. It runs nothing.",
        ncu_command_view,
        NCU_COMMAND_KEYS,
        f"--operator --kernel {SELECTION_FLAGS}",
        ["report.nsys-rep --operator Join", "report.nsys-rep --kernel 'decode*'"],
    ),
    ncu_verb("summary", "Totals, and the findings worth most.", ncu_summary_view, INFO_KEYS, "kernel.ncu-rep"),
    ncu_verb(
        "launches", "List the kernel launches.", ncu_launches_view, LAUNCH_KEYS, "kernel.ncu-rep --kernel 'insert*'"
    ),
    ncu_verb(
        "ranges",
        "List the range workloads.",
        partial(ncu_launches_view, workload="range"),
        LAUNCH_KEYS,
        "kernel.ncu-rep",
    ),
    ncu_verb(
        "graphs",
        "List the graph workloads.",
        partial(ncu_launches_view, workload="graph"),
        LAUNCH_KEYS,
        "kernel.ncu-rep",
    ),
    ncu_verb(
        "inspect", "What to fix first in one launch.", ncu_inspect_view, INSPECT_KEYS, "kernel.ncu-rep --launch 0"
    ),
    ncu_verb(
        "metrics",
        "Any metric of any launch; by default the main ones.",
        ncu_metrics_view,
        (*METRIC_KEYS, "kernel"),
        "kernel.ncu-rep --counter 'dram__bytes*' --per-launch",
        flags="--counter --per-launch",
        open_ended=True,
    ),
    ncu_verb(
        "source-metrics",
        "A metric by source line or instruction; by default inst_executed.",
        ncu_source_metrics_view,
        (*PLACE_KEYS, "counter", "value"),
        "kernel.ncu-rep --counter '*excessive' --by line",
        flags="--counter",
        by=tuple(PLACES),
        default_by=["line"],
    ),
    ncu_verb(
        "warp-stalls",
        "Why, and where, warps stalled.",
        ncu_stalls_view,
        (*PLACE_KEYS, "reason", *STALL_COUNTS),
        "kernel.ncu-rep --by line",
        by=("reason", "line", "sass"),
        default_by=["reason"],
    ),
    ncu_verb(
        "disasm",
        "One launch's SASS, with its PTX and source.",
        ncu_disasm_view,
        (*PLACE_KEYS, "ptx"),
        "kernel.ncu-rep --launch 0",
    ),
    ncu_verb(
        "sources",
        "The source files, and whether the report has their text.",
        ncu_sources_view,
        ("file", "embedded"),
        "kernel.ncu-rep",
    ),
    ncu_verb(
        "compare",
        "The metrics of two reports, side by side.",
        ncu_compare_view,
        NCU_COMPARE_KEYS,
        "before.ncu-rep after.ncu-rep",
        flags="--counter --new-launch",
        inputs=TWO_PROFILES,
    ),
]

QUESTIONS = {  # how `cpr --help` groups the commands
    "what should I fix?": "diagnose whatif html",
    "where did the time go?": "queries summary plan timeline",
    "what was the GPU, or the host, doing?": "kernels copies idle api cpu memory io",
    "what changed, and did it help?": "compare trend sweep",
    "anything else": "ncu sql info schema clean",
}
OTHER_COMMANDS = {
    "ncu": "Why is this kernel slow? Reads Nsight Compute reports.",
    "schema": "Print the JSON Schema of a command's rows.",
}
MAIN_EXAMPLES = (
    "diagnose report.nsys-rep",
    "summary report.nsys-rep --query 3",
    "io --query 0 --iteration 1 --format json | jq .total_bytes",
    "compare base.nsys-rep new.nsys-rep --gate",
    "whatif report.nsys-rep --operator Join --faster 2",
    "diagnose -h",
)


# ---- The parser


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def topic_lines(title: str, entries: Mapping[str, str]) -> Iterator[str]:
    """A list of names and what they mean, in two columns."""
    indent = min(max(map(len, entries)) + 4, 22)
    yield f"{title}:"
    for name, doc in entries.items():
        label = f"  {name}"
        if len(label) + 2 > indent:
            yield label
            label = ""
        yield from textwrap.wrap(
            doc, 78, initial_indent=label.ljust(indent), subsequent_indent=" " * indent, break_on_hyphens=False
        )
    yield ""


def epilog(examples: Iterable[str], topics: Topics) -> str:
    """The end of a help text."""
    lines = ["examples:", *(f"  cpr {example}" for example in examples), ""]
    for title, entries in topics.items():
        if entries:
            lines += topic_lines(title, entries)
    return "\n".join(lines)


def command_epilog(command: Command) -> str:
    keys = {column.key: column.doc for column in command.columns()}
    return epilog((f"{command.name} {example}" for example in command.examples), {"keys": keys, **command.topics})


def short_help(command: Command) -> str:
    """One screen: a command's question, two examples, and the flags that it does not share with most others."""
    shared = [name for name in command.all_flags() if name in SELECTION_FLAGS.split() and name not in command.required]
    flags = {"--by KEYS": f"group by: {', '.join(command.by)}"} if command.by else {}
    for name in command.all_flags():
        if name not in shared:
            how = command.flag(name)
            flags[f"{name} {how.get('metavar', '')}".strip()] = how["help"].replace("%%", "%")
    examples = (f"{command.name} {example}" for example in command.examples[:2])
    others = ", ".join([*shared[:3], "--format"])
    return "\n".join(
        [
            f"usage: {command.usage()}",
            command.description(),
            "",
            epilog(examples, {"options": flags}),
            textwrap.fill(f"For {others} and the rest: cpr {command.name} --help", 78, break_on_hyphens=False),
        ]
    )


class ShowShortHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        write_line(sys.stdout, short_help(parser.get_default("command")))
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.add_argument("-h", action=ShowShortHelp, nargs=0, help="show the help that fits on one screen")
    parser.add_argument("--help", action="help", help="show this help")
    for argument in command.inputs.arguments:
        how: Row = {}
        if "..." in argument.usage:
            how = {"nargs": "*", "default": []}
        elif argument.usage.startswith("["):
            how = {"nargs": "?"}
        parser.add_argument(argument.dest, metavar=argument.usage.strip("[. ]"), help=argument.doc, **how)
    if command.by:
        parser.add_argument("--by", **option(f"group by: {', '.join(command.by)}", "KEYS", dimensions))
    for name in command.all_flags():
        is_required = name in command.required.split()
        parser.add_argument(*SHORT_FLAGS.get(name, ()), name, **command.flag(name), required=is_required)
    formats = (*FORMATS, *command.formats)
    output = parser.add_argument_group("output")
    output.add_argument("--format", **option(", ".join(formats), "FORMAT", choice_word, choices=formats))
    for name in ("--sort", "--limit"):
        output.add_argument(name, **FLAGS[name])
    storage = parser.add_argument_group("export and cache")
    for name in command.inputs.flags.split():
        storage.add_argument(name, **FLAGS[name])


def main_description() -> str:
    answers = {command.name: command.question for command in COMMANDS} | OTHER_COMMANDS
    lines = ["Say which operator of a cudf-polars run took the time, why, and what changed."]
    for question, names in QUESTIONS.items():
        lines += ["", question, *(f"    {name:<10}{answers[name]}" for name in names.split())]
    return "\n".join(lines)


def build_parser(words: Sequence[str]) -> Parser:
    """The parser. To keep start-up short, it has only the command that the words name, and help only if they ask."""
    wants_help = any(word.startswith("--h") for word in words)
    parser = Parser(prog="cpr", usage="cpr COMMAND [REPORT ...] [options]", description=main_description())
    parser.add_argument("--version", action="version", version=f"cpr {__version__}")
    parser.epilog = "For one command: cpr diagnose -h. For terms, formats and files: cpr --help"
    if wants_help:
        topics = {"terms": TERMS, "formats": FORMAT_HELP, "files": FILES, "exit status": EXIT_STATUSES}
        parser.epilog = epilog(MAIN_EXAMPLES, topics)
    commands = parser.add_subparsers(prog="cpr", metavar="COMMAND", required=True, help=argparse.SUPPRESS)
    ncu = commands.add_parser("ncu", description=OTHER_COMMANDS["ncu"])
    levels = {"": commands, "ncu": ncu.add_subparsers(title="verbs", metavar="VERB", required=True)}
    named = [command for command in COMMANDS if list(words[: len(command.name.split())]) == command.name.split()]
    for command in named or COMMANDS:
        group, _, name = command.name.rpartition(" ")
        command_parser = levels[group].add_parser(
            name,
            help=command.question,
            description=command.description(),
            usage=command.usage(),
            add_help=False,
            epilog=command_epilog(command) if named and wants_help else None,
            argument_default=argparse.SUPPRESS,
        )
        command_parser.set_defaults(command=command)
        if named:
            add_arguments(command_parser, command)
    schema = commands.add_parser("schema", description=OTHER_COMMANDS["schema"])
    schema.add_argument("described", metavar="COMMAND", nargs="+", help="such as `summary` or `ncu launches`")
    return parser


def check_command(first: str, second: str = "-", *_others: str) -> None:
    """Say more of a wrong command than argparse's list of choices does."""
    if first == "ncu":
        prefix = "ncu "
        word = second
        names = [command.name.removeprefix(prefix) for command in COMMANDS if command.name.startswith(prefix)]
    else:
        prefix = ""
        word = first
        names = " ".join(QUESTIONS.values()).split()
    if word.startswith("-") or word in names:
        return
    if os.path.exists(word) and not prefix:
        guess = f"diagnose {word}"
    elif os.path.exists(word):
        guess = f"summary {word}" if means_profiles([word]) else f"command {word}"
    else:
        guess = next(iter(difflib.get_close_matches(word.lower(), names, n=1)), "--help")
    raise UsageError(f"there is no command '{prefix}{word}'; try `cpr {prefix}{guess}`")


def with_lists_joined(words: Sequence[str]) -> list[str]:
    """The words, where an unquoted `--query 1, 3` or `--query 1 3` is taken as meant."""
    joined_words: list[str] = []
    for word in words:
        flag, value = ["", "", *joined_words][-2:]
        takes_a_list = flag in ("--query", "--iteration", "--exclude", "--cause", "--faster")
        continues_a_list = takes_a_list and value.endswith(",")
        if continues_a_list and not word.startswith("-") and not os.path.exists(word):
            joined_words[-1] += word
        elif flag in ("--query", "--iteration") and word.isdecimal() and not os.path.exists(word):
            joined_words[-1] += f",{word}"
        else:
            joined_words.append(word)
    return joined_words


def sort_positionals(options: Row) -> None:
    """Take as meant the SQL that follows its report, and the words of an unquoted `--by a, b`."""
    reports = options["reports"]
    if reports and os.path.exists(options.get("statement", "")) and not os.path.exists(reports[-1]):
        reports.insert(0, options["statement"])
        options["statement"] = reports.pop()
    if "by" in options:
        not_files = [word for word in reports if not os.path.exists(word)]
        keys = [word for word in not_files if word.lower().strip(",") in options["command"].by]
        options["by"] += dimensions(" ".join(keys))
        options["reports"] = [word for word in reports if word not in keys]


def flag_remedy(command: Command | None, unknown: Sequence[str]) -> str:
    """What to do about some words that a command does not take: the flag that was probably meant, or else its help."""
    if command is None:
        return "see `cpr schema --help`"
    flags = [*command.all_flags(), *command.inputs.flags.split(), "--format", "--sort", "--limit"]
    for word in unknown:
        if word.startswith("--") and word.removeprefix("--") in (*FORMATS, *command.formats):
            return f"try `--format {word.removeprefix('--')}`"
        for flag in difflib.get_close_matches(word, flags, n=1, cutoff=0.8):
            return f"try {flag}, or see `cpr {command.name} --help`"
    return f"see `cpr {command.name} --help`"


def parse_command_line(words: Sequence[str]) -> Row:
    """The options that were given. Reports may stand before, between or after the flags."""
    check_command(*words)
    namespace, extra = build_parser(words).parse_known_args(with_lists_joined(words))
    options = vars(namespace)
    command = options.get("command")
    name = command.name if command else "schema"
    if extra and (command is None or any(word.startswith("-") and word != "-" for word in extra)):
        raise UsageError(f"`{name}` does not take {' '.join(extra)}; {flag_remedy(command, extra)}")
    if command is None:
        return options
    takes_any_number = "reports" in options
    pair = [options.pop(key) for key in ("earlier", "later") if key in options]
    options["reports"] = [*pair, *options.get("reports", ()), *extra]
    sort_positionals(options)
    if not takes_any_number and (surplus := options["reports"][len(command.inputs.arguments) :]):
        raise UsageError(f"`{name}` does not take {' '.join(surplus)}; see `cpr {name} --help`")
    return dict(command.formats.get(options.get("format"), {}) | options)


def schema_of(words: Sequence[str]) -> str:
    name = " ".join(words).lower()
    for command in COMMANDS:
        if name in (command.name, command.name.replace(" ", "-"), command.name.replace(" ", ".")):
            return render_schema(command.name, command.columns(), open_ended=command.open_ended)
    raise UsageError(f"there is no command '{name}'; choose from {', '.join(command.name for command in COMMANDS)}")


# ---- Running

INTERRUPTED = 130  # the exit status after Ctrl-C


def screen_of(stream: Any) -> Screen:
    is_terminal = stream.isatty()
    has_width = is_terminal or os.environ.get("COLUMNS", "").isdigit()
    return Screen(
        width=shutil.get_terminal_size().columns if has_width else None,
        colour=is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb",
        unicode="utf" in (stream.encoding or "utf-8").lower(),
    )


def write_line(stream: Any, text: str) -> None:
    """Write text and a newline. What the stream cannot encode is spelled out."""
    encoding = stream.encoding or "utf-8"
    piece = 1 << 20
    for at in range(0, len(text), piece):
        stream.write(text[at : at + piece].encode(encoding, "backslashreplace").decode(encoding))
    if text:
        stream.write("\n")
    stream.flush()


def print_remark(kind: str, text: str) -> None:
    """A note or an error on stderr. It is one line, which a terminal shows wrapped at the spaces."""
    screen = screen_of(sys.stderr)
    line = f"{kind}: {printable(text)}"
    if sys.stderr.isatty() and screen.width:
        line = textwrap.fill(line, screen.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    with suppress(OSError):
        write_line(sys.stderr, screen.paint(line, "yellow" if kind == "note" else "red"))


def say(notes: Iterable[Note]) -> None:
    progress()
    for text in unique(map(str, notes)):
        print_remark("note", text)


def idle_flag_notes(options: Row) -> Iterator[Note]:
    """Notes on flags that do nothing without another. Programs pass them, so they are not refused."""
    flags = options["command"].all_flags()
    if "full_names" in options and "kernel" not in options["by"]:
        yield Note("--full-names does nothing here", remedy="Add `--by kernel`")
    if "--base" in flags and "--output" in flags and "base" not in options:
        for key in ("threshold", "drift", "ignore_setup"):
            if key in options:
                yield Note(f"--{key.replace('_', '-')} does nothing here", remedy="Add --base")
    if "warmup" in options and "--mean" in flags and not {"warm", "mean"} & options.keys():
        yield Note("--warmup does nothing here", remedy="Add --warm or --mean")


def document_for(request: Request) -> Document:
    """Run a request's command. The document's notes include those that arose on the way, and its caveats."""
    command = request.options["command"]
    groups = pattern_groups(request.options.get("pattern"))
    words = request.options.get("by", ())
    request.options["by"] = tuple(chosen_keys(words, (*command.by, *groups), groups or command.default_by))
    request.notes += [*request.options.get("notes", []), *idle_flag_notes(request.options)]
    source = command.inputs.open(request)
    selection = request.build(command.inputs.selection)
    document: Document = command.view(source, selection, request.display())
    trace = source.trace if isinstance(source, Recording) else source
    on_figures = caveats(trace, document.about or selection, command.rests_on) if isinstance(trace, Trace) else []
    return document._replace(notes=[*request.notes, *on_figures, *document.notes])


def rendered(document: Document, request: Request) -> str:
    form = request.options.get("format", "table")
    if request.verbatim is not None:
        return request.verbatim
    if form == "table":
        return render_text(document, screen_of(sys.stdout))
    if form == "envelope":
        reports = list(map(str, request.reports))
        return render_envelope(document, request.options["command"].name, reports, document.notes)
    return RENDERERS[form](document)


def answer(request: Request) -> int:
    if "ignore_memory_limit" not in request.options:
        check_address_space()
    document = document_for(request)
    text = rendered(document, request)
    notes = unique([*document.notes, *request.notes])  # rendering can read more, and so add to the request's
    say(note for note in notes if note.urgent)
    with suppress(BrokenPipeError):  # the reader has seen enough, and a gate's status still holds
        write_line(sys.stdout, text)
    say(note for note in notes if not note.urgent)
    return document.status


def fail(error: CprError, request: Request, words: Sequence[str]) -> int:
    """Report an error. Of the notes, only those on what was done to the user's files still matter."""
    notes = [note for note in request.notes if note.about_files]
    if re.search(r"--format[ =]envelope\b", " ".join(words), re.IGNORECASE):
        name = request.options["command"].name if "command" in request.options else words[0]
        reports = list(map(str, request.reports)) or request.options.get("reports", [])
        with suppress(OSError):
            write_line(sys.stdout, render_envelope(error, name, reports, notes))
    say(notes)
    print_remark("error", str(error))
    return error.status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and give its exit status."""
    words = list(sys.argv[1:] if argv is None else argv) or ["help"]
    if words[0] == "help":
        words = [*words[1:], "--help"]
    request = Request()
    try:
        request.options = parse_command_line(words)
        if "described" in request.options:
            write_line(sys.stdout, schema_of(request.options["described"]))
            return 0
        return answer(request)
    except (SystemExit, BrokenPipeError):  # argparse has printed the help or the version, or the reader has gone
        return 0
    except KeyboardInterrupt:
        say(note for note in request.notes if note.about_files)
        return INTERRUPTED
    except CprError as error:
        return fail(error, request, words)
    except MemoryError:
        return fail(CprError("out of memory; export a part with `nsys export --times START/END`"), request, words)
    except OSError as error:
        cause = f"{error.filename or 'a file'} cannot be read or written ({error.strerror or error})"
        return fail(CprError(f"{cause}; check its permissions and the disk space"), request, words)


def flag_words(keyword: str, value: object) -> list[str]:
    """A keyword argument of `frame` as the words of a command line."""
    flag = keyword.replace("_", "-")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is True:
        return [f"--{flag}"]
    if value is False:
        return [f"--no-{flag}"] if flag.endswith("cache") else []
    return [] if value is None else [f"--{flag}={','.join(flattened(value))}"]


def in_own_type(column: pl.Series) -> pl.Series:
    """A mixed column in the type that its values have in JSON. It is text if they have several."""
    values = [unmixed(text) for text in column]
    types = {type(value) for value in values if value is not None}
    if types == {int, float}:
        return pl.Series(column.name, values, pl.Float64)
    if len(types) == 1:
        return pl.Series(column.name, values)
    return pl.Series(column.name, [None if value is None else value_text(value) for value in values], pl.String)


def frame(command: str, *arguments: PathName | Iterable[PathName], **flags: object) -> pl.DataFrame:
    """The rows of any command, as in `cpr.frame("diagnose", "report.nsys-rep", by="cause", query=[1, 3])`.

    The keywords are the flags, with True for a switch. Any argument or value can be a list, a set or an array. Notes go
    to stderr, and bad input raises `CprError`.
    """
    names = flattened(arguments)
    if arguments and not names:
        raise CprError("the list of reports is empty; give the path of a report")
    words = [*command.split(), *names]
    for keyword, value in flags.items():
        words += flag_words(keyword, value)
    request = Request()
    with as_library():
        request.options = parse_command_line(words)
        if "command" not in request.options:
            raise UsageError(f"`{command}` has no rows; name a command such as summary")
        document = document_for(request)
        table = document.data.whole()
    say(document.notes)
    settings = [
        table.rows[column.key] for column in table.custom if column.key in table.keys and column.unit == "mixed"
    ]
    return with_public_queries(table.rows).with_columns(map(in_own_type, settings))


def interrupt(_signal: int, _frame: object) -> NoReturn:
    """Stop on Ctrl-C or SIGTERM. From here on nothing prints a traceback, and a second one cannot spoil the tidying up.

    A library that is interrupted while it loads or works may raise some other error in place of this one.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.excepthook = lambda *_: os._exit(INTERRUPTED)
    sys.unraisablehook = lambda _: os._exit(INTERRUPTED)
    raise KeyboardInterrupt


def run_as_program() -> NoReturn:
    """The program. It leaves without tidying up, which would only free memory."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    gc.disable()  # the data is in columns, so collections find nothing; they only slow the imports
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread per core for algebra not done here
    os.environ.pop("POLARS_ENGINE_AFFINITY", None)  # users of cudf-polars set it to gpu, for their own queries
    warnings.simplefilter("ignore")  # a library's notices are for cpr's tests, not for its users
    sys.stdout = sys.stdout or io.StringIO()  # either may be closed
    sys.stderr = sys.stderr or io.StringIO()
    status = main()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    run_as_program()
