"""Order statistics for planning. A column is sorted once, and its ranks, quantiles and bulk are read off that."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from lightning_kan.data.encoding.outliers import Bulk

_COLUMNS_AT_A_TIME = 16


class SortedColumn(NamedTuple):
    """A column's values (n) in order, as float64; its distinct values; and the place at which each of those starts."""

    values: np.ndarray
    distinct: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, ordered: np.ndarray) -> Self:
        starts, values = run_starts(ordered).nonzero()[0], ordered.astype(np.float64, copy=False)
        return cls(values, values[starts], starts)

    def bulk(self) -> Bulk:
        """Return what `find_bulk` would."""
        if len(self.distinct) == 1:
            return Bulk(float(self.values[0]), 0.0)
        return min(_about_the_median(self.values), _about_the_median(self.distinct), key=lambda bulk: bulk.spread)

    def inliers(self) -> np.ndarray:
        """Return the values that are no outliers, in order."""
        held = self.bulk().holds(self.distinct).nonzero()[0]
        return self.values[self.starts[held[0]] : self.values.searchsorted(self.distinct[held[-1]], "right")]


def sorted_blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the columns of x (n, features), each in order, as the rows of blocks that stay in cache."""
    for start in range(0, x.shape[1], _COLUMNS_AT_A_TIME):
        block = np.ascontiguousarray(x[:, start : start + _COLUMNS_AT_A_TIME]).T.copy()
        block.sort()
        yield block


def sorted_columns(x: np.ndarray) -> Iterator[SortedColumn]:
    return (SortedColumn.of(column) for block in sorted_blocks(x) for column in block)


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """Return which of the sorted values (n) differ from the one before."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def quantiles(ordered: np.ndarray, shares: list[float]) -> np.ndarray:
    """`np.quantile` of values (n) that are in order."""
    below, along = np.divmod(np.multiply(shares, len(ordered) - 1), 1)
    low, high = (ordered.take(below.astype(np.intp) + step, mode="clip") for step in (0, 1))
    return low + (high - low) * along


def stable_order(values: np.ndarray) -> np.ndarray:
    """A stable `argsort` of floats (n), or of integers from 0 up. It is a radix sort, where NumPy's would compare."""
    if values.dtype.kind == "f":
        bits = (values + 0.0).view(f"i{values.itemsize}")  # The sum makes -0 equal to 0.
        keys = bits ^ (bits >> (8 * values.itemsize - 1) | np.iinfo(bits.dtype).min)
    else:
        keys = values.astype(np.min_scalar_type(max(values.max(), 256)))
    return np.lexsort(keys.astype(keys.dtype.newbyteorder("<"), copy=False).view("<u2").reshape(len(keys), -1).T)


def count_below(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`np.searchsorted` for under 256 edges, as uint8. Comparing with them all has no branch to mispredict."""
    return np.add.reduce((values > edges[:, None]).view(np.uint8), 0, np.uint8)


def _about_the_median(ordered: np.ndarray) -> Bulk:
    centre = ordered[len(ordered) // 2]
    equal = ordered.searchsorted(centre, "right") - ordered.searchsorted(centre)
    # The nearest values lie together, so the distance is the least that reaches both ends of so many.
    reach = equal + (len(ordered) - equal - 1) // 2
    with np.errstate(over="ignore"):
        return Bulk(float(centre), float(np.maximum(centre - ordered[:-reach], ordered[reach:] - centre).min()))
