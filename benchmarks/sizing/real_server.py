"""The real server on socket pairs: what an exchange costs it, and how it serves workers that are threads."""

import random
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.sizing.simulation import Job, Rates
from lightning_kan._distributed.batches.ledger import Chunk, Claims
from lightning_kan._distributed.exchange.client import Client
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.exchange.synchronizer import Exchange
from lightning_kan._distributed.transport import Link, Message

FEW, MANY = 2, 10
_TIMEOUT = 600.0


class Cost(NamedTuple):
    """An exchange of `size` bytes each way: its seconds under the lock among `FEW` and `MANY` workers, and outside."""

    size: int
    locked_few: float
    locked_many: float
    copying: float
    own: float

    def locked(self, workers: int) -> float:
        """Beyond a few workers, neither mode's work for an arrival grows with their number."""
        return self.locked_few if workers <= FEW else self.locked_many


class _TimedServer(Server):
    locked = 0.0
    """The seconds for which the last exchange held the lock."""
    pause = 0.0
    """Seconds to sleep under the lock, which stand for work and need no core."""

    def _exchange(self, rank: int, request: Message) -> Message:
        began = time.perf_counter()
        reply = super()._exchange(rank, request)
        if self.pause:
            time.sleep(self.pause)
        self.locked = time.perf_counter() - began
        return reply


@contextmanager
def _serving(mode: str, weights: int, workers: int) -> Iterator[tuple[_TimedServer, list[Client]]]:
    pairs = [socket.socketpair() for _ in range(workers)]
    server = _TimedServer([Link(pair[0]) for pair in pairs], timeout=_TIMEOUT, min_workers=1)
    clients = [Client(Link(pair[1]), rank, _TIMEOUT) for rank, pair in enumerate(pairs)]
    try:
        server.begin(RULES[mode](np.ones(weights, np.float32), workers))
        yield server, clients
    finally:
        for part in (server, *clients):
            part.close()


def _module(weights: int) -> torch.nn.Module:
    return torch.nn.ParameterList([torch.ones(weights)])


def _in_turn(mode: str, weights: int, workers: int, turns: int) -> list[float]:
    """Return the seconds under the lock, on the connection and on the training thread, with no contention."""
    module, times = _module(weights), []
    with _serving(mode, weights, workers) as (server, clients):
        exchanges = [Exchange(client, module, [], RULES[mode], sync_every=1) for client in clients]
        # Each worker's first turn only fills the ensemble.
        for turn in range(workers + turns):
            exchange, client = exchanges[turn % workers], clients[turn % workers]
            exchange.steps += 1
            began, busy = time.perf_counter(), time.thread_time()
            exchange.between_steps()
            # A connection's work is done in order, so this ends once the reply has come.
            client.converse(lambda _: None).result()
            exchange.between_steps()
            whole, own = time.perf_counter() - began, time.thread_time() - busy
            times.append((server.locked, max(0.0, whole - own - server.locked), own))
    locked, *others = zip(*times[workers:], strict=True)
    # A median would miss the arrivals at which the ensemble makes its mean afresh.
    return [statistics.mean(locked), *map(statistics.median, others)]


def measure(mode: str, weights: int, turns: int) -> Cost:
    """Time that many exchanges, one at a time."""
    few, many = (_in_turn(mode, weights, workers, turns) for workers in (FEW, MANY))
    return Cost(4 * weights * (1 + RULES[mode].shares_gradients), few[0], *many)


def run_threads(mode: str, weights: int, job: Job, seconds: float, pause: float = 0.0) -> Rates:
    """Run the real `Exchange` and `Claims` on threads that sleep for their steps. A third as long goes to settling."""
    opens = time.perf_counter() + seconds / 3
    closes = opens + seconds

    def train(client: Client) -> tuple[int, int]:
        def ask() -> Callable[[], Chunk]:
            reply = client.ask({"ask": "claim", "job": {"batches": 10**9, "epochs": None, "undone": [0, []]}})
            return lambda: reply.result().header["chunk"]

        exchange, claims = Exchange(client, _module(weights), [], RULES[mode], job.sync_every), Claims(ask)
        draws, steps, sent = random.Random(client.rank), 0, 0
        time.sleep(draws.random() * job.step * job.sync_every)
        while time.perf_counter() < closes:
            if job.claims:
                claims.get(exchange.steps)
            before = exchange._sent_at
            exchange.between_steps()
            time.sleep(max(0.0, draws.gauss(job.step, job.step * job.spread)))
            if opens <= time.perf_counter() < closes:
                steps, sent = steps + 1, sent + (exchange._sent_at != before)
            exchange.steps += 1
        return steps, sent

    with _serving(mode, weights, job.workers) as (server, clients), ThreadPoolExecutor(job.workers) as pool:
        server.pause = pause
        counts = list(pool.map(train, clients))
    return Rates(*(sum(column) / seconds for column in zip(*counts, strict=True)))
