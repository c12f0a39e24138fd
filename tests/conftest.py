"""Fixtures: the command line in this process, private copies of reports, and the real Nsight tools."""

import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from builder import Run

import cpr as product

ROOT = Path(__file__).parent.parent


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Cpr:
    """Runs cpr's command line in this process. Any argument may be a `Run`, which is saved as an export first."""

    def __init__(self, capsys, folder):
        self.capsys = capsys
        self.paths = (folder / f"run{number}.sqlite" for number in itertools.count())
        self.notes = ""  # the stderr of the latest command
        self.codes = set()  # of its notes

    def argument(self, word):
        if isinstance(word, Run):
            return str(word.save(next(self.paths)))
        return str(word)

    def __call__(self, *words):
        """The exit status and output of a command."""
        said = []
        say = product.say

        def say_and_keep(notes):
            notes = list(notes)
            said.extend(notes)
            say(notes)

        with mock.patch.object(product, "say", say_and_keep):
            status = product.main([self.argument(word) for word in words])
        captured = self.capsys.readouterr()
        self.notes = captured.err
        self.codes = {note.code for note in said}
        return Outcome(status, captured.out, captured.err)

    def text(self, *words):
        """The stdout of a command that must succeed."""
        outcome = self(*words)
        assert outcome.status == 0, outcome.err
        return outcome.out

    def json(self, *words):
        """The result of a command, parsed from JSON."""
        return json.loads(self.text(*words, "--format", "json"))

    def rows(self, keys, *words):
        """A tuple for each row of a command's result, with the values of some keys, which spaces separate."""
        return [tuple(row[key] for key in keys.split()) for row in self.json(*words)]

    def by_operator(self, key, *words):
        """The value of one of `summary`'s keys for each operator."""
        rows = self.rows(f"operator {key}", "summary", *words)
        return {operator: value for operator, value in rows if operator != "Total"}

    def gate(self, *words):
        """The exit status of `compare --gate`, followed by the codes of its reasons."""
        outcome = self("compare", *words, "--gate", "--format", "envelope")
        return outcome.status, *json.loads(outcome.out)["gate_codes"]

    def refuses(self, *words, status=1):
        """The error of a command that must fail with one line, and print no result."""
        outcome = self(*words)
        assert outcome.status == status, outcome
        assert outcome.out == "", outcome
        assert outcome.err.count("\n") == 1, outcome
        return outcome.err


@pytest.fixture(autouse=True)
def private_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Give each test its own current folder and user's cache, and no terminal width."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cpr(capsys, tmp_path):
    return Cpr(capsys, tmp_path)


@pytest.fixture
def saved(tmp_path):
    """A function that saves a run, so that several commands share its cache."""
    return lambda run, name="report": run.save(tmp_path / f"{name}.sqlite")


@pytest.fixture
def script():
    """The command that runs cpr.py as a program."""
    return [sys.executable, str(ROOT / "cpr.py")]


@pytest.fixture
def fixture(tmp_path):
    """A function that copies a file of `fixtures/` into the test's folder, and returns the copy's path."""

    def private_copy(name):
        source = ROOT / "fixtures" / name
        return Path(shutil.copyfile(source, tmp_path / source.name))

    return private_copy


@pytest.fixture
def runner(fixture):
    """Like `fixture`, for a file that the real benchmark runner wrote, or a report of it."""
    return lambda name: fixture(f"runner/{name}")


@pytest.fixture
def another_version(monkeypatch):
    """A function that makes cpr another version from then on, by changing a name of its module."""

    def change(name="__version__", value="99"):
        monkeypatch.setattr(product, name, value)
        monkeypatch.setattr(product, "cache_version", product.cache_version.__wrapped__)

    return change


@pytest.fixture
def no_nsys(monkeypatch):
    """Hide nsys, if it is installed."""
    monkeypatch.setenv("PATH", "/nonexistent")


def require(present, what):
    """Skip a test that lacks a tool. CI installs every tool, so there it fails."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def nsys():
    """The path of the real nsys."""
    program = shutil.which("nsys")
    require(program, "nsys on PATH")
    return Path(program).resolve()


@pytest.fixture(scope="session")
def profile(nsys):
    """A function that records a Python program of this folder into a report, with only the variables given."""

    def recorded(report, program, *arguments, **variables):
        command = [nsys, "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", report]
        command += [sys.executable, ROOT / "tests" / program, *map(str, arguments)]
        environment = {"HOME": str(report.parent), **variables}
        subprocess.run(command, env=environment, cwd=report.parent, check=True, capture_output=True)
        return report

    return recorded


@pytest.fixture(scope="session")
def recording(profile, tmp_path_factory):
    """A function that records workload.py with some scans in each iteration, and returns the report's path.

    Each number of scans is recorded once and shared between tests. A secret is planted in the recorded environment.
    """
    folder = tmp_path_factory.mktemp("recordings")

    def shared_report(scans):
        report = folder / f"{scans}.nsys-rep"
        if not report.exists():
            profile(report, "workload.py", scans, API_KEY="planted-secret-4711")
        return report

    return shared_report


@pytest.fixture
def record(recording, tmp_path):
    """Like `recording`, but the report is a copy in the test's folder."""

    def private_copy(scans, name="report.nsys-rep"):
        return Path(shutil.copyfile(recording(scans), tmp_path / name))

    return private_copy


@pytest.fixture(scope="session")
def nsight_compute(nsys):
    """The root of the nsight-compute package that nsys came from."""
    package = nsys.parent.parent.parent  # nsys is in its host/target-linux-x64
    require((package / "extras" / "samples").is_dir(), "nsys from conda-forge's nsight-compute")
    require(importlib.util.find_spec("ncu_report"), "the ncu extra")
    return package
