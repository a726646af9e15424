"""What the two ways of keeping checkpoints share."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer

from lightning_kan.checkpoints import BEST, LAST, PATTERNS, run_of
from lightning_kan.files import set_aside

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

    def checkpoints(self) -> list[Path]:
        """Return the files in the folder that have the names which a keeper gives."""
        return [path for pattern in PATTERNS for path in self.folder.glob(pattern)]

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
