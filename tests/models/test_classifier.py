import copy
import csv
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import average_precision_score, log_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import FastKAN, KANClassifier, TableDataModule
from lightning_kan._core.checkpoint import CheckpointError, find_best_checkpoint, read_checkpoint
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.data import DataError
from lightning_kan.models.defaults import defaults_for
from tests import toys

pytestmark = pytest.mark.timeout(180)


def ring(n, seed):
    """Positives lie on a ring, which no linear model finds, in units that are far from standard."""
    x = np.random.default_rng(seed).normal(size=(n, 4))
    return x * [1e4, 1e-3, 1, 1] + [5e5, 0, 0, 0], np.abs(np.hypot(x[:, 0], x[:, 1]) - 1.7) < 0.3


def test_a_checkpoint_carries_all_that_is_needed_to_score_raw_rows(tmp_path):
    torch.manual_seed(0)
    best, table = BestCheckpoint(tmp_path), TableDataModule(*ring(2000, 0), batch_size=64)
    toys.trainer(max_epochs=14, callbacks=[BackgroundAUPR(), best]).fit(KANClassifier([16, 16]), table)
    model = KANClassifier.load_from_checkpoint(best.best_model_path, weights_only=True)
    x, y = ring(500, 1)
    scores = model.predict_proba(x)
    assert average_precision_score(y, scores) > 0.85
    # Rows predicted on their own must be scaled as in training, not by their own mean.
    for arguments in ({"model": model}, {"model": KANClassifier(), "ckpt_path": best.best_model_path}):
        (few,) = toys.trainer().predict(datamodule=TableDataModule(x[:3]), **arguments)
        torch.testing.assert_close(few, scores[:3], atol=1e-5, rtol=0)
    (again,) = toys.trainer().validate(model, TableDataModule(*ring(2000, 0)), verbose=False)
    assert again["val/aupr"] == pytest.approx(best.best_model_score, abs=1e-6)
    (tested,) = toys.trainer().test(model, TableDataModule(x, y), verbose=False)
    assert tested == pytest.approx(
        {"test/aupr": average_precision_score(y, scores), "test/loss": log_loss(y, scores)}, abs=1e-5
    )
    with pytest.raises(CheckpointError, match=r"hidden=\[16, 16\], but the model has \[64\]"):
        toys.trainer().predict(KANClassifier([64]), TableDataModule(x), ckpt_path=best.best_model_path)


def test_a_loaders_own_tensors_are_standardised_in_the_network():
    torch.manual_seed(0)
    model, data = KANClassifier([16, 16]), TensorDataset(*map(torch.tensor, ring(2000, 0)))
    toys.trainer(max_epochs=14).fit(model, DataLoader(data, 64, shuffle=True))
    x, y = ring(500, 1)
    assert average_precision_score(y, model.predict_proba(x)) > 0.85
    with pytest.raises(DataError, match="would rescale"):
        toys.trainer().predict(model, TableDataModule(x))


def test_the_fastkan_recipe_is_the_published_network():
    model, (x, _) = KANClassifier([5], "fastkan"), toys.rows()
    toys.trainer(max_steps=2).fit(model, toys.loader())
    published = FastKAN([4, 5, 1], backend="plain")
    published.load_state_dict(model.network.state_dict())
    torch.testing.assert_close(model(x), published(x)[:, 0])


def test_several_labels_with_gaps_are_learnt():
    torch.manual_seed(0)
    x = torch.randn(1500, 3)
    truth = torch.stack([x[:, 0] > 1, x[:, 1].abs() < 0.3], dim=1).float()
    y = torch.where(torch.rand(1500, 2) < 0.6, math.nan, truth)
    model = KANClassifier([16], learning_rate=0.02)
    toys.trainer(max_epochs=8).fit(model, TableDataModule(x, y, batch_size=64))
    scores = model.predict_proba(x)
    assert min(average_precision_score(truth, scores, average=None)) > 0.9
    torch.testing.assert_close(scores.mean(0).float(), truth.mean(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("background", [False, True])
def test_with_no_limit_it_stops_by_itself(background, recwarn):
    trainer = toys.trainer(callbacks=[BackgroundAUPR(max_waiting=107)] if background else [])
    trainer.fit(KANClassifier([2], members=1, learning_rate=0), toys.loader(64), toys.loader(64))
    patience = math.ceil(trainer.max_epochs / 3)
    assert 40 < trainer.max_epochs <= 107
    assert patience < trainer.current_epoch <= (trainer.max_epochs if background else patience + 1)
    assert trainer.early_stopping_callback.wait_count >= patience
    assert not [warning for warning in recwarn if "max_epochs" in str(warning.message)]


def test_a_limit_and_a_rate_that_the_user_set_are_kept():
    trainer = toys.trainer(max_epochs=13)
    trainer.fit(KANClassifier([2], learning_rate=1e-9), toys.loader(), toys.loader())
    assert trainer.current_epoch == 13
    assert trainer.optimizers[0].defaults["lr"] == 1e-9
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-9 / 50)


class OwnValidation(KANClassifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("kind", "monitor", "blocks"),
    [(KANClassifier, "val/aupr", False), (KANClassifier, "val/loss", True), (OwnValidation, "val/aupr", True)],
)
def test_the_blocking_pass_is_skipped_only_when_nothing_needs_it(kind, monitor, blocks):
    trainer = toys.trainer(max_epochs=1, callbacks=[BackgroundAUPR(), EarlyStopping(monitor)])
    model = kind([2])
    trainer.fit(model, toys.loader(), toys.loader())
    assert ("val/loss" in trainer.callback_metrics) == blocks
    assert "val/loss" in trainer.validate(model, toys.loader(), verbose=False)[0]


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true"])
def test_other_precisions_learn(precision):
    torch.manual_seed(0)
    aupr = BackgroundAUPR()
    trainer = toys.trainer(max_epochs=4, precision=precision, gradient_clip_val=1.0, callbacks=[aupr])
    trainer.fit(model := KANClassifier([8], learning_rate=0.02), toys.loader(), toys.loader(seed=1))
    assert aupr.results[-1].metrics["val/aupr"] > 0.7
    assert copy.deepcopy(model).predict_proba(toys.rows()[0]).shape == (256,)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(4, 3), torch.arange(4.0)), "labels must be 0, 1.*found 2.*as integers"),
        ((torch.ones(4, 3), torch.tensor([0, 1, 2, -1])), "of class -1"),
        ((torch.tensor([[1, math.nan]]), torch.ones(1)), "feature 1 holds NaN"),
        ((torch.ones(4, 3, 2), torch.ones(4)), r"shaped \(4, 3, 2\)"),
        ({"x": torch.ones(4, 3)}, "got a dict"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    with pytest.raises(DataError, match=message):
        toys.trainer(max_steps=1).fit(KANClassifier(), DataLoader([batch], batch_size=None))


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 64},
        {"hidden": [0]},
        {"recipe": "mlp"},
        {"learning_rate": -1},
        {"backend": "x"},
        {"members": 0},
        {"class_weight": [1, -1]},
        {"class_weight": "even"},
        {"num_classes": 1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KANClassifier(**options)


def test_a_wrong_label_after_the_first_rows_is_named():
    x, y = toys.rows(70_000)
    y[-1] = 2
    with pytest.raises(DataError, match="found 2"):
        toys.trainer(max_epochs=1).fit(KANClassifier([2], members=1), DataLoader(TensorDataset(x, y), 8192))


def three_classes(n, seed):
    """Rows, their classes, and the true probabilities of those."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 3, generator=generator)
    truth = torch.stack([2 * x[:, 0], 2 * x[:, 1].abs() - 1, -2 * x[:, 0] - 2], 1).softmax(1)
    return x, torch.multinomial(truth, 1, generator=generator)[:, 0], truth


@pytest.mark.parametrize("class_weight", [None, "balanced", {"Rare": 20}], ids=str)
def test_named_classes_get_their_true_probabilities_whatever_their_weights(tmp_path, class_weight):
    x, y, _ = three_classes(6000, 0)
    names = np.array(["Common", "other", "Rare"], object)[y]
    names[::50] = None
    best, table = BestCheckpoint(tmp_path), TableDataModule(x, names, batch_size=128)
    model = KANClassifier(class_weight=class_weight, calibrate=False)
    toys.trainer(max_epochs=4, callbacks=[BackgroundAUPR(), best]).fit(model, table)
    x, y, truth = three_classes(2000, 1)
    scores = KANClassifier.load_from_checkpoint(best.best_model_path).predict_proba(x)
    assert model.output_names == ["Common", "other", "Rare"]
    assert (scores - truth).abs().mean() < 0.04
    (tested,) = toys.trainer().test(model, TableDataModule(x, np.array(["common", "other", "rare"])[y]), verbose=False)
    scores = model.predict_proba(x)
    assert tested["test/aupr"] == pytest.approx(average_precision_score(np.eye(3)[y], scores), abs=1e-5)
    assert tested["test/aupr/Rare"] == pytest.approx(average_precision_score(y == 2, scores[:, 2]), abs=1e-5)
    assert tested["test/loss"] == pytest.approx(log_loss(y, scores), abs=1e-5)


def test_a_loaders_class_indices_are_learnt_and_the_kept_score_is_of_the_calibrated_model(tmp_path):
    train, val = (DataLoader(TensorDataset(*three_classes(n, n)[:2]), batch_size=64) for n in (400, 641))
    best = BestCheckpoint(tmp_path)
    toys.trainer(max_epochs=3, callbacks=[BackgroundAUPR(), best]).fit(KANClassifier(learning_rate=0.001), train, val)
    model, (x, y) = KANClassifier.load_from_checkpoint(best.best_model_path), val.dataset.tensors
    assert abs(model.calibration.slope[0] - 1) > 0.1
    assert average_precision_score(np.eye(3)[y], model.predict_proba(x)) == pytest.approx(best.best_model_score)


def test_a_class_weight_decides_whose_rows_a_weak_model_fits():
    """Class 1 is told from 0 by the first feature, and 2 by the second. One hidden unit cannot serve both."""
    y = torch.arange(3000) % 3
    x, found = torch.randn(3000, 2) + 2 * torch.eye(3)[y][:, 1:], []
    for weights in ([1, 1, 0.02], [1, 0.02, 1]):
        model = KANClassifier([1], members=1, num_grids=2, dropout=0.0, class_weight=weights)
        toys.trainer(max_epochs=6).fit(model, TableDataModule(x, y, batch_size=64))
        odds = model.predict_proba(x).log()
        found.append(average_precision_score(y[y < 2], (odds[:, 1] - odds[:, 0])[y < 2]))
    assert found[0] > found[1] + 0.02


@pytest.mark.parametrize(("weights", "message"), [([1, 2, 3], "3 weights.*2 classes"), ({"maybe": 2}, "names 'maybe'")])
def test_class_weights_that_do_not_fit_are_named(weights, message):
    with pytest.raises(DataError, match=message):
        toys.trainer(max_steps=1).fit(KANClassifier([2], class_weight=weights), toys.loader())


@pytest.mark.parametrize("background", [False, True])
def test_an_overconfident_fit_ends_calibrated(background):
    def noisy(n, seed):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(n, 20, generator=generator)
        return x, torch.bernoulli((x[:, 0] - 1.5).sigmoid(), generator=generator)

    train, val = (DataLoader(TensorDataset(*noisy(n, n)), batch_size=512) for n in (200, 3000))
    x, y, losses = *noisy(4000, 1), []
    for calibrate in (False, None):
        model = KANClassifier([16], members=1, calibrate=calibrate, weight_decay=0.2, dropout=0.1)
        options = {"callbacks": [BackgroundAUPR()] if background else [], "check_val_every_n_epoch": 40}
        toys.trainer(max_epochs=40, **options).fit(model, train, val)
        losses.append(log_loss(y, scores := model.predict_proba(x)))
    assert losses[1] < min(losses[0] - 0.1, log_loss(y, torch.full_like(y, y.mean())))
    for rows in scores.argsort().chunk(4):
        assert scores[rows].mean() == pytest.approx(y[rows].mean().item(), abs=0.05)


class Trail(Callback):
    """Notes the first bias after each step, and stops at `last`."""

    def __init__(self, last=None):
        self.biases, self.last = [], last

    def on_train_batch_end(self, trainer, module, *_):
        self.biases.append(module.network.first.lines.bias.detach().clone())
        trainer.should_stop = trainer.global_step == self.last


def test_the_moving_average_is_scored_and_kept_and_training_goes_on_from_the_weights_themselves(tmp_path):
    def fit(*callbacks, ckpt_path=None):
        torch.manual_seed(0)
        trainer = toys.trainer(max_epochs=4, callbacks=list(callbacks))
        trainer.fit(model := KANClassifier([4], dropout=0.0), toys.loader(), toys.loader(seed=1), ckpt_path=ckpt_path)
        return model, trainer.callback_metrics["val/aupr"].item()

    model, blocking_score = fit(whole := Trail())
    expected = whole.biases[0]
    for step, bias in enumerate(whole.biases):
        expected = expected + (bias - expected) * 8 / (step + 8)
    torch.testing.assert_close(model.network.first.lines.bias, expected)
    assert not torch.allclose(expected, whole.biases[-1], atol=1e-4)
    assert blocking_score == pytest.approx(toys.sklearn_aupr(model, *toys.rows(seed=1)))
    assert fit(BackgroundAUPR())[1] == pytest.approx(blocking_score)

    fit(Trail(last=16), BackgroundAUPR(), BestCheckpoint(tmp_path))
    resumed, _ = fit(rest := Trail(), BackgroundAUPR(), BestCheckpoint(tmp_path), ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(rest.biases, whole.biases[16:])
    torch.testing.assert_close(resumed.network.first.lines.bias, expected)


def test_it_compiles_as_one_graph():
    model, (x, _) = KANClassifier([4]), toys.rows()
    toys.trainer(max_steps=2).fit(model, toys.loader())
    torch.testing.assert_close(torch.compile(model.eval(), fullgraph=True, backend="aot_eager")(x), model(x))
    assert [model(rows).shape for rows in (x[0], x[:0], x.view(2, -1, 4))] == [(), (0,), (2, 128)]


def test_options_from_numpy_are_stored_as_builtins_and_a_bare_model_resumes_with_them(tmp_path):
    options = {
        "num_grids": np.int64(5),
        "dropout": np.float64(0.25),
        "class_weight": dict(zip(np.arange(2), np.ones(2) * 2, strict=True)),
    }
    callbacks = [BackgroundAUPR(), BestCheckpoint(tmp_path)]
    toys.trainer(max_epochs=1, callbacks=callbacks).fit(
        KANClassifier(np.array([4]), **options), toys.loader(), toys.loader()
    )
    path = tmp_path / "last.ckpt"
    assert read_checkpoint(path)["hyper_parameters"]["class_weight"] == {0: 2, 1: 2}
    toys.trainer(max_epochs=2, callbacks=callbacks).fit(
        model := KANClassifier(), toys.loader(), toys.loader(), ckpt_path=path
    )
    assert (model.network.dropout.p, model.network.layers[0].rbf.num_grids) == (0.25, 5)
    assert model.hparams["class_weight"] == {0: 2, 1: 2}


def test_an_earlier_calibration_does_not_outlive_its_weights():
    toys.trainer(max_epochs=1).fit(model := KANClassifier([4]), toys.loader(), toys.loader(seed=1))
    assert model.calibration.slope != 1
    toys.trainer(max_epochs=1).fit(model, toys.loader())
    assert (model.calibration.slope, model.calibration.shift) == (1, 0)


@pytest.mark.parametrize("labels", [[1, 2] * 50, [0, 1] * 49 + [0, 99], list(range(0, 1000, 10))])
def test_integers_that_are_no_class_indices_are_refused(labels):
    with pytest.raises(DataError, match="do not look like classes"):
        toys.trainer().fit(KANClassifier(), DataLoader(TensorDataset(torch.randn(100, 2), torch.tensor(labels)), 50))


def test_of_perfect_rankings_the_one_with_the_best_probabilities_is_kept(tmp_path):
    y = (torch.arange(200) % 2).float()
    rows = DataLoader(TensorDataset(torch.randn(200, 2) + 8 * y[:, None], y), 50)
    aupr, best = BackgroundAUPR(max_waiting=20), BestCheckpoint(tmp_path)
    toys.trainer(max_epochs=12, callbacks=[aupr, best]).fit(KANClassifier([4], learning_rate=0.005), rows, rows)
    first = next(result.step for result in aupr.results if result.metrics["val/aupr"] == 1)
    assert read_checkpoint(find_best_checkpoint(tmp_path))["global_step"] > first + 16


def test_the_knots_span_a_sorted_table():
    x = torch.linspace(0, 1, 100_000)[:, None]
    rows = DataLoader(TensorDataset(x, x[:, 0] > 0.9), 20_000)
    toys.trainer(max_steps=1).fit(model := KANClassifier([2], members=1), rows)
    assert model.network.first.terms[0].knots.max() > 0.99


def test_the_rate_falls_within_a_limit_of_time():
    trainer = toys.trainer(max_time={"milliseconds": 1})
    trainer.fit(KANClassifier([2], learning_rate=1), toys.loader())
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.02)


def test_lightnings_averaging_is_refused_rather_than_left_empty():
    with pytest.raises(ValueError, match="WeightAveraging copies the model"):
        toys.trainer(callbacks=[WeightAveraging()]).fit(KANClassifier(), toys.loader())


def test_each_steps_own_loss_reaches_the_callbacks_the_bar_and_the_logger(tmp_path):
    losses, seen = [], []

    class Watch(Callback):
        def on_before_backward(self, trainer, module, loss):
            losses.append(loss.item())

        def on_train_batch_end(self, trainer, *_):
            seen.append((trainer.callback_metrics["train/loss"].item(), trainer.progress_bar_metrics["train/loss"]))

    logger = CSVLogger(tmp_path)
    trainer = toys.trainer(max_epochs=2, val_check_interval=3, log_every_n_steps=1, logger=logger, callbacks=[Watch()])
    trainer.fit(KANClassifier([4]), TableDataModule(*ring(600, 0), batch_size=64))
    with open(logger.experiment.metrics_file_path) as file:
        logged = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert len(set(losses)) == trainer.global_step > 12
    assert logged == losses
    assert seen == list(zip(losses, losses, strict=True))


@pytest.mark.parametrize("strategy", ["auto", "kan_ps"])
def test_a_fit_that_is_still_gaining_goes_on_and_so_does_its_resume(tmp_path, strategy):
    x = torch.randn(6000, 6, generator=torch.Generator().manual_seed(0))
    table = TableDataModule(x, x[:, :2].sum(1) > 1, batch_size=128)

    def fit(callback=(), path=None, **limit):
        scoring = BackgroundAUPR(max_waiting=99)
        trainer = toys.trainer(strategy=strategy, devices=1, callbacks=[scoring, *callback], **limit)
        torch.manual_seed(0)
        trainer.fit(KANClassifier([4], members=1, learning_rate=2e-4), table, ckpt_path=path)
        return trainer, scoring.results[-1].metrics["val/aupr"]

    trainer, score = fit([ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    budget = defaults_for(trainer.lightning_module.network_plan, trainer.num_training_batches).epochs
    assert trainer.current_epoch in (2 * budget, 4 * budget)
    assert score > fit(max_epochs=budget)[1] + 0.02
    resumed, again = fit(path=tmp_path / f"epoch={trainer.current_epoch - 2}.ckpt")
    assert (resumed.current_epoch, again) == (trainer.current_epoch, pytest.approx(score, abs=0.01))


def test_threads_that_predict_at_once_get_no_dropout_and_leave_each_parts_mode():
    toys.trainer(max_steps=2).fit(model := KANClassifier([4], dropout=0.5), toys.loader())
    model.train().network.first.eval()
    x = toys.rows(2000)[0]
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat([*pool.map(model.predict_proba, x.split(16))]), model.predict_proba(x))
    assert (model.training, model.network.dropout.training, model.network.first.training) == (True, True, False)
