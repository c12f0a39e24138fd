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

import pytest
from builder import Run

import cpr as product

ROOT = Path(__file__).parent.parent


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Cpr:
    """Runs `main`. Any argument may be a `Run`, which is saved as an export first."""

    def __init__(self, capsys, folder):
        self.capsys, self.paths = capsys, (folder / f"run{number}.sqlite" for number in itertools.count())
        self.notes = ""

    def __call__(self, *words):
        words = [word.save(next(self.paths)) if isinstance(word, Run) else word for word in words]
        status = product.main(list(map(str, words)))
        out, self.notes = self.capsys.readouterr()
        return Outcome(status, out, self.notes)

    def text(self, *words):
        done = self(*words)
        assert done.status == 0, done.err
        return done.out

    def json(self, *words):
        return json.loads(self.text(*words, "--format", "json"))

    def rows(self, keys, *words):
        return [tuple(row[key] for key in keys.split()) for row in self.json(*words)]

    def by_operator(self, key, *words):
        return {name: value for name, value in self.rows(f"operator {key}", "summary", *words) if name != "Total"}

    def refuses(self, *words, status=1):
        """The one line of an error."""
        done = self(*words)
        assert (done.status, done.out, done.err.count("\n")) == (status, "", 1), done
        return done.err


@pytest.fixture(autouse=True)
def private_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cpr(capsys, tmp_path):
    return Cpr(capsys, tmp_path)


@pytest.fixture
def script():
    """The command that runs cpr.py as a program."""
    return [sys.executable, str(ROOT / "cpr.py")]


@pytest.fixture
def fixture(tmp_path):
    return lambda name: Path(shutil.copyfile(ROOT / "fixtures" / name, tmp_path / Path(name).name))


@pytest.fixture
def runner(fixture):
    """A file that the real benchmark runner wrote, or a report of it."""
    return lambda name: fixture(f"runner/{name}")


@pytest.fixture
def no_nsys(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def nsys():
    require(shutil.which("nsys"), "nsys on PATH")
    return Path(shutil.which("nsys")).resolve()


@pytest.fixture(scope="session")
def recording(nsys, tmp_path_factory):
    """Records workload.py with some scans an iteration, once for each number, with a secret in its environment."""
    folder = tmp_path_factory.mktemp("recordings")

    def record(scans):
        report = folder / f"{scans}.nsys-rep"
        if not report.exists():
            profile = [nsys, "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", report]
            workload = [sys.executable, ROOT / "tests" / "workload.py", str(scans)]
            environment = {"HOME": str(folder), "API_KEY": "planted-secret-4711"}
            subprocess.run([*profile, *workload], env=environment, cwd=folder, check=True, capture_output=True)
        return report

    return record


@pytest.fixture
def record(recording, tmp_path):
    return lambda scans, name="report.nsys-rep": Path(shutil.copyfile(recording(scans), tmp_path / name))


@pytest.fixture(scope="session")
def nsight_compute(nsys):
    """The root of the nsight-compute package that nsys came from."""
    require((nsys.parents[2] / "extras" / "samples").is_dir(), "nsys from conda-forge's nsight-compute")
    require(importlib.util.find_spec("ncu_report"), "the ncu extra")
    return nsys.parents[2]
