import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.metrics import average_precision_score, log_loss

from lightning_kan import TableDataModule
from lightning_kan._core.scaling import solver_verdict
from lightning_kan.callbacks import BackgroundAUPR
from lightning_kan.solvers import BoostedTrees
from tests.ranks import outcomes
from tests.solvers.cases import fit, stepped, table

pytestmark = pytest.mark.timeout(120)
(X, Y), (NEW, NEW_Y) = table(600), table(300, seed=1)
TARGETS = {
    "regression": lambda y: y,
    "poisson": lambda y: np.exp(y).round(),
    "binary": lambda y: y > 0.8,
    "multiclass": lambda y: np.digitize(y, [-0.5, 0.5]),
}


def data(target, x=X, y=Y, **options):
    return TableDataModule(x, target(y), val_path=NEW, val_labels=target(NEW_Y), **options)


def responses(solver):
    return (solver.predict if solver.task == "regression" else solver.predict_proba)(NEW).numpy()


@pytest.mark.parametrize("objective", TARGETS)
def test_it_is_lightgbm_itself(objective):
    weights, parameters = np.random.default_rng(0).random(600) + 0.5, {"max_depth": 3, "lambda_l2": 2.0}
    named = {"objective": objective} if objective == "poisson" else {}
    solver = fit(BoostedTrees(n_estimators=15, **named, **parameters), data(TARGETS[objective], sample_weight=weights))
    x, new = (solver.preprocessing.transform(rows).numpy() for rows in (X, NEW))
    parameters |= {"objective": objective, "verbosity": -1, "num_class": 3 if objective == "multiclass" else 1}
    peer = lightgbm.train(
        parameters, lightgbm.Dataset(x, TARGETS[objective](Y) * 1.0, weight=weights / weights.mean()), 15
    )
    np.testing.assert_allclose(responses(solver), peer.predict(new), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        lightgbm.Booster(model_str=solver.results()["model.txt"]).predict(new), responses(solver)
    )
    if objective in ("binary", "multiclass"):
        assert solver.objective == pytest.approx(
            log_loss(TARGETS[objective](Y), peer.predict(x), sample_weight=weights)
        )


@pytest.mark.parametrize("objective", ["regression", "binary", "multiclass"])
def test_one_class_shards_give_the_trees_of_one_process(objective):
    order, options = np.argsort(Y), {"num_leaves": 3, "min_data_in_leaf": 0, "bin_construct_sample_cnt": 250}
    solvers = [
        stepped(BoostedTrees(**options), data(TARGETS[objective], X[order], Y[order]), 5, ranks) for ranks in (1, 3)
    ]
    np.testing.assert_allclose(*map(responses, solvers), atol=1e-6)
    assert solvers[0].step_record.scores == pytest.approx(solvers[1].step_record.scores)


def test_several_targets_have_a_booster_each_and_empty_labels_count_for_nothing():
    frame = pd.DataFrame(X, columns=["a b", "a:b", "c", "d"]).assign(
        p=Y > 0, q=np.where(X[:, 0] > 0, X[:, 3] > 0, np.nan)
    )
    solver = fit(BoostedTrees(num_iterations=20), TableDataModule(frame, ["p", "q"]))
    assert sorted(solver.results()) == ["model-0.txt", "model-1.txt"]
    assert average_precision_score(X[:, 3] > 0, solver.predict_proba(frame)[:, 1]) > 0.99


@pytest.mark.parametrize("how", ["its own", "a parameter", "a callback"])
def test_early_stopping_keeps_the_best_round(how):
    options = {"early_stopping_rounds": 7} if how == "a parameter" else {}
    callbacks = [EarlyStopping("val/aupr", patience=7, mode="max")] if how == "a callback" else []
    solver = fit(BoostedTrees(learning_rate=0.5, **options), data(TARGETS["binary"]), callbacks=callbacks)
    assert solver.step_record.steps == solver.rounds + (100 if how == "its own" else 7)
    assert average_precision_score(NEW_Y > 0.8, responses(solver)) == pytest.approx(max(solver.step_record.scores))
    assert lightgbm.Booster(model_str=solver.results()["model.txt"]).num_trees() == solver.rounds


def test_a_loader_of_the_background_callbacks_own_decides_when_it_stops():
    flat = [(torch.zeros(4, 4), torch.tensor([1.0, 0, 0, 0]))]
    stopping = EarlyStopping("val/aupr", patience=2, mode="max")
    fit(BoostedTrees(tolerance=0), data(TARGETS["binary"]), callbacks=[BackgroundAUPR(flat), stopping])
    assert float(stopping.best_score) == 0.25
    assert stopping.wait_count >= 2


def test_a_rank_that_leaves_mid_round_ends_the_other():
    solver = BoostedTrees()
    examples = solver._open(data(TARGETS["binary"]))

    def work(communicator):
        engine = solver.engine_class()(examples, solver._spec.job(communicator))
        engine.start(None)
        for _ in range(2 + 5 * (communicator.rank == 0)):
            engine.step()

    first, second = outcomes(2, work)
    assert (type(first).__name__, second) == ("RankLostError", None)


def test_a_slower_split_is_reported():
    assert "at most 1.6x as fast as one" in solver_verdict(2, waiting=0.2)[0]
    assert "slower than one process, which would take at most 0.40 of the time" in solver_verdict(2, waiting=0.8)[0]


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"max_dept": 3}, "did you mean 'max_depth'"),
        ({"class_weight": "balanced"}, "the table's sample_weight"),
        ({"eta": 0.3, "shrinkage_rate": 0.2}, "both stand for 'learning_rate'"),
        ({"num_machines": 2}, "follows from the Trainer"),
        ({"objective": len}, "name of one of LightGBM's own"),
        ({"objective": "nonsense"}, "LightGBM: Unknown objective"),
        ({"device_type": "cuda"}, "LightGBM: CUDA Tree Learner was not enabled"),
    ],
)
def test_mistakes_are_named(parameters, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(BoostedTrees(**parameters), data(TARGETS["regression"]))


def test_an_alias_takes_the_place_of_a_default():
    solver = fit(BoostedTrees(eta=0.5, max_leaves=3, num_iterations=2), data(TARGETS["regression"]))
    assert "[learning_rate: 0.5]" in (text := solver.results()["model.txt"])
    assert "num_leaves=3\n" in text


@pytest.mark.parametrize("options", [{"sigmoid": 2.0}, {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7}])
def test_the_probabilities_are_lightgbms_under_any_booster(options):
    solver = fit(BoostedTrees(num_iterations=9, **options), data(TARGETS["binary"]))
    np.testing.assert_allclose(
        responses(solver), solver.boosters[0].predict(solver.preprocessing.transform(NEW).numpy())
    )


def test_a_round_with_no_split_is_not_the_end_where_features_are_drawn():
    table = TableDataModule(X, 3 * X[:, 0], val_path=NEW, val_labels=3 * NEW[:, 0])
    solver = fit(BoostedTrees(feature_fraction=0.5, min_gain_to_split=200, early_stopping_round=20), table)
    assert np.sqrt(np.mean((responses(solver) - 3 * NEW[:, 0]) ** 2)) == pytest.approx(-max(solver.step_record.scores))
    assert -max(solver.step_record.scores) < 1.5


def test_a_resume_with_more_rounds_goes_on(tmp_path):
    fit(BoostedTrees(n_estimators=3, max_depth=2), data(TARGETS["binary"])).trainer.save_checkpoint(tmp_path / "3.ckpt")
    resumed = fit(BoostedTrees(num_rounds=8), data(TARGETS["binary"]), tmp_path / "3.ckpt")
    np.testing.assert_allclose(
        responses(resumed), responses(fit(BoostedTrees(num_rounds=8, max_depth=2), data(TARGETS["binary"])))
    )


def test_an_easy_target_is_not_left_at_one_tree():
    solver = fit(BoostedTrees(), TableDataModule(X.round(), X[:, 0].round() > 0))
    assert solver.predict_proba(X.round()).max() > 0.99


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"linear_tree": True}, "on one process only"),
        ({"objective": "poisson"}, "negative"),
        ({"tree_learner": "feature"}, "split the rows"),
    ],
)
def test_what_one_rank_or_the_parallel_learner_cannot_do_is_refused_on_all(options, complaint):
    solver = BoostedTrees(**options)
    examples = solver._open(data(TARGETS["regression"], y=np.append(abs(Y[1:]), -1)))
    for error in outcomes(2, lambda ranks: solver.engine_class()(examples, solver._spec.job(ranks)).start(None)):
        assert isinstance(error, ValueError)
        assert complaint in str(error)
