"""Tensors that are put together from the ranks' parts, on rank 0 and in one checkpoint file."""

import errno
import os
import threading

import pytest
import torch

from lightning_kan._core.checkpoint import read_checkpoint
from lightning_kan.matrix import joint_file, parts
from lightning_kan.matrix.joint_file import begin_joint_checkpoint
from lightning_kan.matrix.parts import Part, load_interleaved
from tests.ranks import on_ranks, outcomes

pytestmark = pytest.mark.timeout(60)
WHOLE = {"dealt": torch.arange(202.0).view(101, 2).half(), "runs": torch.arange(57)}
CUTS = [0, 30, 30, 57]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(parts, "_LARGE_BYTES", 16)
    monkeypatch.setattr(parts, "_PIECE_BYTES", 80)


def own(rank):
    run = WHOLE["runs"][CUTS[rank] : CUTS[rank + 1]]
    return {"dealt": Part([WHOLE["dealt"][rank::3]], interleaved=True), "runs": Part([run])}


def write(path, ranks):
    checkpoint = None if ranks.rank else {"state_dict": {"small": torch.ones(3)}, "epoch": 4}
    finish, whole = begin_joint_checkpoint(checkpoint, own(ranks.rank), path, ranks)
    finish()
    return whole


@pytest.mark.parametrize("name", WHOLE)
def test_a_large_result_is_gathered_on_disk(name):
    first, *others = on_ranks(3, lambda ranks: own(ranks.rank)[name].collected(ranks))
    assert torch.equal(first, WHOLE[name])
    assert not first.untyped_storage().resizable()
    assert [len(other) for other in others] == [0, 0]


@pytest.mark.parametrize("rows", [1, 2, 17, 54, 101])
def test_each_rank_gets_its_rows_back(rows):
    def work(ranks):
        expected = WHOLE["dealt"][:rows][ranks.rank :: 3]
        load_interleaved(found := torch.zeros_like(expected), WHOLE["dealt"][:rows], ranks)
        return torch.equal(found, expected)

    assert all(on_ranks(3, work))


@pytest.mark.parametrize("unable", [(), (1,), (1, 2), (0,)])
def test_the_ranks_that_can_reach_the_file_write_it_and_its_checksums_hold(unable, tmp_path, monkeypatch):
    here, writers, write_at = threading.local(), set(), joint_file.write_at
    monkeypatch.setattr(joint_file, "_can_lock", lambda _: here.rank not in unable)
    monkeypatch.setattr(joint_file, "write_at", lambda *given: writers.add(here.rank) or write_at(*given))
    mapped = on_ranks(3, lambda ranks: setattr(here, "rank", ranks.rank) or write(tmp_path / "a.ckpt", ranks))[0]
    assert writers == ({0} if 0 in unable else {0, 1, 2} - set(unable))
    for found in read_checkpoint(tmp_path / "a.ckpt"), torch.load(tmp_path / "a.ckpt"):
        torch.testing.assert_close(found["state_dict"], WHOLE | {"small": torch.ones(3)}, rtol=0, atol=0)
    torch.testing.assert_close(mapped, WHOLE, rtol=0, atol=0)
    assert os.listdir(tmp_path) == ["a.ckpt"]


def test_one_ranks_full_disk_fails_all_and_keeps_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.ckpt").write_text("earlier")
    here, write_at = threading.local(), joint_file.write_at

    def failing(*given):
        if here.rank == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(*given)

    monkeypatch.setattr(joint_file, "write_at", failing)
    errors = outcomes(3, lambda ranks: setattr(here, "rank", ranks.rank) or write(path, ranks))
    assert [error.errno for error in errors] == [errno.ENOSPC] * 3
    assert f"could not write {path}" in str(errors[0])
    assert (os.listdir(tmp_path), path.read_text()) == (["a.ckpt"], "earlier")
