"""Every kind of input gives what a pandas frame of the same values gives."""

import gzip
import pickle

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from lightning_kan.data import CsvOptions, DataError, TableDataModule
from lightning_kan.data.errors import MAX_COLUMNS


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def whole(loader):
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


def encoded(source, target="label", **options):
    return whole(TableDataModule(source, target, **options).test_dataloader())


def in_parts(frame, name, write):
    for part in range(12):
        write(frame.iloc[part * 35 : (part + 1) * 35, :: -1 if part % 2 else 1], name.format(part), index=False)


def parquet_folder(frame, folder):
    (folder / "t").mkdir()
    in_parts(frame, "t/part-{}.parquet", pd.DataFrame.to_parquet)
    (folder / "t/_SUCCESS").touch()
    frame.to_parquet("t/.hidden.parquet")
    return "t"


def workbook(frame, folder):
    with pd.ExcelWriter("t.xlsx") as writer:
        frame.to_excel(writer, sheet_name="rows", index=False, startrow=2)
        writer.sheets["rows"]["A1"] = "Customers, 2024"
        writer.book.create_sheet("empty")
        writer.book.create_sheet("Read me", 0).append(["Exported", "today"])
    return "t.xlsx"


WAYS = {
    "folder": parquet_folder,
    "parquet glob": lambda frame, _: in_parts(frame, "p{}.parquet", pd.DataFrame.to_parquet) or "p*.parquet",
    "csv glob": lambda frame, _: in_parts(frame, "p{}.csv.gz", pd.DataFrame.to_csv) or "*.csv.gz",
    "tsv": lambda frame, _: frame.to_csv("t.tsv", sep="\t", index=False, encoding="utf-16") or "t.tsv",
    "xlsx": workbook,
    "polars": lambda frame, _: pl.from_pandas(frame),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
}


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("way", WAYS)
def test_the_same_values_give_the_same_batches(way, awkward, tmp_path):
    frame = awkward.drop(columns="split")
    source, expected = WAYS[way](frame, tmp_path), TableDataModule(frame, "label", id_column="id")
    x, y = whole(expected.test_dataloader())
    torch.testing.assert_close(encoded(source, id_column="id"), [x, y], atol=1e-5, rtol=0)
    torch.testing.assert_close(expected.preprocessing.transform(source), x, atol=1e-5, rtol=0)


def test_a_partitioned_folder_gets_its_columns_back(awkward):
    awkward.to_parquet("t", partition_cols=["split"])
    options = {"split_column": "split", "id_column": "id"}
    torch.testing.assert_close(encoded("t", **options), encoded(awkward, **options))


def test_numpy_files():
    x = np.random.default_rng(0).normal(size=(60, 3))
    y = (x[:, 0] > 0).astype(int)
    np.save("x.npy", np.asfortranarray(x).astype(">f8"))
    np.save("y.npy", y)
    np.save("both.npy", np.c_[x, y])
    np.save("records.npy", np.rec.fromarrays([*x.T, y], names="a,b,c,label"))
    np.savez_compressed("t.npz", X=x, y=y)
    found = [
        encoded("x.npy", None, labels="y.npy"),
        encoded("both.npy", -1),
        encoded("records.npy"),
        encoded("t.npz", "y"),
    ]
    torch.testing.assert_close(found, [encoded(x, y)] * 4)


def test_separate_tables_for_validation_and_test(awkward):
    for part, rows in awkward.groupby("split"):
        rows.drop(columns=["split", "label"]).to_csv(f"{part}.csv", index=False)
        rows[["id", "label"]].sample(frac=1, random_state=0).to_csv(f"{part}-labels.csv", index=False)
    apart = TableDataModule(
        "train.csv",
        labels="train-labels.csv",
        **{
            f"{part}_{what}": f"{part}{name}.csv"
            for part in ("val", "test")
            for what, name in (("path", ""), ("labels", "-labels"))
        },
        id_column="id",
    )
    together = TableDataModule(awkward, "label", "split", id_column="id")
    assert apart.has_test_split
    assert len(apart.train_dataloader().dataset) == 240
    for loader in ("val_dataloader", "test_dataloader"):
        torch.testing.assert_close(
            whole(getattr(apart, loader)()), whole(getattr(together, loader)()), atol=1e-5, rtol=0
        )


def test_arrays_for_validation_survive_a_pickle_and_are_checked():
    x, y = np.arange(40.0).reshape(20, 2), np.arange(20) % 2
    table = TableDataModule(x, y, val_path=x[:4], val_labels=y[:4])
    table.prepare_for_workers(None, {})
    assert whole(pickle.loads(pickle.dumps(table)).val_dataloader())[1].tolist() == [0, 1, 0, 1]
    with pytest.raises(DataError, match="no positives among the 1 validation rows"):
        TableDataModule(x, y, val_path=x[:1], val_labels=y[:1]).val_dataloader()
    trained_whole = TableDataModule(x, y)
    trained_whole.preprocessing = table.preprocessing
    with pytest.raises(DataError, match="trained on whole"):
        trained_whole.val_dataloader()


@pytest.mark.parametrize("by_name", [True, False])
def test_weights_follow_their_rows_at_a_mean_of_one_and_are_no_feature(by_name):
    frame = pd.DataFrame({"a": np.arange(40.0), "label": np.arange(40) % 2, "w": np.arange(40) * 1e6})
    table = TableDataModule(
        frame if by_name else frame.drop(columns="w"), "label", sample_weight="w" if by_name else frame.w
    )
    x, _, weights = whole(table.train_dataloader())
    (feature,) = table.preprocessing.features
    a = x[:, 0] * feature.scale[0] + feature.mean[0]
    torch.testing.assert_close(weights, a / a.mean())
    assert len(whole(table.val_dataloader())) == 2


def test_ones_written_by_savetxt_are_the_positives_even_where_they_are_common():
    np.savetxt("t.txt", np.c_[np.arange(20.0), np.arange(20) % 4 > 0])
    assert encoded("t.txt", -1)[1].sum() == 15


def test_labels_cut_from_a_frame_are_no_feature_or_get_a_warning(caplog):
    frame = pd.DataFrame({"a": np.arange(60.0), "Y": ["no", "no", "yes"] * 20})
    assert TableDataModule(frame, (frame.Y == "yes").rename("y")).preprocessing.feature_names == ["a"]
    assert "equals a label" not in caplog.text
    TableDataModule(frame, frame.Y.to_numpy()).train_dataloader()
    assert "'Y=no', 'Y=yes' equals a label" in caplog.text


def sheets(*names):
    book = openpyxl.Workbook()
    for name in names:
        sheet = book.create_sheet(name)
        for row in (["a", "label"], *([number, number % 2] for number in range(len(name) * 4))):
            sheet.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_sheet_is_chosen_by_name():
    assert len(encoded(sheets("one", "three"), csv=CsvOptions(sheet="Three"))[1]) == 20


def written(name, content):
    with open(name, "wb") as file:
        file.write(content)
    return name


def cut(name):
    with open(name, "rb") as file:
        return written(name, file.read()[:-40])


SMALL = pd.DataFrame({"id": range(20), "a": range(20), "label": [0, 1] * 10})
ROWS = b"a,label\n" + b"1,0\n2,1\n" * 1000
MISTAKES = {
    "has several sheets; set csv.sheet to one of 'a', 'b'": lambda: encoded(sheets("a", "b")),
    "has no sheet 'c'": lambda: encoded(sheets("a"), csv=CsvOptions(sheet="c")),
    "truncated or damaged workbook": lambda: encoded(cut(sheets("a"))),
    "t.npy' is truncated": lambda: encoded(np.save("t.npy", np.ones((9, 9))) or cut("t.npy")),
    "t.npz' is truncated": lambda: encoded(np.savez("t.npz", np.ones((9, 9))) or cut("t.npz")),
    "holds Python objects": lambda: encoded(np.savez("t.npz", np.array([{}])) or "t.npz"),
    r"x shaped \(9, 2\), y shaped \(8,\)": lambda: encoded(
        np.savez("t.npz", x=np.ones((9, 2)), y=np.ones(8)) or "t.npz"
    ),
    "no file matches": lambda: encoded("*.parquet"),
    "differ in the columns 'id'": lambda: encoded(
        SMALL.to_parquet("1.pq") or SMALL.iloc[:, 1:].to_parquet("2.pq") or "."
    ),
    "has 19 labels": lambda: encoded(SMALL[["a"]], labels=SMALL[1:].to_parquet("l.pq") or "l.pq"),
    "has no id '0', which data row 1 has": lambda: encoded(SMALL[["id", "a"]], labels=SMALL[1:], id_column="id"),
    "repeated id": lambda: encoded(SMALL[["id", "a"]], labels=SMALL.assign(id=1), id_column="id"),
    "'w' is -1 in data row": lambda: TableDataModule(SMALL.assign(w=-1), "label", sample_weight="w").train_dataloader(),
    "is 0 in every": lambda: TableDataModule(SMALL, "label", sample_weight=[0] * 20).train_dataloader(),
    "one for each of 20 rows": lambda: TableDataModule(SMALL, "label", sample_weight=[1, 2]).train_dataloader(),
    "val_labels is given without val_path": lambda: TableDataModule(SMALL, "label", val_labels="l.csv"),
    "line 2002 of 't.csv' has 3 cells": lambda: encoded(written("t.csv", ROWS + b"1,2,3\n")),
    "line 2 of 't.csv' has a stray or unclosed quote": lambda: encoded(
        written("t.csv", b'a,label\n"Big sale,1\n' + b"x,0\ny,1\n" * 20 + b'"Hello,0\nx,1\n')
    ),
    "different decimal marks": lambda: encoded(
        written("1.csv", b"a;label\n1,5;0\n") and written("2.csv", b"a;label\n1.5;1\n") and "*.csv"
    ),
    "holds totals": lambda: encoded(written("t.csv", ROWS + b"Total,1000\n")),
    "truncated or damaged gzip": lambda: encoded(written("t.csv.gz", gzip.compress(ROWS)[:-9])),
    "100,001 columns, but the limit is 100,000": lambda: encoded(np.zeros((2, MAX_COLUMNS + 1)), -1),
    "'t.csv' has 100,002 columns": lambda: encoded(written("t.csv", b"1," * (MAX_COLUMNS + 1))),
    "has a line of over 16,000,000": lambda: encoded(written("t.gz", gzip.compress(b"a" * 17_000_000, 1))),
    "200,000 bytes in data row 2001": lambda: encoded(written("t.csv", ROWS + b"x" * 200_000 + b",1\n")),
    "more than 1,000,000 distinct values": lambda: encoded(
        pa.table({"a": pa.array(np.arange(1_000_001)).dictionary_encode(), "label": np.arange(1_000_001) % 2})
    ),
}


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(DataError, match=message):
        MISTAKES[message]()
