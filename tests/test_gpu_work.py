"""What counts as work of the GPU, and how much of the GPU a kernel can fill."""

import sqlite3
from contextlib import closing

import pytest
from builder import Run, global_id


def test_the_decompression_engine_is_a_kernel_of_its_operator(cpr):
    run = Run().window(1, 0, 0, 100).range("Scan", 0, 10).decompress(1, 70).kernel("decode", 5, 24, start=73)
    assert cpr.rows("operator kernel device_time_ns", "kernels", run) == [
        ("Scan", "(decompression engine)", 70),
        ("Scan", "decode", 24),
    ]
    assert cpr.by_operator("device_time_ns", run) == {"Scan": 94}
    assert cpr.rows("busy_pct", "idle", run) == [(94,)]
    assert cpr.notes == ""


def test_decompression_does_not_hide_that_kernels_were_lost(cpr):
    run = Run().window(1, 0, 0, 100).decompress(1, 70).call("cudaLaunchKernel_v7000", 80, 81)
    assert cpr.rows("busy_ns", "idle", run) == [(None,)]
    assert "gpu-unknown" in cpr.codes


def with_table(table):
    run = Run().window(1, 0, 0, 100).range("Join", 0, 99).kernel("k", 1, 10)
    return run.add(table, start=20, end=90, deviceId=0, globalPid=global_id(1))


@pytest.mark.parametrize("command", ["idle", "queries", "summary", "kernels", "api", "diagnose", "info"])
def test_a_table_of_unknown_gpu_work_is_named(cpr, command):
    cpr.text(command, with_table("CUPTI_ACTIVITY_KIND_NEW_ENGINE"))
    assert "CUPTI_ACTIVITY_KIND_NEW_ENGINE" in cpr.notes


def test_an_empty_table_of_unknown_gpu_work_hides_nothing(cpr, tmp_path):
    export = with_table("CUPTI_ACTIVITY_KIND_NEW_ENGINE").save(tmp_path / "r.sqlite")
    with closing(sqlite3.connect(export)) as database, database:
        database.execute("DELETE FROM CUPTI_ACTIVITY_KIND_NEW_ENGINE")
    assert cpr.rows("busy_ns", "idle", export) == [(10,)]
    assert cpr.notes == ""


def test_synchronization_records_are_no_work(cpr):
    assert cpr.rows("busy_ns", "idle", with_table("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION")) == [(10,)]
    assert cpr.notes == ""


def test_a_host_callback_is_no_lost_launch(cpr):
    run = Run().window(1, 0, 0, 100).copy(1, 10, 64).call("cudaLaunchHostFunc_v10000", 20, 21)
    assert cpr.rows("busy_ns idle_ns", "idle", run) == [(10, 90)]
    assert "launches" not in cpr.notes


def test_a_batch_counts_each_of_its_copies(cpr):
    run = Run().copy(1, 10, 800, copyCount=8).copy(20, 10, 100, copyCount=None).copy(40, 10, 100, copyCount=0)
    assert cpr.rows("count bytes time_ns", "copies", run) == [(10, 1000, 30)]
    assert ("events", "copies", 10) in cpr.rows("section name value", "info", run)


def grids(cpr, run, *flags):
    return cpr.rows("blocks sm_fill_pct", "kernels", run, "--detail", *flags)


def test_blocks_are_the_longest_launchs_and_the_fill_is_weighted_by_time(cpr):
    run = Run().gpu(0, "V100", sms=80).kernel("decode", 0, 30, blocks=8).kernel("decode", 50, 10, blocks=800)
    assert grids(cpr, run) == [(8, pytest.approx(32.5))]  # 10% for 30 ns, and 100% for 10 ns
    assert "blocks" not in cpr.json("kernels", run)[0]


def test_a_grid_has_three_dimensions(cpr):
    run = Run().gpu(0, "V100", sms=80).kernel("k", 0, 30, gridX=2, gridY=4, gridZ=5)
    assert grids(cpr, run) == [(40, 50)]


def test_the_longest_launch_is_of_the_selected_iterations(cpr):
    run = Run().gpu(0, "V100", sms=80)
    for iteration, (took, blocks) in enumerate([(50, 8), (10, 80), (30, 40)]):
        start = 100 * iteration
        run.window(1, iteration, start, start + 100).kernel("k", start, took, blocks=blocks)
    assert grids(cpr, run) == [(8, pytest.approx(100 * 30 / 90))]
    assert grids(cpr, run, "--warm") == [(40, pytest.approx(62.5))]
    assert grids(cpr, run, "--mean") == [(40, pytest.approx(62.5))]


def test_each_gpu_has_its_own_size(cpr):
    run = Run().gpu(3, "Small", sms=40).gpu(5, "Large", process=2, sms=160)
    run.kernel("k", 0, 30, blocks=40).kernel("k", 0, 10, blocks=40, process=2)
    assert grids(cpr, run, "--by", "device") == [(40, 100), (40, 25)]
    assert grids(cpr, run) == [(40, pytest.approx(81.25))]


def test_the_fill_of_a_gpu_of_unknown_size_is_null(cpr):
    assert grids(cpr, Run().kernel("k", 0, 30, blocks=6)) == [(6, None)]
    assert "no-grid" in cpr.codes


def test_work_without_a_grid_has_no_blocks(cpr):
    run = Run().gpu(0, "B200", sms=148).graph(0, 30).decompress(40, 20)
    assert grids(cpr, run) == [(None, None), (None, None)]


def test_sm_fill_leaves_out_work_that_has_no_grid(cpr):
    run = Run().gpu(0, "A", sms=80).range("Scan", 0, 10).kernel("k", 0, 50, blocks=8).decompress(1, 500)
    assert cpr.rows("blocks sm_fill_pct", "kernels", run, "--detail", "--by", "operator") == [(None, 10)]
    assert "no-grid" in cpr.codes
