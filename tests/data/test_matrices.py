import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import torch
from bed_reader import to_bed

from lightning_kan.data import DataError, InteractionsDataModule, MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.data.ids import IdCollector, Ids, as_id_column, distinct
from lightning_kan.data.io import table
from lightning_kan.data.matrices import open_matrix, sparse
from lightning_kan.matrix import DistMatrix
from tests.ranks import on_ranks
from tests.solvers.cases import read_pairs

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
        collector.add(distinct(as_id_column(chunk))[0])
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
        read_pairs(InteractionsDataModule(tmp_path / "i.csv"))


def test_a_list_column_of_one_number_is_one_column():
    source = open_matrix(pd.DataFrame({"a": [[1.0], [2.0]], "b": [3, 4]}))
    assert source.read(slice(0, 2), 0).tolist() == [[1, 3], [2, 4]]


def upload(folder, url):
    for path in folder.iterdir():
        if path.is_file():
            fsspec.url_to_fs(url)[0].put_file(str(path), f"{url}/{path.name}")


def test_matrix_files_are_read_from_urls(remote, tmp_path):
    names = [name for name in FILES if name.endswith((".npy", ".npz", ".mtx", ".bed"))]
    for name in names:
        FILES[name](tmp_path / name)
    upload(tmp_path, remote)
    for name in names:
        assert_reads_as_x(source := open_matrix(f"{remote}/{name}"))
        assert source.origin == repr(f"{remote}/{name}")
    assert source.row_names() == [f"iid{row}" for row in range(1, 12)]
    assert_reads_as_x(open_matrix(f"file://{tmp_path}/x.bed"))
    fsspec.url_to_fs(remote)[0].rm(f"{remote}/x.fam")
    with pytest.raises(DataError, match=r"needs x\.fam beside it"):
        open_matrix(f"{remote}/x.bed")


@pytest.mark.timeout(120)
def test_every_data_module_and_every_rank_takes_urls(remote, tmp_path):
    for name in ("c.npy", "csr.npz", "x.bed"):
        FILES[name](tmp_path / name)
    np.save(tmp_path / "counts.npy", counts := np.arange(11))
    upload(tmp_path, remote)
    parts = on_ranks(3, lambda ranks: DistMatrix.load(f"{remote}/c.npy", communicator=ranks).local)
    np.testing.assert_array_equal(torch.cat(parts), X)
    data = MatrixDataModule(f"{remote}/c.npy", weights=f"{remote}/csr.npz")
    assert_reads_as_x(data.open_weights(X.shape, data.open_matrix()))
    scan = ScanDataModule(url := f"{remote}/counts.npy", system=f"{remote}/csr.npz", background=url).read_scan()
    np.testing.assert_array_equal(scan[:2], [counts, counts])
    assert_reads_as_x(scan[2])
    assert_reads_as_x(SurvivalDataModule(f"{remote}/x.bed", (counts + 1.0, counts % 2)).read_cohort().features)
    _, chunks = read_pairs(InteractionsDataModule(f"{remote}/csr.npz"))
    assert sum(chunk.weights.sum() for chunk in chunks) == X.sum()


@pytest.mark.parametrize("separator", [" ", "   ", "\t"])
def test_plink_files_may_have_spaces_between_cells(separator, tmp_path):
    names = [f"rs{' ' * (separator == chr(9))}{number}" for number in range(7)]
    to_bed(tmp_path / "x.bed", X, {"sid": names, "allele_1": [*"ACGTACG"], "allele_2": [*"TTTATTT"]})
    for path, usual in ((tmp_path / "x.bim", "\t"), (tmp_path / "x.fam", " ")):
        path.write_bytes(path.read_text().replace(usual, separator).replace("\n", "\r\n").encode())
    assert_reads_as_x(source := open_matrix(tmp_path / "x.bed"))
    assert (source.column_names(), source.alleles()) == (names, [[*"ACGTACG"], [*"TTTATTT"]])
    assert source.row_names() == [f"iid{row}" for row in range(1, 12)]
    (tmp_path / "x.bim").write_text("1 rs 0 1 A\n" * 7)
    with pytest.raises(DataError, match=r"variant 1 of x\.bim has 5 cells"):
        open_matrix(tmp_path / "x.bed").column_names()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_matrix_market_file_may_be_compressed(suffix, tmp_path):
    def write(text):
        with fsspec.open(path, "wb", compression="infer") as file:
            file.write(text)

    FILES["x.mtx"](tmp_path / "x.mtx")
    path, text = tmp_path / f"x.mtx.{suffix}", (tmp_path / "x.mtx").read_bytes()
    write(text)
    assert_reads_as_x(open_matrix(path))
    for damage in (
        lambda: path.write_bytes(path.read_bytes()[:-20]),
        lambda: path.write_bytes(text),
        lambda: write(text.replace(b"\n2 ", b"\nx ")),
    ):
        damage()
        with pytest.raises(DataError, match="truncated, damaged"):
            open_matrix(path)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    "matrix", [X, X.T @ X, np.triu(X[:7], 1) - np.triu(X[:7], 1).T], ids=["general", "symmetric", "skew"]
)
def test_a_matrix_market_file_must_have_the_entries_that_it_promises(form, matrix, tmp_path):
    scipy.io.mmwrite(path := tmp_path / "x.mtx", form(matrix), comment="two\ncomments")
    np.testing.assert_array_equal(dense(open_matrix(path).read(slice(0, len(matrix)), 0)), matrix)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(DataError, match="its header promises"):
        open_matrix(path)


def test_a_matrix_market_file_that_ends_within_a_line_is_doubted_or_refused(tmp_path, caplog):
    path, text = tmp_path / "x.mtx", "%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 2.5"
    for end in ("", " ", "\r"):
        path.write_bytes((text + end).encode())
        assert dense(open_matrix(path).read(slice(0, 1), 0)).tolist() == [[2.5]]
    assert caplog.text.count("may be cut short") == 3
    path.write_text(text + "e-")
    with pytest.raises(DataError, match="truncated"):
        open_matrix(path)


def test_numpy_scalars_and_strings_are_options_like_any_other():
    frame = FRAME.reset_index().assign(time=np.arange(11.0) + 1, event=np.arange(11) % 2, w=2.0)
    usual = {"sample_weight": -1, "val_fraction": 0.25, "seed": 3, "id_column": "name", "dtype": "float32"}
    usual |= {"target": ["time", "event"], "ignore_columns": ["a", "w"], "covariates": "b"}
    cohorts = [
        SurvivalDataModule(frame, labels=frame, **options).read_cohort()
        for options in (usual, {name: np.array(value)[()] for name, value in usual.items()})
    ]
    for cohort in cohorts:
        assert (cohort.features.names(), cohort.weight.tolist()) == ([*"cdefg"], [2] * 11)
        assert [(name, type(name)) for name in cohort.covariate_names] == [("b", str)]
    assert cohorts[0].parts.tolist() == cohorts[1].parts.tolist()
    data = MatrixDataModule(frame, id_column=np.int64(0), ignore_columns=np.array(["time", "event", "w"]))
    assert_reads_as_x(data.open_matrix())
    options = {"user": np.str_("name"), "item": np.int64(1), "val_fraction": np.float32(0.5), "seed": np.int64(1)}
    _, (chunk,) = read_pairs(InteractionsDataModule(frame[:4], **options))
    assert len(chunk.users) == 4
    assert ScanDataModule([1, 2, 3], background=np.float32(0.5)).read_scan()[1].tolist() == [0.5] * 3
