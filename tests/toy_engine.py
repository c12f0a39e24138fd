"""A naive simulation of a small random query, which can be run again with one cause faster.

It knows nothing of cpr's graph. A pool's threads take whichever operator is ready, so their order can change when
something is faster. Times are in ms.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

CAUSES = ("kernel", "copy", "scan", "host", "alloc")
SMS = 100
CALL = 0.005  # the time of a call that does not wait
WAKE_UP = 0.03  # from when a thread can go on until it does
MAIN_THREAD = 1
DONE = 1e-9  # work that is left over from rounding


class Step(NamedTuple):
    cause: str
    took: float
    blocks: int = 0


class Operator(NamedTuple):
    label: str
    inputs: list[int]  # the operators that must finish first
    steps: list[Step]
    synchronises: bool  # otherwise it leaves an event for its consumer's stream to wait for


class Plan(NamedTuple):
    operators: list[Operator]
    threads: int
    kernels_overlap: bool


def random_plan(seed):
    """A tree of 2 to 6 scans and the operators above them. Each cause has a weight of its own, so any can lead."""
    rng = random.Random(seed)
    weights = {cause: rng.choice([0.5, 2, 6]) for cause in CAUSES}

    def steps(*causes):
        return [Step(cause, weights[cause] * rng.uniform(0.2, 2), rng.choice([10, 60, 5000])) for cause in causes]

    operators = [
        Operator("Scan", [], steps("scan", "alloc", "copy", "kernel"), rng.random() < 0.6)
        for _ in range(rng.randint(2, 6))
    ]
    unconsumed = list(range(len(operators)))
    while len(unconsumed) > 1:
        rng.shuffle(unconsumed)
        inputs = [unconsumed.pop() for _ in range(rng.choice([1, 2, 2]))]
        causes = ["host", *rng.choices(["host", "alloc", "kernel"], [1, 1, 3], k=3)]
        unconsumed.append(len(operators))
        operators.append(Operator("Join" if len(inputs) > 1 else "Filter", inputs, steps(*causes), rng.random() < 0.6))
    return Plan(operators, threads=rng.randint(1, 4), kernels_overlap=rng.random() < 0.7)


@dataclass
class Job:
    """A kernel or a copy in a stream."""

    step: Step
    stream: int
    thread: int
    launch: float
    left: float
    start: float | None = None


@dataclass
class Stream:
    jobs: deque = field(default_factory=deque)
    awaited: list = field(default_factory=list)  # the streams that must finish first

    def is_done(self):
        return not self.jobs and all(stream.is_done() for stream in self.awaited)


class Engine:
    """Runs a plan. A thread is a generator that yields a time to sleep, or a condition to wait for."""

    def __init__(self, plan, faster=None, speedup=2):
        self.plan = plan
        self.pace = {cause: 1 / speedup if cause == faster else 1 for cause in CAUSES}
        self.now = 0.0
        self.unstarted = list(range(len(plan.operators)))
        self.finished = set()
        self.streams = [Stream() for _ in plan.operators]  # each operator has its own
        self.events = []  # a method of `Run` and its arguments, for each

    def log(self, method, *arguments, **more):
        self.events.append((method, arguments, more))

    # ---- The host

    def ready(self):
        return [number for number in self.unstarted if self.finished.issuperset(self.plan.operators[number].inputs)]

    def worker(self, thread):
        while self.unstarted:
            yield lambda: self.ready() or not self.unstarted
            for number in self.ready()[:1]:
                self.unstarted.remove(number)
                yield WAKE_UP
                yield from self.operator(number, thread)
                self.finished.add(number)

    def operator(self, number, thread):
        label, inputs, steps, synchronises = self.plan.operators[number]
        stream = self.streams[number]
        began = self.now
        for source in inputs:
            if not self.plan.operators[source].synchronises:
                stream.awaited.append(self.streams[source])
                self.log("stream_waits", self.now, event=source, stream=number, thread=thread)
                yield CALL
        for step in steps:
            took = step.took * self.pace[step.cause]
            if step.cause in ("kernel", "copy"):
                stream.jobs.append(Job(step, number, thread, self.now, took))
                yield CALL
                continue
            if step.cause == "alloc":
                self.log("call", "cudaMallocAsync", self.now, self.now + took, thread=thread)
            yield took
        if synchronises:
            called = self.now
            yield stream.is_done
            yield CALL
            self.log("sync", called, self.now, stream=number, thread=thread)
        else:
            self.log("record_event", self.now, event=number, stream=number, thread=thread)
            yield CALL
        self.log("range", label, began, self.now, thread=thread)

    def main(self):
        yield lambda: len(self.finished) == len(self.plan.operators)
        yield WAKE_UP
        called = self.now
        yield lambda: all(stream.is_done() for stream in self.streams)
        yield CALL
        self.log("call", "cudaDeviceSynchronize", called, self.now, thread=MAIN_THREAD)

    # ---- The GPU

    def running(self, cause):
        """The kernels or the copies that run now. Where only one can, it is the one that was launched first."""
        streams = [stream for stream in self.streams if stream.jobs and all(map(Stream.is_done, stream.awaited))]
        heads = [stream.jobs[0] for stream in streams if stream.jobs[0].step.cause == cause]
        if cause == "copy" or not self.plan.kernels_overlap:
            heads = sorted(heads, key=lambda job: (job.start is None, job.launch))[:1]
        for job in heads:
            job.start = self.now if job.start is None else job.start
        return heads

    def slowdowns(self):
        """Each running job, and by how much it is slowed."""
        kernels = self.running("kernel")
        crowding = max(1, sum(min(1, job.step.blocks / SMS) for job in kernels))
        return [(job, crowding) for job in kernels] + [(job, 1) for job in self.running("copy")]

    def finish(self, job):
        self.streams[job.stream].jobs.popleft()
        place = {"start": job.start, "stream": job.stream, "thread": job.thread}
        if job.step.cause == "kernel":
            self.log("kernel", "k", job.launch, self.now - job.start, blocks=job.step.blocks, **place)
        else:
            self.log("copy", job.launch, self.now - job.start, 1 << 20, **place)

    # ---- The clock

    def can_go_on(self, wait):
        return wait() if callable(wait) else wait <= self.now

    def run(self):
        """Simulate the query, and return its time."""
        workers = [self.worker(MAIN_THREAD + 1 + number) for number in range(self.plan.threads)]
        waits = dict.fromkeys([self.main(), *workers], 0.0)  # for each thread, its condition or when it wakes
        while True:
            while thread := next((thread for thread, wait in waits.items() if self.can_go_on(wait)), None):
                wait = next(thread, None)
                if wait is None:
                    del waits[thread]
                else:
                    waits[thread] = wait if callable(wait) else self.now + wait
            if not waits:
                return self.now
            slowdowns = self.slowdowns()
            wake_ups = [wait for wait in waits.values() if not callable(wait)]
            then = min(wake_ups + [self.now + job.left * slowdown for job, slowdown in slowdowns])
            elapsed = then - self.now
            self.now = then
            for job, slowdown in slowdowns:
                job.left -= elapsed / slowdown
                if job.left < DONE:
                    self.finish(job)


def record(run, query, plan):
    """Add a plan's run to an `InMs` as a query, which starts `query` seconds in. Return its time."""
    engine = Engine(plan)
    took = engine.run()
    run.origin = 1000 * query
    run.window(query, 0, 0, took)
    for method, arguments, more in engine.events:
        getattr(run, method)(*arguments, **more)
    return took
