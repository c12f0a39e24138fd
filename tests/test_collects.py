"""A script with no labels: each collect is an iteration, and collects that do the same are one query."""

import pytest
from builder import MS
from sample_scripts import ORDERS, PARTS, Script, etl

import cpr as product


def queries(cpr, *words):
    return cpr.rows("query description iterations", "queries", *words)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return etl(rounds=3).save(tmp_path_factory.mktemp("collects") / "etl.sqlite")


# ---- Iterations


def test_a_collect_lasts_from_its_planning_to_the_end_of_its_execution(report):
    windows = product.load(report).windows.sort("start_ns")
    assert windows.select("query", "iteration", "start_ns", "end_ns").rows() == [
        (query, iteration, (70 * iteration + start) * MS, (70 * iteration + end) * MS)
        for iteration in range(3)
        for query, start, end in [(1, 0, 20), (2, 25, 65)]
    ]


def test_every_collect_counts_and_so_does_the_time_between(cpr, report):
    rows = cpr.rows("cause operator critical_ns critical_query", "diagnose", report)
    assert rows == [
        ("host", "Sort", 3 * 35 * MS, 2),
        ("host", "GroupBy", 3 * 15 * MS, 1),
        ("script", None, 5 * 5 * MS, None),
        ("scan", "Scan", 6 * 4 * MS, 1),
        ("planning", None, 6 * MS, 1),
    ]
    assert "205 ms" in cpr.text("diagnose", report)
    assert "205 ms, of which 25.0 ms" in cpr.text("queries", report)


def test_other_commands_use_the_collects(cpr, report):
    rows = cpr.rows("before_ns saved_ns", "whatif", report, "--query", 2, "--operator", "Sort", "--faster", 5)
    assert rows == [(3 * 40 * MS, 3 * 28 * MS)]
    assert cpr.text("timeline", report, "--query", 1, "--iteration", 2).startswith("Query 1 - Iteration 2: 20.0 ms")
    script = Script().kernel("a", 6, 3).collect(ORDERS).kernel("b", 6, 7).collect(PARTS).kernel("c", -2, 1)
    rows = cpr.rows("query kernel", "kernels", script, "--by", "query,kernel")
    assert rows == [(2, "b"), (1, "a"), (None, "c")]


def test_plain_summary_and_io_take_the_script_whole_and_point_to_its_queries(cpr, report):
    assert set(cpr.rows("query iteration", "summary", report)) == {(None, None)}
    assert "whole-script" in cpr.codes
    assert cpr.json("io", report)["scan_count"] == 6
    assert "`--by query` or `--query N` takes them apart" in cpr.notes

    assert cpr.by_operator("count", report, "--query", 2, "--iteration", 1) == {"Scan": 1, "Sort": 1}
    assert "whole script" not in cpr.notes
    assert cpr.json("io", report, "--warm")["scan_count"] == 4
    assert (1, "GroupBy", 3) in cpr.rows("query operator count", "summary", report, "--by", "query")


def test_a_collect_that_fell_back_to_the_cpu_is_no_part_of_the_next(cpr):
    script = Script().range("ConvertIR", 0, 1)
    script.origin = 500
    assert cpr.rows("duration_ns", "queries", script.collect(ORDERS), "--by", "iteration") == [(20 * MS,)]


def test_a_collect_inside_a_collect_is_a_part_of_it(cpr):
    script = Script().range("ConvertIR", 6, 7).range("ExecuteIR", 7, 9).collect(ORDERS)
    assert cpr.rows("duration_ns", "queries", script, "--by", "iteration") == [(20 * MS,)]


def test_ranks_that_collect_together_share_each_iteration(cpr):
    script = Script()
    for process, took in ((1, 20), (2, 22)):
        script.origin = 0
        script.collect(ORDERS, took=took, process=process).collect(ORDERS, took=took, process=process)
    rows = cpr.rows("query iteration duration_ns", "queries", script, "--by", "iteration")
    assert rows == [(1, 0, 22 * MS), (1, 1, 22 * MS)]


def test_labels_and_window_take_precedence_over_collects(cpr, report):
    labelled = etl(rounds=1).window(7, 0, -70, 0)
    assert queries(cpr, labelled) == [(7, None, 1)]
    assert queries(cpr, report, "--window", "ExecuteIR") == [(0, None, 6)]


def test_a_first_collect_is_no_warm_up(cpr):
    assert cpr.rows("operator critical_ns", "diagnose", etl(rounds=1))[0] == ("Sort", 35 * MS)
    assert "cold" not in cpr.codes


# ---- --time


def test_time_all_is_the_whole_capture(cpr, report):
    assert cpr.rows("query median_ns", "queries", report, "--time", "all") == [(None, 205 * MS)]
    (untraced,) = [row for row in cpr.json("diagnose", report, "--time", "all") if row["cause"] == "untraced"]
    assert untraced["critical_ns"] == 25 * MS
    assert "--time all" in untraced["command"]


@pytest.mark.parametrize("stretch", ["10ms-40ms", "0.01s-0.04s", "10-40ms"])
def test_time_makes_a_stretch_the_one_window(cpr, report, stretch):
    rows = cpr.rows("cause operator critical_ns", "diagnose", report, "--time", stretch)
    assert {(cause, operator): time / MS for cause, operator, time in rows} == {
        ("host", "GroupBy"): 10,
        ("untraced", None): 5,
        ("planning", None): 1,
        ("scan", "Scan"): 4,
        ("host", "Sort"): 10,
    }


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [("--time 40ms-10ms", 2, "--time"), ("--time soon", 2, "--time"), ("--time 5s-6s", 1, "205 ms")],
)
def test_a_stretch_that_cannot_be_is_refused(cpr, report, flags, status, said):
    assert said in cpr.refuses("queries", report, *flags.split(), status=status)


# ---- Which collects are one query


def test_queries_are_numbered_as_they_appear_and_go_by_their_tables_and_operators(cpr):
    script = Script().collect(PARTS, "Sort").collect(ORDERS, "Sort").collect(PARTS, "Filter").collect(PARTS, "Sort", 90)
    script.collect(f"{PARTS} {ORDERS}", "Join").collect(f"{ORDERS} {PARTS}", "Join").collect("", "DataFrameScan")
    assert queries(cpr, script) == [
        (1, "parts: Sort", 2),
        (2, "orders: Sort", 1),
        (3, "parts: Filter", 1),
        (4, "orders, parts: Join", 2),
        (5, "DataFrameScan", 1),
    ]


def test_a_table_is_the_same_whatever_its_date_part_or_partition(cpr):
    script = Script()
    for day, region, digest in [(9, "eu", "0a1b2c3d4e5f6a7b8c"), (10, "us", "ffeeddccbbaa99887f")]:
        script.collect(f"/in/sales-2026-01-{day}.parquet").collect(f"/in/stock/part.{day}.parquet")
        script.collect(f"s3://lake/clicks/region={region}/{digest}.parquet")
    assert queries(cpr, script) == [(1, "sales: Sort", 2), (2, "stock: Sort", 2), (3, "clicks: Sort", 2)]


def test_a_short_hash_in_a_files_name_makes_no_other_query(cpr):
    script = Script().collect("/in/orders/3fa9c2de.parquet").collect("/in/orders/b07e11ac.parquet")
    assert queries(cpr, script) == [(1, "orders: Sort", 2)]


def test_tables_of_one_name_in_different_folders_are_told_apart(cpr):
    script = Script().collect("/raw/orders.parquet").collect("/clean/orders.parquet")
    assert queries(cpr, script) == [(1, "/raw/orders.parquet: Sort", 1), (2, "/clean/orders.parquet: Sort", 1)]


def test_metadata_that_only_the_first_collect_reads_makes_no_other_query(cpr):
    script = Script().range("ParquetMetadata", 1, 2, thread=9).collect(ORDERS).collect(ORDERS)
    assert queries(cpr, script) == [(1, "orders: Sort", 2)]


def test_a_description_holds_no_secret_of_a_url(cpr):
    script = Script().collect("https://me:hunter2@lake/orders.parquet?sig=abc").collect("s3://lake/orders.parquet?k=x")
    text = cpr.text("queries", script, "--format", "json")
    assert "lake/orders.parquet: Sort" in text
    assert "hunter" not in text
    assert "sig=" not in text


def test_many_queries_stay_readable_and_the_costliest_are_shown(cpr, saved):
    script = Script()
    for number in range(100):
        script.collect(f"/data/{chr(97 + number // 26)}{chr(97 + number % 26)}x.parquet", took=10 + number)
    report = saved(script)
    lines = cpr.text("queries", report).splitlines()
    assert len(lines) < 45
    assert lines[1].split()[:3] == ["100", "dvx:", "Sort"]
    assert len(cpr.json("queries", report)) == 100


# ---- The user's own ranges


def test_the_innermost_range_of_the_users_names_its_collect(cpr, saved):
    script = Script()
    for _ in range(2):
        for label in ("load", "export"):
            with script.annotate("outer"):
                script.origin += 1
                with script.annotate(label, domain="mine"):
                    script.collect(ORDERS)
        script.collect(PARTS)
    report = saved(script)
    assert set(queries(cpr, report)) == {
        ("load", "orders: Sort", 2),
        ("export", "orders: Sort", 2),
        (1, "parts: Sort", 2),
    }
    assert cpr.by_operator("count", report, "--query", "load", "--total") == {"Scan": 2, "Sort": 2}


def test_a_range_names_nothing_if_it_holds_different_work_or_is_a_librarys_or_another_threads(cpr):
    script = Script()
    with script.annotate("main"):
        script.collect(ORDERS).collect(PARTS)
    with script.annotate("Holding GIL", domain="GIL Trace"):
        script.collect(ORDERS, "Filter")
    with script.annotate("logger", thread=7):
        script.collect(PARTS, "Filter")
    assert queries(cpr, script) == [
        (1, "orders: Sort", 1),
        (2, "parts: Sort", 1),
        (3, "orders: Filter", 1),
        (4, "parts: Filter", 1),
    ]


def test_ranges_around_several_queries_still_tell_the_same_work_apart(cpr):
    script = Script()
    for label in ("train 1", "test 1", "train 2", "test 2"):
        with script.annotate(label):
            script.collect(ORDERS).collect(PARTS)
    assert [description for _, description, count in queries(cpr, script) if count == 2] == [
        "train #: orders: Sort",
        "train #: parts: Sort",
        "test #: orders: Sort",
        "test #: parts: Sort",
    ]


def test_a_label_like_the_runners_in_the_wrong_domain_still_names_the_query(cpr):
    script = Script()
    for iteration in range(2):
        with script.annotate(f"Query 9 - Iteration {iteration}"):
            script.collect(ORDERS)
    assert queries(cpr, script) == [(9, "orders: Sort", 2)]


# ---- Real recordings


def test_a_script_on_the_real_cudf_polars(cpr, runner):
    assert queries(cpr, runner("script.sqlite")) == [
        (1, "lineitem: GroupBy, Select", 4),
        (2, "customer, orders: Join, Projection", 4),
        (3, "part: Sort", 4),
    ]


def test_a_script_under_the_real_nsys(cpr, profile, tmp_path):
    variables = {"CUDF_POLARS__EXECUTOR__TARGET_PARTITION_SIZE": "1000000", "API_KEY": "planted-secret-4711"}
    report = profile(tmp_path / "etl.nsys-rep", "workload_script.py", "--token", "planted-token", **variables)
    assert queries(cpr, report) == [(1, "orders: Sort", 3), ("enrich", "customer, region: Join", 3)]
    outcome = cpr("diagnose", report, "--detail")
    (trial,) = [line for line in outcome.out.splitlines() if "cpr-before-$n" in line]
    assert "do env CUDF_POLARS__EXECUTOR__TARGET_PARTITION_SIZE=1000000 nsys profile" in trial
    assert trial.endswith("workload_script.py --token ...; done")
    assert "planted" not in outcome.out + outcome.err
