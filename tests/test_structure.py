"""The shape of the one file, and of the project."""

import ast
import re
import symtable
import tomllib
from collections import Counter

from conftest import ROOT

import cpr

SOURCE = (ROOT / "cpr.py").read_text()
_, *PIECES = re.split(r"(?m)^# ==== (.*?) =+$", SOURCE)
SECTIONS = dict(zip(PIECES[::2], PIECES[1::2], strict=True))


def defined(text):
    """Not from `symtable`, which since Python 3.12 also lists the variables of comprehensions."""
    body = ast.parse(text).body
    targets = [
        target for node in body for target in getattr(node, "targets", [getattr(node, "target", None)]) if target
    ]
    assigned = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return assigned | {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def used(text):
    def walk(table):
        yield from (
            symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()
        )
        for child in table.get_children():
            yield from walk(child)

    return set(walk(symtable.symtable(text, "", "exec")))


def test_the_header_maps_the_sections():
    assert re.findall(r"(?m)^    ([A-Z][A-Za-z ]+?)  ", cpr.__doc__) == list(SECTIONS)


def test_each_section_uses_only_those_above_it():
    texts = list(SECTIONS.values())
    for at, name in enumerate(SECTIONS):
        assert used(texts[at]) & defined("".join(texts[at + 1 :])) == set(), name


def test_each_outside_thing_is_touched_by_one_section():
    owners = dict.fromkeys(("sqlite3", "subprocess", "pq", "tempfile"), "Readers")
    owners |= {"rich_cells": "Rendering", "rich_style": "Rendering", "argparse": "Command line"}
    for module, owner in owners.items():
        assert [name for name, text in SECTIONS.items() if module in used(text)] == [owner]


def test_nothing_is_defined_twice_or_never_used():
    names = [node.name for node in ast.parse(SOURCE).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert len(names) == len(set(names))
    words = Counter(re.findall(r"\w+", SOURCE))
    rules = {advise.__name__ for _, _, advise in cpr.RULES}
    assert [name for name in defined("".join(SECTIONS.values())) - rules if words[name] < 2] == []


def test_no_local_hides_a_function_of_the_file():
    tree = ast.parse(SOURCE)
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    hidden = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        inside = [node for node in ast.walk(function) if node is not function]
        names = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        names |= {node.arg for node in inside if isinstance(node, ast.arg)}
        names |= {node.name for node in inside if isinstance(node, ast.FunctionDef)}
        hidden |= {(function.name, name) for name in names & functions}
    assert hidden == set()


def test_the_script_and_the_package_declare_the_same():
    block = re.search(r"(?ms)^# /// script\n(.*?)^# ///$", SOURCE)[1]
    script = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert script == {key: project[key] for key in ("requires-python", "dependencies")}
    assert [name.split(">")[0] for name in script["dependencies"]] == ["polars", "numpy", "rich", "pyarrow"]
    assert callable(getattr(cpr, project["scripts"]["cpr"].removeprefix("cpr:")))


def test_the_fixtures_are_small():
    assert sum(path.stat().st_size for path in (ROOT / "fixtures").rglob("*") if path.is_file()) < 5_000_000


def test_no_test_file_is_imported():
    """What several of them share goes into a helper module."""
    sources = {path.name: path.read_text() for path in (ROOT / "tests").glob("*.py")}
    assert [name for name, source in sources.items() if re.search(r"(?m)^ *(from|import) test_", source)] == []
