"""Which ranks are alive, and waiting for them without waiting for ever. The server and a solver's ranks both use it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable

log = logging.getLogger(__name__)

START_UP_SECONDS = 1800.0
SECONDS_BETWEEN_NOTICES = 60.0
_SECONDS_BETWEEN_LOOKS = 0.2


class WorkerError(RuntimeError):
    """A worker raised an exception, or the job lost more workers than it can spare."""


class NotNeededError(Exception):
    """A late worker was ready only as the job ended."""


def say_awaited(ranks: Iterable[int]) -> None:
    """Say who holds up the start of a job, which would otherwise look like a hang."""
    log.warning(
        "Still waiting for rank %s to start. One that is silent for %g minutes ends the job.",
        *(", ".join(map(str, sorted(ranks))), START_UP_SECONDS / 60),
    )


class Membership:
    """The ranks that are present, when each was last heard, and the job's first failure.

    A rank is given up for its silence only while somebody waits, since it costs nothing otherwise and may be a long
    compilation. `on_silence(rank, reason)` must then `remove` it or `end` the job. Every method but `raise_if_failed`
    is called with `changed` held. The rank `own` is never given up.

    Attributes:
        timeout: The longest silence from the next `hear` on. Until its first word a rank has `START_UP_SECONDS`.
        deadline: When every rank that is still being waited for is given up, silent or not.
        is_starting: Whether even the ranks that have spoken are still starting. The log names those that take long.
    """

    def __init__(self, ranks: Iterable[int], own: int, timeout: float, on_silence: Callable[[int, str], None]) -> None:
        self.changed = threading.Condition()
        self.present = set(ranks)
        self.timeout = timeout
        self.deadline = math.inf
        self.is_starting = self.ended = False
        self.failure: str | None = None
        self._own, self._on_silence = own, on_silence
        self._awake_at = time.monotonic()
        self._silent_from = dict.fromkeys(self.present, self._awake_at + START_UP_SECONDS)
        self._waiting: set[int] = set()
        self._unheard = set(self.present)
        self._notice_at = self._awake_at + SECONDS_BETWEEN_NOTICES

    def hear(self, rank: int) -> None:
        self._silent_from[rank] = time.monotonic() + self.timeout
        self._unheard.discard(rank)

    def add(self, rank: int) -> None:
        self.present.add(rank)
        self.hear(rank)

    def remove(self, rank: int) -> None:
        self.present.discard(rank)
        self.changed.notify_all()

    def end(self, failure: str | None = None) -> None:
        """End every wait. Only the first cause is kept."""
        if not self.ended:
            self.ended, self.failure = True, failure
        self.changed.notify_all()

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise WorkerError(self.failure)

    def wait_for(self, rank: int, condition: Callable[[], bool]) -> None:
        """Wait on behalf of `rank`, which counts as alive meanwhile. Raises `ConnectionError` if the job ends first."""
        self._waiting.add(rank)
        self.changed.notify_all()
        try:
            while not (self.ended or condition()):
                if not self._give_up_the_silent():
                    self._sleep(min(_SECONDS_BETWEEN_LOOKS, self.timeout / 4))
        finally:
            self._waiting.discard(rank)
            self.hear(rank)
        if self.ended:
            raise ConnectionError("the job has ended")

    def _sleep(self, seconds: float) -> None:
        self._awake_at = time.monotonic()
        self.changed.wait(seconds)
        # If this process was itself held up, what the others sent meanwhile has not been read yet.
        held_up, self._awake_at = max(0.0, time.monotonic() - self._awake_at - seconds), time.monotonic()
        self._silent_from = {rank: moment + held_up for rank, moment in self._silent_from.items()}

    def _give_up_the_silent(self) -> bool:
        now = time.monotonic()
        awaited = self.present - self._waiting - {self._own}
        if now > self._notice_at:
            self._notice_at = now + SECONDS_BETWEEN_NOTICES
            if starting := awaited if self.is_starting else awaited & self._unheard:
                say_awaited(starting)
        for rank in awaited:
            if now > min(self.deadline, self._silent_from[rank]):
                silence = f"it made no progress for {self.timeout:g} seconds"
                self._on_silence(rank, "it did not stop in time" if now > self.deadline else silence)
                return True
        return False
