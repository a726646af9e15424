"""The cache's size limit, and shards at URLs."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_kan import KANClassifier
from lightning_kan._core.files import as_path
from lightning_kan.data import DataError, TableDataModule, convert
from lightning_kan.data.io import Source, open_source
from lightning_kan.data.io.cache import cached_copy, digest, identity
from lightning_kan.data.io.shards import Store
from lightning_kan.data.shards import two_passes
from lightning_kan.data.shards.cache import cached_shards
from lightning_kan.data.shards.writing import ShardWriter
from tests import toys

pytestmark = [pytest.mark.usefixtures("small_pieces"), pytest.mark.timeout(120)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "lightning-kan"


@pytest.fixture
def fetched(remote, monkeypatch):
    """The names of the files that have been fetched so far."""
    names, store = [], as_path(remote).fs

    def get_file(path, *arguments, usual=store.get_file):
        names.append(path.rpartition("/")[2])
        return usual(path, *arguments)

    monkeypatch.setattr(store, "get_file", get_file)
    return names


def files(url):
    store, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    return {name.removeprefix(f"{path}/"): store.cat_file(name) for name in store.find(path)}


def write_as_another_program(url, data):
    store, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    store.pipe_file(path, data)


def converted(rows):
    """A fitted data module of a file of so many rows, which takes 40 bytes a row in the cache."""
    if not os.path.exists(name := f"{rows}.npy"):
        np.save(name, np.c_[np.random.default_rng(0).normal(size=(rows, 9)), np.arange(rows) % 2])
    (table := TableDataModule(name, -1, stream=True)).train_dataloader()
    return table


def cached(home):
    return sorted(Store(path.parent).manifest.rows for path in home.glob("*/shards.json"))


def use(*tables):
    for rows in tables:
        converted(rows)


def test_the_least_recently_used_table_is_dropped_and_nothing_else(home, monkeypatch):
    monkeypatch.setenv("LIGHTNING_KAN_CACHE_SIZE", "65kB")
    convert(np.ones((2000, 10)), home / "mine")
    use(500, 501, 500, 502)
    assert cached(home) == [500, 502, 2000]
    assert len(converted(1900).train_dataloader())
    assert cached(home) == [1900, 2000]
    use(500)
    assert cached(home) == [500, 2000]
    assert len([*home.iterdir()]) == 2


def test_a_table_stays_while_it_or_a_copy_of_it_is_read(home, monkeypatch):
    monkeypatch.setenv("LIGHTNING_KAN_CACHE_SIZE", "1")
    table = converted(100)
    use(101)
    table = pickle.loads(pickle.dumps(table))
    use(102)
    assert cached(home) == [100, 102]
    assert sum(len(y) for _, y in table.train_dataloader()) == 84
    del table
    use(103)
    assert cached(home) == [103]


def test_another_process_holds_an_entry_until_it_is_killed(home, monkeypatch):
    monkeypatch.setenv("LIGHTNING_KAN_CACHE_SIZE", "1")
    forking, sent = multiprocessing.get_context("fork"), pickle.dumps(converted(100))
    reading = forking.Event()
    (worker := forking.Process(target=lambda: (pickle.loads(sent), reading.set(), signal.pause()))).start()
    try:
        assert reading.wait(60)
        use(101, 102)
        assert cached(home) == [100, 102]
    finally:
        worker.kill()
        worker.join()
    use(103)
    assert cached(home) == [103]


def test_a_limit_that_is_no_size_is_named_and_leaves_nothing(home, monkeypatch):
    monkeypatch.setenv("LIGHTNING_KAN_CACHE_SIZE", "lots")
    with pytest.raises(DataError, match="LIGHTNING_KAN_CACHE_SIZE is 'lots'; give a number of bytes"):
        converted(100)
    assert not [*home.iterdir()]


def test_a_local_file_keeps_the_key_that_earlier_releases_gave_it(tmp_path):
    (path := tmp_path / "t.csv").write_text("a\n1\n")
    assert digest([identity(path)]) == digest([[str(path.resolve()), 4, path.stat().st_mtime_ns]])
    assert cached_copy(path) is path


def test_a_file_is_fetched_once_for_all_who_want_it_and_again_when_it_changes(remote, fetched):
    (path := as_path(remote) / "x.npy").write_bytes(b"old")
    with ThreadPoolExecutor(4) as pool:
        copies = [*pool.map(cached_copy, [path] * 8)]
    assert [*path.parent.iterdir()]  # fsspec now remembers the listing.
    assert {(copy.name, copy.read_bytes()) for copy in (*copies, cached_copy(path))} == {("x.npy", b"old")}
    assert fetched == ["x.npy"]
    assert [*path.parent.iterdir()]
    write_as_another_program(f"{remote}/x.npy", b"new")
    assert (cached_copy(path).read_bytes(), copies[0].read_bytes()) == (b"new", b"old")
    with pytest.raises(DataError, match=r"y\.npy' not found"):
        cached_copy(path.with_name("y.npy"))


def test_a_remote_source_is_converted_again_only_when_it_changes(remote):
    def shards():
        source = Source("it", open_source(np.eye(3)).read_chunks, files=[as_path(remote) / "t.csv"])
        return cached_shards(source, lambda first: [None] * 3, 64, reuse=False)

    write_as_another_program(f"{remote}/t.csv", b"old")
    assert (first := shards()) == shards()
    write_as_another_program(f"{remote}/t.csv", b"new")
    assert shards() != first


def test_remote_shards_are_the_local_ones_and_train_alike(remote, fetched, awkward, tmp_path, home, monkeypatch):
    monkeypatch.setenv("LIGHTNING_KAN_CACHE_SIZE", "1")
    awkward.to_parquet("t.parquet")
    for folder in ("shards", url := f"{remote}/deep/shards"):
        toys.program(f"convert t.parquet {folder} --id_column id")
    assert files(url) == (expected := files(str(tmp_path / "shards")))
    assert not home.exists()
    scores = []
    for folder in ("shards", url):
        torch.manual_seed(0)
        table, model = TableDataModule(folder, "label", "split", 64), KANClassifier([4], backend="plain")
        (trainer := toys.trainer(max_epochs=1)).fit(model, table)
        scores.append((trainer.validate(model, table, verbose=False), model.predict_proba(folder).tolist()))
    assert scores[0] == scores[1]
    assert sorted(name for name in fetched if "rows" in name) == sorted(name for name in expected if "rows" in name)
    assert [*table.row_ids()[1]] == awkward.id.tolist()


def test_reading_in_order_holds_one_shard_at_a_time(remote, fetched, home, monkeypatch):
    monkeypatch.setenv("LIGHTNING_KAN_CACHE_SIZE", "1")
    convert(np.arange(4000, dtype=np.float32).reshape(-1, 4), remote)
    column = []
    for chunk in open_source(remote).chunks():
        column += chunk.column("x0").to_pylist()
        assert [path.name for path in home.glob("*/*.npy")] == fetched[-1:]
    assert (column, len(fetched)) == ([*range(0, 4000, 4)], 4)


def test_a_worker_reads_the_copies_that_were_checked_or_checks_new_ones(remote, home):
    convert(x := torch.cat([toys.rows(300)[0], torch.arange(300)[:, None] % 2], 1), remote)
    rows = TableDataModule(remote, -1).encoded_train_rows()
    sent, expected = pickle.dumps(rows), rows[0]
    convert(-x, "other")
    write_as_another_program(f"{remote}/rows-00000.npy", as_path("other/rows-00000.npy").read_bytes())
    torch.testing.assert_close(pickle.loads(sent)[0], expected)
    home.rename("elsewhere")
    with pytest.raises(DataError, match=r"rows-00000\.npy' is missing, truncated or damaged"):
        pickle.loads(sent)[0]


def test_a_damaged_copy_is_refused_and_then_fetched_again(remote, home):
    convert(np.ones((50, 3)), remote)
    Store(as_path(remote)).records.verify()
    (copy,) = home.glob("*/rows-00000.npy")
    copy.write_bytes(copy.read_bytes()[:-1] + b"!")
    with pytest.raises(DataError, match=f"{remote}/rows-00000.npy.*checksum"):
        Store(as_path(remote)).records.verify()
    Store(as_path(remote)).records.verify()


def test_a_remote_conversion_is_unreadable_until_whole_and_a_failure_leaves_nothing(remote, awkward, monkeypatch):
    left = {}

    def records(*arguments, usual=ShardWriter.write):
        if "rows-00001.npy" in files(url):
            left.update(files(url))
            raise ConnectionError("the line is down")
        return usual(*arguments)

    monkeypatch.setattr(ShardWriter, "write", records)
    with pytest.raises(OSError, match=f"could not write {(url := f'{remote}/shards')}: the line is down"):
        convert(awkward, url, id_column="id")
    assert not files(url)
    assert "rows-00001.npy" in left
    assert all(name.startswith(("rows-", ".partial/")) for name in left)
    for name, data in left.items():  # As a kill would leave it.
        write_as_another_program(f"{url}/{name}", data)
    assert convert(np.ones((5, 3)), url) == 5
    assert sorted(whole := files(url)) == ["rows-00000.npy", "shards.json"]
    write_as_another_program(f"{remote}/own/rows-1.npy", b"mine")
    for taken in (url, f"{url}/shards.json", f"{remote}/own"):
        with pytest.raises(DataError, match="exists and is not an empty folder"):
            convert(awkward, taken)
    assert files(url) == whole


def test_of_two_conversions_to_one_url_the_later_wins(remote, monkeypatch):
    def survey(*arguments, usual=two_passes._survey):
        monkeypatch.setattr(two_passes, "_survey", usual)
        convert(pd.DataFrame({"later": [1.5, 2.5]}), remote)
        return usual(*arguments)

    monkeypatch.setattr(two_passes, "_survey", survey)
    with pytest.raises(DataError, match="another conversion has taken over"):
        convert(np.ones((5, 3)), remote)
    assert open_source(remote).whole().column("later").to_pylist() == [1.5, 2.5]


def test_a_bucket_that_does_not_exist_is_not_made(s3):
    with pytest.raises(OSError, match=f"could not write {s3}-typo/shards"):
        convert(np.ones((5, 3)), f"{s3}-typo/shards")
    assert f"{s3}-typo".removeprefix("s3://") not in fsspec.filesystem("s3").ls("", refresh=True)
