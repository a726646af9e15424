"""The batches that one worker has claimed and not yet trained on."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

Chunk = tuple[int, list[int]]
"""How far the whole job had got, and the positions claimed."""


class Claim(NamedTuple):
    position: int
    reached: int
    """How far the whole job has got when this batch is trained on."""


class Claims:
    """A queue that refills itself ahead of need. `ask` starts a claim, and returns a function that waits for it."""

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
