"""Where `html` writes its page."""

import os
import stat

import pytest
from builder import Run


@pytest.fixture
def export(tmp_path):
    return Run().window(1, 0, 0, 100).range("Join", 1, 99).kernel("k", 2, 50).save(tmp_path / "r.sqlite")


def test_a_dash_is_stdout(cpr, export, tmp_path):
    printed = cpr.text("html", export, "-o", "-")
    assert sorted(os.listdir()) == ["r.parquet", "r.sqlite"]
    cpr.text("html", export)
    assert printed.strip() == (tmp_path / "r.html").read_text().strip()


def test_an_empty_file_is_replaced_and_the_page_keeps_its_mode(cpr, export, tmp_path):
    page = tmp_path / "tmp.a1B2c3"
    page.touch(mode=0o600)  # as mktemp makes it
    for _ in ("over the empty file", "over the page"):
        cpr.text("html", export, "-o", page)
        assert page.read_text().lower().startswith("<!doctype html>")
        assert stat.S_IMODE(page.stat().st_mode) == 0o600


def test_a_file_with_anything_else_in_it_is_kept(cpr, export, tmp_path):
    notes = tmp_path / "notes.html"
    notes.write_text("\n")
    assert "notes.html" in cpr.refuses("html", export, "-o", notes)
    assert notes.read_text() == "\n"
