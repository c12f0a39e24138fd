"""Each word of `--by` is honoured or refused, and a command that groups by operator filters by one."""

import re

import pytest
from builder import Run
from results_files import line, save

import cpr as product

COMMANDS = {command.name: command for command in product.COMMANDS if command.by and " " not in command.name}
ALL_WORDS = sorted({word for command in COMMANDS.values() for word in command.by})
PLACE = ("query", "iteration", "device", "memory")
# The keys that a command's rows have besides the word. They have no other, so each of these and the word is one row.
OTHER_KEYS = {
    "diagnose": ["cause"],
    "whatif": ["speedup"],
    "whatif --by query": ["cause", "speedup"],
    "queries": ["query"],
    "compare": ["query"],
    "trend": ["query", "run"],
    "sweep": ["num_py_executors"],
    "summary": ["query", "operator"],
    "summary --by process": ["query", "iteration", "operator"],
    "summary --by operator": ["query", "iteration"],
    "memory": ["device", "memory"],
    "memory --by iteration": PLACE,
    "memory --by operator": PLACE,
}


def suite():
    """Two queries of three iterations on two GPUs. A Join and a Sort have events of every kind, the Sort's longer."""
    run = Run().gpu(0, "V100").gpu(1, "V100", process=2)
    for number in range(6):
        query, iteration = divmod(number, 3)
        run.window(query, iteration, 1000 * number, 1000 * number + 1000)
        for process in (1, 2):
            for operator, size in (("Join", 1), ("Sort", 2)):
                at = 1000 * number + 300 * size
                where = {"process": process}
                run.range(operator, at, at + 100 * size, **where).range("call", at, at + 90, domain="libcudf", **where)
                run.kernel(f"k{size}", at, 10 * size, **where).copy(at + 30, size, 64 * size, **where)
                run.allocate(at + 40, at, 100 * size, **where).sample(at + 50, f"f{size}", **where)
                run.os_call("futex", at + 60, at + 60 + size, **where).read(at + 70, size, **where)
    return run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return suite().save(tmp_path_factory.mktemp("grouping") / "r.sqlite")


@pytest.fixture
def inputs(report):
    """A function from a command's name to arguments for which it has rows."""
    runs = save("r.jsonl", *[line({0: 1, 1: 1})] * 3, *[line({0: 2, 1: 2}, executor={"num_py_executors": 2})] * 3)
    return lambda name: {"compare": [report, report], "trend": [runs], "sweep": [runs]}.get(name, [report])


@pytest.mark.parametrize(
    ("name", "word"), [(name, word) for name, command in COMMANDS.items() for word in command.by if word != "setup"]
)
def test_a_word_that_a_command_takes_gives_a_row_for_each_value(cpr, inputs, name, word):
    keys = [word, *OTHER_KEYS.get(f"{name} --by {word}", OTHER_KEYS.get(name, []))]
    rows = cpr.rows(" ".join(keys), name, *inputs(name), "--by", word)
    assert len(set(rows)) == len(rows) > 0
    expected = {"query": {0, 1}, "iteration": {0, 1, 2}, "process": {1, 2}, "device": {0, 1}}
    if word in expected:
        assert {value for value, *_ in rows} == expected[word]


@pytest.mark.parametrize("name", COMMANDS)
def test_any_other_word_is_refused_with_the_choices(cpr, inputs, name):
    taken = COMMANDS[name].by
    for word in ALL_WORDS:
        if word not in taken:
            assert ", ".join(taken) in cpr.refuses(name, *inputs(name), "--by", word, status=2)


@pytest.mark.parametrize("name", ["timeline", "info", "html", "clean"])
def test_a_command_that_cannot_group_refuses_by(cpr, report, name):
    assert "does not take --by" in cpr.refuses(name, report, "--by", "query", status=2)


def test_summary_by_query_sums_each_querys_iterations(cpr, report):
    rows = cpr.rows("query iteration count host_time_ns", "summary", report, "--by", "query", "--operator", "Sort")
    assert set(rows) >= {(0, None, 6, 1200), (1, None, 6, 1200)}


def test_memory_by_query_gives_each_querys_highest_peak(cpr, report):
    rows = cpr.rows("query iteration device peak_bytes", "memory", report, "--by", "query")
    assert rows == [(0, 2, 0, 900), (0, 2, 1, 900), (1, 2, 0, 1800), (1, 2, 1, 1800)]  # nothing is freed


# ---- --operator


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if "operator" in command.by])
def test_operator_keeps_that_operators_rows(cpr, inputs, name):
    def rows(*flags):
        """Less the shares, which may be of what is kept, and what stands on a cause's first row."""
        found = cpr.json(name, *inputs(name), "--by", "operator", *flags)
        return [
            {key: value for key, value in row.items() if not re.search("_pct$|^gain|^action", key)} for row in found
        ]

    of_sort = [row for row in rows() if row["operator"] == "Sort"]
    assert of_sort
    assert [row for row in rows("--operator", "s*T") if row["operator"] != "Total"] == of_sort


@pytest.mark.parametrize(
    ("command", "key", "total"),
    [  # there are 12 Sorts
        ("kernels --by process", "device_time_ns", 12 * 20),
        ("copies", "bytes", 12 * 128),
        ("api", "count", 12 * 3),
        ("cpu --by module", "samples", 12),
        ("cpu --os --by function", "host_time_ns", 12 * 2),
        ("idle", "gap_count", 12 * 2),
        ("idle --by query", "gap_count", 12 * 2),
        ("memory --query 0 --iteration 0", "held_bytes", 2 * 200),
    ],
)
def test_operator_filters_rows_that_are_not_grouped_by_it(cpr, report, command, key, total):
    assert sum(value for (value,) in cpr.rows(key, *command.split(), report, "--operator", "Sort")) == total


@pytest.mark.parametrize("command", ["idle --gaps", "diagnose", "compare"])
def test_operator_leaves_no_other_operator(cpr, inputs, command):
    name, *flags = command.split()
    assert set(cpr.rows("operator", name, *inputs(name), *flags, "--operator", "Sort")) == {("Sort",)}


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if "operator" in command.by])
def test_an_operator_that_matches_nothing_is_noted(cpr, inputs, name):
    if name == "whatif":  # which would have nothing to speed up
        assert "from Join, Sort" in cpr.refuses(name, *inputs(name), "--operator", "Nope")
        return
    cpr.text(name, *inputs(name), "--operator", "Nope")
    assert "--operator 'Nope' matches nothing" in cpr.notes


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if "operator" not in command.by])
def test_any_other_command_refuses_operator(cpr, inputs, name):
    assert "does not take --operator" in cpr.refuses(name, *inputs(name), "--operator", "Sort", status=2)
