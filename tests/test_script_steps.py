"""The steps with which `diagnose --detail` ends: they fit what was recorded, run as pasted, and hold no secret."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from sample_scripts import Script, etl
from shell import words_of
from stored import cached_text

IO_TASKS = "CUDF_POLARS__EXECUTOR__MAX_CONCURRENT_IO_TASKS"
POOL_THREADS = "CUDF_POLARS__EXECUTOR__NUM_PY_EXECUTORS"


def reading(at_once, *command, **variables):
    """A script whose collects are two rounds of a file's splits, so many at once."""
    script = Script(*command, **variables)
    for _ in range(2):
        script.range("ConvertIR", 0, 1).range("ExecuteIR", 1, 101)
        for split in range(2 * at_once):
            turn, place = divmod(split, at_once)
            for label in (f"ParquetScanTask: /data/a.parquet [{split + 1}/{2 * at_once}]", "Scan"):
                script.range(label, 1 + 50 * turn, 51 + 50 * turn, thread=2 + place)
            script.read(1 + 50 * turn, 1000, took=0.001, thread=2 + place)
        script.origin += 110
    return script


def details(cpr, report):
    return cpr.text("diagnose", report, "--detail")


def recordings(text):
    """What bash makes of the line that records: for each run of nsys, its limit on reads and then its arguments."""
    stand_in = Path("bin/nsys")
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.write_text(f'#!/bin/sh\nprintf "%s\\0" "${IO_TASKS}" "$@"; echo')
    stand_in.chmod(0o755)
    lines = ["PATH=$PWD/bin:$PATH", *re.findall(r"(?m)^ +(export .*|for n in .*)$", text)]
    done = subprocess.run(["bash", "-c", "\n".join(lines)], capture_output=True, text=True, check=True)
    return [line.split("\0")[:-1] for line in done.stdout.splitlines()]


def judging(text):
    (command,) = re.findall(r"(?m)^  (cpr sweep .*)$", text)
    return words_of(command)


@pytest.mark.parametrize(("variables", "at_once", "before"), [({IO_TASKS: 4}, 4, "4"), ({}, 2, "")])
def test_the_steps_for_a_setting_record_the_script_in_turns_and_judge_it(cpr, tmp_path, variables, at_once, before):
    """The setting has been pasted into that shell, and must not reach the runs before the change."""
    command = ["python", "my etl.py", "--day", "s3://b/$(date)"]
    text = details(cpr, reading(at_once, *command, **variables))
    runs = recordings(text)
    assert [words[-4:] for words in runs] == [command] * 4
    limits = [limit for limit, *_ in runs]
    assert limits[::2] == [before] * 2
    assert [json.loads(limit)["local"] for limit in limits[1::2]] == [2 * at_once] * 2
    for limit, *words in runs:  # stand in for nsys, with a setting that helps
        name = words[words.index("-o") + 1]
        etl(parts=40 if limit == before else 20).save(tmp_path / f"{name}.nsys-rep")
    assert cpr.rows("runs verdict", *judging(text)) == [(2, "faster"), (2, "~")]


def test_with_no_setting_to_try_the_steps_judge_an_edit(cpr, tmp_path):
    text = details(cpr, etl())
    assert "  cp etl.py cpr-before-etl.py" in text
    assert [words[-1] for words in recordings(text)] == ["cpr-before-etl.py", "etl.py"] * 2
    for _, *words in recordings(text):
        name = words[words.index("-o") + 1]
        etl(parts=40 if "before" in name else 20).save(tmp_path / f"{name}.nsys-rep")
    assert cpr.rows("label runs verdict", *judging(text)) == [("after", 2, "faster"), ("before", 2, "~")]


def test_a_script_that_is_run_by_its_path_keeps_that_path(cpr):
    assert [words[-1] for words in recordings(details(cpr, etl("./etl.py")))] == ["./cpr-before-etl.py", "./etl.py"] * 2


@pytest.mark.parametrize("command", [["python", "-m", "pkg.etl"], ["bash", "-c", "python etl.py"]])
def test_with_no_one_file_to_copy_the_runs_before_the_edit_come_first(cpr, command):
    text = details(cpr, etl(*command))
    assert "  cp " not in text
    runs = recordings(text)
    assert [words[-3:] for words in runs] == [command] * 4
    assert [words[-4] for words in runs] == ["cpr-before-1", "cpr-before-2", "cpr-after-1", "cpr-after-2"]


def test_a_scripts_own_flag_m_names_no_module(cpr):
    assert recordings(details(cpr, etl("python", "etl.py", "-m", "secret")))[0][-2:] == ["-m", "..."]


@pytest.mark.parametrize("variables", [{}, {POOL_THREADS: 32}], ids=["unset", "set, and ignored"])
def test_more_threads_are_advised_as_python_since_the_engine_ignores_their_variable(cpr, saved, variables):
    report = saved(reading(8, **{IO_TASKS: 16}, **variables))
    row = cpr.json("diagnose", report)[0]
    assert (row["setting"], row["proposed"], row["env"]) == ("num_py_executors", "16", None)
    text = details(cpr, report)
    assert 'executor_options={"num_py_executors": 16}' in text
    assert "  cp etl.py cpr-before-etl.py" in text


def test_the_runner_gets_the_runners_steps(cpr):
    text = details(cpr, reading(8, "python", "-m", "cudf_polars.streaming.benchmarks.pdsh", **{IO_TASKS: 16}))
    assert f"export {POOL_THREADS}=16" in text
    assert judging(text) == ["sweep", "trial.jsonl"]
    assert "nsys profile" not in text


def test_no_secret_of_the_command_or_the_environment_is_shown_or_cached(cpr, saved, tmp_path):
    command = ["env", "DB_PASSWORD=secret-1", "python", "etl.py", "--token", "secret-2", "--api-key=secret-3"]
    command.append("https://me:secret-4@lake/x?sig=secret-5")
    variables = {"AWS_SECRET_ACCESS_KEY": "secret-6", "KVIKIO_TOKEN": "secret-7", "OMP_NUM_THREADS": 3}
    report = saved(reading(2, *command, **variables))

    outcome = cpr("diagnose", report, "--detail")
    assert " OMP_NUM_THREADS=3 nsys profile" in outcome.out
    assert recordings(outcome.out)[0][-8:] == [
        *["env", "DB_PASSWORD=...", "python", "etl.py"],
        *["--token", "...", "--api-key=...", "https://lake/x"],
    ]
    assert "Put them back in place of each `...`" in outcome.out
    page = cpr.text("html", report, "-o", "-")
    assert "etl.py" not in page  # a page is for others
    shown = [outcome.out, outcome.err, page, cpr.text("diagnose", report, "--format", "envelope")]
    assert re.findall(r"secret-\d", "".join(shown)) == []
    cached = cached_text(tmp_path / "report.parquet")
    assert "OMP_NUM_THREADS" in cached
    assert "secret-" not in cached
    assert "etl.py" not in cached
