"""Columns that are taken as memory holds them encode as they do from a file, which Arrow reads."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from lightning_kan import TableDataModule
from lightning_kan.data import CsvOptions, DataError


def fitted_to(frame, encoding, **options):
    data = TableDataModule(frame, "label", ignore_columns=["id", "split"], max_categories=3, **options)
    data._encode_for(encoding)
    return data.preprocessing


@pytest.mark.parametrize(("encoding", "missing"), [("standard", None), ("lookup", None), ("robust", ["Zürich", 3])])
def test_rows_and_records_encode_as_the_file_does(awkward, tmp_path, encoding, missing):
    awkward["code"], awkward.loc[2, "joined"], awkward.loc[3, "plain"] = np.arange(400) % 5, pd.NaT, 1e30
    awkward["joined"] = awkward.joined.dt.tz_localize("Asia/Tokyo")
    awkward["small"], awkward["vector"] = awkward.code.astype(np.uint8), [[row, 1.5] for row in range(400)]
    fitted = fitted_to(awkward, encoding, text_columns="code", csv=CsvOptions(missing=missing))
    awkward.loc[4, "city"] = "NA"
    awkward.to_parquet(tmp_path / "t.parquet")
    expected = fitted.transform(tmp_path / "t.parquet")
    frames = [awkward.astype({"city": kind}) for kind in (object, "category", "string[python]", "string[pyarrow]")]
    for frame in (*frames, pl.from_pandas(awkward)):
        for rows in (slice(4, 5), slice(8), slice(30), slice(400)):
            assert torch.equal(fitted.transform(frame[rows]), expected[rows])
    for row, record in enumerate(pl.from_pandas(awkward[:8]).to_dicts()):
        for given in (record, awkward.iloc[row], awkward.iloc[row].to_dict()):
            assert torch.equal(fitted.transform(given), expected[row : row + 1])


def test_a_record_is_refused_as_a_table_is(awkward):
    fitted, record = fitted_to(awkward, "lookup"), awkward.iloc[0].to_dict()
    wrong = {"gaps": np.inf, "city": "x" * 200_000, "joined": 5, "offset": "many"}
    with pytest.raises(DataError, match=r"4 columns.*'offset' holds numbers.*'gaps' is infinite.*200,000 b.*not dates"):
        fitted.transform(record | wrong)
    with pytest.raises(DataError, match="the record lacks the training column 'offset'"):
        fitted.transform({"plain": 1.0})
