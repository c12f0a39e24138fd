"""CUDA calls: worked by hand, against a naive reading, and against nsys."""

import csv
import os
import random
import subprocess
from collections import defaultdict

import pytest
from builder import Run

import cpr as product

MEASURES = "count host_time_ns wall_time_ns idle_ns max_ns"


def test_two_threads_a_nested_call_and_a_call_outside(cpr):
    run = (
        Run().range("Join", 0, 10).range("Join", 0, 10, thread=2).range("Filter", 20, 60).call("cudaMalloc_v3020", 0, 4)
    )
    run.call("cudaMallocFromPoolAsync_ptsz_v11020", 2, 6, thread=2).kernel("k", None, 2, start=3)
    run.call("cuMemcpyDtoHAsync_v2", 21, 50).call("cudaMemcpyAsync_v3020", 21, 51).call("cudaStreamWaitEvent", 70, 71)
    run.copy("again", 0, 8, start=4)  # with no transfer at all, the GPU would be unknown
    assert cpr.rows(f"operator kind {MEASURES}", "api", run, "--by", "operator,kind") == [
        ("Filter", "copy", 1, 30, 30, 30, 30),
        ("Join", "alloc", 2, 8, 6, 4, 4),
        (None, "other", 1, 1, 1, 1, 1),
    ]
    assert cpr.rows("api_time_ns", "summary", run, "--detail") == [(30,), (8,), (38,)]
    assert cpr.rows("function", "sql", "select * from api where operator = 'Join'", run) == [
        ("cudaMalloc",),
        ("cudaMallocFromPoolAsync",),
    ]


@pytest.mark.parametrize(
    ("kind", "functions"),
    [
        ("sync", "cudaDeviceSynchronize cuEventSynchronize"),
        ("pinned", "cudaHostAlloc cudaMallocHost cudaFreeHost cuMemHostRegister cuMemAllocHost cudaHostUnregister"),
        ("copy", "cudaMemcpyAsync cuMemsetD32 cudaMemPrefetchAsync"),
        ("alloc", "cudaMallocManaged cudaFreeAsync cuMemAlloc cudaMemPoolDestroy cuMemCreate cuMemMap cuMemFree"),
        ("launch", "cudaLaunchKernelExC cudaGraphLaunch"),
        ("load", "cuModuleLoadDataEx cuLibraryLoadData cuLinkComplete"),
        ("other", "cudaStreamCreate cudaStreamWaitEvent cudaMemGetInfo"),
    ],
)
def test_kinds(kind, functions):
    assert set(map(product.call_kind, functions.split())) == {kind}


@pytest.mark.parametrize("overhead", [{}, {"name": "", "kind": 2}, {"name": "Lazy Function Loading"}])
def test_loading_is_cut_out_of_a_launch(cpr, overhead):
    run = Run().call("cudaLaunchKernel", 0, 100).kernel("k", "again", 1, start=200).loading(10, 40, **overhead)
    run.loading(30, 70, **overhead).loading(0, 100, thread=2).loading(80, 90, name="Command Buffer Full")
    assert cpr.rows(f"kind {MEASURES}", "api", run) == [("load", 0, 60, 60, 60, 60), ("launch", 1, 40, 40, 40, 40)]
    assert cpr.rows(MEASURES, "api", run, "--by", "function") == [(1, 100, 100, 100, 100)]


def test_calls_of_no_length_that_share_a_timestamp_each_count(cpr):
    run = Run().call("cudaGetDevice", 5, 5).call("cudaGetDevice", 5, 5).call("cudaMalloc", 5, 9)
    run.call("cudaGetLastError", 9, 9).call("cudaGetLastError", 9, 9).call("cuCtxGetDevice", 7, 7)  # the last is nested
    assert sorted(cpr.rows("function count host_time_ns", "api", run, "--by", "function")) == [
        ("cudaGetDevice", 2, 0),
        ("cudaGetLastError", 2, 0),
        ("cudaMalloc", 1, 4),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_against_a_naive_reading(cpr, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(product, "SLICE_ROWS", 1)
    rng, run, calls, busy, loading = random.Random(seed), Run(), [], defaultdict(set), defaultdict(set)
    gpus = {1: 0, 2: seed % 2}
    for number in range(70):
        start, process, thread = rng.randrange(300), rng.randint(1, 2), rng.randint(1, 2)
        span, where = range(start, start + rng.choice([1, 5, 30])), {"process": process, "thread": thread}
        if number % 7 == 0:
            run.loading(start, span.stop, **where)
            loading[process, thread] |= set(span)
        elif number % 7 < 3:
            run.kernel("k", None, len(span), start=start, device=gpus[process], **where)
            busy[gpus[process]] |= set(span)
        else:
            calls.append(
                (process, thread, start, -span.stop, number, rng.choice(["cudaMalloc", "cudaMemcpy", "cudaFree"]))
            )
            run.call(calls[-1][-1], start, span.stop, **where)
    for process, device in gpus.items():  # with no transfer at all, the GPU would be unknown
        run.copy(None, 1, 8, start=0, device=device, process=process)
        busy[device].add(0)
    export = run.range("Join", 50, 200).save(tmp_path / "r.sqlite")
    outer = [c for c in calls if not any(o[:2] == c[:2] and o[2:5] < c[2:5] and o[3] <= c[3] for o in calls)]
    for by in ("kind", "function", "process,operator", "kind,function"):
        groups = defaultdict(list)
        for process, thread, start, end, _, function in outer:
            times, kind = set(range(start, -end)), product.call_kind(function)
            loaded = times & loading[process, thread] if "kind" in by else set()
            for own, part in {kind: times - loaded, **({"load": loaded} if loaded else {})}.items():
                operator = "Join" if (process, thread) == (1, 1) and 50 <= start < 200 else None
                keys = {"kind": own, "function": function, "process": process, "operator": operator}
                groups[tuple(map(keys.get, by.split(",")))].append((own == kind, part, part - busy[gpus[process]]))
        expected = set()
        for key, pieces in groups.items():
            counted, parts, idle = zip(*pieces, strict=True)
            lengths = list(map(len, parts))
            expected.add(
                (*key, sum(counted), sum(lengths), len(set().union(*parts)), len(set().union(*idle)), max(lengths))
            )
        assert set(cpr.rows(f"{by.replace(',', ' ')} {MEASURES}", "api", export, "--by", by)) == expected


@pytest.mark.parametrize("by", product.CALL_DIMENSIONS)
def test_every_dimension_keeps_the_totals(cpr, fixture, by):
    export = fixture("host.sqlite")
    totals = cpr.rows("n ns", "sql", "select count(*) as n, sum(duration_ns) as ns from api", export)
    assert [tuple(map(sum, zip(*cpr.rows("count host_time_ns", "api", export, "--by", by), strict=True)))] == totals


def test_calls_agree_with_nsys_stats(cpr, fixture, nsys):
    command = [nsys, "stats", "-q", "-r", "cuda_api_sum", "-f", "csv", export := fixture("host.sqlite")]
    rows = csv.DictReader(subprocess.check_output(command, text=True).strip().splitlines())
    theirs = {(row["Name"].split("_v")[0], int(row["Num Calls"]), int(row["Total Time (ns)"])) for row in rows}
    assert set(cpr.rows("function count host_time_ns", "api", export, "--by", "function")) == theirs


def test_a_gap_names_what_filled_it(cpr):
    run = (
        Run().window(0, 0, 0, 1010).range("Select", 0, 12).kernel("k", 0, 8).call("cudaMemPoolDestroy_v11020", 20, 900)
    )
    run.call("cudaFree", 15, 1000, process=2).kernel("k", 1010, 1, process=2, device=1)
    for thread in range(2, 12):
        run.call("cudaMalloc", 20, 115, thread=thread).range("Short", 20, 40, thread=thread)
    rows = cpr.rows("device duration_ns open_ranges function", "idle", run, "--gaps")
    assert rows[:2] == [(1, 1010, None, "cudaFree"), (0, 1000, None, "cudaMemPoolDestroy")]


@pytest.mark.parametrize(
    ("calls", "function"),
    [
        ([(1, 100, 220)], None),
        ([(1, 100, 590)], None),
        ([(1, 100, 610)], "cudaMalloc"),
        ([(1, 100, 400), (1, 500, 800)], "cudaMalloc"),
        ([(1, 100, 400), (2, 100, 400)], None),
        ([(1, 700, 5000)], None),
    ],
    ids=["12%", "49%", "51%", "two calls in turn", "two calls at once", "mostly after the gap"],
)
def test_a_gap_names_only_a_function_that_fills_most_of_it(cpr, calls, function):
    run = Run().window(0, 0, 0, 1020).kernel("k", 0, 10, start=0).kernel("k", 1, 10, start=1010)
    for thread, start, end in calls:
        run.call("cudaMalloc", start, end, thread=thread)
    assert cpr.rows("duration_ns function", "idle", run, "--gaps") == [(1000, function)]


def test_summary_never_reads_the_calls_and_api_reads_them_once(cpr, fixture, monkeypatch):
    reads, export = [], fixture("host.sqlite")
    monkeypatch.setitem(
        product.ON_DEMAND_READERS, product.CUDA_CALLS, lambda e: reads.append(e) or product.read_calls(e)
    )
    for words, count in (("summary", 0), ("queries", 0), ("api", 1), ("api --exclude Join", 1), ("diagnose", 1)):
        cpr.text(*words.split(), export)
        assert len(reads) == count
    assert ("Join",) not in cpr.rows("operator", "api", export, "--by", "operator", "--exclude", "Join")
    assert ("Join",) not in cpr.rows("operator", "diagnose", export, "--exclude", "Join")
    cpr.text("clean")
    assert os.listdir() == ["host.sqlite"]


def test_remembered_totals_follow_the_export(cpr, tmp_path):
    for took in (5, 7):
        assert cpr.rows("host_time_ns", "api", Run().call("cudaFree", 0, took).save(tmp_path / "r.sqlite")) == [(took,)]


def test_without_the_export_or_nsys_cpr_says_what_it_needs(cpr, fixture, no_nsys, monkeypatch):
    read_facts = product.read_facts

    def with_calls(*arguments):  # no report with CUDA calls may be shipped
        facts = read_facts(*arguments)
        return facts._replace(has_cuda=True, source_rows=facts.source_rows | {"api": 1})

    monkeypatch.setattr(product, "read_facts", with_calls)
    export, report = fixture("real/report.sqlite"), fixture("real/report.nsys-rep")
    cpr.text("summary", report)
    export.unlink()
    assert "nsys is not on PATH" in cpr.refuses("api", report, status=127)
    assert set(cpr.rows("api_time_ns", "summary", report, "--detail")) == {(None,)} and "not-cached" in cpr.codes


def test_no_calls_says_how_to_record_them(cpr):
    assert cpr.json("api", Run().range("Scan", 0, 9)) == [] and "--trace" in cpr.notes


@pytest.mark.parametrize(
    ("short", "full", "functor"),
    [
        (
            "_kernel_agent",
            "void thrust::core::_kernel_agent<thrust::Agent<thrust::wrapped<a::sum_functor<(a::Kind)0>"
            "::operator()<long>(a::view const&)::{lambda(auto:1)#1}>>, int>(int)",
            "sum_functor",
        ),
        (
            "transform_kernel",
            "void cub::transform_kernel<cub::hub<cuda::std::tuple<const a::row *, a::pair>>::policy, int, "
            "a::<unnamed>::cast<double>, double *>(T2)",
            "cast",
        ),
        (
            "static_kernel",
            "void cub::static_kernel<cub::policy, long, "
            "a::fill(const a::column_view &)::[lambda(T1) (instance 1)]>(T2)",
            "fill",
        ),
        ("_kernel_agent", "void thrust::core::_kernel_agent<thrust::scan::ScanAgent<int *>, int>(int)", "ScanAgent"),
        ("transform_kernel", "void mine::transform_kernel<mine::op>(int)", "transform_kernel"),
        ("gather", "void a::gather<a::op>(int)", "gather"),
    ],
)
def test_functors(cpr, short, full, functor):
    run = Run()
    run.kernel(full, 0, 5, shortName=run.string(short))
    assert cpr.rows("functor", "kernels", run, "--by", "functor") == [(functor,)]
    assert ("functor" in cpr("kernels", run).err) == (short != functor)


def test_full_names_do_not_pad_other_rows(cpr):
    run = Run().kernel("a::long_one(" + "int, " * 200 + "int)", 0, 5).kernel("short()", 9, 1)
    assert sum(len(line) > 100 for line in cpr.text("kernels", run, "--full-names").splitlines()) == 1
