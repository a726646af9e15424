import copy
import math

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.metrics import average_precision_score, log_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import FastKAN, KANClassifier, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.checkpoints import CheckpointError
from lightning_kan.data import DataError
from lightning_kan.models.loss import masked_loss
from lightning_kan.models.tabular import TabularKAN
from tests import toys

pytestmark = pytest.mark.timeout(180)


def ring(n, seed):
    """Positives lie on a ring, which no linear model finds, in units that are far from standard."""
    x = np.random.default_rng(seed).normal(size=(n, 4))
    return x * [1e4, 1e-3, 1, 1] + [5e5, 0, 0, 0], np.abs(np.hypot(x[:, 0], x[:, 1]) - 1.7) < 0.3


@pytest.mark.parametrize("widths", [[1, 8, 1], [2, 8, 1], [3, 1, 1]])
def test_narrow_tabular_networks_learn_a_sine(widths):
    torch.manual_seed(0)
    network, x = TabularKAN(widths, num_grids=8, dropout=0, backend="auto"), torch.rand(256, widths[0]) * 4 - 2
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        (loss := (network(x)[:, 0] - torch.sin(2 * x[:, 0])).square().mean()).backward()
        optimizer.step()
    assert loss < 0.005


def test_on_its_own_rows_the_centred_first_layer_averages_to_its_bias():
    network, x = TabularKAN([30, 2], num_grids=8, dropout=0, backend="auto"), torch.rand(300, 30).round() * 7
    network.standardise_like(x)
    network.centre_like(x)
    torch.testing.assert_close(network(x).mean(0), network.layers[0].base_linear.bias, atol=1e-5, rtol=0)


def test_a_checkpoint_carries_all_that_is_needed_to_score_raw_rows(tmp_path):
    torch.manual_seed(0)
    best, table = BestCheckpoint(tmp_path), TableDataModule(*ring(2000, 0), batch_size=64)
    toys.trainer(max_epochs=6, callbacks=[BackgroundAUPR(), best]).fit(KANClassifier([16], lr=0.01), table)
    model = KANClassifier.load_from_checkpoint(best.best_model_path, weights_only=True)
    x, y = ring(500, 1)
    scores = model.predict_proba(x)
    assert average_precision_score(y, scores) > 0.85
    # Rows predicted on their own must be scaled as in training, not by their own mean.
    for arguments in ({"model": model}, {"model": KANClassifier([16]), "ckpt_path": best.best_model_path}):
        (few,) = toys.trainer().predict(datamodule=TableDataModule(x[:3]), **arguments)
        torch.testing.assert_close(few, scores[:3], atol=1e-5, rtol=0)
    (again,) = toys.trainer().validate(model, TableDataModule(*ring(2000, 0)), verbose=False)
    assert again["val/aupr"] == pytest.approx(best.best_model_score, abs=1e-6)
    (tested,) = toys.trainer().test(model, TableDataModule(x, y), verbose=False)
    assert tested == pytest.approx(
        {"test/aupr": average_precision_score(y, scores), "test/loss": log_loss(y, scores)}, abs=1e-5
    )
    with pytest.raises(CheckpointError, match=r"hidden=\[16\], but the model has \[64\]"):
        toys.trainer().predict(KANClassifier(), TableDataModule(x), ckpt_path=best.best_model_path)


def test_a_loaders_own_tensors_are_standardised_in_the_network():
    torch.manual_seed(0)
    model, data = KANClassifier([16], lr=0.01), TensorDataset(*map(torch.tensor, ring(2000, 0)))
    toys.trainer(max_epochs=6).fit(model, DataLoader(data, 64, shuffle=True))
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


def test_an_empty_label_adds_nothing_to_the_loss_or_gradient():
    logits = torch.tensor([[0.5, -1.0], [2.0, 3.0]], requires_grad=True)
    loss = masked_loss(logits, torch.tensor([[1, math.nan], [0, 1]]))
    loss.backward()
    assert loss.item() == pytest.approx(log_loss([1, 0, 1], torch.tensor([0.5, 2, 3]).sigmoid()))
    assert (logits.grad == 0).tolist() == [[False, True], [False, False]]
    assert masked_loss(logits, torch.full((2, 2), math.nan)) == 0


def test_several_labels_with_gaps_are_learnt():
    torch.manual_seed(0)
    x = torch.randn(1500, 3)
    truth = torch.stack([x[:, 0] > 1, x[:, 1].abs() < 0.3], dim=1).float()
    y = torch.where(torch.rand(1500, 2) < 0.6, math.nan, truth)
    model = KANClassifier([16], lr=0.02)
    toys.trainer(max_epochs=8).fit(model, TableDataModule(x, y, batch_size=64))
    scores = model.predict_proba(x)
    assert min(average_precision_score(truth, scores, average=None)) > 0.9
    torch.testing.assert_close(scores.mean(0).float(), truth.mean(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("background", [False, True])
def test_with_no_limit_it_stops_by_itself(background, recwarn):
    trainer = toys.trainer(callbacks=[BackgroundAUPR()] if background else [])
    trainer.fit(KANClassifier([2], lr=0), toys.loader(), toys.loader())
    assert trainer.max_epochs == 100
    assert 11 <= trainer.current_epoch <= (100 if background else 11)
    assert trainer.early_stopping_callback.wait_count >= 10
    assert not [warning for warning in recwarn if "max_epochs" in str(warning.message)]


def test_a_limit_and_a_rate_that_the_user_set_are_kept():
    trainer = toys.trainer(max_epochs=13)
    trainer.fit(KANClassifier([2], lr=1e-9), toys.loader(), toys.loader())
    assert trainer.current_epoch == 13
    assert trainer.optimizers[0].defaults["lr"] == 1e-9
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-9 / 20)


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
    trainer.fit(model := KANClassifier([8], lr=0.02), toys.loader(), toys.loader(seed=1))
    assert aupr.results[-1].metrics["val/aupr"] > 0.7
    assert copy.deepcopy(model).predict_proba(toys.rows()[0]).shape == (256,)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(4, 3), torch.arange(4)), "labels must be 0, 1.*found 2"),
        ((torch.tensor([[1, math.nan]]), torch.ones(1)), "feature 1 holds NaN"),
        ((torch.ones(4, 3, 2), torch.ones(4)), r"shaped \(4, 3, 2\)"),
        ({"x": torch.ones(4, 3)}, "got a dict"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    with pytest.raises(DataError, match=message):
        toys.trainer(max_steps=1).fit(KANClassifier(), DataLoader([batch], batch_size=None))


@pytest.mark.parametrize("options", [{"hidden": 64}, {"hidden": [0]}, {"recipe": "mlp"}, {"lr": -1}, {"backend": "x"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KANClassifier(**options)


def test_a_weight_counts_as_that_many_copies_of_its_row():
    logits, y, weights = torch.tensor([0.5, -1.0, 2.0]), torch.tensor([1.0, 0, 0]), torch.tensor([2.0, 1, 0])
    assert masked_loss(logits, y, weights).item() == pytest.approx(log_loss(y, logits.sigmoid(), sample_weight=weights))
    torch.testing.assert_close(masked_loss(logits[:, None], y[:, None], weights), masked_loss(logits, y, weights))
