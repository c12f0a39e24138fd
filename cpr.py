#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "polars>=1.32",
#     "numpy>=1.26",
#     "rich>=13.7",
#     "pyarrow>=15",
# ]
# ///
# SPDX-License-Identifier: Apache-2.0
"""Say which operator of a cudf-polars run took the time, why, and what changed.

    uv run cpr.py diagnose report.nsys-rep         what to fix first, and what that would gain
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
    Analyses        pure functions from a `Trace` and a `Selection` to a frame
    Views           each analysis arranged as a `Document`, with its notes
    Nsight Compute  the reader and the views of `cpr ncu`
    Rendering       one renderer per format, the page among them, for any `Document`
    Command line    the table of commands, the parser and `main`
"""

from __future__ import annotations

import argparse
import difflib
import enum
import fnmatch
import gc
import hashlib
import html
import importlib
import io
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import warnings
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

__version__ = "0.2.0"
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
    np, pl, pa, pq = map(Deferred, ("numpy", "polars", "pyarrow", "pyarrow.parquet"))
    rich_cells, rich_style = map(Deferred, ("rich.cells", "rich.style"))

T = TypeVar("T")
U = TypeVar("U")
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

OPERATOR_DOMAIN, KVIKIO_DOMAIN, UNNAMED_DOMAIN = "cudf_polars", "libkvikio", "default"
WINDOW_LABEL = r"(?i)^query\s*(?P<query>(?:\d|\b\w).*?)\s*-\s*iteration\s*(?P<iteration>\d{1,18})$"
FILE_LABEL = r"(?s)^(?:SplitScan|FusedScan): (.*?)(?: \[\d+/\d+\])?$"
SCAN_LABELS = ("Scan", "HybridScan")
PLANNING_LABEL, EXECUTION_LABEL = "ConvertIR", "ExecuteIR"
DEFAULT_EXCLUDE = (PLANNING_LABEL, EXECUTION_LABEL)
METADATA_LABELS = (
    "collect_statistics",
    "ParquetMetadata",
    "_sample_rg_sizes",
    "_parquet_physical_types",
    "Scan._get_parquet_row_count_from_metadata",
    "prefetch_parquet_file_metadata_for_ir",
    "fetch_parquet_footers_for_paths",
)
# kvikio labels are whole C++ signatures, and their arguments change between releases.
TRANSFER_LABEL = r"\b(?P<handle>File|Remote|Mmap)Handle::(?P<pooled>p?)(?P<verb>read|write)(?:\(|$)"
TRANSPORTS = {"File": "local", "Mmap": "mmap", "Remote": "remote"}
TASK_LABEL = "task"
CALLBACK_WORDS = ("kvikio::", "callback")
SHUFFLE_DOMAIN, SPILL_RANGE_SUFFIX, SPILL_MARK_SUFFIX = "rapidsmpf", "::spill", "::total_spilled"
GIL_DOMAIN, GIL_WAIT = "GIL Trace", "Waiting for GIL"
CALL_KINDS = {  # of a CUDA function, the first that matches; the rest are `other`
    "sync": "Synchronize",
    "pinned": "HostAlloc|allocHost|AllocHost|FreeHost|Host(Unr|R)egister",
    "copy": "Memcpy|Memset|Prefetch",
    "alloc": "^cuda(Malloc|Free|MemPool)|^cuMem(Alloc|Free|Pool|Create|Release|Map|Unmap|Address|SetAccess)",
    "launch": "Launch",
    "load": "^cu(da)?(Module|Library|Link)",
}
GENERIC_KERNEL = r"_kernel_agent|(transform|static|dynamic|for_each\w*)_kernel\w*"  # Thrust's and CUB's
# The line that the benchmark runner prints for each iteration, and for a query that it could not run at all.
RUNNER_LINE = (
    r"(?i)\bquery[= ](?P<query>\d{1,9}[a-z]{0,3}) (?:(?:- Iteration |iteration=)(?P<iteration>\d{1,9}) )?"
    r"(?P<outcome>finished in|failed!|failed validation!|failed \(setup or execution\)!)"
)

GRAPH_NAME = "CUDA graph "  # with its id, the kernel name of a graph that was traced whole
TOTAL = "Total"
WINDOW = ("query", "iteration")
SPLIT = ("kernel_ns", "copy_ns", "planning_ns", "metadata_ns", "scan_ns", "operator_ns", "other_ns")


# ---- The names of queries

Query = int | str | None  # a number, a name such as 14a, or None for the whole capture


def as_query(name: object) -> Query:
    """A query as it stands in JSON: a whole number is a number."""
    return None if name is None else int(str(name)) if re.fullmatch(r"[0-9]{1,18}", str(name)) else str(name)


def query_order(query: Query) -> tuple[float, str]:
    """Sorts 2 before 14a before 15 before load."""
    digits = re.match(r"[0-9]+", str(query))
    return int(digits[0]) if digits else math.inf, str(query)


def query_column(queries: Iterable[object], name: str = "query") -> pl.Series:
    """Integers if every query is a number, and else names that sort in `query_order`."""
    values = list(map(as_query, queries))
    if not any(isinstance(value, str) for value in values):
        return pl.Series(name, values, pl.Int64)
    names = pl.Enum([str(value) for value in sorted(set(values) - {None}, key=query_order)])
    return pl.Series(name, [None if value is None else str(value) for value in values], names)


def query_name(query: Query) -> str:
    return "Whole capture" if query is None else f"Query {query}"


def window_name(query: Query, iteration: int | None) -> str:
    return query_name(query) + ("" if iteration is None else f" - Iteration {iteration}")


# ---- Columns


class Column(NamedTuple):
    """One key of the output. It drives the table cell, the glossary in `--help` and `schema`.

    The unit is one of `ns bytes B/ns B/s pct change count number id text bool mixed`. A mixed column holds numbers
    and text side by side, each as JSON.
    """

    key: str
    title: str
    unit: str
    doc: str


WHOLE_UNITS, REAL_UNITS = ("ns", "bytes", "count", "id"), ("pct", "change", "number", "B/s", "B/ns")
COLUMNS = {
    column.key: column
    for column in itertools.starmap(
        Column,
        [
            ("query", "Query", "id", "N of the `Query N - Iteration M` window: a number, or a name such as 14a"),
            ("iteration", "Iter", "id", "M of the `Query N - Iteration M` window"),
            ("process", "Process", "id", "process id"),
            ("thread", "Thread", "id", "id of the thread that opened the range or launched the work"),
            ("device", "GPU", "id", "number of the physical GPU"),
            ("stream", "Stream", "id", "CUDA stream id, within its process"),
            ("operator", "Operator", "text", "label of the operator range"),
            ("call", "Call", "text", "outermost range of another domain open at the launch, inside the operator"),
            ("kernel", "Kernel", "text", "kernel name"),
            ("functor", "Functor", "text", "for a generic Thrust or CUB kernel, the caller's functor; else its name"),
            ("function", "Function", "text", "CUDA function; of a gap, the one that fills most of it"),
            ("kind", "Kind", "text", "sync, pinned, copy, alloc, launch, load (modules and the JIT compiler) or other"),
            ("load_ns", "Loading", "ns", "part of the call spent loading modules or compiling"),
            ("api_time_ns", "CUDA", "ns", "host time in all CUDA calls"),
            ("peak_bytes", "Peak", "bytes", "the most that was allocated at once"),
            ("peak_ns", "At", "ns", "when that was first reached in the window, from the start of the run"),
            ("held_bytes", "Held", "bytes", "bytes that the operator allocated and that were live at the peak"),
            ("allocated_bytes", "Allocated", "bytes", "bytes allocated in the window, freed or not"),
            ("allocation_count", "Allocs", "count", "allocations made in the window"),
            ("address", "Address", "id", "address of the allocation"),
            ("spill_ns", "Spill", "ns", "length of the union of the spill ranges"),
            ("cause", "Cause", "text", "what a thread or a GPU was doing; `diagnose --help` lists the causes"),
            ("at_least_ns", "At least", "ns", "the least that removing it would save: the time in which it alone ran"),
            ("at_most_ns", "At most", "ns", "the most: all its time, but no more than the GPU's kernels leave"),
            ("at_least_pct", "Least %", "pct", "at_least_ns as a share of one pass of the selected queries"),
            ("at_most_pct", "Most %", "pct", "at_most_ns likewise; these do not add up"),
            ("top_query", "Top query", "id", "the query that would gain most"),
            ("evidence", "Evidence", "text", "what leads within the cause, with its figures for one pass"),
            ("advice", "Advice", "text", "what to try"),
            ("node", "Node", "text", "id of the plan node; null for operator time under none"),
            ("parent", "Parent", "text", "the first node that reads it"),
            ("type", "Type", "text", "type of the node"),
            ("detail", "Detail", "text", "what tells it apart: join keys, group keys or the scanned path"),
            ("decision", "Decision", "text", "the strategy that it chose while running"),
            ("rows", "Rows", "count", "rows that it produced"),
            ("run", "Run", "text", "a report's name, or FILE:LINE; for a step, the first run after it"),
            ("before_ns", "Before", "ns", "median of the runs before the step"),
            ("after_ns", "After", "ns", "median of those after it"),
            ("target", "To GPU", "id", "physical GPU that was copied to; null for the host"),
            ("full_name", "Full name", "text", "demangled kernel name"),
            ("domain", "Domain", "text", "NVTX domain"),
            ("label", "Label", "text", "NVTX label"),
            ("role", "Role", "text", "window, operator, file, excluded, call or io; null for other ranges"),
            ("payload", "Payload", "count", "integer payload of the range"),
            ("unclosed", "Unclosed", "bool", "whether the recording ended before the range did"),
            ("start_ns", "Start", "ns", "start, from the start of the run"),
            ("end_ns", "End", "ns", "end, from the start of the run"),
            ("launch_ns", "Launched", "ns", "when the launch call began; null if that call was not recorded"),
            ("duration_ns", "Duration", "ns", "length"),
            ("warm", "Warm", "bool", "whether the window counts as a warm sample"),
            ("count", "Count", "count", "how many"),
            ("host_time_ns", "Host", "ns", "sum of the lengths of the ranges or calls, on all threads"),
            ("host_pct", "%", "pct", "share of the group's host time"),
            ("wall_time_ns", "Wall", "ns", "length of the union of the ranges or calls; for Total, the group's span"),
            ("wall_pct", "%", "pct", "share of the span from the first operator's start to the last one's end"),
            ("device_time_ns", "Device", "ns", "kernel time, given to the innermost operator open at each launch"),
            ("device_pct", "%", "pct", "share of the group's device time"),
            ("self_time_ns", "Self", "ns", "host time outside nested operators"),
            ("sync_time_ns", "Sync", "ns", "host time in CUDA's Synchronize calls"),
            ("kernel_count", "Kernels", "count", "kernels launched"),
            ("copy_time_ns", "Copy", "ns", "GPU time of the copies launched"),
            ("scan_count", "Scans", "count", "Scan and HybridScan ranges"),
            ("total_bytes", "Bytes read", "bytes", "bytes read through kvikio, each once"),
            ("sum_scan_host_ns", "Host time", "ns", "sum of the scans' lengths"),
            ("scan_union_wall_ns", "Wall time", "ns", "length of the union of the scans"),
            ("sum_scan_device_ns", "Device time", "ns", "time of the kernels launched inside scans"),
            ("throughput_bytes_per_ns_sum_host", "Bytes / host time", "B/ns", "bytes over host time"),
            ("throughput_bytes_per_ns_union_wall", "Bytes / wall time", "B/ns", "bytes over wall time"),
            ("throughput_bytes_per_ns_sum_device", "Bytes / device time", "B/ns", "bytes over device time"),
            ("file", "File", "text", "path of the file; a fused scan gives all of its paths"),
            ("transport", "Transport", "text", "local, mmap or remote"),
            ("size", "Size up to", "bytes", "request size, rounded up to a power of two"),
            ("write", "Write", "bool", "true for a write, false for a read"),
            ("read_count", "Reads", "count", "read requests"),
            ("bytes_read", "Read", "bytes", "bytes read through kvikio"),
            ("write_count", "Writes", "count", "write requests"),
            ("bytes_written", "Written", "bytes", "bytes written through kvikio"),
            ("scan_wall_ns", "Scan wall", "ns", "length of the union of the scans concerned"),
            ("bytes_per_s", "Rate", "B/s", "bytes over time"),
            ("iterations", "Iters", "count", "iterations recorded"),
            ("cold_ns", "Cold", "ns", "duration of the first iteration"),
            ("failed", "Failed", "count", "iterations that the benchmark runner reported as failed"),
            ("median_ns", "Warm", "ns", "median duration of the warm iterations"),
            ("min_ns", "Min", "ns", "shortest warm iteration"),
            ("max_ns", "Max", "ns", "the longest one"),
            ("mean_ns", "Mean", "ns", "mean duration"),
            ("top_operator", "Top operator", "text", "operator with the most host time or memory, or the most change"),
            ("spilled_bytes", "Spilled", "bytes", "bytes that rapidsmpf spilled; only the shuffler reports them"),
            ("kernel_ns", "Kernel", "ns", "wall time with a kernel running on any GPU"),
            ("copy_ns", "Copy", "ns", "of the rest, time with a copy or memset running"),
            ("planning_ns", "Plan", "ns", "of the rest, time with ConvertIR open"),
            ("metadata_ns", "Meta", "ns", "of the rest, time with a metadata range open"),
            ("scan_ns", "Scan", "ns", "of the rest, time with a scan open"),
            ("operator_ns", "Operator", "ns", "of the rest, time with another operator open"),
            ("other_ns", "Other", "ns", "the rest"),
            ("direction", "Direction", "text", "HtoD, DtoH, DtoD, PtoP and so on"),
            ("memory", "Memory", "text", "kind of memory; of a copy, on the side that is not plain device memory"),
            ("bytes", "Bytes", "bytes", "bytes moved, or allocated"),
            ("time_ns", "Time", "ns", "sum of the durations"),
            ("busy_ns", "Busy", "ns", "time with a kernel, copy or memset on the GPU"),
            ("idle_ns", "Idle", "ns", "time with no kernel, copy or memset on the GPU"),
            ("busy_pct", "Busy %", "pct", "busy time as a share of the duration"),
            ("idle_pct", "%", "pct", "share of all idle time"),
            ("gap_count", "Gaps", "count", "idle gaps"),
            ("open_ranges", "Open meanwhile", "text", "up to four ranges open for a tenth of the gap, longest first"),
            ("next_kernel", "Next kernel", "text", "first kernel on the GPU after the gap"),
            ("lane", "Lane", "text", "row of the chart"),
            ("section", "Section", "text", "topic"),
            ("name", "Name", "text", "what the row describes"),
            ("value", "Value", "mixed", "a number or text"),
            ("unit", "Unit", "text", "unit of the value"),
            ("path", "Path", "text", "file that was removed, or written"),
            ("base_ns", "Base", "ns", "time per warm iteration in BASE; for a query, the geometric mean"),
            ("new_ns", "New", "ns", "the same in NEW"),
            ("change_ns", "Moved", "ns", "new minus base"),
            ("change_pct", "Change", "change", "new against base"),
            ("low_pct", "Low", "change", "low end of the change's interval"),
            ("high_pct", "High", "change", "high end of the change's interval"),
            ("base_n", "Base n", "count", "warm iterations in BASE"),
            ("new_n", "New n", "count", "warm iterations in NEW"),
            ("base_spikes", "Base spikes", "count", "those of BASE that were set aside as spikes"),
            ("new_spikes", "New spikes", "count", "those of NEW that were set aside as spikes"),
            ("verdict", "Verdict", "text", "slower, faster, unclear, ~ (no change seen), failed, unknown or missing"),
            ("base_count", "Base #", "number", "calls per warm iteration in BASE"),
            ("new_count", "New #", "number", "calls per warm iteration in NEW"),
            ("base_wall_ns", "Base wall", "ns", "wall time per warm iteration in BASE"),
            ("new_wall_ns", "New wall", "ns", "the same in NEW"),
            ("wall_change_pct", "Wall change", "change", "new against base, in wall time"),
            ("status", "Status", "text", "appeared or vanished; null if both runs have it"),
            ("launch", "Launch", "id", "number of the launch in the report, from 0"),
            ("grid", "Grid", "text", "grid size as x,y,z"),
            ("block", "Block", "text", "block size as x,y,z"),
            ("registers", "Regs", "count", "registers per thread"),
            ("occupancy_pct", "Occup", "pct", "achieved occupancy"),
            ("sm_pct", "SM", "pct", "compute throughput, of the peak"),
            ("memory_pct", "Memory", "pct", "memory throughput, of the peak"),
            ("nvtx", "NVTX", "text", "ranges open at the launch, outermost first"),
            ("top_rule", "Top rule", "text", "rule with the highest estimated speed-up, global before local"),
            ("scope", "Scope", "text", "global: of the kernel's time; local: of one hardware unit's"),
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
            ("not_issued_samples", "Not issued", "count", "those taken when the scheduler issued nothing"),
            ("embedded", "Embedded", "bool", "whether the report holds the file's text"),
            ("new_kernel", "New kernel", "text", "kernel name in NEW"),
            ("base_launch", "Base launch", "id", "number of the launch in BASE"),
            ("new_launch", "New launch", "id", "number of the launch in NEW"),
            ("base", "Base", "mixed", "value in BASE"),
            ("new", "New", "mixed", "value in NEW"),
            ("command", "Command", "text", "shell command that looks deeper"),
        ],
    )
}


def keys_of(text: str) -> tuple[str, ...]:
    return tuple(COLUMNS[key].key for key in text.split())


def frame_of(rows: Iterable[Iterable[Any]], keys: Sequence[str]) -> pl.DataFrame:
    """A frame with the types that COLUMNS gives, also when there are no rows."""
    types = {**dict.fromkeys(WHOLE_UNITS, pl.Int64), **dict.fromkeys(REAL_UNITS, pl.Float64), "bool": pl.Boolean}
    columns = list(zip(*rows, strict=True)) or [()] * len(keys)
    return pl.DataFrame(
        query_column(values, key)
        if key.endswith("query")
        else pl.Series(key, values, types.get(COLUMNS[key].unit, pl.String) if key in COLUMNS else pl.String)
        for key, values in zip(keys, columns, strict=True)
    )


def mixed(value: object) -> str | None:
    """A cell of a mixed column."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        value = int(value) if value.is_integer() else value
    return None if value is None else json.dumps(value)


# ---- Words


def scaled(value: float, step: int, units: Sequence[str]) -> str:
    """A value to three significant digits, in the first unit that fits."""
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= step
    digits = 0 if unit == units[0] or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{digits}f} {unit}"


def human(value: Any, unit: str) -> str:
    """A value as people read it."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str) or unit == "id":
        return str(value)
    if unit == "ns":
        return scaled(value, 1000, ("ns", "us", "ms", "s"))
    if unit in ("bytes", "B/s", "B/ns"):
        size = scaled(value * 1e9 if unit == "B/ns" else value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))
        return size if unit == "bytes" else f"{size}/s"
    if unit in ("pct", "change"):
        return f"{value:+.1f}%" if unit == "change" else f"{value:.1f}%"
    if value == int(value):
        return f"{int(value):,}"
    return f"{value:,.2f}" if abs(value) >= 0.1 else f"{value:.3g}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], most: int = 12) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def share(part: float, whole: float) -> str:
    return f"{human(part, 'ns')} ({human(100 * part / whole if whole else None, 'pct')})"


def nearest(word: str, choices: Iterable[object]) -> str:
    """The end of a note about a name that matches nothing."""
    names = {str(choice).lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), names, 1, cutoff=0)
    return f"; the nearest is '{names[close[0]]}'" if close else ""


def printable(text: str) -> str:
    """Text with control and direction characters spelled out, so that a label cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def progress(text: str = "") -> None:
    """Replace the status line, on a terminal only. No text clears it."""
    if sys.stderr.isatty():
        sys.stderr.write(f"\r\x1b[K{printable(text)[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()


# ---- Questions


class Rules(NamedTuple):
    """How labels are read. The cache holds rows attributed under the defaults."""

    domain: str = OPERATOR_DOMAIN
    kvikio_domain: str = KVIKIO_DOMAIN
    window: str | None = None
    exclude: tuple[str, ...] | None = None
    all_types: bool = False
    window_domains: tuple[str, ...] = ()  # where the windows are, if `domain` has none


class Selection(NamedTuple):
    """What is asked of a run. Each field is the flag of the same name."""

    query: tuple[str, ...] = ()  # each as typed: 3, Q3, 3-5 or 14b
    iteration: tuple[str, ...] = ()
    warm: bool = False
    warmup: int = 1
    by: tuple[str, ...] = ()
    total: bool = False
    detail: bool = False
    gaps: bool = False
    operator: str | None = None
    kernel: str | None = None
    pattern: str | None = None
    full_names: bool = False
    statement: str = ""
    threshold: float = 0.05
    drift: float = 0.01
    gate: bool = False

    @property
    def filtered(self) -> bool:
        return bool(self.query or self.iteration or self.warm)


class Display(NamedTuple):
    """How an answer is shown. No analysis sees it."""

    format: str = "table"
    sort: str | None = None
    limit: int | None = None
    program: str = "cpr"  # how cpr was started, for the commands that a view suggests
    again: tuple[str, ...] = ()  # the arguments that make such a command read the same run in the same way

    @property
    def for_people(self) -> bool:
        return self.format in ("table", "markdown", "html")

    def suggest(self, command: str, *flags: object) -> str:
        return " ".join([self.program, command, *(shlex.quote(str(word)) for word in (*self.again, *flags))])


def chosen_keys(by: Sequence[str], valid: Sequence[str], default: Sequence[str] = ()) -> list[str]:
    """The dimensions that the words of `--by` mean."""
    spellings = {f"{key}{plural}".lower(): key for plural in ("s", "") for key in valid}
    for key in by:
        if key.lower() not in spellings:
            raise UsageError(f"--by does not know '{key}'; choose from {', '.join(valid)}")
    return list(dict.fromkeys(spellings[key.lower()] for key in by)) or list(default)


def picked(terms: Sequence[str], names: Iterable[T]) -> list[T]:
    """The queries or iterations that the terms of a flag mean, or all without any. A very name means only itself."""

    def means(term: str, name: str) -> bool:
        plain = re.sub(r"(?<!\w)(?:query|q|iteration|iter|it|i)?[ _-]??0*(?=\d)", "", term)
        if span := re.fullmatch(r"(\d+)\s*(?:-|\.\.)\s*(\d+)", plain):
            low, high = sorted(map(int, span.groups()))
            return low <= query_order(name)[0] <= high
        return name in (term, plain, term.removeprefix("query "))

    texts = {name: str(name) for name in names}
    loose = [term.lower() for term in set(terms) - set(texts.values())]
    return [
        name for name, text in texts.items() if not terms or text in terms or any(means(t, text.lower()) for t in loose)
    ]


def matching(names: Iterable[str | None], globs: str) -> list[str]:
    """The names that match any of some comma-separated globs, in any letter case. A name also matches itself."""
    several = not re.search(r"[<(]", globs)  # the commas of a C++ signature separate nothing
    wanted = [globs.lower(), *(glob.strip().lower() for glob in globs.split(",") if several)]
    pattern = re.compile("|".join(map(fnmatch.translate, wanted)))
    return [name for name in names if name is not None and (name.lower() in wanted or pattern.match(name.lower()))]


# ---- Documents: what a view answers, and what every format is drawn from

Note = str  # a caveat on a result, as a sentence
Tell = Callable[[Note], object]


class Alert(Note):
    """A note that must be read before the result."""


class FileNote(Note):
    """A note on a file that was replaced or left out. It is given even if the command then fails."""


class Cell(NamedTuple):
    """A column for people only, worked out from each row. With the key of a real column, it stands in for that."""

    column: Column
    value: Callable[[Row], Any]


def cell(title: str, value: Callable[[Row], Any], unit: str = "text", key: str = "") -> Cell:
    return Cell(Column(key, title, unit, ""), value)


class Table(NamedTuple):
    """Rows, and how people should see them. Formats for programs use only the first four fields."""

    rows: pl.DataFrame
    keys: Sequence[str]  # the columns that identify a row
    custom: Sequence[Column] = ()  # columns that are not, or not as, in COLUMNS
    matched: int | None = None  # rows before a limit
    shown: Sequence[str | Cell] = ()  # every column, if empty
    heading: Callable[[Row], str] | None = None  # a line above each run of rows for which it is the same
    margin: Callable[[Row], tuple[str, str]] | None = None  # what stands before a row's first line, and its others
    details: Callable[[Row], Sequence[str]] | None = None  # lines under a row
    bar: Sequence[str] = ()  # one key for a plain bar, several for a stacked one
    has_totals: bool = False  # whether the operator `Total` sums the rows above it
    branches: Sequence[pl.DataFrame] = ()  # totals for each leading part of the keys, which make the rows a tree
    measures: Sequence[Any] = ()  # the `Measure`s by which a page sums the rows that it leaves out

    def column(self, key: str) -> Column:
        return next((column for column in self.custom if column.key == key), None) or COLUMNS[key]

    def cell(self, key: str) -> Cell:
        stand_ins = (item for item in self.shown if isinstance(item, Cell) and item.column.key == key)
        return next(stand_ins, None) or Cell(self.column(key), lambda row: row[key])

    def cells(self) -> list[Cell]:
        return [self.cell(item) if isinstance(item, str) else item for item in self.shown or self.rows.columns]


class Chart(NamedTuple):
    """One window as a Gantt chart. `spans` has the keys of `timeline`, each lane's `group`, and what `nests`."""

    title: str
    start: int
    end: int
    spans: pl.DataFrame


class Finding(NamedTuple):
    """Something to fix, and what that would gain."""

    title: str
    least: int
    most: int
    whole: int  # the time of which those are parts
    evidence: str
    advice: str
    command: str
    query: Query

    @property
    def gain(self) -> str:
        times = " to ".join(dict.fromkeys(human(time, "ns") for time in (self.least, self.most)))
        shares = dict.fromkeys(f"{100 * time / max(self.whole, 1):.0f}" for time in (self.least, self.most))
        return f"{times} ({' to '.join(shares)}%)"


class Shell(NamedTuple):
    """A command to run. It is never wrapped."""

    line: str


class Section(NamedTuple):
    """A part of a page. One that is about a query is folded away, unless it is the only one."""

    title: str
    blocks: Sequence[Block]
    notes: Sequence[Note] = ()
    about: Query = None
    summary: str = ""  # beside the title of a folded one


Block = Table | Chart | Finding | Shell | Section | str


class Document(NamedTuple):
    data: Table  # for programs
    blocks: Sequence[Block]  # for people
    notes: Sequence[Note] = ()
    status: int = 0
    single: bool = False  # whether JSON is one object, not a list


# ==== Model ===========================================================================================================

# ---- Kinds of event

NVTX, API = "NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME"
KERNEL, GRAPH = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
MEMCPY, MEMSET = "CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET"
OVERHEAD, MEMORY_USAGE = "CUPTI_ACTIVITY_KIND_OVERHEAD", "CUDA_GPU_MEMORY_USAGE_EVENTS"

# The Polars type of each type of field. The first five change when a report takes its place in a run of several.
FIELD_TYPES = {"time": "Int64", "process": "Int32", "device": "Int32", "ranges row": "UInt32", "names row": "UInt32"}
FIELD_TYPES |= {"int": "Int64", "id": "UInt32", "text": "String", "word": "Categorical", "bool": "Boolean"}


class Field(NamedTuple):
    name: str
    type: str  # a key of FIELD_TYPES
    doc: str


class Kind(NamedTuple):
    """A kind of event: one table of the cache. All that is done alike to every kind follows from this."""

    name: str
    doc: str
    fields: tuple[Field, ...]
    sources: tuple[str, ...] = ()  # the tables of an export that it is read from; none if it is derived
    row_bytes: int = 0  # peak memory for each of their rows, from the benchmark
    anchor: str | None = None  # the time at which the ranges open on its thread own it
    on_demand: bool = False  # read when first needed, so that other commands never pay for it
    public: str = ""  # its columns in `sql` and `load`

    def conform(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.select(pl.col(name).cast(getattr(pl, FIELD_TYPES[type])) for name, type, _ in self.fields)

    def empty(self) -> pl.DataFrame:
        return self.conform(pl.DataFrame(schema=dict.fromkeys((field.name for field in self.fields), pl.Null)))

    def having(self, *types: str) -> list[str]:
        return [field.name for field in self.fields if field.type in types]


KINDS: dict[str, Kind] = {}


def declare(name: str, doc: str, *fields: tuple[str, str, str], **more: Any) -> Kind:
    KINDS[name] = Kind(name, doc, tuple(itertools.starmap(Field, fields)), **more)
    return KINDS[name]


SPAN = (
    ("process", "process", "pid, under the low bits of the machine's id"),
    ("thread", "id", "thread that began it; null for GPU work whose call was not recorded"),
    ("start", "time", "when it began"),
    ("end", "time", "when it ended"),
)
OWNED = (
    ("operator_row", "ranges row", "innermost operator open at its anchor"),
    ("call_row", "ranges row", "outermost range of another domain open then, inside that operator"),
)
ON_GPU = (("launch", "time", "when its CUDA call began, or else its own start"), ("device", "device", "physical GPU"))
LABELLED = (
    ("row", "ranges row", "its place in `ranges`"),
    ("domain", "text", "NVTX domain"),
    ("label", "text", "trimmed NVTX label"),
    ("role", "text", "what it is to cpr; see the output key"),
)
OPERATOR_SUMS = (
    ("device_time_ns", "int", "time of the kernels that it owns"),
    ("self_time_ns", "int", "time outside nested operators"),
    ("sync_time_ns", "int", "of that, time in Synchronize calls"),
    ("kernel_count", "int", "kernels that it owns"),
    ("copy_time_ns", "int", "time of the copies that it owns"),
)
UNCLOSED = ("unclosed", "bool", "whether the recording ended before it did")
FILE_ROW = ("file_row", "ranges row", "the SplitScan or FusedScan around it, whose label has the paths")

WINDOWS = declare(
    "windows",
    "The few ranges that shape a run: its windows, ConvertIR and ExecuteIR, and whatever was left open.",
    *SPAN,
    *LABELLED,
    UNCLOSED,
    ("query", "text", "for a window, the query that it names"),
    ("iteration", "int", "for a window, its iteration"),
    public="query iteration process start_ns end_ns duration_ns unclosed",
)
RANGES = declare(
    "ranges",
    "Every NVTX range but kvikio's callbacks, by process, thread, start and falling end.",
    *SPAN,
    *LABELLED,
    UNCLOSED,
    FILE_ROW,
    OPERATOR_SUMS[0],
    ("payload", "int", "integer payload"),
    ("stacked", "bool", "whether it is a push/pop range"),
    ("crossed", "bool", "whether it ended on another thread, and so owns nothing"),
    sources=(NVTX,),
    row_bytes=600,
    public="query iteration process thread domain label role operator file start_ns end_ns duration_ns payload "
    "unclosed device_time_ns",
)
KERNELS = declare(
    "kernels",
    "Kernels, and graphs that were traced whole, by start.",
    *SPAN,
    *ON_GPU,
    *OWNED,
    ("stream", "id", "CUDA stream"),
    ("name_row", "names row", "its names"),
    sources=(KERNEL, GRAPH),
    row_bytes=90,
    anchor="launch",
    public="query iteration process thread device stream operator call kernel full_name launch_ns start_ns end_ns "
    "duration_ns",
)
COPIES = declare(
    "copies",
    "Copies and memsets, by start.",
    *SPAN,
    *ON_GPU,
    *OWNED,
    ("stream", "id", "CUDA stream"),
    ("bytes", "int", "size"),
    ("direction", "text", "HtoD and so on, or memset"),
    ("memory", "text", "kind of memory on the side that is not plain device memory"),
    ("source", "device", "GPU copied from; null for the host"),
    ("target", "device", "GPU copied to; null for the host"),
    ("reason", "text", "why unified memory migrated; null for any other copy"),
    sources=(MEMCPY, MEMSET),
    row_bytes=150,
    anchor="launch",
    public="query iteration process thread device stream operator direction memory bytes launch_ns start_ns end_ns "
    "duration_ns call source target reason",
)
READS = declare(
    "reads",
    "The kvikio requests that between them hold each byte once.",
    *SPAN,
    OWNED[0],
    FILE_ROW,
    ("scan_row", "ranges row", "innermost scan open at its start"),
    ("bytes", "int", "size, if kvikio gave one"),
    ("write", "bool", "whether it is a write"),
    ("transport", "text", "local, mmap or remote"),
    public="query iteration process thread operator file transport write bytes start_ns end_ns duration_ns",
)
CUDA_CALLS = declare(
    "api",
    "CUDA calls that are not inside another on their thread, by start.",
    *SPAN,
    *OWNED,
    ("function", "word", "its name, less any version suffix"),
    ("kind", "word", "a key of CALL_KINDS, or other"),
    ("load_ns", "int", "how much of it `loads` overlap"),
    sources=(API,),
    row_bytes=130,
    anchor="start",
    on_demand=True,
    public="query iteration process thread operator call kind function start_ns end_ns duration_ns load_ns",
)
LOADS = declare("loads", "Module loading and JIT compilation.", *SPAN, sources=(OVERHEAD,), on_demand=True)
ALLOCATIONS = declare(
    "allocations",
    "Allocations, each lasting until it is freed, or with no end. A free that matches none is a row with no bytes.",
    *SPAN,
    *ON_GPU,
    *OWNED,
    ("memory", "word", "device, pinned or managed"),
    ("address", "int", "its address"),
    ("bytes", "int", "its size"),
    sources=(MEMORY_USAGE,),
    row_bytes=200,
    anchor="launch",
    on_demand=True,
    public="query iteration process thread device operator call memory address bytes start_ns end_ns duration_ns",
)
NAMES = declare(
    "names",
    "The distinct names of the kernels.",
    ("name_row", "names row", "its place here"),
    ("kernel", "text", "short name"),
    ("full_name", "text", "demangled name"),
    ("mangled", "text", "mangled name"),
    sources=(KERNEL, GRAPH),
)
SYNCS = declare("syncs", "CUDA's Synchronize calls.", *SPAN, sources=(API,))
SPILLS = declare(
    "spills",
    "rapidsmpf's spill ranges, and the marks in which some of them give their size.",
    *SPAN,
    ("is_mark", "bool", "whether it is such a mark"),
    ("bytes", "int", "for a mark, the bytes spilled"),
    sources=(NVTX,),
)
DOMAIN_RANGES = declare(
    "domain_ranges",
    "The operator domain's ranges by start, with the work that each owns, so that most views need no kernel.",
    *SPAN,
    *LABELLED,
    FILE_ROW,
    *OPERATOR_SUMS,
    ("scan_device_ns", "int", "for a scan, the time of the kernels launched anywhere inside it"),
)
WINDOW_ROW = ("window", "id", "row of the run's distinct windows; null for none")
TOTALS = declare(
    "totals",
    "What each operator adds up to in each window, when the report is read alone.",
    WINDOW_ROW,
    ("operator", "text", "its name, or Total"),
    ("count", "int", "its ranges"),
    ("host_time_ns", "int", "the sum of their lengths"),
    ("wall_time_ns", "int", "the length of their union; for Total, their span"),
    *OPERATOR_SUMS,
)
CALL_TOTALS = declare(
    "call_totals",
    "What `api` answers when nothing is chosen: the whole run's CUDA calls by kind and function.",
    ("kind", "text", "as in `api`"),
    ("function", "text", "as in `api`"),
    *((key, "int", COLUMNS[key].doc) for key in keys_of("count host_time_ns wall_time_ns idle_ns max_ns")),
    on_demand=True,
)
CAUSE_FIELDS = (
    WINDOW_ROW,
    ("cause", "text", "a key of CAUSES"),
    ("operator", "text", "the innermost, or the launch's"),
)
BRACKETS = declare(
    "brackets",
    "What removing each cause would save in each window: whole causes, and then their parts in each operator.",
    *CAUSE_FIELDS,
    ("by_operator", "bool", "whether it is such a part"),
    ("active_ns", "int", "length of its union"),
    ("at_least_ns", "int", "see the output key"),
    ("at_most_ns", "int", "see the output key"),
    on_demand=True,
)
EVIDENCE = declare(
    "evidence",
    "The events behind each cause in each window, summed by name.",
    *CAUSE_FIELDS,
    ("noun", "text", "what they are; a key of SENTENCES"),
    ("name", "text", "their function, functor, file or label"),
    ("count", "int", "how many"),
    ("time_ns", "int", "the sum of their lengths"),
    ("max_ns", "int", "the longest"),
    ("bytes", "int", "for copies, their size"),
    on_demand=True,
)
FIRST_READ = tuple(kind for kind in KINDS.values() if not kind.on_demand)
PUBLIC_KINDS = {name: kind for name, kind in KINDS.items() if kind.public}


# ---- Causes


class Cause(NamedTuple):
    title: str
    doc: str
    advice: str
    settings: str  # of cudf-polars or rapidsmpf, which bear on it; all are in the source of 26.10
    command: str  # that digs deeper


CALLS_COMMAND = "api --by operator,function"
CAUSES = {  # a thread's first, in their order of precedence
    "spill": Cause(
        "Spilling",
        "a rapidsmpf spill, and the GPU work launched in it",
        "Try to need less GPU memory at once, or to allow more",
        "target_partition_size, spill_device_limit",
        "queries --by iteration",
    ),
    "alloc": Cause(
        "Allocating GPU memory",
        "a CUDA call that allocates or frees device memory",
        "Try a memory pool that is large enough from the start",
        "memory_resource_config",
        CALLS_COMMAND,
    ),
    "pinned": Cause(
        "Pinning host memory",
        "a CUDA call that pins host memory",
        "Try pinning once and reusing the buffers",
        "pinned_memory",
        CALLS_COMMAND,
    ),
    "copy": Cause(
        "Copying",
        "a copy or memset, as a call or on the GPU",
        "Try moving less data, in fewer copies, and through pinned memory",
        "",
        CALLS_COMMAND,
    ),
    "launch": Cause(
        "Launching kernels",
        "a CUDA call that launches a kernel",
        "Try fewer launches, on larger pieces of data",
        "target_partition_size",
        CALLS_COMMAND,
    ),
    "load": Cause(
        "Loading GPU code",
        "module loading or the JIT compiler",
        "Try a warm-up in the same process, since code is loaded on first use",
        "",
        "api --by operator,kind,function",
    ),
    "cuda": Cause(
        "Other CUDA calls",
        "any other CUDA call, but no Synchronize",
        "Try making streams, events and contexts once and reusing them",
        "",
        CALLS_COMMAND,
    ),
    "gil": Cause(
        "Waiting for the GIL",
        "a wait for Python's GIL",
        "Try fewer Python threads, or less Python code for each partition",
        "num_py_executors",
        "idle --gaps",
    ),
    "metadata": Cause(
        "Reading metadata",
        "a metadata operator",
        "Try fewer files, or reading their footers only once",
        "prefetch_file_metadata",
        "summary --total",
    ),
    "scan": Cause(
        "Reading data",
        "a scan, or any kvikio range",
        "Try faster storage, or more reads at once",
        "max_concurrent_io_tasks, kvikio_nthreads",
        "io --by file",
    ),
    "planning": Cause(
        "Planning", "ConvertIR", "Try a smaller plan, or more work for each collect", "", "summary --total --all-types"
    ),
    "host": Cause(
        "Host code",
        "any other operator, outside CUDA calls",
        "Record with --sample=process-tree to see which code this is",
        "",
        "summary --total --detail",
    ),
    "shuffle": Cause(
        "Shuffling",
        "any other rapidsmpf range",
        "Try broadcasting the smaller side of a join",
        "broadcast_limit",
        "api --by call,function",
    ),
    "kernel": Cause(
        "Kernels",
        "a kernel on a GPU",
        "Try giving them fewer rows, or profile the longest with `ncu command`",
        "",
        "kernels --by operator,functor",
    ),
    "migration": Cause(
        "Migrating managed memory",
        "a unified-memory migration",
        "Try prefetching, or device memory in place of managed",
        "memory_resource_config",
        "copies --by operator,reason",
    ),
    "untraced": Cause(
        "Untraced time",
        "no cause anywhere",
        "Add NVTX ranges, or record with --trace=cuda,nvtx,osrt,python-gil",
        "",
        "idle --gaps",
    ),
    "imbalance": Cause(
        "Uneven ranks",
        "the slowest rank's working time, less the mean",
        "Look for skewed keys or files, and try smaller partitions",
        "target_partition_size",
        "summary --by process --total",
    ),
}


# ---- Measures


class Measure(NamedTuple):
    """A figure for a group of events. Its rule says how it is found, how it adds up, and when it is unknown.

    count   the number of events. It adds.
    sum     of a column. It adds, and is unknown if any part is.
    known   likewise, but it leaves out the unknown parts, and is unknown only if all are.
    max     of a column.
    union   the length of the union of the intervals between two columns. It does not add.
    share   a measure, in percent of its sum over all groups. Like the next two, it is worked out anew after adding.
    mean    one measure over another, rounded.
    rate    one measure over another, per second. It is unknown if no time passed.
    """

    key: str
    rule: str
    of: tuple[str, ...] = ()


COUNT, LONGEST = Measure("count", "count"), Measure("max_ns", "max", ("duration_ns",))
KERNEL_MEASURES = (
    COUNT,
    Measure("device_time_ns", "sum", ("duration_ns",)),
    Measure("device_pct", "share", ("device_time_ns",)),
    Measure("mean_ns", "mean", ("device_time_ns", "count")),
    LONGEST,
)
COPY_MEASURES = (
    COUNT,
    Measure("bytes", "sum", ("bytes",)),
    Measure("time_ns", "sum", ("duration_ns",)),
    Measure("bytes_per_s", "rate", ("bytes", "time_ns")),
)
CALL_MEASURES = (  # over `call_pieces`
    Measure("count", "sum", ("counted",)),
    Measure("host_time_ns", "sum", ("duration_ns",)),
    Measure("wall_time_ns", "union", ("start", "end")),
    Measure("idle_ns", "union", ("idle_start", "idle_end")),
    Measure("max_ns", "max", ("call_ns",)),
)
ALLOCATION_MEASURES = (Measure("allocated_bytes", "sum", ("bytes",)), Measure("allocation_count", "count"))
EVIDENCE_MEASURES = (COUNT, COPY_MEASURES[2], LONGEST, COPY_MEASURES[1])
HELD = Measure("held_bytes", "sum", ("bytes",))
READ_MEASURES = (Measure("read_count", "count"), Measure("bytes_read", "known", ("bytes",)))
WRITE_MEASURES = (Measure("write_count", "count"), Measure("bytes_written", "known", ("bytes",)))
SCAN_WALL = Measure("scan_wall_ns", "union", ("start", "end"))
READ_RATE = Measure("bytes_per_s", "rate", ("bytes_read", "scan_wall_ns"))
BUSY_MEASURES = tuple(Measure(key, "sum", (key,)) for key in ("duration_ns", "busy_ns", "idle_ns"))
GAP_MEASURES = (
    Measure("idle_ns", "sum", ("duration_ns",)),
    Measure("idle_pct", "share", ("idle_ns",)),
    Measure("gap_count", "count"),
    Measure("mean_ns", "mean", ("idle_ns", "gap_count")),
)


def measure_keys(*measures: Measure) -> tuple[str, ...]:
    return tuple(measure.key for measure in measures)


# ==== Intervals =======================================================================================================
# Every interval is half-open: it holds its start and not its end.


def union_length(start: str = "start", end: str = "end") -> pl.Expr:
    """The length of the union of a group's intervals. The frame must be sorted by start."""
    reach = pl.col(end).cum_max().shift()
    return (pl.col(end) - pl.max_horizontal(start, reach)).clip(lower_bound=0).sum()


def starting_within(outer: pl.DataFrame, inner: pl.DataFrame, *, strictly: bool) -> tuple[pl.Series, pl.Series]:
    """Pairs of row numbers (outer, inner) in which the inner interval starts inside the outer one."""
    order = None if inner["start"].is_sorted() else inner["start"].arg_sort()
    starts = inner["start"] if order is None else inner["start"].gather(order)
    low = starts.search_sorted(outer["start"], side="right" if strictly else "left")
    runs = pl.DataFrame({"low": low, "high": starts.search_sorted(outer["end"], side="left")}).with_row_index("outer")
    pairs = runs.filter(pl.col("low") < pl.col("high"))
    pairs = pairs.select("outer", inner=pl.int_ranges("low", "high", dtype=pl.UInt32)).explode("inner")
    return pairs["outer"], pairs["inner"] if order is None else order.gather(pairs["inner"])


def overlaps(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Row numbers `left` and `right` of the intervals that overlap, with the `start` and `end` that they share.

    Of two that overlap, one starts inside the other, so the cost follows the number of pairs.
    """
    left, right = left.select("start", "end"), right.select("start", "end")
    mine, theirs = starting_within(left, right, strictly=False)
    more_theirs, more_mine = starting_within(right, left, strictly=True)
    mine, theirs = pl.concat([mine, more_mine]), pl.concat([theirs, more_theirs])
    start = pl.max_horizontal(left["start"].gather(mine).alias("a"), right["start"].gather(theirs).alias("b"))
    end = pl.min_horizontal(left["end"].gather(mine).alias("a"), right["end"].gather(theirs).alias("b"))
    pairs = pl.DataFrame({"left": mine, "right": theirs}).with_columns(start=start, end=end)
    return pairs.filter(pl.col("start") < pl.col("end"))


def most_overlapped(spans: pl.DataFrame, windows: pl.DataFrame) -> pl.Series:
    """For each span, the row number of the window that it overlaps most: the first on a tie, null if there is none."""
    pairs = overlaps(spans, windows)
    if pairs["left"].n_unique() < len(pairs):
        pairs = pairs.sort(pl.col("start") - pl.col("end"), "right").unique("left", keep="first")
    return unknown_rows(len(spans)).scatter(pairs["left"], pairs["right"])


def unknown_rows(count: int) -> pl.Series:
    return pl.repeat(None, count, dtype=pl.UInt32, eager=True)


FOREVER = 2**62


def by_start(frame: pl.DataFrame) -> pl.DataFrame:
    return frame if frame["start"].is_sorted() else frame.sort("start", maintain_order=True)


class Coverage:
    """The union of some intervals, held as its `gaps`, in order. The first and the last of them are endless.

    Each gap has the other columns of the interval that ends it. Cached runs use this, so it does without NumPy, which
    takes longer to import than the work does.
    """

    def __init__(self, spans: pl.DataFrame) -> None:
        closed = pl.concat([by_start(spans), spans.clear(1).with_columns(start=pl.lit(FOREVER, pl.Int64))]).lazy()
        between = closed.with_columns(start=pl.col("end").cum_max().shift(fill_value=-FOREVER), end="start")
        self.gaps = between.filter((pl.col("start") < pl.col("end")) | (pl.col("end") == FOREVER)).collect().rechunk()

    def pieces(self) -> pl.DataFrame:
        return self.gaps.select(start=pl.col("end").head(pl.len() - 1), end=pl.col("start").slice(1))

    @cached_property
    def running(self) -> pl.Series:
        """How much is covered before each gap."""
        return (self.gaps["start"] - self.gaps["end"].shift(fill_value=-FOREVER)).cum_sum()

    def before(self, times: pl.Series) -> pl.Series:
        """How much is covered before each time."""
        gap = self.gaps["end"].search_sorted(times.cast(pl.Int64), side="right").clip(upper_bound=len(self.gaps) - 1)
        return self.running.gather(gap) - (self.gaps["start"].gather(gap) - times).clip(lower_bound=0)

    def within(self, spans: pl.DataFrame) -> pl.Series:
        return self.before(spans["end"]) - self.before(spans["start"])

    def gaps_in(self, spans: pl.DataFrame) -> pl.LazyFrame:
        """The gaps clipped to some spans, with the columns of both, and by how much each would `overrun` its span."""
        first = self.gaps["end"].search_sorted(spans["start"], side="right")
        runs = spans.with_columns(first=first, past=self.gaps["start"].search_sorted(spans["end"], side="left"))
        runs = runs.filter(pl.col("first") < pl.col("past"), pl.col("start") < pl.col("end"))
        pairs = runs.with_columns(gap=pl.int_ranges("first", "past", dtype=pl.UInt32)).drop("first", "past").lazy()
        own = {column.name: pl.lit(column).gather(pl.col("gap")) for column in self.gaps}
        start, end = own.pop("start"), own.pop("end")
        clipped = {"start": pl.max_horizontal("start", start), "end": pl.min_horizontal("end", end)}
        return pairs.explode("gap").with_columns(**own, **clipped, overrun=end - pl.col("end")).drop("gap")


def split_by_priority(windows: pl.DataFrame, layers: Sequence[pl.DataFrame]) -> list[pl.Series]:
    """How much of each window each layer covers that no earlier layer does, and then what is left.

    Once a layer is measured, its time is cut out of the clock, so the big first layer is never merged with another.
    """
    cover, *others = (Coverage(frame.select("start", "end")) for frame in layers)
    frames = [*(other.pieces() for other in others), windows.select("start", "end")]
    rest = pl.concat(frame.with_columns(layer=pl.lit(number)) for number, frame in enumerate(frames)).rechunk()
    left = [windows["end"] - windows["start"]]
    for number in range(len(layers)):
        rest = rest.with_columns(rest[time] - cover.before(rest[time]) for time in ("start", "end"))
        left.append((rest["end"] - rest["start"]).tail(len(windows)))
        cover, rest = Coverage(rest.filter(layer=number)), rest.filter(pl.col("layer") > number)
    return [*(before - after for before, after in itertools.pairwise(left)), left[-1]]


def last_above(values: Array, last: Array, floor: Array) -> Array:
    """For each question, the greatest index up to `last` whose value is above `floor`, or -1.

    A question that its own pair of values does not settle is put to the maxima of the pairs before it. That takes
    at most log2(n) rounds, however the values lie.
    """
    levels = [values]
    while len(levels[-1]) > 2:
        levels.append(np.maximum(levels[-1][:-1:2], levels[-1][1::2]))

    def search(depth: int, last: Array, floor: Array) -> Array:
        values, mate = levels[depth], last & ~1
        found = np.where(values[last] > floor, last, np.where(values[mate] > floor, mate, -1))
        rest = np.flatnonzero(found < 0)
        if len(rest):
            left = 2 * search(depth + 1, last[rest] // 2 - 1, floor[rest])
            found[rest] = left + (values[left + 1] > floor[rest])
        return found

    found, highest = np.full(len(last), -1), np.append(np.maximum.accumulate(values), np.iinfo(np.int64).min)
    answerable = np.flatnonzero(highest[last] > floor)
    for some in np.array_split(answerable, len(answerable) // 2**15 + 1):  # pieces that stay in the CPU's cache
        found[some] = search(0, last[some], floor[some])
    return found


class ThreadAxis:
    """The ranges of many threads, laid thread after thread on one axis, so that one search serves them all.

    The rows must be sorted by process, thread, start and falling end. Of the ranges open at a point, the innermost is
    then the last and the outermost the first, even where ranges do not nest.
    """

    def __init__(self, ranges: pl.DataFrame) -> None:
        start, end = ranges["start"].to_numpy(), ranges["end"].to_numpy()
        self.lanes = np.append(-1, ranges.select(self.lane().unique().sort()).to_series().to_numpy())
        self.origin = int(start.min(initial=0)) - 1
        self.width = int(end.max(initial=0)) - self.origin + 1
        if self.width * len(self.lanes) >= FOREVER:
            raise CprError("the report's times are too far apart to be real; export it again with --force-export")
        self.start, self.end = self.place(ranges, "start"), self.place(ranges, "end")

    @staticmethod
    def lane() -> pl.Expr:
        return (pl.col("process").cast(pl.Int64) * 2**24 + pl.col("thread")).fill_null(-1)

    def place(self, events: pl.DataFrame, time: str) -> Array:
        """Where events lie on the axis. Those of threads without ranges lie before every range."""
        lane = events.select(self.lane()).to_series().to_numpy()
        index = np.searchsorted(self.lanes, lane, side="right") - 1
        index *= self.lanes[index] == lane
        return np.asarray(index * self.width + np.clip(events[time].to_numpy() - self.origin, 0, self.width - 1))

    def spans(self, events: pl.DataFrame) -> pl.DataFrame:
        """Intervals as they lie on the axis, where only those of one thread can overlap."""
        return pl.DataFrame({time: self.place(events, time) for time in ("start", "end")})

    def innermost(self, among: Array, points: Array) -> Array:
        """The row of the innermost range open at each point, of those in the mask, or -1."""
        rows = np.flatnonzero(among)
        found = last_above(self.end[rows], np.searchsorted(self.start[rows], points, side="right") - 1, points)
        return np.asarray(np.append(rows, -1)[found])

    def outermost(self, among: Array, points: Array, inside: Array) -> Array:
        """Likewise the outermost, leaving out ranges that began before, or enclose, the rows `inside`."""
        rows = np.flatnonzero(among)
        fresh = np.append(True, (self.start[1:] != self.start[:-1]) | (self.end[1:] != self.end[:-1]))
        first_twin = np.append(np.maximum.accumulate(fresh * np.arange(len(fresh))), 0)
        from_last = len(rows) - 1 - np.searchsorted(rows, first_twin[inside])
        found = np.append(rows[::-1], -1)[last_above(self.end[rows][::-1], from_last, points)]
        return np.where(np.append(self.start, 0)[found] <= points, found, -1)


def outermost_rows(spans: pl.DataFrame) -> Array:
    """The rows of the spans that are not inside another of their thread, in order of start."""
    axis = ThreadAxis(spans)
    rows = np.argsort(axis.start, kind="stable")
    if (np.diff(axis.start[rows]) == 0).any():
        rows = np.lexsort((-axis.end, axis.start))
    reach = np.maximum.accumulate(axis.end[rows[:-1]])
    rows = rows[np.append(True, (axis.end[rows[1:]] > reach) | (axis.start[rows[1:]] >= reach))[: len(rows)]]
    del axis, reach
    return np.asarray(rows[np.argsort(spans["start"].to_numpy()[rows], kind="stable")])


SLICE_ROWS = 1 << 17


def time_slices(*frames: pl.DataFrame, cuts: Iterable[int] = ()) -> Iterator[tuple[int, int, list[pl.DataFrame]]]:
    """Time in stretches that hold few enough events to work on in the CPU's cache, with the events that reach each.

    The frames must be sorted by start. Unions add up over the stretches, once events are clipped to them.
    """
    starts = sorted(start for frame in frames for start in frame["start"].gather_every(SLICE_ROWS // 16 + 1)[1:])
    edges = pl.Series(sorted({-FOREVER, *starts[15::16], *cuts, FOREVER}))
    firsts = [frame["end"].cum_max().search_sorted(edges, side="left") for frame in frames]
    pasts = [frame["start"].search_sorted(edges, side="left") for frame in frames]
    for at, (low, high) in enumerate(itertools.pairwise(edges)):
        parts = (frame[first[at] : past[at + 1]] for frame, first, past in zip(frames, firsts, pasts, strict=True))
        yield low, high, [part.filter(pl.col("end") >= low) for part in parts]


def merged(start: Array, end: Array) -> tuple[Array, Array]:
    """The union of some intervals, in order. Starts and ends can be sorted apart, which is far cheaper."""
    start, end = np.sort(start), np.sort(end)
    apart = np.flatnonzero(start[1:] > end[:-1])
    return np.append(start[:1], start[apart + 1]), np.append(end[apart], end[-1:])


def covered_before(start: Array, end: Array, times: Array) -> Array:
    """As `Coverage.before`, for a union that is `merged`. On a slice's arrays it takes a fraction of the time."""
    at = np.searchsorted(end, times, side="right")
    return np.asarray(np.append(0, np.cumsum(end - start))[at] + np.maximum(times - np.append(start, FOREVER)[at], 0))


def active_times(spans: pl.DataFrame, windows: pl.DataFrame, group: pl.Expr) -> pl.DataFrame:
    """For each window and numbered `group`, how long the group is `active`, and how long `alone`.

    The groups lie one after another on one axis. Time alone is time active on a clock that stands still while two are.
    """
    numbers = spans.select(group).to_series().cast(pl.Int64)
    groups, (origin, last) = numbers.unique().sort().to_numpy(), windows.select(pl.min("start"), pl.max("end")).row(0)
    width = last - origin + 1
    if width * len(groups) >= FOREVER:
        raise CprError("the reports are too far apart in time to be one run; name those of one run")
    lanes = np.searchsorted(groups, numbers.to_numpy()) * width - origin
    pieces = merged(spans["start"].to_numpy() + lanes, spans["end"].to_numpy() + lanes)
    lanes = pieces[0] // width * width
    starts, ends = (np.sort(edges - lanes) for edges in pieces)
    twice = np.flatnonzero(starts[1:] < ends[:-1])
    shared, bounds = merged(starts[twice + 1], ends[twice]), windows.select("start", "end").to_numpy().T - origin
    cells = np.arange(len(groups))[:, None, None] * width  # by group, edge and window

    def unshared(times: Array) -> Array:
        return np.asarray(times - covered_before(*shared, times))

    start, end = (unshared(edges - lanes) + lanes for edges in pieces)
    times = {
        "active": covered_before(*pieces, cells + bounds),
        "alone": covered_before(start, end, cells + unshared(bounds)),
    }
    keys = {"window": np.tile(windows["window"].to_numpy(), len(groups)), "group": np.repeat(groups, len(windows))}
    rows = pl.DataFrame(keys | {name: np.diff(before, axis=1).ravel() for name, before in times.items()})
    return rows.filter(pl.col("active") > 0)


# ==== Statistics ======================================================================================================

ALPHA = 0.05  # shared between the queries of a suite
BORROWED = 4  # degrees of freedom that the suite's noise lends to one query
DIFFERENCE_TO_SIGMA = 0.954  # the median distance between two draws from a normal distribution, in its sigmas


def t_cdf(t: float, freedom: int) -> float:
    """Student's t distribution, by its finite series (Abramowitz and Stegun 26.7.3 and 26.7.4)."""
    angle = math.atan(t / math.sqrt(freedom))
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return 0.5 + ((angle + series) / math.pi if odd else series / 2)


@cache
def t_quantile(probability: float, freedom: int) -> float:
    """The inverse of `t_cdf` above the median, by bisection of the angle."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if t_cdf(math.tan(middle), freedom) < probability else (low, middle)
    return math.tan(low)


class Noise(NamedTuple):
    """What is known of one query's noise, in log time."""

    variance: float
    borrowed: int
    queries: int
    drift: float

    def margin(self, base_n: int, new_n: int) -> float:
        error = math.sqrt(self.variance * (1 / base_n + 1 / new_n) + 2 * self.drift**2)
        return t_quantile(1 - ALPHA / self.queries, base_n + new_n - 2 + self.borrowed) * error

    def iterations_to_show(self, change: float) -> int | None:
        """Warm iterations a side that would bring the margin under a change. None if 100 would not."""
        return next((n for n in range(2, 101) if self.margin(n, n) < abs(change)), None)


class Judgement(NamedTuple):
    verdict: str
    change: float | None = None  # log of new over base
    margin: float | None = None
    noise: Noise | None = None
    kept: tuple[Sequence[float], Sequence[float]] = ((), ())  # the durations of each side, less the spikes


def log_moments(durations: Sequence[float]) -> tuple[float, float]:
    """The mean of the logs, and their sum of squares about it."""
    logs = [math.log(duration) for duration in durations]
    mean = math.fsum(logs) / len(logs)
    return mean, math.fsum((value - mean) ** 2 for value in logs)


def iteration_noise(samples: Iterable[Sequence[float]]) -> float:
    """The sigma of one iteration's log duration, over a whole suite. Spikes barely move it."""
    distances = [
        abs(math.log(later / earlier))
        for durations in samples
        for at, earlier in enumerate(durations)
        for later in durations[at + 1 : at + 30]  # not every pair of thousands
    ]
    return statistics.median(distances or [0]) / DIFFERENCE_TO_SIGMA


def without_spikes(durations: Sequence[float], sigma: float) -> list[float]:
    """The durations, less those far above their median: the largest first, and at most a third of them."""
    ordered = sorted(durations)
    ceiling = statistics.median(map(math.log, ordered or [1])) + max(5 * sigma, math.log(1.2))
    spikes = sum(math.log(duration) > ceiling for duration in ordered)
    return ordered[: len(ordered) - min(spikes, len(ordered) // 3)]


def judge(
    base: Mapping[T, Sequence[float]], new: Mapping[T, Sequence[float]], threshold: float, drift: float
) -> dict[T, Judgement]:
    """Judge each query from its warm durations in two runs.

    A few iterations say little about a query's noise, so its variance is shrunk towards the suite's, in which no one
    query may count for more than nine typical ones. The margin is corrected for the number of queries, since any one
    of them can trip a gate.
    """
    sigma, verdicts, freedom, own = iteration_noise([*base.values(), *new.values()]), {}, {}, {}
    for query in {**base, **new}:
        kept = without_spikes(base.get(query, ()), sigma), without_spikes(new.get(query, ()), sigma)
        verdicts[query] = Judgement("unknown" if query in base and query in new else "missing", kept=kept)
        if min(map(len, kept)) >= 2:
            freedom[query] = sum(map(len, kept)) - 2
            own[query] = sum(log_moments(side)[1] for side in kept) / freedom[query]
    cap = 9 * statistics.median(own.values() or [0])
    borrowed, suite = min(BORROWED, len(own) - 1), statistics.fmean([min(v, cap) for v in own.values()] or [0])
    for query, variance in own.items():
        shrunk = (freedom[query] * variance + borrowed * suite) / (freedom[query] + borrowed)
        noise, (before, after) = Noise(shrunk, borrowed, len(own), drift), verdicts[query].kept
        change, margin = log_moments(after)[0] - log_moments(before)[0], noise.margin(len(before), len(after))
        word = "unclear" if abs(change) <= margin else "slower" if change > 0 else "faster"
        word = word if abs(math.expm1(change)) > threshold else "~"
        verdicts[query] = Judgement(word, change, margin, noise, (before, after))
    return verdicts


SHORTEST_LEVEL, BAD_NIGHT, LEAST_SIGMA = 3, 4, 0.01  # in runs, in sigmas, and in log time


def level_costs(levels: Array, sigma: float) -> Array:
    """At [i, j], the capped distances of runs i to j - 1 from their median, summed.

    Every stretch's middle runs are found at once, by bisection over counts of ranks. Where there are two, the costs
    about them are averaged, which is the cost about their mean unless a run lies just at the cap.
    """
    count, order = len(levels), np.argsort(levels, kind="stable")
    costs, at_most = np.zeros((count + 1, count)), np.zeros((count + 1, count), np.int32)  # by runs so far, and by rank
    costs[1:] = np.cumsum(np.minimum(np.abs(levels[:, None] - levels[order]) / sigma, BAD_NIGHT), axis=0)
    at_most[1:] = np.cumsum(np.argsort(order)[:, None] <= np.arange(count), axis=0)
    first, past = np.triu_indices(count + 1, SHORTEST_LEVEL)
    first_row, past_row = first * count, past * count

    def in_stretches(table: Array, rank: Array) -> Array:
        return table.take(past_row + rank) - table.take(first_row + rank)  # faster than indexing by row and column

    def costs_about(middle: Array) -> Array:
        rank = np.zeros(len(first), np.int64)
        for step in (1 << power for power in reversed(range(count.bit_length()))):
            rank += step * (in_stretches(at_most, np.minimum(rank + step, count) - 1) < middle)
        return in_stretches(costs, rank)

    found = np.full((count + 1, count + 1), np.inf)
    found[first, past] = (costs_about((past - first + 1) // 2) + costs_about((past - first) // 2 + 1)) / 2
    return found


def run_noise(histories: Iterable[Sequence[float]]) -> float:
    """The sigma of a run's level, from the distances between neighbours, which a step or a bad night barely moves."""
    distances = [abs(later - earlier) for levels in histories for earlier, later in itertools.pairwise(levels)]
    return statistics.median(distances or [0]) / DIFFERENCE_TO_SIGMA


def find_steps(levels: Sequence[float]) -> list[int]:
    """The first run of each new level, among the log durations of one query. Each step must earn 2 ln N."""
    if len(levels) < 2 * SHORTEST_LEVEL:
        return []
    costs = level_costs(np.array(levels), max(run_noise([levels]), LEAST_SIGMA)) + 2 * math.log(len(levels))
    best, last_step = np.zeros(len(levels) + 1), [0]
    for past in range(1, len(levels) + 1):
        totals = best[:past] + costs[:past, past]
        last_step.append(int(totals.argmin()))
        best[past] = totals.min()
    steps = [last_step[-1]]
    while steps[0]:
        steps.insert(0, last_step[steps[0]])
    return steps[1:]


# ==== Readers =========================================================================================================

# ---- Threads

STOP = threading.Event()  # set while an interrupted or failed run unwinds, so that workers give up


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_stop() -> None:
    if STOP.is_set():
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
        return [function(items[0])]
    pool = futures.ThreadPoolExecutor(cores())
    try:
        jobs = [pool.submit(function, item) for item in items]
        for job in futures.as_completed(jobs):
            job.result()
        return [job.result() for job in jobs]
    finally:
        STOP.set()
        pool.shutdown(cancel_futures=True)
        STOP.clear()


# ---- Recognising files

REPORT_MAGIC, REPORT_END = b"NVIDIA Tegra Profiler Report", b"U3w[END]"
SQLITE_MAGIC, NCU_MAGIC, ZSTD_MAGIC = b"SQLite format 3\0", b"NVR\0", b"\x28\xb5\x2f\xfd"
NSYS_SUFFIXES, NCU_SUFFIXES = (".nsys-rep", ".qdrep"), (".ncu-rep", ".ncu-repz")
CONVERT_RAW = "Convert a raw recording with Nsight Systems' QdstrmImporter."
METADATA_TABLES = ("META_DATA_EXPORT", "EXPORT_META_DATA")
EXPORT_TABLES = (NVTX, API, KERNEL, GRAPH, MEMCPY, MEMSET, "StringIds", "ANALYSIS_DETAILS", *METADATA_TABLES)


class DamagedExportError(CprError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or truncated ({cause}); export it again, or give cpr the .nsys-rep")


def typed_path(name: str | os.PathLike[str]) -> Path:
    """A path as the user gave it. A shell leaves the ~ of `--flag=~/file` alone."""
    return Path(os.path.expanduser(name))


def read_at(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def sniff(path: Path) -> str | None:
    """What a path holds, by its content: report, sqlite, parquetdir, ncu, results, or None."""
    if path.is_dir():
        return "parquetdir" if any((path / f"{table}.parquet").is_file() for table in EXPORT_TABLES) else None
    head = read_at(path, 0, 256) if path.is_file() else b""
    if re.match(rb"(\xef\xbb\xbf)?\s*\{", head):
        return "results"
    if head.startswith(ZSTD_MAGIC) and path.suffix in NCU_SUFFIXES:
        return "ncu"
    kinds = {REPORT_MAGIC: "report", SQLITE_MAGIC: "sqlite", NCU_MAGIC: "ncu"}
    return next((kind for magic, kind in kinds.items() if head.startswith(magic)), None)


def identify(path: Path) -> str:
    """As `sniff`, but anything that cannot be read is an error that says why."""
    if not path.exists():
        raise CprError(f"{path} does not exist; check the path")
    kind, size = sniff(path), path.stat().st_size
    if kind == "report" and read_at(path, size - len(REPORT_END), len(REPORT_END)) != REPORT_END:
        raise CprError(f"{path} is truncated; copy it again, or wait until nsys has finished writing it")
    if kind:
        return kind
    if not path.is_file():
        raise CprError(f"{path} is not a regular file; give the path of a report")
    head = read_at(path, 0, 64)
    if not head:
        raise CprError(f"{path} is empty; copy or record it again")
    if head.startswith(b"version https://git-lfs"):
        raise CprError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")
    if any(magic.startswith(head) for magic in (REPORT_MAGIC, SQLITE_MAGIC, NCU_MAGIC)):
        raise CprError(f"{path} is truncated; copy it again")
    if path.suffix == ".qdstrm":
        raise CprError(f"{path} is a raw recording; convert it with Nsight Systems' QdstrmImporter")
    raise CprError(f"{path} is not an Nsight report or export; give a .nsys-rep, its .sqlite, or a .ncu-rep")


def stem_of(path: Path) -> Path:
    """The name that a report, its export and its cache share."""
    if path.name.endswith("_pqtdir") and path.name != "_pqtdir":
        return path.with_name(path.name.removesuffix("_pqtdir"))
    shadowed = path.suffix == ".qdrep" and path.with_suffix(".nsys-rep").exists()
    return path.with_suffix("") if path.suffix in (*NSYS_SUFFIXES, *NCU_SUFFIXES, ".sqlite") and not shadowed else path


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(stem_of(path).name + suffix)


def is_export(path: Path) -> bool:
    """Whether a path is an nsys export, whole or not, and not some other database."""
    try:
        return sniff(path) in ("sqlite", "parquetdir") and bool(open_export(path))
    except DamagedExportError:
        return path.is_dir() or remains_of_export(path)
    except CprError:
        return False


def remains_of_export(path: Path) -> bool:
    """Whether a file that does not open holds nothing, or names the tables of an export. Only then is it replaced."""
    head = read_at(path, 0, 1 << 20)
    blank = not head.strip(b"\0") and len(head) == path.stat().st_size
    return blank or any(re.search(rb"CREATE TABLE \W?" + table.encode(), head) for table in (*EXPORT_TABLES, "ENUM_"))


PAGE_MARK = '<meta name="generator" content="cpr">'


def is_page(path: Path) -> bool:
    return path.is_file() and PAGE_MARK.encode() in read_at(path, 0, 200)


def is_ours(path: Path) -> bool:
    """Whether a path is cpr's cache or page, which `report.*` names too."""
    return any(path.glob("cpr-*")) if path.suffix == ".parquet" else path.suffix == ".html" and is_page(path)


def reports_in(folder: Path, *, ncu: bool) -> list[Path]:
    """The reports in a folder. Broken ones are listed too: a run that silently lacks a worker would mislead."""

    def wanted(path: Path) -> bool:
        if path.suffix in (NCU_SUFFIXES if ncu else NSYS_SUFFIXES):
            return True
        kind = sniff(path) if os.access(path, os.R_OK) else None
        return kind == "ncu" if ncu else kind == "report" or (is_export(path) if kind else path.suffix == ".sqlite")

    return without_own_exports([path for path in sorted(folder.iterdir()) if path.name[0] != "." and wanted(path)])


def without_own_exports(paths: Sequence[Path]) -> list[Path]:
    """Each recording once: a report stands for the exports beside it, and an SQLite export for a parquet one."""
    unique = list({path.resolve(): path for path in paths}.values())
    spare = {beside(path.resolve(), "_pqtdir") for path in unique if not path.is_dir()}
    reports = [path for path in unique if path.suffix in NSYS_SUFFIXES or sniff(path) == "report"]
    spare |= {beside(path.resolve(), ".sqlite") for path in reports}
    return [path for path in unique if path in reports or path.resolve() not in spare]


def left_out_of(folder: Path, read: Sequence[Path]) -> Iterator[Note]:
    """Notes on the recordings in a folder that are not read with it."""
    stems = {stem_of(path) for path in read}
    if raw := [path.name for path in sorted(folder.glob("*.qdstrm")) if path.with_suffix("") not in stems]:
        yield f"Left out: {listed(raw, 3)} in {folder}. {CONVERT_RAW}"
    deeper = (path for suffix in (*NSYS_SUFFIXES, ".sqlite", "_pqtdir") for path in folder.glob(f"[!.]*/*{suffix}"))
    if inner := sorted({path.parent for path in deeper}):
        yield f"Left out: the reports in {listed(inner, 3)}. Subfolders are read only when they are named."


def find_reports(names: Sequence[str | os.PathLike[str]], tell: Tell, *, ncu: bool = False) -> list[Path]:
    """The reports that the user means by some files and folders, or by none."""
    kind = ".ncu-rep" if ncu else ".nsys-rep or export"
    if "" in names:
        raise CprError("a report's path is empty; give the path of a report")
    given, paths = [typed_path(name) for name in names or ["."]], []
    for path in [path for path in given if not is_ours(path)] or given:
        if path.is_dir() and not sniff(path):
            inside = reports_in(path, ncu=ncu)
            for note in left_out_of(path, inside) if not ncu and (names or not inside) else ():
                tell(FileNote(note))
            if not inside:
                raise CprError(f"the {f'folder {path}' if names else 'current folder'} has no {kind}; name a report")
            paths += inside
        elif path.suffix == ".qdstrm" and path.is_file() and len(given) > 1:
            tell(f"Left out: {path}. {CONVERT_RAW}")
        else:
            paths += [path] if path.is_file() or identify(path) else []
    if not names and len(paths) > 1:
        raise CprError(f"the current folder has {len(paths)} reports ({listed(paths)}); name the ones to read")
    if not names:
        tell(f"Read {paths[0]}, the only report in this folder.")
    return without_own_exports(paths or [path for path in given if identify(path)])


def fingerprint(path: Path) -> str:
    """Size and a checksum, which survive a copy as an mtime does not. A big file is sampled, with both its ends."""
    if path.is_dir():
        parts = [f"{file.name} {fingerprint(file)}" for file in sorted(path.glob("*.parquet"))]
        return f"{len(parts)}:{zlib.crc32(os.fsencode(' '.join(parts))):08x}"
    block, blocks, checksum, size = 1 << 15, 128, 0, path.stat().st_size
    with path.open("rb") as file:
        for offset in (*range(0, size, max(block, size // blocks)), max(size - block, 0)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(block), checksum)
    return f"{size}:{checksum:08x}"


# ---- The report's trailer, which tells whether an export came from it


def varint_at(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("unfinished varint")


def varint_of(value: int) -> bytes:
    value %= 2**64
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint_of(value >> 7)


def protobuf_fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        tag, at = varint_at(data, at)
        if tag & 7 not in (0, 1, 2, 5):
            raise ValueError("not a protobuf message")
        value, at = varint_at(data, at) if tag & 7 in (0, 2) else (8 if tag & 7 == 1 else 4, at)
        if tag & 7 and at + value > len(data):
            raise ValueError("unfinished field")
        yield tag >> 3, data[at : at + value] if tag & 7 else value
        at += value if tag & 7 else 0


def report_sections(report: Path, names: Sequence[bytes]) -> dict[bytes, bytes]:
    """Some sections of a report. The layout is undocumented, so whatever does not fit it gives no sections.

    A report ends in the offset of a protobuf list of (name, offset, length), and then REPORT_END.
    """
    most, index_end = 1 << 22, report.stat().st_size - 8 - len(REPORT_END)
    index_start = int.from_bytes(read_at(report, max(index_end, 0), 8), "little")
    if not 0 <= index_start < index_end <= index_start + most // 16:
        return {}
    places = {}
    with suppress(ValueError):
        for _, entry in protobuf_fields(read_at(report, index_start, index_end - index_start)):
            match dict(protobuf_fields(entry)) if isinstance(entry, bytes) else {}:
                case {1: bytes(name), 2: int(offset), 3: int(length)} if name in names:
                    if length <= most and offset + length <= index_start:
                        places[name] = offset, length
    return {name: read_at(report, *place) for name, place in places.items()}


def made_from(identity: Sequence[Any], report: Path) -> bool | None:
    """Whether an `Export.identity` is of this very recording. None if their contents do not say."""
    session, began = identity
    signs = {
        b"Analysis Options Data": session.encode() if session else None,
        b"Time Conversion Data": None if began is None else varint_of(began),
    }
    sections = report_sections(report, list(signs))
    found = [sign in sections[name] for name, sign in signs.items() if sign and name in sections]
    return all(found) if found else None


# ---- Exports: SQLite and parquet behind one interface


def decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


class Wanted(NamedTuple):
    """An integer column to read: the first of `columns` that is there and not NULL, or else `default`."""

    columns: tuple[str, ...]
    default: int = -1
    dtype: str = "int64"
    text: bool = False  # the column is text; read codes for `Export.inline`


class Match(NamedTuple):
    """Keep, or drop, the rows whose string holds all the words. It is in `inline` or, by `column`, in StringIds."""

    column: str
    words: tuple[str, ...]
    keep: bool
    inline: str | None = None


class Clock(NamedTuple):
    start: int  # on the recording machine's raw clock
    duration: int


class Export:
    """An nsys export. Any table or column can be absent, and then reads as empty."""

    def __init__(self, path: Path, schema: dict[str, list[str]]) -> None:
        self.path, self.schema = path, schema
        self.inline: dict[bytes, int] = defaultdict(itertools.count().__next__)  # text as hex, to its code
        self.no_text = self.inline[b""]

    def rows(self, table: str, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        raise NotImplementedError

    def strings(self, ids: Sequence[int]) -> dict[int, str]:
        """Only the strings asked for: StringIds also holds the recorded environment."""
        raise NotImplementedError

    def string_ids(self, words: Sequence[str]) -> list[int]:
        raise NotImplementedError

    def length(self, table: str) -> int:
        """The number of rows, or a bound on it, without reading them."""
        raise NotImplementedError

    def pieces(self, table: str, *, sample: bool = False) -> Sequence[int]:
        raise NotImplementedError

    def piece(self, table: str, wanted: Mapping[str, Wanted], match: Match | None, ids: list[int], at: int) -> Arrays:
        raise NotImplementedError

    def has(self, table: str, column: str) -> bool:
        return column in self.schema.get(table, ())

    def small(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        """The rows of a small table, with None for the columns that it lacks."""
        present = [column for column in columns if self.has(table, column)]
        found = [dict(zip(present, row, strict=True)) for row in self.rows(table, present)] if present else []
        return [tuple(map(row.get, columns)) for row in found]

    def scan(
        self, table: str, wanted: Mapping[str, Wanted], match: Match | None = None, *, sample: bool = False
    ) -> Iterator[Arrays]:
        """A big table in pieces, read on all cores."""
        ids = self.string_ids(match.words) if match else []
        if table not in self.schema or (match and match.keep and not (ids and self.has(table, match.column))):
            return
        pieces = self.pieces(table, sample=sample)
        for done, piece in enumerate(in_parallel(partial(self.piece, table, wanted, match, ids), pieces), 1):
            progress(f"Reading {table.rpartition('KIND_')[2].lower()} of {self.path.name}: {done / len(pieces):.0%}")
            yield piece

    def read(self, table: str, wanted: Mapping[str, Wanted], match: Match | None = None) -> Arrays:
        return joined(self.scan(table, wanted, match), {name: spec.dtype for name, spec in wanted.items()})

    @cached_property
    def metadata(self) -> dict[str, str]:
        """What nsys noted about the export. It writes this table last."""
        return {
            name: str(value or "") for table in METADATA_TABLES for name, value in self.small(table, "name", "value")
        }

    @property
    def partial(self) -> str | None:
        """The option that left part of the report out of this export, if any."""
        options = {"--tables": "EXPORT_PARAM_TABLES_TO_EXPORT", "--times": "EXPORT_PARAM_TIMES_TO_EXPORT"}
        given = [f"{flag} {self.metadata[key]}" for flag, key in options.items() if self.metadata.get(key)]
        return " ".join(given) or (None if "StringIds" in self.schema else "--tables")

    @cached_property
    def incomplete(self) -> bool:
        """Whether a folder of tables has lost some on its way, going by the events that nsys says it collected."""
        if not self.path.is_dir() or self.partial:
            return False
        said = " ".join(str(text) for (text,) in self.small("DIAGNOSTIC_EVENT", "text"))
        nvtx, cuda = (
            sum(map(int, re.findall(rf"Number of {api} events collected:\s*(\d+)", said))) for api in ("NVTX", "CUDA")
        )
        unsaid = "ENUM_DIAGNOSTIC_SEVERITY_LEVEL" in self.schema and "DIAGNOSTIC_EVENT" not in self.schema
        held = sum(map(self.length, (API, KERNEL, GRAPH, MEMCPY, MEMSET)))
        return unsaid or (nvtx > 0 and NVTX not in self.schema) or cuda > held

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

    def settings(self, pattern: str) -> dict[str, str]:
        """Some of the capture's settings. Others hold the recorded environment, and must not leave this method."""
        rows = self.small("META_DATA_CAPTURE", "name", "value")
        return {name: str(value or "") for name, value in rows if re.fullmatch(pattern, str(name))}

    @property
    def identity(self) -> tuple[str | None, int | None]:
        """The session and the start of the recording, which its report also holds."""
        return next(iter(self.settings("PROFILING_SESSION_UUID").values()), None), self.clock and self.clock.start


def joined(pieces: Iterable[Arrays], dtypes: Mapping[str, str]) -> Arrays:
    """Concatenate pieces a column at a time, freeing them as it goes."""
    kept = list(pieces)
    return {
        name: np.concatenate([np.empty(0, dtype), *(piece.pop(name) for piece in kept)])
        for name, dtype in dtypes.items()
    }


class SqliteExport(Export):
    """Python pays microseconds for each row that it fetches. So SQLite joins each column of a range of rows into one
    string, without the GIL, and that string is parsed in one call.
    """

    PIECE = 50_000

    def __init__(self, path: Path) -> None:
        header = read_at(path, 0, 100)
        page_size, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
        expected = (65536 if page_size == 1 else page_size) * pages
        if len(header) < 100 or path.stat().st_size != expected:
            raise DamagedExportError(path, f"{path.stat().st_size:,} bytes, where its header says {expected:,}")
        super().__init__(path, {})
        plain = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"  # a virtual one may not open
        for table, column in self.query(f"SELECT t.name, c.name FROM ({plain}) t, pragma_table_info(t.name) c"):
            self.schema.setdefault(table, []).append(column)

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        address = f"{self.path.absolute().as_uri()}?mode=ro&immutable=1"
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                database.text_factory = decoded
                return database.execute(sql).fetchall()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise DamagedExportError(self.path, error) from None

    def rows(self, table: str, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        return self.query(f"SELECT {', '.join(f'[{column}]' for column in columns)} FROM {table}")

    def strings(self, ids: Sequence[int]) -> dict[int, str]:
        found: dict[int, str] = {}
        for at in range(0, len(ids) if "StringIds" in self.schema else 0, self.PIECE):
            some = ",".join(map(str, ids[at : at + self.PIECE]))
            found.update(self.query(f"SELECT id, CAST(value AS TEXT) FROM StringIds WHERE id IN ({some})"))
        return found

    @staticmethod
    def holding(column: str, words: Sequence[str]) -> str:
        return " AND ".join(f"instr({column}, '{word}')" for word in words)

    def string_ids(self, words: Sequence[str]) -> list[int]:
        if "StringIds" not in self.schema:
            return []
        return [number for (number,) in self.query(f"SELECT id FROM StringIds WHERE {self.holding('value', words)}")]

    def length(self, table: str) -> int:
        return int(self.query(f"SELECT max(rowid) FROM {table}")[0][0] or 0) if table in self.schema else 0

    def pieces(self, table: str, *, sample: bool = False) -> Sequence[int]:
        if sample:
            return range(1, self.length(table), max(self.length(table) // 8, self.PIECE))
        following = f"SELECT min(rowid) FROM {table} WHERE rowid >= first + {self.PIECE}"  # steps over deleted rows
        firsts = f"SELECT min(rowid) FROM {table} UNION ALL SELECT ({following}) FROM piece WHERE first NOT NULL"
        found = self.query(f"WITH RECURSIVE piece(first) AS ({firsts}) SELECT first FROM piece WHERE first NOT NULL")
        return [first for (first,) in found]

    def condition(self, table: str, match: Match | None, ids: list[int]) -> str:
        if match is None:
            return "1"
        tests = [f"{match.column} IN ({','.join(map(str, ids))})"] if ids and self.has(table, match.column) else []
        if match.inline and self.has(table, match.inline):
            tests.append(self.holding(match.inline, match.words))
        return f"({' OR '.join(tests) or 0}) IS {'' if match.keep else 'NOT'} TRUE"

    def expression(self, table: str, spec: Wanted) -> str:
        present = [f"[{column}]" for column in spec.columns if self.has(table, column)]
        if not present:
            return "NULL"
        value = f"hex({present[0]})" if spec.text else f"coalesce({', '.join(present)}, {spec.default})"
        return f"CAST(group_concat({value}) AS BLOB)"

    def piece(self, table: str, wanted: Mapping[str, Wanted], match: Match | None, ids: list[int], at: int) -> Arrays:
        places = {column: place for place, column in enumerate(self.schema[table])}
        # With the last column first, SQLite decodes each row's header in one go.
        names = sorted(wanted, key=lambda name: -max((places.get(c, 0) for c in wanted[name].columns), default=0))
        columns = ", ".join(self.expression(table, wanted[name]) for name in names)
        where = f"rowid BETWEEN {at} AND {at + self.PIECE - 1} AND {self.condition(table, match, ids)}"
        ((count, *texts),) = self.query(f"SELECT count(*), {columns} FROM {table} WHERE {where}")
        return {name: self.parse(text, count, wanted[name]) for name, text in zip(names, texts, strict=True)}

    def parse(self, text: bytes | None, count: int, spec: Wanted) -> Array:
        if not text:
            return np.full(count, self.no_text if spec.text else spec.default, spec.dtype)
        if spec.text:
            return np.fromiter(map(self.inline.__getitem__, text.split(b",")), spec.dtype, count)
        with suppress(ValueError, DeprecationWarning):
            values = np.fromstring(text, dtype=np.int64, sep=",")
            if len(values) == count and b"." not in text:
                return values.astype(spec.dtype, copy=False)
        raise DamagedExportError(self.path, f"column {spec.columns[0]} holds more than integers")


class ParquetExport(Export):
    """Read with pyarrow, and text as bytes: Polars refuses a file in which one label is not UTF-8."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, {})
        for file in path.glob("*.parquet"):
            with self.table(file.stem) as parquet:
                self.schema[file.stem] = parquet.schema_arrow.names

    @contextmanager
    def table(self, name: str) -> Iterator[Any]:
        with (self.path / f"{name}.parquet").open("rb") as file:
            try:
                yield pq.ParquetFile(file)
            except (pa.ArrowException, OSError, ValueError, KeyError) as error:
                raise DamagedExportError(self.path, f"{name}: {str(error).splitlines()[0]}") from None

    @staticmethod
    def values(column: Any) -> pl.Series:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = column.cast(pa.large_binary())
        series = pl.Series(column)
        return series.cast(pl.Int64, wrap_numerical=True) if series.dtype.is_integer() else series

    def frame(self, table: str, columns: Sequence[str], group: int | None = None) -> pl.DataFrame:
        with self.table(table) as parquet:
            found = parquet.read(columns) if group is None else parquet.read_row_group(group, columns)
            return pl.DataFrame({name: self.values(found[name]) for name in columns})

    def rows(self, table: str, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        rows = self.frame(table, columns).rows()
        return [tuple(decoded(value) if isinstance(value, bytes) else value for value in row) for row in rows]

    def strings(self, ids: Sequence[int]) -> dict[int, str]:
        if "StringIds" not in self.schema:
            return {}
        rows = self.frame("StringIds", ["id", "value"]).filter(pl.col("id").is_in(ids)).drop_nulls().rows()
        return {number: decoded(value) for number, value in rows}

    def string_ids(self, words: Sequence[str]) -> list[int]:
        if "StringIds" not in self.schema:
            return []
        holding = [pl.col("value").bin.contains(word.encode()) for word in words]
        return self.frame("StringIds", ["id", "value"]).filter(holding)["id"].to_list()

    def length(self, table: str) -> int:
        if table not in self.schema:
            return 0
        with self.table(table) as parquet:
            return int(parquet.metadata.num_rows)

    def pieces(self, table: str, *, sample: bool = False) -> Sequence[int]:
        with self.table(table) as parquet:
            return range(0, parquet.num_row_groups, max(parquet.num_row_groups // 4, 1) if sample else 1)

    def piece(self, table: str, wanted: Mapping[str, Wanted], match: Match | None, ids: list[int], at: int) -> Arrays:
        names = {column for spec in wanted.values() for column in spec.columns} | ({match.column} if match else set())
        frame = self.frame(table, [name for name in self.schema[table] if name in names], at)
        if match and match.column in frame:
            frame = frame.filter(pl.col(match.column).is_in(ids).fill_null(False) == match.keep)
        return {name: self.parse(frame, spec) for name, spec in wanted.items()}

    def parse(self, frame: pl.DataFrame, spec: Wanted) -> Array:
        present = [column for column in spec.columns if column in frame]
        if not present:
            return np.full(len(frame), self.no_text if spec.text else spec.default, spec.dtype)
        if not spec.text:
            return frame.select(pl.coalesce(*present, spec.default)).to_series().to_numpy().astype(spec.dtype)
        text = frame[present[0]].cast(pl.Binary).fill_null(b"").bin.encode("hex")
        codes = {label: self.inline[label.encode()] for label in text.unique()}
        return text.replace_strict(codes, return_dtype=pl.Int64).to_numpy().astype(spec.dtype)


def open_export(path: Path) -> Export:
    export = ParquetExport(path) if path.is_dir() else SqliteExport(path)
    if not any(table in export.schema for table in EXPORT_TABLES):
        raise CprError(f"{path} is a database, but not an Nsight Systems export; give a .nsys-rep or its export")
    return export


# ---- From an export to tables with names in place of ids

MARK, PUSH_POP, START_END, DOMAIN_CREATE = (34,), (59, 70), (60, 71), (75,)
NO_END = -(2**62)
NOT_CALLBACKS = Match("textId", CALLBACK_WORDS, keep=False, inline="text")
DIRECTIONS = dict(enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1))
DIRECTIONS |= {11: "unified HtoD", 12: "unified DtoH", 13: "unified DtoD", -2: "memset"}
MEMORY_KINDS = dict(enumerate(("pageable", "pinned", "device", "array", "managed", "device static", "managed static")))
ALLOCATED_AS = {1: "pinned", 2: "device", 3: "device", 4: "managed", 5: "device", 6: "managed"}
MIGRATION_REASONS = dict(enumerate(("prefetch", "fault", "speculative", "eviction", "counters"), 1))
NO_CALL = 2**32 - 1  # as a correlation id


class CudaUse(NamedTuple):
    """What was recorded of one process's use of CUDA."""

    process: int
    last: int  # the time of its last record
    devices: list[int]
    lost_kernels: bool  # it has launches, and no kernel at all


class Facts(NamedTuple):
    """What an export says besides its events. It is cached, so it holds nothing of the recorded environment."""

    exporter: str | None
    session: str | None  # the same for every copy and export of a recording
    identity: Sequence[Any] | None  # for `made_from`, if the export is known to be whole
    utc_ns: int | None
    start: int
    end: int
    last_event: int
    has_nvtx: bool
    has_cuda: bool
    has_callbacks: bool
    partial: str | None
    incomplete: bool
    domains: dict[str, int]  # ranges in each
    counts: dict[str, int]
    source_rows: dict[str, int]  # for each kind of event, a bound on the rows of its sources
    kernel_ns: int
    unlaunched_ns: int  # of kernels whose launch call was not recorded
    processes: list[tuple[int, str | None]]
    gpus: list[tuple[int, str | None, str | None]]  # number, name and UUID of those that did work
    warnings: list[str]
    cuda: list[CudaUse]
    failures: list[tuple[str, int | None]]  # query and iteration, or None for all of them


def process_of(global_id: Array) -> Array:
    """The pid, under the low bits of the machine's id. nsys packs machine, pid and thread into one integer."""
    return ((global_id >> 24) & 0x7FFF_FFFF).astype(np.int32)


def thread_of(global_id: Array) -> Array:
    return (global_id & 0xFF_FFFF).astype(np.int32)


def pid_of(process: int) -> int:
    return process & 0xFF_FFFF


def without_credentials(text: str) -> str:
    """Paths less the query strings and passwords of their URLs, which can grant access."""
    text = re.sub(r"(://)[^/?\s]*@", r"\1", text)
    return re.sub(r"(://(?:(?!, )[^?])*)\?\S*?(?=, |\s|$)", r"\1", text)


def clean_label(label: str) -> str:
    label = label.strip()
    return without_credentials(label) if "://" in label and label.startswith(("SplitScan: ", "FusedScan: ")) else label


def label_column(export: Export, inline: Array, registered: Array) -> pl.Series:
    """Each event's trimmed label. Python sees each distinct label once."""
    codes = pl.Series(np.where((inline == export.no_text) & (registered >= 0), registered, -1 - inline))
    used = codes.unique().sort()
    texts = export.strings([code for code in used if code >= 0])
    texts |= {-1 - code: decoded(bytes.fromhex(text.decode())) for text, code in export.inline.items()}
    labels = [clean_label(texts.get(code) or "") for code in used]
    return pl.Series(labels, dtype=pl.String).gather(used.search_sorted(codes))


def packed_payloads(export: Export) -> Array:
    """Payloads in the `payload` and `payloadType` columns, as integers or little-endian bytes. -1 for none."""

    def size(value: object, kind: object) -> int:
        if isinstance(value, bytes) and len(value) >= 4:
            value = int.from_bytes(value[: 8 if len(value) >= 8 else 4], "little")
        return value if isinstance(value, int) and kind in (0, 1, 2) and 0 <= value < 2**63 else -1

    return np.array([size(*row) for row in export.small(NVTX, "payload", "payloadType")], np.int64)


def read_nvtx(export: Export) -> pl.DataFrame:
    """Ranges, marks and domain creations, each with its label and the name of its domain."""
    wanted = {
        "start": Wanted(("start",), 0),
        "end": Wanted(("end",), NO_END),
        "type": Wanted(("eventType",), dtype="int16"),
        "thread": Wanted(("globalTid",), 0),
        "end_thread": Wanted(("endGlobalTid",), 0),
        "domain_id": Wanted(("domainId",), 0),
        "inline": Wanted(("text",), text=True),
        "registered": Wanted(("textId",)),
        "payload": Wanted(("uint64Value", "int64Value", "uint32Value", "int32Value")),
    }
    packed = export.has(NVTX, "payload")  # these are matched by position, so no row may be dropped yet
    raw = export.read(NVTX, wanted, None if packed else NOT_CALLBACKS)
    if packed:
        raw["payload"] = np.where(raw["payload"] < 0, packed_payloads(export), raw["payload"])
    label = label_column(export, raw.pop("inline"), raw.pop("registered"))
    opener, closer = raw.pop("thread"), raw.pop("end_thread")
    place = {"process": process_of(opener), "thread": thread_of(opener), "crossed": (closer != 0) & (closer != opener)}
    events = pl.DataFrame(raw | place).with_columns(
        label=label,
        start=pl.col("start") - export.shift,
        end=pl.when(pl.col("end") != NO_END).then(pl.col("end") - export.shift),
        payload=pl.when(pl.col("payload") >= 0).then("payload"),
    )
    is_callback = pl.all_horizontal(pl.col("label").str.contains(word) for word in CALLBACK_WORDS)
    return with_domains(events.filter(~is_callback))


def with_domains(events: pl.DataFrame) -> pl.DataFrame:
    """Domain ids are per process. The unnamed domain is never created, and a forked child inherits its parent's."""
    key = ["process", "domain_id"]
    named = events.filter(pl.col("type").is_in(DOMAIN_CREATE)).select(*key, domain="label").unique(key, keep="first")
    unnamed = pl.when(pl.col("domain_id") == 0).then(pl.lit(UNNAMED_DOMAIN)).otherwise(pl.format("#{}", "domain_id"))
    domains = events.select(key).unique().join(named, on=key, how="left")
    agreed = named.drop("process").unique().unique("domain_id", keep="none").rename({"domain": "inherited"})
    domains = domains.join(agreed, on="domain_id", how="left").select(
        *key, domain=pl.coalesce("domain", "inherited", unnamed)
    )
    return events.join(domains, on=key, how="left", maintain_order="left").drop("domain_id")


def close_ranges(events: pl.DataFrame, clock: Clock | None, work: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The ranges, with those that the recording left open closed at the last event known of their process.

    Old exports leave such an end NULL. New ones give raw clock values, far beyond the end of the capture.
    """

    def raw(time: str) -> pl.Expr:
        if clock is None:
            return pl.lit(False)
        return (pl.col(time) > clock.duration) & (pl.col(time) - clock.start).is_between(0, clock.duration)

    events = events.filter(pl.col("type").is_in(MARK + PUSH_POP + START_END)).with_columns(
        *(pl.col(time) - raw(time).cast(pl.Int64) * (clock.start if clock else 0) for time in ("start", "end")),
        unclosed=pl.col("end").is_null() | raw("end"),
    )
    ranges = events.filter(~pl.col("type").is_in(MARK))
    if ranges["unclosed"].any():
        ends = [part.group_by("process").agg(last=pl.max_horizontal("start", "end").max()) for part in (events, *work)]
        last = dict(pl.concat(ends).group_by("process").max().rows())
        ranges = ranges.with_columns(
            end=pl.when("unclosed").then(pl.col("process").replace_strict(last, return_dtype=pl.Int64)).otherwise("end")
        )
    ranges = ranges.with_columns(end=pl.max_horizontal("start", "end"), stacked=pl.col("type").is_in(PUSH_POP))
    order = ["process", "thread", "start", "end"]
    return ranges.drop("type").sort(order, descending=[False, False, False, True], maintain_order=True)


def read_work(export: Export, tables: Mapping[str, Mapping[str, Wanted]]) -> Arrays:
    """The GPU work in some tables. `tables` gives the fields to read from each, besides those that all work has."""
    common = {
        "start": Wanted(("start",), 0),
        "end": Wanted(("end",), 0),
        "device": Wanted(("deviceId",), 0, "int32"),
        "stream": Wanted(("streamId",), 0),
        "correlation": Wanted(("correlationId",), NO_CALL, "uint32"),
        "process": Wanted(("globalPid",), 0),
    }

    def pieces() -> Iterator[Arrays]:
        for table, own in tables.items():
            for piece in export.scan(table, {**common, **own}):
                piece["start"] = piece["start"] - export.shift
                piece["end"] = np.maximum(piece["end"] - export.shift, piece["start"])
                yield piece | {"process": process_of(piece["process"]), "stream": piece["stream"].astype(np.uint32)}

    dtypes = {name: spec.dtype for own in (common, *tables.values()) for name, spec in own.items()}
    return joined(pieces(), dtypes | {"process": "int32", "stream": "uint32"})


def read_kernels(export: Export) -> tuple[Arrays, pl.DataFrame]:
    """Kernels and whole graphs, and the table of names that their `name` indexes."""
    names = {
        "full": Wanted(("demangledName", "shortName"), dtype="int32"),
        "short": Wanted(("shortName", "demangledName"), dtype="int32"),
        "mangled": Wanted(("mangledName",), dtype="int32"),
    }
    graph = {
        "full": Wanted((), -2, "int32"),
        "short": Wanted((), -2, "int32"),
        "mangled": Wanted(("graphId",), 0, "int32"),
    }
    work = read_work(export, {KERNEL: names, GRAPH: graph})
    full, short, mangled = work.pop("full"), work.pop("short"), work.pop("mangled")
    keys = pl.Series(full.astype(np.int64) << 32 | mangled.view(np.uint32))
    firsts = keys.arg_unique().to_numpy()
    firsts = firsts[keys.gather(firsts).arg_sort().to_numpy()]
    work["name_row"] = keys.gather(firsts).search_sorted(keys).to_numpy()
    ids = np.stack([short[firsts], full[firsts], mangled[firsts]], axis=1)
    text = export.strings(np.unique(ids[ids[:, 0] != -2]).tolist())
    rows = [
        (f"{GRAPH_NAME}{c}", f"{GRAPH_NAME}{c}", None) if a == -2 else (text.get(a), text.get(b), text.get(c))
        for a, b, c in ids.tolist()
    ]
    return work, frame_of(rows, ("kernel", "full_name", "mangled")).with_row_index("name_row")


def read_copies(export: Export) -> Arrays:
    def small(*columns: str, default: int = -1) -> Wanted:
        return Wanted(columns, default, "int16")

    copy = {"bytes": Wanted(("bytes",), 0), "direction": small("copyKind"), "reason": small("migrationCause")}
    copy |= {"from_kind": small("srcKind"), "source": small("srcDeviceId", "deviceId")}
    copy |= {"to_kind": small("dstKind"), "target": small("dstDeviceId", "deviceId")}
    memset = copy | {"direction": small(default=-2), "from_kind": small("memKind"), "to_kind": small("memKind")}
    work = read_work(export, {MEMCPY: copy, MEMSET: memset})
    work["correlation"][work["direction"] > 10] = NO_CALL  # a migration has the id 0
    return work


def name_copies(copies: pl.DataFrame) -> pl.DataFrame:
    source, target = (pl.col(side).replace_strict(MEMORY_KINDS, default=None) for side in ("from_kind", "to_kind"))
    memory = pl.when((target == "device") | (source == target)).then(source).when(source == "device").then(target)
    direction = pl.col("direction").replace_strict(DIRECTIONS, default=None, return_dtype=pl.String)
    reason = pl.col("reason").replace_strict(MIGRATION_REASONS, default=None, return_dtype=pl.String)
    return copies.with_columns(
        direction,
        pl.when(direction.str.starts_with("unified")).then(reason),
        pl.when(direction.str.contains("[ADP]to")).then("source"),
        pl.when(direction.str.contains("to[ADP]")).then("target"),
        memory=memory.otherwise(pl.format("{} to {}", source, target)),
    )


def callers(export: Export, match: Match | None = None) -> set[int]:
    """The processes that made CUDA calls."""
    pieces = export.scan(API, {"thread": Wanted(("globalTid",), 0)}, match)
    return {int(process) for piece in pieces for process in np.unique(process_of(piece["thread"]))}


def adopt_orphans(export: Export, works: Sequence[Arrays]) -> None:
    """Work that names no process belongs to the one process that called CUDA, if there is only one."""
    if any((work["process"] == 0).any() for work in works) and len(found := callers(export)) == 1:
        for work in works:
            work["process"][work["process"] == 0] = min(found)


def find_launches(export: Export, works: Sequence[Arrays]) -> dict[int, int]:
    """Give work the `launch` time and `thread` of its call: the earliest with its process and correlation id.

    Calls outnumber everything else, so they stream past the work and are never all in memory. The answer is when
    each process made its last one.
    """

    def key(process: Array, correlation: Array) -> Array:
        return np.asarray(process.astype(np.int64) << 32 | correlation)

    never, last_calls = np.iinfo(np.int64).max, dict[int, int]()
    sought = np.concatenate([*(key(work["process"], work["correlation"]) for work in works), [never]])
    sought.sort()
    launch, thread = np.full(len(sought), never), np.full(len(sought), -1, np.int32)
    wanted = {"start": Wanted(("start",), 0), "id": Wanted(("correlationId",), -2), "thread": Wanted(("globalTid",), 0)}
    for calls in export.scan(API, wanted):
        processes, began = process_of(calls["thread"]), calls["start"] - export.shift
        keys = key(processes, calls["id"])  # negative, and so not sought, without an id
        slots = np.searchsorted(sought, keys)
        hits = np.flatnonzero(sought[slots] == keys)
        slots, starts = slots[hits], began[hits]
        np.minimum.at(launch, slots, starts)
        earliest = launch[slots] == starts
        thread[slots[earliest]] = thread_of(calls["thread"][hits[earliest]])
        for process in pl.Series(processes).unique():
            last_calls[process] = max(int(began[processes == process].max()), last_calls.get(process, NO_END))
    for work in works:
        slots = np.searchsorted(sought, key(work["process"], work.pop("correlation")))
        work["thread"], work["launch"] = thread[slots], launch[slots]
        np.copyto(work["launch"], work["start"], where=work["thread"] < 0)
    return last_calls


def work_frame(export: Export, work: Arrays) -> pl.DataFrame:
    """Work on its physical GPU. Where no call was recorded, `thread` is null and `launch` is the work's start."""
    numbering = export.small("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId")
    physical = {pid << 32 | own: gpu for pid, own, gpu in numbering if None not in (pid, own, gpu) and own != gpu}
    if (work["start"][1:] < work["start"][:-1]).any():  # sorted once here, it need not be by each command
        order = np.argsort(work["start"], kind="stable")
        for name in work:
            work[name] = work[name][order]
    frame = pl.DataFrame(work).with_columns(thread=pl.when(pl.col("thread") >= 0).then("thread"))
    if not physical:
        return frame
    return frame.with_columns(
        (pl.col("process").cast(pl.Int64) % 2**24 * 2**32 + pl.col(key))
        .replace_strict(physical, default=pl.col(key), return_dtype=pl.Int32)
        .alias(key)
        for key in ("device", "source", "target")
        if key in frame
    )


def read_spans(export: Export, table: str, more: Mapping[str, Wanted], match: Match | None = None) -> pl.DataFrame:
    """The process, thread, start and end of each row of a table of host events, and some more columns."""
    wanted = {"start": Wanted(("start",), 0), "end": Wanted(("end",), 0), "thread": Wanted(("globalTid",), 0), **more}

    def unpacked(piece: Arrays) -> Arrays:
        times = {"start": piece["start"] - export.shift, "end": np.maximum(piece["start"], piece["end"]) - export.shift}
        return piece | times | {"process": process_of(piece["thread"]), "thread": thread_of(piece["thread"])}

    dtypes = {name: spec.dtype for name, spec in wanted.items()} | {"process": "int32", "thread": "int32"}
    return pl.DataFrame(joined(map(unpacked, export.scan(table, wanted, match)), dtypes))


def spills_among(events: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    ours, label = pl.col("domain") == SHUFFLE_DOMAIN, pl.col("label")
    sizes = events.filter(pl.col("type").is_in(MARK), ours, label.str.ends_with(SPILL_MARK_SUFFIX))
    spans = ranges.filter(ours, label.str.ends_with(SPILL_RANGE_SUFFIX))
    parts = (
        sizes.with_columns(end="start", is_mark=True, bytes="payload"),
        spans.with_columns(is_mark=False, bytes=None),
    )
    return pl.concat(map(SPILLS.conform, parts)).sort("start")


def read_failures(export: Export) -> list[tuple[str, int | None]]:
    """What the benchmark runner printed as failed. Only numbers leave here, since output can hold secrets.

    It is sought among the strings, as a partial export can lack the table that says which of them are output. A failed
    validation does not give its iteration, but every iteration prints one line.
    """
    failures: dict[tuple[str, int | None], None] = {}
    for output in export.strings(export.string_ids(("uery", " failed"))).values():
        latest: dict[str, int] = {}
        for line in re.finditer(RUNNER_LINE, output):
            query, outcome = str(as_query(line["query"])), line["outcome"]
            latest[query] = int(line["iteration"] or latest.get(query, -1) + 1)
            if outcome != "finished in":
                failures[query, None if "setup" in outcome else latest[query]] = None
    return list(failures)


def cuda_use(export: Export, tables: Frames, last_calls: Mapping[int, int]) -> list[CudaUse]:
    work = pl.concat(tables[name].group_by("process", "device").agg(pl.max("end")) for name in ("kernels", "copies"))
    own, without_kernels = work.rows_by_key("process"), set(last_calls) - set(tables["kernels"]["process"].unique())
    launching = callers(export, Match("nameId", ("Launch",), keep=True)) if without_kernels else set()
    return [
        CudaUse(
            process,
            max([last_calls.get(process, NO_END), *(end for _, end in own.get(process, ()))]),
            sorted({device for device, _ in own.get(process, ())}),
            process in launching & without_kernels,
        )
        for process in sorted({*own, *last_calls})
    ]


def distinct(frames: Iterable[pl.DataFrame], column: str) -> list[int]:
    return sorted({value for frame in frames if column in frame for value in frame[column].unique()})


def bounds(export: Export, tables: Frames) -> tuple[int, int, int]:
    """When the capture began and ended, by its own account widened to hold every event; and its last event."""
    times = [
        time
        for frame in tables.values()
        for key in ("launch", "start", "end")
        if key in frame and len(frame)
        for time in frame.select(low=pl.min(key), high=pl.max(key)).row(0)
    ]
    own = [0, export.clock.duration] if export.clock and "--times" not in (export.partial or "") else []
    return min(times + own, default=0), max(times + own, default=0), max(times, default=0)


def read_facts(export: Export, tables: Frames, created: Iterable[str], last_calls: Mapping[int, int]) -> Facts:
    kernels, took = tables["kernels"], (pl.col("end") - pl.col("start")).sum()
    gpu_key = "id" if export.has("TARGET_INFO_GPU", "id") else "deviceId"
    gpus = {gpu: (name, uuid or None) for gpu, name, uuid in export.small("TARGET_INFO_GPU", gpu_key, "name", "uuid")}
    names = dict(export.small("PROCESSES", "pid", "name"))
    diagnostics = export.small("DIAGNOSTIC_EVENT", "severity", "text")
    utc = [time for (time,) in export.small("TARGET_INFO_SESSION_START_TIME", "utcEpochNs") if isinstance(time, int)]
    memsets = int((tables["copies"]["direction"] == "memset").sum())
    counts = {"ranges": len(tables["ranges"]), "CUDA calls": export.length(API), "kernels": len(kernels)}
    return Facts(
        export.metadata.get("EXPORT_PRODUCT_VERSION"),
        f"{export.clock.start} {utc[0]}" if export.clock and utc else None,
        export.identity if export.metadata and not (export.partial or export.path.is_dir()) else None,
        min(utc, default=None),
        *bounds(export, tables),
        has_nvtx=NVTX in export.schema,
        has_cuda=any(table.startswith("CUPTI_ACTIVITY") for table in export.schema),
        has_callbacks=bool(export.string_ids(CALLBACK_WORDS)),
        partial=export.partial,
        incomplete=export.incomplete,
        domains=dict.fromkeys(sorted(created), 0) | dict(sorted(tables["ranges"]["domain"].value_counts().rows())),
        counts=counts | {"copies": len(tables["copies"]) - memsets, "memsets": memsets},
        source_rows={name: sum(map(export.length, kind.sources)) for name, kind in KINDS.items()},
        kernel_ns=kernels.select(took).item(),
        unlaunched_ns=kernels.select("start", "end", "thread").filter(pl.col("thread").is_null()).select(took).item(),
        processes=[(process, names.get(pid_of(process))) for process in distinct(tables.values(), "process")],
        gpus=[(gpu, *gpus.get(gpu, (None, None))) for gpu in distinct(tables.values(), "device")],
        warnings=list(dict.fromkeys(" ".join(str(text).split()) for level, text in diagnostics if level in (2, 3))),
        cuda=cuda_use(export, tables, last_calls),
        failures=read_failures(export),
    )


def read_export(export: Export) -> tuple[Facts, Frames]:
    """The kinds of event that every command needs, on the capture's own clock and not yet attributed."""
    kernels, names = read_kernels(export)
    works = {"kernels": kernels, "copies": read_copies(export)}
    adopt_orphans(export, list(works.values()))
    last_calls = find_launches(export, list(works.values()))
    tables = {name: work_frame(export, work) for name, work in works.items()}
    tables["copies"] = name_copies(tables["copies"])
    tables[SYNCS.name] = read_spans(export, API, {}, Match("nameId", ("Synchronize",), keep=True))
    events = read_nvtx(export)
    tables["ranges"] = close_ranges(events, export.clock, list(tables.values()))
    tables["spills"] = spills_among(events, tables["ranges"])
    created = events.filter(pl.col("type").is_in(DOMAIN_CREATE))["label"]
    return read_facts(export, tables, created, last_calls), tables | {"names": names}


# ---- The kinds that are read on demand


def read_loads(export: Export) -> pl.DataFrame:
    """Real exports often give every overhead the type 0, so its name counts too."""
    rows = read_spans(export, OVERHEAD, {"type": Wanted(("overheadType",)), "name": Wanted(("nameId",))})
    names = export.strings(rows["name"].unique().to_list())
    loading = [number for number, name in names.items() if re.search("(Module|Function) Loading|JIT", name or "")]
    return rows.filter(pl.col("type").is_in([2, 6, 7]) | pl.col("name").is_in(loading))


def call_kind(function: str) -> str:
    return next((kind for kind, pattern in CALL_KINDS.items() if re.search(pattern, function)), "other")


def read_calls(export: Export) -> pl.DataFrame:
    calls = read_spans(export, API, {"name": Wanted(("nameId",), dtype="int32")})
    rows = outermost_rows(calls)
    # A column at a time, and with NumPy, which gives the old one's memory back at once.
    calls = pl.DataFrame({key: calls.drop_in_place(key).to_numpy()[rows] for key in calls.columns})
    ids = calls["name"].unique().sort()
    texts = export.strings(ids.to_list())
    functions = [re.sub(r"_(v\d+|ptsz|ptds)(?=_|$)", "", texts.get(number) or "unknown") for number in ids]
    places = ids.search_sorted(calls["name"])
    words = {"function": functions, "kind": list(map(call_kind, functions))}
    calls = calls.with_columns(pl.Series(key, texts, pl.Categorical).gather(places) for key, texts in words.items())
    if not len(loads := read_loads(export)):
        return calls.with_columns(load_ns=0)
    axis = ThreadAxis(loads)
    loading = Coverage(axis.spans(loads))
    return calls.with_columns(
        load_ns=pl.concat(loading.within(axis.spans(part)) for part in calls.iter_slices(1 << 18))
    )


def read_allocations(export: Export) -> pl.DataFrame:
    """A free ends the live allocation at its address in its process. So does another allocation there."""
    wanted = {"bytes": Wanted(("bytes",), 0), "address": Wanted(("address",), 0), "memory": Wanted(("memKind",))}
    work = read_work(export, {MEMORY_USAGE: wanted | {"freed": Wanted(("memoryOperationType",), 0)}})
    work["correlation"][work["correlation"] == 0] = NO_CALL  # static variables
    adopt_orphans(export, [work])
    find_launches(export, [work])
    place, freed = ["process", "address"], pl.col("freed") == 1
    same_place = pl.all_horizontal(pl.col(key) == pl.col(key).shift(-1) for key in place)
    events = work_frame(export, work).sort(place, maintain_order=True)
    events = events.with_columns(
        end=pl.when(same_place).then(pl.col("start").shift(-1)),
        bytes=pl.when(~freed).then("bytes"),
        memory=pl.col("memory").replace_strict(ALLOCATED_AS, default=None, return_dtype=pl.String),
    )
    return events.filter(~(freed & (same_place & ~freed).shift().fill_null(False))).sort("start", maintain_order=True)


ON_DEMAND_READERS = {CUDA_CALLS: read_calls, LOADS: read_loads, ALLOCATIONS: read_allocations}


# ---- The benchmark runner's results file
# Only what is shown is taken from it: its `extra_info`, command line and tracebacks can hold secrets.


class Record(NamedTuple):
    query: Query
    iteration: int
    duration_ns: int | None  # None if it failed


class ResultsLine(NamedTuple):
    number: int
    started: int | None  # UTC, in ns
    suite: tuple[object, object]  # the query set and the scale factor, each None if unknown
    gpus: list[str]
    records: list[Record]


class PlanNode(NamedTuple):
    type: str
    detail: str
    children: tuple[str, ...]


class Traces(NamedTuple):
    """What cudf-polars logged of one run. A query is its name as text."""

    plans: dict[tuple[str, int], dict[str, PlanNode]]  # by query and iteration
    evaluations: pl.DataFrame  # query iteration pid label node start end, on each process's monotonic clock
    actors: pl.DataFrame  # query iteration pid node rows duplicated decision


def is_results(path: Path) -> bool:
    kind = sniff(path)
    return kind == "results" or (kind is None and path.suffix == ".jsonl" and path.is_file())


@contextmanager
def reading_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise CprError(
            f"{path}, line {number} is cut short or is not a run of the benchmark runner; remove that line, "
            "or put each run on one line again with `jq -c`"
        ) from None


def records_of(run: Row) -> Iterator[tuple[Record, Row]]:
    """Old runners give no iteration and no status."""
    for query, records in run["records"].items():
        for position, record in enumerate(records):
            validation = record.get("validation_result") or {}
            failed = record.get("status") == "error" or validation.get("status") == "Failed"
            duration = None if failed else round(record["duration"] * 1e9)
            if not (0 <= (duration or 0) < FOREVER and query.isprintable()):
                raise ValueError("not a query's duration")
            yield Record(as_query(query), int(record.get("iteration", position)), duration), record


def results_line(path: Path, number: int, text: bytes) -> ResultsLine | None:
    if not text.removeprefix(b"\xef\xbb\xbf")[:1024].strip():
        return None
    with reading_line(path, number):
        run = json.loads(text, object_hook=lambda entry: None if "event" in entry else entry)  # traces, which are most
        began = datetime.fromisoformat(run["timestamp"]) if run.get("timestamp") else None
        started = None if began is None else round(began.replace(tzinfo=began.tzinfo or UTC).timestamp() * 1e9)
        gpus = [str(gpu["name"]) for gpu in (run.get("hardware") or {}).get("gpus") or ()]
        suite = run.get("query_set") and str(run["query_set"]), float(run.get("scale_factor") or 0) or None
        return ResultsLine(number, started, suite, gpus, [record for record, _ in records_of(run)])


def read_results(path: Path) -> list[ResultsLine]:
    """Every run of a results file, less its traces. A line can be hundreds of megabytes, so one is held at a time."""
    if not is_results(path) and identify(path):
        raise CprError(f"{path} is not a results file; give the .jsonl that the benchmark runner wrote")
    with path.open("rb") as file:
        lines = list(filter(None, map(partial(results_line, path), itertools.count(1), file)))
    if not lines:
        raise CprError(f"{path} holds no run; give the .jsonl that the benchmark runner wrote")
    return lines


def columns_in(expression: object) -> list[str]:
    """The columns that a predicate reads. Its literals are data, and are left out."""
    if not isinstance(expression, dict):
        return []
    own = [expression["name"]] if expression.get("type") == "Col" else []
    return list(dict.fromkeys([*own, *(name for part in expression.values() for name in columns_in(part))]))


def node_detail(properties: Row) -> str:
    if "left_on" in properties:
        keys = ", ".join(map("{} = {}".format, properties["left_on"], properties["right_on"]))
        return f"{'' if properties.get('how') == 'Inner' else str(properties.get('how')).lower()} {keys}".strip()
    if "prefix" in properties:
        return without_credentials(str(properties["prefix"]))
    names = next(filter(None, map(properties.get, ("keys", "by", "target_on"))), None)
    return ", ".join(names) if names else listed(properties.get("columns") or columns_in(properties), 3)


def read_traces(path: Path, number: int) -> Traces:
    plans: dict[tuple[str, int], dict[str, PlanNode]] = defaultdict(dict)
    evaluations, actors = [], []
    with path.open("rb") as file, reading_line(path, number):
        for record, whole in records_of(json.loads(next(itertools.islice(file, number - 1, None)))):
            window = str(record.query), record.iteration
            for entry in whole.get("traces") or ():
                scope, place = entry.get("scope"), (*window, entry.get("process"), str(entry.get("actor_ir_id")))
                for key, node in (entry.get("plan") or {}).get("nodes", {}).items():
                    detail, children = node_detail(node.get("properties") or {}), tuple(map(str, node["children"]))
                    plans[window][key] = PlanNode(str(node["type"]), detail, children)
                if scope == "evaluate_ir_node" or (scope is None and "stop" in entry):
                    evaluations.append((*place, str(entry["type"]), int(entry["start"]), int(entry["stop"])))
                elif scope == "io_task":  # all that a HybridScan logs
                    evaluations.append((*place, SCAN_LABELS[1], int(entry["admitted"]), int(entry["stop"])))
                elif scope == "actor":
                    rows, decision = entry.get("row_count", entry.get("rows")), entry.get("decision")
                    duplicated = bool(entry.get("duplicated"))
                    actors.append((*place, rows and int(rows), duplicated, decision and str(decision)))
    where = {"query": pl.String, "iteration": pl.Int64, "pid": pl.Int64, "node": pl.String}
    return Traces(
        dict(plans),
        pl.DataFrame(evaluations, where | {"label": pl.String, "start": pl.Int64, "end": pl.Int64}, orient="row"),
        pl.DataFrame(actors, where | {"rows": pl.Int64, "duplicated": pl.Boolean, "decision": pl.String}, orient="row"),
    )


# ---- The memory limit


def memory_size() -> int | None:
    """The memory of this machine, or of this container if it has less."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    groups = [Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[-1].lstrip("/"))
            groups += [root / level for root in groups[:2] for level in (own, *own.parents)]
    for group, name in itertools.product(groups, ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):
            sizes.append(int((group / name).read_text()))
    return min(sizes, default=None)


def memory_needed(export: Export, kinds: Iterable[Kind], available: int) -> int:
    """An estimate from row counts. If it is too much, a sample tells how many NVTX rows are callbacks, never kept."""
    needs: Counter[str] = Counter()
    for kind in kinds:
        needs.update({table: export.length(table) * kind.row_bytes for table in kind.sources})
    if needs.total() > available and needs[NVTX]:
        kept, seen = (
            sum(len(piece["start"]) for piece in export.scan(NVTX, {"start": Wanted(("start",))}, match, sample=True))
            for match in (NOT_CALLBACKS, None)
        )
        needs[NVTX] = needs[NVTX] * kept // seen if seen else needs[NVTX]
    return needs.total()


BIG_READ = threading.Lock()


@contextmanager
def room_to_read(export: Export, kinds: Iterable[Kind], *, insist: bool) -> Iterator[None]:
    """Refuse an export that will not fit in memory, and let big ones take turns."""
    available = memory_size() or sys.maxsize
    needed = memory_needed(export, kinds, available)
    if needed > available and not insist:
        raise CprError(
            f"{export.path} needs about {human(needed, 'bytes')} of memory and this machine has "
            f"{human(available, 'bytes')}; export a part with `nsys export --times START/END`, "
            "or try anyway with --ignore-memory-limit"
        )
    with BIG_READ if needed * cores() > available // 2 else nullcontext():
        yield


# ---- Writing safely

TEMPORARY = ".cpr-tmp-"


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
                STOP.wait(0.05)
                check_stop()
        yield


def leftovers(folder: Path) -> list[Path]:
    """Temporary folders of runs on this host that were killed."""
    found = []
    for path in folder.glob(f"{TEMPORARY}{host_tag()}-*") if os.name == "posix" else ():
        try:
            os.kill(int(path.name.split("-")[3]), 0)
        except ProcessLookupError:
            found.append(path)
        except (OSError, ValueError, OverflowError):
            continue
    return found


def host_tag() -> str:
    return f"{zlib.crc32(os.uname().nodename.encode()):08x}" if os.name == "posix" else "0"


@contextmanager
def workspace(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, from which finished files can be renamed into place."""
    for path in leftovers(folder):
        shutil.rmtree(path, ignore_errors=True)
    path = Path(tempfile.mkdtemp(prefix=f"{TEMPORARY}{host_tag()}-{os.getpid()}-", dir=folder))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def check_page_target(target: Path) -> None:
    if os.path.lexists(target) and not is_page(target):
        raise CprError(f"{target} is not a page of cpr's, and cpr will not write over it; give -o another path")


def save_page(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with workspace(target.parent) as folder:
            (folder / "page").write_text(text, "utf-8", "backslashreplace")
            check_page_target(target)
            (folder / "page").replace(target)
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


EXPORT_SUFFIXES = {"sqlite": ".sqlite", "parquetdir": "_pqtdir"}


def run_nsys(arguments: Sequence[str | Path], doing: str) -> str | None:
    """Run nsys, showing its progress. The answer is None, or why it failed."""
    began = time.monotonic()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["nsys", *arguments], **pipes) as child:  # type: ignore[call-overload]
        try:
            _ = np.ndarray, pl.DataFrame  # they are needed next, and can be imported while nsys works
            while True:
                check_stop()
                try:
                    _, errors = child.communicate(timeout=0.1)
                    break
                except subprocess.TimeoutExpired as waiting:
                    shown = re.findall(r"\d+%", decoded((waiting.output or b"")[-400:]))
                    progress(f"{doing}: {''.join(shown[-1:]) or 'working'}, {time.monotonic() - began:.0f} s")
        finally:
            child.kill()
            child.wait()  # after Ctrl-C, `with` does not wait, and nsys must be gone before its output is removed
    if child.returncode == 0:
        return None
    lines = [line.strip() for line in decoded(errors).splitlines() if line.strip()]
    reasons = [line.rpartition("] = ")[2] for line in lines if "] = " in line] or lines  # a C++ exception's fields
    return reasons[-1][:200].rstrip(".") if reasons else f"exit status {child.returncode}"


class ExportState(enum.Enum):
    """What a path holds, for one report. Each value says why that calls for a new export."""

    ABSENT = "there is no export {}"
    FOREIGN = "{} is not an Nsight Systems export"
    DAMAGED = "{} is damaged"
    STALE = "{} is the export of another recording"
    PARTIAL = "{} holds only part of the report"
    DOUBTFUL = "{} may be unfinished or of an older recording"
    FRESH = "a new export was asked for in place of {}"


def export_state(path: Path, report: Path) -> ExportState:
    if not os.path.lexists(path):
        return ExportState.ABSENT
    if not is_export(path):
        interrupted = path.is_file() and not any(read_at(path, 0, 16)) and remains_of_export(path)
        return ExportState.DAMAGED if interrupted else ExportState.FOREIGN
    try:
        export = open_export(path)
        same = made_from(export.identity, report)
        if same is False or export.partial or export.incomplete:
            return ExportState.STALE if same is False else ExportState.PARTIAL
        newer = path.stat().st_mtime_ns >= report.stat().st_mtime_ns
        return ExportState.FRESH if export.metadata and (same or newer) else ExportState.DOUBTFUL
    except DamagedExportError:
        return ExportState.DAMAGED


def export_to(target: Path, report: Path, kind: str, tell: Tell) -> None:
    """nsys deletes its output first and can leave half of it, so it writes elsewhere, and the result is checked."""
    before = export_state(target, report)
    with workspace(target.parent) as folder:
        made = folder / f"export{EXPORT_SUFFIXES[kind]}"
        failure = run_nsys(["export", "--type", kind, "--output", made, report], f"Exporting {report.name}")
        if failure is None and not (is_export(made) and export_state(made, report) != ExportState.DAMAGED):
            failure = "its output is not a whole export"
        if failure:
            free = human(shutil.disk_usage(folder).free, "bytes")
            raise CprError(
                f"nsys could not export {report} ({failure}); check that the report is whole, that nsys is no older "
                f"than the one that recorded it, and the disk space ({free} free)"
            )
        if target.is_dir():
            target.rename(folder / "replaced")
        made.replace(target)
    if before != ExportState.ABSENT:
        tell(FileNote(f"Exported again, because {before.value.format(target)}."))


def replaceable(path: Path, report: Path, storage: Storage) -> bool:
    if path in storage.spared or (path.is_dir() and any(file.suffix != ".parquet" for file in path.iterdir())):
        return False
    return not path.is_symlink() and export_state(path, report) != ExportState.FOREIGN


class Located(NamedTuple):
    export: Path
    certain: bool  # that it holds the whole of this report


def need_nsys(report: Path, storage: Storage, why: str) -> None:
    if storage.no_export:
        raise CprError(f"{why}; drop --no-export to export {report.name}")
    if not shutil.which("nsys"):
        raise NsysMissingError(f"{why}, and nsys is not on PATH; install Nsight Systems, or give cpr an SQLite export")


def named_export(report: Path, target: Path, storage: Storage) -> Located:
    """The export at `--sqlite`. It is read as it is, unless it is known to be of another recording."""
    state = export_state(target, report)
    trouble, stale = state.value.format(target), state == ExportState.STALE
    if state == ExportState.FOREIGN or target.is_dir():
        raise CprError(f"{target} is not an SQLite export, and cpr will not write over it; give --sqlite another path")
    if stale and open_export(target).metadata.get("EXPORT_PARAM_INPUT_PATH_ABS") != str(report):
        raise CprError(f"{target} is the export of another report; give --sqlite a new path, or read it alone")
    if stale and not storage.force_export:
        storage.tell(f"{trouble}, so it was neither read nor replaced; --force-export renews it.")
        return own_export(report, storage._replace(spared=storage.spared | {target}))
    if state not in (ExportState.ABSENT, ExportState.DAMAGED) and not storage.force_export:
        if state == ExportState.DOUBTFUL and target.stat().st_mtime_ns < report.stat().st_mtime_ns:
            storage.tell(f"{trouble}; --force-export renews it.")
        return Located(target, False)
    need_nsys(report, storage, trouble)
    target.parent.mkdir(parents=True, exist_ok=True)
    export_to(target, report, "sqlite", storage.tell)
    return Located(target, True)


def own_export(report: Path, storage: Storage) -> Located:
    """A fresh export from beside the report or from the user's cache folder, made now if there is none."""
    kinds = sorted(EXPORT_SUFFIXES, key=lambda kind: kind != storage.export_type)
    places = [beside(report, EXPORT_SUFFIXES[kind]) for kind in kinds]
    places += [user_folder(report) / f"export{EXPORT_SUFFIXES[kind]}" for kind in kinds]
    states = {}
    for place in places:
        states[place] = export_state(place, report)
        if states[place] == ExportState.FRESH and not storage.force_export:
            return Located(place, not place.is_dir())  # a folder can lose a small table on its way, unnoticed
    doubtful = [place for place in places if states[place] == ExportState.DOUBTFUL and not storage.force_export]
    if doubtful and (storage.no_export or not shutil.which("nsys")):
        storage.tell(f"{ExportState.DOUBTFUL.value.format(doubtful[0])}; it was read as it is.")
        return Located(doubtful[0], False)
    present = next((place for place in places if states[place] != ExportState.ABSENT), places[0])
    trouble = states[present].value.format(present)
    need_nsys(report, storage, "--force-export needs a new export" if storage.force_export else trouble)
    near, far = places[0], places[len(kinds)]
    if present != near and present in places[: len(kinds)] and not storage.force_export:
        storage.tell(f"Not read, because {trouble}.")
    if replaceable(near, report, storage):
        with suppress(OSError):
            export_to(near, report, storage.export_type, storage.tell)
            return Located(near, True)
    far.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # an export holds the recorded environment
    export_to(far, report, storage.export_type, storage.tell)
    storage.tell(f"{near} cannot be written or is not cpr's to replace, so the export is {far}.")
    return Located(far, True)


def locate_export(source: Path, storage: Storage) -> Located:
    """The export to read for what the user named."""
    named = typed_path(storage.sqlite).resolve() if storage.sqlite else None
    try:
        kind = identify(source)
    except CprError as error:
        # A report that is only a stand-in does no harm when the user vouches for the export.
        export = named or beside(source, ".sqlite")
        if storage.force_export or not is_export(export):
            raise
        if not (named or storage.no_export):
            raise CprError(f"{error}; or read its earlier export, {export.name}") from None
        storage.tell(f"{source.name} cannot be read, so {export.name} was not checked against it.")
        return Located(export, False)
    if kind == "ncu":
        raise CprError(f"{source} is an Nsight Compute report; read it with `cpr ncu summary` or `cpr ncu compare`")
    if kind == "results":
        raise CprError(f"{source} looks like a results file; give it to `compare` or `trend`, or to `plan --results`")
    if kind == "report":
        return named_export(source, named, storage) if named else own_export(source, storage)
    if named and named != source:
        raise CprError(f"{source} is an export already; drop --sqlite, or give the .nsys-rep")
    if storage.force_export:
        storage.tell(f"{source.name} is an export, so --force-export did nothing; give the .nsys-rep to export again.")
    return Located(source, False)


def profiled_command(source: Path, storage: Storage) -> tuple[list[str], str | None]:
    """The command that nsys ran, and its folder. Arguments can be private, so they are read anew and never cached."""
    export = open_export(locate_export(source, storage._replace(force_export=False)).export)
    found = export.settings(r"PROCESS_0:(COMMAND|ARGUMENT_\d+|WORKING_DIR)")
    numbered = sorted((int(name.rpartition("_")[2]), value) for name, value in found.items() if "ARGUMENT" in name)
    program = found.get("PROCESS_0:COMMAND")
    return [program, *(value for _, value in numbered)] if program else [], found.get("PROCESS_0:WORKING_DIR")


# ---- The cache


def cache_version() -> str:
    """Copies of a script get edited without a new version number, so the checksum of this file counts too."""
    with suppress(NameError, OSError):
        return f"{__version__}/{zlib.crc32(Path(__file__).read_bytes()):08x}"
    return __version__


class Cache:
    """Tables that are written together, in `<report>.parquet/` or in the user's cache folder.

    A manifest, written last, holds the version, the fingerprints of the files that the tables came from, and each
    table's checksum. Whatever does not agree with it counts as absent.
    """

    def __init__(self, source: Path, storage: Storage, group: str = "") -> None:
        self.source, self.storage, self.version = source, storage, cache_version()
        self.manifest = f"cpr-{group}-manifest.json" if group else "cpr-manifest.json"

    def folders(self) -> Iterator[Path]:
        yield beside(self.source, ".parquet")
        yield user_folder(self.source)

    def find(self, **origin: str) -> tuple[Path, Row] | None:
        """The folder and the manifest of a cache that was made from files with these fingerprints."""
        for folder in self.folders() if self.storage.use_cache and not self.storage.force_export else ():
            with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                sealed = json.loads((folder / self.manifest).read_bytes())
                manifest = sealed["manifest"]
                whole = sealed["checksum"] == zlib.crc32(json.dumps(manifest).encode())
                if whole and manifest["version"] == self.version and origin.items() <= manifest["origin"].items():
                    return folder, manifest
        return None

    @staticmethod
    def table(folder: Path, manifest: Row, name: str) -> pl.LazyFrame | None:
        """The table, if it is whole. Polars gets the very bytes that were checked, and no file stays open."""
        with suppress(OSError):
            data = (folder / f"cpr-{name}.parquet").read_bytes()
            return pl.scan_parquet(data) if zlib.crc32(data) == manifest["tables"][name] else None
        return None

    def store(self, tables: Frames, facts: Row, origin: Mapping[str, str]) -> dict[str, pl.LazyFrame]:
        """Write the cache, and give the tables back. As parquet they take a third of the memory."""
        if not self.storage.parquet_cache:
            return {name: frame.lazy() for name, frame in tables.items()}
        progress(f"Writing the cache of {self.source.name}")
        files = {}
        for name, frame in tables.items():
            check_stop()
            frame.write_parquet(buffer := io.BytesIO(), compression="lz4", statistics=False)
            files[name] = buffer.getvalue()
        checksums = {name: zlib.crc32(data) for name, data in files.items()}
        self.write_somewhere(files, {"version": self.version, "origin": origin, "facts": facts, "tables": checksums})
        return {name: pl.scan_parquet(data) for name, data in files.items()}

    def write_somewhere(self, files: Mapping[str, bytes], manifest: Row) -> None:
        """Failing to write a cache is no error."""
        cause = "it holds other data"
        for folder in self.folders():
            try:
                if not self.is_dataset(folder):
                    self.write(folder, files, manifest)
                    return
            except OSError as error:
                cause = error.strerror or str(error)
        self.storage.tell(f"The cache could not be written ({cause}), so the next run reads {self.source.name} again.")

    @staticmethod
    def is_dataset(folder: Path) -> bool:
        """Whether the folder is the user's own parquet dataset, which files of ours would corrupt."""
        names = [path.name for path in folder.iterdir() if not path.name.startswith(".")] if folder.is_dir() else []
        ours = any(re.match(r"cpr-|\w+-\w+-nvtx_events\.parquet", name) for name in names)  # or the original script's
        return not ours and any(name.endswith(".parquet") or "=" in name for name in names)

    def write(self, folder: Path, files: Mapping[str, bytes], manifest: Row) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with workspace(folder) as temporary:
            for name, data in files.items():
                (temporary / f"cpr-{name}.parquet").write_bytes(data)
            sealed = {"checksum": zlib.crc32(json.dumps(manifest).encode()), "manifest": manifest}
            (temporary / self.manifest).write_text(json.dumps(sealed))
            for file in sorted(temporary.iterdir(), key=lambda file: file.suffix == ".json"):
                file.replace(folder / file.name)


def remove_cache(source: Path, storage: Storage, tables: Iterable[str], *, ncu: bool) -> list[tuple[str, int]]:
    """Remove what cpr stored for a report, and give each path and size. An export beside the report is the user's."""
    folders, tables = list(Cache(source, storage).folders()), list(tables)
    names = [f"cpr-{name}.parquet" for name in tables]
    names += [Cache(source, storage, group).manifest for group in (["ncu"] if ncu else ["", *tables])]
    doomed = [path for folder in folders for name in names if os.path.lexists(path := folder / name)]
    doomed = [path for path in doomed if not path.is_dir()]
    doomed += [path for folder in (source.parent, *folders) for path in leftovers(folder)]
    exports = [user_folder(source) / f"export{suffix}" for suffix in EXPORT_SUFFIXES.values()]
    doomed += [path for path in exports if path.exists() and not ncu]
    removed = []
    for path in doomed:
        inside = list(path.rglob("*")) if path.is_dir() and not path.is_symlink() else None
        removed.append((decoded(os.fsencode(path)), sum(file.lstat().st_size for file in inside or [path])))
        if inside is None:
            path.unlink()
        else:
            shutil.rmtree(path)
    for folder in folders if removed else ():
        with suppress(OSError):
            folder.rmdir()
    return removed


class CachedTables:
    """Tables that come from the cache while it is sound, and from their source when it is not."""

    def __init__(self, source: Path, storage: Storage, group: str = "") -> None:
        self.source, self.storage, self.cache = source, storage, Cache(source, storage, group)
        self.found: tuple[Path, Row] | None = None
        self.tables: dict[str, pl.LazyFrame] = {}

    def rebuild(self) -> None:
        raise NotImplementedError

    def hold(self, tables: Frames, facts: Row, origin: Mapping[str, str]) -> None:
        self.found, self.tables = None, self.cache.store(tables, facts, origin)

    def table(self, name: str) -> pl.LazyFrame:
        if name not in self.tables:
            cached = self.cache.table(*self.found, name) if self.found else None
            if cached is not None:
                self.tables[name] = cached
            else:
                with locked(self.source):
                    self.rebuild()
        return self.tables[name]


class Capture(CachedTables):
    """One Nsight Systems report, as tables. `prepare` adds the attribution that is cached with them."""

    facts: Facts
    origin: str  # the fingerprint of the export that they came from

    def __init__(self, source: Path, storage: Storage, prepare: Callable[[Frames, Facts], Frames]) -> None:
        super().__init__(source, storage)
        self.prepare = prepare
        if not self.recall_report():
            with locked(source):
                self.open()

    def recall(self, found: tuple[Path, Row] | None) -> bool:
        if found:
            self.found, self.facts, self.origin = found, Facts(**found[1]["facts"]), found[1]["origin"]["export"]
        return found is not None

    def recall_report(self) -> bool:
        """A report and its cache are enough: no export or nsys is needed, wherever the two were copied."""
        if self.storage.sqlite or self.storage.no_export or sniff(self.source) != "report":
            return False
        if self.recall(self.cache.find(report=fingerprint(self.source))):
            return True
        found = self.cache.find()  # one that was made from the export alone
        identity = found and "report" not in found[1]["origin"] and found[1]["facts"]["identity"]
        return bool(identity and identify(self.source) and made_from(identity, self.source)) and self.recall(found)

    def open(self) -> None:
        located = locate_export(self.source, self.storage)
        if not self.recall(self.cache.find(export=fingerprint(located.export))):
            self.renewing(self.read, located)

    def rebuild(self) -> None:
        self.renewing(self.read, locate_export(self.source, self.storage))

    def renewing(self, read: Callable[[Located], T], located: Located) -> T:
        """Damage inside an export shows only when it is read. Then the report, if there is one, is exported again."""
        try:
            return read(located)
        except DamagedExportError:
            if sniff(self.source) != "report" or self.storage.no_export or not shutil.which("nsys"):
                raise
            return read(locate_export(self.source, self.storage._replace(force_export=True)))

    def read(self, located: Located) -> None:
        self.origin = fingerprint(located.export)
        origin = {"export": self.origin} | ({"report": fingerprint(self.source)} if located.certain else {})
        export = open_export(located.export)
        with room_to_read(export, FIRST_READ, insist=self.storage.ignore_memory_limit):
            facts, tables = read_export(export)
            self.facts = facts._replace(incomplete=facts.incomplete and not located.certain)
            progress(f"Attributing the kernels of {self.source.name}")
            self.hold(self.prepare(tables, self.facts), self.facts._asdict(), origin)

    def remembered(self, kind: Kind, depends: str, make: Callable[[], pl.DataFrame]) -> pl.LazyFrame:
        """A table that is made when first needed, and cached for as long as what it depends on stays the same."""
        store, origin = Cache(self.source, self.storage, kind.name), {"export": self.origin, "depends": depends}
        if (found := store.find(**origin)) and (table := store.table(*found, kind.name)) is not None:
            return table
        return store.store({kind.name: kind.conform(make())}, {}, origin)[kind.name]

    def read_on_demand(self, kind: Kind) -> pl.DataFrame:
        def read(located: Located) -> pl.DataFrame:
            export = open_export(located.export)
            with room_to_read(export, [kind], insist=self.storage.ignore_memory_limit):
                return ON_DEMAND_READERS[kind](export)

        with locked(self.source):
            return self.renewing(read, locate_export(self.source, self.storage._replace(force_export=False)))


# ==== Attribution =====================================================================================================

# ---- Within one report: what each range is, and which range owns each launch


def window_labels(labels: Iterable[str], rules: Rules) -> pl.DataFrame:
    """Of some labels, those of windows, with the query and the iteration that each names.

    Where the queries of `--window` differ only by a number, as q1 and q2 do, that number is the name.
    """
    pattern = re.compile(rules.window or WINDOW_LABEL)
    found = {label: match.groupdict() for label in labels if (match := pattern.search(label))}
    names = {label: (groups.get("query") or "").strip() or "0" for label, groups in found.items()}
    shapes = {re.sub(r"[0-9]+", "#", name, count=1) for name in names.values()}
    prefix = r"\D*" if len(set(names.values())) > 1 else r"(?i:q|query)?[\W_]*"
    numbered = rules.window and len(shapes) == 1 and re.fullmatch(rf"{prefix}#(?![A-Za-z]$)\D*", shapes.pop())
    rows = []
    for label, groups in found.items():
        text = groups.get("iteration")
        digits = re.fullmatch(r"\D*(\d{1,18})\D*", text or "")
        if text is not None and not digits:
            raise UsageError(f"the group 'iteration' of --window matched '{text}', which is no number; match digits")
        name = re.sub(r"\D", "", names[label]) if numbered else names[label]
        rows.append((label, str(as_query(name)), int(digits[1]) if digits else None))
    return pl.DataFrame(rows, {"label": pl.String, "query": pl.String, "iteration": pl.Int64}, orient="row")


def can_be_window(rules: Rules) -> pl.Expr:
    lasting = (pl.col("end") > pl.col("start")) | pl.col("unclosed")
    return lasting & pl.col("domain").is_in(rules.window_domains or [rules.domain])


def windows_in(ranges: pl.LazyFrame, rules: Rules) -> pl.DataFrame:
    return window_labels(ranges.filter(can_be_window(rules)).select(pl.col("label").unique()).collect()["label"], rules)


def with_windows(ranges: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """Give windows their `query` and `iteration`. Where the label has no iteration, occurrences count up."""
    numbered = ranges.join(windows_in(ranges.lazy(), rules), on="label", how="left", maintain_order="left")
    numbered = numbered.with_columns(pl.when(can_be_window(rules)).then(key) for key in WINDOW)
    uncounted = numbered.with_row_index().filter(pl.col("query").is_not_null(), pl.col("iteration").is_null())
    counts = uncounted.sort("start").select("index", n=pl.int_range(pl.len()).over("process", "query"))
    return numbered.with_columns(numbered["iteration"].scatter(counts["index"], counts["n"]))


def role_of(rules: Rules) -> pl.Expr:
    """What a range is to cpr, once it is known not to be a window."""
    label = pl.col("label")
    excluded = rules.exclude if rules.exclude is not None else () if rules.all_types else DEFAULT_EXCLUDE
    replaced = label.str.contains(WINDOW_LABEL) if rules.window and not rules.all_types else pl.lit(False)
    return (
        pl.when(pl.col("domain") != rules.domain)
        .then(None)
        .when((label == "") | replaced | label.is_in(list(excluded)) | (pl.col("end") <= pl.col("start")))
        .then(pl.lit("excluded"))
        .when(label.str.contains(FILE_LABEL) & (not rules.all_types))
        .then(pl.lit("file"))
        .otherwise(pl.lit("operator"))
    )


def operator_name() -> pl.Expr:
    return pl.when(pl.col("label") == TOTAL).then(pl.lit(f"{TOTAL} (NVTX)")).otherwise("label")


def is_scan(rules: Rules) -> pl.Expr:
    return (pl.col("domain") == rules.domain) & pl.col("label").is_in(SCAN_LABELS) & (pl.col("end") > pl.col("start"))


def is_file_label(rules: Rules) -> pl.Expr:
    return (pl.col("domain") == rules.domain) & pl.col("label").str.contains("^(?:SplitScan|FusedScan): ")


def on_thread(ranges: pl.DataFrame, condition: pl.Expr) -> Array:
    """A mask of the ranges that meet a condition and can own launches: those that end on the thread that began them."""
    return ranges.select((condition & ~pl.col("crossed")).fill_null(False)).to_series().to_numpy()


def row_numbers(rows: Array) -> pl.Series:
    """Row numbers for `gather`, with null for -1."""
    return pl.Series(rows.astype(np.int32, copy=False)).cast(pl.UInt32, strict=False)


def sums_by(rows: Array, values: Array | int, count: int) -> Array:
    """The exact sum of the values at each row number. Those at -1 are dropped."""
    sums = np.zeros(count + 1, np.int64)
    np.add.at(sums, rows, values)
    return sums[:-1]


def durations(frame: pl.DataFrame) -> Array:
    return (frame["end"] - frame["start"]).to_numpy()


class Owners:
    """For each stretch of a thread's time in which no range opens or closes: its operator, call, scan and file."""

    def __init__(self, ranges: pl.DataFrame, rules: Rules) -> None:
        self.axis, self.count = ThreadAxis(ranges), len(ranges)
        self.edges = np.sort(np.concatenate([[-1], self.axis.start, self.axis.end]))
        foreign = ~pl.col("domain").is_in([rules.domain, GIL_DOMAIN]) & pl.col("role").ne_missing("window")
        self.operator, self.scan, self.file = (
            self.axis.innermost(on_thread(ranges, condition), self.edges).astype(np.int32)
            for condition in (pl.col("role") == "operator", is_scan(rules), is_file_label(rules))
        )
        calls = on_thread(ranges, foreign & (pl.col("label") != ""))
        self.call = self.axis.outermost(calls, self.edges, self.operator).astype(np.int32)

    def stretches(self, events: pl.DataFrame, time: str) -> Array:
        def find(piece: pl.DataFrame) -> Array:
            return (np.searchsorted(self.edges, self.axis.place(piece, time), side="right") - 1).astype(np.int32)

        pieces = events.select("process", "thread", time).iter_slices(1 << 18)
        return np.concatenate([np.empty(0, np.int32), *in_parallel(find, pieces)])

    def link(self, events: pl.DataFrame, stretches: Array) -> pl.DataFrame:
        owners = {"operator_row": self.operator[stretches], "call_row": self.call[stretches]}
        return events.with_columns(row_numbers(rows).alias(name) for name, rows in owners.items())

    def self_times(self) -> Array:
        return sums_by(self.operator[:-1], np.diff(self.edges), self.count)

    def sync_times(self, syncs: pl.DataFrame) -> Array:
        """A runtime call can hold a driver call, so the calls of a thread are merged first."""
        calls = Coverage(self.axis.spans(syncs))
        return sums_by(self.operator[:-1], np.diff(calls.before(pl.Series(self.edges)).to_numpy()), self.count)


def count_once(transfers: pl.DataFrame) -> pl.DataFrame:
    """Keep the ranges that between them hold each byte once.

    A `pread` is split into tasks, whose `read`s repeat its bytes. Where a process's `pread`s have no size, those
    `read`s are all there is.
    """
    pooled, sized, side = pl.col("pooled"), pl.col("bytes").is_not_null(), ["process", "write"]
    sized_pools, any_sized = (pooled & sized).any().over(side), sized.any().over(side)
    keep = pl.when(pooled).then(sized | ~any_sized | sized_pools)
    return transfers.filter(keep.otherwise(~pl.col("nested") | (sized & ~sized_pools)))


def find_transfers(ranges: pl.DataFrame, owners: Owners, rules: Rules) -> pl.DataFrame:
    """kvikio's reads and writes, each with its row in `ranges`, its operator, scan and file."""
    kvikio = ranges.filter(pl.col("domain") == rules.kvikio_domain)
    parts = pl.col("label").str.extract_groups(TRANSFER_LABEL).alias("parts")
    meanings = kvikio.select(pl.col("label").unique()).with_columns(parts).unnest("parts").drop_nulls()
    found = kvikio.join(meanings, on="label", maintain_order="left").with_columns(pooled=pl.col("pooled") == "p")
    around = on_thread(ranges, (pl.col("domain") == rules.kvikio_domain) & (pl.col("label") == TASK_LABEL)).copy()
    around[found.filter("pooled", pl.col("payload").is_not_null())["row"].to_numpy()] = True
    stretch = owners.stretches(found, "start")
    transfers = owners.link(found, stretch).with_columns(
        bytes="payload",
        write=pl.col("verb") == "write",
        transport=pl.col("handle").replace_strict(TRANSPORTS, return_dtype=pl.String),
        nested=pl.Series(owners.axis.innermost(around, owners.axis.start[found["row"].to_numpy()]) >= 0),
        scan_row=row_numbers(owners.scan[stretch]),
        file_row=row_numbers(owners.file[stretch]),
    )
    return count_once(transfers)


CUDA_SUMS = keys_of("sync_time_ns kernel_count copy_time_ns")


def migration_owners(copies: pl.DataFrame, kernels: pl.DataFrame, ranges: pl.DataFrame) -> pl.Series:
    """Each copy's operator. A migration has no launch, so it takes that of the kernels running, if they agree."""
    owners, migrations = copies["operator_row"], copies.with_row_index().filter(pl.col("reason").is_not_null())
    for (process,), own in migrations.group_by("process"):
        running = kernels.select("process", "start", "end", "operator_row").filter(process=process)
        pairs = overlaps(own.with_columns(end=pl.col("start") + 1), running)
        rows = running["operator_row"].gather(pairs["right"])
        pairs = pairs.with_columns(rows, label=ranges["label"].gather(rows))
        agreed = pairs.group_by("left").agg(pl.min("operator_row"), pl.n_unique("label")).filter(label=1)
        owners = owners.clone().scatter(own["index"].gather(agreed["left"]), agreed["operator_row"])
    return owners


def with_sums(ranges: pl.DataFrame, tables: Frames, owners: Owners, stretches: Arrays) -> pl.DataFrame:
    """The ranges, each with what it owns."""
    count, took, copies = len(ranges), durations(tables["kernels"]), tables["copies"]
    kernel_owners = owners.operator[stretches["kernels"]]
    copying = durations(copies) * (copies["direction"] != "memset").fill_null(True).to_numpy()
    return ranges.with_columns(
        device_time_ns=sums_by(kernel_owners, took, count),
        scan_device_ns=sums_by(owners.scan[stretches["kernels"]], took, count),
        kernel_count=sums_by(kernel_owners, 1, count),
        copy_time_ns=sums_by(copies["operator_row"].cast(pl.Int64).fill_null(-1).to_numpy(), copying, count),
        sync_time_ns=owners.sync_times(tables["syncs"]),
        self_time_ns=pl.when("crossed").then(pl.col("end") - pl.col("start")).otherwise(pl.Series(owners.self_times())),
    )


def cut_at_windows(ranges: pl.DataFrame) -> pl.DataFrame:
    """An operator that was left open in a window ends where its process's next window starts, as a window does."""
    ends, starts = ranges["end"].clone(), ranges.filter(role="window").select("process", "start").sort("start")
    for (process,), own in ranges.filter("unclosed", role="operator").group_by("process"):
        edges = starts.filter(process=process)["start"]
        following = edges.search_sorted(own["start"], side="right")
        between = (following > 0) & (following < len(edges))
        ends.scatter(own["row"].filter(between), edges.gather(following.filter(between)))
    return ranges.with_columns(ends)


def attribute(recorded: Frames, facts: Facts, rules: Rules) -> Frames:
    """Link one report's events to its ranges, and make the kinds that are derived from them."""
    ranges = recorded["ranges"].drop("row", strict=False).with_row_index("row")
    role = pl.when(pl.col("query").is_null()).then(role_of(rules)).otherwise(pl.lit("window"))
    ranges = cut_at_windows(with_windows(ranges, rules).with_columns(role=role))
    owners, count = Owners(ranges, rules), len(ranges)
    stretches = {kind.name: owners.stretches(recorded[kind.name], kind.anchor) for kind in FIRST_READ if kind.anchor}
    tables = recorded | {name: owners.link(recorded[name], found) for name, found in stretches.items()}
    tables["copies"] = tables["copies"].with_columns(migration_owners(tables["copies"], tables["kernels"], ranges))
    tables["reads"] = find_transfers(ranges, owners, rules)
    is_task = (pl.col("domain") == rules.kvikio_domain) & (pl.col("label") == TASK_LABEL)
    is_io = is_task | pl.Series(sums_by(tables["reads"]["row"].to_numpy(), 1, count) > 0)
    is_call = pl.Series(sums_by(owners.call, 1, count) > 0)
    files = row_numbers(owners.file[owners.stretches(ranges, "start")])
    ranges = with_sums(ranges, tables, owners, stretches).with_columns(
        role=pl.coalesce("role", pl.when(is_io).then(pl.lit("io")).when(is_call).then(pl.lit("call"))),
        file_row=pl.when(is_scan(rules), ~pl.col("crossed")).then(files),
    )
    ranges = ranges if facts.has_cuda else ranges.with_columns(**dict.fromkeys(CUDA_SUMS))
    phase = (pl.col("domain") == OPERATOR_DOMAIN) & pl.col("label").is_in(DEFAULT_EXCLUDE)
    tables["ranges"] = ranges
    tables["windows"] = ranges.filter((pl.col("role") == "window") | pl.col("unclosed") | phase)
    tables["domain_ranges"] = ranges.filter(domain=rules.domain).sort("start", maintain_order=True)
    return {name: KINDS[name].conform(frame) for name, frame in tables.items()}


# ---- Windows, and what the operators in them add up to


def in_windows(windows: pl.DataFrame | pl.Series) -> pl.Expr:
    """Whether a row's `window` is one of these."""
    return pl.col("window").is_in(pl.DataFrame(windows)["window"].to_list())


def among(frame: Frame, windows: pl.DataFrame | pl.Series) -> Frame:
    return frame.filter(in_windows(windows))


class Windows:
    """A run's windows. Without any, the whole capture is the one window, with no query and no iteration.

    `occurrences` has each process's own. `distinct` has each once, as long as its longest occurrence, the lowest query
    and iteration first; a `window` anywhere is a row of it.
    """

    def __init__(self, table: pl.DataFrame, bounds: tuple[int, int], last_event: int) -> None:
        found = table.filter(role="window").sort("start")
        # One that was left open lasts until the next, or else the run's last event: workers outlive a killed client.
        following = pl.col("start").shift(-1)
        cut = pl.when(following > pl.col("start")).then(following).backward_fill().over("process").fill_null(last_event)
        found = found.with_columns(query_column(found["query"]), end=pl.when("unclosed").then(cut).otherwise("end"))
        self.occurrences = found.sort(WINDOW, maintain_order=True).with_columns(
            window=pl.struct(WINDOW).rle_id(), duration_ns=pl.col("end") - pl.col("start")
        )
        found = self.occurrences.select("window", *WINDOW, "start", "end", "duration_ns", "unclosed")
        if not len(found):
            found = pl.DataFrame([(0, None, None, *bounds, bounds[1] - bounds[0], False)], found.schema, orient="row")
        found = found.with_columns(pl.col("unclosed").any().over("window"))
        longest_first = found.sort("duration_ns", descending=True, maintain_order=True)
        self.distinct = longest_first.unique("window", keep="first").sort("window")

    def __bool__(self) -> bool:
        return len(self.occurrences) > 0

    @cached_property
    def overlapping(self) -> pl.Series:
        """The windows that overlap another of their process."""
        reach = pl.col("end").cum_max().shift()
        clashes = ((pl.col("start") < reach) | (pl.col("end") > pl.col("start").shift(-1))).over("process")
        return self.occurrences.sort("start").filter(clashes)["window"]

    def of(self, spans: pl.DataFrame) -> pl.Series:
        """Each span's `window`. A process that has windows uses its own, and the others use all."""
        if not self:
            return pl.repeat(0, len(spans), dtype=pl.UInt32, eager=True).alias("window")
        own, found = self.occurrences.partition_by("process", as_dict=True), unknown_rows(len(spans)).alias("window")
        spans = spans.with_columns(end=pl.max_horizontal("end", pl.col("start") + 1)).with_row_index()
        has_own = pl.col("process").is_in(self.occurrences["process"].unique().to_list())
        groups = spans.with_columns(pl.when(has_own).then("process")).group_by("process")
        for process, group in groups if len(own) > 1 else [((None,), spans)]:
            windows = own.get(process, self.occurrences)
            found.scatter(group["index"], windows["window"].gather(most_overlapped(group, windows)))
        if self.overlapping.is_empty():
            return found
        for (process, thread), windows in self.occurrences.group_by("process", "thread"):
            group = spans.filter(process=process, thread=thread)
            best = windows.select(pl.col("window", "start", "end").gather(most_overlapped(group, windows)))
            inside = (best["start"] <= group["start"]) & (group["end"] <= best["end"])
            found.scatter(group["index"].filter(inside), best["window"].filter(inside))
        return found

    def names(self) -> list[pl.Expr]:
        """The query and the iteration of a frame's `window`."""
        return [pl.lit(self.distinct[key]).gather(pl.col("window")).alias(key) for key in WINDOW]

    def locate(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Spans with their window, query and iteration."""
        return spans.with_columns(self.of(spans.select("process", "thread", "start", "end"))).with_columns(self.names())


def operators_among(domain_ranges: pl.DataFrame, windows: Windows) -> pl.DataFrame:
    found = domain_ranges.filter(role="operator")
    return windows.locate(found.with_columns(operator=operator_name(), duration_ns=pl.col("end") - pl.col("start")))


def whole_sum(key: str) -> pl.Expr:
    """A sum that is unknown if any part of it is."""
    return pl.when(pl.col(key).null_count() == 0).then(pl.sum(key))


def operator_totals(operators: pl.DataFrame, group: Sequence[str] = ("window",)) -> pl.DataFrame:
    """Each operator's times in each group, and the group's `Total`."""
    sums = {name: whole_sum(name) for name, _, _ in OPERATOR_SUMS}
    sums |= {"count": pl.len().cast(pl.Int64), "host_time_ns": pl.sum("duration_ns")}
    rows = operators.group_by(*group, "operator").agg(**sums, wall_time_ns=union_length())
    totals = operators.group_by(group).agg(**sums, wall_time_ns=pl.max("end") - pl.min("start"))
    return pl.concat([rows, totals.with_columns(operator=pl.lit(TOTAL)).select(rows.columns)])


def tables_to_cache(recorded: Frames, facts: Facts) -> Frames:
    """A report's tables under the default rules, with the `totals` that hold when it is read alone."""
    tables = attribute(recorded, facts, Rules())
    windows = Windows(tables["windows"], (facts.start, facts.end), facts.last_event)
    return tables | {"totals": TOTALS.conform(operator_totals(operators_among(tables["domain_ranges"], windows)))}


# ---- Across reports: one clock, one numbering of processes and GPUs, and the windows

PID_STRIDE = 100_000_000  # above every pid
GOOD_PART = 10  # what lasts less than a tenth of a window or a gap says nothing about it


class Report:
    """One report of a run: what to add to its times and row numbers, and what its processes and GPUs become."""

    def __init__(self, capture: Capture, rules: Rules) -> None:
        self.capture, self.facts, self.rules = capture, capture.facts, rules
        self.name = decoded(os.fsencode(capture.source.name))
        self.offsets = dict.fromkeys(("time", "ranges row", "names row"), 0)  # by type of field
        self.numbers: dict[str, dict[int, int]] = {"process": {}, "device": {}}
        self.later: dict[Kind, pl.LazyFrame] = {}

    @property
    def bounds(self) -> tuple[int, int]:
        return self.facts.start + self.offsets["time"], self.facts.end + self.offsets["time"]

    @cached_property
    def reattributed(self) -> Frames:
        recorded = {kind.name: self.capture.table(kind.name).collect() for kind in FIRST_READ if kind.sources}
        return attribute(recorded, self.facts, self.rules)

    def on_demand(self, kind: Kind) -> pl.LazyFrame:
        def linked(events: pl.DataFrame, ranges: pl.LazyFrame, rules: Rules) -> pl.DataFrame:
            owners = Owners(ranges.collect(), rules) if kind.anchor else None
            return owners.link(events, owners.stretches(events, kind.anchor)) if owners and kind.anchor else events

        def read() -> pl.DataFrame:
            return linked(self.capture.read_on_demand(kind), self.capture.table("ranges"), Rules())

        if not self.facts.source_rows[kind.name]:
            return kind.empty().lazy()
        cached = self.capture.remembered(kind, "", read)
        return cached if self.rules == Rules() else linked(cached.collect(), self.own(RANGES), self.rules).lazy()

    def own(self, kind: Kind) -> pl.LazyFrame:
        """A table in the report's own times and numbers."""
        if not kind.on_demand:
            return self.capture.table(kind.name) if self.rules == Rules() else self.reattributed[kind.name].lazy()
        if kind not in self.later:
            self.later[kind] = self.on_demand(kind)
        return self.later[kind]

    def table(self, kind: Kind) -> pl.LazyFrame:
        """A table in the run's times and numbers."""
        return self.own(kind).with_columns(
            *(pl.col(key) + offset for type, offset in self.offsets.items() if offset for key in kind.having(type)),
            *(renumbered(key, numbers) for type, numbers in self.numbers.items() for key in kind.having(type)),
        )


def renumbered(key: str, numbers: Mapping[int, int]) -> pl.Expr:
    offsets = {new - old for old, new in numbers.items()}
    if len(offsets) <= 1:
        return pl.col(key).cast(pl.Int64) + min(offsets, default=0)
    return pl.col(key).replace_strict(numbers, default=pl.col(key), return_dtype=pl.Int64)


def number_apart(reports: Sequence[Report]) -> list[Note]:
    """Give each process and each GPU of a run its own number: the recorded one, unless that is taken."""
    notes, pids = [], set()
    gpus: dict[object, int] = {}
    spare = itertools.count(max((gpu for report in reports for gpu, _, _ in report.facts.gpus), default=0) + 1)
    for report in reports:
        for process in dict.fromkeys([*dict(report.facts.processes), *(use[0] for use in report.facts.cuda)]):
            free = next(number for number in itertools.count(pid_of(process), PID_STRIDE) if number not in pids)
            pids.add(report.numbers["process"].setdefault(process, free))
        for gpu, _, uuid in report.facts.gpus:
            identity = uuid or (report.capture.source, gpu)
            if identity not in gpus:
                gpus[identity] = next(spare) if gpu in gpus.values() else gpu
            report.numbers["device"][gpu] = gpus[identity]
    if max(pids, default=0) >= PID_STRIDE:
        notes.append(f"Some processes share a pid, so {PID_STRIDE:,} was added to each repeat.")
    if any(old != new for report in reports for old, new in report.numbers["device"].items()):
        notes.append("GPUs of different reports share a number, so later ones were renumbered; `info` lists them.")
    return notes


def align(reports: Sequence[Report]) -> list[Note]:
    """Put the reports on the clock of the earliest, and their rows one after another."""
    earliest = min((report.facts.utc_ns for report in reports if report.facts.utc_ns is not None), default=0)
    for report in reports:
        report.offsets["time"] = 0 if report.facts.utc_ns is None else report.facts.utc_ns - earliest
    for before, report in itertools.pairwise(reports):
        report.offsets["ranges row"] = before.offsets["ranges row"] + before.facts.counts["ranges"]
        report.offsets["names row"] = before.offsets["names row"] + len(before.capture.table("names").collect())
    one = "They are read as one run; for two runs, use `compare`."
    unknown = [report.name for report in reports if report.facts.utc_ns is None]
    if len(reports) > 1 and unknown:
        return [f"No UTC start is recorded in {listed(unknown, 3)}, so the reports are taken to start together. {one}"]
    spans = sorted(report.bounds for report in reports)
    if any(start > max(end for _, end in spans[:at]) for at, (start, _) in enumerate(spans) if at):
        return [f"Some of these reports do not overlap in time. {one}"]
    return []


def without_repeats(captures: Sequence[Capture]) -> tuple[list[Capture], list[str]]:
    """Each recording once, and a note for each copy of it, or part of it, that is left out."""
    seen: dict[object, Capture] = {}
    kept, notes = set(), []
    for capture in sorted(captures, key=lambda capture: bool(capture.facts.partial)):
        session, part = capture.facts.session, capture.facts.partial
        whole = seen.get(session) if session and part else None
        first = whole or seen.setdefault(
            (session or capture.source, part, str(list(map(list, capture.facts.processes)))), capture
        )
        if first is capture:
            kept.add(capture)
            seen |= {} if part else {session: capture}
        else:
            notes.append(f"{capture.source} is of the same recording as {first.source}, which counts once.")
    return [capture for capture in captures if capture in kept], notes


def with_window_domains(captures: Sequence[Capture], rules: Rules, *, borrow: bool) -> Rules:
    """Where a domain has no windows, `--window` is sought in the others, and a question may borrow cudf-polars'."""
    if not rules.window and (not borrow or rules.domain == OPERATOR_DOMAIN):
        return rules
    everywhere = tuple(sorted({domain for capture in captures for domain in capture.facts.domains}))
    choices = (rules, rules._replace(window_domains=everywhere if rules.window else (OPERATOR_DOMAIN,)))
    found = (c for c in choices if any(len(windows_in(capture.table("ranges"), c)) for capture in captures))
    return next(found, rules)


class Trace:
    """A run: one or more reports on one clock, with every event attributed. Tables are read when first used."""

    def __init__(self, captures: Sequence[Capture], rules: Rules) -> None:
        captures, self.notes = without_repeats(captures)
        self.rules, self.reports = rules, [Report(capture, rules) for capture in captures]
        self.facts = [report.facts for report in self.reports]
        self.notes += align(self.reports) + number_apart(self.reports)
        self.name = self.reports[0].name if len(captures) == 1 else f"this run of {len(captures)} reports"
        self.bounds = min(m.bounds[0] for m in self.reports), max(m.bounds[1] for m in self.reports)
        gpus = {m.numbers["device"][gpu]: name for m in self.reports for gpu, name, _ in m.facts.gpus}
        self.gpus = dict(sorted(gpus.items()))
        self.processes = [m.numbers["process"][process] for m in self.reports for process, _ in m.facts.processes]
        self.cuda = {
            (number := m.numbers["process"][process]): CudaUse(
                number, last + m.offsets["time"], [m.numbers["device"][gpu] for gpu in devices], lost
            )
            for m in self.reports
            for process, last, devices, lost in m.facts.cuda
        }
        self.has_cuda = any(facts.has_cuda for facts in self.facts)
        self.kernel_ns = sum(facts.kernel_ns for facts in self.facts)
        self.domains: Counter[str] = Counter()
        for facts in self.facts:
            self.domains.update(facts.domains)
        self.event_windows: dict[Kind, pl.Series] = {}
        self.derived_tables: dict[Kind, pl.DataFrame] = {}
        self.selections: dict[object, pl.DataFrame] = {}
        self.held: dict[Kind, pl.LazyFrame] = {}
        self.busy_times: dict[tuple[int, ...], Coverage] = {}

    def table(self, kind: Kind) -> pl.LazyFrame:
        return self.held[kind] if kind in self.held else pl.concat([report.table(kind) for report in self.reports])

    def hold(self, *kinds: Kind) -> None:
        """Keep some tables decoded, for many questions in a row."""
        self.held |= {kind: self.table(kind).collect().lazy() for kind in kinds}

    def remembered(self, kind: Kind, make: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """A costly table that is derived from the whole run. It is cached with the first report."""
        if kind not in self.derived_tables:
            depends = json.dumps([self.rules, [report.capture.origin for report in self.reports]])
            self.derived_tables[kind] = self.reports[0].capture.remembered(kind, depends, make).collect()
        return self.derived_tables[kind]

    @cached_property
    def failures(self) -> list[tuple[Query, int | None]]:
        """Each query and iteration that the runner said failed, with None for all iterations.

        The runner names its own windows. Those of `--window` fail with any of them that they overlap.
        """
        said = list(dict.fromkeys((as_query(q), i) for facts in self.facts for q, i in facts.failures))
        if not (said and self.rules.window):
            return said
        runner = Trace([report.capture for report in self.reports], Rules())
        theirs, own = among(runner.windows.occurrences, runner.select(Selection()).filter("failed")), self.windows
        pairs = overlaps(theirs, own.occurrences)
        matched, failed = (
            [(as_query(query), iteration) for query, iteration in windows[rows].select(WINDOW).rows()]
            for windows, rows in ((theirs, pairs["left"]), (own.occurrences, pairs["right"]))
        )
        return list(dict.fromkeys([*failed, *(name for name in said if name not in matched)]))

    def add_failures(self, failures: Iterable[tuple[Query, int | None]]) -> None:
        self.failures, self.selections = list(dict.fromkeys([*self.failures, *failures])), {}

    def recorded(self, kind: Kind) -> bool:
        return any(facts.source_rows[kind.name] for facts in self.facts)

    def obstacle(self, kind: Kind) -> str | None:
        """Why a kind that is read on demand cannot be, for a result that can do without it."""
        try:
            self.table(kind)
        except CprError as error:
            return str(error)
        return None

    def devices_of(self, process: int) -> tuple[int, ...]:
        """The GPUs that a process gave work to, or all of the run's if it gave none."""
        return tuple(self.cuda[process].devices if process in self.cuda else ()) or tuple(self.gpus)

    def busy(self, devices: tuple[int, ...]) -> Coverage:
        """When any of some GPUs had work."""
        if devices not in self.busy_times:
            own = pl.col("device").is_in(devices) if len(devices) < len(self.gpus) else pl.lit(True)
            kernels, copies = (self.table(kind).filter(own).select("start", "end") for kind in (KERNELS, COPIES))
            self.busy_times[devices] = Coverage(pl.concat([kernels, copies]).collect())
        return self.busy_times[devices]

    @cached_property
    def landmarks(self) -> pl.DataFrame:
        return self.table(WINDOWS).collect()

    @cached_property
    def windows(self) -> Windows:
        last_event = max(report.facts.last_event + report.offsets["time"] for report in self.reports)
        return Windows(self.landmarks, self.bounds, last_event)

    @cached_property
    def domain_ranges(self) -> pl.DataFrame:
        return by_start(self.table(DOMAIN_RANGES).collect())

    @cached_property
    def operators(self) -> pl.DataFrame:
        return operators_among(self.domain_ranges, self.windows)

    @cached_property
    def working(self) -> pl.DataFrame:
        """The operators that only a rank runs, and only for the GPU: a client plans and reads metadata too."""
        return self.operators.filter(~pl.col("label").is_in([*METADATA_LABELS, *DEFAULT_EXCLUDE]))

    @cached_property
    def totals(self) -> pl.DataFrame:
        """The `operator_totals`. One report's windows can hold another's operators, so several are summed anew."""
        alone = len(self.reports) == 1 and self.rules == Rules()
        rows = self.table(TOTALS).collect() if alone else operator_totals(self.operators)
        return rows.with_columns(self.windows.names())

    @cached_property
    def scans(self) -> pl.DataFrame:
        return self.windows.locate(self.domain_ranges.filter(is_scan(self.rules)))

    @cached_property
    def transfers(self) -> pl.DataFrame:
        return self.windows.locate(self.table(READS).collect())

    @cached_property
    def names(self) -> pl.DataFrame:
        return self.table(NAMES).collect()

    def labelled(self, labels: Sequence[str]) -> pl.DataFrame:
        return self.domain_ranges.filter(pl.col("label").is_in(labels))

    def by_range(self, ranges: pl.DataFrame, value: pl.Expr) -> pl.Series:
        """A value of some ranges, at their rows. Text becomes small integers, since millions of events may take it."""
        places = unknown_rows(sum(facts.counts["ranges"] for facts in self.facts))
        values = ranges.select(value).cast({pl.String: pl.Categorical}).to_series()
        return values.gather(places.scatter(ranges["row"], pl.int_range(len(ranges), eager=True)))

    def pointed_to(self, key: str) -> pl.Expr:
        """The `operator`, `call` or `file` that an event's row of that name points to."""
        if key == "operator":
            values = self.by_range(self.operators, pl.col("operator"))
        elif key == "call":
            calls = self.table(RANGES).filter(pl.col("role").is_in(["call", "io"])).select("row", "label").collect()
            values = self.by_range(calls, pl.col("label"))
        else:
            paths = pl.col("label").str.extract(FILE_LABEL)
            values = self.by_range(self.domain_ranges.filter(is_file_label(self.rules)), paths)
        return pl.lit(values).gather(pl.col(f"{key}_row")).alias(key)

    def windows_of(self, kind: Kind) -> pl.Series:
        """Each event's window: its operator's, or else that of its anchor. A kind with no anchor goes by its span."""
        frame = self.table(kind)
        if kind.anchor is None:
            return self.windows.of(frame.select("process", "thread", "start", "end").collect())
        owners = frame.select("operator_row").collect().to_series()
        loose = frame.filter(pl.col("operator_row").is_null())
        instants = loose.select("process", "thread", start=kind.anchor, end=kind.anchor).collect()
        rows = self.by_range(self.operators, pl.col("window")).gather(owners)
        return rows.scatter(owners.is_null().arg_true(), self.windows.of(instants)).alias("window")

    def selected_rows(self, kind: Kind, columns: Sequence[str], selection: Selection | None) -> pl.LazyFrame:
        frame = self.table(kind)
        if (selection and selection.filtered) or {"window", *WINDOW} & set(columns):
            if kind not in self.event_windows:
                self.event_windows[kind] = self.windows_of(kind)
            frame = pl.concat([frame, self.event_windows[kind].to_frame().lazy()], how="horizontal")
        return self.keep(frame, selection) if selection else frame

    def events(self, kind: Kind, columns: Sequence[str], selection: Selection | None = None) -> pl.LazyFrame:
        """Some columns of the selected events of a kind: its own fields, or the output keys that follow from them."""
        return self.selected_rows(kind, columns, selection).select(self.columns(columns))

    def batches(self, kind: Kind, columns: Sequence[str], selection: Selection | None = None) -> Iterator[pl.DataFrame]:
        """The `events` a part at a time, for work that keeps only some of their columns. A selection is one part."""
        rows, wanted = self.selected_rows(kind, columns, selection), self.columns(columns)
        count = self.table(kind).select(pl.len()).collect().item() or 1
        size = count if selection and selection.filtered else 4 * SLICE_ROWS
        return (rows.slice(at, size).select(wanted).collect() for at in range(0, count, size))

    def columns(self, keys: Iterable[str]) -> list[pl.Expr]:
        return [self.derived(key).alias(key) for key in dict.fromkeys(keys)]

    def derived(self, key: str) -> pl.Expr:
        if key in ("operator", "call", "file"):
            return self.pointed_to(key)
        if key in ("kernel", "full_name"):
            return pl.lit(self.names[key]).gather(pl.col("name_row"))
        if key in WINDOW:
            return self.windows.names()[WINDOW.index(key)]
        return {
            "start_ns": pl.col("start"),
            "end_ns": pl.col("end"),
            "duration_ns": pl.col("end") - pl.col("start"),
            "launch_ns": pl.when(pl.col("thread").is_not_null()).then("launch"),
        }.get(key, pl.col(key))

    def select(self, selection: Selection) -> pl.DataFrame:
        """The selected windows, and what each is fit for.

        One that `failed` or was cut short is not `sound`. A sound one after the warm-up is `warm`. The `sample`s are
        the warm ones, or the sound ones of a query that has no warm one.
        """
        if (key := (selection.query, selection.iteration, selection.warm, selection.warmup)) not in self.selections:
            self.selections[key] = self.selected(selection)
        return self.selections[key]

    def selected(self, selection: Selection) -> pl.DataFrame:
        found, failures, sound = self.windows.distinct, set(self.failures), pl.col("sound")
        names = [(as_query(query), iteration) for query, iteration in found.select(WINDOW).rows()]
        failed = pl.Series([name in failures or (name[0], None) in failures for name in names])
        found = found.with_columns(failed=failed, turn=pl.int_range(pl.len()).over("query"))
        found = found.with_columns(sound=~pl.col("unclosed") & ~pl.col("failed"))
        found = found.with_columns(warm=sound & (pl.col("turn") >= selection.warmup))
        sample = (pl.col("warm") | (sound & ~pl.col("warm").any())).over("query")
        found = found.filter(sample) if selection.warm else found
        for key, terms in zip(WINDOW, (selection.query, selection.iteration), strict=True):
            if terms:
                found = found.filter(pl.col(key).is_in(picked(terms, self.windows.distinct[key].drop_nulls())))
        return found.with_columns(sample=sample)

    def keep(self, frame: Frame, selection: Selection) -> Frame:
        """The rows in the selected windows."""
        return among(frame, self.select(selection)) if selection.filtered else frame

    def sizes_known(self, *, write: bool = False) -> bool:
        """Whether no bytes means that none moved. Otherwise kvikio was not recorded, or gave no sizes."""
        sizes = self.transfers.filter(write=write)["bytes"]
        return bool(self.domains.get(self.rules.kvikio_domain)) and (not len(sizes) or sizes.null_count() < len(sizes))

    def check(self, selection: Selection) -> None:
        """Refuse a selection that matches nothing, and say what there is."""
        if self.rules.window and not self.windows:
            raise CprError(f"no range in {self.name} matches --window '{self.rules.window}'; see its labels with `sql`")
        if (selection.query or selection.iteration) and not self.windows:
            raise CprError(f"{self.name} has no `Query N - Iteration M` ranges; drop the filter, or use --window")
        if selection.filtered and not len(self.select(selection)):
            asked = [f"{key} {','.join(getattr(selection, key))}" for key in WINDOW if getattr(selection, key)]
            of_query = self.select(selection._replace(iteration=()))
            others = self.select(selection._replace(query=(), iteration=()))
            key, rows = ("iteration", of_query) if len(of_query) else ("query", others)
            if not len(rows):
                raise CprError(f"every window of {self.name} failed or was cut short; drop --warm")
            lacking = " ".join([*(["warm"] if selection.warm else []), *(asked or ["window"])])
            raise CprError(f"{self.name} has no {lacking}; choose --{key} from {listed(rows[key].unique().sort(), 30)}")

    @cached_property
    def unrecorded(self) -> pl.DataFrame:
        """Each `window` and `process` whose GPU no report was recording for a good part of that window.

        That is a worker or a rank whose report began late or ended early. A report that never overlaps the one with
        the window is a recording of its own, as when each query has one.
        """
        windows = self.windows.occurrences.select("window", "process", "start", "end", "duration_ns")
        found = [windows.select("window", "process").clear()]
        if not self.windows or not all(facts.session and not facts.partial for facts in self.facts):
            return found[0]  # without a clock, a report's bounds are only those of its events
        spans = {process: report.bounds for report in self.reports for process in report.numbers["process"].values()}
        first, last = windows.select(pl.min("start"), pl.max("end")).row(0)
        for process, device in ((use.process, device) for use in self.cuda.values() for device in use.devices):
            start, end = spans[process]
            if first < start or end < last:
                users = [spans[use.process] for use in self.cuda.values() if device in use.devices]
                recordings = pl.DataFrame(users, ["start", "end"], orient="row")
                missed = windows["duration_ns"] - Coverage(recordings).within(windows)
                together = [other for other, (began, ended) in spans.items() if began < end and start < ended]
                lost = windows.filter(GOOD_PART * missed > pl.col("duration_ns"), pl.col("process").is_in(together))
                lost = lost.filter(~in_windows(windows.filter(process=process)))
                found.append(lost.select("window", process=pl.lit(process, pl.Int64)))
        return pl.concat(found).unique().sort("window", "process")

    @cached_property
    def blind(self) -> pl.DataFrame:
        """Each `window` and `process` whose GPU work may be missing, so that its GPU is unknown there and not idle.

        That is one that went `unrecorded`, one with launches and no kernels, and one that runs operators without CUDA
        records: none at all while others have some, or none from some window on.
        """
        windows, keys = self.windows.distinct, ["window", "process"]
        last = {process: self.cuda[process].last if process in self.cuda else -FOREVER for process in self.processes}
        lost = pl.DataFrame({"process": [use.process for use in self.cuda.values() if use.lost_kernels]})
        found = pl.concat([self.unrecorded, windows.select("window").join(lost.cast(pl.Int64), how="cross")])
        if self.cuda and min(last.values(), default=FOREVER) < windows["start"].top_k(1).item():
            working = self.working.drop_nulls("window")
            stopped = pl.col("process").replace_strict(last, return_dtype=pl.Int64)
            in_later_window = (pl.lit(windows["start"]).gather(pl.col("window")) > stopped).alias("later")
            working = working.with_columns(in_later_window, after=pl.col("start") > stopped)
            unseen = working.filter(pl.col("later") | (pl.col("after") & pl.col("later").any().over("process")))
            found = pl.concat([found, unseen.select(keys)])
        return found.unique().sort(keys)

    @cached_property
    def on_cpu(self) -> pl.Series:
        """The windows in which Polars ran the query itself: it was translated, and never executed on the GPU."""
        phases = self.landmarks.filter(pl.col("label").is_in(DEFAULT_EXCLUDE), domain=OPERATOR_DOMAIN)
        if phases.is_empty():
            return unknown_rows(0).alias("window")
        phases = self.windows.locate(phases).drop_nulls("window")
        executed = phases.filter(label=EXECUTION_LABEL)["window"]
        others = executed if len(executed) else self.working["window"].drop_nulls()
        sound = self.select(Selection()).filter("sound")
        return sound.filter(in_windows(phases), ~in_windows(others))["window"]


def likeliest_domain(captures: Sequence[Capture]) -> str:
    """Where another program's operators are: in libcudf's domain, or else the busiest that is no library's."""
    counts = sum((Counter(capture.facts.domains) for capture in captures), Counter[str]())
    libraries = rf"(?i){KVIKIO_DOMAIN}|{SHUFFLE_DOMAIN}|{GIL_DOMAIN}|CCCL|CUB|Thrust|MPI|NCCL|UCX|cu(BLAS|DNN|File).*"
    own = [name for name, _ in counts.most_common() if not re.fullmatch(libraries, name)]
    return next(name for name in (OPERATOR_DOMAIN, "libcudf", *own, "") if counts[name] or not name) or OPERATOR_DOMAIN


def open_trace(
    paths: Sequence[Path], rules: Rules, storage: Storage, *, borrow: bool = False, guess: bool = False
) -> Trace:
    if storage.sqlite and len(paths) > 1:
        raise UsageError("--sqlite names one export, and there are several reports; give their exports instead")
    captures = all_at_once(lambda path: Capture(path.resolve(), storage, tables_to_cache), paths)
    rules = rules._replace(domain=likeliest_domain(captures)) if guess else rules
    return Trace(captures, with_window_domains(captures, rules, borrow=borrow))


def many_runs(trace: Trace) -> bool:
    """Whether the reports are plainly runs of their own: they have the same windows, and were not made together."""
    if len(trace.reports) < 2 or not trace.windows:
        return False
    marking = set(trace.windows.occurrences.filter(pl.len().over("window") > 1)["process"].unique())
    own = [report for report in trace.reports if marking & set(report.numbers["process"].values())]
    if all(report.facts.utc_ns is not None for report in own):
        return any(later[0] > earlier[1] for earlier, later in itertools.pairwise(sorted(m.bounds for m in own)))
    return len(own) > 1 and max(marking) >= PID_STRIDE  # with no clock to tell, they have even the same pids


def unmatched_exclusions(trace: Trace) -> list[Note]:
    if not trace.rules.exclude:
        return []
    labels = trace.domain_ranges.filter(pl.col("role") != "window")["label"].unique()
    unmatched = [name for name in trace.rules.exclude if name not in (*labels, *DEFAULT_EXCLUDE)]
    return [f"--exclude '{name}' matches no label{nearest(name, labels)}." for name in unmatched]


def run_notes(trace: Trace) -> list[Note]:
    """What the reader of any result should know."""
    notes, rules, left_open = list(trace.notes), trace.rules, trace.landmarks.filter("unclosed").sort("start")
    if many_runs(trace):
        said = f"These {len(trace.reports)} reports look like separate runs, but are added up as one."
        notes.append(Alert(f"{said} To see how they changed, name each to `trend`, as in `trend FOLDER/*`."))
    for name, facts in ((report.name, report.facts) for report in trace.reports):
        if facts.partial:
            notes.append(f"The export of {name} was made with {facts.partial}, so it holds only part of the recording.")
        if facts.incomplete:
            notes.append(f"{name} lacks tables that nsys collected, so it reads too low; copy or export it again.")
    if rules.window and rules.window_domains:
        domains = trace.windows.occurrences["domain"].unique().sort()
        notes.append(f"--window matches nothing in '{rules.domain}', and was taken from {listed(domains)}.")
    labels = trace.windows.occurrences["label"].unique(maintain_order=True)
    if rules.window and not re.compile(rules.window).groupindex and len(labels) > 1:
        notes.append(
            f"--window takes {listed(labels, 3)} as iterations of one query; a (?P<query>...) group tells them apart."
        )
    if len(left_open):
        ranges = counted(len(left_open), "range was", "ranges were")
        labels = left_open["label"].unique(maintain_order=True)
        notes.append(f"{ranges} never closed ({listed(labels, 3)}), and cut at the next window or the last event.")
    return notes + unmatched_exclusions(trace)


# ---- The tables of `sql` and `load`


def only_copies(frame: Frame) -> Frame:
    return frame.filter(pl.col("direction").ne_missing("memset"))


def public_ranges(trace: Trace) -> pl.LazyFrame:
    """A window is its own window, and an operator its own operator."""
    ranges, is_operator = trace.table(RANGES).collect(), pl.col("role") == "operator"
    own = trace.by_range(trace.windows.occurrences, pl.col("window"))
    return ranges.lazy().with_columns(
        window=own.fill_null(trace.windows_of(RANGES)),
        operator_row=pl.when(is_operator).then("row"),
        device_time_ns=pl.when(is_operator & trace.has_cuda).then("device_time_ns"),
    )


def public_table(trace: Trace, kind: Kind, selection: Selection) -> pl.LazyFrame:
    columns = kind.public.split()
    if kind in (WINDOWS, RANGES):
        frame = trace.keep(public_ranges(trace) if kind == RANGES else trace.windows.occurrences.lazy(), selection)
        frame = frame.select(trace.columns(columns))
    else:
        frame = trace.events(kind, columns, selection)
    frame = only_copies(frame) if kind == COPIES else frame.drop_nulls("bytes") if kind == ALLOCATIONS else frame
    return frame.with_columns(
        pl.col(key).cast(pl.Int64 if dtype.is_integer() else pl.Boolean if dtype == pl.Boolean else pl.String)
        for key, dtype in frame.collect_schema().items()
    )


@contextmanager
def as_library() -> Iterator[None]:
    try:
        with pl.Config(engine_affinity=None):  # the caller may have chosen the GPU, for their own queries
            yield
    finally:
        progress()


class Tables(dict[str, "pl.DataFrame"]):
    """The attributed tables of a run, by name and as attributes. `cpr sql --help` lists them.

    The kinds that are read on demand appear when they are first asked for.
    """

    notes: Sequence[Note] = ()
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

    def __getstate__(self) -> Row:
        return {"notes": self.notes}

    def __repr__(self) -> str:
        return f"Tables({', '.join(f'{name}: {len(frame):,} rows' for name, frame in self.items())})"


def comma_separated(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def load(
    *reports: str | os.PathLike[str],
    domain: str = OPERATOR_DOMAIN,
    kvikio_domain: str = KVIKIO_DOMAIN,
    window: str | None = None,
    exclude: Sequence[str] | str | None = None,
) -> Tables:
    """Read reports, exports or folders as one run, and give the tables that `cpr sql` sees as Polars frames.

    The keywords are the flags of the same names. `cpr sql --help` lists the columns. Bad input raises `CprError`.
    """
    excluded = comma_separated(exclude) if isinstance(exclude, str) else None if exclude is None else tuple(exclude)
    notes: list[Note] = []
    storage = Storage(notes.append, frozenset(typed_path(name).resolve() for name in reports))
    with as_library():
        trace = open_trace(find_reports(reports, notes.append), Rules(domain, kvikio_domain, window, excluded), storage)
        trace.check(Selection())
        read = partial(public_table, trace, selection=Selection())
        tables = Tables({name: read(kind).collect() for name, kind in PUBLIC_KINDS.items() if not kind.on_demand})
        tables.notes, tables._read = notes + run_notes(trace), read
    return tables


# ==== Analyses ========================================================================================================

# ---- Grouping and summing


def grouped(frame: Frame, keys: Sequence[str], **totals: pl.Expr) -> Frame:
    """Totals by some keys, sorted by them with null last. With no keys there is one row."""
    return frame.group_by(keys).agg(**totals).sort(keys, nulls_last=True) if keys else frame.select(**totals)


def attach(frame: pl.DataFrame, other: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """A left join in which null is a key like any other."""
    return frame.join(other, on=keys, how="left", nulls_equal=True, maintain_order="left")


def ranked(frame: pl.DataFrame, key: str) -> pl.DataFrame:
    return frame.sort(key, descending=True, nulls_last=True, maintain_order=True)


def percent(part: str | pl.Expr, whole: pl.Expr) -> pl.Expr:
    return pl.when(whole > 0).then((pl.col(part) if isinstance(part, str) else part) / whole * 100.0).otherwise(0.0)


def rounded(value: pl.Expr) -> pl.Expr:
    return value.round().cast(pl.Int64)


def named(frame: pl.DataFrame, globs: str, *keys: str) -> pl.DataFrame:
    """The rows in which any of some columns matches the globs."""
    return frame.filter(pl.any_horizontal(pl.col(key).is_in(matching(frame[key].unique(), globs)) for key in keys))


RATIOS: dict[str, Callable[..., pl.Expr]] = {
    "share": lambda part: percent(part, pl.sum(part)),
    "mean": lambda total, count: rounded(pl.col(total) / pl.col(count)),
    "rate": lambda amount, time: pl.when(pl.col(time) > 0).then(pl.col(amount) / pl.col(time) * 1e9),
}
AGGREGATES: dict[str, Callable[..., pl.Expr]] = {
    "count": lambda: pl.len().cast(pl.Int64),
    "sum": whole_sum,
    "known": lambda key: pl.when((pl.len() == 0) | (pl.col(key).count() > 0)).then(pl.sum(key)),
    "max": lambda key: pl.max(key),
    "union": union_length,
}


def with_ratios(rows: pl.DataFrame, measures: Iterable[Measure]) -> pl.DataFrame:
    return rows.with_columns(RATIOS[rule](*of).alias(key) for key, rule, of in measures if rule in RATIOS)


def summed(events: pl.DataFrame | pl.LazyFrame, by: Sequence[str], measures: Sequence[Measure]) -> pl.DataFrame:
    """The measures of each group of events, in the order of the groups' keys."""
    totals = {key: AGGREGATES[rule](*of) for key, rule, of in measures if rule in AGGREGATES}
    rows = events.lazy().group_by(by).agg(**totals) if by else events.lazy().select(**totals)
    plain = rows.collect().cast({pl.Categorical: pl.String})
    plain = plain.sort(by, nulls_last=True) if by else plain
    return with_ratios(plain, measures).select(*by, *measure_keys(*measures))


def added_up(
    rows: pl.DataFrame, by: Sequence[str], measures: Sequence[Measure], *, apart: bool = False
) -> pl.DataFrame:
    """Rows that `summed` gave, summed again. A union is then unknown, unless the rows are `apart` in time."""
    rules = {"count": "sum", "union": "sum"}
    again = [m if m.rule in RATIOS else Measure(m.key, rules.get(m.rule, m.rule), (m.key,)) for m in measures]
    unknown = [pl.lit(None, pl.Int64).alias(m.key) for m in measures if m.rule == "union" and not apart]
    return summed(rows.with_columns(unknown), by, again)


def reaching(frame: pl.LazyFrame, windows: pl.DataFrame) -> pl.LazyFrame:
    """The intervals that reach into the stretch from the first window to the last."""
    return frame.filter(pl.col("end") >= (windows["start"].min() or 0), pl.col("start") <= (windows["end"].max() or 0))


def unknown_where(rows: pl.DataFrame, unknown: pl.DataFrame, keys: Iterable[str]) -> pl.DataFrame:
    """The rows, with null under some keys in those that match a row of `unknown`."""
    if not len(unknown):
        return rows
    doubted = attach(rows.select(unknown.columns), unknown.unique().with_columns(doubt=True), unknown.columns)["doubt"]
    return rows.with_columns(pl.when(doubted.is_null()).then(key).alias(key) for key in keys)


# ---- Means over iterations


def samples_of(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The windows that stand for a query: its warm ones, or those that `--iteration` picks."""
    return trace.select(selection).filter("sound" if selection.iteration else "sample", pl.col("duration_ns") > 0)


def whole_samples(trace: Trace, selection: Selection, *, on_gpu: bool = False) -> pl.DataFrame:
    """The samples whose operators were all recorded. With `on_gpu`, all their GPU work was too."""
    missing = trace.blind if on_gpu else trace.unrecorded
    return samples_of(trace, selection).filter(~in_windows(trace.on_cpu), ~in_windows(missing))


def per_iteration(rows: pl.DataFrame, windows: pl.DataFrame, by: Sequence[str], keys: Sequence[str]) -> pl.DataFrame:
    """The mean of some columns over each query's windows, for each of some groups."""
    sums = grouped(among(rows, windows), ["query", *by], **{key: whole_sum(key) for key in keys})
    sums = attach(sums, grouped(windows, ["query"], n=pl.len()), ["query"])
    return sums.with_columns(pl.col(keys) / pl.col("n")).drop("n")


# ---- Operators

SUMMARY_KEYS = keys_of(
    "query iteration operator count host_time_ns host_pct wall_time_ns wall_pct device_time_ns device_pct"
)
DETAIL_KEYS = ("self_time_ns", *CUDA_SUMS, "api_time_ns")
LAG = 1.5  # how much longer than the median of the others a process must work to be called lagging


def with_api_times(trace: Trace, rows: pl.DataFrame, group: Sequence[str]) -> pl.DataFrame:
    if not trace.has_cuda or trace.obstacle(CUDA_CALLS):
        return rows.with_columns(api_time_ns=pl.lit(None, pl.Int64))
    keys, measures = [*group, "operator"], [Measure("api_time_ns", "sum", ("duration_ns",))]
    times = summed(trace.events(CUDA_CALLS, [*keys, "duration_ns"]), keys, measures).drop_nulls("operator")
    totals = added_up(times.with_columns(operator=pl.lit(TOTAL)), keys, measures)
    return attach(rows, pl.concat([times, totals]), keys).with_columns(pl.col("api_time_ns").fill_null(0))


def operator_times(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """The rows of `summary`, with every detail. `by` is `process`, or nothing."""
    group = ["window", *by]
    rows = operator_totals(trace.operators, group).with_columns(trace.windows.names()) if by else trace.totals
    rows = trace.keep(rows.drop_nulls("window"), selection)
    rows = with_api_times(trace, rows, group) if selection.detail else rows.with_columns(api_time_ns=0)
    unseen = [*CUDA_SUMS, "api_time_ns", *(["device_time_ns"] if by else [])]
    rows = unknown_where(rows, trace.blind.select(group), unseen)
    if selection.total:
        sums = {
            key: whole_sum(key) for key in ("count", "host_time_ns", "wall_time_ns", "device_time_ns", *DETAIL_KEYS)
        }
        rows = grouped(rows, [*by, "operator"], **sums)
        rows = rows.with_columns(pl.lit(None, pl.Int64).alias(key) for key in ("window", *WINDOW))
    if not len(rows) and not trace.windows:
        nothing = {"operator": TOTAL} | dict.fromkeys((*WINDOW, *by, *(() if trace.has_cuda else DETAIL_KEYS[1:])))
        rows = pl.DataFrame([[nothing.get(key, 0) for key in rows.columns]], rows.schema, orient="row")
    rows = rows.sort(*group, pl.col("operator") == TOTAL, "operator")
    shares = {f"{time}_pct": pl.col(f"{time}_time_ns") for time in ("host", "wall", "device")}
    return rows.with_columns(
        pl.when(time.last().over(group).is_not_null()).then(percent(time, time.last().over(group))).alias(name)
        for name, time in shares.items()
    )


def stray_totals(trace: Trace) -> pl.DataFrame:
    """The sum of the operator ranges that miss every window, as one row. Without such ranges, no row."""
    return trace.totals.filter(pl.col("window").is_null(), operator=TOTAL)


def attributed_ns(trace: Trace) -> int:
    return int(trace.totals.filter(operator=TOTAL)["device_time_ns"].sum())


def laggards(trace: Trace, selection: Selection, at_least: float = LAG) -> pl.DataFrame:
    """Each `query` in which one `process` spends much longer in operators than the others do, and its `lag`."""
    operators = trace.keep(trace.operators.drop_nulls("window"), selection)
    walls = ranked(grouped(operators, ["query", "process"], wall=union_length()), "wall")
    lag = pl.first("wall") / pl.col("wall").slice(1).median()
    return grouped(walls, ["query"], process=pl.first("process"), lag=lag).filter(pl.col("lag") >= at_least)


# ---- Reads and writes

IO_TIMES = {"sum_host": "sum_scan_host_ns", "union_wall": "scan_union_wall_ns", "sum_device": "sum_scan_device_ns"}
IO_KEYS = ("scan_count", "total_bytes", *IO_TIMES.values(), *(f"throughput_bytes_per_ns_{key}" for key in IO_TIMES))
IO_DIMENSIONS = (*WINDOW, "process", "file", "transport", "size")
IO_BY_KEYS = measure_keys(*READ_MEASURES, *WRITE_MEASURES, SCAN_WALL, READ_RATE)


def unmeasured(trace: Trace) -> list[str]:
    """The reports that have scans, and no kvikio ranges."""
    scanning = set(trace.scans["process"].unique())
    silent = [report for report in trace.reports if not report.facts.domains.get(trace.rules.kvikio_domain)]
    return [report.name for report in silent if scanning & set(report.numbers["process"].values())]


def scanless_reads(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The reads of the windows that have no scan range, as with a native scan. No time goes with their bytes."""
    reads = trace.keep(trace.transfers.filter(write=False).drop_nulls("window"), selection)
    return reads.join(trace.scans, on="window", how="anti")


def bytes_read(trace: Trace, windows: pl.DataFrame) -> pl.Series:
    sums = summed(trace.transfers.filter(write=False), ["window"], READ_MEASURES)
    quiet = pl.col("read_count").is_null() & ~in_windows(trace.unrecorded) & trace.sizes_known()
    rows = attach(windows, sums, ["window"])
    return rows.select(bytes_read=pl.when(quiet).then(0).otherwise("bytes_read")).to_series()


def io_totals(trace: Trace, selection: Selection) -> pl.DataFrame:
    reads = trace.keep(trace.transfers.filter(write=False), selection)
    size = summed(reads, [], READ_MEASURES)["bytes_read"].item() if trace.sizes_known() else None
    scans = trace.keep(trace.scans, selection)
    host = (pl.col("end") - pl.col("start")).sum()
    times = scans.select(host=host, wall=union_length(), gpu=pl.sum("scan_device_ns")).row(0)
    timed = None if len(scanless_reads(trace, selection)) else size
    rates = [timed / time if time and timed is not None else None for time in times]
    rates[-1] = None if len(trace.blind.join(scans, on=trace.blind.columns)) else rates[-1]
    return frame_of([(len(scans), size, *times, *rates)], IO_KEYS)


def io_by(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    bits = 64 - (pl.col("bytes") - 1).bitwise_leading_zeros().cast(pl.Int64)
    size = pl.when(pl.col("bytes") > 0).then(pl.lit(2, pl.Int64).pow(bits.clip(0, 62))).otherwise("bytes")
    keys = [size.alias("size"), trace.pointed_to("file")]
    transfers = trace.keep(trace.transfers, selection).with_columns(keys)
    scans = trace.keep(trace.scans, selection).with_columns(keys[1])
    if {"transport", "size"} & set(by):  # a scan has these only through its requests
        links = transfers.select(*by, row="scan_row").unique()
        scans = trace.scans.select("row", "start", "end").join(links, on="row", maintain_order="left")
    sides = {False: READ_MEASURES, True: WRITE_MEASURES}
    parts = [summed(transfers.filter(write=write), by, measures) for write, measures in sides.items()]
    parts.append(summed(scans, by, [SCAN_WALL]))
    rows = pl.concat(part.select(by) for part in parts).unique().sort(by, nulls_last=True)
    for part in parts:
        rows = attach(rows, part, by)
    # Where no request was seen, none was made only if kvikio was recorded.
    seen = pl.coalesce("read_count", "write_count").is_not_null() | (trace.sizes_known() and not unmeasured(trace))
    for write, (count, amount) in sides.items():
        none = pl.col(count.key).is_null() & seen
        rows = rows.with_columns(
            pl.when(none).then(0).otherwise(count.key).alias(count.key),
            pl.when(none & trace.sizes_known(write=write)).then(0).otherwise(amount.key).alias(amount.key),
        )
    untimed = scanless_reads(trace, selection).with_columns(keys).select(by).unique().cast({pl.Categorical: pl.String})
    rows = unknown_where(with_ratios(rows, [READ_RATE]), untimed, [READ_RATE.key])
    return ranked(rows, "scan_wall_ns") if "file" in by else rows


# ---- Windows and queries

ITERATION_KEYS = (*WINDOW, "duration_ns", "bytes_read", "spilled_bytes", *SPLIT, "failed", "spill_ns")
QUERY_KEYS = keys_of("query iterations cold_ns median_ns min_ns max_ns bytes_read top_operator")
QUERY_KEYS += (*SPLIT, "failed", "spill_ns", "spilled_bytes")


def with_spills(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """Add each window's `spill_ns` and `spilled_bytes`, and whether some spills are `unsized`."""
    spills = trace.windows.locate(trace.table(SPILLS).collect())
    if not len(spills):
        none = pl.lit(0 if SHUFFLE_DOMAIN in trace.domains else None, pl.Int64)
        return windows.with_columns(spill_ns=none, spilled_bytes=none, unsized=False)
    sizes, spans = spills.filter("is_mark").drop_nulls("bytes"), spills.filter(is_mark=False)
    axis = ThreadAxis(spills)
    marks, outer = np.sort(axis.place(sizes, "start")), Coverage(axis.spans(spans)).pieces()
    silent = outer.filter(np.searchsorted(marks, outer["start"]) == np.searchsorted(marks, outer["end"], side="right"))
    silent = spans.filter(Coverage(silent).within(axis.spans(spans)) > 0)
    times = [Coverage(own.select("start", "end")).within(windows) for own in (spans, silent)]
    rows = attach(windows, grouped(sizes, ["window"], spilled_bytes=pl.sum("bytes")), ["window"])
    rows = rows.with_columns(pl.col("spilled_bytes").fill_null(pl.when(times[0] == 0).then(0)), spill_ns=times[0])
    return rows.with_columns(unsized=(times[1] > 0) | pl.col("spilled_bytes").is_null())


def iteration_costs(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The selected windows, with their bytes, their spills and where their wall time went."""
    windows = trace.select(selection)
    work = [reaching(trace.events(kind, ["start", "end"]), windows).collect() for kind in (KERNELS, COPIES)]
    host = [trace.labelled(labels) for labels in ([PLANNING_LABEL], METADATA_LABELS, SCAN_LABELS)]
    host.append(trace.domain_ranges.filter(role="operator"))
    rows = windows.with_columns(map(pl.Series.alias, split_by_priority(windows, work + host), SPLIT))
    unseen = in_windows(trace.blind) | (not trace.has_cuda)
    rows = rows.with_columns(pl.when(~unseen | (pl.col(key) > 0)).then(key) for key in SPLIT[:2])
    return with_spills(trace, rows.with_columns(bytes_read(trace, rows), pl.col("failed").cast(pl.Int64)))


def query_costs(trace: Trace, selection: Selection, windows: pl.DataFrame) -> pl.DataFrame:
    """What `iteration_costs` gave, by query. One that failed before its first window has a row too."""
    took = pl.col("duration_ns").filter("sample")
    parts = {key: pl.col(key).filter("sample") for key in (*SPLIT, "bytes_read", "spill_ns", "spilled_bytes")}
    totals: dict[str, pl.Expr] = {key: pl.when(part.null_count() == 0).then(part.mean()) for key, part in parts.items()}
    totals |= {"median_ns": took.median(), "min_ns": took.min(), "max_ns": took.max()}
    totals |= {"iterations": pl.len().cast(pl.Int64), "failed": pl.sum("failed")}
    totals |= {"cold_ns": pl.col("duration_ns").filter("sound", turn=0).first()}
    rows = grouped(windows, ["query"], **totals).with_columns(rounded(pl.col(pl.Float64)))
    operators = among(trace.totals.filter(pl.col("operator") != TOTAL), windows.filter("sample"))
    hosts = ranked(grouped(operators, ["query", "operator"], host=pl.sum("host_time_ns")), "host")
    rows = attach(rows, hosts.unique("query", keep="first").select("query", top_operator="operator"), ["query"])
    recorded = set(map(as_query, trace.windows.distinct["query"]))
    unrun = Counter(query for query, _ in failures_in(trace, selection) if query not in recorded)
    found = rows.to_dicts() + [{"query": query, "iterations": 0, "failed": count} for query, count in unrun.items()]
    return frame_of([map(row.get, QUERY_KEYS) for row in found], QUERY_KEYS).sort("query")


def failures_in(trace: Trace, selection: Selection) -> list[tuple[Query, int | None]]:
    return [
        (query, iteration)
        for query, iteration in trace.failures
        if picked(selection.query, [query]) and (iteration is None or picked(selection.iteration, [iteration]))
    ]


# ---- Kernels and copies

KERNEL_DIMENSIONS = (*WINDOW, "process", "device", "stream", "operator", "call", "kernel", "functor")
COPY_DIMENSIONS = (*WINDOW, *keys_of("process device operator direction memory call source target reason"))
NOT_FUNCTORS = (  # the libraries' own machinery, and types of data
    r"(thrust|cub|cuda|std|rmm|numeric)::.*|__nv.*|.*(_view|_span|_t|allocator)|"
    r"void|bool|char|short|int|long|float|double|signed|unsigned|const|volatile|true|false|__int128|T\d+"
)


def functor_of(short: str | None, full: str | None) -> str | None:
    """A kernel's name as a person would say it: for a generic one, the outermost of the caller's names in it."""
    if not (full and re.fullmatch(GENERIC_KERNEL, short or "") and re.search(r"\b(thrust|cub)::", full.split("<")[0])):
        return short
    text, removed = re.sub(r"(<unnamed>|\(anonymous namespace\))::", "", full.partition("<")[2]), 1
    while removed:
        text, removed = re.subn(r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}", " ", text)  # parameters, casts and lambdas
    depth, found = 0, []
    for token in re.findall(r"[<>]|(?:::)?[A-Za-z_][\w:]*(?: const)? ?\*?", text):
        depth += (token == "<") - (token == ">")
        if re.fullmatch(r"\w[\w:]*", name := token.strip()) and not re.fullmatch(NOT_FUNCTORS, name):
            found.append((depth, name.removesuffix("::operator").rpartition("::")[2]))
    # Where the caller has no name in it, Thrust's own step says more than the kernel does.
    step = re.search(r"\b\w+_f\b", text) or re.search(r"\b\w+Agent\b", text)
    return min(found, key=lambda pair: pair[0])[1] if found else step[0] if step else short


def pattern_groups(pattern: str | None) -> list[str]:
    groups = list(re.compile(pattern or "").groupindex)
    if pattern is not None and not groups:
        raise UsageError(r"--pattern needs named groups, such as '(?P<rule>\w+)'")
    for key in groups:
        if key in (*KERNEL_DIMENSIONS, *measure_keys(*KERNEL_MEASURES), "name_row") or key.startswith("_"):
            raise UsageError(f"--pattern cannot name a group '{key}'; rename it")
    return groups


def kernel_names(trace: Trace, selection: Selection) -> pl.DataFrame:
    """The names that pass `--kernel`, with a column for each group of `--pattern`."""
    names = named(trace.names, selection.kernel, "kernel", "full_name") if selection.kernel else trace.names
    matches = [re.search(selection.pattern, name or "") for name in names["full_name"]] if selection.pattern else []
    found = [
        pl.Series(key, [match and match[key] for match in matches], pl.String)
        for key in pattern_groups(selection.pattern)
    ]
    found.append(pl.Series("functor", map(functor_of, names["kernel"], names["full_name"]), pl.String))
    return names.select(*found, "name_row", kernel="full_name" if selection.full_names else "kernel")


def kernels_by_name(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """Kernel totals by some keys and by every name. Names are joined last, when millions of rows have become few."""
    names = kernel_names(trace, selection)
    wanted = [*by, "operator"] if selection.operator else by
    keys = [*dict.fromkeys(key for key in wanted if key not in names), "name_row"]
    parts = summed(trace.events(KERNELS, [*keys, "duration_ns"], selection), keys, KERNEL_MEASURES)
    return (named(parts, selection.operator, "operator") if selection.operator else parts).join(names, on="name_row")


def kernel_times(parts: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    return ranked(added_up(parts, by, KERNEL_MEASURES), "device_time_ns")


def copy_times(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    copies = only_copies(trace.events(COPIES, [*by, "direction", "bytes", "duration_ns"], selection))
    return ranked(summed(copies, by, COPY_MEASURES), "bytes")


# ---- CUDA calls

CALL_DIMENSIONS, CALL_KEYS = (*WINDOW, "process", "operator", "call", "kind", "function"), ("kind", "function")


def call_pieces(trace: Trace, calls: pl.DataFrame, *, by_kind: bool = True) -> pl.DataFrame:
    """CUDA calls, with the parts that loading overlaps cut out as pieces of the kind `load`.

    Each call is `counted` in one piece, of its own kind. `call_ns` is how long it was of a piece's kind.
    """
    took, loaded = pl.col("end") - pl.col("start"), (pl.col("load_ns") > 0) & (pl.col("kind") != "load")
    calls = calls.with_columns(counted=pl.lit(1, pl.Int8), call_ns=took)
    if by_kind and len(cut := calls.filter(loaded)):
        loads = trace.table(LOADS).collect()
        axis = ThreadAxis(pl.concat([frame.select(loads.columns) for frame in (cut, loads)]))
        cut, loading = cut.with_columns(*axis.spans(cut), offset="start"), Coverage(axis.spans(loads))
        cut = cut.with_columns(offset=pl.col("offset") - pl.col("start"), call_ns=took - pl.col("load_ns"))
        pairs, uncounted = overlaps(cut, loading.pieces()), pl.lit(0, pl.Int8).alias("counted")
        inside = cut[pairs["left"]].with_columns(pairs["start"], pairs["end"], uncounted, call_ns="load_ns")
        pieces = [
            cut.with_columns(end="start"),
            loading.gaps_in(cut).with_columns(uncounted).collect(),
            inside.with_columns(kind=pl.lit("load", pl.Categorical)),
        ]
        pieces = [
            piece.with_columns(pl.col("start", "end") + pl.col("offset")).select(calls.columns) for piece in pieces
        ]
        calls = pl.concat([calls.filter(~loaded), *pieces])
    return calls


def slice_call_times(
    users: Mapping[Coverage, list[int]], by: Sequence[str], part: tuple[int, int, list[pl.DataFrame]]
) -> pl.DataFrame:
    """The measures of the calls in one of the `time_slices`. `users` has the processes behind each set of GPUs.

    Idle time is wall time on a clock that stands still while the GPUs work. Where processes use different ones there is
    no such clock, and each call is cut to its gaps.
    """
    (low, high, (calls,)), times = part, ("start", "end")
    calls = calls.with_columns(pl.col(times).clip(low, high), pl.col("counted") * (pl.col("start") >= low))
    clock = [(calls[time] - next(iter(users)).before(calls[time])).alias(f"idle_{time}") for time in times]
    rows = summed(calls.with_columns(*clock, duration_ns=pl.col("end") - pl.col("start")), by, CALL_MEASURES)
    if len(users) == 1:
        return rows
    spans = calls.select(*dict.fromkeys([*by, "process", *times]))
    idle = pl.concat(busy.gaps_in(spans.filter(pl.col("process").is_in(own))).collect() for busy, own in users.items())
    idle = summed(idle.sort("start"), by, [Measure("idle_ns", "union", times)])
    return rows.with_columns(attach(rows.select(by), idle, by)["idle_ns"].fill_null(0))


def call_times(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    users: dict[Coverage, list[int]] = defaultdict(list)
    for process in trace.cuda or [0]:
        users[trace.busy(trace.devices_of(process))].append(process)
    keys = list(dict.fromkeys([*by, *(["window"] if len(trace.blind) else []), "process", "start", "end"]))
    batches = trace.batches(CUDA_CALLS, [*keys, "thread", "kind", "load_ns"], selection)
    pieces = (call_pieces(trace, batch, by_kind="kind" in by).select(*keys, "counted", "call_ns") for batch in batches)
    calls = by_start(pl.concat(pieces, rechunk=False))
    parts = in_parallel(partial(slice_call_times, users, by), time_slices(calls))
    rows = added_up(pl.concat(parts), by, CALL_MEASURES, apart=True)
    if len(trace.blind):
        unseen = calls.join(trace.blind, on=trace.blind.columns, how="semi").select(by)
        rows = unknown_where(rows, unseen.cast({pl.Categorical: pl.String}), ["idle_ns"])
    return ranked(rows, "host_time_ns")


def call_totals(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    make = partial(call_times, trace, selection, by)
    return make() if selection.filtered or tuple(by) != CALL_KEYS else trace.remembered(CALL_TOTALS, make)


# ---- Memory

POOL = ["window", "device", "memory"]
MEMORY_KEYS = keys_of("query iteration device memory peak_bytes peak_ns allocated_bytes allocation_count top_operator")
HOLDER_KEYS = keys_of("query iteration device memory operator held_bytes allocated_bytes")


def allocations_of(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """The allocations that are live in some windows, or that belong to them."""
    first, last = windows.select(pl.min("start"), pl.max("end")).row(0)
    wanted = ((pl.col("end") >= first) & (pl.col("start") <= last)) | in_windows(windows)
    found = trace.events(ALLOCATIONS, [*POOL, "operator", "start", "end", "bytes"]).drop_nulls(["bytes", "memory"])
    found = found.with_columns(pl.col("end").fill_null(FOREVER)).filter(wanted)
    return found.cast({pl.Categorical: pl.String}).collect()


def memory_levels(allocations: pl.DataFrame) -> pl.DataFrame:
    """How many `bytes` are allocated from each `start` to its `end`."""
    steps = [allocations.select("start", "bytes"), allocations.select(start="end", bytes=-pl.col("bytes"))]
    levels = grouped(pl.concat(steps), ["start"], bytes=pl.sum("bytes"))
    return levels.with_columns(pl.col("bytes").cum_sum(), end=pl.col("start").shift(-1)).drop_nulls()


def memory_peaks(allocations: pl.DataFrame, windows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each window's peak for each GPU and kind of memory, and the allocations that are live at those peaks."""
    peaks, live = [], []
    for (device, memory), own in allocations.partition_by(POOL[1:], as_dict=True).items() or [((0, ""), allocations)]:
        levels = memory_levels(own)
        pairs = overlaps(windows, levels)
        pairs = pairs.with_columns(windows["window"].gather(pairs["left"]), levels["bytes"].gather(pairs["right"]))
        highest = pairs.filter(pl.col("bytes") > 0).sort(-pl.col("bytes"), "start").unique("window", keep="first")
        pool = {"device": pl.lit(device, pl.Int64), "memory": pl.lit(memory, pl.String)}
        peaks.append(highest.select("window", **pool, peak_bytes="bytes", peak_ns="start"))
        held = overlaps(highest.with_columns(end=pl.col("start") + 1), own)
        live.append(own[held["right"]].with_columns(highest["window"].gather(held["left"])))
    return pl.concat(peaks), pl.concat(live)


def memory_use(trace: Trace, selection: Selection) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows of `memory`, with the `largest` block at each peak; and those of `memory --by operator`."""
    windows, keys = trace.select(selection), [*POOL, "operator"]
    allocations = allocations_of(trace, windows)
    (peaks, live), made = memory_peaks(allocations, windows), among(allocations, windows)
    held, allocated = summed(live, keys, [HELD]), summed(made, keys, ALLOCATION_MEASURES)
    holders = held.join(allocated, on=keys, how="full", coalesce=True, nulls_equal=True)
    holders = holders.with_columns(pl.col(measure_keys(HELD, *ALLOCATION_MEASURES)).fill_null(0))
    holders = holders.sort(*POOL, -pl.col("held_bytes"), -pl.col("allocated_bytes"), "operator", nulls_last=True)
    rows = attach(added_up(holders, POOL, ALLOCATION_MEASURES), peaks, POOL)
    top = holders.filter(pl.col("held_bytes") > 0).unique(POOL, keep="first").select(*POOL, top_operator="operator")
    rows = attach(attach(rows, top, POOL), grouped(live, POOL, largest=pl.max("bytes")), POOL)
    rows = rows.with_columns(pl.col("peak_bytes").fill_null(0))
    return rows.with_columns(trace.windows.names()), holders.with_columns(trace.windows.names())


# ---- Idle time

GAP_KEYS = (*WINDOW, "device", "start_ns", "duration_ns", "open_ranges", "next_kernel", "operator", "function")


def by_device(trace: Trace, windows: pl.DataFrame, *tables: pl.LazyFrame) -> Iterator[tuple[int, list[pl.DataFrame]]]:
    """Each GPU of the run, with the windows in which its work is known, and its part of some tables of work."""
    wholes = [table.collect() for table in tables]
    parts = [whole.partition_by("device", as_dict=True) if len(trace.gpus) > 1 else {} for whole in wholes]
    for device in trace.gpus:
        users = [use.process for use in trace.cuda.values() if device in use.devices]
        seen = windows.join(trace.blind.filter(pl.col("process").is_in(users)), on="window", how="anti")
        own = [p.get((device,), w.clear()) if p else w for p, w in zip(parts, wholes, strict=True)]
        yield device, [seen, *(frame.drop("device") for frame in own)]


def busy_times(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """For each window and GPU, its `duration_ns`, `busy_ns` and `idle_ns`."""
    tables = [reaching(trace.events(kind, ["start", "end", "device"]), windows) for kind in (KERNELS, COPIES)]
    keys = ["window", *WINDOW, "duration_ns"]
    rows = [windows.select(*keys, device=pl.lit(0, pl.Int64), idle_ns=pl.lit(0, pl.Int64)).clear()]
    for device, (seen, *work) in by_device(trace, windows, *tables):
        idle = seen.select("window", idle_ns=split_by_priority(seen, work)[-1])
        rows.append(attach(windows.select(*keys, device=pl.lit(device, pl.Int64)), idle, ["window"]))
    return pl.concat(rows).with_columns(busy_ns=pl.col("duration_ns") - pl.col("idle_ns"))


def gaps_between(windows: pl.DataFrame, kernels: pl.DataFrame, copies: pl.DataFrame) -> pl.LazyFrame:
    """One GPU's gaps, clipped to the windows, each with the `name_row` of the next kernel.

    A gap is `trailing` if its window ends before it does. The others have the operator of the work that ended them.
    """
    overrun = pl.col("overrun")
    quiet = Coverage(copies).gaps_in(windows.select("window", "start", "end")).collect()
    quiet = quiet.select("window", "start", "end", copier="operator_row", trailing=overrun >= 0)
    trailing = pl.col("trailing") & (overrun >= 0)
    ender = pl.when(trailing).then(None).when(overrun > 0).then("copier").otherwise("operator_row")
    gaps = Coverage(kernels).gaps_in(quiet)
    return gaps.select("window", "start", "end", "name_row", trailing=trailing, operator_row=ender)


def idle_gaps(trace: Trace, selection: Selection) -> pl.DataFrame:
    columns, windows = ["start", "end", "device", "operator_row"], trace.select(selection)
    work = trace.events(KERNELS, [*columns, "name_row"]), trace.events(COPIES, columns)
    parts = by_device(trace, windows, *work) if trace.gpus else [(0, [windows.clear(), *pl.collect_all(work)])]
    found = [gaps_between(*own).with_columns(device=pl.lit(device, pl.Int64)).collect() for device, own in parts]
    return pl.concat(found).with_columns(duration_ns=pl.col("end") - pl.col("start"))


def longest_gaps(trace: Trace, gaps: pl.DataFrame, count: int) -> pl.DataFrame:
    """There is about one gap for each kernel, so only as many as are wanted are sorted."""
    rows = gaps.filter(pl.col("duration_ns") >= pl.col("duration_ns").top_k(min(count, len(gaps))).min())
    rows = rows.sort(-pl.col("duration_ns"), "start", "device", "window").head(count)
    names = {"next_kernel": trace.derived("kernel"), "operator": trace.pointed_to("operator").cast(pl.String)}
    return rows.select(*trace.windows.names(), "device", pl.col("start").alias("start_ns"), "duration_ns", **names)


def short_label() -> pl.Expr:
    """A label, with a kvikio signature cut down to its `Class::method`."""
    return pl.coalesce(pl.col("label").str.extract(r"kvikio::([\w:]+)\("), "label")


def fillers(trace: Trace, gaps: pl.DataFrame, spans: pl.DataFrame, most: int) -> pl.Series:
    """For each gap, the labels of the spans that fill it, the longest first. Those of other GPUs' processes do not."""
    found = pl.repeat(None, len(gaps), dtype=pl.String, eager=True)
    for (device,), own in gaps.with_row_index("gap").group_by("device"):
        others = [process for process in trace.cuda if device not in trace.devices_of(process)]
        near = reaching(spans.lazy(), own).filter(~pl.col("process").is_in(others)).collect()
        reach = pl.max_horizontal("start", pl.col("end").cum_max().shift().over("label"))
        near = near.sort("start").with_columns(start=reach)  # so that threads in the same thing count once
        pairs = overlaps(own, near)
        pairs = pairs.select("left", label=near["label"].gather(pairs["right"]), took=pl.col("end") - pl.col("start"))
        labels = pairs.group_by("left", "label").agg(pl.sum("took")).cast({"label": pl.String})
        lengths = (own["end"] - own["start"]).gather(labels["left"])
        labels = labels.filter(GOOD_PART * pl.col("took") >= lengths)
        texts = labels.sort("left", -pl.col("took"), "label").group_by("left").agg(pl.col("label").head(most))
        found.scatter(own["gap"].gather(texts["left"]), texts["label"].list.join(", "))
    return found


def described_gaps(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """Add what was open in each gap. Gaps between the same two edges of ranges have one answer, which is found once."""
    gaps = rows.select("device", start="start_ns", end=pl.col("start_ns") + pl.col("duration_ns"))
    telling = pl.col("role").is_in(["operator", "call"]) | (pl.col("label") == PLANNING_LABEL)
    ranges = reaching(trace.table(RANGES).filter(telling), gaps).select("process", "start", "end", label=short_label())
    spans = ranges.cast({"label": pl.Categorical}).collect()
    edges = pl.concat([spans["start"], spans["end"]]).sort()
    first, last = edges.search_sorted(gaps["start"], side="right"), edges.search_sorted(gaps["end"], side="left")
    alone = pl.when(first != last).then(pl.int_range(pl.len()))
    gaps = gaps.with_columns(stretch=first, alone=alone)
    unlike = gaps.unique(key := ["device", "stretch", "alone"])
    texts = unlike.select(*key, open_ranges=fillers(trace, unlike, spans, 4))
    rows = rows.with_columns(attach(gaps.select(key), texts, key)["open_ranges"], function=pl.lit(None, pl.String))
    if not trace.obstacle(CUDA_CALLS):
        idle, batches = Coverage(gaps), trace.batches(CUDA_CALLS, ["process", "start", "end", "function"])
        calls = pl.concat(batch.filter(idle.within(batch) > 0) for batch in batches).rename({"function": "label"})
        rows = rows.with_columns(function=fillers(trace, gaps, calls, 1))
    return rows.select(GAP_KEYS)


# ---- Causes, and what removing each would save

CODES = {name: code for code, name in enumerate(("sync", *CAUSES, "none"))}  # a thread that waits has no cause
BRACKET_KEYS = keys_of("at_least_ns at_most_ns at_least_pct at_most_pct top_query")


def code_of(cause: str) -> pl.Expr:
    return pl.lit(CODES[cause], pl.Int8)


def range_cause(rules: Rules) -> pl.Expr:
    domain, label = pl.col("domain"), pl.col("label")
    ours = domain == rules.domain
    tests = {
        "spill": (domain == SHUFFLE_DOMAIN) & label.str.ends_with(SPILL_RANGE_SUFFIX),
        "gil": (domain == GIL_DOMAIN) & (label == GIL_WAIT),
        "metadata": ours & label.is_in(METADATA_LABELS),
        "scan": is_scan(rules) | (domain == rules.kvikio_domain),
        "planning": ours & (label == PLANNING_LABEL),
        "host": (pl.col("role") == "operator") & (label != EXECUTION_LABEL),
        "shuffle": domain == SHUFFLE_DOMAIN,
        "none": pl.col("role") == "operator",  # ExecuteIR only waits, also where --exclude makes it an operator
    }
    return pl.coalesce(pl.when(test).then(code_of(cause)) for cause, test in tests.items()).alias("cause")


def innermost_operators(ranges: pl.DataFrame, axis: ThreadAxis, points: Array) -> Array:
    """The number of the innermost operator at each point, or 0. The ranges come first on the axis, in their order."""
    numbers = np.append(ranges["operator"].to_numpy(), 0)
    return np.asarray(numbers[axis.innermost(numbers[:-1] > 0, points)])


def thread_causes(ranges: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Each thread's time, cut into stretches of one `cause` and one `operator`."""
    ranges = ranges.sort("process", "thread", "row")
    spans = pl.concat(frame.select("process", "thread", "start", "end", "cause") for frame in (ranges, calls))
    axis, causes = ThreadAxis(spans), spans["cause"].to_numpy()
    edges, places = np.unique(np.concatenate([axis.start, axis.end]), return_inverse=True)
    leading = np.full(len(edges), CODES["none"], np.int8)
    for code in spans["cause"].unique().sort(descending=True):
        opened, closed = (np.bincount(half[causes == code], minlength=len(edges)) for half in np.split(places, 2))
        leading[np.cumsum(opened - closed) > 0] = code
    kept = np.flatnonzero((leading != CODES["none"]) & (leading != CODES["sync"]))
    lanes, times = np.divmod(edges, axis.width)
    return pl.DataFrame(
        {
            "process": axis.lanes[lanes[kept]] >> 24,
            "start": times[kept] + axis.origin,
            "end": times[kept + 1] + axis.origin,
            "cause": leading[kept],
            "operator": innermost_operators(ranges, axis, edges[kept]).astype(np.int32),
        }
    )


class CauseEvents:
    """A run's ranges, CUDA calls and GPU work, each with the number of its cause. Operators are numbered from 1."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.operators = trace, trace.operators["operator"].unique().sort()
        numbers = pl.lit(self.operators.search_sorted(trace.operators["operator"]) + 1).cast(pl.Int32)
        self.numbers = trace.by_range(trace.operators, numbers)
        ranges = trace.table(RANGES).filter(~pl.col("crossed")).with_columns(range_cause(trace.rules))
        own = ("row", "process", "thread", "start", "end", "cause", "label", "file_row")
        self.ranges = ranges.drop_nulls("cause").select(*own, self.number_at("row")).collect().sort("start")

    def number_at(self, row: str) -> pl.Expr:
        return pl.lit(self.numbers).gather(pl.col(row)).fill_null(0).alias("operator")

    def operator_name(self) -> pl.Expr:
        return pl.lit(self.operators.clear(1).append(self.operators)).gather(pl.col("operator")).alias("operator")

    def with_cause(self, events: pl.DataFrame, anchor: str, cause: pl.Expr) -> pl.DataFrame:
        """Whatever begins in a spill is part of that spill, unless it is a wait."""
        if len(spills := self.ranges.filter(cause=CODES["spill"]).sort("process", "thread", "row")):
            axis = ThreadAxis(spills)
            inside = axis.innermost(np.ones(len(spills), bool), axis.place(events, anchor)) >= 0
            spilling = pl.lit(pl.Series(inside)) & (cause != CODES["sync"])
            cause = pl.when(spilling).then(code_of("spill")).otherwise(cause)
        return events.with_columns(self.number_at("operator_row"), cause=cause)

    def calls(self, *more: str) -> Iterator[pl.DataFrame]:
        cause = pl.coalesce(*(pl.when(kind=kind).then(code_of(kind)) for kind in CALL_KINDS), code_of("cuda"))
        columns = ["process", "thread", "start", "end", *more]
        for calls in self.trace.batches(CUDA_CALLS, [*columns, "operator_row", "kind", "load_ns"]):
            pieces = self.with_cause(call_pieces(self.trace, calls), "start", cause)
            yield pieces.select(*columns, "cause", "operator", "counted")

    def work(self, kind: Kind, *more: str) -> Iterator[pl.DataFrame]:
        migrates = pl.col("direction").str.starts_with("unified")
        copying = pl.when(migrates).then(code_of("migration")).otherwise(code_of("copy"))
        cause, needed = (code_of("kernel"), []) if kind == KERNELS else (copying, ["direction"])
        columns = ["process", "device", "start", "end", *more]
        for work in self.trace.batches(kind, [*columns, "thread", "launch", "operator_row", *needed]):
            yield self.with_cause(work, "launch", cause).select(*columns, "cause", "operator")


def slice_activity(windows: pl.DataFrame, ranks: int, part: tuple[int, int, list[pl.DataFrame]]) -> pl.DataFrame | None:
    """The `active_times` in one of the `time_slices`, `of` each cause, row, GPU's kernels, and process."""
    low, high, (ranges, calls, *work) = part
    lasting = pl.col("start") < pl.col("end")
    windows = windows.select("window", pl.col("start", "end").clip(low, high)).filter(lasting)
    if not len(windows):
        return None
    first, last = windows.select(pl.min("start"), pl.max("end")).row(0)
    spans = pl.concat([thread_causes(ranges, calls), *work], how="diagonal")
    spans = spans.with_columns(pl.col("start", "end").clip(first, last)).filter(lasting)
    starts, ends = merged(spans["start"].to_numpy(), spans["end"].to_numpy())
    gaps = pl.DataFrame({"start": np.append(first, ends), "end": np.append(starts, last)})
    everything = pl.concat([spans, gaps.with_columns(cause=code_of("untraced"), operator=0)], how="diagonal")
    groups = {
        "cause": (everything, pl.col("cause")),
        "row": (everything, pl.col("operator") * len(CODES) + pl.col("cause")),
        "device": (spans.filter(cause=CODES["kernel"]), pl.col("device")),
        **({"process": (spans, pl.col("process"))} if ranks > 1 else {}),
    }
    return pl.concat(active_times(own, windows, key).with_columns(of=pl.lit(of)) for of, (own, key) in groups.items())


def imbalances(activity: pl.DataFrame, windows: pl.DataFrame, ranks: pl.DataFrame) -> pl.DataFrame:
    """By how much the slowest rank of each window works longer than the mean. A rank lasts as its operators do."""
    pairs = overlaps(windows, ranks)
    present = pairs.select(windows["window"].gather(pairs["left"]), group=ranks["process"].gather(pairs["right"]))
    working = attach(present, activity.filter(of="process"), ["window", "group"])
    working = working.with_columns(pl.col("active").fill_null(0))
    excess = {"at_least_ns": pl.lit(0, pl.Int64), "at_most_ns": rounded(pl.max("active") - pl.mean("active"))}
    return working.filter(pl.len().over("window") > 1).group_by("window").agg(cause=pl.lit("imbalance"), **excess)


def find_brackets(trace: Trace) -> pl.DataFrame:
    events, windows = CauseEvents(trace), trace.windows.distinct
    ranks = trace.working.group_by("process").agg(pl.min("start"), pl.max("end"))
    frames = [by_start(pl.concat(parts)) for parts in (events.calls(), events.work(KERNELS), events.work(COPIES))]
    slices = time_slices(events.ranges, *frames, cuts=windows["start"].sort().gather_every(256)[1:])
    parts = [part for part in in_parallel(partial(slice_activity, windows, len(ranks)), slices) if part is not None]
    if not parts:
        return BRACKETS.empty()
    activity = pl.concat(parts).group_by("window", "of", "group").sum()
    busiest = activity.filter(of="device").group_by("window").agg(busiest=pl.max("active"))
    rows = attach(activity.filter(pl.col("of").is_in(["cause", "row"])), busiest, ["window"])
    cause = pl.lit(pl.Series(list(CODES))).gather(pl.col("group") % len(CODES))
    room = pl.lit(windows["duration_ns"]).gather(pl.col("window")) - pl.col("busiest").fill_null(0)
    most = pl.when(cause.is_in(["kernel", "migration"])).then("active").otherwise(pl.min_horizontal("active", room))
    rows = rows.with_columns(operator=pl.col("group") // len(CODES), by_operator=pl.col("of") == "row")
    rows = rows.with_columns(
        events.operator_name(), cause=cause, active_ns="active", at_least_ns="alone", at_most_ns=most
    )
    uneven = [imbalances(activity, windows, ranks).with_columns(by_operator=split) for split in (False, True)]
    return pl.concat([rows, *uneven], how="diagonal")


def evidence_parts(events: CauseEvents) -> Iterator[pl.LazyFrame]:
    """The events of every cause, each with a `noun` and a `name`."""
    trace, cause = events.trace, pl.col("cause")
    ranges = trace.windows.locate(events.ranges)
    by_row = ranges.sort("process", "thread", "row")
    axis = ThreadAxis(by_row)
    yield by_row.lazy().with_columns(
        operator=pl.Series(innermost_operators(by_row, axis, axis.start)),
        noun=pl.when(pl.col("file_row").is_null()).then(pl.lit("range")).otherwise(pl.lit("scan")),
        name=pl.coalesce(trace.pointed_to("file").cast(pl.String), short_label()),
    )
    loading = (cause == CODES["load"]) & (pl.col("counted") == 0)
    for calls in events.calls("window", "function"):
        for noun, own in (("loading", loading), ("call", ~loading & (cause > CODES["spill"]))):
            yield calls.lazy().filter(own).with_columns(noun=pl.lit(noun), name="function")
    functors = pl.Series(map(functor_of, trace.names["kernel"], trace.names["full_name"]), dtype=pl.Categorical)
    for kernels in events.work(KERNELS, "window", "name_row"):
        name = pl.lit(functors).gather(pl.col("name_row"))
        yield kernels.lazy().filter(cause != CODES["spill"]).with_columns(noun=pl.lit("kernel"), name=name)
    for copies in events.work(COPIES, "window", "direction", "memory", "reason", "bytes"):
        name = pl.concat_str("direction", pl.coalesce("reason", "memory"), separator=", ", ignore_nulls=True)
        yield copies.lazy().filter(cause != CODES["spill"]).with_columns(noun=pl.lit("copy"), name=name)


def find_evidence(trace: Trace) -> pl.DataFrame:
    events, keys, found = CauseEvents(trace), ["window", "cause", "operator", "name"], []
    for part in evidence_parts(events):
        own = part.collect_schema()
        count = CALL_MEASURES[0] if "counted" in own else COUNT
        part = part.with_columns(duration_ns=pl.col("end") - pl.col("start"), bytes="bytes" if "bytes" in own else 0)
        found.append(summed(part, [*keys, "noun"], [count, *EVIDENCE_MEASURES[1:]]))
    cause = pl.lit(pl.Series(list(CODES))).gather(pl.col("cause")).alias("cause")
    return pl.concat(found, how="vertical_relaxed").with_columns(cause, events.operator_name())


def brackets_of(trace: Trace, by: Sequence[str]) -> pl.DataFrame:
    rows = trace.remembered(BRACKETS, partial(find_brackets, trace)).filter(by_operator="operator" in by)
    return rows.with_columns(trace.windows.names())


def diagnosed_windows(trace: Trace, selection: Selection) -> tuple[pl.DataFrame, bool]:
    """The windows that findings rest on, and whether their GPU work is known. Others are used only if none's is."""
    seen = whole_samples(trace, selection, on_gpu=True)
    return (seen, True) if len(seen) and trace.has_cuda else (whole_samples(trace, selection), False)


def one_pass(windows: pl.DataFrame) -> int:
    return round(grouped(windows, ["query"], ns=pl.mean("duration_ns"))["ns"].sum())


def findings(trace: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """Each row's bracket for one pass, the `focus` of that on its top query, and the leading row of its evidence."""
    (windows, seen), keys = diagnosed_windows(trace, selection), [key for key in by if key != "query"]
    rows = brackets_of(trace, by)
    if not seen:  # a kernel may have run at any time, so nothing is known to have run alone
        rows = rows.filter(pl.col("cause") != "imbalance").with_columns(at_least_ns=0)
    gain = pl.col("at_least_ns") + pl.col("at_most_ns")
    means = ranked(per_iteration(rows, windows, keys, BRACKET_KEYS[:2]).with_columns(gain=gain), "gain")
    sums = {key: rounded(pl.sum(key)) for key in BRACKET_KEYS[:2]}
    rows = grouped(means, by, **sums, top_query=pl.first("query"), focus=pl.first("gain") / pl.sum("gain"))
    total = pl.lit(one_pass(windows))
    rows = rows.with_columns(percent(key, total).alias(key.replace("_ns", "_pct")) for key in sums)
    evidence = among(trace.remembered(EVIDENCE, partial(find_evidence, trace)), windows)
    evidence = evidence.with_columns(trace.windows.names())
    evidence = evidence.with_columns(pl.col("count", "time_ns", "bytes") / per_window(windows))
    lead = added_up(evidence, [*by, "noun", "name"], EVIDENCE_MEASURES)
    lead = lead.sort(pl.col("noun") != "scan", -pl.col("time_ns"), maintain_order=True)  # a file says more than a label
    lead = lead.unique(by, keep="first")
    return attach(rows, lead, by).sort(gain, descending=True, maintain_order=True)


def per_window(windows: pl.DataFrame) -> pl.Expr:
    """How many of some windows a row's query has."""
    counts = windows.select("window", n=pl.len().over("query"))
    return pl.col("window").replace_strict(*counts, return_dtype=pl.Int64)


def cold_excess(trace: Trace, selection: Selection) -> tuple[int, pl.DataFrame]:
    """How much longer than warm ones the first iterations take, and by how much each cause is then active longer."""
    warm = diagnosed_windows(trace, selection)[0].filter("warm")
    cold = diagnosed_windows(trace, selection._replace(warm=False, warmup=0))[0].filter(turn=0)
    cold, warm = (own.join(other, on="query", how="semi") for own, other in ((cold, warm), (warm, cold)))
    rows = brackets_of(trace, ["cause"]).drop_nulls("active_ns")
    first, later = (per_iteration(rows, windows, ["cause"], ["active_ns"]) for windows in (cold, warm))
    both = pl.concat([first, later.with_columns(-pl.col("active_ns"))])
    return one_pass(cold) - one_pass(warm), ranked(grouped(both, ["cause"], ns=pl.sum("active_ns")), "ns")


# ---- One window, span by span

TIMELINE_KEYS = keys_of("lane name process thread device stream start_ns duration_ns bytes")


MEMORY_LANE = 5  # the last `group`, after operators, calls, I/O, kernels and copies


def window_spans(trace: Trace, window: pl.DataFrame) -> pl.DataFrame:
    """The `spans` of a `Chart`."""
    start, end = window.select("start", "end").row(0)
    role, inside = pl.col("role"), (pl.col("start") < end) & (pl.col("end") > start)
    is_operator = (role == "operator") | ((role == "excluded") & (pl.col("label") == PLANNING_LABEL))
    lane = pl.when(is_operator).then(operator_name()).when(role == "io").then(pl.lit("I/O")).otherwise("domain")
    group = pl.when(is_operator).then(0).when(role == "io").then(2).otherwise(1)
    host = trace.table(RANGES).filter(inside, is_operator | role.is_in(["call", "io"]))
    parts = [
        host.select("process", "thread", "start", "end", lane=lane, name=short_label(), group=group, nests="stacked")
    ]
    for kind, name in ((KERNELS, "kernel"), (COPIES, "direction")):
        work = trace.table(kind).filter(inside)
        work = work.select("process", "device", "stream", "start", "end", name=trace.derived(name))
        lane = pl.format(f"GPU {{}} {kind.name}", "device")
        parts.append(work.with_columns(lane=lane, group=3 + (kind == COPIES), nests=True))
    seen = trace.recorded(ALLOCATIONS) and not trace.obstacle(ALLOCATIONS)
    for (device, memory), own in allocations_of(trace, window).group_by(POOL[1:], maintain_order=True) if seen else ():
        lane = pl.lit(f"GPU {device} {'' if memory == 'device' else f'{memory} '}memory")
        levels = memory_levels(own).lazy().filter(inside, pl.col("bytes") > 0)
        levels = levels.with_columns(pl.col("start", "end").clip(start, end), device=pl.lit(device, pl.Int64))
        parts.append(levels.with_columns(lane=lane, name=pl.lit(memory), group=MEMORY_LANE, nests=False))
    parts.append(pl.LazyFrame(schema={"bytes": pl.Int64}))
    rows = pl.concat(parts, how="diagonal_relaxed").collect().sort("start", -pl.col("end"), maintain_order=True)
    rows = rows.with_columns(start_ns="start", duration_ns=pl.col("end") - pl.col("start"))
    return rows.select(*TIMELINE_KEYS, "group", "nests")


# ---- SQL


def flat(column: pl.Series) -> pl.Series:
    """A column of an SQL table in a type that every format can hold."""
    if column.dtype.is_decimal() or column.dtype.is_float():
        column = column.cast(pl.Float64)
        return pl.select(pl.when(column.is_finite()).then(column).alias(column.name)).to_series()
    if column.dtype.is_integer() or column.dtype in (pl.String, pl.Boolean):
        return column
    if column.dtype in (pl.Date, pl.Datetime):  # Python's own dates end with the year 9999
        return column.cast(pl.String)
    texts = [
        json.dumps(v, default=str) if isinstance(v, list | dict) else v if v is None else str(v)
        for v in column.to_list()
    ]
    return pl.Series(column.name, texts, pl.String)


def sql_kinds(statement: str) -> list[Kind]:
    """The tables that a statement may use. Only those are read."""
    words = set(re.findall(r"\w+", statement.lower()))
    return [kind for name, kind in PUBLIC_KINDS.items() if name in words or "tables" in words]


def sql_rows(trace: Trace, selection: Selection) -> pl.DataFrame:
    tables = {kind.name: public_table(trace, kind, selection) for kind in sql_kinds(selection.statement)}
    try:
        return pl.DataFrame([flat(column) for column in pl.SQLContext(tables).execute(selection.statement).collect()])
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0].partition("; valid columns")[0]
        raise CprError(f"the SQL failed ({cause}); `cpr sql --help` lists the tables and columns") from None


def computed_names(statement: str) -> set[str]:
    """The names that may stand for a computed column: Polars calls `count(duration_ns)` after its argument."""
    statement = re.sub(r"(?is)(\((?:(?!select)[^()])*?)\bfrom\b", r"\1", statement)  # as in extract(year from x)
    lists = re.findall(r"(?is)\bselect\s+(?:distinct\s+)?(.*?)(?=\bfrom\b|\bselect\b|$)", statement)
    items = [item.strip() for text in lists for item in text.split(",")]
    computed = [
        re.sub(r"(?is).*\sas\s+(\S*[\w\"])$", r"\1", item) for item in items if not re.fullmatch(r'[\w."*]+', item)
    ]
    return set(re.findall(r"\w+", " ".join(computed)))


# ---- Two runs

MOVED_KEYS = keys_of("base_ns new_ns change_ns change_pct base_count new_count status")
WALL_KEYS = keys_of("base_wall_ns new_wall_ns wall_change_pct verdict")


class Run(NamedTuple):
    """A run as `compare` and `trend` see it, from a report or from a line of a results file."""

    name: str
    iterations: dict[Query, list[int | None]]  # each one's duration in order, or None if it is no sample
    failed: set[Query]
    gpus: list[str]
    trace: Trace | None = None
    started: int | None = None  # UTC, in ns
    suite: tuple[object, object] = (None, None)  # the query set and the scale factor

    def warm(self, warmup: int) -> dict[Query, list[int]]:
        return {query: list(filter(None, times[warmup:])) for query, times in self.iterations.items()}


def run_of(trace: Trace) -> Run:
    failed = {query for query, _ in trace.failures}
    iterations: dict[Query, list[int | None]] = {query: [] for query in failed}
    counts = pl.col("sound") & ~in_windows(trace.on_cpu)
    for query, duration, sound in trace.select(Selection()).select("query", "duration_ns", counts).rows():
        iterations.setdefault(as_query(query), []).append(duration if sound else None)
    started = min((facts.utc_ns for facts in trace.facts if facts.utc_ns is not None), default=None)
    return Run(trace.name, iterations, failed, [name or "unnamed" for name in trace.gpus.values()], trace, started)


def runs_in(path: Path, name: str) -> Iterator[Run]:
    for line in read_results(path):
        iterations: dict[Query, list[int | None]] = defaultdict(list)
        for record in sorted(line.records, key=lambda record: record.iteration):
            iterations[record.query] += [record.duration_ns] if record.iteration >= 0 else []  # set-up is -1
        failed = {record.query for record in line.records if record.duration_ns is None}
        yield Run(f"{name}:{line.number}", dict(iterations), failed, line.gpus, None, line.started, line.suite)


def judge_runs(base: Run, new: Run, selection: Selection) -> dict[Query, Judgement]:
    """The selected queries' verdicts. The whole suite is judged first, so `--query` changes none of them."""
    verdicts = judge(base.warm(selection.warmup), new.warm(selection.warmup), selection.threshold, selection.drift)
    verdicts |= {query: Judgement("failed") for query in new.failed}
    if not verdicts:
        raise CprError(f"{base.name} and {new.name} hold no query; give runs that finished")
    if not (chosen := picked(selection.query, verdicts)):
        choices = listed(sorted(verdicts.keys() - {None}, key=query_order), 30)
        remedy = f"choose --query from {choices}, or see --window" if choices else "drop --query, or see --window"
        raise CprError(f"neither run has query {','.join(selection.query)}; {remedy}")
    return {query: verdicts[query] for query in sorted(chosen, key=query_order)}


def warm_costs(trace: Trace, selection: Selection, by: Sequence[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The `ns`, `count` and `wall_ns` of each row of `by` in a warm iteration; and the queries that have one."""
    windows = whole_samples(trace, selection, on_gpu=bool({"kernel", "cause"} & set(by)))
    unknown = pl.lit(None, pl.Int64)
    if "cause" in by:
        rows = brackets_of(trace, by).drop_nulls("active_ns")
        rows = rows.with_columns(ns="active_ns", count=unknown, wall_ns=unknown)
    elif "kernel" in by:
        rows = kernels_by_name(trace, selection._replace(query=()), ["window", "query", *by])
        rows = rows.with_columns(ns="device_time_ns", wall_ns=unknown)
    else:
        rows = trace.totals.filter(pl.col("operator") != TOTAL).with_columns(ns="host_time_ns", wall_ns="wall_time_ns")
    means = per_iteration(rows, windows, by, ["ns", "count", "wall_ns"]).with_columns(rounded(pl.col("ns", "wall_ns")))
    return means.cast({"query": pl.String}), windows.select(pl.col("query").cast(pl.String))


def changes(base: Trace, new: Trace, selection: Selection, by: Sequence[str]) -> pl.DataFrame:
    """How each operator, kernel or cause changed in the queries that both runs sampled, the largest change first."""
    (before, base_queries), (after, new_queries) = (warm_costs(trace, selection, by) for trace in (base, new))
    before, after = (
        costs.rename({key: f"{name}_{key}" for key in ("ns", "count", "wall_ns")})
        for name, costs in (("base", before), ("new", after))
    )
    rows = before.join(after, on=["query", *by], how="full", coalesce=True, nulls_equal=True)
    for queries in (base_queries, new_queries):
        rows = rows.join(queries, on="query", how="semi", nulls_equal=True)
    status = pl.when(pl.col("base_ns").is_null()).then(pl.lit("appeared")).when(pl.col("new_ns").is_null())
    rows = rows.with_columns(
        query_column(rows["query"]), pl.col("^(base|new)_.*$").fill_null(0), status=status.then(pl.lit("vanished"))
    )

    def change(key: str) -> pl.Expr:
        old = pl.col(f"base_{key}")
        return pl.when(old > 0).then(percent(pl.col(f"new_{key}") - old, old))

    moved = pl.col("new_ns") - pl.col("base_ns")
    rows = rows.with_columns(change_ns=moved, change_pct=change("ns"), wall_change_pct=change("wall_ns"))
    return rows.sort(-moved.abs(), "query", *by, nulls_last=True)


def operator_verdicts(base: Trace, new: Trace, selection: Selection) -> dict[tuple[Query, str], Judgement]:
    """Each operator's wall time in each query, judged as the queries are."""
    sides = []
    for trace in (base, new):
        rows = trace.totals.filter(pl.col("operator") != TOTAL)
        warm = in_windows(whole_samples(trace, selection._replace(query=())).filter("warm"))
        walls = rows.group_by("query", "operator").agg(pl.col("wall_time_ns").filter(warm)).rows()
        sides.append({(as_query(query), operator): times for query, operator, times in walls})
    return judge(sides[0], sides[1], selection.threshold, selection.drift)


def surroundings(trace: Trace, selection: Selection) -> dict[Query, tuple[float | None, float | None]]:
    """For each query, the bytes that a warm iteration reads, and the idle time of an average GPU."""
    windows = whole_samples(trace, selection)
    reads = grouped(windows.with_columns(bytes_read(trace, windows)), ["query"], read=pl.mean("bytes_read"))
    idle = grouped(busy_times(trace, whole_samples(trace, selection, on_gpu=True)), ["query"], idle=pl.mean("idle_ns"))
    return {as_query(query): (read, idle) for query, read, idle in attach(reads, idle, ["query"]).rows()}


# ---- Many runs

STEP_KEYS = keys_of("query run before_ns after_ns change_pct verdict top_operator")
SLACK_NS, SLACK_SHARE = 500_000, 0.0001  # by which two clocks may disagree: at once, and of the time that passes


class Night(NamedTuple):
    """The little that `trend` keeps of each run."""

    run: Run
    warm: dict[Query, list[int]]
    hosts: dict[Query, dict[str, int]]  # each operator's host time in a warm iteration
    profiled: bool = False

    def level(self, query: Query) -> float:
        return statistics.median(map(math.log, self.warm[query]))


def night_of(run: Run, selection: Selection) -> Night:
    hosts: dict[Query, dict[str, int]] = defaultdict(dict)
    for row in warm_costs(run.trace, selection, ["operator"])[0].to_dicts() if run.trace else ():
        hosts[as_query(row["query"])][row["operator"]] = row["ns"]
    warm = {query: times for query, times in run.warm(selection.warmup).items() if times}
    return Night(run._replace(trace=None), warm, dict(hosts), run.trace is not None)


def clocks_agree(logged: int, recorded: int) -> bool:
    return abs(logged - recorded) <= SLACK_NS + SLACK_SHARE * logged


def is_report_of(report: Run, line: Run) -> bool:
    own, logged = report.warm(0), line.warm(0)
    alike = {query: len(times) for query, times in own.items()} == {q: len(times) for q, times in logged.items()}
    return alike and all(all(map(clocks_agree, logged[query], own[query])) for query in own)


def repeated_lines(nights: Sequence[Night]) -> list[Night]:
    """The lines of results files whose run is there already: in another copy of the file, or as a report."""
    reports, seen, repeats = [night.run for night in nights if night.profiled], set(), []
    for night in (night for night in nights if not night.profiled):
        identity = night.run.started, str(night.run.iterations)
        if (night.run.started and identity in seen) or any(is_report_of(report, night.run) for report in reports):
            repeats.append(night)
        seen.add(identity)
    return repeats


def histories(nights: Sequence[Night], selection: Selection) -> dict[Query, list[Night]]:
    """For each selected query, the runs that have a warm iteration of it."""
    queries = sorted({query for night in nights for query in night.warm}, key=query_order)
    return {query: [night for night in nights if query in night.warm] for query in picked(selection.query, queries)}


def moved_most(query: Query, before: Sequence[Night], after: Sequence[Night], change: float) -> str | None:
    sides = [[night.hosts[query] for night in nights if query in night.hosts] for nights in (before, after)]
    operators = sorted({name for hosts in (*sides[0], *sides[1]) for name in hosts}) if all(sides) else []
    medians = [{name: statistics.median(hosts.get(name, 0) for hosts in side) for name in operators} for side in sides]
    moves = {name: (medians[1][name] - medians[0][name]) * change for name in operators}
    return max((name for name in moves if moves[name] > 0), key=moves.__getitem__, default=None)


def steps_of(query: Query, nights: Sequence[Night], threshold: float) -> Iterator[tuple[object, ...]]:
    levels = [night.level(query) for night in nights]
    edges = [0, *find_steps(levels), len(levels)]
    for first, step, past in zip(edges, edges[1:], edges[2:], strict=False):
        before, after = (math.exp(statistics.median(levels[part])) for part in (slice(first, step), slice(step, past)))
        if abs(change := after / before - 1) > threshold:
            operator = moved_most(query, nights[first:step], nights[step:past], change)
            verdict = "slower" if change > 0 else "faster"
            yield query, nights[step].run.name, round(before), round(after), 100 * change, verdict, operator


def measured_drift(found: Mapping[Query, Sequence[Night]]) -> float:
    """How much runs differ beyond what their iterations explain, as `compare --drift` takes it."""
    samples = [night.warm[query] for query, nights in found.items() for night in nights]
    between = run_noise([night.level(query) for night in nights] for query, nights in found.items())
    return math.sqrt(max(between**2 - iteration_noise(samples) ** 2 / statistics.median(map(len, samples)), 0))


# ---- The query plan

PLAN_KEYS = keys_of("query node parent type detail decision count rows host_time_ns wall_time_ns device_time_ns")
NODE_MEASURES = (COUNT, CALL_MEASURES[1], CALL_MEASURES[2], Measure("device_time_ns", "sum", ("device_time_ns",)))


def same_run(trace: Trace, line: ResultsLine) -> float | None:
    """How far a line's durations are from the report's windows. None unless nearly all that both have agree."""
    times = {(record.query, record.iteration): record.duration_ns for record in line.records}
    own = grouped(trace.windows.occurrences.filter(unclosed=False), WINDOW, times=pl.col("duration_ns")).rows()
    logged = [(times.get((as_query(query), iteration), 0), durations) for query, iteration, durations in own]
    errors = [
        (min(abs(time - duration) for duration in durations), time) for time, durations in logged if time is not None
    ]
    close = [error for error, time in errors if time and clocks_agree(time, time + error)]
    return statistics.median(close) if close and len(close) >= 0.75 * len(errors) else None


def clock_offsets(records: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """What to take from each process's logged times. Clocks drift, so it is found for each window.

    Where a label was logged as often as it was recorded, the two pair off in order.
    """
    key = ["window", "pid", "label"]
    sides = [
        grouped(side, key, n=pl.len(), start=pl.col("start").sort(), end=pl.col("end").sort())
        for side in (records, ranges)
    ]
    pairs = sides[0].join(sides[1], on=[*key, "n"]).explode("start", "end", "start_right", "end_right")
    offset = (pl.col("start") - pl.col("start_right") + pl.col("end") - pl.col("end_right")) // 2
    return pairs.group_by(key[:2]).agg(offset=offset.sort().get(pl.len() // 2))


def enclosed(records: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """The `row` of each range that a record encloses, and that record's `node`. Both are of one process and label."""
    pairs = overlaps(records.with_columns(pl.col("start") - pl.col("slack"), pl.col("end") + pl.col("slack")), ranges)
    record, own = records[pairs["left"]], ranges[pairs["right"]]
    distance = (record["start"] - own["start"]).abs() + (record["end"] - own["end"]).abs()
    pairs = pairs.with_columns(record["node"], own["row"], distance=distance)
    pairs = pairs.filter(pl.col("end") - pl.col("start") == own["duration_ns"]).sort("distance", "row")
    if ranges["label"][0] == SCAN_LABELS[1]:  # its record is a whole task, so nearness says nothing
        return pairs.filter(pl.n_unique("node").over("row") == 1).select("row", "node").unique()
    found = [pairs.clear()]
    while len(pairs):  # one range for each record, the nearest pairs first
        found.append(pairs.filter(pl.col("left").is_first_distinct(), pl.col("right").is_first_distinct()))
        pairs = pairs.join(found[-1], on="left", how="anti").join(found[-1], on="right", how="anti")
        pairs = pairs.sort("distance", "row")
    return pl.concat(found).select("row", "node")


class Plans:
    """A run's plans, from the line of a results file that is that run, and the node of each operator range."""

    def __init__(self, trace: Trace, path: Path) -> None:
        lines = read_results(path)
        errors = {at: error for at, line in enumerate(lines) if (error := same_run(trace, line)) is not None}
        if not errors:
            remedy = "drop --window" if trace.rules.window else "give the results file of that very run"
            raise CprError(f"no run in {path} has the durations of the windows of {trace.name}; {remedy}")
        self.trace, self.path = trace, path
        line = lines[min(errors, key=errors.__getitem__)]
        self.traces = read_traces(path, line.number)
        failed = (record for record in line.records if record.duration_ns is None)
        trace.add_failures((query, None if iteration < 0 else iteration) for query, iteration, _ in failed)

    @property
    def lack(self) -> str | None:
        if self.traces.plans:
            return None
        if len(self.traces.evaluations):
            return f"{self.path} has traces but no plan; only the streaming engine logs one, so run with that"
        return f"{self.path} has no traces; run the benchmark with CUDF_POLARS_LOG_TRACES=1 and --collect-traces"

    def with_windows(self, logged: pl.DataFrame) -> pl.DataFrame:
        windows = self.trace.windows.distinct.with_columns(pl.col("query").cast(pl.String))
        slack = rounded(SLACK_NS + SLACK_SHARE * pl.col("duration_ns"))
        return logged.join(windows.select("window", *WINDOW, slack=slack), on=WINDOW).drop(WINDOW)

    @cached_property
    def operators(self) -> pl.DataFrame:
        """The operator ranges, each with its `node`. The offsets are checked: most records must find their range."""
        ranges = self.trace.operators.drop_nulls("window").with_columns(pid=pl.col("process") % PID_STRIDE)
        records = self.with_windows(self.traces.evaluations).join(ranges, on="label", how="semi")
        exact = records.filter(pl.col("label") != SCAN_LABELS[1])
        offsets = clock_offsets(exact, ranges)
        shifted = records.join(offsets, on=["window", "pid"]).with_columns(pl.col("start", "end") - pl.col("offset"))
        own, found = ranges.partition_by("pid", "label", as_dict=True), [ranges.select("row", node=pl.lit("")).clear()]
        found += [enclosed(some, own[key]) for key, some in shifted.group_by("pid", "label") if key in own]
        nodes = pl.concat(found)
        if 2 * len(nodes) < max(len(exact.join(ranges, on="pid", how="semi")), 1):
            raise CprError(
                f"the traces in {self.path} do not fit the ranges of {self.trace.name}; give that run's own file"
            )
        return attach(ranges, nodes, ["row"])


def plan_tree(nodes: Mapping[str, PlanNode]) -> dict[str, str | None]:
    """Each node's parent, from the roots down and from left to right. A shared subtree is under its first reader."""
    read = {child for node in nodes.values() for child in node.children}
    parents: dict[str, str | None] = {}
    pending: list[tuple[str, str | None]] = [(key, None) for key in reversed(list(nodes)) if key not in read]
    while pending:
        key, parent = pending.pop()
        if key in nodes and key not in parents:
            parents[key] = parent
            pending += [(child, key) for child in reversed(nodes[key].children)]
    return parents


def query_plans(plans: Plans, windows: pl.DataFrame) -> tuple[dict[Query, dict[str, PlanNode]], pl.DataFrame]:
    """Each query's plan, which is that of its last iteration, and the windows that ran that very plan."""
    logged = [(as_query(q), plans.traces.plans.get((str(q), i), {})) for q, i in windows.select(WINDOW).rows()]
    latest = dict(logged) | {query: nodes for query, nodes in logged if nodes}
    same = [nodes.keys() == latest[query].keys() for query, nodes in logged]
    return latest, windows.filter(pl.Series(same, dtype=pl.Boolean))


def node_outputs(plans: Plans, windows: pl.DataFrame) -> pl.DataFrame:
    """Each node's `rows` in a mean iteration, and its `decision`. The ranks' rows add up, unless each has them all."""
    place, logged = ["query", "node"], {key: pl.max(key) for key in ("rows", "duplicated", "decision")}
    actors = among(plans.with_windows(plans.traces.actors), windows).with_columns(plans.trace.windows.names())
    actors = grouped(actors, ["window", *place, "pid"], **logged)
    adds_up = ~pl.col("duplicated").any() & (pl.count("rows") > 0)
    produced = pl.when(adds_up).then(pl.sum("rows")).otherwise(pl.max("rows"))
    actors = grouped(actors, ["window", *place], rows=produced, decision=pl.max("decision"))
    decisions = pl.col("decision").drop_nulls().unique().sort().str.join(", ").replace("", None)
    return grouped(actors, place, rows=rounded(pl.mean("rows")), decision=decisions)


def node_times(plans: Plans, selection: Selection) -> pl.DataFrame:
    """The rows of `plan`: each query's tree from the top, and then its operator time under no node."""
    trace, (latest, windows) = plans.trace, query_plans(plans, samples_of(plans.trace, selection))
    tree = frame_of(
        [
            (query, key, parent, nodes[key].type, nodes[key].detail)
            for query, nodes in latest.items()
            for key, parent in plan_tree(nodes).items()
        ],
        PLAN_KEYS[:5],
    ).with_columns(pl.col("query").cast(pl.String).cast(windows["query"].dtype))
    place, ranges = ["query", "node"], among(plans.operators, windows)
    ranges = ranges.with_columns(pl.when(attach(ranges, tree, place)["type"].is_not_null()).then("node"))
    times = summed(ranges, ["window", *place], NODE_MEASURES)
    times = per_iteration(times, windows, ["node"], measure_keys(*NODE_MEASURES))
    rows = pl.concat([tree, times.filter(pl.col("node").is_null()).select(place)], how="diagonal")
    rows = attach(attach(rows.sort("query", maintain_order=True), times, place), node_outputs(plans, windows), place)
    rows = rows.with_columns(pl.col("count").fill_null(0), rounded(pl.col(PLAN_KEYS[-3:]).fill_null(0)))
    unseen = among(windows, trace.blind) if trace.has_cuda else windows
    return unknown_where(rows, unseen.select("query"), ["device_time_ns"]).select(PLAN_KEYS)


# ==== Views ===========================================================================================================

# ---- Order and limit


def sort_cell(table: Table, text: str) -> tuple[Cell, bool]:
    """The column and direction that `--sort KEY[:asc|:desc]` means. Measures fall by default, and names rise."""
    name, direction = re.findall(r"(?is)^\s*(.*?)\s*(?:[: ]\s*(asc|desc))?\s*$", text.lower())[0]
    own = [table.cell(key) for key in table.rows.columns]
    found = [cell for cell in own if cell.column.key.lower() == name]
    found = found or [cell for cell in table.cells() if name not in ("", "%") and cell.column.title.lower() == name]
    found = found or [cell for cell in own if name and cell.column.key.lower().startswith(name)]
    found = [cell for cell in found if not cell.column.key.endswith("_pct")] or found  # a share sorts as its measure
    if len(found) != 1:
        raise UsageError(f"--sort does not know '{name}'; choose from {', '.join(table.rows.columns)}")
    column = table.column(found[0].column.key) if found[0].column.key else found[0].column
    return found[0]._replace(column=column), direction == "desc" if direction else column.unit not in ("id", "text")


def row_limit(display: Display, default: int | None) -> int:
    """A table may have a default limit. Other formats give every row."""
    limit = display.limit if display.limit is not None or display.format not in ("table", "html") else default
    return 2**31 if limit is None else min(limit, 2**31)


def with_rest(table: Table, most: int = 12) -> Table:
    """A table cut to its first rows, and one more that sums the rest."""
    total = pl.col("operator") == TOTAL if table.has_totals else pl.lit(False)
    rows = table.rows.filter(~total)
    if len(rows) <= most + 1:
        return table
    measures = [m._replace(rule="sum") if m.rule == "share" else m for m in table.measures]
    rest = added_up(rows[most:], [], measures)
    rest = rest.with_columns(pl.lit("").alias(key) for key in table.keys if rows.schema[key] == pl.String)
    rest = rest.with_columns(pl.lit(f"({len(rows) - most:,} more)").alias(table.keys[-1]))
    return table._replace(rows=pl.concat([rows[:most], rest, table.rows.filter(total)], how="diagonal_relaxed"))


def arranged(table: Table, display: Display, limit: int | None = None) -> Table:
    """A table sorted and limited as asked. A sorted table is a plain list: headings and branches would repeat."""
    rows, table = table.rows, table._replace(heading=None, branches=()) if display.format == "html" else table
    if display.sort is not None:
        (column, value_of), descending = sort_cell(table, display.sort)
        value = pl.col(column.key) if column.key else pl.lit(pl.Series(map(value_of, rows.to_dicts())))
        value = value.cast(pl.Float64, strict=False) if column.unit == "mixed" else value
        value = value.str.pad_start(20) if column is COLUMNS["offset"] else value
        first = [pl.col("operator") == TOTAL] if table.has_totals else []
        directions = [False] * len(first) + [descending]
        rows = rows.sort(*first, value, descending=directions, nulls_last=True, maintain_order=True)
        present = [cell.column.key for cell in table.cells()]
        keys = [key for key in table.keys if table.heading and key not in present]
        shown: list[str | Cell] = [*keys, *table.cells(), *([] if column.key in (*present, *keys) else [column.key])]
        table = table._replace(heading=None, margin=None, branches=(), shown=shown)
    if display.format == "html" and table.measures and rows.schema[table.keys[-1]] == pl.String:
        return with_rest(table._replace(rows=rows))
    matched = len(rows) if table.matched is None else table.matched
    return table._replace(rows=rows.head(row_limit(display, limit)), matched=matched)


def listing(
    table: Table, display: Display, notes: Iterable[Note] = (), footer: Iterable[Block] = (), limit: int | None = None
) -> Document:
    """The commonest document: one table, and some remarks under it."""
    table = arranged(table, display, limit)
    return Document(table, [table, *footer], list(notes))


def selection_flags(selection: Selection) -> list[str]:
    return [
        word for key in WINDOW if getattr(selection, key) for word in (f"--{key}", ",".join(getattr(selection, key)))
    ]


def window_heading(row: Row, whole: str = "Whole capture") -> str:
    process = f", process {row['process']}" if "process" in row else ""
    return (whole if row["query"] is None else window_name(row["query"], row["iteration"])) + process


def scope_footer(trace: Trace, selection: Selection, by: Sequence[str]) -> list[str]:
    """`queries` gives figures for one iteration, so a table that adds up several says so."""
    windows, which = len(trace.select(selection)), "warm iterations" if selection.warm else "iterations, warm or not"
    return [f"Sums over {windows:,} {which}."] if windows > 1 and "iteration" not in by else []


# ---- What the recording cannot show


def domain_trouble(trace: Trace) -> str | None:
    domain, used = trace.rules.domain, [name for name, count in trace.domains.items() if count]
    if domain in trace.domains:
        return None
    if not used:
        return f"{trace.name} has no NVTX ranges; record with `nsys profile --trace=cuda,nvtx`"
    return f"{trace.name} has no NVTX domain '{domain}'; choose --domain from {listed(used)}"


def need_domain(trace: Trace) -> None:
    if problem := domain_trouble(trace):
        raise CprError(problem)


def domain_notes(trace: Trace) -> list[str]:
    problem = domain_trouble(trace)
    return [f"No operators are known: {problem}."] if problem else []


def dimension_notes(trace: Trace, by: Sequence[str]) -> list[Note]:
    return domain_notes(trace) if {"operator", *WINDOW} & set(by) else []


def windows_named(trace: Trace, windows: pl.Series) -> str:
    """Some windows, by the name of their query where they are all of its iterations."""
    found = trace.windows.distinct.with_columns(chosen=in_windows(windows))
    found = found.select("query", pl.when(~pl.col("chosen").all().over("query")).then("iteration"), "chosen")
    names = found.filter("chosen").unique(maintain_order=True).select(WINDOW).rows()
    return listed(itertools.starmap(window_name, names), 3)


def why_blind(trace: Trace, process: int) -> str:
    if (use := trace.cuda.get(process)) is None:
        return "no CUDA records"
    if use.lost_kernels:
        return "CUDA launches and no kernels"
    return f"CUDA records that stop at {human(use.last, 'ns')} of {human(trace.bounds[1], 'ns')}"


def blind_notes(trace: Trace, selection: Selection) -> list[Note]:
    reasons: dict[str, list[int]] = defaultdict(list)
    blind = trace.keep(trace.blind.join(trace.unrecorded, on=trace.blind.columns, how="anti"), selection)
    for process in blind["process"].unique().sort():
        reasons[why_blind(trace, process)].append(process)
    said = listed((f"process {listed(processes, 4)} has {reason}" for reason, processes in reasons.items()), 3)
    where = f" in {windows_named(trace, blind['window'])}" if trace.windows else ""
    return [f"The GPU is unknown{where}, not idle, and its figures are null or too low: {said}."] if reasons else []


def cuda_notes(trace: Trace, selection: Selection, effect: str) -> list[Note]:
    if not trace.has_cuda:
        return [f"No CUDA activity was recorded, so {effect}. That needs a GPU, and `cuda` in nsys's --trace."]
    if notes := blind_notes(trace, selection):
        return notes
    if not any(facts.counts["kernels"] for facts in trace.facts):
        return ["The recording holds no kernels."]
    last = max(use.last for use in trace.cuda.values())
    windows = trace.select(selection).filter(pl.col("end") > last)
    if windows.filter(GOOD_PART * (pl.col("end") - last) > pl.col("duration_ns")).is_empty():
        return []
    later = among(trace.working.filter(pl.col("start") > last), windows)
    lasting = GOOD_PART * later.select(union_length()).item() > windows["duration_ns"].sum()
    doubtful = lasting and len(later) >= (3 if trace.windows else 1)  # a query may well end on the host
    note = f"CUDA records stop at {human(last, 'ns')}, and operators go on: the GPU may not have been idle."
    return [note] if doubtful else []


def window_doubts(trace: Trace, selection: Selection) -> list[Note]:
    """Notes on the selected windows that are not what they seem."""
    notes, chosen = [], trace.select(selection)
    if failed := failures_in(trace, selection):
        names = listed(dict.fromkeys(query for query, _ in failed))
        notes.append(f"The runner reported failures in query {names}. A failed iteration is never a warm sample.")
    if len(on_cpu := among(chosen, trace.on_cpu)):
        names = windows_named(trace, on_cpu["window"])
        notes.append(
            f"{names} fell back to the CPU: ConvertIR ran without ExecuteIR. No verdict or finding rests on that."
        )
    if len(missed := among(trace.unrecorded, chosen)):
        reports = listed(
            (m.name for m in trace.reports if set(missed["process"]) & {*m.numbers["process"].values()}), 3
        )
        notes.append(
            f"{windows_named(trace, missed['window'])} ran outside the recording of {reports}, whose GPU is unknown "
            "there, not idle. Its figures are null or too low."
        )
    if len(clashing := among(chosen, trace.windows.overlapping)):
        notes.append(
            f"Windows overlap ({windows_named(trace, clashing['window'])}). A range on a window's own thread is that "
            "window's; other work goes by time alone, and may be another query's."
        )
    return notes


def unmatched_notes(key: str, terms: Sequence[str], names: Sequence[object]) -> list[Note]:
    lacking = [term for term in terms if not picked([term], names)]
    return [f"--{key} '{term}' matches nothing{nearest(term, names)}." for term in lacking]


def doubts(trace: Trace, selection: Selection) -> list[Note]:
    """What any view should say of a selection: the terms that match nothing, and the `window_doubts`."""
    notes = []
    for key, terms in zip(WINDOW, (selection.query, selection.iteration), strict=True):
        notes += unmatched_notes(key, terms, trace.windows.distinct[key].unique().to_list())
    return notes + window_doubts(trace, selection)


def window_notes(trace: Trace) -> list[Note]:
    """What bears on times that are clipped to the windows."""
    own = trace.windows.occurrences
    if not trace.windows:
        where = f" in '{trace.rules.domain}'" if trace.rules.domain != OPERATOR_DOMAIN in trace.domains else ""
        return [
            f"There are no `Query N - Iteration M` ranges{where}, so the whole capture is one window; see --window."
        ]
    if own.select("window", "process").is_duplicated().any():
        return ["A process repeats a window. Its longest occurrence gives the duration; sums cover them all."]
    longest = trace.windows.distinct.select("window", length="duration_ns", first="start", last="end")
    beyond = pl.max_horizontal(pl.col("first") - pl.col("start"), pl.col("end") - pl.col("last"))
    if len(own.join(longest, on="window").filter(beyond * 10 > pl.col("length"))):
        return [
            "Processes are out of step. Times are clipped to each window's longest process, so some work is outside."
        ]
    return []


def byte_notes(trace: Trace, selection: Selection) -> list[Note]:
    domain = trace.rules.kvikio_domain
    if not trace.domains.get(domain):
        return [f"Bytes are unknown: the NVTX domain '{domain}' has no ranges. Record it, or see --kvikio-domain."]
    notes = []
    if unsized := trace.transfers["bytes"].null_count():
        notes.append(f"{counted(unsized, 'kvikio request has', 'kvikio requests have')} no size, and no bytes in sums.")
    if names := unmeasured(trace):
        notes.append(f"Bytes are too low: there are scans but no '{domain}' ranges in {listed(names, 3)}.")
    if len(scanless := scanless_reads(trace, selection)) and trace.rules.domain == OPERATOR_DOMAIN in trace.domains:
        where = windows_named(trace, scanless["window"])
        notes.append(
            f"{where}: bytes were read with no Scan range, as in a native scan, so there is no scan time or rate."
        )
    return notes


def attribution_notes(trace: Trace, selection: Selection) -> list[Note]:
    notes = cuda_notes(trace, selection, "device times are unknown and stand as 0")
    if len(strays := stray_totals(trace)):
        ranges, host = counted(strays["count"].item(), "operator range"), human(strays["host_time_ns"].item(), "ns")
        notes.append(f"Left out: {ranges} outside every window, with {host} of host time.")
    if outside := trace.kernel_ns - attributed_ns(trace):
        unlaunched = sum(facts.unlaunched_ns for facts in trace.facts)
        cause = f", {human(unlaunched, 'ns')} of it with no launch call recorded" if unlaunched else ""
        amount = share(outside, trace.kernel_ns)
        notes.append(f"{amount} of the run's kernel time is outside every operator{cause}; `kernels` shows it.")
    if trace.rules.domain == trace.rules.kvikio_domain and any(facts.has_callbacks for facts in trace.facts):
        notes.append("kvikio's callback ranges are never read, and are not shown.")
    return notes


# ---- summary and io


def call_notes(trace: Trace, effect: str) -> list[Note]:
    problem = trace.obstacle(CUDA_CALLS)
    return [f"{effect}, since the CUDA calls are not cached yet: {problem}."] if problem else []


def rank_table(table: Table) -> Table:
    """The totals of each process in one row, with its busiest operator."""
    rows = ranked(table.rows.filter(pl.col("operator") != TOTAL), "host_time_ns").unique("process", keep="first")
    tops = dict(rows.select("process", "operator").rows())
    shown: list[str | Cell] = ["process", "count", "host_time_ns", "wall_time_ns", "device_time_ns"]
    shown.append(cell("Top operator", lambda row: tops.get(row["process"])))
    return Table(table.rows.filter(operator=TOTAL), ["process"], shown=shown, bar=["host_time_ns"])


def summary_view(trace: Trace, selection: Selection, display: Display) -> Document:
    need_domain(trace)
    asked = chosen_keys(selection.by, (*WINDOW, "process", "operator"))
    by = [key for key in asked if key == "process"]
    rows = operator_times(trace, selection, by).select(*by, *SUMMARY_KEYS, *(DETAIL_KEYS if selection.detail else ()))
    notes = doubts(trace, selection) + attribution_notes(trace, selection)
    notes += [] if rows["count"].sum() else ["There are no operator ranges here."]
    notes += call_notes(trace, "api_time_ns is unknown") if selection.detail else []
    heading = partial(window_heading, whole="All selected windows") if trace.windows else window_heading
    table = Table(rows, (*by, *WINDOW, "operator"), shown=SUMMARY_KEYS[2:], heading=heading, has_totals=True)
    table = table._replace(measures=[Measure(key, "sum") for key in SUMMARY_KEYS[3:] if "wall" not in key])
    if selection.detail:
        times = keys_of("host_time_ns self_time_ns api_time_ns sync_time_ns device_time_ns")
        table = table._replace(shown=("operator", "count", *times, "kernel_count", "copy_time_ns"))
    elif (
        display.format == "html" and not trace.has_cuda
    ):  # the original's 0 for an unknown device time is not passed on
        table = table._replace(shown=SUMMARY_KEYS[2:-2], bar=["wall_pct"])
    elif selection.total and asked == ["process"] and display.format == "table":
        table = rank_table(table)
    else:
        table = table._replace(bar=["wall_pct"])
    footer = [
        f"{query_name(query)}: process {process} works {lag:.1f} times as long as the others."
        for query, process, lag in (laggards(trace, selection).rows() if by else ())
    ]
    return listing(table, display, notes, [*(scope_footer(trace, selection, by) if selection.total else []), *footer])


def io_view(trace: Trace, selection: Selection, display: Display) -> Document:
    notes = doubts(trace, selection) + byte_notes(trace, selection)
    if by := chosen_keys(selection.by, IO_DIMENSIONS):
        rows = io_by(trace, selection, by)
        shown = [*by, *(key for key in IO_BY_KEYS if "writ" not in key or rows["write_count"].sum())]
        table = Table(rows, by, shown=shown, bar=["scan_wall_ns"], measures=READ_MEASURES + WRITE_MEASURES)
        return listing(table, display, notes + domain_notes(trace), scope_footer(trace, selection, by), 40)
    need_domain(trace)
    notes += cuda_notes(trace, selection, "device time is unknown and stands as 0")
    if selection.filtered and (strays := trace.scans["window"].null_count()):
        notes.append(f"Left out: {counted(strays, 'scan')} outside every window.")
    data = arranged(Table(io_totals(trace, selection), ()), display._replace(limit=None))
    pairs = [(COLUMNS[key].title, human(value, COLUMNS[key].unit)) for key, value in data.rows.to_dicts()[0].items()]
    untitled = [Column("name", "", "text", ""), Column("value", "", "id", "")]  # a list reads better than one wide row
    return Document(data, [Table(frame_of(pairs, ("name", "value")), ["name"], untitled)], notes, single=True)


# ---- queries


def spill_notes(trace: Trace, windows: pl.DataFrame) -> list[Note]:
    unsized = windows.filter("unsized")["window"]
    said = "spilled without saying how much, so spilled bytes are unknown or too low."
    return [f"{windows_named(trace, unsized)} {said}"] if len(unsized) else []


def spread(row: Row) -> float | None:
    return 100 * (row["max_ns"] - row["min_ns"]) / row["median_ns"] if row["max_ns"] != row["min_ns"] else None


def spill_line(row: Row) -> list[str]:
    size = "an unknown amount" if row["spilled_bytes"] is None else human(row["spilled_bytes"], "bytes")
    spilled = row["spill_ns"] or row["spilled_bytes"]
    return [f"spills {size} in {human(row['spill_ns'], 'ns')}"] if spilled else []


def iterations_view(trace: Trace, windows: pl.DataFrame, display: Display, notes: list[Note]) -> Document:
    if SHUFFLE_DOMAIN not in trace.domains:
        notes.append(f"Spilled bytes are unknown: the NVTX domain '{SHUFFLE_DOMAIN}' was not recorded.")
    shown = ["iteration", "duration_ns", *(key for key in (*SPLIT, "bytes_read", "failed") if windows[key].sum())]
    table = Table(windows.select(ITERATION_KEYS), WINDOW, shown=shown, bar=SPLIT, details=spill_line)
    return listing(table._replace(heading=lambda row: query_name(row["query"])), display, notes)


def cold_notes(trace: Trace, windows: pl.DataFrame) -> list[Note]:
    stand_in = trace.windows and (windows["sample"] & ~windows["warm"]).any()
    return ["Where a query has no iteration after its warm-up, the cold ones stand in as warm."] if stand_in else []


def queries_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by, windows = chosen_keys(selection.by, WINDOW), iteration_costs(trace, selection)
    notes = window_notes(trace) + doubts(trace, selection) + domain_notes(trace) + byte_notes(trace, selection)
    notes += cuda_notes(trace, selection, "kernel and copy time are unknown, and fall to the other parts")
    notes += spill_notes(trace, windows)
    if "iteration" in by:
        return iterations_view(trace, windows, display, notes)
    notes += cold_notes(trace, windows)
    if windows["unclosed"].any():
        notes.append("A window that was cut short counts in `iterations`, and in none of the times.")
    rows = query_costs(trace, selection, windows)
    shown: list[str | Cell] = [*QUERY_KEYS[:2], *(["failed"] if rows["failed"].sum() else []), *QUERY_KEYS[2:4]]
    shown += [cell("Spread", spread, "pct"), "bytes_read", "top_operator"]
    warm, cold = rows.select(whole_sum("median_ns"), whole_sum("cold_ns")).row(0)
    times = [f"{human(time, 'ns')} {word}" for time, word in ((warm, "warm"), (cold, "cold")) if time is not None]
    footer: list[Block] = [f"Total of {len(rows)} queries: {', '.join(times)}."] if len(rows) > 1 and times else []
    if display.format != "html":  # a page opens on the diagnosis
        footer += ["For what to fix first:", Shell(display.suggest("diagnose", *selection_flags(selection)))]
    return listing(Table(rows, ["query"], shown=shown, bar=SPLIT, details=spill_line), display, notes, footer)


# ---- kernels and copies


COPY_COLUMNS = (  # Nsight Compute has keys of the same names
    Column("source", "From GPU", "id", "physical GPU that was copied from; null for the host"),
    Column(
        "reason", "Reason", "text", "why unified memory migrated: fault, prefetch, speculative, eviction or counters"
    ),
)


def outside_footer(parts: pl.DataFrame) -> list[str]:
    outside = kernel_times(parts.filter(pl.col("operator").is_null()), ["call"])
    if not len(outside):
        return []
    calls = [
        f"{call or 'no range'} {human(time, 'ns')}" for call, time in outside.select("call", "device_time_ns").rows()
    ]
    amount = share(int(outside["device_time_ns"].sum()), int(parts["device_time_ns"].sum()))
    return [f"Outside operators: {amount}" + (f", under {listed(calls, 4)}." if outside["call"].count() else ".")]


def kernel_notes(trace: Trace, selection: Selection, by: Sequence[str], parts: pl.DataFrame) -> Iterator[Note]:
    yield from doubts(trace, selection) + cuda_notes(trace, selection, "there are no kernels")
    yield from domain_notes(trace) if "operator" in parts else ()
    if not len(parts) and (selection.operator or selection.kernel) and trace.kernel_ns:
        yield "No kernel passes the filters, which match whole names; use * for any text."
        if selection.operator and len(trace.operators):
            yield f"The operators are {listed(trace.operators['operator'].unique().sort(), 30)}."
    if "kernel" in by and "functor" not in by and not selection.full_names and len(parts):
        lead = kernel_times(parts, ["kernel"])["kernel"][0]
        if lead and len(parts.filter(pl.col("functor") != lead, kernel=lead)):
            yield f"The top kernel, {lead}, is a generic one of Thrust or CUB; `--by functor` says what it ran."
        elif parts["name_row"].n_unique() > 2 * parts["kernel"].n_unique():
            yield "Many kernels share a short name here; --full-names tells them apart."
    if selection.pattern and len(parts) and not any(parts[key].count() for key in pattern_groups(selection.pattern)):
        yield "--pattern matches no kernel; `kernels --full-names` shows the names that it is tried on."


def with_long_names(table: Table, traces: Sequence[Trace]) -> Table:
    """A demangled name can run to thousands of characters, so a row has its functor, and the name stands under it."""
    short = {
        full: functor_of(name, full) for trace in traces for name, full in trace.names["kernel", "full_name"].rows()
    }
    label = cell("Kernel", lambda row: short.get(row["kernel"]), key="kernel")
    shown = [label if item == "kernel" else item for item in table.shown or table.rows.columns]
    return table._replace(shown=shown, details=lambda row: [row["kernel"]] if row.get("kernel") else [])


def kernels_view(trace: Trace, selection: Selection, display: Display) -> Document:
    groups = pattern_groups(selection.pattern)
    default = (
        ("query", "operator", "call", "kernel") if display.format == "folded" else groups or ("operator", "kernel")
    )
    by = chosen_keys(selection.by, (*KERNEL_DIMENSIONS, *groups), default)
    explained = display.format == "table" and "operator" in by
    parts = kernels_by_name(trace, selection, [*by, "call"] if explained else by)
    branches = [kernel_times(parts, by[:depth]) for depth in range(1, len(by))]
    custom = [Column(key, key, "text", "") for key in groups]
    table = Table(kernel_times(parts, by), by, custom, bar=["device_pct"], branches=branches, measures=KERNEL_MEASURES)
    table = (
        with_long_names(table, [trace])
        if selection.full_names and "kernel" in by and display.format == "table"
        else table
    )
    footer = scope_footer(trace, selection, by) + (outside_footer(parts) if explained else [])
    return listing(table, display, kernel_notes(trace, selection, by, parts), footer, 40)


def copies_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = chosen_keys(selection.by, COPY_DIMENSIONS, ("direction", "memory"))
    notes = blind_notes(trace, selection) if trace.has_cuda else cuda_notes(trace, selection, "there are no copies")
    notes += doubts(trace, selection) + dimension_notes(trace, by)
    table = Table(copy_times(trace, selection, by), by, COPY_COLUMNS, bar=["bytes"])
    return listing(table, display, notes, scope_footer(trace, selection, by), 40)


# ---- api and memory

POOL_SHARE = 0.9  # of a peak, in one block


def api_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = chosen_keys(selection.by, CALL_DIMENSIONS, CALL_KEYS)
    rows = call_totals(trace, selection, by)
    notes = doubts(trace, selection) + blind_notes(trace, selection) + dimension_notes(trace, by)
    if not trace.recorded(CUDA_CALLS):
        notes.append("No CUDA calls were recorded. That needs a GPU, and `cuda` in nsys's --trace.")
    footer = [*scope_footer(trace, selection, by), "Idle is the wall time in which the caller's GPUs had no work."]
    if (rows["count"] == 0).any():
        footer.append("A row with no count is loading inside calls that count under their own kind.")
    table = Table(rows, by, bar=["host_time_ns"], measures=CALL_MEASURES)
    return listing(table, display, notes, footer if len(rows) else (), 30)


def memory_notes(trace: Trace, peaks: pl.DataFrame) -> Iterator[Note]:
    if silent := [m.name for m in trace.reports if m.facts.cuda and not m.facts.source_rows[ALLOCATIONS.name]]:
        yield f"Peaks may be too low: {listed(silent, 3)} has no allocation events."
    if strays := trace.table(ALLOCATIONS).select(pl.col("bytes").null_count()).collect().item():
        yield f"Ignored: {counted(strays, 'free')} with no recorded allocation, so peaks may be too low."
    pooled = ranked(peaks.filter(pl.col("largest") >= POOL_SHARE * pl.col("peak_bytes")), "largest")
    for row in pooled.unique("memory", keep="first", maintain_order=True).to_dicts():
        block = f"One block of {human(row['largest'], 'bytes')} is nearly all of a {row['memory']} peak"
        yield f"{block}. It looks like a pool, which nsys cannot see into."


def memory_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = chosen_keys(selection.by, (*WINDOW, "device", "memory", "operator"))
    if not trace.recorded(ALLOCATIONS):
        raise CprError(f"{trace.name} has no allocation events; record with `nsys profile --cuda-memory-usage=true`")
    peaks, holders = memory_use(trace, selection)
    notes = [
        *window_notes(trace),
        *doubts(trace, selection),
        *blind_notes(trace, selection),
        *memory_notes(trace, peaks),
    ]
    if "operator" in by:
        table = Table(holders.select(HOLDER_KEYS), HOLDER_KEYS[:5], shown=HOLDER_KEYS[2:], bar=["held_bytes"])
        table = table._replace(measures=[HELD, ALLOCATION_MEASURES[0]])
        footer = ["Held is what the operator allocated, in any window, that was live at the peak."]
        return listing(table._replace(heading=window_heading), display, notes + domain_notes(trace), footer, 100)
    shown = [key for key in MEMORY_KEYS if key != "peak_ns" and (trace.windows or key not in WINDOW)]
    return listing(Table(peaks.select(MEMORY_KEYS), MEMORY_KEYS[:4], shown=shown, bar=["peak_bytes"]), display, notes)


# ---- diagnose

FINDING_KEYS = (*BRACKET_KEYS, "evidence", "advice", "command")
SENTENCES = {  # for each noun of the evidence: what one and several are called, and what is said of them
    "call": ("call", "calls", "{count} of {name}: {time}{longest}"),
    "loading": ("", "", "{time} of loading inside {name}{longest}"),
    "kernel": ("launch", "launches", "{count} of {name}: {time}{longest}"),
    "copy": ("transfer", "transfers", "{count} ({name}): {bytes} in {time}"),
    "scan": ("scan", "scans", "{count} of {name}: {time}{longest}"),
    "host": ("range", "ranges", "{count} of {name}{longest}; this is the part outside CUDA calls"),
    "range": ("range", "ranges", "{count} of {name}: {time}{longest}"),
}
ASSUMPTIONS = (
    "Savings assume that the cause becomes free, the rest keeps its order and length, and nothing untraced was waited "
    "for. Upper bounds do not add up."
)


def evidence_text(trace: Trace, selection: Selection, row: Row) -> str:
    if row["cause"] == "imbalance":
        lags = laggards(trace, selection._replace(warm=not selection.iteration), at_least=1)
        own = [lag for lag in lags.to_dicts() if lag["query"] == row["top_query"]]
        said = [f"process {lag['process']} is in operators {lag['lag']:.1f} times as long as the others" for lag in own]
        return "; ".join([f"the slowest rank works {human(row['at_most_ns'], 'ns')} longer than the mean", *said])
    if row["noun"] is None:
        idle = "in which no recorded thread or GPU was at work" if row["cause"] == "untraced" else "in all"
        return f"{human(row['at_most_ns'], 'ns')} {idle}"
    one, several, sentence = SENTENCES["host" if row["cause"] == "host" else row["noun"]]
    count, name = row["count"], (row["name"] or "unnamed").split(", ")
    rare = count < 10 and abs(count - round(count)) > 1e-6  # in some iterations only, which rounding would hide
    how_many = f"on average {count:.2g} {several}" if rare else counted(round(count), one, several)
    figures = {"time": human(round(row["time_ns"]), "ns"), "bytes": human(row["bytes"], "bytes")}
    uneven = rare or count > 1.5 or row["max_ns"] > 1.5 * row["time_ns"]
    figures["longest"] = f", the longest {human(row['max_ns'], 'ns')}" if uneven else ""
    return sentence.format(count=how_many, name=listed(name, 2), **figures)


def deeper_command(trace: Trace, selection: Selection, display: Display, row: Row) -> str:
    command, operator = CAUSES[row["cause"]].command, row.get("operator")
    if row["cause"] == row["noun"] == "copy":
        command = "copies --by operator,direction,memory"
    name, *flags = ("timeline" if command.startswith("idle") and not trace.gpus else command).split()
    if row["cause"] == "kernel" and operator and not re.search("^-|://", operator):
        flags = ["--operator", operator, "--by", "functor"]
    warm = ["--warm"] if len(trace.windows.distinct) > 1 and not selection.iteration else []
    return display.suggest(name, *flags, *selection_flags(selection), *warm)


def finding_for(trace: Trace, selection: Selection, display: Display, whole: int, row: Row) -> Finding:
    cause, query, operator = CAUSES[row["cause"]], row["top_query"], row.get("operator")
    title, advice = cause.title + (f" in {operator}" if operator else ""), cause.advice
    if row["cause"] == "scan" and not operator and "operator" in row:
        title += ", on all threads" if row.get("whole") else " outside operators"
    focused = trace.select(selection)["query"].n_unique() > 1 and row["focus"] > 0.5
    title += f", {'' if 'query' in row else 'mostly '}query {query}" if focused else ""
    if row["noun"] == "call" and row["count"] > 1 and not trace.windows and row["max_ns"] > 0.9 * row["time_ns"]:
        advice = "One call is nearly all of it, as when CUDA starts up: try timing a second run in the same process"
    elif cause.settings and OPERATOR_DOMAIN in trace.domains:
        advice += f" (see {cause.settings})"
    own = (
        selection._replace(query=(str(query),))
        if focused and re.fullmatch(r"\w[\w.-]*( [^\W\d][\w.-]*)*", str(query))
        else selection
    )
    texts = evidence_text(trace, selection, row), f"{advice}.", deeper_command(trace, own, display, row)
    return Finding(title, row["at_least_ns"], row["at_most_ns"], whole, *texts, as_query(query))


def diagnosis_notes(trace: Trace, selection: Selection, rows: pl.DataFrame) -> Iterator[Note]:
    (windows, seen), samples = diagnosed_windows(trace, selection), samples_of(trace, selection)
    yield from window_notes(trace) + doubts(trace, selection) + domain_notes(trace)
    yield from cuda_notes(trace, selection, "waiting for the GPU cannot be told from host work")
    yield from [] if selection.iteration else cold_notes(trace, windows)
    if len(unused := samples.join(windows, on="window", how="anti")):
        yield f"Left out of the findings, for the reasons above: {windows_named(trace, unused['window'])}."
    if len(among(windows, trace.windows.overlapping)):
        yield "While windows overlap, the findings of each take in all that runs, whichever query it is for."
    if len(windows) and not seen:
        yield "Without the GPU's work no saving is certain, so every lower bound is 0."
    if (untraced := rows.filter(cause="untraced")["at_most_pct"].sum()) > 50:
        yield f"{untraced:.0f}% of the time is untraced, so little can be said. {CAUSES['untraced'].advice}."


def cold_line(trace: Trace, selection: Selection) -> list[str]:
    excess, causes = cold_excess(trace, selection) if not selection.iteration else (0, pl.DataFrame())
    if excess <= 0:
        return []
    leading = [f"{cause} +{human(round(time), 'ns')}" for cause, time in causes.head(3).rows() if time * 10 > excess]
    return [f"A cold pass takes {human(excess, 'ns')} longer{': ' if leading else ''}{', '.join(leading)}."]


def with_scans_whole(trace: Trace, selection: Selection, rows: pl.DataFrame) -> pl.DataFrame:
    """A scan waits for kvikio's pool, which has no operator. As two rows neither is ever alone, so people get one."""
    if len(rows.filter(cause="scan")) < 2:
        return rows
    parts = [
        rows.filter(pl.col("cause") != "scan"),
        findings(trace, selection, ["cause"]).filter(cause="scan").with_columns(whole=True),
    ]
    return pl.concat(parts, how="diagonal").sort(-pl.col("at_least_ns") - pl.col("at_most_ns"), maintain_order=True)


def diagnosis(trace: Trace, selection: Selection, display: Display, rows: pl.DataFrame) -> list[Block]:
    """The few findings that matter, between the time of one pass and what makes a cold one slower."""
    if not len(rows):
        return ["There is nothing here that findings could rest on."]
    windows = diagnosed_windows(trace, selection)[0]
    worthwhile = rows.filter((pl.col("at_most_pct") >= 2) | (pl.int_range(pl.len()) == 0))
    first = worthwhile.head(5 if display.format == "html" else 3) if display.limit is None else rows.head(display.limit)
    queries, heat = windows["query"].n_unique(), "warm " if windows["warm"].all() else ""
    what = f"One {heat}pass of {queries} queries" if queries > 1 else f"One {heat}iteration"
    lead = f"{what if trace.windows else 'The capture'} takes {human(one_pass(windows), 'ns')}."
    more = "" if display.format == "html" else "; --limit sets how many"
    rest = f"Showing {len(first)} of {len(rows):,} findings{more}."
    return [
        f"{lead} What removing each cause would save:",
        "",
        *(finding_for(trace, selection, display, one_pass(windows), row) for row in first.to_dicts()),
        *([rest] if len(first) < len(rows) else []),
        ASSUMPTIONS,
        *cold_line(trace, selection),
    ]


def diagnose_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = chosen_keys(selection.by, ("cause", "query", "operator"), ("cause", "operator"))
    by = by if "cause" in by else ["cause", *by]
    rows = findings(trace, selection, by)
    found = [finding_for(trace, selection, display, 0, row) for row in rows.to_dicts()]
    texts = frame_of([(item.evidence, item.advice, item.command) for item in found], FINDING_KEYS[-3:])
    table = arranged(Table(rows.hstack(texts).select(*by, *FINDING_KEYS), by), display._replace(limit=None))
    shown = attach(table.rows.select(by), rows, by)
    shown = (
        shown if selection.by or display.sort or not display.for_people else with_scans_whole(trace, selection, shown)
    )
    blocks = diagnosis(trace, selection, display, shown) if display.for_people else []
    return Document(arranged(table, display), blocks, list(diagnosis_notes(trace, selection, rows)))


# ---- idle


def gaps_view(trace: Trace, selection: Selection, display: Display, notes: list[Note]) -> Document:
    """Describing a gap is costly, so unless they are sorted by their description, only those shown are described."""
    gaps, keys = idle_gaps(trace, selection), (*WINDOW, "device", "start_ns")
    table = Table(frame_of([], GAP_KEYS), keys, matched=len(gaps))
    place = [*(WINDOW if trace.windows else ()), *(["device"] if len(trace.gpus) > 1 else [])]
    table = table._replace(shown=(*place, "duration_ns", "open_ranges", "function", "next_kernel"))
    notes += call_notes(trace, "The function that fills each gap is unknown")
    rows = longest_gaps(trace, gaps, len(gaps) if display.sort else row_limit(display, 15))
    if display.sort and sort_cell(table, display.sort)[0].column.key in rows:
        rows = arranged(Table(rows, keys), display, 15).rows
    return listing(table._replace(rows=described_gaps(trace, rows)), display, notes, limit=15)


def unowned_footer(trace: Trace, gaps: pl.DataFrame) -> list[str]:
    """What can be said of the gaps that no operator's work ended."""
    loose = gaps.filter(pl.col("operator_row").is_null())
    in_scans = Coverage(trace.scans.select("start", "end")).within(loose).sum()
    parts = {"had a scan open": int(in_scans), "ran to a window's end": loose.filter("trailing")["duration_ns"].sum()}
    said = " and ".join(f"{human(time, 'ns')} {where}" for where, time in parts.items() if time)
    first = "A gap goes to the operator whose work ended it. Shuffles and kvikio's copies have none."
    return [first + (f" Of that idle time, {said}." if said else "")]


def charged_view(
    trace: Trace, selection: Selection, display: Display, by: Sequence[str], notes: list[Note]
) -> Document:
    gaps = idle_gaps(trace, selection)
    charges = summed(gaps.lazy().with_columns(*trace.windows.names(), trace.pointed_to("operator")), by, GAP_MEASURES)
    footer = [*scope_footer(trace, selection, by), *unowned_footer(trace, gaps)]
    footer.append("Many short gaps mean that launches cannot keep up; `--gaps` describes long ones.")
    table = Table(ranked(charges, "idle_ns"), by, bar=["idle_pct"])
    return listing(table, display, notes + domain_notes(trace), footer if len(gaps) else (), 40)


def idle_view(trace: Trace, selection: Selection, display: Display) -> Document:
    by = chosen_keys(selection.by, (*WINDOW, "device", "operator"), (*WINDOW, "device"))
    notes = window_notes(trace) + doubts(trace, selection) + cuda_notes(trace, selection, "idle time is unknown")
    if selection.gaps and selection.by:
        raise UsageError("--gaps lists single gaps, and --by sums them; use one of the two")
    if selection.gaps:
        return gaps_view(trace, selection, display, notes)
    if "operator" in by:
        return charged_view(trace, selection, display, by, notes)
    rows = summed(busy_times(trace, trace.select(selection)), by, BUSY_MEASURES)
    busy = pl.when(pl.col("busy_ns").is_not_null()).then(percent("busy_ns", pl.col("duration_ns")))
    return listing(Table(rows.with_columns(busy_pct=busy), by, bar=["busy_pct"]), display, notes)


# ---- timeline and sql


def timeline_view(trace: Trace, selection: Selection, display: Display) -> Document:
    windows = trace.select(selection)
    chosen = windows.sort("sample", "duration_ns", descending=True, maintain_order=True).head(1)
    query, iteration, start, end = chosen.select(*WINDOW, "start", "end").row(0)
    title = window_name(query, iteration)
    one = selection._replace(query=(str(query),), iteration=(str(iteration),)) if trace.windows else selection
    notes = window_notes(trace) + doubts(trace, one) + domain_notes(trace)
    notes += cuda_notes(trace, one, "there are no GPU lanes")
    if len(windows) > 1:
        which = f"the slowest {'warm ' if chosen['warm'].item() else ''}one of {len(windows)} windows"
        notes.append(f"{title} is {which}; choose with --query and --iteration.")
    drawing = [Column(key, key, "text", "") for key in ("group", "nests")]
    table = arranged(Table(window_spans(trace, chosen), ("lane", "process", "start_ns"), drawing), display)
    if len(table.rows) != table.matched and display.format in ("table", "svg", "perfetto"):
        notes.append(f"--limit keeps {len(table.rows):,} of {table.matched:,} spans, so the lanes show too little.")
    data = table._replace(rows=table.rows.select(TIMELINE_KEYS), shown=())
    return Document(data, [Chart(title, start, end, table.rows)], notes)


def sql_column(key: str, dtype: pl.DataType, computed: set[str]) -> Column:
    """Only a column that comes straight from a table has a unit."""
    if not dtype.is_numeric():
        return Column(key, key, "bool" if dtype == pl.Boolean else "text", "")
    straight = key not in computed and any(key in kind.public.split() for kind in PUBLIC_KINDS.values())
    unit = next((column for column in COPY_COLUMNS if column.key == key), COLUMNS[key]).unit if straight else "number"
    return Column(key, key, unit, "")


def sql_view(trace: Trace, selection: Selection, display: Display) -> Document:
    rows, used, computed = (
        sql_rows(trace, selection),
        sql_kinds(selection.statement),
        computed_names(selection.statement),
    )
    notes = doubts(trace, selection) + domain_notes(trace) + (byte_notes(trace, selection) if READS in used else [])
    notes += cuda_notes(trace, selection, "its tables are empty") if any(kind.anchor for kind in used) else []
    if ALLOCATIONS in used and not trace.recorded(ALLOCATIONS):
        notes.append("No allocations were recorded. That needs `nsys profile --cuda-memory-usage=true`.")
    custom = [sql_column(key, dtype, computed) for key, dtype in rows.schema.items()]
    return listing(Table(rows, (), custom), display, notes, limit=100)


# ---- info and clean

INFO_KEYS = keys_of("section name value")


class Fact(NamedTuple):
    section: str
    name: str
    value: object
    unit: str = "text"  # to show it in


def spoken(name: str, unit: str) -> str:
    """A key without the unit that its value is shown with."""
    return name.removesuffix(f"_{unit}").replace("_", " ") if name.endswith(f"_{unit}") else name


def fact_table(facts: Sequence[Fact]) -> Table:
    units = {(fact.section, fact.name): fact.unit for fact in facts}
    shown = [
        cell("", lambda row: spoken(row["name"], units[row["section"], row["name"]])),
        cell(
            "", lambda row: human(json.loads(row["value"] or "null"), units[row["section"], row["name"]]), key="value"
        ),
    ]
    rows = frame_of([(fact.section, fact.name, mixed(fact.value)) for fact in facts], INFO_KEYS)
    return Table(rows, INFO_KEYS[:2], shown=shown, heading=lambda row: row["section"], margin=lambda _: ("  ", ""))


def report_facts(trace: Trace) -> Iterator[Fact]:
    yield Fact("run", "duration_ns", trace.bounds[1] - trace.bounds[0], "ns")
    yield from (Fact("exporter", report.name, report.facts.exporter) for report in trace.reports)
    for report in trace.reports:
        origin = f" in {report.name}" if len(trace.reports) > 1 else ""
        for process, command in report.facts.processes:
            yield Fact("processes", str(report.numbers["process"][process]), f"{command or 'unnamed'}{origin}")
    yield from (Fact("gpus", str(gpu), name) for gpu, name in trace.gpus.items())
    yield from (Fact("domains", name, count, "count") for name, count in sorted(trace.domains.items()))


def event_facts(trace: Trace, selection: Selection) -> Iterator[Fact]:
    for query, iterations in grouped(
        trace.select(selection).drop_nulls("query"), ["query"], all=pl.col("iteration")
    ).rows():
        yield Fact("queries", f"query {query}", f"iterations {listed(iterations)}")
    for name in trace.facts[0].counts:
        recorded = trace.has_cuda if name != "ranges" else any(facts.has_nvtx for facts in trace.facts)
        yield Fact("events", name, sum(facts.counts[name] for facts in trace.facts) if recorded else None, "count")
    attributed = 100 * attributed_ns(trace) / trace.kernel_ns if trace.kernel_ns else None
    yield Fact("attribution", "kernel_time_ns", trace.kernel_ns if trace.has_cuda else None, "ns")
    yield Fact("attribution", "attributed_pct", attributed, "pct")
    yield Fact("attribution", "ranges_outside_windows", stray_totals(trace)["count"].sum(), "count")
    said = dict.fromkeys(warning for facts in trace.facts for warning in facts.warnings)
    yield from (Fact("nsys warnings", str(number), warning) for number, warning in enumerate(said, 1))
    left_open = Counter(trace.landmarks.filter("unclosed").sort("start").select("label", "process").rows())
    for (label, process), count in itertools.islice(left_open.items(), 50):
        yield Fact("open at the end", label, f"{counted(count, 'range')} in process {process}")


def info_view(trace: Trace, selection: Selection, display: Display) -> Document:
    notes = doubts(trace, selection) + domain_notes(trace) + cuda_notes(trace, selection, "its counts are unknown")
    if any(facts.has_callbacks for facts in trace.facts):
        notes.append("kvikio's callback ranges are never read, and are not counted.")
    return listing(fact_table([*report_facts(trace), *event_facts(trace, selection)]), display, notes)


def clean_view(removed: Sequence[tuple[str, int]], _ask: Selection, display: Display) -> Document:
    notes = [] if removed else ["There was no cache to remove."]
    return listing(Table(frame_of(removed, ("path", "bytes")), ["path"]), display, notes)


# ---- compare

COMPARE_KEYS = keys_of(
    "query base_ns new_ns change_pct low_pct high_pct base_n new_n verdict top_operator base_spikes new_spikes"
)
FLAGGED = ("slower", "faster", "unclear")
GATE_SLOWER, GATE_UNKNOWN = 3, 4
GATE_WORDS = {0: "passed", GATE_SLOWER: "failed, as a query is slower", GATE_UNKNOWN: "could not judge every query"}


class Comparison:
    """Two runs, their verdicts, and what moved in them."""

    def __init__(self, base: Run, new: Run, selection: Selection) -> None:
        self.runs, self.selection, self.verdicts = (
            {"BASE": base, "NEW": new},
            selection,
            judge_runs(base, new, selection),
        )
        self.traces = (base.trace, new.trace) if base.trace and new.trace else None
        self.warm = [run.warm(selection.warmup) for run in (base, new)]
        self.unmatched = unmatched_notes("query", selection.query, list(self.verdicts))

    def obstacles(self, by: Sequence[str]) -> Iterator[Note]:
        """What one run did not record has neither appeared nor vanished, so then no change is given."""
        traces = self.traces or ()
        for name, trace, other in zip(self.runs, traces, traces[::-1], strict=False):
            if not trace.has_cuda and ("kernel" in by or ("cause" in by and other.has_cuda)):
                yield f"{name} has no CUDA activity, so {'kernels' if 'kernel' in by else 'causes'} cannot be compared."
            elif "cause" in by and other.domains[GIL_DOMAIN] and not trace.domains[GIL_DOMAIN]:
                yield f"Only {name} was recorded without --trace=python-gil, so causes cannot be compared."
            elif not {"kernel", "cause"} & set(by) and (problem := domain_trouble(trace)):
                yield f"Operators cannot be compared: {problem}."

    def changes(self, by: Sequence[str]) -> pl.DataFrame:
        if self.traces is None or any(self.obstacles(by)):
            return frame_of([], ("query", *by, *MOVED_KEYS, *WALL_KEYS[:3]))
        return changes(*self.traces, self.selection, by)

    @cached_property
    def operators(self) -> dict[Query, list[Row]]:
        found = self.changes(["operator"]).rows_by_key("query", named=True)
        return {as_query(query): rows for query, rows in found.items()}

    @cached_property
    def causes(self) -> list[Row]:
        """They need the CUDA calls, so they are found only when a flagged query is shown to a person."""
        readable = not any(trace.obstacle(CUDA_CALLS) for trace in self.traces or ())
        return self.changes(["cause"]).to_dicts() if readable else []

    @cached_property
    def surroundings(self) -> list[dict[Query, tuple[float | None, float | None]]]:
        return [surroundings(trace, self.selection) for trace in self.traces or ()]

    def figures(self, query: Query) -> Row:
        """A row of `compare`. A side with no warm iteration shows its cold time, on which no verdict rests."""
        found = self.verdicts[query]
        row: Row = {"query": query, "verdict": found.verdict}
        for side, run, warm, kept in zip(("base", "new"), self.runs.values(), self.warm, found.kept, strict=True):
            samples = kept or warm.get(query) or run.warm(0).get(query)
            row[f"{side}_ns"] = round(math.exp(log_moments(samples)[0])) if samples else None
            row[f"{side}_n"] = len(warm.get(query, ()))
            row[f"{side}_spikes"] = len(warm[query]) - len(kept) if kept else 0
        change = found.change
        if change is None and row["base_ns"] and row["new_ns"] and found.verdict != "failed":
            change = math.log(row["new_ns"] / row["base_ns"])
        reach = {"change_pct": 0, "low_pct": found.margin and -found.margin, "high_pct": found.margin}
        for key, margin in reach.items():
            row[key] = None if change is None or margin is None else 100 * math.expm1(min(change + margin, 700))
        along = self.along(query, change)
        return row | {"top_operator": along[0]["operator"] if along else None}

    def along(self, query: Query, change: float | None) -> list[Row]:
        """The operators that moved in the direction of a change."""
        return [row for row in self.operators.get(query, ()) if row["change_ns"] * (change or 0) > 0]

    def explanation(self, row: Row) -> list[str]:
        """The lines under a flagged query."""
        if row["verdict"] not in FLAGGED or self.traces is None:
            return []
        query = as_query(row["query"])
        causes = [c for c in self.causes if as_query(c["query"]) == query and c["change_ns"] * row["change_pct"] > 0]
        lines = [f"leading cause: {c['cause']}, {from_to(c['base_ns'], c['new_ns'], 'ns')}" for c in causes[:1]]
        operators = self.along(query, row["change_pct"]) or self.operators.get(query, [])
        for moved in operators[:3]:
            if abs(moved["change_ns"]) * 10 >= abs(operators[0]["change_ns"]) > 0:
                line = f"{moved['operator']}: {from_to(moved['base_ns'], moved['new_ns'], 'ns')} of host time"
                calls = f", calls {calls_text(moved)}" if "->" in calls_text(moved) else ""
                lines.append(f"{line} ({moved['status'] or human(moved['change_pct'], 'change')}){calls}")
        sides = (side.get(query, (None, None)) for side in self.surroundings)
        for (topic, unit), before, after in zip((("bytes read", "bytes"), ("GPU idle", "ns")), *sides, strict=True):
            if before is not None and after is not None and abs(after - before) > 0.01 * before:
                lines.append(f"{topic}: {from_to(before, after, unit)}")
        return lines

    @property
    def status(self) -> int:
        if any(found.verdict == "slower" for found in self.verdicts.values()):
            return GATE_SLOWER
        new = self.runs["NEW"].iterations
        unsure = any(f.verdict in ("unknown", "failed") or query not in new for query, f in self.verdicts.items())
        judged = any(found.margin is not None for found in self.verdicts.values())
        return GATE_UNKNOWN if unsure or self.unmatched or not judged else 0


def from_to(before: object, after: object, unit: str) -> str:
    return f"{human(before, unit)} -> {human(after, unit)}"


def calls_text(row: Row) -> str:
    return " -> ".join(dict.fromkeys(human(row[key], "number") for key in ("base_count", "new_count")))


def same_recording(base: Run, new: Run) -> bool:
    if base.trace and new.trace:
        before, after = ({facts.session for facts in trace.facts} - {None} for trace in (base.trace, new.trace))
        return bool(before) and before == after
    return not (base.trace or new.trace) and base.iterations == new.iterations


def side_notes(found: Comparison, name: str, run: Run) -> Iterator[Note]:
    """What one of the two runs lacks, or cannot show."""
    if absent := [query for query in found.verdicts if query not in run.iterations and query is not None]:
        yield f"Missing from {name}: query {listed(absent)}."
    if (trace := run.trace) is None:
        if failed := [query for query in found.verdicts if query in run.failed]:
            yield f"{name}: query {listed(failed)} has failed iterations, which are no samples."
        return
    if len(cut := trace.select(found.selection).filter("unclosed")):
        yield f"{name} was cut short in {windows_named(trace, cut['window'])}, which is no sample."
    own = (
        run_notes(trace)
        + window_notes(trace)
        + blind_notes(trace, found.selection)
        + window_doubts(trace, found.selection)
    )
    yield from (f"{name}: {note}" for note in own)


def difference_notes(found: Comparison, by: Sequence[str]) -> Iterator[Note]:
    """What else differs between the runs, and could explain a change."""
    base, new = found.runs.values()
    for topic, before, after in zip(("query set", "scale factor"), base.suite, new.suite, strict=True):
        if before and after and before != after:
            yield f"The {topic} differs: {human(before, 'number')} in BASE, {human(after, 'number')} in NEW."
    gpus = [Counter(sorted(run.gpus)) for run in (base, new)]
    alike = (base.trace is None) == (new.trace is None)  # a results file lists every GPU, and a report those used
    if gpus[0] != gpus[1] if alike else all(gpus) and set(gpus[0]) != set(gpus[1]):
        said = [listed(f"{count} x {name}" for name, count in names.items()) or "none" for names in gpus]
        yield f"The GPUs differ: {said[0]} in BASE, {said[1]} in NEW."
    if base.trace and new.trace and (before := len(base.trace.processes)) != (after := len(new.trace.processes)):
        yield f"The number of processes differs: {before} in BASE, {after} in NEW."
    if same_recording(base, new):
        yield "BASE and NEW are the same recording."
    for name, run in found.runs.items():
        yield from side_notes(found, name, run)
    if "cause" in by and found.traces and not any(trace.has_cuda for trace in found.traces):
        yield from cuda_notes(found.traces[0], found.selection, "waiting for the GPU cannot be told from host work")
    yield from (*found.unmatched, *found.obstacles(by))


def sample_notes(found: Comparison, rows: Sequence[Row]) -> Iterator[Note]:
    """Where there are too few iterations, how many would do."""
    if few := sum(row["verdict"] == "unknown" and min(row["base_n"], row["new_n"]) < 2 for row in rows):
        yield (
            f"Too few iterations to judge {counted(few, 'query', 'queries')}: each run needs 2 warm ones, and without "
            f"any the figures are cold. Record at least {found.selection.warmup + 2} iterations, and better "
            f"{found.selection.warmup + 5}."
        )
    if spiky := [row["query"] for row in rows if row["new_spikes"] > row["base_spikes"]]:
        yield f"Query {listed(spiky)}: NEW has more spikes than BASE. They were set aside, but could be the change."
    for query, judged in found.verdicts.items():
        if judged.verdict == "unclear" and judged.noise and judged.change:
            enough = judged.noise.iterations_to_show(judged.change)
            remedy = (
                f"about {enough} warm iterations in each run would tell" if enough else "more iterations will not tell"
            )
            yield f"Query {query} is unclear: at this noise and --drift, {remedy}."


def compare_footer(found: Comparison, rows: Sequence[Row]) -> list[str]:
    changes = [math.log(row["new_ns"] / row["base_ns"]) for row in rows if row["change_pct"] is not None]
    tally = Counter(row["verdict"] for row in rows)
    said = ", ".join(f"{count} {word.replace('~', 'under the threshold (~)')}" for word, count in tally.most_common())
    mean = human(100 * math.expm1(math.fsum(changes) / max(len(changes), 1)), "change")
    overall = [f"Geometric mean: {mean} over {counted(len(changes), 'query', 'queries')}."] if changes else []
    gate = GATE_WORDS[found.status] + ("" if found.status else f", with {tally['unclear']} unclear")
    return [*overall, f"Verdicts: {said}.", *([f"The gate {gate}."] if found.selection.gate else [])]


def changes_table(found: Comparison, by: Sequence[str]) -> tuple[Table, str]:
    """The rows of `compare --by`, and a line that says what they are."""
    rows, keys = found.changes(by), ["query", *by]
    change = cell("Change", lambda row: row["status"] or human(row["change_pct"], "change"), "id")
    shown: list[str | Cell] = [*keys, "base_ns", "new_ns", change, cell("Calls", calls_text, "id")]
    if "cause" in by:
        rows = rows.with_columns(pl.lit(None, pl.Float64).alias(key) for key in ("base_count", "new_count"))
        remark = "How long each cause is active in a warm iteration, the largest change first. Causes can overlap."
        return Table(rows.select(*keys, *MOVED_KEYS), keys, shown=shown[:-1]), remark
    if "kernel" in by:
        remark = "Device time and calls per warm iteration, the largest change first."
        return Table(rows.select(*keys, *MOVED_KEYS), keys, shown=shown), remark
    judged = operator_verdicts(*found.traces, found.selection) if found.traces else {}
    verdicts = pl.Series([judged[as_query(query), name].verdict for query, name in rows[keys].rows()], dtype=pl.String)
    rows = rows.with_columns(verdict=verdicts).select(*keys, *MOVED_KEYS, *WALL_KEYS)
    wall = cell("Change", lambda row: row["status"] or human(row["wall_change_pct"], "change"), "id")
    shown = [*keys, *WALL_KEYS[:2], wall, "verdict", cell("Host", lambda row: row["change_pct"], "change"), shown[-1]]
    remark = (
        "Per warm iteration. Host is the change in summed host time, which grows with threads, and orders the rows."
    )
    return Table(rows, keys, shown=shown), remark


def compare_view(runs: tuple[Run, Run], selection: Selection, display: Display) -> Document:
    by = [key for key in chosen_keys(selection.by, ("query", "operator", "kernel", "cause")) if key != "query"]
    if {"kernel", "cause"} <= set(by):
        raise UsageError("--by takes kernel or cause, and not both")
    found = Comparison(*runs, selection._replace(warm=False))  # it takes the warm ones anyway, and must see the others
    if by and found.traces is None:
        raise CprError("a results file has only durations; drop --by, or give two reports")
    rows = [found.figures(query) for query in found.verdicts]
    footer = compare_footer(found, rows)
    if by:
        table, remark = changes_table(found, by)
        long = selection.full_names and "kernel" in by and display.format == "table"
        table = with_long_names(table, found.traces or ()) if long else table
        footer = [remark, footer[-1]] if selection.gate else [remark]
    else:
        shown: list[str | Cell] = [*COMPARE_KEYS[:6], cell("n", "{base_n}/{new_n}".format_map, "id"), "verdict"]
        if display.format == "html":  # a phone shows only the first columns
            shown.insert(4, shown.pop())
        frame = frame_of([map(row.get, COMPARE_KEYS) for row in rows], COMPARE_KEYS)
        table = Table(frame, ["query"], shown=shown, details=found.explanation)
    table, notes = (
        arranged(table, display, 30 if by else None),
        [*difference_notes(found, by), *sample_notes(found, rows)],
    )
    lead = [" ".join(reversed(footer)), f"BASE is {runs[0].name}, and NEW is {runs[1].name}."]
    blocks: list[Block] = [table, *footer] if display.format == "table" else [*lead, table]
    return Document(table, blocks, notes, found.status if selection.gate else 0)


# ---- trend

SPARKS, SPARK_WIDTH = "▁▂▃▄▅▆▇█", 40


def sparkline(levels: Sequence[float | None]) -> str:
    """Log durations, oldest first. The full height is at least a fifth, so that noise stays flat."""
    size = -(-len(levels) // SPARK_WIDTH)
    bins = [[level for level in levels[at : at + size] if level is not None] for at in range(0, len(levels), size)]
    middles = [statistics.median(some) if some else None for some in bins]
    present = [level for level in middles if level is not None]
    low, high = min(present), max(present)
    height = min(max(high - low, 0.2), max(3 * (statistics.median(present) - low), 0.7))
    return "".join(" " if level is None else SPARKS[min(round(7 * (level - low) / height), 7)] for level in middles)


def one_history(nights: Sequence[Night]) -> tuple[list[Night], list[Note]]:
    """Each run once and in order, less those of another query set or scale factor than the last."""
    repeats = {id(night): night.run.name for night in repeated_lines(nights)}
    nights = [night for night in nights if id(night) not in repeats]
    notes = [f"Left out: {listed(repeats.values(), 3)}, as a run that is given twice counts once."] if repeats else []
    if all(night.run.started is not None for night in nights):
        nights = sorted(nights, key=lambda night: night.run.started or 0)
    last = [next((night.run.suite[at] for night in reversed(nights) if night.run.suite[at]), None) for at in range(2)]
    alike = [all(own in (None, wanted) for own, wanted in zip(night.run.suite, last, strict=True)) for night in nights]
    others = [night.run.name for night, same in zip(nights, alike, strict=True) if not same]
    suite = f"{last[0] or 'a query set'} at scale factor {human(last[1], 'number')}"
    note = f"Left out: {listed(others, 3)}, as another query set or scale factor is not one history with {suite}."
    return list(itertools.compress(nights, alike)), [*notes, note] if others else notes


def trend_notes(
    nights: Sequence[Night], found: Mapping[Query, Sequence[Night]], selection: Selection
) -> Iterator[Note]:
    queries = sorted({query for night in nights for query in night.run.iterations}, key=query_order)
    yield from unmatched_notes("query", selection.query, queries)
    if None in queries:
        bare = listed((night.run.name for night in nights if None in night.run.iterations), 3)
        yield f"Left out: {bare}, with no `Query N - Iteration M` ranges; see --window."
    queries = picked(selection.query, [query for query in queries if query is not None])
    if len(nights) < 2 * SHORTEST_LEVEL:
        yield f"A step needs {2 * SHORTEST_LEVEL} runs to show, and there are {len(nights)}; use `compare` instead."
    elif short := [query for query in queries if len(found.get(query, ())) < 2 * SHORTEST_LEVEL]:
        yield f"No step can be seen in query {listed(short)}: too few runs have a warm iteration of it."
    if failed := [night.run.name for night in nights if night.run.failed & set(queries)]:
        names = listed(query for query in queries if any(query in night.run.failed for night in nights))
        yield f"Query {names} has failed iterations, which are no samples, in {listed(reversed(failed), 3)}."
    if len({frozenset(night.run.gpus) for night in nights if night.run.gpus}) > 1:
        yield "The GPUs differ between the runs, which could explain a step."


def step_line(row: Row) -> str:
    change = f"{human(row['change_pct'], 'change')} ({from_to(row['before_ns'], row['after_ns'], 'ns')})"
    where = f", most in {row['top_operator']}" if row["top_operator"] else ""
    return f"{row['verdict']} since {row['run']}: {change}{where}"


def history_table(nights: Sequence[Night], found: Mapping[Query, Sequence[Night]], steps: Table) -> Table:
    """A sparkline for each query, over its steps. If the steps were sorted, the queries follow them."""
    own = {as_query(query): rows for query, rows in steps.rows.rows_by_key("query", named=True).items()}
    rows = []
    for query in dict.fromkeys([*(own if steps.shown else ()), *found]):
        levels = [night.level(query) if query in night.warm else None for night in nights]
        rows.append((query, round(math.exp(found[query][-1].level(query))), sparkline(levels)))
    titles = [
        Column("median_ns", "Latest", "ns", ""),
        Column("history", f"{counted(len(nights), 'run')}, oldest first", "text", ""),
    ]
    table = Table(frame_of(rows, ("query", "median_ns", "history")), ["query"], titles)
    return table._replace(details=lambda row: list(map(step_line, own.get(as_query(row["query"]), ()))))


def trend_view(runs: Iterable[Run], selection: Selection, display: Display) -> Document:
    nights, notes = one_history([night_of(run, selection) for run in runs])
    found = histories(nights, selection)
    notes += trend_notes(nights, found, selection)
    if "run" in chosen_keys(selection.by, ("query", "run")):
        rows = [(query, own.run.name, round(math.exp(own.level(query)))) for query in found for own in found[query]]
        table = Table(frame_of(rows, ("query", "run", "median_ns")), ("query", "run"), bar=["median_ns"])
        return listing(table, display, notes)
    steps = frame_of(
        [step for query in found for step in steps_of(query, found[query], selection.threshold)], STEP_KEYS
    )
    data, footer = arranged(Table(steps, STEP_KEYS[:2]), display), []
    if found and len(nights) >= 2 * SHORTEST_LEVEL:
        shown = f"Showing {len(data.rows)} of " if len(data.rows) < len(steps) else ""
        count = f"{shown}{counted(len(steps), 'step')} of over {100 * selection.threshold:g}%"
        drift = f"{100 * measured_drift(found):.1f}%"
        footer.append(f"{count}. A new level is a step once {SHORTEST_LEVEL} runs have it.")
        footer.append(f"Runs drift by {drift} beyond their own noise: pass `--drift {drift}` to `compare`.")
    return Document(data, [history_table(nights, found, data), *footer], notes)


# ---- plan

MEAN_COUNT = (Column("count", "Count", "number", "operator ranges, as a mean over the iterations"),)


def tree_margins(rows: Sequence[Row]) -> dict[object, tuple[str, str]]:
    """The guides of a plan. A node stands over its only input, so that only a fork takes room."""
    children = defaultdict(list)
    for row in rows:
        children[row["parent"]].append(row["node"])
    under: dict[object, str] = {None: ""}
    margins: dict[object, tuple[str, str]] = {}
    for row in rows:
        above, siblings = under[row["parent"]], children[row["parent"]]
        fork = ("├ ", "│ ") if row["node"] != siblings[-1] else ("└ ", "  ")
        first, rest = fork if len(siblings) > 1 and row["parent"] else ("", "")
        margins[row["node"]], under[row["node"]] = (above + first, above + rest), above + rest
    step = 1 if max(map(len, under.values())) <= 16 else 2  # a deep plan gets narrow guides, and keeps the last 24
    return {node: (first[::step][-24:], rest[::step][-24:] + "  ") for node, (first, rest) in margins.items()}


def node_text(row: Row) -> str:
    decision = f"({row['decision']})" if row["decision"] else None
    return " ".join(filter(None, (row["type"] or "(under no node)", row["detail"], decision)))


def plan_notes(plans: Plans, selection: Selection) -> Iterator[Note]:
    trace, samples = plans.trace, samples_of(plans.trace, selection)
    latest, windows = query_plans(plans, samples)
    yield from doubts(trace, selection) + cuda_notes(trace, selection, "device times are unknown")
    yield from [] if selection.iteration else cold_notes(trace, windows)
    if lacking := [query for query, nodes in latest.items() if not nodes]:
        yield f"No plan was logged for query {listed(lacking)}."
    if len(other := samples.join(windows, on="window", how="anti")):
        yield f"Left out: {windows_named(trace, other['window'])}, whose plan is not that of the last iteration."
    ranges = among(plans.operators, windows)
    if len(loose := ranges.filter(pl.col("node").is_null())):
        labels = listed(ranked(grouped(loose, ["operator"], ns=pl.sum("duration_ns")), "ns")["operator"], 3)
        yield f"{len(loose):,} of {counted(len(ranges), 'operator range')} found no node: {labels}."


def plan_view(plans: Plans, selection: Selection, display: Display) -> Document:
    if plans.lack:
        raise CprError(plans.lack)
    rows, notes = node_times(plans, selection), list(plan_notes(plans, selection))
    cost = "device_time_ns" if rows["device_time_ns"].sum() else "wall_time_ns"
    shown: list[str | Cell] = [cell("Node", node_text), "rows", *(key for key in PLAN_KEYS[-3:] if rows[key].count())]
    table = Table(rows, PLAN_KEYS[:2], MEAN_COUNT, shown=shown, bar=[cost])
    latest, windows = query_plans(plans, samples_of(plans.trace, selection))
    footer: list[Block] = [f"Means over {counted(len(windows), 'iteration')}."] if len(windows) > len(latest) else []
    if len(latest) > 1 and display.format == "table":
        costliest = table._replace(rows=ranked(rows.drop_nulls("node"), cost), shown=["query", *shown])
        first = ("--query", *costliest.rows["query"].head(1), "--results", plans.path)
        footer += [
            "For a query's whole tree:",
            Shell(display.suggest("plan", *first, *selection_flags(selection._replace(query=())))),
        ]
        return listing(costliest, display, notes, footer, 15)
    nodes = {key: node for own in latest.values() for key, node in own.items()}
    parents = dict(rows.select("node", "parent").rows())

    def shared_inputs(row: Row) -> list[str]:
        inputs = nodes[row["node"]].children if row["node"] else ()
        shared = [nodes[key] for key in inputs if key in nodes and parents[key] != row["node"]]
        return [f"also reads {node.type} {node.detail}".strip() + ", shown elsewhere" for node in shared]

    if len(latest) == 1:
        margins = tree_margins(rows.drop_nulls("node").to_dicts())
        table = table._replace(margin=lambda row: margins.get(row["node"], ("", "")), details=shared_inputs)
    return listing(table, display, notes, footer)


# ---- html: the other views, one after another


def query_documents(
    trace: Trace, plans: Plans | None, selection: Selection, display: Display, window: Row
) -> Iterator[tuple[str, Document]]:
    """The views of one query. A page's size must not follow the events, so its tables are of one iteration."""
    own = selection._replace(query=(str(window["query"]),)) if trace.windows else selection
    one = own._replace(iteration=(str(window["iteration"]),)) if trace.windows else selection
    if trace.select(selection)["query"].n_unique() > 1 and len(
        among(diagnosed_windows(trace, selection)[0], trace.select(own))
    ):
        yield "Findings", diagnose_view(trace, own, display._replace(limit=3))
    if plans and not plans.lack and window["sound"]:
        yield "Plan", plan_view(plans, own, display)
    yield "Timeline", timeline_view(trace, one, display)
    if not domain_trouble(trace):
        yield "Operators", summary_view(trace, one, display._replace(sort="host"))
    yield "Kernels", kernels_view(trace, one._replace(by=("operator", "functor")), display)
    yield "CUDA calls", api_view(trace, one._replace(by=("operator", *CALL_KEYS)), display)
    yield "I/O", io_view(trace, one._replace(by=("file",)), display)
    if trace.recorded(ALLOCATIONS):
        yield "Memory", memory_view(trace, one._replace(by=("operator",)), display)


def query_section(
    trace: Trace, plans: Plans | None, selection: Selection, display: Display, windows: pl.DataFrame
) -> Section:
    usable = (windows.filter("sample") if windows["sample"].any() else windows).sort("duration_ns")
    median = usable.row((len(usable) - 1) // 2, named=True)
    found = [
        (title, part)
        for title, part in query_documents(trace, plans, selection, display, median)
        if len(part.data.rows)
    ]
    blocks = [Section(title, [block for block in part.blocks if block is not ASSUMPTIONS]) for title, part in found]
    leading = [block.title for _, part in found for block in part.blocks if isinstance(block, Finding)]
    time = human(usable["duration_ns"].median(), "ns") if median["sound"] else "failed or cut short"
    notes = [note for _, part in found for note in part.notes]
    query = as_query(median["query"])
    return Section(query_name(query), blocks, notes, query, " · ".join([time, *leading[:1]]))


def fresh_notes(notes: Iterable[Note], said: Iterable[Note] = ()) -> list[Note]:
    """Each note once. Views word the effect of one fact differently, so a note goes by what stands before `, so`."""

    def fact(note: Note) -> str:
        return note.removeprefix("NEW: ").partition(", so ")[0]

    firsts = {fact(note): note for note in reversed(list(notes))}
    return [note for key, note in reversed(firsts.items()) if key not in set(map(fact, said))]


def run_line(trace: Trace) -> str:
    about = [f"{count} x {name or 'GPU'}" for name, count in Counter(trace.gpus.values()).items()]
    about.append(counted(len(trace.processes), "process", "processes"))
    about.append(f"{human(trace.bounds[1] - trace.bounds[0], 'ns')} recorded")
    about += [f"operators from the NVTX domain {trace.rules.domain}"] if trace.domains[trace.rules.domain] else []
    return " · ".join(about)


def page_view(trace: Trace, base: Run | None, plans: Plans | None, selection: Selection, display: Display) -> Document:
    display = display._replace(format="html", sort=None, limit=None, program="cpr")
    diagnosed = diagnose_view(trace, selection, display)
    parts = {"What to fix first": diagnosed}
    if base:
        parts["What changed"] = compare_view((base, run_of(trace)), selection._replace(iteration=()), display)
    parts["Queries" if trace.windows else "Where the time went"] = queries_view(trace, selection, display)
    notes = fresh_notes([*run_notes(trace), *(note for part in parts.values() for note in part.notes)])
    notes += [f"There are no plans: {plans.lack}."] if plans and plans.lack else []
    trace.hold(RANGES, KERNELS, CUDA_CALLS, ALLOCATIONS)
    queries = [
        query_section(trace, plans, selection, display, own) for own in trace.select(selection).partition_by("query")
    ]
    tally = Counter(note for query in queries for note in dict.fromkeys(query.notes))
    common = fresh_notes((note for note, count in tally.items() if count > 1), notes)
    queries = [query._replace(notes=fresh_notes(query.notes, notes + common)) for query in queries]
    scope = ["Findings and plans are means over a query's warm iterations. The rest is of its median one."]
    blocks: list[Block] = [run_line(trace), *([Section("What cannot be trusted", [], notes)] if notes else [])]
    blocks += [Section(title, part.blocks) for title, part in parts.items()]
    blocks.append(Section("In detail", [*(scope if trace.windows else ()), *queries, *common]))
    return Document(diagnosed.data, [Section(trace.name, blocks)], notes)


# ==== Nsight Compute ==================================================================================================

# ---- Reading a report

NCU_INSTALLS = ("opt/nvidia/nsight-compute/*", "usr/local/cuda*/nsight-compute*", "usr/local/NVIDIA-Nsight-Compute*")
HEADLINES = {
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
RULE_LINK = r"@url:([^:@]*):[^@]*@|@(?:section:[^:@]*|sass:[^:@]*|source:[^@]*?:\d+):([^@]*)@"  # keeps the text
NCU_TABLES = ("ncu-launches", "ncu-metrics", "ncu-rules")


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


def ncu_module() -> Any:
    """NVIDIA's `ncu_report`: the installed package, or else the one in an Nsight Compute install."""
    program = shutil.which("ncu")
    homes = list(Path(program).resolve().parents)[:3] if program else []
    homes += [inner for home in homes[1:2] for inner in home.glob("nsight-compute*")]
    homes += [home for pattern in NCU_INSTALLS for home in sorted(Path("/").glob(pattern), reverse=True)]
    folders = [str(home / "extras" / "python") for home in homes if (home / "extras" / "python").is_dir()]
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        return importlib.import_module("ncu_report")
    except ImportError:
        raise CprError(
            "reading this needs NVIDIA's ncu_report module, which comes under NVIDIA's own licence; "
            "install ncu-report (`uv run --with ncu-report cpr.py ...`), or put Nsight Compute's ncu on PATH"
        ) from None


def ends_early(report: Path) -> bool:
    """Whether an uncompressed report stops inside a block, which `ncu_report` would pass over in silence.

    After the magic come a sized file header and then blocks: a sized header, whose field 5 is the payload's size.
    """
    size, at, payload_field = report.stat().st_size, len(NCU_MAGIC), None
    with suppress(ValueError):
        while at < size and read_at(report, 0, 4) == NCU_MAGIC:
            length = int.from_bytes(read_at(report, at, 4), "little")
            if at + 4 + length > size:
                return True
            payload = dict(protobuf_fields(read_at(report, at + 4, length))).get(payload_field or 0, 0)
            at, payload_field = at + 4 + length + (payload if isinstance(payload, int) else 0), 5
    return at > size


def open_ncu(report: Path) -> list[Callable[[], Any]]:
    """For each launch, a function that opens it. An opened launch costs megabytes."""
    module, path, suffix = ncu_module(), report, NCU_SUFFIXES[read_at(report, 0, 4) != NCU_MAGIC]
    if report.suffix != suffix:  # the module picks its decoder by the suffix
        path = user_folder(report) / f"link{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(report)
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
    """Domain and label of the ranges open at a launch, outermost first in each domain."""
    state, stack = action.nvtx_state(), []
    for domain in map(state.domain_by_id, state.domains()) if state is not None else ():
        name = UNNAMED_DOMAIN if domain.name() in ("", "<default domain>") else domain.name()
        labels = (*domain.start_end_ranges(), *domain.push_pop_ranges())
        stack += [(name, clean_label(label)) for label in labels]
    return stack


def rule_results(action: Any, launch: int) -> list[RuleResult]:
    """The findings of a launch: global estimates before local ones, and the largest first."""
    module, rows = ncu_module(), []
    scopes = {module.SpeedupType_GLOBAL: "global", module.SpeedupType_LOCAL: "local"}
    for rule in action.rule_results_as_dicts():
        said, estimate = rule.get("rule_message") or {}, rule.get("speedup_estimation") or {}
        text = re.sub(RULE_LINK, r"\1\2", said.get("message") or "")
        if text.strip():
            title, scope = said.get("title") or rule.get("name"), scopes.get(estimate.get("type"))
            message = " ".join(text.split())
            rows.append(RuleResult(launch, rule["rule_identifier"], title, scope, estimate.get("speedup"), message))
    return sorted(rows, key=lambda row: (("global", "local", None).index(row.scope), -(row.speedup_pct or 0)))


def launch_row(action: Any, launch: int, rules: Sequence[RuleResult]) -> Row:
    stack = nvtx_stack(action)
    workloads = {action.WorkloadType_KERNEL: "kernel", action.WorkloadType_GRAPH: "graph"}
    row = {key: metric_value(action, name) for key, name in HEADLINES.items()}
    row = {key: round(value) if value is not None and "_pct" not in key else value for key, value in row.items()}
    for shape in ("grid", "block"):
        sizes = [metric_value(action, f"launch__{shape}_dim_{axis}") for axis in "xyz"]
        row[shape] = None if None in sizes else ",".join(str(int(size)) for size in sizes)
    return row | {
        "launch": launch,
        "kernel": action.name(),
        "full_name": action.name(action.NameBase_DEMANGLED),
        "workload": workloads.get(action.workload_type(), "range"),
        "gpu": metric_value(action, "device__attribute_display_name"),
        "nvtx": "/".join(label for _, label in stack) or None,
        "stack": json.dumps(stack),
        "operator": None,
        "top_rule": rules[0].name if rules and rules[0].scope else None,
    }


def launch_tables(action: Any, launch: int) -> Frames:
    rules, metrics = rule_results(action, launch), []
    for name in action.metric_names():
        metric = action.metric_by_name(name)
        if metric is not None:
            metrics.append((launch, name, mixed(metric.value()), metric.unit() or None))
    row, keys = launch_row(action, launch, rules), (*LAUNCH_KEYS, "full_name", "workload", "gpu", "stack")
    return {
        "ncu-launches": frame_of([[row[key] for key in keys]], keys),
        "ncu-metrics": frame_of(metrics, ("launch", "counter", "value", "unit")),
        "ncu-rules": frame_of(rules, RuleResult._fields),
    }


class Listing:
    """One launch's machine code, with the source and the counters of each instruction."""

    def __init__(self, action: Any) -> None:
        self.action = action

    @cached_property
    def sources(self) -> dict[str, str]:
        return dict(self.action.source_files())

    @cached_property
    def instructions(self) -> pl.DataFrame:
        starts, rows, seen = self.action.metric_by_name("launch__function_pcs"), [], set()
        functions = [starts.value(index) for index in range(starts.num_instances())] if starts is not None else []
        lines: dict[object, str] = {
            (file, line): text.strip()
            for file, whole in self.sources.items()
            if whole
            for line, text in enumerate(whole.split("\n"), 1)
        }
        for pc in functions:
            while pc not in seen and (sass := self.action.sass_by_pc(pc).strip()):
                where = self.action.source_info(pc)
                file, line = (None, None) if where is None else (where.file_name(), where.line())
                text = lines.get((file, line))
                ptx = " ".join(self.action.ptx_by_pc(pc).split()) or None
                rows.append((str(pc), hex(pc - functions[0]), " ".join(sass.split()), ptx, file, line, text))
                seen.add(pc)
                pc += 16
        return frame_of(rows, ("pc", "offset", "sass", "ptx", "file", "line", "source"))

    @cached_property
    def counters(self) -> list[str]:
        return sorted(self.action.metric_names())

    def per_instruction(self, names: Iterable[str]) -> pl.DataFrame:
        """Those of the named counters that are numbers kept by instruction. Other instances have ids that are no PC."""
        known, rows = set(self.instructions["pc"]), []
        for name in names:
            metric = self.action.metric_by_name(name)
            if metric is not None and metric.has_correlation_ids() and name != "launch__function_pcs":
                ids = metric.correlation_ids()
                found = [(str(ids.value(at)), name, metric.value(at)) for at in range(metric.num_instances())]
                if "pcsamp" in name or any(pc in known for pc, _, _ in found):
                    rows += [row for row in found if isinstance(row[2], int | float)]
        schema = {"pc": pl.String, "counter": pl.String, "value": pl.Float64}
        return pl.DataFrame(rows, schema, orient="row").join(
            self.instructions, on="pc", how="left", maintain_order="left"
        )


class Profile(CachedTables):
    """One Nsight Compute report. Its launch, metric and rule tables are cached; a listing needs the report."""

    def __init__(self, source: Path, storage: Storage, rules: Rules) -> None:
        if identify(source) != "ncu":
            raise CprError(f"{source} is from Nsight Systems; read it with `cpr summary`, or see `cpr ncu command`")
        if ends_early(source):
            raise CprError(f"{source} is truncated; copy it again, or wait until ncu has finished writing it")
        super().__init__(source, storage, "ncu")
        self.rules, self.found = rules, self.cache.find(report=fingerprint(source))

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
        self.hold(tables, {}, {"report": fingerprint(self.source)})

    def rows(self, name: str, launch: int | None = None) -> pl.DataFrame:
        """A table, or one launch's rows of it. Without a cache, only that launch is opened."""
        if launch is None:
            return self.table(f"ncu-{name}").collect()
        if not (self.found or self.tables):
            return launch_tables(self.action(launch), launch)[f"ncu-{name}"]
        self.check_launch(launch, len(self.rows("launches")))
        return self.table(f"ncu-{name}").filter(launch=launch).collect()

    def listing(self, launch: int) -> Listing:
        return Listing(self.action(launch))


# ---- Its views

METRIC_KEYS = keys_of("launch counter value unit")
INSPECT_KEYS = (*INFO_KEYS, "unit", "scope", "speedup_pct", "message")
PLACES = {"line": ("file", "line", "source"), "sass": ("offset", "sass", "file", "line"), "file": ("file",)}
STALL_KEYS = keys_of("reason samples not_issued_samples")
NCU_COMPARE_KEYS = keys_of("kernel new_kernel base_launch new_launch counter base new change_pct unit")
STALL_PREFIX, NOT_ISSUED = "smsp__pcsamp_warps_issue_stalled_", "_not_issued"
NOT_ADDITIVE = r"_nway$|avg_thread_executed"
SOURCE_FLAG = "record with `ncu --section SourceCounters` or `--set full`"
NO_ESTIMATES = "No rule estimates a speed-up here; record with `--set full` and a recent ncu."
NO_LINES = "The report has no line information; compile with -lineinfo, and record with `--import-source yes`."


def launches_of(profile: Profile, selection: LaunchSelection) -> pl.DataFrame:
    """The launches that pass the filters, each with its operator."""
    rows = profile.rows("launches", selection.launch)
    stacks, window = [json.loads(stack) for stack in rows["stack"]], re.compile(WINDOW_LABEL)
    inner = [
        [label for domain, label in stack if domain == profile.rules.domain and label not in DEFAULT_EXCLUDE]
        for stack in stacks
    ]
    inner = [
        [label for label in labels if not window.match(label) and not re.match(FILE_LABEL, label)] for labels in inner
    ]
    rows = rows.with_columns(operator=pl.Series([labels[-1] if labels else None for labels in inner], dtype=pl.String))
    if selection.nvtx_range:
        names = [[path, *(label for _, label in stack)] for path, stack in zip(rows["nvtx"], stacks, strict=True)]
        rows = rows.filter(pl.Series([bool(matching(some, selection.nvtx_range)) for some in names], dtype=pl.Boolean))
    rows = named(rows, selection.kernel, "kernel", "full_name") if selection.kernel else rows
    return rows.filter(
        pl.lit(True), *(pl.col(key) == getattr(selection, key) for key in ("grid", "block") if getattr(selection, key))
    )


def one_launch(profile: Profile, selection: LaunchSelection) -> tuple[int, list[str]]:
    """The launch that `--launch` names, or else the longest that passes the filters."""
    if selection.launch is not None:
        return selection.launch, []
    rows = ranked(launches_of(profile, selection), "duration_ns")
    if not len(rows):
        raise CprError("no launch passes the filters; `cpr ncu launches` lists them all")
    launch, kernel = rows.select("launch", "kernel").row(0)
    note = f"Launch {launch} ({kernel}) is the longest of {len(rows)}; choose with --launch."
    return launch, [note] if len(rows) > 1 else []


def how_to_collect(counter: str) -> str:
    exact = not re.search(r"[*?\[]", counter)
    return f"record with `ncu --metrics {counter}` or `--set full`" if exact else "record with `ncu --set full`"


def counters_in(profile: Profile, names: Iterable[str], globs: str, remedy: str = "") -> tuple[list[str], list[str]]:
    """The counters that match, and a note for each glob that matches none. If none does, that is an error."""
    names = list(names)
    lacking = [glob.strip() for glob in globs.split(",") if not matching(names, glob)]
    said = [f"{profile.source.name} has no metric '{glob}'; {remedy or how_to_collect(glob)}" for glob in lacking]
    found = matching(names, globs)
    if not found:
        raise CprError(said[0])
    return found, [f"{line}." for line in said]


def missing_headlines(keys: Sequence[str]) -> list[str]:
    metrics = ",".join(HEADLINES[key] for key in keys)
    return [f"Missing: {listed(keys)}; {how_to_collect(metrics)}."] if keys else []


def ncu_launches_view(
    profile: Profile, selection: LaunchSelection, display: Display, workload: str = "kernel"
) -> Document:
    everything = launches_of(profile, selection)
    rows = everything.filter(workload=workload).select(LAUNCH_KEYS)
    notes = missing_headlines([key for key in HEADLINES if key in rows and rows[key].has_nulls()])
    if not len(rows):
        flag = {"kernel": "", "range": " with --replay-mode range", "graph": " with --graph-profiling graph"}[workload]
        others = f" `ncu summary` counts the {counted(len(everything), 'other workload')}." if len(everything) else ""
        notes.append(f"No {workload} workloads match" + (f"; ncu records them{flag}." if flag else ".") + others)
    elif not rows["nvtx"].count():
        notes.append("No launch has NVTX ranges, so operators are unknown; record with `ncu --nvtx`.")
    order = (*LAUNCH_KEYS[:3], "occupancy_pct", "sm_pct", "memory_pct", "top_rule", *LAUNCH_KEYS)
    shown = [key for key in dict.fromkeys(order) if rows[key].count() or key in LAUNCH_KEYS[:3]]
    return listing(Table(rows, ["launch"], shown=shown), display, notes, limit=40)


def ncu_summary_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    launches = launches_of(profile, selection)
    timed = not launches["duration_ns"].has_nulls()
    facts = [Fact("totals", "launches", len(launches), "count")]
    others = Counter(launches.filter(pl.col("workload") != "kernel")["workload"])
    facts += [Fact("totals", f"{kind} workloads", count, "count") for kind, count in others.items()]
    facts += [Fact("totals", "duration_ns", launches["duration_ns"].sum() if timed else None, "ns")]
    facts += [Fact("totals", "gpu", listed(launches["gpu"].drop_nulls().unique().sort()) or None)]
    kernels = ranked(grouped(launches, ["kernel"], took=pl.sum("duration_ns")), "took").head(10)
    facts += [Fact("time by kernel", kernel, took if timed else None, "ns") for kernel, took in kernels.rows()]
    findings = profile.rows("rules", selection.launch).filter(scope="global").join(launches, on="launch")
    findings = ranked(findings.with_columns(worth=pl.col("duration_ns") * pl.col("speedup_pct") / 100), "worth")
    for row in findings.unique(["kernel", "name"], keep="first", maintain_order=True).head(5).to_dicts():
        gain = f"up to {human(row['worth'], 'ns')} ({human(row['speedup_pct'], 'pct')})"
        facts.append(Fact("findings", f"launch {row['launch']}: {row['name']}", f"{gain} of {row['kernel']}"))
    notes = missing_headlines([] if timed else ["duration_ns"])
    if not len(findings):
        notes.append(NO_ESTIMATES)
    return listing(fact_table(facts), display, notes)


def inspected(profile: Profile, launch: int, rules: Sequence[RuleResult]) -> list[Row]:
    """The rows of `inspect`."""
    about = launches_of(profile, LaunchSelection(launch=launch)).row(0, named=True)
    metrics = profile.rows("metrics", launch).select("counter", "value", "unit")
    values = metrics.rows_by_key("counter", named=True, unique=True)
    rows = [
        rule._asdict() | {"section": "findings" if rule.scope else "remarks", "unit": rule.scope and "%"}
        for rule in rules
    ]
    rows = [row | {"value": mixed(row["speedup_pct"])} for row in rows]
    described = ("launch", "kernel", "gpu", "grid", "block", "nvtx", "operator")
    rows += [{"section": "launch", "name": key, "value": mixed(about[key])} for key in described]
    rows += [{"section": "metrics", "name": key, **values.get(name, {})} for key, name in HEADLINES.items()]
    return sorted(rows, key=lambda row: ("findings", "launch", "metrics", "remarks").index(row["section"]))


def ncu_inspect_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    launch, notes = one_launch(profile, selection)
    rules = list(itertools.starmap(RuleResult, profile.rows("rules", launch).rows()))
    rows, titles = inspected(profile, launch, rules), {(rule.name, rule.message): rule.label for rule in rules}
    notes += [] if rules and rules[0].scope else [NO_ESTIMATES]
    notes += missing_headlines([row["name"] for row in rows if row["section"] == "metrics" and "value" not in row])

    def unit(row: Row) -> str:
        return str(row["name"].rpartition("_")[2]) if row["section"] == "metrics" else "id"

    def value(row: Row) -> str:
        gain = f": saves up to {human(row['speedup_pct'], 'pct')}{'' if row['scope'] == 'global' else ' in one unit'}"
        title = titles.get((row["name"], row["message"]))
        return (
            f"{title}{gain if row['scope'] else ''}" if title else human(json.loads(row["value"] or "null"), unit(row))
        )

    def message(row: Row) -> list[str]:
        """The messages are long, so a table has only those of the first two findings."""
        return [row["message"]] if row["scope"] and row["message"] in [rule.message for rule in rules[:2]] else []

    shown = [cell("", lambda row: spoken(row["name"], unit(row))), cell("", value, key="value")]
    frame = frame_of([map(row.get, INSPECT_KEYS) for row in rows], INSPECT_KEYS)
    footer: list[Block] = ["`--format markdown` has every rule's message. For the lines where warps stall:"]
    footer.append(Shell(display.suggest("ncu warp-stalls", "--launch", launch, "--by", "line")))
    return listing(fact_table([])._replace(rows=frame, shown=shown, details=message), display, notes, footer)


def chosen_metrics(profile: Profile, selection: LaunchSelection) -> tuple[pl.DataFrame, list[str]]:
    metrics = profile.rows("metrics", selection.launch)
    if selection.counter:
        names, notes = counters_in(profile, metrics["counter"].unique().sort(), selection.counter)
    else:
        names, present = list(HEADLINES.values()), set(metrics["counter"].unique())
        notes = missing_headlines([key for key, name in HEADLINES.items() if name not in present])
    launches = launches_of(profile, selection).select("launch", "kernel")
    chosen = metrics.filter(pl.col("counter").is_in(names))
    return launches.join(chosen, on="launch", maintain_order="left_right"), notes


def ncu_metrics_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    rows, notes = chosen_metrics(profile, selection)
    if not selection.per_launch:
        return listing(Table(rows.select(METRIC_KEYS), METRIC_KEYS[:2]), display, notes, limit=100)
    wide = rows.pivot("counter", index=["launch", "kernel"], values="value")
    custom = [Column(key, key, "mixed", "") for key in wide.columns[2:]]
    return listing(Table(wide, ["launch"], custom), display, notes, limit=100)


def open_listing(profile: Profile, selection: LaunchSelection) -> tuple[Listing, list[str]]:
    launch, notes = one_launch(profile, selection)
    return profile.listing(launch), notes


def place_keys(code: Listing, by: str, notes: list[str]) -> Sequence[str]:
    """The columns that `--by` groups instructions by. Without line information, each stands alone."""
    if by != "sass" and not code.instructions["line"].count():
        notes.append(f"{NO_LINES} Instructions are shown instead.")
        return (*PLACES["sass"], *(["source"] if by == "line" else []))
    return PLACES[by]


def one_dimension(selection: LaunchSelection, valid: Sequence[str]) -> str:
    by = chosen_keys(selection.by, valid, valid[:1])
    if len(by) > 1:
        raise UsageError(f"--by takes one of {', '.join(valid)}")
    return by[0]


def source_table(rows: pl.DataFrame, keys: Sequence[str]) -> Table:
    """Rows by line or instruction. A table gives each file by its name alone, and the line's text under the row."""
    shown = [key for key in rows.columns if key not in ("source", "counter") and (rows[key].count() or not len(rows))]
    short = cell("File", lambda row: row["file"] and re.split(r"[/\\]", row["file"])[-1])
    return Table(
        rows,
        [key for key in keys if key not in ("source", "sass")],
        shown=[short if key == "file" else key for key in shown],
        details=lambda row: [row["source"]] if row.get("source") else [],
    )


def ncu_source_metrics_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    by, globs = one_dimension(selection, tuple(PLACES)), selection.counter or "inst_executed"
    code, notes = open_listing(profile, selection)
    values = code.per_instruction(matching(code.counters, globs))
    if not len(values) and (totals := matching(code.counters, globs)):
        notes.append(f"No values are kept by instruction for {listed(totals, 3)}; `ncu metrics` has the totals.")
    else:
        notes += counters_in(profile, code.counters, globs, SOURCE_FLAG)[1]
    keys, value = [*place_keys(code, by, notes), "counter"], pl.col("value")
    total = pl.when(pl.col("counter").first().str.contains(NOT_ADDITIVE)).then(value.max()).otherwise(value.sum())
    rows = ranked(grouped(values, keys, value=total), "value").sort("counter", maintain_order=True)
    rows = rows.with_columns(value=pl.Series(map(mixed, rows["value"]), dtype=pl.String))
    return listing(source_table(rows, keys)._replace(heading=lambda row: row["counter"]), display, notes, limit=20)


def ncu_stalls_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    by = one_dimension(selection, ("reason", "line", "sass"))
    code, notes = open_listing(profile, selection)
    values = code.per_instruction(counters_in(profile, code.counters, f"{STALL_PREFIX}*", SOURCE_FLAG)[0])
    keys = [] if by == "reason" else list(place_keys(code, by, notes))
    subset, value = pl.col("counter").str.ends_with(NOT_ISSUED), pl.col("value").cast(pl.Int64)
    values = values.with_columns(reason=pl.col("counter").str.strip_prefix(STALL_PREFIX).str.strip_suffix(NOT_ISSUED))
    rows = grouped(
        values, [*keys, "reason"], samples=value.filter(~subset).sum(), not_issued_samples=value.filter(subset).sum()
    )
    rows = ranked(rows, "samples")
    if keys:
        sums = {key: pl.sum(key) for key in STALL_KEYS[1:]}
        rows = ranked(grouped(rows.filter(pl.col("samples") > 0), keys, reason=pl.first("reason"), **sums), "samples")
    if not values.filter(subset).height:
        rows = rows.with_columns(not_issued_samples=pl.lit(None, pl.Int64))
        notes.append(f"Samples without an issue are unknown; {SOURCE_FLAG}.")
    return listing(source_table(rows, keys or ["reason"])._replace(bar=["samples"]), display, notes, limit=20)


def ncu_disasm_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    code, notes = open_listing(profile, selection)
    if not len(code.instructions):
        raise CprError(f"{profile.source.name} holds no machine code for this launch; {SOURCE_FLAG}")
    notes += [] if code.instructions["line"].count() else [NO_LINES]

    def heading(row: Row) -> str:
        return f"{Path(row['file']).name}:{row['line']}  {row['source'] or ''}" if row["file"] else "(no source line)"

    shown = [key for key in ("offset", "sass", "ptx") if code.instructions[key].count()]
    return listing(Table(code.instructions.drop("pc"), ["offset"], shown=shown, heading=heading), display, notes)


def ncu_sources_view(profile: Profile, selection: LaunchSelection, display: Display) -> Document:
    files: dict[str, bool] = {}
    launches = (
        [selection.launch]
        if selection.launch is not None
        else launches_of(profile, selection).unique("full_name")["launch"]
    )
    for code in map(profile.listing, launches):
        for file in {*code.sources, *code.instructions["file"].drop_nulls()}:
            files[file] = files.get(file, False) or bool(code.sources.get(file))
    notes = [] if files else [NO_LINES]
    notes += [] if all(files.values()) else ["To embed the text, record with `--import-source yes`."]
    return listing(Table(frame_of(sorted(files.items()), ("file", "embedded")), ["file"]), display, notes)


def ncu_compare_view(profiles: tuple[Profile, Profile], selection: LaunchSelection, display: Display) -> Document:
    """Launches pair by kernel name and order. One launch on each side pairs whatever the names are."""
    asks = (
        selection,
        selection._replace(launch=selection.launch if selection.new_launch is None else selection.new_launch),
    )
    (base, notes), (new, more) = map(chosen_metrics, profiles, asks)
    alone = base["launch"].n_unique() == new["launch"].n_unique() == 1
    turn = pl.col("launch").rank("dense").over("kernel")
    pair = pl.lit("") if alone else pl.format("{} {}", "kernel", turn)
    base, new = (side.with_columns(pair=pair) for side in (base, new))
    pairs = (
        base.select("pair", "kernel", base_launch="launch")
        .join(new.select("pair", new_launch="launch", new_kernel="kernel").unique(), on="pair")
        .unique()
    )
    if not len(pairs):
        raise CprError("the reports have no kernel in common; pair two launches with --launch and --new-launch")
    if unpaired := base["launch"].n_unique() + new["launch"].n_unique() - 2 * len(pairs):
        notes.append(f"Left out: {counted(unpaired, 'launch', 'launches')} with no partner of the same kernel.")
    sides = [
        side.select("pair", "counter", "unit", pl.col("value").alias(name))
        for name, side in (("base", base), ("new", new))
    ]
    rows = sides[0].join(sides[1], on=["pair", "counter"], how="full", coalesce=True).join(pairs, on="pair")
    before, after = (pl.col(key).cast(pl.Float64, strict=False) for key in ("base", "new"))
    change = pl.when(before != 0).then((after - before) / before.abs() * 100).when(after == before).then(0.0)
    rows = rows.with_columns(unit=pl.coalesce("unit", "unit_right"), change_pct=change).sort("base_launch", "counter")

    def heading(row: Row) -> str:
        return f"{row['kernel']} (launch {row['base_launch']}) -> {row['new_kernel']} (launch {row['new_launch']})"

    table = Table(
        rows.select(NCU_COMPARE_KEYS), ["base_launch", "counter"], shown=NCU_COMPARE_KEYS[4:], heading=heading
    )
    return listing(table, display, notes + more, limit=100)


# ---- The command that profiles a kernel


def shell_word(word: str) -> str:
    """A word that a shell takes literally. Control characters are spelled out, so that printing it is safe too."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in word.encode()) + "'"


def without_environment(command: Sequence[str]) -> list[str]:
    """A command less any leading `env NAME=value ...`."""
    if not command or Path(command[0]).name != "env":
        return list(command)
    words = list(command[1:])
    while words and (words[0].startswith("-") or "=" in words[0]):
        del words[: 2 if words[0] in ("-u", "--unset", "-C", "--chdir", "-S", "--split-string") else 1]
    return without_environment(words)


def costliest_launch(trace: Trace, selection: Selection) -> Row:
    """The longest launch of the kernel that takes most of an operator's device time."""
    need_domain(trace)
    choices = trace.operators["operator"].unique().sort()
    operators = matching(choices, selection.operator or "")
    if not operators:
        raise CprError(
            f"{trace.name} has no operator '{selection.operator}'; choose --operator from {listed(choices, 30)}"
        )
    graphs = trace.names.filter(pl.col("kernel").str.starts_with(GRAPH_NAME))
    names = kernel_names(trace, selection).select("name_row").join(graphs, on="name_row", how="anti")
    inside = trace.events(
        KERNELS, ["operator", "operator_row", "name_row", "process", "launch", "duration_ns"], selection
    )
    work = inside.filter(pl.col("operator").is_in(operators)).collect().join(names, on="name_row")
    if not len(work):
        which = f"no kernel matching '{selection.kernel}'" if selection.kernel else "no kernel"
        raise CprError(f"{which} was recorded in {selection.operator}; `cpr kernels` shows what was")
    order = -pl.sum("duration_ns").over("operator", "name_row"), -pl.col("duration_ns"), "launch"
    return work.sort(*order).row(0, named=True)


def launches_before(trace: Trace, launch: Row, label: str, same_name: pl.Series) -> tuple[int, int]:
    """How many launches ncu must skip to reach one, and on how many threads the launches that it counts are made."""
    ranges = trace.labelled([label]).filter(process=launch["process"]).sort("thread", "start", -pl.col("end"))
    named_so = pl.col("name_row").is_in(same_name.to_list()) & (pl.col("process") == launch["process"])
    work = trace.events(KERNELS, ["name_row", "process", "thread", "launch"]).filter(named_so).collect()
    axis = ThreadAxis(ranges)
    work = work.filter(axis.innermost(np.ones(len(ranges), bool), axis.place(work, "launch")) >= 0)
    return int((work["launch"] < launch["launch"]).sum()), work["thread"].n_unique()


def ncu_command_view(trace: Trace, selection: Selection, display: Display) -> Document:
    launch, notes = costliest_launch(trace, selection), []
    label, stacked = trace.table(RANGES).filter(row=launch["operator_row"]).select("label", "stacked").collect().row(0)
    names = trace.names.row(launch["name_row"], named=True)
    base, key = ("mangled", "mangled") if names["mangled"] else ("function", "kernel")
    skip, threads = launches_before(trace, launch, label, trace.names.filter(pl.col(key) == names[key])["name_row"])
    capture = next(m.capture for m in trace.reports if launch["process"] in m.numbers["process"].values())
    recorded, folder = profiled_command(capture.source, capture.storage)
    program = without_environment(recorded)
    domain, escaped = (re.sub(r"([\\@,\[\]/*+])", r"\\\1", text) for text in (trace.rules.domain, label))
    include = ("" if domain == UNNAMED_DOMAIN else f"{domain}@") + escaped + ("/" if stacked else "")
    output = re.sub(r"[^A-Za-z0-9_]+", "-", f"{label}-{names['kernel']}").strip("-")[:80] or "profile"
    words = ["ncu", "--target-processes", "all", "--nvtx", "--nvtx-include", include, "--kernel-name-base", base]
    words += ["--kernel-name", names[key] or "", "--launch-skip", str(skip), "--launch-count", "1", "--set", "full"]
    words += ["--import-source", "yes", "-o", output, "--", *(program or ["PROGRAM"])]
    line = (f"cd {shell_word(folder)} && " if folder else "") + " ".join(map(shell_word, words))
    if not program:
        notes.append("The export does not say what was profiled; put your command in place of PROGRAM.")
    elif program != recorded:
        notes.append("The command's `env` settings are left out; set them yourself.")
    if threads > 1 or len(trace.processes) > 1:
        notes.append(
            "Several threads or processes launch kernels, so --launch-skip may reach another launch of this one."
        )
    keys = ("operator", "kernel", "duration_ns", "command")
    rows = frame_of([(launch["operator"], names["kernel"], launch["duration_ns"], line)], keys)
    return Document(arranged(Table(rows, keys[:2]), display), [Shell(line)], notes)


# ==== Rendering =======================================================================================================

# ---- For programs


def json_lines(rows: pl.DataFrame, mixed_keys: Sequence[str] = ()) -> Iterator[str]:
    """Each row as a JSON object on a line, in ASCII so that it survives any terminal. Many come in each piece."""
    for piece in rows.iter_slices(1 << 14):
        if mixed_keys:
            for row in piece.to_dicts():
                loaded = {key: json.loads(row[key]) for key in mixed_keys if row[key]}
                yield json.dumps(row | loaded, separators=(",", ":"))
            continue
        text = piece.write_ndjson()
        if any(dtype in (pl.Enum, pl.String) for key, dtype in piece.schema.items() if key.endswith("query")):
            text = re.sub(r'([{,]"(?:top_)?query":)"(0|[1-9][0-9]*)"', r"\1\2", text)  # among names, still a number
        if not text.isascii() or "\x7f" in text:
            text = re.sub(r"[^\x00-\x7e]+", lambda found: json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f"), text)
        yield text[:-1].replace("\n", ",\n")


def json_list(pieces: Iterable[str], before: str = "", after: str = "") -> str:
    """A list between two texts. It can run to hundreds of megabytes, so it is joined only once."""
    parts = [part for piece in pieces for part in (",\n", piece)]
    return "".join([before, "[\n", *parts[1:], "\n]", after] if parts else [before, "[]", after])


def mixed_columns(table: Table) -> list[str]:
    return [key for key in table.rows.columns if table.column(key).unit == "mixed"]


def render_json(document: Document) -> str:
    lines = json_lines(document.data.rows, mixed_columns(document.data))
    return json.dumps(json.loads(next(lines)), indent=2) if document.single else json_list(lines)


def row_keys(document: Document) -> pl.Series:
    """What identifies each row, as `query=3/operator=Join`. Rows that this leaves alike are numbered."""
    table = document.data
    if not table.keys:
        return pl.Series("key", ["total"] if document.single else map(str, range(len(table.rows))), pl.String)
    parts = [pl.lit(f"{key}=") + pl.col(key).cast(pl.String).fill_null("") for key in table.keys]
    rows = table.rows.select(key=pl.concat_str(parts, separator="/"))
    repeat = pl.int_range(pl.len()).over("key")
    return rows.select(key=pl.when(repeat > 0).then(pl.format("{}#{}", "key", repeat + 1)).otherwise("key")).to_series()


def render_envelope(outcome: Document | CprError, command: str, reports: Sequence[str], notes: Sequence[Note]) -> str:
    head = json.dumps({"schema": "v1", "command": command, "reports": reports})[:-1]
    tail = f'"notes": {json.dumps(list(notes))}}}'
    if isinstance(outcome, CprError):
        return f'{head}, "error": {json.dumps({"message": str(outcome)})}, {tail}'
    table = outcome.data
    free = next(name for count in itertools.count(1) if (name := "key" + "_" * count) not in table.rows)
    rows = table.rows.rename({"key": free}, strict=False).insert_column(0, row_keys(outcome))
    data = f'"count": {len(rows)}, "total_matched": {table.matched}, "rows": '
    return json_list(json_lines(rows, mixed_columns(table)), f'{head}, "data": {{{data}', f"}}, {tail}")


def csv_text(text: str) -> str:
    """Text that no spreadsheet runs as a formula, and no terminal as an escape."""
    guard = "'" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else ""
    return guard + "\n".join(map(printable, text.split("\n")))


def render_csv(document: Document) -> str:
    def cell(value: str, *, is_mixed: bool) -> str:
        loaded = json.loads(value) if is_mixed else value
        return csv_text(loaded) if isinstance(loaded, str) else value

    columns = []
    for column in document.data.rows.cast({pl.Enum: pl.String}):
        values = column.unique().drop_nulls().to_list() if column.dtype == pl.String else []
        is_mixed = document.data.column(column.name).unit == "mixed"
        changed = {value: safe for value in values if (safe := cell(value, is_mixed=is_mixed)) != value}
        columns.append((column.replace(changed) if changed else column).alias(csv_text(column.name)))
    return pl.DataFrame(columns).write_csv().removesuffix("\n")


def branch_label(key: str, value: object) -> str:
    """A key's value, for where no header says which key it is."""
    if value is None:
        return "(outside operators)" if key == "operator" else f"(no {key})"
    plain = isinstance(value, str) and key != "query"
    return printable(str(value) if plain else f"{COLUMNS[key].title} {value}")


def render_folded(document: Document) -> str:
    table = document.data
    stacks = table.rows.select(*table.keys, "device_time_ns").rows()
    frames = ([branch_label(*pair).replace(";", ",") for pair in zip(table.keys, row, strict=False)] for row in stacks)
    return "\n".join(f"{';'.join(names)} {row[-1]}" for names, row in zip(frames, stacks, strict=True))


def render_schema(command: str, columns: Sequence[Column], *, open_ended: bool) -> str:
    """A JSON Schema that a command's list of rows fits, and each row too."""
    types = {"text": ["string"], "bool": ["boolean"], "mixed": ["number", "string"]}
    types |= {unit: ["integer"] for unit in WHOLE_UNITS} | {"query": ["integer", "string"]}
    properties = {"key": {"type": "string", "description": "identifies the row; only in --format envelope"}} | {
        key: {"type": [*types.get("query" if key.endswith("query") else unit, ["number"]), "null"], "description": doc}
        for key, _, unit, doc in columns
    }
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"Rows of cpr {command}"}
    shape = {"type": ["object", "array"], "items": {"$ref": "#"}, "properties": properties}
    return json.dumps(head | shape | {"additionalProperties": open_ended}, indent=2)


# ---- For people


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
        plain = str.maketrans(f"{SPARKS}│├└", "_.-~=+*#||`")
        return text if self.unicode else text.translate(plain).encode("ascii", "backslashreplace").decode()

    def wrap(self, text: str, indent: int = 0) -> list[str]:
        return [" " * indent + line for line in wrapped(self.spell(text), self.width and max(self.width - indent, 20))]


SPLIT_NAMES = ("kernel on any GPU", *(key.removesuffix("_ns") for key in SPLIT[1:]))
SPLIT_STYLES = ("green", "cyan", "magenta", "magenta", "blue", "yellow", "dim")
VERDICT_STYLES = {"slower": "bold red", "failed": "bold red", "faster": "bold green", "unclear": "yellow"}
GAP = 2
WORD = r" *[^ /]*[ /]+|[^ /]+"
Panel = dict[int, int]  # the width of each column that it shows


def cell_width(text: str) -> int:
    return len(text) if text.isascii() else rich_cells.cell_len(text)


def wrapped(text: str, width: int | None) -> list[str]:
    """Lines no wider than a width, broken at spaces or punctuation where there is any. No character is dropped."""
    if width is None or cell_width(text) <= width:
        return [text]
    pieces = [text]
    for cut in (
        re.compile(WORD).findall,
        re.compile(r"[^._:,(<]*[._:,(<]+ *|.+").findall,
        partial(rich_cells.chop_cells, width=width),
    ):
        pieces = [part for piece in pieces for part in (cut(piece) if cell_width(piece.rstrip()) > width else [piece])]
    lines = [""]
    for piece in pieces:
        if cell_width(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


class Line(NamedTuple):
    cells: list[str]
    row: Row
    style: str = ""
    margin: str = ""  # what stands before the first cell
    hanging: str = ""  # and before its further lines, if that differs


def cell_text(row: Row, cell: Cell, table: Table) -> str:
    column, value = cell.column, cell.value(row)
    if value is None and column.key in table.keys and column.key in ("operator", "call", "source", "target"):
        return f"(no {column.key})" if column.unit == "text" else "host"
    return printable(human(json.loads(value) if value and column.unit == "mixed" else value, column.unit))


def is_total(table: Table, row: Row) -> bool:
    return table.has_totals and row["operator"] == TOTAL


def plain_lines(table: Table, cells: Sequence[Cell]) -> tuple[list[Column], list[Line]]:
    def line(row: Row) -> Line:
        style = "bold" if is_total(table, row) else VERDICT_STYLES.get(row.get("verdict") or "", "")
        return Line(
            [cell_text(row, cell, table) for cell in cells], row, style, *(table.margin(row) if table.margin else ())
        )

    return [cell.column for cell in cells], list(map(line, table.rows.to_dicts()))


def tree_lines(table: Table) -> tuple[list[Column], list[Line]]:
    """The rows as leaves under the totals of their branches. Every top branch is shown, whatever the limit."""
    keys, lines = list(table.keys), []
    measures = [table.cell(key) for key in table.rows.columns if key not in keys]
    levels = [*table.branches, table.rows]
    children: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for depth, level in enumerate(levels):
        shown = level.join(table.rows, on=keys[: depth + 1], how="semi", nulls_equal=True, maintain_order="left")
        for row in (level if depth == 0 and len(level) <= 40 else shown).to_dicts():
            children[tuple(row[key] for key in keys[:depth])].append(row)

    def descend(path: tuple[Any, ...]) -> None:
        for row in children.get(path, ()):
            key = keys[len(path)]
            cells = [branch_label(key, table.cell(key).value(row)), *(cell_text(row, c, table) for c in measures)]
            lines.append(Line(cells, row, "" if path else "bold", "  " * len(path)))
            descend((*path, row[key]))

    descend(())
    title = " > ".join(table.column(key).title for key in keys)
    return [Column(keys[0], title, "text", ""), *(cell.column for cell in measures)], lines


def bar_text(row: Row, keys: Sequence[str], whole: float, width: int, screen: Screen) -> str:
    values = [max(row[key] or 0, 0) for key in keys]
    if len(keys) == 1:
        eighths = round(8 * width * values[0] / whole) if whole else 0
        rest = " ▏▎▍▌▋▊▉"[eighths % 8].strip()
        return screen.paint(screen.glyphs("█" * (eighths // 8) + rest, "#" * round(eighths / 8)), "cyan")
    exact = [width * value / max(sum(values), 1) for value in values]
    spare = round(sum(exact)) - sum(map(int, exact))  # these cells go to the largest remainders
    lucky = sorted(range(len(exact)), key=lambda at: -(exact[at] % 1))[:spare]
    parts = zip(split_glyphs(screen), exact, SPLIT_STYLES, strict=True)
    return "".join(
        screen.paint(glyph * (int(size) + (at in lucky)), style) for at, (glyph, size, style) in enumerate(parts)
    )


def measure_name(key: str) -> str:
    return key.partition("_")[0].title()


def bar_title(table: Table) -> str:
    return "Split" if table.bar[1:] else table.column(table.bar[0]).title.replace("%", "") or measure_name(table.bar[0])


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def split_glyphs(screen: Screen) -> str:
    return screen.glyphs("█▓pm▒░·", "#cpmso.")


def legend(screen: Screen) -> str:
    parts = zip(split_glyphs(screen), SPLIT_STYLES, SPLIT_NAMES, strict=True)
    return "  ".join(f"{screen.paint(glyph, style)} {name}" for glyph, style, name in parts)


def narrowed(widths: Sequence[int], floors: Sequence[int], panel: Sequence[int], room: int) -> list[int] | None:
    """Widths with which some columns fit, taken from the widest first and none below its floor."""
    for cap in range(room, 0, -1):
        trial = [min(width, max(cap, floor)) for width, floor in zip(widths, floors, strict=True)]
        if sum(trial[at] + GAP for at in panel) - GAP <= room:
            return trial
    return None


def fit_columns(table: Table, columns: Sequence[Column], lines: Sequence[Line], room: int | None) -> list[Panel]:
    """Fit a table to the room. Numbers keep their width.

    Text wraps first, between words if it can. If that is not enough, the table goes on in further panels, which
    repeat the leading keys. rich's tables cut numbers in a narrow terminal, and took 15 times as long on 1,000 rows.
    """
    cells = [
        {column.title, *(line.margin * (at == 0) + line.cells[at] for line in lines)}
        for at, column in enumerate(columns)
    ]
    widths, everything = [max(map(cell_width, texts)) for texts in cells], range(len(columns))
    if room is None:
        return [dict(enumerate(widths))]
    words = [max((cell_width(word) for text in texts for word in re.findall(WORD, text)), default=0) for texts in cells]

    def fit(panel: Sequence[int], room: int, *caps: int) -> Panel | None:
        for cap in caps:
            floors = [
                min(max(word, 12), cap) if column.unit in ("text", "mixed") else width
                for column, word, width in zip(columns, words, widths, strict=True)
            ]
            if found := narrowed(widths, floors, panel, room):
                return {at: found[at] for at in panel}
        return None

    spare = 12 if len(table.bar) > 1 else 8 if table.bar and table.margin else 0  # a split and a plan need their bars
    if whole := fit(everything, room - spare, room, 18):
        return [whole]
    leading = list(itertools.takewhile(lambda at: columns[at].key in table.keys, everything))[:2] or [0]
    groups = [list(leading)]
    for at in everything[len(leading) :]:
        if groups[-1] != leading and not fit([*groups[-1], at], room, 28):
            groups.append(list(leading))
        groups[-1].append(at)

    return [fit(group, room, room, 28, 6) or {at: widths[at] for at in group} for group in groups]


def row_text(line: Line, columns: Sequence[Column], panel: Panel) -> list[str]:
    """One row, on as many lines as its wrapped cells need."""
    pieces = []
    for at, width in panel.items():
        margin, hanging = (line.margin, line.hanging or line.margin) if at == 0 else ("", "")
        fits = cell_width(margin + line.cells[at]) <= width
        first, *rest = wrapped(line.cells[at], None if fits else max(width - len(hanging), 4))
        parts = [margin + first, *(hanging + part for part in rest)]
        pads = [" " * (width - cell_width(part)) for part in parts]
        left = columns[at].unit in ("text", "bool")
        pieces.append([part + pad if left else pad + part for part, pad in zip(parts, pads, strict=True)])
    rows = itertools.zip_longest(*pieces)
    return [
        (" " * GAP).join(part or " " * width for part, width in zip(row, panel.values(), strict=True)) for row in rows
    ]


def bars_for(table: Table, lines: Sequence[Line], panel: Panel, screen: Screen) -> list[str]:
    """Each line's bar, if there is room. A share of the wall clock is drawn out of 100, and anything else to scale."""
    keys, used = table.bar, sum(width + GAP for width in panel.values())
    width = min(20, screen.width - used) if screen.width else 20
    if not keys or width < 5 or not lines:
        return []
    whole = 100 if keys[0] in ("wall_pct", "busy_pct") else max(line.row[keys[0]] or 0 for line in lines)
    return ["" if is_total(table, line.row) else bar_text(line.row, keys, whole, width, screen) for line in lines]


def panel_text(
    table: Table, columns: Sequence[Column], lines: Sequence[Line], panel: Panel, screen: Screen
) -> Iterator[str]:
    header = row_text(Line([column.title for column in columns], {}), columns, panel)
    bars, heading = bars_for(table, lines, panel, screen), None
    if bars:
        title = bar_title(table)
        if cell_width(header[0]) + GAP + len(title) <= (screen.width or sys.maxsize):
            header[0] += " " * GAP + title
    yield from (screen.paint(text.rstrip(), "underline") for text in header if text.strip())
    for line, bar in itertools.zip_longest(lines, bars):
        if table.heading and table.heading(line.row) != heading:
            if heading is not None:
                yield ""
            heading = table.heading(line.row)
            yield from (screen.paint(text, "bold cyan") for text in screen.wrap(printable(heading)))
        first, *rest = row_text(line, columns, panel)
        yield screen.paint(first, line.style) + " " * GAP + bar if bar else screen.paint(first.rstrip(), line.style)
        yield from (screen.paint(text.rstrip(), line.style) for text in rest)
        for detail in table.details(line.row) if table.details and len(columns) - 1 in panel else ():
            margin = line.hanging or " " * 7
            yield from (
                margin + screen.paint(text.lstrip(), "dim") for text in screen.wrap(printable(detail), len(margin))
            )
    yield from ["", legend(screen)] if bars and len(table.bar) > 1 else ()


def left_out(table: Table) -> list[str]:
    if table.matched in (None, len(table.rows)):
        return []
    shares = [key for key in table.bar if key in ("device_pct", "idle_pct")]
    part = f", {human(table.rows[shares[0]].sum(), 'pct')} of the time" if shares else ""
    return [f"Showing {len(table.rows):,} of {table.matched:,} rows{part}; --limit sets how many."]


def table_text(table: Table, screen: Screen) -> Iterator[str]:
    columns, lines = tree_lines(table) if table.branches else plain_lines(table, table.cells())
    columns = [column._replace(title=screen.spell(printable(column.title))) for column in columns]
    if not screen.unicode:
        lines = [
            Line(list(map(screen.spell, cells)), row, style, *map(screen.spell, rest))
            for cells, row, style, *rest in lines
        ]
    *early, last = fit_columns(table, columns, lines, screen.width)
    for panel in early:
        yield from (*panel_text(table._replace(bar=()), columns, lines, panel, screen), "")
    yield from (*panel_text(table, columns, lines, last, screen), "")
    for remark in left_out(table):
        yield from screen.wrap(remark)


def finding_text(finding: Finding, screen: Screen) -> Iterator[str]:
    title, gain = screen.spell(printable(finding.title)), finding.gain
    padding = (screen.width or 80) - cell_width(title) - len(gain)
    heading = [title + " " * padding + gain] if padding >= GAP else [*screen.wrap(title), *screen.wrap(gain, 2)]
    yield from (screen.paint(line, "bold") for line in heading)
    for sentence in (f"{finding.evidence}.", finding.advice):
        yield from screen.wrap(printable(capitalised(sentence)), 2)
    yield from (screen.paint(f"  {printable(finding.command)}", "cyan"), "")


def block_text(block: Block, screen: Screen, *, alone: bool) -> Iterable[str]:
    match block:
        case Table():
            return table_text(block, screen)
        case Chart():
            return chart_text(block, screen)
        case Finding():
            return finding_text(block, screen)
        case Shell():
            return [("" if alone else "  ") + printable(block.line)]
    return screen.wrap(printable(str(block)))


def render_text(document: Document, screen: Screen) -> str:
    alone = len(document.blocks) == 1
    return "\n".join(line for block in document.blocks for line in block_text(block, screen, alone=alone)).rstrip("\n")


def markdown_text(text: str) -> str:
    return re.sub(
        r"[\\`*\[\]<|&$@#]|~(?=.*~)|(?<![^\W_])_|_(?![^\W_])|(?<!:):(?=[\w+-]+:(?!:))|(?<!-)>", r"\\\g<0>", text
    )


def markdown_table(table: Table) -> Iterator[str]:
    """Markdown has room for every key."""
    keys = table.rows.columns
    columns, lines = plain_lines(table, list(map(table.cell, keys)))
    titles = [measure_name(key) + " %" if table.column(key).title == "%" else table.column(key).title for key in keys]
    rules = ["---" if column.unit in ("text", "bool") else "---:" for column in columns]
    yield f"| {' | '.join(map(markdown_text, map(printable, titles)))} |"
    yield f"| {' | '.join(rules)} |"
    for line in lines:
        strong = "**" if line.style.startswith("bold") else ""
        yield f"| {' | '.join(strong + markdown_text(cell) + strong for cell in line.cells)} |"
    for line in lines:
        details = table.details(line.row) if table.details else ()
        if found := [text for text in details if text not in line.row.values()]:
            yield from ("", f"**{markdown_text(branch_label(keys[0], line.row[keys[0]]))}**", "")
            yield from (f"- {markdown_text(printable(detail))}" for detail in found)
    for remark in left_out(table):
        yield from ("", markdown_text(remark))


def block_markdown(block: Block, document: Document) -> str:
    match block:
        case Table() | Chart():
            table = block if isinstance(block, Table) and not document.single else document.data
            return "\n".join(markdown_table(table))
        case Finding():
            parts: list[Block] = [block.title, f"{block.evidence}. {block.advice}", Shell(block.command)]
            title, sentences, command = (block_markdown(part, document) for part in parts)
            return f"**{title}: {block.gain}**\n\n{sentences}\n\n{command}"
        case Shell():
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", block.line))])
            return f"{fence}sh\n{printable(block.line)}\n{fence}"
    return markdown_text(printable(str(block)))


def render_markdown(document: Document) -> str:
    return "\n\n".join(block_markdown(block, document) for block in document.blocks if block != "")


# ---- Pictures of a window

LANE_STYLES = ("yellow", "magenta", "blue", "green", "cyan", "red", "yellow")  # by `group`, and then for a rank
LANE_COLOURS = ("#d98e04", "#9558b2", "#3273c4", "#4c9a2a", "#1a9aa0", "#d0679d", "#b5651d")
MOST_LANES, RANK_LANE = 60, MEMORY_LANE + 1
SVG_CELLS = 9000  # over all lanes, which bounds the size of a picture


class Lane(NamedTuple):
    name: str
    group: int
    spans: pl.DataFrame  # from the start of the window
    covered: Coverage

    def figure(self, length: int) -> str:
        if self.group == MEMORY_LANE:
            return human(self.spans["bytes"].max(), "bytes")
        return human(self.covered.before(pl.Series([0, length])).diff()[1], "ns")

    def cells(self, length: int, steps: int) -> list[tuple[int, str]]:
        """For each step of the window, how many quarters of it are covered, rounded up, and what covers most.

        For memory it is the highest level in the step, in quarters of the peak.
        """
        edges = pl.Series([length * step // steps for step in range(steps + 1)])
        bins = pl.DataFrame({"start": edges[:-1], "end": edges[1:]})
        pairs = overlaps(bins.with_columns(end=pl.max_horizontal("end", pl.col("start") + 1)), self.spans)
        pairs = pairs.hstack(self.spans.select(pl.col("name").fill_null("unknown"), "bytes")[pairs["right"]])
        if self.group == MEMORY_LANE:
            peak, levels = self.spans.select(pl.max("bytes")).item(), pairs.group_by("left").agg(pl.max("bytes"))
            found = {step: (-(-4 * level // peak), human(level, "bytes")) for step, level in levels.rows()}
        else:
            times = grouped(pairs, ["left", "name"], took=(pl.col("end") - pl.col("start")).sum())
            covered, widths = self.covered.before(edges).diff()[1:], edges.diff()[1:]
            quarters = (4 * covered / widths).fill_nan(4).ceil().cast(pl.Int64).to_list()
            leading = ranked(times, "took").unique("left", keep="first").select("left", "name")
            found = {step: (quarters[step], name) for step, name in leading.rows()}
        return [found.get(step, (0, "")) for step in range(steps)]


def lanes_of(chart: Chart) -> tuple[list[Lane], list[str]]:
    """The host's lanes in order of appearance, then each rank's and each GPU's; and a line on what is left out."""
    keys, since = ["group", "lane"], pl.col("start_ns") - chart.start
    rows = chart.spans.with_columns(start=since, end=since + pl.col("duration_ns"))
    if (operators := rows.filter(group=0))["process"].n_unique() > 1:
        ranks = operators.with_columns(pl.col("group") + RANK_LANE, lane=pl.format("process {}", "process"))
        rows = pl.concat([rows, ranks])
    first = pl.when(pl.first("group") == RANK_LANE).then(pl.first("process")).otherwise(pl.min("start"))
    found = grouped(rows, keys, size=pl.sum("duration_ns"), first=first, device=pl.first("device"))
    kept = found.sort(pl.col("group") == 0, -pl.col("size"), maintain_order=True).head(MOST_LANES)
    own = rows.join(kept, on=keys, how="semi").partition_by(keys, as_dict=True)
    order = kept.sort("device", "group", "first", "lane").select(keys).rows()
    omitted = counted(len(found) - len(kept), "shorter lane is", "shorter lanes are")
    remarks = [f"{omitted} left out; --format perfetto has all."] if len(found) > len(kept) else []
    covered = {key: Coverage(spans.select("start", "end")) for key, spans in own.items()}
    return [Lane(printable(name), group, own[group, name], covered[group, name]) for group, name in order], remarks


def chart_text(chart: Chart, screen: Screen) -> list[str]:
    title, start, end, _ = chart
    lanes, omitted = lanes_of(chart)
    longest = max((cell_width(screen.spell(lane.name)) for lane in lanes), default=0)
    label_width = min(longest, 24) if screen.width else longest
    steps = max(screen.width - label_width - 12, 10) if screen.width else 60
    shades, edge = screen.glyphs(" ░▒▓█", " .:+#"), screen.glyphs("│", "|")
    text = [screen.paint(screen.spell(f"{printable(title)}: {human(end - start, 'ns')}"), "bold")]
    for lane in lanes:
        strip = "".join(shades[part] for part, _ in lane.cells(end - start, steps))
        first, *rest = wrapped(screen.spell(lane.name), label_width)
        label = first + " " * (label_width - cell_width(first))
        text += [
            f"{label} {edge}{screen.paint(strip, LANE_STYLES[lane.group])}{edge}{lane.figure(end - start):>9}",
            *rest,
        ]
    middle, last = human((end - start) // 2, "ns"), human(end - start, "ns")
    text.append(" " * (label_width + 1) + "0" + middle.center(steps).rstrip().ljust(steps + 1 - len(last)) + last)
    remarks = ["A darker cell is busy for more of its time. Figures are wall time, or a peak.", *omitted]
    return [*text, "", *(line for remark in remarks for line in screen.wrap(remark))]


def markup_text(text: str) -> str:
    """Text for HTML or SVG, which get passed on: so no URL keeps its query string. It is ASCII, for any terminal."""
    return html.escape(without_credentials(printable(text))).encode("ascii", "xmlcharrefreplace").decode()


def svg_ticks(length: int, bottom: int) -> Iterator[str]:
    """A few round times, and `fine` ones between them for a page that has zoomed in."""
    step = next(size for power in itertools.count() for unit in (5, 10, 25) if 5 * (size := unit * 10**power) >= length)
    for tick in range(0, length, step // 5):
        x, fine = f"{100 * tick / length:.3f}%", ' class="fine" display="none"' * bool(tick % step)
        line = f'<line x1="{x}" x2="{x}" y1="24" y2="{bottom + 16}" stroke="#888" opacity=".3"/>'
        label = re.sub(r"\.0+ |(\.\d)0 ", r"\1 ", human(tick, "ns")) if tick else "0"
        yield f'<g{fine}>{line}<text x="{x}" dx="3" y="{bottom + 14}" opacity=".7">{label}</text></g>'


def svg_lane(lane: Lane, length: int, steps: int, top: int) -> str:
    """One path for each shade and name, which is also its tooltip."""
    strokes: dict[tuple[int, str], list[str]] = defaultdict(list)
    x = 0
    for (shade, name), run in itertools.groupby(lane.cells(length, steps)):
        size = len(list(run))
        strokes[shade, name].append(f"M{x} 0h{size}")
        x += size
    paths = [
        f'<path d="{"".join(parts)}" opacity="{0.2 + shade / 5:g}"><title>{markup_text(name)}</title></path>'
        for (shade, name), parts in strokes.items()
        if shade
    ]
    box = f'y="{top}" height="14" viewBox="0 -1 {steps} 2" preserveAspectRatio="none"'
    track = f'<rect y="{top}" width="100%" height="14" fill="#888" opacity=".1"/>'
    return f'{track}<svg {box} stroke="{LANE_COLOURS[lane.group]}" stroke-width="2">{"".join(paths)}</svg>'


def chart_svg(chart: Chart) -> str:
    """Every horizontal place is a share of the width, so a page can stretch the picture and leave its text alone."""
    (lanes, omitted), length, pitch = lanes_of(chart), max(chart.end - chart.start, 1), 34
    steps, tops = min(SVG_CELLS // max(len(lanes), 1), 1920), range(44, 44 + pitch * len(lanes) + 1, pitch)
    bottom = tops[-1] - 14
    labels = [f'<text x="4" y="16" font-weight="bold">{markup_text(chart.title)}: {human(length, "ns")}</text>']
    for top, lane in zip(tops, lanes, strict=False):
        figure = f'<tspan dx="8" opacity=".7">{lane.figure(length)}</tspan>'
        labels.append(f'<text x="4" y="{top - 4}">{markup_text(lane.name)}{figure}</text>')
    labels += [f'<text x="4" y="{bottom + 32}">{remark}</text>' for remark in omitted]
    style = 'font-family="sans-serif" font-size="12" color="#222" fill="currentColor" role="img"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{bottom + 22 + 16 * len(omitted)}" {style}>',
            '<rect class="paper" width="100%" height="100%" fill="white"/>',
            *svg_ticks(length, bottom),
            *(svg_lane(lane, length, steps, top) for top, lane in zip(tops, lanes, strict=False)),
            f'<g class="labels">{"".join(labels)}</g></svg>',
        ]
    )


def chart_of(document: Document) -> Chart:
    return next(block for block in document.blocks if isinstance(block, Chart))


def on_tracks(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each span the `pid` and `tid` of its thread or stream, and say whether it `nests` on that track."""
    on_gpu, end = pl.col("device").is_not_null(), pl.col("start_ns") + pl.col("duration_ns")
    stream, thread = pl.format("GPU {} stream {}", "device", "stream"), pl.format("thread {}", "thread")
    rows = rows.sort("start_ns", -end).with_columns(
        track=pl.coalesce(stream, thread), pid=pl.col("process").rank("dense")
    )
    rows = rows.with_columns(tid=pl.struct("pid", on_gpu, "track").rank("dense") + pl.col("pid").max())
    clashes = on_gpu & (pl.col("start_ns") < end.cum_max().shift().over("tid")).fill_null(False)
    return rows.with_columns(nests=pl.col("nests") & ~clashes)


def render_perfetto(document: Document) -> str:
    """Chrome's Trace Event Format, in microseconds from the first span. Spans that may not nest are asynchronous."""

    def naming(ids: list[str], what: str, name: pl.Expr) -> pl.DataFrame:
        return rows.unique(ids).sort(ids).select(*ids, ph=pl.lit("M"), name=pl.lit(what), args=pl.struct(name=name))

    times = {"ts": (pl.col("start_ns") - pl.min("start_ns")) / 1000, "dur": pl.col("duration_ns") / 1000}
    spans = chart_of(document).spans.with_columns(**times)
    levels, spans = spans.filter(group=MEMORY_LANE), spans.filter(pl.col("group") != MEMORY_LANE)
    rows = on_tracks(spans).with_columns(pl.col("name").fill_null("unknown"), cat="lane")
    common, loose = ("name", "cat", "pid", "tid"), rows.filter(~pl.col("nests")).with_row_index("id")
    events = [
        naming(["pid"], "process_name", pl.format("process {}", "process")),
        naming(["pid", "tid"], "thread_name", pl.col("track")),
        rows.filter("nests").select(*common, "ts", "dur", ph=pl.lit("X")),
        loose.select(*common, "id", "ts", ph=pl.lit("b")),
        loose.select(*common, "id", ts=pl.col("ts") + pl.col("dur"), ph=pl.lit("e")),
        levels.select("ts", name="lane", ph=pl.lit("C"), pid=0, args=pl.struct("bytes")),
    ]
    lines = itertools.chain.from_iterable(map(json_lines, events))
    return json_list(lines, '{"displayTimeUnit": "ns", "traceEvents": ', "}")


# ---- The page

PAGE_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --soft: #59636e; --paper: #fff; --card: #f6f8fa; --line: #d8dee4;
  --accent: #0a62c9; --warn: #9a6700; --bad: #c4222f; --good: #1a7f37; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --soft: #9aa4af; --paper: #0f1318; --card: #181e26;
  --line: #303843; --accent: #62a8ff; --warn: #e3b341; --bad: #ff7b72; --good: #56d364; } }
body { max-width: 62rem; margin: 0 auto; padding: 1rem 1rem 4rem; font: 15px/1.5 system-ui, sans-serif;
  color: var(--ink); background: var(--paper); overflow-wrap: anywhere; }
h1 { margin: .5rem 0 0; font-size: 1.6rem; } h2 { margin: 2rem 0 .5rem; font-size: 1.2rem; }
h3, h4 { display: inline; font-size: 1rem; } h4 { display: block; margin: 1.5rem 0 .4rem; }
a { color: var(--accent); } p { margin: .35rem 0; } section > p, td small { color: var(--soft); }
h2 + p { color: inherit; } code, pre, .guide { font: .85rem ui-monospace, monospace; }
pre { margin: .4rem 0 0; overflow-x: auto; color: var(--soft); } code { display: inline-block; }
.guide { white-space: pre; font-size: 1.3rem; line-height: 1; color: var(--soft); } td:has(.guide) { display: flex; }
.notes { margin: .5rem 0; padding: .4rem .8rem .4rem 1.8rem; border-left: 3px solid var(--warn);
  background: var(--card); }
article { margin: .6rem 0; padding: .7rem .9rem; border-radius: 8px; background: var(--card); }
article header { display: flex; flex-wrap: wrap; gap: 0 1rem; justify-content: space-between; font-weight: 600; }
.bar { display: flex; height: .65rem; min-width: 5rem; } .bar i { background: var(--accent); }
article .bar { margin: .4rem 0; height: .4rem; background: var(--line); } article .bar i + i { opacity: .35; }
.scroll { overflow-x: auto; } table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .5rem; text-align: right; white-space: nowrap; } tbody { border-top: 1px solid var(--line); }
.text { text-align: left; white-space: normal; min-width: 5.5rem; overflow-wrap: break-word; }
td.wide { min-width: 14rem; }
td:has(.bar) { width: 18%; } th { color: var(--soft); font-size: .85rem; } .total { font-weight: 600; }
th button { all: unset; cursor: pointer; } :focus-visible { outline: 2px solid var(--accent) !important; }
[aria-sort=ascending] button::after { content: " ▲"; } [aria-sort=descending] button::after { content: " ▼"; }
.slower, .failed { color: var(--bad); font-weight: 600; } .faster { color: var(--good); }
.unclear { color: var(--warn); }
.legend span { display: inline-block; font-size: .85rem; }
.legend i { display: inline-block; width: .7em; height: .7em; margin: 0 .3em 0 .8em; }
details { border-top: 1px solid var(--line); } details[open] { padding-bottom: 1.5rem; }
summary { padding: .5rem 0; cursor: pointer; } summary span { margin-left: .6rem; color: var(--soft); }
figure { margin: 0; } figure .scroll > svg { display: block; width: 100%; color: inherit; } .paper { display: none; }
.zoomed .fine { display: inline; } figcaption { display: flex; gap: .4rem; align-items: center; min-height: 2rem; }
figcaption button { min-width: 2rem; height: 1.8rem; } output { color: var(--soft); font-size: .85rem; }
@media (max-width: 40rem) { table, th { font-size: .75rem; } th, td { padding: .2rem .3rem; }
  .guide { font-size: .7rem; letter-spacing: -.25em; padding-right: .25em; } td .bar, th.text { min-width: 2.5rem; }
  td.text, td.wide { min-width: 4.5rem; overflow-wrap: anywhere; } td.wide { min-width: 8rem; } }
"""
PAGE_SCRIPT = """
function sortBy(header) {
  const table = header.closest("table"), order = header.getAttribute("aria-sort");
  const rising = order ? order === "descending" : header.classList.contains("text");
  const key = body => body.rows[0].cells[header.cellIndex];
  const compare = (a, b) => header.classList.contains("text")
    ? a.textContent.localeCompare(b.textContent, "en", {numeric: true})
    : (a.dataset.value ?? -1e300) - (b.dataset.value ?? -1e300);
  const bodies = [...table.tBodies].filter(body => !body.classList.contains("total"));
  bodies.sort((a, b) => compare(key(a), key(b)) * (rising ? 1 : -1));
  table.tHead.after(...bodies);
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
}
for (const header of document.querySelectorAll("table.sorts th[scope]")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  button.onclick = () => sortBy(header);
  header.append(button);
}
for (const figure of document.querySelectorAll("figure")) {
  const view = figure.querySelector(".scroll"), chart = view.firstElementChild, said = figure.querySelector("output");
  let scale = 1;
  for (const button of figure.querySelectorAll("button")) button.onclick = () => {
    const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
    scale = Math.min(Math.max(scale * button.value, 1), 16);
    chart.style.width = `${100 * scale}%`;
    chart.classList.toggle("zoomed", scale * view.clientWidth >= 2400);
    view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
  };
  view.onscroll = () => chart.querySelector(".labels").setAttribute("transform", `translate(${view.scrollLeft})`);
  view.onpointermove = view.onpointerdown = event => {
    said.value = event.target.matches("path") ? event.target.textContent : "";
  };
  figure.querySelector("figcaption").style.display = "";
}
function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (target) { target.open = true; target.scrollIntoView(); }
}
addEventListener("hashchange", reveal);
addEventListener("click", event => event.target.hash && event.target.hash === location.hash && reveal());
reveal();
"""
ZOOM = '<button value="2" aria-label="Zoom in">+</button><button value="0.5" aria-label="Zoom out">-</button>'
SPLIT_COLOURS = ("#4c9a2a", "#1a9aa0", "#9558b2", "#d0679d", "#3273c4", "#d98e04", "#8c959f")


def html_sentence(text: str) -> str:
    return re.sub(r"`([^`]+)`|(?<= )(--\w[\w=,-]*\w)", r"<code>\1\2</code>", markup_text(text))


def anchor(query: object) -> str:
    return "query-" + re.sub(r"[^A-Za-z0-9]", lambda odd: f"_{ord(odd[0]):x}", without_credentials(str(query)))


def html_bar(parts: Iterable[tuple[float, str]], whole: float) -> str:
    """Each part is its size, and any more style."""
    shares = "".join(f'<i style="width:{100 * size / whole:.1f}%{style}"></i>' for size, style in parts if whole)
    return f'<div class="bar">{shares}</div>'


def html_cell(table: Table, row: Row, cell: Cell, first: bool, queries: set[str]) -> str:
    value, text = cell.value(row), markup_text(cell_text(row, cell, table))
    if cell.column.key == "query" and anchor(value) in queries and value is not None:
        text = f'<a href="#{anchor(value)}">{text}</a>'
    if first and table.margin:
        text = f'<span class="guide">{table.margin(row)[0]}</span>{text}'
    if cell.column.unit == "text":
        verdict = f" {value}" if cell.column.key == "verdict" and value in VERDICT_STYLES else ""
        return f'<td class="text{verdict}{" wide" * (len(str(value)) > 30)}">{text}</td>'
    number = query_order(value)[0] if isinstance(value, str) else value
    return f"<td>{text}</td>" if number in (None, math.inf) else f'<td data-value="{number}">{text}</td>'


def html_table(table: Table, queries: set[str]) -> Iterator[str]:
    """Each row is a body of its own, so that its details move with it when the table is sorted."""
    cells, rows, stacked = table.cells(), table.rows.to_dicts(), len(table.bar) > 1
    titles = [
        f'<th scope="col" class="{"text" * (c.column.unit == "text")}">{markup_text(c.column.title)}</th>'
        for c in cells
    ]
    yield f'<div class="scroll" tabindex="0"><table class="{"" if table.margin else "sorts"}">'
    yield f"<thead><tr>{''.join(titles)}{f'<th class=text>{bar_title(table)}</th>' if table.bar else ''}</tr></thead>"
    longest = max((sum(row[key] or 0 for key in table.bar) for row in rows if not is_total(table, row)), default=0)
    styles = [f";background:{colour}" for colour in SPLIT_COLOURS] if stacked else [""]
    for row in rows:
        own = [html_cell(table, row, cell, not at, queries) for at, cell in enumerate(cells)]
        if table.bar and not is_total(table, row):
            own.append(f"<td>{html_bar(zip((row[key] or 0 for key in table.bar), styles, strict=True), longest)}</td>")
        details = "<br>".join(map(markup_text, table.details(row) if table.details else ()))
        under = details and f'<tr><td></td><td class="text" colspan="{len(cells)}"><small>{details}</small></td></tr>'
        yield f'<tbody class="{"total" * is_total(table, row)}"><tr>{"".join(own)}</tr>{under}</tbody>'
    yield "</table></div>"
    if stacked:
        keys = (
            f'<span><i style="background:{colour}"></i>{name}</span>'
            for colour, name in zip(SPLIT_COLOURS, SPLIT_NAMES, strict=True)
        )
        yield f'<p class="legend">{" ".join(keys)}</p>'
    yield from (f"<p>{remark.partition(';')[0]}.</p>" for remark in left_out(table))


def html_finding(finding: Finding, queries: set[str]) -> Iterator[str]:
    title = markup_text(finding.title)
    if finding.query is not None and anchor(finding.query) in queries:
        title = f'<a href="#{anchor(finding.query)}">{title}</a>'
    yield f"<article><header><span>{title}</span><span>saves {finding.gain}</span></header>"
    yield html_bar([(finding.least, ""), (finding.most - finding.least, "")], finding.whole)
    yield f"<p>{markup_text(capitalised(finding.evidence))}.</p><p>{html_sentence(finding.advice)}</p>"
    yield f"<pre>{markup_text(finding.command)}</pre></article>"


def html_section(section: Section, queries: set[str], level: int) -> Iterator[str]:
    heading = f"<h{level}>{markup_text(section.title)}</h{level}>"
    if section.summary:
        yield f'<details id="{anchor(section.about)}"{" open" * (len(queries) == 1)}>'
        yield f"<summary>{heading}<span>{markup_text(section.summary)}</span></summary>"
    else:
        yield f"<section>{heading}"
    if notes := "".join(f"<li>{html_sentence(note)}</li>" for note in dict.fromkeys(section.notes)):
        yield f'<ul class="notes">{notes}</ul>'
    for block in section.blocks:
        yield from block_html(block, set() if section.summary else queries, level + 1)
    yield "</details>" if section.summary else "</section>"


def block_html(block: Block, queries: set[str], level: int) -> Iterable[str]:
    """`queries` has the anchors that may be linked to."""
    match block:
        case Section():
            return html_section(block, queries, level)
        case Table():
            return html_table(block, queries)
        case Finding():
            return html_finding(block, queries)
        case Chart():
            caption = f'<figcaption style="display:none">{ZOOM}<output></output></figcaption>'  # the script shows it
            return [f'<figure>{caption}<div class="scroll" tabindex="0">{chart_svg(block)}</div></figure>']
        case Shell():
            return [f"<pre>{markup_text(block.line)}</pre>"]
    return [f"<p>{html_sentence(block)}</p>"] if block else []


def folded_sections(blocks: Sequence[Block]) -> Iterator[Section]:
    for section in (block for block in blocks if isinstance(block, Section)):
        yield from [section] if section.summary else folded_sections(section.blocks)


def render_html(document: Document, title: str) -> str:
    queries = {anchor(section.about) for section in folded_sections(document.blocks)}
    policy = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
    head = [
        f'<!doctype html><html lang="en"><meta charset="utf-8">{PAGE_MARK}',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>cpr: {markup_text(title)}</title><style>{PAGE_STYLE}</style><main>",
    ]
    body = (line for block in document.blocks for line in block_html(block, queries, 1))
    return "\n".join([*head, *body, f"</main><script>{PAGE_SCRIPT}</script></html>\n"])


RENDERERS: dict[str, Callable[[Document], str]] = {
    "json": render_json,
    "csv": render_csv,
    "markdown": render_markdown,
    "folded": render_folded,
    "svg": lambda document: chart_svg(chart_of(document)),
    "perfetto": render_perfetto,
}


# ==== Command line ====================================================================================================

# ---- Values, as people type them


def typed(pattern: str, example: str, text: str) -> re.Match[str]:
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"cannot read '{printable(text)}'; write it like {example}")
    return match


def whole_number(text: str) -> int:
    return int(typed(r"\+?(\d{1,18})", "3", text)[1])


def terms(pattern: str, example: str, text: str) -> tuple[str, ...]:
    parts = [part for part in re.split(r"(?i)[,;]|(?<=\d)\s+(?=q?\d)", text) if part.strip()]
    return tuple(typed(pattern, example, part)[0] for part in parts or [text])


def query_terms(text: str) -> tuple[str, ...]:
    return terms(r"[^-].*", "9, Q9, 1,3-5 or 14b", text)


def iteration_terms(text: str) -> tuple[str, ...]:
    number = r"(?:(?:i|it|iter|iteration)[ _-]?)?\d{1,18}"
    return terms(rf"{number}(?:\s*(?:-|\.\.)\s*{number})?", "1 or 1,3-5", text)


def percentage(text: str) -> float:
    """`5%` and `5` are both five percent. A bare 0.05 could mean either of two things, so it is refused."""
    match = typed(r"(\d{1,6}(?:\.\d*)?|\.\d+)\s*(%?)", "5%", text)
    value = float(match[1])
    if 0 < value < 1 and not match[2]:
        raise argparse.ArgumentTypeError(f"'{text}' is ambiguous; write {value * 100:g}% or {value:g}%")
    return value / 100


def dimensions(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def shape(text: str) -> str:
    sizes = re.findall(r"\d+", typed(r"\(?\d+(\s*[,x ]\s*\d+){0,2}\)?", "256,1,1", text)[0])
    return ",".join([*(str(int(size)) for size in sizes), "1", "1"][:3])


def expression(text: str) -> str:
    text = re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", text)  # how most other tools name a group
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None
    return text


def choice(text: str) -> str:
    return {"md": "markdown"}.get(text.strip().lower(), text.strip().lower())


# ---- Flags


class KeepLast(argparse.Action):
    """Stores a flag's value, and notes it when that replaces another."""

    def __call__(self, _: object, options: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest, value) != value:
            advice = " Separate several values with commas." if isinstance(value, tuple) else ""
            vars(options).setdefault("notes", []).append(f"{flag} was repeated, and only the last counts.{advice}")
        setattr(options, self.dest, value)


def flag(text: str, metavar: str = "", parse: Callable[[str], Any] = str, **more: Any) -> Row:
    """How argparse should take a flag. One without a metavar is a switch."""
    how = {"metavar": metavar, "type": parse, "action": KeepLast} if metavar else {"action": "store_true"}
    return {"help": text} | how | more


FLAGS = {
    "--query": flag("only these queries: 9, Q9, 1,3-5 or 14b", "LIST", query_terms),
    "--iteration": flag("only these iterations: 1 or 1,3-5", "LIST", iteration_terms),
    "--warm": flag("leave out the warm-up, and iterations that failed or were cut short"),
    "--window": flag(
        "take the ranges that match as windows; groups called query and iteration name them, or else they count up",
        "REGEX",
        expression,
    ),
    "--domain": flag("NVTX domain of the operators (default: cudf_polars; `default` is the unnamed one)", "NAME"),
    "--kvikio-domain": flag("NVTX domain of kvikio (default: libkvikio)", "NAME"),
    "--exclude": flag("labels that are not operators, in place of ConvertIR,ExecuteIR", "A,B", comma_separated),
    "--all-types": flag("take every label of the domain as an operator, as recorded"),
    "--detail": flag("add self time, time in CUDA calls and waiting for the GPU, kernel count and copy time"),
    "--total": flag("sum the selected windows into one group; with --by process, a table has a row for each"),
    "--warmup": flag("each query's first N iterations are not warm (default: 1)", "N", whole_number),
    "--operator": flag("only operators that match", "GLOB"),
    "--kernel": flag("only kernels whose short or demangled name matches", "GLOB"),
    "--pattern": flag("make dimensions of the named groups that match in demangled names", "REGEX", expression),
    "--full-names": flag("show demangled kernel names"),
    "--gaps": flag("list the gaps, longest first, with what the host was doing"),
    "--gate": flag("exit 3 if a query is slower, or else 4 if one failed, cannot be judged or is missing from NEW"),
    "--threshold": flag("smallest change that counts (default: 5%%)", "PCT", percentage),
    "--drift": flag("variation between runs that their iterations cannot reveal (default: 1%%)", "PCT", percentage),
    "--results": flag("the benchmark runner's results file of this run, with its traces", "FILE"),
    "--base": flag("an earlier report, folder or results file to compare with", "BASE"),
    "--output": flag("where to write the page (default: beside the report)", "FILE"),
    "--launch": flag("the launch numbered N, from 0", "N", whole_number),
    "--new-launch": flag("the launch of NEW to pair with --launch", "N", whole_number),
    "--counter": flag("metrics that match; separate several with commas", "GLOB"),
    "--per-launch": flag("one row for each launch, and a column for each metric"),
    "--nvtx-range": flag("only launches inside a range that matches", "GLOB"),
    "--grid": flag("only launches with this grid", "X,Y,Z", shape),
    "--block": flag("only launches with this block", "X,Y,Z", shape),
    "--sort": flag("order by a key or the start of one; add :asc or :desc", "KEY"),
    "--limit": flag("show at most N rows", "N", whole_number),
    "--sqlite": flag("the export to read or make, in place of <report>.sqlite", "PATH"),
    "--no-export": flag("never run nsys; the export must exist"),
    "--force-export": flag("export again, even if the export is fresh"),
    "--export-type": flag("sqlite (default), or parquetdir, which is faster", "TYPE", choice, choices=EXPORT_SUFFIXES),
    "--parquet-cache": flag("write the cache (default: yes)", action=argparse.BooleanOptionalAction),
    "--use-cache": flag("read the cache when it is fresh (default: yes)", action=argparse.BooleanOptionalAction),
    "--ignore-memory-limit": flag("try a report that seems too large for this machine"),
}
SHORT_FLAGS = {"--output": ["-o"]}
LABELS = "--window --domain --kvikio-domain --exclude"
SELECT = f"--query --iteration --warm --warmup {LABELS}"
LAUNCHES = "--launch --kernel --nvtx-range --grid --block --domain"
CACHING = "--parquet-cache --use-cache"
EXPORTING = f"--no-export --force-export --export-type {CACHING} --ignore-memory-limit"
FORMATS = ("table", "json", "csv", "markdown", "envelope")
CARRIED = ("domain", "kvikio_domain", "window", "exclude", "warmup", "sqlite")  # into the commands that cpr suggests
Options = TypeVar("Options", Rules, Selection, LaunchSelection, Display, Storage)


# ---- Inputs


class Request:
    """A parsed command line, and the reports that it turns out to mean."""

    def __init__(self) -> None:
        self.options: Row = {}
        self.reports: list[Path] = []
        self.notes: list[Note] = []

    def build(self, kind: type[Options]) -> Options:
        return kind(**{name: value for name, value in self.options.items() if name in kind._fields})

    def storage(self) -> Storage:
        names = [*self.options.get("reports", ()), *filter(None, [self.options.get("base")])]
        named = (typed_path(name).resolve() for name in names)
        self.options |= {"tell": self.notes.append, "spared": frozenset(named)}
        return self.build(Storage)

    def find(self, names: Sequence[str], *, ncu: bool = False) -> list[Path]:
        found = find_reports(names, self.notes.append, ncu=ncu)
        self.reports += found
        return found

    def trace(self, names: Sequence[str], *, borrow: bool, guess: bool = False) -> Trace:
        """A run. It may `borrow` the windows of cudf-polars, and `guess` a domain if the user gave none."""
        guess = guess and "domain" not in self.options
        trace = open_trace(self.find(names), self.build(Rules), self.storage(), borrow=borrow, guess=guess)
        if guess and trace.rules.domain != OPERATOR_DOMAIN:
            self.notes.append(f"The operators are taken from the NVTX domain '{trace.rules.domain}'; see --domain.")
            self.options["domain"] = trace.rules.domain
            self.options["again"] += ("--domain", trace.rules.domain)
        return trace

    def profile(self, names: Sequence[str]) -> Profile:
        found = self.find(names, ncu=True)
        if len(found) > 1:
            raise CprError(f"this reads one .ncu-rep, and there are {len(found)} ({listed(found)}); name one")
        return Profile(found[0].resolve(), self.storage(), self.build(Rules))


def one_run(request: Request, *, explained: bool = False) -> Trace:
    selection = request.build(Selection)
    trace = request.trace(request.options["reports"], borrow=explained or selection.filtered, guess=explained)
    trace.check(selection)
    request.notes += run_notes(trace)
    return trace


def runs_named(request: Request, name: str, title: str) -> list[Run]:
    """The one run of a report or a folder, or every run of a results file."""
    if name and is_results(path := typed_path(name)):
        request.reports.append(path)
        return list(runs_in(path, title))
    trace = request.trace([name], borrow=True)
    trace.check(Selection())
    return [run_of(trace)._replace(name=title)]


def last_run(request: Request, name: str) -> Run:
    return runs_named(request, name, name)[-1]


def two_runs(request: Request) -> list[Run]:
    return [last_run(request, name) for name in request.options["reports"]]


def many_runs_of(request: Request) -> Iterator[Run]:
    """One after another, so that only one report is in memory. A run goes by its file's name, if no other has that."""
    paths = [typed_path(name) for name in request.options["reports"]]
    paths = [path for path in paths if not is_ours(path)]
    reports = {stem_of(path): path for path in paths if sniff(path) == "report"}
    older = [p for p in paths if stem_of(p) in reports and export_state(p, reports[stem_of(p)]) == ExportState.STALE]
    paths = list(dict.fromkeys([*older, *without_own_exports(paths)]))
    if not paths:
        raise UsageError("`trend` needs runs; name a results file, or a report for each run")
    names = Counter(path.name for path in paths)
    for path in paths:
        title = decoded(os.fsencode(path.name if path.name and names[path.name] == 1 else path))
        for run in runs_named(request, str(path), title):
            notes = run_notes(run.trace) + doubts(run.trace, Selection()) if run.trace else ()
            request.notes += [f"{title}: {note}" for note in notes]
            yield run


def plans_of(request: Request, trace: Trace) -> Plans:
    return Plans(trace, typed_path(request.options["results"]))


def one_profile(request: Request) -> Profile:
    return request.profile(request.options["reports"])


def two_profiles(request: Request) -> list[Profile]:
    return [request.profile([name]) for name in request.options["reports"]]


def only_profiles(names: Sequence[str]) -> bool:
    """Whether the user means Nsight Compute reports, to a command that takes either kind."""
    paths = [typed_path(name) for name in names or ["."]]
    return all(
        not reports_in(path, ncu=False) and reports_in(path, ncu=True)
        if path.is_dir()
        else sniff(path) == "ncu" or (path.suffix in NCU_SUFFIXES and not sniff(path))
        for path in paths
    )


def run_or_profile(request: Request) -> Trace | Profile:
    return one_profile(request) if only_profiles(request.options["reports"]) else one_run(request)


def info_or_ncu_summary(source: Trace | Profile, selection: Selection, display: Display) -> Document:
    if isinstance(source, Trace):
        return info_view(source, selection, display)
    return ncu_summary_view(source, LaunchSelection(), display)


def cleaned(request: Request) -> list[tuple[str, int]]:
    """Remove the caches of reports, also of ones that are gone."""
    names = request.options["reports"]
    for name in [name for name in names if not is_ours(Path(name))] or names or [None]:
        path = typed_path(name or ".")
        if not path.exists() and beside(path, ".parquet").is_dir():
            request.reports.append(path)
        elif name and path.is_dir() and not sniff(path):
            request.reports += reports_in(path, ncu=False) + reports_in(path, ncu=True)
        else:
            request.find([name] if name else [], ncu=not name and only_profiles([]))
    removed = []
    for path in dict.fromkeys(path.resolve() for path in request.reports):
        ncu = path.suffix in NCU_SUFFIXES or sniff(path) == "ncu"
        removed += remove_cache(path, request.storage(), NCU_TABLES if ncu else (*KINDS, *RETIRED_TABLES), ncu=ncu)
    return removed


def write_page(request: Request, selection: Selection, display: Display) -> Document:
    """The view of `html`. Where the page goes is checked before any work is done."""
    default = beside(find_reports(request.options["reports"], lambda _: None)[0], ".html")
    output = os.path.expanduser(request.options.get("output") or default)
    target = Path(output, default.name) if output.endswith(os.sep) or os.path.isdir(output) else Path(output)
    check_page_target(target.resolve())
    trace = one_run(request, explained=True)
    base = last_run(request, request.options["base"]) if "base" in request.options else None
    plans = plans_of(request, trace) if "results" in request.options else None
    page = page_view(trace, base, plans, selection, request.build(Display))
    save_page(target.resolve(), render_html(page, trace.name))
    written = frame_of([(decoded(os.fsencode(target)), target.stat().st_size)], ("path", "bytes"))
    return Document(arranged(Table(written, ["path"]), display), [Shell(written["path"].item())], page.notes)


class Inputs(NamedTuple):
    """What a command reads: how that is opened, its positional arguments, and the flags on how it is stored."""

    open: Callable[[Request], Any]
    arguments: Mapping[str, str]  # the help for each
    flags: str
    asks: type[Selection] | type[LaunchSelection] = Selection


ANY_REPORTS = "[REPORT ...]"
POSITIONALS = {"BASE": "earlier", "NEW": "later", "QUERY": "statement"}
RETIRED_TABLES = ("known", "marks")  # in the caches of cpr 0.1, which `clean` removes too
ONE_RUN = Inputs(
    one_run,
    {ANY_REPORTS: "reports, exports or a folder, read as one run (default: the only one here)"},
    f"--sqlite {EXPORTING}",
)
EXPLAINED_RUN = ONE_RUN._replace(open=partial(one_run, explained=True))
MANY_RUNS = Inputs(many_runs_of, {"RUN ...": "reports, folders that are each one run, or results files"}, EXPORTING)
TWO_RUNS = Inputs(
    two_runs,
    {"BASE": "the earlier report, its folder, or a results file, whose last run is taken", "NEW": "the later one"},
    EXPORTING,
)
ONE_PROFILE = Inputs(one_profile, {ANY_REPORTS: "an .ncu-rep (default: the only one here)"}, CACHING, LaunchSelection)
TWO_PROFILES = Inputs(two_profiles, {"BASE": "the earlier .ncu-rep", "NEW": "the later one"}, CACHING, LaunchSelection)


# ---- Commands


class Command(NamedTuple):
    name: str
    question: str
    view: Callable[[Any, Any, Display], Document]
    keys: Sequence[str]  # every key that a row can have, for `--help` and `schema`
    flags: str
    examples: Sequence[str]
    by: Sequence[str] = ()
    inputs: Inputs = ONE_RUN
    formats: Sequence[str] = ()
    open_ended: bool = False  # whether the user can make up more keys
    custom: Sequence[Column] = ()  # keys that do not mean here what COLUMNS says
    required: str = ""  # the flags that it cannot do without
    topics: Mapping[str, Mapping[str, str]] = {}  # lists to add to its help

    def columns(self) -> list[Column]:
        own = COLUMNS | {column.key: column for column in self.custom}
        return [own[key] for key in dict.fromkeys(self.keys)]


def ncu_verb(
    name: str, question: str, view: Callable[..., Document], keys: Sequence[str], example: str, **more: Any
) -> Command:
    flags = f"{more.pop('flags', '')} {LAUNCHES}"
    return Command(f"ncu {name}", question, view, keys, flags, [example], inputs=ONE_PROFILE)._replace(**more)


RULE_PATTERN = r"'JitRunner_(?P<rule>\w+)::kernel_(?P<phase>\w+)'"
PLACE_KEYS = keys_of("offset sass file line source")
COMPARE_RULE = {
    "samples": "each query's warm durations, as logs. An iteration that failed, was cut short or fell back to the CPU "
    "is none, and cold ones never stand in",
    "spikes": "samples over 20% and five sigmas above their side's median are set aside, up to a third of a side",
    "interval": "Student's t, with the query's variance shrunk towards the suite's, plus --drift, and widened for the "
    "number of queries. --query picks from the whole suite's verdicts",
    "verdict": "slower or faster beyond both the interval and --threshold; unclear beyond only the threshold; failed "
    "if an iteration of NEW did; unknown with under 2 samples on a side",
}
TREND_RULE = {
    "runs": "each gives its median warm duration. They go by their recorded start if all have one, and else as given. "
    "A line of a results file is left out if a report or an earlier line is the same run",
    "steps": "levels of 3 runs or more are fitted by their medians. No run counts for over 4 sigmas, so a bad night "
    "is no step, and each step must earn 2 ln N",
    "drift": "how much neighbouring runs differ, less what the noise of their iterations explains",
}
COMMANDS = [
    Command(
        "diagnose",
        "What should I fix first, and what would it gain?",
        diagnose_view,
        ("cause", "query", "operator", *FINDING_KEYS),
        SELECT,
        ["report.nsys-rep", "report.nsys-rep --query 3 --limit 10", "report.nsys-rep --iteration 0 --by cause"],
        by=("cause", "query", "operator"),
        inputs=EXPLAINED_RUN,
        topics={"causes (a thread has the first that holds)": {name: cause.doc for name, cause in CAUSES.items()}},
    ),
    Command(
        "queries",
        "What does each query cost, and where did its wall time go?",
        queries_view,
        (*QUERY_KEYS, *ITERATION_KEYS),
        SELECT,
        ["report.nsys-rep", "report.nsys-rep --by iteration --query 3"],
        by=["iteration"],
    ),
    Command(
        "summary",
        "Which operator took the time?",
        summary_view,
        ("process", *SUMMARY_KEYS, *DETAIL_KEYS),
        f"--detail --total {SELECT} --all-types",
        ["report.nsys-rep --total --warm", "--query 3 --iteration 1 --detail", "workers/ --by process --total"],
        by=["process"],
    ),
    Command(
        "io",
        "How fast were the scans, and which data was slow?",
        io_view,
        (*IO_KEYS, *IO_DIMENSIONS, *IO_BY_KEYS),
        SELECT,
        ["--query 0 --iteration 1", "report.nsys-rep --by file", "report.nsys-rep --format json | jq .total_bytes"],
        by=IO_DIMENSIONS,
    ),
    Command(
        "kernels",
        "Which kernels ran inside each operator, and outside them all?",
        kernels_view,
        (*KERNEL_DIMENSIONS, *measure_keys(*KERNEL_MEASURES)),
        f"--operator --kernel --full-names --pattern {SELECT}",
        ["report.nsys-rep --by operator,call,kernel", "report.nsys-rep --format folded", f"--pattern {RULE_PATTERN}"],
        by=KERNEL_DIMENSIONS,
        formats=["folded"],
        open_ended=True,
    ),
    Command(
        "copies",
        "What moved between host and GPU?",
        copies_view,
        (*COPY_DIMENSIONS, *measure_keys(*COPY_MEASURES)),
        SELECT,
        ["report.nsys-rep --by operator,direction", "report.nsys-rep --by operator,reason", "--by source,target"],
        by=COPY_DIMENSIONS,
        custom=COPY_COLUMNS,
    ),
    Command(
        "api",
        "What did the host spend in CUDA calls, with the GPU idle or not?",
        api_view,
        (*CALL_DIMENSIONS, *measure_keys(*CALL_MEASURES)),
        SELECT,
        ["report.nsys-rep --warm", "report.nsys-rep --by operator,call,function --sort idle"],
        by=CALL_DIMENSIONS,
    ),
    Command(
        "memory",
        "Who holds the memory at its peak? Needs --cuda-memory-usage=true.",
        memory_view,
        (*MEMORY_KEYS, *HOLDER_KEYS),
        SELECT,
        ["report.nsys-rep", "report.nsys-rep --by operator --query 3 --iteration 1"],
        by=["operator"],
    ),
    Command(
        "idle",
        "Was the GPU starved, and by what?",
        idle_view,
        (*GAP_KEYS, *measure_keys(*BUSY_MEASURES), "busy_pct", *measure_keys(*GAP_MEASURES)),
        f"--gaps {SELECT}",
        ["report.nsys-rep", "report.nsys-rep --by operator", "report.nsys-rep --gaps --query 3"],
        by=(*WINDOW, "device", "operator"),
    ),
    Command(
        "timeline",
        "What does one iteration look like?",
        timeline_view,
        TIMELINE_KEYS,
        SELECT,
        ["report.nsys-rep --query 3 --iteration 1", "report.nsys-rep --format svg > timeline.svg"],
        formats=["svg", "perfetto"],
    ),
    Command(
        "compare",
        "What changed between two runs?",
        compare_view,
        (*COMPARE_KEYS, "operator", "kernel", "cause", *MOVED_KEYS, *WALL_KEYS),
        f"--gate --threshold --drift --warm --warmup --full-names --query {LABELS}",
        ["base.nsys-rep new.nsys-rep --by kernel --query 3", "base/ new/ --gate --format markdown"],
        by=("operator", "kernel", "cause"),
        topics={"the rule": COMPARE_RULE},
        inputs=TWO_RUNS,
    ),
    Command(
        "trend",
        "Since which run has a query been slower?",
        trend_view,
        (*STEP_KEYS, "median_ns"),
        f"--threshold --warm --warmup --query {LABELS}",
        ["pdsh_results.jsonl", "nights/*.nsys-rep --query 9", "pdsh_results.jsonl --by run --format csv"],
        by=["run"],
        inputs=MANY_RUNS,
        topics={"the rule": TREND_RULE},
    ),
    Command(
        "plan",
        "Which node of the query plan took the time?",
        plan_view,
        PLAN_KEYS,
        f"--results {SELECT}",
        ["report.nsys-rep --results pdsh_results.jsonl --query 5"],
        inputs=ONE_RUN._replace(open=lambda request: plans_of(request, one_run(request))),
        custom=MEAN_COUNT,
        required="--results",
    ),
    Command(
        "html",
        "One page to send, with the diagnosis and every query in detail.",
        write_page,
        ("path", "bytes"),
        f"--output --base --results --threshold --drift {SELECT}",
        ["report.nsys-rep", "new.nsys-rep --base old.nsys-rep --results run.jsonl -o run.html"],
        inputs=ONE_RUN._replace(open=lambda request: request),
    ),
    Command(
        "sql",
        "Anything else, in Polars SQL.",
        sql_view,
        (),
        SELECT,
        ['"select kernel, count(*) from kernels group by kernel" report.nsys-rep'],
        open_ended=True,
        inputs=ONE_RUN._replace(arguments={"QUERY": "a SELECT over the tables below", **ONE_RUN.arguments}),
        topics={
            "tables": {name: kind.public for name, kind in PUBLIC_KINDS.items()},
            "keys": {key: COLUMNS[key].doc for kind in PUBLIC_KINDS.values() for key in kind.public.split()}
            | {column.key: column.doc for column in COPY_COLUMNS},
        },
    ),
    Command(
        "info",
        "What is in this report, and can I trust it?",
        info_or_ncu_summary,
        INFO_KEYS,
        SELECT,
        ["report.nsys-rep", "kernel.ncu-rep"],
        inputs=ONE_RUN._replace(open=run_or_profile),
    ),
    Command(
        "clean",
        "Remove a report's cache.",
        clean_view,
        ("path", "bytes"),
        "",
        ["report.nsys-rep"],
        inputs=ONE_RUN._replace(open=cleaned, flags=""),
    ),
    Command(
        "ncu command",
        "Print the ncu command that profiles an operator's costliest kernel.",
        ncu_command_view,
        ("operator", "kernel", "duration_ns", "command"),
        f"--operator --kernel {SELECT}",
        ["report.nsys-rep --operator Join"],
        required="--operator",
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
        "Any metric of any launch; by default the headline ones.",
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
    ),
    ncu_verb(
        "warp-stalls",
        "Why, and where, warps stalled.",
        ncu_stalls_view,
        (*PLACE_KEYS, *STALL_KEYS),
        "kernel.ncu-rep --by line",
        by=("reason", "line", "sass"),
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
        "The source files, and whether they are embedded.",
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
    "what should I fix?": "diagnose html",
    "where did the time go?": "queries summary plan timeline",
    "what was the GPU, or the host, doing?": "kernels copies idle api memory io",
    "what changed?": "compare trend",
    "anything else": "ncu sql info schema clean",
}
OTHER_COMMANDS = {
    "ncu": "Why is this kernel slow? Reads Nsight Compute reports.",
    "schema": "Print the JSON Schema of a command's rows.",
}
MANUAL = """\
times:
  host    the sum of an operator's NVTX ranges, on all threads
  wall    the length of their union, so that overlap counts once
  device  the time of the kernels launched while it was the innermost operator

examples:
  cpr diagnose report.nsys-rep
  cpr summary report.nsys-rep --query 3
  cpr io --query 0 --iteration 1 --format json | jq .total_bytes
  cpr compare base.nsys-rep new.nsys-rep --gate

`cpr COMMAND --help` has each command's flags and keys.

exit status:
  0 fine, 1 bad input, 2 usage, 3 and 4 from compare --gate, 127 nsys not found
"""


# ---- The parser


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def glossary(command: Command) -> str:
    """The end of a command's help."""

    def entries(pairs: Iterable[tuple[str, str]], column: int) -> list[str]:
        wrap = partial(textwrap.wrap, width=78, initial_indent=" " * column, subsequent_indent=" " * column)
        lines = []
        for name, doc in pairs:
            first, *rest = wrap(doc)
            lines += [f"  {name}".ljust(column) + first.lstrip()] if len(name) + 3 < column else [f"  {name}", first]
            lines += rest
        return lines

    lines, keys = [], {column.key: column.doc for column in command.columns()}
    for title, topic in (*command.topics.items(), ("keys", keys)):
        column = min(max(map(len, topic), default=0) + 4, 22)
        lines += [f"{title}:", *entries(topic.items(), column), ""] if topic else []
    return "\n".join([*lines, "examples:", *(f"  cpr {command.name} {example}" for example in command.examples)])


def add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    for name, text in command.inputs.arguments.items():
        several = {"nargs": "*", "default": []} if "..." in name else {}
        how: Row = {"metavar": name.strip("[. ]"), **several}
        parser.add_argument(POSITIONALS.get(name, "reports"), help=text, **how)
    if command.by:
        parser.add_argument("--by", **flag(f"group by: {', '.join(command.by)}", "KEYS", dimensions))
    for name in command.flags.split():
        parser.add_argument(*SHORT_FLAGS.get(name, ()), name, **FLAGS[name], required=name in command.required.split())
    output, formats = parser.add_argument_group("output"), (*FORMATS, *command.formats)
    output.add_argument("--format", **flag(", ".join(formats), "FORMAT", choice, choices=formats))
    for name in ("--sort", "--limit"):
        output.add_argument(name, **FLAGS[name])
    storage = parser.add_argument_group("export and cache")
    for name in command.inputs.flags.split():
        storage.add_argument(name, **FLAGS[name])


def build_parser(words: Sequence[str]) -> Parser:
    """The parser. It holds only the command that the words name, if they name one, which keeps start-up short."""
    answers = {command.name: command.question for command in COMMANDS} | OTHER_COMMANDS
    about = ["Say which operator of a cudf-polars run took the time, why, and what changed."]
    for question, names in QUESTIONS.items():
        about += ["", question, *(f"    {name:<10}{answers[name]}" for name in names.split())]
    parser = Parser(prog="cpr", usage="cpr COMMAND [REPORT ...] [options]", description="\n".join(about), epilog=MANUAL)
    parser.add_argument("--version", action="version", version=f"cpr {__version__}")
    levels = {"": parser.add_subparsers(prog="cpr", metavar="COMMAND", required=True, help=argparse.SUPPRESS)}
    asked = [command for command in COMMANDS if command.name in (" ".join(words[:1]), " ".join(words[:2]))]
    for command in asked or COMMANDS:
        group, _, name = command.name.rpartition(" ")
        if group not in levels:
            verbs = levels[""].add_parser(group, description=answers[group])
            levels[group] = verbs.add_subparsers(title="verbs", metavar="VERB", required=True)
        usage = f"cpr {command.name} {' '.join(command.inputs.arguments)} [options]"
        own = levels[group].add_parser(
            name, help=command.question, description=command.question, usage=usage, argument_default=argparse.SUPPRESS
        )
        own.set_defaults(command=command)
        if asked:
            own.epilog = glossary(command) if any(word.startswith(("-h", "--h")) for word in words) else None
            add_arguments(own, command)
    schema = levels[""].add_parser("schema", description=answers["schema"])
    schema.add_argument("described", metavar="COMMAND", nargs="+", help="such as `summary` or `ncu launches`")
    return parser


def check_command(words: Sequence[str]) -> None:
    """Say more of a wrong command than argparse's list of choices does."""
    group = "ncu " if words[0] == "ncu" else ""
    word = [*words, "-"][bool(group)]
    names = [command.name.removeprefix(group).split()[0] for command in COMMANDS if command.name.startswith(group)]
    if word.startswith("-") or word in names or words[0] == "schema":
        return
    close = difflib.get_close_matches(word.lower(), names, 1)
    guess = f"summary {word}" if os.path.exists(word) else close[0] if close else "--help"
    raise UsageError(f"there is no command '{group}{word}'; try `cpr {group}{guess}`")


def with_lists_joined(words: Sequence[str]) -> list[str]:
    """Take an unquoted `--query 1, 3` as meant."""
    joined: list[str] = []
    for word in words:
        continues = joined[-2:-1] in (["--query"], ["--iteration"], ["--exclude"]) and joined[-1].endswith(",")
        if continues and not word.startswith("-") and not os.path.exists(word):
            word = joined.pop() + word
        joined.append(word)
    return joined


def sort_positionals(options: Row) -> None:
    """Take as meant the SQL that follows its report, and the words of an unquoted `--by a, b`."""
    reports = options["reports"]
    if reports and os.path.exists(options.get("statement", "")) and not os.path.exists(reports[-1]):
        options["statement"], reports = reports[-1], [options["statement"], *reports[:-1]]
    keys = [word for word in reports if word.lower().strip(",") in options["command"].by and not os.path.exists(word)]
    if "by" in options:
        options["by"] += dimensions(" ".join(keys))
        reports = [word for word in reports if word not in keys]
    options["reports"] = reports


def carried(options: Row) -> tuple[str, ...]:
    """The arguments that make another command read the same run in the same way."""
    values = {key: options[key] for key in CARRIED if key in options}
    texts = {key: ",".join(value) if isinstance(value, tuple) else str(value) for key, value in values.items()}
    return *options["reports"], *(word for key, text in texts.items() for word in ("--" + key.replace("_", "-"), text))


def parse(words: Sequence[str]) -> Row:
    """The options that were given. Reports may stand before, between or after the flags."""
    check_command(words)
    parser = build_parser(words)
    found, extra = parser.parse_known_args(with_lists_joined(words))
    options = vars(found)
    if extra and ("reports" not in options or any(word.startswith("-") for word in extra)):
        name = options["command"].name if "command" in options else "schema"
        raise UsageError(f"`{name}` does not take {' '.join(extra)}; see `cpr {name} --help`")
    if "command" in options:
        pair = [options.pop(name) for name in ("earlier", "later") if name in options]
        options["reports"] = [*pair, *options.get("reports", ()), *extra]
        sort_positionals(options)
        options["program"] = f"uv run {shlex.quote(sys.argv[0])}" if __name__ == "__main__" else "cpr"
        options["again"] = carried(options)
    return options


def schema_of(words: Sequence[str]) -> str:
    name = " ".join(words).lower()
    for command in COMMANDS:
        if name in (command.name, command.name.replace(" ", "-"), command.name.replace(" ", ".")):
            return render_schema(command.name, command.columns(), open_ended=command.open_ended)
    raise UsageError(f"there is no command '{name}'; choose from {', '.join(command.name for command in COMMANDS)}")


# ---- Running


def screen_of(stream: Any) -> Screen:
    terminal = stream.isatty()
    width = shutil.get_terminal_size().columns if terminal or os.environ.get("COLUMNS", "").isdigit() else None
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Screen(width, colour, "utf" in (stream.encoding or "utf-8").lower())


def write(stream: Any, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    for at in range(0, len(text), 1 << 20):
        stream.write(text[at : at + (1 << 20)].encode(encoding, "backslashreplace").decode(encoding))
    stream.write("\n" if text else "")
    stream.flush()


def remark(kind: str, text: str) -> None:
    """A note or an error on stderr. It is one line, which a terminal shows wrapped at the spaces."""
    screen, line = screen_of(sys.stderr), f"{kind}: {printable(text)}"
    if sys.stderr.isatty() and screen.width:
        line = textwrap.fill(line, screen.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    with suppress(OSError):
        write(sys.stderr, screen.paint(line, "yellow" if kind == "note" else "red"))


def document_for(request: Request) -> Document:
    command, request.notes = request.options["command"], request.options.get("notes", [])
    source, selection = command.inputs.open(request), request.build(command.inputs.asks)
    document: Document = command.view(source, selection, request.build(Display))
    return document


def answer(request: Request) -> int:
    document, form = document_for(request), request.build(Display).format
    request.notes += document.notes
    if form == "envelope":
        name, reports = request.options["command"].name, list(map(str, request.reports))
        text = render_envelope(document, name, reports, list(dict.fromkeys(request.notes)))
    else:
        text = render_text(document, screen_of(sys.stdout)) if form == "table" else RENDERERS[form](document)
    say_notes(request, Alert)
    with suppress(BrokenPipeError):  # the reader has seen enough, and a gate's status still holds
        write(sys.stdout, text)
    say_notes(request)
    return document.status


def say_notes(request: Request, kind: type[Note] = Note) -> None:
    progress()
    for note in dict.fromkeys(note for note in request.notes if isinstance(note, kind)):
        remark("note", note)
    request.notes[:] = [note for note in request.notes if not isinstance(note, kind)]


def fail(error: CprError, request: Request, words: Sequence[str]) -> int:
    """Of the notes, only those on what was done to the user's files still matter."""
    request.notes = [note for note in request.notes if isinstance(note, FileNote)]
    if re.search(r"--format[ =]envelope\b", " ".join(words), re.IGNORECASE):
        name = request.options["command"].name if "command" in request.options else words[0]
        reports = list(map(str, request.reports)) or request.options.get("reports", [])
        with suppress(OSError):
            write(sys.stdout, render_envelope(error, name, reports, request.notes))
    say_notes(request)
    remark("error", str(error))
    return error.status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and give its exit status."""
    words = list(sys.argv[1:] if argv is None else argv) or ["help"]
    words = [*words[1:], "--help"] if words[0] == "help" else words
    request = Request()
    try:
        request.options = parse(words)
        if "described" in request.options:
            write(sys.stdout, schema_of(request.options["described"]))
            return 0
        return answer(request)
    except SystemExit:  # argparse has printed the help or the version
        return 0
    except BrokenPipeError:
        return 0
    except KeyboardInterrupt:
        request.notes = [note for note in request.notes if isinstance(note, FileNote)]
        say_notes(request)
        return 130
    except CprError as error:
        return fail(error, request, words)
    except MemoryError:
        return fail(CprError("out of memory; export a part with `nsys export --times START/END`"), request, words)
    except OSError as error:
        cause = f"{error.filename or 'a file'} cannot be read or written ({error.strerror or error})"
        return fail(CprError(f"{cause}; check its permissions and the disk space"), request, words)


def frame(command: str, *arguments: str | os.PathLike[str], **flags: object) -> pl.DataFrame:
    """The rows of any command, as in `cpr.frame("diagnose", "report.nsys-rep", by="cause", query=[1, 3])`.

    The keywords are the flags, with True for a switch. Notes go to stderr, and bad input raises `CprError`.
    """
    words, request = [*command.split(), *map(str, arguments)], Request()
    for name, value in flags.items():
        text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else value
        name = name.replace("_", "-")
        if value is False and name.endswith("cache"):
            words.append(f"--no-{name}")
        elif value is not None and value is not False:
            words.append(f"--{name}" if value is True else f"--{name}={text}")
    with as_library():
        request.options = parse(words)
        if "command" not in request.options:
            raise UsageError(f"`{command}` has no rows; name a command such as summary")
        document = document_for(request)
    request.notes += document.notes
    say_notes(request)
    rows = document.data.rows  # a query is a number unless these very rows have a name, whichever command gave them
    queries = [query_column(column, column.name) for column in rows if isinstance(column.dtype, pl.Enum)]
    return rows.with_columns(queries).cast({pl.Enum: pl.String})


def run() -> NoReturn:
    """The program. It leaves without tidying up, which would only free memory."""
    gc.disable()  # the data is in columns, so collections find nothing; they only slow the imports
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread per core for algebra not done here
    os.environ.pop("POLARS_ENGINE_AFFINITY", None)  # users of cudf-polars set it to gpu, for their own queries
    warnings.simplefilter("ignore")  # a library's notices are for cpr's tests, not for its users
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # either may be closed
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = main()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    run()
