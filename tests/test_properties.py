"""Random runs, with ties and ranges that do not nest, against a naive reading of the definitions."""

import itertools
import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from builder import Run

import cpr as product

OPERATORS = ["Scan", "Join", "Select", "ParquetMetadata"]
pytestmark = pytest.mark.parametrize("seed", range(8))


class Span(NamedTuple):
    label: object
    start: int
    end: int
    process: int
    thread: int = 1
    launch: int = 0

    @property
    def instants(self):
        return set(range(self.start, self.end))


class World:
    def __init__(self, seed, calls=25):
        self.rng, self.run = random.Random(seed), Run(inline=seed % 2)
        self.windows = [self.span((q, i), 120)._replace(process=1 + q % 2) for q in range(3) for i in range(2)]
        self.ranges = [self.span(self.rng.choice([*OPERATORS, "ConvertIR"]), 60) for _ in range(30)]
        self.calls = [self.span(f"call{n}", 60) for n in range(calls)]
        self.kernels = [self.work(self.rng.choice("abc")) for _ in range(40)]
        self.copies = [self.work(self.rng.randrange(1, 999)) for _ in range(10)]
        for process in (1, 2, 3):  # so that no process's CUDA records stop early
            self.run.call("cudaDeviceReset", 900, 901, process=process)
        for window in self.windows:
            self.run.window(*window.label, window.start, window.end, process=window.process)
        for domain, spans in (("cudf_polars", self.ranges), ("libcudf", self.calls)):
            for label, start, end, process, thread, _ in spans:
                self.run.range(label, start, end, domain=domain, process=process, thread=thread, kind="start")
        for spans in (self.kernels, self.copies):
            for label, start, end, process, thread, launch in spans:
                where = {"start": start, "process": process, "thread": thread, "device": process % 2}
                if spans is self.kernels:
                    self.run.kernel(label, launch, end - start, **where)
                else:
                    self.run.copy(launch, end - start, label, **where)

    def span(self, label, longest):
        start, length = self.rng.randrange(0, 200, 5), self.rng.randrange(5, longest, 5)
        return Span(label, start, start + length, self.rng.randint(1, 3), self.rng.randint(1, 2))

    def work(self, label):
        span = self.span(label, 15)
        return span._replace(launch=span.start - self.rng.choice([0, 1, 5, 20]))

    def open_at(self, spans, work):
        """Outermost first."""
        found = [s for s in spans if (s.process, s.thread) == (work.process, work.thread) and work.launch in s.instants]
        return sorted(found, key=lambda span: (span.start, -span.end))

    def owner(self, work):
        return next(reversed(self.open_at([s for s in self.ranges if s.label in OPERATORS], work)), None)

    def call(self, work):
        owner = self.owner(work)
        inside = [
            s for s in self.open_at(self.calls, work) if not owner or (s.start, -s.end) >= (owner.start, -owner.end)
        ]
        return inside[0].label if inside else None

    def window(self, span):
        windows = [window for window in self.windows if window.process == span.process] or self.windows
        best = max(windows, key=lambda window: len(window.instants & span.instants))
        return best.label if best.instants & span.instants else (None, None)

    def place(self, work):
        owner = self.owner(work)
        return *self.window(owner or work._replace(start=work.launch, end=work.launch + 1)), owner and owner.label


def covered(spans):
    return set().union(*(span.instants for span in spans))


def test_summary(cpr, seed, tmp_path):
    world, groups, device = World(seed), defaultdict(list), Counter()
    for span in world.ranges:
        if span.label in OPERATORS and world.window(span) != (None, None):
            groups[*world.window(span), span.label].append(span)
    for kernel in world.kernels:
        device[world.place(kernel)] += kernel.end - kernel.start
    expected = [
        (*key, len(spans), sum(s.end - s.start for s in spans), len(covered(spans)), device[key])
        for key, spans in sorted(groups.items())
    ]
    export, parquet = world.run.save(tmp_path / "a.sqlite"), world.run.save_parquet(tmp_path / "b_pqtdir")
    keys = "query iteration operator count host_time_ns wall_time_ns device_time_ns"
    for words in ([export], [export], [export, "--exclude", "ConvertIR"], [parquet]):  # read, cached, attributed anew
        assert [row for row in cpr.rows(keys, "summary", *words) if row[2] != "Total"] == expected


def test_kernels_are_attributed_and_none_is_lost(cpr, seed, monkeypatch):
    monkeypatch.setattr(product.SqliteExport, "PIECE", 7)
    world, expected = World(seed), Counter()
    for kernel in world.kernels:
        expected[*world.place(kernel), world.call(kernel), kernel.label] += kernel.end - kernel.start
    keys = "query iteration operator call kernel"
    rows = cpr.rows(f"{keys} device_time_ns", "kernels", world.run, "--by", keys)
    assert {row[:-1]: row[-1] for row in rows} == expected


def test_every_dimension_keeps_the_totals(cpr, seed, tmp_path):
    world = World(seed)
    export = world.run.save(tmp_path / "a.sqlite")
    totals = {
        "kernels": (product.KERNEL_DIMENSIONS, "device_time_ns", 40, sum(k.end - k.start for k in world.kernels)),
        "copies": (product.COPY_DIMENSIONS, "bytes", 10, sum(copy.label for copy in world.copies)),
    }
    for command, (dimensions, key, *expected) in totals.items():
        for by in (dimensions[seed % len(dimensions)], ",".join(world.rng.sample(dimensions, 3))):
            rows = cpr.rows(f"count {key}", command, export, "--by", by)
            assert list(map(sum, zip(*rows, strict=True))) == expected


def test_the_split_follows_its_order_and_equals_the_window(cpr, seed):
    world = World(seed)
    labels = (["ConvertIR"], ["ParquetMetadata"], ["Scan"], OPERATORS)
    layers = [world.kernels, world.copies, *([s for s in world.ranges if s.label in some] for some in labels)]
    for window, row in zip(world.windows, cpr.json("queries", world.run, "--by", "iteration"), strict=True):
        left, parts = window.instants, []
        for layer in layers:
            parts.append(len(left & covered(layer)))
            left -= covered(layer)
        assert [row[key] for key in product.SPLIT] == [*parts, len(left)]
        assert sum(row[key] for key in product.SPLIT) == row["duration_ns"] == window.end - window.start


def test_busy_and_idle_make_the_window_and_gaps_make_the_idle(cpr, seed, tmp_path):
    world = World(seed)
    export, expected = world.run.save(tmp_path / "a.sqlite"), {}
    for window in world.windows:
        for device in (0, 1):
            busy = covered(work for work in (*world.kernels, *world.copies) if work.process % 2 == device)
            expected[*window.label, device] = len(window.instants & busy), len(window.instants - busy)
    assert {row[:3]: row[3:] for row in cpr.rows("query iteration device busy_ns idle_ns", "idle", export)} == expected
    for key, *flags in (["duration_ns", "--gaps"], ["idle_ns", "--by", "query,iteration,device,operator"]):
        idle = Counter()
        for *place, time in cpr.rows(f"query iteration device {key}", "idle", export, *flags):
            idle[tuple(place)] += time
        assert idle == {place: time for place, (_, time) in expected.items() if time}


def test_each_gap_is_described(cpr, seed):
    world, expected = World(seed, calls=0), []
    for window, device in itertools.product(world.windows, (0, 1)):
        works = [work for work in (*world.kernels, *world.copies) if work.process % 2 == device]
        idle = window.instants - covered(works)
        for start in (time for time in idle if time - 1 not in idle):
            end = next(time for time in itertools.count(start) if time not in idle)
            later = [work for work in works if work.start >= end]
            kernel = min((work for work in later if work in world.kernels), key=lambda k: k.start, default=None)
            owner = world.owner(min(later, key=lambda work: work.start)) if end < window.end else None
            near = [span for span in world.ranges if span.process % 2 == device]
            sums = {
                name: len(covered(s for s in near if s.label == name) & set(range(start, end)))
                for name in [*OPERATORS, "ConvertIR"]
            }
            labels = [
                name for name in sorted(sums, key=lambda name: (-sums[name], name)) if 10 * sums[name] >= end - start
            ]
            told = ", ".join(labels[:4]) or None, kernel and kernel.label, owner and owner.label
            expected.append((*window.label, device, start, end - start, *told))
    found = cpr.rows(" ".join(product.GAP_KEYS[:-1]), "idle", world.run, "--gaps")
    assert sorted(found) == sorted(expected)
