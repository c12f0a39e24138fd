"""Hand-worked cases for each definition and correction of `summary`."""

import pytest
from builder import API, KERNEL, NVTX, Run, global_id

DEVICE = "device_time_ns"


def test_every_key_of_a_small_run(cpr):
    run = Run().window(0, 1, 0, 1000).range("ConvertIR", 0, 50).range("ExecuteIR", 50, 1000)
    run.range("Scan", 100, 300).range("Scan", 200, 400, thread=2).range("Join", 500, 600)
    run.kernel("a", 110, 30).kernel("b", 510, 90)
    keys = "query iteration operator count host_time_ns host_pct wall_time_ns wall_pct device_time_ns device_pct"
    assert list(cpr.json("summary", run)[0]) == keys.split()
    assert cpr.rows(keys, "summary", run) == [
        (0, 1, "Join", 1, 100, 20.0, 100, 20.0, 90, 75.0),
        (0, 1, "Scan", 2, 400, 80.0, 300, 60.0, 30, 25.0),
        (0, 1, "Total", 3, 500, 100.0, 500, 100.0, 120, 100.0),
    ]
    assert cpr.notes == ""


def test_without_windows_there_is_one_null_group(cpr):
    assert cpr.rows("query iteration operator", "summary", Run().range("Union", 1, 2)) == [
        (None, None, "Union"),
        (None, None, "Total"),
    ]


def test_without_operators_total_is_zero(cpr):
    assert cpr.rows("operator count host_pct", "summary", Run().range("ConvertIR", 1, 2)) == [("Total", 0, 0.0)]


def test_blank_and_empty_ranges_are_no_operators(cpr):
    run = Run().range("  ", 0, 9).range("Instant", 5, 5).range("Mark", 6, None, kind="mark").range(" Sort\n", 1, 3)
    assert cpr.by_operator("count", run) == {"Sort": 1}


@pytest.mark.parametrize("label", ["Query 12 - Iteration 3", " query  12-ITERATION 3 ", "QUERY12 -iteration3"])
def test_window_labels_in_any_case_and_spacing(cpr, label):
    assert cpr.rows("query iteration", "summary", Run().range(label, 0, 9).range("Scan", 1, 2))[0] == (12, 3)


def test_a_label_that_only_contains_a_window_is_an_operator(cpr):
    assert list(cpr.by_operator("count", Run().range("Query 1 - Iteration 2 setup", 0, 9))) == [
        "Query 1 - Iteration 2 setup"
    ]


def test_a_range_goes_to_the_window_that_it_overlaps_most_before_any_filter(cpr):
    run = Run().window(1, 0, 0, 100).window(2, 0, 100, 200).range("Early", 10, 20).range("Late", 90, 150)
    assert list(cpr.by_operator("count", run, "--query", 1)) == ["Early"]
    assert cpr.by_operator("host_time_ns", run, "--query", "Q2") == {"Late": 60}


def test_a_tie_goes_to_the_lower_query_then_iteration(cpr):
    run = Run().window(5, 0, 0, 100).window(4, 9, 100, 200).window(4, 8, 200, 300)
    run.range("A", 90, 110).range("B", 190, 210)
    assert cpr.rows("query iteration operator", "summary", run)[::2] == [(4, 8, "B"), (4, 9, "A")]


def test_ranges_outside_windows_are_left_out_with_a_note(cpr):
    assert cpr.by_operator("count", Run().window(0, 0, 10, 20).range("In", 11, 12).range("Out", 20, 30)) == {"In": 1}
    assert "1 operator range outside every" in cpr.notes


def test_a_launch_at_the_start_is_inside_and_at_the_end_outside(cpr):
    run = Run().range("Join", 10, 20).kernel("a", 9, 1).kernel("b", 10, 2).kernel("c", 19, 4).kernel("d", 20, 8)
    assert cpr.by_operator(DEVICE, run) == {"Join": 6}
    assert "9 ns (60.0%) of kernel time is outside every operator" in cpr.notes


def test_of_two_that_start_together_the_shorter_is_innermost(cpr):
    run = Run().range("Inner", 10, 50).range("Outer", 10, 90).kernel("a", 10, 5).kernel("b", 50, 7)
    assert cpr.by_operator(DEVICE, run) == {"Inner": 5, "Outer": 7}


def test_an_excluded_range_passes_its_kernels_to_its_parent(cpr):
    run = Run().range("ConvertIR", 0, 5).range("Join", 10, 90).range("Select", 20, 30).kernel("a", 25, 5)
    assert cpr.by_operator(DEVICE, run, "--exclude", " Select ,") == {"ConvertIR": 0, "Join": 5}


def test_kernels_stay_with_their_thread_and_process(cpr):
    run = Run().range("x", 0, 1, domain="libcudf", process=2)  # so the two number their domains differently
    run.range("A", 0, 99).range("B", 0, 99, thread=2).range("C", 0, 99, process=2)
    run.kernel("k", 5, 1).kernel("k", 5, 2, thread=2).kernel("k", 5, 4, process=2).kernel("k", 5, 8, thread=3)
    assert cpr.by_operator(DEVICE, run) == {"A": 1, "B": 2, "C": 4}


def test_driver_and_graph_launches_count(cpr):
    run = Run().range("Join", 0, 99).kernel("a", 5, 1, api="cuLaunchKernelEx").graph(10, 2)
    run.kernel("node", 20, 4, api="cudaGraphLaunch_v10000").kernel("node", "again", 8, start=200)
    assert cpr.rows(f"{DEVICE} kernel_count", "summary", run, "--detail")[0] == (15, 4)


def test_two_calls_with_one_id_count_once_from_the_earlier(cpr):
    run = Run().range("A", 0, 12).range("B", 12, 99).kernel("k", 13, 5).call("cudaLaunchKernel", 10, 20, again=True)
    assert cpr.by_operator(DEVICE, run) == {"A": 5, "B": 0}
    assert cpr.by_operator(DEVICE, run.call("cuLaunchKernel", 14, 15, again=True)) == {"A": 5, "B": 0}


def test_a_kernel_without_a_call_has_no_operator(cpr):
    run = Run().range("Join", 0, 99).kernel("a", None, 5, start=10).kernel("b", 20, 7, correlationId=None)
    run.add(API, start=3, end=4, globalTid=global_id(1, 1), correlationId=None)
    assert cpr.by_operator(DEVICE, run) == {"Join": 0}
    assert "12 ns of it with no launch call" in cpr.notes


def test_work_without_a_process_belongs_to_the_only_one(cpr):
    assert cpr.by_operator(DEVICE, Run().range("Join", 0, 99).kernel("a", 5, 7, globalPid=None)) == {"Join": 7}


def test_a_range_that_ends_on_another_thread_has_host_time_and_no_kernels(cpr):
    run = Run().range("Same", 0, 99, kind="start", endGlobalTid=global_id(1, 1))
    run.range("Crossed", 10, 50, kind="start", endGlobalTid=global_id(1, 2)).kernel("a", 20, 5)
    assert cpr.rows(f"operator host_time_ns self_time_ns {DEVICE}", "summary", run, "--detail")[:2] == [
        ("Crossed", 40, 40, 0),
        ("Same", 99, 99, 5),
    ]


def test_a_process_with_windows_uses_its_own_and_others_borrow(cpr):
    run = Run().window(0, 0, 0, 100).window(0, 1, 100, 200).window(0, 0, 0, 150, process=2)
    run.range("Own", 110, 120, process=2).range("Borrowed", 160, 170, process=3).range("Lost", 160, 170, process=2)
    assert cpr.rows("iteration operator", "summary", run) == [(0, "Own"), (0, "Total"), (1, "Borrowed"), (1, "Total")]


def test_file_labels_are_operators_only_with_all_types(cpr):
    run = Run().range("ConvertIR", 0, 1).range("SplitScan: /a [1/2]", 2, 9).range("Scan", 3, 8).kernel("k", 2, 5)
    assert cpr.by_operator(DEVICE, run) == {"Scan": 0}
    assert cpr.by_operator(DEVICE, run, "--all-types") == {"ConvertIR": 0, "Scan": 0, "SplitScan: /a [1/2]": 5}
    assert list(cpr.by_operator(DEVICE, run, "--all-types", "--exclude", "Scan")) == [
        "ConvertIR",
        "SplitScan: /a [1/2]",
    ]


def test_a_range_called_total_is_told_apart(cpr):
    assert cpr.rows("operator", "summary", Run().range("Total", 0, 5)) == [("Total (NVTX)",), ("Total",)]


def test_detail_splits_host_time(cpr):
    run = Run().range("Join", 0, 100).range("Select", 20, 50).sync(60, 90).sync(25, 30).sync(0, 99, thread=2)
    run.call("cuStreamSynchronize", 65, 85, again=True).copy(5, 7, 100).memset(6, 3).kernel("k", 21, 1)
    keys = "operator self_time_ns sync_time_ns kernel_count copy_time_ns"
    assert cpr.rows(keys, "summary", run, "--detail") == [
        ("Join", 70, 30, 0, 7),
        ("Select", 30, 5, 1, 0),
        ("Total", 100, 35, 1, 7),
    ]


def test_detail_without_cuda_is_unknown(cpr):
    assert cpr.rows("sync_time_ns kernel_count", "summary", Run().range("Join", 0, 9), "--detail")[0] == (None, None)
    assert "no-cuda" in cpr.codes


def test_by_process(cpr):
    run = Run().range("Scan", 0, 10, process=40).range("Scan", 0, 30, process=41)
    assert cpr.rows("process operator host_pct", "summary", run, "--by", "Process")[::2] == [
        (40, "Scan", 100.0),
        (41, "Scan", 100.0),
    ]


def test_the_unnamed_domain_and_inline_labels(cpr):
    run = Run(inline=True).range("step", 0, 9, domain="default").range("Scan", 0, 5).kernel("k", 1, 3)
    assert cpr.by_operator(DEVICE, run, "--domain", "default") == {"step": 3}


def test_window_patterns(cpr):
    run = Run()
    for process in (1, 2):
        run.range("q7 run", 20, 30, process=process).range("q7 run", 0, 10, process=process)
        run.range("Scan", 1, 2, process=process).range("Join", 21, 22, process=process)
    keys = "query iteration operator count"
    assert cpr.rows(keys, "summary", run, "--window", "run$")[::2] == [(0, 0, "Scan", 2), (0, 1, "Join", 2)]
    assert cpr.rows(keys, "summary", run, "--window", r"q(?<query>\d+)")[2] == (7, 1, "Join", 2)
    assert cpr.rows(keys, "summary", run, "--window", r"q(?P<iteration>\d+)")[0] == (0, 7, "Join", 2)
    assert "no range" in cpr.refuses("summary", run, "--window", "absent")
    assert "no number" in cpr.refuses("summary", run, "--window", "(?P<iteration>run)", status=2)


def test_a_window_pattern_is_sought_in_other_domains(cpr):
    run = Run().range("epoch", 0, 10, domain="default").range("Scan", 1, 2)
    assert cpr.rows("query iteration operator", "summary", run, "--window", "epoch")[0] == (0, 0, "Scan")


def test_a_null_end_closes_at_the_last_event_of_its_process(cpr):
    run = Run().range("Join", 10, None).kernel("k", 20, 50).range("Other", 0, 900, process=2)
    run.sync(0, 1, process=2)  # with no CUDA records there, device times would be unknown
    assert cpr.rows(f"host_time_ns {DEVICE}", "summary", run)[0] == (62, 50)
    assert "1 range was never closed" in cpr.notes


@pytest.mark.parametrize("shift", [0, 1_800_000_000_000_000_000])
def test_raw_clock_values_of_unclosed_ranges_are_repaired(cpr, shift):
    boot, run = 900_000, Run().add("META_DATA_EXPORT", name="EXPORT_CONFIG_TIME_SHIFT", value=str(shift))
    run.add("ANALYSIS_DETAILS", startTime=boot, duration=1000).range("Whole", 100, 200).kernel("k", 350, 3)
    run.range("Pushed", boot + 300, boot + 400).range("Started", 500, boot + 1000, kind="start", thread=2)
    for row in (*run.rows[NVTX], *run.rows[API], *run.rows[KERNEL], *run.rows["ANALYSIS_DETAILS"]):
        row.update({key: row[key] + shift for key in ("start", "end", "startTime") if row.get(key) is not None})
    assert cpr.rows(f"operator host_time_ns {DEVICE}", "summary", run)[:3] == [
        ("Pushed", 700, 3),
        ("Started", 500, 0),
        ("Whole", 100, 0),
    ]
    assert "2 ranges were never closed" in cpr.notes


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["two-processes"], [(1, "Join", 1), (1, "Scan", 2)]),
        (["ranks-out-of-step"], [(0, "Scan", 2), (1, "Scan", 2)]),
        (["aborted"], [(0, "Scan", 1), (1, "Scan", 1)]),
        (["started-late"], [(1, "Scan", 1)]),
        (["split-client", "split-worker"], [(0, "Scan", 1), (1, "Scan", 1)]),
    ],
)
def test_recorded_runs(cpr, fixture, names, expected):
    rows = cpr.rows("iteration operator count", "summary", *(fixture(f"recorded/{name}.sqlite") for name in names))
    assert [row for row in rows if row[1] != "Total"] == expected


def test_the_window_of_a_killed_client_lasts_while_its_workers_do(cpr):
    client, worker = Run(0).window(1, 0, 0, 100).window(1, 1, 200, None), Run(0).range("Scan", 210, 290, process=2)
    assert cpr.by_operator("count", client, worker, "--iteration", 1) == {"Scan": 1}


def test_a_forked_child_inherits_its_domains(cpr):
    run = (
        Run()
        .range("Join", 0, 9)
        .add(NVTX, start=1, end=5, eventType=59, text="Scan", globalTid=global_id(2), domainId=1)
    )
    assert cpr.by_operator("count", run) == {"Join": 1, "Scan": 1}


def test_replaced_windows_are_no_operators(cpr):
    run = Run().window(1, 0, 0, 100).range("ExecuteIR", 5, 95).range("Scan", 10, 20)
    assert cpr.by_operator("count", run, "--window", "ExecuteIR") == {"Scan": 1}


def test_percentages_are_the_plain_quotient(cpr):
    run = Run()
    for length in range(1, 40):
        run.range(f"Op{length:02}", 0, 11 * length)
    assert list(cpr.by_operator("host_pct", run).values()) == [11 * n / 8580 * 100.0 for n in range(1, 40)]


def test_the_table_says_why_a_totals_wall_time_is_more_than_its_rows(cpr):
    why = "A Total's wall time runs from the first operator to the last, so it includes the gaps between them."

    def run(join_start):
        return Run().window(1, 0, 0, 100).range("Scan", 0, 40).range("Join", join_start, 100)

    assert cpr.text("summary", run(60)).splitlines()[-1] == why
    assert why not in cpr.text("summary", run(60), "--detail")  # which shows no wall time
    assert why not in cpr.text("summary", run(60), "--format", "csv")


def test_it_is_said_once_and_no_overlap_in_another_iteration_cancels_it(cpr):
    run = Run().window(1, 0, 0, 100).range("Scan", 0, 100).range("Join", 0, 100, thread=2)
    for iteration in (1, 2):
        at = 100 * iteration
        run.window(1, iteration, at, at + 100).range("Scan", at, at + 40).range("Join", at + 50, at + 100)
    assert cpr.text("summary", run).count("A Total's wall time") == 1
