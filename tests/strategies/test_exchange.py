"""The real server and exchange, with the workers scripted step by step in one process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lightning_kan._distributed.exchange.averaging import Averaging, Update
from lightning_kan._distributed.exchange.client import Client, ServerGoneError
from lightning_kan._distributed.exchange.rules import RULES
from lightning_kan._distributed.exchange.synchronizer import WeightSynchronizer
from lightning_kan._distributed.transport import local
from lightning_kan.strategies import WorkerError
from tests import toys

pytestmark = pytest.mark.timeout(60)


class Worker:
    """One weight, starting at 0, under SGD with a rate of 1."""

    def __init__(self, client, rule, momentum):
        self.client = client
        self.module = torch.nn.Linear(1, 1, bias=False)
        self.module.weight.data.zero_()
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=1, momentum=momentum)
        self.exchange = WeightSynchronizer(client, self.module, [self.optimizer], 100, rule)

    @property
    def weight(self):
        return self.module.weight.item()

    def step(self, gradient):
        self.module.weight.grad = torch.tensor([[float(gradient)]])
        self.exchange.before_step(self.optimizer, 1.0)
        self.optimizer.step()

    def send(self):
        self.exchange.between_steps(send_early=True)
        # Requests are answered in order, so after this one's reply the exchange's has come too.
        self.client.wait(self.client.main.ask({"ask": "alive"}))

    def receive(self):
        self.exchange.between_steps()


@pytest.fixture
def job(serve):
    def start(mode, size=2, momentum=0.0, **options):
        server, connect = serve(size, **options)
        workers = [Worker(connect(rank), RULES[mode], momentum) for rank in range(size)]
        server.begin(mode, workers[0].exchange.vector.read(), size, None)
        server.late = lambda rank, life: Worker(connect(rank, life, late=True), RULES[mode], momentum)
        return server, *workers

    return start


def weight_of(server):
    return server.state()[0].view(np.float32).item()


def claim(worker):
    request = {"ask": "claim", "job": {"batches": 100, "epochs": 1, "undone": (0, [])}}
    return worker.client.claims.ask(request).result().header["chunk"][1]


def finish(*workers):
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda worker: worker.exchange.finish(willing=False), workers))


def test_steps_taken_during_an_exchange_survive_it(job):
    server, first, _ = job("running")
    first.step(-8)
    first.send()
    first.step(-1)
    first.receive()
    assert (weight_of(server), first.weight) == (4, 5)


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
    worker = Worker(Client(local.call(ours, 2), 1, 60), RULES["running"], 0)
    for _ in range(1000):
        worker.step(-1)
        worker.exchange.between_steps()
    assert worker.weight == 1000
    silent.close()
    ours.close()
    with pytest.raises(ServerGoneError):
        worker.exchange.finish(willing=False)
    worker.client.close()


@pytest.mark.parametrize("mode", RULES)
def test_nan_is_refused_and_the_worker_starts_again_from_the_server(job, mode):
    server, first, second = job(mode, momentum=0.5)
    first.step(-8)
    first.send()
    shared = weight_of(server)
    second.step(float("nan"))
    second.send()
    second.receive()
    second.step(-1)
    assert (weight_of(server), second.weight) == (shared, shared + 1)
    assert [worker.refused for worker in server.report().workers] == [0, 1]


@pytest.mark.parametrize("mode", RULES)
def test_a_worker_that_took_no_step_does_not_pull_the_average_back(job, mode):
    server, first, second = job(mode)
    first.step(-8)
    first.send()
    shared = weight_of(server)
    finish(first, second)
    assert weight_of(server) == shared > 0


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
    before = weight_of(server)
    stalled.step(-1)
    stalled.send()
    stalled.receive()
    assert before > 90
    assert stalled.weight == weight_of(server) == pytest.approx(before, rel=0.001)


@pytest.mark.parametrize("mode", RULES)
def test_pieces_give_what_the_rule_gives_on_the_whole(mode):
    random = np.random.default_rng(0)
    start, *updates = random.normal(size=(13, 300_001)).astype(np.float32)
    in_pieces, whole = Averaging(RULES[mode], start, 3), RULES[mode](start, 3)
    for number, weights in enumerate(updates):
        gradients = [weights[::-1].copy()] if whole.shares_gradients else []
        shared = whole.merge(number % 3, weights, next(iter(gradients), None))
        update = Update(number % 3, [weights, *gradients], {}, 2, 3)
        _, reply = in_pieces.merge(update, lambda count: [*np.empty((count, len(start)), np.float32)])
        np.testing.assert_array_equal(reply, [whole.weights] if shared is None else [whole.weights, shared])


def test_a_worker_that_quits_hands_in_its_steps_and_only_its_other_batches_come_back(job):
    server, first, second = job("running")
    held = claim(second)
    second.step(-8)
    second.exchange.trained = 3
    second.exchange.quit()
    assert weight_of(server) == 4
    assert set(held) & set(server.undone(0).pending) == set(held[3:])
    assert "handed in its steps" in server.report().workers[1].lost
    finish(first)


def test_a_late_worker_takes_the_servers_weights_and_adds_to_its_ranks_figures(job):
    server, first, second = job("running")
    second.step(-8)
    second.send()
    second.client.close()
    toys.wait_for(lambda: server.lost == 1)
    again, joiner = server.late(1, life=1), server.late(2, life=0)
    for worker in (again, joiner):
        assert worker.exchange.enter() > 0
        assert worker.weight == 4
    again.step(-4)
    again.send()
    assert (again.client.workers, weight_of(server)) == (3, 6)
    figures = [(each.rank, each.steps, each.restarts, bool(each.lost)) for each in server.report().workers]
    assert figures == [(0, 0, 0, False), (1, 2, 1, True), (2, 0, 0, False)]
    finish(first, again, joiner)
    assert server.late(3, life=0).exchange.enter() is None


def test_a_late_worker_is_neither_awaited_nor_able_to_fail_the_job_before_it_enters(job, caplog):
    server, first, second = job("running")
    with ThreadPoolExecutor(2) as pool:
        told = [*pool.map(lambda worker, word: worker.client.gather_objects(word), (first, second), "ab")]
    idle, failing = server.late(2, life=0), server.late(3, life=0)
    assert idle.client.gather_objects("c") == told[0] == ["a", "b"]
    failing.client.leave("Traceback:\nFileNotFoundError: no shards here")
    toys.wait_for(lambda: "Worker 3 could not enter the job: FileNotFoundError: no shards here" in caplog.text)
    finish(first, second)
    server.raise_if_failed(True)
