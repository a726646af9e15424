"""The arithmetic that standardises numbers, for any number of columns in the same few NumPy calls."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from lightning_kan.data.encoding.outliers import compress_tails

# No row of a hundred million lies this many deviations from their mean, and its square is still far from overflow.
CLIP = 1e4
# So many values are scaled at a time, which then stay in the processor's cache.
TILE_VALUES = 1 << 16


class Scaling(NamedTuple):
    """How each of k values is standardised, and where in x it goes.

    Attributes:
        mean, divisor: float64 (k, 1). An infinite divisor sends every value of a constant column to 0.
        reach: float64 (k, 1), the score beyond which one is compressed if it is `tailed`, and then clipped.
        tailed: bool (k).
        single: bool (k, 1), whether the value is first rounded to float32.
        columns: int (k), the column of x that takes the score.
        gap_columns: int (k), the column of x that takes the missing-indicator, or -1.
    """

    mean: np.ndarray
    divisor: np.ndarray
    reach: np.ndarray
    tailed: np.ndarray
    single: np.ndarray
    columns: np.ndarray
    gap_columns: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def part(self, values: slice) -> Self:
        return type(self)(*[each[values] for each in self])

    def write(self, values: np.ndarray, x: np.ndarray) -> bool:
        """Writes numbers (k, n), with NaN for a gap, into zeroed float32 (n, width). False if one was infinite."""
        values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            rounds = values.dtype != np.float32 and np.count_nonzero(self.single)
            scores = (np.where(self.single, values.astype(np.float32), values) if rounds else values) - self.mean
            scores /= self.divisor
        usual = abs(scores) <= self.reach
        is_finite = np.count_nonzero(usual) == usual.size or self._mend(scores, ~usual, values, x)
        x[:, self.columns] = scores.T
        return bool(is_finite)

    def _mend(self, scores: np.ndarray, unusual: np.ndarray, values: np.ndarray, x: np.ndarray) -> bool:
        """Gives the gaps and the far scores their values, and sets the missing-indicators."""
        which, rows = np.divmod(unusual.ravel().nonzero()[0], len(x))
        found, given = scores[which, rows], values[which, rows]
        found[np.isnan(found)] = 0
        if np.count_nonzero(tails := self.tailed[which] & (found != 0)):
            found[tails] = compress_tails(found[tails], self.reach[which[tails], 0])
        scores[which, rows] = found.clip(-CLIP, CLIP)
        gaps = np.isnan(given) & ((gap_columns := self.gap_columns[which]) >= 0)
        x[rows[gaps], gap_columns[gaps]] = 1
        return not np.count_nonzero(np.isinf(given))
