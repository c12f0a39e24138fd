"""Parse a page, and find its parts."""

import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder


class PageParser(HTMLParser):
    """Builds the tree of a page, and fails on a tag that is closed out of turn."""

    NEVER_CLOSED = ("meta", "link", "br")

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in self.NEVER_CLOSED:
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(markup):
    """The `main` element of a page."""
    parser = PageParser()
    parser.feed(markup)
    return parser.tree.close().find("main")


def page_of(cpr, *words):
    return parsed(cpr.text("html", *words, "-o", "-"))


def plain(text):
    """Text with single spaces and ASCII arrows."""
    return " ".join(text.replace("→", "->").split())


def text_of(element):
    return plain("".join(element.itertext()))


def overview(page):
    return next(box for box in page.iter("div") if "overview" in box.get("class", ""))


def section(parent, title):
    """The section under a heading."""
    (found,) = [candidate for candidate in parent.iter("section") if text_of(candidate[0]) == title]
    return found


def query_section(page, query):
    return page.find(f".//div[@id='query-{query}']/..")


def top_findings(page):
    """The causes in detail. The screen's actions, which are numbered, can stand before them."""
    return [card for card in section(page, "What to fix first").findall("article") if not text_of(card)[0].isdigit()]


def column_titles(parent):
    return [text_of(header) for header in parent.findall(".//th[@scope]")]


def figure_of(cell):
    """A cell's exact value, or else its text."""
    if "data-value" in cell.attrib:
        return float(cell.get("data-value"))
    return text_of(cell)


def figures(parent, columns):
    """The first few figures of each row that a table shows."""
    bodies = [body for body in parent.iter("tbody") if "hidden" not in body.attrib]
    return [tuple(map(figure_of, body[0][:columns])) for body in bodies]


def cell_under(parent, title):
    """A cell of a table's first row."""
    return parent.find(".//tbody/tr")[column_titles(parent).index(title)]


def style_value(element, name):
    """The value of a property in an element's own style, or None."""
    match = re.search(rf"{name}:([^;]+)", element.get("style", ""))
    return match and match[1]
