"""Driving an engine from Lightning's loop: its steps, limits, logs and stopping."""

import itertools
import logging
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_kan._core.checkpoint import CheckpointError
from lightning_kan._core.history import Record
from lightning_kan._lightning import internals
from lightning_kan._lightning.trainer import has_limit, monitored, scores_in_background, solver_answers_monitors
from lightning_kan.matrix.memory import return_freed_memory
from lightning_kan.solvers.engine import Engine, Job, State

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_TIDYING = 3.0


class ConvergenceWarning(UserWarning):
    """A solver ran out of steps before it reached its tolerance."""


@dataclass(frozen=True)
class Effort:
    """What one fit did: its steps, the rows that they saw, the seconds from first to last, and how it scaled."""

    steps: int
    rows: int
    seconds: float
    verdict: str | None


@dataclass(frozen=True)
class Stopping:
    """When a solver stops, beside its tolerance.

    Attributes:
        budget: The most steps, where the Trainer sets no limit.
        patience: The most steps without a better validation score.
        planned: The steps that the user has asked for, after which it has ended well.
    """

    budget: int
    patience: int | None = None
    planned: int | None = None


class Endless:
    """The "batches" of a fit that is one epoch."""

    def __iter__(self) -> Iterator[int]:
        return itertools.count()


def counts_epochs(trainer: Trainer) -> bool:
    """Tell whether each step must be an epoch. Otherwise Lightning's own checkpoint would be written at every step."""
    by_epoch = any(
        getattr(each, "every_n_epochs", 0) and (getattr(each, "save_top_k", 1) != 1 or each.every_n_epochs > 1)  # type: ignore[attr-defined]
        for each in trainer.checkpoint_callbacks
    )
    return trainer.max_epochs not in (None, -1) or bool(trainer.min_epochs or by_epoch or monitored(trainer))


class Loop:
    """One rank's fit, from `state` if that is not None."""

    def __init__(self, trainer: Trainer, job: Job, engine: Engine, state: State | None, stopping: Stopping) -> None:
        budget, patience, self._planned = stopping.planned or stopping.budget, stopping.patience, stopping.planned
        self.job, self.engine = job, engine
        self.record = Record(signature=engine.signature) if state is None else Record.from_state(state)
        stored, own = self.record.signature, engine.signature
        if len(stored) != len(own) or not np.allclose(stored, own, rtol=1e-5, atol=0):
            raise CheckpointError(
                "the checkpoint was fitted to other data, or with other data options: give those again"
            )
        self.record.stops_early = patience is not None or bool(trainer.early_stopping_callbacks)
        self._trainer, self._patience = trainer, patience
        limits = [limit for limit in (trainer.max_steps, trainer.max_epochs) if limit not in (None, -1)]
        self._limit = min(limits, default=math.inf) if has_limit(trainer) else max(budget, trainer.min_steps or 0)
        self._logs_scores = not scores_in_background(trainer)
        self._validates = solver_answers_monitors(trainer)
        self._first_step = self.record.steps
        self._began = self._ended = self._busy = self._waited = 0.0
        self._tidied_at = time.perf_counter()
        self._gathered: State | None = None
        engine.start(state)

    def begin(self) -> None:
        trainer, steps = self._trainer, self.record.steps
        internals.restart_at_step(trainer, steps, min(steps, self._limit) if counts_epochs(trainer) else 0)  # type: ignore[arg-type]
        self._decide()

    def step(self) -> None:
        trainer, communicator, self._gathered = self._trainer, self.job.communicator, None
        began, waited = time.perf_counter(), communicator.seconds
        progress = self.engine.step()
        self._began, self._ended = self._began or began, time.perf_counter()
        if self.record.steps > self._first_step:  # The first step may compile.
            self._busy += self._ended - began
            self._waited += communicator.seconds - waited
        if self._ended - self._tidied_at > _SECONDS_BETWEEN_TIDYING:
            return_freed_memory()
            self._tidied_at = self._ended
        if progress.objective is not None and not math.isfinite(progress.objective):
            raise FloatingPointError(
                f"the objective is {progress.objective} at step {self.record.steps + 1}: "
                "rescale the input, raise the regularization, or use float64"
            )
        self.record.add(progress.objective, progress.change, progress.score)
        internals.count_step(trainer)
        self._decide()
        metrics = ({} if progress.objective is None else {"objective": progress.objective}) | progress.metrics
        if is_last := trainer.should_stop or self.record.steps >= self._limit:
            self._settle()
        if self._validates or (self._logs_scores and is_last):
            metrics |= self.engine.validate()
        self._log(metrics)

    def state(self) -> State:
        """Collective. It is gathered once for all who ask between two steps."""
        if self._gathered is None:
            self._gathered = self.engine.state()
        return self._gathered | self.record.stored()

    def finish(self, name: str) -> Effort:
        record, steps = self.record, self.record.steps - self._first_step
        self._settle()
        if not record.ended_well and record.steps >= self._limit and self._trainer.is_global_zero:
            change = next((change for change in reversed(record.changes) if math.isfinite(change)), None)
            moving = "" if change is None else f", still changing by {change:.2g} a step"
            warnings.warn(
                f"{name} ran out of steps at {record.steps}{moving}, before it converged "
                f"(tolerance={self.job.options['tolerance']:g}): raise max_steps or the tolerance",
                ConvergenceWarning,
                stacklevel=1,
            )
        return Effort(steps, steps * self.engine.rows, self._ended - self._began, self._verdict())

    def _settle(self) -> None:
        if math.isnan(self.record.final) and (final := self.engine.final_objective()) is not None:
            self.record.final = final

    def _decide(self) -> None:
        record = self.record
        stale = self._patience is not None and record.steps - (record.best_step or record.steps) >= self._patience
        record.ended_well = (
            stale
            or record.steps >= (self._planned or math.inf)
            or record.is_calm(self.engine.calm_steps, self.job.options["tolerance"])
        )
        self._trainer.should_stop |= record.ended_well or (record.steps >= self._limit and not has_limit(self._trainer))

    def _log(self, metrics: dict[str, float]) -> None:
        """Log every step in full precision, where `self.log` would keep one in 50, in float32."""
        trainer = self._trainer
        logged = {name: x for name, x in metrics.items() if self._logs_scores or not name.startswith("val/")}
        shown = metrics if self._validates else logged
        trainer.callback_metrics.update({name: torch.tensor(x, dtype=torch.float64) for name, x in shown.items()})
        trainer.progress_bar_metrics.update(itertools.islice(shown.items(), 2))
        for logger in trainer.loggers if logged and trainer.is_global_zero else ():
            logger.log_metrics(logged, step=trainer.global_step)

    def _verdict(self) -> str | None:
        communicator = self.job.communicator
        busy, waited = communicator.reduce_numbers([self._busy, self._waited])
        if communicator.size == 1 or not busy:
            return None
        said = verdict(communicator.size, waited / busy)
        if communicator.rank == 0 and _gain(communicator.size, waited / busy) < 1:
            log.warning(said)
        return said


def verdict(ranks: int, waiting: float) -> str:
    """Say what the split has gained, given the share of the steps' time that went on collectives."""
    gain, cause = _gain(ranks, waiting), f"communicate or wait for {waiting:.0%} of each step"
    if gain >= 1:
        return f"{ranks} ranks are at most {gain:.1f}x as fast as one, and {cause}."
    return (
        f"Splitting this data over {ranks} ranks is slower than one process, which would take at most {gain:.2f} of "
        f"the time: the ranks {cause}. Use devices=1."
    )


def _gain(ranks: int, waiting: float) -> float:
    # One rank would do all ranks' computing, less whatever they each repeat.
    return ranks * (1 - waiting)
