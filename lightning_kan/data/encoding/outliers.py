"""Robust statistics of a column, which a few huge cells or a fill value do not move, and compression of its tails."""

from typing import NamedTuple

import numpy as np

_FENCE = 30


class Bulk(NamedTuple):
    """A robust centre and spread: the median, and the median distance of the other values from it (0 if none)."""

    centre: float
    spread: float

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Return which of the values are not outliers."""
        return abs(values / 2 - self.centre / 2) <= _FENCE / 2 * self.spread


def find_bulk(values: np.ndarray) -> Bulk:
    """Return the robust centre and spread of values (n), with NaN for a missing one.

    Counting rows withstands a few huge cells, and counting distinct values withstands one fill value in most rows. The
    narrower of the two answers is taken.
    """
    rows = np.sort(values[~np.isnan(values)].astype(np.float64))
    if len(rows) == 0 or rows[0] == rows[-1]:
        return Bulk(float(rows[0]) if len(rows) else 0.0, 0.0)
    return min(_about_the_median(rows), _about_the_median(np.unique(rows)), key=lambda bulk: bulk.spread)


def moments(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of values (n) that have no gap, whatever their offset and unit."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    if low == high:
        return low, 0.0
    # Mapped to [-1, 1] first, so that neither a huge offset nor a huge or tiny unit spoils the squares.
    centre, radius = low / 2 + high / 2, max(high / 2 - low / 2, float(np.finfo(float).tiny))
    unit = (values.astype(np.float64, copy=False) - centre) / radius
    return float(centre + radius * unit.mean()), float(radius * unit.std())


def without_outliers(values: np.ndarray) -> np.ndarray:
    """Return the values (n) that lie within 30 spreads of the bulk's centre."""
    return values[find_bulk(values).holds(values)]


def _about_the_median(ordered: np.ndarray) -> Bulk:
    centre = ordered[len(ordered) // 2]
    with np.errstate(over="ignore"):
        distances = abs(ordered[ordered != centre] - centre)
    middle = (len(distances) - 1) // 2
    return Bulk(float(centre), float(np.partition(distances, middle)[middle]))


def compress_tails(scores: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Shrink the excess of each score beyond ±`reach` to `log(1 + log(1 + excess))`. `export.py` has it in torch."""
    excess = (abs(scores) - reach).clip(0, np.finfo(np.float64).max)
    return scores.clip(-reach, reach) + np.sign(scores) * np.log1p(np.log1p(excess))


def expand_tails(compressed: np.ndarray, reach: float) -> np.ndarray:
    """Invert `compress_tails`, up to the excess at which float64 would overflow."""
    excess = np.expm1(np.expm1((abs(compressed) - reach).clip(0, 6.5)))
    return compressed.clip(-reach, reach) + np.sign(compressed) * excess
