"""The KAN's training step, with no Trainer and under one."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan.data import DataError
from lightning_kan.models.options import KANOptions
from lightning_kan.models.planning import draw_plan
from lightning_kan.models.step import TrainingStep, WeightAverage, make_optimizer, rate_factor
from tests import toys

STEPS = 8


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        (KANClassifier, lambda x: (x[:, 0] > 0.5).float(), {"dropout": 0.0}),
        (KANClassifier, lambda x: x[:, :3].argmax(1), {"recipe": "fastkan"}),
        (KANRegressor, lambda x: 100 + 7 * x[:, :2], {}),
    ],
)
def test_a_plain_loop_gives_the_weights_that_a_trainer_does(kind, target, options):
    x = toys.rows(32 * STEPS)[0]
    loader = DataLoader(TensorDataset(x, target(x)), batch_size=32)
    torch.manual_seed(1)
    toys.trainer(max_steps=STEPS).fit(model := kind(**options), loader)

    torch.manual_seed(1)
    draft = draw_plan(loader, kind.task, options := KANOptions(**options))
    step = TrainingStep(draft.build(options), draft.objective)
    step.average = WeightAverage(step.network, None) if options.recipe == "tabular" else None
    optimizer = make_optimizer(step.network.parameters(), options, draft.defaults)
    for number, batch in enumerate(loader):
        step(batch, optimizer, rate_factor(number, number / STEPS))
    if step.average is not None:
        step.average.show(True)
    torch.testing.assert_close(step.network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_the_options_have_the_defaults_of_the_models():
    assert vars(KANOptions()) == dict(KANClassifier().hparams)
    assert KANOptions.of(KANRegressor().hparams) == KANOptions()


def test_no_rows_are_refused():
    with pytest.raises(DataError, match="gave no rows"):
        draw_plan([], "classification", KANOptions())


class Watching(L.Callback):
    def __init__(self):
        self.steps = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps += 1


@pytest.mark.timeout(120)
@pytest.mark.parametrize("strategy", ["auto", "kan_ps"])
def test_direct_steps_leave_what_lightnings_own_do(tmp_path, monkeypatch, strategy):
    def fit(*callbacks):
        torch.manual_seed(0)
        logger, model = CSVLogger(tmp_path), KANClassifier([6, 4], class_weight="balanced")
        options = {"max_steps": 37, "log_every_n_steps": 7, "val_check_interval": 5, "strategy": strategy, "devices": 1}
        saving = ModelCheckpoint(
            f"{logger.log_dir}/saved",
            "{step}{train/loss:.4f}",
            save_top_k=-1,
            every_n_train_steps=4,
            auto_insert_metric_name=False,
        )
        options["enable_checkpointing"] = True
        trainer = toys.trainer(callbacks=[*callbacks, saving], logger=logger, **options)
        trainer.fit(model, TableDataModule(*toys.rows(600), batch_size=32))
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        stored = torch.load(tmp_path / "a.ckpt")
        assert type(trainer.fit_loop.epoch_loop).__module__.startswith("lightning.")
        counts = stored["loops"], stored["lr_schedulers"], Path(logger.experiment.metrics_file_path).read_text()
        counts += (sorted(path.name for path in Path(saving.dirpath).iterdir()),)
        return counts, (stored["state_dict"], stored["optimizer_states"][0]["state"], trainer.callback_metrics)

    direct, take = [], TrainingStep.take
    monkeypatch.setattr(TrainingStep, "take", lambda *given: direct.append(given[3]) or take(*given))
    slow, pilot = fit(watching := Watching()), len(direct)
    fast = fit()
    assert watching.steps == 37
    assert direct[2 * pilot :] == [step - 1 for step in range(1, 37) if step % 7 and step % 16]
    assert fast[0] == slow[0]
    torch.testing.assert_close(fast[1], slow[1], rtol=0, atol=0)


def test_a_batch_of_none_is_skipped_and_an_optimiser_may_need_a_closure():
    class WithLBFGS(KANClassifier):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=2)

    toys.trainer(max_steps=3).fit(WithLBFGS([4]), toys.loader())
    loader, trainer = toys.loader(), toys.trainer(max_epochs=1)
    stock = loader.collate_fn
    loader.collate_fn = lambda rows: None if trainer.fit_loop.epoch_loop.batch_idx == 1 else stock(rows)
    trainer.fit(KANClassifier([4]), loader)
    assert trainer.global_step == len(loader) - 1
