"""What the HTML page holds, read from its file. How it looks and behaves is in test_browser.py."""

import os
import re
import shlex
from pathlib import Path

import pytest
from builder import Run
from page_reader import (
    cell_under,
    figure_of,
    figures,
    overview,
    page_of,
    parsed,
    query_section,
    section,
    style_value,
    text_of,
    top_findings,
)
from results_files import line, save
from sample_pages import (
    HOSTILE_LABEL,
    NEW_GPU,
    OLD_GPU,
    SAMPLES,
    capture,
    copy_of,
    failure,
    memory,
    plans,
    ranks,
    regression,
    slow_reads,
    written_page,
)
from sample_runs import RUNS
from synthetic import MS


@pytest.fixture
def read(cpr, tmp_path_factory):
    """A function from a sample to its parsed page."""
    return lambda sample: parsed(written_page(sample, cpr, tmp_path_factory).read_text())


def iterations(*durations_ms):
    """A run of query 1. The first duration is the cold iteration's."""
    run = Run()
    for number, duration_ms in enumerate(durations_ms):
        start = 1000 * number * MS
        end = start + duration_ms * MS
        run.window(1, number, start, end).range("Join", start + 1, end - 1).kernel("probe", start + 2, 5 * MS)
    return run


# ---- Its figures are those of the commands


def test_its_sections_come_in_order(read):
    titles = [text_of(heading) for heading in read(regression).iter("h2")]
    assert titles == ["What cannot be trusted", "What changed", "What to fix first", "Queries", "In detail"]


def test_its_queries_and_changes_are_those_of_the_commands(cpr, read):
    page = read(regression)
    new, _, base = regression()
    assert figures(section(page, "Queries"), 4) == cpr.rows("query iterations cold_ns median_ns", "queries", new)
    unchanged_0, unchanged_1, slower = cpr.rows("query base_ns new_ns change_pct", "compare", base, new)
    assert figures(section(page, "What changed"), 4) == [slower, unchanged_0, unchanged_1]


@pytest.mark.parametrize(
    ("title", "keys", "command"),
    [
        ("Operators", "operator count host_time_ns host_pct", "summary --sort host"),
        ("Kernels", "operator functor count device_time_ns", "kernels --by operator,functor"),
        (
            "CUDA calls",
            "operator kind function count host_time_ns wall_time_ns idle_ns",
            "api --by operator,kind,function",
        ),
    ],
)
def test_the_tables_of_a_query_are_those_of_its_median_iteration(cpr, read, title, keys, command):
    new, *_ = regression()
    warm = cpr.rows("duration_ns iteration", "queries", new, "--by", "iteration", "--query", 2, "--warm")
    _fastest, (_, median), _slowest = sorted(warm)
    rows = cpr.rows(keys, *command.split(), new, "--query", 2, "--iteration", median)
    expected = [(operator or "(no operator)", *rest) for operator, *rest in rows]
    table = section(query_section(read(regression), 2), title)
    assert figures(table, len(keys.split())) == expected


def test_a_query_has_its_plan_if_the_results_file_does(read):
    assert "c_custkey = o_custkey" in text_of(section(query_section(read(plans), 3), "Plan"))


# ---- Findings


def test_each_finding_names_its_query_and_gives_its_evidence(cpr, read):
    new, *_ = regression()
    cards = top_findings(read(regression))
    diagnosis = cpr.json("diagnose", new, "--by", "cause")
    assert len(cards) >= 2
    for card, finding in zip(cards, diagnosis, strict=False):
        assert text_of(card.find("header/a")) == f"See query {finding['critical_query']}"
        assert finding["evidence"].lower().replace("`", "") in text_of(card).lower()


def test_the_first_screen_is_that_of_diagnose(cpr, read):
    headers = [text_of(card.find("header")) for card in overview(read(slow_reads)).iter("article")]
    rows = cpr.json("diagnose", *slow_reads(), "--by", "cause")
    assert len(headers) >= 2
    for header, row in zip(headers, rows, strict=False):
        assert re.search(
            rf"predicted to save (up to )?{row['gain_pct']:.0f}% See query {row['critical_query']}", header
        )


def test_a_warning_of_nsys_is_among_the_caveats_if_it_bears_on_the_figures(cpr):
    run = iterations(90, 30, 30)
    for text in ("Not all CUDA events might have been collected.", "No OpenGL events collected."):
        run.add("DIAGNOSTIC_EVENT", severity=2, text=text)
    caveats = text_of(section(page_of(cpr, run), "What cannot be trusted"))
    assert "Not all CUDA events" in caveats
    assert "OpenGL" not in caveats
    assert "the bytes read from files are unknown" in caveats


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_command_runs_as_pasted(cpr, sample):
    page = page_of(cpr, *sample())
    commands = {"".join(block.itertext()) for block in page.iter("pre")}
    commands = {command for command in commands if not command.startswith("export ")}
    assert commands
    for command in commands:
        assert command.startswith("uv run cpr.py ")
        cpr.text(*shlex.split(command)[3:])
    assert "->" not in "".join(page.itertext())


def test_a_failed_query_leads_and_its_time_is_no_result(cpr):
    *run, _, _ = failure()
    page = page_of(cpr, *run)
    assert text_of(overview(page)).startswith("Query 3 failed (MemoryError). See query 3")
    assert text_of(query_section(page, 3).find("summary")) == "Query 3failed (MemoryError)"
    assert "no result" in text_of(query_section(page, 3))
    assert (3, 5, 5, "-", "-") in figures(section(page, "Queries"), 5)


def test_uneven_ranks_are_a_finding_and_their_query_has_each_ranks_time(read):
    page = read(ranks)
    (card,) = [card for card in top_findings(page) if text_of(card).startswith("Uneven ranks")]
    assert card.find("header/a").get("href") == "#query-1"
    processes = [process for (process,) in figures(section(query_section(page, 1), "Ranks"), 1)]
    assert (processes[0], sorted(processes)) == (7200, [7000, 7100, 7200, 7300])


def test_the_commands_name_no_folder_of_the_senders(cpr):
    Path("private").mkdir()
    report = iterations(90, 30).save(Path("private/r.sqlite").absolute())
    page = cpr.text("html", report, "-o", "-")
    assert "r.sqlite" in page
    assert "private" not in page


# ---- Links


@pytest.mark.parametrize("sample", [regression, ranks, plans, memory])
def test_every_link_leads_to_the_one_query_that_it_names(read, sample):
    page = read(sample)
    links = page.findall(".//a[@href]")
    assert links
    for link in links:
        target = link.get("href").removeprefix("#")
        assert len(page.findall(f".//*[@id='{target}']")) == 1, target
        if named := re.search(r"(?:^|query )(\d+)\.?$", text_of(link)):
            assert query_section(page, named[1]).find(f".//*[@id='{target}']") is not None, target


def assert_findings_link_to_themselves(page):
    cards = [card for card in top_findings(page) if not text_of(card).startswith("Uneven ranks")]
    assert cards
    for card in cards:
        target = card.find("header/a").get("href").removeprefix("#")
        cause, _, _ = text_of(card.find("header")).partition(":")
        assert text_of(page.find(f".//article[@id='{target}']/header")).startswith(f"{cause}:")
    first_link = cards[0].find("header/a").get("href")
    assert overview(page).find(f".//a[@href='{first_link}']") is not None


@pytest.mark.parametrize("sample", [slow_reads, ranks, plans, memory])
def test_the_link_of_a_finding_lands_on_that_finding(read, sample):
    assert_findings_link_to_themselves(read(sample))


def test_a_query_keeps_a_minor_finding_that_the_page_links_to(cpr):
    """Query 1 has four causes. Allocation is the least of them, and query 2 has none of it."""
    run = Run()
    for iteration in range(2):
        start = 1000 * iteration * MS
        run.window(1, iteration, start, start + 400 * MS)
        run.range("ConvertIR", start, start + 110 * MS)
        run.range("Scan", start + 110 * MS, start + 220 * MS)
        run.range("Join", start + 220 * MS, start + 400 * MS)
        run.call("cudaMalloc_v3020", start + 220 * MS, start + 280 * MS)
        run.kernel("probe", start + 280 * MS, 119 * MS).sync(start + 281 * MS, start + 400 * MS)
        run.window(2, iteration, start + 500 * MS, start + 510 * MS).kernel("probe", start + 500 * MS, 9 * MS)
    page = page_of(cpr, run)
    assert len(query_section(page, 1).findall(".//article")) == 4
    assert_findings_link_to_themselves(page)


def test_queries_with_odd_names_have_links_of_their_own(cpr):
    run = Run()
    for place, name in enumerate(["a b", "a-b", "a_20b", 'a"><img src=y>']):
        run.window(name, 0, 100 * place, 100 * place + 90).kernel("k", 100 * place, 50)
    page = page_of(cpr, run)
    links = section(page, "Queries").findall(".//a")
    assert len(links) == 4
    for link in links:
        (details,) = page.findall(f".//div[@id='{link.get('href').removeprefix('#')}']/..")
        assert text_of(details.find("summary/h3")) == f"Query {text_of(link)}"


# ---- Against a base


def test_against_a_base_that_is_no_different_the_overview_says_what_to_fix(cpr):
    base = iterations(90, 30, 30, 31).save(Path("base.sqlite"))
    text = text_of(overview(page_of(cpr, iterations(90, 30, 31, 30), "--base", base)))
    assert text.startswith("No query changed by more than 5%. Query 1 takes 30.3 ms")


def test_only_the_section_of_the_slower_query_says_so(read):
    page = read(regression)
    slower = query_section(page, 2)
    assert "slower, +18%" in text_of(slower.find("summary"))
    assert "Join: 69.8 ms -> 95.1 ms" in text_of(slower)
    assert "slower" not in text_of(query_section(page, 0))


def test_a_difference_of_set_up_is_in_the_overview_and_the_comparison(read):
    page = read(regression)
    difference = f"{OLD_GPU} -> {NEW_GPU}"
    assert difference in text_of(overview(page))
    assert difference in text_of(section(page, "What changed"))
    assert OLD_GPU in text_of(section(page, "What cannot be trusted"))


def compared_with_results(cpr, **new_setup):
    """The page of a run and its results file, against a results file in which the query took five times as long."""
    base = save("base.jsonl", line({1: [450, 150, 151, 152]}))
    results = save("new.jsonl", line({1: [90, 30, 31, 32]}, **new_setup))
    return page_of(cpr, iterations(90, 30, 31, 32), "--results", results, "--base", base)


def test_a_setting_that_differs_between_results_files_is_in_the_overview(cpr):
    page = compared_with_results(cpr, executor={"kvikio_nthreads": 64})
    assert re.search(r"kvikio_nthreads \w+ -> 64", text_of(overview(page)))


def test_different_work_is_not_shown_as_a_speed_up(cpr):
    page = compared_with_results(cpr, scale_factor=10)
    assert "scale_factor 100 -> 10" in text_of(overview(page))
    assert "faster" not in text_of(overview(page))
    assert "faster" not in text_of(query_section(page, 1))


# ---- Tables and timelines


def test_a_long_list_is_cut_with_a_row_for_the_rest(read):
    rows = figures(section(read(capture), "Kernels"), 4)
    assert len(rows) == 13
    assert rows[-1] == ("", "(19 more)", 22, sum(range(1, 19)) * MS + 4000)


def test_a_total_says_why_its_wall_time_is_more_than_its_rows(cpr):
    run = Run().window(1, 0, 0, 100).range("Scan", 0, 10).range("Join", 90, 100)
    assert "includes the gaps" in text_of(section(page_of(cpr, run), "Operators"))


def test_the_timeline_has_the_critical_path_of_its_iteration(cpr):
    labels = [text_of(label) for label in query_section(page_of(cpr, iterations(90, 20, 30, 40)), 1).iter("text")]
    assert "path: host30.0 ms" in labels


def test_a_spread_of_zero_is_a_figure(cpr):
    spread = cell_under(section(page_of(cpr, iterations(90, 30, 30, 30)), "Queries"), "Spread")
    assert figure_of(spread) == 0
    assert text_of(spread).startswith("0")


def test_a_capture_without_iterations_is_neither_cold_nor_warm(read):
    page = read(capture)
    assert figure_of(cell_under(section(page, "Where the time went"), "Time")) == 1000 * MS
    assert not re.search("cold|warm", text_of(page), re.IGNORECASE)


@pytest.mark.parametrize(("warm_ms", "slower_iteration"), [((20, 40), 2), ((40, 20), 1)])
def test_of_two_iterations_the_timeline_is_the_slower_and_says_so(cpr, warm_ms, slower_iteration):
    details = query_section(page_of(cpr, iterations(90, *warm_ms)), 1)
    assert "median 30.0 ms" in text_of(details.find("summary"))
    assert f"iteration {slower_iteration} (40.0 ms)" in text_of(details)
    assert details.find(".//figure").get("data-ns") == str(40 * MS)


def test_the_timeline_has_a_lane_for_each_rank(read):
    labels = " ".join(label.text for label in query_section(read(ranks), 1).iter("text"))
    assert re.findall(r"process (\d+)", labels) == ["7000", "7100", "7200", "7300"]


def colour_names(key):
    """By colour, what a key calls it."""
    return {style_value(entry.find("i"), "background"): text_of(entry) for entry in key.findall("span[i]")}


def test_a_colour_means_the_same_in_the_split_and_in_the_timeline(read):
    page = read(ranks)
    in_split = colour_names(section(page, "Queries").find(".//p[@class='key']"))
    in_timeline = colour_names(section(query_section(page, 1), "Timeline").find(".//p[@class='key']"))
    shared = in_split.keys() & in_timeline.keys()
    first_words = {colour: in_timeline[colour].split()[0] for colour in shared}
    assert set(first_words.values()) == {"planning", "scan", "operator", "kernel", "copy"}
    assert all(in_split[colour].startswith(word) for colour, word in first_words.items())


# ---- The file


def test_labels_stay_text_and_urls_lose_their_query_strings(cpr, tmp_path_factory):
    markup = written_page(capture, cpr, tmp_path_factory).read_text()
    page = parsed(markup)
    assert HOSTILE_LABEL in text_of(page)
    assert not {"img", "blink"} & {element.tag for element in page.iter()}
    assert "https://h/p" in markup
    assert "SECRET" not in markup


def test_it_goes_beside_the_report_or_into_a_folder(cpr):
    export = copy_of("host.sqlite")
    assert cpr.text("html", export) == "host.html\n"
    assert cpr.text("html") == "host.html\n"  # it finds the report, and replaces its own page
    assert cpr.text("html", "-o", "new/") == "new/host.html\n"
    assert "Memory" in Path("host.html").read_text()
    assert cpr.text("summary", *Path().glob("host.*")) == cpr.text("summary", export)


def test_it_replaces_no_other_file(cpr, fixture):
    export = fixture("host.sqlite")
    Path("mine.html").write_text("<html>mine</html>")
    os.symlink(export, "link.html")
    for path in (Path("mine.html"), export, Path("link.html")):
        before = path.read_bytes()
        assert "will not write over" in cpr.refuses("html", export, "-o", path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("kind", RUNS)
def test_any_run_has_a_page(cpr, kind):
    (written,) = cpr.json("html", RUNS[kind]())
    markup = Path(written["path"]).read_text()
    assert len(markup.encode()) == written["bytes"]
    assert text_of(overview(parsed(markup)))
    assert ">None<" not in markup


# ---- Many queries


@pytest.mark.parametrize(("count", "left_out"), [(30, []), (32, [1, 2])])
def test_only_the_30_slowest_queries_get_a_section(cpr, count, left_out):
    run = Run()
    queries = range(1, count + 1)
    for query in queries:
        run.window(query, 0, 100 * query, 100 * query + query)
    page = page_of(cpr, run)
    assert [query for query in queries if query_section(page, query) is None] == left_out
    assert len(figures(section(page, "Queries"), 1)) == count
    assert ("--query 1 -o one-query.html" in text_of(page)) == bool(left_out)
    targets = {element.get("id") for element in page.iter()}
    links = [link.get("href") for link in page.iter("a")]
    assert [link for link in links if link.removeprefix("#") not in targets] == []
