"""GPU time on the query plan."""

import json
from pathlib import Path

import pytest
from builder import Run
from test_formats import check_formats

MS = 1_000_000


class Logged:
    """A report and its results file. Each process logs on a clock of its own."""

    def __init__(self, **nodes):
        """A node is its type and children, and perhaps its properties."""
        plan = {
            key: {"type": words.split()[0], "children": words.split()[1:], "properties": dict(*more)}
            for key, (words, *more) in nodes.items()
        }
        self.run, self.traces = (
            Run().window(1, 0, 0, 100 * MS),
            [{"scope": "plan", "plan": {"nodes": plan}}, {"scope": "plan"}],
        )

    def log(self, scope, node, process=1, **entry):
        times = {key: entry[key] * MS + process * 10**12 for key in ("start", "stop", "admitted") if key in entry}
        self.traces.append({"scope": scope, "event": "", "actor_ir_id": node, "process": process, **entry, **times})
        return self

    def evaluate(self, node, label, start, end, kernel=0, **where):
        self.run.range(label, start * MS + 900, end * MS - 900, **where).kernel("k", start * MS + 999, kernel, **where)
        return self.log("evaluate_ir_node", node, where.get("process", 1), type=label, start=start, stop=end)

    def words(self):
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
    assert not any(b"SECRET" in path.read_bytes() for path in (Path("r.html"), *Path("r.parquet").iterdir()))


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


def test_an_iteration_that_the_file_calls_failed_is_no_sample(cpr, runner):
    run = json.loads(runner("traces.jsonl").read_text())
    run["records"]["3"][1]["validation_result"] = {"status": "Failed"}
    Path("failed").write_text(json.dumps(run))
    words = "plan", runner("traces.sqlite"), "--query", 3, "--results"
    assert cpr.json(*words, "traces.jsonl", "--iteration", 2) == cpr.json(*words, "failed") and "failures" in cpr.notes
