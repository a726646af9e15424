"""Starting a new run from the weights of an earlier one, or of a FastKAN that was trained elsewhere."""

import logging
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lightning_kan._core.checkpoint import KEY, CheckpointError, find_best_checkpoint, read_checkpoint
from lightning_kan._core.files import PathName, as_path, local_copy, reaching
from lightning_kan.kan import FastKAN
from lightning_kan.models.module import KANModule
from lightning_kan.models.published import fastkan_in

log = logging.getLogger(__name__)


def load_weights(model: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Give a module a checkpoint's weights and preprocessing, with none of its training state."""
    model.configure_model()
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])


def find_start(given: PathName) -> PathName | FastKAN:
    """Return the checkpoint that `warm_start` names, or a folder's best; or else the FastKAN that the file holds."""
    with reaching(path := as_path(given), "open"):
        is_file = path.is_file()
    if not is_file:
        return find_best_checkpoint(given)
    with local_copy(path) as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A file that is no pickle may raise anything.
            raise CheckpointError(
                f"'{given}' is damaged, or holds Python objects that are not safe to load: save a state_dict()"
            ) from error
    try:
        network = None if isinstance(stored, dict) and KEY in stored else fastkan_in(stored)
    except ValueError as error:
        raise CheckpointError(f"'{given}' cannot be a warm start, since {error}") from error
    return given if network is None else network


def start_from(model: LightningModule, given: PathName) -> None:
    if not isinstance(start := find_start(given), FastKAN):
        load_weights(model, read_checkpoint(start))
    elif isinstance(model, KANModule):
        model.start_from_network(start)
    else:
        raise CheckpointError(f"'{given}' holds a FastKAN, which only KANClassifier and KANRegressor can start from")
    log.info("Starting from the weights of %s.", given if isinstance(start, FastKAN) else start)
