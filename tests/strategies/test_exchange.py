"""The real server and exchange, with the workers scripted step by step in one process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_kan._distributed.exchange.client import Client, ServerGoneError
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.exchange.synchronizer import Synchronizer
from lightning_kan._distributed.transport import Link
from lightning_kan.strategies import WorkerError

pytestmark = pytest.mark.timeout(60)


class Worker:
    """One weight, starting at 0, under SGD with a rate of 1."""

    def __init__(self, client, rule, momentum):
        self.client = client
        self.module = torch.nn.Linear(1, 1, bias=False)
        self.module.weight.data.zero_()
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=1, momentum=momentum)
        self.exchange = Synchronizer(client, self.module, [self.optimizer], rule, sync_every=100)

    @property
    def weight(self):
        return self.module.weight.item()

    def step(self, gradient):
        self.module.weight.grad = torch.tensor([[float(gradient)]])
        if self.exchange.gradients is not None:
            self.exchange.gradients.before_step(self.optimizer, 1.0)
        self.optimizer.step()
        self.exchange.steps += 1

    def send(self):
        self.exchange.between_steps(send_early=True)
        # Requests are answered in order, so after this one's reply the exchange's has come too.
        self.client.wait(self.client.ask({"ask": "alive"}))

    def receive(self):
        self.exchange.between_steps()


@pytest.fixture
def job():
    opened = []

    def start(mode, size=2, momentum=0.0, timeout=60.0, min_workers=1):
        pairs = [socket.socketpair() for _ in range(size)]
        server = Server([Link(pair[0]) for pair in pairs], timeout=timeout, min_workers=min_workers)
        workers = [
            Worker(Client(Link(pair[1]), rank, timeout), RULES[mode], momentum) for rank, pair in enumerate(pairs)
        ]
        server.begin(RULES[mode](workers[0].exchange.vector.read(), size))
        opened.extend([server, *(worker.client for worker in workers)])
        return server, *workers

    yield start
    for part in opened:
        part.close()


def finish(*workers):
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda worker: worker.exchange.finish(willing=False), workers))


def test_steps_taken_during_an_exchange_survive_it(job):
    server, first, _ = job("running")
    first.step(-8)
    first.send()
    first.step(-1)
    first.receive()
    assert (server.rule.weights.item(), first.weight) == (4, 5)


def test_the_averaged_gradient_changes_the_next_step_and_only_that(job):
    _, first, second = job("ensemble")
    second.step(-10)
    second.step(-14)
    second.send()
    first.step(-4)
    first.send()
    first.receive()
    assert first.weight == (4 + (4 + 24) / 2) / 2 == 9
    first.step(-2)
    assert first.weight == 9 + (2 + (4 + 12) / 2) / 2 == 14
    first.step(-2)
    assert first.weight == 16


def test_a_worker_does_not_wait_even_for_a_server_that_never_answers():
    ours, silent = socket.socketpair()
    worker = Worker(Client(Link(ours), 1, 60), RULES["running"], 0)
    for _ in range(1000):
        worker.step(-1)
        worker.exchange.between_steps()
    assert worker.weight == 1000
    silent.close()
    with pytest.raises(ServerGoneError):
        worker.exchange.finish(willing=False)
    worker.client.close()


@pytest.mark.parametrize("mode", RULES)
def test_nan_is_refused_and_the_worker_starts_again_from_the_server(job, mode):
    server, first, second = job(mode, momentum=0.5)
    first.step(-8)
    first.send()
    shared = server.rule.weights.item()
    second.step(float("nan"))
    second.send()
    second.receive()
    second.step(-1)
    assert (server.rule.weights.item(), second.weight) == (shared, shared + 1)
    assert [worker.refused for worker in server.report().workers] == [0, 1]


@pytest.mark.parametrize("mode", RULES)
def test_a_worker_that_took_no_step_does_not_pull_the_average_back(job, mode):
    server, first, second = job(mode)
    first.step(-8)
    first.send()
    shared = server.rule.weights.item()
    finish(first, second)
    assert server.rule.weights.item() == shared > 0


def test_staleness_counts_the_updates_of_others(job):
    server, first, second = job("running")
    for worker in (first, second, second, second, first):
        worker.step(1)
        worker.send()
        worker.receive()
    assert [worker.staleness for worker in server.report().workers] == pytest.approx([3 / 2, 1 / 3])


def test_a_silent_worker_is_given_up_only_once_the_job_waits_for_it(job):
    server, first, _ = job("running", timeout=1e-6)
    first.step(1)
    first.send()
    assert server.report().workers[1].lost is None
    finish(first)
    assert "no progress" in server.report().workers[1].lost


def test_too_few_workers_fail_the_job(job):
    server, first, second, _ = job("running", size=3, min_workers=3)
    first.client.check = server.raise_if_failed
    second.client.close()
    with pytest.raises(WorkerError, match=r"worker 1 was lost .* leaves 2, but min_workers=3"):
        finish(first)


@pytest.mark.parametrize("mode", RULES)
def test_a_worker_that_wakes_from_a_stall_does_not_undo_the_others_work(job, mode):
    server, fast, stalled = job(mode)
    for _ in range(200):
        fast.step(-1)
        fast.send()
        fast.receive()
    before = server.rule.weights.item()
    stalled.step(-1)
    stalled.send()
    stalled.receive()
    assert before > 90
    assert stalled.weight == server.rule.weights.item() == pytest.approx(before, rel=0.001)
