"""What `diagnose` says of a run: start-up, and the evidence behind each finding."""

import re
import shlex

import pytest
from builder import InMs, Run, Suite
from results_files import MS
from shell import words_of

import cpr as product

MIB = 1 << 20
TO_PAGEABLE = (2, 2, 0)  # CUPTI's direction, source and target of a copy


def by_cause(cpr, *words):
    """The row of each whole cause."""
    return {row["cause"]: row for row in cpr.json("diagnose", *words, "--by", "cause")}


def deeper(cpr, keys, row):
    """Some keys of the rows that a finding's command gives."""
    return cpr.rows(keys, *words_of(row["command"]))


def paragraph(text, title):
    """The one finding of `--detail` that has a title."""
    (found,) = [block for block in text.split("\n\n") if block.startswith(f"{title}: ")]
    return found


# ---- Start-up


def capture(took):
    """A run with no iterations, which nsys recorded for some time."""
    return Run().add("ANALYSIS_DETAILS", startTime=10**12, duration=took)


def test_start_up_is_set_apart_and_says_what_fills_it(cpr, saved):
    run = InMs().add("ANALYSIS_DETAILS", startTime=10**12, duration=1000 * MS)
    run.call("cudaFree", 0, 400).profiler_work(400, 600).os_call("munmap", 700, 950)
    export = saved(run.range("step", 600, 700).kernel("k", 600, 80).sync(601, 700))

    rows = by_cause(cpr, export)
    assert list(rows) == [
        "kernel",
        "untraced",
        "host",
        "launch",
        "startup",
    ]  # the cudaFree is no finding on allocations
    assert rows["startup"]["critical_ns"] == 900 * MS
    assert "`cudaFree`: 1 call, 400 ms" in rows["startup"]["evidence"]
    assert deeper(cpr, "function host_time_ns", rows["startup"])[0] == ("cudaFree", 400 * MS)

    text = cpr.text("diagnose", export, "--detail")
    assert "100 ms, besides 900 ms" in text
    assert "900 ms (90%)" in paragraph(text, "Start-up and shut-down")
    assert "80.0 ms (80%)" in paragraph(text, "Kernels")


def test_samples_name_start_up_and_a_call_that_reaches_out_of_it_is_split(cpr):
    run = capture(1000).call("cudaMalloc", 500, 950).range("step", 900, 1000)
    for at in range(0, 500, 10):
        run.sample(at, "import_find_and_load", module="python3")
    rows = by_cause(cpr, run)
    assert "`import_find_and_load (python3)`: 50 samples" in rows["startup"]["evidence"]
    assert rows["alloc"]["at_most_ns"] == 50


def test_time_around_iterations_is_no_start_up(cpr):
    run = capture(1000).call("cudaFree", 0, 400).window(1, 0, 500, 600).range("Join", 550, 600)
    assert cpr.rows("cause at_most_ns", "diagnose", run, "--sort", "cause") == [("host", 50), ("untraced", 50)]


# ---- One finding for each cause


def test_the_details_have_one_finding_for_a_cause_with_its_operators_and_query(cpr, tmp_path):
    run = Suite()
    run.iteration(1, took=30).range("Sort", 0, 1).kernel("sort", 0, 30, start=0)
    run.iteration(2, took=100).range("Join", 0, 1).kernel("probe", 0, 50, start=0).sync(1, 50)
    run.range("Filter", 50, 51).kernel("copy_if", 50, 20, start=50).sync(51, 70).range("Scan", 70, 100)
    export = run.save(tmp_path / "r.sqlite")

    text = cpr.text("diagnose", export, "--detail")
    kernels = paragraph(text, "Kernels")
    assert "50% in Join, 30% in Sort, 20% in Filter; most in query 2" in kernels
    assert "`probe`: 1 launch, 50 ns" in kernels
    assert "100% in Scan; all in query 2" in paragraph(text, "Reading data")
    assert "Launching" not in text  # it has under 5% of the path
    kernel_rows = [row for row in cpr.rows("cause operator", "diagnose", export) if "kernel" in row]
    assert kernel_rows == [("kernel", "Join"), ("kernel", "Sort"), ("kernel", "Filter")]


# ---- What fills host and untraced time


def test_cpu_samples_name_host_and_untraced_time_and_no_folder(cpr, tmp_path):
    run = Suite().iteration().range("Join", 0, 60).kernel("k", -1, 20, start=0).sync(0, 20)
    functions = ["spin"] * 20 + ["hash_rows"] * 30 + ["memcpy"] * 10 + ["gc_collect"] * 30 + ["0x7f00"] * 10
    for at, function in enumerate(functions):
        run.sample(at, function, module="/home/alice/secret-project/libwork.so")
    export = run.save(tmp_path / "r.sqlite")

    rows = by_cause(cpr, export)
    assert rows["host"]["evidence"] == "75% of it is `hash_rows (libwork.so)`: 30 samples"  # none is in the wait
    assert rows["untraced"]["evidence"] == "75% of it is `gc_collect (libwork.so)`: 30 samples"
    assert ("hash_rows", 30) in deeper(cpr, "function samples", rows["host"])

    for output_format in ("table", "json"):
        outcome = cpr("diagnose", export, "--format", output_format)
        assert "libwork.so" in outcome.out
        assert not re.search("alice|secret-project", outcome.out + outcome.err)


def test_samples_that_are_spread_over_one_librarys_functions_name_that_library(cpr):
    run = Suite().iteration().range("Join", 0, 100)
    for at in range(100):
        run.sample(at, f"function{at}", module="libarrow.so" if at < 60 else f"lib{at}.so")
    assert by_cause(cpr, run)["host"]["evidence"] == "60% of it is code in `libarrow.so`: 60 samples"


def test_os_calls_name_the_time_that_they_fill_but_sleeping_helpers_do_not(cpr):
    run = Suite().iteration().range("Join", 0, 60).sync(0, 1)
    run.os_call("pread", 10, 50).os_call("futex", 58, 90)
    run.os_call("poll", 0, 100, thread=5).os_call("write", 0, 60, thread=6)
    rows = by_cause(cpr, run)
    assert rows["host"]["evidence"] == "68% of it is the OS call `pread`: 1 call, 40 ns"
    assert rows["untraced"]["evidence"].startswith("73% of it is the OS call `futex`")
    assert ("pread", 40) in deeper(cpr, "function host_time_ns", rows["host"])


def test_the_profilers_own_time_is_named(cpr):
    untraced = by_cause(cpr, Suite().iteration().range("Join", 0, 40).profiler_work(40, 85))["untraced"]
    assert untraced["evidence"] == "75% of it is the profiler's own overhead"


def test_the_holder_of_the_gil_is_named(cpr):
    run = Suite().iteration().sync(0, 1, thread=3)
    run.range("MapFunction", 0, 50).range("Holding GIL", 0, 50, domain="GIL Trace")
    run.range("Select", 10, 60, thread=2).range("Waiting for GIL", 10, 60, domain="GIL Trace", thread=2)
    run.range("Holding GIL", 60, 100, domain="GIL Trace", thread=7)
    rows = by_cause(cpr, run)
    assert rows["gil"]["evidence"] == "80% of it is Python code in MapFunction, which holds the GIL"
    assert "thread 7" in rows["untraced"]["evidence"]


# ---- Waiting is not copying


def test_a_read_back_behind_a_long_kernel_is_waiting(cpr):
    run = Suite()
    run.iteration("behind").busy(0, 90).call("cudaMemcpyAsync", 0, 100).copy("again", 2, 4, kinds=TO_PAGEABLE, start=92)
    run.iteration("alone").call("cudaMemcpyAsync", 0, 100).copy("again", 2, 4, kinds=TO_PAGEABLE, start=92)
    run.iteration("upload").busy(0, 90).call("cudaMemcpyAsync", 0, 100).copy("again", 2, 4, start=92)
    rows = {(row["query"], row["cause"]): row for row in cpr.json("diagnose", run, "--by", "query,cause")}

    assert rows["behind", "kernel"]["at_least_ns"] == 90
    assert rows["behind", "copy"]["at_most_ns"] == 10
    assert rows["alone", "copy"]["at_least_ns"] == 100
    assert rows["upload", "kernel"]["at_least_ns"] == 0


# ---- Evidence does not seem to contradict its finding


def test_a_sum_that_is_longer_than_its_time_on_the_path_says_so(cpr):
    run = Suite().iteration().range("Scan", 50, 100)
    for thread in (1, 2, 3):
        run.call("cudaMalloc", 0, 50, thread=thread)
    rows = by_cause(cpr, run)
    assert rows["alloc"]["evidence"].endswith("3 calls, 150 ns in all")
    assert rows["scan"]["evidence"].endswith("1 range, 50 ns")


def two_queries():
    """Two queries with one event of each cause. Its warm mean is 20 ns in the first and 40 ns in the second."""
    run = Suite()
    for query, times in ((1, (90, 10, 30)), (2, (90, 40, 40))):
        for took in times:
            run.iteration(query, took=1000)
            run.range("Join", 0, took).call("cudaMalloc", 0, took)
            run.kernel("probe", 100, took).sync(101, 102 + took).copy(200, took, MIB).sync(201, 202 + took)
            run.migration(300, took, MIB, cause=2)
            run.range("SplitScan: /data/a.parquet", 400, 400 + took).range("Scan", 400, 400 + took).read(400, MIB)
            run.range("ParquetMetadata", 500, 500 + took).range("ConvertIR", 600, 600 + took)
            run.range("pack", 700, 700 + took, domain="rapidsmpf")
    return run


TIME_KEYS = {  # for each cause, the key of its command's result that has its time
    "alloc": "host_time_ns",
    "kernel": "device_time_ns",
    "copy": "time_ns",
    "migration": "time_ns",
    "scan": "scan_wall_ns",
    "metadata": "host_time_ns",
    "planning": "host_time_ns",
    "shuffle": "host_time_ns",
}


@pytest.mark.parametrize(
    ("flags", "time_ns"),
    [([], 20 + 40), (["--query", 1], 20), (["--iteration", 0], 90 + 90)],
    ids=["warm pass", "one query", "cold pass"],
)
def test_a_findings_command_shows_the_same_figures(cpr, flags, time_ns):
    rows = by_cause(cpr, two_queries(), *flags)
    for cause, key in TIME_KEYS.items():
        assert f" {time_ns} ns" in rows[cause]["evidence"], cause
        assert (time_ns,) in deeper(cpr, key, rows[cause]), cause


def test_the_parts_of_a_cold_pass_never_exceed_it(cpr, tmp_path):
    run = Suite()
    run.iteration("apart", took=154 * MS).call("cuModuleLoad", 0, 40 * MS).call("cudaMalloc", 40 * MS, 54 * MS)
    run.kernel("k", 54 * MS, 100 * MS - 2)
    run.iteration("overlapping", took=154 * MS).call("cuModuleLoad", 0, 61 * MS, thread=2)
    run.call("cuModuleLoad", 0, 54 * MS).kernel("k", 54 * MS, 100 * MS - 2)
    run.iteration("steady", took=100 * MS).busy(0, 100 * MS)
    for query in ("apart", "overlapping", "steady"):
        run.iteration(query, took=100 * MS).busy(0, 100 * MS)
    export = run.save(tmp_path / "r.sqlite")

    def cold_line(query):
        return "".join(
            re.findall(r"The cold first pass .*", cpr.text("diagnose", export, "--query", query, "--detail"))
        )

    apart = cold_line("apart")
    assert "54.0 ms longer" in apart
    assert "loading GPU code (+40.0 ms) and allocating GPU memory (+14.0 ms)" in apart
    overlapping = cold_line("overlapping")
    assert "54.0 ms longer" in overlapping
    assert "loading GPU code" in overlapping
    assert "61" not in overlapping
    assert cold_line("steady") == ""


def test_the_command_under_a_scan_has_rows_though_kvikio_was_not_recorded(cpr, runner):
    (scan,) = [row for row in cpr.json("diagnose", runner("base.sqlite"), "--by", "cause") if row["cause"] == "scan"]
    _program, *words = shlex.split(scan["command"])
    times = dict(cpr.rows("operator host_time_ns", *words))
    assert product.time_text(times["Scan"]) in scan["evidence"]


@pytest.mark.parametrize("command", ["diagnose --detail", "queries"])
def test_operators_outside_every_iteration_are_not_dropped_in_silence(cpr, fixture, command):
    cpr.text(*command.split(), fixture("recorded/started-late.sqlite"))
    assert "21 operator ranges outside every iteration" in cpr.notes
