import os
import signal

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint, ScalingReport
from lightning_kan.strategies import ParameterServerStrategy, WorkerError
from tests import toys
from tests.toys import Noting, numbered

pytestmark = [pytest.mark.timeout(240), pytest.mark.usefixtures("_nothing_is_left_behind")]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_and_a_frozen_worker_cost_only_their_unsent_steps(tmp_path, caplog):
    class Doomed(Noting):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 0:
                toys.wait_for(lambda: len(self.diary.read("doomed")) == 2, "the others to reach their end")
            elif self.global_step == 3:
                self.diary.write(self.global_rank, doomed=True)
                os.kill(os.getpid(), signal.SIGKILL if self.global_rank == 1 else signal.SIGSTOP)

    model, scaling = Doomed(tmp_path), ScalingReport()
    strategy = ParameterServerStrategy(sync_every=1000, timeout=3, max_restarts=0)
    toys.trainer(strategy=strategy, devices=3, max_epochs=2, callbacks=[scaling]).fit(
        model, DataLoader(numbered(400), 4, shuffle=True)
    )
    # The two never sent their weights, so rank 0 must have trained on their rows too.
    assert sorted(row for rows in model.diary.values("rows", 0) for row in rows) == sorted([*range(400)] * 2)
    assert [bool(worker.lost) for worker in strategy.report().workers] == [False, True, True]
    assert "Worker 1 was lost: its process" in caplog.text
    assert "Worker 2 was lost: it made no progress for 3 seconds" in caplog.text
    assert scaling.verdict.startswith("worker 1 was lost")
    assert toys.sklearn_aupr(model, *toys.rows()) > 0.5


@pytest.mark.parametrize(("rank", "hook"), [(1, "on_train_batch_end"), (1, "setup"), (0, "on_train_batch_end")])
def test_an_exception_ends_an_endless_job_with_its_own_traceback(rank, hook):
    def my_faulty_hook(self, *args, **kwargs):
        if self.global_rank == rank:
            raise KeyError("no such column")

    model = type("Faulty", (toys.Logistic,), {hook: my_faulty_hook})()
    with pytest.raises(WorkerError if rank else KeyError, match="no such column") as caught:
        toys.trainer(strategy="kan_ps", devices=2, max_epochs=-1).fit(model, toys.loader())
    assert "my_faulty_hook" in (str(caught.value) if rank else caught.traceback[-1].name)


@pytest.mark.parametrize(("fault", "word"), [(signal.SIGKILL, "ended"), (signal.SIGSTOP, "froze")])
def test_the_fit_ends_when_the_server_is_killed_or_frozen(tmp_path, fault, word):
    class Killing(Noting):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 1 and self.global_step == 5:
                (server,) = (each for each in psutil.Process().parent().children() if each.pid != os.getpid())
                server.send_signal(fault)

    with pytest.raises(WorkerError, match=f"the parameter server's process {word}"):
        toys.trainer(strategy=ParameterServerStrategy(timeout=3), devices=2, max_epochs=-1).fit(
            Killing(tmp_path), DataLoader(numbered(400), 4)
        )


def test_a_default_process_group_is_refused(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="default process group"):
            toys.trainer(strategy="kan_ps", devices=2, max_steps=1).fit(toys.Logistic(), toys.loader())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_when_rank_zero_is_ended_nothing_is_left_and_an_interrupt_loses_no_row(tmp_path, start_job, ending):
    diary, shared_memory = toys.Diary(tmp_path), set(os.listdir("/dev/shm"))
    job = start_job()
    toys.wait_for(lambda: len(diary.read("rows", 0)) > 20 and len(diary.read("rows", 1)) > 20, "training")
    processes = [job, *job.children(recursive=True)]
    assert [process.net_connections("inet") for process in processes] == [[]] * 4  # With the supervisor and server.
    job.send_signal(ending)
    job.wait(toys.PATIENCE)
    toys.wait_for(lambda: all(has_ended(process.pid) for process in processes), "every process to end")
    assert set(os.listdir("/dev/shm")) <= shared_memory
    if ending == signal.SIGKILL:
        return
    epochs, model = max(diary.values("epoch")) + 2, Noting(tmp_path)
    callbacks = [BackgroundAUPR(toys.loader()), BestCheckpoint(tmp_path / "run")]
    toys.trainer(strategy="kan_ps", max_epochs=epochs, callbacks=callbacks).fit(
        model, DataLoader(numbered(400), 4, shuffle=True), ckpt_path=tmp_path / "run/last.ckpt"
    )
    used = torch.tensor(toys.times_each_row_was_used(model, 400))
    assert used.min() == epochs
    # Ctrl-C may land inside a step, which is then taken again.
    assert (used - epochs).sum() <= (4 if ending == signal.SIGINT else 0)
