"""The callbacks with other people's modules, batches and callbacks."""

import os
import sys

import lightning as L
import optuna
import pytest
import torch
from optuna_integration import PyTorchLightningPruningCallback
from sklearn.metrics import average_precision_score
from torch import nn
from torch.utils.data import DataLoader

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan._core.checkpoint import read_score
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint, Plots
from tests import toys

pytestmark = pytest.mark.timeout(200)

X, Y = toys.rows()


class Bert(L.LightningModule):
    def __init__(self):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        self.bert = BertForSequenceClassification(BertConfig(vocab_size=12, max_position_embeddings=8, **sizes))

    def forward(self, **batch):
        return self.bert(**batch)

    def training_step(self, batch, index):
        return self(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def test_a_hugging_face_classifier_is_scored_under_kan_ps(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, os.path.join(sys.prefix, "apart")])  # Where `make test` puts it.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tokens = torch.randint(12, (300, 4))
    labels = (tokens == 0).any(1).long()
    loader = DataLoader([{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)], 20)
    scoring = BackgroundAUPR(loader, scores=lambda module, batch: (module(**batch).logits, batch["labels"]))
    callbacks = [scoring, best := BestCheckpoint(tmp_path), Plots()]
    toys.trainer(strategy="kan_ps", devices=2, max_epochs=14, callbacks=callbacks).fit(Bert(), loader)
    logits = toys.loaded(Bert(), best.best_model_path).eval()(input_ids=tokens).logits.detach()
    assert average_precision_score(labels, logits.softmax(1)[:, 1]) == pytest.approx(best.best_model_score, abs=1e-3)
    assert best.best_model_score > 0.8
    assert (tmp_path / "plots/precision_recall.csv").exists()


def test_dict_batches_with_no_scores_function_name_it():
    with pytest.raises(ValueError, match=r"got dict.*scores="):
        toys.trainer(max_steps=1, callbacks=[BackgroundAUPR([{"x": X}])]).fit(toys.Logistic(), toys.loader())


class TwoLogits(toys.Logistic):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def on_after_batch_transfer(self, batch, index):
        x, y = batch
        return -x + self.trainer.training * torch.randn_like(x), y


class Records(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader([{"x": x, "y": y} for x, y in zip(X, Y.long(), strict=True)], 51)

    val_dataloader = train_dataloader

    def on_before_batch_transfer(self, batch, index):
        return batch["x"], batch["y"]


def test_two_logits_and_the_transfer_hooks_score_as_validation_would(tmp_path):
    callbacks = [scoring := BackgroundAUPR(), BestCheckpoint(tmp_path), Plots()]
    toys.trainer(max_epochs=3, callbacks=callbacks).fit(model := TwoLogits(), Records())
    expected = average_precision_score(Y, model(-X).softmax(1)[:, 1].detach())
    assert scoring.results[-1].metrics == {"val/aupr": pytest.approx(expected)}
    assert expected > 0.8
    assert (tmp_path / "plots/curves.png").exists()


class Validating(toys.Logistic):
    def validation_step(self, batch, index):
        self.log("val/rows", float(len(batch[0])))


@pytest.mark.parametrize("module", [toys.Logistic, Validating, lambda: KANClassifier([4])])
def test_optuna_sees_each_score_once_at_its_own_epoch(module, recwarn):
    (study := optuna.create_study(pruner=optuna.pruners.NopPruner())).enqueue_trial({})
    callbacks = [scoring := BackgroundAUPR(max_waiting=9), PyTorchLightningPruningCallback(study.ask(), "val/aupr")]
    toys.trainer(max_epochs=5, callbacks=callbacks).fit(module(), toys.loader(), toys.loader(seed=1))
    assert study.trials[0].intermediate_values == {each.epoch: each.metrics["val/aupr"] for each in scoring.results}
    assert len(scoring.results) == 5
    assert not [each for each in recwarn if "report" in str(each.message) or "not in the eval" in str(each.message)]


def test_optuna_prunes():
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=1.1)).ask()
    trainer = toys.trainer(
        max_epochs=-1, callbacks=[BackgroundAUPR(), PyTorchLightningPruningCallback(trial, "val/aupr")]
    )
    with pytest.raises(optuna.TrialPruned):
        trainer.fit(toys.Logistic(), toys.loader(), toys.loader(seed=1))


def test_a_large_validation_set_ranks_on_a_sample_and_scores_the_best_on_all(tmp_path):
    x, y = toys.rows(2000, seed=1)
    callbacks = [scoring := BackgroundAUPR(max_rows=200, max_waiting=9), best := BestCheckpoint(tmp_path)]
    table = TableDataModule(X, Y, val_path=x, val_labels=y, batch_size=64)
    toys.trainer(max_epochs=4, callbacks=callbacks).fit(KANClassifier([4]), table)
    model, stored = KANClassifier.load_from_checkpoint(best.best_model_path), read_score(tmp_path / "best.ckpt")
    assert stored.score == best.best_model_score == pytest.approx(average_precision_score(y, model.predict_proba(x)))
    assert stored.sample_score == max(each.metrics["val/aupr"] for each in scoring.results) != stored.score
    assert (model.predict_proba(x) >= model.threshold(recall=1))[y == 1].all()


def test_a_callback_that_follows_validations_batches_is_not_given_an_end_without_them():
    class Gathering(L.Callback):
        def on_validation_start(self, *_):
            self.batches = []

        def on_validation_end(self, *_):
            self.batches.clear()

    toys.trainer(max_epochs=2, callbacks=[scoring := BackgroundAUPR(), Gathering()]).fit(
        toys.Logistic(), toys.loader(), toys.loader(seed=1)
    )
    assert scoring.results
