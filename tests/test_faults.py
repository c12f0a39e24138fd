"""Bad input, interruptions and hostile surroundings end in the right answer or one line."""

import json
import os
import random
import resource
import shlex
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from builder import KERNEL, NVTX, Run
from conftest import ROOT

import cpr as product


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"NVIDIA Tegra Profiler Report 2025", "truncated"),
        (b"NVIDIA Teg", "truncated"),
        (b"SQLite format 3\0" + bytes(200), "truncated"),
        (b"NVR\0" + bytes(20), "cpr ncu"),
        (b"hello", "not an Nsight report"),
    ],
)
def test_bad_files_are_named(cpr, content, cause):
    Path("r.nsys-rep").write_bytes(content)
    assert cause in cpr.refuses("summary", "r.nsys-rep")
    assert os.listdir() == ["r.nsys-rep"]


def test_missing_things_are_named(cpr):
    assert "no .nsys-rep" in cpr.refuses("summary")
    assert "absent.sqlite does not exist" in cpr.refuses("summary", "absent.sqlite")
    assert "no NVTX" in cpr.refuses("summary", Run().kernel("k", 0, 1))
    assert "add `--domain libcudf`" in cpr.refuses("io", Run().range("x", 0, 1, domain="libcudf"))
    assert "use --window" in cpr.refuses("summary", Run().range("Scan", 0, 1), "--query", 0)
    run = Run().window(3, 0, 0, 5).window(3, 1, 5, 9)
    assert "no query 9; choose --query from 3" in cpr.refuses("kernels", run, "--query", 9)
    assert "choose --iteration from 0, 1" in cpr.refuses("io", run, "--query", 3, "--iteration", 2)


def test_a_column_of_other_things_is_damage(cpr):
    assert "damaged" in cpr.refuses("summary", Run().range("Scan", 0, 1).range("Scan", "a,b", 1))


def test_invalid_utf8_labels(cpr, tmp_path):
    for run in (Run(), Run(inline=True)):
        assert cpr.by_operator("count", run.range(b"a\xff,b", 0, 1)) == {"a\\xff,b": 1}
    assert cpr.by_operator("count", Run().range(b"a\xff", 0, 1).save_parquet(tmp_path / "p")) == {"a\\xff": 1}


def test_a_damaged_parquet_export(cpr, tmp_path):
    folder = Run().range("Scan", 0, 1).save_parquet(tmp_path / "r_pqtdir")
    (folder / f"{NVTX}.parquet").write_bytes(b"PAR1")
    assert "damaged" in cpr.refuses("summary", folder)


@pytest.mark.parametrize("seed", range(25))
def test_scribbles_on_an_export_give_no_traceback(cpr, fixture, seed):
    export, rng = fixture("demo.sqlite"), random.Random(seed)
    data = bytearray(export.read_bytes())
    for _ in range(rng.choice([1, 5, 50])):
        data[rng.randrange(len(data) if seed % 2 else 4096)] = rng.randrange(256)
    export.write_bytes(data)
    assert cpr("queries", export).status in (0, 1)


def test_a_report_too_large_is_refused_from_its_row_counts(cpr, tmp_path):
    export = Run().range("Join", 0, 9).kernel("a", 1, 2).kernel("b", 3, 4).save(tmp_path / "r.sqlite")
    with closing(sqlite3.connect(export)) as database, database:
        database.execute(f"UPDATE {KERNEL} SET rowid = 1e13 WHERE rowid = 2")
    assert "nsys export --times" in cpr.refuses("summary", export)
    assert cpr.by_operator("device_time_ns", export, "--ignore-memory-limit") == {"Join": 6}


def test_callbacks_do_not_count_towards_the_limit(cpr, monkeypatch):
    monkeypatch.setattr(product, "memory_size", lambda: 100_000)
    callbacks, others = Run().range("Scan", 0, 9), Run()
    for at in range(1000):
        callbacks.transfer("detail::callback_host_memory", at, 1)
        others.range("Scan", at, at + 1)
    assert (cpr("io", callbacks).status, cpr("io", others).status) == (0, 1)


def test_graphs_that_fit_one_by_one_but_not_together_are_refused(cpr, saved, monkeypatch):
    run = Run()
    for query in range(10):
        run.window(query, 0, 1000 * query, 1000 * query + 1000)
        for at in range(1000 * query, 1000 * query + 1000, 10):
            run.range("Join", at, at + 10)
    report = saved(run)
    assert cpr("diagnose", report, "--query", 0).status == 0
    monkeypatch.setattr(product, "BATCH_EVENTS", 100)
    monkeypatch.setattr(product, "memory_size", lambda: 500 * product.GRAPH_BYTES)
    assert cpr("diagnose", report, "--query", 1).status == 0
    assert "--query or --time" in cpr.refuses("diagnose", report)
    assert cpr("diagnose", report, "--ignore-memory-limit").status == 0


def test_a_read_only_folder_sends_export_and_cache_to_the_users_cache(cpr, record, tmp_path, monkeypatch):
    def refuse_here(real):  # permissions do not bind root, who runs CI
        def guarded(*args, **options):
            if Path(options.get("dir") or args[0]).is_relative_to(tmp_path):
                raise PermissionError(13, "Permission denied")
            return real(*args, **options)

        return guarded

    report = record(2)
    monkeypatch.setattr(product.tempfile, "mkdtemp", refuse_here(tempfile.mkdtemp))
    monkeypatch.setattr(Path, "mkdir", refuse_here(Path.mkdir))
    assert cpr.json("io", report)["scan_count"] == 4
    monkeypatch.setenv("PATH", "/nonexistent")
    assert cpr.json("io", report)["scan_count"] == cpr.json("io", report, "--no-use-cache")["scan_count"] == 4
    assert os.listdir() == ["report.nsys-rep"]


def test_no_room_for_the_export(cpr, record, script):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = subprocess.run([*script, "io", record(2000)], capture_output=True, text=True, preexec_fn=small_files)
    assert (done.returncode, done.stdout, done.stderr.count("\n"), os.listdir()) == (1, "", 1, ["report.nsys-rep"])
    assert cpr.json("io")["scan_count"] == 4000


@pytest.fixture
def signalling_nsys(tmp_path):
    """Gives a PATH whose nsys writes half an export and its pid, sends cpr a signal, and hangs.

    It first prints more than a pipe holds, so the signal cannot come before cpr is waiting for it.
    """

    def install(number):
        stand_in = tmp_path / "bin" / "nsys"
        stand_in.parent.mkdir()
        steps = ['printf "SQLite format 3" > "$5"', "echo $$ > pid", "head -c 2000000 /dev/zero"]
        stand_in.write_text("\n".join(["#!/bin/sh", *steps, f"kill -{number:d} $PPID", "exec sleep 60"]))
        stand_in.chmod(0o755)
        return f"{stand_in.parent}:{os.defpath}"

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    yield install
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_leaves_no_nsys_behind(cpr, fixture, signalling_nsys, monkeypatch):
    """Here nsys is a child of the tests, so nothing else can clear it away when cpr fails to."""
    monkeypatch.setenv("PATH", signalling_nsys(signal.SIGINT))
    assert cpr("io", fixture("real/report.nsys-rep")) == (130, "", "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    assert sorted(os.listdir()) == ["bin", "pid", "report.nsys-rep"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_during_the_export(cpr, record, script, signalling_nsys, number, status):
    report, environment = record(2), os.environ | {"PATH": signalling_nsys(number)}
    done = subprocess.run([*script, "io", report], env=environment, capture_output=True)
    with nullcontext() if number == signal.SIGKILL else pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    assert (done.returncode, done.stdout, done.stderr) == (status, b"", b"")
    assert cpr.json("io", report)["scan_count"] == 4
    assert sorted(os.listdir()) == ["bin", "pid", "report.nsys-rep", "report.parquet", "report.sqlite"]


@pytest.mark.parametrize("renames", [0, 3, 8])
def test_a_kill_between_the_files_of_a_cache_write(cpr, tmp_path, renames):
    export = Run().range("Old", 0, 9).kernel("old", 1, 2).save(tmp_path / "r.sqlite")
    cpr.text("kernels", export)
    whole_cache = sorted(os.listdir("r.parquet"))
    Run().range("New", 0, 9).kernel("new", 1, 3).save(export)
    program = f"""
import os, pathlib, sys, cpr
real, left = pathlib.Path.replace, iter(range({renames}))
pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9) if next(left, None) is None else real(*paths)
cpr.main(["kernels", sys.argv[1]])"""
    assert subprocess.run([sys.executable, "-c", program, export], cwd=ROOT).returncode == -9
    assert cpr.rows("operator kernel device_time_ns", "kernels", export) == [("New", "new", 3)]
    assert sorted(os.listdir("r.parquet")) == whole_cache


def test_concurrent_runs(record, script):
    command = [*script, "io", record(2000), "--format", "json"]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(4)]
    assert [json.loads(child.communicate()[0])["scan_count"] for child in children] == [4000] * 4


def test_a_closed_pipe_is_quiet_and_keeps_the_gates_status(fixture, script):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*script, "compare", fixture("demo.sqlite"), fixture("demo-slower.sqlite"), "--gate"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (3, b"")


@pytest.mark.parametrize("command", ["summary", "queries", "timeline"])
def test_an_ascii_terminal(script, tmp_path, command):
    export = Run().range("Größe", 0, 9).kernel("k", 0, 5).save(tmp_path / "r.sqlite")
    done = subprocess.run(
        [*script, command, export], env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert done.returncode == 0 and b"Gr\\xf6\\xdfe" in done.stdout and b"###" in done.stdout


def test_too_low_a_limit_on_address_space_gives_one_line_or_an_answer(script, fixture):
    command = shlex.join([*script, "summary", str(fixture("demo.sqlite"))])
    done = subprocess.run(
        ["bash", "-c", f"ulimit -v 1000000; exec {command}"], capture_output=True, text=True, timeout=60
    )
    if done.returncode == 0:
        assert "Join" in done.stdout
    else:
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert "ulimit -v" in done.stderr
