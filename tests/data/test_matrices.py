import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import torch
from bed_reader import to_bed

from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.ids import IdCollector, Ids, as_id_column
from lightning_kan.data.io import table
from lightning_kan.data.matrices import open_matrix, sparse

X = (np.arange(77).reshape(11, 7) * 5 % 3).astype(float)
FRAME = pd.DataFrame(X, columns=[*"abcdefg"], index=pd.Index([f"row {i}" for i in range(11)], name="name"))
FILES = {
    "c.npy": lambda path: np.save(path, X.astype(">u2")),
    "f.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "dense.npz": lambda path: np.savez(path, X),
    "csr.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(X)),
    "csc.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csc_matrix(X), compressed=False),
    "coo.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.coo_array(X)),
    "x.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(X)),
    "x.bed": lambda path: to_bed(path, X),
    "named.csv": FRAME.to_csv,
    "indexed.csv": FRAME.reset_index(drop=True).to_csv,
    "bare.txt": lambda path: np.savetxt(path, X),
    "x.xlsx": FRAME.to_excel,
    "groups.parquet": lambda path: FRAME.reset_index().to_parquet(path, row_group_size=3),
    "pandas.parquet": FRAME.to_parquet,
    "vectors.parquet": lambda path: pq.write_table(pa.table({"a": X[:, 0], "rest": X[:, 1:].tolist()}), path),
}


def dense(rows):
    return rows.toarray() if scipy.sparse.issparse(rows) else rows


def assert_reads_as_x(source):
    assert source.shape == X.shape
    for part in (slice(0, 7), slice(2, 5), slice(4, 4), slice(6, 7)):
        np.testing.assert_array_equal(dense(source.read(part, 0)), X[part])
        np.testing.assert_array_equal(dense(source.read(part, 1, torch.float32)), X.T[part])
    np.testing.assert_array_equal(np.vstack([*map(dense, source.blocks(np.array([5, 0])))]), X[:, [5, 0]])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(table, "CHUNK_VALUES", 64)
    monkeypatch.setattr(sparse, "CHUNK_VALUES", 64)


@pytest.mark.parametrize("name", FILES)
def test_any_part_of_any_file(name, tmp_path):
    FILES[name](tmp_path / name)
    assert_reads_as_x(source := open_matrix(tmp_path / name))
    if name in ("named.csv", "x.xlsx", "groups.parquet", "pandas.parquet"):
        assert (source.row_names(), source.column_names()) == ([*FRAME.index], [*"abcdefg"])


@pytest.mark.parametrize(
    "given", [X, X.tolist(), FRAME, torch.tensor(X), torch.tensor(X).to_sparse(), scipy.sparse.lil_array(X)]
)
def test_any_part_of_what_is_in_memory(given):
    assert_reads_as_x(open_matrix(given))


@pytest.mark.parametrize("name", ["c.npy", "csr.npz", "x.mtx", "x.bed", "groups.parquet"])
def test_a_truncated_file_is_refused(name, tmp_path):
    FILES[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-15])
    with pytest.raises(DataError, match=name):
        open_matrix(path).read(slice(0, 11), 0)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (np.ones(3), r"shaped \(3,\)"),
        (np.ones((0, 3)), r"shaped \(0, 3\)"),
        (np.ones((2, 2), complex), "holds complex128"),
        (FRAME.assign(a="x"), "column 'a' .* holds 'x', not numbers"),
        ("nowhere.npy", "not found"),
    ],
)
def test_what_is_no_matrix_is_refused(given, complaint):
    with pytest.raises(DataError, match=complaint):
        open_matrix(given)


def test_int8_takes_only_what_it_can_hold():
    assert open_matrix([[1, np.nan]]).read(slice(0, 1), 0, torch.int8).tolist() == [[1, -127]]
    with pytest.raises(DataError, match=r"holds 0\.5, which int8 cannot"):
        open_matrix([[0.5]]).read(slice(0, 1), 0, torch.int8)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([[10, 2], ["2", "-3", "10.0"], [9.0]], [-3, 2, 9, 10]),
        ([[7], ["007", "é", "7"]], ["007", "7", "é"]),
        ([pa.array([2**64 - 1, 1], pa.uint64())], ["1", str(2**64 - 1)]),
        ([[2**62 + 1, 2**62]], [2**62, 2**62 + 1]),
        ([[b"\xff\x00", b"\xff"]], ["ff", "ff00"]),
    ],
)
def test_ids_of_any_kind_are_told_apart_and_found_again(chunks, expected):
    collector = IdCollector()
    for chunk in chunks:
        collector.add(as_id_column(chunk))
    ids = Ids.from_tensor(collector.ids().merged().to_tensor())
    assert ids.take(slice(None)).to_pylist() == expected
    assert ids.find(as_id_column([*map(str, expected), "0070000000000000000000000000"])).tolist() == [
        *range(len(expected)),
        -1,
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("user,item\n1,a\n,b\n", "'user' is empty in data row 2"),
        ("user,item,weight\n1,a,2\n2,b,\n", "weight is empty in data row 2"),
        ("users,item\n1,a\n", "did you mean 'users'"),
    ],
)
def test_bad_interactions_are_named(text, complaint, tmp_path):
    (tmp_path / "i.csv").write_text(text)
    with pytest.raises(DataError, match=complaint):
        [*InteractionsDataModule(tmp_path / "i.csv").open_interactions().numbered()]


def test_a_list_column_of_one_number_is_one_column():
    source = open_matrix(pd.DataFrame({"a": [[1.0], [2.0]], "b": [3, 4]}))
    assert source.read(slice(0, 2), 0).tolist() == [[1, 3], [2, 4]]
