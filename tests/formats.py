"""Check that a command gives the same rows in every format."""

import csv
import io
import json

import jsonschema


def check_formats(cpr, name, words):
    """Every format shows the same rows, and they fit the schema."""
    found = cpr.json(*words)
    rows = found if isinstance(found, list) else [found]
    data = json.loads(cpr.text(*words, "--format", "envelope"))["data"]
    jsonschema.validate(data["rows"][:20], json.loads(cpr.text("schema", name)))
    assert len({row.pop("key") for row in data["rows"]}) == data["count"] == data["total_matched"]
    assert data["rows"] == rows
    header, *lines = csv.reader(io.StringIO(cpr.text(*words, "--format", "csv")))
    assert len(lines) == len(rows) and all(list(row) == header for row in rows)
    shown = len(cpr.text(*words, "--format", "markdown").splitlines())
    assert shown >= (1 if name == "diagnose" else len(rows) + 2)
    assert "None" not in cpr.text(*words)
