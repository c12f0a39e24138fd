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

    uv run cpr.py queries report.nsys-rep          what each query costs
    uv run cpr.py summary report.nsys-rep          time per operator
    uv run cpr.py io --query 0 --iteration 1       scan throughput
    uv run cpr.py compare base.nsys-rep new.nsys-rep --gate

In a notebook, `cpr.load(path)` gives the tables behind the commands. `load`, `Tables`, `CprError` and `main` are the
public names.

The file is in sections. Each uses only those above it.

    Vocabulary      errors, columns, results, and what labels mean
    Intervals       union, overlap and nesting, by sorting and searching
    Statistics      the rule that `compare` judges by
    Readers         nsys, SQLite, parquet, Nsight Compute and the cache; the only code that opens files
    Attribution     launch to operator to window; `Trace` and `load`
    Views           one pure function per command, from a `Trace` or a `Profile` to a `Result`
    Rendering       one function per format, for any `Result`
    Command line    the table of commands, the parser and `main`
"""

from __future__ import annotations

import gc

if __name__ == "__main__":
    gc.disable()  # as `run` does, but before the imports

import argparse
import fnmatch
import importlib
import io
import itertools
import json
import math
import mmap
import os
import re
import shlex
import signal
import sys
import threading
import time
import warnings
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

__version__ = "0.1.0"
__all__ = ["CprError", "Tables", "load", "main"]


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
    import shutil
    import sqlite3
    import subprocess
    import tempfile
    import textwrap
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
    shutil, sqlite3, subprocess, tempfile = map(Deferred, ("shutil", "sqlite3", "subprocess", "tempfile"))
    textwrap, futures, np, pl = map(Deferred, ("textwrap", "concurrent.futures", "numpy", "polars"))
    pa, pq, rich_cells, rich_style = map(Deferred, ("pyarrow", "pyarrow.parquet", "rich.cells", "rich.style"))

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
WINDOW_LABEL = r"(?i)^query\s*(?P<query>\d+)\s*-\s*iteration\s*(?P<iteration>\d+)$"
FILE_LABEL = r"(?s)^(?:SplitScan|FusedScan): (.*?)(?: \[\d+/\d+\])?$"
SCAN_LABELS = ("Scan", "HybridScan")
PLANNING_LABEL = "ConvertIR"
DEFAULT_EXCLUDE = (PLANNING_LABEL, "ExecuteIR")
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
SPILL_DOMAIN, SPILL_SUFFIX = "rapidsmpf", "::total_spilled"

GRAPH_NAME = "CUDA graph "  # with its id, the kernel name of a graph that was traced whole
TOTAL = "Total"
WINDOW = ("query", "iteration")
SPLIT = ("kernel_ns", "copy_ns", "planning_ns", "metadata_ns", "scan_ns", "operator_ns", "other_ns")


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
            ("query", "Query", "id", "N of the `Query N - Iteration M` window"),
            ("iteration", "Iter", "id", "M of the `Query N - Iteration M` window"),
            ("process", "Process", "id", "process id"),
            ("thread", "Thread", "id", "id of the thread that opened the range or launched the work"),
            ("device", "GPU", "id", "number of the physical GPU"),
            ("stream", "Stream", "id", "CUDA stream id, within its process"),
            ("operator", "Operator", "text", "label of the operator range"),
            ("call", "Call", "text", "outermost range of another domain open at the launch, inside the operator"),
            ("kernel", "Kernel", "text", "kernel name"),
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
            ("host_time_ns", "Host", "ns", "sum of the range lengths; ranges on several threads each count"),
            ("host_pct", "%", "pct", "share of the group's host time"),
            ("wall_time_ns", "Wall", "ns", "length of the union of the ranges; for Total, the group's span"),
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
            ("median_ns", "Warm", "ns", "median duration of the warm iterations"),
            ("min_ns", "Min", "ns", "shortest warm iteration"),
            ("max_ns", "Max", "ns", "the longest one"),
            ("mean_ns", "Mean", "ns", "mean duration"),
            ("top_operator", "Top operator", "text", "operator with the most host time, or the most change in it"),
            ("spilled_bytes", "Spilled", "bytes", "bytes that rapidsmpf spilled"),
            ("kernel_ns", "Kernel", "ns", "wall time with a kernel running on any GPU"),
            ("copy_ns", "Copy", "ns", "of the rest, time with a copy or memset running"),
            ("planning_ns", "Plan", "ns", "of the rest, time with ConvertIR open"),
            ("metadata_ns", "Meta", "ns", "of the rest, time with a metadata range open"),
            ("scan_ns", "Scan", "ns", "of the rest, time with a scan open"),
            ("operator_ns", "Operator", "ns", "of the rest, time with another operator open"),
            ("other_ns", "Other", "ns", "the rest"),
            ("direction", "Direction", "text", "HtoD, DtoH, DtoD, PtoP and so on"),
            ("memory", "Memory", "text", "kind of memory on the side that is not plain device memory"),
            ("bytes", "Bytes", "bytes", "bytes moved"),
            ("time_ns", "Time", "ns", "sum of the durations"),
            ("busy_ns", "Busy", "ns", "time with a kernel, copy or memset on the GPU"),
            ("idle_ns", "Idle", "ns", "time with none"),
            ("busy_pct", "Busy %", "pct", "busy time as a share of the duration"),
            ("idle_pct", "%", "pct", "share of all idle time"),
            ("gap_count", "Gaps", "count", "idle gaps"),
            ("open_ranges", "Open meanwhile", "text", "up to four ranges open during the gap, longest first"),
            ("next_kernel", "Next kernel", "text", "first kernel on the GPU after the gap"),
            ("lane", "Lane", "text", "row of the chart"),
            ("section", "Section", "text", "topic"),
            ("name", "Name", "text", "what the row describes"),
            ("value", "Value", "mixed", "a number or text"),
            ("unit", "Unit", "text", "unit of the value"),
            ("path", "Removed", "text", "file that was removed"),
            ("base_ns", "Base", "ns", "time per warm iteration in BASE; for a query, the geometric mean"),
            ("new_ns", "New", "ns", "the same in NEW"),
            ("change_ns", "Moved", "ns", "new minus base"),
            ("change_pct", "Change", "change", "new against base"),
            ("low_pct", "Low", "change", "low end of the change's interval"),
            ("high_pct", "High", "change", "high end of the change's interval"),
            ("base_n", "Base n", "count", "warm iterations in BASE"),
            ("new_n", "New n", "count", "warm iterations in NEW"),
            ("verdict", "Verdict", "text", "slower, faster, unclear, ~ (no change seen), unknown or missing"),
            ("base_count", "Base #", "number", "calls per warm iteration in BASE"),
            ("new_count", "New #", "number", "calls per warm iteration in NEW"),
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
            ("command", "Command", "text", "shell command that profiles the kernel"),
        ],
    )
}


def keys_of(text: str) -> tuple[str, ...]:
    return tuple(COLUMNS[key].key for key in text.split())


def guess_column(key: str, dtype: pl.DataType) -> Column:
    """A column for a key that the user made up, in SQL or in a pattern."""
    if not dtype.is_numeric():
        unit = "bool" if dtype == pl.Boolean else "text"
    elif key in COLUMNS and COLUMNS[key].unit not in ("text", "bool", "mixed"):
        unit = COLUMNS[key].unit
    else:
        unit = "ns" if key.endswith("_ns") else "number"
    return Column(key, key, unit, "")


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


def printable(text: str) -> str:
    """Text with control and direction characters spelled out, so that a label cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def query_name(query: int | None) -> str:
    return "Whole capture" if query is None else f"Query {query}"


def window_name(query: int | None, iteration: int | None) -> str:
    return query_name(query) + ("" if query is None else f" - Iteration {iteration}")


# ---- Questions and answers


class Rules(NamedTuple):
    """How labels are read. The cache holds rows attributed under the defaults."""

    domain: str = OPERATOR_DOMAIN
    kvikio_domain: str = KVIKIO_DOMAIN
    window: str | None = None
    exclude: tuple[str, ...] | None = None
    all_types: bool = False
    window_anywhere: bool = False  # set when no range of the domain matches `window`


class Selection(NamedTuple):
    """What the user asked of a view. Each field is the flag of the same name."""

    query: int | None = None
    iteration: int | None = None
    by: tuple[str, ...] = ()
    warmup: int = 1
    sort: str | None = None
    limit: int | None = None
    format: str = "table"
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
    launch: int | None = None
    new_launch: int | None = None
    counter: str | None = None
    per_launch: bool = False
    nvtx_range: str | None = None
    grid: str | None = None
    block: str | None = None
    program: str = "cpr"  # how cpr was started, for the commands that a view suggests
    again: str = ""  # the arguments that name this run in them

    @property
    def filtered(self) -> bool:
        return self.query is not None or self.iteration is not None

    def keep(self, frame: Frame) -> Frame:
        """The rows in the selected windows."""
        wanted = [pl.col(key) == getattr(self, key) for key in WINDOW if getattr(self, key) is not None]
        return frame.filter(*wanted) if wanted else frame

    def suggest(self, command: str, *flags: str) -> str:
        """A line of a footer: another command on the same reports."""
        return "  " + " ".join(filter(None, [self.program, command, self.again, *flags]))

    def row_limit(self, layout: Layout) -> int:
        default = layout.limit if self.format == "table" and layout.limit else 2**31
        return default if self.limit is None else min(self.limit, 2**31)

    def dimensions(self, valid: Sequence[str], default: Sequence[str] = ()) -> list[str]:
        known = {f"{key}{plural}".lower(): key for plural in ("s", "") for key in valid}
        for key in self.by:
            if key.lower() not in known:
                raise UsageError(f"--by does not know '{key}'; choose from {', '.join(valid)}")
        return list(dict.fromkeys(known[key.lower()] for key in self.by)) or list(default)


class Layout(NamedTuple):
    """How a result reads as a table. JSON and CSV ignore it."""

    columns: Sequence[str] = ()  # all of them, if empty
    heading: Callable[[Row], str] | None = None  # a line above each run of rows for which it is the same
    indent: int = 0
    bar: Sequence[str] = ()  # one key for a plain bar, several for a stacked one
    limit: int | None = None
    footer: Sequence[str] = ()
    branches: Sequence[pl.DataFrame] = ()  # totals for each leading part of the keys, which make the rows a tree
    chart: tuple[str, int, int] | None = None  # title, start and end of a Gantt chart
    verbatim: str | None = None  # text that stands for the whole table


class Result(NamedTuple):
    """What a view answers. Columns that start with `_` serve the table alone; `_detail` goes under its row."""

    rows: pl.DataFrame
    keys: Sequence[str]  # the columns that identify a row
    notes: Sequence[str] = ()
    layout: Layout = Layout()
    custom: Sequence[Column] = ()  # columns that are not, or not as, in COLUMNS
    single: bool = False  # one object in JSON, not a list
    matched: int | None = None  # rows before a limit
    status: int = 0
    late: tuple[str, Callable[[pl.DataFrame], pl.Series]] | None = None  # a costly column, and what gives its values

    def completed(self) -> Result:
        """With the late column filled in, which is best done when the rows have been limited."""
        if self.late is None:
            return self
        key, values = self.late
        return self._replace(rows=self.rows.with_columns(values(self.rows).alias(key)), late=None)

    def column(self, key: str) -> Column:
        return next((column for column in self.custom if column.key == key), None) or COLUMNS[key]

    @property
    def public(self) -> list[str]:
        own = {column.key for column in self.custom if column.title == column.key}
        return [key for key in self.rows.columns if not key.startswith("_") or key in own]


def mixed(value: object) -> str | None:
    """A cell of a mixed column."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        value = int(value) if value.is_integer() else value
    return None if value is None else json.dumps(value)


def frame_of(rows: Iterable[Sequence[Any]], keys: Sequence[str]) -> pl.DataFrame:
    """A frame with the types that COLUMNS gives, also when there are no rows."""
    types = {**dict.fromkeys(WHOLE_UNITS, pl.Int64), **dict.fromkeys(REAL_UNITS, pl.Float64), "bool": pl.Boolean}
    schema = {key: types.get(COLUMNS[key].unit, pl.String) if key in COLUMNS else pl.String for key in keys}
    return pl.DataFrame([tuple(row) for row in rows], schema=schema, orient="row")


def progress(text: str = "") -> None:
    """Replace the status line, on a terminal only. No text clears it."""
    if sys.stderr.isatty():
        sys.stderr.write(f"\r\x1b[K{printable(text)[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()


# ==== Intervals =======================================================================================================
# Every interval is half-open: it holds its start and not its end.


def union_length() -> pl.Expr:
    """The length of the union of a group's intervals. The frame must be sorted by start."""
    reach = pl.col("end").cum_max().shift()
    return (pl.col("end") - pl.max_horizontal("start", reach)).clip(lower_bound=0).sum()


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


class Cover:
    """The union of some intervals, held as its `gaps`, in order. The first and the last of them are endless.

    Each gap has the other columns of the interval that ends it. Cached runs use this, so it does without NumPy, which
    takes longer to import than the work does.
    """

    def __init__(self, spans: pl.DataFrame) -> None:
        spans = spans if spans["start"].is_sorted() else spans.sort("start", maintain_order=True)
        closed = pl.concat([spans, spans.clear(1).with_columns(start=pl.lit(FOREVER, pl.Int64))]).lazy()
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
    cover, *others = (Cover(frame.select("start", "end")) for frame in layers)
    frames = [*(other.pieces() for other in others), windows.select("start", "end")]
    rest = pl.concat(frame.with_columns(layer=pl.lit(number)) for number, frame in enumerate(frames)).rechunk()
    left = [windows["end"] - windows["start"]]
    for number in range(len(layers)):
        rest = rest.with_columns(rest[time] - cover.before(rest[time]) for time in ("start", "end"))
        left.append((rest["end"] - rest["start"]).tail(len(windows)))
        cover, rest = Cover(rest.filter(layer=number)), rest.filter(pl.col("layer") > number)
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


class Nest:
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


# ==== Statistics ======================================================================================================

ALPHA = 0.05  # shared between the queries of a suite
BORROWED = 4  # degrees of freedom that the suite's noise lends to one query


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


def log_moments(durations: Sequence[float]) -> tuple[float, float]:
    """The mean of the logs, and their sum of squares about it."""
    logs = [math.log(duration) for duration in durations]
    mean = math.fsum(logs) / len(logs)
    return mean, math.fsum((value - mean) ** 2 for value in logs)


def judge(
    base: Mapping[T, Sequence[float]], new: Mapping[T, Sequence[float]], threshold: float, drift: float
) -> dict[T, Judgement]:
    """Judge each query from its warm durations in two runs.

    A few iterations say little about a query's noise, so its variance is shrunk towards the suite's. The margin is
    corrected for the number of queries, since any one of them can trip a gate.
    """
    verdicts = {
        query: Judgement("unknown" if query in base and query in new else "missing") for query in {**base, **new}
    }
    changes, freedom, own = {}, {}, {}
    for query in verdicts:
        if base.get(query) and new.get(query):
            (before, spread), (after, more) = log_moments(base[query]), log_moments(new[query])
            changes[query] = after - before
            verdicts[query] = Judgement("unknown", changes[query])
            if min(len(base[query]), len(new[query])) >= 2:
                freedom[query] = len(base[query]) + len(new[query]) - 2
                own[query] = (spread + more) / freedom[query]
    borrowed, suite = min(BORROWED, len(own) - 1), math.fsum(own.values()) / max(len(own), 1)
    for query, variance in own.items():
        shrunk = (freedom[query] * variance + borrowed * suite) / (freedom[query] + borrowed)
        noise, change = Noise(shrunk, borrowed, len(own), drift), changes[query]
        margin = noise.margin(len(base[query]), len(new[query]))
        moved = "unclear" if abs(change) <= margin else "slower" if change > 0 else "faster"
        verdicts[query] = Judgement(moved if abs(math.expm1(change)) > threshold else "~", change, margin, noise)
    return verdicts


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
NVTX, API = "NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME"
KERNEL, GRAPH = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
MEMCPY, MEMSET = "CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET"
METADATA_TABLES = ("META_DATA_EXPORT", "EXPORT_META_DATA")
EXPORT_TABLES = (NVTX, API, KERNEL, GRAPH, MEMCPY, MEMSET, "StringIds", "ANALYSIS_DETAILS", *METADATA_TABLES)


class DamagedExportError(CprError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or truncated ({cause}); export it again, or give cpr the .nsys-rep")


def read_at(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def sniff(path: Path) -> str | None:
    """What a path holds, by its content: report, sqlite, parquetdir, ncu, or None."""
    if path.is_dir():
        return "parquetdir" if any((path / f"{table}.parquet").is_file() for table in EXPORT_TABLES) else None
    head = read_at(path, 0, 32) if path.is_file() else b""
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


def find_reports(names: Sequence[str | os.PathLike[str]], *, ncu: bool = False) -> list[Path]:
    """The reports that the user means by some files and folders, or by none."""
    if not names:
        found = reports_in(Path(), ncu=ncu)
        if len(found) != 1:
            raise CprError(
                f"the current folder has {len(found)} reports ({listed(found)}); name the ones to read"
                if found
                else f"the current folder has no {'.ncu-rep' if ncu else '.nsys-rep or export'}; name a report"
            )
        return found
    if "" in names:
        raise CprError("a report's path is empty; give the path of a report")
    paths = []
    for path in (Path(os.path.expanduser(name)) for name in names):
        inside = reports_in(path, ncu=ncu) if path.is_dir() and not sniff(path) else [path]
        if not inside:
            raise CprError(f"the folder {path} holds no {'.ncu-rep' if ncu else '.nsys-rep or export'}; name a report")
        if not (path.is_file() or path.is_dir()):
            identify(path)
        paths += inside
    return without_own_exports(paths)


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


def made_from(export: Export, report: Path) -> bool | None:
    """Whether an export holds this very recording. None if their contents do not say."""
    session, began = export.session, export.clock
    marks = {
        b"Analysis Options Data": session.encode() if session else None,
        b"Time Conversion Data": varint_of(began.start) if began else None,
    }
    sections = report_sections(report, list(marks))
    found = [mark in sections[name] for name, mark in marks.items() if mark and name in sections]
    return all(found) if found else None


# ---- Exports: SQLite and parquet behind one interface


def decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


class Field(NamedTuple):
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

    def piece(self, table: str, wanted: Mapping[str, Field], match: Match | None, ids: list[int], at: int) -> Arrays:
        raise NotImplementedError

    def has(self, table: str, column: str) -> bool:
        return column in self.schema.get(table, ())

    def small(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        """The rows of a small table, with None for the columns that it lacks."""
        present = [column for column in columns if self.has(table, column)]
        found = [dict(zip(present, row, strict=True)) for row in self.rows(table, present)] if present else []
        return [tuple(map(row.get, columns)) for row in found]

    def scan(
        self, table: str, wanted: Mapping[str, Field], match: Match | None = None, *, sample: bool = False
    ) -> Iterator[Arrays]:
        """A big table in pieces, read on all cores."""
        ids = self.string_ids(match.words) if match and "StringIds" in self.schema else []
        if table not in self.schema or (match and match.keep and not (ids and self.has(table, match.column))):
            return
        pieces = self.pieces(table, sample=sample)
        for done, piece in enumerate(in_parallel(partial(self.piece, table, wanted, match, ids), pieces), 1):
            progress(f"Reading {table.rpartition('KIND_')[2].lower()} of {self.path.name}: {done / len(pieces):.0%}")
            yield piece

    def read(self, table: str, wanted: Mapping[str, Field], match: Match | None = None) -> Arrays:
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

    @cached_property
    def session(self) -> str | None:
        return next(iter(self.settings("PROFILING_SESSION_UUID").values()), None)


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

    def expression(self, table: str, spec: Field) -> str:
        present = [f"[{column}]" for column in spec.columns if self.has(table, column)]
        if not present:
            return "NULL"
        value = f"hex({present[0]})" if spec.text else f"coalesce({', '.join(present)}, {spec.default})"
        return f"CAST(group_concat({value}) AS BLOB)"

    def piece(self, table: str, wanted: Mapping[str, Field], match: Match | None, ids: list[int], at: int) -> Arrays:
        places = {column: place for place, column in enumerate(self.schema[table])}
        # With the last column first, SQLite decodes each row's header in one go.
        names = sorted(wanted, key=lambda name: -max((places.get(c, 0) for c in wanted[name].columns), default=0))
        columns = ", ".join(self.expression(table, wanted[name]) for name in names)
        where = f"rowid BETWEEN {at} AND {at + self.PIECE - 1} AND {self.condition(table, match, ids)}"
        ((count, *texts),) = self.query(f"SELECT count(*), {columns} FROM {table} WHERE {where}")
        return {name: self.parse(text, count, wanted[name]) for name, text in zip(names, texts, strict=True)}

    def parse(self, text: bytes | None, count: int, spec: Field) -> Array:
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

    def piece(self, table: str, wanted: Mapping[str, Field], match: Match | None, ids: list[int], at: int) -> Arrays:
        names = {column for spec in wanted.values() for column in spec.columns} | ({match.column} if match else set())
        frame = self.frame(table, [name for name in self.schema[table] if name in names], at)
        if match and match.column in frame:
            frame = frame.filter(pl.col(match.column).is_in(ids).fill_null(False) == match.keep)
        return {name: self.parse(frame, spec) for name, spec in wanted.items()}

    def parse(self, frame: pl.DataFrame, spec: Field) -> Array:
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
PEAK_BYTES_PER_ROW = {KERNEL: 90, GRAPH: 90, MEMCPY: 150, MEMSET: 150, NVTX: 600}  # from the benchmark


class Facts(NamedTuple):
    """What an export says besides its events. It is cached, so it holds nothing of the recorded environment."""

    exporter: str | None
    session: str | None  # the same for every copy and export of a recording
    utc_ns: int | None
    start: int
    end: int
    last_event: int
    has_nvtx: bool
    has_cuda: bool
    has_callbacks: bool
    partial: str | None
    domains: dict[str, int]  # ranges in each
    counts: dict[str, int]
    kernel_ns: int
    unlaunched_ns: int  # of kernels whose launch call was not recorded
    processes: list[tuple[int, str | None]]
    gpus: list[tuple[int, str | None, str | None]]  # number, name and UUID of those that did work
    warnings: list[str]


def process_of(global_id: Array) -> Array:
    """The pid, under the low bits of the machine's id. nsys packs machine, pid and thread into one integer."""
    return ((global_id >> 24) & 0x7FFF_FFFF).astype(np.int32)


def thread_of(global_id: Array) -> Array:
    return (global_id & 0xFF_FFFF).astype(np.int32)


def pid_of(process: int) -> int:
    return process & 0xFF_FFFF


def without_credentials(label: str) -> str:
    """A scan's label less the query strings and passwords of its URLs, which can grant access."""
    if "://" not in label or not label.startswith(("SplitScan: ", "FusedScan: ")):
        return label
    label = re.sub(r"(://)[^/?\s]*@", r"\1", label)
    return re.sub(r"(://(?:(?!, )[^?])*)\?\S*?(?=, |\s|$)", r"\1", label)


def label_column(export: Export, inline: Array, registered: Array) -> pl.Series:
    """Each event's trimmed label. Python sees each distinct label once."""
    codes = pl.Series(np.where((inline == export.no_text) & (registered >= 0), registered, -1 - inline))
    distinct = codes.unique().sort()
    texts = export.strings([code for code in distinct if code >= 0])
    texts |= {-1 - code: decoded(bytes.fromhex(text.decode())) for text, code in export.inline.items()}
    labels = [without_credentials((texts.get(code) or "").strip()) for code in distinct]
    return pl.Series(labels, dtype=pl.String).gather(distinct.search_sorted(codes))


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
        "start": Field(("start",), 0),
        "end": Field(("end",), NO_END),
        "type": Field(("eventType",), dtype="int16"),
        "thread": Field(("globalTid",), 0),
        "end_thread": Field(("endGlobalTid",), 0),
        "domain_id": Field(("domainId",), 0),
        "inline": Field(("text",), text=True),
        "registered": Field(("textId",)),
        "payload": Field(("uint64Value", "int64Value", "uint32Value", "int32Value")),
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


def read_work(export: Export, tables: Mapping[str, Mapping[str, Field]]) -> Arrays:
    """The GPU work in some tables. `tables` gives the fields to read from each, besides those that all work has."""
    common = {
        "start": Field(("start",), 0),
        "end": Field(("end",), 0),
        "device": Field(("deviceId",), 0, "int32"),
        "stream": Field(("streamId",), 0),
        "correlation": Field(("correlationId",), 2**32 - 1, "uint32"),
        "process": Field(("globalPid",), 0),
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
        "full": Field(("demangledName", "shortName"), dtype="int32"),
        "short": Field(("shortName", "demangledName"), dtype="int32"),
        "mangled": Field(("mangledName",), dtype="int32"),
    }
    graph = {
        "full": Field((), -2, "int32"),
        "short": Field((), -2, "int32"),
        "mangled": Field(("graphId",), 0, "int32"),
    }
    work = read_work(export, {KERNEL: names, GRAPH: graph})
    full, short, mangled = work.pop("full"), work.pop("short"), work.pop("mangled")
    keys = pl.Series(full.astype(np.int64) << 32 | mangled.view(np.uint32))
    firsts = keys.arg_unique().to_numpy()
    firsts = firsts[keys.gather(firsts).arg_sort().to_numpy()]
    work["name"] = keys.gather(firsts).search_sorted(keys).to_numpy()
    ids = np.stack([short[firsts], full[firsts], mangled[firsts]], axis=1)
    text = export.strings(np.unique(ids[ids[:, 0] != -2]).tolist())
    rows = [
        (f"{GRAPH_NAME}{c}", f"{GRAPH_NAME}{c}", None) if a == -2 else (text.get(a), text.get(b), text.get(c))
        for a, b, c in ids.tolist()
    ]
    return work, frame_of(rows, ("kernel", "full_name", "mangled"))


def read_copies(export: Export) -> Arrays:
    def kinds(direction: Field, source: str, target: str) -> dict[str, Field]:
        memory = {"source": Field((source,), dtype="int16"), "target": Field((target,), dtype="int16")}
        return {"bytes": Field(("bytes",), 0), "direction": direction, **memory}

    copy = kinds(Field(("copyKind",), dtype="int16"), "srcKind", "dstKind")
    return read_work(export, {MEMCPY: copy, MEMSET: kinds(Field((), -2, "int16"), "memKind", "memKind")})


def name_copies(copies: pl.DataFrame) -> pl.DataFrame:
    source, target = (pl.col(side).replace_strict(MEMORY_KINDS, default=None) for side in ("source", "target"))
    memory = pl.when((target == "device") | (source == target)).then(source).when(source == "device").then(target)
    return copies.with_columns(
        pl.col("direction").replace_strict(DIRECTIONS, default=None, return_dtype=pl.String),
        memory=memory.otherwise(pl.format("{} to {}", source, target)),
    ).drop("source", "target")


def adopt_orphans(export: Export, works: Sequence[Arrays]) -> None:
    """Work that names no process belongs to the one process that called CUDA, if there is only one."""
    if any((work["process"] == 0).any() for work in works):
        pieces = export.scan(API, {"thread": Field(("globalTid",), 0)})
        callers = {int(process) for piece in pieces for process in np.unique(process_of(piece["thread"]))}
        for work in works if len(callers) == 1 else ():
            work["process"][work["process"] == 0] = min(callers)


def find_launches(export: Export, works: Sequence[Arrays]) -> None:
    """Give work the `launch` time and `thread` of its call: the earliest with its process and correlation id.

    Calls outnumber everything else, so they stream past the work and are never all in memory.
    """

    def key(process: Array, correlation: Array) -> Array:
        return np.asarray(process.astype(np.int64) << 32 | correlation)

    never = np.iinfo(np.int64).max
    known = np.concatenate([*(key(work["process"], work["correlation"]) for work in works), [never]])
    known.sort()
    launch, thread = np.full(len(known), never), np.full(len(known), -1, np.int32)
    wanted = {"start": Field(("start",), 0), "id": Field(("correlationId",), -2), "thread": Field(("globalTid",), 0)}
    for calls in export.scan(API, wanted) if len(known) > 1 else ():
        keys = key(process_of(calls["thread"]), calls["id"])  # negative, and so unknown, without an id
        slots = np.searchsorted(known, keys)
        hits = np.flatnonzero(known[slots] == keys)
        slots, starts = slots[hits], calls["start"][hits] - export.shift
        np.minimum.at(launch, slots, starts)
        earliest = launch[slots] == starts
        thread[slots[earliest]] = thread_of(calls["thread"][hits[earliest]])
    for work in works:
        slots = np.searchsorted(known, key(work["process"], work.pop("correlation")))
        work["thread"], work["launch"] = thread[slots], launch[slots]
        np.copyto(work["launch"], work["start"], where=work["thread"] < 0)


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
    seen_as = pl.col("process").cast(pl.Int64) % 2**24 * 2**32 + pl.col("device")
    return frame.with_columns(device=seen_as.replace_strict(physical, default=pl.col("device"), return_dtype=pl.Int32))


def read_syncs(export: Export) -> pl.DataFrame:
    wanted = {"start": Field(("start",), 0), "end": Field(("end",), 0), "thread": Field(("globalTid",), 0)}
    calls = export.read(API, wanted, Match("nameId", ("Synchronize",), keep=True))
    times = {"start": calls["start"] - export.shift, "end": np.maximum(calls["start"], calls["end"]) - export.shift}
    return pl.DataFrame({"process": process_of(calls["thread"]), "thread": thread_of(calls["thread"]), **times})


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


def read_facts(export: Export, tables: Frames, created: Iterable[str]) -> Facts:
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
        min(utc, default=None),
        *bounds(export, tables),
        has_nvtx=NVTX in export.schema,
        has_cuda=any(table.startswith("CUPTI_ACTIVITY") for table in export.schema),
        has_callbacks="StringIds" in export.schema and bool(export.string_ids(CALLBACK_WORDS)),
        partial=export.partial,
        domains=dict.fromkeys(sorted(created), 0) | dict(sorted(tables["ranges"]["domain"].value_counts().rows())),
        counts=counts | {"copies": len(tables["copies"]) - memsets, "memsets": memsets},
        kernel_ns=kernels.select(took).item(),
        unlaunched_ns=kernels.select("start", "end", "thread").filter(pl.col("thread").is_null()).select(took).item(),
        processes=[(process, names.get(pid_of(process))) for process in distinct(tables.values(), "process")],
        gpus=[(gpu, *gpus.get(gpu, (None, None))) for gpu in distinct(tables.values(), "device")],
        warnings=list(dict.fromkeys(" ".join(str(text).split()) for level, text in diagnostics if level in (2, 3))),
    )


def read_export(export: Export) -> tuple[Facts, Frames]:
    """Everything that cpr uses of an export, on the capture's own clock."""
    kernels, names = read_kernels(export)
    works = {"kernels": kernels, "copies": read_copies(export)}
    adopt_orphans(export, list(works.values()))
    find_launches(export, list(works.values()))
    tables = {name: work_frame(export, work) for name, work in works.items()}
    tables |= {"copies": name_copies(tables["copies"]), "syncs": read_syncs(export)}
    events = read_nvtx(export)
    tables["ranges"] = close_ranges(events, export.clock, list(tables.values()))
    spilled = pl.col("type").is_in(MARK), pl.col("domain") == SPILL_DOMAIN, pl.col("label").str.ends_with(SPILL_SUFFIX)
    tables["spills"] = events.filter(spilled).select("process", "start", end="start", bytes="payload")
    created = events.filter(pl.col("type").is_in(DOMAIN_CREATE))["label"]
    return read_facts(export, tables, created), tables | {"names": names}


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


def memory_needed(export: Export, available: int) -> int:
    """An estimate from row counts. If it is too much, a sample tells how many NVTX rows are callbacks, never kept."""
    needs = {table: export.length(table) * cost for table, cost in PEAK_BYTES_PER_ROW.items()}
    if sum(needs.values()) > available:
        kept, seen = (
            sum(len(piece["start"]) for piece in export.scan(NVTX, {"start": Field(("start",))}, match, sample=True))
            for match in (NOT_CALLBACKS, None)
        )
        needs[NVTX] = needs[NVTX] * kept // seen if seen else needs[NVTX]
    return sum(needs.values())


BIG_READ = threading.Lock()


@contextmanager
def room_to_read(export: Export, *, insist: bool) -> Iterator[None]:
    """Refuse an export that will not fit in memory, and let big ones take turns."""
    available = memory_size() or sys.maxsize
    needed = memory_needed(export, available)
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
    import hashlib  # slow to load, and seldom needed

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


# ---- Making an export


class Storage(NamedTuple):
    """How exports and caches are used. Each field is the flag of the same name."""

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


def export_to(target: Path, report: Path, kind: str) -> None:
    """nsys deletes its output first and can leave half of it, so it writes elsewhere, and the result is checked."""
    with workspace(target.parent) as folder:
        made = folder / f"export{EXPORT_SUFFIXES[kind]}"
        failure = run_nsys(["export", "--type", kind, "--output", made, report], f"Exporting {report.name}")
        if failure is None and not (is_export(made) and export_state(made, report) != "damaged"):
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


def export_state(path: Path, report: Path) -> str:
    """One of: absent, foreign (not ours to replace), damaged, stale, partial, doubtful, fresh."""
    if not os.path.lexists(path):
        return "absent"
    if not is_export(path):
        interrupted = path.is_file() and not any(read_at(path, 0, 16)) and remains_of_export(path)
        return "damaged" if interrupted else "foreign"
    try:
        export = open_export(path)
        same = made_from(export, report)
        if same is False or export.partial:
            return "stale" if same is False else "partial"
        newer = path.stat().st_mtime_ns >= report.stat().st_mtime_ns
        return "fresh" if export.metadata and (same or newer) else "doubtful"
    except DamagedExportError:
        return "damaged"


def replaceable(path: Path, report: Path) -> bool:
    if path.is_dir() and any(file.suffix != ".parquet" for file in path.iterdir()):
        return False
    return not path.is_symlink() and export_state(path, report) != "foreign"


class Located(NamedTuple):
    export: Path
    certain: bool  # that it holds the whole of this report
    notes: Sequence[str] = ()


def need_nsys(report: Path, storage: Storage, why: str) -> None:
    if storage.no_export:
        raise CprError(f"{why}; drop --no-export to export {report.name}")
    if not shutil.which("nsys"):
        raise NsysMissingError(f"{why}, and nsys is not on PATH; install Nsight Systems, or give cpr an SQLite export")


def trouble(path: Path, state: str) -> str:
    return {
        "absent": f"there is no export {path}",
        "foreign": f"{path} is not an Nsight Systems export",
        "damaged": f"{path} is damaged",
        "stale": f"{path} is the export of another recording",
        "partial": f"{path} holds only part of the report",
        "doubtful": f"{path} may be unfinished or of an older recording",
        "fresh": "--force-export needs a new export",
    }[state]


def named_export(report: Path, target: Path, storage: Storage) -> Located:
    """The export at `--sqlite`. It is read as it is, unless it is known to be of another recording."""
    state = export_state(target, report)
    if state == "foreign" or target.is_dir():
        raise CprError(f"{target} is not an SQLite export, and cpr will not write over it; give --sqlite another path")
    if state == "stale" and open_export(target).metadata.get("EXPORT_PARAM_INPUT_PATH_ABS") != str(report):
        raise CprError(f"{target} is the export of another report; give --sqlite a new path, or read it alone")
    if state in ("fresh", "partial", "doubtful") and not storage.force_export:
        older = state == "doubtful" and target.stat().st_mtime_ns < report.stat().st_mtime_ns
        return Located(target, False, [f"{trouble(target, state)}; --force-export renews it."] if older else [])
    need_nsys(report, storage, trouble(target, state))
    target.parent.mkdir(parents=True, exist_ok=True)
    export_to(target, report, "sqlite")
    return Located(target, True)


def own_export(report: Path, storage: Storage) -> Located:
    """A fresh export from beside the report or from the user's cache folder, made now if there is none."""
    kinds = sorted(EXPORT_SUFFIXES, key=lambda kind: kind != storage.export_type)
    places = [beside(report, EXPORT_SUFFIXES[kind]) for kind in kinds]
    places += [user_folder(report) / f"export{EXPORT_SUFFIXES[kind]}" for kind in kinds]
    states = {}
    for place in places:
        states[place] = export_state(place, report)
        if states[place] == "fresh" and not storage.force_export:
            return Located(place, not place.is_dir())  # nothing shows whether a folder lost a file on its way
    doubtful = [place for place in places if states[place] == "doubtful" and not storage.force_export]
    if doubtful and (storage.no_export or not shutil.which("nsys")):
        return Located(doubtful[0], False, [f"{trouble(doubtful[0], 'doubtful')}; it was read as it is."])
    present = next((place for place in places if states[place] != "absent"), places[0])
    need_nsys(report, storage, trouble(present, states[present]))
    near, far = places[0], places[len(kinds)]
    if replaceable(near, report):
        with suppress(OSError):
            export_to(near, report, storage.export_type)
            if states[near] in ("absent", "fresh"):
                return Located(near, True)
            return Located(near, True, [f"Exported again, because {trouble(near, states[near])}."])
    far.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # an export holds the recorded environment
    export_to(far, report, storage.export_type)
    return Located(far, True, [f"{near} cannot be written or is not cpr's to replace, so the export is {far}."])


def locate_export(source: Path, storage: Storage) -> Located:
    """The export to read for what the user named."""
    named = Path(os.path.expanduser(storage.sqlite)).resolve() if storage.sqlite else None
    try:
        kind = identify(source)
    except CprError as error:
        # A report that is only a stand-in does no harm when the user vouches for the export.
        export = named or beside(source, ".sqlite")
        if storage.force_export or not is_export(export):
            raise
        if not (named or storage.no_export):
            raise CprError(f"{error}; or read its earlier export, {export.name}") from None
        return Located(export, False, [f"{source.name} cannot be read, so {export.name} was not checked against it."])
    if kind == "ncu":
        raise CprError(f"{source} is an Nsight Compute report; read it with `cpr ncu summary` or `cpr ncu compare`")
    if kind == "report":
        return named_export(source, named, storage) if named else own_export(source, storage)
    if named and named != source:
        raise CprError(f"{source} is an export already; drop --sqlite, or give the .nsys-rep")
    unused = [f"{source.name} is an export, so --force-export did nothing; give the .nsys-rep to export again."]
    return Located(source, False, unused if storage.force_export else [])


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
    """Tables in `<report>.parquet/`, or in the user's cache folder.

    A manifest, written last, holds the version, the fingerprints of the files that the tables came from, and each
    table's checksum. Whatever does not agree with it counts as absent.
    """

    def __init__(self, source: Path, prefix: str) -> None:
        self.source, self.prefix = source, prefix
        self.version = cache_version()

    def folders(self) -> Iterator[Path]:
        yield beside(self.source, ".parquet")
        yield user_folder(self.source)

    def find(self, **origin: str) -> tuple[Path, Row] | None:
        """The folder and the manifest of a cache that was made from files with these fingerprints."""
        for folder in self.folders():
            with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                sealed = json.loads((folder / f"{self.prefix}manifest.json").read_bytes())
                manifest = sealed["manifest"]
                whole = sealed["checksum"] == zlib.crc32(json.dumps(manifest).encode())
                if whole and manifest["version"] == self.version and origin.items() <= manifest["origin"].items():
                    return folder, manifest
        return None

    def table(self, folder: Path, manifest: Row, name: str) -> pl.LazyFrame | None:
        """The table, if it is whole. Polars gets the very file that was checked, which another run may replace."""
        with suppress(OSError, ValueError), (folder / f"{self.prefix}{name}.parquet").open("rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                whole = zlib.crc32(data) == manifest["tables"][name]
            return pl.scan_parquet(file) if whole else None
        return None

    def store(self, tables: Frames, facts: Row, origin: Mapping[str, str]) -> list[str]:
        """Write the cache where it can be written. The answer is notes: failing to is no error."""
        cause = "it holds other data"
        for folder in self.folders():
            try:
                if not self.is_dataset(folder):
                    self.write(folder, tables, {"version": self.version, "origin": origin, "facts": facts})
                    return []
            except OSError as error:
                cause = error.strerror or str(error)
        return [f"The cache could not be written ({cause}), so the next run will read {self.source.name} again."]

    @staticmethod
    def is_dataset(folder: Path) -> bool:
        """Whether the folder is the user's own parquet dataset, which files of ours would corrupt."""
        names = [path.name for path in folder.iterdir() if not path.name.startswith(".")] if folder.is_dir() else []
        ours = any(re.match(r"cpr-|\w+-\w+-nvtx_events\.parquet", name) for name in names)  # or the original script's
        return not ours and any(name.endswith(".parquet") or "=" in name for name in names)

    def write(self, folder: Path, tables: Frames, manifest: Row) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with workspace(folder) as temporary:
            checksums = {}
            for name, frame in tables.items():
                check_stop()
                buffer = io.BytesIO()
                frame.write_parquet(buffer, compression="lz4", statistics=False)
                (temporary / f"{self.prefix}{name}.parquet").write_bytes(buffer.getbuffer())
                checksums[name] = zlib.crc32(buffer.getbuffer())
            manifest = manifest | {"tables": checksums}
            sealed = {"checksum": zlib.crc32(json.dumps(manifest).encode()), "manifest": manifest}
            (temporary / f"{self.prefix}manifest.json").write_text(json.dumps(sealed))
            for file in sorted(temporary.iterdir(), key=lambda file: file.suffix == ".json"):
                file.replace(folder / file.name)

    def files(self) -> list[Path]:
        names = [*(f"{name}.parquet" for name in CACHED_TABLES[self.prefix]), "manifest.json"]
        found = [folder / f"{self.prefix}{name}" for folder in self.folders() for name in names]
        return [path for path in found if os.path.lexists(path) and not path.is_dir()]


NSYS_CACHE, NCU_CACHE = "cpr-", "cpr-ncu-"
CACHED_TABLES = {
    NSYS_CACHE: ("ranges", "known", "marks", "totals", "kernels", "copies", "syncs", "spills", "names", "reads"),
    NCU_CACHE: ("launches", "metrics", "rules"),
}


def remove_cache(source: Path) -> list[tuple[str, int]]:
    """Remove what cpr stored for a report, and give each path and size. An export beside the report is the user's."""
    ncu = source.suffix in NCU_SUFFIXES or sniff(source) == "ncu"
    store = Cache(source, NCU_CACHE if ncu else NSYS_CACHE)
    doomed = store.files() + [path for folder in (source.parent, *store.folders()) for path in leftovers(folder)]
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
    for folder in store.folders() if removed else ():
        with suppress(OSError):
            folder.rmdir()
    return removed


class Stored:
    """Tables that come from the cache while it is sound, and from the source when it is not."""

    def __init__(self, source: Path, storage: Storage, prefix: str) -> None:
        self.source, self.storage, self.cache = source, storage, Cache(source, prefix)
        self.notes: list[str] = []
        self.found: tuple[Path, Row] | None = None
        self.tables: dict[str, pl.LazyFrame] = {}

    def rebuild(self) -> None:
        raise NotImplementedError

    def hold(self, tables: Frames, facts: Row, origin: Mapping[str, str]) -> None:
        self.found, self.tables = None, {name: frame.lazy() for name, frame in tables.items()}
        if self.storage.parquet_cache:
            progress(f"Writing the cache of {self.source.name}")
            self.notes += self.cache.store(tables, facts, origin)

    def table(self, name: str) -> pl.LazyFrame:
        if name not in self.tables:
            cached = self.cache.table(*self.found, name) if self.found else None
            if cached is not None:
                self.tables[name] = cached
            else:
                with locked(self.source):
                    self.rebuild()
        return self.tables[name]


class Capture(Stored):
    """One Nsight Systems report, as tables. `prepare` adds the attribution that is cached with them."""

    facts: Facts

    def __init__(self, source: Path, storage: Storage, prepare: Callable[[Frames, Facts], Frames]) -> None:
        super().__init__(source, storage, NSYS_CACHE)
        self.prepare = prepare
        if not self.recall_report():
            with locked(source):
                self.open()

    def recall(self, **origin: str) -> bool:
        if self.storage.use_cache and not self.storage.force_export:
            self.found = self.cache.find(**origin)
        if self.found:
            self.facts = Facts(**self.found[1]["facts"])
        return self.found is not None

    def recall_report(self) -> bool:
        """A report and its cache are enough: no export or nsys is needed, wherever the two were copied."""
        plain = not (self.storage.sqlite or self.storage.no_export) and sniff(self.source) == "report"
        return plain and self.recall(report=fingerprint(self.source))

    def open(self) -> None:
        located = locate_export(self.source, self.storage)
        self.notes += located.notes
        if not self.recall(export=fingerprint(located.export)):
            self.read_or_renew(located)

    def rebuild(self) -> None:
        self.read_or_renew(locate_export(self.source, self.storage))

    def read_or_renew(self, located: Located) -> None:
        """Damage inside an export shows only when it is read. Then the report, if there is one, is exported again."""
        try:
            self.read(located)
        except DamagedExportError:
            if sniff(self.source) != "report" or self.storage.no_export or not shutil.which("nsys"):
                raise
            self.read(locate_export(self.source, self.storage._replace(force_export=True)))

    def read(self, located: Located) -> None:
        origin = {"export": fingerprint(located.export)}
        origin |= {"report": fingerprint(self.source)} if located.certain else {}
        export = open_export(located.export)
        with room_to_read(export, insist=self.storage.ignore_memory_limit):
            self.facts, tables = read_export(export)
            progress(f"Attributing the kernels of {self.source.name}")
            self.hold(self.prepare(tables, self.facts), self.facts._asdict(), origin)


# ---- Nsight Compute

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
RULE_KEYS = keys_of("launch name label scope speedup_pct message")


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
        stack += [(name, without_credentials(label.strip())) for label in labels]
    return stack


def rule_rows(action: Any, launch: int) -> list[tuple[Any, ...]]:
    """The findings of a launch: global estimates before local ones, and the largest first."""
    module, rows = ncu_module(), []
    scopes = {module.SpeedupType_GLOBAL: "global", module.SpeedupType_LOCAL: "local"}
    for rule in action.rule_results_as_dicts():
        said, estimate = rule.get("rule_message") or {}, rule.get("speedup_estimation") or {}
        text = re.sub(RULE_LINK, r"\1\2", said.get("message") or "")
        if text.strip():
            title, scope = said.get("title") or rule.get("name"), scopes.get(estimate.get("type"))
            rows.append(
                (launch, rule["rule_identifier"], title, scope, estimate.get("speedup"), " ".join(text.split()))
            )
    return sorted(rows, key=lambda row: (("global", "local", None).index(row[3]), -(row[4] or 0)))


def launch_row(action: Any, launch: int, rules: Sequence[tuple[Any, ...]]) -> Row:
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
        "top_rule": rules[0][1] if rules and rules[0][3] else None,
    }


def launch_tables(action: Any, launch: int) -> Frames:
    rules, metrics = rule_rows(action, launch), []
    for name in action.metric_names():
        metric = action.metric_by_name(name)
        if metric is not None:
            metrics.append((launch, name, mixed(metric.value()), metric.unit() or None))
    row, keys = launch_row(action, launch, rules), (*LAUNCH_KEYS, "full_name", "workload", "gpu", "stack")
    return {
        "launches": frame_of([[row[key] for key in keys]], keys),
        "metrics": frame_of(metrics, ("launch", "counter", "value", "unit")),
        "rules": frame_of(rules, RULE_KEYS),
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


class Profile(Stored):
    """One Nsight Compute report. Its launch, metric and rule tables are cached; a listing needs the report."""

    def __init__(self, source: Path, storage: Storage, rules: Rules) -> None:
        if identify(source) != "ncu":
            raise CprError(f"{source} is from Nsight Systems; read it with `cpr summary`, or see `cpr ncu command`")
        if ends_early(source):
            raise CprError(f"{source} is truncated; copy it again, or wait until ncu has finished writing it")
        super().__init__(source, storage, NCU_CACHE)
        self.rules = rules
        self.found = self.cache.find(report=fingerprint(source)) if storage.use_cache else None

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
        tables = {name: pl.concat(part[name] for part in parts) for name in CACHED_TABLES[NCU_CACHE]}
        self.hold(tables, {}, {"report": fingerprint(self.source)})

    def rows(self, name: str, launch: int | None = None) -> pl.DataFrame:
        """A table, or one launch's rows of it. Without a cache, only that launch is opened."""
        if launch is None:
            return self.table(name).collect()
        if not (self.found or self.tables):
            return launch_tables(self.action(launch), launch)[name]
        self.check_launch(launch, len(self.rows("launches")))
        return self.table(name).filter(launch=launch).collect()

    def listing(self, launch: int) -> Listing:
        return Listing(self.action(launch))


# ==== Attribution =====================================================================================================

# ---- Within one report: what each range is, and which range owns each launch


def window_numbers(label: str, pattern: re.Pattern[str]) -> tuple[int, int | None] | None:
    """The query and iteration that a label names, if it is a window's."""
    match = pattern.search(label)
    if match is None:
        return None
    numbers = []
    for key in WINDOW:
        text = match.groupdict().get(key)
        digits = re.fullmatch(r"\D*(\d{1,18})\D*", text or "")
        if text is not None and not digits:
            if pattern.pattern == WINDOW_LABEL:
                return None
            raise UsageError(f"the group '{key}' of --window matched '{text}', which is no number; match digits only")
        numbers.append(int(digits[1]) if digits else None)
    return numbers[0] or 0, numbers[1]


def window_scope(rules: Rules) -> pl.Expr:
    lasting = (pl.col("end") > pl.col("start")) | pl.col("unclosed")
    return lasting if rules.window_anywhere else lasting & (pl.col("domain") == rules.domain)


def window_labels(ranges: pl.LazyFrame, rules: Rules) -> pl.DataFrame:
    pattern = re.compile(rules.window or WINDOW_LABEL)
    labels = ranges.filter(window_scope(rules)).select(pl.col("label").unique()).collect().to_series().to_list()
    return frame_of(
        [(label, *found) for label in labels if (found := window_numbers(label, pattern))], ("label", *WINDOW)
    )


def with_windows(ranges: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """Give windows their `query` and `iteration`. Where the label has no iteration, occurrences count up."""
    numbered = ranges.join(window_labels(ranges.lazy(), rules), on="label", how="left", maintain_order="left")
    numbered = numbered.with_columns(pl.when(window_scope(rules)).then(key) for key in WINDOW)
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


class Owners:
    """For each stretch of a thread's time in which no range opens or closes: its operator, call and scan."""

    def __init__(self, ranges: pl.DataFrame, nest: Nest, rules: Rules) -> None:
        self.nest, self.count = nest, len(ranges)
        self.edges = np.sort(np.concatenate([[-1], nest.start, nest.end]))
        foreign = on_thread(ranges, pl.col("role").is_null() & (pl.col("label") != ""))
        self.operator = nest.innermost(on_thread(ranges, pl.col("role") == "operator"), self.edges).astype(np.int32)
        self.call = nest.outermost(foreign, self.edges, self.operator).astype(np.int32)
        self.scan = nest.innermost(on_thread(ranges, is_scan(rules)), self.edges).astype(np.int32)

    def stretches(self, events: pl.DataFrame, time: str) -> Array:
        def find(piece: pl.DataFrame) -> Array:
            return (np.searchsorted(self.edges, self.nest.place(piece, time), side="right") - 1).astype(np.int32)

        pieces = events.select("process", "thread", time).iter_slices(1 << 18)
        return np.concatenate([np.empty(0, np.int32), *in_parallel(find, pieces)])

    def self_times(self) -> Array:
        return sums_by(self.operator[:-1], np.diff(self.edges), self.count)

    def sync_times(self, syncs: pl.DataFrame) -> Array:
        """A runtime call can hold a driver call, so the calls of a thread are merged first."""
        calls = Cover(pl.DataFrame({time: self.nest.place(syncs, time) for time in ("start", "end")}))
        return sums_by(self.operator[:-1], np.diff(calls.before(pl.Series(self.edges)).to_numpy()), self.count)


def durations(frame: pl.DataFrame) -> Array:
    return (frame["end"] - frame["start"]).to_numpy()


def files_at(ranges: pl.DataFrame, nest: Nest, rules: Rules, rows: Array) -> pl.Series:
    """The paths in the SplitScan or FusedScan around each of some ranges."""
    named = on_thread(ranges, (pl.col("domain") == rules.domain) & pl.col("label").str.contains(FILE_LABEL))
    return ranges["label"].gather(row_numbers(nest.innermost(named, nest.start[rows]))).str.extract(FILE_LABEL)


def count_once(transfers: pl.DataFrame) -> pl.DataFrame:
    """Keep the ranges that between them hold each byte once.

    A `pread` is split into tasks, whose `read`s repeat its bytes. Where a process's `pread`s have no size, those
    `read`s are all there is.
    """
    pooled, sized, side = pl.col("pooled"), pl.col("bytes").is_not_null(), ["process", "write"]
    sized_pools, any_sized = (pooled & sized).any().over(side), sized.any().over(side)
    keep = pl.when(pooled).then(sized | ~any_sized | sized_pools)
    return transfers.filter(keep.otherwise(~pl.col("nested") | (sized & ~sized_pools)))


def find_transfers(ranges: pl.DataFrame, nest: Nest, owners: Owners, rules: Rules) -> pl.DataFrame:
    """kvikio's reads and writes, each with its row in `ranges`, its operator, scan and file."""
    kvikio = ranges.with_row_index("row").filter(pl.col("domain") == rules.kvikio_domain)
    parts = pl.col("label").str.extract_groups(TRANSFER_LABEL).alias("parts")
    meanings = kvikio.select(pl.col("label").unique()).with_columns(parts).unnest("parts").drop_nulls()
    found = kvikio.join(meanings, on="label", maintain_order="left").with_columns(pooled=pl.col("pooled") == "p")
    around = on_thread(ranges, (pl.col("domain") == rules.kvikio_domain) & (pl.col("label") == TASK_LABEL)).copy()
    around[found.filter("pooled", pl.col("payload").is_not_null())["row"].to_numpy()] = True
    rows = found["row"].to_numpy()
    stretch = owners.stretches(found, "start")
    transfers = found.select(
        *("row", "process", "thread", "start", "end", "pooled"),
        bytes="payload",
        write=pl.col("verb") == "write",
        transport=pl.col("handle").replace_strict(TRANSPORTS, return_dtype=pl.String),
        nested=pl.Series(nest.innermost(around, nest.start[rows]) >= 0),
        owner=row_numbers(owners.operator[stretch]),
        scan=row_numbers(owners.scan[stretch]),
        file=files_at(ranges, nest, rules, rows),
    )
    return count_once(transfers).drop("pooled", "nested")


CUDA_SUMS = keys_of("sync_time_ns kernel_count copy_time_ns")
DETAIL_KEYS = ("self_time_ns", *CUDA_SUMS)
RANGE_COLUMNS = ("process", "thread", "domain", "label", "start", "end", "payload", "stacked", "crossed", "unclosed")
MARK_COLUMNS = (*WINDOW, "process", "domain", "label", "role", "start", "end", "unclosed")


def attribute(tables: Frames, rules: Rules) -> Frames:
    """Link one report's work to its ranges, and sum it by range, so that most views need not look at a kernel.

    Ranges can run to millions, so the operator domain's are also kept apart as `known`, in order of start, and the
    windows and whatever was left open as `marks`.
    """
    ranges = with_windows(tables["ranges"].select(RANGE_COLUMNS), rules)
    ranges = ranges.with_columns(
        role=pl.when(pl.col("query").is_null()).then(role_of(rules)).otherwise(pl.lit("window"))
    )
    nest, count, kernels, copies = Nest(ranges), len(ranges), tables["kernels"], tables["copies"]
    owners = Owners(ranges, nest, rules)
    at_kernel, at_copy = owners.stretches(kernels, "launch"), owners.stretches(copies, "launch")
    kernel_owner, copy_owner, took = owners.operator[at_kernel], owners.operator[at_copy], durations(kernels)
    moved = durations(copies) * (copies["direction"] != "memset").fill_null(True).to_numpy()
    reads, scans = find_transfers(ranges, nest, owners, rules), np.flatnonzero(on_thread(ranges, is_scan(rules)))
    is_task = (pl.col("domain") == rules.kvikio_domain) & (pl.col("label") == TASK_LABEL)
    is_io = is_task | pl.Series(sums_by(reads["row"].to_numpy(), 1, count) > 0)
    is_call = pl.Series(sums_by(owners.call, 1, count) > 0)
    ranges = ranges.with_columns(
        role=pl.coalesce("role", pl.when(is_io).then(pl.lit("io")).when(is_call).then(pl.lit("call"))),
        file=files_at(ranges, nest, rules, scans).gather(unknown_rows(count).scatter(scans, np.arange(len(scans)))),
        device_time_ns=sums_by(kernel_owner, took, count),
        scan_device_ns=sums_by(owners.scan[at_kernel], took, count),
        kernel_count=sums_by(kernel_owner, 1, count),
        copy_time_ns=sums_by(copy_owner, moved, count),
        sync_time_ns=owners.sync_times(tables["syncs"]),
        self_time_ns=pl.when("crossed").then(pl.col("end") - pl.col("start")).otherwise(pl.Series(owners.self_times())),
    )
    kernels = kernels.with_columns(owner=row_numbers(kernel_owner), call=row_numbers(owners.call[at_kernel]))
    linked = {"kernels": kernels, "copies": copies.with_columns(owner=row_numbers(copy_owner))}
    numbered = ranges.with_row_index("id").drop("payload", "stacked", "crossed")
    known = numbered.filter(domain=rules.domain).drop(*WINDOW, "unclosed").sort("start", maintain_order=True)
    marks = numbered.filter((pl.col("role") == "window") | pl.col("unclosed")).select(MARK_COLUMNS)
    return tables | linked | {"ranges": ranges, "known": known, "marks": marks, "reads": reads.drop("row")}


# ---- Windows, and what the operators in them add up to


def windows_among(marks: pl.DataFrame, last_event: int) -> pl.DataFrame:
    """Every process's windows, the lowest query and iteration first.

    One that was left open lasts until the run's last event, since workers outlive a client that is killed.
    """
    end = pl.when("unclosed").then(last_event).otherwise("end").alias("end")
    return marks.filter(role="window").select(*WINDOW, "process", "start", end, "unclosed").sort(*WINDOW, "start")


def window_rows(spans: pl.DataFrame, marked: pl.DataFrame) -> pl.Series:
    """For each span, the row of its window. A process that has windows uses its own, and the others use all."""
    marked, rows = marked.with_row_index("row"), unknown_rows(len(spans))
    if not len(marked):
        return rows
    own = marked.partition_by("process", as_dict=True)
    spans = spans.select("process", "start", end=pl.max_horizontal("end", pl.col("start") + 1)).with_row_index()
    if len(own) == 1:
        return most_overlapped(spans, marked)
    has_own = pl.col("process").is_in(marked["process"].unique().to_list())
    for process, group in spans.with_columns(pl.when(has_own).then("process")).group_by("process"):
        windows = own.get(process, marked)
        rows.scatter(group["index"], windows["row"].gather(most_overlapped(group, windows)))
    return rows


def placed(spans: pl.DataFrame, marked: pl.DataFrame) -> pl.DataFrame:
    """Spans with the query and iteration of their window."""
    rows = window_rows(spans, marked)
    return spans.with_columns(marked[key].gather(rows) for key in WINDOW)


def operators_among(known: pl.DataFrame, marked: pl.DataFrame) -> pl.DataFrame:
    found = known.filter(role="operator")
    return placed(found.with_columns(operator=operator_name(), took=pl.col("end") - pl.col("start")), marked)


def rows_counted() -> pl.Expr:
    return pl.len().cast(pl.Int64)


def percent(part: str | pl.Expr, whole: pl.Expr) -> pl.Expr:
    return pl.when(whole > 0).then((pl.col(part) if isinstance(part, str) else part) / whole * 100.0).otherwise(0.0)


def operator_totals(operators: pl.DataFrame, group: Sequence[str] = WINDOW) -> pl.DataFrame:
    """Each operator's times in each group. A group ends with its sum, the row for which `_total` holds."""
    sums: dict[str, pl.Expr] = {key: pl.when(pl.col(key).null_count() == 0).then(pl.sum(key)) for key in DETAIL_KEYS}
    sums |= {"count": rows_counted(), "host_time_ns": pl.sum("took"), "device_time_ns": pl.sum("device_time_ns")}
    rows = operators.group_by(*group, "operator").agg(**sums, wall_time_ns=union_length())
    totals = operators.group_by(group).agg(**sums, wall_time_ns=pl.max("end") - pl.min("start"))
    rows = pl.concat([rows, totals.with_columns(operator=pl.lit(TOTAL)).select(rows.columns)])
    rows = rows.with_columns(_total=pl.col("operator") == TOTAL).sort(*group, "_total", "operator")
    shares = {f"{time}_pct": f"{time}_time_ns" for time in ("host", "wall", "device")}
    return rows.with_columns(percent(key, pl.col(key).last().over(group)).alias(name) for name, key in shares.items())


def tables_to_cache(tables: Frames, facts: Facts) -> Frames:
    """A report's tables under the default rules, with the `totals` that hold when it is read alone."""
    tables = attribute(tables, Rules())
    marked = windows_among(tables["marks"], facts.last_event)
    return tables | {"totals": operator_totals(operators_among(tables["known"], marked))}


# ---- Across reports: one clock, one numbering of processes and GPUs, and the windows

PID_STRIDE = 100_000_000  # above every pid


class Part:
    """One report's place in a run: what to add to its times and row numbers, and what its processes and GPUs become."""

    def __init__(self, capture: Capture, rules: Rules) -> None:
        self.capture, self.rules = capture, rules
        self.shift = self.first_range = self.first_name = 0
        self.processes: dict[int, int] = {}
        self.devices: dict[int, int] = {}

    @cached_property
    def reattributed(self) -> Frames:
        raw = {name: self.capture.table(name).collect() for name in ("ranges", "kernels", "copies", "syncs")}
        return attribute(raw, self.rules)

    def table(self, name: str) -> pl.LazyFrame:
        """A table in the run's times and numbers."""
        cached = self.rules == Rules() or name in ("names", "spills")
        frame = self.capture.table(name) if cached else self.reattributed[name].lazy()
        if name in ("known", "totals") and not self.capture.facts.has_cuda:
            frame = frame.with_columns(pl.lit(None, pl.Int64).alias(key) for key in CUDA_SUMS)
        if name in ("ranges", "names"):
            frame = frame.with_row_index("id" if name == "ranges" else "name")
        offsets = dict.fromkeys(("start", "end", "launch"), self.shift) | {"name": self.first_name}
        offsets |= dict.fromkeys(("id", "owner", "call", "scan"), self.first_range)
        columns = frame.collect_schema().names()
        return frame.with_columns(
            *(pl.col(key) + offset for key, offset in offsets.items() if offset and key in columns),
            *(
                renumbered(key, to)
                for key, to in (("process", self.processes), ("device", self.devices))
                if key in columns
            ),
        )


def renumbered(key: str, numbers: Mapping[int, int]) -> pl.Expr:
    offsets = {new - old for old, new in numbers.items()}
    if len(offsets) <= 1:
        return pl.col(key).cast(pl.Int64) + min(offsets, default=0)
    return pl.col(key).replace_strict(numbers, return_dtype=pl.Int64)


def number_apart(parts: Sequence[Part]) -> list[str]:
    """Give each process and each GPU of a run its own number: the recorded one, unless that is taken."""
    notes, pids = [], set()
    gpus: dict[object, int] = {}
    spare = itertools.count(max((gpu for part in parts for gpu, _, _ in part.capture.facts.gpus), default=0) + 1)
    for part in parts:
        for process, _ in part.capture.facts.processes:
            part.processes[process] = next(n for n in itertools.count(pid_of(process), PID_STRIDE) if n not in pids)
            pids.add(part.processes[process])
        for gpu, _, uuid in part.capture.facts.gpus:
            identity = uuid or (part.capture.source, gpu)
            if identity not in gpus:
                gpus[identity] = next(spare) if gpu in gpus.values() else gpu
            part.devices[gpu] = gpus[identity]
    if max(pids, default=0) >= PID_STRIDE:
        notes.append(f"Some processes share a pid, so {PID_STRIDE:,} was added to each repeat.")
    if any(old != new for part in parts for old, new in part.devices.items()):
        notes.append("GPUs of different reports share a number, so later ones were renumbered; `info` lists them.")
    return notes


def align(parts: Sequence[Part]) -> list[str]:
    """Put the reports on the clock of the earliest."""
    starts = [part.capture.facts.utc_ns for part in parts]
    earliest = min((start for start in starts if start is not None), default=0)
    for part, start in zip(parts, starts, strict=True):
        part.shift = 0 if start is None else start - earliest
    for before, part in itertools.pairwise(parts):
        part.first_range = before.first_range + before.capture.facts.counts["ranges"]
        part.first_name = before.first_name + len(before.capture.table("names").collect())
    one = "They are read as one run; for two runs, use `compare`."
    unknown = [part.capture.source.name for part, start in zip(parts, starts, strict=True) if start is None]
    if len(parts) > 1 and unknown:
        return [f"No UTC start is recorded in {listed(unknown, 3)}, so the reports are taken to start together. {one}"]
    spans = [(part.capture.facts.start + part.shift, part.capture.facts.end + part.shift) for part in parts]
    if any(start > max(end for _, end in sorted(spans)[:at]) for at, (start, _) in enumerate(sorted(spans)) if at):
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


def has_windows(captures: Sequence[Capture], rules: Rules) -> bool:
    return any(len(window_labels(capture.table("ranges"), rules)) for capture in captures)


class Trace:
    """A run: one or more reports on one clock, with every event attributed. Tables are read when first used."""

    def __init__(self, captures: Sequence[Capture], rules: Rules) -> None:
        captures, self.own_notes = without_repeats(captures)
        self.rules = rules._replace(window_anywhere=bool(rules.window) and not has_windows(captures, rules))
        self.parts = [Part(capture, self.rules) for capture in captures]
        self.facts = [part.capture.facts for part in self.parts]
        self.own_notes += align(self.parts) + number_apart(self.parts)
        self.gpus = dict(
            sorted({part.devices[gpu]: name for part in self.parts for gpu, name, _ in part.capture.facts.gpus}.items())
        )
        self.process_count = sum(len(part.processes) for part in self.parts)
        self.has_cuda = any(facts.has_cuda for facts in self.facts)
        self.kernel_ns = sum(facts.kernel_ns for facts in self.facts)
        self.domains: dict[str, int] = defaultdict(int)
        for name, count in itertools.chain.from_iterable(facts.domains.items() for facts in self.facts):
            self.domains[name] += count

    @property
    def name(self) -> str:
        return self.parts[0].capture.source.name if len(self.parts) == 1 else f"this run of {len(self.parts)} reports"

    @property
    def bounds(self) -> tuple[int, int]:
        spans = [(part.capture.facts.start + part.shift, part.capture.facts.end + part.shift) for part in self.parts]
        return min(start for start, _ in spans), max(end for _, end in spans)

    @property
    def notes(self) -> list[str]:
        """What the reader of any result should know."""
        notes = [note for part in self.parts for note in part.capture.notes] + self.own_notes
        for part in self.parts:
            if part.capture.facts.partial:
                name, option = part.capture.source.name, part.capture.facts.partial
                notes.append(f"The export of {name} was made with {option}, so it holds only part of the recording.")
        if self.rules.window_anywhere:
            domains = self.marks.filter(role="window")["domain"].unique().sort()
            notes.append(f"--window matches nothing in '{self.rules.domain}', and was taken from {listed(domains)}.")
        if len(self.unclosed):
            ranges = counted(len(self.unclosed), "range was", "ranges were")
            labels = listed(self.unclosed["label"].unique(maintain_order=True), 3)
            notes.append(
                f"{ranges} still open when the recording ended ({labels}), and closed at the last event known."
            )
        return notes

    def table(self, name: str) -> pl.LazyFrame:
        return pl.concat([part.table(name) for part in self.parts])

    @cached_property
    def ranges(self) -> pl.LazyFrame:
        return self.table("ranges")

    @cached_property
    def known(self) -> pl.DataFrame:
        """The operator domain's ranges, in order of start."""
        known = self.table("known").collect()
        return known.sort("start", maintain_order=True) if len(self.parts) > 1 else known

    @cached_property
    def marks(self) -> pl.DataFrame:
        return self.table("marks").collect()

    @cached_property
    def unclosed(self) -> pl.DataFrame:
        return self.marks.filter("unclosed").sort("start")

    @cached_property
    def marked(self) -> pl.DataFrame:
        return windows_among(self.marks, max(part.capture.facts.last_event + part.shift for part in self.parts))

    def windows(self, warmup: int = 1) -> pl.DataFrame:
        """Each window once, as long as its longest occurrence; without any, the whole capture.

        One that was cut short is no sample, and so is never `warm`.
        """
        found = self.marked
        if not len(found):
            whole = [(None, None, None, *self.bounds, False)]
            found = pl.DataFrame(whole, found.schema, orient="row")
        found = found.with_columns(pl.col("unclosed").any().over(WINDOW), duration_ns=pl.col("end") - pl.col("start"))
        found = (
            found.sort("duration_ns", descending=True, maintain_order=True).unique(WINDOW, keep="first").sort(WINDOW)
        )
        later = (pl.int_range(pl.len()) >= warmup) & ~pl.col("unclosed")
        return found.with_columns(warm=((later | ~later.any()) & ~pl.col("unclosed")).over("query"))

    @cached_property
    def operators(self) -> pl.DataFrame:
        return operators_among(self.known, self.marked)

    @cached_property
    def totals(self) -> pl.DataFrame:
        """The `operator_totals`. One report's windows can hold another's operators, so several are summed anew."""
        alone = len(self.parts) == 1 and self.rules == Rules()
        return self.table("totals").collect() if alone else operator_totals(self.operators)

    @cached_property
    def scans(self) -> pl.DataFrame:
        return placed(self.known.filter(is_scan(self.rules)), self.marked)

    def labelled(self, labels: Sequence[str]) -> pl.DataFrame:
        return self.known.filter(pl.col("label").is_in(labels))

    @cached_property
    def operator_rows(self) -> pl.Series:
        """For each range, its row in `operators`."""
        count = sum(facts.counts["ranges"] for facts in self.facts)
        return unknown_rows(count).scatter(self.operators["id"], pl.int_range(len(self.operators), eager=True))

    def operator_of(self, key: str = "operator") -> pl.Expr:
        """A column of the operator range that a row's `owner` points to."""
        return pl.lit(self.operators[key].gather(self.operator_rows)).gather(pl.col("owner")).alias(key)

    @cached_property
    def transfers(self) -> pl.DataFrame:
        return placed(self.table("reads").collect(), self.marked)

    @cached_property
    def spills(self) -> pl.DataFrame:
        return placed(self.table("spills").collect(), self.marked)

    @cached_property
    def names(self) -> pl.DataFrame:
        return self.table("names").collect()

    def work_windows(self, table: str) -> pl.Series:
        """Each piece of work's row in `marked`: its operator's, or else that of its launch time."""
        frame = self.table(table)
        owners = frame.select("owner").collect().to_series()
        loose = frame.filter(pl.col("owner").is_null()).select("process", start="launch", end="launch").collect()
        rows = window_rows(self.operators, self.marked).gather(self.operator_rows).gather(owners)
        return rows.scatter(owners.is_null().arg_true(), window_rows(loose, self.marked))

    def work(self, table: str, columns: Sequence[str]) -> pl.LazyFrame:
        """Some columns of `kernels` or `copies`, with names in place of ids."""
        frame, derived = self.table(table), {"took": pl.col("end") - pl.col("start")}
        if set(columns) & set(WINDOW):
            frame = pl.concat([frame, self.work_windows(table).to_frame("window").lazy()], how="horizontal")
            derived |= {key: pl.lit(self.marked[key]).gather(pl.col("window")) for key in WINDOW}
        if "operator" in columns:
            derived["operator"] = self.operator_of()
        if "call" in columns:
            derived["call"] = pl.lit(self.ranges.select("label").collect().to_series()).gather(pl.col("call"))
        for key in {"kernel", "full_name"} & set(columns):
            derived[key] = pl.lit(self.names[key]).gather(pl.col("name"))
        return frame.select(derived.get(key, pl.col(key)).alias(key) for key in dict.fromkeys(columns))

    def sizes_known(self, *, write: bool = False) -> bool:
        """Whether no bytes means that none moved. Otherwise kvikio was not recorded, or gave no sizes."""
        sizes = self.transfers.filter(write=write)["bytes"]
        return bool(self.domains.get(self.rules.kvikio_domain)) and (not len(sizes) or sizes.null_count() < len(sizes))

    def check(self, selection: Selection) -> None:
        """Refuse a selection that matches nothing, and say what there is."""
        if self.rules.window and not len(self.marked):
            raise CprError(f"no range in {self.name} matches --window '{self.rules.window}'; see its labels with `sql`")
        if selection.filtered and not len(self.marked):
            raise CprError(f"{self.name} has no `Query N - Iteration M` ranges; drop the filter, or use --window")
        if selection.filtered and not len(selection.keep(self.marked)):
            asked = " ".join(
                f"{key} {getattr(selection, key)}" for key in WINDOW if getattr(selection, key) is not None
            )
            of_query = selection._replace(iteration=None).keep(self.marked)
            key, rows = ("iteration", of_query) if len(of_query) else ("query", self.marked)
            raise CprError(f"{self.name} has no {asked}; choose --{key} from {listed(rows[key].unique().sort(), 30)}")


def open_trace(paths: Sequence[Path], rules: Rules, storage: Storage) -> Trace:
    if storage.sqlite and len(paths) > 1:
        raise UsageError("--sqlite names one export, and there are several reports; give their exports instead")
    return Trace(all_at_once(lambda path: Capture(path.resolve(), storage, tables_to_cache), paths), rules)


# ---- The tables of `sql` and `load`

WHERE = (*WINDOW, "process", "thread")
WHEN = keys_of("start_ns end_ns duration_ns")
PUBLIC_TABLES = {
    "windows": (*WINDOW, "process", *WHEN, "unclosed"),
    "ranges": (*WHERE, "domain", "label", "role", "operator", "file", *WHEN, "payload", "unclosed", "device_time_ns"),
    "kernels": (*WHERE, "device", "stream", "operator", "call", "kernel", "full_name", "launch_ns", *WHEN),
    "copies": (*WHERE, "device", "stream", "operator", "direction", "memory", "bytes", "launch_ns", *WHEN),
    "reads": (*WHERE, "operator", "file", "transport", "write", "bytes", *WHEN),
}


def only_copies(frame: Frame) -> Frame:
    return frame.filter(pl.col("direction").ne_missing("memset"))


def public_table(trace: Trace, name: str) -> pl.LazyFrame:
    columns = PUBLIC_TABLES[name]
    if name == "windows":
        frame = trace.marked.lazy()
    elif name == "reads":
        frame = trace.transfers.lazy().with_columns(trace.operator_of())
    elif name == "ranges":
        own, is_operator = trace.ranges.collect(), pl.col("role") == "operator"
        windows = (pl.when(role="window").then(own[key]).otherwise(key).alias(key) for key in WINDOW)
        device = pl.when(is_operator & trace.has_cuda).then("device_time_ns")
        named = pl.when(is_operator).then(operator_name())
        frame = placed(own, trace.marked).with_columns(*windows, device, operator=named).lazy()
    else:
        frame = trace.work(name, [key for key in columns if not key.endswith("_ns")] + ["launch", "start", "end"])
        frame = frame.with_columns(launch_ns=pl.when(pl.col("thread").is_not_null()).then("launch"))
        frame = only_copies(frame) if name == "copies" else frame
    frame = frame.with_columns(start_ns="start", end_ns="end", duration_ns=pl.col("end") - pl.col("start"))
    return frame.select(pl.col(key).cast(pl.Int64) if COLUMNS[key].unit == "id" else key for key in columns)


class Tables(dict[str, "pl.DataFrame"]):
    """The attributed tables of a run, by name and as attributes: windows, ranges, kernels, copies and reads."""

    notes: Sequence[str] = ()

    def __getattr__(self, name: str) -> pl.DataFrame:
        if name not in self:
            raise AttributeError(f"no table '{name}'; there are {', '.join(self)}")
        return self[name]

    def __repr__(self) -> str:
        return f"Tables({', '.join(f'{name}: {len(frame):,} rows' for name, frame in self.items())})"


def load(
    *reports: str | os.PathLike[str],
    domain: str = OPERATOR_DOMAIN,
    kvikio_domain: str = KVIKIO_DOMAIN,
    window: str | None = None,
    exclude: Sequence[str] | None = None,
) -> Tables:
    """Read reports, exports or folders as one run, and give the tables that `cpr sql` sees as Polars frames.

    The keywords are the flags of the same names. `cpr sql --help` lists the columns. Bad input raises `CprError`.
    """
    rules = Rules(domain, kvikio_domain, window, None if exclude is None else tuple(exclude))
    try:
        with pl.Config(engine_affinity=None):  # the caller may have chosen the GPU, for their own queries
            trace = open_trace(find_reports(reports), rules, Storage())
            trace.check(Selection())
            tables = Tables({name: public_table(trace, name).collect() for name in PUBLIC_TABLES})
            tables.notes = trace.notes
    finally:
        progress()
    return tables


# ==== Views ===========================================================================================================

# ---- Shared steps


def grouped(frame: Frame, keys: Sequence[str], **totals: pl.Expr) -> Frame:
    """Totals by some keys, sorted by them with null last. With no keys there is one row."""
    return frame.group_by(keys).agg(**totals).sort(keys, nulls_last=True) if keys else frame.select(**totals)


def attach(frame: pl.DataFrame, other: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """A left join in which null is a key like any other."""
    return frame.join(other, on=keys, how="left", nulls_equal=True, maintain_order="left")


def ranked(frame: pl.DataFrame, key: str) -> pl.DataFrame:
    return frame.sort(key, descending=True, nulls_last=True, maintain_order=True)


def per_second(amount: str, time: str) -> pl.Expr:
    return pl.when(pl.col(time) > 0).then(pl.col(amount) / pl.col(time) * 1e9)


def share(part: float, whole: float) -> str:
    return f"{human(part, 'ns')} ({human(100 * part / whole if whole else None, 'pct')})"


def matching(names: Iterable[str | None], globs: str) -> list[str]:
    """The names that match any of some comma-separated globs, in any letter case. A name also matches itself."""
    several = not re.search(r"[<(]", globs)  # the commas of a C++ signature separate nothing
    wanted = [globs.lower(), *(glob.strip().lower() for glob in globs.split(",") if several)]
    pattern = re.compile("|".join(map(fnmatch.translate, wanted)))
    return [name for name in names if name is not None and (name.lower() in wanted or pattern.match(name.lower()))]


def named(frame: pl.DataFrame, globs: str, *keys: str) -> pl.DataFrame:
    """The rows in which any of some columns matches the globs."""
    return frame.filter(pl.any_horizontal(pl.col(key).is_in(matching(frame[key].unique(), globs)) for key in keys))


def window_heading(row: Row) -> str:
    process = f", process {row['process']}" if "process" in row else ""
    return window_name(row["query"], row["iteration"]) + process


def scope_footer(trace: Trace, ask: Selection, by: Sequence[str]) -> list[str]:
    """`queries` gives figures for one iteration, so a table that adds up several says so."""
    windows = ask.keep(trace.marked).n_unique(WINDOW)
    return [f"Sums over {windows:,} iterations, warm or not."] if windows > 1 and "iteration" not in by else []


# ---- What was not recorded


def domain_trouble(trace: Trace) -> str | None:
    domain = trace.rules.domain
    if not any(facts.has_nvtx for facts in trace.facts) or not trace.domains:
        return f"{trace.name} has no NVTX ranges; record with `nsys profile --trace=cuda,nvtx`"
    if domain not in trace.domains:
        return f"{trace.name} has no NVTX domain '{domain}'; choose --domain from {listed(trace.domains)}"
    return None


def need_domain(trace: Trace) -> None:
    if problem := domain_trouble(trace):
        raise CprError(problem)


def domain_notes(trace: Trace) -> list[str]:
    problem = domain_trouble(trace)
    return [f"No operators are known: {problem}."] if problem else []


def cuda_notes(trace: Trace, effect: str) -> list[str]:
    if not trace.has_cuda:
        return [f"No CUDA activity was recorded, so {effect}. That needs a GPU, and `cuda` in nsys's --trace."]
    return [] if any(facts.counts["kernels"] for facts in trace.facts) else ["The recording holds no kernels."]


def window_notes(trace: Trace) -> list[str]:
    if not len(trace.marked):
        return ["There are no `Query N - Iteration M` ranges, so the whole capture is one window; see --window."]
    notes = []
    if trace.marked.select(*WINDOW, "process").is_duplicated().any():
        notes.append("A process repeats a window. Its longest occurrence gives the duration; sums cover them all.")
    longest = trace.windows().select(*WINDOW, "duration_ns", first="start", last="end")
    beyond = pl.max_horizontal(pl.col("first") - pl.col("start"), pl.col("end") - pl.col("last"))
    if len(trace.marked.join(longest, on=WINDOW).filter(beyond * 10 > pl.col("duration_ns"))) and not notes:
        notes.append(
            "Processes are out of step. Times are clipped to each window's longest process, so some work is outside."
        )
    return notes


def unmeasured(trace: Trace) -> list[str]:
    """The reports that have scans, and no kvikio ranges."""
    scanning = set(trace.scans["process"].unique())
    silent = [part for part in trace.parts if not part.capture.facts.domains.get(trace.rules.kvikio_domain)]
    return [part.capture.source.name for part in silent if scanning & set(part.processes.values())]


def byte_notes(trace: Trace) -> list[str]:
    domain = trace.rules.kvikio_domain
    if not trace.domains.get(domain):
        return [f"Bytes are unknown: the NVTX domain '{domain}' has no ranges. Record it, or see --kvikio-domain."]
    notes = []
    if unsized := trace.transfers["bytes"].null_count():
        notes.append(f"{counted(unsized, 'kvikio request has', 'kvikio requests have')} no size, and no bytes in sums.")
    if names := unmeasured(trace):
        notes.append(f"Bytes are too low: there are scans but no '{domain}' ranges in {listed(names, 3)}.")
    return notes


def byte_sum(trace: Trace, *, write: bool = False) -> pl.Expr:
    """A group's bytes. They are unknown if kvikio was not recorded, or if none of its requests has a size."""
    sizes = pl.col("bytes").filter(pl.col("write") == write)
    return pl.when(trace.sizes_known(write=write) & ((sizes.len() == 0) | (sizes.count() > 0))).then(sizes.sum())


def with_bytes(trace: Trace, frame: pl.DataFrame) -> pl.DataFrame:
    """Add each window's `bytes_read`."""
    sums = grouped(trace.transfers, WINDOW, bytes_read=byte_sum(trace), seen=pl.lit(True))
    none = pl.lit(0 if trace.sizes_known() else None, pl.Int64)
    return attach(frame, sums, WINDOW).with_columns(pl.when("seen").then("bytes_read").otherwise(none)).drop("seen")


# ---- summary

SUMMARY_KEYS = keys_of(
    "query iteration operator count host_time_ns host_pct wall_time_ns wall_pct device_time_ns device_pct"
)
LAG = 1.5  # how much longer than the median of the others a process must work to be called lagging


def in_windows(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """The rows that count: those in a window, or all of them if there are no windows."""
    return rows.drop_nulls("query") if len(trace.marked) else rows


def stray_totals(trace: Trace) -> pl.DataFrame:
    """The sum of the operator ranges that miss every window, as one row. Without such ranges, or windows, no row."""
    return trace.totals.filter("_total", pl.col("query").is_null()) if len(trace.marked) else trace.totals.clear()


def attributed_ns(trace: Trace) -> int:
    return int(trace.totals["device_time_ns"].filter(trace.totals["_total"]).sum())


def attribution_notes(trace: Trace) -> list[str]:
    notes = cuda_notes(trace, "device times are unknown and stand as 0")
    if trace.has_cuda and trace.totals["kernel_count"].has_nulls():
        blind = trace.operators.filter(pl.col("kernel_count").is_null())["process"].unique().sort()
        notes.append(f"Device times are too low: no CUDA activity was recorded for process {listed(blind)}.")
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


def laggards(operators: pl.DataFrame) -> dict[int | None, str]:
    """For each query in which one process spends much longer in operators than the others do, a remark on it."""
    walls = ranked(grouped(operators, ["query", "process"], wall=union_length()), "wall")
    found = grouped(
        walls, ["query"], slowest=pl.first("process"), lag=pl.first("wall") / pl.col("wall").slice(1).median()
    )
    lagging = found.filter(pl.col("lag") >= LAG).rows()
    return {query: f"process {process} works {lag:.1f} times as long as the others" for query, process, lag in lagging}


def summary_view(trace: Trace, ask: Selection) -> Result:
    need_domain(trace)
    by = [key for key in ask.dimensions((*WINDOW, "process", "operator")) if key == "process"]
    rows = ask.keep(operator_totals(trace.operators, [*WINDOW, *by]) if by else trace.totals)
    keys = (*by, *SUMMARY_KEYS, *(DETAIL_KEYS if ask.detail else ()))
    rows = in_windows(trace, rows).select(*keys, "_total")
    notes = attribution_notes(trace) + ([] if len(rows) else ["There are no operator ranges here."])
    if not len(rows) and not len(trace.marked):
        nothing = {"operator": TOTAL} | dict.fromkeys((*WINDOW, *by, *(() if trace.has_cuda else CUDA_SUMS)))
        rows = frame_of([[nothing.get(key, 0) for key in keys]], keys).with_columns(_total=True)
    shown = ("operator", "count", "host_time_ns", "self_time_ns", "sync_time_ns", "device_time_ns", *DETAIL_KEYS[2:])
    lags = laggards(in_windows(trace, ask.keep(trace.operators))) if by else {}
    footer = [f"{query_name(query)}: {lag}." for query, lag in lags.items()]
    layout = Layout(shown if ask.detail else SUMMARY_KEYS[2:], window_heading, bar=["wall_pct"], footer=footer)
    return Result(rows, (*by, *WINDOW, "operator"), notes, layout._replace(bar=()) if ask.detail else layout)


# ---- io

IO_TIMES = {"sum_host": "sum_scan_host_ns", "union_wall": "scan_union_wall_ns", "sum_device": "sum_scan_device_ns"}
IO_KEYS = ("scan_count", "total_bytes", *IO_TIMES.values(), *(f"throughput_bytes_per_ns_{key}" for key in IO_TIMES))
IO_DIMENSIONS = (*WINDOW, "process", "file", "transport", "size")
IO_BY_KEYS = keys_of("read_count bytes_read write_count bytes_written scan_wall_ns bytes_per_s")


def io_view(trace: Trace, ask: Selection) -> Result:
    if ask.by:
        return io_by_view(trace, ask)
    need_domain(trace)
    scans, size = ask.keep(trace.scans), ask.keep(trace.transfers).select(byte_sum(trace)).item()
    times = scans.select(
        host=(pl.col("end") - pl.col("start")).sum(), wall=union_length(), gpu=pl.sum("scan_device_ns")
    )
    rates = [size / time if time and size is not None else None for time in times.row(0)]
    notes = byte_notes(trace) + cuda_notes(trace, "device time is unknown and stands as 0")
    if ask.filtered and (strays := trace.scans["query"].null_count()):
        notes.append(f"Left out: {counted(strays, 'scan')} outside every window.")
    return Result(frame_of([(len(scans), size, *times.row(0), *rates)], IO_KEYS), (), notes, single=True)


def io_by_view(trace: Trace, ask: Selection) -> Result:
    by, scans = ask.dimensions(IO_DIMENSIONS), ask.keep(trace.scans)
    bits = 64 - (pl.col("bytes") - 1).bitwise_leading_zeros().cast(pl.Int64)
    size = pl.when(pl.col("bytes") > 0).then(pl.lit(2, pl.Int64).pow(bits.clip(0, 62))).otherwise("bytes")
    transfers = ask.keep(trace.transfers).with_columns(size=size)
    if {"transport", "size"} & set(by):  # a scan has these only through its requests
        links = transfers.select(*by, id="scan").unique()
        scans = trace.scans.select("id", "start", "end").join(links, on="id", maintain_order="left")
    counts = {"read_count": (~pl.col("write")).sum().cast(pl.Int64), "write_count": pl.sum("write").cast(pl.Int64)}
    moved = grouped(transfers, by, **counts, bytes_read=byte_sum(trace), bytes_written=byte_sum(trace, write=True))
    walls = grouped(scans, by, scan_wall_ns=union_length())
    quiet = walls.join(moved, on=by, how="anti", nulls_equal=True).select(by)
    nothing = pl.lit(0 if trace.sizes_known() and not unmeasured(trace) else None, pl.Int64)
    rows = pl.concat([moved, quiet.with_columns(nothing.alias(key) for key in moved.columns[len(by) :])])
    rows = attach(rows.sort(by, nulls_last=True), walls, by).with_columns(
        bytes_per_s=per_second("bytes_read", "scan_wall_ns")
    )
    rows = ranked(rows, "scan_wall_ns") if "file" in by else rows
    shown = [*by, *(key for key in IO_BY_KEYS if "writ" not in key or transfers["write"].any())]
    layout = Layout(shown, bar=["scan_wall_ns"], limit=40, footer=scope_footer(trace, ask, by))
    return Result(rows.select(*by, *IO_BY_KEYS), by, byte_notes(trace) + domain_notes(trace), layout)


# ---- queries

ITERATION_KEYS = (*WINDOW, "duration_ns", "bytes_read", "spilled_bytes", *SPLIT)
QUERY_KEYS = ("query", "iterations", "cold_ns", "median_ns", "min_ns", "max_ns", "bytes_read", "top_operator", *SPLIT)


def reaching(frame: pl.LazyFrame, windows: pl.DataFrame) -> pl.LazyFrame:
    """The intervals that reach into the stretch from the first window to the last."""
    return frame.filter(pl.col("end") >= (windows["start"].min() or 0), pl.col("start") <= (windows["end"].max() or 0))


def split_windows(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """Add to each window its bytes, and where its wall time went."""
    work = [reaching(trace.work(table, ["start", "end"]), windows).collect() for table in ("kernels", "copies")]
    host = [trace.labelled(labels) for labels in ([PLANNING_LABEL], METADATA_LABELS, SCAN_LABELS)]
    host.append(trace.known.filter(role="operator"))
    rows = windows.with_columns(map(pl.Series.alias, split_by_priority(windows, work + host), SPLIT))
    if not trace.has_cuda:
        rows = rows.with_columns(pl.lit(None, pl.Int64).alias(key) for key in SPLIT[:2])
    spilled = pl.col("spilled_bytes").fill_null(0) if SPILL_DOMAIN in trace.domains else pl.col("spilled_bytes")
    rows = attach(rows, grouped(trace.spills, WINDOW, spilled_bytes=pl.sum("bytes")), WINDOW).with_columns(spilled)
    return with_bytes(trace, rows)


def samples(windows: pl.DataFrame, ask: Selection) -> pl.DataFrame:
    """The selected windows. Where none of a query's is warm, as with `--iteration 0`, the whole ones stand in."""
    chosen = ask.keep(windows.with_columns(first=pl.int_range(pl.len()).over("query") == 0))
    return chosen.with_columns(warm=(pl.col("warm") | (~pl.col("warm").any() & ~pl.col("unclosed"))).over("query"))


def cold_notes(trace: Trace, windows: pl.DataFrame, warmup: int) -> list[str]:
    stand_in = len(trace.marked) and warmup and (windows["first"] & windows["warm"]).any()
    return ["Where a query has no iteration after its warm-up, the cold ones stand in as warm."] if stand_in else []


def in_warm(frame: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    return frame.join(windows.filter("warm"), on=WINDOW, how="semi", nulls_equal=True, maintain_order="left")


LEADS = {  # for the largest part of a query: what to call it, and the command that looks closer
    "kernel_ns": ("in kernels", "kernels"),
    "copy_ns": ("in copies", "copies --by operator,direction,memory"),
    "planning_ns": ("planning", "summary --all-types"),
    "metadata_ns": ("reading metadata", "summary"),
    "scan_ns": ("in scans", "io --by file"),
    "operator_ns": ("in operators", "idle --by operator"),
    "other_ns": ("outside operators", "idle --gaps"),
}


def leads(trace: Trace, ask: Selection, queries: pl.DataFrame, windows: pl.DataFrame) -> list[str]:
    """Where to look next: the costliest queries that wait for something else, and the costliest bound by kernels."""
    lags = laggards(in_warm(trace.operators, windows)) if trace.process_count > 1 else {}
    waiting: list[tuple[str, str]] = []
    working: list[tuple[str, str]] = []
    for row in ranked(queries.drop_nulls("median_ns"), "median_ns").to_dicts():
        time, largest = max((row[key] or 0, key) for key in SPLIT)
        (what, command), query = LEADS[largest], row["query"]
        spent = f"{time / max(sum(row[key] or 0 for key in SPLIT), 1):.0%} of the time is spent"
        remark = f"{spent} {what}"
        if query in lags:
            remark, command = lags[query], "summary --by process"
        elif not trace.has_cuda:
            command = "timeline" if command.startswith("idle") else command
        elif largest not in SPLIT[:2]:
            remark = f"{spent} {what}, with the GPU idle" if row["top_operator"] else f"{spent} with the GPU idle"
        name, _, flags = command.partition(" ")
        lines = f"{query_name(query)}: {remark}.", ask.suggest(name, "" if query is None else f"--query {query}", flags)
        (working if name == "kernels" else waiting).append(lines)
    return [line for lines in (*waiting[:4], *working[:1]) for line in lines]


def iterations_result(trace: Trace, windows: pl.DataFrame, notes: list[str]) -> Result:
    if SPILL_DOMAIN not in trace.domains:
        notes.append(f"Spilled bytes are unknown: the NVTX domain '{SPILL_DOMAIN}' was not recorded.")
    shown = [key for key in (*SPLIT, "bytes_read", "spilled_bytes") if windows[key].sum()]
    layout = Layout(("iteration", "duration_ns", *shown), lambda row: query_name(row["query"]), bar=SPLIT)
    return Result(windows.select(ITERATION_KEYS), WINDOW, notes, layout)


def query_rows(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    took = pl.col("duration_ns").filter("warm")
    totals = {key: pl.col(key).filter("warm").mean() for key in (*SPLIT, "bytes_read")}
    totals |= {"median_ns": took.median(), "min_ns": took.min(), "max_ns": took.max(), "iterations": pl.len()}
    totals |= {"cold_ns": pl.col("duration_ns").filter(pl.col("first") & ~pl.col("unclosed")).first()}
    rows = grouped(windows, ["query"], **totals).with_columns(pl.col(pl.Float64).round()).cast(pl.Int64)
    operators = in_warm(trace.totals.filter(_total=False), windows)
    hosts = ranked(grouped(operators, ["query", "operator"], host=pl.sum("host_time_ns")), "host")
    return attach(rows, hosts.unique("query", keep="first").select("query", top_operator="operator"), ["query"]).select(
        QUERY_KEYS
    )


def queries_view(trace: Trace, ask: Selection) -> Result:
    by = ask.dimensions(WINDOW)
    windows = split_windows(trace, samples(trace.windows(ask.warmup), ask))
    notes = window_notes(trace) + domain_notes(trace) + byte_notes(trace)
    notes += cuda_notes(trace, "kernel and copy time are unknown, and fall to the other parts")
    if "iteration" in by:
        return iterations_result(trace, windows, notes)
    notes += cold_notes(trace, windows, ask.warmup)
    if windows["unclosed"].any():
        notes.append("A window that was cut short counts in `iterations`, and in none of the times.")
    spread = (pl.col("max_ns") - pl.col("min_ns")) / pl.col("median_ns") * 100
    rows = query_rows(trace, windows).with_columns(_spread=pl.when(spread > 0).then(spread))
    shown = (*QUERY_KEYS[:4], "_spread", "bytes_read", "top_operator")
    layout = Layout(shown, bar=SPLIT, footer=leads(trace, ask, rows, windows))
    return Result(rows, ["query"], notes, layout, [Column("_spread", "Spread", "pct", "")])


# ---- kernels and copies

KERNEL_DIMENSIONS = (*WINDOW, "process", "device", "stream", "operator", "call", "kernel")
KERNEL_KEYS = keys_of("count device_time_ns device_pct mean_ns max_ns")
COPY_DIMENSIONS = (*WINDOW, "process", "device", "operator", "direction", "memory")
COPY_KEYS = keys_of("count bytes time_ns bytes_per_s")


def selected_work(trace: Trace, ask: Selection, table: str, columns: Sequence[str]) -> pl.LazyFrame:
    return ask.keep(trace.work(table, [*columns, *(WINDOW if ask.filtered else ())]))


def pattern_groups(pattern: str | None) -> list[str]:
    groups = list(re.compile(pattern or "").groupindex)
    if pattern is not None and not groups:
        raise UsageError(r"--pattern needs named groups, such as '(?P<rule>\w+)'")
    for key in groups:
        if key in (*KERNEL_DIMENSIONS, *KERNEL_KEYS) or key.startswith("_"):
            raise UsageError(f"--pattern cannot name a group '{key}'; rename it")
    return groups


def kernel_names(trace: Trace, ask: Selection) -> pl.DataFrame:
    """The names that pass `--kernel`, with a column for each group of `--pattern`."""
    names = named(trace.names, ask.kernel, "kernel", "full_name") if ask.kernel else trace.names
    matches = [re.search(ask.pattern, name or "") for name in names["full_name"]] if ask.pattern else []
    found = [
        pl.Series(key, [match and match[key] for match in matches], pl.String) for key in pattern_groups(ask.pattern)
    ]
    return names.select(*found, _name="name", kernel="full_name" if ask.full_names else "kernel")


def kernel_totals(parts: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    rows = grouped(parts, by, count=pl.sum("count"), device_time_ns=pl.sum("device_time_ns"), max_ns=pl.max("max_ns"))
    mean = (pl.col("device_time_ns") / pl.col("count")).round().cast(pl.Int64)
    rows = rows.with_columns(device_pct=percent("device_time_ns", pl.sum("device_time_ns")), mean_ns=mean)
    return ranked(rows, "device_time_ns").select(*by, *KERNEL_KEYS)


def outside_footer(parts: pl.DataFrame) -> list[str]:
    outside = kernel_totals(parts.filter(pl.col("operator").is_null()), ["call"])
    if not len(outside):
        return []
    calls = [
        f"{call or 'no range'} {human(time, 'ns')}" for call, time in outside.select("call", "device_time_ns").rows()
    ]
    amount = share(int(outside["device_time_ns"].sum()), int(parts["device_time_ns"].sum()))
    return [f"Outside operators: {amount}" + (f", under {listed(calls, 4)}." if outside["call"].count() else ".")]


def kernel_parts(trace: Trace, ask: Selection, keys: Sequence[str]) -> pl.DataFrame:
    """Kernel totals by some keys and by name. Names are joined last, when millions of rows have become few."""
    work = selected_work(trace, ask, "kernels", [*keys, "name", "took"]).group_by(*dict.fromkeys(keys), _name="name")
    parts = work.agg(count=rows_counted(), device_time_ns=pl.sum("took"), max_ns=pl.max("took")).collect()
    parts = named(parts, ask.operator, "operator") if ask.operator else parts
    return parts.join(kernel_names(trace, ask), on="_name")


def kernel_notes(trace: Trace, ask: Selection, by: Sequence[str], parts: pl.DataFrame) -> Iterator[str]:
    yield from cuda_notes(trace, "there are no kernels")
    yield from domain_notes(trace) if "operator" in parts else ()
    if not len(parts) and (ask.operator or ask.kernel) and trace.kernel_ns:
        yield "No kernel passes the filters, which match whole names; use * for any text."
        if ask.operator and len(trace.operators):
            yield f"The operators are {listed(trace.operators['operator'].unique().sort(), 30)}."
    if "kernel" in by and not ask.full_names and parts["_name"].n_unique() > 2 * parts["kernel"].n_unique():
        yield "Many kernels share a short name here; --full-names tells them apart."
    if ask.pattern and len(parts) and not any(parts[key].count() for key in pattern_groups(ask.pattern)):
        yield "--pattern matches no kernel; `kernels --full-names` shows the names that it is tried on."


def kernels_view(trace: Trace, ask: Selection) -> Result:
    groups = pattern_groups(ask.pattern)
    default = ("query", "operator", "call", "kernel") if ask.format == "folded" else groups or ("operator", "kernel")
    by = ask.dimensions((*KERNEL_DIMENSIONS, *groups), default)
    explained = ask.format == "table" and "operator" in by
    keys = [key for key in by if key not in ("kernel", *groups)] + (["operator"] if ask.operator else [])
    parts = kernel_parts(trace, ask, [*keys, "call"] if explained else keys)
    branches = [kernel_totals(parts, by[:depth]) for depth in range(1, len(by))]
    footer = scope_footer(trace, ask, by) + (outside_footer(parts) if explained else [])
    layout = Layout(bar=["device_pct"], limit=40, branches=branches, footer=footer)
    custom = [Column(key, key, "text", "") for key in groups]
    return Result(kernel_totals(parts, by), by, list(kernel_notes(trace, ask, by, parts)), layout, custom)


def copies_view(trace: Trace, ask: Selection) -> Result:
    by = ask.dimensions(COPY_DIMENSIONS, ("direction", "memory"))
    work = only_copies(selected_work(trace, ask, "copies", [*by, "direction", "bytes", "took"]))
    rows = grouped(work, by, count=rows_counted(), bytes=pl.sum("bytes"), time_ns=pl.sum("took")).collect()
    notes = [] if trace.has_cuda else cuda_notes(trace, "there are no copies")
    notes += domain_notes(trace) if "operator" in by else []
    rows = ranked(rows.with_columns(bytes_per_s=per_second("bytes", "time_ns")), "bytes")
    return Result(rows, by, notes, Layout(bar=["bytes"], limit=40, footer=scope_footer(trace, ask, by)))


# ---- idle

IDLE_KEYS = keys_of("duration_ns busy_ns idle_ns busy_pct")
GAP_KEYS = (*WINDOW, "device", "start_ns", "duration_ns", "open_ranges", "next_kernel", "operator")
CHARGE_KEYS = keys_of("idle_ns idle_pct gap_count mean_ns")


def by_device(trace: Trace, *tables: pl.LazyFrame) -> Iterator[tuple[int, list[pl.DataFrame]]]:
    """Each GPU of the run, with its part of some tables of work."""
    if len(trace.gpus) == 1:
        yield min(trace.gpus), [table.drop("device").collect() for table in tables]
        return
    wholes = [table.collect() for table in tables]
    for device in trace.gpus:
        yield device, [whole.filter(device=device).drop("device") for whole in wholes]


def busy_times(trace: Trace, windows: pl.DataFrame) -> pl.DataFrame:
    """For each window and GPU, its `duration_ns` and `busy_ns`."""
    tables = [reaching(trace.work(table, ["start", "end", "device"]), windows) for table in ("kernels", "copies")]
    keys = (*WINDOW, "duration_ns")
    rows = [frame_of([], (*keys, "device", "busy_ns"))]
    for device, work in by_device(trace, *tables):
        busy = windows["duration_ns"] - split_by_priority(windows, work)[-1]
        rows.append(windows.select(*keys, device=pl.lit(device, pl.Int64), busy_ns=busy))
    return pl.concat(rows)


def gaps_between(kernels: pl.DataFrame, copies: pl.DataFrame, windows: pl.DataFrame) -> pl.LazyFrame:
    """One GPU's gaps, clipped to the windows, each with the `name` of the next kernel.

    A gap is `trailing` if its window ends before it does. The others have the `owner` of the work that ended them.
    """

    overrun = pl.col("overrun")
    quiet = Cover(copies).gaps_in(windows.select(*WINDOW, "start", "end")).collect()
    gaps = Cover(kernels).gaps_in(quiet.select(*WINDOW, "start", "end", copier="owner", trailing=overrun >= 0))
    trailing = pl.col("trailing") & (overrun >= 0)
    owner = pl.when(trailing).then(None).when(overrun > 0).then("copier").otherwise("owner")
    return gaps.with_columns(trailing=trailing, owner=owner, duration_ns=pl.col("end") - pl.col("start"))


def idle_gaps(trace: Trace, windows: pl.DataFrame) -> pl.LazyFrame:
    columns = ["start", "end", "device", "owner"]
    kernels, copies = trace.work("kernels", [*columns, "name"]), trace.work("copies", columns)
    found = [
        gaps_between(own_kernels, own_copies, windows).with_columns(device=pl.lit(device, pl.Int64))
        for device, (own_kernels, own_copies) in by_device(trace, kernels, copies)
    ]
    return pl.concat(found or [gaps_between(kernels.collect(), copies.drop("device").collect(), windows.clear())])


def short_label() -> pl.Expr:
    """A label, with a kvikio signature cut down to its `Class::method`."""
    return pl.coalesce(pl.col("label").str.extract(r"kvikio::([\w:]+)\("), "label")


def longest_open(trace: Trace, ranges: pl.DataFrame, gaps: pl.DataFrame) -> pl.Series:
    """The ranges that were open longest in each gap, leaving out those of processes that use other GPUs only."""
    pairs = overlaps(gaps, ranges)
    pairs = pairs.hstack([*ranges.select("label", "process")[pairs["right"]], gaps["device"].gather(pairs["left"])])
    if len(trace.gpus) > 1:
        users = trace.work("kernels", ["process", "device"]).unique().collect()
        own, others = pairs.join(users, on=users.columns, how="semi"), pairs.join(users, on="process", how="anti")
        pairs = pl.concat([own, others])
    longest = pairs.sort("left", pl.col("start") - pl.col("end"), "label")
    texts = longest.group_by("left").agg(pl.col("label").unique(maintain_order=True).head(4))
    rows = unknown_rows(len(gaps)).scatter(texts["left"], pl.int_range(len(texts), eager=True))
    return texts["label"].cast(pl.List(pl.String)).list.join(", ").gather(rows)


def open_during(trace: Trace, rows: pl.DataFrame) -> pl.Series:
    """What was open in each gap. Gaps between the same two edges of ranges have one answer, which is found once."""
    gaps = rows.select("device", start="start_ns", end=pl.col("start_ns") + pl.col("duration_ns"))
    telling = pl.col("role").is_in(["operator", "call"]) | (pl.col("label") == PLANNING_LABEL)
    ranges = reaching(trace.ranges.filter(telling).select("label", "process", "start", "end"), gaps).collect()
    labels = ranges.select(pl.col("label").unique()).with_columns(short=short_label())
    in_order = pl.Enum(labels["short"].unique().sort())  # integers, which sort as the labels do
    ranges = ranges.with_columns(pl.col("label").replace_strict(*labels, return_dtype=pl.String).cast(in_order))
    edges = pl.concat([ranges["start"], ranges["end"]]).sort()
    first, last = edges.search_sorted(gaps["start"], side="right"), edges.search_sorted(gaps["end"], side="left")
    alone = pl.when(first != last).then(pl.int_range(pl.len()))
    gaps = gaps.with_columns(stretch=first, alone=alone)
    unlike = gaps.unique(key := ["device", "stretch", "alone"])
    return attach(gaps.select(key), unlike.select(*key, text=longest_open(trace, ranges, unlike)), key)["text"]


def gaps_view(trace: Trace, ask: Selection, windows: pl.DataFrame, notes: list[str]) -> Result:
    layout = Layout((*WINDOW, "device", "duration_ns", "open_ranges", "next_kernel"), limit=15)
    gaps = idle_gaps(trace, windows).select(*WINDOW, "device", "start", "duration_ns", "owner", "name").collect()
    # There is about one gap for each kernel, so only those that will be shown are sorted and described.
    shown = len(gaps) if ask.sort else min(ask.row_limit(layout), len(gaps))
    rows = gaps.filter(pl.col("duration_ns") >= pl.col("duration_ns").top_k(shown).min())
    rows = rows.sort(-pl.col("duration_ns"), "start", "device", *WINDOW).head(shown)
    rows = rows.with_columns(trace.operator_of(), next_kernel=trace.names["kernel"].gather(rows["name"]))
    rows = rows.with_columns(start_ns="start", open_ranges=pl.lit(None, pl.String)).select(GAP_KEYS)
    late = "open_ranges", partial(open_during, trace)
    return Result(rows, (*WINDOW, "device", "start_ns"), notes, layout, matched=len(gaps), late=late)


def unowned_footer(trace: Trace, gaps: pl.DataFrame) -> list[str]:
    """What can be said of the gaps that no operator's work ended."""
    loose = gaps.filter(pl.col("owner").is_null())
    in_scans = Cover(trace.scans.select("start", "end")).within(loose).sum()
    parts = {"had a scan open": int(in_scans), "ran to a window's end": loose.filter("trailing")["duration_ns"].sum()}
    said = " and ".join(f"{human(time, 'ns')} {where}" for where, time in parts.items() if time)
    first = "A gap goes to the operator whose work ended it. Shuffles and kvikio's copies have none."
    return [first + (f" Of that idle time, {said}." if said else "")]


def charged_view(trace: Trace, ask: Selection, by: Sequence[str], windows: pl.DataFrame, notes: list[str]) -> Result:
    columns = (*(key for key in by if key != "operator"), "start", "end", "duration_ns", "owner", "trailing")
    gaps = idle_gaps(trace, windows).select(columns).collect()
    named_gaps = gaps.lazy().with_columns(trace.operator_of())
    rows = grouped(named_gaps, by, idle_ns=pl.sum("duration_ns"), gap_count=rows_counted()).collect()
    mean = (pl.col("idle_ns") / pl.col("gap_count")).round().cast(pl.Int64)
    rows = ranked(rows.with_columns(idle_pct=percent("idle_ns", pl.sum("idle_ns")), mean_ns=mean), "idle_ns")
    footer = [*scope_footer(trace, ask, by), *unowned_footer(trace, gaps)]
    footer.append("Many short gaps mean that launches cannot keep up; `--gaps` describes long ones.")
    layout = Layout(bar=["idle_pct"], limit=40, footer=footer if len(rows) else ())
    return Result(rows.select(*by, *CHARGE_KEYS), by, notes + domain_notes(trace), layout)


def idle_view(trace: Trace, ask: Selection) -> Result:
    by, windows = ask.dimensions((*WINDOW, "device", "operator"), (*WINDOW, "device")), ask.keep(trace.windows())
    notes = window_notes(trace) + cuda_notes(trace, "idle time is unknown")
    if ask.gaps and ask.by:
        raise UsageError("--gaps lists single gaps, and --by sums them; use one of the two")
    if ask.gaps:
        return gaps_view(trace, ask, windows, notes)
    if "operator" in by:
        return charged_view(trace, ask, by, windows, notes)
    rows = grouped(busy_times(trace, windows), by, duration_ns=pl.sum("duration_ns"), busy_ns=pl.sum("busy_ns"))
    idle, busy = pl.col("duration_ns") - pl.col("busy_ns"), percent("busy_ns", pl.col("duration_ns"))
    return Result(rows.with_columns(idle_ns=idle, busy_pct=busy), by, notes, Layout(bar=["busy_pct"]))


# ---- timeline and sql

TIMELINE_KEYS = keys_of("lane name process thread device stream start_ns duration_ns")


def timeline_view(trace: Trace, ask: Selection) -> Result:
    windows = samples(trace.windows(ask.warmup), ask)
    chosen = windows.sort("warm", "duration_ns", descending=True, maintain_order=True).head(1)
    query, iteration, start, end = chosen.select(*WINDOW, "start", "end").row(0)
    title = window_name(query, iteration)
    notes = window_notes(trace) + domain_notes(trace) + cuda_notes(trace, "there are no GPU lanes")
    if len(windows) > 1:
        notes.append(f"{title} is the slowest warm one of {len(windows)} windows; choose with --query and --iteration.")
    role, inside = pl.col("role"), (pl.col("start") < end) & (pl.col("end") > start)
    is_operator = (role == "operator") | ((role == "excluded") & (pl.col("label") == PLANNING_LABEL))
    lane = pl.when(is_operator).then(operator_name()).when(role == "io").then(pl.lit("I/O")).otherwise("domain")
    group = pl.when(is_operator).then(0).when(role == "io").then(2).otherwise(1)
    host = trace.ranges.filter(inside, is_operator | role.is_in(["call", "io"]))
    parts = [
        host.select("process", "thread", "start", "end", lane=lane, name=short_label(), _group=group, _nests="stacked")
    ]
    for table, name in (("kernels", "kernel"), ("copies", "direction")):
        work = trace.work(table, ["process", "device", "stream", "start", "end", name]).filter(inside)
        lane = pl.format(f"GPU {{}} {table}", "device")
        parts.append(work.rename({name: "name"}).with_columns(lane=lane, _group=3 + (table == "copies"), _nests=True))
    rows = pl.concat(parts, how="diagonal_relaxed").collect().sort("start", -pl.col("end"), maintain_order=True)
    rows = rows.with_columns(start_ns="start", duration_ns=pl.col("end") - pl.col("start"))
    layout = Layout(chart=(title, start, end))
    return Result(rows.select(*TIMELINE_KEYS, "_group", "_nests"), ("lane", "process", "start_ns"), notes, layout)


def flat(column: pl.Series) -> pl.Series:
    """A column of an SQL result in a type that every format can hold."""
    if column.dtype.is_decimal() or column.dtype.is_float():
        column = column.cast(pl.Float64)
        return pl.select(pl.when(column.is_finite()).then(column).alias(column.name)).to_series()
    if column.dtype.is_integer() or column.dtype in (pl.String, pl.Boolean):
        return column
    texts = [
        json.dumps(v, default=str) if isinstance(v, list | dict) else v if v is None else str(v)
        for v in column.to_list()
    ]
    return pl.Series(column.name, texts, pl.String)


def sql_view(trace: Trace, ask: Selection) -> Result:
    words = set(re.findall(r"\w+", ask.statement.lower()))
    used = [name for name in PUBLIC_TABLES if name in words or "tables" in words]
    try:
        context = pl.SQLContext({name: ask.keep(public_table(trace, name)) for name in used})
        rows = context.execute(ask.statement).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).strip().partition("\n")[0].partition("; valid columns")[0]
        raise CprError(f"the SQL failed ({cause}); `cpr sql --help` lists the tables and columns") from None
    notes = domain_notes(trace) + (byte_notes(trace) if "reads" in used else [])
    notes += cuda_notes(trace, "kernels and copies are empty") if {"kernels", "copies"} & set(used) else []
    rows = pl.DataFrame([flat(column) for column in rows])
    return Result(rows, (), notes, Layout(limit=100), [guess_column(*column) for column in rows.schema.items()])


# ---- info and clean

INFO_KEYS = keys_of("section name value")
Fact = tuple[str, str, object, str]  # section, name, value, and the unit to show it in


def spoken(name: str, unit: str) -> str:
    """A key without the unit that its value is shown with."""
    return name.removesuffix(f"_{unit}").replace("_", " ") if name.endswith(f"_{unit}") else name


def fact_sheet(facts: Iterable[Fact], notes: Sequence[str] = ()) -> Result:
    rows = [
        (section, name, mixed(value), spoken(name, unit), human(value, unit)) for section, name, value, unit in facts
    ]
    layout = Layout(("_name", "_shown"), lambda row: row["section"], indent=2)
    custom = [Column("_name", "", "text", ""), Column("_shown", "", "text", "")]
    return Result(frame_of(rows, (*INFO_KEYS, "_name", "_shown")), INFO_KEYS[:2], notes, layout, custom)


def report_facts(trace: Trace) -> Iterator[Fact]:
    start, end = trace.bounds
    yield "run", "duration_ns", end - start, "ns"
    for part in trace.parts:
        facts, name = part.capture.facts, decoded(os.fsencode(part.capture.source.name))
        yield "exporter", name, facts.exporter, "text"
    for part in trace.parts:
        origin = f" in {decoded(os.fsencode(part.capture.source.name))}" if len(trace.parts) > 1 else ""
        for process, command in part.capture.facts.processes:
            yield "processes", str(part.processes[process]), f"{command or 'unnamed'}{origin}", "text"

    yield from (("gpus", str(gpu), name, "text") for gpu, name in trace.gpus.items())
    yield from (("domains", name, count, "count") for name, count in sorted(trace.domains.items()))


def event_facts(trace: Trace, ask: Selection) -> Iterator[Fact]:
    for query, iterations in grouped(ask.keep(trace.marked), ["query"], all=pl.col("iteration").unique().sort()).rows():
        yield "queries", f"query {query}", f"iterations {listed(iterations)}", "text"
    for name in trace.facts[0].counts:
        recorded = trace.has_cuda if name != "ranges" else any(facts.has_nvtx for facts in trace.facts)
        yield "events", name, sum(facts.counts[name] for facts in trace.facts) if recorded else None, "count"
    attributed = attributed_ns(trace)
    yield "attribution", "kernel_time_ns", trace.kernel_ns if trace.has_cuda else None, "ns"
    yield "attribution", "attributed_pct", 100 * attributed / trace.kernel_ns if trace.kernel_ns else None, "pct"
    yield "attribution", "ranges_outside_windows", stray_totals(trace)["count"].sum(), "count"
    said = dict.fromkeys(warning for facts in trace.facts for warning in facts.warnings)
    yield from (("nsys warnings", str(number), warning, "text") for number, warning in enumerate(said, 1))
    for (label, process), count in list(Counter(trace.unclosed.select("label", "process").rows()).items())[:50]:
        yield "open at the end", label, f"{counted(count, 'range')} in process {process}", "text"


def info_view(trace: Trace, ask: Selection) -> Result:
    notes = domain_notes(trace) + cuda_notes(trace, "its counts are unknown")
    if any(facts.has_callbacks for facts in trace.facts):
        notes.append("kvikio's callback ranges are never read, and are not counted.")
    return fact_sheet([*report_facts(trace), *event_facts(trace, ask)], notes)


def clean_view(removed: Sequence[tuple[str, int]], _ask: Selection) -> Result:
    return Result(frame_of(removed, ("path", "bytes")), ["path"], [] if removed else ["There was no cache to remove."])


# ---- compare

COMPARE_KEYS = keys_of("query base_ns new_ns change_pct low_pct high_pct base_n new_n verdict top_operator")
MOVED_KEYS = keys_of("base_ns new_ns change_ns change_pct base_count new_count status")
FLAGGED = ("slower", "faster", "unclear")
GATE_SLOWER, GATE_UNKNOWN = 3, 4
Verdicts = Mapping[int | None, Judgement]
GATE_WORDS = {0: "passed", GATE_SLOWER: "failed, as a query is slower", GATE_UNKNOWN: "could not judge every query"}


class Side:
    """One run of a comparison, and what it does in a warm iteration of each query."""

    def __init__(self, trace: Trace, warmup: int) -> None:
        self.trace, self.windows = trace, trace.windows(warmup)
        self.warm = self.windows.filter("warm", pl.col("duration_ns") > 0)
        self.cold_notes = cold_notes(trace, samples(self.windows, Selection()), warmup)
        self.durations: dict[int | None, list[int]] = {query: [] for query in self.windows["query"]}
        for query, duration in self.warm.select("query", "duration_ns").rows():
            self.durations[query].append(duration)

    def typical(self, query: int | None) -> int | None:
        found = self.durations.get(query)
        return round(math.exp(log_moments(found)[0])) if found else None

    def costs(self, by: Sequence[str], ask: Selection) -> pl.DataFrame:
        """Time and calls per warm iteration: device time if `by` has kernels, and else operators' host time."""
        if "kernel" in by:
            keys = [*WINDOW, *(key for key in by if key != "kernel")]
            parts = kernel_parts(self.trace, ask, keys).rename({"device_time_ns": "took"})
        else:
            parts = self.trace.totals.filter(_total=False).rename({"host_time_ns": "took"})
        sums = grouped(in_warm(parts, self.warm), ["query", *by], ns=pl.sum("took"), count=pl.sum("count"))
        sums = attach(sums, grouped(self.warm, ["query"], n=pl.len()), ["query"])
        means = sums.with_columns(pl.col("ns", "count") / pl.col("n")).drop("n")
        return means.with_columns(pl.col("ns").round().cast(pl.Int64))

    @cached_property
    def context(self) -> dict[int | None, tuple[float | None, float | None]]:
        """For each query, the bytes read and the idle time of an average GPU."""
        busy, windows = busy_times(self.trace, self.warm), with_bytes(self.trace, self.warm)
        idle = grouped(busy, ["query"], idle=(pl.col("duration_ns") - pl.col("busy_ns")).mean())
        rows = attach(grouped(windows, ["query"], read=pl.mean("bytes_read")), idle, ["query"])
        return {query: (read, idle) for query, read, idle in rows.rows()}


def moved(base: Side, new: Side, by: Sequence[str], ask: Selection) -> pl.DataFrame:
    """How each operator or kernel changed in the queries that both runs sampled, the largest change first."""
    sides = [
        side.costs(by, ask).rename({"ns": f"{name}_ns", "count": f"{name}_count"})
        for name, side in (("base", base), ("new", new))
    ]
    rows = sides[0].join(sides[1], on=["query", *by], how="full", coalesce=True, nulls_equal=True)
    for side in (base, new):
        rows = rows.join(side.warm, on="query", how="semi", nulls_equal=True)
    status = pl.when(pl.col("base_ns").is_null()).then(pl.lit("appeared")).when(pl.col("new_ns").is_null())
    rows = rows.with_columns(
        pl.col(*MOVED_KEYS[:2], *MOVED_KEYS[4:6]).fill_null(0), status=status.then(pl.lit("vanished"))
    )
    change = pl.col("new_ns") - pl.col("base_ns")
    rows = rows.with_columns(
        change_ns=change, change_pct=pl.when(pl.col("base_ns") > 0).then(percent(change, pl.col("base_ns")))
    )
    return rows.sort(-change.abs(), "query", *by, nulls_last=True).select("query", *by, *MOVED_KEYS)


def calls_text(row: Row) -> str:
    return " -> ".join(dict.fromkeys(human(row[key], "number") for key in ("base_count", "new_count")))


def explanation(base: Side, new: Side, query: int | None, operators: Sequence[Row]) -> str:
    """The lines under a flagged query."""
    lines = []
    for row in [row for row in operators[:3] if abs(row["change_ns"]) * 10 >= abs(operators[0]["change_ns"]) > 0]:
        line = f"{row['operator']}: {human(row['base_ns'], 'ns')} -> {human(row['new_ns'], 'ns')} of host time"
        line += f" ({row['status'] or human(row['change_pct'], 'change')})"
        lines.append(line + (f", calls {calls_text(row)}" if "->" in calls_text(row) else ""))
    topics = ("bytes read", "bytes"), ("GPU idle", "ns")
    for (topic, unit), before, after in zip(topics, base.context[query], new.context[query], strict=True):
        if before is not None and after is not None and abs(after - before) > 0.01 * before:
            lines.append(f"{topic}: {human(before, unit)} -> {human(after, unit)}")
    return "\n".join(map(printable, lines))


def verdict_row(base: Side, new: Side, query: int | None, found: Judgement, operators: Sequence[Row]) -> list[Any]:
    change, margin = found.change, found.margin
    logs = [change, *([None, None] if change is None or margin is None else [change - margin, change + margin])]
    along = [row for row in operators if row["change_ns"] * (change or 0) > 0]
    counts = [len(side.durations.get(query, ())) for side in (base, new)]
    percents = [None if log is None else 100 * math.expm1(min(log, 700)) for log in logs]
    detail = explanation(base, new, query, along or operators) if found.verdict in FLAGGED else None
    figures = [base.typical(query), new.typical(query), *percents, *counts]
    return [query, *figures, found.verdict, along[0]["operator"] if along else None, detail, "{}/{}".format(*counts)]


def difference_notes(base: Side, new: Side, queries: Iterable[int | None]) -> list[str]:
    """What else differs between the runs, and could explain a change."""
    notes = []
    gpus = [sorted(name or "unnamed" for name in side.trace.gpus.values()) for side in (base, new)]
    if gpus[0] != gpus[1]:
        said = [listed(f"{count} x {name}" for name, count in Counter(names).items()) or "none" for names in gpus]
        notes.append(f"The GPUs differ: {said[0]} in BASE, {said[1]} in NEW.")
    processes = [side.trace.process_count for side in (base, new)]
    if processes[0] != processes[1]:
        notes.append(f"The number of processes differs: {processes[0]} in BASE, {processes[1]} in NEW.")
    for name, side in (("BASE", base), ("NEW", new)):
        if absent := [query for query in queries if query not in side.durations and query is not None]:
            notes.append(f"Missing from {name}: query {listed(absent)}.")
        if cut := [window_name(*row) for row in side.windows.filter("unclosed").select(WINDOW).rows()]:
            notes.append(f"{name} was cut short in {listed(cut, 3)}, which is no sample.")
        notes += [f"{name}: {note}" for note in side.trace.notes + window_notes(side.trace) + side.cold_notes]
    return notes


def sample_notes(verdicts: Verdicts, ask: Selection) -> list[str]:
    """Where there are too few iterations, how many would do."""
    notes = []
    if unknown := sum(found.verdict == "unknown" for found in verdicts.values()):
        notes.append(
            f"Too few iterations to judge {counted(unknown, 'query', 'queries')}: each run needs 2 warm ones. "
            f"Record at least {ask.warmup + 2} iterations, and better {ask.warmup + 5}."
        )
    for query, found in verdicts.items():
        if found.verdict == "unclear" and found.noise and found.change:
            enough = found.noise.iterations_to_show(found.change)
            remedy = (
                f"about {enough} warm iterations in each run would tell" if enough else "more iterations will not tell"
            )
            notes.append(f"Query {query} is unclear: at this noise and --drift, {remedy}.")
    return notes


def gate_status(verdicts: Verdicts, new: Side) -> int:
    if any(found.verdict == "slower" for found in verdicts.values()):
        return GATE_SLOWER
    unsure = any(found.verdict == "unknown" or query not in new.durations for query, found in verdicts.items())
    return GATE_UNKNOWN if unsure else 0


def compare_footer(verdicts: Verdicts) -> list[str]:
    changes = [found.change for found in verdicts.values() if found.change is not None]
    tally = Counter(found.verdict for found in verdicts.values())
    said = ", ".join(f"{count} {word.replace('~', 'under the threshold (~)')}" for word, count in tally.most_common())
    mean = human(100 * math.expm1(math.fsum(changes) / max(len(changes), 1)), "change")
    overall = [f"Geometric mean: {mean} over {counted(len(changes), 'query', 'queries')}."] if changes else []
    return [*overall, f"Verdicts: {said}."]


def incomparable(traces: Sequence[Trace], by: Sequence[str]) -> Iterator[str]:
    """What one run did not record has neither appeared nor vanished, so then no change is given."""
    for name, trace in zip(("BASE", "NEW"), traces, strict=True):
        if "kernel" in by and not trace.has_cuda:
            yield f"{name} has no CUDA activity, so kernels cannot be compared."
        elif "kernel" not in by and (problem := domain_trouble(trace)):
            yield f"Operators cannot be compared: {problem}."


def moved_result(rows: pl.DataFrame, by: Sequence[str], notes: list[str]) -> Result:
    change = [status or human(pct, "change") for status, pct in rows.select("status", "change_pct").rows()]
    calls = [calls_text(row) for row in rows.select("base_count", "new_count").to_dicts()]
    rows = rows.with_columns(_change=pl.Series(change, dtype=pl.String), _calls=pl.Series(calls, dtype=pl.String))
    footer = [f"{'Device' if 'kernel' in by else 'Host'} time and calls per warm iteration, the largest change first."]
    layout = Layout(("query", *by, "base_ns", "new_ns", "_change", "_calls"), limit=30, footer=footer)
    custom = [Column("_change", "Change", "id", ""), Column("_calls", "Calls", "id", "")]
    return Result(rows, ["query", *by], notes, layout, custom)


def verdict_result(base: Side, new: Side, verdicts: Verdicts, changes: pl.DataFrame, notes: list[str]) -> Result:
    operators = changes.rows_by_key("query", named=True)
    rows = [verdict_row(base, new, query, found, operators.get(query, [])) for query, found in verdicts.items()]
    layout = Layout((*COMPARE_KEYS[:6], "_n", "verdict"), footer=compare_footer(verdicts))
    return Result(
        frame_of(rows, (*COMPARE_KEYS, "_detail", "_n")), ["query"], notes, layout, [Column("_n", "n", "id", "")]
    )


def compare_view(traces: tuple[Trace, Trace], ask: Selection) -> Result:
    base, new = (Side(trace, ask.warmup) for trace in traces)
    by = [key for key in ask.dimensions(("query", "operator", "kernel")) if key != "query"]
    # The whole suite is judged before --query filters it, so a query's verdict is the same either way.
    judged = judge(base.durations, new.durations, ask.threshold, ask.drift)
    queries = sorted(judged, key=lambda query: -1 if query is None else query)
    verdicts = {query: judged[query] for query in queries if ask.query in (None, query)}
    if not verdicts:
        raise CprError(f"neither run has query {ask.query}; choose --query from {listed(queries, 30)}, or see --window")
    obstacles = list(incomparable(traces, by))
    notes = difference_notes(base, new, list(verdicts)) + sample_notes(verdicts, ask) + obstacles
    changes = ask.keep(moved(base, new, by or ["operator"], ask))
    changes = changes.clear() if obstacles else changes
    result = moved_result(changes, by, notes) if by else verdict_result(base, new, verdicts, changes, notes)
    if not ask.gate:
        return result
    status = gate_status(verdicts, new)
    footer = [*result.layout.footer, f"The gate {GATE_WORDS[status]}."]
    return result._replace(status=status, layout=result.layout._replace(footer=footer))


# ---- ncu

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


def launches_of(profile: Profile, ask: Selection) -> pl.DataFrame:
    """The launches that pass the filters, each with its operator."""
    rows = profile.rows("launches", ask.launch)
    stacks, window = [json.loads(stack) for stack in rows["stack"]], re.compile(WINDOW_LABEL)
    inner = [
        [label for domain, label in stack if domain == profile.rules.domain and label not in DEFAULT_EXCLUDE]
        for stack in stacks
    ]
    inner = [
        [label for label in labels if not window.match(label) and not re.match(FILE_LABEL, label)] for labels in inner
    ]
    rows = rows.with_columns(operator=pl.Series([labels[-1] if labels else None for labels in inner], dtype=pl.String))
    if ask.nvtx_range:
        names = [[path, *(label for _, label in stack)] for path, stack in zip(rows["nvtx"], stacks, strict=True)]
        rows = rows.filter(pl.Series([bool(matching(some, ask.nvtx_range)) for some in names], dtype=pl.Boolean))
    rows = named(rows, ask.kernel, "kernel", "full_name") if ask.kernel else rows
    return rows.filter(
        pl.lit(True), *(pl.col(key) == getattr(ask, key) for key in ("grid", "block") if getattr(ask, key))
    )


def one_launch(profile: Profile, ask: Selection) -> tuple[int, list[str]]:
    """The launch that `--launch` names, or else the longest that passes the filters."""
    if ask.launch is not None:
        return ask.launch, []
    rows = ranked(launches_of(profile, ask), "duration_ns")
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


def ncu_launches_view(profile: Profile, ask: Selection, workload: str = "kernel") -> Result:
    everything = launches_of(profile, ask)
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
    return Result(rows, ["launch"], notes, Layout(shown, limit=40))


def ncu_summary_view(profile: Profile, ask: Selection) -> Result:
    launches = launches_of(profile, ask)
    timed = not launches["duration_ns"].has_nulls()
    facts: list[Fact] = [("totals", "launches", len(launches), "count")]
    facts += [
        ("totals", f"{kind} workloads", n, "count")
        for kind, n in Counter(launches["workload"]).items()
        if kind != "kernel"
    ]
    facts += [("totals", "duration_ns", launches["duration_ns"].sum() if timed else None, "ns")]
    facts += [("totals", "gpu", listed(launches["gpu"].drop_nulls().unique().sort()) or None, "text")]
    kernels = ranked(grouped(launches, ["kernel"], took=pl.sum("duration_ns")), "took").head(10)
    facts += [("time by kernel", kernel, took if timed else None, "ns") for kernel, took in kernels.rows()]
    findings = profile.rows("rules", ask.launch).filter(scope="global").join(launches, on="launch")
    findings = ranked(findings.with_columns(worth=pl.col("duration_ns") * pl.col("speedup_pct") / 100), "worth")
    for row in findings.unique(["kernel", "name"], keep="first", maintain_order=True).head(5).to_dicts():
        gain = f"up to {human(row['worth'], 'ns')} ({human(row['speedup_pct'], 'pct')})"
        facts.append(("findings", f"launch {row['launch']}: {row['name']}", f"{gain} of {row['kernel']}", "text"))
    notes = missing_headlines([] if timed else ["duration_ns"])
    if not len(findings):
        notes.append(NO_ESTIMATES)
    return fact_sheet(facts, notes)


def finding_rows(rules: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Rows of `inspect`. The messages are long, so a table has only those of the first two findings."""
    for rank, (_, name, title, scope, speedup, message) in enumerate(rules.rows()):
        gain = f"{title}: saves up to {human(speedup, 'pct')}{'' if scope == 'global' else ' in one unit'}"
        shown = (gain, message if rank < 2 else None) if scope else (title, None)
        section, unit = ("findings", "%") if scope else ("remarks", None)
        yield section, name, mixed(speedup), unit, scope, speedup, message, name, *shown


def ncu_inspect_view(profile: Profile, ask: Selection) -> Result:
    launch, notes = one_launch(profile, ask)
    about = launches_of(profile, Selection(launch=launch)).row(0, named=True)
    metrics = {name: rest for name, *rest in profile.rows("metrics", launch).drop("launch").rows()}
    rows = list(finding_rows(profile.rows("rules", launch)))
    notes += [] if about["top_rule"] else [NO_ESTIMATES]
    for key in ("launch", "kernel", "gpu", "grid", "block", "nvtx", "operator"):
        rows.append(("launch", key, mixed(about[key]), None, None, None, None, key, human(about[key], "id"), None))
    for key, name in HEADLINES.items():
        (value, unit), kind = metrics.get(name, (None, None)), key.rpartition("_")[2]
        shown = spoken(key, kind), human(value and json.loads(value), kind)
        rows.append(("metrics", key, value, unit, None, None, None, *shown, None))
    rows.sort(key=lambda row: ("findings", "launch", "metrics", "remarks").index(row[0]))
    notes += missing_headlines([key for key, name in HEADLINES.items() if name not in metrics])
    sheet = fact_sheet([], notes)
    footer = ["`--format markdown` has every rule's message. For the lines where warps stall:"]
    footer.append(ask.suggest("ncu warp-stalls", f"--launch {launch} --by line"))
    frame = frame_of(rows, (*INSPECT_KEYS, "_name", "_shown", "_detail"))
    return sheet._replace(rows=frame, layout=sheet.layout._replace(footer=footer))


def chosen_metrics(profile: Profile, ask: Selection) -> tuple[pl.DataFrame, list[str]]:
    metrics = profile.rows("metrics", ask.launch)
    if ask.counter:
        names, notes = counters_in(profile, metrics["counter"].unique().sort(), ask.counter)
    else:
        names, present = list(HEADLINES.values()), set(metrics["counter"].unique())
        notes = missing_headlines([key for key, name in HEADLINES.items() if name not in present])
    launches = launches_of(profile, ask).select("launch", "kernel")
    chosen = metrics.filter(pl.col("counter").is_in(names))
    return launches.join(chosen, on="launch", maintain_order="left_right"), notes


def ncu_metrics_view(profile: Profile, ask: Selection) -> Result:
    rows, notes = chosen_metrics(profile, ask)
    if not ask.per_launch:
        return Result(rows.select(METRIC_KEYS), METRIC_KEYS[:2], notes, Layout(limit=100))
    wide = rows.pivot("counter", index=["launch", "kernel"], values="value")
    custom = [Column(key, key, "mixed", "") for key in wide.columns[2:]]
    return Result(wide, ["launch"], notes, Layout(limit=100), custom)


def open_listing(profile: Profile, ask: Selection) -> tuple[Listing, list[str]]:
    launch, notes = one_launch(profile, ask)
    return profile.listing(launch), notes


def place_keys(listing: Listing, by: str, notes: list[str]) -> Sequence[str]:
    """The columns that `--by` groups instructions by. Without line information, each stands alone."""
    if by != "sass" and not listing.instructions["line"].count():
        notes.append(f"{NO_LINES} Instructions are shown instead.")
        return (*PLACES["sass"], *(["source"] if by == "line" else []))
    return PLACES[by]


def one_dimension(ask: Selection, valid: Sequence[str]) -> str:
    by = ask.dimensions(valid, valid[:1])
    if len(by) > 1:
        raise UsageError(f"--by takes one of {', '.join(valid)}")
    return by[0]


def source_result(rows: pl.DataFrame, keys: Sequence[str], notes: Sequence[str], layout: Layout) -> Result:
    """Rows by line or instruction. A table gives each file by its name alone, and the line's text under the row."""
    shown = [key for key in rows.columns if key not in ("source", "counter") and (rows[key].count() or not len(rows))]
    if "file" in rows:
        rows = rows.with_columns(
            _file=pl.col("file").str.extract(r"([^/\\]*)$"), _detail="source" if "source" in rows else None
        )
    layout = layout._replace(columns=["_file" if key == "file" else key for key in shown], limit=20)
    keys = [key for key in keys if key not in ("source", "sass")]
    return Result(rows, keys, notes, layout, [Column("_file", "File", "text", "")])


def ncu_source_metrics_view(profile: Profile, ask: Selection) -> Result:
    by, globs = one_dimension(ask, tuple(PLACES)), ask.counter or "inst_executed"
    listing, notes = open_listing(profile, ask)
    values = listing.per_instruction(matching(listing.counters, globs))
    if not len(values) and (totals := matching(listing.counters, globs)):
        notes.append(f"No values are kept by instruction for {listed(totals, 3)}; `ncu metrics` has the totals.")
    else:
        notes += counters_in(profile, listing.counters, globs, SOURCE_FLAG)[1]
    keys, value = [*place_keys(listing, by, notes), "counter"], pl.col("value")
    total = pl.when(pl.col("counter").first().str.contains(NOT_ADDITIVE)).then(value.max()).otherwise(value.sum())
    rows = ranked(grouped(values, keys, value=total), "value").sort("counter", maintain_order=True)
    rows = rows.with_columns(value=pl.Series(map(mixed, rows["value"]), dtype=pl.String))
    return source_result(rows, keys, notes, Layout(heading=lambda row: row["counter"]))


def ncu_stalls_view(profile: Profile, ask: Selection) -> Result:
    by = one_dimension(ask, ("reason", "line", "sass"))
    listing, notes = open_listing(profile, ask)
    values = listing.per_instruction(counters_in(profile, listing.counters, f"{STALL_PREFIX}*", SOURCE_FLAG)[0])
    keys = [] if by == "reason" else list(place_keys(listing, by, notes))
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
    return source_result(rows, keys or ["reason"], notes, Layout(bar=["samples"]))


def ncu_disasm_view(profile: Profile, ask: Selection) -> Result:
    listing, notes = open_listing(profile, ask)
    if not len(listing.instructions):
        raise CprError(f"{profile.source.name} holds no machine code for this launch; {SOURCE_FLAG}")
    notes += [] if listing.instructions["line"].count() else [NO_LINES]

    def heading(row: Row) -> str:
        return f"{Path(row['file']).name}:{row['line']}  {row['source'] or ''}" if row["file"] else "(no source line)"

    shown = [key for key in ("offset", "sass", "ptx") if listing.instructions[key].count()]
    return Result(listing.instructions.drop("pc"), ["offset"], notes, Layout(shown, heading))


def ncu_sources_view(profile: Profile, ask: Selection) -> Result:
    files: dict[str, bool] = {}
    launches = [ask.launch] if ask.launch is not None else launches_of(profile, ask).unique("full_name")["launch"]
    for listing in map(profile.listing, launches):
        for file in {*listing.sources, *listing.instructions["file"].drop_nulls()}:
            files[file] = files.get(file, False) or bool(listing.sources.get(file))
    notes = [] if files else [NO_LINES]
    notes += [] if all(files.values()) else ["To embed the text, record with `--import-source yes`."]
    return Result(frame_of(sorted(files.items()), ("file", "embedded")), ["file"], notes)


def ncu_compare_view(profiles: tuple[Profile, Profile], ask: Selection) -> Result:
    """Launches pair by kernel name and order. One launch on each side pairs whatever the names are."""
    asks = ask, ask._replace(launch=ask.launch if ask.new_launch is None else ask.new_launch)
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

    layout = Layout(NCU_COMPARE_KEYS[4:], heading, limit=100)
    return Result(rows.select(NCU_COMPARE_KEYS), ["base_launch", "counter"], notes + more, layout)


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


def costliest_launch(trace: Trace, ask: Selection) -> Row:
    """The longest launch of the kernel that takes most of an operator's device time."""
    need_domain(trace)
    choices = trace.operators["operator"].unique().sort()
    operators = matching(choices, ask.operator or "")
    if not operators:
        raise CprError(f"{trace.name} has no operator '{ask.operator}'; choose --operator from {listed(choices, 30)}")
    graphs = trace.names.filter(pl.col("kernel").str.starts_with(GRAPH_NAME))
    names = kernel_names(trace, ask).select(name="_name").join(graphs, on="name", how="anti")
    inside = selected_work(trace, ask, "kernels", ["operator", "owner", "name", "process", "launch", "took"])
    work = inside.filter(pl.col("operator").is_in(operators)).collect().join(names, on="name")
    if not len(work):
        which = f"no kernel matching '{ask.kernel}'" if ask.kernel else "no kernel"
        raise CprError(f"{which} was recorded in {ask.operator}; `cpr kernels` shows what was")
    return work.sort(-pl.sum("took").over("operator", "name"), -pl.col("took"), "launch").row(0, named=True)


def launches_before(trace: Trace, launch: Row, label: str, same_name: pl.Series) -> tuple[int, int]:
    """How many launches ncu must skip to reach one, and on how many threads the launches that it counts are made."""
    ranges = trace.labelled([label]).filter(process=launch["process"]).sort("thread", "start", -pl.col("end"))
    named_so = pl.col("name").is_in(same_name.to_list()) & (pl.col("process") == launch["process"])
    work = trace.work("kernels", ["name", "process", "thread", "launch"]).filter(named_so).collect()
    nest = Nest(ranges)
    work = work.filter(nest.innermost(np.ones(len(ranges), bool), nest.place(work, "launch")) >= 0)
    return int((work["launch"] < launch["launch"]).sum()), work["thread"].n_unique()


def ncu_command_view(run: tuple[Trace, Callable[[Part], tuple[list[str], str | None]]], ask: Selection) -> Result:
    (trace, command_of), notes = run, []
    launch = costliest_launch(trace, ask)
    label, stacked = trace.ranges.filter(id=launch["owner"]).select("label", "stacked").collect().row(0)
    names = trace.names.row(launch["name"], named=True)
    base, key = ("mangled", "mangled") if names["mangled"] else ("function", "kernel")
    skip, threads = launches_before(trace, launch, label, trace.names.filter(pl.col(key) == names[key])["name"])
    recorded, folder = command_of(next(part for part in trace.parts if launch["process"] in part.processes.values()))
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
    if threads > 1 or trace.process_count > 1:
        notes.append(
            "Several threads or processes launch kernels, so --launch-skip may reach another launch of this one."
        )
    keys = ("operator", "kernel", "duration_ns", "command")
    rows = frame_of([(launch["operator"], names["kernel"], launch["took"], line)], keys)
    return Result(rows, keys[:2], notes, Layout(verbatim=line))


# ==== Rendering =======================================================================================================

# ---- Order and limit


def sort_key(result: Result, text: str) -> tuple[str, bool]:
    """The column and direction that `--sort KEY[:asc|:desc]` means. Measures fall by default, and names rise."""
    name, direction = re.findall(r"(?is)^\s*(.*?)\s*(?:[: ]\s*(asc|desc))?\s*$", text)[0]
    keys = [key for key in result.public if key.lower() == name.lower()]
    shown = [key for key in result.layout.columns or result.public if result.column(key).title != "%"]
    keys = keys or [key for key in shown if name and result.column(key).title.lower() == name.lower()]
    keys = keys or [key for key in result.public if name and key.lower().startswith(name.lower())]
    keys = [key for key in keys if not key.endswith("_pct")] or keys  # a share sorts much as its measure does
    if len(keys) != 1:
        raise UsageError(f"--sort does not know '{name}'; choose from {', '.join(result.public)}")
    return keys[0], direction.lower() == "desc" if direction else result.column(keys[0]).unit not in ("id", "text")


def arranged(result: Result, ask: Selection) -> Result:
    """A result sorted and limited as asked. A sorted table is a plain list: headings and branches would repeat."""
    rows, layout = result.rows, result.layout
    if ask.sort is not None:
        key, descending = sort_key(result, ask.sort)
        result = result.completed() if result.late and result.late[0] == key else result
        value = pl.col(key).cast(pl.Float64, strict=False) if result.column(key).unit == "mixed" else pl.col(key)
        value = value.str.pad_start(20) if result.column(key) is COLUMNS["offset"] else value
        first = [pl.col("_total")] if "_total" in rows and "_total" not in result.public else []
        directions = [False] * len(first) + [descending]
        rows = result.rows.sort(*first, value, descending=directions, nulls_last=True, maintain_order=True)
        shown = [*(result.keys if layout.heading else ()), *layout.columns, key] if layout.columns else []
        layout = layout._replace(heading=None, branches=(), columns=list(dict.fromkeys(shown)))
    matched = len(rows) if result.matched is None else result.matched
    rows = rows if result.single else rows.head(ask.row_limit(layout))
    return result._replace(rows=rows, layout=layout, matched=matched).completed()


def left_out(result: Result) -> list[str]:
    if len(result.rows) == result.matched:
        return []
    shares = [key for key in result.layout.bar if key in ("device_pct", "idle_pct")]
    part = f", {human(result.rows[shares[0]].sum(), 'pct')} of the time" if shares else ""
    return [f"Showing {len(result.rows):,} of {result.matched:,} rows{part}; --limit sets how many."]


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
        if not text.isascii() or "\x7f" in text:
            text = re.sub(r"[^\x00-\x7e]+", lambda found: json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f"), text)
        yield text[:-1].replace("\n", ",\n")


def json_list(pieces: Iterable[str], before: str = "", after: str = "") -> str:
    """A list between two texts. It can run to hundreds of megabytes, so it is joined only once."""
    parts = [part for piece in pieces for part in (",\n", piece)]
    return "".join([before, "[\n", *parts[1:], "\n]", after] if parts else [before, "[]", after])


def mixed_columns(result: Result) -> list[str]:
    return [key for key in result.public if result.column(key).unit == "mixed"]


def render_json(result: Result) -> str:
    lines = json_lines(result.rows.select(result.public), mixed_columns(result))
    return json.dumps(json.loads(next(lines)), indent=2) if result.single else json_list(lines)


def row_keys(result: Result) -> pl.Series:
    """What identifies each row, as `query=3/operator=Join`. Rows that this leaves alike are numbered."""
    if not result.keys:
        return pl.Series("key", ["total"] if result.single else map(str, range(len(result.rows))), pl.String)
    parts = [pl.lit(f"{key}=") + pl.col(key).cast(pl.String).fill_null("") for key in result.keys]
    rows = result.rows.select(key=pl.concat_str(parts, separator="/"))
    repeat = pl.int_range(pl.len()).over("key")
    return rows.select(key=pl.when(repeat > 0).then(pl.format("{}#{}", "key", repeat + 1)).otherwise("key")).to_series()


def render_envelope(outcome: Result | CprError, command: str, reports: Sequence[str]) -> str:
    head = json.dumps({"schema": "v1", "command": command, "reports": reports})[:-1]
    if isinstance(outcome, CprError):
        return f'{head}, "error": {json.dumps({"message": str(outcome)})}, "notes": []}}'
    free = next(name for count in itertools.count(1) if (name := "key" + "_" * count) not in outcome.rows)
    rows = outcome.rows.select(outcome.public).rename({"key": free}, strict=False).insert_column(0, row_keys(outcome))
    data = f'"count": {len(rows)}, "total_matched": {outcome.matched}, "rows": '
    notes = f'"notes": {json.dumps(list(outcome.notes))}'
    return json_list(json_lines(rows, mixed_columns(outcome)), f'{head}, "data": {{{data}', f"}}, {notes}}}")


def csv_text(text: str) -> str:
    """Text that no spreadsheet runs as a formula, and no terminal as an escape."""
    guard = "'" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else ""
    return guard + "\n".join(map(printable, text.split("\n")))


def render_csv(result: Result) -> str:
    def cell(value: str, *, is_mixed: bool) -> str:
        loaded = json.loads(value) if is_mixed else value
        return csv_text(loaded) if isinstance(loaded, str) else value

    columns = []
    for column in result.rows.select(result.public):
        values = column.unique().drop_nulls().to_list() if column.dtype == pl.String else []
        is_mixed = result.column(column.name).unit == "mixed"
        changed = {value: safe for value in values if (safe := cell(value, is_mixed=is_mixed)) != value}
        columns.append((column.replace(changed) if changed else column).alias(csv_text(column.name)))
    return pl.DataFrame(columns).write_csv().removesuffix("\n")


def branch_label(key: str, value: object) -> str:
    """A key's value, for where no header says which key it is."""
    if value is None:
        return "(outside operators)" if key == "operator" else f"(no {key})"
    return printable(value) if isinstance(value, str) else f"{COLUMNS[key].title} {value}"


def render_folded(result: Result) -> str:
    stacks = result.rows.select(*result.keys, "device_time_ns").rows()
    frames = ([branch_label(*pair).replace(";", ",") for pair in zip(result.keys, row, strict=False)] for row in stacks)
    return "\n".join(f"{';'.join(names)} {row[-1]}" for names, row in zip(frames, stacks, strict=True))


def render_schema(command: str, keys: Sequence[str], *, open_ended: bool) -> str:
    """A JSON Schema that a command's list of rows fits, and each row too."""
    types = {"text": ["string"], "bool": ["boolean"], "mixed": ["number", "string"]}
    types |= {unit: ["integer"] for unit in WHOLE_UNITS}
    properties = {"key": {"type": "string", "description": "identifies the row; only in --format envelope"}} | {
        key: {"type": [*types.get(unit, ["number"]), "null"], "description": doc}
        for key, _, unit, doc in map(COLUMNS.__getitem__, keys)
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
        return text if self.unicode else text.encode("ascii", "backslashreplace").decode()

    def wrap(self, text: str, indent: int = 0) -> list[str]:
        return [" " * indent + line for line in wrapped(self.spell(text), self.width and max(self.width - indent, 20))]


SPLIT_STYLES = ("green", "cyan", "magenta", "magenta", "blue", "yellow", "dim")
VERDICT_STYLES = {"slower": "bold red", "faster": "bold green", "unclear": "yellow"}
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
    indent: int = 0


def cell_text(row: Row, column: Column, result: Result) -> str:
    value = row[column.key]
    if value is None and column.key in result.keys and column.key in ("operator", "call"):
        return f"(no {column.key})"
    return printable(human(json.loads(value) if value and column.unit == "mixed" else value, column.unit))


def plain_lines(result: Result, keys: Sequence[str]) -> tuple[list[Column], list[Line]]:
    columns = [result.column(key) for key in keys]

    def style(row: Row) -> str:
        return "bold" if row.get("_total") is True else VERDICT_STYLES.get(row.get("verdict") or "", "")

    rows = result.rows.to_dicts()
    return columns, [
        Line([cell_text(row, column, result) for column in columns], row, style(row), result.layout.indent)
        for row in rows
    ]


def tree_lines(result: Result) -> tuple[list[Column], list[Line]]:
    """The rows as leaves under the totals of their branches. Every top branch is shown, whatever the limit."""
    keys, lines = list(result.keys), []
    columns = [result.column(key) for key in result.public if key not in keys]
    levels = [*result.layout.branches, result.rows]
    children: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for depth, level in enumerate(levels):
        shown = level.join(result.rows, on=keys[: depth + 1], how="semi", nulls_equal=True, maintain_order="left")
        for row in (level if depth == 0 and len(level) <= 40 else shown).to_dicts():
            children[tuple(row[key] for key in keys[:depth])].append(row)

    def descend(path: tuple[Any, ...]) -> None:
        for row in children.get(path, ()):
            key = keys[len(path)]
            cells = [branch_label(key, row[key]), *(cell_text(row, column, result) for column in columns)]
            lines.append(Line(cells, row, "" if path else "bold", 2 * len(path)))
            descend((*path, row[key]))

    descend(())
    return [Column(keys[0], " > ".join(result.column(key).title for key in keys), "text", ""), *columns], lines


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


def split_glyphs(screen: Screen) -> str:
    return screen.glyphs("█▓pm▒░·", "#cpmso.")


def legend(screen: Screen) -> str:
    parts = zip(split_glyphs(screen), SPLIT_STYLES, SPLIT, strict=True)
    return "  ".join(f"{screen.paint(glyph, style)} {key.removesuffix('_ns')}" for glyph, style, key in parts)


def narrowed(widths: Sequence[int], floors: Sequence[int], panel: Sequence[int], room: int) -> list[int] | None:
    """Widths with which some columns fit, taken from the widest first and none below its floor."""
    for cap in range(room, 0, -1):
        trial = [min(width, max(cap, floor)) for width, floor in zip(widths, floors, strict=True)]
        if sum(trial[at] + GAP for at in panel) - GAP <= room:
            return trial
    return None


def fit_columns(result: Result, columns: Sequence[Column], lines: Sequence[Line], room: int | None) -> list[Panel]:
    """Fit a table to the room. Numbers keep their width.

    Text wraps first, between words if it can. If that is not enough, the table goes on in further panels, which
    repeat the leading keys.
    """
    cells = [
        {column.title, *(" " * line.indent * (at == 0) + line.cells[at] for line in lines)}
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

    spare = 12 if len(result.layout.bar) > 1 else 0  # a stacked bar says what no column does, so it keeps its place
    if whole := fit(everything, room - spare, room, 18):
        return [whole]
    leading = list(itertools.takewhile(lambda at: columns[at].key in result.keys, everything))[:2] or [0]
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
        indent = line.indent if at == 0 else 0
        parts = [" " * indent + part for part in wrapped(line.cells[at], max(width - indent, 4))]
        pads = [" " * (width - cell_width(part)) for part in parts]
        left = columns[at].unit in ("text", "bool")
        pieces.append([part + pad if left else pad + part for part, pad in zip(parts, pads, strict=True)])
    rows = itertools.zip_longest(*pieces)
    return [
        (" " * GAP).join(part or " " * width for part, width in zip(row, panel.values(), strict=True)) for row in rows
    ]


def bars_for(result: Result, lines: Sequence[Line], panel: Panel, screen: Screen) -> list[str]:
    """Each line's bar, if there is room. A share of the wall clock is drawn out of 100, and anything else to scale."""
    keys, used = result.layout.bar, sum(width + GAP for width in panel.values())
    width = min(20, screen.width - used) if screen.width else 20
    if not keys or width < 5 or not lines:
        return []
    whole = 100 if keys[0] in ("wall_pct", "busy_pct") else max(line.row[keys[0]] or 0 for line in lines)
    return ["" if line.row.get("_total") else bar_text(line.row, keys, whole, width, screen) for line in lines]


def panel_text(
    result: Result, columns: Sequence[Column], lines: Sequence[Line], panel: Panel, screen: Screen
) -> Iterator[str]:
    header = row_text(Line([column.title for column in columns], {}), columns, panel)
    bars, heading, keys = bars_for(result, lines, panel, screen), None, result.layout.bar
    if bars:
        title = "Split" if len(keys) > 1 else result.column(keys[0]).title.replace("%", "") or measure_name(keys[0])
        if cell_width(header[0]) + GAP + len(title) <= (screen.width or sys.maxsize):
            header[0] += " " * GAP + title
    yield from (screen.paint(text.rstrip(), "underline") for text in header if text.strip())
    for line, bar in itertools.zip_longest(lines, bars):
        if result.layout.heading and result.layout.heading(line.row) != heading:
            if heading is not None:
                yield ""
            heading = result.layout.heading(line.row)
            yield from (screen.paint(text, "bold cyan") for text in screen.wrap(printable(heading)))
        first, *rest = row_text(line, columns, panel)
        yield screen.paint(first, line.style) + " " * GAP + bar if bar else screen.paint(first.rstrip(), line.style)
        yield from (screen.paint(text.rstrip(), line.style) for text in rest)
        for detail in details(result, line.row) if len(columns) - 1 in panel else ():
            yield from (screen.paint(text, "dim") for text in screen.wrap(detail, 7))
    yield from ["", legend(screen)] if bars and len(result.layout.bar) > 1 else ()


def details(result: Result, row: Row) -> list[str]:
    text = row["_detail"] if "_detail" in row and "_detail" not in result.public else None
    return [printable(line) for line in text.split("\n")] if text else []


def as_list(result: Result) -> Result:
    """A single object as a list of names and values, which reads better than one wide row."""
    (row,) = result.rows.to_dicts()
    pairs = [(result.column(key).title, human(value, result.column(key).unit)) for key, value in row.items()]
    custom = [Column("name", "", "text", ""), Column("value", "", "id", "")]
    return Result(frame_of(pairs, ("name", "value")), ["name"], custom=custom, matched=len(pairs))


def render_table(result: Result, screen: Screen) -> str:
    if result.layout.verbatim is not None:
        return result.layout.verbatim
    if result.layout.chart:
        return render_gantt(result, screen)
    result = as_list(result) if result.single else result
    layout = result.layout
    columns, lines = tree_lines(result) if layout.branches else plain_lines(result, layout.columns or result.public)
    columns = [column._replace(title=screen.spell(printable(column.title))) for column in columns]
    lines = lines if screen.unicode else [line._replace(cells=list(map(screen.spell, line.cells))) for line in lines]
    *early, last = fit_columns(result, columns, lines, screen.width)
    barless = result._replace(layout=layout._replace(bar=()))
    text = [line for panel in early for line in (*panel_text(barless, columns, lines, panel, screen), "")]
    text += [*panel_text(result, columns, lines, last, screen), ""]
    for line in [*left_out(result), *layout.footer]:
        text += [printable(line)] if line.startswith(" ") else screen.wrap(printable(line))  # commands stay whole
    return "\n".join(text).rstrip("\n")


def markdown_text(text: str) -> str:
    return re.sub(
        r"[\\`*\[\]<|&$@#]|~(?=.*~)|(?<![^\W_])_|_(?![^\W_])|(?<!:):(?=[\w+-]+:(?!:))|(?<!-)>", r"\\\g<0>", text
    )


def render_markdown(result: Result) -> str:
    layout = result.layout
    if layout.verbatim is not None:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", layout.verbatim))])
        return f"{fence}sh\n{layout.verbatim}\n{fence}"
    keys = result.public
    columns, lines = plain_lines(
        result, ["_shown" if key == "value" and "_shown" in result.rows else key for key in keys]
    )
    titles = [measure_name(key) + " %" if result.column(key).title == "%" else result.column(key).title for key in keys]
    rules = ["---" if column.unit in ("text", "bool") else "---:" for column in columns]
    text = [f"| {' | '.join(map(markdown_text, map(printable, titles)))} |", f"| {' | '.join(rules)} |"]
    for line in lines:
        strong = "**" if line.style.startswith("bold") else ""
        text.append(f"| {' | '.join(strong + markdown_text(cell) + strong for cell in line.cells)} |")
    for line in lines if "message" not in keys and "source" not in keys else ():
        if found := details(result, line.row):
            text += ["", f"**{markdown_text(branch_label(keys[0], line.row[keys[0]]))}**", ""]
            text += [f"- {markdown_text(detail)}" for detail in found]
    for remark in [*left_out(result), *layout.footer]:
        text += ["", f"    {printable(remark.strip())}" if remark.startswith(" ") else markdown_text(printable(remark))]
    return "\n".join(text)


# ---- Pictures of a window

LANE_STYLES = ("yellow", "magenta", "blue", "green", "cyan")
LANE_COLOURS = ("#d98e04", "#9558b2", "#3273c4", "#4c9a2a", "#1a9aa0")
MOST_LANES = 60


class Lane(NamedTuple):
    name: str
    group: int
    busy: int
    quarters: list[int]  # how much of each step of the window the lane covers, rounded up


def lanes_of(result: Result, steps: int) -> tuple[list[Lane], list[str]]:
    """The lanes of a chart, the host's in order of appearance and then each GPU's; and lines on what is left out."""
    _, start, end = result.layout.chart or ("", 0, 0)
    step, keys, since = max(end - start, 1) / steps, ["_group", "lane"], pl.col("start_ns") - start
    edges = pl.int_range(steps + 1, eager=True) * step
    rows = result.rows.with_columns(start=since, end=since + pl.col("duration_ns"))
    found = grouped(rows, keys, size=pl.sum("duration_ns"), first=pl.min("start"), device=pl.first("device"))
    kept = found.sort(pl.col("_group") == 0, -pl.col("size"), maintain_order=True).head(MOST_LANES)
    spans, lanes = rows.join(kept, on=keys, how="semi").partition_by(keys, as_dict=True), []
    for group, name in kept.sort("device", "_group", "first", "lane").select(keys).rows():
        covered = Cover(spans[group, name].select("start", "end")).before(edges).diff().slice(1)
        quarters = (4 * covered / step).round(5).ceil().clip(0, 4).cast(pl.Int64).to_list()
        lanes.append(Lane(printable(name), group, round(covered.sum()), quarters))
    omitted = counted(len(found) - len(kept), "shorter lane is", "shorter lanes are")
    return lanes, left_out(result) + (
        [f"{omitted} left out; --format perfetto has all."] if len(found) > len(kept) else []
    )


def render_gantt(result: Result, screen: Screen) -> str:
    title, start, end = result.layout.chart or ("", 0, 0)
    longest = max((cell_width(screen.spell(printable(name))) for name in result.rows["lane"].unique()), default=0)
    label_width = min(longest, 24) if screen.width else longest
    steps = max(screen.width - label_width - 12, 10) if screen.width else 60
    shades, edge = screen.glyphs(" ░▒▓█", " .:+#"), screen.glyphs("│", "|")
    lanes, omitted = lanes_of(result, steps)
    text = [screen.paint(f"{title}: {human(end - start, 'ns')}", "bold")]
    for lane in lanes:
        strip = "".join(shades[part] for part in lane.quarters)
        first, *rest = wrapped(screen.spell(lane.name), label_width)
        label = first + " " * (label_width - cell_width(first))
        text += [
            f"{label} {edge}{screen.paint(strip, LANE_STYLES[lane.group])}{edge}{human(lane.busy, 'ns'):>9}",
            *rest,
        ]
    middle, last = human((end - start) // 2, "ns"), human(end - start, "ns")
    text.append(" " * (label_width + 1) + "0" + middle.center(steps).rstrip().ljust(steps + 1 - len(last)) + last)
    remarks = ["A darker cell is busy for more of its time. The figures are wall time.", *omitted]
    return "\n".join([*text, "", *(line for remark in remarks for line in screen.wrap(remark))])


def svg_text(x: float, y: float, text: str, anchor: str = "start", more: str = "") -> str:
    escaped = "".join(c if c.isascii() and c not in "<>&\"'" else f"&#{ord(c)};" for c in text)
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}"{more}>{escaped}</text>'


def render_svg(result: Result) -> str:
    (title, start, end), steps, pitch, top = result.layout.chart or ("", 0, 0), 720, 22, 44
    lanes, omitted = lanes_of(result, steps)
    left = 24 + 7 * max((cell_width(lane.name) for lane in lanes), default=0)
    width, bottom = left + steps + 84, top + pitch * len(lanes)
    shapes = [f'<rect width="{width}" height="{bottom + 48}" fill="white"/>']
    shapes.append(svg_text(12, 26, f"{title}: {human(end - start, 'ns')}", more=' font-weight="bold" font-size="15"'))
    for tick in range(5):
        x = left + steps * tick // 4
        shapes.append(f'<path d="M{x} {top - 4}V{bottom}" stroke="#ddd"/>')
        shapes.append(svg_text(x, bottom + 16, human((end - start) * tick // 4, "ns"), "middle"))
    for y, lane in zip(itertools.count(top, pitch), lanes):
        shapes += [
            svg_text(left - 10, y + 13, lane.name, "end"),
            svg_text(width - 12, y + 13, human(lane.busy, "ns"), "end"),
        ]
        x = left
        for shade, run in itertools.groupby(lane.quarters):
            length, fill = len(list(run)), f'fill="{LANE_COLOURS[lane.group]}" opacity="{shade / 4:g}"'
            if shade:
                shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="{pitch - 5}" {fill}/>')
            x += length
    shapes += [svg_text(12, bottom + 38, " ".join(omitted))]
    size = f'width="{width}" height="{bottom + 48}" viewBox="0 0 {width} {bottom + 48}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([opening, *shapes, "</svg>"])


def on_tracks(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each span the `pid` and `tid` of its thread or stream, and say whether it `nests` on that track."""
    on_gpu, end = pl.col("device").is_not_null(), pl.col("start_ns") + pl.col("duration_ns")
    stream, thread = pl.format("GPU {} stream {}", "device", "stream"), pl.format("thread {}", "thread")
    rows = rows.sort("start_ns", -end).with_columns(
        track=pl.coalesce(stream, thread), pid=pl.col("process").rank("dense")
    )
    rows = rows.with_columns(tid=pl.struct("pid", on_gpu, "track").rank("dense") + pl.col("pid").max())
    clashes = on_gpu & (pl.col("start_ns") < end.cum_max().shift().over("tid")).fill_null(False)
    return rows.with_columns(nests=pl.col("_nests") & ~clashes)


def render_perfetto(result: Result) -> str:
    """Chrome's Trace Event Format, in microseconds from the first span. Spans that may not nest are asynchronous."""

    def naming(ids: list[str], what: str, name: pl.Expr) -> pl.DataFrame:
        return rows.unique(ids).sort(ids).select(*ids, ph=pl.lit("M"), name=pl.lit(what), args=pl.struct(name=name))

    times = {"ts": (pl.col("start_ns") - pl.min("start_ns")) / 1000, "dur": pl.col("duration_ns") / 1000}
    rows = on_tracks(result.rows).with_columns(pl.col("name").fill_null("unknown"), **times, cat="lane")
    common, loose = ("name", "cat", "pid", "tid"), rows.filter(~pl.col("nests")).with_row_index("id")
    events = [
        naming(["pid"], "process_name", pl.format("process {}", "process")),
        naming(["pid", "tid"], "thread_name", pl.col("track")),
        rows.filter("nests").select(*common, "ts", "dur", ph=pl.lit("X")),
        loose.select(*common, "id", "ts", ph=pl.lit("b")),
        loose.select(*common, "id", ts=pl.col("ts") + pl.col("dur"), ph=pl.lit("e")),
    ]
    lines = itertools.chain.from_iterable(map(json_lines, events))
    return json_list(lines, '{"displayTimeUnit": "ns", "traceEvents": ', "}")


RENDERERS: dict[str, Callable[[Result], str]] = {
    "json": render_json,
    "csv": render_csv,
    "markdown": render_markdown,
    "folded": render_folded,
    "svg": render_svg,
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


def query_number(text: str) -> int:
    return int(typed(r"(?:q|query)?[ _-]?(?<!^-)(\d{1,18})", "9 or Q9", text)[1])


def iteration_number(text: str) -> int:
    return int(typed(r"(?:i|it|iter|iteration)?[ _-]?(?<!^-)(\d{1,18})", "1", text)[1])


def percentage(text: str) -> float:
    """`5%` and `5` are both five percent. A bare 0.05 could mean either of two things, so it is refused."""
    match = typed(r"(\d{1,6}(?:\.\d*)?|\.\d+)\s*(%?)", "5%", text)
    value = float(match[1])
    if 0 < value < 1 and not match[2]:
        raise argparse.ArgumentTypeError(f"'{text}' is ambiguous; write {value * 100:g}% or {value:g}%")
    return value / 100


def labels(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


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


def flag(text: str, metavar: str = "", parse: Callable[[str], Any] = str, **more: Any) -> Row:
    """How argparse should take a flag. One without a metavar is a switch."""
    return {"help": text} | ({"metavar": metavar, "type": parse} if metavar else {"action": "store_true"}) | more


FLAGS = {
    "--query": flag("only query N", "N", query_number),
    "--iteration": flag("only iteration M", "M", iteration_number),
    "--window": flag(
        "take the ranges that match as windows; groups named query and iteration number them, or else they count up",
        "REGEX",
        expression,
    ),
    "--domain": flag("NVTX domain of the operators (default: cudf_polars; `default` is the unnamed one)", "NAME"),
    "--kvikio-domain": flag("NVTX domain of kvikio (default: libkvikio)", "NAME"),
    "--exclude": flag("labels that are not operators, in place of ConvertIR,ExecuteIR", "A,B", labels),
    "--all-types": flag("take every label of the domain as an operator, as recorded"),
    "--detail": flag("add self time, time waiting for the GPU, kernel count and copy time"),
    "--warmup": flag("each query's first N iterations are not warm (default: 1)", "N", whole_number),
    "--operator": flag("only operators that match", "GLOB"),
    "--kernel": flag("only kernels whose short or demangled name matches", "GLOB"),
    "--pattern": flag("make dimensions of the named groups that match in demangled names", "REGEX", expression),
    "--full-names": flag("show demangled kernel names"),
    "--gaps": flag("list the gaps, longest first, with what the host was doing"),
    "--gate": flag("exit 3 if a query is slower, or else 4 if one cannot be judged or is missing from NEW"),
    "--threshold": flag("smallest change that counts (default: 5%%)", "PCT", percentage),
    "--drift": flag("variation between runs that their iterations cannot reveal (default: 1%%)", "PCT", percentage),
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
DOMAINS = "--window --domain --kvikio-domain"
SELECT = f"--query --iteration {DOMAINS}"
LAUNCHES = "--launch --kernel --nvtx-range --grid --block --domain"
CACHING = "--parquet-cache --use-cache"
EXPORTING = f"--no-export --force-export --export-type {CACHING} --ignore-memory-limit"
FORMATS = ("table", "json", "csv", "markdown", "envelope")
Options = TypeVar("Options", Rules, Selection, Storage)


# ---- Inputs


class Request:
    """A parsed command line, and the reports that it turns out to mean."""

    def __init__(self) -> None:
        self.options: Row = {}
        self.reports: list[Path] = []
        self.notes: list[Callable[[], Sequence[str]]] = []  # asked last, since reading a table can add to them

    def build(self, kind: type[Options]) -> Options:
        return kind(**{name: value for name, value in self.options.items() if name in kind._fields})

    def find(self, names: Sequence[str], *, ncu: bool = False) -> list[Path]:
        found = find_reports(names, ncu=ncu)
        if not names:
            self.notes.append(lambda: [f"Read {found[0]}, the only report in this folder."])
        self.reports += found
        return found

    def trace(self, names: Sequence[str]) -> Trace:
        return open_trace(self.find(names), self.build(Rules), self.build(Storage))

    def profile(self, names: Sequence[str]) -> Profile:
        found = self.find(names, ncu=True)
        if len(found) > 1:
            raise CprError(f"this reads one .ncu-rep, and there are {len(found)} ({listed(found)}); name one")
        profile = Profile(found[0].resolve(), self.build(Storage), self.build(Rules))
        self.notes.append(lambda: profile.notes)
        return profile


def one_run(request: Request) -> Trace:
    trace = request.trace(request.options["reports"])
    trace.check(request.build(Selection))
    request.notes.append(lambda: trace.notes)
    return trace


def two_runs(request: Request) -> tuple[Trace, Trace]:
    base, new = (request.trace([request.options[side]]) for side in ("base", "new"))
    for trace in (base, new):
        trace.check(Selection())
    return base, new


def one_profile(request: Request) -> Profile:
    return request.profile(request.options["reports"])


def two_profiles(request: Request) -> tuple[Profile, Profile]:
    return request.profile([request.options["base"]]), request.profile([request.options["new"]])


def run_and_command(request: Request) -> tuple[Trace, Callable[[Part], tuple[list[str], str | None]]]:
    return one_run(request), lambda part: profiled_command(part.capture.source, part.capture.storage)


def only_profiles(names: Sequence[str]) -> bool:
    """Whether the user means Nsight Compute reports, to a command that takes either kind."""
    paths = [Path(os.path.expanduser(name)) for name in names or ["."]]
    return all(
        not reports_in(path, ncu=False) and reports_in(path, ncu=True)
        if path.is_dir()
        else sniff(path) == "ncu" or (path.suffix in NCU_SUFFIXES and not sniff(path))
        for path in paths
    )


def run_or_profile(request: Request) -> Trace | Profile:
    return one_profile(request) if only_profiles(request.options["reports"]) else one_run(request)


def info_or_ncu_summary(source: Trace | Profile, ask: Selection) -> Result:
    return info_view(source, ask) if isinstance(source, Trace) else ncu_summary_view(source, ask)


def cleaned(request: Request) -> list[tuple[str, int]]:
    """Remove the caches of reports, also of ones that are gone."""
    names = request.options["reports"]
    for name in names or [None]:
        path = Path(os.path.expanduser(name or "."))
        if not path.exists() and beside(path, ".parquet").is_dir():
            request.reports.append(path)
        elif name and path.is_dir() and not sniff(path):
            request.reports += reports_in(path, ncu=False) + reports_in(path, ncu=True)
        else:
            request.find([name] if name else [], ncu=not name and only_profiles([]))
    return [removed for path in request.reports for removed in remove_cache(path.resolve())]


# ---- Commands


class Command(NamedTuple):
    name: str
    question: str
    view: Callable[[Any, Selection], Result]
    keys: Sequence[str]  # every key that a row can have, for `--help` and `schema`
    flags: str
    examples: Sequence[str]
    by: Sequence[str] = ()
    opens: Callable[[Request], Any] = one_run
    formats: Sequence[str] = ()
    open_ended: bool = False  # whether the user can make up more keys


def ncu_verb(
    name: str, question: str, view: Callable[..., Result], keys: Sequence[str], example: str, **more: Any
) -> Command:
    flags = f"{more.pop('flags', '')} {LAUNCHES}"
    return Command(f"ncu {name}", question, view, keys, flags, [example], opens=one_profile)._replace(**more)


RULE_PATTERN = r"'JitRunner_(?P<rule>\w+)::kernel_(?P<phase>\w+)'"
PLACE_KEYS = keys_of("offset sass file line source")
COMMANDS = [
    Command(
        "queries",
        "What does each query cost, and where did its wall time go?",
        queries_view,
        (*QUERY_KEYS, *ITERATION_KEYS),
        f"--warmup {SELECT} --exclude",
        ["report.nsys-rep", "report.nsys-rep --by iteration --query 3"],
        by=["iteration"],
    ),
    Command(
        "summary",
        "Which operator took the time?",
        summary_view,
        ("process", *SUMMARY_KEYS, *DETAIL_KEYS),
        f"--detail {SELECT} --exclude --all-types",
        ["report.nsys-rep", "report.nsys-rep --query 3 --iteration 1 --detail", "workers/ --by process"],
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
        (*KERNEL_DIMENSIONS, *KERNEL_KEYS),
        f"--operator --kernel --full-names --pattern {SELECT} --exclude",
        ["report.nsys-rep --by operator,call,kernel", "report.nsys-rep --format folded", f"--pattern {RULE_PATTERN}"],
        by=KERNEL_DIMENSIONS,
        formats=["folded"],
        open_ended=True,
    ),
    Command(
        "copies",
        "What moved between host and GPU?",
        copies_view,
        (*COPY_DIMENSIONS, *COPY_KEYS),
        f"{SELECT} --exclude",
        ["report.nsys-rep --by operator,direction"],
        by=COPY_DIMENSIONS,
    ),
    Command(
        "idle",
        "Was the GPU starved, and by what?",
        idle_view,
        (*GAP_KEYS, *IDLE_KEYS, *CHARGE_KEYS),
        f"--gaps {SELECT} --exclude",
        ["report.nsys-rep", "report.nsys-rep --by operator", "report.nsys-rep --gaps --query 3"],
        by=(*WINDOW, "device", "operator"),
    ),
    Command(
        "timeline",
        "What does one iteration look like?",
        timeline_view,
        TIMELINE_KEYS,
        f"--warmup {SELECT} --exclude",
        ["report.nsys-rep --query 3 --iteration 1", "report.nsys-rep --format svg > timeline.svg"],
        formats=["svg", "perfetto"],
    ),
    Command(
        "compare",
        "What changed between two runs?",
        compare_view,
        (*COMPARE_KEYS, "operator", "kernel", *MOVED_KEYS),
        f"--gate --threshold --drift --warmup --full-names --query {DOMAINS} --exclude",
        ["base.nsys-rep new.nsys-rep --by kernel --query 3", "base/ new/ --gate --format markdown"],
        by=("operator", "kernel"),
        opens=two_runs,
    ),
    Command(
        "sql",
        "Anything else, in Polars SQL.",
        sql_view,
        list(itertools.chain.from_iterable(PUBLIC_TABLES.values())),
        f"{SELECT} --exclude",
        ['"select kernel, count(*) from kernels group by kernel" report.nsys-rep'],
        open_ended=True,
    ),
    Command(
        "info",
        "What is in this report, and can I trust it?",
        info_or_ncu_summary,
        INFO_KEYS,
        SELECT,
        ["report.nsys-rep", "kernel.ncu-rep"],
        opens=run_or_profile,
    ),
    Command("clean", "Remove a report's cache.", clean_view, ("path", "bytes"), "", ["report.nsys-rep"], opens=cleaned),
    Command(
        "ncu command",
        "Print the ncu command that profiles an operator's costliest kernel.",
        ncu_command_view,
        ("operator", "kernel", "duration_ns", "command"),
        f"--operator --kernel {SELECT} --exclude",
        ["report.nsys-rep --operator Join"],
        opens=run_and_command,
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
        opens=two_profiles,
    ),
]

MANUAL = """\
times:
  host    the sum of an operator's NVTX ranges, on all threads
  wall    the length of their union, so that overlap counts once
  device  the time of the kernels launched while it was the innermost operator

examples:
  cpr queries report.nsys-rep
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

    lines = []
    if command.view is sql_view:
        lines += ["tables:", *entries(((name, " ".join(keys)) for name, keys in PUBLIC_TABLES.items()), 11), ""]
    lines += ["keys:", *entries(((key, COLUMNS[key].doc) for key in dict.fromkeys(command.keys)), 22), ""]
    return "\n".join([*lines, "examples:", *(f"  cpr {command.name} {example}" for example in command.examples)])


def add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    if command.view is sql_view:
        parser.add_argument("statement", metavar="QUERY", help="a SELECT over the tables below")
    if command.opens in (two_runs, two_profiles):
        parser.add_argument("base", metavar="BASE", help="the earlier report, or a folder with the reports of that run")
        parser.add_argument("new", metavar="NEW", help="the later one")
    else:
        kinds = "an .ncu-rep" if command.opens is one_profile else "reports, exports or a folder, read as one run"
        parser.add_argument(
            "reports", metavar="REPORT", nargs="*", default=[], help=f"{kinds} (default: the only one here)"
        )
    if command.by:
        parser.add_argument("--by", metavar="KEYS", type=dimensions, help=f"group by: {', '.join(command.by)}")
    for name in command.flags.split():
        parser.add_argument(name, **FLAGS[name], required=name == "--operator" and command.opens is run_and_command)
    output, formats = parser.add_argument_group("output"), (*FORMATS, *command.formats)
    output.add_argument("--format", metavar="FORMAT", type=choice, choices=formats, help=", ".join(formats))
    for name in ("--sort", "--limit"):
        output.add_argument(name, **FLAGS[name])
    storing: dict[object, str] = {one_profile: CACHING, two_profiles: CACHING, two_runs: EXPORTING, cleaned: ""}
    storage = parser.add_argument_group("export and cache")
    for name in storing.get(command.opens, f"--sqlite {EXPORTING}").split():
        storage.add_argument(name, **FLAGS[name])


def build_parser(words: Sequence[str]) -> Parser:
    """The parser. It holds only the command that the words name, if they name one, which keeps start-up short."""
    about = "Say which operator of a cudf-polars run took the time, why, and what changed."
    parser = Parser(prog="cpr", description=about, epilog=MANUAL)
    parser.add_argument("--version", action="version", version=f"cpr {__version__}")
    levels = {"": parser.add_subparsers(title="commands", metavar="COMMAND", required=True)}
    asked = [command for command in COMMANDS if command.name in (" ".join(words[:1]), " ".join(words[:2]))]
    for command in asked or COMMANDS:
        group, _, name = command.name.rpartition(" ")
        if group not in levels:
            about = "Why is this kernel slow? Reads Nsight Compute reports."
            verbs = levels[""].add_parser(group, help=about, description=about)
            levels[group] = verbs.add_subparsers(title="verbs", metavar="VERB", required=True)
        inputs = "BASE NEW" if "compare" in name else "QUERY [REPORT ...]" if name == "sql" else "[REPORT ...]"
        usage = f"cpr {command.name} {inputs} [options]"
        own = levels[group].add_parser(
            name, help=command.question, description=command.question, usage=usage, argument_default=argparse.SUPPRESS
        )
        own.set_defaults(command=command)
        if asked:
            own.epilog = glossary(command) if any(word.startswith(("-h", "--h")) for word in words) else None
            add_arguments(own, command)
    schema = levels[""].add_parser("schema", help="Print the JSON Schema of a command's rows.")
    schema.add_argument("described", metavar="COMMAND", nargs="+", help="such as `summary` or `ncu launches`")
    return parser


def check_command(words: Sequence[str]) -> None:
    """Say more of a wrong command than argparse's list of choices does."""
    group = "ncu " if words[0] == "ncu" else ""
    word = [*words, "-"][bool(group)]
    names = [command.name.removeprefix(group).split()[0] for command in COMMANDS if command.name.startswith(group)]
    if word.startswith("-") or word in names or words[0] == "schema":
        return
    import difflib

    close = difflib.get_close_matches(word.lower(), names, 1)
    guess = f"summary {word}" if os.path.exists(word) else close[0] if close else "--help"
    raise UsageError(f"there is no command '{group}{word}'; try `cpr {group}{guess}`")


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


def parse(words: Sequence[str]) -> Row:
    """The options that were given. Reports may stand before, between or after the flags."""
    check_command(words)
    parser = build_parser(words)
    found, extra = parser.parse_known_args(words)
    options = vars(found)
    if extra and ("reports" not in options or any(word.startswith("-") for word in extra)):
        name = options["command"].name if "command" in options else "schema"
        raise UsageError(f"`{name}` does not take {' '.join(extra)}; see `cpr {name} --help`")
    if "reports" in options:
        options["reports"] = [*options["reports"], *extra]
        sort_positionals(options)
        options["program"] = f"uv run {shlex.quote(sys.argv[0])}" if __name__ == "__main__" else "cpr"
        rules = [
            word for key in ("domain", "window", "sqlite") if key in options for word in (f"--{key}", options[key])
        ]
        options["again"] = shlex.join([*options["reports"], *rules])
    return options


def schema_of(words: Sequence[str]) -> str:
    name = " ".join(words).lower()
    for command in COMMANDS:
        if name in (command.name, command.name.replace(" ", "-"), command.name.replace(" ", ".")):
            keys = [] if command.view is sql_view else list(dict.fromkeys(command.keys))
            return render_schema(command.name, keys, open_ended=command.open_ended)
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


def answer(request: Request) -> int:
    command, ask = request.options["command"], request.build(Selection)
    result = arranged(command.view(command.opens(request), ask), ask)
    notes = [note for source in request.notes for note in source()]
    result = result._replace(notes=list(dict.fromkeys([*notes, *result.notes])))
    if ask.format == "envelope":
        text = render_envelope(result, command.name, list(map(str, request.reports)))
    else:
        text = render_table(result, screen_of(sys.stdout)) if ask.format == "table" else RENDERERS[ask.format](result)
    progress()
    with suppress(BrokenPipeError):  # the reader has seen enough, and a gate's status still holds
        write(sys.stdout, text)
    for note in result.notes:
        remark("note", note)
    return result.status


def fail(error: CprError, request: Request, words: Sequence[str]) -> int:
    progress()
    if re.search(r"--format[ =]envelope\b", " ".join(words), re.IGNORECASE):
        name = request.options["command"].name if "command" in request.options else words[0]
        reports = list(map(str, request.reports)) or request.options.get("reports", [])
        with suppress(OSError):
            write(sys.stdout, render_envelope(error, name, reports))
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
        progress()
        return 130
    except CprError as error:
        return fail(error, request, words)
    except MemoryError:
        return fail(CprError("out of memory; export a part with `nsys export --times START/END`"), request, words)
    except OSError as error:
        cause = f"{error.filename or 'a file'} cannot be read or written ({error.strerror or error})"
        return fail(CprError(f"{cause}; check its permissions and the disk space"), request, words)


# ---- Start-up
# A cached run is mostly start-up, so the program sheds what it can of that. Importing cpr does none of this.

POSTPONED = {  # imported at once by Polars or argparse, and used late or never. A name that is gone does no harm.
    "": "ast bz2 hashlib importlib.metadata linecache lzma subprocess tokenize traceback",
    "polars.": "catalog.unity convert sql",
    "polars.io.": "avro clipboard csv database delta external_reader.api iceberg ipc json lance ndjson spreadsheet",
    "polars.series.": "array binary categorical datetime list string struct",
}
ONLY_CALLED = r"(read|scan|delete|from|json)_\w+|\w+NameSpace|Catalog|SQLContext|sql"
REPLACING = threading.Lock()


def postpone(name: str) -> None:
    """Stand in for a module until something uses it.

    Taking one of the names in ONLY_CALLED, as a package does to pass it on, is no use of it until it is called.
    """

    def real(attribute: str) -> Any:
        with REPLACING:
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
        return getattr(importlib.import_module(name), attribute)

    def look_up(attribute: str) -> Any:
        if attribute == "__path__" and top == "polars":  # every `from` asks for it, and submodules are found by it
            return [os.path.join(sys.modules[top].__path__[0], *inner)]
        if top == "polars" and re.fullmatch(ONLY_CALLED, attribute):
            return lambda *arguments, **options: real(attribute)(*arguments, **options)
        return real(attribute)

    stand_in, (top, *inner) = ModuleType(name), name.split(".")
    vars(stand_in)["__getattr__"] = look_up
    if sys.modules.setdefault(name, stand_in) is stand_in and top == "importlib":
        setattr(importlib, inner[0], stand_in)


def run() -> NoReturn:
    """The program. It leaves without tidying up, which would only free memory."""
    gc.disable()  # the data is in columns, so collections find nothing; they only slow the imports
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread per core for algebra not done here
    os.environ.pop("POLARS_ENGINE_AFFINITY", None)  # users of cudf-polars set it to gpu, for their own queries
    for package, names in POSTPONED.items():
        for name in names.split():
            postpone(package + name)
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
