"""`cpr.frame` and `cpr.load`, as a notebook calls them."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import polars as pl
import pytest
from builder import Run
from results_files import line, save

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


def test_the_tables_are_listed_for_completion_before_they_are_read(ranks):
    tables = product.load(ranks)
    assert {"windows", "ranges", "kernels", "copies", "reads", "api", "allocations", "notes"} <= set(dir(tables))
    assert "api" not in tables


def test_a_report_that_is_replaced_gives_no_later_table_to_the_old_one(tmp_path):
    report = Run().call("cudaMalloc", 0, 5).save(tmp_path / "r.sqlite")
    tables = product.load(report)
    Run().call("cudaFree", 0, 5).save(report)
    with pytest.raises(product.CprError, match="has changed since it was opened"):
        tables["api"]
    assert product.load(report).api["function"].to_list() == ["cudaFree"]
    with pytest.raises(product.CprError, match="has changed since it was opened"):
        tables["api"]  # nor does the new report's cache

    Run().call("cudaMalloc", 0, 5).save(report)
    assert product.load(report).api["function"].to_list() == ["cudaMalloc"]


def test_a_report_that_is_only_touched_still_gives_its_later_tables(tmp_path):
    report = Run().call("cudaMalloc", 0, 5).save(tmp_path / "r.sqlite")
    tables = product.load(report)
    os.utime(report, (1, 1))
    assert tables.api["function"].to_list() == ["cudaMalloc"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([16, 8], pl.Int64), ([0.5, 1], pl.Float64), ([True, False], pl.Boolean), (["warn", "raise"], pl.String)],
)
@pytest.mark.parametrize("by", [None, "query"])
def test_a_sweeps_settings_have_their_types_of_json(cpr, values, dtype, by):
    runs = save("r.jsonl", *(line({1: 100 * turn}, executor={"knob": value}) for turn, value in enumerate(values, 1)))
    column = product.frame("sweep", runs, by=by)["knob"]
    assert column.dtype == dtype
    assert column.to_list() == [row["knob"] for row in cpr.json("sweep", runs)] == values


def test_a_setting_with_values_of_several_types_is_text():
    runs = save("r.jsonl", line({1: 100}, executor={"knob": 8}), line({1: 200}, executor={"knob": None}))
    assert product.frame("sweep", runs)["knob"].to_list() == ["8", "default"]
