"""The command that profiles an operator's costliest kernel."""

import shlex

import pytest
from builder import Run
from formats import check_formats
from shell import as_the_shell_reads_it
from stored import cached_text


def profiled(run, *command, folder="/srv/my runs"):
    names = ["COMMAND", *(f"ARGUMENT_{n}" for n in range(len(command) - 1))]
    settings = [*zip(names, command, strict=True), ("WORKING_DIR", folder), ("ENVIRONMENT_VARIABLE", "KEY=SECRET")]
    for name, value in reversed(settings):
        run.add("META_DATA_CAPTURE", name=f"PROCESS_0:{name}", value=value)
    return run


def joins(label="Join", **options):
    """`probe` costs most, though `build` has the longest launch. Two launches pass ncu's filters before its longest."""
    run = Run().range(label, 10, 50, **options).range("Select", 20, 30, **options).range(label, 60, 90, **options)
    for name, launch, took in [
        ("probe", 5, 99),
        ("probe", 12, 10),
        ("probe", 25, 1),
        ("build", 40, 35),
        ("probe", 70, 30),
    ]:
        run.kernel(name, launch, took)
    return run


def test_the_command(cpr, tmp_path):
    words = ["ncu", "command", profiled(joins(), "python", "run.py").save(tmp_path / "r.sqlite"), "--operator", "join"]
    assert cpr.text(*words) == (
        "cd '/srv/my runs' && ncu --target-processes all --nvtx --nvtx-include cudf_polars@Join/ "
        "--kernel-name-base mangled --kernel-name _Z5probe --launch-skip 2 --launch-count 1 --set full "
        "--import-source yes -o Join-probe -- python run.py\n"
    )
    assert "_Z5build --launch-skip 0" in cpr.text(*words, "--kernel", "b*")
    check_formats(cpr, "ncu command", words)


def test_whatever_the_report_says_is_quoted(cpr):
    label, arguments = "a'; $(exit 9) [x]/@", [*map(str, range(11)), "&&", "s3://b/`exit 9` \n\x1b'\\é"]
    line = cpr.text("ncu", "command", profiled(joins(label), "prog", *arguments), "--operator", label)
    words = as_the_shell_reads_it(line)
    assert "\x1b" not in line and words[words.index("--") + 1 :] == ["prog", *arguments]
    assert words[words.index("--nvtx-include") + 1] == r"cudf_polars@a'; $(exit 9) \[x\]\/\@/"


def program_of(cpr, *command):
    """The words that `ncu command` gives for a profiled command."""
    words = as_the_shell_reads_it(cpr.text("ncu", "command", profiled(joins(), *command), "--operator", "Join"))
    return words[words.index("--") + 1 :]


@pytest.mark.parametrize(
    ("recorded", "shown"),
    [
        ("/usr/bin/env -i T=SECRET ./prog a=SECRET", "/usr/bin/env -i T=... ./prog ..."),
        ("rrun -n 2 -x KEY=SECRET python q.py", "rrun -n 2 -x KEY=... python q.py"),
        ("docker run -eKEY=SECRET --env=KEY=SECRET image", "docker run -eKEY=... --env=KEY=... ..."),
        ("srun --export=ALL,KEY=SECRET python", "srun --export=... python"),
        ("bash -c 'KEY=SECRET python q.py'", "bash -c 'KEY=... python q.py'"),
        ("""sh -ec 'export KEY="A SECRET"; python q.py'""", "sh -ec 'export KEY=...; python q.py'"),
        ("bash -c 'cd /srv && KEY=SECRET python'", "bash -c 'cd /srv && KEY=... python'"),
        ("ssh host 'cd /srv;KEY=SECRET'", "ssh ... ..."),
        ("python --path 's3://me:SECRET@b/t?sig=SECRET' -n 3", "python --path s3://b/t -n 3"),
        ("python '--path=https://h/t?sig=SECRET&x=SECRET'", "python --path=https://h/t"),
        ("""bash -c 'python --path "s3://b/t?sig=SECRET" -n 3'""", "bash -c 'python --path ... -n 3'"),
        ("python -p SECRET -p 8 -p /data -p s3://b/t", "python -p ... -p 8 -p /data -p s3://b/t"),
        ("""python --conf '{"secret_key": "SECRET"}' -n 3""", "python --conf ... -n 3"),
        ("python '--header=Authorization: Bearer SECRET'", "python --header=..."),
        ("python etl.py --pwd SECRET --jwt SECRET.SECRET.SECRET", "python etl.py --pwd ... --jwt ..."),
        ("python etl.py --dsn me:SECRET@db -pSECRET SECRET", "python etl.py --dsn ... -p... ..."),
        ("python etl.py --anything=SECRET SECRET== SECRET=", "python etl.py --anything=... ... ..."),
        ("python etl.py --password 1234 --secret /SECRET -p1234", "python etl.py --password ... --secret ... -p..."),
        ("bash -xc '/bin/python etl.py SECRET in.csv'", "bash -x... ..."),
        ("python etl.py --io-mode SECRET", "python etl.py --io-mode ..."),
        ("python --token SECRET --api-key=SECRET", "python --token ... --api-key=..."),
    ],
)
def test_a_value_that_may_be_a_secret_gets_a_placeholder_and_a_note(cpr, recorded, shown):
    assert program_of(cpr, *shlex.split(recorded)) == shlex.split(shown)
    assert "secrets-left-out" in cpr.codes
    assert "SECRET" not in cpr.notes + cached_text("run0.parquet")


@pytest.mark.parametrize(
    "command",
    [
        "python q.py --scale=10 --path s3://bucket/t --day 2026-01-31 ~/in ./out data/a.parquet",
        "rrun -n 2 -x OMP_NUM_THREADS=4 python3.12 'my etl.py'",
        "python -m cudf_polars.streaming.benchmarks.pdsh all --frontend spmd --path tables --suffix .parquet",
    ],
)
def test_a_command_of_harmless_words_is_whole_and_gets_no_note(cpr, command):
    assert program_of(cpr, *shlex.split(command)) == shlex.split(command)
    assert cpr.notes == ""


def test_start_end_ranges_in_the_unnamed_domain(cpr):
    line = cpr.text(
        "ncu", "command", joins(domain="default", kind="start"), "--operator", "Join", "--domain", "default"
    )
    assert "--nvtx-include Join --" in line and "PROGRAM" in cpr.notes


def test_refusals(cpr):
    assert "choose --operator from Join, Select" in cpr.refuses("ncu", "command", joins(), "--operator", "Sort")
    assert "no kernel was" in cpr.refuses("ncu", "command", Run().range("Join", 0, 9).graph(1, 5), "--operator", "Join")
    assert "--operator" in cpr.refuses("ncu", "command", joins(), status=2)
