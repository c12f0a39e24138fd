"""Findings that would be wrong or useless on real captures, each beside a near miss. Times are in ms."""

import pytest
from builder import MS, InMs
from predictions import one_iteration
from shell import words_of

SMS = 80


def findings(cpr, run):
    """The row of each whole cause, the first one first."""
    return {row["cause"]: row for row in cpr.json("diagnose", run, "--by", "cause")}


def action(cpr, cause, run):
    return findings(cpr, run)[cause]["action"]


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

    rows = findings(cpr, group_by("cudaGetDeviceCount"))  # which needs no context
    assert (next(iter(rows)), rows["startup"]["critical_ns"]) == ("kernel", 950 * MS)
    assert next(iter(findings(cpr, group_by("cudaMalloc")))) == "copy"


@pytest.mark.parametrize(("took", "is_named"), [(22, True), (8, False)])
def test_a_small_grid_is_named_though_its_kernel_does_not_lead(cpr, took, is_named):
    run = one_iteration(100, SMS).range("read_parquet", 0, 100)
    in_turn(run, [("decode", 100 - took, 4000), ("gpuDecodePageHeaders", took, 4)])
    assert ("`gpuDecodePageHeaders` has 4 blocks for 80 SMs" in cpr.text("diagnose", run, "--detail")) == is_named


def test_an_all_reduce_is_not_told_to_use_more_blocks(cpr):
    def only(name):
        return in_turn(one_iteration(100, SMS), [(name, 100, 2)])

    assert action(cpr, "kernel", only("ncclDevKernel_AllReduce_Sum_f32_RING_LL")) == "speed-up"
    assert action(cpr, "kernel", only("reduce")) == "small-grid"


def test_kernels_side_by_side_are_said_to_share_the_gpu(cpr):
    run = one_iteration(64, SMS)
    for stream in range(3):
        run.kernel("k", 0, 64, stream=stream)
    row = findings(cpr, run.call("cudaDeviceSynchronize", 1, 64))["kernel"]
    assert row["action"] == "shared-gpu"
    assert "3.0 times" in row["advice"]

    on_own_gpus = one_iteration(64, SMS)
    for device in range(3):
        on_own_gpus.kernel("k", 0, 64, stream=device, device=device)
    assert action(cpr, "kernel", on_own_gpus) == "slow-kernel"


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
    assert action(cpr, "alloc", frees(0.05)) == "memory-pool"


def test_labels_that_differ_only_in_a_number_are_one_operator(cpr, saved):
    run = one_iteration(100).range("Output", 90, 100).kernel("write", 90, 10).sync(90.5, 100)
    for number in range(45):
        at = 2 * number
        run.range(f"Compute {number}", at, at + 2).kernel("step", at, 2).sync(at + 0.5, at + 2)
    report = saved(run.started_as("./solver"))
    text = cpr.text("diagnose", report, "--detail")
    assert "90% in Compute #, 10% in Output." in text
    (command,) = {line.strip() for line in text.splitlines() if "cpr ncu command" in line}
    assert "--operator=Compute *" in words_of(command)
    assert "_Z4step" in cpr.text(*words_of(command))


def test_many_small_operators_are_said_to_have_no_leader(cpr):
    run = one_iteration(100)
    for number, letter in enumerate("abcdefghijklmnopqrst"):
        run.range(letter, 5 * number, 5 * number + 5)
    assert "20 operators" in cpr.text("diagnose", run, "--detail")


def test_kernels_that_are_all_called_kernel_go_by_what_they_run(cpr, saved):
    run = one_iteration(100)
    in_turn(run, [("ns::kernel<app::Gather>(int*)", 30, None), ("ns::kernel<app::Scatter>(int*)", 45, None)])
    in_turn(run, [("hydro::flux::kernel(int*)", 25, None)], start=75)
    for row in run.rows["CUPTI_ACTIVITY_KIND_KERNEL"]:
        row["shortName"] = run.string("kernel")
    report = saved(run)
    row = findings(cpr, report)["kernel"]
    assert "`Scatter`: 1 launch, 45.0 ms" in row["evidence"]
    assert "`Scatter`" in row["advice"]
    assert cpr.rows("device_time_ns", "kernels", report, "--kernel", "Scatter") == [(45 * MS,)]
    assert cpr.rows("device_time_ns", "kernels", report, "--kernel", "hydro::flux::kernel") == [(25 * MS,)]


def test_info_attributes_by_the_domain_that_diagnose_finds(cpr):
    run = InMs().range("read_parquet", 0, 50, domain="libcudf").kernel("a", 1, 30).kernel("b", 60, 10)
    assert ("attributed_pct", 75) in cpr.rows("name value", "info", run)
    assert "'libcudf'" in cpr.notes
