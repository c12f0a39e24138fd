"""The gate's invariant, as a property: add time anywhere to a random run, and the gate does not pass.

As a script, this prints the gate's error rates on a user's scripts: `python tests/test_hidden_time.py [TRIALS]`.
"""

import contextlib
import io
import random
import sys
import tempfile
from pathlib import Path

import pytest
from builder import InMs
from sample_scripts import Script

import cpr as product


class Stretch:
    """A part of a run, and its time in ms. With no query it is a pause."""

    def __init__(self, query, took):
        self.query = query
        self.took = took


def random_stretches(rng, *, is_script):
    """Some queries, each run several times, with pauses before, between and after."""
    times = {query: rng.uniform(20, 400) for query in "abcdef"[: rng.randint(1, 6)]}
    order = rng.choices(list(times), k=rng.randint(1, 15)) if is_script else sorted(list(times) * rng.randint(4, 7))
    stretches = [Stretch(None, rng.uniform(1, 50))]
    for query in order:
        stretches += [Stretch(query, times[query]), Stretch(None, rng.uniform(1, 5))]
    return stretches


def recorded(rng, stretches, *, is_script, noise=0.01, factor=1):
    """A recording of some stretches, each with its own noise, and all a factor as long."""
    run = Script() if is_script else InMs()
    run.PAUSE = 0
    iterations = {}
    for stretch in stretches:
        took = stretch.took * factor * rng.lognormvariate(0, noise)
        if stretch.query and is_script:
            run.collect(f"/data/{stretch.query}x.parquet", took=took)
            continue
        if stretch.query:
            iterations[stretch.query] = iterations.get(stretch.query, -1) + 1
            run.window(stretch.query, iterations[stretch.query], 0, took).range("Join", 0, took)
        run.origin += took
    return run.add("ANALYSIS_DETAILS", startTime=10**9, duration=round(run.origin * 10**6))


@pytest.mark.parametrize("is_script", [False, True], ids=["benchmark", "script"])
@pytest.mark.parametrize("seed", range(12))
def test_as_much_again_as_the_whole_run_is_seen_wherever_it_is_added(cpr, saved, seed, is_script):
    rng = random.Random(seed)
    stretches = random_stretches(rng, is_script=is_script)
    base = saved(recorded(rng, stretches, is_script=is_script))
    assert cpr.gate(base, recorded(rng, stretches, is_script=is_script)) == (0,)

    added = rng.uniform(1, 20) * sum(stretch.took for stretch in stretches)
    for place in (0, 1, len(stretches) - 1, *rng.sample(range(len(stretches)), 2)):
        stretches[place].took += added
        status, *_ = cpr.gate(base, recorded(rng, stretches, is_script=is_script))
        assert status in (3, 4), place
        stretches[place].took -= added


def script_statuses(seed, recordings, noise):
    """The gate's exit status for a random script that is unchanged, and for one that is 20% slower."""
    rng = random.Random(seed)
    stretches = random_stretches(rng, is_script=True)
    with tempfile.TemporaryDirectory() as scratch:
        base, same, slower = (Path(scratch, name) for name in ("base", "same", "slower"))
        for folder, factor in ((base, 1), (same, 1), (slower, 1.2)):
            folder.mkdir()
            for number in range(recordings):
                recorded(rng, stretches, is_script=True, noise=noise, factor=factor).save(folder / f"{number}.sqlite")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return [product.main(["compare", str(base), str(new), "--gate", "--format=csv"]) for new in (same, slower)]


def main(trials=200):
    print("| Noise | Recordings of each side | Unchanged: exit 3 | Unchanged: exit 4 | 20% slower: not passed |")
    print("|---:|---:|---:|---:|---:|")
    for noise in (0.02, 0.05):
        for recordings in (1, 3):
            found = [script_statuses(seed, recordings, noise) for seed in range(int(trials))]
            same, slower = zip(*found, strict=True)
            counts = (same.count(3), same.count(4), slower.count(3) + slower.count(4))
            print(f"| {noise:.0%} | {recordings} | {' | '.join(f'{count / len(found):.1%}' for count in counts)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
