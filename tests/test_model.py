"""A new kind of event costs one declaration and its reader."""

import os

import pytest
from builder import Run, global_id

import cpr as product


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(product, "KINDS", dict(product.KINDS))
    more = {"sources": ("OSRT_API",), "row_bytes": 100, "anchor": "start", "on_demand": True}
    kind = product.declare("waits", "", *product.SPAN, *product.OWNED, public="query process operator start_ns", **more)
    monkeypatch.setitem(product.ON_DEMAND_READERS, kind, lambda export: product.read_spans(export, "OSRT_API", {}))
    monkeypatch.setitem(product.PUBLIC_KINDS, "waits", kind)  # which a declaration in cpr.py is in from the start


def report(utc, query, path):
    run = Run(utc).window(query, 0, 0, 50).range("Outer", 1, 40).range(f"Inner{query}", 5, 30)
    return run.add("OSRT_API", start=10, end=20, globalTid=global_id(1, 1)).save(path)


def test_it_is_shifted_attributed_cached_and_cleaned(cpr, waits, tmp_path):
    words = "sql", "select * from waits", report(0, 1, tmp_path / "a.sqlite"), report(100, 2, tmp_path / "b.sqlite")
    assert cpr.rows("query process operator start_ns", *words) == [
        (1, 1, "Inner1", 10),
        (2, 100_000_001, "Inner2", 110),
    ]
    assert cpr.rows("operator", *words, "--exclude", "Inner2") == [("Inner1",), ("Outer",)]
    assert "cpr-waits.parquet" in os.listdir("a.parquet")
    cpr.text("clean", ".")
    assert sorted(os.listdir()) == ["a.sqlite", "b.sqlite"]


def test_it_counts_towards_the_memory_limit(cpr, waits, tmp_path, monkeypatch):
    cpr.text("summary", export := report(0, 1, tmp_path / "a.sqlite"))
    monkeypatch.setattr(product, "memory_size", lambda: 99)
    assert "needs about 100 B" in cpr.refuses("sql", "select * from waits", export)
