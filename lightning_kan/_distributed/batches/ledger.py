"""The shared counter of batches, and a worker's claims on it. There is no transport, thread or Lightning here.

Batch `i` of epoch `e` has the position `e * batches + i`.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

_LARGEST_CHUNK = 8


class Undone(NamedTuple):
    """The batches not yet trained on: those in `pending`, and all from `frontier` on."""

    frontier: int
    pending: list[int]


class Ledger:
    """The counter. It hands each batch to one worker, and again to another if that one leaves without confirming it.

    The first batch of every epoch is kept for rank 0. It owns the loggers and checkpoints, and so takes part in every
    epoch however slow it is.
    """

    def __init__(self, batches: int, epochs: int | None, workers: int, undone: Undone) -> None:
        self.batches = batches
        self.frontier = undone.frontier
        self._end = math.inf if epochs is None else batches * epochs
        self.workers = workers
        self._beyond_end = [position for position in undone.pending if position >= self._end]
        self._open: list[int] = []
        self._kept: list[int] = []
        self._keeping = True
        self._held: dict[int, deque[int]] = defaultdict(deque)
        self._confirmed: dict[int, int] = defaultdict(int)
        for position in undone.pending:
            if position < self._end:
                self._offer(position)

    def claim(self, rank: int) -> list[int]:
        """Return the worker's next few positions, or none when there is nothing left for it."""
        # Chunks shrink towards the end of the job, so that a slow worker is not left holding much.
        left = self._end - self.frontier + len(self._open)
        size = max(1, int(min(_LARGEST_CHUNK, self.batches / (2 * self.workers), left / (4 * self.workers))))
        chunk: list[int] = []
        while len(chunk) < size and self.has_work(rank):
            queues = [queue for queue in (self._open, self._kept if rank == 0 else []) if queue]
            if queues:
                chunk.append(heapq.heappop(min(queues, key=lambda queue: queue[0])))
            else:
                self._offer(self.frontier)
                self.frontier += 1
        self._held[rank].extend(chunk)
        return chunk

    def has_work(self, rank: int) -> bool:
        fresh = self.frontier < self._end
        if rank == 0 or not self._keeping:
            return bool(self._open or self._kept or fresh)
        return bool(self._open or (fresh and self.batches > 1))

    def confirm(self, rank: int, count: int) -> None:
        """Record that the server's weights hold the work on the first `count` positions that the worker has kept."""
        for _ in range(count - self._confirmed[rank]):
            self._held[rank].popleft()
        self._confirmed[rank] = count

    def release(self, rank: int) -> None:
        """Take back whatever the worker holds, for any other to claim."""
        returned = list(self._held.pop(rank, ()))
        if rank == 0:
            returned, self._kept, self._keeping = returned + self._kept, [], False
        for position in returned:
            self._offer(position)

    def undone(self, trained_by_rank_zero: int = 0) -> Undone:
        """Return what is unconfirmed, less rank 0's first `trained_by_rank_zero`, which its own weights hold."""
        own = list(self._held[0])[max(0, trained_by_rank_zero - self._confirmed[0]) :]
        others = [position for rank, held in self._held.items() if rank != 0 for position in held]
        return Undone(self.frontier, sorted([*self._open, *self._kept, *own, *others, *self._beyond_end]))

    def _offer(self, position: int) -> None:
        heapq.heappush(self._kept if self._keeping and position % self.batches == 0 else self._open, position)


Chunk = tuple[int, list[int]]
"""How far the whole job had got, and the positions claimed."""


class Claim(NamedTuple):
    position: int
    reached: int
    """How far the whole job has got when this batch is trained on."""


class Claims:
    """A worker's queue of claimed batches, refilled ahead of need. `ask` starts a claim, and returns its wait."""

    def __init__(self, ask: Callable[[], Callable[[], Chunk]]) -> None:
        self.done = 0
        """How many have been dropped from the front."""
        self._ask = ask
        self._queue: deque[Claim] = deque()
        self._coming: Callable[[], Chunk] | None = None
        self._refill_at = 0
        self._exhausted = False

    def get(self, index: int) -> Claim | None:
        """Return this worker's claim number `index`, or None if the job has no more for it."""
        while index >= self.done + len(self._queue):
            if self._exhausted:
                return None
            coming, self._coming = self._coming or self._ask(), None
            reached, positions = coming()
            self._queue.extend(Claim(position, max(position, reached)) for position in positions)
            self._refill_at, self._exhausted = len(positions) // 2, not positions
        ahead = self.done + len(self._queue) - index - 1
        if ahead <= self._refill_at and self._coming is None and not self._exhausted:
            self._coming = self._ask()
        return self._queue[index - self.done]

    def drop_until(self, index: int) -> None:
        while self.done < index:
            self._queue.popleft()
            self.done += 1

    def start_again(self) -> None:
        """Forget what the server has taken back, and ask it anew."""
        self._queue.clear()
        self._coming, self._exhausted = None, False
