"""The three pictures of a window."""

import itertools
import json
from xml.etree import ElementTree

import pytest
from builder import Run


@pytest.fixture
def run():
    run = Run().window(0, 0, 0, 9000).window(0, 1, 10_000, 16_000).window(0, 2, 20_000, 21_000)
    run.range("Scan", 10_000, 13_000).range("<Join> & é", 12_000, 16_000, kind="start").read(10_100, 5, took=900)
    return run.kernel("a", 12_500, 2000, start=13_000).kernel("b", 12_600, 1500, start=14_000).range("Sort", 1, 9)


def test_the_chart_of_the_slowest_warm_window(cpr, run):
    lines = cpr.text("timeline", run).splitlines()
    strips = {line.split("│")[0].strip(): line.split("│")[1] for line in lines if "│" in line}
    assert lines[0] == "Query 0 - Iteration 1: 6.00 us"
    assert strips == {
        "path: scan": "█" * 30 + " " * 30,
        "path: host": " " * 30 + "█" * 30,
        "Scan": "█" * 30 + " " * 30,
        "<Join> & é": " " * 20 + "█" * 40,
        "I/O": " " + "█" * 9 + " " * 50,
        "GPU 0 kernels": " " * 30 + "█" * 25 + " " * 5,
    }
    assert "one-of-many" in cpr.codes
    assert cpr.rows("lane", "timeline", run, "--iteration", 0) == [("Sort",)]


def test_svg_is_to_scale_with_tooltips_and_round_ticks(cpr, run):
    picture = ElementTree.fromstring(cpr.text("timeline", run, "--format", "svg"))
    strokes = {
        path.find("{*}title").text: path.get("d")
        for path in picture.findall(".//{*}path")
        if path.get("opacity") == "1"
    }
    assert (strokes["Scan"], strokes["<Join> & é"]) == ("M0 0h450", "M300 0h600")  # of 900 steps
    ticks = {text.text: text.get("x") for text in picture.findall("{*}text") if text.get("x").endswith("%")}
    assert ticks == {"0": "0.00%", "2 us": "33.33%", "4 us": "66.67%"}


def test_each_rank_and_the_memory_get_a_lane(cpr):
    run = Run().window(0, 0, 0, 600).range("Scan", 0, 100).range("Scan", 0, 300, process=2)
    run.allocate(0, 1, 1024).allocate(300, 2, 3072).free(400, 2)
    lines = [line.split("│") for line in cpr.text("timeline", run).splitlines() if "│" in line]
    assert [(name.strip(), strip, figure.strip()) for name, strip, figure in lines[-4:]] == [
        ("Scan", "█" * 30 + " " * 30, "300 ns"),
        ("process 1", "█" * 10 + " " * 50, "100 ns"),
        ("process 2", "█" * 30 + " " * 30, "300 ns"),
        ("GPU 0 memory", "░" * 30 + "█" * 10 + "░" * 20, "4.00 KiB"),
    ]
    events = json.loads(cpr.text("timeline", run, "--format", "perfetto"))["traceEvents"]
    assert [event["args"]["bytes"] for event in events if event["ph"] == "C"] == [1024, 4096, 1024]


def test_perfetto_events_follow_the_trace_event_format(cpr, run):
    events = json.loads(cpr.text("timeline", run, "--format", "perfetto"))["traceEvents"]
    phases = {phase: [event for event in events if event["ph"] == phase] for phase in "MXbe"}
    assert sum(map(len, phases.values())) == len(events)
    assert {(e["name"], e["ts"], e["dur"]) for e in phases["X"]} >= {("Scan", 0, 3), ("a", 3, 2)}
    assert [(e["name"], e["ts"]) for e in phases["b"] + phases["e"]][1::2] == [("b", 4), ("b", 5.5)]
    assert {(e["pid"], e["tid"]) for e in phases["X"]} <= {(e["pid"], e.get("tid")) for e in phases["M"]}
    for outer, inner in itertools.combinations(phases["X"], 2):
        ends = [event["ts"] + event["dur"] for event in (outer, inner)]
        assert outer["tid"] != inner["tid"] or inner["ts"] >= ends[0] or ends[1] <= ends[0]
