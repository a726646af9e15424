"""A seeded discrete-event simulation of `kan_ps` workers and their one server.

A worker has a training thread, and a connection that carries one request at a time. An exchange overlaps training, and
one that falls due while the last is under way is put off. Claims for batches share that connection and the server's
lock, and a worker that has run out of batches does wait.
"""

import bisect
import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

SERVED_SHARE = 0.9
MOST_WORKERS = 1024
_CHUNK = 8


@dataclass(frozen=True)
class Job:
    """Times are mean seconds.

    Attributes:
        step: A worker's optimiser step.
        locked: An exchange's time under the server's lock.
        copying: Its time on its own connection, at both ends.
        wire: The time that its request, and again its reply, takes of the server's full-duplex link.
        own: What it costs the training thread.
        cores: How many cores `locked`, `copying` and `own` share, if not as many as they can use.
        claims: Whether workers claim their batches, as they do from one loader over a map-style data set.
        spread: Each time's standard deviation over its mean. Times are gamma-distributed, so 1 is exponential.
    """

    workers: int
    sync_every: int
    step: float
    locked: float
    copying: float = 0.0
    wire: float = 0.0
    own: float = 0.0
    cores: int | None = None
    claims: bool = True
    spread: float = 0.1


class Rates(NamedTuple):
    """Those of all workers together, for each second."""

    steps: float
    exchanges: float

    @property
    def interval(self) -> float:
        """A worker's steps between two of its exchanges."""
        return self.steps / self.exchanges if self.exchanges else math.inf

    def pace(self, job: Job) -> float:
        """The steps taken, as a share of those of workers with no server."""
        return self.steps * job.step / job.workers

    def served(self, job: Job) -> float:
        """The exchanges made, as a share of those that an instant server would get."""
        return self.exchanges * job.step * job.sync_every / job.workers


@dataclass
class _Places:
    """Something of which there are `free` more, given out in order of asking."""

    free: float

    def __post_init__(self) -> None:
        self.waiting: deque[Process] = deque()


Process = Generator[float | _Places, None, None]
"""It yields seconds to let pass, or places of which to wait for one."""


class _Simulation:
    def __init__(self, job: Job, seed: int) -> None:
        self.now, self.steps, self.exchanges = 0.0, 0, 0
        self._job, self._random = job, random.Random(seed)
        self._events: list[tuple[float, int, Process]] = []
        self._order = itertools.count()
        self._lock, self._inward, self._outward = _Places(1), _Places(1), _Places(1)
        self._cores = _Places(job.cores or math.inf)
        for _ in range(job.workers):
            self._resume(self._train(), self._random.random() * job.step * max(job.sync_every, _CHUNK))

    def run_until(self, exchanges: int) -> None:
        while self.exchanges < exchanges:
            self.now, _, process = heapq.heappop(self._events)
            for wanted in process:
                if not isinstance(wanted, _Places):
                    self._resume(process, wanted)
                    break
                if not wanted.free:
                    wanted.waiting.append(process)
                    break
                wanted.free -= 1

    def _resume(self, process: Process, delay: float = 0.0) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), process))

    def _release(self, places: _Places) -> None:
        if places.waiting:
            self._resume(places.waiting.popleft())
        else:
            places.free += 1

    def _draw(self, mean: float) -> float:
        variance = self._job.spread**2
        return mean * self._random.gammavariate(1 / variance, variance) if variance else mean

    def _use(self, places: _Places, seconds: float) -> Process:
        if seconds:
            yield places
            yield self._draw(seconds)
            self._release(places)

    def _train(self) -> Process:
        job, connection, replied, claimed = self._job, _Places(1), _Places(1), _Places(0)
        batches, since_sent = self._random.randrange(_CHUNK) + _CHUNK, 0
        while True:
            if job.claims:
                if not batches:
                    yield claimed
                    batches = _CHUNK
                batches -= 1
                if batches == _CHUNK // 2:
                    self._resume(self._claim(connection, claimed))
            if since_sent >= job.sync_every and replied.free:
                yield replied
                yield from self._use(self._cores, job.own)
                self._resume(self._exchange(connection, replied))
                since_sent = 0
            yield self._draw(job.step)
            self.steps, since_sent = self.steps + 1, since_sent + 1

    def _claim(self, connection: _Places, claimed: _Places) -> Process:
        yield connection
        yield self._lock
        for places in (self._lock, connection, claimed):
            self._release(places)

    def _exchange(self, connection: _Places, replied: _Places) -> Process:
        job = self._job
        yield connection
        yield from self._use(self._inward, job.wire)
        yield from self._use(self._cores, job.copying / 2)
        yield self._lock
        yield from self._use(self._cores, job.locked)
        self._release(self._lock)
        yield from self._use(self._cores, job.copying / 2)
        yield from self._use(self._outward, job.wire)
        self._release(connection)
        self._release(replied)
        self.exchanges += 1


def simulate(job: Job, exchanges: int, seed: int = 0) -> Rates:
    """Return the rates over that many exchanges, or ten a worker if that is more, after half as many to settle."""
    simulation, exchanges = _Simulation(job, seed), max(exchanges, 10 * job.workers)
    simulation.run_until(exchanges // 2)
    began, steps = simulation.now, simulation.steps
    simulation.run_until(exchanges // 2 + exchanges)
    seconds = simulation.now - began
    return Rates((simulation.steps - steps) / seconds, exchanges / seconds)


def saturation(job_of: Callable[[int], Job], exchanges: int, most: int = MOST_WORKERS) -> int | None:
    """Return the fewest workers, from 2, who get under `SERVED_SHARE` of their exchanges; None if `most` still do."""

    def saturates(workers: int) -> bool:
        return simulate(job := job_of(workers), exchanges).served(job) < SERVED_SHARE

    low = high = 2
    while not saturates(high):
        if high >= most:
            return None
        low, high = high + 1, min(2 * high, most)
    return low + bisect.bisect(range(low, high), False, key=saturates)
