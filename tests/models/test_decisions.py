"""Thresholds, reasons, and the forms in which rows come."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import precision_recall_curve

from lightning_kan import KANClassifier, KANRegressor, TableDataModule, solvers
from lightning_kan._core.shapley import shapley_values
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from tests import toys

pytestmark = pytest.mark.timeout(200)

FRAME = toys.shop_table(1500).assign(split=np.resize(["train", "train", "val"], 1500))
VAL = FRAME[FRAME.split == "val"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    best = BestCheckpoint(tmp_path_factory.mktemp("run"))
    trainer = toys.trainer(max_epochs=20, callbacks=[BackgroundAUPR(), best])
    trainer.fit(KANClassifier([8]), TableDataModule(FRAME, "y", "split"))
    return KANClassifier.load_from_checkpoint(best.best_model_path)


def assert_thresholds_are_scikit_learns(model):
    scores = model.predict_proba(VAL).numpy()
    precisions, recalls, _ = precision_recall_curve(VAL.y, scores)
    flagged = scores >= model.threshold(precision=0.8)
    assert VAL.y[flagged].mean() >= 0.8
    assert flagged[VAL.y].mean() == pytest.approx(recalls[precisions >= 0.8].max())
    flagged = scores >= model.threshold(recall=0.7)
    assert flagged[VAL.y].mean() == pytest.approx(recalls[recalls >= 0.7].min())


def test_a_checkpoint_holds_its_thresholds(model):
    assert_thresholds_are_scikit_learns(model)


@pytest.mark.parametrize(
    ("kind", "background"), [(KANClassifier, True), (KANClassifier, False), (solvers.Falkon, True)], ids=str
)
def test_the_fitted_module_has_those_of_its_own_weights(kind, background):
    trainer = toys.trainer(max_epochs=8, callbacks=[BackgroundAUPR()] * background)
    trainer.fit(model := kind(100) if kind is solvers.Falkon else kind([8]), TableDataModule(FRAME, "y", "split"))
    assert_thresholds_are_scikit_learns(model)


@pytest.mark.parametrize(
    ("asked", "message"), [({}, "either"), ({"precision": 0.5, "recall": 0.5}, "either"), ({"recall": 90}, "at most 1")]
)
def test_a_bad_question_is_named(model, asked, message):
    with pytest.raises(ValueError, match=message):
        model.threshold(**asked)


def test_a_precision_out_of_reach_and_weights_that_were_not_validated_are_named():
    toys.trainer(max_steps=1, limit_val_batches=0).fit(model := KANClassifier([4]), TableDataModule(*toys.rows()))
    with pytest.raises(ValueError, match="no validation curve"):
        model.threshold(recall=0.5)
    model.note_validation(torch.tensor([2.0, 1.0]), torch.tensor([0.0, 1.0]))
    with pytest.raises(ValueError, match=r"the highest is 0\.5"):
        model.threshold(precision=0.9)


def exact_shapley(function, row, background):
    """By the definition, on raw frames."""
    names, worth = [*background.columns], {}
    sets = [frozenset(some) for size in range(len(names) + 1) for some in itertools.combinations(names, size)]
    mixed = pd.concat([background.assign(**{name: row[name] for name in some}) for some in sets])
    worth = dict(zip(sets, function(mixed).reshape(len(sets), -1).mean(1).tolist(), strict=True))
    return [
        sum(
            (worth[some | {name}] - worth[some]) / len(names) / math.comb(len(names) - 1, len(some))
            for some in sets
            if name not in some
        )
        for name in names
    ]


@pytest.mark.parametrize(("permutations", "tolerance"), [(10, 1e-4), (1, 0.1)])
def test_reasons_are_the_shapley_values_of_the_tables_own_columns(model, permutations, tolerance):
    rows, background = (VAL.drop(columns=["y", "split"])[part] for part in (slice(3), slice(10, 26)))
    found = model.explain(rows, background, permutations)
    expected = [exact_shapley(lambda x: model.predict_proba(x).logit(), row, background) for _, row in rows.iterrows()]
    assert found.feature_names == [*rows.columns]
    np.testing.assert_allclose(found.values, expected, atol=tolerance)


def test_reasons_add_up_to_the_logit_and_the_checkpoint_holds_no_row(model):
    found = model.explain(VAL[:50])
    np.testing.assert_allclose(
        found.values.sum(1) + found.base_values, model.predict_proba(VAL[:50]).logit(), atol=1e-4
    )
    assert torch.cdist(
        model.preprocessing.background_rows.double(), model.preprocessing.transform(FRAME).double()
    ).min()


def test_random_orders_are_exact_for_pairs_and_give_an_unused_column_nothing():
    x, background = torch.randn(2, 5, 12, dtype=torch.float64)
    found = shapley_values(lambda x: x[:, :1] * x[:, 1:2] + x[:, 2:3].sin(), x, background[:1], torch.arange(12), 1)
    (a, b, c), (p, q, r) = x.T[:3], background[0, :3]
    expected = torch.stack([(a - p) * (b + q) / 2, (b - q) * (a + p) / 2, c.sin() - r.sin()], 1)
    torch.testing.assert_close(found[:, :3, 0], expected)
    assert not found[:, 3:].any()


def test_several_numbers_are_explained_in_their_own_units():
    x = toys.rows()[0]
    toys.trainer(max_steps=5).fit(model := KANRegressor([4]), TableDataModule(x, 100 * x[:, :2] + 5000))
    found = model.explain(x[:7])
    assert (found.values.shape, found.base_values.shape) == ((7, 4, 2), (7, 2))
    np.testing.assert_allclose(found.values.sum(1) + found.base_values, model.predict(x[:7]), rtol=1e-6)


@pytest.mark.parametrize("form", ["records", "list", "series", "lacking"])
def test_records_are_scored_as_a_frame_is(model, form):
    rows = VAL[:20]
    given = (
        [row for _, row in rows.iterrows()]
        if form == "series"
        else rows.to_dict("list" if form == "list" else "records")
    )
    if form == "lacking":
        given = [{name: cell for name, cell in record.items() if not pd.isna(cell)} for record in given]
    torch.testing.assert_close(model.predict_proba(given), model.predict_proba(rows))
