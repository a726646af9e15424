"""Which workers are still in the job, and waiting for them without waiting for ever."""

import math
import threading
import time
from collections.abc import Callable


class WorkerError(RuntimeError):
    """A worker raised an exception, or the job lost more workers than it can spare."""


class Roster:
    """Every method but `raise_if_failed` is called with `changed` held.

    Silence costs nothing while the others have work, and may be a long compilation. So a worker is given up for it only
    while somebody is waiting for that worker: `on_silence(rank, reason)` must then `remove` it.
    """

    def __init__(self, workers: int, timeout: float, on_silence: Callable[[int, str], None]) -> None:
        self.changed = threading.Condition()
        self.present = set(range(workers))
        self.timeout = timeout
        self.deadline = math.inf
        """When every worker that is still being waited for is given up, silent or not."""
        self.ended = False
        self._failure: str | None = None
        self._heard = [time.monotonic()] * workers
        self._waiting: set[int] = set()
        self._on_silence = on_silence

    def hear(self, rank: int) -> None:
        self._heard[rank] = time.monotonic()

    def remove(self, rank: int) -> None:
        self.present.discard(rank)
        self.changed.notify_all()

    def end(self, failure: str | None = None) -> None:
        """End every wait. Only the first cause is kept."""
        if not self.ended:
            self.ended, self._failure = True, failure
        self.changed.notify_all()

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise WorkerError(self._failure)

    def wait_for(self, rank: int, condition: Callable[[], bool]) -> None:
        """Wait on behalf of `rank`. Raises `ConnectionError` if the job ends first."""
        self._waiting.add(rank)
        self.changed.notify_all()
        try:
            while not (self.ended or condition()):
                if not self._give_up_the_silent():
                    self.changed.wait(0.2)
        finally:
            self._waiting.discard(rank)
            self.hear(rank)
        if self.ended:
            raise ConnectionError("the job has ended")

    def _give_up_the_silent(self) -> bool:
        now = time.monotonic()
        # Rank 0 hosts the server, so there is no job without it.
        for rank in self.present - self._waiting - {0}:
            if now > self.deadline:
                self._on_silence(rank, "it did not stop in time")
            elif now - self._heard[rank] > self.timeout:
                self._on_silence(rank, f"it made no progress for {self.timeout:g} seconds")
            else:
                continue
            return True
        return False
