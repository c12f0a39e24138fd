"""Each rule of `diagnose`'s advice: a case in which it holds, and near misses in which it must not.

Reading a report is what takes time here. So cases often share one, each as a query that is named after it.
"""

import json
import re
import shlex

import pytest
import results_files
from builder import Run, Suite
from results_files import MS
from shell import words_of

import cpr as product

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
# CUPTI's direction, source and target of a copy
FROM_PAGEABLE = (1, 0, 2)
FROM_PINNED = (1, 1, 2)
WITHIN_GPU = (8, 2, 2)

VARIABLES = {
    "max_concurrent_io_tasks": "CUDF_POLARS__EXECUTOR__MAX_CONCURRENT_IO_TASKS",
    "num_py_executors": "CUDF_POLARS__EXECUTOR__NUM_PY_EXECUTORS",
    "kvikio_nthreads": "CUDF_POLARS__EXECUTOR__KVIKIO_NTHREADS",
    "target_partition_size": "CUDF_POLARS__EXECUTOR__TARGET_PARTITION_SIZE",
    "broadcast_limit": "CUDF_POLARS__EXECUTOR__BROADCAST_LIMIT",
    "max_footer_samples": "CUDF_POLARS__PARQUET_OPTIONS__MAX_FOOTER_SAMPLES",
    "max_row_group_samples": "CUDF_POLARS__PARQUET_OPTIONS__MAX_ROW_GROUP_SAMPLES",
    "spill_device_limit": "RAPIDSMPF_SPILL_DEVICE_LIMIT",
    "pinned_initial_pool_size": "RAPIDSMPF_PINNED_INITIAL_POOL_SIZE",
}


def streaming():
    """An empty suite on the streaming engine, which a range of rapidsmpf's shows."""
    return Suite().range("rapidsmpf::Shuffler::Shuffler", 0, 1, domain="rapidsmpf").sync(0, 1)


def logged(run, **setup):
    """The line of a results file that has a suite's durations, and so is of that run."""
    times = {query: [took / MS for took in durations] for query, durations in run.durations.items()}
    return results_files.line(times, **setup)


def finding(cpr, cause, report, *flags, results=None):
    """The leading row of a cause. `results` is a line for `--results`."""
    if results:
        flags = (*flags, "--results", results_files.save("results.jsonl", results))
    return next(row for row in cpr.json("diagnose", report, *flags) if row["cause"] == cause)


def by_query(cpr, cause, report):
    """The row of a cause in each query."""
    rows = cpr.json("diagnose", report, "--by", "query,cause")
    return {row["query"]: row for row in rows if row["cause"] == cause}


def says(row, phrase):
    return phrase in (row["advice"] or "")


def change(row):
    """A row's setting, its current value and the one to try, or None. The line to paste must agree with them."""
    if row["setting"] is None:
        assert [row["current"], row["proposed"], row["env"]] == [None, None, None]
        return None
    assert row["env"] == f"{VARIABLES[row['setting']]}={row['proposed']}"
    return (row["setting"], row["current"], row["proposed"])


# ---- Paid once


def test_one_long_call_is_paid_once_and_no_reason_for_a_pool(cpr):
    run = Run().range("step", 0, 200 * MS).call("cudaMalloc", 0, 99 * MS).call("cudaStreamCreate", 99 * MS, 190 * MS)
    for at in range(20):
        run.call("cudaFree", 190 * MS + at, 190 * MS + at + 1)
    rows = {row["cause"]: row for row in cpr.json("diagnose", run)}
    for cause in ("alloc", "cuda"):
        assert says(rows[cause], "paid once")
        assert says(rows[cause], "second run")
        assert not says(rows[cause], "pool")
        assert change(rows[cause]) is None


def test_a_call_is_paid_once_if_it_is_over_four_fifths_of_its_cause(cpr):
    run = Suite()
    run.iteration("over").call("cudaStreamCreate", 0, 81).call("cudaStreamCreate", 81, 100)
    run.iteration("just").call("cudaEventCreate", 0, 80).call("cudaEventCreate", 80, 100)
    rows = by_query(cpr, "cuda", run)
    assert says(rows["over"], "paid once")
    assert rows["just"]["advice"] is None


def test_a_call_that_a_warm_iteration_repeats_is_not_paid_once(cpr, saved):
    run = Suite()
    for allocating in (90, 2, 2):
        run.iteration(took=200).call("cudaMalloc", 0, allocating).call("cudaHostAlloc", 100, 190)
    report = saved(run)
    assert says(finding(cpr, "alloc", report, "--iteration", 0), "warm up")
    assert finding(cpr, "pinned", report, "--iteration", 0)["advice"] is None
    assert finding(cpr, "pinned", report)["advice"] is None


def test_code_that_warm_iterations_load_too_is_not_paid_once(cpr, saved):
    run = Suite()
    for _ in range(2):
        run.iteration().call("cuModuleLoadData", 0, 40).call("cuModuleLoadData", 50, 90)
    report = saved(run)
    assert not says(finding(cpr, "load", report), "paid once")
    assert not says(finding(cpr, "load", report, "--iteration", 0), "paid once")


def test_code_that_only_the_cold_iteration_loads_is_paid_once(cpr):
    run = Suite().iteration().call("cuModuleLoadData", 0, 40).call("cuModuleLoadData", 50, 90)
    run.iteration().busy(0, 100)
    assert says(finding(cpr, "load", run, "--iteration", 0), "loaded when it is first used")


# ---- Reading and writing


def local_scan(run, end=100):
    return run.range("SplitScan: /data/orders.parquet [1/2]", 0, end).range("Scan", 0, end).read(1, MIB)


def remote_scan(run, end=100):
    run.range("SplitScan: s3://tpch/orders.parquet [1/2]", 0, end).range("Scan", 0, end)
    return run.transfer("RemoteHandle::pread", 1, MIB)


def kvikio_tasks(run, ends):
    """Give each of kvikio's threads a task, from 0 to its end."""
    for thread, end in enumerate(ends, 10):
        run.range("task", 0, end, domain="libkvikio", thread=thread)
    return run


def test_kvikio_gets_more_threads_only_if_all_are_busy_for_most_of_the_scan(cpr):
    run = streaming()
    kvikio_tasks(local_scan(run.iteration("full")), [100, 100, 100, 51])
    kvikio_tasks(local_scan(run.iteration("half")), [100, 100, 100, 50])
    rows = by_query(cpr, "scan", run)
    assert change(rows["full"]) == ("kvikio_nthreads", "4", "16")
    assert says(rows["full"], "51%")
    assert change(rows["half"]) is None


def test_a_pool_with_threads_that_never_worked_is_not_full(cpr, saved):
    run = kvikio_tasks(local_scan(streaming().iteration()), [100])
    report = saved(run)

    def advised(threads):
        return change(finding(cpr, "scan", report, results=logged(run, executor={"kvikio_nthreads": threads})))

    assert advised(1) == ("kvikio_nthreads", "1", "4")
    assert advised(16) is None
    assert advised(None) is None  # null is the default, which is 4 threads


LOCAL_FILE = "/data/orders.parquet"
REMOTE_FILE = "s3://tpch/orders.parquet"


def scans(run, at_once, *, rounds=2, path=LOCAL_FILE, took=50, first_thread=2):
    """Add scans of a file: so many at once, in rounds that follow each other."""
    for start in range(0, rounds * took, took):
        for thread in range(first_thread, first_thread + at_once):
            run.range(f"ParquetScanTask: {path} [1/2]", start, start + took, thread=thread)
            run.range("Scan", start, start + took, thread=thread)
    return run


def pasted(row):
    """The settings that a row's variables would give, by name."""
    names = {variable: name for name, variable in VARIABLES.items()}
    assignments = (word.split("=", 1) for word in shlex.split(row["env"] or ""))
    return {names[variable]: json.loads(value) for variable, value in assignments}


def limits(local, remote):
    return {"max_concurrent_io_tasks": {"local": local, "remote": remote}}


def test_a_limit_on_reads_is_raised_only_where_it_is_reached(cpr):
    run = streaming()
    scans(run.iteration("reached"), 2)
    scans(run.iteration("one"), 1, rounds=4, took=25)
    scans(run.iteration("nothing_waits"), 2, rounds=1, took=100)
    scans(scans(run.iteration("two_tables"), 1), 1, path="/data/lineitem.parquet", first_thread=3)
    scans(scans(run.iteration("half"), 1), 1, rounds=1, took=50, first_thread=3)
    scans(scans(run.iteration("over_half"), 1), 1, rounds=1, took=51, first_thread=3)
    rows = by_query(cpr, "scan", run)
    assert pasted(rows["reached"]) == pasted(rows["over_half"]) == limits(4, 8)
    assert [rows["reached"][key] for key in ("setting", "current", "proposed")] == [
        "max_concurrent_io_tasks",
        None,
        "4",
    ]
    assert says(rows["over_half"], "limit of 2 local reads at a time for 51%")
    assert [rows[query]["advice"] for query in ("one", "nothing_waits", "two_tables", "half")] == [None] * 4


def test_a_huge_limit_with_one_read_in_flight_is_not_doubled(cpr):
    run = scans(streaming().iteration(), 1)
    assert finding(cpr, "scan", run, results=logged(run, executor=limits(65_536, 65_536)))["advice"] is None


def test_reads_that_outnumber_the_default_limit_show_that_it_is_not_known(cpr):
    assert finding(cpr, "scan", scans(streaming().iteration(), 3))["advice"] is None


def test_raising_one_transports_limit_keeps_the_others(cpr):
    run = scans(streaming().iteration(), 2)
    assert pasted(finding(cpr, "scan", run, results=logged(run, executor=limits(2, 64)))) == limits(4, 64)


def test_a_full_pool_gets_more_threads_and_the_limit_rises_only_if_it_is_reached_too(cpr, saved):
    run = scans(streaming().iteration(), 8, path=REMOTE_FILE)
    report = saved(run)

    def advised(**executor):
        return pasted(finding(cpr, "scan", report, results=logged(run, executor=executor)))

    assert advised() == {"num_py_executors": 16, **limits(2, 16)}
    assert advised(**limits(16, 16)) == {"num_py_executors": 16}  # and never 32 reads, which would add none
    assert advised(num_py_executors=16) == limits(2, 16)
    assert advised(num_py_executors=16, **limits(2, 16)) == {}
    assert not re.search("(?i)kvikio_nthreads|pinned_memory|prefetch_file_metadata", cpr.text("diagnose", report))


def test_a_pool_with_a_thread_to_spare_is_not_full(cpr):
    assert finding(cpr, "scan", scans(streaming().iteration(), 7, path=REMOTE_FILE))["advice"] is None


@pytest.mark.parametrize(("limit", "pool"), [(4, {}), (5, {"num_py_executors": 16})])
def test_a_limit_that_would_pass_the_pool_takes_the_pool_with_it(cpr, limit, pool):
    run = scans(streaming().iteration(), limit, path=REMOTE_FILE)
    row = finding(cpr, "scan", run, results=logged(run, executor=limits(2, limit)))
    assert pasted(row) == limits(2, 2 * limit) | pool


@pytest.mark.parametrize(("partition_gib", "expected"), [(20, limits(4, 8)), (21, {})])
def test_a_limit_is_never_raised_past_what_the_gpu_can_hold(cpr, partition_gib, expected):
    run = scans(streaming().iteration(), 2)
    executor = {"target_partition_size": partition_gib * GIB, "min_device_size": 80 * GIB}
    assert pasted(finding(cpr, "scan", run, results=logged(run, executor=executor))) == expected


@pytest.mark.parametrize(("partition_gib", "expected"), [(5, {"num_py_executors": 16}), (10, {})])
def test_a_pool_is_never_raised_past_what_the_gpu_can_hold(cpr, partition_gib, expected):
    run = scans(streaming().iteration(), 8, path=REMOTE_FILE)
    executor = {"target_partition_size": partition_gib * GIB, "min_device_size": 80 * GIB, **limits(2, 64)}
    assert pasted(finding(cpr, "scan", run, results=logged(run, executor=executor))) == expected


def test_one_variable_has_one_value_for_a_local_and_a_remote_query(cpr):
    run = streaming()
    scans(run.iteration("local"), 2)
    scans(run.iteration("remote"), 3, path=REMOTE_FILE)
    results = results_files.save("results.jsonl", logged(run, executor=limits(2, 3)))
    rows = cpr.json("diagnose", run, "--results", results, "--by", "query,cause")
    assert [pasted(row) for row in rows if row["cause"] == "scan"] == [limits(4, 6)] * 2


def test_the_demos_page_gives_each_variable_one_value(cpr, fixture):
    assignments = set(re.findall(r"(CUDF_POLARS__\w+)=([^\s<]+)", cpr.text("html", fixture("demo.sqlite"), "-o", "-")))
    assert len(assignments) == len(dict(assignments)) > 0


@pytest.mark.parametrize(
    ("top_path", "other_path", "transport"),
    [(REMOTE_FILE, LOCAL_FILE, "remote"), (LOCAL_FILE, REMOTE_FILE, "local")],
    ids=["remote", "local"],
)
def test_the_transport_is_that_of_the_query_that_gains_most(cpr, top_path, other_path, transport):
    run = streaming()
    scans(run.iteration(1), 2, path=top_path, took=30)
    scans(run.iteration(2), 2, path=other_path, took=45).busy(0, 100)  # the longer scans, but a kernel hides them
    row = finding(cpr, "scan", run, results=logged(run, executor=limits(2, 2)))
    assert row["top_query"] == 1
    assert says(row, f"limit of 2 {transport} reads")


@pytest.mark.parametrize(
    ("name", "expected"), [("limit-reached", limits(2, 4)), ("pool-full", {"num_py_executors": 16})]
)
def test_the_real_scan_actor(cpr, runner, name, expected):
    """Both set the limit by its variable, to 2 and to 16. Their reads are recorded as remote."""
    report = runner(f"{name}.sqlite")
    assert pasted(finding(cpr, "scan", report, "--results", runner(f"{name}.jsonl"))) == expected
    assert pasted(finding(cpr, "scan", report)) == expected


def started_as(run, *command):
    for name, word in zip(["COMMAND", "ARGUMENT_0", "ARGUMENT_1"], command, strict=False):
        run.add("META_DATA_CAPTURE", name=f"PROCESS_0:{name}", value=word)
    return run


def test_the_runner_gets_the_pools_variable(cpr):
    run = started_as(streaming(), "python", "-m", "cudf_polars.streaming.benchmarks.pdsh")
    assert "num_py_executors" in pasted(finding(cpr, "scan", scans(run.iteration(), 8, path=REMOTE_FILE)))


def test_a_script_gets_the_pools_python_option_since_its_engine_ignores_the_variable(cpr):
    run = started_as(streaming(), "python", "etl.py")
    row = finding(cpr, "scan", scans(run.iteration(), 8, path=REMOTE_FILE))
    assert row["setting"] == "num_py_executors"
    assert re.search(r"executor_options|from_options|StreamingOptions|SPMDEngine|GPUEngine", row["advice"])


def test_writes_are_called_writing_and_get_no_setting_for_reads(cpr, saved):
    run = streaming().iteration().range("Sink", 0, 100).transfer("FileHandle::pwrite", 0, 8 * MIB, took=100)
    report = saved(kvikio_tasks(run, [100, 100, 100, 100]))
    rows = [row for row in cpr.json("diagnose", report) if row["cause"] == "scan"]
    assert [row["advice"] for row in rows] == [None, None]  # those of the Sink, and of kvikio's threads

    text = cpr.text("diagnose", report)
    assert "Writing data" in text
    assert "1 local write, 8.0" in text
    assert "Reading data" not in text


# ---- Metadata


def test_the_sampling_that_leads_the_metadata_time_is_lowered(cpr):
    run = streaming()
    run.iteration("footers").range("collect_statistics", 0, 100).range("ParquetMetadata", 0, 51)
    run.iteration("groups").range("collect_statistics", 0, 100).range("_sample_rg_sizes", 0, 51)
    run.iteration("half").range("collect_statistics", 0, 100).range("ParquetMetadata", 0, 50)
    run.iteration("prefetch").range("prefetch_parquet_file_metadata_for_ir", 0, 100)
    rows = by_query(cpr, "metadata", run)
    assert change(rows["footers"]) == ("max_footer_samples", None, "1")
    assert change(rows["groups"]) == ("max_row_group_samples", None, "0")
    assert rows["half"]["advice"] is None
    assert rows["prefetch"]["advice"] is None


def test_samples_are_halved_from_their_recorded_number_and_never_from_none(cpr, saved):
    run = streaming().iteration().range("ParquetMetadata", 0, 100)
    report = saved(run)

    def advised(samples):
        return change(finding(cpr, "metadata", report, results=logged(run, parquet={"max_footer_samples": samples})))

    assert advised(10) == ("max_footer_samples", "10", "5")
    assert advised(0) is None


def test_a_remote_run_samples_no_footers_by_default_so_one_is_not_fewer(cpr):
    run = remote_scan(streaming().iteration(), end=40).range("ParquetMetadata", 40, 100)
    assert change(finding(cpr, "metadata", run)) is None


# ---- Spills


def spill(run, allocating=0, size=GIB, **where):
    """Add a spill of 100 ns, of which some is an allocation from the pinned pool."""
    run.spill(0, 100, size, **where)
    if allocating:
        run.call("cuMemAllocFromPoolAsync", 0, allocating, **where)
    return run


def test_a_spill_that_is_over_a_quarter_allocation_gets_a_pinned_pool_of_its_size(cpr):
    run = streaming()
    spill(run.iteration("over"), allocating=26)
    spill(run.iteration("just"), allocating=25)
    rows = by_query(cpr, "spill", run)
    assert change(rows["over"]) == ("pinned_initial_pool_size", None, str(GIB))
    assert change(rows["just"]) == ("target_partition_size", None, "750000000")


def test_a_spill_of_unknown_size_says_how_to_learn_it(cpr):
    row = finding(cpr, "spill", spill(streaming().iteration(), allocating=26, size=None))
    assert change(row) is None
    assert says(row, "--rapidsmpf-statistics")


@pytest.mark.parametrize("source", ["marks", "results file"])
@pytest.mark.parametrize(
    ("flags", "gib"),
    [([], 4), (["--query", 1], 2), (["--iteration", 0], 8), (["--query", 1, "--iteration", 0], 3)],
    ids=["warm", "one query", "cold", "one iteration"],
)
def test_the_pinned_pool_fits_the_largest_spill_of_the_diagnosed_iterations(cpr, source, flags, gib):
    sizes = {1: [3 * GIB, 2 * GIB], 2: [8 * GIB, 4 * GIB]}  # of each query's cold and warm iteration
    run = streaming()
    for query, query_sizes in sizes.items():
        for size in query_sizes:
            spill(run.iteration(query), allocating=50, size=size if source == "marks" else None)
    results = logged(run)
    if source == "results file":
        for query, query_sizes in sizes.items():
            for record, size in zip(results["records"][query], query_sizes, strict=True):
                record["statistics"] = {"copy-device-to-pinned_host-bytes": {"value": size}}
    assert finding(cpr, "spill", run, *flags, results=results)["proposed"] == str(gib * GIB)


def test_the_pinned_pool_has_one_size_for_all_queries(cpr):
    run = streaming()
    spill(run.iteration(1), allocating=50, size=GIB)
    spill(run.iteration(2), allocating=50, size=2 * GIB)
    assert [row["proposed"] for row in by_query(cpr, "spill", run).values()] == [str(2 * GIB)] * 2


def test_the_pinned_pool_goes_by_the_results_file(cpr, saved):
    run = spill(streaming().iteration(), allocating=50)
    report = saved(run)

    def advised(to_pinned=0, **rapidsmpf):
        results = logged(run, rapidsmpf=rapidsmpf, executor={"target_partition_size": 1000})
        return change(finding(cpr, "spill", report, results=results_files.with_spills(results, 1, to_pinned=to_pinned)))

    assert advised(to_pinned=3 * GIB) == ("pinned_initial_pool_size", "0", str(3 * GIB))
    assert advised(pinned_initial_pool_size=str(GIB)) == ("target_partition_size", "1000", "500")
    assert advised(pinned_memory="false") == ("target_partition_size", "1000", "500")


def test_each_rank_has_its_own_pinned_pool(cpr):
    run = streaming().iteration()
    for process in (1, 2, 3, 4):
        spill(run.range("Join", 0, 100, process=process), allocating=50, process=process)
    assert change(finding(cpr, "spill", run)) == ("pinned_initial_pool_size", None, str(GIB))


def with_gpu_memory(run, size):
    run.add("TARGET_INFO_CUDA_DEVICE", gpuId=0, cudaId=0, pid=1)
    return run.add("TARGET_INFO_GPU", id=0, name="NVIDIA L4", uuid="", totalMemory=size)


def test_a_spill_limit_under_its_default_is_raised_and_else_partitions_are_halved(cpr, saved):
    run = spill(with_gpu_memory(streaming(), 20 * GIB).iteration()).busy(0, 1)
    report = saved(run)

    def advised(limit):
        results = logged(run, rapidsmpf={"spill_device_limit": limit}, executor={"target_partition_size": 1000})
        return change(finding(cpr, "spill", report, results=results))

    assert advised("50%") == ("spill_device_limit", "50%", "80%")
    assert advised("15GiB") == ("spill_device_limit", "15GiB", "80%")
    assert advised("80%") == ("target_partition_size", "1000", "500")
    assert advised("17GiB") == ("target_partition_size", "1000", "500")
    half_of_the_default = GIB // 4  # which is 2.5% of this GPU
    assert change(finding(cpr, "spill", report)) == ("target_partition_size", None, str(half_of_the_default))


# ---- Allocations


def calls(run, name, count, took=2, start=0):
    """Add some calls, one straight after the other."""
    for at in range(start, start + count * took, took):
        run.call(name, at, at + took)
    return run


def test_many_plain_allocations_need_a_pool_and_a_slow_pool_needs_a_size(cpr):
    run = Suite()
    calls(run.iteration("many"), "cudaMalloc", 5)
    calls(run, "cudaFree", 5, start=50)
    calls(run.iteration("few"), "cudaMalloc", 9)
    calls(run.iteration("growing", took=10 * MS), "cudaMallocFromPoolAsync", 5, took=MS)
    calls(run, "cudaMalloc", 10, start=5 * MS)
    calls(run.iteration("grown", took=10 * MS), "cudaMallocFromPoolAsync", 10, took=MS - 1)
    rows = by_query(cpr, "alloc", run)
    assert says(rows["many"], "10 calls")
    assert says(rows["many"], "Use a memory pool")
    assert rows["few"]["advice"] is None
    assert says(rows["growing"], "initial size")
    assert not says(rows["growing"], "Use a memory pool")
    assert rows["grown"]["advice"] is None


# ---- Copies


def test_large_transfers_are_pinned_if_pageable_and_overlapped_if_pinned(cpr):
    run = Suite()
    run.iteration("pageable").copy(0, 90, 256 * KIB, kinds=FROM_PAGEABLE)
    run.iteration("smaller").copy(0, 90, 255 * KIB, kinds=FROM_PAGEABLE)
    run.iteration("pinned").copy(0, 80, MIB, kinds=FROM_PINNED, start=10).busy(10, 30)
    run.iteration("hidden").copy(0, 80, MIB, kinds=FROM_PINNED, start=10).busy(10, 50)
    run.iteration("device").copy(0, 90, MIB, kinds=WITHIN_GPU)
    rows = by_query(cpr, "copy", run)
    assert says(rows["pageable"], "Pin the host buffers")
    assert says(rows["pinned"], "no kernel runs during 75%")
    assert says(rows["pinned"], "Overlap")
    assert not says(rows["pinned"], "Pin the")
    assert [rows[query]["advice"] for query in ("smaller", "hidden", "device")] == [None, None, None]


def test_one_copy_call_that_moves_much_is_not_paid_once(cpr):
    run = Suite().iteration().call("cudaMemcpy", 0, 100).copy("again", 90, GIB, kinds=FROM_PAGEABLE, start=5)
    assert says(finding(cpr, "copy", run), "Pin the host buffers")


def test_many_small_copies_are_batched(cpr):
    run = Suite()
    for query, count, size in (("many", 100, 64), ("fewer", 99, 64), ("larger", 100, 64 * KIB)):
        run.iteration(query, took=1000)
        for launch in range(0, 10 * count, 10):
            run.copy(launch, 1, size)
    rows = by_query(cpr, "copy", run)
    assert says(rows["many"], "100 copies")
    assert says(rows["many"], "64 B each")
    assert says(rows["many"], "Batch")
    assert rows["fewer"]["advice"] is None
    assert rows["larger"]["advice"] is None


# ---- Kernels


def test_a_kernel_with_fewer_blocks_than_sms_cannot_fill_the_gpu(cpr):
    run = Suite().gpu(0, "Tesla V100", sms=80)

    def query(name, operator):
        return run.iteration(name, took=100 * MS).range(operator, 0, 1000)

    query("pages", "Scan").kernel("gpuDecodePageData", 0, 46 * MS, blocks=6)
    query("probe", "Join").kernel("probe", 0, 46 * MS, blocks=79)
    query("full", "Join").kernel("probe", 0, 46 * MS, blocks=80)
    query("half", "Join").kernel("probe", 0, 20 * MS, blocks=6).kernel("probe", 5, 20 * MS, start=50 * MS)
    run.iteration("brief", took=2000).range("Join", 0, 1000)
    for launch in range(0, 1000, 100):
        run.kernel("probe", launch, 50, blocks=1)

    rows = by_query(cpr, "kernel", run)
    assert says(rows["pages"], "6 blocks for 80 SMs")
    assert says(rows["pages"], "more, smaller pages")
    assert says(rows["probe"], "79 blocks for 80 SMs")
    assert says(rows["probe"], "more blocks")
    assert says(rows["brief"], "fewer, larger launches")
    assert says(rows["full"], "ncu command")
    assert says(rows["half"], "ncu command")


def test_any_other_kernel_gets_the_command_that_profiles_it(cpr):
    run = Suite().add("META_DATA_CAPTURE", name="PROCESS_0:COMMAND", value="python")
    run.iteration("kernel", took=90 * MS).range("Sort", 0, 5).kernel("probe", 0, 10 * MS)
    run.kernel("scatter", 1, 20 * MS, start=12 * MS)
    run.range("Join", 5, 9).kernel("probe", 5, 50 * MS, start=32 * MS, blocks=1)  # the GPU's size is not recorded
    run.iteration("graph", took=90 * MS).graph(0, 80 * MS)
    run.iteration("engine", took=90 * MS).decompress(0, 80 * MS)
    run.iteration("tiny", took=10_000).kernel("probe", 0, 9_000)  # little more than any kernel takes
    rows = by_query(cpr, "kernel", run)
    assert rows["tiny"]["advice"] is None
    assert rows["graph"]["advice"] is None
    assert rows["engine"]["advice"] is None

    command = re.search("cpr ncu command .*", rows["kernel"]["advice"])[0]
    ncu_line = cpr.text(*words_of(command))
    assert "cudf_polars@Join/" in ncu_line
    assert "_Z5probe" in ncu_line


# ---- Partitions


def operators(run, query=1, *, short, long=0):
    """Add an iteration with some operators of 10 ns, each half in a launch, and some of 1 ms."""
    run.iteration(query, took=10 * short + MS * long)
    for at in range(0, 10 * short, 10):
        run.range("Select", at, at + 10).call("cudaLaunchKernel", at, at + 5).busy(at + 5, at + 6)
    for at in range(10 * short, 10 * short + MS * long, MS):
        run.range("Select", at, at + MS)
    return run


def test_hundreds_of_short_operators_need_larger_partitions(cpr, saved):
    run = streaming()
    operators(run, "hundreds", short=200)
    operators(run, "fewer", short=199)
    operators(run, "half", short=100, long=100)
    report = saved(run)
    for cause in ("launch", "host"):
        rows = by_query(cpr, cause, report)
        assert change(rows["hundreds"]) == ("target_partition_size", None, "3000000000")
        assert change(rows["fewer"]) is None
        assert change(rows["half"]) is None


@pytest.mark.parametrize(("gib", "proposed"), [(5, str(10 * GIB)), (6, None), (60, None)])
def test_partitions_are_doubled_only_if_the_gpu_holds_one_for_each_of_8_threads(cpr, gib, proposed):
    run = operators(streaming(), short=200)
    results = logged(run, executor={"target_partition_size": gib * GIB, "min_device_size": 80 * GIB})
    assert finding(cpr, "launch", run, results=results)["proposed"] == proposed


@pytest.mark.parametrize(
    ("path", "samples", "also"),
    [("s3://tpch", None, {"max_footer_samples": 3}), ("s3://tpch", 1, {}), ("/data/tpch", None, {})],
)
def test_the_size_of_remote_partitions_needs_footer_samples_too(cpr, path, samples, also):
    run = operators(streaming(), short=200)
    setup = {"executor": {"target_partition_size": 1000}, "parquet": {"max_footer_samples": samples}}
    row = finding(cpr, "launch", run, results=logged(run, dataset_path=path, **setup))
    assert pasted(row) == {"target_partition_size": 2000} | also


def test_a_run_that_spills_is_not_told_both_to_halve_and_to_double_its_partitions(cpr):
    run = spill(operators(streaming(), short=200).iteration(2))
    assert {change(row) for row in cpr.json("diagnose", run)} == {None, ("target_partition_size", None, "750000000")}


# ---- Shuffles


def shuffle(run):
    return run.range("rapidsmpf::Shuffler::insert", 0, 100, domain="rapidsmpf")


def test_the_broadcast_limit_is_raised_if_it_is_low_or_a_join_shuffled(cpr, saved):
    run = shuffle(with_gpu_memory(streaming(), 100_000).iteration()).busy(0, 1).range("Join", 0, 1)
    report = saved(run)

    def advised(limit, decision=None):
        results = logged(run, executor={"broadcast_limit": limit})
        if decision:
            results_files.with_traces(results, 1, scans=[(0, 1)], joins=[(1, 2)], decision=decision)
        return finding(cpr, "shuffle", report, results=results)

    default = 15_000  # 15% of this GPU
    assert change(advised(default - 1)) == ("broadcast_limit", "14999", "15000")
    assert change(advised(default)) is None
    assert change(advised(default, "broadcast_left")) is None
    assert change(advised(30_000, "shuffle")) is None  # twice that is over half of the GPU

    shuffled = advised(default, "shuffle")
    assert change(shuffled) == ("broadcast_limit", "15000", "30000")
    assert says(shuffled, "o_orderkey")
    assert finding(cpr, "shuffle", report)["advice"] is None


def test_a_run_with_no_join_gets_no_setting_for_joins(cpr):
    run = shuffle(streaming().iteration()).range("GroupBy", 0, 1)
    assert finding(cpr, "shuffle", run, results=logged(run, executor={"broadcast_limit": 1}))["advice"] is None


# ---- Too little to gain


@pytest.mark.parametrize(("took", "is_advised"), [(20, True), (19, False)])
def test_advice_must_be_able_to_save_2_percent_of_the_run(cpr, took, is_advised):
    run = streaming().iteration(took=1000).range("ParquetMetadata", 0, took)
    assert bool(finding(cpr, "metadata", run)["advice"]) == is_advised


# ---- Recording more


def unexplained():
    """An iteration of which half is host code and half is untraced."""
    return Suite().iteration().range("Join", 0, 50).sync(0, 1)


def host_advice(cpr, run):
    advice = dict(cpr.rows("cause advice", "diagnose", run))
    return [advice["host"], advice["untraced"]]


def test_time_that_nothing_explains_asks_for_samples_and_os_calls(cpr):
    for advice in host_advice(cpr, unexplained()):
        assert "--sample" in advice
        assert "osrt" in advice


def test_os_calls_are_not_asked_for_again_and_no_samples_if_they_explain_the_time(cpr):
    host, untraced = host_advice(cpr, unexplained().os_call("read", 50, 90))
    assert "--sample" in host
    assert "osrt" not in host
    assert untraced is None


def test_samples_are_not_asked_for_again(cpr):
    assert host_advice(cpr, unexplained().sample(500, "after_the_query")) == [None, None]


def test_samples_are_not_asked_of_a_machine_that_could_not_take_them(cpr):
    run = unexplained().add("DIAGNOSTIC_EVENT", severity=2, text="CPU IP/backtrace sampling not supported")
    assert host_advice(cpr, run) == [None, None]


# ---- Which runs have the settings


def troubled(run, domain="cudf_polars"):
    """Add a query for each of three troubles that the streaming engine has a setting for, and no sign of it."""
    kvikio_tasks(run.iteration(1).range("Scan", 0, 100, domain=domain).read(1, MIB), [100, 100])
    run.iteration(2).range("ParquetMetadata", 0, 100, domain=domain)
    run.iteration(3, took=2000).sync(0, 1)
    for at in range(0, 2000, 10):
        run.range("Select", at, at + 10, domain=domain)
    return run


def settings(cpr, *words):
    return {row["setting"] for row in cpr.json("diagnose", *words)} - {None}


def test_only_the_streaming_engine_gets_its_settings(cpr, saved):
    run = troubled(Suite())
    report = saved(run)
    assert settings(cpr, report) == set()
    assert "untested" not in cpr.text("diagnose", report)

    results = logged(run, executor={"target_partition_size": 1000, "kvikio_nthreads": 2})
    advised = settings(cpr, report, "--results", results_files.save("streaming.jsonl", results))
    assert advised == {"kvikio_nthreads", "max_footer_samples", "target_partition_size"}


def test_the_real_runner_on_the_in_memory_engine_gets_no_settings(cpr, runner):
    assert settings(cpr, runner("in-memory.sqlite"), "--results", runner("in-memory.jsonl")) == set()


def test_a_results_file_that_says_in_memory_wins_over_the_labels(cpr):
    run = troubled(streaming())
    results = logged(run, executor={"name": "in-memory", "target_partition_size": 1000})
    assert settings(cpr, run, "--results", results_files.save("results.jsonl", results)) == set()


def test_another_program_gets_no_settings_even_if_it_uses_rapidsmpf(cpr):
    run = Run().range("Scan", 0, 100, domain="mine").read(1, MIB)
    run.range("step", 100, 300, domain="mine").spill(100, 200, GIB).call("cuMemAllocFromPoolAsync", 100, 150)
    rows = cpr.json("diagnose", kvikio_tasks(run, [100, 100]), "--domain", "mine")
    assert {"scan", "spill"} <= {row["cause"] for row in rows}
    assert {row["setting"] for row in rows} == {None}


def test_a_setting_that_an_older_runner_lacks_is_not_advised(cpr, saved):
    run = spill(troubled(streaming()).iteration(4), allocating=50)
    report = saved(run)
    assert settings(cpr, report) == {"kvikio_nthreads", "max_footer_samples", "pinned_initial_pool_size"}

    executor = {"name": "streaming", "target_partition_size": 1000, "max_io_threads": 2}
    results = logged(run) | {"config_options": {"executor": executor}}
    assert settings(cpr, report, "--results", results_files.save("old.jsonl", results)) == {"target_partition_size"}


# ---- The table


def test_the_table_gives_advice_once_and_says_how_to_confirm_it(cpr):
    run = operators(streaming(), short=200)
    results = results_files.save("mine.jsonl", logged(run, executor={"target_partition_size": 1000}))
    text = cpr.text("diagnose", run, "--results", results)
    assert text.count("target_partition_size = 2000 (now: 1000)") == 1
    assert re.findall(r"(?m)^ *(CUDF_POLARS\S*)$", text) == ["CUDF_POLARS__EXECUTOR__TARGET_PARTITION_SIZE=2000"]
    assert 'The advice under "Launching kernels" holds here too' in text
    assert "untested" in text
    assert "cpr sweep trial.jsonl" in text  # not mine.jsonl, whose run under nsys would be the base


def test_each_setting_that_a_rule_names_has_its_variable():
    named = {name for name in product.SETTINGS for rule in product.RULES if re.search(rf"\b{name}\b", rule.doc)}
    assert {name: product.SETTINGS[name].variable for name in named} == VARIABLES
