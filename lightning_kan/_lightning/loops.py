"""Subclasses of Lightning's loops, for asynchronous workers and for solvers, and of its profiler.

They take the stock ones' place for the length of one fit. `tests/test_internals.py` checks each override's signature,
and the order in which Lightning calls them.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.trainer.call import _call_callback_hooks, _call_lightning_module_hook, _call_strategy_hook
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from lightning_kan._lightning.patches import is_called_by_hand
from lightning_kan._lightning.trainer import callbacks_of

T = TypeVar("T")


@contextmanager
def extended(owner: object, name: str, subclass: type[T]) -> Iterator[T]:
    """Put an instance of `subclass` in the place of the owner's part. They share their state, and slots are copied."""
    stock = getattr(owner, name)
    # Any other subclass, such as the user's own, keeps its overrides.
    kind: Any = subclass if issubclass(subclass, type(stock)) else type(subclass.__name__, (subclass, type(stock)), {})
    ours = kind.__new__(kind)
    ours.__dict__ = vars(stock)
    for slot in getattr(stock, "__slots__", ()):
        setattr(ours, slot, getattr(stock, slot))
    setattr(owner, name, ours)
    try:
        yield ours
    finally:
        if isinstance(getattr(owner, name), kind):  # After an exception, an earlier extension may be undone first.
            setattr(owner, name, stock)


# Asynchronous workers.


class OpenEpochs(Protocol):
    """Epochs that last as long as the job has batches for this worker, whatever length Lightning planned on."""

    @property
    def progress(self) -> float:
        """How many epochs the whole job has done."""

    def next_epoch(self) -> int | None:
        """Return the epoch to skip ahead to, or None to end."""

    def one_pass(self) -> AbstractContextManager[None]:
        """Surround an epoch's batches."""

    def making_iterator(self) -> AbstractContextManager[None]:
        """Surround the making of an epoch's iterator."""

    def validation_is_due(self, is_last_batch: bool) -> bool:
        """Take the place of Lightning's count of batches, after each."""

    def scheduler_steps(self, interval: str) -> int:
        """Return how often to step the "step" or "epoch" schedulers, where Lightning would step them once."""


class LoopOwner(Protocol):
    """The worker that an `AsyncFitLoop` runs for."""

    def training(self) -> AbstractContextManager[None]:
        """Surround the whole loop."""

    def after_batch(self) -> None:
        """Act after a batch's hooks and validation, before the loop decides whether to go on."""

    def end_training(self) -> None:
        """Act after the last batch, before the `on_train_end` hooks."""


class AsyncFitLoop(_FitLoop):
    """The loop over epochs of a worker that does not wait for the others.

    Attributes:
        epochs: None while epochs are Lightning's own.
        measuring_loaders: Whether Lightning is about to add up the loaders' lengths over the ranks. They may differ
            here, and be 0, so the strategy must then give each rank its own.
    """

    __slots__ = ("epochs", "measuring_loaders", "owner")
    owner: LoopOwner
    epochs: OpenEpochs | None
    measuring_loaders: bool

    def run(self) -> None:
        with self.owner.training():
            if not self.skip:
                super().run()
            elif self.max_batches == 0 and self.trainer.world_size > 1:
                # A rank with no batches runs the start and end hooks too, which then see what the others trained.
                self.on_run_start()
                self.on_run_end()
            else:
                self.owner.end_training()

    def setup_data(self) -> None:
        super().setup_data()
        self.measuring_loaders = False

    def on_advance_start(self) -> None:
        if self.epochs is not None:
            if (epoch := self.epochs.next_epoch()) is None:
                raise StopIteration
            self._skip_ahead_to(epoch)
        super().on_advance_start()

    def advance(self) -> None:
        with nullcontext() if self.epochs is None else self.epochs.one_pass():
            super().advance()

    def on_run_end(self) -> None:
        self.owner.end_training()
        super().on_run_end()

    def _skip_ahead_to(self, epoch: int) -> None:
        trainer = self.trainer
        while trainer.current_epoch < epoch:
            if not trainer.is_global_zero:  # A hook may change the module at a given epoch, as fine-tuning does.
                _call_callback_hooks(trainer, "on_train_epoch_start")
                _call_lightning_module_hook(trainer, "on_train_epoch_start")
            self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            self.epoch_progress.increment_by(1)

    def load_data(self, *, again: bool = False) -> list[Any]:
        """Prepare the training loaders now, unless that is done, and return them."""
        if again:
            self._combined_loader = None
        self.setup_data()
        return [] if self._combined_loader is None else self._combined_loader.flattened

    def open_epochs(self, epochs: OpenEpochs) -> None:
        assert self._combined_loader is not None
        self.epochs, self._combined_loader.limits, self.trainer.val_check_batch = epochs, math.inf, sys.maxsize

    def restart_at_epoch(self, epoch: int) -> None:
        """After a checkpoint has been loaded, begin `epoch` afresh, with the step counts kept."""
        inner = self.epoch_loop
        self.epoch_progress.reset()
        self.epoch_progress.increment_by(epoch)
        inner.batch_progress.reset_on_run()
        inner.batch_progress.is_last_batch = True
        for loop in (self, inner, inner.val_loop, inner.automatic_optimization, inner.manual_optimization):
            loop.on_iteration_done()

    @property
    def has_lasting_loaders(self) -> bool:
        """Whether Lightning itself fetches the batches, from loaders that last for the whole fit."""
        step = self.trainer.lightning_module.training_step
        reloads = vars(self.trainer)["reload_dataloaders_every_n_epochs"]
        return not (reloads or is_param_in_hook_signature(step, "dataloader_iter", explicit=True))

    @property
    def is_stopping(self) -> bool:
        """Whether a stop or `max_steps` is ending the fit, rather than its epochs running out."""
        return (self.trainer.should_stop and self._can_stop_early) or 0 <= self.max_steps <= self.trainer.global_step

    @property
    def batches_processed(self) -> int:
        return vars(self.epoch_loop.batch_progress.current)["processed"]

    @property
    def epoch_under_way(self) -> int:
        """The epoch of the next batch. `current_epoch` also counts an epoch that a stop cut short."""
        return max(0, vars(self.epoch_progress.current)["started"] - (not self._epoch_is_complete))

    @property
    def batches_into_epoch(self) -> int:
        """How many batches of `epoch_under_way` are done."""
        return 0 if self._epoch_is_complete else self.batches_processed

    @property
    def batches_awaiting_a_step(self) -> int:
        """How many of those have only added to a gradient that is not in the weights yet."""
        return self.batches_into_epoch % self.trainer.accumulate_grad_batches

    @property
    def _epoch_is_complete(self) -> bool:
        batches = self.epoch_loop.batch_progress
        return batches.is_last_batch and self.batches_processed == batches.current.ready


class AsyncEpochLoop(_TrainingEpochLoop):
    """The loop over batches, which follows the fit loop's `OpenEpochs` if there are any."""

    __slots__ = ("outer",)
    outer: AsyncFitLoop

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        if (epochs := self.outer.epochs) is None:
            return super().on_run_start(data_fetcher)
        with epochs.making_iterator():
            if self.trainer.current_epoch == 0:  # Lightning would use the one that it made while loading the data.
                iter(data_fetcher)
            super().on_run_start(data_fetcher)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        self.outer.owner.after_batch()

    def _num_ready_batches_reached(self) -> bool:
        return super()._num_ready_batches_reached() if self.outer.epochs is None else self.batch_progress.is_last_batch

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        due = (epochs := self.outer.epochs) is not None and epochs.validation_is_due(self.batch_progress.is_last_batch)
        return super()._should_check_val_fx(data_fetcher) or (due and self._should_check_val_epoch())

    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        epochs = self.outer.epochs
        for _ in range(1 if epochs is None or update_plateau_schedulers else epochs.scheduler_steps(interval)):
            super()._update_learning_rates(interval, update_plateau_schedulers)


class AsyncValidationLoop(_EvaluationLoop):
    """Tells the fit loop when the validation loaders have been measured."""

    __slots__ = ("outer",)
    outer: AsyncFitLoop

    def setup_data(self) -> None:
        super().setup_data()
        self.outer.measuring_loaders = False


class AsyncOptimization(_AutomaticOptimization):
    """Lets `training_step` return None, which Lightning forbids with several ranks since `ddp` would hang."""

    def _training_step(self, kwargs: OrderedDict[str, Any]) -> ClosureResult:
        output = _call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        return self.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)


class AsyncDataConnector(_DataConnector):
    """Leaves the loaders to the strategy. Lightning would pad them to equal shares."""

    def _requires_distributed_sampler(self, dataloader: DataLoader[Any]) -> bool:
        return False


def install_async_loops(trainer: Trainer, owner: LoopOwner, stack: ExitStack) -> AsyncFitLoop:
    """Have the trainer run the loops above until `stack` closes."""
    outer = stack.enter_context(extended(trainer, "fit_loop", AsyncFitLoop))
    outer.owner, outer.epochs, outer.measuring_loaders = owner, None, False
    inner = stack.enter_context(extended(outer, "epoch_loop", AsyncEpochLoop))
    inner.outer = stack.enter_context(extended(inner, "val_loop", AsyncValidationLoop)).outer = outer
    stack.enter_context(extended(inner, "automatic_optimization", AsyncOptimization))
    stack.enter_context(extended(trainer, "_data_connector", AsyncDataConnector))
    return outer


def epochs_done(trainer: Trainer) -> float:
    """Return how many epochs the whole job has done, counting the present batch."""
    if isinstance(loop := trainer.fit_loop, AsyncFitLoop) and loop.epochs is not None:
        return loop.epochs.progress
    return trainer.current_epoch + min((loop.batch_idx + 1) / max(trainer.num_training_batches, 1), 1.0)


# Solvers.


class SolverFitLoop(_FitLoop):
    """The loop of a solver, which reads its own data. Its "batches" only count the steps, and it validates nothing.

    Attributes:
        given: The loader or data module that was passed to `fit`.
    """

    __slots__ = ("_data_source", "given")
    given: Any

    def on_advance_end(self) -> None:
        super().on_advance_end()
        # Some settings put the stock callbacks' checks after validation. Each acts either there or at the epoch's end.
        self.epoch_progress.current.completed -= 1
        for kind in (EarlyStopping, ModelCheckpoint):
            for callback in callbacks_of(self.trainer, kind):
                if not is_called_by_hand(callback):
                    kind.on_validation_end(callback, self.trainer, self.trainer.lightning_module)  # type: ignore[arg-type]
        self.epoch_progress.current.completed += 1

    def count_step(self) -> None:
        """Advance `global_step` with no optimiser. Making even an idle one would import torch's compiler."""
        self.epoch_loop.manual_optimization.optim_step_progress.increment_by(1)

    def restart_at_step(self, step: int, epoch: int) -> None:
        """Go to the start of `epoch`, with `step` steps done."""
        inner = self.epoch_loop
        for progress, count in ((self.epoch_progress, epoch), (inner.manual_optimization.optim_step_progress, step)):
            progress.reset()
            progress.increment_by(count)
        inner.batch_progress.reset()
        inner._batches_that_stepped = step


def install_solver_loop(trainer: Trainer, batches: Any, stack: ExitStack) -> SolverFitLoop:
    """Have the trainer run a `SolverFitLoop` over `batches` until `stack` closes."""
    given = trainer.fit_loop._data_source.instance
    loop = stack.enter_context(extended(trainer, "fit_loop", SolverFitLoop))
    loop.given, loop._data_source, loop._combined_loader = given, _DataLoaderSource(batches, "train_dataloader"), None
    skip_validation(trainer, stack)
    return loop


def skip_validation(trainer: Trainer, stack: ExitStack) -> None:
    stack.callback(setattr, trainer, "limit_val_batches", trainer.limit_val_batches)
    trainer.limit_val_batches = 0


class FetchProfiler(Profiler):
    """Adds to any profiler a timer of the waits for training batches, which no hook sees."""

    __slots__ = ("on_start", "on_stop")
    on_start: Callable[[], None]
    on_stop: Callable[[], None]

    def start(self, action_name: str) -> None:
        super().start(action_name)  # type: ignore[safe-super]
        if action_name.endswith(".train_dataloader_next"):
            self.on_start()

    def stop(self, action_name: str) -> None:
        if action_name.endswith(".train_dataloader_next"):
            self.on_stop()
        super().stop(action_name)  # type: ignore[safe-super]


def time_fetches(trainer: Trainer, start: Callable[[], None], stop: Callable[[], None], stack: ExitStack) -> None:
    profiler = stack.enter_context(extended(trainer, "profiler", FetchProfiler))
    profiler.on_start, profiler.on_stop = start, stop
