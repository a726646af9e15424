"""The batch-transfer hooks, for batches that are scored outside Lightning's loops while training goes on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_kan._lightning.trainer import datamodule

_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


class _Validating:
    """A Trainer as a hook would see it during validation, so that one which augments training batches does not."""

    training = testing = predicting = sanity_checking = False
    validating = evaluating = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.state = trainer, replace(trainer.state, stage=RunningStage.VALIDATING)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_trainer"], name)


def transfer_hooks(trainer: Trainer, replica: LightningModule) -> Callable[[Any], Any] | None:
    """Return what passes a batch through the hooks of the data module and of a copy of the module, if they have any."""
    data, view = datamodule(trainer), _Validating(trainer)
    in_data = [data is not None and is_overridden(hook, data) for hook in _HOOKS]
    if not any(in_data) and not any(is_overridden(hook, replica) for hook in _HOOKS):
        return None
    twin: Any = None
    if data is not None:
        vars(twin := object.__new__(type(data))).update(vars(data), trainer=view)
    vars(replica)["_trainer"] = view
    before, move, after = (getattr(twin if own else replica, hook) for hook, own in zip(_HOOKS, in_data, strict=True))
    return lambda batch: after(move(before(batch, 0), replica.device, 0), 0)
