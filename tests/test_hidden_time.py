"""The gate's invariant, as a property: add time anywhere to a random run, and the gate does not pass."""

import random

import pytest
from builder import InMs
from sample_scripts import Script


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


def recorded(rng, stretches, *, is_script):
    """A recording of some stretches, with 1% noise."""
    run = Script() if is_script else InMs()
    run.PAUSE = 0
    iterations = {}
    for stretch in stretches:
        took = stretch.took * rng.lognormvariate(0, 0.01)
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
