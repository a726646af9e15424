"""The datasets and the sampler behind a table's loaders. Each gathers a whole batch at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, IterableDataset

from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.shards.encoding import EncodedShards
from lightning_kan.data.shards.order import BlockOrder
from lightning_kan.data.splits import folds_of

Batch = Tensor | tuple[Tensor, ...]

_BATCHES_IN_A_GROUP = 16


class TableRows(Dataset[Batch]):
    """A dataset of some rows of an encoded table, which is not copied. Its loader needs `collate_fn=collate`.

    Args:
        x: The whole table's features, (n, width).
        y: Its labels, (n) or (n, labels). With None an item is x alone, otherwise (x, y).
        rows: The int64 row numbers that belong to this set. With None, all do.
        weights: Its rows' weights (n), which make an item (x, y, weight).
        folded: Whether these are training rows that get their fold in the last column of x.
    """

    def __init__(
        self,
        x: Tensor | EncodedShards | EncodedSparse,
        y: Tensor | None = None,
        rows: Tensor | None = None,
        weights: Tensor | None = None,
        folded: bool = False,
    ) -> None:
        self.x = x
        self.y = y
        self.rows = torch.arange(len(x)) if rows is None else rows
        self.weights = weights
        self.folded = folded

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        batch = self.__getitems__([index])
        return batch[0] if isinstance(batch, Tensor) else tuple(part[0] for part in batch)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        # NumPy indexes by a list of ints several times as fast as torch does.
        places = np.fromiter(indices, np.int64, len(indices))
        rows = torch.from_numpy(self.rows.numpy()[places])
        parts = tuple(part.index_select(0, rows) for part in (self.x, self.y, self.weights) if part is not None)
        if self.folded:
            parts[0].numpy()[:, -1] = folds_of(places)
        return parts[0] if self.y is None else parts


class ShuffledBatches(Dataset[Batch]):
    """Rows of shards as block-shuffled batches, indexed by (epoch, number).

    Finding a batch's rows costs a third as much as reading them, so that is done for several batches at once, along
    with starting to read later ones from the disk.
    """

    def __init__(self, rows: TableRows, batch_size: int, seed: int) -> None:
        assert isinstance(rows.x, EncodedShards)
        self.rows, self._x = rows, rows.x
        self._batch_size = batch_size
        self._seed = seed
        self._order: tuple[int, BlockOrder] | None = None
        self._group: tuple[tuple[int, int], np.ndarray, list[tuple[Tensor, ...]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}  # Its addresses mean nothing to another process.

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self._batch_size)

    def __getitem__(self, index: tuple[int, int]) -> Batch:
        epoch, (group, number) = index[0], divmod(index[1], _BATCHES_IN_A_GROUP)
        if self._group is None or self._group[0] != (epoch, group):
            self._group = (epoch, group), *self._find(epoch, group)
        _, addresses, others = self._group
        x = self._x.at(addresses[number * self._batch_size : (number + 1) * self._batch_size])
        rest = [batches[number] for batches in others]
        if self.rows.folded:
            x[:, -1] = rest.pop()
        return x, *rest

    def _find(self, epoch: int, group: int) -> tuple[np.ndarray, list[tuple[Tensor, ...]]]:
        """The addresses of a group's rows, and its batches of labels and of any weights and folds."""
        records, rows, size = self._x.records, self.rows.rows.numpy(), _BATCHES_IN_A_GROUP * self._batch_size
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, BlockOrder(len(rows), records.dtype.itemsize, (self._seed, epoch))
        order, span = self._order[1], (group * size, (group + 1) * size)
        records.read_ahead(*(rows[ends] for ends in order.ahead_of(*span)))
        chosen = rows[places := order.take(*span)]
        others = [part[torch.from_numpy(chosen)] for part in (self.rows.y, self.rows.weights) if part is not None]
        if self.rows.folded:
            others.append(torch.from_numpy(folds_of(places)))
        return records.addresses(chosen), [part.split(self._batch_size) for part in others]


class BatchNumbers(DistributedSampler[Any]):
    """The sampler of `ShuffledBatches`, in order. Lightning would reshuffle any other kind of sampler under `ddp`."""

    def __init__(self, batches: ShuffledBatches, ranks: int, rank: int) -> None:
        super().__init__(batches, ranks, rank, shuffle=False)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, number) for number in super().__iter__())


class StreamedBatches(IterableDataset[Tensor]):
    """Batches of x from chunks that are read as they are needed."""

    def __init__(self, chunks: Callable[[], Iterator[Tensor]], batch_size: int) -> None:
        self._chunks, self._batch_size = chunks, batch_size

    def __iter__(self) -> Iterator[Tensor]:
        for x in self._chunks():
            yield from x.split(self._batch_size)


def collate(batch: Any) -> Batch:
    """The `collate_fn` for these datasets, whose batches are already gathered: it returns its argument."""
    return batch
