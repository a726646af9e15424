"""Missing words, merged spellings, refused columns and NumPy's types: in memory and through shards alike."""

import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.data import CsvOptions, DataError, InteractionsDataModule, convert
from lightning_kan.data.encoding.encoders import OneHot
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.export import Standalone
from tests import toys
from tests.solvers.cases import read_pairs

N = 120


def rows(**columns):
    cells = {name: np.resize(np.array(values, object), N) for name, values in columns.items()}
    return pd.DataFrame({"x": np.arange(N) / 7, "label": np.arange(N) // 5 % 2, **cells})


@pytest.fixture(params=["memory", "stream", "convert"])
def opened(request, tmp_path, monkeypatch, small_pieces):
    """Saves a frame as a file of some kind, and opens that in each of the three ways in turn."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def open_it(frame, kind, fitted=None, **options):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.{kind}"
        getattr(frame, f"to_{kind}")(path, index=False)
        if request.param == "convert":
            # Shards that are made apart from the fit take a text file's column of only NA for numbers.
            text = [each.column for each in fitted.features if isinstance(each, OneHot)] if fitted else ()
            convert(path, path := path.with_suffix(".shards"), csv=options.pop("csv", None), text_columns=text)
        table = TableDataModule(path, "label", stream=request.param == "stream", **options)
        if fitted is not None:
            table.preprocessing = Preprocessing.from_state_dict(fitted.state_dict())
        return table

    return open_it


def everything(table):
    return [torch.cat(parts) for parts in zip(*table.test_dataloader(), strict=True)]


def warned(caplog, words):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING and words in each.message]


def test_a_typed_string_is_never_missing_and_a_csv_is_then_read_alike(opened, caplog):
    frame = rows(label=["AS", "EU", "NA"], a=["NA", "null", "?", None], b=["NA", None])
    fitted = (table := opened(frame, "parquet")).preprocessing
    assert fitted.classes == ["AS", "EU", "NA"]
    assert fitted.feature_names == ["x", "a is missing", "a=?", "a=na", "a=null", "b is missing", "b=na"]
    torch.testing.assert_close(everything(opened(frame, "csv", fitted)), everything(table))
    # A word that training never had is missing only where its own file says so.
    for kind, expected in ("csv", [1, 0]), ("parquet", [0, 0]):
        assert next(iter(opened(frame.assign(b="?"), kind, fitted).predict_dataloader()))[0, -2:].tolist() == expected
    assert not warned(caplog, "read as missing")


@pytest.mark.parametrize("store", [pl.from_pandas, pa.table, lambda frame: frame.astype({"label": "category"})])
def test_every_typed_frame_keeps_its_na(store):
    assert TableDataModule(store(rows(label=["AS", "EU", "NA"])), "label").preprocessing.classes == ["AS", "EU", "NA"]


def test_cells_that_have_no_type_read_as_a_csv_does():
    frame = rows(label=[1, "b", "NA"], a=[2, "c", "?"], w=[1, 1, 1, 0])
    (table := TableDataModule(frame, "label", sample_weight="w")).bind(KANClassifier())
    assert (table.preprocessing.classes, table.preprocessing.features[1].categories) == (None, ["", "2", "c"])
    assert TableDataModule(frame[["x"]], ["a", "b", np.nan] * 40).preprocessing.classes is None


def test_a_csv_says_which_labels_it_loses_and_an_option_keeps_them(opened, caplog):
    frame = rows(label=["AS", "EU", "NA"], a=["NA", "b", "none given"], n=[1.5, -999, "none given", 2.5, "NA"])
    fitted = (table := opened(frame.drop(columns="n"), "csv")).preprocessing
    (message,) = warned(caplog, "read as missing")
    assert "'label' (40 of 120 rows, with 'NA')" in message
    assert "csv.missing" in message
    typed = opened(frame.drop(columns="n"), "parquet", fitted)
    torch.testing.assert_close(everything(typed), everything(table), equal_nan=True)

    kept = opened(frame, "csv", csv=CsvOptions(missing=["None given", -999])).preprocessing
    assert kept.classes == ["AS", "EU", "NA"]
    assert kept.feature_names == ["x", "a is missing", "a=b", "a=na", "n", "n is missing"]
    assert kept.transform(frame.assign(n=np.resize([-999, 2.0], N)))[:2, -1].tolist() == [1, 0]


def test_words_among_labels_that_are_numbers_are_counted(opened, caplog):
    opened(rows(label=[0, 1, "NA", None]), "csv").train_dataloader()
    assert len(warned(caplog, "'label' (30 of 120 rows, with 'NA')")) == 1


@pytest.mark.parametrize(("classes", "advice"), [(3, "a misspelt label"), (24, "use KANRegressor")])
def test_classes_of_one_row_are_named_with_their_likely_cause(classes, advice, caplog):
    labels = np.append(np.arange(N - 1) % classes, 500)
    TableDataModule(frame := rows(label=labels), "label", val_path=frame).train_dataloader()
    (message,) = warned(caplog, "only one training row of '500'")
    assert advice in message


def test_merged_spellings_get_one_warning_and_an_option_keeps_them_apart(opened, caplog):
    frame = rows(label=["Yes", "No", "no "], gene=["AA", "Aa", "aa"], code=["1", "1.0", "b"], plain=["P", "q"])
    assert opened(frame, "csv").preprocessing.feature_names[1:4] == ["gene=aa", "code=1", "code=b"]
    (message,) = warned(caplog, "merge_spellings")
    assert "has 7 spellings" in message
    assert all(name in message for name in ("'label'", "'code'", "only one value in 'gene';"))
    assert "plain" not in message

    fitted = (table := opened(frame, "csv", merge_spellings=False)).preprocessing
    assert fitted.classes == ["No", "Yes", "no "]
    assert fitted.feature_names[1:7] == ["gene=AA", "gene=Aa", "gene=aa", "code=1", "code=1.0", "code=b"]
    torch.testing.assert_close(everything(opened(frame, "parquet", fitted)), everything(table))
    assert fitted.transform(frame[:1].assign(gene="aA"))[0, 1:4].sum() == 0
    assert len(warned(caplog, "merge_spellings")) == 1


def test_a_target_that_is_left_with_one_class_is_told_the_option():
    with pytest.raises(DataError, match="merge_spellings=False to keep 'A', 'a' apart"):
        TableDataModule(rows(label=["A", "a"]), "label").train_dataloader()


def test_exact_spellings_reach_the_model_and_its_export(tmp_path):
    frame = rows(label=["Yes", "No"], gene=["AA", "Aa", "aa"], flag=["TRUE", "FALSE"])
    model = KANClassifier([2], members=1, backend="plain", class_weight={"yes": 2})
    toys.trainer(max_steps=1).fit(model, TableDataModule(frame, "label", merge_spellings=False))
    alone = Standalone(model)
    assert (alone.categories["gene"], alone.category_form[:7]) == (["AA", "Aa", "aa"], "Exactly")
    assert model.preprocessing.class_spellings == ["No", "Yes"]
    typed = frame.assign(flag=frame.flag == "TRUE")
    assert torch.equal(model.preprocessing.transform(typed), model.preprocessing.transform(frame))


def test_merged_ids_are_counted_and_can_be_kept_apart(caplog):
    pairs = pa.table({"user": ["1", "1.0", "2"], "item": ["tea", " tea", "Tea"]})
    (users, items), _ = read_pairs(InteractionsDataModule(pairs))
    assert (users.find(pairs["user"].chunk(0)).tolist(), len(items)) == ([0, 0, 1], 2)
    (users, items), _ = read_pairs(InteractionsDataModule(pairs, merge_spellings=False))
    assert (users.find(pairs["user"].chunk(0)).tolist(), len(items)) == ([0, 1, 2], 3)
    assert len(warned(caplog, "3 user ids into 2 and 3 item ids into 2; merge_spellings")) == 1


def test_one_message_names_every_column_that_needs_a_decision(opened):
    frame = rows(day=["01/02/2024", "03/04/2024"], big=[1.0])
    frame = frame.assign(**{f"n{i}": frame.x.astype(object).mask(frame.index == 100, "oops") for i in range(8)})
    frame.loc[110, "big"] = np.inf
    with pytest.raises(DataError, match=r"^10 columns need a decision") as caught:
        opened(frame, "csv").train_dataloader()
    message = str(caught.value)
    assert all(repr(name) in message for name in frame.columns[2:])
    assert (message.count("text_columns"), message.count("row 101"), message.count("row 111")) == (1, 2, 1)


def test_bad_targets_are_named_with_bad_features_and_so_are_columns_at_prediction(small_pieces):
    frame = rows(a=[1.0, 2.0], b=[1.0, 3.0])
    with pytest.raises(DataError, match=r"2 columns.*'label' has only one class.*'a' is infinite"):
        TableDataModule(frame.assign(label=1, a=np.inf), "label").train_dataloader()
    fitted = TableDataModule(frame, "label").preprocessing
    frame.loc[3, "a"] = frame.loc[100, "b"] = np.inf
    with pytest.raises(DataError, match=r"'a' is infinite in data row 4; .*'b' is infinite in data row 101"):
        fitted.transform(frame)


def test_numpy_works_for_every_option_and_leaves_a_state_that_loads(tmp_path):
    frame = rows(other=[0, 1, 1], key=range(N), w=[1.0, 2.0], part=["train"] * 6 + ["val"], junk=[1], code=[1, 2])
    frame.columns = pd.Index([*map(np.str_, frame.columns)], dtype=object)
    frame.to_csv(tmp_path / "t.csv", index=False)
    text = np.str_
    csv = CsvOptions(np.True_, text(","), text("utf-8"), text("."), text("%d/%m/%Y"), missing=np.array(["?"]))
    columns = {"id_column": text("key"), "ignore_columns": np.array(["junk"]), "text_columns": np.array("code")}
    convert(text(tmp_path / "t.csv"), tmp_path / "shards", dtype=np.dtype("float32"), csv=csv, **columns)
    options = {
        "target": np.array(["label", "other"]),
        "split_column": text("part"),
        "batch_size": np.int64(16),
        "task": text("classification"),
        "val_fraction": np.float32(0.2),
        "seed": np.uint8(3),
        "sample_weight": np.int64(4),
        "positive_label": np.int64(0),
        "max_categories": np.int16(8),
        "stream": np.False_,
        "merge_spellings": np.False_,
    }
    for source in (frame, text(tmp_path / "t.csv"), tmp_path / "shards"):
        table = TableDataModule(source, csv=csv, **options, **columns)
        assert [part.shape for part in next(iter(table.train_dataloader()))] == [(16, 3), (16, 2), (16,)]
        torch.save(table.state_dict(), tmp_path / "state.pt")
        assert torch.load(tmp_path / "state.pt", weights_only=True) == table.state_dict()
    table = TableDataModule(frame[["x"]], frame.label.map({0: text("a"), 1: text("b")}).rename(text("y")))
    best = BestCheckpoint(text(tmp_path / "run"), top_k=np.int8(2), min_score=np.float32(0), save_last=np.True_)
    callbacks = [BackgroundAUPR(every_n_steps=np.uint8(1), max_waiting=np.int64(2)), best]
    toys.trainer(max_steps=2, callbacks=callbacks, enable_checkpointing=True).fit(KANClassifier([2], members=1), table)
    assert KANClassifier.load_from_checkpoint(best.best_model_path).output_names == ["y"]
