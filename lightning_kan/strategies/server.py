"""The parameter server: a thread for each worker, all inside rank 0's process.

Each thread answers its own worker's requests, so a slow or dead worker holds up nobody else:

| Request | Carries | Reply |
|---|---|---|
| `gather` | a block | every worker's block, once all have asked; never used during training |
| `exchange` | weights, perhaps a gradient | at once: the server's weights, perhaps a gradient, news, the stop flag |
| `finish` | the last weights, if any are new | nothing, once all have finished |
| `leave`, `fail` | for `fail`, a traceback | none: the thread ends |
"""

import copy
import logging
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_kan.job import JobReport, WorkerReport
from lightning_kan.strategies.rules import Rule, Vector
from lightning_kan.strategies.transport import Link, Message

log = logging.getLogger(__name__)


class WorkerError(RuntimeError):
    """A worker raised an exception, or the job lost more workers than it can spare."""


class Server:
    """Serve `links[rank]` to each worker until `close`.

    A worker other than rank 0 that dies, or says nothing for `timeout` seconds, is dropped, and `on_drop(rank)` is
    called. That fails the job if training has not begun, or if fewer than `min_workers` are left. A failure is kept
    for `raise_if_failed`, and ends every wait.
    """

    def __init__(
        self, links: list[Link], *, timeout: float, min_workers: int, on_drop: Callable[[int], None] | None = None
    ) -> None:
        self._links = links
        self._timeout = timeout
        self._min_workers = min_workers
        self._on_drop = on_drop
        self._changed = threading.Condition()
        self._workers = [WorkerReport(rank) for rank in range(len(links))]
        self._present = set(range(len(links)))
        self._finished: set[int] = set()
        self._gathering: dict[int, Any] = {}
        self._rule: Rule | None = None
        self._news: list[Any] = []
        self._stop = False
        self._failure: str | None = None
        self._closed = False
        self._began = self._last_heard = 0.0
        self.version = 0
        """How many updates the weights have taken in."""
        for link in links[1:]:
            link.set_timeout(timeout)
        self._threads = [
            threading.Thread(target=self._serve, args=(rank,), name=f"kan_ps-server-{rank}", daemon=True)
            for rank in range(len(links))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def rule(self) -> Rule:
        assert self._rule is not None, "training has not begun"
        return self._rule

    def begin(self, rule: Rule) -> None:
        with self._changed:
            self._rule = rule
            self._began = self._last_heard = time.perf_counter()

    def announce(self, news: Any) -> None:
        with self._changed:
            self._news.append(news)

    def report(self) -> JobReport:
        with self._changed:
            return JobReport(copy.deepcopy(self._workers), self._last_heard - self._began)

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise WorkerError(self._failure)

    def wait_until_others_leave(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._present <= {0} or self._failure is not None)
        self.raise_if_failed()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for link in self._links:
            link.close()
        for thread in self._threads:
            thread.join()

    def _serve(self, rank: int) -> None:
        link = self._links[rank]
        answers = {"gather": self._gather, "exchange": self._exchange, "finish": self._finish}
        try:
            while (request := link.receive()).header["ask"] in answers:
                with self._changed:
                    reply = answers[request.header["ask"]](rank, request)
                link.send(*reply)
            if request.header["ask"] == "fail":
                self._fail(f"worker {rank} failed:\n\n{request.header['traceback']}")
        except TimeoutError:
            self._drop(rank, f"it was silent for {self._timeout:g} seconds")
        except ConnectionError:
            self._drop(rank, "its process ended")
        except Exception:
            self._fail(f"the server failed to answer worker {rank}:\n\n{traceback.format_exc()}")
        finally:
            with self._changed:
                self._present.discard(rank)
                self._changed.notify_all()
            link.close()

    def _gather(self, rank: int, request: Message) -> Message:
        blocks = self._gathering
        blocks[rank] = request.blocks[0]
        self._wait_for(lambda: self._present <= blocks.keys())
        if self._gathering is blocks:
            self._gathering = {}
        return Message({}, [blocks[sender] for sender in sorted(blocks)])

    def _exchange(self, rank: int, request: Message) -> Message:
        accepted, gradient = self._take_update(rank, request)
        self._workers[rank].exchanges += 1
        header = {"refused": not accepted, "stop": self._stop, "news": self._news[request.header["heard"] :]}
        return Message(header, [block.view(np.uint8) for block in (self.rule.weights, gradient) if block is not None])

    def _finish(self, rank: int, request: Message) -> Message:
        self._take_update(rank, request)
        self._finished.add(rank)
        self.rule.finish(rank)
        self._wait_for(lambda: self._present <= self._finished)
        return Message({}, [])

    def _take_update(self, rank: int, request: Message) -> tuple[bool, Vector | None]:
        worker = self._workers[rank]
        worker.steps, worker.rows = request.header["steps"], request.header["rows"]
        self._last_heard = time.perf_counter()
        if request.header["stop"] and not self._stop:
            self._stop = True
            log.info("Worker %d asked the job to stop.", rank)
        if not request.blocks:
            return True, None
        weights, *gradients = (block.view(self.rule.weights.dtype) for block in request.blocks)
        if not np.isfinite(weights).all():
            worker.refused += 1
            if worker.refused.bit_count() == 1:
                log.warning(
                    "Worker %d sent weights with NaN or infinity at its step %d (%d times so far). They were refused, "
                    "and it starts again from the server's.",
                    *(rank, worker.steps, worker.refused),
                )
            return False, None
        self.version += 1
        # Under a loss scaler a gradient overflows now and then while the weights stay sound.
        gradient = gradients[0] if gradients and np.isfinite(gradients[0]).all() else None
        return True, self.rule.merge(rank, weights, gradient)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._changed.notify_all()
        self._changed.wait_for(lambda: condition() or self._closed or self._failure is not None)
        if self._closed or self._failure is not None:
            raise ConnectionError("the job has ended")

    def _drop(self, rank: int, reason: str) -> None:
        with self._changed:
            if self._closed or self._failure is not None:
                return
            if self._rule is None:
                self._fail(f"worker {rank} was lost before training began: {reason}")
            elif rank in self._finished:
                log.warning("Worker %d was lost after its last step: %s.", rank, reason)
            else:
                self._workers[rank].lost = reason
                self.rule.lose(rank)
                self.version += bool(self.version)
                left = sum(worker.lost is None for worker in self._workers)
                if left < self._min_workers:
                    self._fail(f"worker {rank} was lost ({reason}): {left} left, but min_workers={self._min_workers}")
                else:
                    log.warning("Worker %d was lost: %s. The job goes on without its share of the rows.", rank, reason)
        if self._on_drop is not None:
            self._on_drop(rank)

    def _fail(self, failure: str) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self._changed.notify_all()
