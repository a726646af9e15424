"""What a Trainer has been set up with."""

from typing import TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_kan import _private

C = TypeVar("C")


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in _private.callbacks(trainer) if isinstance(callback, kind)]


def callback_of(trainer: Trainer, kind: type[C]) -> C | None:
    return next(iter(callbacks_of(trainer, kind)), None)


def monitored(trainer: Trainer) -> list[str]:
    """Return the names that its callbacks watch."""
    return [name for each in _private.callbacks(trainer) if isinstance(name := getattr(each, "monitor", None), str)]


def scores_in_background(trainer: Trainer) -> bool:
    return any(hasattr(callback, "_scores_in_background") for callback in _private.callbacks(trainer))


def has_limit(trainer: Trainer) -> bool:
    """Tell whether epochs, steps or a time will end its fit."""
    return trainer.max_epochs not in (None, -1) or trainer.max_steps != -1 or bool(callbacks_of(trainer, Timer))
