"""Interactions sorted by user or by item, of which each rank holds its own rows, in host memory or on disk."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch

from lightning_kan._core.partition import steps
from lightning_kan.matrix.spill import host_zeros
from lightning_kan.solvers.recommenders import indexing

Triples = tuple[np.ndarray, np.ndarray, np.ndarray]

_ENTRIES_AT_A_TIME = 1 << 17


@dataclass(frozen=True)
class Lists:
    """A CSR matrix: row k has the distinct, sorted `columns[starts[k]:starts[k + 1]]`, with those `weights`."""

    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, rows: slice) -> Self:
        starts = self.starts[rows.start : rows.stop + 1]
        held = slice(starts[0], starts[-1])
        return type(self)(starts - starts[0], self.columns[held], self.weights[held])

    def of(self, rows: np.ndarray) -> Self:
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], counts.cumsum()])
        places = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], counts)
        return type(self)(starts, self.columns[places], self.weights[places])

    def entry_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    @property
    def cost(self) -> int:
        """The number of rows plus that of entries, each of which takes about one factor's worth of working memory."""
        return len(self) + int(self.starts[-1])

    def rows_at(self, cost: slice) -> slice:
        """Return the rows that begin within a range of the running cost."""
        row_at = partial(bisect.bisect_left, range(len(self)), key=lambda row: row + self.starts[row])
        return slice(row_at(cost.start), row_at(cost.stop))

    def pieces(self) -> list[slice]:
        """Return runs of rows whose entries are few enough to work on at once."""
        return [self.rows_at(cost) for cost in steps(self.cost, _ENTRIES_AT_A_TIME)]


def sorted_lists(chunks: Iterable[Triples], rows: int, columns: int, *, on_disk: bool) -> Lists:
    """Return the lists of a matrix, whose (rows, columns, weights) are read twice."""
    starts = np.zeros(rows + 1, np.int64)
    for chunk in chunks:
        indexing.count_rows(chunk[0], starts[1:])
    types = torch.int32 if columns < 2**31 else torch.int64, torch.float32
    arrays = [host_zeros([starts.sum()], kind, on_disk=on_disk).numpy() for kind in types]
    lists = Lists(np.cumsum(starts, out=starts), *arrays)
    cursors = starts.copy()
    for chunk in chunks:
        indexing.place_entries(*chunk, cursors, lists.columns, lists.weights)
    return _merged(lists, columns)


def _merged(lists: Lists, width: int) -> Lists:
    """Sort each row, and add up its repeats, in place."""
    starts, filled = np.zeros_like(lists.starts), 0
    for rows in lists.pieces():
        block = lists.take(rows)
        keys = block.entry_rows() * width + block.columns
        keys = keys[order := keys.argsort()]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        weights, kept = np.add.reduceat(block.weights[order], firsts), slice(filled, filled + len(firsts))
        starts[rows.start + 1 : rows.stop + 1] = filled + np.searchsorted(firsts, block.starts[1:])
        lists.columns[kept], lists.weights[kept], filled = block.columns[order[firsts]], weights, kept.stop
    return Lists(starts, lists.columns[:filled], lists.weights[:filled])
