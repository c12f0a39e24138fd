"""The rules of `diagnose`, but for those on reads: a case in which each holds, and near misses in which it must not."""

import json
import re

import pytest
import results_files
from builder import MS, InMs
from predictions import one_iteration
from sample_engine import (
    GIB,
    MIB,
    VARIABLES,
    action,
    finding,
    logged,
    pasted,
    scanning,
    streaming,
    with_gpu_memory,
)
from shell import words_of

import cpr as product

KIB = 1 << 10
# CUPTI's direction, source and target of a copy
FROM_PAGEABLE = (1, 0, 2)
FROM_PINNED = (1, 1, 2)
TO_PAGEABLE = (2, 2, 0)
TO_PINNED = (2, 2, 1)
WITHIN_GPU = (8, 2, 2)
NO_RULE = "speed-up"


def calls(run, name, count, took, start=0):
    """Add some calls, one straight after the other."""
    for number in range(count):
        run.call(name, start + number * took, start + (number + 1) * took)
    return run


# ---- Paid once


def test_one_long_call_is_paid_once_and_no_reason_for_a_pool(cpr, saved):
    run = one_iteration(200).call("cudaMalloc", 0, 99).call("cudaStreamCreate", 99, 190)
    report = saved(calls(run, "cudaFree", 20, 0.01, start=190))
    assert [action(cpr, cause, report) for cause in ("alloc", "cuda")] == ["paid-once"] * 2


@pytest.mark.parametrize(("longest", "expected"), [(81, "paid-once"), (80, NO_RULE)])
def test_a_call_is_paid_once_if_it_is_over_four_fifths_of_its_cause(cpr, longest, expected):
    run = one_iteration(100).call("cudaStreamCreate", 0, longest).call("cudaStreamCreate", longest, 100)
    assert action(cpr, "cuda", run) == expected


def test_a_call_that_a_warm_iteration_repeats_is_not_paid_once(cpr, saved):
    run = InMs()
    for iteration, allocating in enumerate([90, 2, 2]):
        run.origin = 200 * iteration
        run.window(1, iteration, 0, 200).call("cudaMalloc", 0, allocating).call("cudaHostAlloc", 100, 190)
    report = saved(run)
    assert action(cpr, "alloc", report, "--iteration", 0) == "paid-once"
    assert action(cpr, "pinned", report, "--iteration", 0) == NO_RULE
    assert action(cpr, "pinned", report) == NO_RULE


@pytest.mark.parametrize(("names", "expected"), [("abcd", "first-launches"), ("aabb", NO_RULE)])
def test_slow_first_launches_are_lazy_loading(cpr, names, expected):
    run = one_iteration(100)
    for number, name in enumerate(names):
        run.call("cudaLaunchKernel", 25 * number, 25 * number + 24).kernel(name, "again", 1, start=25 * number + 24)
    assert action(cpr, "launch", run) == expected


# ---- Spills


def spilling(allocating=0, size=GIB):
    """A spill of 100 ms, of which some is an allocation from the pinned pool."""
    return streaming().spill(0, 100, size).call("cuMemAllocFromPoolAsync", 0, allocating)


@pytest.mark.parametrize(
    ("allocating", "expected"), [(26, {"pinned_initial_pool_size": GIB}), (25, {"target_partition_size": 750_000_000})]
)
def test_a_spill_that_is_over_a_quarter_allocation_gets_a_pinned_pool_of_its_size(cpr, allocating, expected):
    assert pasted(finding(cpr, "spill", spilling(allocating))) == expected


def test_a_spill_of_unknown_size_says_how_to_learn_it(cpr):
    row = finding(cpr, "spill", spilling(allocating=26, size=None))
    assert (row["action"], row["setting"]) == ("pinned-pool", None)
    assert "--rapidsmpf-statistics" in row["advice"]


@pytest.mark.parametrize(("flags", "gib"), [([], 4), (["--iteration", 0], 8), (["--iteration", 1], 2)])
def test_the_pinned_pool_fits_the_largest_spill_of_the_diagnosed_iterations(cpr, flags, gib):
    run = spilling(allocating=50, size=8 * GIB)
    for iteration in (1, 2):
        run.origin += 100
        run.window(1, iteration, 0, 100).spill(0, 100, 2 * iteration * GIB).call("cuMemAllocFromPoolAsync", 0, 50)
    assert finding(cpr, "spill", run, *flags)["proposed"] == str(gib * GIB)


def test_the_advice_on_a_spill_goes_by_the_results_file(cpr, saved):
    run = spilling(allocating=50)
    report = saved(run)

    def advised(to_pinned=0, **rapidsmpf):
        results = logged(run, rapidsmpf=rapidsmpf, executor={"target_partition_size": 1000})
        return pasted(finding(cpr, "spill", report, results=results_files.with_spills(results, 1, to_pinned=to_pinned)))

    assert advised(to_pinned=3 * GIB) == {"pinned_initial_pool_size": 3 * GIB}
    assert advised(pinned_initial_pool_size=str(GIB)) == {"target_partition_size": 500}
    assert advised(pinned_memory="false") == {"pinned_memory": True}


def test_each_rank_has_its_own_pinned_pool(cpr):
    run = streaming()
    for process in (1, 2, 3, 4):
        run.range("Join", 0, 100, process=process).spill(0, 100, GIB, process=process)
        run.call("cuMemAllocFromPoolAsync", 0, 50, process=process)
    assert pasted(finding(cpr, "spill", run)) == {"pinned_initial_pool_size": GIB}


def test_a_spill_limit_under_its_default_is_raised_and_else_partitions_are_halved(cpr, saved):
    run = with_gpu_memory(spilling(), 20 * GIB)
    report = saved(run)

    def advised(limit):
        results = logged(run, rapidsmpf={"spill_device_limit": limit}, executor={"target_partition_size": 1000})
        return pasted(finding(cpr, "spill", report, results=results))

    assert advised("50%") == advised("15GiB") == {"spill_device_limit": "80%"}
    assert advised("80%") == advised("17GiB") == {"target_partition_size": 500}
    half_of_the_default = GIB // 4  # which is 2.5% of this GPU
    assert pasted(finding(cpr, "spill", report)) == {"target_partition_size": half_of_the_default}


@pytest.mark.parametrize(("path", "expected"), [("/a.parquet", "smaller-partitions"), ("/a.csv", NO_RULE)])
def test_csv_scans_ignore_the_size_of_partitions(cpr, path, expected):
    assert action(cpr, "spill", scanning(1, splits=1, path=path, rest=90).spill(10, 100, GIB, thread=2)) == expected


# ---- Allocations


@pytest.mark.parametrize(
    ("function", "count", "took", "expected"),
    [
        ("cudaMalloc", 10, 1, "memory-pool"),
        ("cudaMalloc", 9, 1, NO_RULE),
        ("cudaMallocFromPoolAsync", 10, 1, "pool-size"),
        ("cudaMallocFromPoolAsync", 10, 0.999, NO_RULE),
    ],
)
def test_many_plain_allocations_need_a_pool_and_a_slow_pool_needs_a_size(cpr, function, count, took, expected):
    assert action(cpr, "alloc", calls(one_iteration(10), function, count, took)) == expected


# ---- Copies


@pytest.mark.parametrize(
    ("size", "kinds", "expected"),
    [
        (256 * KIB, FROM_PAGEABLE, "pin-buffers"),
        (255 * KIB, FROM_PAGEABLE, NO_RULE),
        (GIB, TO_PAGEABLE, NO_RULE),  # Polars owns the buffers of a result
        (GIB, FROM_PINNED, NO_RULE),  # there is nothing to overlap it with
        (GIB, WITHIN_GPU, NO_RULE),
    ],
)
def test_large_transfers_from_pageable_memory_are_pinned(cpr, size, kinds, expected):
    run = one_iteration(100).range("Join", 0, 100).copy(0, 100, size, kinds=kinds).sync(1, 100)
    assert action(cpr, "copy", run) == expected


def test_pinned_transfers_are_overlapped_with_kernels_or_with_the_other_direction(cpr):
    def upload():
        return one_iteration(100).copy(0, 60, GIB, kinds=FROM_PINNED).sync(2, 100)

    assert action(cpr, "copy", upload().kernel("k", 1, 40, start=60)) == "overlap-copies"
    assert action(cpr, "copy", upload().copy(1, 40, GIB, kinds=TO_PINNED, start=60)) == "overlap-copies"
    assert action(cpr, "copy", upload().kernel("k", 1, 40, stream=8).sync(2, 3)) == NO_RULE


@pytest.mark.parametrize(
    ("count", "size", "expected"), [(100, 64, "batch-copies"), (99, 64, NO_RULE), (100, 64 * KIB, NO_RULE)]
)
def test_many_small_copies_are_batched(cpr, count, size, expected):
    run = one_iteration(count)
    for start in range(count):
        run.call("cudaMemcpyAsync", start, start + 0.9).copy("again", 0.1, size, start=start + 0.9)
    assert action(cpr, "copy", run) == expected


# ---- Kernels


def waiting_for(operator, kernel, blocks=None, took=50):
    run = one_iteration(took, sms=80).started_as("python")
    return run.range(operator, 0, took).kernel(kernel, 0, took, blocks=blocks).sync(took / 100, took)


@pytest.mark.parametrize(
    ("blocks", "took", "expected"), [(79, 50, "small-grid"), (80, 50, "slow-kernel"), (1, 0.04, "slow-kernel")]
)
def test_a_long_kernel_with_fewer_blocks_than_sms_cannot_fill_the_gpu(cpr, blocks, took, expected):
    row = finding(cpr, "kernel", waiting_for("Join", "probe", blocks, took))
    assert row["action"] == expected
    assert ("79 blocks for 80 SMs" in row["advice"]) == (blocks == 79)


def test_a_parquet_kernel_with_few_blocks_needs_more_pages(cpr):
    assert "more, smaller pages" in finding(cpr, "kernel", waiting_for("Scan", "gpuDecodePageData", 6))["advice"]


def test_any_other_kernel_gets_the_command_that_profiles_it(cpr):
    command = re.search("cpr ncu command .*", finding(cpr, "kernel", waiting_for("Join", "probe"))["advice"])[0]
    ncu_line = cpr.text(*words_of(command))
    assert "cudf_polars@Join/" in ncu_line
    assert "_Z5probe" in ncu_line


@pytest.mark.parametrize("kind", ["graph", "decompress"])
def test_work_that_nsight_compute_cannot_profile_gets_no_such_command(cpr, kind):
    assert action(cpr, "kernel", getattr(one_iteration(90), kind)(0, 90).sync(1, 90)) == NO_RULE


def test_the_gain_is_that_of_the_one_kernel_that_is_named(cpr):
    run = one_iteration(100).kernel("probe", 0, 60).kernel("build", 1, 40, start=60).sync(2, 100)
    row = finding(cpr, "kernel", run)
    assert row["gain_ns"] == pytest.approx(30 * MS, abs=10)
    assert "`probe`" in row["advice"]


# ---- Partitions


def operators(short, long=0):
    """An iteration with some operators of 0.1 ms, each half in a launch, and some of 1 ms."""
    run = streaming(short / 10 + long)
    for number in range(short):
        start = number / 10
        run.range("Select", start, start + 0.1).call("cudaLaunchKernel", start, start + 0.05)
        run.kernel("k", "again", 0.01, start=start + 0.05)
    for number in range(long):
        run.range("Select", short / 10 + number, short / 10 + number + 1)
    return run


@pytest.mark.parametrize(
    ("short", "long", "expected"), [(200, 0, {"target_partition_size": 3_000_000_000}), (199, 0, {}), (100, 100, {})]
)
def test_hundreds_of_short_operators_need_larger_partitions(cpr, short, long, expected):
    assert pasted(finding(cpr, "host", operators(short, long))) == expected


@pytest.mark.parametrize(("gib", "proposed"), [(5, str(10 * GIB)), (6, None)])
def test_partitions_are_doubled_only_if_the_gpu_holds_one_for_each_of_8_threads(cpr, gib, proposed):
    run = operators(short=200)
    results = logged(run, executor={"target_partition_size": gib * GIB, "min_device_size": 80 * GIB})
    assert finding(cpr, "host", run, results=results)["proposed"] == proposed


@pytest.mark.parametrize(
    ("path", "samples", "also"),
    [("s3://tpch", None, {"max_footer_samples": 3}), ("s3://tpch", 1, {}), ("/data/tpch", None, {})],
)
def test_the_size_of_remote_partitions_needs_footer_samples_too(cpr, path, samples, also):
    run = operators(short=200)
    setup = {"executor": {"target_partition_size": 1000}, "parquet": {"max_footer_samples": samples}}
    row = finding(cpr, "host", run, results=logged(run, dataset_path=path, **setup))
    assert pasted(row) == {"target_partition_size": 2000} | also


def test_a_run_that_spills_is_not_told_both_to_halve_and_to_double_its_partitions(cpr):
    rows = cpr.rows("setting proposed", "diagnose", operators(short=200, long=20).spill(20, 40, GIB))
    assert set(rows) == {(None, None), ("target_partition_size", "750000000")}


def test_two_causes_with_one_remedy_are_one_action_on_the_screen(cpr):
    assert cpr.text("diagnose", operators(short=200)).count(VARIABLES["target_partition_size"]) == 1


# ---- Shuffles


def shuffling(operator="Join"):
    return streaming().range(operator, 0, 1).range("rapidsmpf::Shuffler::insert", 1, 100, domain="rapidsmpf")


def test_the_broadcast_limit_is_raised_if_it_is_low_or_a_join_shuffled(cpr, saved):
    run = with_gpu_memory(shuffling(), 100_000)
    report = saved(run)

    def advised(limit, decision=None):
        results = logged(run, executor={"broadcast_limit": limit})
        if decision:
            results_files.with_traces(results, 1, scans=[(0, 1)], joins=[(1, 2)], decision=decision)
        return finding(cpr, "shuffle", report, results=results)["proposed"]

    default = 15_000  # 15% of this GPU
    assert advised(default - 1) == "15000"
    assert advised(default, "shuffle") == "30000"
    assert advised(default) is None
    assert advised(default, "broadcast_left") is None
    assert advised(30_000, "shuffle") is None  # twice that is over half of the GPU
    assert action(cpr, "shuffle", report) == NO_RULE


def test_a_full_join_cannot_broadcast(cpr):
    run = shuffling()
    results = results_files.with_traces(logged(run), 1, scans=[(0, 1)], joins=[(1, 2)], decision="shuffle")
    assert action(cpr, "shuffle", run, results=results) == "broadcast"
    full_join = json.loads(json.dumps(results).replace('"Inner"', '"Full"'))
    assert action(cpr, "shuffle", run, results=full_join) == NO_RULE


def test_a_run_with_no_join_gets_no_setting_for_joins(cpr):
    run = shuffling("GroupBy")
    assert action(cpr, "shuffle", run, results=logged(run, executor={"broadcast_limit": 1})) == NO_RULE


# ---- Too little to gain


@pytest.mark.parametrize(("took", "expected"), [(40, "fewer-footers"), (39, NO_RULE)])
def test_advice_must_be_predicted_to_save_2_percent_of_the_run(cpr, took, expected):
    assert action(cpr, "metadata", streaming(1000).range("ParquetMetadata", 0, took)) == expected


# ---- Recording more


def asks_for_samples(cpr, run):
    return "--sample=process-tree" in cpr.text("diagnose", run.range("Join", 0, 100), "--detail")


def test_samples_are_asked_for_only_where_they_could_explain_the_time(cpr):
    assert asks_for_samples(cpr, one_iteration(100))
    assert not asks_for_samples(cpr, one_iteration(100).os_call("read", 10, 90))
    assert not asks_for_samples(cpr, one_iteration(100).sample(500 * MS, "after_the_query"))
    refusal = {"severity": 2, "text": "CPU IP/backtrace sampling not supported"}
    assert not asks_for_samples(cpr, one_iteration(100).add("DIAGNOSTIC_EVENT", **refusal))


# ---- Which runs have the settings


def settings(cpr, report, results=None, *flags):
    if results:
        flags = (*flags, "--results", results_files.save("results.jsonl", results))
    return {row["setting"] for row in cpr.json("diagnose", report, *flags)} - {None}


def test_only_the_streaming_engine_gets_its_settings(cpr):
    plain = one_iteration(100).range("ParquetMetadata", 0, 100)
    assert settings(cpr, plain) == set()
    assert settings(cpr, plain, logged(plain)) == {"max_footer_samples"}
    labelled = streaming().range("ParquetMetadata", 0, 100)
    assert settings(cpr, labelled, logged(labelled, executor={"name": "in-memory"})) == set()


def test_the_real_runner_on_the_in_memory_engine_gets_no_settings(cpr, runner):
    assert settings(cpr, runner("in-memory.sqlite"), None, "--results", runner("in-memory.jsonl")) == set()


def test_another_program_gets_no_settings_even_if_it_uses_rapidsmpf(cpr):
    run = InMs().range("Scan", 0, 100, domain="mine").read(1, MIB).range("step", 100, 300, domain="mine")
    rows = cpr.json("diagnose", run.spill(100, 200, GIB), "--domain", "mine")
    assert {"scan", "spill"} <= {row["cause"] for row in rows}
    assert {row["setting"] for row in rows} == {None}


def test_a_setting_that_an_older_runner_lacks_is_not_advised(cpr):
    run = spilling(allocating=50)
    executor = {"name": "streaming", "target_partition_size": 1000, "max_io_threads": 2}
    assert settings(cpr, run) == {"pinned_initial_pool_size"}
    assert settings(cpr, run, logged(run) | {"config_options": {"executor": executor}}) == {"target_partition_size"}


def test_each_advised_setting_has_its_variable_and_a_line_in_the_help(cpr):
    assert {name: product.SETTINGS[name].variable for name in product.REAL_EFFECTS} == VARIABLES
    help_text = cpr.text("diagnose", "--help")
    assert [name for name in VARIABLES if not re.search(rf"(?m)^  {name}\b", help_text)] == []
