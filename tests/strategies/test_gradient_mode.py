"""The server that steps the optimiser: with scripted workers in one process, and then in whole fits."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan._core.checkpoint import our_entry, read_checkpoint
from lightning_kan._distributed.exchange.gradients import GradientSynchronizer
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.models.step import WeightAverage
from lightning_kan.strategies import ParameterServerStrategy
from tests import toys
from tests.ranks import free_port

pytestmark = pytest.mark.timeout(240)

STEPPING, MAY_END = threading.Event(), threading.Event()


class Stuck(torch.optim.SGD):
    def step(self, closure=None):
        if threading.current_thread().name.startswith("kan_ps-steps"):
            STEPPING.set()
            MAY_END.wait(60)
        super().step(closure)


class Worker:
    def __init__(self, client, module, optimizer):
        self.client, self.module = client, copy.deepcopy(module)
        self.optimizer = optimizer(self.module)
        self.exchange = GradientSynchronizer(client, self.module, [self.optimizer], 1)

    def send(self, gradient):
        self.module.weight.grad = torch.full_like(self.module.weight, gradient)
        self.exchange.before_step(self.optimizer, 1.0)
        self.optimizer.step()
        self.exchange.between_steps()
        return self.module.weight.unique().item()


@pytest.fixture
def job(serve):
    def start(size, module=None, optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1.0)):
        if module is None:
            nn.init.zeros_((module := nn.Linear(150_000, 1, bias=False)).weight)
        server, connect = serve(size)
        workers = [Worker(connect(rank), module, optimizer) for rank in range(size)]
        server.begin("gradient", workers[0].exchange.vector.read(), size, workers[0].optimizer)
        return server, *workers

    return start


def weight_of(server):
    return np.unique(server.state()[0].view(np.float32)).item()


@pytest.mark.parametrize("how", ["closure", "plain", "scaled", "scaled and fused"])
def test_one_worker_and_the_server_take_the_optimisers_own_steps(job, how):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 1))
    module = nn.ModuleDict({"network": network, "sometimes": nn.Linear(4, 1)})

    def adamw(module):
        groups = [{"params": module.sometimes.parameters()}, {"params": module.network.parameters(), "eps": 0.01}]
        return torch.optim.AdamW(groups, weight_decay=0.5, fused="fused" in how)

    def train(module, optimizer, exchange=None):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=9)
        scaler = torch.amp.GradScaler("cpu", enabled="scaled" in how)
        for number, (x, y) in enumerate(toys.loader()):

            def closure(x=x, y=y, number=number):
                optimizer.zero_grad()
                outputs = module.network(x) + (0 if number % 3 else module.sometimes(x))
                scaler.scale((outputs[:, 0] - y).square().mean()).backward()

            if how == "closure":
                optimizer.step(closure=closure)
            else:
                closure()
                scaler.step(optimizer)
                scaler.update()
            schedule.step()
            if exchange is not None:
                exchange.before_step(optimizer, 1.0)
                exchange.between_steps()

    server, worker = job(1, module, adamw)
    train(worker.module, worker.optimizer, worker.exchange)
    train(module, alone := adamw(module))
    torch.testing.assert_close(worker.module.state_dict(), module.state_dict())
    torch.testing.assert_close(server.optimizer_state(), alone.state_dict()["state"])
    assert not worker.optimizer.state


def test_the_server_steps_on_the_mean_and_a_checkpoint_holds_every_gradient(job):
    server, first, second = job(2)
    assert first.send(-2) == 0
    assert second.send(-6) == 4
    first.send(-1)
    assert weight_of(server) == 5


def test_workers_get_weights_that_are_moved_ahead_by_the_delay_of_their_gradients(job):
    server, *workers = job(4)
    sent = [workers[arrival % 4].send(-1) for arrival in range(400)]
    # Two arrivals make a step of 1. A worker's next gradient is in the step after the next, or else the third.
    assert weight_of(server) == 200
    assert sent[-4:] == pytest.approx([steps + 1.4 * 1.5 for steps in (198, 199, 199, 200)], abs=0.1)


def test_a_gradient_with_nan_is_refused(job, caplog):
    server, first, second = job(2)
    first.send(-2)
    assert second.send(float("nan")) == 0
    assert second.send(-6) == weight_of(server) == 4
    assert "Worker 1 sent gradients with NaN" in caplog.text


def test_a_long_step_holds_up_no_claim_and_no_worker_until_the_next_batch_is_full(job):
    server, first, second = job(2, optimizer=lambda module: Stuck(module.parameters(), lr=1.0))
    first.send(-2)
    with ThreadPoolExecutor(2) as pool:
        completing = pool.submit(second.send, -6)
        assert STEPPING.wait(60)
        assert first.send(-1) == 0
        filling = pool.submit(first.send, -3)
        request = {"ask": "claim", "job": {"batches": 100, "epochs": 1, "undone": (0, [])}}
        assert second.client.claims.ask(request).result().header["chunk"][1]
        with pytest.raises(TimeoutError):
            filling.result(0.3)
        MAY_END.set()
        assert completing.result() in (4, 4 + 2)
        assert filling.result() == weight_of(server) == 4 + 2


def test_what_the_server_cannot_step_is_refused(job):
    with pytest.raises(ValueError, match="LBFGS"):
        job(1, optimizer=lambda module: torch.optim.LBFGS(module.parameters()))
    with pytest.raises(ValueError, match="only real-valued parameters of the module"):
        job(1, optimizer=lambda module: torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    _, worker = job(1, nn.Embedding(3, 2, sparse=True))
    worker.module(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse gradients"):
        worker.optimizer.step()
    worker.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match="more parameters"):
        worker.optimizer.step()


def test_an_average_that_skips_steps_equals_one_that_sees_the_same_weights_at_each():
    module = nn.Linear(1, 1, bias=False)
    skipping, every = WeightAverage(module, None), 0.0
    for first, last in ((0, 0), (1, 4), (5, 5), (6, 30)):
        module.weight.data.fill_(last)
        skipping.update(last)
        for step in range(first, last + 1):
            every += (last - every) * 8 / (8 + step)
    skipping.show(True)
    assert module.weight.item() == pytest.approx(every)


def test_any_module_trains_through_the_server_with_clipping_and_accumulation(tmp_path):
    class Pushed(toys.Noting):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) - 100 * self.pushed

        def configure_optimizers(self):
            return torch.optim.SGD([{"params": self.linear.parameters()}, {"params": [self.pushed], "lr": 1.0}], lr=0.3)

    model, strategy = Pushed(tmp_path), ParameterServerStrategy("gradient")
    model.pushed = nn.Parameter(torch.zeros(()))
    options = {"gradient_clip_val": 1, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 2}
    toys.trainer(strategy=strategy, devices=3, max_epochs=3, **options).fit(model, DataLoader(toys.numbered(640), 8))
    steps = sum(worker.steps for worker in strategy.report().workers)
    assert model.pushed.item() == round(model.pushed.item())  # Each of the server's steps adds a clipped 1.
    assert 1 < model.pushed.item() <= steps / 2 + 1
    assert [model.rows_of_epoch(epoch) for epoch in range(3)] == [list(range(640))] * 3
    assert model.diary.values("final") == [model.weights()] * 3
    assert toys.sklearn_aupr(model, *toys.rows()) > 0.7


def test_the_default_kan_gets_the_servers_steps_keeps_its_average_and_resumes_alone(tmp_path, caplog):
    class Ending(L.Callback):
        def on_fit_end(self, trainer, module):
            total = sum(weight.double().sum().item() for weight in module.parameters())
            toys.Diary(tmp_path).write(trainer.global_rank, total=total)

    def fit(epochs, devices, ckpt_path=None):
        callbacks = [BackgroundAUPR(), BestCheckpoint(tmp_path / "run"), Ending()]
        trainer = toys.trainer(strategy="kan_ps", devices=devices, max_epochs=epochs, callbacks=callbacks)
        trainer.fit(model := KANClassifier(), TableDataModule(*toys.rows(2000), batch_size=32), ckpt_path=ckpt_path)
        return trainer, model

    trainer, model = fit(3, 3)
    assert "lost" not in caplog.text
    assert len({*toys.Diary(tmp_path).values("total")}) == 1
    workers = trainer.strategy.report().workers
    assert all(worker.exchanges == worker.steps - 1 for worker in workers)
    best = read_checkpoint(tmp_path / "run/best.ckpt")
    assert "row_basis" in {name for state in best["optimizer_states"][0]["state"].values() for name in state}
    assert any(not torch.equal(best["state_dict"][name], each) for name, each in our_entry(best)["unaveraged"].items())
    x, y = toys.rows(1000, seed=1)
    assert toys.average_precision_score(y, model.predict_proba(x)) > 0.85
    assert toys.average_precision_score(y, fit(4, 1, tmp_path / "run/last.ckpt")[1].predict_proba(x)) > 0.85


@pytest.mark.parametrize(("address", "sync_every"), [(False, 8), (True, 1)])
def test_two_workers_average_their_weights_unless_more_may_join(address, sync_every):
    strategy = ParameterServerStrategy("auto", address=f"127.0.0.1:{free_port()}" if address else None)
    toys.trainer(strategy=strategy, devices=2, max_epochs=1).fit(KANClassifier(), TableDataModule(*toys.rows(500)))
    assert strategy.sync_every == sync_every


def test_a_hook_that_may_change_the_weights_keeps_them_averaged():
    class Clamping(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.network.start.data.clamp_(min=0)

    def prefers(model, *callbacks):
        (trainer := toys.trainer(callbacks=[*callbacks])).strategy.connect(model)
        return model.prefers_server_steps(trainer)

    assert prefers(KANClassifier(), BackgroundAUPR(), L.pytorch.callbacks.LearningRateMonitor())
    assert not prefers(KANClassifier(), Clamping())
    assert not prefers(type("Own", (KANClassifier,), {"on_train_epoch_end": lambda self: None})())
    assert not prefers(KANClassifier(recipe="fastkan"))
