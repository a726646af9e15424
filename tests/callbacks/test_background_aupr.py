import csv
import random
import threading

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import average_precision_score
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler, TensorDataset

from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from tests import toys

pytestmark = pytest.mark.timeout(180)


class Gated:
    """A validation loader whose every pass waits until the gate is open."""

    def __init__(self):
        self.gate = threading.Event()
        self.entered = threading.Event()

    def __iter__(self):
        self.entered.set()
        assert self.gate.wait(toys.PATIENCE)
        yield toys.rows(seed=1)


def test_each_score_is_that_of_its_step_and_is_logged_there(tmp_path):
    expected, gated, aupr = {}, Gated(), BackgroundAUPR(every_n_steps=3, max_waiting=10)

    def note(trainer, module, *_):
        expected[trainer.global_step] = toys.sklearn_aupr(module, *toys.rows(seed=1))
        if trainer.global_step == 14:
            gated.gate.set()

    logger = CSVLogger(tmp_path)
    trainer = toys.trainer(max_epochs=2, logger=logger, callbacks=[aupr, LambdaCallback(on_train_batch_end=note)])
    trainer.fit(toys.Logistic(), toys.loader(), gated)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logged = [(int(row["step"]), float(row["val/aupr"])) for row in csv.DictReader(file)]
    assert logged == [(step, pytest.approx(expected[step])) for step in (3, 6, 9, 12, 15, 16)]
    assert trainer.callback_metrics["val/aupr"].item() == pytest.approx(expected[16])


def test_a_blocked_evaluator_holds_up_nothing_and_keeps_only_the_newest_snapshots():
    gated = Gated()
    aupr = BackgroundAUPR(gated, every_n_steps=1, max_waiting=2)

    def pace(trainer, *_):
        assert gated.entered.wait(toys.PATIENCE)
        if trainer.global_step == 40:
            gated.gate.set()

    toys.trainer(max_steps=40, callbacks=[aupr, LambdaCallback(on_train_batch_end=pace)]).fit(
        toys.Logistic(), toys.loader()
    )
    assert [result.step for result in aupr.results] == [1, 39, 40]
    assert "BackgroundAUPR" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [8, 16, 24]),
        ({"check_val_every_n_epoch": 2}, [16, 24]),
        ({"val_check_interval": 0.5}, [4, 8, 12, 16, 20, 24]),
        ({"val_check_interval": 7}, [7, 14, 21, 24]),
    ],
)
def test_it_follows_the_trainers_validation_interval(options, steps):
    aupr = BackgroundAUPR(max_waiting=10)
    toys.trainer(max_epochs=3, callbacks=[aupr], **options).fit(toys.Logistic(), toys.loader(), toys.loader())
    assert [result.step for result in aupr.results] == steps


@pytest.mark.parametrize("max_steps", [1, -1])
def test_the_threads_exception_is_raised_from_fit(max_steps):
    x, y = toys.rows()
    x[0] = torch.nan
    trainer = toys.trainer(max_steps=max_steps, max_epochs=-1, callbacks=[BackgroundAUPR([(x, y)])])
    with pytest.raises(ValueError, match="1 of 256 scores are NaN"):
        trainer.fit(toys.Logistic(), toys.loader())


def test_late_results_reach_stock_monitors_once_each():
    class Frozen(toys.Logistic):
        def training_step(self, batch, batch_idx):
            return 0 * super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/aupr"}}

    gated, stopping = Gated(), EarlyStopping("val/aupr", mode="max", patience=100)
    release = LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.current_epoch == 3 and gated.gate.set())
    trainer = toys.trainer(max_epochs=6, callbacks=[BackgroundAUPR(gated, max_waiting=10), stopping, release])
    trainer.fit(Frozen(), toys.loader())
    assert stopping.wait_count == 5
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 / 2**5)
    assert trainer.lr_scheduler_configs[0].frequency == 1


def test_early_stopping_ends_an_endless_fit():
    stopping = EarlyStopping("val/aupr", mode="max", patience=2)
    trainer = toys.trainer(max_epochs=-1, callbacks=[BackgroundAUPR(), stopping])
    trainer.fit(toys.Logistic(learning_rate=0), toys.loader(), toys.loader())
    assert stopping.wait_count >= 2


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True}, {"sampler": SubsetRandomSampler(range(256))}],
    ids=["plain", "shuffled", "subset"],
)
def test_it_leaves_trainings_random_numbers_alone(options, tmp_path):
    def train(callbacks):
        L.seed_everything(0)
        model = toys.Logistic()
        model.linear = torch.nn.Sequential(torch.nn.Dropout(0.5), model.linear)
        toys.trainer(max_epochs=4, callbacks=callbacks).fit(model, toys.loader(shuffle=True))
        return model.linear[1].weight.tolist(), torch.rand(1).item(), np.random.rand(), random.random()

    assert train([BackgroundAUPR(toys.loader(**options)), BestCheckpoint(tmp_path)]) == train([])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*toys.rows(7, seed=1), strict=True)


SEVEN = TensorDataset(*toys.rows(7, seed=1))


@pytest.mark.parametrize(
    "validation",
    [
        DataLoader(SEVEN, batch_size=3, drop_last=True),
        DataLoader(SEVEN, batch_size=2, sampler=DistributedSampler(SEVEN, num_replicas=4, rank=0)),
        DataLoader(Stream(), batch_size=4, drop_last=True),
        [DataLoader(SEVEN, batch_size=6, num_workers=1)],
    ],
)
def test_no_validation_row_is_dropped_or_repeated(validation):
    seen = []

    class Watched(toys.Logistic):
        def forward(self, x):
            if not self.training:
                seen.extend(x.tolist())
            return super().forward(x).squeeze()

    toys.trainer(max_steps=1, callbacks=[BackgroundAUPR(validation)]).fit(Watched(), toys.loader())
    assert seen == SEVEN.tensors[0].tolist()


def test_several_labels_give_each_the_mean_and_the_pool():
    class Two(toys.Logistic):
        def forward(self, x):
            return super().forward(x) if self.training else x[:, :2]

    x, y = toys.rows()
    labels, aupr = torch.stack([y, 1 - y], dim=1), BackgroundAUPR()
    toys.trainer(max_steps=1, callbacks=[aupr]).fit(Two(), toys.loader(), DataLoader(TensorDataset(x, labels), 100))
    each = average_precision_score(labels, x[:, :2], average=None)
    micro = average_precision_score(labels, x[:, :2], average="micro")
    expected = {"val/aupr": each.mean(), "val/aupr_micro": micro, "val/aupr/0": each[0], "val/aupr/1": each[1]}
    assert aupr.results[0].metrics == pytest.approx(expected)


def test_another_modules_validation_step_still_runs_even_if_it_cannot_be_copied():
    class Validating(toys.Logistic):
        def validation_step(self, batch, batch_idx):
            self.log("val/rows", float(len(batch[0])), reduce_fx="sum")

    model = Validating()
    model.lock = threading.Lock()
    trainer = toys.trainer(max_epochs=1, callbacks=[BackgroundAUPR()])
    trainer.fit(model, toys.loader(), toys.loader())
    assert trainer.callback_metrics["val/rows"] == 256
    assert trainer.callback_metrics["val/aupr"].item() == pytest.approx(toys.sklearn_aupr(model, *toys.rows()))


def test_a_compiled_module_is_scored_on_the_snapshot_and_not_on_its_live_weights():
    gated, model, expected = Gated(), toys.Logistic(), []

    def note(trainer, module):
        expected.append(average_precision_score(toys.rows(seed=1)[1], module.linear(toys.rows(seed=1)[0]).detach()))
        if trainer.current_epoch == 2:
            gated.gate.set()

    aupr = BackgroundAUPR(gated)
    trainer = toys.trainer(max_epochs=3, callbacks=[aupr, LambdaCallback(on_train_epoch_end=note)])
    trainer.fit(torch.compile(model, backend="eager"), toys.loader())
    assert [result.metrics["val/aupr"] for result in aupr.results] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [BackgroundAUPR()], "nothing to score"),
        (lambda: [BackgroundAUPR(iter([]))], "read only once"),
        (lambda: [BackgroundAUPR([toys.loader(), toys.loader()])], "2 validation loaders"),
        (lambda: [BackgroundAUPR([{"x": 1}])], r"batches of \(x, y\); got dict"),
        (lambda: [BackgroundAUPR(toys.loader()), ModelCheckpoint(monitor="val/aupr")], "use BestCheckpoint"),
        (lambda: [BestCheckpoint()], "add BackgroundAUPR"),
    ],
)
def test_a_mistake_is_named(callbacks, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        toys.trainer(max_steps=1, callbacks=callbacks(), default_root_dir=tmp_path).fit(toys.Logistic(), toys.loader())


def test_snapshots_follow_an_interval_given_as_a_time():
    aupr = BackgroundAUPR(toys.loader(), max_waiting=9)
    toys.trainer(max_steps=3, val_check_interval={"microseconds": 1}, callbacks=[aupr]).fit(
        toys.Logistic(), toys.loader()
    )
    assert [result.step for result in aupr.results] == [1, 2, 3]
