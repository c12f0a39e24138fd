"""The graph across ranks, and where work runs ahead. Times are in ms."""

import itertools

import pytest
from builder import MS, InMs
from predictions import after, chain, one_iteration

PACK = "rapidsmpf::partition_and_pack"
UNPACK = "rapidsmpf::unpack_and_concat"


def two_ranks(last, clock_error=0):
    """One rank scans for 80 ms and the other for 20. Both then shuffle and join, and the `last` ends 10 us later."""
    run = InMs()
    for process, scanning in ((1, 80), (2, 20)):
        run.origin = clock_error if process == 2 else 0
        end = 100 + 0.01 * (process == last)
        run.window(1, 0, 0, end, process=process).range("Scan", 0, scanning, process=process, thread=2)
        run.range(PACK, scanning, scanning + 0.1, domain="rapidsmpf", process=process, thread=2)
        run.range(UNPACK, 80.2, 80.3, domain="rapidsmpf", process=process, thread=2)
        run.range("Join", 80.3, end, process=process, thread=2)
    return run


@pytest.mark.parametrize("last", [1, 2])
def test_a_shuffle_waits_for_the_slowest_rank_whichever_ends_last(cpr, saved, last):
    report = saved(two_ranks(last))
    assert cpr.rows("cause critical_ns", "diagnose", report)[0] == ("scan", 80 * MS)
    assert after(cpr, report, "--cause", "scan") == 60.01
    assert "rank-clocks" not in cpr.codes


def test_ranks_whose_clocks_disagree_are_followed_by_the_busiest(cpr):
    assert cpr.rows("cause critical_ns", "diagnose", two_ranks(1, clock_error=-5))[0] == ("scan", 80 * MS)
    assert "rank-clocks" in cpr.codes


def test_a_rank_that_shuffles_nothing_waits_for_no_other(cpr):
    run = one_iteration(100).range("Scan", 0, 30).range("Join", 60, 100, process=2)
    assert after(cpr, run, "--operator", "Scan") == 100


def test_a_regression_in_one_rank_is_blamed_on_that_rank(cpr):
    def ranks(second_takes):
        run = InMs()
        for iteration, process in itertools.product(range(4), (1, 2)):
            run.origin = 200 * iteration
            took = 50 if process == 1 else second_takes
            run.window(1, iteration, 0, second_takes, process=process).range("Join", 0, took, process=process)
            run.kernel("probe", 0, took, process=process, device=process)
        return run

    assert "leading cause: Uneven ranks; process 2 works 2.0 times" in cpr.text("compare", ranks(50), ranks(100))


# ---- Work that runs ahead


def prefetching():
    """A loader takes 8 ms for each batch, and stays one ahead of a GPU that takes 10 ms for each."""
    run = one_iteration(108).range("load", 0, 8, thread=2)
    for step in range(10):
        start = 8 + 10 * step
        run.range("step", start, start + 10).kernel("train", start, 10).sync(start + 0.01, start + 10)
        if step < 9:
            run.range("load", start + 0.02, start + 8.02, thread=2)
    return run


def test_a_loader_that_runs_ahead_of_a_busy_gpu_is_not_on_the_path(cpr, saved):
    report = saved(prefetching())
    assert chain(cpr, report) == [("load", 8), ("train", 100)]
    assert after(cpr, report, "--operator", "load") == 104


def test_but_it_is_the_limit_once_the_gpu_is_faster(cpr):
    assert after(cpr, prefetching(), "--cause", "kernel", faster=10) == pytest.approx(10 * 8 + 1, abs=1)


def test_the_prediction_does_not_depend_on_the_domain(cpr, saved):
    run = one_iteration(100).range("read", 0, 40, domain="loader", thread=2)
    report = saved(run.range("step", 40, 100, domain="model").kernel("k", 40, 60).sync(41, 100))
    times = {after(cpr, report, "--domain", domain, "--cause", "kernel") for domain in ("loader", "model")}
    assert times == {70}


def test_an_asynchronous_memset_that_starts_inside_its_call_does_not_block(cpr):
    run = one_iteration(100).range("Join", 0, 100).kernel("k", 0, 80).call("cudaMemsetAsync", 1, 1.01)
    run.memset("again", 0.001, start=1.005, stream=8).sync(99, 99.001)
    assert after(cpr, run, "--cause", "kernel") == 100
