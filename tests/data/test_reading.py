"""A file as people save it gives the same numbers as a clean one, and a broken one gives a one-line error."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import pickle
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_kan.data import CsvOptions, DataError, TableDataModule
from lightning_kan.data.io import open_source

HEADER = ["age", "income", "city", "joined", "label"]
ROWS = [
    ["34", "1234.5", "Zürich", "2024-01-15", "yes"],
    ["45", "23000.25", "Paris, FR", "2024-02-03", "no"],
    ["23", "-12.75", "Oslo", "2023-12-25", "no"],
    ["51", "", "Oslo", "2022-07-04", "yes"],
    ["38", "0.5", "New York", "2021-03-09", "no"],
    ["29", "77", "Zürich", "2020-11-30", "yes"],
    ["61", "8.25", "Oslo", "2019-05-21", "no"],
    ["40", "-3", "Paris, FR", "2018-08-17", "no"],
]


def text(delimiter=",", *, header=HEADER, cell=lambda value: value, **columns):
    """The sample as a file. A keyword named after a column rewrites its non-empty cells."""
    rows = [[columns.get(n, str)(v) if v else v for n, v in zip(HEADER, row, strict=True)] for row in ROWS]
    rows = [[cell(value) for value in row] for row in ([header] if header else []) + rows]
    mark = delimiter.strip(" ") or " "
    return "".join(delimiter.join(f'"{v}"' if mark in v and v[0] != '"' else v for v in row) + "\n" for row in rows)


def dated(form):
    return lambda value: pd.Timestamp(value).strftime(form)


def german(value):
    return f"{float(value):,}".translate(str.maketrans(",.", ".,"))


def with_row_names(delimiter, name):
    """As R's `write.table` writes it, with a header that is one cell short."""
    header, *rows = text(delimiter, cell=lambda value: value or "NA").splitlines(keepends=True)
    return header + "".join(name(number) + delimiter + row for number, row in enumerate(rows, 1))


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def encoded(source, target="label", **options):
    data = TableDataModule(source, target, **options).test_dataloader().dataset
    return data.x, data.y


@pytest.fixture(scope="module")
def expected():
    return encoded(pd.read_csv(io.StringIO(text()), parse_dates=["joined"]))


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


SAVED = {
    "clean": text(),
    "semicolons": text(";"),
    "tabs": text("\t"),
    "bars": text("|"),
    "runs of spaces": text("   ", cell=lambda value: value or "?"),
    "space after the comma": text(", "),
    "padding": text(";", cell=lambda value: f" {value} "),
    "all quoted": text(cell=lambda value: f'"{value}"'),
    "decimal commas": text(";", income=lambda value: value.replace(".", ",")),
    "quoted decimal commas": text(income=lambda value: value.replace(".", ",")),
    "thousands points": text(";", income=german),
    "thousands commas": text(income=lambda value: f"{float(value):,}"),
    "accounts": text(income=lambda value: f"(${value[1:]})" if value[0] == "-" else f"${value}"),
    "typographic minus": text(income=lambda value: value.replace("-", "\u2212")),
    "exponents": text(income=lambda value: f"{float(value):.8E}"),
    "NA": text(cell=lambda value: value or "NA"),
    "day first": text(joined=dated("%d/%m/%Y")),
    "month first": text(joined=dated("%m/%d/%Y 12:00 AM")),
    "month names": text(joined=dated("%d %b %Y")),
    "capitals": text(cell=str.upper),
    "decomposed accent": text().replace("ü", "u\u0308", 1),
    "TRUE and FALSE": text(label={"yes": "TRUE", "no": "FALSE"}.get),
    "-1 and 1": text(label={"yes": "+1", "no": "-1.0"}.get),
    "CRLF": text().replace("\n", "\r\n"),
    "CR": text().replace("\n", "\r"),
    "no final line end": text().rstrip(),
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text("\t").encode("utf-16"),
    "UTF-16 with no BOM": text().encode("utf-16-be"),
    "Windows-1252": text().encode("cp1252"),
    "gzip": gzip.compress(text().encode()),
    "title": "Customers in 2024\n\n" + text(),
    "padded title": "Café customers,,,,\nExported,today,,,\n,,,,\n" + text(),
    "sep line": "sep=;\n" + text(";"),
    "blank rows": text().replace("\n", "\n\n,,,,\n", 3),
    "line of spaces": text().replace("\n", "\n   \n", 3),
    "rule under the header": text().replace("\n", "\n-,-,,,\n", 1),
    "trailing separator": text().replace("\n", ",\n"),
    "trailing separator in the data only": text().replace("\n", ",\n").replace(",\n", "\n", 1),
    "two colons": text("::"),
    "zip": zipped({"__MACOSX/._t.csv": b"\0\5", "data/t.csv": text().encode()}),
    "bz2": bz2.compress(text().encode()),
    "xz": lzma.compress(text().encode("utf-16")),
    "zstd": pa.compress(text().encode(), "zstd", asbytes=True),
    "trailing separator in some rows": text().replace("yes\n", "yes,\n", 2),
    "R's row names": with_row_names("\t", "row{}".format),
    "R's row numbers": with_row_names(" ", '"{}"'.format),
    "R's row numbers between commas": with_row_names(",", '"{}"'.format),
    "row index": pd.read_csv(io.StringIO(text())).to_csv(),
}


@pytest.mark.parametrize("target", ["label", "last"])
@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_alike(form, target, write, expected):
    """By position, the header has to be found with no name to look for."""
    torch.testing.assert_close(
        encoded(write(SAVED[form]), -1 if target == "last" else target), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("content", [text(header=None), "Customers\n" + text(", ", header=None)])
def test_no_header(content, write, expected):
    torch.testing.assert_close(encoded(write(content), "4"), expected)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,label\n" + '"1,234",0\n"2,500",1\n7,0\n9,1\n', {"decimal": "."}, r"'1,234'.*csv\.decimal"),
        ("a;label\n1.234;0\n2.500;1\n7;0\n9;1\n", {"decimal": ","}, r"line 2.*'1\.234'.*csv\.decimal"),
    ],
)
def test_ambiguous_numbers_name_the_option_that_settles_them(content, options, message, write):
    with pytest.raises(DataError, match=message):
        encoded(write(content))
    plain = encoded(pd.DataFrame({"a": [1234, 2500, 7, 9], "label": [0, 1, 0, 1]}))
    torch.testing.assert_close(encoded(write(content), csv=CsvOptions(**options)), plain)


def test_ambiguous_dates(write):
    path = write("day,label\n01/02/2024,0\n03/01/2024,1\n02/05/2024,0\n04/03/2024,1\n")
    with pytest.raises(DataError, match=r"'day'.*01/02/2024.*csv\.date_format"):
        encoded(path)
    frame = pd.read_csv(path, parse_dates=["day"], dayfirst=True)
    data = TableDataModule(path, "label", csv=CsvOptions(date_format="%d/%m/%Y"))
    # The later read takes its format from the fit.
    torch.testing.assert_close(data.preprocessing.transform(path), encoded(frame)[0])


def test_ambiguous_header(write):
    path = write("2019,2020,label\n1,5,0\n2,6,1\n3,7,0\n4,8,1\n")
    with pytest.raises(DataError, match=r"line 1.*csv\.header"):
        encoded(path, -1)
    for data in (TableDataModule(path, -1, csv=CsvOptions(header=True)), TableDataModule(path, "label")):
        assert data.preprocessing.feature_names == ["2019", "2020"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("word", ["€5", "°C ½", "é"])
def test_the_encoding_is_found_however_late_it_shows(encoding, word, write, monkeypatch):
    monkeypatch.setattr("lightning_kan.data.io.text._PIECE_BYTES", 64)
    for padding in range(0, 64, 3):  # A piece then ends within a character, or just after the first of them.
        cells = ["a" * (1 + padding), *["plain"] * 20, *[word] * 20]
        path = write("".join(f"{cell},1\n" for cell in ["name", *cells]).encode(encoding))
        assert open_source(path, CsvOptions(header=True)).whole().column("name").to_pylist() == cells


@settings(
    max_examples=100, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    cells=st.lists(st.lists(st.text('ab ,;"\n\ré', max_size=5), min_size=2, max_size=2), min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    block=st.integers(300, 2000),
)
def test_what_the_standard_library_writes_is_read_back_in_blocks_of_any_size(cells, delimiter, ending, block, write):
    rows = [[f"r{number}", *row] for number, row in enumerate(cells * 30)]
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator=ending, quoting=csv.QUOTE_ALL).writerows(
        [["k", "u", "v"], *rows]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_kan.data.io.text.CHUNK_CHARACTERS", block)
        table = open_source(write(out.getvalue()), CsvOptions(header=True, delimiter=delimiter)).whole()
    assert [[cell or "" for cell in table.column(name).to_pylist()] for name in "kuv"] == [
        *map(list, zip(*rows, strict=True))
    ]


def test_another_encoding(write, caplog):
    path = write(text(city=lambda value: "Москва").encode("cp1251"))
    with caplog.at_level(logging.INFO, "lightning_kan"):
        encoded(path)
    assert "csv.encoding" in caplog.text
    data = TableDataModule(path, "label", csv=CsvOptions(encoding="cp1251"))
    assert "city=москва" in data.preprocessing.feature_names


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a;label\n1.234;0\n2.500;1\n7;0\n9;1\n", {"decimal": ","}),
        ('a,label\n"1,234",0\n"2,500",1\n7,0\n9,1\n', {"decimal": "."}),
        (text(city=lambda value: "Москва").encode("cp1251"), {"encoding": "cp1251"}),
        ("0,1,2\n5,6,0\n2,7,1\n3,4,0\n9,8,1\n", {"header": True}),
    ],
)
def test_the_options_of_training_settle_a_later_file(content, options, write):
    data = TableDataModule(write(content), -1, csv=CsvOptions(**options))
    expected = data.test_dataloader().dataset.x
    later = TableDataModule(write(content))
    later.load_state_dict(data.state_dict())
    assert torch.equal(later.predict_dataloader().dataset.x, expected)


def test_line_break_and_quote_inside_a_cell(write):
    frame = pd.DataFrame({"note": ['two\nlines, "quoted"', "5 in"] * 10, "label": [0, 0, 1, 1] * 5})
    data = TableDataModule(write(frame.to_csv(index=False)), "label")
    assert data.preprocessing.feature_names == ["note=5 in", 'note=two\nlines, "quoted"']


def parquet_bytes():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"a": np.arange(500.0), "label": np.arange(500) % 2}), buffer)
    return buffer.getvalue()


BROKEN = {
    "empty": (b"", "is empty"),
    "blank": ("\n ,\n", "is empty"),
    "header only": ("age,label\n", "no rows"),
    "cut in a row": (text()[:-15], "line 9 .* 3 cells"),
    "cut in a quote": (text()[:-22], "line 9 .*quote"),
    "extra cell": (text().replace("Oslo", "Oslo,NO", 1), "line 4 .* 6 cells"),
    "cut gzip": (gzip.compress(text().encode())[:-20], "truncated"),
    "cut xz": (lzma.compress(text().encode())[:-20], "truncated or damaged xz"),
    "cut zstd": (pa.compress(text().encode(), "zstd", asbytes=True)[:-20], "truncated or damaged zstd"),
    "damaged bz2": (bz2.compress(text().encode())[:40] + bytes(200), "truncated or damaged bz2"),
    "two files in a zip": (zipped({"a.csv": text(), "b.csv": text()}), "zip archive of 'a.csv', 'b.csv'.*zip://"),
    "a line beyond the limit, once unpacked": (gzip.compress(b"a,b\n" + b"1" * 17_000_000, 1), "line of over"),
    "columns beyond the limit, once unpacked": (gzip.compress(b"1," * 200_000), "200,001 columns"),
    "decimal commas between commas": ("id,label\n1,2,5\n2,3,25\n3,7,5\n4,1,5\n", "line 2 .* 3 cells"),
    "short row after a cell of two lines": (text().replace("New York", '"New\nYork"')[:-15], "line 10 .* 3 cells"),
    "ARFF": ("% Weather\n\n@RELATION w\n@attribute a real\n@data\n1\n", "is an ARFF file"),
    "JSON array": ('[{"a": 1, "label": 0}]', "JSON array.*JSON Lines"),
    "JSON by columns": ('{"a": {"0": 1, "1": 2}, "label": {"0": 0, "1": 1}}', "one JSON document"),
    "cut JSON Lines": ('{"a": 1, "label": 0}\n{"a": 2, "lab', "not valid JSON Lines .line 2 "),
    "JSON of two types": ('{"a": 1, "label": 0}\n{"a": "n/a", "label": 1}', "'a' .* number to string near line 2"),
    "JSON's infinity": ('{"a": 1, "label": 0}\n{"a": -Infinity, "label": 1}', "line 2 .* -Infinity|infinite"),
    "HTML": ("<!DOCTYPE html>\n<title>Sign in, please</title>\n", "HTML"),
    "pickle": (gzip.compress(pickle.dumps(ROWS)), "pickle"),
    "OpenDocument": (zipped({"mimetype": "", "content.xml": ""}), "OpenDocument"),
    "cut Parquet": (parquet_bytes()[:-30], "truncated"),
    "damaged Parquet": (parquet_bytes()[:4] + b"\xff" * 60 + parquet_bytes()[64:], "damaged"),
    "workbook": (b"PK\x03\x04" + bytes(50), "Excel"),
    "binary": (np.random.default_rng(0).bytes(3000), "CSV or Parquet"),
    "binary that is mostly zeros": (np.arange(500).tobytes(), "binary file.*CSV or Parquet"),
    "repeated name": (text(header=["age", "age", "city", "joined", "label"]), "more than one column named 'age'"),
    "stray word": (text().replace("51", "old"), "'age'.*row 4 has 'old'.*text_columns"),
    "stray date": (text().replace("2022-07-04", "2022-13-45"), "'joined'.*row 4 has '2022-13-45'"),
    "infinity": (text().replace("77", "inf"), "'income' is infinite in data row 6"),
    "totals": (text() + "Total,24000,,,\n", "'Total'.*remove"),
    "misspelt target": (text().replace("label", "lable"), "'label' not found.*did you mean 'lable'"),
    "target that is only a value": (text(header=None).replace("yes", "label"), "'label' not found"),
    "no header": (text(header=None), "'label' not found.*position"),
}


@pytest.mark.parametrize("form", BROKEN)
def test_broken_files(form, write):
    content, message = BROKEN[form]
    with pytest.raises(DataError, match=message) as caught:
        encoded(write(content))
    assert len(str(caught.value).splitlines()) == 1


def test_wrong_paths(write, tmp_path):
    write(text())
    with pytest.raises(DataError, match=r"tabel\.csv' not found; did you mean .*table\.csv"):
        encoded(tmp_path / "tabel.csv")
    with pytest.raises(DataError, match="is a folder"):
        encoded(tmp_path)
    with pytest.raises(DataError, match="not a Parquet file"):
        encoded(write(text(), "table.parquet"))
