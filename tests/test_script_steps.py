"""The steps with which `diagnose` ends: they fit what was recorded, run as pasted, and hold no secret."""

import re
import subprocess

import pytest
from sample_scripts import Script, etl
from shell import words_of
from stored import cached_text

IO_TASKS = "CUDF_POLARS__EXECUTOR__MAX_CONCURRENT_IO_TASKS"
POOL_THREADS = "CUDF_POLARS__EXECUTOR__NUM_PY_EXECUTORS"


def reading(at_once, *command, tables=1, **variables):
    """A script whose collects are two rounds of scans, so many at once. They share some tables."""
    script = Script(*command, **variables)
    for _ in range(2):
        script.range("ConvertIR", 0, 1).range("ExecuteIR", 1, 101)
        for start in (1, 51):
            for number in range(at_once):
                label = f"ParquetScanTask: /data/{'abcdefgh'[number % tables]}x.parquet [1/2]"
                script.range(label, start, start + 50, thread=2 + number).range(
                    "Scan", start, start + 50, thread=2 + number
                )
        script.origin += 110
    return script


def recordings(text):
    """What bash makes of the lines that record: for each run of nsys, its limit on reads and then its arguments."""
    stand_in = f'nsys() {{ printf "%s\\0" "${IO_TASKS}" "$@"; echo; }}'
    loops = re.findall(r"(?m)^  (for n in .*)$", text)
    done = subprocess.run(["bash", "-c", "\n".join([stand_in, *loops])], capture_output=True, text=True, check=True)
    return [line.split("\0")[:-1] for line in done.stdout.splitlines()]


def judging(text):
    (command,) = re.findall(r"(?m)^  (cpr sweep .*)$", text)
    return words_of(command)


def test_the_steps_for_a_setting_record_the_script_twice_each_way_and_judge_it(cpr, tmp_path):
    command = ["python", "my etl.py", "--day", "s3://b/$(date)"]
    text = cpr.text("diagnose", reading(4, *command, **{IO_TASKS: 4}))
    assert "Try max_concurrent_io_tasks = 8 (now: 4)" in text
    assert "trial.jsonl" not in text

    runs = recordings(text)
    assert [words[-4:] for words in runs] == [command] * 4
    assert [words[0] for words in runs] == ["4", "4", *['{"local":8,"remote":4}'] * 2]
    for limit, *words in runs:  # stand in for nsys, with a setting that helps
        name = words[words.index("-o") + 1]
        etl(parts=40 if limit == "4" else 20, **{IO_TASKS: limit}).save(tmp_path / f"{name}.nsys-rep")
    assert cpr.rows("runs verdict", *judging(text)) == [(2, "faster"), (2, "~")]


def test_with_no_setting_to_try_the_steps_judge_an_edit(cpr, tmp_path):
    text = cpr.text("diagnose", etl())
    assert "Make the edit, and record it twice more" in text
    for _, *words in recordings(text):
        name = words[words.index("-o") + 1]
        etl(parts=40 if "before" in name else 20).save(tmp_path / f"{name}.nsys-rep")
    assert cpr.rows("label runs verdict", *judging(text)) == [("after", 2, "faster"), ("before", 2, "~")]


@pytest.mark.parametrize("variables", [{}, {POOL_THREADS: 32}], ids=["unset", "set, and ignored"])
def test_more_threads_are_advised_as_python_since_the_engine_ignores_their_variable(cpr, saved, variables):
    report = saved(reading(8, tables=8, **variables))
    row = cpr.json("diagnose", report)[0]
    assert (row["setting"], row["current"], row["proposed"], row["env"]) == ("num_py_executors", None, "16", None)
    text = cpr.text("diagnose", report)
    (code,) = re.findall(r"(?m)^ +(from cudf_polars.*)$", text)
    assert 'SPMDEngine(executor_options={"num_py_executors": 16})' in code
    compile(code, "pasted", "exec")
    assert judging(text)[1] == "before=cpr-before-1.nsys-rep"


def test_the_runner_gets_the_runners_steps(cpr):
    text = cpr.text("diagnose", reading(8, "python", "-m", "cudf_polars.streaming.benchmarks.pdsh", tables=8))
    assert f"{POOL_THREADS}=16" in text
    assert judging(text) == ["sweep", "trial.jsonl"]
    assert recordings(text) == []


def test_no_secret_of_the_command_or_the_environment_is_shown_or_cached(cpr, saved, tmp_path):
    command = ["env", "DB_PASSWORD=secret-1", "python", "etl.py", "--token", "secret-2", "--api-key=secret-3"]
    command.append("https://me:secret-4@lake/x?sig=secret-5")
    variables = {"AWS_SECRET_ACCESS_KEY": "secret-6", "KVIKIO_TOKEN": "secret-7", "OMP_NUM_THREADS": 3}
    report = saved(reading(2, *command, **variables))

    outcome = cpr("diagnose", report)
    assert "do OMP_NUM_THREADS=3 nsys profile" in outcome.out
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
