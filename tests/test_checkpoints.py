import argparse
import errno
import math
import resource
import signal

import pytest
import torch

from lightning_kan import find_best_checkpoint
from lightning_kan._core.checkpoint import CheckpointError, read_checkpoint, write_checkpoint


def scored(score, step=0, **more):
    entry = {"format": 1, "val_aupr": score, "run": "a"}
    return {"state_dict": {"w": torch.zeros(100_000)}, "global_step": step, "lightning_kan": entry, **more}


def test_the_best_is_found_by_its_stored_score_alone(tmp_path):
    write_checkpoint(scored(0.7, step=1, hyper_parameters={"a": argparse.Namespace(b=1)}), tmp_path / "old/x.ckpt")
    write_checkpoint(scored(0.7, step=2), tmp_path / "a.ckpt")
    write_checkpoint(scored(0.2), tmp_path / "best.ckpt")
    write_checkpoint(scored(math.nan), tmp_path / "aupr=0.99.ckpt")
    write_checkpoint({"state_dict": {}}, tmp_path / "unscored.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "a.ckpt").read_bytes()[:999])
    with pytest.warns(UserWarning, match="cut.ckpt.*truncated"):
        assert find_best_checkpoint(str(tmp_path)) == tmp_path / "old/x.ckpt"


def test_no_scored_checkpoint_is_an_error(tmp_path):
    write_checkpoint(scored(math.nan), tmp_path / "last.ckpt")
    with pytest.raises(FileNotFoundError, match="no checkpoint with a validation AUPR"):
        find_best_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        find_best_checkpoint(tmp_path / "absent")


def test_a_write_that_fails_half_way_leaves_the_earlier_file_and_names_the_cause(tmp_path):
    path = tmp_path / "best.ckpt"
    write_checkpoint(scored(0.3), path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write .*best.ckpt: File too large") as caught:
            write_checkpoint(scored(0.6), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert read_checkpoint(path)["lightning_kan"]["val_aupr"] == 0.3
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"state_dict": {}, "lightning_kan": {"format": 99}}, "has format 99.*upgrade"),
        ({"state_dict": {}, "x": argparse.Namespace()}, "not safe to load"),
        ([1, 2], "not a Lightning checkpoint"),
    ],
)
def test_a_file_that_cannot_be_opened_is_refused_clearly(tmp_path, content, message):
    torch.save(content, tmp_path / "x.ckpt")
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(tmp_path / "x.ckpt")


def test_one_changed_bit_in_the_weights_is_noticed(tmp_path):
    write_checkpoint(scored(0.5), path := tmp_path / "a.ckpt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="damaged"):
        read_checkpoint(path)
