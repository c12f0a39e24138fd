"""The program sets up Python and Polars, which `main` alone does not. That must change nothing but the time."""

import os
import subprocess
import sys

import pytest
from conftest import ROOT


def run(*command):
    """With `os.environ` given, since readline sets a COLUMNS behind its back that children would inherit."""
    return subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True)


@pytest.mark.parametrize(
    "words",
    [
        ["summary", "--format", "csv"],
        ["api", "--format", "envelope"],
        ["sql", "select label, count(*) as n from ranges group by label order by label"],
    ],
    ids=lambda words: words[0],
)
def test_the_program_prints_what_main_does(cpr, script, fixture, words):
    words = [*words, fixture("demo.sqlite"), fixture("recorded/aborted.sqlite")]  # two are read on threads
    first, cached = run(*script, *words), run(*script, *words)
    assert (first.returncode, first.stdout, first.stderr) == tuple(cpr(*words))
    assert (cached.returncode, cached.stdout) == (0, first.stdout)


def test_the_program_reads_a_parquet_export(cpr, script, record):
    words = ["io", record(2), "--export-type", "parquetdir"]
    assert run(*script, *words).stdout == cpr.text(*words)


@pytest.mark.parametrize("command", ["summary", "queries", "timeline", "diagnose"])
def test_a_cached_run_imports_only_what_it_needs(cpr, fixture, command):
    cpr.text(command, export := fixture("demo.sqlite"))
    done = run(sys.executable, "-X", "importtime", ROOT / "cpr.py", command, export)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "polars.dataframe.frame" in imported
    assert imported & {"numpy._globals", "pyarrow.lib"} == set()


def test_a_preference_for_the_gpu_engine_is_not_followed_and_not_lost(cpr, script, fixture, monkeypatch):
    expected = cpr.text("io", export := fixture("demo.sqlite"))
    monkeypatch.setenv("POLARS_ENGINE_AFFINITY", "gpu")
    assert run(*script, "io", export).stdout == expected
    program = "import cpr, os, sys; print(len(cpr.load(sys.argv[1]).windows), os.environ['POLARS_ENGINE_AFFINITY'])"
    assert run(sys.executable, "-c", program, export).stdout == "24 gpu\n"
