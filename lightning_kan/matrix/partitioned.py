"""The storage beneath `DistMatrix`: a matrix partitioned by rows, and a view of it as rows or as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from lightning_kan._core.partition import checked_counts, overlaps, parts, shifted, steps
from lightning_kan.matrix import sparse
from lightning_kan.matrix.communicator import Communicator
from lightning_kan.matrix.sparse import BLOCK_VALUES

Split = Literal["rows", "columns"]


@dataclass(frozen=True)
class RowPartitioned:
    """A matrix split by rows. `rows` is this rank's share, dense or CSR, and `counts` says how many each rank has."""

    rows: Tensor
    counts: list[int]
    communicator: Communicator

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.counts), self.rows.shape[1]

    @property
    def part(self) -> slice:
        return parts(self.counts)[self.communicator.rank]

    def with_rows(self, rows: Tensor) -> Self:
        return replace(self, rows=rows)

    def repartitioned(self, counts: list[int]) -> Self:
        """Return the same matrix in other shares."""
        if counts == self.counts:
            return self
        wanted = parts(counts)[self.communicator.rank]
        if sparse.is_sparse(self.rows):
            rows, columns, values = sparse.entries(self.rows)
            return self._from_entries(rows + self.part.start, columns, values, counts, self.shape[1])
        moved = self.communicator.exchange(self.rows, overlaps(self.part, counts), overlaps(wanted, self.counts))
        return replace(self, rows=moved, counts=counts)

    def transposed(self, counts: list[int]) -> Self:
        """Return the transpose, with its rows in these shares."""
        if sparse.is_sparse(self.rows):
            columns, rows, values = sparse.entries(sparse.transposed(self.rows))
            return self._from_entries(columns, rows + self.part.start, values, counts, self.shape[0])
        own = counts[self.communicator.rank]
        sizes = [own * count for count in self.counts]
        sent = [count * len(self.rows) for count in counts]
        pieces = self.communicator.exchange(self.rows.T.reshape(-1), sent, sizes).split(sizes)
        joined = torch.cat([piece.view(own, count) for piece, count in zip(pieces, self.counts, strict=True)], 1)
        return replace(self, rows=joined, counts=counts)

    def gathered(self) -> Tensor:
        """Return the whole matrix on every rank."""
        if not sparse.is_sparse(self.rows):
            return self.communicator.all_gather(self.rows, self.counts)
        rows, columns, values = sparse.entries(self.rows)
        rows, columns, values = map(self.communicator.all_gather, (rows + self.part.start, columns, values))
        return sparse.from_entries(rows, columns, values, self.shape)

    def broadcast_blocks(self, width: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield all rows on every rank, a dense block at a time. A row of a block costs the caller `width` values."""
        step = max(1, BLOCK_VALUES // max(width, self.shape[1], 1))
        for source, part in enumerate(parts(self.counts)):
            for block in steps(self.counts[source], step):
                if source == self.communicator.rank:
                    rows = sparse.dense(sparse.take_rows(self.rows, block))
                else:
                    rows = sparse.stored(self.rows).new_empty(block.stop - block.start, self.shape[1])
                yield shifted(block, part.start), self.communicator.broadcast(rows, source)

    def _from_entries(self, rows: Tensor, columns: Tensor, values: Tensor, counts: list[int], width: int) -> Self:
        """Send each entry to the rank that is to hold its row. `rows` must be sorted."""
        communicator, rank, shares = self.communicator, self.communicator.rank, parts(counts)
        ends = torch.tensor([0, *(share.stop for share in shares)], device=rows.device)
        sent = torch.searchsorted(rows, ends).diff().tolist()
        received = communicator.counts_from(sent)
        rows, columns, values = (communicator.exchange(each, sent, received) for each in (rows, columns, values))
        own = sparse.from_entries(rows - shares[rank].start, columns, values, (counts[rank], width))
        return replace(self, rows=own, counts=counts)


def axis_of(split: Split) -> int:
    """Return the axis along which the matrix is cut. Raises ValueError for an unknown split."""
    if split not in ("rows", "columns"):
        raise ValueError(f"split must be 'rows' or 'columns'; got {split!r}")
    return 0 if split == "rows" else 1


def oriented(matrix: Tensor, split: Split) -> Tensor:
    """Transpose a matrix if it is split by columns, which puts the split axis first, or back."""
    return sparse.transposed(matrix) if axis_of(split) else matrix


@dataclass(frozen=True)
class View:
    """A matrix split by rows or by columns. `stored` is the matrix, or for a split by columns its transpose."""

    stored: RowPartitioned
    split: Split

    @property
    def axis(self) -> int:
        return axis_of(self.split)

    @property
    def shape(self) -> tuple[int, int]:
        total, width = self.stored.shape
        return (width, total) if self.axis else (total, width)

    def with_rows(self, rows: Tensor) -> "View":
        return View(self.stored.with_rows(rows), self.split)

    def resplit(self, split: Split, counts: Sequence[int] | None = None) -> "View":
        """Return the same matrix in other shares, by default even ones."""
        shares = checked_counts(counts, self.shape[axis_of(split)], self.stored.communicator.size)
        return View(self.stored.repartitioned(shares) if split == self.split else self.stored.transposed(shares), split)

    def split_by(self, split: Split) -> "View":
        """Return the matrix split that way. Nothing moves if it already is."""
        return self if split == self.split else self.resplit(split)

    def gathered(self) -> Tensor:
        return oriented(self.stored.gathered(), self.split)
