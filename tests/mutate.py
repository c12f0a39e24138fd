"""Break cpr.py one small change at a time, and say which breaks the tests miss.

`uv run python tests/mutate.py` tries all of `breaks.py`, and `uv run python tests/mutate.py advice` those of one topic.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from breaks import BREAKS

ROOT = Path(__file__).parent.parent
CAUGHT = "caught"


def tests_pass(source, topics):
    """Whether the tests of some topics pass in a copy of the project whose cpr.py is this source."""
    test_files = [f"tests/test_{topic}.py" for topic in topics.split()]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, f"{folder}/copy", ignore=shutil.ignore_patterns(".*", "__pycache__")))
        (copy / "cpr.py").write_text(source)
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-xq", "-n0", *test_files], cwd=copy, capture_output=True
        )
        return done.returncode == 0


def outcome_of(source, topics, change):
    old, new = change
    if source.count(old) != 1:
        return "no longer applies"
    return "survives" if tests_pass(source.replace(old, new), topics) else CAUGHT


def main(chosen_topics):
    source = (ROOT / "cpr.py").read_text()
    missed = 0
    for topics, changes in BREAKS.items():
        if chosen_topics and set(chosen_topics).isdisjoint(topics.split()):
            continue
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            unbroken = pool.submit(tests_pass, source, topics)
            outcomes = pool.map(partial(outcome_of, source, topics), changes)
            for (old, new), outcome in zip(changes, outcomes, strict=True):
                missed += outcome != CAUGHT
                print(f"{outcome}: {old!r} -> {new!r}", flush=True)
        if not unbroken.result():
            return f"the tests of {topics} fail with nothing broken"
    return f"{missed} breaks need attention" if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
