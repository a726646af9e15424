"""BoostedTrees on a table's raw columns, against LightGBM on the same frame."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

from lightning_kan import TableDataModule
from lightning_kan.data import convert
from lightning_kan.solvers import BoostedTrees
from lightning_kan.solvers.trees.columns import for_columns_of_x
from tests.solvers.cases import fit, stepped

pytestmark = pytest.mark.timeout(120)
FEATURES = ["shop", "a", "big", "is_new"]


def shops(rows=900, seed=0):
    random = np.random.default_rng(seed)
    codes, a, big = random.integers(80, size=rows), random.normal(size=rows), random.integers(50, size=rows)
    frame = pd.DataFrame({"y": np.sin(codes) + a + big / 50, "shop": [f"Shop {code:02}" for code in codes]})
    frame = frame.assign(a=np.where(a > 1.5, np.nan, a), big=2**40 + big, is_new=random.random(rows) < 0.5)
    frame.loc[codes == 7, "shop"] = None
    return frame.assign(y=frame.y + frame.is_new)


TRAIN, NEW = shops(), shops(200, 1).replace("Shop 03", "Elsewhere")


def data(source=TRAIN):
    return TableDataModule(source, "y", val_path=NEW)


def for_lightgbm(frame):
    return frame[FEATURES].astype({"shop": "category"})


@pytest.mark.parametrize("from_shards", [False, True])
def test_it_is_lightgbm_on_the_frame_and_its_model_scores_one(tmp_path, from_shards):
    convert(TRAIN, tmp_path / "shards")
    solver = fit(
        BoostedTrees(num_iterations=20, min_data_per_group=5), data(tmp_path / "shards" if from_shards else TRAIN)
    )
    options = {"objective": "regression", "min_data_per_group": 5, "verbosity": -1}
    peer = lightgbm.train(options, lightgbm.Dataset(for_lightgbm(TRAIN), TRAIN.y), 20)
    np.testing.assert_allclose(ours := solver.predict(NEW), peer.predict(for_lightgbm(NEW)), atol=1e-5)
    stored = lightgbm.Booster(model_str=solver.results()["model.txt"])
    np.testing.assert_allclose(stored.predict(for_lightgbm(NEW)), ours)
    np.testing.assert_allclose(stored.predict(solver.preprocessing.transform(NEW).numpy()), ours)
    reasons = solver.explain(NEW[:20])
    np.testing.assert_allclose(reasons.values.sum(1) + reasons.base_values, ours[:20])


def test_ranks_share_the_categories():
    options = {"num_leaves": 3, "min_data_in_leaf": 0, "min_data_per_group": 1}
    one, two = (stepped(BoostedTrees(**options), data(), 4, ranks).predict(NEW) for ranks in (1, 2))
    np.testing.assert_allclose(one, two, atol=1e-6)


@pytest.mark.parametrize("groups", [[[0], [1], [2, 3]], [["shop"], ["a"], ["BIG", -1]]])
def test_interaction_constraints_count_the_tables_columns(groups):
    splits = (
        fit(BoostedTrees(num_iterations=30, interaction_constraints=groups), data()).boosters[0].trees_to_dataframe()
    )
    used = {frozenset(names.dropna()) for _, names in splits.groupby("tree_index").split_feature}
    assert all(names <= {"shop"} or names <= {"a"} or names <= {"big", "is_new"} for names in used)
    assert frozenset().union(*used) == {*FEATURES}


@pytest.mark.parametrize("signs", [{"big": -1}, [0, 0, -1, 0], [0] * 66 + [-1, 0, 0]])
def test_a_monotone_constraint_holds_for_its_column(signs):
    solver = fit(BoostedTrees(num_iterations=20, monotone_constraints=signs), data())
    assert (solver.predict(NEW.assign(big=2**40 + 49)) <= solver.predict(NEW.assign(big=2**40))).all()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"monotone_constraints": {"bigg": 1}}, "did you mean 'big'"),
        ({"feature_contri": [1, 1]}, "has 4 feature columns"),
    ],
)
def test_a_wrong_column_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(BoostedTrees(**options), data())


def test_rows_of_a_table_that_was_not_told_of_the_model_are_still_understood():
    numbers = TRAIN[["y", "big"]]
    solver = fit(BoostedTrees(num_iterations=5), TableDataModule(numbers, "y"))
    standardised = TableDataModule(numbers, "y", task="regression").preprocessing.transform(numbers)
    with pytest.warns(UserWarning, match="look standardised"):
        np.testing.assert_allclose(solver(standardised), solver.predict(numbers))
    small = numbers.assign(big=numbers.big - 2**40)
    solver = fit(BoostedTrees(num_iterations=5), TableDataModule(small, "y"))
    with pytest.warns(UserWarning, match="look raw"):
        np.testing.assert_allclose(solver(solver.preprocessing.transform(small).float()), solver.predict(small))


def test_a_released_checkpoints_constraints_keep_their_places_in_x():
    fitted = TableDataModule(TRAIN, "y", task="regression").preprocessing
    given = {"interaction_constraints": [[0, 1, 2], [fitted.width - 1]]}
    assert for_columns_of_x(given, fitted) == given
