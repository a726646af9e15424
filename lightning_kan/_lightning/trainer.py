"""Questions about a Trainer and its callbacks, some of which only Lightning's private attributes can answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from lightning_kan._core.files import AnyPath, as_path, local_copy
from lightning_kan._core.protocols import AsyncWorker, BackgroundScoring, JobStrategy, ShardedSolver, implements

C = TypeVar("C")

# Callbacks.


def callbacks(trainer: Trainer) -> list[Callback]:
    """Return the live list, which Lightning's types leave undeclared."""
    return vars(trainer)["callbacks"]


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in callbacks(trainer) if isinstance(callback, kind)]


def callback_of(trainer: Trainer, kind: type[C]) -> C | None:
    return next(iter(callbacks_of(trainer, kind)), None)


def monitored(trainer: Trainer) -> list[str]:
    """Return the names of the metrics that its callbacks monitor."""
    return [name for each in callbacks(trainer) if isinstance(name := getattr(each, "monitor", None), str)]


def background_scoring(trainer: Trainer) -> BackgroundScoring | None:
    return next((each for each in callbacks(trainer) if implements(each, BackgroundScoring)), None)


def solver_answers_monitors(trainer: Trainer) -> bool:
    """Tell whether a solver must score its validation rows at each step, for a callback that monitors them.

    Its steps can outrun a background thread many times over, so by late scores it would stop wherever chance had it.
    Only a background callback with a loader of its own has scores that the solver cannot give.
    """
    watched = fits_a_solver(trainer) and any(name.startswith("val/") for name in monitored(trainer))
    return watched and ((scoring := background_scoring(trainer)) is None or scoring.loader is None)


def last_saved_step(callback: ModelCheckpoint) -> int:
    return callback._last_global_step_saved


# Settings.


def has_limit(trainer: Trainer) -> bool:
    """Tell whether epochs, steps or a time will end its fit."""
    return trainer.max_epochs not in (None, -1) or trainer.max_steps != -1 or bool(callbacks_of(trainer, Timer))


def is_at_last_batch(trainer: Trainer) -> bool:
    """Tell whether the batch that was trained on last is the last of the fit."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    is_stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
    return ends_last_epoch or is_stopping or trainer.global_step == trainer.max_steps


@contextmanager
def at_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    """Have `current_epoch` be an earlier one."""
    progress = vars(trainer.fit_loop.epoch_progress.current)
    present, progress["completed"] = progress["completed"], epoch
    try:
        yield
    finally:
        progress["completed"] = present


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(vars(trainer)["fast_dev_run"])


def steps_between_logs(trainer: Trainer) -> int:
    return vars(trainer)["log_every_n_steps"]


def seconds_between_validations(trainer: Trainer) -> float | None:
    """Return a `val_check_interval` that was given as a time. The attribute of that name then does not exist."""
    return vars(trainer)["_val_check_time_interval"]


def first_device(accelerator: Any) -> torch.device:
    """Return the first device that a Trainer would use, given this `accelerator`."""
    connector = _AcceleratorConnector(accelerator=accelerator, devices=1, plugins=LightningEnvironment())
    return connector.strategy.root_device


# Files.


def root_folder(trainer: Trainer) -> AnyPath:
    """Return `default_root_dir` as it was given. The property turns `file:///a` into the relative path `file:/a`."""
    return as_path(vars(trainer)["_default_root_dir"])


@contextmanager
def downloaded(strategy: Strategy, ckpt_path: Any) -> Iterator[Any]:
    """Yield a local copy of a `ckpt_path` that is a URL, unless a plugin reads it. Otherwise, yield it as it is."""
    if "://" in str(ckpt_path) and isinstance(strategy.checkpoint_io, TorchCheckpointIO):
        with local_copy(as_path(ckpt_path)) as file:
            yield file
    else:
        yield ckpt_path


# Data.


def datamodule(trainer: Trainer) -> LightningDataModule | None:
    return vars(trainer)["datamodule"]


def training_loaders(trainer: Trainer) -> Any:
    """Return the fit's training loaders as the user gave them, before any sharding."""
    return trainer.fit_loop._data_source.dataloader()


def validation_loaders(trainer: Trainer) -> Any:
    """Return the fit's validation loaders as the user gave them, or None."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader() if has_validation_data(trainer) else None


def has_validation_data(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def training_loaders_are_ready_made(trainer: Trainer) -> bool:
    """Tell whether the loaders were passed to `fit`, rather than built by a `train_dataloader` hook."""
    return not trainer.fit_loop._data_source.is_module()


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


# Ranks.


def fits_a_solver(trainer: Trainer) -> bool:
    return implements(trainer.lightning_module, ShardedSolver)


def async_worker(trainer: Trainer) -> AsyncWorker | None:
    """Return this process's part in the present fit, if that has several workers that do not keep in step."""
    return strategy.async_worker() if implements(strategy := trainer.strategy, JobStrategy) else None


def ranks_keep_in_step(trainer: Trainer) -> bool:
    """Tell whether there are several ranks that may wait for each other, as under `ddp` or for a solver."""
    return trainer.world_size > 1 and (fits_a_solver(trainer) or not implements(trainer.strategy, JobStrategy))


def trains_in_child_processes(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DDPStrategy) and trainer.strategy._start_method != "popen"
