"""The files of `BestCheckpoint` for the snapshots that a background callback scores."""

import math
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan._core.checkpoint import BEST, KEY, LAST, ScoredFile, read_score, write_checkpoint
from lightning_kan._core.criteria import Criterion
from lightning_kan._core.files import copy_file
from lightning_kan._core.protocols import is_solver, ranks_keep_in_step
from lightning_kan._lightning import internals, tracking
from lightning_kan.callbacks.keeper import Keeper
from lightning_kan.callbacks.snapshot import capture_checkpoint

if TYPE_CHECKING:
    from lightning_kan.callbacks.best_checkpoint import BestCheckpoint


class ScoreKeeper(Keeper):
    """`keep` is called from the scoring thread."""

    def __init__(self, options: "BestCheckpoint", criterion: Criterion) -> None:
        super().__init__(options)
        self.criterion = criterion
        self._kept: list[ScoredFile] = []
        self._training = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or internals.is_fast_dev_run(trainer):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        found = {path: read_score(path) for path in self.take_folder()}
        self.set_aside([path for path, file in found.items() if file is None])
        scored = (file for file in found.values() if file is not None and file.path.name != LAST)
        self._hold(sorted(scored, key=lambda file: file.rank))
        if not self._kept:
            self._bring_best_along(trainer)
        self._training = True

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        interrupted = isinstance(exception, KeyboardInterrupt | SIGTERMException)
        training, self._training = self._training, False
        # Under `ddp`, and for a solver, a checkpoint takes all ranks, and they may not all have been interrupted.
        in_step = ranks_keep_in_step(trainer) or is_solver(pl_module)
        if interrupted and training and self.options.save_last and not in_step:
            checkpoint = capture_checkpoint(trainer)
            assert checkpoint is not None
            self.keep(checkpoint, math.nan)
            self.say_interrupted()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training, least = False, self.options.min_score
        if not self._kept and not internals.is_fast_dev_run(trainer):
            why = "every score was NaN" if least is None else f"no score reached min_score={least}"
            rank_zero_warn(f"There is no {BEST}: {why}.")
        if self._kept and self.options.upload and trainer.is_global_zero:
            best = self._kept[0]
            tracking.upload_model(trainer, best.path, {self.criterion.monitor: best.score, "step": best.step})

    def keep(self, checkpoint: dict[str, Any], score: float, loss: float = 0.0) -> None:
        """Write a scored checkpoint wherever it has earned a place. Of equal scores, a lower `loss` wins."""
        criterion, top_k = self.criterion, self.options.top_k
        scores = {f"val_{criterion.name}": score, "val_loss": loss}
        checkpoint = checkpoint | {KEY: checkpoint[KEY] | scores}
        place = sum(file.rank[:2] <= (-criterion.merit(score), loss) for file in self._kept)
        if place < top_k and self._may_be_kept(score):
            file = ScoredFile(self.folder / BEST, score, checkpoint["global_step"], self.run, criterion, loss)
            kept = list(self._kept)
            if place > 0:
                file = self._as_runner_up(file)
            elif kept and kept[0].path == file.path:
                # The old best is copied, not moved, so that there is a whole best.ckpt at every moment.
                kept[:1] = [self._copy_as_runner_up(kept[0])] if top_k > 1 else []
            write_checkpoint(checkpoint, file.path)
            kept.insert(place, file)
            self._hold(kept[:top_k])
            for beaten in kept[top_k:]:
                beaten.path.unlink(missing_ok=True)
        if self.options.save_last:
            write_checkpoint(checkpoint, self.folder / LAST)

    def _bring_best_along(self, trainer: Trainer) -> None:
        files = [file for file in map(read_score, self.elsewhere(trainer)) if file and self._may_be_kept(file.score)]
        if earlier := [file for file in files if file.step <= trainer.global_step]:
            best = min(earlier, key=lambda file: file.rank)
            copy_file(best.path, self.folder / BEST)
            self._hold([best._replace(path=self.folder / BEST)])

    def _may_be_kept(self, score: float) -> bool:
        return score >= (self.options.min_score or 0)  # Which NaN never is.

    def _hold(self, kept: list[ScoredFile]) -> None:
        self._kept = kept
        self.best_model_path, self.best_model_score = (str(kept[0].path), kept[0].score) if kept else ("", None)

    def _as_runner_up(self, file: ScoredFile) -> ScoredFile:
        stem = f"{file.criterion.name}={file.criterion.shown(file.score)}-step={file.step}"
        path, copies = self.folder / f"{stem}.ckpt", 1
        while path.exists():
            copies += 1
            path = self.folder / f"{stem}-{copies}.ckpt"
        return file._replace(path=path)

    def _copy_as_runner_up(self, best: ScoredFile) -> ScoredFile:
        runner_up = self._as_runner_up(best)
        copy_file(best.path, runner_up.path)
        return runner_up
