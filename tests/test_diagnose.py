"""The brackets: by hand, against a naive reading, and against schedules that are simulated again without a cause."""

import itertools
import random
import re
import shlex
from collections import defaultdict

import pytest
from builder import Run
from synthetic import Simulation

import cpr as product

PLANTS = {
    ("alloc", "Join"): lambda r, a, b: r.range("Join", a, b).call("cudaMalloc", a, b),
    ("pinned", "Join"): lambda r, a, b: r.range("Join", a, b).call("cudaHostAlloc", a, b),
    ("copy", "Filter"): lambda r, a, b: r.range("Filter", a, b).call("cudaMemcpyAsync", a, b),
    ("launch", "Select"): lambda r, a, b: r.range("Select", a, b).call("cudaLaunchKernel", a, b),
    ("load", "Select"): lambda r, a, b: r.range("Select", a, b).call("cudaLaunchKernel", a, b).loading(a, b),
    ("cuda", None): lambda r, a, b: r.call("cudaStreamCreate", a, b),
    ("gil", "HStack"): lambda r, a, b: r.range("HStack", a, b).range("Waiting for GIL", a, b, domain="GIL Trace"),
    ("metadata", "ParquetMetadata"): lambda r, a, b: r.range("ParquetMetadata", a, b).read(a, 1, took=b - a),
    ("scan", "Scan"): lambda r, a, b: r.range("Scan", a, b),
    ("planning", None): lambda r, a, b: r.range("ConvertIR", a, b),
    ("host", "MapFunction"): lambda r, a, b: r.range("MapFunction", a, b).range("pack", a, b, domain="rapidsmpf"),
    ("shuffle", None): lambda r, a, b: r.range("pack", a, b, domain="rapidsmpf"),
    ("spill", None): lambda r, a, b: r.spill(a, a + 5).kernel("copy_partitions", a, b - a, start=a),
    ("kernel", None): lambda r, a, b: r.kernel("k", None, b - a, start=a).range("Join", a, b).sync(a, b),
    ("migration", None): lambda r, a, b: r.migration(a, b - a, 9, cause=2),
    ("untraced", None): lambda r, a, b: r.range("ExecuteIR", a, b),
}


def planted(plant, took=60, cold=0):
    """Three iterations of a kernel of 20 ns, the cause, and a kernel of 10."""
    run = Run()
    for iteration in range(3):
        at, own = 1000 * iteration, took + cold * (iteration == 0)
        run.window(1, iteration, at, at + own + 30).range("Sort", at, at + 1).kernel("sort", at, 20, start=at)
        plant(run.kernel("sort", "again", 10, start=at + 20 + own), at + 20, at + 20 + own)
    return run


@pytest.mark.parametrize("key", PLANTS, ids=lambda key: key[0])
def test_a_planted_cause_comes_first_and_its_command_runs(cpr, key):
    top = cpr.json("diagnose", planted(PLANTS[key]))[0]
    assert list(top.values())[:7] == [*key, 60, 60, pytest.approx(200 / 3), pytest.approx(200 / 3), 1]
    assert "60 ns" in top["evidence"] or key[0] in ("spill", "host")
    assert cpr.text(*shlex.split(top["command"])[1:])


def test_overlap_widens_the_bracket_and_a_busy_gpu_caps_it(cpr):
    run = Run().window(0, 0, 0, 100).kernel("k", None, 95, start=0).range("Scan", 0, 97)
    assert cpr.rows("cause at_least_ns at_most_ns", "diagnose", run) == [
        ("kernel", 0, 95),
        ("scan", 2, 5),
        ("untraced", 3, 3),
    ]


def test_a_migration_stalls_the_kernel_that_covers_it_and_is_not_capped(cpr):
    run = Run().window(0, 0, 0, 100).kernel("k", None, 95, start=0).migration(10, 50, 9, cause=2)
    assert ("migration", 0, 50) in cpr.rows("cause at_least_ns at_most_ns", "diagnose", run)


def test_findings_that_were_cached_under_other_rules_are_not_used(cpr, tmp_path):
    export = planted(PLANTS["host", "MapFunction"]).save(tmp_path / "r.sqlite")
    for flags, cause in (((), "host"), (("--exclude", "MapFunction"), "shuffle"), ((), "host")):
        assert cpr.rows("cause at_most_ns", "diagnose", export, *flags)[0] == (cause, 60)


def test_executeir_is_no_cause_whatever_is_excluded(cpr):
    run = planted(PLANTS["scan", "Scan"]).range("ExecuteIR", 1000, 1090, thread=2)
    keys = "cause operator at_least_ns at_most_ns"
    assert cpr.rows(keys, "diagnose", run, "--exclude", "ConvertIR") == cpr.rows(keys, "diagnose", run)


def test_a_stall_in_one_iteration_does_not_read_as_one_in_each(cpr):
    run = planted(PLANTS["scan", "Scan"]).call("cudaMalloc", 1020, 1080)
    evidence = dict(cpr.rows("cause evidence", "diagnose", run))
    assert evidence["alloc"] == "on average 0.5 calls of cudaMalloc: 30 ns, the longest 60 ns"
    assert evidence["scan"] == "1 range of Scan: 60 ns"


@pytest.mark.parametrize("name", ["step-3", "load data"])
def test_a_findings_command_names_its_query(cpr, name):
    run = Run().window(1, 0, 0, 9).window(name, 0, 10, 99).range("Scan", 10, 99)
    _, *words = shlex.split(cpr.json("diagnose", run)[0]["command"])
    assert cpr.rows("query", "queries", words[1], *words[words.index("--query") :]) == [(name,)]


def test_a_slow_rank_is_one_finding_and_a_client_is_no_rank(cpr):
    run = Run().window(0, 0, 0, 22, process=9).range("collect_statistics", 0, 1, process=9)
    for process, took in enumerate((10, 10, 10, 22), 1):
        run.range("Join", 0, took, process=process).kernel("k", 0, took, start=0, process=process, device=process)
    (row,) = [row for row in cpr.json("diagnose", run) if row["cause"] == "imbalance"]
    assert (row["at_least_ns"], row["at_most_ns"]) == (0, 9) and "process 4" in row["evidence"]


def test_processes_that_take_turns_are_no_ranks(cpr):
    run = Run().window(1, 0, 0, 9).range("A", 0, 9).window(2, 0, 10, 19).range("A", 10, 19, process=2)
    assert ("imbalance",) not in cpr.rows("cause", "diagnose", run.sync(20, 21).sync(20, 21, process=2))


def test_a_scan_and_the_pool_that_it_waits_for_are_one_finding_for_people(cpr):
    run = planted(lambda r, a, b: r.range("Scan", a, b).range("task", a, b, domain="libkvikio", thread=2))
    assert cpr.rows("operator at_least_ns", "diagnose", run)[:2] == [("Scan", 0), (None, 0)]
    assert re.search(r"Reading data, on all threads +60 ns \(67%\)", cpr.text("diagnose", run))


def test_a_cause_that_only_one_run_recorded_is_not_compared(cpr):
    runs = planted(PLANTS["scan", "Scan"]), planted(PLANTS["gil", "HStack"])
    assert cpr.json("compare", *runs, "--by", "cause") == [] and "python-gil" in cpr.notes


def test_figures_are_warm_means_summed_over_queries(cpr):
    run = Run()
    for at, (query, took) in enumerate([(1, 900), (1, 10), (1, 20), (2, 900), (2, 40)]):
        run.window(query, at, 1000 * at, 1000 * at + took).call("cudaMalloc", 1000 * at, 1000 * at + took)
    keys = "at_least_ns at_most_pct top_query evidence"
    assert cpr.rows(keys, "diagnose", run) == [(55, 100, 2, "2 calls of cudaMalloc: 55 ns, the longest 40 ns")]
    assert cpr.rows("at_least_ns", "diagnose", run, "--iteration", 0) == [(900,)]
    assert cpr.rows("at_least_ns", "diagnose", run, "--iteration", "0,1") == [(455,)]


def test_the_table_ends_with_what_makes_a_cold_iteration_slower(cpr):
    text = cpr.text("diagnose", planted(PLANTS["load", "Select"], cold=500))
    assert text.startswith("One warm iteration takes 90 ns") and text.endswith("500 ns longer: load +500 ns.\n")
    assert "Upper bounds do not add up" in text


def test_mostly_untraced_time_says_how_to_record_more(cpr):
    assert "67% of the time is untraced" in cpr("diagnose", planted(PLANTS["untraced", None])).err


def test_without_cuda_no_saving_is_certain(cpr):
    assert cpr.rows("at_least_ns at_most_ns", "diagnose", Run().window(0, 0, 0, 9).range("Join", 0, 9)) == [(0, 9)]


def test_another_programs_domain_is_picked_and_named(cpr):
    run = Run().range("step", 0, 50, domain="mine").call("cudaMalloc", 0, 50)
    for at in range(3):
        run.range("MPI_Send", at, at + 1, domain="MPI")
    (row,) = cpr.json("diagnose", run)
    assert row["operator"] == "step" and "--domain mine" in row["command"] and "'mine'" in cpr.notes
    assert "memory_resource_config" not in row["advice"]


def test_a_change_is_explained_by_its_cause(cpr):
    runs = [planted(PLANTS["alloc", "Join"], took) for took in (10, 60)]
    assert cpr.rows("cause change_ns base_count", "compare", *runs, "--by", "cause")[0] == ("alloc", 50, None)
    assert "leading cause: alloc, 10 ns -> 60 ns" in cpr.text("compare", *runs)


@pytest.mark.parametrize(
    ("cause", "title", "deeper"),
    [
        ({"slow_reads": 3}, "Reading data, on all threads, mostly query 3", r"\A.*\ns3://tpch/lineitem"),
        ({"launch_bound": (3, "Select")}, "Host code in Select", r"Select +\d+"),
        ({"lagging": (3, 2), "processes": 4}, "Uneven ranks", r"process 7200 works \d"),
    ],
)
def test_the_first_screen_leads_to_a_cause_in_a_suite(cpr, cause, title, deeper):
    flags = [] if "slow_reads" in cause else ["--query", 3]
    text = cpr.text("diagnose", Simulation(**cause).suite(4, 3), *flags)
    assert len(text.splitlines()) <= 24
    assert re.search(deeper, cpr.text(*shlex.split(re.search(f"(?s){title}.*?\n  cpr (.*?)\n", text)[1])))


def test_any_command_is_a_frame(cpr, fixture):
    base, new = fixture("demo.sqlite"), fixture("demo-slower.sqlite")
    assert product.frame("compare", base, new, threshold="1%").to_dicts() == cpr.json(
        "compare", base, new, "--threshold", "1%"
    )
    assert product.frame("queries", base, query=[1, 3], warm=True, use_cache=False)["iterations"].to_list() == [3, 3]
    assert product.frame("diagnose", base, by="cause")["cause"][0] == "kernel"
    with pytest.raises(product.CprError, match="--nope"):
        product.frame("summary", base, nope=1)


HOST = {  # in their order of precedence
    None: lambda run, *span, **where: run.sync(*span, **where),
    "spill": lambda run, *span, **where: run.spill(*span, **where),
    "alloc": lambda run, *span, **where: run.call("cudaFree", *span, **where),
    "gil": lambda run, *span, **where: run.range("Waiting for GIL", *span, domain="GIL Trace", **where),
    "scan": lambda run, *span, **where: run.range("task", *span, domain="libkvikio", **where),
    "planning": lambda run, *span, **where: run.range("ConvertIR", *span, **where),
    "host": None,
    "shuffle": lambda run, *span, **where: run.range("insert", *span, domain="rapidsmpf", **where),
}


def random_activity(rng, run):
    """For each instant, the rows that are active; and each GPU's instants with a kernel."""
    active, kernels = defaultdict(set), defaultdict(set)
    for process, thread in itertools.product((1, 2), (1, 2)):
        where, causes, operators, calling = {"process": process, "thread": thread}, defaultdict(set), {}, set()
        for start in sorted(rng.sample(range(200), 9)):
            cause, span = rng.choice(list(HOST)), range(start, start + rng.choice([2, 9, 30]))
            if cause == "host":
                run.range(name := rng.choice("AB"), start, span.stop, kind="start", **where)
                operators |= dict.fromkeys(span, name)
            elif cause in (None, "alloc") and calling & set(span):
                continue
            else:
                HOST[cause](run, start, span.stop, **where)
            calling |= set(span) if cause in (None, "alloc") else set()
            for time in span:
                causes[time].add(cause)
        for time, own in causes.items():
            if first := min(own, key=list(HOST).index):
                active[time].add((first, operators.get(time)))
        for start in rng.sample(range(200), 3):
            run.kernel("k", None, 15, start=start, device=process, **where).sync(900, 901, **where)
            for time in range(start, start + 15):
                active[time].add(("kernel", None))
                kernels[process].add(time)
    return active, kernels


@pytest.mark.parametrize("seed", range(6))
def test_against_a_naive_reading(cpr, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(product, "SLICE_ROWS", 1)
    run, windows = Run(), [range(90), range(60, 130), range(150, 250)]
    active, kernels = random_activity(random.Random(seed), run)
    for query, window in enumerate(windows):
        run.window(query, 0, window.start, window.stop, process=3).range(
            "ExecuteIR", window.start, window.stop, process=3
        )
    export = run.save(tmp_path / "r.sqlite")
    for keys, depth in (("cause", 1), ("cause operator", 2)):
        expected = set()
        for query, window in enumerate(windows):
            rows = [{row[:depth] for row in active[time] or [("untraced", None)]} for time in window]
            room = len(window) - max(len(times & set(window)) for times in kernels.values())
            for row in set().union(*rows):
                most = sum(row in own for own in rows)
                expected.add((query, *row, rows.count({row}), most if row[0] == "kernel" else min(most, room)))
        found = cpr.rows(f"query {keys} at_least_ns at_most_ns", "diagnose", export, "--by", f"query {keys}")
        assert {row for row in found if row[1] != "imbalance"} == expected


def schedule(steps, free=None, emit=lambda *_: None):
    """Threads feed one GPU queue, which keeps the order of the steps. The answer is when all is done."""
    clocks, waiting, gpu = defaultdict(int), defaultdict(int), 0
    for thread, cause, took in steps:
        now, took = clocks[thread], 0 if cause == free else took
        if cause == "kernel":
            start, clocks[thread] = max(now + 1, gpu), now + 1
            waiting[thread] = gpu = start + took
            emit(thread, cause, now, start, gpu)
        else:
            clocks[thread] = max(now, waiting[thread]) if cause == "sync" else now + took
            emit(thread, cause, now, now, clocks[thread])
    return max(gpu, *clocks.values())


def test_the_real_saving_lies_within_the_bracket(cpr):
    rng, run, plans = random.Random(0), Run(), []
    for query in range(300):
        causes = rng.choices(["kernel", "sync", "alloc", "scan", "host"], [4, 2, 1, 1, 2], k=20)
        plans.append([(rng.randint(1, 1 + query % 3), cause, rng.choice([2, 10, 40])) for cause in causes])

        def emit(thread, cause, *times, origin=1000 * query):
            launch, start, end = (origin + time for time in times)
            if cause == "kernel":
                run.kernel("k", launch, end - start, start=start, thread=thread)
            elif cause in ("scan", "host"):
                run.range({"scan": "Scan", "host": "Join"}[cause], start, end, thread=thread)
            else:
                run.call({"sync": "cudaStreamSynchronize", "alloc": "cudaMalloc"}[cause], start, end, thread=thread)

        run.window(query, 0, 1000 * query, 1000 * query + schedule(plans[-1], emit=emit))
    rows = [
        row
        for row in cpr.rows("query cause at_least_ns at_most_ns", "diagnose", run, "--by", "query,cause")
        if row[1] != "launch"
    ]
    savings = [
        (least, schedule(plans[query]) - schedule(plans[query], cause), most) for query, cause, least, most in rows
    ]
    assert [row for row in savings if not row[0] <= row[1] <= row[2]] == []
    assert len(savings) > 1000 and sum(least < saving < most for least, saving, most in savings) > 100
