"""The one screen of `diagnose`: its size, its order, and the lines to paste."""

import re
import subprocess

import pytest
from builder import MS
from predictions import one_iteration
from sample_engine import VARIABLES, scanning

FIXTURES = ["demo", "demo-slower", "host", "rules", "runner/base", "runner/script", "runner/reads-shared"]


def actions(text):
    """The gain and the code of each action on a screen."""
    return re.findall(r"(?m)^\d +((?:up to )?\d+%|unknown) .*?(?:  ([a-z-]+))?$", text)


@pytest.mark.parametrize("name", FIXTURES)
def test_it_fits_on_one_screen_and_follows_the_rows(cpr, fixture, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    report = fixture(f"{name}.sqlite")
    _, out, err = cpr("diagnose", report)
    assert sum(-(-max(len(line), 1) // 80) for line in out.splitlines()) <= 24
    assert len((out + err).split()) <= 220
    shown = actions(out)
    assert 1 <= len(shown) <= 3
    for (gain, code), row in zip(shown, cpr.json("diagnose", report, "--by", "cause"), strict=False):
        assert code == (row["action"] or "")
        assert gain.removeprefix("up to ") == ("unknown" if row["gain_pct"] is None else f"{row['gain_pct']:.0f}%")
        assert gain.startswith("up to") == bool(row["setting"])


def test_actions_are_ranked_by_their_gain_and_not_by_their_share(cpr):
    run = one_iteration(100).kernel("a", 0, 30).kernel("b", 1, 30, start=30).sync(2, 60).range("Scan", 60, 100)
    rows = cpr.rows("cause critical_ns gain_ns", "diagnose", run)
    assert rows[:2] == [("scan", 40 * MS, 20 * MS), ("kernel", 60 * MS, pytest.approx(15 * MS))]


def test_a_gain_stands_only_on_its_causes_first_row(cpr):
    rows = cpr.rows("operator action gain_ns", "diagnose", one_iteration(100).range("A", 0, 30).range("B", 30, 100))
    assert rows == [("B", "speed-up", 50 * MS), ("A", None, None)]


def test_where_nothing_is_worth_2_percent_there_is_no_action(cpr):
    run = one_iteration(100)
    for number in range(50):
        run.kernel(f"k{number}", number / 100, 2, start=2 * number)
    text = cpr.text("diagnose", run.sync(1, 100))
    assert actions(text) == []
    assert "2%" in text


def test_a_pasted_setting_reaches_the_next_program(cpr):
    variable = VARIABLES["max_concurrent_io_tasks"]
    (line,) = [line for line in cpr.text("diagnose", scanning(2)).splitlines() if variable in line]
    done = subprocess.run(["bash", "-c", f"{line}\nprintenv {variable}"], capture_output=True, text=True, check=True)
    assert done.stdout == '{"local":4,"remote":8}\n'


def test_lost_gpu_work_leaves_every_gain_unknown(cpr):
    run = one_iteration(100).range("Join", 0, 100).call("cudaLaunchKernel", 1, 2)
    assert set(cpr.rows("gain_ns gain_pct", "diagnose", run)) == {(None, None)}
    assert "gpu-unknown" in cpr.codes
