"""sql, and the tables that it shares with `cpr.load`."""

import polars as pl
import pytest
from builder import Run

import cpr as product


def test_sql_and_load_see_the_same_documented_tables(cpr, fixture):
    demo = fixture("demo.sqlite")
    tables = product.load(demo)
    assert list(tables) == ["windows", "ranges", "kernels", "copies", "reads"]
    assert len(tables.api) and "api" in tables and tables["allocations"].is_empty() and tables.pop("allocations").width
    for name, frame in tables.items():
        assert frame.columns == product.KINDS[name].public.split()
        assert cpr.json("sql", f"select * from {name}", demo) == getattr(tables, name).to_dicts() != []
    joins = tables.kernels.filter(query=2, iteration=1, operator="Join")["duration_ns"].sum()
    assert joins == cpr.by_operator("device_time_ns", demo, "--query", 2, "--iteration", 1)["Join"]
    assert joins == tables.ranges.filter(query=2, iteration=1, operator="Join").select(pl.sum("device_time_ns")).item()
    assert cpr.rows("n", "sql", "SELECT count(*) AS n FROM windows", "--query", 2, demo) == [(4,)]


def test_sql_results_of_any_type_and_errors(cpr):
    run = Run().kernel("k", 0, 5)
    statement = "select array_agg(kernel) as value, sqrt(-1 * avg(duration_ns)) as nan, 1.5 as key from kernels"
    assert cpr.json("sql", statement, run) == [{"value": '["k"]', "nan": None, "key": 1.5}]
    assert '"key_":1.5' in cpr.text("sql", statement, run, "--format", "envelope")
    assert "nope" in cpr.refuses("sql", "select nope from kernels", run)
    assert "SQL failed" in cpr.refuses("sql", "selec", run)


@pytest.mark.parametrize(
    ("ending", "reads_the_calls"),
    [
        ("from kernels where kernel <> 'api'", False),
        ("from kernels where kernel <> 'it''s from api'", False),
        ("from kernels -- not api", False),
        ("from kernels /* not api */", False),
        ("from api where function <> '--'", True),
        ('from "api"', True),
    ],
)
def test_sql_reads_no_table_that_only_a_string_or_a_comment_names(cpr, tmp_path, ending, reads_the_calls):
    export = Run().kernel("k", 0, 5).save(tmp_path / "r.sqlite")
    assert cpr.json("sql", f"select count(*) as n {ending}", export) == [{"n": 1}]
    assert (tmp_path / "r.parquet" / "cpr-api.parquet").exists() == reads_the_calls
