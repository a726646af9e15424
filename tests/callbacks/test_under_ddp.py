import json
import os
import subprocess
import sys

import pytest
import torch
from sklearn.metrics import roc_auc_score

from lightning_kan import KANClassifier
from tests import toys

pytestmark = pytest.mark.timeout(240)

PROGRAM = """
import contextlib, json, os, signal, sys
from pathlib import Path
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from tests import toys

torch.manual_seed(0)
folder, seven_rows = Path(sys.argv[1]), toys.loader(7, 2, seed=1)
callbacks = [BackgroundAUPR(), BestCheckpoint(folder), EarlyStopping("val/aupr", mode="max", patience=2)]
trainer = toys.trainer(strategy="ddp", devices=3, max_epochs=-1, callbacks=callbacks)
trainer.fit(model := KANClassifier([4], learning_rate=0), toys.loader(), seven_rows)
(blocking,) = trainer.validate(model, seven_rows, verbose=False)
scores = [callbacks[0].results[-1].metrics["val/aupr"], blocking["val/aupr"]]

table = toys.shop_table(3000)
(trainer := toys.trainer(strategy="ddp", devices=3, max_steps=45)).fit(
    model := KANClassifier([4], members=2), TableDataModule(table, "y", batch_size=64)
)
assert "column_basis" in trainer.optimizers[0].state[model.network.first.lines.weight]
torch.save(model.predict_proba(toys.shop_table(1000, seed=1)), folder / f"{trainer.global_rank}.pt")

def end_once_the_clock_has_written(trainer, *_):
    if trainer.global_rank == 2 and (folder / "ended/last.ckpt").exists():
        os.kill(os.getpid(), signal.SIGTERM)

callbacks = [BackgroundAUPR(every_n_steps=10**9), BestCheckpoint(folder / "ended", every_n_seconds=0)]
callbacks.append(LambdaCallback(on_train_batch_start=end_once_the_clock_has_written))
with contextlib.suppress(SIGTERMException):
    trainer = toys.trainer(strategy="ddp", devices=3, max_epochs=-1, callbacks=callbacks)
    trainer.fit(toys.Logistic(), toys.loader(), seven_rows)
torch.save(trainer.lightning_module.state_dict(), folder / f"ended/{trainer.global_rank}.pt")
(folder / f"{trainer.global_rank}.json").write_text(json.dumps(scores))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pytestconfig):
    (job := tmp_path_factory.mktemp("ddp") / "job.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    done = subprocess.run(
        [sys.executable, job, job.parent], capture_output=True, text=True, timeout=200, env=environment
    )
    assert done.returncode == 0, done.stderr
    for rank in range(3):
        toys.wait_for((job.parent / f"{rank}.json").exists, f"rank {rank}")
    return job.parent


def test_seven_rows_on_three_ranks_give_one_score_and_every_rank_stops_on_it(folder):
    expected = toys.sklearn_aupr(KANClassifier.load_from_checkpoint(folder / "best.ckpt"), *toys.rows(7, seed=1))
    assert 0 < expected < 1
    for rank in range(3):
        assert json.loads((folder / f"{rank}.json").read_text()) == pytest.approx([expected] * 2)


def test_sigterm_to_one_rank_ends_all_at_the_step_that_is_saved(folder):
    saved = torch.load(folder / "ended/last.ckpt")["state_dict"]
    for rank in range(3):
        torch.testing.assert_close(torch.load(folder / f"ended/{rank}.pt"), saved, rtol=0, atol=0)


def test_soap_and_the_target_statistics_leave_every_rank_with_the_same_model(folder):
    first, *others = (torch.load(folder / f"{rank}.pt") for rank in range(3))
    assert all(torch.equal(first, other) for other in others)
    assert roc_auc_score(toys.shop_table(1000, seed=1).y, first) > 0.75
