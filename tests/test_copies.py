"""copies: what moved, and what is said where no transfer was recorded."""

from builder import Run


def test_copies(cpr):
    run = Run().copy(1, 10, 500, kinds=(1, 0, 2)).copy(2, 10, 300, kinds=(1, 0, 2)).copy(3, 0, 70, kinds=(2, 2, 1))
    run.copy(4, 5, 9, kinds=(8, 2, 2)).copy(5, 5, 1, kinds=(9, 0, 1)).memset(6, 5)
    assert cpr.rows("direction memory count bytes time_ns bytes_per_s", "copies", run) == [
        ("HtoD", "pageable", 2, 800, 20, 4e10),
        ("DtoH", "pinned", 1, 70, 0, None),
        ("DtoD", "device", 1, 9, 5, 1.8e9),
        ("HtoH", "pageable to pinned", 1, 1, 5, 2e8),
    ]


def copy_calls():
    """A kernel of 10 ns, and a copy call of 30 ns whose transfer was not recorded."""
    return Run().window(1, 0, 0, 100).range("Join", 0, 99).kernel("k", 1, 10).call("cudaMemcpy", 50, 80)


def test_copy_calls_without_any_transfer_are_named_and_leave_the_gpu_unknown(cpr):
    assert cpr.json("copies", copy_calls()) == []
    assert "gpu-unknown" in cpr.codes
    assert dict(cpr.rows("kind idle_ns", "api", copy_calls()))["copy"] is None
    assert "gpu-unknown" in cpr.codes
    assert cpr.rows("idle_ns", "idle", copy_calls()) == [(None,)]
    assert cpr.by_operator("device_time_ns", copy_calls()) == {"Join": 10}  # the kernels are known


def test_one_transfer_shows_that_copies_were_recorded(cpr):
    run = copy_calls().copy("again", 20, 8, start=55)
    assert dict(cpr.rows("kind idle_ns", "api", run))["copy"] == 10
    assert "gpu-unknown" not in cpr.codes


def test_a_copy_that_is_captured_into_a_graph_is_not_lost(cpr):
    assert cpr.rows("idle_ns", "idle", copy_calls().graph(85, 5)) == [(85,)]
