"""The real DeepSpeed on two CPU processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn.metrics import average_precision_score

from lightning_kan import FastKAN, KANClassifier
from lightning_kan._core.checkpoint import our_entry, read_checkpoint, read_score
from lightning_kan.strategies import KANDeepSpeedStrategy
from tests import toys
from tests.ranks import free_port

pytestmark = pytest.mark.timeout(400)

LIKE_DDP = ["stage 1", "stage 2", "stage 3", "offload 2", "offload 3", "lightnings 2", "lightnings 3"]
RESUMED = ["2 then 3", "3 then 2", "3 then ddp"]


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[2]), "DS_ACCELERATOR": "cpu"}
    command, ranks = [sys.executable, Path(__file__).with_name("deepspeed_job.py"), folder], []
    try:
        for rank in "01":
            with (folder / f"{rank}.log").open("w") as log:
                variables = os.environ | shared | {"LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT))
        assert [rank.wait(360) for rank in ranks] == [0, 0], [path.read_text()[-3000:] for path in folder.glob("*.log")]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return folder


@pytest.mark.parametrize("name", LIKE_DDP + RESUMED)
def test_it_ends_with_the_weights_of_ddp(fits, name):
    ours, theirs = (read_checkpoint(fits / each / "last.ckpt") for each in (name, "ddp"))
    assert ours["global_step"] == theirs["global_step"] == 32
    # Only ddp keeps a moving average, which is its state dict. The weights that it trains are beside that.
    expected, trained = our_entry(theirs)["unaveraged"], our_entry(ours).get("unaveraged", ours["state_dict"])
    torch.testing.assert_close({name: trained[name] for name in expected}, expected, atol=2e-4, rtol=0)
    fixed = [key for key in theirs["state_dict"].keys() - expected.keys() if not key.startswith("calibration.")]
    torch.testing.assert_close(*({key: each["state_dict"][key] for key in fixed} for each in (ours, theirs)))
    assert ours["state_dict"].keys() == theirs["state_dict"].keys()
    if name.startswith("lightnings"):
        assert "optimizer_states" not in ours
    else:
        states = (each["optimizer_states"][0]["state"] for each in (ours, theirs))
        torch.testing.assert_close(*states, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", [*LIKE_DDP, "bf16"])
def test_the_best_is_an_ordinary_checkpoint_of_the_weights_that_were_scored(fits, name):
    path, (x, y) = fits / name / "best.ckpt", toys.rows(seed=1)
    scores = KANClassifier.load_from_checkpoint(path, weights_only=True).predict_proba(x)
    assert average_precision_score(y, scores) == pytest.approx(read_score(path).score)
    assert read_score(path).score > 0.7


@pytest.mark.parametrize("name", ["stage 3", "lightnings 3", "2 then 3", "in pieces"])
def test_split_weights_still_go_through_the_kernel(fits, name):
    assert int((fits / f"{name}.calls").read_text()) == 2 * (16 if name in RESUMED else 32)


def test_a_module_that_was_never_whole_is_scored_and_saved_whole(fits):
    model, path = toys.Logistic(), fits / "in pieces/best.ckpt"
    model.linear = FastKAN([4, 5, 1])
    assert toys.sklearn_aupr(toys.loaded(model, path), *toys.rows(seed=1)) == pytest.approx(read_score(path).score)
    assert read_score(path).score > 0.6


def test_anybodys_module_is_kept_under_lightnings_own_strategy(fits):
    path = fits / "foreign/best.ckpt"
    score = toys.sklearn_aupr(toys.loaded(toys.Logistic(), path), *toys.rows(seed=1))
    assert read_score(path).score == pytest.approx(score)


@pytest.mark.parametrize("options", [{"stage": 0}, {"offload_parameters": True}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KANDeepSpeedStrategy(**options)
