"""Keeping a fit's best and latest checkpoints."""

import os
import uuid
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_kan._core.checkpoint import stamp
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan._core.protocols import is_solver
from lightning_kan._lightning.trainer import callback_of
from lightning_kan.callbacks.background import BackgroundScore
from lightning_kan.callbacks.keeper import Keeper
from lightning_kan.callbacks.score_keeper import ScoreKeeper
from lightning_kan.callbacks.snapshot import Stamper
from lightning_kan.callbacks.solver_keeper import SolverKeeper


class BestCheckpoint(Stamper, Checkpoint):
    """Write `best.ckpt` and `last.ckpt`, atomically. Both resume with `ckpt_path`.

    Beside `BackgroundAUPR` or `BackgroundRMSE` it saves the snapshots that score best, from their thread. Each file
    holds exactly the weights that were scored, and the runners-up are named by score and step. NaN never wins. Of equal
    scores the first does, or for our classifiers the one of lower loss.

    A solver needs neither. Its best is then the step with its own best validation score, or else the last.

    A failed write leaves the earlier files whole. Another run's files in the folder are moved into `earlier-N`, never
    overwritten; a resumed run carries on with its own.

    Args:
        folder: Where to write. By default, the Trainer's `default_root_dir`.
        top_k: How many scored snapshots to keep, `best.ckpt` included.
        min_score: A snapshot with a lower AUPR is not kept.
        save_last: Also keep the latest state, whatever its score, as `last.ckpt`. Ctrl-C and SIGTERM write it too.
        upload: Give the final `best.ckpt` to the Trainer's `WandbLogger`, if it has one, as an artifact.
        every_n_seconds: For a solver with no background callback, the time between writes of `last.ckpt`. It is longer
            where they would take over a tenth of the fit.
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
        if "://" in str(folder):
            raise ValueError(f"folder must be a local path, where a write can be atomic; got '{folder}'")
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.top_k = top_k
        self.min_score = min_score
        self.save_last = save_last
        self.upload = upload
        self.every_n_seconds = every_n_seconds
        self._keeper: Keeper = ScoreKeeper(self, BY_AUPR)
        self._run: str | None = None

    @property
    def best_model_path(self) -> str:
        """On rank 0, the path of `best.ckpt`, or "" while there is none. `ckpt_path="best"` reads this."""
        return self._keeper.best_model_path

    @property
    def best_model_score(self) -> float | None:
        """Its AUPR or RMSE, if a background callback has scored it."""
        return self._keeper.best_model_score

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = self.folder or Path(trainer.default_root_dir).absolute()
        if stage != "fit":
            return
        if self._run is None or trainer.global_step == 0:  # A resume then loads its checkpoint's.
            self._run = uuid.uuid4().hex
        if (background := callback_of(trainer, BackgroundScore)) is not None:
            self._keeper = ScoreKeeper(self, background._criterion)
            if self.min_score is not None and background._criterion != BY_AUPR:
                title = background._criterion.title
                raise ValueError(f"min_score is an AUPR, but this fit is scored by {title}: leave it out")
        elif not is_solver(pl_module):
            raise ValueError("BestCheckpoint saves what is scored: add BackgroundAUPR() or BackgroundRMSE() beside it")
        elif self.top_k > 1 or self.min_score is not None:
            raise ValueError("top_k and min_score choose among the scores of a background callback, but there is none")
        else:
            self._keeper = SolverKeeper(self)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, pl_module, run=self._run)

    def state_dict(self) -> dict[str, Any]:
        # The scores are read back from the files, since a snapshot is taken before its own score is known.
        return {"run": self._run}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._run = state_dict["run"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.on_train_start(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._keeper.on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.on_train_end(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.on_fit_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._keeper.on_exception(trainer, pl_module, exception)
