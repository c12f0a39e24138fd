"""A scan's wrapper is no operator, and gives its scan a file, whatever a release calls it."""

import pytest
from builder import Run


def operators(cpr, run, *flags):
    return cpr.by_operator("host_time_ns", run, *flags)


@pytest.mark.parametrize(
    ("label", "file"),
    [
        ("SplitScan: /a.parquet [1/2]", "/a.parquet"),
        ("FusedScan: /a.parquet, /b.parquet", "/a.parquet, /b.parquet"),
        ("ParquetScanTask: /a.parquet, /b.parquet [12/16]", "/a.parquet, /b.parquet"),
        ("ScanTask: a.csv", "a.csv"),
        ("NotYetNamed.read: /a: b.parquet [1/2]", "/a: b.parquet"),
    ],
)
def test_any_name_directly_around_a_scan(cpr, label, file):
    run = Run().range(label, 0, 50).range("Scan", 10, 40).read(20, 7)
    assert operators(cpr, run) == {"Scan": 30}
    assert cpr.rows("file bytes_read scan_wall_ns", "io", run, "--by", "file") == [(file, 7, 30)]
    assert operators(cpr, run, "--all-types") == {label: 50, "Scan": 30}


def test_a_wrapper_as_long_as_its_scan(cpr):
    assert operators(cpr, Run().range("Scan", 0, 50).range("Next: /a", 0, 50)) == {"Scan": 50}


def test_a_label_of_that_shape_is_an_operator_unless_a_scan_is_directly_inside(cpr):
    run = Run().range("Step: alone", 0, 10)
    run.range("Step: outer", 20, 60).range("Cache", 25, 55).range("Scan", 30, 50)
    run.range("Step: beside", 70, 90).range("Scan", 75, 85, thread=2)
    assert operators(cpr, run) == {"Step: alone": 10, "Step: outer": 40, "Cache": 30, "Scan": 30, "Step: beside": 20}


def test_a_label_of_another_shape_around_a_scan_is_an_operator(cpr):
    assert operators(cpr, Run().range("load the table", 0, 50).range("Scan", 10, 40))["load the table"] == 50


def test_a_known_wrapper_needs_no_scan(cpr):
    assert operators(cpr, Run().range("ParquetScanTask: /a [1/1]", 0, 50).range("Join", 60, 70)) == {"Join": 10}


# ---- The real runner. The times are sums over the exports' own rows.


@pytest.mark.parametrize(("version", "scan_ns"), [("26.10", 135_358_117), ("26.12", 129_603_699)])
def test_one_file_in_eight_splits_for_two_iterations(cpr, runner, version, scan_ns):
    report = runner(f"splits-{version}.sqlite")
    rows = cpr.rows("operator count host_time_ns", "summary", report, "--total")
    assert [row for row in rows if "Scan" in row[0]] == [("Scan", 16, scan_ns)]
    assert cpr.rows("file bytes_read", "io", report, "--by", "file") == [("data/lineitem.parquet", 16_000_000)]


def test_a_suite_on_26_12(cpr, runner):
    report = runner("version-26.12.sqlite")
    assert {name: time for name, time in operators(cpr, report, "--total").items() if "Scan" in name} == {
        "Scan": 332_099_398
    }
    one_iteration = ["io", report, "--query", 3, "--iteration", 1]
    assert cpr.json(*one_iteration).items() >= {("scan_count", 3), ("total_bytes", 3_000_000)}
    files = {file for (file,) in cpr.rows("file", *one_iteration, "--by", "file")}
    assert files == {"data/customer.parquet", "data/lineitem.parquet", "data/orders.parquet"}
    findings = cpr.rows("operator", "diagnose", report, "--results", runner("version-26.12.jsonl"))
    assert [operator for (operator,) in findings if ".parquet" in (operator or "")] == []
