"""Decisions, refits and warm starts, from the program and from `fit`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score

from lightning_kan import CheckpointError, FastKAN, KANClassifier, KANRegressor, TableDataModule, fit
from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan.data import DataError
from tests import toys

pytestmark = pytest.mark.timeout(200)

FIT = "fit --data.path t.parquet --data.target label --data.split_column split --trainer.devices 1"
X, Y = toys.rows()


def test_a_run_refits_flags_rows_and_writes_reasons_and_tables(cli, table):
    cli(f"{FIT} --model.hidden [4] --trainer.max_epochs 20 --refit true")
    summary, refit = (
        json.loads(Path("run/summary.json").read_text()),
        KANClassifier.load_from_checkpoint("run/refit.ckpt"),
    )
    assert read_checkpoint("run/refit.ckpt")["global_step"] == summary["best_step"]
    assert refit.preprocessing.features[0].mean == pytest.approx([table.a[table.split != "test"].mean()], abs=1e-3)
    test = table[table.split == "test"]
    assert summary["refit_test_aupr"] == pytest.approx(
        average_precision_score(test.label == "yes", refit.predict_proba(test))
    )
    model = KANClassifier.load_from_checkpoint("run/best.ckpt")
    assert refit.threshold(recall=0.9) == model.threshold(recall=0.9)
    cli("predict --ckpt_path run/best.ckpt --data.path t.parquet --precision 0.8 --reasons 2")
    written, values = pd.read_csv("scores.csv"), model.explain(table).values
    assert [*written.columns] == ["score", "flag", "reason_1", "contribution_1", "reason_2", "contribution_2"]
    assert (table.label == "yes")[(table.split == "val") & (written.flag == 1)].mean() >= 0.8
    assert [*written.reason_1] == [*table.columns[abs(values).argmax(1)]]
    np.testing.assert_allclose(abs(written.contribution_2), np.sort(abs(values))[:, -2], atol=1e-5)
    importance, curves, points = (
        pd.read_csv(f"run/plots/{name}.csv") for name in ("importance", "curves", "precision_recall")
    )
    assert importance.feature.iloc[-1] == "colour"
    assert {*curves.value[curves.feature == "colour"]} == {"red", "blue"}
    assert points.threshold[points.precision >= 0.8].min() == pytest.approx(model.threshold(precision=0.8))


def test_compare_cross_validates(cli, table):
    table.drop(columns="split").to_parquet("t.parquet")
    assert "600 test rows in 2 folds" in cli(
        "compare --data.path t.parquet --data.target label --folds 2 --draws 20 --model.hidden [4]"
    )
    found = pd.read_csv("comparison/compare.csv")
    np.testing.assert_allclose(found.aupr, (found.fold_1 + found.fold_2) / 2)
    assert ((found.low > 0.5) & (found.low < found.aupr) & (found.aupr < found.high)).all()


FILES = {
    "plain": ([4, 5, 1], {}, lambda state: state),
    "from ddp, two logits": (
        [4, 5, 3, 2],
        {"num_grids": 5},
        lambda state: {f"module.{k}": x for k, x in state.items()},
    ),
    "among other things": (
        [4, 1],
        {"grid_min": -3.0, "use_base_update": False},
        lambda state: {"epoch": 3, "model": state},
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_a_published_fastkans_file_is_where_a_fit_starts(cli, case):
    widths, options, stored = FILES[case]
    torch.save(stored((network := FastKAN(widths, **options)).state_dict()), "kan.pth")
    pd.DataFrame(x := (3 * X + 1).numpy()).add_prefix("f").assign(y=Y).to_parquet("t.parquet")
    still = "--model.learning_rate 0 --trainer.max_steps 1 --trainer.devices 1"
    cli(f"fit --data.path t.parquet --data.target y --warm_start kan.pth {still}")
    logits = network(torch.from_numpy(x)).detach().double()
    expected = logits.softmax(1)[:, 1] if widths[-1] == 2 else logits[:, 0].sigmoid()
    found = KANClassifier.load_from_checkpoint("run/best.ckpt").predict_proba("t.parquet")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_network_that_was_put_in_a_model_is_kept_or_refused():
    (model := KANRegressor(learning_rate=0.0)).network = network = FastKAN([4, 3, 1])
    toys.trainer(max_steps=1).fit(model, toys.loader())
    torch.testing.assert_close(model.predict(X), network(X)[:, 0].detach().double())
    for other, error, message in (
        (torch.nn.Linear(4, 1), ValueError, "a fit would replace it"),
        (FastKAN([4, 1], base_activation=torch.tanh), ValueError, "a fit would replace it"),
        (FastKAN([5, 1]), DataError, r"\(5, 1\), but the data has \(4, 1\)"),
    ):
        (model := KANClassifier()).network = other
        with pytest.raises(error, match=message):
            toys.trainer(max_steps=1).fit(model, toys.loader())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ckpt_path": "kan.pth"}, CheckpointError, "warm_start"),
        ({"warm_start": "kan.pth", "hidden": [9]}, ValueError, r"has hidden=\[5\]"),
        ({"warm_start": "kan.pth", "refit": True}, ValueError, "throw a warm start away"),
        ({"warm_start": "t.parquet"}, CheckpointError, "damaged"),
    ],
)
def test_weights_are_never_lost_in_silence(options, error, message):
    torch.save(FastKAN([4, 5, 1]).state_dict(), "kan.pth")
    with pytest.raises(error, match=message):
        fit(X, Y, devices=1, **options)


def test_fit_takes_arrays_or_a_data_module_alone():
    quick = {"devices": 1, "max_epochs": 20, "hidden": [4]}
    assert average_precision_score(Y, fit(X.numpy(), Y.numpy(), **quick).predict_proba(X)) > 0.8
    assert fit(TableDataModule(X, X[:, 0], task="regression"), **quick).predict(X).shape == (256,)
    with pytest.raises(TypeError, match="needs a validation loader"):
        fit(toys.loader())
