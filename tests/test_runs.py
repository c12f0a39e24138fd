"""Several reports as one run."""

import pytest
from builder import Run


def worker(utc, took, uuid=""):
    return Run(utc).gpu(0, "H100", uuid=uuid).range(f"Op{took}", 10, 90).kernel(f"k{took}", 20, took).read(15, took)


def test_reports_align_by_utc_and_borrow_the_clients_windows(cpr):
    client = Run(10**18).window(0, 0, 0, 1000).window(0, 1, 1000, 2000)
    runs = worker(10**18 + 1000, 7), client, worker(10**18 + 100, 5)
    keys = "iteration operator kernel device_time_ns"
    assert cpr.rows(keys, "kernels", *runs, "--by", "iteration,operator,kernel") == [
        (1, "Op7", "k7", 7),
        (0, "Op5", "k5", 5),
    ]
    assert cpr.rows("operator start_ns", "sql", "select * from reads", *runs) == [("Op7", 1015), ("Op5", 115)]
    assert cpr.json("io", *runs, "--iteration", 1)["total_bytes"] == 7


def test_equal_pids_and_gpu_numbers_are_kept_apart(cpr):
    rows = cpr.rows("process device", "kernels", worker(0, 7), worker(0, 5), "--by", "process,device")
    assert rows == [(1, 0), (100_000_001, 1)]
    assert "shared-pid" in cpr.codes and "renumbered" in cpr.notes


def test_one_gpu_in_two_reports_is_one_gpu(cpr):
    assert cpr.rows("device busy_ns", "idle", worker(0, 7, "abc"), worker(0, 5, "abc")) == [(0, 7)]


def test_doubts_about_the_clock_are_noted(cpr):
    assert "No UTC start" in cpr("summary", worker(None, 7), worker(5, 5)).err
    assert "do not overlap" in cpr("summary", worker(0, 7), worker(10**9, 5)).err


def test_a_folder_counts_each_recording_once_and_ignores_other_files(cpr, fixture, tmp_path):
    report, export = fixture("real/report.nsys-rep"), fixture("real/report.sqlite")
    (tmp_path / "log.txt").write_text("hello")
    assert [cpr.json("io", *paths)["scan_count"] for paths in ([], [tmp_path], [export, report, tmp_path])] == [6, 6, 6]


def test_a_broken_report_in_a_folder_is_not_skipped(cpr, tmp_path):
    worker(0, 7).save(tmp_path / "a.sqlite")
    (tmp_path / "b.nsys-rep").touch()
    assert "b.nsys-rep is empty" in cpr.refuses("summary", tmp_path)


def test_a_window_pattern_keeps_to_the_domain_if_any_report_has_it_there(cpr):
    client = Run(0).range("Step", 0, 100)
    other = Run(0).range("StepPlan", 0, 5, domain="libcudf", process=2).range("Scan", 10, 20, process=2)
    assert cpr.by_operator("count", client, other, "--window", "Step") == {"Scan": 1}


def test_what_one_report_did_not_record_is_null_for_its_process(cpr):
    blind = Run(0).range("Scan", 0, 9, process=2)
    assert cpr.rows("process bytes_read", "io", worker(0, 7), blind, "--by", "process") == [(1, 7), (2, None)]
    assert cpr.rows("kernel_count", "summary", worker(0, 7), blind, "--by", "process", "--detail")[::2] == [
        (1,),
        (None,),
    ]
    assert "gpu-unknown" in cpr.codes


def test_ranks_out_of_step_are_noted(cpr):
    assert "out of step" in cpr("idle", Run().window(0, 0, 0, 100).window(0, 0, 200, 290, process=2)).err
    assert "out of step" not in cpr("idle", Run().window(0, 0, 0, 100).window(0, 0, 5, 102, process=2)).err


def test_wall_time_is_a_union_across_reports(cpr):
    runs = Run(0).range("Scan", 0, 10).range("Scan", 50, 60), Run(0).range("Scan", 5, 30, process=2)
    assert cpr.by_operator("wall_time_ns", *runs) == {"Scan": 40}
    assert cpr.json("io", *runs)["scan_union_wall_ns"] == 40


def rank(utc, n):
    """A report in which everything that points to another row, or to a time, differs with n."""
    run = Run(utc).gpu(0, "H100").window(0, 0, 0, 500)
    for extra in range(n):
        run.range(f"pad{extra}", 1, 2, domain="libcudf")
    run.range(f"SplitScan: /f{n} [1/1]", 9, 101).range("Scan", 10, 100).range("Skip", 11, 99).read(12, n)
    run.range(f"call{n}", 20, 90, domain="libcudf").kernel(f"k{n}", 30, n).copy(40, 5, n)
    run.range("rapidsmpf::Shuffler::spill::total_spilled", 50, None, domain="rapidsmpf", kind="mark", uint64Value=n)
    return run


@pytest.mark.parametrize(("flags", "operator"), [([], "Skip"), (["--exclude", "Skip"], "Scan")])
def test_every_table_is_shifted_into_the_run(cpr, tmp_path, flags, operator):
    words = [rank(0, 1).save(tmp_path / "a.sqlite"), rank(100, 2).save(tmp_path / "b.sqlite"), *flags]
    second = 100_000_001

    def table(name, keys, where="true"):
        return cpr.rows(keys, "sql", f"select * from {name} where {where} order by start_ns", *words)

    assert table("windows", "process start_ns end_ns") == [(1, 0, 500), (second, 100, 600)]
    assert table("ranges", "process file start_ns", "label = 'Scan'") == [(1, "/f1", 10), (second, "/f2", 110)]
    assert table("kernels", "process device operator call kernel launch_ns start_ns end_ns") == [
        (1, 0, operator, "call1", "k1", 30, 32, 33),
        (second, 1, operator, "call2", "k2", 130, 132, 134),
    ]
    assert table("copies", "device operator launch_ns start_ns") == [(0, operator, 40, 42), (1, operator, 140, 142)]
    assert table("reads", "operator file bytes start_ns") == [(operator, "/f1", 1, 12), (operator, "/f2", 2, 112)]
    assert cpr.rows("spilled_bytes", "queries", *words, "--by", "iteration") == [(3,)]
    assert cpr.rows("process scan_wall_ns", "io", *words[:2], "--by", "process,transport") == [(1, 90), (second, 90)]
