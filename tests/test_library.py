"""`cpr.frame` and `cpr.load`, as a notebook calls them."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import polars as pl
import pytest
from builder import Run

import cpr as product


def three_queries(process):
    """Query N has a kernel of N ns."""
    run = Run(utc=0)
    for query in (1, 2, 3):
        start = 100 * query
        run.window(query, 0, start, start + 50, process=process).range("Join", start, start + 40, process=process)
        run.kernel("k", start, query, process=process)
    return run


@pytest.fixture
def ranks(tmp_path):
    """The paths of two reports of one run."""
    return [three_queries(process).save(tmp_path / f"rank{process}.sqlite") for process in (1, 2)]


@pytest.mark.parametrize("collection", [list, tuple, set, iter, np.array, pl.Series])
def test_a_flag_takes_any_collection(ranks, collection):
    rows = product.frame("kernels", ranks[0], by="query", query=collection([1, 3]))
    assert rows.select("query", "device_time_ns").rows() == [(3, 3), (1, 1)]


def test_numpys_scalars_are_taken_as_pythons_are(fixture):
    report = fixture("demo.sqlite")
    expected = product.frame("kernels", report, warm=True, query=2)
    assert product.frame("kernels", report, warm=np.True_, query=np.array(2)).equals(expected)


@pytest.mark.parametrize("collection", [list, set, iter, np.array])
def test_reports_can_be_any_collection_of_paths(ranks, collection):
    assert product.frame("kernels", collection(ranks))["device_time_ns"].to_list() == [12]
    assert product.load(collection(ranks)).kernels["duration_ns"].sum() == 12


def test_no_reports_is_not_taken_for_the_only_one_here(tmp_path):
    three_queries(1).save(tmp_path / "r.sqlite")
    with pytest.raises(product.CprError, match="empty"):
        product.frame("kernels", [])
    with pytest.raises(product.CprError, match="empty"):
        product.load(tmp_path.glob("*.nsys-rep"))


def test_threads_can_call_at_once(ranks):
    queries = [1, 2, 3, 1]
    together = Barrier(len(queries))

    def kernel_time(query):
        together.wait()
        return product.frame("kernels", ranks, query=query)["device_time_ns"].item()

    with ThreadPoolExecutor(len(queries)) as pool:
        assert list(pool.map(kernel_time, queries)) == [2, 4, 6, 2]
