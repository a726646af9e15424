"""Every format, frame and place gives the batches of the same table."""

import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from pyarrow import feather, orc

from lightning_kan._core.files import as_path
from lightning_kan.data import DataError, TableDataModule, convert
from lightning_kan.data.io import open_source

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("small_pieces")]

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "a": np.where(RANDOM.random(90) < 0.1, np.nan, RANDOM.integers(999, size=90) / 8),
        "city": RANDOM.choice(["Oslo", "Zürich", "Lima"], 90),
        "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(10**7, size=90), "s"),
        "label": RANDOM.integers(2, size=90),
    }
)
ARROW = pa.Table.from_pandas(FRAME)


def batches(source, **options):
    rows = TableDataModule(source, "label", **options).test_dataloader().dataset
    return rows.x.index_select(0, rows.rows), rows.y


def ipc_stream(file):
    with pa.ipc.new_stream(file, ARROW.schema) as writer:
        writer.write_table(ARROW, max_chunksize=7)


def parquet_gz(file):
    file.write(gzip.compress(FRAME.to_parquet()))


WRITERS = {
    "t.csv": lambda file: FRAME.to_csv(file, index=False),
    "t.csv.gz": lambda file: FRAME.to_csv(file, index=False, compression="gzip"),
    "t.parquet": FRAME.to_parquet,
    "t.parquet.gz": parquet_gz,
    "t.feather": lambda file: feather.write_feather(ARROW, file, chunksize=50),
    "t.arrows": ipc_stream,
    "t.orc": lambda file: orc.write_table(ARROW, file),
    "t.jsonl": lambda file: FRAME.to_json(file, orient="records", lines=True, date_format="iso"),
    "t.xlsx": lambda file: FRAME.to_excel(file, index=False),
}


def written(folder, name):
    WRITERS[name](buffer := io.BytesIO())
    (as_path(folder) / name).write_bytes(buffer.getvalue())
    return f"{folder}/{name}"


class OnlyAStream:
    def __init__(self):
        self._reader = ARROW.to_reader(10)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


OBJECTS = {
    "data set": lambda: ds.dataset(ARROW.to_batches(10)),
    "lazy frame": lambda: pl.from_arrow(ARROW).lazy().with_columns(pl.col("city").cast(pl.Categorical)),
    "batch reader": lambda: ARROW.to_reader(10),
    "bare stream": OnlyAStream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_by_url_in_memory_and_as_shards(name, tmp_path):
    expected, url = batches(FRAME), written(f"file://{tmp_path}", name)
    torch.testing.assert_close(batches(url), expected, rtol=0, atol=0)
    assert convert(url, tmp_path / "shards") == len(FRAME)
    torch.testing.assert_close(batches(tmp_path / "shards"), expected)


def test_each_format_from_remote_storage(remote):
    for name in WRITERS:
        torch.testing.assert_close(batches(written(remote, name)), batches(FRAME), rtol=0, atol=0)
    np.save(buffer := io.BytesIO(), array := np.column_stack([np.arange(8), np.arange(8) % 2]))
    (as_path(remote) / "t.npy").write_bytes(buffer.getvalue())
    assert open_source(f"{remote}/t.npy").whole().column("x0").to_pylist() == array[:, 0].tolist()
    with pytest.raises(DataError, match=r"t\.cvs' not found; did you mean .*t\.csv"):
        batches(f"{remote}/t.cvs")


def test_a_remote_folder_glob_and_list_keep_the_order_and_the_partitions(remote):
    names = [f"{remote}/t/part={part}/rows.parquet" for part in ("2", "10", "a%2Fb")]
    for name, start in zip(names, (0, 30, 60), strict=True):
        as_path(name).write_bytes(FRAME[start : start + 30].to_parquet(index=False))
    as_path(f"{remote}/t/_SUCCESS").write_bytes(b"")
    for source in (f"{remote}/t", f"{remote}/t/*/*.parquet", f"{remote}/**/rows.*"):
        table = open_source(source).whole()
        assert table.column("label").to_pylist() == FRAME["label"].tolist()
        assert table.column("part").to_pylist()[::30] == ["2", "10", "a/b"]
    assert open_source(names[::-1]).whole().column("city").to_pylist()[:30] == FRAME["city"][60:].tolist()


@pytest.mark.parametrize("kind", OBJECTS)
def test_each_object_can_be_read_again_for_another_model(kind, tmp_path):
    data = TableDataModule(OBJECTS[kind](), "label")
    assert torch.equal(data.test_dataloader().dataset.x, batches(FRAME)[0])
    assert torch.equal(data.preprocessing.transform(OBJECTS[kind]()), batches(FRAME)[0])
    data.bind(type("Regressor", (), {"task": "regression"})())
    assert len(data.test_dataloader().dataset) == convert(OBJECTS[kind](), tmp_path) == len(FRAME)


def test_json_lines_take_late_keys_nested_objects_and_lists(tmp_path):
    lines = ['{"a": 1, "user": null, "v": [1, 2]}'] * 200 + [
        '{"a": 2.5, "user": {"age": 30}, "late": "NaN", "v": [3, NaN]}'
    ]
    (tmp_path / "t.json").write_text("\n".join(lines))
    table = open_source(tmp_path / "t.json").whole()
    last = {name: table.column(name)[-1].as_py() for name in table.names}
    assert (table.rows, last) == (201, {"a": 2.5, "user.age": 30, "late": "NaN", "v": [3, None]})
    assert table.column("late").null_count == 200


def test_a_workbooks_cells_keep_their_types(tmp_path):
    book = openpyxl.Workbook()
    for row in [("code", "dose", "entered as text", "mixed"), ("007", 1.234, "12", 1), ("010", 2, "1,5", "n/a")]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    table = open_source(tmp_path / "t.xlsx").whole()
    assert [table.column(name).to_pylist() for name in table.names[:2]] == [["007", "010"], [1.234, 2.0]]
    assert [*map(table.is_text, table.names)] == [True, False, False, False]


@pytest.mark.parametrize("name", ["t.feather", "t.arrows", "t.orc"])
def test_a_cut_file_is_refused(name, tmp_path):
    path = as_path(written(tmp_path, name))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match="truncated or damaged"):
        batches(path)


def test_a_header_that_starts_like_a_signature_is_a_header(tmp_path):
    for header in ("ORCID", "BZh1", "[id]"):
        (tmp_path / "t.csv").write_text(f"{header},label\n1,0\n2,1\n")
        assert open_source(tmp_path / "t.csv").whole().names == [header, "label"]


def test_a_file_that_unpacks_to_far_more_is_sized_by_that(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(text := b"a,label\n" + b"1,0\n" * 5_000_000, 1))
    assert open_source(tmp_path / "t.gz").size > len(text)
