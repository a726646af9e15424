"""Shards give the batches that the table in memory gives."""

import json
import os
import pickle
import signal
import subprocess
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_kan import KANClassifier
from lightning_kan.data import DataError, TableDataModule, convert
from lightning_kan.data.shards import cache, order
from lightning_kan.data.shards.order import BlockOrder
from tests import toys

pytestmark = [pytest.mark.usefixtures("small_pieces"), pytest.mark.timeout(240)]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def whole(loader):
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("t.parquet", "float32", 1e-6), ("t.csv", "float32", 1e-6), ("t.parquet", "float16", 3e-3)],
)
def test_fitting_and_every_loader_match_the_table_in_memory(awkward, tmp_path, name, dtype, tolerance):
    if name == "t.csv":
        awkward.to_csv(name, index=False)
    else:
        awkward.assign(vector=list(np.random.default_rng(1).normal(size=(400, 3)))).to_parquet(name)
    assert convert(name, "shards", dtype=dtype, id_column="id") == 400
    assert len(list(tmp_path.glob("shards/rows-*.npy"))) > 2
    stored, memory = (
        TableDataModule("shards", "label", "split", 64),
        TableDataModule(name, "label", "split", id_column="id"),
    )
    assert stored.preprocessing.feature_names == memory.preprocessing.feature_names
    close = {"atol": tolerance, "rtol": 0}
    for loader in ("val_dataloader", "test_dataloader"):
        torch.testing.assert_close(whole(getattr(stored, loader)()), whole(getattr(memory, loader)()), **close)
    copy = pickle.loads(pickle.dumps(stored))
    (x, y), (expected_x, expected_y) = whole(copy.train_dataloader()), whole(memory.train_dataloader())
    nearest = torch.cdist(x, expected_x).argmin(1)
    assert nearest.sort().values.tolist() == list(range(240))
    torch.testing.assert_close([x, y], [expected_x[nearest], expected_y[nearest]], **close)

    # A model from either reads the other.
    new = TableDataModule("shards")
    new.preprocessing = memory.preprocessing
    torch.testing.assert_close(torch.cat([*new.predict_dataloader()]), memory.preprocessing.transform(name), **close)
    assert (new.row_ids()[0], list(new.row_ids()[1])) == ("id", awkward.id.tolist())
    torch.testing.assert_close(whole(new.test_dataloader()), whole(memory.test_dataloader()), **close)
    torch.testing.assert_close(stored.preprocessing.transform(name), memory.preprocessing.transform(name), **close)


def test_float32_is_stored_bit_for_bit_in_files_that_numpy_opens_and_float16_in_half_the_size(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 8)).astype(np.float32)
    convert(x, "full")
    convert("full", "half", dtype="float16")
    full, half = (np.load(tmp_path / folder / "rows-00000.npy") for folder in ("full", "half"))
    assert np.array_equal(full["values"], x)
    assert half.nbytes * 2 == full.nbytes


def test_every_float16_is_widened_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isinf(halves)]
    kernels, moments = import_module("lightning_kan.data.shards.kernels"), np.zeros((4, len(halves)))
    moments[0] = np.nan
    kernels.add_moments(np.array([halves.ctypes.data]), len(halves), True, moments)
    assert np.array_equal(moments[0], halves, equal_nan=True)


def test_ids_that_look_like_numbers_come_back_as_written_though_convert_was_not_told():
    frame = pd.DataFrame({"code": [f"{n:03d}" for n in range(40)], "long": 2**60 + np.arange(40), "label": [0, 1] * 20})
    frame.to_csv("t.csv", index=False)
    convert("t.csv", "shards", dtype="float16")
    for name in ("code", "long"):
        assert list(TableDataModule("shards", "label", id_column=name).row_ids()[1]) == frame[name].astype(str).tolist()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.sampled_from([100, 9000, 10**6]), st.integers(1, 700), st.integers(1, 40))
def test_the_order_is_a_permutation_that_can_be_entered_anywhere(rows, row_bytes, batch, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "BLOCKS_IN_A_WINDOW", window)
        shuffle, starts = BlockOrder(rows, row_bytes, (0, 1)), range(0, rows, batch)
        taken = np.concatenate([shuffle.take(start, start + batch) for start in starts])
        assert sorted(taken) == list(range(rows))
        assert np.array_equal(BlockOrder(rows, row_bytes, (0, 1)).take(starts[-1], rows), taken[starts[-1] :])


def test_a_file_sorted_by_label_gives_batches_as_mixed_as_a_full_shuffle_and_is_read_ahead():
    rows, positives = 1_000_000, 20_000
    shuffle, read = BlockOrder(rows, 3072, (0, 0)), np.zeros(rows, bool)
    counts, unread = [], 0
    for start in range(0, rows - 512, 512):
        batch = shuffle.take(start, start + 512)
        counts.append((batch < positives).sum())
        unread += (~read[batch]).sum()
        for first, last in zip(*shuffle.ahead_of(start, start + 512), strict=True):
            read[first : last + 1] = True
    assert np.std(counts) == pytest.approx((512 * 0.02 * 0.98) ** 0.5, rel=0.1)
    assert unread < 0.07 * rows  # The first window.
    assert len(np.intersect1d(shuffle.take(0, 512), BlockOrder(rows, 3072, (0, 1)).take(0, 512))) < 5


def test_a_large_file_is_converted_once_by_itself_and_again_when_it_changes(awkward, tmp_path, monkeypatch):
    def cached():
        return len(list(tmp_path.glob("cache/lightning-kan/*/shards.json")))

    awkward.to_parquet("t.parquet")
    options = {"id_column": "id", "ignore_columns": "tiny", "text_columns": "constant"}
    expected = whole(TableDataModule("t.parquet", "label", "split", **options).test_dataloader())
    monkeypatch.setattr(cache, "LARGE_BYTES", 1000)
    first, later = TableDataModule("t.parquet", "label", "split", **options), TableDataModule("t.parquet")
    later.preprocessing = first.preprocessing
    for table in (first, later):
        torch.testing.assert_close(whole(table.test_dataloader()), expected)
    assert cached() == 1
    awkward[:300].to_parquet("t.parquet")
    for loader, count, copies in (("predict_dataloader", 300, 1), ("test_dataloader", 60, 2)):
        (changed := TableDataModule("t.parquet")).preprocessing = first.preprocessing
        assert sum(len(batch if torch.is_tensor(batch) else batch[0]) for batch in getattr(changed, loader)()) == count
        assert cached() == copies


def test_a_late_mistake_is_named_by_its_row_and_leaves_nothing(tmp_path):
    pd.DataFrame({"a": [*range(2000), "oops"], "label": 1}).to_csv("t.csv", index=False)
    with pytest.raises(DataError, match=r"data row 2001 has 'oops'.*text_columns"):
        convert("t.csv", "shards")
    assert not list(tmp_path.glob("*shards*"))
    convert("t.csv", "shards", text_columns="a")
    with pytest.raises(DataError, match="exists and is not an empty folder"):
        convert("t.csv", "shards", text_columns="a")


def test_a_killed_conversion_leaves_no_shards_and_can_be_run_again(tmp_path):
    program = """
import os, signal, zlib, numpy
from lightning_kan.data import convert
zlib.crc32 = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
convert(numpy.ones((50, 3)), "shards")
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == -signal.SIGKILL
    with pytest.raises(DataError, match="no finished shards"):
        TableDataModule("shards", -1).train_dataloader()
    assert convert(np.ones((50, 3)), "shards") == 50
    assert sorted(os.listdir("shards")) == ["rows-00000.npy", "shards.json"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rows-00001.npy", lambda path: os.truncate(path, 1000), "rows-00001.npy' is missing, truncated"),
        ("rows-00001.npy", lambda path: path.unlink(), "No such file"),
        ("rows-00001.npy", lambda path: path.write_bytes(path.read_bytes().replace(b"}", b"(", 1)), "rows-00001.npy"),
        ("rows-00002.npy", flip, "checksum"),
        ("verbatim.parquet", lambda path: os.truncate(path, 100), "verbatim.parquet' is missing, truncated"),
        ("shards.json", lambda path: os.truncate(path, 100), "shards.json' is missing, truncated"),
        ("shards.json", lambda path: path.write_text(json.dumps({"format": 99})), "format 99.*upgrade"),
    ],
)
def test_damage_is_named(awkward, tmp_path, name, damage, message):
    convert(awkward, "shards", id_column="id")
    fitted = TableDataModule("shards", "label", "split").preprocessing
    damage(tmp_path / "shards" / name)
    with pytest.raises(DataError, match=message):
        fitted.transform("shards")


def test_a_column_that_was_stored_in_another_way_is_refused_or_read(awkward):
    convert(awkward, "shards", id_column="id", ignore_columns="tiny", text_columns="plain")
    with pytest.raises(DataError, match=r"'count' was converted as numbers.*text_columns"):
        TableDataModule("shards", "label", "split", text_columns="count").train_dataloader()
    memory = TableDataModule(awkward, "label", "split", id_column="id", ignore_columns="tiny")
    (stored := TableDataModule("shards")).preprocessing = memory.preprocessing
    torch.testing.assert_close(whole(stored.test_dataloader()), whole(memory.test_dataloader()))
    stored.preprocessing = TableDataModule(awkward, "label", "split", id_column="id").preprocessing
    with pytest.raises(DataError, match="'tiny' was not converted"):
        stored.test_dataloader()


def test_workers_use_each_row_once_an_epoch_across_a_resume(tmp_path):
    class Noting(KANClassifier):
        def training_step(self, batch, batch_idx):
            toys.Diary(tmp_path).write(self.global_rank, weights=batch[2].tolist())
            return super().training_step(batch, batch_idx)

    def table():
        return TableDataModule("shards", 4, batch_size=16, sample_weight=5)

    x, y = toys.rows(600)
    convert(torch.cat([x, y[:, None], torch.arange(600.0)[:, None] + 600], 1)[y.argsort()], "shards")
    (trainer := toys.trainer(strategy="kan_ps", max_steps=5)).fit(Noting([8], learning_rate=0.02), table())
    trainer.save_checkpoint("last.ckpt")
    toys.trainer(strategy="kan_ps", devices=2, max_epochs=3).fit(model := Noting([8]), table(), ckpt_path="last.ckpt")
    seen = [weight for batch in toys.Diary(tmp_path).values("weights") for weight in batch]
    assert np.unique(seen, return_counts=True)[1].tolist() == [3] * 510
    assert toys.average_precision_score(y, model.predict_proba(x)) > 0.7
