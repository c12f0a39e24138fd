"""idle: the busy time of each GPU, and the gaps in it."""

from builder import Run


def test_without_windows_the_capture_is_one(cpr):
    run = Run().kernel("k", 10, 5).add("ANALYSIS_DETAILS", startTime=10**9, duration=100)
    assert cpr.rows("query iteration duration_ns busy_ns", "idle", run) == [(None, None, 100, 5)]
    assert "no NVTX" in cpr("queries", run).err


def test_processes_that_each_see_device_0_are_on_their_physical_gpus(cpr):
    run = Run().window(0, 0, 0, 100).gpu(3, "A").gpu(5, "B", process=2).kernel("k", 0, 10).kernel("k", 0, 30, process=2)
    assert cpr.rows("device busy_ns busy_pct", "idle", run) == [(3, 10, 10.0), (5, 30, 30.0)]


def test_gaps_and_who_ended_them(cpr):
    run = Run().window(0, 0, 0, 100).range("Scan", 0, 30).range("Join", 30, 200).copy(5, 10, 1, start=10)
    run.kernel("probe", 40, 10, start=60).kernel("late", 99, 10, start=100)
    run.range("Elsewhere", 0, 100, process=2).kernel("other", 0, 100, start=0, process=2, device=1)
    assert cpr.rows("start_ns duration_ns open_ranges next_kernel operator", "idle", run, "--gaps") == [
        (20, 40, "Join, Scan", "probe", "Join"),
        (70, 30, "Join", "late", None),
        (0, 10, "Scan", "probe", "Scan"),
    ]
    assert cpr.rows("duration_ns", "idle", run, "--gaps", "--limit", 1, "--sort", "duration:asc") == [(10,)]
    assert cpr.rows("open_ranges", "idle", run, "--gaps", "--limit", 2, "--sort", "open") == [
        ("Join",),
        ("Join, Scan",),
    ]
    assert cpr.rows("operator idle_ns", "idle", run, "--by", "operator") == [("Join", 40), (None, 30), ("Scan", 10)]
