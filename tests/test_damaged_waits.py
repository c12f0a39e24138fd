"""The path and the replay on recordings that lack things or contradict themselves: no crash, and no negative time.

As a script, this damages many more: `python tests/test_damaged_waits.py [SEEDS]`.
"""

import contextlib
import io
import random
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
from builder import API, CUDA_EVENT, KERNEL, MEMCPY, MS, NVTX, OS_CALLS, SYNCHRONIZATION, InMs
from predictions import after, chain, one_iteration
from toy_engine import SMS, random_plan, record

import cpr as product

TABLES = [NVTX, API, KERNEL, MEMCPY, SYNCHRONIZATION, CUDA_EVENT, OS_CALLS, "TARGET_INFO_GPU"]


def simple():
    """30 ms of reading, a kernel of 50, and 20 on the host."""
    return one_iteration(100).range("Scan", 0, 30).range("Join", 30, 100).kernel("k", 30, 50).sync(31, 80, stream=7)


def test_without_cuda_the_threads_are_replayed_with_a_note(cpr):
    assert after(cpr, one_iteration(100).range("Scan", 0, 30).range("Join", 30, 100), "--cause", "scan") == 85
    assert "no-cuda" in cpr.codes


def test_without_nvtx_the_calls_and_kernels_are_replayed(cpr):
    assert after(cpr, InMs().kernel("k", 0, 50).sync(1, 50).kernel("k", 60, 40), "--cause", "kernel") == 55


def test_where_kernels_were_lost_there_is_no_prediction(cpr, saved):
    run = simple()
    del run.rows[KERNEL]
    report = saved(run)
    keys = "before_ns after_ns saved_ns saved_pct"
    assert cpr.rows(keys, "whatif", report, "--cause", "scan", "--faster", 2) == [(100 * MS, None, None, None)]
    assert "gpu-unknown" in cpr.codes
    assert cpr.text("whatif", report) == "There is no prediction, as not all of the GPU's work was recorded.\n"
    assert "cpr whatif" not in cpr.text("diagnose", report)


def test_a_graph_is_one_kernel(cpr, saved):
    report = saved(one_iteration(100).range("Join", 0, 100).graph(10, 60).sync(11, 70, stream=7))
    assert [time for _, time in chain(cpr, report)] == [10, 60, 30]
    assert after(cpr, report, "--cause", "kernel") == 70


def test_the_kernels_of_a_graph_follow_its_one_launch_and_each_other(cpr):
    run = one_iteration(100).range("Join", 0, 100).kernel("a", 10, 20, api="cudaGraphLaunch_v10000")
    run.kernel("b", "again", 40, start=30, stream=8).sync(11, 70, stream=7)
    assert after(cpr, run, "--cause", "kernel") == 70


def test_on_a_gpu_of_unknown_size_each_kernel_is_taken_to_fill_it(cpr):
    run = one_iteration(100).kernel("short", 0, 60, blocks=1).kernel("long", 0, 100, blocks=1, stream=8)
    assert after(cpr, run.call("cudaDeviceSynchronize", 1, 100), "--kernel", "short") == 85


def test_an_operator_that_was_left_open_lasts_until_the_last_event(cpr):
    run = InMs().range("Scan", 0, 30).range("Join", 30, None).kernel("k", 50, 50).sync(51, 100)
    assert after(cpr, run, "--operator", "Join") == 65


def test_an_iteration_that_was_left_open_is_not_replayed(cpr):
    run = InMs().window(1, 0, 0, None).range("Scan", 0, 30)
    assert "no selected iteration finished" in cpr.refuses("whatif", run)


# ---- Seeded damage


def with_everything(seed):
    """Two simulated queries, and one with the other sorts of wait. The second is on two ranks."""
    run = InMs().gpu(0, "Toy", sms=SMS)
    for query in range(2):
        record(run, query, random_plan(2 * seed + query))
    run.range("Join", 0, 5, process=2).kernel("k", 1, 3, process=2, device=1).sync(2, 4, process=2)
    run.origin = 2000
    run.window(2, 0, 0, 100).range("Scan", 0, 30).read(1, 64).task(2, 20, 1, thread=2).task(2, 29, 2, thread=3)
    run.range("Join", 30, 100).graph(31, 20).call("cudaFree", 32, 52).call("cudaMalloc", 33, 52.1, thread=2)
    run.os_call("futex", 55, 70).os_call("pread", 55, 69.9, thread=3).kernel("k", 71, 10).migration(72, 5, 64, cause=2)
    return run.call("cudaMemcpyAsync", 72, 90).copy("again", 9, 64, start=81, kinds=(2, 2, 0))


def damage_row(rng, row, other):
    """Spoil one row in place. `other` is another of its table."""
    if "start" not in row:
        numbers = [key for key, value in row.items() if not isinstance(value, str)]
        row[rng.choice(numbers)] = rng.choice([None, 0, 1, 2**32 - 1])
        return
    start, end = row["start"], row.get("end") or row["start"]
    shift = rng.choice([-1, 1]) * rng.choice([1, 4000, MS, 50 * MS, 3000 * MS])
    ids = [key for key in ("streamId", "correlationId", "globalTid", "eventId") if key in row]
    changes = [
        {"start": end, "end": start},
        {"end": start},
        {"end": None},
        {"start": start + shift},
        {"end": end + shift},
        {"start": start + shift, "end": end + shift},
        {"start": other["start"], "end": other.get("end")},
        *({key: other.get(key)} for key in ids),
    ]
    row.update(rng.choice(changes))


def damaged(seed):
    rng = random.Random(seed)
    run = with_everything(seed)
    if seed % 3 == 0:  # the whole capture is one window then
        labels = {run.string(f"Query {query} - Iteration 0") for query in range(3)}
        run.rows[NVTX] = [row for row in run.rows[NVTX] if row.get("textId") not in labels]
    tick = rng.choice([1, 1, 1, MS // 10, 5 * MS])  # a coarse clock makes times tie
    for table in TABLES:
        rows = run.rows.pop(table, [])
        if not rows or rng.random() < 0.08:
            continue
        for row in rows:
            row.update({key: row[key] // tick * tick for key in ("start", "end") if row.get(key)})
        share = rng.choice([0, 0.05, 0.4])
        for row in rows:
            if rng.random() < share:
                damage_row(rng, row, rng.choice(rows))
        run.rows[table] = [row for row in rows + rng.choices(rows, k=2) if rng.random() > share / 4]
        rng.shuffle(run.rows[table])
    return run


def check_times(report):
    """Ask about a report's path and gains. Only `whatif` may refuse, and only for want of an iteration."""
    findings = product.frame("diagnose", report, by="query,cause")
    assert all(time >= 0 for time in findings["critical_ns"].drop_nulls())
    if findings["critical_ns"].sum():
        assert findings["critical_pct"].sum() == pytest.approx(100, abs=0.01)
    assert all(duration > 0 for duration in product.frame("timeline", report, path=True)["duration_ns"])
    try:
        gains = product.frame("whatif", report, by="query", cause="*", faster=[1, 3, 0.5])
    except product.CprError as error:
        assert "no selected iteration finished" in str(error)
        return
    for speedup, before, after_ns in gains.select("speedup", "before_ns", "after_ns").rows():
        assert before >= 0
        assert after_ns is None or after_ns >= 0
        assert after_ns in (None, before) or speedup != 1
    assert product.main(["whatif", str(report), "--faster", "2"]) == 0


ODD_RUNS = {
    "no events": lambda: one_iteration(100),
    "a window of no length": lambda: InMs().window(1, 0, 5, 5).range("Scan", 5, 5).kernel("k", 5, 0),
    "one beside a sound one": lambda: simple().window(2, 0, 200, 200).window(3, 0, 300, 250),
    "work of no length": lambda: one_iteration(9).kernel("k", 1, 0).kernel("k", 1, 0).sync(1, 1).sync(1, 1),
    "a kernel before its launch": lambda: simple().kernel("early", 90, 20, start=10),
    "a kernel that ends before it starts": lambda: simple().kernel("backwards", 85, -20),
    "a call that ends before it starts": lambda: simple().call("cudaFree", 95, 85).sync(99, 10, stream=7),
    "a stream out of order": lambda: simple().kernel("a", 81, 5, start=92).kernel("b", 82, 5, start=85),
    "streams that wait for each other": lambda: (
        simple().record_event(40, 1, 7).record_event(40, 2, 8).stream_waits(40, 1, 8).stream_waits(40, 2, 7)
    ),
    "an event that was never recorded": lambda: simple().stream_waits(20, 1, 7).event_sync(85, 90, 2),
}


@pytest.mark.parametrize("kind", ODD_RUNS)
def test_an_odd_run(saved, kind):
    check_times(saved(ODD_RUNS[kind]()))


@pytest.mark.parametrize("seed", range(4))
def test_random_damage(saved, seed):
    check_times(saved(damaged(seed)))


def main(seeds=200):
    broken = 0
    for seed in range(int(seeds)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    check_times(damaged(seed).save(Path(folder) / "r.sqlite"))
            except Exception:  # noqa: BLE001 - the aim is to list them all
                broken += 1
                print(f"Seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    return f"{broken} of {seeds} broke" if broken else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
