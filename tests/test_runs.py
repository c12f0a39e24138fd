"""Several reports as one run."""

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
    assert "share a pid" in cpr.notes and "renumbered" in cpr.notes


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
    assert "too low" in cpr.notes


def test_ranks_out_of_step_are_noted(cpr):
    assert "out of step" in cpr("idle", Run().window(0, 0, 0, 100).window(0, 0, 200, 290, process=2)).err
    assert "out of step" not in cpr("idle", Run().window(0, 0, 0, 100).window(0, 0, 5, 102, process=2)).err


def test_wall_time_is_a_union_across_reports(cpr):
    runs = Run(0).range("Scan", 0, 10).range("Scan", 50, 60), Run(0).range("Scan", 5, 30, process=2)
    assert cpr.by_operator("wall_time_ns", *runs) == {"Scan": 40}
    assert cpr.json("io", *runs)["scan_union_wall_ns"] == 40
