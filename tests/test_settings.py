"""`whatif --set`, by hand and against the real scan actor. Run this file to print the errors."""

import json
import shutil
import statistics
import tempfile
from pathlib import Path

import pytest
from builder import MS
from conftest import ROOT
from predictions import one_iteration
from sample_engine import REMOTE_FILE, VARIABLES, scanning, streaming

import cpr as product

IO_TASKS = "max_concurrent_io_tasks"


def after(cpr, report, *settings):
    """The predicted time in ms for each combination of some settings."""
    flags = [word for setting in settings for word in ("--set", setting)]
    return [round(time / MS, 1) for (time,) in cpr.rows("after_ns", "whatif", report, *flags)]


def test_reads_at_once_are_limited_by_the_engines_pool(cpr):
    assert after(cpr, scanning(2), f"{IO_TASKS}=1,2,4,8,16") == [160, 80, 40, 20, 20]


def test_a_split_that_starts_a_little_late_has_not_waited_for_its_neighbour(cpr):
    """The event loop takes 2 to 4 ms to start each split. The one beside it ends in that time, by chance."""
    run = streaming(4 * 64)
    for split in range(8):
        turn, place = divmod(split, 2)
        span = (turn * 64, turn * 64 + 60 + 2 * place)
        run.range(f"ParquetScanTask: orders.parquet [{split + 1}/8]", *span, thread=2 + place)
        run.range("Scan", *span, thread=2 + place)
    assert after(cpr, run, f"{IO_TASKS}=8") == [pytest.approx(64, abs=5)]


def test_there_is_a_row_for_each_combination_led_by_the_settings(cpr):
    rows = cpr.json("whatif", scanning(2), "--set", f"{IO_TASKS}=8,16", "--set", "num_py_executors=4,16")
    assert [tuple(row.values())[:2] for row in rows] == [(8, 4), (8, 16), (16, 4), (16, 16)]
    assert [round(row["after_ns"] / MS) for row in rows] == [40, 20, 40, 10]
    assert {row["speedup"] for row in rows} == {None}


def test_each_transport_has_its_own_limit(cpr):
    assert after(cpr, scanning(2), f'{IO_TASKS}={{"local":2,"remote":16}}') == [80]
    assert after(cpr, scanning(8, path=REMOTE_FILE), f'{IO_TASKS}={{"local":8,"remote":4}}') == [40]


def test_a_setting_can_be_named_by_its_variable(cpr):
    assert after(cpr, scanning(2), f"{VARIABLES[IO_TASKS]}=4") == [40]


def test_an_operator_that_takes_one_chunk_at_a_time_limits_the_gain(cpr):
    run = scanning(2, rest=8)
    for chunk in range(16):
        start = 10 * (chunk // 2 + 1) + 4 * (chunk % 2)
        run.range("Filter", start, start + 4, thread=9)
    assert after(cpr, run, f"{IO_TASKS}=8") == [10 + 16 * 4]


def test_a_full_gpu_limits_the_gain(cpr):
    run = scanning(2).gpu(0, "A100", sms=108)
    for split in range(16):
        turn, place = divmod(split, 2)
        on_thread = {"thread": 2 + place, "stream": 10 + place}
        run.kernel("decode", 10 * turn + 0.002, 4.9, start=10 * turn + 5 * place + 0.002, **on_thread)
        run.sync(10 * turn + 0.003, 10 * turn + 5 * place + 4.91, **on_thread)
    (time,) = after(cpr, run, f"{IO_TASKS}=8")
    assert 16 * 4.9 <= time <= 80


def with_one_kvikio_thread():
    """Four reads, two at once. Each is one task of 10 ms, and kvikio's only thread does them in turn."""
    run = streaming(40)
    for split, start in enumerate([0, 0, 10, 20]):
        span = (start, 10 * split + 10)
        thread = 2 + split % 2
        run.range(f"ParquetScanTask: /data/a.parquet [{split + 1}/4]", *span, thread=thread)
        run.range("Scan", *span, thread=thread).read(start + split / 1000, 1000, took=0.001, thread=thread)
        run.task(10 * split + 0.005, 10 * split + 10, request=split, thread=20)
    return run


def test_a_full_pool_of_kvikios_limits_the_gain(cpr, saved):
    report = saved(with_one_kvikio_thread())
    assert after(cpr, report, f"{IO_TASKS}=2,4", "kvikio_nthreads=1,4") == [40, 20, 40, 10]


def test_the_answer_is_a_ceiling(cpr):
    assert "at most 50%" in cpr.text("whatif", scanning(2), "--set", f"{IO_TASKS}=4")


@pytest.mark.parametrize(
    ("run", "words", "status", "cause"),
    [
        (lambda: one_iteration(9).range("Scan", 0, 9), ["num_py_executors=4"], 1, "streaming engine"),
        (lambda: streaming().range("Join", 0, 9, thread=2), ["num_py_executors=4"], 1, "no scan"),
        (streaming, ["target_partition_size=4"], 2, "kvikio_nthreads"),
        (streaming, ["num_py_executors=0"], 2, "num_py_executors=4,8"),
        (streaming, ["num_py_executors=4", "--cause", "scan"], 2, "--set"),
        (streaming, ["num_py_executors=4", "--faster", "2"], 2, "--set"),
    ],
    ids=["another engine", "no scans", "another setting", "no threads", "with a cause", "with a speed-up"],
)
def test_what_cannot_be_asked(cpr, run, words, status, cause):
    assert cause in cpr.refuses("whatif", run(), "--set", *words, status=status)


# ---- The real scan actor


def real_errors(folder):
    """For each recording and each set-up that was really run too: the predicted gain less the real one, in points.

    Each is a pair: for the replay, and for plain subtraction, which shortens the scans as their limit rises from 2.
    """
    runner = ROOT / "fixtures" / "runner"
    for name, trials in json.loads((runner / "reads.json").read_text()).items():
        report = shutil.copy(runner / f"{name}.sqlite", folder)
        scanning_pct = product.frame("diagnose", report, by="cause").filter(cause="scan")["at_most_pct"].item()
        for trial in trials:
            settings = ",".join(f"{key}={value}" for key, value in trial.items() if key != "saved_pct")
            replayed = product.frame("whatif", report, set=settings)["saved_pct"].item()
            subtracted = scanning_pct * (1 - 2 / trial[IO_TASKS])
            yield replayed - trial["saved_pct"], subtracted - trial["saved_pct"]


def test_the_real_scan_actor_run_again_with_other_settings(tmp_path):
    errors = [error for error, _ in real_errors(tmp_path)]
    assert statistics.fmean(map(abs, errors)) < 4
    assert min(errors) > -3  # a ceiling must not be far under the real gain
    assert max(errors) < 10


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        found = list(real_errors(Path(temporary)))
    for method, errors in zip(("replay", "subtraction"), zip(*found, strict=True), strict=True):
        mean = statistics.fmean(map(abs, errors))
        print(f"{method}, {len(errors)} cases: mean error {mean:.1f}, from {min(errors):+.1f} to {max(errors):+.1f}")
