"""Whole fits on real worker processes. Each launch takes seconds, so each test checks several things."""

import os
import sys
import warnings

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.strategies import ParameterServerStrategy
from tests import toys
from tests.toys import Noting, numbered

pytestmark = pytest.mark.timeout(240)


def test_one_worker_equals_the_single_device_trainer():
    class Varied(toys.Logistic):
        def __init__(self):
            super().__init__()
            frozen = nn.Linear(4, 4).requires_grad_(False)
            self.linear = nn.Sequential(frozen, nn.BatchNorm1d(4), nn.Dropout(0.2), self.linear)

        def configure_optimizers(self):
            groups = [{"params": self.linear[1].parameters(), "lr": 0.3}, {"params": self.linear[3].parameters()}]
            return torch.optim.Adam(groups)

    def train(strategy):
        L.seed_everything(0)
        toys.trainer(strategy=strategy, devices=1, max_epochs=3).fit(model := Varied(), toys.loader(shuffle=True))
        return model.state_dict()

    for strategy in ("kan_ps", "kan_ps_ensemble"):
        torch.testing.assert_close(train(strategy), train("auto"), rtol=0, atol=0)


@pytest.mark.parametrize(("strategy", "blocked"), [("kan_ps", 1), ("kan_ps_ensemble", 0)])
def test_nobody_waits_for_a_blocked_worker(tmp_path, strategy, blocked):
    class Blocking(Noting):
        def training_step(self, batch, batch_idx):
            self.log("synced", 1.0, sync_dist=True)
            if self.global_rank == blocked and self.global_step == 0:
                # The server must go on answering while rank 0's training thread is stuck.
                toys.wait_for(lambda: len(self.diary.read("merged")) == 2, "the others' steps and exchanges")
                self.diary.write(self.global_rank, woke=len(self.diary.read("rows")))
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.after_step = self.linear[1].weight.clone()

        def on_before_backward(self, loss):
            # Between steps, only a reply from the server changes the weights.
            self.replies += hasattr(self, "after_step") and not torch.equal(self.after_step, self.linear[1].weight)
            if self.global_rank != blocked and self.global_step >= 50 and self.replies >= 10 and not self.merged:
                self.merged = True
                self.diary.write(self.global_rank, merged=True)
            if len(self.diary.read("woke")):
                self.trainer.should_stop = True

    model = Blocking(tmp_path)
    model.replies, model.merged = 0, False
    trainer = toys.trainer(strategy=strategy, devices=3, max_epochs=-1, max_time="00:01:00:00")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, DataLoader(numbered(256), 16, shuffle=True))
    assert model.diary.values("woke")[0] >= 100
    assert all(worker.exchanges >= 10 for worker in trainer.strategy.report().workers if worker.rank != blocked)
    assert model.diary.values("final") == [model.weights()] * 3
    assert sum("sync_dist=True" in str(warning.message) for warning in caught) == 1


def test_each_row_is_used_once_an_epoch_and_the_trainer_can_be_used_again(tmp_path):
    class Splitting(Noting):
        def setup(self, stage):
            if stage == "fit":
                rank, strategy = self.global_rank, self.trainer.strategy
                total = strategy.reduce(torch.tensor(rank), reduce_op="sum").item()
                heard = [strategy.broadcast(f"from {rank}", src=2), total, self.all_gather(torch.tensor(rank)).tolist()]
                self.diary.write(rank, heard=heard, split=torch.randperm(9).tolist(), threads=torch.get_num_threads())

        def on_train_start(self):
            self.diary.write(self.global_rank, noise=torch.rand(1).item())

        def predict_step(self, batch, batch_idx):
            return batch[2]

    model, threads, environment = Splitting(tmp_path), torch.get_num_threads(), dict(os.environ)
    stock = ModelCheckpoint(tmp_path / "stock")
    strategy = ParameterServerStrategy(sync_every=2, workers_per_device=3)
    trainer = toys.trainer(strategy=strategy, devices=1, max_epochs=3, callbacks=[stock])
    trainer.fit(model, DataLoader(numbered(102), 10, shuffle=True))
    assert [model.rows_of_epoch(epoch) for epoch in range(3)] == [list(range(102))] * 3
    assert len({tuple(rows) for rows in model.diary.values("rows")}) == 33
    assert sum(worker.rows for worker in strategy.report().workers) == 3 * 102
    assert model.diary.values("heard") == [["from 2", 3, [0, 1, 2]]] * 3
    assert model.diary.values("split") == model.diary.values("split", 0) * 3
    assert len(set(model.diary.values("noise"))) == 3
    assert model.diary.values("final") == [model.weights()] * 3
    assert toys.loaded(Noting(tmp_path), stock.best_model_path).weights() == model.weights()
    assert torch.get_num_threads() == threads
    assert {name: os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")} == {
        name: environment.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    }
    assert torch.cat(trainer.predict(model, DataLoader(numbered(11), batch_size=2))).tolist() == list(range(11))

    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, DataLoader(numbered(102), 10, shuffle=True, num_workers=1))
    assert model.rows_of_epoch(3) == list(range(102))


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset[row] for row in range(len(self.dataset)))


@pytest.mark.parametrize(("batches", "iterable"), [((0, 2, 7), False), ((7, 2, 0), True)])
def test_loaders_built_for_each_worker_may_be_unequal_or_empty(tmp_path, batches, iterable):
    class Uneven(Noting):
        def train_dataloader(self):
            start = 4 * sum(batches[: self.global_rank])
            mine = torch.utils.data.Subset(numbered(36), range(start, start + 4 * batches[self.global_rank]))
            return DataLoader(Stream(mine) if iterable else mine, 4)

    model, best = Uneven(tmp_path), BestCheckpoint(tmp_path / "run")
    before, aupr = model.weights(), BackgroundAUPR(toys.loader(7, 2, seed=1))
    trainer = toys.trainer(
        strategy="kan_ps", devices=3, max_epochs=2, use_distributed_sampler=iterable, callbacks=[aupr, best]
    )
    trainer.fit(model)
    assert [model.rows_of_epoch(epoch) for epoch in range(2)] == [list(range(36))] * 2
    assert [worker.steps for worker in trainer.strategy.report().workers] == [2 * count for count in batches]
    assert model.diary.values("final") == [model.weights()] * 3 != [before] * 3
    assert aupr.results[-1].metrics["val/aupr"] == pytest.approx(toys.sklearn_aupr(model, *toys.rows(7, seed=1)))
    assert toys.loaded(Noting(tmp_path), tmp_path / "run/last.ckpt").weights() == model.weights()


def test_the_averaged_gradient_acts_through_a_loss_scaler_that_skips_steps(tmp_path):
    class Pushed(toys.Logistic):
        """Rank 1's gradient is 4 and rank 0's is 0, so rank 0's steps move only by the blend: (0 + (0 + 4) / 2) / 2."""

        def training_step(self, batch, batch_idx):
            self.before = self.linear.bias.item()
            overflow = self.global_rank == 1 and self.global_step in (1, 3)
            return self.linear.bias.sum() * (torch.inf if overflow else 4 * self.global_rank)

        def on_train_batch_end(self, *_):
            self.moves.append(round((self.linear.bias.item() - self.before) * 1024, 1))
            self.trainer.should_stop = self.global_rank == 0 and sum(map(bool, self.moves)) >= 5

        def configure_optimizers(self):
            self.moves = []
            return torch.optim.SGD(self.parameters(), lr=1 / 1024)

    scaled = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    strategy, model = ParameterServerStrategy("ensemble", sync_every=2), Pushed()
    toys.trainer(strategy=strategy, devices=2, max_epochs=-1, plugins=[scaled]).fit(model, toys.loader(4096, 4))
    # While rank 1 is skipping, its mean gradient is less than 4.
    assert min(model.moves) == -1
    assert max(model.moves) == 0


def test_schedules_validation_and_the_bar_follow_the_whole_job_past_a_slow_worker(tmp_path):
    class Scheduled(Noting):
        def configure_optimizers(self):
            first = torch.optim.SGD(self.parameters(), lr=0.1)
            cycle = torch.optim.lr_scheduler.OneCycleLR(first, 0.1, total_steps=self.trainer.estimated_stepping_batches)
            by_epoch = torch.optim.lr_scheduler.StepLR(first, 1, gamma=1.0)
            return [first], [{"scheduler": cycle, "interval": "step"}, by_epoch]

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 1 and self.global_step == 0:
                toys.wait_for(lambda: 2 in self.diary.values("validated", 0), "rank 0 to do all the rest")

        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_end(self):
            self.diary.write(self.global_rank, validated=self.current_epoch)

    class Bar(L.pytorch.callbacks.ProgressBar):
        def disable(self):
            pass

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.shown = batch_idx + 1, self.total_train_batches

    model, bar = Scheduled(tmp_path), Bar()
    options = {"callbacks": [bar], "enable_progress_bar": True, "num_sanity_val_steps": 0}
    trainer = toys.trainer(strategy="kan_ps", devices=2, max_epochs=3, **options)
    trainer.fit(model, DataLoader(numbered(160), 4, shuffle=True), toys.loader())
    fast, slow = trainer.strategy.report().workers
    assert fast.steps >= 100
    assert fast.steps + slow.steps == 120
    assert [model.rows_of_epoch(epoch) for epoch in range(3)] == [list(range(160))] * 3
    assert model.diary.values("validated", 0) == [0, 1, 2]
    assert [config.scheduler.last_epoch for config in trainer.lr_scheduler_configs] == [60, 3]
    assert bar.shown == (40, 40)


def test_several_loaders_and_a_custom_batch_sampler_are_split_without_padding(tmp_path):
    class Paired(Noting):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], batch_idx)

    batches = [list(range(start, min(start + 4, 18))) for start in range(0, 18, 4)]
    loaders = {"a": DataLoader(numbered(18), batch_sampler=batches), "b": toys.loader(8, 4, shuffle=True)}
    toys.trainer(strategy="kan_ps", devices=2, max_epochs=2).fit(model := Paired(tmp_path), loaders)
    assert [model.rows_of_epoch(epoch) for epoch in range(2)] == [list(range(18))] * 2


def test_skipped_steps_and_a_worker_that_diverges_do_no_harm(tmp_path, caplog):
    class Unsteady(Noting):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.global_rank == 0:
                self.trainer.should_stop = len(self.diary.read("sound")) > 30
                return None if self.global_step % 2 else loss
            if self.global_step > 3 and loss.isfinite():
                self.diary.write(1, sound=True)
            return loss * (torch.nan if self.global_step == 3 else 1)

    model, strategy = Unsteady(tmp_path), ParameterServerStrategy("ensemble", sync_every=2)
    toys.trainer(strategy=strategy, devices=2, max_epochs=-1).fit(model, DataLoader(numbered(256), 32, shuffle=True))
    assert [worker.refused for worker in strategy.report().workers] == [0, 1]
    assert "Worker 1 sent weights with NaN" in caplog.text
    assert toys.sklearn_aupr(model, *toys.rows()) > 0.7


def test_late_scores_cut_the_rate_on_every_worker_and_stop_them_all(tmp_path):
    class Plateau(toys.Logistic):
        def training_step(self, batch, batch_idx):
            return 0 * super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0, eps=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/aupr"}}

        def on_train_end(self):
            (aupr,) = (callback for callback in self.trainer.callbacks if isinstance(callback, BackgroundAUPR))
            rate = self.optimizers().param_groups[0]["lr"]
            toys.Diary(tmp_path).write(self.global_rank, rate=rate, results=len(aupr.results))

    callbacks = [BackgroundAUPR(), L.pytorch.callbacks.EarlyStopping("val/aupr", mode="max", patience=8)]
    toys.trainer(strategy="kan_ps", devices=2, max_epochs=-1, callbacks=callbacks).fit(
        Plateau(), toys.loader(), toys.loader()
    )
    notes = toys.Diary(tmp_path).read("rate")
    assert len(notes) == 2
    for note in notes:
        assert note["results"] >= 2
        assert note["rate"] == pytest.approx(0.1 / 2 ** (note["results"] - 1))


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's count of private memory")
def test_a_large_data_set_is_held_once(tmp_path):
    class Reading(toys.Logistic):
        def on_train_start(self):
            x = self.trainer.train_dataloader.dataset.tensors[0]
            total, start = x.sum().item(), x.data_ptr()
            (region,) = (
                region
                for region in psutil.Process().memory_maps(grouped=False)
                if int(region.addr.split("-")[0], 16) <= start < int(region.addr.split("-")[1], 16)
            )
            toys.Diary(tmp_path).write(self.global_rank, memory=[total, region.path, region.anonymous])

    data = TensorDataset(torch.ones(2**21, 4), torch.zeros(2**21))
    toys.trainer(strategy="kan_ps", devices=2, max_steps=1).fit(Reading(), DataLoader(data, 2**16))
    for total, path, private_bytes in (notes := toys.Diary(tmp_path).values("memory")):
        assert (total, private_bytes) == (2**23, 0)
        assert "memfd:kan_ps" in path
    assert len(notes) == 2


def test_a_trained_model_goes_on_with_new_arrays_under_its_own_preprocessing(tmp_path):
    model = KANClassifier([4])
    (alone := toys.trainer(max_steps=1)).fit(model, TableDataModule(*toys.rows()))
    preprocessing, best = model.preprocessing, BestCheckpoint(tmp_path)
    x, y = toys.rows(seed=5)
    trainer = toys.trainer(strategy="kan_ps", devices=2, max_epochs=2, callbacks=[BackgroundAUPR(), best])
    trainer.fit(model, TableDataModule(x * 3, y, batch_size=16))
    assert trainer.optimizers[0].defaults["lr"] == pytest.approx(alone.optimizers[0].defaults["lr"] * 2**0.85)
    stored = KANClassifier.load_from_checkpoint(best.best_model_path)
    assert torch.equal(stored.preprocessing.transform(x), preprocessing.transform(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ParameterServerStrategy("mean"), "mode must be"),
        (lambda: ParameterServerStrategy(sync_every=0), "sync_every must be"),
        (lambda: ParameterServerStrategy(max_restarts=-1), "max_restarts must be"),
        (lambda: ParameterServerStrategy(address="somewhere"), "HOST:PORT"),
        (lambda: toys.trainer(strategy=ParameterServerStrategy(min_workers=3), devices=2), "has only 2"),
        (lambda: toys.trainer(strategy="kan_ps", devices=2, sync_batchnorm=True), "sync_batchnorm"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
