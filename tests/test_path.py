"""The critical path as `diagnose` ranks by it and as `timeline` shows it. `test_waits.py` has how it is found."""

import itertools
import json
from collections import Counter
from xml.etree import ElementTree

import pytest
from builder import MS, InMs
from predictions import after, chain, one_iteration
from sample_engine import streaming
from synthetic import Simulation, host_bound
from toy_engine import SMS, random_plan, record

import cpr as product


def toy_queries():
    run = InMs().gpu(0, "Toy", sms=SMS)
    for seed in range(12):
        record(run, seed, random_plan(seed))
    return run


def with_start_up():
    run = InMs().add("ANALYSIS_DETAILS", startTime=10**9, duration=1000 * MS)
    return run.range("step", 100, 500).call("cudaMalloc", 100, 400).kernel("k", 400, 60).sync(401, 460)


RUNS = {
    "thread pools": toy_queries,
    "ranks": lambda: Simulation(processes=3, lagging=(1, 2)).suite(2, 3),
    "spills and migrations": host_bound,
    "start-up": with_start_up,
}


@pytest.mark.parametrize("kind", RUNS)
def test_the_shares_add_up_and_the_chain_is_unbroken(cpr, saved, kind):
    report = saved(RUNS[kind]())
    windows = cpr.rows("query iteration duration_ns", "queries", report, "--by", "iteration")
    last_iteration = max(iteration or 0 for _, iteration, _ in windows)
    chosen = ["--iteration", last_iteration] if kind != "start-up" else []
    durations = {query: duration for query, iteration, duration in windows if (iteration or 0) == last_iteration}

    rows = cpr.json("diagnose", report, *chosen, "--by", "query,cause,operator")
    totals = Counter()
    for row in rows:
        assert (row["critical_ns"] is None) == (row["cause"] == "imbalance")
        totals[row["query"]] += row["critical_ns"] or 0
    assert totals == pytest.approx(durations, abs=len(rows))  # each row is rounded
    assert sum(row["critical_pct"] or 0 for row in rows) == pytest.approx(100)
    gains = [row["gain_ns"] for row in rows if row["gain_ns"] is not None]
    assert gains == sorted(gains, reverse=True)

    steps = cpr.rows("start_ns duration_ns", "timeline", report, *chosen, "--path")
    assert all(duration > 0 for _, duration in steps)
    assert all(start + duration == next_start for (start, duration), (next_start, _) in itertools.pairwise(steps))
    assert sum(duration for _, duration in steps) == max(durations.values())


def test_the_top_query_goes_by_the_bracket_and_the_text_by_the_path(cpr):
    run = InMs().window(1, 0, 0, 100).range("Sort", 0, 100).kernel("hidden", 1, 80).sync(90, 91)
    run.window(2, 0, 100, 200).range("Sort", 100, 200).kernel("awaited", 101, 30).sync(102, 131)
    assert ("kernel", 1, 2) in cpr.rows("cause top_query critical_query", "diagnose", run, "--by", "cause")
    assert "all in query 2" in cpr.text("diagnose", run)


def test_start_up_is_on_the_path(cpr, saved):
    report = saved(with_start_up())
    shares = dict(cpr.rows("cause critical_ns", "diagnose", report, "--by", "cause"))
    assert shares == pytest.approx({"startup": 900 * MS, "kernel": 60 * MS, "host": 40 * MS, "launch": 0}, abs=1)
    steps = [(cause, ns // MS) for cause, ns in cpr.rows("cause duration_ns", "timeline", report, "--path")]
    assert steps == [("startup", 100), ("startup", 300), ("kernel", 60), ("host", 40), ("startup", 500)]


def hidden_join():
    """A Join's kernel of 70 ms that nothing waits for, beside a Scan and then a Sort, whose kernel takes 50 ms."""
    run = one_iteration(100, sms=100).range("Join", 0, 1, thread=2).kernel("probe", 0, 70, stream=8, thread=2, device=1)
    return run.range("Scan", 0, 40).range("Sort", 40, 100).kernel("radix", 45, 50).sync(46, 95, stream=7)


def test_the_finding_its_operator_its_kernel_and_its_commands_follow_one_ranking(cpr, saved):
    report = saved(hidden_join())
    rows = cpr.rows("cause operator critical_ns at_most_ns", "diagnose", report)
    assert rows[:2] == [("kernel", "Sort", 50 * MS, 50 * MS), ("kernel", "Join", 0, 70 * MS)]
    text = cpr.text("diagnose", report, "--limit", 1)
    assert "`radix`: 1 launch, 50.0 ms" in text
    assert "--operator=Sort --kernel=radix" in text
    assert "probe" not in text


def test_a_kernel_that_is_held_up_by_a_migration_gives_it_that_time(cpr, saved):
    report = saved(
        one_iteration(100).range("Join", 0, 1).kernel("k", 0, 100).migration(10, 60, 9, cause=2).sync(1, 100)
    )
    assert cpr.rows("cause critical_ns", "diagnose", report)[:2] == [
        ("migration", pytest.approx(60 * MS)),
        ("kernel", pytest.approx(40 * MS)),
    ]
    assert after(cpr, report, "--cause", "migration") == 70
    assert after(cpr, report, "--cause", "kernel") == 80


def test_in_a_large_run_only_iterations_of_like_length_share_a_replay(cpr, saved, monkeypatch):
    monkeypatch.setattr(product, "LARGE_RUN", 0)
    run = InMs()
    for iteration, (sorting, spilling) in enumerate([(500, 0), (100, 0), (102, 0), (104, 0), (100, 800)]):
        run.window(1, iteration, 0, sorting + spilling).range("Sort", 0, sorting).spill(sorting, sorting + spilling)
        run.origin += sorting + spilling
    report = saved(run)
    assert cpr.rows("cause critical_ns", "diagnose", report) == [("spill", 200 * MS), ("host", 101.5 * MS)]
    assert after(cpr, report, "--cause", "spill") == 201.5


# ---- timeline


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    run = InMs().window(1, 0, 0, 10).window(1, 1, 10, 30).range("Sort", 10, 30).window(1, 2, 100, 200)
    run.range("Scan", 100, 130, thread=2).range("Join", 140, 200).kernel("probe", 150, 50).sync(151, 200, stream=7)
    return run.save(tmp_path_factory.mktemp("path") / "r.sqlite")


def test_every_key_of_the_chain(cpr, report):
    assert cpr.rows(
        "start_ns duration_ns process thread cause operator name inferred", "timeline", report, "--path"
    ) == [
        (100 * MS, 30 * MS, 1, 2, "scan", "Scan", None, True),
        (130 * MS, 10 * MS, 1, 1, "untraced", None, None, False),
        (140 * MS, 10 * MS, 1, 1, "host", "Join", None, False),
        (150 * MS, 50 * MS, 1, None, "kernel", "Join", "probe", False),
    ]
    assert "Iteration 2 is the slowest warm" in cpr.notes
    assert cpr.rows("operator duration_ns", "timeline", report, "--path", "--iteration", 1) == [("Sort", 20 * MS)]
    assert cpr.rows("name", "timeline", report, "--path", "--sort", "duration_ns", "--limit", 1) == [("probe",)]


def test_the_terminal_has_a_lane_for_each_cause_on_the_path_and_lists_it_only_if_asked(cpr, report):
    chart = cpr.text("timeline", report)
    lanes = [line.split("│") for line in chart.splitlines() if line.startswith("path: ")]
    assert [(name.strip(), strip, time.strip()) for name, strip, time in lanes] == [
        ("path: scan", "█" * 18 + " " * 42, "30.0 ms"),
        ("path: untraced", " " * 18 + "█" * 6 + " " * 36, "10.0 ms"),
        ("path: host", " " * 24 + "█" * 6 + " " * 30, "10.0 ms"),
        ("path: kernel", " " * 30 + "█" * 30, "50.0 ms"),
    ]
    assert "probe" not in chart
    listed = cpr.text("timeline", report, "--path")
    assert listed.startswith(chart)
    assert listed.splitlines()[-1].split()[2:] == ["50.0", "ms", "-", "kernel", "Join", "probe", "no"]


def test_the_svg_draws_the_path(cpr, report):
    picture = ElementTree.fromstring(cpr.text("timeline", report, "--format", "svg"))
    strokes = {path.findtext("{*}title"): path.get("d") for path in picture.findall(".//{*}path")}
    assert (strokes["scan in Scan"], strokes["kernel in Join"]) == ("M0 0h270", "M450 0h450")  # of 900 steps


def test_perfetto_has_the_path(cpr, report):
    events = json.loads(cpr.text("timeline", report, "--format", "perfetto"))["traceEvents"]
    spans = {(event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"}
    assert {("scan in Scan", 0, 30_000), ("untraced", 30_000, 10_000), ("kernel in Join", 50_000, 50_000)} <= spans


def test_the_delay_before_a_kernel_that_was_ready_is_named(cpr):
    run = one_iteration(100).range("Join", 0, 100).kernel("late", 1, 10, start=90).sync(2, 100)
    assert "100% of it is the GPU's delay" in dict(cpr.rows("cause evidence", "diagnose", run))["untraced"]


def test_a_first_launch_that_has_not_returned_is_no_delay_on_the_gpu(cpr):
    run = one_iteration(100).call("cudaLaunchKernel", 0, 60).kernel("k", "again", 40, start=60).sync(60, 100)
    assert chain(cpr, run) == [("cudaLaunchKernel", 60), ("k", 40)]


def test_a_limit_keeps_the_longest_steps_in_their_order(cpr):
    run = one_iteration(100).range("A", 0, 10).range("B", 10, 40).range("C", 40, 45).range("D", 45, 100)
    assert cpr.rows("operator", "timeline", run, "--path", "--limit", 2) == [("B",), ("D",)]


def test_the_wait_before_a_split_is_the_scans(cpr):
    run = streaming()
    for number, start in enumerate([0, 90], 1):
        run.range(f"ParquetScanTask: /a.parquet [{number}/2]", start, start + 10, thread=2)
        run.range("Scan", start, start + 10, thread=2)
    row, *_ = cpr.json("diagnose", run)
    assert (row["cause"], row["critical_ns"], row["setting"]) == ("scan", 100 * MS, None)
    assert row["evidence"].startswith("80% of it is the wait before a split")
