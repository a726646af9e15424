"""The parameter server: a thread for each worker, all inside rank 0's process.

Each thread answers its own worker's requests, so a slow or dead worker holds up nobody else:

| Request | Carries | Reply |
|---|---|---|
| `gather` | a block | every worker's block, once all have asked; never used during training |
| `claim` | | at once: the next few batches |
| `exchange` | weights, perhaps a gradient | at once: the server's weights, perhaps a gradient, and news |
| `alive`, `requeue` | | at once: nothing |
| `finish` | the last weights, if any are new | once all have finished, nothing; sooner, word of batches left over |
| `leave`, `fail` | for `fail`, a traceback | none: the thread ends |

Every reply says whether the job is stopping.
"""

import copy
import logging
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_kan._core.scaling import JobReport, WorkerReport
from lightning_kan._distributed.batches.ledger import Chunk, Ledger, Undone
from lightning_kan._distributed.exchange.rules import Rule, Vector, faded
from lightning_kan._distributed.membership import START_UP_SECONDS, Membership
from lightning_kan._distributed.transport import Link, Message

log = logging.getLogger(__name__)

_SECONDS_TO_STOP = 10.0


class Server:
    """The parameter server, which answers each worker on `links[rank]` until `close`.

    A worker other than rank 0 is lost if it dies, or makes no progress for `timeout` seconds while the job waits for
    it. Its batches are then handed out again, and `on_drop(rank)` is called. That fails the job if training has not
    begun, or if fewer than `min_workers` are left. A failure is kept for `raise_if_failed`, and ends every wait.
    """

    def __init__(
        self, links: list[Link], *, timeout: float, min_workers: int, on_drop: Callable[[int], None] = lambda _: None
    ) -> None:
        self.version = 0
        """Grows whenever the weights change."""
        self.lost = 0
        """How many workers were lost during training."""
        self.is_asked_to_requeue = False
        self._links = links
        self._timeout = timeout
        self._min_workers = min_workers
        self._on_drop = on_drop
        self._members = Membership(range(len(links)), 0, START_UP_SECONDS, self._drop)
        self._members.is_starting = True
        self._lock = self._members.changed
        self.raise_if_failed = self._members.raise_if_failed
        self._workers = [WorkerReport(rank) for rank in range(len(links))]
        self._version_seen = [0] * len(links)
        self._finished: dict[int, bool] = {}
        """For each worker that has finished, whether it would take more batches."""
        self._gathering: dict[int, Any] = {}
        self._rule: Rule | None = None
        self._ledger: Ledger | None = None
        self._first_chunks: dict[int, Chunk] = {}
        self._news: list[Any] = []
        self._stop = False
        self._began = self._last_step = 0.0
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
        with self._lock:
            self._rule, self._members.timeout, self._members.is_starting = rule, self._timeout, False
            self._began = self._last_step = time.perf_counter()
            for rank in self._members.present:
                self._members.hear(rank)

    def state(self, trained_by_rank_zero: int = 0) -> tuple[Vector, Undone | None]:
        """Return the weights, and the batches that are not in them, as of one moment."""
        with self._lock:
            return self.rule.weights, None if self._ledger is None else self._ledger.undone(trained_by_rank_zero)

    def announce(self, news: Any) -> None:
        with self._lock:
            self._news.append(news)

    def interrupt(self) -> None:
        """Ask all workers to hand in their work, and give up those that have not within a few seconds."""
        with self._lock:
            self._stop, self._min_workers = True, 0
            self._members.deadline = time.monotonic() + _SECONDS_TO_STOP

    def report(self) -> JobReport:
        with self._lock:
            return JobReport(copy.deepcopy(self._workers), self._last_step - self._began)

    def wait_until_others_leave(self) -> None:
        with self._lock:
            try:
                self._members.wait_for(0, lambda: self._members.present <= {0})
            except ConnectionError:
                self.raise_if_failed()

    def close(self) -> None:
        with self._lock:
            self._members.end()
        for link in self._links:
            link.close()
        for thread in self._threads:
            thread.join()

    def _serve(self, rank: int) -> None:
        link, members = self._links[rank], self._members
        answers = {
            "gather": self._gather,
            "claim": self._claim,
            "exchange": self._exchange,
            "alive": lambda rank, request: Message({}, []),
            "requeue": self._requeue,
            "finish": self._finish,
        }
        failure = None
        try:
            while (request := link.receive()).header["ask"] in answers:
                with self._lock:
                    if rank not in members.present:
                        return
                    members.hear(rank)
                    header, blocks = answers[request.header["ask"]](rank, request)
                link.send(header | {"stop": self._stop}, blocks)
            if request.header["ask"] == "fail":
                failure = f"worker {rank} failed:\n\n{request.header['traceback']}"
        except ConnectionError:
            with self._lock:
                self._drop(rank, "its process or its connection ended")
        except Exception:
            failure = f"the server could not answer worker {rank}:\n\n{traceback.format_exc()}"
        finally:
            with self._lock:
                if failure is not None:
                    members.end(failure)
                members.remove(rank)
            link.close()

    def _gather(self, rank: int, request: Message) -> Message:
        blocks = self._gathering
        blocks[rank] = request.blocks[0]
        self._members.wait_for(rank, lambda: self._members.present <= blocks.keys())
        if self._gathering is blocks:
            self._gathering = {}
        return Message({}, [blocks[sender] for sender in sorted(blocks)])

    def _claim(self, rank: int, request: Message) -> Message:
        job = request.header["job"]
        if self._ledger is None:
            self._ledger = ledger = Ledger(job["batches"], job["epochs"], len(self._links), Undone(*job["undone"]))
            # Everyone gets a first chunk, so that a short job is not over before the slower starters have asked.
            training = sorted(self._members.present - self._finished.keys())
            self._first_chunks = {worker: (ledger.frontier, ledger.claim(worker)) for worker in training}
        elif job is not None and job["batches"] != self._ledger.batches:
            raise ValueError(
                f"its loader has {job['batches']} batches, but another worker's has {self._ledger.batches}: if each "
                "worker builds its own loader, say so with Trainer(use_distributed_sampler=False)"
            )
        chunk = self._first_chunks.pop(rank, None) or (self._ledger.frontier, self._ledger.claim(rank))
        return Message({"chunk": chunk}, [])

    def _exchange(self, rank: int, request: Message) -> Message:
        worker = self._workers[rank]
        worker.exchanges += 1
        worker.staleness += (self.version - self._version_seen[rank] - worker.staleness) / worker.exchanges
        accepted, gradient = self._take_update(rank, request)
        self._version_seen[rank] = self.version
        header: dict[str, Any] = {"start_again": not accepted, "news": self._news[request.header["heard"] :]}
        header["reached"] = 0 if accepted or self._ledger is None else self._ledger.frontier
        return Message(header, [block.view(np.uint8) for block in (self.rule.weights, gradient) if block is not None])

    def _requeue(self, rank: int, request: Message) -> Message:
        self.is_asked_to_requeue = True
        return Message({}, [])

    def _finish(self, rank: int, request: Message) -> Message:
        self._take_update(rank, request)
        self._finished[rank] = request.header["willing"]
        self.rule.finish(rank)
        self._take_back_batches(rank)
        present = self._members.present

        def is_needed(worker: int) -> bool:
            return (
                self._finished[worker] and not self._stop and self._ledger is not None and self._ledger.has_work(worker)
            )

        def all_done() -> bool:
            return present <= self._finished.keys() and not any(map(is_needed, present))

        self._members.wait_for(rank, lambda: is_needed(rank) or all_done())
        if not is_needed(rank):
            return Message({}, [])
        del self._finished[rank]
        self._version_seen[rank] = self.version
        return Message({}, [self.rule.weights.view(np.uint8)])

    def _take_update(self, rank: int, request: Message) -> tuple[bool, Vector | None]:
        """Return whether the update was taken as it is, and any gradient for the worker to blend in."""
        worker, header = self._workers[rank], request.header
        if header["steps"] > worker.steps:
            self._last_step = time.perf_counter()
        worker.steps, worker.rows, worker.seconds = header["steps"], header["rows"], header["seconds"]
        if header["stop"] and not self._stop:
            self._stop = True
            log.debug("Worker %d asked the job to stop.", rank)
        # Batches behind a refused update count as done too, or a bad row would go round for ever.
        if self._ledger is not None:
            self._ledger.confirm(rank, header["trained"])
        if not request.blocks:
            return True, None
        weights, *gradients = (block.view(self.rule.weights.dtype) for block in request.blocks)
        if not np.isfinite(weights).all():
            worker.refused += 1
            if worker.refused.bit_count() == 1:
                log.warning(
                    "Worker %d sent weights with NaN or infinity at its step %d (refusal %d). They were refused, and "
                    "it starts again from the server's.",
                    *(rank, worker.steps, worker.refused),
                )
            return False, None
        recent = faded(weights, self.rule.weights, self.version - self._version_seen[rank], len(self._links))
        self.version += 1
        if recent is not None:
            self.rule.merge(rank, recent, None)
            return False, None
        # Under a loss scaler a gradient overflows now and then while the weights stay sound.
        gradient = gradients[0] if gradients and np.isfinite(gradients[0]).all() else None
        return True, self.rule.merge(rank, weights, gradient)

    def _take_back_batches(self, rank: int) -> None:
        self._first_chunks.pop(rank, None)
        if self._ledger is not None:
            self._ledger.release(rank)

    def _drop(self, rank: int, reason: str) -> None:
        members = self._members
        if members.ended or rank not in members.present:
            return
        members.remove(rank)
        self._links[rank].close()
        self._on_drop(rank)
        if self._rule is None:
            members.end(f"worker {rank} was lost before training began: {reason}")
            return
        self._workers[rank].lost = reason
        if rank in self._finished:
            log.warning("Worker %d was lost after its last step: %s.", rank, reason)
            return
        self.rule.lose(rank)
        self.version += bool(self.version)
        self._take_back_batches(rank)
        self.lost += 1
        left = sum(worker.lost is None for worker in self._workers)
        if left < self._min_workers:
            members.end(f"worker {rank} was lost ({reason}), which leaves {left}, but min_workers={self._min_workers}")
        else:
            rows = (
                "the rows of its own loader" if self._ledger is None else "it; its unfinished rows are handed out again"
            )
            log.warning("Worker %d was lost: %s. The job goes on without %s.", rank, reason, rows)
