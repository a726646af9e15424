"""Running an engine to convergence: its steps, history and stopping rule. It needs no Trainer."""

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_kan._core.checkpoint import CheckpointError, begin_checkpoint
from lightning_kan._core.files import AnyPath
from lightning_kan._core.history import Record
from lightning_kan._core.scaling import solver_verdict
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.joint_file import begin_joint_checkpoint
from lightning_kan.matrix.memory import return_freed_memory
from lightning_kan.matrix.parts import Part, collected
from lightning_kan.matrix.planner import Needs, Problem
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_TIDYING = 3.0

Capture = Callable[[], dict[str, Any] | None]
_nothing: Callable[[], None] = lambda: None  # noqa: E731


class ConvergenceWarning(UserWarning):
    """A solver ran out of steps before it reached its tolerance."""


@dataclass(frozen=True)
class SolverSpec:
    """A solver as its engine sees it. `Solver` documents `shrinkable`, and `Job` documents `plans_on_host`."""

    name: str
    engine: type[Engine]
    options: Options
    shrinkable: str | None = None
    plans_on_host: bool = False

    def problem(self, size: Size) -> Problem:
        """Return the memory planner's view of data of this size."""
        setting = self.shrinkable

        def needs_with(ranks: int, value: int) -> Needs:
            return self.engine.needs(size, ranks, {**self.options, **({setting: value} if setting else {})})

        return Problem(self.name, needs_with, setting, self.options[setting] if setting else 1)

    def job(self, communicator: Communicator, *, double: bool = False) -> Job:
        seed = os.environ.get("PL_GLOBAL_SEED", 0) if self.options.get("seed") is None else self.options["seed"]
        seed, on_host = int(communicator.agree(int(seed))), communicator.device.type == "cpu"
        return Job(communicator, self.options, self.problem, seed, double, on_host, self.plans_on_host)


@dataclass(frozen=True)
class Effort:
    """What one fit did: its steps, the rows that they saw, the seconds from first to last, and how it scaled."""

    steps: int
    rows: int
    seconds: float
    verdict: str | None


@dataclass(frozen=True)
class Stopping:
    """A solver's own stopping rule, beside its tolerance.

    Attributes:
        budget: The most steps, where the caller sets no limit.
        patience: The most steps without a better validation score.
        planned: The steps that the user has asked for, after which it has ended well.
    """

    budget: int
    patience: int | None = None
    planned: int | None = None


@dataclass(frozen=True)
class Limits:
    """The caller's limits on a fit.

    Attributes:
        max_steps: Takes the place of the solver's budget. It is infinite where only a time will end the fit.
        min_steps: What the budget is raised to.
        stops_early: Whether the caller itself stops by the validation score.
    """

    max_steps: float | None = None
    min_steps: int = 0
    stops_early: bool = False


class Driver:
    """One rank's fit of a solver to `data`, from `state` if that is not None. Every method is collective.

    `run` takes it to its end. Under Lightning, the module calls `step` once for each `training_step`, then `finish`.

    Example:
        >>> from lightning_kan.data import MatrixDataModule
        >>> from lightning_kan.solvers import NMF
        >>> spec = SolverSpec("NMF", NMF.engine_class(), NMF(rank=1).hparams)
        >>> driver = Driver(spec, MatrixDataModule(torch.ones(20, 10)), Stopping(1000), Limits(), Communicator())
        >>> driver.run().steps < 1000, driver.record.objective < 1e-6
        (True, True)
    """

    def __init__(
        self,
        spec: SolverSpec,
        data: Any,
        stopping: Stopping,
        limits: Limits,
        communicator: Communicator,
        *,
        state: State | None = None,
        double: bool = False,
    ) -> None:
        self.job = spec.job(communicator, double=double)
        self.engine = engine = spec.engine(data, self.job)
        self.record = Record(signature=engine.signature) if state is None else Record.from_state(state)
        stored, own = self.record.signature, engine.signature
        if len(stored) != len(own) or not np.allclose(stored, own, rtol=1e-5, atol=0):
            raise CheckpointError(
                "the checkpoint was fitted to other data, or with other data options: give those again"
            )
        self.record.stops_early = stopping.patience is not None or limits.stops_early
        budget = max(stopping.planned or stopping.budget, limits.min_steps)
        self.max_steps = budget if limits.max_steps is None else limits.max_steps
        self._name, self._stopping, self._first_step = spec.name, stopping, self.record.steps
        self._began = self._ended = self._busy = self._waited = 0.0
        self._tidied_at = time.perf_counter()
        self._gathered: State | None = None
        engine.start(state)
        self._judge()

    @property
    def done(self) -> bool:
        return self.record.ended_well or self.record.steps >= self.max_steps

    def run(self) -> Effort:
        while not self.done:
            self.step()
        return self.finish()

    @torch.no_grad()
    def step(self) -> Progress:
        communicator, self._gathered = self.job.communicator, None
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
        self._judge()
        return progress

    def state(self) -> State:
        """Return the engine's state and the history. It is gathered once for all who ask between two steps."""
        if self._gathered is None:
            self._gathered = self.engine.state()
        return self._gathered | self.record.stored()

    def begin_checkpoints(self, capture: Capture, paths: Sequence[AnyPath], *, jointly: bool) -> Callable[[], None]:
        """Start to write the checkpoint that `capture` makes of `state` on rank 0. Return the rest of the last write.

        If it is done `jointly`, the large tensors are left out of the state, and each rank writes its parts of them.
        """
        communicator = self.job.communicator
        state = (self.engine.state_in_parts() if jointly and communicator.size > 1 else None) or {}
        large = {name: each for name, each in state.items() if isinstance(each, Part) and each.is_large(communicator)}
        if large:
            small = collected({name: state[name] for name in state if name not in large}, communicator)
            return self._begin_jointly(capture, paths, small, large)
        checkpoint, rest = capture(), _nothing
        if checkpoint is not None:
            for path in paths:
                rest()
                rest = begin_checkpoint(checkpoint, path)
        return rest

    def _begin_jointly(
        self, capture: Capture, paths: Sequence[AnyPath], small: State, large: dict[str, Part]
    ) -> Callable[[], None]:
        self._gathered = small  # `capture` asks for the state, and is to see only this.
        try:
            checkpoint, rest = capture(), _nothing
        finally:
            self._gathered = None
        for path in paths:
            rest()
            rest, whole = begin_joint_checkpoint(checkpoint, large, path, self.job.communicator)
            self._gathered = small | whole  # So the end of the fit need not gather them again.
        return rest

    def record_final_objective(self) -> None:
        if math.isnan(self.record.final) and (final := self.engine.final_objective()) is not None:
            self.record.final = final

    def finish(self) -> Effort:
        """Warn on rank 0 if the steps ran out, or if one process would have been faster."""
        record, communicator, verdict = self.record, self.job.communicator, None
        self.record_final_objective()
        if not record.ended_well and self.done and communicator.rank == 0:
            change = next((change for change in reversed(record.changes) if math.isfinite(change)), None)
            moving = "" if change is None else f", still changing by {change:.2g} a step"
            warnings.warn(
                f"{self._name} ran out of steps at {record.steps}{moving}, before it converged "
                f"(tolerance={self.job.options['tolerance']:g}): raise max_steps or the tolerance",
                ConvergenceWarning,
                stacklevel=1,
            )
        busy, waited = communicator.reduce_numbers([self._busy, self._waited])
        if communicator.size > 1 and busy:
            verdict, paid = solver_verdict(communicator.size, waited / busy)
            if communicator.rank == 0 and not paid:
                log.warning(verdict)
        steps = record.steps - self._first_step
        return Effort(steps, steps * self.engine.rows, self._ended - self._began, verdict)

    def _judge(self) -> None:
        record, patience = self.record, self._stopping.patience
        record.ended_well = (
            (patience is not None and record.steps - (record.best_step or record.steps) >= patience)
            or record.steps >= (self._stopping.planned or math.inf)
            or record.is_calm(self.engine.calm_steps, self.job.options["tolerance"])
        )
