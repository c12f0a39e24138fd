"""What waits for what. Each case is worked by hand, in ms: its critical path, and its time with some work faster."""

import pytest
from builder import SYNCHRONIZATION
from predictions import after, chain, one_iteration
from sample_engine import streaming

import cpr as product

SMS = 100
CUDA_STREAMS = "TARGET_INFO_CUDA_STREAM"
BLOCKING, NON_BLOCKING, LEGACY = 1, 2, 3  # that table's flags
TO_PAGEABLE = (2, 2, 0)  # CUPTI's direction, source and target of a copy


# ---- A thread's own order


def test_a_threads_work_follows_its_earlier_work_and_gaps_keep_their_length(cpr, saved):
    report = saved(one_iteration(100).range("Scan", 5, 45).range("Join", 55, 95).range("Filter", 60, 70))
    assert chain(cpr, report) == [
        ("untraced", 5),
        ("Scan", 40),
        ("untraced", 10),
        ("Join", 5),
        ("Filter", 10),
        ("Join", 25),
        ("untraced", 5),
    ]
    assert after(cpr, report, "--operator", "Scan") == 80
    assert after(cpr, report, "--operator", "Join") == 85  # the Filter inside it is not its work
    assert after(cpr, report, "--cause", "untraced") == 90


def test_with_no_os_calls_a_pause_that_ends_with_another_threads_copy_is_a_wait_for_it(cpr, saved):
    def scan(copy_ends):
        run = one_iteration(100).range("Scan", 0, 100).call("cuMemcpyHtoDAsync_v2", 1, copy_ends, thread=2)
        run.copy(0, 0.5, 1, thread=2, stream=8)
        return saved(run.call("cudaMallocAsync", 0, 1).kernel("decode", 60.01, 39.99).sync(61, 100))

    assert after(cpr, scan(60), "--cause", "copy") == pytest.approx(70, abs=1)
    assert after(cpr, scan(40), "--cause", "copy") == 100


def test_the_time_until_an_awaited_thread_is_first_seen_keeps_its_length(cpr, saved):
    run = one_iteration(100).range("Scan", 0, 100).call("cuMemcpyHtoDAsync_v2", 30, 60, thread=2)
    run.copy(0, 0.5, 1, stream=8).call("cudaMallocAsync", 0, 1).kernel("decode", 60.01, 39.99).sync(61, 100)
    assert after(cpr, saved(run), "--cause", "copy") == pytest.approx(85, abs=1)


# ---- A kernel or a copy


def test_a_kernel_waits_for_its_launch_and_for_the_kernel_before_it_on_its_stream(cpr, saved):
    run = one_iteration(100).range("Join", 0, 100).kernel("build", 10, 50).kernel("probe", 40, 40, start=60)
    report = saved(run.sync(41, 100, stream=7))
    assert chain(cpr, report) == [("Join", 10), ("build", 50), ("probe", 40)]
    assert after(cpr, report, "--kernel", "build", faster=1.25) == 90
    assert after(cpr, report, "--kernel", "build", faster=10) == 80  # probe is not launched before 40
    assert after(cpr, report, "--cause", "host") == 95  # only the time before the first launch counts


def test_a_kernel_waits_for_a_copy_on_its_stream_and_not_for_one_on_another(cpr, saved):
    run = one_iteration(100).copy(0, 60, 1).kernel("decode", 1, 40, start=60)
    report = saved(run.copy(2, 90, 1, stream=8, kinds=(2, 2, 1)).sync(3, 100, stream=7))
    assert chain(cpr, report) == [("HtoD, pinned", 60), ("decode", 40)]
    assert after(cpr, report, "--cause", "copy") == 70
    assert after(cpr, report, "--cause", "kernel", faster=10) == 92  # the other stream ends the window now


def test_where_nothing_synchronises_an_operator_that_ends_with_its_kernel_has_polled_for_it(cpr, saved):
    def join(kernel_takes):
        return one_iteration(100).range("Join", 0, 100).kernel("probe", 10, kernel_takes)

    assert chain(cpr, join(89.5)) == [("Join", 10), ("probe", 89.5), ("Join", 0.5)]
    assert after(cpr, saved(join(89.5)), "--cause", "kernel") == 55.25
    assert chain(cpr, join(80)) == [("Join", 100)]
    assert "probe" not in dict(chain(cpr, join(89.5).sync(1, 2)))


def test_a_stream_waits_for_an_event_even_where_that_did_not_hold_it_up(cpr, saved):
    run = one_iteration(100, SMS).kernel("early", 0, 40, stream=8, blocks=10).record_event(1, event=5, stream=8)
    run.kernel("late", 2, 58, blocks=10).stream_waits(3, event=5, stream=7).kernel("both", 4, 40, start=60, blocks=10)
    report = saved(run.sync(5, 100, stream=7))
    assert chain(cpr, report)[-2:] == [("late", 58), ("both", 40)]
    assert after(cpr, report, "--kernel", "late", faster=10) == 80  # not 47.8, as it still waits for `early`


@pytest.mark.parametrize(("flag", "expected"), [(BLOCKING, 80), (NON_BLOCKING, 46)])
def test_the_legacy_stream_waits_for_a_blocking_one_even_where_that_did_not_hold_it_up(cpr, saved, flag, expected):
    run = one_iteration(100, SMS).kernel("early", 0, 40, stream=8, blocks=10)
    run.kernel("beside", 1, 20, stream=9, blocks=10)  # so the GPU is known to run two at once
    run.range("Join", 0, 60).kernel("late", 60, 40, blocks=10).sync(61, 100, stream=7)
    run.add(CUDA_STREAMS, processId=1, streamId=7, flag=LEGACY).add(CUDA_STREAMS, processId=1, streamId=8, flag=flag)
    assert after(cpr, saved(run), "--cause", "host", faster=10) == expected


@pytest.mark.parametrize("waits_for_an_event", [False, True])
def test_a_kernel_that_starts_a_microsecond_early_still_follows_the_one_before(cpr, waits_for_an_event):
    run = one_iteration(100).kernel("first", 0, 60.001).record_event(1, event=5, stream=7)
    stream = 8 if waits_for_an_event else 7
    if waits_for_an_event:
        run.stream_waits(2, event=5, stream=stream)
    run.kernel("second", 3, 40, start=60, stream=stream).sync(4, 100, stream=stream)
    assert chain(cpr, run) == [("first", 60), ("second", 40)]


def test_a_wait_is_for_the_latest_earlier_record_of_an_event(cpr, saved):
    run = one_iteration(100, SMS).kernel("first", 0, 90, stream=8, blocks=1).record_event(1, event=5, stream=8)
    run.kernel("second", 2, 30, stream=9, blocks=1).record_event(3, event=5, stream=9)
    run.stream_waits(4, event=5, stream=7).kernel("waiter", 5, 68, start=32, blocks=1)
    run.kernel("third", 6, 10, stream=10, blocks=1).record_event(7, event=5, stream=10)
    report = saved(run.sync(8, 100, stream=7))
    assert chain(cpr, report)[-2:] == [("second", 30), ("waiter", 68)]
    assert cpr.rows("name inferred", "timeline", report, "--path")[-2:] == [("second", False), ("waiter", False)]
    assert after(cpr, report, "--kernel", "third", faster=0.2) == 100


def test_a_kernel_with_no_recorded_reason_to_wait_follows_the_one_that_ended_just_before(cpr, saved):
    """As in a report that lacks the table of events."""
    run = one_iteration(100).copy(0, 60, 1, stream=8).kernel("waiter", 1, 40, start=60)
    report = saved(run.sync(2, 100, stream=7))
    assert cpr.rows("name inferred", "timeline", report, "--path")[-2:] == [("HtoD, pinned", True), ("waiter", False)]
    assert after(cpr, report, "--cause", "copy") == 70


# ---- Its turn on the GPU


def two_streams(blocks, took, *, device=0):
    """Two kernels that start together. The second takes 100 ms."""
    run = one_iteration(100, SMS).kernel("short", 0, took, blocks=blocks)
    run.kernel("long", 0, 100, blocks=blocks, stream=8, thread=2, device=device)
    return run.sync(1, took, stream=7).sync(1, 100, stream=8, thread=2)


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (10 * SMS, 85),  # they halve each other's speed: the work is 30 and 70, and then 15 and 70
        (75, 90),  # they slow by 1.5: the work is 40 and 80. Then 20 of each takes 30, and 60 is left
        (50, 100),  # there is room for both
    ],
)
def test_kernels_that_overlap_share_the_gpu_by_their_blocks(cpr, blocks, expected):
    assert after(cpr, two_streams(blocks, 60), "--kernel", "short") == expected


def test_kernels_on_different_gpus_do_not_slow_each_other(cpr):
    assert after(cpr, two_streams(10 * SMS, 60, device=1), "--kernel", "short") == 100


def test_kernels_that_never_overlap_queue_for_the_gpu(cpr, saved):
    run = one_iteration(100, SMS).kernel("first", 0, 60, blocks=1).sync(1, 60, stream=7)
    run.range("Join", 0, 100, thread=2).kernel("second", 20, 40, start=60, blocks=1, stream=8, thread=2)
    report = saved(run.sync(21, 100, stream=8, thread=2))
    assert chain(cpr, report) == [("first", 60), ("second", 40)]
    assert after(cpr, report, "--kernel", "first") == 70
    assert after(cpr, report, "--kernel", "first", faster=10) == 60  # it runs as soon as it is launched
    assert after(cpr, report, "--cause", "host") == 100


def test_the_queue_is_no_fixed_order(cpr, saved):
    run = one_iteration(100).range("Scan", 0, 20).kernel("first", 20, 30).sync(21, 50, stream=7)
    run.range("Join", 0, 100, thread=2).kernel("second", 30, 10, start=50, stream=8, thread=2)
    report = saved(run.sync(31, 60, stream=8, thread=2))
    # The Join launches at 3 and overtakes, so it is over by 17. The other kernel ends the window.
    assert after(cpr, report, "--operator", "Join", "--cause", "host", faster=10) == 50


# ---- A synchronise, or a copy to pageable memory


def three_streams():
    """Small kernels of 40, 20 and 50 ms, launched in that order at 0. The first has an event after it."""
    run = one_iteration(100, SMS).kernel("a", 0, 40, blocks=1).record_event(0.001, event=5, stream=7)
    return run.kernel("b", 0.002, 20, blocks=1, stream=8).kernel("c", 0.003, 50, blocks=1, stream=9)


@pytest.mark.parametrize(
    "wait",
    [lambda run: run.sync(1, 40, stream=7), lambda run: run.event_sync(1, 40, event=5)],
    ids=["stream", "event"],
)
def test_a_synchronise_waits_only_for_its_own_stream_or_event(cpr, saved, wait):
    report = saved(wait(three_streams()).range("Join", 40, 100))
    assert chain(cpr, report) == [("a", 40), ("Join", 60)]
    assert after(cpr, report, "--kernel", "a", faster=10) == 64


def test_a_synchronise_of_the_device_waits_for_every_stream(cpr, saved):
    report = saved(three_streams().call("cudaDeviceSynchronize", 1, 50.003).range("Join", 50.003, 100))
    assert chain(cpr, report)[-2:] == [("c", 50), ("Join", 50)]
    assert after(cpr, report, "--kernel", "c", faster=10) == 90  # then it waits for `a`


def test_a_synchronise_that_had_nothing_to_wait_for_waits_if_the_host_is_faster(cpr, saved):
    run = one_iteration(100).range("Scan", 0, 60).kernel("k", 0, 50).sync(60, 61, stream=7)
    report = saved(run.range("Join", 61, 100))
    assert chain(cpr, report) == [("Scan", 60), ("cudaStreamSynchronize", 1), ("Join", 39)]
    assert after(cpr, report, "--cause", "scan", faster=10) == 90


def test_without_its_table_a_synchronise_is_for_the_stream_that_its_thread_last_used(cpr, saved):
    run = one_iteration(100, SMS).kernel("mine", 0, 40, blocks=1).sync(1, 40, stream=7).range("Join", 40, 100)
    run.kernel("theirs", 0.5, 39.5, blocks=1, stream=8, thread=2)
    del run.rows[SYNCHRONIZATION]
    report = saved(run)
    assert ("mine", True) in cpr.rows("name inferred", "timeline", report, "--path")
    assert after(cpr, report, "--kernel", "mine") == 80


def test_a_copy_to_pageable_memory_waits_for_its_stream_and_then_for_its_transfer(cpr, saved):
    run = one_iteration(100).kernel("k", 0, 50).call("cudaMemcpyAsync", 1, 70)
    report = saved(run.copy("again", 20, 8, start=50, kinds=TO_PAGEABLE).range("Join", 70, 100))
    assert chain(cpr, report) == [("k", 50), ("DtoH, pageable", 20), ("Join", 30)]
    assert after(cpr, report, "--cause", "kernel") == 75
    assert after(cpr, report, "--cause", "copy") == 90


# ---- Any other long call


def test_a_cudafree_waits_for_the_kernel_that_is_running(cpr, saved):
    report = saved(one_iteration(100).range("Join", 0, 100).kernel("probe", 0, 60).call("cudaFree", 2, 62))
    assert chain(cpr, report) == [("probe", 60), ("cudaFree", 2), ("Join", 38)]
    assert after(cpr, report, "--cause", "alloc") == 99
    assert after(cpr, report, "--cause", "kernel") == 70


def test_a_call_is_held_up_behind_another_threads_cudafree(cpr, saved):
    run = one_iteration(100).kernel("probe", 0, 60).call("cudaFree", 2, 62)
    report = saved(run.range("Sort", 0, 100, thread=2).call("cudaMalloc", 10, 62.1, thread=2))
    assert chain(cpr, report) == [("probe", 60), ("cudaFree", 2), ("cudaMalloc", 0.1), ("Sort", 37.9)]
    assert after(cpr, report, "--cause", "kernel") == 70


@pytest.mark.parametrize(
    ("call", "end"),
    [("cudaMallocFromPoolAsync", 60.1), ("cudaMalloc", 70)],
    ids=["a pool's, which does not wait for the GPU", "one that returns long after"],
)
def test_a_long_call_that_only_runs_beside_a_kernel_is_its_own_work(cpr, saved, call, end):
    report = saved(one_iteration(100).range("Join", 0, 100).kernel("probe", 0, 60).call(call, 2, end))
    assert [name for name, _ in chain(cpr, report)] == ["Join", call, "Join"]
    assert after(cpr, report, "--cause", "kernel") == 100


def test_a_futex_waits_for_the_thread_that_finished_just_before_it_woke(cpr, saved):
    run = one_iteration(100).range("Join", 0, 100).os_call("futex", 10, 70.1)
    run.call("cudaGetDevice", 10, 10.001, thread=2).os_call("pread", 10.001, 70, thread=2)
    report = saved(run)
    rows = [row for row in cpr.json("timeline", report, "--path") if row["thread"] == 2][-1:]
    assert [(row["cause"], row["operator"], row["inferred"]) for row in rows] == [("scan", "Join", True)]
    assert after(cpr, report, "--cause", "scan") == 70
    assert after(cpr, report, "--operator", "Join") == 50  # which includes the read that it waits for


def test_a_futex_that_nothing_explains_is_the_operators_own_time(cpr):
    run = one_iteration(100).range("Join", 0, 100).os_call("futex", 10, 70).range("Scan", 10, 50, thread=2)
    assert chain(cpr, run) == [("Join", 100)]


# ---- A scan, after its pread


def test_a_scan_waits_for_the_last_of_its_tasks(cpr, saved):
    run = one_iteration(100).range("Scan", 0, 100).read(9, 1000, took=1)
    report = saved(run.task(10, 50, thread=2).task(10, 79, thread=3).kernel("decode", 80, 20).sync(81, 100, stream=7))
    rows = [row for row in cpr.json("timeline", report, "--path") if row["duration_ns"] > 100]
    assert [(row["thread"], row["cause"], row["operator"]) for row in rows] == [
        (1, "scan", "Scan"),
        (3, "scan", "Scan"),
        (1, "scan", "Scan"),
        (None, "kernel", "Scan"),
    ]
    assert chain(cpr, report) == [("Scan", 80), ("decode", 20)]
    assert after(cpr, report, "--operator", "Scan") == 50  # its tasks too, though they are in no operator


def test_a_scan_that_goes_on_at_the_very_time_its_task_ends_waited_for_it(cpr):
    """A coarse clock gives such ties."""
    run = one_iteration(100).range("Scan", 0, 100).read(9, 1000).task(10, 80, thread=2)
    rows = cpr.rows("thread duration_ns", "timeline", run.kernel("decode", 80, 20).sync(81, 100, stream=7), "--path")
    assert (2, 70_000_000) in rows


def test_a_task_that_was_asked_for_already_follows_the_one_before_it_on_its_thread(cpr):
    """That holds even though another thread of the pool seems to be free."""
    run = one_iteration(100).range("Scan", 0, 100).read(9, 1000, took=1).task(10, 11, thread=3)
    run.task(10, 50, thread=2).task(50, 100, thread=2)
    rows = cpr.rows("thread operator duration_ns", "timeline", run, "--path")
    assert sum(ns for thread, operator, ns in rows if (thread, operator) == (2, "Scan")) == 90_000_000


def test_the_time_until_a_task_starts_is_its_scans(cpr, saved):
    report = saved(one_iteration(100).range("Scan", 0, 100).read(9, 1000, took=1).task(60, 100, thread=2))
    assert set(cpr.rows("cause operator", "timeline", report, "--path")) == {("scan", "Scan")}
    assert after(cpr, report, "--operator", "Scan") == 50


def test_tasks_go_to_the_scan_whose_request_their_payload_numbers(cpr, saved):
    """Both tasks start after the second request, which would get them by timing alone."""
    run = one_iteration(100).range("Scan", 0, 70).read(1, 1000).range("Join", 70, 100)
    run.range("HybridScan", 0, 80, thread=2).read(3, 1000, thread=2)
    report = saved(run.task(5, 69, request=1, thread=3).task(6, 79, request=2, thread=4))
    on_path = [thread for thread, ns in cpr.rows("thread duration_ns", "timeline", report, "--path") if ns > 10**7]
    assert on_path == [3, 1]
    assert after(cpr, report, "--operator", "HybridScan", faster=10) == 100


# ---- An outermost range


def hand_off():
    """Two scans side by side, and then a Join on the thread of the shorter one."""
    run = one_iteration(100).range("Scan", 0, 60, thread=2).range("HybridScan", 0, 40, thread=3)
    return run.range("Join", 61, 100, thread=3)


def test_an_outermost_range_waits_for_what_finished_last_and_for_its_own_thread(cpr, saved):
    report = saved(hand_off())
    assert chain(cpr, report) == [("Scan", 60), ("untraced", 1), ("Join", 39)]
    assert cpr.rows("thread inferred", "timeline", report, "--path")[0] == (2, True)
    assert after(cpr, report, "--operator", "Scan", faster=1.2) == 90
    assert after(cpr, report, "--operator", "Scan", faster=10) == 80  # its own thread is busy until 40
    assert after(cpr, report, "--operator", "HybridScan", faster=10) == 100


def test_a_join_on_a_third_thread_waits_for_its_quicker_input_too(cpr):
    run = streaming(240).range("Scan", 0, 200, thread=2).range("Sort", 0, 120, thread=3)
    assert after(cpr, run.range("Join", 200, 240, thread=4), "--operator", "Scan", faster=4) == 160


# ---- The window's end


def test_the_window_ends_with_its_last_thread(cpr, saved):
    report = saved(one_iteration(100).range("Join", 0, 95).range("Sort", 0, 70, thread=2))
    assert chain(cpr, report) == [("Join", 95), ("untraced", 5)]
    assert after(cpr, report, "--operator", "Join") == 75


def two_ranks():
    run = one_iteration(100).window(1, 0, 0, 100, process=2)
    run.range("Join", 0, 1).kernel("probe", 0, 70).sync(1, 70, stream=7)
    return run.range("Sort", 0, 1, process=2).kernel("sort", 0, 100, process=2, device=1).sync(1, 100, process=2)


def test_the_window_ends_with_its_last_rank(cpr, saved):
    report = saved(two_ranks())
    assert chain(cpr, report) == [("sort", 100)]
    assert set(cpr.rows("process", "timeline", report, "--path")) == {(2,)}
    assert after(cpr, report, "--operator", "Sort") == 70
    assert after(cpr, report, "--operator", "Join") == 100
    assert after(cpr, report, "--cause", "kernel") == 50
    assert "rank-clocks" not in cpr.codes


def test_a_kernel_that_outlasts_the_window_was_not_waited_for(cpr, saved):
    report = saved(one_iteration(100).range("Join", 0, 100).kernel("stray", 10, 500))
    assert chain(cpr, report) == [("Join", 100)]
    assert after(cpr, report, "--cause", "host") == 50


def test_waits_that_form_a_loop_let_the_first_recorded_node_go_ahead():
    """Node 0 waits for node 1, and 1 for 0. Each takes 10, and the end waits for 1."""
    nothing = [-1] * 3
    schedule = product.Schedule(
        earliest=[0.0] * 3,
        work=[10.0, 10.0, 0.0],
        takes=nothing,
        gives=nothing,
        shared=nothing,
        need=[0.0] * 3,
        turn_lag=[0.0] * 3,
        rank=[0, 1, 2],
        first_edges=[0, 1, 3, 3],
        targets=[1, 0, 2],
        delays=[10.0] * 3,
        pool_sizes=[],
    )
    assert product.Player(schedule).play().starts == [0, 10, 20]
