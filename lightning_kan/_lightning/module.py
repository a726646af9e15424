"""The root of our LightningModules."""

import os
import pickle
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_kan._core.checkpoint import CheckpointError, read_any_checkpoint
from lightning_kan._lightning import internals
from lightning_kan._lightning.trainer import callbacks_of


class StoredModule(LightningModule, ABC):
    """It checks a checkpoint before it loads one, and its `teardown` is called however a fit ends."""

    @abstractmethod
    def _check_is_fitted(self) -> None:
        """Raise RuntimeError if there is no result to use yet."""

    @internals.classmethod_only
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """As Lightning's own, but a local file that is damaged, or of a newer format, raises `CheckpointError`."""
        # Lightning would load a changed tensor without a word, and build the module before any hook sees the format.
        if isinstance(checkpoint_path, str | os.PathLike) and "://" not in str(checkpoint_path):
            try:
                read_any_checkpoint(checkpoint_path := Path(checkpoint_path).expanduser())
            except CheckpointError as error:
                if not isinstance(error.__cause__, pickle.UnpicklingError):  # That is for `weights_only` to decide.
                    raise
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)

    def configure_callbacks(self) -> list[Callback]:
        return [] if callbacks_of(self.trainer, _TearDown) else [_TearDown()]


class _TearDown(Callback):
    """A module has no hook of its own for a fit that ends by an exception."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, StoredModule):
            pl_module.teardown(trainer.state.fn or "fit")
