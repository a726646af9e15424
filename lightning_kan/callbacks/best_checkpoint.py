"""Keeping the checkpoints with the best validation score."""

import logging
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan import _private, tracking
from lightning_kan.callbacks.snapshot import capture_checkpoint
from lightning_kan.checkpoints import KEY, ScoredFile, read_score, stamp, write_checkpoint
from lightning_kan.criteria import BY_AUPR, CRITERIA
from lightning_kan.files import replacing, set_aside
from lightning_kan.job import ranks_keep_in_step

log = logging.getLogger(__name__)

BEST, LAST = "best.ckpt", "last.ckpt"
PATTERNS = (BEST, LAST, *(f"{criterion.name}=*.ckpt" for criterion in CRITERIA))


class BestCheckpoint(Checkpoint):
    """Save the snapshots that `BackgroundAUPR` or `BackgroundRMSE` scores best, from its thread.

    Each file holds exactly the weights that were scored, with the optimiser's state, and resumes with `ckpt_path`.
    The best is always `best.ckpt`, and the runners-up are named by score and step. NaN never wins. Of equal scores the
    first does, unless the module has a `_loss_for_ties` to settle it.

    A failed write leaves the earlier files whole. Another run's files in the folder are moved into
    `earlier-N`, never overwritten; a resumed run carries on with its own.

    Args:
        folder: Where to write. By default, the Trainer's `default_root_dir`.
        top_k: How many to keep, `best.ckpt` included.
        min_score: A snapshot with a lower AUPR is not kept.
        save_last: Also keep the latest snapshot, whatever its score, as `last.ckpt`. Ctrl-C and SIGTERM write it too.
        upload: Give the final `best.ckpt` to the Trainer's `WandbLogger`, if it has one, as an artifact.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        top_k: int = 1,
        min_score: float | None = None,
        save_last: bool = True,
        upload: bool = True,
    ) -> None:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1; got {top_k}")
        if min_score is not None and not 0 <= min_score <= 1:
            raise ValueError(f"min_score is an AUPR, from 0 to 1; got {min_score}")
        if "://" in str(folder):
            raise ValueError(f"folder must be a local path, where a write can be atomic; got '{folder}'")
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.top_k = top_k
        self.min_score = min_score
        self.save_last = save_last
        self.upload = upload
        self._criterion = BY_AUPR
        self._run: str | None = None
        self._kept: list[ScoredFile] = []
        self._training = False

    @property
    def best_model_path(self) -> str:
        """On rank 0, the path of `best.ckpt`, or "" while there is none. `ckpt_path="best"` reads this."""
        return str(self._kept[0].path) if self._kept else ""

    @property
    def best_model_score(self) -> float | None:
        return self._kept[0].score if self._kept else None

    def state_dict(self) -> dict[str, Any]:
        # The scores are read back from the files, since a snapshot is taken before its own score is known.
        return {"run": self._run}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._run = state_dict["run"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from lightning_kan.callbacks.background import background_score  # It imports this module.

        if (background := background_score(trainer)) is not None:
            self._criterion = background._criterion
        elif stage == "fit":
            raise ValueError("BestCheckpoint saves what is scored: add BackgroundAUPR() or BackgroundRMSE() beside it")
        if self.min_score is not None and self._criterion != BY_AUPR:
            raise ValueError(f"min_score is an AUPR, but this fit is scored by {self._criterion.title}: leave it out")
        if self.folder is None:
            self.folder = Path(trainer.default_root_dir).absolute()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None or (trainer.ckpt_path is None and trainer.global_step == 0):
            self._run = uuid.uuid4().hex
        if not trainer.is_global_zero or _private.is_fast_dev_run(trainer):
            return
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        found = {path: read_score(path) for pattern in PATTERNS for path in folder.glob(pattern)}
        ours = {path: file for path, file in found.items() if file is not None and file.run == self._run}
        if moved_to := set_aside(folder, [path for path in found if path not in ours]):
            log.info("Moved an earlier run's checkpoints to %s.", moved_to)
        self._kept = sorted((file for file in ours.values() if file.path.name != LAST), key=lambda file: file.rank)
        self._training = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stamp(checkpoint, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        interrupted = isinstance(exception, KeyboardInterrupt | SIGTERMException)
        training, self._training = self._training, False
        # Under `ddp`, and for a solver, a checkpoint takes all ranks, and they may not all have been interrupted.
        in_step = ranks_keep_in_step(trainer) or hasattr(pl_module, "_keeps_ranks_in_step")
        if interrupted and training and self.save_last and not in_step:
            checkpoint = capture_checkpoint(trainer)
            assert checkpoint is not None
            self._keep(checkpoint, math.nan)
            log.warning("Interrupted: saved %s, from which ckpt_path resumes.", self._folder / LAST)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False
        if not self._kept and not _private.is_fast_dev_run(trainer):
            why = "every score was NaN" if self.min_score is None else f"no score reached min_score={self.min_score}"
            rank_zero_warn(f"There is no {BEST}: {why}.")
        if self._kept and self.upload and trainer.is_global_zero:
            best = self._kept[0]
            tracking.upload_model(trainer, best.path, {self._criterion.monitor: best.score, "step": best.step})

    def _keep(self, checkpoint: dict[str, Any], score: float, loss: float = 0.0) -> None:
        """Write a scored checkpoint wherever it has earned a place. Of equal scores, a lower `loss` wins."""
        assert self._run is not None
        criterion = self._criterion
        scores = {f"val_{criterion.name}": score, "val_loss": loss, "run": self._run}
        checkpoint = checkpoint | {KEY: checkpoint[KEY] | scores}
        place = sum(file.rank[:2] <= (-criterion.merit(score), loss) for file in self._kept)
        if place < self.top_k and not math.isnan(score) and score >= (self.min_score or 0):
            file = ScoredFile(self._folder / BEST, score, checkpoint["global_step"], self._run, criterion, loss)
            kept = list(self._kept)
            if place > 0:
                file = self._as_runner_up(file)
            elif kept and kept[0].path == file.path:
                # The old best is copied, not moved, so that there is a whole best.ckpt at every moment.
                kept[:1] = [self._copy_as_runner_up(kept[0])] if self.top_k > 1 else []
            write_checkpoint(checkpoint, file.path)
            kept.insert(place, file)
            self._kept = kept[: self.top_k]
            for beaten in kept[self.top_k :]:
                beaten.path.unlink(missing_ok=True)
        if self.save_last:
            write_checkpoint(checkpoint, self._folder / LAST)

    @property
    def _folder(self) -> Path:
        assert self.folder is not None
        return self.folder

    def _as_runner_up(self, file: ScoredFile) -> ScoredFile:
        stem = f"{file.criterion.name}={file.criterion.shown(file.score)}-step={file.step}"
        path, copies = self._folder / f"{stem}.ckpt", 1
        while path.exists():
            copies += 1
            path = self._folder / f"{stem}-{copies}.ckpt"
        return file._replace(path=path)

    def _copy_as_runner_up(self, best: ScoredFile) -> ScoredFile:
        runner_up = self._as_runner_up(best)
        with best.path.open("rb") as source, replacing(runner_up.path) as target:
            shutil.copyfileobj(source, target)
        return runner_up
