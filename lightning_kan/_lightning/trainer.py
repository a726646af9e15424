"""What a Trainer has been set up with."""

from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_kan._core.protocols import is_solver
from lightning_kan._lightning import internals

C = TypeVar("C")


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in internals.callbacks(trainer) if isinstance(callback, kind)]


def callback_of(trainer: Trainer, kind: type[C]) -> C | None:
    return next(iter(callbacks_of(trainer, kind)), None)


def monitored(trainer: Trainer) -> list[str]:
    """Return the names that its callbacks watch."""
    return [name for each in internals.callbacks(trainer) if isinstance(name := getattr(each, "monitor", None), str)]


def scores_in_background(trainer: Trainer) -> bool:
    return bool(_background_callbacks(trainer))


def solver_answers_monitors(trainer: Trainer) -> bool:
    """Tell whether a solver must score its validation rows at each step, for a callback that watches them.

    Its steps can outrun a background thread many times over, so by late scores it would stop wherever chance had it.
    Only a background callback with a loader of its own has scores that the solver cannot give.
    """
    watched = is_solver(trainer.lightning_module) and any(name.startswith("val/") for name in monitored(trainer))
    return watched and all(callback.loader is None for callback in _background_callbacks(trainer))


def has_limit(trainer: Trainer) -> bool:
    """Tell whether epochs, steps or a time will end its fit."""
    return trainer.max_epochs not in (None, -1) or trainer.max_steps != -1 or bool(callbacks_of(trainer, Timer))


def _background_callbacks(trainer: Trainer) -> list[Any]:
    return [callback for callback in internals.callbacks(trainer) if hasattr(callback, "_scores_in_background")]
