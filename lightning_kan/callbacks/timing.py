"""When the latest state is saved: by the clock, or because a signal ends the fit."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_kan._core.protocols import ShardedSolver, implements

_SECONDS_BETWEEN_VOTES = 0.25


class Reasons(NamedTuple):
    """Why the latest state must be saved now. All but the first also end the fit."""

    due: bool = False
    interrupted: bool = False
    terminated: bool = False
    requeue: bool = False

    @property
    def end_the_fit(self) -> bool:
        return self.interrupted or self.terminated or self.requeue


class TimedWriter:
    """A thread for writes that fall due every so many seconds. One that is slow puts the next off."""

    def __init__(self, seconds: float, stack: ExitStack) -> None:
        self._seconds, self._due_at = seconds, time.monotonic() + seconds
        self._thread = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="BestCheckpoint"))
        self._writing: Future[None] | None = None

    def is_due(self) -> bool:
        """Tell whether it is time for a write. If the last one has failed, raise its exception."""
        if self._writing is not None:
            if not self._writing.done():
                return False
            self.wait()
        return time.monotonic() >= self._due_at

    def hurry(self) -> None:
        self._due_at = 0.0

    def start(self, prepare: Callable[[], Callable[[], None] | None]) -> None:
        """Call `prepare` now, and what it returns in the thread. Preparing takes at most a tenth of the time."""
        began = time.monotonic()
        if (finish := prepare()) is not None:
            self._writing = self._thread.submit(finish)
        self._due_at = time.monotonic() + max(self._seconds, 10 * (time.monotonic() - began))

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()


class Vote:
    """Gives ranks that keep in step the same reasons after the same batch, since all take part in a checkpoint.

    A solver's ranks vote after each step. A network's steps are short, so its ranks vote a few times a second.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._solver = module if implements(module := trainer.lightning_module, ShardedSolver) else None
        self._batches = self._batches_left = 1
        self._held_at = time.monotonic()

    def is_due(self) -> bool:
        """Call once after each batch."""
        self._batches_left -= 1
        return self._batches_left <= 0

    def hold(self, own: Reasons) -> Reasons:
        """Return the reasons that any rank has."""
        if self._solver is not None:
            return Reasons(*map(bool, self._solver.communicator.reduce_numbers(own)))
        strategy, now = self._trainer.strategy, time.monotonic()
        is_early = self._trainer.is_global_zero and now - self._held_at < _SECONDS_BETWEEN_VOTES / 2
        is_late = self._trainer.is_global_zero and now - self._held_at > _SECONDS_BETWEEN_VOTES * 2
        votes = torch.tensor([is_early, is_late, *own], dtype=torch.float32, device=strategy.root_device)
        is_early, is_late, *reasons = map(bool, strategy.reduce(votes, reduce_op="sum").tolist())
        self._batches = self._batches_left = 1 if is_late else self._batches * (1 + is_early)
        self._held_at = now
        return Reasons(*reasons)
