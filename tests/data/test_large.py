"""What spares a large table a pass. The sizes from which it applies are lowered."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_kan._core.ahead import chained_ahead, mapped_ahead
from lightning_kan.data import DataError, TableDataModule, convert
from lightning_kan.data.io import arrow, manifest, mapped, open_source, pieces
from lightning_kan.data.shards import encoding, kernels, writing

pytestmark = [pytest.mark.usefixtures("small_pieces"), pytest.mark.timeout(120)]

N = 400
NORMAL = np.random.default_rng(0).normal(size=(N, 4))


@pytest.fixture(autouse=True)
def _all_are_large(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(manifest, "LARGE_BYTES", 0)


@pytest.fixture
def rows_read(monkeypatch):
    counts, chunks_of = [], arrow.ParquetFile._chunks_of

    def counted(*arguments, **options):
        for chunk in chunks_of(*arguments, **options):
            counts.append(chunk.rows)
            yield chunk

    monkeypatch.setattr(arrow.ParquetFile, "_chunks_of", counted)
    return counts


def converted(frame, dtype="float32"):
    pq.write_table(pa.table(frame), "t.parquet", row_group_size=90)
    convert("t.parquet", "shards", dtype=dtype)
    return open_source("shards").whole()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_ordinary_typed_file_is_read_once(rows_read, dtype):
    frame = pd.DataFrame({"single": NORMAL[:, 0].astype("f4"), "double": 1e6 + NORMAL[:, 1], "count": np.arange(N) % 9})
    frame["gaps"], frame["kind"] = frame.single.where(NORMAL[:, 2] < 1), np.repeat([*"abcd"], N // 4)
    frame["vector"], frame["when"] = [*NORMAL.astype("f4")], pd.to_datetime(np.arange(N) * 1001 + 10**9, unit="s")
    table = converted(frame, dtype)
    assert sum(rows_read) == N
    assert table.column("kind").to_pylist() == [*frame.kind]
    assert pd.to_datetime(table.column("when").to_pylist()).tolist() == frame.when.tolist()
    for name in ("single", "double", "count", "gaps", "vector"):
        found, expected = (np.array(each, float) for each in (table.column(name).to_pylist(), frame[name].tolist()))
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-3 if dtype == "float16" else 1e-6)
    assert (table.stored("gaps").gaps, table.stored("count").radius) == ([0], [4])


LATER = {
    "a fraction after whole numbers": np.r_[np.arange(N - 1) % 5, 1 / 3],
    "a value far beyond the first": np.r_[NORMAL[1:, 0], 1e5],
    "a narrow bulk far from the first": np.r_[NORMAL[:40, 0] * 100, 50 + NORMAL[40:, 0] / 1000],
    "numbers after none": np.r_[[np.nan] * 100, NORMAL[100:, 0]],
    "numbers after a constant": np.r_[[0.1] * 100, 500 + NORMAL[100:, 0]],
}


@pytest.mark.parametrize("case", LATER)
def test_later_rows_that_the_first_did_not_foretell_keep_their_digits(case):
    found = converted(pd.DataFrame({"a": (values := LATER[case])}), "float16").column("a").to_numpy()
    distances = abs(values - np.nanmedian(values))
    assert np.array_equal(np.isnan(found), np.isnan(values))
    assert not (abs(found - values) > 5e-3 * (distances + np.nanmedian(distances))).any()


def test_every_float16_is_stored_as_it_is_and_others_round_as_numpy_does():
    from lightning_kan.data.shards import packing

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ordered = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    for values, flag in ((ordered, 0), (np.unique(ordered)[:-1] + np.diff(np.unique(ordered)) / 2, packing.ROUNDED)):
        found, flags = np.empty(len(values), np.uint16), np.zeros(len(values), np.int32)
        packing._as_halves(values, found, flags)
        assert np.array_equal(found, values.astype(np.float16).view(np.uint16))
        assert {*flags} == {flag}


def test_a_late_infinity_is_named_by_its_row():
    with pytest.raises(DataError, match="'a' is infinite in data row 400"):
        converted(pd.DataFrame({"a": np.r_[NORMAL[1:, 0], np.inf].astype("f4")}))


def test_a_fit_starts_from_the_summary_and_a_sample(monkeypatch):
    monkeypatch.setattr(encoding, "_MOST_ROWS_MEASURED", 1024)
    frame = pd.DataFrame(np.random.default_rng(1).normal(3, 2, (3000, 40)).astype("f4")).add_prefix("x")
    frame["rare"], frame["label"] = np.arange(3000) == 1500, np.where(frame.x0 > 4, "yes", "no")
    frame = frame.astype({"rare": "f4"})
    frame.loc[1501, "x1"] = np.nan
    monkeypatch.setattr("lightning_kan.data.io.table.CHUNK_VALUES", 1 << 15)
    converted(frame)
    touched, addresses = set(), mapped.Records.addresses
    monkeypatch.setattr(encoding, "sample_of", lambda rows: rows[::100])
    monkeypatch.setattr(mapped.Records, "addresses", lambda self, rows: touched.update(rows) or addresses(self, rows))
    monkeypatch.setattr(kernels, "add_counts", None)
    monkeypatch.setattr("lightning_kan.data.inputs._VALUES_SAMPLED", 1 << 16)
    checked, crc = [], mapped.zlib.crc32
    monkeypatch.setattr(mapped.zlib, "crc32", lambda data, start=0: checked.append(len(data)) or crc(data, start))
    table = TableDataModule("shards", "label")
    features = {feature.column: feature for feature in table.preprocessing.features}
    assert len(touched) < 1400
    assert sum(checked) <= 3000 * 8 + np.load("shards/pieces.npy").nbytes
    assert (features["x2"].mean, features["x2"].scale) == (pytest.approx([3], abs=0.4), pytest.approx([2], abs=0.3))
    assert features["x1"].gaps == [0]
    assert features["rare"].scale[0] > 0
    assert table.encoded_train_rows().y.tolist() == (frame.label == "yes").tolist()


@pytest.mark.parametrize("name", ["rows-00000.npy", "aside.npy"])
def test_a_file_that_changes_after_it_was_checked_is_still_refused(name):
    converted(pd.DataFrame({"v": [*np.tile(NORMAL, 8).astype("f4")], "label": np.arange(N) % 2}))
    assert TableDataModule("shards", "label").preprocessing.width == 32
    with open(f"shards/{name}", "r+b") as file:
        file.seek(-2, 2)
        file.write(b"\x01")
    with pytest.raises(DataError, match=rf"{name}.*checksum"):
        TableDataModule("shards", "label").train_dataloader()


@pytest.fixture
def copied(monkeypatch):
    """Shards as another machine finds them, with 120 rows to a file and 10 to a piece. Returns their values."""
    monkeypatch.setattr(pieces, "PIECE_BYTES", 10 * 16)
    monkeypatch.setattr(writing, "SHARD_BYTES", 125 * 16)
    converted(pd.DataFrame({"v": [*NORMAL.astype("f4")]}))
    shutil.copytree("shards", "copy")
    return np.concatenate([np.load(f"copy/{manifest.shard_name(number)}") for number in range(4)])["values"]


def flip_a_bit(name, from_the_end):
    with open(f"copy/{name}", "r+b") as file:
        file.seek(-from_the_end, 2)
        byte = file.read(1)[0]
        file.seek(-from_the_end, 2)
        file.write(bytes([byte ^ 128]))


def read(*rows, folder="copy"):
    records = open_source(folder).whole().store.records
    return kernels.gather(records.addresses(np.array(rows)), records.dtype, "values")["values"]


def test_the_pieces_checksums_are_as_the_format_says(copied):
    values = [
        (2 * row + 1) * (1 + sum(word * ((2 * j + 1) * 0x9E3779B1 % 2**32) for j, word in enumerate(words)))
        for row, words in enumerate(copied.view(np.uint32).tolist())
    ]
    assert np.load("copy/pieces.npy").tolist() == [sum(values[at : at + 10]) % 2**64 for at in range(0, N, 10)]


def test_a_machine_verifies_only_the_pieces_that_it_reads_and_each_once(copied, monkeypatch):
    checked, check = [], mapped.have_their_sums
    monkeypatch.setattr(mapped, "have_their_sums", lambda *given: checked.extend(given[-1]) or check(*given))
    assert np.array_equal(read(399, 3, 125, 4), copied[[399, 3, 125, 4]])
    read(9, 10, 120)
    read(*range(N), folder="shards")
    assert checked == [0, 12, 39, 1]
    assert sum(chunk.rows for _ in range(2) for chunk in open_source("copy").chunks()) == 2 * N
    assert sorted(checked) == [*range(40)]


def test_a_damaged_piece_is_refused_whenever_and_however_it_is_read(copied):
    read(*range(N))
    flip_a_bit("rows-00001.npy", 15 * 16 + 1)  # The sign of a value in row 224.
    assert np.array_equal(read(219, 230), copied[[219, 230]])
    for reading in (lambda: read(0, 229), lambda: read(220), lambda: [*open_source("copy").chunks()]):
        with pytest.raises(DataError, match=r"rows-00001\.npy.*checksum"):
            reading()


def test_swapped_shards_and_damaged_or_missing_checksums_are_named(copied):
    shutil.copy("shards/rows-00001.npy", "copy/rows-00000.npy")
    with pytest.raises(DataError, match=r"rows-00000\.npy.*checksum"):
        read(0)
    flip_a_bit("pieces.npy", 1)
    with pytest.raises(DataError, match=r"pieces\.npy.*checksum"):
        read(399)
    Path("copy/pieces.npy").unlink()
    with pytest.raises(DataError, match=r"pieces\.npy.*missing"):
        read(399)


def test_another_conversions_rows_are_refused_though_they_match_their_own_checksums(copied):
    convert(pd.DataFrame({"v": [*NORMAL[::-1].astype("f4")]}), "other")
    shutil.copytree("other", "copy", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.json"))
    with pytest.raises(DataError, match=r"pieces\.npy.*checksum"):
        read(0)


def test_a_remote_shard_whose_copy_is_damaged_is_fetched_again(copied, remote, tmp_path):
    convert("t.parquet", remote)
    (records := open_source(remote).whole().store.records).verify()
    (copy,) = tmp_path.glob("cache/**/rows-00003.npy")
    copy.write_bytes(copy.read_bytes()[:-4] + bytes(4))
    with pytest.raises(DataError, match="checksum"):
        records.addresses(last := np.array([N - 1]))
    assert np.array_equal(kernels.gather(records.addresses(last), records.dtype, "values")["values"], copied[last])


def test_pieces_are_verified_with_no_cache_to_write_to(copied, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "t.parquet"))
    flip_a_bit("rows-00003.npy", 1)
    assert np.array_equal(read(0), copied[:1])
    with pytest.raises(DataError, match="checksum"):
        read(399)


def test_large_shards_in_a_store_give_the_batches_of_their_table(remote):
    frame = pd.DataFrame(NORMAL.astype("f4")).add_prefix("x").assign(label=np.arange(N) % 2, kind=[*"abcd"] * (N // 4))
    convert(frame, remote)
    found = [next(iter(TableDataModule(source, "label").val_dataloader())) for source in (remote, frame)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_categories_are_counted_from_the_summary_and_the_held_out_rows(suffix, monkeypatch):
    kinds = np.random.default_rng(0).choice([*"abcdefgh", None], N, p=np.arange(1, 10) / 45)
    frame = pd.DataFrame({"kind": kinds, "label": np.arange(N) % 2, "split": ["train"] * (N - 50) + ["val"] * 50})
    frame.loc[N - 1, "kind"] = "late"
    getattr(frame, f"to_{suffix}")(f"t.{suffix}", index=False)
    convert(f"t.{suffix}", "shards")
    counted, count = [], kernels.add_counts
    monkeypatch.setattr(kernels, "add_counts", lambda *given: counted.append(len(given[0])) or count(*given))
    cells, counts, _ = encoding.StoredColumns(open_source("shards").whole(), np.arange(N - 50)).tally("kind")
    expected = frame.kind[: N - 50].fillna("").value_counts().to_dict()
    assert {cell or "": n for cell, n in zip(cells, counts.tolist(), strict=True) if n} == expected
    assert sum(counted) == 50


@pytest.mark.parametrize(("dtype", "width", "lies"), [("f4", 33, 1), ("f2", 40, 1), ("f2", 33, 0), ("f8", 40, 0)])
def test_a_matrix_trains_where_it_lies(tmp_path, dtype, width, lies):
    matrix = np.random.default_rng(0).normal(size=(N, width)).astype(dtype)
    matrix[:, -1], matrix[5, 3], matrix[:, 7] = matrix[:, 0] > 1, np.nan, np.nan
    np.save("m.npy", matrix)
    found = [next(iter(TableDataModule("m.npy", -1, stream=stream).val_dataloader())) for stream in (True, False)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
    (file,) = tmp_path.glob("cache/lightning-kan/*/shards.json")
    assert bool(json.loads(file.read_text())["lies_in"]) == (not [*file.parent.glob("rows-*")]) == bool(lies)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_an_infinity_in_a_matrix_is_named(dtype):
    np.save("m.npy", np.r_[NORMAL[1:], [[0, 0, -np.inf, 0]]].astype(dtype))
    with pytest.raises(DataError, match="'x2' is infinite in data row 400"):
        TableDataModule("m.npy", np.arange(N) % 2, stream=True).train_dataloader()


def test_threads_keep_the_order_stay_near_and_end_with_their_reader():
    made, before = [], threading.active_count()

    def run(first):
        for number in range(first, first + 10):
            made.append(number)
            yield 1 // (number != 35) * number

    items = chained_ahead(map(run, range(0, 1000, 10)), 3)
    assert [next(items) for _ in range(35)] == list(range(35))
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert max(made) < 60
    assert [*mapped_ahead(str, range(50), 3)] == [*map(str, range(50))]
    assert threading.active_count() == before
