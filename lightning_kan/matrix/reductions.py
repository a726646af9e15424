"""Sums, extremes, variances and running sums of a split matrix. Axis 0 is the split one, and None is both."""

import math
from typing import Literal

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.matrix import sparse
from lightning_kan.matrix.partitioned import BLOCK_VALUES, Shards


def count(shards: Shards, axis: int | None) -> int:
    return math.prod(shards.shape) if axis is None else shards.shape[axis]


def total(shards: Shards, axis: int | None) -> Tensor:
    """Sum in float64, so that how the rows are divided hardly shows in the result."""
    return _combined(shards, _local_sums(shards.rows, axis), axis, "sum")


def squared_deviations(shards: Shards, axis: int | None) -> Tensor:
    """Return the float64 sums of squares about the means."""
    rows, size = shards.rows, count(shards, axis)
    means = total(shards, axis) / size
    own = means[shards.part] if axis == 1 else means
    if not sparse.is_sparse(rows):
        return _combined(shards, _local_sums(rows, axis, own), axis, "sum")
    down, across, values = sparse.entries(rows)
    at_entries = own if axis is None else own[down if axis else across]
    # Each zero adds the square of its mean. Counting them apart avoids a cancellation.
    zeros = size - total(shards.holding(sparse.with_values(rows, torch.ones_like(values))), axis)
    return total(shards.holding(sparse.with_values(rows, (values - at_entries) ** 2)), axis) + zeros * means**2


def extreme(shards: Shards, axis: int | None, which: Literal["max", "min"]) -> Tensor:
    if count(shards, axis) == 0:
        raise ValueError(f"a matrix shaped {shards.shape} has no {which}imum there")
    rows, along, worst = shards.rows, axis or 0, -math.inf if which == "max" else math.inf
    found = sparse.stored(rows).new_full((rows.shape[1 - along],), worst)
    if sparse.is_sparse(rows):
        down, across, values = sparse.entries(rows)
        places = down if along else across
        found[places.bincount(minlength=len(found)) < rows.shape[along]] = 0
        found.scatter_reduce_(0, places, values, f"a{which}")
    elif rows.shape[along]:
        found = getattr(rows, f"a{which}")(along)
    if axis == 1:
        return _combined(shards, found, axis, which)
    # The backends' own maximum and minimum may drop a NaN.
    has_nan = _combined(shards, found.isnan().to(found.dtype), 0, "max") > 0
    found = _combined(shards, found, 0, which).masked_fill(has_nan, math.nan)
    return getattr(found, f"a{which}")() if axis is None else found


def running_sums(shards: Shards, axis: int) -> Shards:
    sums, communicator = sparse.dense(shards.rows).cumsum(axis), shards.communicator
    if axis == 0:
        totals = communicator.all_gather(_local_sums(shards.rows, 0)[None], [1] * communicator.size)
        sums += totals[: communicator.rank].sum(0)
    return shards.holding(sums)


def diagonal(shards: Shards, offset: int) -> Tensor:
    rows, shift = shards.rows, shards.part.start + offset
    if not sparse.is_sparse(rows):
        return shards.communicator.all_gather(rows.diagonal(shift).clone())
    down, across, values = sparse.entries(rows)
    first, on_it = max(0, -shift), across == down + shift
    own = values.new_zeros(max(0, min(rows.shape[0], rows.shape[1] - shift) - first))
    own[down[on_it] - first] = values[on_it]
    return shards.communicator.all_gather(own)


def _local_sums(rows: Tensor, axis: int | None, centres: Tensor | None = None) -> Tensor:
    """With `centres`, sum the squares of a dense matrix's deviations from them."""
    sums = torch.zeros(rows.shape[1 - (axis or 0)], dtype=torch.float64, device=rows.device)
    if sparse.is_sparse(rows):
        down, across, values = sparse.entries(rows)
        sums.index_add_(0, down if axis else across, values.double())
    else:
        for part in steps(len(rows), max(1, BLOCK_VALUES // 16 // max(rows.shape[1], 1))):
            block = rows[part].double()
            if centres is not None:
                block = (block - (centres[part, None] if axis else centres)).square_()
            (sums[part] if axis else sums).add_(block.sum(axis or 0))
    return sums.sum() if axis is None else sums


def _combined(shards: Shards, own: Tensor, axis: int | None, how: Literal["sum", "max", "min"]) -> Tensor:
    communicator = shards.communicator
    return communicator.all_gather(own, shards.counts) if axis == 1 else communicator.all_reduce(own, how)
