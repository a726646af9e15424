"""Giving each late score exactly once to whatever monitors it.

Lightning's monitors read `callback_metrics` on their own clock, so they would miss a score that is late and count one
that lingers again and again.
"""

import sys
from contextlib import ExitStack

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar

from lightning_kan._core.criteria import Criterion
from lightning_kan._lightning.patches import early_stopping_by_hand, validation_end_by_hand
from lightning_kan._lightning.trainer import at_epoch, callbacks, monitored

_WITHIN_VALIDATION = [
    f"on_validation_{end}" for end in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end")
]


def refuse_stock_checkpoints(trainer: Trainer, criterion: Criterion) -> None:
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and criterion.covers(callback.monitor):
            raise ValueError(
                f"ModelCheckpoint(monitor={callback.monitor!r}) would pair a late background score with newer "
                "weights: use BestCheckpoint, which saves the weights that were scored"
            )


def other_validation_metric_is_monitored(trainer: Trainer, criterion: Criterion) -> bool:
    names = monitored(trainer) + [config.monitor or "" for config in trainer.lr_scheduler_configs]
    return any(name.startswith("val/") and not criterion.covers(name) for name in names)


class Monitors:
    """The early stopping and plateau schedulers that monitor the score. Only `deliver` runs them meanwhile."""

    def __init__(self, trainer: Trainer, criterion: Criterion, stack: ExitStack) -> None:
        self._monitor = criterion.monitor
        self._trainer = trainer
        self._delivered = 0
        self._checks = [
            stack.enter_context(early_stopping_by_hand(callback))
            for callback in trainer.early_stopping_callbacks
            if isinstance(callback, EarlyStopping) and criterion.covers(callback.monitor)
        ]
        self._plateaus = [
            (config, config.frequency)
            for config in trainer.lr_scheduler_configs
            if config.reduce_on_plateau and criterion.covers(config.monitor)
        ]
        for config, frequency in self._plateaus:
            # The scheduler stays in the trainer's list, and so in its checkpoints, but never falls due.
            config.frequency = sys.maxsize
            stack.callback(setattr, config, "frequency", frequency)

    def deliver(self, metrics: dict[str, float]) -> None:
        trainer = self._trainer
        self._delivered += 1
        _show(trainer, metrics)
        trainer.progress_bar_metrics[self._monitor] = metrics[self._monitor]
        for config, frequency in self._plateaus:
            if config.monitor not in metrics:
                raise ValueError(f"a scheduler monitors {config.monitor!r}, but the scores are {', '.join(metrics)}")
            if self._delivered % frequency == 0:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, trainer.callback_metrics[config.monitor])
        for check in self._checks:
            check(trainer)


class Listeners:
    """The other callbacks that have an `on_validation_end`, such as Optuna's. It is called once for each score.

    Where Lightning validates too, or a callback follows its batches, only those that monitor the score are ours.
    """

    def __init__(self, trainer: Trainer, criterion: Criterion, stack: ExitStack) -> None:
        self._trainer = trainer
        self._hooks = [
            stack.enter_context(validation_end_by_hand(callback))
            for callback in callbacks(trainer)
            if _has(callback, "on_validation_end")
            and not isinstance(callback, Checkpoint | EarlyStopping | ProgressBar)
            if criterion.covers(_monitor_of(callback))
            or not (trainer.enable_validation or any(_has(callback, hook) for hook in _WITHIN_VALIDATION))
        ]

    def deliver(self, metrics: dict[str, float], epoch: int) -> None:
        """They see the epoch of the snapshot, under which they file its score."""
        trainer = self._trainer
        for hook in self._hooks:
            _show(trainer, metrics)
            with at_epoch(trainer, epoch):
                hook(trainer, trainer.lightning_module)


def _has(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _monitor_of(callback: Callback) -> str | None:
    return name if isinstance(name := getattr(callback, "monitor", None), str) else None


def _show(trainer: Trainer, metrics: dict[str, float]) -> None:
    trainer.callback_metrics.update({name: torch.tensor(x, dtype=torch.float64) for name, x in metrics.items()})
