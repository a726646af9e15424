"""A background thread with a bounded queue, which never makes the submitter wait."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Evaluator(Generic[Item, Outcome]):
    """A thread that applies `work` to items in order. When `max_waiting` wait, a new one displaces the oldest."""

    def __init__(self, work: Callable[[Item], Outcome], max_waiting: int) -> None:
        self.skipped = 0
        self._work = work
        self._waiting: deque[Item] = deque(maxlen=max_waiting)
        self._outcomes: deque[Outcome] = deque()
        self._error: BaseException | None = None
        self._closing = self._busy = False
        self._changed = threading.Condition()
        threads, started = torch.get_num_threads(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(threads, started), name="BackgroundScore", daemon=True)
        self._thread.start()
        started.wait()
        torch.set_num_threads(threads)  # The last count that was set is also the one that new threads begin with.

    def submit(self, item: Item) -> None:
        with self._changed:
            self.skipped += len(self._waiting) == self._waiting.maxlen
            self._waiting.append(item)
            self._changed.notify()

    def take(self) -> list[Outcome]:
        """Return the outcomes since the last call. Once those are all taken, raise the exception that ended `work`."""
        outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
        if not outcomes and self._error is not None:
            raise self._error
        return outcomes

    def catch_up(self) -> None:
        """Wait until every waiting item is done, or `work` has failed."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._busy) or self._error is not None)

    def finish(self) -> None:
        """Let every waiting item be done, and end the thread."""
        self._close()
        self._thread.join()

    def abandon(self, seconds: float) -> None:
        """Drop the waiting items, and give the one in hand some seconds to end."""
        with self._changed:
            self._waiting.clear()
        self._close()
        self._thread.join(seconds)

    def _close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()

    def _run(self, threads: int, started: threading.Event) -> None:
        try:
            try:
                # A second full team would outnumber the cores, and OpenMP then puts training's own team to sleep too.
                torch.set_num_threads(max(1, min(threads, torch.get_num_threads()) // 4))
            finally:
                started.set()
            while True:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._waiting or self._closing)
                    if not self._waiting:
                        return
                    item, self._busy = self._waiting.popleft(), True
                self._outcomes.append(self._work(item))
                del item
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
