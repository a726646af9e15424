"""The checkpoint files of one run in one folder. There is no Trainer here: `BestCheckpoint` says when to write."""

import logging
import math
import threading
from typing import Any

import numpy as np

from lightning_kan._core.checkpoint import (
    BEST,
    KEY,
    LAST,
    ScoredFile,
    checkpoints_in,
    read_any_checkpoint,
    read_score,
    run_of,
    write_checkpoint,
)
from lightning_kan._core.criteria import Criterion
from lightning_kan._core.files import (
    AnyPath,
    PathName,
    as_path,
    copy_file,
    make_folder,
    reaching,
    remove_file,
    remove_partial_files,
    set_aside,
)
from lightning_kan._core.history import PREFIX, Record

log = logging.getLogger(__name__)

_writing_last = threading.Lock()  # Not an attribute, since a keeper is pickled with its Trainer.


class CheckpointKeeper:
    """Writes `best.ckpt`, the runners-up and `last.ckpt`. Each file carries the id of its `run`.

    Attributes:
        kept: The scored files, the best first.
    """

    def __init__(self, folder: AnyPath, run: str, *, top_k: int, min_score: float | None, save_last: bool) -> None:
        self.folder, self.run = folder, run
        self.kept: list[ScoredFile] = []
        self._top_k, self._min_score, self._save_last = top_k, min_score, save_last
        self._last_is_of = (-1, 0)

    def paths(self, *, best: bool = False, last: bool = False) -> list[AnyPath]:
        return [self.folder / name for name in [LAST] * (last and self._save_last) + [BEST] * best]

    def keep_unscored(self, checkpoint: dict[str, Any], criterion: Criterion, *, final: bool = False) -> None:
        """Write `last.ckpt` alone, in a fit that is scored. A score of the same step replaces it unless it is final."""
        self._write_last(_with_score(checkpoint, criterion, math.nan, 0.0), precedence=2 if final else 0)

    def keep(self, checkpoint: dict[str, Any], criterion: Criterion, score: float, loss: float = 0.0) -> None:
        """Write a scored checkpoint wherever it has earned a place. Of equal scores, a lower `loss` wins."""
        checkpoint = _with_score(checkpoint, criterion, score, loss)
        place, top_k = sum(file.rank[:2] <= (-criterion.merit(score), loss) for file in self.kept), self._top_k
        if place < top_k and self._may_be_kept(score):
            file = ScoredFile(self.folder / BEST, score, checkpoint["global_step"], self.run, criterion, loss)
            kept = list(self.kept)
            if place > 0:
                file = self._as_runner_up(file)
            elif kept and kept[0].path == file.path:
                # The old best is copied, not moved, so that there is a whole best.ckpt at every moment.
                kept[:1] = [self._copy_as_runner_up(kept[0])] if top_k > 1 else []
            write_checkpoint(checkpoint, file.path)
            kept.insert(place, file)
            self.kept = kept[:top_k]
            for beaten in kept[top_k:]:
                remove_file(beaten.path)
        self._write_last(checkpoint, precedence=1)

    def correct_best(self, checkpoint: dict[str, Any], score: float) -> None:
        """If this is the best file's checkpoint, write it again with its score on all rows."""
        if self.kept and (best := self.kept[0]).step == checkpoint["global_step"] and best.sample_score is None:
            checkpoint = _with_score(checkpoint, best.criterion, score, best.loss)
            checkpoint[KEY]["sample_score"] = best.score
            write_checkpoint(checkpoint, best.path)
            self.kept[0] = best._replace(score=score, sample_score=best.score)

    def open_by_scores(self, resumed: PathName | None, step: int) -> None:
        """Take the folder over for a fit at `step`, and carry on from the scores that this run's files hold."""
        found = {path: read_score(path) for path in self._own_files()}
        self._set_aside([path for path, file in found.items() if file is None])
        scored = (file for file in found.values() if file is not None and file.path.name != LAST)
        self.kept = sorted(scored, key=lambda file: file.rank)
        others = [] if self.kept else filter(None, map(read_score, self._elsewhere(resumed)))
        if earlier := [file for file in others if self._may_be_kept(file.score) and file.step <= step]:
            best = min(earlier, key=lambda file: file.rank)
            copy_file(best.path, self.folder / BEST)
            self.kept = [best._replace(path=self.folder / BEST)]

    def open_by_record(self, resumed: PathName | None, record: Record) -> None:
        """Take the folder over for a solver, whose own record says which step was the best."""

        def holds_best_step(path: AnyPath) -> bool:
            return path.exists() and np.array_equal(_scores_in(path), record.scores[: record.best_step], equal_nan=True)

        # After a resume from an earlier step, this fit may never get as far again.
        self._set_aside([path for path in self._own_files() if len(_scores_in(path)) > record.steps])
        if record.best_step is None or holds_best_step(best := self.folder / BEST):
            return
        self._set_aside([best] * best.exists())
        if (found := next(filter(holds_best_step, self._elsewhere(resumed)), None)) is not None:
            copy_file(found, best)
        else:
            log.warning("Step %d was the best, but has no file, so %s will hold a later one.", record.best_step, BEST)

    def _write_last(self, checkpoint: dict[str, Any], precedence: int) -> None:
        """Scores come late and from another thread, so an earlier step must not replace a later one."""
        with _writing_last:
            if (moment := (checkpoint["global_step"], precedence)) >= self._last_is_of:
                for path in self.paths(last=True):
                    write_checkpoint(checkpoint, path)
                self._last_is_of = moment

    def _own_files(self) -> list[AnyPath]:
        """Set other runs' checkpoints aside, and return this run's."""
        make_folder(self.folder)
        remove_partial_files(self.folder, "*.ckpt")
        is_own = {path: run_of(path) == self.run for path in checkpoints_in(self.folder)}
        self._set_aside([path for path, own in is_own.items() if not own])
        return [path for path, own in is_own.items() if own]

    def _elsewhere(self, resumed: PathName | None) -> list[AnyPath]:
        """Return this run's files that may hold its best step, for a resume whose folder does not."""
        if resumed is None:
            return []
        start = as_path(resumed)
        with reaching(self.folder, "list"):
            places: list[AnyPath] = [start.with_name(BEST), start, *self.folder.glob(f"earlier-*/{BEST}")]
        return [path for path in places if run_of(path) == self.run]

    def _set_aside(self, paths: list[AnyPath]) -> None:
        if moved_to := set_aside(self.folder, paths):
            log.info("Moved an earlier run's checkpoints to %s.", moved_to)

    def _may_be_kept(self, score: float) -> bool:
        return score >= (self._min_score or 0)  # Which NaN never is.

    def _as_runner_up(self, file: ScoredFile) -> ScoredFile:
        stem = f"{file.criterion.name}={file.criterion.shown(file.score)}-step={file.step}"
        path, copies = self.folder / f"{stem}.ckpt", 1
        with reaching(self.folder, "list"):
            while path.exists():
                copies += 1
                path = self.folder / f"{stem}-{copies}.ckpt"
        return file._replace(path=path)

    def _copy_as_runner_up(self, best: ScoredFile) -> ScoredFile:
        runner_up = self._as_runner_up(best)
        copy_file(best.path, runner_up.path)
        return runner_up


def _with_score(checkpoint: dict[str, Any], criterion: Criterion, score: float, loss: float) -> dict[str, Any]:
    return checkpoint | {KEY: checkpoint[KEY] | {f"val_{criterion.name}": score, "val_loss": loss}}


def _scores_in(path: AnyPath) -> Any:
    """Return the validation score, or NaN, of each of a solver's steps up to the file's."""
    return read_any_checkpoint(path, checksums=False)["state_dict"][f"{PREFIX}scores"]
