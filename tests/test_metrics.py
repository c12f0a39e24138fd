"""The distance from the hardware's limit: GPU metrics in `kernels --detail`, `copies --detail` and `diagnose`."""

import sqlite3

import pytest
from builder import METRICS, Run
from predictions import one_iteration

import cpr as product

READ = "DRAM Read Throughput"
WRITE = "DRAM Write Throughput"
ISSUE = "SM Issue"
TO_GPU = "PCIe RX Throughput"
FROM_GPU = "PCIe TX Throughput"
KEYS = "alone_pct dram_pct sm_issue_pct"
DOWNLOAD = (2, 2, 1)  # CUPTI's direction, source and target of a copy
FLAG = "--gpu-metrics-devices=all"


def sampled(run, start, end, read, write=0, issue=0, **where):
    """Add a sample of each of the kernels' metrics at every whole time of a stretch."""
    for name, value in ((READ, read), (WRITE, write), (ISSUE, issue)):
        run.metric(name, range(start, end), value, **where)
    return run


def by_kernel(cpr, *words):
    return {name: tuple(figures) for name, *figures in cpr.rows(f"kernel {KEYS}", "kernels", *words, "--detail")}


# ---- Kernels


def test_only_samples_taken_while_a_kernel_ran_alone_count(cpr):
    run = Run().kernel("a", 0, 40, start=10).kernel("b", 1, 80, start=40, stream=8)
    sampled(run, 0, 10, read=1)  # the GPU is idle
    sampled(run, 10, 40, read=60, write=20, issue=5)
    sampled(run, 40, 50, read=99, write=1, issue=99)  # both run
    sampled(run, 50, 85, read=10, issue=40)
    sampled(run, 85, 120, read=20, write=10, issue=60)
    assert by_kernel(cpr, run) == {"a": (75, 80, 5), "b": (87.5, 20, 50)}
    assert "metrics" not in cpr.notes


def test_under_ten_samples_is_null_and_launches_pool_theirs(cpr):
    run = Run().kernel("nine", 0, 9, start=0).kernel("ten", 1, 4, start=10).kernel("ten", 2, 6, start=20)
    run.kernel("never alone", 3, 30, start=30).kernel("over it", 4, 30, start=30, stream=8)
    sampled(run, 0, 20, read=50, issue=10)
    sampled(run, 20, 60, read=100, issue=20)
    assert by_kernel(cpr, run) == {
        "nine": (100, None, None),
        "ten": (100, 80, 16),
        "never alone": (0, None, None),
        "over it": (0, None, None),
    }


def test_each_operator_query_and_mean_has_its_own_figure(cpr, saved):
    run = Run()
    for iteration, read in enumerate([10, 40, 60]):
        at = 100 * iteration
        run.window(1, iteration, at, at + 100).range("Join", at, at + 50).range("Sort", at + 50, at + 100)
        run.kernel("k", at, 30, start=at).kernel("k", at + 50, 10, start=at + 50)
        sampled(run, at, at + 50, read)
        sampled(run, at + 50, at + 100, 90)
    report = saved(run)

    def figures(by, *flags):
        return cpr.rows(f"{by} dram_pct", "kernels", report, "--detail", "--by", by, *flags)

    assert figures("operator", "--mean") == [("Join", 50), ("Sort", 90)]
    assert figures("operator", "--iteration", 0) == [("Join", 10), ("Sort", 90)]
    assert figures("query", "--warm") == [(1, 60)]  # 60 samples of 50, and 20 of 90


def test_each_gpu_has_its_own_samples_and_its_own_ids(cpr):
    """Both processes call their GPU device 0."""
    run = Run().gpu(2, "A100").gpu(5, "A100", process=2).kernel("a", 0, 20, start=0)
    run.kernel("b", 0, 20, start=0, process=2).metric(ISSUE, [], 0, gpu=5)
    sampled(run, 0, 20, read=30, issue=1, gpu=2)
    sampled(run, 0, 20, read=70, issue=2, gpu=5)
    assert by_kernel(cpr, run) == {"a": (100, 30, 1), "b": (100, 70, 2)}


def test_each_report_has_its_own_clock_and_gpus(cpr):
    def rank(name, utc, read):
        run = Run(utc=utc).gpu(0, "A100", uuid=name).kernel(name, 0, 20, start=100)
        return sampled(run, 100, 120, read) if read else run

    rows = by_kernel(cpr, rank("a", 5000, 30), rank("b", 5015, 70), rank("unsampled", 5000, None))
    assert rows == {"a": (100, 30, 0), "b": (100, 70, 0), "unsampled": (100, None, None)}


def test_another_reports_kernel_on_the_same_gpu_is_company(cpr):
    one = sampled(Run(utc=0).gpu(0, "A100", uuid="same").kernel("a", 0, 40, start=0), 0, 20, read=30)
    other = Run(utc=20).gpu(0, "A100", uuid="same", process=2).kernel("b", 0, 20, start=0, process=2)
    assert by_kernel(cpr, sampled(one, 20, 40, read=90), other)["a"] == (50, 30, 0)


@pytest.mark.parametrize("spelling", ["DRAM {} Bandwidth [Throughput %]", "VRAM {} Throughput"])
def test_newer_names_are_read_and_look_alikes_are_not(cpr, spelling):
    run = Run().kernel("k", 0, 10, start=0).metric("DRAM Read Bandwidth [Bytes]", range(10), 10**9)
    run.metric(spelling.format("Read"), range(10), 40).metric(spelling.format("Write"), range(10), 5)
    run.metric("SM Issue [Throughput %]", range(10), 7).metric("SM Active", range(10), 99)
    assert by_kernel(cpr, run) == {"k": (100, 45, 7)}


def test_without_metrics_they_are_null_and_the_flag_is_named(cpr, saved):
    report = saved(Run().kernel("k", 0, 10).copy(20, 10, 64))
    assert by_kernel(cpr, report) == {"k": (100, None, None)}
    assert FLAG in cpr.notes
    assert cpr.rows("pcie_pct", "copies", report, "--detail") == [(None,)]
    assert FLAG in cpr.notes
    assert "root" in cpr.notes
    assert FLAG not in cpr("kernels", report).err


def test_a_parquet_export_has_the_same_figures(cpr, tmp_path):
    run = sampled(Run().kernel("k", 0, 40, start=0), 0, 40, read=60, write=20, issue=5)
    assert by_kernel(cpr, run.save_parquet(tmp_path / "r_pqtdir")) == {"k": (100, 80, 5)}


# ---- Copies


def test_a_copy_has_the_links_throughput_in_its_own_direction(cpr):
    run = Run().copy(0, 20, 900, start=0).copy(1, 20, 800, start=0, kinds=DOWNLOAD, stream=8)
    run.copy(2, 20, 700, start=0, kinds=(8, 2, 2), stream=9).copy(3, 9, 600, start=40, kinds=(1, 0, 2))
    run.metric(TO_GPU, range(20), 75).metric(TO_GPU, range(20, 60), 3).metric(FROM_GPU, range(60), 30)
    assert cpr.rows("direction memory pcie_pct", "copies", run, "--detail") == [
        ("HtoD", "pinned", 75),
        ("DtoH", "pinned", 30),
        ("DtoD", "device", None),
        ("HtoD", "pageable", None),  # it has 9 samples
    ]


def test_a_sample_counts_only_for_the_only_copy_in_its_direction(cpr):
    run = Run().copy(0, 40, 900, start=0).copy(1, 20, 800, start=20, stream=8)
    run.metric(TO_GPU, range(20), 40).metric(TO_GPU, range(20, 40), 75)
    assert cpr.rows("pcie_pct", "copies", run, "--detail") == [(40,)]


# ---- Metrics are read only when asked for


def test_only_the_commands_that_show_metrics_read_them_and_only_once(cpr, saved, monkeypatch):
    statements = []
    connect = sqlite3.connect

    def watched(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(statements.append)
        return database

    def reads_metrics(*words):
        statements.clear()
        cpr.text(*words, report)
        return any(METRICS in statement and "timestamp" in statement for statement in statements)

    report = saved(sampled(Run().range("Scan", 0, 50).kernel("k", 0, 40).copy(1, 5, 64), 0, 40, read=60))
    monkeypatch.setattr(product.sqlite3, "connect", watched)
    assert [command for command in ("summary", "io", "queries", "kernels", "copies") if reads_metrics(command)] == []
    assert reads_metrics("kernels", "--detail")
    assert not reads_metrics("kernels", "--detail", "--by", "stream")


# ---- Advice


def kernel_at(bandwidth):
    run = one_iteration(100).range("Join", 0, 100).kernel("probe", 0, 95).sync(1, 95)
    return sampled(run, 0, 95, read=bandwidth - 10, write=10) if bandwidth else run


def test_a_kernel_at_the_memorys_limit_is_not_sent_to_nsight_compute(cpr, saved):
    report = saved(kernel_at(70))
    assert cpr.rows("action", "diagnose", report)[0] == ("memory-bound",)
    assert "70% of the memory" in cpr.text("html", report, "-o", "-")

    below = saved(kernel_at(69), "below")
    assert cpr.rows("action", "diagnose", below)[0] == ("slow-kernel",)
    assert FLAG not in cpr.text("diagnose", below, "--detail")


def test_missing_metrics_are_asked_for_once_and_only_where_they_would_settle_the_first_finding(cpr):
    outcome = cpr("diagnose", kernel_at(None), "--detail")
    assert (outcome.out + outcome.err).count(FLAG) == 1
    assert "needs root" in outcome.out
    reading = one_iteration(100).range("Scan", 0, 80).kernel("k", 80, 20).sync(81, 100)
    assert FLAG not in cpr.text("diagnose", reading, "--detail")
    refused = kernel_at(None).add("DIAGNOSTIC_EVENT", severity=2, text="GPU Metrics: insufficient privilege")
    assert FLAG not in cpr.text("diagnose", refused, "--detail")


@pytest.mark.parametrize(("throughput", "action"), [(70, "link-limit"), (69, "overlap-copies")])
def test_a_full_link_is_the_limit(cpr, throughput, action):
    run = one_iteration(100).copy(0, 80, 1 << 30).kernel("k", 1, 20, start=80).sync(2, 100)
    assert cpr.json("diagnose", run.metric(TO_GPU, range(80), throughput))[0]["action"] == action
