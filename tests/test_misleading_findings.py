"""Findings that would be wrong or useless on real captures, each beside a near miss. Times are in ms."""

import pytest
from builder import MS, InMs
from predictions import one_iteration
from shell import words_of

SMS = 80
GIB = 1 << 30
FROM_PAGEABLE = (1, 0, 2)  # CUPTI's direction, source and target of a copy


def findings(cpr, run):
    """The row of each whole cause, the first one first."""
    return {row["cause"]: row for row in cpr.json("diagnose", run, "--by", "cause")}


def advice(cpr, cause, run):
    return findings(cpr, run)[cause]["advice"] or ""


def in_turn(run, kernels, start=0):
    """Add kernels that follow each other, and a wait for them. Each is its name, time and blocks."""
    now = start
    for number, (name, took, blocks) in enumerate(kernels):
        run.kernel(name, start + number / 1000, took, start=now, blocks=blocks)
        now += took
    return run.sync(start + 1, now)


def test_cuda_starting_up_inside_a_memset_is_not_copying(cpr):
    def group_by(*earlier_calls):
        run = InMs().range("groupby", 0, 1000)
        for name in earlier_calls:
            run.call(name, 0, 0.5)
        return run.call("cudaMemsetAsync", 1, 951).memset("again", 0.01, start=950).kernel("k", 951, 49).sync(952, 1000)

    text = cpr.text("diagnose", group_by("cudaGetDeviceCount"))  # which needs no context
    assert "Start-up and shut-down take 950 ms (95%): 950 ms in cudaMemsetAsync" in text
    assert text.split("On the critical path\n")[1].startswith("Kernels")
    assert "Copying" not in text
    assert next(iter(findings(cpr, group_by("cudaMalloc")))) == "copy"


def test_slow_first_launches_are_lazy_loading(cpr):
    def launches(names):
        run = one_iteration(40)
        for number, name in enumerate(names):
            run.call("cudaLaunchKernel", 4 * number, 4 * number + 3.9).kernel(
                name, "again", 0.05, start=4 * number + 3.9
            )
        return run

    said = advice(cpr, "launch", launches("abcdefghij"))
    assert "39.0 ms is in each kernel's first launch" in said
    assert "warm up" in said
    assert "first launch" not in advice(cpr, "launch", launches("abcdefghaa"))


@pytest.mark.parametrize(("took", "is_named"), [(22, True), (8, False)])
def test_a_small_grid_is_named_though_its_kernel_does_not_lead(cpr, took, is_named):
    run = one_iteration(100, SMS).range("read_parquet", 0, 100)
    in_turn(run, [("decode", 100 - took, 4000), ("gpuDecodePageHeaders", took, 4)])
    said = advice(cpr, "kernel", run)
    assert ("gpuDecodePageHeaders" in said) == is_named
    assert ("4 blocks for 80 SMs" in said) == is_named
    assert ("more, smaller pages" in said) == is_named


def test_overlap_is_advised_only_where_there_are_kernels_enough_to_hide_the_copies(cpr):
    def transfers(kernel_ms):
        run = one_iteration(2100 + kernel_ms)
        for stream in range(4):
            run.copy(stream / 1000, 525, GIB, start=525 * stream, stream=stream)
        return run.kernel("k", 1, kernel_ms, start=2100, stream=3).call("cudaDeviceSynchronize", 2, 2100 + kernel_ms)

    assert advice(cpr, "copy", transfers(15)).endswith("15.0 ms of kernels can hide little. Move less.")
    assert "Overlap them with kernels on another stream, which can hide up to 500 ms" in advice(
        cpr, "copy", transfers(500)
    )


def test_an_all_reduce_is_not_told_to_use_more_blocks(cpr):
    def only(name):
        return in_turn(one_iteration(100, SMS), [(name, 100, 2)])

    said = advice(cpr, "kernel", only("ncclDevKernel_AllReduce_Sum_f32_RING_LL"))
    assert "wait for the other ranks" in said
    assert "blocks" not in said
    assert "more blocks" in advice(cpr, "kernel", only("reduce"))


def test_kernels_side_by_side_are_said_to_share_the_gpu(cpr):
    run = one_iteration(64, SMS)
    for stream in range(3):
        run.kernel("k", 0, 64, stream=stream)
    said = advice(cpr, "kernel", run.call("cudaDeviceSynchronize", 1, 64))
    assert said.startswith("On average 3.0 kernels run side by side, so their durations include sharing the GPU")
    assert "ncu command" not in said

    on_own_gpus = one_iteration(64, SMS)
    for device in range(3):
        on_own_gpus.kernel("k", 0, 64, stream=device, device=device)
    assert "ncu command" in advice(cpr, "kernel", on_own_gpus)


def test_pinning_is_advised_with_its_cost(cpr):
    run = one_iteration(100).call("cudaMemcpy", 0, 90).copy("again", 89, GIB, start=1, kinds=FROM_PAGEABLE)
    assert "only if you reuse them: pinning a buffer costs more than one copy saves" in advice(cpr, "copy", run)


def test_no_pool_is_advised_for_frees_that_only_waited_for_kernels(cpr):
    def frees(kernel_ms):
        """Each cudaFree takes 9.5 ms, and its kernel ends in that time."""
        run = one_iteration(120)
        for at in range(0, 120, 10):
            run.kernel("k", at, kernel_ms).call("cudaFree", at + 0.1, at + 9.6)
        return run

    waiting = findings(cpr, frees(9.59))
    assert next(iter(waiting)) == "kernel"
    assert waiting["alloc"]["advice"] is None
    assert (
        "12 calls of cudaFree: 114 ms, the longest 9.50 ms, and 114 ms of that only waiting for kernels"
        in waiting["alloc"]["evidence"]
    )
    assert "Use a memory pool" in advice(cpr, "alloc", frees(0.05))


def test_a_synchronise_after_each_tiny_kernel_gets_advice(cpr):
    def tiny_kernels(syncs_every):
        run = one_iteration(20)
        for number in range(1000):
            at = number / 50
            run.call("cudaLaunchKernel", at, at + 0.012).kernel("k", "again", 0.004, start=at + 0.012)
            if number % syncs_every == 0:
                run.sync(at + 0.012, at + 0.018)
        return run

    said = advice(cpr, "launch", tiny_kernels(1))
    assert said.startswith("1,000 synchronises go with 1,000 kernels of only 4.00 us on average")
    assert "synchronises" not in advice(cpr, "launch", tiny_kernels(3))


def test_labels_that_differ_only_in_a_number_are_one_operator(cpr, saved):
    run = one_iteration(100).range("Output", 90, 100).kernel("write", 90, 10).sync(90.5, 100)
    for number in range(45):
        at = 2 * number
        run.range(f"Compute {number}", at, at + 2).kernel("step", at, 2).sync(at + 0.5, at + 2)
    report = saved(run.started_as("./solver"))
    text = cpr.text("diagnose", report)
    assert "90% in Compute #, 10% in Output." in text
    (command,) = [line for line in text.splitlines() if "cpr ncu command" in line]
    assert "--operator=Compute *" in words_of(command)
    assert "_Z4step" in cpr.text(*words_of(command))


def test_many_small_operators_are_said_to_have_no_leader(cpr):
    run = one_iteration(100)
    for number, letter in enumerate("abcdefghijklmnopqrst"):
        run.range(letter, 5 * number, 5 * number + 5)
    assert "Spread over 20 operators, none of which stands out." in cpr.text("diagnose", run)


def test_kernels_that_are_all_called_kernel_go_by_what_they_run(cpr, saved):
    run = one_iteration(100)
    in_turn(run, [("ns::kernel<app::Gather>(int*)", 30, None), ("ns::kernel<app::Scatter>(int*)", 45, None)])
    in_turn(run, [("hydro::flux::kernel(int*)", 25, None)], start=75)
    for row in run.rows["CUPTI_ACTIVITY_KIND_KERNEL"]:
        row["shortName"] = run.string("kernel")
    report = saved(run)
    row = findings(cpr, report)["kernel"]
    assert "1 launch of Scatter: 45.0 ms" in row["evidence"]
    assert "why the kernel Scatter is slow" in row["advice"]
    assert cpr.rows("device_time_ns", "kernels", report, "--kernel", "Scatter") == [(45 * MS,)]
    assert cpr.rows("device_time_ns", "kernels", report, "--kernel", "hydro::flux::kernel") == [(25 * MS,)]


def test_info_attributes_by_the_domain_that_diagnose_finds(cpr):
    run = InMs().range("read_parquet", 0, 50, domain="libcudf").kernel("a", 1, 30).kernel("b", 60, 10)
    assert ("attributed_pct", 75) in cpr.rows("name value", "info", run)
    assert "'libcudf'" in cpr.notes
