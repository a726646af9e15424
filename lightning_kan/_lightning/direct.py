"""A loop over batches that lets a module take its own steps, while nothing that Lightning would do around them is seen.

Lightning spends over a millisecond on the hooks, closures and bookkeeping of a step. That is a quarter of a small
network's step on one thread, and most of it on many. The weights come out the same either way.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    ModelCheckpoint,
    ModelPruning,
    RichProgressBar,
    StochasticWeightAveraging,
    Timer,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from lightning_kan._lightning.loops import extended
from lightning_kan._lightning.trainer import async_worker, callbacks, datamodule, steps_between_logs

WholeStep = Callable[[Any, Optimizer, Callable[[], None] | None], Tensor]
"""Takes a batch, the optimiser, and what to call between the gradients and its step. Returns the loss."""

_BATCH_HOOKS = "on_train_batch_start", "on_train_batch_end"
_STEP_HOOKS = "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
_TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
_MODULE_STEPS = "training_step", "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"
_SILENT_CALLBACKS = ModelCheckpoint, RichProgressBar, Timer, TQDMProgressBar
"""Lightning's own that have hooks for a batch, but log nothing from them."""


def _is_lightnings_turn(loop: _TrainingEpochLoop) -> bool:
    """Lightning takes the steps that it logs, and the last of an epoch or a fit."""
    trainer, every = loop.trainer, steps_between_logs(loop.trainer)
    is_last = loop.batch_idx + 2 >= trainer.num_training_batches or loop.global_step + 1 == loop.max_steps
    is_logged = every > 0 and (loop._batches_that_stepped + 1) % every == 0
    return loop.restarting or is_last or is_logged or trainer.should_stop or trainer.accumulate_grad_batches != 1


class DirectEpochLoop(_TrainingEpochLoop):
    """Calls a network's `WholeStep` in the place of its hooks."""

    def advance(self, data_fetcher: _DataFetcher) -> None:
        trainer, batches, index = self.trainer, self.batch_progress, self.batch_idx + 1
        if _is_lightnings_turn(self):
            vars(self)["catch_up"]()
            return super().advance(data_fetcher)
        self.val_loop.restarting = False
        batch, module = next(data_fetcher)[0], trainer.lightning_module
        batches.is_last_batch = data_fetcher.done
        batches.increment_ready()
        batch = batch if module.device.type == "cpu" else trainer.strategy.batch_to_device(batch)
        loss = None if batch is None else self._step(batch, index)
        batches.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        for callback in callbacks(trainer):
            callback.on_train_batch_end(trainer, module, None if loss is None else {"loss": loss}, batch, index)
        batches.increment_completed()

    def run(self, data_fetcher: _DataFetcher) -> None:
        super().run(data_fetcher)
        vars(self)["catch_up"]()

    def _step(self, batch: Any, index: int) -> Tensor:
        trainer, (step, name), (optimizer,) = self.trainer, vars(self)["whole_step"], self.trainer.optimizers
        for callback in callbacks(trainer):
            callback.on_train_batch_start(trainer, trainer.lightning_module, batch, index)
        trainer.strategy.on_train_batch_start(batch, index)
        self.batch_progress.increment_started()
        counts, worker = self.automatic_optimization.optim_progress.optimizer, async_worker(trainer)
        counts.step.increment_ready()
        loss: Tensor = step(batch, optimizer, None if worker is None else partial(worker.before_step, optimizer, 1.0))
        counts.zero_grad.increment_by(1)
        counts.step.increment_completed()
        logged = trainer._logger_connector
        logged._callback_metrics[name] = loss
        if loss.is_cpu:  # On a GPU this would be a wait.
            logged._progress_bar_metrics[name] = loss.item()
        if (key := f"training_step.{name}") in self._results:  # Those two are refreshed from this.
            self._results.update_metrics(key, loss, 1)
        return loss


class SolverEpochLoop(_TrainingEpochLoop):
    """Calls a solver's `training_step`, whose "batch" is only a count, with nothing around it but the callbacks."""

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if _is_lightnings_turn(self):
            return super().advance(data_fetcher)
        trainer, batches, index = self.trainer, self.batch_progress, self.batch_idx + 1
        batch, module = next(data_fetcher)[0], trainer.lightning_module
        batches.increment_ready()
        for callback in callbacks(trainer):
            callback.on_train_batch_start(trainer, module, batch, index)
        trainer.strategy.on_train_batch_start(batch, index)
        batches.increment_started()
        trainer.strategy.training_step(batch, index)
        batches.increment_processed()
        for callback in callbacks(trainer):
            callback.on_train_batch_end(trainer, module, {}, batch, index)
        batches.increment_completed()


def solve_directly(trainer: Trainer, stock: type[LightningModule], stack: ExitStack) -> None:
    """Until `stack` closes, have a `stock` solver skip the hooks of its steps, if nothing would notice."""
    has_collective = torch.distributed.is_available() and torch.distributed.is_initialized()  # Lightning's, at each.
    if _has_stock_loop(trainer) and not has_collective and not _is_watched(trainer, stock):
        stack.enter_context(extended(trainer.fit_loop, "epoch_loop", SolverEpochLoop))


def may_step_directly(trainer: Trainer, stock: type[LightningModule]) -> bool:
    """Whether nothing would notice if a `stock` module took its own steps, in the precision of the Trainer."""
    return _is_plain(trainer) and not _is_watched(trainer, stock)


def autocast_type(trainer: Trainer) -> torch.dtype | None:
    return torch.bfloat16 if trainer.precision == "bf16-mixed" else None


def step_directly(trainer: Trainer, step: WholeStep, catch_up: Callable[[], None], name: str, stack: ExitStack) -> None:
    """Until `stack` closes, use `step` in the place of the module's hooks.

    `catch_up` finishes any steps that it has put off. `name` is that under which `training_step` logs the loss.
    """
    loop = stack.enter_context(extended(trainer.fit_loop, "epoch_loop", DirectEpochLoop))
    for key, value in (("whole_step", (step, name)), ("catch_up", catch_up)):
        vars(loop)[key] = value
        stack.callback(vars(loop).pop, key)


def hook_that_may_change_weights(trainer: Trainer, stock: type[LightningModule]) -> str | None:
    """Name a hook of the user's, or a callback, that may count on this process taking the optimiser's steps."""
    hooks = (*_BATCH_HOOKS, "on_before_zero_grad", "on_train_epoch_start", "on_train_epoch_end")
    for hook in (*hooks, "configure_optimizers", "optimizer_step"):
        if _overrides(module := trainer.lightning_module, stock, hook):
            return f"{type(module).__name__}.{hook}"
    for callback in callbacks(trainer):
        if isinstance(callback, BaseFinetuning | ModelPruning | StochasticWeightAveraging | WeightAveraging):
            return type(callback).__name__
        for hook in hooks:
            if not str(getattr(callback, hook).__module__).startswith(("lightning_kan.", "lightning.")):
                return f"{type(callback).__name__}.{hook}"
    return None


def _is_kan_ps(trainer: Trainer) -> bool:
    return type(trainer.strategy).__module__ == "lightning_kan.strategies.parameter_server"


def _has_stock_loop(trainer: Trainer) -> bool:
    return (
        (_is_kan_ps(trainer) or type(trainer.strategy) is SingleDeviceStrategy)
        and isinstance(vars(trainer)["profiler"], PassThroughProfiler)
        and type(trainer.fit_loop.epoch_loop).advance is _TrainingEpochLoop.advance
    )


def _is_plain(trainer: Trainer) -> bool:
    return (
        _has_stock_loop(trainer)
        and type(trainer.precision_plugin) is (Precision if autocast_type(trainer) is None else MixedPrecision)
        and len(trainer.optimizers) == len(trainer.lr_scheduler_configs) == 1
        and trainer.lr_scheduler_configs[0].interval == "step"
        and not (trainer.gradient_clip_val or torch.is_anomaly_enabled())
        and (math.isfinite(trainer.num_training_batches) or _is_kan_ps(trainer))
    )


def _is_watched(trainer: Trainer, stock: type[LightningModule]) -> bool:
    module, data = trainer.lightning_module, datamodule(trainer)
    listeners = [each for each in callbacks(trainer) if _overrides(each, Callback, *_BATCH_HOOKS)]
    return (
        _overrides(module, stock, *_BATCH_HOOKS, *_STEP_HOOKS, *_TRANSFER_HOOKS, *_MODULE_STEPS, "configure_optimizers")
        or (data is not None and _overrides(data, LightningDataModule, *_TRANSFER_HOOKS))
        or any(_overrides(each, Callback, *_STEP_HOOKS) for each in callbacks(trainer))
        or not all(type(each) in _SILENT_CALLBACKS or _is_our_own(each) for each in listeners)
    )


def _is_our_own(callback: Callback) -> bool:
    return all(
        getattr(callback, hook).__module__.startswith(("lightning_kan.", Callback.__module__)) for hook in _BATCH_HOOKS
    )


def _overrides(instance: object, kind: type, *hooks: str) -> bool:
    return any(getattr(getattr(instance, hook), "__func__", None) is not getattr(kind, hook) for hook in hooks)
