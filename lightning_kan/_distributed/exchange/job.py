"""What the server knows of a job: its workers, their batches, and the weights. Each request is a method.

One lock guards the books, and is never held while weights are merged or copied. So a claim waits for no exchange.
"""

import copy
import itertools
import logging
import os
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_kan._core.scaling import JobReport, WorkerReport
from lightning_kan._distributed.batches.ledger import Chunk, Ledger, Undone
from lightning_kan._distributed.exchange.averaging import Merger, Update, is_finite
from lightning_kan._distributed.exchange.rules import Vector
from lightning_kan._distributed.membership import START_UP_SECONDS, Membership
from lightning_kan._distributed.transport.link import Block, Link, Message, as_block

log = logging.getLogger(__name__)

_SECONDS_TO_STOP = 10.0
_MERGES_AT_ONCE = min(max(os.cpu_count() or 1, 2), 8)


class _Turns(queue.SimpleQueue[None]):
    """A semaphore that waits in C. The standard library's waits in Python, under the interpreter lock."""

    def __init__(self) -> None:
        for _ in range(_MERGES_AT_ONCE):
            self.put(None)

    def __enter__(self) -> None:
        self.get()

    def __exit__(self, *_: object) -> None:
        self.put(None)


@dataclass
class Seat:
    """One worker process. Those that start the job have their rank as their `member`, and late ones a new number."""

    member: int
    rank: int
    life: int = 0
    """How often its rank had been started before."""
    links: Sequence[Link] = ()
    has_entered: bool = True
    replayed: int = 0
    version_seen: int = 0
    earlier: WorkerReport = field(default_factory=lambda: WorkerReport(0))
    """Its rank's figures from before it entered."""


class Job:
    """The state of an asynchronous fit. Each worker's requests come from threads of its own.

    A worker other than rank 0 is lost if it dies, or makes no progress for `timeout` seconds while the job waits for
    it. Its batches are then handed out again. That fails the job if training has not begun, or if fewer than
    `min_workers` are left. A failure is kept in `members`, and ends every wait.

    A late worker, which has been started again or has joined, is given the recorded results of the start-up
    collectives. Nobody waits for it, or is failed by it, until it has entered.
    """

    def __init__(self, workers: int, *, timeout: float, min_workers: int) -> None:
        self.members = Membership(range(workers), 0, START_UP_SECONDS, self.drop)
        self.members.is_starting = True
        self.lock = self.members.changed
        self.version = 0
        """Grows whenever the weights change."""
        self.steps = 0
        self.dropped: list[tuple[int, int, bool]] = []
        """The rank and life of each lost worker, and whether it left by itself."""
        self.stop = self.is_asked_to_requeue = False
        self._timeout, self._min_workers = timeout, min_workers
        self._seats = {rank: Seat(rank, rank) for rank in range(workers)}
        self._reports = {rank: WorkerReport(rank) for rank in range(workers)}
        self._new_members, self.new_ranks = itertools.count(workers), itertools.count(workers)
        self._finished: dict[int, bool] = {}
        """For each worker that has finished, whether it would take more batches."""
        self._is_over = False
        self._gathering: dict[int, Block] = {}
        self._gathered: list[list[Block]] = []
        self._merger: Merger | None = None
        self._shape: tuple[np.dtype[Any], int] = np.dtype(np.float32), 0
        self._turns = _Turns()
        self._ledger: Ledger | None = None
        self._first_chunks: dict[int, Chunk] = {}
        self._news: list[Any] = []
        self._began = self._last_step = 0.0

    @property
    def merger(self) -> Merger:
        assert self._merger is not None, "training has not begun"
        return self._merger

    # For rank 0 as the job's owner.

    def begin(self, merger: Merger, weights: Vector) -> None:
        with self.lock:
            self._merger, self._shape = merger, (weights.dtype, len(weights))
            self.members.timeout, self.members.is_starting = self._timeout, False
            self._began = self._last_step = time.perf_counter()
            for member in self.members.present:
                self.members.hear(member)

    def state(self, link: Link) -> tuple[Vector, Undone | None]:
        """Return the weights, and the batches that are not in them, as of one moment."""
        with ExitStack() as turns:
            for _ in range(_MERGES_AT_ONCE):
                turns.enter_context(self._turns)
            self.merger.settle(weights := self._room(link, 1)[0])
            return weights, self.undone()

    def undone(self, trained_by_rank_zero: int = 0) -> Undone | None:
        with self.lock:
            return None if self._ledger is None else self._ledger.undone(trained_by_rank_zero)

    def announce(self, news: Any) -> None:
        with self.lock:
            self._news.append(news)

    def interrupt(self) -> None:
        """Ask all workers to hand in their work, and give up those that have not within a few seconds."""
        with self.lock:
            self.stop, self._min_workers = True, 0
            self.members.deadline = time.monotonic() + _SECONDS_TO_STOP

    def report(self) -> JobReport:
        with self.lock:
            workers = [copy.deepcopy(self._reports[rank]) for rank in sorted(self._reports)]
            return JobReport(workers, self._last_step - self._began)

    # Coming and going.

    def seat(self, rank: int, life: int, links: Sequence[Link], *, is_late: bool) -> Seat:
        with self.lock:
            if is_late:
                if rank in self.members.present and not self._seats[rank].links:
                    self.drop(rank, "its process ended")
                return Seat(next(self._new_members), rank, life, links, has_entered=False)
            if rank not in self.members.present or self._seats[rank].links:
                self.members.end(f"two processes have the rank {rank}, or the job has none such: check the launcher")
                raise ConnectionError
            self._seats[rank].links = links
            return self._seats[rank]

    def enter(self, seat: Seat, request: Message) -> Message:
        """Count a late worker in, and give it the weights. It gets none if the job is ending."""
        with self.lock:
            if self._is_over or self.stop or self.members.ended:
                return Message({}, [])
            report = self._reports.setdefault(seat.rank, WorkerReport(seat.rank))
            report.restarts, seat.has_entered, seat.earlier = seat.life, True, copy.deepcopy(report)
            self._seats[seat.member], seat.version_seen = seat, self.version
            self.members.add(seat.member)
            self.merger.join(seat.member)
            log.warning("Worker %d %s.", seat.rank, "was started again" if seat.life else "has joined")
        return Message({"seconds": time.perf_counter() - self._began}, self._weights_for(seat))

    def quit(self, seat: Seat, request: Message) -> Message:
        """Take a leaving worker's last update, and then go on without it."""
        self._take_update(seat, request)
        with self.lock:
            self.drop(seat.member, "it was told to stop, and handed in its steps", has_handed_in=True)
        raise ConnectionError

    def drop(self, member: int, reason: str, *, has_handed_in: bool = False) -> None:
        """Go on without a worker. Call this with the lock held."""
        members = self.members
        if members.ended or member not in members.present - {0}:  # When rank 0 goes, it closes the server.
            return
        members.remove(member)
        for link in (seat := self._seats[member]).links:
            link.hang_up()
        if self._merger is None:
            members.end(f"worker {seat.rank} was lost before training began: {reason}")
            return
        self._reports[seat.rank].lost = reason
        self.dropped.append((seat.rank, seat.life, has_handed_in))
        if member in self._finished:
            log.warning("Worker %d was lost after its last step: %s.", seat.rank, reason)
            return
        (self._merger.finish if has_handed_in else self._merger.lose)(member)
        self.version += bool(self.version)
        self._take_back_batches(member)
        if (left := len(members.present)) < self._min_workers:
            members.end(
                f"worker {seat.rank} was lost ({reason}), which leaves {left}, but min_workers={self._min_workers}"
            )
        else:
            rows = (
                "the rows of its own loader" if self._ledger is None else "it; its unfinished rows are handed out again"
            )
            log.warning("Worker %d was lost: %s. The job goes on without %s.", seat.rank, reason, rows)

    # A worker's other requests.

    def gather(self, seat: Seat, request: Message) -> Message:
        """Return every worker's block, once all have asked. This is never used during training."""
        block = request.blocks[0].copy()
        with self._hearing(seat):
            if not seat.has_entered:
                seat.replayed += 1
                self.lock.wait_for(lambda: self.members.ended or len(self._gathered) >= seat.replayed)
                if self.members.ended:
                    raise ConnectionError
                return Message({}, self._gathered[seat.replayed - 1])
            blocks, number = self._gathering, len(self._gathered)
            blocks[seat.member] = block
            self.members.wait_for(seat.member, lambda: self.members.present <= blocks.keys())
            if self._gathering is blocks:
                self._gathering = {}
                self._gathered.append([blocks[sender] for sender in sorted(blocks)])
                self.lock.notify_all()
            return Message({}, self._gathered[number])

    def alive(self, seat: Seat, request: Message) -> Message:
        with self._hearing(seat):
            return Message({}, [])

    def requeue(self, seat: Seat, request: Message) -> Message:
        with self._hearing(seat):
            self.is_asked_to_requeue = True
            self.lock.notify_all()
        return Message({}, [])

    def claim(self, seat: Seat, request: Message) -> Message:
        """Return the worker's next few batches."""
        job, present = request.header["job"], self.members.present
        with self._hearing(seat):
            if self._ledger is None:
                self._ledger = ledger = Ledger(job["batches"], job["epochs"], len(present), Undone(*job["undone"]))
                # Everyone gets a first chunk, so that a short job is not over before the slower starters have asked.
                training = sorted(present - self._finished.keys())
                self._first_chunks = {member: (ledger.frontier, ledger.claim(member)) for member in training}
            elif job is not None and job["batches"] != self._ledger.batches:
                raise ValueError(
                    f"its loader has {job['batches']} batches, but another worker's has {self._ledger.batches}: if "
                    "each worker builds its own loader, say so with Trainer(use_distributed_sampler=False)"
                )
            (ledger := self._ledger).workers = len(present)
            chunk = self._first_chunks.pop(seat.member, None) or (ledger.frontier, ledger.claim(seat.member))
        return Message({"chunk": chunk}, [])

    def exchange(self, seat: Seat, request: Message) -> Message:
        """Take an update, and return the server's weights, perhaps a gradient, and news."""
        missed = self.version - seat.version_seen
        may_carry_on, reply = self._take_update(seat, request)
        with self.lock:
            report = self._reports[seat.rank]
            report.exchanges += 1
            report.staleness += (missed - report.staleness) / report.exchanges
            header = {"start_again": not may_carry_on, "news": self._news[request.header["heard"] :]}
            header["reached"] = 0 if may_carry_on or self._ledger is None else self._ledger.frontier
        return Message(header, reply or self._weights_for(seat))

    def finish(self, seat: Seat, request: Message) -> Message:
        """Take any last update, and wait until all have finished. If batches are left over, return weights sooner."""
        self._take_update(seat, request)
        present = self.members.present

        def is_needed(member: int) -> bool:
            is_willing = self._finished[member] and not self.stop
            return is_willing and self._ledger is not None and self._ledger.has_work(member)

        def all_done() -> bool:
            self._is_over |= present <= self._finished.keys() and not any(map(is_needed, present))
            return self._is_over

        with self._hearing(seat):
            self._finished[seat.member] = request.header["willing"]
            self.merger.finish(seat.member)
            self._take_back_batches(seat.member)
            self.members.wait_for(seat.member, lambda: is_needed(seat.member) or all_done())
            if not is_needed(seat.member):
                return Message({}, [])
            del self._finished[seat.member]
            seat.version_seen = self.version
        return Message({}, self._weights_for(seat))

    @contextmanager
    def _hearing(self, seat: Seat) -> Iterator[None]:
        with self.lock:
            if seat.has_entered:
                if seat.member not in self.members.present:
                    raise ConnectionError
                self.members.hear(seat.member)
            yield

    def _take_update(self, seat: Seat, request: Message) -> tuple[bool, list[Block]]:
        """Return whether the worker may carry on from what it sent, and the reply if there was anything to merge."""
        vectors = [block.view(self._shape[0]) for block in request.blocks]
        with self._turns:
            is_sound = not vectors or is_finite(vectors[0])
            with self._hearing(seat):
                self._book(seat, request.header, is_sound=is_sound)
                missed, workers = self.version - seat.version_seen, len(self.members.present)
                seat.version_seen = self.version = self.version + bool(vectors and is_sound)
            if not (vectors and is_sound):
                return is_sound, []
            update = Update(seat.member, vectors, request.header, missed, workers)
            may_carry_on, reply = self.merger.merge(update, lambda count: self._room(seat.links[0], count))
        return may_carry_on, [*map(as_block, reply)]

    def _book(self, seat: Seat, header: dict[str, Any], *, is_sound: bool) -> None:
        report, earlier = self._reports[seat.rank], seat.earlier
        if (new := earlier.steps + header["steps"] - report.steps) > 0:
            self.steps, self._last_step = self.steps + new, time.perf_counter()
        report.steps, report.rows = earlier.steps + header["steps"], earlier.rows + header["rows"]
        report.seconds = earlier.seconds | {
            name: seconds + earlier.seconds.get(name, 0.0) for name, seconds in header["seconds"].items()
        }
        self.stop |= header["stop"]
        # Batches behind a refused update count as done too, or a bad row would go round for ever.
        if self._ledger is not None:
            self._ledger.confirm(seat.member, header["trained"])
        report.refused += not is_sound
        if not is_sound and report.refused.bit_count() == 1:
            log.warning(
                "Worker %d sent %s with NaN or infinity at its step %d (refusal %d). They were refused, and it starts "
                "again from the server's weights.",
                *(seat.rank, "gradients" if "gradients" in header else "weights", report.steps, report.refused),
            )

    def _room(self, link: Link, count: int) -> list[Vector]:
        dtype, length = self._shape
        return [block.view(dtype) for block in link.room([length * dtype.itemsize] * count)]

    def _weights_for(self, seat: Seat) -> list[Block]:
        self.merger.read(weights := self._room(seat.links[0], 1)[0])
        return [as_block(weights)]

    def _take_back_batches(self, member: int) -> None:
        self._first_chunks.pop(member, None)
        if self._ledger is not None:
            self._ledger.release(member)
