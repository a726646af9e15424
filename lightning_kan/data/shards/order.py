"""Block shuffling: orders of the rows that read the disk in runs, yet mix a file that is sorted by label."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.streams import uploaded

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


class StratifiedOrder:
    """Deals `range(rows)` into batches of `size`, each of which can be found and read without any other.

    The rows are cut into blocks of `block`, which must divide `size`, and those into as many stretches as a batch has
    blocks. A batch takes one from every stretch, at random. The last may be short, and is as well mixed.
    """

    def __init__(
        self, rows: int, size: int, block: int, seed: tuple[int, ...], device: torch.device | str = "cpu"
    ) -> None:
        self._rows, self._block, generator = rows, block, _generator(*seed)
        stretches, blocks = size // block, rows // block
        self._picks = generator.permutation(blocks // stretches)
        self._shift = int(generator.randint(max(rows, 1), dtype=np.int64))  # So that blocks begin elsewhere each time.
        edges = np.arange(stretches + 1, dtype=np.int64) * blocks // stretches
        lengths = np.diff(edges)
        table = np.stack([edges[:-1], lengths, generator.randint(lengths.clip(1), dtype=np.int64)])
        parts = table, table[:, lengths > len(self._picks)], np.arange(block), np.arange(blocks * block, rows)
        self._stretches, self._longer, self._within, self._left_over = (
            uploaded(torch.from_numpy(part), torch.device(device)) for part in parts
        )

    def places(self, number: int) -> Tensor:
        """The rows of a batch, as int64 on the device."""
        is_whole = number < len(self._picks)
        starts, lengths, turns = self._stretches if is_whole else self._longer
        blocks = starts + (turns + int(self._picks[number] if is_whole else number)) % lengths
        places = torch.add(self._within, blocks[:, None], alpha=self._block).flatten()
        places = places if is_whole else torch.cat([places, self._left_over])
        places = places + self._shift
        return torch.where(places < self._rows, places, places - self._rows)


def block_for(size: int) -> int:
    """The rows to read at a time for a batch of `size`, which then comes from at least 128 places."""
    return math.gcd(size, min(1 << max((size // 128).bit_length() - 1, 0), _LONGEST_BLOCK))


def _generator(*seed: int) -> np.random.RandomState:
    """A `RandomState`, whose stream NumPy never changes, so a checkpoint's place in an epoch means the same rows."""
    return np.random.RandomState(seed)
