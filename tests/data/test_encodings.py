"""Our models' encodings of a table, beside the standard one that any other module gets."""

import logging

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score

from lightning_kan import KANClassifier, KANRegressor, TableDataModule
from lightning_kan.data import DataError, convert, errors
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.solvers import BoostedTrees, Falkon
from tests import toys

pytestmark = [pytest.mark.timeout(240), pytest.mark.filterwarnings("ignore::lightning_kan.solvers.ConvergenceWarning")]

N = 600


def suited(source, model=None, target="label", **options):
    (table := TableDataModule(source, target, **options)).bind(model or KANClassifier())
    return table


def whole(loader):
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


@pytest.fixture
def texts():
    codes = np.arange(N) % 100
    return pd.DataFrame(
        {
            "id": (codes * 3).astype(str),
            "day": pd.date_range("2024-01-01", periods=N).strftime("%Y-%m-%d"),
            "mixed": pd.Series(["?", *np.arange(N - 1) / 2], dtype=object),
            "label": np.arange(N) // 100 % 2,
        }
    )


@pytest.mark.parametrize("converted", [False, True])
def test_typed_text_is_text_for_our_models_and_stays_numbers_for_others(texts, tmp_path, caplog, converted):
    if converted:
        convert(texts, tmp_path / "shards")
    source = tmp_path / "shards" if converted else texts
    expected = TableDataModule(texts.astype({"id": int, "day": "datetime64[s]"}), "label")
    theirs = TableDataModule(source, "label")
    torch.testing.assert_close(whole(theirs.val_dataloader()), whole(expected.val_dataloader()))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    ours = suited(source).preprocessing
    assert [type(feature).__name__ for feature in ours.features] == ["Ordinal", "Ordinal", "Numeric"]
    assert sorted(ours.features[0].categories) == sorted(set(texts.id))
    assert "'day' is typed as text" in caplog.text
    assert "'id' is typed" not in caplog.text
    assert suited(source, Falkon()).preprocessing.feature_names[0].startswith("id=")


def test_codes_that_are_nearly_numbers_are_refused_only_in_the_standard_encoding(texts, tmp_path):
    texts.loc[::50, "id"] = [f"V{n}" for n in range(12)]
    with pytest.raises(DataError, match="'id' holds numbers"):
        TableDataModule(texts, "label").train_dataloader()
    convert(texts, tmp_path / "shards")
    for source in (texts, tmp_path / "shards"):
        assert "v3" in suited(source, val_fraction=0.01).preprocessing.features[0].categories


def test_text_with_too_many_values_is_converted_as_what_it_reads_as(texts, tmp_path, monkeypatch, small_pieces):
    monkeypatch.setattr(errors, "MAX_CATEGORIES", 200)
    convert(texts, tmp_path / "shards")
    assert suited(tmp_path / "shards").preprocessing.feature_names[:3] == ["id", "day", "day time of day"]


class Theirs(L.LightningModule):
    def predict_step(self, batch):
        return batch


def test_another_module_gets_the_standard_batches_from_a_table_that_a_kan_has_used(awkward):
    rows = awkward.drop(columns="id")
    expected = TableDataModule(rows, "label", "split").preprocessing.transform(rows)
    toys.trainer(max_steps=1).fit(
        model := KANClassifier([2], members=1), used := TableDataModule(rows, "label", "split")
    )
    (given := TableDataModule(rows)).preprocessing = Preprocessing.from_state_dict(model.preprocessing.state_dict())
    assert given.preprocessing == used.preprocessing
    for table in (used, given):
        assert torch.equal(torch.cat(toys.trainer().predict(Theirs(), table)), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_shards_give_our_encoding_with_exact_dates_and_the_same_folds(awkward, tmp_path, small_pieces, dtype):
    rows = awkward.drop(columns="id")
    rows.loc[2, ["plain", "joined"]] = 1e30, pd.Timestamp("2200-01-01 08:00:01")
    convert(rows, tmp_path / "shards", dtype=dtype)
    stored, memory = (suited(source, split_column="split") for source in (tmp_path / "shards", rows))
    assert stored.preprocessing.feature_names == memory.preprocessing.feature_names
    close = {"atol": 3e-3 if dtype == "float16" else 1e-5, "rtol": 0}
    torch.testing.assert_close(whole(stored.val_dataloader()), whole(memory.val_dataloader()), **close)
    ours, theirs = (whole(each.train_dataloader())[0][:, -3:] for each in (stored, memory))
    assert sorted(ours.tolist()) == sorted(theirs.tolist())  # The day, the second and the fold.
    assert ours[:, -1].unique().tolist() == [*range(1, 9)]


SPOILT = {"huge": (0.01, 1e12), "largest": (0.01, -1.7e308), "fill": (0.6, -9999.0), "zero": (0.6, 0.0)}


@pytest.mark.parametrize("how", SPOILT)
@pytest.mark.parametrize("dtype", [None, "float16", "float32"])
def test_outliers_leave_the_rest_of_a_column_at_full_resolution(tmp_path, how, dtype):
    random, (share, value) = np.random.default_rng(0), SPOILT[how]
    clean, spoilt = random.normal(2000 if how == "zero" else 0, 1, N), random.random(N) < share
    rows = source = pd.DataFrame({"a": np.where(spoilt, value, clean), "label": np.arange(N) % 2})
    if dtype:
        convert(rows, source := tmp_path / "shards", dtype=dtype)
    for model in (KANClassifier(), Falkon()):
        x = whole(suited(source, model).test_dataloader())[0][:, 0].numpy()
        usual = ~spoilt & (abs(clean - np.median(clean)) < 3)
        np.testing.assert_allclose(x[usual], np.polyval(np.polyfit(clean[usual], x[usual], 1), clean[usual]), atol=2e-3)
        assert x[usual].std() == pytest.approx(1, abs=0.1)
        assert (abs(x[spoilt]) > 4).all()


@pytest.mark.parametrize("kind", [KANClassifier, Falkon, BoostedTrees])
def test_every_model_learns_a_column_that_has_huge_cells(kind):
    x, new = np.random.default_rng(0).normal(size=(2, N, 1))
    y, x[:6] = abs(x[:, 0]) < 0.6, 1e12
    toys.trainer(max_steps=40).fit(model := kind(), TableDataModule(x, y))
    assert average_precision_score(abs(new[:, 0]) < 0.6, model.predict_proba(new)) > 0.95


@pytest.mark.parametrize("kind", [KANRegressor, KANClassifier, Falkon, BoostedTrees])
@pytest.mark.parametrize("marked", [False, True])
def test_rows_of_weight_0_change_nothing_at_all(kind, marked):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"a": random.normal(size=N), "b": random.integers(20, size=N).astype(str), "w": 1.0})
    rows["label"] = (rows.a > 0) * 1 if kind is KANClassifier else rows.a + rows.b.astype(int) % 3
    options = {"sample_weight": "w"}
    if marked:
        rows["part"], options["split_column"] = np.resize(["train", "train", "train", "val"], N), "part"
    spoilt, unused = rows.copy(), np.arange(N) % 7 == 0
    spoilt.loc[unused, ["a", "b", "label", "w"]] = 5.0, "junk", -9999, 0.0
    found = []
    for table in (rows[~unused], spoilt):
        torch.manual_seed(0)
        (trainer := toys.trainer(max_steps=6)).fit(model := kind(), TableDataModule(table, "label", **options))
        found.append((model._predict(rows), trainer.callback_metrics))
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_validation_rows_that_all_have_a_weight_of_0_still_validate():
    rows = pd.DataFrame(
        {"a": range(N), "label": np.arange(N) // 2 % 2, "w": [1, 0] * 300, "part": ["train", "val"] * 300}
    )
    assert len(suited(rows, split_column="part", sample_weight="w").val_dataloader().dataset) == 300
