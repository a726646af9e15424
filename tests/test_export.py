import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan.export import Standalone, export_model
from tests import toys

pytestmark = pytest.mark.timeout(240)

TOWNS = ["oslo", "rome", "lima", "kiev"]


def frame(n, seed):
    rng = np.random.default_rng(seed)
    code, size = rng.integers(40, size=n), rng.lognormal(size=n)
    return pd.DataFrame(
        {
            "size": np.where(rng.random(n) < 0.1, np.nan, size),
            "code": code,
            "stamp": 1.7e9 + rng.normal(size=n) * 50,
            "same": 1.0,
            "town": rng.choice([*TOWNS, None], n, p=[0.4, 0.3, 0.02, 0.02, 0.26]),
            "y": np.log(size) + 3 * (code % 2) + rng.logistic(size=n),
        }
    )


def raw_rows(rows, layout):
    def cell(name, value):
        known = layout["categories"].get(name)
        return value if known is None else np.nan if pd.isna(value) else known.index(value) if value in known else -1

    return np.array([[cell(name, value) for value in rows[name]] for name in layout["inputs"]], np.float64).T.copy()


@pytest.mark.parametrize("kind", ["binary", "classes", "numbers"])
def test_onnx_scores_raw_rows_as_the_model_does(tmp_path, kind):
    rows, new = frame(3000, 0), frame(200, 1).replace({"kiev": "unseen"})
    new.loc[0, ["size", "code"]] = 1e12, np.nan
    rows["y"] = {"binary": rows.y > 2, "classes": np.digitize(rows.y, [0, 3]), "numbers": rows.y}[kind]
    model = (KANRegressor if kind == "numbers" else KANClassifier)([4], members=2)
    toys.trainer(max_epochs=2).fit(model, TableDataModule(rows, "y", max_categories=4 if kind == "binary" else 9))
    assert model._plan.columns.fine == [2]
    export_model(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    raw = raw_rows(new, json.loads(session.get_modelmeta().custom_metadata_map["lightning_kan"]))
    expected = model.predict(new) if kind == "numbers" else model.predict_proba(new)
    for count in (1, 200):
        np.testing.assert_allclose(session.run(None, {"rows": raw[:count]})[0], expected[:count], atol=2e-5)


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_ids_dates_pairs_and_outliers_are_exported_with_the_spellings_of_training(tmp_path, suffix):
    rows, new = toys.shop_table(6000), toys.shop_table(200, seed=1)
    new.loc[:2, "when"] = pd.NaT, pd.Timestamp("2100-05-05 03:00"), pd.Timestamp("1960-02-03 23:59:59")
    new.loc[2:3, "product"] = "unseen", None
    toys.trainer(max_steps=30).fit(model := KANClassifier([4], members=2), TableDataModule(rows, "y"))
    derived = model._plan.derived
    assert all([derived.pairs, derived.ratios, derived.deviations, model.preprocessing.features[-1].tailed])
    alone = export_model(model, path := tmp_path / f"m.{suffix}")
    assert alone.categories["channel"][alone.spellings["channel"]["WEB"]] == "web"
    raw = new.assign(when=(new.when - pd.Timestamp(0)).dt.total_seconds())
    for name, known in alone.categories.items():
        places = {category: place for place, category in enumerate(known)} | alone.spellings[name]
        raw[name] = [np.nan if pd.isna(cell) else places.get(cell, -1) for cell in raw[name]]
    raw = raw[alone.inputs].to_numpy(np.float64).copy()
    if suffix == "onnx":
        scores = onnxruntime.InferenceSession(path).run(None, {"rows": raw})[0]
    else:
        scores = torch.export.load(path).module()(torch.from_numpy(raw))
    np.testing.assert_allclose(scores, model.predict_proba(new), atol=2e-5)


def test_a_saved_program_runs_without_this_package(tmp_path):
    x, y = toys.rows()
    toys.trainer(max_epochs=2).fit(model := KANClassifier([4]), TableDataModule(x * 100 + 7, y))
    assert export_model(model, tmp_path / "m.pt2").dtype == torch.float32
    torch.save(x * 100, tmp_path / "x")
    program = "import sys, torch; torch.save(torch.export.load('m.pt2').module()(torch.load('x')), 'y')"
    subprocess.run(
        [sys.executable, "-c", f"{program}; assert 'lightning_kan' not in sys.modules"], cwd=tmp_path, check=True
    )
    np.testing.assert_allclose(torch.load(tmp_path / "y"), model.predict_proba(x * 100), atol=1e-5)


@pytest.mark.parametrize("recipe", ["tabular", "fastkan"])
def test_a_model_of_a_loaders_tensors_exports_with_or_without_the_wrapper(recipe):
    x, model = toys.rows()[0], KANClassifier([4], recipe)
    toys.trainer(max_epochs=1).fit(model, toys.loader())
    np.testing.assert_allclose(Standalone(model).program().module()(x), model.predict_proba(x), atol=1e-5)
    torch.testing.assert_close(torch.export.export(model.eval(), (x,)).module()(x), model(x))


def test_a_mistake_is_named(tmp_path):
    for name, message in (("m.pkl", "must end in .onnx"), ("m.onnx", "no weights yet")):
        with pytest.raises(ValueError, match=message):
            export_model(KANClassifier(), tmp_path / name)
