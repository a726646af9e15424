"""Shards seen as the rows of a matrix, or as its columns. `DistMatrix` is the public face of one such view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from lightning_kan._core.partition import checked_counts
from lightning_kan.matrix import sparse
from lightning_kan.matrix.partitioned import Shards

Split = Literal["rows", "columns"]


def axis_of(split: Split) -> int:
    """Return the axis along which the matrix is cut. Raises ValueError for an unknown split."""
    if split not in ("rows", "columns"):
        raise ValueError(f"split must be 'rows' or 'columns'; got {split!r}")
    return 0 if split == "rows" else 1


def oriented(matrix: Tensor, split: Split) -> Tensor:
    """Turn a matrix into the form in which shards hold it, or back."""
    return sparse.transposed(matrix) if axis_of(split) else matrix


@dataclass(frozen=True)
class View:
    """`shards` is the matrix, or for a split by columns its transpose."""

    shards: Shards
    split: Split

    @property
    def axis(self) -> int:
        return axis_of(self.split)

    @property
    def shape(self) -> tuple[int, int]:
        total, width = self.shards.shape
        return (width, total) if self.axis else (total, width)

    def holding(self, rows: Tensor) -> "View":
        return View(self.shards.holding(rows), self.split)

    def resplit(self, split: Split, counts: Sequence[int] | None = None) -> "View":
        """Return the same matrix in other shares, by default even ones."""
        shares = checked_counts(counts, self.shape[axis_of(split)], self.shards.communicator.size)
        return View(self.shards.redivided(shares) if split == self.split else self.shards.transposed(shares), split)

    def split_by(self, split: Split) -> "View":
        """As `resplit`, but nothing moves if the matrix is already split that way."""
        return self if split == self.split else self.resplit(split)

    def gathered(self) -> Tensor:
        return oriented(self.shards.gathered(), self.split)
