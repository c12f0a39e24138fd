"""Time cpr on synthetic runs, beside its peers and its floors: `uv run python tests/benchmark.py --help`."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from large import SHAPES

CPR = [sys.executable, str(Path(__file__).parent.parent / "cpr.py")]
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
COMMANDS = [
    *("summary", "io", "io --by file,size", "queries", "kernels", "kernels --format folded", "copies", "idle"),
    *("idle --gaps", "idle --by operator", "timeline", "timeline --format perfetto", "info"),
    *("api", "api --by operator,kind", "summary --detail", "diagnose"),
]
SQL = "select kernel, sum(duration_ns) from kernels group by kernel"
# The least that any reader must do: have SQLite visit, on one core, the columns that cpr needs of the two big tables.
BARE_SCAN = """
import sqlite3, sys
kernel = "start end deviceId streamId correlationId globalPid demangledName shortName mangledName"
for table, columns in (("KERNEL", kernel), ("RUNTIME", "start globalTid correlationId")):
    sums = ", ".join(f"total([{column}])" for column in columns.split())
    sqlite3.connect(sys.argv[1]).execute(f"SELECT {sums} FROM CUPTI_ACTIVITY_KIND_{table}").fetchall()
"""


def measure(command, runs=1):
    """The median time and the peak memory of a command."""
    times, peaks = [], []
    for _ in range(runs):
        began = time.perf_counter()
        child = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            return "failed"
        times.append(time.perf_counter() - began)
        peaks.append(usage.ru_maxrss / 1024)
    return f"{statistics.median(times):8.2f} s {max(peaks):7,.0f} MiB"


def show(name, figures):
    print(f"  {name:<36}{figures}", flush=True)


def generate(call, export):
    """In another process, since a child's peak memory starts from its parent's."""
    program = f"import pathlib, sys, large; export = pathlib.Path(sys.argv[1]); large.{call}"
    subprocess.run([sys.executable, "-c", program, export], cwd=Path(__file__).parent, check=True)


def peers(export, kernels, baseline):
    reason = "nsys is not on PATH" if not shutil.which("nsys") else kernels > 5_000_000 and "too slow at this size"
    for report in ("nvtx_kern_sum", "cuda_api_sum"):
        stats = ["nsys", "stats", "-q", "-r", report, "-f", "csv", export]
        show(f"nsys stats -r {report}", f"left out: {reason}" if reason else measure(stats))
    if baseline and kernels > 500_000:
        show("baseline", "left out: its time and memory grow quadratically")
    elif baseline:
        report = export.with_name("baseline.nsys-rep")
        report.touch()
        for name, command in (("first read", "summary"), ("cached", "summary"), ("io", "io")):
            show(
                f"baseline, {name}",
                measure([sys.executable, baseline, command, report, "--sqlite", export, "--no-export"]),
            )


def by_size(export, kernels, baseline):
    generate(f"big_run(export, {kernels})", export)
    print(f"{kernels:,} kernels, {export.stat().st_size / 2**20:,.0f} MiB of SQLite")
    show("bare imports", measure([sys.executable, "-c", "import polars, rich.table"], 5))
    show("bare SQLite scan", measure([sys.executable, "-c", BARE_SCAN, export]))
    runs = 3 if kernels < 5_000_000 else 1
    for command in ("api", "diagnose"):  # each after a first `summary`, and without what the other would have cached
        measure([*CPR, "clean", export])
        show("cpr summary, first read", measure([*CPR, "summary", export, "--no-use-cache"], runs))
        show(f"cpr {command}, first run", measure([*CPR, command, export]))
    measure([*CPR, "api", export])
    for command in COMMANDS:
        show(f"cpr {command}", measure([*CPR, *command.split(), export], runs))
    page = export.with_suffix(".html")
    show("cpr html", f"{measure([*CPR, 'html', export, '-o', page])}, a page of {page.stat().st_size / 2**20:.1f} MiB")
    if runs > 1:
        show("cpr idle --gaps --format json", measure([*CPR, "idle", "--gaps", "--format", "json", export]))
    show("cpr sql", measure([*CPR, "sql", SQL, export], runs))
    show("cpr compare", measure([*CPR, "compare", export, export], runs))
    peers(export, kernels, baseline)


def by_shape(export):
    print("Awkward shapes, at a tenth of the size and in full: first read, then the slowest command from the cache")
    for name, (_, size) in SHAPES.items():
        for part in (size // 10, size):
            generate(f"SHAPES[{name!r}][0](export, {part})", export)
            first = measure([*CPR, "summary", export, "--no-use-cache"])
            measure([*CPR, "diagnose", export])
            cached = max((measure([*CPR, *command.split(), export]), command) for command in COMMANDS)
            show(f"{part:,} {name}", f"{first} {cached[0]} ({cached[1]})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, nargs="*", default=[200_000, 2_000_000, 20_000_000], help="the sizes")
    parser.add_argument("--baseline", type=Path, help="a script with the original's interface, to time as well")
    parser.add_argument("--shapes", action="store_true", help="also time the awkward shapes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder, "run.sqlite")
        for kernels in options.kernels:
            by_size(export, kernels, options.baseline)
        generate("year_of_nights(export)", results := Path(folder, "results.jsonl"))
        print("365 runs of 22 queries")
        show("cpr trend", measure([*CPR, "trend", results], 3))
        if options.shapes:
            by_shape(export)


if __name__ == "__main__":
    main()
