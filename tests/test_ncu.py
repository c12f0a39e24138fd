"""The ncu verbs, on the six sample reports of the nsight-compute package, checked against `ncu --import`."""

import csv
import json
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from builder import Run
from formats import check_formats

import cpr as product

SAMPLES = [
    "sobelDouble",
    "sobelFloat",
    "transposeCoalesced",
    "transposeNoBankConflicts",
    "addConstDouble",
    "addConstDouble3",
]
CONFLICTS = "derived__memory_l1_wavefronts_shared_excessive"


@pytest.fixture
def sample(nsight_compute, tmp_path):
    def copy(name="transposeCoalesced"):
        (found,) = nsight_compute.glob(f"extras/samples/*/{name}.ncu-rep")
        return Path(shutil.copyfile(found, tmp_path / found.name))

    return copy


@pytest.fixture
def imported(nsight_compute):
    def page(report, *flags):
        command = [nsight_compute / "ncu", "--import", report, "--csv", "--print-units", "base", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    return page


@pytest.fixture
def many(sample):
    """A report of three launches: the blocks of a sample after its file header, three times."""
    data = sample().read_bytes()
    blocks = data[8 + int.from_bytes(data[4:8], "little") :]
    Path("many.ncu-rep").write_bytes(data + 2 * blocks)
    return "many.ncu-rep"


def number(text):
    return float(text.replace(",", ""))


@pytest.mark.parametrize("name", SAMPLES)
def test_values_agree_with_ncu(cpr, sample, imported, name):
    report = sample(name)
    raw = list(csv.DictReader(imported(report, "--page", "raw")))[-1]
    (launch,) = cpr.json("ncu", "launches", report)
    for key in ("duration_ns", "registers", "occupancy_pct", "sm_pct", "memory_pct"):
        assert launch[key] == pytest.approx(number(raw[product.HEADLINES[key]]), abs=0.006)
    assert [launch["grid"], launch["block"]] == [
        raw[f"{key} Size"].strip("()").replace(" ", "") for key in ("Grid", "Block")
    ]
    for reason, samples, not_issued in cpr.rows("reason samples not_issued_samples", "ncu", "warp-stalls", report):
        key = product.STALL_PREFIX + reason
        assert (samples, not_issued) == (number(raw[key]), number(raw[f"{key}_not_issued"]))
    rules = [
        row
        for row in csv.DictReader(imported(report, "--page", "details"))
        if row["Estimated Speedup Type"] == "global"
    ]
    best = max(rules, key=lambda row: number(row["Estimated Speedup"]))
    assert launch["top_rule"] == cpr.json("ncu", "inspect", report)[0]["name"] == best["Rule Name"]
    listing = list(csv.DictReader(imported(report, "--page", "source", "--print-source", "sass")[1:]))
    assert [sass for (sass,) in cpr.rows("sass", "ncu", "disasm", report)] == [
        " ".join(row["Source"].split()) for row in listing
    ]


def test_bank_conflicts_lead_to_their_line_and_its_text(cpr, sample):
    worst = cpr.json("ncu", "source-metrics", sample(), "--counter", CONFLICTS, "--by", "line")[0]
    assert (worst["line"], worst["value"]) == (95, 65_011_712) and "tile[threadIdx.x]" in worst["source"]
    assert cpr.rows("value", "ncu", "source-metrics", "--counter", "*shared_nway", "--by", "file") == [(32,)]
    assert cpr.rows("embedded", "ncu", "sources") == [(True,)]


def test_no_sample_is_lost_under_any_by(cpr, sample):
    totals = {
        sum(n for (n,) in cpr.rows("samples", "ncu", "warp-stalls", sample(), "--by", by))
        for by in ("reason", "line", "sass")
    }
    assert totals == {cpr.json("ncu", "metrics", "--counter", "smsp__pcsamp_sample_count")[0]["value"]}


@pytest.mark.parametrize("name", [c.name for c in product.COMMANDS if " " in c.name and c.name != "ncu command"])
def test_every_verb_in_every_format(cpr, sample, name):
    check_formats(cpr, name, [*name.split(), sample(), *([sample("transposeNoBankConflicts")] * ("compare" in name))])


def test_findings_have_no_markup(cpr, sample):
    assert [
        text for (text,) in cpr.rows("message", "ncu", "inspect", sample("sobelDouble")) if text and "@" in text
    ] == []


def test_compare(cpr, sample, many):
    words = ["ncu", "compare", sample(), sample("transposeNoBankConflicts"), "--counter", "gpu__time_duration.sum"]
    assert cpr.rows("base new change_pct", *words) == [(1_420_832, 997_632, pytest.approx(-29.79, abs=0.01))]
    assert cpr.rows("base_launch new_launch", "ncu", "compare", many, many, *words[-2:]) == [(0, 0), (1, 1), (2, 2)]
    assert "--new-launch" in cpr.refuses("ncu", "compare", many, words[3])


def test_filters_and_pivot(cpr, many):
    assert (
        len(cpr.json("ncu", "launches", many, "--kernel", "transpose*", "--block", "32x8", "--grid", "(256, 256, 1)"))
        == 3
    )
    assert (
        cpr.json("ncu", "launches", many, "--block", "32")
        == cpr.json("ncu", "launches", many, "--nvtx-range", "*")
        == []
    )
    row = cpr.json("ncu", "metrics", many, "--counter", "launch__block_dim_[xy]", "--per-launch")[2]
    assert row == {"launch": 2, "kernel": "transposeCoalesced", "launch__block_dim_x": 32, "launch__block_dim_y": 8}


@pytest.mark.parametrize("verb", ["inspect", "disasm", "metrics", "warp-stalls"])
def test_one_launch_is_opened_alone(cpr, many, monkeypatch, verb):
    opened, real = Counter(), product.Profile.action
    monkeypatch.setattr(product.Profile, "action", lambda self, launch: opened.update([launch]) or real(self, launch))
    assert cpr.json("ncu", verb, many, "--launch", 1) and list(opened) == [1]
    assert "from 0 to 2" in cpr.refuses("ncu", verb, many, "--launch", 3)


def test_cached_verbs_need_no_module_and_others_say_how_to_get_it(cpr, sample, monkeypatch):
    expected = cpr.json("ncu", "launches", sample())
    monkeypatch.setitem(sys.modules, "ncu_report", None)
    assert cpr.json("ncu", "launches") == expected and cpr.json("info") == cpr.json("ncu", "summary")
    assert "--with ncu-report" in cpr.refuses("ncu", "disasm")
    assert len(cpr.json("clean")) == 4


def test_missing_metrics_are_named_with_their_flag(cpr, sample):
    assert "ncu --metrics nope.sum" in cpr.refuses("ncu", "metrics", sample(), "--counter", "nope.sum")
    assert (
        len(cpr.json("ncu", "metrics", "--counter", "nope.sum, gpu__time_duration.sum")) == 1
        and "nope.sum" in cpr.notes
    )
    assert cpr.json("ncu", "source-metrics", "--counter", "launch__occupancy_per_block_size") == []
    assert "no-counter" in cpr.codes


@pytest.mark.parametrize("keep", [0, 3, 8, 100, 0.3, 0.9, -1])
def test_a_cut_report_is_refused(cpr, many, keep):
    data = Path(many).read_bytes()
    Path("cut.ncu-rep").write_bytes(data[: int(keep * len(data)) if isinstance(keep, float) else keep])
    assert "cut.ncu-rep is " in cpr.refuses("ncu", "launches", "cut.ncu-rep")


def test_a_report_is_known_by_its_content(cpr, sample, fixture):
    assert len(cpr.json("ncu", "launches", sample().rename("renamed"))) == 1
    assert "`cpr summary`" in cpr.refuses("ncu", "launches", fixture("real/report.nsys-rep"))


def test_launches_carry_their_ranges_and_operator(cpr, sample, monkeypatch):
    """No sample has NVTX ranges, so a stand-in gives them, in the shape that ncu_report does."""
    stacks = {
        "<default domain>": ("main",),
        "cudf_polars": ("Query 1 - Iteration 0", "Join", "ExecuteIR"),
        "libcudf": ("f",),
    }

    def domain(name):
        return SimpleNamespace(name=lambda: name, push_pop_ranges=lambda: stacks[name], start_end_ranges=tuple)

    state = SimpleNamespace(domains=lambda: list(stacks), domain_by_id=domain)
    monkeypatch.setattr(product.ncu_module().IAction, "nvtx_state", lambda _: state)
    rows = cpr.rows("nvtx operator", "ncu", "launches", sample(), "--nvtx-range", "join")
    assert rows == [("main/Query 1 - Iteration 0/Join/ExecuteIR/f", "Join")]
    assert json.loads(cpr.text("ncu", "launches", "--domain", "default", "--format", "json"))[0]["operator"] == "main"


def test_without_line_information_instructions_stand_in(cpr, sample, monkeypatch):
    monkeypatch.setattr(product.ncu_module().IAction, "source_info", lambda *_: None)
    assert cpr.rows("offset line", "ncu", "warp-stalls", sample(), "--by", "line")[0] == ("0x70", None)
    assert "-lineinfo" in cpr.notes


def test_ncu_accepts_the_kernel_filters_of_a_printed_command(cpr, many, imported):
    run = Run().range("Join", 0, 99)
    mangled = run.string("_Z18transposeCoalescedPfS_ii")
    for at, took in enumerate([1, 9, 1]):
        run.kernel("transposeCoalesced", at, took, mangledName=mangled)
    words = shlex.split(cpr.text("ncu", "command", run, "--operator", "Join"))
    filters = words[words.index("--kernel-name-base") : words.index("--set")]
    assert [row["ID"] for row in csv.DictReader(imported(many, "--page", "raw", *filters)) if row["ID"]] == ["1"]


def test_links_in_a_rules_message_keep_their_text(cpr, sample, monkeypatch):
    message = "@url:a:https://x.test/y@, @section:Id:b@, @sass:0x70:c@, @source:C:/k.cu:95:d: e@"
    rules = [{"rule_identifier": "R", "rule_message": {"message": message}}]
    monkeypatch.setattr(product.ncu_module().IAction, "rule_results_as_dicts", lambda _: rules)
    assert ("R", "a, b, c, d: e") in cpr.rows("name message", "ncu", "inspect", sample())
