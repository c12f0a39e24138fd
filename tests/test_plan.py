"""GPU time on the query plan."""

import json
from pathlib import Path

import pytest
from builder import Run
from formats import check_formats
from stored import cached_text

import cpr as product

MS = 1_000_000


class Logged:
    """A report and its results file. Each process logs on a clock of its own."""

    def __init__(self, **nodes):
        """A node is its type and children, and perhaps its properties."""
        plan = {
            key: {"type": words.split()[0], "children": words.split()[1:], "properties": dict(*more)}
            for key, (words, *more) in nodes.items()
        }
        self.run = Run().window(1, 0, 0, 100 * MS)
        self.traces = [{"scope": "plan", "plan": {"nodes": plan}}, {"scope": "plan"}]

    def log(self, scope, node, process=1, **entry):
        """Add a record to the traces. Its times are given in ms."""
        times = {key: entry[key] * MS + process * 10**12 for key in ("start", "stop", "admitted") if key in entry}
        self.traces.append({"scope": scope, "event": "", "actor_ir_id": node, "process": process, **entry, **times})
        return self

    def evaluate(self, node, label, start, end, kernel=0, **where):
        """Log a node's evaluation, and record its range 900 ns inside that, with a kernel of some ns."""
        self.run.range(label, start * MS + 900, end * MS - 900, **where).kernel("k", start * MS + 999, kernel, **where)
        process = where.get("process", 1)
        return self.log("evaluate_ir_node", node, process, type=label, actor_ir_type=label, start=start, stop=end)

    def words(self):
        """Save both files, and give the command line of `plan` on them."""
        record = {"iteration": 0, "duration": 0.1, "traces": self.traces, "traceback": "SECRET"}
        Path("r.jsonl").write_text(
            json.dumps({"records": {"1": [record]}, "extra_info": "SECRET", "command_line": "SECRET"})
        )
        return "plan", self.run.save(Path("r.sqlite")), "--results", "r.jsonl"


def two_joins():
    keys = {"how": "Left", "left_on": ["x"], "right_on": ["y"]}
    return Logged(
        a=["Join b c", keys], b=["Join c d"], c=["Scan", {"prefix": "https://me:SECRET@h/t?sig=SECRET"}], d=["Scan"]
    )


def test_nested_records_on_two_clocks_find_their_own_ranges(cpr):
    logged = two_joins().evaluate("a", "Join", 10, 50, 7).evaluate("b", "Join", 20, 30, 1, thread=2)
    logged.evaluate("b", "Join", 25, 45, 2, process=2).run.range("collect_statistics", 0, 5)
    for process in (1, 1, 2):
        logged.log("actor", "b", process, row_count=10, decision="shuffle")
        logged.log("actor", "a", process, rows=3, duplicated=True)
    assert cpr.rows("node parent detail decision count rows wall_time_ns device_time_ns", *logged.words()) == [
        ("a", None, "left x = y", None, 1, 3, 40 * MS - 1800, 7),
        ("b", "a", "", "shuffle", 2, 20, 25 * MS - 1800, 3),
        ("c", "b", "https://h/t", None, 0, None, 0, 0),
        ("d", "b", "", None, 0, None, 0, 0),
        (None, None, None, None, 1, None, 5, 0),
    ]
    assert "1 of 4 operator ranges found no node" in cpr.notes
    assert "also reads Scan https://h/t" in cpr.text(*logged.words())
    cpr.text("html", *logged.words()[1:])
    assert "SECRET" not in Path("r.html").read_text()
    assert "SECRET" not in cached_text("r.parquet")


def test_a_hybrid_scan_gets_a_node_only_where_the_tasks_agree(cpr):
    logged = (
        two_joins()
        .evaluate("a", "Join", 60, 70)
        .log("io_task", "c", admitted=0, stop=30)
        .log("io_task", "d", admitted=20, stop=50)
    )
    logged.run.range("HybridScan", 1 * MS, 9 * MS).range("HybridScan", 22 * MS, 24 * MS)
    assert cpr.rows("node host_time_ns", *logged.words())[2:] == [("c", 8 * MS), ("d", 0), (None, 2 * MS)]


@pytest.mark.parametrize("process", [1, 5])
def test_traces_that_do_not_fit_are_refused(cpr, process):
    logged = two_joins()
    for at in range(1, 6):
        logged.log("evaluate_ir_node", "a", process, type="Join", start=at * at, stop=at * at + 1)
        logged.run.range("Join", 15 * at * MS, (15 * at + 9) * MS)
    assert "do not fit" in cpr.refuses(*logged.words())


def test_a_run_with_one_duration_in_common_is_another_run(cpr):
    logged = two_joins().evaluate("a", "Join", 10, 50)
    logged.run.window(1, 1, 100 * MS, 200 * MS).window(1, 2, 200 * MS, 300 * MS)
    assert "that very run" in cpr.refuses(*logged.words())


def test_a_plan_twenty_joins_deep_fits_80_columns(cpr, monkeypatch):
    keys = {"how": "Inner", "left_on": ["l_orderkey"], "right_on": ["o_orderkey"]}
    joins = {f"j{at}": [f"Join j{at + 1} s{at}", keys] for at in range(20)}
    scans = {
        key: ["StreamingScan", {"prefix": "data/lineitem.parquet"}] for key in ("j20", *(f"s{at}" for at in range(20)))
    }
    monkeypatch.setenv("COLUMNS", "80")
    lines = cpr.text(*Logged(**joins, **scans).evaluate("j19", "Join", 1, 9, 5).words()).splitlines()
    assert max(map(len, lines)) <= 80 and sum("Device" in line for line in lines) == 1
    assert next(line for line in lines if "█" in line).startswith("│" * 18 + "├Join")


@pytest.mark.parametrize("iteration", [0, 2])
def test_the_real_runners_nodes_add_up_to_the_summary(cpr, runner, iteration):
    words = runner("traces.sqlite"), "--query", 5, "--iteration", iteration
    rows = cpr.rows("node type host_time_ns device_time_ns", "plan", *words, "--results", runner("traces.jsonl"))
    assert sum(row[2] for row in rows) == cpr.json("summary", *words)[-1]["host_time_ns"]
    assert [time > 0 for _, kind, time, _ in rows if kind == "Join"] == [True] * 5 and {row[3] for row in rows} == {
        None
    }


def test_every_format_and_the_suites_costliest_nodes(cpr, runner):
    words = ["plan", runner("traces.sqlite"), "--results", runner("traces.jsonl")]
    check_formats(cpr, "plan", words)
    assert cpr.text(*words).splitlines()[1].split()[:3] == ["3", "StreamingScan", "data/lineitem.parquet"]


def test_the_run_is_the_line_whose_durations_match(cpr, runner):
    Path("both").write_text(runner("traces.jsonl").read_text() + runner("base.jsonl").read_text())
    assert cpr.json("plan", runner("traces.sqlite"), "--results", "both")
    assert "--collect-traces" in cpr.refuses("plan", runner("base.sqlite"), "--results", "both")
    assert "no run in traces.jsonl" in cpr.refuses("plan", "base.sqlite", "--results", "traces.jsonl")
    assert "no plan" in cpr.refuses("plan", runner("in-memory.sqlite"), "--results", runner("in-memory.jsonl"))


def test_26_12_records_no_plan_and_gets_no_flag_that_it_would_reject(cpr, runner):
    words = [runner("version-26.12.sqlite"), "--results", runner("version-26.12.jsonl")]
    refusal = cpr.refuses("plan", *words)
    assert "26.12.00 records no plan" in refusal
    by_operator = cpr.refuses("compare", "version-26.12.jsonl", "version-26.12.jsonl", "--by", "operator")
    page = cpr.text("html", *words, "-o", "-")
    assert "records no plan" in page
    for text in (refusal, by_operator, page):
        assert "--collect-traces" not in text
        assert "LOG_TRACES" not in text


def test_the_results_file_is_parsed_once_and_again_when_it_changes(cpr, monkeypatch):
    words = scan_and_join().evaluate("scan", "Scan", 10, 20).words()
    expected = cpr.json(*words)
    with monkeypatch.context() as patch:
        patch.delattr(product.ResultsFile, "texts")  # all parsing goes through this
        assert cpr.json(*words) == cpr.json(*words, "--query", 1) == expected
    results = Path("r.jsonl")
    results.write_text(results.read_text().replace('"Join"', '"Sort"'))
    assert cpr.rows("type", *words) == [("Sort",), ("Scan",)]


def test_an_iteration_that_the_file_calls_failed_is_no_sample(cpr, runner):
    run = json.loads(runner("traces.jsonl").read_text())
    run["records"]["3"][1]["validation_result"] = {"status": "Failed"}
    Path("failed").write_text(json.dumps(run))
    words = "plan", runner("traces.sqlite"), "--query", 3, "--results"
    assert cpr.json(*words, "traces.jsonl", "--iteration", 2) == cpr.json(*words, "failed") and "failures" in cpr.notes


def scan_and_join():
    return Logged(join=["Join scan"], scan=["Scan"])


def test_a_nodes_figures_are_those_of_all_ranks(cpr):
    logged = scan_and_join().evaluate("scan", "Scan", 0, 10, 1).evaluate("join", "Join", 20, 30, 2)
    logged.evaluate("its scan", "Scan", 5, 15, 10, process=2).evaluate("its join", "Join", 40, 60, 20, process=2)
    logged.log("actor", "join", row_count=3).log("actor", "its join", process=2, actor_ir_type="Join", row_count=4)
    assert cpr.rows("node count rows host_time_ns wall_time_ns device_time_ns", *logged.words()) == [
        ("join", 2, 7, 30 * MS - 3600, 30 * MS - 3600, 22),
        ("scan", 2, None, 20 * MS - 3600, 15 * MS - 1800, 11),
    ]
    assert "node" not in cpr.notes


def test_another_ranks_joins_are_matched_in_the_order_that_data_passes_through_them(cpr):
    logged = two_joins().evaluate("b", "Join", 10, 20, 1).evaluate("a", "Join", 30, 50, 2)
    logged.evaluate("its b", "Join", 10, 20, 10, process=2).evaluate("its a", "Join", 30, 50, 20, process=2)
    assert cpr.rows("node device_time_ns", *logged.words())[:2] == [("a", 22), ("b", 11)]


def test_another_ranks_nodes_that_cannot_be_told_apart_get_a_row_of_their_own(cpr):
    logged = Logged(union=["Union left right"], left=["Filter"], right=["Filter"])
    logged.evaluate("left", "Filter", 10, 20, 1).evaluate("right", "Filter", 30, 50, 2)
    logged.evaluate("one", "Filter", 10, 20, 10, process=2).evaluate("other", "Filter", 30, 50, 20, process=2)
    assert cpr.rows("node type device_time_ns", *logged.words()) == [
        ("union", "Union", 0),
        ("left", "Filter", 1),
        ("right", "Filter", 2),
        (None, "Filter", 30),
    ]
    assert "alike-nodes" in cpr.codes


def test_a_scans_wait_for_memory(cpr):
    logged = scan_and_join().evaluate("scan", "Scan", 10, 20).evaluate("scan", "Scan", 35, 40)
    logged.log("io_task", "scan", start=3, admitted=10, stop=20).log("io_task", "scan", start=5, admitted=35, stop=40)
    assert cpr.rows("node wait_ns", *logged.words()) == [("join", None), ("scan", 37 * MS)]
    assert "37.0 ms" in cpr.text(*logged.words())


def test_shuffle_kernels_have_a_row_so_that_no_kernel_is_lost(cpr):
    logged = scan_and_join().evaluate("join", "Join", 10, 20, 5)
    logged.run.range("cudf_streaming::partition_and_pack", 30 * MS, 40 * MS, domain="rapidsmpf", thread=2)
    logged.run.kernel("copy_partitions", 31 * MS, 70, thread=2)
    *nodes, shuffles = cpr.json(*logged.words())
    assert [node["device_time_ns"] for node in nodes] == [5, 0]
    assert (shuffles["node"], shuffles["host_time_ns"], shuffles["device_time_ns"]) == (None, 0, 70)
    assert "partition_and_pack" in shuffles["detail"]


def test_a_row_without_a_node_keeps_its_key(cpr):
    def key_of_last_row():
        *_, last = json.loads(cpr.text(*logged.words(), "--format", "envelope"))["data"]["rows"]
        assert last["device_time_ns"] == 70
        return last["key"]

    logged = scan_and_join().evaluate("join", "Join", 10, 20, 5)
    logged.run.kernel("copy_partitions", 31 * MS, 70, thread=2)
    key = key_of_last_row()
    logged.run.range("collect_statistics", 0, 5)
    assert key_of_last_row() == key


def test_each_of_many_threads_in_one_operator_finds_its_own_node(cpr):
    """The ranges nest in time, so that most records enclose many ranges besides their own."""
    logged = two_joins()
    threads = 48
    for thread in range(1, threads + 1):
        node, kernel_ns = ("a", 1) if thread % 3 else ("b", 1000)
        logged.evaluate(node, "Join", thread, 100 - thread, kernel_ns, thread=thread)
    assert cpr.rows("node count device_time_ns", *logged.words())[:2] == [("a", 32, 32), ("b", 16, 16_000)]


def test_records_that_each_enclose_the_ranges_of_a_hundred_threads_are_all_paired(cpr):
    logged = Logged(a=["Scan"])
    for thread in range(100):
        logged.run.range("Scan", 20 * MS + thread, 30 * MS + thread, thread=thread + 2)
        logged.log("evaluate_ir_node", "a", type="Scan", actor_ir_type="Scan", start=10, stop=40)
    assert cpr.rows("node count host_time_ns", *logged.words()) == [("a", 100, 1000 * MS)]
