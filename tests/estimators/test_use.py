import io
import logging
import random

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

from lightning_kan.estimators import MDS, NMF, CoxLasso, FalkonClassifier, FalkonRegressor, KANClassifier
from tests import toys
from tests.solvers import cases

pytestmark = pytest.mark.timeout(200)

X, Y = (part.numpy() for part in toys.rows(600))


def test_a_fit_on_a_frame_is_silent_leaves_nothing_and_survives_joblib(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    table, new = toys.shop_table(3000), toys.shop_table(1000, seed=1)
    states = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    model = KANClassifier(max_steps=80).fit(table.drop(columns="y"), table.y)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1].tolist(), random.getstate()) == states[1:]
    assert (*capfd.readouterr(), caplog.text, [*tmp_path.iterdir()]) == ("", "", "", [])
    assert logging.getLogger("lightning.pytorch").isEnabledFor(logging.INFO)
    assert [*model.feature_names_in_] == [*table.columns[:-1]]
    joblib.dump(model, file := io.BytesIO())
    assert file.tell() < 3e6
    scores = joblib.load(io.BytesIO(file.getvalue())).predict_proba(new.drop(columns="y"))
    np.testing.assert_array_equal(scores, model.predict_proba(new.drop(columns="y")))
    assert average_precision_score(new.y, scores[:, 1]) > 0.85


@pytest.mark.parametrize(
    ("names", "given", "positive"),
    [(("ok", "fraud"), None, "fraud"), (("yes", "no"), None, "yes"), ((3, 7), 3, 3), ((1, 0), None, 1)],
)
def test_the_positive_class_is_the_rarer_unless_its_name_says_otherwise(names, given, positive):
    y = np.array(names)[Y.astype(int)]
    model = KANClassifier([4], max_steps=30, pos_label=given).fit(X, y)
    assert model.positive_class_ == positive
    flagged = model.predict_proba(X)[:, [*model.classes_].index(positive)] >= model.threshold(recall=0.8)
    assert 0.6 < flagged[y == positive].mean() < 0.97
    assert model.score(X, y) > 0.85


def test_they_work_in_a_pipeline_a_search_and_on_threads():
    pipeline = make_pipeline(NMF(4), FalkonClassifier(30))
    search = GridSearchCV(pipeline, {"falkonclassifier__regularization": [1e3, 1e-4]}, cv=2, scoring="neg_log_loss")
    assert search.fit(X - X.min(), Y).best_params_ == {"falkonclassifier__regularization": 1e-4}
    with joblib.parallel_config("threading", n_jobs=2):
        assert cross_val_score(KANClassifier([4], max_steps=30), X, Y, cv=2, scoring="average_precision").min() > 0.8


def test_fits_on_threads_give_what_they_give_in_turn():
    model = KANClassifier([4], max_steps=30)
    in_turn = cross_val_score(model, X, Y, cv=4, scoring="neg_log_loss")
    with joblib.parallel_config("threading", n_jobs=2):
        np.testing.assert_allclose(cross_val_score(model, X, Y, cv=4, scoring="neg_log_loss"), in_turn, rtol=1e-4)


def test_two_devices_train_one_model_and_refit_it():
    model = KANClassifier([4], batch_size=32, max_steps=40, devices=2, refit=True).fit(X, Y)
    assert average_precision_score(Y, model.predict_proba(X)[:, 1]) > 0.85


def test_falkon_fits_every_row_as_exact_kernel_ridge_does():
    x = (X[:80] - X[:80].mean(0)) / X[:80].std(0)
    y = np.sin(x[:, 0]) - np.sin(x[:, 0]).mean()
    exact = KernelRidge(alpha=80 * 1e-3, kernel="rbf", gamma=1 / 8).fit(x, y).predict(x)
    found = FalkonRegressor(80, regularization=1e-3, sigma=2.0, tolerance=1e-10).fit(x, y).predict(x)
    np.testing.assert_allclose(found, exact, atol=1e-3)


def test_cox_takes_scikit_survivals_labels_and_scores_as_it_does():
    x, time, event = cases.survival()
    model = CoxLasso().fit(frame := pd.DataFrame(x).add_prefix("gene"), y := Surv.from_arrays(event, time))
    expected = concordance_index_censored(event.astype(bool), time, x @ model.coef_)[0]
    assert model.score(frame, y) == pytest.approx(model.module_.concordance(frame, y)) == pytest.approx(expected)


def test_transformers_name_their_columns():
    assert [*MDS().set_output(transform="pandas").fit_transform(X[:30]).columns] == ["mds0", "mds1"]
