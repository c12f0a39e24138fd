"""Sample pages. Each sample writes its inputs to the current folder, and returns the arguments of `html`."""

import shutil
from pathlib import Path

from builder import Run
from conftest import ROOT
from synthetic import MS, Simulation

OLD_GPU = "NVIDIA A100-SXM4-80GB"
NEW_GPU = "NVIDIA H100 80GB HBM3"
HOSTILE_LABEL = '</script></title><img src=x onerror="alert(1)">`&amp;'
LONG_LABEL = "ConditionalJoin" * 6


def copy_of(name):
    return Path(shutil.copy(ROOT / "fixtures" / name, ".")).name


def on_gpu(run, name):
    for gpu in run.rows["TARGET_INFO_GPU"]:
        gpu["name"] = name
    return run


def regression():
    """Three queries. The joins of query 2 got slower, and the GPU is another."""
    base = Simulation(seed=1, slow_reads=1).suite(queries=3)
    new = Simulation(seed=2, slow_reads=1, slow={(2, "Join"): 1.4}).suite(queries=3)
    return [on_gpu(new, NEW_GPU).save(Path("new.sqlite")), "--base", on_gpu(base, OLD_GPU).save(Path("base.sqlite"))]


def ranks():
    """Two queries on four ranks. In query 1, process 7200 has three times the data."""
    run = Simulation(processes=4, lagging=(1, 2)).suite(queries=2, iterations=3)
    return [run.save(Path("ranks.sqlite"))]


def plans():
    """A real run with its results file, recorded without a GPU."""
    return [copy_of("runner/traces.sqlite"), "--results", copy_of("runner/traces.jsonl")]


def memory():
    """Two queries that allocate and spill."""
    return [copy_of("host.sqlite")]


def capture():
    """A second without iterations.
    It has 30 kernels of 1 to 30 ms, a tiny one that runs 4 times, three sorts, and labels that are long or hostile.
    """
    run = Run().range(HOSTILE_LABEL, 0, 500 * MS).range(LONG_LABEL, 500 * MS, 1000 * MS)
    for number in range(1, 31):
        run.kernel(f"<blink>k{number}", launch=30 * number * MS, took=number * MS)
    for launch in range(4):
        run.kernel("frequent", launch=(950 + launch) * MS, took=1000)
    run.range("Sort", 100 * MS, 140 * MS, thread=3).range("Sort", 140 * MS, 150 * MS, thread=3)
    run.range("Sort", 700 * MS, 780 * MS, thread=3)
    run.range("GET https://h/p?sig=SECRET", 3, 9, thread=2)
    return [run.save(Path("capture.sqlite"))]


def slow_reads():
    """Two queries. The first waits for its reads, so the first advice is a setting."""
    return [copy_of("demo.sqlite"), "--query", "0,1"]


def failure():
    """A real run in which query 3 fails, against one in which it ran."""
    run = [copy_of("runner/query-3-fails.sqlite"), "--results", copy_of("runner/query-3-fails.jsonl")]
    return [*run, "--base", copy_of("runner/base.sqlite")]


def unexplained_failure():
    """That run alone, without its results file."""
    return [copy_of("runner/query-3-fails.sqlite")]


def out_of_step():
    """A real recording of two ranks, of which one takes four times as long."""
    return [copy_of("recorded/ranks-out-of-step.sqlite")]


def many_kernels():
    """A query with hundreds of tiny kernels."""
    return [copy_of("demo.sqlite"), "--query", "5"]


SAMPLES = [regression, ranks, plans, memory, capture, slow_reads, failure]


def written_page(sample, cpr, tmp_path_factory):
    """The path of a sample's page. It is written once, and shared between tests."""
    path = tmp_path_factory.getbasetemp() / f"{sample.__name__}.html"
    if not path.exists():
        cpr.text("html", *sample(), "-o", path)
    return path
