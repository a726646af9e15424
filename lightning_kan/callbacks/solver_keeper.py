"""The files of `BestCheckpoint` for a solver that no background callback scores."""

import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan._core.checkpoint import BEST, LAST, read_any_checkpoint, write_checkpoint
from lightning_kan._core.files import copy_file
from lightning_kan._lightning import internals, tracking
from lightning_kan.callbacks.keeper import Keeper
from lightning_kan.callbacks.snapshot import capture_checkpoint

log = logging.getLogger(__name__)


class SolverKeeper(Keeper):
    """The best is the step with the best validation score, if the solver has one, and otherwise the last.

    Every rank takes part in each write. So Ctrl-C and SIGTERM let the present step end; a second Ctrl-C does not.
    """

    _due_at = 0.0
    _interrupted = False
    _handler: Any = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero or internals.is_fast_dev_run(trainer):
            return
        record, best = pl_module._record, self.folder / BEST
        # After a resume from an earlier step, this fit may never get as far again.
        self.set_aside([path for path in self.take_folder() if len(_scores_in(path)) > record.steps])
        if record.best_step is None or self._holds_best_step(best, record):
            return
        self.set_aside([best] * best.exists())
        found = next((path for path in self.elsewhere(trainer) if self._holds_best_step(path, record)), None)
        if found is not None:
            copy_file(found, best)
        else:
            log.warning("Step %d was the best, but has no file, so %s will hold a later one.", record.best_step, BEST)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due_at, self._interrupted = time.monotonic() + self.options.every_n_seconds, False
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note_interrupt)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        own = time.monotonic() > self._due_at, self._interrupted, trainer.received_sigterm
        due, interrupted, terminated = map(any, zip(*pl_module.communicator.gather_objects(own), strict=True))
        if pl_module._record.best_step == pl_module._record.steps:
            self._write(trainer, BEST)
        if self.options.save_last and (due or interrupted or terminated):
            began = time.monotonic()
            self._write(trainer, LAST)
            self._due_at = time.monotonic() + max(self.options.every_n_seconds, 10 * (time.monotonic() - began))
        if interrupted or terminated:
            if self.options.save_last and trainer.is_global_zero:
                self.say_interrupted()
            trainer.strategy.barrier()
            raise SIGTERMException if terminated else KeyboardInterrupt

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._restore_handler()
        has_best = pl_module._record.best_step is not None and (self.folder / BEST).exists()
        self._write(trainer, *[LAST] * self.options.save_last, *[BEST] * (not has_best))
        if trainer.is_global_zero and not internals.is_fast_dev_run(trainer):
            self.best_model_path = str(self.folder / BEST)
            if self.options.upload:
                tracking.upload_model(trainer, self.folder / BEST, {"objective": pl_module.objective})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_handler()

    def _holds_best_step(self, path: Path, record: Any) -> bool:
        return path.exists() and np.array_equal(_scores_in(path), record.scores[: record.best_step], equal_nan=True)

    def _write(self, trainer: Trainer, *names: str) -> None:
        if not internals.is_fast_dev_run(trainer) and (checkpoint := capture_checkpoint(trainer)) is not None:
            for name in names:
                write_checkpoint(checkpoint, self.folder / name)

    def _note_interrupt(self, *_: object) -> None:
        self._interrupted = True
        self._restore_handler()

    def _restore_handler(self) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        self._handler = None


def _scores_in(path: Path) -> Any:
    """Return the validation score, or NaN, of each step up to the file's."""
    return read_any_checkpoint(path, checksums=False)["state_dict"]["record.scores"]
