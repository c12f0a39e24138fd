"""The rules of `diagnose` for scans and metadata: a case in which each holds, and near misses in which it must not."""

import pytest
from builder import MS, kvikio
from sample_engine import (
    GIB,
    MIB,
    REMOTE_FILE,
    action,
    finding,
    limits,
    logged,
    pasted,
    scanning,
    streaming,
    with_gpu_memory,
)

# ---- More at once


def test_a_limit_that_is_reached_is_doubled_and_the_replay_gives_the_gain(cpr):
    row = finding(cpr, "scan", scanning(2))
    assert [row[key] for key in ("action", "setting", "current", "proposed")] == [
        "more-reads",
        "max_concurrent_io_tasks",
        None,
        "4",
    ]
    assert pasted(row) == limits(4, 8)
    assert (row["gain_ns"], row["gain_pct"]) == (40 * MS, 50)


def test_reads_that_all_start_at_once_wait_for_no_limit(cpr):
    assert action(cpr, "scan", scanning(2, splits=2)) == "speed-up"


def test_reads_that_are_asked_for_one_after_another_wait_for_no_limit(cpr):
    run = scanning(1)
    assert action(cpr, "scan", run, results=logged(run, executor=limits(65_536, 65_536))) == "speed-up"


@pytest.mark.parametrize(("rest", "expected"), [(1900, "more-reads"), (1940, "speed-up")])
def test_the_gain_must_be_2_percent_of_the_run(cpr, rest, expected):
    """It is 40 ms, and the scans take 80."""
    assert action(cpr, "scan", scanning(2, rest=rest)) == expected


def test_raising_one_transports_limit_keeps_the_others(cpr):
    run = scanning(2)
    assert pasted(finding(cpr, "scan", run, results=logged(run, executor=limits(2, 64)))) == limits(4, 64)


def test_only_the_limits_that_bring_the_gain_are_raised(cpr, saved):
    run = scanning(8, splits=32, path=REMOTE_FILE)
    report = saved(run)

    def advised(**executor):
        return pasted(finding(cpr, "scan", report, results=logged(run, executor=executor)))

    assert advised() == {"num_py_executors": 16, **limits(2, 16)}
    assert advised(**limits(16, 16)) == {"num_py_executors": 16}
    assert advised(num_py_executors=16) == limits(2, 16)


@pytest.mark.parametrize(("size", "expected"), [(2 * GIB, "more-reads"), (2 * GIB + MIB, "speed-up")])
def test_the_reads_in_flight_must_stay_under_a_tenth_of_the_gpu(cpr, size, expected):
    assert action(cpr, "scan", with_gpu_memory(scanning(2, size=size), 80 * GIB)) == expected


def test_a_query_that_spills_gets_no_more_reads(cpr):
    assert action(cpr, "scan", scanning(2).spill(3, 4, GIB, thread=30)) == "speed-up"


def test_large_remote_scans_get_more_requests_instead(cpr):
    row = finding(cpr, "scan", scanning(8, path=REMOTE_FILE, size=GIB))
    assert row["action"] == "more-requests"
    assert pasted(row) == {"kvikio_request_ceiling": 512, "kvikio_reactor_count": 48}


@pytest.mark.parametrize(
    ("name", "expected"), [("limit-reached", limits(2, 4)), ("pool-full", {"num_py_executors": 16})]
)
def test_the_real_scan_actor(cpr, runner, name, expected):
    """Both set the limit by its variable, to 2 and to 16. Their reads are recorded as remote."""
    report = runner(f"{name}.sqlite")
    assert pasted(finding(cpr, "scan", report, "--results", runner(f"{name}.jsonl"))) == expected
    assert pasted(finding(cpr, "scan", report)) == expected


def test_the_real_scan_actor_behind_a_full_pool_of_kvikios(cpr, runner):
    assert "kvikio_nthreads" in pasted(finding(cpr, "scan", runner("reads-shared.sqlite")))


def test_a_join_of_two_months_of_one_table_does_not_hide_the_limit(cpr, runner):
    assert action(cpr, "scan", runner("reads-two-nodes.sqlite")) == "more-reads"


def test_the_runner_gets_the_pools_variable(cpr):
    run = scanning(8, splits=32, path=REMOTE_FILE).started_as("python", "-m", "cudf_polars.streaming.benchmarks.pdsh")
    assert "num_py_executors" in pasted(finding(cpr, "scan", run))


def test_a_script_gets_the_pools_option_and_keeps_its_own_engine(cpr):
    row = finding(cpr, "scan", scanning(8, splits=32, path=REMOTE_FILE).started_as("python", "etl.py"))
    assert pasted(row) == limits(2, 16)
    assert 'executor_options={"num_py_executors": 16}' in row["advice"]
    assert "SPMDEngine" not in row["advice"]


# ---- Opening files, and writing


@pytest.mark.parametrize(("opening", "expected"), [(26, {"prefetch_file_metadata": True}), (25, {})])
def test_remote_scans_that_spend_over_a_quarter_of_their_time_opening_files(cpr, opening, expected):
    run = scanning(1, splits=1, took=100, path=REMOTE_FILE)
    run.range(kvikio("RemoteHandle::open"), 1, 1 + opening, domain="libkvikio", thread=2)
    assert pasted(finding(cpr, "scan", run)) == expected


def test_a_write_is_its_own_cause_beside_a_small_scan(cpr):
    run = streaming(810).range("Scan", 0, 10).read(1, MIB).range("Sink", 10, 810)
    run.transfer("FileHandle::pwrite", 10, 8 * MIB, took=0.01).task(10.01, 810, thread=20)
    first, *_ = rows = cpr.json("diagnose", run, "--by", "cause")
    assert (first["cause"], first["critical_ns"], first["setting"]) == ("write", 800 * MS, None)
    assert "1 write, 8.00 MiB" in first["evidence"]
    assert [row["critical_ns"] for row in rows if row["cause"] == "scan"] == [10 * MS]


# ---- Metadata


@pytest.mark.parametrize(
    ("label", "took", "expected"),
    [("ParquetMetadata", 51, {"max_footer_samples": 1}), ("ParquetMetadata", 50, {}), ("_sample_rg_sizes", 90, {})],
)
def test_fewer_footers_are_sampled_where_that_leads(cpr, label, took, expected):
    run = streaming().range("collect_statistics", 0, 100).range(label, 0, took)
    assert pasted(finding(cpr, "metadata", run)) == expected


@pytest.mark.parametrize(("samples", "expected"), [(10, {"max_footer_samples": 5}), (1, {}), (0, {})])
def test_samples_are_halved_but_never_to_none(cpr, samples, expected):
    run = streaming().range("ParquetMetadata", 0, 100)
    assert (
        pasted(finding(cpr, "metadata", run, results=logged(run, parquet={"max_footer_samples": samples}))) == expected
    )


def test_a_remote_run_samples_no_footers_by_default_so_one_is_not_fewer(cpr):
    run = scanning(1, splits=1, took=40, path=REMOTE_FILE, rest=60).range("ParquetMetadata", 40, 100)
    assert action(cpr, "metadata", run) == "speed-up"
