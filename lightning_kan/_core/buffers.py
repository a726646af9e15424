"""Counting and collecting the rows of batches."""

from typing import Any

import torch
from torch import Tensor


class RowBuffer:
    """Tensors joined along their first axis, on the CPU, in one buffer that doubles.

    Kept in a list, each would lie in the gap that its batch's input left, so that the allocator could not use the gap
    again. Memory would then grow by up to a whole batch at every step.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: Tensor) -> None:
        if self._count == 0:
            self._buffer, self._count = rows.detach().to("cpu", copy=True), rows.shape[0]
            return
        earlier, count = self.all(), self._count + len(rows)
        if earlier.shape[1:] != rows.shape[1:]:
            raise ValueError(
                f"one batch gave rows shaped {tuple(earlier.shape[1:])}, and another {tuple(rows.shape[1:])}"
            )
        dtype = torch.promote_types(earlier.dtype, rows.dtype)
        if count > len(self._buffer) or dtype != self._buffer.dtype:
            self._buffer = torch.empty((2 * count, *rows.shape[1:]), dtype=dtype, device="cpu")
            self._buffer[: self._count] = earlier
        self._buffer[self._count : count] = rows.detach()
        self._count = count

    def all(self) -> Tensor:
        return self._buffer[: self._count]


def count_rows(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 0 if it holds none."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(count_rows, parts)), 0)
