"""The time of a training step through ``Trainer.fit``: loading, hooks, logging and progress bar included."""

import contextlib
import io
import logging
import tempfile
import time
import warnings
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from benchmarks.contenders import GRIDS, Problem
from lightning_kan import KANClassifier, TableDataModule


class _Stopwatch(L.Callback):
    """Runs from the start of the first step to the end of the last."""

    def __init__(self) -> None:
        self.start: float | None = None
        self.seconds = 0.0
        self.rows = 0

    def on_train_batch_start(self, *_: Any) -> None:
        if self.start is None:
            self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        assert self.start is not None
        self.seconds = time.perf_counter() - self.start
        self.rows += len(batch[0])


class WholeTrainer:
    """Fits the problem's network afresh on each call, for ``steps`` steps, with no validation or checkpoint."""

    def __init__(self, problem: Problem, steps: int, strategy: str = "auto") -> None:
        self.problem, self.steps, self.strategy = problem, steps, strategy
        self.table = TableDataModule(problem.x.numpy(), problem.y.squeeze(1).numpy(), batch_size=problem.batch_size)

    def seconds_per_batch(self) -> float:
        stopwatch = _Stopwatch()
        model = KANClassifier(hidden=list(self.problem.widths[1:-1]), recipe="fastkan", num_grids=GRIDS)
        with contextlib.ExitStack() as stack:
            # The progress bar is drawn as ever, but out of the way of the table.
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            logging.disable(logging.INFO)
            stack.callback(logging.disable, logging.NOTSET)
            trainer = L.Trainer(
                accelerator="cpu",
                devices=1,
                strategy=self.strategy,
                max_steps=self.steps,
                limit_val_batches=0,
                enable_checkpointing=False,
                enable_model_summary=False,
                logger=CSVLogger(stack.enter_context(tempfile.TemporaryDirectory())),
                callbacks=[stopwatch, TQDMProgressBar()],
            )
            trainer.fit(model, self.table)
        return stopwatch.seconds / stopwatch.rows * self.problem.batch_size
