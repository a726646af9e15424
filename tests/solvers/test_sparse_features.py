"""The models of a table on sparse rows."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from lightning import Trainer
from sklearn.metrics import average_precision_score

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.io import table
from lightning_kan.solvers import BoostedTrees, Falkon

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore::lightning_kan.solvers.ConvergenceWarning")]

_RANDOM = np.random.default_rng(0)
DENSE = _RANDOM.normal(size=(600, 8)) * (_RANDOM.random((600, 8)) < 0.3)
X, Y = sp.csr_array(DENSE), (DENSE[:, 0] < 0) | (DENSE[:, 1] > 0)


def fit(model, x, steps, checkpoint=None, precision="32-true", **options):
    trainer = Trainer(accelerator="cpu", devices=1, barebones=True, max_steps=steps, precision=precision)
    trainer.fit(model, TableDataModule(x, Y, **options), ckpt_path=checkpoint)
    return trainer


def test_a_kan_learns_as_from_the_dense_copy():
    scores = []
    for x in (X, DENSE):
        torch.manual_seed(0)
        fit(model := KANClassifier(recipe="fastkan", backend="plain"), x, 4)
        scores.append(model.predict_proba(x))
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_falkon_makes_only_chunks_dense(monkeypatch, precision):
    fit(dense := Falkon(20, seed=0), DENSE, 4, precision=precision)
    sizes, select = [], EncodedSparse.index_select
    monkeypatch.setattr(table, "CHUNK_VALUES", 16 * 70)
    monkeypatch.setattr("lightning_kan.data.inputs._VALUES_SAMPLED", 1 << 16)
    monkeypatch.setattr(EncodedSparse, "index_select", lambda *args: sizes.append(len(args[2])) or select(*args))
    fit(sparse := Falkon(20, seed=0), X, 4, precision=precision)
    assert sizes.count(70) >= 7
    assert 510 not in sizes
    torch.testing.assert_close(sparse.predict_proba(X), dense.predict_proba(DENSE), atol=1e-4, rtol=0)


def test_trees_train_on_the_entries_as_lightgbm_does_on_their_dense_copy(tmp_path):
    import lightgbm

    fit(model := BoostedTrees(seed=0), X, 6, val_path=DENSE, val_labels=Y)
    booster = lightgbm.train({"objective": "binary", "verbosity": -1}, lightgbm.Dataset(DENSE, Y), 6)
    np.testing.assert_allclose(scores := model.predict_proba(X), booster.predict(DENSE), rtol=1e-9)
    assert average_precision_score(Y, scores) > 0.99

    fit(BoostedTrees(seed=0), X, 3, val_path=X, val_labels=Y).save_checkpoint(tmp_path / "half.ckpt")
    fit(resumed := BoostedTrees(seed=0), X, 6, tmp_path / "half.ckpt", val_path=X, val_labels=Y)
    torch.testing.assert_close(resumed.predict_proba(DENSE), scores)
