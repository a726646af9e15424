"""A data set that gathers a whole batch at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

Batch = Tensor | tuple[Tensor, Tensor]


class TableRows(Dataset[Batch]):
    """Some rows of an encoded table, which is shared and not copied. Its loader needs `collate_fn=collate`.

    Args:
        x: The whole table's features, (n, width).
        y: Its labels, (n) or (n, labels). With None an item is x alone, otherwise (x, y).
        rows: The int64 row numbers that belong to this set. With None, all do.
    """

    def __init__(self, x: Tensor, y: Tensor | None = None, rows: Tensor | None = None) -> None:
        self.x = x
        self.y = y
        self.rows = torch.arange(len(x)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        row = int(self.rows[index])
        return self.x[row] if self.y is None else (self.x[row], self.y[row])

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        # NumPy indexes by a list of ints several times as fast as torch does.
        rows = torch.from_numpy(self.rows.numpy()[np.fromiter(indices, np.int64, len(indices))])
        x = self.x.index_select(0, rows)
        return x if self.y is None else (x, self.y.index_select(0, rows))


def collate(batch: Any) -> Batch:
    """Passes on what `TableRows.__getitems__` has already gathered."""
    return batch
