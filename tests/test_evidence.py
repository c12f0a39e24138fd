"""What `diagnose` says of a run: the lead on what limits it, start-up, and the evidence behind each finding."""

import re
import shlex

import pytest
from builder import Run, Suite
from results_files import MS
from shell import words_of

MIB = 1 << 20
TO_PAGEABLE = (2, 2, 0)  # CUPTI's direction, source and target of a copy


def by_cause(cpr, *words):
    """The row of each whole cause."""
    return {row["cause"]: row for row in cpr.json("diagnose", *words, "--by", "cause")}


def deeper(cpr, keys, row):
    """Some keys of the rows that a finding's command gives."""
    return cpr.rows(keys, *words_of(row["command"]))


def paragraph(text, title):
    """The one finding of a table that has a title."""
    without_header = re.sub(r"Cause +On the critical path\n", "", text)
    (found,) = [block for block in without_header.split("\n\n") if block.startswith(title)]
    return found


def lead(text):
    return text.split("\n\n")[0]


# ---- The lead


def test_the_lead_goes_by_the_share_in_which_kernels_run(cpr, tmp_path):
    run = Suite()
    for share in (100, 70, 69, 31, 29):
        run.iteration(query=share).busy(0, share).sync(0, 100)
    export = run.save(tmp_path / "r.sqlite")

    def lead_at(share):
        text = lead(cpr.text("diagnose", export, "--query", share))
        assert "takes 100 ns" in text
        assert f"Kernels run for {share}%" in text
        return text

    assert lead_at(100).endswith("the GPU is the limit.")
    assert "the GPU is the limit: fixing all else saves at most 30 ns" in lead_at(70)
    assert "both they and the gaps" in lead_at(69)
    assert "both they and the gaps" in lead_at(31)
    assert "elsewhere" in lead_at(29)


def test_a_small_share_of_kernels_is_not_rounded_to_none(cpr):
    run = Run().window(0, 0, 0, 1000).kernel("k", 0, 2).sync(1, 1000)
    assert "Kernels run for under 1% of that time" in lead(cpr.text("diagnose", run))


def test_kernels_that_run_at_once_count_once_and_only_on_the_busiest_gpu(cpr):
    run = Suite().iteration().sync(0, 100)
    run.busy(0, 40).busy(0, 40, stream=8).busy(50, 85, device=1)
    assert "40% of that time on the busiest GPU" in lead(cpr.text("diagnose", run))


def test_without_cuda_the_limit_is_not_known(cpr):
    text = lead(cpr.text("diagnose", Suite().iteration().range("Join", 0, 100)))
    assert "not fully known" in text
    assert "%" not in text


def test_gpu_work_of_an_unknown_kind_leaves_the_limit_unknown_too(cpr):
    run = Suite().iteration().kernel("k", 0, 10)
    run.add("CUPTI_ACTIVITY_KIND_NEW_ENGINE", start=20, end=95, deviceId=0, streamId=7, correlationId=9, globalPid=1)
    assert "not fully known" in lead(cpr.text("diagnose", run))


def test_no_finding_saves_more_than_the_lead_allows(cpr):
    run = Suite().iteration()
    for process, took in ((1, 90), (2, 10)):
        run.range("Join", 0, took, process=process).busy(0, took, process=process, device=process)
        run.sync(0, 100, process=process)
    text = cpr.text("diagnose", run)
    assert "up to 40 ns" in paragraph(text, "Uneven ranks")
    assert "all else saves at most 10 ns" not in text


# ---- Start-up


def capture(took):
    """A run with no iterations, which nsys recorded for some time."""
    return Run().add("ANALYSIS_DETAILS", startTime=10**12, duration=took)


def test_start_up_is_set_apart_and_says_what_fills_it(cpr, tmp_path):
    run = capture(1000).call("cudaFree", 0, 400).profiler_work(400, 600)
    run.range("step", 600, 700).kernel("k", 600, 80).sync(601, 700)
    run.os_call("munmap", 700, 950)
    export = run.save(tmp_path / "r.sqlite")

    rows = by_cause(cpr, export)
    assert rows.keys() == {"startup", "kernel", "launch", "untraced"}  # the cudaFree is no finding on allocations
    assert rows["startup"]["at_least_ns"] == 900
    assert rows["untraced"]["at_most_ns"] == 19
    assert deeper(cpr, "function host_time_ns", rows["startup"])[0] == ("cudaFree", 400)

    text = cpr.text("diagnose", export)
    assert re.search(r"Start-up and shut-down take 900 ns \(90(\.0)?%\)", lead(text))
    for phrase in ("400 ns in cudaFree", "250 ns in the OS call munmap", "200 ns of the profiler's"):
        assert phrase in lead(text)
    assert "Kernels run for 80%" in lead(text)
    assert "80 ns (80%)" in paragraph(text, "Kernels")
    assert text.count("Start-up") == 1


def test_samples_name_start_up_and_a_call_that_reaches_out_of_it_is_split(cpr):
    run = capture(1000).call("cudaMalloc", 500, 950).range("step", 900, 1000)
    for at in range(0, 500, 10):
        run.sample(at, "import_find_and_load", module="python3")
    rows = by_cause(cpr, run)
    assert "100% are in import_find_and_load (python3)" in rows["startup"]["evidence"]
    assert "400 ns in cudaMalloc" in rows["startup"]["evidence"]
    assert rows["alloc"]["at_most_ns"] == 50
    assert "50 ns, and 400 ns more in start-up" in rows["alloc"]["evidence"]


def test_time_around_iterations_is_no_start_up(cpr):
    run = capture(1000).call("cudaFree", 0, 400).window(1, 0, 500, 600).range("Join", 550, 600)
    assert cpr.rows("cause at_most_ns", "diagnose", run, "--sort", "cause") == [("host", 50), ("untraced", 50)]


# ---- One finding for each cause


def test_the_table_has_one_finding_for_a_cause_with_its_operators_and_query(cpr, tmp_path):
    run = Suite()
    run.iteration(1, took=30).range("Sort", 0, 1).kernel("sort", 0, 30, start=0)
    run.iteration(2, took=100).range("Join", 0, 1).kernel("probe", 0, 50, start=0).sync(1, 50)
    run.range("Filter", 50, 51).kernel("copy_if", 50, 20, start=50).sync(51, 70).range("Scan", 70, 100)
    export = run.save(tmp_path / "r.sqlite")

    text = cpr.text("diagnose", export)
    assert "each of the 2 queries once, takes 130 ns" in lead(text)
    kernels = paragraph(text, "Kernels")
    assert "50% in Join, 30% in Sort, 20% in Filter" in kernels
    assert "most in query 2 (70%)" in kernels
    assert "1 launch of probe: 50 ns" in kernels
    assert "In Scan; only in query 2" in paragraph(text, "Reading data")
    assert "Launching" not in text  # it has under 5% of the path
    assert "Showing 2 of 3" in text

    assert "Launching kernels" in cpr.text("diagnose", export, "--limit", 3)
    assert "Kernels in Join" in cpr.text("diagnose", export, "--by", "operator")
    kernel_rows = [row for row in cpr.rows("cause operator", "diagnose", export) if "kernel" in row]
    assert kernel_rows == [("kernel", "Join"), ("kernel", "Sort"), ("kernel", "Filter")]


# ---- What fills host and untraced time


def test_cpu_samples_name_host_and_untraced_time_and_no_folder(cpr, tmp_path):
    run = Suite().iteration().range("Join", 0, 60).busy(0, 20).sync(0, 20)
    functions = ["spin"] * 20 + ["hash_rows"] * 30 + ["memcpy"] * 10 + ["gc_collect"] * 30 + ["0x7f00"] * 10
    for at, function in enumerate(functions):
        run.sample(at, function, module="/home/alice/secret-project/libwork.so")
    export = run.save(tmp_path / "r.sqlite")

    rows = by_cause(cpr, export)
    assert "40 CPU samples" in rows["host"]["evidence"]  # those in the wait are not host code's
    assert "75% are in hash_rows (libwork.so) and 25% in memcpy" in rows["host"]["evidence"]
    assert "75% are in gc_collect (libwork.so)" in rows["untraced"]["evidence"]
    assert ("Join", "hash_rows", 30) in deeper(cpr, "operator function samples", rows["host"])

    for output_format in ("table", "json"):
        outcome = cpr("diagnose", export, "--format", output_format)
        assert "libwork.so" in outcome.out
        assert not re.search("alice|secret-project", outcome.out + outcome.err)


def test_os_calls_name_the_time_that_they_fill_but_sleeping_helpers_do_not(cpr):
    run = Suite().iteration().range("Join", 0, 60).sync(0, 1)
    run.os_call("pread", 10, 50).os_call("futex", 58, 90)
    run.os_call("poll", 0, 100, thread=5).os_call("write", 0, 60, thread=6)
    rows = by_cause(cpr, run)
    assert rows["host"]["evidence"] == "40 ns in the OS call pread"
    assert rows["untraced"]["evidence"] == "30 ns in the OS call futex"
    assert ("pread", 40) in deeper(cpr, "function host_time_ns", rows["host"])


def test_a_wait_and_the_profiler_name_untraced_time(cpr):
    run = Suite().iteration().busy(0, 40).sync(0, 70).profiler_work(70, 90)
    untraced = by_cause(cpr, run)["untraced"]
    assert untraced["at_most_ns"] == 60
    assert untraced["evidence"] == (
        "30 ns waiting in cudaStreamSynchronize with no recorded GPU work; 20 ns of the profiler's own overhead"
    )


def test_the_holder_of_the_gil_is_named(cpr):
    run = Suite().iteration().sync(0, 1, thread=3)
    run.range("MapFunction", 0, 50).range("Holding GIL", 0, 50, domain="GIL Trace")
    run.range("Select", 10, 60, thread=2).range("Waiting for GIL", 10, 60, domain="GIL Trace", thread=2)
    run.range("Holding GIL", 60, 100, domain="GIL Trace", thread=7)
    rows = by_cause(cpr, run)
    assert "1 wait: 50 ns" in rows["gil"]["evidence"]
    assert "80% of all waiting, the GIL is held by MapFunction" in rows["gil"]["evidence"]
    assert "50 ns in Python code" in rows["host"]["evidence"]
    assert "40 ns with the GIL held by thread 7" in rows["untraced"]["evidence"]
    assert ("Waiting for GIL", 50) in deeper(cpr, "operator host_time_ns", rows["gil"])


# ---- Waiting is not copying


def test_a_read_back_behind_a_long_kernel_is_waiting(cpr):
    run = Suite()
    run.iteration("behind").busy(0, 90).call("cudaMemcpyAsync", 0, 100).copy("again", 2, 4, kinds=TO_PAGEABLE, start=92)
    run.iteration("alone").call("cudaMemcpyAsync", 0, 100).copy("again", 2, 4, kinds=TO_PAGEABLE, start=92)
    run.iteration("upload").busy(0, 90).call("cudaMemcpyAsync", 0, 100).copy("again", 2, 4, start=92)
    rows = {(row["query"], row["cause"]): row for row in cpr.json("diagnose", run, "--by", "query,cause")}

    assert rows["behind", "kernel"]["at_least_ns"] == 90
    assert rows["behind", "copy"]["at_most_ns"] == 10
    assert "10 ns, and 90 ns more waiting for kernels" in rows["behind", "copy"]["evidence"]
    assert rows["alone", "copy"]["at_least_ns"] == 100
    assert rows["upload", "kernel"]["at_least_ns"] == 0


# ---- Evidence does not seem to contradict its finding


def test_the_longest_is_never_above_the_sum(cpr):
    run = Suite()
    for longest in (1, 97, 1, 1, 1):
        run.iteration(took=200).call("cudaMalloc", 0, 1).call("cudaMalloc", 1, 2).call("cudaMalloc", 2, 2 + longest)
    evidence = by_cause(cpr, run)["alloc"]["evidence"]
    assert "3 calls of cudaMalloc: 27 ns" in evidence
    assert all(int(longest) <= 27 for longest in re.findall(r"the longest (\d+) ns", evidence))


def test_a_sum_that_is_longer_than_its_finding_says_why(cpr):
    run = Suite().iteration().busy(0, 30).busy(0, 30, stream=8)
    for thread in (1, 2, 3):
        run.call("cudaMalloc", 30, 80, thread=thread)
    run.range("Scan", 0, 30, thread=4).range("Scan", 80, 100, thread=4).range("ConvertIR", 0, 80)
    rows = by_cause(cpr, run)
    assert rows["alloc"]["at_most_ns"] == 50
    assert "150 ns summed over 3 threads, the longest 50 ns" in rows["alloc"]["evidence"]
    assert rows["kernel"]["at_most_ns"] == 30
    assert "60 ns summed over streams" in rows["kernel"]["evidence"]
    assert rows["planning"]["at_most_ns"] == 30
    assert "80 ns including the work inside" in rows["planning"]["evidence"]
    assert "summed" not in rows["scan"]["evidence"]


def test_a_gain_that_kernels_cap_says_so(cpr):
    scan = by_cause(cpr, Suite().iteration().busy(0, 90).range("Scan", 0, 100))["scan"]
    assert scan["at_most_ns"] == 10
    assert "active for 100 ns, but the gain is capped" in scan["evidence"]


def two_queries():
    """Two queries with one event of each cause. Its warm mean is 20 ns in the first and 40 ns in the second."""
    run = Suite()
    for query, times in ((1, (90, 10, 30)), (2, (90, 40, 40))):
        for took in times:
            run.iteration(query, took=1000)
            run.range("Join", 0, took).call("cudaMalloc", 0, took)
            run.kernel("probe", 100, took).copy(200, took, MIB).migration(300, took, MIB, cause=2)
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
    run.busy(54 * MS, 154 * MS)
    run.iteration("overlapping", took=154 * MS).call("cuModuleLoad", 0, 61 * MS).busy(54 * MS, 154 * MS)
    run.iteration("steady", took=100 * MS).busy(0, 100 * MS)
    for query in ("apart", "overlapping", "steady"):
        run.iteration(query, took=100 * MS).busy(0, 100 * MS)
    export = run.save(tmp_path / "r.sqlite")

    def cold_line(query):
        return "".join(re.findall(r"The cold first pass .*", cpr.text("diagnose", export, "--query", query)))

    apart = cold_line("apart")
    assert "54.0 ms longer" in apart
    assert "Loading GPU code (+40.0 ms) and Allocating GPU memory (+14.0 ms)" in apart
    overlapping = cold_line("overlapping")
    assert "54.0 ms longer" in overlapping
    assert "Loading GPU code" in overlapping
    assert "61" not in overlapping
    assert cold_line("steady") == ""


def test_the_command_under_a_scan_has_rows_though_kvikio_was_not_recorded(cpr, runner):
    (scan,) = [row for row in cpr.json("diagnose", runner("base.sqlite"), "--by", "cause") if row["cause"] == "scan"]
    _program, *words = shlex.split(scan["command"])
    slowest, *_ = cpr.json(*words)
    assert slowest["file"] in scan["evidence"]


@pytest.mark.parametrize("command", ["diagnose", "queries"])
def test_operators_outside_every_iteration_are_not_dropped_in_silence(cpr, fixture, command):
    cpr.text(command, fixture("recorded/started-late.sqlite"))
    assert "21 operator ranges outside every iteration" in cpr.notes
