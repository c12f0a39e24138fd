"""Who holds the memory, and what moves it."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest
from builder import Run

MEMORY_KINDS = {"pinned": 1, "device": 2}  # CUPTI's codes
GPU_OF_PROCESS = {1: 3, 2: 3, 3: 5}


def test_the_peak_and_its_holders(cpr):
    run = Run().window(0, 0, 0, 100).range("Scan", 1, 10).range("Join", 20, 30).range("Sort", 40, 50)
    run.window(0, 1, 100, 200).range("Sort", 110, 120).allocate(2, 100, 4).allocate(21, 200, 6).free(22, 100)
    run.allocate(41, 100, 3).allocate(111, 300, 5).free(150, 999).free(160, 200, process=2)
    keys = "iteration peak_bytes peak_ns allocated_bytes allocation_count top_operator"
    assert cpr.rows(keys, "memory", run) == [(0, 10, 21, 13, 3, "Join"), (1, 14, 111, 5, 1, "Sort")]
    assert "2 frees" in cpr.notes
    rows = cpr.rows("operator held_bytes allocated_bytes", "memory", run, "--by", "operator", "--iteration", 1)
    assert rows == [("Sort", 8, 5), ("Join", 6, 0)]
    assert cpr.rows("end_ns", "sql", "select * from allocations", run) == [(22,), (None,), (None,), (None,)]


def test_kinds_of_memory_and_gpus_are_apart_and_a_pool_is_named(cpr):
    run = (
        Run()
        .gpu(3, "A")
        .gpu(5, "B", process=2)
        .allocate(1, 1, 10)
        .allocate(2, 2, 20, kind=1)
        .allocate(3, 3, 30, kind=4)
    )
    run.allocate(4, 1, 40, process=2).allocate(5, 5, 9, kind=5).range("main", 0, 9)
    expected = [(3, "device", 19), (3, "managed", 30), (3, "pinned", 20), (5, "device", 40)]
    assert cpr.rows("device memory peak_bytes", "memory", run) == expected
    assert "One block of 30 B" in cpr.notes and "pool" in cpr.notes


@pytest.mark.parametrize("seed", range(10))
def test_against_a_naive_reading(cpr, seed, tmp_path):
    rng, run, live, states = random.Random(seed), Run(), {}, []
    for now in range(0, 200, 2):
        process, address, operator = rng.randint(1, 2), rng.randrange(6), rng.choice("ABC")
        run.range(operator, now, now + 1, process=process)
        if live.pop((process, address), None) or rng.random() < 0.2:
            run.free(now, address, process=process)
        else:
            live[process, address] = operator, rng.randrange(1, 99)
            run.allocate(now, address, live[process, address][1], process=process)
        states.append(sum((Counter({name: size}) for name, size in live.values()), Counter()))
    for iteration in range(5):
        run.window(0, iteration, 40 * iteration, 40 * iteration + 40)
    export = run.save(tmp_path / "r.sqlite")
    peaks = [max(states[at : at + 20], key=Counter.total) for at in range(0, 100, 20)]
    assert cpr.rows("peak_bytes", "memory", export) == [(peak.total(),) for peak in peaks]
    held = {row for row in cpr.rows("iteration operator held_bytes", "memory", export, "--by", "operator") if row[2]}
    assert held == {(iteration, *pair) for iteration, peak in enumerate(peaks) for pair in peak.items()}


class Block(NamedTuple):
    device: int
    memory: str
    operator: str
    size: int
    start: int


def random_allocations(rng, run, end):
    """Add allocations and frees of two GPUs to a run, and give the blocks that are live at each instant."""
    live = {}  # by process and address
    history = []
    for now in range(end):
        process = rng.randint(1, 3)
        address = rng.randrange(8)
        chance = rng.random()
        if chance < 0.2:
            run.free(now, address, process=process)
            live.pop((process, address), None)
        elif chance < 0.5 and (process, address) not in live:
            memory = rng.choice(list(MEMORY_KINDS))
            block = Block(GPU_OF_PROCESS[process], memory, rng.choice("ABC"), rng.choice([1, 7, 8, 4096]), now)
            run.range(block.operator, now, now + 1, process=process)
            run.allocate(now, address, block.size, kind=MEMORY_KINDS[memory], process=process)
            live[process, address] = block
        history.append(list(live.values()))
    return history


def bytes_by_operator(blocks):
    sizes = Counter()
    for block in blocks:
        sizes[block.operator] += block.size
    return sizes


@pytest.mark.parametrize("seed", range(6))
def test_every_key_against_a_naive_reading_of_several_gpus_and_kinds_of_memory(cpr, seed, tmp_path):
    rng = random.Random(seed)
    run = Run()
    for process, device in GPU_OF_PROCESS.items():
        run.gpu(device, "A", process=process)
    history = random_allocations(rng, run, 300)
    edges = sorted(rng.sample(range(300), 20))  # there are gaps between the windows, and some are very short
    peaks = set()
    holders = set()
    for iteration, (start, end) in enumerate(zip(edges[::2], edges[1::2], strict=True)):
        run.window(0, iteration, start, end)
        for pool in itertools.product(set(GPU_OF_PROCESS.values()), MEMORY_KINDS):
            live = {now: [b for b in history[now] if (b.device, b.memory) == pool] for now in range(start, end)}
            if not any(live.values()):
                continue
            totals = {now: bytes_by_operator(blocks).total() for now, blocks in live.items()}
            peak_time = max(totals, key=totals.get)
            new_blocks = [block for now, blocks in live.items() for block in blocks if block.start == now]
            held = bytes_by_operator(live[peak_time])
            allocated = bytes_by_operator(new_blocks)
            peaks.add((iteration, *pool, held.total(), peak_time, allocated.total(), len(new_blocks)))
            holders |= {(iteration, *pool, name, held[name], allocated[name]) for name in held | allocated}

    export = run.save(tmp_path / "r.sqlite")
    place = "iteration device memory"
    assert set(cpr.rows(f"{place} peak_bytes peak_ns allocated_bytes allocation_count", "memory", export)) == peaks
    assert (
        set(cpr.rows(f"{place} operator held_bytes allocated_bytes", "memory", export, "--by", "operator")) == holders
    )


def test_a_migration_takes_the_operator_of_the_kernels_running(cpr):
    run = (
        Run()
        .range("Join", 0, 9)
        .kernel("a", 0, 90)
        .range("Sort", 0, 9, thread=2)
        .kernel("b", 1, 20, start=50, thread=2)
    )
    run.migration(5, 1, 1000, cause=2).migration(6, 1, 700, cause=4, kind=12).migration(55, 1, 30, cause=3)
    run.migration(7, 1, 4, cause=1, process=2).migration(95, 1, 2, cause=5)
    assert cpr.rows("operator reason bytes", "copies", run, "--by", "operator,reason") == [
        ("Join", "fault", 1000),
        ("Join", "eviction", 700),
        (None, "speculative", 30),
        (None, "prefetch", 4),
        (None, "counters", 2),
    ]


def test_copies_by_call_and_pair_of_gpus(cpr):
    run = (
        Run()
        .gpu(3, "A")
        .add("TARGET_INFO_CUDA_DEVICE", gpuId=6, cudaId=1, pid=1)
        .range("send", 0, 5, domain="rapidsmpf")
    )
    run.copy(1, 1, 9, kinds=(10, 2, 2), srcDeviceId=0, dstDeviceId=1).copy(6, 1, 5).copy(7, 1, 2, kinds=(2, 2, 1))
    rows = cpr.rows("call source target", "copies", run, "--by", "call,source,target")
    assert rows == [("send", 3, 6), (None, None, 3), (None, 3, None)]
