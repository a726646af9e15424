"""Every use of a private Lightning, torch, DeepSpeed or LightGBM name. `tests/test_private.py` fails when one moves."""

import copy
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ParallelStrategy, Strategy
from lightning.pytorch.trainer.call import _call_callback_hooks, _call_lightning_module_hook, _call_strategy_hook
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

if TYPE_CHECKING:
    from builtins import classmethod as classmethod_only
else:
    classmethod_only = _restricted_classmethod  # A call on an instance raises TypeError.


def first_device(accelerator: Any) -> torch.device:
    """Return the first device that a Trainer would use, given this `accelerator`."""
    return _AcceleratorConnector(
        accelerator=accelerator, devices=1, plugins=LightningEnvironment()
    ).strategy.root_device


def callbacks(trainer: Trainer) -> list[Callback]:
    """Return the live list, which Lightning's types leave undeclared."""
    return vars(trainer)["callbacks"]


def datamodule(module: LightningModule) -> LightningDataModule | None:
    """Return the data module of the trainer that the module is attached to, if it is."""
    return None if module._trainer is None else vars(module._trainer)["datamodule"]


def is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(vars(trainer)["fast_dev_run"])


def steps_between_logs(trainer: Trainer) -> int:
    return vars(trainer)["log_every_n_steps"]


def log_at_each_step(module: LightningModule, name: str, value: torch.Tensor, **options: Any) -> None:
    """As `module.log`, which takes up to a millisecond. After an epoch's first batch, only the value is replaced."""
    trainer, key = module._trainer, f"training_step.{name}"
    if trainer is not None and module._current_fx_name == "training_step":
        results = trainer.fit_loop.epoch_loop._results
        if key in results and trainer._logger_connector._first_loop_iter is False:
            results.update_metrics(key, value.detach(), 1)
            return
    module.log(name, value, **options)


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


def seconds_between_validations(trainer: Trainer) -> float | None:
    """Where this is not None, the trainer has no `val_check_interval` at all."""
    return vars(trainer)["_val_check_time_interval"]


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def uses_sync_batchnorm(strategy: ParallelStrategy) -> bool:
    return strategy._layer_sync is not None


def last_saved_step(callback: ModelCheckpoint) -> int:
    return callback._last_global_step_saved


def lightning_is_measuring_a_loader() -> bool:
    """Tell whether the caller was called by Lightning's check of a loader's length on all ranks."""
    return sys._getframe(2).f_code.co_name == "has_len_all_ranks"


def set_logging_rank(rank: int) -> None:
    vars(rank_zero_only)["rank"] = rank


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """Return how many tensors, anywhere in this process, are views of this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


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
def checks_at_epoch_end(trainer: Trainer) -> Iterator[None]:
    """Some settings put the stock callbacks' checks after the validation loop, and a solver never runs one."""
    with ExitStack() as stack:
        for callback in callbacks(trainer):
            if isinstance(callback, EarlyStopping):
                stack.enter_context(_overridden(callback, "_check_on_train_epoch_end", True))
            elif isinstance(callback, ModelCheckpoint):
                stack.enter_context(_overridden(callback, "_should_save_on_train_epoch_end", lambda trainer: True))
        yield


@contextmanager
def before_transfers(trainer: Trainer, prepare: Callable[[Any], Any]) -> Iterator[None]:
    """Pass each batch through `prepare` on its way to the device. A module's hook would warn beside a data module."""
    transfer = trainer.strategy.batch_to_device
    with _overridden(trainer.strategy, "batch_to_device", lambda batch, *a, **k: transfer(prepare(batch), *a, **k)):
        yield


@contextmanager
def batches_unrounded(trainer: Trainer) -> Iterator[None]:
    """In half precision Lightning would round all of a batch, a regression's targets included."""
    with _overridden(trainer.precision_plugin, "convert_input", lambda batch: batch):
        yield


def trains_in_child_processes(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DDPStrategy) and trainer.strategy._start_method != "popen"


# Solvers.


def gloo_group(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """Connect a gloo group that listens on `host` alone, unless `GLOO_SOCKET_IFNAME` names an interface."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
    device = gloo.create_device(interface=interface.split(",")[0]) if interface else gloo.create_device(hostname=host)
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return gloo(store, rank, size, options)


def lightgbm_library(lightgbm: Any) -> Any:
    return lightgbm.basic._LIB


@contextmanager
def under_strategy(trainer: Trainer, strategy: Strategy) -> Iterator[None]:
    with _overridden(trainer._accelerator_connector, "strategy", strategy):
        yield


@contextmanager
def training_on(trainer: Trainer, loader: Any) -> Iterator[Any]:
    """Have the loop run over `loader` and validate nothing. Yield the loader or data module that the user gave."""
    loop, source = trainer.fit_loop, trainer.fit_loop._data_source
    given, loop._combined_loader = source.instance, None
    with _overridden(source, "instance", loader), _overridden(trainer, "limit_val_batches", 0):
        yield given


def count_step(trainer: Trainer) -> None:
    """Advance `global_step` with no optimiser. Making even an idle one would import torch's compiler."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(1)


def restart_at_step(trainer: Trainer, step: int, epoch: int) -> None:
    """Put a loop with manual optimisation at the start of `epoch`, with `step` steps done."""
    loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for progress, count in ((loop.epoch_progress, epoch), (epochs.manual_optimization.optim_step_progress, step)):
        progress.reset()
        progress.increment_by(count)
    epochs.batch_progress.reset()
    epochs._batches_that_stepped = step


# DeepSpeed.


@contextmanager
def before_strategy_setup(trainer: Trainer, before: Callable[[], None]) -> Iterator[None]:
    """Call `before` once the module is built, and before the strategy wraps it. No hook runs there."""
    setup = trainer.strategy.setup

    def both(trainer: Trainer) -> None:
        before()
        setup(trainer)

    with _overridden(trainer.strategy, "setup", both):
        yield


@contextmanager
def saving_with(strategy: Strategy, state_dict: Callable[[], Any], save: Callable[..., None]) -> Iterator[None]:
    with (
        _overridden(strategy, "lightning_module_state_dict", state_dict),
        _overridden(strategy, "save_checkpoint", save),
    ):
        yield


def has_master_weights(parameter: torch.Tensor) -> bool:
    """Tell whether a ZeRO optimiser holds this parameter in float32."""
    return parameter.requires_grad and (hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping"))


def link_optimizer_state(zero_optimizer: Any) -> None:
    """Have ZeRO 1 or 2 find each parameter's piece of a state that no step of its own has made."""
    zero_optimizer._lazy_init_hp_params_optimizer_state()


def start_deepspeed_on_cpus(strategy: DeepSpeedStrategy) -> None:
    """Do what Lightning's `setup_distributed` does, but for its check of the GPUs' indices."""
    import deepspeed

    # DeepSpeed would compile these collectives for minutes, and fail where there is no compiler. gloo does their work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    reset_seed()
    strategy.set_world_ranks()
    strategy._init_deepspeed_distributed()


@contextmanager
def seeing_the_optimizer(strategy: DeepSpeedStrategy, see: Callable[[Any], None]) -> Iterator[None]:
    """Call `see` with the module's optimiser, before DeepSpeed replaces its parameters."""
    make = strategy._init_optimizers

    def make_and_show() -> Any:
        optimizer, scheduler = make()
        see(optimizer)
        return optimizer, scheduler

    with _overridden(strategy, "_init_optimizers", make_and_show):
        yield


# The training loop, for workers that do not keep in step.


def fetches_from_lasting_loaders(trainer: Trainer) -> bool:
    """Tell whether Lightning itself fetches the batches, from loaders that last for the whole fit."""
    by_the_step = is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True)
    return not (by_the_step or vars(trainer)["reload_dataloaders_every_n_epochs"])


def load_training_data(trainer: Trainer, *, again: bool = False) -> list[Any]:
    """Have Lightning prepare the training loaders now, unless it has, and return them."""
    loop = trainer.fit_loop
    if again:
        loop._combined_loader = None
    loop.setup_data()
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def is_stopping(trainer: Trainer) -> bool:
    """Tell whether a stop or `max_steps` is ending the fit, rather than its epochs running out."""
    return (trainer.should_stop and trainer.fit_loop._can_stop_early) or 0 <= trainer.max_steps <= trainer.global_step


def batches_processed(trainer: Trainer) -> int:
    return vars(trainer.fit_loop.epoch_loop.batch_progress.current)["processed"]


def batches_into_epoch(trainer: Trainer) -> int:
    """Return how many batches of `epoch_under_way` are done."""
    return 0 if _epoch_is_complete(trainer) else batches_processed(trainer)


def batches_awaiting_a_step(trainer: Trainer) -> int:
    """Return how many of `batches_into_epoch` have only added to a gradient that is not in the weights yet."""
    return batches_into_epoch(trainer) % trainer.accumulate_grad_batches


def epoch_under_way(trainer: Trainer) -> int:
    """Return the epoch of the next batch. `current_epoch` also counts an epoch that a stop cut short."""
    return max(0, vars(trainer.fit_loop.epoch_progress.current)["started"] - (not _epoch_is_complete(trainer)))


def _epoch_is_complete(trainer: Trainer) -> bool:
    batches = trainer.fit_loop.epoch_loop.batch_progress
    return batches.is_last_batch and batches_processed(trainer) == batches.current.ready


def restart_at_epoch(trainer: Trainer, epoch: int) -> None:
    """After a checkpoint has been loaded, make the loop begin `epoch` afresh, with its step counts kept."""
    loop = trainer.fit_loop
    loop.epoch_progress.reset()
    loop.epoch_progress.increment_by(epoch)
    _mark_epoch_complete(trainer)
    epochs = loop.epoch_loop
    for part in (loop, epochs, epochs.val_loop, epochs.automatic_optimization, epochs.manual_optimization):
        part.on_iteration_done()


def _mark_epoch_complete(trainer: Trainer) -> None:
    batches = trainer.fit_loop.epoch_loop.batch_progress
    batches.reset_on_run()
    batches.is_last_batch = True


def run_another_pass(trainer: Trainer) -> None:
    """Run the batches of one more epoch, without its hooks and without counting it."""
    trainer.fit_loop.advance()


@contextmanager
def around_training(
    trainer: Trainer, training: Callable[[], AbstractContextManager[None]], end: Callable[[], None]
) -> Iterator[None]:
    """Run the training loop within `training()`, and call `end` after its last batch but before `on_train_end` hooks.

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

    def run_within_training() -> None:
        with training():
            run()
            if not ended and loop.max_batches == 0 and trainer.world_size > 1:
                loop.on_run_start()
                end_then_call_hooks()
            elif not ended:
                end()

    with _overridden(loop, "run", run_within_training), _overridden(loop, "on_run_end", end_then_call_hooks):
        yield


@contextmanager
def open_ended_epochs(
    trainer: Trainer,
    choose_epoch: Callable[[], int | None],
    one_pass: Callable[[], AbstractContextManager[None]],
    making_iterator: Callable[[], AbstractContextManager[None]],
    validation_is_due: Callable[[bool], bool],
) -> Iterator[None]:
    """Let each epoch last as long as the loader's iterator does, whatever length Lightning planned on.

    The loop skips ahead to the epoch that `choose_epoch` returns, or ends on None. An epoch's batches run within
    `one_pass()`, and its iterator is made within `making_iterator()`. After each batch `validation_is_due(is_last)`
    takes the place of Lightning's count of batches.
    """
    loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    on_advance_start, advance = loop.on_advance_start, loop.advance
    on_run_start, should_validate = epochs.on_run_start, epochs._should_check_val_fx
    assert loop._combined_loader is not None
    loop._combined_loader.limits = math.inf
    trainer.val_check_batch = sys.maxsize

    def start_the_chosen_epoch() -> None:
        if (epoch := choose_epoch()) is None:
            raise StopIteration
        while trainer.current_epoch < epoch:
            if not trainer.is_global_zero:  # A hook may change the module at a given epoch, as fine-tuning does.
                _call_callback_hooks(trainer, "on_train_epoch_start")
                _call_lightning_module_hook(trainer, "on_train_epoch_start")
            epochs.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            loop.epoch_progress.increment_by(1)
        on_advance_start()

    def advance_within_a_pass() -> None:
        with one_pass():
            advance()

    def make_iterator(fetcher: Any) -> None:
        with making_iterator():
            if trainer.current_epoch == 0:  # Lightning would use the one that it made while loading the data.
                iter(fetcher)
            on_run_start(fetcher)

    def validate_by_the_job(fetcher: Any) -> bool:
        due = validation_is_due(epochs.batch_progress.is_last_batch)
        return should_validate(fetcher) or (due and epochs._should_check_val_epoch())

    with (
        _overridden(loop, "on_advance_start", start_the_chosen_epoch),
        _overridden(loop, "advance", advance_within_a_pass),
        _overridden(epochs, "on_run_start", make_iterator),
        _overridden(epochs, "_should_check_val_fx", validate_by_the_job),
        _overridden(epochs, "_num_ready_batches_reached", lambda: epochs.batch_progress.is_last_batch),
    ):
        yield


@contextmanager
def schedulers_stepped(trainer: Trainer, times: Callable[[str], int]) -> Iterator[None]:
    """Wherever Lightning would step the "step" or "epoch" schedulers once, step them `times(interval)` times."""
    epochs = trainer.fit_loop.epoch_loop
    update = epochs._update_learning_rates

    def update_repeatedly(interval: str, update_plateau_schedulers: bool) -> None:
        for _ in range(1 if update_plateau_schedulers else times(interval)):
            update(interval, update_plateau_schedulers)

    with _overridden(epochs, "_update_learning_rates", update_repeatedly):
        yield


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
        _overridden(bar, "on_train_epoch_start", lambda *given: with_total(start_epoch, *given)),
        _overridden(bar, "on_train_batch_end", lambda *given: with_total(end_batch, *given[:-1], batch_index())),
    ):
        yield


@contextmanager
def without_the_rules_of_ddp(trainer: Trainer) -> Iterator[None]:
    """With several ranks, Lightning pads every loader to equal shares and forbids `training_step` to return None."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def training_step(arguments: dict[str, Any]) -> Any:
        output = _call_strategy_hook(trainer, "training_step", *arguments.values())
        return loop.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

    with (
        _overridden(loop, "_training_step", training_step),
        _overridden(trainer._data_connector, "_requires_distributed_sampler", lambda loader: False),
    ):
        yield


@contextmanager
def after_batches(trainer: Trainer, after: Callable[[], None]) -> Iterator[None]:
    """Call `after` once a batch's hooks and validation have run, before the loop decides whether to go on."""
    epochs = trainer.fit_loop.epoch_loop
    on_advance_end = epochs.on_advance_end

    def end_both(fetcher: Any) -> None:
        on_advance_end(fetcher)
        after()

    with _overridden(epochs, "on_advance_end", end_both):
        yield


@contextmanager
def around_fetches(trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Call `before` and `after` around each wait for a training batch."""
    epochs = trainer.fit_loop.epoch_loop
    start, stop = epochs._on_before_fetch, epochs._on_after_fetch

    def start_both() -> None:
        start()
        before()

    def stop_both() -> None:
        after()
        stop()

    with _overridden(epochs, "_on_before_fetch", start_both), _overridden(epochs, "_on_after_fetch", stop_both):
        yield


@contextmanager
def _overridden(owner: object, method: str, replacement: object) -> Iterator[None]:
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
