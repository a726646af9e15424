"""Reading a chunk at a time must agree with reading the table whole, or refuse."""

import os

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_kan.data import DataError, TableDataModule, convert, inputs
from lightning_kan.data.io import open_source, text
from lightning_kan.data.shards import cache

pytestmark = pytest.mark.usefixtures("small_pieces")

N = 400
PLAIN = pd.DataFrame({"a": np.random.default_rng(0).normal(size=N), "label": np.arange(N) % 2})


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def saved(frame, name="t.csv"):
    frame.to_csv(name, index=False)
    return name


def whole(loader):
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


def under(fitted, *arguments, **options):
    (table := TableDataModule(*arguments, **options)).preprocessing = fitted
    return table


DATES = pd.date_range("2024-01-13", periods=N).strftime("%m/%d/%Y")
FIRST_AND_LATER = {
    "an outlier": (PLAIN, PLAIN.assign(a=[1e12, *PLAIN.a[1:]]), {}),
    "ambiguous dates": (PLAIN.assign(d=DATES), PLAIN.assign(d="02/03/2024"), {}),
    "no dates": (PLAIN.assign(d=DATES), PLAIN.assign(d=None), {}),
    "a date that shows no order, first": (PLAIN.assign(d=["01/01/2024"] * 200 + [*DATES[:200]]),) * 2 + ({},),
    "a number and a word as labels": (PLAIN.assign(label=["0", "0", "0", "fraud"] * 100),) * 2 + ({},),
    "an ignored target": (PLAIN.assign(label2=3), PLAIN, {"ignore_columns": "label2"}),
    "weights of zero": (PLAIN.assign(w=np.resize([0, 0.3, 1.7], N)), PLAIN, {"sample_weight": "w"}),
}


@pytest.mark.parametrize("case", FIRST_AND_LATER)
def test_streamed_tables_give_what_whole_ones_do(case):
    first, later, options = FIRST_AND_LATER[case]
    found = []
    for stream in (False, True):
        table = TableDataModule(saved(first), "label*", test_path=saved(later, "later.csv"), stream=stream, **options)
        weights = whole(table.train_dataloader())[2:]
        found.append([*whole(table.test_dataloader()), *(part.sort().values for part in weights)])
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_validation_rows_of_shards_are_found_again_in_their_source(dtype):
    convert(saved(PLAIN), "shards", dtype=dtype)
    fitted = TableDataModule("shards", "label").preprocessing
    assert len(under(fitted, "t.csv").val_dataloader().dataset) == 60
    assert len(under(fitted, PLAIN.assign(a=-PLAIN.a)).val_dataloader().dataset) == N


def test_converting_shards_again_keeps_what_each_column_is():
    convert(
        PLAIN.assign(id=range(N), junk=1, code=7), "full", id_column="id", ignore_columns="junk", text_columns="code"
    )
    convert("full", "half", dtype="float16")
    assert TableDataModule("half", "label").preprocessing.feature_names == ["a", "code=7"]
    with pytest.raises(DataError, match="'a' was rounded"):
        TableDataModule("half", "label", id_column="a").row_ids()


def test_the_present_folder_can_be_the_destination(tmp_path, monkeypatch):
    os.mkdir("here")
    monkeypatch.chdir("here")
    convert(PLAIN, ".")
    assert "shards.json" in os.listdir()


def test_a_column_that_is_not_what_it_first_seemed_is_refused(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 200)
    PLAIN.assign(b=["unknown", *[None] * 299, *map(str, range(100))]).to_csv("t.csv", index=False)
    with pytest.raises(DataError, match="holds numbers, but also 'unknown'"):
        convert("t.csv", "shards")
    with pytest.raises(DataError, match="not single values"):
        convert(PLAIN.assign(b=[[1.0]] * N), "shards", text_columns="b")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_the_size_at_which_a_file_streams_counts_its_one_hot_columns(monkeypatch, name):
    frame = PLAIN.assign(city=[f"c{row % 30}" for row in range(N)])
    frame.to_parquet("t.parquet")
    saved(frame)
    for limit, large in ((N * 4 * 25, True), (N * 4 * 60, False)):
        monkeypatch.setattr(cache, "LARGE_BYTES", limit)
        assert cache.is_large(open_source(name), 64) == large


def test_a_files_size_is_judged_once(monkeypatch):
    fitted, judged = TableDataModule(saved(PLAIN), "label").preprocessing, []
    monkeypatch.setattr(inputs, "is_large", lambda source, _: bool(judged.append(source)))
    under(fitted, "t.csv").predict_dataloader()
    assert len(judged) == 1
