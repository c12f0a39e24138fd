"""Each cause, and its bracket: by hand, against a naive reading, and against schedules simulated without it."""

import itertools
import json
import random
import re
import runpy
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from builder import Run, Suite
from conftest import ROOT
from sample_scripts import etl
from shell import words_of
from synthetic import Simulation

import cpr as product

# For each cause and operator, how to fill the time from 20 to `end` with it.
PLANTS = {
    ("alloc", "Join"): lambda run, end: run.range("Join", 20, end).call("cudaMalloc", 20, end),
    ("pinned", "Join"): lambda run, end: run.range("Join", 20, end).call("cudaHostAlloc", 20, end),
    ("copy", "Filter"): lambda run, end: (
        run.range("Filter", 20, end).call("cudaMemcpyAsync", 20, end).copy("again", 1, 8, start=20)
    ),
    ("launch", "Select"): lambda run, end: run.range("Select", 20, end).call("cudaLaunchKernel", 20, end),
    ("load", "Select"): lambda run, end: (
        run.range("Select", 20, end).call("cudaLaunchKernel", 20, end).loading(20, end)
    ),
    ("cuda", None): lambda run, end: run.call("cudaStreamCreate", 20, end),
    ("gil", "HStack"): lambda run, end: run.range("HStack", 20, end).range(
        "Waiting for GIL", 20, end, domain="GIL Trace"
    ),
    ("metadata", "ParquetMetadata"): lambda run, end: run.range("ParquetMetadata", 20, end).read(20, 1, took=end - 20),
    ("scan", "Scan"): lambda run, end: run.range("Scan", 20, end),
    ("planning", None): lambda run, end: run.range("ConvertIR", 20, end),
    ("host", "MapFunction"): lambda run, end: run.range("MapFunction", 20, end).range(
        "pack", 20, end, domain="rapidsmpf"
    ),
    ("shuffle", None): lambda run, end: run.range("pack", 20, end, domain="rapidsmpf"),
    ("spill", None): lambda run, end: run.spill(20, 25).kernel("copy_partitions", 20, end - 20, start=20).sync(25, end),
    ("write", "Sink"): lambda run, end: run.range("Sink", 20, end),
    ("kernel", None): lambda run, end: run.busy(20, end).range("Join", 20, end).sync(20, end),
    ("migration", None): lambda run, end: run.migration(20, end - 20, 9, cause=2),
    ("untraced", None): lambda run, end: run.range("ExecuteIR", 20, end),
}


def planted(plant, took=60, cold=0):
    """Three iterations of a kernel of 20 ns, the cause, and a kernel of 10. At first the cause is longer by `cold`.

    One thread waits for each kernel, so all three are on the critical path.
    """
    run = Suite()
    for cause_ns in (took + cold, took, took):
        end = 20 + cause_ns
        run.iteration(took=end + 10).range("Sort", 0, 1)
        run.kernel("sort", 0, 20, start=0).sync(1, 20)
        plant(run, end)
        run.range("Sort", end, end + 1).kernel("sort", end, 10, start=end).sync(end + 1, end + 10)
    return run


@pytest.mark.parametrize(("cause", "operator"), PLANTS)
def test_a_planted_cause_comes_first_and_its_command_runs(cpr, cause, operator):
    top = cpr.json("diagnose", planted(PLANTS[cause, operator]))[0]
    assert list(top.values())[:7] == [cause, operator, 60, 60, pytest.approx(200 / 3), pytest.approx(200 / 3), 1]
    assert (top["critical_ns"], top["critical_pct"]) == (60, pytest.approx(200 / 3))
    assert "60 ns" in top["evidence"] or cause == "untraced"
    assert cpr.text(*words_of(top["command"]))


UNPLANTED = {  # the causes that are not in one thread of one window
    "imbalance": lambda: (
        Suite().iteration().range("Join", 0, 90).busy(0, 5).range("Join", 0, 10, process=2).busy(0, 5, process=2)
    ),
    "script": etl,
    "startup": lambda: Run().add("ANALYSIS_DETAILS", startTime=10**9, duration=300).range("Join", 100, 200),
}


@pytest.mark.parametrize("cause", product.CAUSES)
def test_every_declared_cause_has_evidence_a_command_and_help(cpr, tmp_path, cause):
    plants = {name: plant for (name, _), plant in PLANTS.items()}
    run = planted(plants[cause]) if cause in plants else UNPLANTED[cause]()
    report = run.save(tmp_path / "r.sqlite")
    for by in ("cause", "cause,query,operator"):
        row = next(row for row in cpr.json("diagnose", report, "--by", by) if row["cause"] == cause)
        assert row["evidence"]
        assert cpr.text(*words_of(row["command"]))
    title = product.CAUSES[cause].title
    assert title in cpr.text("diagnose", report, "--detail", "--limit", 99)
    assert title in cpr.text("diagnose", "--help")


def test_a_new_cause_costs_one_row(tmp_path, capsys):
    """Tables are derived from CAUSES on import, so the row goes into a copy of the source."""
    opening = re.search(r"(?m)^CAUSES\b.* = \{.*\n", source := (ROOT / "cpr.py").read_text())[0]
    row = '"nccl": Cause("Collectives", "an NCCL range", in_range=lambda _: pl.col("domain") == "NCCL"),\n'
    (tmp_path / "edited.py").write_text(source.replace(opening, opening + row))
    main = runpy.run_path("edited.py")["main"]

    def answer(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    for name, took in (("base.sqlite", 30), ("new.sqlite", 60)):
        planted(lambda run, end: run.range("AllReduce", 20, end, domain="NCCL"), took).save(tmp_path / name)
    (found,) = [row for row in json.loads(answer("diagnose", "new.sqlite", "--format=json")) if row["cause"] == "nccl"]
    assert (found["at_least_ns"], found["at_most_ns"]) == (60, 60)
    assert "AllReduce" in found["evidence"]
    assert answer(*words_of(found["command"]))
    commands = ["diagnose new.sqlite --detail", "compare base.sqlite new.sqlite", "html new.sqlite -o -"]
    for command in (*commands, "diagnose --help"):
        assert "Collectives" in answer(*command.split())


def test_overlap_widens_the_bracket_and_a_busy_gpu_caps_it(cpr):
    run = Suite().iteration().busy(0, 95).range("Scan", 0, 97)
    assert cpr.rows("cause at_least_ns at_most_ns", "diagnose", run) == [
        ("scan", 2, 5),
        ("untraced", 3, 3),
        ("kernel", 0, 95),  # which nothing waited for
    ]


def test_a_migration_stalls_the_kernel_that_covers_it_and_is_not_capped(cpr):
    run = Suite().iteration().busy(0, 95).migration(10, 50, 9, cause=2)
    assert ("migration", 0, 50) in cpr.rows("cause at_least_ns at_most_ns", "diagnose", run)


def test_findings_that_were_cached_under_other_rules_are_not_used(cpr, tmp_path):
    export = planted(PLANTS["host", "MapFunction"]).save(tmp_path / "r.sqlite")
    for flags, cause in (((), "host"), (("--exclude", "MapFunction"), "shuffle"), ((), "host")):
        assert cpr.rows("cause at_most_ns", "diagnose", export, *flags)[0] == (cause, 60)


def test_executeir_is_no_cause_whatever_is_excluded(cpr):
    run = planted(PLANTS["scan", "Scan"]).range("ExecuteIR", 0, 90, thread=2)
    keys = "cause operator at_least_ns at_most_ns"
    assert cpr.rows(keys, "diagnose", run, "--exclude", "ConvertIR") == cpr.rows(keys, "diagnose", run)


def test_a_stall_in_one_iteration_does_not_read_as_one_in_each(cpr):
    run = planted(PLANTS["scan", "Scan"]).call("cudaMalloc", 20, 80)
    evidence = dict(cpr.rows("cause evidence", "diagnose", run))
    assert evidence["alloc"].endswith("0.50 calls, 30 ns")
    assert evidence["scan"].endswith("1 range, 60 ns in all")


def test_the_command_of_a_finding_on_one_query_names_that_query(cpr):
    run = Suite().iteration(1, took=9)
    run.iteration("step-3", took=90).range("Scan", 0, 90)
    run.iteration("load data", took=80).range("Scan", 0, 80)
    selected = []
    for row in cpr.json("diagnose", run, "--by", "query,cause")[:2]:
        _command, export, *flags = words_of(row["command"])
        query = flags[flags.index("--query") + 1]
        selected += cpr.rows("query", "queries", export, "--query", query)
    assert selected == [("step-3",), ("load data",)]


def test_a_slow_rank_is_one_finding_and_a_client_is_no_rank(cpr):
    run = Run().window(0, 0, 0, 22, process=9).range("collect_statistics", 0, 1, process=9)
    for process, took in enumerate((10, 10, 10, 22), 1):
        run.range("Join", 0, took, process=process).kernel("k", 0, took, start=0, process=process, device=process)
    (row,) = [row for row in cpr.json("diagnose", run) if row["cause"] == "imbalance"]
    assert row["at_least_ns"] == 0
    assert row["at_most_ns"] == 22 - 13
    assert "process 4" in row["evidence"]


def test_processes_that_take_turns_are_no_ranks(cpr):
    run = Run().window(1, 0, 0, 9).range("A", 0, 9).window(2, 0, 10, 19).range("A", 10, 19, process=2)
    assert ("imbalance",) not in cpr.rows("cause", "diagnose", run.sync(20, 21).sync(20, 21, process=2))


def test_a_scan_and_the_pool_that_it_waits_for_are_one_finding_for_people(cpr, tmp_path):
    run = planted(lambda run, end: run.range("Scan", 20, end).range("task", 20, end, domain="libkvikio", thread=2))
    export = run.save(tmp_path / "r.sqlite")
    rows = cpr.rows("cause operator at_least_ns at_most_ns", "diagnose", export)
    assert [bracket for cause, *bracket in rows if cause == "scan"] == [["Scan", 0, 60], [None, 0, 60]]
    assert re.findall(r"Reading data: (.*)", cpr.text("diagnose", export, "--detail")) == ["60 ns (67%)"]


def test_a_cause_that_only_one_run_recorded_is_not_compared(cpr):
    without_gil = planted(PLANTS["scan", "Scan"])
    with_gil = planted(PLANTS["gil", "HStack"])
    assert cpr.json("compare", without_gil, with_gil, "--by", "cause") == []
    assert "python-gil" in cpr.notes


def test_figures_are_warm_means_summed_over_queries(cpr, tmp_path):
    run = Run()
    for iteration, (query, took) in enumerate([(1, 900), (1, 10), (1, 20), (2, 900), (2, 40)]):
        start = 1000 * iteration
        run.window(query, iteration, start, start + took).call("cudaMalloc", start, start + took)
    export = run.save(tmp_path / "r.sqlite")
    assert cpr.rows("at_least_ns at_most_pct top_query", "diagnose", export) == [(55, 100, 2)]
    assert cpr.rows("at_least_ns", "diagnose", export, "--iteration", 0) == [(900,)]
    assert cpr.rows("at_least_ns", "diagnose", export, "--iteration", "0,1") == [(455,)]


def test_the_details_end_with_what_makes_a_cold_iteration_slower(cpr):
    *_, cold_line, command = cpr.text("diagnose", planted(PLANTS["load", "Select"], cold=500), "--detail").splitlines()
    assert "500 ns longer: loading GPU code (+500 ns)" in cold_line
    assert cpr.rows("cause critical_ns", *words_of(command))[0] == ("load", 560)


def test_without_cuda_no_saving_is_certain(cpr):
    assert cpr.rows("at_least_ns at_most_ns", "diagnose", Run().window(0, 0, 0, 9).range("Join", 0, 9)) == [(0, 9)]


def test_another_programs_domain_is_picked_and_named(cpr):
    run = Run().range("step", 0, 50, domain="mine").call("cudaMalloc", 0, 50)
    for at in range(3):
        run.range("MPI_Send", at, at + 1, domain="MPI")
    (row,) = cpr.json("diagnose", run)
    assert row["operator"] == "step"
    assert "--domain mine" in row["command"]
    assert "'mine'" in cpr.notes


def test_a_change_is_explained_by_its_cause(cpr, tmp_path):
    base = planted(PLANTS["alloc", "Join"], took=10).save(tmp_path / "base.sqlite")
    new = planted(PLANTS["alloc", "Join"], took=60).save(tmp_path / "new.sqlite")
    assert cpr.rows("cause change_ns base_count", "compare", base, new, "--by", "cause")[0] == ("alloc", 50, None)
    assert "leading cause: Allocating GPU memory, 10 ns -> 60 ns" in cpr.text("compare", base, new)


@pytest.mark.parametrize(
    ("trouble", "flags", "cause", "deeper"),
    [
        ({"slow_reads": 3}, [], "scan", r"\A.*\ns3://tpch/lineitem"),
        ({"launch_bound": (3, "Select")}, ["--query", 3], "host", r"Select +\d+"),
        ({"lagging": (3, 2), "processes": 4}, ["--query", 3], "imbalance", r"7200 +\w+"),
    ],
    ids=["slow reads", "launch-bound", "lagging rank"],
)
def test_the_first_screen_leads_to_a_cause_in_a_suite(cpr, trouble, flags, cause, deeper):
    first_three = cpr.json("diagnose", Simulation(**trouble).suite(4, 3), "--by", "cause", *flags)[:3]
    (row,) = [row for row in first_three if row["cause"] == cause]
    assert row["critical_query"] == 3
    assert re.search(deeper, cpr.text(*words_of(row["command"])))


def test_any_command_is_a_frame(cpr, fixture):
    base = fixture("demo.sqlite")
    new = fixture("demo-slower.sqlite")
    comparison = product.frame("compare", base, new, threshold="1%")
    assert comparison.to_dicts() == cpr.json("compare", base, new, "--threshold", "1%")
    assert product.frame("queries", base, query=[1, 3], warm=True, use_cache=False)["iterations"].to_list() == [3, 3]
    assert product.frame("diagnose", base, by="cause")["cause"][0] == "scan"
    with pytest.raises(product.CprError, match="--nope"):
        product.frame("summary", base, nope=1)


# ---- Against a naive reading, instant by instant

PRECEDENCE = ["waiting", "spill", "alloc", "gil", "scan", "planning", "host", "shuffle"]
CALLS = {"waiting": "cudaStreamSynchronize", "alloc": "cudaFree"}
RANGES = {  # a label and its domain
    "spill": ("rapidsmpf::SpillManager::spill", "rapidsmpf"),
    "gil": ("Waiting for GIL", "GIL Trace"),
    "scan": ("task", "libkvikio"),
    "planning": ("ConvertIR", "cudf_polars"),
    "shuffle": ("insert", "rapidsmpf"),
}


def add_random_thread(rng, run, **where):
    """Give one thread some ranges and calls. Return its cause and operator at each instant at which it has a cause."""
    causes = defaultdict(set)
    operators = {}
    in_a_call = set()
    for start in sorted(rng.sample(range(200), 9)):
        cause = rng.choice(PRECEDENCE)
        span = range(start, start + rng.choice([2, 9, 30]))
        if cause == "host":
            operator = rng.choice("AB")
            run.range(operator, start, span.stop, kind="start", **where)
            operators |= dict.fromkeys(span, operator)
        elif cause in RANGES:
            label, domain = RANGES[cause]
            run.range(label, start, span.stop, domain=domain, **where)
        elif in_a_call.isdisjoint(span):
            run.call(CALLS[cause], start, span.stop, **where)
            in_a_call.update(span)
        else:
            continue
        for time in span:
            causes[time].add(cause)
    winners = {time: min(candidates, key=PRECEDENCE.index) for time, candidates in causes.items()}
    return {time: (cause, operators.get(time)) for time, cause in winners.items() if cause != "waiting"}


class Activity(NamedTuple):
    rows: dict  # for each instant, the pairs of a cause and an operator that are active
    kernel_times: dict  # for each GPU, the instants at which it runs a kernel


def add_random_activity(rng, run):
    """Give a run two processes, each with two threads and a GPU."""
    activity = Activity(defaultdict(set), defaultdict(set))
    for process, thread in itertools.product((1, 2), (1, 2)):
        where = {"process": process, "thread": thread}
        for time, row in add_random_thread(rng, run, **where).items():
            activity.rows[time].add(row)
        for start in rng.sample(range(200), 3):
            run.kernel("k", None, 15, start=start, device=process, **where).sync(900, 901, **where)
            for time in range(start, start + 15):
                activity.rows[time].add(("kernel", None))
                activity.kernel_times[process].add(time)
    return activity


def naive_brackets(activity, window, key_count):
    """Each row of a window, followed by its least and most. With one key, a row is a cause without its operator."""
    instants = [{row[:key_count] for row in activity.rows[time] or [("untraced", None)]} for time in window]
    busiest_gpu = max(len(times.intersection(window)) for times in activity.kernel_times.values())
    for row, most in Counter(itertools.chain(*instants)).items():
        if "kernel" not in row:
            most = min(most, len(window) - busiest_gpu)
        yield (*row, instants.count({row}), most)


@pytest.mark.parametrize("seed", range(6))
def test_against_a_naive_reading(cpr, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(product, "SLICE_ROWS", 1)
    run = Run()
    activity = add_random_activity(random.Random(seed), run)
    windows = [range(90), range(60, 130), range(150, 250)]
    for query, window in enumerate(windows):
        run.window(query, 0, window.start, window.stop, process=3)
        run.range("ExecuteIR", window.start, window.stop, process=3)
    export = run.save(tmp_path / "r.sqlite")
    for keys in ("cause", "cause operator"):
        expected = set()
        for query, window in enumerate(windows):
            expected |= {(query, *row) for row in naive_brackets(activity, window, len(keys.split()))}
        rows = cpr.rows(f"query {keys} at_least_ns at_most_ns critical_ns", "diagnose", export, "--by", f"query {keys}")
        found = {tuple(bracket): critical for *bracket, critical in rows if "imbalance" not in bracket}
        assert expected - found.keys() == set()
        # A gap on the path has a row even if other threads are busy throughout. It is then its own upper bound.
        for bracket in found.keys() - expected:
            assert (bracket[1], *bracket[-2:]) == ("untraced", 0, found[bracket])


# ---- Against schedules that are simulated again without a cause


class Step(NamedTuple):
    thread: int
    cause: str
    took: int


class Scheduled(NamedTuple):
    step: Step
    launch: int
    start: int
    end: int


def schedule(steps, free=None):
    """When each step runs, if the cause `free` takes no time. Threads feed one GPU queue, which keeps their order."""
    clocks = defaultdict(int)  # by thread
    kernels_done = defaultdict(int)  # by thread, when its latest kernel ends
    gpu_free = 0
    scheduled = []
    for step in steps:
        now = clocks[step.thread]
        took = 0 if step.cause == free else step.took
        if step.cause == "kernel":
            start = max(now + 1, gpu_free)
            gpu_free = start + took
            kernels_done[step.thread] = gpu_free
            clocks[step.thread] = now + 1
            scheduled.append(Scheduled(step, now, start, gpu_free))
        else:
            end = max(now, kernels_done[step.thread]) if step.cause == "sync" else now + took
            clocks[step.thread] = end
            scheduled.append(Scheduled(step, now, now, end))
    return scheduled


def time_of(steps, free=None):
    return max(scheduled.end for scheduled in schedule(steps, free))


def add_schedule(run, steps):
    operators = {"scan": "Scan", "host": "Join"}
    calls = {"sync": "cudaStreamSynchronize", "alloc": "cudaMalloc"}
    for step, launch, start, end in schedule(steps):
        if step.cause == "kernel":
            run.kernel("k", launch, end - start, start=start, thread=step.thread)
        elif step.cause in operators:
            run.range(operators[step.cause], start, end, thread=step.thread)
        else:
            run.call(calls[step.cause], start, end, thread=step.thread)


def test_the_real_saving_lies_within_the_bracket(cpr):
    rng = random.Random(0)
    run = Suite()
    plans = []
    for query in range(300):
        threads = 1 + query % 3
        causes = rng.choices(["kernel", "sync", "alloc", "scan", "host"], [4, 2, 1, 1, 2], k=20)
        steps = [Step(rng.randint(1, threads), cause, rng.choice([2, 10, 40])) for cause in causes]
        add_schedule(run.iteration(query, took=time_of(steps)), steps)
        plans.append(steps)

    rows = cpr.rows("query cause at_least_ns at_most_ns", "diagnose", run, "--by", "query,cause")
    rows = [row for row in rows if "launch" not in row]  # the simulation cannot make launches free
    strictly_inside = 0
    for query, cause, least, most in rows:
        saving = time_of(plans[query]) - time_of(plans[query], free=cause)
        assert least <= saving <= most, (query, cause)
        strictly_inside += least < saving < most
    assert len(rows) > 1000
    assert strictly_inside > 100
