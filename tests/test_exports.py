"""Making, trusting and renewing exports, with the real nsys."""

import csv
import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from stored import cached_text

import cpr as product


def scans(cpr, *words):
    return cpr.json("io", *words, "--iteration", 1)["scan_count"]


def export(nsys, report, target, *flags):
    subprocess.run([nsys, "export", "-q", "true", "-t", "sqlite", "-o", target, *flags, report], check=True)
    return target


def change(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def test_a_round_trip_agrees_with_nsys_stats(cpr, record, nsys, tmp_path):
    rows = cpr.rows("operator count host_time_ns", "summary", record(3))
    assert cpr.json("io", "--query", 0, "--iteration", 1)["total_bytes"] == 3000
    assert "Read report.nsys-rep" in cpr.notes
    assert sorted(os.listdir()) == ["report.nsys-rep", "report.parquet", "report.sqlite"]
    stats = [nsys, "stats", "-q", "-r", "nvtx_sum", "-f", "csv", tmp_path / "report.sqlite"]
    theirs = csv.DictReader(
        subprocess.run(stats, capture_output=True, text=True, check=True).stdout.strip().splitlines()
    )
    totals = {row["Range"]: [int(row["Instances"]), int(row["Total Time (ns)"])] for row in theirs}
    for name in ("Scan", "Join", "Select"):
        assert [sum(row[at] for row in rows if row[0] == name) for at in (1, 2)] == totals[f"cudf_polars:{name}"]


def test_kernel_times_agree_with_nsys_stats(cpr, fixture, nsys):
    demo = fixture("demo.sqlite")
    stats = subprocess.run(
        [nsys, "stats", "-q", "-r", "cuda_gpu_kern_sum", "-f", "csv", demo], capture_output=True, text=True
    )
    theirs = {(row["Name"], int(row["Total Time (ns)"])) for row in csv.DictReader(stats.stdout.strip().splitlines())}
    assert set(cpr.rows("kernel device_time_ns", "kernels", demo, "--by", "kernel", "--full-names")) == theirs


def test_parquetdir_and_normalized_times_give_the_same(cpr, record, nsys, tmp_path):
    report = record(3)
    expected = cpr.json("summary", report, "--export-type", "parquetdir")
    assert not report.with_suffix(".sqlite").exists()
    assert cpr.json("summary", "report_pqtdir", "--no-use-cache") == expected
    assert cpr.json("summary", report, "--export-type", "parquetdir", "--force-export") == expected
    assert cpr.json("summary", export(nsys, report, tmp_path / "shifted", "--ts-normalize", "true")) == expected
    assert "same recording" in cpr("summary", report, "shifted").err


@pytest.mark.parametrize(
    "name", ["report.nsys-rep", "-a #1 50%?[*] é.v2.nsys-rep", "file:x", os.fsdecode(b"\xff.qdrep")]
)
def test_a_rerecorded_report_is_exported_again_whatever_its_mtime(cpr, record, name):
    assert scans(cpr, record(2, name)) == 2
    os.utime(record(3, name), (1, 1))
    assert scans(cpr, f"./{name}") == 3
    assert len(os.listdir()) == 3 and "exported-again" in cpr.codes


def test_a_checkout_is_not_exported_again_whatever_its_mtimes(cpr, fixture, no_nsys):
    os.utime(fixture("real/report.sqlite"), (1, 1))
    assert scans(cpr, fixture("real/report.nsys-rep")) == 3
    assert "report.sqlite" not in cpr.notes


def test_another_capture_of_the_same_session_is_stale(cpr, fixture, no_nsys):
    change(fixture("real/report.sqlite"), "UPDATE ANALYSIS_DETAILS SET startTime = startTime + 1")
    assert "another recording" in cpr.refuses("io", fixture("real/report.nsys-rep"), status=127)


def test_where_content_does_not_tell_mtime_does(cpr, fixture, no_nsys):
    report, sibling = fixture("real/report.nsys-rep"), fixture("real/report.sqlite")
    change(sibling, "DROP TABLE META_DATA_CAPTURE")
    change(sibling, "DROP TABLE ANALYSIS_DETAILS")
    os.utime(sibling, (1, 1))
    assert "older recording" in cpr("io", report).err
    assert "older recording" in cpr("io", report).err
    os.utime(report, (0, 0))
    assert "older recording" not in cpr("io", report).err


def test_an_export_without_its_last_table_is_doubtful(cpr, fixture, no_nsys):
    change(fixture("real/report.sqlite"), "DROP TABLE META_DATA_EXPORT")
    assert "unfinished" in cpr("io", fixture("real/report.nsys-rep")).err


@pytest.mark.parametrize("flags", [["--tables", "NVTX_EVENTS"], ["--times", "0/1000"]])
def test_a_partial_export_is_renewed_or_refused(cpr, record, nsys, flags):
    report = record(3)
    sibling = export(nsys, report, report.with_suffix(".sqlite"), *flags)
    assert "only part" in cpr("info", sibling).err
    assert "only part" in cpr.refuses("io", report, "--no-export")
    assert scans(cpr, report) == 3


@pytest.mark.parametrize("damage", ["empty", "zeroed", "halved", "scribbled"])
def test_a_damaged_export_is_renewed(cpr, record, damage):
    report = record(2000)
    scans(cpr, report)
    sibling = report.with_suffix(".sqlite")
    whole = sibling.read_bytes()
    middle = len(whole) // 8192 * 4096
    scribbled = whole[:middle] + b"\xff" * 16384 + whole[middle + 16384 :]
    sibling.write_bytes(
        {"empty": b"", "zeroed": bytes(100) + whole[100:], "halved": whole[:middle]}.get(damage, scribbled)
    )
    assert "report.sqlite" in cpr.refuses("io", sibling, "--no-use-cache")
    assert scans(cpr, report, "--no-use-cache") == 2000


def test_the_users_files_are_never_written_over(cpr, record, nsys, tmp_path):
    report, notes, database = record(3), tmp_path / "notes.txt", tmp_path / "report.sqlite"
    notes.write_text("mine")
    change(database, "CREATE TABLE mine (x)")
    other = export(nsys, record(2, "other.nsys-rep"), tmp_path / "other.sqlite")
    before = {path: path.read_bytes() for path in (report, notes, database, other)}
    for path in before:
        assert path.name in cpr.refuses("io", report, "--sqlite", path, "--force-export")
    assert (scans(cpr, report), scans(cpr, other, "--force-export")) == (3, 2)
    assert {path: path.read_bytes() for path in before} == before


def test_sqlite_names_where_the_export_goes(cpr, record):
    assert "--no-export" in cpr.refuses("io", record(2), "--sqlite", "out/x.db", "--no-export")
    assert scans(cpr, record(2), "--sqlite", "out/x.db") == 2
    assert scans(cpr, record(3), "--sqlite", "out/x.db") == 3


def test_a_stand_in_report_is_accepted_only_with_a_named_export(cpr, fixture, tmp_path):
    sibling = fixture("real/report.sqlite")
    (tmp_path / "report.nsys-rep").touch()
    assert scans(cpr, "report.nsys-rep", "--sqlite", sibling, "--no-export") == 3
    assert "is empty" in cpr.refuses("io", "report.nsys-rep")


def test_a_failed_export_keeps_the_good_one(cpr, record):
    report = record(2000)
    scans(cpr, report)
    whole, good = report.read_bytes(), report.with_suffix(".sqlite").read_bytes()
    report.write_bytes(whole[:40] + bytes(len(whole) - 48) + whole[-8:])
    assert "nsys could not export" in cpr.refuses("io", report, "--force-export")
    report.write_bytes(whole[:999])
    assert "truncated" in cpr.refuses("io", report, "--force-export")
    assert report.with_suffix(".sqlite").read_bytes() == good
    assert sorted(os.listdir()) == ["report.nsys-rep", "report.parquet", "report.sqlite"]


def test_nsys_is_needed_only_to_export(cpr, fixture, no_nsys):
    assert "nsys is not on PATH" in cpr.refuses("summary", fixture("real/report.nsys-rep"), status=127)


def test_symlinks_lead_to_the_report(cpr, record, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "latest.nsys-rep").symlink_to(record(2, "runs/a.nsys-rep"))
    assert scans(cpr, "latest.nsys-rep", "runs/a.nsys-rep") == 2
    assert sorted(os.listdir("runs")) == ["a.nsys-rep", "a.parquet", "a.sqlite"]


def test_a_folder_of_reports_is_exported_and_read_as_one_run(cpr, record, tmp_path):
    record(2, "a.nsys-rep"), record(3, "b.nsys-rep")
    assert scans(cpr, tmp_path) == scans(cpr, tmp_path) == 5
    assert "a.nsys-rep, b.nsys-rep" in cpr.refuses("io")


def test_the_recorded_environment_reaches_no_output_and_no_cache(cpr, record, tmp_path):
    report = record(3)
    commands = [[c.name] for c in product.COMMANDS if c.name not in ("sql", "compare", "clean") and " " not in c.name]
    commands += [["compare", report], ["sql", "select * from ranges"]]
    said = "".join(str(cpr(*words, report, "--format", "envelope")) for words in commands)
    said += (tmp_path / "report.html").read_text()
    stored = cached_text("report.parquet")
    assert b"planted-secret" in report.with_suffix(".sqlite").read_bytes()
    assert "Scan" in said and "Scan" in stored
    assert "planted-secret" not in said + stored


@pytest.mark.parametrize("flags", [[], ["--force-export"]], ids=["stale", "forced"])
def test_a_new_parquet_export_spares_the_users_files_in_its_folder(cpr, record, tmp_path, flags):
    assert scans(cpr, record(2), "--export-type", "parquetdir") == 2
    folder = tmp_path / "report_pqtdir"
    own_files = [folder / "notes.txt", folder / "my_sums.parquet", folder / "RESULTS.parquet", folder / "plots/a.svg"]
    for path in own_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    older_table = shutil.copy(folder / "NVTX_EVENTS.parquet", folder / "CUPTI_ACTIVITY_KIND_MEMSET.parquet")
    assert scans(cpr, record(3), "--export-type", "parquetdir", *flags) == 3
    assert [path.read_text() for path in own_files] == ["mine"] * 4
    assert not older_table.exists()


def test_a_cache_of_another_version_needs_nsys(cpr, fixture, no_nsys, another_version):
    export = fixture("real/report.sqlite")
    report = fixture("real/report.nsys-rep")
    cpr.text("io", report)
    export.unlink()
    assert scans(cpr, report) == 3
    another_version()
    assert "nsys is not on PATH" in cpr.refuses("io", report, status=127)


def test_the_trailer_reader_answers_on_any_bytes(fixture, tmp_path):
    report, sibling = fixture("real/report.nsys-rep"), product.open_export(fixture("real/report.sqlite"))
    whole, rng, answers = report.read_bytes(), random.Random(0), set()
    for _ in range(1500):
        data = bytearray(whole[rng.choice([0, 0, 0, rng.randrange(len(whole) + 1)]) :])
        for _ in range(rng.randrange(6) if data else 0):
            at = -rng.randrange(1, min(len(data), rng.choice([16, 600, len(whole)])) + 1)
            data[at] = rng.choice([0, 0x80, 0xFF, rng.randrange(256)])
        report.write_bytes(rng.choice([data, data, data, rng.randbytes(40) + bytes(8) + b"U3w[END]"]))
        answers.add(product.made_from(sibling.identity, report))
    assert answers == {True, False, None}


def test_a_cache_copied_with_its_report_needs_no_export(cpr, record, tmp_path, monkeypatch):
    scans(cpr, record(3))
    shutil.copytree(
        tmp_path, tmp_path / "laptop", ignore=shutil.ignore_patterns("*.sqlite"), copy_function=shutil.copyfile
    )
    monkeypatch.setenv("PATH", "/nonexistent")
    assert scans(cpr, "laptop") == 3


def test_a_part_of_a_recording_is_not_added_to_the_whole(cpr, record, nsys, tmp_path):
    export(nsys, record(3), tmp_path / "a-part.sqlite", "--times", "0/99000000000")
    assert scans(cpr, tmp_path) == 3


def test_reports_that_differ_only_in_their_suffix(cpr, record, tmp_path):
    record(2, "run.0"), record(3, "run.1")
    assert scans(cpr, tmp_path) == 5


def test_a_parquet_export_that_lost_a_file_does_not_outlive_itself(cpr, record):
    scans(cpr, record(3), "--export-type", "parquetdir", "--no-parquet-cache")
    os.unlink("report_pqtdir/NVTX_EVENTS.parquet")
    cpr("io")
    shutil.rmtree("report_pqtdir")
    assert scans(cpr) == 3


def test_files_that_merely_resemble_a_broken_export_are_not_written_over(cpr, record, tmp_path):
    change("virtual.db", "CREATE TABLE mine (x)")
    with closing(sqlite3.connect("virtual.db")) as database, database:
        database.execute("PRAGMA writable_schema = ON")
        database.execute(
            "INSERT INTO sqlite_master VALUES ('table', 'v', 'v', 0, 'CREATE VIRTUAL TABLE v USING nope(a)')"
        )
    contents = {"virtual.db": (tmp_path / "virtual.db").read_bytes(), "padded.h5": bytes(512) + b"mine"}
    for name, content in (contents | {"cut.db": contents["virtual.db"][:-9]}).items():
        (tmp_path / name).write_bytes(content)
        assert "will not write over" in cpr.refuses("io", record(2), "--sqlite", name)
