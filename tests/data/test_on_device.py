"""The batches that a GPU makes for itself. The code is plain torch, so here the device is the CPU."""

import itertools
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

from lightning_kan import KANClassifier, TableDataModule, solvers
from lightning_kan.data import convert, on_device
from lightning_kan.data.batches import StratifiedBatches
from lightning_kan.data.batching import size_for
from lightning_kan.data.shards.decoding import Decoder
from lightning_kan.data.shards.order import StratifiedOrder, block_for
from tests import toys

CPU = torch.device("cpu")


@pytest.fixture(params=["kept", "streamed"])
def way(request, monkeypatch):
    monkeypatch.setattr(on_device, "room_on", lambda device: 1 << 40 if request.param == "kept" else 0)
    return request.param


@pytest.mark.parametrize(("rows", "size"), [(1, 4), (7, 8), (64, 64), (1000, 1), (100_003, 512), (70_000, 8192)])
def test_an_epoch_has_each_row_once_in_batches_of_one_size(rows, size):
    order = StratifiedOrder(rows, size, block_for(size), (0, 3))
    batches = [order.places(number) for number in range(-(-rows // size))]
    assert {len(batch) for batch in batches[:-1]} <= {size}
    assert torch.cat(batches).sort().values.tolist() == list(range(rows))


def test_a_table_sorted_by_label_gives_mixed_batches_that_change_with_the_epoch():
    rows, size = 1_003_000, 8192
    labels, orders = torch.arange(rows) < rows // 10, [StratifiedOrder(rows, size, 64, (0, epoch)) for epoch in (0, 1)]
    shares = [labels[orders[0].places(number)].float().mean() for number in range(rows // size + 1)]
    assert 0.07 < min(shares) <= max(shares) < 0.13
    first = orders[0].places(0).numpy()
    assert max(np.isin(orders[1].places(number), first).mean() for number in range(rows // size)) < 0.1
    assert (np.diff(first) != 1).sum() <= size // 64


@pytest.mark.parametrize(
    ("rows", "width", "workers", "size"),
    [(10**4, 9, 1, 512), (10**6, 9, 1, 2048), (10**8, 768, 10, 16384), (10**7, 9, 10, 2048), (10**8, 9000, 1, 1024)],
)
def test_batches_grow_only_while_many_steps_are_left(rows, width, workers, size):
    assert size_for(rows, width, workers, 16384) == size


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("module", [toys.Logistic, KANClassifier, solvers.Falkon])
@pytest.mark.parametrize("columns", [slice(None), ["plain", "label"], ["city", "label"]], ids=str)
def test_records_decode_as_the_encoders_read_the_frame(awkward, tmp_path, dtype, module, columns):
    awkward["wild"], awkward["vector"] = np.where(np.arange(400) % 90, awkward.gaps, 1e7), [*np.eye(400, 3)]
    awkward["seen"] = awkward.joined.where(np.arange(400) % 7 > 0)
    frame = awkward.drop(columns=["id", "split"]).loc[:, columns]
    convert(frame, tmp_path / "shards", dtype=dtype)
    (table := TableDataModule(tmp_path / "shards", "label")).bind(module())
    shards = table.encoded_train_rows().x
    words = np.empty((400, shards.records.dtype.itemsize // 4), np.int32)
    shards.copy_records(np.arange(400), words)
    found = Decoder(shards, CPU)(torch.from_numpy(words))
    torch.testing.assert_close(found, shards.index_select(0, torch.arange(400)))
    torch.testing.assert_close(found, table.preprocessing.transform(frame), atol=5e-3, rtol=2e-3)


def test_a_device_that_decodes_wrongly_gives_way_to_the_host(tmp_path, monkeypatch, caplog, way):
    convert(np.random.default_rng(0).normal(size=(50, 3)), tmp_path / "shards")
    shards = TableDataModule(tmp_path / "shards", target=np.arange(50) % 2).encoded_train_rows().x
    monkeypatch.setattr(Decoder, "_scores", lambda self, values, scaling: values + 1)
    found = on_device.DeviceTable(shards, CPU).index_select(0, rows := torch.arange(50))
    assert torch.equal(found, shards.index_select(0, rows))
    assert "could not decode" in caplog.text


class Seen(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


@pytest.fixture
def numbered():
    """A table whose weights are its rows' numbers."""
    x, y = toys.rows(1000)
    columns = {"a": x[:, 0], "b": x[:, 1], "kind": np.resize(["p", "q", "r"], 1000), "row": np.arange(1.0, 1001)}
    return pd.DataFrame(columns | {"y": y, "split": np.resize(["train"] * 4 + ["val"], 1000)}).sort_values("y")


@pytest.mark.parametrize("as_shards", [False, True])
def test_a_fit_sees_the_hosts_rows_once_an_epoch_and_resumes_elsewhere(tmp_path, numbered, way, as_shards, caplog):
    caplog.set_level(logging.INFO, "lightning_kan")
    source = numbered if not as_shards else convert(numbered, tmp_path / "shards") and tmp_path / "shards"

    def fit(device_batches, ckpt_path=None, **limit):
        table = TableDataModule(source, "y", "split", 64, sample_weight="row", device_batches=device_batches)
        trainer = toys.trainer(strategy="kan_ps", callbacks=[seen := Seen()], max_epochs=2, **limit)
        trainer.fit(KANClassifier([4], members=1), table, ckpt_path=ckpt_path)
        return trainer, seen.batches

    trainer, before = fit(True, max_steps=7)
    assert f"is {way}" in caplog.text
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    x, y, rows = map(torch.cat, zip(*before, *fit(False, tmp_path / "stopped.ckpt")[1], strict=True))
    host = [*map(torch.cat, zip(*fit(False)[1], strict=True))]
    for epoch in torch.arange(1600).split(800):
        ours, theirs = epoch[rows[epoch].argsort()], epoch[host[2][epoch].argsort()]
        torch.testing.assert_close([x[ours], y[ours], rows[ours]], [part[theirs] for part in host])


def test_a_resume_keeps_the_hosts_order_of_its_checkpoint(tmp_path, numbered):
    convert(numbered, tmp_path / "shards")
    seen = Seen()
    for device_batches, steps, path in ((False, 5, None), (True, -1, tmp_path / "stopped.ckpt")):
        table = TableDataModule(
            tmp_path / "shards", "y", "split", 64, sample_weight="row", device_batches=device_batches
        )
        trainer = toys.trainer(strategy="kan_ps", callbacks=[seen], max_epochs=1, max_steps=steps)
        trainer.fit(KANClassifier([4], members=1), table, ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    weights = torch.cat([batch[2] for batch in seen.batches])
    assert len(weights) == len(weights.unique()) == 800


@pytest.mark.parametrize(("options", "size"), [({}, 1024), ({"max_batch_size": 512}, 512), ({"batch_size": 100}, 100)])
def test_only_the_default_batch_size_grows(options, size):
    table = TableDataModule(*toys.rows(320_000), device_batches=True, **options)
    toys.trainer(max_steps=1, limit_val_batches=0, callbacks=[seen := Seen()]).fit(toys.Logistic(), table)
    assert len(seen.batches[0][0]) == size


def test_while_the_disk_is_read_the_next_batch_is_asked_for_ahead(tmp_path, monkeypatch):
    convert(np.random.default_rng(0).normal(size=(500, 3)), tmp_path / "shards")
    rows, asked = TableDataModule(tmp_path / "shards", target=np.arange(500) % 2).encoded_train_rows(), []
    monkeypatch.setattr(rows.x.records, "ask_for", lambda some: asked.append(some.tolist()) or True)
    monkeypatch.setattr("lightning_kan.data.io.mapped._blocks_read", itertools.count().__next__)
    batches = StratifiedBatches(rows, 64, 0)
    assert len(batches[0, 0][0]) == len(batches[0, 1][0]) == 64
    assert asked[0] == asked[1] != asked[2]
