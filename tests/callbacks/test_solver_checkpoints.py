import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_kan import solvers
from lightning_kan.callbacks import BestCheckpoint, Plots
from tests import toys
from tests.solvers import cases

pytestmark = pytest.mark.timeout(120)


def fit(keeper, *others, rank=3, **options):
    return cases.fit(
        solvers.NMF(rank), cases.low_rank(), callbacks=[keeper, *others], enable_checkpointing=True, **options
    )


def steps(path):
    return len(solvers.NMF.load_from_checkpoint(path).history)


def test_a_resume_carries_on_in_place_and_another_run_sets_it_aside(tmp_path):
    fit(best := BestCheckpoint(tmp_path), max_steps=2)
    assert (best.best_model_path, best.best_model_score) == (str(tmp_path / "best.ckpt"), None)
    resumed = fit(BestCheckpoint(tmp_path), max_steps=4, ckpt_path=tmp_path / "last.ckpt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.ckpt", "last.ckpt"]
    fit(best, rank=2, max_steps=1)
    assert (steps(tmp_path / "best.ckpt"), steps(tmp_path / "earlier-1/last.ckpt")) == (1, 4)
    assert torch.equal(solvers.NMF.load_from_checkpoint(tmp_path / "earlier-1/best.ckpt").W, resumed.W)


def test_a_resume_from_an_earlier_step_sets_the_later_result_aside(tmp_path):
    fit(BestCheckpoint(run := tmp_path / "run"), max_steps=2)
    shutil.copy(run / "last.ckpt", tmp_path / "kept.ckpt")
    fit(BestCheckpoint(run), max_steps=6, ckpt_path=run / "last.ckpt")
    fit(BestCheckpoint(run), max_steps=3, ckpt_path=tmp_path / "kept.ckpt")
    assert [steps(run / name) for name in ("best.ckpt", "earlier-1/best.ckpt", "earlier-1/last.ckpt")] == [3, 6, 6]


def test_the_latest_state_is_written_along_the_way_unless_it_is_not_wanted(tmp_path):
    seen, last = [], tmp_path / "last.ckpt"

    def look(trainer, *_):
        if trainer.global_step == 1:
            toys.wait_for(last.exists, "the first write")
            seen.append(steps(last))

    fit(BestCheckpoint(tmp_path, every_n_seconds=0), LambdaCallback(on_train_batch_start=look), max_steps=2)
    assert (seen, steps(last)) == ([1], 2)
    fit(BestCheckpoint(other := tmp_path / "other", save_last=False, every_n_seconds=0), max_steps=2)
    assert [*other.iterdir()] == [Path(other, "best.ckpt")]


@pytest.mark.parametrize(
    ("callbacks", "complaint"),
    [
        (lambda: [BestCheckpoint(top_k=2)], "top_k and min_score choose"),
        (lambda: [BestCheckpoint(min_score=0.5)], "top_k and min_score choose"),
        (lambda: [BestCheckpoint(), Plots()], r"call a solver's pictures\(\)"),
    ],
)
def test_what_needs_a_background_score_is_refused(callbacks, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(*callbacks())
