"""Every method that we replace on a live Lightning object, each for the length of a context.

These are the places for which Lightning has neither a hook nor a class to extend. `tests/test_internals.py` checks each
replaced method's signature, and counts them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping


@contextmanager
def early_stopping_by_hand(callback: EarlyStopping) -> Iterator[Callable[[Trainer], None]]:
    """Turn the callback's own checks off, and yield the function that runs one."""
    option, callback._check_on_train_epoch_end = callback._check_on_train_epoch_end, False
    try:
        with validation_end_by_hand(callback):
            yield callback._run_early_stopping_check
    finally:
        callback._check_on_train_epoch_end = option


@contextmanager
def validation_end_by_hand(callback: Callback) -> Iterator[Callable[[Trainer, LightningModule], None]]:
    """Keep Lightning's own validation from calling a callback's `on_validation_end`, and yield that."""
    hook = callback.on_validation_end
    with _patched(callback, "on_validation_end", lambda trainer, module: None):
        yield hook


def is_called_by_hand(callback: Callback) -> bool:
    """Tell whether the callback is within `validation_end_by_hand`."""
    return "on_validation_end" in vars(callback)


def before_transfers(trainer: Trainer, prepare: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Pass each batch through `prepare` on its way to the device. A module's hook would warn beside a data module."""
    transfer = trainer.strategy.batch_to_device
    return _patched(trainer.strategy, "batch_to_device", lambda batch, *a, **k: transfer(prepare(batch), *a, **k))


def batches_unrounded(trainer: Trainer) -> AbstractContextManager[None]:
    """Keep batches in their own precision. In half precision Lightning would round even a regression's targets."""
    return _patched(trainer.precision_plugin, "convert_input", lambda data: data)


def before_strategy_setup(trainer: Trainer, before: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `before` once the module is built, and before the strategy wraps it. No hook runs there."""
    setup = trainer.strategy.setup

    def both(trainer: Trainer) -> None:
        before()
        setup(trainer)

    return _patched(trainer.strategy, "setup", both)


def without_signal_handlers(trainer: Trainer) -> AbstractContextManager[None]:
    """Keep Lightning from setting its own handlers, which it does after `on_fit_start`."""
    return _patched(trainer._signal_connector, "register_signal_handlers", lambda: None)


def weights_only_checkpoint(trainer: Trainer, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return a checkpoint whose weights come from `state_dict`, in place of the strategy's own."""
    with _patched(trainer.strategy, "lightning_module_state_dict", state_dict):
        return trainer._checkpoint_connector.dump_checkpoint(weights_only=True)


@contextmanager
def progress_bar_showing(trainer: Trainer, total: int, batch_index: Callable[[], int]) -> Iterator[None]:
    """Have the progress bar count `batch_index()` out of `total`, in place of this rank's own batches."""
    loop, bar = trainer.fit_loop, trainer.progress_bar_callback
    if bar is None:
        yield
        return
    start_epoch, end_batch = bar.on_train_epoch_start, bar.on_train_batch_end

    def with_total(hook: Callable[..., None], *arguments: Any) -> None:
        planned, loop.max_batches = loop.max_batches, total
        try:
            hook(*arguments)
        finally:
            loop.max_batches = planned

    with (
        _patched(bar, "on_train_epoch_start", lambda *given: with_total(start_epoch, *given)),
        _patched(bar, "on_train_batch_end", lambda *given: with_total(end_batch, *given[:-1], batch_index())),
    ):
        yield


@contextmanager
def _patched(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    if not hasattr(owner, method):
        raise AttributeError(f"this version of Lightning has no {type(owner).__name__}.{method}")
    earlier = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, method)
        else:
            setattr(owner, method, earlier)
