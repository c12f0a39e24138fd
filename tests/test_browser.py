"""How the HTML page looks and behaves, in Chromium and in Firefox, and without scripts in WebKit."""

import re
import shutil
import time
from typing import NamedTuple

import browsers
import pytest
from browsers import Size
from conftest import require
from page_reader import plain
from sample_pages import (
    HOSTILE_LABEL,
    SAMPLES,
    capture,
    failure,
    many_kernels,
    memory,
    out_of_step,
    plans,
    ranks,
    regression,
    slow_reads,
    unexplained_failure,
    written_page,
)

SMALL_PHONE = Size(320, 568)
PHONE = Size(390, 664)
DESKTOP = Size(1100, 700)
SIZES = {"small phone": SMALL_PHONE, "phone": PHONE, "desktop": DESKTOP}
LAUNCHERS = {"chromium": browsers.chromium, "firefox-esr": browsers.firefox}  # by the program's name
ZOOM_IN = "button[aria-label='Zoom in']"
ZOOM_OUT = "button[aria-label='Zoom out']"
RESET = "button[aria-label='Reset the zoom']"


class Box(NamedTuple):
    """Where an element is in the viewport, in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self):
        return self.right - self.left


class Tab:
    """An open page. A CSS selector stands for the first element that it matches, except in `each` and `texts`."""

    def __init__(self, browser, size):
        self.browser = browser
        self.size = size

    def ask(self, selector, function):
        """The result of a JavaScript function of an element."""
        return self.browser.evaluate(f"selector => ({function})(document.querySelector(selector))", selector)

    def each(self, selector, function):
        """Like `ask`, for every element that matches."""
        return self.browser.evaluate(f"selector => [...document.querySelectorAll(selector)].map({function})", selector)

    def text(self, selector):
        return plain(self.ask(selector, "element => element.textContent"))

    def texts(self, selector):
        return [plain(text) for text in self.each(selector, "element => element.textContent")]

    def style(self, selector, name):
        return self.ask(selector, f"element => getComputedStyle(element).{name}")

    def box(self, selector):
        edges = self.ask(selector, "element => element.getBoundingClientRect().toJSON()")
        return Box(*(edges[side] for side in Box._fields))

    def shows(self, selector):
        """Whether all of an element is on the screen."""
        if not self.ask(selector, "element => element.checkVisibility()"):
            return False
        box = self.box(selector)
        return box.left >= 0 and box.top >= 0 and box.right <= self.size.width and box.bottom <= self.size.height

    def scroll_to(self, selector):
        self.ask(selector, "element => element.scrollIntoView({block: 'center'})")

    def click(self, selector):
        """Click with the pointer, on the first line of an element."""
        self.scroll_to(selector)
        line = self.ask(selector, "element => element.getClientRects()[0].toJSON()")
        self.browser.click(line["x"] + line["width"] / 2, line["y"] + line["height"] / 2)

    def press(self, selector, times=1):
        """Use a link or a button from the keyboard."""
        self.ask(selector, "element => element.focus()")
        for _ in range(times):
            self.browser.press("Enter")

    def open_sections(self):
        self.each("details", "details => details.open = true")


def eventually(holds):
    """Whether a condition comes to hold. A browser may scroll and draw after it has answered."""
    deadline = time.monotonic() + 10
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


@pytest.fixture(scope="module", params=LAUNCHERS)
def browser(request, tmp_path_factory):
    name = request.param
    program = shutil.which(name)
    require(program, f"{name} on PATH")
    with LAUNCHERS[name](program, tmp_path_factory.mktemp(name)) as running:
        yield running


@pytest.fixture
def visit(browser, cpr, tmp_path_factory):
    """A function that opens a sample's page afresh. The test fails if the browser complains about it."""

    def open_page(sample, size=DESKTOP, **settings):
        browser.open(written_page(sample, cpr, tmp_path_factory), size, **settings)
        return Tab(browser, size)

    yield open_page
    assert browser.complaints() == []


def test_the_browser_has_the_size_asked_for_and_reports_errors(browser, tmp_path):
    """The other tests rest on both."""
    page = tmp_path / "broken.html"
    page.write_text("<!doctype html><meta charset=utf-8><script>missing()</script>")
    browser.open(page, SMALL_PHONE)
    assert Size(*browser.evaluate("() => [innerWidth, innerHeight]")) == SMALL_PHONE
    assert eventually(lambda: "missing is not defined" in "".join(browser.complaints()))


# ---- The first screen


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_against_a_base_the_first_screen_explains_the_change_and_nothing_else(visit, size):
    tab = visit(regression, size)
    assert tab.shows(".overview")
    assert "Query 2 is 18% slower" in tab.text(".overview")
    assert "Join: 69.8 ms -> 95.1 ms" in tab.text(".overview")
    assert tab.texts(".overview a") == ["See query 2"]
    assert "+12.2 to +24.5%" in tab.text(".overview")
    assert tab.texts(".overview article") == []


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_the_first_screen_has_the_first_action_and_calls_its_gain_a_prediction(visit, size):
    tab = visit(slow_reads, size)
    assert tab.shows(".overview article")
    assert "predicted to save up to" in tab.text(".overview article header")
    assert tab.text(".overview pre").startswith("export CUDF_POLARS__")


def test_a_failure_looks_like_bad_news_and_says_how_to_learn_why(visit):
    tab = visit(unexplained_failure, SMALL_PHONE)
    red, green, blue = channels(tab.style(".overview strong", "color"))
    assert red > 2 * max(green, blue)
    assert tab.shows(".overview p:has(code)")
    assert "--results" in tab.text(".overview p:has(code)")


def rows_under(tab, title, query):
    """The cells of each row of the table under a heading, in a query's section."""
    script = f"""parent => [...[...parent.querySelectorAll("h4")].find(heading => heading.textContent === "{title}")
      .parentNode.querySelectorAll("tbody tr")].map(row => [...row.cells].map(cell => cell.innerText))"""
    tab.open_sections()
    return [list(map(plain, row)) for row in tab.ask(f"#query-{query}", script)]


def test_a_query_that_moved_has_its_operators_and_kernels_beside_the_bases(visit):
    tab = visit(regression)
    assert rows_under(tab, "Operators against the base", 2)[0][0] == "Join"
    changes = {
        name: float(change.rstrip("%")) for name, _, _, change, _ in rows_under(tab, "Kernels against the base", 2)
    }
    slower = {name for name, change in changes.items() if change > 5}
    assert slower == {"retrieve", "insert_if_n", "gather_kernel"}
    assert [changes[name] for name in slower] == pytest.approx([40] * 3, abs=2)


def test_each_rank_has_its_time_and_the_chart_has_all_their_work(visit):
    tab = visit(out_of_step)
    assert [iteration for _, _, iteration, _ in rows_under(tab, "Ranks", 0)] == ["181 ms", "43.8 ms"]
    (scan,) = [row for row in rows_under(tab, "Operators", 0) if row[0] == "Scan"]
    assert f"Scan{scan[4]}" in tab.texts(".labels text")


def test_the_memory_table_has_its_peak(visit):
    tab = visit(memory)
    tab.open_sections()
    assert "The peak of device memory on GPU 0 is 6.84 GiB." in tab.texts("#query-1 p")


def test_a_failed_query_is_red_and_has_a_link(visit):
    tab = visit(failure, SMALL_PHONE)
    tab.click(".overview a")
    title = "details:has(#query-3) > summary"
    assert eventually(lambda: tab.shows(title))
    assert tab.text(f"{title} b") == "failed (MemoryError)"
    red, green, blue = channels(tab.style(f"{title} b", "color"))
    assert red > 2 * max(green, blue)


# ---- Every sample on a small phone, with all its sections open

# Each of these is a function of an element, and lists what is wrong inside it.
CUT_OR_OFF_SCREEN = """parent => {
  const isOffScreen = element => {
    const box = element.getBoundingClientRect();
    return box.left < -1 || box.right > innerWidth + 1;
  };
  const overflows = element => element instanceof HTMLElement && element.scrollWidth > element.clientWidth + 1
    && getComputedStyle(element).display !== "inline";
  return [...parent.querySelectorAll("*:not(path, title)")]
    .filter(element => isOffScreen(element) || overflows(element))
    .map(element => `${element.tagName}: ${element.textContent.slice(0, 60)}`);
}"""
HIDDEN_CELLS = """parent => [...parent.querySelectorAll("tbody:not([hidden]) td:not(:empty), article .bar")]
  .filter(element => !element.getBoundingClientRect().width)
  .map(element => element.outerHTML)"""
TINY_TEXT = """parent => [...parent.querySelectorAll("*")]
  .filter(element => parseFloat(getComputedStyle(element).fontSize) < 12)
  .map(element => element.textContent)"""
PAINTS_WITHOUT_KEY = """parent => {
  const paintOf = element => {
    const style = getComputedStyle(element);
    return `${element.matches("svg") ? style.stroke : style.backgroundColor} at ${style.opacity}`;
  };
  const isInKey = piece => {
    const entries = [...piece.closest("article, section").querySelectorAll(".key span:has(i)")];
    return entries.some(entry => entry.innerText.trim() && paintOf(entry.querySelector("i")) === paintOf(piece));
  };
  return [...parent.querySelectorAll(".bar i, figure svg[stroke]")].filter(piece => !isInKey(piece)).map(paintOf);
}"""


@pytest.mark.parametrize("sample", SAMPLES)
def test_on_a_small_phone_nothing_is_cut_and_every_colour_has_a_key(visit, sample):
    tab = visit(sample, SMALL_PHONE)
    assert tab.shows(".overview p")
    tab.open_sections()
    assert tab.ask("html", "page => page.scrollWidth") == SMALL_PHONE.width
    assert tab.box("td .bar").width > 0
    assert tab.ask("main", PAINTS_WITHOUT_KEY) == []
    assert tab.ask("main", HIDDEN_CELLS) == []
    assert tab.ask("main", TINY_TEXT) == []
    assert tab.ask("main", CUT_OR_OFF_SCREEN) == []


BROKEN_WORDS = r"""parent => {
  const broken = [];
  const texts = document.createTreeWalker(parent, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/(?<!\S)--[\w=,-]{1,24}(?!\S)|\d\s(ms|us|s|MiB)\b/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(line => line.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.mark.parametrize("sample", [regression, slow_reads, memory])
def test_no_line_breaks_inside_a_flag_or_before_a_unit(visit, sample):
    tab = visit(sample, SMALL_PHONE)
    tab.open_sections()
    assert tab.ask("main", BROKEN_WORDS) == []


def test_on_a_phone_the_link_of_a_query_can_be_hit_with_a_finger(visit):
    link = visit(regression, SMALL_PHONE).box("td a")
    assert link.width >= 44
    assert link.bottom - link.top >= 24


def pixels(length):
    return float(length.removesuffix("px"))


def test_on_a_small_phone_the_cause_of_a_change_reads_like_other_text(visit):
    tab = visit(regression, SMALL_PHONE)
    assert "Join: 69.8 ms -> 95.1 ms" in tab.text("td.details")
    assert pixels(tab.style("td.details", "fontSize")) >= pixels(tab.style("body", "fontSize"))
    assert tab.style("td.details", "color") == tab.style("body", "color")


# ---- Light and dark


def channels(colour):
    """The red, green and blue of a CSS `rgb(...)`, from 0 to 1."""
    return [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]


def luminance(parts):
    """WCAG's relative luminance of some `channels`."""
    red, green, blue = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(colour, other):
    darker, lighter = sorted([luminance(colour), luminance(other)])
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_text_stands_out_from_the_page_and_its_cards(visit, dark):
    tab = visit(regression, dark=dark)
    paper = channels(tab.style("body", "backgroundColor"))
    card = channels(tab.style("article", "backgroundColor"))
    assert (luminance(paper) < 0.5) == dark
    for ink in set(tab.each("p, a, td, th, pre, summary span", "element => getComputedStyle(element).color")):
        assert contrast(channels(ink), paper) >= 4.5, ink
        assert contrast(channels(ink), card) >= 4.5, ink


def test_the_faintest_span_shows_on_a_dark_page(visit):
    tab = visit(ranks, dark=True)
    paper = channels(tab.style("body", "backgroundColor"))
    looks = tab.each("figure path", "path => [getComputedStyle(path).stroke, +getComputedStyle(path).opacity]")
    assert min(opacity for _, opacity in looks) < 1
    for stroke, opacity in looks:
        blend = [opacity * ink + (1 - opacity) * under for ink, under in zip(channels(stroke), paper, strict=True)]
        assert contrast(blend, paper) >= 2.4, stroke


# ---- Links


@pytest.mark.parametrize("scripts", [True, False], ids=["scripts", "no scripts"])
def test_a_link_opens_and_marks_its_section(visit, scripts):
    tab = visit(ranks, SMALL_PHONE, scripts=scripts)
    assert bool(tab.texts("th button")) == scripts
    title = "details:has(#query-1) > summary"
    finding = "#query-1-kernel"
    assert not tab.ask(finding, "element => element.checkVisibility()")
    assert tab.style(title, "outlineStyle") == "none"

    tab.click(f"article a[href='{finding}']")
    assert eventually(lambda: tab.shows(finding))
    assert tab.text(f"{finding} header").startswith("Kernels")
    assert tab.style(finding, "outlineStyle") == "solid"
    assert tab.style(title, "outlineStyle") == "solid"

    tab.press("td a[href='#query-0']")
    assert eventually(lambda: tab.shows("#query-0 article header"))
    assert tab.shows("details:has(#query-0) > summary")
    assert tab.style(title, "outlineStyle") == "none"


def test_without_scripts_a_section_opens_by_hand_and_has_no_dead_controls(visit):
    tab = visit(plans, SMALL_PHONE, scripts=False)
    tab.click("details:has(#query-3) > summary")
    assert "c_custkey = o_custkey" in tab.ask("#query-3", "element => element.innerText")
    assert len(tab.texts("#query-3 .axis span")) >= 2
    assert not any(tab.each("button", "button => button.checkVisibility()"))
    tab.open_sections()
    assert tab.ask("main", CUT_OR_OFF_SCREEN) == []


def test_without_scripts_it_can_be_read_in_webkit(cpr, tmp_path_factory):
    program = shutil.which("WebKitWebDriver")
    require(program and shutil.which("xvfb-run"), "WebKitWebDriver and xvfb-run on PATH")
    with browsers.webkit(program, tmp_path_factory.mktemp("webkit")) as webkit:
        webkit.open(written_page(plans, cpr, tmp_path_factory))
        tab = Tab(webkit, Size(*webkit.evaluate("() => [innerWidth, innerHeight]")))
        assert tab.shows(".overview")
        assert tab.texts("th button") == []
        tab.click("td a[href='#query-3']")
        assert eventually(lambda: "c_custkey = o_custkey" in tab.ask("#query-3", "element => element.innerText"))
        assert len(tab.texts("#query-3 .axis span")) >= 2
        assert not any(tab.each("button", "button => button.checkVisibility()"))


# ---- Tables


def test_a_table_sorts_both_ways_and_details_follow_their_row(visit):
    tab = visit(regression)
    changes = "table:has(td.details)"
    by_base_time = f"{changes} th:nth-child(2) button"
    queries = f"{changes} td:first-child a"
    tab.press(by_base_time)
    assert tab.texts(queries) == ["1", "2", "0"]
    tab.click(by_base_time)
    assert tab.texts(queries) == ["0", "2", "1"]
    assert tab.texts(f"{changes} th[aria-sort=ascending]") == ["Base"]
    assert tab.text(f"{changes} tr:has(+ tr td.details) a") == "2"


def test_a_range_sorts_by_its_lower_end(visit):
    tab = visit(regression)
    changes = "table:has(td.details)"
    for is_falling in (True, False):
        tab.click(f"{changes} th:nth-child(5) button")
        lower_ends = [float(text.split()[0]) for text in tab.texts(f"{changes} td:nth-child(5)")]
        assert lower_ends == sorted(lower_ends, reverse=is_falling)


def test_a_header_shows_that_it_sorts(visit):
    assert visit(regression).ask("th button", "button => getComputedStyle(button, '::after').content") != "none"


@pytest.mark.parametrize("size", [SMALL_PHONE, DESKTOP], ids=["small phone", "desktop"])
def test_a_cut_list_sorts_all_of_its_rows(visit, size):
    tab = visit(capture, size)
    kernels = "table:has(.rest)"

    def shown_names():
        cells = tab.each(f"{kernels} td:nth-child(2)", "cell => [cell.textContent, cell.checkVisibility()]")
        return [name for name, is_shown in cells if is_shown]

    by_device_time = shown_names()
    assert "frequent" not in by_device_time
    for _ in range(2):  # it lacks the smallest, so it never turns round
        tab.click(f"{kernels} th:nth-child(3) button")  # by count
        assert shown_names()[0] == "frequent"
        assert len(shown_names()) == 13
    assert shown_names()[-1] == "(19 more)"
    assert tab.style(f"{kernels} .rest td:nth-child(3)", "visibility") == "hidden"  # that sum has `frequent` in it
    assert tab.texts(f"{kernels} th.text button") == []
    tab.click(f"{kernels} th:nth-child(4) button")
    assert shown_names() == by_device_time


def test_a_total_stays_last_in_any_order(visit):
    tab = visit(capture)
    operators = "table:has(.total)"
    tab.click(f"{operators} th:nth-child(2) button")  # by count, of which the total has most
    names = tab.texts(f"{operators} td:first-child")
    assert names[-1] == "Total"
    assert HOSTILE_LABEL in names


# ---- The timeline

TIMELINE = "#query-1 figure"
LANES = f"{TIMELINE} .scroll > svg"
TICKS = f"{TIMELINE} .axis span"


def tick_ms(label):
    number, _, unit = label.partition(" ")
    return float(number) * {"": 0, "us": 0.001, "ms": 1}[unit]


@pytest.mark.parametrize("size", [SMALL_PHONE, DESKTOP], ids=["small phone", "desktop"])
def test_at_full_zoom_the_axis_has_true_ticks_and_stays_on_the_screen(visit, size):
    tab = visit(ranks, size)
    tab.open_sections()
    whole = tab.box(LANES)
    tab.press(f"{TIMELINE} {ZOOM_IN}", times=5)  # one more than it takes
    zoomed = tab.box(LANES)
    assert zoomed.width == pytest.approx(16 * whole.width)

    duration_ms = tab.ask(TIMELINE, "figure => figure.dataset.ns / 1e6")
    ticks = tab.each(TICKS, "tick => [tick.textContent, tick.getBoundingClientRect().left]")
    assert len(ticks) >= 2
    for label, left in ticks:
        assert left == pytest.approx(zoomed.left + zoomed.width * tick_ms(plain(label)) / duration_ms, abs=2)
    assert tab.ask(f"{TIMELINE} figcaption", CUT_OR_OFF_SCREEN) == []

    last_lane = f"{TIMELINE} .labels text:last-child"
    tab.ask(TIMELINE, "figure => scrollBy(0, figure.getBoundingClientRect().bottom - 200)")
    assert tab.shows(last_lane)
    assert tab.shows(f"{TICKS}:first-child")
    assert tab.shows(f"{TICKS}:last-child")

    tab.press(f"{TIMELINE} {ZOOM_OUT}", times=5)
    assert tab.box(LANES).width == whole.width


def test_the_axis_follows_the_lanes_when_they_scroll(visit):
    tab = visit(memory)
    tab.open_sections()
    tab.click(f"{TIMELINE} {ZOOM_IN}")
    assert "0" not in tab.texts(TICKS)
    tab.ask(f"{TIMELINE} .scroll", "view => view.scrollLeft = 0")
    assert eventually(lambda: tab.text(TICKS) == "0")


def test_a_zoomed_timeline_can_be_dragged_and_reset(visit):
    tab = visit(capture)
    whole = tab.box("figure .scroll > svg")
    tab.press(ZOOM_IN, times=2)
    tab.scroll_to("figure")
    before = tab.box("figure .scroll > svg")
    tab.browser.drag(600, before.top + 60, 400)
    assert eventually(lambda: tab.box("figure .scroll > svg").left == pytest.approx(before.left - 200, abs=2))
    tab.press(RESET)
    assert tab.box("figure .scroll > svg").width == whole.width


def test_pointing_at_a_span_gives_its_name_and_duration(visit):
    """The second span follows a longer one without a gap."""
    tab = visit(capture)
    tab.scroll_to("figure")
    lanes = tab.box("figure .scroll")
    lane_middles = dict(tab.each("figure path", "path => [path.textContent, path.getScreenCTM().f]"))
    for at_ms, expected in [(120, "40 ms, from 100 ms"), (143, "10 ms, from 140 ms"), (740, "80 ms, from 700 ms")]:
        tab.browser.move(lanes.left + lanes.width * at_ms / 1000, lane_middles["Sort"])
        assert tab.text("output") == f"Sort: {expected}"
    tab.browser.move(lanes.left + lanes.width * 0.4, lane_middles["Sort"])
    assert "Sort" not in tab.text("output")


def test_the_arrow_keys_reach_each_span(visit):
    tab = visit(capture)
    tab.ask("figure .scroll", "view => view.focus()")
    for _ in tab.texts("figure .labels text"):
        if not tab.text("output").startswith("Sort"):
            tab.browser.press("ArrowDown")
    read = []
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        tab.browser.press(key)
        read.append(tab.text("output").partition(",")[0])
    assert read == ["Sort: 10 ms", "Sort: 80 ms", "Sort: 80 ms", "Sort: 10 ms"]
    assert tab.shows(".chosen")
    assert tab.box(".chosen").width == pytest.approx(tab.box("figure .scroll").width / 100, abs=3)


def test_the_paths_spans_have_durations_and_can_be_reached_by_keyboard(visit):
    tab = visit(memory)
    tab.open_sections()
    tab.ask(f"{TIMELINE} .scroll", "view => view.focus()")
    tab.browser.press("ArrowRight")
    assert tab.text(f"{TIMELINE} .labels text").startswith("path: ")
    assert re.fullmatch(r"[a-z]+( in \w+)?: [\d.]+ [mun]s, from .*", tab.text(f"{TIMELINE} output"))


def test_a_chart_says_which_spans_have_no_duration_and_gives_its_command(visit):
    tab = visit(many_kernels)
    tab.open_sections()
    text = tab.text("section:has(> figure)")
    assert re.search(r"100 longest spans have a duration. The other [\d,]+ are only drawn", text)
    assert re.search(r"cpr.py timeline demo.sqlite --query 5 --iteration [123]", text)
