"""The jobs that suffer the faults: ``python -m benchmarks.faults.jobs kan|solver FOLDER``."""

import contextlib
import itertools
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
from lightning.pytorch.utilities.exceptions import SIGTERMException

from benchmarks.faults.machines import HOSTS, PORT
from benchmarks.tables import GENERATED, open_table
from lightning_kan import KANClassifier, solvers
from lightning_kan.callbacks import BestCheckpoint
from lightning_kan.data import MatrixDataModule
from lightning_kan.matrix import RankLostError
from lightning_kan.runs.run import Run
from lightning_kan.strategies import ParameterServerStrategy, WorkerError

ROWS, EPOCHS, TIMEOUT = 50_000, 250, 3.0
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class _Training(L.Callback):
    """Leaves a file named `RANK-PID-ATTEMPT.pid` once this process has taken a step."""

    def __init__(self, folder: Path, attempt: int = 0, pause: float = 0.0) -> None:
        self._folder, self._attempt, self._pause, self._has_told = folder, attempt, pause, False

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        if not self._has_told:
            (self._folder / f"{trainer.global_rank}-{os.getpid()}-{self._attempt}.pid").touch()
            self._has_told = True
        if self._pause:
            time.sleep(self._pause)


def _last(folder: Path) -> Path | None:
    return path if (path := folder / "run/last.ckpt").exists() else None


def kan(folder: Path) -> None:
    strategy = ParameterServerStrategy("gradient", timeout=TIMEOUT, max_restarts=1000, address=f"{HOSTS[0]}:{PORT}")
    options = QUIET | {"devices": 4, "max_epochs": EPOCHS, "strategy": strategy, "callbacks": [_Training(folder)]}
    Run(KANClassifier(), folder / "run", options, "").fit(
        datamodule=open_table(GENERATED, ROWS), ckpt_path=_last(folder)
    )


def fit_solver(ckpt_path: Path | None = None, **options: object) -> solvers.NMF:
    """Fit by multiplicative updates, whose objective is still falling after many thousands of steps."""
    matrix, model = (
        np.random.default_rng(0).random((400, 300)),
        solvers.NMF(rank=30, method="multiplicative", tolerance=0),
    )
    with warnings.catch_warnings(action="ignore", category=solvers.ConvergenceWarning):
        L.Trainer(**QUIET, logger=False, **options).fit(model, MatrixDataModule(matrix), ckpt_path=ckpt_path)
    return model


def solver(folder: Path, steps: int = 1_000_000) -> None:
    """Resume after each failure, as a requeued job would, until there is a file named `end`."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    for attempt in itertools.count():
        callbacks = [_Training(folder, attempt, pause=0.005), BestCheckpoint(folder / "run", every_n_seconds=0.1)]
        options = {"strategy": ParameterServerStrategy(timeout=TIMEOUT), "devices": 1, "num_nodes": 2}
        with contextlib.suppress(WorkerError, RankLostError, SIGTERMException):
            fit_solver(_last(folder), max_steps=steps, callbacks=callbacks, **options)
            return
        if (folder / "end").exists():
            sys.exit(1)


if __name__ == "__main__":
    {"kan": kan, "solver": solver}[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
