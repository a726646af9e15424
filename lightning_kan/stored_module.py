"""The root of our LightningModules."""

import os
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule

from lightning_kan.checkpoints import read_any_checkpoint


class StoredModule(LightningModule):
    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """As Lightning's own, but a local file that is damaged, or of a newer format, raises `CheckpointError`."""
        # Lightning would load a changed tensor without a word, and build the module before any hook sees the format.
        if isinstance(checkpoint_path, str | os.PathLike) and "://" not in str(checkpoint_path):
            read_any_checkpoint(checkpoint_path := Path(checkpoint_path).expanduser())
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)
