"""Lightning's own options and callbacks, on workers of very unequal speed."""

import sys

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from torch.utils.data import DataLoader

from lightning_kan.strategies import ParameterServerStrategy, WorkerError
from tests import toys
from tests.toys import Noting, numbered

pytestmark = pytest.mark.timeout(240)


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_worker_misses_neither_validation_nor_the_start_of_an_epoch(tmp_path, slow):
    class Stalling(Noting):
        def on_train_epoch_start(self):
            self.diary.write(self.global_rank, started=self.current_epoch)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == slow and self.global_step == 0:
                toys.wait_for(lambda: 3 in self.diary.values("started", 1 - slow), "the other to get ahead")
            elif self.current_epoch >= 3 and self.global_rank != slow:
                toys.wait_for(lambda: 3 in self.diary.values("started", slow), "the slow one to catch up")

        def validation_step(self, batch, batch_idx):
            self.diary.write(self.global_rank, validated=self.current_epoch)

    trainer = toys.trainer(strategy="kan_ps", devices=2, max_epochs=5, val_check_interval=10, num_sanity_val_steps=0)
    trainer.fit(model := Stalling(tmp_path), DataLoader(numbered(160), 4), toys.loader(4))
    validated = model.diary.values("validated", 0)
    assert set(validated) == set(range(5))
    assert [validated.count(epoch) for epoch in (1, 2)] == [1 + slow] * 2
    assert model.diary.values("started", slow)[:4] == [0, 1, 2, 3]


def test_a_scheduler_stepped_by_hand_gets_the_steps_that_it_planned(tmp_path):
    class Manual(Noting):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1:
                toys.wait_for(lambda: len(self.diary.read("rows", 0)) >= 20, "rank 0 to do its share")
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)]

    (model := Manual(tmp_path)).automatic_optimization = False
    trainer = toys.trainer(strategy="kan_ps", devices=2, max_epochs=2)
    trainer.fit(model, DataLoader(numbered(76), 4, shuffle=True))
    assert toys.times_each_row_was_used(model, 76) == [2] * 76


def test_sys_exit_on_a_worker_is_an_error_and_not_a_loss():
    class Exiting(toys.Logistic):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1:
                sys.exit("no licence")

    with pytest.raises(WorkerError, match="no licence"):
        toys.trainer(strategy="kan_ps", devices=2, max_epochs=-1).fit(Exiting(), toys.loader())


def test_a_tuner_runs_on_one_worker_and_is_refused_on_several(tmp_path):
    options = {"strategy": "kan_ps", "max_epochs": 2, "default_root_dir": tmp_path}
    (trainer := toys.trainer(**options, callbacks=[LearningRateFinder()])).fit(model := toys.Logistic(), toys.loader())
    assert model.learning_rate != 0.1
    assert trainer.global_step == 16
    with pytest.raises(ValueError, match="tune with devices=1"):
        toys.trainer(**options, devices=2, callbacks=[LearningRateFinder()]).fit(toys.Logistic(), toys.loader())


def test_many_workers_exchange_more_often_unless_told_otherwise():
    cases = [
        ("kan_ps", 10),
        ("kan_ps_ensemble", 4),
        ("kan_ps_ensemble", 10),
        (ParameterServerStrategy("ensemble", 9), 10),
    ]
    assert [toys.trainer(strategy=kind, devices=count).strategy.sync_every for kind, count in cases] == [2, 8, 1, 9]
