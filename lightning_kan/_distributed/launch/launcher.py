"""Joining this process to a job for the length of one `fit`. Lightning's launchers end every worker when one dies."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_kan._core import quiet
from lightning_kan._core.protocols import is_solver
from lightning_kan._distributed.exchange.client import Client, ServerGoneError
from lightning_kan._distributed.exchange.server import Server
from lightning_kan._distributed.launch.placement import Placement
from lightning_kan._distributed.transport import Link
from lightning_kan._lightning import internals
from lightning_kan._lightning.trainer import callbacks_of, scores_in_background
from lightning_kan.strategies.in_step import InStepStrategy
from lightning_kan.strategies.start_up import started


class Launcher:
    """Run `fit` on all workers, within `fitting(trainer)`, and anything else in the calling process alone.

    However `fit` ends, no process that it started outlives it. A solver's fit is handed to `InStepStrategy`.
    """

    is_interactive_compatible = True

    def __init__(
        self, fitting: Callable[[Trainer], AbstractContextManager[None]], *, timeout: float, min_workers: int
    ) -> None:
        self.placement = Placement()
        self.client: Client | None = None
        self.server: Server | None = None
        self.evaluating = False
        self._fitting = fitting
        self._timeout = timeout
        self._min_workers = min_workers

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Trainer) -> Any:
        with ExitStack() as stack:
            if trainer.state.fn != TrainerFn.FITTING:
                self.evaluating = True
                stack.callback(setattr, self, "evaluating", False)
                return function(*arguments)
            if scores_in_background(trainer):  # Lightning gives this warning before the callback's first hook.
                stack.enter_context(quiet.ignoring(quiet.NO_VALIDATION_STEP))
            if is_solver(trainer.lightning_module):
                strategy = InStepStrategy(trainer.strategy, self.placement, self._timeout)
                stack.enter_context(internals.under_strategy(trainer, strategy))
                return strategy.launcher.launch(function, *arguments, trainer=trainer)
            if self.client is None and self.placement.world_size > 1:
                stack.enter_context(self._in_job(trainer, arguments))
            if self.client is not None and self.server is None:
                stack.enter_context(self._reporting_to_server(self.client))
            with self._fitting(trainer):
                return function(*arguments)

    def join(self, rank: int, link: Link) -> None:
        """Make this process, which was started by another, the worker at the end of `link`."""
        self.placement, self.client = self.placement.of_child(rank), Client(link, rank, self._timeout)

    def kill(self, signum: int) -> None:
        """Lightning calls this on SIGTERM. This process then leaves `fit` by an exception, which ends its workers."""

    @contextmanager
    def _in_job(self, trainer: Trainer, fit_arguments: tuple[Any, ...]) -> Iterator[None]:
        if any(callbacks_of(trainer, kind) for kind in (LearningRateFinder, BatchSizeFinder)):
            raise ValueError("Lightning's tuners need workers that keep in step: tune with devices=1, then train")
        with ExitStack() as stack:
            own, to_ranks, children = stack.enter_context(
                started(self.placement, trainer, fit_arguments, self._timeout)
            )
            stack.callback(self._disconnect)
            self.client = Client(own, self.placement.rank, self._timeout)
            if to_ranks:
                self.server = Server(
                    to_ranks, timeout=self._timeout, min_workers=self._min_workers, on_drop=children.kill
                )
            self.client.check = lambda: self._check(trainer)
            yield
            if self.server is not None:
                self.server.wait_until_others_leave()
            children.wait_for_exit()

    @contextmanager
    def _reporting_to_server(self, client: Client) -> Iterator[None]:
        try:
            yield
        except (ServerGoneError, SIGTERMException):
            raise
        except (Exception, SystemExit):
            _say_goodbye(client, traceback.format_exc())
            raise
        _say_goodbye(client, None)

    def _check(self, trainer: Trainer) -> None:
        if self.server is not None:
            self.server.raise_if_failed()
        if trainer.received_sigterm:
            raise SIGTERMException

    def _disconnect(self) -> None:
        for part in (self.server, self.client):
            if part is not None:
                part.close()
        self.server = self.client = None


def _say_goodbye(client: Client, failure: str | None) -> None:
    # Rank 0 may end this process as soon as it hears.
    sys.stdout.flush()
    sys.stderr.flush()
    client.leave(failure)
