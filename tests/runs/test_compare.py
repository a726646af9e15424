from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score

from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan.runs.comparison import bootstrap, contenders
from lightning_kan.runs.comparison.parts import read_parts
from tests import toys

pytestmark = pytest.mark.timeout(240)

COMPARE = "compare --data.path t.parquet --model.hidden [4] --model.members 1 --threads 1 --draws 50"


def test_it_prints_and_writes_a_table_and_a_picture(cli):
    printed = cli(f"{COMPARE} --data.target label --data.split_column split")
    found = pd.read_csv("comparison/compare.csv", index_col="model")
    assert list(found.index) == ["KAN", "CatBoost", "LightGBM"]
    assert ((found.low > 0.5) & (found.low < found.aupr) & (found.aupr < found.high)).all()
    assert all(f"{score:.4f}" in printed for score in found.aupr)
    assert "120 test rows" in printed
    assert Path("comparison/precision_recall.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "name", "limit"),
    [
        ("--data.target three", "aupr", 0.8),
        ("--data.target [label,gaps]", "aupr", 0.6),
        ("--data.target b --data.task regression", "rmse", 0.6),
    ],
)
def test_other_targets_compare_on_test_rows_that_it_holds_out(cli, table, options, name, limit):
    table.assign(three=np.digitize(table.b, [-0.5, 0.5]), gaps=np.where(table.index % 7, table.b > 1, np.nan)).drop(
        columns="split"
    ).to_parquet("t.parquet")
    cli(f"{COMPARE} {options}")
    scores = pd.read_csv("comparison/compare.csv")[name]
    assert (scores > limit if name == "aupr" else scores < limit).all()


def test_held_out_test_rows_take_no_part_in_the_fit():
    x, y = toys.rows(1000)
    table = TableDataModule(x, y)
    table.hold_out_test(0.2)
    table.bind(KANRegressor())
    table.bind(KANClassifier())
    parts = read_parts(table)
    assert [len(part.y) for part in parts[:3]] == [680, 120, 200]
    assert len(np.unique(np.concatenate([part.cells for part in parts[:3]]), axis=0)) == 1000
    train = parts.train.rows()
    torch.testing.assert_close(train.x[train.rows].mean(0), torch.zeros(4))


def test_the_trees_score_as_they_do_on_the_raw_table(table):
    import lightgbm

    table.loc[::9, "b"] = np.nan
    module = TableDataModule(table, "label", "split")
    ours = contenders.lightgbm(module, read_parts(module), 0, 1)()
    train, val, test = (
        (rows[["a", "b", "colour"]].astype({"colour": "category"}), rows.label == "yes")
        for rows in (table[table.split == part] for part in ("train", "val", "test"))
    )
    options, stop = {"objective": "binary", "verbosity": -1}, [lightgbm.early_stopping(100, verbose=False)]
    theirs = lightgbm.train(options, lightgbm.Dataset(*train), 2000, [lightgbm.Dataset(*val)], callbacks=stop)
    expected = average_precision_score(test[1], theirs.predict(test[0]))
    assert average_precision_score(test[1], ours) == pytest.approx(expected, abs=0.03)


def test_the_interval_is_scipys_and_the_draws_are_shared():
    x, y = toys.rows(400)
    drawn = bootstrap.redrawn_scores(BY_AUPR, {"a": x[:, 0], "b": x[:, 0] * 2}, y, 1000, 0)
    options = {"paired": True, "vectorized": False, "method": "percentile", "n_resamples": 1000, "rng": 0}
    expected = stats.bootstrap((y.numpy(), x[:, 0].numpy()), average_precision_score, **options).confidence_interval
    assert bootstrap.interval(drawn["a"]) == pytest.approx(tuple(expected), abs=0.02)
    assert bootstrap.interval(drawn["a"] - drawn["b"]) == (0, 0)


def test_the_trees_get_every_level_natively_and_a_date_in_parts():
    rows = toys.shop_table(600).assign(split=np.resize(["train", "val", "test"], 600))
    module = TableDataModule(rows, "y", "split", max_categories=4)
    module.bind(KANClassifier())
    parts, raw = read_parts(module), rows[rows.split == "test"]
    cells, when = parts.test.cells, raw.when.dt
    assert parts.categorical == [0, 1, 2]
    assert pd.factorize(cells[:, 0])[0].tolist() == pd.factorize(raw["product"])[0].tolist()
    seconds = (raw.when - pd.Timestamp(0)).dt.total_seconds()
    expected = [seconds, when.hour, when.day_of_week, when.month, raw.price, raw.paid, raw.owed]
    np.testing.assert_array_equal(cells[:, 3:], np.column_stack(expected))
