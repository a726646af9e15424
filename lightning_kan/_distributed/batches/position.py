"""Where a job stands in its data: the `kan_ps` entry of a checkpoint."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_kan._core.checkpoint import FORMAT, CheckpointError
from lightning_kan._distributed.batches.ledger import Undone
from lightning_kan._distributed.batches.order import RandomState
from lightning_kan._lightning.loops import AsyncFitLoop

KEY = "kan_ps"


@dataclass(frozen=True)
class DataPosition:
    """The batches that a job has trained on. It names no worker, so a job can resume with any number of them."""

    rows: int | None
    """The length of the data set, by which to tell that the data has changed."""
    batches: int
    """The batches in an epoch, over all workers."""
    limited: bool
    """Whether `limit_train_batches` cut the epoch short."""
    seed: int
    """Fixes each epoch's order, except where `recorded` does."""
    frontier: int
    reached: int
    """How far the schedulers have been stepped."""
    planned_steps: int
    """The steps of an epoch that they were built for, in the first fit."""
    pending: list[int] = field(default_factory=list)
    recorded: dict[int, RandomState] = field(default_factory=dict)

    @classmethod
    def at_start_of(cls, epoch: int, trainer: Trainer, *, rows: int | None, batches: int, seed: int) -> Self:
        limit = trainer.limit_train_batches
        limited = min(batches, limit * trainer.world_size) if isinstance(limit, int) else max(1, int(batches * limit))
        return cls(rows, limited, limited < batches, seed, epoch * limited, epoch * limited, planned_steps(trainer))

    @classmethod
    def stored_in(cls, checkpoint: dict[str, Any]) -> Self | None:
        if KEY not in checkpoint:
            return None
        fields = dict(checkpoint[KEY])
        if (version := fields.pop("format")) > FORMAT:
            raise CheckpointError(f"the checkpoint's data position has format {version}: upgrade lightning-kan")
        return cls(**fields)

    @property
    def undone(self) -> Undone:
        return Undone(self.frontier, self.pending)

    def store_in(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {"format": FORMAT, **vars(self)}

    def moved_to(self, undone: Undone, reached: int) -> Self:
        first_epoch = min([undone.frontier, *undone.pending]) // self.batches
        recorded = {epoch: state for epoch, state in self.recorded.items() if epoch >= first_epoch}
        return replace(self, frontier=undone.frontier, pending=undone.pending, reached=reached, recorded=recorded)


def planned_steps(trainer: Trainer) -> int:
    """Return the optimiser steps in an equal share of an epoch, on which Lightning plans schedulers."""
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def starting_position(
    loop: AsyncFitLoop, stored: DataPosition | None, *, rows: int | None, batches: int, seed: int
) -> DataPosition:
    """Return where this fit starts. On a resume, also put the trainer at the start of the epoch under way."""
    trainer = loop.trainer
    if trainer.ckpt_path is None:
        return DataPosition.at_start_of(trainer.current_epoch, trainer, rows=rows, batches=batches, seed=seed)
    epoch = loop.epoch_under_way
    start = DataPosition.at_start_of(epoch, trainer, rows=rows, batches=batches, seed=seed)
    if stored is not None and (stored.rows, stored.batches) == (start.rows, start.batches):
        start = stored
        if trainer.max_epochs is not None and trainer.max_epochs > 0:
            # Rank 0 may have ended its last epoch while others still held batches.
            first_epoch = min([stored.frontier, *stored.pending]) // stored.batches
            epoch = min(epoch, max(first_epoch, trainer.max_epochs - 1))
    elif stored is not None and (stored.pending or stored.frontier % stored.batches):
        rank_zero_warn(
            f"The checkpoint was taken within an epoch of {stored.rows} rows in {stored.batches} batches, but there "
            f"are now {start.rows} in {start.batches}. Epoch {epoch} starts from its beginning."
        )
    loop.restart_at_epoch(epoch)
    return start
