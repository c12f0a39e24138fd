"""Which host code ran: CPU samples and OS calls."""

import os

import pytest
from builder import CALL_CHAINS, SAMPLES, Run, global_id
from stored import cached_text

import cpr as product


def sampled():
    """Three samples in a Join, one in a Filter inside it, and one outside both."""
    run = Run().window(1, 0, 0, 100).range("Join", 10, 60).range("Filter", 30, 40)
    run.sample(10, "memcpy").sample(20, "memcpy").sample(50, "hash", module="/opt/libcudf.so")
    return run.sample(35, "memcpy").sample(60, "main", module="/usr/bin/python")


def test_a_sample_goes_to_the_innermost_operator(cpr):
    assert cpr.rows("operator function samples samples_pct", "cpu", sampled()) == [
        ("Join", "memcpy", 2, 40),
        ("Filter", "memcpy", 1, 20),
        ("Join", "hash", 1, 20),
        (None, "main", 1, 20),
    ]


def test_a_sample_of_another_thread_or_process_is_not_the_operators(cpr):
    run = Run().range("Join", 0, 50).sample(5, "f").sample(5, "f", thread=2).sample(5, "f", process=2)
    rows = cpr.rows("process operator samples", "cpu", run, "--by", "process,operator")
    assert rows == [(1, "Join", 1), (1, None, 1), (2, None, 1)]


def test_samples_by_module_and_by_call(cpr):
    run = sampled().range("inner_join", 45, 55, domain="libcudf")
    assert cpr.rows("module samples", "cpu", run, "--by", "module") == [
        ("libc.so.6", 3),
        ("libcudf.so", 1),
        ("python", 1),
    ]
    assert cpr.rows("call samples", "cpu", run, "--by", "call") == [(None, 4), ("inner_join", 1)]


def test_a_share_is_of_the_selected_samples(cpr):
    run = sampled().window(2, 0, 100, 200).sample(110, "a").sample(120, "a").sample(130, "a").sample(140, "b")
    assert cpr.rows("function samples_pct", "cpu", run, "--query", 2) == [("a", 75), ("b", 25)]


def test_only_the_innermost_frame_counts_and_a_context_switch_is_no_sample(cpr):
    run = Run().sample(5, "inner")
    run.add(CALL_CHAINS, id=1, stackDepth=1, symbol=run.string("outer"), module=run.string("/bin/x"), unresolved=0)
    run.add(SAMPLES, id=2, start=6, globalTid=global_id(1, 1), cpuCycles=0)
    run.add(CALL_CHAINS, id=2, stackDepth=0, symbol=run.string("sleep"), module=run.string("/bin/x"), unresolved=0)
    assert cpr.rows("function samples", "cpu", run) == [("inner", 1)]


@pytest.mark.parametrize(
    ("symbol", "function"),
    [
        ("_PyEval_EvalFrameDefault", "_PyEval_EvalFrameDefault"),
        ("void cudf::detail::gather<std::pair<int, long>>(cudf::view const&) const", "cudf::detail::gather"),
        ("(anonymous namespace)::decode(int)", "decode"),
    ],
)
def test_a_function_is_named_as_a_person_would(cpr, symbol, function):
    assert cpr.rows("function", "cpu", Run().sample(5, symbol)) == [(function,)]


@pytest.mark.parametrize(
    ("symbol", "words"),
    [
        ("operator new(unsigned long)", ["operator new"]),
        ("operator delete(void*)", ["operator delete"]),
        ("a::Flag::operator bool() const", ["Flag", "operator"]),
        ("<polars_core::Series as core::clone::Clone>::clone", ["Series", "clone"]),
    ],
)
def test_names_that_are_no_plain_function_keep_their_meaning(cpr, symbol, words):
    ((function,),) = cpr.rows("function", "cpu", Run().sample(5, symbol))
    assert [word for word in words if word not in function] == []


def test_addresses_without_a_symbol_are_grouped_by_module(cpr):
    run = Run().sample(1, "0x7f0012", module="/lib/libcuda.so").sample(2, "0x7f0ABC", module="/lib/libcuda.so")
    ((function, samples),) = cpr.rows("function samples", "cpu", run)
    assert "libcuda.so" in function
    assert samples == 2


def test_linux_is_not_called_a_kernel(cpr):
    run = Run().range("Join", 0, 10)
    for at in range(10):
        run.sample(at, "0xffff0012", module="[kernel.kallsyms]")
    found = cpr.rows("module function", "cpu", run, "--by", "module,function")
    assert found == [("[kernel.kallsyms]", "(no symbol, in the operating system)")]
    assert "[kernel.kallsyms]" in cpr.json("diagnose", run)[0]["evidence"]


def test_os_calls_by_operator(cpr):
    run = Run().range("Scan", 0, 50).range("Scan", 0, 50, thread=2)
    run.os_call("pread", 5, 15).os_call("pread", 10, 40, thread=2).os_call("pthread_mutex_lock", 50, 57)
    assert cpr.rows("operator function count host_time_ns max_ns", "cpu", run, "--os") == [
        ("Scan", "pread", 2, 40, 30),
        (None, "pthread_mutex_lock", 1, 7, 7),
    ]


@pytest.mark.parametrize("outermost", [0, None])
def test_an_os_call_inside_another_is_not_counted_again(cpr, outermost):
    run = Run().range("Scan", 0, 50).os_call("fread", 5, 25, level=outermost).os_call("read", 6, 24, level=1)
    assert cpr.rows("function host_time_ns", "cpu", run, "--os") == [("fread", 20)]


def test_threads_that_only_sleep_are_left_out(cpr):
    run = Run().range("Scan", 0, 50).os_call("pread", 5, 15)
    run.call("cudaFree", 0, 1, thread=2).os_call("ioctl", 5, 8, thread=2)
    run.os_call("poll", 0, 900, thread=3).os_call("poll", 0, 900, process=2)
    assert cpr.rows("function host_time_ns", "cpu", run, "--os") == [("pread", 10), ("ioctl", 3)]


def test_os_calls_have_no_module(cpr):
    run = Run().range("Scan", 0, 50).os_call("pread", 5, 15)
    assert "has no module" in cpr.refuses("cpu", run, "--os", "--by", "module", status=2)


def test_what_was_not_recorded_is_refused_with_the_flag_that_records_it(cpr):
    assert "--sample" in cpr.refuses("cpu", Run().range("Scan", 0, 50).os_call("pread", 5, 15))
    assert "osrt" in cpr.refuses("cpu", sampled(), "--os")


def test_a_machine_that_could_not_sample_is_told_apart(cpr):
    run = Run().range("Scan", 0, 50).add("DIAGNOSTIC_EVENT", severity=2, text="CPU IP/backtrace sampling not supported")
    assert "nsys status" in cpr.refuses("cpu", run)


def test_reports_are_put_on_one_clock_and_one_without_samples_is_named(cpr, tmp_path):
    client = Run(utc=0).window(1, 0, 0, 100).window(2, 0, 100, 200).save(tmp_path / "client.sqlite")
    worker = Run(utc=100).sample(5, "f", process=2).save(tmp_path / "worker.sqlite")
    assert cpr.rows("query samples", "cpu", client, worker, "--by", "query") == [(2, 1)]
    assert "client.sqlite" in cpr.notes


def test_no_modules_folder_reaches_the_output_or_the_cache(cpr, tmp_path):
    run = Run().window(1, 0, 0, 1000).range("Join", 0, 1000).kernel("k", 990, 5)
    for at in range(0, 900, 30):
        run.sample(at, "0x7f00", module="/home/alice/lib/libmine.so")
        run.sample(at + 10, "work", module="C:\\Users\\alice\\mine.dll")
        run.sample(at + 20, "py::step:/home/alice/job/main.py", module="/home/alice/bin/python")
    export = run.save(tmp_path / "r.sqlite")
    modules = cpr.rows("module", "cpu", export, "--by", "module")
    assert modules == [("libmine.so",), ("mine.dll",), ("python",)]
    for command in ("cpu --by module,function", "diagnose", "diagnose --format json", "html -o -", "info"):
        assert "alice" not in cpr.text(*command.split(), export) + cpr.notes
    stored = cached_text("r.parquet")
    assert "libmine.so" in stored
    assert "alice" not in stored


def test_samples_and_os_calls_are_read_when_first_needed_and_only_once(cpr, tmp_path, monkeypatch):
    kinds_read = []
    read_again = product.Capture.read_again

    def watched(capture, reader, kinds):
        kinds_read.extend(kind.name for kind in kinds)
        return read_again(capture, reader, kinds)

    monkeypatch.setattr(product.Capture, "read_again", watched)
    export = sampled().os_call("pread", 12, 15).save(tmp_path / "r.sqlite")
    cpr.text("summary", export)
    assert kinds_read == []
    cpr.text("cpu", export)
    cpr.text("cpu", export, "--by", "module")
    assert kinds_read == ["samples"]
    cpr.text("cpu", export, "--os")
    assert kinds_read == ["samples", "os_calls"]
    cpr.text("clean")
    assert os.listdir() == ["r.sqlite"]


@pytest.mark.parametrize("flags", [[], ["--os"]])
def test_they_come_under_the_memory_limit(cpr, tmp_path, monkeypatch, flags):
    export = sampled().os_call("pread", 12, 15).save(tmp_path / "r.sqlite")
    cpr.text("summary", export)
    monkeypatch.setattr(product, "memory_size", lambda: 99)
    assert "--ignore-memory-limit" in cpr.refuses("cpu", export, *flags)
    assert cpr.json("cpu", export, *flags, "--ignore-memory-limit")
