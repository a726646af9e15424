"""Signal handlers that take the place of Lightning's for one fit, and only take note.

Lightning's own act within a step and on one rank, so a solver's ranks fall out of step. They also leave before
`on_fit_end`, where a solver writes its result.
"""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_kan._lightning.patches import without_signal_handlers
from lightning_kan._lightning.slurm import requeue_signal
from lightning_kan._lightning.trainer import async_worker


class Signals:
    """The signals that this process has caught since it was made, until `stack` closes.

    Attributes:
        interrupted: Whether Ctrl-C came. Without `defer_ctrl_c`, and the second time, that raises as usual.
        terminated: Whether SIGTERM came.
        requeue: Whether SLURM's requeue signal came.
    """

    def __init__(self, trainer: Trainer, stack: ExitStack, *, defer_ctrl_c: bool) -> None:
        self.interrupted = self.terminated = self.requeue = False
        self._trainer, self._stack = trainer, stack
        # An asynchronous worker may be waiting for the others, and then runs no hook that could act on a note.
        self._may_be_waiting = async_worker(trainer) is not None
        self._earlier: dict[int, Any] = {}
        trainer._signal_connector.received_sigterm = False
        stack.enter_context(without_signal_handlers(trainer))
        if threading.current_thread() is not threading.main_thread():
            return
        self._handle(signal.SIGTERM, self._note_sigterm)
        # Lightning ignores Ctrl-C while it shuts down, so even a handler that stays must be put back.
        usual = signal.getsignal(signal.SIGINT)
        self._handle(signal.SIGINT, self._note_interrupt if defer_ctrl_c and callable(usual) else usual)
        if (number := requeue_signal(trainer)) is not None and signal.getsignal(number) == signal.SIG_DFL:
            self._handle(number, self._note_requeue)

    def end_fit(self) -> None:
        """Have this rank raise `SIGTERMException` at its next check between batches."""
        self._trainer._signal_connector.received_sigterm = True

    def _handle(self, number: int, handler: Callable[..., Any] | int | None) -> None:
        if signal.getsignal(number) is not None:  # One that was not set from Python could not be put back.
            self._earlier[number] = signal.signal(number, handler)
            self._stack.callback(signal.signal, number, self._earlier[number])

    def _note_interrupt(self, number: int, frame: Any) -> None:
        self.interrupted = True
        signal.signal(number, self._earlier[number])

    def _note_sigterm(self, number: int, frame: Any) -> None:
        self.terminated = True
        if self._may_be_waiting:
            self.end_fit()
        if callable(earlier := self._earlier.get(number)):
            earlier(number, frame)

    def _note_requeue(self, number: int, frame: Any) -> None:
        self.requeue = True
        if self._may_be_waiting and self._trainer.is_global_zero:
            self.end_fit()
