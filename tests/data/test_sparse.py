import gzip
import io
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.datasets import dump_svmlight_file
from sklearn.preprocessing import StandardScaler

from lightning_kan.data import CsvOptions, DataError, TableDataModule, convert
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.io import open_source
from lightning_kan.data.io.sparse import is_libsvm, read_libsvm, read_sparse_npz
from lightning_kan.data.shards import cache

Y = np.arange(120) % 3 == 0


def awkward(dtype=np.float64):
    """Unsorted COO with duplicates, explicit zeros, empty and full columns, and among floats gaps and an outlier."""
    random = np.random.default_rng(0)
    rows = np.r_[random.integers(120, size=300), np.arange(120), np.arange(120)]
    columns = np.r_[random.integers(1, 6, size=300), np.full(120, 6), np.full(120, 7)]
    values = np.r_[random.integers(-2, 5, size=300), np.full(120, 3), random.integers(1, 9, size=120)].astype(dtype)
    if values.dtype.kind == "f":
        values[:300] *= random.integers(1, 64, size=300) / 64  # Duplicates then add up alike in any order.
        values[:9], values[-9:-6] = np.nan, 1e9
    return sp.coo_array((values, (rows, columns)), (120, 9))


def fitted(x, encoding="standard", y=Y, **options):
    data = TableDataModule(x, y, batch_size=50, **options)
    data._encode_for(encoding)
    return data


def batches(loader):
    torch.manual_seed(0)
    return list(loader)


def assert_alike(ours, theirs):
    assert ours.preprocessing.feature_names == theirs.preprocessing.feature_names
    for a, b in zip(ours.preprocessing.features, theirs.preprocessing.features, strict=True):
        for name in a.__dataclass_fields__:
            wanted = getattr(b, name)
            assert getattr(a, name) == (pytest.approx(wanted, rel=1e-12) if name in ("mean", "scale") else wanted)
    for name in ("train_dataloader", "val_dataloader", "predict_dataloader"):
        torch.testing.assert_close(batches(getattr(ours, name)()), batches(getattr(theirs, name)()))


@pytest.mark.parametrize("encoding", ["standard", "robust", "lookup"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8, np.uint64, bool])
def test_it_is_fitted_and_batched_as_its_dense_copy(dtype, encoding):
    x, options = awkward(dtype), {"text_columns": [2], "ignore_columns": [3], "sample_weight": np.arange(120) % 7}
    ours, theirs = fitted(x, encoding, **options), fitted(x.toarray(), encoding, **options)
    assert isinstance(ours.encoded_train_rows().x, EncodedSparse)
    assert_alike(ours, theirs)
    torch.testing.assert_close(theirs.preprocessing.transform(x), theirs.preprocessing.transform(x.toarray()))


def test_a_number_that_is_listed_as_missing_is_a_gap():
    x, options = awkward(np.int8), {"csv": CsvOptions(missing=[-2, "?"]), "text_columns": [2]}
    assert_alike(ours := fitted(x, **options), fitted(x.toarray(), **options))
    assert "x1 is missing" in ours.preprocessing.feature_names
    torch.testing.assert_close(ours.preprocessing.transform(x), ours.preprocessing.transform(x.toarray()))
    with pytest.raises(DataError, match="lists 0, which is every absent entry"):
        fitted(x, csv=CsvOptions(missing=[0])).train_dataloader()


def test_it_matches_scikit_learn():
    x = sp.random(120, 7, density=0.3, format="csr", random_state=0)
    data = fitted(x)
    scaler = StandardScaler().fit(x[data.encoded_train_rows().rows.numpy()].toarray())
    np.testing.assert_allclose(data.preprocessing.transform(x), scaler.transform(x.toarray()), atol=1e-6)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("kind", [sp.coo_array, sp.coo_matrix])
@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_format_reads_alike_and_stays_as_it_was(kind, form):
    x = kind(awkward()).asformat(form)
    before = pickle.dumps(x)
    assert_alike(fitted(x), fitted(awkward().toarray()))
    assert pickle.dumps(x) == before


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
def test_compressed_duplicates_are_summed_in_a_copy(kind):
    x = kind(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3, 3]), (2, 2))
    table = open_source(x).whole()
    assert [table.column(name).to_pylist() for name in table.names] == x.toarray().T.tolist()
    assert (x.data.tolist(), x.indices.tolist()) == ([1, 2, 4], [1, 0, 1])


@pytest.mark.usefixtures("small_pieces")
def test_files_other_tables_pickles_and_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "LARGE_BYTES", 0)
    x = sp.hstack([awkward(), sp.coo_array(Y[:, None] * 1.0)], format="csr")
    sp.save_npz(path := tmp_path / "x.npz", x)
    ours = fitted(path, y=-1, val_path=x[:40], test_path=path, stream=True)
    theirs = fitted(dense := x.toarray(), y=-1, val_path=dense[:40], test_path=dense)
    ours.read_for_fit()
    assert_alike(ours := pickle.loads(pickle.dumps(ours)), theirs)
    torch.testing.assert_close(batches(ours.test_dataloader()), batches(theirs.test_dataloader()))
    assert not (tmp_path / "cache").exists()
    assert convert(x, tmp_path / "shards") == 120
    transform = theirs.preprocessing.transform
    torch.testing.assert_close(transform(tmp_path / "shards"), transform(x))


def test_nothing_the_size_of_the_dense_table_is_allocated():
    random, shape = np.random.default_rng(0), (100_000, 1000)
    x = sp.coo_array((np.ones(50_000), random.integers(shape, size=(50_000, 2)).T), shape)
    data = TableDataModule(x, np.arange(shape[0]) % 2)
    tracemalloc.start()
    try:
        next(iter(data.train_dataloader()))
        next(data.preprocessing.transform_chunks(data.preprocessing.open(x)))
        assert tracemalloc.get_traced_memory()[1] < shape[0] * shape[1]  # A quarter of it.
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps(data)) < 5e6


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (sp.coo_array(([np.inf], ([4], [1])), (120, 2)), "'x1' is infinite in data row 5"),
        (sp.coo_array((120, 2), dtype=complex), "complex numbers"),
        (sp.coo_array((120, 10**12)), "1,000,000,000,000 columns"),
        (sp.coo_array((0, 2)), "has no rows"),
        (sp.coo_array(np.ones(120)), r"shaped \(120,\)"),
    ],
)
def test_a_bad_matrix_is_refused(x, message):
    with pytest.raises(DataError, match=message):
        fitted(x).train_dataloader()


def test_only_a_sound_sparse_npz_is_read():
    def saved(**arrays):
        np.savez(stream := io.BytesIO(), **arrays)
        return io.BytesIO(stream.getvalue())

    assert read_sparse_npz(stream := saved(format=[1, 2], shape=[3, 4], data=[5, 6]), "it") is None
    assert stream.tell() == 0
    with pytest.raises(DataError, match="it is truncated or damaged"):
        read_sparse_npz(saved(format="csr", shape=[1, 2], data=[1.0], indices=[7], indptr=[0, 1]), "it")


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_is_read_as_scikit_learn_wrote_it(tmp_path, zero_based):
    x = sp.random(120, 6, density=0.4, random_state=0).toarray()
    dump_svmlight_file(x, 2 * Y - 1, text := io.BytesIO(), zero_based=zero_based, comment="a", query_id=np.arange(120))
    (path := tmp_path / "train.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + text.getvalue()))
    data = fitted(path, y=None)
    assert_alike(data, fitted(x if zero_based else np.pad(x, ((0, 0), (1, 0)))))
    assert data.preprocessing.target_names == ["label"]


def test_later_libsvm_files_keep_their_columns(tmp_path, caplog):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    train = write("train", "1 0:1 2:3 # a remark\r\n\r\n0 1:2 3:1\r\n" * 20)
    data = fitted(train, y=None, val_path=write("part-1", "1 1:5\n0\n"))
    transform = data.preprocessing.transform
    wanted = transform(np.array([[0, 5, 0, 0], [0, 0, 0, 0], [0, 0, 2, 0]]))
    torch.testing.assert_close(next(iter(data.val_dataloader()))[0], wanted[:2])
    torch.testing.assert_close(transform(write("part-2", "1 2:2 9:1\n")), wanted[2:])
    torch.testing.assert_close(transform(tmp_path / "part-*"), wanted)
    assert isinstance(data.preprocessing.encoded(open_source(tmp_path / "part-*").whole()), EncodedSparse)
    assert "indices" not in caplog.text
    transform(from_one := write("from-one", "1 1:1 3:3\n0 2:2 4:1\n" * 20))
    assert "count its indices from 1" in caplog.text
    fitted(from_one, y=None).preprocessing.transform(train)
    assert "count its indices from 0" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,3 1:2", "line 4 .* is multi-label"),
        ("1:2 3:4", "line 4 .* starts with '1:2'"),
        ("spam 1:2 3:4", "line 4 .* starts with 'spam'"),
        ("1 2:x", "line 4 .* has '2:x'"),
        ("1 2", "line 4 .* has '2'"),
        ("1 -2:1", "line 4 .* has '-2:1'"),
        ("1 3:1 2:1", "line 4 .* rising order"),
        ("1 2000000000:1", "index 2,000,000,000, but the limit"),
        ("1 99999999999:1", "line 4 .* index 99,999,999,999, but the limit"),
    ],
)
def test_a_bad_libsvm_line_is_refused(line, message):
    lines = ["# a remark\n", "\n", "1 1:2\n", line + "\n", "0 1:1\n"]
    assert is_libsvm("".join(lines).encode())
    with pytest.raises(DataError, match=message):
        read_libsvm(["".join(lines)], "it")


@pytest.mark.parametrize(
    ("start", "end", "encoding"),
    [
        ("", "\r", "ascii"),
        ("", "\r\n", "utf-16"),
        ("# A remark.\n" * 500, "\n", "utf-8-sig"),
        ("0\n" * 3000, "\n", "ascii"),
    ],
    ids=["CR", "UTF-16", "remarks", "empty rows"],
)
def test_a_libsvm_file_is_told_however_it_starts_and_is_saved(tmp_path, start, end, encoding):
    (path := tmp_path / "t.txt").write_bytes(f"{start}1 1:12 2:45{end}0 2:10{end}".encode(encoding))
    table = open_source(path).whole()
    assert [table.column(name).to_pylist()[-2:] for name in ("x1", "x2", "label")] == [[12, 0], [45, 10], [1, 0]]


def test_a_libsvm_file_with_words_for_labels_is_not_taken_for_a_table():
    assert is_libsvm(b"spam 1:2 3:4\nham 2:1 4:1")


@pytest.mark.parametrize(
    "text",
    ["", "1\n2", "1,2\n3,4", "1 2\n3 4", "12:30\n13:45", "1,12:30\n2,1:05", "1 12:30\n2\t9:05.5", "1 12:30:00",
     "1,20240101 12:30", "n ratio\n1 16:9\n2 4:3", "1;16:9", "1 16:9 wide\n2 4:3 narrow"],
)  # fmt: skip
def test_a_delimited_file_is_not_libsvm(text):
    assert not is_libsvm(text.encode())
