"""An analysis runs once for all windows. Its sums are cached, and later questions filter them."""

import os
import re
from pathlib import Path

import pytest
from builder import Run

import cpr as product

EVENT_TABLES = {"kernels", "copies", "api", "samples", "os_calls", "allocations"}
QUESTIONS = [
    "queries",
    "kernels",
    "kernels --detail",
    "copies",
    "copies --detail",
    "api --by operator,function",
    "cpu",
    "cpu --os",
    "memory --by operator",
    "idle",
    "idle --by operator",
    "idle --gaps --limit 5",
]


def suite(kernel_ns=7):
    """Two queries of two iterations, with an event of every kind. Each window's events are longer than the last's."""
    run = Run().gpu(0, "V100", sms=80)
    for number, (query, iteration) in enumerate([(1, 0), (1, 1), (2, 0), (2, 1)]):
        start = 100 * number
        run.window(query, iteration, start, start + 100).range("Join", start + 1, start + 90)
        run.kernel("k", start + 2, kernel_ns + number, blocks=8).copy(start + 20, 5 + number, 64)
        run.allocate(start + 30, number, 10, took=1 + number).os_call("futex", start + 40, start + 41 + number)
        run.sample(start + 50, f"function{number}")
    return run


@pytest.fixture
def export(tmp_path):
    return suite().save(tmp_path / "r.sqlite")


@pytest.fixture
def opened(monkeypatch):
    """The names of the tables that commands have asked for, cached or not."""
    names = set()
    table = product.Report.table

    def watched(report, kind, *more):
        names.add(kind.name)
        return table(report, kind, *more)

    monkeypatch.setattr(product.Report, "table", watched)
    return names


def sums_files():
    """The files of remembered analyses, whose names have a checksum of the variant."""
    return sorted(path for path in Path("r.parquet").iterdir() if re.search(r"-[0-9a-f]{8}\b", path.name))


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_repeated_or_refiltered_question_reads_no_events_and_has_the_same_answer(cpr, export, opened, question):
    words = [*question.split(), export]
    selections = [[], ["--query", 2], ["--warm"], ["--query", 1, "--iteration", 0]]
    uncached = [cpr.json(*words, *selection, "--no-parquet-cache") for selection in selections]
    assert all(uncached)
    assert opened & EVENT_TABLES
    cpr.json(*words)
    cpr.json(*words, "--query", 1)

    opened.clear()
    assert [cpr.json(*words, *selection) for selection in selections] == uncached
    assert opened & EVENT_TABLES == set()


PATH_QUESTIONS = ["diagnose", "whatif --faster 100", "timeline --path"]


@pytest.mark.parametrize("question", PATH_QUESTIONS)
def test_a_repeated_question_about_the_path_reads_no_events(cpr, export, opened, question):
    words = [*question.split(), export]
    first = cpr.json(*words)
    assert opened & EVENT_TABLES
    opened.clear()
    assert cpr.json(*words) == first
    assert opened & EVENT_TABLES == set()


@pytest.mark.parametrize("question", PATH_QUESTIONS)
def test_a_cached_path_answers_for_no_other_selection(cpr, export, question):
    words = [*question.split(), export]
    selections = [["--query", 1], ["--query", 2], ["--query", 1, "--iteration", 0]]
    uncached = [cpr.json(*words, *selection, "--no-parquet-cache") for selection in selections]
    assert len(set(map(str, uncached))) == len(selections)
    assert [cpr.json(*words, *selection) for selection in selections] == uncached


def test_going_back_to_an_earlier_diagnosis_reads_no_events(cpr, export, opened):
    cpr.json("diagnose", export)
    cpr.json("diagnose", export, "--query", 2)
    opened.clear()
    for selection in ([], ["--query", 2], ["--warm"]):
        cpr.json("diagnose", export, *selection)
    assert opened & EVENT_TABLES == set()


def test_filters_on_names_use_the_same_sums(cpr, export, opened):
    cpr.text("kernels", export)
    opened.clear()
    assert cpr.rows("device_time_ns", "kernels", export, "--operator", "J*", "--kernel", "k", "--mean") == [(18,)]
    assert "kernels" not in opened


def test_each_order_of_the_list_of_gaps_is_found_once(cpr, export, opened):
    questions = [
        ["--limit", 15],
        ["--limit", 2, "--sort", "start_ns"],
        ["--limit", 3, "--sort", "start_ns"],
        ["--limit", 3, "--sort", "duration_ns"],
        ["--limit", 3, "--sort", "duration_ns", "--query", 2],
    ]

    def answers(*flags):
        return [cpr.json("idle", "--gaps", export, *question, *flags) for question in questions]

    uncached = answers("--no-parquet-cache")
    assert len({str(rows) for rows in uncached}) == len(questions)
    assert answers() == uncached
    opened.clear()
    assert answers() == uncached
    assert opened & EVENT_TABLES == set()


def test_the_latest_longer_list_of_gaps_is_kept(cpr, export, opened):
    expected = cpr.json("idle", "--gaps", export, "--limit", 16)
    opened.clear()
    assert cpr.json("idle", "--gaps", export, "--limit", 16) == expected
    assert opened & EVENT_TABLES == set()


@pytest.mark.parametrize(
    "question",
    [
        "idle --gaps --limit 2{0}",
        "idle --gaps --limit 2{0} --sort start_ns",
        "timeline --time 0-{0}0ns",
        "diagnose --time 0-9{0}ns",
        "diagnose --warmup 1{0}",
        "whatif --faster 1{0}",
        "summary --exclude Label{0}",
        "api --window Query.1|x{0}",
        "kernels --pattern (?P<name{0}>k) --kernel *k,x{0}",
        "copies --operator J*,x{0}",
    ],
)
def test_the_cache_does_not_grow_with_the_values_asked_about(cpr, export, question):
    def files_after(values):
        for value in values:
            cpr.text(*question.format(value).split(), export)
        return sorted(os.listdir("r.parquet"))

    assert files_after(range(1, product.KEPT_ANSWERS + 1)) == files_after([8, 9])


def test_a_second_statement_reuses_each_events_window_and_operator(cpr, export, monkeypatch):
    cpr.text("sql", "select count(*) from kernels", export)
    monkeypatch.delattr(product.RunEvents, "by_range")  # both are worked out through this
    rows = cpr.rows("query iteration operator duration_ns", "sql", "select * from kernels", export, "--query", 2)
    assert rows == [(2, 0, "Join", 9), (2, 1, "Join", 10)]


@pytest.mark.parametrize("kind", [product.CPU_SAMPLES, product.OS_CALLS], ids=lambda kind: kind.name)
def test_events_that_start_together_keep_the_exports_order(tmp_path, kind):
    """Their cached windows go by row number, and must still fit when the events are read again."""
    run = Run()
    threads = range(1, 201)
    for thread in threads:
        run.range("Join", 0, 50, thread=thread)
    for start in (30, 10, 20):
        for thread in threads:
            run.sample(start, "f", thread=thread).os_call("futex", start, start + 1, thread=thread)
    events = product.ON_DEMAND_READERS[kind](product.open_export(run.save(tmp_path / "r.sqlite")))
    assert events.select("start", "thread").rows() == [(start, thread) for start in (10, 20, 30) for thread in threads]


@pytest.mark.parametrize("pattern", ["*.parquet", "*.json"])
@pytest.mark.parametrize("damage", ["removed", "cut short", "another's"])
def test_damaged_sums_are_made_again(cpr, export, pattern, damage):
    expected = cpr.json("kernels", export)
    paths = [path for path in sums_files() if path.match(pattern)]
    contents = [path.read_bytes() for path in paths]
    assert len(paths) > 1
    for place, path in enumerate(paths):
        if damage == "removed":
            path.unlink()
        elif damage == "cut short":
            path.write_bytes(contents[place][:20])
        else:
            path.write_bytes(contents[place - 1])
    assert cpr.json("kernels", export) == expected
    assert cpr.notes == ""


def test_sums_follow_the_export(cpr, export):
    assert cpr.rows("device_time_ns", "kernels", export) == [(7 + 8 + 9 + 10,)]
    suite(kernel_ns=1).save(export)
    assert cpr.rows("device_time_ns", "kernels", export) == [(1 + 2 + 3 + 4,)]


def test_sums_follow_the_other_reports_of_a_run(cpr, export, tmp_path):
    for took in (100, 200):
        worker = Run().range("Join", 0, 9, process=2).kernel("k", 1, took, process=2).save(tmp_path / "worker.sqlite")
        assert cpr.rows("device_time_ns", "kernels", export, worker) == [(34 + took,)]
    assert cpr.rows("device_time_ns", "kernels", export) == [(34,)]


def test_sums_follow_the_flags_that_change_what_labels_mean(cpr, export):
    words = ["kernels", export, "--by", "query,operator", "--query", "0,1"]
    keys = "query operator device_time_ns"
    assert cpr.rows(keys, *words) == [(1, "Join", 15)]
    assert cpr.rows(keys, *words, "--exclude", "Join") == [(1, None, 15)]
    assert cpr.rows(keys, *words, "--window", "Query 2") == [(0, "Join", 19)]
    assert cpr.rows(keys, *words) == [(1, "Join", 15)]


def test_clean_removes_the_sums(cpr, export):
    cpr.text("diagnose", export)
    cpr.text("kernels", export, "--exclude", "Join")
    assert sums_files()
    cpr.text("clean", export)
    assert os.listdir() == ["r.sqlite"]
