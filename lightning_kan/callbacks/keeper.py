"""What the two ways of keeping checkpoints share."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer

from lightning_kan._core.checkpoint import BEST, LAST, checkpoints_in, run_of
from lightning_kan._core.files import set_aside

if TYPE_CHECKING:
    from lightning_kan.callbacks.best_checkpoint import BestCheckpoint

log = logging.getLogger(__name__)


class Keeper(Callback):
    """Writes the files of one `BestCheckpoint`, which passes its hooks on."""

    def __init__(self, options: "BestCheckpoint") -> None:
        self.options = options
        self.best_model_path = ""
        self.best_model_score: float | None = None

    @property
    def folder(self) -> Path:
        assert self.options.folder is not None
        return self.options.folder

    @property
    def run(self) -> str:
        assert self.options._run is not None
        return self.options._run

    def take_folder(self) -> list[Path]:
        """Set other runs' checkpoints aside, and return this run's. Each file carries the id of its run."""
        is_own = {path: run_of(path) == self.run for path in checkpoints_in(self.folder)}
        self.set_aside([path for path, own in is_own.items() if not own])
        return [path for path, own in is_own.items() if own]

    def elsewhere(self, trainer: Trainer) -> list[Path]:
        """Return this run's files that may hold its best step, for a resume whose folder does not."""
        if trainer.ckpt_path is None:
            return []
        source = Path(trainer.ckpt_path)
        places = source.with_name(BEST), source, *self.folder.glob(f"earlier-*/{BEST}")
        return [path for path in places if run_of(path) == self.run]

    def set_aside(self, paths: list[Path]) -> None:
        if moved_to := set_aside(self.folder, paths):
            log.info("Moved an earlier run's checkpoints to %s.", moved_to)

    def say_interrupted(self) -> None:
        log.warning("Interrupted: saved %s, from which ckpt_path resumes.", self.folder / LAST)
