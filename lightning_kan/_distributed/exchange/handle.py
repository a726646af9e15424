"""Rank 0's hold on the server, which runs in a process of its own."""

import contextlib
import logging
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from numpy.typing import NDArray
from torch.optim import Optimizer

from lightning_kan._core.scaling import JobReport, WorkerReport
from lightning_kan._distributed.batches.ledger import Undone
from lightning_kan._distributed.exchange.client import Line, ServerGoneError
from lightning_kan._distributed.exchange.rules import Vector
from lightning_kan._distributed.exchange.stepping import packed
from lightning_kan._distributed.membership import START_UP_SECONDS, WorkerError
from lightning_kan._distributed.transport.link import Block, Link, Message

_FEWEST_SILENT_SECONDS = 5.0
_GONE = "the parameter server's process ended: resume from the last checkpoint"


class ServerHandle:
    """Makes the owner's requests of `Job`, which documents them. `on_drop(rank, life)` is to end a lost worker.

    The server is given up once it has been silent for `timeout` seconds.
    """

    def __init__(
        self, links: Sequence[Link], timeout: float, on_drop: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self.lost = 0
        """How many workers were lost during training."""
        self.is_asked_to_requeue = self.is_gone = self._is_closed = False
        self._failure: str | None = None
        self._line, self._events, self._on_drop = Line(links[0]), links[1], on_drop
        self._longest_silence, self._looked_at = max(timeout, _FEWEST_SILENT_SECONDS), time.monotonic()
        self._silence = -START_UP_SECONDS
        self._line.tell({"ask": "owner"})
        self._thread = threading.Thread(target=self._listen, name="kan_ps-events", daemon=True)
        self._thread.start()

    def raise_if_failed(self, something_is_wrong: bool = False) -> None:
        """Go by the server's latest word. After a request has failed, ask it afresh."""
        if something_is_wrong:
            self.version()
        self._count_silence()
        if self._failure is not None:
            raise WorkerError(self._failure)

    def offer(self, offer: dict[str, Any]) -> None:
        """Say what joiners are told along with the payload, or under "refusal" why there is none."""
        self._line.ask({"ask": "offer", "offer": offer})

    def begin(self, mode: str, weights: Vector, workers: int, optimizer: Optimizer | None) -> None:
        blocks: list[NDArray[Any]] = [weights, np.frombuffer(b"" if optimizer is None else packed(optimizer), np.uint8)]
        self._ask("begin", blocks, mode=mode, dtype=weights.dtype.name, workers=workers)

    def version(self) -> int:
        return int(self._ask("version").header["version"])

    def state(self) -> tuple[Block, Undone | None]:
        """The weights last only until the next request."""
        header, (weights,) = self._ask("state")
        return weights, header["undone"] and Undone(*header["undone"])

    def undone(self, trained_by_rank_zero: int) -> Undone | None:
        undone = self._ask("undone", trained=trained_by_rank_zero).header["undone"]
        return None if undone is None else Undone(*undone)

    def optimizer_state(self) -> dict[int, Any]:
        return dict(apply_to_collection(pickle.loads(self._ask("optimizer").blocks[0].data), np.ndarray, torch.tensor))

    def announce(self, news: Any) -> None:
        self._ask("announce", news=news)

    def interrupt(self) -> None:
        self._ask("interrupt")

    def report(self) -> JobReport:
        header = self._ask("report").header
        return JobReport([WorkerReport(**worker) for worker in header["workers"]], header["seconds"])

    def wait_until_others_leave(self) -> None:
        self._ask("wait")
        self.raise_if_failed()

    def close(self) -> None:
        """End the server, after reading the rest of its log."""
        if self._is_closed:
            return
        self._is_closed = True
        self._line.tell({"ask": "leave"})
        self._thread.join(1.0)
        self._line.close()
        self._events.hang_up()
        self._thread.join()
        self._events.close()

    def _ask(self, ask: str, blocks: Sequence[NDArray[Any]] = (), **details: Any) -> Message:
        coming = self._line.ask({"ask": ask, **details}, blocks)
        while not wait([coming], 0.1).done:
            self._count_silence()
        try:
            reply = coming.result()
        except ServerGoneError:
            self.is_gone = True
            raise WorkerError(self._failure or _GONE) from None
        self._failure = self._failure or reply.header["failure"]
        if "failed" in reply.header:
            self.raise_if_failed()
        return reply

    def _count_silence(self) -> None:
        # A long time between two looks may be a pause of this process, or of the whole job.
        earlier, self._looked_at = self._looked_at, time.monotonic()
        self._silence += min(self._looked_at - earlier, 1.0)
        if self._silence > self._longest_silence:
            self.is_gone, self._failure = True, self._failure or _GONE.replace("ended", "froze")
            self._line.hang_up()

    def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                status, self._silence = self._events.receive().header, 0.0
                for name, level, message in status["log"]:
                    logging.getLogger(name).log(level, "%s", message)
                for rank, life, has_left in status["dropped"][self.lost :]:
                    if not has_left:
                        self._on_drop(rank, life)
                self.lost, self.is_asked_to_requeue = len(status["dropped"]), status["requeue"]
                self._failure = self._failure or status["failure"]
        self.is_gone, self._failure = True, self._failure or _GONE
