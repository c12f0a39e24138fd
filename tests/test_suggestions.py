"""A command that cpr suggests runs as pasted, and means the same iterations."""

import json
import re

import pytest
from builder import Suite
from results_files import MS, line, save
from shell import words_of


def suite():
    """Two queries of three iterations, each with one launch of the same kernel. Later launches are longer."""
    run = Suite()
    for number, query in enumerate([1, 1, 1, 2, 2, 2]):
        run.iteration(query, took=MS).range("Join", 0, 10).kernel("probe", 1, 100_000 * (number + 1))
    return run


def suggested_for_kernels(cpr, *words, query=None):
    """The command that looks deeper into the kernels, and the one that profiles the leading kernel."""
    (row,) = [row for row in cpr.json("diagnose", *words) if row["cause"] == "kernel" and row.get("query") == query]
    return words_of(row["command"]), words_of(re.search("cpr ncu command .*", row["advice"])[0])


@pytest.mark.parametrize(
    ("flags", "query", "mean_ns", "launch"),
    [
        ([], None, 250_000 + 550_000, 5),
        (["--query", 1], None, 250_000, 2),
        (["--by", "query"], 2, 550_000, 5),
        (["--query", 1, "--iteration", 0], None, 100_000, 0),
    ],
)
def test_they_keep_the_query_and_the_iteration(cpr, flags, query, mean_ns, launch):
    deeper, profile = suggested_for_kernels(cpr, suite(), *flags, query=query)
    assert cpr.rows("device_time_ns", *deeper) == [(mean_ns,)]
    assert f"--launch-skip {launch} " in cpr.text(*profile)


def test_they_keep_the_failures_that_only_the_results_file_knows(cpr):
    results = save("r.jsonl", line({1: [1, 1, 1], 2: [1, 1, None]}))
    deeper, profile = suggested_for_kernels(cpr, suite(), "--results", results)
    assert cpr.rows("device_time_ns", *deeper) == [(250_000 + 500_000,)]
    assert "--launch-skip 4 " in cpr.text(*profile)


def test_they_need_no_results_file_that_adds_no_failure(cpr):
    results = save("r.jsonl", line({1: [1, 1, 1], 2: [1, 1, 1]}))
    deeper, profile = suggested_for_kernels(cpr, suite(), "--results", results)
    assert "--results" not in deeper + profile


def test_paths_that_begin_with_a_dash(cpr, tmp_path):
    suite().save(tmp_path / "-r.sqlite")
    save("-r.jsonl", line({1: [1, 1, 1], 2: [1, 1, None]}))
    row, *_ = json.loads(cpr.text("diagnose", "--format=json", "--results=-r.jsonl", "--", "-r.sqlite"))
    assert cpr.text(*words_of(row["command"]))


def test_a_sweep_of_a_file_that_begins_with_a_dash(cpr):
    save("-r.jsonl", line({1: 100}), line({1: 50}, executor={"num_py_executors": 16}))
    command = re.search("cpr compare .*", cpr.text("sweep", "./-r.jsonl"))[0]
    assert cpr.rows("verdict", *words_of(command)) == [("faster",)]
