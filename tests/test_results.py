"""The runner's results file: the forms that it comes in, which lines make a run, and what is never taken from it."""

import gzip
import json
import math
import os
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from results_files import MINUTE, MS, line, save, with_traces
from synthetic_results import results_text, save_results

import cpr as product

STEADY = [150, 99, 100, 101]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("version-25.10", [(1, 25_127_490), (6, 8_110_833)]),
        ("version-26.02", [(1, 17_009_597), (6, 4_544_564)]),
        ("statistics", [(3, 88_969_843)]),
    ],
)
def test_each_runners_file(cpr, runner, name, expected):
    assert cpr.rows("query median_ns", "trend", runner(f"{name}.jsonl"), "--by", "run") == expected


def test_a_file_agrees_with_its_own_report_and_needs_no_nsys(cpr, runner, no_nsys):
    rows = cpr.rows("verdict change_pct", "compare", runner("base.jsonl"), runner("base.sqlite"))
    assert len(rows) == 3 and all(verdict == "~" and abs(change) < 0.1 for verdict, change in rows)
    assert "two reports" in cpr.refuses("compare", "base.jsonl", "base.sqlite", "--by", "operator")
    assert "`compare`, `trend` or `sweep`" in cpr.refuses("summary", "base.jsonl")


def test_the_last_line_is_the_run(cpr):
    base = save("a", line({1: 100}))
    new = save("b", line({1: 100}), line({1: 200}))
    assert cpr("compare", base, new, "--gate").status == 3
    assert cpr("compare", new, base, "--gate").status == 0


def test_a_more_recent_run_than_the_last_line_is_noted(cpr):
    new = save("b", line({1: 200}, timestamp="2027-01-01T00:00:00+00:00"), line({1: 100}))
    assert cpr.rows("new_ns", "compare", save("a", line({1: 100})), new) == [(100 * MS,)]
    assert "b:1 (2027-01-01) is more recent" in cpr.notes


@pytest.mark.parametrize(
    "failure",
    [
        {"status": "error"},
        {"status": "error", "iteration": -1},
        {"duration": 0.1, "validation_result": {"status": "Failed"}},
    ],
)
def test_every_kind_of_failure_fails_the_gate(cpr, failure):
    run = json.loads(results_text({1: STEADY}))
    run["records"]["1"].append({"iteration": 4} | failure)
    Path("b").write_text(json.dumps(run))
    assert cpr.rows("verdict new_n", "compare", save_results("a", {1: STEADY}), "b") == [("failed", 3)]


def test_a_bom_crlf_and_blank_lines_read_the_same(cpr, runner):
    clean = runner("base.jsonl")
    Path("typed").write_bytes(b"\xef\xbb\xbf\r\n" + clean.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert cpr.json("compare", clean, "typed") == cpr.json("compare", clean, clean)


@pytest.mark.parametrize(
    "text",
    [
        '{"records": {"1": [{"dur',
        "SECRET=1",
        "[]",
        "{}",
        '{"records": {"1": [{"duration": "SECRET"}]}}',
        '{"records": {"1": [{"duration": -1}]}}',
    ],
)
@pytest.mark.parametrize("at", [0, 1])
def test_a_cut_or_foreign_line_is_named(cpr, text, at):
    lines = results_text({1: STEADY}, {1: STEADY}).splitlines()
    Path("r.jsonl").write_text("\n".join([*lines[:at], text, *lines[at:]]))
    said = cpr.refuses("trend", "r.jsonl")
    assert f"r.jsonl, line {at + 1} " in said and "SECRET" not in said


def test_only_one_line_is_held_at_a_time():
    save_results("r", *[{1: STEADY}] * 20, extra_info="x" * 1_000_000)
    tracemalloc.start()
    lines = product.ResultsFile(Path("r")).lines
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(lines) == 20
    assert peak < 4_000_000


# ---- Naming a run


@pytest.fixture
def three_runs():
    return save("r.jsonl", line({1: 100}), line({1: 200}), line({1: 300}))


def times_compared(cpr, *runs):
    """Each query's time in BASE and in NEW, in ms."""
    return [(base / MS, new / MS) for base, new in cpr.rows("base_ns new_ns", "compare", *runs)]


def test_a_line_number_names_a_run(cpr, three_runs):
    assert times_compared(cpr, "r.jsonl:2", "r.jsonl:1") == [(200, 100)]
    assert times_compared(cpr, "r.jsonl:1", "r.jsonl") == [(100, 300)]
    rows = cpr.rows("run median_ns", "trend", "r.jsonl:1", "r.jsonl:3", "--by", "run")
    assert rows == [("r.jsonl:1", 100 * MS), ("r.jsonl:3", 300 * MS)]


def test_blank_lines_count_as_an_editor_counts_them(cpr, three_runs):
    path = Path(three_runs)
    path.write_text(path.read_text().replace("\n", "\n\n"))
    assert times_compared(cpr, "r.jsonl:1", "r.jsonl:3") == [(100, 200)]
    assert "no run on line 2" in cpr.refuses("compare", "r.jsonl:1", "r.jsonl:2")


@pytest.mark.parametrize("number", [0, 4])
def test_a_line_that_the_file_lacks(cpr, three_runs, number):
    assert "from 1 to 3" in cpr.refuses("compare", "r.jsonl:1", f"r.jsonl:{number}")


def test_a_file_whose_name_looks_like_a_line_is_that_file(cpr, three_runs):
    assert times_compared(cpr, "r.jsonl:1", save("r.jsonl:2", line({1: 700}))) == [(100, 700)]


def test_one_file_alone_is_its_last_run_against_the_one_before(cpr, three_runs):
    assert times_compared(cpr, three_runs) == [(200, 300)]
    assert "BASE is r.jsonl:2 (2026-01-02), and NEW is r.jsonl:3 (2026-01-03)" in cpr.text("compare", three_runs)


def test_one_line_alone_is_compared_with_the_one_before(cpr, three_runs):
    assert times_compared(cpr, "r.jsonl:2") == [(100, 200)]


def test_one_run_alone_has_nothing_to_be_compared_with(cpr, runner):
    assert "none before it" in cpr.refuses("compare", runner("base.jsonl"))
    assert "BASE and NEW" in cpr.refuses("compare", runner("base.sqlite"), status=2)


# ---- A line for each query


def test_a_line_for_each_query_is_one_run(cpr):
    base = save("base.jsonl", line({1: 100}), line({2: 100}), line({3: 100}), apart=MINUTE)
    new = save("new.jsonl", line({1: 200}), line({2: 100}), line({3: 100}), apart=MINUTE)
    assert cpr.rows("query verdict", "compare", base, new) == [(1, "slower"), (2, "~"), (3, "~")]
    assert cpr("compare", base, new, "--gate").status == 3


def test_a_query_that_comes_again_begins_the_next_run(cpr):
    runs = save("r.jsonl", line({1: 100}), line({2: 110}), line({1: 200}), line({2: 210}), apart=MINUTE)
    assert times_compared(cpr, runs) == [(100, 200), (110, 210)]
    assert times_compared(cpr, "r.jsonl:2", "r.jsonl:4") == [(100, 200), (110, 210)]
    assert cpr.rows("run", "trend", runs, "--by", "run", "--query", 2) == [("r.jsonl:1",), ("r.jsonl:3",)]


def test_another_set_up_begins_the_next_run(cpr):
    runs = save("r.jsonl", line({1: 100}), line({2: 100}, versions={"polars": "1.43.0"}), apart=MINUTE)
    assert cpr.rows("query run", "trend", runs, "--by", "run") == [(1, "r.jsonl:1"), (2, "r.jsonl:2")]


@pytest.mark.parametrize(("minutes", "run_of_the_second"), [(120, "r.jsonl:1"), (121, "r.jsonl:2")])
def test_two_hours_after_a_line_ends_begins_the_next_run(cpr, minutes, run_of_the_second):
    runs = save("r.jsonl", line({1: 100}), line({2: 100}), apart=minutes * MINUTE)  # the first takes half a second
    assert cpr.rows("run", "trend", runs, "--by", "run", "--query", 2) == [(run_of_the_second,)]


def test_a_query_that_takes_hours_does_not_end_its_run(cpr):
    hour_ms = 3_600_000
    runs = save("r.jsonl", line({1: hour_ms}), line({2: 100}), apart=301 * MINUTE)  # the first takes five hours
    assert cpr.rows("run", "trend", runs, "--by", "run") == [("r.jsonl:1",), ("r.jsonl:1",)]


def test_one_missing_line_does_not_join_two_nights(cpr):
    def night(day, queries):
        return [line({query: 100}, timestamp=f"2026-01-0{day}T02:0{query}:00+00:00") for query in queries]

    whole = (1, 2, 3)
    runs = save("r.jsonl", *night(1, (2, 3)), *night(2, whole), *night(3, whole), *night(4, whole))
    first_lines = cpr.rows("run", "trend", runs, "--by", "run", "--query", 2)
    assert first_lines == [("r.jsonl:1",), ("r.jsonl:3",), ("r.jsonl:6",), ("r.jsonl:9",)]
    assert cpr("compare", runs, "--gate").status == 0


def test_queries_that_only_earlier_lines_have_are_noted(cpr):
    newer = {"polars": "1.43.0"}
    runs = save(
        "r.jsonl", line({1: 100}), line({1: 200}, versions=newer), line({2: 100}), line({2: 100}, versions=newer)
    )
    assert cpr.rows("query", "compare", runs) == [(2,)]
    assert "query 1" in cpr.notes


def test_a_failure_on_an_earlier_line_of_the_run_stops_the_gate(cpr):
    base = save("base.jsonl", line({1: 100, 2: 100}))
    new = save("new.jsonl", line({1: [None] * 4}), line({2: 100}), apart=MINUTE)
    assert cpr.rows("verdict", "compare", base, new) == [("failed",), ("~",)]
    assert cpr("compare", base, new, "--gate").status == 4


def test_the_traces_of_every_line_of_a_run_are_read(cpr):
    first = with_traces(line({1: 100}), 1, scans=[(0, 40)], joins=[])
    second = with_traces(line({2: 100}), 2, scans=[(0, 70)], joins=[])
    runs = save("r.jsonl", first, second, first, second, apart=MINUTE)
    assert sorted(cpr.rows("query new_ns", "compare", runs, "--by", "operator")) == [(1, 40 * MS), (2, 70 * MS)]


# ---- Files as people keep them

ENCODINGS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "UTF-16, as PowerShell writes it": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def pipe():
    """Puts a few kB into a pipe, and gives its path as a shell's `<(...)` does."""
    read_end, write_end = os.pipe()

    def fill(content):
        with open(write_end, "wb") as file:
            file.write(content)
        return f"/dev/fd/{read_end}"

    yield fill
    os.close(read_end)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_another_encoding_reads_the_same(cpr, three_runs, encoding):
    Path("kept").write_bytes(ENCODINGS[encoding](Path(three_runs).read_text()))
    assert times_compared(cpr, "kept") == [(200, 300)]
    assert times_compared(cpr, "kept:1", "kept:2") == [(100, 200)]


def test_half_a_gzip_file_is_refused_as_damaged(cpr, three_runs):
    whole = gzip.compress(Path(three_runs).read_bytes())
    Path("r.jsonl.gz").write_bytes(whole[:-20])
    assert "damaged gzip" in cpr.refuses("trend", "r.jsonl.gz")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_refused_as_that(cpr, indent):
    Path("r.json").write_text(json.dumps([line({1: 100}), line({1: 200})], indent=indent))
    assert "JSON array" in cpr.refuses("compare", "r.json")


def test_a_run_that_is_spread_over_lines_is_refused_with_the_remedy(cpr):
    Path("r.json").write_text(json.dumps(line({1: 100}), indent=2))
    assert "jq -c" in cpr.refuses("trend", "r.json")


def test_a_pipe_is_read(cpr, three_runs, pipe):
    assert times_compared(cpr, pipe(Path(three_runs).read_bytes())) == [(200, 300)]


def test_a_pipe_gives_its_traces_too(cpr, pipe):
    base = with_traces(line({1: 100}), 1, scans=[(0, 40)], joins=[])
    new = with_traces(line({1: 130}), 1, scans=[(0, 70)], joins=[])
    content = gzip.compress(Path(save("r.jsonl", base, new)).read_bytes())
    assert times_compared(cpr, pipe(content), "--by", "operator") == [(40, 70)]


def test_an_empty_pipe_is_refused(cpr, pipe):
    assert "holds no run" in cpr.refuses("trend", pipe(b""))


def test_a_dash_is_standard_input(script, three_runs):
    done = subprocess.run([*script, "compare", "-", "--gate"], input=Path(three_runs).read_bytes(), capture_output=True)
    assert done.returncode == 3
    assert b"200 ms -> 300 ms" in done.stdout


@pytest.mark.parametrize("scale_factor", [math.nan, math.inf, None])
def test_a_scale_factor_that_is_no_number_is_unknown(cpr, scale_factor):
    runs = save("r.jsonl", line({1: 100}), *[line({1: 100}, scale_factor=scale_factor)] * 5)
    assert cpr("compare", "r.jsonl:1", "r.jsonl:2", "--gate").status == 0
    assert cpr.json("trend", runs) == []
    assert cpr.notes == ""
    assert cpr.rows("runs", "sweep", runs) == [(6,)]


@pytest.mark.parametrize("command", ["compare", "trend", "sweep"])
def test_a_duration_that_is_no_number_is_named_by_its_line(cpr, command):
    runs = save("r.jsonl", line({1: 100}), line({1: math.nan}), line({1: 100}))
    assert "r.jsonl, line 2 " in cpr.refuses(command, runs)


@pytest.mark.parametrize("typed", ["23b", "q23B", "Q23b"])
def test_a_query_with_a_name_is_chosen_as_people_type_it(cpr, typed):
    runs = save("r.jsonl", line({"23a": 100, "23b": 100}), line({"23a": 100, "23b": 200}))
    assert cpr.rows("query verdict", "compare", runs, "--query", typed) == [("23b", "slower")]


# ---- What is never shown


def line_with_secrets(number):
    """The first three runs differ from the others in their time, their data, a setting and a join's strategy."""
    later = number >= 3
    url = f"s3://key:SECRET{number}@bucket/{'new' if later else 'old'}?X-Amz-Signature=SECRET{number}"
    run = line(
        {1: 150 if later else 100, 2: [200, 100, 100, None if number == 5 else 100]},
        dataset_path=url,
        executor={"remote_endpoint": url},
        rapidsmpf={"spill_directory": url},
        versions={"cudf_polars": {"version": "26.10.02", "commit": url}},
        extra_info={"environment": {"AWS_SECRET_ACCESS_KEY": f"SECRET{number}"}},
        command_line=f"pdsh.py all --token SECRET{number}",
    )
    for record in run["records"][2]:
        record["traceback"] = f"PermissionError: SECRET{number}"
    return with_traces(run, 1, scans=[(0, 40)], joins=[(40, 90)], decision="shuffle" if later else "local", path=url)


@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown", "envelope"])
@pytest.mark.parametrize(
    "command",
    [
        "compare r.jsonl:1 r.jsonl:6",
        "compare r.jsonl:1 r.jsonl:6 --by setup",
        "compare r.jsonl:1 r.jsonl:6 --by operator",
        "trend r.jsonl",
        "sweep r.jsonl",
        "sweep r.jsonl --query 1",
        "sweep r.jsonl --by query",
    ],
)
def test_no_secret_is_shown(cpr, command, form):
    save("r.jsonl", *map(line_with_secrets, range(6)))
    done = cpr(*command.split(), "--format", form)
    assert done.status == 0
    assert "SECRET" not in done.out + done.err


def test_a_url_is_shown_without_its_secrets_and_they_are_no_change(cpr):
    save("r.jsonl", *map(line_with_secrets, range(6)))
    differences = cpr.rows("name base new", "compare", "r.jsonl:1", "r.jsonl:6", "--by", "setup")
    assert ("dataset_path", "s3://bucket/old", "s3://bucket/new") in differences
    assert cpr.json("compare", "r.jsonl:1", "r.jsonl:2", "--by", "setup") == []
