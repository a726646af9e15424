import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import root_mean_squared_error
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import KANClassifier, KANRegressor, TableDataModule, find_best_checkpoint
from lightning_kan._core.checkpoint import CheckpointError
from lightning_kan.callbacks import BackgroundAUPR, BackgroundRMSE, BestCheckpoint
from lightning_kan.data import DataError, convert
from tests import toys

pytestmark = pytest.mark.timeout(180)


def frame(n, seed, offset=0.0, unit=1.0):
    x = np.random.default_rng(seed).normal(size=(n, 2))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": (np.sin(2 * x[:, 0]) + x[:, 1] ** 2) * unit + offset})


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e12, 10), (0, 1e-40)])
def test_it_learns_in_any_units_and_keeps_the_lowest_error(tmp_path, offset, unit):
    scoring, best = BackgroundRMSE(max_waiting=9), BestCheckpoint(tmp_path, top_k=2)
    table = TableDataModule(frame(2000, 0, offset, unit), "y", batch_size=64)
    toys.trainer(max_epochs=9, callbacks=[scoring, best]).fit(KANRegressor([16], members=2), table)
    assert best.best_model_score == min(result.metrics["val/rmse"] for result in scoring.results)
    assert (find_best_checkpoint(tmp_path).name, len([*tmp_path.glob("rmse=*.ckpt")])) == ("best.ckpt", 1)
    model, new = KANRegressor.load_from_checkpoint(best.best_model_path, weights_only=True), frame(500, 1, offset, unit)
    error = root_mean_squared_error(new.y, model.predict(new))
    assert error < 0.35 * unit
    (tested,) = toys.trainer().test(model, TableDataModule(new), verbose=False)
    assert tested["test/rmse"] == pytest.approx(error, rel=1e-4, abs=1e-44)


def test_several_targets_with_gaps_count_alike_whatever_their_size():
    x = torch.randn(1500, 2)
    truth = torch.stack([x[:, 0] * 1e4, x[:, 1].abs() * 1e-3], 1)
    y = torch.where(torch.rand(1500, 2) < 0.3, torch.nan, truth)
    toys.trainer(max_epochs=15).fit(model := KANRegressor([16], members=2), DataLoader(TensorDataset(x, y), 64))
    assert ((model.predict(x) - truth).square().mean(0).sqrt() / truth.std(0)).max() < 0.2


@pytest.mark.parametrize("source", ["shards", "t.csv"])
def test_a_streamed_target_keeps_its_values(tmp_path, source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rows = frame(300, 0, offset=1e9)
    rows.to_csv(tmp_path / "t.csv", index=False)
    convert(tmp_path / "t.csv", tmp_path / "shards")
    table = TableDataModule(tmp_path / source, "y", task="regression", stream=True)
    np.testing.assert_allclose(torch.cat([y for _, y in table.test_dataloader()]), rows.y, rtol=0, atol=1e-4)


def test_whole_numbers_are_read_as_the_model_needs_and_held_out_across_their_range():
    table = TableDataModule(frame(1000, 0).assign(y=np.arange(1000) // 100), "y")
    assert len(table.preprocessing.classes) == 10
    toys.trainer(max_steps=1).fit(KANRegressor([2]), table)
    held = torch.cat([y for _, y in table.val_dataloader()])
    assert (held.dtype, held.long().bincount().tolist()) == (torch.float32, [15] * 10)


@pytest.mark.parametrize(
    ("model", "options", "y", "message"),
    [
        (KANClassifier, {}, np.linspace(0, 1, 100), "use KANRegressor"),
        (KANClassifier, {"task": "regression"}, np.arange(100), "KANClassifier is for classification"),
        (KANRegressor, {}, ["1"] * 50 + ["2"] * 49 + ["many"], "data row 100 has 'many'"),
        (KANRegressor, {}, ["a", "b"] * 50, "data row 1 has 'a'"),
        (KANRegressor, {}, [3.5] * 100, "only one value, 3.5"),
        (KANRegressor, {}, [np.inf] + [1.0] * 99, "infinite in data row 1"),
    ],
)
def test_a_target_that_does_not_suit_is_named(model, options, y, message):
    with pytest.raises(DataError, match=message):
        toys.trainer(max_steps=1).fit(model([2]), TableDataModule(frame(100, 0).assign(y=y), "y", **options))


def test_the_two_models_are_not_taken_for_each_other(tmp_path):
    with pytest.raises(ValueError, match="use BackgroundRMSE, not BackgroundAUPR"):
        toys.trainer(callbacks=[BackgroundAUPR()]).fit(KANRegressor(), toys.loader(), toys.loader())
    for kind, scoring in ((KANClassifier, BackgroundAUPR), (KANRegressor, BackgroundRMSE)):
        callbacks = [scoring(), BestCheckpoint(tmp_path)]
        toys.trainer(max_steps=1, callbacks=callbacks).fit(kind([2]), toys.loader(), toys.loader())
    with pytest.raises(CheckpointError, match="not one of a trained KANClassifier"):
        KANClassifier.load_from_checkpoint(tmp_path / "best.ckpt")
    with pytest.raises(CheckpointError, match="both classifiers and regressors"):
        find_best_checkpoint(tmp_path)


def test_half_precision_does_not_round_the_targets():
    x = torch.randn(2000, 2)
    rows = DataLoader(TensorDataset(x, 2000 + 3 * x[:, 0]), 64)
    toys.trainer(max_epochs=4, precision="bf16-true").fit(model := KANRegressor([8], members=1), rows)
    assert root_mean_squared_error(2000 + 3 * x[:, 0], model.predict(pd.DataFrame(x))) < 0.8
