"""Which of rapidsmpf's ranges are spills, and how much they spilled."""

import pytest
from builder import Run

HEADROOM = "rapidsmpf::SpillManager::spill_to_make_headroom"
SIZE_MARK = "rapidsmpf::ReceivedChunks::spill::total_spilled"


def one_window():
    """A window of 100 ns. Its kernel shows that the GPU was recorded."""
    return Run().window(1, 0, 0, 100).kernel("k", 90, 5)


def headroom(run, start, end, label=HEADROOM):
    """Add rapidsmpf's check for room, on its own thread."""
    return run.range(label, start, end, domain="rapidsmpf", thread=2)


def size_mark(run, at, size):
    return run.range(SIZE_MARK, at, None, domain="rapidsmpf", kind="mark", uint64Value=size, thread=2)


def spills(cpr, run):
    return cpr.rows("spill_ns spilled_bytes", "queries", run, "--by", "iteration")


def causes(cpr, run):
    return dict(cpr.rows("cause at_most_ns", "diagnose", run, "--by", "cause"))


@pytest.mark.parametrize("label", [HEADROOM, f"std::size_t {HEADROOM}(int64_t)"])
def test_a_check_for_room_that_calls_cuda_is_a_spill_of_unknown_size(cpr, label):
    run = headroom(one_window(), 10, 40, label).call("cuMemAllocFromPoolAsync", 12, 30, thread=2)
    assert spills(cpr, run) == [(30, None)]
    found = causes(cpr, run)
    assert found["spill"] == 30
    assert found.keys().isdisjoint({"shuffle", "alloc"})


def test_a_check_for_room_that_holds_a_range_is_a_spill(cpr):
    run = headroom(one_window(), 10, 40).range("pack", 12, 20, domain="libcudf", thread=2)
    assert spills(cpr, run) == [(30, None)]


def test_the_kernels_of_a_spill_are_part_of_it(cpr):
    run = headroom(one_window(), 10, 40).kernel("copy_partitions", 30, 28, thread=2)  # it runs from 32 to 60
    found = causes(cpr, run)
    assert found["spill"] == 50
    assert found["kernel"] == 5


def test_a_spill_inside_a_check_for_room_counts_once(cpr):
    run = headroom(one_window(), 10, 40).spill(15, 35, 700, thread=2)
    assert spills(cpr, run) == [(30, 700)]


def test_polls_are_neither_spills_nor_shuffles(cpr):
    run = one_window()
    for start in range(0, 80, 10):
        headroom(run, start, start + 2)
    assert spills(cpr, run) == [(0, 0)]
    assert "spill" not in cpr.notes
    assert causes(cpr, run).keys().isdisjoint({"spill", "shuffle"})


@pytest.mark.parametrize(
    "call",
    [
        {"start": 12, "end": 14, "thread": 3},
        {"start": 12, "end": 14, "thread": 2, "process": 2},
        {"start": 8, "end": 10, "thread": 2},
        {"start": 40, "end": 42, "thread": 2},
    ],
    ids=["another thread", "another process", "just before", "just after"],
)
def test_a_call_elsewhere_does_not_make_a_poll_a_spill(cpr, call):
    assert spills(cpr, headroom(one_window(), 10, 40).call("cudaMemcpyAsync", **call)) == [(0, 0)]


def test_holding_the_gil_does_not_make_a_poll_a_spill(cpr):
    run = headroom(one_window(), 10, 40).range("Holding GIL", 12, 20, domain="GIL Trace", thread=2)
    assert spills(cpr, run) == [(0, 0)]


def test_a_poll_inside_a_shuffle_leaves_it_a_shuffle(cpr):
    run = one_window().range("rapidsmpf::Shuffler::insert", 10, 40, domain="rapidsmpf", thread=2)
    found = causes(cpr, headroom(run, 20, 22))
    assert found["shuffle"] == 30
    assert "spill" not in found


def test_a_mark_of_0_does_not_mean_that_nothing_spilled(cpr):
    run = headroom(one_window(), 10, 40).kernel("copy_partitions", 12, 5, thread=2)
    size_mark(run, 39, 0)
    assert spills(cpr, run) == [(30, None)]
    assert "spills 0 B" not in cpr.text("queries", run)


def test_marks_are_a_lower_bound_if_another_spill_has_none(cpr):
    run = one_window().spill(50, 60, 700, thread=2)
    headroom(run, 10, 40).call("cudaMemcpyAsync", 12, 14, thread=2)
    assert spills(cpr, run) == [(40, 700)]
    assert "gpu-unknown" in cpr.codes
