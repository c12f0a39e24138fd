"""Time cpr on synthetic inputs, beside its peers and its floors.

Each part prints one Markdown table on stdout as soon as it is measured. Single measurements go to stderr.
"""

import argparse
import multiprocessing
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import large
from shapes import SHAPES
from timing import measure, measure_in_turns, print_table, progress, time_ratio, typical, with_ratio

CPR = Path(__file__).resolve().parent.parent / "cpr.py"
MIB = 2**20
CACHED_SUMMARY = "`summary`, cached"  # the title of the row that repeated questions are held against

# Above these numbers of kernels, a measurement takes too long.
REPEATED_FIRST_READ_LIMIT = 5_000_000
EVERY_GAP_LIMIT = 5_000_000
NSYS_LIMIT = 5_000_000
BASELINE_LIMIT = 500_000  # its time and memory grow quadratically

QUESTIONS = (
    "summary --detail",
    "diagnose",
    "diagnose --by cause,query",
    "whatif --operator Join --cause kernel --faster 2",
    "queries",
    "queries --by iteration",
    "kernels",
    "kernels --by query,operator,functor",
    "api",
    "api --by operator,kind",
    "api --by operator,function --warm",
    "io",
    "copies",
    "idle",
    "idle --by operator",
    "idle --gaps",
    "idle --gaps --sort start_ns",
    "timeline",
)
SQL = "select kernel, sum(duration_ns) from kernels group by kernel"
SHAPE_QUESTIONS = (
    "summary --detail",
    "queries",
    "kernels",
    "kernels --format folded",
    "api --by operator,kind",
    "io --by file,size",
    "idle --by operator",
    "idle --gaps",
    "timeline",
    "timeline --format perfetto",
    "info",
)

BARE_IMPORTS = [sys.executable, "-c", "import polars"]
# The least that any reader must do: have SQLite visit, on one core, the columns that cpr needs of the two big tables.
BARE_SCAN = """
import sqlite3, sys
needed = {
    "KERNEL": "start end deviceId streamId correlationId globalPid demangledName shortName mangledName",
    "RUNTIME": "start globalTid correlationId",
}
for table, columns in needed.items():
    sums = ", ".join(f"total([{column}])" for column in columns.split())
    sqlite3.connect(sys.argv[1]).execute(f"SELECT {sums} FROM CUPTI_ACTIVITY_KIND_{table}").fetchall()
"""


# ---- Commands and their inputs


def cpr(question, *arguments, script=CPR):
    """The command that asks cpr a question, such as "idle --gaps", with further arguments."""
    return [sys.executable, script, *shlex.split(question), *arguments]


def cache_of(export):
    return export.with_suffix(".parquet")


def drop_cache(export):
    shutil.rmtree(cache_of(export), ignore_errors=True)


def first_read(export, script=CPR):
    """The cost of `summary` with no cache. It leaves a cache that holds nothing else."""
    drop_cache(export)
    return measure(cpr("summary", export, script=script))


def generate(write, path, size):
    """Write an input in another process, since a measured child's peak memory starts from that of this one."""
    progress(f"writing {path.parent.name}")
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        pool.submit(write, path, size).result()


def load_into_page_cache(path):
    with path.open("rb") as file:
        while file.read(MIB):
            pass


class Bench:
    """What the parts share: the options, the inputs and the first reads."""

    def __init__(self, options, folder):
        self.options = options
        self.folder = folder
        self.first_reads = {}  # by the number of kernels

    def input(self, write, size, name="run.sqlite"):
        """The path of what a generator writes at a size. It is written only if the folder does not have it yet."""
        path = self.folder / f"{write.__name__.removeprefix('write_')}-{size}" / name
        finished = path.with_name("finished")
        if not finished.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            generate(write, path, size)
            finished.touch()
        load_into_page_cache(path)
        return path

    def suite(self, kernels):
        return self.input(large.write_suite, kernels)

    def scaled(self, size):
        """A size that `--kernels` does not set, after `--scale`."""
        return max(round(size * self.options.scale), 1)

    def first_read_runs(self, kernels):
        return self.options.runs if kernels <= REPEATED_FIRST_READ_LIMIT else 1

    def first_read_of_suite(self, kernels):
        """The typical cost of `first_read` on a suite. Only the first part that asks for it measures it."""
        if kernels not in self.first_reads:
            export = self.suite(kernels)
            self.first_reads[kernels] = typical([first_read(export) for _ in range(self.first_read_runs(kernels))])
        return self.first_reads[kernels]

    def repeated_cells(self, commands):
        """The typical cost of each named command after it has been run once, as cells by name.

        A cell also has the ratio to the command named `CACHED_SUMMARY`.
        """
        for command in commands.values():
            measure(command)
        return self.cells_in_turns(commands)

    def cells_in_turns(self, commands):
        """The cells of `repeated_cells`, for commands that have all been run once already."""
        costs = measure_in_turns(commands, self.options.runs, reference=CACHED_SUMMARY)
        return {title: with_ratio(cost, costs[CACHED_SUMMARY]) for title, cost in costs.items()}

    def print_by_kernels(self, corner, measure_cells):
        """Print a table with a column for each size of suite. `measure_cells` takes the bench and a size."""
        columns = {f"{kernels:,} kernels": measure_cells(self, kernels) for kernels in self.options.kernels}
        print_table(corner, columns)


# ---- A column of a table about the suite. Each function returns its cells, by row title.


def first_read_cells(bench, kernels):
    export = bench.suite(kernels)
    cells = {
        "Size of the export": f"{export.stat().st_size / MIB:,.0f} MiB",
        "Floor: SQLite scans the columns of `summary`, on one core": measure([sys.executable, "-c", BARE_SCAN, export]),
        "`summary`, first read": bench.first_read_of_suite(kernels),
    }
    # These all start from the cache that `summary` left, so that none gains from another.
    first_questions = {
        "Then the first `api`": "api",
        "Or the first `diagnose`, as one window": "diagnose --time all",
        "Or the first `diagnose`": "diagnose",
    }
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        summary_cache = shutil.copytree(cache_of(export), Path(folder, "cache"))
        for title, question in first_questions.items():
            drop_cache(export)
            shutil.copytree(summary_cache, cache_of(export))
            cells[title] = measure(cpr(question, export))
    cells["Then `whatif` for one operator"] = measure(cpr("whatif --operator Join --faster 2", export))
    cells["Then `whatif` for every cause"] = measure(cpr("whatif", export))
    return cells


def page_cells(bench, kernels):
    """The first `html` on the cache as it is now, in turns with `summary`'s first read."""
    export = bench.suite(kernels)
    page = export.with_suffix(".html")
    summary_costs = []
    html_costs = []
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        saved_cache = shutil.copytree(cache_of(export), Path(folder, "cache"))
        for _ in range(bench.first_read_runs(kernels)):
            summary_costs.append(first_read(export))
            shutil.copytree(saved_cache, cache_of(export), dirs_exist_ok=True)
            html_costs.append(measure(cpr("html", export, "-o", page)))
    html = typical(html_costs)
    return {
        "The first `html` after those": html,
        "Its time over `summary`'s first read": time_ratio(html, typical(summary_costs)),
        "Size of that page": "failed" if html.failed else f"{page.stat().st_size / MIB:.1f} MiB",
    }


def question_cells(bench, kernels):
    export = bench.suite(kernels)
    commands = {"Floor: `import polars`": BARE_IMPORTS, CACHED_SUMMARY: cpr("summary", export)}
    commands |= {f"`{question}`": cpr(question, export) for question in QUESTIONS}
    commands["`sql`"] = cpr("sql", SQL, export)
    commands["`compare`"] = cpr("compare", export, export)
    drop_cache(export)  # an earlier run may have left sums that `html` would gain from
    cells = bench.repeated_cells(commands) | page_cells(bench, kernels)
    if kernels <= EVERY_GAP_LIMIT:
        cells["`idle --gaps --format json`, which lists every gap"] = measure(cpr("idle --gaps --format json", export))
    return cells


def peer_cells(bench, kernels):
    export = bench.suite(kernels)
    summary_first = bench.first_read_of_suite(kernels)
    costs = {"cpr's `summary`, first read": summary_first}
    if not shutil.which("nsys"):
        progress("nsys is not on PATH, so it is left out")
    elif kernels <= NSYS_LIMIT:
        for report in ("nvtx_kern_sum", "cuda_api_sum"):
            costs[f"`nsys stats -r {report}`"] = measure(["nsys", "stats", "-q", "-r", report, "-f", "csv", export])
    if bench.options.baseline and kernels <= BASELINE_LIMIT:
        costs |= baseline_costs(bench.options.baseline, export)
    return {title: with_ratio(cost, summary_first) for title, cost in costs.items()}


def baseline_costs(script, export):
    """The costs of NVIDIA's script, by row title. It wants a report even when it is given an export."""
    with tempfile.TemporaryDirectory(dir=export.parent) as folder:
        report = Path(folder, "baseline.nsys-rep")  # its cache goes beside this
        report.touch()
        inputs = (report, "--sqlite", export, "--no-export")
        return {
            "NVIDIA's `summary`, first read": measure(cpr("summary", *inputs, script=script)),
            "NVIDIA's `summary`, cached": measure(cpr("summary", *inputs, script=script)),
            "NVIDIA's `io`": measure(cpr("io", *inputs, script=script)),
        }


def against_cells(bench, kernels):
    export = bench.suite(kernels)
    other_costs = []
    this_costs = []
    for _ in range(bench.first_read_runs(kernels)):
        other_costs.append(first_read(export, script=bench.options.against))
        this_costs.append(first_read(export))
    other = typical(other_costs)
    return {"The other `cpr.py`": other, "This one": with_ratio(typical(this_costs), other)}


# ---- The parts. Each prints one table, and its docstring is its help.


def first_part(bench):
    """The first read of the suite, and the first `api`, `diagnose` and `whatif`."""
    bench.print_by_kernels("First time", first_read_cells)


def questions_part(bench):
    """Each question about the suite when it is asked again, and then `html`."""
    bench.print_by_kernels("Asked again (times a cached `summary`)", question_cells)


def peers_part(bench):
    """`nsys stats` on the suite, and the script given as --baseline."""
    bench.print_by_kernels("Peer (times cpr's first read)", peer_cells)


def against_part(bench):
    """The first read of the suite, in turns with the script given as --against."""
    bench.print_by_kernels("`summary`, first read, in turns", against_cells)


def first_and_repeated_cells(bench, export, commands):
    """The cells of some named commands on one export: each one's first run after `summary`'s, and its later runs."""
    cells = {"`summary`, first read": first_read(export)}
    first_runs = {title: measure(command) for title, command in commands.items()}
    later_runs = bench.cells_in_turns({CACHED_SUMMARY: cpr("summary", export)} | commands)
    cells[CACHED_SUMMARY] = later_runs[CACHED_SUMMARY]
    for title in commands:
        cells[f"{title}, first"] = first_runs[title]
        cells[f"{title}, repeated"] = later_runs[title]
    return cells


def cpu_part(bench):
    """`cpu` on a suite with CPU samples and OS calls."""
    columns = {}
    for samples in map(bench.scaled, (20_000, 200_000)):
        export = bench.input(large.write_sampled_suite, samples)
        commands = {"`cpu`": cpr("cpu", export), "`cpu --os`": cpr("cpu --os", export)}
        columns[f"{samples:,} samples"] = first_and_repeated_cells(bench, export, commands)
    print_table("CPU samples (times a cached `summary`)", columns)


def metrics_part(bench):
    """`summary` and `kernels --detail` on a suite with GPU metrics, and on the same without."""
    exports = {"No metrics": bench.suite(large.METERED_KERNELS)}
    for rows in map(bench.scaled, (5_000_000, 50_000_000)):
        exports[f"{rows:,} rows"] = bench.input(large.write_metered_suite, rows)
    columns = {
        heading: first_and_repeated_cells(bench, export, {"`kernels --detail`": cpr("kernels --detail", export)})
        for heading, export in exports.items()
    }
    print_table("GPU metrics (times a cached `summary`)", columns)


def script_part(bench):
    """A script with many collects, ten of each kind."""
    columns = {}
    for collects in map(bench.scaled, (500, 5000)):
        export = bench.input(large.write_script, collects)
        commands = {f"`{name}`": cpr(name, export) for name in ("queries", "diagnose", "whatif", "html")}
        commands["`compare`"] = cpr("compare", export, export)
        columns[f"{collects:,} collects"] = first_and_repeated_cells(bench, export, commands)
    print_table("A script (times a cached `summary`)", columns)


def memory_part(bench):
    """`memory` with many windows and live allocations."""
    columns = {}
    for windows in map(bench.scaled, (200, 2000)):
        export = bench.input(large.write_leak, windows)
        heading = f"{windows:,} windows, {windows * large.ALLOCATIONS_PER_WINDOW:,} allocations"
        columns[heading] = first_and_repeated_cells(bench, export, {"`memory`": cpr("memory", export)})
    print_table("Live allocations (times a cached `summary`)", columns)


def plan_part(bench):
    """`plan` with many threads."""
    columns = {}
    for threads in map(bench.scaled, (51, 512)):
        export = bench.input(large.write_threaded_plan, threads)
        plan = cpr("plan", export, "--results", export.with_suffix(".jsonl"))
        columns[f"{threads:,} threads"] = first_and_repeated_cells(bench, export, {"`plan`": plan})
    print_table("Concurrent operators (times a cached `summary`)", columns)


def results_part(bench):
    """`trend` and `sweep` on long results files."""
    small_suite = bench.suite(bench.scaled(20_000))  # a cached `summary` takes as long at any size
    columns = {}
    for runs in map(bench.scaled, (365, 1000)):
        commands = {
            CACHED_SUMMARY: cpr("summary", small_suite),
            "`trend`": cpr("trend", bench.input(large.write_history, runs, "results.jsonl")),
            "`sweep`": cpr("sweep", bench.input(large.write_sweep, runs, "results.jsonl")),
        }
        columns[f"{runs:,} runs of {large.QUERIES} queries"] = bench.repeated_cells(commands)
    print_table("Results files (times a cached `summary`)", columns)


def slowest_question(export):
    """The cost and the words of the slowest of `SHAPE_QUESTIONS`, each asked once. One that fails is named instead."""
    costs = {question: measure(cpr(question, export)) for question in SHAPE_QUESTIONS}
    failures = [question for question, cost in costs.items() if cost.failed]
    if failures:
        return f"failed: `{failures[0]}`"
    slowest = max(costs, key=lambda question: costs[question].seconds)
    return f"{costs[slowest]}: `{slowest}`"


def shapes_part(bench):
    """Exports of awkward shapes."""
    columns = defaultdict(dict)
    for shape in SHAPES:
        size = bench.scaled(shape.size)
        title = shape.title.format(size)
        smaller_export = bench.input(shape.write, bench.scaled(shape.size // 10))
        export = bench.input(shape.write, size)
        columns["First read at a tenth of the size"][title] = first_read(smaller_export)
        columns["First read"][title] = first_read(export)
        columns["Then `diagnose`"][title] = measure(cpr("diagnose", export))
        columns["Slowest command after those"][title] = slowest_question(export)
    print_table("Awkward shape", columns)


# They run in this order, since `first` needs the cache as `summary`'s first read leaves it.
PARTS = {
    "first": first_part,
    "questions": questions_part,
    "peers": peers_part,
    "against": against_part,
    "cpu": cpu_part,
    "metrics": metrics_part,
    "script": script_part,
    "memory": memory_part,
    "plan": plan_part,
    "results": results_part,
    "shapes": shapes_part,
}


# ---- Command line


def parse_options():
    part_list = "\n".join(f"  {name:<11}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{part_list}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, metavar="PART", help="the tables to measure (default: all)"
    )
    parser.add_argument(
        "--kernels",
        type=int,
        nargs="+",
        default=[200_000, 2_000_000, 20_000_000],
        metavar="N",
        help="the sizes of the suite (default: 200,000, 2 million and 20 million)",
    )
    parser.add_argument("--scale", type=float, default=1, help="a factor on the size of every other input (default: 1)")
    parser.add_argument("--runs", type=int, default=3, help="how many runs give a median (default: 3)")
    parser.add_argument("--baseline", type=Path, metavar="SCRIPT", help="NVIDIA's cpr.py, to time as a peer")
    parser.add_argument("--against", type=Path, metavar="SCRIPT", help="another cpr.py, such as an older release")
    parser.add_argument("--folder", type=Path, help="keep the inputs here, and use those that an earlier run left")
    options = parser.parse_args()

    if options.runs < 1:
        parser.error("--runs must be at least 1")
    for script in (options.baseline, options.against):
        if script and not script.is_file():
            parser.error(f"{script} is not a file")
    if options.parts is None:
        options.parts = [name for name in PARTS if name != "against" or options.against]
    if "against" in options.parts and not options.against:
        parser.error("the part `against` needs --against SCRIPT")
    return options


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, options.folder or Path(scratch))
        # A small first read compiles the libraries to bytecode and loads them, so that no measured run pays for that.
        first_read(bench.suite(kernels=1))
        for name, part in PARTS.items():
            if name in options.parts:
                part(bench)


if __name__ == "__main__":
    main()
