"""info: what a report holds, and what nsys warned of."""

from builder import Run, global_id


def test_info(cpr, fixture):
    run = Run().window(2, 0, 0, 100).range("Join", 0, 50).kernel("a", 1, 30).kernel("b", 60, 10).gpu(0, "H100")
    run.add("DIAGNOSTIC_EVENT", severity=2, text="Events lost").add("DIAGNOSTIC_EVENT", severity=4, text="Chatter")
    facts = {row[:2]: row[2] for row in cpr.rows("section name value", "info", run)}
    assert facts.items() >= {(("attribution", "attributed_pct"), 75), (("domains", "cudf_polars"), 2)}
    assert facts.items() >= {(("gpus", "0"), "H100"), (("events", "kernels"), 2), (("run", "duration_ns"), 100)}
    assert [value for (section, _), value in facts.items() if section == "nsys warnings"] == ["Events lost"]
    crashed = cpr.rows("section name", "info", fixture("recorded/aborted.sqlite"))
    assert ("open at the end", "Query 0 - Iteration 1") in crashed


def test_nsys_warnings_name_their_processes(cpr):
    run = Run().range("Join", 0, 9)
    for process, text in [(7, "Events lost"), (7, "Events lost"), (8, "Events lost"), (8, "No CUDA")]:
        run.add("DIAGNOSTIC_EVENT", severity=2, text=text, globalPid=global_id(process))
    warnings = [value for section, value in cpr.rows("section value", "info", run) if section == "nsys warnings"]
    assert warnings == ["Events lost (process 7, 8)", "No CUDA (process 8)"]
