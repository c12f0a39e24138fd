"""Scans, and the rule that counts each byte once."""

import pytest
from builder import NVTX, Run, kvikio
from conftest import ROOT
from stored import cached_text


def total_bytes(cpr, run, *flags):
    return cpr.json("io", run.range("Scan", 0, 1), *flags)["total_bytes"]


def task(run, start, end, **where):
    return run.range("task", start, end, domain="libkvikio", uint64Value=77, **where)


def test_every_key(cpr):
    run = Run().range("Scan", 0, 100).range("HybridScan", 50, 150, thread=2).range("Select", 10, 20).read(5, 600)
    run.kernel("nested", 15, 20).kernel("direct", 60, 10, thread=2).kernel("after", 100, 7)
    assert list(cpr.json("io", run).items()) == [
        ("scan_count", 2),
        ("total_bytes", 600),
        ("sum_scan_host_ns", 200),
        ("scan_union_wall_ns", 150),
        ("sum_scan_device_ns", 30),
        ("throughput_bytes_per_ns_sum_host", 3.0),
        ("throughput_bytes_per_ns_union_wall", 4.0),
        ("throughput_bytes_per_ns_sum_device", 20.0),
    ]


def test_no_time_gives_no_throughput(cpr):
    found = cpr.json("io", Run().range("Scan", 0, 10).read(5, 600))
    assert (found["sum_scan_device_ns"], found["throughput_bytes_per_ns_sum_device"]) == (0, None)


def test_reads_in_tasks_repeat_their_pread(cpr):
    run = task(Run().transfer("RemoteHandle::pread", 0, 100), 10, 20, thread=2)
    assert total_bytes(cpr, run.transfer("RemoteHandle::read", 11, 100, thread=2)) == 100


def test_a_blocking_read_counts_even_while_another_thread_runs_a_task(cpr):
    assert total_bytes(cpr, task(Run().read(0, 100), 10, 20, thread=2).transfer("FileHandle::read", 11, 5)) == 105


def test_a_read_inside_a_sized_pread_repeats_it(cpr):
    assert total_bytes(cpr, Run().read(0, 100, took=9).transfer("FileHandle::read", 2, 100)) == 100


def test_reads_in_tasks_count_in_a_process_without_sized_preads(cpr):
    run = task(Run().read(0, None).read(0, 7, process=2), 10, 20, thread=2)
    assert total_bytes(cpr, run.transfer("RemoteHandle::read", 11, 100, thread=2)) == 107
    assert "no size" not in cpr.notes


def test_only_the_named_methods_count(cpr):
    run = Run().transfer("MmapHandle::pread", 0, 1).transfer("FileHandle::read_impl", 2, 2)
    run.transfer("FileHandle::pwrite", 4, 4).range("kvikio::RemoteHandle::read", 6, 7, domain="libkvikio", int64Value=8)
    assert total_bytes(cpr, run.range(kvikio("FileHandle::pread"), 8, 9, domain="other", uint64Value=16)) == 9


@pytest.mark.parametrize("column", ["uint64Value", "int64Value", "uint32Value", "int32Value"])
def test_any_integer_payload(cpr, column):
    assert total_bytes(cpr, Run().read(0, 123, column=column)) == 123


def test_payload_and_payload_type_columns(cpr):
    run = Run()
    for at, (value, kind) in enumerate(
        [(1, 0), ((2).to_bytes(8, "little"), 1), ((4).to_bytes(4, "little"), 2), (8, 5)]
    ):
        run.read(2 * at, value, column="payload", payloadType=kind)
    assert total_bytes(cpr, run) == 7


def test_unknown_bytes_are_null_with_a_note(cpr, fixture):
    assert cpr.json("io", fixture("recorded/kvikio-not-recorded.sqlite"))["total_bytes"] is None
    assert "no-kvikio" in cpr.codes
    assert total_bytes(cpr, Run().transfer("MmapHandle::read", 0, None)) is None
    assert "1 kvikio request has no size" in cpr.notes
    assert cpr.rows("read_count bytes_read", "io", Run().range("Scan", 0, 9), "--by", "file") == [(None, None)]


def test_a_worker_without_kvikio_is_named(cpr):
    cpr.json("io", Run().range("Scan", 0, 9).read(1, 5), Run().range("Scan", 0, 9, process=2))
    assert "no 'libkvikio' ranges in run1.sqlite, so bytes read are too low" in cpr.notes


def test_another_kvikio_domain(cpr):
    run = Run().range(kvikio("FileHandle::pread"), 0, 1, domain="io", uint64Value=9)
    assert total_bytes(cpr, run, "--kvikio-domain", "io") == 9


def test_bytes_belong_to_one_window_and_no_filter_covers_everything(cpr):
    run = Run().window(0, 0, 0, 100).window(0, 1, 100, 200).read(90, 1, took=50).read(300, 2).read(10, 4)
    assert [total_bytes(cpr, run, *flags) for flags in (["--iteration", 0], ["--iteration", 1], [])] == [4, 1, 7]


@pytest.mark.parametrize("inline", [False, True])
def test_callbacks_never_become_rows(cpr, inline):
    run = Run(inline=inline).read(0, 5).transfer("detail::callback_host_memory", 1, 5)
    assert len(run.rows[NVTX]) == 3
    assert cpr.rows("n", "sql", "select count(*) as n from ranges", run) == [(1,)]


@pytest.mark.parametrize("path", sorted((ROOT / "fixtures/recorded").glob("kvikio-2*.sqlite")), ids=lambda p: p.stem)
def test_real_kvikio(cpr, fixture, path):
    expected = (0, 3_001_234) if "write" in path.name else (3_001_234, 0)
    transport = "remote" if "http" in path.name else "local"
    rows = cpr.rows("transport bytes_read bytes_written", "io", fixture(f"recorded/{path.name}"), "--by", "transport")
    assert rows == [(transport, *expected)]


def test_by_file_transport_and_size(cpr):
    run = Run().range("SplitScan: /a [1/2]", 0, 12).range("Scan", 1, 11).read(2, 1024).read(4, 1025)
    run.range("FusedScan: /b, /c", 20, 50).range("Scan", 21, 41).transfer("RemoteHandle::pread", 22, 4)
    run.read(60, 1).transfer("FileHandle::pwrite", 70, 3)
    keys = "read_count bytes_read write_count bytes_written scan_wall_ns bytes_per_s"
    assert cpr.rows(f"file {keys}", "io", run, "--by", "file") == [
        ("/b, /c", 1, 4, 0, 0, 20, pytest.approx(2e8)),
        ("/a", 2, 2049, 0, 0, 10, pytest.approx(2.049e11)),
        (None, 1, 1, 1, 3, None, None),
    ]
    assert cpr.rows("transport scan_wall_ns", "io", run, "--by", "transport") == [("local", 10), ("remote", 20)]
    assert cpr.rows("size read_count", "io", run, "--by", "size") == [(1, 1), (4, 1), (1024, 1), (2048, 1)]


def test_url_signatures_reach_no_output_and_no_cache(cpr, tmp_path):
    """A query string can hold `, `, so a local path that follows one is lost with it."""
    label = "FusedScan: https://me:SECRET@host/a.parquet?sig=SECRET&x=1,2, s3://b/c d.parquet?k=SECRET, /e?f"
    run = Run().range(label, 0, 9).range("Scan", 1, 8).read(2, 5).save(tmp_path / "r.sqlite")
    assert cpr.rows("file", "io", run, "--by", "file") == [("https://host/a.parquet, s3://b/c d.parquet",)]
    assert "SECRET" not in cpr.text("summary", run, "--all-types") + cpr.text("sql", "select * from ranges", run)
    stored = cached_text("r.parquet")
    assert "https://host/a.parquet" in stored
    assert "SECRET" not in stored


def test_writes_and_reads_decide_apart_whether_tasks_count(cpr):
    run = task(Run().transfer("FileHandle::pwrite", 0, 5), 10, 20).transfer("FileHandle::read", 11, 100)
    assert total_bytes(cpr, run) == 100


def test_requests_without_a_size_are_counted_and_their_bytes_unknown(cpr):
    assert total_bytes(cpr, Run().read(0, None)) is None
    run = Run().read(0, 5).transfer("MmapHandle::pread", 2, None)
    assert cpr.rows("transport read_count bytes_read", "io", run, "--by", "transport") == [
        ("local", 1, 5),
        ("mmap", 1, None),
    ]
