"""A URL loses its user, password and query string as it is read, so that no output and no cache has them."""

import pytest
from builder import Run
from results_files import line, save
from stored import cached_text

import cpr as product

SIGNED = "https://me:SEC/RET@host.invalid/a, b.parquet?sig=SECRET, x=SECRET"
CLEAN = "https://host.invalid/a, b.parquet"
COMMANDS = [
    "summary --all-types",
    "io --by file",
    "queries",
    "kernels --by operator,call,kernel --full-names",
    "api --by operator,call",
    "cpu --by operator,call,module,function",
    "idle --gaps",
    "timeline",
    "diagnose",
    "info",
]


def has_secret(text):
    return "SEC" in text or "RET@" in text


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("s3://key:SECRET@bucket/a", "s3://bucket/a"),
        ("s3://SECRET@bucket/a", "s3://bucket/a"),
        ("s3://key:SE/CR+ET@bucket/a", "s3://bucket/a"),
        ("s3://key:12/SECRET@bucket/a", "s3://bucket/a"),
        ("https://me:SE@CR?ET@host/a", "https://host/a"),
        ("https://me:SE CR,ET@host:8080/a?sig=SECRET", "https://host:8080/a"),
        ("https://host/a, b.parquet?sig=SECRET", "https://host/a, b.parquet"),
        ("https://host/a?to=me@SECRET", "https://host/a"),
        ("GET https://host/a?sig=SE CRET took long", "GET https://host/a"),
        ("X: s3://b/a?k=SE, CRET, s3://me:SECRET@b/c?k=SECRET [1/2]", "X: s3://b/a, s3://b/c [1/2]"),
        ("https://proxy/https://me:SECRET@host/a?sig=SECRET", "https://proxy/https://host/a"),
        ("abfs://box@account.invalid/a?sig=SECRET", "abfs://box@account.invalid/a"),
        ("wasbs://box@account.invalid/a", "wasbs://box@account.invalid/a"),
        ("abfs://me:SECRET@account.invalid/a", "abfs://account.invalid/a"),
        ("s3://bucket/user=a@b/c", "s3://bucket/user=a@b/c"),
        ("/data/why?.parquet", "/data/why?.parquet"),
        ("get https://host/a#access_token=SECRET", "get https://host/a"),
        ("https://me:SE#CRET@host/a#SECRET", "https://host/a"),
        ("https://me:SECRET@host/lake/owner=ann@example.com/p", "https://host/lake/owner=ann@example.com/p"),
        ("http://minio:9000/lake/owner=ann@example.com/p", "http://minio:9000/lake/owner=ann@example.com/p"),
        ("http://[::1]:9000/ann@example.com/p", "http://[::1]:9000/ann@example.com/p"),
        ("jdbc:sqlserver://db;user=sa;password=SECRET", "jdbc:sqlserver://db;user=sa;password=..."),
        ("Server=db;Pwd={SE;CRET};Uid=sa", "Server=db;Pwd=...;Uid=sa"),
        ("connect accessToken='SE CRET' AccountKey=SE/CRET== now", "connect accessToken=... AccountKey=... now"),
        ("{'aws_secret_access_key': 'SECRET', 'region': 'eu'}", "{'aws_secret_access_key': ..., 'region': 'eu'}"),
        ("load password: SECRET", "load password: ..."),
        ("Authorization: Bearer SECRET", "Authorization: Bearer ..."),
        ("password=SE&CRET&user=sa", "password=...&user=sa"),
        ("Second pass: Join", "Second pass: Join"),
        ("file:///C:/a@b/c.parquet", "file:///C:/a@b/c.parquet"),
        ("Scan: /lake/token=SECRET/p.parquet", "Scan: /lake/token=.../p.parquet"),
        ("/lake/o_orderkey=3/key=4/tokens=5/bypass=6/p", "/lake/o_orderkey=3/key=4/tokens=5/bypass=6/p"),
    ],
)
def test_what_a_url_loses(text, clean):
    assert product.without_credentials(text) == clean


def signed_everywhere(inline=False, slower=0):
    """Three iterations with the URL in every kind of label."""
    run = Run(inline=inline).add("DIAGNOSTIC_EVENT", severity=2, text=f"Cannot reach {SIGNED}")
    run.add("PROCESSES", pid=1, name=f"curl {SIGNED}")
    for iteration, at in enumerate(range(0, 3000, 1000)):
        run.window(1, iteration, at, at + 500 + slower)
        run.range(f"Next: {SIGNED} [1/2]", at, at + 100).range("Scan", at + 1, at + 99).read(at + 2, 8)
        run.range(f"fetch {SIGNED}", at + 100, at + 400 + slower).sample(at + 130, "f")
        run.range(f"open {SIGNED}", at + 110, at + 300, domain="libcudf").kernel("k", at + 120, 10)
        run.range(f"GET {SIGNED}", at + 400, at + 450, domain="libkvikio", thread=2, kind="start")
        run.range(f"mine {SIGNED}", at + 400, at + 450, domain="default", thread=3)
        run.range("step", at, at + 5, domain=f"client of {SIGNED}", thread=4)
    return run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return signed_everywhere().save(tmp_path_factory.mktemp("secrets") / "r.sqlite")


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_shows_a_secret_or_caches_one(cpr, report, command):
    own_formats = {"timeline": ["svg", "perfetto"], "kernels": ["folded"]}.get(command.split()[0], [])
    for form in ("table", "json", "csv", "markdown", "envelope", *own_formats):
        assert not has_secret(cpr.text(*command.split(), report, "--format", form) + cpr.notes)
    assert not has_secret(cached_text(report.with_suffix(".parquet")))


def test_nor_does_a_comparison_or_a_page(cpr, report):
    new = signed_everywhere(slower=300)
    comment = cpr.text("compare", report, new, "--format", "markdown")
    page = cpr.text("html", new, "--base", report, "-o", "-")
    for text in (comment, page):
        assert "host.invalid" in text
        assert not has_secret(text)


@pytest.mark.parametrize("inline", [False, True], ids=["registered", "inline"])
@pytest.mark.parametrize("export", ["r.sqlite", "r_pqtdir"])
def test_every_label_is_clean_in_a_notebook(tmp_path, inline, export):
    run = signed_everywhere(inline)
    save_as = run.save if export == "r.sqlite" else run.save_parquet
    ranges = product.load(save_as(tmp_path / export)).ranges
    assert {label for label in ranges["label"] if "://" in label} == {
        f"Next: {CLEAN} [1/2]",
        *(f"{word} {CLEAN}" for word in ("fetch", "open", "GET", "mine")),
    }
    assert f"client of {CLEAN}" in ranges["domain"]


def test_a_url_that_names_a_query(cpr):
    run = Run().range(f"load {SIGNED}", 0, 9).range("Scan", 1, 8)
    assert cpr.rows("query", "queries", run, "--window", "load (?P<query>.*)") == [(CLEAN,)]


def test_the_real_runners_signed_path(cpr, runner):
    report = runner("signed-26.12.sqlite")
    assert cpr.rows("file", "io", report, "--by", "file") == [("https://bucket.invalid/lineitem.parquet",)]
    shown = cpr.text("summary", report, "--all-types") + cpr.text("html", report, "-o", "-")
    assert "FAKESECRET" not in shown + cached_text(report.with_suffix(".parquet"))


def test_a_set_up_is_clean_on_the_page_and_in_the_reports_cache(cpr, tmp_path):
    report = Run().window(1, 0, 0, 100).range("Join", 1, 99).save(tmp_path / "r.sqlite")
    options = {"endpoint": SIGNED, "mirrors": [SIGNED, "kept"]}
    results = save("r.jsonl", line({1: [1e-4]}, dataset_path=SIGNED, executor=options))
    page = cpr.text("html", report, "--results", results, "--base", save("base.jsonl", line({1: 1})), "-o", "-")
    stored = cached_text("r.parquet")
    assert CLEAN in page
    assert "kept" in stored
    assert not has_secret(page + stored)
