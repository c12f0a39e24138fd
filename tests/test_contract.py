"""What was released keeps working. Everything here is written out, and nothing is taken from the code that it guards.

A release may add commands, flags, names and keys, with new keys after the old ones. Add them here when it is made.
"""

import json
import re
import shlex
import shutil

import pytest
from builder import Run
from conftest import ROOT
from synthetic import Simulation

import cpr as product

OUTPUT = "--format --sort --limit"
CACHE = "--parquet-cache --no-parquet-cache --use-cache --no-use-cache"
EXPORT = f"--no-export --force-export --export-type --ignore-memory-limit {CACHE}"
LABELS = "--window --time --domain --kvikio-domain --exclude"
RUNS = f"--query --warm --warmup {LABELS} {EXPORT}"
RUN = f"--iteration --sqlite {RUNS}"
LAUNCH = f"--launch --kernel --nvtx-range --grid --block --domain {CACHE}"
FLAGS = {
    "diagnose": f"--by --results {RUN}",
    "whatif": f"--by --cause --operator --kernel --faster {RUN}",
    "queries": f"--by {RUN}",
    "summary": f"--by --detail --total --mean --all-types {RUN}",
    "io": f"--by --mean {RUN}",
    "kernels": f"--by --operator --kernel --detail --full-names --pattern --mean {RUN}",
    "copies": f"--by --detail --mean {RUN}",
    "api": f"--by --mean {RUN}",
    "cpu": f"--by --os --mean {RUN}",
    "memory": f"--by {RUN}",
    "idle": f"--by --gaps --mean {RUN}",
    "timeline": f"--path {RUN}",
    "compare": f"--by --gate --threshold --drift --ignore-setup --full-names {RUNS}",
    "trend": f"--by --threshold {RUNS}",
    "sweep": f"--by --base --threshold --drift --ignore-setup {RUNS}",
    "plan": f"--results {RUN}",
    "html": f"--output --base --results --threshold --drift --ignore-setup {RUN}",
    "sql": RUN,
    "info": RUN,
    "clean": "",
    "ncu command": f"--operator --kernel {RUN}",
    "ncu summary": LAUNCH,
    "ncu launches": LAUNCH,
    "ncu ranges": LAUNCH,
    "ncu graphs": LAUNCH,
    "ncu inspect": LAUNCH,
    "ncu metrics": f"--counter --per-launch {LAUNCH}",
    "ncu source-metrics": f"--by --counter {LAUNCH}",
    "ncu warp-stalls": f"--by {LAUNCH}",
    "ncu disasm": LAUNCH,
    "ncu sources": LAUNCH,
    "ncu compare": f"--counter --new-launch {LAUNCH}",
}
DIMENSIONS = {  # what --by takes
    "diagnose host.sqlite": "cause query operator",
    "whatif host.sqlite": "cause operator query",
    "io host.sqlite": "query iteration process file transport size",
    "kernels host.sqlite": "query iteration process device stream operator call kernel functor",
    "copies host.sqlite": "query iteration process device operator direction memory call source target reason",
    "api host.sqlite": "query iteration process operator call kind function",
    "cpu cpu.sqlite": "query iteration process operator call module function",
    "cpu cpu.sqlite --os": "query iteration process operator call function",
    "idle host.sqlite": "query iteration device operator",
}
KEYS = {  # those that golden.txt lacks
    "diagnose host.sqlite": "cause operator at_least_ns at_most_ns at_least_pct at_most_pct top_query evidence advice "
    "command setting current proposed env critical_ns critical_pct critical_query",
    "whatif host.sqlite": "cause speedup before_ns after_ns saved_ns saved_pct replay_error_pct",
    "whatif host.sqlite --operator Join": "speedup before_ns after_ns saved_ns saved_pct replay_error_pct",
    "timeline host.sqlite --path": "start_ns duration_ns process thread cause operator name inferred",
    "kernels host.sqlite --detail": "operator kernel count device_time_ns device_pct mean_ns max_ns blocks sm_fill_pct "
    "alone_pct dram_pct sm_issue_pct",
    "copies host.sqlite --detail": "direction memory count bytes time_ns bytes_per_s pcie_pct",
    "cpu cpu.sqlite": "operator function samples samples_pct",
    "cpu cpu.sqlite --os": "operator function count host_time_ns max_ns",
    "compare demo.sqlite demo-slower.sqlite": "query base_ns new_ns change_pct low_pct high_pct base_n new_n verdict "
    "top_operator base_spikes new_spikes base_spilled_bytes new_spilled_bytes strategy_change description",
    "compare runner/base.jsonl runner/version-26.02.jsonl --by setup": "name base new",
    "trend nights.jsonl": "query run before_ns after_ns change_pct verdict top_operator changed",
    "sweep nights.jsonl": "polars runs total_ns change_pct low_pct high_pct verdict slower_queries spilled_bytes env",
    "sweep nights.jsonl --by query": "query polars median_ns change_pct verdict",
    "plan runner/traces.sqlite --results runner/traces.jsonl": "query node parent type detail decision count rows "
    "host_time_ns wall_time_ns device_time_ns wait_ns",
    "html cpu.sqlite": "path bytes",
}
LAUNCHES = "launch kernel duration_ns grid block registers occupancy_pct sm_pct memory_pct nvtx operator top_rule"
NCU_KEYS = {
    "summary": "section name value",
    "launches": LAUNCHES,
    "ranges": LAUNCHES,
    "graphs": LAUNCHES,
    "inspect": "section name value unit scope speedup_pct message",
    "metrics": "launch counter value unit",
    "metrics --per-launch --counter launch__grid_size": "launch kernel launch__grid_size",
    "source-metrics --by line": "file line source counter value",
    "source-metrics --by sass": "offset sass file line counter value",
    "source-metrics --by file": "file counter value",
    "warp-stalls --by reason": "reason samples not_issued_samples",
    "warp-stalls --by line": "file line source reason samples not_issued_samples",
    "warp-stalls --by sass": "offset sass file line reason samples not_issued_samples",
    "disasm": "offset sass ptx file line source",
    "sources": "file embedded",
    "compare k.ncu-rep": "kernel new_kernel base_launch new_launch counter base new change_pct unit",
}
TABLES = {  # a column is an Int64, unless it is marked as $text or as a ?boolean
    "windows": "query iteration process start_ns end_ns duration_ns ?unclosed",
    "ranges": "query iteration process thread $domain $label $role $operator $file start_ns end_ns duration_ns "
    "payload ?unclosed device_time_ns",
    "kernels": "query iteration process thread device stream $operator $call $kernel $full_name launch_ns start_ns "
    "end_ns duration_ns",
    "copies": "query iteration process thread device stream $operator $direction $memory bytes launch_ns start_ns "
    "end_ns duration_ns $call source target $reason count",
    "reads": "query iteration process thread $operator $file $transport ?write bytes start_ns end_ns duration_ns",
    "api": "query iteration process thread $operator $call $kind $function start_ns end_ns duration_ns load_ns",
    "allocations": "query iteration process thread device $operator $call $memory address bytes start_ns end_ns "
    "duration_ns",
}
GOLDEN = re.findall(r"(?ms)^\$ cpr (.*?)\n(.*?)(?=^\$ |\Z)", (ROOT / "tests" / "golden.txt").read_text())
ESTIMATES = ("low_pct", "high_pct")  # an interval may be estimated better


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract") / "fixtures"
    shutil.copytree(ROOT / "fixtures", folder, ignore=shutil.ignore_patterns("*.parquet"))
    causes = {"slow_reads": 1, "launch_bound": (5, "Select")}  # the demos that golden.txt was printed from
    Simulation(seed=1, **causes).suite().save(folder / "demo.sqlite")
    Simulation(seed=2, slow={(2, "Join"): 1.4}, **causes).suite().save(folder / "demo-slower.sqlite")
    Run().range("Scan", 0, 9).sample(1, "f").os_call("pread", 2, 5).save(folder / "cpu.sqlite")
    return folder


def csv_keys(cpr, *words):
    header, *_ = cpr.text(*words, "--format", "csv").splitlines()
    return header.split(",")


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cpr, command):
    offered = re.findall(r"(?m)(?:^  |, )(--[a-z-]+)", cpr.text(*command.split(), "--help"))
    assert set(f"{FLAGS[command]} {OUTPUT}".split()) - set(offered) == set()


@pytest.mark.parametrize(("command", "shown"), GOLDEN, ids=[command for command, _ in GOLDEN])
def test_golden_outputs(cpr, fixtures, monkeypatch, command, shown):
    """golden.txt holds what the release printed as JSON: a line of keys, and a line for each row."""
    monkeypatch.chdir(fixtures)
    keys, *rows = map(json.loads, shown.strip().splitlines())
    found = cpr.json(*shlex.split(command))
    found = [found] if command.startswith("io") and "--by" not in command else found
    assert [list(row)[: len(keys)] for row in found] == [keys] * len(rows)
    for row, values in zip(found, rows, strict=True):
        expected = {key: value for key, value in zip(keys, values, strict=True) if key not in ESTIMATES}
        close = {key: pytest.approx(value) if type(value) is float else value for key, value in expected.items()}
        assert {key: row[key] for key in expected} == close
        assert [type(row[key]) for key in expected] == list(map(type, expected.values()))
    assert csv_keys(cpr, *shlex.split(command))[: len(keys)] == keys


@pytest.mark.parametrize("command", KEYS)
def test_keys(cpr, fixtures, monkeypatch, command):
    monkeypatch.chdir(fixtures)
    keys = KEYS[command].split()
    assert csv_keys(cpr, *command.split())[: len(keys)] == keys


@pytest.mark.parametrize("command", DIMENSIONS)
def test_dimensions_become_the_leading_keys(cpr, fixtures, monkeypatch, command):
    monkeypatch.chdir(fixtures)
    keys = DIMENSIONS[command].split()
    assert csv_keys(cpr, *command.split(), "--by", ",".join(keys))[: len(keys)] == keys


@pytest.mark.parametrize("words", NCU_KEYS)
def test_ncu_keys(cpr, nsight_compute, words):
    shutil.copyfile(next(nsight_compute.glob("extras/samples/*/transposeCoalesced.ncu-rep")), "k.ncu-rep")
    keys = NCU_KEYS[words].split()
    assert csv_keys(cpr, "ncu", *words.split(), "k.ncu-rep")[: len(keys)] == keys


def test_the_keys_of_clean_and_of_the_envelope(cpr):
    assert cpr.text("clean", ".", "--format", "csv").startswith("path,bytes")
    found = json.loads(cpr.text("summary", Run().range("Scan", 0, 1), "--format", "envelope"))
    assert list(found)[:5] == ["schema", "command", "reports", "data", "notes"] and found["schema"] == "v1"
    assert list(found["data"])[:3] == ["count", "total_matched", "rows"]
    assert found["data"]["rows"][0]["key"] == "query=/iteration=/operator=Scan"


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("summary demo.sqlite --format markdown", 0),
        ("kernels demo.sqlite --format folded", 0),
        ("timeline demo.sqlite --format svg", 0),
        ("timeline demo.sqlite --format perfetto", 0),
        ("schema ncu launches", 0),
        ("whatif host.sqlite", 0),
        ("whatif host.sqlite --operator Nope", 1),
        ("whatif host.sqlite --faster 0", 2),
        ("html cpu.sqlite -o page.html", 0),
        ("compare demo.sqlite demo-slower.sqlite", 0),
        ("summary absent.sqlite", 1),
        ("memory demo.sqlite", 1),
        ("summary demo.sqlite --nope", 2),
        ("compare demo.sqlite demo-slower.sqlite --gate", 3),
        ("compare demo.sqlite recorded/aborted.sqlite --gate", 4),
        ("summary real/report.nsys-rep --force-export", 127),
    ],
)
def test_exit_statuses(cpr, fixtures, monkeypatch, no_nsys, words, status):
    monkeypatch.chdir(fixtures)
    assert cpr(*words.split()).status == status


def test_python_names(fixtures):
    assert {"CprError", "Tables", "frame", "load", "main"} <= set(product.__all__)
    flags = {"domain": "cudf_polars", "kvikio_domain": "libkvikio", "window": None, "exclude": ["Join"]}
    tables = product.load(fixtures / "demo.sqlite", **flags)
    assert isinstance(tables, product.Tables)
    assert list(tables)[:5] == ["windows", "ranges", "kernels", "copies", "reads"]
    assert list(tables.notes) == []
    assert product.frame("queries", fixtures / "demo.sqlite", query=[1, 3], warm=True)["query"].to_list() == [1, 3]
    marks = {"Int64": "", "String": "$", "Boolean": "?"}
    for name, columns in TABLES.items():
        found = [marks[str(dtype)] + key for key, dtype in getattr(tables, name).schema.items()]
        assert found[: len(columns.split())] == columns.split()
    with pytest.raises(product.CprError):
        product.load(fixtures / "absent.sqlite")
