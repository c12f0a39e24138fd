"""The interval code against sets of integers and plain loops."""

import random

import numpy as np
import polars as pl
import pytest

import cpr

seeds = pytest.mark.parametrize("seed", range(40))


def spans(rng, most=12):
    starts = [rng.randrange(-10, 50) for _ in range(rng.randrange(most))]
    return [(start, start + rng.choice([0, 1, 2, 5, 30])) for start in starts]


def frame(pairs):
    return pl.DataFrame(pairs, {"start": pl.Int64, "end": pl.Int64}, orient="row")


def instants(pairs):
    return {time for start, end in pairs for time in range(start, end)}


@seeds
def test_unions(seed):
    rng = random.Random(seed)
    pairs, windows = spans(rng), spans(rng)
    covered, cover = instants(pairs), cpr.Coverage(frame(pairs))
    assert frame(pairs).sort("start").select(cpr.union_length()).item() == len(covered)
    assert cover.within(frame(windows)).to_list() == [len(covered & instants([window])) for window in windows]
    gaps = cover.gaps.select(pl.all().clip(-20, 99)).rows()
    assert instants(gaps) == set(range(-20, 99)) - covered


@seeds
def test_overlaps_and_the_most_overlapped(seed):
    rng = random.Random(seed)
    left, right = spans(rng), spans(rng)
    shared = [[len(instants([a]) & instants([b])) for b in right] for a in left]
    found = cpr.overlaps(frame(left), frame(right)).select("left", "right", pl.col("end") - pl.col("start"))
    assert sorted(found.rows()) == [(i, j, n) for i, row in enumerate(shared) for j, n in enumerate(row) if n]
    best = [row.index(max(row)) if any(row) else None for row in shared]
    assert cpr.most_overlapped(frame(left), frame(right)).to_list() == best


@seeds
def test_split_by_priority(seed):
    rng = random.Random(seed)
    windows, layers = spans(rng), [spans(rng, 4) for _ in range(4)]
    parts = cpr.split_by_priority(frame(windows), list(map(frame, layers)))
    for window, *found in zip(windows, *parts, strict=True):
        firsts = [next((n for n, layer in enumerate(layers) if time in instants(layer)), 4) for time in range(*window)]
        assert found == [firsts.count(n) for n in range(5)]


@seeds
def test_last_above(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 100, seed * 3)
    last, floor = rng.integers(-1, len(values), 200), rng.integers(0, 101, 200)
    expected = [max((i for i in range(a + 1) if values[i] > b), default=-1) for a, b in zip(last, floor, strict=True)]
    assert cpr.last_above(values, last, floor).tolist() == expected
