"""Ranks that each read a share of the interactions, hold a share of the ids, and write a share of the checkpoint."""

import zlib
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from lightning import Callback
from scipy.sparse import csr_array

from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan.callbacks import BestCheckpoint
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.ids import Ids
from lightning_kan.data.interactions_module import Interactions
from lightning_kan.data.splits import TRAIN
from lightning_kan.matrix import DistMatrix, parts
from lightning_kan.solvers import ALS, BPR
from lightning_kan.solvers.recommenders.dealing import Pairs
from tests.ranks import on_ranks
from tests.solvers.cases import fit, interactions

pytestmark = pytest.mark.timeout(180)
PAIRS = interactions()
USERS, ITEMS, WEIGHTS = (column.to_numpy() for column in PAIRS.columns)


@pytest.fixture
def _small_chunks(monkeypatch):
    monkeypatch.setattr("lightning_kan.data.io.text.CHUNK_CHARACTERS", 300)
    monkeypatch.setattr("lightning_kan.data.io.delimited.SAMPLE_LINES", 10)
    monkeypatch.setattr("lightning_kan.data.io.table.CHUNK_VALUES", 16 * 50)
    monkeypatch.setattr("lightning_kan.data.matrices.sparse.CHUNK_VALUES", 8 * 50)
    monkeypatch.setattr("lightning_kan.matrix.spill._SPOOLED_BYTES", 1000)


def saved(table, form, folder):
    if form == "csv":
        pyarrow.csv.write_csv(table, folder / "a.csv")
    elif form == "parquet":
        pq.write_table(table, folder / "a.parquet", row_group_size=100)
    elif form == "folder":
        for number, start in enumerate(range(0, len(table), 100)):
            pq.write_table(table[start : start + 100], folder / f"{number}.parquet")
    return {"folder": folder, "memory": table}.get(form, folder / f"a.{form}")


def dealt(data, size):
    def work(ranks):
        with ExitStack() as stack:
            pairs = Pairs(data.open_interactions(), ranks, stack)
            whole = [ids.part().collected(ranks) for ids in pairs.ids], [ids.checksum() for ids in pairs.ids]
            return pairs.ids, pairs.lists([(TRAIN, 0), (TRAIN, 1)], on_disk=False), *whole

    return on_ranks(size, work)


@pytest.mark.parametrize("form", ["csv", "parquet", "folder", "memory", "sparse"])
@pytest.mark.usefixtures("_small_chunks")
def test_each_row_is_read_once_and_ends_with_the_ranks_that_hold_its_user_and_item(form, tmp_path, monkeypatch):
    matrix, read, as_weights = csr_array((WEIGHTS, (USERS, ITEMS))), {}, Interactions._as_weights

    def counting(self, values, place):
        read[self] = read.get(self, 0) + len(values)
        return as_weights(self, values, place)

    monkeypatch.setattr(Interactions, "_as_weights", counting)
    results = dealt(InteractionsDataModule(matrix if form == "sparse" else saved(PAIRS, form, tmp_path)), 3)
    assert sum(read.values()) == len(PAIRS)
    assert len(read) == 1 if form == "memory" else max(read.values()) < len(PAIRS) / 2
    for rank, (ids, lists, *_) in enumerate(results):
        assert len(ids[0].own) < 45
        for own, whole in zip(lists, (matrix.toarray(), matrix.T.toarray()), strict=True):
            found = csr_array((own.weights, own.columns, own.starts), shape=whole[rank::3].shape)
            np.testing.assert_array_equal(found.toarray(), whole[rank::3])


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.usefixtures("_small_chunks")
def test_text_in_one_ranks_share_makes_all_ids_text_and_spellings_merge_across_ranks(size, tmp_path, caplog):
    users = [*map(str, USERS[:-2]), " 0", "é" * 30]
    table = pa.table(
        {"user": users, "item": [f"{item}.0" if row > 400 else str(item) for row, item in enumerate(ITEMS)]}
    )
    *_, whole, checksums = dealt(InteractionsDataModule(saved(table, "parquet", tmp_path)), size)[0]
    expected = sorted({user.strip() for user in users})
    assert Ids.from_tensor(whole[0]).take(slice(None)).to_pylist() == expected
    assert whole[1].tolist() == list(range(31))
    padded = np.array([user.encode() for user in expected])
    assert checksums == [zlib.crc32(padded.data), zlib.crc32(np.arange(31).data)]
    assert caplog.text.count(f"{len(expected) + 1} user ids into {len(expected)} and") == 1


@pytest.mark.parametrize("form", ["csv", "parquet", "folder"])
@pytest.mark.usefixtures("_small_chunks")
def test_a_fault_is_named_by_its_row_in_the_whole_table(form, tmp_path):
    table = PAIRS.set_column(2, "weight", [np.where(np.arange(len(PAIRS)) == 450, -1, WEIGHTS)])
    with pytest.raises(DataError, match="-1 in data row 451 "):
        dealt(InteractionsDataModule(saved(table, form, tmp_path)), 3)


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_a_dist_matrix_gives_the_factors_of_the_whole(split):
    matrix = csr_array((WEIGHTS.astype("f4"), (USERS, ITEMS)))

    def work(ranks):
        part = [slice(7), slice(7, None)][ranks.rank]
        given = DistMatrix(matrix[part] if split == "rows" else matrix[:, part], split, ranks)
        return (driver := ALS(4).make_driver(given, communicator=ranks)).step().objective, driver.engine.rows

    assert on_ranks(2, work)[0] == (pytest.approx(ALS(4).make_driver(matrix).step().objective, rel=1e-4), len(PAIRS))


def test_a_file_with_no_rows_is_refused(tmp_path):
    with pytest.raises(DataError, match="has no rows"):
        dealt(InteractionsDataModule(saved(PAIRS[:0], "parquet", tmp_path)), 2)


class AllIsLarge(Callback):
    def on_fit_start(self, *_):
        self.usual, parts._LARGE_BYTES = parts._LARGE_BYTES, 16

    def on_train_end(self, trainer, module):
        assert module.item_factors.shape[1] == 4

    def teardown(self, *_, **__):
        parts._LARGE_BYTES = self.usual


class Looking(AllIsLarge):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["users"] = len(checkpoint["state_dict"]["user_factors"])


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(("kind", "callback"), [(BPR, AllIsLarge), (ALS, Looking)])
def test_two_ranks_write_one_checkpoint_that_opens_and_resumes_alone(kind, callback, tmp_path):
    table = PAIRS.set_column(0, "user", pa.array([f"u{user}" for user in USERS]))
    callbacks = [callback(), BestCheckpoint(tmp_path, every_n_seconds=0)]
    options = {"strategy": "kan_ps", "devices": 2, "callbacks": callbacks, "enable_checkpointing": True}
    model = fit(kind(4), table, max_steps=3, **options)
    for name in "best.ckpt", "last.ckpt":
        torch.testing.assert_close(read_checkpoint(tmp_path / name)["state_dict"], model.state_dict(), equal_nan=True)
    assert read_checkpoint(tmp_path / "last.ckpt").get("users") == (90 if callback is Looking else None)
    assert kind.load_from_checkpoint(tmp_path / "best.ckpt").recommend() == model.recommend()
    resumed, straight = fit(kind(4), table, tmp_path / "last.ckpt", max_steps=5), fit(kind(4), table, max_steps=5)
    torch.testing.assert_close(resumed.user_factors, straight.user_factors, rtol=0, atol=1e-3)
