"""Block shuffling: an order of the rows that reads the disk in long runs, yet mixes a file that is sorted by label."""

import math

import numpy as np

BLOCKS_IN_A_WINDOW = 1024
_BLOCK_BYTES = 1 << 18
_LONGEST_BLOCK = 64


class BlockOrder:
    """A permutation of `range(rows)` for each seed, any part of which is worked out without the rest.

    The rows are cut into blocks, and those into up to 1,024 stretches. A window takes one block from every stretch,
    so it has the whole table's mix of labels however that is sorted. Its rows are then shuffled together.
    """

    def __init__(self, rows: int, row_bytes: int, seed: tuple[int, ...]) -> None:
        self._rows, self._seed = rows, seed
        self._block = min(math.ceil(_BLOCK_BYTES / row_bytes), _LONGEST_BLOCK)
        blocks = math.ceil(rows / self._block)
        self._windows = math.ceil(blocks / BLOCKS_IN_A_WINDOW)
        stretches = math.ceil(blocks / self._windows)
        generator = _generator(*seed)
        self._turns = generator.randint(self._windows, size=stretches, dtype=np.int64)
        self._picks = generator.permutation(self._windows)
        # Only the last stretch can be short.
        from_last = ((stretches - 1) * self._windows + (self._picks + self._turns[-1]) % self._windows) * self._block
        sizes = (stretches - 1) * self._block + np.clip(rows - from_last, 0, self._block)
        self._starts = np.concatenate([[0], sizes.cumsum()])
        self._shuffled: dict[int, np.ndarray] = {}

    def take(self, start: int, stop: int) -> np.ndarray:
        """The rows at the places from `start` up to `stop`."""
        parts = []
        while start < min(stop, self._rows):
            window = self._window_at(start)
            parts.append(self._rows_of(window)[start - self._starts[window] : stop - self._starts[window]])
            start += len(parts[-1])
        return np.concatenate(parts)

    def ahead_of(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The first and last rows of some blocks of the next window. All batches of a window together name them all."""
        window = self._window_at(start)
        begin, end = self._starts[window : window + 2].tolist()
        count = len(self._turns) if window + 1 < self._windows else 0
        # The batch before this one may have begun in the last window, and taken none of this one's share.
        low = 0 if start - begin < stop - start else (start - begin) * count // (end - begin)
        firsts = self._blocks_of((window + 1) % self._windows, low, min(count, (stop - begin) * count // (end - begin)))
        return firsts, np.minimum(firsts + self._block, self._rows) - 1

    def _window_at(self, place: int) -> int:
        return int(self._starts.searchsorted(place, "right")) - 1

    def _blocks_of(self, window: int, low: int, high: int) -> np.ndarray:
        """The first row of the window's block in each of these stretches."""
        within = (self._picks[window] + self._turns[low:high]) % self._windows
        firsts: np.ndarray = (np.arange(low, high) * self._windows + within) * self._block
        return firsts[firsts < self._rows]

    def _rows_of(self, window: int) -> np.ndarray:
        if window not in self._shuffled:
            rows = (self._blocks_of(window, 0, len(self._turns))[:, None] + np.arange(self._block)).ravel()
            shuffled = _generator(*self._seed, window + 1).permutation(rows[rows < self._rows])
            # The window before is kept, since a batch can span two.
            self._shuffled = {**dict(list(self._shuffled.items())[-1:]), window: shuffled}
        return self._shuffled[window]


def _generator(*seed: int) -> np.random.RandomState:
    """A `RandomState`, whose stream NumPy never changes, so a checkpoint's place in an epoch means the same rows."""
    return np.random.RandomState(seed)
