"""The datasets and the sampler behind a table's loaders. Each gathers a whole batch at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, IterableDataset

from lightning_kan._core.streams import uploaded
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.on_device import DeviceTable
from lightning_kan.data.shards.encoding import EncodedShards
from lightning_kan.data.shards.order import BlockOrder, StratifiedOrder, block_for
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
        folds: Each of those rows' fold (n), where that is not left to chance.
    """

    def __init__(
        self,
        x: Tensor | EncodedShards | EncodedSparse | DeviceTable,
        y: Tensor | None = None,
        rows: Tensor | None = None,
        weights: Tensor | None = None,
        folded: bool = False,
        folds: np.ndarray | None = None,
    ) -> None:
        self.x = x
        self.y = y
        self.rows = torch.arange(len(x)) if rows is None else rows
        self.weights = weights
        self.folded, self.folds = folded, folds

    def folds_at(self, places: np.ndarray) -> np.ndarray:
        return folds_of(places) if self.folds is None else self.folds[places].astype(np.float32)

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
            parts[0].numpy()[:, -1] = self.folds_at(places)
        return parts[0] if self.y is None else parts


class NumberedBatches(Dataset[Batch]):
    """Training rows as batches that are indexed by (epoch, number), so that no list of all the rows is ever drawn."""

    def __init__(self, rows: TableRows, batch_size: int, seed: int) -> None:
        self.rows, self._batch_size, self._seed = rows, batch_size, seed

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self._batch_size)


class StratifiedBatches(NumberedBatches):
    """Batches that each have blocks of their own, from all over the table. A `DeviceTable` puts them on its device."""

    def __init__(self, rows: TableRows, batch_size: int, seed: int) -> None:
        super().__init__(rows, batch_size, seed)
        stored = rows.x.x if isinstance(rows.x, DeviceTable) else rows.x
        self._block = block_for(batch_size) if isinstance(stored, EncodedShards) else 1
        self._order: tuple[int, StratifiedOrder] | None = None
        self._records = stored.records if isinstance(stored, EncodedShards) else None
        self._last, self._reads_ahead = -1, False

    def __getitem__(self, index: tuple[int, int]) -> Batch:
        (epoch, number), (numbers, *others) = index, self._at_home
        if self._order is None or self._order[0] != epoch:
            seed = self._seed, epoch
            self._order = epoch, StratifiedOrder(len(numbers), self._batch_size, self._block, seed, numbers.device)
        rows = numbers.index_select(0, places := self._order[1].places(number))
        x = self.rows.x.index_select(0, rows)
        coming, self._last = 2 * number - self._last, number  # Ranks that keep in step take every so-manyth batch.
        if (records := self._records) and rows.is_cpu and number < coming < len(self):
            is_wanted = self._reads_ahead or records.is_cold
            self._reads_ahead = is_wanted and records.ask_for(numbers[self._order[1].places(coming)].numpy())
        if self.rows.folded:
            folds = (
                torch.from_numpy(self.rows.folds_at(places.numpy()))
                if places.is_cpu
                else self._folds.index_select(0, places)
            )
            x[:, -1] = uploaded(folds, x.device)
        return x, *(uploaded(part.index_select(0, rows), x.device) for part in others)

    @cached_property
    def _at_home(self) -> list[Tensor]:
        """The rows' numbers, the labels and any weights, on the device that holds the table."""
        home = self.rows.x.home if isinstance(self.rows.x, DeviceTable) else "cpu"
        return [part.to(home) for part in (self.rows.rows, self.rows.y, self.rows.weights) if part is not None]

    @cached_property
    def _folds(self) -> Tensor:
        return torch.from_numpy(self.rows.folds_at(np.arange(len(self.rows)))).to(self._at_home[0].device)


class ShuffledBatches(NumberedBatches):
    """Rows of shards as block-shuffled batches.

    Finding a batch's rows costs a third as much as reading them, so that is done for several batches at once, along
    with starting to read later ones from the disk.
    """

    def __init__(self, rows: TableRows, batch_size: int, seed: int) -> None:
        assert isinstance(rows.x, EncodedShards)
        super().__init__(rows, batch_size, seed)
        self._x = rows.x
        self._order: tuple[int, BlockOrder] | None = None
        self._group: tuple[tuple[int, int], np.ndarray, list[tuple[Tensor, ...]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}  # Its addresses mean nothing to another process.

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
            others.append(torch.from_numpy(self.rows.folds_at(places)))
        return records.addresses(chosen), [part.split(self._batch_size) for part in others]


class BatchNumbers(DistributedSampler[Any]):
    """The sampler of `NumberedBatches`, in order. Lightning would reshuffle any other kind of sampler under `ddp`."""

    def __init__(self, batches: NumberedBatches, ranks: int, rank: int) -> None:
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
