"""Workers that die and are started again, that leave, and that join a running fit."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
from torch.utils.data import DataLoader

from lightning_kan import KANClassifier, TableDataModule, solvers
from lightning_kan._core.secret import VARIABLE
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.data import MatrixDataModule
from lightning_kan.strategies import ParameterServerStrategy, WorkerError, join
from tests import toys
from tests.ranks import free_port

pytestmark = [pytest.mark.timeout(240), pytest.mark.usefixtures("_nothing_is_left_behind")]


def test_a_resumed_jobs_worker_is_started_again_up_to_the_limit_and_a_leaver_loses_no_step(tmp_path, caplog):
    class Dying(toys.Noting):
        batches = 0

        def on_train_batch_start(self, batch, batch_idx):
            self.batches += 1
            if self.global_rank == 0:
                toys.wait_for(lambda: len(self.diary.read("ended")) == 4, "three deaths and a leaver")
            elif self.batches == 4:
                self.diary.write(self.global_rank, ended=os.getpid())
                (tmp_path / "start.ckpt").unlink(missing_ok=True)
                os.kill(os.getpid(), signal.SIGKILL if self.global_rank == 1 else signal.SIGTERM)

    loader, first = DataLoader(toys.numbered(400), 4, shuffle=True), toys.trainer(strategy="kan_ps", max_epochs=1)
    (tmp_path / "first").mkdir()
    first.fit(toys.Noting(tmp_path / "first"), loader)
    first.save_checkpoint(tmp_path / "start.ckpt")
    model, strategy = Dying(tmp_path), ParameterServerStrategy(sync_every=1000, max_restarts=2)
    toys.trainer(strategy=strategy, devices=3, max_epochs=3).fit(model, loader, ckpt_path=tmp_path / "start.ckpt")
    assert len({*model.diary.values("ended", 1)}) == 3
    # Rank 1 never sent its weights, so its rows were trained on again. Rank 2's were not.
    kept = [row for rank in (0, 2) for rows in model.diary.values("rows", rank) for row in rows]
    assert sorted(kept) == sorted([*range(400)] * 2)
    _, dying, leaving = workers = strategy.report().workers
    assert (dying.restarts, leaving.restarts, leaving.steps) == (2, 0, len(model.diary.read("rows", 2)))
    assert sum(worker.rows for worker in workers) == 800
    assert caplog.text.count("Worker 1 was started again") == 2
    assert "Worker 2 was lost: it was told to stop, and handed in its steps" in caplog.text


def test_a_machine_joins_a_lone_kan_and_its_rate_follows(tmp_path, monkeypatch):
    class Watching(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            diary = toys.Diary(tmp_path)
            diary.write(trainer.global_rank, rate=trainer.optimizers[0].param_groups[0]["lr"])
            if trainer.global_rank == 0 and trainer.global_step == 60:
                toys.wait_for(lambda: all(diary.read("rate", rank) for rank in (1, 2)), "the joiners' first batches")
            elif trainer.global_step == 1 and trainer.global_rank > 0:
                toys.wait_for(lambda: len(diary.read("rate", 0)) > 64, "rank 0 to hear of them")

    monkeypatch.setenv(VARIABLE, "made up")
    address = f"127.0.0.1:{free_port()}"
    strategy = ParameterServerStrategy("gradient", address=address)
    callbacks = [Watching(), BackgroundAUPR(), BestCheckpoint(tmp_path / "run")]
    command = [sys.executable, "-m", "lightning_kan", "join", address, "--devices", "2", "--wait", "120"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as joiner:
        try:
            table, model = TableDataModule(*toys.rows(2000), batch_size=8), KANClassifier()
            toys.trainer(strategy=strategy, max_epochs=5, callbacks=callbacks).fit(model, table)
            assert "This machine's ranks: 1, 2" in joiner.communicate(timeout=60)[0]
            assert joiner.returncode == 0
        finally:
            joiner.kill()
    workers = strategy.report().workers
    assert [worker.rows > 0 and worker.lost is None for worker in workers] == [True] * 3
    assert sum(worker.rows for worker in workers) == 5 * 1700
    rates = toys.Diary(tmp_path).values("rate", 0)
    assert rates[64] > 1.25 * rates[60]
    x, y = toys.rows(1000, seed=1)
    assert toys.average_precision_score(y, model.predict_proba(x)) > 0.85


def test_a_fit_that_cannot_take_a_joiner_says_why_and_goes_on(tmp_path):
    address = f"127.0.0.1:{free_port()}"

    class Waiting(toys.Logistic):
        def on_train_start(self):
            toys.wait_for((tmp_path / "refused").exists)

    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(join, address, wait=120)
        joining.add_done_callback(lambda _: (tmp_path / "refused").touch())
        trainer = toys.trainer(strategy=ParameterServerStrategy(address=address), max_steps=3)
        trainer.fit(Waiting(), toys.loader())
    assert trainer.global_step == 3
    with pytest.raises(WorkerError, match="cannot be joined: max_steps counts each worker's own steps"):
        joining.result()
    with pytest.raises(ValueError, match="a solver's ranks are fixed"):
        trainer.fit(solvers.NMF(rank=2), MatrixDataModule(toys.rows()[0].abs()))
