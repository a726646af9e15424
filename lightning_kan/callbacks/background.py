"""Validation scores that do not hold up training."""

import logging
import time
from contextlib import ExitStack, nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lightning_kan._core.criteria import BY_AUPR, BY_RMSE, Criterion, criterion_for
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import (
    BackgroundScoring,
    Pacing,
    ReadsTables,
    ShardedSolver,
    implements,
    internal,
    task_of,
)
from lightning_kan._lightning import tracking, zero
from lightning_kan._lightning.loops import skip_validation
from lightning_kan._lightning.patches import before_strategy_setup
from lightning_kan._lightning.trainer import (
    async_worker,
    callbacks_of,
    has_validation_data,
    ranks_keep_in_step,
    seconds_between_validations,
    solver_answers_monitors,
    validation_loaders,
)
from lightning_kan.callbacks.evaluator import Evaluator
from lightning_kan.callbacks.judge import Judge
from lightning_kan.callbacks.keeper import CheckpointKeeper
from lightning_kan.callbacks.monitors import (
    Listeners,
    Monitors,
    other_validation_metric_is_monitored,
    refuse_stock_checkpoints,
)
from lightning_kan.callbacks.scoring import Scorer, Scores, sampled, steady_loader
from lightning_kan.callbacks.snapshot import Snapshot, take_snapshot

log = logging.getLogger(__name__)

_SECONDS_TO_END_AFTER_AN_ERROR = 10.0


@dataclass(frozen=True)
class Result:
    """The scores of one snapshot, as a background callback's `results` hold them.

    Attributes:
        step: The optimiser step at which it was taken.
        epoch: The epoch of that step.
        seconds: The time of training until then.
        metrics: The logged scores, by name.

    Example:
        >>> results = [Result(10, 0, 1.5, {"val/aupr": 0.4}), Result(20, 1, 3.0, {"val/aupr": 0.6})]
        >>> max(results, key=lambda result: result.metrics["val/aupr"]).step
        20
    """

    step: int
    epoch: int
    seconds: float
    metrics: dict[str, float]


class BackgroundScore(Callback, BackgroundScoring):
    """A callback that scores snapshots of the weights in a background thread, and logs each result at its step.

    It scores `module(x)` on `(x, y)` batches. Rank 0 scores all rows, and under `kan_ps` the server's weights.
    The final weights are always scored before `fit` returns. An exception in the thread is raised from `fit`.
    """

    _criterion: ClassVar[Criterion]

    def __init__(
        self,
        loader: Any = None,
        *,
        every_n_steps: int | None = None,
        max_waiting: int = 4,
        scores: Scores | None = None,
        max_rows: int | None = 1_000_000,
    ) -> None:
        for name, count in (("every_n_steps", every_n_steps), ("max_waiting", max_waiting), ("max_rows", max_rows)):
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1; got {count}")
        self._scores, self._max_rows = scores, as_builtins(max_rows)
        self._holds_best = False
        self._judge: Judge | None = None
        self._listeners: Listeners | None = None
        self.loader = loader
        self.every_n_steps: int | None = as_builtins(every_n_steps)
        self.max_waiting: int = as_builtins(max_waiting)
        self.results: list[Result] = []
        """The results of the last fit, in order."""
        self._seconds_in_training_thread = 0.0
        self._scorer: Scorer | None = None
        self._keepers: list[CheckpointKeeper] = []
        """That of each `BestCheckpoint`, which adds it."""
        self._undo = ExitStack()
        self._evaluator: Evaluator[Snapshot, Result] | None = None
        self._monitors: Monitors | None = None
        self._scored_version: int | None = None
        self._batches = 0
        self._began = self._due_at = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorer": None, "_judge": None, "_undo": ExitStack()}

    @property
    @internal
    def score_criterion(self) -> Criterion:
        return self._criterion

    @property
    @internal
    def snapshot_scorer(self) -> Scorer | None:
        """On rank 0, during and after a fit: the copy of the module that is scored."""
        return self._scorer

    @internal
    def make_scorer(self, trainer: Trainer) -> Scorer:
        return Scorer(trainer, self._scores, classifies=self._criterion == BY_AUPR)

    @internal
    def ranking_loader(self, trainer: Trainer) -> Any:
        """Return the rows on which snapshots are scored."""
        loader = self._whole_loader(trainer)
        return loader if (sample := sampled(loader, self._max_rows)) is None else sample

    @internal
    def hold_best(self) -> None:
        """Keep the best snapshot in memory, for `load_best`."""
        self._holds_best = True

    @internal
    def load_best(self, module: LightningModule) -> tuple[float, int]:
        """After a fit, give a module the best weights, and return their score and step."""
        if self._judge is None or (best := self._judge.best) is None:
            raise ValueError(f"no snapshot had a validation {self._criterion.title}")
        module.load_state_dict(best.snapshot.weights)
        if implements(module, ReadsTables):
            module.take_validation_notes(best.notes)
        return best.score, best.snapshot.step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        name = type(self).__name__
        if isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
            raise ValueError(f"{name} needs whole weights, which {type(trainer.strategy).__name__} splits up")
        if len(callbacks_of(trainer, BackgroundScore)) > 1:
            raise ValueError("two background callbacks would each choose a best checkpoint: keep one")
        if (task := task_of(pl_module)) is not None and (suited := criterion_for(task)) != self._criterion:
            raise ValueError(f"{type(pl_module).__name__} is for {task}: use Background{suited.title}, not {name}")
        if self.loader is None and not has_validation_data(trainer):
            raise ValueError(f"{name} has nothing to score: give fit a validation loader, or give it its own")
        refuse_stock_checkpoints(trainer, self._criterion)
        self._scorer, self._keepers = None, []
        if zero.is_sharded(trainer) and trainer.is_global_zero:
            self._undo.enter_context(before_strategy_setup(trainer, lambda: self._copy_module(trainer)))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.results, self._seconds_in_training_thread = [], 0.0
        redundant = implements(pl_module, ReadsTables) and pl_module.has_stock_validation()
        if redundant and not other_validation_metric_is_monitored(trainer, self._criterion):
            skip_validation(trainer, self._undo)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitors = None if solver_answers_monitors(trainer) else Monitors(trainer, self._criterion, self._undo)
        self._listeners = Listeners(trainer, self._criterion, self._undo)
        self._scored_version, self._batches, self._began = None, 0, time.perf_counter()
        self._due_at = self._began
        if trainer.is_global_zero:
            if not zero.is_sharded(trainer):
                self._copy_module(trainer)
            assert self._scorer is not None
            sample = sampled(loader := self._whole_loader(trainer), self._max_rows)
            self._judge = Judge(self._scorer, self._criterion, self._keepers, loader, sample, self._holds_best)
            self._evaluator = Evaluator(partial(_result_of, self._judge), self.max_waiting)

    def _whole_loader(self, trainer: Trainer) -> Any:
        return steady_loader(validation_loaders(trainer) if self.loader is None else self.loader)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches += 1
        if (steps := self._steps_between_snapshots(trainer)) is not None:
            due = trainer.global_step > 0 and trainer.global_step % steps == 0
        elif (seconds := seconds_between_validations(trainer)) is not None:
            due = time.perf_counter() - self._due_at >= seconds
            due = trainer.strategy.broadcast(due) if ranks_keep_in_step(trainer) else due
            self._due_at = time.perf_counter() if due else self._due_at
        else:
            interval = self._batches_between_snapshots(trainer)
            due = interval is not None and self._batches % interval == 0
        if due:
            self._submit(trainer, is_last=trainer.global_step == trainer.max_steps)
        # Under `ddp` a delivery is a broadcast, so it happens only where the ranks meet for a snapshot anyway.
        if due or not ranks_keep_in_step(trainer):
            self._deliver(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = trainer.current_epoch + 1
        timed = seconds_between_validations(trainer) is not None
        by_epoch = (
            self._steps_between_snapshots(trainer) is None
            and not timed
            and self._batches_between_snapshots(trainer) is None
        )
        if by_epoch and epochs % (trainer.check_val_every_n_epoch or 1) == 0:
            self._submit(trainer, is_last=epochs == trainer.max_epochs or trainer.global_step == trainer.max_steps)
        pacers = [each for each in trainer.early_stopping_callbacks if implements(each, Pacing)]
        if self._evaluator is not None and any(each.may_lengthen(trainer) for each in pacers):
            self._evaluator.catch_up()
        self._deliver(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._submit(trainer, final=True)
        if self._evaluator is not None:
            self._evaluator.finish()
        self._deliver(trainer)
        if self._evaluator is not None:
            self._evaluator.take()  # Raises if the thread failed after the results just delivered.
            if self._evaluator.skipped:
                log.info("Training outran the scoring, so %d snapshots were skipped.", self._evaluator.skipped)
        if implements(pl_module, ReadsTables):  # The last snapshot was of the module's own final weights.
            last = ({}, {}) if self._scorer is None else (self._scorer.calibration(), self._scorer.notes())
            calibration, notes = trainer.strategy.broadcast(last)
            pl_module.take_validation_notes(notes)
            if calibration:
                trainer.lightning_module.load_state_dict(calibration, strict=False)
        if self._judge is not None:
            self._judge.finish()
        self._clean_up()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._clean_up()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean_up()

    def _copy_module(self, trainer: Trainer) -> None:
        self._scorer = self.make_scorer(trainer)

    def _steps_between_snapshots(self, trainer: Trainer) -> int | None:
        if self.every_n_steps is not None or seconds_between_validations(trainer) is not None:
            return self.every_n_steps
        if not implements(module := trainer.lightning_module, ShardedSolver) or not (
            usual := module.snapshot_interval()
        ):
            return None
        # Early stopping counts scores, and its patience is meant in steps.
        is_counted = self._monitors is not None and trainer.early_stopping_callbacks
        return self._batches_between_snapshots(trainer) or (1 if is_counted else usual)

    def _batches_between_snapshots(self, trainer: Trainer) -> int | None:
        interval = trainer.val_check_interval
        if isinstance(interval, int):
            return interval
        if isinstance(interval, float) and interval < 1 and trainer.num_training_batches != float("inf"):
            return max(1, int(interval * trainer.num_training_batches))
        return None

    def _submit(self, trainer: Trainer, *, is_last: bool = False, final: bool = False) -> None:
        worker = async_worker(trainer)
        if worker is None:
            version = trainer.global_step
        elif not trainer.is_global_zero:
            return
        else:
            version = worker.server_version()
            # The final average follows at this same step; and before the first exchange the server has learnt nothing.
            if not final and (is_last or trainer.should_stop or version == 0):
                return
        if version == self._scored_version:
            return
        self._scored_version = version
        began = time.perf_counter()
        with nullcontext() if worker is None else worker.server_weights():
            snapshot = take_snapshot(trainer, began - self._began, with_checkpoint=bool(self._keepers))
        self._seconds_in_training_thread += time.perf_counter() - began
        if self._evaluator is not None and snapshot is not None:
            self._evaluator.submit(snapshot)

    def _deliver(self, trainer: Trainer) -> None:
        results = [] if self._evaluator is None else self._evaluator.take()
        if (worker := async_worker(trainer)) is None:
            results = trainer.strategy.broadcast(results)
        elif trainer.is_global_zero:
            for result in results:
                worker.announce(astuple(result))
        else:
            results = [Result(*news) for news in worker.take_news()]
        for result in results:
            self.results.append(result)
            tracking.record_scores(trainer, {**result.metrics, "epoch": result.epoch}, result.step, save=True)
            if self._monitors is not None:
                self._monitors.deliver(result.metrics)
            if self._listeners is not None:
                self._listeners.deliver(result.metrics, result.epoch)

    def _clean_up(self) -> None:
        if self._evaluator is not None:
            self._evaluator.abandon(_SECONDS_TO_END_AFTER_AN_ERROR)
        self._undo.close()
        self._evaluator = self._monitors = self._listeners = None
        self._judge = self._judge if self._holds_best else None


def _result_of(judge: Judge, snapshot: Snapshot) -> Result:
    return Result(snapshot.step, snapshot.epoch, snapshot.seconds, judge.score(snapshot))


class BackgroundAUPR(BackgroundScore):
    """A callback that logs `val/aupr`, the area under the precision-recall curve, from a background thread.

    It scores `module(x)` on `(x, y)` batches. `y` is shaped (n) or (n, labels), like the scores, with NaN for no label;
    or it holds the integer indices of two or more classes, whose logits are then shaped (n, classes).
    For several labels or classes `val/aupr` is their mean, beside `val/aupr_micro` and `val/aupr/<name>`.

    Args:
        loader: What to score. By default, the fit's validation loader.
        every_n_steps: Optimiser steps between snapshots. By default they follow the Trainer's `val_check_interval`
            and `check_val_every_n_epoch`, which is once an epoch. A solver has its own interval.
        max_waiting: Snapshots that may wait for the thread. When it falls further behind, the oldest is skipped.
        scores: For any other batches or outputs: `scores(module, batch)` returns the batch's `(scores, labels)`. It
            gets a copy of the module, and the batch on its device.
        max_rows: With more rows, snapshots are scored on a fixed sample of so many, and `best.ckpt` in the end on all.

    Example:
        >>> import torch
        >>> from lightning_kan import KANClassifier, TableDataModule
        >>> x, scoring = torch.randn(400, 3), BackgroundAUPR()
        >>> trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=scoring, barebones=True)
        >>> trainer.fit(KANClassifier(), TableDataModule(x, x.sum(1) > 1))
        >>> [(result.epoch, *result.metrics) for result in scoring.results]
        [(0, 'val/aupr'), (1, 'val/aupr')]
    """

    _criterion = BY_AUPR


class BackgroundRMSE(BackgroundScore):
    """A callback that logs `val/rmse`, the root mean squared error, from a background thread.

    It scores `module(x)` on `(x, y)` batches, both shaped (n) or (n, targets). For several targets `val/rmse` is the
    mean of `val/rmse/<name>`.

    Args:
        loader: What to score. By default, the fit's validation loader.
        every_n_steps: Optimiser steps between snapshots. By default they follow the Trainer's `val_check_interval`
            and `check_val_every_n_epoch`, which is once an epoch. A solver has its own interval.
        max_waiting: Snapshots that may wait for the thread. When it falls further behind, the oldest is skipped.
        scores: For any other batches or outputs: `scores(module, batch)` returns the batch's `(scores, labels)`. It
            gets a copy of the module, and the batch on its device.
        max_rows: With more rows, snapshots are scored on a fixed sample of so many, and `best.ckpt` in the end on all.

    Example:
        >>> import torch
        >>> from lightning_kan import KANRegressor, TableDataModule
        >>> x, scoring = torch.randn(400, 3), BackgroundRMSE(every_n_steps=2)
        >>> trainer = Trainer(accelerator="cpu", max_steps=4, callbacks=scoring, barebones=True)
        >>> trainer.fit(KANRegressor(), TableDataModule(x, x.sum(1)))
        >>> [result.step for result in scoring.results]
        [2, 4]
    """

    _criterion = BY_RMSE
