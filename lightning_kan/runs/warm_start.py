"""Starting a new run from the best weights of an earlier one."""

import logging
from typing import Any

from lightning.pytorch import LightningModule

from lightning_kan._core.checkpoint import find_best_checkpoint, read_checkpoint
from lightning_kan._core.files import PathName

log = logging.getLogger(__name__)


def load_weights(model: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Give a module a checkpoint's weights and preprocessing, with none of its training state."""
    model.configure_model()
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])


def start_from_best(model: LightningModule, folder: PathName) -> None:
    """Load the best checkpoint in `folder` into `model`."""
    load_weights(model, read_checkpoint(path := find_best_checkpoint(folder)))
    log.info("Starting from the weights of %s.", path)
