"""How ranks that keep in step learn that one of them has failed, died or frozen. A collective would only wait."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from lightning_kan._distributed.exchange.server import START_UP_SECONDS
from lightning_kan._distributed.membership import WorkerError
from lightning_kan._distributed.transport import Link

_SECONDS_TO_LEARN_WHY = 3.0


class Watch:
    """Threads that listen to, and send signs of life over, the links to some ranks.

    Rank 0 has a link to every other rank and passes the first failure on. Any other rank has only its link to rank 0.
    """

    def __init__(self, links: dict[int, Link], timeout: float) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self._links, self._timeout = links, timeout
        self._changed, self._sending = threading.Condition(), threading.Lock()
        self._failure: str | None = None
        self._closed = False
        self._present = set(links)
        self._said: dict[int, dict[str, Any]] = {rank: {} for rank in links}
        # Until a rank has spoken once it is still importing.
        self._deadlines = dict.fromkeys(links, time.monotonic() + START_UP_SECONDS)
        self._threads = [threading.Thread(target=self._listen, args=(rank,), daemon=True) for rank in links]
        self._threads.append(threading.Thread(target=self._beat, daemon=True))
        for thread in self._threads:
            thread.name = "kan_ps-watch"
            thread.start()

    def tell(self, ask: str, **details: Any) -> None:
        with self._sending:
            for link in self._links.values():
                with contextlib.suppress(ConnectionError):
                    link.send({"ask": ask, **details})

    def hear(self, ask: str) -> list[dict[str, Any]]:
        """Wait until every linked rank has said this. Raises `WorkerError` if the job fails first."""
        with self._changed:
            while not all(ask in said for said in self._said.values()):
                self.check()
                self._changed.wait(0.1)
            return [said[ask] for said in self._said.values()]

    def check(self, something_is_wrong: bool = False) -> None:
        """Raise `WorkerError` if the job has failed. After a failed collective, wait a moment to be told the cause."""
        with self._changed:
            if something_is_wrong:
                self._changed.wait_for(lambda: self._failure is not None, _SECONDS_TO_LEARN_WHY)
            if self._failure is not None:
                raise WorkerError(self._failure)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for link in self._links.values():
            link.close()
        for thread in self._threads:
            thread.join()

    def _listen(self, rank: int) -> None:
        try:
            while True:
                header = self._links[rank].receive().header
                if header["ask"] == "fail":
                    return self._fail(header.get("reason") or f"rank {rank} failed:\n{header['traceback']}")
                with self._changed:
                    self._said[rank][header["ask"]] = header
                    self._deadlines[rank] = time.monotonic() + self._timeout
                    self._changed.notify_all()
                    if header["ask"] == "leave":
                        return self._present.discard(rank)
        except ConnectionError:
            self._fail(f"rank {rank} died or was cut off, and a solver cannot go on without its share")

    def _beat(self) -> None:
        interval = min(1.0, self._timeout / 4)
        while True:
            self.tell("alive")
            began = time.monotonic()
            with self._changed:
                if self._changed.wait_for(lambda: self._closed or self._failure is not None, interval):
                    return
                # If this process was itself held up, what the others sent meanwhile has not been read yet.
                delay = time.monotonic() - began - interval
                self._deadlines = {rank: deadline + delay for rank, deadline in self._deadlines.items()}
                silent = [rank for rank in self._present if time.monotonic() > self._deadlines[rank]]
            if silent:
                self._fail(f"rank {silent[0]} gave no sign of life for {self._timeout:g} seconds")

    def _fail(self, reason: str) -> None:
        with self._changed:
            if self._closed or self._failure is not None:
                return
            self._failure = reason
            self._changed.notify_all()
        if 0 not in self._links:
            self.tell("fail", reason=reason)
        self.on_failure()
