"""An export and a cache are no more readable to others than their report is."""

import os
import stat
from pathlib import Path

import pytest
from builder import Run
from stored import table_text


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    """The permissions of some files, and of all in some folders, as two sets: the files' and the folders'."""
    every = [found for path in map(Path, paths) for found in (path, *path.rglob("*"))]
    return tuple(
        {stat.S_IMODE(path.stat().st_mode) for path in every if path.is_dir() == is_folder}
        for is_folder in (False, True)
    )


@pytest.mark.parametrize(("mode", "folder_mode"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)], ids=oct)
def test_a_cache_with_its_later_tables_and_sums(cpr, tmp_path, mode, folder_mode):
    export = Run().range("Join", 0, 9).kernel("k", 1, 5).save(tmp_path / "r.sqlite")
    export.chmod(mode)
    cpr.text("api", export)
    assert modes("r.parquet") == ({mode}, {folder_mode})


@pytest.mark.parametrize(
    ("flags", "export"),
    [([], "report.sqlite"), (["--export-type", "parquetdir"], "report_pqtdir"), (["--sqlite", "mine.db"], "mine.db")],
)
def test_the_export_of_a_private_report(cpr, record, flags, export):
    report = record(3)
    report.chmod(0o600)
    cpr.text("io", report, *flags)
    assert modes(export, "report.parquet") == ({0o600}, {0o700})


def test_the_export_of_a_public_report_is_public(cpr, record):
    cpr.text("io", record(3))
    assert modes("report.sqlite") == ({0o644}, set())


def test_a_private_reports_labels_stay_out_of_a_public_cache_of_the_same_run(cpr, tmp_path):
    public = Run(utc=0).range("Scan", 0, 9).save(tmp_path / "a.sqlite")
    private = Run(utc=0).range("Confidential", 0, 9, process=2).save(tmp_path / "b.sqlite")
    private.chmod(0o600)
    cpr.text("summary", public, private)
    readable = [path for path in Path("a.parquet").glob("*.parquet") if path.stat().st_mode & stat.S_IROTH]
    assert [path.name for path in readable if "Confidential" in table_text(path)] == []
