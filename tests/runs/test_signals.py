"""SIGTERM and SLURM's requeue signal, at each moment of a fit and to each rank."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from lightning_kan import TableDataModule, fit, solvers
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.runs.run import SolverRun
from lightning_kan.strategies import ParameterServerStrategy, WorkerError
from tests import toys
from tests.solvers import cases

pytestmark = pytest.mark.timeout(180)
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
MOMENTS = [
    ("on_train_start", 0),
    ("on_train_batch_start", 2),
    ("on_train_batch_end", 2),
    ("on_train_batch_start", 5),
    ("on_train_epoch_end", 6),
    ("on_train_end", 6),
    ("on_fit_end", 6),
]


def sending(number, hook="on_train_batch_start", step=2, rank=0):
    def send(trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (step, rank):
            os.kill(os.getpid(), number)

    return LambdaCallback(**{hook: send})


class Sending(LambdaCallback):
    def __init__(self):
        super().__init__(on_train_batch_start=sending(signal.SIGUSR1).on_train_batch_start)


def saved_step(path="run/last.ckpt"):
    return torch.load(path)["global_step"]


@pytest.fixture(autouse=True)
def handlers_are_put_back():
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    earlier = [*map(signal.getsignal, numbers)]
    yield
    assert [*map(signal.getsignal, numbers)] == earlier


@pytest.fixture
def requeued(tmp_path, monkeypatch):
    """Make this process the one task of SLURM job 7. Returns a function that lists the calls of `scontrol`."""
    variables = {"NTASKS": 1, "JOB_NAME": "kan", "JOB_ID": 7, "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    (calls := tmp_path / "calls").touch()
    (program := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {calls}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return lambda: calls.read_text().splitlines()


def fit_network(*callbacks, ckpt_path=None):
    torch.manual_seed(0)
    callbacks = [BackgroundAUPR(toys.loader()), BestCheckpoint("run"), *callbacks]
    trainer = toys.trainer(strategy="kan_ps", max_epochs=1, callbacks=callbacks)
    trainer.fit(model := toys.Logistic(), toys.loader(192), ckpt_path=ckpt_path)
    return model.state_dict()


def fit_solver(*callbacks, ckpt_path=None):
    options = {"callbacks": [BestCheckpoint("run"), *callbacks], "enable_checkpointing": True}
    return cases.fit(solvers.NMF(3), cases.low_rank(), ckpt_path, max_steps=6, **options).W


def fit_scored_solver(*callbacks, ckpt_path=None):
    x, y = cases.table(100)
    options = {"callbacks": [BackgroundAUPR(), BestCheckpoint("run"), *callbacks], "enable_checkpointing": True}
    solver = solvers.BoostedTrees(num_leaves=4)
    return cases.fit(solver, TableDataModule(x, y > 0.8), ckpt_path, max_steps=6, **options).predict_proba(x)


@pytest.mark.parametrize("run", [fit_network, fit_solver, fit_scored_solver])
def test_sigterm_at_any_moment_leaves_a_checkpoint_that_ends_as_an_unbroken_fit_does(run):
    expected = run()
    for hook, step in MOMENTS:
        with pytest.raises(SIGTERMException):
            run(sending(signal.SIGTERM, hook, step))
        assert saved_step() == min(step + hook.endswith("start"), 6), hook
        torch.testing.assert_close(run(ckpt_path="run/last.ckpt"), expected)
        assert Path("run/best.ckpt").exists(), hook


def test_a_requeued_program_goes_on_and_a_new_job_in_its_folder_starts_afresh(cli, requeued, monkeypatch):
    line = "fit --data.path t.parquet --data.target label --model.hidden [4] --trainer.max_steps 5"
    line += f" --trainer.enable_progress_bar false --trainer.callbacks+ {__name__}.Sending"
    for job, aside in (("7", False), ("8", True)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        with pytest.raises(SystemExit, match="143"):  # A fit that resumed would be past the signal's step.
            cli(line)
        assert (saved_step(), Path("run/earlier-1/hpc_ckpt_1.ckpt").exists()) == (3, aside)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(line)
    assert (saved_step(), requeued()) == (5, ["requeue 7", "requeue 8"])
    assert not [*Path("run").glob("hpc_*"), *Path("run").glob("earlier-2")]


def test_a_fit_that_was_ended_before_it_logged_a_row_resumes_in_its_own_folder():
    def run(*callbacks, ckpt_path=None):
        callbacks = [BackgroundAUPR(every_n_steps=10**9), *callbacks]
        options = {"devices": 1, "max_epochs": 1, "callbacks": callbacks, "ckpt_path": ckpt_path}
        fit(toys.loader(192), toys.loader(), model=toys.Logistic(), **options, **QUIET)

    with pytest.raises(SIGTERMException):
        run(sending(signal.SIGTERM))
    assert Path("run/metrics.csv").read_text() == "step,epoch\n"
    run(ckpt_path="run/last.ckpt")
    assert (saved_step(), [*Path("run").glob("earlier-*")]) == (6, [])


def test_a_requeued_script_goes_on_by_lightnings_file_and_says_when_that_is_another_jobs(requeued):
    expected = fit_network()
    with pytest.raises(SIGTERMException):
        fit_network(sending(signal.SIGUSR1))
    assert (saved_step(), saved_step("hpc_ckpt_1.ckpt"), requeued()) == (3, 3, ["requeue 7"])
    with pytest.warns(UserWarning, match="was not requeued, but resumes .*hpc_ckpt_1.ckpt"):
        torch.testing.assert_close(fit_network(sending(signal.SIGUSR1)), expected)
    assert not Path("hpc_ckpt_1.ckpt").exists()


def test_the_requeue_signal_to_a_solvers_other_rank_saves_between_steps(requeued, monkeypatch):
    def run(**options):
        return SolverRun(solvers.NMF(3), "run", QUIET | options, "").fit(train_dataloaders=cases.low_rank())

    with pytest.raises(SIGTERMException):
        run(devices=2, callbacks=[sending(signal.SIGUSR1, rank=1)])
    assert (saved_step(), requeued()) == (3, ["requeue 7"])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    summary = run(devices=1)
    assert summary["rows_seen"] == (summary["steps"] - 3) * len(cases.low_rank())


def resume_uses_each_row(model, epochs):
    loader = DataLoader(toys.numbered(400), 4, shuffle=True)
    fit(loader, toys.loader(), model=model, ckpt_path="run/last.ckpt", devices=1, max_epochs=epochs, **QUIET)
    assert json.loads(Path("run/summary.json").read_text())["rows_seen"] < 400 * epochs
    assert min(toys.times_each_row_was_used(model, 400)) == epochs


def test_sigterm_to_a_worker_saves_at_once_and_the_requeue_signal_to_another_ends_the_job(tmp_path, requeued):
    def requeue_once_saved(trainer, *_):
        if trainer.global_rank == 2 and Path("run/last.ckpt").exists():
            os.kill(os.getpid(), signal.SIGUSR1)

    callbacks = [BackgroundAUPR(every_n_steps=10**9), BestCheckpoint(every_n_seconds=1e9)]
    callbacks += [sending(signal.SIGTERM, rank=1), LambdaCallback(on_train_batch_end=requeue_once_saved)]
    model, loader = toys.Noting(tmp_path), DataLoader(toys.numbered(400), 4, shuffle=True)
    with pytest.raises(SIGTERMException):
        fit(loader, toys.loader(), model=model, devices=3, max_epochs=-1, callbacks=callbacks, **QUIET)
    assert requeued() == ["requeue 7"]
    resume_uses_each_row(toys.Noting(tmp_path), max(model.diary.values("epoch")) + 2)


def test_sigterm_to_a_worker_that_cannot_be_spared_saves_the_servers_weights(tmp_path):
    callbacks = [BackgroundAUPR(every_n_steps=10**9), sending(signal.SIGTERM, step=30, rank=1)]
    options = {"strategy": ParameterServerStrategy(min_workers=2), "devices": 2, "callbacks": callbacks}
    model, loader = toys.Noting(tmp_path), DataLoader(toys.numbered(400), 4, shuffle=True)
    with pytest.raises(WorkerError, match="min_workers=2"):
        fit(loader, toys.loader(), model=model, max_epochs=-1, **options, **QUIET)
    torch.testing.assert_close(torch.load("run/last.ckpt")["state_dict"], model.state_dict())
    resume_uses_each_row(toys.Noting(tmp_path), max(model.diary.values("epoch")) + 2)
