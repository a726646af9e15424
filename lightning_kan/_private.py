"""Every use of a private Lightning or torch name. `tests/test_private.py` fails plainly when one of them moves."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils.data import DataLoader


def automatic_strategy(**hardware: Any) -> Strategy:
    """Return the strategy that a Trainer would choose for this `accelerator`, `devices` and `num_nodes`."""
    return _AcceleratorConnector(**hardware).strategy


def callbacks(trainer: Trainer) -> list[Callback]:
    """Return the live list, which Lightning's types leave undeclared."""
    return vars(trainer)["callbacks"]


def datamodule(module: LightningModule) -> LightningDataModule | None:
    """Return the data module of the trainer that the module is attached to, if it is."""
    return None if module._trainer is None else vars(module._trainer)["datamodule"]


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


def uses_sync_batchnorm(strategy: ParallelStrategy) -> bool:
    return strategy._layer_sync is not None


def last_saved_step(callback: ModelCheckpoint) -> int:
    return callback._last_global_step_saved


def lightning_is_measuring_a_loader() -> bool:
    """Tell whether the caller was called by Lightning's check of a loader's length on all ranks."""
    return sys._getframe(2).f_code.co_name == "has_len_all_ranks"


def copy_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Return a copy of a loader of any subclass with some attributes replaced, which `setattr` would refuse."""
    clone = copy.copy(loader)
    vars(clone).update(attributes, _iterator=None)
    return clone


@contextmanager
def driven_by_hand(callback: EarlyStopping) -> Iterator[Callable[[Trainer], None]]:
    """Turn the callback's own checks off, and yield the function that runs one."""
    check = callback._run_early_stopping_check
    with _overridden(callback, "_run_early_stopping_check", lambda trainer: None):
        yield check


@contextmanager
def around_training(trainer: Trainer, begin: Callable[[], None], end: Callable[[], None]) -> Iterator[None]:
    """Call `begin` before the training loop, and `end` after its last batch but before any `on_train_end` hook.

    Lightning skips the loop, hooks and all, on a rank that has no batches. Here that rank runs the start and end
    hooks too, so that they see the weights that the other ranks trained.
    """
    loop = trainer.fit_loop
    run, on_run_end = loop.run, loop.on_run_end
    ended = False

    def end_then_call_hooks() -> None:
        nonlocal ended
        ended = True
        end()
        on_run_end()

    def run_between_begin_and_end() -> None:
        begin()
        run()
        if ended:
            return
        if loop.max_batches == 0:
            loop.on_run_start()
            end_then_call_hooks()
        else:
            end()

    with _overridden(loop, "run", run_between_begin_and_end), _overridden(loop, "on_run_end", end_then_call_hooks):
        yield


@contextmanager
def _overridden(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, method)
        else:
            setattr(owner, method, earlier)
