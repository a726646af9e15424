"""Keeping a fit's best and latest checkpoints."""

import logging
import math
import os
import signal
import threading
import time
import uuid
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan._core.checkpoint import BEST, LAST, stamp
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan._core.files import UPath, as_path, reaching
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import ShardedSolver, implements
from lightning_kan._lightning import tracking
from lightning_kan._lightning.trainer import (
    callback_of,
    fits_a_solver,
    is_fast_dev_run,
    ranks_keep_in_step,
    root_folder,
    trains_in_child_processes,
)
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.keeper import CheckpointKeeper
from lightning_kan.callbacks.snapshot import Stamper, capture_checkpoint

log = logging.getLogger(__name__)


class BestCheckpoint(Stamper, Checkpoint):
    """A callback that writes `best.ckpt` and `last.ckpt`, atomically. Both resume with `ckpt_path`.

    Beside `BackgroundAUPR` or `BackgroundRMSE` it saves the snapshots that score best, from their thread. Each file
    holds exactly the weights that were scored, and the runners-up are named by score and step. NaN never wins. Of equal
    scores the first does, or for our classifiers the one of lower loss.

    A solver needs neither. Its best is then the step with its own best validation score, or else the last.

    A failed write leaves the earlier files whole. Another run's files in the folder are moved into `earlier-N`, never
    overwritten; a resumed run carries on with its own.

    Args:
        folder: Where to write: a folder or an fsspec URL. By default, the Trainer's `default_root_dir`.
        top_k: How many scored snapshots to keep, `best.ckpt` included.
        min_score: A snapshot with a lower AUPR is not kept.
        save_last: Also keep the latest state, whatever its score, as `last.ckpt`. Ctrl-C and SIGTERM write it too.
        upload: Give the final `best.ckpt` to the Trainer's `WandbLogger`, if it has one, as an artifact.
        every_n_seconds: For a solver with no background callback, the time between writes of `last.ckpt`. It is longer
            where they would take over a tenth of the fit.

    Example:
        >>> from lightning_kan.callbacks import BackgroundAUPR
        >>> best = BestCheckpoint("run", top_k=3)
        >>> trainer = Trainer(accelerator="cpu", callbacks=[BackgroundAUPR(), best])
        >>> best.best_model_path, best.best_model_score  # Until `trainer.fit` has scored a snapshot.
        ('', None)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        top_k: int = 1,
        min_score: float | None = None,
        save_last: bool = True,
        upload: bool = True,
        every_n_seconds: float = 60.0,
    ) -> None:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1; got {top_k}")
        if min_score is not None and not 0 <= min_score <= 1:
            raise ValueError(f"min_score is an AUPR, from 0 to 1; got {min_score}")
        if not every_n_seconds >= 0:
            raise ValueError(f"every_n_seconds must be 0 or more; got {every_n_seconds}")
        self.folder = None if folder is None else as_path(folder).absolute()
        self.top_k: int = as_builtins(top_k)
        self.min_score: float | None = as_builtins(min_score)
        self.save_last = bool(save_last)
        self.upload = bool(upload)
        self.every_n_seconds = float(every_n_seconds)
        self._run: str | None = None
        self._keeper: CheckpointKeeper | None = None
        self._unscored_best = ""
        self._training = self._interrupted = False
        self._due_at = 0.0
        self._handler: Any = None

    @property
    def best_model_path(self) -> str:
        """On rank 0, the path or URL of `best.ckpt`, or "" while there is none. `ckpt_path="best"` reads this."""
        return str(self._keeper.kept[0].path) if self._keeper and self._keeper.kept else self._unscored_best

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._keeper, self._unscored_best = None, path  # `ddp_spawn` passes its rank 0's to the calling process.

    @property
    def best_model_score(self) -> float | None:
        """Its AUPR or RMSE, if a background callback has scored it."""
        return self._keeper.kept[0].score if self._keeper and self._keeper.kept else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = self.folder or root_folder(trainer).absolute()
        if stage != "fit":
            return
        if isinstance(self.folder, UPath) and self.folder.protocol == "memory" and trains_in_child_processes(trainer):
            raise ValueError(f"'{self.folder}' would vanish with the process that trains: choose another folder")
        self.best_model_path = ""
        if self._run is None or trainer.global_step == 0:  # A resume then loads its checkpoint's.
            self._run = uuid.uuid4().hex
        if (background := callback_of(trainer, BackgroundScore)) is not None:
            if self.min_score is not None and background.score_criterion != BY_AUPR:
                title = background.score_criterion.title
                raise ValueError(f"min_score is an AUPR, but this fit is scored by {title}: leave it out")
        elif not fits_a_solver(trainer):
            raise ValueError("BestCheckpoint saves what is scored: add BackgroundAUPR() or BackgroundRMSE() beside it")
        elif self.top_k > 1 or self.min_score is not None:
            raise ValueError("top_k and min_score choose among the scores of a background callback, but there is none")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, pl_module, run=self._run)

    def state_dict(self) -> dict[str, Any]:
        # The scores are read back from the files, since a snapshot is taken before its own score is known.
        return {"run": self._run}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._run = state_dict["run"]
        if self._keeper is not None:  # Lightning's DeepSpeed strategies restore only after `on_fit_start`.
            self._keeper.run = state_dict["run"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_fast_dev_run(trainer):
            return
        self._open(trainer)
        if (solver := self._unscored_solver(trainer)) is not None and trainer.is_global_zero:
            self._files.open_by_record(trainer.ckpt_path, solver.step_record)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unscored_solver(trainer) is not None:
            self._due_at, self._interrupted = time.monotonic() + self.every_n_seconds, False
            if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
                self._handler = signal.signal(signal.SIGINT, self._note_interrupt)
        elif self._keeper is not None and trainer.is_global_zero:
            self._keeper.open_by_scores(trainer.ckpt_path, trainer.global_step)
            self._training = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (solver := self._unscored_solver(trainer)) is None:
            return
        # Every rank takes part in a write. So Ctrl-C and SIGTERM let the present step end; a second Ctrl-C does not.
        own = time.monotonic() > self._due_at, self._interrupted, trainer.received_sigterm
        due, interrupted, terminated = map(any, zip(*solver.communicator.gather_objects(own), strict=True))
        if solver.step_record.best_step == solver.step_record.steps:
            self._write(trainer, best=True)
        if self.save_last and (due or interrupted or terminated):
            began = time.monotonic()
            self._write(trainer, last=True)
            self._due_at = time.monotonic() + max(self.every_n_seconds, 10 * (time.monotonic() - began))
        if interrupted or terminated:
            if self.save_last and trainer.is_global_zero:
                self._say_interrupted()
            trainer.strategy.barrier()
            raise SIGTERMException if terminated else KeyboardInterrupt

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scored, self._training = self._training, False
        if scored and not self._files.kept:
            why = "every score was NaN" if self.min_score is None else f"no score reached min_score={self.min_score}"
            rank_zero_warn(f"There is no {BEST}: {why}.")
        elif scored and self.upload:
            best = self._files.kept[0]
            tracking.upload_model(trainer, best.path, {best.criterion.monitor: best.score, "step": best.step})

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_handler()
        if (solver := self._unscored_solver(trainer)) is None:
            return
        best = self._files.folder / BEST
        with reaching(best, "read"):
            has_best = trainer.is_global_zero and solver.step_record.best_step is not None and best.exists()
        self._write(trainer, best=not has_best, last=True)
        if trainer.is_global_zero:
            self.best_model_path = str(best)
            if self.upload:
                tracking.upload_model(trainer, best, {"objective": solver.objective})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_handler()
        scored, self._training = self._training, False
        # Under `ddp`, and for a solver, a checkpoint takes all ranks, and they may not all have been interrupted.
        alone = scored and not (ranks_keep_in_step(trainer) or fits_a_solver(trainer))
        if alone and self.save_last and isinstance(exception, KeyboardInterrupt | SIGTERMException):
            checkpoint, background = capture_checkpoint(trainer), callback_of(trainer, BackgroundScore)
            assert checkpoint is not None
            assert background is not None
            self._files.keep(checkpoint, background.score_criterion, math.nan)
            self._say_interrupted()

    @property
    def _files(self) -> CheckpointKeeper:
        assert self._keeper is not None, "no fit is under way"
        return self._keeper

    def _open(self, trainer: Trainer) -> None:
        assert self.folder is not None
        assert self._run is not None
        options: dict[str, Any] = {"top_k": self.top_k, "min_score": self.min_score, "save_last": self.save_last}
        self._keeper = CheckpointKeeper(self.folder, self._run, **options)
        if (background := callback_of(trainer, BackgroundScore)) is not None:
            background._keepers.append(self._keeper)

    def _unscored_solver(self, trainer: Trainer) -> ShardedSolver | None:
        """Return the module if it is a solver whose files are written here, and not from a scoring thread."""
        if self._keeper is None or not implements(module := trainer.lightning_module, ShardedSolver):
            return None
        return None if callback_of(trainer, BackgroundScore) else module

    def _write(self, trainer: Trainer, *, best: bool = False, last: bool = False) -> None:
        if (checkpoint := capture_checkpoint(trainer)) is not None:
            self._files.write(checkpoint, best=best, last=last)

    def _say_interrupted(self) -> None:
        log.warning("Interrupted: saved %s, from which ckpt_path resumes.", self._files.folder / LAST)

    def _note_interrupt(self, *_: object) -> None:
        self._interrupted = True
        self._restore_handler()

    def _restore_handler(self) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        self._handler = None
