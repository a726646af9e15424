"""Keeping a fit's best and latest checkpoints."""

import logging
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan._core.checkpoint import BEST, LAST, stamp
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan._core.files import UPath, as_path, reaching
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import AsyncWorker, ShardedSolver, implements
from lightning_kan._lightning import slurm, tracking
from lightning_kan._lightning.signals import Signals
from lightning_kan._lightning.trainer import (
    async_worker,
    callback_of,
    fits_a_solver,
    is_at_last_batch,
    is_fast_dev_run,
    ranks_keep_in_step,
    root_folder,
    trains_in_child_processes,
)
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.keeper import CheckpointKeeper
from lightning_kan.callbacks.snapshot import Stamper, capture_checkpoint, take_snapshot
from lightning_kan.callbacks.timing import Reasons, TimedWriter, Vote

log = logging.getLogger(__name__)


class _Fit:
    """What `BestCheckpoint` holds from `on_fit_start` until the fit is over, which closes `stack`."""

    def __init__(self, trainer: Trainer, seconds: float) -> None:
        self.stack = ExitStack()
        self.vote = Vote(trainer) if ranks_keep_in_step(trainer) or fits_a_solver(trainer) else None
        """None where rank 0 can take a checkpoint alone, even after an exception."""
        self.signals = Signals(trainer, self.stack, defer_ctrl_c=self.vote is not None)
        self.writer = TimedWriter(seconds, self.stack)
        self.worker: AsyncWorker | None = async_worker(trainer)
        self.workers_lost = 0
        self.is_training = False

    def reasons(self, *, due: bool = False) -> Reasons:
        return Reasons(due, self.signals.interrupted, self.signals.terminated, self.signals.requeue)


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
        save_last: Also keep the latest state, whatever its score, as `last.ckpt`. Ctrl-C, SIGTERM and SLURM's
            requeue signal write it too.
        upload: Give the final `best.ckpt` to the Trainer's W&B and MLflow loggers, as an artifact.
        every_n_seconds: The time between writes of `last.ckpt`, which a thread stores while training goes on. It is
            longer where a write takes longer, or where copying the state would take over a tenth of the fit.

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
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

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
        stamp(checkpoint, pl_module, run=self._run, **slurm.job_stamp())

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
        self._fit = _Fit(trainer, self.every_n_seconds)
        self._open(trainer)
        slurm.warn_of_another_jobs_file(trainer)
        if (solver := self._unscored_solver(trainer)) is not None and trainer.is_global_zero:
            self._files.open_by_record(trainer.ckpt_path, solver.step_record)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._unscored_solver(trainer) is None and trainer.is_global_zero:
            self._files.open_by_scores(trainer.ckpt_path, trainer.global_step)
            self._fit.is_training = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (fit := self._fit) is None:
            return
        if fit.vote is not None:
            if fit.vote.is_due():
                self._act_in_step(trainer, fit, fit.vote)
            return
        if fit.worker is not None:
            if not trainer.is_global_zero:
                if fit.signals.requeue:
                    fit.signals.requeue = False
                    fit.worker.ask_for_requeue()
                return
            fit.signals.requeue |= fit.worker.is_asked_to_requeue()
            if (lost := fit.worker.workers_lost()) > fit.workers_lost:  # Whatever ended it may end this rank next.
                fit.workers_lost = lost
                fit.writer.hurry()
        if fit.signals.terminated or fit.signals.requeue:
            self._end_alone(trainer, fit)
        elif self.save_last and fit.writer.is_due() and not is_at_last_batch(trainer):
            fit.writer.start(lambda: self._begin_last(trainer))

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if (fit := self._fit) is not None and fit.vote is fit.worker is None and fit.reasons().end_the_fit:
            self._end_alone(trainer, fit)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) is None:
            return
        scored, fit.is_training = fit.is_training, False
        fit.writer.wait()
        if scored and not self._files.kept:
            why = "every score was NaN" if self.min_score is None else f"no score reached min_score={self.min_score}"
            rank_zero_warn(f"There is no {BEST}: {why}.")
        elif scored and self.upload:
            best = self._files.kept[0]
            tracking.upload_model(trainer, best.path, {best.criterion.monitor: best.score, "step": best.step})

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) is None:
            return
        if (solver := self._unscored_solver(trainer)) is not None:
            self._write_result(trainer, solver)
        # A signal that came during the last batch, or since, has waited for the result.
        if fit.vote is not None:
            if (reasons := fit.vote.hold(fit.reasons())).end_the_fit:
                self._end_in_step(trainer, reasons)
        elif trainer.is_global_zero and fit.reasons().end_the_fit:
            raise SIGTERMException
        if trainer.is_global_zero:
            slurm.remove_requeue_files(trainer, self._files.run)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        fit, self._fit = self._fit, None
        if fit is None:
            return
        with fit.stack:
            # Ranks in step take a checkpoint together, and they may not all have an exception.
            if fit.vote is not None or not trainer.is_global_zero:
                return
            was_signalled = isinstance(exception, KeyboardInterrupt | SIGTERMException)
            is_sound = was_signalled or (fit.worker is not None and fit.worker.has_wound_down())
            if is_sound and fit.is_training:
                self._write_at_once(trainer)
            if is_sound and fit.signals.requeue:
                slurm.requeue(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self._fit is not None:
            self._fit.stack.close()
            self._fit = None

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

    def _begin(self, trainer: Trainer, *, best: bool = False, last: bool = False) -> Callable[[], None]:
        """Start on the files of a solver that nobody scores. Its memory plan has no room for a copy of its state."""
        solver = self._unscored_solver(trainer)
        assert solver is not None
        return solver.begin_checkpoints(lambda: capture_checkpoint(trainer), self._files.paths(best=best, last=last))

    def _write_result(self, trainer: Trainer, solver: ShardedSolver) -> None:
        best = self._files.folder / BEST
        with reaching(best, "read"):
            has_best = trainer.is_global_zero and solver.step_record.best_step is not None and best.exists()
        self._begin(trainer, best=not solver.communicator.agree(has_best), last=True)()
        if trainer.is_global_zero:
            self._unscored_best = str(best)
            if self.upload:
                tracking.upload_model(trainer, best, {"objective": solver.objective})

    def _act_in_step(self, trainer: Trainer, fit: _Fit, vote: Vote) -> None:
        """Every rank takes part in a write. So a signal lets the present step end, though a second Ctrl-C does not."""
        solver = self._unscored_solver(trainer)
        own = fit.reasons(due=self.save_last and trainer.is_global_zero and fit.writer.is_due())
        reasons = vote.hold(Reasons() if is_at_last_batch(trainer) else own)
        if solver is not None and solver.step_record.best_step == solver.step_record.steps:
            self._begin(trainer, best=True)()
        if reasons.end_the_fit:
            fit.writer.wait()
            self._write_at_once(trainer)
            self._end_in_step(trainer, reasons)
        elif reasons.due:
            fit.writer.start(lambda: self._begin_last(trainer))

    def _end_in_step(self, trainer: Trainer, reasons: Reasons) -> NoReturn:
        if reasons.requeue:
            slurm.requeue(trainer)
        trainer.strategy.barrier()
        raise SIGTERMException if reasons.terminated or reasons.requeue else KeyboardInterrupt

    def _end_alone(self, trainer: Trainer, fit: _Fit) -> None:
        # A resume after the last batch would have no step to take, and so would never score the final weights.
        if fit.worker is not None or not is_at_last_batch(trainer):
            fit.signals.end_fit()

    def _begin_last(self, trainer: Trainer) -> Callable[[], None] | None:
        """Take the state out of training's way, and on rank 0 return the rest of the write."""
        keeper = self._files
        if (background := callback_of(trainer, BackgroundScore)) is None:
            return self._begin(trainer, last=True)
        with nullcontext() if (worker := async_worker(trainer)) is None else worker.server_weights():
            snapshot = take_snapshot(trainer, 0.0, with_checkpoint=True)
        if snapshot is None:
            return None

        def write() -> None:
            assert snapshot.checkpoint is not None
            if snapshot.ready is not None:
                snapshot.ready.synchronize()
            keeper.keep_unscored(snapshot.checkpoint, background.score_criterion)

        return write

    def _write_at_once(self, trainer: Trainer) -> None:
        if not self.save_last:
            return
        if (background := callback_of(trainer, BackgroundScore)) is None:
            self._begin(trainer, last=True)()
        elif (checkpoint := capture_checkpoint(trainer)) is not None:
            self._files.keep_unscored(checkpoint, background.score_criterion, final=True)
        if trainer.is_global_zero:
            log.warning("Interrupted: saved %s, from which ckpt_path resumes.", self._files.folder / LAST)
