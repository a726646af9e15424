"""Running Lightning's epochs on claimed batches, so that they, the schedules and the bar follow the whole job."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_kan._distributed.batches.ledger import Claims
from lightning_kan._distributed.batches.order import drawing
from lightning_kan._distributed.batches.position import DataPosition, planned_steps
from lightning_kan._distributed.batches.sampler import WorkerSampler
from lightning_kan._lightning.loops import AsyncFitLoop
from lightning_kan._lightning.patches import progress_bar_showing
from lightning_kan._lightning.trainer import seconds_between_validations


class ClaimedEpochs:
    """The loop's `OpenEpochs`: each of this worker's epochs is its claims up to the first from a later epoch.

    It never waits for the others at the end of an epoch, and it skips an epoch of which it has claimed nothing.
    """

    def __init__(
        self, loop: AsyncFitLoop, sampler: WorkerSampler, claims: Claims, start: DataPosition, stack: ExitStack
    ) -> None:
        self.reached = start.reached
        """The whole job's position, as far as this worker knows."""
        self._loop = loop
        self._trainer = trainer = loop.trainer
        self._sampler = sampler
        self._claims = claims
        self._start = start
        self._batches = start.batches
        self._order: tuple[int, list[Any]] | None = None
        self._done_after: list[int] = []
        self._mopping_up = False
        self._in_weights = 0
        # A job that `max_steps` ends goes by each worker's own steps.
        epochs, self._planned_steps = trainer.max_epochs or 0, start.planned_steps
        self._schedules_follow = epochs > 0 and not 0 <= trainer.max_steps <= epochs * planned_steps(trainer)
        self._scheduled = self._steps_at(start.reached)
        self._validated = self._intervals_until(start.reached)
        loop.open_epochs(self)
        stack.enter_context(progress_bar_showing(trainer, self._batches, self._batch_on_the_bar))

    @property
    def progress(self) -> float:
        """How many epochs the whole job has done."""
        return self.reached / self._batches

    @property
    def scheduler_steps_taken(self) -> int:
        return self._scheduled if self._schedules_follow else self._trainer.global_step

    def settle(self) -> int:
        """Return how many of its claims this worker has been through."""
        if processed := min(self._loop.batches_processed, len(self._done_after)):
            self._claims.drop_until(self._done_after[processed - 1])
            if (stepped := processed - self._loop.batches_awaiting_a_step) > 0:
                self._in_weights = self._done_after[stepped - 1]
        return self._claims.done

    def trained(self) -> int:
        """Return how many of those are in its weights, which leaves out any whose gradient is still accumulating."""
        self.settle()
        return self._in_weights

    def begin_batch(self) -> None:
        if (claim := self._claims.get(self.settle())) is not None:
            self.reached = max(self.reached, claim.reached + 1)

    def mop_up(self) -> None:
        """After the last epoch, train on batches that another worker has left."""
        self._claims.start_again()
        if self._claims.get(self._claims.done) is not None:
            self._mopping_up = True
            self._loop.advance()  # One more epoch's batches, without its hooks and without counting it.

    def next_epoch(self) -> int | None:
        claim = self._claims.get(self._claims.done)
        return None if claim is None else claim.position // self._batches

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.settle()
            self._done_after = []
        if not self._loop.is_stopping:
            # Anything left is what the module chose to skip, by returning -1 from `on_train_batch_start`.
            self._claims.drop_until(self._claims.done + sum(1 for _ in self._positions()))
            self._in_weights = self._claims.done

    @contextmanager
    def making_iterator(self) -> Iterator[None]:
        # Only Lightning's own iterator gets the claims. A hook that reads the loader sees an ordinary share.
        self._sampler.claimed = self._claimed_batches
        try:
            yield
        finally:
            self._sampler.claimed = None

    def _positions(self) -> Iterator[tuple[int, int]]:
        index = self._claims.done
        end = math.inf if self._mopping_up else (self._trainer.current_epoch + 1) * self._batches
        while (claim := self._claims.get(index)) is not None and claim.position < end:
            index += 1
            yield index, claim.position

    def _claimed_batches(self) -> Iterator[Any]:
        for done, position in self._positions():
            epoch, place = divmod(position, self._batches)
            # One batch, unless the sampler gives more or fewer than it did when it was measured.
            batches = self._order_of(epoch)[place :: self._batches]
            for number, batch in enumerate(batches, start=1):
                self._done_after.append(done if number == len(batches) else done - 1)
                yield batch

    def _order_of(self, epoch: int) -> list[Any]:
        if self._order is None or self._order[0] != epoch:
            whole = self._sampler.whole
            with drawing(whole, epoch, self._start.recorded.get(epoch, self._start.seed)):
                order = list(whole)
            self._order = epoch, order[: self._batches] if self._start.limited else order
        return self._order[1]

    def _intervals_until(self, position: int) -> int:
        """Count the validations that the whole job owes by this position, if they are spaced by batches."""
        trainer = self._trainer
        if seconds_between_validations(trainer) is not None:
            return 0
        given: Any = trainer.val_check_interval
        # As under `ddp`, a whole number counts the batches of one worker with an equal share.
        interval = max(1, given * trainer.world_size if isinstance(given, int) else int(given * self._batches))
        if isinstance(given, int) and trainer.check_val_every_n_epoch is None:
            return position // interval
        interval, (epoch, within) = min(interval, self._batches), divmod(position, self._batches)
        return epoch * (self._batches // interval) + within // interval

    def validation_is_due(self, is_last_batch: bool) -> bool:
        # Whatever falls at the end of an epoch waits for this worker's own last batch of it.
        end = (self._trainer.current_epoch + 1) * self._batches
        owed = self._intervals_until(end if is_last_batch else min(self.reached, end - 1))
        earlier, self._validated = self._validated, max(owed, self._validated)
        return owed > earlier or (self._mopping_up and is_last_batch)

    def _steps_at(self, position: int) -> int:
        return position * self._planned_steps // self._batches

    def scheduler_steps(self, interval: str) -> int:
        if interval == "epoch":
            return 0 if self._mopping_up else 1
        if not self._schedules_follow:
            return 1
        earlier, self._scheduled = self._scheduled, self._steps_at(self.reached)
        return self._scheduled - earlier

    def _batch_on_the_bar(self) -> int:
        return min(max(self.reached - self._trainer.current_epoch * self._batches, 1), self._batches) - 1
