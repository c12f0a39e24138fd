"""The cache is used when it is fresh, and never trusted when it is not."""

import errno
import json
import os
from pathlib import Path

import polars as pl
import pytest
from builder import Run
from stored import cached_text

import cpr as product


def save(path, took=5):
    return Run().range("Join", 0, 50).kernel("k", 1, took).save(path)


@pytest.fixture
def export(tmp_path):
    return save(tmp_path / "r.sqlite")


@pytest.fixture
def reads(monkeypatch):
    """Grows by one each time that an export is read."""
    calls = []
    real = product.read_export
    monkeypatch.setattr(product, "read_export", lambda export: calls.append(export) or real(export))
    return calls


def kernel_time(cpr, *words):
    return cpr.rows("device_time_ns", "kernels", *words)[0][0]


def test_one_cache_serves_every_filter(cpr, export, reads):
    for words in (["summary"], ["summary", "--exclude", "Join"], ["kernels", "--domain", "x"], ["io"], ["info"]):
        cpr.text(*words, export)
    assert len(reads) == 1
    assert cpr.by_operator("device_time_ns", export) == {"Join": 5}


def test_a_cache_holds_no_word_from_elsewhere_in_the_process(export):
    """All categorical columns of a process share one dictionary, with those of a notebook's own frames."""
    customers = pl.Series(["a customer's name"], dtype=pl.Categorical)
    product.frame("api", export)
    stored = cached_text("r.parquet")
    assert "cudaLaunchKernel" in stored
    assert customers[0] not in stored


def test_the_cache_flags(cpr, export, reads):
    kernel_time(cpr, export, "--no-parquet-cache")
    assert os.listdir() == ["r.sqlite"]
    for flag in ("--parquet-cache", "--no-use-cache", "--use-cache"):
        kernel_time(cpr, export, flag)
    assert len(reads) == 3


def test_content_decides_and_mtime_does_not(cpr, export, reads):
    before = export.stat()
    assert kernel_time(cpr, export) == 5
    os.utime(export, (1, 1))
    assert (kernel_time(cpr, export), len(reads)) == (5, 1)
    os.utime(save(export, 6), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (export.stat().st_size, kernel_time(cpr, export)) == (before.st_size, 6)


@pytest.mark.parametrize(("name", "value"), [("__version__", "99"), ("__file__", __file__)])
def test_another_version_rebuilds(cpr, export, reads, another_version, name, value):
    kernel_time(cpr, export)
    another_version(name, value)
    assert (kernel_time(cpr, export), len(reads)) == (5, 2)


@pytest.mark.parametrize("name", ["manifest.json", "kernels.parquet", "domain_ranges.parquet", "names.parquet"])
@pytest.mark.parametrize("damage", ["removed", "empty", "flipped", "list", "foreign"])
def test_damage_heals(cpr, export, reads, tmp_path, name, damage):
    def kernels_of(source):  # `kernels` itself would be answered from its cached sums
        return cpr.rows("operator kernel duration_ns", "sql", "select * from kernels", source)

    kernels_of(export)
    kernels_of(save(tmp_path / "other.sqlite", 9))
    path = Path(f"r.parquet/cpr-{name}")
    data = path.read_bytes()
    if damage == "removed":
        path.unlink()
    elif damage == "flipped" and name.endswith("json"):
        path.write_bytes(data.replace(b'"kernel_ns": 5', b'"kernel_ns": 6'))
    elif damage == "flipped":
        path.write_bytes(data[:9] + b"\xff" + data[10:])
    else:
        foreign = Path("other.parquet/cpr-kernels.parquet").read_bytes()
        path.write_bytes({"empty": b"", "list": b"[]", "foreign": foreign}[damage])
    reads.clear()
    assert kernels_of(export) == kernels_of(export) == [("Join", "k", 5)]
    assert len(reads) == 1


FIVE_KERNELS = [("Join", 1), ("Join", 2), ("Scan", 3), ("Scan", 4), (None, 5)]


def every_kernel(cpr):
    return cpr.rows("operator duration_ns", "sql", "select * from kernels", "r.sqlite")


@pytest.fixture
def in_three_parts(cpr, tmp_path, monkeypatch):
    """A report whose five kernels have been cached, two to a file."""
    monkeypatch.setattr(product, "PART_ROWS", 2)
    run = Run().range("Join", 0, 25).range("Scan", 25, 45)
    for took in range(1, 6):
        run.kernel("k", 10 * took, took)
    run.save(tmp_path / "r.sqlite")
    assert every_kernel(cpr) == FIVE_KERNELS
    assert len(list(Path("r.parquet").glob("cpr-kernels*"))) == 3


def test_a_long_table_comes_back_whole_from_its_parts(cpr, in_three_parts, reads):
    assert every_kernel(cpr) == FIVE_KERNELS
    assert reads == []


@pytest.mark.parametrize("damage", ["removed", "another part's"])
def test_damage_to_a_later_part_heals(cpr, in_three_parts, reads, damage):
    path = Path("r.parquet/cpr-kernels.part1.parquet")
    if damage == "removed":
        path.unlink()
    else:
        path.write_bytes(Path("r.parquet/cpr-kernels.parquet").read_bytes())
    assert every_kernel(cpr) == FIVE_KERNELS
    assert len(reads) == 1


def test_parts_that_a_longer_table_left_are_ignored_and_cleaned(cpr, in_three_parts):
    save(Path("r.sqlite"), took=9)
    assert every_kernel(cpr) == every_kernel(cpr) == [("Join", 9)]
    removed = [row["path"] for row in cpr.json("clean", "r.sqlite")]
    assert len(removed) == len(set(removed))
    assert os.listdir() == ["r.sqlite"]


@pytest.mark.parametrize("name", ["r.parquet", "r.parquet/2026-01-01.parquet"])
def test_the_users_data_in_the_caches_place_is_left_alone(cpr, export, reads, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert [kernel_time(cpr, export), kernel_time(cpr, export), len(reads)] == [5, 5, 1]
    cached = {str(path) for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("cpr-*")}
    assert {row["path"] for row in cpr.json("clean", export)} == cached != set()
    assert sorted(str(path) for path in Path().rglob("*") if path.is_file()) == [name, "r.sqlite"]
    assert os.listdir(Path(os.environ["XDG_CACHE_HOME"], "cpr")) == []


def test_a_full_disk_costs_only_a_note(cpr, export, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert kernel_time(cpr, export) == 5
    assert "No space left" in cpr.notes
    assert os.listdir("r.parquet") == []


def test_clean_removes_only_the_cache(cpr, export):
    kernel_time(cpr, export)
    sizes = {path.name: path.stat().st_size for path in Path("r.parquet").iterdir()}
    Path("r.parquet/cpr-mine.parquet").touch()
    assert {Path(path).name: size for path, size in cpr.rows("path bytes", "clean")} == sizes
    assert (sorted(os.listdir()), os.listdir("r.parquet")) == (["r.parquet", "r.sqlite"], ["cpr-mine.parquet"])
    assert cpr.json("clean", ".") == []


OWN_FILES = ["cpr-mine.parquet", "notes.txt"]


@pytest.fixture
def older_files(cpr, export):
    """The files that another version of cpr would leave in a cache, under names of its own, among the user's."""
    kernel_time(cpr, export)
    manifests = {"cpr-manifest.json": ["kernels", "retired"], "cpr-sums-0a1b-manifest.json": ["sums-0a1b"]}
    for name, tables in manifests.items():
        manifest = {"version": "0.1.0", "tables": {table: [0] for table in tables}}
        Path("r.parquet", name).write_text(json.dumps({"checksum": 0, "manifest": manifest}))
    tables = ["cpr-retired.parquet", "cpr-retired.part1.parquet", "cpr-sums-0a1b.parquet"]
    for name in [*tables, *OWN_FILES]:
        Path("r.parquet", name).touch()
    return {*tables, "cpr-sums-0a1b-manifest.json"}


def test_clean_removes_an_older_versions_files_and_not_the_users(cpr, export, older_files):
    cpr.text("clean", export)
    assert sorted(os.listdir("r.parquet")) == OWN_FILES


def test_so_does_a_rebuild(cpr, export, older_files):
    assert kernel_time(cpr, export) == 5
    assert set(os.listdir("r.parquet")) & {*older_files, *OWN_FILES} == set(OWN_FILES)


def test_clean_after_the_report_is_gone(cpr, export):
    kernel_time(cpr, export)
    export.unlink()
    cpr.text("clean", export)
    assert os.listdir() == []


def test_a_fingerprint_sees_both_ends_of_a_big_file(tmp_path):
    path, middle = tmp_path / "big", bytes(20_000_000 - 2)
    prints = {product.fingerprint(path) for data in (b"a%ba", b"b%ba", b"a%bb") if path.write_bytes(data % middle)}
    assert len(prints) == 3


def test_force_export_passes_over_a_fresh_cache(cpr, fixture, no_nsys):
    fixture("real/report.sqlite")
    cpr.text("io", fixture("real/report.nsys-rep"))
    assert "--force-export" in cpr.refuses("io", "--force-export", status=127)
