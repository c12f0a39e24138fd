"""`whatif` as a command: choosing the work, grouping, its sentences, and what it refuses."""

import json

import pytest
from builder import MS, InMs
from predictions import after, one_iteration
from shell import words_of

import cpr as product


def suite():
    """Two queries on one thread, so that each saving is the work's own time. A cold iteration takes twice as long.

    Query 1 takes 100 ms: 20 reading, and then a Join with 10 on the host and kernels of 40 and 30.
    Query 2 takes 60 ms: a Sort with 10 allocating and a kernel of 40, and then a gap of 10.
    """
    run = InMs()
    for iteration, x in enumerate([2, 1, 1]):
        run.window(1, iteration, 0, 100 * x).range("Scan", 0, 20 * x).range("Join", 20 * x, 100 * x)
        run.kernel("build", 30 * x, 40 * x).kernel("probe", 31 * x, 30 * x, start=70 * x).sync(32 * x, 100 * x)
        run.origin += 100 * x
        run.window(2, iteration, 0, 60 * x).range("Sort", 0, 50 * x).call("cudaMallocAsync", 0, 10 * x)
        run.kernel("radix", 10 * x, 40 * x).sync(11 * x, 50 * x)
        run.origin += 60 * x
    return run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return suite().save(tmp_path_factory.mktemp("whatif") / "r.sqlite")


def savings(cpr, keys, *words):
    """Some keys of each row, and then its saving in ms."""
    return [(*names, round(saved / MS, 2)) for *names, saved in cpr.rows(f"{keys} saved_ns", "whatif", *words)]


# ---- Choosing the work


def test_every_key(cpr, report):
    assert cpr.json("whatif", report, "--operator", "Join", "--cause", "kernel", "--faster", 2) == [
        {
            "speedup": 2.0,
            "before_ns": 160 * MS,
            "after_ns": 125 * MS,
            "saved_ns": 35 * MS,
            "saved_pct": pytest.approx(100 * 35 / 160),
            "replay_error_pct": 0,
        }
    ]
    assert cpr.notes == ""


@pytest.mark.parametrize(
    ("flags", "saved"),
    [
        ("--cause scan,Alloc", 15),
        ("--cause k*", 55),
        ("--operator Join", 40),
        ("--operator s*", 35),
        ("--operator Join,Sort --cause host", 5),
        ("--kernel build,radix", 40),
        ("--kernel * --operator Sort", 20),
        ("--kernel build --operator Sort", 0),
        ("--cause kernel --query 2", 20),
        ("--cause kernel --iteration 0", 110),
    ],
)
def test_flags_choose_the_work(cpr, report, flags, saved):
    assert savings(cpr, "speedup", report, *flags.split(), "--faster", 2) == [(2, saved)]


def test_work_that_the_iterations_lack_is_said(cpr, report):
    assert "have none of that work" in "".join(cpr("whatif", report, "--cause", "spill", "--faster", 2)[1:])
    assert "have none of that work" not in "".join(cpr("whatif", report, "--cause", "alloc", "--faster", 2)[1:])


def test_a_slow_down_ranks_the_greatest_loss_first(cpr, report):
    rows = savings(cpr, "operator", report, "--by", "operator", "--faster", 0.5)
    assert rows == [("Join", -80), ("Sort", -50), ("Scan", -20)]


def test_speeds_are_taken_as_people_type_them(cpr, report):
    rows = savings(cpr, "speedup", report, "--cause", "scan", "--faster", "4x,", "0.5,1,x4")
    assert rows == [(4, 15), (0.5, -20), (1, 0)]


# ---- Grouping


def test_with_no_flags_each_cause_is_twice_and_ten_times_as_fast_and_the_best_is_first(cpr, report):
    rows = savings(cpr, "cause speedup", report)
    assert rows[:4] == [("kernel", 2, 55), ("kernel", 10, 99), ("scan", 2, 10), ("scan", 10, 18)]
    assert {cause: saved for cause, speedup, saved in rows[4:] if speedup == 2} == {
        "host": 5,
        "alloc": 5,
        "untraced": 5,
        "launch": 0,
    }
    lead, _blank, header, first_row, *_ = cpr.text("whatif", report).splitlines()
    assert lead == "With kernels twice as fast, one pass would take 105 ms instead of 160 ms: 34% less."
    assert header.split()[:4] == ["Cause", "Faster", "After", "Saved"]
    assert " ".join(first_row.split()) == "kernel 2x 105 ms 34.4% Kernels (52%)"


def test_each_operator_is_sped_up_by_itself(cpr, report):
    rows = savings(cpr, "operator", report, "--by", "operator", "--faster", 2)
    assert rows == [("Join", 40), ("Sort", 25), ("Scan", 10)]
    rows = savings(cpr, "operator", report, "--by", "operator", "--cause", "kernel", "--faster", 2)
    assert rows == [("Join", 35), ("Sort", 20)]
    rows = savings(cpr, "cause operator", report, "--by", "cause,operator", "--faster", 2, "--limit", 3)
    assert rows == [("kernel", "Join", 35), ("kernel", "Sort", 20), ("scan", "Scan", 10)]


def test_by_query_gives_each_querys_own_time(cpr, report):
    rows = savings(cpr, "query before_ns", report, "--by", "query", "--operator", "Join", "--faster", 2)
    assert rows == [(1, 100 * MS, 40), (2, 60 * MS, 0)]
    rows = savings(cpr, "query cause", report, "--by", "query", "--faster", 2)
    assert [row for row in rows if row[2] > 5] == [(1, "kernel", 35), (2, "kernel", 20), (1, "scan", 10)]


def test_sort_and_limit(cpr, report):
    flags = ["--by", "operator", "--faster", 2, "--sort", "operator", "--limit", 2]
    assert savings(cpr, "operator", report, *flags) == [("Join", 40), ("Scan", 10)]


def test_a_frame_has_the_same_rows(cpr, report):
    frame = product.frame("whatif", report, operator=["Join", "Sort"], cause="kernel", faster=[2, 0.5], by="query")
    flags = ["--operator", "Join,Sort", "--cause", "kernel", "--faster", "2,0.5", "--by", "query"]
    assert frame.to_dicts() == cpr.json("whatif", report, *flags)
    assert frame["after_ns"].to_list() == pytest.approx([65 * MS, 170 * MS, 40 * MS, 100 * MS])


# ---- In words


def test_one_question_gets_a_sentence_what_limits_the_run_then_and_what_is_assumed(cpr, report):
    text = cpr.text("whatif", report, "--query", 1, "--operator", "Join", "--cause", "kernel", "--faster", "10,0.5")
    assert text.splitlines() == [
        "With kernels in Join 10 times as fast, one pass would take 37.0 ms instead of 100 ms: 63% less.",
        "Longest on the critical path then: Reading data (54%).",
        "With kernels in Join half as fast, one pass would take 170 ms instead of 100 ms: 70% more.",
        "Longest on the critical path then: Kernels (82%).",
        "This is a prediction: nothing else changes, and hand-offs between threads are inferred.",
    ]


def test_work_that_gains_nothing_says_so(cpr, report):
    assert "one pass would still take about 160 ms." in cpr.text("whatif", report, "--cause", "spill", "--faster", 2)


def test_the_sentence_is_about_the_row_that_limit_and_sort_keep(cpr, report):
    words = ["whatif", report, "--cause", "kernel", "--sort", "saved_ns", "--limit", 1]
    assert cpr.rows("speedup", *words) == [(10,)]
    assert cpr.text(*words).startswith("With kernels 10 times as fast")


def test_markdown_and_the_envelope_carry_the_answer(cpr, report):
    words = ["whatif", report, "--cause", "kernel", "--faster", 2, "--format"]
    assert "would take 105 ms instead of 160 ms" in cpr.text(*words, "markdown")
    (row,) = json.loads(cpr.text(*words, "envelope"))["data"]["rows"]
    assert (row["key"], row["after_ns"]) == ("speedup=2.0", 105 * MS)


def test_diagnose_gives_the_line_that_predicts_each_of_its_gains(cpr, report):
    commands = [line for line in cpr.text("diagnose", report, "--detail").splitlines() if "cpr whatif" in line]
    gains = [gain for (gain,) in cpr.rows("gain_ns", "diagnose", report, "--by", "cause") if gain is not None]
    assert [cpr.json(*words_of(command))[0]["saved_ns"] for command in commands[:2]] == gains[:2]


def test_a_cause_can_be_named_by_its_title(cpr, report):
    assert cpr.json("whatif", report, "--cause", "Kernels") == cpr.json("whatif", report, "--cause", "kernel")


def test_the_table_folds_away_rows_that_save_next_to_nothing(cpr, report):
    assert "launch" not in cpr.text("whatif", report)
    assert "launch" in cpr.text("whatif", report, "--format", "markdown")


def test_a_poor_replay_is_said_before_the_answer_and_savings_are_against_it(cpr, saved):
    """The GPU let `next` go before `other`, which was ready earlier. The replay serves them in turn, and takes 130."""
    run = one_iteration(100).kernel("first", 0, 40).kernel("next", 1, 20, start=40).sync(2, 60).range("Join", 60, 100)
    report = saved(run.kernel("other", 10, 30, start=60, stream=8, thread=2).sync(11, 90, thread=2))
    rows = cpr.rows("before_ns saved_ns replay_error_pct", "whatif", report, "--cause", "kernel", "--faster", 1)
    assert rows == [(100 * MS, 0, pytest.approx(30))]
    assert cpr.notes.startswith("note: With nothing changed, the replay is +30% off the recording")


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--cause kernles", 2, "--cause does not know 'kernles'; choose from spill, alloc"),
        ("--cause scan,imbalance", 2, "--cause does not know 'imbalance'"),
        ("--cause startup", 2, "--cause does not know 'startup'"),
        ("--operator Jion", 1, "has no operator 'Jion'; choose --operator from Join, Scan, Sort"),
        ("--kernel nope", 1, "has no kernel 'nope'; `cpr kernels` lists them"),
        ("--kernel build --cause host", 2, "no kernel has the cause host"),
        ("--faster 0", 2, "nothing runs 0 times as fast"),
        ("--faster=-2", 2, "write it like 2, 2x or 0.5"),
        ("--faster nan", 2, "write it like 2, 2x or 0.5"),
        ("--faster 50%", 2, "write it like 2, 2x or 0.5"),
        ("--by kernel", 2, "cause, operator, query"),
        ("--query 3", 1, "query 3"),
    ],
)
def test_refusals(cpr, report, flags, status, said):
    assert said in cpr.refuses("whatif", report, *flags.split(), status=status)


# ---- What a pass is


def test_start_up_is_no_part_of_the_time(cpr, saved):
    run = InMs().add("ANALYSIS_DETAILS", startTime=10**9, duration=2000 * MS)
    run.range("step", 500, 900).call("cudaMalloc", 500, 800).kernel("k", 800, 60).sync(801, 860)
    rows = cpr.rows("before_ns after_ns", "whatif", saved(run), "--cause", "kernel", "--faster", 2)
    assert rows == [pytest.approx((100 * MS, 70 * MS))]


def test_a_failed_iteration_is_not_replayed(cpr):
    run = InMs().window(1, 0, 0, 50).window(1, 1, 100, 200).window(1, 2, 200, 210).range("Scan", 100, 200)
    run.printed("query=1 iteration=2 failed!\n")
    assert after(cpr, run, "--cause", "scan") == 50


def test_runs_of_very_many_kernels_are_merged_and_still_exact(cpr, saved, monkeypatch):
    """25,000 kernels of 4 us are launched 1 us apart, but with a pause from 5 ms to 19. Then a Sort takes 20 ms."""
    monkeypatch.setattr(product, "LARGE_RUN", 0)
    run = one_iteration(120).range("Join", 0, 100).range("Sort", 100, 120)
    for number in range(25_000):
        launch = number / 1000 + (14 if number >= 5000 else 0)
        run.kernel("odd" if number % 2 else "even", launch, 0.004, start=number * 0.004)
    report = saved(run.sync(39, 100, stream=7))
    assert after(cpr, report, "--cause", "kernel", faster=0.5) == 220
    assert after(cpr, report, "--cause", "kernel") == 19 + 40 + 20  # the GPU runs dry in the pause
    assert after(cpr, report, "--kernel", "odd") == 19 + 60 + 20
    assert after(cpr, report, "--cause", "kernel", faster=10) == 39 + 20  # the launches cannot keep up


def test_merging_short_kernels_leaves_a_long_one_beside_them_as_it_is(cpr, monkeypatch):
    def predicted():
        run = one_iteration(100, sms=100).kernel("long", 0, 100, blocks=10, stream=8)
        for number in range(15_000):
            run.kernel("short", number / 10_000, 0.004, start=number * 0.004, blocks=10)
        return after(cpr, run.call("cudaDeviceSynchronize", 2, 100), "--kernel", "long")

    exact = predicted()
    monkeypatch.setattr(product, "LARGE_RUN", 0)
    assert predicted() == exact == 60
