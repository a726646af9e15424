"""Keeping a solver's latest and best state."""

import logging
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan import _private, tracking
from lightning_kan.callbacks.best_checkpoint import BEST, LAST
from lightning_kan.callbacks.snapshot import capture_checkpoint
from lightning_kan.checkpoints import read_checkpoint, write_checkpoint
from lightning_kan.files import replacing

log = logging.getLogger(__name__)


class SolverCheckpoint(Checkpoint):
    """Write a solver's `last.ckpt` now and then and at the end, and `best.ckpt`, both atomically.

    The best is the step with the best validation score, if the solver has one, and otherwise the last. Ctrl-C and
    SIGTERM let the present step end, and write `last.ckpt`. A second Ctrl-C does not wait.

    Args:
        folder: Where to write. By default, the Trainer's `default_root_dir`.
        every_n_seconds: The time between writes. It is longer where they would take over a tenth of the fit.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, every_n_seconds: float = 60.0) -> None:
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.every_n_seconds = every_n_seconds
        self.best_model_path = ""
        self._due_at = 0.0
        self._interrupted = False
        self._handler: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not hasattr(pl_module, "_keeps_ranks_in_step"):
            raise ValueError(f"SolverCheckpoint is for solvers: for a {type(pl_module).__name__}, use BestCheckpoint")
        self.folder = self.folder or Path(trainer.default_root_dir).absolute()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A run that resumes in another folder brings its best step along."""
        record = pl_module._record
        if trainer.ckpt_path is None or record.best_step is None or not trainer.is_global_zero:
            return
        if (earlier := Path(trainer.ckpt_path).with_name(BEST)).is_file() and not self._path(BEST).exists():
            scores = read_checkpoint(earlier)["state_dict"].get("record.scores")
            if scores is not None and scores.tolist() == record.scores[: record.best_step]:
                self._copy_as_best(earlier)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due_at, self._interrupted = time.monotonic() + self.every_n_seconds, False
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note_interrupt)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        own = time.monotonic() > self._due_at, self._interrupted, trainer.received_sigterm
        due, interrupted, terminated = map(any, zip(*pl_module.communicator.gather_objects(own), strict=True))
        if pl_module._record.best_step == pl_module._record.steps:
            self._write(trainer, BEST)
        if due or interrupted or terminated:
            began = time.monotonic()
            self._write(trainer, LAST)
            self._due_at = time.monotonic() + max(self.every_n_seconds, 10 * (time.monotonic() - began))
        if interrupted or terminated:
            if trainer.is_global_zero:
                log.warning("Interrupted: saved %s, from which ckpt_path resumes.", self._path(LAST))
            trainer.strategy.barrier()
            raise SIGTERMException if terminated else KeyboardInterrupt

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._restore_handler()
        self._write(trainer, LAST)
        if trainer.is_global_zero and not _private.is_fast_dev_run(trainer):
            if pl_module._record.best_step is None or not self._path(BEST).exists():
                self._copy_as_best(self._path(LAST))
            self.best_model_path = str(self._path(BEST))
            tracking.upload_model(trainer, self._path(BEST), {"objective": pl_module.objective})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_handler()

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / name

    def _copy_as_best(self, path: Path) -> None:
        with path.open("rb") as source, replacing(self._path(BEST)) as target:
            shutil.copyfileobj(source, target)

    def _write(self, trainer: Trainer, name: str) -> None:
        if not _private.is_fast_dev_run(trainer) and (checkpoint := capture_checkpoint(trainer)) is not None:
            write_checkpoint(checkpoint, self._path(name))

    def _note_interrupt(self, *_: object) -> None:
        self._interrupted = True
        self._restore_handler()

    def _restore_handler(self) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        self._handler = None
