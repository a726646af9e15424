import csv

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from lightning_kan._core.table_files import open_scores

IDS = ["=1+1", "+x", " @a", "-2+3", "\tb", "-5", "007", "a;=b", 'q,"r']
TABLE = pa.table({"=id": IDS, "score": [number / 7 for number in range(9)]})


def write(path):
    with open_scores(path) as append:
        append(TABLE[:4])
        append(TABLE[4:])
    return path


def test_no_text_in_a_csv_can_run_as_a_formula(tmp_path):
    header, *rows = csv.reader((text := write(tmp_path / "s.csv").read_text()).splitlines())
    assert header == ["'=id", "score"]
    assert [row[0] for row in rows] == ["'=1+1", "'+x", "' @a", "'-2+3", "'\tb", "-5", "007", "a;=b", 'q,"r']
    assert '"a;=b"' in text
    assert [float(row[1]) for row in rows] == TABLE["score"].to_pylist()


def test_parquet_and_xlsx_keep_text_exactly(tmp_path):
    pd.testing.assert_frame_equal(pd.read_parquet(write(tmp_path / "s.parquet")), TABLE.to_pandas())
    sheet = openpyxl.load_workbook(write(tmp_path / "s.xlsx")).active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [(text, "s") for text in ["=id", *IDS]]
    assert [cell.value for cell in sheet["B"][1:]] == pytest.approx(TABLE["score"].to_pylist())
