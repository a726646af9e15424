"""Sorts the columns of x into flags, counts and curves for the `tabular` recipe, and places their knots."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_kan.models.ordering import SortedColumn, count_below, run_starts, sorted_blocks

FINE_GRIDS = 64

_WIDE = 128
_FEW_VALUES = 64
_ROUGH = 12.0
_MOST_FINE = 16
_TARGETS_TO_JUDGE_BY = 16


@dataclass(frozen=True)
class Columns:
    """The positions in x of each kind of column. `flags`, `counts` and `curves` partition them; `fine` are curves.

    Attributes:
        flags: Those with at most two values, on which any curve is a straight line.
        counts: In a wide table, those with few values. A basis for each would mostly fit noise.
        curves: Those that get a Gaussian basis.
        fine: Those on which the target jumps from value to value, and which get a fine basis too.
        wide: Whether there are too many columns to look up the ranks of.
    """

    flags: list[int]
    counts: list[int]
    curves: list[int]
    fine: list[int]
    wide: bool

    @property
    def mostly_counts(self) -> bool:
        return len(self.counts) > len(self.curves)


def count_distinct(x: np.ndarray) -> np.ndarray:
    """Return the number of values in each column of x (n, features)."""
    counts = [1 + np.count_nonzero(column[1:] != column[:-1]) for block in sorted_blocks(x) for column in block]
    return np.array(counts, np.int64)


def is_wide(distinct: np.ndarray) -> bool:
    """Whether columns with these numbers of values are too many to look up the ranks of, or to combine."""
    return bool((distinct > 2).sum() > _WIDE)


def sort_columns(x: np.ndarray, y: np.ndarray, smooth_from: int) -> Columns:
    """Sort x (n, features) into kinds, given y (n, outputs) with NaN for none. None from `smooth_from` is `fine`."""
    distinct = count_distinct(x)
    wide = is_wide(distinct)
    few = distinct <= (min(_FEW_VALUES, max(2, len(x) // 16)) if wide else 2)
    flags, counts, curves = (np.flatnonzero(kind).tolist() for kind in (distinct <= 2, few & (distinct > 2), ~few))
    tried = [] if wide else [column for column in curves if column < smooth_from]
    targets = [] if wide else [*_standardised_targets(y[:, :_TARGETS_TO_JUDGE_BY])]
    scores = {column: _roughness(x[:, column].copy(), targets) for column in tried}
    roughest = sorted(scores, key=lambda column: -scores[column])[:_MOST_FINE]
    return Columns(flags, counts, curves, sorted(column for column in roughest if scores[column] > _ROUGH), wide)


def knots(column: SortedColumn, count: int, by_rows: float) -> np.ndarray:
    """Return (2, count): some of the values in order, and their ranks from 0 to 1. The last is repeated to fill up.

    A rank is `by_rows` parts the value's quantile among the rows, and for the rest its quantile among the distinct
    values. The first alone would squeeze all that is left of a column that is mostly zeros into one knot.
    """
    distinct, ends = column.distinct, np.append(column.starts[1:], len(column.values))
    middles = (column.starts + ends - ends[0]) / 2
    ranks = by_rows * middles / max(middles[-1], 1) + (1 - by_rows) * np.linspace(0, 1, len(distinct))
    chosen = np.arange(len(distinct))
    if len(distinct) > count:
        chosen = np.unique(np.searchsorted(ranks, np.linspace(0, 1, count)).clip(0, len(distinct) - 1))
    chosen = chosen.take(np.arange(count), mode="clip")
    return np.stack([distinct[chosen], ranks[chosen]])


def _standardised_targets(y: np.ndarray) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
    """Yield the rows that have each target, and its z-scores there. A constant target is left out."""
    for target in y.T:
        known = ~np.isnan(target)
        if len(values := target[known].astype(np.float64)) and values.min() < values.max():
            yield slice(None) if known.all() else known, (values - values.mean()) / values.std()


def _roughness(values: np.ndarray, targets: list[tuple[np.ndarray | slice, np.ndarray]]) -> float:
    """Return a z-score of how far a target's mean in each fine bin is from that of its two neighbours."""
    distinct = (ordered := np.sort(values))[run_starts(ordered)]
    of_distinct = np.rint(np.arange(len(distinct)) * ((FINE_GRIDS - 1) / max(len(distinct) - 1, 1)))
    bins, scores = count_below(distinct[:-1][of_distinct[1:] > of_distinct[:-1]], values).astype(np.intp), [0.0]
    for known, target in targets:
        rows = np.bincount(where := bins[known])
        if np.count_nonzero(rows) < 3:
            continue
        mean, square = (np.bincount(where, power)[rows > 0] / rows[rows > 0] for power in (target, target**2))
        # A bin of few rows, or of equal ones, says little of its own noise.
        noise = np.maximum(square - mean**2, 1.0) / rows[rows > 0]
        bends = (mean[1:-1] - (mean[2:] + mean[:-2]) / 2) ** 2 / (noise[1:-1] + (noise[2:] + noise[:-2]) / 4)
        scores.append((bends.sum() - len(bends)) / np.sqrt(2 * len(bends)))
    return float(max(scores))
