"""A run's set-up: what counts as a difference, and which differences make two runs different work."""

import pytest
from builder import Run
from results_files import line, save

OTHER_WORK = {
    "query_set": ("pdsh", "pdsds"),
    "query_mode": ("dataframe", "sql"),
    "scale_factor": (100, 10),
    "engine_name": ("cudf-polars", "polars"),
    "frontend": ("spmd", "ray"),
    "n_workers": (1, 8),
    "io_mode": ("lukewarm", "hot"),
}
SUITE = {1: 100}


def differences(cpr, base, new):
    return cpr.rows("name base new", "compare", save("r.jsonl", base, new), "--by", "setup")


def hardware(*gpus, cpu="AMD EPYC", cores=32):
    return {"gpus": [{"name": name} for name in gpus], "cpu": {"model": cpu, "logical_cores": cores}}


# ---- Different work


@pytest.mark.parametrize("name", OTHER_WORK)
def test_the_gate_cannot_tell_if_the_work_differs(cpr, name):
    before, after = OTHER_WORK[name]
    runs = save("r.jsonl", line({1: 100}), line({1: 19}, **{name: after}))
    done = cpr("compare", runs, "--gate")
    verdict, *_ = done.out.splitlines()
    assert done.status == 4
    assert f"{name} {before} -> {after}" in verdict
    assert "--ignore-setup" in verdict


@pytest.mark.parametrize("name", OTHER_WORK)
def test_ignore_setup_judges_the_times_alone(cpr, name):
    _, after = OTHER_WORK[name]
    save("r.jsonl", line({1: 100}), line({1: 19}, **{name: after}), line({1: 200}, **{name: after}))
    assert cpr("compare", "r.jsonl:1", "r.jsonl:2", "--gate", "--ignore-setup").status == 0
    assert cpr("compare", "r.jsonl:1", "r.jsonl:3", "--gate", "--ignore-setup").status == 3


def test_more_work_that_takes_longer_is_no_slow_down(cpr):
    done = cpr("compare", save("r.jsonl", line({1: 100}), line({1: 200}, scale_factor=200)), "--gate")
    assert done.status == 4
    assert "scale_factor 100 -> 200" in done.out


def test_different_work_is_never_announced_as_a_speed_up(cpr):
    runs = save("r.jsonl", line({1: 100}), line({1: 19}, scale_factor=10))
    headline, *_ = cpr.text("compare", runs).splitlines()
    assert "different work" in headline
    assert "faster" not in headline


def test_different_work_is_noted_beside_json(cpr):
    cpr.json("compare", save("r.jsonl", line(SUITE), line(SUITE, scale_factor=10, query_set="pdsds")))
    assert "scale_factor 100 -> 10" in cpr.notes
    assert "query_set pdsh -> pdsds" in cpr.notes


def test_one_file_alone_points_to_the_last_run_of_the_same_work(cpr):
    runs = save("r.jsonl", line({1: 100}), line({1: 900}, engine_name="polars"), line({1: 130}))
    assert cpr("compare", runs, "--gate").status == 4
    assert "same work is r.jsonl:1" in cpr.notes


@pytest.mark.parametrize(
    "change",
    [
        {"versions": {"polars": "1.43.0"}},
        {"executor": {"num_py_executors": 2}},
        {"hardware": hardware("NVIDIA B200")},
        {"dataset_path": "/mnt/tpch"},
    ],
    ids=["version", "setting", "GPU", "data"],
)
def test_other_differences_leave_the_gate_to_the_times(cpr, change):
    assert cpr("compare", save("r.jsonl", line({1: 100}), line({1: 101}, **change)), "--gate").status == 0


# ---- What one run does not record


@pytest.mark.parametrize("name", [*OTHER_WORK, "dataset_path", "versions", "hardware", "config_options"])
def test_what_one_run_does_not_record_has_not_changed(cpr, name):
    silent = line(SUITE)
    del silent[name]
    assert differences(cpr, silent, line(SUITE)) == []
    assert differences(cpr, line(SUITE), silent) == []
    assert cpr("compare", "r.jsonl", "--gate").status == 0


def test_a_setting_or_library_that_only_one_run_has_is_no_change(cpr):
    newer = line(SUITE, executor={"kvikio_reactor_count": 24}, versions={"duckdb": "1.4.0"})
    assert differences(cpr, line(SUITE), newer) == []


@pytest.mark.parametrize("gpu", [{"name": None}, {"index": 0}])
def test_a_gpu_without_a_name_is_not_another_gpu(cpr, gpu):
    assert differences(cpr, line(SUITE, hardware={"gpus": [gpu]}), line(SUITE)) == []


def test_a_scale_factor_that_an_old_runner_rounded_to_zero_is_unknown(cpr, runner):
    rows = cpr.rows(
        "name base new", "compare", runner("version-25.10.jsonl"), runner("version-26.02.jsonl"), "--by", "setup"
    )
    assert rows == [("cudf_polars", "25.10.00", "26.02.01")]


def test_a_report_gives_only_its_gpu(cpr):
    report = Run().gpu(0, "NVIDIA A100").window(1, 0, 0, 100).kernel("probe", launch=10, took=5)
    rows = cpr.rows("name base new", "compare", report, save("r.jsonl", line(SUITE)), "--by", "setup")
    assert rows == [("gpu", "NVIDIA A100", "NVIDIA H100")]


# ---- What differs


def test_the_work_comes_first_then_hardware_libraries_and_settings(cpr):
    new = line(
        SUITE,
        executor={"max_concurrent_io_tasks": {"local": 4, "remote": 8}},
        versions={"polars": "1.43.0", "rapidsmpf": {"version": "26.12.00", "commit": "c" * 40}},
        hardware=hardware("NVIDIA B200"),
        n_workers=2,
    )
    assert differences(cpr, line(SUITE), new) == [
        ("n_workers", 1, 2),
        ("gpu", "NVIDIA H100", "NVIDIA B200"),
        ("polars", "1.42.1", "1.43.0"),
        ("rapidsmpf", "26.10.00", "26.12.00"),
        ("max_concurrent_io_tasks.local", 2, 4),
    ]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"dataset_path": "/mnt/tpch"}, ("dataset_path", "/data/tpch", "/mnt/tpch")),
        ({"collect_traces": True}, ("collect_traces", False, True)),
        ({"hardware": hardware("NVIDIA H100", "NVIDIA H100")}, ("gpu_count", 1, 2)),
        ({"hardware": hardware("NVIDIA H100", cpu="Grace")}, ("cpu", "AMD EPYC", "Grace")),
        ({"hardware": hardware("NVIDIA H100", cores=64)}, ("cpu_cores", 32, 64)),
        ({"executor": {"num_py_executors": 2}}, ("num_py_executors", 8, 2)),
        ({"parquet": {"prefetch_file_metadata": True}}, ("prefetch_file_metadata", False, True)),
        ({"parquet": {"max_footer_samples": 9}}, ("max_footer_samples", "default", 9)),
        ({"rapidsmpf": {"num_streaming_threads": "2"}}, ("num_streaming_threads", 8, 2)),
        ({"rapidsmpf": {"spill_device_limit": "70%"}}, ("spill_device_limit", "80%", "70%")),
    ],
)
def test_each_difference_goes_by_its_own_name(cpr, change, expected):
    assert differences(cpr, line(SUITE), line(SUITE, **change)) == [expected]


def environment(**variables):
    return {"extra_info": {"environment": variables}}


@pytest.mark.parametrize(
    ("base", "new", "expected"),
    [
        (
            {"executor": {"dynamic_planning": {"sample_chunk_count": 2}}},
            {"executor": {"dynamic_planning": None}},
            ("dynamic_planning", True, False),
        ),
        (
            {"executor": {"join_filter_pushdown": None}},
            {"executor": {"join_filter_pushdown": {"threshold": 0.5}}},
            ("join_filter_pushdown", False, True),
        ),
        (environment(KVIKIO_NTHREADS=None), environment(KVIKIO_NTHREADS="16"), ("KVIKIO_NTHREADS", "default", 16)),
        (environment(OMP_NUM_THREADS="1"), environment(OMP_NUM_THREADS="4"), ("OMP_NUM_THREADS", 1, 4)),
        (
            {"dataset_path": "s3://tpch"},
            {"dataset_path": "s3://tpch", "parquet": {"max_footer_samples": 3}},  # the default for local files
            ("max_footer_samples", "default", 3),
        ),
        (
            {"dataset_path": "abfs://hot@account.invalid/tpch"},
            {"dataset_path": "abfs://cold@account.invalid/tpch"},
            ("dataset_path", "abfs://hot@account.invalid/tpch", "abfs://cold@account.invalid/tpch"),
        ),
    ],
    ids=["planning off", "pushdown on", "kvikio's variable", "another variable", "remote footers", "container"],
)
def test_set_ups_that_differ_in_one_thing_are_never_merged(cpr, base, new, expected):
    assert differences(cpr, line(SUITE, **base), line(SUITE, **new)) == [expected]
    assert cpr.rows("runs", "sweep", "r.jsonl") == [(1,), (1,)]


@pytest.mark.parametrize(("path", "default"), [("/data/tpch", 3), ("s3://tpch", 0)])
def test_the_default_of_footer_samples_follows_the_data(cpr, path, default):
    spelled_out = line(SUITE, dataset_path=path, parquet={"max_footer_samples": default})
    assert differences(cpr, line(SUITE, dataset_path=path), spelled_out) == []


def test_a_value_that_one_side_records_is_not_shown_as_both_sides(cpr):
    silent = line(SUITE)
    del silent["scale_factor"], silent["hardware"], silent["versions"]["polars"]
    for runs in ((silent, line(SUITE)), (line(SUITE), silent)):
        text = cpr.text("compare", save("r.jsonl", *runs))
        assert "python 3.11.7" in text
        assert [value for value in ("scale factor", "H100", "1.42.1") if value in text] == []


def test_the_real_runners_sql_is_other_work_than_its_dataframes(cpr, runner):
    runs = runner("query-modes.jsonl")
    assert cpr.rows("name base new", "compare", runs, "--by", "setup") == [("query_mode", "sql", "dataframe")]
    assert cpr("compare", runs, "--gate").status == 4
    assert cpr("compare", runs, "--gate", "--ignore-setup").status == 3


def recorded_with(**variables):
    run = Run().window(1, 0, 0, 100).add("META_DATA_CAPTURE", name="PROCESS_0:COMMAND", value="python")
    for name, value in variables.items():
        run.add("META_DATA_CAPTURE", name="PROCESS_0:ENVIRONMENT_VARIABLE", value=f'{name}="{value}"')
    return run


def test_a_report_gives_its_settings_and_tuning_variables_and_no_others(cpr):
    new = recorded_with(
        CUDF_POLARS__EXECUTOR__NUM_PY_EXECUTORS=16, KVIKIO_TASK_SIZE="4MiB", KVIKIO_TOKEN="SECRET", SLURM_JOB_ID=7
    )
    assert cpr.rows("name base new", "compare", recorded_with(), new, "--by", "setup") == [
        ("num_py_executors", "default", 16),
        ("KVIKIO_TASK_SIZE", "default", "4MiB"),
    ]


def test_a_commit_is_shown_where_only_that_differs(cpr):
    rebuilt = line(SUITE, versions={"cudf_polars": {"version": "26.10.02", "commit": "c" * 40}})
    assert differences(cpr, line(SUITE), rebuilt) == [("cudf_polars", "a" * 40, "c" * 40)]
    assert "cudf_polars aaaaaaaaaa -> cccccccccc" in cpr.text("compare", "r.jsonl")


@pytest.mark.parametrize(
    "change",
    [
        {"scale_factor": 100.0},
        {"scale_factor": "100"},
        {"rapidsmpf": {"pinned_memory": "True"}},
        {"rapidsmpf": {"num_streams": "16"}},
        {"extra_info": {"environment": {"OMP_NUM_THREADS": None, "SLURM_JOB_ID": "4"}}},
        {"command_line": "pdsh.py 1"},
        {"run_id": "0a752feb", "startup_duration_ms": 1.8},
        {"hardware": hardware("NVIDIA H100")},
    ],
    ids=["float", "text", "capital", "default", "environment", "command", "run id", "free memory"],
)
def test_what_is_no_difference(cpr, change):
    assert differences(cpr, line(SUITE), line(SUITE, **change)) == []


def test_a_report_that_is_given_with_its_results_file_has_that_set_up(cpr, runner):
    runs = [runner("base.sqlite"), runner("base.jsonl"), runner("statistics.jsonl")]
    assert sorted(cpr.rows("statistics runs", "sweep", *runs)) == [(False, 1), (True, 1)]


def test_a_setting_given_as_a_whole_stands_for_each_part(cpr):
    older = line(SUITE, executor={"max_concurrent_io_tasks": 2})
    assert differences(cpr, older, line(SUITE)) == [("max_concurrent_io_tasks.remote", 2, 8)]


def test_an_old_runner_has_its_settings_at_the_top_level(cpr):
    records = line(SUITE)["records"]
    base = {"records": records, "executor": "in-memory", "blocksize": 1_000_000}
    new = {"records": records, "executor": "streaming", "blocksize": 2_000_000}
    assert differences(cpr, base, new) == [("frontend", "in-memory", "streaming"), ("blocksize", 1_000_000, 2_000_000)]
    assert cpr("compare", "r.jsonl", "--gate").status == 4


def test_real_runs_differ_only_in_what_was_changed(cpr, runner):
    rows = cpr.rows("name base new", "compare", runner("base.jsonl"), runner("statistics.jsonl"), "--by", "setup")
    assert rows == [("kvikio_statistics", False, True), ("statistics", False, True)]


def test_the_differences_are_shown_beside_the_change(cpr):
    new = line({1: 127}, versions={"polars": "1.43.0"}, executor={"num_py_executors": 2})
    text = cpr.text("compare", save("r.jsonl", line({1: 100}), new))
    assert "27% slower" in text
    assert "polars 1.42.1 -> 1.43.0" in text
    assert "num_py_executors 8 -> 2" in text


def test_equal_times_with_another_set_up_are_not_the_same_recording(cpr):
    cpr.text("compare", save("r.jsonl", line(SUITE), line(SUITE, versions={"polars": "1.43.0"})))
    assert "same-recording" not in cpr.codes
    cpr.text("compare", "r.jsonl:1", "r.jsonl:1")
    assert "same-recording" in cpr.codes
