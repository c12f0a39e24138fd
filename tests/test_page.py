"""The HTML page, as a file and in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from builder import Run
from conftest import require
from playwright.sync_api import sync_playwright
from test_formats import RUNS

QUIET = "--disable-gpu --disable-quic --no-first-run "
QUIET += "--disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET.split())


@pytest.fixture
def visit(cpr, browser):
    """Opens the page of some arguments. Every test fails on a console message or a request for anything else."""
    trouble, pages = [], []

    def open_page(*words, **context):
        address = Path(cpr.text("html", *words).strip()).absolute().as_uri()
        pages.append(page := browser.new_page(**context))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url.startswith(address) or trouble.append(request.url))
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []


def table_under(page, title, within="main"):
    return page.locator(f"{within} section:has(> :text-is('{title}')) table")


def figures(table):
    """Each row's cells: their exact values, or else their text."""
    cells = "rows => rows.map(row => [...row.cells].map(c => c.dataset.value ? +c.dataset.value : c.textContent))"
    return [tuple(row) for row in table.locator("tbody tr:first-child").evaluate_all(cells)]


def test_its_figures_are_the_commands(cpr, visit, fixture):
    base, new = fixture("demo.sqlite"), fixture("demo-slower.sqlite")
    page = visit(new, "--base", base)
    assert page.locator("h2").all_inner_texts() == ["What to fix first", "What changed", "Queries", "In detail"]
    assert [row[:4] for row in figures(table_under(page, "Queries"))] == cpr.rows(
        "query iterations cold_ns median_ns", "queries", new
    )
    assert [row[:4] for row in figures(table_under(page, "What changed"))] == cpr.rows(
        "query base_ns new_ns change_pct", "compare", base, new
    )
    warm = cpr.rows("duration_ns iteration", "queries", new, "--by", "iteration", "--query", 2, "--warm")
    _, median = sorted(warm)[1]
    one = new, "--query", 2, "--iteration", median
    for title, keys, words in [
        ("Operators", "operator count host_time_ns host_pct", ["summary", "--sort", "host"]),
        ("Kernels", "operator functor count device_time_ns", ["kernels", "--by", "operator,functor"]),
        (
            "CUDA calls",
            "operator kind function count host_time_ns wall_time_ns idle_ns",
            ["api", "--by", "operator,kind,function"],
        ),
    ]:
        expected = [(row[0] or "(no operator)", *row[1:]) for row in cpr.rows(keys, *words, *one)]
        assert [row[: len(keys.split())] for row in figures(table_under(page, title, "#query-2"))] == expected
    kernel = next(row for row in cpr.json("diagnose", new) if row["cause"] == "kernel")
    card = page.locator("article").nth(1).inner_text()
    assert kernel["evidence"] in card and f"saves {kernel['at_least_ns'] / 1e6:.1f} ms" in card


def test_sorting_links_and_zoom(visit, fixture):
    page = visit(fixture("demo.sqlite"))
    queries = table_under(page, "Queries")
    for order in ([1, 2, 0, 4, 5, 3], [3, 5, 4, 0, 2, 1]):
        queries.get_by_role("button", name="Warm").press("Enter")
        assert [row[0] for row in figures(queries)] == order
    chart = page.locator("#query-1 .scroll > svg")
    assert not chart.is_visible()
    page.locator("article a").first.click()
    chart.wait_for()
    width = chart.bounding_box()["width"]
    chart.locator("path[opacity='1']", has_text="read_parquet").scroll_into_view_if_needed()
    box = chart.locator("path[opacity='1']", has_text="read_parquet").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert page.locator("#query-1 output").inner_text() == "read_parquet"
    page.locator("#query-1").get_by_role("button", name="Zoom in").click()
    assert chart.bounding_box()["width"] == pytest.approx(2 * width)


def test_it_reads_on_a_phone_in_the_dark_without_scripts(visit, runner):
    context = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark", "java_script_enabled": False}
    page = visit(runner("traces.sqlite"), "--results", runner("traces.jsonl"), **context)
    page.locator("#query-3 summary").click()
    assert "c_custkey = o_custkey" in table_under(page, "Plan", "#query-3").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 24)"
    assert page.locator("h2").first.inner_text() == "What cannot be trusted"


def test_labels_stay_text(visit):
    label = '</script></title><img src=x onerror="alert(1)">`&amp;'
    run = Run().window('a"><img src=y>', 0, 0, 100).range(label, 1, 99).kernel("<blink>", 2, 50)
    page = visit(run.range("GET https://h/p?sig=SECRET", 3, 9, thread=2))
    assert label in page.locator("main").inner_text() and "SECRET" not in page.content()
    assert page.locator("img, blink").count() == 0


def test_long_lists_are_cut_with_a_row_for_the_rest(visit):
    run = Run()
    for number in range(1, 31):
        run.kernel(f"k{number}", 100 * number, number)
    rows = figures(table_under(visit(run), "Kernels"))
    assert len(rows) == 13 and rows[-1][1:4] == ("(18 more)", 18, sum(range(19)))


def test_it_goes_beside_the_report_and_replaces_only_its_own_pages(cpr, fixture):
    export = fixture("host.sqlite")
    assert cpr.text("html", "host.sqlite") == cpr.text("html") == "host.html\n"
    assert cpr.text("summary", *Path().glob("host.*")) and cpr.text("html", "-o", "new/") == "new/host.html\n"
    assert "Memory" in Path("host.html").read_text()
    Path("mine.html").write_text("<html>mine</html>")
    os.symlink(export, "link.html")
    before = {path: path.read_bytes() for path in (Path("mine.html"), export, Path("link.html"))}
    assert all("will not write over" in cpr.refuses("html", export, "-o", path) for path in before)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("kind", RUNS)
def test_any_run_has_a_page(cpr, kind):
    (written,) = cpr.json("html", RUNS[kind]())
    text = Path(written["path"]).read_text()
    assert len(text.encode()) == written["bytes"] and "What to fix first" in text and ">None<" not in text
