"""Several recordings of a script: `compare`, its gate, `trend` and `sweep` judge it whole, and its queries explain."""

import json
import shutil

import pytest
from builder import MS, InMs
from sample_scripts import ORDERS, PARTS, Script, etl
from shell import pasted_variables, words_of
from stored import cached_text

THREADS = "CUDF_POLARS__EXECUTOR__KVIKIO_NTHREADS"


@pytest.fixture
def folder(tmp_path):
    """A function that saves some recordings into a new folder."""

    def with_recordings(name, *scripts):
        (tmp_path / name).mkdir()
        for number, script in enumerate(scripts):
            script.save(tmp_path / name / f"{number}.sqlite")
        return name

    return with_recordings


def verdicts(cpr, *words):
    return cpr.rows("query description verdict", "compare", *words)


# ---- compare and the gate


def test_a_new_collect_at_the_top_shifts_nothing(cpr):
    assert verdicts(cpr, etl(), etl(parts=57, extra=True)) == [
        (1, "orders: GroupBy", "~"),
        (2, "parts: Sort", "slower"),
        (3, "lookup: Distinct", "missing"),
    ]


def test_the_recordings_of_a_script_are_not_its_ranks(cpr, folder):
    base = folder("base", etl(), etl())
    new = folder("new", etl(parts=50), etl(parts=50), etl(parts=90))
    assert "ranks" not in cpr.text("compare", base, new)
    cpr.json("compare", base, new)
    assert "other-processes" not in cpr.codes
    assert "imbalance" not in dict(cpr.rows("cause critical_ns", "diagnose", new))


def test_the_first_runs_numbers_hold_when_explaining_a_change(cpr):
    rows = cpr.rows("query operator change_ns", "compare", etl(), etl(parts=57, extra=True), "--by", "operator")
    assert rows[0] == (2, "Sort", 17 * MS)


def test_the_gate(cpr, saved):
    base = saved(etl())
    assert cpr("compare", base, etl(), "--gate").status == 0
    slower = cpr("compare", base, etl(parts=57), "--gate")
    assert slower.status == 3
    assert "Query 2 [parts: Sort] is 42% slower (40.0 ms -> 57.0 ms)" in slower.out
    assert cpr.gate(etl(extra=True), base) == (4, "fewer-collects")


def raising(exception):
    return etl().printed(f'Traceback (most recent call last):\n  File "etl.py", line 9\n{exception}: SECRET\n')


@pytest.mark.parametrize(
    ("raised", "shown"),
    [("MemoryError", "MemoryError"), ("polars.exceptions.ComputeError", "ComputeError"), ("SECRETError", "Exception")],
)
def test_a_script_that_raises_has_failed_in_its_last_query(cpr, saved, raised, shown):
    new = saved(raising(raised))
    outcome = cpr("compare", etl(), new, "--gate")
    assert outcome.status == 4
    assert f"Query 2 failed in NEW ({shown})" in outcome.out
    assert "SECRET" not in outcome.out + outcome.err + cached_text(new.with_suffix(".parquet"))
    assert cpr.rows("verdict", "sweep", f"a={saved(etl(), 'base')}", f"b={new}") == [("~",), ("failed",)]


def test_a_traceback_that_both_runs_print_is_no_failure(cpr):
    assert cpr("compare", raising("KeyError"), raising("KeyError"), "--gate").status == 0


@pytest.mark.parametrize(
    "output",
    [
        "  + Exception Group Traceback (most recent call last):\n  |   File 'etl.py', line 9\n  | MemoryError: x\n",
        "Traceback (most recent call last):\n  File \x1b[35m'etl.py'\x1b[0m\n\x1b[1;35mMemoryError\x1b[0m: x\n",
        "[0] Traceback (most recent call last):\n[0]   File 'etl.py', line 9\n[0] MemoryError: x\n",
    ],
    ids=["an exception group", "in colour", "with a rank's tag"],
)
def test_the_forms_of_a_traceback(cpr, output):
    outcome = cpr("compare", etl(), etl(parts=20).printed(output), "--gate")
    assert outcome.status == 4
    assert "(MemoryError)" in outcome.out


def test_a_traceback_counts_even_if_its_class_cannot_be_read(cpr):
    assert cpr.gate(etl(), etl().printed("12:00 Traceback (most recent call last):\n12:00 ...")) == (4, "failed")


def test_a_traceback_of_the_base_excuses_only_as_many_of_its_own_class(cpr, folder):
    assert cpr.gate(raising("RetryError"), raising("RetryError")) == (0,)
    assert cpr.gate(raising("RetryError"), raising("rmm.RMMError")) == (4, "failed")
    once = folder("once", etl(), raising("MemoryError"), etl())
    assert cpr.gate(once, folder("always", *(raising("MemoryError") for _ in range(3)))) == (4, "failed")


def killed():
    """Its ninth collect begins at 280 ms, and its last event is 10 ms later."""
    return etl().range("ConvertIR", 0, 1).range("ExecuteIR", 1, None).range("Sort", 5, 10, thread=2)


def test_a_script_that_is_killed_in_a_collect_has_failed(cpr, saved):
    base = saved(etl().collect(PARTS, "Sort", 500), "base")
    new = saved(killed())
    assert cpr.gate(base, new) == (4, "failed")
    assert cpr.rows("verdict", "sweep", f"a={base}", f"b={new}") == [("~",), ("failed",)]


def test_a_collect_that_was_left_open_ends_with_its_own_recording(cpr, folder):
    durations = cpr.rows("duration_ns", "queries", folder("killed", killed(), killed()), "--by", "iteration")
    assert sorted(time // MS for (time,) in durations) == [10] * 2 + [20] * 8 + [40] * 8


def test_a_recording_that_never_collected_counts(cpr, folder):
    assert cpr.gate(etl(), folder("new", etl(), Script(), etl())) == (4, "fewer-collects")


def test_one_slow_recording_of_the_base_hides_no_slow_down(cpr, folder):
    def pausing(pause):
        script = Script().collect(ORDERS, took=200)
        script.origin += pause
        return script.collect(PARTS, took=200)

    base = folder("base", pausing(1000), pausing(0), pausing(0))
    assert cpr.gate(base, folder("new", pausing(200), pausing(200), pausing(200))) == (4, "whole-unclear")
    assert cpr.gate(base, folder("same", pausing(0), pausing(0), pausing(0))) == (0,)


def test_recordings_with_different_settings_in_one_folder_get_a_note(cpr, folder):
    for name, threads, is_noted in (("same", 4, False), ("mixed", 16, True)):
        recordings = folder(name, etl(**{THREADS: 4}), etl(**{THREADS: threads}))
        codes = json.loads(cpr.text("diagnose", recordings, "--format", "envelope"))["note_codes"]
        assert ("mixed-settings" in codes) == is_noted


def test_the_time_between_collects_is_named_and_shown(cpr, saved):
    """Eight collects of 6 ms have seven pauses of 5 ms between them."""
    report = saved(etl(orders=6, parts=6))
    assert "the time between the collects would take 17.5 ms" in cpr.text("whatif", report, "--by", "query")
    (command,) = [row["command"] for row in cpr.json("diagnose", report) if row["cause"] == "script"]
    assert "35.0 ms" in cpr.text(*words_of(command))
    assert "35.0 ms -> 35.0 ms" in cpr.text("compare", report, etl(), "--by", "cause")


def test_the_gate_does_not_pass_a_collect_that_now_falls_back_to_the_cpu(cpr):
    assert cpr.gate(etl(), etl().range("ConvertIR", 0, 1)) == (4, "on-cpu")


@pytest.mark.parametrize(
    ("new", "flags", "expected"),
    [
        (lambda: etl(rounds=12), [], (3, "slower")),
        (lambda: etl().collect("/data/new.parquet", "Join", 60_000), [], (3, "slower")),
        (lambda: etl().collect(PARTS, "Sort", 6), [], (0,)),
        (lambda: etl(rounds=3), [], (4, "fewer-collects")),
        (lambda: etl(rounds=3), ["--ignore-setup"], (0,)),
    ],
    ids=["more rounds", "a new collect", "a small one", "fewer rounds", "fewer rounds that are meant"],
)
def test_every_collect_counts_in_the_gate(cpr, new, flags, expected):
    assert cpr.gate(etl(), new(), *flags) == expected


def test_python_between_the_collects_counts(cpr):
    def with_a_pause(ms):
        script = etl(rounds=2)
        script.origin += ms
        return script.collect(PARTS)

    assert cpr.gate(with_a_pause(0), with_a_pause(30_000)) == (3, "slower")


def test_collects_of_unequal_size_do_not_stop_an_unchanged_script(cpr):
    def week(folder):
        script = Script()
        for day, took in enumerate([200, 200, 200, 200, 200, 80, 80]):
            script.collect(f"/data/sales-{day}.parquet", took=took)
        return script.collect(f"/scratch/{folder}/staged.parquet")

    assert cpr.gate(week("tmpab_cd"), week("tmpxyzqw")) == (0,)


def test_the_real_cudf_polars_with_one_slower_sort(cpr, runner):
    reports = runner("script.sqlite"), runner("script-slower.sqlite")
    rows = cpr.rows("query verdict", "compare", *reports)
    assert rows == [(1, "~"), (2, "~"), (3, "slower")]
    assert cpr.rows("top_operator change_pct", "compare", *reports, "--query", 3) == [
        ("Sort", pytest.approx(48, abs=1))
    ]
    assert cpr("compare", *reports, "--gate").status == 3


def look_alikes(second, *, labelled=False):
    """Three queries with the same table and operator. The second takes `second` ms."""
    script = Script()
    for _ in range(4):
        for label, took in (("a", 30), ("b", second), ("c", 30)):
            with script.annotate(label, thread=1 if labelled else 9):
                script.collect(ORDERS, took=took)
    return script


def test_queries_that_look_alike_cannot_hide_a_slow_down(cpr):
    assert cpr.gate(look_alikes(30), look_alikes(43)) == (3, "slower")
    named = cpr.rows("query verdict", "compare", look_alikes(30, labelled=True), look_alikes(43, labelled=True))
    assert named == [("a", "~"), ("b", "slower"), ("c", "~")]


def test_a_slower_first_collect_is_no_warm_up(cpr):
    def four_alike(first):
        return Script().collect(ORDERS, took=first).collect(ORDERS).collect(ORDERS).collect(ORDERS)

    assert cpr.gate(four_alike(30), four_alike(35)) == (0,)
    assert cpr.gate(four_alike(30), four_alike(90)) == (3, "slower")


def test_a_script_that_runs_each_query_once_is_judged_from_a_folder_of_recordings(cpr, folder):
    base = folder("base", *(etl(rounds=1, parts=parts) for parts in (40, 40.4, 39.6)))
    same = folder("same", *(etl(rounds=1, parts=parts) for parts in (40.2, 40, 39.9)))
    slower = folder("slower", *(etl(rounds=1, parts=parts) for parts in (57, 57.4, 56.6)))
    assert cpr.rows("query base_n new_n verdict", "compare", base, slower) == [(1, 3, 3, "~"), (2, 3, 3, "slower")]
    assert [cpr("compare", base, new, "--gate").status for new in (same, slower)] == [0, 3]


def test_each_recording_in_a_folder_has_its_own_warm_up(cpr, folder):
    both = folder("both", *(Script().collect(PARTS, took=500).collect(PARTS, took=took) for took in (20, 30)))
    assert cpr.rows("iterations min_ns max_ns", "queries", both) == [(4, 20 * MS, 30 * MS)]


def test_time_all_compares_whole_scripts(cpr):
    rows = cpr.rows("query base_ns new_ns", "compare", etl(rounds=1), etl(rounds=1, parts=57), "--time", "all")
    assert rows == [(None, 64 * MS, 81 * MS)]  # from the first operator to the last


def test_start_up_does_not_hide_a_change_in_a_capture_with_no_iterations(cpr):
    def capture(starting, working):
        run = InMs().add("ANALYSIS_DETAILS", startTime=10**9, duration=5000 * MS)
        return run.call("cudaFree", 10, 10 + starting).kernel("k", 4000, working)

    rows = cpr.rows("base_ns new_ns", "compare", capture(3000, 124), capture(3500, 40))
    assert rows == [(124 * MS, 40 * MS)]
    assert "no-windows" in cpr.codes


def test_iterations_that_cover_little_of_a_run_are_said_before_the_verdict(cpr):
    def training(step, pause):
        run = InMs()
        for iteration in range(4):
            run.window(1, iteration, iteration * (step + pause), iteration * (step + pause) + step)
        return run

    first_line, *_ = cpr.text("compare", training(10, 120), training(18, 4), "--format", "markdown").splitlines()
    assert "360 ms (90%) of BASE, and 12.0 ms (14%) of NEW" in first_line


# ---- Set-ups, from the recorded variables


def test_only_settings_are_read_from_the_environment(cpr):
    def variables(value):
        tuning = {THREADS: value, "RAPIDSMPF_NEW_KNOB": f"{value}GiB", "OMP_NUM_THREADS": value}
        return tuning | {"PORT": value, "KVIKIO_TOKEN": f"secret{value}", "AWS_SECRET_ACCESS_KEY": f"secret{value}"}

    rows = cpr.rows("name base new", "compare", etl(**variables(4)), etl(**variables(16)), "--by", "setup")
    assert set(rows) == {
        ("kvikio_nthreads", 4, 16),
        ("RAPIDSMPF_NEW_KNOB", "4GiB", "16GiB"),
        ("OMP_NUM_THREADS", 4, 16),
    }
    assert "unseen-options" in cpr.codes


def test_sweep_ranks_reports_by_their_variables(cpr, saved):
    scripts = [etl(), etl(parts=25, **{THREADS: 16}), etl(parts=40.4), etl(parts=25.2, **{THREADS: 16})]
    reports = [saved(script, number) for number, script in enumerate(scripts)]
    assert cpr.rows("kvikio_nthreads runs total_ns verdict env", "sweep", *reports) == [
        (16, 2, pytest.approx(215.4 * MS, rel=1e-4), "faster", f"{THREADS}=16"),
        ("default", 2, pytest.approx(275.8 * MS, rel=1e-4), "~", None),
    ]
    assert pasted_variables(cpr.text("sweep", *reports)) == {THREADS: "16"}
    assert "unseen-options" in cpr.codes


# ---- LABEL=RUN


def test_labels_tell_an_edit_from_the_script_before_it(cpr, saved):
    for name, parts in {"a1": 40, "a2": 40.4, "b1": 25, "b2": 25.2}.items():
        saved(etl(parts=parts, rounds=1), name)
    assert "label them: `before=a.nsys-rep after=b.nsys-rep`" in cpr.text("sweep", "a1.sqlite", "b1.sqlite")

    one_by_one = ["before=a1.sqlite", "before=a2.sqlite", "after=b1.sqlite", "after=b2.sqlite"]
    for inputs in (one_by_one, ["before=a*.sqlite", "after=b*.sqlite"]):
        assert cpr.rows("label runs verdict", "sweep", *inputs) == [("after", 2, "faster"), ("before", 2, "~")]
    rows = cpr.rows("label verdict", "sweep", *one_by_one, "--base", "after")
    assert rows == [("after", "~"), ("before", "slower")]
    assert cpr.rows("label verdict", "sweep", *reversed(one_by_one)) == rows  # the first label is the base
    assert "has two labels" in cpr.refuses("sweep", "x=a1.sqlite", "y=a1.sqlite", status=2)

    shutil.copyfile("b1.sqlite", "n=8.sqlite")  # a file's own name is no label
    assert "label" not in cpr.json("sweep", "a1.sqlite", "n=8.sqlite")[0]


def test_sweep_weighs_a_query_by_how_often_it_ran(cpr, saved):
    def lookup_and_loop(lookup, step):
        script = Script().collect(PARTS, took=lookup)
        for _ in range(50):
            script.collect(ORDERS, "GroupBy", step)
        return script

    inputs = [f"before={saved(lookup_and_loop(400, 100), 'a')}", f"after={saved(lookup_and_loop(200, 150), 'b')}"]
    rows = cpr.rows("label total_ns verdict", "sweep", *inputs)
    assert rows == [("before", 5650 * MS, "~"), ("after", 7950 * MS, "slower")]


def test_sweep_judges_an_edit_that_replaces_five_collects_by_one(cpr, saved):
    five = Script()
    for _ in range(5):
        five.collect(ORDERS, "GroupBy", 96)
    inputs = [f"before={saved(five, 'a')}", f"after={saved(Script().collect(ORDERS, 'Join', 250), 'b')}"]
    assert cpr.rows("label change_pct verdict", "sweep", *inputs)[0] == ("after", pytest.approx(-50), "faster")
    (command,) = [line for line in cpr.text("sweep", *inputs).splitlines() if line.startswith("  cpr compare")]
    assert "500 ms -> 250 ms (-50.0%)" in cpr.text(*words_of(command))


def test_the_pauses_between_recordings_are_in_no_time(cpr, folder):
    base, new = (folder(name, etl(rounds=1), etl(rounds=1)) for name in ("base", "new"))
    assert cpr.rows("base_ns new_ns base_n", "compare", base, new, "--time", "all") == [(64 * MS, 64 * MS, 2)]


# ---- trend


def test_trend_follows_a_query_through_an_edit_that_renumbers_it(cpr, saved):
    nights = [etl(rounds=2) for _ in range(3)] + [etl(rounds=2, parts=50, extra=True) for _ in range(3)]
    reports = [saved(script, f"night{number}") for number, script in enumerate(nights)]
    rows = cpr.rows("query run before_ns after_ns verdict top_operator", "trend", *reports)
    assert rows == [
        (None, "night3.sqlite", 135 * MS, 185 * MS, "slower", None),  # the whole script
        (2, "night3.sqlite", 40 * MS, 50 * MS, "slower", "Sort"),
    ]
    assert "parts: Sort" in cpr.text("trend", *reports)
