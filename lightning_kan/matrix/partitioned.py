"""A matrix whose rows are split over ranks, and the ways in which they move."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_kan._core.partition import overlaps, parts, shifted, steps
from lightning_kan.matrix import sparse
from lightning_kan.matrix.communicator import Communicator

BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Shards:
    """`rows` is this rank's share, dense or CSR, and `counts` says how many rows each rank has."""

    rows: Tensor
    counts: list[int]
    communicator: Communicator

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.counts), self.rows.shape[1]

    @property
    def part(self) -> slice:
        return parts(self.counts)[self.communicator.rank]

    def holding(self, rows: Tensor) -> Self:
        return replace(self, rows=rows)

    def redivided(self, counts: list[int]) -> Self:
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

    def visiting(self, width: int) -> Iterator[tuple[slice, Tensor]]:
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
        communicator, shares = self.communicator, parts(counts)
        ends = torch.tensor([0, *(share.stop for share in shares)], device=rows.device)
        sent = torch.searchsorted(rows, ends).diff().tolist()
        received = communicator.counts_from(sent)
        rows, columns, values = (communicator.exchange(each, sent, received) for each in (rows, columns, values))
        own = sparse.from_entries(
            rows - shares[communicator.rank].start, columns, values, (counts[communicator.rank], width)
        )
        return replace(self, rows=own, counts=counts)
