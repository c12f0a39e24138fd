"""What the recording cannot show is never presented as fact."""

import os
import resource
import shutil
import subprocess

import pytest
from builder import API, KERNEL, NVTX, Run, global_id
from synthetic import Simulation, host_bound


def stops_early():
    run = Run().window(1, 0, 0, 100).range("Join", 1, 99).kernel("k", 2, 90)
    return run.window(2, 0, 100, 200).range("Join", 101, 199)


def test_records_that_stop_early_are_no_idle_gpu(cpr):
    assert cpr.rows("query busy_ns idle_ns busy_pct", "idle", stops_early()) == [(1, 90, 10, 90), (2, None, None, None)]
    assert "unknown in Query 2" in cpr.notes and "stop at 94 ns" in cpr.notes
    assert cpr.rows("kernel_ns", "queries", stops_early()) == [(90,), (None,)]
    assert cpr.rows("kernel_count", "summary", stops_early(), "--detail")[::2] == [(1,), (None,)]
    for words in (["idle", "--gaps"], ["diagnose", "--by", "query"]):
        assert set(cpr.rows("query", *words, stops_early())) == {(1,)}
    assert "GPU is unknown" not in cpr("idle", stops_early(), "--query", 1).err


def test_device_time_is_unknown_after_the_records_stop(cpr):
    run = stops_early().range("Scan", 110, 120, thread=2)
    assert cpr.rows("query operator device_time_ns device_pct", "summary", run) == [
        (1, "Join", 90, 100),
        (1, "Total", 90, 100),
        (2, "Join", None, None),
        (2, "Scan", None, None),
        (2, "Total", None, None),
    ]
    assert cpr.by_operator("device_time_ns", run, "--total")["Join"] is None
    assert cpr.json("io", run, "--query", 2)["sum_scan_device_ns"] is None


def test_with_no_cuda_records_at_all_device_time_stays_0_with_a_note(cpr):
    run = Run().range("Scan", 0, 9)
    assert cpr.by_operator("device_time_ns", run) == {"Scan": 0}
    assert "no-cuda" in cpr.codes
    assert cpr.json("io", run)["sum_scan_device_ns"] == 0


def test_the_window_in_which_they_stop_is_doubted_too(cpr):
    assert cpr.rows("busy_ns", "idle", stops_early().range("Sort", 96, 99, thread=2)) == [(None,), (None,)]


def test_a_rank_that_only_ends_on_the_host_is_not_doubted_with_it(cpr):
    run = stops_early().range("Join", 101, 150, process=2).kernel("k", 102, 9, process=2)
    found = cpr.rows("process device_time_ns", "summary", run.range("Sort", 160, 190, process=2), "--by", "process")
    assert found[-5:] == [(1, None), (1, None), (2, 9), (2, 0), (2, 9)]


def test_a_later_call_shows_that_the_gpu_was_idle(cpr):
    assert cpr.rows("busy_ns", "idle", stops_early().call("cudaFree", 150, 151)) == [(90,), (0,)]


def test_kernels_that_were_not_recorded_have_not_vanished(cpr):
    whole = stops_early().kernel("k", 102, 90)
    assert cpr.rows("query status", "compare", whole, stops_early(), "--by", "kernel") == [(1, None)]


def test_a_rank_without_records(cpr):
    run = Run().window(1, 0, 0, 100).range("Join", 1, 99).kernel("k", 2, 9).range("Join", 1, 99, process=2)
    assert cpr.rows("device_time_ns", "summary", run, "--by", "process")[::2] == [(9,), (None,)]
    assert "process 2 has no cuda records" in cpr.notes.lower()
    rows = cpr.rows("cause at_least_ns", "diagnose", run)
    assert {least for _, least in rows} == {0} and "imbalance" not in dict(rows)


def recorded(run, start, end):
    return run.add("ANALYSIS_DETAILS", startTime=10**9 + start, duration=end - start)


def worker(first, past, process=2, windows=False):
    """A report of these iterations alone. Each lasts 100 ns, with a read and a kernel of 40 in a Join of 50."""
    run = recorded(Run(utc=100 * first), 100 * first, 100 * past).gpu(0, "H100", process, uuid=f"gpu{process % 2}")
    for iteration in range(first, past):
        at = 100 * (iteration - first)
        run.range("Join", at + 10, at + 60, process=process).kernel("k", at + 11, 40, process=process)
        run.read(at + 10, 7, process=process)
        if windows:
            run.window(1, iteration, at, at + 100, process=process)
    return run


def client():
    run = recorded(Run(utc=0), 0, 500)
    for iteration in range(5):
        run.window(1, iteration, 100 * iteration, 100 * iteration + 100)
    return run


@pytest.mark.parametrize(("first", "past"), [(0, 3), (2, 5)])
def test_time_outside_a_workers_report_is_unknown(cpr, tmp_path, first, past):
    for name, own in (("whole", worker(0, 5)), ("part", worker(first, past))):
        (tmp_path / name).mkdir()
        client().save(tmp_path / name / "client.sqlite")
        own.save(tmp_path / name / "worker.sqlite")
    assert cpr.rows("busy_ns", "idle", "part") == [(40 if first <= at < past else None,) for at in range(5)]
    assert "outside the recording of worker.sqlite" in cpr.notes and cpr.notes.count("note:") == 1
    assert set(cpr.rows("bytes_read", "queries", "part", "--by", "iteration")) == {(7,), (None,)}
    assert cpr.rows("cause at_most_ns", "diagnose", "part")[:2] == [("untraced", 50), ("host", 48)]
    for key in ("operator", "kernel", "cause"):
        assert set(cpr.rows("change_ns", "compare", "whole", "part", "--by", key)) == {(0,)}


def test_so_is_a_rank_whose_report_ends_early(cpr):
    ranks = worker(0, 3, windows=True), worker(0, 2, process=3, windows=True)
    assert cpr.rows("busy_ns", "idle", *ranks, "--iteration", 2) == [(40,), (None,)]


def test_reports_that_follow_each_other_leave_nothing_unknown(cpr):
    restarted = client(), worker(0, 3), worker(3, 5, process=4)
    one_each = worker(0, 2, windows=True), worker(3, 5, process=3, windows=True)
    for reports in (restarted, one_each):
        assert (None,) not in cpr.rows("busy_ns", "idle", *reports) and "unknown" not in cpr.notes


def test_launches_without_any_kernel(cpr):
    run = Run().call("cudaLaunchKernel_v7000", 0, 50)
    assert cpr.rows("idle_ns", "api", run) == [(None,)] and "gpu-unknown" in cpr.codes
    assert cpr.rows("idle_ns", "api", run.kernel("k", 60, 1)) == [(51,)] and cpr.notes == ""


def test_a_long_silence_at_the_end_is_noted(cpr):
    run = Run().window(0, 0, 0, 100).kernel("k", 0, 5).range("Join", 10, 30).range("Join", 30, 60)
    assert cpr("idle", run).err == "" and "CUDA records stop" in cpr("idle", run.range("Join", 60, 90)).err
    assert "CUDA records stop" in cpr("idle", Run().kernel("k", 0, 5).range("Join", 50, 100)).err


@pytest.mark.parametrize("others", [True, False])
def test_a_fallback_to_the_cpu(cpr, others):
    run = Run().window(1, 0, 0, 100).range("ConvertIR", 1, 3)
    if others:
        run.window(2, 0, 100, 200).range("ConvertIR", 101, 103).range("ExecuteIR", 104, 199)
    assert "Query 1 fell back to the CPU" in cpr("queries", run).err
    assert (1,) not in cpr.rows("query", "diagnose", run, "--by", "query")


def test_an_iteration_on_the_cpu_changes_no_operator(cpr):
    def run(on_cpu):
        run = Run()
        for at in range(0, 400, 100):
            run.window(1, at // 100, at, at + 90).range("ConvertIR", at, at + 5)
            if at != on_cpu:
                run.range("ExecuteIR", at + 5, at + 90).range("Join", at + 10, at + 70)
        return run

    words = "compare", run(None), run(200), "--by"
    assert cpr.rows("change_ns new_count verdict", *words, "operator") == [(0, 1, "~")]
    assert set(cpr.rows("change_ns", *words, "cause")) == {(0,)}


def test_a_page_gives_no_findings_for_a_query_that_they_leave_out(cpr):
    run = stops_early().window(0, 0, -100, 0).range("Scan", -99, -1).kernel("k", -98, 90)
    _top, *queries = cpr.text("html", run, "-o", "-").split("<details")
    assert ["<article" in section for section in queries] == [True, True, False]


def test_operators_without_any_executeir_are_no_fallback(cpr):
    assert "CPU" not in cpr("queries", Run().window(1, 0, 0, 100).range("ConvertIR", 1, 3).range("Scan", 4, 9)).err


def test_spills_of_unknown_size(cpr):
    run = Run().window(0, 0, 0, 100).spill(1, 9).window(0, 1, 100, 200).spill(101, 111, 70).window(0, 2, 200, 300)
    keys = "spill_ns spilled_bytes"
    assert cpr.rows(keys, "queries", run, "--by", "iteration") == [(8, None), (10, 70), (0, 0)]
    assert "Iteration 0 spilled without saying" in cpr.notes
    assert cpr.rows(keys, "queries", run.spill(105, 120, thread=2), "--iteration", 1) == [(19, 70)]
    assert "unsized-spills" in cpr.codes
    assert "spills 35 B in 10 ns" in cpr.text("queries", run)


def test_a_spill_across_two_windows_is_unknown_in_both(cpr):
    run = Run().window(0, 0, 0, 100).window(1, 0, 100, 200).spill(80, 190)
    assert cpr.rows("spill_ns spilled_bytes", "queries", run) == [(20, None), (90, None)]


def test_bytes_without_a_scan_have_no_rate(cpr):
    run = Run().window(1, 0, 0, 100).range("Scan", 0, 10).read(1, 50).window(2, 0, 100, 200).read(101, 900)
    assert cpr.json("io", run)["throughput_bytes_per_ns_union_wall"] is None and "scanless-reads" in cpr.codes
    assert cpr.rows("bytes_read bytes_per_s", "io", run, "--by", "transport") == [(950, None)]
    assert cpr.json("io", run, "--query", 1)["throughput_bytes_per_ns_union_wall"] == 5


@pytest.mark.parametrize("command", ["queries", "idle", "kernels", "copies", "api", "io", "diagnose", "info"])
def test_a_healthy_run_gets_no_note(cpr, command):
    with_client = Simulation(processes=2).suite(2, 3).range("collect_statistics", 1_000_100, 1_000_200, process=9)
    assert cpr(command, host_bound()).err == ""
    assert cpr(command, with_client).err == ""


@pytest.mark.parametrize("lost", [KERNEL, API, NVTX])
def test_a_half_copied_parquet_export(cpr, tmp_path, lost):
    run = Run().range("Join", 0, 9).kernel("k", 1, 2)
    for count in ("NVTX events collected: \t2.", "CUDA events collected: \t2."):
        run.add("DIAGNOSTIC_EVENT", severity=1, text=f"Number of {count}")
    folder = run.save_parquet(tmp_path / "r_pqtdir")
    assert "lacks tables" not in cpr("kernels", folder).err
    (folder / f"{lost}.parquet").unlink()
    assert "r_pqtdir lacks tables" in cpr("kernels", folder).err


def test_a_half_copied_export_beside_its_report_is_not_used(cpr, record):
    cpr.text("io", record(3), "--export-type", "parquetdir", "--no-parquet-cache")
    os.unlink(f"report_pqtdir/{NVTX}.parquet")
    assert cpr.json("io")["scan_count"] == 6 and "report_pqtdir holds only part" in cpr.notes


def test_what_a_folder_leaves_out_is_named(cpr, tmp_path):
    Run().range("Scan", 0, 9).save(tmp_path / "report.sqlite")
    (tmp_path / "worker.qdstrm").write_bytes(b"x" * 99)
    (tmp_path / "node2").mkdir()
    Run().range("Scan", 0, 9).save(tmp_path / "node2" / "report.sqlite")
    assert cpr.by_operator("count", ".") == {"Scan": 1} and "worker.qdstrm" in cpr.notes and "node2" in cpr.notes
    assert cpr.by_operator("count", "report.parquet", "report.sqlite") == {"Scan": 1}


def test_a_cache_made_from_the_export_serves_its_report(cpr, fixture, no_nsys, tmp_path):
    cpr.text("io", export := fixture("real/report.sqlite"))
    export.unlink()
    assert cpr.json("io", fixture("real/report.nsys-rep"))["scan_count"] == 6


def test_but_not_a_later_recording(cpr, fixture, record):
    cpr.text("io", fixture("real/report.sqlite"))
    assert cpr.json("io", record(2))["scan_count"] == 4


def test_many_reports_need_few_file_handles(script, tmp_path):
    first = Run().window(1, 0, 0, 100).range("Scan", 2, 50).kernel("k", 3, 9).save(tmp_path / "0.sqlite")
    for number in range(1, 12):
        shutil.copyfile(first, tmp_path / f"{number}.sqlite")
    for _ in range(2):
        few = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))  # noqa: E731
        assert subprocess.run([*script, "idle", ".", "--gaps"], preexec_fn=few, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("select", "shown"),
    [
        ("count(duration_ns)", "1"),
        ("duration_ns * 2 as time_ns", "3,000"),
        ("duration_ns, duration_ns * 2 as twice", "1.50 us  3,000"),
        ("cast(end_ns as date)", "1974-02-09"),
    ],
)
def test_a_computed_column_has_no_unit(cpr, select, shown):
    last = cpr.text("sql", f"select {select} from windows", Run().window(0, 0, 0, 1500)).splitlines()[-1]
    assert last.strip() == shown


@pytest.mark.parametrize("end", [10**8, 10**12])
def test_a_date_out_of_range_is_no_traceback(cpr, end):
    assert cpr("sql", "select cast(end_ns as date) from windows", Run().window(0, 0, 0, end)).status in (0, 1)


def test_the_warnings_of_nsys_that_bear_on_the_figures_are_passed_on_once(cpr):
    run = Run().window(1, 0, 0, 100).window(1, 1, 100, 200).range("Join", 100, 200).kernel("k", 110, 80)
    for process, severity, text in [
        (1, 2, "Not all CUDA events might have been collected."),
        (2, 2, "Not all CUDA events might have been collected."),
        (1, 3, "Buffer overflow: 12 events were dropped."),
        (1, 2, "CPU IP/backtrace sampling not supported, disabling."),
        (1, 1, "Number of lost events: 0."),  # only information
    ]:
        run.add("DIAGNOSTIC_EVENT", severity=severity, text=text, globalPid=global_id(process))
    assert cpr("diagnose", run).err == ""
    assert cpr("diagnose", run, "--detail").err.splitlines() == [
        'note: nsys warned "Not all CUDA events might have been collected", so some events may be missing.',
        'note: nsys warned "Buffer overflow: 12 events were dropped", so some events may be missing.',
    ]
